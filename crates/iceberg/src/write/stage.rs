//! Turning a change into a snapshot that is stored but not yet current.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use iceberg::TableUpdate;
use iceberg::spec::{
    DataContentType, DataFile, FormatVersion, MAIN_BRANCH, ManifestContentType, ManifestFile,
    Operation, Schema, Snapshot, SnapshotReference, SnapshotRetention, Summary,
    TableMetadataBuilder,
};

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::{Counts, DropSource, RememberedDeletes, WriteBase};

use super::manifest_writer::{Removed, SnapshotIds};
use super::merge::Manifests;
use super::summary;
use crate::metadata::paths;
use crate::{FileEntry, IcebergTable, SnapshotFiles};

/// What one snapshot does to the current one.
#[derive(Clone, Default)]
pub struct SnapshotUpdate {
    pub added: Vec<AddedFile>,
    /// Delete files that only these data files needed go with them.
    pub removed: Vec<Arc<FileEntry>>,
    /// The table's rows stay as they are, as in a compaction.
    pub rewrite: bool,
    /// No manifest keeps the entry of a file that has left the table, with its bounds and partition.
    pub records_no_removal: bool,
    /// A schema to make current in the same commit.
    pub schema: Option<Schema>,
    pub summary: HashMap<String, String>,
    /// `None` keeps those of the snapshot's parent.
    pub remembered_deletes: Option<RememberedDeletes>,
    pub counts: Option<Counts>,
    pub sources: Vec<DropSource>,
    /// Small new files to store along with the manifests, so that their syncs overlap.
    pub pending: Vec<(Location, Bytes)>,
}

#[derive(Clone, Debug)]
pub struct AddedFile {
    pub spec_id: i32,
    pub file: DataFile,
    /// The data sequence number, where it is not the commit's own.
    pub sequence_number: Option<i64>,
}

/// A snapshot before its manifest list is written.
struct DraftSnapshot {
    commit: SnapshotIds,
    parent: Option<i64>,
    schema_id: i32,
    summary: Summary,
    manifests: Manifests,
    pending: Vec<(Location, Bytes)>,
}

impl IcebergTable {
    /// Stores a snapshot's manifests, and returns the updates that make it current.
    pub fn stage(&self, update: SnapshotUpdate) -> Result<Vec<TableUpdate>> {
        self.stage_after(None, update)
    }

    /// Stages a snapshot with the rows of an earlier one.
    ///
    /// That one becomes its parent. Other engines' expiry deletes the files that a snapshot's
    /// ancestors removed, so bringing them back in a child of the current one would lose them.
    pub fn stage_rollback(&self, snapshot_id: i64) -> Result<Vec<TableUpdate>> {
        let undone = self.metadata().current_snapshot_id();
        let summary =
            undone.iter().map(|id| (summary::UNDOES.to_owned(), id.to_string())).collect();
        self.stage_after(Some(snapshot_id), SnapshotUpdate { summary, ..SnapshotUpdate::default() })
    }

    /// Stages a child of the current snapshot, or of the earlier one that a rollback restores.
    fn stage_after(
        &self,
        restored: Option<i64>,
        mut update: SnapshotUpdate,
    ) -> Result<Vec<TableUpdate>> {
        self.check_writable()?;
        let files = self.files(restored)?;
        let mut removed = removed_files(&files, &update)?;
        self.separate_vectors(&files, &mut removed, &mut update)?;
        let remembered = update.remembered_deletes.take();
        let remembered = remembered.map_or_else(|| self.remembered_at(restored), Ok)?;
        let property = self.record_remembered(&remembered, &mut update.summary)?;
        let identities: Removed = removed.iter().map(|entry| entry.identity()).collect();
        let commit = self.next_commit();
        let manifests = self.write_manifests(commit, &files.manifests, &update, &identities)?;
        let mut summary = summary::describe(&files, &update, &removed)?;
        if restored.is_some() {
            summary.operation = Operation::Overwrite;
        }
        let (schema_id, mut updates) = self.adopt(update.schema.take());
        let (parent, pending) =
            (restored.or(self.metadata().current_snapshot_id()), update.pending);
        updates.extend(self.store(DraftSnapshot {
            commit,
            parent,
            schema_id,
            summary,
            manifests,
            pending,
        })?);
        updates.extend(property);
        Ok(updates)
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        match WriteBase::refusal(self) {
            Some(reason) => bail!(ReadOnly, "the table is read-only: {reason}"),
            None => Ok(()),
        }
    }

    /// A new file's path as manifests and delete files will spell it.
    pub(crate) fn path_of(&self, new: &AddedFile) -> Result<String> {
        Ok(self.recorded(&self.resolve(new.file.file_path())?))
    }

    fn next_commit(&self) -> SnapshotIds {
        let snapshot_id = (self.env.clock.random() >> 1).max(1) as i64;
        SnapshotIds { snapshot_id, sequence_number: self.metadata().next_sequence_number() }
    }

    /// The id that a schema will get, and the updates that make it current.
    fn adopt(&self, schema: Option<Schema>) -> (i32, Vec<TableUpdate>) {
        let Some(schema) = schema else { return (self.metadata().current_schema_id(), Vec::new()) };
        let key = |schema: &Schema| schema.identifier_field_ids().collect::<HashSet<_>>();
        let known = || self.metadata().schemas_iter();
        let same = known()
            .find(|known| known.as_struct() == schema.as_struct() && key(known) == key(&schema));
        if let Some(schema_id) = same.map(|same| same.schema_id()) {
            return (schema_id, vec![TableUpdate::SetCurrentSchema { schema_id }]);
        }
        let next_id = known().map(|known| known.schema_id()).max().unwrap_or(0) + 1;
        let make_current =
            TableUpdate::SetCurrentSchema { schema_id: TableMetadataBuilder::LAST_ADDED };
        (next_id, vec![TableUpdate::AddSchema { schema }, make_current])
    }

