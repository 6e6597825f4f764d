//! Writes the rows that some files keep into new files, for compaction and copy-on-write.
//!
//! Large files that tarnfs wrote under the table's present layout are in order already, and are
//! merged as they are read. Only the rest are sorted. Where each row came from is noted in
//! [`Origins`].

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::UInt64Type;
use iceberg::spec::SchemaRef;
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, err};
use tarnfs_base::memory::JobContext;
use tarnfs_base::pipeline;
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{
    CompactionPace, FileJob, RewriteInput, UncommittedFiles, WriteBase, WrittenFile,
};

use crate::data::{DataWriter, FileLayout};
use crate::keys::Keys;
use crate::origins::{Origins, origin};
use crate::sort::{self, RowSorter};
use crate::{sort_budget, stored_rows};

/// Files merged as they are read. Each holds a row group's chunks.
const STREAMED_FILES: usize = 6;
/// Enough for a row group, so that decoding the next never stops while one is encoded.
const MAX_WAITING_BATCHES: usize = 16;
/// A batch takes up to 4 MiB, and those that wait get a sixteenth of the memory limit.
const LIMIT_PER_WAITING_BATCH: usize = 64 << 20;

/// Against a busy thread of normal priority this gets a tenth of a core, so it yields but ends.
const NICENESS: i32 = 10;

pub struct Rewritten {
    pub files: Vec<Arc<WrittenFile>>,
    pub uncommitted: Arc<UncommittedFiles>,
    origins: Origins,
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
        let mut origins = Origins::new(base.env())?;
        let mut writer = DataWriter::in_order(&layout);
        for batch in rows {
            (pace.proceed)()?;
            let batch = batch?;
            let came_from = batch.column(schema.as_struct().fields().len());
            origins.push(came_from.as_primitive::<UInt64Type>().values())?;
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
    let batches = stored_rows::read(env, &*input.file, schema, live)?;
    // Counting past the rows that are left out is several times faster than walking the bitmap of the others.
    let mut left_out = RoaringTreemap::clone(&input.left_out).into_iter().peekable();
    let kept = (0..input.file.rows()).filter(move |row| left_out.next_if_eq(row).is_none());
    let mut origins = kept.map(move |position| origin(number, position));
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
    pub fn landed(&mut self, newly_dead: Vec<RoaringTreemap>) -> Result<Vec<RoaringTreemap>> {
        let (mut rows, mut end) = (self.origins.trace(newly_dead)?.iter().peekable(), 0);
        let in_file = |file: &Arc<WrittenFile>| {
            let first = end;
            end += file.rows;
            std::iter::from_fn(|| rows.next_if(|row| *row < end)).map(|row| row - first).collect()
        };
        Ok(self.files.iter().map(in_file).collect())
    }
}
