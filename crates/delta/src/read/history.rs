//! The versions that a log can still rebuild, with their times and operations.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use serde::Deserialize;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, err, if_found};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::{Location, ObjectInfo};
use tarnfs_table::Snapshot;

use crate::actions::DeltaNote;

memo_key!(OnlyAddsKey(&'a str) => bool);

/// Writers put `commitInfo` first, and it is rarely over a kilobyte.
const HEAD_BYTES: u64 = 16 << 10;

/// More new commits than this are found by a listing, and not one by one.
const MAX_PROBED: usize = 8;

pub struct DeltaVersion {
    pub number: u64,
    /// Its commit, or its checkpoint where only that is left.
    pub file: ObjectInfo,
    pub time_ms: i64,
    pub operation: String,
    /// Tells its commit from any other of the same number, if its writer gave it one.
    transaction_id: Option<String>,
    /// Present in the commits of tarnfs.
    pub note: Option<DeltaNote>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LogAction {
    commit_info: CommitInfo,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CommitInfo {
    in_commit_timestamp: Option<i64>,
    timestamp: Option<i64>,
    operation: Option<String>,
    txn_id: Option<String>,
    tarnfs: Option<DeltaNote>,
}

pub fn commit_file(root: &Location, version: u64) -> Location {
    root.join(&format!("_delta_log/{version:020}.json"))
}

/// Each version that can be rebuilt, with its commit, or its checkpoint where only that is left.
type Retained = Vec<(u64, ObjectInfo)>;

fn list(env: &Env, root: &Location) -> Result<(Vec<ObjectInfo>, Retained)> {
    let log = root.join("_delta_log");
    let files = env.store.list(&log)?.files;
    if files.is_empty() {
        bail!(NotFound, "{log} is missing or empty");
    }
    let versions = retained(files.clone()).ok_or_else(|| {
        err!(Corrupt, "{log} has no first commit or checkpoint that leads to its newest")
    })?;
    Ok((files, versions))
}

/// The log's files, without those that a clean-up has cut off from their checkpoint. `delta_kernel`
/// would replay such commits as if the table began with them, and so miss every earlier data file.
pub fn rebuildable_files(env: &Env, root: &Location) -> Result<Vec<ObjectInfo>> {
    let (mut files, versions) = list(env, root)?;
    let first = versions.first().map(|(number, _)| *number);
    files.retain(|file| number_of(&file.location) >= first);
    Ok(files)
}

/// Lists the log, and reads the commits that are not among `known`.
pub fn read(
    env: &Env,
    root: &Location,
    known: &[Arc<DeltaVersion>],
) -> Result<Vec<Arc<DeltaVersion>>> {
    let (_, files) = list(env, root)?;
    let earlier = |number: u64, file: &ObjectInfo| {
        let found = known.get(usize::try_from(number.checked_sub(known.first()?.number)?).ok()?)?;
        is_same(&found.file, file).then(|| found.clone())
    };
    env.parallel_io(files, |(number, file)| {
        earlier(number, &file).map_or_else(|| DeltaVersion::read(env, root, number, file), Ok)
    })
}

/// The commits after those that are known, or `None` if the log must be listed: it has many new
/// ones, or has been cleaned, or is another table's.
pub fn read_later(
    env: &Env,
    root: &Location,
    known: &[Arc<DeltaVersion>],
) -> Result<Option<Vec<Arc<DeltaVersion>>>> {
    let (Some(first), Some(last)) = (known.first(), known.last()) else { return Ok(None) };
    let mut later = Vec::new();
    for number in last.number + 1.. {
        let Some(file) = if_found(env.store.head(&commit_file(root, number)))? else { break };
        match if_found(DeltaVersion::read(env, root, number, file))? {
            Some(version) if later.len() < MAX_PROBED => later.push(version),
            _ => return Ok(None),
        }
    }
    // A log is cleaned oldest first, so while a commit stands none after it has gone.
    let witness = if later.is_empty() { last } else { first };
    let now = if_found(env.store.head(&witness.file.location))?;
    Ok(now.filter(|now| is_same(now, &witness.file)).map(|_| later))
}

impl DeltaVersion {
    fn read(env: &Env, root: &Location, number: u64, file: ObjectInfo) -> Result<Arc<Self>> {
        let is_commit = file.location == commit_file(root, number);
        let info = if is_commit { commit_info(env, &file)? } else { CommitInfo::default() };
        Ok(Arc::new(Self {
            number,
            // A file's own time, which Spark goes by, does not survive copying the table.
            time_ms: info.in_commit_timestamp.or(info.timestamp).unwrap_or(file.modified_ms),
            operation: info.operation.unwrap_or_else(|| "UNKNOWN".to_owned()),
            transaction_id: info.txn_id,
            note: info.tarnfs,
            file,
        }))
    }

    /// Whether its file is still the one that was read. A writer that stalled while the log was
    /// cleaned can leave another under the same name.
    pub fn still_stands(&self, env: &Env, root: &Location) -> Result<bool> {
        let read = || Self::read(env, root, self.number, env.store.head(&self.file.location)?);
        Ok(if_found(read())?.is_some_and(|now| {
            // A store that lists another ETag than it serves would otherwise fail every commit.
            is_alike(&now.file, &self.file) && now.transaction_id == self.transaction_id
        }))
    }

    pub fn is_transaction(&self, id: &str) -> bool {
        self.transaction_id.as_deref() == Some(id)
    }

    pub fn snapshot(&self, time_ms: i64) -> Snapshot {
        let snapshot = Snapshot {
            id: self.number.to_string(),
            parent: self.number.checked_sub(1).map(|parent| parent.to_string()),
            time_ms,
            operation: self.operation.clone(),
            ..Snapshot::default()
        };
        self.note.iter().fold(snapshot, |snapshot, note| note.commit.describe(snapshot))
    }

    /// Tells it from the same version of an earlier table at the same location.
    pub fn id(&self) -> String {
        format!("{}\0{:?}", self.file.id(), self.transaction_id)
    }

    /// Whether the log still has its commit, and not only its checkpoint.
    pub fn has_commit(&self) -> bool {
        self.file.location.name() == format!("{:020}.json", self.number)
    }

    /// Whether every view of the version before it is still there. Reading one commit costs far
    /// less than replaying the log up to it.
    pub fn only_adds(&self, env: &Env) -> Result<bool> {
        let read = || {
            let commit = env.store.get(&self.file.location)?;
            let has = |action: &str| memchr::memmem::find(&commit, action.as_bytes()).is_some();
            Ok((!has("\"remove\"") && !has("\"metaData\""), 0))
        };
        Ok(*env.memory.memo(&OnlyAddsKey(&self.id()), read)?)
    }
}

fn is_same(a: &ObjectInfo, b: &ObjectInfo) -> bool {
    is_alike(a, b) && a.etag == b.etag
}

/// Listings give milliseconds, and an object store's reply to HEAD only seconds.
fn is_alike(a: &ObjectInfo, b: &ObjectInfo) -> bool {
    let unit = if a.modified_ms % 1000 == 0 || b.modified_ms % 1000 == 0 { 1000 } else { 1 };
    a.size == b.size && a.modified_ms / unit == b.modified_ms / unit
}

/// Writers' clocks disagree, so a time that does not rise is moved just past the one before.
pub fn rising_times(versions: &[Arc<DeltaVersion>]) -> Vec<i64> {
    let mut time_ms = i64::MIN;
    let rising = |version: &Arc<DeltaVersion>| {
        time_ms = version.time_ms.max(time_ms.saturating_add(1));
        time_ms
    };
    versions.iter().map(rising).collect()
}

/// The oldest version whose commit or checkpoint a file of the log belongs with.
pub fn number_of(file: &Location) -> Option<u64> {
    file.name().split('.').next().filter(|digits| digits.len() == 20)?.parse().ok()
}

/// The versions from the first that can be rebuilt to the newest, if the newest can be.
fn retained(files: Vec<ObjectInfo>) -> Option<Retained> {
    let (mut commits, mut checkpoints) = (BTreeMap::new(), BTreeMap::new());
    let mut parts_seen = HashMap::<(u64, u64), u64>::new();
    for file in files {
        let name: Vec<_> = file.location.name().split('.').collect();
        let Some(number) = number_of(&file.location) else { continue };
        match name[1..] {
            ["json"] => _ = commits.insert(number, file),
            _ if file.size == 0 => {}
            ["checkpoint", "parquet"] | ["checkpoint", _, "json" | "parquet"] => {
                checkpoints.insert(number, file);
            }
            ["checkpoint", _, parts, "parquet"] if let Ok(parts) = parts.parse() => {
                let seen = parts_seen.entry((number, parts)).or_default();
                *seen += 1;
                if *seen == parts {
                    checkpoints.insert(number, file);
                }
            }
            _ => {}
        }
    }
    let newest = *commits.keys().next_back().max(checkpoints.keys().next_back())?;
    let mut versions = Vec::new();
    let mut whole = 0;
    for number in (0..=newest).rev() {
        let (commit, checkpoint) = (commits.remove(&number), checkpoints.remove(&number));
        let (starts, continues) = (number == 0 || checkpoint.is_some(), commit.is_some());
        let Some(file) = commit.or(checkpoint) else { break };
        versions.push((number, file));
        whole = if starts { versions.len() } else { whole };
        if !continues {
            break;
        }
    }
    versions.truncate(whole);
    versions.reverse();
    (whole > 0).then_some(versions)
}

fn commit_info(env: &Env, file: &ObjectInfo) -> Result<CommitInfo> {
    let find = |bytes: &[u8]| {
        let mut lines = bytes.split(|byte| *byte == b'\n');
        lines.find_map(|line| {
            memchr::memmem::find(line, b"\"commitInfo\"")?;
            Some((serde_json::from_slice::<LogAction>(line).ok()?.commit_info, line.to_vec()))
        })
    };
    let fetch = || {
        let mut found = find(&env.store.get_range(&file.location, 0..file.size.min(HEAD_BYTES))?);
        if found.is_none() && file.size > HEAD_BYTES {
            found = find(&env.store.get(&file.location)?);
        }
        Ok(Bytes::from(found.map(|(_, line)| line).unwrap_or_default()))
    };
    let key = format!("delta commit\0{}", file.id());
    let line = if file.location.local().is_some() { fetch() } else { env.cache.block(&key, fetch) };
    Ok(find(&line?).map(|(info, _)| info).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_starts_where_a_version_can_be_rebuilt() {
        let half = "3.checkpoint.0000000001.0000000002.parquet";
        let both = format!("{half} 3.checkpoint.0000000002.0000000002.parquet");
        for (names, expected) in [
            ("0.json 1.json 1.crc 2.json", Some(vec![0, 1, 2])),
            ("2.json 3.json 3.checkpoint.parquet 4.json", Some(vec![3, 4])),
            ("0.json 3.checkpoint.a-b.json 4.json", Some(vec![3, 4])),
            (&format!("3.json {half} 4.json 4.checkpoint.parquet"), Some(vec![4])),
            (&format!("3.json {both} 4.json 4.checkpoint.parquet"), Some(vec![3, 4])),
            ("0.json 2.json", None),
        ] {
            let object = |name| {
                let location = Location::parse(&format!("/log/{:019}{name}", 0)).unwrap();
                ObjectInfo { location, size: 1, modified_ms: 0, etag: None }
            };
            let found = retained(names.split(' ').map(object).collect());
            let numbers = found.map(|found| found.into_iter().map(|(number, _)| number).collect());
            assert_eq!(numbers, expected, "{names}");
        }
    }
}
