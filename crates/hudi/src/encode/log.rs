//! The blocks of a log file.

use tarnfs_base::error::Result;
use tarnfs_base::varint;

use super::{int, put_bytes, put_long};
use crate::wire::frames::MARKER;

/// Hudi's numbers for the kinds of block.
const DELETE: u32 = 1;
const AVRO: u32 = 3;
const HFILE: u32 = 4;
/// The first table version whose every reader knows deletes in Avro.
const AVRO_DELETES: u32 = 6;

/// Encoded records on their way into one block.
#[derive(Default)]
pub struct AvroRecords {
    count: usize,
    bytes: Vec<u8>,
}

impl AvroRecords {
    pub fn push(&mut self, encode: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let start = self.bytes.len() + 4;
        self.bytes.resize(start, 0);
        encode(&mut self.bytes)?;
        let length = int(self.bytes.len() - start)?;
        self.bytes[start - 4..start].copy_from_slice(&length);
        self.count += 1;
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn into_block(self, instant: &str, schema: &str) -> Result<Vec<u8>> {
        block(AVRO, instant, Some(schema), &[&int(3)?, &int(self.count)?, &self.bytes])
    }
}

pub fn hfile_block(instant: &str, schema: &str, hfile: &[u8]) -> Result<Vec<u8>> {
    block(HFILE, instant, Some(schema), &[hfile])
}

/// Deletes keys whatever their ordering values. The planner has already compared those.
pub fn delete_block(
    table_version: u32,
    instant: &str,
    partition: &str,
    keys: &[&str],
) -> Result<Vec<u8>> {
    let (version, list) = match table_version {
        AVRO_DELETES.. => (3, avro_deletes(partition, keys)),
        _ => (1, kryo_deletes(partition, keys)),
    };
    block(DELETE, instant, None, &[&int(version)?, &int(list.len())?, &list])
}

fn block(kind: u32, instant: &str, schema: Option<&str>, content: &[&[u8]]) -> Result<Vec<u8>> {
    // The keys are positions in Hudi's `HeaderMetadataType`.
    let entries: Vec<_> =
        [(0, instant)].into_iter().chain(schema.map(|schema| (2, schema))).collect();
    let mut header = [int(1)?, kind.to_be_bytes(), int(entries.len())?].concat();
    for (key, text) in entries {
        header.extend([&int(key)?, &int(text.len())?, text.as_bytes()].concat());
    }
    let size: usize = content.iter().map(|part| part.len()).sum();
    let (long, empty_footer) = (|number: usize| (number as u64).to_be_bytes(), int(0)?);
    let length = header.len() + 8 + size + empty_footer.len() + 8;
    let (opening, size, closing) = (long(length), long(size), long(length + MARKER.len()));
    let parts: [&[&[u8]]; 3] =
        [&[MARKER, &opening, &header, &size], content, &[&empty_footer, &closing]];
    Ok(parts.concat().concat())
}

/// A `HoodieDeleteRecordList`.
fn avro_deletes(partition: &str, keys: &[&str]) -> Vec<u8> {
    const INT_ORDERING: i64 = 2;
    let mut out = Vec::new();
    put_long(&mut out, keys.len() as i64);
    for key in keys {
        for text in [key, &partition] {
            put_long(&mut out, 1);
            put_bytes(&mut out, text.as_bytes());
        }
        // The int 0 stands for no ordering value.
        [INT_ORDERING, 0].into_iter().for_each(|number| put_long(&mut out, number));
    }
    out.extend((!keys.is_empty()).then_some(0));
    out
}

/// An array of `HoodieKey`, as `wire::kryo` describes.
fn kryo_deletes(partition: &str, keys: &[&str]) -> Vec<u8> {
    const CLASS: &str = "org.apache.hudi.common.model.HoodieKey";
    const BY_NAME: u8 = 1;
    const NEW_OBJECT: u8 = 1;
    let mut out = vec![BY_NAME, 0];
    kryo_text(&mut out, &format!("[L{CLASS};"));
    out.push(NEW_OBJECT);
    varint::put(&mut out, keys.len() as u64 + 1);
    for (place, key) in keys.iter().enumerate() {
        out.extend([BY_NAME, 1]);
        if place == 0 {
            kryo_text(&mut out, CLASS);
        }
        out.push(NEW_OBJECT);
        for text in [partition, key] {
            out.push(NEW_OBJECT);
            kryo_text(&mut out, text);
        }
    }
    out
}

fn kryo_text(out: &mut Vec<u8>, text: &str) {
    let count = text.encode_utf16().count() as u64 + 1;
    out.push(0x80 | u8::from(count >= 0x40) << 6 | count as u8 & 0x3f);
    if count >= 0x40 {
        varint::put(out, count >> 6);
    }
    for unit in text.encode_utf16() {
        let six_bits = |shift: u16| 0x80 | (unit >> shift) as u8 & 0x3f;
        match unit {
            0..0x80 => out.push(unit as u8),
            0x80..0x800 => out.extend([0xc0 | (unit >> 6) as u8, six_bits(0)]),
            _ => out.extend([0xe0 | (unit >> 12) as u8, six_bits(6), six_bits(0)]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{deletes, frames};

    #[test]
    fn deleted_keys_read_back_in_both_encodings() {
        let long = "k".repeat(9000);
        let keys = ["1", "é北😀", &long];
        for version in [5, 6] {
            let (file, mut read) = (delete_block(version, "7", "p=1", &keys).unwrap(), Vec::new());
            let block = frames::blocks(&file).next().unwrap();
            assert_eq!((block.kind, block.instant), (frames::LogBlockKind::Delete, Some("7")));
            deletes::read(block.content, &mut |delete| read.push(delete.key)).unwrap();
            assert_eq!(read, keys.map(str::as_bytes));
        }
    }
}
