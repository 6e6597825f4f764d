//! The Avro records of the timeline and its archive, made from JSON values.
//!
//! Avro finds fields by name, so each model has only those that tarnfs writes or that are worth
//! archiving. Hudi's readers fill in the rest from their defaults.

use std::collections::HashSet;
use std::sync::LazyLock;

use apache_avro::types::Value as AvroValue;
use apache_avro::{Schema, Writer};
use serde_json::{Value, json};

use tarnfs_base::error::Result;

const COMMIT_FIELDS: &str = "partitionToWriteStats:{[WriteStat]}? compacted:boolean? extraMetadata:{string}? version:version operationType:string?";

/// Each record's name, less `Hoodie`, and its fields. `[T]` is an array, `{T}` is a map and `T?` may be null.
/// A `version` is an int that may be null, and is 1 unless it is given.
const RECORDS: [(&str, &[&str]); 22] = [
    (
        "WriteStat",
        &[
            "fileId:string? path:string? prevCommit:string? partitionPath:string? numWrites:long? numDeletes:long?",
            "numUpdateWrites:long? numInserts:long? totalWriteBytes:long? totalWriteErrors:long? fileSizeInBytes:long?",
            "logVersion:int? logOffset:long? baseFile:string? logFiles:[string]?",
        ],
    ),
    ("CommitMetadata", &[COMMIT_FIELDS]),
    ("ReplaceCommitMetadata", &[COMMIT_FIELDS, "partitionToReplaceFileIds:{[string]}?"]),
    (
        "CompactionOperation",
        &[
            "baseInstantTime:string? deltaFilePaths:[string]? dataFilePath:string? fileId:string? partitionPath:string? metrics:{double}?",
        ],
    ),
    (
        "CompactionPlan",
        &["operations:[CompactionOperation]? extraMetadata:{string}? version:version"],
    ),
    (
        "SliceInfo",
        &[
            "dataFilePath:string? deltaFilePaths:[string]? fileId:string? partitionPath:string? bootstrapFilePath:string?",
        ],
    ),
    (
        "ClusteringGroup",
        &["slices:[SliceInfo]? metrics:{double}? numOutputFileGroups:int extraMetadata:{string}?"],
    ),
    ("ClusteringStrategy", &["strategyClassName:string? strategyParams:{string}?"]),
    (
        "ClusteringPlan",
        &[
            "inputGroups:[ClusteringGroup]? strategy:ClusteringStrategy? extraMetadata:{string}? version:version preserveHoodieMetadata:boolean?",
        ],
    ),
    (
        "RequestedReplaceMetadata",
        &[
            "operationType:string? clusteringPlan:ClusteringPlan? extraMetadata:{string}? version:version",
        ],
    ),
    ("ActionInstant", &["timestamp:string action:string state:string"]),
    ("CleanFileInfo", &["filePath:string? isBootstrapBaseFile:boolean?"]),
    (
        "CleanerPlan",
        &[
            "earliestInstantToRetain:ActionInstant? lastCompletedCommitTimestamp:string policy:string version:version",
            "filesToBeDeletedPerPartition:{[string]}? filePathsToBeDeletedPerPartition:{[CleanFileInfo]}? partitionsToBeDeleted:[string]?",
        ],
    ),
    (
        "CleanPartitionMetadata",
        &[
            "partitionPath:string policy:string deletePathPatterns:[string] successDeleteFiles:[string] failedDeleteFiles:[string]",
            "isPartitionDeleted:boolean?",
        ],
    ),
    (
        "CleanMetadata",
        &[
            "startCleanTime:string timeTakenInMillis:long totalFilesDeleted:int earliestCommitToRetain:string version:version",
            "lastCompletedCommitTimestamp:string partitionMetadata:{CleanPartitionMetadata} bootstrapPartitionMetadata:{CleanPartitionMetadata}?",
        ],
    ),
    ("InstantInfo", &["commitTime:string action:string"]),
    (
        "RollbackPartitionMetadata",
        &[
            "partitionPath:string successDeleteFiles:[string] failedDeleteFiles:[string] rollbackLogFiles:{long}?",
        ],
    ),
    (
        "RollbackMetadata",
        &[
            "startRollbackTime:string timeTakenInMillis:long totalFilesDeleted:int commitsRollback:[string]",
            "partitionMetadata:{RollbackPartitionMetadata} version:version instantsRollback:[InstantInfo]",
        ],
    ),
    ("SavepointPartitionMetadata", &["partitionPath:string savepointDataFile:[string]"]),
    (
        "SavepointMetadata",
        &[
            "savepointedBy:string savepointedAt:long comments:string partitionMetadata:{SavepointPartitionMetadata}",
        ],
    ),
    (
        "ArchivedMetaEntry",
        &[
            "commitTime:string? actionType:string? actionState:string? version:version hoodieCommitMetadata:CommitMetadata?",
            "hoodieReplaceCommitMetadata:ReplaceCommitMetadata? hoodieRequestedReplaceMetadata:RequestedReplaceMetadata?",
            "hoodieCompactionPlan:CompactionPlan? hoodieCleanerPlan:CleanerPlan? hoodieCleanMetadata:CleanMetadata?",
            "hoodieRollbackMetadata:RollbackMetadata?",
        ],
    ),
    (
        "LSMTimelineInstant",
        &[
            "instantTime:string? completionTime:string? action:string? metadata:bytes? plan:bytes? version:int",
        ],
    ),
];

