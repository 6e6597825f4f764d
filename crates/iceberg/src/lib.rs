//! Iceberg tables, format versions 1 to 3.
//!
//! A snapshot names a manifest list, the list names manifests, and manifests name data and delete
//! files (`metadata`). None of them ever changes, so each is parsed once and remembered. `read` pairs
//! every data file with the delete files that apply to it, which makes a slice.
//!
//! In `write`, a writer describes a [`SnapshotUpdate`], [`IcebergTable::stage`] stores it as files
//! that nothing names yet, and [`TableHead::commit`] asks the catalog to make it current. [`upkeep`]
//! removes old snapshots and the files that only they needed.

mod head;
mod metadata;
mod ownership;
mod read;
#[cfg(test)]
mod tests;
mod upkeep;
mod write;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use iceberg::spec::{
    FormatVersion, NestedFieldRef, PartitionField, PartitionSpecRef, SnapshotRef,
    SnapshotReference, TableMetadata, Transform,
};
use parking_lot::Mutex;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::store::Location;
use tarnfs_catalog::{MetadataPointer, MetadataVersion};
use tarnfs_table::{
    Contents, Description, FormerContents, Selection, Snapshot, Table, TableFormat, ViewOrigin,
};

pub use head::TableHead;
pub use metadata::entry::FileEntry;
pub use metadata::placement::DATA_PATH;
pub use read::files::{LiveFile, SnapshotFiles};
pub use write::column_metrics::check_metrics_properties;
pub use write::stage::{AddedFile, SnapshotUpdate};
pub use write::writable::LAST_ORPHAN_SWEEP;

use self::metadata::paths;
use self::ownership::OtherFormat;
use self::read::{equality, files, history, one_partition};

/// One version of an Iceberg table's metadata.
pub struct IcebergTable {
    env: Arc<Env>,
    pointer: Arc<dyn MetadataPointer>,
    version: MetadataVersion,
    root: Location,
    /// A second recorded location that stands for `root`.
    written_at: Option<String>,
    description: Description,
    refusal: Option<String>,
    other_format: Mutex<OtherFormat>,
    columns: Arc<equality::SchemasAndSpecs>,
    history: OnceLock<history::SnapshotHistory>,
    current_files: Mutex<files::CurrentFiles>,
    /// Shared with later versions, which have most of the same manifests.
    skimmed: Arc<one_partition::SkimmedEntries>,
    /// What [`IcebergTable::stage`] wrote for each snapshot, to remove if it loses its race.
    staged: Mutex<HashMap<i64, Vec<Location>>>,
}

impl IcebergTable {
    pub fn open(env: Arc<Env>, pointer: Arc<dyn MetadataPointer>) -> Result<Arc<Self>> {
        let version = pointer.load(None)?;
        let other_format =
            OtherFormat::default().rechecked(&env, &version, &pointer.root(&version)?);
        Self::at(env, pointer, version, other_format, None)
    }

    fn at(
        env: Arc<Env>,
        pointer: Arc<dyn MetadataPointer>,
        version: MetadataVersion,
        other_format: OtherFormat,
        earlier: Option<&Self>,
    ) -> Result<Arc<Self>> {
        // Whoever holds the lock may be waiting on the store, and reuse is only a saving.
        let earlier_files = earlier.and_then(|it| it.current_files.try_lock()?.latest());
        let root = pointer.root(&version)?;
        let written_at = paths::written_at(&env, &version.metadata, &root)?;
        let refusal = refusal(&*pointer, &version, &other_format, written_at.is_some());
        let read_only = refusal.clone().or_else(|| pointer.refuses_drops(&version));
        Ok(Arc::new(Self {
            description: describe(&env, &version, &root, read_only),
            columns: Arc::new(equality::SchemasAndSpecs::new(&version.metadata)),
            env,
            pointer,
            version,
            root,
            written_at,
            refusal,
            other_format: Mutex::new(other_format),
            history: OnceLock::new(),
            current_files: Mutex::new(files::CurrentFiles::after(earlier_files)),
            skimmed: earlier.map(|it| it.skimmed.clone()).unwrap_or_default(),
            staged: Mutex::default(),
        }))
    }

    /// The same table at a later version. It reuses the slices that did not change.
    fn successor(&self, version: MetadataVersion) -> Result<Arc<Self>> {
        let other_format = self.other_format.lock().clone();
        Self::at(self.env.clone(), self.pointer.clone(), version, other_format, Some(self))
    }

    /// The table as it is now, if it has a new version or has become writable or read-only.
    fn reload(&self) -> Result<Option<Arc<Self>>> {
        let version = self.pointer.load(Some(&self.version))?;
        let other_format = self.other_format.lock().clone();
        let other_format = other_format.rechecked(&self.env, &version, &self.root);
        let refusal = refusal(&*self.pointer, &version, &other_format, self.written_at.is_some());
        *self.other_format.lock() = other_format;
        let is_same = Arc::ptr_eq(&version.metadata, &self.version.metadata);
        (!is_same || refusal != self.refusal).then(|| self.successor(version)).transpose()
    }

    pub fn env(&self) -> &Arc<Env> {
        &self.env
    }

    pub fn version(&self) -> &MetadataVersion {
        &self.version
    }

    pub fn metadata(&self) -> &TableMetadata {
        &self.version.metadata
    }

    /// Where the table's files really are.
    pub fn root(&self) -> &Location {
        &self.root
    }

    /// Each branch and tag, with its retention.
    pub fn references(&self) -> &BTreeMap<String, SnapshotReference> {
        &self.version.refs
    }

