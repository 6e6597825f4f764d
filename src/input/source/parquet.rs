//! Parquet from any writer. Each row group is a part.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, FieldRef, Schema, TimeUnit};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::{LogicalType, Type as Physical};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int96Type;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::Source;
use crate::error::{Result, bail};
use crate::input::block::{Block, Column, Lines, Values};
use crate::input::limits;
use crate::input::pipeline::{Stream, stream};
use crate::stored::footer::{self, Footer};

/// The decoded size that a block aims at, where rows are so large that this comes first.
const BLOCK_BYTES: u64 = 4 << 20;

pub fn open(path: &Path, size: u64) -> Result<Source> {
    let file = File::open(path)?;
    let read = |start: u64, end: u64| -> Result<Bytes> {
        let mut bytes = vec![0; (end - start) as usize];
        file.read_exact_at(&mut bytes, start)?;
        Ok(bytes.into())
    };
    let tail = read(size.saturating_sub(footer::TAIL), size)?;
    let footer = Footer::decode(footer::fetch(&tail, size, 0, |at| read(at.start, at.end))?)?;
    check_limits(&footer.metadata, size)?;
    let metadata = arrow_metadata(footer.metadata, path)?;
    if footer.rows == 0 {
        let block = block(&RecordBatch::new_empty(metadata.schema().clone()), &metadata, 1);
        let part: Stream<Block> = Box::new(std::iter::once(Ok(block)));
        return Ok(Source::of(Box::new(std::iter::once(Ok(part)))));
    }
    let (path, mut next_row) = (path.to_owned(), 1);
    let parts = (0..metadata.metadata().num_row_groups()).map(move |group| {
        let first_row = next_row;
        next_row += metadata.metadata().row_group(group).num_rows() as u64;
        blocks(&path, &metadata, group, first_row..next_row)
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

/// The file's own types are used, not an embedded Arrow schema's, which leaves few to convert.
fn arrow_metadata(metadata: Arc<ParquetMetaData>, path: &Path) -> Result<ArrowReaderMetadata> {
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let plain = ArrowReaderMetadata::try_new(metadata.clone(), options.clone())?;
    let mut units = Vec::new();
    for (index, column) in plain.parquet_schema().columns().iter().enumerate() {
        let is_int96 = column.physical_type() == Physical::INT96;
        units.push(is_int96.then(|| int96_unit(&metadata, index, path)).transpose()?);
    }
    if units.iter().all(Option::is_none) {
        return Ok(plain);
    }
    let mut units = units.into_iter();
    let fields = plain.schema().fields().iter().map(|field| with_units(field, &mut units));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    Ok(ArrowReaderMetadata::try_new(metadata, options.with_schema(schema))?)
}

/// Spark's and Hive's INT96 holds nanoseconds of any year, and no Arrow type does. The library
/// wraps or truncates in silence, so the values are read once first, to find a unit that fits.
fn int96_unit(metadata: &ParquetMetaData, index: usize, path: &Path) -> Result<TimeUnit> {
    const JULIAN_1970: i128 = 2_440_588;
    let column = metadata.file_metadata().schema_descr().column(index);
    let file = Arc::new(File::open(path)?);
    let (mut fits_micros, mut fits_nanos) = (true, true);
    for group in metadata.row_groups() {
        let rows = group.num_rows() as usize;
        let pages = SerializedPageReader::new(file.clone(), group.column(index), rows, None)?;
        let mut reader = ColumnReaderImpl::<Int96Type>::new(column.clone(), Box::new(pages));
        let (mut defined, mut repeated, mut values) = (Vec::new(), Vec::new(), Vec::new());
        while reader.read_records(8192, Some(&mut defined), Some(&mut repeated), &mut values)?.0 > 0
        {
            for value in values.drain(..) {
                let &[low, high, day] = value.data() else { continue };
                let within_day = (i64::from(high) << 32) | i64::from(low);
                let days = i128::from(day as i32) - JULIAN_1970;
                let nanos = days * 86_400_000_000_000 + i128::from(within_day);
                fits_micros &= within_day % 1_000 == 0 && i64::try_from(nanos / 1_000).is_ok();
                fits_nanos &= i64::try_from(nanos).is_ok();
            }
            defined.clear();
            repeated.clear();
        }
    }
    match (fits_micros, fits_nanos) {
        (true, _) => Ok(TimeUnit::Microsecond),
        (_, true) => Ok(TimeUnit::Nanosecond),
        _ => bail!(
            Invalid,
            "column {}: no timestamp type holds all its INT96 values; write them as microseconds",
            column.path().string()
        ),
    }
}

/// Gives the field's INT96 leaves their units. Their writers mean them as instants in UTC.
fn with_units(field: &FieldRef, units: &mut dyn Iterator<Item = Option<TimeUnit>>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| with_units(field, units)).collect())
        }
        DataType::List(element) => DataType::List(with_units(element, units)),
        DataType::Map(entry, sorted) => DataType::Map(with_units(entry, units), *sorted),
        leaf => match units.next().flatten() {
            Some(unit) => DataType::Timestamp(unit, Some("UTC".into())),
            None => leaf.clone(),
        },
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

fn blocks(
    path: &Path,
    metadata: &ArrowReaderMetadata,
    group: usize,
    mut rows: std::ops::Range<u64>,
) -> Result<Stream<Block>> {
    // Each part opens the file anew, as clones of one descriptor would share its offset.
    let mut reader =
        ParquetRecordBatchReaderBuilder::new_with_metadata(File::open(path)?, metadata.clone())
            .with_row_groups(vec![group])
            .with_batch_size(block_rows(metadata.metadata().row_group(group)))
            .build()?;
    let metadata = metadata.clone();
    Ok(stream(move || match reader.next().transpose()? {
        Some(batch) if batch.num_rows() as u64 <= rows.end - rows.start => {
            let block = block(&batch, &metadata, rows.start);
            rows.start += block.rows as u64;
            Ok(Some(block))
        }
        None if rows.is_empty() => Ok(None),
        _ => bail!(Corrupt, "row group {group} does not have the rows that the footer counts"),
    }))
}

fn block_rows(group: &RowGroupMetaData) -> usize {
    let decoded = group.columns().iter().map(|chunk| {
        chunk.unencoded_byte_array_data_bytes().unwrap_or(0).max(chunk.uncompressed_size()) as u64
    });
    let row_bytes = decoded.fold(0, u64::saturating_add) / (group.num_rows() as u64).max(1);
    let fitting = BLOCK_BYTES / row_bytes.max(1);
    (fitting as usize).clamp(1, limits::block_rows(group.num_columns()))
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
