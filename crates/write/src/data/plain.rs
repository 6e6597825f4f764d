//! The kinds of value that our column encoder takes, and their bytes in Parquet's PLAIN encoding.

use std::hash::Hash;

pub trait PlainValue: Copy + Ord + Hash {
    /// The least and the greatest.
    fn bounds(values: &[Self]) -> Option<(Self, Self)> {
        let first = *values.first()?;
        Some(values.iter().fold((first, first), |(min, max), it| (min.min(*it), max.max(*it))))
    }

    fn plain_len(self) -> usize;
    fn put_plain(values: &[Self], out: &mut Vec<u8>);
}

macro_rules! integer_value {
    ($($integer:ty),+) => {$(
        impl PlainValue for $integer {
            fn plain_len(self) -> usize {
                size_of::<Self>()
            }

            fn put_plain(values: &[Self], out: &mut Vec<u8>) {
                out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
        }
    )+};
}

integer_value!(i32, i64);

impl PlainValue for &[u8] {
    fn bounds(values: &[Self]) -> Option<(Self, Self)> {
        // Most text differs from a bound in its first byte, which spares a call.
        let is_below = |a: Self, b: Self| a.first().cmp(&b.first()).then_with(|| a.cmp(b)).is_lt();
        let first = *values.first()?;
        let (mut min, mut max) = (first, first);
        for value in values {
            if is_below(value, min) {
                min = value;
            } else if is_below(max, value) {
                max = value;
            }
        }
        Some((min, max))
    }

    fn plain_len(self) -> usize {
        size_of::<u32>() + self.len()
    }

    fn put_plain(values: &[Self], out: &mut Vec<u8>) {
        out.reserve(values.iter().map(|value| value.plain_len()).sum());
        for value in values {
            out.extend((value.len() as u32).to_le_bytes());
            out.extend_from_slice(value);
        }
    }
}

/// A decimal that is stored as a fixed number of bytes, the highest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FixedDecimal {
    pub unscaled: i128,
    /// From 1 to [`FixedDecimal::MAX_BYTES`].
    pub bytes: usize,
}

impl FixedDecimal {
    pub const MAX_BYTES: usize = size_of::<i128>();

    pub fn from_bytes(stored: &[u8]) -> Self {
        let sign = stored.first().map_or(0, |byte| i128::from(byte.cast_signed() >> 7));
        let unscaled = stored.iter().fold(sign, |high, byte| high << 8 | i128::from(*byte));
        Self { unscaled, bytes: stored.len() }
    }
}

impl PlainValue for FixedDecimal {
    fn plain_len(self) -> usize {
        self.bytes
    }

    fn put_plain(values: &[Self], out: &mut Vec<u8>) {
        for value in values {
            // Copying all sixteen bytes and cutting back is faster than a copy of varying length.
            let unused = Self::MAX_BYTES - value.bytes;
            out.extend_from_slice(&(value.unscaled << (8 * unused)).to_be_bytes());
            out.truncate(out.len() - unused);
        }
    }
}

impl From<FixedDecimal> for i128 {
    fn from(value: FixedDecimal) -> Self {
        value.unscaled
    }
}
