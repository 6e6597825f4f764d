//! Writes the rows that a plan takes from the logs as one Parquet file.
//!
//! Whole records stream through in log order. The rows that partial updates blend are spilled to
//! a mapped file, since a blend's sources lie anywhere in the base file and the logs.

use std::fs::File;
use std::io::{BufWriter, Write};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::compute::{filter_record_batch, interleave};
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use roaring::RoaringTreemap;

use tarnfs_base::error::{Result, err};
use tarnfs_table::parquet_file::{self, RowFilter};

use super::Merge;
use super::plan::{FIRST_LOG_ROW, MergePlan};
use super::records::{UpdatedColumns, Visitor};
use super::rules::FilledValues;

const BATCH_ROWS: usize = 1024;

struct WinnerSorter<'a, W: Write + Send> {
    plan: &'a MergePlan,
    out: ArrowWriter<W>,
    /// Every row that a blend draws on. They are spilled in this order.
    sources: RoaringTreemap,
    spill: StreamWriter<BufWriter<File>>,
    /// One for each spilled batch.
    partials: Vec<UpdatedColumns>,
    next_row: u64,
}

impl<W: Write + Send> Visitor for WinnerSorter<'_, W> {
    fn rows(&mut self, batch: RecordBatch, partial: &UpdatedColumns) -> Result<()> {
        let numbers = self.next_row..self.next_row + batch.num_rows() as u64;
        self.next_row = numbers.end;
        let among = |wanted: &RoaringTreemap| {
            let keep: Vec<_> = numbers.clone().map(|row| wanted.contains(row)).collect();
            filter_record_batch(&batch, &BooleanArray::from(keep))
        };
        self.out.write(&among(&self.plan.winners)?)?;
        let sources = among(&self.sources)?;
        self.spill(&sources, partial)
    }
}

impl<W: Write + Send> WinnerSorter<'_, W> {
    fn spill(&mut self, batch: &RecordBatch, partial: &UpdatedColumns) -> Result<()> {
        if batch.num_rows() > 0 {
            self.spill.write(batch)?;
            self.partials.push(partial.clone());
        }
        Ok(())
    }
}

impl Merge {
    pub(super) fn write_winners(
        &self,
        plan: &MergePlan,
        schema: &iceberg::spec::SchemaRef,
        out: impl Write + Send,
    ) -> Result<()> {
        let arrow = parquet_file::arrow_schema(schema)?;
        let mut sorter = WinnerSorter {
            plan,
            out: parquet_file::writer(
                out,
                arrow.clone(),
                parquet_file::writer_properties().build(),
            )?,
            sources: plan.blends.iter().flatten().copied().collect(),
            spill: StreamWriter::try_new_buffered(self.env.cache.scratch()?, &arrow)?,
            partials: Vec::new(),
            next_row: FIRST_LOG_ROW,
        };
        let stored: RoaringTreemap =
            sorter.sources.iter().take_while(|row| *row < FIRST_LOG_ROW).collect();
        if let Some(base) = self.base.as_ref().filter(|_| !stored.is_empty()) {
            for batch in self.base_rows(base, schema, RowFilter::Only(&stored))? {
                sorter.spill(&batch?, &None)?;
            }
        }
        if !plan.winners.is_empty() || !plan.blends.is_empty() {
            self.visit(schema, &mut sorter)?;
        }
        let WinnerSorter { mut out, sources, spill, partials, .. } = sorter;
        let spilled = Spilled::open(spill, partials, &sources)?;
        for blends in plan.blends.chunks(BATCH_ROWS) {
            out.write(&spilled.blend(blends, &arrow, &self.rules.fill)?)?;
        }
        out.close()?;
        Ok(())
    }
}

struct Spilled {
    batches: Vec<RecordBatch>,
    partials: Vec<UpdatedColumns>,
    /// The numbers of each batch's rows, in order.
    numbers: Vec<Vec<u64>>,
}

impl Spilled {
    fn open(
        spill: StreamWriter<BufWriter<File>>,
        partials: Vec<UpdatedColumns>,
        sources: &RoaringTreemap,
    ) -> Result<Self> {
        let file = spill.into_inner()?.into_inner().map_err(|error| error.into_error())?;
        // SAFETY: the file has no name, and its only writer has finished.
        let mut rest = Buffer::from(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file) }?));
        let (mut decoder, mut batches) = (StreamDecoder::new(), Vec::new());
        while !rest.is_empty() {
            batches.extend(decoder.decode(&mut rest)?);
        }
        let mut sources = sources.iter();
        let numbers = batches.iter().map(|batch| sources.by_ref().take(batch.num_rows()).collect());
        Ok(Self { numbers: numbers.collect(), batches, partials })
    }

    /// A row's batch, and its place there.
    fn find(&self, number: u64) -> Result<(usize, usize)> {
        let batch = self.numbers.partition_point(|rows| rows.last() < Some(&number));
        let row = self.numbers.get(batch).and_then(|rows| rows.binary_search(&number).ok());
        Ok((batch, row.ok_or_else(|| err!(Corrupt, "a log changed while it was being merged"))?))
    }

    fn blend(
        &self,
        blends: &[Box<[u64]>],
        schema: &SchemaRef,
        fill: &FilledValues,
    ) -> Result<RecordBatch> {
        let find = |rows: &[u64]| rows.iter().map(|row| self.find(*row)).collect();
        let blends: Vec<Vec<_>> = blends.iter().map(|rows| find(rows)).collect::<Result<_>>()?;
        let column = |column: usize| {
            let arrays: Vec<_> = self.batches.iter().map(|batch| batch.column(column)).collect();
            let has = |(batch, row): &&(usize, usize)| {
                self.partials[*batch].as_ref().is_none_or(|sets| sets[column])
                    && !gives_way(arrays[*batch], *row, fill)
            };
            let chosen = blends.iter().filter_map(|rows| rows.iter().find(has).or(rows.last()));
            let chosen: Vec<_> = chosen.copied().collect();
            interleave(&arrays.iter().map(|array| array.as_ref()).collect::<Vec<_>>(), &chosen)
        };
        let columns = (0..schema.fields().len()).map(column).collect::<Result<_, _>>()?;
        Ok(RecordBatch::try_new(schema.clone(), columns)?)
    }
}

fn gives_way(array: &ArrayRef, row: usize, fill: &FilledValues) -> bool {
    match fill {
        FilledValues::Nothing => false,
        FilledValues::Nulls => array.is_null(row),
        FilledValues::Marked(marker) => {
            let text = array.as_string_opt::<i32>().map(|texts| texts.value(row).as_bytes());
            let bytes = text.or(array.as_binary_opt::<i64>().map(|values| values.value(row)));
            array.is_valid(row) && bytes == Some(marker.as_bytes())
        }
    }
}
