//! Cuts delimited text into records and fields by a declared delimiter, quote and escape.
//!
//! The fuzzer builds this file alone, so it uses nothing else of tarnfs.

use memchr::{memchr2, memrchr};

pub struct Signs {
    /// Never empty, and free of the other signs and of line ends.
    pub delimiter: Vec<u8>,
    pub quote: Option<u8>,
    pub escape: Option<u8>,
    /// Whether a carriage return before a line feed is part of the line end.
    pub takes_crlf: bool,
}

/// A field, less its quotes.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub start: usize,
    pub end: usize,
    pub is_quoted: bool,
    /// Whether it holds an escape or a doubled quote.
    pub is_escaped: bool,
}

#[derive(Default)]
pub struct SplitRecord {
    pub fields: Vec<Field>,
    /// Where it ends, before its line end.
    pub end: usize,
    /// Where the next starts, unless the text ends before this one's line does.
    pub next: Option<usize>,
    pub has_open_quote: bool,
    /// Whether something follows a closing quote.
    pub has_stray_text: bool,
}

impl Signs {
    /// Reads the record that starts at `at`. Fields past `most_fields` are not kept.
    #[inline]
    pub fn split(&self, text: &[u8], mut at: usize, most_fields: usize, record: &mut SplitRecord) {
        record.fields.clear();
        (record.has_open_quote, record.has_stray_text) = (false, false);
        loop {
            let is_quoted = self.quote.is_some() && text.get(at) == self.quote.as_ref();
            let mut field = Field { start: at, end: at, is_quoted, is_escaped: false };
            if is_quoted {
                field.start += 1;
                let Some(close) = self.closing_quote(text, &mut field) else {
                    (record.end, record.next, record.has_open_quote) = (text.len(), None, true);
                    return;
                };
                (field.end, at) = (close, close + 1);
            }
            let (end, stop) = self.plain_end(text, at, &mut field.is_escaped);
            match is_quoted {
                true => record.has_stray_text |= end > at,
                false => field.end = end,
            }
            if record.fields.len() < most_fields {
                record.fields.push(field);
            }
            if text.get(stop).is_none_or(|byte| *byte == b'\n') {
                (record.end, record.next) = (end, (stop < text.len()).then_some(stop + 1));
                return;
            }
            at = stop + self.delimiter.len();
        }
    }

    fn closing_quote(&self, text: &[u8], field: &mut Field) -> Option<usize> {
        let (quote, mut at) = (self.quote?, field.start);
        loop {
            at += memchr2(quote, self.escape.unwrap_or(quote), text.get(at..)?)?;
            if text[at] == quote && text.get(at + 1) != Some(&quote) {
                return Some(at);
            }
            (at, field.is_escaped) = (at + 2, true);
        }
    }

    /// Where unquoted text ends, and where the delimiter or the line feed after it is.
    #[inline]
    fn plain_end(&self, text: &[u8], mut from: usize, is_escaped: &mut bool) -> (usize, usize) {
        let signs = [self.delimiter[0], b'\n', self.escape.unwrap_or(b'\n')];
        loop {
            let at = first_of(text, from, signs);
            match text.get(at) {
                None => return (at, at),
                Some(b'\n') => {
                    let has_return = self.takes_crlf && text[from..at].ends_with(b"\r");
                    return (at - usize::from(has_return), at);
                }
                Some(sign) if *sign != signs[0] => {
                    (from, *is_escaped) = (text.len().min(at + 2), true)
                }
                _ if self.delimiter.len() == 1 || text[at..].starts_with(&self.delimiter) => {
                    return (at, at);
                }
                _ => from = at + 1,
            }
        }
    }

    /// The end of the last whole record in `text`, or 0. Only lines with a quote or an escape are split.
    pub fn last_record_end(&self, text: &[u8]) -> usize {
        let (mut at, mut record) = (0, SplitRecord::default());
        let signs = self.quote.or(self.escape).zip(self.escape.or(self.quote));
        loop {
            let sign = signs.and_then(|(quote, escape)| memchr2(quote, escape, &text[at..]));
            let plain = &text[at..sign.map_or(text.len(), |found| at + found)];
            at += memrchr(b'\n', plain).map_or(0, |end| end + 1);
            if sign.is_none() {
                return at;
            }
            self.split(text, at, 0, &mut record);
            let Some(next) = record.next else { return at };
            at = next;
        }
    }
}

/// The first of some bytes from `at`, or the end. Fields are too short for `memchr` to repay its
/// call, so this tests eight bytes at a time in a register.
#[inline]
pub fn first_of(text: &[u8], mut at: usize, bytes: [u8; 3]) -> usize {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    while let Some(word) = text[at..].first_chunk().map(|bytes| u64::from_le_bytes(*bytes)) {
        // Subtracting one borrows from a byte's top bit only if that byte, or a lower one, is 0.
        let equal = |byte: u8| {
            let difference = word ^ (ONES * u64::from(byte));
            difference.wrapping_sub(ONES) & !difference
        };
        let found = (equal(bytes[0]) | equal(bytes[1]) | equal(bytes[2])) & (ONES << 7);
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    text[at..].iter().position(|byte| bytes.contains(byte)).map_or(text.len(), |found| at + found)
}
