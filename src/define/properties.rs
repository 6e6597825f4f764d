//! Checks properties as they are set, so that a bad value fails now and not in a later drop.

use std::collections::{BTreeMap, HashMap};

use iceberg::TableUpdate;
use iceberg::spec::{PrimitiveType, Schema, TableProperties};

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::properties::{Properties, SettingGroup, is_group_name, nearest};
use tarnfs_catalog::WRITERS_TAKE_TURNS;
use tarnfs_iceberg::check_metrics_properties;
use tarnfs_input::{
    AUTO_ADD, INBOX_KEYS, INBOX_PREFIX, InboxSettings, SOURCE_POSITION, SOURCE_TABLES,
};
use tarnfs_table::policy::{
    self, ENABLED, MaintenancePolicy, TIER_AFTER, TIER_LOCATION, TierPolicy,
};
use tarnfs_table::{
    DIALECT_KEYS, Description, FileFormat, ORDERING, TableDefinition, WRITE_MODE, WriteMode,
    compression,
};
use tarnfs_view::render::{LINE_END, TextStyle};

use super::columns;
use crate::outbox::{OUTBOX_KEYS, OUTBOX_PREFIX, OutboxSettings};
use crate::vfs::tree::{LIST_FORMS, listed_forms};
use crate::warehouse::MAX_IDLE;

/// Those on which all of a table's writers must agree.
const SHARED: [&str; 3] = [ORDERING, WRITERS_TAKE_TURNS, tarnfs_hudi::KEY_SCOPE];

/// Every property of ours that users set, but for those of inboxes and outboxes.
const OURS: &[&str] = &[
    "tarnfs.compaction.dead-ratio",
    "tarnfs.compaction.min-files",
    "tarnfs.date-order",
    "tarnfs.decimal-mark",
    "tarnfs.encoding",
    "tarnfs.epoch-unit",
    "tarnfs.grace",
    LIST_FORMS,
    tarnfs_hudi::KEY_SCOPE,
    LINE_END,
    ENABLED,
    MAX_IDLE,
    "tarnfs.max-snapshots",
    ORDERING,
    "tarnfs.orphan-age",
    AUTO_ADD,
    SOURCE_TABLES,
    TIER_AFTER,
    TIER_LOCATION,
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
        let spelled = nearest_key(key);
        if spelled != key {
            bail!(Invalid, "{key} is not a property of tarnfs; the nearest is {spelled}");
        }
    }
    Ok(())
}

/// The right spelling that a property of ours is most like.
fn nearest_key(key: &str) -> String {
    let mut parts = key.rsplit('.').skip(1);
    let name = parts
        .next()
        .filter(|name| is_group_name(name) && key.matches('.').count() > 2)
        .unwrap_or("NAME");
    let prefixes = [
        (INBOX_PREFIX.to_owned(), &INBOX_KEYS[..]),
        (format!("{INBOX_PREFIX}{name}."), &INBOX_KEYS),
        (format!("{OUTBOX_PREFIX}{name}."), &OUTBOX_KEYS),
    ];
    let grouped = prefixes.iter().flat_map(|(prefix, own)| {
        own.iter().chain(&DIALECT_KEYS).map(move |it| format!("{prefix}{it}"))
    });
    let all: Vec<_> = grouped.chain(OURS.iter().map(|it| (*it).to_owned())).collect();
    let family = [INBOX_PREFIX, OUTBOX_PREFIX]
        .into_iter()
        .find(|it| key.starts_with(it))
        .unwrap_or_default();
    let all: Vec<_> = all.iter().map(String::as_str).filter(|it| it.starts_with(family)).collect();
    all.iter()
        .copied()
        .find(|it| *it == key)
        .or_else(|| nearest(key, &all))
        .unwrap_or_default()
        .to_owned()
}

/// Checks what a configuration file sets for some tables. What depends on a table's columns, or on
/// its own properties, is checked where it is used.
pub fn check_overrides(values: &BTreeMap<String, String>) -> Result<()> {
    for key in values.keys() {
        if !key.starts_with("tarnfs.") || SHARED.contains(&key.as_str()) {
            bail!(
                Invalid,
                "{key} cannot be set for one mount; a setting here begins tarnfs., and is not one on which all writers must agree"
            );
        }
        check_key(key)?;
    }
    OutboxSettings::names(values)
        .iter()
        .try_for_each(|name| OutboxSettings::check(values, name))?;
    check_values(values)?;
    tarnfs_input::check_properties(values)
}

