//! How a format's files differ from plain files of the table's schema.
//!
//! Rows are planned under the model's types. A format may store a column under another name or in a
//! narrower type, leave it out, or add columns of its own.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeBinaryArray, ListArray, MapArray, RecordBatch, StructArray,
};
use arrow::compute::cast;
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, SchemaRef as ArrowSchemaRef};
use arrow::util::display::array_value_to_string;
use iceberg::spec::SchemaRef;
use parquet::file::metadata::KeyValue;

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::store::Location;

use super::schema::field_id;
use crate::RowCheck;

/// A data file that is about to be written.
pub struct NewFile {
    pub location: Location,
    /// `None` stores the rows as they are.
    pub form: Option<Box<dyn StoredForm>>,
}

pub trait StoredForm: Send {
    /// The file's columns, under the names and ids that they have there. Statistics follow it.
    fn schema(&self) -> &SchemaRef;

    /// The same columns, in the types that they are stored in.
    fn arrow(&self) -> &ArrowSchemaRef;

    /// Converts the file's next rows to [`StoredForm::arrow`].
    fn store(&mut self, rows: &RecordBatch) -> Result<RecordBatch>;

    /// What the footer must hold, once every row has been stored.
    fn footer(&mut self) -> Vec<KeyValue>;
}

/// A field with some of its leaves replaced. `replace` is given each with its field id.
pub fn with_leaves(field: &FieldRef, replace: &dyn Fn(i32, &Field) -> Option<Field>) -> FieldRef {
    let inner = |field| with_leaves(field, replace);
    let of = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        DataType::List(element) => DataType::List(inner(element)),
        DataType::Map(entry, sorted) => DataType::Map(inner(entry), *sorted),
        _ => {
            return field_id(field)
                .and_then(|id| replace(id, field))
                .map_or(field.clone(), Arc::new);
        }
    };
    Arc::new(field.as_ref().clone().with_data_type(of))
}

/// Gives an array a stored type of the same shape. A value that would change is `Invalid`.
pub fn narrow(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let nulls = array.nulls().cloned();
    Ok(match (array.data_type(), to) {
        (from, _) if from == to => array.clone(),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let columns = array.as_struct().columns().iter().zip(fields);
            let columns = columns.map(|(column, field)| narrow(column, field.data_type()));
            Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, nulls)?)
        }
        (DataType::List(_), DataType::List(element)) => {
            let list = array.as_list::<i32>();
            let values = narrow(list.values(), element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), list.offsets().clone(), values, nulls)?)
        }
        (DataType::Map(..), DataType::Map(entry, _)) => {
            let map = array.as_map();
            let entries = narrow(&(Arc::new(map.entries().clone()) as _), entry.data_type())?;
            let (offsets, entries) = (map.offsets().clone(), entries.as_struct().clone());
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, false)?)
        }
        (DataType::Decimal128(..), &DataType::FixedSizeBinary(size)) => {
            let (values, width) = (array.as_primitive::<Decimal128Type>().values(), size as usize);
            let mut bytes = Vec::with_capacity(values.len() * width);
            for value in values {
                let sign = if *value < 0 { 0xff } else { 0 };
                bytes.extend(std::iter::repeat_n(sign, width.saturating_sub(16)));
                bytes.extend_from_slice(&value.to_be_bytes()[16_usize.saturating_sub(width)..]);
            }
            Arc::new(FixedSizeBinaryArray::try_new(size, bytes.into(), nulls)?)
        }
        (from, _) => {
            let narrowed = cast(array, to)?;
            let changed = distinct(array, &cast(&narrowed, from)?)?;
            if let Some(row) = changed.values().set_indices().next() {
                let stored = match to {
                    DataType::Int8 => "a byte, from -128 to 127",
                    DataType::Int16 => "a short, from -32768 to 32767",
                    _ => "whole milliseconds",
                };
                bail!(Invalid, "{} is not {stored}", array_value_to_string(array, row)?);
            }
            narrowed
        }
    })
}

/// Checks that each column's values survive the type that it is stored in, where they may not.
pub fn narrowing_checks(stored: impl IntoIterator<Item = (String, DataType)>) -> Vec<RowCheck> {
    fn is_narrow(of: &DataType) -> bool {
        use arrow::datatypes::TimeUnit::Millisecond;
        match of {
            DataType::Struct(fields) => fields.iter().any(|field| is_narrow(field.data_type())),
            DataType::List(inner) | DataType::Map(inner, _) => is_narrow(inner.data_type()),
            DataType::Timestamp(unit, _) | DataType::Time32(unit) => *unit == Millisecond,
            _ => matches!(of, DataType::Int8 | DataType::Int16),
        }
    }
    let check = |(name, to): (String, DataType)| RowCheck {
        columns: vec![name.clone()],
        check: Arc::new(move |rows| {
            let column = rows.column_by_name(&name).ok_or(err!(Internal, "no column {name}"))?;
            narrow(column, &to).map(drop).context(format_args!("column {name}"))
        }),
    };
    stored.into_iter().filter(|(_, to)| is_narrow(to)).map(check).collect()
}
