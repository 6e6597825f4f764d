//! One data file being written, a row group at a time, with its key index segment.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef as ArrowSchemaRef;
use iceberg::spec::{SchemaRef, Struct};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowColumnWriter, compute_leaves};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::EnabledStatistics;
use parquet::file::writer::SerializedRowGroupWriter;
use parquet::schema::types::ColumnDescPtr;

use tarnfs_base::error::{Context, Result};
use tarnfs_base::store::{Location, Upload};
use tarnfs_table::WrittenFile;
use tarnfs_table::parquet_file::{
    self, BoundRows, ChecksumWriter, ChunkBoundRows, NewFile, StoredForm,
};

use super::column::{self, PAGE_ROWS};
use super::pages::{EncodedChunk, PageDestination};
use super::statistics::{self, NanCounts};
use super::{FileLayout, SORTED_BY};
use crate::index::{EncodedRun, SegmentWriter};

/// A row group with fewer values than this is encoded sooner than a thread starts.
const PARALLEL_VALUES: usize = 16 << 10;

pub struct DataFile<'a> {
    layout: &'a FileLayout,
    location: Location,
    partition: Struct,
    form: Option<Box<dyn StoredForm>>,
    /// The columns as they are stored.
    schema: SchemaRef,
    arrow: ArrowSchemaRef,
    nans: NanCounts,
    output: Output,
}

/// Where encoded row groups go.
struct Output {
    writer: ChecksumWriter<Upload>,
    /// Given up if the cache's disk fails, since a segment can be built later.
    segment: Option<SegmentWriter>,
    bound_rows: Vec<Vec<Option<ChunkBoundRows>>>,
    /// A row group that is written while the next is encoded, which would otherwise idle all cores but one.
    unwritten: Vec<Encoded>,
}

/// What one thread does while a row group is encoded.
enum GroupTask<'a> {
    WritePrevious(&'a mut Output),
    /// With the job's place in the row group.
    Encode(usize, EncodingJob),
}

/// The work on a row group that one thread does.
enum EncodingJob {
    Index,
    Flat(usize, ColumnDescPtr, column::Encoder),
    /// A top-level column, with the parquet crate's writer for each of its leaves.
    Library(usize, Vec<ArrowColumnWriter>),
}

enum Encoded {
    Index(Option<EncodedRun>),
    Flat(Box<EncodedChunk>),
    Library(Vec<ArrowColumnChunk>),
}

impl<'a> DataFile<'a> {
    pub fn create(layout: &'a FileLayout, new: NewFile, partition: Struct) -> Result<Self> {
        let (env, NewFile { location, form }) = (layout.table.env(), new);
        let schema = form.as_ref().map_or(&layout.schema, |form| form.schema()).clone();
        let arrow = form.as_ref().map_or(&layout.arrow, |form| form.arrow()).clone();
        let properties = parquet_file::writer_properties()
            .set_data_page_row_count_limit(PAGE_ROWS)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_compression(layout.rules.compression)
            .set_key_value_metadata(Some(vec![KeyValue::new(
                SORTED_BY.into(),
                layout.order_id.clone(),
            )]));
        let writer = ChecksumWriter::new(env.store.create(&location)?, arrow.clone(), properties)?;
        let segment = layout.indexed.as_ref().map(|_| SegmentWriter::new(env));
        let output = Output { writer, segment, bound_rows: Vec::new(), unwritten: Vec::new() };
        let nans = NanCounts::new(&schema);
        Ok(Self { layout, location, partition, form, schema, arrow, nans, output })
    }

    /// Whether the file is at least this large, and so should end.
    pub fn has_reached(&mut self, bytes: u64) -> Result<bool> {
        // Far from the size, the row group that waits is left out. Only one of huge rows could
        // make the difference, and the file then ends a row group late.
        if self.output.writer.bytes_written() + 2 * self.layout.group_bytes as u64 >= bytes {
            self.output.flush().context(&self.location)?;
        }
        Ok(self.output.writer.bytes_written() >= bytes)
    }

    /// `alone` says that no other file is being written, so this one may use every core.
    pub fn write_group(&mut self, rows: &[RecordBatch], alone: bool) -> Result<()> {
        let store = |rows: &RecordBatch| match &mut self.form {
            Some(form) => form.store(rows),
            None => Ok(rows.clone()),
        };
        let batches = &rows.iter().map(store).collect::<Result<Vec<_>>>()?;
        let (layout, jobs) = (self.layout, self.jobs()?);
        let values = batches.iter().map(RecordBatch::num_rows).sum::<usize>() * jobs.len();
        let encoded = if alone && values >= PARALLEL_VALUES {
            // The largest go first, or one of them would end the group with the other cores idle.
            let mut jobs: Vec<_> = jobs.into_iter().enumerate().collect();
            jobs.sort_by_cached_key(|(_, job)| Reverse(job.weight(batches)));
            let tasks = jobs.into_iter().map(|(place, job)| GroupTask::Encode(place, job));
            let tasks = [GroupTask::WritePrevious(&mut self.output)].into_iter().chain(tasks);
            let run = |task| match task {
                GroupTask::WritePrevious(output) => {
                    output.flush().context(&self.location).map(|()| None)
                }
                GroupTask::Encode(place, job) => Ok(Some((place, job.run(layout, rows, batches)?))),
            };
            let encoded = layout.table.env().parallel(tasks.collect(), run)?;
            let by_place: BTreeMap<_, _> = encoded.into_iter().flatten().collect();
            by_place.into_values().collect()
        } else {
            self.output.flush().context(&self.location)?;
            jobs.into_iter().map(|job| job.run(layout, rows, batches)).collect::<Result<_>>()?
        };
        self.output.unwritten = encoded;
        batches.iter().try_for_each(|batch| self.nans.add(batch))
    }

