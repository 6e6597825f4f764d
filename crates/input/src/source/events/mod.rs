//! A database's change stream, as Debezium, wal2json, Canal or Maxwell writes it in JSON.
//!
//! Each producer's module reduces its records to [`ChangeEvent`]s. What many events share, their
//! table and its columns, is their [`EventOrigin`]. `rows` turns an event into plain rows with an
//! `_op`, so everything after that treats it as any other change stream. `split` deals a stream
//! of many tables into a file for each.

mod canal;
mod debezium;
mod history;
mod maxwell;
mod origin;
mod position;
mod rows;
pub mod split;
mod wal2json;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use tarnfs_base::error::{Result, err};

pub use self::history::FeedHistory;
pub use self::origin::{EventOrigin, Origins, SourceTable, SourceTableGuard};
pub use self::position::{LogPosition, StreamReach};
pub use self::rows::EventRows;

use super::ExpectedColumns;
use crate::block::shown;

use crate::object::JsonObject;

/// What happened to one row.
#[derive(Serialize, Deserialize)]
pub struct ChangeEvent<'a> {
    #[serde(rename = "op")]
    pub operation: RowOperation,
    /// The row's earlier values. Some producers give only the key, or only those that changed.
    #[serde(borrow)]
    pub before: Option<&'a RawValue>,
    #[serde(borrow)]
    pub after: Option<&'a RawValue>,
    #[serde(rename = "at")]
    pub position: Option<LogPosition>,
    /// The delete and the create that make up a change of key have the same id.
    pub id: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RowOperation {
    Create,
    /// The row was read from the table, as a dump would read it, and not from the log.
    Read,
    Update,
    Delete,
    /// The table was emptied. No table takes this event, but a route may skip it.
    Truncate,
    /// The record has a schema but is no event, as after Debezium's `ExtractNewRecordState`.
    Plain,
}

/// What a record of a JSON file turned out to be.
#[derive(Clone, Copy, PartialEq)]
pub enum RecordKind {
    /// It is not of a change stream.
    Row,
    /// It has any number of events, and does not say where their transaction ends.
    Events,
    /// A transaction is under way after it.
    InTransaction,
    /// It ends a transaction.
    Committed,
}

type Emit<'e> = &'e mut dyn FnMut(&Arc<EventOrigin>, ChangeEvent) -> Result<()>;

pub struct EventReader<'a> {
    origins: &'a Origins,
    /// The table that the file is for, whose plain rows may look like events. A stream of many
    /// tables has none.
    table: Option<&'a ExpectedColumns>,
    /// The line of the record.
    line: u64,
}

impl EventReader<'_> {
    /// Gives `emit` each event of a record.
    pub fn read(&self, record: &JsonObject, emit: Emit) -> Result<RecordKind> {
        match debezium::read(self, record, emit)? {
            RecordKind::Row if self.fits_the_table(record) => Ok(RecordKind::Row),
            RecordKind::Row if wal2json::wrote(record) => wal2json::read(self, record, emit),
            RecordKind::Row if canal::wrote(record) => canal::read(self, record, emit),
            RecordKind::Row if maxwell::wrote(record) => maxwell::read(self, record, emit),
            kind => Ok(kind),
        }
    }

    fn has_column(&self, name: &str) -> bool {
        self.table.is_some_and(|table| table.names.find(name).is_some())
    }

    /// Whether a record has the table's key, and no member that is not one of its columns.
    fn fits_the_table(&self, record: &JsonObject) -> bool {
        let Some(ExpectedColumns { names, key, .. }) = self.table else { return false };
        let columns = || record.0.iter().map(|(name, _)| names.find(name));
        // Every record of these producers has one of three members, which spares most rows the rest.
        ["action", "change", "type"].iter().all(|name| record.member(name).is_none())
            || columns().all(|column| column.is_some())
                && key.iter().all(|part| columns().any(|column| column == Some(*part)))
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a RawValue, member: &str) -> Result<T> {
    serde_json::from_str(json.get()).map_err(|_| {
        err!(Invalid, "{member} is {}, which no change stream has there", shown(json.get()))
    })
}
