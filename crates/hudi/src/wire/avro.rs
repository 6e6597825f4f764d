//! Decodes Avro values, in memory proportional to their encoded size.

use serde_json::Value;

use super::avro_schema::{AvroSchemaNode, AvroType};
use super::{AvroCursor, DecodeError, Decoded};

/// A value that borrows its bytes. Its schema says how to read it.
#[derive(Debug, PartialEq)]
pub enum Datum<'a> {
    Null,
    /// A boolean, an int or a long.
    Integer(i64),
    Real(f64),
    /// Bytes, text, a fixed value or an enum's symbol.
    Bytes(&'a [u8]),
    /// A record's fields, an array's items, or a map's keys and values in turn.
    List(Vec<Datum<'a>>),
}

/// Decodes one value that fills `bytes`.
pub fn decode<'a>(schema: &'a AvroSchemaNode, bytes: &'a [u8]) -> Decoded<Datum<'a>> {
    // Nulls and empty records take no bytes, so a count alone could ask for any number of them.
    let mut budget = bytes.len().saturating_mul(8).saturating_add(64);
    let mut cursor = AvroCursor(bytes);
    let datum = read(schema, &mut cursor, &mut budget)?;
    cursor.finish().map(|()| datum)
}

/// The one record of a container file as JSON. See [`decode_as_json`].
pub fn container(file: &[u8], wanted: &[&str]) -> Decoded<Value> {
    let mut cursor = AvroCursor(file);
    let header = cursor.container_header()?;
    if header.codec() != b"null" {
        return Err(DecodeError::Unsupported(format!(
            "the codec {}",
            header.codec().escape_ascii()
        )));
    }
    if cursor.long()? != 1 {
        return Err(DecodeError::Malformed("it does not hold exactly one record"));
    }
    decode_as_json(&*AvroSchemaNode::parse(header.schema())?, cursor.bytes()?, wanted)
}

/// One value as JSON. If any record fields are named as `wanted`, the others are left out.
pub fn decode_as_json(schema: &AvroSchemaNode, bytes: &[u8], wanted: &[&str]) -> Decoded<Value> {
    Ok(json(schema, &decode(schema, bytes)?, wanted))
}

fn read<'a>(
    node: &'a AvroSchemaNode,
    cursor: &mut AvroCursor<'a>,
    budget: &mut usize,
) -> Decoded<Datum<'a>> {
    *budget =
        budget.checked_sub(1).ok_or(DecodeError::Malformed("it has more values than bytes"))?;
    Ok(match &node.kind {
        AvroType::Null => Datum::Null,
        AvroType::Boolean => Datum::Integer(cursor.byte()?.into()),
        AvroType::Int => {
            let value = i32::try_from(cursor.long()?);
            Datum::Integer(
                value.map_err(|_| DecodeError::Malformed("an int has over 32 bits"))?.into(),
            )
        }
        AvroType::Long => Datum::Integer(cursor.long()?),
        AvroType::Float => Datum::Real(f32::from_le_bytes(cursor.array()?).into()),
        AvroType::Double => Datum::Real(f64::from_le_bytes(cursor.array()?)),
        AvroType::Bytes | AvroType::Text => Datum::Bytes(cursor.bytes()?),
        AvroType::Fixed(size) => Datum::Bytes(cursor.take(*size)?),
        AvroType::Enum(symbols) => Datum::Bytes(cursor.choose(symbols)?.as_bytes()),
        AvroType::Union(branches) => read(cursor.choose(branches)?, cursor, budget)?,
        AvroType::Record(fields) => {
            let values = fields.iter().map(|(_, field)| read(field, cursor, budget));
            Datum::List(values.collect::<Decoded<_>>()?)
        }
        AvroType::Array(item) | AvroType::Map(item) => {
            let mut values = Vec::new();
            cursor.items(|cursor| {
                if matches!(node.kind, AvroType::Map(_)) {
                    values.push(Datum::Bytes(cursor.bytes()?));
                }
                values.push(read(item, cursor, budget)?);
                Decoded::Ok(())
            })?;
            Datum::List(values)
        }
    })
}

/// Null fields are left out, as Hudi's own JSON may leave them.
fn json(node: &AvroSchemaNode, datum: &Datum, wanted: &[&str]) -> Value {
    match (node.plain().map(|node| &node.kind), datum) {
        (Some(AvroType::Boolean), Datum::Integer(flag)) => (*flag != 0).into(),
        (_, Datum::Integer(number)) => (*number).into(),
        (_, Datum::Real(number)) => (*number).into(),
        (_, Datum::Bytes(text)) => String::from_utf8_lossy(text).into(),
        (Some(AvroType::Array(item)), Datum::List(items)) => {
            items.iter().map(|value| json(item, value, wanted)).collect()
        }
        (Some(AvroType::Map(item)), Datum::List(entries)) => {
            let entries = entries.chunks_exact(2).filter_map(|entry| match entry {
                [Datum::Bytes(key), value] => Some((String::from_utf8_lossy(key), value)),
                _ => None,
            });
            entries.map(|(key, value)| (key, json(item, value, wanted))).collect()
        }
        (Some(AvroType::Record(fields)), Datum::List(values)) => fields
            .iter()
            .zip(values)
            .filter(|(_, value)| **value != Datum::Null)
            .filter(|((name, _), _)| wanted.is_empty() || wanted.contains(&name.as_str()))
            .map(|((name, field), value)| (name, json(field, value, wanted)))
            .collect(),
        _ => Value::Null,
    }
}
