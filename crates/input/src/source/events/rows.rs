//! Turns change events into plain rows of one table, with their values as ordinary JSON.
//!
//! A value that the source's log does not have is left out of the row. A row that lacks a large
//! value for that reason is marked, so that the commit takes the value from the row that it
//! replaces, or refuses the file.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use iceberg::spec::{NestedField, PrimitiveType as P, Type};
use serde_json::value::{RawValue, to_raw_value};

use tarnfs_base::error::{Context, Result, bail, err};

use super::debezium::{self, ConnectSchema};
use super::origin::{Connector, EventOrigin, Producer};
use super::split::RoutedEvent;
use super::{ChangeEvent, EventReader, RecordKind, RowOperation, maxwell, parse};
use crate::block::shown;
use crate::differences::{Difference, declared_differences};
use crate::names::{CHANGE_ID, OPERATION, SOURCE_POSITION};
use crate::object::JsonObject;
use crate::source::ExpectedColumns;
use crate::source::json::RowsBuilder;
use crate::source_type::{SourceType, recorded_source_type};
use crate::{SAME_KEY, database_text};

type Json<'a> = Cow<'a, RawValue>;

pub struct EventRows {
    expected: Arc<ExpectedColumns>,
    /// The origins whose events the table is known to take.
    admitted: HashSet<u128>,
}

/// What an image of a row does to the table.
#[derive(Clone, Copy, PartialEq)]
enum RowChange {
    Delete,
    /// The row is new under its key, so it may be the second half of a key change.
    Create,
    Update,
    Plain,
}

/// One event on its way into a block.
struct EventAtLine<'a> {
    expected: &'a ExpectedColumns,
    origin: &'a EventOrigin,
    event: ChangeEvent<'a>,
    line: u64,
}

impl EventRows {
    pub fn new(expected: Arc<ExpectedColumns>) -> Self {
        Self { expected, admitted: HashSet::new() }
    }

    /// Adds the rows of `record` if it is of a change stream, and says whether it was.
    pub fn add(&mut self, record: &JsonObject, line: u64, rows: &mut RowsBuilder) -> Result<bool> {
        let expected = self.expected.clone();
        let reader = EventReader { origins: &expected.origins, table: Some(&expected), line };
        let kind =
            reader.read(record, &mut |origin, event| self.add_event(origin, event, line, rows))?;
        Ok(kind != RecordKind::Row)
    }

    /// Adds the rows of a record that `split` wrote.
    pub fn add_routed(&mut self, json: &str, rows: &mut RowsBuilder) -> Result<()> {
        let RoutedEvent { line, origin, event } = serde_json::from_str(json)?;
        let origin = self.expected.origins.get(origin);
        let origin = origin.ok_or_else(|| err!(Internal, "a routed event has lost its origin"))?;
        self.add_event(&origin, event, line, rows).context(format_args!("line {line}"))
    }

    fn add_event(
        &mut self,
        origin: &EventOrigin,
        event: ChangeEvent,
        line: u64,
        rows: &mut RowsBuilder,
    ) -> Result<()> {
        if !self.admitted.contains(&origin.id) {
            self.admit(origin)?;
            self.admitted.insert(origin.id);
        }
        EventAtLine { expected: &self.expected, origin, event, line }.add_to(rows)
    }

    fn admit(&self, origin: &EventOrigin) -> Result<()> {
        let ExpectedColumns { names, settings, guard, origins, is_routed, is_surveyed, .. } =
            &*self.expected;
        if let Some((guard, table)) = guard.as_ref().zip(origin.table.as_ref()) {
            guard.check(table)?;
            guard.check_first_feed(&origins.table_names())?;
        }
        // `007` would pass for 7, so a mirror must not wait for a value that is no number.
        let mut differences = declared_differences(names, origin).into_iter();
        let is_mirror = (settings.auto_add || *is_routed) && !is_surveyed;
        match differences.find(|it| it.is_number_to_text() && is_mirror) {
            Some(difference) => bail!(Invalid, "{difference}"),
            None => Ok(()),
        }
    }
}

