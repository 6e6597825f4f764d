//! Cleans away every file version before the newest, once that is rid of some keys.
//!
//! A log may hold values that no reader sees: in a delete block, or in a block that was rolled back.
//! So every group that has a log is compacted first, and a savepoint stays only if it needs no log.
//! Hudi cleans from the start of its timeline, so no other earlier snapshot stays.

use std::collections::{BTreeSet, HashSet};

use tarnfs_base::error::{Result, bail};
use tarnfs_table::purge::{Erased, PurgedKeys};
use tarnfs_table::{Proceed, TableFile, Upkeep, WriteBase, tags};

use super::{clean, orphans};
use crate::HudiTable;
use crate::read::groups::TimelinePoint;
use crate::read::listing::{DataFileName, ListedPartitions};
use crate::write::HudiHead;

pub fn erase(
    head: &HudiHead,
    keys: &dyn PurgedKeys,
    dry_run: bool,
    proceed: Proceed,
) -> Result<Erased> {
    let seen = head.refresh()?;
    seen.policy()?.check_may_delete()?;
    let mut erased = seen.purge_cost(keys)?;
    if dry_run {
        return Ok(erased);
    }
    erased.files = clean::finish_clean(head, proceed)?;
    erased.refs.iter().try_for_each(|name| head.untag(name, false).map(drop))?;
    head.decide(false, |table| {
        keys.check_absent(&**table)?;
        if let Some(instant) = table.planned_groups()?.values().next() {
            bail!(Conflict, "the compaction or clustering {instant} still needs older files; run it again once that has finished");
        }
        if table.pending_clean().is_some() || !table.purge_cost(keys)?.refs.is_empty() {
            bail!(Conflict, "others keep expiring or tagging the table; run it again");
        }
        let newest = table.newest().last;
        Ok((Some(table.cleaning(newest, &table.unneeded_files(newest)?)?), ()))
    })?;
    erased.files.extend(clean::finish_clean(head, proceed)?);
    erased.files.extend(orphans::remove(head, None, false, proceed)?);

    // What no file group has is the unfinished or failed work of another engine.
    let listed = ListedPartitions::list(&seen.env, seen.root(), &BTreeSet::new())?;
    let table = head.refresh()?;
    let known: HashSet<_> =
        table.groups.iter().flat_map(|it| it.stored_names()).map(String::as_str).collect();
    erased.left = listed.select(table.root(), |_, name| {
        !known.contains(name)
            && DataFileName::parse(name).is_some_and(|it| it.own_instant().is_none())
    });
    Ok(erased)
}

impl HudiTable {
    fn purge_cost(&self, keys: &dyn PurgedKeys) -> Result<Erased> {
        let (mut erased, mut kept) = (Erased::default(), BTreeSet::new());
        for instant in self.saved_instants() {
            if !self.may_hold(&instant, keys)? {
                kept.insert(instant);
            } else if self.timeline.savepoints.contains(&instant)
                && self.release(&instant)?.is_empty()
            {
                bail!(
                    Denied,
                    "another engine's savepoint of {instant} may hold the keys; delete it with Hudi, and run this again"
                );
            }
        }
        let tags = tags::of(&self.config.properties).filter(|(_, id)| !kept.contains(id));
        erased.refs = tags.map(|(name, _)| name).collect();
        // The newest snapshot stays if it needs no commit to be rid of them.
        if let Some(newest) = self.snapshots.last()
            && !self.may_hold(&newest.id, keys)?
        {
            kept.insert(newest.id.clone());
        }
        erased.snapshots =
            self.snapshots.iter().map(|it| it.id.clone()).filter(|id| !kept.contains(id)).collect();
        let live = self.live_groups()?;
        let logged = live.groups.iter().filter(|group| group.merge.is_some());
        erased.rewrites = logged.map(|group| group.unit.location().clone()).collect();
        Ok(erased)
    }

    /// Whether the files that a write's snapshot needs may hold one of the keys.
    fn may_hold(&self, instant: &str, keys: &dyn PurgedKeys) -> Result<bool> {
        let Ok(rank) = self.rank_of(instant) else { return Ok(true) };
        let groups = self.groups_at(&TimelinePoint::at(rank), &|_| true)?.groups;
        if groups.iter().any(|group| group.merge.is_some()) {
            return Ok(true);
        }
        let bases = groups.iter().filter_map(|group| group.base.as_ref()).collect();
        let found = self.env.parallel(bases, |base| keys.are_in(&**base))?;
        Ok(found.contains(&true) || keys.are_remembered_in(&self.remembered_at(rank))?)
    }
}
