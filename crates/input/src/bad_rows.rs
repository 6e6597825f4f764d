//! Rows that cannot go in the table: finding them, deciding whether a file has too many, and
//! writing them as a file that can be mended and dropped again.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::Field;
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::array_value_to_string;
use parking_lot::Mutex;
use serde_json::Value;

use tarnfs_base::error::{Error, ErrorKind, Result, err};
use tarnfs_base::pipeline::{ResultStream, stream};
use tarnfs_table::Dialect;

use crate::bind::{BindFault, Binder};
use crate::block::{CellKind, RawBlock, RawValues};
use crate::settings::RowLimit;
use crate::{InputRows, limits};

#[derive(Clone)]
pub struct BadRow {
    pub line: u64,
    pub error: Error,
    /// The record as the file has it or, if the file is not delimited or fixed, as JSON.
    pub text: String,
}

/// What reading a whole file found.
#[derive(Clone, Debug, Default)]
pub struct FileTally {
    /// Bad ones included.
    pub rows: u64,
    pub bad_rows: u64,
    /// The first faults, a line each.
    pub faults: String,
    /// The bad rows, as a file that the same inbox takes.
    pub bad_file: Vec<u8>,
}

/// Is filled each time that a file has been read to its end.
pub type SharedTally = Arc<Mutex<Option<FileTally>>>;

pub struct SiftedBlock {
    good: Option<InputRows>,
    bad: Vec<BadRow>,
    records: usize,
    /// Whether the file's last row is bad and has no line end, as when the file was cut short in it.
    may_be_cut: bool,
}

/// Binds a block's good rows, and finds the others. It stops looking once it has found `enough`.
pub fn sift(binder: &Binder, block: &RawBlock, enough: usize) -> Result<SiftedBlock> {
    let (mut bad, records) = (block.malformed.clone(), block.rows + block.malformed.len());
    let mut may_be_cut = false;
    let good = match binder.bind(block) {
        Err(BindFault::Row(_)) => {
            let (mut rows, all) = (Vec::new(), Vec::from_iter(0..block.rows));
            halve(binder, block, &all, enough, &mut rows)?;
            for (row, error) in &rows {
                let (line, error) = (block.lines.get(*row), error.clone());
                bad.push(BadRow { line, error, text: written(block, *row)? });
            }
            let last = block.written.as_ref().zip(rows.last());
            may_be_cut =
                last.is_some_and(|(all, (row, _))| all.spans[*row].end as usize == all.text.len());
            bad.sort_by_key(|row| row.line);
            let is_good = |row: &usize| rows.binary_search_by_key(row, |(bad, _)| *bad).is_err();
            let good: Vec<_> = all.into_iter().filter(is_good).collect();
            if rows.len() < enough { binder.bind(&block.select(&good)?) } else { Ok(None) }
        }
        bound => bound,
    };
    Ok(SiftedBlock { good: good.map_err(BindFault::into_error)?, bad, records, may_be_cut })
}

fn halve(
    binder: &Binder,
    block: &RawBlock,
    rows: &[usize],
    enough: usize,
    bad: &mut Vec<(usize, Error)>,
) -> Result<()> {
    if bad.len() >= enough {
        return Ok(());
    }
    match (binder.bind(&block.select(rows)?), rows) {
        (Ok(_), _) => {}
        (Err(BindFault::File(error)), _) | (Err(BindFault::Row(error)), []) => return Err(error),
        (Err(BindFault::Row(error)), [row]) => bad.push((*row, error)),
        (Err(BindFault::Row(_)), _) => {
            let (first, second) = rows.split_at(rows.len() / 2);
            halve(binder, block, first, enough, bad)?;
            halve(binder, block, second, enough, bad)?;
        }
    }
    Ok(())
}

fn written(block: &RawBlock, row: usize) -> Result<String> {
    if let Some(records) = &block.written {
        return Ok(records.get(row).text.to_owned());
    }
    let mut members = Vec::new();
    for column in &block.columns {
        let value = match &column.values {
            RawValues::Text(cells) => match cells.get(row) {
                cell if cell.kind == CellKind::Absent => continue,
                cell if cell.is_null() => "null".to_owned(),
                cell if cell.is_spelled() => Value::from(cell.text).to_string(),
                cell => cell.text.to_owned(),
            },
            RawValues::Typed(array) | RawValues::Uuids(array) => typed_json(array, row)?,
        };
        members.push(format!("{}:{value}", Value::from(&*column.name)));
    }
    Ok(format!("{{{}}}", members.join(",")))
}

