//! What differs between two snapshots.
//!
//! Only slices that differ are read, and of those only the rows whose liveness differs. The rows
//! that left and the rows that came are then netted by key. A compaction on the way is stepped
//! over, so that it costs nothing either.

mod net;

use std::collections::HashMap;
use std::fs::File;
use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::compute::filter_record_batch;
use iceberg::spec::{Literal, NestedField, PrimitiveType, Schema, SchemaRef, Type};
use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::Purpose;
use tarnfs_table::parquet_file::{self, Batches, Mapping, RowFilter};
use tarnfs_table::scan::{all_rows, live_rows};
use tarnfs_table::{
    Condition, Contents, DerivedFile, Selection, Slice, SliceFile, Snapshot, Table, earlier_self,
    is_time, snapshot_at,
};

use self::net::{ChangeNetter, HELD_BYTES, INSERT};

pub const OP: &str = "_op";
/// Above any table's ids, and below the range that Iceberg reserves.
const OP_ID: i32 = i32::MAX - 1000;

/// The changes from one snapshot, or from nothing, to another.
#[derive(Clone)]
pub struct Changes {
    env: Arc<Env>,
    table: Arc<dyn Table>,
    from: Option<Snapshot>,
    to: Snapshot,
    is_diff: bool,
}

/// A part of a table, whose changes are those of a table of its own. A row that leaves it is deleted.
pub struct TablePart {
    /// The columns that are read. They may be newer than the snapshots' own.
    pub read: SchemaRef,
    pub condition: Option<Condition>,
    /// The places among those of the columns that it has.
    pub columns: Vec<usize>,
}

impl TablePart {
    fn cut(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let wanted = self.condition.as_ref().map(|it| it.evaluate(&rows)).transpose()?;
        let rows = rows.project(&self.columns)?;
        Ok(wanted.map_or(Ok(rows.clone()), |wanted| filter_record_batch(&rows, &wanted))?)
    }

    pub fn schema(&self) -> Result<SchemaRef> {
        let fields = self.columns.iter().map(|at| self.read.as_struct().fields()[*at].clone());
        Ok(Arc::new(Schema::builder().with_fields(fields).build()?))
    }

    /// Its rows among some slices.
    pub fn rows(self: &Arc<Self>, env: &Arc<Env>, contents: &Contents) -> Batches {
        let part = self.clone();
        Box::new(
            all_rows(env, contents.slices.clone(), &self.read).map(move |rows| part.cut(rows?)),
        )
    }
}

/// `_op`, and then some columns.
pub fn with_operation(rows: &Schema) -> Result<SchemaRef> {
    if rows.field_by_name_case_insensitive(OP).is_some() {
        bail!(
            Unsupported,
            "the table has a column of its own named {OP}; rename it to read changes"
        );
    }
    let op = Arc::new(NestedField::optional(OP_ID, OP, Type::Primitive(PrimitiveType::String)));
    let fields = std::iter::once(op).chain(rows.as_struct().fields().iter().cloned());
    Ok(Arc::new(Schema::builder().with_schema_id(rows.schema_id()).with_fields(fields).build()?))
}

impl Changes {
    /// Reads `S`, `A..B` or `..B`, each of which may be a time. An end that is unknown or has
    /// expired is `NotFound`.
    pub fn parse(env: &Arc<Env>, table: &Arc<dyn Table>, range: &str) -> Result<Self> {
        let find = |name: &str| table.require(name).cloned();
        let end = |name: &str| match table.find(name) {
            None if is_time(name) => snapshot_at(&**table, name, env.clock.now_ms()).cloned(),
            _ => find(name),
        };
        let (from, to) = match range.split_once("..") {
            Some(("", to)) => (None, end(to)?),
            Some((from, to)) => (Some(end(from)?), end(to)?),
            None => {
                let commit = end(range)?;
                (commit.parent.as_deref().map(find).transpose()?, commit)
            }
        };
        if let Some(write) = from.iter().chain([&to]).find_map(|end| table.awaits(end)) {
            bail!(
                NotFound,
                "the write {write} began earlier and is unfinished; try again once it completes or is rolled back"
            );
        }
        Ok(Self { env: env.clone(), table: table.clone(), from, to, is_diff: false })
    }

    /// In a diff an update is two rows: `-U` with the old values, and `+U` with the new.
    pub fn as_diff(self, is_diff: bool) -> Self {
        Self { is_diff, ..self }
    }

