//! Deletes what tarnfs's own crashes and lost races leave behind. Other engines roll back their own.
//!
//! A file's name says which write of ours it belongs to. So no age is needed to tell an orphan: the
//! files are listed first, and a write that is then neither pending nor complete never will be.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::{Proceed, WriteBase};

use crate::HudiTable;
use crate::read::listing::{DataFileName, ListedPartitions};
use crate::timeline::is_instant;
use crate::write::HudiHead;
use crate::write::pending::{HEARTBEATS, MARKERS};

/// A heartbeat comes before its instant's other files, and outlives a rollback to show whose it was.
const HEARTBEAT_AGE: Duration = Duration::from_hours(1);

pub fn remove(
    head: &HudiHead,
    _: Option<Duration>,
    dry_run: bool,
    proceed: Proceed,
) -> Result<Vec<Location>> {
    let seen = head.refresh()?;
    seen.writer()?;
    seen.policy()?.check_may_delete()?;
    let listed = ListedPartitions::list(&seen.env, seen.root(), &BTreeSet::new())?;
    let (table, orphans) = head.decide(dry_run, |table| {
        let remembered = table.unneeded_remembered_files(table.first_unexpired())?;
        let decision = (!remembered.is_empty()).then(|| table.decision()).transpose()?;
        Ok((decision, (table.clone(), [table.orphans(&listed), remembered].concat())))
    })?;
    if !dry_run {
        table.delete_for_good(&orphans, proceed)?;
        remove_leftovers(head)?;
    }
    Ok(orphans)
}

/// Deletes the markers and the old heartbeats of writes that are no longer pending.
pub fn remove_leftovers(head: &HudiHead) -> Result<()> {
    let seen = head.newest.get();
    let (env, root) = (&seen.env, seen.root());
    let (markers, heartbeats) = (
        env.store.list(&root.join(MARKERS))?.directories,
        env.store.list(&root.join(HEARTBEATS))?.files,
    );
    let table = head.refresh()?;
    let is_over =
        |instant: &str| is_instant(instant) && !table.timeline.pending.contains_key(instant);
    for instant in markers.iter().filter(|instant| is_over(instant)) {
        // The marked files may be the table's. Those that are not were found by their names.
        env.store.delete_tree(&root.join(MARKERS).join(instant))?;
    }
    let old = heartbeats.iter().filter(|file| {
        is_over(file.location.name()) && file.modified_ms < env.clock.ago_ms(HEARTBEAT_AGE)
    });
    old.into_iter().try_for_each(|file| env.store.delete_with_checksum(&file.location))
}

impl HudiTable {
    /// Our files that no commit names, in a listing that was made before this version was read.
    pub(super) fn orphans(&self, listed: &ListedPartitions) -> Vec<Location> {
        let named: HashSet<_> =
            self.commits.iter().flat_map(|commit| commit.file_names()).collect();
        let is_orphan = |name: &str| {
            let instant = DataFileName::parse(name).and_then(|name| name.own_instant());
            instant.is_some_and(|it| {
                let is_exposed =
                    self.strays.contains(name) && self.timeline.is_behind_savepoints(&it);
                (is_exposed || !self.timeline.is_archived(&it))
                    && !self.timeline.pending.contains_key(&it)
            }) && !named.contains(name)
        };
        listed.select(self.root(), |_, name| is_orphan(name))
    }
}
