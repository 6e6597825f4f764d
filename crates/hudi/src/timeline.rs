//! The active timeline, as the names of its files tell it.
//!
//! An instant is a time, `yyyyMMddHHmmssSSS`, that names an action. Each action leaves
//! `INSTANT.ACTION.requested`, then `.inflight`, then `INSTANT.ACTION` or, from Hudi 1.0,
//! `INSTANT_COMPLETION.ACTION`. Instants compare as text.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{Hash, Hasher};

use chrono::{NaiveDateTime, TimeDelta};
use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::store::{Location, ObjectInfo};
use tarnfs_table::WriterZone;

const ACTIONS: [&str; 11] = [
    "commit",
    "deltacommit",
    "replacecommit",
    "compaction",
    "logcompaction",
    "clustering",
    "clean",
    "rollback",
    "restore",
    "savepoint",
    "indexing",
];

/// A completed action that changed the table's files. Each is a snapshot.
pub struct CompletedWrite {
    pub instant: String,
    /// The instant itself where the timeline does not record completion times.
    pub completed: String,
    pub action: String,
    pub file: ObjectInfo,
}

#[derive(Default)]
pub struct Clean {
    pub plan: Option<ObjectInfo>,
    pub done: bool,
}

/// What the name of one of the timeline's files says.
#[derive(Clone, Copy)]
pub struct InstantName<'a> {
    pub instant: &'a str,
    /// The instant itself where the timeline does not record completion times.
    pub completed: &'a str,
    pub action: &'a str,
    pub state: ActionState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ActionState {
    Requested,
    Inflight,
    Completed,
}

/// An action that has begun and not completed. A savepoint does not count.
#[derive(Default)]
pub struct PendingAction {
    pub action: String,
    pub requested: Option<ObjectInfo>,
    pub inflight: Option<ObjectInfo>,
}

#[derive(Default)]
pub struct Timeline {
    /// The files of every action.
    pub files: Vec<ObjectInfo>,
    pub pending: BTreeMap<String, PendingAction>,
    /// The instants of the writes that have a savepoint.
    pub savepoints: BTreeSet<String>,
    /// The latest time in any file's name.
    pub latest: String,
    /// In the order in which they completed.
    pub writes: Vec<CompletedWrite>,
    pub cleans: BTreeMap<String, Clean>,
    /// Completed rollbacks and restores.
    pub undoings: BTreeSet<String>,
    /// The first write that archival has not passed. Savepoints keep those before it.
    pub unbroken_from: usize,
    /// Unfinished writes, compactions aside, that began before the last completed write did.
    pub overtaken: BTreeSet<String>,
    /// The request file of each replace commit, finished or not.
    pub replace_plans: BTreeMap<String, ObjectInfo>,
    /// When each write's request file was stored.
    requested_ms: HashMap<String, i64>,
    ranks: HashMap<String, usize>,
    /// The earliest instant that archival has not passed.
    pub start: String,
}

impl<'a> InstantName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (times, rest) = name.split_once('.')?;
        let (instant, completed) = times.split_once('_').unwrap_or((times, times));
        let (action, state) = match rest.split_once('.') {
            // An inflight commit has no action in its name.
            None if rest == "inflight" => ("commit", ActionState::Inflight),
            None => (rest, ActionState::Completed),
            Some((action, "inflight")) => (action, ActionState::Inflight),
            Some((action, "requested")) => (action, ActionState::Requested),
            Some(_) => return None,
        };
        let is_known = is_instant(instant) && is_instant(completed) && ACTIONS.contains(&action);
        is_known.then_some(Self { instant, completed, action, state })
    }
}

impl PendingAction {
    /// Whether it will add files to the table when it completes.
    pub fn writes_files(&self) -> bool {
        ["commit", "compaction", "clustering"].iter().any(|kind| self.action.ends_with(kind))
    }
}

