//! Values that Debezium sends where the database's log has none.

use serde_json::value::RawValue;

use super::ConnectSchema;
use crate::source::events::origin::Connector;

/// Whether this is the placeholder for a large value that an update left alone. It is one word,
/// made to fit the column's type: text, bytes, an array or a map.
pub fn is_unavailable(value: &RawValue) -> bool {
    const WORD: &str = "__debezium_unavailable_value";
    const AS_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
    const AS_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
    let json = value.get();
    let inside = json.trim_matches(|c: char| "[]{}\"\\".contains(c) || c.is_ascii_whitespace());
    let is_pair = || {
        let between = inside.strip_prefix(WORD).and_then(|rest| rest.strip_suffix(WORD));
        between.is_some_and(|signs| !signs.contains(char::is_alphanumeric))
    };
    let is_bytes =
        || serde_json::from_str::<Vec<u8>>(json).is_ok_and(|list| list == WORD.as_bytes());
    [WORD, AS_BASE64, AS_UUID].contains(&inside)
        || is_pair()
        || (json.starts_with('[') && is_bytes())
}

/// Whether this is the zero of its type, encoded or not: the empty string, 0 at any scale,
/// midnight, or the start of 1970.
pub fn is_zero(value: &RawValue) -> bool {
    let text = value.get().trim_matches('"');
    let text = text.strip_prefix("1970-01-01").unwrap_or(text);
    text == "AA==" || text.chars().all(|character| "0.:TZ ".contains(character))
}

/// Whether a value in a deleted row may be one that the row never had. By default PostgreSQL
/// logs only the key, and Debezium fills each other column with its `DEFAULT` or a zero. Taken
/// for an ordering value, that would make the delete lose to its own row.
pub fn may_be_filler(
    value: &RawValue,
    connector: Connector,
    schema: Option<&ConnectSchema>,
) -> bool {
    let default = schema.and_then(|schema| schema.default.as_deref());
    match connector {
        _ if is_zero(value) => true,
        Connector::Mysql | Connector::SqlServer => false,
        // Only the schema tells what the default is.
        Connector::Postgresql if schema.is_none() => true,
        _ => default.is_some_and(|default| default.get() == value.get()),
    }
}
