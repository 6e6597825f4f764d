//! Decides when one table is compacted, expired and swept, and does it.
//!
//! A visit looks at the version that the mount already holds, and goes to the store only when that
//! shows work. Other writers' commits are found by polling, ever more rarely while the table stays
//! the same. A visit's work is bounded, so that every table gets a turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tarnfs_base::error::{ErrorKind, Result, contain_bug};
use tarnfs_table::policy::{MaintenancePolicy, TierPolicy};
use tarnfs_table::{Compacted, CompactionPace, RetentionOverrides, Writable, WriteBase};
use tarnfs_write::compaction::{self, CompactionTask, Effort};

use super::{OpenTable, Warehouse};
use crate::outbox::{Outbox, OutboxSettings};
use crate::warehouse::backlog::DueWork;
use crate::warehouse::lease;

/// A table with no commit for this long gets a closer look.
const QUIET: Duration = Duration::from_secs(15);
/// The pause between polls starts at [`QUIET`], and doubles up to this while nothing changes.
const LONGEST_POLL_PAUSE: Duration = Duration::from_mins(15);
/// Each expiry writes a metadata file, so snapshots go in batches.
const EXPIRY_INTERVAL: Duration = Duration::from_mins(1);
/// But every commit pays for the snapshots that wait. So a batch of this many goes at once, if it
/// is also this fraction of the table's snapshots.
const EXPIRY_BATCH: usize = 100;
const EXPIRY_SHARE: usize = 8;
/// Late rows of a cold partition collect for this long, and are then moved together.
const TIER_INTERVAL: Duration = Duration::from_mins(10);
const FIRST_SWEEP: Duration = Duration::from_hours(1);
const SWEEP_INTERVAL: Duration = Duration::from_hours(24);
/// The pause after a failure, or after finding another mount at work, doubles up to the limit.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_mins(10);
const LONGEST_LEASE_PAUSE: Duration = Duration::from_secs(8);
/// A round starts no task after this many bytes.
const ROUND_BYTES: u64 = 512 << 20;
/// How long a rewrite stands back, for each batch of rows, while a drop is being committed.
const COURTESY: Duration = Duration::from_millis(5);

/// What the schedule remembers of one table, whether it is open or closed.
pub(super) struct UpkeepState {
    snapshot_id: Option<String>,
    changed_at: Instant,
    /// The sequence number at which the table was last tended while quiet, or was first seen.
    last_quiet: Option<i64>,
    /// The version last tended, and whether the table was quiet then.
    settled: Option<(String, bool)>,
    /// When to look at that version again, since time alone makes snapshots expire.
    survey_at: Instant,
    expiry_at: Instant,
    /// A failed expiry leaves its backlog, which must not bring the next one forward.
    has_expiry_failed: bool,
    tier_at: Instant,
    sweep_at: Instant,
    changed_since_sweep: bool,
    /// When to ask the store for a newer version.
    poll_at: Instant,
    poll_pause: Duration,
    /// When to try again after a failure.
    resume_at: Instant,
    pause: Duration,
}