impl EventAtLine<'_> {
    fn add_to(&self, rows: &mut RowsBuilder) -> Result<()> {
        let ChangeEvent { operation, before, after, .. } = self.event;
        let image =
            |json: Option<_>, name| json.map(|it| parse::<JsonObject>(it, name)).transpose();
        let (mut before, mut after) = (image(before, "before")?, image(after, "after")?);
        // Maxwell can be set to leave nulls out. It lists a column among the old values only if it changed.
        if let (Producer::Maxwell, Some(before), Some(after)) =
            (self.origin.producer, &before, &mut after)
        {
            let nulls = before.0.iter().map(|(name, _)| (name.clone(), RawValue::NULL));
            after.fill_from(&JsonObject(nulls.collect()));
        }
        // These producers leave out of one image what is the same in the other.
        if !matches!(self.origin.producer, Producer::Debezium(_))
            && let (Some(before), Some(after)) = (&mut before, &mut after)
        {
            after.fill_from(before);
            if self.moves_key(before, after) {
                before.fill_from(after);
            }
        }
        let change = match (operation, &before, &after) {
            (RowOperation::Truncate, ..) => bail!(
                Invalid,
                "a truncate event cannot be applied by key; drop the events before it, empty the \
                 table yourself, and then drop those after it"
            ),
            (RowOperation::Delete, Some(before), _) => {
                return self.push(before, RowChange::Delete, rows);
            }
            (RowOperation::Delete, ..) | (.., None) => {
                bail!(Invalid, "the event has no row; give the source table a key")
            }
            (RowOperation::Update, ..)
                if self.expected.is_routed
                    && self.expected.key.is_empty()
                    && !self.expected.is_surveyed =>
            {
                bail!(Invalid, "the table has no key, so its rows cannot be updated")
            }
            (RowOperation::Plain, ..) => RowChange::Plain,
            (_, Some(before), Some(after)) if self.moves_key(before, after) => {
                self.push(before, RowChange::Delete, rows)?;
                RowChange::Create
            }
            (RowOperation::Create, ..) => RowChange::Create,
            (RowOperation::Read | RowOperation::Update, ..) => RowChange::Update,
        };
        after.map_or(Ok(()), |after| self.push(&after, change, rows))
    }

    /// The table's key need not be the source's, so any update may change it.
    fn moves_key(&self, before: &JsonObject, after: &JsonObject) -> bool {
        let value = |image: &JsonObject<'_>, column: usize| {
            let is_it = |name: &str| self.expected.names.find(name) == Some(column);
            image.0.iter().find(|(name, _)| is_it(name)).map(|(_, value)| value.get().to_owned())
        };
        self.expected.key.iter().any(|column| {
            let values = value(before, *column).zip(value(after, *column));
            values.is_some_and(|(old, new)| old != new && old != "null")
        })
    }

    fn push(&self, image: &JsonObject, change: RowChange, rows: &mut RowsBuilder) -> Result<()> {
        let (mut members, is_partial) = self.values(image, change)?;
        let id = self.event.id.max(SAME_KEY + 1);
        let (operation, change_id) = match change {
            RowChange::Delete => (Some("d"), Some(id)),
            RowChange::Create => (Some("c"), is_partial.then_some(id)),
            RowChange::Update => (Some("u"), is_partial.then_some(SAME_KEY)),
            RowChange::Plain => (None, is_partial.then_some(SAME_KEY)),
        };
        if let Some(operation) = operation {
            members.push((OPERATION, Cow::Owned(to_raw_value(operation)?)));
        }
        if let Some(id) = change_id {
            members.push((CHANGE_ID, Cow::Owned(to_raw_value(&id)?)));
        }
        if self.expected.has_positions
            && let Some(position) = self.position()?
        {
            members.push((SOURCE_POSITION, Cow::Owned(to_raw_value(&position)?)));
        }
        rows.push(members.iter().map(|(name, value)| (*name, &**value)), self.line)
    }

    fn position(&self) -> Result<Option<String>> {
        let remedy = match (self.event.position, self.event.operation, self.origin.producer) {
            (Some(position), ..) => {
                let text = position.to_string();
                if self.expected.replaced_up_to.as_ref().is_some_and(|replaced| text <= *replaced) {
                    bail!(
                        Invalid,
                        "the event is older than the dump that replaced the table's rows, and would \
                         undo it; begin the stream after the gap, or if the source's log has begun \
                         again, make the table again"
                    );
                }
                self.expected.origins.reach(position);
                return Ok(Some(text));
            }
            (_, RowOperation::Read | RowOperation::Plain, _) => return Ok(None),
            (.., Producer::Debezium(_)) => {
                "only Debezium's connectors for MySQL, MariaDB and PostgreSQL give one, in `source`"
            }
            (.., Producer::Wal2json) => "turn on wal2json's include-lsn",
            (.., Producer::Canal) => "set canal.instance.gtidon=true",
            (.., Producer::Maxwell) => "set Maxwell's output_binlog_position=true",
        };
        bail!(Invalid, "the table is ordered by source position, and the event has none; {remedy}")
    }

    /// The members of a row, and whether it lacks a value that the source's row has.
    fn values<'i>(
        &self,
        image: &'i JsonObject,
        change: RowChange,
    ) -> Result<(Vec<(&'i str, Json<'i>)>, bool)> {
        let ExpectedColumns { names, key, .. } = self.expected;
        let schema = self.origin.connect.as_ref().and_then(|schema| match change {
            RowChange::Plain => Some(schema),
            RowChange::Delete => schema.field("before", 0),
            RowChange::Create | RowChange::Update => schema.field("after", 1),
        });
        let (mut members, mut is_partial) = (Vec::with_capacity(image.0.len() + 3), false);
        for (position, (name, value)) in image.0.iter().enumerate() {
            let column = names.find(name);
            let field = column.map(|column| &*names.fields[column]);
            field.map_or(Ok(()), |field| self.check_is_still_a_number(field, value))?;
            let decoded = match self.origin.producer {
                Producer::Debezium(_) if debezium::is_unavailable(value) => {
                    is_partial |= column.is_some();
                    continue;
                }
                Producer::Debezium(connector) => {
                    let described = schema.and_then(|schema| schema.field(name, position));
                    let decoded = debezium_value(value, connector, described, field);
                    if change == RowChange::Delete
                        && column.is_none_or(|column| !key.contains(&column))
                        && (debezium::may_be_filler(value, connector, described)
                            || decoded.as_deref().is_ok_and(debezium::is_zero))
                    {
                        continue;
                    }
                    decoded
                }
                _ => self.database_value(name, value, field),
            };
            members.push((&**name, decoded.context(format_args!("column {name}"))?));
        }
        Ok((members, is_partial || self.leaves_out_a_large_value(image)))
    }

    /// Where events declare no types, only a value such as `"007"` shows that a number has become text.
    fn check_is_still_a_number(&self, field: &NestedField, value: &RawValue) -> Result<()> {
        let ExpectedColumns { settings, is_routed, is_surveyed, .. } = self.expected;
        if let Type::Primitive(from @ (P::Int | P::Long)) = &*field.field_type
            && let Some(text) = value.get().strip_prefix('"').and_then(|it| it.strip_suffix('"'))
            && self.origin.columns.is_empty()
            && (settings.auto_add || *is_routed)
            && !is_surveyed
            && !text.parse::<i64>().is_ok_and(|number| number.to_string() == text)
        {
            let (column, from) = (field.name.clone(), from.clone());
            bail!(Invalid, "{}", Difference::Retyped { column, from, to: P::String });
        }
        Ok(())
    }

    fn leaves_out_a_large_value(&self, image: &JsonObject) -> bool {
        let names = &self.expected.names;
        let may_be_large = |field: &NestedField| {
            field.name != SOURCE_POSITION
                && matches!(
                    *field.field_type,
                    Type::Primitive(P::String | P::Binary) | Type::List(_)
                )
        };
        if (self.origin.producer, self.event.operation)
            != (Producer::Wal2json, RowOperation::Update)
        {
            return false;
        }
        let mut lacks: Vec<_> = names.fields.iter().map(|field| may_be_large(field)).collect();
        image
            .0
            .iter()
            .filter_map(|(name, _)| names.find(name))
            .for_each(|column| lacks[column] = false);
        lacks.contains(&true)
    }

    /// A value of wal2json, Canal or Maxwell, which mostly pass on the database's own text.
    fn database_value<'v>(
        &self,
        name: &str,
        value: &'v RawValue,
        field: Option<&NestedField>,
    ) -> Result<Json<'v>> {
        let (Some(field), producer) = (field, self.origin.producer) else {
            return Ok(Cow::Borrowed(value));
        };
        if !value.get().starts_with('"') {
            return Ok(match producer {
                Producer::Maxwell => maxwell::value(value, field)?,
                _ => Cow::Borrowed(value),
            });
        }
        let text = || parse::<String>(value, "a value");
        let declared =
            || self.origin.columns.iter().find(|(it, _)| it == name).and_then(|it| it.1.as_ref());
        let json = match (&*field.field_type, producer) {
            (Type::Primitive(P::String), Producer::Canal) => {
                let labels = declared().and_then(|it| it.labels.as_ref());
                let text =
                    labels.and_then(|it| it.spell(value.get().trim_matches('"').parse().ok()?));
                text.map(|it| serde_json::to_string(&it)).transpose()?
            }
            (Type::Primitive(P::String), _) => None,
            (Type::Primitive(P::Binary | P::Fixed(_)), Producer::Canal | Producer::Maxwell) => {
                let bytes = bytes_of(&text()?, producer, declared());
                let bytes = bytes.ok_or_else(|| {
                    err!(Invalid, "{} is not bytes as {producer:?} writes them", shown(value.get()))
                })?;
                Some(format!("\"{}\"", hex::encode(bytes)))
            }
            (wanted, _) => database_text::as_json(&text()?, wanted),
        };
        Ok(json.map(RawValue::from_string).transpose()?.map_or(Cow::Borrowed(value), Cow::Owned))
    }
}

