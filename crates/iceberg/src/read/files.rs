//! A snapshot's data files, each with the delete files that apply to it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use iceberg::spec::{DataContentType, ManifestFile, Snapshot, Struct};
use uuid::Uuid;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::Location;
use tarnfs_table::{Contents, Slice, float_signs};

use super::dead::DeletedRows;
use super::layout::{IcebergPartitionValues, SnapshotLayout};
use crate::metadata::manifest::{Manifest, ManifestKey};
use crate::metadata::paths::RecordedPath;
use crate::write::summary;
use crate::{FileEntry, IcebergTable};

// The table's root and id, its current schema, a snapshot and a layout.
memo_key!(FilesKey(&'a Location, Uuid, i32, Option<i64>, u128) => SnapshotFiles);

/// Each pair of a data file and a delete file that applies to it costs 16 bytes.
const MAX_PAIRS: usize = 20_000_000;
/// A guess at a [`LiveFile`] with its slice.
pub(super) const FILE_BYTES: usize = 640;

pub struct SnapshotFiles {
    /// Oldest first.
    pub data: Vec<Arc<LiveFile>>,
    /// Every delete file, those that no longer apply to anything included.
    pub deletes: Vec<Arc<FileEntry>>,
    pub contents: Arc<Contents>,
    pub(crate) manifests: Vec<(ManifestFile, Arc<Manifest>)>,
    pub(super) manifest_list: Option<Location>,
    layout_id: u128,
}

pub struct LiveFile {
    pub entry: Arc<FileEntry>,
    pub deletes: Vec<Arc<FileEntry>>,
    pub slice: Arc<Slice>,
}

/// The files of the current snapshot, or until they are asked for those of an earlier one.
pub(crate) struct CurrentFiles {
    files: Option<Arc<SnapshotFiles>>,
    is_earlier: bool,
}

impl CurrentFiles {
    pub fn after(earlier: Option<Arc<SnapshotFiles>>) -> Self {
        Self { files: earlier, is_earlier: true }
    }

    pub fn latest(&self) -> Option<Arc<SnapshotFiles>> {
        self.files.clone()
    }
}

impl IcebergTable {
    /// A snapshot's files under its own schema, or for `None` the current ones under the newest.
    pub fn files(&self, snapshot_id: Option<i64>) -> Result<Arc<SnapshotFiles>> {
        let Some(id) = snapshot_id else { return self.current_files() };
        self.files_under(Some(id), &self.own_layout(id)?)
    }

    /// The slices of [`IcebergTable::files`], or only those beneath a top-level partition directory.
    pub(crate) fn slices_beneath(
        &self,
        snapshot_id: Option<i64>,
        directory: &str,
    ) -> Result<Arc<Contents>> {
        // The files of one snapshot spare another nearly all its reading.
        let has_read_some = self.current_files.try_lock().is_none_or(|it| it.files.is_some());
        let id = snapshot_id.or(self.metadata().current_snapshot_id());
        if let Some(id) = id.filter(|_| !has_read_some) {
            let layout =
                snapshot_id.map_or_else(|| self.current_layout(), |_| self.own_layout(id))?;
            if let Some(contents) = self.one_partition(id, &layout, directory)? {
                return Ok(contents);
            }
        }
        Ok(self.files(snapshot_id)?.contents.clone())
    }

    fn own_layout(&self, snapshot_id: i64) -> Result<SnapshotLayout> {
        let snapshot = self.snapshot(snapshot_id)?;
        self.layout(&snapshot.schema(self.metadata())?, self.specs_at(snapshot)?)
    }

    /// The last spec that the table had taken on at a snapshot. Only tarnfs records it.
    pub(crate) fn specs_at(&self, snapshot: &Snapshot) -> Result<i32> {
        if self.metadata().partition_specs_iter().len() == 1 {
            return Ok(self.last_spec_id());
        }
        if let Some(recorded) = summary::number(snapshot, summary::LAST_SPEC_ID) {
            return Ok(recorded);
        }
        let manifests = self.manifests(snapshot.snapshot_id())?;
        Ok(manifests.iter().map(|manifest| manifest.partition_spec_id).max().unwrap_or(0))
    }

    pub(crate) fn current_layout(&self) -> Result<SnapshotLayout> {
        self.layout(self.metadata().current_schema(), self.last_spec_id())
    }

    fn current_files(&self) -> Result<Arc<SnapshotFiles>> {
        let mut current = self.current_files.lock();
        if let (Some(files), false) = (&current.files, current.is_earlier) {
            return Ok(files.clone());
        }
        let id = self.metadata().current_snapshot_id();
        let files = Arc::new(self.gather(id, &self.current_layout()?, current.files.as_deref())?);
        current.files.iter().for_each(|earlier| earlier.forget_all_but(&files, &self.env));
        *current = CurrentFiles { files: Some(files.clone()), is_earlier: false };
        Ok(files)
    }

    pub(crate) fn files_under(
        &self,
        id: Option<i64>,
        layout: &SnapshotLayout,
    ) -> Result<Arc<SnapshotFiles>> {
        if id == self.metadata().current_snapshot_id() && layout.id == self.current_layout()?.id {
            return self.current_files();
        }
        let (table, schema) = (self.metadata().uuid(), self.metadata().current_schema_id());
        let key = FilesKey(&self.root, table, schema, id, layout.id);
        self.env.memory.memo(&key, || {
            let similar = self.current_files.try_lock().and_then(|current| current.latest());
            let files = self.gather(id, layout, similar.as_deref())?;
            let weight = (files.data.len() + files.deletes.len() + 1) * FILE_BYTES;
            Ok((files, weight))
        })
    }

    /// Takes from `similar` the manifests and slices that have not changed.
    fn gather(
        &self,
        id: Option<i64>,
        layout: &SnapshotLayout,
        similar: Option<&SnapshotFiles>,
    ) -> Result<SnapshotFiles> {
        let manifests = id.map_or(Ok(Vec::new()), |id| self.read_manifests(id, similar))?;
        self.pair_all(id, layout, manifests, similar)
    }

    /// Gives each data file in some manifests the delete files in them that apply to it.
    pub(super) fn pair_all(
        &self,
        id: Option<i64>,
        layout: &SnapshotLayout,
        manifests: Vec<(ManifestFile, Arc<Manifest>)>,
        similar: Option<&SnapshotFiles>,
    ) -> Result<SnapshotFiles> {
        let entries = manifests.iter().flat_map(|(_, manifest)| &manifest.live);
        let (mut data, mut deletes): (Vec<_>, Vec<_>) =
            entries.partition(|entry| entry.content == DataContentType::Data);

        for files in [&mut data, &mut deletes] {
            files.sort_by_key(|entry| (entry.sequence_number, &entry.path));
        }
        let data = self.pair(&data, &deletes, layout, similar)?;
        let contents = Contents {
            schema: layout.schema.clone(),
            levels: layout.levels.clone(),
            slices: data.iter().map(|file| file.slice.clone()).collect(),
        };
        let deletes = deletes.into_iter().cloned().collect();
        Ok(SnapshotFiles {
            data,
            deletes,
            contents: Arc::new(contents),
            manifests,
            manifest_list: id
                .and_then(|id| self.resolve(self.snapshot(id).ok()?.manifest_list()).ok()),
            layout_id: layout.id,
        })
    }

    pub(crate) fn read_manifests(
        &self,
        snapshot_id: i64,
        similar: Option<&SnapshotFiles>,
    ) -> Result<Vec<(ManifestFile, Arc<Manifest>)>> {
        let known = similar.iter().flat_map(|files| &files.manifests);
        let known: HashMap<_, _> = known.map(|(_, known)| (known.key.as_str(), known)).collect();
        let (mut found, mut unread) = (Vec::new(), Vec::new());
        for listed in self.manifests(snapshot_id)?.iter() {
            let key = self.manifest_key(listed)?;
            let reused = known.get(key.as_str()).map(|known| Arc::clone(known));
            match reused.or_else(|| self.env.memory.peek(&ManifestKey(&key))) {
                Some(manifest) => found.push((listed.clone(), manifest)),
                None => unread.push(listed.clone()),
            }
        }
        let read = |listed| self.manifest(&listed).map(|manifest| (listed, manifest));
        found.extend(self.env.parallel_io(unread, read)?);
        found.sort_by_key(|(listed, _)| std::cmp::Reverse(listed.sequence_number));
        Ok(found)
    }

    fn pair(
        &self,
        data: &[&Arc<FileEntry>],
        deletes: &[&Arc<FileEntry>],
        layout: &SnapshotLayout,
        similar: Option<&SnapshotFiles>,
    ) -> Result<Vec<Arc<LiveFile>>> {
        let index = DeleteIndex::new(self, deletes)?;
        let similar = similar.filter(|files| files.layout_id == layout.id);
        let known = similar.iter().flat_map(|files| &files.data);
        let known: HashMap<_, _> = known.map(|file| (Arc::as_ptr(&file.entry), file)).collect();
        let mut places = HashMap::new();
        let mut pairs = 0;
        let live_file = |entry: &&Arc<FileEntry>| {
            let deletes = index.deletes_of(entry);
            pairs += deletes.len();
            if pairs > MAX_PAIRS {
                bail!(
                    Limit,
                    "delete files apply to data files over {MAX_PAIRS} times; compact the table"
                );
            }
            if let Some(known) = known.get(&Arc::as_ptr(entry))
                && known.deletes.iter().map(Arc::as_ptr).eq(deletes.iter().map(|d| Arc::as_ptr(d)))
            {
                return Ok(Arc::clone(known));
            }
            let signs = float_signs(&entry.partition);
            let place = match places.entry((entry.spec_id, entry.partition.clone(), signs)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(layout.place(self.spec(entry.spec_id)?, &entry.partition)?)
                }
            };
            self.live_file(entry, deletes.into_iter().cloned().collect(), layout, place)
        };
        data.iter().map(live_file).collect()
    }

    fn live_file(
        &self,
        entry: &Arc<FileEntry>,
        deletes: Vec<Arc<FileEntry>>,
        layout: &SnapshotLayout,
        place: &IcebergPartitionValues,
    ) -> Result<Arc<LiveFile>> {
        let commits = deletes.iter().chain([entry]).map(|file| file.file_sequence_number);
        let slice = Slice {
            base: entry.file(),
            rows: Some(entry.rows),
            dead: DeletedRows::of(self, entry, &deletes, &layout.mapping),
            partition: place.levels.clone(),
            constants: place.constants.clone(),
            mapping: layout.mapping.clone(),
            changed_by: commits.max().map_or(0, i64::unsigned_abs),
        };
        Ok(Arc::new(LiveFile { entry: entry.clone(), deletes, slice: Arc::new(slice) }))
    }
}

/// Delete files by the data files that they can reach.
#[derive(Default)]
struct DeleteIndex<'a> {
    by_path: HashMap<&'a str, Vec<&'a Arc<FileEntry>>>,
    by_partition: HashMap<(i32, &'a Struct), Vec<&'a Arc<FileEntry>>>,
    /// Equality deletes written with no partitioning apply to every partition.
    global: Vec<&'a Arc<FileEntry>>,
}

impl<'a> DeleteIndex<'a> {
    fn new(table: &IcebergTable, deletes: &[&'a Arc<FileEntry>]) -> Result<Self> {
        let mut index = Self::default();
        for delete in deletes {
            let by_value = delete.content == DataContentType::EqualityDeletes;
            let group = match delete.data_file() {
                Some(path) => index.by_path.entry(RecordedPath::new(path).path).or_default(),
                None if by_value && table.spec(delete.spec_id)?.is_unpartitioned() => {
                    &mut index.global
                }
                None => index.by_partition.entry((delete.spec_id, &delete.partition)).or_default(),
            };
            group.push(delete);
        }
        Ok(index)
    }

    fn deletes_of(&self, data: &FileEntry) -> Vec<&'a Arc<FileEntry>> {
        let named = self.by_path.get(RecordedPath::new(&data.path).path);
        let by_partition: &HashMap<(i32, &Struct), _> = &self.by_partition;
        let beside = by_partition.get(&(data.spec_id, &data.partition));
        let candidates = named.into_iter().chain(beside).flatten().chain(&self.global).copied();
        let mut deletes: Vec<_> =
            candidates.filter(|delete| delete.may_delete_from(data)).collect();
        // A deletion vector holds all of a file's deleted positions.
        if deletes.iter().any(|delete| delete.blob().is_some()) {
            deletes.retain(|delete| {
                delete.blob().is_some() || delete.content == DataContentType::EqualityDeletes
            });
        }
        deletes
    }
}
