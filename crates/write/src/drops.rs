//! A drop's rows in order of key, ready to be read for each plan.
//!
//! After the table's columns, each row carries what the fold must know of it: see [`RowMarks`].
//! A large drop that begins in order is not sorted or spilled at all: it streams from its
//! files. Should a later row be out of order, or need values from another key, that plan is given
//! up and the drop sorted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, UInt32Array, UInt64Array,
};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::Schema as ArrowSchema;
use iceberg::spec::SchemaRef;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::properties::Properties;
use tarnfs_input::{
    AUTO_ADD, DropMode, FeedHistory, Input, InputRows, Presence, SAME_KEY, TargetTable, has_nan,
};
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{REMEMBERED_DELETES, WriteBase};

use crate::DropRequest;

use crate::keys::Keys;
use crate::repair::RowsByFile;
use crate::retype::{self, NewTypes};
use crate::sort::{self, OrderCheck, RowSorter, Sorted};

/// A row's drop and ordinal, which sort in the order that a commit applies its rows.
pub type RowId = (u32, u64);

/// The columns that follow the table's in a drop's batches.
pub struct RowMarks<'a> {
    /// Which of the commit's drops a row is from.
    pub drop: &'a [u32],
    /// How many rows come before it in that drop.
    pub ordinal: &'a [u64],
    pub deletes: &'a BooleanBuffer,
    /// See [`InputRows::wins_ties`].
    pub wins_ties: &'a BooleanBuffer,
    /// A bit for each column that the row lacks; empty where it lacks none.
    pub absent: &'a BinaryArray,
    /// See [`InputRows::change_ids`].
    pub change_ids: &'a UInt64Array,
    pub keys: &'a BinaryArray,
}

impl<'a> RowMarks<'a> {
    pub const COLUMNS: usize = 7;

    pub fn of(batch: &'a RecordBatch) -> Result<Self> {
        let Some([drop, ordinal, deletes, wins_ties, absent, change_ids, keys]) =
            batch.columns().last_chunk()
        else {
            bail!(Internal, "a drop's rows have lost their marks");
        };
        let (drop, ordinal): (&UInt32Array, &UInt64Array) =
            (drop.as_primitive(), ordinal.as_primitive());
        Ok(Self {
            drop: drop.values(),
            ordinal: ordinal.values(),
            deletes: deletes.as_boolean().values(),
            wins_ties: wins_ties.as_boolean().values(),
            absent: absent.as_binary(),
            change_ids: change_ids.as_primitive(),
            keys: keys.as_binary(),
        })
    }

    /// Puts two new marks among a batch's columns.
    pub fn replace(columns: &mut [ArrayRef], absent: BinaryArray, ids: UInt64Array) -> Result<()> {
        let Some([old_absent, old_ids, _keys]) = columns.last_chunk_mut() else {
            bail!(Internal, "a drop's rows have lost their marks");
        };
        (*old_absent, *old_ids) = (Arc::new(absent), Arc::new(ids));
        Ok(())
    }

    pub fn id(&self, row: usize) -> RowId {
        (self.drop[row], self.ordinal[row])
    }

    pub fn change_id(&self, row: usize) -> Option<u64> {
        self.change_ids.is_valid(row).then(|| self.change_ids.value(row))
    }

    /// Whether a row lacks a value that its source has, and so cannot be stored as a new row.
    pub fn is_partial(&self, row: usize) -> bool {
        self.change_ids.is_valid(row) && !self.deletes.value(row)
    }

    /// Whether a row is partial, and its missing values are under another key.
    pub fn has_new_key(&self, row: usize) -> bool {
        self.is_partial(row) && self.change_ids.value(row) != SAME_KEY
    }

    pub fn lacks(&self, row: usize, column: usize) -> bool {
        self.absent.value(row).get(column / 8).is_some_and(|bits| bits >> (column % 8) & 1 == 1)
    }
}