/// Maxwell writes bytes in base64. Canal writes a character for each, and a BIT column as a number.
fn bytes_of(text: &str, producer: Producer, declared: Option<&SourceType>) -> Option<Vec<u8>> {
    match (producer, declared.filter(|it| it.bits.is_some())) {
        (Producer::Maxwell, _) => BASE64_STANDARD.decode(text).ok(),
        (_, Some(of)) => of.bytes_of_bits(text.parse().ok()?),
        _ => text.chars().map(|character| u8::try_from(character).ok()).collect(),
    }
}

fn debezium_value<'v>(
    value: &'v RawValue,
    connector: Connector,
    described: Option<&ConnectSchema>,
    field: Option<&NestedField>,
) -> Result<Json<'v>> {
    let from_mysql = field.filter(|_| connector == Connector::Mysql);
    let number = match (from_mysql.and_then(recorded_source_type), value.get()) {
        // By default the upper half of this type's range is sent as negative numbers.
        (Some(of), text)
            if of.starts_with("bigint") && of.contains("unsigned") && text.starts_with('-') =>
        {
            text.parse::<i64>().ok().map(i64::cast_unsigned)
        }
        // MySQL's BOOLEAN is TINYINT(1), which is how a dump shows it.
        (Some(of), text @ ("true" | "false")) if of.starts_with("tinyint") => {
            Some(u64::from(text == "true"))
        }
        _ => None,
    };
    match number {
        Some(number) => Ok(Cow::Owned(to_raw_value(&number)?)),
        None => debezium::decode(value, described, field.map(|field| &*field.field_type)),
    }
}
