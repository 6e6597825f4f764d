//! What a stored file's footer tells of a column's values in each row group.

use arrow::array::{Array, ArrayRef, make_array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use iceberg::spec::{NestedField, StructType};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::{ColumnOrder, SortOrder, Type as Physical};
use parquet::file::metadata::RowGroupMetaData;

use tarnfs_base::error::{Context, Result, contain_panic};

use super::conform::places;
use super::{JulianColumns, Mapping, StoredFile, arrow_type};
use crate::ColumnBounds;

impl StoredFile {
    /// A top-level column's bounds in each row group, in the column's present type. There are none
    /// unless the statistics are sure to describe the values that reading the file would give.
    pub fn bounds(&self, field: &NestedField, mapping: &Mapping) -> Result<Option<ColumnBounds>> {
        contain_panic(|| self.read_bounds(field, mapping)).context(self.id())
    }

    fn read_bounds(&self, field: &NestedField, mapping: &Mapping) -> Result<Option<ColumnBounds>> {
        let (arrow, wanted) = (self.arrow_metadata()?, arrow_type(&field.field_type)?);
        let (stored, leaves) = (arrow.schema().fields(), arrow.parquet_schema());
        let places = places(&StructType::new(vec![field.clone().into()]), stored, mapping)?;
        let [Some(root)] = places[..] else { return Ok(None) };
        let Some(stored) = stored.get(root).filter(|it| keeps_values(it.data_type(), &wanted))
        else {
            return Ok(None);
        };
        let statistics = StatisticsConverter::try_new(stored.name(), arrow.schema(), leaves)?;
        let is_usable = |leaf: &usize| {
            leaves.get_column_root_idx(*leaf) == root
                && self.has_ordered_statistics(*leaf)
                && !JulianColumns::of(self.metadata()).contains(*leaf)
                && !mapping.type_rules().is_some_and(|rules| rules.may_be_millis(field))
        };
        let Some(leaf) = statistics.parquet_column_index().filter(is_usable) else {
            return Ok(None);
        };
        let groups = self.metadata().row_groups();
        let nulls = |group: &RowGroupMetaData| group.column(leaf).statistics()?.null_count_opt();
        let rows = |group: &RowGroupMetaData| u64::try_from(group.num_rows()).ok();
        Ok(Some(ColumnBounds {
            lower: retyped(statistics.row_group_mins(groups)?, &wanted)?,
            upper: retyped(statistics.row_group_maxes(groups)?, &wanted)?,
            may_have_null: groups.iter().map(|group| nulls(group) != Some(0)).collect(),
            may_have_value: groups.iter().map(|group| nulls(group) != rows(group)).collect(),
        }))
    }

    /// Old writers compared bytes as signed numbers, which is right only for integers.
    fn has_ordered_statistics(&self, leaf: usize) -> bool {
        let file = self.metadata().file_metadata();
        let is_declared = matches!(
            file.column_order(leaf),
            ColumnOrder::TYPE_DEFINED_ORDER(order) if order != SortOrder::UNDEFINED
        );
        let is_current = |group: &RowGroupMetaData| {
            let statistics = group.column(leaf).statistics();
            statistics.is_none_or(|it| !it.is_min_max_deprecated() || it.min_bytes_opt().is_none())
        };
        matches!(
            file.schema_descr().column(leaf).physical_type(),
            Physical::INT32 | Physical::INT64
        ) || is_declared && self.metadata().row_groups().iter().all(is_current)
    }
}

/// Whether reading a stored type as a column's type leaves each value what it is.
fn keeps_values(stored: &DataType, wanted: &DataType) -> bool {
    use DataType::{Binary, Decimal128, LargeBinary, Timestamp};
    match (stored, wanted) {
        (Timestamp(unit, _), Timestamp(wanted, _)) => unit == wanted,
        (Decimal128(_, scale), Decimal128(_, wanted)) => scale == wanted,
        (Binary, LargeBinary) => true,
        _ if stored.is_signed_integer() => wanted.is_signed_integer(),
        _ => stored == wanted && !stored.is_nested(),
    }
}

fn retyped(bounds: ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(match to {
        // The count since the epoch is the value; a cast between zones would shift it.
        DataType::Timestamp(..) => {
            make_array(bounds.to_data().into_builder().data_type(to.clone()).build()?)
        }
        _ => cast(&bounds, to)?,
    })
}
