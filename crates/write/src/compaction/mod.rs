//! Rewrites chosen files without their dead rows, beside other writers.
//!
//! The rewriting holds no lock. At the commit, each input is compared with what it has become:
//! rows that died meanwhile are marked dead in the new files, so a busy table neither starves
//! compaction nor regains a row. An input that has left the table counts as wholly dead, which
//! is right whether its rows were deleted or moved. Only a row that came back to life, by a
//! rollback, cannot be carried over. A copy-on-write table has no dead rows to mark, so there the
//! work on an input that changed is given up.

mod select;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use roaring::RoaringTreemap;

use tarnfs_base::error::{Error, ErrorKind, Result, bail};
use tarnfs_base::memory::Purpose;
use tarnfs_base::store::Location;
use tarnfs_table::{
    Change, Compacted, CompactionPace, GroupId, RewriteInput, TableFile, Writable, WriteBase,
    WriteMode,
};

pub use select::{CompactionTask, Effort, tasks, tasks_for};

use crate::index;
use crate::rewrite::Rewritten;

/// Small partitions share a commit, up to this much work: all that an interruption can lose.
const BATCH_BYTES: u64 = 64 << 20;
const BATCH_TIME: Duration = Duration::from_secs(5);
/// Memory to reserve for each stored byte that is rewritten.
const MEMORY_PER_BYTE: u64 = 16;

/// A task's new files, not yet committed.
struct CompactionOutput {
    inputs: Vec<RewriteInput>,
    rewritten: Rewritten,
}

/// What an output's commit must do to one version of the table.
struct CarriedOver {
    removed: Vec<Arc<dyn TableFile>>,
    /// The dead rows of each new file.
    dead: Vec<RoaringTreemap>,
}

type FilesByLocation = HashMap<Location, Arc<dyn TableFile>>;

/// Runs tasks in order, adding to `done` as each batch is committed. A damaged file fails the
/// call, but only after the other tasks have been done.
pub fn compact(
    head: &dyn Writable,
    tasks: Vec<CompactionTask>,
    pace: &CompactionPace,
    done: &mut Compacted,
) -> Result<()> {
    if let Some(compactor) = head.group_compactor() {
        return compactor.compact(&tasks.iter().map(groups).collect::<Vec<_>>(), pace, done);
    }
    let (mut tasks, mut damage) = (VecDeque::from(tasks), Ok(()));
    while !tasks.is_empty() {
        let (start, live) = head.on_latest(|table| Ok((table.clone(), by_location(&**table)?)))?;
        let mut outputs = Vec::new();
        let rewrote = rewrite_batch(head, (&start, &live), &mut tasks, pace, &mut outputs, done);
        // Finished work is kept even when the next task failed or was stopped.
        commit(head, &*start, outputs, done)?;
        match rewrote.as_ref().map_err(Error::kind) {
            Err(ErrorKind::Corrupt | ErrorKind::NotFound | ErrorKind::Unsupported) => {
                damage = damage.and(rewrote)
            }
            _ => rewrote?,
        }
    }
    damage
}

/// Writes the plan of some tasks for another engine to run. See [`GroupCompactor::schedule`].
///
/// [`GroupCompactor::schedule`]: tarnfs_table::GroupCompactor::schedule
pub fn schedule(head: &dyn Writable, tasks: &[CompactionTask]) -> Result<Option<(String, usize)>> {
    let Some(compactor) = head.group_compactor() else {
        bail!(Unsupported, "only a Hudi table has plans that another engine can run");
    };
    compactor.schedule(&tasks.iter().flat_map(groups).collect::<Vec<_>>())
}

fn groups(task: &CompactionTask) -> Vec<GroupId> {
    task.files.iter().filter_map(|unit| unit.group().cloned()).collect()
}

