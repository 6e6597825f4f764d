//! What is done to a table besides committing rows: alteration, tags, rollback and deleting files.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use iceberg::TableUpdate;
use serde::Serialize;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;

use crate::policy::{DAY, MaintenancePolicy};
use crate::purge::{Erased, PurgedKeys};
use crate::{Snapshot, TableDefinition, WriteBase};

/// Is told how many files are left to delete, and can stop the deleting.
pub type Proceed<'a> = &'a dyn Fn(usize) -> Result<()>;

/// Gives the updates that alter a definition.
type AlterationPlan<'a> = &'a dyn Fn(&TableDefinition) -> Result<Vec<TableUpdate>>;

/// With `dry_run`, each of these checks and reports, and changes nothing.
pub trait Upkeep {
    /// Checks a table that another engine made, and marks it as one that tarnfs may write.
    fn adopt(&self, request: &Adoption, dry_run: bool) -> Result<AdoptionReport>;

    /// Commits the updates that `plan` gives for the newest version.
    fn alter(&self, plan: AlterationPlan, dry_run: bool) -> Result<()>;

    /// Tags a snapshot, and gives it.
    fn tag(&self, name: &str, snapshot: &str, force: bool) -> Result<Snapshot>;

    /// Deletes a tag, and gives the id of its snapshot.
    fn untag(&self, name: &str, dry_run: bool) -> Result<String>;

    /// Commits a snapshot with the rows of an earlier one, and gives that earlier one.
    fn rollback(&self, snapshot: &str, dry_run: bool) -> Result<Snapshot>;

    /// Runs `rename`, which moves the table's directory to `to`, if the table can stand that. An
    /// Iceberg table is then a copy, until [`Upkeep::claim_copy`] is called on it.
    fn move_to(&self, to: &Location, rename: &dyn Fn() -> Result<()>) -> Result<()>;

    /// The files that are this table's alone. It fails if another table may use them.
    fn own_files(&self) -> Result<OwnFiles>;

    /// What has expired in the version last seen. It asks the store only for outboxes' positions.
    fn expiry_backlog(&self) -> Result<ExpiryBacklog>;

    /// Removes expired snapshots, and deletes the files that only they need.
    fn expire(
        &self,
        overrides: RetentionOverrides,
        dry_run: bool,
        proceed: Proceed,
    ) -> Result<Expired>;

    /// Deletes the files that no snapshot names, which crashes and lost races leave behind.
    fn remove_orphans(
        &self,
        older_than: Option<Duration>,
        dry_run: bool,
        proceed: Proceed,
    ) -> Result<Vec<Location>>;

    /// Removes the snapshots, refs and files that hold the values of some keys. It fails with
    /// `Conflict` while the current snapshot holds them, and a dry run says what to rewrite first.
    fn erase(&self, keys: &dyn PurgedKeys, dry_run: bool, proceed: Proceed) -> Result<Erased>;

    /// Makes a moved or restored copy name its own files, and writes nothing outside it.
    fn claim_copy(&self, dry_run: bool) -> Result<Relocation>;
}

#[derive(Debug, Default, Serialize)]
pub struct Relocation {
    /// False for a table that already named nothing of the original's.
    pub changed: bool,
    /// What was changed or found, a sentence each.
    pub notes: Vec<String>,
}

/// What goes when a table is dropped with its data.
pub struct OwnFiles {
    /// The files that make its directory a table. While they are deleted, in this order, it reads as
    /// its newest version or not at all.
    pub metadata: Vec<Location>,
    pub rest: BTreeSet<Location>,
}

#[derive(Debug, Default)]
pub struct Adoption {
    pub lock: Option<LockKind>,
    /// Whether the indexes that tarnfs does not keep up to date may be removed.
    pub drop_indexes: bool,
    /// The names of columns, as the schema spells them.
    pub key: Option<Vec<String>>,
    pub ordering: Option<String>,
    pub properties: BTreeMap<String, String>,
}

