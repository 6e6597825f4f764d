//! Which files snapshots need, and deleting those that none does.

use std::collections::HashSet;
use std::path::Path;

use iceberg::spec::SnapshotRef;

use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::store::Location;

use crate::IcebergTable;

/// How many manifests, or lists of them, are in memory at once.
const STEP: usize = 64;

/// Manifest lists, manifests, and the files that those name. Each is read once.
#[derive(Clone, Default)]
pub struct ReachableFiles {
    pub files: HashSet<Location>,
}

/// What a list or manifest that is no longer stored means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfMissing {
    /// It might have named any file, so none is known to be unused.
    Fails,
    /// It only named files to delete.
    IsEmpty,
}

impl ReachableFiles {
    /// It takes `self`, since a failure part-way leaves lists marked as read that were not.
    pub fn with<'a>(
        mut self,
        table: &IcebergTable,
        snapshots: impl Iterator<Item = &'a SnapshotRef>,
        missing: IfMissing,
    ) -> Result<Self> {
        let (env, metadata) = (table.env(), table.metadata());
        let mut unread = Vec::new();
        for snapshot in snapshots {
            let id = snapshot.snapshot_id();
            let statistics = metadata.statistics_for_snapshot(id).map(|file| &file.statistics_path);
            let by_partition =
                metadata.partition_statistics_for_snapshot(id).map(|file| &file.statistics_path);
            for path in statistics.into_iter().chain(by_partition) {
                self.files.insert(table.resolve(path)?);
            }
            if self.files.insert(table.resolve(snapshot.manifest_list())?) {
                unread.push(snapshot);
            }
        }
        // The metadata's own order differs from run to run.
        unread.sort_unstable_by_key(|snapshot| snapshot.snapshot_id());
        for snapshots in unread.chunks(STEP) {
            let mut manifests = Vec::new();
            let read = |snapshot: &SnapshotRef| missing.allow(table.read_list(snapshot));
            for manifest in env.parallel_io(snapshots.to_vec(), read)?.into_iter().flatten() {
                if self.files.insert(table.resolve(&manifest.manifest_path)?) {
                    manifests.push(manifest);
                }
            }
            for manifests in manifests.chunks(STEP) {
                let read = |manifest| missing.allow(table.entries(manifest));
                let entries = env.parallel_io(manifests.iter().collect(), read)?;
                self.files.extend(entries.iter().flatten().map(|entry| entry.location.clone()));
            }
        }
        Ok(self)
    }
}

impl IfMissing {
    fn allow<T: Default>(self, read: Result<T>) -> Result<T> {
        match read {
            Err(error) if self == Self::IsEmpty && error.kind() == ErrorKind::NotFound => {
                Ok(T::default())
            }
            read => read,
        }
    }
}

/// Whether a file is the table's to delete: beneath its own location, and not by way of a link, or
/// elsewhere with its mark.
pub fn is_own(table: &IcebergTable, file: &Location) -> bool {
    let root = table.root();
    let linked = |path: &Path| {
        path.ancestors()
            .skip(1)
            .take_while(|level| Some(*level) != root.local())
            .any(Path::is_symlink)
    };
    match file.relative_to(root) {
        Some(path) => !path.is_empty() && !file.local().is_some_and(linked),
        None => table.is_marked(file),
    }
}

/// Deletes files, asking `proceed` before each step and telling it how many are left.
pub fn delete(
    table: &IcebergTable,
    files: &[Location],
    proceed: &dyn Fn(usize) -> Result<()>,
) -> Result<()> {
    let env = table.env();
    for (step, some) in files.chunks(STEP).enumerate() {
        proceed(files.len() - step * STEP)?;
        env.parallel_io(some.iter().collect(), |file| env.store.delete_with_checksum(file))?;
    }
    Ok(())
}
