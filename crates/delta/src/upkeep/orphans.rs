//! Deletes the files that no version names, which crashes and lost races leave behind.
//!
//! Only age tells such a file from one that another engine is about to commit. Our own writers are
//! safe however long they stall: a sweep commits a mark before it deletes, and work begun before the
//! mark is done again.

use std::collections::HashSet;
use std::time::Duration;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::{Location, ObjectInfo};
use tarnfs_table::{Proceed, WriteBase};

use super::expire::VACUUM;
use crate::DeltaTable;
use crate::write::{DeltaHead, NewCommit};

const ENDINGS: [&str; 3] = [".parquet", ".bin", ".tmp"];

pub fn remove(
    head: &DeltaHead,
    older_than: Option<Duration>,
    dry_run: bool,
    proceed: Proceed,
) -> Result<Vec<Location>> {
    let table = head.refresh()?;
    let policy = table.policy()?;
    policy.check_may_delete()?;
    table.check_sole_format()?;
    let cutoff_ms = table.env.clock.ago_ms(policy.safe_orphan_age(older_than));
    let old = stored_files(&table)?.into_iter().filter(|file| file.modified_ms < cutoff_ms);
    let old: Vec<_> = old.map(|file| file.location).collect();
    let orphans = head.commit(|table| {
        table.check_writable()?;
        // Names alone are compared, since one file may be recorded under several spellings of its
        // directory.
        let needed = table.all_needed_files()?;
        let needed: HashSet<_> = needed.iter().map(Location::name).collect();
        let orphans: Vec<_> =
            old.iter().filter(|file| !needed.contains(file.name())).cloned().collect();
        let mut commit = NewCommit::new(table, VACUUM);
        commit.note.last_sweep = table.env.clock.uuid();
        Ok(((!dry_run && !orphans.is_empty()).then_some(commit), orphans))
    })?;
    if !dry_run {
        table.env.delete_all(&orphans, proceed)?;
    }
    Ok(orphans)
}

/// The data files, deletion vectors and temporary files. As in Delta's own `VACUUM`, a directory
/// whose name begins with `_` or a dot is not the table's.
pub fn stored_files(table: &DeltaTable) -> Result<Vec<ObjectInfo>> {
    let mut files = Vec::new();
    for object in table.env.store.walk(table.root())? {
        let path = object.location.relative_to(table.root()).unwrap_or_default();
        let is_table = |level| matches!(level, "_delta_log" | ".hoodie");
        if path.split('/').skip(1).any(is_table) || path.ends_with(".metadata.json") {
            bail!(Unsupported, "another table is inside this one, at {path}; no file was deleted");
        }
        let within =
            ["_change_data/", "_tarnfs/deletes/"].iter().find_map(|top| path.strip_prefix(top));
        let is_hidden = |level: &str| {
            level.starts_with(['_', '.']) && !level.contains('=') && !level.ends_with(".tmp")
        };
        if !within.unwrap_or(path).split('/').any(is_hidden)
            && ENDINGS.iter().any(|ending| path.ends_with(ending))
        {
            files.push(object);
        }
    }
    Ok(files)
}
