//! From a snapshot to its slices: which data files it has, and which of their rows are dead.

pub mod convert;
pub mod dead;
pub mod equality;
pub mod files;
pub mod former;
pub mod history;
pub mod layout;
pub mod name_mapping;
pub mod one_partition;
mod superseded;
