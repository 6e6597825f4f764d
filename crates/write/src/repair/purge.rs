//! Removes the values of some keys from every file of a table.
//!
//! Their live rows are deleted, and the files that still hold them as dead rows are compacted. The
//! format then erases the history that holds them, and the outboxes lose the files made from it.
//! Each step finds its work by looking at what is stored, so a purge that is killed is run again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use iceberg::TableUpdate;
use serde::Serialize;

use tarnfs_base::error::{ErrorKind, Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::purge::{Erased, LAST_PURGE, PurgedKeys};
use tarnfs_table::{
    Compacted, CompactionPace, DropSource, OutboxPosition, Proceed, SnapshotMark, TableFile,
    Writable, WriteBase, back_off,
};

use super::{KeySearch, RowsByFile, forced_change, forget};
use crate::compaction;

/// A round is lost only to a writer that takes the same files, or brings a key back.
const MAX_ROUNDS: u32 = 8;

/// What a purge costs.
#[derive(Debug, Default, Serialize)]
pub struct PurgePlan {
    /// The live rows that have one of the keys.
    pub rows: u64,
    /// The files, or in Hudi the file groups, that are written again.
    pub rewritten_files: usize,
    #[serde(flatten)]
    pub erased: Erased,
    /// The outboxes whose consumers must start again from the whole table.
    pub outboxes_to_reset: Vec<String>,
}

/// Works out the cost, and changes nothing.
pub fn plan_purge(head: &dyn Writable, keys: &KeySearch) -> Result<PurgePlan> {
    head.on_latest(|table| {
        let erased = head.erase(keys, true, &|_| Ok(()))?;
        let is_kept = |mark: &SnapshotMark| {
            mark.find(&**table).is_some_and(|snapshot| !erased.snapshots.contains(&snapshot.id))
        };
        let mut outboxes = OutboxPosition::all(table.env(), &OutboxPosition::root(&**table))?;
        outboxes
            .retain(|_, position| position.acknowledged.as_ref().is_some_and(|it| !is_kept(it)));
        Ok(PurgePlan {
            rows: live_rows(&**table, keys)?.values().map(|rows| rows.len()).sum(),
            rewritten_files: units_to_rewrite(&**table, keys, &erased.rewrites)?.len(),
            outboxes_to_reset: outboxes.into_keys().collect(),
            erased,
        })
    })
}

/// `local_outboxes` is where a mount kept the table's outboxes while it was read-only.
pub fn purge(
    head: &dyn Writable,
    keys: &KeySearch,
    source: &DropSource,
    local_outboxes: Option<Location>,
    proceed: Proceed,
) -> Result<Erased> {
    let (env, mut rounds) = (head.last_seen().env().clone(), 1);
    let erased = loop {
        match delete_rows(head, keys, source)
            .and_then(|()| compact(head, keys))
            .and_then(|()| head.erase(keys, false, proceed))
        {
            Err(error) if error.kind() == ErrorKind::Conflict && rounds < MAX_ROUNDS => {
                back_off(&env, rounds + 4);
                rounds += 1;
            }
            erased => break erased?,
        }
    };
    // A partition's directory is named for a value. One that is not empty stays.
    let root = head.last_seen().description().location.clone();
    for file in erased.files.iter().filter_map(Location::local) {
        let levels = file.ancestors().skip(1).take_while(|level| Some(*level) != root.local());
        let is_partition = |level: &&std::path::Path| {
            level.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b'='))
        };
        levels.take_while(is_partition).try_for_each(std::fs::remove_dir).ok();
    }
    let table = head.latest()?;
    let mut outboxes = [OutboxPosition::root(&*table)].into_iter().chain(local_outboxes);
    outboxes.try_for_each(|root| withdraw_outbox_files(&*table, &root))?;
    let mark = format!("{}-{}", env.clock.now_ms(), env.clock.uuid());
    let updates = HashMap::from([(LAST_PURGE.to_owned(), mark)]);
    head.alter(&|_| Ok(vec![TableUpdate::SetProperties { updates: updates.clone() }]), false)?;
    Ok(erased)
}

