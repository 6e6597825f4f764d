//! `tarnfs create`: create a table.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use iceberg::spec::Schema;
use serde_json::json;
use tempfile::NamedTempFile;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail};
use tarnfs_input::Input;
use tarnfs_table::{
    Contents, Selection, Table, TableFormat, WRITE_MODE, Writable, WriteMode, type_text,
};

use super::report::{self, ReportArgs, count};
use super::{EnvArgs, TableArgs, put};
use crate::define::{CopySource, Definition, parse_columns, parse_property, split_list};

#[derive(clap::Args)]
pub struct CreateArgs {
    #[command(flatten)]
    shape: ColumnsArgs,
    /// The columns that identify a row; without a key, drops append
    #[arg(long, value_name = "A,B")]
    key: Option<String>,
    /// The column whose larger value wins between rows of one key, or source-position
    #[arg(long, value_name = "COLUMN")]
    ordering: Option<String>,
    /// Columns, and year(c), month(c), day(c), hour(c), bucket(N,c) or truncate(N,c)
    #[arg(long, value_name = "FIELDS")]
    partition_by: Option<String>,
    /// The order of rows in files, such as 'region, ts desc' [default: the key]
    #[arg(long, value_name = "FIELDS")]
    sort_by: Option<String>,
    /// How long snapshots are kept [default: 31d]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    retain: Option<Duration>,
    /// The table format
    #[arg(long, default_value = "iceberg")]
    pub format: TableFormat,
    /// Iceberg's 2 or 3 [default: the least that the columns need], or Hudi's 5, 6, 8 or 9 [default: 6]
    #[arg(long, value_name = "N")]
    format_version: Option<u32>,
    /// How a commit stores the rows that it replaces [default: merge-on-read]
    #[arg(long, value_name = "MODE")]
    write_mode: Option<WriteMode>,
    /// A table property; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_property)]
    set: Vec<(String, String)>,
    /// With --ddl, the type for one of the database's, such as 'numeric=decimal(38,9)'; may be repeated
    #[arg(long, value_name = "THEIRS=OURS", value_parser = parse_property, requires = "ddl")]
    pub map_type: Vec<(String, String)>,
    /// With --ddl, a mount's configuration file, by whose routes the tables are placed in a warehouse
    #[arg(long, value_name = "FILE", requires = "ddl")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub report: ReportArgs,
    #[command(flatten)]
    pub target: TableArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct ColumnsArgs {
    /// Names and types, such as 'id bigint, amount decimal(12,2) not null, tags list<string>'
    #[arg(long)]
    columns: Option<String>,
    /// Take the columns, but no rows, from a file that the inbox could read; - is standard input
    #[arg(long, value_name = "FILE")]
    like: Option<PathBuf>,
    /// Copy the rows, key, ordering, partitioning and settings of any readable table
    #[arg(long, value_name = "TABLE")]
    from: Option<String>,
    /// Make a table in this directory for each of a PostgreSQL or MySQL schema; - is standard input
    #[arg(long, value_name = "FILE")]
    ddl: Option<PathBuf>,
}

pub fn run(args: CreateArgs) -> Result<()> {
    args.target.check_writable()?;
    if let Some(file) = &args.shape.ddl {
        return super::create_from_ddl::run(&args, file);
    }
    let (env, catalog, path) = args.target.catalog()?;
    let cache = tempfile::tempdir_in(env.cache.scratch_dir())?;
    let source =
        args.shape.from.as_deref().map(|from| open_source(&args.target, from, cache.path()));
    let source = source.transpose()?;
    let copied = match &source {
        Some((env, table)) => Some((env, table.contents(&Selection::Current)?)),
        None => None,
    };
    let definition = definition(&args, &env, source.as_ref().map(|(_, table)| &**table))?;
    let head = definition.create(env, &*catalog, &path)?;
    let location = head.last_seen().description().location.clone();
    let is_partitioned = copied.as_ref().is_some_and(|(_, contents)| !contents.levels.is_empty());
    let copied = copied.map(|(env, contents)| copy(env, contents, &*head, args.key.is_some()));
    let copied = copied.transpose().context(format_args!(
        "{location} was created but not filled, so remove it before trying again"
    ))?;

    catalog.register(&path, &*head.last_seen(), false)?;

    let schema = head.last_seen().definition()?.schema;
    let columns = schema.as_struct().fields().len();
    let mut text = format!("created {location} with {}", count(columns, "column"));
    let chosen = args.shape.like.as_ref().map_or(&[][..], |_| schema.as_struct().fields());
    text.extend(chosen.iter().map(|column| {
        let note = if tarnfs_input::is_guessed(column) { " (guessed)" } else { "" };
        format!("\n  {} {}{note}", column.name, type_text(&column.field_type))
    }));
    text.extend(copied.as_ref().map(Copied::describe));
    if let Some(theirs) = source.as_ref().map(|(_, table)| table.description()) {
        if args.key.is_none() && theirs.key != definition.key {
            text +=
                "\nwarning: the source's key is not made of plain columns, so this table has none";
        } else if args.ordering.is_none()
            && !definition.key.is_empty()
            && theirs.ordering != definition.ordering
        {
            text +=
                "\nwarning: the source's ordering is not one plain column, so later rows win here";
        }
    }
    if let Some(identity) = source.as_ref().map(|(_, table)| table.row_identity())
        && copied.as_ref().is_some_and(|copied| copied.repeated > 0)
        && identity != head.last_seen().row_identity()
    {
        text += &format!(
            "\nwarning: the source's key is unique only within a partition; --key {} keeps such rows apart",
            identity.join(",")
        );
    }
    if is_partitioned && args.partition_by.is_none() && definition.partition_by.is_empty() {
        text += "\nwarning: no column or transform gives the source's partitions, so this table \
                 has none; --partition-by chooses some";
    }
    let Copied { rows, folded, repeated } = copied.unwrap_or_default();
    let facts = json!({
        "location": location, "columns": columns, "rows": rows, "folded": folded, "repeated": repeated,
        "types": schema.as_struct().fields().iter().map(|column| json!({
            "name": column.name, "type": type_text(&column.field_type), "guessed": tarnfs_input::is_guessed(column),
        })).collect::<Vec<_>>(),
    });
    args.report.print(&facts, &text)
}

/// With `--catalog`, the source is a name in it too, unless it is spelled as a location.
fn open_source(target: &TableArgs, from: &str, cache: &Path) -> Result<(Arc<Env>, Arc<dyn Table>)> {
    let is_name = !from.starts_with(['/', '.']) && !from.contains(":/");
    let (env, open) = TableArgs {
        table: from.to_owned(),
        catalog: target.catalog.clone().filter(|_| is_name),
        warehouse: target.warehouse.clone(),
        env: EnvArgs { cache_dir: Some(cache.to_owned()), ..target.env.clone() },
    }
    .open()?;
    Ok((env, open.table()?))
}

fn definition(args: &CreateArgs, env: &Arc<Env>, source: Option<&dyn Table>) -> Result<Definition> {
    let mut definition = match (&args.shape.columns, &args.shape.like, source) {
        (Some(columns), ..) => Definition::new(parse_columns(columns)?),
        (_, Some(file), _) => Definition::new(infer(env, file, args)?),
        (.., Some(source)) => Definition::like(source.description(), args.format)?,
        _ => bail!(Invalid, "give --columns, --like, --from or --ddl"),
    };
    let has_wider_key = source.is_some_and(|it| it.row_identity() != it.description().key);
    if has_wider_key && args.format == TableFormat::Hudi && args.key.is_none() {
        definition.properties.insert(tarnfs_hudi::KEY_SCOPE.to_owned(), "partition".to_owned());
    }
    Ok(args.apply_to(definition))
}

impl CreateArgs {
    /// A definition with what the flags say in place of its own.
    pub fn apply_to(&self, mut definition: Definition) -> Definition {
        if let Some(key) = &self.key {
            definition.key = split_list(key);
            definition.ordering.take_if(|_| definition.key.is_empty());
        }
        if let Some(ordering) = &self.ordering {
            definition.ordering = Some(ordering.clone()).filter(|name| !name.is_empty());
        }
        if let Some(fields) = &self.partition_by {
            definition.partition_by = split_list(fields);
        }
        let write_mode =
            self.write_mode.map(|mode| (WRITE_MODE.to_owned(), mode.name().to_owned()));
        definition.properties.extend(self.set.iter().cloned().chain(write_mode));
        Definition {
            sort_by: split_list(self.sort_by.as_deref().unwrap_or_default()),
            retain: self.retain,
            format: self.format,
            format_version: self.format_version,
            ..definition
        }
    }
}

fn infer(env: &Arc<Env>, path: &Path, args: &CreateArgs) -> Result<Schema> {
    let version = args.format_version.filter(|_| args.format == TableFormat::Iceberg);
    let version = version.map(|version| ("format-version".to_owned(), version.to_string()));
    let properties = args.set.iter().cloned().chain(version).collect();
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let spool = put::spool(env, path).context(path.display())?;
    let path = spool.as_ref().map_or(path, NamedTempFile::path);
    let input = Input::new(path.to_owned(), name);
    tarnfs_input::infer(env, &input, &properties)
}

#[derive(Default)]
struct Copied {
    rows: u64,
    /// Rows that lost to another of the same key.
    folded: u64,
    /// Rows that were kept beside another of the same key.
    repeated: u64,
}

impl Copied {
    fn describe(&self) -> String {
        let rows = count(self.rows, "row");
        match (self.folded, self.repeated) {
            (0, 0) => format!(" and {rows}"),
            (0, repeated) => format!(
                " and {rows}\nwarning: as in the source, a key is repeated in {repeated} of them; \
                 an upsert of that key replaces all of its rows"
            ),
            (folded, _) => format!(" and {rows}; {folded} more lost to rows of the same key"),
        }
    }
}

/// Giving `--key` asks for one row a key. Otherwise no row may be lost, although Hudi's keys, for
/// one, need not be unique.
fn copy(
    env: &Arc<Env>,
    contents: Arc<Contents>,
    head: &dyn Writable,
    may_fold: bool,
) -> Result<Copied> {
    let bar = report::progress("copying", "{human_pos} rows");
    let source =
        CopySource { env: env.clone(), contents, progress: Arc::new(move |rows| bar.inc(rows)) };
    let counts = source.commit(head, false)?;
    let repeats = counts.updated + counts.stale;
    if repeats == 0 || may_fold {
        return Ok(Copied { rows: counts.inserted, folded: repeats, repeated: 0 });
    }
    Ok(Copied { rows: source.commit(head, true)?.inserted, folded: 0, repeated: repeats })
}
