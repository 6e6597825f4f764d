//! A mount's background threads: those that tend its tables, and one that closes idle ones.
//!
//! The discovery thread walks the catalog, so that tables which nobody uses here are tended too.
//! Each tick, the dispatcher starts a visit, on a thread of its own, for each table whose
//! [`upkeep`](super::upkeep) is due. Only so many run at once, not counting stalled tables'.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use tarnfs_base::error::{Result, bail, contain_bug};
use tarnfs_catalog::CatalogEntry;

use super::{OpenTable, Warehouse};

const TICK: Duration = Duration::from_secs(1);
/// Visits at once. Memory lets only two large compactions run, so most of these wait or are small.
const MAX_VISITS: usize = 8;
const FIRST_DISCOVERY: Duration = Duration::from_secs(10);
/// The pause between walks of the catalog is this, and more for each name that the last one met.
const DISCOVERY_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_PER_NAME: Duration = Duration::from_millis(500);
/// Ends a walk through a link that leads back up.
const MAX_DEPTH: usize = 8;
const MEMORY_TICK: Duration = Duration::from_millis(100);
/// A table that has not been used for this long is closed, even if memory is plentiful.
const IDLE: Duration = Duration::from_mins(5);
/// Leaving mid-job is as safe as a crash, so unmounting does not wait on a store that is away.
const STOP_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Schedule {
    visits: Mutex<Visits>,
    visit_ended: Condvar,
}

#[derive(Default)]
struct Visits {
    stopped: bool,
    running: Vec<Arc<OpenTable>>,
}

impl Schedule {
    /// Stops the jobs under way. What they have finished is committed first.
    pub fn stop(&self) {
        let mut visits = self.visits.lock();
        visits.stopped = true;
        self.visit_ended.wait_while_for(&mut visits, |it| !it.running.is_empty(), STOP_WAIT);
    }

    pub fn check_running(&self) -> Result<()> {
        if self.visits.lock().stopped {
            bail!(Cancelled, "the mount is stopping");
        }
        Ok(())
    }

    /// Waits for a place for a visit. There is none for a table that has one already.
    fn begin_visit(&self, table: &Arc<OpenTable>) -> bool {
        let mut visits = self.visits.lock();
        while !visits.stopped && !visits.running.iter().any(|it| Arc::ptr_eq(it, table)) {
            if visits.running.iter().filter(|it| !it.is_stalled()).count() < MAX_VISITS {
                visits.running.push(table.clone());
                return true;
            }
            self.visit_ended.wait_for(&mut visits, TICK);
        }
        false
    }

    fn end_visit(&self, table: &Arc<OpenTable>) {
        self.visits.lock().running.retain(|it| !Arc::ptr_eq(it, table));
        self.visit_ended.notify_all();
    }
}

impl Warehouse {
    /// Starts the background threads, which end with the warehouse.
    pub fn start_background(self: &Arc<Self>) -> Result<()> {
        self.repeat("memory", MEMORY_TICK, |it| it.close_idle_tables())?;
        if self.settings.maintenance && !self.settings.read_only {
            self.repeat("discover", FIRST_DISCOVERY, |warehouse| {
                DISCOVERY_PAUSE + PAUSE_PER_NAME * warehouse.discover(Vec::new()).unwrap_or(1)
            })?;
            self.repeat("dispatch", TICK, Self::dispatch)?;
        }
        Ok(())
    }

    /// Runs `step` on a new thread again and again. Each run gives the pause before the next.
    fn repeat(
        self: &Arc<Self>,
        name: &'static str,
        mut pause: Duration,
        step: fn(&Arc<Self>) -> Duration,
    ) -> Result<()> {
        let weak: Weak<Self> = Arc::downgrade(self);
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            loop {
                std::thread::sleep(pause);
                let Some(warehouse) = weak.upgrade() else { return };
                match contain_bug(|| Ok(step(&warehouse))) {
                    Ok(next) => pause = next,
                    Err(error) => warehouse.report(name, &error),
                }
            }
        })?;
        Ok(())
    }

    /// Closes the tables that have long been idle and, while the process is over its memory limit,
    /// the others too, least recently used first. The table used last is spared that.
    fn close_idle_tables(&self) -> Duration {
        let mut is_short = self.env.memory.relieve();
        let open = self.all_tables().into_iter().filter(|table| table.is_open());
        let mut tables: Vec<_> = open.map(|table| (table.last_used(), table)).collect();
        tables.sort_by_key(|(used, _)| *used);
        for (place, (used, table)) in tables.iter().enumerate() {
            let is_idle = used.is_none_or(|used| used.elapsed() > IDLE);
            let must_close = is_idle || is_short && place + 1 < tables.len();
            let closed = must_close && table.close();
            if closed && is_short {
                is_short = self.env.memory.relieve();
            }
        }
        MEMORY_TICK
    }

    /// Makes known every table at or beneath a path, and counts the names that it met. What cannot
    /// be entered below the path is passed over, since not every directory is the mount's to read.
    pub(super) fn discover(&self, path: Vec<String>) -> Result<u32> {
        if self.known_table(&path).is_some_and(|table| !table.is_gone()) {
            return Ok(1);
        }
        let mut met = 1;
        match self.catalog.find(&path)? {
            Some(CatalogEntry::Namespace) if path.len() < MAX_DEPTH => {
                // A name with `=` is a partition of plain files, of which there may be very many.
                for name in self.catalog.list(&path)?.into_iter().filter(|it| !it.contains('=')) {
                    let inner = self.discover([&path[..], &[name]].concat());
                    // Nobody asked for this path, so its failure does not belong in `errors.log`.
                    met += inner
                        .inspect_err(|error| tracing::debug!(?path, %error, "not searched"))
                        .unwrap_or(1);
                }
            }
            Some(CatalogEntry::Namespace) | None => {}
            Some(entry) => drop(self.remember(&path, entry, Instant::now())),
        }
        Ok(met)
    }

    fn dispatch(self: &Arc<Self>) -> Duration {
        for table in self.all_tables() {
            let is_due = table.upkeep.try_lock().is_some_and(|mut upkeep| upkeep.is_due(&table));
            if !is_due || !self.schedule.begin_visit(&table) {
                continue;
            }
            let (warehouse, visited) = (self.clone(), table.clone());
            let visit = move || {
                visited.enter(|| visited.upkeep.lock().visit(&warehouse, &visited));
                warehouse.schedule.end_visit(&visited);
            };
            if std::thread::Builder::new().name("maintain".to_owned()).spawn(visit).is_err() {
                self.schedule.end_visit(&table);
            }
        }
        TICK
    }
}
