//! Hive-style directory levels: `column=value`.

use std::fmt::Write;

use arrow::util::display::{ArrayFormatter, FormatOptions};
use iceberg::spec::{Literal, PrimitiveLiteral, PrimitiveType, Type};

use tarnfs_base::error::Result;

use crate::parquet_file::constant_array;

/// The value that stands for null in a path.
pub const NULL_LEVEL: &str = "__HIVE_DEFAULT_PARTITION__";

/// One level of partition directories.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Level {
    pub name: String,
    /// The top-level column whose own value the level gives, and which views therefore leave
    /// out. `None` for a transform.
    pub column: Option<i32>,
}

impl Level {
    /// Whether data directories show it. Readers take a name that starts with `_` or `.` for a
    /// hidden one and skip its rows, and few of them decode an escaped name.
    pub fn is_directory(&self) -> bool {
        !self.name.starts_with(['_', '.'])
    }

    /// The name of the directory for a value.
    pub fn directory(&self, value: Option<&str>) -> String {
        let value = match value {
            None => NULL_LEVEL.to_owned(),
            // Text must not spell Hive's null marker, or the word that DuckDB takes for one.
            Some(text) if text == NULL_LEVEL || text.eq_ignore_ascii_case("null") => {
                format!("%{:02X}{}", text.as_bytes()[0], &text[1..])
            }
            Some(text) => escape_level(text),
        };
        format!("{}={value}", escape_level(&self.name))
    }
}

/// Splits a directory's name into its unescaped column and value.
pub fn parse_level(directory: &str) -> Option<(String, Option<String>)> {
    let unescape = |text| percent_encoding::percent_decode_str(text).decode_utf8().ok();
    let (name, value) = directory.split_once('=')?;
    let value = if value == NULL_LEVEL { None } else { Some(unescape(value)?.into_owned()) };
    Some((unescape(name)?.into_owned(), value))
}

/// A column's value as Hive and Spark spell it in a path, before escaping. Times are in UTC.
pub fn level_value(of: &Type, value: Option<&Literal>) -> Result<Option<String>> {
    const TIME: Option<&str> = Some("%Y-%m-%d %H:%M:%S%.f");
    let Some(value) = value else { return Ok(None) };
    if let (
        Type::Primitive(PrimitiveType::Uuid),
        Literal::Primitive(PrimitiveLiteral::UInt128(id)),
    ) = (of, value)
    {
        return Ok(Some(uuid::Uuid::from_u128(*id).to_string()));
    }
    let array = constant_array(of, Some(value), 1)?;
    let options = FormatOptions::new().with_timestamp_format(TIME).with_timestamp_tz_format(TIME);
    Ok(Some(ArrayFormatter::try_new(&array, &options)?.value(0).try_to_string()?))
}

/// Escapes the characters that Hive's `FileUtils.escapePathName` does.
pub fn escape_level(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(character) {
            let _ = write!(escaped, "%{:02X}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_values_get_distinct_directories_that_parse_back() {
        let level = Level { name: "a=b".to_owned(), column: None };
        let texts =
            ["a/b", "a%2Fb", "a=b", "a b", "a+b", "12:30", "..", "北京", "NULL", "", NULL_LEVEL];
        for value in texts.into_iter().map(Some).chain([None]) {
            let directory = level.directory(value);
            assert!(!directory.contains(['/', ':']), "{directory}");
            assert_eq!(parse_level(&directory), Some(("a=b".to_owned(), value.map(str::to_owned))));
        }
    }
}
