//! Chooses the Arrow types that a Parquet file's columns are read as.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::Type as Physical;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int96Type;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::pages::Pages;
use crate::error::{Result, bail};

/// The file's own types are used, not an embedded Arrow schema's, which leaves few to convert.
pub fn arrow_metadata(metadata: Arc<ParquetMetaData>, file: &Pages) -> Result<ArrowReaderMetadata> {
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let plain = ArrowReaderMetadata::try_new(metadata.clone(), options.clone())?;
    let mut units = Vec::new();
    for (index, column) in plain.parquet_schema().columns().iter().enumerate() {
        let is_int96 = column.physical_type() == Physical::INT96;
        units.push(is_int96.then(|| int96_unit(&metadata, index, file)).transpose()?);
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
fn int96_unit(metadata: &ParquetMetaData, index: usize, file: &Pages) -> Result<TimeUnit> {
    const JULIAN_1970: i128 = 2_440_588;
    let column = metadata.file_metadata().schema_descr().column(index);
    let file = Arc::new(file.clone());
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
