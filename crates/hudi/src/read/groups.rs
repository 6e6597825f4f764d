//! File groups: every version of one set of keys, and which files a snapshot needs of them.
//!
//! A group's files come from the listing and from the commits, so a file that a commit names and
//! the cleaner removed is still known, with no stamp. A snapshot that needs such a file is not whole.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use tarnfs_table::GroupId;

use tarnfs_base::store::FileStamp;

use super::listing::{DataFileName, ListedPartitions};
use super::strays::StrayFiles;
use crate::actions::{CommitMetadata, WriteStat, file_name};
use crate::timeline::Timeline;

/// The commits that a read sees.
#[derive(Clone, Debug)]
pub struct TimelinePoint {
    /// The rank of the last.
    pub last: usize,
    /// Instants that rank before it and had not completed yet.
    pub without: Vec<String>,
}

impl TimelinePoint {
    pub fn at(last: usize) -> Self {
        Self { last, without: Vec::new() }
    }

    pub fn sees(&self, instant: &str, rank: usize) -> bool {
        rank <= self.last && !self.without.iter().any(|other| other == instant)
    }
}

pub struct BaseFile {
    pub name: String,
    pub instant: String,
    pub rank: usize,
    /// `None` once it is gone.
    pub stamp: Option<FileStamp>,
}

pub struct LogFile {
    pub name: String,
    /// The instant in its name: its commit's or, before Hudi 1.0, its base file's.
    pub instant: String,
    /// A base file with a later instant than this holds its rows.
    pub completed: String,
    pub stamp: Option<FileStamp>,
    /// The active commits that name it, and how many bytes they wrote to it in all.
    pub commits: Vec<String>,
    pub committed_bytes: u64,
}

#[derive(Default)]
pub struct HudiFileGroup {
    pub id: GroupId,
    /// The committed ones, by instant.
    pub bases: Vec<BaseFile>,
    /// In the order in which they are merged.
    pub logs: Vec<LogFile>,
    /// The instant and rank of the commit that retired it.
    pub replaced: Option<(String, usize)>,
    /// For a group that a resize makes, that resize's instant, and its rank once it completes.
    made_by: Option<(String, Option<usize>)>,
}

/// What the listing and the commits say of one group.
#[derive(Default)]
struct GroupEvidence<'a> {
    listed: BTreeMap<&'a str, FileStamp>,
    /// Each file's name, with the instant of the commit that wrote it.
    written: Vec<(&'a str, &'a str, &'a WriteStat)>,
    replaced: Option<(String, usize)>,
}

/// `resizes` has the instant of the resize that makes a group, by the group's id.
pub fn gather(
    timeline: &Timeline,
    commits: &[Arc<CommitMetadata>],
    partitions: &ListedPartitions,
    strays: &StrayFiles,
    resizes: &HashMap<String, &str>,
) -> Vec<HudiFileGroup> {
    let mut groups = BTreeMap::<(&str, &str), GroupEvidence>::new();
    for (partition, files) in &partitions.0 {
        for (name, stamp) in files.iter() {
            if let Some(parsed) = DataFileName::parse(name).filter(|_| !strays.contains(name)) {
                groups.entry((partition, parsed.group)).or_default().listed.insert(name, *stamp);
            }
        }
    }
    for (rank, (write, commit)) in timeline.writes.iter().zip(commits).enumerate() {
        for (partition, written) in commit.written() {
            let name = file_name(written.path.as_deref().unwrap_or_default());
            // Hudi also lists, with no bytes, the logs that failed attempts of a task left.
            if let Some(parsed) =
                DataFileName::parse(name).filter(|_| written.total_write_bytes != Some(0))
            {
                let group = groups.entry((partition, parsed.group)).or_default();
                // Flink merges a checkpoint's flushes into one entry, whose path is only the last
                // log. Before Hudi 1.0 a log's name does not tell its commit, so it is surveyed.
                let is_own = |log: &&str| {
                    write.completed != write.instant
                        && *log != name
                        && DataFileName::parse(log).is_some_and(|log| log.instant == write.instant)
                };
                let others = written.log_files.iter().flatten().map(|log| file_name(log));
                for name in others.filter(is_own).chain([name]) {
                    group.written.push((name, &write.instant, written));
                }
            }
        }
        for (partition, id) in commit.replaced() {
            let group = groups.entry((partition, id)).or_default();
            group.replaced.get_or_insert((write.instant.clone(), rank));
        }
    }
    let mut partition = Arc::<str>::default();
    let group = |((path, id), evidence): ((&str, &str), GroupEvidence)| {
        if *partition != *path {
            partition = path.into();
        }
        let (bases, logs) = (evidence.bases(timeline), evidence.logs(timeline));
        let made_by =
            resizes.get(id).map(|instant| ((*instant).to_owned(), timeline.rank(instant)));
        HudiFileGroup {
            id: GroupId { partition: partition.clone(), id: id.into() },
            bases,
            logs,
            replaced: evidence.replaced,
            made_by,
        }
    };
    groups.into_iter().map(group).collect()
}

