//! Lists the files that go when a table is dropped with its data.
//!
//! A catalog lets two tables share a directory, so being there does not make a file this table's.
//! It must be named by the table's metadata, or have the table's UUID in its contents or its path.

use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::store::Location;
use tarnfs_catalog::MetadataVersion;
use tarnfs_table::{OwnFiles, WriteBase};

use super::reachable::{IfMissing, ReachableFiles, is_own};
use crate::IcebergTable;

pub fn own_files(table: &IcebergTable) -> Result<OwnFiles> {
    table.policy()?.check_may_delete()?;
    table.check_sole_owner()?;
    let (env, root) = (table.env(), table.root());
    let snapshots = table.metadata().snapshots();
    let mut named = ReachableFiles::default().with(table, snapshots, IfMissing::IsEmpty)?.files;
    named.extend(table.remembered_files(|_| true)?);
    named.extend(table.marked_files_outside()?.into_iter().map(|file| file.location));

    let (mut metadata, is_shared) = versions(table)?;
    if !is_shared {
        let hint = root.join("metadata/version-hint.text");
        metadata.splice(..0, env.store.exists(&hint)?.then_some(hint));
        named.extend(env.store.walk(&root.join("_tarnfs"))?.into_iter().map(|file| file.location));
    }
    metadata.retain(|file| is_own(table, file));
    Ok(OwnFiles { metadata, rest: named.into_iter().filter(|file| is_own(table, file)).collect() })
}

/// The table's metadata files with the current one last, and whether another table has some there.
fn versions(table: &IcebergTable) -> Result<(Vec<Location>, bool)> {
    let env = table.env();
    let stored = env.store.list(&table.root().join("metadata"))?.files;
    let is_version = |file: &Location| {
        [".metadata.json", ".metadata.json.gz"].iter().any(|end| file.name().ends_with(end))
    };
    let stored = stored.into_iter().map(|file| file.location).filter(is_version).collect();
    let judge = |file: Location| match MetadataVersion::read(env, &file) {
        Ok(version) => Ok((version.metadata.uuid() == table.metadata().uuid()).then_some(file)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => Ok(None),
        Err(error) => Err(error),
    };
    let judged = env.parallel(stored, judge)?;
    let is_shared = judged.contains(&None);
    let current = table.version().location.clone();
    let mut older: Vec<_> = judged.into_iter().flatten().filter(|file| *file != current).collect();
    // Oldest first, as readers by path expect: `v9` before `v10`.
    older.sort_by_key(|file| file.name().find(['.', '-']));
    Ok((older.into_iter().chain([current]).collect(), is_shared))
}
