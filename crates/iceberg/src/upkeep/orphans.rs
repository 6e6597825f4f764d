//! Deletes the files that no snapshot names, which crashes and lost races leave behind.
//!
//! Only age tells such a file from one that another engine is about to commit. Our own writers
//! are safe however long they stall: a sweep commits a mark before it deletes, and work begun
//! before the mark is done again. A REST catalog cannot make a commit depend on the mark, so there
//! it protects only work that has not yet sent its commit.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use iceberg::TableUpdate;

use tarnfs_base::error::{Context, ErrorKind, Result, bail};
use tarnfs_base::store::{Location, ObjectInfo};
use tarnfs_catalog::MetadataVersion;
use tarnfs_table::WriteBase;

use super::reachable::{self, IfMissing, ReachableFiles};
use crate::{IcebergTable, LAST_ORPHAN_SWEEP, TableHead};

/// Whatever else is in a table's directory is not the table's, and stays.
const DIRECTORIES: [&str; 3] = ["data/", "metadata/", "_tarnfs/"];
const ENDINGS: [&str; 6] = [".parquet", ".avro", ".orc", ".puffin", ".stats", ".tmp"];

/// `older_than` can raise the safe age, or lower it as far as a day.
pub fn remove_orphans(
    head: &TableHead,
    older_than: Option<Duration>,
    dry_run: bool,
    proceed: &dyn Fn(usize) -> Result<()>,
) -> Result<Vec<Location>> {
    let table = head.refresh()?;
    let (env, policy) = (table.env(), table.policy()?);
    policy.check_may_delete()?;
    let age = policy.safe_orphan_age(older_than);
    let mut orphans = Orphans::list(&table, env.clock.ago_ms(age))?;
    orphans.young.clear();
    orphans.spare(&*head.refresh()?)?;
    orphans.check_versions_are_ours(&table)?;
    table.check_sole_owner()?;
    if !dry_run && orphans.files.len() + orphans.versions.len() > 0 {
        let updates = HashMap::from([(LAST_ORPHAN_SWEEP.to_owned(), env.clock.uuid().to_string())]);
        head.commit(|_| Ok((vec![TableUpdate::SetProperties { updates: updates.clone() }], ())))?;
        orphans.spare(&head.table())?;
        reachable::delete(&table, &orphans.files, proceed)?;
        // One at a time and oldest first: a gap would let a stalled writer reuse a version number.
        orphans.versions.iter().try_for_each(|version| env.store.delete(version))?;
    }
    Ok([orphans.files, orphans.versions].concat())
}

pub(super) struct Orphans {
    pub files: Vec<Location>,
    /// Those that are too recent to be sure that no writer is about to commit them.
    pub young: Vec<Location>,
    /// Metadata files, oldest first.
    versions: Vec<Location>,
    /// Metadata files, of any age, that the table's own log does not name.
    unlogged: Vec<Location>,
    /// What every version that was given to [`Orphans::spare`] needs.
    pub needed: ReachableFiles,
}

impl Orphans {
    pub fn list(table: &IcebergTable, cutoff_ms: i64) -> Result<Self> {
        let (mut files, mut versions) = (table.marked_files_outside()?, Vec::new());
        for object in table.env().store.walk(table.root())? {
            let path = object.location.relative_to(table.root()).unwrap_or_default();
            let within = DIRECTORIES.iter().find_map(|top| path.strip_prefix(top));
            let Some(within) = within.or(table.is_marked(&object.location).then_some(path)) else {
                continue;
            };
            let is_version =
                [".metadata.json", ".metadata.json.gz"].iter().any(|end| within.ends_with(end));
            let foreign = |level| matches!(level, "_delta_log" | ".hoodie");
            if (is_version && within.contains('/')) || within.split('/').any(foreign) {
                bail!(
                    Unsupported,
                    "another table is inside this one, at {path}; no file was deleted"
                );
            }
            if is_version {
                versions.push(object);
            } else if ENDINGS.iter().any(|ending| path.ends_with(ending))
                && !table.is_marked_by_another(path)
            {
                files.push(object);
            }
        }
        versions.sort_by_key(version_number);
        let old = versions.iter().take_while(|version| version.modified_ms < cutoff_ms);
        let (files, young): (Vec<_>, _) =
            files.into_iter().partition(|it| it.modified_ms < cutoff_ms);
        let [files, young] =
            [files, young].map(|objects| objects.into_iter().map(|it| it.location).collect());
        Ok(Self {
            files,
            young,
            versions: old.map(|version| version.location.clone()).collect(),
            unlogged: versions.into_iter().map(|version| version.location).collect(),
            needed: ReachableFiles::default(),
        })
    }

    /// Keeps every file that this version of the table needs.
    pub fn spare(&mut self, table: &IcebergTable) -> Result<()> {
        if self.files.is_empty() && self.young.is_empty() && self.versions.is_empty() {
            self.unlogged.clear();
            return Ok(());
        }
        let read = std::mem::take(&mut self.needed).with(
            table,
            table.metadata().snapshots(),
            IfMissing::Fails,
        );
        self.needed =
            read.context("stopped looking for orphans, since a snapshot cannot be read")?;
        self.needed.files.extend(table.remembered_files(|_| true)?);
        // Names alone are compared, since one file may be recorded under several spellings of
        // its directory: another host name for the same store, or a link.
        let mut names: HashSet<_> = self.needed.files.iter().map(Location::name).collect();
        let log = table.metadata().metadata_log().iter();
        names.extend(log.filter_map(|entry| entry.metadata_file.rsplit('/').next()));
        names.insert(table.version().location.name());
        self.files.retain(|file| !names.contains(file.name()));
        self.young.retain(|file| !names.contains(file.name()));
        self.unlogged.retain(|file| !names.contains(file.name()));
        let first_needed = self.versions.iter().position(|version| names.contains(version.name()));
        self.versions.truncate(first_needed.unwrap_or(usize::MAX));
        Ok(())
    }

    /// Catalogs let two tables share a location, and each one's files look unused to the other.
    pub fn check_versions_are_ours(&self, table: &IcebergTable) -> Result<()> {
        let check = |location| match MetadataVersion::read(table.env(), location) {
            Ok(version) if version.metadata.uuid() != table.metadata().uuid() => {
                bail!(
                    Unsupported,
                    "{location} is another table's, in the same place; no file was deleted"
                )
            }
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        };
        table.env().parallel(self.unlogged.iter().collect(), check).map(drop)
    }
}

/// The number that starts `v12.metadata.json` and `00012-UUID.metadata.json`.
fn version_number(version: &ObjectInfo) -> Option<u64> {
    version.location.name().trim_start_matches('v').split(['.', '-']).next()?.parse().ok()
}
