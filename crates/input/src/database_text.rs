//! Values that only PostgreSQL or MySQL spells so, as the ordinary JSON that stands for them.
//!
//! A table has no infinite time and no zero date. `infinity` and `-infinity` become the last and
//! the first value of the years 1 to 9999, and `0000-00-00` becomes null.

use iceberg::spec::{PrimitiveType as P, Type};
use serde_json::Value;
use serde_json::value::RawValue;

use tarnfs_base::error::Result;

use crate::block::{Cell, CellKind, Cells, CellsBuilder};

pub const END_OF_DAY: &str = "23:59:59.999999";

/// The JSON for a database's text in a column of some type, unless the text will do as it is.
pub fn as_json(text: &str, wanted: &Type) -> Option<String> {
    let quoted = |text: &str| Some(format!("\"{text}\""));
    let Type::Primitive(wanted) = wanted else {
        let (json, rest) = array(text, wanted)?;
        return rest.is_empty().then_some(json);
    };
    match (wanted, text) {
        (P::Int | P::Long | P::Float | P::Double | P::Decimal { .. }, _) => {
            let is_number = text.starts_with(|it: char| it == '-' || it.is_ascii_digit());
            (is_number && serde_json::from_str::<&RawValue>(text).is_ok()).then(|| text.to_owned())
        }
        // MySQL's BIT(1) is one byte.
        (P::Boolean, "\0" | "\u{1}") => Some((text != "\0").to_string()),
        (P::Time, "24:00:00") => quoted(END_OF_DAY),
        (P::Date | P::Timestamp | P::Timestamptz | P::TimestampNs | P::TimestamptzNs, _) => {
            match text {
                "infinity" | "-infinity" => quoted(infinity(text == "infinity", wanted)),
                _ => text
                    .strip_prefix("0000-00-00")?
                    .chars()
                    .all(|it| "0 :.".contains(it))
                    .then(|| "null".to_owned()),
            }
        }
        _ => None,
    }
}

/// What a column holds for `infinity` or `-infinity`.
pub fn infinity(is_positive: bool, wanted: &P) -> &'static str {
    let [first, last] = match wanted {
        P::String => ["-infinity", "infinity"],
        P::Date => ["0001-01-01", "9999-12-31"],
        P::TimestampNs => ["1677-09-22 00:00:00", "2262-04-11 00:00:00"],
        P::TimestamptzNs => ["1677-09-22 00:00:00Z", "2262-04-11 00:00:00Z"],
        P::Timestamptz => ["0001-01-01 00:00:00Z", "9999-12-31 23:59:59.999999Z"],
        _ => ["0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"],
    };
    if is_positive { last } else { first }
}

/// A column of a dump with such values rewritten, if it has any.
pub fn rewritten(cells: &Cells, wanted: &Type) -> Result<Option<Cells>> {
    let json = |cell: Cell| as_json(cell.text, wanted).filter(|_| cell.kind == CellKind::Field);
    let is_plain = matches!(
        wanted,
        Type::Primitive(P::Int | P::Long | P::Float | P::Double | P::Decimal { .. } | P::String)
    );
    if is_plain || cells.iter().all(|cell| json(cell).is_none()) {
        return Ok(None);
    }
    let mut all = CellsBuilder::default();
    for cell in cells.iter() {
        match json(cell) {
            Some(json) => all.push_json(&RawValue::from_string(json)?)?,
            None => all.push(cell.kind, cell.text),
        }
    }
    Ok(Some(all.finish()))
}

/// Reads an array such as `{1,NULL,"a b"}` from the start of some text, and gives the rest too.
/// One with more dimensions than the column has is not read.
fn array<'a>(text: &'a str, wanted: &Type) -> Option<(String, &'a str)> {
    let Type::List(list) = wanted else { return None };
    let (wanted, mut rest, mut elements) =
        (&*list.element_field.field_type, text.strip_prefix('{')?, Vec::new());
    while !rest.starts_with('}') {
        rest = if elements.is_empty() { rest } else { rest.strip_prefix(',')? };
        let as_element =
            |text: &str| as_json(text, wanted).unwrap_or_else(|| Value::from(text).to_string());
        let element;
        (element, rest) = match rest.as_bytes().first()? {
            b'{' => array(rest, wanted)?,
            b'"' => unquoted(&rest[1..]).map(|(text, rest)| (as_element(&text), rest))?,
            _ => match rest.split_at(rest.find([',', '}'])?) {
                ("NULL", rest) => ("null".to_owned(), rest),
                (text, rest) => (as_element(text), rest),
            },
        };
        elements.push(element);
    }
    Some((format!("[{}]", elements.join(",")), &rest[1..]))
}

/// The text up to a closing quote, in which a backslash makes the next character text.
fn unquoted(text: &str) -> Option<(String, &str)> {
    let (mut value, mut characters) = (String::new(), text.chars());
    loop {
        match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            '\\' => value.push(characters.next()?),
            other => value.push(other),
        }
    }
}
