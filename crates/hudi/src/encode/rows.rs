//! Arrow rows as Avro records, under whatever schema the table has.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type};

use tarnfs_base::error::{Result, bail, err};

use super::{put_bytes, put_long};
use crate::wire::avro_schema::{AvroSchemaNode, AvroType};

/// Appends the value of one row.
pub type Encoder<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<()> + 'a>;

/// For columns that are a record's fields, in its order and in the types that they are stored in.
pub fn record<'a>(node: &AvroSchemaNode, columns: &'a [ArrayRef]) -> Result<Encoder<'a>> {
    let fields = node.fields().iter().zip(columns).map(|((_, field), column)| value(field, column));
    let fields = fields.collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |row, out| fields.iter().try_for_each(|field| field(row, out))))
}

fn value<'a>(node: &AvroSchemaNode, array: &'a ArrayRef) -> Result<Encoder<'a>> {
    let (mut null, mut other) = (None, None);
    if let AvroType::Union(branches) = &node.kind {
        let place =
            |is_null| branches.iter().position(|it| matches!(it.kind, AvroType::Null) == is_null);
        (null, other) = (place(true), place(false));
    }
    let plain = node
        .plain()
        .ok_or_else(|| err!(Unsupported, "a union of several types cannot be written"))?;
    let plain = present(plain, array)?;
    Ok(Box::new(move |row, out| {
        if array.is_null(row) {
            let branch = null.ok_or_else(|| err!(Invalid, "a required column has no value"))?;
            put_long(out, branch as i64);
            return Ok(());
        }
        other.into_iter().for_each(|branch| put_long(out, branch as i64));
        plain(row, out)
    }))
}

/// For the values that are not null.
fn present<'a>(node: &AvroSchemaNode, array: &'a ArrayRef) -> Result<Encoder<'a>> {
    fn leaf<'a>(put: impl Fn(usize, &mut Vec<u8>) + 'a) -> Encoder<'a> {
        Box::new(move |row, out| {
            put(row, out);
            Ok(())
        })
    }
    Ok(match (&node.kind, array.data_type()) {
        (AvroType::Boolean, DataType::Boolean) => {
            leaf(|row, out| out.push(array.as_boolean().value(row).into()))
        }
        (AvroType::Int | AvroType::Long, of) if of.primitive_width().is_some() => {
            let counts = arrow::compute::cast(array, &DataType::Int64)?;
            let counts = counts.as_primitive::<arrow::datatypes::Int64Type>().clone();
            leaf(move |row, out| put_long(out, counts.value(row)))
        }
        (AvroType::Float, DataType::Float32) => leaf(|row, out| {
            out.extend(array.as_primitive::<Float32Type>().value(row).to_le_bytes())
        }),
        (AvroType::Double, DataType::Float64) => leaf(|row, out| {
            out.extend(array.as_primitive::<Float64Type>().value(row).to_le_bytes())
        }),
        (AvroType::Text, DataType::Utf8) => {
            leaf(|row, out| put_bytes(out, array.as_string::<i32>().value(row).as_bytes()))
        }
        (AvroType::Bytes, DataType::LargeBinary) => {
            leaf(|row, out| put_bytes(out, array.as_binary::<i64>().value(row)))
        }
        (AvroType::Fixed(_), DataType::FixedSizeBinary(_)) => {
            leaf(|row, out| out.extend_from_slice(array.as_fixed_size_binary().value(row)))
        }
        (AvroType::Record(_), DataType::Struct(_)) => record(node, array.as_struct().columns())?,
        (AvroType::Array(item), DataType::List(_)) => {
            let list = array.as_list::<i32>();
            items(list.value_offsets(), vec![value(item, list.values())?])
        }
        (AvroType::Map(item), DataType::Map(..)) => {
            let map = array.as_map();
            let key = leaf(|row, out| {
                put_bytes(out, map.keys().as_string::<i32>().value(row).as_bytes())
            });
            items(map.value_offsets(), vec![key, value(item, map.values())?])
        }
        (avro, arrow) => bail!(Internal, "{arrow} cannot be written as Avro's {avro:?}"),
    })
}

/// An array or a map as one run of items, each of which is written by all of `parts` in turn.
fn items<'a>(offsets: &'a [i32], parts: Vec<Encoder<'a>>) -> Encoder<'a> {
    Box::new(move |row, out| {
        let items = offsets[row] as usize..offsets[row + 1] as usize;
        if !items.is_empty() {
            put_long(out, items.len() as i64);
        }
        for item in items {
            parts.iter().try_for_each(|part| part(item, out))?;
        }
        put_long(out, 0);
        Ok(())
    })
}
