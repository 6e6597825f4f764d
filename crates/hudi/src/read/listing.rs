//! The base and log files in each partition, from listing the table's directories.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::{DirectoryListing, FileStamp, Location};

use crate::actions::CleanPlan;
use crate::timeline::{Timeline, is_instant};

/// Far above any real partitioning; it stops a cycle of links.
const MAX_DEPTH: usize = 32;
pub const PARTITION_MARKER: &str = ".hoodie_partition_metadata";

/// A partition's data files, by name.
pub type PartitionFiles = BTreeMap<Box<str>, FileStamp>;

/// Partitions by their path beneath the table.
#[derive(Clone, Default)]
pub struct ListedPartitions(pub BTreeMap<String, Arc<PartitionFiles>>);

/// What a data file's name says.
#[derive(Debug, PartialEq, Eq)]
pub struct DataFileName<'a> {
    pub group: &'a str,
    pub instant: &'a str,
    /// Three numbers that tell apart the tasks, or the attempts, that write one file.
    pub token: &'a str,
    /// For a log, its version. With the token, that orders it among those of its instant.
    pub log: Option<u64>,
}

impl<'a> DataFileName<'a> {
    /// Reads `GROUP_TOKEN_INSTANT.FORMAT` or `.GROUP_INSTANT.log.VERSION_TOKEN`.
    pub fn parse(name: &'a str) -> Option<Self> {
        let Some(hidden) = name.strip_prefix('.') else {
            let (stem, format) = name.split_once('.')?;
            let ((group, rest), (_, instant)) = (stem.split_once('_')?, stem.rsplit_once('_')?);
            let token = rest.split('_').next()?;
            let known = ["parquet", "orc", "hfile", "lance"].contains(&format);
            return (known && is_instant(instant)).then_some(Self {
                group,
                instant,
                token,
                log: None,
            });
        };
        let (stem, order) = hidden.split_once(".log.")?;
        let (group, instant) = stem.rsplit_once('_')?;
        let (version, token) = order.split_once('_').unwrap_or((order, ""));
        // A suffix marks change data (`.cdc`) or a checksum (`.crc`).
        let plain = token.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let log = Some(version.parse().ok()?);
        (plain && is_instant(instant)).then_some(Self { group, instant, token, log })
    }

    /// If tarnfs wrote the file, the instant of that write. See [`own_token`].
    pub fn own_instant(&self) -> Option<String> {
        let (day, time) = self.token.split_once('-')?.1.split_once('-')?;
        (day.len() == 8 && time.len() == 9).then(|| [day, time].concat())
    }
}

/// The token of tarnfs's files: a number for the attempt, and then the write's instant as a day and
/// a time. Before Hudi 1.0 nothing else in a log's name tells which write it belongs to.
pub fn own_token(attempt: u32, instant: &str) -> String {
    let (day, time) = instant.split_at_checked(8).unwrap_or_default();
    format!("{attempt}-{day}-{time:.9}")
}

impl ListedPartitions {
    /// Lists the whole table. `named` are partitions that commits wrote to.
    pub fn list(env: &Env, root: &Location, named: &BTreeSet<&str>) -> Result<Self> {
        let mut partitions = Self::default();
        let mut paths = vec![String::new()];
        for _ in 0..MAX_DEPTH {
            let list = |path: String| {
                let listing = env.store.list(&root.join(&path))?;
                let marked = listing
                    .files
                    .iter()
                    .any(|file| file.location.name().starts_with(PARTITION_MARKER));
                let files = (marked || named.contains(path.as_str())).then(|| data_files(&listing));
                Ok((path, files, listing.directories))
            };
            for (path, files, directories) in env.parallel_io(std::mem::take(&mut paths), list)? {
                let another_table = directories.iter().any(|name| name == ".hoodie");
                if another_table && !path.is_empty() {
                    continue;
                }
                let children = directories.iter().filter(|name| *name != ".hoodie");
                let prefix = if path.is_empty() { String::new() } else { format!("{path}/") };
                paths.extend(children.map(|name| format!("{prefix}{name}")));
                partitions.0.extend(files.map(|files| (path, files)));
            }
            if paths.is_empty() {
                return Ok(partitions);
            }
        }
        bail!(Limit, "its directories are over {MAX_DEPTH} levels deep")
    }

