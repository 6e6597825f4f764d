//! Reads the archive, which holds the actions that have left the active timeline.
//!
//! Before Hudi 1.0 it is a series of log files of Avro records. Since then it is called the
//! history, and is a set of Parquet files that the newest manifest names.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use iceberg::spec::{NestedField, PrimitiveType, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, if_found};
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{Batches, Mapping, RowFilter, StoredFile};
use tarnfs_table::{CommitNote, DropSource};

use crate::actions::{CommitMetadata, file_name};
use crate::config::Config;
use crate::wire::avro_schema::AvroSchemaNode;
use crate::wire::{avro, frames};

pub const ARCHIVE_LOG: &str = ".commits_.archive.";
pub const HISTORY_VERSION: &str = "_version_";
pub const MANIFEST: &str = "manifest_";

#[derive(Default, Serialize, Deserialize)]
pub struct HistoryManifest {
    pub files: Vec<HistoryFile>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HistoryFile {
    /// `FIRST_LAST_LEVEL.parquet`.
    pub file_name: String,
    #[serde(default)]
    pub file_len: u64,
}

impl HistoryManifest {
    pub fn read(env: &Env, history: &Location, version: u64) -> Result<Self> {
        let file = history.join(&format!("{MANIFEST}{version}"));
        serde_json::from_slice(&env.store.get(&file)?).context(file)
    }

    fn current(env: &Env, history: &Location) -> Result<Self> {
        match if_found(env.store.get(&history.join(HISTORY_VERSION)))? {
            Some(version) => {
                Self::read(env, history, serde_json::from_slice(&version).context(history)?)
            }
            None => Ok(Self::default()),
        }
    }
}

/// The first of the history's columns.
pub fn history_schema(columns: usize) -> Result<SchemaRef> {
    use PrimitiveType::{Binary, Int, String};
    let all = [
        ("instantTime", String),
        ("completionTime", String),
        ("action", String),
        ("metadata", Binary),
        ("plan", Binary),
        ("version", Int),
    ];
    let field = |(id, (name, of)): (i32, (&str, PrimitiveType))| {
        Arc::new(NestedField::new(id, name, of.into(), name == "version"))
    };
    Ok(Arc::new(Schema::builder().with_fields((1..).zip(all).take(columns).map(field)).build()?))
}

fn history_rows(env: &Arc<Env>, file: &Location, columns: usize) -> Result<Batches> {
    let schema = history_schema(columns)?;
    StoredFile::open(env, file, 0)?.batches(
        &schema,
        &Mapping::Name(None),
        &[],
        RowFilter::All,
        None,
    )
}

fn texts(batch: &RecordBatch, column: usize) -> impl Iterator<Item = &str> {
    batch.column(column).as_string::<i32>().iter().map(Option::unwrap_or_default)
}

/// Looks up when archived instants, given in order, completed.
pub fn completions(
    env: &Arc<Env>,
    history: &Location,
    instants: &[&str],
) -> Result<HashMap<String, String>> {
    let mut found = HashMap::new();
    for file in HistoryManifest::current(env, history)?.files {
        let name = file_name(&file.file_name);
        let mut bounds = name.split('_');
        let range = bounds.next()..=bounds.next();
        if !instants.iter().any(|instant| range.contains(&Some(instant))) {
            continue;
        }
        for batch in history_rows(env, &history.join(name), 2)? {
            let batch = batch?;
            let wanted = texts(&batch, 0)
                .zip(texts(&batch, 1))
                .filter(|row| instants.binary_search(&row.0).is_ok());
            found.extend(wanted.map(|(instant, completed)| (instant.into(), completed.into())));
        }
    }
    Ok(found)
}

/// Those of some instants, given in order, of which the archive knows nothing.
pub fn unknown<'a>(
    env: &Arc<Env>,
    (config, root): (&Config, &Location),
    mut instants: Vec<&'a str>,
) -> Result<Vec<&'a str>> {
    if config.has_completion_times() {
        let known = completions(env, &config.archive(root), &instants)?;
        instants.retain(|instant| !known.contains_key(*instant));
        return Ok(instants);
    }
    let files = env.store.list(&config.archive(root))?.files;
    for file in files.iter().filter(|file| file.location.name().starts_with(ARCHIVE_LOG)) {
        let bytes = env.whole_file(file)?;
        instants.retain(|instant| memchr::memmem::find(&bytes, instant.as_bytes()).is_none());
    }
    Ok(instants)
}

/// The instant and note of the last commit that holds a drop, of those archived since a time.
pub fn find_drop(
    env: &Arc<Env>,
    (config, root): (&Config, &Location),
    drop: &DropSource,
    since_ms: i64,
) -> Result<Option<(String, CommitNote)>> {
    let id = drop.id.to_string();
    // The note is text, so only a record that has the id among its bytes is decoded.
    let mentions = |bytes: &[u8]| memchr::memmem::find(bytes, id.as_bytes()).is_some();
    let mut found = Vec::new();
    let mut keep = |instant: &str, commit: CommitMetadata| {
        found.extend(
            commit
                .note()
                .filter(|note| note.holds(drop))
                .map(|note| (instant.to_owned(), note.clone())),
        );
    };
    let mut files = env.store.list(&config.archive(root))?.files;
    files.retain(|file| file.modified_ms >= since_ms);
    if config.has_completion_times() {
        let named = HistoryManifest::current(env, &config.archive(root))?.files;
        files.retain(|file| named.iter().any(|named| named.file_name == file.location.name()));
    }
    for file in files {
        if config.has_completion_times() {
            for batch in history_rows(env, &file.location, 4)? {
                let batch = batch?;
                let commits = texts(&batch, 0).zip(batch.column(3).as_binary::<i64>());
                for (instant, bytes) in
                    commits.filter_map(|(instant, bytes)| Some((instant, bytes?)))
                {
                    if mentions(bytes) {
                        keep(instant, CommitMetadata::parse(bytes).context(&file.location)?);
                    }
                }
            }
        } else if file.location.name().starts_with(ARCHIVE_LOG) {
            let bytes = env.whole_file(&file)?;
            for block in frames::blocks(&bytes).filter(|block| mentions(block.content)) {
                let schema = AvroSchemaNode::parse(block.schema.unwrap_or_default().as_bytes())?;
                for record in
                    frames::records(block.content)?.flatten().filter(|record| mentions(record))
                {
                    let entry = avro::decode_as_json(&schema, record, &[])?;
                    for commit in ["hoodieCommitMetadata", "hoodieReplaceCommitMetadata"]
                        .iter()
                        .filter_map(|field| entry.get(field))
                    {
                        keep(
                            entry["commitTime"].as_str().unwrap_or_default(),
                            CommitMetadata::deserialize(commit)?,
                        );
                    }
                }
            }
        }
    }
    Ok(found.into_iter().max_by(|a, b| a.0.cmp(&b.0)))
}
