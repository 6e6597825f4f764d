//! A table's definition as users spell it: creating one, and changing one safely.

mod alter;
mod columns;
mod create;
mod layout;
mod properties;
#[cfg(test)]
mod tests;
mod types;

pub use alter::{Alteration, alter, sort_by};
pub use create::{Definition, copy_rows};
pub use properties::parse_property;
pub use types::{parse_columns, split_list};
