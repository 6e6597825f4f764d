//! What one dropped file may ask of the daemon. Each limit is far above real use.

use tarnfs_base::error::{Result, bail};

/// A file's size, and its text's size once decompressed.
pub const FILE_BYTES: u64 = 1 << 40;

/// One CSV or JSON record. An unclosed quote or brace is found here at the latest.
pub const RECORD_BYTES: usize = 32 << 20;

/// The values in one JSON record, at any depth.
pub const RECORD_VALUES: usize = 2_000_000;

/// The decoded size of a block of several rows. A larger one is halved.
pub const BLOCK_BYTES: usize = 8 << 20;

/// Each field inside a struct counts as a column.
pub const COLUMNS: usize = 10_000;

/// The name of a column that a file gives to a table, with those of the structs around it.
pub const NAME_BYTES: usize = 4_096;

/// Lists, maps and structs inside each other in a type that a file gives to a table.
pub const TYPE_NESTING: usize = 32;

/// Lists, maps and structs inside each other. It bounds every recursion over a value.
pub const NESTING: usize = 64;

/// Decompressed bytes for each stored byte. gzip cannot pass 1,032; real tables stay near 10.
pub const RATIO: u64 = 1_000;

/// Below this many decompressed bytes any ratio is harmless.
pub const RATIO_FLOOR: u64 = 64 << 20;

/// The files in one `.zip`.
pub const ZIP_MEMBERS: usize = 10_000;

/// The bad rows that are kept of one file, whatever `max-bad-rows` allows, and their text.
pub const BAD_ROWS: usize = 100_000;
pub const BAD_ROW_BYTES: usize = 64 << 20;

/// The faults that a refusal lists.
pub const LISTED_FAULTS: usize = 100;

/// The blocks of a refused file in which further differences from its table are looked for.
pub const SURVEYED_BLOCKS: usize = 8;

/// The source tables of one change stream, each counted once for every schema that it has there.
pub const EVENT_SCHEMAS: usize = 20_000;

/// Records searched for the header, past a title or export details.
pub const HEADER_RECORDS: usize = 50;

/// The text that one thread decodes at a time. With its cells it stays in the processor's cache.
pub const PART_BYTES: usize = 1 << 20;

/// The rows of one block. A wide table gets fewer, since an absent column still costs its nulls.
pub fn block_rows(columns: usize) -> usize {
    ((1 << 19) / columns.max(1)).clamp(64, 16_384)
}

/// How much of a file its reader may hold at once, such as Parquet's pages, under a memory limit.
pub fn held_bytes(memory_limit: usize) -> u64 {
    (memory_limit as u64 / 2).max(64 << 20)
}

/// Counts the commas of a long JSON text, before a parser allocates for each value.
pub fn check_values(json: &str) -> Result<()> {
    if json.len() > 2 * RECORD_VALUES
        && memchr::memchr_iter(b',', json.as_bytes()).count() > RECORD_VALUES
    {
        bail!(Limit, "the record has more than the limit of {RECORD_VALUES} values");
    }
    Ok(())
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
        bail!(Limit, "the file has more than the limit of {COLUMNS} columns and nested fields");
    }
    Ok(())
}