    /// The two ends by id, as [`Changes::parse`] reads them.
    pub fn range(&self) -> String {
        format!("{}..{}", self.from.as_ref().map_or("", |from| &from.id), self.to.id)
    }

    pub fn end(&self) -> &Snapshot {
        &self.to
    }

    /// `_op`, then the later snapshot's columns.
    pub fn schema(&self) -> Result<SchemaRef> {
        with_operation(&*self.row_schema()?)
    }

    /// The changes as slices with no levels. Nothing is read until a slice is.
    pub fn contents(&self) -> Result<Contents> {
        let slices = match self.from {
            None => self.of(&self.to)?.slices.iter().map(|slice| as_inserts(slice)).collect(),
            Some(_) => vec![Arc::new(Slice {
                base: SliceFile::Derived(Arc::new(self.clone())),
                rows: None,
                dead: None,
                partition: Vec::new(),
                constants: Vec::new(),
                mapping: Mapping::FieldId(None),
                changed_by: 0,
            })],
        };
        Ok(Contents { schema: self.schema()?, levels: Vec::new(), slices })
    }

    /// The rows, with [`Changes::schema`], in an order that [`DerivedFile::id`] fixes.
    pub fn rows(&self) -> Result<Batches> {
        if self.from.is_none() {
            return Ok(all_rows(&self.env, self.contents()?.slices, &self.schema()?));
        }
        let read = self.row_schema()?;
        let columns = (0..read.as_struct().fields().len()).collect();
        self.rows_of(&Arc::new(TablePart { read, condition: None, columns }))
    }

    /// The changes to a part of the table, with `_op` before its columns, which must be optional.
    pub fn rows_of(&self, part: &Arc<TablePart>) -> Result<Batches> {
        let columns = part.schema()?;
        let schema = parquet_file::arrow_schema(&*with_operation(&columns)?)?;
        let Some(from) = &self.from else {
            let (contents, part) = (self.of(&self.to)?, part.clone());
            let own = with_own_types(&part.read, &contents)?;
            let rows = all_rows(&self.env, contents.slices.clone(), &own);
            let is_retyped = own.as_struct() != part.read.as_struct();
            return Ok(Box::new(rows.map(move |rows| {
                let rows = part.cut(match is_retyped {
                    false => rows?,
                    true => parquet_file::conform(&rows?, &part.read, &Mapping::Name(None), &[])?,
                })?;
                let op: ArrayRef = Arc::new(StringArray::new_repeated(INSERT, rows.num_rows()));
                Ok(RecordBatch::try_new(schema.clone(), [&[op], rows.columns()].concat())?)
            })));
        };
        let mut net =
            ChangeNetter::new(&self.env, schema, self.key_columns(&columns), self.is_diff)?;
        for (before, after) in self.steps(from) {
            let (before, after) = (self.of(before)?, self.of(after)?);
            self.subtract(&before, &after, &part.read, &mut |rows| net.add(&part.cut(rows)?, -1))?;
            self.subtract(&after, &before, &part.read, &mut |rows| net.add(&part.cut(rows)?, 1))?;
        }
        // A replica may have a narrower key than these rows, under which an insert and a delete meet.
        let key = &self.table.description().key;
        let is_key_wider = key.is_empty() || self.table.row_identity() != *key;
        Ok(net.finish(is_key_wider))
    }

    fn of(&self, snapshot: &Snapshot) -> Result<Arc<Contents>> {
        self.table.contents(&Selection::Snapshot(snapshot.id.clone()))
    }

    /// The later snapshot's columns, all optional: a deleted row may predate one.
    fn row_schema(&self) -> Result<SchemaRef> {
        let schema = self.of(&self.to)?.schema.clone();
        let optional = schema
            .as_struct()
            .fields()
            .iter()
            .map(|field| Arc::new(NestedField { required: false, ..(**field).clone() }));
        Ok(Arc::new(
            Schema::builder().with_schema_id(schema.schema_id()).with_fields(optional).build()?,
        ))
    }

    /// The places of the key's columns; none if the table has no key among these columns.
    fn key_columns(&self, rows: &Schema) -> Vec<usize> {
        let description = self.table.description();
        let place = |name: &String| {
            let id = description.schema.field_id_by_name(name)?;
            rows.as_struct().fields().iter().position(|field| field.id == id)
        };
        self.table.row_identity().iter().map(place).collect::<Option<_>>().unwrap_or_default()
    }

