//! Committing by path: whoever creates `vN+1.metadata.json` wins.
//!
//! Creating it is not proof enough. The name may be free only because that version has come and
//! been deleted, or exists gzipped. So a commit is acknowledged only once the newest version is
//! seen to be ours or to descend from it.

use bytes::Bytes;
use iceberg::{TableCreation, TableUpdate};

use tarnfs_base::error::{Error, ErrorKind, Result, bail, err};
use tarnfs_base::store::{FileStamp, Location};

use super::{HINT, PathPointer};
use crate::metadata_name::{hadoop_number, is_gzip};
use crate::version::{COMMITTED_VERSION, KEEP_OLD};
use crate::{CommitStatus, MetadataPointer, MetadataVersion};
use tarnfs_base::error::if_found;

const CODEC: &str = "write.metadata.compression-codec";
/// Iceberg's default for [`KEEP_OLD`].
const DEFAULT_KEPT: u64 = 100;
/// A hint that took longer to write may have replaced a later writer's.
const SLOW_HINT_MS: i64 = 500;

impl PathPointer {
    pub fn create(&self, table: TableCreation) -> Result<()> {
        self.conditional_writes.require(&self.env, &self.directory())?;
        let first = self.named(1, MetadataVersion::create(&self.env, table, self.file(1, false))?);
        self.claim(&first).map_err(|error| match error.kind() {
            ErrorKind::Conflict => err!(AlreadyExists, "{} is already a table", self.root),
            _ => error,
        })?;
        self.env.store.put(&self.directory().join(HINT), Bytes::from_static(b"1"))
    }

    pub(super) fn commit(
        &self,
        base: &MetadataVersion,
        number: u64,
        updates: Vec<TableUpdate>,
    ) -> Result<MetadataVersion> {
        self.conditional_writes.require(&self.env, &self.directory())?;
        let marked = updates.iter().cloned().chain(self.mark(base, number, &updates)).collect();
        let mut next = self.named(number, base.apply(&self.env, marked, base.location.clone())?);
        if !self.still_stands(base)? {
            bail!(Conflict, "version {} has been superseded", number - 1);
        }
        self.claim(&next)?;
        let confirmed = self.confirm(base, &mut next, number, &updates);
        if !confirmed.map_err(|error| in_doubt(&error))? {
            // Nobody reads a version that is not the highest, so failing to remove it is harmless.
            let _ = self.env.store.delete(&next.location);
            bail!(Conflict, "the table has moved past version {number}");
        }
        let is_marked =
            |at: &MetadataVersion| at.metadata.properties().contains_key(COMMITTED_VERSION);
        if is_marked(&next) && !is_marked(base) {
            *self.first_marked.lock() = Some((next.metadata.uuid(), next.location.clone()));
        }
        // The commit stands. The next one repairs the hint and deletes what this one did not.
        if let Err(error) = self.write_hint(number).and_then(|()| self.delete_old(&next, number)) {
            tracing::warn!("tidying up after a commit: {error}");
        }
        Ok(next)
    }

    /// Spells the name as the table's other writers will, so that they race for the same one.
    pub(super) fn named(&self, number: u64, version: MetadataVersion) -> MetadataVersion {
        let codec = version.metadata.properties().get(CODEC);
        let gzip = codec.is_some_and(|codec| codec.eq_ignore_ascii_case("gzip"));
        MetadataVersion { location: self.file(number, gzip), ..version }
    }

    /// Creates a version's file.
    pub(super) fn claim(&self, version: &MetadataVersion) -> Result<()> {
        let bytes = version.encode()?;
        let Err(error) = self.env.store.put_new(&version.location, bytes.clone()) else {
            return Ok(());
        };
        let stored =
            if_found(self.env.store.get(&version.location)).map_err(|_| in_doubt(&error))?;
        match (stored, error.kind()) {
            // The reply was lost, and perhaps a retry then met our own file. Or the file was
            // linked, and it was the sync of its directory that failed.
            (Some(stored), ErrorKind::AlreadyExists | ErrorKind::Io) if stored == bytes => {
                self.sync().map_err(|error| in_doubt(&error))
            }
            (Some(stored), _) if stored != bytes => {
                bail!(Conflict, "another writer created {}", version.location)
            }
            (
                None,
                ErrorKind::NoSpace | ErrorKind::Denied | ErrorKind::ReadOnly | ErrorKind::Limit,
            ) => Err(error),
            _ => Err(in_doubt(&error)),
        }
    }

