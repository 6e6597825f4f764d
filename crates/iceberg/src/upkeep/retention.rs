//! Decides which snapshots and refs have expired. It reads only metadata in memory, and outboxes' positions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use iceberg::spec::{
    MAIN_BRANCH, SnapshotRef, SnapshotReference, SnapshotRetention, TableMetadata,
};

use tarnfs_base::clock::Clock;
use tarnfs_base::error::Result;
use tarnfs_table::policy::MaintenancePolicy;
use tarnfs_table::{ExpiryBacklog, RetentionOverrides, Table, WriteBase};

use crate::IcebergTable;

/// Half of what a metadata file may hold. A summary names each file of its commit's drops.
const MAX_SUMMARY_BYTES: usize = 64 << 20;

#[derive(Debug, Default)]
pub struct ExpiryPlan {
    /// Oldest first.
    pub snapshots: Vec<i64>,
    pub refs: Vec<String>,
    /// Snapshots that would have expired, but for the grace period.
    pub kept_for_grace: usize,
}

impl ExpiryPlan {
    pub fn is_empty(&self) -> bool {
        self.snapshots.is_empty() && self.refs.is_empty()
    }
}

pub fn judge(table: &IcebergTable, overrides: RetentionOverrides) -> Result<ExpiryPlan> {
    let rules = RetentionRules {
        metadata: table.metadata(),
        policy: table.policy()?,
        grace: table.description().grace()?,
        overrides,
        clock: &table.env().clock,
    };
    let mut plan = rules.judge(table.references());
    if !plan.snapshots.is_empty() {
        let needed_ms = (table as &dyn WriteBase).needed_since_ms()?;
        // The times that positions have are those of `Table::snapshots`, which rise strictly.
        let needed = table.snapshots().iter().filter(|snapshot| snapshot.time_ms >= needed_ms);
        let needed: HashSet<i64> = needed.filter_map(|snapshot| snapshot.id.parse().ok()).collect();
        plan.snapshots.retain(|id| !needed.contains(id));
    }
    Ok(plan)
}

pub fn backlog(table: &IcebergTable) -> Result<ExpiryBacklog> {
    let policy = table.policy()?;
    let plan = policy.may_delete.then(|| judge(table, RetentionOverrides::default()));
    let plan = plan.transpose()?.unwrap_or_default();
    let warning = warning(table, &policy);
    Ok(ExpiryBacklog { snapshots: plan.snapshots.len(), is_due: !plan.is_empty(), warning })
}

fn warning(table: &IcebergTable, policy: &MaintenancePolicy) -> Option<String> {
    let (metadata, most) = (table.metadata(), most_snapshots(table.metadata(), policy));
    let count = metadata.snapshots().len();
    if count < most {
        return None;
    }
    if !policy.may_delete {
        return Some(format!(
            "{count} snapshots slow every commit, and none can expire while gc.enabled is false"
        ));
    }
    let oldest = metadata.snapshot_by_id(metadata.history().first()?.snapshot_id)?;
    let is_cut = count > most || oldest.parent_snapshot_id().is_some();
    (is_cut && oldest.timestamp_ms() > table.env().clock.ago_ms(policy.max_age)).then(|| {
        let limit = if most < policy.max_snapshots {
            "the metadata's size"
        } else {
            "tarnfs.max-snapshots"
        };
        format!("{limit} keeps {most} snapshots, so some expire before their retention time")
    })
}

/// `tarnfs.max-snapshots`, or fewer if that many would not fit in the metadata file.
fn most_snapshots(metadata: &TableMetadata, policy: &MaintenancePolicy) -> usize {
    let entries = metadata.snapshots().flat_map(|each| &each.summary().additional_properties);
    let bytes: usize = entries.map(|(name, value)| name.len() + value.len()).sum();
    let mean = bytes / metadata.snapshots().len().max(1);
    policy.max_snapshots.min(MAX_SUMMARY_BYTES / mean.max(1))
}

struct RetentionRules<'a> {
    metadata: &'a TableMetadata,
    policy: MaintenancePolicy,
    grace: Duration,
    overrides: RetentionOverrides,
    clock: &'a Clock,
}