/// The columns, key and settings under which drops are read for a table.
#[derive(Clone)]
pub struct DropSchema {
    pub keys: Keys,
    pub target: TargetTable,
}

impl DropSchema {
    pub fn current(base: &dyn WriteBase) -> Result<Self> {
        Self::new(base, &base.rules()?.schema)
    }

    pub fn new(base: &dyn WriteBase, schema: &SchemaRef) -> Result<Self> {
        let keys = Keys::new(base, schema)?;
        let mut transform_levels = base.transform_levels(schema);
        transform_levels.sort();
        let mut properties = base.description().properties.clone();
        properties.remove(REMEMBERED_DELETES);
        let target = TargetTable {
            schema: schema.clone(),
            key: keys.key_fields().iter().map(|field| field.id).collect(),
            key_scope: keys.split().1.iter().map(|place| keys.field(*place).id).collect(),
            ordering: keys.ordering_field().map(|field| field.id),
            transform_levels,
            properties,
            zone: base.description().time_zone()?,
            checks: base.checks(schema)?,
            feed: FeedHistory::of(base.snapshots()),
        };
        Ok(Self { keys, target })
    }

    /// With the columns, and the wider types, that `tarnfs.schema.auto-add` takes from a drop.
    pub fn widened(mut self, base: &dyn WriteBase, request: &DropRequest) -> Result<Self> {
        for input in request.inputs.iter().filter(|_| request.mode != DropMode::Delete) {
            let last_id = base.rules()?.last_column_id.max(self.keys.schema.highest_field_id());
            if let Some(schema) = tarnfs_input::widened(base.env(), input, &self.target, last_id)? {
                self = Self::new(base, &Arc::new(schema))?;
            }
            if Properties::new(&self.target.properties).flag(AUTO_ADD)? != Some(true) {
                continue;
            }
            // A column that cannot be retyped still takes the values that fit it.
            let (stored, mut types) =
                (base.rules()?.schema.clone(), tarnfs_input::wider_types(input, &self.target));
            types.retain(|id, to| {
                stored.field_by_id(*id).is_none() || retype::check(base, *id, to).is_ok()
            });
            if !types.is_empty() {
                self = Self::new(
                    base,
                    &Arc::new(retype::with_types(&self.keys.schema, &types, |it| it.id)?),
                )?;
            }
        }
        Ok(self)
    }

    /// The types that a table's columns must be given before these rows fit it.
    pub fn new_types(&self, table: &Self) -> NewTypes {
        let pairs = table
            .keys
            .schema
            .as_struct()
            .fields()
            .iter()
            .zip(self.keys.schema.as_struct().fields());
        let retyped = pairs.filter(|(old, new)| old.field_type != new.field_type);
        retyped
            .filter_map(|(_, new)| Some((new.id, new.field_type.as_primitive_type()?.clone())))
            .collect()
    }
}

impl PartialEq for DropSchema {
    fn eq(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.target, &other.target);
        self.keys == other.keys
            && (&ours.properties, &ours.transform_levels)
                == (&theirs.properties, &theirs.transform_levels)
    }
}

/// How to read a drop from its files.
#[derive(Clone)]
pub struct DropReader {
    env: Arc<Env>,
    pub schema: Arc<DropSchema>,
    pub request: DropRequest,
    /// For a revert or a purge, whose rows lose to no stored one: the stored rows that it deletes.
    pub repair: Option<Arc<RowsByFile>>,
    number: u32,
}

pub struct ReadDrop {
    pub reader: DropReader,
    pub is_empty: bool,
    /// Whether any row needs values from another key. Such a drop is never streamed.
    pub has_key_changes: bool,
    rows: DropRows,
}

enum DropRows {
    Sorted(Sorted),
    /// With the rest of the reading that found it in order so far, for the first plan.
    Streamed {
        begun: Option<Batches>,
        disorder: Arc<AtomicBool>,
    },
}

