//! Creates a table: its `hoodie.properties`, and a first commit that has its schema and no rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use iceberg::TableCreation;
use iceberg::spec::{PrimitiveType, Transform};
use serde_json::json;

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result, bail};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::{ConditionalWrites, Location};
use tarnfs_table::{
    ADOPTED, CommitOutcome, LOCK, LockKind, ORDERING, WRITE_MODE, Writable, WriteFiles, WriteMode,
    WriterZone, key_ids, stored_sort_order,
};

use super::adopt::check_settings;
use crate::config::{Config, HIVE_STYLE, KEY_SCOPE, PROPERTIES_FILE, URL_ENCODED, property_line};
use crate::decisions::{self, Decision, LastDecision, Step};
use crate::read::merge::{BY_COMMIT_TIME, BY_EVENT_TIME};
use crate::write::columns::StoredColumns;
use crate::write::instants::{Action, ActionFiles, time_after};
use crate::write::keys::{BARE_KEY, KeyGenerator};

/// Hudi 0.14 and 0.15 write this version, and every release since reads and writes it.
const DEFAULT_VERSION: u32 = 6;

pub fn create(
    env: Arc<Env>,
    root: Location,
    table: TableCreation,
    version: Option<u32>,
    write_files: WriteFiles,
) -> Result<Arc<dyn Writable>> {
    let columns = StoredColumns::create(&table.name, &table.schema)?;
    let mut own: BTreeMap<_, _> = table.properties.clone().into_iter().collect();
    check_settings(&own)?;
    let lines = hudi_properties(&table, version.unwrap_or(DEFAULT_VERSION), &columns)?;
    let text: String = lines.iter().map(|(name, value)| property_line(name, value)).collect();
    own.retain(|key, _| ![ORDERING, WRITE_MODE].contains(&key.as_str()));
    own.extend(stored_sort_order(&table.schema, &table.sort_order.unwrap_or_default())?);
    own.extend(
        [(ADOPTED, "true".to_owned()), (LOCK, LockKind::Sole.name())]
            .map(|(key, value)| (key.to_owned(), value)),
    );
    own.entry(KEY_SCOPE.to_owned()).or_insert("table".to_owned());
    let stored = Config::parse(&text)?;
    // Most releases that write these versions leave the column's name out of such a key.
    if (6..=8).contains(&stored.version)
        && stored.key().len() == 1
        && stored.partition_fields().len() > 1
    {
        own.entry(BARE_KEY.to_owned()).or_insert("true".to_owned());
    }
    let config = stored.with(&own);
    // The table does not declare its instants to be in UTC. Hudi keeps that setting for a whole
    // process, so a job east of UTC that had written another table would wait hours for its clock.
    let zone = Properties::new(&own).time_zone()?.map_or(WriterZone::UTC, WriterZone::Named);
    KeyGenerator::new(&config, &columns, zone)
        .map_err(|error| error.with_kind(ErrorKind::Invalid))?;

    let instant = time_after(env.clock.now_ms(), zone, "");
    let action = ActionFiles::new(
        &config,
        &root,
        if config.is_merge_on_read() { Action::DeltaCommit } else { Action::Commit },
        &instant,
    );
    let mut decision = Decision { latest: time_after(0, zone, &instant), ..Decision::default() };
    let metadata = json!({"partitionToWriteStats": {}, "compacted": false, "extraMetadata": {"schema": columns.text}, "operationType": "INSERT"});
    decision.steps.extend(action.begin(&root, &[]));
    decision.steps.push(action.complete(&root, &decision.latest, metadata)?);
    // This file is what makes the directory a table, so it comes last.
    decision.steps.push(Step::put(&root, &root.join(PROPERTIES_FILE), text.as_bytes()));
    decision.state.properties = own;
    ConditionalWrites::default().require(&env, &root.join(decisions::DIRECTORY))?;
    match LastDecision::default().follow(&env, &root, decision)? {
        CommitOutcome::Landed(first) => {
            first.apply(&env, &root).and_then(|()| first.mark_applied(&env, &root))?
        }
        CommitOutcome::Lost => {
            // Whoever came first may have died before the directory became a table.
            let first = LastDecision::read(&env, &root)?;
            if first.number == 1 && !first.is_applied {
                first.apply(&env, &root).and_then(|()| first.mark_applied(&env, &root))?;
            }
            bail!(AlreadyExists, "{root} is already a table")
        }
        CommitOutcome::Unknown(error) => return Err(error),
    }
    crate::open(env, root, write_files)
}