    fn jobs(&self) -> Result<Vec<EncodingJob>> {
        let parquet = self.output.writer.schema();
        let mut library = Vec::new();
        let mut jobs = vec![EncodingJob::Index];
        for (leaf, column) in parquet.columns().iter().enumerate() {
            let root = parquet.get_column_root_idx(leaf);
            let of = self.arrow.field(root).data_type();
            if let Some(encoder) = column::encoder(of, column) {
                jobs.push(EncodingJob::Flat(root, column.clone(), encoder));
                continue;
            }
            if library.is_empty() {
                library.extend(self.output.writer.encoders()?.into_iter().map(Some));
            }
            match jobs.last_mut() {
                Some(EncodingJob::Library(last, writers)) if *last == root => {
                    writers.extend(library[leaf].take())
                }
                _ => jobs
                    .push(EncodingJob::Library(root, library[leaf].take().into_iter().collect())),
            }
        }
        Ok(jobs)
    }

    /// Makes the file durable.
    pub fn finish(mut self) -> Result<Arc<WrittenFile>> {
        let FileLayout { table, rules, indexed, .. } = self.layout;
        self.output.flush().context(&self.location)?;
        let Output { mut writer, segment, bound_rows, .. } = self.output;
        for entry in self.form.iter_mut().flat_map(|form| form.footer()) {
            writer.add_to_footer(entry);
        }
        let groups = writer.row_groups().to_vec();
        writer.add_to_footer(BoundRows::footer_entry(&groups, bound_rows)?);
        let bytes = writer.finish().context(&self.location)?.finish()?;
        if let Some((segment, (indexed, _))) = segment.zip(indexed.as_ref()) {
            let _ = segment.finish(table.env(), Some(&indexed.name(&self.location, bytes)));
        }
        let firsts = groups.iter().filter_map(|group| group.columns().first());
        Ok(Arc::new(WrittenFile {
            location: self.location,
            bytes,
            rows: groups.iter().map(|group| group.num_rows() as u64).sum(),
            spec_id: rules.partition_spec.spec_id(),
            partition: self.partition,
            sort_order_id: rules.sort_order.order_id,
            split_offsets: firsts.map(|chunk| chunk.byte_range().0 as i64).collect(),
            columns: statistics::describe(&self.schema, &groups, &self.nans),
        }))
    }
}

impl Output {
    /// Writes the row group that waits, if one does.
    fn flush(&mut self) -> Result<()> {
        let encoded = std::mem::take(&mut self.unwritten);
        if encoded.is_empty() {
            return Ok(());
        }
        let bound_rows = encoded.iter().flat_map(|encoded| match encoded {
            Encoded::Index(_) => Vec::new(),
            Encoded::Flat(chunk) => vec![chunk.bound_rows],
            Encoded::Library(chunks) => vec![None; chunks.len()],
        });
        self.bound_rows.push(bound_rows.collect());
        let mut append = |group: &mut SerializedRowGroupWriter<_>, encoded| match encoded {
            Encoded::Index(run) => {
                self.segment.take_if(|segment| run.is_none_or(|run| segment.push(&run).is_err()));
                Ok(())
            }
            Encoded::Flat(chunk) => group.append_column(&chunk.bytes, chunk.close),
            Encoded::Library(chunks) => {
                chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(group))
            }
        };
        self.writer.write_chunks(|group| {
            Ok(encoded.into_iter().try_for_each(|encoded| append(group, encoded))?)
        })
    }
}

impl EncodingJob {
    /// A guess at the work, from the first batch.
    fn weight(&self, batches: &[RecordBatch]) -> usize {
        let (Self::Flat(root, ..) | Self::Library(root, _)) = self else { return usize::MAX };
        let first = batches.first().map(|batch| batch.column(*root).to_data());
        first.and_then(|column| column.get_slice_memory_size().ok()).unwrap_or(0)
    }

    /// `rows` are in the layout's schema, and `batches` are the same rows as they are stored.
    fn run(
        self,
        layout: &FileLayout,
        rows: &[RecordBatch],
        batches: &[RecordBatch],
    ) -> Result<Encoded> {
        Ok(match self {
            Self::Index => {
                let run = layout.indexed.as_ref().map(|(indexed, places)| {
                    let columns = rows.iter().map(|batch| batch.project(places));
                    indexed.run(&columns.collect::<Result<Vec<_>, _>>()?)
                });
                Encoded::Index(run.transpose()?)
            }
            Self::Flat(root, column, encoder) => {
                let arrays: Vec<_> = batches.iter().map(|batch| batch.column(root)).collect();
                Encoded::Flat(Box::new(encoder(
                    &PageDestination { column, compression: layout.rules.compression },
                    &arrays,
                )?))
            }
            Self::Library(root, mut writers) => {
                for batch in batches {
                    let leaves =
                        compute_leaves(batch.schema_ref().field(root), batch.column(root))?;
                    writers
                        .iter_mut()
                        .zip(&leaves)
                        .try_for_each(|(writer, leaf)| writer.write(leaf))?;
                }
                let chunks = writers.into_iter().map(ArrowColumnWriter::close);
                Encoded::Library(chunks.collect::<Result<_, _>>()?)
            }
        })
    }
}
