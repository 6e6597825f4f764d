//! `tarnfs compact`: merge small files and rewrite those with deleted rows, now.

use std::fmt::Write;

use bytesize::ByteSize;
use serde_json::json;

use tarnfs_base::error::Result;
use tarnfs_table::{Compacted, CompactionPace, Writable};
use tarnfs_write::compaction::{self, CompactionTask, Effort};
use tarnfs_write::partitions::Filter;

use super::TableArgs;
use super::report::{self, Planned, ReportArgs, count};
use crate::define::{sort_by, split_list};

#[derive(clap::Args)]
pub struct CompactArgs {
    /// Only this partition, named as its directory is; may be repeated
    #[arg(long, value_name = "COLUMN=VALUE")]
    partition: Vec<Filter>,
    /// Make this the table's sort order, and rewrite each partition whole in it
    #[arg(long, value_name = "FIELDS")]
    sort_by: Option<String>,
    /// Hudi only: write the plan to merge logs, for Spark or Flink to run
    #[arg(long, conflicts_with_all = ["sort_by", "dry_run"])]
    schedule: bool,
    /// List the work, but do none of it
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    target: TableArgs,
}

pub fn run(args: CompactArgs) -> Result<()> {
    let head = args.target.open()?.1.head_for_maintenance()?;
    args.partition.iter().try_for_each(|filter| filter.check(&*head.last_seen()))?;
    let effort = match &args.sort_by {
        Some(fields) => {
            Effort::Cluster { reordered: sort_by(&*head, &split_list(fields), args.dry_run)? }
        }
        None => Effort::Thorough,
    };
    let head: &dyn Writable = &*head;
    let tasks = head.on_latest(|table| compaction::tasks(&**table, effort, &args.partition))?;
    if args.dry_run {
        return list(&tasks, "compact", &args.report);
    }
    if args.schedule {
        let planned = compaction::schedule(head, &tasks)?;
        let describe = |(id, groups): &(String, usize)| {
            format!("scheduled compaction {id} of {}", count(*groups, "file group"))
        };
        let text = planned.as_ref().map_or("nothing to compact".to_owned(), describe);
        let (instant, groups) = planned.unzip();
        return args
            .report
            .print(&json!({ "instant": instant, "file_groups": groups.unwrap_or(0) }), &text);
    }
    let facts = compact(head, tasks, &args.partition)?;
    let mut text = match facts.commits {
        0 if facts.abandoned == 0 => "nothing to compact".to_owned(),
        _ => format!(
            "compacted {} ({}) into {} ({})",
            count(facts.files_removed, "file"),
            ByteSize(facts.bytes_removed),
            facts.files_added,
            ByteSize(facts.bytes_added)
        ),
    };
    if facts.abandoned > 0 {
        let _ = write!(
            text,
            "; gave up {} that other commits overtook; run it again when writes pause",
            count(facts.abandoned, "rewrite")
        );
    }
    args.report.print(&Planned { dry_run: false, facts }, &text)
}

/// A second pass merges what the first left in pieces: a partition with more files than one task
/// takes, or rows from a former partitioning. A busy table would never run out of work, so it ends there.
fn compact(head: &dyn Writable, tasks: Vec<CompactionTask>, only: &[Filter]) -> Result<Compacted> {
    let bar = report::progress("compacting", "{wide_bar} {bytes}/{total_bytes}");
    let pace = CompactionPace { progress: &|bytes| bar.inc(bytes), ..CompactionPace::FULL };
    let mut done = Compacted::default();
    let mut pass = |tasks: Vec<CompactionTask>| {
        bar.set_length(bar.position() + tasks.iter().map(CompactionTask::bytes).sum::<u64>());
        compaction::compact(head, tasks, &pace, &mut done)
    };
    pass(tasks)?;
    pass(head.on_latest(|table| compaction::tasks(&**table, Effort::Pieces, only))?)?;
    Ok(done)
}

/// Prints what a command would do to the files of some tasks.
pub(super) fn list(tasks: &[CompactionTask], verb: &str, report: &ReportArgs) -> Result<()> {
    let fact = |task: &CompactionTask| json!({ "partition": task.partition, "files": task.files.len(), "bytes": task.bytes() });
    let line = |task: &CompactionTask| {
        let place = if task.partition.is_empty() {
            String::new()
        } else {
            format!(" in {}", task.partition)
        };
        format!(
            "would {verb} {} ({}){place}",
            count(task.files.len(), "file"),
            ByteSize(task.bytes())
        )
    };
    let lines: Vec<_> = tasks.iter().map(line).collect();
    let text = if lines.is_empty() { format!("nothing to {verb}") } else { lines.join("\n") };
    let facts = json!({ "tasks": tasks.iter().map(fact).collect::<Vec<_>>() });
    report.print(&Planned { dry_run: true, facts }, &text)
}
