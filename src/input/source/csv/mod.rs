//! CSV and TSV. The separator is whichever makes the best header of the file's first records.

mod fields;

use std::sync::Arc;

use self::fields::{Dialect, Reader, Record};
use super::header::{self, Found, Header, Score};
use super::text::{Stretch, Text};
use super::{Expected, Source, totals};
use crate::error::{Error, Result, bail, err};
use crate::input::block::{Block, Cells, CellsBuilder, Kind, Lines, Span, shown};
use crate::input::limits;
use crate::pipeline::{Stream, stream};

/// What every part of one file shares.
struct Layout {
    dialect: Dialect,
    header: Header,
    /// The header as written. Files joined with `cat` repeat it.
    header_text: Vec<u8>,
    block_rows: usize,
}

pub fn open(mut text: Text, tabs: bool, expected: &Expected) -> Result<Source> {
    let Some(layout) = read_header(&mut text, tabs, expected)? else { return Ok(Source::empty()) };
    let layout = Arc::new(layout);
    let (dialect, width) = (layout.dialect, layout.header.names.len());
    // A file of only a header still says what its columns are.
    let mut bare = text.fill(1)?.is_empty().then(|| text.take(0));
    let parts = stream(move || {
        let cut = |text: &[u8], _, ended| match ended {
            true => Ok(text.len()),
            false => Ok(dialect.last_record_end(text)),
        };
        let stretch = text.next(cut)?.or_else(|| bare.take());
        Ok(stretch.map(|stretch| blocks(stretch, layout.clone())))
    });
    Ok(Source { semicolons: dialect.separator == b';' && width > 1, ..Source::of(parts) })
}

/// The file's first records under one dialect.
struct Sample {
    dialect: Dialect,
    records: Vec<header::Record>,
    /// Where each record starts, where it ends, and where the next starts.
    places: Vec<[usize; 3]>,
    stopped_by: Option<Error>,
}

fn read_header(text: &mut Text, tabs: bool, expected: &Expected) -> Result<Option<Layout>> {
    let separators = if tabs { *b"\t,;|" } else { *b",;\t|" };
    let mut wanted = limits::PART_BYTES;
    let (sample, found) = loop {
        text.fill(wanted)?;
        let ended = text.ended;
        let head = text.fill(0)?;
        let mut samples =
            separators.map(|separator| Sample::best(head, ended, separator, expected));
        // Of equal readings the first is wanted, and `max_by_key` gives the last.
        samples.reverse();
        let score = |(_, found): &(_, Option<Found>)| found.map(|found| found.score);
        match samples.into_iter().max_by_key(|sample| score(sample).filter(Score::is_telling)) {
            Some((sample, Some(found))) => break (sample, found),
            Some((Sample { stopped_by: Some(error), .. }, _)) => return Err(error),
            _ if ended => return Ok(None),
            _ if wanted < limits::RECORD_BYTES => wanted *= 2,
            _ => bail!(Limit, "no header ends in the file's first {} MiB", wanted >> 20),
        }
    };
    let [start, end, next] = sample.places[found.index];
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
    let header = Header::new(&sample.records, found, &expected.names, "line")?;
    let block_rows = limits::block_rows(header.names.len().max(expected.names.fields.len()));
    Ok(Some(Layout { dialect: sample.dialect, header, header_text, block_rows }))
}

impl Sample {
    /// A space after every separator of the header is taken to follow those of the rows too.
    fn best(head: &[u8], ended: bool, separator: u8, expected: &Expected) -> (Self, Option<Found>) {
        let read = |padded| {
            let sample = Self::read(head, ended, Dialect { separator, padded });
            let found = header::find(&sample.records, &expected.names);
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

    fn read(head: &[u8], ended: bool, dialect: Dialect) -> Self {
        let head = if ended { head } else { &head[..dialect.last_record_end(head)] };
        let mut sample =
            Self { dialect, records: Vec::new(), places: Vec::new(), stopped_by: None };
        let (mut reader, mut record) = (Reader { dialect, at: 0, line: 1 }, Record::default());
        while sample.records.len() < limits::HEADER_RECORDS {
            let start = reader.at;
            match reader.next(head, &mut record) {
                Ok(true) => {}
                stopped => return Self { stopped_by: stopped.err(), ..sample },
            }
            // Excel's hint of the separator is not a record.
            let is_hint = start == 0 && matches!(&head[..record.end], [b's', b'e', b'p', b'=', _]);
            if !is_hint && !is_blank(head, &record, true) {
                let field = |span| String::from_utf8_lossy(bytes(head, span)).replace("\"\"", "\"");
                let fields = record.spans.iter().map(field).collect();
                sample.records.push(header::Record { line: record.line, fields });
                sample.places.push([start, record.end, reader.at]);
            }
        }
        sample
    }
}

fn bytes<'a>(text: &'a [u8], span: &Span) -> &'a [u8] {
    &text[span.start as usize..span.end as usize]
}

