//! The files that describe a snapshot, and how values are spelled in them. Reading and writing share these.

pub mod avro;
pub mod entry;
pub mod manifest;
pub mod manifest_list;
pub mod partition;
pub mod paths;
pub mod placement;
pub mod puffin;
pub mod remembered;