fn typed_json(array: &ArrayRef, row: usize) -> Result<String> {
    if array.logical_nulls().is_some_and(|nulls| nulls.is_null(row)) {
        return Ok("null".to_owned());
    }
    if !array.data_type().is_nested() {
        let text = array_value_to_string(array, row)?;
        let is_number =
            array.data_type().is_numeric() && text.parse::<f64>().is_ok_and(f64::is_finite);
        return Ok(if is_number { text } else { Value::from(text).to_string() });
    }
    let (field, mut json) = (Arc::new(Field::new("", array.data_type().clone(), true)), Vec::new());
    let options = EncoderOptions::default().with_explicit_nulls(true);
    make_encoder(&field, array, &options)?.encode(row, &mut json);
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// Keeps a file's bad rows back, and refuses the file if they are too many.
pub struct BadRowFilter {
    pub limit: RowLimit,
    pub dialect: Arc<Dialect>,
    /// The lines above the rows, if the file is delimited or fixed.
    pub head: Option<String>,
    pub tally: SharedTally,
}

impl BadRowFilter {
    /// With this many bad rows a file is refused, and its message has all the faults that it lists.
    pub fn enough(&self) -> usize {
        (self.most_at_any_size() + 1).max(limits::LISTED_FAULTS)
    }

    fn most_at_any_size(&self) -> usize {
        self.limit.among(u64::MAX).min(limits::BAD_ROWS as u64) as usize
    }

    pub fn apply(self, blocks: ResultStream<SiftedBlock>) -> ResultStream<InputRows> {
        let (mut blocks, mut bad, mut rows, mut bytes) = (Some(blocks), Vec::new(), 0, 0);
        stream(move || {
            while let Some(block) = blocks.as_mut().map(Iterator::next) {
                let block = match block {
                    Some(Ok(block)) => block,
                    end => {
                        blocks = None;
                        return self.conclude(&bad, rows, end.and_then(Result::err)).map(|()| None);
                    }
                };
                rows += block.records as u64;
                bytes += block.bad.iter().map(|row| row.text.len()).sum::<usize>();
                bad.extend(block.bad);
                if bad.len() >= self.enough() || bytes > limits::BAD_ROW_BYTES {
                    blocks = None;
                    return Err(self.refusal(&bad, "at least "));
                }
                if block.may_be_cut && bad.len() <= self.most_at_any_size() {
                    blocks = None;
                    return Err(err!(
                        Invalid,
                        "{}\nThe last row has no line end, so the file may be cut short",
                        faults(&bad)
                    ));
                }
                if block.good.is_some() && bad.len() <= self.most_at_any_size() {
                    return Ok(block.good);
                }
            }
            Ok(None)
        })
    }

    /// `failure` is what ended the reading early.
    fn conclude(&self, bad: &[BadRow], rows: u64, failure: Option<Error>) -> Result<()> {
        let is_too_many = bad.len() > self.most_at_any_size();
        match failure {
            Some(error) if is_too_many && error.kind() == ErrorKind::Invalid => {
                return Err(err!(Invalid, "{}\n{error}", faults(bad)));
            }
            Some(error) => return Err(error),
            None if is_too_many || bad.len() as u64 > self.limit.among(rows) => {
                return Err(self.refusal(bad, ""));
            }
            None => {}
        }
        let (bad_rows, bad_file) = (bad.len() as u64, self.as_file(bad));
        *self.tally.lock() = Some(FileTally { rows, bad_rows, faults: faults(bad), bad_file });
        Ok(())
    }

    fn refusal(&self, bad: &[BadRow], hedge: &str) -> Error {
        let mut text = faults(bad);
        if self.most_at_any_size() > 0 {
            let _ = write!(
                text,
                "\n{hedge}{} rows are bad, which is more than max-bad-rows={} or than can be kept",
                bad.len(),
                self.limit
            );
        } else if bad.len() >= limits::LISTED_FAULTS {
            let _ = write!(text, "\nThese are the first {} faults", limits::LISTED_FAULTS);
        }
        Error::new(ErrorKind::Invalid, text)
    }

    fn as_file(&self, bad: &[BadRow]) -> Vec<u8> {
        let trailer = self.dialect.trailer.as_ref().filter(|_| self.head.is_some());
        let trailer = trailer.map(|trailer| trailer.spell(bad.len() as u64));
        let mut text = self.head.clone().unwrap_or_default();
        let line_end =
            if text.ends_with("\r\n") { "\r\n" } else { self.dialect.line_end.unwrap_or("\n") };
        bad.iter()
            .map(|row| &row.text)
            .chain(&trailer)
            .for_each(|line| text.extend([line, line_end]));
        let encoding =
            self.dialect.encoding.filter(|it| it.output_encoding() == *it && self.head.is_some());
        match encoding.map(|encoding| encoding.encode(&text)) {
            Some((bytes, _, false)) => bytes.into_owned(),
            _ if text.is_ascii() && self.dialect.encoding.is_none() => text.into_bytes(),
            // A byte-order mark stands over any encoding that the table or the inbox has.
            _ => format!("\u{feff}{text}").into_bytes(),
        }
    }
}

fn faults(bad: &[BadRow]) -> String {
    let listed = bad.iter().take(limits::LISTED_FAULTS).map(|row| row.error.to_string());
    listed.collect::<Vec<_>>().join("\n")
}
