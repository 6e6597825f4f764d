//! Where each value of the folded rows comes from, and the copying of them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::compute::interleave;
use arrow::datatypes::SchemaRef as ArrowSchemaRef;
use iceberg::metadata_columns::{RESERVED_FIELD_ID_ROW_ID, is_metadata_field};

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_table::{TableFile, parquet_file};

use crate::drops::RowMarks;
use crate::keys::{self, Keys};
use crate::stored_rows;

/// An array, and a row of it.
type CellAddress = (usize, usize);

const DROPPED: usize = 0;
const DEFAULT: usize = 1;
const CARRIED: usize = 2;
/// Once fetched, the stored rows of each file are an array of their own, from this one on.
const STORED: usize = 3;

/// The columns of the rows to write.
pub struct OutputColumns<'a> {
    env: &'a Arc<Env>,
    keys: &'a Keys,
    files: &'a [Arc<dyn TableFile>],
    arrow: ArrowSchemaRef,
    /// What a new row gets for each column that it lacks.
    defaults: Vec<ArrayRef>,
    /// How many are the table's own. Those of row lineage follow.
    own: usize,
}

/// The row that a key's dropped rows are laid over.
pub enum StartingRow {
    New,
    Carried,
    Stored(usize, u64),
}

/// A column that some of the window's rows lack.
struct PartialColumn {
    column: usize,
    /// No dropped row has a row id.
    is_row_id: bool,
    is_needed: bool,
    current: CellAddress,
    addresses: Vec<CellAddress>,
}

pub struct ValueSources {
    /// For the columns that every row has: the last row applied.
    current: CellAddress,
    whole: Vec<CellAddress>,
    partial: Vec<PartialColumn>,
    base: (usize, u64),
    /// The stored rows that a value is taken from.
    wanted: Vec<(usize, u64)>,
}

impl<'a> OutputColumns<'a> {
    pub fn new(env: &'a Arc<Env>, keys: &'a Keys, files: &'a [Arc<dyn TableFile>]) -> Result<Self> {
        let fields = keys.schema.as_struct().fields();
        let defaults = fields.iter().map(|field| {
            parquet_file::constant_array(
                &field.field_type,
                parquet_file::write_default(field).as_ref(),
                1,
            )
        });
        Ok(Self {
            env,
            keys,
            files,
            arrow: parquet_file::arrow_schema(&keys.schema)?,
            defaults: defaults.collect::<Result<_>>()?,
            own: fields.iter().filter(|field| !is_metadata_field(field.id)).count(),
        })
    }

    /// Dropped rows that are whole and new, without their marks. They have no lineage yet.
    pub fn of_new_rows(&self, dropped: &RecordBatch) -> Result<RecordBatch> {
        let lineage = self.defaults.iter().skip(self.own);
        let lineage = lineage.map(|it| new_null_array(it.data_type(), dropped.num_rows()));
        let columns = dropped.columns().iter().take(self.own).cloned().chain(lineage);
        Ok(RecordBatch::try_new(self.arrow.clone(), columns.collect())?)
    }
}

impl ValueSources {
    /// `may_replace` says that a key of the window may have a row already.
    pub fn new(columns: &OutputColumns, marks: &RowMarks, may_replace: bool) -> Self {
        let mut lacked = vec![0; columns.own.div_ceil(8)];
        if !marks.absent.value_data().is_empty() {
            for row in (0..marks.absent.len()).filter(|row| !marks.deletes.value(*row)) {
                lacked.iter_mut().zip(marks.absent.value(row)).for_each(|(all, bits)| *all |= bits);
            }
        }
        let partial = columns.defaults.iter().enumerate().filter_map(|(column, default)| {
            let field = columns.keys.field(column);
            let is_row_id = field.id == RESERVED_FIELD_ID_ROW_ID;
            let is_lacked = column < columns.own && lacked[column / 8] >> (column % 8) & 1 == 1;
            let is_needed = field.required && default.is_null(0);
            let partial = PartialColumn {
                column,
                is_row_id,
                is_needed,
                current: (DEFAULT, 0),
                addresses: Vec::new(),
            };
            (is_lacked || is_row_id && may_replace).then_some(partial)
        });
        let whole = Vec::with_capacity(marks.keys.len());
        Self {
            current: (DEFAULT, 0),
            whole,
            partial: partial.collect(),
            base: (0, 0),
            wanted: Vec::new(),
        }
    }