    fn snapshot(&self, id: i64) -> Result<&SnapshotRef> {
        let found = self.metadata().snapshot_by_id(id);
        found.ok_or_else(|| err!(NotFound, "the table has no snapshot {id}; it may have expired"))
    }

    fn spec(&self, id: i32) -> Result<&PartitionSpecRef> {
        let found = self.metadata().partition_spec_by_id(id);
        found.ok_or_else(|| err!(Corrupt, "the table has no partition spec {id}"))
    }

    /// A field as it was last declared, and so in its widest type, even if it has been dropped.
    fn field(&self, id: i32) -> Option<&NestedFieldRef> {
        self.columns.schema_with(&[id])?.field_by_id(id)
    }
}

impl Table for IcebergTable {
    fn description(&self) -> &Description {
        &self.description
    }

    fn former_schemas(&self) -> Result<Vec<iceberg::spec::SchemaRef>> {
        Ok(self.metadata().schemas_iter().cloned().collect())
    }

    fn changed_ms(&self) -> Option<i64> {
        Some(self.metadata().last_updated_ms())
    }

    fn snapshots(&self) -> &[Snapshot] {
        &self.history().snapshots
    }

    fn current(&self) -> Option<&Snapshot> {
        self.history().get(self.metadata().current_snapshot_id()?)
    }

    fn refs(&self) -> Vec<(String, String)> {
        let refs = self.references().iter();
        refs.map(|(name, target)| (name.clone(), target.snapshot_id.to_string())).collect()
    }

    fn as_of(&self, time_ms: i64) -> Option<&Snapshot> {
        let history = self.history();
        history.get(history.reigns.iter().rfind(|reign| reign.timestamp_ms <= time_ms)?.snapshot_id)
    }

    fn contents(&self, selection: &Selection) -> Result<Arc<Contents>> {
        Ok(self.files(snapshot_id(selection)?)?.contents.clone())
    }

    fn contents_beneath(&self, selection: &Selection, directory: &str) -> Result<Arc<Contents>> {
        self.slices_beneath(snapshot_id(selection)?, directory)
    }

    fn former(&self, since_ms: i64, origin: Option<ViewOrigin>) -> FormerContents<'_> {
        self.former_contents(since_ms, origin)
    }
}

/// `None` stands for the current snapshot.
fn snapshot_id(selection: &Selection) -> Result<Option<i64>> {
    match selection {
        Selection::Current => Ok(None),
        Selection::Snapshot(id) => {
            id.parse().map(Some).map_err(|_| err!(NotFound, "the table has no snapshot {id}"))
        }
        Selection::ReadOptimized => bail!(NotFound, "only Hudi tables are read-optimized"),
    }
}

fn describe(
    env: &Env,
    version: &MetadataVersion,
    root: &Location,
    read_only: Option<String>,
) -> Description {
    let metadata = &version.metadata;
    let schema = metadata.current_schema();
    let name = |id| schema.name_by_field_id(id).unwrap_or_default().to_owned();
    let spelling = |field: &PartitionField| match (field.transform, name(field.source_id)) {
        (Transform::Void, _) => None,
        (Transform::Identity, column) => Some(column),
        (Transform::Bucket(count), column) => Some(format!("bucket({count},{column})")),
        (Transform::Truncate(width), column) => Some(format!("truncate({width},{column})")),
        (transform, column) => Some(format!("{transform}({column})")),
    };
    // Identifier fields are a set; sorting gives every mount one order.
    let mut key: Vec<_> = schema.identifier_field_ids().collect();
    key.sort_unstable();
    Description {
        format: TableFormat::Iceberg,
        format_version: version.format_version as u32,
        location: root.clone(),
        schema: schema.clone(),
        key: key.into_iter().map(name).collect(),
        ordering: metadata.properties().get("tarnfs.ordering").cloned(),
        partitioning: metadata
            .default_partition_spec()
            .fields()
            .iter()
            .filter_map(spelling)
            .collect(),
        properties: version.settings().into_iter().chain(env.table_settings.clone()).collect(),
        read_only,
    }
}

fn refusal(
    pointer: &dyn MetadataPointer,
    version: &MetadataVersion,
    other_format: &OtherFormat,
    moved: bool,
) -> Option<String> {
    let shared = other_format.refusal.clone();
    shared.or_else(|| pointer.read_only(version)).or_else(|| unwritable(version, moved))
}

/// Why this metadata cannot take a commit, whatever its catalog.
fn unwritable(version: &MetadataVersion, moved: bool) -> Option<String> {
    let metadata = &version.metadata;
    let partitioning = metadata.partition_specs_iter().flat_map(|spec| spec.fields());
    let sorting = metadata.sort_orders_iter().flat_map(|order| &order.fields);
    let mut transforms =
        partitioning.map(|field| field.transform).chain(sorting.map(|field| field.transform));
    let reason = if version.format_version == FormatVersion::V1 {
        "Iceberg format version 1 has no row-level deletes; set format-version to 2 with the engine \
         that owns the table"
    } else if moved {
        "it was moved or copied, and its manifests still name the old place; run `tarnfs \
         relocate` on its directory"
    } else if version.altered {
        "its metadata breaks the rules of its format version, so tarnfs cannot write it back as it \
         is; copy its rows with `tarnfs create --from`"
    } else if transforms.any(|transform| transform == Transform::Unknown) {
        "it is partitioned or sorted by a transform that tarnfs does not know; write it with the \
         engine that owns it"
    } else if metadata.properties().contains_key("encryption.key-id") {
        "it is encrypted; write it with the engine that owns it"
    } else {
        return None;
    };
    Some(reason.to_owned())
}