impl Timeline {
    pub fn new(files: Vec<ObjectInfo>) -> Self {
        use ActionState::{Completed, Inflight, Requested};
        let mut timeline = Self::default();
        let mut finished = HashSet::new();
        for file in &files {
            let Some(name) = InstantName::parse(file.location.name()) else { continue };
            let instant = || name.instant.to_owned();
            timeline.files.push(file.clone());
            if name.completed > timeline.latest.as_str() {
                name.completed.clone_into(&mut timeline.latest);
            }
            if name.state == Requested {
                timeline.requested_ms.insert(instant(), file.modified_ms);
            }
            if name.state == Completed && name.action != "savepoint" {
                finished.insert(name.instant);
            }
            match (name.action, name.state) {
                ("commit" | "deltacommit" | "replacecommit", Completed) => {
                    let (completed, action) = (name.completed.to_owned(), name.action.to_owned());
                    let (instant, file) = (instant(), file.clone());
                    timeline.writes.push(CompletedWrite { instant, completed, action, file });
                }
                ("replacecommit" | "clustering", Requested) => {
                    timeline.replace_plans.insert(instant(), file.clone());
                }
                ("clean", Completed) => timeline.cleans.entry(instant()).or_default().done = true,
                ("clean", Requested) => {
                    timeline.cleans.entry(instant()).or_default().plan = Some(file.clone())
                }
                ("rollback" | "restore", Completed) => _ = timeline.undoings.insert(instant()),
                ("savepoint", Completed) => _ = timeline.savepoints.insert(instant()),
                _ => {}
            }
        }
        for file in &files {
            let name = InstantName::parse(file.location.name());
            let name = name.filter(|it| it.action != "savepoint" && !finished.contains(it.instant));
            let Some(name) = name else { continue };
            let pending = timeline.pending.entry(name.instant.to_owned()).or_default();
            name.action.clone_into(&mut pending.action);
            let slot =
                if name.state == Inflight { &mut pending.inflight } else { &mut pending.requested };
            *slot = Some(file.clone());
        }
        timeline.order();
        timeline
    }

    /// Reads only the names of a timeline's files, which on a disk is much quicker than a listing.
    pub fn of_names(env: &Env, directory: &Location) -> Result<Self> {
        let file = |name: String| ObjectInfo {
            location: directory.join(&name),
            size: 0,
            modified_ms: 0,
            etag: None,
        };
        Ok(Self::new(env.store.names(directory)?.into_iter().map(file).collect()))
    }

    fn order(&mut self) {
        self.writes.sort_by(|a, b| (&a.completed, &a.instant).cmp(&(&b.completed, &b.instant)));
        // A retried completion can leave two files for one instant.
        self.writes.retain(|write| {
            let rank = self.ranks.len();
            *self.ranks.entry(write.instant.clone()).or_insert(rank) == rank
        });
        let last = self.writes.last().map_or("", |write| &write.instant);
        let is_overtaken = |(instant, pending): &(&String, &PendingAction)| {
            pending.action.ends_with("commit")
                && pending.requested.is_some()
                && instant.as_str() < last
        };
        self.overtaken =
            self.pending.iter().filter(is_overtaken).map(|(instant, _)| instant.clone()).collect();
        let saved = |write: &CompletedWrite| self.savepoints.contains(&write.instant);
        self.unbroken_from = self.writes.iter().position(|write| !saved(write)).unwrap_or(0);
        let instants = self.writes.iter().skip(self.unbroken_from).map(|write| &write.instant);
        self.start = instants.min().cloned().unwrap_or_default();
    }

    pub fn write(&self, instant: &str) -> Option<&CompletedWrite> {
        self.writes.get(*self.ranks.get(instant)?)
    }

    /// When the store took the file that was made at the time which `write.completed` spells.
    pub fn stored_ms(&self, write: &CompletedWrite) -> i64 {
        let requested = self.requested_ms.get(&write.completed);
        requested.copied().unwrap_or(write.file.modified_ms)
    }

    /// Whether an instant passes for archived only because the writes before it have savepoints.
    /// Archival can be set to go past those, and by default does not.
    pub fn is_behind_savepoints(&self, instant: &str) -> bool {
        self.is_archived(instant)
            && self.writes.iter().take(self.unbroken_from).any(|it| *it.instant < *instant)
    }

    /// Hudi rolls a failed write back before it archives past it, so whatever is older than the
    /// timeline, and not in it, was committed.
    pub fn is_archived(&self, instant: &str) -> bool {
        instant < self.start.as_str()
            && !self.ranks.contains_key(instant)
            && !self.pending.get(instant).is_some_and(PendingAction::writes_files)
    }

