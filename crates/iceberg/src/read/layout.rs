//! How a snapshot's files are shown: under which schema, in which directory levels.

use std::sync::Arc;

use iceberg::spec::{Literal, PartitionField, PartitionSpec, Schema, SchemaRef, Struct, Transform};
use xxhash_rust::xxh3::xxh3_128;

use tarnfs_base::error::{Result, err};
use tarnfs_table::Level;
use tarnfs_table::parquet_file::Mapping;

use super::name_mapping;
use crate::IcebergTable;
use crate::metadata::partition::{retype, spell};

pub(crate) struct SnapshotLayout {
    /// Equal for layouts that make the same slice of the same files.
    pub id: u128,
    pub schema: SchemaRef,
    /// Files of a later spec may lack the fields behind its levels.
    pub last_spec_id: i32,
    pub levels: Vec<Level>,
    pub mapping: Mapping,
    /// The partition field behind each level.
    pub fields: Vec<PartitionField>,
}

/// What every slice of one partition has in common.
#[derive(Clone)]
pub(crate) struct IcebergPartitionValues {
    pub levels: Vec<Option<String>>,
    pub constants: Vec<(i32, Option<Literal>)>,
}

impl IcebergTable {
    /// The id of the last partitioning that the table took on.
    pub(crate) fn last_spec_id(&self) -> i32 {
        self.metadata().partition_specs_iter().map(|spec| spec.spec_id()).max().unwrap_or(0)
    }

    /// The layout of a schema, at a time when the table had had the specs up to `last_spec_id`.
    pub(crate) fn layout(&self, schema: &SchemaRef, last_spec_id: i32) -> Result<SnapshotLayout> {
        let specs = self.metadata().partition_specs_iter();
        let mut specs: Vec<_> = specs.filter(|spec| spec.spec_id() <= last_spec_id).collect();
        specs.sort_by_key(|spec| spec.spec_id());
        let shown = |field: &&PartitionField| {
            !matches!(field.transform, Transform::Void | Transform::Unknown)
                && schema.field_by_id(field.source_id).is_some()
                && specs.iter().all(|spec| position(spec, field).is_some())
        };
        let first = specs.first().map_or(&[][..], |spec| spec.fields());
        let mut fields: Vec<_> = first.iter().filter(shown).cloned().collect();
        let mut levels: Vec<_> = fields.iter().map(|field| level(field, schema)).collect();
        // A Parquet file with no columns has no rows either.
        while levels.iter().filter(|level| level.column.is_some()).count()
            >= schema.as_struct().fields().len().max(1)
        {
            levels.pop();
            fields.pop();
        }
        let names = name_mapping::stored_names(self.metadata())?;
        let facts = format!("{}{levels:?}{fields:?}{names:?}", schema.schema_id());
        let facts = facts + &serde_json::to_string(schema.as_struct())?;
        Ok(SnapshotLayout {
            id: xxh3_128(facts.as_bytes()),
            schema: schema.clone(),
            last_spec_id,
            levels,
            mapping: Mapping::FieldId(names.map(Arc::new)),
            fields,
        })
    }
}

impl SnapshotLayout {
    pub fn place(&self, spec: &PartitionSpec, tuple: &Struct) -> Result<IcebergPartitionValues> {
        let level = |field: &PartitionField| {
            let value = position(spec, field).and_then(|index| tuple.fields().get(index));
            let found = value.zip(self.schema.field_by_id(field.source_id));
            let (value, source) = found.ok_or_else(|| {
                err!(Corrupt, "partition spec {} lacks the field {}", spec.spec_id(), field.name)
            })?;
            spell(field.transform, &source.field_type, value.as_ref())
        };
        let levels = self.fields.iter().map(level).collect::<Result<_>>()?;
        Ok(IcebergPartitionValues { levels, constants: constants(&self.schema, spec, tuple) })
    }
}

/// The columns whose values a tuple gives. Files that came from Hive do not hold them.
pub(crate) fn constants(
    schema: &Schema,
    spec: &PartitionSpec,
    tuple: &Struct,
) -> Vec<(i32, Option<Literal>)> {
    let fields = spec.fields().iter().zip(tuple.iter());
    fields
        .filter(|(field, _)| field.transform == Transform::Identity)
        .filter_map(|(field, value)| {
            let column = schema.as_struct().field_by_id(field.source_id)?;
            Some((column.id, value.map(|value| retype(value, &column.field_type))))
        })
        .collect()
}

/// Where a spec has the same transform of the same column, under any name.
pub(super) fn position(spec: &PartitionSpec, field: &PartitionField) -> Option<usize> {
    let same = |other: &PartitionField| {
        (other.source_id, other.transform) == (field.source_id, field.transform)
    };
    spec.fields().iter().position(same)
}

fn level(field: &PartitionField, schema: &Schema) -> Level {
    let columns = schema.as_struct();
    if let (Transform::Identity, Some(column)) =
        (field.transform, columns.field_by_id(field.source_id))
    {
        return Level { name: column.name.clone(), column: Some(column.id) };
    }
    Level { name: transform_level(field, schema), column: None }
}

/// The directory level of a transformed field. It is kept apart from the columns' names, or
/// readers would take its value for a column's.
pub fn transform_level(field: &PartitionField, schema: &Schema) -> String {
    let (columns, mut name) = (schema.as_struct().fields(), field.name.clone());
    while columns.iter().any(|column| column.name.to_lowercase() == name.to_lowercase()) {
        name.push('_');
    }
    name
}
