//! Workbooks. The rows are on the one sheet whose header names the table's columns.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use calamine::{DataRef, ExcelDateTime, Reader, SheetType, SheetVisible, Xlsx};
use chrono::{NaiveTime, TimeDelta};

use super::header::{self, Found, Header, Record};
use super::{Expected, Source, totals};
use crate::error::{Context, Error, Result, bail, contain_panic, err};
use crate::input::block::{Block, CellsBuilder, Kind, Lines};
use crate::input::limits;
use crate::pipeline::Stream;

type Workbook = Xlsx<BufReader<File>>;

/// A row that is not blank: its number, and its values by column.
#[derive(Default)]
struct Row {
    number: u64,
    bytes: usize,
    cells: Vec<(usize, Value)>,
}

/// A cell as text, or why it has no value to give.
type Value = std::result::Result<(Kind, String), String>;

struct Sheet {
    name: String,
    records: Vec<Record>,
    found: Found,
}

pub fn open(path: &Path, size: u64, expected: &Arc<Expected>) -> Result<Source> {
    check_limits(path, size)?;
    let mut workbook = Xlsx::new(BufReader::new(File::open(path)?)).map_err(damaged)?;
    let Some(sheet) = choose_sheet(&mut workbook, expected)? else { return Ok(Source::empty()) };
    let header = Header::new(&sheet.records, sheet.found, &expected.names, "row")?;
    let block_rows = limits::block_rows(header.names.len().max(expected.names.fields.len()));
    // The library's cell reader borrows its workbook, so a thread holds both.
    let (blocks, received) = sync_channel(1);
    std::thread::Builder::new().name("decode".into()).spawn(move || {
        let send = |block| blocks.send(Ok(block)).is_ok();
        let read = contain_panic(|| read(&mut workbook, &sheet, &header, block_rows, send));
        read.err().map(|error| blocks.send(Err(error)).is_ok())
    })?;
    let parts =
        received.into_iter().map(|block| Ok(Box::new(std::iter::once(block)) as Stream<Block>));
    Ok(Source::of(Box::new(parts)))
}

fn damaged(error: impl std::fmt::Display) -> Error {
    err!(Invalid, "it is not a whole xlsx workbook, or has a password ({error}); save it again")
}

/// Inflates every part once, since a zip file may understate their sizes. That checks their
/// checksums too, which the workbook's reader stops short of.
fn check_limits(path: &Path, size: u64) -> Result<()> {
    let mut archive = zip::ZipArchive::new(BufReader::new(File::open(path)?)).map_err(damaged)?;
    let (mut expanded, mut held) = (0, 0);
    for index in 0..archive.len() {
        let mut part = archive.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(part.name_raw()).to_lowercase();
        let is_held = name.contains("sharedstrings") || name.contains("styles");
        loop {
            let step =
                io::copy(&mut part.by_ref().take(1 << 20), &mut io::sink()).map_err(damaged)?;
            if step == 0 {
                break;
            }
            expanded += step;
            held += if is_held { step } else { 0 };
            limits::check_expansion(size, expanded)?;
            if held > limits::WORKBOOK_BYTES {
                let limit = limits::WORKBOOK_BYTES >> 20;
                bail!(
                    Limit,
                    "the workbook's text is over the limit of {limit} MiB; save it as CSV"
                );
            }
        }
    }
    Ok(())
}

fn choose_sheet(workbook: &mut Workbook, expected: &Expected) -> Result<Option<Sheet>> {
    let mut sheets = Vec::new();
    for about in workbook.sheets_metadata().to_vec() {
        if about.typ != SheetType::WorkSheet || about.visible != SheetVisible::Visible {
            continue;
        }
        let (mut records, mut bytes) = (Vec::new(), 0);
        each_row(workbook, &about.name, |row| {
            bytes += row.bytes;
            records.push(row.record());
            Ok(records.len() < limits::HEADER_RECORDS && bytes < limits::PART_BYTES)
        })?;
        // A sheet has no separators to count, so every record is as wide as the widest.
        let width = records.iter().map(|record| record.fields.len()).max().unwrap_or(0);
        records.iter_mut().for_each(|record| record.fields.resize(width, String::new()));
        let found = header::find(&records, &expected.names);
        sheets.extend(found.map(|found| Sheet { name: about.name, records, found }));
    }
    let has_rows = |sheet: &&Sheet| {
        let Found { index, score } = sheet.found;
        score.known * 2 > score.filled && index + 1 < sheet.records.len()
    };
    let with_rows: Vec<_> = sheets.iter().filter(has_rows).map(|sheet| &sheet.name).collect();
    if let [first, second, ..] = with_rows[..] {
        bail!(
            Invalid,
            "sheets {first:?} and {second:?} both have rows for the table; drop each alone"
        );
    }
    let rank =
        |sheet: &Sheet| (has_rows(&sheet), sheet.found.score.known, sheet.found.score.filled);
    Ok(sheets.into_iter().rev().max_by_key(rank))
}

/// Sends the rows beneath the header, until `send` says that nobody is listening.
fn read(
    workbook: &mut Workbook,
    sheet: &Sheet,
    header: &Header,
    block_rows: usize,
    send: impl Fn(Block) -> bool,
) -> Result<()> {
    let header_row = sheet.records.get(sheet.found.index).map_or(0, |record| record.line);
    let (mut rows, mut bytes) = (Vec::new(), 0);
    each_row(workbook, &sheet.name, |row| {
        if rows.len() >= block_rows || bytes >= limits::PART_BYTES {
            bytes = 0;
            if !send(block(std::mem::take(&mut rows), header)?) {
                return Ok(false);
            }
        }
        if row.number > header_row {
            bytes += row.bytes;
            rows.push(row);
        }
        Ok(true)
    })?;
    let last = block(rows, header)?;
    totals::refuse(&last)?;
    send(last);
    Ok(())
}