fn partition_columns(table: &TableCreation) -> Result<Vec<&str>> {
    use PrimitiveType::{Boolean, Date, Int, Long, String};
    let mut names = Vec::new();
    for level in table.partition_spec.iter().flat_map(|spec| spec.fields()) {
        let column = table
            .schema
            .field_by_id(level.source_id)
            .filter(|_| level.transform == Transform::Identity);
        match column.filter(|it| {
            matches!(it.field_type.as_primitive_type(), Some(String | Int | Long | Boolean | Date))
        }) {
            Some(column) => {
                names.push(table.schema.name_by_field_id(column.id).unwrap_or_default())
            }
            None => bail!(
                Invalid,
                "a new Hudi table is partitioned by columns of text, whole numbers, booleans or dates; add one for {}",
                level.name
            ),
        }
    }
    Ok(names)
}

fn hudi_properties(
    table: &TableCreation,
    version: u32,
    columns: &StoredColumns,
) -> Result<BTreeMap<&'static str, String>> {
    let TableCreation { name, schema, properties, .. } = table;
    let key: Vec<_> =
        key_ids(schema).into_iter().filter_map(|id| schema.name_by_field_id(id)).collect();
    let (levels, ordering) = (partition_columns(table)?, properties.get(ORDERING).cloned());
    let (generator_class, generator_type) = match (key.len(), levels.len()) {
        (_, 0) => ("Nonpartitioned", "NON_PARTITION"),
        (0 | 1, 1) => ("Simple", "SIMPLE"),
        _ => ("Complex", "COMPLEX"),
    };
    let (payload, mode, strategy) = match ordering {
        Some(_) => ("DefaultHoodieRecordPayload", "EVENT_TIME_ORDERING", BY_EVENT_TIME),
        None => ("OverwriteWithLatestAvroPayload", "COMMIT_TIME_ORDERING", BY_COMMIT_TIME),
    };
    let merges_on_read = WriteMode::read(&Properties::new(properties))? == WriteMode::MergeOnRead;
    let (always, before_1_0, since_1_0) = (0..=u32::MAX, 0..=7, 8..=u32::MAX);
    let text = str::to_owned;
    let lines = [
        (&always, "hoodie.table.name", name.clone()),
        (
            &always,
            "hoodie.table.checksum",
            crc32fast::hash(format!(".{name}").as_bytes()).to_string(),
        ),
        (&always, "hoodie.table.version", version.to_string()),
        (
            &always,
            "hoodie.table.type",
            text(if merges_on_read { "MERGE_ON_READ" } else { "COPY_ON_WRITE" }),
        ),
        (&always, "hoodie.table.base.file.format", text("PARQUET")),
        (&always, "hoodie.table.create.schema", columns.text.clone()),
        (&always, "hoodie.table.recordkey.fields", key.join(",")),
        (&always, "hoodie.table.partition.fields", levels.join(",")),
        (&always, "hoodie.archivelog.folder", text("archived")),
        (&always, "hoodie.populate.meta.fields", text("true")),
        (&always, "hoodie.datasource.write.drop.partition.columns", text("false")),
        (&always, HIVE_STYLE, text("true")),
        (&always, URL_ENCODED, text("true")),
        (&before_1_0, "hoodie.timeline.layout.version", text("1")),
        (
            &before_1_0,
            "hoodie.table.keygenerator.class",
            format!("org.apache.hudi.keygen.{generator_class}KeyGenerator"),
        ),
        (&since_1_0, "hoodie.timeline.layout.version", text("2")),
        (&since_1_0, "hoodie.timeline.path", text("timeline")),
        (&since_1_0, "hoodie.timeline.history.path", text("history")),
        (&since_1_0, "hoodie.table.initial.version", version.to_string()),
        (&since_1_0, "hoodie.table.keygenerator.type", text(generator_type)),
        (&since_1_0, "hoodie.record.merge.mode", text(mode)),
        (&(8..=8), "hoodie.record.merge.strategy.id", text(strategy)),
        (
            &(0..=8),
            "hoodie.compaction.payload.class",
            format!("org.apache.hudi.common.model.{payload}"),
        ),
        (&(0..=8), "hoodie.table.precombine.field", ordering.clone().unwrap_or_default()),
        (&(9..=u32::MAX), "hoodie.table.ordering.fields", ordering.unwrap_or_default()),
    ];
    let lines = lines
        .into_iter()
        .filter(|(versions, _, value)| versions.contains(&version) && !value.is_empty());
    Ok(lines.map(|(_, name, value)| (name, value)).collect())
}
