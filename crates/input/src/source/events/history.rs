//! What a table's history tells of the change streams that have fed it.

use std::collections::BTreeSet;

use tarnfs_table::Snapshot;

#[derive(Clone, Default)]
pub struct FeedHistory {
    /// The source tables of its events.
    pub tables: BTreeSet<String>,
    /// The furthest position that it has been given.
    pub furthest: Option<String>,
    /// How far the stream had come when a dump last replaced the rows. Those rows have no position,
    /// so an event from up to there would win over them.
    pub replaced_up_to: Option<String>,
}

impl FeedHistory {
    /// `snapshots` are oldest first.
    pub fn of(snapshots: &[Snapshot]) -> Self {
        let tables = snapshots.iter().flat_map(|it| &it.sources).flat_map(|it| &it.tables);
        // A rollback takes back events, which the stream may then bring again.
        let in_force = snapshots.iter().rev().take_while(|it| it.restores.is_none());
        let sources = in_force.flat_map(|it| &it.sources);
        let replaced_up_to = sources.clone().filter_map(|it| it.replaced_up_to.as_ref()).max();
        Self {
            tables: tables.collect::<BTreeSet<_>>().into_iter().cloned().collect(),
            furthest: sources
                .filter_map(|it| it.position.as_ref())
                .max()
                .max(replaced_up_to)
                .cloned(),
            replaced_up_to: replaced_up_to.cloned(),
        }
    }
}
