//! A table's definition as users spell it: creating one, and changing one safely.

mod adopt;
mod alter;
mod columns;
mod copy;
mod create;
pub mod ddl;
mod layout;
mod properties;
#[cfg(test)]
mod tests;
mod types;

pub use adopt::checked_adoption;
pub use alter::{Alteration, alter, retype, sort_by};
pub use copy::CopySource;
pub use create::{BY_SOURCE_POSITION, Definition, in_format};
pub use properties::{check_overrides, parse_property};
pub use types::{parse_columns, split_list};