    /// Whether the newest version is `next` or descends from it.
    fn confirm(
        &self,
        base: &MetadataVersion,
        next: &mut MetadataVersion,
        number: u64,
        updates: &[TableUpdate],
    ) -> Result<bool> {
        let twin = self.file(number, !is_gzip(next.location.name()));
        let asked = vec![Some(&next.location), Some(&base.location), Some(&twin), None];
        let ask = |file: Option<&Location>| match file {
            Some(file) => self.stamp(file),
            None => Ok((self.hint()? > number).then(FileStamp::default)),
        };
        let answers = match self.root.local() {
            Some(_) => asked.into_iter().map(ask).collect(),
            None => self.env.parallel_io(asked, ask),
        }?;
        next.stamp = answers[0];
        if answers[1..] == [base.stamp, None, None] {
            return Ok(true);
        }
        let newest = self.list_and_read(Some(next))?;
        if newest.location == next.location {
            // Only a later commit deletes our base. So if it is gone, the table has been moved or
            // purged, and our file is alone in its old place.
            return Ok(answers[1].is_some());
        }
        let landed = match newest.landing(&self.env, base, updates) {
            CommitStatus::Landed => true,
            CommitStatus::Lost => false,
            CommitStatus::NotYet | CommitStatus::Unknown => {
                self.has_heir(base, next, number, updates)?
            }
        };
        // By now its name may be a late writer's, so the next refresh must not follow from it.
        next.stamp = None;
        Ok(landed)
    }

    /// Asks the version after ours, when the newest no longer remembers.
    fn has_heir(
        &self,
        base: &MetadataVersion,
        next: &MetadataVersion,
        number: u64,
        updates: &[TableUpdate],
    ) -> Result<bool> {
        for gzip in [false, true] {
            if let Some(heir) = if_found(self.read(&self.file(number + 1, gzip)))? {
                let parent_ms =
                    heir.metadata.metadata_log().last().map(|parent| parent.timestamp_ms);
                return match heir.landing(&self.env, base, updates) {
                    CommitStatus::Landed => Ok(true),
                    CommitStatus::Lost => Ok(false),
                    _ if parent_ms != Some(next.metadata.last_updated_ms()) => Ok(false),
                    _ if self.still_stands(base)? => Ok(true),
                    _ => bail!(Io, "version {} may follow ours or another's", number + 1),
                };
            }
        }
        // Ours would have been deleted before its heir, had it been the first of its name.
        if self.still_stands(next)? {
            Ok(false)
        } else {
            bail!(Io, "version {number} is already gone")
        }
    }

    /// tarnfs can do without the hint, but other engines need it to name a version that exists.
    pub(super) fn write_hint(&self, number: u64) -> Result<()> {
        let (store, hint) = (&self.env.store, self.directory().join(HINT));
        let started_ms = self.env.clock.now_ms();
        store.put_hint(&hint, number.to_string().into())?;
        store.delete_checksum(&hint)?;
        let may_be_late =
            self.root.local().is_some() || self.env.clock.now_ms() - started_ms > SLOW_HINT_MS;
        if may_be_late && !self.is_last(number)? {
            let files = store.list(&self.directory())?.files;
            let highest = files.iter().filter_map(|file| hadoop_number(file.location.name())).max();
            store.put_hint(&hint, highest.unwrap_or(number).to_string().into())?;
        }
        Ok(())
    }

    fn is_last(&self, number: u64) -> Result<bool> {
        Ok(!self.exists(number + 1)? && self.exists(number)?)
    }

    fn exists(&self, number: u64) -> Result<bool> {
        let store = &self.env.store;
        Ok(store.exists(&self.file(number, false))? || store.exists(&self.file(number, true))?)
    }

    /// Deletes the versions that the table no longer keeps, oldest first.
    fn delete_old(&self, newest: &MetadataVersion, number: u64) -> Result<()> {
        let properties = newest.metadata.properties();
        let kept =
            properties.get(KEEP_OLD).and_then(|count| count.parse().ok()).unwrap_or(DEFAULT_KEPT);
        let last_old = number.saturating_sub(kept.max(1)).saturating_sub(1);
        if !newest.deletes_old() || last_old == 0 {
            return Ok(());
        }
        let gzip = is_gzip(newest.location.name());
        let mut logged = newest.metadata.metadata_log().iter();
        let one_spelling = logged.all(|older| is_gzip(&older.metadata_file) == gzip);
        if one_spelling && !self.env.store.exists(&self.file(last_old - 1, gzip))? {
            return self.env.store.delete(&self.file(last_old, gzip));
        }
        let files = self.env.store.list(&self.directory())?.files;
        let numbered = files
            .iter()
            .filter_map(|file| Some((hadoop_number(file.location.name())?, &file.location)));
        let mut old: Vec<_> = numbered.filter(|(number, _)| *number <= last_old).collect();
        old.sort_unstable();
        old.into_iter().try_for_each(|(_, location)| self.env.store.delete(location))
    }
}

fn in_doubt(error: &Error) -> Error {
    err!(OutcomeUnknown, "the commit may or may not have landed: {error}")
}
