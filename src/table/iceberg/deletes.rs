//! Writing deletes: a position delete file for each data file, or in version 3 a deletion vector.
//!
//! Each takes in and replaces its data file's earlier ones, so a slice has few however many commits
//! have touched it. Only large position delete files are left as they are, or every small drop
//! would cost as much as all the rows that have died before it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use bytes::Bytes;
use iceberg::spec::{
    DataContentType, DataFileBuilder, DataFileFormat, Datum, FormatVersion, Struct,
};
use parquet::basic::Encoding;
use parquet::file::properties::EnabledStatistics;
use roaring::RoaringTreemap;

use super::dead::{self, OWN_SUFFIX, POSITION_FIELD};
use super::manifest::PATH_FIELD;
use super::{Change, FileEntry, IcebergTable, LiveFile, NewFile, puffin};
use crate::error::{Context, Result, err};
use crate::store::Location;
use crate::stored;

/// The column of paths is one value repeated, and one batch of it serves a whole file.
const BATCH_ROWS: usize = 4096;
/// Fewer positions than this are written again in a millisecond or two.
const SETTLED_ROWS: u64 = 16 << 10;
/// A file that stays holds this many times the positions of all the smaller ones together.
const SETTLED_RATIO: u64 = 4;

/// A data file that loses rows.
pub enum Doomed<'a> {
    Live(Arc<LiveFile>),
    /// One that the same commit adds.
    New(&'a NewFile),
}

/// The dead rows that one new delete file or vector gives a data file.
struct Deletion {
    path: String,
    spec_id: i32,
    partition: Struct,
    positions: RoaringTreemap,
    replaced: Vec<Arc<FileEntry>>,
}

impl Deletion {
    fn entry(&self, path: String, format: DataFileFormat, size: usize) -> DataFileBuilder {
        let mut entry = DataFileBuilder::default();
        entry.content(DataContentType::PositionDeletes).file_path(path).file_format(format);
        entry.partition_spec_id(self.spec_id).partition(self.partition.clone());
        entry.record_count(self.positions.len()).file_size_in_bytes(size as u64);
        entry.referenced_data_file(Some(self.path.clone()));
        entry
    }

    fn new_file(&self, entry: &DataFileBuilder) -> Result<NewFile> {
        let file = entry.build().map_err(|cause| err!(Corrupt, "{cause}"))?;
        Ok(NewFile { spec_id: self.spec_id, file, sequence_number: None })
    }
}

impl IcebergTable {
    /// Adds to a change the delete files for newly dead rows. Give each data file once.
    /// Nothing reaches the store before [`IcebergTable::stage`].
    pub fn write_deletes(
        &self,
        dead: Vec<(Doomed, RoaringTreemap)>,
        change: &mut Change,
    ) -> Result<()> {
        let dead: Vec<_> = dead.into_iter().filter(|(_, rows)| !rows.is_empty()).collect();
        let deletions = self.env.parallel(dead, |(file, rows)| self.deletion(file, rows))?;
        change.removed.extend(deletions.iter().flat_map(|deletion| deletion.replaced.clone()));
        if self.writes_vectors() {
            return self.add_vectors(&deletions, change);
        }
        for (file, pending) in
            self.env.parallel(deletions, |deletion| self.position_file(deletion))?
        {
            change.added.push(file);
            change.pending.push(pending);
        }
        Ok(())
    }

    fn writes_vectors(&self) -> bool {
        self.metadata().format_version() >= FormatVersion::V3
    }

    fn deletion(&self, file: Doomed, newly_dead: RoaringTreemap) -> Result<Deletion> {
        Ok(match file {
            Doomed::Live(file) => self.further_deletion(&file, newly_dead)?,
            Doomed::New(new) => Deletion {
                path: self.path_of(new)?,
                spec_id: new.spec_id,
                partition: new.file.partition().clone(),
                positions: newly_dead,
                replaced: Vec::new(),
            },
        })
    }