fn live_rows(table: &dyn WriteBase, keys: &KeySearch) -> Result<RowsByFile> {
    let files = table.live_files()?.into_iter().enumerate().collect();
    let found = table.env().parallel(files, |(place, file): (usize, Arc<dyn TableFile>)| {
        let positions = keys.positions(&*file)?;
        let dead =
            (!positions.is_empty()).then(|| file.slice().dead_rows(table.env())).transpose()?;
        Ok(dead.map(|dead| (place, &*positions - &*dead)))
    })?;
    Ok(found.into_iter().flatten().filter(|(_, rows)| !rows.is_empty()).collect())
}

/// Deletes the keys' live rows, and forgets that any of them was ever deleted.
fn delete_rows(head: &dyn Writable, keys: &KeySearch, source: &DropSource) -> Result<()> {
    let plan = |table: &Arc<dyn WriteBase>| {
        let rows = live_rows(&**table, keys)?;
        let forgotten = forget::forget(&**table, &|deletes| keys.among_deletes(deletes))?;
        if rows.is_empty() && forgotten.is_none() {
            return Ok(None);
        }
        let mut change = forced_change(table, rows, Box::new(std::iter::empty()), source)?;
        if let Some((list, files)) = forgotten {
            change.remembered_deletes = Some(list);
            change.uncommitted.push(files);
        }
        Ok(Some(change))
    };
    head.commit(plan).map(drop)
}

fn compact(head: &dyn Writable, keys: &KeySearch) -> Result<()> {
    let tasks = head.on_latest(|table| {
        let rewrites = head.erase(keys, true, &|_| Ok(()))?.rewrites;
        compaction::tasks_for(&**table, &units_to_rewrite(&**table, keys, &rewrites)?)
    })?;
    let mut done = Compacted::default();
    compaction::compact(head, tasks, &CompactionPace::FULL, &mut done)?;
    if done.abandoned > 0 {
        bail!(
            Conflict,
            "other writers are rewriting the same files; run it again once they have finished"
        );
    }
    Ok(())
}

/// The units of compaction that have a row with one of the keys, or that the format named.
fn units_to_rewrite(
    table: &dyn WriteBase,
    keys: &KeySearch,
    named: &[Location],
) -> Result<Vec<Arc<dyn TableFile>>> {
    let holding = table.env().parallel(table.live_files()?, |file| {
        Ok(keys.are_in(&*file)?.then(|| file.location().clone()))
    })?;
    let wanted: HashSet<_> = holding.iter().flatten().chain(named).collect();
    let mut units = table.compaction_units()?;
    units.retain(|unit| wanted.contains(unit.location()));
    Ok(units)
}

/// Takes back each listed file that was made from a snapshot which is gone. Any step of a position
/// also deletes the files that a crash left beside it.
fn withdraw_outbox_files(table: &dyn WriteBase, root: &Location) -> Result<()> {
    let env = table.env();
    for (name, mut position) in OutboxPosition::all(env, root)? {
        let is_withdrawn = |position: &OutboxPosition| {
            let up_to = position.listed.as_ref().map(|file| &file.up_to);
            let mut ends = up_to.into_iter().chain(&position.acknowledged);
            up_to.is_some() && ends.any(|mark| mark.find(table).is_none())
        };
        for round in 1.. {
            let listed = position.listed.clone().filter(|_| !is_withdrawn(&position));
            let next = OutboxPosition { listed, ..position.clone() };
            position = position.advance(env, &root.join(&name), next)?;
            match (is_withdrawn(&position), round) {
                (false, _) => break,
                (true, MAX_ROUNDS) => {
                    bail!(Conflict, "the outbox {name} keeps changing; run it again")
                }
                _ => {}
            }
        }
        // A step only tries to delete them.
        let is_spent = |file: &String| {
            file.ends_with(".file")
                && *file < format!("{:020}", position.revision + 1)
                && position.listed.as_ref().is_none_or(|listed| listed.stored_as != *file)
        };
        let directory = root.join(&name);
        let mut spent = env.store.names(&directory)?.into_iter().filter(is_spent);
        spent.try_for_each(|file| env.store.delete(&directory.join(&file)))?;
    }
    Ok(())
}
