//! The commit protocol by path, on a store that misbehaves on cue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use iceberg::TableUpdate;
use iceberg::spec::FormatVersion;
use parking_lot::Mutex;

use tarnfs_base::error::{ErrorKind, Result, bail, err};
use tarnfs_base::store::{Backend, DirectoryListing, Location, ObjectInfo, Put, ReadRange, Sink};
use tarnfs_catalog::{MetadataPointer, MetadataVersion};
use tarnfs_table::Table;

use super::fixture::{IcebergFixture, new_file};
use crate::{IcebergTable, SnapshotUpdate, TableHead};

type PendingPut = Box<dyn FnOnce() -> Result<()> + Send>;
/// Runs in place of the next conditional write of a metadata file, and is given that write.
type PutHook = Box<dyn FnOnce(PendingPut) -> Result<()> + Send>;

#[derive(Clone, Default)]
struct FakeBucket {
    files: Arc<Mutex<BTreeMap<Location, (Bytes, ObjectInfo)>>>,
    cues: Arc<Mutex<Vec<PutHook>>>,
    ignores_conditions: bool,
    loses_a_probe: Arc<Mutex<bool>>,
    failing_syncs: Arc<Mutex<u32>>,
}

impl FakeBucket {
    fn table() -> (Self, IcebergFixture) {
        let bucket = Self::default();
        (bucket.clone(), IcebergFixture::create(FormatVersion::V2, Some(Arc::new(bucket))).unwrap())
    }

    fn cue(&self, cue: impl FnOnce(PendingPut) -> Result<()> + Send + 'static) {
        self.cues.lock().insert(0, Box::new(cue));
    }

    fn names(&self, containing: &str) -> Vec<String> {
        let names = self.files.lock().keys().map(|at| at.name().to_owned()).collect::<Vec<_>>();
        names.into_iter().filter(|name| name.contains(containing)).collect()
    }

    fn write(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        if location.name().contains("probe") && std::mem::take(&mut *self.loses_a_probe.lock()) {
            return Ok(());
        }
        let mut files = self.files.lock();
        if how == Put::New && !self.ignores_conditions && files.contains_key(location) {
            bail!(AlreadyExists, "exists");
        }
        let modified_ms = files.values().map(|(_, file)| file.modified_ms).max().unwrap_or(0) + 1;
        let object = ObjectInfo {
            location: location.clone(),
            size: bytes.len() as u64,
            modified_ms,
            etag: None,
        };
        files.insert(location.clone(), (bytes, object));
        Ok(())
    }
}

impl Backend for FakeBucket {
    fn get(&self, location: &Location, span: ReadRange) -> Result<(Bytes, ObjectInfo)> {
        let (bytes, file) =
            self.files.lock().get(location).cloned().ok_or(err!(NotFound, "absent"))?;
        let range = match span {
            ReadRange::All => 0..file.size,
            ReadRange::Range(range) => range,
            ReadRange::Tail(length) => file.size.saturating_sub(length)..file.size,
        };
        Ok((bytes.slice(range.start as usize..range.end as usize), file))
    }

    fn head(&self, location: &Location) -> Result<ObjectInfo> {
        Ok(self.get(location, ReadRange::All)?.1)
    }

    fn list(&self, directory: &Location) -> Result<DirectoryListing> {
        let mut files = self.walk(directory)?;
        files.retain(|file| file.location.parent() == *directory);
        Ok(DirectoryListing { directories: Vec::new(), files })
    }

    fn walk(&self, _: &Location) -> Result<Vec<ObjectInfo>> {
        Ok(self.files.lock().values().map(|(_, file)| file.clone()).collect())
    }

    fn put(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        let cue = location.name().ends_with(".json").then(|| self.cues.lock().pop()).flatten();
        let (bucket, location) = (self.clone(), location.clone());
        let write: PendingPut = Box::new(move || bucket.write(&location, bytes, how));
        match cue {
            Some(cue) => cue(write),
            None => write(),
        }
    }

    fn create(&self, _: &Location) -> Result<Box<dyn Sink>> {
        bail!(Unsupported, "these tests write whole files")
    }

    fn delete(&self, location: &Location) -> Result<()> {
        self.files.lock().remove(location);
        Ok(())
    }

    fn sync(&self, _: &Location) -> Result<()> {
        let mut failing = self.failing_syncs.lock();
        let Some(fewer) = failing.checked_sub(1) else { return Ok(()) };
        *failing = fewer;
        bail!(Io, "not synced")
    }
}

/// Commits past a paused writer, and expires every snapshot and version that it can.
fn outrun(other: &IcebergFixture) {
    for id in 100..104 {
        other.append("z", &[id]);
    }
    let table = other.table();
    let mut snapshot_ids: Vec<_> =
        table.metadata().snapshots().map(|at| at.snapshot_id()).collect();
    snapshot_ids.retain(|id| *id != other.snapshot_id());
    other.update(vec![TableUpdate::RemoveSnapshots { snapshot_ids }]);
}

const OUTRUN_ROWS: &str = "100z 101z 102z 103z";

