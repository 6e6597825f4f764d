//! Checks properties as they are set, so that a bad value fails now and not in a later drop.

use std::collections::HashMap;

use iceberg::TableUpdate;
use iceberg::spec::{PrimitiveType, Schema, TableProperties};

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::properties::Properties;
use tarnfs_catalog::WRITERS_TAKE_TURNS;
use tarnfs_iceberg::check_metrics_properties;
use tarnfs_table::policy::{ENABLED, MaintenancePolicy};
use tarnfs_table::{Description, ORDERING, TableDefinition, WRITE_MODE, WriteMode, compression};
use tarnfs_view::render::{CsvStyle, LINE_END};

use super::columns;

/// Every property of ours that users set.
const OURS: &[&str] = &[
    "tarnfs.compaction.dead-ratio",
    "tarnfs.compaction.min-files",
    "tarnfs.date-order",
    "tarnfs.decimal-mark",
    "tarnfs.encoding",
    "tarnfs.epoch-unit",
    "tarnfs.grace",
    "tarnfs.inbox.dialect",
    tarnfs_hudi::KEY_SCOPE,
    LINE_END,
    ENABLED,
    "tarnfs.max-snapshots",
    ORDERING,
    "tarnfs.orphan-age",
    "tarnfs.schema.auto-add",
    "tarnfs.time-zone",
    WRITE_MODE,
    WRITERS_TAKE_TURNS,
];

/// Splits `key=value`.
pub fn parse_property(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').ok_or_else(|| err!(Invalid, "expected KEY=VALUE"))?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

/// Refuses a key that users may not set or unset.
pub fn check_key(key: &str) -> Result<()> {
    if key.is_empty() || TableProperties::RESERVED_PROPERTIES.contains(&key) {
        bail!(Invalid, "{key:?} cannot be set as a property");
    }
    if key.starts_with("tarnfs.") && !OURS.contains(&key) {
        bail!(Invalid, "{key} is not a property of tarnfs; those are {}", OURS.join(", "));
    }
    Ok(())
}

/// Checks new values, and spells the ordering column as the schema does.
pub fn checked(
    schema: &Schema,
    has_key: bool,
    mut values: HashMap<String, String>,
) -> Result<HashMap<String, String>> {
    values.keys().try_for_each(|key| check_key(key))?;
    MaintenancePolicy::read(&values)?;
    tarnfs_input::check_properties(&values.clone().into_iter().collect())?;
    CsvStyle::of(&values.clone().into_iter().collect())?;
    let read = Properties::new(&values);
    WriteMode::read(&read)?;
    compression(&read)?;
    check_metrics_properties(&values)?;
    read.flag(ENABLED)?;
    read.flag(WRITERS_TAKE_TURNS)?;
    read.flag("write.metadata.delete-after-commit.enabled")?;
    read.at_least::<usize>(1, "write.metadata.previous-versions-max")?;
    read.duration("tarnfs.grace")?;
    read.time_zone()?;
    if let Some(name) = values.get_mut(ORDERING) {
        *name = ordering(schema, has_key, name).context("the ordering column")?;
    }
    Ok(values)
}

/// The settings of a table that a copy of it keeps: ours, and those that keep a column's values
/// out of manifests. Who else writes the source says nothing of the copy.
pub fn inherited(source: &Description) -> HashMap<String, String> {
    let carries = |(key, value): &(String, String)| {
        (key.starts_with("tarnfs.") || key.starts_with("write.metadata.metrics."))
            && ![ORDERING, WRITERS_TAKE_TURNS, tarnfs_hudi::KEY_SCOPE].contains(&key.as_str())
            && checked(&source.schema, false, [(key.clone(), value.clone())].into()).is_ok()
    };
    source.properties.clone().into_iter().filter(carries).collect()
}

/// The updates that keep `write.*` properties with their columns under a new schema. Such a
/// property's key ends in `.column.NAME`, except for one whose value is a list of names.
pub fn follow_columns(table: &TableDefinition, schema: &Schema) -> Vec<TableUpdate> {
    let before = &table.schema;
    let new_name = |name: &str| match before.field_id_by_name(name) {
        Some(id) if before.name_by_field_id(id) != schema.name_by_field_id(id) => {
            schema.name_by_field_id(id).map(str::to_owned)
        }
        _ => Some(name.to_owned()),
    };
    let (mut removals, mut updates) = (Vec::new(), HashMap::new());
    for (key, value) in table.properties.iter().filter(|(key, _)| key.starts_with("write.")) {
        let after = if let Some((setting, name)) = key.split_once(".column.") {
            new_name(name).map(|name| (format!("{setting}.column.{name}"), value.clone()))
        } else if key == "write.orc.bloom.filter.columns" {
            let names: Vec<_> = value.split(',').map(str::trim).filter_map(new_name).collect();
            Some((key.clone(), names.join(",")))
        } else {
            continue;
        };
        if after.as_ref().is_none_or(|(new_key, _)| new_key != key) {
            removals.push(key.clone());
        }
        updates.extend(after.filter(|(new_key, new_value)| (new_key, new_value) != (key, value)));
    }
    let removal = (!removals.is_empty()).then_some(TableUpdate::RemoveProperties { removals });
    let update = (!updates.is_empty()).then_some(TableUpdate::SetProperties { updates });
    removal.into_iter().chain(update).collect()
}

fn ordering(schema: &Schema, has_key: bool, name: &str) -> Result<String> {
    let column = columns::find_plain(schema, name)?;
    if !has_key {
        bail!(Invalid, "it decides between rows of one key, and the table has no key");
    }
    if column.field_type.as_primitive_type() == Some(&PrimitiveType::Boolean) {
        bail!(Invalid, "{name:?} is a boolean; use a time, a number or text");
    }
    Ok(column.name.clone())
}
