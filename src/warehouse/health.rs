//! How each table of a warehouse is doing, for the metrics and `status --check`.
//!
//! A feed that has stopped leaves its table unused, so a mount must look at tables that nobody opens.
//! That *survey* runs in the background, and only while somebody asks for its figures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::Serialize;

use tarnfs_base::error::{Error, Result, contain_bug};
use tarnfs_base::properties::Properties;
use tarnfs_table::purge::LAST_PURGE;
use tarnfs_table::{Snapshot, Table, WriteBase};

use super::hidden::HiddenColumns;
use super::{OpenTable, Warehouse};
use crate::outbox::{Outbox, OutboxSettings};

/// The longest that a table is expected to go without a commit that changes rows.
pub const MAX_IDLE: &str = "tarnfs.max-idle";

/// Scrapes start a survey at most this often, and leave it at most a tenth of the time.
const SURVEY_PAUSE: Duration = Duration::from_mins(1);
const PAUSE_PER_DURATION: u32 = 9;
/// How long the first scrape waits for its figures. Later ones never wait.
const FIRST_SCRAPE_WAIT: Duration = Duration::from_secs(2);
const CHECK_WAIT: Duration = Duration::from_secs(30);
/// Maintenance that fails is tried again within ten minutes, so by this time it has recovered.
const FAILURE_LIFE: Duration = Duration::from_mins(15);

#[derive(Default)]
pub(super) struct Surveys {
    state: Mutex<SurveyState>,
    ended: Condvar,
}

#[derive(Default)]
struct SurveyState {
    running_since: Option<Instant>,
    /// When a scrape may start the next. It is `None` until one has ended.
    next_due: Option<Instant>,
    /// Why the last one could not find every table.
    failure: Option<Error>,
}

#[derive(Clone, Default, Serialize)]
pub struct TableHealth {
    /// The time of the last commit that changed rows, or 0 if retained history has none. It is
    /// `None` until the table has been read.
    pub last_change_ms: Option<i64>,
    pub max_idle_seconds: Option<f64>,
    pub dead_row_share: Option<f64>,
    /// Why the last survey could not read the table.
    pub error: Option<String>,
    pub maintenance_error: Option<String>,
    #[serde(skip)]
    maintenance_failed_at: Option<Instant>,
    /// The version whose dead rows were counted.
    #[serde(skip)]
    counted: Option<String>,
}

impl Warehouse {
    /// Starts a survey if one is due, for a scrape of the metrics.
    pub fn survey_if_due(self: &Arc<Self>) {
        let mut state = self.surveys.state.lock();
        if state.next_due.is_none_or(|due| due <= Instant::now()) {
            self.start_survey(&mut state);
        }
        if let (None, Some(since)) = (state.next_due, state.running_since) {
            self.surveys.ended.wait_until(&mut state, since + FIRST_SCRAPE_WAIT);
        }
    }

    /// Surveys the tables now, and waits a while for that to end.
    pub fn survey_now(self: &Arc<Self>) {
        let mut state = self.surveys.state.lock();
        self.start_survey(&mut state);
        self.surveys.ended.wait_while_for(&mut state, |it| it.running_since.is_some(), CHECK_WAIT);
    }

    /// Why the figures may lack some tables.
    pub(super) fn survey_problem(&self) -> Option<String> {
        let state = self.surveys.state.lock();
        let is_stalled = state.running_since.is_some_and(|since| since.elapsed() >= CHECK_WAIT);
        let stall = || format!("the tables could not all be read in {} s", CHECK_WAIT.as_secs());
        let failure = state.failure.as_ref().map(|_| "the warehouse cannot be listed".to_owned());
        is_stalled.then(stall).or(failure)
    }

    fn start_survey(self: &Arc<Self>, state: &mut SurveyState) {
        if state.running_since.is_some() {
            return;
        }
        let (warehouse, started) = (self.clone(), Instant::now());
        let run = move || {
            let failure = contain_bug(|| warehouse.survey()).err();
            failure.iter().for_each(|error| warehouse.report("surveying the tables", error));
            let pause = SURVEY_PAUSE.max(started.elapsed() * PAUSE_PER_DURATION);
            let next_due = Some(Instant::now() + pause);
            *warehouse.surveys.state.lock() =
                SurveyState { running_since: None, next_due, failure };
            warehouse.surveys.ended.notify_all();
        };
        let thread = std::thread::Builder::new().name("survey".into()).spawn(run);
        state.running_since = thread.is_ok().then_some(started);
    }

