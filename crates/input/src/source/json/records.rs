//! Finds the records of JSON text without parsing them.
//!
//! Records are objects one after another, on a line each or spread over many, or the elements of
//! an array. Matching brackets is enough to find them, and bounds their depth before any parser
//! recurses into one.

use std::ops::Range;

use tarnfs_base::error::{Context, Result, bail};

use crate::block::shown;
use crate::limits;
use crate::object::JsonObject;

pub struct JsonRecord {
    pub bytes: Range<usize>,
    pub line: u64,
    pub in_array: bool,
}

impl JsonRecord {
    /// Its text, from that of its stretch.
    pub fn within<'a>(&self, text: &'a str) -> Result<&'a str> {
        let json = text.get(self.bytes.clone()).unwrap_or_default();
        limits::check_values(json).context(format_args!("line {}", self.line)).map(|()| json)
    }

    pub fn parse<'a>(&self, text: &'a str) -> Result<JsonObject<'a>> {
        let json = self.within(text)?;
        serde_json::from_str(json).map_err(|error| super::malformed(&error, json, self.line))
    }
}

/// What carries over from one stretch of a file to the next.
#[derive(Default)]
pub struct Scanner {
    in_array: bool,
}

impl Scanner {
    /// The whole records of `text`, and where the rest begins.
    pub fn scan(
        &mut self,
        text: &[u8],
        line: u64,
        ended: bool,
    ) -> Result<(Vec<JsonRecord>, usize)> {
        // A final CR may be the first half of a CRLF.
        let text = text.strip_suffix(b"\r").filter(|_| !ended).unwrap_or(text);
        let mut cursor = JsonCursor { text, at: 0, line };
        let mut records = Vec::new();
        while let Some(&byte) = text.get(cursor.at) {
            let (start, line) = (cursor.at, cursor.line);
            match byte {
                b'{' if cursor.skip_object()? => {
                    records.push(JsonRecord {
                        bytes: start..cursor.at,
                        line,
                        in_array: self.in_array,
                    });
                    continue;
                }
                b'{' if ended => {
                    bail!(
                        Invalid,
                        "line {line}: the object is never closed; the file may be cut short"
                    )
                }
                b'{' => return Ok((records, start)),
                b'[' if !self.in_array => self.in_array = true,
                b']' if self.in_array => self.in_array = false,
                b'\n' | b'\r' => cursor.count_line(),
                b' ' | b'\t' | b',' => {}
                // A tombstone, which follows each delete in a Kafka topic.
                b'n' if text[start..].starts_with(b"null") => cursor.at += 3,
                b'n' if !ended && b"null".starts_with(&text[start..]) => {
                    return Ok((records, start));
                }
                _ => {
                    let rest = text[start..].split(|byte| matches!(byte, b'\n' | b'\r')).next();
                    let rest = shown(&String::from_utf8_lossy(rest.unwrap_or_default()));
                    bail!(
                        Invalid,
                        "line {line}: {rest} is not a JSON object; write one for each row"
                    );
                }
            }
            cursor.at += 1;
        }
        Ok((records, text.len()))
    }

    pub fn finish(&self, line: u64) -> Result<()> {
        if self.in_array {
            bail!(Invalid, "line {line}: the array is never closed; the file may be cut short");
        }
        Ok(())
    }
}

struct JsonCursor<'a> {
    text: &'a [u8],
    at: usize,
    line: u64,
}

impl JsonCursor<'_> {
    fn count_line(&mut self) {
        self.line += u64::from(!self.text[self.at..].starts_with(b"\r\n"));
    }

    /// Moves past the object that starts here, unless the text ends first.
    fn skip_object(&mut self) -> Result<bool> {
        let mut depth = 0;
        while let Some(&byte) = self.text.get(self.at) {
            match byte {
                b'"' => self.skip_string()?,
                b'{' | b'[' if depth == limits::NESTING => bail!(
                    Limit,
                    "line {}: values are nested deeper than the limit of {}",
                    self.line,
                    limits::NESTING
                ),
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                b'\n' | b'\r' => self.count_line(),
                _ => {}
            }
            self.at += 1;
            if depth == 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves to the closing quote.
    fn skip_string(&mut self) -> Result<()> {
        self.at += 1;
        while let Some(&byte) = self.text.get(self.at) {
            match byte {
                b'"' => break,
                b'\n' => bail!(Invalid, "line {}: a string is not closed on its line", self.line),
                b'\\' => self.at += 2,
                _ => self.at += 1,
            }
        }
        Ok(())
    }
}
