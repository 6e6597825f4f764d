//! Rows as a file holds them, before any is matched to a table or converted.
//!
//! Every text format reduces to [`Cells`], so one converter serves CSV, JSON and xlsx. Parquet
//! stays in Arrow arrays.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::buffer::BooleanBuffer;
use serde_json::value::RawValue;

use tarnfs_base::error::{Result, err};

use crate::Presence;
use crate::bad_rows::BadRow;

pub struct RawBlock {
    pub columns: Vec<RawColumn>,
    pub rows: usize,
    pub lines: Lines,
    /// Each row's record as it was written, if the file is delimited or fixed.
    pub written: Option<Cells>,
    /// The records among the rows that could not be cut into the columns.
    pub malformed: Vec<BadRow>,
}

impl RawBlock {
    pub fn new(columns: Vec<RawColumn>, rows: usize, lines: Lines) -> Self {
        Self { columns, rows, lines, written: None, malformed: Vec::new() }
    }

    /// The size of the columns that are Arrow arrays.
    pub fn array_bytes(&self) -> Result<usize> {
        let sizes = self.columns.iter().map(|column| match &column.values {
            RawValues::Text(_) => Ok(0),
            RawValues::Typed(array) | RawValues::Uuids(array) => {
                array.to_data().get_slice_memory_size()
            }
        });
        Ok(sizes.sum::<Result<usize, _>>()?)
    }

    /// A block of some of the rows, and none of the malformed records.
    pub fn select(&self, rows: &[usize]) -> Result<Self> {
        // A slice of a list would keep the elements of all the other rows.
        let indexes = UInt32Array::from_iter_values(rows.iter().map(|row| *row as u32));
        let copy = |array: &ArrayRef| arrow::compute::take(array, &indexes, None);
        let columns = self.columns.iter().map(|RawColumn { name, values }| {
            let values = match values {
                RawValues::Text(cells) => RawValues::Text(cells.select(rows)),
                RawValues::Typed(array) => RawValues::Typed(copy(array)?),
                RawValues::Uuids(array) => RawValues::Uuids(copy(array)?),
            };
            Ok(RawColumn { name: name.clone(), values })
        });
        let lines = self.lines.select(rows.iter().copied());
        let written = self.written.as_ref().map(|records| records.select(rows));
        Ok(Self { written, ..Self::new(columns.collect::<Result<_>>()?, rows.len(), lines) })
    }
}

pub struct RawColumn {
    pub name: String,
    pub values: RawValues,
}

pub enum RawValues {
    Text(Cells),
    Typed(ArrayRef),
    /// Sixteen bytes a value, which the file says are UUIDs. Arrow's type does not.
    Uuids(ArrayRef),
}

impl RawValues {
    /// The one value of a `column=value` directory. A program wrote it, so its point is a point.
    pub fn of_level(text: Option<&str>) -> Self {
        let is_fraction = |text: &str| text.contains('.') && text.parse::<f64>().is_ok();
        let mut cells = CellsBuilder::default();
        cells.push_option(
            if text.is_some_and(is_fraction) { CellKind::Number } else { CellKind::Field },
            text,
        );
        Self::Text(cells.finish())
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Text(cells) => cells.len(),
            Self::Typed(array) | Self::Uuids(array) => array.len(),
        }
    }

    pub fn presence(&self) -> Presence {
        match self {
            Self::Text(cells) if cells.spans.iter().any(|span| span.kind == CellKind::Absent) => {
                let present = cells.spans.iter().map(|span| span.kind != CellKind::Absent);
                Presence::Some(present.collect::<BooleanBuffer>())
            }
            _ => Presence::All,
        }
    }

    pub fn first_value(&self) -> Option<usize> {
        match self {
            Self::Text(cells) => cells.iter().position(|cell| !cell.is_null()),
            Self::Typed(array) | Self::Uuids(array) => match array.logical_nulls() {
                Some(nulls) => nulls.valid_indices().next(),
                None => (!array.is_empty()).then_some(0),
            },
        }
    }
}

/// How a file wrote a value, which decides how its text is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellKind {
    /// A JSON row without this member.
    Absent,
    Null,
    /// A CSV field, which may be any type, spelled as a person would.
    Field,
    /// Text in a format that has other types too.
    Text,
    /// A JSON or Parquet number: its point is a decimal point.
    Number,
    /// A spreadsheet's number: a double, of which the spreadsheet shows 15 digits.
    SheetNumber,
    Boolean,
    /// A JSON array or object.
    Json,
}

#[derive(Clone, Copy)]
pub struct Cell<'a> {
    pub kind: CellKind,
    pub text: &'a str,
}

impl Cell<'_> {
    pub fn is_null(&self) -> bool {
        matches!(self.kind, CellKind::Absent | CellKind::Null)
    }

    /// Whether a person may have chosen its decimal mark.
    pub fn is_spelled(&self) -> bool {
        matches!(self.kind, CellKind::Field | CellKind::Text)
    }
}

