//! Splits and unescapes the tab-separated text that PostgreSQL and MySQL write.
//!
//! These formats have no quotes. A backslash takes away the meaning of the character after it,
//! and only a line feed ends a record, because MySQL leaves a carriage return in a value as it is.

use std::borrow::Cow;

use tarnfs_base::error::Result;

use super::fields::{CsvFields, Splitter};
use crate::block::{CellKind, CellSpan};
use crate::limits;
use tarnfs_table::TextDialect;

/// The end of the last whole record in `text`, or 0.
pub fn last_record_end(text: &[u8]) -> usize {
    let is_escaped =
        |at: &usize| text[..*at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
    memchr::memrchr_iter(b'\n', text).find(|at| !is_escaped(at)).map_or(0, |at| at + 1)
}

/// Reads the record that starts at the splitter's place.
pub fn split(splitter: &mut Splitter, text: &[u8], record: &mut CsvFields) -> Result<()> {
    let null: &[u8] =
        if splitter.syntax.dialect == TextDialect::MysqlBatch { b"NULL" } else { b"\\N" };
    let (mut start, mut at) = (splitter.at, splitter.at);
    loop {
        let rest = text.get(at..).unwrap_or_default();
        at = memchr::memchr3(b'\t', b'\n', b'\\', rest).map_or(text.len(), |found| at + found);
        if text.get(at) == Some(&b'\\') {
            splitter.line += u64::from(text.get(at + 1) == Some(&b'\n'));
            if record.escaped.last() != Some(&record.spans.len()) {
                record.escaped.push(record.spans.len());
            }
            at += 2;
            continue;
        }
        let is_last = text.get(at) != Some(&b'\t');
        let has_return = is_last && splitter.syntax.crlf && text[start..at].ends_with(b"\r");
        record.end = at - usize::from(has_return);
        let kind = if text[start..record.end] == *null { CellKind::Null } else { CellKind::Field };
        let end = if kind == CellKind::Null { start } else { record.end };
        record.spans.push(CellSpan { start: start as u32, end: end as u32, kind });
        limits::check_columns(record.spans.len())?;
        (start, at) = (at + 1, at + 1);
        if is_last {
            (splitter.at, splitter.line) = (at, splitter.line + 1);
            return Ok(());
        }
    }
}

/// A field's value, unless its escapes are cut short or make bytes that are not UTF-8.
pub fn unescape(field: &str, dialect: TextDialect) -> Option<Cow<'_, str>> {
    if !field.contains('\\') {
        return Some(field.into());
    }
    String::from_utf8(unescape_bytes(field.as_bytes(), dialect)?).ok().map(Cow::Owned)
}

/// A field's bytes, unless its escapes are cut short.
pub fn unescape_bytes(field: &[u8], dialect: TextDialect) -> Option<Vec<u8>> {
    let is_postgres = dialect == TextDialect::PgText;
    let (mut value, mut rest) = (Vec::with_capacity(field.len()), field);
    while let Some(at) = memchr::memchr(b'\\', rest) {
        value.extend_from_slice(&rest[..at]);
        let (byte, length) = match rest[at + 1..] {
            [] => return None,
            [b'0'..=b'7', ..] if is_postgres => number(&rest[at + 1..], 8, 3),
            [b'x', digit, ..] if is_postgres && digit.is_ascii_hexdigit() => {
                let (byte, digits) = number(&rest[at + 2..], 16, 2);
                (byte, digits + 1)
            }
            [b'f', ..] if is_postgres => (0x0c, 1),
            [b'v', ..] if is_postgres => (0x0b, 1),
            [b'Z', ..] if !is_postgres => (0x1a, 1),
            [b'0', ..] => (0, 1),
            [b'b', ..] => (0x08, 1),
            [b'n', ..] => (b'\n', 1),
            [b'r', ..] => (b'\r', 1),
            [b't', ..] => (b'\t', 1),
            [other, ..] => (other, 1),
        };
        value.push(byte);
        rest = &rest[at + 1 + length..];
    }
    value.extend_from_slice(rest);
    Some(value)
}

/// The byte that up to `most` leading digits stand for, and how many digits there were.
fn number(text: &[u8], radix: u32, most: usize) -> (u8, usize) {
    let digits = text.iter().take(most).map_while(|byte| char::from(*byte).to_digit(radix));
    let (value, count) =
        digits.fold((0, 0), |(value, count), next| (value * radix + next, count + 1));
    (value as u8, count)
}
