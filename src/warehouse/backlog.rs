//! What background maintenance has left to do on a table.

use serde::Serialize;

use tarnfs_base::error::Result;
use tarnfs_table::{Writable, WriteBase};
use tarnfs_write::compaction::{self, CompactionTask, Effort};

/// The figures that `status` shows.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Backlog {
    pub files_to_compact: usize,
    pub bytes_to_compact: u64,
    pub snapshots_to_expire: usize,
    pub warnings: Vec<String>,
}

pub struct DueWork {
    pub tasks: Vec<CompactionTask>,
    /// Whether a snapshot or a ref is past its time.
    pub expires: bool,
    pub backlog: Backlog,
}

impl DueWork {
    /// Without an effort, it looks only at expiry, and asks nothing of the store.
    pub fn find(
        head: &dyn Writable,
        table: &dyn WriteBase,
        effort: Option<Effort>,
    ) -> Result<Self> {
        let tasks =
            effort.map_or(Ok(Vec::new()), |effort| compaction::tasks(table, effort, &[]))?;
        let expiry = head.expiry_backlog()?;
        let backlog = Backlog {
            files_to_compact: tasks.iter().map(|task| task.files.len()).sum(),
            bytes_to_compact: tasks.iter().map(CompactionTask::bytes).sum(),
            snapshots_to_expire: expiry.snapshots,
            warnings: expiry.warning.into_iter().collect(),
        };
        Ok(Self { tasks, expires: expiry.is_due, backlog })
    }
}
