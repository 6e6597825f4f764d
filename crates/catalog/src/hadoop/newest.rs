//! Chooses a table's current metadata file from a listing of `metadata/`.
//!
//! In the Hadoop layout the highest number is current. A catalog's writers instead create
//! `NNNNN-uuid.metadata.json` first and ask the catalog afterwards, so the directory may also hold
//! files that lost their race. Those are told apart by what the files say of each other. Where
//! nothing tells, the table is not opened.

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::{FileStamp, Location};

use super::PathPointer;
use crate::MetadataVersion;
use crate::metadata_name::{self, catalog_number, hadoop_number};
use tarnfs_base::error::if_found;

/// A file chosen from a listing can be deleted before it is read, if writers are quick.
const MAX_LISTINGS: u32 = 5;
/// For this long, a race is expected to end with the loser's retry or the removal of its file.
const RACE_MS: i64 = 10_000;

/// What the last listing showed, so that a refresh need not read those files again.
#[derive(Default)]
pub(super) struct LastListing {
    /// The candidates that were not current.
    superseded: Vec<(Location, FileStamp)>,
    /// A catalog's metadata file that continues this table apart from its Hadoop versions.
    pub fork: Option<Location>,
}

impl PathPointer {
    pub(super) fn list_and_read(&self, known: Option<&MetadataVersion>) -> Result<MetadataVersion> {
        for _ in 0..MAX_LISTINGS {
            let files = self.env.store.list(&self.directory())?.files;
            let all: Vec<_> = metadata_name::candidates(&files)
                .into_iter()
                .map(|file| (file.location.clone(), file.stamp()))
                .collect();
            let is_known = |(location, stamp): &(Location, FileStamp)| {
                known.filter(|known| known.location == *location && known.stamp == Some(*stamp))
            };
            let mut unsettled = all.clone();
            if all.iter().any(|candidate| is_known(candidate).is_some()) {
                let last = self.last_listing.lock();
                unsettled.retain(|candidate| {
                    is_known(candidate).is_some() || !last.superseded.contains(candidate)
                });
            }
            let read = |candidate: &(Location, FileStamp)| match is_known(candidate) {
                Some(known) => Ok(known.clone()),
                None => self.read(&candidate.0),
            };
            let versions = if_found(unsettled.iter().map(read).collect::<Result<Vec<_>>>())?;
            let versions = versions.unwrap_or_default();
            let possible =
                versions.iter().filter(|one| !versions.iter().any(|other| rules_out(other, one)));
            let Some(latest) = possible.clone().max_by_key(|at| at.metadata.last_updated_ms())
            else {
                continue;
            };
            let rivals: Vec<_> = possible.filter(|other| are_rivals(latest, other)).collect();
            let current = match &rivals[..] {
                [] | [_] => latest,
                rivals => match self.winner(rivals)? {
                    Some(winner) => winner,
                    None => return self.undecided(rivals, known),
                },
            };
            let fork = versions.iter().find(|other| is_fork(other, current));
            let mut last = self.last_listing.lock();
            let earlier = last.fork.take().filter(|fork| all.iter().any(|(at, _)| at == fork));
            last.fork = fork.map(|fork| fork.location.clone()).or(earlier);
            last.superseded = all.into_iter().filter(|(at, _)| *at != current.location).collect();
            return Ok(current.clone());
        }
        bail!(NotFound, "{} holds no Iceberg metadata file", self.directory())
    }

    /// The rival that the hint names, or the only one whose manifest list is still stored: a
    /// writer that gives up deletes its list.
    fn winner<'a>(&self, rivals: &[&'a MetadataVersion]) -> Result<Option<&'a MetadataVersion>> {
        let hint = self.hint_text()?;
        let is_hinted = |name: &str| name == hint || name.starts_with(&format!("{hint}."));
        if let Some(hinted) = rivals.iter().find(|rival| is_hinted(rival.location.name())) {
            return Ok(Some(hinted));
        }
        let mut whole = Vec::new();
        for rival in rivals {
            let list = rival.metadata.current_snapshot().map(|current| current.manifest_list());
            let beside = list.and_then(|list| Some(list.rsplit_once("/metadata/")?.1));
            if beside
                .map_or(Ok(true), |name| self.env.store.exists(&self.directory().join(name)))?
            {
                whole.push(*rival);
            }
        }
        Ok(whole.pop().filter(|_| whole.is_empty()))
    }

    /// Stays at the version before a race that may still be under way, and otherwise fails.
    fn undecided(
        &self,
        rivals: &[&MetadataVersion],
        known: Option<&MetadataVersion>,
    ) -> Result<MetadataVersion> {
        let since_ms = self.env.clock.now_ms() - RACE_MS;
        let is_recent =
            rivals.iter().any(|at| at.stamp.is_some_and(|it| it.modified_ms > since_ms));
        let before = known.filter(|known| rivals.iter().all(|at| at.location != known.location));
        if let Some(before) = before.filter(|_| is_recent) {
            return Ok(before.clone());
        }
        let names: Vec<_> = rivals.iter().map(|rival| rival.location.name()).collect();
        bail!(
            Unsupported,
            "{} raced to be the table's current version, and only its catalog knows which was \
             committed; pass --catalog, or write that one's name in {}",
            names.join(" and "),
            self.directory().join(super::HINT)
        )
    }
}

fn number(version: &MetadataVersion) -> Option<u64> {
    catalog_number(version.location.name())
}

fn is_same_table(one: &MetadataVersion, other: &MetadataVersion) -> bool {
    one.metadata.uuid() == other.metadata.uuid()
}

/// The names of the metadata files that a version descends from, oldest first.
fn ancestors(version: &MetadataVersion) -> impl Iterator<Item = &str> {
    let log = version.metadata.metadata_log().iter();
    log.filter_map(|entry| entry.metadata_file.rsplit('/').next())
}

/// Whether `later` shows that `version` is not current, whichever was written last.
fn rules_out(later: &MetadataVersion, version: &MetadataVersion) -> bool {
    let descends_from = |name: &str| ancestors(later).any(|ancestor| ancestor == name);
    if !is_same_table(later, version) || number(version).is_none() {
        return false;
    }
    if number(later) <= number(version) {
        return later.location != version.location && descends_from(version.location.name());
    }
    // A lower number is current only if the table was registered again at an earlier file and has
    // gone on from there. Its parent is then not the one that `later` knows under that number.
    let parent = ancestors(version).last();
    let shares_number = |name: &str| catalog_number(name) == parent.and_then(catalog_number);
    match parent {
        Some(parent) if ancestors(later).any(shares_number) => descends_from(parent),
        _ => later.metadata.last_sequence_number() >= version.metadata.last_sequence_number(),
    }
}

/// Whether two files claim one number. Some catalogs number every file 0, which claims nothing.
fn are_rivals(one: &MetadataVersion, other: &MetadataVersion) -> bool {
    is_same_table(one, other) && number(one) > Some(0) && number(one) == number(other)
}

/// Whether a catalog was given one of this table's Hadoop versions, and has committed to it since.
fn is_fork(other: &MetadataVersion, current: &MetadataVersion) -> bool {
    is_same_table(other, current)
        && number(other).is_some()
        && ancestors(other).any(|name| hadoop_number(name).is_some())
        && ancestors(current).all(|name| name != other.location.name())
}
