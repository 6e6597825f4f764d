//! Rewrites chosen files without their dead rows, beside other writers.
//!
//! The rewriting holds no lock. At the commit, each input is compared with what it has become:
//! rows that died meanwhile are marked dead in the new files, so a busy table neither starves
//! compaction nor regains a row. An input that has left the table counts as wholly dead, which
//! is right whether its rows were deleted or moved. Only a row that came back to life, by a
//! rollback, cannot be carried over.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use roaring::RoaringTreemap;
use serde::Serialize;

use super::select::Task;
use super::{on_latest, orphans};
use crate::error::{Error, ErrorKind, Result, err};
use crate::table::Counts;
use crate::table::iceberg::{Change, Doomed, Files, Head, IcebergTable, LiveFile, NewFile};
use crate::write::{self, Rewritten};

/// Small partitions share a commit, up to this much work: all that an interruption can lose.
const BATCH_BYTES: u64 = 64 << 20;
const BATCH_TIME: Duration = Duration::from_secs(5);
/// Against a busy thread of normal priority this gets a tenth of a core, so it yields but ends.
const NICENESS: i32 = 10;

/// How a compaction shares the machine.
pub struct Pace<'a> {
    /// Rewrite at low priority.
    pub yields: bool,
    /// Asked between batches of rows; an error stops the work.
    pub proceed: &'a (dyn Fn() -> Result<()> + Sync),
    /// Told the input bytes of each task as it ends.
    pub progress: &'a dyn Fn(u64),
}

impl Pace<'static> {
    pub const FULL: Self = Self { yields: false, proceed: &|| Ok(()), progress: &|_| () };
}

#[derive(Debug, Default, Serialize)]
pub struct Compacted {
    pub commits: u64,
    pub files_removed: usize,
    pub bytes_removed: u64,
    pub files_added: usize,
    pub bytes_added: u64,
    /// Tasks whose files another commit took first.
    pub abandoned: usize,
}

/// A task's new files, not yet committed.
struct Output {
    /// Each input, with the rows that were left out of it.
    inputs: Vec<(Arc<LiveFile>, Arc<RoaringTreemap>)>,
    rewritten: Rewritten,
}

/// What an output's commit must do to one version of the table.
struct Carried {
    removed: Vec<Arc<LiveFile>>,
    /// The dead rows of each new file.
    dead: Vec<RoaringTreemap>,
}

type ByPath<'a> = HashMap<&'a str, &'a Arc<LiveFile>>;

/// Runs tasks in order, adding to `done` as each batch is committed. A damaged file fails the
/// call, but only after the other tasks have been done.
pub fn compact(head: &Head, tasks: Vec<Task>, pace: &Pace, done: &mut Compacted) -> Result<()> {
    let (mut tasks, mut damage) = (VecDeque::from(tasks), Ok(()));
    while !tasks.is_empty() {
        let (start, files) = on_latest(head, |table| Ok((table.clone(), table.files(None)?)))?;
        let mut outputs = Vec::new();
        let rewrote = rewrite_batch(head, (&start, &files), &mut tasks, pace, &mut outputs, done);
        // Finished work is kept even when the next task failed or was stopped.
        commit(head, &start, outputs, done)?;
        match rewrote.as_ref().map_err(Error::kind) {
            Err(ErrorKind::Corrupt | ErrorKind::NotFound | ErrorKind::Unsupported) => {
                damage = damage.and(rewrote)
            }
            _ => rewrote?,
        }
    }
    damage
}

fn rewrite_batch(
    head: &Head,
    (start, files): (&Arc<IcebergTable>, &Files),
    tasks: &mut VecDeque<Task>,
    pace: &Pace,
    outputs: &mut Vec<Output>,
    done: &mut Compacted,
) -> Result<()> {
    let clock = &start.env().clock;
    let (live, began_ms) = (by_path(files), clock.now_ms());
    let mut bytes = 0;
    while bytes < BATCH_BYTES
        && (bytes == 0 || clock.ago_ms(BATCH_TIME) < began_ms)
        && let Some(task) = tasks.pop_front()
    {
        let current = task.files.iter().filter_map(|file| live.get(&*file.entry.path));
        let inputs: Vec<_> = current.map(|&file| file.clone()).collect();
        if inputs.len() <= usize::from(task.only_merges) {
            done.abandoned += 1;
            continue;
        }
        match rewrite(start, &inputs, pace) {
            // With a tiny target size, merging can give as many files as it took, for ever.
            Ok(output) if task.only_merges && output.rewritten.files.len() >= inputs.len() => {
                output.rewritten.discard()
            }
            Ok(output) => outputs.push(output),
            // Another mount may have compacted these files, and expired them.
            Err(error) if error.kind() == ErrorKind::NotFound && changed(head, &inputs)? => {
                done.abandoned += 1;
            }
            Err(error) => return Err(error),
        }
        bytes += task.bytes();
        (pace.progress)(task.bytes());
    }
    Ok(())
}

fn rewrite(table: &Arc<IcebergTable>, files: &[Arc<LiveFile>], pace: &Pace) -> Result<Output> {
    (pace.proceed)()?;
    // Readers wait on these same fetches, so they are not left to a thread of low priority.
    let inputs = table.env().parallel_io(files.to_vec(), |file| {
        file.slice.open(table.env())?;
        let dead = file.slice.dead_rows(table.env())?;
        Ok((file, dead))
    })?;
    let proceed = pace.proceed;
    let job = || write::rewrite(table, files, proceed);
    let rewritten = if pace.yields { at_low_priority(job) } else { job() }?;
    Ok(Output { inputs, rewritten })
}

