//! `tarnfs rollback`: commit a new snapshot with the rows of an earlier one; history stays.

use serde_json::json;

use tarnfs_base::error::Result;
use tarnfs_table::{Snapshot, named_snapshot};

use super::TableArgs;
use super::report::{Planned, ReportArgs};

#[derive(clap::Args)]
pub struct RollbackArgs {
    #[command(flatten)]
    target: TableArgs,
    /// Its directory's name, its id, a ref or a time
    snapshot: String,
    /// Check that the snapshot can be restored, but do not restore it
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: RollbackArgs) -> Result<()> {
    let head = args.target.open()?.1.head_for_maintenance()?;
    let table = head.last_seen();
    let id = &named_snapshot(&*table, &args.snapshot, table.env().clock.now_ms())?.id;
    let restored = head.rollback(id, args.dry_run)?.name();
    let facts =
        json!({ "restored": restored, "snapshot": head.last_seen().current().map(Snapshot::name) });
    let text =
        format!("{} to {restored}", if args.dry_run { "would roll back" } else { "rolled back" });
    args.report.print(&Planned { dry_run: args.dry_run, facts }, &text)
}