impl DropReader {
    /// `number` tells the drop from the others of its commit.
    pub fn new(
        env: &Arc<Env>,
        schema: &Arc<DropSchema>,
        request: &DropRequest,
        number: usize,
    ) -> Self {
        Self {
            env: env.clone(),
            schema: schema.clone(),
            request: request.clone(),
            repair: None,
            number: number as u32,
        }
    }

    pub fn number(&self) -> usize {
        self.number as usize
    }

    /// The rows of every file, each with its file's name.
    fn rows(&self) -> impl Iterator<Item = Result<(String, InputRows)>> + Send + use<> {
        let Self { env, schema, request: DropRequest { mode, inputs, .. }, .. } = self.clone();
        inputs.into_iter().flat_map(move |input| {
            let rows = tarnfs_input::read(&env, &input, &schema.target, mode);
            let rows = rows.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
            rows.map(move |rows| Ok((input.name.clone(), rows?)))
        })
    }

    /// Marked rows, in the files' order.
    pub fn batches(&self) -> Batches {
        let (reader, mut ordinal) = (self.clone(), 0);
        let marked = self.rows().map(move |rows| {
            let (_, InputRows { batch, present, deletes, wins_ties, change_ids, .. }) = rows?;
            reader.mark(&batch, &present, [deletes, wins_ties], change_ids, &mut ordinal)
        });
        let DropRequest { inputs, stated_rows, .. } = self.request.clone();
        let miscount =
            std::iter::once_with(move || check_count(&inputs, stated_rows?).err().map(Err));
        Box::new(marked.chain(miscount.flatten()))
    }

    /// Marks whole rows that come from another table.
    pub fn copied(&self, batches: Batches) -> Batches {
        let (reader, mut ordinal) = (self.clone(), 0);
        Box::new(batches.map(move |batch| {
            let batch = batch?;
            if let Some(column) = unusable_key(&reader.schema.keys, &batch) {
                bail!(Invalid, "the key column {column} is null or NaN in a row");
            }
            let nullable = batch
                .schema_ref()
                .fields()
                .iter()
                .map(|field| field.as_ref().clone().with_nullable(true));
            let schema = Arc::new(ArrowSchema::new(nullable.collect::<Vec<_>>()));
            reader.mark(
                &RecordBatch::try_new(schema, batch.columns().to_vec())?,
                &[],
                [None, None],
                None,
                &mut ordinal,
            )
        }))
    }

    fn mark(
        &self,
        batch: &RecordBatch,
        present: &[Presence],
        [deletes, wins_ties]: [Option<BooleanBuffer>; 2],
        change_ids: Option<UInt64Array>,
        ordinal: &mut u64,
    ) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let ordinals = *ordinal..*ordinal + rows as u64;
        *ordinal = ordinals.end;
        let marks: [ArrayRef; RowMarks::COLUMNS] = [
            Arc::new(UInt32Array::from_value(self.number, rows)),
            Arc::new(UInt64Array::from_iter_values(ordinals)),
            Arc::new(BooleanArray::from(deletes.unwrap_or_else(|| BooleanBuffer::new_unset(rows)))),
            Arc::new(BooleanArray::from(
                wins_ties.unwrap_or_else(|| BooleanBuffer::new_unset(rows)),
            )),
            Arc::new(absent_bits(present, rows)),
            Arc::new(change_ids.unwrap_or_else(|| UInt64Array::new_null(rows))),
            Arc::new(self.schema.keys.of(batch)?),
        ];
        sort::extended(batch, marks)
    }

    /// The file and line of a row, for a message. Reading again is cheaper than carrying them.
    pub fn locate(&self, mut ordinal: u64) -> Result<String> {
        for rows in self.rows() {
            let (name, rows) = rows?;
            match ordinal.checked_sub(rows.batch.num_rows() as u64) {
                Some(later) => ordinal = later,
                None => return Ok(format!("{name}: {}", rows.lines.name(ordinal as usize))),
            }
        }
        bail!(Invalid, "the file changed while it was being committed")
    }
}