    /// The first snapshot that shows what an instant wrote; `None` if it was not committed.
    pub fn rank(&self, instant: &str) -> Option<usize> {
        let saved = &self.writes[..self.unbroken_from];
        let after_saved = || saved.partition_point(|write| write.instant.as_str() < instant);
        self.ranks.get(instant).copied().or_else(|| self.is_archived(instant).then(after_saved))
    }

    /// Whether the new writes and cleans here account for every file that came or went since an
    /// earlier timeline. They do not after a rollback, or once archival has overtaken it.
    pub fn only_adds_to(&self, earlier: &Self) -> bool {
        let overlaps =
            earlier.writes.last().is_some_and(|last| self.write(&last.instant).is_some());
        overlaps
            && earlier.pending.keys().all(|instant| !self.is_archived(instant))
            && self.undoings.is_subset(&earlier.undoings)
            && self.cleans.values().all(|clean| clean.plan.is_some())
    }

    /// Changes whenever a snapshot, or the files that one needs, may have.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = Xxh3::new();
        for CompletedWrite { file, .. } in &self.writes {
            (file.location.name(), file.stamp()).hash(&mut hasher);
        }
        self.cleans.iter().for_each(|(instant, clean)| (instant, clean.done).hash(&mut hasher));
        (&self.undoings, &self.overtaken, self.unbroken_from, &self.savepoints).hash(&mut hasher);
        hasher.finish()
    }

    /// Whether no clean or archival has begun or moved on since an earlier listing.
    pub fn has_kept_files_of(&self, earlier: &Self) -> bool {
        let is_known = |(instant, clean): (&String, &Clean)| {
            earlier
                .cleans
                .get(instant)
                .is_some_and(|known| known.plan.is_some() || clean.plan.is_none())
        };
        (self.start == earlier.start || earlier.start.is_empty())
            && self.cleans.iter().all(is_known)
    }
}

pub fn is_instant(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The time that an instant spells. Before Hudi 0.10 it had no milliseconds.
pub fn wall_clock(instant: &str) -> Option<NaiveDateTime> {
    let seconds = NaiveDateTime::parse_from_str(instant.get(..14)?, "%Y%m%d%H%M%S").ok()?;
    let millis = instant.get(14..17).and_then(|digits| digits.parse().ok()).unwrap_or(0);
    Some(seconds + TimeDelta::milliseconds(millis))
}

pub fn time_ms(instant: &str, zone: WriterZone) -> Option<i64> {
    let local = wall_clock(instant)?;
    Some((local - zone.offset_at(local)).and_utc().timestamp_millis())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timeline(names: &str) -> Timeline {
        let location = |name| Location::parse("/t").unwrap().join(name);
        let object =
            |name| ObjectInfo { location: location(name), size: 1, modified_ms: 0, etag: None };
        Timeline::new(names.split(' ').map(object).collect())
    }

    #[test]
    fn writes_rank_by_completion_and_unfinished_ones_never_do() {
        let timeline = timeline("2.inflight 3_8.commit 4_5.deltacommit 6.compaction.requested");
        let ranks = ["1", "2", "3", "4", "6", "7"].map(|instant| timeline.rank(instant));
        assert_eq!(ranks, [Some(0), None, Some(1), Some(0), None, None]);
    }

    #[test]
    fn instants_archived_after_a_savepoint_are_not_in_its_snapshot() {
        let timeline = timeline("2.commit 2.savepoint 5.commit hoodie.properties");
        let ranks = ["1", "2", "3", "5"].map(|instant| timeline.rank(instant));
        assert_eq!(ranks, [Some(0), Some(0), Some(1), Some(1)]);
    }

    #[test]
    fn an_instant_is_read_in_the_writers_zone() {
        let tokyo = WriterZone::Named(chrono_tz::Asia::Tokyo);
        assert_eq!(time_ms("19700101000001500", WriterZone::UTC), Some(1500));
        assert_eq!(time_ms("19700101090001", tokyo), Some(1000));
        assert_eq!(time_ms("001", WriterZone::UTC), None);
    }
}
