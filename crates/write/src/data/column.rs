//! Encodes a chunk of a top-level column of numbers or text.
//!
//! Encoding is most of a load's and a compaction's time. The parquet crate's writer works a value
//! at a time through levels, statistics and a hash table. With the whole chunk at hand, each of
//! those is one tight pass, and a dictionary that will not pay is abandoned before any page uses it.

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, NullBufferBuilder};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{
    ArrowNativeType, ByteArrayType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type,
    Int32Type, Int64Type, LargeBinaryType, Time64MicrosecondType, TimeUnit,
    TimestampMicrosecondType, TimestampNanosecondType, Utf8Type,
};
use parquet::basic::{LogicalType, Type as Physical};
use parquet::data_type::ByteArray;
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::schema::types::ColumnDescriptor;

use tarnfs_base::error::Result;
use tarnfs_table::parquet_file::ChunkBoundRows;

use super::dictionary::Dictionary;
use super::pages::{EncodedChunk, EncodedPages, PAGE_BYTES, PageDestination, put_indexes};
use super::plain::{FixedDecimal, PlainValue};

pub const PAGE_ROWS: usize = 16 << 10;
/// Longer bounds of text are cut, as the parquet crate cuts them.
const BOUND_BYTES: usize = 64;
/// An upper bound that cannot be cut is left out past this length.
const MAX_BOUND_BYTES: usize = 4 << 10;

pub type Encoder = fn(&PageDestination, &[&ArrayRef]) -> Result<EncodedChunk>;

/// `None` for the types that are left to the parquet crate.
pub fn encoder(of: &DataType, stored: &ColumnDescriptor) -> Option<Encoder> {
    use DataType::*;
    let is_fixed_decimal = matches!(stored.logical_type_ref(), Some(LogicalType::Decimal { .. }))
        && (1..=FixedDecimal::MAX_BYTES as i32).contains(&stored.type_length());
    Some(match (of, stored.physical_type()) {
        (Int32, _) => |to, from| ints(to, numbers::<Int32Type, _>(from, |value| value)),
        (Date32, _) => |to, from| ints(to, numbers::<Date32Type, _>(from, |value| value)),
        (Int64, _) => longs_of::<Int64Type>,
        (Time64(TimeUnit::Microsecond), _) => longs_of::<Time64MicrosecondType>,
        (Timestamp(TimeUnit::Microsecond, _), _) => longs_of::<TimestampMicrosecondType>,
        (Timestamp(TimeUnit::Nanosecond, _), _) => longs_of::<TimestampNanosecondType>,
        (Decimal128(..), Physical::INT32) => {
            |to, from| ints(to, numbers::<Decimal128Type, _>(from, |value| value as i32))
        }
        (Decimal128(..), Physical::INT64) => {
            |to, from| longs(to, numbers::<Decimal128Type, _>(from, |value| value as i64))
        }
        (Decimal128(..), Physical::FIXED_LEN_BYTE_ARRAY) if is_fixed_decimal => |to, from| {
            let bytes = to.column.type_length() as usize;
            let fixed = |unscaled| FixedDecimal { unscaled, bytes };
            fixed_decimals(to, numbers::<Decimal128Type, _>(from, fixed))
        },
        (FixedSizeBinary(_), _) if is_fixed_decimal => |to, from| {
            let chunk = ChunkValues::gather(from, |array, values| {
                let stored = array.as_fixed_size_binary().iter().flatten();
                values.extend(stored.map(FixedDecimal::from_bytes));
            });
            fixed_decimals(to, chunk)
        },
        (Float32, _) => floats,
        (Float64, _) => doubles,
        (Utf8, _) => text::<Utf8Type>,
        (LargeBinary, _) => text::<LargeBinaryType>,
        _ => return None,
    })
}

/// A chunk's values without its nulls, and which rows they belong to.
struct ChunkValues<V> {
    values: Vec<V>,
    nulls: Option<NullBuffer>,
}

fn numbers<T: ArrowPrimitiveType, V>(
    arrays: &[&ArrayRef],
    convert: impl Fn(T::Native) -> V,
) -> ChunkValues<V> {
    ChunkValues::gather(arrays, |array, values| match array.as_primitive::<T>() {
        array if array.null_count() == 0 => {
            values.extend(array.values().iter().map(|value| convert(*value)))
        }
        array => values.extend(array.iter().flatten().map(&convert)),
    })
}

