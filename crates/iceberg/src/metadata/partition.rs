//! A file's partition tuple: its type, its form in a manifest, and its spelling in a path.

use chrono::{Datelike, NaiveDateTime};
use iceberg::spec::{
    Datum, Literal, PartitionField, PartitionSpec, PrimitiveLiteral, PrimitiveType, Struct,
    Transform, Type,
};
use serde_json::{Value as Json, json};

use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::level_value;

use super::avro::{self, AvroValue};
use crate::IcebergTable;

/// Each field's id and type. A field that can hold nothing that tarnfs uses has no type.
pub(crate) type TupleType = Vec<(i32, Option<PrimitiveType>)>;

impl IcebergTable {
    /// Follows each source column's newest type, so that tuples from before and after a widening
    /// compare equal.
    pub(crate) fn tuple_type(&self, spec: &PartitionSpec) -> TupleType {
        spec.fields().iter().map(|field| (field.field_id, self.result_type(field))).collect()
    }

    pub(crate) fn result_type(&self, field: &PartitionField) -> Option<PrimitiveType> {
        match field.transform {
            Transform::Unknown => None,
            Transform::Day => Some(PrimitiveType::Date),
            Transform::Year | Transform::Month | Transform::Hour | Transform::Bucket(_) => {
                Some(PrimitiveType::Int)
            }
            Transform::Identity | Transform::Truncate(_) | Transform::Void => {
                self.field(field.source_id)?.field_type.as_primitive_type().cloned()
            }
        }
    }

    /// The name and unescaped value of each field of a file's own partitioning.
    /// A level whose name has since gone to another transform, as when a bucket count changed, is
    /// left out: its value would be taken for one of the new kind.
    pub(crate) fn levels_of(
        &self,
        spec_id: i32,
        partition: &Struct,
    ) -> Result<Vec<(String, Option<String>)>> {
        let (metadata, own) = (self.metadata(), self.spec(spec_id)?);
        let meaning = |spec: &PartitionSpec, name: &str| {
            let field = spec.fields().iter().find(|field| field.name == name);
            field.map(|field| (field.source_id, field.transform))
        };
        let mut specs: Vec<_> = metadata.partition_specs_iter().collect();
        specs
            .sort_by_key(|it| (it.spec_id() == metadata.default_partition_spec_id(), it.spec_id()));
        let mut levels = self.spell_partition(own, partition)?;
        levels.retain(|(name, _)| {
            let now = specs.iter().rev().find_map(|spec| meaning(spec, name));
            meaning(own, name).is_none_or(|then| Some(then) == now)
        });
        Ok(levels)
    }

    pub(crate) fn spell_partition(
        &self,
        spec: &PartitionSpec,
        tuple: &Struct,
    ) -> Result<Vec<(String, Option<String>)>> {
        let schema = self.metadata().current_schema();
        let mut levels = Vec::new();
        for (field, value) in spec.fields().iter().zip(tuple.iter()) {
            let name = match field.transform {
                Transform::Void => continue,
                Transform::Identity => schema.name_by_field_id(field.source_id),
                _ => None,
            };
            let Some(of) = self.result_type(field) else { continue };
            let value = spell(field.transform, &Type::Primitive(of), value)?;
            levels.push((name.unwrap_or(&field.name).to_owned(), value));
        }
        Ok(levels)
    }
}

/// A transform's result as a path spells it. `source` is the type of the column it came from.
pub(crate) fn spell(
    transform: Transform,
    source: &Type,
    value: Option<&Literal>,
) -> Result<Option<String>> {
    let int = Type::Primitive(PrimitiveType::Int);
    match transform {
        Transform::Year | Transform::Month | Transform::Day | Transform::Hour => {
            Ok(value.map(|value| transform.to_human_string(&int, Some(value))))
        }
        Transform::Bucket(_) => level_value(&int, value),
        _ => level_value(source, value.map(|value| retype(value, source)).as_ref()),
    }
}

