//! What a mount remembers of a table's outboxes, for its status and metrics.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use tarnfs_base::store::Location;
use tarnfs_table::OutboxPosition;

use super::OpenTable;
use crate::outbox::OutboxLag;

#[derive(Default)]
pub struct KnownOutbox {
    /// Held while its next file is worked out, so that two listings do not both write one.
    turn: Arc<Mutex<()>>,
    position: OutboxPosition,
    /// As of when the table was last open.
    lag: Option<OutboxLag>,
}

impl OpenTable {
    pub fn outbox_turn(&self, name: &str) -> Arc<Mutex<()>> {
        self.outboxes.lock().entry(name.to_owned()).or_default().turn.clone()
    }

    pub fn note_outbox(&self, name: &str, position: OutboxPosition) {
        let lag = self.known_version().map(|table| OutboxLag::of(&position, &*table));
        let mut outboxes = self.outboxes.lock();
        let known = outboxes.entry(name.to_owned()).or_default();
        (known.position, known.lag) = (position, lag);
    }

    /// By the positions and the version last read, without asking the store.
    pub fn outbox_lags(&self) -> BTreeMap<String, OutboxLag> {
        let (table, mut outboxes) = (self.known_version(), self.outboxes.lock());
        let lag = |(name, known): (&String, &mut KnownOutbox)| {
            known.lag =
                table.as_ref().map(|it| OutboxLag::of(&known.position, &**it)).or(known.lag.take());
            Some((name.clone(), known.lag.clone()?))
        };
        outboxes.iter_mut().filter_map(lag).collect()
    }

    /// Where its outboxes keep their positions while it is read-only.
    pub fn local_outboxes(&self) -> Option<Location> {
        let hash = xxhash_rust::xxh3::xxh3_128(self.name().as_bytes());
        Some(self.settings().outbox_directory.as_ref()?.join(&format!("{hash:032x}")))
    }
}
