//! Reads the values of an HFile, the sorted key-value format of Hudi's metadata table.
//!
//! An HFile is a run of blocks and then a trailer. The indexes serve only lookups, so reading every
//! value takes just the data blocks, and the block of file information that holds the Avro schema.

use std::io::Read;

use super::{AvroCursor, DecodeError, Decoded};

pub const DATA: &[u8] = b"DATABLK*";
pub const FILE_INFORMATION: &[u8] = b"FILEINF2";
pub const TRAILER: &[u8] = b"TRABLK\"$";
pub const HEADER_BYTES: u32 = 33;
const GZIP_MARKER: &[u8] = b"\x1f\x8b";
/// A block holds at least one whole record, which may list all the files of a partition.
const MAX_BLOCK_BYTES: u32 = 256 << 20;
const MALFORMED: DecodeError = DecodeError::Malformed("an HFile block is not valid");

/// The Avro schema of the values.
pub fn schema(file: &[u8]) -> Decoded<Vec<u8>> {
    let mut schema = None;
    blocks(file, FILE_INFORMATION, |block| {
        // It is a protocol buffer: a length, then pairs of byte strings, each behind a tag.
        let mut cursor = AvroCursor(block.strip_prefix(b"PBUF").ok_or(MALFORMED)?);
        cursor.varint()?;
        while !cursor.0.is_empty() {
            let mut pair = AvroCursor(protobuf_field(&mut cursor)?);
            if protobuf_field(&mut pair)? == b"schema" {
                schema = Some(protobuf_field(&mut pair)?.to_vec());
            }
        }
        Ok(())
    })?;
    schema.ok_or(DecodeError::Malformed("an HFile names no schema"))
}

pub fn values(file: &[u8], mut each: impl FnMut(&[u8]) -> Decoded<()>) -> Decoded<()> {
    blocks(file, DATA, |block| {
        let mut cursor = AvroCursor(block);
        while !cursor.0.is_empty() {
            let (key_length, value_length) = (cursor.u32()?, cursor.u32()?);
            cursor.take(key_length)?;
            each(cursor.take(value_length)?)?;
            // HBase's version number for the cell, which Hudi leaves at zero.
            cursor.byte()?;
        }
        Ok(())
    })
}

fn protobuf_field<'a>(cursor: &mut AvroCursor<'a>) -> Decoded<&'a [u8]> {
    let (_tag, length) = (cursor.varint()?, cursor.varint()?);
    cursor.take(length)
}

/// Gives `each` the uncompressed content of every block of one kind.
fn blocks(file: &[u8], kind: &[u8], mut each: impl FnMut(&[u8]) -> Decoded<()>) -> Decoded<()> {
    let mut cursor = AvroCursor(file);
    while !cursor.0.starts_with(TRAILER) {
        let (marker, stored, length) = (cursor.take(kind.len())?, cursor.u32()?, cursor.u32()?);
        // The offset of the block before, and the kind and span of the checksums.
        cursor.take(13)?;
        let before_checksums = cursor.u32()?.checked_sub(HEADER_BYTES).ok_or(MALFORMED)?;
        let content = AvroCursor(cursor.take(stored)?).take(before_checksums)?;
        if marker != kind {
            continue;
        }
        if !content.starts_with(GZIP_MARKER) {
            each(content.get(..length as usize).ok_or(MALFORMED)?)?;
            continue;
        }
        let (mut plain, limit) = (Vec::new(), length.min(MAX_BLOCK_BYTES).into());
        let read = flate2::read::GzDecoder::new(content).take(limit).read_to_end(&mut plain);
        read.ok().filter(|read| *read == length as usize).ok_or(MALFORMED)?;
        each(&plain)?;
    }
    Ok(())
}
