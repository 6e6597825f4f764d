//! What a table's protocol and metadata ask of a writer: which of it tarnfs honours, and the checks
//! on rows that follow.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::util::display::array_value_to_string;
use iceberg::spec::{PrimitiveType, Schema};
use serde_json::Value;

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_table::parquet_file::narrowing_checks;
use tarnfs_table::{ADOPTED, Condition, KEY, RowCheck};

use super::form::stored_arrow;
use crate::definition::DeltaDefinition;

/// The writer features that tarnfs honours, and whether readers must know each too. It honours
/// invariants and generated and identity columns only where no column has one.
pub const HONOURED: [(&str, bool); 13] = [
    ("appendOnly", false),
    ("changeDataFeed", false),
    ("checkConstraints", false),
    ("columnMapping", true),
    ("deletionVectors", true),
    ("domainMetadata", false),
    ("generatedColumns", false),
    ("identityColumns", false),
    ("inCommitTimestamp", false),
    ("invariants", false),
    ("timestampNtz", true),
    ("v2Checkpoint", true),
    ("vacuumProtocolCheck", true),
];
const CONSTRAINT: &str = "delta.constraints.";
/// Spark keeps the `char(N)` or `varchar(N)` of a string column under this key.
const TEXT_TYPE: &str = "__CHAR_VARCHAR_TYPE_STRING";

/// Why a table cannot be written, and what to do about it.
pub fn refusal(table: &DeltaDefinition) -> Option<String> {
    let adopt = "`tarnfs adopt TABLE --key COLUMNS`";
    if let Err(error) = check_honoured(table) {
        let remedy = "write it with another engine, or copy its rows with `tarnfs create --from`";
        return Some(format!("{error}; {remedy}"));
    }
    if !matches!(table.properties().flag(ADOPTED), Ok(Some(true))) {
        return Some(format!("another engine made this Delta table; {adopt} lets tarnfs write it"));
    }
    key_of(table).err().map(|error| format!("{error}; {adopt} names the key anew"))
}

/// Fails with the name of the first thing that the table asks and tarnfs does not do.
pub fn check_honoured(table: &DeltaDefinition) -> Result<()> {
    let version = table.protocol.min_writer_version;
    if version > 7 {
        bail!(Unsupported, "it needs a writer of Delta's version {version}");
    }
    let is_honoured = |name: &String| HONOURED.iter().any(|(honoured, _)| honoured == name);
    if let Some(name) = table.protocol.features().iter().find(|name| !is_honoured(name)) {
        bail!(Unsupported, "it has the writer feature {name}, which tarnfs does not honour");
    }
    let binary = Some(&PrimitiveType::Binary);
    let mut partitions = table.columns.partitions.iter().map(|column| &column.field);
    if let Some(field) = partitions.find(|field| field.field_type.as_primitive_type() == binary) {
        bail!(
            Unsupported,
            "engines disagree on the values of {}, a binary partition column",
            field.name
        );
    }
    let mut reserved = ["_change_type", "_commit_version", "_commit_timestamp"].into_iter();
    if table.enables("changeDataFeed", "delta.enableChangeDataFeed")?
        && let Some(name) =
            reserved.find(|it| table.columns.schema.field_by_name_case_insensitive(it).is_some())
    {
        bail!(Unsupported, "its column {name} has a name that the change data feed needs");
    }
    check_fields(&serde_json::from_str(&table.metadata.schema_string)?, true)?;
    constraints(table, &table.columns.declared).map(drop)
}

fn check_fields(of: &Value, is_top: bool) -> Result<()> {
    for field in of["fields"].as_array().into_iter().flatten() {
        let (name, metadata) = (&field["name"], &field["metadata"]);
        let asks = [
            ("delta.invariants", "has an invariant"),
            ("delta.generationExpression", "is a generated column"),
            ("delta.identity.start", "is an identity column"),
        ];
        if let Some((_, what)) = asks.iter().find(|(key, _)| !metadata[key].is_null()) {
            bail!(Unsupported, "its column {name} {what}, which tarnfs does not honour");
        }
        let text_type =
            metadata[TEXT_TYPE].as_str().filter(|_| !is_top || longest(field).is_none());
        if let Some(of) = text_type.or(field["type"].as_str().filter(|of| *of == "void")) {
            bail!(Unsupported, "its column {name} has the type {of}, which tarnfs does not write");
        }
        check_fields(&field["type"], false)?;
    }
    let parts = ["elementType", "keyType", "valueType"].into_iter().filter_map(|part| of.get(part));
    parts.into_iter().try_for_each(|part| check_fields(part, false))
}

