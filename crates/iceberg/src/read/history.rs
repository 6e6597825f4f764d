//! A table's snapshots in commit order, and when each was current.

use std::collections::{HashMap, HashSet};

use iceberg::spec::{SnapshotLog, TableMetadata};

use tarnfs_base::error::{Result, err};
use tarnfs_table::{ColumnChange, Snapshot};

use crate::IcebergTable;
use crate::write::summary;

pub(crate) struct SnapshotHistory {
    /// Those of every branch.
    pub snapshots: Vec<Snapshot>,
    /// Each time that a snapshot became current, oldest first.
    pub reigns: Vec<SnapshotLog>,
    index: HashMap<i64, usize>,
}

impl IcebergTable {
    pub(crate) fn history(&self) -> &SnapshotHistory {
        self.history.get_or_init(|| SnapshotHistory::new(self.metadata()))
    }
}

pub(crate) fn iceberg_id(snapshot: &Snapshot) -> Result<i64> {
    let id = &snapshot.id;
    id.parse().map_err(|_| err!(Corrupt, "{id:?} is not an Iceberg snapshot id"))
}

impl SnapshotHistory {
    fn new(metadata: &TableMetadata) -> Self {
        let mut stored: Vec<_> = metadata.snapshots().collect();
        stored
            .sort_unstable_by_key(|at| (at.sequence_number(), at.timestamp_ms(), at.snapshot_id()));
        let (mut time_ms, mut orphans) = (i64::MIN, HashSet::new());
        let predecessors = predecessors(metadata);
        let describe = |snapshot: &&iceberg::spec::SnapshotRef| {
            // Other writers' clocks may tie or run backwards, and names must sort in commit order.
            time_ms = snapshot.timestamp_ms().max(time_ms.saturating_add(1));
            let id = snapshot.snapshot_id();
            let named =
                summary::number(snapshot, summary::UNDOES).or(snapshot.parent_snapshot_id());
            let mut parent = named.or(predecessors.get(&id).copied()).map(|id| id.to_string());
            if parent.is_none() && inherits_files(snapshot) {
                orphans.insert(id);
                parent = Some(format!("before {id}"));
            }
            let schema_of =
                |snapshot: &iceberg::spec::Snapshot| metadata.schema_by_id(snapshot.schema_id()?);
            let before = named.and_then(|id| schema_of(metadata.snapshot_by_id(id)?));
            let schemas =
                before.zip(schema_of(snapshot)).filter(|(a, b)| a.schema_id() != b.schema_id());
            let is_rollback = summary::number::<i64>(snapshot, summary::UNDOES).is_some();
            Snapshot {
                restores: snapshot
                    .parent_snapshot_id()
                    .filter(|_| is_rollback)
                    .map(|id| id.to_string()),
                column_changes: schemas
                    .map(|(a, b)| ColumnChange::between(a, b))
                    .unwrap_or_default(),
                id: id.to_string(),
                parent,
                time_ms,
                operation: snapshot.summary().operation.as_str().to_owned(),
                counts: summary::json(snapshot, summary::COUNTS),
                sources: summary::json(snapshot, summary::SOURCES).unwrap_or_default(),
            }
        };
        let mut history = Self {
            snapshots: stored.iter().map(describe).collect(),
            reigns: Vec::new(),
            index: stored.iter().enumerate().map(|(index, at)| (at.snapshot_id(), index)).collect(),
        };
        let reign = |logged: &SnapshotLog| {
            let named_ms = history.get(logged.snapshot_id).map_or(i64::MIN, |at| at.time_ms);
            SnapshotLog { timestamp_ms: logged.timestamp_ms.max(named_ms), ..*logged }
        };
        // The log says nothing of when the expired commits before an orphan were current.
        let log = metadata.history();
        let gaps = log.iter().enumerate().filter(|(_, logged)| orphans.remove(&logged.snapshot_id));
        let whole_from = gaps.fold(0, |_, (at, _)| at);
        history.reigns = log.iter().skip(whole_from).map(reign).collect();
        history
    }

    pub fn get(&self, id: i64) -> Option<&Snapshot> {
        self.snapshots.get(*self.index.get(&id)?)
    }
}

/// For each commit that directly followed the current snapshot, that snapshot. One that replaces
/// the table names no parent, yet it removes those rows.
fn predecessors(metadata: &TableMetadata) -> HashMap<i64, i64> {
    let sequence = |id| Some(metadata.snapshot_by_id(id)?.sequence_number());
    let pairs = metadata.history().windows(2).filter_map(|pair| {
        let (before, after) = (pair[0].snapshot_id, pair[1].snapshot_id);
        (sequence(before)?.checked_add(1)? == sequence(after)?).then_some((after, before))
    });
    pairs.collect()
}

/// Whether the table had files before this commit. PyIceberg's expiry erases the parent's id.
fn inherits_files(snapshot: &iceberg::spec::Snapshot) -> bool {
    let files = |kind| summary::number::<u64>(snapshot, &format!("{kind}-data-files")).unwrap_or(0);
    files("deleted") > 0 || files("total") > files("added")
}
