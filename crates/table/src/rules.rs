//! The rules by which a table's rows are written, whatever its format.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use iceberg::spec::{PartitionSpecRef, SchemaRef, SortOrderRef};
use parquet::basic::{BrotliLevel, Compression, GzipLevel, ZstdLevel};

use tarnfs_base::error::{Result, err};
use tarnfs_base::properties::Properties;

pub const WRITE_MODE: &str = "tarnfs.write-mode";
const CODEC: &str = "write.parquet.compression-codec";
const CODEC_LEVEL: &str = "write.parquet.compression-level";

/// Files that were written under other rules cannot be committed.
#[derive(PartialEq)]
pub struct WriteRules {
    /// With a file's location, this fixes how its columns are read, so it names index segments.
    pub table_id: String,
    /// The stored schema, which unlike the one that readers see says which columns are required.
    pub schema: SchemaRef,
    /// The field ids of the key. A table that has none appends.
    pub key: Vec<i32>,
    /// The highest field id that the table has ever used.
    pub last_column_id: i32,
    pub partition_spec: PartitionSpecRef,
    pub sort_order: SortOrderRef,
    /// Whether rows keep an id, and the number of the commit that last changed them.
    pub has_row_lineage: bool,
    /// Whether a commit that replaces or deletes rows must also store them as a change feed.
    pub has_change_feed: bool,
    pub write_mode: WriteMode,
    pub target_file_bytes: u64,
    pub compression: Compression,
    /// How long history is kept, which is also how long a delete is remembered.
    pub retention: Duration,
    /// This changes when files that are written but not committed may no longer be usable, as
    /// when orphan cleanup has begun or the format version has risen.
    pub epoch: String,
}

/// Something that a format or a table asks of every stored row, beyond its columns' types.
#[derive(Clone)]
pub struct RowCheck {
    /// The names of the top-level columns that it reads.
    pub columns: Vec<String>,
    /// Fails with `Invalid` if any row breaks the rule. The caller finds out which.
    pub check: Arc<CheckRows>,
}

type CheckRows = dyn Fn(&RecordBatch) -> Result<()> + Send + Sync;

/// How a commit stores the rows that it replaces or deletes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum WriteMode {
    /// Mark them dead, and leave their files as they are
    #[default]
    MergeOnRead,
    /// Write their files again without them, so that readers meet no delete files
    CopyOnWrite,
}

impl WriteMode {
    pub fn read(properties: &Properties) -> Result<Self> {
        let modes = [Self::MergeOnRead, Self::CopyOnWrite];
        let parse = |text: &str| modes.into_iter().find(|mode| mode.name() == text);
        Ok(properties.get(WRITE_MODE, "merge-on-read or copy-on-write", parse)?.unwrap_or_default())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::MergeOnRead => "merge-on-read",
            Self::CopyOnWrite => "copy-on-write",
        }
    }
}

/// The codec that a table's properties ask for, at their level where it has levels.
pub fn compression(properties: &Properties) -> Result<Compression> {
    let level: Option<u8> = properties.at_least(0, CODEC_LEVEL)?;
    let codec = |text: &str| {
        Some(match text.to_ascii_lowercase().as_str() {
            "zstd" => ZstdLevel::try_new(level.unwrap_or(1).max(1).into()).map(Compression::ZSTD),
            "gzip" => GzipLevel::try_new(level.unwrap_or(6).into()).map(Compression::GZIP),
            "brotli" => BrotliLevel::try_new(level.unwrap_or(1).into()).map(Compression::BROTLI),
            "snappy" => Ok(Compression::SNAPPY),
            // Parquet has deprecated its first framing of LZ4, on which readers disagree.
            "lz4" | "lz4_raw" => Ok(Compression::LZ4_RAW),
            "uncompressed" | "none" => Ok(Compression::UNCOMPRESSED),
            _ => return None,
        })
    };
    let chosen = properties.get(CODEC, "zstd, gzip, snappy, lz4, brotli or uncompressed", codec)?;
    let chosen = chosen.or_else(|| codec("zstd")).unwrap_or(Ok(Compression::UNCOMPRESSED));
    chosen.map_err(|cause| {
        err!(Invalid, "{CODEC_LEVEL} does not suit the codec: {cause}").caused_by(cause)
    })
}