/// `""` is an empty string, and so a value, except from a writer that quotes everything.
#[inline]
fn is_blank(text: &[u8], record: &Record, quotes_all: bool) -> bool {
    record.spans.iter().all(|span| {
        bytes(text, span).trim_ascii().is_empty()
            && (quotes_all || text.get(span.end as usize) != Some(&b'"'))
    })
}

fn blocks(stretch: Stretch, layout: Arc<Layout>) -> Stream<Block> {
    let mut reader = Reader { dialect: layout.dialect, at: 0, line: stretch.line };
    let is_last = stretch.is_last;
    let (mut stretch, mut text) = (Some(stretch), Arc::default());
    stream(move || {
        match stretch.take() {
            Some(stretch) => text = stretch.into_text()?,
            None if reader.at >= text.len() => return Ok(None),
            None => {}
        }
        let block = block(&text, &mut reader, &layout)?;
        if is_last && reader.at >= text.len() {
            totals::refuse(&block)?;
        }
        Ok(Some(block))
    })
}

fn block(text: &Arc<String>, reader: &mut Reader, layout: &Layout) -> Result<Block> {
    let width = layout.header.names.len();
    let rows = layout.block_rows.min(text.len() / width + 1);
    let mut columns: Vec<Vec<Span>> = (0..width).map(|_| Vec::with_capacity(rows)).collect();
    let mut escaped = vec![false; width];
    let quotes_all = width > 1 && matches!(layout.header_text[..], [b'"', .., b'"']);
    let (mut lines, mut record) = (Vec::with_capacity(rows), Record::default());
    while lines.len() < layout.block_rows {
        let start = reader.at;
        if !reader.next(text.as_bytes(), &mut record)? {
            break;
        }
        let written = &text.as_bytes()[start..record.end];
        let is_header =
            || written.strip_prefix("\u{feff}".as_bytes()).unwrap_or(written) == layout.header_text;
        if is_blank(text.as_bytes(), &record, quotes_all) || (width > 1 && is_header()) {
            continue;
        }
        if width > 1 && is_other_header(text.as_bytes(), &record, &layout.header) {
            bail!(
                Invalid,
                "line {}: {} looks like the header of another file; drop each file alone",
                record.line,
                shown(&String::from_utf8_lossy(written))
            );
        }
        if record.spans.len() != width {
            fit(&mut record, written, &layout.header)?;
        }
        columns.iter_mut().zip(&record.spans).for_each(|(column, span)| column.push(*span));
        record.escaped.iter().for_each(|position| escaped[*position] = true);
        lines.push(record.line);
    }
    let cells = columns.into_iter().zip(escaped).map(|(spans, escaped)| {
        let cells = Cells { text: text.clone(), spans };
        if escaped { unescape(&cells) } else { cells }
    });
    let (rows, lines) = (lines.len(), Lines::listed("line", &lines));
    Ok(Block { columns: layout.header.columns(cells.collect(), &lines)?, rows, lines })
}

/// Whether a record has the header's names in another order or spelling. The rows beneath it
/// would be read under the wrong columns.
#[inline]
fn is_other_header(text: &[u8], record: &Record, header: &Header) -> bool {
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
fn fit(record: &mut Record, written: &[u8], header: &Header) -> Result<()> {
    let (found, width) = (record.spans.len(), header.names.len());
    let remedy = match header.names.get(found..) {
        Some(missing) if missing.iter().all(String::is_empty) => {
            record.spans.resize(width, Span { start: 0, end: 0, kind: Kind::Null });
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

fn unescape(cells: &Cells) -> Cells {
    let mut unescaped = CellsBuilder::default();
    for (cell, span) in cells.iter().zip(&cells.spans) {
        if cells.text.as_bytes().get(span.end as usize) == Some(&b'"') && cell.text.contains('"') {
            unescaped.push(cell.kind, &cell.text.replace("\"\"", "\""));
        } else {
            unescaped.push(cell.kind, cell.text);
        }
    }
    unescaped.finish()
}
