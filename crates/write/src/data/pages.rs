//! The pages of one column chunk: version 1, with PLAIN or dictionary values only, which is
//! what lazy views can filter without decoding.

use std::ops::Range;

use arrow::buffer::NullBuffer;
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, PageType};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::compression::{Codec, CodecOptions, create_codec};
use parquet::file::metadata::{ColumnChunkMetaData, PageEncodingStats};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use tarnfs_base::error::Result;
use tarnfs_base::varint;
use tarnfs_table::parquet_file::ChunkBoundRows;

/// The limit for a page of text, and for a dictionary.
pub const PAGE_BYTES: usize = 1 << 20;

pub struct EncodedChunk {
    pub bytes: Bytes,
    pub close: ColumnCloseResult,
    pub bound_rows: Option<ChunkBoundRows>,
}

/// The column that a chunk belongs to, and how its pages are compressed.
pub struct PageDestination {
    pub column: ColumnDescPtr,
    pub compression: Compression,
}

pub struct EncodedPages<'a> {
    to: &'a PageDestination,
    /// Which of the chunk's rows have a value; `None` when all do.
    nulls: Option<&'a NullBuffer>,
    out: TrackedWrite<Vec<u8>>,
    codec: Option<Box<dyn Codec>>,
    page: Vec<u8>,
    /// The length of the dictionary page, if there is one.
    dictionary_len: Option<usize>,
    uncompressed_len: usize,
    data_pages: i32,
    rows: usize,
}

impl<'a> EncodedPages<'a> {
    pub fn new(to: &'a PageDestination, nulls: Option<&'a NullBuffer>) -> Result<Self> {
        Ok(Self {
            to,
            nulls,
            out: TrackedWrite::new(Vec::new()),
            codec: create_codec(to.compression, &CodecOptions::default())?,
            page: Vec::new(),
            dictionary_len: None,
            uncompressed_len: 0,
            data_pages: 0,
            rows: 0,
        })
    }

    /// It must come first, and makes every later page one of indexes.
    pub fn dictionary(&mut self, entries: usize, plain: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        plain(&mut self.page);
        let (num_values, encoding) = (entries as u32, Encoding::PLAIN);
        self.write(|buf| Page::DictionaryPage { buf, num_values, encoding, is_sorted: false })?;
        self.dictionary_len = Some(self.out.bytes_written());
        Ok(())
    }

    /// A page of the next `rows` rows, whose non-null values `values` writes.
    pub fn data(&mut self, rows: usize, values: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        if self.to.column.max_def_level() > 0 {
            let levels = definition_levels(self.nulls, self.rows..self.rows + rows);
            self.page.extend((levels.len() as u32).to_le_bytes());
            self.page.extend(levels);
        }
        values(&mut self.page);
        self.rows += rows;
        self.data_pages += 1;
        let encoding = self.encoding();
        self.write(|buf| Page::DataPage {
            buf,
            num_values: rows as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })
    }

    fn encoding(&self) -> Encoding {
        if self.dictionary_len.is_some() { Encoding::RLE_DICTIONARY } else { Encoding::PLAIN }
    }

    fn write(&mut self, page: impl FnOnce(Bytes) -> Page) -> Result<()> {
        let mut compressed = Vec::new();
        match &mut self.codec {
            Some(codec) => codec.compress(&self.page, &mut compressed)?,
            None => compressed.clone_from(&self.page),
        }
        let page = CompressedPage::new(page(compressed.into()), self.page.len());
        self.uncompressed_len +=
            SerializedPageWriter::new(&mut self.out).write_page(page)?.uncompressed_size;
        self.page.clear();
        Ok(())
    }

    pub fn finish(
        self,
        statistics: Statistics,
        bound_rows: Option<ChunkBoundRows>,
    ) -> Result<EncodedChunk> {
        let pages = |page_type, encoding, count| PageEncodingStats { page_type, encoding, count };
        let dictionary =
            self.dictionary_len.map(|_| pages(PageType::DICTIONARY_PAGE, Encoding::PLAIN, 1));
        let data = pages(PageType::DATA_PAGE, self.encoding(), self.data_pages);
        let metadata = ColumnChunkMetaData::builder(self.to.column.clone())
            .set_compression(self.to.compression)
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, self.encoding()])
            .set_page_encoding_stats(dictionary.into_iter().chain([data]).collect())
            .set_num_values(self.rows as i64)
            .set_total_compressed_size(self.out.bytes_written() as i64)
            .set_total_uncompressed_size(self.uncompressed_len as i64)
            .set_dictionary_page_offset(self.dictionary_len.map(|_| 0))
            .set_data_page_offset(self.dictionary_len.unwrap_or(0) as i64)
            .set_statistics(statistics)
            .build()?;
        let close = ColumnCloseResult {
            bytes_written: self.out.bytes_written() as u64,
            rows_written: self.rows as u64,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        Ok(EncodedChunk { bytes: self.out.into_inner()?.into(), close, bound_rows })
    }
}

/// Levels of one bit, packed, are the same bytes as Arrow's validity.
fn definition_levels(nulls: Option<&NullBuffer>, rows: Range<usize>) -> Vec<u8> {
    let mut levels = Vec::new();
    let nulls = nulls.map(|nulls| nulls.slice(rows.start, rows.len()));
    match nulls.filter(|nulls| nulls.null_count() > 0) {
        Some(nulls) if nulls.null_count() < rows.len() => {
            let groups = rows.len().div_ceil(8);
            varint::put(&mut levels, (groups << 1 | 1) as u64);
            let words = nulls.inner().bit_chunks();
            let bits = words.iter().chain([words.remainder_bits()]);
            levels.extend(bits.flat_map(u64::to_le_bytes).take(groups));
        }
        all_null => {
            varint::put(&mut levels, (rows.len() << 1) as u64);
            levels.push(u8::from(all_null.is_none()));
        }
    }
    levels
}

/// A page's dictionary indexes, as one repeated or one packed run. The codec finds the repeats that
/// shorter runs would have, and long runs are the fastest to read.
pub fn put_indexes(out: &mut Vec<u8>, indexes: &[u16], entries: usize) {
    let width = (usize::BITS - (entries - 1).leading_zeros()).max(1) as usize;
    out.push(width as u8);
    let Some(first) = indexes.first() else { return };
    if indexes.iter().all(|index| index == first) {
        varint::put(out, (indexes.len() << 1) as u64);
        out.extend(&first.to_le_bytes()[..width.div_ceil(8)]);
        return;
    }
    varint::put(out, (indexes.len().div_ceil(8) << 1 | 1) as u64);
    let (groups, rest) = indexes.as_chunks::<8>();
    let last = (!rest.is_empty()).then(|| std::array::from_fn(|at| *rest.get(at).unwrap_or(&0)));
    let pack = |four: &[u16]| four.iter().rfold(0, |bits, index| bits << width | u64::from(*index));
    for group in groups.iter().chain(&last) {
        // Eight indexes fill `width` bytes. Copying all sixteen and cutting back is the faster.
        let bits = u128::from(pack(&group[4..])) << (4 * width) | u128::from(pack(&group[..4]));
        out.extend_from_slice(&bits.to_le_bytes());
        out.truncate(out.len() - 16 + width);
    }
}
