//! Removes the snapshots that hold some keys' values, and then every file that only they needed.
//!
//! A snapshot holds them in a data file, an equality delete file or its remembered deletes. It also
//! does in a manifest that records such a file's removal, since that entry keeps the file's bounds
//! and partition. So one commit adds a snapshot whose manifests record no removal, and removes the
//! others. Before it, the files to delete are listed in `_tarnfs/purges/`, for the next run to
//! finish if this one dies.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use iceberg::TableUpdate;
use iceberg::spec::{DataContentType, MAIN_BRANCH, ManifestFile};
use parking_lot::Mutex;

use tarnfs_base::error::{Context, Result, bail, if_found};
use tarnfs_base::store::Location;
use tarnfs_table::purge::{Erased, PurgedKeys, is_named_by_tarnfs, is_uuid};
use tarnfs_table::{Proceed, Slice, Table, WriteBase, key_ids};

use super::expire::removal;
use super::on_latest;
use super::orphans::Orphans;
use super::reachable::{self, IfMissing, ReachableFiles};
use crate::metadata::avro;
use crate::read::dead::{self, OWN_SUFFIX};
use crate::read::history::iceberg_id;
use crate::read::layout;
use crate::write::deletes::PUFFIN_SUFFIX;
use crate::{FileEntry, IcebergTable, LAST_ORPHAN_SWEEP, LiveFile, SnapshotUpdate, TableHead};

const LISTS: &str = "_tarnfs/purges";

pub fn erase(
    head: &TableHead,
    keys: &dyn PurgedKeys,
    dry_run: bool,
    proceed: Proceed,
) -> Result<Erased> {
    let search = Search { keys, manifests: Mutex::default(), holding: Mutex::default() };
    let (table, mut erased) = on_latest(head, |table| {
        table.policy()?.check_may_delete()?;
        search.cost(table).map(|erased| (table.clone(), erased))
    })?;
    table.check_sole_owner()?;
    if dry_run {
        return Ok(erased);
    }
    let (env, directory) = (table.env(), table.root().join(LISTS));
    let mut lists: Vec<_> =
        env.store.list(&directory)?.files.into_iter().map(|it| it.location).collect();
    lists.retain(|list| list.name().ends_with(".json"));
    let mut orphans = Orphans::list(&table, env.clock.ago_ms(table.policy()?.orphan_age))?;
    for list in &lists {
        orphans.files.extend(read_list(&table, list)?);
    }
    orphans.spare(&*head.refresh()?)?;
    orphans.check_versions_are_ours(&table)?;

    let own_list = directory.join(&format!("{}.json", env.clock.uuid()));
    let (cost, named) = head.commit(|table| {
        keys.check_absent(&**table)?;
        let cost = search.cost(table)?;
        if !cost.rewrites.is_empty() {
            bail!(Conflict, "other writers keep adding delete files that hold the keys; stop those, and run it again");
        }
        if cost.snapshots.is_empty() && orphans.files.is_empty() && orphans.young.is_empty() {
            return Ok((Vec::new(), (cost, Vec::new())));
        }
        let ids: Vec<i64> = cost.snapshots.iter().filter_map(|id| id.parse().ok()).collect();
        let named = search.files_of(table, &ids)?;
        env.store.put(&own_list, serde_json::to_vec(&named)?.into())?;
        // With the mark and a new snapshot, no writer can commit a file that was listed above.
        let mark = HashMap::from([(LAST_ORPHAN_SWEEP.to_owned(), env.clock.uuid().to_string())]);
        let snapshot = SnapshotUpdate { rewrite: true, records_no_removal: true, ..Default::default() };
        let mut updates = table.stage(snapshot)?;
        updates.extend(removal(table.metadata(), &cost.refs, &ids));
        updates.push(TableUpdate::SetProperties { updates: mark });
        Ok((updates, (cost, named)))
    })?;
    erased = cost;
    lists.push(own_list);
    orphans.files.extend(named);
    orphans.needed = ReachableFiles::default();
    orphans.spare(&*head.refresh()?)?;

    let mut doomed: BTreeSet<_> = orphans.files.into_iter().collect();
    for file in orphans.young {
        if doomed.contains(&file) || is_written_by_tarnfs(&table, &file)? {
            doomed.insert(file);
        } else {
            erased.left.push(file);
        }
    }
    let (own, foreign): (Vec<_>, Vec<_>) =
        doomed.into_iter().partition(|it| reachable::is_own(&table, it));
    reachable::delete(&table, &own, proceed)?;
    erased.files = own;
    let stored = env.parallel_io(foreign, |file| Ok(env.store.exists(&file)?.then_some(file)))?;
    // The lists stay for as long as they name a file that someone else must delete.
    if stored.iter().all(Option::is_none) {
        lists.iter().try_for_each(|list| env.store.delete(list))?;
    }
    erased.left.extend(stored.into_iter().flatten());
    Ok(erased)
}

/// A list that was copied with the table names the original's files, which are not this one's.
fn read_list(table: &IcebergTable, list: &Location) -> Result<Vec<Location>> {
    let Some(bytes) = if_found(table.env().store.get(list))? else { return Ok(Vec::new()) };
    let paths: Vec<String> = serde_json::from_slice(&bytes).context(list)?;
    Ok(paths.iter().filter_map(|path| table.resolve(path).ok()).collect())
}

