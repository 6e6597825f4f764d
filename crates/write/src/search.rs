//! Finds the rows of a snapshot that meet a condition, and reads little else.
//!
//! A file is ruled out by its partition or its key bounds, which the table's metadata has, and then
//! a row group by the statistics in the file's footer. A condition that gives the whole key goes to
//! the key index. All of these only narrow the search: each row that is left is put to the condition.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray, RecordBatch, StringArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter_record_batch};
use iceberg::spec::{
    Datum, Literal, NestedFieldRef, PartitionField, PartitionSpecRef, PrimitiveLiteral,
    PrimitiveType, Schema, SchemaRef, Transform,
};
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, err};
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{
    Batches, RowFilter, StoredFile, arrow_schema, arrow_type, constant_array,
};
use tarnfs_table::{
    ColumnBounds, ColumnTest, Comparison, Condition, Level, Slice, SliceFile, TableFile, WriteBase,
    scan,
};

use crate::data::TransformedColumn;
use crate::index::{Index, Indexed, IndexedFile};
use crate::keys::{Keys, schema_of};

/// So many files are narrowed side by side before the first of them is read.
const FILES_AT_ONCE: usize = 64;

pub struct RowSearch {
    env: Arc<Env>,
    condition: Condition,
    /// The columns that the condition reads.
    tested: SchemaRef,
    /// The columns that are wanted, and then the other tested ones.
    read: SchemaRef,
    wanted: usize,
    known: KnownFiles,
}

/// What a version of the table records of its files. A file never changes, so this holds for it in
/// every snapshot that has it.
#[derive(Default)]
struct KnownFiles {
    /// Each file with its number in the index.
    by_location: HashMap<Location, (usize, Arc<dyn TableFile>)>,
    partition_specs: Vec<PartitionSpecRef>,
    /// The index, and the key that the condition gives, if it gives one.
    key: Option<(Index, BinaryArray)>,
}

/// The rows of a file that may match.
enum Candidates {
    Positions(RoaringTreemap),
    RowGroups(Vec<usize>),
}

impl RowSearch {
    /// A search of slices that have `schema`, which gives the columns `wanted`. They may be those
    /// of any snapshot of `table`.
    pub fn new(
        table: &dyn WriteBase,
        schema: &Schema,
        condition: Condition,
        wanted: &[NestedFieldRef],
    ) -> Result<Arc<Self>> {
        let fields = schema.as_struct().fields().iter();
        let tested: Vec<_> =
            fields.filter(|field| condition.columns.contains(&field.name)).cloned().collect();
        let others = tested.iter().filter(|field| !wanted.contains(field));
        let read = schema_of(wanted.iter().chain(others).cloned())?;
        let tested = schema_of(tested)?;
        // A table that tarnfs could not write may have no key or partitioning that it understands.
        let known = KnownFiles::of(table, &tested, &condition)
            .inspect_err(|error| tracing::debug!(%error, "searching by statistics alone"))
            .unwrap_or_default();
        let env = table.env().clone();
        Ok(Arc::new(Self { env, condition, tested, read, wanted: wanted.len(), known }))
    }

    /// The live rows that match, in the order of the slices and of their files.
    pub fn rows(self: &Arc<Self>, levels: &[Level], slices: &[Arc<Slice>]) -> Batches {
        let (search, levels) = (self.clone(), levels.to_vec());
        let chunks: Vec<_> = slices.chunks(FILES_AT_ONCE).map(<[_]>::to_vec).collect();
        scan::chain(chunks.into_iter().map(move |slices| search.rows_of_chunk(&levels, slices)))
    }

    fn rows_of_chunk(
        self: &Arc<Self>,
        levels: &[Level],
        slices: Vec<Arc<Slice>>,
    ) -> Result<Batches> {
        let mut allowed = Vec::new();
        for slice in slices {
            let judge =
                |column: &str, test: &ColumnTest| self.judge_file(levels, &slice, column, test);
            if self.condition.may_match(1, &judge)?.value(0) {
                allowed.push(slice);
            }
        }
        let narrowed = self.env.parallel_io(allowed, |it| Ok((self.candidates(&it)?, it)))?;
        let search = self.clone();
        let read = move |(candidates, slice): (Candidates, Arc<Slice>)| match candidates {
            Candidates::Positions(positions) => search.rows_at(&slice, positions),
            Candidates::RowGroups(groups) => {
                let search = search.clone();
                Ok(scan::chain(groups.into_iter().map(move |group| {
                    search.rows_at(&slice, search.matches_in_group(&slice, group)?)
                })))
            }
        };
        Ok(scan::chain(narrowed.into_iter().map(read)))
    }

    fn field(&self, column: &str) -> Result<&NestedFieldRef> {
        let found = self.tested.as_struct().field_by_name(column);
        found.ok_or_else(|| err!(Internal, "a condition reads the unknown column {column}"))
    }

