//! The JSON statistics of a data file, by which engines skip it. A wrong bound hides rows, so one
//! that JSON cannot hold is left out.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, Datelike};
use iceberg::spec::{Datum, NestedFieldRef, PrimitiveLiteral, PrimitiveType, Type};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use tarnfs_base::error::Result;
use tarnfs_table::{ColumnStatistics, WrittenFile};

use crate::definition::DeltaDefinition;

/// JSON objects whose values are kept as they were spelled, so that a decimal keeps every digit.
type RawObject = BTreeMap<String, Box<RawValue>>;

const DEFAULT_INDEXED_COLUMNS: usize = 32;
const MICROS_A_DAY: i64 = 86_400_000_000;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct ByColumn {
    min_values: RawObject,
    max_values: RawObject,
    null_count: RawObject,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FileStatistics {
    num_records: u64,
    #[serde(flatten)]
    columns: ByColumn,
}

/// Chooses the columns as Delta does: those that the table names, or else its first few leaves.
struct Collector<'a> {
    known: HashMap<i32, &'a ColumnStatistics>,
    named: Option<Vec<String>>,
    leaves_left: usize,
}

pub fn of_new_file(table: &DeltaDefinition, file: &WrittenFile) -> Result<String> {
    let properties = table.properties();
    let count =
        |text: &str| text.parse::<i64>().ok().map(|count| count.try_into().unwrap_or(usize::MAX));
    let count = properties.get("delta.dataSkippingNumIndexedCols", "a whole number", count)?;
    let names = |text: &str| {
        Some(text.replace('`', "").split(',').map(|it| it.trim().to_lowercase()).collect())
    };
    let mut collector = Collector {
        known: file.columns.iter().map(|column| (column.field_id, column)).collect(),
        named: properties.get("delta.dataSkippingStatsColumns", "column names", names)?,
        leaves_left: count.unwrap_or(DEFAULT_INDEXED_COLUMNS),
    };
    let (declared, stored) = (table.columns.declared.as_struct(), table.columns.stored.as_struct());
    let is_stored = |(field, _): &(&NestedFieldRef, _)| {
        table.columns.partitions.iter().all(|column| column.field.id != field.id)
    };
    let mut fields = declared.fields().iter().zip(stored.fields()).filter(is_stored);
    let columns = collector.collect("", &mut fields)?;
    Ok(serde_json::to_string(&FileStatistics { num_records: file.rows, columns })?)
}

/// A file's statistics once it has a deletion vector. Its bounds may then be those of dead rows,
/// which the protocol has it say, and its count of rows is required.
pub fn with_dead_rows(earlier: Option<&str>, rows: u64) -> Result<String> {
    let earlier = earlier.and_then(|json| serde_json::from_str::<RawObject>(json).ok());
    let mut statistics = earlier.unwrap_or_default();
    statistics.insert("numRecords".to_owned(), to_raw_value(&rows)?);
    statistics.insert("tightBounds".to_owned(), to_raw_value(&false)?);
    Ok(serde_json::to_string(&statistics)?)
}

impl Collector<'_> {
    /// Each field comes as it is declared and as it is stored.
    fn collect(
        &mut self,
        parent: &str,
        fields: &mut dyn Iterator<Item = (&NestedFieldRef, &NestedFieldRef)>,
    ) -> Result<ByColumn> {
        let mut found = ByColumn::default();
        for (declared, stored) in fields {
            let path = format!("{parent}{}.", declared.name.to_lowercase());
            let parts = match (&*declared.field_type, &*stored.field_type) {
                (Type::Struct(declared), Type::Struct(stored)) => {
                    let inner =
                        self.collect(&path, &mut declared.fields().iter().zip(stored.fields()))?;
                    let object = |it: RawObject| {
                        (!it.is_empty()).then(|| serde_json::to_string(&it)).transpose()
                    };
                    [
                        object(inner.min_values)?,
                        object(inner.max_values)?,
                        object(inner.null_count)?,
                    ]
                }
                _ if self.takes(&path) => {
                    self.known.get(&stored.id).map(|it| leaf(it)).unwrap_or_default()
                }
                _ => continue,
            };
            let objects = [&mut found.min_values, &mut found.max_values, &mut found.null_count];
            for (object, json) in objects.into_iter().zip(parts) {
                if let Some(json) = json {
                    object.insert(stored.name.clone(), RawValue::from_string(json)?);
                }
            }
        }
        Ok(found)
    }

    /// `path` ends in a dot.
    fn takes(&mut self, path: &str) -> bool {
        if let Some(named) = &self.named {
            return named.iter().any(|name| path.starts_with(&format!("{name}.")));
        }
        self.leaves_left.checked_sub(1).map(|left| self.leaves_left = left).is_some()
    }
}