    fn store(&self, mut draft: DraftSnapshot) -> Result<Vec<TableUpdate>> {
        let Manifests { written, kept } = &draft.manifests;
        let mut listed: Vec<_> =
            written.iter().map(|(listed, _)| listed).chain(kept).cloned().collect();
        let SnapshotIds { snapshot_id, .. } = draft.commit;
        let list =
            self.metadata_location(&format!("snap-{snapshot_id}-1-{}.avro", self.env.clock.uuid()));
        let snapshot = self.snapshot_of(&draft, &list, &mut listed);
        let mut files = std::mem::take(&mut draft.pending);
        files.push((list.clone(), self.encode_list(&snapshot, &listed)?));
        for (listed, (_, bytes)) in listed.iter().zip(&draft.manifests.written) {
            let location = self.resolve(&listed.manifest_path)?;
            // The next commit reads these back, and need not ask the store for them.
            self.keep_manifest(listed, bytes)?;
            paths::cached(&self.env, &location, paths::WHOLE, || Ok(bytes.clone()))?;
            files.push((location, bytes.clone()));
        }
        self.keep_list(&list, listed);
        self.staged.lock().insert(snapshot_id, files.iter().map(|(at, _)| at.clone()).collect());
        let stored =
            self.env.parallel_io(files, |(location, bytes)| self.env.store.put(&location, bytes));
        stored.inspect_err(|_| self.unstage(snapshot_id))?;

        let retention = self.references().get(MAIN_BRANCH).map(|main| main.retention.clone());
        let retention = retention.unwrap_or(SnapshotRetention::branch(None, None, None));
        let reference = SnapshotReference::new(snapshot_id, retention);
        let make_current =
            TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.to_owned(), reference };
        Ok(vec![TableUpdate::AddSnapshot { snapshot }, make_current])
    }

    fn snapshot_of(
        &self,
        draft: &DraftSnapshot,
        list: &Location,
        listed: &mut [ManifestFile],
    ) -> Snapshot {
        let mut summary = draft.summary.clone();
        if self.last_spec_id() > 0 {
            let last_spec_id = self.last_spec_id().to_string();
            summary.additional_properties.insert(summary::LAST_SPEC_ID.to_owned(), last_spec_id);
        }
        let snapshot = Snapshot::builder()
            .with_snapshot_id(draft.commit.snapshot_id)
            .with_parent_snapshot_id(draft.parent)
            .with_sequence_number(draft.commit.sequence_number)
            .with_timestamp_ms(self.version.next_time_ms(&self.env))
            .with_manifest_list(self.recorded(list))
            .with_summary(summary)
            .with_schema_id(draft.schema_id);
        if self.metadata().format_version() < FormatVersion::V3 {
            return snapshot.build();
        }
        let first_row_id = self.metadata().next_row_id();
        snapshot.with_row_range(first_row_id, assign_row_ids(first_row_id, listed)).build()
    }

    /// Removes the files of a staged snapshot that is certain never to be committed.
    pub(crate) fn unstage(&self, snapshot_id: i64) {
        let files = self.staged.lock().remove(&snapshot_id).unwrap_or_default();
        // What cannot be removed now is an orphan, for expiry to find.
        let _ = self.env.parallel_io(files, |location| Ok(self.env.store.delete(&location)));
    }
}

/// Gives row ids to the data manifests that have none, and returns how many it reserved.
fn assign_row_ids(first: u64, listed: &mut [ManifestFile]) -> u64 {
    let mut next = first;
    for manifest in listed {
        if manifest.content == ManifestContentType::Data && manifest.first_row_id.is_none() {
            manifest.first_row_id = Some(next);
            // Rows from before an upgrade to version 3 get their ids here too.
            let rows = [manifest.added_rows_count, manifest.existing_rows_count];
            next = rows.into_iter().flatten().fold(next, u64::saturating_add);
        }
    }
    next - first
}

/// The files that a change removes, with the delete files that it leaves spent.
fn removed_files(files: &SnapshotFiles, change: &SnapshotUpdate) -> Result<Vec<Arc<FileEntry>>> {
    let asked: Removed = change.removed.iter().map(|entry| entry.identity()).collect();
    let is_asked = |entry: &FileEntry| !asked.is_empty() && asked.contains(&entry.identity());
    let (gone, staying): (Vec<_>, Vec<_>) =
        files.data.iter().partition(|file| is_asked(&file.entry));
    let found = gone.len() + files.deletes.iter().filter(|delete| is_asked(delete)).count();
    if found < asked.len() {
        bail!(Invalid, "a file that this commit removes is no longer in the table");
    }
    let mut removed: Vec<_> = gone.iter().map(|file| file.entry.clone()).collect();
    // An append must remove nothing, or readers that follow appends would stop at it.
    let sweep = change.rewrite || !gone.is_empty();
    let needed = staying.iter().filter(|_| sweep).flat_map(|file| &file.deletes);
    let needed: HashSet<_> = needed.map(Arc::as_ptr).collect();
    let oldest_added = change.added.iter().filter_map(|new| new.sequence_number).min();
    let is_spent = |delete: &Arc<FileEntry>| {
        let reaches_added = delete.content == DataContentType::EqualityDeletes
            && oldest_added.is_some_and(|oldest| oldest < delete.sequence_number);
        sweep && !needed.contains(&Arc::as_ptr(delete)) && !reaches_added
    };
    removed.extend(
        files.deletes.iter().filter(|delete| is_asked(delete) || is_spent(delete)).cloned(),
    );
    Ok(removed)
}
