//! One table of a warehouse: its latest version, and its one committer.
//!
//! Metadata is read at first use and checked again only when someone asks after the refresh
//! interval. An idle table is closed, which frees its metadata, and opens again at its next use.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use iceberg::spec::{NestedFieldRef, Schema};
use parking_lot::{Condvar, Mutex};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, bail, contain_panic};
use tarnfs_base::memory::{InFlightLoads, JobContext, TableActivity};
use tarnfs_catalog::{Catalog, CatalogEntry};
use tarnfs_iceberg::{IcebergTable, TableHead};
use tarnfs_table::policy::MaintenancePolicy;
use tarnfs_table::purge::LAST_PURGE;
use tarnfs_table::{Condition, Snapshot, Table, TableFormat, Writable, WriteBase, shell_word};
use tarnfs_write::{DropOutcome, DropRequest, RowSearch};

use super::committer::Committer;
use super::health::TableHealth;
use super::hidden::{HiddenColumns, PartialTable, withhold_levels};
use super::outboxes::KnownOutbox;
use super::upkeep::UpkeepState;
use super::{READ_ONLY_MOUNT, TableAccess, WarehouseSettings};
use crate::warehouse::backlog::Backlog;

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

pub struct OpenTable {
    env: Arc<Env>,
    settings: WarehouseSettings,
    catalog: Arc<dyn Catalog>,
    path: Vec<String>,
    access: TableAccess,
    entry: CatalogEntry,
    serial: u64,
    activity: Arc<TableActivity>,
    state: Mutex<TableState>,
    refreshes: InFlightLoads<TableHandle>,
    drop_settled: Condvar,
    committer: Committer,
    /// Locked for the whole of a visit.
    pub(super) upkeep: Mutex<UpkeepState>,
    /// `None` for a table that is not tended.
    pub(super) backlog: Mutex<Option<Backlog>>,
    pub(super) outboxes: Mutex<BTreeMap<String, KnownOutbox>>,
    pub(super) health: Mutex<TableHealth>,
}

type TableHandle = Arc<dyn Writable>;

#[derive(Default)]
struct TableState {
    /// With the time at which the store was last asked.
    opened: Option<(TableHandle, Instant)>,
    /// The version last handed out, and the number it goes by.
    shown: Option<(Weak<dyn Table>, u64)>,
    /// That version without its hidden columns, if it has any.
    partial: Option<Arc<PartialTable>>,
    /// What was found wrong with the table since its last commit.
    problem: Option<Error>,
    gone: bool,
    /// `None` for a table that only upkeep has looked at.
    last_used: Option<Instant>,
    /// The version that the table had when it was last closed.
    closed_as: Option<LastSeen>,
    /// When each [`AcknowledgedDrop`] was acknowledged, and its serial number.
    pending: BTreeSet<(Instant, u64)>,
}

/// What is remembered of the version last read, even once the table is closed.
#[derive(Clone)]
pub struct LastSeen {
    pub is_writable: bool,
    pub partitioning: Vec<String>,
    pub changed_ms: Option<i64>,
    pub snapshots: usize,
    pub last_commit: Option<Snapshot>,
}

/// A drop whose writer could not be made to wait for its commit. Later reads wait for it instead.
pub struct AcknowledgedDrop(Arc<OpenTable>, (Instant, u64));

impl OpenTable {
    pub(super) fn new(
        env: Arc<Env>,
        settings: WarehouseSettings,
        catalog: Arc<dyn Catalog>,
        path: Vec<String>,
        entry: CatalogEntry,
    ) -> Self {
        let table_settings = settings.overrides.of(&name_of(&path));
        let env = Arc::new(Env { table_settings, ..(*env).clone() });
        Self {
            access: settings.access.of(&name_of(&path)),
            health: Mutex::default(),
            outboxes: Mutex::default(),
            activity: env.memory.table_activity(),
            env,
            settings,
            catalog,
            path,
            entry,
            serial: next_serial(),
            state: Mutex::default(),
            refreshes: InFlightLoads::default(),
            drop_settled: Condvar::new(),
            committer: Committer::default(),
            upkeep: Mutex::new(UpkeepState::new()),
            backlog: Mutex::default(),
        }
    }

