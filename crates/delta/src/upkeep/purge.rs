//! Cuts the log so that it begins after some keys have gone, and deletes what it named before.
//!
//! Each commit repeats values in its statistics, and a log can lose only its start. So no earlier
//! version stays, tagged or not. The log is cut last, so that it still names the files to delete
//! if a purge dies and is run again.

use std::collections::{BTreeSet, HashSet};

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::purge::{Erased, PurgedKeys, is_named_by_tarnfs, is_uuid};
use tarnfs_table::{Proceed, WriteBase, tags};

use super::expire::VACUUM;
use super::orphans::stored_files;
use crate::DeltaTable;
use crate::read::history::number_of;
use crate::write::{DeltaHead, NewCommit, write_first_checkpoint};

pub fn erase(
    head: &DeltaHead,
    keys: &dyn PurgedKeys,
    dry_run: bool,
    proceed: Proceed,
) -> Result<Erased> {
    let seen = head.refresh()?;
    let (env, policy) = (&seen.env, seen.policy()?);
    policy.check_may_delete()?;
    seen.check_sole_format()?;
    seen.check_may_lose_rows()?;
    if dry_run {
        return Ok(seen.purge_cost());
    }
    let log = seen.root().join("_delta_log");
    let (mut stored, sidecars) = (stored_files(&seen)?, env.store.walk(&log.join("_sidecars"))?);
    let unfinished = env.store.list(&log)?.files.into_iter();
    stored.extend(unfinished.filter(|file| file.location.name().ends_with(".tmp")));
    let (mut erased, first, named) = head.commit(|table| {
        table.check_writable()?;
        keys.check_absent(&**table)?;
        let (erased, first) = (table.purge_cost(), table.newest().number + 1);
        let mut properties = table.definition.metadata.configuration.clone();
        erased.refs.iter().for_each(|name| _ = properties.remove(&tags::property(name)));
        let mut commit = NewCommit::new(table, VACUUM);
        commit.definition = table.setting(properties)?.and_then(|untagging| untagging.definition);
        (commit.note.expired_before, commit.note.vacuumed_to) = (first, first);
        commit.note.last_sweep = env.clock.uuid();
        Ok((Some(commit), (erased, first, table.files_ever_named()?)))
    })?;

    let table = head.refresh()?;
    let needed = table.all_needed_files()?;
    let needed: HashSet<_> = needed.iter().map(Location::name).collect();
    let cutoff_ms = env.clock.ago_ms(policy.orphan_age);
    for file in stored.into_iter().filter(|file| !needed.contains(file.location.name())) {
        let location = file.location;
        if file.modified_ms < cutoff_ms
            || named.contains(&location)
            || is_written_by_tarnfs(&location)
        {
            erased.files.push(location);
        } else if !location.name().ends_with(".bin") {
            erased.left.push(location);
        }
    }
    // The listing passes over hidden directories, links, and names that do not end as usual.
    let listed: HashSet<_> = erased.files.iter().cloned().collect();
    let unlisted =
        named.into_iter().filter(|it| !needed.contains(it.name()) && !listed.contains(it));
    for file in env
        .parallel_io(unlisted.collect(), |it| Ok(env.store.exists(&it)?.then_some(it)))?
        .into_iter()
        .flatten()
    {
        let is_own = file.relative_to(table.root()).is_some();
        if is_own { &mut erased.files } else { &mut erased.left }.push(file);
    }
    env.delete_all(&erased.files, proceed)?;

    write_first_checkpoint(&table, first)?;
    let earlier = env.store.list(&log)?.files.into_iter();
    let earlier = earlier.filter(|file| number_of(&file.location).is_some_and(|it| it < first));
    // One at a time and oldest first, so that the log never has a gap.
    for file in earlier.chain(sidecars) {
        env.store.delete_with_checksum(&file.location)?;
        erased.files.push(file.location);
    }
    Ok(erased)
}

/// Only another engine's recent file may be part of a write that nothing here can stop.
fn is_written_by_tarnfs(file: &Location) -> bool {
    let stem = ["part-", "cdc-"].iter().find_map(|kind| file.name().strip_prefix(kind));
    is_named_by_tarnfs(file) || stem.and_then(|it| it.strip_suffix(".parquet")).is_some_and(is_uuid)
}

impl DeltaTable {
    fn purge_cost(&self) -> Erased {
        Erased {
            snapshots: self.snapshots.iter().map(|snapshot| snapshot.id.clone()).collect(),
            refs: tags::of(&self.description.properties).map(|(name, _)| name).collect(),
            ..Erased::default()
        }
    }

    /// The files that the log's commits have removed, and those of its change feed.
    fn files_ever_named(&self) -> Result<BTreeSet<Location>> {
        let is_commit = |at: &usize| self.versions[*at].has_commit();
        let mut named = BTreeSet::new();
        for commit in self.commits((0..self.versions.len()).filter(is_commit))? {
            for file in commit.removed.iter().chain(&commit.change_files) {
                named.extend(file.stored_files(self.root())?);
            }
        }
        Ok(named)
    }
}
