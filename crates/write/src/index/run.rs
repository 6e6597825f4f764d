//! A run: the keys of some consecutive rows of one file, sorted, in small blocks.
//!
//! A block's entry is the length of the prefix that its key shares with the one before, the rest
//! of the key, the value, and the step from the position before. Each block's first key is kept
//! in the run's head, which stays in memory, so finding a key reads one block.

use std::ops::Range;

use arrow::array::{Array, BinaryArray};

use tarnfs_base::error::{Error, Result, err};
use tarnfs_base::varint;

use super::filter;
use crate::sort::{gallop, order_of};

/// A larger block shrinks the heads and lengthens the scan for a key.
const BLOCK_ENTRIES: usize = 96;

pub struct EncodedRun {
    pub rows: u64,
    pub head: Vec<u8>,
    /// The blocks, then the filter.
    pub body: Vec<u8>,
}

/// A run's head.
pub struct IndexRun {
    pub first_row: u64,
    /// Each block's first key, and after them the run's last.
    fences: BinaryArray,
    /// Where each block starts in the segment, then where the filter starts and ends.
    offsets: Vec<u64>,
}

impl EncodedRun {
    pub fn new(keys: &BinaryArray, values: &BinaryArray) -> Self {
        let rows = 0..keys.len();
        let mut run = if rows.clone().map(|row| keys.value(row)).is_sorted() {
            Self::in_order(keys, values, rows.clone())
        } else {
            Self::in_order(keys, values, order_of(&[keys]).into_iter().map(|(_, row)| row as usize))
        };
        run.body.extend(filter::build(rows.map(|row| keys.value(row))));
        varint::put(&mut run.head, run.body.len() as u64);
        run
    }

    fn in_order(
        keys: &BinaryArray,
        values: &BinaryArray,
        rows: impl Iterator<Item = usize>,
    ) -> Self {
        let mut body = Vec::with_capacity(keys.len() * 12 + values.value_data().len());
        let mut fences = Vec::new();
        let (mut last_key, mut last_row, mut entries) = (&[][..], 0, BLOCK_ENTRIES);
        for row in rows {
            let key = keys.value(row);
            // Equal keys share a block, so that one read finds them all.
            if entries >= BLOCK_ENTRIES && key != last_key {
                fences.push((key, body.len()));
                (last_key, last_row, entries) = (&[], 0, 0);
            }
            let shared = shared_prefix(key, last_key);
            varint::put(&mut body, shared as u64);
            put_bytes(&mut body, &key[shared..]);
            put_bytes(&mut body, values.value(row));
            let step = row as i64 - last_row as i64;
            varint::put(&mut body, varint::zigzag(step));
            (last_key, last_row, entries) = (key, row, entries + 1);
        }
        fences.push((last_key, body.len()));
        let mut head = Vec::new();
        varint::put(&mut head, keys.len() as u64);
        varint::put(&mut head, fences.len() as u64);
        for (key, offset) in fences {
            put_bytes(&mut head, key);
            varint::put(&mut head, offset as u64);
        }
        Self { rows: keys.len() as u64, head, body }
    }
}

impl IndexRun {
    /// Parses the heads of runs whose bodies follow one another from offset 0.
    pub fn parse_all(mut heads: &[u8]) -> Result<Vec<Self>> {
        let (mut runs, mut first_row, mut start) = (Vec::new(), 0, 0);
        while !heads.is_empty() {
            let rows = number(&mut heads)?;
            let (mut fences, mut offsets) = (Vec::new(), Vec::new());
            for _ in 0..number(&mut heads)? {
                fences.push(bytes(&mut heads)?);
                offsets.push(start + number(&mut heads)?);
            }
            start += number(&mut heads)?;
            offsets.push(start);
            runs.push(Self { first_row, fences: BinaryArray::from_iter_values(fences), offsets });
            first_row += rows;
        }
        Ok(runs)
    }

    pub fn size(&self) -> usize {
        self.fences.get_array_memory_size() + size_of_val(&self.offsets[..])
    }

    fn blocks(&self) -> usize {
        self.fences.len() - 1
    }

    pub fn block(&self, block: usize) -> Range<u64> {
        self.offsets[block]..self.offsets[block + 1]
    }

    pub fn all_blocks(&self) -> Range<u64> {
        self.offsets[0]..self.offsets[self.blocks()]
    }

    pub fn filter(&self) -> Range<u64> {
        self.block(self.blocks())
    }

    /// The part of some sorted keys that lies between the run's first key and its last.
    pub fn covered(&self, keys: &BinaryArray, among: Range<usize>) -> Range<usize> {
        let start = gallop(among.start, among.end, |row| keys.value(row) < self.fences.value(0));
        start..gallop(start, among.end, |row| keys.value(row) <= self.fences.value(self.blocks()))
    }

    /// For covered keys: the block where the first would be, which is not before `from`, and
    /// those of the keys that would be there too.
    pub fn block_of(
        &self,
        keys: &BinaryArray,
        among: Range<usize>,
        from: usize,
    ) -> (usize, Range<usize>) {
        let next = gallop(from + 1, self.blocks(), |block| {
            self.fences.value(block) <= keys.value(among.start)
        });
        let inside = |row| next == self.blocks() || keys.value(row) < self.fences.value(next);
        (next - 1, among.start..gallop(among.start + 1, among.end, inside))
    }
}

/// Calls `found` with the first of the sorted keys that equals an entry's, the entry's position
/// in its run, and its value. `key` is space to work in.
pub fn search_block(
    mut block: &[u8],
    keys: &BinaryArray,
    mut among: Range<usize>,
    key: &mut Vec<u8>,
    mut found: impl FnMut(usize, u64, &[u8]),
) -> Result<()> {
    // The entry before is never above the first key sought, and has `matched` bytes of it.
    let (mut position, mut matched) = (0u64, 0);
    while !block.is_empty() {
        let (shared, rest) = (number(&mut block)? as usize, bytes(&mut block)?);
        let (value, step) = (bytes(&mut block)?, number(&mut block)?);
        position = position.wrapping_add_signed(varint::unzigzag(step));
        if shared > matched {
            // It repeats the byte that put the entry before below the key.
            continue;
        }
        key.clear();
        key.extend_from_slice(&keys.value(among.start)[..shared]);
        key.extend_from_slice(rest);
        among.start = gallop(among.start, among.end, |row| keys.value(row) < &key[..]);
        if among.is_empty() {
            break;
        }
        matched = shared_prefix(key, keys.value(among.start));
        if matched == keys.value(among.start).len() {
            found(among.start, position, value);
        }
    }
    Ok(())
}

/// Neighbouring keys share most of their bytes, so they are compared eight at a time.
#[inline]
fn shared_prefix(a: &[u8], b: &[u8]) -> usize {
    let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    let whole = 8 * words.take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

#[inline]
fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    varint::put(out, bytes.len() as u64);
    // Most values are empty, and most keys differ in one last byte. A call to copy those costs more.
    match bytes {
        [] => {}
        [only] => out.push(*only),
        _ => out.extend_from_slice(bytes),
    }
}

#[inline]
fn number(from: &mut &[u8]) -> Result<u64> {
    varint::take(from).ok_or_else(damaged)
}

/// The compiler does not inline this unless it must, and a block's search is then much slower.
#[inline(always)]
fn bytes<'a>(from: &mut &'a [u8]) -> Result<&'a [u8]> {
    let len = number(from)?;
    from.split_off(..len as usize).ok_or_else(damaged)
}

#[cold]
pub fn damaged() -> Error {
    err!(Internal, "a segment of the key index cannot be decoded")
}
