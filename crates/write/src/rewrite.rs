//! Writes the rows that some files keep into new files, for compaction and copy-on-write.
//!
//! Large files that tarnfs wrote under the table's present layout are in order already, and are
//! merged as they are read. Only the rest are sorted. Where each row came from goes to a scratch
//! file, so that deletes committed meanwhile can be carried over.

use std::cmp::Reverse;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::UInt64Type;
use iceberg::spec::SchemaRef;
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, err};
use tarnfs_base::memory::JobContext;
use tarnfs_base::pipeline;
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{
    CompactionPace, FileJob, RewriteInput, UncommittedFiles, WriteBase, WrittenFile,
};

use crate::data::{DataWriter, FileLayout};
use crate::keys::Keys;
use crate::sort::{self, RowSorter};
use crate::{sort_budget, stored_rows};

/// Files merged as they are read. Each holds a row group's chunks.
const STREAMED_FILES: usize = 6;
/// Enough for a row group, so that decoding the next never stops while one is encoded.
const MAX_WAITING_BATCHES: usize = 16;
/// A batch takes up to 4 MiB, and those that wait get a sixteenth of the memory limit.
const LIMIT_PER_WAITING_BATCH: usize = 64 << 20;
/// An origin is an input's number above this many bits of position.
const POSITION_BITS: u32 = 40;

/// Against a busy thread of normal priority this gets a tenth of a core, so it yields but ends.
const NICENESS: i32 = 10;

pub struct Rewritten {
    pub files: Vec<Arc<WrittenFile>>,
    pub uncommitted: Arc<UncommittedFiles>,
    /// The origin of each written row, in order.
    origins: File,
}

/// Writes under `schema`, and the table's current partitioning and sort order. A failure leaves no
/// file behind.
pub fn rewrite(
    base: &Arc<dyn WriteBase>,
    schema: &SchemaRef,
    inputs: &[RewriteInput],
    pace: &CompactionPace,
) -> Result<Rewritten> {
    let schema = stored_rows::with_lineage(&*base.rules()?, schema)?;
    let mut layout = FileLayout::new(base, &Keys::new(&**base, &schema)?)?;
    layout.may_go_cold = true;
    let layout = Arc::new(layout);
    at_pace(pace, || {
        let rows = merged(base.env(), &layout, &schema, inputs, None, pace.proceed)?;
        let mut origins = base.env().cache.scratch()?;
        let mut writer = DataWriter::in_order(&layout);
        for batch in rows {
            (pace.proceed)()?;
            let batch = batch?;
            let origin =
                batch.column(schema.as_struct().fields().len()).as_primitive::<UInt64Type>();
            origins.write_all(origin.values().inner()).context("cache directory")?;
            writer.write(&batch)?;
        }
        let (files, uncommitted) = writer.finish()?;
        Ok(Rewritten { files, uncommitted: Arc::new(uncommitted), origins })
    })
}

/// Writes the files that a format with file groups asks for. See [`tarnfs_table::WriteFiles`].
pub fn write_files(mut job: FileJob) -> Result<Vec<Arc<WrittenFile>>> {
    let FileJob { table, schema, kept, pace, .. } = job;
    let layout = Arc::new(FileLayout::new(table, &Keys::new(&**table, schema)?)?);
    let (mut writer, new_rows) = (DataWriter::for_job(&layout, &job), job.new_rows.take());
    let (files, uncommitted) = at_pace(pace, || {
        let rows = match new_rows {
            Some(rows) if kept.is_empty() && layout.follows_key => rows,
            rows => merged(table.env(), &layout, schema, kept, rows, pace.proceed)?,
        };
        for batch in rows {
            (pace.proceed)()?;
            writer.write(&batch?)?;
        }
        writer.finish()
    })?;
    uncommitted.set_kept(true);
    Ok(files)
}

/// A thread cannot take its priority back, and the commit needs it: so a job that yields gets its own.
fn at_pace<T: Send>(pace: &CompactionPace, job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    if !pace.yields {
        return job();
    }
    let context = JobContext::current();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("compact".to_owned());
        let running = thread.spawn_scoped(scope, || {
            // SAFETY: no memory is involved. On Linux this changes the calling thread alone.
            unsafe { libc::nice(NICENESS) };
            context.run(job)
        })?;
        running.join().unwrap_or_else(|_| Err(err!(Internal, "a bug in tarnfs ended a compaction")))
    })
}

