//! Drops from memory what only a table's previous snapshot needed.
//!
//! The memo would evict it in the end, but a table that is fed all day would first fill it with
//! manifest lists and dead rows that nobody asks for again. A reader of an earlier snapshot reads them anew.

use std::collections::HashSet;
use std::sync::Arc;

use tarnfs_base::env::Env;
use tarnfs_table::parquet_file::StoredFile;

use super::dead::PositionsKey;
use super::files::{LiveFile, SnapshotFiles};
use crate::FileEntry;
use crate::metadata::manifest::ManifestKey;
use crate::metadata::manifest_list::ManifestListKey;

impl SnapshotFiles {
    pub(super) fn forget_all_but(&self, next: &Self, env: &Env) {
        if let Some(list) =
            self.manifest_list.as_ref().filter(|_| self.manifest_list != next.manifest_list)
        {
            env.memory.forget(&ManifestListKey(list));
        }
        let kept: HashSet<_> = next.manifests.iter().map(|(_, manifest)| &manifest.key).collect();
        for (_, manifest) in self.manifests.iter().filter(|(_, it)| !kept.contains(&it.key)) {
            env.memory.forget(&ManifestKey(&manifest.key));
        }
        // Most files are the same value in both, which spares comparing their names.
        let (earlier, later) = (self.files_not_in(next), next.files_not_in(self));
        let slices: HashSet<_> = later.iter().map(|file| file.slice.id()).collect();
        for file in earlier.iter().filter(|file| !slices.contains(&file.slice.id())) {
            file.slice.forget_dead_rows(env);
        }
        let entries = later.iter().map(|file| &file.entry).chain(&next.deletes);
        let kept: HashSet<_> = entries.map(|entry| &entry.path).collect();
        let entries = earlier.iter().map(|file| &file.entry).chain(&self.deletes);
        for entry in entries.filter(|entry| !kept.contains(&entry.path)) {
            let FileEntry { location, size, table_id, .. } = &**entry;
            env.memory.forget(&PositionsKey(location));
            StoredFile::forget(env, location, *size, *table_id);
        }
    }

    fn files_not_in(&self, other: &Self) -> Vec<&Arc<LiveFile>> {
        let shared: HashSet<_> = other.data.iter().map(Arc::as_ptr).collect();
        self.data.iter().filter(|file| !shared.contains(&Arc::as_ptr(file))).collect()
    }
}
