//! Parquet from any writer. Each row group is a part.

mod index;
mod pages;
mod types;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::basic::{LogicalType, Type as Physical};
use parquet::column::page::PageReader;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use self::index::RangeIndex;
use self::pages::Pages;
use super::Source;
use crate::error::{Result, bail};
use crate::input::block::{Block, Column, Lines, Values};
use crate::input::limits;
use crate::pipeline::{Stream, stream};
use crate::stored::footer::{self, Footer};

/// The decoded size that a block aims at, where rows are so large that this comes first.
const BLOCK_BYTES: u64 = 4 << 20;

pub fn open(path: &Path, size: u64) -> Result<Source> {
    let file = Pages::new(File::open(path)?, size);
    let tail = file.read(size.saturating_sub(footer::TAIL), size.min(footer::TAIL))?;
    let footer = footer::fetch(&tail, size, 0, |at| file.read(at.start, at.end - at.start))?;
    let footer = Footer::decode(footer)?;
    check_limits(&footer.metadata, size)?;
    limits::check_expansion(size, footer.rows)?;
    let metadata = types::arrow_metadata(footer.metadata, &file)?;
    if footer.rows == 0 {
        let block = block(&RecordBatch::new_empty(metadata.schema().clone()), &metadata, 1);
        let part: Stream<Block> = Box::new(std::iter::once(Ok(block)));
        return Ok(Source::of(Box::new(std::iter::once(Ok(part)))));
    }
    let index = RangeIndex::of(metadata.metadata().file_metadata(), footer.rows);
    let mut next_row = 1;
    let parts = (0..metadata.metadata().num_row_groups()).map(move |group| {
        let first_row = next_row;
        next_row += metadata.metadata().row_group(group).num_rows() as u64;
        blocks(&file, &metadata, index.clone(), group, first_row..next_row)
    });
    Ok(Source::of(Box::new(parts)))
}

fn check_limits(metadata: &ParquetMetaData, size: u64) -> Result<()> {
    let columns = metadata.file_metadata().schema_descr().columns();
    limits::check_columns(columns.len())?;
    // A list or a map takes two levels of a path.
    let depth =
        |c: &ColumnDescPtr| c.path().parts().len().saturating_sub(c.max_rep_level() as usize);
    if columns.iter().any(|column| depth(column) > limits::NESTING) {
        bail!(Limit, "values are nested deeper than the limit of {}", limits::NESTING);
    }
    let chunks = metadata.row_groups().iter().flat_map(RowGroupMetaData::columns);
    let expanded =
        chunks.map(|chunk| chunk.uncompressed_size() as u64).fold(0, u64::saturating_add);
    limits::check_expansion(size, expanded)
}

fn blocks(
    file: &Pages,
    metadata: &ArrowReaderMetadata,
    index: Option<RangeIndex>,
    group: usize,
    mut rows: std::ops::Range<u64>,
) -> Result<Stream<Block>> {
    let mut reader =
        ParquetRecordBatchReaderBuilder::new_with_metadata(file.clone(), metadata.clone())
            .with_row_groups(vec![group])
            .with_batch_size(block_rows(metadata.metadata().row_group(group), file)?)
            .build()?;
    let metadata = metadata.clone();
    Ok(stream(move || match reader.next().transpose()? {
        Some(batch) if batch.num_rows() as u64 <= rows.end - rows.start => {
            let mut block = block(&batch, &metadata, rows.start);
            block
                .columns
                .extend(index.iter().map(|index| index.column(rows.start - 1, block.rows)));
            rows.start += block.rows as u64;
            Ok(Some(block))
        }
        None if rows.is_empty() => Ok(None),
        _ => bail!(Corrupt, "row group {group} does not have the rows that the footer counts"),
    }))
}

/// Encodings hide how large rows are: a dictionary repeats a long value for a few bits, and a
/// run repeats a list's elements for none.
fn block_rows(group: &RowGroupMetaData, file: &Pages) -> Result<usize> {
    let (file, rows) = (Arc::new(file.clone()), group.num_rows() as u64);
    let mut decoded = 0u64;
    for chunk in group.columns() {
        let stated = chunk.unencoded_byte_array_data_bytes();
        let value_bytes = match chunk.column_type() {
            Physical::BYTE_ARRAY if stated.is_none() => dictionary_value_bytes(&file, chunk, rows)?,
            Physical::FIXED_LEN_BYTE_ARRAY => {
                chunk.column_descr().type_length().unsigned_abs().into()
            }
            _ => 8,
        };
        let stored = stated.unwrap_or(0).max(chunk.uncompressed_size()) as u64;
        let repeated = (chunk.num_values() as u64).saturating_mul(value_bytes);
        decoded = decoded.saturating_add(stored.max(repeated));
    }
    let row_bytes = decoded / rows.max(1);
    if row_bytes > limits::RECORD_BYTES as u64 {
        bail!(Limit, "its rows are longer than the limit of {} MiB", limits::RECORD_BYTES >> 20);
    }
    let fitting = BLOCK_BYTES / row_bytes.max(1);
    Ok((fitting as usize).clamp(1, limits::block_rows(group.num_columns())))
}

/// The mean length of the values in the chunk's dictionary, if it has one.
fn dictionary_value_bytes(
    file: &Arc<Pages>,
    chunk: &ColumnChunkMetaData,
    rows: u64,
) -> Result<u64> {
    let mut pages = SerializedPageReader::new(file.clone(), chunk, rows as usize, None)?;
    let has_dictionary = pages.peek_next_page()?.is_some_and(|page| page.is_dict);
    Ok(match has_dictionary.then(|| pages.get_next_page()).transpose()?.flatten() {
        Some(page) => page.buffer().len() as u64 / u64::from(page.num_values().max(1)),
        None => 0,
    })
}

fn block(batch: &RecordBatch, metadata: &ArrowReaderMetadata, first_row: u64) -> Block {
    let stored = metadata.parquet_schema().root_schema().get_fields();
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).zip(stored);
    let columns = columns.map(|((field, array), stored)| Column {
        name: field.name().clone(),
        values: match stored.get_basic_info().logical_type_ref() {
            Some(LogicalType::Uuid) => Values::Uuids(array.clone()),
            _ => Values::Typed(array.clone()),
        },
    });
    Block { columns: columns.collect(), rows: batch.num_rows(), lines: Lines::rows_from(first_row) }
}
