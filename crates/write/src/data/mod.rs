//! Rows in, data files out.
//!
//! Rows are put in the table's [`FileLayout`]: by partition, then by its sort order, then by key.
//! In that order one partition is written at a time, so memory does not grow with their number.
//! Partitions smaller than a row group are written many at once, so that their syncs overlap.

mod column;
mod dictionary;
mod file;
mod pages;
mod partition;
mod plain;
mod statistics;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef as ArrowSchemaRef;
use iceberg::spec::{NullOrder, SchemaRef, SortDirection, Struct, Transform};

use tarnfs_base::error::Result;
use tarnfs_table::parquet_file::{self, NewFile, ROW_GROUP_BYTES, ROW_GROUP_ROWS, StoredFile};
use tarnfs_table::{FileJob, UncommittedFiles, WriteBase, WriteRules, WrittenFile, float_signs};

pub use partition::{Partitioner, TransformedColumn};

use self::file::DataFile;
use crate::index::Indexed;
use crate::keys::{self, Keys};
use crate::sort::{self, RowSorter, size_of_rows};

/// In a data file's footer, what its rows are in order of.
const SORTED_BY: &str = "tarnfs.sorted-by";
/// Small partitions that wait to be written together.
const WAVE_FILES: usize = 256;

/// How a table's rows are arranged in files.
pub struct FileLayout {
    table: Arc<dyn WriteBase>,
    schema: SchemaRef,
    arrow: ArrowSchemaRef,
    rules: Arc<WriteRules>,
    partitioner: Partitioner,
    order: Vec<(TransformedColumn, SortOptions)>,
    order_id: String,
    /// Whether rows in order of key are in the layout's order.
    pub follows_key: bool,
    /// Whether the files of old partitions go to cold storage. A drop's own rows never do.
    pub may_go_cold: bool,
    /// With the place of each of its columns in `schema`.
    indexed: Option<(Indexed, Vec<usize>)>,
    group_bytes: usize,
}

impl FileLayout {
    pub fn new(table: &Arc<dyn WriteBase>, keys: &Keys) -> Result<Self> {
        let (rules, schema) = (table.rules()?, &keys.schema);
        let spec = &rules.partition_spec;
        let partitioner = Partitioner::new(spec, schema, chrono_tz::UTC)?;
        let by_key = keys.key_fields().into_iter();
        let by_key: Vec<_> =
            by_key.map(|key| (key.id, Transform::Identity, SortOptions::default())).collect();
        let declared = rules.sort_order.fields.iter().map(|field| {
            let descending = field.direction == SortDirection::Descending;
            let options = SortOptions::new(descending, field.null_order == NullOrder::First);
            (field.source_id, field.transform, options)
        });
        let mut terms: Vec<_> = declared.collect();
        for key in &by_key {
            if !terms.iter().any(|term| (term.0, term.1) == (key.0, key.1)) {
                terms.push(*key);
            }
        }
        // A key has no nulls, so where they would go makes no difference.
        let plain = |term: &(i32, Transform, SortOptions)| (term.0, term.1, term.2.descending);
        let follows_key = partitioner.sources().count() == 0
            && terms.iter().map(plain).eq(by_key.iter().map(plain));
        let spelled =
            terms.iter().map(|(id, transform, options)| format!(", {transform}({id}) {options}"));
        let order = terms.iter().map(|(id, transform, options)| {
            Ok((TransformedColumn::new(schema, *id, *transform)?, *options))
        });
        let indexed = (!keys.key.is_empty()).then(|| Indexed::rows(&**table, keys)).transpose()?;
        Ok(Self {
            table: table.clone(),
            arrow: parquet_file::arrow_schema(schema)?,
            schema: schema.clone(),
            order: order.collect::<Result<_>>()?,
            order_id: format!("spec {}{}", spec.spec_id(), spelled.collect::<String>()),
            partitioner,
            follows_key,
            may_go_cold: false,
            indexed: indexed.map(|indexed| (indexed, keys.key_and_ordering())),
            // A file ends between row groups, so a small target needs small ones.
            group_bytes: ROW_GROUP_BYTES
                .min(table.env().memory.limit() / 32)
                .min(rules.target_file_bytes as usize),
            rules,
        })
    }

    /// A batch with the bytes that put it in order as its last column.
    pub fn sortable(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let partition = self.partitioner.values(batch)?.into_iter();
        let mut columns: Vec<_> =
            partition.map(|values| (values, SortOptions::default())).collect();
        for (term, options) in &self.order {
            columns.push((term.of(batch)?, *options));
        }
        sort::extended(batch, [Arc::new(keys::encode(columns, batch.num_rows())?) as ArrayRef])
    }

    /// Whether tarnfs wrote a file under this very layout.
    pub fn is_followed_by(&self, file: &StoredFile) -> bool {
        let mut pairs = file.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        pairs.any(|pair| pair.key == SORTED_BY && pair.value.as_ref() == Some(&self.order_id))
    }
}

/// Rows of one partition that will be one row group.
#[derive(Default)]
struct PendingRowGroup {
    batches: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
}

/// Writes rows to files. Dropping it unfinished removes them.
pub struct DataWriter<'a> {
    layout: &'a FileLayout,
    /// Names the files, where the table does not.
    namer: Option<&'a (dyn Fn() -> Result<NewFile> + Sync)>,
    /// The size at which a file ends. With `None`, all rows go in exactly one.
    file_bytes: Option<u64>,
    sorter: Option<RowSorter>,
    partition: Struct,
    group: PendingRowGroup,
    open: Option<DataFile<'a>>,
    /// Whole files of one row group each, not yet written.
    wave: Vec<(Struct, PendingRowGroup)>,
    files: Vec<Arc<WrittenFile>>,
    uncommitted: UncommittedFiles,
}

