//! Debezium's change events, as Kafka Connect's JSON converter writes them.
//!
//! An event becomes a plain row with an `_op`, its encoded values rewritten as ordinary JSON, so
//! everything after this treats it as any other change stream.

mod decode;

use std::borrow::Cow;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use self::decode::{Described, decode};
use super::Expected;
use super::json::RowsBuilder;
use crate::error::{Context, Result, bail, err};
use crate::input::block::shown;
use crate::input::names::OPERATION;
use crate::input::object::Object;

pub struct Envelopes {
    expected: Arc<Expected>,
    /// Whether the table's own columns are named as a wrapper's or an event's members are.
    has_wrapper_columns: bool,
    has_event_columns: bool,
    /// The last schema and its text. Every event repeats it, and it is most of their bytes.
    schema: Option<(String, Arc<Described>)>,
}

impl Envelopes {
    pub fn new(expected: Arc<Expected>) -> Self {
        let has = |name| expected.names.find(name).is_some();
        let has_wrapper_columns = has("schema") && has("payload");
        let has_event_columns = has("op") && (has("before") || has("after"));
        Self { expected, has_wrapper_columns, has_event_columns, schema: None }
    }

    /// Adds the rows of `record` if it is an envelope, and says whether it was.
    pub fn unwrap(&mut self, record: &Object, line: u64, rows: &mut RowsBuilder) -> Result<bool> {
        let wrapped = record.0.len() == 2 && !self.has_wrapper_columns;
        if !wrapped || record.member("schema").and(record.member("payload")).is_none() {
            let is_event = self.is_event(record);
            return if is_event {
                self.event(record, None, line, rows).map(|()| true)
            } else {
                Ok(false)
            };
        }
        let Some(payload) = record.get("payload") else { return Ok(true) };
        let payload: Object = parse(payload, "payload")?;
        let schema = record.get("schema").map(|schema| self.schema(schema)).transpose()?;
        if self.is_event(&payload) {
            self.event(&payload, schema.as_deref(), line, rows)?;
        } else {
            self.row(&payload, schema.as_deref(), None, line, rows)?;
        }
        Ok(true)
    }

    fn is_event(&self, record: &Object) -> bool {
        let is_image = |name| record.member(name).is_some_and(|v| v.get().starts_with(['{', 'n']));
        let is_imageless = || is_image("source") && self.expected.names.find("op").is_none();
        !self.has_event_columns
            && record.member("op").is_some()
            && (is_image("after") || is_image("before") || is_imageless())
    }

    fn schema(&mut self, json: &RawValue) -> Result<Arc<Described>> {
        let schema = match self.schema.take() {
            Some(same) if same.0 == json.get() => same,
            _ => (json.get().to_owned(), Arc::new(parse(json, "schema")?)),
        };
        Ok(self.schema.insert(schema).1.clone())
    }

    fn event(
        &self,
        event: &Object,
        schema: Option<&Described>,
        line: u64,
        rows: &mut RowsBuilder,
    ) -> Result<()> {
        let image = |name| event.get(name).map(|json| parse::<Object>(json, name)).transpose();
        let described = |name| schema.and_then(|schema| schema.field(name, 0));
        let operation: String = parse(event.member("op").unwrap_or(RawValue::NULL), "op")?;
        let (before, after) = (image("before")?, image("after")?);
        let (deleted, written) = match (operation.as_str(), &before, &after) {
            ("d", Some(before), _) => (Some(before), None),
            ("c" | "r" | "u", before, Some(after)) => {
                (before.as_ref().filter(|before| self.moves_key(before, after)), Some(after))
            }
            ("d", ..) => {
                bail!(Invalid, "the delete has no \"before\"; give the source table a key")
            }
            ("c" | "r" | "u", ..) => bail!(Invalid, "the event has no \"after\""),
            ("t", ..) => bail!(
                Invalid,
                "a truncate event cannot be applied by key; empty the table yourself, and set the \
                 connector's skipped.operations to t"
            ),
            (other, ..) => bail!(Invalid, "op {} is not c, r, u or d", shown(other)),
        };
        if let Some(before) = deleted {
            self.row(before, described("before"), Some("d"), line, rows)?;
        }
        written.map_or(Ok(()), |after| self.row(after, described("after"), Some("u"), line, rows))
    }

    /// The table's key need not be the source's, so an update may change it.
    fn moves_key(&self, before: &Object, after: &Object) -> bool {
        let value = |image: &Object<'_>, column: usize| {
            let is_it = |name: &str| self.expected.names.find(name) == Some(column);
            image.0.iter().find(|(name, _)| is_it(name)).map(|(_, value)| value.get().to_owned())
        };
        self.expected.key.iter().any(|column| {
            let values = value(before, *column).zip(value(after, *column));
            values.is_some_and(|(old, new)| old != new && old != "null")
        })
    }

    fn row(
        &self,
        image: &Object,
        schema: Option<&Described>,
        operation: Option<&str>,
        line: u64,
        rows: &mut RowsBuilder,
    ) -> Result<()> {
        let Expected { names, key, .. } = &*self.expected;
        let mut members = Vec::with_capacity(image.0.len() + 1);
        for (position, (name, value)) in image.0.iter().enumerate() {
            let column = names.find(name);
            let is_key = column.is_some_and(|column| key.contains(&column));
            let skipped =
                is_unavailable(value) || (operation == Some("d") && !is_key && is_filler(value));
            if !skipped {
                let described = schema.and_then(|schema| schema.field(name, position));
                let wanted = column.map(|column| &*names.fields[column].field_type);
                let value =
                    decode(value, described, wanted).context(format_args!("column {name}"))?;
                members.push((&**name, value));
            }
        }
        if let Some(operation) = operation {
            members.push((OPERATION, Cow::Owned(to_raw_value(operation)?)));
        }
        rows.push(members.iter().map(|(name, value)| (*name, &**value)), line)
    }
}

/// Whether this is what PostgreSQL's connector sends for a large value that an update left alone.
/// It is one word, made to fit the column's type: text, bytes, an array or a map.
fn is_unavailable(value: &RawValue) -> bool {
    const WORD: &str = "__debezium_unavailable_value";
    const AS_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
    const AS_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
    let json = value.get();
    let inside = json.trim_matches(|c: char| "[]{}\"\\".contains(c) || c.is_ascii_whitespace());
    let is_pair = || {
        let between = inside.strip_prefix(WORD).and_then(|rest| rest.strip_suffix(WORD));
        between.is_some_and(|signs| !signs.contains(char::is_alphanumeric))
    };
    let is_bytes =
        || serde_json::from_str::<Vec<u8>>(json).is_ok_and(|list| list == WORD.as_bytes());
    [WORD, AS_BASE64, AS_UUID].contains(&inside)
        || is_pair()
        || (json.starts_with('[') && is_bytes())
}

/// PostgreSQL logs only the key of a deleted row, and Debezium fills its other required columns
/// with zeros. Taken for an ordering value, a zero would make the delete lose to its own row.
fn is_filler(value: &RawValue) -> bool {
    let json = value.get();
    matches!(json, "0" | "0.0" | "\"\"") || json.starts_with("\"1970-01-01T00:00:00")
}

fn parse<'a, T: Deserialize<'a>>(json: &'a RawValue, member: &str) -> Result<T> {
    serde_json::from_str(json.get()).map_err(|_| {
        err!(Invalid, "{member} is {}, which Debezium never writes", shown(json.get()))
    })
}
