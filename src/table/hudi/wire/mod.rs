//! The bytes of Hudi's log files and timeline: block framing, Avro, and lists of deleted keys.
//!
//! Nothing here allocates by a stored number or recurses without a bound. The fuzz target
//! includes this directory by path, so it imports only `varint` from the crate.

pub mod avro;
pub mod avro_schema;
pub mod deletes;
pub mod frames;
mod kryo;
#[cfg(test)]
pub mod tests;

use crate::varint::{self, unzigzag};

/// Why bytes could not be decoded.
#[derive(Debug, PartialEq, Eq)]
pub enum Fault {
    Malformed(&'static str),
    /// Names something that Hudi may write and this module does not read.
    Unsupported(String),
}

pub type Decoded<T> = Result<T, Fault>;

/// The bytes not yet read.
pub struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, length: impl TryInto<usize>) -> Decoded<&'a [u8]> {
        let split = length.try_into().ok().and_then(|length| self.0.split_at_checked(length));
        let (taken, rest) = split.ok_or(Fault::Malformed("a length runs past the end"))?;
        self.0 = rest;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(Fault::Malformed("it ends early"))?;
        self.0 = rest;
        Ok(*taken)
    }

    fn byte(&mut self) -> Decoded<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u32(&mut self) -> Decoded<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Decoded<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// Bytes that follow their 32-bit length.
    fn sized(&mut self) -> Decoded<&'a [u8]> {
        let length = self.u32()?;
        self.take(length)
    }

    fn varint(&mut self) -> Decoded<u64> {
        varint::take(&mut self.0).ok_or(Fault::Malformed("a number is cut short or too long"))
    }

    /// Avro's `int` and `long`.
    fn long(&mut self) -> Decoded<i64> {
        self.varint().map(unzigzag)
    }

    /// Avro's `bytes` and `string`.
    fn bytes(&mut self) -> Decoded<&'a [u8]> {
        let length = self.long()?;
        self.take(length)
    }

    /// Calls `item` for each item of an Avro array or map.
    fn items(&mut self, mut item: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        loop {
            let count = self.long()?;
            if count == 0 {
                return Ok(());
            }
            if count < 0 {
                // The size in bytes, which only a reader that skips the items needs.
                self.long()?;
            }
            (0..count.unsigned_abs()).try_for_each(|_| item(self))?;
        }
    }

    fn finish(&self) -> Decoded<()> {
        if self.0.is_empty() { Ok(()) } else { Err(Fault::Malformed("bytes are left over")) }
    }
}

/// A decimal's digits, from big-endian two's complement.
pub fn unscaled(bytes: &[u8]) -> Decoded<i128> {
    let sign = if bytes.first().is_some_and(|first| *first >= 0x80) { -1 } else { 0 };
    let push = |value: i128, byte: &u8| Some(value.checked_mul(256)? | i128::from(*byte));
    bytes.iter().try_fold(sign, push).ok_or(Fault::Malformed("a decimal has over 38 digits"))
}
