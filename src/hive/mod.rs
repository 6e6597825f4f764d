//! Mounted directories as Hive tables: SQL that declares one, and a thread that keeps a metastore
//! up to date with all of them.

mod ddl;
mod directory;
mod register;
mod shape;
mod sync;

pub use ddl::{Dialect, statements};
pub use directory::inspect;
pub use shape::Name;
pub use sync::Sync;
