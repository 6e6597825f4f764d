//! An Iceberg table reached by its path: the newest file in `metadata/` is the current version.
//!
//! Listing that directory costs as much as the table's history, so it is done once. After that,
//! versions are followed by number. This is sound because old versions are deleted in ascending
//! order: while the very file that we read as `vN` is still there, no later one has been deleted,
//! and the last of `vN+1`, `vN+2`, ... is the newest. If it is gone, the directory is listed again.

mod commit;
mod newest;
mod other_engines;
mod replace;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use iceberg::TableUpdate;
use parking_lot::Mutex;
use uuid::Uuid;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, err};
use tarnfs_base::store::{ConditionalWrites, FileStamp, Location};

pub use other_engines::WRITERS_TAKE_TURNS;
use tarnfs_base::error::if_found;

use crate::metadata_name::{hadoop_name, hadoop_number, is_gzip};
use crate::{MetadataPointer, MetadataVersion};

pub const HINT: &str = "version-hint.text";

/// Further behind than this, one listing is cheaper than a request for each version.
const MAX_STEPS: u64 = 16;
/// How often a remote table is asked the two further questions that catch a change of spelling.
const THOROUGH_EVERY_MS: i64 = 10_000;

pub struct PathPointer {
    env: Arc<Env>,
    root: Location,
    conditional_writes: Arc<ConditionalWrites>,
    thorough_ms: AtomicI64,
    last_listing: Mutex<newest::LastListing>,
    /// The table and the metadata file in which this process made tarnfs's first snapshot.
    first_marked: Mutex<Option<(Uuid, Location)>>,
}

impl PathPointer {
    pub fn new(env: Arc<Env>, root: Location, conditional_writes: Arc<ConditionalWrites>) -> Self {
        let thorough_ms = AtomicI64::new(env.clock.now_ms());
        let (last_listing, first_marked) = Default::default();
        Self { env, root, conditional_writes, thorough_ms, last_listing, first_marked }
    }

    fn directory(&self) -> Location {
        self.root.join("metadata")
    }

    fn file(&self, number: u64, gzip: bool) -> Location {
        self.directory().join(&hadoop_name(number, gzip))
    }

    fn read(&self, location: &Location) -> Result<MetadataVersion> {
        self.env.check_named(location, &self.root)?;
        MetadataVersion::read(&self.env, location)
    }

    fn stamp(&self, location: &Location) -> Result<Option<FileStamp>> {
        Ok(if_found(self.env.store.head(location))?.map(|file| file.stamp()))
    }

    fn still_stands(&self, version: &MetadataVersion) -> Result<bool> {
        Ok(version.stamp.is_some() && self.stamp(&version.location)? == version.stamp)
    }

    /// Empty if there is no hint.
    fn hint_text(&self) -> Result<String> {
        let hint = if_found(self.env.store.get(&self.directory().join(HINT)))?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&hint).trim().to_owned())
    }

    /// The hinted number; 0 if the hint is missing or not a number.
    fn hint(&self) -> Result<u64> {
        Ok(self.hint_text()?.parse().unwrap_or(0))
    }

    /// The newest version, unless only a listing can tell.
    fn follow(&self, known: &MetadataVersion, thorough: bool) -> Result<Option<MetadataVersion>> {
        let Some(first) = hadoop_number(known.location.name()) else { return Ok(None) };
        let gzip = is_gzip(known.location.name());
        // Read first, since it may move on. It guards against a writer that deletes out of order.
        let hinted = if thorough { self.hint()? } else { 0 };
        let mut last = first;
        while self.env.store.exists(&self.file(last + 1, gzip))? {
            last += 1;
            if last - first > MAX_STEPS || self.env.store.exists(&self.file(last, !gzip))? {
                return Ok(None);
            }
        }
        if hinted > last || (thorough && self.env.store.exists(&self.file(last + 1, !gzip))?) {
            return Ok(None);
        }
        let newest = match last == first {
            true => Some(known.clone()),
            false => if_found(self.read(&self.file(last, gzip)))?,
        };
        Ok(if self.still_stands(known)? { newest } else { None })
    }

    fn is_at_recorded_location(&self, recorded: &str) -> bool {
        // A relative location says nothing of where the table was written.
        let is_absolute = recorded.starts_with('/') || recorded.contains(":/");
        let Some(recorded) = Location::parse(recorded).ok().filter(|_| is_absolute) else {
            return false;
        };
        let real = |location: &Location| location.local()?.canonicalize().ok();
        let in_default_cluster = |one: &Location, other: &Location| {
            one.split().0 == "hdfs://"
                && other.scheme() == "hdfs"
                && one.split().1 == other.split().1
        };
        recorded.is_same_place(&self.root)
            || real(&recorded).is_some_and(|recorded| Some(recorded) == real(&self.root))
            || in_default_cluster(&recorded, &self.root)
            || in_default_cluster(&self.root, &recorded)
    }
}