/// Only another engine's recent file may be part of a write that nothing here can stop.
fn is_written_by_tarnfs(table: &IcebergTable, file: &Location) -> Result<bool> {
    let name = file.name();
    if name.ends_with(".avro") && file.parent() == table.root().join("metadata") {
        let bytes = if_found(table.env().store.get(file))?;
        return Ok(bytes.is_none_or(|bytes| avro::is_written_by_tarnfs(&bytes)));
    }
    Ok(is_named_by_tarnfs(file)
        || table.is_marked(file)
        || [OWN_SUFFIX, PUFFIN_SUFFIX].iter().any(|suffix| name.ends_with(suffix))
        || name.strip_suffix(".parquet").is_some_and(|stem| stem.len() == 32 && is_uuid(stem)))
}

struct Search<'a> {
    keys: &'a dyn PurgedKeys,
    /// Whether each manifest that has been searched holds the values, by its path.
    manifests: Mutex<HashMap<String, bool>>,
    /// The data and delete files that were found to.
    holding: Mutex<HashSet<Location>>,
}

impl Search<'_> {
    fn cost(&self, table: &IcebergTable) -> Result<Erased> {
        let mut erased = Erased::default();
        for snapshot in table.snapshots() {
            // A snapshot that has lost a manifest cannot be searched, or read.
            if if_found(self.is_in_snapshot(table, iceberg_id(snapshot)?))?.unwrap_or(true) {
                erased.snapshots.push(snapshot.id.clone());
            }
        }
        let lost: HashSet<_> = erased.snapshots.iter().collect();
        let refs =
            table.refs().into_iter().filter(|(name, id)| name != MAIN_BRANCH && lost.contains(id));
        erased.refs = refs.map(|(name, _)| name).collect();
        let (files, holding) = (table.files(None)?, self.holding.lock());
        let is_held =
            |file: &&Arc<LiveFile>| file.deletes.iter().any(|it| holding.contains(&it.location));
        erased.rewrites =
            files.data.iter().filter(is_held).map(|it| it.entry.location.clone()).collect();
        Ok(erased)
    }

    /// Searches every manifest, even once one has been found, so that all such files are known.
    fn is_in_snapshot(&self, table: &IcebergTable, id: i64) -> Result<bool> {
        let mut is_found = self.keys.are_remembered_in(&table.remembered_at(Some(id))?)?;
        for listed in &table.read_list(table.snapshot(id)?)? {
            let known = self.manifests.lock().get(&listed.manifest_path).copied();
            let holds = known.map_or_else(|| self.is_in_manifest(table, listed), Ok)?;
            self.manifests.lock().insert(listed.manifest_path.clone(), holds);
            is_found |= holds;
        }
        Ok(is_found)
    }

    fn is_in_manifest(&self, table: &IcebergTable, listed: &ManifestFile) -> Result<bool> {
        let entries = table.entries_with_removed(listed)?;
        let mapping = table.current_layout()?.mapping;
        let (schema, key) =
            (table.metadata().current_schema(), key_ids(table.metadata().current_schema()));
        let holds = |entry: &Arc<FileEntry>| -> Result<bool> {
            match entry.content {
                // Another engine may store each deleted row beside its position.
                DataContentType::PositionDeletes
                    if entry.blob().is_some() || dead::is_own(entry) =>
                {
                    Ok(false)
                }
                DataContentType::PositionDeletes => {
                    let file = if_found(entry.file().open(table.env()))?;
                    Ok(file.is_some_and(|it| {
                        it.metadata().file_metadata().schema().get_fields().len() > 2
                    }))
                }
                // Nothing tells whose values these are.
                DataContentType::EqualityDeletes
                    if !key.iter().all(|id| entry.equality_ids().contains(id)) =>
                {
                    Ok(true)
                }
                DataContentType::EqualityDeletes | DataContentType::Data => {
                    let slice = Arc::new(Slice {
                        base: entry.file(),
                        rows: Some(entry.rows),
                        dead: None,
                        partition: Vec::new(),
                        constants: layout::constants(
                            schema,
                            table.spec(entry.spec_id)?,
                            &entry.partition,
                        ),
                        mapping: mapping.clone(),
                        changed_by: 0,
                    });
                    let file = LiveFile { entry: entry.clone(), deletes: Vec::new(), slice };
                    // The bounds of a file that is gone may themselves be the values.
                    Ok(if_found(self.keys.are_in(&file))?.unwrap_or(true))
                }
            }
        };
        let found = table
            .env()
            .parallel(entries, |entry| Ok(holds(&entry)?.then(|| entry.location.clone())))?;
        let is_found = found.iter().any(Option::is_some);
        self.holding.lock().extend(found.into_iter().flatten());
        Ok(is_found)
    }

    /// The table's own files that some snapshots name, and any others that hold the values.
    fn files_of(&self, table: &IcebergTable, ids: &[i64]) -> Result<Vec<Location>> {
        let snapshots = ids.iter().filter_map(|id| table.metadata().snapshot_by_id(*id));
        let mut files = ReachableFiles::default().with(table, snapshots, IfMissing::IsEmpty)?.files;
        files.retain(|file| reachable::is_own(table, file));
        files.extend(self.holding.lock().iter().cloned());
        files.extend(table.remembered_files(|id| ids.contains(&id))?);
        Ok(files.into_iter().collect())
    }
}
