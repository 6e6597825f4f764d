//! MySQL's changes as Maxwell writes them: a record for each row, which does not declare its types.

use std::borrow::Cow;

use iceberg::spec::{NestedField, PrimitiveType};
use serde_json::value::{RawValue, to_raw_value};

use tarnfs_base::error::Result;

use super::origin::{EventOrigin, Producer, SourceTable};
use super::{ChangeEvent, Emit, EventReader, LogPosition, RecordKind, RowOperation, parse};
use crate::object::JsonObject;
use crate::source_type::{SourceType, recorded_source_type};

/// The types of record that have no row.
#[rustfmt::skip]
const ANNOUNCEMENTS: [&str; 8] = [
    "bootstrap-start", "bootstrap-complete", "database-create", "database-alter", "database-drop",
    "table-create", "table-alter", "table-drop",
];

fn operation(record: &JsonObject) -> Option<RowOperation> {
    match &*record.text("type")? {
        "insert" => Some(RowOperation::Create),
        "bootstrap-insert" => Some(RowOperation::Read),
        "update" => Some(RowOperation::Update),
        "delete" => Some(RowOperation::Delete),
        _ => None,
    }
}

pub fn wrote(record: &JsonObject) -> bool {
    let has_row = record.get("data").is_some_and(|data| data.get().starts_with('{'));
    let is_announcement = || record.text("type").is_some_and(|it| ANNOUNCEMENTS.contains(&&*it));
    record.get("database").is_some()
        && (has_row && operation(record).is_some() || is_announcement())
}

/// Maxwell writes a SET as a list, where MySQL has text with commas, and a BIT column as a number.
pub fn value<'v>(value: &'v RawValue, field: &NestedField) -> Result<Cow<'v, RawValue>> {
    let text = if value.get().starts_with('[') && recorded_source_type(field) == Some("set") {
        Some(parse::<Vec<String>>(value, "a set")?.join(","))
    } else if *field.field_type == PrimitiveType::Binary.into() {
        let bytes = || SourceType::of_bit_column(field)?.bytes_of_bits(value.get().parse().ok()?);
        bytes().map(hex::encode)
    } else {
        None
    };
    Ok(text.map(|it| to_raw_value(&it)).transpose()?.map_or(Cow::Borrowed(value), Cow::Owned))
}

pub fn read(reader: &EventReader, record: &JsonObject, emit: Emit) -> Result<RecordKind> {
    let Some(operation) = operation(record) else { return Ok(RecordKind::Events) };
    let names = [record.text("database"), None, record.text("table")];
    let facts = (Producer::Maxwell, &names, record.get("primary_key_columns").map(RawValue::get));
    let origin = reader.origins.find_or_add(reader.line, facts, || {
        let table = SourceTable::of(names.each_ref().map(Option::as_deref));
        let key = record.parsed("primary_key_columns").unwrap_or_default();
        Ok(EventOrigin { key, ..EventOrigin::new(Producer::Maxwell, table) })
    })?;
    let (before, after) = match operation {
        RowOperation::Delete => (record.get("data"), None),
        _ => (record.get("old"), record.get("data")),
    };
    let position =
        record.text("position").filter(|_| operation != RowOperation::Read).and_then(|text| {
            let (file, offset) = text.rsplit_once(':')?;
            LogPosition::in_binlog(file, offset.parse().ok()?, 0)
        });
    emit(&origin, ChangeEvent { operation, before, after, position, id: reader.line })?;
    Ok(match (record.parsed("commit"), record.get("xid")) {
        (Some(true), _) => RecordKind::Committed,
        (_, Some(_)) => RecordKind::InTransaction,
        _ => RecordKind::Events,
    })
}
