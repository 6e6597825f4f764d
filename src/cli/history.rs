//! `tarnfs history`: a line for each snapshot, oldest first.

use tarnfs_base::error::Result;
use tarnfs_table::{ColumnChange, Selection};

use super::{TableArgs, print, print_json, row_history};

#[derive(clap::Args)]
pub struct HistoryArgs {
    #[command(flatten)]
    target: TableArgs,
    /// List the versions of the row with this key, escaped as a partition is: id=42, or a=1/b=2
    #[arg(long, value_name = "COLUMN=VALUE")]
    key: Vec<String>,
    /// Print the lines of history.jsonl, or a line of JSON for each version
    #[arg(long)]
    json: bool,
}

pub fn run(args: HistoryArgs) -> Result<()> {
    let (_, open) = args.target.open()?;
    if !args.key.is_empty() {
        return row_history::run(&open, &args.key, args.json);
    }
    let table = open.table()?;
    for snapshot in table.snapshots() {
        if args.json {
            print_json(&snapshot.history_line())?;
            continue;
        }
        let counts = snapshot.counts.map(|counts| counts.to_string()).unwrap_or_default();
        let names: Vec<_> = snapshot
            .sources
            .iter()
            .map(|source| source.name.replace(char::is_control, " "))
            .collect();
        print(
            format!(
                "{:40}  {:9}  {counts}  {}",
                snapshot.name(),
                if snapshot.restores.is_some() { "rollback" } else { &snapshot.operation },
                names
                    .into_iter()
                    .chain(snapshot.restores.iter().map(|id| format!("to {id}")))
                    .collect::<Vec<_>>()
                    .join(" ")
            )
            .trim_end(),
        )?;
        print_changes(&snapshot.column_changes)?;
    }
    // Iceberg changes a schema without a snapshot, so its last changes may follow them all.
    if let Some(current) = table.current().filter(|_| !args.json) {
        let then = table.contents(&Selection::Snapshot(current.id.clone()));
        let changes =
            then.map(|then| ColumnChange::between(&then.schema, &table.description().schema));
        if let Some(changes) = changes.ok().filter(|it| !it.is_empty()) {
            print("since then")?;
            print_changes(&changes)?;
        }
    }
    Ok(())
}

fn print_changes(changes: &[ColumnChange]) -> Result<()> {
    for change in changes {
        print(format_args!("  schema: {}", change.to_string().replace(char::is_control, " ")))?;
    }
    Ok(())
}
