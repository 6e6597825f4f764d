//! What one dropped file may ask of the daemon. Each limit is far above real use.

use crate::error::{Result, bail};

/// A file's size, and its text's size once decompressed.
pub const FILE_BYTES: u64 = 1 << 40;

/// One CSV or JSON record. An unclosed quote or brace is found here at the latest.
pub const RECORD_BYTES: usize = 32 << 20;

pub const COLUMNS: usize = 10_000;

/// Lists, maps and structs inside each other. It bounds every recursion over a value.
pub const NESTING: usize = 64;

/// Decompressed bytes for each stored byte. gzip cannot pass 1,032; real tables stay near 10.
pub const RATIO: u64 = 1_000;

/// Below this many decompressed bytes any ratio is harmless.
pub const RATIO_FLOOR: u64 = 64 << 20;

/// The parts of a workbook other than its sheets, such as shared text. They are held in memory.
pub const WORKBOOK_BYTES: u64 = 128 << 20;

/// Records searched for the header, past a title or export details.
pub const HEADER_RECORDS: usize = 50;

/// The text that one thread decodes at a time. With its cells it stays in the processor's cache.
pub const PART_BYTES: usize = 1 << 20;

/// The rows of one block. A wide table gets fewer, since an absent column still costs its nulls.
pub fn block_rows(columns: usize) -> usize {
    ((1 << 20) / columns.max(1)).clamp(64, 16_384)
}

/// Whether `stored` bytes may decompress to `expanded`.
pub fn check_expansion(stored: u64, expanded: u64) -> Result<()> {
    if expanded > FILE_BYTES {
        bail!(Limit, "the file holds more than the limit of 1 TiB; split it");
    }
    if expanded > RATIO_FLOOR && expanded / RATIO > stored {
        bail!(Limit, "the file expands more than the limit of {RATIO} times; drop it uncompressed");
    }
    Ok(())
}

pub fn check_columns(columns: usize) -> Result<()> {
    if columns > COLUMNS {
        bail!(Limit, "the file has more than the limit of {COLUMNS} columns");
    }
    Ok(())
}
