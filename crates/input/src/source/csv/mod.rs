//! Delimited text: CSV, TSV and databases' dumps.
//!
//! The file's first records are split with each possible separator, and the one that makes the
//! best header is used. The rest is cut at record ends into parts, which are split into blocks on
//! several threads.

pub mod dump;
mod dump_marks;
mod fields;

use std::borrow::Cow;
use std::sync::Arc;

use iceberg::spec::{PrimitiveType, Type};

use tarnfs_base::error::{Error, ErrorKind, Result, bail, err};
use tarnfs_base::pipeline::{ResultStream, stream};

use self::dump_marks::{DumpDetector, DumpEvidence};
use self::fields::{CsvFields, Splitter, Syntax, bytes, is_quoted};
use super::header::{self, ColumnNames, HeaderCandidate, Score};
use super::text::{TextChunk, TextReader};
use super::{ExpectedColumns, InputFormat, InputSource, totals};
use crate::bad_rows::BadRow;
use crate::block::{CellKind, CellSpan, Cells, CellsBuilder, Lines, RawBlock, shown};
use crate::limits;
use crate::names::Names;
use crate::value::MarkHint;
use tarnfs_table::TextDialect;

/// What every part of one file shares.
struct CsvLayout {
    syntax: Syntax,
    header: ColumnNames,
    /// The header as written. Files joined with `cat` repeat it.
    header_text: Vec<u8>,
    block_rows: usize,
    /// Present unless the file is read in the dialect that the table names.
    detector: Option<DumpDetector>,
    /// The positions of the columns whose bytes MySQL writes raw, unless it is asked for digits.
    raw_bytes: Vec<usize>,
}

pub fn open(
    mut text: TextReader,
    format: Option<InputFormat>,
    expected: &ExpectedColumns,
) -> Result<InputSource> {
    let Some(layout) = read_header(&mut text, format, expected)? else {
        return Ok(InputSource::empty());
    };
    let (syntax, layout) = (layout.syntax, Arc::new(layout));
    let mark_hint = match syntax.separator {
        _ if syntax.dialect.is_dump() => MarkHint::Dump,
        b';' if layout.header.names.len() == 1 => MarkHint::None,
        separator => MarkHint::of_separator(separator),
    };
    let line_end = if syntax.crlf { "\r\n" } else { "\n" };
    let head = Some(format!("{}{line_end}", String::from_utf8_lossy(&layout.header_text)));
    // A file of only a header still says what its columns are.
    let mut bare = text.fill(1)?.is_empty().then(|| text.take(0));
    let shared = layout.clone();
    let parts = stream(move || {
        let cut = |text: &[u8], _, ended| match ended {
            true => Ok(text.len()),
            false => Ok(syntax.last_record_end(text)),
        };
        let stretch = text.next(cut)?.or_else(|| bare.take());
        Ok(stretch.map(|stretch| blocks(stretch, shared.clone())))
    });
    let finish = Box::new(move || layout.detector.as_ref().map_or(Ok(()), DumpDetector::finish));
    Ok(InputSource { head, mark_hint, finish, ..InputSource::of(parts) })
}

/// The dialects and separators to try, the likeliest first. A table that takes dumps also takes
/// CSV whose header shows it to be CSV, such as its own `current.csv`.
fn candidates(format: Option<InputFormat>, expected: &ExpectedColumns) -> Vec<(TextDialect, u8)> {
    let quoted =
        |separators: &[u8]| separators.iter().map(|s| (TextDialect::Rfc4180, *s)).collect();
    match (expected.settings.dialect.named, expected.names.fields.len()) {
        (None | Some(TextDialect::Rfc4180), _) if format == Some(InputFormat::Tsv) => {
            quoted(b"\t,;|")
        }
        (None | Some(TextDialect::Rfc4180), _) => quoted(b",;\t|"),
        (Some(dialect), 0) => vec![(dialect, b'\t')],
        (Some(dialect), 1) if format == Some(InputFormat::Csv) => {
            vec![(TextDialect::Rfc4180, b','), (dialect, b'\t')]
        }
        (Some(dialect), _) => [vec![(dialect, b'\t')], quoted(b",;|")].concat(),
    }
}

/// The file's first records under one syntax.
struct Sample {
    syntax: Syntax,
    records: Vec<header::LeadingRecord>,
    /// Where each record starts, where it ends, and where the next starts.
    places: Vec<[usize; 3]>,
    stopped_by: Option<Error>,
}

