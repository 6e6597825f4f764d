//! JSON Lines and JSON arrays. Each record names its own columns, so absence is kept by row.

mod records;
mod whole_table;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use tarnfs_base::error::{Context, Error, Result, bail, err};
use tarnfs_base::pipeline::{ResultStream, stream};

pub use self::records::JsonRecord;

use self::records::Scanner;
use super::events::EventRows;
use super::text::{TextChunk, TextReader};
use super::{ExpectedColumns, InputSource};
use crate::bad_rows::BadRow;
use crate::block::{CellKind, CellsBuilder, Lines, RawBlock, RawColumn, RawValues, shown};
use crate::limits;
use crate::names::Names;

/// Whether text with no telling name is JSON. A CSV header may begin `[id]`, but never `[{`.
pub fn begins(text: &[u8]) -> bool {
    let mut signs = text.iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!((signs.next(), signs.next()), (Some(b'{'), _) | (Some(b'['), Some(b'{' | b']')))
        || text.starts_with(b"null\n")
}

pub fn open(text: TextReader, expected: &Arc<ExpectedColumns>) -> InputSource {
    let expected = expected.clone();
    let parts = stretches(text)
        .map(move |it| it.map(|(text, records)| blocks(text, records, expected.clone())));
    InputSource { ragged: true, ..InputSource::of(Box::new(parts)) }
}

/// A file in stretches of whole records, each with where those are.
pub fn stretches(mut text: TextReader) -> ResultStream<(TextChunk, Vec<JsonRecord>)> {
    let mut scanner = Scanner::default();
    stream(move || {
        let mut records = Vec::new();
        let stretch = text.next(|text, line, ended| {
            let end;
            (records, end) = scanner.scan(text, line, ended)?;
            Ok(end)
        })?;
        match stretch {
            Some(stretch) => Ok(Some((stretch, records))),
            None => scanner.finish(text.line).map(|()| None),
        }
    })
}

fn blocks(
    stretch: TextChunk,
    records: Vec<JsonRecord>,
    expected: Arc<ExpectedColumns>,
) -> ResultStream<RawBlock> {
    let is_alone = records.len() == 1 && stretch.is_first && stretch.is_last;
    let (mut stretch, mut text) = (Some(stretch), Arc::default());
    let (mut records, mut events) = (records.into_iter(), EventRows::new(expected.clone()));
    stream(move || {
        if let Some(stretch) = stretch.take() {
            text = stretch.into_text()?;
        }
        let mut rows = RowsBuilder::new(&expected.names);
        while records.as_slice().first().is_some_and(|next| rows.has_room_for(next))
            && let Some(record) = records.next()
        {
            let (json, JsonRecord { line, in_array, .. }) = (record.within(&text)?, &record);
            let line = *line;
            if expected.is_routed {
                events.add_routed(json, &mut rows)?;
                continue;
            }
            let object = match record.parse(&text) {
                Ok(object) => object,
                Err(error) => {
                    rows.malformed.push(BadRow { line, error, text: json.to_owned() });
                    continue;
                }
            };
            let added = match events.add(&object, line, &mut rows) {
                Ok(false)
                    if !in_array && whole_table::is_one(&object, is_alone, &expected.names) =>
                {
                    Err(err!(Invalid, "{}", whole_table::REFUSAL))
                }
                Ok(false) => {
                    rows.push(object.0.iter().map(|(name, value)| (&**name, *value)), line)
                }
                other => other.map(drop),
            };
            added.context(format_args!("line {line}"))?;
        }
        Ok((rows.lines.len() + rows.malformed.len() > 0).then(|| rows.finish()))
    })
}

fn malformed(error: &serde_json::Error, json: &str, first_line: u64) -> Error {
    let within = error.line().saturating_sub(1);
    let near =
        json.lines().nth(within).and_then(|line| line.get(error.column().saturating_sub(1)..));
    let near = near.unwrap_or_default();
    let remedy = match near.starts_with("NaN") || near.starts_with("Infinity") {
        true => "; write null, or put the word in quotes",
        false => "",
    };
    let message = error.to_string();
    let why = message.rsplit_once(" at line ").map_or(message.as_str(), |(why, _)| why);
    let line = first_line + within as u64;
    err!(Invalid, "line {line}: the JSON is not valid at {}: {why}{remedy}", shown(near))
}

/// Gathers objects into columns.
pub struct RowsBuilder<'a> {
    names: &'a Names,
    columns: Vec<(String, CellsBuilder)>,
    /// The column of each name, both as spelled and in its canonical form.
    spelled: HashMap<String, usize>,
    canonical: HashMap<String, usize>,
    lines: Vec<u64>,
    malformed: Vec<BadRow>,
}

impl<'a> RowsBuilder<'a> {
    fn new(names: &'a Names) -> Self {
        let (spelled, canonical) = Default::default();
        Self {
            names,
            columns: Vec::new(),
            spelled,
            canonical,
            lines: Vec::new(),
            malformed: Vec::new(),
        }
    }

    /// A long record may bring many new columns, each with a cell for every row before it.
    fn has_room_for(&self, record: &JsonRecord) -> bool {
        let (rows, columns) = (self.lines.len(), self.columns.len().max(self.names.fields.len()));
        rows < limits::block_rows(columns) && rows * record.bytes.len() <= limits::BLOCK_BYTES
    }

    pub fn push<'m>(
        &mut self,
        members: impl Iterator<Item = (&'m str, &'m RawValue)>,
        line: u64,
    ) -> Result<()> {
        let (row, mut next) = (self.lines.len(), 0);
        for (name, value) in members {
            // Rows nearly always repeat the order of the one before, which saves a hash.
            let in_order = self.columns.get(next).is_some_and(|(known, _)| known == name);
            let index = if in_order { next } else { self.column(name)? };
            let cells = &mut self.columns[index].1;
            if cells.len() > row {
                bail!(Invalid, "column {} is given twice; keep one", shown(name));
            }
            cells.pad(row, CellKind::Absent);
            cells.push_json(value).context(format_args!("column {name}"))?;
            next = index + 1;
        }
        self.lines.push(line);
        Ok(())
    }

    fn column(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.spelled.get(name) {
            return Ok(*index);
        }
        let index = *self.canonical.entry(self.names.canonical(name)).or_insert(self.columns.len());
        if index == self.columns.len() {
            limits::check_columns(index + 1)?;
            self.columns.push((name.to_owned(), CellsBuilder::default()));
        }
        self.spelled.insert(name.to_owned(), index);
        Ok(index)
    }

    fn finish(self) -> RawBlock {
        let rows = self.lines.len();
        let columns = self.columns.into_iter().map(|(name, mut cells)| {
            cells.pad(rows, CellKind::Absent);
            RawColumn { name, values: RawValues::Text(cells.finish()) }
        });
        let block = RawBlock::new(columns.collect(), rows, Lines::listed("line", &self.lines));
        RawBlock { malformed: self.malformed, ..block }
    }
}