    /// Lists again only the partitions that new commits wrote to.
    pub fn relist(&self, env: &Env, root: &Location, named: &BTreeSet<&str>) -> Result<Self> {
        let list = |path: &str| {
            let directory = root.join(path);
            if directory.relative_to(root) != Some(path) {
                bail!(
                    Corrupt,
                    "a commit names the partition {path}, which is not a path in the table"
                );
            }
            Ok((path.to_owned(), data_files(&env.store.list(&directory)?)))
        };
        let mut partitions = self.clone();
        partitions.0.extend(env.parallel_io(named.iter().copied().collect(), list)?);
        Ok(partitions)
    }

    /// Every file's name, and what it says.
    pub fn names(&self) -> impl Iterator<Item = (&str, DataFileName<'_>)> {
        let names = self.0.values().flat_map(|files| files.keys());
        names.filter_map(|name| Some((&**name, DataFileName::parse(name)?)))
    }

    /// The files that are chosen by their partition and name.
    pub fn select(&self, root: &Location, is_chosen: impl Fn(&str, &str) -> bool) -> Vec<Location> {
        let files =
            self.0.iter().flat_map(|(path, files)| files.keys().map(move |name| (path, name)));
        files
            .filter(|(path, name)| is_chosen(path, name))
            .map(|(path, name)| root.join(path).join(name))
            .collect()
    }

    /// Forgets the files of writes that have not completed. If one does, its partitions are listed
    /// again. If it is rolled back, its files must not pass for archived ones later.
    pub fn forget_uncommitted(&mut self, timeline: &Timeline, logs_are_named_by_commit: bool) {
        let is_uncommitted = |name: &str| {
            DataFileName::parse(name).is_some_and(|name| match name.log {
                Some(_) if !logs_are_named_by_commit => {
                    name.own_instant().is_some_and(|it| timeline.rank(&it).is_none())
                }
                _ => timeline.rank(name.instant).is_none(),
            })
        };
        for files in
            self.0.values_mut().filter(|files| files.keys().any(|name| is_uncommitted(name)))
        {
            Arc::make_mut(files).retain(|name, _| !is_uncommitted(name));
        }
    }

    /// Forgets the files of a clean at once, since it removes them one by one.
    pub fn clean(&mut self, plan: &CleanPlan) {
        for (partition, name) in plan.files() {
            if let Some(files) = self.0.get_mut(partition) {
                Arc::make_mut(files).remove(name);
            }
        }
    }
}

fn data_files(listing: &DirectoryListing) -> Arc<PartitionFiles> {
    let data =
        listing.files.iter().filter(|file| DataFileName::parse(file.location.name()).is_some());
    Arc::new(data.map(|file| (file.location.name().into(), file.stamp())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_base_and_log_files_have_names() {
        let base = DataFileName { group: "f-0", instant: "20", token: "1-2-3", log: None };
        assert_eq!(DataFileName::parse("f-0_1-2-3_20.parquet"), Some(base));
        let log = DataFileName { group: "f-0", instant: "20", token: "1-2-3", log: Some(12) };
        assert_eq!(DataFileName::parse(".f-0_20.log.12_1-2-3"), Some(log));
        for other in [
            ".f-0_1-2-3_20.parquet.crc",
            "..f-0_20.log.1_1-2-3.crc",
            ".f-0_20.log.1_1-2-3.cdc",
            ".f-0_20.log.1_1-2-3-cdc",
            "f-0_1-2-3_20.parquet.tmp",
            ".hoodie_partition_metadata.parquet",
        ] {
            assert_eq!(DataFileName::parse(other), None, "{other}");
        }
    }
}