#[test]
fn a_lost_race_plans_again_and_leaves_no_manifest_behind() {
    let (bucket, table) = FakeBucket::table();
    let other = table.reopen();
    bucket.cue(move |write| {
        other.append("b", &[2]);
        write()
    });
    table.append("a", &[1]);
    assert_eq!(table.rows(), "1a 2b");
    assert_eq!((bucket.names("snap-").len(), bucket.names("-m0").len()), (2, 2));
}

#[test]
fn a_lost_reply_is_one_commit() {
    for kind in [ErrorKind::Io, ErrorKind::AlreadyExists, ErrorKind::NoSpace] {
        let (bucket, table) = FakeBucket::table();
        bucket.cue(move |write| write().and(Err(err!(Io, "lost").with_kind(kind))));
        table.append("a", &[1]);
        assert_eq!((table.rows(), table.table().snapshots().len()), ("1a".to_owned(), 1));
    }
}

#[test]
fn a_commit_whose_directory_was_not_synced_is_in_doubt_until_a_sync_succeeds() {
    for kind in [ErrorKind::Io, ErrorKind::NoSpace] {
        for (failures, expected) in [(2, None), (u32::MAX, Some(ErrorKind::OutcomeUnknown))] {
            let (bucket, table) = FakeBucket::table();
            *bucket.failing_syncs.lock() = failures;
            bucket.cue(move |write| write().and(Err(err!(Io, "not synced").with_kind(kind))));
            let error = table.add(0, &table.file("a", &[1])).err();
            assert_eq!(error.map(|error| error.kind()), expected);
            assert_eq!(*bucket.failing_syncs.lock() == 0, expected.is_none());
            assert_eq!((table.rows(), table.table().snapshots().len()), ("1a".to_owned(), 1));
        }
    }
}

#[test]
fn a_request_that_arrives_after_its_timeout_is_one_commit() {
    let (bucket, table) = FakeBucket::table();
    let later = bucket.clone();
    bucket.cue(move |delayed| {
        later.cue(|retry| delayed().and(retry()));
        bail!(Io, "timed out")
    });
    table.append("a", &[1]);
    assert_eq!((table.rows(), table.table().snapshots().len()), ("1a".to_owned(), 1));
}

#[test]
fn a_store_that_never_answers_leaves_the_outcome_open_and_the_files_in_place() {
    let (bucket, table) = FakeBucket::table();
    (0..4).for_each(|_| bucket.cue(|_| bail!(Io, "timed out")));
    let error = table.add(0, &table.file("a", &[1])).unwrap_err();
    assert_eq!((error.kind(), bucket.names("snap-").len()), (ErrorKind::OutcomeUnknown, 1));
}

#[test]
fn a_writer_paused_while_planning_plans_again_and_recreates_no_version() {
    let (bucket, table) = FakeBucket::table();
    table.set("write.metadata.previous-versions-max", "1");
    let (other, added) = (table.reopen(), vec![new_file(0, &table.file("a", &[1]))]);
    let mut plans = 0;
    let plan = |at: &Arc<IcebergTable>| {
        plans += 1;
        if plans == 1 {
            outrun(&other);
            let bucket_now = bucket.clone();
            bucket.cue(move |write| {
                write()?;
                assert_eq!(bucket_now.names("v3."), [""; 0]);
                Ok(())
            });
        }
        Ok((at.stage(SnapshotUpdate { added: added.clone(), ..SnapshotUpdate::default() })?, ()))
    };
    table.head.commit(plan).unwrap();
    assert_eq!((plans, table.rows()), (2, format!("{OUTRUN_ROWS} 1a")));
}

#[test]
fn a_writer_paused_just_before_its_write_is_not_acknowledged_for_an_old_number() {
    let (bucket, table) = FakeBucket::table();
    table.set("write.metadata.previous-versions-max", "1");
    let other = table.reopen();
    bucket.cue(move |write| {
        outrun(&other);
        write()
    });
    table.append("a", &[1]);
    assert_eq!(table.rows(), format!("{OUTRUN_ROWS} 1a"));
    assert_eq!(bucket.names(".json"), ["v7.metadata.json", "v8.metadata.json"]);
}

#[test]
fn a_writer_outrun_just_after_its_write_never_commits_twice() {
    for (kept, known) in [("1", false), ("50", true)] {
        let (bucket, table) = FakeBucket::table();
        table.set("write.metadata.previous-versions-max", kept);
        let other = table.reopen();
        bucket.cue(move |write| write().map(|()| outrun(&other)));
        let outcome = table.add(0, &table.file("a", &[1])).map_err(|error| error.kind());
        assert_eq!(outcome.err(), (!known).then_some(ErrorKind::OutcomeUnknown));
        table.head.refresh().unwrap();
        assert_eq!(table.rows(), format!("{OUTRUN_ROWS} 1a"));
    }
}