#[derive(Debug, Default, Serialize)]
pub struct AdoptionReport {
    /// The properties that it sets.
    pub properties: BTreeMap<String, String>,
    /// What else it changes or found, a sentence each.
    pub notes: Vec<String>,
    /// The settings that other writers need.
    pub other_writers: BTreeMap<String, String>,
}

/// How tarnfs keeps out of the way of a table's other writers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LockKind {
    /// No other engine writes at the same time
    Sole,
    /// Hudi's lock file, on a disk or HDFS
    Filesystem,
    /// Hudi's lease in an object store
    Storage,
    /// Hudi's lock in a Hive Metastore
    Metastore,
    /// Hudi's lock in ZooKeeper
    Zookeeper,
}

impl LockKind {
    pub fn parse(name: &str) -> Option<Self> {
        clap::ValueEnum::from_str(name, false).ok()
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// What `expire` was told to use in place of the table's properties.
#[derive(Clone, Copy, Debug, Default)]
pub struct RetentionOverrides {
    pub older_than: Option<Duration>,
    pub retain_last: Option<usize>,
}

#[derive(Debug, Default)]
pub struct ExpiryBacklog {
    pub snapshots: usize,
    /// Whether an expiry has anything to do.
    pub is_due: bool,
    pub warning: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Expired {
    /// Their ids, oldest first.
    pub snapshots: Vec<String>,
    pub refs: Vec<String>,
    pub kept_for_grace: usize,
    pub files: Vec<Location>,
}

impl MaintenancePolicy {
    /// How old a file must be to count as an orphan. A command can lower that as far as a day.
    pub fn safe_orphan_age(&self, older_than: Option<Duration>) -> Duration {
        older_than.map_or(self.orphan_age, |age| age.max(self.orphan_age.min(DAY)))
    }
}

impl dyn WriteBase + '_ {
    /// For a history with no branches: how many of the oldest snapshots are past their retention,
    /// tagged or not, and how many more would be but for the grace period.
    pub fn past_retention(&self, overrides: RetentionOverrides) -> Result<(usize, usize)> {
        let (policy, snapshots, clock) = (self.policy()?, self.snapshots(), &self.env().clock);
        // Snapshot times rise strictly, so they may run a little ahead of the clock.
        let older_than = |age: Duration| match age.is_zero() {
            true => snapshots.len(),
            false => snapshots.partition_point(|snapshot| snapshot.time_ms <= clock.ago_ms(age)),
        };
        let but_last = |count: usize| snapshots.len().saturating_sub(count.max(1));
        // The last of them was still current within the retention time.
        let old = older_than(overrides.older_than.unwrap_or(policy.max_age)).saturating_sub(1);
        let old = old.min(but_last(overrides.retain_last.unwrap_or(policy.min_snapshots)));
        let old = old.max(but_last(policy.max_snapshots));
        let needed_ms = if old > 0 { self.needed_since_ms()? } else { i64::MAX };
        let old = old.min(snapshots.partition_point(|snapshot| snapshot.time_ms < needed_ms));
        let superseded = older_than(self.description().grace()?).saturating_sub(1);
        Ok((old.min(superseded), old.saturating_sub(superseded)))
    }

    /// Warns where `tarnfs.max-snapshots` cuts a history with no branches short.
    pub fn retention_warning(&self) -> Result<Option<String>> {
        let (policy, snapshots) = (self.policy()?, self.snapshots());
        let (most, oldest_ms) = (policy.max_snapshots, self.env().clock.ago_ms(policy.max_age));
        let first_kept = snapshots.len().checked_sub(most).and_then(|at| snapshots.get(at));
        Ok(first_kept.filter(|first| first.time_ms > oldest_ms).map(|_| {
            format!("tarnfs.max-snapshots keeps {most} snapshots, so some expire before their retention time")
        }))
    }
}