/// A thread cannot take its priority back, and the commit needs it: so the job gets its own.
fn at_low_priority<T: Send>(job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("compact".to_owned());
        let running = thread.spawn_scoped(scope, || {
            // SAFETY: no memory is involved. On Linux this changes the calling thread alone.
            unsafe { libc::nice(NICENESS) };
            job()
        })?;
        running.join().unwrap_or_else(|_| Err(err!(Corrupt, "a file could not be decoded")))
    })
}

fn commit(
    head: &Head,
    start: &IcebergTable,
    outputs: Vec<Output>,
    done: &mut Compacted,
) -> Result<()> {
    if outputs.is_empty() {
        return Ok(());
    }
    let result = on_latest(head, |table| read_ahead(table, &outputs)).and_then(|()| {
        head.commit(|table| {
            let carried = carry_all(start, table, &outputs)?;
            Ok((stage(start, table, &outputs, &carried)?, carried))
        })
    });
    let carried = match result {
        Ok(carried) => carried,
        Err(error) => {
            if error.kind() != ErrorKind::OutcomeUnknown {
                outputs.into_iter().for_each(|output| output.rewritten.discard());
            }
            return Err(error);
        }
    };
    done.commits += u64::from(carried.iter().any(Option::is_some));
    for (output, carried) in outputs.into_iter().zip(carried) {
        let Some(Carried { removed, .. }) = carried else {
            done.abandoned += 1;
            output.rewritten.discard();
            continue;
        };
        let added = &output.rewritten.files;
        done.files_removed += removed.len();
        done.bytes_removed += removed.iter().map(|file| file.entry.size).sum::<u64>();
        done.files_added += added.len();
        done.bytes_added += added.iter().map(|new| new.file.file_size_in_bytes()).sum::<u64>();
    }
    Ok(())
}

/// Reads the inputs' newest delete files now, so that the commit's turn is short.
fn read_ahead(table: &IcebergTable, outputs: &[Output]) -> Result<()> {
    let files = table.files(None)?;
    let live = by_path(&files);
    let inputs = outputs.iter().flat_map(|output| &output.inputs);
    let current = inputs.filter_map(|(input, _)| live.get(&*input.entry.path));
    let touched = current.filter(|file| file.slice.dead.is_some()).collect();
    table.env().parallel_io(touched, |file| file.slice.dead_rows(table.env())).map(drop)
}

fn stage(
    start: &IcebergTable,
    table: &IcebergTable,
    outputs: &[Output],
    carried: &[Option<Carried>],
) -> Result<Vec<iceberg::TableUpdate>> {
    let mut change = Change { rewrite: true, counts: Some(Counts::default()), ..Change::default() };
    let mut dead = Vec::new();
    // The starting number keeps another engine's later equality deletes applying to these rows.
    let sequence_number = start.metadata().current_snapshot().map(|from| from.sequence_number());
    for (output, carried) in outputs.iter().zip(carried) {
        let Some(carried) = carried else { continue };
        change.removed.extend(carried.removed.iter().map(|file| file.entry.clone()));
        for (new, rows) in output.rewritten.files.iter().zip(&carried.dead) {
            change.added.push(NewFile { sequence_number, ..new.clone() });
            if !rows.is_empty() {
                dead.push((Doomed::New(new), rows.clone()));
            }
        }
    }
    if change.removed.is_empty() {
        return Ok(Vec::new());
    }
    table.write_deletes(dead, &mut change)?;
    super::stage(table, change)
}

fn carry_all(
    start: &IcebergTable,
    table: &IcebergTable,
    outputs: &[Output],
) -> Result<Vec<Option<Carried>>> {
    let (then, now) = (start.metadata(), table.metadata());
    let usable = then.current_schema_id() == now.current_schema_id()
        && then.format_version() == now.format_version()
        && orphans::last_sweep(then) == orphans::last_sweep(now);
    let files = table.files(None)?;
    let live = by_path(&files);
    let carry = |output| if usable { carry(table, &live, output) } else { Ok(None) };
    outputs.iter().map(carry).collect()
}

/// `None` where an output must be given up.
fn carry(table: &IcebergTable, live: &ByPath, output: &Output) -> Result<Option<Carried>> {
    let (mut removed, mut newly_dead) = (Vec::new(), Vec::new());
    let (mut written, mut taken) = (0, 0);
    for (input, left_out) in &output.inputs {
        let kept = input.entry.rows.saturating_sub(left_out.len());
        written += kept;
        let dead = match live.get(&*input.entry.path) {
            Some(&file) => {
                removed.push(file.clone());
                file.slice.dead_rows(table.env())?
            }
            None => {
                taken += kept;
                let mut all = RoaringTreemap::clone(left_out);
                all.insert_range(0..input.entry.rows);
                Arc::new(all)
            }
        };
        if !left_out.is_subset(&dead) {
            return Ok(None);
        }
        newly_dead.push(&*dead - &**left_out);
    }
    if removed.is_empty() || taken > written / 2 {
        return Ok(None);
    }
    Ok(Some(Carried { removed, dead: output.rewritten.landed(&newly_dead)? }))
}

/// Whether a later commit has removed one of these files, or replaced its delete files.
fn changed(head: &Head, inputs: &[Arc<LiveFile>]) -> Result<bool> {
    let files = on_latest(head, |table| table.files(None))?;
    let live = by_path(&files);
    let now = |file: &LiveFile| live.get(&*file.entry.path).map(|now| now.slice.id());
    Ok(inputs.iter().any(|file| now(file) != Some(file.slice.id())))
}

fn by_path(files: &Files) -> ByPath<'_> {
    files.data.iter().map(|file| (&*file.entry.path, file)).collect()
}
