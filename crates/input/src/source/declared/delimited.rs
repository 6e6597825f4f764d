//! The rows of declared text that has a delimiter.

use std::borrow::Cow;
use std::sync::Arc;

use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::pipeline::{ResultStream, stream};

use super::split::{Field, SplitRecord};
use super::{DeclaredLayout, Records, malformed};
use crate::block::{CellKind, CellSpan, Cells, CellsBuilder};
use crate::limits;
use crate::source::csv::{check_digits, dump};
use crate::source::text::TextChunk;

pub fn header(layout: &DeclaredLayout, chunk: TextChunk) -> Result<Vec<String>> {
    let (line, text, mut record) = (chunk.line, chunk.into_text()?, SplitRecord::default());
    layout.signs.split(text.as_bytes(), 0, limits::COLUMNS + 1, &mut record);
    let name = |field: &Field| Some(layout.value(&text, field)?.trim().to_owned());
    let names: Option<Vec<_>> = record.fields.iter().map(name).collect();
    names.filter(|_| !record.has_open_quote && !record.has_stray_text).ok_or_else(|| {
        err!(Invalid, "line {line}: a quote or an escape in the header is not closed")
    })
}

pub fn records(layout: Arc<DeclaredLayout>, chunk: TextChunk) -> ResultStream<Records> {
    let (mut at, mut line) = (0, chunk.line);
    let (mut chunk, mut text) = (Some(chunk), Arc::default());
    stream(move || {
        match chunk.take() {
            Some(chunk) => text = chunk.into_text()?,
            None if at >= text.len() => return Ok(None),
            None => {}
        }
        layout.delimited(&text, &mut at, &mut line).map(Some)
    })
}

impl DeclaredLayout {
    fn delimited(&self, shared: &Arc<String>, at: &mut usize, line: &mut u64) -> Result<Records> {
        let (text, width, null) =
            (shared.as_bytes(), self.names.len(), self.dialect.null.as_bytes());
        let rows = self.block_rows.min(text.len() / width + 1);
        let mut columns: Vec<Vec<CellSpan>> =
            (0..width).map(|_| Vec::with_capacity(rows)).collect();
        // The row and the decoded value of each field that has escapes, by column.
        let mut decoded: Vec<Vec<(usize, Cow<str>)>> = vec![Vec::new(); width];
        let (mut records, mut record) = (Records::default(), SplitRecord::default());
        while *at < text.len() && records.lines.len() + records.malformed.len() < self.block_rows {
            let (start, first_line) = (*at, *line);
            self.signs.split(text, start, width + 1, &mut record);
            *at = record.next.unwrap_or(text.len());
            let written = &text[start..record.end];
            *line += 1 + memchr::memchr_iter(b'\n', written).count() as u64;
            let is_dump = self.dialect.dump().is_some();
            let is_blank = written.iter().all(|byte| *byte == b' ') && record.fields.len() < width;
            if is_blank || is_dump && written == b"\\." {
                continue;
            }
            if (is_dump || self.dialect.line_end.is_some()) && record.next.is_none() {
                bail!(
                    Invalid,
                    "line {first_line}: every row of this dialect has a line end, so this one is cut short"
                );
            }
            if let Some(why) = fault(&record, width) {
                let written = String::from_utf8_lossy(written).into_owned();
                records.malformed.push(malformed(first_line, written, why, record.next.is_some())?);
                continue;
            }
            for (position, (field, column)) in record.fields.iter().zip(&mut columns).enumerate() {
                let is_null = !field.is_quoted
                    && field.end - field.start == null.len()
                    && text[field.start..field.end] == *null;
                column.push(match is_null {
                    true => CellSpan { start: 0, end: 0, kind: CellKind::Null },
                    false => CellSpan::field(field.start..field.end),
                });
                if field.is_escaped && !is_null {
                    let value = self.value(shared, field).ok_or_else(|| {
                        err!(
                            Invalid,
                            "line {first_line}, field {}: an escape is cut short or not text",
                            position + 1
                        )
                    })?;
                    decoded[position].push((records.lines.len(), value));
                }
            }
            records.lines.push(first_line);
            records.written.push(CellSpan::field(start..record.end));
        }
        let cells = |(spans, decoded)| with_values(Cells { text: shared.clone(), spans }, decoded);
        records.columns = columns.into_iter().zip(decoded).map(cells).collect();
        for position in &self.raw_bytes {
            let mut cells = records.columns[*position].iter().zip(&records.lines);
            cells.try_for_each(|(cell, line)| {
                check_digits(cell.text, *line, &self.names[*position])
            })?;
        }
        Ok(Records { text: shared.clone(), ..records })
    }

    /// A field's value, unless an escape in it is cut short.
    fn value<'a>(&self, text: &'a str, field: &Field) -> Option<Cow<'a, str>> {
        let written = text.get(field.start..field.end)?;
        let quote = self.signs.quote.filter(|_| field.is_quoted).map(char::from);
        if let Some(dump) = self.dialect.dump().filter(|_| quote.is_none()) {
            return dump::unescape(written, dump);
        }
        let (mut value, mut characters) = (String::new(), written.chars());
        while let Some(character) = characters.next() {
            let is_escape = [quote, self.signs.escape.map(char::from)].contains(&Some(character));
            match (is_escape, self.dialect.dump()) {
                (false, _) => value.push(character),
                (true, Some(dump)) if character == '\\' => {
                    value += &dump::unescape(&format!("\\{}", characters.next()?), dump)?
                }
                (true, _) => value.push(characters.next()?),
            }
        }
        Some(value.into())
    }
}

fn fault(record: &SplitRecord, width: usize) -> Option<String> {
    match record.fields.len() {
        _ if record.has_open_quote => Some("has a quote that is never closed".to_owned()),
        _ if record.has_stray_text => Some("has text after a closing quote".to_owned()),
        found if found < width => Some(format!("has {found} of the {width} fields")),
        found if found > width => Some(format!("has more than {width} fields")),
        _ => None,
    }
}

/// A column in which some rows have other values.
fn with_values(cells: Cells, values: Vec<(usize, Cow<str>)>) -> Cells {
    if values.is_empty() {
        return cells;
    }
    let (mut all, mut values) = (CellsBuilder::default(), values.into_iter().peekable());
    for (row, cell) in cells.iter().enumerate() {
        let value = values.next_if(|(at, _)| *at == row).map(|(_, value)| value);
        all.push(cell.kind, value.as_deref().unwrap_or(cell.text));
    }
    all.finish()
}