    /// Whether a file may pass a test, by the table's metadata alone.
    fn judge_file(
        &self,
        levels: &[Level],
        slice: &Slice,
        column: &str,
        test: &ColumnTest,
    ) -> Result<Option<BooleanBuffer>> {
        let field = self.field(column)?;
        if let Some((_, value)) = slice.constants.iter().find(|(id, _)| *id == field.id) {
            let value = constant_array(&field.field_type, value.as_ref(), 1)?;
            return ColumnBounds::of_constant(value).allow(test).map(Some);
        }
        if let Some(value) = value_in_path(levels, slice, field) {
            return ColumnBounds::of_constant(value).allow(test).map(Some);
        }
        let (Some((_, file)), ColumnTest::Compare(comparison, value)) =
            (self.known.file_of(slice), test)
        else {
            return Ok(None);
        };
        let mut is_allowed = key_bounds(&**file, field)
            .map_or(Ok(true), |bounds| bounds.allow(test).map(|allowed| allowed.value(0)))?;
        let (spec_id, partition) = file.partition();
        let spec = self.known.partition_specs.iter().find(|spec| spec.spec_id() == spec_id);
        for (level, stored) in spec.iter().flat_map(|spec| spec.fields()).zip(partition.iter()) {
            if let Some(stored) = stored.filter(|_| level.source_id == field.id) {
                is_allowed &= partition_allows(level, stored, field, *comparison, value)?;
            }
        }
        Ok(Some(vec![is_allowed].into()))
    }

    fn candidates(&self, slice: &Slice) -> Result<Candidates> {
        let by_index = |may_build| match (&self.known.key, self.known.file_of(slice)) {
            (Some((index, key)), Some((number, _))) => index.positions(*number, key, may_build),
            _ => Ok(None),
        };
        if let Some(positions) = by_index(false)? {
            return Ok(Candidates::Positions(positions));
        }
        let file = slice.open(&self.env)?;
        let groups = self.allowed_groups(slice, &file)?;
        // Indexing a file reads all its keys, which pays only if most would be read anyway.
        let spares_little = 2 * groups.len() > file.metadata().num_row_groups();
        let indexed = if spares_little { by_index(true)? } else { None };
        Ok(indexed.map_or(Candidates::RowGroups(groups), Candidates::Positions))
    }

    fn allowed_groups(&self, slice: &Slice, file: &StoredFile) -> Result<Vec<usize>> {
        let mut bounds = HashMap::new();
        for field in self.tested.as_struct().fields() {
            if !slice.constants.iter().any(|(id, _)| *id == field.id) {
                bounds.extend(file.bounds(field, &slice.mapping)?.map(|it| (&*field.name, it)));
            }
        }
        let judge = |column: &str, test: &ColumnTest| {
            bounds.get(column).map(|bounds| bounds.allow(test)).transpose()
        };
        let allowed = self.condition.may_match(file.metadata().num_row_groups(), &judge)?;
        Ok(allowed.set_indices().collect())
    }

    /// The positions of a row group's matching rows, live or dead. It reads only the tested columns.
    fn matches_in_group(&self, slice: &Slice, group: usize) -> Result<RoaringTreemap> {
        let file = slice.open(&self.env)?;
        let earlier = file.metadata().row_groups().iter().take(group);
        let mut start: u64 = earlier.map(|group| group.num_rows() as u64).sum();
        let (mut positions, only) = (RoaringTreemap::new(), Some(group..group + 1));
        for rows in
            file.batches(&self.tested, &slice.mapping, &slice.constants, RowFilter::All, only)?
        {
            let verdicts = self.condition.evaluate(&rows?)?;
            let matching = verdicts.values().set_indices();
            // A row whose verdict is unknown may be among these, and is left out when it is read.
            positions.extend(matching.map(|row| start + row as u64));
            start += verdicts.len() as u64;
        }
        Ok(positions)
    }

    /// The wanted columns of those rows at some positions that are live and match.
    fn rows_at(self: &Arc<Self>, slice: &Slice, mut positions: RoaringTreemap) -> Result<Batches> {
        if !positions.is_empty() {
            positions -= &*slice.dead_rows(&self.env)?;
        }
        if positions.is_empty() {
            return Ok(Box::new(std::iter::empty()));
        }
        let (search, only) = (self.clone(), RowFilter::Only(&positions));
        let file = slice.open(&self.env)?;
        let rows = file.batches(&self.read, &slice.mapping, &slice.constants, only, None)?;
        Ok(Box::new(rows.map(move |rows| {
            let rows = rows?;
            let wanted = rows.project(&Vec::from_iter(0..search.wanted))?;
            Ok(filter_record_batch(&wanted, &search.condition.evaluate(&rows)?)?)
        })))
    }
}

