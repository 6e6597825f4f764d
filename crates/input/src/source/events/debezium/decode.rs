//! Rewrites the values that Debezium encodes as ordinary JSON.
//!
//! A decimal is base64 of its unscaled integer, and a time is a count of some unit. The logical
//! type in the event's schema says which, and one that is not known here refuses the file. Without
//! a schema, only what the table's type leaves beyond doubt is decoded.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::datatypes::i256;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use iceberg::spec::{PrimitiveType as P, Type};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use tarnfs_base::error::{Error, Result, bail, err};

use super::temporal::Temporal;
use crate::block::shown;
use crate::object::JsonObject;
use crate::source::events::parse;
use crate::source_type::{self, SourceType};

/// Logical types whose JSON is already the value: text, a number, or an array or struct of those.
#[rustfmt::skip]
const PLAIN_TYPES: [&str; 26] = [
    "Decimal", "Enum", "EnumSet", "Interval", "Json", "Ltree", "Tsvector", "Uuid", "Xml", "Year",
    "geometry.Circle", "geometry.Geography", "geometry.Geometry", "geometry.Line", "geometry.Point",
    "DoubleVector", "FloatVector", "SparseDoubleVector", "SparseVector", "VariableScaleDecimal",
    "StructuredDate", "StructuredDuration", "StructuredTime", "StructuredTimestamp",
    "StructuredZonedTime", "StructuredZonedTimestamp",
];
const TYPE_PACKAGES: [&str; 3] =
    ["io.debezium.data.", "io.debezium.time.", "org.apache.kafka.connect.data."];
/// The widest bit string that is padded with zeros to its column's width.
const MAX_PADDED_BITS: usize = 4096;

/// A Kafka Connect schema.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConnectSchema {
    #[serde(rename = "type")]
    kind: String,
    /// The logical type.
    name: Option<String>,
    field: Option<String>,
    fields: Vec<ConnectSchema>,
    items: Option<Box<ConnectSchema>>,
    values: Option<Box<ConnectSchema>>,
    parameters: HashMap<String, String>,
    /// The source column's `DEFAULT`, encoded as its values are.
    pub default: Option<Box<RawValue>>,
}

impl ConnectSchema {
    /// A struct's field, which is nearly always at `position`.
    pub fn field(&self, name: &str, position: usize) -> Option<&Self> {
        let is_it = |field: &&Self| field.field.as_deref() == Some(name);
        self.fields.get(position).filter(is_it).or_else(|| self.fields.iter().find(is_it))
    }

    /// A row's columns, each with the type that holds its decoded values, if one does.
    pub fn columns(&self) -> Vec<(String, Option<SourceType>)> {
        self.fields
            .iter()
            .filter_map(|column| Some((column.field.clone()?, column.home())))
            .collect()
    }

    fn home(&self) -> Option<SourceType> {
        if let Some(element) = self.items.as_ref() {
            return element.home().map(|it| SourceType { dimensions: it.dimensions + 1, ..it });
        }
        let number = |key| self.parameters.get(key).and_then(|text| text.parse().ok());
        let element = match (self.logical_type(), &*self.kind) {
            (name, _) if let Some((temporal, _)) = Temporal::named(name) => temporal.home(),
            // Only MySQL's BIGINT UNSIGNED comes with no precision.
            ("Decimal", _) => source_type::decimal(
                number("connect.decimal.precision").unwrap_or(20),
                number("scale")?,
            )?,
            ("Uuid", _) => P::Uuid,
            ("Bits", _) => return None,
            (_, "boolean") => P::Boolean,
            (_, "int8" | "int16" | "int32") => P::Int,
            (_, "int64") => P::Long,
            (_, "float" | "float32") => P::Float,
            (_, "double" | "float64") => P::Double,
            (_, "string") => P::String,
            (_, "bytes") => P::Binary,
            _ => return None,
        };
        Some(element.into())
    }

    /// The logical type's name, less the package if that is one of Debezium's or Kafka's.
    fn logical_type(&self) -> &str {
        let name = self.name.as_deref().unwrap_or_default();
        TYPE_PACKAGES.iter().find_map(|package| name.strip_prefix(package)).unwrap_or(name)
    }

    fn is_debeziums(&self) -> bool {
        self.name.as_ref().is_some_and(|name| name != self.logical_type())
    }

    fn unknown(&self) -> Error {
        err!(
            Invalid,
            "tarnfs does not know the logical type {}; have the connector convert the column to \
             text, or leave it out with column.exclude.list",
            shown(self.name.as_deref().unwrap_or_default())
        )
    }
}

