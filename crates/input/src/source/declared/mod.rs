//! Text whose layout an inbox's settings declare, so that nothing about it is guessed.
//!
//! This file reads what surrounds the rows: the lines to skip, the header and the trailer. The rows
//! between them are `delimited` or `fixed`.

mod delimited;
mod fixed;
pub mod split;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use encoding_rs::Encoding;

use tarnfs_base::error::{Error, Result, bail, err};
use tarnfs_base::pipeline::{ResultStream, stream};
use tarnfs_table::{Dialect, FileFormat, Trailer};

use self::split::Signs;
use super::text::{TextChunk, TextReader};
use super::{ExpectedColumns, InputSource};
use crate::bad_rows::BadRow;
use crate::block::{CellSpan, Cells, Lines, RawBlock, RawColumn, RawValues, shown};
use crate::value::MarkHint;
use crate::{limits, names};

const SKIPPED: &str = "-";
/// So much of the text is held back until the file ends, so that its last part has the whole trailer.
const TRAILER_BYTES: usize = 64 << 10;

struct DeclaredLayout {
    dialect: Arc<Dialect>,
    signs: Signs,
    /// Fixed-width text is cut first and decoded after. Other text arrives decoded.
    encoding: &'static Encoding,
    names: Vec<String>,
    /// The positions of the columns whose bytes MySQL writes raw, unless it is asked for digits.
    raw_bytes: Vec<usize>,
    block_rows: usize,
}

/// Some records, with their fields by position.
#[derive(Default)]
struct Records {
    columns: Vec<Cells>,
    lines: Vec<u64>,
    text: Arc<String>,
    /// Where each record is in `text`.
    written: Vec<CellSpan>,
    malformed: Vec<BadRow>,
}

/// `encoding` is that of fixed-width text, which `text` must leave as it is.
pub fn open(
    mut text: TextReader,
    encoding: &'static Encoding,
    expected: &ExpectedColumns,
) -> Result<InputSource> {
    let dialect = expected.settings.dialect.clone();
    let signs = Signs {
        delimiter: dialect.delimiter.clone().into_bytes(),
        quote: dialect.quote,
        escape: dialect.escape,
        // MySQL leaves a carriage return in a value as it is.
        takes_crlf: dialect.dump().is_none() || dialect.line_end == Some("\r\n"),
    };
    let (names, raw_bytes) = (dialect.columns.clone(), Vec::new());
    let mut layout = DeclaredLayout { dialect, signs, encoding, names, raw_bytes, block_rows: 1 };
    let head = layout.read_head(&mut text)?;
    let width = layout.names.len();
    limits::check_columns(width)?;
    let table = &expected.names;
    if !table.fields.is_empty()
        && layout.dialect.columns.is_empty()
        && layout.names.iter().all(|it| table.find(it).is_none())
    {
        bail!(
            Invalid,
            "line {}: {} names none of the table's columns ({}); check the inbox's delimiter, header and skip-lines",
            layout.dialect.skip_lines + 1,
            shown(&layout.names.join(&layout.dialect.delimiter)),
            table.listed()
        );
    }
    if layout.is_fixed() && width != layout.dialect.widths.len() {
        bail!(Invalid, "the inbox has {width} columns and {} widths", layout.dialect.widths.len());
    }
    let is_raw = |at: &usize| {
        super::csv::has_raw_bytes(layout.dialect.dump(), &expected.names, &layout.names[*at])
    };
    layout.raw_bytes = (0..width).filter(is_raw).collect();
    layout.block_rows = limits::block_rows(width.max(expected.names.fields.len()));
    let mark_hint = match layout.dialect.dump() {
        _ if layout.is_fixed() => MarkHint::None,
        Some(_) => MarkHint::Dump,
        None => MarkHint::of_separator(layout.signs.delimiter[0]),
    };
    let (rows, stated) = (Arc::new(AtomicU64::new(0)), Arc::new(OnceLock::new()));
    let parts = parts(text, Arc::new(layout), rows.clone(), stated.clone());
    let finish = Box::new(move || match (stated.get(), rows.load(Ordering::Relaxed)) {
        (Some(stated), rows) if *stated != rows => {
            bail!(
                Invalid,
                "the trailer counts {stated} rows, and the file has {rows}; send it again"
            )
        }
        _ => Ok(()),
    });
    Ok(InputSource { head: Some(head), mark_hint, finish, ..InputSource::of(parts) })
}

/// Counts the records in `rows`, and gives `stated` the trailer's count.
fn parts(
    mut text: TextReader,
    layout: Arc<DeclaredLayout>,
    rows: Arc<AtomicU64>,
    stated: Arc<OnceLock<u64>>,
) -> ResultStream<ResultStream<RawBlock>> {
    let mut has_ended = false;
    stream(move || {
        if has_ended {
            return Ok(None);
        }
        let cut = |text: &[u8], _, ended| match ended {
            true => Ok(text.len()),
            false => Ok(layout.last_record_end(&text[..text.len().saturating_sub(TRAILER_BYTES)])),
        };
        // A file with no rows still has a block, which says what its columns are.
        let mut chunk = text.next(cut)?.unwrap_or_else(|| text.take(0));
        has_ended = chunk.is_last;
        if let Some(trailer) = layout.dialect.trailer.as_ref().filter(|_| has_ended)
            && let Some(count) = layout.take_trailer(trailer, &mut chunk)?
        {
            stated.get_or_init(|| count);
        }
        let (layout, rows) = (layout.clone(), rows.clone());
        let blocks = layout.clone().records(chunk).map(move |records| {
            let records = records?;
            rows.fetch_add(
                (records.lines.len() + records.malformed.len()) as u64,
                Ordering::Relaxed,
            );
            Ok(layout.block(records))
        });
        Ok(Some(Box::new(blocks) as ResultStream<RawBlock>))
    })
}