fn check_values(values: &BTreeMap<String, String>) -> Result<()> {
    MaintenancePolicy::read(values)?;
    TextStyle::line_end_of(&SettingGroup::new(values, vec!["tarnfs.".to_owned()]))?;
    listed_forms(values)?;
    let read = Properties::new(values);
    TierPolicy::read(values)?;
    policy::directory(&read, tarnfs_iceberg::DATA_PATH)?;
    WriteMode::read(&read)?;
    compression(&read)?;
    read.flag(ENABLED)?;
    read.flag(WRITERS_TAKE_TURNS)?;
    read.flag("write.metadata.delete-after-commit.enabled")?;
    read.at_least::<usize>(1, "write.metadata.previous-versions-max")?;
    read.duration("tarnfs.grace")?;
    read.duration(MAX_IDLE)?;
    read.time_zone().map(drop)
}

/// Checks the inboxes and outboxes that some keys belong to, with all their settings.
pub fn check_exchange<'a>(
    schema: &Schema,
    all: &BTreeMap<String, String>,
    keys: impl Iterator<Item = &'a String> + Clone,
) -> Result<()> {
    let has_changed = |prefix: &str| keys.clone().any(|key| key.starts_with(prefix));
    for name in
        OutboxSettings::names(all).iter().filter(|it| has_changed(&format!("{OUTBOX_PREFIX}{it}.")))
    {
        OutboxSettings::read(all, name, schema)?;
    }
    let names = InboxSettings::names(all);
    for name in [None]
        .into_iter()
        .chain(names.iter().map(|it| Some(it.as_str())))
        .filter(|_| has_changed(INBOX_PREFIX))
    {
        let dialect = InboxSettings::read(all, name)?.dialect;
        let (columns, widths) = (dialect.columns.len(), dialect.widths.len());
        if dialect.format == Some(FileFormat::Fixed) && columns > 0 && columns != widths {
            bail!(
                Invalid,
                "the inbox {} has {columns} columns and {widths} widths",
                name.unwrap_or("itself")
            );
        }
        let named = dialect
            .columns
            .iter()
            .map(|it| dialect.table_name(it))
            .chain(dialect.renames.iter().map(|it| &*it.1));
        if Properties::new(all).flag(AUTO_ADD)? != Some(true) {
            named
                .filter(|it| !["-", "_op"].contains(it))
                .try_for_each(|it| columns::find(schema, it).map(drop))?;
        }
    }
    Ok(())
}

/// Checks new values beside those that the table has, and spells the ordering column as the schema does.
pub fn checked(
    schema: &Schema,
    has_key: bool,
    mut all: BTreeMap<String, String>,
    mut values: HashMap<String, String>,
) -> Result<HashMap<String, String>> {
    values.keys().try_for_each(|key| check_key(key))?;
    check_values(&values.clone().into_iter().collect())?;
    check_metrics_properties(&values)?;
    let is_of_inbox = |(key, _): &(&String, &String)| key.starts_with(INBOX_PREFIX);
    let others = values
        .iter()
        .filter(|it| !is_of_inbox(it))
        .map(|(key, value)| (key.clone(), value.clone()));
    tarnfs_input::check_properties(&others.collect())?;
    all.extend(values.clone());
    check_exchange(schema, &all, values.keys())?;
    if let Some(name) = values.get_mut(ORDERING) {
        *name = ordering(schema, has_key, name).context("the ordering column")?;
    }
    Ok(values)
}

/// The settings of a table that a copy of it keeps: ours, and those that keep a column's values
/// out of manifests. Who else writes the source says nothing of the copy, and nor does who consumes it.
pub fn inherited(source: &Description) -> HashMap<String, String> {
    let carries = |(key, value): &(String, String)| {
        (key.starts_with("tarnfs.") || key.starts_with("write.metadata.metrics."))
            && !SHARED.contains(&key.as_str())
            && !key.starts_with(OUTBOX_PREFIX)
            && (key.starts_with(INBOX_PREFIX) && check_key(key).is_ok()
                || checked(
                    &source.schema,
                    false,
                    BTreeMap::new(),
                    [(key.clone(), value.clone())].into(),
                )
                .is_ok())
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
    let is_by_position = name == super::BY_SOURCE_POSITION && schema.field_by_name(name).is_none();
    if is_by_position && schema.field_by_name(SOURCE_POSITION).is_none() {
        bail!(
            Invalid,
            "positions need a column; run `tarnfs alter TABLE add-column {SOURCE_POSITION} string` first"
        );
    }
    let column = columns::find_plain(schema, if is_by_position { SOURCE_POSITION } else { name })?;
    if !has_key {
        bail!(Invalid, "it decides between rows of one key, and the table has no key");
    }
    if column.field_type.as_primitive_type() == Some(&PrimitiveType::Boolean) {
        bail!(Invalid, "{name:?} is a boolean; use a time, a number or text");
    }
    Ok(column.name.clone())
}
