//! Spells a Hudi table's partitioning as `--partition-by` does.
//!
//! A timestamp key generator formats a column's time into the path. The transform that groups rows
//! the same way depends on how the column holds its time.

use iceberg::spec::{PrimitiveType, Schema};

use crate::config::Config;

/// Each period, shortest first: its letters in a Java date pattern, its transform, and its length
/// in seconds where that is fixed.
const PERIODS: [(&str, &str, Option<i32>); 4] = [
    ("HH", "hour", Some(3600)),
    ("dd", "day", Some(86_400)),
    ("MM", "month", None),
    ("yy", "year", None),
];

/// A field that no transform can stand for is left out.
pub fn terms(config: &Config, schema: &Schema) -> Vec<String> {
    let term = |(name, is_verbatim): (String, bool)| {
        if is_verbatim { Some(name) } else { time_term(config, schema, &name) }
    };
    config.partition_fields().into_iter().filter_map(term).collect()
}

fn time_term(config: &Config, schema: &Schema, name: &str) -> Option<String> {
    use PrimitiveType::{Date, Long, Timestamp, Timestamptz};
    let setting = |key: &str| config.time_path_setting(key);
    let output = setting("output.dateformat").unwrap_or("yyyy-MM-dd");
    let (letters, period, seconds) = PERIODS.into_iter().find(|it| output.contains(it.0))?;
    match schema.field_by_name(name)?.field_type.as_primitive_type()? {
        Date if matches!(period, "hour" | "day") => Some(name.to_owned()),
        Date | Timestamp | Timestamptz => Some(format!("{period}({name})")),
        Long => {
            let per_second = match setting("timestamp.type")? {
                "UNIX_TIMESTAMP" => 1,
                "EPOCHMILLISECONDS" => 1000,
                _ => return None,
            };
            Some(format!("truncate({},{name})", seconds? * per_second))
        }
        PrimitiveType::String if config.splits_dates_at_dashes() => Some(name.to_owned()),
        // Where the text begins with the year, a prefix of it names the period.
        PrimitiveType::String => {
            let input = setting("input.dateformat")?.split(',').next()?.replace('\'', "");
            let width = input.rfind(letters)? + letters.len();
            if width == input.len() {
                return Some(name.to_owned());
            }
            input.starts_with("yy").then(|| format!("truncate({width},{name})"))
        }
        _ => None,
    }
}
