//! How one schema differs from another, as history tells it.

use std::fmt;

use iceberg::spec::{NestedField, PrimitiveType, Schema, Type};
use serde::{Deserialize, Serialize};

/// What became of one top-level column. Types are spelled as `--columns` spells them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "change", rename_all = "lowercase")]
pub enum ColumnChange {
    Added {
        column: String,
        #[serde(rename = "type")]
        of: String,
    },
    Dropped {
        column: String,
    },
    Renamed {
        column: String,
        from: String,
    },
    Retyped {
        column: String,
        from: String,
        to: String,
    },
}

impl ColumnChange {
    pub fn between(before: &Schema, after: &Schema) -> Vec<Self> {
        let mut changes = Vec::new();
        let mut dropped: Vec<_> =
            before.as_struct().fields().iter().map(|field| &**field).collect();
        for field in after.as_struct().fields() {
            let (column, to) = (field.name.clone(), type_text(&field.field_type));
            let Some(earlier) = earlier_self(field, before, after) else {
                changes.push(Self::Added { column, of: to });
                continue;
            };
            dropped.retain(|it| it.id != earlier.id);
            if earlier.name != column {
                changes.push(Self::Renamed { column: column.clone(), from: earlier.name.clone() });
            }
            let from = type_text(&earlier.field_type);
            changes.extend((from != to).then_some(Self::Retyped { column, from, to }));
        }
        let dropped = dropped.into_iter().map(|field| Self::Dropped { column: field.name.clone() });
        dropped.chain(changes).collect()
    }

    /// The column's name, and the one that it had.
    pub fn names(&self) -> [&str; 2] {
        match self {
            Self::Renamed { column, from } => [column, from],
            Self::Added { column, .. }
            | Self::Dropped { column }
            | Self::Retyped { column, .. } => [column, column],
        }
    }
}

impl fmt::Display for ColumnChange {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Added { column, of } => write!(out, "added {column} {of}"),
            Self::Dropped { column } => write!(out, "dropped {column}"),
            Self::Renamed { column, from } => write!(out, "renamed {from} to {column}"),
            Self::Retyped { column, from, to } => {
                write!(out, "retyped {column} from {from} to {to}")
            }
        }
    }
}

/// What a top-level column of the schema `after` was in the schema `before`. Iceberg gives a column
/// a new id when it is rewritten in another type, so such a one is known by its name.
pub fn earlier_self<'a>(
    column: &NestedField,
    before: &'a Schema,
    after: &Schema,
) -> Option<&'a NestedField> {
    let same_name = || {
        let earlier = before.as_struct().field_by_name(&column.name)?;
        let is_plain = earlier.field_type.is_primitive() && column.field_type.is_primitive();
        (is_plain
            && earlier.field_type != column.field_type
            && after.field_by_id(earlier.id).is_none())
        .then_some(earlier)
    };
    before.as_struct().field_by_id(column.id).or_else(same_name).map(|field| &**field)
}

/// Whether one type only has more room than another, and stores the same values the same way.
pub fn is_promotion(from: &PrimitiveType, to: &PrimitiveType) -> bool {
    use PrimitiveType::{Decimal, Double, Float, Int, Long};
    match (from, to) {
        (Int, Long) | (Float, Double) => true,
        (Decimal { precision, scale }, Decimal { precision: digits, scale: places }) => {
            digits >= precision && places == scale
        }
        _ => from == to,
    }
}

/// A type as `--columns` spells it.
pub fn type_text(of: &Type) -> String {
    match of {
        Type::List(list) => format!("list<{}>", type_text(&list.element_field.field_type)),
        Type::Map(map) => {
            let (key, value) = (&map.key_field.field_type, &map.value_field.field_type);
            format!("map<{}, {}>", type_text(key), type_text(value))
        }
        Type::Struct(inner) => {
            let fields = inner.fields().iter();
            let fields = fields.map(|it| format!("{} {}", it.name, type_text(&it.field_type)));
            format!("struct<{}>", fields.collect::<Vec<_>>().join(", "))
        }
        Type::Primitive(PrimitiveType::Long) => "bigint".into(),
        other => other.to_string().replace(' ', ""),
    }
}

/// Text as one word of a command that a message suggests.
pub fn shell_word(text: &str) -> String {
    match !text.is_empty() && text.chars().all(|it| it.is_alphanumeric() || "_-./:".contains(it)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