/// The least value, the greatest and the count of nulls, as JSON.
fn leaf(column: &ColumnStatistics) -> [Option<String>; 3] {
    // Spark takes NaN for the greatest number, and JSON has no way to say it.
    let bounds = column.bounds.as_ref().filter(|_| column.nans.unwrap_or(0) == 0);
    let bounds = bounds.and_then(|(lower, upper)| bound(lower, false).zip(bound(upper, true)));
    let (lower, upper) = bounds.unzip();
    [lower, upper, column.nulls.map(|nulls| nulls.to_string())]
}

fn bound(value: &Datum, is_upper: bool) -> Option<String> {
    // Times have milliseconds here, so an upper bound is rounded up.
    let time = |micros: i64, format: &str| {
        let rounded = micros.checked_add(if is_upper { 999 } else { 0 })?.div_euclid(1000);
        let time = DateTime::from_timestamp_millis(rounded)
            .filter(|it| (1..=9999).contains(&it.year()))?;
        Some(format!("\"{}\"", time.format(format)))
    };
    let finite = |number: f64| number.is_finite().then(|| serde_json::to_string(&number).ok())?;
    match (value.data_type(), value.literal()) {
        (PrimitiveType::Date, PrimitiveLiteral::Int(days)) => {
            time(i64::from(*days).checked_mul(MICROS_A_DAY)?, "%Y-%m-%d")
        }
        (PrimitiveType::Timestamptz, PrimitiveLiteral::Long(at)) => {
            time(*at, "%Y-%m-%dT%H:%M:%S%.3fZ")
        }
        (PrimitiveType::Timestamp, PrimitiveLiteral::Long(at)) => {
            time(*at, "%Y-%m-%dT%H:%M:%S%.3f")
        }
        (PrimitiveType::Decimal { scale, .. }, PrimitiveLiteral::Int128(digits)) => {
            let (sign, scale) = (if *digits < 0 { "-" } else { "" }, *scale as usize);
            let digits = format!("{:01$}", digits.unsigned_abs(), scale + 1);
            let (whole, fraction) = digits.split_at(digits.len() - scale);
            Some(format!("{sign}{whole}.{fraction}").trim_end_matches('.').to_owned())
        }
        (_, PrimitiveLiteral::Int(number)) => Some(number.to_string()),
        (_, PrimitiveLiteral::Long(number)) => Some(number.to_string()),
        (_, PrimitiveLiteral::Float(number)) => finite(number.0.into()),
        (_, PrimitiveLiteral::Double(number)) => finite(number.0),
        (_, PrimitiveLiteral::String(text)) => serde_json::to_string(text).ok(),
        _ => None,
    }
}

/// The bounds that a file's statistics give for an integer or text column, by its physical name.
pub fn bounds(statistics: &serde_json::Value, name: &str, of: &Type) -> Option<(Datum, Datum)> {
    let bound = |which: &str| {
        let value = &statistics[which][name];
        match of.as_primitive_type()? {
            PrimitiveType::Int => Some(Datum::int(i32::try_from(value.as_i64()?).ok()?)),
            PrimitiveType::Long => Some(Datum::long(value.as_i64()?)),
            // Spark ends a bound that it has cut with a character that may not be the greatest.
            PrimitiveType::String => value.as_str().filter(|it| it.len() < 32).map(Datum::string),
            _ => None,
        }
    };
    bound("minValues").zip(bound("maxValues"))
}
