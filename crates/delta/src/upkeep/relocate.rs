//! Makes a copied table name its own files.
//!
//! A log usually names files relative to the table, and a copy of it then needs nothing. A file that
//! it names by a whole path is the original's. If the copy has that file too, one commit removes the
//! whole path and adds the relative one.

use tarnfs_base::error::{Result, if_found};
use tarnfs_base::store::Location;
use tarnfs_table::Relocation;

use crate::DeltaTable;
use crate::actions::FileAction;
use crate::write::{DeltaHead, NewCommit, added, removed, spelled_path};

pub fn relocate(head: &DeltaHead, dry_run: bool) -> Result<Relocation> {
    head.commit(|table| {
        let (mut commit, now_ms) = (NewCommit::new(table, "RELOCATE"), table.env.clock.now_ms());
        let mut shared = Vec::new();
        for file in &table.current_files()?.files {
            let own = table.own_copy(&file.add)?;
            let is_outside = |it: &Location| it.relative_to(table.root()).is_none();
            shared.extend(own.stored_files(table.root())?.into_iter().filter(is_outside));
            if (&own.path, &own.deletion_vector) != (&file.add.path, &file.add.deletion_vector) {
                commit.file_actions.extend([removed(&file.add, false, now_ms), added(&own, false)]);
            }
        }
        let changed = !commit.file_actions.is_empty();
        let mut notes = Vec::from_iter(shared.first().map(|first| {
            format!(
                "files outside its directory ({}, such as {first}) are shared with another table, \
                 whose VACUUM may delete them. This table's expiry never will",
                shared.len()
            )
        }));
        if changed {
            table.check_writable()?;
            notes.push("earlier versions still name the original's files".to_owned());
        }
        Ok(((changed && !dry_run).then_some(commit), Relocation { changed, notes }))
    })
}

impl DeltaTable {
    /// A file's action, with each outside file that the table has a copy of replaced by that.
    fn own_copy(&self, add: &FileAction) -> Result<FileAction> {
        let (mut own, files) = (add.clone(), add.stored_files(self.root())?);
        let mut copies = files.iter().map(|file| self.copy_of(file));
        if let Some(path) = copies.next().transpose()?.flatten() {
            own.path = spelled_path(&path);
        }
        if let Some((path, vector)) =
            copies.next().transpose()?.flatten().zip(own.deletion_vector.as_mut())
        {
            vector.path_or_inline_dv = self.root().join(&path).url()?.into();
        }
        Ok(own)
    }

    /// The longest end of an outside file's path at which this table has a file. Delta's writers
    /// put a UUID in every name, so that is the same file.
    fn copy_of(&self, file: &Location) -> Result<Option<String>> {
        let path = file.split().1;
        let starts = std::iter::once(0).chain(path.match_indices('/').map(|(at, _)| at + 1));
        for end in
            starts.map(|start| &path[start..]).filter(|_| file.relative_to(self.root()).is_none())
        {
            if if_found(self.env.store.head(&self.root().join(end)))?.is_some() {
                return Ok(Some(end.to_owned()));
            }
        }
        Ok(None)
    }
}
