//! The room that a chunk which cannot be copied is given, before anyone has read it.

use parquet::file::metadata::ColumnChunkMetaData;

use crate::chunk::PageChanges;

/// No page is shorter, with its header.
const SHORTEST_PAGE: u64 = 12;

/// How far past the end of a read the kernel may go: two windows, each of at most the 128 KiB
/// that the mount takes in one request.
pub const KERNEL_REACH: u64 = 256 << 10;
/// The kernel reads whole pages of memory.
const KERNEL_PAGE: u64 = 4 << 10;
/// Above this, a slot has its kernel pages to itself, at a cost of an eighth at most.
const ALIGNED_FROM: u64 = 16 * KERNEL_PAGE;
/// Above this, a slot lies beyond the kernel's reach from whatever is before it.
const GUARDED_FROM: u64 = 2 * KERNEL_REACH;

/// The most padding in one page header. Impala refuses a header over 8 MiB, and pyarrow one over 16.
pub const MAX_PADDING: u64 = (8 << 20) - 256;

#[derive(Clone, Copy)]
pub struct Slot {
    pub len: u64,
}

impl Slot {
    /// Filtering lengthens no page's body, but its header may grow: the stored size becomes the
    /// uncompressed one, whose varint takes a byte more only for a page of 64 bytes or over.
    pub fn of(chunk: &ColumnChunkMetaData, changes: PageChanges) -> Self {
        let (bytes, levels) = (chunk.uncompressed_size() as u64, chunk.num_values() as u64);
        let counted = chunk
            .page_encoding_stats()
            .map(|all| all.iter().map(|it| u64::from(it.count.cast_unsigned())).sum());
        let count = counted.unwrap_or(u64::MAX).min(bytes / SHORTEST_PAGE);
        let pages = changes.bound(chunk, bytes, levels, count);
        Self { len: pages + pages / 64 + 64 }
    }

    /// Where the slot starts when the file so far ends at `end`. The gap keeps a read of the
    /// column before from spilling into this one, which would fetch and merge it.
    pub fn start_after(self, end: u64) -> u64 {
        self.align(end + self.guard())
    }

    /// Where whatever follows may start, when the slot ends at `end`.
    pub fn align(self, end: u64) -> u64 {
        if self.len >= ALIGNED_FROM { end.next_multiple_of(KERNEL_PAGE) } else { end }
    }

    /// Readers fetch a footer by guessing at its length, so the last slot is guarded behind too.
    pub fn guard(self) -> u64 {
        if self.len >= GUARDED_FROM { KERNEL_REACH } else { 0 }
    }

    /// The most that the slot and its gaps take.
    pub fn footprint(self) -> u64 {
        self.guard() + self.align(1) - 1 + self.align(self.len)
    }

    /// Whether so few rows are left that even a page for each might not carry the padding.
    pub fn is_too_roomy_for(self, live_rows: u64) -> bool {
        self.len > live_rows.saturating_mul(MAX_PADDING)
    }
}
