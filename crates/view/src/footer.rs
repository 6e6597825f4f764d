//! A view's footer. It repeats only what is still true: nothing that points into the base file,
//! none of its key-value metadata, and no statistics that a lost row may have changed.

use std::ops::Range;

use bytes::Bytes;
use parquet::basic::{ColumnOrder, SortOrder};
use parquet::file::metadata::{
    ColumnChunkMetaData, ColumnChunkMetaDataBuilder, FileMetaData, KeyValue, ParquetMetaData,
    ParquetMetaDataWriter, RowGroupMetaData,
};
use parquet::file::statistics::Statistics;
use parquet::schema::types::{ColumnDescPtr, SchemaDescPtr};

use tarnfs_base::error::Result;
use tarnfs_table::parquet_file;

use crate::ViewForm;
use crate::chunk::ViewChunk;
use crate::transcode::Conversion;

pub const MAGIC: &[u8] = b"PAR1";

/// The form that parquet-java parses before it trusts statistics.
const CREATED_BY: &str = concat!("tarnfs version ", env!("CARGO_PKG_VERSION"), " (build view)");

/// The most that a chunk's or a row group's entry grows when its offsets and sizes do: four
/// varints, by nine bytes each.
pub const ENTRY_GROWTH: u64 = 4 * 9;

/// The length and entry of a chunk of `file` that is copied as it is, to `start`.
pub fn copied(
    file: &ParquetMetaData,
    (group, column): (usize, usize),
    target: ColumnDescPtr,
    start: u64,
) -> (u64, ColumnChunkMetaDataBuilder) {
    let chunk = file.row_group(group).column(column);
    let len = chunk.compressed_size() as u64;
    let mut entry = ColumnChunkMetaData::builder(target)
        .set_encodings_mask(*chunk.encodings_mask())
        .set_compression(chunk.compression())
        .set_num_values(chunk.num_values())
        .set_total_uncompressed_size(chunk.uncompressed_size());
    entry = placed(entry, start..start + len);
    // Some writers record an offset of 0 where there is no dictionary.
    let dictionary = chunk.dictionary_page_offset().filter(|offset| *offset > 0);
    let dictionary_len = dictionary.map(|offset| chunk.data_page_offset() - offset);
    if let Some(dictionary_len) = dictionary_len.filter(|it| (1..len as i64).contains(it)) {
        entry = entry.set_dictionary_page_offset(Some(start as i64));
        entry = entry.set_data_page_offset(start as i64 + dictionary_len);
    }
    if let Some(pages) = chunk.page_encoding_stats() {
        entry = entry.set_page_encoding_stats(pages.clone());
    }
    (len, with_statistics(entry, file, (group, column)))
}

/// Adds the statistics of a chunk of `file`, if they can be trusted.
fn with_statistics(
    entry: ColumnChunkMetaDataBuilder,
    file: &ParquetMetaData,
    (group, column): (usize, usize),
) -> ColumnChunkMetaDataBuilder {
    let order = file.file_metadata().column_order(column);
    match file.row_group(group).column(column).statistics() {
        Some(statistics) if can_be_trusted(statistics, order) => {
            entry.set_statistics(statistics.clone())
        }
        _ => entry,
    }
}

/// Readers judge old statistics by the writer's name and version, which the view replaces. Bounds
/// are kept only where their writer declared the order that the view declares too.
fn can_be_trusted(statistics: &Statistics, order: ColumnOrder) -> bool {
    let has_bounds = statistics.min_bytes_opt().or(statistics.max_bytes_opt()).is_some();
    let is_ordered =
        matches!(order, ColumnOrder::TYPE_DEFINED_ORDER(by) if by != SortOrder::UNDEFINED);
    !has_bounds || (is_ordered && !statistics.is_min_max_deprecated())
}

/// The entry, but for its place, of a chunk that has been filtered down to `values` levels.
/// `keeps_statistics` says that its dead rows, if it has any, leave them exact.
pub fn filtered(
    base: &ParquetMetaData,
    chunk: &ViewChunk,
    target: ColumnDescPtr,
    values: u64,
    len: u64,
    keeps_statistics: bool,
) -> ColumnChunkMetaDataBuilder {
    let stored = base.row_group(chunk.group.index).column(chunk.column);
    let entry = ColumnChunkMetaData::builder(target)
        .set_num_values(values as i64)
        .set_total_uncompressed_size(len as i64);
    let entry = match chunk.changes.conversion {
        Some(_) => entry.set_encodings(Conversion::encodings(stored)),
        None => entry.set_encodings_mask(*stored.encodings_mask()),
    };
    let has_the_same_values = chunk.changes.conversion.is_none_or(|it| it == Conversion::Unchanged)
        && !chunk.changes.has_unused_entries;
    if has_the_same_values && keeps_statistics {
        with_statistics(entry, base, chunk.place())
    } else {
        entry
    }
}

/// Points at a chunk's first page, even where that is a dictionary whose length is not yet known.
/// parquet-java long wrote files so, and readers look at each page's type.
pub fn placed(entry: ColumnChunkMetaDataBuilder, range: Range<u64>) -> ColumnChunkMetaDataBuilder {
    entry
        .set_data_page_offset(range.start as i64)
        .set_total_compressed_size((range.end - range.start) as i64)
}

pub fn row_group(
    schema: &SchemaDescPtr,
    rows: u64,
    chunks: Vec<ColumnChunkMetaData>,
) -> Result<RowGroupMetaData> {
    let start = chunks.first().map_or(0, |chunk| chunk.byte_range().0);
    let group = RowGroupMetaData::builder(schema.clone())
        .set_num_rows(rows as i64)
        .set_file_offset(start as i64)
        .set_total_byte_size(chunks.iter().map(ColumnChunkMetaData::uncompressed_size).sum());
    Ok(group.set_column_metadata(chunks).build()?)
}

/// The footer, its length and the closing magic number.
pub fn encode(
    form: ViewForm,
    schema: &SchemaDescPtr,
    groups: Vec<RowGroupMetaData>,
) -> Result<Bytes> {
    let rows = groups.iter().map(RowGroupMetaData::num_rows).sum();
    let mut keys = parquet_file::gregorian_calendar_keys();
    if form == ViewForm::Hive {
        // Where Hive 3 shifts INT96 values at all, it shifts them from UTC to this zone.
        keys.push(KeyValue::new("writer.time.zone".to_owned(), "UTC".to_owned()));
    }
    let writer = Some(CREATED_BY.to_owned());
    let file = FileMetaData::new(1, rows, writer, Some(keys), schema.clone(), None);
    let mut out = Vec::new();
    ParquetMetaDataWriter::new(&mut out, &ParquetMetaData::new(file, groups)).finish()?;
    Ok(out.into())
}
