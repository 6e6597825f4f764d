//! One seed's run: writers, mounts, a reader, maintainers and an administrator, under random faults.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use uuid::Uuid;

use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::store::Location;
use tarnfs_input::DropMode;
use tarnfs_table::{Selection, TableFormat, WriteMode};
use tarnfs_write::compaction::Effort;
use tarnfs_write::partitions;

use super::audit::{DROPPED_PART, audit};
use super::connection::{Gate, Op, StoreFault};
use super::disk::{Defect, version_number};
use super::model::{Edit, ModelRow, NULL};
use super::mount::{SimulatedMount, UploadEnd};
use super::turns::Turns;
use super::world::{Setup, SimulatedProcess, World, no_faults, read};
use crate::define::{Alteration, alter};

/// Few enough that writers keep meeting on the same keys, partitions and ordering values.
const KEYS: i64 = 10;
const PARTS: i64 = 2;
const TIMES: i64 = 4;

#[derive(Clone, Copy, Debug)]
enum ActorRole {
    /// Commits as `tarnfs put` does.
    Writer,
    /// Takes uploads in an inbox.
    Mount,
    Reader,
    Maintainer,
    Administrator,
}

/// Each process, and how many things it does.
const CAST: [(ActorRole, usize); 7] = [
    (ActorRole::Mount, 8),
    (ActorRole::Writer, 5),
    (ActorRole::Writer, 5),
    (ActorRole::Reader, 4),
    (ActorRole::Maintainer, 4),
    (ActorRole::Maintainer, 4),
    (ActorRole::Administrator, 3),
];

/// A store call: who made it, on what, and how it went.
pub type LoggedCall = (usize, Op, Location, StoreFault);

pub struct SeededRun {
    pub world: Arc<World>,
    pub calls: Mutex<Vec<LoggedCall>>,
    turns: Turns,
    random: Mutex<Rng>,
    /// Of ten thousand calls, how many go wrong.
    fault_rate: u32,
    failure: Mutex<Result<()>>,
}

pub fn run(format: TableFormat, seed: u64, defect: Option<Defect>) -> (Arc<SeededRun>, Result<()>) {
    let mut random = Rng::with_seed(seed);
    let format_version = match format {
        TableFormat::Iceberg => Some(if random.bool() { 2 } else { 3 }),
        TableFormat::Hudi => random.choice([5, 6, 8, 9]),
        TableFormat::Delta => None,
    };
    let setup = Setup {
        seed,
        format,
        format_version,
        write_mode: if random.u8(..3) == 0 {
            WriteMode::CopyOnWrite
        } else {
            WriteMode::MergeOnRead
        },
        remote: random.u8(..4) == 0,
        grace: Duration::from_millis(if random.u8(..4) == 0 { 1000 } else { 0 }),
        defect,
    };
    let run = Arc::new(SeededRun {
        world: World::new(&setup),
        calls: Mutex::default(),
        turns: Turns::new(CAST.len(), random.u64(..)),
        fault_rate: [0, 100, 300, 800][random.usize(..4)],
        random: Mutex::new(random.fork()),
        failure: Mutex::new(Ok(())),
    });
    std::thread::scope(|scope| {
        for (index, (role, actions)) in CAST.into_iter().enumerate() {
            let mount = SimulatedMount::new(&run.world);
            let mut actor =
                Actor { run: run.clone(), mount, index, random: random.fork(), kept: Vec::new() };
            let run = &run;
            scope.spawn(move || run.turns.run(index, || actor.live(role, actions)));
        }
    });
    run.world.disk.lock().lose_power();
    let failure = run.failure.lock().clone();
    let verdict = failure.and_then(|()| audit(&run.world)).and_then(|()| tidy(&run.world));
    (run, verdict)
}

/// Whatever the faults left behind, the table must still take upkeep, and be whole after it.
fn tidy(world: &Arc<World>) -> Result<()> {
    world.clock.sleep(Duration::from_hours(2));
    let process = world.start(no_faults())?;
    process.allow_archival()?;
    process.compact(Effort::Thorough)?;
    process.expire(2)?;
    audit(world).map_err(|error| error.context("after the last upkeep"))
}

