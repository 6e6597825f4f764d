//! How far an outbox's consumer has got, as a [`series`] on which the mounts that share it agree.
//!
//! Expiry reads these files, and keeps the snapshots that they still need.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::store::Location;

use crate::{Snapshot, Table, TableFormat, WriteBase, series};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutboxPosition {
    /// Numbers the files of the series. It is 0 before the first.
    pub revision: u64,
    /// How many numbers have been given to files. None is given twice.
    pub files: u64,
    /// The snapshot whose rows the consumer has.
    pub acknowledged: Option<SnapshotMark>,
    pub listed: Option<ListedFile>,
    /// The oldest snapshot that a later file will be worked out from.
    pub needed: Option<SnapshotMark>,
    /// The settings that chose the rows and columns that the consumer has.
    pub selection: String,
    /// The field id that each column's name has had in its files.
    pub field_ids: BTreeMap<String, i32>,
}

/// A file that has been offered, and not yet removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedFile {
    pub name: String,
    /// Its name beside the position's own files, which begins with the revision that listed it.
    pub stored_as: String,
    pub bytes: u64,
    pub up_to: SnapshotMark,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotMark {
    pub id: String,
    pub time_ms: i64,
}

impl SnapshotMark {
    pub fn of(snapshot: &Snapshot) -> Self {
        Self { id: snapshot.id.clone(), time_ms: snapshot.time_ms }
    }

    /// A Delta table that is made again repeats its ids, so there the time must match too.
    pub fn find<'a>(&self, table: &'a dyn Table) -> Option<&'a Snapshot> {
        let repeats_ids = table.description().format == TableFormat::Delta;
        let is_it =
            |it: &&Snapshot| it.id == self.id && (!repeats_ids || it.time_ms == self.time_ms);
        table.snapshots().iter().rfind(is_it)
    }
}

impl OutboxPosition {
    /// The directory that has one for each of a table's outboxes.
    pub fn root(table: &dyn WriteBase) -> Location {
        table.private_root().join("_tarnfs/outboxes")
    }

    /// The positions beneath a root, by their outboxes' names.
    pub fn all(env: &Env, root: &Location) -> Result<BTreeMap<String, Self>> {
        let read = |name: String| Self::read(env, &root.join(&name)).map(|it| (name, it));
        env.store.list(root)?.directories.into_iter().map(read).collect()
    }

    pub fn read(env: &Env, directory: &Location) -> Result<Self> {
        series::newest(env, directory)
    }

    /// Makes `next` the position unless another has followed this one first, and gives the position
    /// as it then is. What the newest does not name is deleted.
    pub fn advance(&self, env: &Env, directory: &Location, next: Self) -> Result<Self> {
        let next = Self { revision: self.revision + 1, ..next };
        let now: Self = series::append(env, directory, next.revision, &next)?;
        series::delete_where(env, directory, |name, revision| {
            let is_listed = now.listed.as_ref().is_some_and(|it| it.stored_as == name);
            !is_listed && revision + u64::from(name.ends_with(".json")) <= now.revision
        });
        Ok(now)
    }
}

impl dyn WriteBase + '_ {
    /// The time of the oldest snapshot that an outbox still needs. Expiry keeps it and all later.
    pub fn needed_since_ms(&self) -> Result<i64> {
        let positions = OutboxPosition::all(self.env(), &OutboxPosition::root(self))?;
        let needed = positions.into_values().filter_map(|position| position.needed);
        let times = needed.map(|mark| mark.find(self).map_or(mark.time_ms, |it| it.time_ms));
        Ok(times.min().unwrap_or(i64::MAX))
    }
}