type Json<'a> = Cow<'a, RawValue>;

pub fn decode<'a>(
    value: &'a RawValue,
    described: Option<&ConnectSchema>,
    wanted: Option<&Type>,
) -> Result<Json<'a>> {
    let decoded = match (described, value.get().as_bytes().first()) {
        (_, Some(b'n')) => None,
        (_, Some(b'{')) if is_variable_decimal(value, described, wanted) => {
            let members: JsonObject = parse(value, "a decimal")?;
            let member = |name| members.member(name).unwrap_or(RawValue::NULL);
            Some(decimal(member("value"), parse(member("scale"), "a decimal's scale")?)?)
        }
        (Some(of), Some(b'[' | b'{'))
            if of.is_debeziums() && !PLAIN_TYPES.contains(&of.logical_type()) =>
        {
            return Err(of.unknown());
        }
        (_, Some(b'[' | b'{')) => Some(nested(value, described, wanted)?),
        (Some(described), _) => by_schema(value, described, wanted)?,
        (None, _) => by_type(value, wanted)?,
    };
    Ok(decoded.map_or(Cow::Borrowed(value), Cow::Owned))
}

fn is_variable_decimal(
    value: &RawValue,
    described: Option<&ConnectSchema>,
    wanted: Option<&Type>,
) -> bool {
    match (described, wanted) {
        (Some(described), _) => described.logical_type() == "VariableScaleDecimal",
        (None, Some(Type::Primitive(wanted))) => {
            *wanted != P::String && value.get().contains("\"scale\"")
        }
        _ => false,
    }
}

fn nested(
    value: &RawValue,
    described: Option<&ConnectSchema>,
    wanted: Option<&Type>,
) -> Result<Box<RawValue>> {
    if value.get().starts_with('[') {
        let items = described.and_then(|described| described.items.as_deref());
        let wanted = match wanted {
            Some(Type::List(list)) => Some(&*list.element_field.field_type),
            _ => None,
        };
        let elements: Vec<&RawValue> = parse(value, "an array")?;
        let elements = elements.into_iter().map(|element| decode(element, items, wanted));
        return Ok(to_raw_value(&elements.collect::<Result<Vec<_>>>()?)?);
    }
    let mut members = Vec::new();
    for (position, (name, member)) in parse::<JsonObject>(value, "a struct")?.0.iter().enumerate() {
        let described =
            described.and_then(|of| of.values.as_deref().or_else(|| of.field(name, position)));
        let wanted = match wanted {
            Some(Type::Map(map)) => Some(&map.value_field),
            Some(Type::Struct(fields)) => {
                fields.fields().iter().find(|field| field.name.eq_ignore_ascii_case(name))
            }
            _ => None,
        };
        let member = decode(member, described, wanted.map(|field| &*field.field_type))?;
        members.push(format!("{}:{member}", to_raw_value(name)?));
    }
    Ok(RawValue::from_string(format!("{{{}}}", members.join(",")))?)
}

fn by_schema(
    value: &RawValue,
    described: &ConnectSchema,
    wanted: Option<&Type>,
) -> Result<Option<Box<RawValue>>> {
    let (name, is_text) = (described.logical_type(), value.get().starts_with('"'));
    let wanted = wanted.and_then(Type::as_primitive_type);
    let parameter = |key| described.parameters.get(key).map(String::as_str).unwrap_or_default();
    let bytes =
        || base64(value).ok_or_else(|| err!(Invalid, "{} is not base64", shown(value.get())));
    let temporal = Temporal::named(name);
    let is_count = name == "Year" || matches!(temporal, Some((Temporal::Duration, _)));
    if is_count && wanted.is_some_and(is_date_or_timestamp) {
        bail!(Invalid, "a {name} is not a point in time; use a long column");
    }
    match (name, temporal) {
        (_, Some((meaning, unit))) => meaning.decode(value, unit, wanted),
        ("Decimal", _) if is_text => {
            let scale = parameter("scale").parse();
            let scale =
                scale.map_err(|_| err!(Invalid, "the schema gives its decimal no scale"))?;
            decimal(value, scale).map(Some)
        }
        ("Bits", _) => bits(bytes()?, parameter("length").parse().ok(), wanted).map(Some),
        ("", _) if described.kind == "bytes" && is_text => match wanted {
            None | Some(P::Binary | P::Fixed(_) | P::Uuid | P::String) => {
                Ok(Some(to_raw_value(&hex::encode(bytes()?))?))
            }
            // Their hexadecimal digits could pass for a number.
            Some(other) => bail!(Invalid, "the value is bytes, which are not a {other}"),
        },
        _ if name.is_empty() || PLAIN_TYPES.contains(&name) => Ok(None),
        // A custom converter's text can be read as any text can. Its numbers may be of any unit.
        _ if described.kind == "string" && !described.is_debeziums() => Ok(None),
        _ => Err(described.unknown()),
    }
}

