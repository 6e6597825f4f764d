//! Makes the protocol and metadata of a new table, or of one with other columns or properties.
//!
//! The protocol rises only for a property that turns a feature on, since setting one asks for that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use iceberg::TableCreation;
use iceberg::spec::{PrimitiveType, Schema, Transform, Type};
use serde_json::{Value, json};

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result, bail, err};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::{ConditionalWrites, Location};
use tarnfs_table::policy::MAX_AGE;
use tarnfs_table::{
    ADOPTED, CommitOutcome, KEY, WRITE_MODE, Writable, WriteMode, create_once, key_ids,
    spark_schema, stored_sort_order,
};

use super::columns;
use crate::DeltaTable;
use crate::actions::{Metadata, Protocol};
use crate::definition::{DeltaDefinition, configuration};
use crate::read::history::commit_file;
use crate::write::{HONOURED, NewCommit, check_honoured};

pub const FILE_RETENTION: &str = "delta.deletedFileRetentionDuration";
pub const LOG_RETENTION: &str = "delta.logRetentionDuration";
const VECTORS: &str = "delta.enableDeletionVectors";
const MAPPING: &str = "delta.columnMapping.mode";
const LAST_COLUMN_ID: &str = "delta.columnMapping.maxColumnId";

/// Each property that turns a feature on, with the values that do, the one that does not, and the feature.
const SWITCHES: [(&str, &[&str], &str, &str); 6] = [
    ("delta.appendOnly", &["true"], "false", "appendOnly"),
    ("delta.checkpointPolicy", &["v2"], "classic", "v2Checkpoint"),
    (MAPPING, &["name", "id"], "none", "columnMapping"),
    ("delta.enableChangeDataFeed", &["true"], "false", "changeDataFeed"),
    (VECTORS, &["true"], "false", "deletionVectors"),
    ("delta.enableInCommitTimestamps", &["true"], "false", "inCommitTimestamp"),
];

/// A property that is an interval as Spark spells one, such as `interval 7 days`.
pub fn interval(properties: &Properties, key: &str) -> Result<Option<Duration>> {
    properties.get(key, "an interval like `interval 7 days`", |text| {
        let text = text.to_lowercase().replace("milliseconds", "ms");
        humantime::parse_duration(text.trim_start_matches("interval").trim()).ok()
    })
}

pub fn key_text(names: &[String]) -> Result<String> {
    match names.iter().find(|name| name.contains(',')) {
        Some(name) => bail!(Invalid, "the key cannot hold {name:?}, whose name has a comma"),
        None => Ok(names.join(",")),
    }
}

pub fn create(env: Arc<Env>, root: Location, table: TableCreation) -> Result<Arc<dyn Writable>> {
    let TableCreation { name, schema, partition_spec, sort_order, properties, .. } = table;
    let name_of = |id| schema.name_by_field_id(id).unwrap_or_default().to_owned();
    let mut partition_columns = Vec::new();
    for field in partition_spec.iter().flat_map(|spec| spec.fields()) {
        if field.transform != Transform::Identity {
            bail!(
                Invalid,
                "a Delta table is partitioned by columns alone; add one for {}",
                field.name
            );
        }
        partition_columns.push(name_of(field.source_id));
    }
    let key = key_text(&key_ids(&schema).into_iter().map(name_of).collect::<Vec<_>>())?;
    let json = spark_schema::of(&Type::Struct(schema.as_struct().clone()))?;
    let mut properties: BTreeMap<_, _> = properties.into_iter().collect();
    let marks_rows = WriteMode::read(&Properties::new(&properties))? == WriteMode::MergeOnRead;
    let defaults = [
        (ADOPTED, Some("true")),
        (KEY, Some(&*key).filter(|key| !key.is_empty())),
        (VECTORS, marks_rows.then_some("true")),
        (MAPPING, columns::unmappable_name(&json).map(|_| "name")),
        ("delta.feature.timestampNtz", has_local_times(&schema).then_some("supported")),
    ];
    for (key, value) in defaults.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        properties.entry(key.to_owned()).or_insert(value.to_owned());
    }
    properties.extend(stored_sort_order(&schema, &sort_order.unwrap_or_default())?);
    let plain = Protocol {
        min_reader_version: 1,
        min_writer_version: 2,
        reader_features: None,
        writer_features: None,
    };
    let blank = Metadata {
        id: env.clock.uuid().to_string(),
        name: Some(name),
        description: None,
        format: json!({"provider": "parquet", "options": {}}),
        schema_string: String::new(),
        partition_columns,
        created_time: Some(env.clock.now_ms()),
        configuration: BTreeMap::new(),
    };
    let commit = NewCommit {
        operation: "CREATE TABLE",
        note: Default::default(),
        definition: Some(define(&root, &plain, blank, json, properties)?),
        file_actions: Vec::new(),
        is_blind_append: true,
    };
    ConditionalWrites::default().require(&env, &root.join("_delta_log"))?;
    let bytes = commit.encode(None, &env.clock.uuid().to_string(), env.clock.now_ms())?;
    match create_once(&env, &commit_file(&root, 0), &bytes.into())? {
        CommitOutcome::Landed(()) => crate::open(env, root),
        CommitOutcome::Lost => bail!(AlreadyExists, "{root} is already a table"),
        CommitOutcome::Unknown(error) => Err(error),
    }
}