impl ReadDrop {
    /// Reads a drop, holding about `budget` bytes. Only one that `may_stream` is left part read.
    pub fn read(
        reader: DropReader,
        mut batches: Batches,
        budget: usize,
        may_stream: bool,
    ) -> Result<Self> {
        let (mut sorter, mut is_empty) = (RowSorter::new(&reader.env, budget), true);
        let mut has_key_changes = false;
        while let Some(batch) = batches.next().transpose()? {
            has_key_changes |= changes_keys(&batch)?;
            is_empty &= batch.num_rows() == 0;
            sorter.push(batch)?;
            if may_stream && !has_key_changes && sorter.looks_sorted() {
                let begun: Batches =
                    Box::new(sorter.into_held().into_iter().map(Ok).chain(batches));
                let rows = DropRows::Streamed { begun: Some(begun), disorder: Arc::default() };
                return Ok(Self { reader, is_empty, has_key_changes, rows });
            }
        }
        Ok(Self { reader, is_empty, has_key_changes, rows: DropRows::Sorted(sorter.finish()?) })
    }

    pub fn stream(&mut self) -> Result<Batches> {
        let (begun, disorder) = match &mut self.rows {
            DropRows::Sorted(sorted) => return sorted.stream(),
            DropRows::Streamed { begun, disorder } => (begun.take(), disorder.clone()),
        };
        let mut check = OrderCheck::default();
        Ok(Box::new(begun.unwrap_or_else(|| self.reader.batches()).map(move |batch| {
            let batch = batch?;
            let in_order = check.accepts(&batch)? && !changes_keys(&batch)?;
            disorder.store(!in_order, Ordering::Relaxed);
            in_order
                .then_some(batch)
                .ok_or_else(|| err!(Cancelled, "the rows must be sorted first"))
        })))
    }

    /// Whether its stream stopped at a row that was out of order.
    pub fn needs_sorting(&self) -> bool {
        matches!(&self.rows, DropRows::Streamed { disorder, .. } if disorder.load(Ordering::Relaxed))
    }
}

fn changes_keys(batch: &RecordBatch) -> Result<bool> {
    let (marks, rows) = (RowMarks::of(batch)?, batch.num_rows());
    Ok(marks.change_ids.null_count() < rows && (0..rows).any(|row| marks.has_new_key(row)))
}

fn absent_bits(present: &[Presence], rows: usize) -> BinaryArray {
    let lacking = || present.iter().enumerate().filter(|(_, presence)| **presence != Presence::All);
    let width = lacking().next_back().map_or(0, |(last, _)| last / 8 + 1);
    let mut bits = vec![0u8; width * rows];
    for (column, presence) in lacking() {
        for row in (0..rows).filter(|row| !presence.has(*row)) {
            bits[row * width + column / 8] |= 1 << (column % 8);
        }
    }
    BinaryArray::from_iter_values((0..rows).map(|row| &bits[row * width..][..width]))
}

/// A column that makes some row's key equal no key, not even itself.
fn unusable_key<'a>(keys: &'a Keys, batch: &RecordBatch) -> Option<&'a str> {
    let is_unusable = |column: &ArrayRef| column.null_count() > 0 || has_nan(column);
    let place = keys.split().0.iter().find(|place| is_unusable(batch.column(**place)))?;
    Some(&keys.field(*place).name)
}

/// Compares a marker's count with the rows of files that have been read.
fn check_count(inputs: &[Input], stated: u64) -> Result<()> {
    let rows: u64 = inputs.iter().filter_map(|input| Some(input.tally.lock().as_ref()?.rows)).sum();
    if rows != stated {
        bail!(Invalid, "the marker counts {stated} rows, and the file has {rows}; send it again");
    }
    Ok(())
}
