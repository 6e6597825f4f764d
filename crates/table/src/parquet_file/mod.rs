//! Parquet files in the store: checked footers, cached chunks, and rows under a table's schema.

mod batches;
mod bound_rows;
mod calendar;
mod checksums;
mod conform;
mod constant;
mod file;
pub mod footer;
mod footer_check;
mod mapping;
mod page_check;
mod pages;
mod schema;
mod statistics;
mod stored_form;

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};

use tarnfs_base::error::Result;

pub use batches::RowFilter;
pub use bound_rows::{BoundRows, ChunkBoundRows};
pub use calendar::{JulianColumns, gregorian_second};
pub use checksums::ChecksumWriter;
pub use conform::conform;
pub use constant::{constant_array, initial_default, write_default};
pub use file::StoredFile;
pub use mapping::{Mapping, StoredNames, TypeRules};
pub use page_check::CheckedHeader;
pub use schema::{arrow_schema, arrow_type, fixed_decimal, is_uuid, parquet_schema, project};
pub use stored_form::{NewFile, StoredForm, narrow, narrowing_checks, with_leaves};

pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// Small enough that a dead row touches little of a file, and that readers can share the work.
pub const ROW_GROUP_ROWS: usize = 128 << 10;
/// Bounds a writer's memory where rows are wide.
pub const ROW_GROUP_BYTES: usize = 32 << 20;

/// The settings that every Parquet file tarnfs writes starts from.
pub fn writer_properties() -> WriterPropertiesBuilder {
    WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
}

/// Footer entries which say that dates and timestamps count in the Gregorian calendar.
///
/// Spark refuses an early date unless the file names a release of Spark that wrote that calendar,
/// and Hive 4 takes it for Julian unless told otherwise.
pub fn gregorian_calendar_keys() -> Vec<KeyValue> {
    [("org.apache.spark.version", "3.1.0"), ("writer.date.proleptic", "true")]
        .map(|(key, value)| KeyValue::new(key.to_owned(), value.to_owned()))
        .into()
}

/// A writer of files with field ids and no embedded Arrow schema.
pub fn writer<W: Write + Send>(
    out: W,
    schema: SchemaRef,
    properties: WriterProperties,
) -> Result<ArrowWriter<W>> {
    let options =
        ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let options = options.with_parquet_schema(parquet_schema(&schema)?);
    Ok(ArrowWriter::try_new_with_options(out, schema, options)?)
}

/// Writes batches of a schema's rows as one file.
pub fn write_all(
    out: impl Write + Send,
    schema: &iceberg::spec::Schema,
    batches: Batches,
) -> Result<()> {
    let properties = writer_properties().set_key_value_metadata(Some(gregorian_calendar_keys()));
    let mut writer = writer(out, arrow_schema(schema)?, properties.build())?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}
