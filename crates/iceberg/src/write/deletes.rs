//! Writing deletes: a position delete file for each data file, or in version 3 a deletion vector.
//!
//! Each takes in and replaces its data file's earlier ones, so a slice has few however many commits
//! have touched it. Only large position delete files are left as they are, or every small drop
//! would cost as much as all the rows that have died before it.
//!
//! Each vector has a Puffin file of its own. When a commit removes a vector, Java's expiry later
//! deletes the whole file that held it, without asking whether another vector still lives there.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use bytes::Bytes;
use iceberg::spec::{
    DataContentType, DataFileBuilder, DataFileFormat, Datum, FormatVersion, Struct,
};
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::EnabledStatistics;
use roaring::RoaringTreemap;

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::Location;
use tarnfs_table::compression;
use tarnfs_table::parquet_file::{self, ChecksumWriter};

use crate::metadata::manifest::PATH_FIELD;
use crate::metadata::puffin;
use crate::read::dead::{self, OWN_SUFFIX, POSITION_FIELD};
use crate::{AddedFile, FileEntry, IcebergTable, LiveFile, SnapshotFiles, SnapshotUpdate};

/// The column of paths is one value repeated, and one batch of it serves a whole file.
const BATCH_ROWS: usize = 4096;
/// Fewer positions than this are written again in a millisecond or two.
const SETTLED_ROWS: u64 = 16 << 10;
/// A file that stays holds this many times the positions of all the smaller ones together.
const SETTLED_RATIO: u64 = 4;
/// This ends the names of the Puffin files that tarnfs writes.
pub(crate) const PUFFIN_SUFFIX: &str = "-dead.puffin";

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

    fn new_file(&self, entry: &DataFileBuilder) -> Result<AddedFile> {
        let file = entry.build().map_err(|cause| err!(Internal, "{cause}").caused_by(cause))?;
        Ok(AddedFile { spec_id: self.spec_id, file, sequence_number: None })
    }
}

impl SnapshotFiles {
    /// The deletion vectors that tarnfs put in one Puffin file with others.
    pub fn shared_vectors(&self) -> impl Iterator<Item = &Arc<FileEntry>> {
        self.deletes.iter().filter(|delete| {
            let vector = delete.blob().zip(delete.data_file());
            delete.path.ends_with(PUFFIN_SUFFIX)
                && vector.is_some_and(|((_, length), data_file)| {
                    delete.size > puffin::lone_file_size(data_file, delete.rows, length)
                })
        })
    }
}

impl IcebergTable {
    /// Adds to an update the delete files for the newly dead rows of data files that the table has
    /// or the update adds. Nothing reaches the store before [`IcebergTable::stage`].
    pub fn write_deletes(
        &self,
        dead: Vec<(Location, RoaringTreemap)>,
        update: &mut SnapshotUpdate,
    ) -> Result<()> {
        let mut dead: HashMap<_, _> =
            dead.into_iter().filter(|(_, rows)| !rows.is_empty()).collect();
        if dead.is_empty() {
            return Ok(());
        }
        let files = self.files(None)?;
        let live =
            files.data.iter().filter_map(|file| Some((file, dead.remove(&file.entry.location)?)));
        let mut deletions =
            self.env.parallel(live.collect(), |(file, rows)| self.further_deletion(file, rows))?;
        for new in &update.added {
            let Some(positions) = dead.remove(&self.resolve(new.file.file_path())?) else {
                continue;
            };
            let (path, partition) = (self.path_of(new)?, new.file.partition().clone());
            let (spec_id, replaced) = (new.spec_id, Vec::new());
            deletions.push(Deletion { path, spec_id, partition, positions, replaced });
        }
        if let Some(location) = dead.keys().next() {
            bail!(Internal, "a commit deletes rows of {location}, which is not in the table");
        }
        update.removed.extend(deletions.iter().flat_map(|deletion| deletion.replaced.clone()));
        self.add_delete_files(deletions, update)
    }