/// The one figure that Spark needs of a compaction's plan, which it copies to the commit's statistics.
pub const LOG_BYTES_METRIC: &str = "TOTAL_LOG_FILES_SIZE";

pub struct Model {
    /// The schema, as JSON.
    pub text: String,
    schema: Result<Schema>,
}

macro_rules! models {
    ($($constant:ident: $name:literal),+) => {
        $(pub static $constant: LazyLock<Model> = LazyLock::new(|| Model::new($name));)+
    };
}

models!(
    COMMIT: "CommitMetadata",
    REPLACE_COMMIT: "ReplaceCommitMetadata",
    COMPACTION_PLAN: "CompactionPlan",
    REPLACE_PLAN: "RequestedReplaceMetadata",
    CLEAN_PLAN: "CleanerPlan",
    CLEAN: "CleanMetadata",
    SAVEPOINT: "SavepointMetadata",
    ARCHIVED_ACTION: "ArchivedMetaEntry",
    HISTORY_ROW: "LSMTimelineInstant"
);

impl Model {
    fn new(name: &str) -> Self {
        let schema = type_of(name, &mut HashSet::new());
        Self { text: schema.to_string(), schema: Schema::parse(&schema).map_err(Into::into) }
    }

    fn resolve(&self, value: Value) -> Result<(&Schema, AvroValue)> {
        let schema = self.schema.as_ref().map_err(Clone::clone)?;
        Ok((schema, AvroValue::from(without_nulls(value)).resolve(schema)?))
    }

    /// One record, with nothing around it.
    pub fn record(&self, value: Value) -> Result<Vec<u8>> {
        let (schema, value) = self.resolve(value)?;
        Ok(apache_avro::to_avro_datum(schema, value)?)
    }

    /// A container file of one record.
    pub fn file(&self, value: Value) -> Result<Vec<u8>> {
        let (schema, value) = self.resolve(value)?;
        let mut writer = Writer::new(schema, Vec::new());
        writer.append(value)?;
        Ok(writer.into_inner()?)
    }
}

/// Hudi's JSON has nulls in maps whose Avro form allows none.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(entries) => entries
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

/// A record is spelled out where it is first used, and only named after that.
fn type_of<'a>(text: &'a str, defined: &mut HashSet<&'a str>) -> Value {
    if let Some(inner) = text.strip_suffix('?') {
        return json!(["null", type_of(inner, defined)]);
    }
    let inner = text.get(1..text.len().saturating_sub(1)).unwrap_or_default();
    match RECORDS.iter().find(|(name, _)| *name == text) {
        Some((name, _)) if !defined.insert(name) => {
            format!("org.apache.hudi.avro.model.Hoodie{name}").into()
        }
        Some((name, lines)) => {
            let fields = lines
                .iter()
                .flat_map(|line| line.split(' '))
                .filter_map(|field| field.split_once(':'));
            let fields: Vec<_> = fields.map(|(name, of)| field_of(name, of, defined)).collect();
            json!({"type": "record", "name": format!("Hoodie{name}"), "namespace": "org.apache.hudi.avro.model", "fields": fields})
        }
        None if text.starts_with('[') => json!({"type": "array", "items": type_of(inner, defined)}),
        None if text.starts_with('{') => json!({"type": "map", "values": type_of(inner, defined)}),
        None if text == "version" => json!(["int", "null"]),
        None => text.into(),
    }
}

/// A field's default is what it holds when a value leaves it out.
fn field_of<'a>(name: &str, of: &'a str, defined: &mut HashSet<&'a str>) -> Value {
    let default = match of {
        _ if of.ends_with('?') => Value::Null,
        "int" | "version" => 1.into(),
        "long" => 0.into(),
        "string" => "".into(),
        _ if of.starts_with('[') => json!([]),
        _ => json!({}),
    };
    json!({"name": name, "type": type_of(of, defined), "default": default})
}