/// The one result of a transform, of type `of`, that [`spell`] spells so. It knows whole numbers,
/// dates, periods and text.
pub(crate) fn unspell(transform: Transform, of: &PrimitiveType, text: &str) -> Option<Datum> {
    let start = |rest: &str| {
        NaiveDateTime::parse_from_str(&format!("{text}{rest}:00"), "%Y-%m-%d-%H:%M").ok()
    };
    let hours = |time: NaiveDateTime| i32::try_from(time.and_utc().timestamp() / 3600).ok();
    let months = |time: NaiveDateTime| (time.year() - 1970) * 12 + time.month0().cast_signed();
    let value = match (transform, of) {
        (Transform::Year, _) => Datum::int(months(start("-01-01-00")?) / 12),
        (Transform::Month, _) => Datum::int(months(start("-01-00")?)),
        (Transform::Hour, _) => Datum::int(hours(start("")?)?),
        (_, PrimitiveType::Date) => Datum::date(hours(start("-00")?)? / 24),
        (_, PrimitiveType::Int) => Datum::int(text.parse::<i32>().ok()?),
        (_, PrimitiveType::Long) => Datum::long(text.parse::<i64>().ok()?),
        (_, PrimitiveType::String) => Datum::string(text),
        _ => return None,
    };
    let spelled = spell(transform, &Type::Primitive(of.clone()), Some(&value.clone().into()));
    (spelled.ok()?? == text).then_some(value)
}

/// A value in the type that its column had before, or has after, a widening.
pub(crate) fn retype(value: &Literal, to: &Type) -> Literal {
    use PrimitiveLiteral::{Double, Float, Int, Long};
    let (Literal::Primitive(primitive), Type::Primitive(to)) = (value, to) else {
        return value.clone();
    };
    match (primitive, to) {
        (Long(number), PrimitiveType::Int) => Literal::int(*number as i32),
        (Int(number), PrimitiveType::Long) => Literal::long(*number),
        (Double(number), PrimitiveType::Float) => Literal::float(number.0 as f32),
        (Float(number), PrimitiveType::Double) => Literal::double(number.0),
        _ => value.clone(),
    }
}

pub(crate) fn decode(tuple: &AvroValue, of: &TupleType) -> Result<Struct> {
    let stored = tuple.fields();
    let aligned = stored.len() == of.len();
    let field = |(index, (id, of)): (usize, &(i32, Option<PrimitiveType>))| {
        let Some(of) = of else { return Ok(None) };
        // Version 1 writers numbered partition fields by position, whatever the spec now says.
        let by_position = || stored.get(index).filter(|_| aligned);
        match stored.iter().find(|(stored, _)| stored == id).or_else(by_position) {
            Some((_, value)) => decode_value(value, of),
            None => bail!(Corrupt, "has an entry with no value for partition field {id}"),
        }
    };
    of.iter().enumerate().map(field).collect()
}

fn decode_value(value: &AvroValue, of: &PrimitiveType) -> Result<Option<Literal>> {
    let misfit = || err!(Corrupt, "has the partition value {value:?} for the type {of}");
    let literal = match (value, of) {
        (AvroValue::Null, _) => return Ok(None),
        (AvroValue::Boolean(flag), _) => Literal::bool(*flag),
        (AvroValue::Long(_), PrimitiveType::Int | PrimitiveType::Date) => {
            Literal::int(value.long::<i32>().ok_or_else(misfit)?)
        }
        (AvroValue::Long(number), _) => Literal::long(*number),
        (AvroValue::Float(number), PrimitiveType::Double) => Literal::double(*number),
        (AvroValue::Float(number), _) => Literal::float(*number),
        (AvroValue::Double(number), _) => Literal::double(*number),
        // Avro's own form of a UUID is its text.
        (AvroValue::Bytes(bytes), PrimitiveType::Uuid) if bytes.len() != 16 => {
            Literal::uuid(uuid::Uuid::try_parse_ascii(bytes).map_err(|_| misfit())?)
        }
        (AvroValue::Bytes(bytes), _) => Datum::try_from_bytes(bytes, of.clone())?.into(),
        (AvroValue::List(_) | AvroValue::Record(_), _) => return Err(misfit()),
    };
    match &literal {
        Literal::Primitive(primitive) if of.compatible(primitive) => Ok(Some(literal)),
        _ => Err(misfit()),
    }
}

