//! A table's snapshots in commit order, and when each was current.

use std::collections::HashMap;

use iceberg::spec::{SnapshotLog, TableMetadata};

use super::{IcebergTable, summary};
use crate::table::Snapshot;

pub(super) struct History {
    /// Those of every branch.
    pub snapshots: Vec<Snapshot>,
    /// Each time that a snapshot became current, oldest first.
    pub reigns: Vec<SnapshotLog>,
    index: HashMap<i64, usize>,
}

impl IcebergTable {
    pub(super) fn history(&self) -> &History {
        self.history.get_or_init(|| History::new(self.metadata()))
    }
}

impl History {
    fn new(metadata: &TableMetadata) -> Self {
        let mut stored: Vec<_> = metadata.snapshots().collect();
        stored
            .sort_unstable_by_key(|at| (at.sequence_number(), at.timestamp_ms(), at.snapshot_id()));
        let mut time_ms = i64::MIN;
        let describe = |snapshot: &&iceberg::spec::SnapshotRef| {
            // Other writers' clocks may tie or run backwards, and names must sort in commit order.
            time_ms = snapshot.timestamp_ms().max(time_ms.saturating_add(1));
            let parent =
                summary::number(snapshot, summary::UNDOES).or(snapshot.parent_snapshot_id());
            Snapshot {
                id: snapshot.snapshot_id().to_string(),
                parent: parent.map(|id| id.to_string()),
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
        history.reigns = metadata.history().iter().map(reign).collect();
        history
    }

    pub fn get(&self, id: i64) -> Option<&Snapshot> {
        self.snapshots.get(*self.index.get(&id)?)
    }
}