fn longs_of<T: ArrowPrimitiveType<Native = i64>>(
    to: &PageDestination,
    from: &[&ArrayRef],
) -> Result<EncodedChunk> {
    longs(to, numbers::<T, _>(from, |value| value))
}

fn ints(column: &PageDestination, chunk: ChunkValues<i32>) -> Result<EncodedChunk> {
    let (pages, bounds) = chunk.integer_pages(column)?;
    pages.finish(Statistics::Int32(chunk.statistics(bounds)), chunk.rows_with(bounds))
}

fn longs(column: &PageDestination, chunk: ChunkValues<i64>) -> Result<EncodedChunk> {
    let (pages, bounds) = chunk.integer_pages(column)?;
    pages.finish(Statistics::Int64(chunk.statistics(bounds)), chunk.rows_with(bounds))
}

fn fixed_decimals(
    column: &PageDestination,
    chunk: ChunkValues<FixedDecimal>,
) -> Result<EncodedChunk> {
    let (pages, bounds) = chunk.integer_pages(column)?;
    let stored = |value| {
        let mut bytes = Vec::new();
        FixedDecimal::put_plain(&[value], &mut bytes);
        bytes.into()
    };
    let statistics = chunk.statistics(bounds.map(|(min, max)| (stored(min), stored(max))));
    pages.finish(Statistics::FixedLenByteArray(statistics), chunk.rows_with(bounds))
}

fn floats(column: &PageDestination, arrays: &[&ArrayRef]) -> Result<EncodedChunk> {
    let chunk = numbers::<Float32Type, _>(arrays, |value| value.to_bits() as i32);
    let bounds = float_bounds(chunk.values.iter().map(|bits| f32::from_bits(*bits as u32).into()));
    let statistics = chunk.statistics(bounds.map(|(min, max)| (min as f32, max as f32)));
    chunk
        .pages(column, Dictionary::hashed(&chunk.values).as_ref())?
        .finish(Statistics::Float(statistics), None)
}

fn doubles(column: &PageDestination, arrays: &[&ArrayRef]) -> Result<EncodedChunk> {
    let chunk = numbers::<Float64Type, _>(arrays, |value| value.to_bits() as i64);
    let bounds = float_bounds(chunk.values.iter().map(|bits| f64::from_bits(*bits as u64)));
    let statistics = Statistics::Double(chunk.statistics(bounds));
    chunk.pages(column, Dictionary::hashed(&chunk.values).as_ref())?.finish(statistics, None)
}

/// As Parquet asks: NaN is no bound, and a zero bound covers both zeros.
fn float_bounds(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    let nothing = (f64::INFINITY, f64::NEG_INFINITY);
    let (min, max) = values.fold(nothing, |(min, max), value| (min.min(value), max.max(value)));
    (min <= max)
        .then_some((if min == 0.0 { -0.0 } else { min }, if max == 0.0 { 0.0 } else { max }))
}

fn text<T: ByteArrayType>(column: &PageDestination, arrays: &[&ArrayRef]) -> Result<EncodedChunk> {
    let chunk = ChunkValues::gather(arrays, |array, values: &mut Vec<&[u8]>| {
        let array = array.as_bytes::<T>();
        if array.null_count() > 0 {
            return values.extend(array.iter().flatten().map(AsRef::<[u8]>::as_ref));
        }
        let (bytes, ends) = (array.value_data(), array.value_offsets().windows(2));
        values.extend(ends.map(|ends| &bytes[ends[0].as_usize()..ends[1].as_usize()]));
    });
    let dictionary = Dictionary::of_text(&chunk.values);
    let exact = PlainValue::bounds(dictionary.as_ref().map_or(&chunk.values, |it| &it.entries));
    let cut = exact.and_then(|(min, max)| Some((lower_bound(min), upper_bound(max)?)));
    let (min_is_exact, max_is_exact) = exact
        .zip(cut.as_ref())
        .map_or((false, false), |(exact, cut)| (exact.0 == cut.0, exact.1 == cut.1));
    let statistics =
        chunk.statistics(cut.map(|(min, max)| (ByteArray::from(min), ByteArray::from(max))));
    let statistics = statistics.with_min_is_exact(min_is_exact).with_max_is_exact(max_is_exact);
    let bound_rows = chunk.rows_with(exact.filter(|_| min_is_exact && max_is_exact));
    chunk.pages(column, dictionary.as_ref())?.finish(Statistics::ByteArray(statistics), bound_rows)
}