impl SeededRun {
    fn gate(self: &Arc<Self>, index: usize) -> Gate {
        let run = self.clone();
        Arc::new(move |op, location| {
            let roll = |below: u32| run.random.lock().u32(..below);
            // A rare long stall lets whole commits, compactions and expiries pass this call.
            match roll(100) {
                0 => run.turns.give_way(index, roll(300).into()),
                1..25 => run.turns.give_way(index, 0),
                _ => {}
            }
            run.world.clock.sleep(Duration::from_millis(roll(8).into()));
            if roll(30) == 0 {
                run.world.disk.lock().land_one_in_flight();
            }
            // Reads far outnumber writes, and the write that commits is the hardest to get right.
            let rate = match (op, version_number(location)) {
                (Op::Write, Some(_)) => run.fault_rate * 5,
                (Op::Write, None) => run.fault_rate,
                _ => run.fault_rate / 4,
            };
            let fault = match (roll(10_000) < rate).then(|| roll(16)) {
                None => StoreFault::None,
                Some(0..3) => StoreFault::Error,
                Some(3) => StoreFault::Full,
                Some(4..8) => StoreFault::LostReply,
                Some(8..10) => StoreFault::Repeated,
                Some(10..12) => StoreFault::Late,
                Some(12..15) => StoreFault::Kill,
                Some(_) => StoreFault::PowerLoss,
            };
            run.calls.lock().push((index, op, location.clone(), fault));
            fault
        })
    }
}

struct Actor {
    run: Arc<SeededRun>,
    index: usize,
    random: Rng,
    /// Drops that failed, kept for a retry as `rejected/` keeps them.
    kept: Vec<Uuid>,
    mount: SimulatedMount,
}