    /// Runs one job for this table: its log lines name the table, its memory is accounted to the
    /// table, and it waits only for drops that were acknowledged before it began.
    pub fn enter<T>(&self, job: impl FnOnce() -> T) -> T {
        // At the highest level, so that a line of any level carries it.
        let span = || tracing::error_span!("table", name = ?self.name());
        JobContext::for_table(&self.activity, span).run(job)
    }

    pub fn env(&self) -> &Arc<Env> {
        &self.env
    }

    /// From the warehouse's root; empty for a warehouse that is itself a table.
    pub fn path(&self) -> &[String] {
        &self.path
    }

    pub fn name(&self) -> String {
        name_of(&self.path)
    }

    pub fn settings(&self) -> &WarehouseSettings {
        &self.settings
    }

    pub fn access(&self) -> &TableAccess {
        &self.access
    }

    /// The columns that no message about this table may name.
    pub fn hidden(&self) -> HiddenColumns {
        let names = &self.access.hidden_columns;
        let version = self.known_version().filter(|_| !names.is_empty());
        let followed = version.and_then(|it| HiddenColumns::of(&self.access, &*it).ok());
        followed.unwrap_or_else(|| HiddenColumns::named(names))
    }

    /// A version as readers may see it, which is without its hidden columns.
    pub fn shown(&self, version: Arc<dyn WriteBase>) -> Result<Arc<dyn Table>> {
        if self.access.hidden_columns.is_empty() {
            return Ok(version);
        }
        if let Some(known) = self.partial().filter(|known| known.is_of(&version)) {
            return Ok(known);
        }
        let partial = Arc::new(PartialTable::new(version, &self.access)?);
        self.state.lock().partial = Some(partial.clone());
        Ok(partial)
    }

    /// The version that readers were last shown, if it hides columns.
    pub(super) fn partial(&self) -> Option<Arc<PartialTable>> {
        self.state.lock().partial.clone()
    }

    /// The version in memory, if the table is open.
    pub fn known_version(&self) -> Option<Arc<dyn WriteBase>> {
        Some(self.opened()?.last_seen())
    }

    /// The name of a snapshot's directory, or its id if the version in memory lacks it.
    pub fn snapshot_name(&self, id: &str) -> String {
        let name = self.known_version().and_then(|version| Some(version.find(id)?.name()));
        name.unwrap_or_else(|| id.to_owned())
    }