/// A prefix that does not end inside a UTF-8 character.
fn lower_bound(min: &[u8]) -> Vec<u8> {
    let starts_character = |end: &usize| min.get(*end).is_none_or(|byte| byte & 0xc0 != 0x80);
    min[..(0..=min.len().min(BOUND_BYTES)).rfind(starts_character).unwrap_or(0)].to_vec()
}

/// A prefix whose last byte, an ASCII character, is raised by one.
fn upper_bound(max: &[u8]) -> Option<Vec<u8>> {
    let raisable = || max.iter().take(BOUND_BYTES).rposition(|byte| *byte < 0x7f);
    match (max.len() > BOUND_BYTES).then(raisable).flatten() {
        Some(last) => Some([&max[..last], &[max[last] + 1]].concat()),
        None => (max.len() <= MAX_BOUND_BYTES).then(|| max.to_vec()),
    }
}

impl<V> ChunkValues<V> {
    fn gather<'a>(arrays: &[&'a ArrayRef], append: impl Fn(&'a ArrayRef, &mut Vec<V>)) -> Self {
        let rows = arrays.iter().map(|array| array.len()).sum();
        let (mut values, mut nulls) = (Vec::with_capacity(rows), NullBufferBuilder::new(rows));
        for array in arrays {
            append(array, &mut values);
            match array.nulls() {
                Some(own) => nulls.append_buffer(own),
                None => nulls.append_n_non_nulls(array.len()),
            }
        }
        Self { values, nulls: nulls.finish() }
    }

    fn statistics<B>(&self, bounds: Option<(B, B)>) -> ValueStatistics<B> {
        let (min, max) = bounds.unzip();
        let nulls = self.nulls.as_ref().map_or(0, NullBuffer::null_count);
        ValueStatistics::new(min, max, None, Some(nulls as u64), false)
    }
}

impl<V: PlainValue> ChunkValues<V> {
    fn rows_with(&self, bounds: Option<(V, V)>) -> Option<ChunkBoundRows> {
        let has_nulls = self.nulls.as_ref().is_some_and(|nulls| nulls.null_count() > 0);
        let rows = |bound: V| {
            let is_it = |value: &V| *value == bound;
            let (first, last) =
                (self.values.iter().position(is_it)?, self.values.iter().rposition(is_it)?);
            Some([first as u32, last as u32])
        };
        let (min, max) = bounds.filter(|_| !has_nulls)?;
        Some([rows(min)?, rows(max)?])
    }

    fn integer_pages<'a>(
        &'a self,
        column: &'a PageDestination,
    ) -> Result<(EncodedPages<'a>, Option<(V, V)>)>
    where
        V: Into<i128>,
    {
        let bounds = V::bounds(&self.values);
        let dictionary = bounds.and_then(|bounds| Dictionary::of_integers(&self.values, bounds));
        Ok((self.pages(column, dictionary.as_ref())?, bounds))
    }

    fn pages<'a>(
        &'a self,
        column: &'a PageDestination,
        dictionary: Option<&Dictionary<V>>,
    ) -> Result<EncodedPages<'a>> {
        let mut pages = EncodedPages::new(column, self.nulls.as_ref())?;
        if let Some(Dictionary { entries, .. }) = dictionary {
            pages.dictionary(entries.len(), |out| V::put_plain(entries, out))?;
        }
        let total = self.nulls.as_ref().map_or(self.values.len(), NullBuffer::len);
        let (mut row, mut value, mut rows) = (0, 0, PAGE_ROWS);
        while row < total {
            rows = rows.min(total - row);
            let nulls = self.nulls.as_ref().map_or(0, |nulls| nulls.slice(row, rows).null_count());
            let values = value..value + rows - nulls;
            let plain = &self.values[values.clone()];
            let too_long =
                || plain.iter().map(|value| value.plain_len()).sum::<usize>() > PAGE_BYTES;
            if dictionary.is_none() && rows > 1 && too_long() {
                rows /= 2;
                continue;
            }
            pages.data(rows, |out| match dictionary {
                Some(words) => {
                    put_indexes(out, &words.indexes[values.clone()], words.entries.len())
                }
                None => V::put_plain(plain, out),
            })?;
            (row, value, rows) = (row + rows, values.end, PAGE_ROWS.min(rows * 2));
        }
        Ok(pages)
    }
}
