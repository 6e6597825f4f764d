//! How far behind an outbox's consumer is.

use serde::Serialize;

use tarnfs_table::{OutboxPosition, Table};

#[derive(Clone, Serialize)]
pub struct OutboxLag {
    /// The file that waits to be removed.
    pub listed: Option<String>,
    /// The snapshot whose rows the consumer has.
    pub acknowledged: Option<String>,
    /// The later commits that changed rows of the table.
    pub commits_behind: usize,
    /// Whether another engine has removed the snapshot that the next file would start from.
    pub needs_reset: bool,
    #[serde(skip)]
    oldest_ms: Option<i64>,
}

impl OutboxLag {
    pub fn of(position: &OutboxPosition, table: &dyn Table) -> Self {
        let mark = position.acknowledged.as_ref();
        let found = mark.and_then(|mark| mark.find(table));
        let since_ms = found.map(|it| it.time_ms).or(mark.map(|it| it.time_ms));
        let later = table
            .snapshots()
            .iter()
            .filter(|it| Some(it.time_ms) > since_ms && !table.keeps_rows(it));
        let next_start = position.listed.as_ref().map(|file| &file.up_to).or(mark);
        Self {
            listed: position.listed.as_ref().map(|file| file.name.clone()),
            acknowledged: found.map(|it| it.name()).or(mark.map(|it| it.id.clone())),
            commits_behind: later.clone().count(),
            needs_reset: next_start.is_some_and(|mark| mark.find(table).is_none()),
            oldest_ms: later.map(|it| it.time_ms).next(),
        }
    }

    /// The age of the oldest commit that the consumer lacks.
    pub fn seconds_behind(&self, now_ms: i64) -> i64 {
        self.oldest_ms.map_or(0, |oldest_ms| now_ms.saturating_sub(oldest_ms).max(0) / 1000)
    }

    pub fn to_json(&self, name: &str, now_ms: i64) -> serde_json::Value {
        let mut json = serde_json::json!(self);
        json["name"] = name.into();
        json["seconds_behind"] = self.seconds_behind(now_ms).into();
        json
    }
}
