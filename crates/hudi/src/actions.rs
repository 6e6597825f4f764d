//! What the timeline's files say: the files and schema of a commit, and the files that a
//! compaction, a clustering or a clean will take.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::{CommitNote, GroupId, Snapshot};

use crate::read::listing::DataFileName;
use crate::schema::version_id;
use crate::timeline::CompletedWrite;
use crate::wire::avro;

/// The Avro fields that the types here have. Leaving out the others keeps large commits small.
const FIELDS: [&str; 18] = [
    "operations",
    "slices",
    "fileId",
    "partitionPath",
    "clusteringPlan",
    "inputGroups",
    "partitionToWriteStats",
    "partitionToReplaceFileIds",
    "extraMetadata",
    "operationType",
    "path",
    "prevCommit",
    "baseFile",
    "logFiles",
    "totalWriteBytes",
    "filePathsToBeDeletedPerPartition",
    "filePath",
    "filesToBeDeletedPerPartition",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CommitMetadata {
    partition_to_write_stats: Option<BTreeMap<String, Vec<WriteStat>>>,
    partition_to_replace_file_ids: Option<BTreeMap<String, Vec<String>>>,
    extra_metadata: Option<ExtraMetadata>,
    operation_type: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ExtraMetadata {
    schema: Option<Arc<str>>,
    #[serde(deserialize_with = "version_of")]
    latest_schema: Option<i64>,
    #[serde(deserialize_with = "note_of")]
    tarnfs: Option<CommitNote>,
    #[serde(flatten, deserialize_with = "checkpoints_of")]
    checkpoints: BTreeMap<String, String>,
}

fn note_of<'de, D: Deserializer<'de>>(text: D) -> Result<Option<CommitNote>, D::Error> {
    let text = Option::<String>::deserialize(text)?;
    text.map(|text| serde_json::from_str(&text)).transpose().map_err(serde::de::Error::custom)
}

fn checkpoints_of<'de, D: Deserializer<'de>>(
    entries: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    let entries = BTreeMap::<String, Option<String>>::deserialize(entries)?.into_iter();
    Ok(entries
        .filter(|(key, _)| key.contains("checkpoint"))
        .filter_map(|(key, value)| Some((key, value?)))
        .collect())
}

/// Keeps only the version of a schema that is given as text, since its history has the rest.
fn version_of<'de, D: Deserializer<'de>>(text: D) -> Result<Option<i64>, D::Error> {
    let text = Option::<String>::deserialize(text)?.filter(|text| !text.is_empty());
    let schema = text.map(|text| serde_json::from_str(&text)).transpose();
    Ok(schema.map_err(serde::de::Error::custom)?.as_ref().map(version_id))
}

/// A file that a commit wrote or appended to.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WriteStat {
    pub path: Option<String>,
    /// The instant of the base file that it follows; `null`, as text, in a new file group.
    pub prev_commit: Option<String>,
    /// For a log, the base file that it updates.
    pub base_file: Option<String>,
    /// For a log, those of its slice, whichever commits wrote them.
    pub log_files: Option<Vec<String>>,
    pub total_write_bytes: Option<i64>,
}

impl CommitMetadata {
    pub fn read(env: &Env, file: &Location) -> Result<Self> {
        let commit: Self = read(env, file)?;
        // A converted table adopts files as they are, and only its metadata table can place them.
        let paths = || commit.written().filter_map(|(_, written)| written.path.as_deref());
        let is_foreign = |path: &&str| {
            !path.is_empty()
                && !path.ends_with("cdc")
                && DataFileName::parse(file_name(path)).is_none()
        };
        if let Some(path) = paths().find(is_foreign) {
            bail!(Unsupported, "{file} adds {path}, which is not named as Hudi's own files are");
        }
        Ok(commit)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        parse(bytes, &FIELDS)
    }

    /// What tarnfs recorded, if the commit is its own.
    pub fn note(&self) -> Option<&CommitNote> {
        self.extra_metadata.as_ref()?.tarnfs.as_ref()
    }

    /// The snapshot that it made, with no parent.
    pub fn snapshot(&self, write: &CompletedWrite, time_ms: i64) -> Snapshot {
        let operation = self.operation().unwrap_or_else(|| write.action.clone());
        let id = write.instant.clone();
        let plain = Snapshot { id, time_ms, operation, ..Snapshot::default() };
        self.note().into_iter().fold(plain, |snapshot, note| note.describe(snapshot))
    }

    /// How far a streaming job had read its source, if the commit says.
    pub fn checkpoints(&self) -> Option<&BTreeMap<String, String>> {
        Some(&self.extra_metadata.as_ref()?.checkpoints).filter(|entries| !entries.is_empty())
    }

    /// Shares its schema with an earlier commit that has the same, as nearly all do.
    pub fn share_schema(&mut self, earlier: &Self) {
        if let (Some(ours), Some(theirs)) = (&mut self.extra_metadata, &earlier.extra_metadata)
            && ours.schema == theirs.schema
        {
            ours.schema.clone_from(&theirs.schema);
        }
    }

    /// Each file written, with its partition's path.
    pub fn written(&self) -> impl Iterator<Item = (&str, &WriteStat)> {
        by_partition(&self.partition_to_write_stats)
    }

    /// Whether it says which files it wrote. An empty commit file does not.
    pub fn lists_files(&self) -> bool {
        self.written().next().is_some()
    }

    pub fn file_names(&self) -> impl Iterator<Item = &str> {
        self.written().filter_map(|(_, written)| Some(file_name(written.path.as_deref()?)))
    }

    /// The id of each file group that it retires, with its partition's path.
    pub fn replaced(&self) -> impl Iterator<Item = (&str, &String)> {
        by_partition(&self.partition_to_replace_file_ids)
    }

    pub fn operation(&self) -> Option<String> {
        self.operation_type
            .as_ref()
            .filter(|name| *name != "UNKNOWN")
            .map(|name| name.to_lowercase())
    }

    /// Whether it only moves rows. Such a commit may have been planned under an older schema.
    pub fn is_maintenance(&self) -> bool {
        matches!(self.operation_type.as_deref(), Some("COMPACT" | "LOG_COMPACT" | "CLUSTER"))
    }

    /// The writer's Avro schema. Commits that write no rows may have none.
    pub fn schema(&self) -> Option<&str> {
        self.extra_metadata.as_ref()?.schema.as_deref().filter(|schema| schema.starts_with('{'))
    }

    /// Its place in the history that Hudi keeps once `hoodie.schema.on.read.enable` is set.
    pub fn schema_version(&self) -> Option<i64> {
        self.extra_metadata.as_ref()?.latest_schema
    }
}

/// What a replace commit was asked to do.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplacePlan {
    clustering_plan: Option<ClusteringPlan>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusteringPlan {
    input_groups: Vec<ClusteringGroup>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusteringGroup {
    slices: Vec<PlannedGroup>,
    extra_metadata: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PlannedGroup {
    partition_path: String,
    file_id: String,
}

impl PlannedGroup {
    fn id(&self) -> GroupId {
        GroupId { partition: self.partition_path.as_str().into(), id: self.file_id.as_str().into() }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CompactionPlan {
    operations: Vec<PlannedGroup>,
}

impl CompactionPlan {
    pub fn read(env: &Env, file: &Location) -> Result<Self> {
        read(env, file)
    }

    pub fn groups(&self) -> Vec<GroupId> {
        self.operations.iter().map(PlannedGroup::id).collect()
    }
}

/// A bucket of the consistent-hashing index.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HashingBucket {
    file_id_prefix: Option<String>,
}

impl ReplacePlan {
    pub fn read(env: &Env, file: &Location) -> Result<Self> {
        read(env, file)
    }

    /// Whether it only moves rows, where an insert-overwrite changes them.
    pub fn is_clustering(&self) -> bool {
        self.clustering_plan.is_some()
    }

    /// The file groups that a clustering will retire.
    pub fn groups(&self) -> Vec<GroupId> {
        let inputs = self.clustering_plan.iter().flat_map(|plan| &plan.input_groups);
        inputs.flat_map(|input| &input.slices).map(PlannedGroup::id).collect()
    }

    /// The file groups that a resize of the consistent-hashing index will make. Until it completes,
    /// writers log each record both there and in the group that it will retire.
    pub fn future_groups(&self) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for group in self.clustering_plan.iter().flat_map(|plan| &plan.input_groups) {
            if let Some(json) = group.extra_metadata.get("clustering.group.child.node") {
                let buckets = serde_json::from_str::<Vec<HashingBucket>>(json)?.into_iter();
                ids.extend(buckets.filter_map(|it| Some(format!("{}-0", it.file_id_prefix?))));
            }
        }
        Ok(ids)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CleanPlan {
    file_paths_to_be_deleted_per_partition: Option<BTreeMap<String, Vec<FileToDelete>>>,
    files_to_be_deleted_per_partition: Option<BTreeMap<String, Vec<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FileToDelete {
    file_path: String,
}

impl CleanPlan {
    pub fn read(env: &Env, file: &Location) -> Result<Self> {
        read(env, file)
    }

    /// The partition and name of each file to remove.
    pub fn files(&self) -> impl Iterator<Item = (&str, &str)> {
        let paths = by_partition(&self.file_paths_to_be_deleted_per_partition);
        let paths = paths.map(|(partition, file)| (partition, &file.file_path));
        let paths = paths.chain(by_partition(&self.files_to_be_deleted_per_partition));
        paths.map(|(partition, path)| (partition, file_name(path)))
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn by_partition<T>(map: &Option<BTreeMap<String, Vec<T>>>) -> impl Iterator<Item = (&str, &T)> {
    let partitions = map.iter().flatten();
    partitions.flat_map(|(path, items)| items.iter().map(move |item| (path.as_str(), item)))
}

fn read<T: DeserializeOwned + Default>(env: &Env, file: &Location) -> Result<T> {
    parse(&env.store.get(file)?, &FIELDS).context(file)
}

/// Commits are JSON before Hudi 1.0 and Avro since; an upgraded table has both. Of Avro, only the
/// `wanted` fields are kept, if any are named.
pub fn parse<T: DeserializeOwned + Default>(bytes: &[u8], wanted: &[&str]) -> Result<T> {
    Ok(if bytes.is_empty() {
        T::default()
    } else if bytes.starts_with(tarnfs_base::avro::MAGIC) {
        serde_json::from_value(avro::container(bytes, wanted)?)?
    } else {
        serde_json::from_slice(bytes)?
    })
}
