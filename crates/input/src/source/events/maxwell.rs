//! MySQL's changes as Maxwell writes them: a record for each row, which does not declare its types.

use serde_json::value::RawValue;

use tarnfs_base::error::Result;

use super::origin::{EventOrigin, Producer, SourceTable};
use super::{ChangeEvent, Emit, EventReader, LogPosition, RecordKind, RowOperation};
use crate::object::JsonObject;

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
