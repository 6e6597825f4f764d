//! `tarnfs cat`: streams merged rows or changes.

use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::{Selection, Snapshot, Table, scan, snapshot_at};
use tarnfs_view::Changes;
use tarnfs_view::render::{self, Form, TextStyle};

use super::TableArgs;
use super::output::Stdout;
use crate::warehouse::OpenTable;

#[derive(clap::Args)]
pub struct CatArgs {
    #[command(flatten)]
    target: TableArgs,
    /// A snapshot's name or id, or a ref
    #[arg(long, value_name = "S", group = "rows")]
    snapshot: Option<String>,
    /// The snapshot that was current at this time
    #[arg(long, value_name = "TIME", group = "rows")]
    as_of: Option<String>,
    /// What commit S changed, what differs in A..B, or all of ..B as inserts
    #[arg(long, value_name = "A..B", group = "rows")]
    changes: Option<String>,
    /// What to print the rows as
    #[arg(long, value_enum, default_value = "csv")]
    format: Form,
    /// Keep printing changes as they are committed, from now or from the snapshot named
    #[arg(long)]
    follow: bool,
    /// How often --follow looks for commits
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = super::interval)]
    refresh: Duration,
}

pub fn run(args: CatArgs) -> Result<()> {
    let (env, open) = args.target.open()?;
    let table = open.table()?;
    let snapshot = args.named_snapshot(&env, &*table)?;
    let style = TextStyle::of(table.description())?;
    if args.follow {
        let cursor = snapshot.or(table.current()).map(|snapshot| snapshot.id.clone());
        return follow(&args, &env, &open, &style, cursor.unwrap_or_default());
    }
    if matches!(args.format, Form::Parquet | Form::Xlsx) && std::io::stdout().is_terminal() {
        bail!(Invalid, "that format is not text; redirect the output to a file");
    }
    let (schema, rows) = match &args.changes {
        Some(range) => Changes::parse(&env, &table, range)
            .and_then(|changes| Ok((changes.schema()?, changes.rows()?)))?,
        None => {
            let selection = snapshot
                .map_or(Selection::Current, |snapshot| Selection::Snapshot(snapshot.id.clone()));
            let contents = table.contents(&selection)?;
            (
                contents.schema.clone(),
                scan::all_rows(&env, contents.slices.clone(), &contents.schema),
            )
        }
    };
    args.format.write(&env, &style, &schema, rows, &mut Stdout)?;
    Ok(Stdout.flush()?)
}

impl CatArgs {
    fn named_snapshot<'a>(&self, env: &Env, table: &'a dyn Table) -> Result<Option<&'a Snapshot>> {
        match (&self.snapshot, &self.as_of) {
            (Some(name), _) => table.require(name).map(Some),
            (_, Some(time)) => snapshot_at(table, time, env.clock.now_ms()).map(Some),
            _ => Ok(None),
        }
    }
}

/// Prints `--changes`, if given, and then whatever is committed after `cursor`.
fn follow(
    args: &CatArgs,
    env: &Arc<Env>,
    open: &OpenTable,
    style: &TextStyle,
    mut cursor: String,
) -> Result<()> {
    let spell: &dyn Fn(&RecordBatch) -> Result<Vec<u8>> = match args.format {
        Form::Csv => &|batch| render::csv_rows(batch, style),
        Form::Jsonl => &|batch| Ok(render::json_rows(batch)?.into_bytes()),
        Form::Parquet | Form::Xlsx => bail!(Invalid, "--follow prints csv or jsonl"),
    };
    let mut first = args.changes.clone();
    let mut printed_header = None;
    loop {
        let table = open.table()?;
        let newer = table.current().filter(|now| now.id != cursor && table.awaits(now).is_none());
        let Some(range) =
            first.take().or_else(|| newer.map(|current| format!("{cursor}..{}", current.id)))
        else {
            std::thread::sleep(args.refresh);
            continue;
        };
        let changes = Changes::parse(env, &table, &range)?;
        if args.format == Form::Csv {
            let header = render::csv_header(&*changes.schema()?, style)?;
            match printed_header.replace(header.clone()) {
                None => Stdout.write_all(&header)?,
                Some(printed) if printed == header => {}
                Some(_) => {
                    return Err(err!(
                        Invalid,
                        "the columns have changed; go on with --snapshot {cursor} --follow"
                    ));
                }
            }
        }
        for batch in changes.rows()? {
            Stdout.write_all(&spell(&batch?)?)?;
        }
        Stdout.flush()?;
        cursor.clone_from(&changes.end().id);
    }
}