fn read_header(
    text: &mut TextReader,
    format: Option<InputFormat>,
    expected: &ExpectedColumns,
) -> Result<Option<CsvLayout>> {
    let mut wanted = limits::PART_BYTES;
    let (sample, found) = loop {
        text.fill(wanted)?;
        let ended = text.ended;
        let head = text.fill(0)?;
        let crlf = memchr::memchr(b'\n', head).is_some_and(|at| head[..at].ends_with(b"\r"));
        // Of equal readings the first is wanted, and `max_by_key` gives the last.
        let samples = candidates(format, expected).into_iter().rev().map(|(dialect, separator)| {
            Sample::best(head, ended, Syntax { dialect, separator, padded: false, crlf }, expected)
        });
        let score = |(_, found): &(_, Option<HeaderCandidate>)| found.map(|found| found.score);
        match samples.max_by_key(|sample| score(sample).filter(Score::is_telling)) {
            Some((sample, Some(found))) => break (sample, found),
            Some((Sample { stopped_by: Some(error), .. }, _)) => return Err(error),
            _ if ended => return Ok(None),
            _ if wanted < limits::RECORD_BYTES => wanted *= 2,
            _ => bail!(Limit, "no header ends in the file's first {} MiB", wanted >> 20),
        }
    };
    let (syntax, [start, end, next]) = (sample.syntax, sample.places[found.index]);
    let header_text = text.fill(0)?[start..end].to_vec();
    text.take(next).into_text()?;
    if header_text.contains(&0) {
        bail!(
            Invalid,
            "it is not text, or is UTF-16 with no byte-order mark; drop {}, with text in UTF-8 or \
             the table property tarnfs.encoding set",
            super::FORMATS
        );
    }
    if let Some(error) = sample.stopped_by.filter(|_| found.score.known == 0) {
        return Err(error);
    }
    let (header, table) =
        (ColumnNames::new(&sample.records, found, &expected.names, "line")?, &expected.names);
    let detector = (expected.settings.dialect.named != Some(syntax.dialect)).then(|| {
        let is_plain = start == 0 && !syntax.crlf;
        DumpDetector::new(syntax.separator, &header.names, &header_text, is_plain, table)
    });
    let is_raw = |at: &usize| has_raw_bytes(Some(syntax.dialect), table, &header.names[*at]);
    let raw_bytes = (0..header.names.len()).filter(is_raw).collect();
    let block_rows = limits::block_rows(header.names.len().max(table.fields.len()));
    Ok(Some(CsvLayout { syntax, header, header_text, block_rows, detector, raw_bytes }))
}

/// Whether a column is one whose bytes MySQL writes raw, unless it is asked for digits.
pub fn has_raw_bytes(dialect: Option<TextDialect>, table: &Names, name: &str) -> bool {
    use PrimitiveType::{Binary, Fixed};
    let of = table.field(name).map(|field| &*field.field_type);
    dialect.is_some_and(TextDialect::is_mysql)
        && matches!(of, Some(Type::Primitive(Binary | Fixed(_))))
}

/// Refuses a value of such a column, unless it is digits.
pub fn check_digits(text: &str, line: u64, column: &str) -> Result<()> {
    if !text.is_empty() && !text.starts_with("0x") {
        let text = shown(text);
        bail!(
            Invalid,
            "line {line}, column {column}: {text} is raw bytes; select the column as CONCAT('0x', HEX(c))"
        );
    }
    Ok(())
}

impl Sample {
    /// A space after every separator of the header is taken to follow those of the rows too.
    fn best(
        head: &[u8],
        ended: bool,
        syntax: Syntax,
        table: &ExpectedColumns,
    ) -> (Self, Option<HeaderCandidate>) {
        let read = |padded| {
            let sample = Self::read(head, ended, Syntax { padded, ..syntax });
            let found = header::find(&sample.records, &table.names);
            (sample, found)
        };
        let (sample, found) = read(false);
        let names = found.and_then(|found| sample.records.get(found.index)?.fields.get(1..));
        let is_padded = |names: &[String]| names.iter().all(|name| name.starts_with(' '));
        if names.is_some_and(|names| !names.is_empty() && is_padded(names)) {
            return read(true);
        }
        (sample, found)
    }