fn block(rows: Vec<Row>, header: &Header) -> Result<Block> {
    let lines = Lines::listed("row", &rows.iter().map(|row| row.number).collect::<Vec<_>>());
    let mut columns: Vec<_> = header.names.iter().map(|_| CellsBuilder::default()).collect();
    for (index, row) in rows.iter().enumerate() {
        for (position, value) in &row.cells {
            let name = header.names.get(*position).map_or("", String::as_str);
            let (kind, text) = value
                .as_ref()
                .map_err(|why| err!(Invalid, "row {}, column {name}: {why}", row.number))?;
            if *position >= columns.len() {
                columns.resize_with(position + 1, CellsBuilder::default);
            }
            columns[*position].pad(index, Kind::Null);
            columns[*position].push(*kind, text);
        }
    }
    let cells = columns.into_iter().map(|mut column| {
        column.pad(rows.len(), Kind::Null);
        column.finish()
    });
    Ok(Block { columns: header.columns(cells.collect(), &lines)?, rows: rows.len(), lines })
}

/// Visits the rows that are not blank, while `visit` returns true.
fn each_row(
    workbook: &mut Workbook,
    sheet: &str,
    mut visit: impl FnMut(Row) -> Result<bool>,
) -> Result<()> {
    let mut reader = workbook.worksheet_cells_reader(sheet).map_err(damaged)?;
    let mut row = Row::default();
    while let Some(cell) = reader.next_cell_with_formula_metadata().map_err(damaged)? {
        let Some(value) = value(cell.value, cell.formula.is_some()) else { continue };
        let (number, position) = (u64::from(cell.pos.0) + 1, cell.pos.1 as usize);
        limits::check_columns(position + 1).context(format_args!("row {number}"))?;
        if (number, position) <= (row.number, row.cells.last().map_or(0, |(last, _)| *last)) {
            return Err(damaged(format_args!("the cells of row {number} are out of order")));
        }
        if number != row.number {
            let whole = std::mem::replace(&mut row, Row { number, ..Row::default() });
            if !whole.is_blank() && !visit(whole)? {
                return Ok(());
            }
        }
        row.bytes += value.as_ref().map_or(0, |(_, text)| text.len());
        if row.bytes > limits::RECORD_BYTES {
            let limit = limits::RECORD_BYTES >> 20;
            bail!(Limit, "row {number} is longer than the limit of {limit} MiB");
        }
        row.cells.push((position, value));
    }
    if !row.is_blank() {
        visit(row)?;
    }
    Ok(())
}

impl Row {
    fn is_blank(&self) -> bool {
        self.cells
            .iter()
            .all(|(_, value)| value.as_ref().is_ok_and(|(_, text)| text.trim().is_empty()))
    }

    fn record(self) -> Record {
        let mut fields = Vec::new();
        for (position, value) in self.cells {
            fields.resize(position, String::new());
            fields.push(value.map(|(_, text)| text).unwrap_or_default());
        }
        Record { line: self.number, fields }
    }
}

fn value(data: DataRef, is_formula: bool) -> Option<Value> {
    Some(Ok(match data {
        DataRef::Empty if is_formula => {
            return Some(Err(
                "the formula has no saved result; open the workbook in a spreadsheet \
                and save it, or write values"
                    .into(),
            ));
        }
        DataRef::Empty => return None,
        DataRef::Error(error) => {
            return Some(Err(format!("the cell holds the error {error}; fix it")));
        }
        DataRef::Int(number) => (Kind::Number, number.to_string()),
        DataRef::Float(number) => (Kind::SheetNumber, number.to_string()),
        DataRef::Bool(truth) => (Kind::Boolean, truth.to_string()),
        DataRef::SharedString(text) => (Kind::Text, text.into()),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            (Kind::Text, text)
        }
        DataRef::DateTime(serial) => {
            let why = || format!("{} is shown as a date or time, but is not one", serial.as_f64());
            return Some(moment(&serial).map(|text| (Kind::Text, text)).ok_or_else(why));
        }
    }))
}

/// ISO 8601.
fn moment(serial: &ExcelDateTime) -> Option<String> {
    /// The day after 9999-12-31, where a spreadsheet's calendar ends.
    const END: f64 = 2_958_466.0;
    /// How far a count of days, written to 15 digits, may be from the time it stands for.
    const NOISE_MICROS: i64 = 50;
    if !(0.0..END).contains(&serial.as_f64()) {
        return None;
    }
    // The library rounds to the millisecond, as spreadsheets do, but pandas writes finer times.
    let millis = serial.as_f64().fract() * 86_400_000.0;
    let micros = ((millis - millis.round()) * 1_000.0).round() as i64;
    let finer = TimeDelta::microseconds(if micros.abs() > NOISE_MICROS { micros } else { 0 });
    let moment = serial.as_datetime()?.checked_add_signed(finer)?;
    match serial.as_f64() {
        ..1.0 => Some(moment.time().to_string()),
        _ if serial.is_duration() => None,
        _ if moment.time() == NaiveTime::MIN => Some(moment.date().to_string()),
        _ => Some(moment.to_string()),
    }
}
