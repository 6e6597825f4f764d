//! `--hive-sync`: a thread that keeps every table of a mount registered in a Hive Metastore.
//!
//! Each pass finds the mount's tables and asks each for its version. A registration is changed only
//! where the table's columns or partitions differ from what the metastore was last told, and its
//! statistics are removed where rows have changed. If the metastore refuses a table for text that
//! its database cannot hold, the table is registered in a plainer form: see [`Fallback`].

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arrow::datatypes::Field;
use xxhash_rust::xxh3::xxh3_64;

use tarnfs_base::error::{ErrorKind, Result, bail, contain_bug, err};
use tarnfs_catalog::metastore::{MetastoreClient, hive_type, is_latin1};
use tarnfs_table::parquet_file::arrow_schema;
use tarnfs_table::{Contents, Selection, Slice, Table, parse_level};
use tarnfs_view::ViewForm;

use super::ddl::SqlDialect;
use super::register::{PartitionValues, Registration, is_at_risk};
use super::shape::{HiveName, HiveTableShape, partition_values};
use crate::warehouse::{OpenTable, Warehouse, WarehouseEntry};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// A pause is this many times the pass before it, so a large warehouse is not asked without rest.
const PAUSE_PER_PASS: u32 = 4;
/// How soon a registration that someone dropped or changed is put right.
const RECHECK: Duration = Duration::from_mins(5);
/// Tables and namespaces looked at in one pass.
const MAX_PATHS: usize = 100_000;
/// The next mount mends a registration that was left half done, so unmounting does not wait long.
const STOP_WAIT: Duration = Duration::from_secs(5);

/// Stops when dropped. Registrations stay, ready for the next mount.
pub struct HiveSync {
    stop: Option<mpsc::Sender<()>>,
    ended: Receiver<()>,
}

impl HiveSync {
    /// The mount must already answer: the metastore looks at each directory that it is given.
    pub fn start(
        uri: &str,
        form: ViewForm,
        warehouse: Arc<Warehouse>,
        mountpoint: &Path,
    ) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let worker = SyncWorker {
            client: MetastoreClient::new(uri)?,
            form,
            warehouse,
            mountpoint: mountpoint.to_owned(),
            stopped,
            registered: BTreeMap::new(),
            failures: BTreeMap::new(),
        };
        let (end, ended) = mpsc::channel();
        let run = move || {
            worker.run();
            drop(end);
        };
        std::thread::Builder::new().name("hive-sync".to_owned()).spawn(run)?;
        Ok(Self { stop: Some(stop), ended })
    }
}

impl Drop for HiveSync {
    fn drop(&mut self) {
        drop(self.stop.take());
        _ = self.ended.recv_timeout(STOP_WAIT);
    }
}

/// What the metastore was last told of a table.
struct Registered {
    version: Weak<dyn Table>,
    shape: HiveTableShape,
    fallback: Fallback,
    /// A hash of each partition's slices, which changes when its rows do.
    digests: BTreeMap<PartitionValues, u64>,
    checked: Instant,
}

/// What a registration leaves out to suit a metastore on MySQL, whose schema is in Latin-1 unless
/// someone has converted it. Each is tried only after the one before has been refused.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Fallback {
    Nothing,
    Partitions,
    PartitionsAndColumns,
}

/// The last failure for a path.
struct SyncFailure {
    /// It is reported again only when this changes.
    message: String,
    since: Instant,
    latest: Instant,
}

struct SyncWorker {
    client: MetastoreClient,
    form: ViewForm,
    warehouse: Arc<Warehouse>,
    mountpoint: PathBuf,
    stopped: Receiver<()>,
    registered: BTreeMap<Vec<String>, Registered>,
    failures: BTreeMap<Vec<String>, SyncFailure>,
}