    fn survey(&self) -> Result<()> {
        let walked = self.discover(Vec::new()).map(drop);
        self.env.parallel_io(self.all_tables(), |table| {
            table.survey();
            Ok(())
        })?;
        walked
    }
}

impl OpenTable {
    /// As of the version last read, without asking the store.
    pub fn health(&self) -> TableHealth {
        let version = self.known_version();
        let mut health = self.health.lock();
        version.iter().for_each(|version| health.follow(&**version));
        if health.maintenance_failed_at.is_some_and(|at| at.elapsed() > FAILURE_LIFE) {
            (health.maintenance_failed_at, health.maintenance_error) = (None, None);
        }
        health.clone()
    }

    pub(super) fn note_maintenance_failure(&self, error: &Error) {
        let message = self.hidden().redact(&error.to_string());
        let mut health = self.health.lock();
        health.maintenance_failed_at = Some(Instant::now());
        health.maintenance_error = Some(message);
    }

    fn survey(&self) {
        let was_open = self.is_open();
        let read = || {
            let version = self.any_head()?.last_seen();
            let id = Some(version.version_id());
            self.health.lock().follow(&*version);
            HiddenColumns::of(self.access(), &*version)?;
            let outboxes = OutboxSettings::names(&version.description().properties);
            if !outboxes.is_empty() && !self.settings().read_only {
                Outbox::survey(self)?;
            }
            if self.health.lock().counted != id {
                let share = dead_row_share(&*version)?;
                let mut health = self.health.lock();
                (health.dead_row_share, health.counted) = (Some(share), id);
            }
            Ok(())
        };
        let failure = self.enter(|| contain_bug(read)).err();
        let message = failure.map(|error| self.hidden().redact(&error.to_string()));
        self.health.lock().error = message;
        if !was_open && self.last_used().is_none() {
            self.close();
        }
    }
}

impl TableHealth {
    fn follow(&mut self, table: &dyn Table) {
        let mut history =
            std::iter::successors(table.current(), |it| table.find(it.parent.as_ref()?));
        // The bound ends a history whose parents lead round in a circle.
        let last =
            history.by_ref().take(table.snapshots().len()).find(|it| changes_rows(table, it));
        // A purge may have taken the history that would tell.
        let purge = table.description().properties.get(LAST_PURGE);
        let purged_ms = purge.and_then(|mark| mark.split_once('-')?.0.parse().ok());
        self.last_change_ms =
            Some(last.map(|snapshot| snapshot.time_ms).or(purged_ms).unwrap_or(0));
        let limit = Properties::new(&table.description().properties).duration(MAX_IDLE);
        self.max_idle_seconds = limit.ok().flatten().map(|limit| limit.as_secs_f64());
    }
}

/// Compactions are no sign of life, and nor are the commits in which Hudi and Delta alter a table.
fn changes_rows(table: &dyn Table, snapshot: &Snapshot) -> bool {
    const ALTERATIONS: [&str; 8] = [
        "ALTER_SCHEMA",
        "COLUMN",
        "CONSTRAINT",
        "FEATURE",
        "PROTOCOL",
        "REORG",
        "TBLPROPERTIES",
        "VACUUM",
    ];
    let operation = snapshot.operation.to_uppercase();
    !table.keeps_rows(snapshot)
        && !snapshot.only_retypes()
        && operation != "CREATE TABLE"
        && !ALTERATIONS.iter().any(|word| operation.contains(word))
}

/// The share of the stored rows that are dead, at most, from metadata alone.
fn dead_row_share(table: &dyn WriteBase) -> Result<f64> {
    if table.clean_file_count().is_some() {
        return Ok(0.0);
    }
    let files = table.compaction_units()?;
    let rows: f64 = files.iter().map(|file| file.rows() as f64).sum();
    let dead = files.iter().fold(0.0, |sum, it| sum + it.most_dead_rows().min(it.rows()) as f64);
    Ok(dead / rows.max(1.0))
}