impl Actor {
    fn live(&mut self, role: ActorRole, actions: usize) {
        let mut process = None;
        for _ in 0..actions {
            self.run.turns.give_way(self.index, self.random.u64(..60));
            let calls = self.run.calls.lock().len();
            let alive =
                process.take().filter(|process: &SimulatedProcess| !process.connection.is_dead());
            let started = alive.map_or_else(|| self.run.world.start(self.run.gate(self.index)), Ok);
            let result = started.and_then(|started| self.act(role, process.insert(started)));
            let Err(error) = result else { continue };
            // A fault excuses a failure, and so does losing every race. Nothing else does.
            let faulted = self.run.calls.lock()[calls..].iter().any(|(who, .., fault)| {
                *fault == StoreFault::PowerLoss
                    || (*who == self.index && *fault != StoreFault::None)
            });
            let raced = matches!(error.kind(), ErrorKind::Conflict | ErrorKind::OutcomeUnknown);
            if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Internal)
                || !(faulted || raced)
            {
                *self.run.failure.lock() =
                    Err(error.context(format_args!("{role:?} {}", self.index)));
            }
        }
        // With no more faults, a restart must land all that was acknowledged.
        if let ActorRole::Mount = role {
            self.mount.stop();
            let restarted = self.run.world.start(no_faults());
            if let Err(error) = restarted.and_then(|process| self.mount.commit_queued(&process)) {
                *self.run.failure.lock() = Err(error.context("the mount's last restart"));
            }
        }
    }

    fn act(&mut self, role: ActorRole, process: &SimulatedProcess) -> Result<()> {
        match role {
            ActorRole::Writer => self.write(process),
            ActorRole::Mount => match self.random.u8(..12) {
                0 => self.upload(process, UploadEnd::CutShort),
                1..4 => self.upload(process, UploadEnd::Finish),
                4..9 => self.upload(process, UploadEnd::Acknowledge),
                9 => self.mount.commit_queued(process),
                _ => self.mount.retry_rejected(process),
            },
            ActorRole::Reader => self.read(process),
            ActorRole::Maintainer => match self.random.u8(..8) {
                0 => process.compact(Effort::Busy).map(drop),
                1..4 => process.compact(Effort::Thorough).map(drop),
                4..7 => process.expire(self.random.usize(1..4)).map(drop),
                _ => overtaken(process.remove_orphans()),
            },
            ActorRole::Administrator => self.administer(process),
        }
    }

    fn write(&mut self, process: &SimulatedProcess) -> Result<()> {
        let mut drops =
            if self.random.bool() { std::mem::take(&mut self.kept) } else { Vec::new() };
        for _ in 0..1 + usize::from(self.random.u8(..4) == 0) {
            let mode = match self.random.u8(..12) {
                0 => DropMode::Overwrite,
                1 => DropMode::Replace,
                _ => self.inbox_mode(),
            };
            let edits = self.edits(mode);
            drops.push(self.run.world.prepare(mode, &edits));
        }
        let results = process.commit(&drops);
        self.kept.extend(
            drops.iter().zip(&results).filter(|(_, result)| result.is_err()).map(|(id, _)| *id),
        );
        results.into_iter().collect()
    }

    fn upload(&mut self, process: &SimulatedProcess, end: UploadEnd) -> Result<()> {
        let mode = self.inbox_mode();
        let edits = self.edits(mode);
        self.mount.upload(process, mode, &edits, end)
    }

    fn inbox_mode(&mut self) -> DropMode {
        match self.random.u8(..11) {
            0 | 1 => DropMode::Update,
            2 => DropMode::Delete,
            _ => DropMode::Upsert,
        }
    }

    fn edits(&mut self, mode: DropMode) -> Vec<Edit> {
        (0..self.random.usize(1..6)).map(|_| self.edit(mode)).collect()
    }

    fn edit(&mut self, mode: DropMode) -> Edit {
        // Ordering values drift upwards, so that most rows win, some tie and some are stale.
        let ts = self.run.world.versions() as i64 / 3 + self.random.i64(0..TIMES);
        let id = self.random.i64(0..KEYS);
        if mode == DropMode::Delete || mode == DropMode::Upsert && self.random.u8(..4) == 0 {
            return Edit::Delete { id, ts };
        }
        let (part, value) = (self.random.i64(0..PARTS), self.random.i64(0..1_000_000));
        let mut or_absent =
            |value, may_lack| if may_lack && self.random.u8(..4) == 0 { NULL } else { value };
        Edit::Upsert(ModelRow {
            id,
            part: or_absent(part, mode != DropMode::Overwrite),
            ts: or_absent(ts, mode == DropMode::Update),
            value: or_absent(value, true),
        })
    }

    fn read(&mut self, process: &SimulatedProcess) -> Result<()> {
        let versions = self.run.world.versions();
        let table = process.head.latest()?;
        self.run
            .world
            .record
            .lock()
            .looks
            .push((versions, table.current().map(|current| current.id.clone())));
        let any = self.random.choice(table.snapshots());
        let Some(snapshot) = (if self.random.bool() { any } else { table.current() }) else {
            return Ok(());
        };
        match read(&*table, &Selection::Snapshot(snapshot.id.clone())) {
            Ok(rows) => self.run.world.record.lock().reads.push((snapshot.id.clone(), rows)),
            // Only a snapshot's expiry may take its files from under a reader.
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && process.head.latest()?.find(&snapshot.id).is_none() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn administer(&mut self, process: &SimulatedProcess) -> Result<()> {
        let (head, table) = (&*process.head, process.head.latest()?);
        let Some(snapshot) = self.random.choice(table.snapshots()) else { return Ok(()) };
        let column = Alteration::AddColumn {
            name: format!("c{}", self.random.u32(..)),
            of: "string".to_owned(),
        };
        let partitioning =
            Alteration::PartitionBy(vec!["part".to_owned(), "bucket(2,id)".to_owned()]);
        match self.random.u8(..8) {
            0..3 => overtaken(process.roll_back(&snapshot.id)),
            3..5 => overtaken(head.tag("kept", &snapshot.id, true)),
            5 => overtaken(partitions::drop_partitions(
                head,
                &[format!("part={DROPPED_PART}").parse()?],
                false,
            )),
            7 if self.run.world.format == TableFormat::Iceberg => alter(head, &partitioning, false),
            _ => alter(head, &column, false),
        }
    }
}

/// Accepts that the snapshot or partition asked for was gone by then.
fn overtaken<T>(result: Result<T>) -> Result<()> {
    match result {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