fn is_date_or_timestamp(of: &P) -> bool {
    matches!(of, P::Date | P::Timestamp | P::Timestamptz | P::TimestampNs | P::TimestamptzNs)
}

/// Debezium sends a bit string with its least significant byte first, and may leave out the zero
/// bytes at the other end. `length` is the column's width in bits.
fn bits(mut bytes: Vec<u8>, length: Option<usize>, wanted: Option<&P>) -> Result<Box<RawValue>> {
    // PostgreSQL's `varbit` with no width is given the largest integer as its width.
    let length = length.filter(|length| *length <= MAX_PADDED_BITS);
    bytes.resize(bytes.len().max(length.unwrap_or(0).div_ceil(8)), 0);
    bytes.reverse();
    let digits: String = bytes.iter().map(|byte| format!("{byte:08b}")).collect();
    let significant = digits.trim_start_matches('0');
    let text = match wanted {
        Some(P::Binary | P::Fixed(_) | P::Uuid) => hex::encode(bytes),
        Some(P::String) | None => format!("{significant:0>width$}", width = length.unwrap_or(1)),
        Some(other) => match u128::from_str_radix(&format!("0{significant}"), 2) {
            Ok(number) if !is_date_or_timestamp(other) => return Ok(to_raw_value(&number)?),
            _ => bail!(Invalid, "the bits do not fit a {other}; use a binary or string column"),
        },
    };
    Ok(to_raw_value(&text)?)
}

fn by_type(value: &RawValue, wanted: Option<&Type>) -> Result<Option<Box<RawValue>>> {
    let Some(Type::Primitive(wanted)) = wanted else { return Ok(None) };
    let bytes = || base64(value).filter(|bytes| !bytes.is_empty());
    let text = match wanted {
        _ if is_date_or_timestamp(wanted) => return Temporal::decode_by_type(value, wanted),
        P::Float | P::Double if value.get() == "\"Infinity\"" => None,
        P::Decimal { .. } | P::Int | P::Long | P::Float | P::Double if bytes().is_some() => bail!(
            Invalid,
            "{} may be an encoded decimal, and the event has no schema to decode it by; set the \
             converter's schemas.enable to true, or its decimal.format to NUMERIC",
            value.get()
        ),
        P::Binary | P::Fixed(_) => match bytes() {
            Some(_) if hex::decode(value.get().trim_matches('"')).is_ok() => bail!(
                Invalid,
                "{} may be base64 or hexadecimal; set the converter's schemas.enable to true",
                shown(value.get().trim_matches('"'))
            ),
            bytes => bytes.map(hex::encode),
        },
        _ => None,
    };
    Ok(text.map(|text| to_raw_value(&text)).transpose()?)
}

fn base64(value: &RawValue) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(serde_json::from_str::<String>(value.get()).ok()?).ok()
}

/// From big-endian two's complement, keeping the zeros that show the scale.
fn decimal(value: &RawValue, scale: i16) -> Result<Box<RawValue>> {
    let Some(bytes) = base64(value).filter(|bytes| (1..=32).contains(&bytes.len())) else {
        bail!(Invalid, "{} is not an encoded decimal of up to 76 digits", shown(value.get()));
    };
    let mut wide = [if bytes[0] >= 0x80 { 0xff } else { 0 }; 32];
    wide[32 - bytes.len()..].copy_from_slice(&bytes);
    let unscaled = i256::from_be_bytes(wide).to_string();
    let (sign, digits) = unscaled.split_at(usize::from(unscaled.starts_with('-')));
    let number = match usize::try_from(scale) {
        Ok(0) => unscaled.clone(),
        Ok(places @ ..=76) => {
            let digits = format!("{digits:0>width$}", width = places + 1);
            let (whole, fraction) = digits.split_at(digits.len() - places);
            format!("{sign}{whole}.{fraction}")
        }
        _ => format!("{unscaled}e{}", -i32::from(scale)),
    };
    Ok(RawValue::from_string(number)?)
}
