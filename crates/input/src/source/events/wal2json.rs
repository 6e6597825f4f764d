//! PostgreSQL's changes as the plugin wal2json writes them.
//!
//! Format 1 has a record for each transaction, and format 2 one for each row. Values are numbers,
//! booleans or PostgreSQL's own text. A large value that an update left alone is left out.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use tarnfs_base::error::{Result, bail};

use super::origin::{EventOrigin, Producer, SourceTable};
use super::{ChangeEvent, Emit, EventReader, LogPosition, RecordKind, RowOperation, parse};
use crate::block::shown;
use crate::object::{JsonObject, object_of};
use crate::source_type::{Database, SourceType};

/// The members that a record of a transaction or a message may have.
#[rustfmt::skip]
const TRANSACTION_MEMBERS: [&str; 10] = [
    "action", "change", "xid", "timestamp", "lsn", "nextlsn", "origin", "transactional", "prefix",
    "content",
];

#[derive(Deserialize)]
struct ColumnValue<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow, rename = "type")]
    of: Option<Cow<'a, str>>,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
}

/// One change, in either format.
struct RowChange<'a> {
    operation: RowOperation,
    columns: Vec<ColumnValue<'a>>,
    /// The replica identity's earlier values.
    identity: Vec<ColumnValue<'a>>,
    key: Vec<String>,
    position: Option<LogPosition>,
}

pub fn wrote(record: &JsonObject) -> bool {
    let is_of_transaction =
        || record.0.iter().all(|(name, _)| TRANSACTION_MEMBERS.contains(&&**name));
    let is_list = |name| record.get(name).is_some_and(|it| it.get().starts_with('['));
    match record.text("action").as_deref() {
        Some("B" | "C" | "M") => is_of_transaction(),
        Some("I" | "U" | "D") => {
            record.get("table").is_some() && (is_list("columns") || is_list("identity"))
        }
        Some("T") => record.get("table").is_some(),
        _ => is_list("change") && is_of_transaction(),
    }
}

/// In format 2, where a row was written, or where a transaction that begins or ends commits.
pub fn position(record: &JsonObject) -> Option<LogPosition> {
    LogPosition::parse_lsn(&record.text("lsn")?).map(|lsn| LogPosition(lsn, lsn))
}

pub fn read(reader: &EventReader, record: &JsonObject, emit: Emit) -> Result<RecordKind> {
    let operation = match record.text("action").as_deref() {
        Some("B") => return Ok(RecordKind::InTransaction),
        Some("C") => return Ok(RecordKind::Committed),
        Some("M") => return Ok(RecordKind::Events),
        Some("I") => RowOperation::Create,
        Some("U") => RowOperation::Update,
        Some("D") => RowOperation::Delete,
        Some(_) => RowOperation::Truncate,
        None => return read_transaction(reader, record, emit),
    };
    let columns =
        |name| record.get(name).map_or(Ok(Vec::new()), |it| parse::<Vec<ColumnValue>>(it, name));
    let change = RowChange {
        operation,
        columns: columns("columns")?,
        identity: columns("identity")?,
        key: columns("pk")?.into_iter().map(|it| it.name.into_owned()).collect(),
        position: position(record),
    };
    change.emit(reader, record, 0, emit).map(|()| RecordKind::Events)
}

fn read_transaction(reader: &EventReader, record: &JsonObject, emit: Emit) -> Result<RecordKind> {
    let end = record.text("nextlsn").and_then(|lsn| LogPosition::parse_lsn(&lsn));
    let changes: Vec<JsonObject> = parse(record.get("change").unwrap_or(RawValue::NULL), "change")?;
    for (number, change) in (0..).zip(&changes) {
        let operation = match change.text("kind").as_deref().unwrap_or_default() {
            "insert" => RowOperation::Create,
            "update" => RowOperation::Update,
            "delete" => RowOperation::Delete,
            "message" => continue,
            other => bail!(Invalid, "kind {} is not insert, update or delete", shown(other)),
        };
        let identity = change
            .parsed("oldkeys")
            .map(|it| side_by_side(&it, ["keynames", "keytypes", "keyvalues"]));
        let row = RowChange {
            operation,
            columns: side_by_side(change, ["columnnames", "columntypes", "columnvalues"])?,
            identity: identity.transpose()?.unwrap_or_default(),
            key: change
                .parsed("pk")
                .and_then(|it: JsonObject| it.parsed("pknames"))
                .unwrap_or_default(),
            position: end.map(|end| LogPosition(end, number)),
        };
        row.emit(reader, change, number, emit)?;
    }
    Ok(RecordKind::Committed)
}

/// Format 1 has a list of names, one of types and one of values.
fn side_by_side<'a>(
    object: &JsonObject<'a>,
    [names, types, values]: [&str; 3],
) -> Result<Vec<ColumnValue<'a>>> {
    let texts =
        |name| object.parsed::<Vec<String>>(name).unwrap_or_default().into_iter().map(Cow::Owned);
    let (given, mut types) =
        (object.parsed::<Vec<&RawValue>>(values).unwrap_or_default(), texts(types));
    if given.len() != texts(names).len() {
        bail!(Invalid, "{names} and {values} differ in length");
    }
    let column = |(name, value)| ColumnValue { name, of: types.next(), value: Some(value) };
    Ok(texts(names).zip(given).map(column).collect())
}

impl RowChange<'_> {
    /// `number` tells it from the other changes of its record.
    fn emit(
        self,
        reader: &EventReader,
        record: &JsonObject,
        number: u64,
        emit: Emit,
    ) -> Result<()> {
        let Self { operation, columns, identity, key, position } = self;
        let names = [None, record.text("schema"), record.text("table")];
        let declared: Vec<_> = columns.iter().map(|it| (&it.name, &it.of)).collect();
        let facts = (Producer::Wal2json, &names, &declared, &key);
        let origin = reader.origins.find_or_add(reader.line, facts, || {
            let home = |of: &Option<Cow<str>>| SourceType::of(Database::Postgresql, of.as_ref()?);
            let columns = columns.iter().map(|it| (it.name.to_string(), home(&it.of))).collect();
            let table = SourceTable::of(names.each_ref().map(Option::as_deref));
            Ok(EventOrigin {
                columns,
                key: key.clone(),
                ..EventOrigin::new(Producer::Wal2json, table)
            })
        })?;
        let image = |columns: &[ColumnValue]| {
            let members = columns.iter().map(|it| (&*it.name, it.value.unwrap_or(RawValue::NULL)));
            (!columns.is_empty()).then(|| object_of(members)).transpose()
        };
        let (before, after) = (image(&identity)?, image(&columns)?);
        let id = xxh3_64_with_seed(&number.to_le_bytes(), reader.line);
        emit(
            &origin,
            ChangeEvent {
                operation,
                before: before.as_deref(),
                after: after.as_deref(),
                position,
                id,
            },
        )
    }
}
