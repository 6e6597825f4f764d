//! Writes an HFile of version 3, uncompressed and with one level of index.
//!
//! Hudi reads these with HBase's code up to 0.14, and with its own since. Both need the data blocks,
//! an index of them, an index of the meta blocks even if there are none, the file's information and
//! a trailer.

use std::collections::BTreeMap;

use tarnfs_base::error::{Result, err};
use tarnfs_base::varint;

use super::int;
use crate::wire::hfile::{DATA, FILE_INFORMATION, HEADER_BYTES, TRAILER};

const ROOT_INDEX: &[u8] = b"IDXROOT2";
const BLOCK_BYTES: usize = 64 << 10;
const BYTES_PER_CHECKSUM: usize = 16 << 10;
const TRAILER_BYTES: usize = 4096;
const FORMAT_VERSION: u32 = 3;
const NO_COMPRESSION: usize = 2;

/// `schema` is the Avro schema of the values, of which there must be at least one.
pub fn write(entries: &BTreeMap<String, Vec<u8>>, schema: &str) -> Result<Vec<u8>> {
    let (mut file, mut index, mut cells, mut starts) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let (mut first_key, mut last_key) = (Vec::new(), Vec::new());
    for (place, (row, value)) in entries.iter().enumerate() {
        last_key = cell_key(row)?;
        if cells.is_empty() {
            first_key.clone_from(&last_key);
        }
        // The last byte is the cell's version number.
        cells.extend(
            [&int(last_key.len())?, &int(value.len())?, &last_key[..], value, &[0]].concat(),
        );
        if cells.len() >= BLOCK_BYTES || place + 1 == entries.len() {
            let start =
                put_block(&mut file, DATA, &std::mem::take(&mut cells), starts.last().copied())?;
            let size = int(file.len() - start)?;
            index.extend(
                [
                    &(start as u64).to_be_bytes()[..],
                    &size,
                    &hadoop_length(first_key.len()),
                    &first_key,
                ]
                .concat(),
            );
            starts.push(start);
        }
    }
    let index_start = put_block(&mut file, ROOT_INDEX, &index, None)?;
    put_block(&mut file, ROOT_INDEX, &[], None)?;
    let information_start =
        put_block(&mut file, FILE_INFORMATION, &information(&last_key, schema)?, None)?;
    let [first, last] = [starts.first(), starts.last()].map(|start| start.copied().unwrap_or(0));
    // The fields of HBase's `FileTrailerProto`, by number.
    let fields = [
        (1, information_start),
        (2, index_start),
        (3, index.len()),
        (4, file.len()),
        (5, starts.len()),
        (6, 0),
        (7, entries.len()),
        (8, 1),
        (9, first),
        (10, last),
        (12, NO_COMPRESSION),
    ];
    let mut message = Vec::new();
    fields
        .into_iter()
        .flat_map(|(number, value)| [number << 3, value as u64])
        .for_each(|it| varint::put(&mut message, it));
    let mut trailer = [TRAILER, &delimited(&message)].concat();
    trailer.resize(TRAILER_BYTES - 4, 0);
    Ok([&file, &trailer, &FORMAT_VERSION.to_be_bytes()[..]].concat())
}

/// A row's key with no column, the latest timestamp, and the type of a put.
fn cell_key(row: &str) -> Result<Vec<u8>> {
    let length =
        i16::try_from(row.len()).map_err(|_| err!(Limit, "a partition's path is over 32 KiB"))?;
    Ok([&length.to_be_bytes(), row.as_bytes(), &[0], &i64::MAX.to_be_bytes(), &[4]].concat())
}

/// Gives where the block starts. Its checksums are of the kind that are all zero.
fn put_block(
    file: &mut Vec<u8>,
    kind: &[u8],
    content: &[u8],
    previous: Option<usize>,
) -> Result<usize> {
    let (start, checked) = (file.len(), HEADER_BYTES as usize + content.len());
    let checksums = vec![0; checked.div_ceil(BYTES_PER_CHECKSUM) * 4];
    let previous = previous.map_or(-1, |start| start as i64).to_be_bytes();
    let sizes = [int(content.len() + checksums.len())?, int(content.len())?].concat();
    file.extend(
        [
            kind,
            &sizes,
            &previous,
            &[0],
            &int(BYTES_PER_CHECKSUM)?,
            &int(checked)?,
            content,
            &checksums,
        ]
        .concat(),
    );
    Ok(start)
}

fn information(last_key: &[u8], schema: &str) -> Result<Vec<u8>> {
    let entries: [(&str, &[u8]); 7] = [
        ("KEY_VALUE_VERSION", &int(1)?),
        ("MAX_MEMSTORE_TS_KEY", &[0; 8]),
        ("hfile.AVG_KEY_LEN", &int(last_key.len())?),
        ("hfile.AVG_VALUE_LEN", &int(0)?),
        ("hfile.CREATE_TIME_TS", &[0; 8]),
        ("hfile.LASTKEY", last_key),
        ("schema", schema.as_bytes()),
    ];
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2], &delimited(bytes)[..]].concat();
    let pairs = entries
        .map(|(name, value)| field(1, &[field(1, name.as_bytes()), field(2, value)].concat()));
    Ok([b"PBUF", &delimited(&pairs.concat())[..]].concat())
}

/// Bytes behind their length, as in a protocol buffer.
fn delimited(bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    varint::put(&mut out, bytes.len() as u64);
    out.extend_from_slice(bytes);
    out
}

/// A length of up to 16 bits as Hadoop writes numbers: one byte, or how many follow and then those.
fn hadoop_length(length: usize) -> Vec<u8> {
    match (length as u16).to_be_bytes() {
        [0, low @ 0..0x80] => vec![low],
        [0, low] => vec![0x8f, low],
        [high, low] => vec![0x8e, high, low],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::hfile;

    #[test]
    fn values_in_many_blocks_read_back_in_order() {
        let entries =
            (0..100_u8).map(|number| (format!("{number:0300}"), vec![number; 5000])).collect();
        let (file, mut values) = (write(&entries, "\"bytes\"").unwrap(), Vec::new());
        hfile::values(&file, |value| {
            values.push(value.to_vec());
            Ok(())
        })
        .unwrap();
        assert!(entries.values().eq(&values));
        assert_eq!(hfile::schema(&file).unwrap(), b"\"bytes\"");
    }
}