impl<'a> DataWriter<'a> {
    /// For rows that come in the layout's order.
    pub fn in_order(layout: &'a FileLayout) -> Self {
        Self {
            layout,
            namer: None,
            file_bytes: Some(layout.rules.target_file_bytes),
            sorter: None,
            partition: Struct::empty(),
            group: PendingRowGroup::default(),
            open: None,
            wave: Vec::new(),
            files: Vec::new(),
            uncommitted: UncommittedFiles::new(layout.table.env()),
        }
    }

    /// For rows that come in the layout's order, and whose files a job names.
    pub fn for_job(layout: &'a FileLayout, job: &FileJob<'a>) -> Self {
        let file_bytes = (!job.is_one_file).then_some(layout.rules.target_file_bytes);
        Self { namer: Some(job.new_file), file_bytes, ..Self::in_order(layout) }
    }

    /// For rows that come in order of key. If they must be sorted, `budget` bytes are held.
    pub fn by_key(layout: &'a FileLayout, budget: usize) -> Self {
        let sorter = (!layout.follows_key).then(|| RowSorter::new(layout.table.env(), budget));
        Self { sorter, ..Self::in_order(layout) }
    }

    /// Takes a batch that begins with the layout's columns.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if let Some(sorter) = &mut self.sorter {
            return sorter.push(self.layout.sortable(batch)?);
        }
        let columns = batch.columns().iter().take(self.layout.arrow.fields().len());
        let batch = RecordBatch::try_new(self.layout.arrow.clone(), columns.cloned().collect())?;
        let row_bytes = (size_of_rows(&batch) / batch.num_rows().max(1)).max(1);
        for (partition, mut rows) in self.layout.partitioner.runs(&batch)? {
            if partition != self.partition
                || float_signs(&partition) != float_signs(&self.partition)
            {
                self.end_partition()?;
                self.partition = partition;
            }
            while !rows.is_empty() {
                let room =
                    self.layout.group_bytes.saturating_sub(self.group.bytes).div_ceil(row_bytes);
                let taken = rows.len().min(room.max(1)).min(ROW_GROUP_ROWS - self.group.rows);
                self.group.batches.push(batch.slice(rows.start, taken));
                self.group.rows += taken;
                self.group.bytes += taken * row_bytes;
                rows.start += taken;
                if self.group.rows == ROW_GROUP_ROWS || self.group.bytes >= self.layout.group_bytes
                {
                    self.write_group()?;
                }
            }
        }
        Ok(())
    }

    /// The files, durable, in the order of their rows.
    pub(crate) fn finish(mut self) -> Result<(Vec<Arc<WrittenFile>>, UncommittedFiles)> {
        if let Some(sorter) = self.sorter.take() {
            sorter.finish()?.stream()?.try_for_each(|batch| self.write(&batch?))?;
        }
        self.end_partition()?;
        self.write_wave()?;
        if self.files.is_empty() && self.file_bytes.is_none() {
            let new = self.new_file(&Struct::empty())?;
            self.files.push(DataFile::create(self.layout, new, Struct::empty())?.finish()?);
        }
        Ok((self.files, self.uncommitted))
    }

    fn end_partition(&mut self) -> Result<()> {
        if self.group.rows > 0 && self.open.is_some() {
            self.write_group()?;
        }
        self.files.extend(self.open.take().map(DataFile::finish).transpose()?);
        if self.group.rows > 0 {
            self.wave.push((self.partition.clone(), std::mem::take(&mut self.group)));
        }
        let waiting: usize = self.wave.iter().map(|(_, group)| group.bytes).sum();
        if waiting >= self.layout.group_bytes / 2 || self.wave.len() >= WAVE_FILES {
            self.write_wave()?;
        }
        Ok(())
    }

    fn write_group(&mut self) -> Result<()> {
        self.write_wave()?;
        let mut file = match self.open.take() {
            Some(file) => file,
            None => {
                let partition = self.partition.clone();
                DataFile::create(self.layout, self.new_file(&partition)?, partition)?
            }
        };
        file.write_group(&std::mem::take(&mut self.group).batches, true)?;
        match self.file_bytes {
            Some(bytes) if file.has_reached(bytes)? => self.files.push(file.finish()?),
            _ => self.open = Some(file),
        }
        Ok(())
    }

    fn write_wave(&mut self) -> Result<()> {
        let wave = std::mem::take(&mut self.wave).into_iter();
        let wave: Vec<_> = wave
            .map(|(partition, group)| Ok((self.new_file(&partition)?, partition, group)))
            .collect::<Result<_>>()?;
        let (layout, alone) = (self.layout, wave.len() == 1);
        self.files.extend(layout.table.env().parallel_io(wave, |(new, partition, group)| {
            let mut file = DataFile::create(layout, new, partition)?;
            file.write_group(&group.batches, alone)?;
            file.finish()
        })?);
        Ok(())
    }

    fn new_file(&mut self, partition: &Struct) -> Result<NewFile> {
        let FileLayout { table, schema, may_go_cold, .. } = self.layout;
        let by_table = || {
            let cold = if *may_go_cold { table.new_cold_file(partition)? } else { None };
            cold.map_or_else(|| table.new_file(partition, schema), Ok)
        };
        let new = self.namer.map_or_else(by_table, |namer| namer())?;
        self.uncommitted.add(new.location.clone());
        Ok(new)
    }
}