    pub fn start(&mut self, from: StartingRow) {
        self.current = match from {
            StartingRow::New => (DEFAULT, 0),
            StartingRow::Carried => (CARRIED, 0),
            StartingRow::Stored(file, position) => {
                self.base = (file, position);
                (STORED, self.wanted.len())
            }
        };
        self.partial.iter_mut().for_each(|partial| partial.current = self.current);
    }

    /// Lays a dropped row over the key's row.
    pub fn set(&mut self, marks: &RowMarks, row: usize) {
        self.current = (DROPPED, row);
        for partial in &mut self.partial {
            if !partial.is_row_id && !marks.lacks(row, partial.column) {
                partial.current = self.current;
            }
        }
    }

    /// A column that a new row must have and this one lacks.
    pub fn missing(&self, marks: &RowMarks, row: usize) -> Option<usize> {
        let needed = self.partial.iter().filter(|partial| partial.is_needed);
        needed.map(|partial| partial.column).find(|column| marks.lacks(row, *column))
    }

    /// Adds the key's row to those to write.
    pub fn end_key(&mut self) {
        self.whole.push(self.current);
        self.partial.iter_mut().for_each(|partial| partial.addresses.push(partial.current));
        if self.partial.iter().any(|partial| partial.current.0 == STORED) {
            self.wanted.push(self.base);
        }
    }

    pub fn gather(
        mut self,
        columns: &OutputColumns,
        dropped: &RecordBatch,
        carried: Option<&RecordBatch>,
    ) -> Result<RecordBatch> {
        let mut kept = self.fetch(columns)?.into_iter();
        let mut partial = self.partial.iter().peekable();
        // Addresses of dropped rows only ever rise, so as many of them as rows are those rows.
        let as_dropped = self.whole.len() == dropped.num_rows()
            && self.whole.iter().all(|address| address.0 == DROPPED);
        let arrays = columns.defaults.iter().enumerate().map(|(column, default)| {
            let own = if column < columns.own { dropped.column(column) } else { default };
            let mut sources = vec![
                own.clone(),
                default.clone(),
                carried.map_or(default, |row| row.column(column)).clone(),
            ];
            match partial.next_if(|partial| partial.column == column) {
                Some(partial) => {
                    sources.extend(kept.next().into_iter().flatten());
                    copy(&sources, &partial.addresses)
                }
                None if column < columns.own && as_dropped => Ok(own.clone()),
                None if column < columns.own => copy(&sources, &self.whole),
                // Null lineage is inherited from the commit that adds the file.
                None => Ok(new_null_array(default.data_type(), self.whole.len())),
            }
        });
        Ok(RecordBatch::try_new(columns.arrow.clone(), arrays.collect::<Result<_>>()?)?)
    }

    /// Reads the stored values that are kept, and points the addresses at them. For each partial
    /// column it gives an array for each file.
    fn fetch(&mut self, columns: &OutputColumns) -> Result<Vec<Vec<ArrayRef>>> {
        if self.wanted.is_empty() {
            return Ok(Vec::new());
        }
        let keeps =
            |partial: &&PartialColumn| partial.addresses.iter().any(|address| address.0 == STORED);
        let needed: Vec<_> =
            self.partial.iter().filter(keeps).map(|partial| partial.column).collect();
        let schema =
            keys::schema_of(needed.iter().map(|column| columns.keys.field(*column).clone()))?;
        let (batches, places) =
            stored_rows::fetch(columns.env, columns.files, &schema, &self.wanted)?;
        let arrays = self.partial.iter_mut().map(|partial| {
            let Ok(index) = needed.binary_search(&partial.column) else { return Vec::new() };
            for address in partial.addresses.iter_mut().filter(|address| address.0 == STORED) {
                *address = (STORED + places[address.1].0, places[address.1].1);
            }
            batches.iter().map(|batch| batch.column(index).clone()).collect()
        });
        Ok(arrays.collect())
    }
}

fn copy(sources: &[ArrayRef], addresses: &[CellAddress]) -> Result<ArrayRef> {
    let sources: Vec<&dyn Array> = sources.iter().map(|source| &**source).collect();
    Ok(interleave(&sources, addresses)?)
}