impl UpkeepState {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            snapshot_id: None,
            changed_at: now,
            last_quiet: None,
            settled: None,
            survey_at: now,
            expiry_at: now,
            has_expiry_failed: false,
            tier_at: now,
            sweep_at: now + FIRST_SWEEP,
            changed_since_sweep: false,
            poll_at: now + QUIET,
            poll_pause: QUIET,
            resume_at: now,
            pause: FIRST_PAUSE,
        }
    }

    /// Whether a visit has anything to do. It asks nothing of the store.
    pub fn is_due(&mut self, open: &OpenTable) -> bool {
        if open.is_gone() || Instant::now() < self.resume_at {
            return false;
        }
        self.polls(open)
            || open.opened_head().is_some_and(|head| self.has_news(open, &*head.last_seen()))
    }

    pub fn visit(&mut self, warehouse: &Warehouse, open: &OpenTable) {
        let round = contain_bug(|| {
            let Some(head) = self.head(open)? else { return Ok(UpkeepOutcome::Done) };
            let round = self.round(&UpkeepVisit { warehouse, open, head: &*head });
            // What this visit committed may leave more to do, even if the table is then closed.
            if current_id(&*head.last_seen()) != self.snapshot_id {
                self.poll_at = Instant::now();
            }
            round
        });
        if open.last_used().is_none() {
            open.close();
        }
        let longest = match round {
            Ok(UpkeepOutcome::Done) => {
                self.pause = FIRST_PAUSE;
                return;
            }
            Ok(UpkeepOutcome::Taken) => LONGEST_LEASE_PAUSE,
            Err(error) if error.kind() == ErrorKind::Cancelled => return,
            Err(error) => {
                open.env().metrics.add("maintenance_failures_total", &[], 1);
                warehouse.report(&format!("maintaining {}", open.name()), &error);
                open.note_maintenance_failure(&error);
                // A damaged file fails every round, and the table's other work must keep its pace.
                let is_damage = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::NotFound);
                if is_damage { EXPIRY_INTERVAL } else { LONGEST_PAUSE }
            }
        };
        self.resume_at = Instant::now() + self.pause.min(longest);
        self.poll_at = self.resume_at;
        self.pause = (self.pause * 2).min(longest);
    }

    /// A table that only discovery has found is polled at once.
    fn polls(&self, open: &OpenTable) -> bool {
        Instant::now() >= self.poll_at || self.poll_pause == QUIET && self.is_unseen(open)
    }

    fn is_unseen(&self, open: &OpenTable) -> bool {
        self.last_quiet.is_none() && open.last_used().is_none()
    }

    /// The table's handle, if it can be written, after a poll if one is due.
    fn head(&mut self, open: &OpenTable) -> Result<Option<Arc<dyn Writable>>> {
        if !self.polls(open) {
            return Ok(open.opened_head());
        }
        self.poll_at = Instant::now() + self.poll_pause;
        self.poll_pause = (self.poll_pause * 2).min(LONGEST_POLL_PAUSE);
        match open.poll() {
            // A table that has gone, or is not known to be tended, has no upkeep that could fail.
            Err(error) if open.is_gone() || open.backlog.lock().is_none() => {
                tracing::debug!(%error, "not tended");
                Ok(None)
            }
            head => head,
        }
    }

    /// Notes a version of the table, and tells whether it is tended and needs a look.
    fn has_news(&mut self, open: &OpenTable, table: &dyn WriteBase) -> bool {
        let now = Instant::now();
        let before = std::mem::replace(&mut self.snapshot_id, current_id(table));
        if !MaintenancePolicy::is_enabled(&table.description().properties) {
            *open.backlog.lock() = None;
            return false;
        }
        if self.last_quiet.is_none() || before != self.snapshot_id {
            (self.changed_at, self.changed_since_sweep) = (now, self.last_quiet.is_some());
            (self.poll_at, self.poll_pause) = (now + QUIET, QUIET);
            self.last_quiet.get_or_insert(table.sequence_number());
        }
        self.settled != Some(self.look_at(table)) || now >= self.survey_at || self.sweeps()
    }

    fn look_at(&self, table: &dyn WriteBase) -> (String, bool) {
        (table.version_id(), self.changed_at.elapsed() >= QUIET)
    }

    fn sweeps(&self) -> bool {
        self.changed_since_sweep && Instant::now() >= self.sweep_at
    }

    fn round(&mut self, visit: &UpkeepVisit) -> Result<UpkeepOutcome> {
        let (table, now) = (visit.head.last_seen(), Instant::now());
        if !self.has_news(visit.open, &*table) {
            return Ok(UpkeepOutcome::Done);
        }
        let sequence_number = table.sequence_number();
        let (looked_at, sweeps) = (self.look_at(&*table), self.sweeps());
        let (quiet, looked_at) = (looked_at.1, Some(looked_at));
        let burst = self.last_quiet.map_or(0, |last| sequence_number.abs_diff(last));
        let effort = if quiet { Effort::Quiet { burst } } else { Effort::Busy };
        let work = match visit.survey(&*table, (self.settled != looked_at).then_some(effort)) {
            // Another writer has expired the version that this mount last saw.
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && !Arc::ptr_eq(&visit.head.latest()?, &table) =>
            {
                return Ok(UpkeepOutcome::Done);
            }
            work => work?,
        };
        let full_batch = EXPIRY_BATCH.max(table.snapshots().len() / EXPIRY_SHARE);
        let is_urgent = work.backlog.snapshots_to_expire >= full_batch && !self.has_expiry_failed;
        let expires = work.expires && (now >= self.expiry_at || is_urgent);
        let tiers = (now >= self.tier_at || quiet && self.settled != looked_at)
            && self.has_files_to_tier(visit, &*table);
        if !work.tasks.is_empty() || tiers || expires || sweeps {
            // Taking the lease of a table that has been removed would make its directory again.
            if !MaintenancePolicy::is_enabled(&visit.head.latest()?.description().properties) {
                return Ok(UpkeepOutcome::Done);
            }
            let job = || {
                let tiered = if tiers { self.tier(visit) } else { Ok(()) };
                tiered.and(self.work(visit, effort, expires, sweeps))
            };
            if lease::with_lease(table.env(), &table.private_root(), job)?.is_none() {
                return Ok(UpkeepOutcome::Taken);
            }
        }
        if quiet {
            self.last_quiet = Some(sequence_number);
        }
        self.settled = looked_at;
        self.survey_at = if self.expiry_at > now { self.expiry_at } else { now + QUIET };
        Ok(UpkeepOutcome::Done)
    }

    /// A table that cannot be tiered is reported, and its other upkeep goes on.
    fn has_files_to_tier(&mut self, visit: &UpkeepVisit, table: &dyn WriteBase) -> bool {
        let files = match TierPolicy::read(&table.description().properties) {
            Ok(None) => return false,
            policy => policy.and_then(|_| table.files_to_tier()),
        };
        let report =
            |error| visit.warehouse.report(&format!("tiering {}", visit.open.name()), &error);
        let has_files = files.map_err(report).is_ok_and(|files| !files.is_empty());
        if !has_files {
            self.tier_at = Instant::now() + TIER_INTERVAL;
        }
        has_files
    }

    /// Moves a round of files. If more are due, the next round follows at once.
    fn tier(&mut self, visit: &UpkeepVisit) -> Result<()> {
        self.tier_at = Instant::now() + TIER_INTERVAL;
        let tasks =
            visit.head.on_latest(|it| compaction::tasks_for(&**it, &it.files_to_tier()?))?;
        let is_more_than_a_round =
            tasks.iter().map(CompactionTask::bytes).sum::<u64>() > ROUND_BYTES;
        let mut done = Compacted::default();
        let result = visit.rewrite(tasks, &mut done);
        visit.count("tiered_bytes_total", done.bytes_added);
        if is_more_than_a_round && result.is_ok() {
            self.tier_at = Instant::now();
        }
        result
    }

    /// One job's failure, such as a damaged file or a full disk, does not hold up the others.
    fn work(
        &mut self,
        visit: &UpkeepVisit,
        effort: Effort,
        expires: bool,
        sweeps: bool,
    ) -> Result<()> {
        let mut result = visit.compact(effort);
        if expires {
            self.expiry_at = Instant::now() + EXPIRY_INTERVAL;
            let expired = visit.expire();
            self.has_expiry_failed = expired.is_err();
            result = result.and(expired);
        }
        if sweeps {
            (self.sweep_at, self.changed_since_sweep) = (Instant::now() + SWEEP_INTERVAL, false);
            result = result.and(visit.sweep());
        }
        result
    }
}

