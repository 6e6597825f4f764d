//! Debezium's change events, as Kafka Connect's JSON converter writes them.
//!
//! An event may be wrapped with its schema, which says how its values are encoded (`decode`).
//! Where the database's log has no value, Debezium sends one that stands in for it (`stand_ins`).

mod decode;
mod seen_schemas;
mod stand_ins;
mod temporal;

use std::borrow::Cow;

use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64;

use tarnfs_base::error::{Result, bail};

pub use self::decode::{ConnectSchema, decode};
pub use self::seen_schemas::SeenSchemas;
pub use self::stand_ins::{is_unavailable, is_zero, may_be_filler};

use super::origin::{Connector, EventOrigin, Producer, SourceTable};
use super::{ChangeEvent, Emit, EventReader, LogPosition, RecordKind, RowOperation, parse};
use crate::block::shown;
use crate::object::JsonObject;

pub fn read(reader: &EventReader, record: &JsonObject, emit: Emit) -> Result<RecordKind> {
    // Only the key of a Kafka message tells which columns are the primary key.
    if reader.table.is_none() && has_only(record, ["key", "value"]) {
        let Some(value) = record.get("value") else { return Ok(RecordKind::Events) };
        let value = parse(value, "value")?;
        return match read_value(reader, &value, record.get("key"), emit)? {
            RecordKind::Row => reader.read(&value, emit),
            kind => Ok(kind),
        };
    }
    read_value(reader, record, None, emit)
}

fn has_only(record: &JsonObject, names: [&str; 2]) -> bool {
    record.0.len() == 2 && names.iter().all(|name| record.member(name).is_some())
}

fn read_value(
    reader: &EventReader,
    record: &JsonObject,
    key: Option<&RawValue>,
    emit: Emit,
) -> Result<RecordKind> {
    let is_wrapped = has_only(record, ["schema", "payload"])
        && !(reader.has_column("schema") && reader.has_column("payload"));
    let payload;
    let (event, schema) = match record.get("payload") {
        _ if !is_wrapped => (record, None),
        None => return Ok(RecordKind::Events),
        Some(json) => {
            payload = parse(json, "payload")?;
            (&payload, record.get("schema"))
        }
    };
    if is_event(reader, event) {
        let Some(operation) = operation(reader, event)? else { return Ok(RecordKind::Events) };
        return read_event(reader, event, operation, schema, key, emit);
    }
    // By default this is the only trace of a truncate in MySQL.
    let is_truncate = |ddl: Cow<str>| ddl.trim_start().to_lowercase().starts_with("truncate");
    if reader.table.is_none()
        && event.get("source").is_some()
        && event.text("ddl").is_some_and(is_truncate)
    {
        return read_event(reader, event, RowOperation::Truncate, None, None, emit);
    }
    if let Some(kind) = reader.table.is_none().then(|| announcement(event)).flatten() {
        return Ok(kind);
    }
    if !is_wrapped {
        return Ok(RecordKind::Row);
    }
    let origin = reader.origins.find_or_add(reader.line, schema.map(RawValue::get), || {
        let connect = schema.map(|schema| parse(schema, "schema")).transpose()?;
        Ok(EventOrigin { connect, ..EventOrigin::new(Producer::Debezium(Connector::Other), None) })
    })?;
    let (operation, after) = (RowOperation::Plain, record.get("payload"));
    emit(&origin, ChangeEvent { operation, before: None, after, position: None, id: 0 })?;
    Ok(RecordKind::Events)
}

fn is_event(reader: &EventReader, record: &JsonObject) -> bool {
    let is_image = |name| record.member(name).is_some_and(|v| v.get().starts_with(['{', 'n']));
    let has = |name| reader.has_column(name);
    record.member("op").is_some()
        && !(has("op") && (has("before") || has("after")))
        && (is_image("after") || is_image("before") || is_image("source") && !has("op"))
}

/// A whole database's stream also tells of transactions, changes of schema and heartbeats.
fn announcement(record: &JsonObject) -> Option<RecordKind> {
    let has = |name| record.member(name).is_some();
    match record.text("status").as_deref() {
        Some("BEGIN") if has("event_count") => Some(RecordKind::InTransaction),
        Some("END") if has("event_count") => Some(RecordKind::Committed),
        _ if has("source") && has("ddl") => Some(RecordKind::Events),
        _ => (record.0.len() == 1 && has("ts_ms")).then_some(RecordKind::Events),
    }
}

