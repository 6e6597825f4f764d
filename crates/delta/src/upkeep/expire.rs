//! Expiry: Delta's `VACUUM` of the files that old versions removed, and its clean-up of the log.
//!
//! A commit first records the version before which history has expired. From then on no tag or
//! rollback can name one of those versions, so their files can go.

use std::collections::HashSet;
use std::sync::Arc;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::policy::DAY;
use tarnfs_table::{Expired, ExpiryBacklog, Proceed, RetentionOverrides, WriteBase, tags};

use super::redefine::{LOG_RETENTION, interval};
use crate::DeltaTable;
use crate::read::history::number_of;
use crate::write::{DeltaHead, NewCommit};

pub const VACUUM: &str = "VACUUM START";

/// What an expiry would do to one version of the table.
struct ExpiryPlan {
    /// The place in `versions` of the first that stays, tags aside.
    first_kept: usize,
    expired: Expired,
    /// Whether it is worth a commit. Expiring only the commits of earlier expiries would never end.
    is_due: bool,
}

pub fn backlog(table: &DeltaTable) -> Result<ExpiryBacklog> {
    if !table.policy()?.may_delete {
        return Ok(ExpiryBacklog::default());
    }
    let ExpiryPlan { expired, is_due, .. } = table.plan_expiry(RetentionOverrides::default())?;
    let warning = (table as &dyn WriteBase).retention_warning()?;
    Ok(ExpiryBacklog {
        snapshots: if is_due { expired.snapshots.len() } else { 0 },
        is_due,
        warning,
    })
}

pub fn expire(
    head: &DeltaHead,
    overrides: RetentionOverrides,
    dry_run: bool,
    proceed: Proceed,
) -> Result<Expired> {
    let (table, first_kept, mut expired) = head.commit(|table| {
        table.check_writable()?;
        table.policy()?.check_may_delete()?;
        let ExpiryPlan { first_kept, mut expired, is_due } = table.plan_expiry(overrides)?;
        if !is_due {
            let first_kept = table.place_of_number(table.note.expired_before);
            return Ok((
                None,
                (table.clone(), first_kept, Expired { snapshots: Vec::new(), ..expired }),
            ));
        }
        table.check_sole_format()?;
        expired.files = table.unused_files(first_kept)?;
        let (mut commit, number) =
            (NewCommit::new(table, VACUUM), table.versions[first_kept].number);
        (commit.note.expired_before, commit.note.vacuumed_to) = (number, number);
        Ok(((!dry_run).then_some(commit), (table.clone(), first_kept, expired)))
    })?;
    let log = table.old_log_files(first_kept, overrides)?;
    if !dry_run {
        table.env.delete_all(&expired.files, proceed)?;
        // One at a time and oldest first, so that the log never has a gap.
        log.iter().try_for_each(|file| table.env.store.delete_with_checksum(file))?;
    }
    expired.files.extend(log);
    Ok(expired)
}

impl DeltaTable {
    fn place_of_number(&self, number: u64) -> usize {
        self.versions
            .partition_point(|version| version.number < number)
            .min(self.versions.len() - 1)
    }

    fn tagged_places(&self) -> Vec<usize> {
        tags::of(&self.description.properties)
            .filter_map(|(_, id)| self.place_of(&id).ok())
            .collect()
    }

    fn plan_expiry(&self, overrides: RetentionOverrides) -> Result<ExpiryPlan> {
        let (count, kept_for_grace) = (self as &dyn WriteBase).past_retention(overrides)?;
        let earlier = self.place_of_number(self.note.expired_before);
        let first_kept = self.place_of(&self.snapshots[count].id)?.max(earlier);
        let tagged = self.tagged_places();
        let going: Vec<_> = (earlier..first_kept).filter(|at| !tagged.contains(at)).collect();
        let unvacuumed = self.place_of_number(self.note.vacuumed_to)..=first_kept;
        let is_due = unvacuumed.start() < unvacuumed.end()
            && self.versions[unvacuumed].iter().any(|version| version.operation != VACUUM);
        let snapshots = going.iter().map(|at| self.versions[*at].number.to_string()).collect();
        Ok(ExpiryPlan {
            first_kept,
            expired: Expired { snapshots, kept_for_grace, ..Expired::default() },
            is_due,
        })
    }