    /// Tells this table from one made later under the same name.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn format(&self) -> TableFormat {
        match self.entry {
            CatalogEntry::Hudi(_) => TableFormat::Hudi,
            CatalogEntry::Delta(_) => TableFormat::Delta,
            CatalogEntry::Iceberg(_) | CatalogEntry::Namespace => TableFormat::Iceberg,
        }
    }

    /// The table as of the refresh interval ago at worst, with all of this process's commits.
    pub fn table(&self) -> Result<Arc<dyn Table>> {
        Ok(self.numbered()?.0)
    }

    /// [`OpenTable::table`], with a number that no other version of any table has.
    pub fn numbered(&self) -> Result<(Arc<dyn Table>, u64)> {
        let began = JobContext::current().started.unwrap_or_else(Instant::now);
        self.drop_settled.wait_while(&mut self.state.lock(), |state| {
            state.pending.first().is_some_and(|(acknowledged, _)| *acknowledged <= began)
        });
        self.touch();
        let table = self.shown(self.fresh()?.last_seen())?;
        let weak = Arc::downgrade(&table);
        let mut state = self.state.lock();
        let number = match &state.shown {
            Some((shown, number)) if shown.ptr_eq(&weak) => *number,
            _ => {
                state.problem = None;
                state.shown.insert((weak, next_serial())).1
            }
        };
        Ok((table, number))
    }

    /// A search for some columns of the rows that meet a condition, in a snapshot with `schema`.
    pub fn search(
        &self,
        schema: &Schema,
        condition: Condition,
        columns: &[NestedFieldRef],
    ) -> Result<Arc<RowSearch>> {
        let head = self.opened().map_or_else(|| self.fresh(), Ok)?;
        RowSearch::new(&*head.last_seen(), schema, condition, columns)
    }

    /// Asks the store now: twice, since the first call may join one that began too early.
    pub fn has_moved_from(&self, seen: &Arc<dyn Table>) -> Result<bool> {
        self.refresh()?;
        Ok(!Arc::ptr_eq(&self.shown(self.refresh()?.last_seen())?, seen))
    }

    /// Whether [`OpenTable::table`] would answer from memory, without waiting.
    pub fn is_fresh(&self) -> bool {
        let state = self.state.lock();
        state.pending.is_empty() && state.opened.as_ref().is_some_and(|it| self.is_recent(it))
    }

    fn is_recent(&self, (head, asked): &(TableHandle, Instant)) -> bool {
        asked.elapsed() < self.settings.refresh && !head.is_behind()
    }

    /// The version last read, without asking the store.
    pub fn last_seen(&self) -> Option<LastSeen> {
        let closed_as = || self.state.lock().closed_as.clone();
        let Some(table) = self.opened().map(|opened| opened.last_seen()) else {
            return closed_as();
        };
        // Stand-ins are named by these, and a hidden column must not name one.
        let mut partitioning = table.description().partitioning.clone();
        let mut last_commit = table.current().cloned();
        if !self.access.hidden_columns.is_empty() {
            partitioning =
                self.partial().map(|it| it.description().partitioning.clone()).unwrap_or_default();
            if let Some(snapshot) = &mut last_commit {
                snapshot.column_changes.clear();
                withhold_levels(&mut snapshot.sources);
            }
        }
        Some(LastSeen {
            is_writable: self.read_only(&*table).is_none(),
            partitioning,
            changed_ms: table.changed_ms(),
            snapshots: table.snapshots().len(),
            last_commit,
        })
    }

    /// The handle for commits. `ReadOnly` says why there is none.
    pub fn head(&self) -> Result<TableHandle> {
        self.touch();
        // A commit looks for newer versions itself, but a refusal must come from a fresh one.
        self.opened_head().map_or_else(|| self.head_of(self.fresh()?), Ok)
    }

    /// The handle for a command's maintenance, which a table that refuses only drops still gives.
    pub fn head_for_maintenance(&self) -> Result<TableHandle> {
        let head = self.fresh()?;
        let is_refused = head.last_seen().refusal().is_some() || self.settings.read_only;
        if is_refused { self.head_of(head) } else { Ok(head) }
    }

    /// The handle whether or not the table takes commits, for `adopt` and `verify`.
    pub fn any_head(&self) -> Result<TableHandle> {
        self.fresh()
    }

    fn head_of(&self, head: TableHandle) -> Result<TableHandle> {
        self.read_only(&*head.last_seen()).map_or(Ok(head), |reason| bail!(ReadOnly, "{reason}"))
    }

    /// The handle of a writable table that is open, without asking the store or counting as a use.
    pub(super) fn opened_head(&self) -> Option<TableHandle> {
        self.head_of(self.opened()?).ok()
    }

    /// [`OpenTable::opened_head`] after asking the store, which opens a closed table if it is tended.
    pub(super) fn poll(&self) -> Result<Option<TableHandle>> {
        let mut properties = match &self.entry {
            CatalogEntry::Hudi(root) if !self.is_open() => {
                tarnfs_hudi::properties(&self.env, root)?
            }
            CatalogEntry::Delta(root) if !self.is_open() => {
                tarnfs_delta::properties(&self.env, root)?
            }
            _ => return Ok(self.head_of(self.refresh()?).ok()),
        };
        properties.extend(self.env.table_settings.clone());
        let head =
            MaintenancePolicy::is_enabled(&properties).then(|| self.refresh()).transpose()?;
        Ok(head.and_then(|head| self.head_of(head).ok()))
    }

    /// Tells a catalog that keeps its own list of the table's columns and partitions of new ones.
    pub fn update_catalog(&self) -> Result<()> {
        self.opened()
            .map_or(Ok(()), |head| self.catalog.register(&self.path, &*head.last_seen(), false))
    }

    /// Why a version of this table cannot be written.
    pub fn read_only(&self, table: &dyn Table) -> Option<String> {
        let flag = || self.settings.read_only.then(|| READ_ONLY_MOUNT.to_owned());
        table.description().read_only.clone().or_else(flag)
    }

    /// Refuses a drop that a commit would refuse, and changes nothing.
    pub fn validate(&self, request: &DropRequest) -> Result<()> {
        let head = self.head()?;
        let seen = head.last_seen();
        // A refusal must not come from a version that lacks the alteration which it asks for.
        let checked = tarnfs_write::validate_with_keys(&seen, request).or_else(|error| match head
            .latest()?
        {
            newest if Arc::ptr_eq(&newest, &seen) => Err(error),
            newest => tarnfs_write::validate_with_keys(&newest, request),
        });
        checked.map_err(|error| self.naming_the_table(error))
    }

    /// Completes the commands that a refusal suggests, so that they can be run as they stand.
    fn naming_the_table(&self, error: Error) -> Error {
        const OPEN: &str = "run `tarnfs alter TABLE ";
        let table = match (&self.settings.catalog, self.known_version()) {
            _ if !error.to_string().contains(OPEN) => return error,
            (Some(uri), _) => format!("{} --catalog {}", shell_word(&self.name()), shell_word(uri)),
            (_, Some(version)) => shell_word(version.description().location.as_str()),
            (_, None) => return error,
        };
        Error::new(error.kind(), error.to_string().replace(OPEN, &OPEN.replace("TABLE", &table)))
    }

    /// Updates the catalog after a commit, which stands even if that fails.
    pub fn announce_commit(&self) {
        if let Err(error) = self.update_catalog() {
            tracing::warn!("the catalog was not told of the commit: {error}");
        }
    }

    /// Commits a drop, and returns once it is durable or refused.
    pub fn submit(&self, request: DropRequest) -> Result<DropOutcome> {
        self.submit_all(vec![request]).remove(0)
    }

    /// Commits drops together, and gives an outcome for each.
    pub fn submit_all(&self, requests: Vec<DropRequest>) -> Vec<Result<DropOutcome>> {
        let name =
            |request: &DropRequest| request.sources.first().map(|source| source.name.clone());
        let (started, files) = (Instant::now(), requests.iter().map(name).collect::<Vec<_>>());
        self.enter(|| {
            tracing::debug!(?files, "queued a drop");
            let outcomes = match self.head() {
                Err(error) => vec![Err(error); requests.len()],
                Ok(head) => self.committer.submit(requests, |requests| {
                    let _commit = tracing::info_span!("commit", drops = requests.len()).entered();
                    tracing::debug!("committing");
                    let outcomes = tarnfs_write::commit(&*head, requests);
                    // The rows are committed either way, and the next commit tries again.
                    self.announce_commit();
                    outcomes
                }),
            };
            let took = started.elapsed();
            for (file, outcome) in files.iter().zip(&outcomes) {
                match outcome {
                    Ok(DropOutcome { snapshot, counts, .. }) => {
                        self.env.metrics.observe("commit_seconds", &[], took);
                        tracing::info!(file, snapshot, ?took, "committed a drop: {counts}");
                    }
                    // The message may quote the file, so the caller decides who sees it.
                    Err(error) => {
                        tracing::info!(file, kind = ?error.kind(), "did not commit a drop")
                    }
                }
            }
            outcomes
                .into_iter()
                .map(|it| it.map_err(|error| self.naming_the_table(error)))
                .collect()
        })
    }

    pub fn is_committing(&self) -> bool {
        self.committer.is_busy()
    }

    /// Makes the reads that begin from now on wait until the result is dropped.
    pub fn hold(self: &Arc<Self>) -> AcknowledgedDrop {
        let place = (Instant::now(), next_serial());
        self.state.lock().pending.insert(place);
        AcknowledgedDrop(self.clone(), place)
    }

    /// Keeps, for `table.json`, a failure that reading again will not cure.
    pub fn note(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Corrupt) {
            let problem = self.hidden().redact_error(error);
            self.state.lock().problem = Some(problem);
        }
    }

    pub fn problem(&self) -> Option<Error> {
        self.state.lock().problem.clone()
    }

    /// Whether the table's metadata was missing when last asked for.
    pub(super) fn is_gone(&self) -> bool {
        self.state.lock().gone
    }

    /// Whether the table is in use, and its own refresh would tell that it has gone or moved.
    /// Only an Iceberg table's goes through a catalog service.
    pub(super) fn follows_its_entry(&self) -> bool {
        let is_followed = self.settings.catalog.is_none() || self.format() == TableFormat::Iceberg;
        is_followed && self.opened().is_some() && !self.is_gone()
    }

    /// Whether this is still the table that its name stands for.
    pub(super) fn is(&self, entry: &CatalogEntry) -> bool {
        let is_same = match (&self.entry, entry) {
            (CatalogEntry::Iceberg(_), CatalogEntry::Iceberg(_)) => true,
            (CatalogEntry::Hudi(a), CatalogEntry::Hudi(b))
            | (CatalogEntry::Delta(a), CatalogEntry::Delta(b)) => a == b,
            _ => false,
        };
        is_same && !self.is_gone()
    }

    pub(super) fn stop_committing(&self) {
        self.committer.close();
    }

    pub(super) fn touch(&self) {
        self.state.lock().last_used = Some(Instant::now());
    }

    pub(super) fn last_used(&self) -> Option<Instant> {
        self.state.lock().last_used
    }

    pub(super) fn is_open(&self) -> bool {
        self.state.lock().opened.is_some()
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.activity.is_stalled()
    }

    /// Lets go of the table's metadata, and tells whether it did. A table whose handle is in use
    /// stays open, since reads must see what is committed through it.
    pub(super) fn close(&self) -> bool {
        let is_unshared = |(opened, _): &mut (TableHandle, Instant)| Arc::strong_count(opened) == 1;
        let seen = self.last_seen();
        let mut state = self.state.lock();
        state.closed_as = seen;
        let closed = state.opened.take_if(is_unshared);
        let _partial = state.partial.take_if(|_| closed.is_some());
        drop(state);
        closed.inspect(|_| tracing::debug!(table = self.name(), "closed")).is_some()
    }

    fn opened(&self) -> Option<TableHandle> {
        self.state.lock().opened.as_ref().map(|(opened, _)| opened.clone())
    }

    fn fresh(&self) -> Result<TableHandle> {
        let known = self.state.lock().opened.clone();
        known
            .filter(|known| self.is_recent(known))
            .map_or_else(|| self.refresh(), |(head, _)| Ok(head))
    }

    fn refresh(&self) -> Result<TableHandle> {
        self.refreshes.run(0, || {
            let asked = Instant::now();
            let refreshed = |head: TableHandle| head.latest().map(|_| head);
            let opened = contain_panic(|| {
                let head = self.opened().map_or_else(|| open(&self.env, &self.entry), refreshed)?;
                // The cache cannot tell which of its entries hold a purged key's values.
                if let Some(purge) = head.last_seen().description().properties.get(LAST_PURGE)
                    && let Err(error) = self.env.cache.empty_once(purge)
                {
                    tracing::warn!("the cache may still hold purged values: {error}");
                }
                Ok(head)
            });
            let mut state = self.state.lock();
            state.gone = opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
            // A table that is slower to read than the interval must not be read without pause.
            let asked =
                if asked.elapsed() > self.settings.refresh / 2 { Instant::now() } else { asked };
            opened.inspect(|opened| state.opened = Some((opened.clone(), asked)))
        })
    }
}

/// Opens a table of any format.
pub fn open(env: &Arc<Env>, entry: &CatalogEntry) -> Result<TableHandle> {
    let env = env.clone();
    match entry.clone() {
        CatalogEntry::Iceberg(pointer) => Ok(TableHead::new(IcebergTable::open(env, pointer)?)),
        CatalogEntry::Hudi(root) => tarnfs_hudi::open(env, root, tarnfs_write::write_files),
        CatalogEntry::Delta(root) => tarnfs_delta::open(env, root),
        CatalogEntry::Namespace => bail!(NotFound, "it is not a table"),
    }
}

impl Drop for AcknowledgedDrop {
    fn drop(&mut self) {
        self.0.state.lock().pending.remove(&self.1);
        self.0.drop_settled.notify_all();
    }
}

fn name_of(path: &[String]) -> String {
    if path.is_empty() { ".".to_owned() } else { path.join("/") }
}

fn next_serial() -> u64 {
    NEXT_SERIAL.fetch_add(1, Ordering::Relaxed)
}
