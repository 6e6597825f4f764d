//! Moving a table's directory, and listing the files that go when it is dropped with its data.

use std::collections::BTreeSet;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::{OwnFiles, WriteBase};

use crate::DeltaTable;

impl DeltaTable {
    /// A shallow clone's log also names its source's files, which lie outside it and stay.
    pub(super) fn own_files(&self) -> Result<OwnFiles> {
        self.policy()?.check_may_delete()?;
        self.check_sole_format()?;
        let (named, root) = (self.all_needed_files()?, self.root());
        let (mut metadata, mut rest) = (Vec::new(), BTreeSet::new());
        // The walk follows no link, and gives the log's versions oldest first.
        for file in self.env.store.walk(root)?.into_iter().map(|file| file.location) {
            match file.relative_to(root).and_then(|path| path.split('/').next()) {
                Some("_delta_log") => metadata.push(file),
                Some("_tarnfs") => _ = rest.insert(file),
                _ => rest.extend(named.get(&file).cloned()),
            }
        }
        Ok(OwnFiles { metadata, rest })
    }

    /// Fails if the log names one of the table's own files by its absolute path.
    pub(super) fn check_movable(&self, to: &Location) -> Result<()> {
        self.check_sole_format()?;
        for place in 0..self.versions.len() {
            // Any later version has the first one's files, and those that commits have added.
            let named: Result<Vec<_>> = if place == 0 || !self.versions[place].has_commit() {
                self.files_at(place)?.files.iter().map(|file| file.add.stored_files(to)).collect()
            } else {
                let commits = self.commits(place..place + 1)?;
                commits.iter().flat_map(|it| &it.added).map(|add| add.stored_files(to)).collect()
            };
            let stays = |file: &Location| {
                file.relative_to(self.root()).is_some() && file.relative_to(to).is_none()
            };
            if let Some(file) = named?.into_iter().flatten().find(stays) {
                bail!(
                    Unsupported,
                    "its log names {file} by that whole path, so its directory cannot be moved; \
                     copy its rows with `tarnfs create --from`"
                );
            }
        }
        Ok(())
    }
}