fn has_local_times(schema: &Schema) -> bool {
    let mut fields = schema.field_id_to_fields().values();
    fields.any(|field| field.field_type.as_primitive_type() == Some(&PrimitiveType::Timestamp))
}

impl DeltaTable {
    /// Refuses a schema under which the stored files could not be read.
    pub(crate) fn check_keeps_types(&self, schema: &Schema) -> Result<()> {
        let before = self.definition.columns.declared.field_id_to_fields().values();
        let mut plain = before.filter(|field| field.field_type.is_primitive());
        match plain.find(|old| {
            schema.field_by_id(old.id).is_some_and(|new| new.field_type != old.field_type)
        }) {
            Some(field) => bail!(
                Invalid,
                "column {}: changing a Delta column's type in place needs the feature typeWidening, which \
                 tarnfs does not write; `alter retype-column` rewrites the column",
                field.name
            ),
            None => Ok(()),
        }
    }

    /// The table with other properties, and with `schema` in place of the one that it declares.
    pub(crate) fn redefined(
        &self,
        schema: Option<&Schema>,
        mut properties: BTreeMap<String, String>,
    ) -> Result<DeltaDefinition> {
        let DeltaDefinition { protocol, metadata, columns } = &*self.definition;
        let (mut metadata, mut json) =
            (metadata.clone(), serde_json::from_str(&metadata.schema_string)?);
        if let Some(schema) = schema {
            if has_local_times(schema) && !protocol.features().iter().any(|it| it == "timestampNtz")
            {
                bail!(
                    Invalid,
                    "a timestamp with no zone needs a feature that this Delta table lacks; use timestamptz, \
                     or raise its protocol with `alter TABLE set delta.feature.timestampNtz=supported`"
                );
            }
            let [old, new] =
                [&*columns.declared, schema].map(|it| Type::Struct(it.as_struct().clone()));
            json = columns::edited(&json, &old, &new, columns.is_mapped)?;
            let renamed = |name: &str| {
                let field = columns.declared.as_struct().field_by_name(name);
                field.and_then(|field| schema.name_by_field_id(field.id)).unwrap_or(name).to_owned()
            };
            metadata.partition_columns =
                columns.partitions.iter().map(|it| renamed(&it.field.name)).collect();
            if let Some(key) = properties.get_mut(KEY) {
                *key = key_text(&key.split(',').map(renamed).collect::<Vec<_>>())?;
            }
            let has_gone = |name: &str| {
                let field = columns.declared.field_by_name(name.trim().trim_matches('`'));
                field.is_some_and(|it| {
                    schema.name_by_field_id(it.id) != columns.declared.name_by_field_id(it.id)
                })
            };
            if properties
                .get(STATISTICS_COLUMNS)
                .is_some_and(|names| names.split(',').any(has_gone))
            {
                bail!(Invalid, "{STATISTICS_COLUMNS} names that column; change the property first");
            }
        }
        let is_new_constraint = |(key, text): &(&String, &String)| {
            key.starts_with("delta.constraints.") && metadata.configuration.get(*key) != Some(text)
        };
        if properties.iter().any(|it| is_new_constraint(&it))
            && !self.current_files()?.files.is_empty()
        {
            bail!(
                Invalid,
                "tarnfs adds a constraint only to a table with no rows; Spark's ADD CONSTRAINT checks those stored"
            );
        }
        let after = define(self.root(), protocol, metadata, json, properties)?;
        if columns.is_mapped && !after.columns.is_mapped {
            bail!(Invalid, "column mapping cannot be turned off");
        }
        Ok(after)
    }
}

const STATISTICS_COLUMNS: &str = "delta.dataSkippingStatsColumns";

