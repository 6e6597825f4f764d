//! The file as the `parquet` crate reads it, with each page's claims checked first.
//!
//! The crate allocates whatever a page header asks for. It reads bodies by range and only
//! headers through a reader, so a reader's first bytes are the place to look.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use parquet::file::reader::{ChunkReader, Length};

use crate::error::{Result, bail};
use crate::input::limits;

/// Reads by position, so that its clones serve any number of threads.
#[derive(Clone)]
pub struct Pages {
    file: Arc<File>,
    size: u64,
}

impl Pages {
    pub fn new(file: File, size: u64) -> Self {
        Self { file: Arc::new(file), size }
    }

    pub fn read(&self, start: u64, len: u64) -> Result<Bytes> {
        if start.saturating_add(len) > self.size {
            bail!(Corrupt, "a page runs past the end of the file");
        }
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes.into())
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for Pages {
    type T = BufReader<Header>;

    fn get_read(&self, at: u64) -> parquet::errors::Result<Self::T> {
        // Most headers are a few dozen bytes; statistics make some longer.
        Ok(BufReader::with_capacity(512, Header { file: self.file.clone(), at, checked: false }))
    }

    fn get_bytes(&self, start: u64, len: usize) -> parquet::errors::Result<Bytes> {
        Ok(self.read(start, len as u64)?)
    }
}

/// The file from a page header on.
pub struct Header {
    file: Arc<File>,
    at: u64,
    checked: bool,
}

impl Read for Header {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_at(buffer, self.at)?;
        if !std::mem::replace(&mut self.checked, true) {
            check_header(&buffer[..read])?;
        }
        self.at += read as u64;
        Ok(read)
    }
}

/// A header is Thrift, and begins with three integers: the page's type, size and stored size.
/// A checksum may follow, then a struct whose first field counts the page's values.
fn check_header(mut header: &[u8]) -> Result<()> {
    const DICTIONARY: u64 = 2;
    let mut next = || integer(&mut header);
    let (Some(kind), Some(size), Some(stored), _checksum) = (next(), next(), next(), next()) else {
        bail!(Corrupt, "a page header is damaged");
    };
    if size > limits::PAGE_BYTES {
        let limit = limits::PAGE_BYTES >> 20;
        bail!(Limit, "a page is larger than the limit of {limit} MiB; write smaller row groups");
    }
    let entries = header.get(1..).and_then(|mut fields| integer(&mut fields));
    if kind == DICTIONARY && entries.is_none_or(|entries| entries > size.max(2)) {
        bail!(Corrupt, "a dictionary claims more entries than it has bytes");
    }
    limits::check_expansion(stored, size)
}

/// Takes the next field if it is a 32-bit integer, without its sign.
fn integer(fields: &mut &[u8]) -> Option<u64> {
    const NEXT_I32: u8 = 0x15;
    let varint = fields.strip_prefix(&[NEXT_I32])?;
    let (digits, rest) = varint.split_at(varint.iter().take(5).position(|byte| *byte < 0x80)? + 1);
    *fields = rest;
    Some(digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)) >> 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind::{Corrupt, Limit};

    #[test]
    fn a_header_that_asks_for_too_much_is_refused() {
        let (ten, million, billion) =
            (&[20][..], &[128, 137, 122][..], &[128, 168, 214, 185, 7][..]);
        let hundred_million = &[128, 132, 175, 95][..];
        let cases = [
            (million, ten, ten, None),
            (billion, billion, ten, Some(Limit)),
            (hundred_million, ten, ten, Some(Limit)),
            (ten, ten, million, Some(Corrupt)),
        ];
        for (size, stored, entries, expected) in cases {
            let header = [&[0x15, 4, 0x15], size, &[0x15], stored, &[0x4c, 0x15], entries].concat();
            assert_eq!(check_header(&header).err().map(|error| error.kind()), expected);
        }
    }
}