    /// The files of the table that the versions before a place named, and no version that stays needs.
    fn unused_files(&self, first_kept: usize) -> Result<Vec<Location>> {
        let (root, first) = (self.root(), self.place_of_number(self.note.vacuumed_to));
        let mut named = HashSet::new();
        // A table's first version may be only a checkpoint, and has removed nothing that matters.
        for (place, commit) in (first.max(1)..).zip(self.commits(first.max(1)..=first_kept)?) {
            let feed = commit.change_files.iter().filter(|_| place < first_kept);
            for file in commit.removed.iter().chain(feed) {
                named.extend(file.stored_files(root)?);
            }
        }
        named.extend((first..first_kept).flat_map(|place| self.remembered_files(place)));
        // Only a restore adds a file that was removed, and those of tarnfs say that they are one.
        let may_restore = |place: &usize| {
            self.versions[*place].note.as_ref().is_none_or(|it| it.commit.restores.is_some())
        };
        let needed = self.needed_files(first_kept, may_restore)?;
        let is_unused =
            |file: &Location| !needed.contains(file) && file.relative_to(root).is_some();
        let mut unused: Vec<_> = named.into_iter().filter(is_unused).collect();
        unused.sort();
        let stored = self
            .env
            .parallel_io(unused, |file| Ok(self.env.store.exists(&file)?.then_some(file)))?;
        Ok(stored.into_iter().flatten().collect())
    }

    /// The files of every version that has not expired.
    pub(super) fn all_needed_files(&self) -> Result<HashSet<Location>> {
        self.needed_files(self.place_of_number(self.note.expired_before), |_| true)
    }

    /// The files of the version at a place and of the tagged ones, and those that the chosen later
    /// commits add.
    fn needed_files(
        &self,
        first: usize,
        is_chosen: impl Fn(&usize) -> bool,
    ) -> Result<HashSet<Location>> {
        let mut needed = HashSet::new();
        for place in self.tagged_places().into_iter().chain([first]) {
            for file in &self.files_at(place)?.files {
                needed.extend(file.add.stored_files(self.root())?);
            }
            let noted = (0..=place).rfind(|at| self.versions[*at].note.is_some());
            needed.extend(noted.into_iter().flat_map(|at| self.remembered_files(at)));
        }
        let later = first..self.versions.len();
        let is_commit = |place: &usize| self.versions[*place].has_commit();
        let commits: Vec<Arc<_>> =
            self.commits(later.clone().filter(is_chosen).filter(is_commit))?;
        for file in
            commits.iter().flat_map(|commit| commit.added.iter().chain(&commit.change_files))
        {
            needed.extend(file.stored_files(self.root())?);
        }
        needed.extend(later.flat_map(|place| self.remembered_files(place)));
        Ok(needed)
    }

    fn remembered_files(&self, place: usize) -> impl Iterator<Item = Location> {
        let files =
            self.versions[place].note.iter().flat_map(|note| &note.commit.remembered_deletes.files);
        files.map(|file| file.location(self.root()))
    }

    /// The log's files before the last checkpoint that every version which stays comes after, and
    /// that is older than the log's own retention. They are in the order in which to delete them.
    fn old_log_files(
        &self,
        first_kept: usize,
        overrides: RetentionOverrides,
    ) -> Result<Vec<Location>> {
        let properties = self.definition.properties();
        if properties.flag("delta.enableExpiredLogCleanup")? == Some(false) {
            return Ok(Vec::new());
        }
        let age =
            overrides.older_than.or(interval(&properties, LOG_RETENTION)?).unwrap_or(30 * DAY);
        let cutoff_ms = if age.is_zero() { i64::MAX } else { self.env.clock.ago_ms(age) };
        let old = self.times_ms.partition_point(|time_ms| *time_ms <= cutoff_ms).saturating_sub(1);
        // The last note before a version that stays says which deletes it remembers.
        let first = self.tagged_places().into_iter().fold(first_kept.min(old), usize::min);
        let first = (0..=first).rfind(|at| self.versions[*at].note.is_some()).unwrap_or(first);
        let files = self.env.store.list(&self.root().join("_delta_log"))?.files;
        let numbered = || files.iter().filter_map(|file| Some((number_of(&file.location)?, file)));
        // A checkpoint in several parts may be unfinished, so only one of a single file counts.
        let is_checkpoint =
            |name: &str| name.contains(".checkpoint.") && name.split('.').count() <= 4;
        let checkpoints = numbered().filter(|(number, file)| {
            *number <= self.versions[first].number
                && file.size > 0
                && is_checkpoint(file.location.name())
        });
        let start = checkpoints.map(|(number, _)| number).max().unwrap_or(0);
        Ok(numbered()
            .filter(|(number, _)| *number < start)
            .map(|(_, file)| file.location.clone())
            .collect())
    }
}
