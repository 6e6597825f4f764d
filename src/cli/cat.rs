//! `tarnfs cat`: streams merged rows or changes.

use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use iceberg::spec::{Schema, SchemaRef};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_table::parquet_file::{self, Batches};
use tarnfs_table::{
    Condition, Contents, Selection, Snapshot, Table, named_snapshot, scan, snapshot_at,
};
use tarnfs_view::Changes;
use tarnfs_view::render::{self, Form, TextStyle};

use super::TableArgs;
use super::output::Stdout;
use crate::warehouse::OpenTable;

#[derive(clap::Args)]
pub struct CatArgs {
    #[command(flatten)]
    target: TableArgs,
    /// A snapshot's name or id, a ref or a time
    #[arg(long, value_name = "S", group = "rows")]
    snapshot: Option<String>,
    /// The snapshot that was current at this time
    #[arg(long, value_name = "TIME", group = "rows")]
    as_of: Option<String>,
    /// What commit S changed, what differs in A..B, or all of ..B as inserts
    #[arg(long, value_name = "A..B", group = "rows")]
    changes: Option<String>,
    /// Only the rows that meet a condition in SQL, such as "id = 42 and dt >= '2025-01-01'"
    #[arg(long = "where", value_name = "CONDITION", allow_hyphen_values = true)]
    condition: Option<String>,
    /// Only these columns, in this order
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    columns: Vec<String>,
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
        Some(range) => args.chosen_changes(&Changes::parse(&env, &table, range)?)?,
        None => {
            let selection = snapshot
                .map_or(Selection::Current, |snapshot| Selection::Snapshot(snapshot.id.clone()));
            args.chosen_rows(&open, &*table.contents(&selection)?)?
        }
    };
    args.format.write(&env, &style, &schema, rows, &mut Stdout)?;
    Ok(Stdout.flush()?)
}

impl CatArgs {
    fn named_snapshot<'a>(&self, env: &Env, table: &'a dyn Table) -> Result<Option<&'a Snapshot>> {
        match (&self.snapshot, &self.as_of) {
            (Some(name), _) => named_snapshot(table, name, env.clock.now_ms()).map(Some),
            (_, Some(time)) => snapshot_at(table, time, env.clock.now_ms()).map(Some),
            _ => Ok(None),
        }
    }

    fn chosen_rows(&self, open: &OpenTable, contents: &Contents) -> Result<(SchemaRef, Batches)> {
        let Contents { schema, levels, slices } = contents;
        let columns = self.chosen_columns(schema)?;
        let rows = match self.condition(schema)? {
            Some(it) => open.search(schema, it, columns.as_struct().fields())?.rows(levels, slices),
            None => scan::all_rows(open.env(), slices.clone(), &columns),
        };
        Ok((columns, rows))
    }

    /// The condition and the columns apply to the rows as they would be printed, `_op` included.
    fn chosen_changes(&self, changes: &Changes) -> Result<(SchemaRef, Batches)> {
        let schema = changes.schema()?;
        let (columns, condition) = (self.chosen_columns(&schema)?, self.condition(&schema)?);
        let all = schema.as_struct().fields();
        let chosen = columns.as_struct().fields().iter();
        let places: Vec<_> = chosen.filter_map(|it| all.iter().position(|at| at == it)).collect();
        let rows = changes.rows()?.map(move |rows| {
            let rows = rows?;
            let chosen = rows.project(&places)?;
            let Some(condition) = &condition else { return Ok(chosen) };
            Ok(filter_record_batch(&chosen, &condition.evaluate(&rows)?)?)
        });
        Ok((columns, Box::new(rows)))
    }

    fn condition(&self, schema: &Schema) -> Result<Option<Condition>> {
        let parsed = self.condition.as_ref().map(|text| Condition::parse(text, schema));
        parsed.transpose().context("--where")
    }

    fn chosen_columns(&self, schema: &SchemaRef) -> Result<SchemaRef> {
        if self.columns.is_empty() {
            return Ok(schema.clone());
        }
        let (fields, mut ids) = (schema.as_struct().fields(), Vec::new());
        for name in self.columns.iter().map(|name| name.trim()) {
            let exact = fields.iter().find(|field| field.name == name);
            match exact.or_else(|| fields.iter().find(|it| it.name.eq_ignore_ascii_case(name))) {
                Some(field) if !ids.contains(&field.id) => ids.push(field.id),
                Some(_) => bail!(Invalid, "--columns: {name} is given twice"),
                None => bail!(Invalid, "--columns: there is no column {name}"),
            }
        }
        parquet_file::project(schema, &ids)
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
        let (schema, rows) = args.chosen_changes(&changes)?;
        if args.format == Form::Csv {
            let header = render::csv_header(&schema, style)?;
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
        for batch in rows {
            Stdout.write_all(&spell(&batch?)?)?;
        }
        Stdout.flush()?;
        cursor.clone_from(&changes.end().id);
    }
}
