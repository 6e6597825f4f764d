//! Removes expired snapshots from the metadata, then deletes the files that only they needed.

use std::collections::HashSet;
use std::sync::Arc;

use iceberg::TableUpdate;
use iceberg::spec::{SnapshotRef, TableMetadata};

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_catalog::is_tarnfs_snapshot;
use tarnfs_table::WriteBase;
use tarnfs_table::{Expired, RetentionOverrides};

use super::on_latest;
use super::reachable::{self, IfMissing, ReachableFiles};
use super::retention::{ExpiryPlan, judge};
use crate::{IcebergTable, TableHead};

/// A plan is void only when someone tags, expires or changes the retention at the same moment.
const ATTEMPTS: usize = 5;

/// `proceed` is told how many files are left to delete, and can stop the deleting.
pub fn expire(
    head: &TableHead,
    overrides: RetentionOverrides,
    dry_run: bool,
    proceed: &dyn Fn(usize) -> Result<()>,
) -> Result<Expired> {
    for _ in 0..ATTEMPTS {
        let (verdict, mut unused) = on_latest(head, |table| {
            table.policy()?.check_may_delete()?;
            let verdict = judge(table, overrides)?;
            Unused::find(table, &verdict).map(|unused| (verdict, unused))
        })?;
        if !verdict.is_empty() {
            head.table().check_sole_owner()?;
        }
        if !dry_run && !verdict.is_empty() {
            if !head.commit(|table| plan(table, overrides, &verdict))? {
                continue;
            }
            // A catalog may have merged this commit with another, which may reuse old files.
            on_latest(head, |table| unused.spare(table))?;
            reachable::delete(&head.table(), &unused.files, proceed)?;
        }
        return Ok(Expired {
            snapshots: verdict.snapshots.iter().map(i64::to_string).collect(),
            refs: verdict.refs,
            kept_for_grace: verdict.kept_for_grace,
            files: unused.files,
        });
    }
    bail!(Conflict, "the table's refs or retention kept changing; nothing was expired")
}

/// The updates, and whether the verdict still holds.
fn plan(
    table: &Arc<IcebergTable>,
    overrides: RetentionOverrides,
    verdict: &ExpiryPlan,
) -> Result<(Vec<TableUpdate>, bool)> {
    table.policy()?.check_may_delete()?;
    let now = judge(table, overrides)?;
    let still: HashSet<_> = now.snapshots.iter().collect();
    if !verdict.snapshots.iter().all(|id| still.contains(id))
        || !verdict.refs.iter().all(|name| now.refs.contains(name))
    {
        return Ok((Vec::new(), false));
    }
    Ok((removal(table.metadata(), &verdict.refs, &verdict.snapshots), true))
}

/// The updates that remove some refs, and some snapshots with their statistics.
pub fn removal(metadata: &TableMetadata, refs: &[String], snapshots: &[i64]) -> Vec<TableUpdate> {
    let mut updates = Vec::new();
    for name in refs {
        updates.push(TableUpdate::RemoveSnapshotRef { ref_name: name.clone() });
    }
    for &snapshot_id in snapshots {
        if metadata.statistics_for_snapshot(snapshot_id).is_some() {
            updates.push(TableUpdate::RemoveStatistics { snapshot_id });
        }
        if metadata.partition_statistics_for_snapshot(snapshot_id).is_some() {
            updates.push(TableUpdate::RemovePartitionStatistics { snapshot_id });
        }
    }
    updates.push(TableUpdate::RemoveSnapshots { snapshot_ids: snapshots.to_vec() });
    updates
}

/// The files that expired snapshots need and the others do not.
#[derive(Default)]
struct Unused {
    files: Vec<Location>,
    expired: HashSet<i64>,
    last_sequence_number: i64,
    kept: ReachableFiles,
}

impl Unused {
    fn find(table: &IcebergTable, verdict: &ExpiryPlan) -> Result<Self> {
        let expired =
            || verdict.snapshots.iter().filter_map(|id| table.metadata().snapshot_by_id(*id));
        let Some(last_sequence_number) = expired().map(|each| each.sequence_number()).max() else {
            return Ok(Self::default());
        };
        let ids = verdict.snapshots.iter().copied().collect();
        let mut unused = Self { expired: ids, last_sequence_number, ..Self::default() };
        unused.spare(table)?;
        // Starting from what is kept skips the manifests that both sides share.
        let mut all = unused.kept.clone().with(table, expired(), IfMissing::IsEmpty)?;
        all.files.extend(table.remembered_files(|id| unused.expired.contains(&id))?);
        let only_expired = all.files.into_iter().filter(|file| !unused.kept.files.contains(file));
        unused.files = only_expired.filter(|file| reachable::is_own(table, file)).collect();
        unused.files.sort();
        Ok(unused)
    }

    /// Keeps every file that this version's other snapshots need.
    fn spare(&mut self, table: &IcebergTable) -> Result<()> {
        let metadata = table.metadata();
        let is_kept =
            |id: i64| !self.expired.contains(&id) && metadata.snapshot_by_id(id).is_some();
        // A snapshot of ours holds its parent's files and new ones. If it is later than all that
        // expire, none of them knew the new ones: so the long tail of history need not be read.
        let adds_nothing = |each: &SnapshotRef| {
            is_tarnfs_snapshot(each)
                && each.sequence_number() > self.last_sequence_number
                && each.parent_snapshot_id().is_some_and(is_kept)
        };
        let needed =
            metadata.snapshots().filter(|each| is_kept(each.snapshot_id()) && !adds_nothing(each));
        self.kept = std::mem::take(&mut self.kept).with(table, needed, IfMissing::Fails)?;
        self.kept.files.extend(table.remembered_files(is_kept)?);
        self.files.retain(|file| !self.kept.files.contains(file));
        Ok(())
    }
}
