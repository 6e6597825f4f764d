//! A snapshot as `history.jsonl` describes it.

use chrono::DateTime;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// The format's own id: an Iceberg snapshot id, a Hudi instant or a Delta version.
    pub id: String,
    pub parent: Option<String>,
    pub time_ms: i64,
    pub operation: String,
    /// Present for commits that tarnfs made from drops.
    pub counts: Option<Counts>,
    pub sources: Vec<Source>,
}

impl Snapshot {
    /// The name of its directory under `snapshots/`.
    pub fn name(&self) -> String {
        let time = DateTime::from_timestamp_millis(self.time_ms).unwrap_or_default();
        format!("{}-{}", time.format("%Y%m%dT%H%M%S%.3fZ"), self.id)
    }
}

/// What a drop's rows did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
    /// Rows that lost to a larger ordering value.
    pub stale: u64,
    /// Updates and deletes of keys that do not exist.
    pub unmatched: u64,
}

/// A drop, as its commit records it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// Finding this id in history proves that the drop was applied.
    pub id: uuid::Uuid,
    pub name: String,
    pub sha256: String,
    pub uid: u32,
}
