//! An outbox's settings, and the file that they make of a table's rows.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Arc;

use arrow::array::RecordBatch;
use iceberg::spec::{NestedField, NestedFieldRef, Schema, SchemaRef};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::properties::{Properties, SettingGroup, group_names};
use tarnfs_table::parquet_file::{self, Batches};
use tarnfs_table::{Condition, Dialect, FileFormat};
use tarnfs_view::render::{Form, TextStyle};
use tarnfs_view::{OP, TablePart, with_operation};

pub const OUTBOX_PREFIX: &str = "tarnfs.outbox.";
/// An outbox has these beside a dialect's.
pub const OUTBOX_KEYS: [&str; 2] = ["where", "content"];

pub struct OutboxSettings {
    /// Whether each file is the whole table, and not what has changed.
    pub is_full: bool,
    /// Whether an update is two rows, with the old values and then the new.
    pub is_diff: bool,
    pub part: Arc<TablePart>,
    /// Differs between any two choices of rows and columns.
    pub selection: String,
    style: TextStyle,
    /// The file's columns, under the file's names.
    schema: SchemaRef,
    /// Where each of them is in the rows that are given to be written.
    places: Vec<usize>,
}

impl OutboxSettings {
    pub fn names(properties: &BTreeMap<String, String>) -> BTreeSet<String> {
        group_names(properties, OUTBOX_PREFIX)
    }

    /// Checks what can be without a table.
    pub fn check(properties: &BTreeMap<String, String>, name: &str) -> Result<()> {
        Self::layout(&SettingGroup::new(properties, vec![format!("{OUTBOX_PREFIX}{name}.")]))
            .map(drop)
    }

    /// The dialect, and `content`.
    fn layout(read: &SettingGroup) -> Result<(Dialect, Option<&'static str>)> {
        let dialect = Dialect::read(read)?;
        if let Some(key) =
            ["encoding", "line-end"].into_iter().find(|it| read.has(it) && !dialect.is_text())
        {
            bail!(Invalid, "{} is for csv and fixed", read.key(key));
        }
        // The standard takes these names for windows-1252, which has characters that they lack.
        let is_narrower = |label: &str| {
            Some(!label.contains("1252") && dialect.encoding == Some(encoding_rs::WINDOWS_1252))
        };
        if read.get("encoding", "a name", is_narrower)? == Some(true) {
            bail!(
                Invalid,
                "{} would be written as windows-1252; name that, or utf-8",
                read.key("encoding")
            );
        }
        if dialect.encoding.is_some_and(|it| !it.is_ascii_compatible()) {
            bail!(Invalid, "{} can be read, but not written", read.key("encoding"));
        }
        Ok((dialect, read.choice("content", &["changes", "full", "diff"].map(|it| (it, it)))?))
    }

