//! Turns a stored page into a version 1 page of a view's type, one page at a time.
//!
//! Levels and dictionary indexes stay as they are. Other values become PLAIN, and then change
//! type one by one. Each step lengthens a page by at most a known share or a known number of bits
//! a value, so a chunk's slot can be sized from the footer, as a filtered chunk's is.

use arrow::datatypes::TimeUnit;
use bytes::Bytes;
use chrono_tz::Tz;
use parquet::basic::{self, Type as Physical};
use parquet::data_type::{
    BoolType, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, FloatType, Int32Type,
    Int64Type, Int96Type,
};
use parquet::encodings::decoding::get_decoder;
use parquet::encodings::encoding::get_encoder;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::ColumnDescPtr;

use tarnfs_base::error::{Result, bail, contain_panic};

use crate::chunk::shape_of;
use crate::hive_form::{INT96_LEN, int96, rebase_int96};
use crate::page::{ColumnShape, DataPage, Encoding, PageHeader, PageKind, Width};

/// A converted page is held in memory, and its header counts its bytes in 32 bits.
const MAX_PAGE: u64 = 1 << 30;
/// Far above any real chunk, and low enough that no sum of slots overflows.
const MAX_BOUND: u64 = 1 << 40;
/// How many values are decoded at once.
const BATCH: usize = 4096;

/// What happens to each value of a stored column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Conversion {
    Unchanged,
    IntToLong,
    FloatToDouble,
    /// An integer or fixed-length bytes become this many big-endian bytes.
    Decimal(usize),
    /// A decimal of fixed-length bytes becomes an integer of this many.
    DecimalToInteger(usize),
    /// A count of this unit since 1970 becomes INT96.
    Timestamp(TimeUnit),
    /// INT96 in the Julian calendar, written in this zone, moves to the Gregorian one.
    JulianInt96(Tz),
    /// Fixed-length bytes get their length in front.
    AddLength,
}

impl Conversion {
    /// The shape of the converted pages.
    pub fn shape(self, stored: ColumnShape) -> ColumnShape {
        let width = match self {
            Self::Unchanged | Self::JulianInt96(_) => stored.width,
            Self::IntToLong | Self::FloatToDouble => Width::Bytes(8),
            Self::Decimal(len) | Self::DecimalToInteger(len) => Width::Bytes(len),
            Self::Timestamp(_) => Width::Bytes(INT96_LEN),
            Self::AddLength => Width::Prefixed,
        };
        ColumnShape { width, ..stored }
    }

    /// The bytes of one PLAIN value, stored and converted, where the stored length is fixed.
    fn lengths(self, column: &ColumnDescPtr) -> Option<(usize, usize)> {
        let stored = shape_of(column).ok()?;
        let Width::Bytes(from) = stored.width else { return None };
        Some((from, if let Width::Bytes(to) = self.shape(stored).width { to } else { from + 4 }))
    }

    /// Whether [`Conversion::bound`] holds. DELTA_BYTE_ARRAY leaves out the prefixes that texts
    /// share, which may be of any length, and the oldest writers packed levels in another way.
    #[expect(deprecated, reason = "old files still list BIT_PACKED")]
    pub fn can_be_bounded(chunk: &ColumnChunkMetaData) -> bool {
        use basic::Encoding::{BIT_PACKED, DELTA_BYTE_ARRAY, RLE};
        let lists = |encoding| chunk.encodings_mask().is_set(encoding);
        let shares_prefixes =
            chunk.column_type() == Physical::BYTE_ARRAY && lists(DELTA_BYTE_ARRAY);
        let has_levels = chunk.column_descr().max_def_level() > 0;
        !(shares_prefixes || has_levels && lists(BIT_PACKED) && !lists(RLE))
    }

