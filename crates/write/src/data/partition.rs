//! The values that a partition spec or a sort order derives from a row.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Date32Array, RecordBatch, make_array};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, partition};
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use chrono::{DateTime, Offset, TimeZone};
use chrono_tz::Tz;
use iceberg::arrow::arrow_primitive_to_literal;
use iceberg::spec::{
    Literal, PartitionSpec, PrimitiveLiteral, PrimitiveType, Schema, Struct, StructType, Transform,
    Type,
};
use iceberg::transform::create_transform_function;

use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::Grouping;

/// A transform of one column, which may be inside structs.
pub struct TransformedColumn {
    path: Vec<usize>,
    transform: Transform,
    result: Type,
    /// The zone whose years, months, days or hours are counted, where that is not UTC.
    zone: Option<Tz>,
}

pub struct Partitioner {
    /// `None` for a void field, whose source may have been dropped.
    fields: Vec<Option<TransformedColumn>>,
    /// In a table with file groups, a partition is its path alone. With the columns that decide it.
    paths: Option<(Arc<dyn Grouping>, Vec<usize>)>,
}

impl TransformedColumn {
    pub fn new(schema: &Schema, source_id: i32, transform: Transform) -> Result<Self> {
        let found = path_to(schema.as_struct(), source_id).zip(schema.field_by_id(source_id));
        let Some((path, source)) = found else {
            bail!(
                Unsupported,
                "the table is partitioned or sorted by field {source_id}, which it lacks"
            );
        };
        if matches!(transform, Transform::Bucket(0) | Transform::Truncate(0)) {
            bail!(
                Corrupt,
                "the table is partitioned or sorted by {transform}, which has no values"
            );
        }
        Ok(Self { path, transform, result: transform.result_type(&source.field_type)?, zone: None })
    }

    /// The time that a zone's clock showed at each of some moments. For hours only the offset's
    /// minutes are added, so that the hour that repeats in autumn stays two hours.
    fn on_local_clock(&self, moments: ArrayRef) -> Result<ArrayRef> {
        let (Some(zone), DataType::Timestamp(unit, _)) = (self.zone, moments.data_type()) else {
            return Ok(moments);
        };
        let per_second = ticks_per_second(*unit);
        let shift = |ticks: i64| {
            let moment = DateTime::from_timestamp(ticks.div_euclid(per_second), 0);
            let offset = zone.offset_from_utc_datetime(&moment.unwrap_or_default().naive_utc());
            let seconds = i64::from(offset.fix().local_minus_utc());
            let seconds = if self.transform == Transform::Hour { seconds % 3600 } else { seconds };
            ticks.saturating_add(seconds * per_second)
        };
        let ticks = cast(&moments, &DataType::Int64)?;
        let shifted = ticks.as_primitive::<Int64Type>().unary::<_, Int64Type>(shift);
        Ok(cast(&shifted, moments.data_type())?)
    }

    pub fn of(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let source = self.on_local_clock(nested_column(batch.columns(), &self.path)?)?;
        let library = |source| create_transform_function(&self.transform)?.transform(source);
        Ok(match (self.transform, source.data_type()) {
            // The library's day is one too late for some times just before a midnight before 1970.
            (Transform::Day, DataType::Timestamp(unit, _)) => {
                let per_second = ticks_per_second(*unit);
                let ticks = cast(&source, &DataType::Int64)?;
                let day = |ticks: i64| ticks.div_euclid(86_400 * per_second) as i32;
                Arc::<Date32Array>::new(ticks.as_primitive::<Int64Type>().unary(day))
            }
            // The library truncates only binary with 32-bit offsets.
            (Transform::Truncate(_), DataType::LargeBinary) => {
                cast(&library(cast(&source, &DataType::Binary)?)?, &DataType::LargeBinary)?
            }
            _ => library(source)?,
        })
    }
}

impl Partitioner {
    /// For batches of `schema`. Stored partitions count time in UTC, and any other zone gives
    /// the local periods in their place.
    pub fn new(spec: &PartitionSpec, schema: &Schema, zone: Tz) -> Result<Self> {
        use PrimitiveType::{Timestamptz, TimestamptzNs};
        use Transform::{Day, Hour, Month, Year};
        let fields = spec.fields().iter().map(|field| {
            if field.transform == Transform::Void {
                return Ok(None);
            }
            let source = schema.field_by_id(field.source_id);
            let source = source.and_then(|source| source.field_type.as_primitive_type());
            let is_local = zone != Tz::UTC
                && matches!(field.transform, Year | Month | Day | Hour)
                && matches!(source, Some(Timestamptz | TimestamptzNs));
            let derived = TransformedColumn::new(schema, field.source_id, field.transform)?;
            Ok(Some(TransformedColumn { zone: is_local.then_some(zone), ..derived }))
        });
        Ok(Self { fields: fields.collect::<Result<_>>()?, paths: None })
    }

    pub fn by_paths(grouping: Arc<dyn Grouping>, schema: &Schema) -> Self {
        let (names, fields) = (grouping.partition_columns(), schema.as_struct().fields());
        let sources = (0..fields.len()).filter(|at| names.contains(&fields[*at].name)).collect();
        Self { fields: Vec::new(), paths: Some((grouping, sources)) }
    }

