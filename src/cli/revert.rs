//! `tarnfs revert`: undo one commit, and keep the later ones.

use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use arrow::compute::filter_record_batch;
use arrow::compute::kernels::cmp::neq;

use serde_json::json;

use tarnfs_base::error::{Context, Result};
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{Counts, Snapshot, Table, WriteBase, all_optional, named_snapshot};
use tarnfs_view::{Changes, TablePart};
use tarnfs_write::repair::{self, CommitRows, RevertRequest};

use super::report::{Planned, ReportArgs, count};
use super::{TableArgs, spinner};

#[derive(clap::Args)]
pub struct RevertArgs {
    #[command(flatten)]
    target: TableArgs,
    /// The commit: its directory's name, its id, a ref, or a time at which it was the newest
    snapshot: String,
    /// Leave the keys that later commits have changed, and revert the others
    #[arg(long)]
    skip_changed: bool,
    /// Report what would be undone, but commit nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: RevertArgs) -> Result<()> {
    let RevertArgs { skip_changed, dry_run, .. } = args;
    let (env, open) = args.target.open()?;
    let head = open.head()?;
    let table = head.last_seen();
    let snapshot = named_snapshot(&*table, &args.snapshot, env.clock.now_ms())?;
    let name = snapshot.name();
    let bar = spinner(format_args!("reverting {name}"));
    let source = super::put::source_of_command(&env, format!("revert {}", snapshot.id));
    let request = RevertRequest { snapshot, source, skip_changed, dry_run };
    let reverted = commit_rows(&table, snapshot)
        .and_then(|rows| repair::revert(&*head, &*table, rows, &request))
        .context(format_args!("reverting {name}"))?;
    drop(bar);
    open.announce_commit();

    let mut lines =
        vec![
            match (reverted.counts == Counts::default() && reverted.snapshot.is_none(), dry_run) {
                (true, _) => format!("no row of {name} is left to revert"),
                (false, true) => format!("would revert {name}: {}", reverted.counts),
                (false, false) => format!("reverted {name}: {}", reverted.counts),
            },
        ];
    if reverted.skipped > 0 {
        let noun = if table.description().key.is_empty() { "row" } else { "key" };
        lines.push(format!("skipped {} that later commits changed", count(reverted.skipped, noun)));
        lines.extend(reverted.skipped_keys.iter().map(|key| format!("  {key}")));
    }
    let committed = head.last_seen();
    let mut facts = json!(reverted);
    facts["reverted"] = name.into();
    facts["snapshot"] =
        reverted.snapshot.and_then(|id| committed.find(&id).map(Snapshot::name)).into();
    args.report.print(&Planned { dry_run, facts }, &lines.join("\n"))
}

/// What a commit did, under the table's present columns. The changes from its parent have the rows
/// that it wrote, and the changes back to its parent have those that it took away.
fn commit_rows(table: &Arc<dyn WriteBase>, snapshot: &Snapshot) -> Result<CommitRows> {
    let schema = all_optional(table.rules()?.schema.as_struct().fields())?;
    let columns = Vec::from_iter(0..schema.as_struct().fields().len());
    let part = Arc::new(TablePart { read: schema.clone(), condition: None, columns });
    let written_in = |range: String| -> Result<Batches> {
        let changes = Changes::parse(table.env(), &(table.clone() as Arc<dyn Table>), &range)?;
        Ok(Box::new(changes.rows_of(&part)?.map(|rows| without_deletes(&rows?))))
    };
    let Snapshot { id, parent, .. } = snapshot;
    let before = match parent {
        Some(parent) => {
            table.require(parent).context("the rows from before it are not retained")?;
            written_in(format!("{id}..{parent}"))?
        }
        None => Box::new(std::iter::empty()),
    };
    let after = written_in(format!("{}..{id}", parent.as_deref().unwrap_or_default()))?;
    Ok(CommitRows { schema, before, after })
}

/// The inserted and updated rows among some changes, less their `_op`.
fn without_deletes(changes: &RecordBatch) -> Result<RecordBatch> {
    let is_written = neq(changes.column(0), &StringArray::new_scalar("delete"))?;
    let mut rows = filter_record_batch(changes, &is_written)?;
    rows.remove_column(0);
    Ok(rows)
}