/// The kept rows and the new ones in the layout's order, each followed by its origin.
fn merged(
    env: &Arc<Env>,
    layout: &Arc<FileLayout>,
    schema: &SchemaRef,
    inputs: &[RewriteInput],
    new_rows: Option<Batches>,
    pace: &dyn Fn() -> Result<()>,
) -> Result<Batches> {
    let streamed = streamed(env, layout, inputs)?;
    let mut sorter = RowSorter::new(env, sort_budget(env));
    let mut streams = Vec::new();
    for (number, input) in inputs.iter().enumerate() {
        let rows = read(env, layout, schema, input, number)?;
        if streamed.contains(&number) {
            streams.push(rows);
            continue;
        }
        for batch in rows {
            pace()?;
            sorter.push(batch?)?;
        }
    }
    for batch in new_rows.into_iter().flatten() {
        let batch = batch?;
        let no_origin: ArrayRef = Arc::new(UInt64Array::from_value(u64::MAX, batch.num_rows()));
        sorter.push(layout.sortable(&sort::extended(&batch, [no_origin])?)?)?;
    }
    streams.push(sorter.finish()?.stream()?);
    // Decoding and merging go on while a row group is being encoded.
    let waiting = (env.memory.limit() / LIMIT_PER_WAITING_BATCH).clamp(2, MAX_WAITING_BATCHES);
    pipeline::ahead(sort::merge(streams)?, env.threads, waiting)
}

/// The inputs that need no sorting, of the largest few. All footers are read here, many at once.
fn streamed(env: &Arc<Env>, layout: &FileLayout, inputs: &[RewriteInput]) -> Result<Vec<usize>> {
    let in_order = env.parallel_io(inputs.iter().collect(), |input| {
        Ok(layout.is_followed_by(&input.file.slice().open(env)?))
    })?;
    let mut numbers: Vec<_> = (0..inputs.len()).filter(|number| in_order[*number]).collect();
    numbers.sort_by_key(|number| Reverse(inputs[*number].file.bytes()));
    numbers.truncate(STREAMED_FILES);
    Ok(numbers)
}

/// The rows that an input keeps, then each one's origin and sort bytes.
fn read(
    env: &Arc<Env>,
    layout: &Arc<FileLayout>,
    schema: &SchemaRef,
    input: &RewriteInput,
    number: usize,
) -> Result<Batches> {
    let mut live = RoaringTreemap::new();
    live.insert_range(0..input.file.rows());
    live -= &*input.left_out;
    let batches = stored_rows::read(env, &*input.file, schema, live.clone())?;
    let mut origins =
        live.into_iter().map(move |position| (number as u64) << POSITION_BITS | position);
    let layout = layout.clone();
    Ok(Box::new(batches.map(move |batch| {
        let batch: RecordBatch = batch?;
        let origins =
            UInt64Array::from(origins.by_ref().take(batch.num_rows()).collect::<Vec<_>>());
        layout.sortable(&sort::extended(&batch, [Arc::new(origins) as ArrayRef])?)
    })))
}

impl Rewritten {
    /// Given positions in each input, the positions of those rows in each new file.
    pub fn landed(&self, newly_dead: &[RoaringTreemap]) -> Result<Vec<RoaringTreemap>> {
        let mut landed = vec![RoaringTreemap::new(); self.files.len()];
        if newly_dead.iter().all(RoaringTreemap::is_empty) {
            return Ok(landed);
        }
        // Drops wait while this runs, so a small table turns most rows away before the bitmaps.
        let mut suspect = vec![false; 1 << 20];
        let slot = |position: u64| position as usize % (1 << 20);
        newly_dead.iter().flatten().for_each(|position| suspect[slot(position)] = true);
        let is_dead = |origin: u64| {
            let dead = newly_dead.get((origin >> POSITION_BITS) as usize);
            dead.is_some_and(|dead| dead.contains(origin & ((1 << POSITION_BITS) - 1)))
        };
        let (mut buffer, mut offset) = (vec![[0; 8]; 16 << 10], 0);
        for (new, landed) in self.files.iter().zip(&mut landed) {
            let rows = new.rows;
            for first in (0..rows).step_by(buffer.len()) {
                let count = buffer.len().min((rows - first) as usize);
                self.origins.read_exact_at(buffer[..count].as_flattened_mut(), offset)?;
                offset += size_of_val(&buffer[..count]) as u64;
                let origins = buffer[..count].iter().map(|origin| u64::from_ne_bytes(*origin));
                let dead = origins
                    .zip(first..)
                    .filter(|(origin, _)| suspect[slot(*origin)] && is_dead(*origin));
                landed.extend(dead.map(|(_, position)| position));
            }
        }
        Ok(landed)
    }
}
