//! Races and faults that broke similar systems, each staged at the exact store call.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::store::{Location, Put};
use tarnfs_input::DropMode;
use tarnfs_table::TableFormat::{self, Delta, Hudi, Iceberg};
use tarnfs_write::compaction::Effort;

use super::audit::audit;
use super::connection::{Gate, Op, StoreFault};
use super::disk::version_number;
use super::model::{Edit, ModelRow};
use super::world::{Setup, SimulatedProcess, World};
use crate::define::{Alteration, alter};

fn row(id: i64, ts: i64) -> ModelRow {
    ModelRow { id, part: 0, ts, value: id * 100 + ts }
}

fn upserts(ids: impl IntoIterator<Item = i64>, ts: i64) -> Vec<Edit> {
    ids.into_iter().map(|id| Edit::Upsert(row(id, ts))).collect()
}

fn loaded_rows() -> Vec<ModelRow> {
    (0..6).map(|id| row(id, 1)).collect()
}

const TABLES: [(TableFormat, Option<u32>); 5] =
    [(Iceberg, Some(2)), (Iceberg, Some(3)), (Hudi, Some(6)), (Hudi, Some(9)), (Delta, None)];

/// Runs a scenario on tables of some formats that hold [`loaded_rows`] in three files, then audits.
fn on_tables(formats: &[TableFormat], scenario: impl Fn(&Arc<World>)) {
    for (format, format_version) in
        TABLES.into_iter().filter(|(format, _)| formats.contains(format))
    {
        println!("{format:?} {format_version:?}");
        let world = loaded(&Setup { format, format_version, ..Setup::default() });
        scenario(&world);
        audit(&world).unwrap();
    }
}

fn on_every_table(scenario: impl Fn(&Arc<World>)) {
    on_tables(&[Iceberg, Hudi, Delta], scenario);
}

fn loaded(setup: &Setup) -> Arc<World> {
    let world = World::new(setup);
    let process = world.healthy();
    [0..2, 2..4, 4..6].into_iter().for_each(|ids| process.put(&upserts(ids, 1)).unwrap());
    world
}

type Step = fn(Op, &Location) -> bool;
const WRITING_DATA: Step = |op, location| op == Op::Write && location.name().ends_with(".parquet");
const COMMITTING: Step = |op, location| op == Op::Write && version_number(location).is_some();
const READING_A_LIST: Step = |op, location| op == Op::Read && location.name().starts_with("snap-");

/// Runs `action` before the first call that `step` matches, which then meets the fault it gives.
fn once_at(step: Step, action: impl FnOnce() -> StoreFault + Send + 'static) -> Gate {
    let action = Mutex::new(Some(action));
    Arc::new(move |op, location| {
        let due = action.lock().take_if(|_| step(op, location));
        due.map_or(StoreFault::None, |action| action())
    })
}

/// A process that stands still at a step while another one acts.
fn paused_at(
    world: &Arc<World>,
    step: Step,
    meanwhile: impl FnOnce(&SimulatedProcess) + Send + 'static,
) -> SimulatedProcess {
    let other = world.healthy();
    let action = move || {
        meanwhile(&other);
        StoreFault::None
    };
    world.start(once_at(step, action)).unwrap()
}

fn stored(world: &World) -> Vec<Location> {
    world
        .disk
        .lock()
        .walk(&world.warehouse.root())
        .into_iter()
        .map(|object| object.location)
        .collect()
}

fn plant(world: &World, path: &str) -> Location {
    let location = world.warehouse.join(path);
    world.disk.lock().put(&location, "left behind".into(), Put::Replace).unwrap();
    location
}

#[test]
fn writers_that_insert_the_same_keys_at_once_leave_each_key_once() {
    on_every_table(|world| {
        let second = paused_at(world, COMMITTING, |third| third.put(&upserts([7, 8], 1)).unwrap());
        let first = paused_at(world, COMMITTING, move |_| second.put(&upserts([6, 7], 2)).unwrap());
        first.put(&upserts([7, 8, 9], 1)).unwrap();
        assert_eq!(first.rows()[6..], [row(6, 2), row(7, 2), row(8, 1), row(9, 1)]);
    });
}

#[test]
fn a_commit_whose_reply_is_lost_lands_once_and_keeps_its_files() {
    on_every_table(|world| {
        for (fault, ts) in
            [(StoreFault::LostReply, 2), (StoreFault::Repeated, 3), (StoreFault::Late, 4)]
        {
            let commits = || world.healthy().head.last_seen().snapshots().len();
            let (process, before) =
                (world.start(once_at(COMMITTING, move || fault)).unwrap(), commits());
            process.put(&upserts([0], ts)).unwrap();
            world.disk.lock().land_one_in_flight();
            assert_eq!((commits(), world.healthy().rows()[0]), (before + 1, row(0, ts)));
        }
    });
}