impl MetadataPointer for PathPointer {
    fn root(&self, _: &MetadataVersion) -> Result<Location> {
        Ok(self.root.clone())
    }

    fn load(&self, known: Option<&MetadataVersion>) -> Result<MetadataVersion> {
        // Only a listing shows that a fork has gone.
        let Some(known) = known.filter(|_| self.last_listing.lock().fork.is_none()) else {
            return self.list_and_read(known);
        };
        let now_ms = self.env.clock.now_ms();
        let is_due = now_ms - self.thorough_ms.load(Ordering::Relaxed) >= THOROUGH_EVERY_MS;
        if is_due {
            self.thorough_ms.store(now_ms, Ordering::Relaxed);
        }
        match self.follow(known, is_due || self.root.local().is_some())? {
            Some(newest) => Ok(newest),
            None => self.list_and_read(Some(known)),
        }
    }

    fn swap(&self, base: &MetadataVersion, updates: Vec<TableUpdate>) -> Result<MetadataVersion> {
        let number = hadoop_number(base.location.name()).filter(|_| self.read_only(base).is_none());
        let refusal = || {
            err!(ReadOnly, "the table is read-only: {}", self.read_only(base).unwrap_or_default())
        };
        self.commit(base, number.ok_or_else(refusal)? + 1, updates)
    }

    fn sync(&self) -> Result<()> {
        self.env.store.sync(&self.directory())
    }

    fn read_only(&self, version: &MetadataVersion) -> Option<String> {
        let recorded = version.metadata.location();
        if !self.is_at_recorded_location(recorded) {
            let recorded = tarnfs_base::store::redact(recorded);
            Some(format!(
                "it was moved or copied from {recorded}, and other engines would look for its files \
                 there; `tarnfs relocate` makes it writable where it now is"
            ))
        } else if hadoop_number(version.location.name()).is_none() {
            Some(
                "a catalog owns it, and would not see a commit made by path; pass --catalog"
                    .to_owned(),
            )
        } else if let Some(fork) = &self.last_listing.lock().fork {
            Some(format!(
                "it was registered in a catalog, whose table ({}) uses the same files; pass --catalog",
                fork.name()
            ))
        } else {
            self.conditional_writes.refusal()
        }
    }

    fn is_in_place(&self, version: &MetadataVersion) -> bool {
        self.is_at_recorded_location(version.metadata.location())
    }

    fn check_may_replace(&self) -> Result<()> {
        Ok(())
    }

    fn replace(&self, base: &MetadataVersion, json: serde_json::Value) -> Result<()> {
        self.commit_whole(base, json)
    }

    fn refuses_drops(&self, version: &MetadataVersion) -> Option<String> {
        self.overwrite_risk(version)
    }

    fn look_for_forks(&self, version: &MetadataVersion) -> Result<()> {
        self.list_and_read(Some(version)).map(drop)
    }
}