impl SyncWorker {
    fn run(mut self) {
        loop {
            let started = Instant::now();
            self.pass();
            let pause = (started.elapsed() * PAUSE_PER_PASS).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            if self.stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    fn pass(&mut self) {
        let (mut pending, mut seen) = (VecDeque::from([Vec::new()]), BTreeSet::new());
        // Beneath a path that could not be read, a table that is not seen may still be there.
        let mut unreadable = Vec::new();
        let mut paths_left = MAX_PATHS;
        while let Some(path) = pending.pop_front() {
            if self.stopped.try_recv() != Err(TryRecvError::Empty) {
                return;
            }
            if self.failures.get(&path).is_some_and(SyncFailure::is_backing_off) {
                unreadable.push(path);
                continue;
            }
            let outcome = contain_bug(|| match self.warehouse.find(&path)? {
                Some(WarehouseEntry::Table(table)) => {
                    seen.insert(path.clone());
                    self.update(&table)
                }
                Some(WarehouseEntry::Namespace) => {
                    self.children(&path, &mut paths_left).map(|found| pending.extend(found))
                }
                None => Ok(()),
            });
            unreadable.extend(outcome.is_err().then(|| path.clone()));
            self.report(path, outcome);
        }
        let is_gone = |path: &&Vec<String>| {
            !seen.contains(*path) && !unreadable.iter().any(|it| path.starts_with(it))
        };
        for path in self.registered.keys().filter(is_gone).cloned().collect::<Vec<_>>() {
            let outcome = self.registration(&path).remove();
            if outcome.is_ok() {
                self.registered.remove(&path);
            }
            self.report(path, outcome);
        }
    }

    fn children(&self, namespace: &[String], paths_left: &mut usize) -> Result<Vec<Vec<String>>> {
        let mut names = self.warehouse.list(namespace)?;
        // The partitions of a plain Hive table in the warehouse hold no tables.
        names.retain(|name| parse_level(name).is_none());
        let Some(left) = paths_left.checked_sub(names.len()) else {
            bail!(
                Limit,
                "the warehouse has over {MAX_PATHS} directories to search; mount a narrower one"
            );
        };
        *paths_left = left;
        Ok(names.into_iter().map(|name| [namespace, &[name]].concat()).collect())
    }

    fn update(&mut self, open: &OpenTable) -> Result<()> {
        let table = open.table()?;
        let version = Arc::downgrade(&table);
        let known = self.registered.get(open.path());
        let recent = known.filter(|known| known.checked.elapsed() < RECHECK);
        if recent.is_some_and(|recent| recent.version.ptr_eq(&version)) {
            return Ok(());
        }
        let registration = self.registration(open.path());
        let contents = table.contents(&Selection::Current)?;
        let shape_with =
            |fallback| shape_of(&contents, &registration.directory, self.form, fallback);
        let mut fallback = known.map_or(Fallback::Nothing, |known| known.fallback);
        let mut shape = shape_with(fallback)?;
        let checked = recent.filter(|recent| recent.shape == shape).map(|recent| recent.checked);
        while checked.is_none()
            && let Err(error) = registration.update(&shape)
        {
            // A metastore that cannot answer anything has not refused this table.
            if error.kind() == ErrorKind::AlreadyExists || self.client.databases().is_err() {
                return Err(error);
            }
            let plainer = [Fallback::Partitions, Fallback::PartitionsAndColumns].into_iter();
            let mut plainer = plainer.filter_map(|next| Some((next, shape_with(next).ok()?)));
            let next = plainer.find(|(next, other)| *next > fallback && *other != shape);
            (fallback, shape) = next.ok_or(error)?;
        }
        let digests = digests_of(&contents);
        let before = known.map(|known| &known.digests);
        if before != Some(&digests) {
            let both = |values: &PartitionValues| before?.get(values).zip(digests.get(values));
            registration.remove_statistics(|values| both(values).is_none_or(|(a, b)| a != b))?;
        }
        for note in shape
            .notes
            .iter()
            .filter(|note| known.is_none_or(|known| !known.shape.notes.contains(note)))
        {
            self.warehouse.report(&subject(open.path()), &err!(Unsupported, "{note}"));
        }
        let checked = checked.unwrap_or_else(Instant::now);
        let registered = Registered { version, shape, fallback, digests, checked };
        self.registered.insert(open.path().to_vec(), registered);
        Ok(())
    }

    fn registration(&self, path: &[String]) -> Registration<'_> {
        let directory =
            path.iter().fold(self.mountpoint.clone(), |directory, name| directory.join(name));
        Registration { client: &self.client, name: HiveName::of(&self.mountpoint, path), directory }
    }

    fn report(&mut self, path: Vec<String>, outcome: Result<()>) {
        let previous = self.failures.remove(&path);
        let Err(error) = outcome else { return };
        let (message, latest) = (error.to_string(), Instant::now());
        if previous.as_ref().is_none_or(|previous| previous.message != message) {
            self.warehouse.report(&subject(&path), &error);
        }
        let since = previous.map_or(latest, |previous| previous.since);
        self.failures.insert(path, SyncFailure { message, since, latest });
    }
}

impl SyncFailure {
    /// A path rests for half as long as it has been failing, so tries grow rarer.
    fn is_backing_off(&self) -> bool {
        self.latest.elapsed() < (self.latest.duration_since(self.since) / 2).min(LONGEST_PAUSE)
    }
}

fn subject(path: &[String]) -> String {
    format!("--hive-sync /{}", path.join("/"))
}

fn digests_of(contents: &Contents) -> BTreeMap<PartitionValues, u64> {
    let mut digests = BTreeMap::new();
    for slice in &contents.slices {
        let values = partition_values(&partition_path(contents, slice));
        *digests.entry(values).or_default() ^= xxh3_64(slice.id().as_bytes());
    }
    digests
}

fn partition_path(contents: &Contents, slice: &Slice) -> String {
    contents.directories(slice).collect::<Vec<_>>().join("/")
}

fn shape_of(
    contents: &Contents,
    table: &Path,
    form: ViewForm,
    fallback: Fallback,
) -> Result<HiveTableShape> {
    let levels: Vec<_> = contents.directory_levels().map(|level| level.name.clone()).collect();
    let partitions: BTreeSet<_> =
        contents.slices.iter().map(|slice| partition_path(contents, slice)).collect();
    let all = arrow_schema(&contents.schema)?;
    let is_refused = |column: &Field| {
        fallback == Fallback::PartitionsAndColumns
            && !(is_latin1(column.name()) && is_latin1(&hive_type(column.data_type())))
    };
    let (refused, kept): (Vec<_>, Vec<_>) =
        all.fields().iter().cloned().partition(|column| is_refused(column));
    let shape = |directory: &str, levels: &[String], partitions: Vec<String>| {
        // Trino's limits are the metastore's own.
        let (directory, columns) = (table.join(directory), kept.clone().into());
        let mut shape =
            HiveTableShape::new(&directory, form, &columns, levels, partitions, SqlDialect::Trino);
        shape.notes.extend(refused.iter().map(|column| {
            let name = column.name();
            format!("The column {name:?} is left out, because the metastore holds only Latin-1.")
        }));
        shape
    };
    let values = contents.slices.iter().flat_map(|slice| &slice.partition).flatten();
    if fallback >= Fallback::Partitions && levels.iter().chain(values).any(|text| is_at_risk(text))
    {
        let mut flat = shape("current.flat", &[], vec![]);
        let note = "The table is declared without partitions, because the metastore refuses one: on \
                    MySQL it holds only Latin-1, and ignores spaces at the end of a value.";
        flat.notes.push(note.to_owned());
        return Ok(flat);
    }
    Ok(shape("current", &levels, partitions.into_iter().collect()))
}
