//! From typed rows to a commit, in any table format.
//!
//! A commit sorts each drop's rows by key ([`drops`], [`sort`]) and merges them. It then takes
//! them a window at a time: it looks the keys up ([`index`]), applies each key's rows one after
//! another ([`fold`]), and writes the winners ([`data`]). The stored rows that they replace are
//! marked dead, or their files are written again without them ([`rewrite`]). In a table with file
//! groups the winners are only sent to their groups ([`route`]). [`plan`] is one such
//! pass, and [`commit`] repeats it when a race is lost. The table's format records the result,
//! behind the traits of `tarnfs_table`.
//!
//! [`compaction`] chooses files that are small or have many dead rows, and rewrites them through the
//! same traits. [`RowSearch`] finds rows for readers, and is here because it uses the index.
//! [`repair`] undoes a commit, or purges keys.

mod change_feed;

mod commit;
pub mod compaction;
mod data;
mod drops;
mod duplicates;
mod fold;
mod guards;
mod index;
mod key_changes;
mod keys;
mod origins;
mod overwrite;
pub mod partitions;
mod plan;
mod remembered;
pub mod repair;
mod replace;
mod retype;
mod rewrite;
mod route;
mod search;
mod sort;
mod stored_rows;
#[cfg(test)]
mod tests;
mod window;

use tarnfs_base::env::Env;
use tarnfs_input::{DropMode, Input};
use tarnfs_table::{Counts, DropSource};

pub use commit::{bad_rows, commit, commit_rows, rehearse, validate, validate_with_keys};
pub use duplicates::{Duplicates, duplicate_keys};
pub use retype::retype;
pub use rewrite::write_files;
pub use search::RowSearch;

/// One drop: files that are applied in order, all or none.
#[derive(Clone, Debug)]
pub struct DropRequest {
    /// What history records of it. The first one's id is the drop's.
    pub sources: Vec<DropSource>,
    pub mode: DropMode,
    pub inputs: Vec<Input>,
    /// An earlier try may have been committed, so look for the id in history first.
    pub retry: bool,
    /// How many rows its sender says that its files have.
    pub stated_rows: Option<u64>,
}

impl DropRequest {
    pub fn new(mode: DropMode, sources: Vec<DropSource>, inputs: Vec<Input>) -> Self {
        Self { sources, mode, inputs, retry: false, stated_rows: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct DropOutcome {
    /// `None` when the drop had no rows.
    pub snapshot: Option<String>,
    pub counts: Counts,
    /// It was skipped, and `snapshot` is the one that has the same bytes.
    pub is_duplicate: bool,
}

/// What one sort may hold. A commit has two at most, beside a window and a row group.
fn sort_budget(env: &Env) -> usize {
    env.memory.limit() / 12
}
