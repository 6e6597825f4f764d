//! The part of the write seam for a format whose keys live in file groups, as Hudi's do.
//!
//! A file group is a base file and the logs that update it. Other writers find a key by its group,
//! so a key's new row must go where its old one is. The planner therefore writes no file for such a
//! table. It routes each row to a [`Destination`], and the format appends a log there, or asks
//! [`WriteFiles`] for a new base file.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use iceberg::spec::SchemaRef;
use roaring::RoaringTreemap;
use serde::Serialize;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;

use crate::parquet_file::{Batches, NewFile};
use crate::{TableFile, WriteBase, WrittenFile};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupId {
    /// The partition's path beneath the table.
    pub partition: Arc<str>,
    pub id: Arc<str>,
}

/// Says where rows belong. It finds a batch's columns by name.
pub trait Grouping: Send + Sync {
    /// The top-level columns that decide a row's partition.
    fn partition_columns(&self) -> Vec<String>;

    /// Whether a key names one row in each partition, and not one in the table.
    fn is_key_per_partition(&self) -> bool;

    /// The path of each row's partition.
    fn partitions(&self, rows: &RecordBatch) -> Result<StringArray>;

    /// Where a key's hash fixes its group, that group's id for each row. A group that does not
    /// exist yet is named by how its id must begin.
    fn fixed_groups(
        &self,
        rows: &RecordBatch,
        partitions: &StringArray,
    ) -> Result<Option<Vec<Arc<str>>>>;
}

/// A commit's new rows.
pub struct RoutedRows {
    pub destinations: Vec<Destination>,
    /// The rows of one destination after another, each's in order of key.
    pub rows: Batches,
    /// Of the change's dead rows, those whose key has a new row in the same group.
    pub superseded: HashMap<Location, RoaringTreemap>,
    pub is_overwrite: bool,
}

#[derive(Clone, Debug)]
pub struct Destination {
    /// With an empty id, any new groups of the partition will do.
    pub group: GroupId,
    pub rows: u64,
    /// Whether a reader that merged these rows into the group would not end with just them: one has
    /// a smaller ordering value than a stored row of its key, or the key is stored twice.
    pub needs_rewrite: bool,
}

/// A file whose rows are written again.
#[derive(Clone)]
pub struct RewriteInput {
    pub file: Arc<dyn TableFile>,
    /// The positions of the rows that are not written again, the dead ones among them.
    pub left_out: Arc<RoaringTreemap>,
}

/// Rows to write in the table's sort order.
pub struct FileJob<'a> {
    pub table: &'a Arc<dyn WriteBase>,
    pub schema: &'a SchemaRef,
    pub kept: &'a [RewriteInput],
    /// In order of key.
    pub new_rows: Option<Batches>,
    /// Whether to write exactly one file, however many rows there are, and even if there are none.
    pub is_one_file: bool,
    pub new_file: &'a (dyn Fn() -> Result<NewFile> + Sync),
    pub pace: &'a CompactionPace<'a>,
}

/// The planner's writer of data files, lent to a format. The files are the caller's to remove.
pub type WriteFiles = fn(FileJob) -> Result<Vec<Arc<WrittenFile>>>;

/// How a rewrite shares the machine.
#[derive(Clone, Copy)]
pub struct CompactionPace<'a> {
    /// Whether this is background work, which runs at low priority.
    pub yields: bool,
    /// Asked between batches of rows; an error stops the work.
    pub proceed: &'a (dyn Fn() -> Result<()> + Sync),
    /// Told the input bytes of each task as it ends.
    pub progress: &'a (dyn Fn(u64) + Sync),
}

impl CompactionPace<'static> {
    pub const FULL: Self = Self { yields: false, proceed: &|| Ok(()), progress: &|_| () };
}

#[derive(Debug, Default, Serialize)]
pub struct Compacted {
    pub commits: u64,
    pub files_removed: usize,
    pub bytes_removed: u64,
    pub files_added: usize,
    pub bytes_added: u64,
    /// Tasks whose files another commit took first.
    pub abandoned: usize,
}

pub trait GroupCompactor {
    /// Runs tasks, adding to `done` as each is committed. A task of one group merges its logs into
    /// a new base file, and a task of several makes new groups of them.
    fn compact(
        &self,
        tasks: &[Vec<GroupId>],
        pace: &CompactionPace,
        done: &mut Compacted,
    ) -> Result<()>;

    /// Only writes the plan to merge these groups' logs, for another engine to run. It gives the
    /// plan's id and how many groups it has, if any has logs.
    fn schedule(&self, groups: &[GroupId]) -> Result<Option<(String, usize)>>;
}