#[test]
fn a_commit_that_switches_to_gzip_still_wins_its_number() {
    let (bucket, table) = FakeBucket::table();
    let other = table.reopen();
    bucket.cue(move |write| {
        other.set("write.metadata.compression-codec", "gzip");
        write()
    });
    table.append("a", &[1]);
    assert_eq!(table.rows(), "1a");
    assert_eq!(
        bucket.names(".json"),
        ["v1.metadata.json", "v2.gz.metadata.json", "v3.gz.metadata.json"]
    );
}

#[test]
fn a_store_that_ignores_conditional_writes_is_not_written() {
    let (bucket, mut table) = FakeBucket::table();
    let careless = Arc::new(FakeBucket { ignores_conditions: true, ..bucket.clone() });
    table.backend = Some(careless);
    let table = table.reopen();
    let error = table.add(0, &table.file("a", &[1])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ReadOnly);
    assert!(error.to_string().contains("conditional writes"), "{error}");
    assert_eq!(bucket.names(".json"), ["v1.metadata.json"]);
    assert!(bucket.names("probe").is_empty() && bucket.names(".avro").is_empty());
}

#[test]
fn a_probe_that_is_swept_away_does_not_make_a_sound_store_read_only() {
    let (bucket, table) = FakeBucket::table();
    *bucket.loses_a_probe.lock() = true;
    let table = table.reopen();
    table.append("a", &[1]);
    assert_eq!((table.rows(), *bucket.loses_a_probe.lock()), ("1a".to_owned(), false));
}

#[test]
fn a_refresh_costs_two_requests_and_a_commit_no_more_as_history_grows() {
    let (bucket, table) = FakeBucket::table();
    let costs: Vec<_> = (0..45).map(|id| table.requests(|| _ = table.append("a", &[id]))).collect();
    let dearest = |costs: &[f64]| costs.iter().copied().fold(0.0, f64::max);
    assert!(dearest(&costs[33..]) <= dearest(&costs[21..33]), "{costs:?}");
    assert_eq!(table.requests(|| assert!(table.table().reload().unwrap().is_none())), 2.0);
    assert_eq!(bucket.names(".json").len(), 21);
    let hint = table.env.store.get(&table.root.join("metadata/version-hint.text")).unwrap();
    assert_eq!(hint, "46");
}

#[test]
fn an_idle_reader_catches_up_past_deleted_versions() {
    let (_, table) = FakeBucket::table();
    table.set("write.metadata.previous-versions-max", "1");
    let reader = table.reopen();
    outrun(&table);
    reader.head.refresh().unwrap();
    assert_eq!(reader.rows(), OUTRUN_ROWS);
}

/// A catalog that runs a job after each swap, and from then on answers no load.
struct FailsAfterSwap {
    inner: Arc<dyn MetadataPointer>,
    after_swap: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    is_down: AtomicBool,
}

impl MetadataPointer for FailsAfterSwap {
    fn root(&self, version: &MetadataVersion) -> Result<Location> {
        self.inner.root(version)
    }

    fn load(&self, known: Option<&MetadataVersion>) -> Result<MetadataVersion> {
        if self.is_down.load(Ordering::Relaxed) {
            bail!(Io, "the catalog is down");
        }
        self.inner.load(known)
    }

    fn swap(&self, base: &MetadataVersion, updates: Vec<TableUpdate>) -> Result<MetadataVersion> {
        let next = self.inner.swap(base, updates);
        self.after_swap.lock().take().unwrap()();
        self.is_down.store(true, Ordering::Relaxed);
        next
    }

    fn read_only(&self, _: &MetadataVersion) -> Option<String> {
        None
    }
}

#[test]
fn a_failed_reload_after_a_commit_does_not_put_an_older_version_back() {
    let mut table = IcebergFixture::new(FormatVersion::V2);
    let (inner, other) = (table.table().pointer.clone(), table.reopen());
    let pointer =
        Arc::new(FailsAfterSwap { inner, after_swap: Mutex::default(), is_down: false.into() });
    table.head = TableHead::new(IcebergTable::open(table.env.clone(), pointer.clone()).unwrap());
    let head = table.head.clone();
    *pointer.after_swap.lock() = Some(Box::new(move || {
        other.append("b", &[2]);
        head.refresh().unwrap();
    }));
    table.append("a", &[1]);
    assert_eq!(table.rows(), "1a 2b");
}

#[test]
fn a_stream_of_commits_pauses_once_for_each_race_that_another_writer_loses() {
    let (_, table) = FakeBucket::table();
    let clock = &table.env.clock;
    let is_delayed = |_| {
        clock.sleep(Duration::from_millis(200));
        let (began_ms, added) = (clock.now_ms(), vec![new_file(0, &table.file("a", &[1]))]);
        let update = SnapshotUpdate { added, ..SnapshotUpdate::default() };
        table.head.commit(|base| Ok((base.stage(update.clone())?, ()))).unwrap();
        clock.now_ms() - began_ms >= 1000
    };
    assert!(!(0..10).any(is_delayed));
    table.env.store.put(&table.root.join("metadata/snap-77-1-lost.avro"), Bytes::new()).unwrap();
    assert_eq!([0, 1, 2].map(is_delayed), [true, false, false]);
}
