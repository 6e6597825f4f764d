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

use crate::error::Result;
use crate::table::iceberg::{Change, IcebergTable};
use crate::write;

/// Stages a snapshot that no drop made. It keeps the deletes that the table remembers.
fn stage(table: &IcebergTable, mut change: Change) -> Result<Vec<TableUpdate>> {
    let remembered = write::carry_remembered(table, None, &mut change.summary)?;
    Ok([table.stage(change)?, remembered].concat())
}
