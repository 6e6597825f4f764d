//! Guesses what a reader will want next. Two kinds of reader are told apart.
//!
//! A copy reads every byte from the first, so everything after it is fetched and merged. A query
//! reads some columns of each row group, so only those are fetched, and merging stops at the end
//! of the chunk in hand. The kernel's own read-ahead spills into neighbouring chunks, and must not
//! be mistaken for interest in them.

use std::collections::BTreeMap;
use std::ops::Range;

use tarnfs_base::background::FETCH_WORKERS;

use crate::chunk::ViewChunk;
use crate::layout::{RegionContent, ViewLayout, ViewRegion};
use crate::slot::KERNEL_REACH;
use crate::survey::PIECE_BYTES;

/// The most that is fetched ahead at once. It waits in the cache, but passes through memory.
const MAX_FETCH_AHEAD: u64 = 64 << 20;
/// Merged pieces wait in memory, so merging keeps to this fraction of that.
const MERGE_SHARE: u64 = 16;
/// A reader this far into a chunk is neither the kernel nor looking for the footer.
const COMMITTED: u64 = 4 * KERNEL_REACH;
/// How many row groups ahead of a query chunks are fetched, at first and at most. A query that
/// skips row groups wastes little, and a scan soon has many requests in flight.
const GROUPS_AHEAD: Range<usize> = 4..32;

/// Work to start in the background.
#[derive(Debug, Default, PartialEq)]
pub struct ReadAheadWork {
    /// Chunks of the base file, by row group and column.
    pub fetch: Vec<(usize, usize)>,
    /// Ranges of the view, a job each.
    pub merge: Vec<Range<u64>>,
}

#[derive(Default)]
pub struct ReadAhead {
    fetch_ahead: u64,
    served: u64,
    has_read_the_start: bool,
    /// How far into the view a copy's work has been started.
    fetched_to: u64,
    merged_to: u64,
    /// By the base file's column index.
    columns: BTreeMap<usize, ColumnProgress>,
    groups_ahead: usize,
}

#[derive(Default)]
struct ColumnProgress {
    /// The row group of the chunk last read, and how much of that chunk.
    group: usize,
    served: u64,
    /// Since which row group the reader has had a lasting need of the column.
    wanted_since: Option<usize>,
    fetched_to_group: usize,
    merged_to: u64,
}

impl ReadAhead {
    /// With every fetching worker busy, a quarter of the memory limit is in flight.
    pub fn new(memory_limit: usize) -> Self {
        let fetch_ahead = MAX_FETCH_AHEAD.min((memory_limit / 4 / FETCH_WORKERS) as u64);
        Self { fetch_ahead, ..Self::default() }
    }

    pub fn plan(&mut self, layout: &ViewLayout, read: &Range<u64>) -> ReadAheadWork {
        self.served += read.end - read.start;
        self.has_read_the_start |= read.start == 0;
        let mut plan = ReadAheadWork::default();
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
    fn is_a_copy(&self, layout: &ViewLayout, read: &Range<u64>) -> bool {
        let first_chunk_end = layout.parts.get(1).map_or(0, |part| part.range.end);
        self.has_read_the_start
            && read.start >= first_chunk_end + KERNEL_REACH
            && self.served + KERNEL_REACH >= read.end
    }

    fn plan_copy(&mut self, layout: &ViewLayout, at: u64, plan: &mut ReadAheadWork) {
        // Topping up by halves keeps requests large.
        if self.fetched_to < at + self.fetch_ahead / 2 {
            let range = self.fetched_to.max(at)..at + self.fetch_ahead;
            self.fetched_to = range.end;
            let chunks =
                layout.parts_in(&range).iter().filter_map(|part| part.content.base_chunk());
            plan.fetch.extend(chunks.map(ViewChunk::place));
        }
        let is_filtered = |part: &ViewRegion| matches!(part.content, RegionContent::Filtered(_));
        let jobs =
            steps(&mut self.merged_to, at..layout.size.min(at + self.fetch_ahead / MERGE_SHARE));
        plan.merge.extend(jobs.filter(|job| layout.parts_in(job).iter().any(is_filtered)));
    }

    fn plan_query(
        &mut self,
        layout: &ViewLayout,
        part: &ViewRegion,
        read: &Range<u64>,
        plan: &mut ReadAheadWork,
    ) {
        let Some(chunk) = part.content.base_chunk() else { return };
        let (group, len) = (chunk.group.index, part.range.end - part.range.start);
        let column = self.columns.entry(chunk.column).or_default();
        column.note_read(
            group,
            read.end.min(part.range.end) - read.start.max(part.range.start),
            len,
        );
        if column.served > COMMITTED && column.fetched_to_group <= group {
            column.fetched_to_group = group + 1;
            plan.fetch.push(chunk.place());
        }
        if matches!(part.content, RegionContent::Filtered(_)) && column.served > KERNEL_REACH {
            let end = part.range.end.min(read.end + self.fetch_ahead / MERGE_SHARE);
            let jobs = steps(&mut column.merged_to, read.end..end);
            plan.merge.extend(jobs.map(|job| job.start..job.end.min(part.range.end)));
        }
        if column.is_wanted_in(group) && column.fetched_to_group <= group + self.groups_ahead / 2 {
            self.fetch_wanted_columns(layout, part, group, plan);
        }
    }

    /// All wanted columns go in one batch, so that neighbours share a request.
    fn fetch_wanted_columns(
        &mut self,
        layout: &ViewLayout,
        from: &ViewRegion,
        group: usize,
        plan: &mut ReadAheadWork,
    ) {
        self.groups_ahead = (self.groups_ahead * 2).clamp(GROUPS_AHEAD.start, GROUPS_AHEAD.end);
        let mut bytes = 0;
        for part in layout.parts_in(&(from.range.start..layout.size)) {
            let Some(chunk) = part.content.base_chunk() else { continue };
            if chunk.group.index > group + self.groups_ahead || bytes > self.fetch_ahead {
                break;
            }
            if let Some(column) = self.columns.get_mut(&chunk.column)
                && column.is_wanted_in(group)
                && column.fetched_to_group <= chunk.group.index
            {
                column.fetched_to_group = chunk.group.index + 1;
                bytes += part.range.end - part.range.start;
                plan.fetch.push(chunk.place());
            }
        }
    }
}

impl ColumnProgress {
    /// A column is wanted once most of a chunk is read. So is one that the kernel spills into
    /// row group after row group, since the reader waits for those bytes too.
    fn note_read(&mut self, group: usize, bytes: u64, chunk_len: u64) {
        if self.group != group {
            if self.group < group && self.served > 0 {
                self.want_since(self.group);
            }
            (self.group, self.served, self.merged_to) = (group, 0, 0);
        }
        self.served += bytes;
        if self.served > chunk_len / 2 {
            self.want_since(group);
        }
    }

    fn want_since(&mut self, group: usize) {
        self.wanted_since = Some(self.wanted_since.map_or(group, |since| since.min(group)));
    }

    fn is_wanted_in(&self, group: usize) -> bool {
        self.wanted_since.is_some_and(|since| since < group)
    }
}

/// Moves a mark through a window that slides, a piece's length at a time, and gives the steps.
fn steps(mark: &mut u64, window: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    *mark = window.start.max(*mark);
    std::iter::from_fn(move || {
        let start = *mark;
        (start < window.end).then(|| {
            *mark += PIECE_BYTES;
            start..*mark
        })
    })
}
