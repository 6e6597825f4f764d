//! Deletion vectors, and the Puffin files that hold them.

use bytes::Bytes;
use roaring::RoaringTreemap;
use serde_json::{Value as Json, json};

use crate::error::{Result, bail, err};

const FILE_MAGIC: &[u8] = b"PFA1";
const VECTOR_MAGIC: [u8; 4] = [0xd1, 0xd3, 0x39, 0x64];
/// The field id of the `_pos` metadata column.
const ROW_POSITION_FIELD: i32 = 2_147_483_645;

/// A vector is its length, the magic and a portable 64-bit Roaring bitmap, then their checksum.
pub(super) fn decode_vector(blob: &[u8]) -> Result<RoaringTreemap> {
    let damaged = || err!(Corrupt, "does not hold a deletion vector where its manifest says");
    let (length, rest) = blob.split_first_chunk().ok_or_else(damaged)?;
    let (body, checksum) = rest.split_last_chunk().ok_or_else(damaged)?;
    let bitmap = body.strip_prefix(&VECTOR_MAGIC).ok_or_else(damaged)?;
    if u32::from_be_bytes(*length) as usize != body.len()
        || u32::from_be_bytes(*checksum) != crc32fast::hash(body)
    {
        bail!(Corrupt, "has a deletion vector that fails its checksum");
    }
    RoaringTreemap::deserialize_from(bitmap).map_err(|_| damaged())
}

/// Builds a Puffin file in memory.
pub(super) struct Writer {
    file: Vec<u8>,
    blobs: Vec<Json>,
}

impl Writer {
    pub fn new() -> Self {
        Self { file: FILE_MAGIC.to_vec(), blobs: Vec::new() }
    }

    /// Returns the vector's offset and length.
    pub fn add(&mut self, data_file: &str, positions: &RoaringTreemap) -> Result<(i64, i64)> {
        let mut body = VECTOR_MAGIC.to_vec();
        positions.serialize_into(&mut body)?;
        let Ok(length) = i32::try_from(body.len()) else {
            bail!(Limit, "the deletion vector of {data_file} would be over 2 GiB");
        };
        let offset = self.file.len() as i64;
        self.file.extend(length.to_be_bytes());
        self.file.extend_from_slice(&body);
        self.file.extend(crc32fast::hash(&body).to_be_bytes());
        let length = self.file.len() as i64 - offset;
        self.blobs.push(json!({
            "type": "deletion-vector-v1",
            "fields": [ROW_POSITION_FIELD],
            // Both are inherited from the manifest.
            "snapshot-id": -1,
            "sequence-number": -1,
            "offset": offset,
            "length": length,
            "properties": {"referenced-data-file": data_file, "cardinality": positions.len().to_string()},
        }));
        Ok((offset, length))
    }

    pub fn finish(mut self) -> Bytes {
        let footer =
            json!({"blobs": self.blobs, "properties": {"created-by": "tarnfs"}}).to_string();
        let (length, no_flags) = ((footer.len() as u32).to_le_bytes(), [0; 4]);
        self.file.extend([FILE_MAGIC, footer.as_bytes(), &length, &no_flags, FILE_MAGIC].concat());
        self.file.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_reads_back_and_any_flipped_byte_is_refused() {
        let positions = RoaringTreemap::from_iter([0, 7, 1 << 33]);
        let mut writer = Writer::new();
        let (offset, length) = writer.add("/t/f", &positions).unwrap();
        let blob = writer.finish()[offset as usize..][..length as usize].to_vec();
        assert_eq!(decode_vector(&blob).unwrap(), positions);
        for index in 0..blob.len() {
            let mut flipped = blob.clone();
            flipped[index] ^= 1;
            assert!(decode_vector(&flipped).is_err(), "byte {index}");
        }
    }
}
