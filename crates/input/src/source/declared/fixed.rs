//! The rows of fixed-width text. Widths count bytes, so a record is cut before it is decoded.

use std::ops::Range;
use std::sync::Arc;

use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::pipeline::{ResultStream, stream};

use super::{DeclaredLayout, Records, malformed};
use crate::block::{CellKind, CellSpan, Cells};
use crate::source::text::TextChunk;

pub fn header(layout: &DeclaredLayout, chunk: &TextChunk) -> Result<Vec<String>> {
    let (record, mut text, mut fields) =
        (without_line_end(&chunk.bytes), String::new(), Vec::new());
    if let Some(why) = layout.misfit(record) {
        bail!(Invalid, "line {}: the header {why}", chunk.line);
    }
    layout.cut(record, chunk.line, &mut text, &mut fields)?;
    Ok(fields.into_iter().map(|field| text[field].trim().to_owned()).collect())
}

pub fn records(layout: Arc<DeclaredLayout>, chunk: TextChunk) -> ResultStream<Records> {
    let (mut at, mut line, mut is_first) = (0, chunk.line, true);
    stream(move || {
        let has_more = std::mem::take(&mut is_first) || at < chunk.bytes.len();
        has_more.then(|| layout.fixed(&chunk.bytes, &mut at, &mut line)).transpose()
    })
}

fn without_line_end(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\n").map_or(line, |line| line.strip_suffix(b"\r").unwrap_or(line))
}

impl DeclaredLayout {
    fn fixed(&self, bytes: &[u8], at: &mut usize, line: &mut u64) -> Result<Records> {
        let (mut records, mut text, mut fields) = (Records::default(), String::new(), Vec::new());
        let mut columns: Vec<Vec<CellSpan>> = vec![Vec::new(); self.names.len()];
        while *at < bytes.len() && records.lines.len() + records.malformed.len() < self.block_rows {
            let end = memchr::memchr(b'\n', &bytes[*at..]).map(|found| *at + found + 1);
            let (record, number) =
                (without_line_end(&bytes[*at..end.unwrap_or(bytes.len())]), *line);
            (*at, *line) = (end.unwrap_or(bytes.len()), number + 1);
            if record.is_empty() {
                continue;
            }
            if let Some(why) = self.misfit(record) {
                records.malformed.push(malformed(
                    number,
                    self.decoded(record),
                    why,
                    end.is_some(),
                )?);
                continue;
            }
            let start = text.len();
            self.cut(record, number, &mut text, &mut fields)?;
            for (field, column) in fields.iter().zip(&mut columns) {
                let value = text[field.clone()].trim_end_matches(' ');
                column.push(match value.trim_start_matches(' ') == self.dialect.null {
                    true => CellSpan { start: 0, end: 0, kind: CellKind::Null },
                    false => CellSpan::field(field.start..field.start + value.len()),
                });
            }
            records.lines.push(number);
            records.written.push(CellSpan::field(start..text.len()));
            text.push('\n');
        }
        let text = Arc::new(text);
        let columns =
            columns.into_iter().map(|spans| Cells { text: text.clone(), spans }).collect();
        Ok(Records { columns, text, ..records })
    }

    /// Spaces may follow the last field. A short record may have been cut, or be of another layout.
    fn misfit(&self, record: &[u8]) -> Option<String> {
        let width: usize = self.dialect.widths.iter().sum();
        let fits = record.get(width..).is_some_and(|rest| rest.iter().all(|byte| *byte == b' '));
        (!fits).then(|| format!("has {} bytes, and the widths add up to {width}", record.len()))
    }

    /// Appends a record to `text`, and gives `fields` where each of its fields is there.
    fn cut(
        &self,
        record: &[u8],
        line: u64,
        text: &mut String,
        fields: &mut Vec<Range<usize>>,
    ) -> Result<()> {
        fields.clear();
        let ascii = str::from_utf8(record).ok().filter(|it| it.is_ascii());
        let (mut from, mut start) = (0, text.len());
        text.push_str(ascii.unwrap_or_default());
        for (position, width) in self.dialect.widths.iter().enumerate() {
            if ascii.is_none() {
                let bytes = &record[from..from + width];
                *text += &self.encoding.decode_without_bom_handling_and_without_replacement(bytes).ok_or_else(|| {
                    let (field, encoding) = (position + 1, self.encoding.name());
                    err!(Invalid, "line {line}, field {field}: the bytes are not {encoding} text; check the widths and the encoding")
                })?;
            }
            let end = if ascii.is_some() { start + width } else { text.len() };
            fields.push(start..end);
            (from, start) = (from + width, end);
        }
        Ok(())
    }
}
