//! The rows that hold each chunk's minimum and maximum, noted in the footer of a file that tarnfs writes.
//!
//! While one such row of each bound lives, the chunk's statistics are still exact and show no deleted
//! value. A view can then keep them without reading a page.

use parquet::file::metadata::{KeyValue, ParquetMetaData, RowGroupMetaData};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::error::Result;

const FOOTER_KEY: &str = "tarnfs.bound-rows";

/// For the minimum and then the maximum, the first and the last row that has it, counted from the
/// start of the row group. Only a chunk with no nulls has them, since no count of nulls would stay true.
pub type ChunkBoundRows = [[u32; 2]; 2];

#[derive(Default, Serialize, Deserialize)]
pub struct BoundRows {
    /// A hash of the chunks' places. Some programs rewrite a file and keep its footer's entries.
    layout: u64,
    /// By row group, and then by leaf column.
    chunks: Vec<Vec<Option<ChunkBoundRows>>>,
}

impl BoundRows {
    pub fn footer_entry(
        groups: &[RowGroupMetaData],
        chunks: Vec<Vec<Option<ChunkBoundRows>>>,
    ) -> Result<KeyValue> {
        let text = serde_json::to_string(&Self { layout: layout_of(groups), chunks })?;
        Ok(KeyValue::new(FOOTER_KEY.to_owned(), text))
    }

    /// Empty for a file that another program wrote.
    pub fn of(file: &ParquetMetaData) -> Self {
        let mut entries = file.file_metadata().key_value_metadata().into_iter().flatten();
        let text = entries.find(|it| it.key == FOOTER_KEY).and_then(|it| it.value.as_deref());
        let noted = text.and_then(|text| serde_json::from_str::<Self>(text).ok());
        noted.filter(|it| it.layout == layout_of(file.row_groups())).unwrap_or_default()
    }

    /// Whether a chunk's statistics are those of its live rows too.
    pub fn still_hold(
        &self,
        (group, column): (usize, usize),
        is_live: impl Fn(u32) -> bool,
    ) -> bool {
        let rows = self.chunks.get(group).and_then(|columns| *columns.get(column)?);
        rows.is_some_and(|bounds| bounds.iter().all(|rows| rows.iter().any(|row| is_live(*row))))
    }
}

fn layout_of(groups: &[RowGroupMetaData]) -> u64 {
    let mut hasher = Xxh3::new();
    for chunk in groups.iter().flat_map(RowGroupMetaData::columns) {
        hasher.update(&chunk.data_page_offset().to_le_bytes());
        hasher.update(&chunk.compressed_size().to_le_bytes());
    }
    hasher.digest()
}
