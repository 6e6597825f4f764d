//! Chooses new instants, and names and fills the timeline's files.

use chrono::{DateTime, TimeDelta};
use serde_json::Value;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::WriterZone;

use crate::HudiTable;
use crate::config::Config;
use crate::decisions::Step;
use crate::encode::models;
use crate::timeline::{ActionState, wall_clock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A write to a copy-on-write table.
    Commit,
    /// A write to a merge-on-read table.
    DeltaCommit,
    /// A write that retires file groups.
    Replace,
    Compaction,
    Clustering,
    Clean,
    Savepoint,
}

/// An action's files in the timeline of a table, or of its metadata table.
#[derive(Clone)]
pub struct ActionFiles {
    pub action: Action,
    pub instant: String,
    directory: Location,
    has_completion_times: bool,
}

impl ActionFiles {
    pub fn new(config: &Config, root: &Location, action: Action, instant: &str) -> Self {
        let (directory, has_completion_times) =
            (config.timeline(root), config.has_completion_times());
        Self { action, instant: instant.to_owned(), directory, has_completion_times }
    }

    pub fn requested(&self) -> Location {
        self.directory.join(&format!(
            "{}.{}.requested",
            self.instant,
            self.name(ActionState::Requested)
        ))
    }

    pub fn inflight(&self) -> Location {
        match self.action {
            Action::Commit => self.directory.join(&format!("{}.inflight", self.instant)),
            _ => self.directory.join(&format!(
                "{}.{}.inflight",
                self.instant,
                self.name(ActionState::Inflight)
            )),
        }
    }

    pub fn completed(&self, time: &str) -> Location {
        let time = if self.has_completion_times { format!("_{time}") } else { String::new() };
        self.directory.join(&format!(
            "{}{time}.{}",
            self.instant,
            self.name(ActionState::Completed)
        ))
    }

    /// The steps that request the action with a plan, and begin it.
    pub fn begin(&self, root: &Location, plan: &[u8]) -> [Step; 2] {
        let repeated = if self.action == Action::Clean { plan } else { &[] };
        [Step::put(root, &self.requested(), plan), Step::put(root, &self.inflight(), repeated)]
    }

    /// The step that completes a write. Its metadata is JSON before Hudi 1.0, and Avro since.
    pub fn complete(&self, root: &Location, time: &str, metadata: Value) -> Result<Step> {
        let bytes = match self.action {
            Action::Clean => models::CLEAN.file(metadata)?,
            Action::Savepoint => models::SAVEPOINT.file(metadata)?,
            _ if !self.has_completion_times => serde_json::to_vec(&metadata)?,
            Action::Replace | Action::Clustering => models::REPLACE_COMMIT.file(metadata)?,
            Action::Commit | Action::DeltaCommit | Action::Compaction => {
                models::COMMIT.file(metadata)?
            }
        };
        Ok(Step::put(root, &self.completed(time), &bytes))
    }

    fn name(&self, state: ActionState) -> &'static str {
        let is_pending = state != ActionState::Completed;
        match self.action {
            Action::Compaction if is_pending => "compaction",
            Action::Clustering if is_pending && self.has_completion_times => "clustering",
            Action::Commit | Action::Compaction => "commit",
            Action::DeltaCommit => "deltacommit",
            Action::Replace | Action::Clustering => "replacecommit",
            Action::Clean => "clean",
            Action::Savepoint => "savepoint",
        }
    }
}

impl HudiTable {
    pub(crate) fn action(&self, action: Action, instant: &str) -> ActionFiles {
        ActionFiles::new(&self.config, self.root(), action, instant)
    }

    /// The action of a write that retires no group.
    pub(crate) fn plain_write(&self) -> Action {
        if self.config.is_merge_on_read() { Action::DeltaCommit } else { Action::Commit }
    }

    /// The latest time that the timeline has, or has had.
    pub(crate) fn latest_time(&self) -> &str {
        self.timeline.latest.as_str().max(&self.last_decision.decision.latest)
    }

    /// The zone in which the table's other writers spell instants. Ours must be in it too, or one
    /// writer's new instants would sort before another's old ones.
    pub(crate) fn instant_zone(&self) -> WriterZone {
        let saved_in = self.config.saved_in.map(WriterZone::Inferred);
        self.zones.last().copied().or(saved_in).unwrap_or(WriterZone::UTC)
    }

    /// The time now, or else the first one after both the timeline and `after`.
    pub(crate) fn next_time(&self, after: &str) -> String {
        time_after(self.env.clock.now_ms(), self.instant_zone(), self.latest_time().max(after))
    }
}

pub fn time_after(now_ms: i64, zone: WriterZone, after: &str) -> String {
    let utc = DateTime::from_timestamp_millis(now_ms).unwrap_or_default().naive_utc();
    let now = utc + zone.offset_from_utc(utc);
    let least = wall_clock(after).map(|latest| latest + TimeDelta::milliseconds(1));
    least.map_or(now, |least| least.max(now)).format("%Y%m%d%H%M%S%3f").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_instant_is_in_the_writers_zone_and_after_every_other() {
        let tokyo = WriterZone::Named(chrono_tz::Asia::Tokyo);
        assert_eq!(time_after(1500, tokyo, "19700101000000000"), "19700101090001500");
        assert_eq!(time_after(1500, WriterZone::UTC, "19700101085959999001"), "19700101090000000");
    }
}
