//! From the log to snapshots and slices.

pub mod files;
pub mod history;
mod scan;
pub mod vacuum;