    /// The most that some of a chunk's pages take once converted, given their uncompressed bytes
    /// and their levels. The bounds of its pages add up to no more than the chunk's own.
    pub fn bound(self, chunk: &ColumnChunkMetaData, bytes: u64, levels: u64) -> u64 {
        use basic::Encoding::{DELTA_BINARY_PACKED, DELTA_BYTE_ARRAY, DELTA_LENGTH_BYTE_ARRAY};
        let column = chunk.column_descr_ptr();
        let (from, to) = self.lengths(&column).unwrap_or((1, 1));
        let lists = |encoding| chunk.encodings_mask().is_set(encoding);
        // What a value that takes no room as it is stored may take as PLAIN.
        let unpacked_bits = match chunk.column_type() {
            Physical::BOOLEAN => 1,
            _ if lists(DELTA_LENGTH_BYTE_ARRAY) => 32,
            _ if lists(DELTA_BINARY_PACKED) || lists(DELTA_BYTE_ARRAY) => 8 * to as u64,
            _ => 0,
        };
        let unpacked = (levels.saturating_mul(unpacked_bits) / 8).min(MAX_BOUND);
        let widened = bytes / from as u64 * to.saturating_sub(from) as u64;
        // Version 1 puts four bytes before each stream of levels. Its shorter header pays for one
        // stream, and a page with two has at least 24 bytes.
        let prefixes = if column.max_rep_level() > 0 { bytes / 6 } else { 0 };
        let bound = bytes + unpacked + widened + prefixes;
        // The two sizes in a header each take a byte more once the body reaches 64 bytes.
        bound + bound / 32
    }

    /// The encodings that a converted chunk may use.
    pub fn encodings(chunk: &ColumnChunkMetaData) -> Vec<basic::Encoding> {
        use basic::Encoding::{PLAIN, PLAIN_DICTIONARY, RLE};
        let dictionary = super::chunk::has_dictionary(chunk).then_some(PLAIN_DICTIONARY);
        [PLAIN, RLE].into_iter().chain(dictionary).collect()
    }

    /// Converts a decompressed page of either kind.
    pub fn page(
        self,
        chunk: &ColumnChunkMetaData,
        header: &PageHeader,
        body: &[u8],
    ) -> Result<(PageHeader, Vec<u8>)> {
        let column = chunk.column_descr_ptr();
        let bound = self.bound(chunk, body.len() as u64, header.levels() as u64);
        if bound > MAX_PAGE {
            bail!(Limit, "a page may take over 1 GiB once converted");
        }
        let mut out = Vec::with_capacity(bound as usize);
        if header.kind == PageKind::Dictionary {
            self.convert(&column, body, header.values, &mut out)?;
            let encoding = Encoding::PlainDictionary;
            return Ok((PageHeader::plain(header.kind, encoding, header.values, out.len()), out));
        }
        let data = DataPage::new(header, body, shape_of(&column)?)?;
        let (values, count) = data.copy_levels_as_version_1(&mut out)?;
        let mut encoding = Encoding::Plain;
        match header.encoding {
            Encoding::PlainDictionary | Encoding::RleDictionary => {
                encoding = Encoding::PlainDictionary;
                // Old readers take the width of the indexes even from a page of nulls alone.
                out.extend_from_slice(if values.is_empty() { &[1] } else { values });
            }
            _ if count == 0 => {}
            Encoding::Plain => self.convert(&column, values, count, &mut out)?,
            other => {
                let plain = contain_panic(|| decode(&column, other, values, count))?;
                self.convert(&column, &plain, count, &mut out)?;
            }
        }
        let kind = PageKind::Data { rle_levels: [true; 2] };
        Ok((PageHeader::plain(kind, encoding, header.values, out.len()), out))
    }

    /// Appends `count` PLAIN values, converted.
    fn convert(
        self,
        column: &ColumnDescPtr,
        plain: &[u8],
        count: usize,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let Some((from, _)) = self.lengths(column) else {
            out.extend_from_slice(plain);
            return Ok(());
        };
        let Some(plain) = plain.get(..count * from) else {
            bail!(Corrupt, "a page ends too soon");
        };
        let (fours, eights) = (plain.as_chunks::<4>().0.iter(), plain.as_chunks::<8>().0.iter());
        let ints = fours.clone().map(|bytes| i32::from_le_bytes(*bytes));
        let longs = eights.map(|bytes| i64::from_le_bytes(*bytes));
        match (self, column.physical_type()) {
            (Self::Unchanged, _) => out.extend_from_slice(plain),
            (Self::IntToLong, _) => out.extend(ints.flat_map(|it| i64::from(it).to_le_bytes())),
            (Self::FloatToDouble, _) => {
                out.extend(fours.flat_map(|it| f64::from(f32::from_le_bytes(*it)).to_le_bytes()));
            }
            (Self::Timestamp(unit), _) => out.extend(longs.flat_map(|ticks| int96(ticks, unit))),
            (Self::JulianInt96(zone), _) => {
                out.extend(plain.as_chunks().0.iter().flat_map(|time| rebase_int96(*time, zone)));
            }
            (Self::AddLength, _) => plain.chunks(from).for_each(|value| {
                out.extend((from as u32).to_le_bytes());
                out.extend_from_slice(value);
            }),
            (Self::Decimal(len), Physical::INT32) => put_decimals(ints.map(Into::into), len, out)?,
            (Self::Decimal(len), Physical::INT64) => put_decimals(longs.map(Into::into), len, out)?,
            (Self::Decimal(len), _) => put_decimals(plain.chunks(from).map(number), len, out)?,
            (Self::DecimalToInteger(8), _) if from <= 8 => {
                // A value is the high bytes of the eight that begin with it, for all but the last few.
                let long = |at: usize| match plain[at..].first_chunk() {
                    Some(eight) => i64::from_be_bytes(*eight) >> (64 - 8 * from),
                    None => number(&plain[at..at + from]) as i64,
                };
                (0..count).for_each(|index| out.extend(long(index * from).to_le_bytes()));
            }
            (Self::DecimalToInteger(len), _) => {
                let start = out.len();
                put_decimals(plain.chunks(from).map(number), len, out)?;
                out[start..].chunks_mut(len).for_each(<[u8]>::reverse);
            }
        }
        Ok(())
    }
}

