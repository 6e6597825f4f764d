//! Partition directories from Hudi's partition paths.
//!
//! Where every path spells the partition columns' own values, each column is a level. Otherwise
//! the whole path is the value of one level, and the columns stay in the files.

use std::collections::HashMap;

use iceberg::spec::{Literal, NestedField, NestedFieldRef, PrimitiveType, Schema, Type};

use tarnfs_base::error::{Result, bail};
use tarnfs_table::{Level, NULL_LEVEL, level_value};

use crate::config::{Config, HIVE_STYLE, URL_ENCODED};

/// What a slice has from its partition.
#[derive(Clone, Default)]
pub struct HudiPartitionValues {
    pub values: Vec<Option<String>>,
    pub constants: Vec<(i32, Option<Literal>)>,
}

pub fn levels<'a>(
    config: &Config,
    schema: &Schema,
    paths: &[&'a str],
) -> Result<(Vec<Level>, HashMap<&'a str, HudiPartitionValues>)> {
    if let Some(own) = own_levels(config, schema, paths) {
        return Ok(own);
    }
    if config.drops_partition_columns() {
        bail!(
            Unsupported,
            "its files leave out the partition columns, and its paths do not give their values"
        );
    }
    let mut name = "partition".to_owned();
    while schema.field_by_name_case_insensitive(&name).is_some() {
        name.push('_');
    }
    let place = |path: &str| {
        let value = Some(path).filter(|path| !["", NULL_LEVEL].contains(path)).map(str::to_owned);
        HudiPartitionValues { values: vec![value], constants: Vec::new() }
    };
    Ok((
        vec![Level { name, column: None }],
        paths.iter().map(|path| (*path, place(path))).collect(),
    ))
}

fn own_levels<'a>(
    config: &Config,
    schema: &Schema,
    paths: &[&'a str],
) -> Option<(Vec<Level>, HashMap<&'a str, HudiPartitionValues>)> {
    // A table with no partitions may still name the columns that its job was given.
    if paths == [""] {
        return Some((Vec::new(), HashMap::from([("", HudiPartitionValues::default())])));
    }
    let column =
        |(name, own): (String, bool)| schema.as_struct().field_by_name(&name).filter(|_| own);
    let columns: Vec<_> =
        config.partition_fields().into_iter().map(column).collect::<Option<_>>()?;
    let place = |path: &&'a str| {
        // With one column, a slash can only be part of its value.
        let parts: Vec<_> =
            if columns.len() == 1 { vec![*path] } else { path.split('/').collect() };
        if parts.len() != columns.len() {
            return None;
        }
        let mut place = HudiPartitionValues::default();
        for (column, part) in columns.iter().zip(parts) {
            let value = value(config, column, part)?;
            place.values.push(level_value(&column.field_type, value.as_ref()).ok()?);
            if config.drops_partition_columns() {
                place.constants.push((column.id, value));
            }
        }
        Some((*path, place))
    };
    let places = paths.iter().map(place).collect::<Option<_>>()?;
    let level =
        |column: &&NestedFieldRef| Level { name: column.name.clone(), column: Some(column.id) };
    Some((columns.iter().map(level).collect(), places))
}

/// The value that one part of a path gives a column, if it plainly gives one.
fn value(config: &Config, column: &NestedField, part: &str) -> Option<Option<Literal>> {
    let bare = part.strip_prefix(column.name.as_str()).and_then(|rest| rest.strip_prefix('='));
    let hive_style = config.flag(HIVE_STYLE);
    if hive_style.is_some_and(|expected| expected != bare.is_some()) {
        return None;
    }
    let text = bare.unwrap_or(part);
    if text == NULL_LEVEL {
        return Some(None);
    }
    let text = match config.flag(URL_ENCODED) {
        Some(true) => percent_encoding::percent_decode_str(text).decode_utf8().ok()?,
        _ => text.into(),
    };
    let Type::Primitive(of) = &*column.field_type else { return None };
    Some(Some(match of {
        PrimitiveType::String => Literal::string(text),
        PrimitiveType::Int => Literal::int(text.parse::<i32>().ok()?),
        PrimitiveType::Long => Literal::long(text.parse::<i64>().ok()?),
        PrimitiveType::Boolean => Literal::bool(text.parse::<bool>().ok()?),
        PrimitiveType::Date => Literal::date_from_str(text).ok()?,
        _ => return None,
    }))
}