fn rewrite_batch(
    head: &dyn Writable,
    (start, live): (&Arc<dyn WriteBase>, &FilesByLocation),
    tasks: &mut VecDeque<CompactionTask>,
    pace: &CompactionPace,
    outputs: &mut Vec<CompactionOutput>,
    done: &mut Compacted,
) -> Result<()> {
    let clock = &start.env().clock;
    let (began_ms, mut bytes) = (clock.now_ms(), 0);
    while bytes < BATCH_BYTES
        && (bytes == 0 || clock.ago_ms(BATCH_TIME) < began_ms)
        && let Some(task) = tasks.pop_front()
    {
        let current = task.files.iter().filter_map(|file| live.get(file.location()));
        let inputs: Vec<_> = current.cloned().collect();
        if inputs.len() <= usize::from(task.only_merges) {
            done.abandoned += 1;
            continue;
        }
        match rewrite(start, &inputs, pace) {
            // With a tiny target size, merging can give as many files as it took, for ever.
            Ok(output) if task.only_merges && output.rewritten.files.len() >= inputs.len() => {}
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

fn rewrite(
    table: &Arc<dyn WriteBase>,
    files: &[Arc<dyn TableFile>],
    pace: &CompactionPace,
) -> Result<CompactionOutput> {
    (pace.proceed)()?;
    // Readers wait on these same fetches, so they are not left to a thread of low priority.
    let inputs = table.env().parallel_io(files.to_vec(), |file| {
        file.slice().open(table.env())?;
        Ok(RewriteInput { left_out: file.slice().dead_rows(table.env())?, file })
    })?;
    tracing::debug!(files = files.len(), "compacting");
    let bytes = files.iter().map(|file| file.bytes()).sum::<u64>().saturating_mul(MEMORY_PER_BYTE);
    let _memory = table.env().memory.reserve(Purpose::Compact, bytes as usize);
    let rewritten = crate::rewrite::rewrite(table, &table.rules()?.schema, &inputs, pace)?;
    Ok(CompactionOutput { inputs, rewritten })
}

fn commit(
    head: &dyn Writable,
    start: &dyn WriteBase,
    mut outputs: Vec<CompactionOutput>,
    done: &mut Compacted,
) -> Result<()> {
    if outputs.is_empty() {
        return Ok(());
    }
    head.on_latest(|table| read_ahead(start, &**table, &mut outputs))?;
    let mut carried = Vec::new();
    let snapshot = head.commit(|table| {
        carried = carry_all(start, &**table, &mut outputs)?;
        Ok(change(start, &outputs, &carried))
    })?;
    done.commits += u64::from(snapshot.is_some());
    for (output, carried) in outputs.iter().zip(carried) {
        let Some(CarriedOver { removed, .. }) = carried else {
            done.abandoned += 1;
            continue;
        };
        index::discard_segments(start, &removed)?;
        let added = &output.rewritten.files;
        done.files_removed += removed.len();
        done.bytes_removed += removed.iter().map(|file| file.bytes()).sum::<u64>();
        done.files_added += added.len();
        done.bytes_added += added.iter().map(|new| new.bytes).sum::<u64>();
        tracing::info!(snapshot, removed = removed.len(), added = added.len(), "compacted files");
    }
    Ok(())
}

/// Reads and traces the inputs' newest dead rows now, so that the commit's turn is short.
fn read_ahead(
    start: &dyn WriteBase,
    table: &dyn WriteBase,
    outputs: &mut [CompactionOutput],
) -> Result<()> {
    let live = by_location(table)?;
    let inputs = outputs.iter().flat_map(|output| &output.inputs);
    let current = inputs.filter_map(|input| live.get(input.file.location()));
    let touched = current.map(|file| file.slice()).filter(|slice| slice.dead.is_some());
    table.env().parallel_io(touched.collect(), |slice| slice.dead_rows(table.env()))?;
    carry_all(start, table, outputs).map(drop)
}

/// The change that commits the outputs that were not given up, if there are any.
fn change(
    start: &dyn WriteBase,
    outputs: &[CompactionOutput],
    carried: &[Option<CarriedOver>],
) -> Option<Change> {
    let mut change = Change { compacts: Some(start.sequence_number()), ..Change::default() };
    for (CompactionOutput { rewritten, .. }, carried) in outputs.iter().zip(carried) {
        let Some(carried) = carried else { continue };
        change.removed.extend(carried.removed.iter().map(|file| file.location().clone()));
        change.added.extend(rewritten.files.clone());
        change.uncommitted.push(rewritten.uncommitted.clone());
        let dead = rewritten.files.iter().zip(&carried.dead).filter(|(_, rows)| !rows.is_empty());
        change.dead.extend(dead.map(|(new, rows)| (new.location.clone(), rows.clone())));
    }
    (!change.removed.is_empty()).then_some(change)
}

fn carry_all(
    start: &dyn WriteBase,
    table: &dyn WriteBase,
    outputs: &mut [CompactionOutput],
) -> Result<Vec<Option<CarriedOver>>> {
    let (then, now, live) = (start.rules()?, table.rules()?, by_location(table)?);
    let is_usable =
        (&then.table_id, &then.schema, &then.epoch) == (&now.table_id, &now.schema, &now.epoch);
    let may_record = |carried: &CarriedOver| {
        now.write_mode == WriteMode::MergeOnRead || carried.dead.iter().all(|rows| rows.is_empty())
    };
    let carry =
        |output| Ok(if is_usable { carry(table, &live, output)?.filter(may_record) } else { None });
    outputs.iter_mut().map(carry).collect()
}

/// Gives `None` where an output must be given up.
fn carry(
    table: &dyn WriteBase,
    live: &FilesByLocation,
    output: &mut CompactionOutput,
) -> Result<Option<CarriedOver>> {
    let (mut removed, mut newly_dead) = (Vec::new(), Vec::new());
    let (mut written, mut taken) = (0, 0);
    for RewriteInput { file, left_out } in &output.inputs {
        let kept = file.rows().saturating_sub(left_out.len());
        written += kept;
        let dead = match live.get(file.location()) {
            Some(now) => {
                removed.push(now.clone());
                now.slice().dead_rows(table.env())?
            }
            None => {
                taken += kept;
                let mut all = RoaringTreemap::clone(left_out);
                all.insert_range(0..file.rows());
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
    Ok(Some(CarriedOver { removed, dead: output.rewritten.landed(newly_dead)? }))
}

/// Whether a later commit has removed one of these files, or changed its dead rows.
fn changed(head: &dyn Writable, inputs: &[Arc<dyn TableFile>]) -> Result<bool> {
    let live = head.on_latest(|table| by_location(&**table))?;
    let now = |file: &dyn TableFile| live.get(file.location()).map(|now| now.slice().id());
    Ok(inputs.iter().any(|file| now(&**file) != Some(file.slice().id())))
}

fn by_location(table: &dyn WriteBase) -> Result<FilesByLocation> {
    Ok(table.live_files()?.into_iter().map(|file| (file.location().clone(), file)).collect())
}