/// The number in a decimal's big-endian bytes.
fn number(bytes: &[u8]) -> i128 {
    let sign = bytes.first().map_or(0, |first| i128::from(first.cast_signed() >> 7));
    bytes.iter().fold(sign, |number, &byte| number << 8 | i128::from(byte))
}

fn put_decimals(numbers: impl Iterator<Item = i128>, len: usize, out: &mut Vec<u8>) -> Result<()> {
    let unused_bits = 128 - 8 * len;
    for number in numbers {
        let shifted = number << unused_bits;
        if shifted >> unused_bits != number {
            bail!(Corrupt, "a decimal has more digits than its type allows");
        }
        // Storing all sixteen bytes and taking some back is faster than a copy of varying length.
        let end = out.len() + len;
        out.extend_from_slice(&shifted.to_be_bytes());
        out.truncate(end);
    }
    Ok(())
}

/// Gives `count` values of another encoding as PLAIN.
fn decode(column: &ColumnDescPtr, encoding: Encoding, data: &[u8], count: usize) -> Result<Bytes> {
    fn typed<T: DataType>(
        column: &ColumnDescPtr,
        encoding: basic::Encoding,
        data: &[u8],
        mut left: usize,
    ) -> Result<Bytes> {
        let mut decoder = get_decoder::<T>(column.clone(), encoding)?;
        let mut encoder = get_encoder::<T>(basic::Encoding::PLAIN, column)?;
        decoder.set_data(Bytes::copy_from_slice(data), left)?;
        let mut batch = vec![T::T::default(); left.min(BATCH)];
        while left > 0 {
            let batch = &mut batch[..left.min(BATCH)];
            if decoder.get(batch)? != batch.len() {
                bail!(Corrupt, "a page ends too soon");
            }
            encoder.put(batch)?;
            left -= batch.len();
        }
        Ok(encoder.flush_buffer()?)
    }
    let encoding = match encoding {
        Encoding::Plain | Encoding::PlainDictionary | Encoding::RleDictionary => {
            bail!(Internal, "{encoding:?} values need no decoding")
        }
        Encoding::Rle => basic::Encoding::RLE,
        Encoding::DeltaBinaryPacked => basic::Encoding::DELTA_BINARY_PACKED,
        Encoding::DeltaLengthByteArray => basic::Encoding::DELTA_LENGTH_BYTE_ARRAY,
        Encoding::DeltaByteArray => basic::Encoding::DELTA_BYTE_ARRAY,
        Encoding::ByteStreamSplit => basic::Encoding::BYTE_STREAM_SPLIT,
    };
    let typed = match column.physical_type() {
        Physical::BOOLEAN => typed::<BoolType>,
        Physical::INT32 => typed::<Int32Type>,
        Physical::INT64 => typed::<Int64Type>,
        Physical::INT96 => typed::<Int96Type>,
        Physical::FLOAT => typed::<FloatType>,
        Physical::DOUBLE => typed::<DoubleType>,
        Physical::BYTE_ARRAY => typed::<ByteArrayType>,
        Physical::FIXED_LEN_BYTE_ARRAY => typed::<FixedLenByteArrayType>,
    };
    typed(column, encoding, data, count)
}