    fn read(head: &[u8], ended: bool, syntax: Syntax) -> Self {
        let head = if ended { head } else { &head[..syntax.last_record_end(head)] };
        let mut sample = Self { syntax, records: Vec::new(), places: Vec::new(), stopped_by: None };
        let (mut splitter, mut record) =
            (Splitter { syntax, at: 0, line: 1 }, CsvFields::default());
        while sample.records.len() < limits::HEADER_RECORDS {
            let start = splitter.at;
            match splitter.next(head, &mut record) {
                Ok(true) => {}
                stopped => return Self { stopped_by: stopped.err(), ..sample },
            }
            // Excel's hint of the separator is not a record.
            let is_hint = start == 0 && matches!(&head[..record.end], [b's', b'e', b'p', b'=', _]);
            if !is_hint && !is_blank(head, &record, true) {
                let field = |span| String::from_utf8_lossy(bytes(head, span)).replace("\"\"", "\"");
                let fields = record.spans.iter().map(field).collect();
                sample.records.push(header::LeadingRecord { line: record.line, fields });
                sample.places.push([start, record.end, splitter.at]);
            }
        }
        sample
    }
}

/// `""` is an empty string, and so a value, except from a writer that quotes everything.
#[inline]
fn is_blank(text: &[u8], record: &CsvFields, quotes_all: bool) -> bool {
    record.spans.iter().all(|span| {
        bytes(text, span).trim_ascii().is_empty() && (quotes_all || !is_quoted(text, span))
    })
}

fn blocks(stretch: TextChunk, layout: Arc<CsvLayout>) -> ResultStream<RawBlock> {
    let mut splitter = Splitter { syntax: layout.syntax, at: 0, line: stretch.line };
    let may_have_totals = stretch.is_last && !layout.syntax.dialect.is_dump();
    let (mut stretch, mut text) = (Some(stretch), Arc::default());
    stream(move || {
        match stretch.take() {
            Some(stretch) => text = stretch.into_text()?,
            None if splitter.at >= text.len() => return Ok(None),
            None => {}
        }
        let block = block(&text, &mut splitter, &layout)?;
        if may_have_totals && splitter.at >= text.len() {
            totals::refuse(&block)?;
        }
        Ok(Some(block))
    })
}

fn block(shared: &Arc<String>, splitter: &mut Splitter, layout: &CsvLayout) -> Result<RawBlock> {
    let (text, width) = (shared.as_bytes(), layout.header.names.len());
    let rows = layout.block_rows.min(text.len() / width + 1);
    let mut columns: Vec<Vec<CellSpan>> = (0..width).map(|_| Vec::with_capacity(rows)).collect();
    let mut escaped = vec![false; width];
    let quotes_all = width > 1 && matches!(layout.header_text[..], [b'"', .., b'"']);
    let (mut lines, mut record) = (Vec::with_capacity(rows), CsvFields::default());
    let detector = layout.detector.as_ref().filter(|detector| detector.applies_to(text));
    let (mut evidence, mut places, mut malformed) =
        (DumpEvidence::default(), Vec::new(), Vec::new());
    while lines.len() + malformed.len() < layout.block_rows {
        let start = splitter.at;
        if !splitter.next(text, &mut record).map_err(|error| layout.suggest_dialect(error))? {
            break;
        }
        let written = &text[start..record.end];
        let is_header =
            || written.strip_prefix("\u{feff}".as_bytes()).unwrap_or(written) == layout.header_text;
        // In a dump, empty fields are empty strings. PostgreSQL may end the rows with `\.`.
        let is_no_row = match layout.syntax.dialect.is_dump() {
            true => (written.is_empty() && width > 1) || written == b"\\.",
            false => is_blank(text, &record, quotes_all),
        };
        if layout.syntax.dialect.is_dump() && !is_no_row && splitter.at > text.len() {
            bail!(
                Invalid,
                "line {}: a dump ends every row with a line feed, so this one is cut short",
                record.line
            );
        }
        if is_no_row || (width > 1 && is_header()) {
            continue;
        }
        if width > 1 && is_other_header(text, &record, &layout.header) {
            bail!(
                Invalid,
                "line {}: {} looks like the header of another file; drop each file alone",
                record.line,
                shown(&String::from_utf8_lossy(written))
            );
        }
        if let Some(detector) = detector {
            detector.inspect(text, written, &record, &mut evidence)?;
        }
        if record.spans.len() != width
            && let Err(error) = fit(&mut record, written, &layout.header)
        {
            let error = layout.suggest_dialect(error);
            // A last row with no line end was cut short, and more may be missing.
            if splitter.at > text.len() {
                return Err(error);
            }
            let text = String::from_utf8_lossy(written).into_owned();
            malformed.push(BadRow { line: record.line, error, text });
            continue;
        }
        places.push(CellSpan::field(start..record.end));
        columns.iter_mut().zip(&record.spans).for_each(|(column, span)| column.push(*span));
        record.escaped.iter().for_each(|position| escaped[*position] = true);
        lines.push(record.line);
    }
    if let Some(detector) = detector {
        detector.add(evidence);
    }
    let (rows, lines) = (lines.len(), Lines::listed("line", &lines));
    let cells = columns.into_iter().zip(escaped).enumerate().map(|(position, (spans, escaped))| {
        let cells = Cells { text: shared.clone(), spans };
        match escaped || layout.raw_bytes.contains(&position) {
            true => layout.unescape(&cells, position, &lines),
            false => Ok(cells),
        }
    });
    let columns = layout.header.columns(cells.collect::<Result<_>>()?, &lines)?;
    let written = Some(Cells { text: shared.clone(), spans: places });
    Ok(RawBlock { columns, rows, lines, written, malformed })
}

