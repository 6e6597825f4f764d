//! MySQL's changes as Canal's flat messages. One holds the rows of a statement, with each value as text.

use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use tarnfs_base::error::{Result, bail};

use super::origin::{EventOrigin, Producer, SourceTable};
use super::{ChangeEvent, Emit, EventReader, LogPosition, RecordKind, RowOperation, parse};
use crate::block::shown;
use crate::object::JsonObject;
use crate::source_type::{Database, SourceType};

pub fn wrote(record: &JsonObject) -> bool {
    ["isDdl", "type", "database"].iter().all(|name| record.member(name).is_some())
}

pub fn read(reader: &EventReader, record: &JsonObject, emit: Emit) -> Result<RecordKind> {
    let operation = match record.text("type").as_deref() {
        Some("INSERT") => RowOperation::Create,
        Some("UPDATE") => RowOperation::Update,
        Some("DELETE") => RowOperation::Delete,
        Some("INIT") => RowOperation::Read,
        Some("TRUNCATE") => RowOperation::Truncate,
        Some(other) if record.get("data").is_some_and(|rows| rows.get() != "[]") => {
            bail!(Invalid, "type {} is not INSERT, UPDATE, DELETE or INIT", shown(other))
        }
        // The rows that follow a change of schema declare their new columns themselves.
        _ => return Ok(RecordKind::Events),
    };
    let names = [record.text("database"), None, record.text("table")];
    let described = ["mysqlType", "pkNames"].map(|name| record.get(name).map(RawValue::get));
    let origin =
        reader.origins.find_or_add(reader.line, (Producer::Canal, &names, described), || {
            let types = record.parsed("mysqlType").unwrap_or(JsonObject(Vec::new()));
            let home = |name: &str| SourceType::of(Database::Mysql, &types.text(name)?);
            Ok(EventOrigin {
                columns: types.0.iter().map(|(name, _)| (name.to_string(), home(name))).collect(),
                key: record.parsed("pkNames").unwrap_or_default(),
                ..EventOrigin::new(
                    Producer::Canal,
                    SourceTable::of(names.each_ref().map(Option::as_deref)),
                )
            })
        })?;
    // Its `id` begins again at each restart, and `es` is when a statement began, so neither orders.
    let position = record.text("gtid").and_then(|set| LogPosition::of_gtid_set(&set));
    if operation == RowOperation::Truncate {
        let event = ChangeEvent { operation, before: None, after: None, position, id: 0 };
        return emit(&origin, event).map(|()| RecordKind::Events);
    }
    let rows: Vec<&RawValue> = parse(record.get("data").unwrap_or(RawValue::NULL), "data")?;
    let changed: Vec<Option<&RawValue>> =
        record.get("old").map_or(Ok(Vec::new()), |it| parse(it, "old"))?;
    for (number, row) in rows.into_iter().enumerate() {
        let (before, after) = match operation {
            RowOperation::Delete => (Some(row), None),
            _ => (changed.get(number).copied().flatten(), Some(row)),
        };
        let id = xxh3_64_with_seed(&number.to_le_bytes(), reader.line);
        emit(&origin, ChangeEvent { operation, before, after, position, id })?;
    }
    Ok(RecordKind::Events)
}