pub(crate) fn encode(tuple: &Struct, of: &TupleType) -> Result<AvroValue<'static>> {
    use PrimitiveLiteral as Is;
    if tuple.fields().len() != of.len() {
        bail!(Corrupt, "the partition {tuple:?} does not fit its spec");
    }
    let field = |((id, of), value): (&(i32, Option<PrimitiveType>), Option<&Literal>)| {
        let value = match (value.and_then(Literal::as_primitive_literal), of) {
            (None, _) => AvroValue::Null,
            (Some(Is::Boolean(flag)), _) => AvroValue::Boolean(flag),
            (Some(Is::Int(number)), _) => AvroValue::Long(number.into()),
            (Some(Is::Long(number)), _) => AvroValue::Long(number),
            (Some(Is::Float(number)), _) => AvroValue::Float(number.0),
            (Some(Is::Double(number)), _) => AvroValue::Double(number.0),
            (Some(Is::Int128(number)), Some(PrimitiveType::Decimal { precision, .. })) => {
                let unused = 16 - Type::decimal_required_bytes(*precision)? as usize;
                AvroValue::Bytes(number.to_be_bytes()[unused..].to_vec().into())
            }
            (Some(other), _) => AvroValue::Bytes(bound_bytes(&other).into()),
        };
        Ok((*id, value))
    };
    Ok(AvroValue::Record(of.iter().zip(tuple.iter()).map(field).collect::<Result<_>>()?))
}

/// The specification's binary form of one value, as bounds hold it.
pub(crate) fn bound_bytes(value: &PrimitiveLiteral) -> Vec<u8> {
    use PrimitiveLiteral as Is;
    match value {
        Is::Boolean(flag) => vec![u8::from(*flag)],
        Is::Int(number) => number.to_le_bytes().into(),
        Is::Long(number) => number.to_le_bytes().into(),
        Is::Float(number) => number.to_le_bytes().into(),
        Is::Double(number) => number.to_le_bytes().into(),
        Is::String(text) => text.clone().into(),
        Is::Binary(bytes) => bytes.clone(),
        Is::UInt128(number) => number.to_be_bytes().into(),
        Is::Int128(number) => {
            let sign_bits = number.leading_zeros().max(number.leading_ones()) as usize;
            number.to_be_bytes()[(sign_bits - 1) / 8..].into()
        }
        Is::AboveMax | Is::BelowMin => Vec::new(),
    }
}

/// The Avro schema of a spec's tuples.
pub(crate) fn avro_schema(spec: &PartitionSpec, of: &TupleType) -> Result<Json> {
    let field = |(field, (id, of)): (&PartitionField, &(i32, Option<PrimitiveType>))| {
        let of = avro_type(*id, of.as_ref().unwrap_or(&PrimitiveType::Int))?;
        Ok(avro::optional(*id, &avro_name(&field.name), of))
    };
    Ok(avro::record("r102", spec.fields().iter().zip(of).map(field).collect::<Result<_>>()?))
}

fn avro_type(id: i32, of: &PrimitiveType) -> Result<Json> {
    let name = format!("fixed_{id}");
    let time = |unit, utc| json!({"type": "long", "logicalType": unit, "adjust-to-utc": utc});
    Ok(match of {
        PrimitiveType::Date => json!({"type": "int", "logicalType": "date"}),
        PrimitiveType::Time => json!({"type": "long", "logicalType": "time-micros"}),
        PrimitiveType::Timestamp => time("timestamp-micros", false),
        PrimitiveType::Timestamptz => time("timestamp-micros", true),
        PrimitiveType::TimestampNs => time("timestamp-nanos", false),
        PrimitiveType::TimestamptzNs => time("timestamp-nanos", true),
        PrimitiveType::Uuid => {
            json!({"type": "fixed", "name": name, "size": 16, "logicalType": "uuid"})
        }
        PrimitiveType::Fixed(size) => json!({"type": "fixed", "name": name, "size": size}),
        PrimitiveType::Binary => json!("bytes"),
        PrimitiveType::Decimal { precision, scale } => json!({
            "type": "fixed", "name": name, "size": Type::decimal_required_bytes(*precision)?,
            "logicalType": "decimal", "precision": precision, "scale": scale,
        }),
        same_in_avro => json!(same_in_avro.to_string()),
    })
}

/// Avro names are identifiers, and column names need not be.
fn avro_name(name: &str) -> String {
    let character = |(index, c): (usize, char)| match c {
        '0'..='9' if index == 0 => format!("_{c}"),
        _ if c.is_ascii_alphanumeric() || c == '_' => c.to_string(),
        _ => format!("_x{:X}", u32::from(c)),
    };
    name.chars().enumerate().map(character).collect()
}
