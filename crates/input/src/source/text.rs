//! A text file, decompressed and in UTF-8, handed out in stretches of whole records.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use tarnfs_base::error::{Error, Result, bail, err};

use crate::limits;

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    pub fn by_magic(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

pub fn decompressed(path: &Path, compression: Option<Compression>) -> Result<Box<dyn Read + Send>> {
    let file = File::open(path)?;
    Ok(match compression {
        None => Box::new(file),
        Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(file)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::new(file)?),
    })
}

pub struct TextReader {
    reader: Box<dyn Read + Send>,
    /// Read, and not yet taken. It starts at a record's start.
    buffer: Vec<u8>,
    /// The line that `buffer` starts on.
    pub line: u64,
    pub ended: bool,
    stored_bytes: u64,
    read_bytes: u64,
    transcoded: bool,
    /// Whether it begins with a byte-order mark, which stands over any stated encoding.
    pub has_mark: bool,
}

impl TextReader {
    pub fn open(
        mut bytes: Box<dyn Read + Send>,
        stored_bytes: u64,
        encoding: Option<&'static Encoding>,
    ) -> Result<Self> {
        let mut mark = Vec::new();
        bytes.by_ref().take(3).read_to_end(&mut mark).map_err(unreadable)?;
        let marked = Encoding::for_bom(&mark).map(|(marked, _)| marked);
        let encoding = marked.or(encoding).filter(|encoding| *encoding != encoding_rs::UTF_8);
        let reader = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(io::Cursor::new(mark).chain(bytes));
        Ok(Self {
            reader: Box::new(reader),
            buffer: Vec::new(),
            line: 1,
            ended: false,
            stored_bytes,
            read_bytes: 0,
            transcoded: encoding.is_some(),
            has_mark: marked.is_some(),
        })
    }

    /// Whether the text is UTF-8 although the table states another encoding, as all that tarnfs
    /// writes is. The first stretch that is not ASCII decides. An encoding with two bytes to a
    /// character can imitate UTF-8's two-byte sequences by chance, so it takes a longer one.
    pub fn reads_as_utf8(mut self, stated: &'static Encoding, is_json: bool) -> Result<bool> {
        let lowest_lead = if stated.is_single_byte() || is_json { 0xc2 } else { 0xe0 };
        let is_utf16 = stated.output_encoding() != stated;
        while !self.fill(limits::PART_BYTES)?.is_empty() {
            let valid = match str::from_utf8(&self.buffer) {
                Ok(text) => text.len(),
                Err(error) if error.error_len().is_none() && !self.ended => error.valid_up_to(),
                Err(_) => return Ok(false),
            };
            match self.take(valid).bytes {
                bytes if is_utf16 => return Ok(!bytes.contains(&0)),
                bytes if bytes.is_ascii() => {}
                bytes => return Ok(bytes.iter().any(|byte| *byte >= lowest_lead)),
            }
        }
        Ok(false)
    }

    /// What has not been taken: at least `bytes` of it, unless the file ends first.
    pub fn fill(&mut self, bytes: usize) -> Result<&[u8]> {
        let wanted = bytes.saturating_sub(self.buffer.len());
        if wanted > 0 && !self.ended {
            self.buffer.reserve(wanted);
            let read = self.reader.by_ref().take(wanted as u64).read_to_end(&mut self.buffer);
            let read = read.map_err(unreadable)?;
            self.ended = read < wanted;
            self.read_bytes += read as u64;
            limits::check_expansion(self.stored_bytes, self.read_bytes)?;
            // DOS and mainframe transfers end a text file with Ctrl-Z.
            let tail =
                self.buffer.iter().rev().take_while(|it| self.ended && b"\r\n\x1a".contains(it));
            if let Some(extra) =
                (1..).zip(tail).filter(|(_, it)| **it == 0x1a).map(|(count, _)| count).last()
            {
                self.buffer.truncate(self.buffer.len() - extra);
                self.read_bytes -= extra as u64;
            }
        }
        Ok(&self.buffer)
    }

    /// Takes the next stretch. `cut` is given the text, its first line and whether the file ends
    /// with it, and says where its last whole record ends: 0 asks for more text.
    pub fn next(
        &mut self,
        mut cut: impl FnMut(&[u8], u64, bool) -> Result<usize>,
    ) -> Result<Option<TextChunk>> {
        let mut wanted = limits::PART_BYTES;
        while !self.fill(wanted)?.is_empty() {
            match cut(&self.buffer, self.line, self.ended)? {
                0 if self.ended => return Ok(Some(self.take(self.buffer.len()))),
                0 if wanted >= limits::RECORD_BYTES => bail!(
                    Limit,
                    "line {}: the record is longer than the limit of {} MiB; look for a quote or \
                     bracket that is not closed",
                    self.line,
                    limits::RECORD_BYTES >> 20
                ),
                0 => wanted *= 2,
                end => return Ok(Some(self.take(end))),
            }
        }
        Ok(None)
    }

    pub fn take(&mut self, bytes: usize) -> TextChunk {
        let is_first = self.read_bytes == self.buffer.len() as u64;
        let rest = self.buffer.split_off(bytes.min(self.buffer.len()));
        let bytes = std::mem::replace(&mut self.buffer, rest);
        let line = self.line;
        self.line += line_ends(&bytes);
        let is_last = self.ended && self.buffer.is_empty();
        TextChunk { bytes, line, is_first, is_last, transcoded: self.transcoded }
    }
}

/// Whole records, not yet checked to be text: that is left to the thread that decodes them.
pub struct TextChunk {
    pub bytes: Vec<u8>,
    pub line: u64,
    pub is_first: bool,
    pub is_last: bool,
    transcoded: bool,
}

impl TextChunk {
    pub fn into_text(self) -> Result<Arc<String>> {
        let refuse = |before: &[u8], what: &str| {
            err!(
                Invalid,
                "line {}: {what}; save the file as UTF-8, or set the table property \
                 tarnfs.encoding, or the inbox's, to its encoding, such as windows-1252",
                self.line + line_ends(before)
            )
        };
        let text = String::from_utf8(self.bytes).map_err(|error| {
            let (before, after) = error.as_bytes().split_at(error.utf8_error().valid_up_to());
            let byte = after.first().copied().unwrap_or_default();
            refuse(before, &format!("the byte 0x{byte:02X} is not valid UTF-8 text"))
        })?;
        // The decoder puts this character wherever the bytes were not valid.
        match self.transcoded.then(|| text.find(char::REPLACEMENT_CHARACTER)).flatten() {
            Some(at) => Err(refuse(&text.as_bytes()[..at], "the bytes are not valid text")),
            None => Ok(Arc::new(text)),
        }
    }
}

/// Counts LF, CRLF and a lone CR.
pub fn line_ends(bytes: &[u8]) -> u64 {
    let lone = memchr::memchr_iter(b'\r', bytes).filter(|at| bytes.get(at + 1) != Some(&b'\n'));
    (memchr::memchr_iter(b'\n', bytes).count() + lone.count()) as u64
}

fn unreadable(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(_) => error.into(),
        None if error.get_ref().is_some_and(|cause| cause.is::<Error>()) => error.into(),
        None => {
            err!(Invalid, "the compressed file is cut short or damaged ({error}); copy it again")
        }
    }
}
