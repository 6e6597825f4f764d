//! Rollback, which Delta calls a restore: one commit that adds an earlier version's files again.

use std::collections::HashSet;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_table::{Snapshot, WriteBase, scan};

use crate::DeltaTable;
use crate::read::files::{DeltaFile, VersionFiles};
use crate::write::{NewCommit, added, removed};

impl DeltaTable {
    /// The commit that brings back a snapshot's rows under the present columns, unless it is current.
    pub(super) fn restoring(&self, target: &Snapshot) -> Result<Option<NewCommit>> {
        let place = self.place_of(&target.id)?;
        if place + 1 == self.versions.len() {
            return Ok(None);
        }
        self.check_may_lose_rows()?;
        self.check_whole(place)?;
        let (then, now) = (self.files_at(place)?, self.current_files()?);
        let (old, new) = (&then.definition.columns, &now.definition.columns);
        let same_partitions = old
            .partitions
            .iter()
            .map(|it| it.field.id)
            .eq(new.partitions.iter().map(|it| it.field.id));
        let is_retyped = old.schema.field_id_to_fields().iter().any(|(id, old)| {
            let new = new.schema.field_by_id(*id);
            new.is_some_and(|new| {
                let is_plain = old.field_type.is_primitive() || new.field_type.is_primitive();
                is_plain && new.field_type != old.field_type
            })
        });
        let is_stricter = new.declared.field_id_to_fields().iter().any(|(id, field)| {
            let is_top = new.declared.as_struct().field_by_id(*id).is_some();
            field.required && old.declared.field_by_id(*id).map_or(is_top, |old| !old.required)
        });
        let is_narrowed = new.narrow.iter().any(|(id, of)| {
            old.schema.field_by_id(*id).is_some() && !old.narrow.iter().any(|it| it == (id, of))
        });
        if !same_partitions || is_retyped || is_stricter || is_narrowed {
            bail!(
                Unsupported,
                "the table's partitioning or a column's type or NOT NULL has changed since; Spark's RESTORE brings those back too"
            );
        }
        let (returning, now_ms) = (only_in(&then, &now), self.env.clock.now_ms());
        self.check_rows(&returning)?;
        let mut commit = NewCommit::new(self, "RESTORE");
        commit.note.commit.remembered_deletes = self.remembered_deletes_at(target)?;
        commit.note.commit.restores = Some(target.id.clone());
        commit
            .file_actions
            .extend(only_in(&now, &then).iter().map(|file| removed(&file.add, true, now_ms)));
        commit.file_actions.extend(returning.iter().map(|file| added(&file.add, true)));
        Ok(Some(commit))
    }

    /// Fails if another engine's `VACUUM` has taken a file of the version at a place.
    pub(super) fn check_whole(&self, place: usize) -> Result<()> {
        let (then, now) = (self.files_at(place)?, self.current_files()?);
        let check = |file: &DeltaFile| {
            let files = file.add.stored_files(self.root())?;
            files.iter().try_for_each(|file| self.env.store.head(file).map(drop))
        };
        self.env
            .parallel_io(only_in(&then, &now), check)
            .map(drop)
            .context("that version was vacuumed")
    }

    /// Rows that come back must meet the constraints that were added while they were gone.
    fn check_rows(&self, files: &[&DeltaFile]) -> Result<()> {
        if !self.description.properties.keys().any(|key| key.starts_with("delta.constraints.")) {
            return Ok(());
        }
        let schema = &self.definition.columns.declared;
        let (checks, slices) = (self.checks(schema)?, files.iter().map(|file| file.slice.clone()));
        scan::all_rows(&self.env, slices.collect(), schema).try_for_each(|rows| {
            let rows = rows?;
            checks.iter().try_for_each(|rule| (rule.check)(&rows))
        })
    }
}

/// The files that one version has, with the same dead rows, and another has not.
fn only_in<'a>(version: &'a VersionFiles, other: &VersionFiles) -> Vec<&'a DeltaFile> {
    let others: HashSet<_> = other.files.iter().map(|file| file.slice.id()).collect();
    version
        .files
        .iter()
        .map(|file| &**file)
        .filter(|file| !others.contains(&file.slice.id()))
        .collect()
}