impl CsvLayout {
    /// Tab-separated text that does not split as CSV is most often a dump.
    fn suggest_dialect(&self, error: Error) -> Error {
        let may_be_dump = self.detector.is_some() && self.syntax.separator == b'\t';
        match error.kind() {
            ErrorKind::Invalid if may_be_dump => {
                err!(Invalid, "{error}; or {}", dump_marks::REMEDY)
            }
            _ => error,
        }
    }

    /// A column's values, with doubled quotes or backslash escapes decoded.
    fn unescape(&self, cells: &Cells, position: usize, lines: &Lines) -> Result<Cells> {
        let (dialect, is_raw) = (self.syntax.dialect, self.raw_bytes.contains(&position));
        let mut values = CellsBuilder::default();
        for (row, (cell, span)) in cells.iter().zip(&cells.spans).enumerate() {
            let refuse = |why: &str| {
                let (line, name) = (lines.name(row), &self.header.names[position]);
                err!(Invalid, "{line}, column {name}: {} {why}", shown(cell.text))
            };
            if is_raw {
                check_digits(cell.text, lines.get(row), &self.header.names[position])?;
            }
            let value = if dialect.is_dump() {
                dump::unescape(cell.text, dialect)
            } else if is_quoted(cells.text.as_bytes(), span) && cell.text.contains('"') {
                Some(Cow::Owned(cell.text.replace("\"\"", "\"")))
            } else {
                Some(Cow::Borrowed(cell.text))
            };
            let value =
                value.ok_or_else(|| refuse("has an escape that is cut short or not text"))?;
            values.push(cell.kind, &value);
        }
        Ok(values.finish())
    }
}

/// Whether a record has the header's names in another order or spelling. The rows beneath it
/// would be read under the wrong columns.
#[inline]
fn is_other_header(text: &[u8], record: &CsvFields, header: &ColumnNames) -> bool {
    let fields = || {
        let fields = record.spans.iter().map(|span| bytes(text, span));
        fields.map(|field| field.strip_prefix("\u{feff}".as_bytes()).unwrap_or(field).trim_ascii())
    };
    let is_name = |field: &[u8], name: &String| field.eq_ignore_ascii_case(name.as_bytes());
    // Nearly every row is turned away by its first field.
    fields().all(|field| header.names.iter().any(|name| is_name(field, name)))
        && header.names.iter().all(|name| fields().any(|field| is_name(field, name)))
}

/// A record may leave out only columns with no name. Anything else means that values have
/// shifted or been cut off.
fn fit(record: &mut CsvFields, written: &[u8], header: &ColumnNames) -> Result<()> {
    let (found, width) = (record.spans.len(), header.names.len());
    let remedy = match header.names.get(found..) {
        Some(missing) if missing.iter().all(String::is_empty) => {
            record.spans.resize(width, CellSpan { start: 0, end: 0, kind: CellKind::Null });
            return Ok(());
        }
        Some(_) => "give every row every field, and check that the file is not cut short",
        None => "put quotes around a value that holds the separator",
    };
    let (line, written) = (record.line, shown(&String::from_utf8_lossy(written)));
    Err(err!(
        Invalid,
        "line {line}: the header has {width} fields, but {written} has {found}; {remedy}"
    ))
}