/// Gives metadata a schema and properties, with the protocol that they need.
fn define(
    root: &Location,
    protocol: &Protocol,
    mut metadata: Metadata,
    mut schema: Value,
    mut properties: BTreeMap<String, String>,
) -> Result<DeltaDefinition> {
    let before = std::mem::take(&mut metadata.configuration);
    // The retention that other formats' tables have is, here, both of Delta's own.
    if let Some(age) = Properties::new(&properties).milliseconds(MAX_AGE)? {
        let interval = format!("interval {} seconds", age.as_secs());
        properties
            .extend([FILE_RETENTION, LOG_RETENTION].map(|key| (key.to_owned(), interval.clone())));
        properties.remove(MAX_AGE);
    }
    let mut wanted = BTreeSet::new();
    for (key, value) in properties.iter().filter(|(key, value)| before.get(*key) != Some(value)) {
        wanted.extend(feature_for(key, value, &Properties::new(&properties))?);
    }
    let mut removed = before.keys().filter(|key| !properties.contains_key(*key));
    if let Some(key) = removed.find(|key| key.starts_with("delta.inCommitTimestampEnablement")) {
        bail!(Invalid, "readers need {key} to find this table's versions by time");
    }
    properties.retain(|key, _| !key.starts_with("delta.feature."));
    let mode_of = |properties: &BTreeMap<_, String>| {
        properties.get(MAPPING).cloned().filter(|it| it != "none")
    };
    let (is_new, was, mode) =
        (metadata.schema_string.is_empty(), mode_of(&before), mode_of(&properties));
    if !is_new && mode.is_some() && was != mode && (was.is_some() || mode.as_deref() == Some("id"))
    {
        bail!(Invalid, "{MAPPING} can only change from none to name");
    }
    if mode.is_some() {
        let last_id = Properties::new(&before).at_least(0, LAST_COLUMN_ID)?.unwrap_or(0);
        let last_id = columns::map_new_fields(
            &mut schema,
            last_id,
            (is_new || was.is_some()).then_some(&metadata.id),
        );
        properties.insert(LAST_COLUMN_ID.to_owned(), last_id.to_string());
    }
    // The text stays as it was while the schema does, so that no reader sees a change in it.
    if serde_json::from_str::<Value>(&metadata.schema_string).ok().as_ref() != Some(&schema) {
        mode.map_or_else(|| columns::check_names(&schema), |_| Ok(()))?;
        metadata.schema_string = schema.to_string();
    }
    let asks_to_mark =
        properties.get(WRITE_MODE).filter(|mode| before.get(WRITE_MODE) != Some(mode));
    if asks_to_mark.is_some_and(|mode| mode == WriteMode::MergeOnRead.name())
        && Properties::new(&properties).flag(VECTORS)? != Some(true)
    {
        bail!(
            Invalid,
            "merge-on-read needs deletion vectors; set {VECTORS}=true, which raises the table's protocol"
        );
    }
    metadata.configuration = properties;
    let checked = configuration(root, &raised(protocol, wanted), &metadata, 0)
        .and_then(|table| DeltaDefinition::of(&table))
        .and_then(|table| check_honoured(&table).map(|()| table));
    checked.map_err(|error| error.with_kind(ErrorKind::Invalid))
}

/// Checks a property that is being set, and gives the feature that it asks for.
fn feature_for(key: &str, value: &str, all: &Properties) -> Result<Option<String>> {
    if let Some((_, on, off, feature)) = SWITCHES.iter().find(|(switch, ..)| *switch == key) {
        if value != *off && !on.contains(&value) {
            bail!(Invalid, "{key} is {value:?}, not {} or {off}", on.join(" or "));
        }
        return Ok((value != *off).then(|| (*feature).to_owned()));
    }
    let Some(name) = key.strip_prefix("delta.") else { return Ok(None) };
    match (name, name.split_once('.')) {
        (_, Some(("feature", feature))) if value == "supported" => {
            return Ok(Some(feature.to_owned()));
        }
        (_, Some(("constraints", _))) => return Ok(Some("checkConstraints".to_owned())),
        _ if [FILE_RETENTION, LOG_RETENTION].contains(&key) => _ = interval(all, key)?,
        ("checkpointInterval", _) => _ = all.at_least::<u32>(1, key)?,
        ("dataSkippingNumIndexedCols", _) => {
            _ = all.get(key, "a whole number", |it| it.parse::<i32>().ok())?
        }
        ("enableExpiredLogCleanup", _) => _ = all.flag(key)?,
        ("dataSkippingStatsColumns", _) => {}
        _ => {
            return Err(err!(
                Invalid,
                "tarnfs does not know what setting {key} asks of a table; set it with Spark"
            ));
        }
    }
    Ok(None)
}

/// The protocol itself if it supports the wanted features, and otherwise one that lists them all.
fn raised(protocol: &Protocol, wanted: BTreeSet<String>) -> Protocol {
    let mut features = protocol.features();
    let missing: Vec<_> = wanted.into_iter().filter(|name| !features.contains(name)).collect();
    if missing.is_empty() {
        return protocol.clone();
    }
    features.extend(missing);
    let for_readers = features.iter().filter(|name| HONOURED.contains(&(name.as_str(), true)));
    let for_readers: Vec<_> = for_readers.cloned().collect();
    let needed = match &for_readers[..] {
        [] => 1,
        [only] if only == "columnMapping" => 2,
        _ => 3,
    };
    let min_reader_version = protocol.min_reader_version.max(needed);
    Protocol {
        min_reader_version,
        min_writer_version: 7,
        reader_features: (min_reader_version == 3).then_some(for_readers),
        writer_features: Some(features),
    }
}