    /// Pairs of snapshots whose differences add up to the whole: the runs between compactions,
    /// or just the two ends where the commits between them are not all retained.
    fn steps<'a>(&'a self, from: &'a Snapshot) -> Vec<(&'a Snapshot, &'a Snapshot)> {
        let mut earlier =
            self.table.snapshots().iter().rev().skip_while(|snapshot| snapshot.id != self.to.id);
        let mut steps = Vec::new();
        let (mut at, mut run_end) = (&self.to, &self.to);
        while at.id != from.id {
            let Some(parent) = earlier.find(|snapshot| Some(&snapshot.id) == at.parent.as_ref())
            else {
                return vec![(from, &self.to)];
            };
            if self.table.keeps_rows(at) {
                steps.push((at, run_end));
                run_end = parent;
            }
            at = parent;
        }
        steps.push((from, run_end));
        steps.retain(|(before, after)| before.id != after.id);
        steps
    }

    /// Gives `emit` the rows that are live in `these` and not, at the same place, in `those`.
    fn subtract(
        &self,
        these: &Contents,
        those: &Contents,
        schema: &SchemaRef,
        emit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let own = &with_own_types(schema, these)?;
        let is_retyped = own.as_struct() != schema.as_struct();
        let others: HashMap<_, _> =
            those.slices.iter().map(|slice| (slice.base.id(), slice)).collect();
        for slice in &these.slices {
            let mut rows = match others
                .get(&slice.base.id())
                .filter(|other| other.constants == slice.constants)
            {
                None => live_rows(&self.env, slice, own)?,
                Some(other) if other.id() == slice.id() => continue,
                Some(other) => {
                    let positions = &*other.dead_rows(&self.env)? - &*slice.dead_rows(&self.env)?;
                    if positions.is_empty() {
                        continue;
                    }
                    slice.open(&self.env)?.batches(
                        own,
                        &slice.mapping,
                        &slice.constants,
                        RowFilter::Only(&positions),
                        None,
                    )?
                }
            };
            rows.try_for_each(|batch| match is_retyped {
                false => emit(batch?),
                true => emit(parquet_file::conform(&batch?, schema, &Mapping::Name(None), &[])?),
            })?;
        }
        Ok(())
    }
}

/// `schema` with some columns as `contents` has them: those that have been rewritten under a new id,
/// and partition columns. A decimal constant holds only digits, so under a widened scale it would be
/// another number.
fn with_own_types(schema: &Schema, contents: &Contents) -> Result<SchemaRef> {
    let fields = schema.as_struct().fields().iter().map(|field| {
        let is_level = contents.levels.iter().any(|level| level.column == Some(field.id));
        let own = earlier_self(field, &contents.schema, schema)
            .filter(|own| is_level || own.id != field.id)
            .unwrap_or(field);
        Arc::new(NestedField {
            id: own.id,
            field_type: own.field_type.clone(),
            ..(**field).clone()
        })
    });
    Ok(Arc::new(Schema::builder().with_schema_id(schema.schema_id()).with_fields(fields).build()?))
}

fn as_inserts(slice: &Slice) -> Arc<Slice> {
    let mut slice = Slice { partition: Vec::new(), ..slice.clone() };
    slice.constants.push((OP_ID, Some(Literal::string(INSERT))));
    Arc::new(slice)
}

impl DerivedFile for Changes {
    fn id(&self) -> String {
        // With their times, because a table made again in the same place can repeat an id.
        let from = self.from.as_ref().map(Snapshot::name).unwrap_or_default();
        let description = self.table.description();
        // The steps decide the order of the rows, and expiry can change them.
        let mut steps = Xxh3::with_seed(HELD_BYTES as u64);
        for (before, after) in self.from.iter().flat_map(|from| self.steps(from)) {
            (&before.id, &after.id).hash(&mut steps);
        }
        self.table.hidden_columns().iter().for_each(|name| name.hash(&mut steps));
        format!(
            "{} {} {from}..{} by {:?} in {:x}",
            description.location,
            if self.is_diff { "diff" } else { "changes" },
            self.to.name(),
            self.table.row_identity(),
            steps.digest()
        )
    }

    fn modified_ms(&self) -> i64 {
        self.to.time_ms
    }

    fn write(&self, out: &mut File) -> Result<()> {
        let ends = self.from.iter().chain([&self.to]).map(|end| self.of(end));
        let ends = ends.collect::<Result<Vec<_>>>()?;
        let bytes = Slice::memory_to_stream(ends.iter().flat_map(|end| &end.slices));
        let _memory = self.env.memory.reserve(Purpose::Changes, bytes);
        parquet_file::write_all(out, &*self.schema()?, self.rows()?)
    }
}
