//! From a snapshot to its slices: finding the files of each file group, and merging its logs.

pub mod groups;
pub mod levels;
pub mod listing;
mod load;
pub mod logs;
pub mod merge;
pub mod retype;
pub mod slices;
pub mod strays;