impl DeclaredLayout {
    fn is_fixed(&self) -> bool {
        self.dialect.format == Some(FileFormat::Fixed)
    }

    fn last_record_end(&self, text: &[u8]) -> usize {
        match self.is_fixed() {
            true => memchr::memrchr(b'\n', text).map_or(0, |at| at + 1),
            false => self.signs.last_record_end(text),
        }
    }

    fn records(self: Arc<Self>, chunk: TextChunk) -> ResultStream<Records> {
        if self.is_fixed() { fixed::records(self, chunk) } else { delimited::records(self, chunk) }
    }

    fn decoded(&self, bytes: &[u8]) -> String {
        self.encoding.decode_without_bom_handling(bytes).0.into_owned()
    }

    /// Takes the lines above the rows, and gives them as text.
    fn read_head(&mut self, text: &mut TextReader) -> Result<String> {
        let (skipped, mut head) = (self.dialect.skip_lines, String::new());
        for line in 0..skipped + usize::from(self.dialect.has_header) {
            let is_plain = line < skipped || self.is_fixed();
            let first_end = |text: &[u8], _, _| {
                let mut record = split::SplitRecord::default();
                match is_plain {
                    true => record.next = memchr::memchr(b'\n', text).map(|at| at + 1),
                    false => self.signs.split(text, 0, 0, &mut record),
                }
                Ok(record.next.unwrap_or(0))
            };
            let Some(chunk) = text.next(first_end)? else {
                bail!(
                    Invalid,
                    "the file ends on line {}, above its rows; it may be cut short",
                    line + 1
                );
            };
            head += &self.decoded(&chunk.bytes);
            if line == skipped {
                let names = match self.is_fixed() {
                    true => fixed::header(self, &chunk)?,
                    false => delimited::header(self, chunk)?,
                };
                self.take_names(names, line + 1)?;
            }
        }
        Ok(head)
    }

    /// A header must agree with the inbox's columns. Otherwise it may be a row, or of another file.
    fn take_names(&mut self, found: Vec<String>, line: usize) -> Result<()> {
        let known = |name: &str| names::fold(self.dialect.table_name(name));
        let agrees = |(stated, found): (&String, &String)| {
            stated == SKIPPED || known(stated) == known(found)
        };
        if self.names.is_empty() {
            self.names = found;
        } else if self.names.len() != found.len() || !self.names.iter().zip(&found).all(agrees) {
            bail!(
                Invalid,
                "line {line}: the header {} is not the inbox's columns, {}; for a file with no \
                 header, or one to ignore, set header=false and perhaps skip-lines=1",
                shown(&found.join(",")),
                shown(&self.names.join(","))
            );
        }
        Ok(())
    }

    /// Takes the last line from a file's last part, and gives the count that it states.
    fn take_trailer(&self, trailer: &Trailer, chunk: &mut TextChunk) -> Result<Option<u64>> {
        let end =
            chunk.bytes.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |at| at + 1);
        let start = memchr::memrchr(b'\n', &chunk.bytes[..end]).map_or(0, |at| at + 1);
        let line = self.decoded(&chunk.bytes[start..end]);
        chunk.bytes.truncate(start);
        trailer.read(&line).ok_or_else(|| {
            let (line, example) = (shown(&line), shown(&trailer.spell(7)));
            err!(Invalid, "the last line, {line}, is not a trailer such as {example}; the file may be cut short")
        })
    }

    fn block(&self, records: Records) -> RawBlock {
        let Records { columns, lines, text, written, malformed } = records;
        // A delimiter at the end of every line makes a column with no name and no values.
        let is_nothing = |name: &str, cells: &Cells| {
            name.is_empty() && cells.iter().all(|it| it.text.is_empty())
        };
        let columns = self
            .names
            .iter()
            .zip(columns)
            .filter(|(name, cells)| *name != SKIPPED && !is_nothing(name, cells));
        let columns = columns
            .map(|(name, cells)| RawColumn { name: name.clone(), values: RawValues::Text(cells) });
        let block = RawBlock::new(columns.collect(), lines.len(), Lines::listed("line", &lines));
        RawBlock { written: Some(Cells { text, spans: written }), malformed, ..block }
    }
}

/// A record that cannot be cut into the columns is a bad row, unless the file was cut short in it.
fn malformed(line: u64, text: String, why: String, has_line_end: bool) -> Result<BadRow> {
    let error: Error = err!(Invalid, "line {line}: {} {why}", shown(&text));
    match has_line_end {
        true => Ok(BadRow { line, error, text }),
        false => bail!(Invalid, "{error}; the file may be cut short"),
    }
}
