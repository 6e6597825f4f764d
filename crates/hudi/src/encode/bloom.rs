//! The bloom filter and the range of a base file's record keys, which Hudi's bloom index reads.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const HASHES: u32 = 5;
/// A filter starts at this size, which is a power of two, and is halved until it suits its keys.
const MOST_BYTES: usize = 1 << 20;
const LEAST_BYTES: usize = 64;
/// With five hashes, at most one absent key in 700 then seems to be present.
const BYTES_PER_KEY: usize = 2;

pub struct KeySummary {
    bits: Vec<u8>,
    keys: usize,
    /// The least and the greatest key, as Java orders text.
    range: Option<(String, String)>,
}

impl KeySummary {
    pub fn new() -> Self {
        Self { bits: vec![0; MOST_BYTES], keys: 0, range: None }
    }

    pub fn add(&mut self, key: &str) {
        let mut hash = 0;
        for _ in 0..HASHES {
            hash = murmur(key.as_bytes(), hash);
            let bit = hash.cast_signed().unsigned_abs() as usize % (MOST_BYTES * 8);
            self.bits[bit / 8] |= 1 << (bit % 8);
        }
        self.keys += 1;
        let (least, greatest) = self.range.get_or_insert_with(|| (key.to_owned(), key.to_owned()));
        let precedes = |a: &str, b: &str| {
            if key.is_ascii() { a < b } else { a.encode_utf16().lt(b.encode_utf16()) }
        };
        if precedes(key, least) {
            key.clone_into(least);
        } else if precedes(greatest, key) {
            key.clone_into(greatest);
        }
    }

    /// The entries for the file's footer.
    pub fn footer(self) -> Vec<(&'static str, String)> {
        const VERSION: i32 = -1;
        const MURMUR: u8 = 1;
        let size = self
            .keys
            .saturating_mul(BYTES_PER_KEY)
            .clamp(LEAST_BYTES, MOST_BYTES)
            .next_power_of_two();
        let mut bits = vec![0; size];
        for part in self.bits.chunks(size) {
            bits.iter_mut().zip(part).for_each(|(all, some)| *all |= some);
        }
        let count = (size as u32 * 8).to_be_bytes();
        let filter =
            [&VERSION.to_be_bytes()[..], &HASHES.to_be_bytes(), &[MURMUR], &count, &bits].concat();
        let mut entries = vec![
            ("org.apache.hudi.bloomfilter", BASE64_STANDARD.encode(filter)),
            ("hoodie_bloom_filter_type_code", "SIMPLE".to_owned()),
        ];
        if let Some((least, greatest)) = self.range {
            entries.extend([("hoodie_min_record_key", least), ("hoodie_max_record_key", greatest)]);
        }
        entries
    }
}

/// MurmurHash2 as Hadoop has it, which takes the last few bytes in the other order, and with signs.
fn murmur(bytes: &[u8], seed: u32) -> u32 {
    const MIX: u32 = 0x5bd1_e995;
    let (words, rest) = bytes.as_chunks::<4>();
    let mut hash = words.iter().fold(seed ^ bytes.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MIX);
        hash.wrapping_mul(MIX) ^ (word ^ word >> 24).wrapping_mul(MIX)
    });
    if !rest.is_empty() {
        let signed = rest
            .iter()
            .rev()
            .zip([0, 8, 16])
            .map(|(byte, shift)| i32::from(byte.cast_signed()) << shift);
        hash = signed.fold(hash, |hash, part| hash ^ part.cast_unsigned()).wrapping_mul(MIX);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MIX);
    hash ^ hash >> 15
}
