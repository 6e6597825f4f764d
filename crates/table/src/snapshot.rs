//! A snapshot as `history.jsonl` describes it.

use std::collections::BTreeSet;

use chrono::DateTime;
use serde::{Deserialize, Serialize};

use crate::ColumnChange;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The format's own id: an Iceberg snapshot id, a Hudi instant or a Delta version.
    pub id: String,
    pub parent: Option<String>,
    pub time_ms: i64,
    pub operation: String,
    /// Present for commits that tarnfs made, other than rollbacks.
    pub counts: Option<Counts>,
    pub sources: Vec<DropSource>,
    /// In a rollback that tarnfs made, the id of the snapshot whose rows it brings back.
    pub restores: Option<String>,
    /// How its columns differ from those of the snapshot before it, where that is recorded.
    pub column_changes: Vec<ColumnChange>,
}

impl Snapshot {
    /// The name of its directory under `snapshots/`.
    pub fn name(&self) -> String {
        let time = DateTime::from_timestamp_millis(self.time_ms).unwrap_or_default();
        format!("{}-{}", time.format("%Y%m%dT%H%M%S%.3fZ"), self.id)
    }

    /// Whether its format promises that it only moved rows between files.
    pub fn keeps_rows(&self) -> bool {
        matches!(
            self.operation.as_str(),
            "replace" | "OPTIMIZE" | "compact" | "log_compact" | "cluster"
        )
    }

    /// Whether tarnfs made it only to rewrite columns in other types.
    pub fn only_retypes(&self) -> bool {
        self.counts == Some(Counts::default())
            && self.sources.is_empty()
            && self.column_changes.iter().any(|it| matches!(it, ColumnChange::Retyped { .. }))
    }

    /// Its line of `history.jsonl`.
    pub fn history_line(&self) -> serde_json::Value {
        let time = DateTime::from_timestamp_millis(self.time_ms).unwrap_or_default();
        let mut line = serde_json::json!({
            "snapshot": self.name(),
            "id": self.id,
            "time": time.to_rfc3339_opts(chrono::SecondsFormat::Millis, true),
            "operation": self.operation,
        });
        if let (Some(counts), Some(line)) = (self.counts, line.as_object_mut()) {
            line.extend(serde_json::json!(counts).as_object().cloned().unwrap_or_default());
            line.insert("sources".to_owned(), serde_json::json!(self.sources));
        }
        if let Some(id) = &self.restores {
            line["rollback_to"] = id.as_str().into();
        }
        if !self.column_changes.is_empty() {
            line["schema_changes"] = serde_json::json!(self.column_changes);
        }
        line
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
pub struct DropSource {
    /// Finding this id in history proves that the drop was applied.
    pub id: uuid::Uuid,
    pub name: String,
    pub sha256: String,
    pub uid: u32,
    /// The source tables of its change events.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub tables: BTreeSet<String>,
    /// The furthest place in the source's log that its events have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<String>,
    /// If it replaced a mirrored table's rows, the furthest place that the table had reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced_up_to: Option<String>,
}

impl DropSource {
    pub fn new(id: uuid::Uuid, name: String, sha256: String, uid: u32) -> Self {
        Self {
            id,
            name,
            sha256,
            uid,
            tables: BTreeSet::new(),
            position: None,
            replaced_up_to: None,
        }
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, counts| Self {
            inserted: sum.inserted + counts.inserted,
            updated: sum.updated + counts.updated,
            deleted: sum.deleted + counts.deleted,
            stale: sum.stale + counts.stale,
            unmatched: sum.unmatched + counts.unmatched,
        })
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { inserted, updated, deleted, stale, unmatched } = self;
        write!(out, "{inserted} inserted, {updated} updated, {deleted} deleted")?;
        let mut rare = [(stale, "stale"), (unmatched, "unmatched")]
            .into_iter()
            .filter(|(count, _)| **count > 0);
        rare.try_for_each(|(count, word)| write!(out, ", {count} {word}"))
    }
}