impl KnownFiles {
    /// Lists the table's files, unless that could tell nothing about the tested columns.
    fn of(table: &dyn WriteBase, tested: &Schema, condition: &Condition) -> Result<Self> {
        let definition = table.definition()?;
        // A column of an earlier snapshot is the table's own only if it has not changed since.
        let is_unchanged = |field: &NestedFieldRef| {
            let now = definition.schema.field_by_id(field.id);
            now.is_some_and(|now| now.name == field.name && now.field_type == field.field_type)
        };
        let levels = definition.partition_specs.iter().flat_map(|spec| spec.fields());
        let transformed = levels.filter(|level| level.transform != Transform::Identity);
        let mut recorded = transformed.map(|level| level.source_id).chain(definition.key.clone());
        if !tested.as_struct().fields().iter().all(is_unchanged)
            || !recorded.any(|id| tested.field_by_id(id).is_some())
        {
            return Ok(Self::default());
        }
        let (files, keys) = (table.live_files()?, Keys::new(table, &table.rules()?.schema)?);
        let indexed = files.iter().cloned().map(IndexedFile::Live).collect();
        let index = Index::new(table.env(), Indexed::rows(table, &keys)?, indexed);
        let numbered = files.into_iter().enumerate();
        Ok(Self {
            by_location: numbered.map(|it| (it.1.location().clone(), it)).collect(),
            partition_specs: definition.partition_specs.clone(),
            key: required_key(&keys, condition)?.map(|key| (index, key)),
        })
    }

    fn file_of(&self, slice: &Slice) -> Option<&(usize, Arc<dyn TableFile>)> {
        match &slice.base {
            SliceFile::Stored { location, .. } => self.by_location.get(location),
            SliceFile::Converted(foreign) => self.by_location.get(&foreign.location),
            SliceFile::Derived(_) => None,
        }
    }
}

/// The key that every matching row has, as the index spells it.
fn required_key(keys: &Keys, condition: &Condition) -> Result<Option<BinaryArray>> {
    let fields = keys.key_fields();
    let values: Option<Vec<_>> =
        fields.iter().map(|field| condition.required_value(&field.name)).collect();
    let Some(values) = values.filter(|values| !values.is_empty()) else { return Ok(None) };
    let row = RecordBatch::try_new(arrow_schema(&*schema_of(fields)?)?, values)?;
    keys.of_columns(&row, 0..).map(Some)
}

/// The value that a partition's path gives a column which is in the file too, as Hudi's are. A path
/// spells null and empty text alike, and may or may not have been escaped, so those cases give none.
fn value_in_path(levels: &[Level], slice: &Slice, field: &NestedFieldRef) -> Option<ArrayRef> {
    use PrimitiveType::{Boolean, Date, Int, Long, String};
    let place = levels.iter().position(|level| level.column == Some(field.id))?;
    let text = slice.partition.get(place)?.as_deref().filter(|text| !text.contains('%'))?;
    let is_plain =
        matches!(field.field_type.as_primitive_type()?, Boolean | Date | Int | Long | String);
    let value = cast(&StringArray::from(vec![text]), &arrow_type(&field.field_type).ok()?).ok()?;
    (is_plain && value.is_valid(0)).then_some(value)
}

/// The bounds that the table's metadata has for a key column.
fn key_bounds(file: &dyn TableFile, field: &NestedFieldRef) -> Option<ColumnBounds> {
    // Engines disagree about the order of UUIDs.
    let is_uuid = field.field_type.as_primitive_type() == Some(&PrimitiveType::Uuid);
    let (lower, upper) = file.key_bounds(field.id).filter(|_| !is_uuid)?;
    let array = |bound: &Datum| {
        constant_array(&field.field_type, Some(&Literal::from(bound.clone())), 1).ok()
    };
    let unknown = || BooleanBuffer::new_set(1);
    let (lower, upper) = (array(lower)?, array(upper)?);
    Some(ColumnBounds { lower, upper, may_have_null: unknown(), may_have_value: unknown() })
}

/// Whether a partition such as `ts_day=2025-01-15` may have a row whose source column compares so
/// with a value.
fn partition_allows(
    level: &PartitionField,
    stored: &Literal,
    source: &NestedFieldRef,
    comparison: Comparison,
    value: &ArrayRef,
) -> Result<bool> {
    use Comparison::{Eq, Gt, GtEq, Lt, LtEq};
    use Transform::{Bucket, Day, Hour, Month, Truncate, Year};
    // Early versions of Iceberg put a time before 1970 in the following period.
    let is_period = matches!(level.transform, Year | Month | Day | Hour)
        && matches!(stored, Literal::Primitive(PrimitiveLiteral::Int(1..)));
    let comparison = match (comparison, level.transform) {
        (Eq, Bucket(_) | Truncate(_)) => Eq,
        (Eq, _) if is_period => Eq,
        (Lt | LtEq, _) if is_period => LtEq,
        (Gt | GtEq, _) if is_period => GtEq,
        _ => return Ok(true),
    };
    let schema = schema_of([source.clone()])?;
    let row = RecordBatch::try_new(arrow_schema(&schema)?, vec![value.clone()])?;
    let sought = TransformedColumn::new(&schema, source.id, level.transform)?.of(&row)?;
    let stored =
        constant_array(&level.transform.result_type(&source.field_type)?, Some(stored), 1)?;
    let test = ColumnTest::Compare(comparison, cast(&sought, stored.data_type())?);
    Ok(ColumnBounds::of_constant(stored).allow(&test)?.value(0))
}