fn current_id(table: &dyn WriteBase) -> Option<String> {
    table.current().map(|snapshot| snapshot.id.clone())
}

enum UpkeepOutcome {
    Done,
    /// Another mount holds the lease.
    Taken,
}

struct UpkeepVisit<'a> {
    warehouse: &'a Warehouse,
    open: &'a OpenTable,
    head: &'a dyn Writable,
}

impl UpkeepVisit<'_> {
    /// Finds the work that is due, and shows it in the status and the metrics.
    fn survey(&self, table: &dyn WriteBase, effort: Option<Effort>) -> Result<DueWork> {
        let work = DueWork::find(self.head, table, effort)?;
        let (backlog, name) = (work.backlog.clone(), self.open.name());
        let show = |metric, value| table.env().metrics.set(metric, &[("table", &name)], value);
        show("maintenance_backlog_files", backlog.files_to_compact as f64);
        show("maintenance_backlog_bytes", backlog.bytes_to_compact as f64);
        show("maintenance_backlog_snapshots", backlog.snapshots_to_expire as f64);
        *self.open.backlog.lock() = Some(backlog);
        // The lag of an outbox that nobody lists must show too.
        if !OutboxSettings::names(&table.description().properties).is_empty() {
            Outbox::survey(self.open)?;
        }
        Ok(work)
    }

    fn compact(&self, effort: Effort) -> Result<()> {
        let tasks = self.head.on_latest(|table| compaction::tasks(&**table, effort, &[]))?;
        let mut done = Compacted::default();
        let result = self.rewrite(tasks, &mut done);
        self.count("compactions_total", done.commits);
        self.count("compactions_abandoned_total", done.abandoned as u64);
        self.count("compacted_files_total", done.files_removed as u64);
        self.count("compacted_bytes_total", done.bytes_removed);
        result
    }

    /// Runs as many of some tasks as fit in a round.
    fn rewrite(&self, tasks: Vec<CompactionTask>, done: &mut Compacted) -> Result<()> {
        let mut bytes = 0;
        let fits = |task: &CompactionTask| {
            let before = bytes;
            bytes += task.bytes();
            before < ROUND_BYTES
        };
        let tasks = tasks.into_iter().take_while(fits).collect();
        let proceed = || {
            if self.open.is_committing() {
                std::thread::sleep(COURTESY);
            }
            self.warehouse.schedule.check_running()
        };
        let pace = CompactionPace { yields: true, proceed: &proceed, ..CompactionPace::FULL };
        compaction::compact(self.head, tasks, &pace, done)
    }

    fn expire(&self) -> Result<()> {
        let schedule = &self.warehouse.schedule;
        schedule.check_running()?;
        let expired = self
            .head
            .expire(RetentionOverrides::default(), false, &|_| schedule.check_running())?;
        self.count("expired_snapshots_total", expired.snapshots.len() as u64);
        self.count("deleted_files_total", expired.files.len() as u64);
        tracing::info!(snapshots = expired.snapshots.len(), files = expired.files.len(), "expired");
        Ok(())
    }

    fn sweep(&self) -> Result<()> {
        if self.head.last_seen().policy()?.may_delete {
            let proceed = |_| self.warehouse.schedule.check_running();
            let orphans = self.head.remove_orphans(None, false, &proceed)?;
            self.count("deleted_files_total", orphans.len() as u64);
            tracing::info!(files = orphans.len(), "removed orphans");
        }
        Ok(())
    }

    fn count(&self, metric: &'static str, amount: u64) {
        self.open.env().metrics.add(metric, &[], amount);
    }
}