/// Offsets are 32 bits: a block's text is a part and a record at most.
#[derive(Clone, Copy)]
pub struct CellSpan {
    pub start: u32,
    pub end: u32,
    pub kind: CellKind,
}

impl CellSpan {
    pub fn field(range: Range<usize>) -> Self {
        Self { start: range.start as u32, end: range.end as u32, kind: CellKind::Field }
    }

    #[inline]
    fn within(self, text: &str) -> Cell<'_> {
        Cell {
            kind: self.kind,
            text: text.get(self.start as usize..self.end as usize).unwrap_or_default(),
        }
    }
}

/// One column's values as ranges of a text, which the columns of a CSV block share.
pub struct Cells {
    pub text: Arc<String>,
    pub spans: Vec<CellSpan>,
}

impl Cells {
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Cell<'_>> {
        let text = self.text.as_str();
        self.spans.iter().map(move |span| span.within(text))
    }

    pub fn get(&self, row: usize) -> Cell<'_> {
        self.spans[row].within(&self.text)
    }

    fn select(&self, rows: &[usize]) -> Self {
        Self { text: self.text.clone(), spans: rows.iter().map(|row| self.spans[*row]).collect() }
    }

    /// The values of a string array.
    pub fn of_strings(array: &dyn Array, kind: CellKind) -> Option<Self> {
        let mut cells = CellsBuilder::default();
        for text in array.as_string_opt::<i32>()? {
            cells.push_option(kind, text);
        }
        Some(cells.finish())
    }
}

#[derive(Default)]
pub struct CellsBuilder {
    text: String,
    spans: Vec<CellSpan>,
}

impl CellsBuilder {
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    pub fn push(&mut self, kind: CellKind, text: &str) {
        let start = self.text.len() as u32;
        self.text.push_str(text);
        self.spans.push(CellSpan { start, end: self.text.len() as u32, kind });
    }

    fn push_option(&mut self, kind: CellKind, text: Option<&str>) {
        self.push(if text.is_some() { kind } else { CellKind::Null }, text.unwrap_or_default());
    }

    pub fn push_json(&mut self, value: &RawValue) -> Result<()> {
        let json = value.get();
        match json.as_bytes().first() {
            Some(b'"') if json.contains('\\') => {
                let text: String = serde_json::from_str(json)
                    .map_err(|_| err!(Invalid, "a \\u escape is half of a character"))?;
                self.push(CellKind::Text, &text);
            }
            Some(b'"') => {
                self.push(CellKind::Text, json.get(1..json.len() - 1).unwrap_or_default())
            }
            Some(b'[' | b'{') => self.push(CellKind::Json, json),
            Some(b't' | b'f') => self.push(CellKind::Boolean, json),
            Some(b'n') => self.push(CellKind::Null, ""),
            _ => self.push(CellKind::Number, json),
        }
        Ok(())
    }

    /// Adds cells with no text until there are `len`.
    pub fn pad(&mut self, len: usize, kind: CellKind) {
        if self.len() < len {
            self.spans.resize(len, CellSpan { start: 0, end: 0, kind });
        }
    }

    pub fn finish(self) -> Cells {
        Cells { text: Arc::new(self.text), spans: self.spans }
    }
}

/// Where each row is in its file, counted from 1, for messages.
#[derive(Clone, Debug)]
pub struct Lines {
    word: &'static str,
    numbers: LineNumbers,
}

#[derive(Clone, Debug)]
enum LineNumbers {
    From(u64),
    Listed(Arc<[u64]>),
}

impl Lines {
    /// Consecutive rows of a format that has no lines.
    pub fn rows_from(first: u64) -> Self {
        Self { word: "row", numbers: LineNumbers::From(first) }
    }

    pub(crate) fn listed(word: &'static str, numbers: &[u64]) -> Self {
        Self { word, numbers: LineNumbers::Listed(numbers.into()) }
    }

    pub fn get(&self, row: usize) -> u64 {
        match &self.numbers {
            LineNumbers::From(first) => first + row as u64,
            LineNumbers::Listed(numbers) => numbers.get(row).copied().unwrap_or_default(),
        }
    }

    /// `line 7`, or `row 7` in Parquet and xlsx.
    pub fn name(&self, row: usize) -> String {
        format!("{} {}", self.word, self.get(row))
    }

    pub(crate) fn select(&self, rows: impl Iterator<Item = usize>) -> Self {
        Self::listed(self.word, &rows.map(|row| self.get(row)).collect::<Vec<_>>())
    }
}

/// A value as a message shows it: quoted, escaped and short.
pub fn shown(text: &str) -> String {
    const CHARACTERS: usize = 80;
    match text.char_indices().nth(CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