/// The N of a `varchar(N)` column.
fn longest(field: &Value) -> Option<usize> {
    field["metadata"][TEXT_TYPE].as_str()?.strip_prefix("varchar(")?.strip_suffix(')')?.parse().ok()
}

/// The field ids of the columns that `tarnfs.key` names.
pub fn key_of(table: &DeltaDefinition) -> Result<Vec<i32>> {
    let names =
        table.metadata.configuration.get(KEY).into_iter().flat_map(|names| names.split(','));
    let id = |name: &str| {
        let field = table.columns.schema.as_struct().field_by_name(name);
        let field = field.filter(|field| field.field_type.is_primitive());
        field
            .map(|field| field.id)
            .ok_or_else(|| err!(Invalid, "it has lost its key column {name}"))
    };
    names.filter(|name| !name.is_empty()).map(id).collect()
}

/// The checks for rows of the table, whose columns `schema` has in the same order.
pub fn checks(table: &DeltaDefinition, schema: &Schema) -> Result<Vec<RowCheck>> {
    let names = schema.as_struct().fields().iter().map(|field| field.name.clone());
    let stored = stored_arrow(&table.columns, &table.columns.stored)?;
    let mut checks =
        narrowing_checks(names.zip(stored.fields().iter().map(|it| it.data_type().clone())));
    let partitions = table.columns.partitions.iter().map(|column| &column.field);
    let text = Some(&PrimitiveType::String);
    for field in partitions.filter(|field| field.field_type.as_primitive_type() == text) {
        let why = "cannot be a Delta partition's value, since it would be read as null".to_owned();
        checks.push(text_check(&field.name, why, |text| !text.is_empty()));
    }
    let declared: Value = serde_json::from_str(&table.metadata.schema_string)?;
    for field in declared["fields"].as_array().into_iter().flatten() {
        if let Some((name, most)) = field["name"].as_str().zip(longest(field)) {
            let why = format!("is longer than the column's {most} characters");
            checks.push(text_check(name, why, move |text| text.chars().count() <= most));
        }
    }
    checks.extend(constraints(table, schema)?);
    Ok(checks)
}

fn text_check(
    name: &str,
    why: String,
    holds: impl Fn(&str) -> bool + Send + Sync + 'static,
) -> RowCheck {
    let column = name.to_owned();
    let check = move |rows: &RecordBatch| {
        let texts = rows.column_by_name(&column).and_then(|texts| texts.as_string_opt::<i32>());
        match texts.into_iter().flatten().flatten().find(|text| !holds(text)) {
            Some(text) => bail!(Invalid, "column {column}: {:?} {why}", format!("{text:.80}")),
            None => Ok(()),
        }
    };
    RowCheck { columns: vec![name.to_owned()], check: Arc::new(check) }
}

/// In Delta a constraint must be true, so unlike in SQL a row for which it is null breaks it.
fn constraints(table: &DeltaDefinition, schema: &Schema) -> Result<Vec<RowCheck>> {
    let properties = table.metadata.configuration.iter();
    let named = properties.filter_map(|(key, text)| Some((key.strip_prefix(CONSTRAINT)?, text)));
    let constraint = |(name, text): (&str, &String)| {
        let subject = format!("the constraint {name} ({text})");
        let condition = Condition::parse(text, schema).context(&subject)?;
        let columns = condition.columns.clone();
        let check = move |rows: &RecordBatch| {
            let Some(row) = condition.evaluate(rows)?.iter().position(|it| it != Some(true)) else {
                return Ok(());
            };
            let value = |name: &String| {
                let column = rows.column_by_name(name).filter(|column| column.is_valid(row));
                let value = column.map(|column| array_value_to_string(column, row)).transpose()?;
                Ok(format!("{name} = {:.80}", value.as_deref().unwrap_or("null")))
            };
            let values = condition.columns.iter().map(value).collect::<Result<Vec<_>>>()?;
            bail!(Invalid, "a row with {} breaks {subject}", values.join(", "))
        };
        Ok(RowCheck { columns, check: Arc::new(check) })
    };
    named.map(constraint).collect()
}