impl GroupEvidence<'_> {
    fn bases(&self, timeline: &Timeline) -> Vec<BaseFile> {
        let updated =
            self.written.iter().filter_map(|(_, _, written)| written.base_file.as_deref());
        let written = self.written.iter().map(|(name, ..)| *name);
        // Later names win. A retried task's stub is smaller than the file that was committed.
        let mut listed: Vec<_> = self.listed.iter().collect();
        listed.sort_by_key(|(_, stamp)| stamp.size);
        let listed = listed.into_iter().map(|(name, _)| *name);
        let names = listed.chain(updated.map(file_name)).chain(written);
        let bases = names.filter_map(|name| Some((DataFileName::parse(name)?, name)));
        let bases = bases.filter(|(parsed, _)| parsed.log.is_none());
        let mut bases: BTreeMap<_, _> =
            bases.map(|(parsed, name)| (parsed.instant, name)).collect();

        // The only trace of cleaned files from an archived commit is the commit that followed them.
        let logs = self.listed.keys().filter_map(|name| DataFileName::parse(name));
        let mut listed: Vec<_> = logs.map(|parsed| parsed.instant).collect();
        listed.sort_unstable();
        let followed =
            self.written.iter().filter_map(|(_, _, written)| written.prev_commit.as_deref());
        for instant in
            followed.filter(|instant| !instant.is_empty() && timeline.is_archived(instant))
        {
            if listed.binary_search(&instant).is_err() {
                bases.entry(instant).or_insert("");
            }
        }
        let base = |(instant, name): (&str, &str)| {
            let (rank, stamp) = (timeline.rank(instant)?, self.listed.get(name).copied());
            Some(BaseFile { name: name.to_owned(), instant: instant.to_owned(), rank, stamp })
        };
        let mut bases: Vec<_> = bases.into_iter().filter_map(base).collect();
        if self.listed.is_empty() && self.written.is_empty() {
            let rank = timeline.unbroken_from;
            bases.push(BaseFile { name: String::new(), instant: String::new(), rank, stamp: None });
        }
        bases
    }

    fn logs(&self, timeline: &Timeline) -> Vec<LogFile> {
        let listed = self.listed.keys().map(|name| (*name, None));
        let written =
            self.written.iter().map(|(name, commit, written)| (*name, Some((commit, written))));
        let mut logs = BTreeMap::new();
        for (name, written) in listed.chain(written) {
            let Some(DataFileName { instant, token, log: Some(version), .. }) =
                DataFileName::parse(name)
            else {
                continue;
            };
            let log = logs.entry((instant, version, token)).or_insert_with(|| LogFile {
                name: name.to_owned(),
                instant: instant.to_owned(),
                completed: timeline
                    .write(instant)
                    .map_or(instant, |write| &write.completed)
                    .to_owned(),
                stamp: self.listed.get(name).copied(),
                commits: Vec::new(),
                committed_bytes: 0,
            });
            if let Some((commit, written)) = written {
                let bytes = u64::try_from(written.total_write_bytes.unwrap_or(0)).unwrap_or(0);
                log.committed_bytes = log.committed_bytes.saturating_add(bytes);
                log.commits.push((*commit).to_owned());
            }
        }
        logs.into_values().collect()
    }
}

impl HudiFileGroup {
    pub fn is_live(&self, cut: &TimelinePoint) -> bool {
        let is_made = |(instant, rank): &(String, Option<usize>)| {
            rank.is_some_and(|rank| cut.sees(instant, rank))
        };
        self.made_by.as_ref().is_none_or(is_made)
            && !self.replaced.as_ref().is_some_and(|(instant, rank)| cut.sees(instant, *rank))
    }

    /// The newest base file that a cut sees, and the logs that it does not already hold. Logs
    /// written for a compaction that is still pending follow the older base file this way.
    pub fn files(
        &self,
        cut: &TimelinePoint,
    ) -> (Option<&BaseFile>, impl Iterator<Item = &LogFile>) {
        let base = self.bases.iter().rfind(|base| cut.sees(&base.instant, base.rank));
        let since = base.map_or("", |base| &base.instant);
        (base, self.logs.iter().filter(move |log| log.completed.as_str() >= since))
    }

    /// The ranks of the snapshots that need a file which is gone.
    pub fn gaps<'a>(&'a self, timeline: &'a Timeline) -> impl Iterator<Item = Range<usize>> {
        let bases = self.bases.iter().filter(|base| base.stamp.is_none());
        let logs = self.logs.iter().filter(|log| log.stamp.is_none());
        let logs =
            logs.filter_map(|log| Some((timeline.rank(log.commits.first()?)?, &log.completed)));
        bases.map(|base| (base.rank, &base.instant)).chain(logs).map(|(first, instant)| {
            // A compaction may complete after a write that gave the group a later base file.
            let later = &self.bases[self.bases.partition_point(|base| base.instant <= *instant)..];
            let ends = [
                later.iter().map(|base| base.rank).min(),
                self.replaced.as_ref().map(|(_, rank)| *rank),
            ];
            first..ends.into_iter().flatten().min().unwrap_or(timeline.writes.len())
        })
    }

    /// The names of its files that are still stored.
    pub fn stored_names(&self) -> impl Iterator<Item = &String> {
        let bases = self.bases.iter().filter(|base| base.stamp.is_some()).map(|base| &base.name);
        bases.chain(self.logs.iter().filter(|log| log.stamp.is_some()).map(|log| &log.name))
    }

    /// The instants in its files' names.
    pub fn instants(&self) -> impl Iterator<Item = &str> {
        let bases = self.bases.iter().map(|base| base.instant.as_str());
        bases.chain(self.logs.iter().map(|log| log.instant.as_str()))
    }
}