impl RetentionRules<'_> {
    fn judge(&self, refs: &BTreeMap<String, SnapshotReference>) -> ExpiryPlan {
        let mut verdict = ExpiryPlan::default();
        let mut pinned: HashSet<i64> = self.metadata.current_snapshot_id().into_iter().collect();
        for (name, reference) in refs.iter().filter(|(name, _)| *name != MAIN_BRANCH) {
            match self.held_by(reference) {
                Some(held) => pinned.extend(held),
                None => verdict.refs.push(name.clone()),
            }
        }
        let (count, cutoff_ms) = self.limits(refs.get(MAIN_BRANCH).map(|main| &main.retention));
        let ancestors = self.ancestors(self.metadata.current_snapshot_id());
        let latest: HashSet<_> = ancestors.take(count).map(|each| each.snapshot_id()).collect();
        let superseded = self.superseded_times();
        let grace_ms = self.clock.ago_ms(self.grace);

        let mut snapshots: Vec<_> = self.metadata.snapshots().collect();
        snapshots
            .sort_by_key(|each| (each.timestamp_ms(), each.sequence_number(), each.snapshot_id()));
        let mut excess =
            snapshots.len().saturating_sub(most_snapshots(self.metadata, &self.policy));
        for snapshot in snapshots {
            let (id, time_ms) = (snapshot.snapshot_id(), snapshot.timestamp_ms());
            if pinned.contains(&id)
                || (excess == 0 && (time_ms > cutoff_ms || latest.contains(&id)))
            {
                continue;
            }
            excess = excess.saturating_sub(1);
            if !self.grace.is_zero() && *superseded.get(&id).unwrap_or(&time_ms) > grace_ms {
                verdict.kept_for_grace += 1;
            } else {
                verdict.snapshots.push(id);
            }
        }
        verdict
    }

    /// The snapshots that a tag or a side branch keeps; `None` if it has itself expired.
    fn held_by(&self, reference: &SnapshotReference) -> Option<Vec<i64>> {
        let (SnapshotRetention::Tag { max_ref_age_ms }
        | SnapshotRetention::Branch { max_ref_age_ms, .. }) = &reference.retention;
        let max_age = duration(*max_ref_age_ms).unwrap_or(self.policy.max_ref_age);
        let tip = self.metadata.snapshot_by_id(reference.snapshot_id)?;
        if tip.timestamp_ms() < self.clock.ago_ms(max_age) {
            return None;
        }
        let (count, cutoff_ms) = if reference.is_branch() {
            self.limits(Some(&reference.retention))
        } else {
            (1, i64::MAX)
        };
        let ancestors = self.ancestors(Some(reference.snapshot_id)).enumerate();
        let held =
            ancestors.take_while(|(index, each)| *index < count || each.timestamp_ms() > cutoff_ms);
        Some(held.map(|(_, each)| each.snapshot_id()).collect())
    }

    /// How many of a branch's snapshots are kept, and since when all are.
    fn limits(&self, retention: Option<&SnapshotRetention>) -> (usize, i64) {
        let (count, age) = match retention {
            Some(SnapshotRetention::Branch {
                min_snapshots_to_keep, max_snapshot_age_ms, ..
            }) => (
                min_snapshots_to_keep.and_then(|count| count.try_into().ok()),
                duration(*max_snapshot_age_ms),
            ),
            _ => (None, None),
        };
        // As in Iceberg, a branch's own settings come before the command's.
        let count = count.or(self.overrides.retain_last).unwrap_or(self.policy.min_snapshots);
        let age = age.or(self.overrides.older_than).unwrap_or(self.policy.max_age);
        // Snapshot times rise strictly, so they may run a little ahead of the clock.
        (count.max(1), if age.is_zero() { i64::MAX } else { self.clock.ago_ms(age) })
    }

    /// When each snapshot last stopped being the newest of a branch.
    fn superseded_times(&self) -> HashMap<i64, i64> {
        let by_log = self
            .metadata
            .history()
            .windows(2)
            .map(|pair| (pair[0].snapshot_id, pair[1].timestamp_ms));
        let in_log: HashSet<_> =
            self.metadata.history().iter().map(|entry| entry.snapshot_id).collect();
        let children = self.metadata.snapshots().filter(|child| {
            child.parent_snapshot_id().is_some_and(|parent| !in_log.contains(&parent))
        });
        let by_child =
            children.filter_map(|child| Some((child.parent_snapshot_id()?, child.timestamp_ms())));
        let mut times = HashMap::new();
        for (id, time_ms) in by_log.chain(by_child) {
            times
                .entry(id)
                .and_modify(|last: &mut i64| *last = time_ms.max(*last))
                .or_insert(time_ms);
        }
        times
    }

    /// A snapshot and those before it, newest first. The bound ends a cycle in damaged metadata.
    fn ancestors(&self, id: Option<i64>) -> impl Iterator<Item = &SnapshotRef> {
        let find = |id: Option<i64>| self.metadata.snapshot_by_id(id?);
        let line = std::iter::successors(find(id), move |child| find(child.parent_snapshot_id()));
        line.take(self.metadata.snapshots().len())
    }
}

fn duration(milliseconds: Option<i64>) -> Option<Duration> {
    Some(Duration::from_millis(milliseconds?.try_into().ok()?))
}
