//! Looking after a table: its definition, compaction, expiry, history and health.
//!
//! Nothing here holds a lock while it works. Each job plans against one version of the table,
//! checks the plan again in the commit's turn, and deletes a file only after a commit has made
//! it unreachable.

mod backlog;
mod compact;
pub mod define;
mod expire;
mod history;
mod lease;
mod orphans;
mod partitions;
mod policy;
mod reach;
mod retention;
mod select;
mod verify;

use std::sync::Arc;

use iceberg::TableUpdate;

pub use backlog::{Backlog, Work};
pub use compact::{Compacted, Pace, compact};
pub use expire::{Expired, expire};
pub use history::{rollback, tag, untag};
pub use lease::with_lease;
pub use orphans::remove_orphans;
pub use partitions::{Filter, drop_partitions};
pub use policy::Policy;
pub use retention::Overrides;
pub use select::{Effort, Task, tasks};
pub use verify::verify;

use crate::error::{ErrorKind, Result};
use crate::table::iceberg::{Change, Head, IcebergTable};
use crate::write;

/// Each failed try needs another writer's expiry to land within it.
const MAX_TRIES: usize = 5;

/// Reads the newest version. If another writer's expiry takes a file from under the job, the job
/// is run again on what that expiry left.
pub fn on_latest<T>(
    head: &Head,
    mut job: impl FnMut(&Arc<IcebergTable>) -> Result<T>,
) -> Result<T> {
    let mut table = head.refresh()?;
    for _ in 1..MAX_TRIES {
        match job(&table) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                if Arc::ptr_eq(&std::mem::replace(&mut table, head.refresh()?), &table) {
                    return Err(error);
                }
            }
            result => return result,
        }
    }
    job(&table)
}

/// Stages a snapshot that no drop made. It keeps the deletes that the table remembers.
fn stage(table: &IcebergTable, mut change: Change) -> Result<Vec<TableUpdate>> {
    let remembered = write::carry_remembered(table, None, &mut change.summary)?;
    Ok([table.stage(change)?, remembered].concat())
}