#[test]
fn rows_deleted_and_updated_during_a_compaction_do_not_return() {
    for step in [WRITING_DATA, COMMITTING] {
        on_tables(&[Iceberg, Delta], |world| {
            let edits = [Edit::Delete { id: 0, ts: 2 }, Edit::Upsert(row(3, 2))];
            let compactor = paused_at(world, step, move |writer| writer.put(&edits).unwrap());
            assert_eq!(compactor.compact(Effort::Thorough).unwrap().files_removed, 3);
            assert_eq!(compactor.rows(), [row(1, 1), row(2, 1), row(3, 2), row(4, 1), row(5, 1)]);
        });
    }
}

#[test]
fn a_compaction_finishes_although_one_of_its_files_lost_every_row() {
    on_tables(&[Iceberg, Delta], |world| {
        let compactor =
            paused_at(world, WRITING_DATA, |writer| writer.put(&upserts([0, 1], 2)).unwrap());
        assert_eq!(compactor.compact(Effort::Thorough).unwrap().commits, 1);
    });
}

#[test]
fn of_two_compactions_of_the_same_files_one_gives_up_and_leaves_nothing() {
    on_tables(&[Iceberg, Delta], |world| {
        let slower =
            paused_at(world, COMMITTING, |faster| _ = faster.compact(Effort::Thorough).unwrap());
        let done = slower.compact(Effort::Thorough).unwrap();
        assert_eq!((done.commits, done.abandoned), (0, 1));
        assert!(slower.remove_orphans().unwrap().is_empty());
    });
}

#[test]
fn a_writer_paused_past_compaction_and_expiry_plans_again() {
    for step in [WRITING_DATA, COMMITTING] {
        on_tables(&[Iceberg], |world| {
            let writer = paused_at(world, step, |other| {
                (2..8).for_each(|ts| other.put(&upserts([1], ts)).unwrap());
                other.compact(Effort::Thorough).unwrap();
                assert!(!other.expire(1).unwrap().files.is_empty());
                other.remove_orphans().unwrap();
            });
            writer.put(&upserts([0], 2)).unwrap();
            assert_eq!(world.healthy().rows()[..2], [row(0, 2), row(1, 7)]);
            let numbers: Vec<_> = stored(world).iter().filter_map(version_number).collect();
            assert!(numbers.iter().all(|number| *number > 5), "{numbers:?}");
        });
    }
}

#[test]
fn orphan_cleanup_stops_when_a_listing_fails_or_a_snapshot_vanishes() {
    on_tables(&[Iceberg], |world| {
        let orphan = plant(world, "t/data/orphan.parquet");
        let listing: Step = |op, location| op == Op::List && location.name() == "t";
        let failing = Arc::new(Mutex::new(false));
        let armed = failing.clone();
        let gate = move |op, location: &Location| {
            if *armed.lock() && listing(op, location) {
                StoreFault::Error
            } else {
                StoreFault::None
            }
        };
        let (cleaner, before) = (world.start(Arc::new(gate)).unwrap(), stored(world));
        *failing.lock() = true;
        assert_eq!(cleaner.remove_orphans().unwrap_err().kind(), ErrorKind::Io);
        assert_eq!(stored(world), before);

        let cleaner = paused_at(world, READING_A_LIST, |other| drop(other.expire(1).unwrap()));
        assert_eq!(cleaner.remove_orphans().unwrap_err().kind(), ErrorKind::NotFound);
        assert!(stored(world).contains(&orphan));

        assert_eq!(cleaner.remove_orphans().unwrap(), [orphan]);
    });
}

#[test]
fn work_that_an_orphan_sweep_overtook_is_not_committed() {
    on_tables(&[Iceberg, Delta], |world| {
        let sweep = |other: &SimulatedProcess| assert!(!other.remove_orphans().unwrap().is_empty());
        assert_eq!(
            paused_at(world, COMMITTING, sweep).compact(Effort::Thorough).unwrap().abandoned,
            1
        );
        paused_at(world, COMMITTING, sweep).put(&upserts([0], 2)).unwrap();
    });
}

#[test]
fn a_full_disk_at_any_write_is_a_clear_error_and_the_table_works_again() {
    let work: [fn(&SimulatedProcess) -> Result<()>; 2] = [
        |process| process.put(&upserts([0, 9], 2)),
        |process| process.compact(Effort::Thorough).map(drop),
    ];
    for work in work {
        for room in 0.. {
            let (world, writes) = (loaded(&Setup::default()), Arc::new(AtomicUsize::new(0)));
            let counted = writes.clone();
            let is_full = move |op| {
                op == Op::Write && (room..100).contains(&counted.fetch_add(1, Ordering::Relaxed))
            };
            let process = world
                .start(Arc::new(
                    move |op, _| if is_full(op) { StoreFault::Full } else { StoreFault::None },
                ))
                .unwrap();
            let Err(error) = work(&process) else {
                assert!(room >= 4);
                break;
            };
            assert_eq!(
                (error.kind(), process.rows()),
                (ErrorKind::NoSpace, loaded_rows()),
                "{error}"
            );
            writes.store(100, Ordering::Relaxed);
            work(&process).unwrap();
            audit(&world).unwrap();
        }
    }
}

