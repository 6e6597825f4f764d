//! An Iceberg table reached by its path: the newest file in `metadata/` is the current version.
//!
//! Listing that directory costs as much as the table's history, so it is done once. After that,
//! versions are followed by number. This is sound because old versions are deleted in ascending
//! order: while the very file that we read as `vN` is still there, no later one has been deleted,
//! and the last of `vN+1`, `vN+2`, ... is the newest. If it is gone, the directory is listed again.

mod commit;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use iceberg::TableUpdate;
use parking_lot::Mutex;

pub use commit::ConditionalWrites;

use super::metadata_name::{self, hadoop_name, hadoop_number, is_gzip};
use super::{Pointer, Version};
use crate::env::Env;
use crate::error::{ErrorKind, Result, bail, err};
use crate::store::Location;

pub const HINT: &str = "version-hint.text";

/// Further behind than this, one listing is cheaper than a request for each version.
const MAX_STEPS: u64 = 16;
/// How often a remote table is asked the two further questions that catch a change of spelling.
const THOROUGH_EVERY_MS: i64 = 10_000;
/// A file chosen from a listing can be deleted before it is read, if writers are quick.
const MAX_LISTINGS: u32 = 5;

type Stamp = (u64, i64);

pub struct PathPointer {
    env: Arc<Env>,
    root: Location,
    conditional_writes: Arc<ConditionalWrites>,
    thorough_ms: AtomicI64,
    /// Candidates that proved older than another, so that a refresh need not read them again.
    beaten: Mutex<Vec<(Location, Stamp)>>,
}

impl PathPointer {
    pub fn new(env: Arc<Env>, root: Location, conditional_writes: Arc<ConditionalWrites>) -> Self {
        let thorough_ms = AtomicI64::new(env.clock.now_ms());
        Self { env, root, conditional_writes, thorough_ms, beaten: Mutex::default() }
    }

    fn directory(&self) -> Location {
        self.root.join("metadata")
    }

    fn file(&self, number: u64, gzip: bool) -> Location {
        self.directory().join(&hadoop_name(number, gzip))
    }

    fn read(&self, location: &Location) -> Result<Version> {
        self.env.check_named(location, &self.root)?;
        Version::read(&self.env, location)
    }

    fn stamp(&self, location: &Location) -> Result<Option<Stamp>> {
        Ok(if_found(self.env.store.head(location))?.map(|file| (file.size, file.modified_ms)))
    }

    fn still_stands(&self, version: &Version) -> Result<bool> {
        Ok(version.stamp.is_some() && self.stamp(&version.location)? == version.stamp)
    }

    /// The hinted number; 0 if the hint is missing or not a number.
    fn hint(&self) -> Result<u64> {
        let hint = if_found(self.env.store.get(&self.directory().join(HINT)))?.unwrap_or_default();
        Ok(str::from_utf8(&hint).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0))
    }

    /// The newest version, unless only a listing can tell.
    fn follow(&self, known: &Version, thorough: bool) -> Result<Option<Version>> {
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

    fn list_and_read(&self, known: Option<&Version>) -> Result<Version> {
        for _ in 0..MAX_LISTINGS {
            let files = self.env.store.list(&self.directory())?.files;
            let candidates = metadata_name::candidates(&files).into_iter();
            let mut candidates: Vec<_> = candidates
                .map(|file| (file.location.clone(), (file.size, file.modified_ms)))
                .collect();
            let is_known = |(location, stamp): &(Location, Stamp)| {
                known.filter(|known| known.location == *location && known.stamp == Some(*stamp))
            };
            let all = candidates.clone();
            if all.iter().any(|candidate| is_known(candidate).is_some()) {
                let beaten = self.beaten.lock();
                candidates.retain(|candidate| {
                    is_known(candidate).is_some() || !beaten.contains(candidate)
                });
            }
            let read = |candidate: &(Location, Stamp)| match is_known(candidate) {
                Some(known) => Ok(known.clone()),
                None => self.read(&candidate.0),
            };
            let versions = if_found(candidates.iter().map(read).collect::<Result<Vec<_>>>())?;
            let newest =
                versions.into_iter().flatten().max_by_key(|at| at.metadata.last_updated_ms());
            if let Some(newest) = newest {
                *self.beaten.lock() =
                    all.into_iter().filter(|(at, _)| *at != newest.location).collect();
                return Ok(newest);
            }
        }
        bail!(NotFound, "{} holds no Iceberg metadata file", self.directory())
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
        recorded == self.root
            || real(&recorded).is_some_and(|recorded| Some(recorded) == real(&self.root))
            || in_default_cluster(&recorded, &self.root)
            || in_default_cluster(&self.root, &recorded)
    }
}

impl Pointer for PathPointer {
    fn root(&self, _: &Version) -> Result<Location> {
        Ok(self.root.clone())
    }

    fn load(&self, known: Option<&Version>) -> Result<Version> {
        let Some(known) = known else { return self.list_and_read(None) };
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

    fn swap(&self, base: &Version, updates: Vec<TableUpdate>) -> Result<Version> {
        let number = hadoop_number(base.location.name()).filter(|_| self.read_only(base).is_none());
        let refusal = || {
            err!(ReadOnly, "the table is read-only: {}", self.read_only(base).unwrap_or_default())
        };
        self.commit(base, number.ok_or_else(refusal)? + 1, updates)
    }

    fn sync(&self) -> Result<()> {
        self.env.store.sync(&self.directory())
    }

    fn read_only(&self, version: &Version) -> Option<String> {
        let recorded = version.metadata.location();
        if !self.is_at_recorded_location(recorded) {
            let recorded = crate::store::redact(recorded);
            Some(format!(
                "it was moved or copied from {recorded}, and other engines would look for its files \
                 there; move it back, or make a table of its rows with `tarnfs create --from`"
            ))
        } else if hadoop_number(version.location.name()).is_none() {
            Some(
                "a catalog owns it, and would not see a commit made by path; pass --catalog"
                    .to_owned(),
            )
        } else {
            self.conditional_writes.refusal()
        }
    }
}

fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
