//! Parquet from any writer. Each row group is a part.

mod index;
mod pages;
mod sizing;
mod types;

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::basic::LogicalType;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use parquet::schema::types::ColumnDescPtr;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::pipeline::{ResultStream, stream};
use tarnfs_table::parquet_file::JulianColumns;
use tarnfs_table::parquet_file::footer::{self, Footer};

use self::index::RangeIndex;
use self::pages::CheckedDropFile;
use super::InputSource;
use crate::block::{Lines, RawBlock, RawColumn, RawValues};
use crate::limits;

struct ParquetFile {
    pages: CheckedDropFile,
    metadata: ArrowReaderMetadata,
    index: Option<RangeIndex>,
    julian: JulianColumns,
    held_bytes: u64,
}

pub fn open(path: &Path, size: u64, held_bytes: u64) -> Result<InputSource> {
    let file = CheckedDropFile::new(File::open(path)?, size);
    let tail = file.read(size.saturating_sub(footer::TAIL), size.min(footer::TAIL))?;
    let footer = footer::fetch(&tail, size, 0, |at| file.read(at.start, at.end - at.start))?;
    let footer = Footer::decode(footer)?;
    check_limits(&footer.metadata, size)?;
    limits::check_expansion(size, footer.rows)?;
    let page_bytes = check_pages(&footer.metadata, &file, held_bytes)?;
    let metadata = types::arrow_metadata(footer.metadata, &file)?;
    if footer.rows == 0 {
        let block = block(&RecordBatch::new_empty(metadata.schema().clone()), &metadata, 1);
        let part: ResultStream<RawBlock> = Box::new(std::iter::once(Ok(block)));
        return Ok(InputSource::of(Box::new(std::iter::once(Ok(part)))));
    }
    let index = RangeIndex::of(metadata.metadata().file_metadata(), footer.rows);
    let julian = JulianColumns::of(metadata.metadata());
    let file = Arc::new(ParquetFile { pages: file, metadata, index, julian, held_bytes });
    let mut next_row = 1;
    let parts = (0..file.metadata.metadata().num_row_groups()).map(move |group| {
        let (file, first_row) = (file.clone(), next_row);
        next_row += file.metadata.metadata().row_group(group).num_rows() as u64;
        // Measuring the rows is left to the thread that decodes them.
        let rows = first_row..next_row;
        let blocks = std::iter::once_with(move || file.blocks(group, rows));
        Ok(Box::new(blocks.flat_map(|blocks| {
            blocks.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
        })) as ResultStream<RawBlock>)
    });
    let source = InputSource::of(Box::new(parts));
    Ok(InputSource { part_bytes: source.part_bytes + page_bytes, ..source })
}

/// The most that the reader of any one row group holds in pages.
fn check_pages(metadata: &ParquetMetaData, file: &CheckedDropFile, held_bytes: u64) -> Result<u64> {
    let mut most = 0;
    for group in metadata.row_groups() {
        let sizes = group.columns().iter().map(|chunk| chunk.uncompressed_size() as u64);
        let whole = sizes.fold(0, u64::saturating_add);
        let is_small = whole <= limits::BLOCK_BYTES as u64;
        most = most.max(if is_small { whole } else { sizing::page_bytes(group, file)? });
    }
    if most > held_bytes {
        bail!(
            Limit,
            "its pages take {} MiB at once, which is over half of --memory-limit; raise that, or \
             write smaller pages or row groups",
            most >> 20
        );
    }
    Ok(most)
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

impl ParquetFile {
    /// The blocks of one row group, whose rows have these numbers in the file.
    fn blocks(
        self: Arc<Self>,
        group: usize,
        mut rows: Range<u64>,
    ) -> Result<ResultStream<RawBlock>> {
        let about = self.metadata.metadata().row_group(group);
        let block_rows = sizing::block_rows(about, &self.pages, rows.start, self.held_bytes)?;
        let (pages, metadata) = (self.pages.clone(), self.metadata.clone());
        let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(pages, metadata)
            .with_row_groups(vec![group])
            .with_batch_size(block_rows)
            .build()?;
        Ok(stream(move || match reader.next().transpose()? {
            Some(batch) if batch.num_rows() as u64 <= rows.end - rows.start => {
                let mut block = block(&self.julian.rebase(batch, 0..)?, &self.metadata, rows.start);
                let index = self.index.iter().map(|index| index.column(rows.start - 1, block.rows));
                block.columns.extend(index);
                rows.start += block.rows as u64;
                Ok(Some(block))
            }
            None if rows.is_empty() => Ok(None),
            _ => bail!(Corrupt, "row group {group} does not have the rows that the footer counts"),
        }))
    }
}

fn block(batch: &RecordBatch, metadata: &ArrowReaderMetadata, first_row: u64) -> RawBlock {
    let stored = metadata.parquet_schema().root_schema().get_fields();
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).zip(stored);
    let columns = columns.map(|((field, array), stored)| RawColumn {
        name: field.name().clone(),
        values: match stored.get_basic_info().logical_type_ref() {
            Some(LogicalType::Uuid) => RawValues::Uuids(array.clone()),
            _ => RawValues::Typed(array.clone()),
        },
    });
    RawBlock::new(columns.collect(), batch.num_rows(), Lines::rows_from(first_row))
}
