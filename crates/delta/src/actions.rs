//! The actions of a commit, as the log's JSON spells them.

use std::collections::BTreeMap;
use std::sync::Arc;

use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::Location;
use tarnfs_table::CommitNote;

use crate::kernel::{self, kernel_error};
use crate::read::history::{DeltaVersion, commit_file};

memo_key!(CommitKey(&'a str) => Commit);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Protocol {
    pub min_reader_version: u32,
    pub min_writer_version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader_features: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer_features: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub format: serde_json::Value,
    pub schema_string: String,
    pub partition_columns: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created_time: Option<i64>,
    pub configuration: BTreeMap<String, String>,
}

/// A file as an `add`, `remove` or `cdc` action names it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FileAction {
    /// A percent-encoded URI, usually relative to the table.
    pub path: String,
    /// By the columns' physical names.
    pub partition_values: Option<BTreeMap<String, Option<String>>>,
    pub size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modification_time: Option<i64>,
    /// JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<BTreeMap<String, Option<String>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<VectorDescriptor>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VectorDescriptor {
    pub storage_type: String,
    pub path_or_inline_dv: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<i32>,
    pub size_in_bytes: i32,
    pub cardinality: i64,
}

/// What tarnfs adds to `commitInfo`. All but the commit's own part is carried from one to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DeltaNote {
    #[serde(flatten)]
    pub commit: CommitNote,
    /// Earlier versions have expired unless they are tagged.
    pub expired_before: u64,
    /// The files that commits up to this one removed have been deleted, unless a tag needs them.
    pub vacuumed_to: u64,
    /// Set anew before orphans are deleted, so that work begun earlier is done again.
    pub last_sweep: Uuid,
}

/// The files that one commit names.
#[derive(Default)]
pub struct Commit {
    pub added: Vec<FileAction>,
    pub removed: Vec<FileAction>,
    pub change_files: Vec<FileAction>,
    /// Whether it has a new protocol or new metadata.
    pub redefines: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LogLine {
    add: Option<FileAction>,
    remove: Option<FileAction>,
    cdc: Option<FileAction>,
    meta_data: Option<IgnoredAny>,
    protocol: Option<IgnoredAny>,
}

impl Commit {
    pub fn read(env: &Env, root: &Location, version: &DeltaVersion) -> Result<Arc<Self>> {
        env.memory.memo(&CommitKey(&version.id()), || {
            let (file, mut commit) = (commit_file(root, version.number), Self::default());
            let bytes = env.store.get(&file)?;
            for line in serde_json::Deserializer::from_slice(&bytes).into_iter() {
                let LogLine { add, remove, cdc, meta_data, protocol } = line.context(&file)?;
                commit.added.extend(add);
                commit.removed.extend(remove);
                commit.change_files.extend(cdc);
                commit.redefines |= meta_data.is_some() || protocol.is_some();
            }
            Ok((commit, 2 * bytes.len()))
        })
    }
}

impl FileAction {
    /// The data file, and the file of its deletion vector if it has one.
    pub fn stored_files(&self, root: &Location) -> Result<Vec<Location>> {
        let vector = self.deletion_vector.as_ref().map(|vector| vector.file(root)).transpose()?;
        Ok([kernel::resolve(root, &self.path)?].into_iter().chain(vector.flatten()).collect())
    }
}

impl VectorDescriptor {
    pub fn for_kernel(&self) -> Result<DeletionVectorDescriptor> {
        let Self { storage_type, path_or_inline_dv: path, offset, size_in_bytes, cardinality } =
            self;
        let kind = storage_type.parse().map_err(kernel_error)?;
        DeletionVectorDescriptor::try_new(kind, path, *offset, *size_in_bytes, *cardinality)
            .map_err(kernel_error)
    }

    /// `None` for a vector that is inline in the log.
    pub fn file(&self, root: &Location) -> Result<Option<Location>> {
        let url = self.for_kernel()?.absolute_path(&kernel::directory_url(root)?);
        url.map_err(kernel_error)?.map(|url| kernel::resolve(root, url.as_str())).transpose()
    }
}
