//! Equality deletes: finding the rows of a data file whose values a delete file holds.
//!
//! Both sides are read under the columns' newest types and encoded in Arrow's row format, where
//! equal values, nulls among them, have equal bytes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::nullif;
use arrow::row::{RowConverter, Rows as Encoded, SortField};
use iceberg::spec::{
    DataContentType, Literal, NestedField, NestedFieldRef, PartitionSpecRef, Schema, SchemaRef,
    StructType, TableMetadata, Type,
};
use roaring::RoaringTreemap;

use super::{FileEntry, layout};
use crate::env::Env;
use crate::error::{Context, Result, bail, err};
use crate::stored::{Mapping, Rows, StoredFile};

/// Delete files are taken about this many rows at a time, with a pass over the data file for each.
const ROWS_A_PASS: u64 = 2_000_000;

/// A table's schemas and specs: all that its slices keep of its metadata.
pub(super) struct Columns {
    /// The current one, then the others from newest to oldest.
    schemas: Vec<SchemaRef>,
    specs: HashMap<i32, PartitionSpecRef>,
}

impl Columns {
    pub fn new(metadata: &TableMetadata) -> Self {
        let current = metadata.current_schema_id();
        let mut schemas: Vec<_> = metadata.schemas_iter().cloned().collect();
        schemas
            .sort_by_key(|schema| (schema.schema_id() != current, -i64::from(schema.schema_id())));
        let specs = metadata.partition_specs_iter().map(|spec| (spec.spec_id(), spec.clone()));
        Self { schemas, specs: specs.collect() }
    }

    /// The newest schema that has all of these fields.
    pub fn schema_with(&self, ids: &[i32]) -> Option<&SchemaRef> {
        self.schemas.iter().find(|schema| ids.iter().all(|id| schema.field_by_id(*id).is_some()))
    }

    /// Just these fields and the structs around them. A delete outlives a dropped column.
    fn project(&self, ids: &[i32]) -> Result<SchemaRef> {
        let schema = self.schema_with(ids);
        let schema =
            schema.ok_or_else(|| err!(Corrupt, "no schema has the equality fields {ids:?}"))?;
        Ok(Arc::new(Schema::builder().with_fields(self.prune(schema.as_struct(), ids)).build()?))
    }

    fn prune(&self, fields: &StructType, ids: &[i32]) -> Vec<NestedFieldRef> {
        let kept = |field: &NestedFieldRef| {
            let field = match &*field.field_type {
                _ if ids.contains(&field.id) => {
                    NestedField::clone(self.schema_with(&[field.id])?.field_by_id(field.id)?)
                }
                Type::Struct(children) => {
                    let children =
                        Some(self.prune(children, ids)).filter(|kept| !kept.is_empty())?;
                    NestedField::optional(
                        field.id,
                        &field.name,
                        Type::Struct(StructType::new(children)),
                    )
                }
                _ => return None,
            };
            Some(Arc::new(NestedField { required: false, ..field }))
        };
        fields.fields().iter().filter_map(kept).collect()
    }
}

/// The positions in `data` of the rows that `deletes` name.
pub(super) fn matches(
    env: &Arc<Env>,
    columns: &Columns,
    mapping: &Mapping,
    data: &FileEntry,
    deletes: Vec<&FileEntry>,
) -> Result<RoaringTreemap> {
    let mut passes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut rows = 0u64;
    for delete in deletes {
        rows = rows.saturating_add(delete.rows);
        passes.entry((delete.equality_ids(), rows / ROWS_A_PASS)).or_default().push(delete);
    }
    let mut dead = RoaringTreemap::new();
    for ((ids, _), deletes) in passes {
        let reader = Reader { env, columns, mapping, schema: columns.project(ids)? };
        let deleted = env.parallel_io(deletes, |delete| reader.deleted_keys(delete))?;
        let deleted = deleted.iter().flat_map(|batches| batches.iter()).flatten();
        let deleted: hashbrown::HashSet<_> = deleted.map(|key| key.data()).collect();
        let mut position = 0;
        reader.scan(data, |keys| {
            for key in &keys {
                if deleted.contains(key.data()) {
                    dead.insert(position);
                }
                position += 1;
            }
        })?;
    }
    Ok(dead)
}

struct Reader<'a> {
    env: &'a Arc<Env>,
    columns: &'a Columns,
    mapping: &'a Mapping,
    schema: SchemaRef,
}

impl Reader<'_> {
    fn deleted_keys(&self, delete: &FileEntry) -> Result<Arc<Vec<Encoded>>> {
        let types = serde_json::to_string(self.schema.as_struct())?;
        self.env.memory.memo(&format!("equality\0{}\0{types}", delete.location), || {
            let mut batches = Vec::new();
            self.scan(delete, |keys| batches.push(keys))?;
            let weight = batches.iter().map(Encoded::size).sum();
            Ok((batches, weight))
        })
    }

    fn scan(&self, file: &FileEntry, mut each: impl FnMut(Encoded)) -> Result<()> {
        let spec = self.columns.specs.get(&file.spec_id);
        let constants = spec.map(|spec| layout::constants(&self.schema, spec, &file.partition));
        let constants = constants.unwrap_or_default();
        let stored = StoredFile::open(self.env, &file.location, file.size)?;
        if file.content == DataContentType::EqualityDeletes {
            self.check_columns(&stored, &constants).context(&file.location)?;
        }
        for batch in stored.batches(&self.schema, self.mapping, &constants, Rows::All, None)? {
            each(encode(&batch?).context(&file.location)?);
        }
        Ok(())
    }

    /// A missing column would read as null, and so delete the wrong rows.
    fn check_columns(
        &self,
        deletes: &StoredFile,
        constants: &[(i32, Option<Literal>)],
    ) -> Result<()> {
        let stored = deletes.metadata().file_metadata().schema().get_fields().iter();
        let stored = stored.map(|field| field.get_basic_info());
        let stored: Vec<_> = stored.map(|it| (it.name(), it.has_id().then(|| it.id()))).collect();
        for field in self.schema.as_struct().fields() {
            let is_constant = constants.iter().any(|(id, _)| *id == field.id);
            if !is_constant && self.mapping.find(field, &stored)?.is_none() {
                bail!(Corrupt, "lacks {}, one of the columns that it deletes by", field.name);
            }
        }
        Ok(())
    }
}

fn encode(batch: &RecordBatch) -> Result<Encoded> {
    let mut leaves = Vec::new();
    batch.columns().iter().try_for_each(|column| add_leaves(column.clone(), &mut leaves))?;
    let fields = leaves.iter().map(|leaf| SortField::new(leaf.data_type().clone()));
    Ok(RowConverter::new(fields.collect())?.convert_columns(&leaves)?)
}

/// A field of a null struct equals a null field.
fn add_leaves(column: ArrayRef, leaves: &mut Vec<ArrayRef>) -> Result<()> {
    let Some(parent) = column.as_struct_opt() else {
        leaves.push(column);
        return Ok(());
    };
    let absent = BooleanArray::from_iter((0..parent.len()).map(|row| Some(parent.is_null(row))));
    parent.columns().iter().try_for_each(|child| add_leaves(nullif(child, &absent)?, leaves))
}