#[test]
fn a_rollback_during_a_compaction_leaves_the_rolled_back_state_whole() {
    // The first undoes a delete in one of the inputs; the second takes most inputs away.
    for (target, rows) in [(2, 6), (0, 2)] {
        on_tables(&[Iceberg], |world| {
            let admin = world.healthy();
            let target = admin.head.last_seen().snapshots()[target].id.clone();
            admin.put(&[Edit::Delete { id: 0, ts: 2 }]).unwrap();
            let compactor =
                paused_at(world, WRITING_DATA, move |admin| admin.roll_back(&target).unwrap());
            assert_eq!(compactor.compact(Effort::Thorough).unwrap().abandoned, 1);
            assert_eq!(compactor.rows(), loaded_rows()[..rows]);
        });
    }
}

#[test]
fn after_a_rollback_the_undone_commits_have_no_say() {
    on_every_table(|world| {
        let process = world.healthy();
        let target = process.current();
        process.put(&[Edit::Delete { id: 0, ts: 9 }, Edit::Upsert(row(1, 9))]).unwrap();
        process.compact(Effort::Thorough).unwrap();
        process.roll_back(&target).unwrap();
        process.expire(1).unwrap();
        process.put(&upserts([0, 1], 2)).unwrap();
        assert_eq!(process.rows()[..3], [row(0, 2), row(1, 2), row(2, 1)]);
    });
}

#[test]
fn a_loss_of_power_at_any_step_leaves_the_table_whole() {
    let life = |process: &SimulatedProcess| {
        process.put(&[Edit::Delete { id: 0, ts: 2 }, Edit::Upsert(row(2, 2))])?;
        process.compact(Effort::Thorough)?;
        process.expire(1)
    };
    for (format, format_version) in TABLES {
        for step in 0.. {
            let world =
                loaded(&Setup { seed: step as u64, format, format_version, ..Setup::default() });
            world.healthy().allow_archival().unwrap();
            let changes = AtomicUsize::new(0);
            let is_due = move |op| {
                matches!(op, Op::Write | Op::Delete)
                    && changes.fetch_add(1, Ordering::Relaxed) == step
            };
            let process = world
                .start(Arc::new(
                    move |op, _| if is_due(op) { StoreFault::PowerLoss } else { StoreFault::None },
                ))
                .unwrap();
            let outcome = life(&process);
            audit(&world).unwrap_or_else(|error| panic!("{format:?}, step {step}: {error}"));
            if !process.connection.is_dead() {
                assert!(outcome.is_ok() && step > 12, "{format:?}, step {step}: {outcome:?}");
                break;
            }
            let restarted = world.healthy();
            restarted.remove_orphans().unwrap();
            life(&restarted).unwrap();
            audit(&world).unwrap();
        }
    }
}

#[test]
fn a_retry_finds_its_drop_in_a_hudi_tables_archive() {
    on_tables(&[Hudi], |world| {
        let (process, id) = (world.healthy(), world.prepare(DropMode::Upsert, &upserts([0], 2)));
        process.commit(&[id]).remove(0).unwrap();
        let first = process.current();
        (3..8).for_each(|ts| process.put(&upserts([1], ts)).unwrap());
        process.allow_archival().unwrap();
        process.expire(1).unwrap();
        assert!(!stored(world).iter().any(|file| file.name().starts_with(&format!("{first}."))));
        let last = process.current();
        process.commit(&[id]).remove(0).unwrap();
        assert_eq!(process.current(), last);
    });
}

#[test]
fn expiry_spares_tags_and_grace_and_leaves_no_orphan() {
    let world = loaded(&Setup { grace: Duration::from_hours(1), ..Setup::default() });
    let process = world.healthy();
    let ids = || {
        process.head.last_seen().snapshots().iter().map(|each| each.id.clone()).collect::<Vec<_>>()
    };
    process.head.tag("kept", &ids()[1], false).unwrap();
    world.clock.sleep(Duration::from_hours(2));
    process.put(&[Edit::Delete { id: 5, ts: 2 }]).unwrap();
    process.compact(Effort::Thorough).unwrap();
    let all = ids();

    // The third snapshot is two hours old, but was superseded just now.
    let expired = process.expire(1).unwrap();
    assert_eq!((expired.snapshots.as_slice(), expired.kept_for_grace), (&all[..1], 2));
    world.clock.sleep(Duration::from_mins(61));
    process.expire(1).unwrap();
    assert_eq!(ids(), [&*all[1], &*all[4]]);
    assert!(process.remove_orphans().unwrap().is_empty());
    audit(&world).unwrap();
}

#[test]
fn max_snapshots_overrides_age_but_not_a_tag() {
    on_tables(&[Iceberg], |world| {
        let process = world.healthy();
        let first = process.head.last_seen().snapshots()[0].id.clone();
        process.head.tag("kept", &first, false).unwrap();
        let most = [("tarnfs.max-snapshots".to_owned(), "2".to_owned())];
        alter(&*process.head, &Alteration::Set(most.into()), false).unwrap();
        process.head.expire(Default::default(), false, &|_| Ok(())).unwrap();
        let left: Vec<_> =
            process.head.last_seen().snapshots().iter().map(|each| each.id.clone()).collect();
        assert_eq!(left, [first, process.current()]);
    });
}
