//! Workbooks. The rows are on the one sheet whose header names the table's columns.

mod inspect;
mod merged;
mod number_format;
mod rows;

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx};
use iceberg::spec::{PrimitiveType, Type};

use tarnfs_base::error::{Error, Result, bail, contain_panic, err};
use tarnfs_base::pipeline::ResultStream;

use self::inspect::WorkbookFeatures;
use self::merged::MergedCells;
use self::rows::{Formatted, SheetRow, each_row};
use super::header::{self, ColumnNames, HeaderCandidate, LeadingRecord};
use super::{ExpectedColumns, InputSource, totals};
use crate::block::{CellKind, CellsBuilder, Lines, RawBlock};
use crate::names::Names;
use crate::{guess, limits};

type Workbook = Xlsx<BufReader<File>>;

struct Sheet {
    name: String,
    records: Vec<LeadingRecord>,
    found: HeaderCandidate,
}

impl Sheet {
    fn header_row(&self) -> u64 {
        self.records.get(self.found.index).map_or(0, |record| record.line)
    }
}

pub fn open(path: &Path, size: u64, expected: &Arc<ExpectedColumns>) -> Result<InputSource> {
    let features = inspect::inspect(path, size, expected.held_bytes)?;
    let mut workbook = Xlsx::new(BufReader::new(File::open(path)?)).map_err(damaged)?;
    let Some(sheet) = choose_sheet(&mut workbook, expected)? else {
        return Ok(InputSource::empty());
    };
    let expected = expected.clone();
    // The library's cell reader borrows its workbook, so a thread holds both.
    let (blocks, received) = sync_channel(1);
    std::thread::Builder::new().name("decode".into()).spawn(move || {
        let send = |block| blocks.send(Ok(block)).is_ok();
        let read = contain_panic(|| read(&mut workbook, &sheet, &expected.names, features, send));
        read.err().map(|error| blocks.send(Err(error)).is_ok())
    })?;
    let parts = received
        .into_iter()
        .map(|block| Ok(Box::new(std::iter::once(block)) as ResultStream<RawBlock>));
    Ok(InputSource::of(Box::new(parts)))
}

fn damaged(error: impl std::fmt::Display) -> Error {
    err!(Invalid, "it is not a whole xlsx workbook, or has a password ({error}); save it again")
}

fn choose_sheet(workbook: &mut Workbook, expected: &ExpectedColumns) -> Result<Option<Sheet>> {
    let mut sheets = Vec::new();
    for about in workbook.sheets_metadata().to_vec() {
        if about.typ != SheetType::WorkSheet || about.visible != SheetVisible::Visible {
            continue;
        }
        let (mut records, mut bytes) = (Vec::new(), 0);
        each_row(workbook, &about.name, &[], |row| {
            bytes += row.bytes();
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
        let HeaderCandidate { index, score } = sheet.found;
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

/// Refuses a formula that was never computed. openpyxl saves no result for one. XlsxWriter saves
/// 0 or empty text, and asks the spreadsheet that opens the file to compute the true results.
fn check_formulas(
    workbook: &mut Workbook,
    sheet: &Sheet,
    header: &ColumnNames,
    features: WorkbookFeatures,
) -> Result<()> {
    let mut reader = workbook.worksheet_cells_reader(&sheet.name).map_err(damaged)?;
    while let Some(cell) = reader.next_cell_with_formula_metadata().map_err(damaged)? {
        let row = u64::from(cell.pos.0) + 1;
        if cell.formula.is_none() || row <= sheet.header_row() {
            continue;
        }
        let saved = match cell.value {
            DataRef::Empty => "no saved result",
            _ if !features.asks_for_results => continue,
            DataRef::String(text) if text.is_empty() => "no saved result",
            DataRef::Float(0.0) => "only a stand-in 0 for its result",
            DataRef::DateTime(day) if day.as_f64() == 0.0 => "only a stand-in 0 for its result",
            _ => continue,
        };
        let name = header.names.get(cell.pos.1 as usize).map_or("", String::as_str);
        bail!(
            Invalid,
            "row {row}, column {name}: the formula has {saved}; recalculate the workbook in a \
             spreadsheet and save it, or write values"
        );
    }
    Ok(())
}

/// Sends the rows beneath the header, until `send` says that nobody is listening.
fn read(
    workbook: &mut Workbook,
    sheet: &Sheet,
    table: &Names,
    features: WorkbookFeatures,
    send: impl Fn(RawBlock) -> bool,
) -> Result<()> {
    let header = &ColumnNames::new(&sheet.records, sheet.found, table, "row")?;
    if features.has_formulas {
        check_formulas(workbook, sheet, header, features)?;
    }
    let merged = features.has_merged_cells.then(|| workbook.merge_cells_by_sheet_name(&sheet.name));
    let mut merged = MergedCells::new(merged.transpose().map_err(damaged)?.unwrap_or_default());
    let formatted = header.names.iter().map(|name| match table.field(name) {
        Some(column) if *column.field_type == Type::Primitive(PrimitiveType::String) => {
            Some(Formatted::All)
        }
        column => column.is_none_or(|it| guess::is_guessed(it)).then_some(Formatted::Codes),
    });
    let block_rows = limits::block_rows(header.names.len().max(table.fields.len()));
    let (mut rows, mut bytes) = (Vec::new(), 0);
    each_row(workbook, &sheet.name, &formatted.collect::<Vec<_>>(), |mut row| {
        if rows.len() >= block_rows || bytes >= limits::PART_BYTES {
            bytes = 0;
            if !send(block(std::mem::take(&mut rows), header)?) {
                return Ok(false);
            }
        }
        if row.number > sheet.header_row() {
            merged.fill(&mut row, header)?;
            bytes += row.bytes();
            rows.push(row);
        }
        Ok(true)
    })?;
    let last = block(rows, header)?;
    totals::refuse(&last)?;
    send(last);
    Ok(())
}

fn block(rows: Vec<SheetRow>, header: &ColumnNames) -> Result<RawBlock> {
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
            columns[*position].pad(index, CellKind::Null);
            columns[*position].push(*kind, text);
        }
    }
    let cells = columns.into_iter().map(|mut column| {
        column.pad(rows.len(), CellKind::Null);
        column.finish()
    });
    Ok(RawBlock::new(header.columns(cells.collect(), &lines)?, rows.len(), lines))
}
