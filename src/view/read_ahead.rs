//! Guesses what a reader will want next. Two kinds of reader are told apart.
//!
//! A copy reads every byte from the first, so everything after it is fetched and merged. A query
//! reads some columns of each row group, so only those are fetched, and merging stops at the end
//! of the chunk in hand. The kernel's own read-ahead spills into neighbouring chunks, and must not
//! be mistaken for interest in them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::layout::{Content, Layout, Part};
use super::slot::KERNEL_REACH;
use super::survey::PIECE_BYTES;
use crate::error::contain_panic;

/// How far ahead of a reader pieces are merged. They wait in memory.
const MERGE_AHEAD: u64 = 8 * PIECE_BYTES;
/// How far ahead of a copy chunks are fetched, and the most that a query fetches at once. They
/// wait in the cache.
const FETCH_AHEAD: u64 = 64 << 20;
/// How many row groups ahead of a query chunks are fetched, at first and at most. A query that
/// skips row groups wastes little, and a scan soon has many requests in flight.
const GROUPS_AHEAD: Range<usize> = 4..32;

/// Work to start in the background.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// Chunks of the base file, by row group and column.
    pub fetch: Vec<(usize, usize)>,
    /// Ranges of the view, a job each.
    pub merge: Vec<Range<u64>>,
}

#[derive(Default)]
pub struct ReadAhead {
    served: u64,
    has_read_the_start: bool,
    /// How far into the view a copy's work has been started.
    fetched_to: u64,
    merged_to: u64,
    /// By the base file's column index.
    columns: BTreeMap<usize, Column>,
    groups_ahead: usize,
}

#[derive(Default)]
struct Column {
    /// The row group of the chunk last read, and how much of that chunk.
    group: usize,
    served: u64,
    /// The first row group in which most of the column was read.
    wanted_since: Option<usize>,
    fetched_to_group: usize,
    merged_to: u64,
}

impl ReadAhead {
    pub fn plan(&mut self, layout: &Layout, read: &Range<u64>) -> Plan {
        self.served += read.end - read.start;
        self.has_read_the_start |= read.start == 0;
        let mut plan = Plan::default();
        if self.is_a_copy(layout, read) {
            self.plan_copy(layout, read.end, &mut plan);
        } else {
            layout
                .parts_in(read)
                .iter()
                .for_each(|part| self.plan_query(layout, part, read, &mut plan));
        }
        plan
    }

    /// A query of the first column looks the same, until the kernel's reach past that is exceeded.
    fn is_a_copy(&self, layout: &Layout, read: &Range<u64>) -> bool {
        let first_chunk_end = layout.parts.get(1).map_or(0, |part| part.range.end);
        self.has_read_the_start
            && read.start >= first_chunk_end + KERNEL_REACH
            && self.served + KERNEL_REACH >= read.end
    }

    fn plan_copy(&mut self, layout: &Layout, at: u64, plan: &mut Plan) {
        // Topping up by halves keeps requests large.
        if self.fetched_to < at + FETCH_AHEAD / 2 {
            let range = self.fetched_to.max(at)..at + FETCH_AHEAD;
            self.fetched_to = range.end;
            let chunks =
                layout.parts_in(&range).iter().filter_map(|part| part.content.base_chunk());
            plan.fetch.extend(chunks.map(|chunk| (chunk.group.index, chunk.column)));
        }
        let is_filtered = |part: &Part| matches!(part.content, Content::Filtered(_));
        let jobs = steps(&mut self.merged_to, at, layout.size);
        plan.merge.extend(jobs.filter(|job| layout.parts_in(job).iter().any(is_filtered)));
    }

    fn plan_query(&mut self, layout: &Layout, part: &Part, read: &Range<u64>, plan: &mut Plan) {
        let Some(chunk) = part.content.base_chunk() else { return };
        let (group, len) = (chunk.group.index, part.range.end - part.range.start);
        let column = self.columns.entry(chunk.column).or_default();
        if column.group != group {
            (column.group, column.served, column.merged_to) = (group, 0, 0);
        }
        column.served += read.end.min(part.range.end) - read.start.max(part.range.start);
        if column.served > len / 2 {
            column.wanted_since = Some(column.wanted_since.map_or(group, |since| since.min(group)));
        }
        if matches!(part.content, Content::Filtered(_)) && column.served > KERNEL_REACH {
            plan.merge.extend(steps(&mut column.merged_to, read.end, part.range.end));
        }
        if column.is_wanted_in(group) && column.fetched_to_group <= group + self.groups_ahead / 2 {
            self.fetch_wanted_columns(layout, part, group, plan);
        }
    }

    /// All wanted columns go in one batch, so that neighbours share a request.
    fn fetch_wanted_columns(
        &mut self,
        layout: &Layout,
        from: &Part,
        group: usize,
        plan: &mut Plan,
    ) {
        self.groups_ahead = (self.groups_ahead * 2).clamp(GROUPS_AHEAD.start, GROUPS_AHEAD.end);
        let mut bytes = 0;
        for part in layout.parts_in(&(from.range.start..layout.size)) {
            let Some(chunk) = part.content.base_chunk() else { continue };
            if chunk.group.index > group + self.groups_ahead || bytes > FETCH_AHEAD {
                break;
            }
            if let Some(column) = self.columns.get_mut(&chunk.column)
                && column.is_wanted_in(group)
                && column.fetched_to_group <= chunk.group.index
            {
                column.fetched_to_group = chunk.group.index + 1;
                bytes += part.range.end - part.range.start;
                plan.fetch.push((chunk.group.index, chunk.column));
            }
        }
    }
}

impl Column {
    fn is_wanted_in(&self, group: usize) -> bool {
        self.wanted_since.is_some_and(|since| since < group)
    }
}

/// Moves a mark on towards `end`, to stay ahead of a reader at `at`, and gives the steps taken.
fn steps(mark: &mut u64, at: u64, end: u64) -> impl Iterator<Item = Range<u64>> {
    *mark = at.max(*mark);
    std::iter::from_fn(move || {
        let step = *mark..end.min(*mark + PIECE_BYTES);
        (!step.is_empty() && step.end <= at + MERGE_AHEAD).then(|| {
            *mark = step.end;
            step
        })
    })
}

type Job = Box<dyn FnOnce() + Send>;

/// Threads for work that nobody waits for. A read never depends on them: it does itself whatever
/// they have not begun.
pub struct Workers(SyncSender<Job>);

impl Workers {
    pub fn merging() -> &'static Self {
        static WORKERS: LazyLock<Workers> = LazyLock::new(|| {
            Workers::start(
                "merge-ahead",
                std::thread::available_parallelism().map_or(1, usize::from),
            )
        });
        &WORKERS
    }

    /// Each job is a batch with many requests in flight.
    pub fn fetching() -> &'static Self {
        static WORKERS: LazyLock<Workers> = LazyLock::new(|| Workers::start("fetch-ahead", 4));
        &WORKERS
    }

    fn start(name: &str, threads: usize) -> Self {
        let (sender, receiver) = sync_channel(16 * threads);
        let receiver: Arc<Mutex<Receiver<Job>>> = Arc::new(Mutex::new(receiver));
        for _ in 0..threads {
            let receiver = receiver.clone();
            let work = move || {
                for job in std::iter::from_fn(|| receiver.lock().recv().ok()) {
                    let _ = contain_panic(|| {
                        job();
                        Ok(())
                    });
                }
            };
            let _ = std::thread::Builder::new().name(name.to_owned()).spawn(work);
        }
        Self(sender)
    }

    /// Drops the job if too many are waiting.
    pub fn offer(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.0.try_send(Box::new(job));
    }
}
