//! Runs the real inbox, writing, reading and maintenance code on a faulty store, against a model.
//!
//! Each simulated process has its own memory and cache, and they share one disk. Only one runs
//! at a time, and turns change at store calls, so a seed fixes the whole run: the order, the
//! faults, the clock and every file's name. `TARNFS_SEEDS=0..10000` chooses the seeds, and each
//! format has a test that runs them.

mod audit;
mod connection;
mod disk;
mod model;
mod mount;
mod scenarios;
mod seeded;
mod turns;
mod world;

use std::ops::Range;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, contain_panic};

use tarnfs_table::TableFormat;

use self::connection::StoreFault;
use self::disk::Defect;

const QUICK_SEEDS: Range<u64> = 0..40;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("TARNFS_SEEDS") else { return QUICK_SEEDS };
    let (start, end) = text.split_once("..").expect("TARNFS_SEEDS is a range, such as 0..1000");
    start.parse().unwrap()..end.parse().unwrap()
}

const FORMATS: [TableFormat; 3] = [TableFormat::Iceberg, TableFormat::Hudi, TableFormat::Delta];

#[test]
fn every_seed_keeps_every_promise_in_iceberg() {
    run_every_seed(TableFormat::Iceberg);
}

#[test]
fn every_seed_keeps_every_promise_in_hudi() {
    run_every_seed(TableFormat::Hudi);
}

#[test]
fn every_seed_keeps_every_promise_in_delta() {
    run_every_seed(TableFormat::Delta);
}

fn run_every_seed(format: TableFormat) {
    let directory = tempfile::tempdir().unwrap();
    let simulate = |seed: u64| {
        let (run, verdict) = contain_panic(|| Ok(seeded::run(format, seed, None)))
            .context(format_args!("seed {seed}"))?;
        // A run is not always dropped, and thousands of their directories would fill the disk.
        std::fs::remove_dir_all(run.world.scratch.path())?;
        let calls = run.calls.lock();
        if verdict.is_err() && seeds().count() == 1 {
            calls.iter().for_each(|(who, op, location, fault)| {
                println!("{who} {op:?} {location} {fault:?}")
            });
        }
        verdict.context(format_args!("replay with TARNFS_SEEDS={seed}..{}", seed + 1))?;
        let acknowledged = run
            .world
            .record
            .lock()
            .drops
            .values()
            .filter(|drop| drop.acknowledged.is_some())
            .count();
        let faults = calls.iter().filter(|(.., fault)| *fault != StoreFault::None).count();
        Ok([calls.len(), faults, run.world.versions(), acknowledged])
    };
    let runs = Env::for_test(directory.path()).parallel(seeds().collect(), simulate).unwrap();
    let [calls, faults, commits, drops] =
        [0, 1, 2, 3].map(|at| runs.iter().map(|run| run[at]).sum::<usize>());
    println!(
        "{} seeds: {calls} store calls, {faults} faults, {commits} commits, {drops} acknowledged drops",
        runs.len()
    );
    // Refusing every drop would keep every promise too.
    assert!(drops >= runs.len() * 3);
}

/// With this seed the disk is full for a shared commit, and then has room for its second drop.
#[test]
fn a_later_drop_does_not_overtake_one_that_met_a_full_disk() {
    seeded::run(TableFormat::Iceberg, 834, None).1.unwrap();
}

/// With this seed a process lists the log while a clean-up has deleted only its first commit.
#[test]
fn a_half_cleaned_delta_log_is_not_replayed_from_its_middle() {
    seeded::run(TableFormat::Delta, 1240, None).1.unwrap();
}

/// With this seed the power is cut just after a dead write's files have been deleted.
#[test]
fn a_file_that_a_hudi_rollback_deleted_stays_deleted() {
    seeded::run(TableFormat::Hudi, 1204, None).1.unwrap();
}

/// With these seeds an upload lands after its write was rolled back, just behind a savepoint.
#[test]
fn a_hudi_savepoint_does_not_make_a_failed_write_look_archived() {
    for seed in [8515, 9530] {
        seeded::run(TableFormat::Hudi, seed, None).1.unwrap();
    }
}

#[test]
fn a_seed_replays_call_for_call() {
    for (seed, format) in (0..).zip(FORMATS) {
        let calls = || seeded::run(format, seed, None).0.calls.lock().clone();
        let (first, second) = (calls(), calls());
        assert_eq!(first.iter().zip(&second).find(|(first, second)| first != second), None);
        assert_eq!(first.len(), second.len());
    }
}

#[test]
fn removing_a_sync_or_the_conflict_check_is_noticed() {
    let defects = [Defect::DataNotSynced, Defect::CommitNotSynced, Defect::NoConflictCheck];
    for (format, defect) in
        FORMATS.into_iter().flat_map(|format| defects.map(|defect| (format, defect)))
    {
        let failure = QUICK_SEEDS
            .into_iter()
            .find_map(|seed| Some((seed, seeded::run(format, seed, Some(defect)).1.err()?)));
        let (seed, error) =
            failure.unwrap_or_else(|| panic!("{defect:?} went unnoticed in {format:?}"));
        println!("{format:?}, {defect:?}, seed {seed}: {error}");
        seeded::run(format, seed, None).1.unwrap();
    }
}
