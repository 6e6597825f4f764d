//! Rewrites the values that Debezium encodes as ordinary JSON.
//!
//! A decimal is base64 of its unscaled integer, and a time is a count of some unit. The event's
//! schema says which. Without it, only what the table's type leaves beyond doubt is decoded.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::datatypes::i256;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};
use iceberg::spec::{PrimitiveType, Type};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use super::parse;
use crate::error::{Result, bail, err};
use crate::input::block::shown;
use crate::input::object::Object;

/// A Kafka Connect schema.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Described {
    #[serde(rename = "type")]
    kind: String,
    /// The logical type.
    name: Option<String>,
    field: Option<String>,
    fields: Vec<Described>,
    items: Option<Box<Described>>,
    values: Option<Box<Described>>,
    parameters: HashMap<String, String>,
}

impl Described {
    /// A struct's field, which is nearly always at `position`.
    pub fn field(&self, name: &str, position: usize) -> Option<&Self> {
        let is_it = |field: &&Self| field.field.as_deref() == Some(name);
        self.fields.get(position).filter(is_it).or_else(|| self.fields.iter().find(is_it))
    }
}

type Json<'a> = Cow<'a, RawValue>;

pub fn decode<'a>(
    value: &'a RawValue,
    described: Option<&Described>,
    wanted: Option<&Type>,
) -> Result<Json<'a>> {
    let decoded = match (described, value.get().as_bytes().first()) {
        (_, Some(b'n')) => None,
        (_, Some(b'{')) if is_variable_decimal(value, described, wanted) => {
            let members: Object = parse(value, "a decimal")?;
            let member = |name| members.member(name).unwrap_or(RawValue::NULL);
            Some(decimal(member("value"), parse(member("scale"), "a decimal's scale")?)?)
        }
        (_, Some(b'[' | b'{')) => Some(nested(value, described, wanted)?),
        (Some(described), _) => by_schema(value, described)?,
        (None, _) => by_type(value, wanted)?,
    };
    Ok(decoded.map_or(Cow::Borrowed(value), Cow::Owned))
}

fn is_variable_decimal(
    value: &RawValue,
    described: Option<&Described>,
    wanted: Option<&Type>,
) -> bool {
    match (described, wanted) {
        (Some(described), _) => {
            described.name.as_deref() == Some("io.debezium.data.VariableScaleDecimal")
        }
        (None, Some(Type::Primitive(wanted))) => {
            *wanted != PrimitiveType::String && value.get().contains("\"scale\"")
        }
        _ => false,
    }
}

fn nested(
    value: &RawValue,
    described: Option<&Described>,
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
    for (position, (name, member)) in parse::<Object>(value, "a struct")?.0.iter().enumerate() {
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

fn by_schema(value: &RawValue, described: &Described) -> Result<Option<Box<RawValue>>> {
    const MILLI: i64 = 1_000_000;
    let name = described.name.as_deref().unwrap_or_default();
    let name = name.strip_prefix("io.debezium.time.").unwrap_or(name);
    let is_text = value.get().starts_with('"');
    let text = match name.strip_prefix("org.apache.kafka.connect.data.").unwrap_or(name) {
        "Decimal" if is_text => {
            let scale = described.parameters.get("scale").and_then(|scale| scale.parse().ok());
            let scale =
                scale.ok_or_else(|| err!(Invalid, "the schema gives its decimal no scale"))?;
            return decimal(value, scale).map(Some);
        }
        "Date" => date(value),
        "Time" => time(value, MILLI),
        "MicroTime" => time(value, 1_000),
        "NanoTime" => time(value, 1),
        "Timestamp" => timestamp(value, MILLI),
        "MicroTimestamp" => timestamp(value, 1_000),
        "NanoTimestamp" => timestamp(value, 1),
        _ if described.kind == "bytes" && is_text => base64(value).map(hex::encode),
        _ => return Ok(None),
    };
    let text = text.ok_or_else(|| {
        err!(Invalid, "{} is not a valid {name} {}", shown(value.get()), described.kind)
    })?;
    Ok(Some(to_raw_value(&text)?))
}

fn by_type(value: &RawValue, wanted: Option<&Type>) -> Result<Option<Box<RawValue>>> {
    use PrimitiveType as P;
    let Some(Type::Primitive(wanted)) = wanted else { return Ok(None) };
    let bytes = || base64(value).filter(|bytes| !bytes.is_empty());
    let text = match wanted {
        P::Date => date(value),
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

/// A count past the year 9999 is not of days, but a timestamp or `20250115`.
fn date(value: &RawValue) -> Option<String> {
    let date = NaiveDate::from_epoch_days(value.get().parse().ok()?)?;
    (date.year() <= 9999).then(|| date.to_string())
}

fn split(value: &RawValue, unit_nanos: i64) -> Option<(i64, u32)> {
    let (count, per_second) = (value.get().parse::<i64>().ok()?, 1_000_000_000 / unit_nanos);
    Some((count.div_euclid(per_second), (count.rem_euclid(per_second) * unit_nanos) as u32))
}

fn time(value: &RawValue, unit_nanos: i64) -> Option<String> {
    let (seconds, nanos) = split(value, unit_nanos)?;
    Some(
        NaiveTime::from_num_seconds_from_midnight_opt(seconds.try_into().ok()?, nanos)?.to_string(),
    )
}

/// These count on the source's own clock, whose zone is not recorded, so no offset is written.
fn timestamp(value: &RawValue, unit_nanos: i64) -> Option<String> {
    let (seconds, nanos) = split(value, unit_nanos)?;
    Some(DateTime::from_timestamp(seconds, nanos)?.naive_utc().to_string())
}