    /// Whether its partitions differ from the stored ones.
    pub fn is_local(&self) -> bool {
        self.fields.iter().flatten().any(|field| field.zone.is_some())
    }

    /// The stored partitions that may hold rows of one of its partitions.
    pub fn overlapped(&self, partition: &Struct) -> Vec<Struct> {
        if !self.is_local() {
            return vec![partition.clone()];
        }
        let mut all = vec![Vec::new()];
        for (field, value) in self.fields.iter().zip(partition.iter()) {
            let choices = match (field.as_ref().and_then(|field| field.zone), value) {
                (Some(_), Some(Literal::Primitive(PrimitiveLiteral::Int(period)))) => {
                    [-1, 0, 1].map(|step| Some(Literal::int(period.saturating_add(step)))).to_vec()
                }
                _ => vec![value.cloned()],
            };
            let longer = |start: &Vec<_>| {
                choices
                    .iter()
                    .map(|last| [&start[..], std::slice::from_ref(last)].concat())
                    .collect::<Vec<_>>()
            };
            all = all.iter().flat_map(longer).collect();
        }
        all.into_iter().map(Struct::from_iter).collect()
    }

    /// The top-level columns that decide a row's partition.
    pub fn sources(&self) -> impl Iterator<Item = usize> {
        let of_paths = self.paths.iter().flat_map(|(_, sources)| sources);
        self.fields.iter().flatten().filter_map(|field| field.path.first()).chain(of_paths).copied()
    }

    /// The values of each field but the void ones.
    pub(super) fn values(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        if let Some((grouping, _)) = &self.paths {
            return Ok(vec![Arc::new(grouping.partitions(batch)?)]);
        }
        self.fields.iter().flatten().map(|field| field.of(batch)).collect()
    }

    /// Each stretch of rows that share a partition.
    pub fn runs(&self, batch: &RecordBatch) -> Result<Vec<(Struct, Range<usize>)>> {
        let values = self.values(batch)?;
        let ranges = match batch.num_rows() {
            0 => Vec::new(),
            rows if values.is_empty() => std::iter::once(0..rows).collect(),
            _ => partition(&values)?.ranges(),
        };
        ranges.into_iter().map(|rows| Ok((self.partition_at(&values, rows.start)?, rows))).collect()
    }

    fn partition_at(&self, values: &[ArrayRef], row: usize) -> Result<Struct> {
        if let (Some(_), [paths]) = (&self.paths, values) {
            return Ok(Struct::from_iter([Some(Literal::string(
                paths.as_string::<i32>().value(row),
            ))]));
        }
        let mut values = values.iter();
        let literal = |field: &Option<TransformedColumn>| -> Result<Option<Literal>> {
            let Some((field, values)) =
                field.as_ref().and_then(|field| Some((field, values.next()?)))
            else {
                return Ok(None);
            };
            Ok(arrow_primitive_to_literal(&values.slice(row, 1), &field.result)?.pop().flatten())
        };
        self.fields.iter().map(literal).collect()
    }
}

fn ticks_per_second(unit: TimeUnit) -> i64 {
    if unit == TimeUnit::Nanosecond { 1_000_000_000 } else { 1_000_000 }
}

/// The place of a field among its siblings, after that of each struct around it.
pub fn path_to(fields: &StructType, id: i32) -> Option<Vec<usize>> {
    fields.fields().iter().enumerate().find_map(|(place, field)| {
        let rest = match &*field.field_type {
            _ if field.id == id => Vec::new(),
            Type::Struct(children) => path_to(children, id)?,
            _ => return None,
        };
        Some([vec![place], rest].concat())
    })
}

/// The column at a path, null wherever a struct around it is.
pub fn nested_column(columns: &[ArrayRef], path: &[usize]) -> Result<ArrayRef> {
    let missing = || err!(Internal, "rows do not have the table's columns");
    let (place, rest) = path.split_first().ok_or_else(missing)?;
    let column = columns.get(*place).ok_or_else(missing)?;
    if rest.is_empty() {
        return Ok(column.clone());
    }
    let inner = nested_column(column.as_struct_opt().ok_or_else(missing)?.columns(), rest)?;
    let nulls = NullBuffer::union(column.nulls(), inner.nulls());
    Ok(make_array(inner.to_data().into_builder().nulls(nulls).build()?))
}

#[cfg(test)]
mod tests {
    use arrow::array::TimestampMicrosecondArray;
    use arrow::datatypes::Date32Type;
    use iceberg::spec::NestedField;

    use super::*;

    #[test]
    fn times_before_1970_fall_in_their_own_day() {
        const DAY: i64 = 86_400_000_000;
        let field = NestedField::optional(1, "ts", Type::Primitive(PrimitiveType::Timestamp));
        let schema = Schema::builder().with_fields([field.into()]).build().unwrap();
        let times = TimestampMicrosecondArray::from(vec![0, -1, -DAY, -DAY - 1, -DAY - 500_000]);
        let batch = RecordBatch::try_from_iter([("ts", Arc::new(times) as ArrayRef)]).unwrap();
        let days = TransformedColumn::new(&schema, 1, Transform::Day).unwrap().of(&batch).unwrap();
        assert_eq!(days.as_primitive::<Date32Type>().values(), &[0, -1, -1, -2, -2]);
    }
}