    pub fn read(properties: &BTreeMap<String, String>, name: &str, table: &Schema) -> Result<Self> {
        let read = SettingGroup::new(properties, vec![format!("{OUTBOX_PREFIX}{name}.")]);
        let (mut dialect, content) = Self::layout(&read)?;
        let (is_full, is_diff) = (content == Some("full"), content == Some("diff"));
        // An inbox with the same declared layout would read numbers by the table's mark.
        if dialect.is_declared && dialect.dump().is_none() && dialect.has_decimal_comma.is_none() {
            dialect.has_decimal_comma =
                Dialect::decimal_comma(&SettingGroup::new(properties, vec!["tarnfs.".to_owned()]))?;
        }
        let text = read.get("where", "a condition", |text| Some(text.to_owned()))?;
        let condition = text.as_ref().map(|text| Condition::parse(text, table)).transpose();
        let condition = condition.context(read.key("where"))?;

        let mut names: Vec<_> =
            dialect.columns.iter().map(|name| dialect.table_name(name)).collect();
        let operation_at = names.iter().position(|name| *name == OP && !is_full);
        operation_at.map(|at| names.remove(at));
        let find = |name: &str| {
            column(table, name).ok_or_else(|| err!(Invalid, "the table has no column {name:?}"))
        };
        let mut chosen =
            names.into_iter().map(find).collect::<Result<Vec<_>>>().context(read.key("columns"))?;
        if chosen.is_empty() {
            chosen = table.as_struct().fields().to_vec();
        }
        let renamed = dialect.renames.iter().map(|(_, ours)| ours).filter(|ours| *ours != OP);
        renamed
            .map(|name| find(name))
            .try_for_each(|found| found.map(drop))
            .context(read.key("rename"))?;
        let stated: Vec<_> =
            chosen.iter().filter(|_| !dialect.columns.is_empty()).map(|it| it.id).collect();
        let part = Arc::new(part(table, chosen, condition).context(read.key("columns"))?);

        let rows = if is_full { part.schema()? } else { with_operation(&*part.schema()?)? };
        let mut places = Vec::from_iter(0..rows.as_struct().fields().len());
        places[..=operation_at.unwrap_or(0)].rotate_left(1);
        let in_file = |place: &usize| {
            let field = &rows.as_struct().fields()[*place];
            Arc::new(NestedField {
                name: dialect.file_name(&field.name).to_owned(),
                ..(**field).clone()
            })
        };
        let schema = Arc::new(Schema::builder().with_fields(places.iter().map(in_file)).build()?);
        if dialect.format == Some(FileFormat::Fixed) && dialect.widths.len() != places.len() {
            let (key, count) = (read.key("widths"), places.len());
            bail!(
                Invalid,
                "{key} must have {count} widths, counting one for {OP} in a file of changes"
            );
        }
        let zone = Properties::new(properties).time_zone()?.unwrap_or_default();
        let style = TextStyle { dialect, zone, has_byte_order_mark: false };
        let selection = format!("{stated:?} {}", text.unwrap_or_default());
        Ok(Self { is_full, is_diff, part, selection, style, schema, places })
    }

    /// The field id of each column that is given or tested, by its name.
    pub fn field_ids(&self) -> BTreeMap<String, i32> {
        self.part
            .read
            .as_struct()
            .fields()
            .iter()
            .map(|field| (field.name.clone(), field.id))
            .collect()
    }

    fn form(&self) -> (Form, &'static str) {
        match self.style.dialect.format {
            None | Some(FileFormat::Csv) => (Form::Csv, "csv"),
            Some(FileFormat::Fixed) => (Form::Csv, "txt"),
            Some(FileFormat::Jsonl) => (Form::Jsonl, "jsonl"),
            Some(FileFormat::Parquet) => (Form::Parquet, "parquet"),
            Some(FileFormat::Xlsx) => (Form::Xlsx, "xlsx"),
        }
    }

    pub fn file_name(&self, number: u64) -> String {
        format!("{number:010}.{}", self.form().1)
    }

    /// The rows are those of `part`, after `_op` unless the file is full.
    pub fn write(&self, env: &Env, rows: Batches, out: &mut (dyn Write + Send)) -> Result<()> {
        let (schema, places) = (parquet_file::arrow_schema(&self.schema)?, self.places.clone());
        let rows = rows.map(move |rows| {
            Ok(RecordBatch::try_new(schema.clone(), rows?.project(&places)?.columns().to_vec())?)
        });
        self.form().0.write(env, &self.style, &self.schema, Box::new(rows), out)
    }
}

fn column(table: &Schema, name: &str) -> Option<NestedFieldRef> {
    let mut fields = table.as_struct().fields().iter();
    let exact = fields.clone().find(|field| field.name == name);
    exact.or_else(|| fields.find(|field| field.name.to_lowercase() == name.to_lowercase())).cloned()
}

/// Reads only the chosen columns and those that the condition needs. An earlier row may predate any.
fn part(
    table: &Schema,
    mut fields: Vec<NestedFieldRef>,
    condition: Option<Condition>,
) -> Result<TablePart> {
    let columns = Vec::from_iter(0..fields.len());
    if let Some(at) = columns.iter().find(|at| fields[..**at].contains(&fields[**at])) {
        bail!(Invalid, "{} is given twice", fields[*at].name);
    }
    for needed in condition.iter().flat_map(|it| &it.columns).filter_map(|name| column(table, name))
    {
        if !fields.contains(&needed) {
            fields.push(needed);
        }
    }

    Ok(TablePart { read: tarnfs_table::all_optional(&fields)?, condition, columns })
}