    fn further_deletion(&self, file: &LiveFile, newly_dead: RoaringTreemap) -> Result<Deletion> {
        let mut positions = newly_dead | &*file.slice.dead_rows(&self.env)?;
        let mut replaced: Vec<_> =
            file.deletes.iter().filter(|delete| delete.data_file().is_some()).cloned().collect();
        replaced.sort_by_key(|delete| Reverse(delete.rows));
        while let Some(largest) = replaced.first()
            && !self.writes_vectors()
            && is_settled(largest, positions.len())
        {
            positions -=
                dead::positions(&self.env, &file.entry, largest).context(&largest.location)?;
            replaced.remove(0);
        }
        let FileEntry { path, spec_id, partition, .. } = &*file.entry;
        let (path, spec_id, partition) = (path.clone(), *spec_id, partition.clone());
        Ok(Deletion { path, spec_id, partition, positions, replaced })
    }

    fn add_vectors(&self, deletions: &[Deletion], change: &mut Change) -> Result<()> {
        if deletions.is_empty() {
            return Ok(());
        }
        let location = self.root.join(&format!("data/{}-dead.puffin", self.env.clock.uuid()));
        let mut writer = puffin::Writer::new();
        let blobs =
            deletions.iter().map(|deletion| writer.add(&deletion.path, &deletion.positions));
        let blobs = blobs.collect::<Result<Vec<_>>>()?;
        let bytes = writer.finish();
        for (deletion, (offset, length)) in deletions.iter().zip(blobs) {
            let mut entry =
                deletion.entry(self.recorded(&location), DataFileFormat::Puffin, bytes.len());
            entry.content_offset(Some(offset)).content_size_in_bytes(Some(length));
            change.added.push(deletion.new_file(&entry)?);
        }
        change.pending.push((location, bytes));
        Ok(())
    }

    fn position_file(&self, deletion: Deletion) -> Result<(NewFile, (Location, Bytes))> {
        let name = format!("{}{OWN_SUFFIX}", self.env.clock.uuid());
        let location = self.data_location(self.spec(deletion.spec_id)?, &deletion.partition, &name);
        let bytes = encode_positions(&deletion)?;
        // Engines that predate `referenced_data_file` find the data file by whole, equal bounds.
        let bounds = |position: Option<u64>| {
            let position = Datum::long(position.unwrap_or(0) as i64);
            HashMap::from([(PATH_FIELD, Datum::string(&deletion.path)), (POSITION_FIELD, position)])
        };
        let mut entry =
            deletion.entry(self.recorded(&location), DataFileFormat::Parquet, bytes.len());
        entry.lower_bounds(bounds(deletion.positions.min()));
        entry.upper_bounds(bounds(deletion.positions.max()));
        let file = deletion.new_file(&entry)?;
        dead::remember(&self.env, &location, HashMap::from([(deletion.path, deletion.positions)]));
        Ok((file, (location, bytes)))
    }
}

/// Whether a delete file stays, when it and those smaller than it are to hold `total` positions.
fn is_settled(delete: &FileEntry, total: u64) -> bool {
    let rest = total.saturating_sub(delete.rows);
    dead::is_own(delete)
        && delete.rows >= SETTLED_ROWS
        && (1..=delete.rows / SETTLED_RATIO).contains(&rest)
}

fn encode_positions(deletion: &Deletion) -> Result<Bytes> {
    let schema = stored::arrow_schema(&*dead::position_schema()?)?;
    let properties = stored::writer_properties()
        .set_statistics_enabled(EnabledStatistics::None)
        .set_column_dictionary_enabled("pos".into(), false)
        .set_column_encoding("pos".into(), Encoding::PLAIN);
    let mut bytes = Vec::new();
    let mut writer = stored::writer(&mut bytes, schema.clone(), properties.build())?;
    let rows = BATCH_ROWS.min(deletion.positions.len() as usize);
    let paths = StringArray::from_iter_values(std::iter::repeat_n(&deletion.path, rows));
    let mut positions = deletion.positions.iter().map(|position| position as i64).peekable();
    while positions.peek().is_some() {
        let batch = Int64Array::from(positions.by_ref().take(rows).collect::<Vec<_>>());
        let columns: Vec<ArrayRef> = vec![Arc::new(paths.slice(0, batch.len())), Arc::new(batch)];
        writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
    }
    writer.close()?;
    Ok(bytes.into())
}