    /// Moves to files of their own the vectors that Java's expiry would take along with others:
    /// those beside one that this snapshot removes, and any that tarnfs itself stored together.
    pub(crate) fn separate_vectors(
        &self,
        files: &SnapshotFiles,
        removed: &mut Vec<Arc<FileEntry>>,
        update: &mut SnapshotUpdate,
    ) -> Result<()> {
        let vectors = removed.iter().chain(files.shared_vectors()).filter(|it| it.blob().is_some());
        let emptied: HashSet<_> = vectors.map(|vector| &vector.location).collect();
        if emptied.is_empty() {
            return Ok(());
        }
        let gone: HashSet<_> = removed.iter().map(|entry| entry.identity()).collect();
        let must_move = |delete: &&Arc<FileEntry>| {
            emptied.contains(&delete.location) && !gone.contains(&delete.identity())
        };
        let affected =
            files.data.iter().filter(|file| file.deletes.iter().any(|it| must_move(&it)));
        let affected = affected.filter(|file| !gone.contains(&file.entry.identity()));
        let rewrite = |file: &Arc<LiveFile>| self.further_deletion(file, RoaringTreemap::new());
        let deletions = self.env.parallel_io(affected.collect(), rewrite)?;
        let moved: Vec<_> = files.deletes.iter().filter(must_move).cloned().collect();
        removed.extend(moved);
        self.add_delete_files(deletions, update)
    }

    fn add_delete_files(
        &self,
        deletions: Vec<Deletion>,
        update: &mut SnapshotUpdate,
    ) -> Result<()> {
        let encode = if self.writes_vectors() { Self::vector_file } else { Self::position_file };
        for (file, pending) in self.env.parallel(deletions, |deletion| encode(self, deletion))? {
            update.added.push(file);
            update.pending.push(pending);
        }
        Ok(())
    }

    fn writes_vectors(&self) -> bool {
        self.metadata().format_version() >= FormatVersion::V3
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

    fn vector_file(&self, deletion: Deletion) -> Result<(AddedFile, (Location, Bytes))> {
        let location =
            self.hot_location("", &format!("{}{PUFFIN_SUFFIX}", self.env.clock.uuid()))?;
        let (bytes, length) = puffin::encode_vector(&deletion.path, &deletion.positions)?;
        let mut entry =
            deletion.entry(self.recorded(&location), DataFileFormat::Puffin, bytes.len());
        entry.content_offset(Some(puffin::VECTOR_OFFSET as i64));
        entry.content_size_in_bytes(Some(length as i64));
        Ok((deletion.new_file(&entry)?, (location, bytes)))
    }

    fn position_file(&self, deletion: Deletion) -> Result<(AddedFile, (Location, Bytes))> {
        let name = format!("{}{OWN_SUFFIX}", self.env.clock.uuid());
        let levels = self.partition_path(self.spec(deletion.spec_id)?, &deletion.partition);
        let location = self.hot_location(&levels, &name)?;
        let bytes = encode_positions(
            [(&deletion.path, &deletion.positions)],
            compression(&Properties::new(self.metadata().properties()))?,
        )?;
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

/// A position delete file for some data files, which come in order of path.
pub(crate) fn encode_positions<'a>(
    files: impl IntoIterator<Item = (&'a String, &'a RoaringTreemap)>,
    compression: Compression,
) -> Result<Bytes> {
    let schema = parquet_file::arrow_schema(&*dead::position_schema()?)?;
    let properties = parquet_file::writer_properties()
        .set_compression(compression)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_column_dictionary_enabled("pos".into(), false)
        .set_column_encoding("pos".into(), Encoding::PLAIN);
    let mut writer = ChecksumWriter::new(Vec::new(), schema.clone(), properties)?;
    for (path, positions) in files {
        let rows = BATCH_ROWS.min(positions.len() as usize);
        let paths = StringArray::from_iter_values(std::iter::repeat_n(path, rows));
        let mut positions = positions.iter().map(|position| position as i64).peekable();
        while positions.peek().is_some() {
            let batch = Int64Array::from(positions.by_ref().take(rows).collect::<Vec<_>>());
            let columns: Vec<ArrayRef> =
                vec![Arc::new(paths.slice(0, batch.len())), Arc::new(batch)];
            writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
        }
    }
    Ok(writer.finish()?.into())
}
