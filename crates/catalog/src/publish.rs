//! Storing and deleting metadata files, for a catalog that only names the current one.

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::store::Location;

use crate::MetadataVersion;
use crate::metadata_name::is_metadata;

impl MetadataVersion {
    /// Writes this version's file and has `point` name it. The file is removed only if that
    /// certainly did not happen.
    pub(crate) fn publish(&self, env: &Env, point: impl FnOnce() -> Result<()>) -> Result<()> {
        env.store.put(&self.location, self.encode()?)?;
        point().inspect_err(|error| {
            if error.kind() != ErrorKind::OutcomeUnknown {
                _ = env.store.delete(&self.location);
            }
        })
    }

    /// Removes the metadata files that have left the log since `base`, where the table asks for that.
    pub(crate) fn delete_unlogged(&self, env: &Env, base: &Self, root: &Location) {
        let logged = self.metadata.metadata_log();
        let gone = base.metadata.metadata_log().iter().filter(|old| !logged.contains(old));
        for file in gone.filter_map(|old| Location::parse(&old.metadata_file).ok()) {
            if self.deletes_old() && file.relative_to(root).is_some() && is_metadata(file.name()) {
                // Orphan cleanup takes whatever this leaves.
                _ = env.store.delete(&file);
            }
        }
    }
}
