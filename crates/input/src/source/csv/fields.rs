//! Splits CSV text into records and fields.
//!
//! This is RFC 4180 with any line end. It is written here because a table must tell `""` from an
//! empty field, and must refuse a quote that is never closed, and the CSV libraries report neither.

use memchr::{memchr, memrchr2};

use tarnfs_base::error::{Result, bail};

use super::dump;
use crate::block::{CellKind, CellSpan};
use crate::limits;
use crate::source::declared::split::first_of;
use crate::source::text::line_ends;
use tarnfs_table::TextDialect;

/// How one file separates its fields and records.
#[derive(Clone, Copy)]
pub struct Syntax {
    pub dialect: TextDialect,
    pub separator: u8,
    /// A space follows each separator, and is no part of the field.
    pub padded: bool,
    /// The first line ends with CRLF.
    pub crlf: bool,
}

impl Syntax {
    /// The end of the last whole record in `text`, or 0. It looks only at quotes and line ends,
    /// as it runs on one thread ahead of those that split fields.
    pub fn last_record_end(self, text: &[u8]) -> usize {
        if self.dialect.is_dump() {
            return dump::last_record_end(text);
        }
        // A final CR may be the first half of a CRLF.
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        let mut quotes = memchr::memchr_iter(b'"', text).peekable();
        let mut unquoted = Vec::new();
        let mut start = Some(0);
        while let Some((from, open)) = start.zip(quotes.find(|at| self.starts_field(&text[..*at])))
        {
            unquoted.push(from..open);
            start = None;
            while let Some(at) = quotes.next() {
                if quotes.next_if_eq(&(at + 1)).is_none() {
                    start = Some(at + 1);
                    break;
                }
            }
        }
        unquoted.extend(start.map(|from| from..text.len()));
        let mut from_last = unquoted.into_iter().rev();
        let end =
            from_last.find_map(|span| Some(span.start + memrchr2(b'\n', b'\r', &text[span])?));
        end.map_or(0, |at| at + 1)
    }

    /// A quote anywhere else, as in `5" nail`, is an ordinary character.
    fn starts_field(self, before: &[u8]) -> bool {
        match before {
            _ if self.dialect == TextDialect::Tsv => false,
            [] | [.., b'\n' | b'\r'] => true,
            [.., separator, b' '] => self.padded && *separator == self.separator,
            [.., last] => *last == self.separator,
        }
    }
}

/// A place in a text of whole records.
#[derive(Clone, Copy)]
pub struct Splitter {
    pub syntax: Syntax,
    pub at: usize,
    pub line: u64,
}

/// A record's fields, less their quotes.
#[derive(Default)]
pub struct CsvFields {
    pub spans: Vec<CellSpan>,
    /// The positions of the fields that hold a doubled quote or a backslash escape.
    pub escaped: Vec<usize>,
    pub line: u64,
    /// Where it ends, before its line end.
    pub end: usize,
}

impl Splitter {
    /// Reads the next record into `record`, unless the text has ended.
    #[inline]
    pub fn next(&mut self, text: &[u8], record: &mut CsvFields) -> Result<bool> {
        record.spans.clear();
        record.escaped.clear();
        record.line = self.line;
        if self.at >= text.len() {
            return Ok(false);
        }
        if self.syntax.dialect.is_dump() {
            return dump::split(self, text, record).map(|()| true);
        }
        let has_quotes = self.syntax.dialect != TextDialect::Tsv;
        loop {
            let span = if has_quotes && text.get(self.at) == Some(&b'"') {
                self.quoted(text, record)?
            } else {
                let start = self.at;
                self.at = field_end(text, start, self.syntax.separator);
                let kind = if self.at == start { CellKind::Null } else { CellKind::Field };
                CellSpan { start: start as u32, end: self.at as u32, kind }
            };
            record.spans.push(span);
            if text.get(self.at) != Some(&self.syntax.separator) {
                break;
            }
            self.at += 1;
            self.at += usize::from(self.syntax.padded && text.get(self.at) == Some(&b' '));
            if record.spans.len() >= limits::COLUMNS {
                limits::check_columns(record.spans.len() + 1)?;
            }
        }
        record.end = self.at;
        self.at += if text[self.at..].starts_with(b"\r\n") { 2 } else { 1 };
        self.line += 1;
        Ok(true)
    }

    fn quoted(&mut self, text: &[u8], record: &mut CsvFields) -> Result<CellSpan> {
        let start = self.at + 1;
        let mut end = start;
        loop {
            let Some(found) = memchr(b'"', &text[end..]) else {
                bail!(
                    Invalid,
                    "line {}, field {}: the quote is never closed; the file may be cut short",
                    self.line,
                    record.spans.len() + 1
                );
            };
            end += found;
            if text.get(end + 1) != Some(&b'"') {
                break;
            }
            end += 2;
            if record.escaped.last() != Some(&record.spans.len()) {
                record.escaped.push(record.spans.len());
            }
        }
        self.at = field_end(text, end + 1, self.syntax.separator);
        if text[end + 1..self.at].iter().any(|byte| *byte != b' ') {
            bail!(
                Invalid,
                "line {}, field {}: text follows the closing quote; write a quote inside a field \
                 as two, and do not escape it with a backslash",
                self.line,
                record.spans.len() + 1
            );
        }
        if memchr::memchr2(b'\n', b'\r', &text[start..end]).is_some() {
            self.line += line_ends(&text[start..end]);
        }
        Ok(CellSpan { start: start as u32, end: end as u32, kind: CellKind::Field })
    }
}

pub fn bytes<'a>(text: &'a [u8], span: &CellSpan) -> &'a [u8] {
    &text[span.start as usize..span.end as usize]
}

/// Only a quoted field's span ends before a quote; any other ends before a separator or line end.
pub fn is_quoted(text: &[u8], span: &CellSpan) -> bool {
    span.kind != CellKind::Null && text.get(span.end as usize) == Some(&b'"')
}

/// The first separator or line end from `at`.
#[inline]
fn field_end(text: &[u8], at: usize, separator: u8) -> usize {
    first_of(text, at, [separator, b'\n', b'\r'])
}