/// What an event did to its row, if it has to do with one.
fn operation(reader: &EventReader, event: &JsonObject) -> Result<Option<RowOperation>> {
    let (before, after) = (event.get("before"), event.get("after"));
    let operation: String = parse(event.member("op").unwrap_or(RawValue::NULL), "op")?;
    Ok(Some(match (operation.as_str(), before, after) {
        ("d", None, _) => {
            bail!(Invalid, "the delete has no \"before\"; give the source table a key")
        }
        ("c" | "r" | "u", _, None) => bail!(Invalid, "the event has no \"after\""),
        ("c", ..) => RowOperation::Create,
        ("r", ..) => RowOperation::Read,
        ("u", ..) => RowOperation::Update,
        ("d", ..) => RowOperation::Delete,
        ("t", ..) => RowOperation::Truncate,
        // A program may write a message of its own to PostgreSQL's log.
        ("m", ..) if reader.table.is_none() => return Ok(None),
        (other, ..) => bail!(Invalid, "op {} is not c, r, u or d", shown(other)),
    }))
}

fn read_event(
    reader: &EventReader,
    event: &JsonObject,
    operation: RowOperation,
    schema: Option<&RawValue>,
    key: Option<&RawValue>,
    emit: Emit,
) -> Result<RecordKind> {
    let (before, after) = (event.get("before"), event.get("after"));
    let source_json = event.get("source").map_or("", RawValue::get);
    let source = serde_json::from_str(source_json).unwrap_or(JsonObject(Vec::new()));
    let connector = match source.text("connector").as_deref() {
        Some("mysql" | "mariadb") => Connector::Mysql,
        Some("postgresql") => Connector::Postgresql,
        Some("sqlserver") => Connector::SqlServer,
        _ => Connector::Other,
    };
    let names = ["db", "schema", "table"].map(|name| source.text(name));
    let key = key.map(key_columns).unwrap_or_default();
    let facts = (connector, &names, &key, schema.map(RawValue::get));
    let origin = reader.origins.find_or_add(reader.line, facts, || {
        let connect: Option<ConnectSchema> = schema.map(|it| parse(it, "schema")).transpose()?;
        let row = connect.as_ref().and_then(|it| it.field("after", 1));
        let table = SourceTable::of(names.each_ref().map(Option::as_deref));
        let (columns, key) = (row.map(ConnectSchema::columns).unwrap_or_default(), key.clone());
        Ok(EventOrigin {
            columns,
            key,
            connect,
            ..EventOrigin::new(Producer::Debezium(connector), table)
        })
    })?;
    let position = position(connector, operation, &source);
    // The two events of a key change have the same `source`.
    let id = xxh3_64(source_json.as_bytes());
    emit(&origin, ChangeEvent { operation, before, after, position, id })
        .map(|()| RecordKind::Events)
}

/// The members of a message's key, less the one that Debezium adds where tables share a topic.
fn key_columns(key: &RawValue) -> Vec<String> {
    let parse = |json: &'_ RawValue| -> Vec<(String, Box<RawValue>)> {
        let members = serde_json::from_str(json.get()).unwrap_or(JsonObject(Vec::new())).0;
        members.into_iter().map(|(name, value)| (name.into_owned(), value.to_owned())).collect()
    };
    let members = match &parse(key)[..] {
        [(first, _), (second, payload)] if first == "schema" && second == "payload" => {
            parse(payload)
        }
        members => members.to_vec(),
    };
    members.into_iter().map(|(name, _)| name).filter(|name| !name.starts_with("__dbz__")).collect()
}

fn position(
    connector: Connector,
    operation: RowOperation,
    source: &JsonObject,
) -> Option<LogPosition> {
    match connector {
        Connector::Mysql => {
            let row = source.parsed("row").unwrap_or(0);
            LogPosition::in_binlog(&source.text("file")?, source.parsed("pos")?, row)
        }
        // A transaction that commits after a snapshot may have been written before the snapshot's
        // place in the log, so that place would make its changes look old.
        Connector::Postgresql if operation == RowOperation::Read => None,
        // Transactions are written side by side. The commit before one gives their order.
        Connector::Postgresql => {
            let lsn = source.parsed("lsn")?;
            let last_commit = || {
                let sequence: Vec<Option<String>> =
                    serde_json::from_str(&source.text("sequence")?).ok()?;
                sequence.first()?.as_ref()?.parse().ok()
            };
            Some(LogPosition(last_commit().unwrap_or(lsn), lsn))
        }
        Connector::SqlServer | Connector::Other => None,
    }
}
