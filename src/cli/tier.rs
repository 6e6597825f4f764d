//! `tarnfs tier`: move an Iceberg table's older date partitions to cold storage, now.

use bytesize::ByteSize;

use tarnfs_base::error::{Result, bail};
use tarnfs_table::{Compacted, CompactionPace};
use tarnfs_write::compaction::{self, CompactionTask};

use super::TableArgs;
use super::report::{self, Planned, ReportArgs, count};

#[derive(clap::Args)]
pub struct TierArgs {
    /// List the partitions that are due, but move none
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    target: TableArgs,
}

pub fn run(args: TierArgs) -> Result<()> {
    let head = args.target.open()?.1.head_for_maintenance()?;
    let tasks = head.on_latest(|table| compaction::tasks_for(&**table, &table.files_to_tier()?))?;
    if args.dry_run {
        return super::compact::list(&tasks, "move", &args.report);
    }
    let bar = report::progress("moving", "{wide_bar} {bytes}/{total_bytes}");
    bar.set_length(tasks.iter().map(CompactionTask::bytes).sum());
    let pace = CompactionPace { progress: &|bytes| bar.inc(bytes), ..CompactionPace::FULL };
    let mut facts = Compacted::default();
    compaction::compact(&*head, tasks, &pace, &mut facts)?;
    drop(bar);
    if facts.abandoned > 0 && !head.latest()?.files_to_tier()?.is_empty() {
        let moves = count(facts.abandoned, "move");
        bail!(Conflict, "other commits overtook {moves}; the rest are done, so run it again");
    }
    let text = match facts.commits {
        0 => "nothing to move".to_owned(),
        _ => format!(
            "moved {} ({}) to cold storage as {} ({}); expiry will free the hot copies",
            count(facts.files_removed, "file"),
            ByteSize(facts.bytes_removed),
            facts.files_added,
            ByteSize(facts.bytes_added)
        ),
    };
    args.report.print(&Planned { dry_run: false, facts }, &text)
}
