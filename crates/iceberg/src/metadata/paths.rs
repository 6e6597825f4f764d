//! Paths as metadata records them, and where the files really are.

use bytes::Bytes;
use iceberg::spec::{PartitionSpec, Struct, TableMetadata};

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::store::Location;

use crate::IcebergTable;

/// The part of a file that [`fetch`] caches.
pub(crate) const WHOLE: &str = "whole";
/// Keeps a partition directory's name well under a filesystem's 255 bytes.
const NAME_PART_CHARACTERS: usize = 100;

/// A recorded path less its scheme. Engines spell one file `s3://` or `s3a://`, `file:/` or
/// `file:///`, and with or without the name of its HDFS cluster.
#[derive(Clone, Copy)]
pub(crate) struct RecordedPath<'a> {
    authority: &'a str,
    pub path: &'a str,
}

impl<'a> RecordedPath<'a> {
    pub fn new(text: &'a str) -> Self {
        let rest = match text.split_once(':') {
            Some((scheme, rest)) if !scheme.contains('/') && rest.starts_with('/') => rest,
            _ => return Self { authority: "", path: text.trim_start_matches("./") },
        };
        let Some(rest) = rest.strip_prefix("//") else { return Self { authority: "", path: rest } };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        Self { authority, path }
    }

    fn shares_store(self, other: Self) -> bool {
        self.authority == other.authority || self.authority.is_empty() || other.authority.is_empty()
    }

    pub fn is(self, other: Self) -> bool {
        self.path == other.path && self.shares_store(other)
    }

    /// False only if no path between the bounds is a spelling of this one.
    pub fn may_lie_between(self, lower: &str, upper: &str) -> bool {
        let (low, high) = (RecordedPath::new(lower).path, RecordedPath::new(upper).path);
        // A bound cut short before its path begins says nothing of the paths.
        let comparable = [low, high].iter().all(|path| path.len() > 1 && path.starts_with('/'))
            && lower.strip_suffix(low) == upper.strip_suffix(high);
        !comparable || (low..=high).contains(&self.path)
    }

    fn beneath(self, directory: Self) -> Option<&'a str> {
        let rest = self.path.strip_prefix(directory.path)?.strip_prefix('/')?;
        self.shares_store(directory).then(|| rest.trim_start_matches('/'))
    }
}

impl IcebergTable {
    /// Where a file that metadata names really is, if the table may name it.
    pub fn resolve(&self, recorded: &str) -> Result<Location> {
        self.env.store.note_spelling(recorded);
        let location = self.locate(recorded)?;
        self.check_named(&location).map(|()| location)
    }

    /// The place that a recorded path stands for. A copied table's paths lead into the copy.
    pub(crate) fn locate(&self, recorded: &str) -> Result<Location> {
        let mut roots = [self.metadata().location()].into_iter().chain(self.written_at.as_deref());
        let inside =
            roots.find_map(|root| RecordedPath::new(recorded).beneath(RecordedPath::new(root)));
        inside.map_or_else(|| Location::parse(recorded), |rest| Ok(self.root.join(rest)))
    }

    /// How metadata should spell a location: as it spells the table's own.
    pub fn recorded(&self, location: &Location) -> String {
        match location.relative_to(&self.root) {
            Some(rest) => format!("{}/{rest}", self.metadata().location()),
            None => self.recorded_outside(location),
        }
    }

    /// The directory levels of a partition's new files.
    pub(crate) fn partition_path(&self, spec: &PartitionSpec, partition: &Struct) -> String {
        // Nobody reads values back from these names, and engines disagree about escapes in them.
        let plain = |text: &str| -> String {
            let safe =
                |c: char| if c.is_ascii_alphanumeric() || "-.".contains(c) { c } else { '_' };
            text.chars().take(NAME_PART_CHARACTERS).map(safe).collect()
        };
        let levels = self.spell_partition(spec, partition).unwrap_or_default().into_iter();
        let level = |(field, value): (String, Option<String>)| {
            format!("{}={}/", plain(&field), plain(value.as_deref().unwrap_or("null")))
        };
        levels.map(level).collect()
    }

    pub(crate) fn metadata_location(&self, name: &str) -> Location {
        self.root.join("metadata").join(name)
    }
}

/// Where a copied table's files were written, if its recorded location was since changed and its
/// manifests were not. The copy holding the current manifest list is the proof.
pub(crate) fn written_at(
    env: &Env,
    metadata: &TableMetadata,
    root: &Location,
) -> Result<Option<String>> {
    let list = metadata.current_snapshot().map(|snapshot| snapshot.manifest_list());
    let location = RecordedPath::new(metadata.location());
    let elsewhere = list.filter(|list| RecordedPath::new(list).beneath(location).is_none());
    let Some((directory, name)) = elsewhere.and_then(|list| list.rsplit_once("/metadata/")) else {
        return Ok(None);
    };
    // It is the same directory if it differs only by a doubled slash, or in Azure by its scheme.
    if Location::parse(directory).is_ok_and(|directory| directory.is_same_place(root)) {
        return Ok(None);
    }
    Ok(env.store.exists(&root.join("metadata").join(name))?.then(|| directory.to_owned()))
}

/// Reads a whole file that never changes, through the disk cache if it is remote.
pub(crate) fn fetch(env: &Env, location: &Location) -> Result<Bytes> {
    cached(env, location, WHOLE, || env.store.get(location))
}

/// Decodes what [`fetch`] gives. A file that was cached while it was damaged may since have been
/// restored, so damage is confirmed from the store.
pub(crate) fn decode<T>(
    env: &Env,
    location: &Location,
    decode: impl Fn(Bytes) -> Result<T>,
) -> Result<T> {
    match decode(fetch(env, location)?) {
        Err(error) if error.kind() == ErrorKind::Corrupt && location.local().is_none() => {
            decode(env.store.get(location)?)
        }
        decoded => decoded,
    }
}

/// Reads part of a file that never changes, through the disk cache if it is remote.
pub(crate) fn cached(
    env: &Env,
    location: &Location,
    part: &str,
    read: impl FnOnce() -> Result<Bytes>,
) -> Result<Bytes> {
    match location.local() {
        Some(_) => read(),
        None => env.cache.block(&format!("iceberg\0{location}\0{part}"), read),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_file_match_and_other_stores_do_not() {
        let same = |a, b| RecordedPath::new(a).is(RecordedPath::new(b));
        assert!(same("s3://b/t/f", "s3a://b/t/f"));
        assert!(same("file:/t/f", "file:///t/f"));
        assert!(same("hdfs://nn:8020/t/f", "/t/f"));
        assert!(same("/t/at=12:/f", "file:/t/at=12:/f"));
        assert!(!same("s3://b/t/f", "s3://c/t/f"));
    }

    #[test]
    fn a_sibling_with_a_longer_name_is_not_beneath_the_table() {
        let beneath = |path| RecordedPath::new(path).beneath(RecordedPath::new("s3://b/t"));
        assert_eq!(beneath("s3a://b/t/data/f"), Some("data/f"));
        assert_eq!(beneath("s3://b/t2/data/f"), None);
    }

    #[test]
    fn truncated_path_bounds_never_exclude_a_file() {
        let path = RecordedPath::new("/t/m");
        assert!(path.may_lie_between("hdfs://localhost", "hdfs://localhosu"));
        assert!(path.may_lie_between("hdfs://a/z", "hdfs://b/a"));
        assert!(path.may_lie_between("hdfs://nn/t/a", "hdfs://nn/t/z"));
        assert!(!path.may_lie_between("hdfs://nn/t/n", "hdfs://nn/t/z"));
    }
}
