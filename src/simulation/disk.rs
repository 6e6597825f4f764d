//! A store in memory that knows what was synced, and so what a loss of power takes.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use tarnfs_base::clock::Clock;
use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::store::{DirectoryListing, Location, ObjectInfo, Put};

/// A defect to build in, to show that the simulation notices it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    /// Streamed files, such as data files, are never synced.
    DataNotSynced,
    /// The file that makes a commit is never synced.
    CommitNotSynced,
    /// A file that only one writer may create is written without checking that its name is free.
    NoConflictCheck,
}

#[derive(Clone)]
struct SimulatedFile {
    bytes: Bytes,
    modified_ms: i64,
    synced: bool,
}

/// The disk just after the file of a commit first appeared.
#[derive(Clone)]
pub struct StoredVersion {
    pub location: Location,
    pub bytes: Bytes,
    pub time_ms: i64,
    files: BTreeMap<Location, SimulatedFile>,
}

#[derive(Default)]
pub struct Disk {
    pub clock: Clock,
    pub defect: Option<Defect>,
    /// Counts losses of power. A process dies with the one it started in.
    pub boot: u64,
    /// The true order of commits.
    pub versions: Vec<StoredVersion>,
    /// Writes that were reported as failed and are still on their way.
    pub in_flight: Vec<(Location, Bytes, Put)>,
    files: BTreeMap<Location, SimulatedFile>,
    /// Deletions, oldest first, that no sync of their directory has followed yet.
    unsynced_deletes: Vec<(Location, SimulatedFile)>,
}

impl Disk {
    pub fn new(clock: Clock, defect: Option<Defect>) -> Self {
        Self { clock, defect, ..Self::default() }
    }

    /// Goes back to what another disk held at one of its commits.
    pub fn show(&mut self, version: &StoredVersion) {
        self.files = version.files.clone();
    }

    pub fn get(&self, location: &Location) -> Result<(Bytes, ObjectInfo)> {
        let file = self.files.get(location).ok_or_else(|| err!(NotFound, "no such file"))?;
        Ok((file.bytes.clone(), object(location, file)))
    }

    pub fn walk(&self, directory: &Location) -> Vec<ObjectInfo> {
        let beneath =
            self.files.iter().filter(|(location, _)| location.relative_to(directory).is_some());
        beneath.map(|(location, file)| object(location, file)).collect()
    }

    pub fn list(&self, directory: &Location) -> DirectoryListing {
        let (mut directories, mut files) = (BTreeSet::new(), Vec::new());
        for object in self.walk(directory) {
            match object.location.relative_to(directory).unwrap().split_once('/') {
                Some((name, _)) => _ = directories.insert(name.to_owned()),
                None => files.push(object),
            }
        }
        DirectoryListing { directories: directories.into_iter().collect(), files }
    }

    pub fn put(&mut self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        if how == Put::New
            && self.files.contains_key(location)
            && self.defect != Some(Defect::NoConflictCheck)
        {
            bail!(AlreadyExists, "the name is taken");
        }
        let forgotten = is_commit(location) && self.defect == Some(Defect::CommitNotSynced);
        let (synced, time_ms) = (how != Put::Hint && !forgotten, self.clock.now_ms());
        if synced {
            self.sync(&location.parent());
        }
        self.files.insert(
            location.clone(),
            SimulatedFile { bytes: bytes.clone(), modified_ms: time_ms, synced },
        );
        if is_commit(location) && self.versions.iter().all(|known| known.location != *location) {
            self.versions.push(StoredVersion {
                location: location.clone(),
                bytes,
                time_ms,
                files: self.files.clone(),
            });
        }
        Ok(())
    }

    pub fn sync(&mut self, directory: &Location) {
        self.unsynced_deletes.retain(|(deleted, _)| deleted.parent() != *directory);
    }

    pub fn delete(&mut self, location: &Location) {
        self.unsynced_deletes.extend(self.files.remove_entry(location));
    }

    pub fn land_one_in_flight(&mut self) {
        if let Some((location, bytes, how)) = self.in_flight.pop() {
            // Nobody is listening for the answer any more.
            let _ = self.put(&location, bytes, how);
        }
    }

    /// Unsynced files vanish or come back empty, and the latest deletions are undone.
    pub fn lose_power(&mut self) {
        self.boot += 1;
        self.in_flight.clear();
        let journalled = self.clock.random() as usize % (self.unsynced_deletes.len() + 1);
        for (location, file) in self.unsynced_deletes.drain(..).skip(journalled) {
            self.files.entry(location).or_insert(file);
        }
        let clock = &self.clock;
        self.files.retain(|_, file| {
            if !file.synced {
                file.bytes.clear();
            }
            file.synced || clock.random().is_multiple_of(2)
        });
    }
}

/// The number of a file that writers race to create: Iceberg's `vN.metadata.json`, or the `N.json` of
/// a Delta commit or a Hudi decision.
pub fn version_number(location: &Location) -> Option<u64> {
    let stem = location.name().strip_suffix(".json")?;
    stem.trim_start_matches('v').trim_end_matches(".metadata").parse().ok()
}

/// Whether the table is in a new state once this file exists.
fn is_commit(location: &Location) -> bool {
    version_number(location).is_some() || location.name().ends_with("commit")
}

fn object(location: &Location, file: &SimulatedFile) -> ObjectInfo {
    ObjectInfo {
        location: location.clone(),
        size: file.bytes.len() as u64,
        modified_ms: file.modified_ms,
        etag: None,
    }
}
