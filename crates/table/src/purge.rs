//! What a format is told, and tells, when some keys' values must leave every stored file.
//!
//! The planner in `write` first rids the current snapshot of the keys, by an ordinary delete and a
//! compaction. [`Upkeep::erase`](crate::Upkeep::erase) then removes the history that holds them.

use serde::Serialize;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;

use crate::{RememberedDeletes, TableFile, WriteBase};

/// Each purge ends by giving this property a new value. Whoever sees one empties its cache.
pub const LAST_PURGE: &str = "tarnfs.last-purge";

pub trait PurgedKeys: Sync {
    /// Whether a row of a file, dead or not, has one of the keys. `NotFound` means that the file is
    /// gone, and that its bounds do not rule them out.
    fn are_in(&self, file: &dyn TableFile) -> Result<bool>;

    /// Whether a file of some remembered deletes has one of the keys.
    fn are_remembered_in(&self, deletes: &RememberedDeletes) -> Result<bool>;

    /// Fails with `Conflict` if the current snapshot's data files or remembered deletes have one.
    fn check_absent(&self, table: &dyn WriteBase) -> Result<()>;
}

#[derive(Debug, Default, Serialize)]
pub struct Erased {
    /// Their ids, oldest first.
    pub snapshots: Vec<String>,
    pub refs: Vec<String>,
    /// The files that were deleted.
    #[serde(skip)]
    pub files: Vec<Location>,
    /// Files that may hold the values, and that tarnfs may not delete.
    pub left: Vec<Location>,
    /// In a dry run, the units of compaction to write again, besides those that have such a row.
    #[serde(skip)]
    pub rewrites: Vec<Location>,
}

/// Whether a file has a name that tarnfs gives in every format: to remembered deletes, to a file
/// on its way to a local disk, or to one with which it tries a store.
pub fn is_named_by_tarnfs(file: &Location) -> bool {
    let temporary = file.name().strip_prefix('.').and_then(|name| name.strip_suffix(".tmp"));
    temporary.is_some_and(|name| is_uuid(name.trim_start_matches("probe-")))
        || file.parent().as_str().ends_with("/_tarnfs/deletes")
}

pub fn is_uuid(text: &str) -> bool {
    uuid::Uuid::try_parse(text).is_ok()
}
