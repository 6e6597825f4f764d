//! Equality deletes: finding the rows of a data file whose values a delete file holds.
//!
//! Both sides are read under the columns' newest types and encoded in Arrow's row format, where
//! equal values, nulls among them, have equal bytes. The deleted keys are held in a hash set, as
//! many at a time as memory allows, with one pass over the data file for each set.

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

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::memory::{Purpose, memo_key};
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{Mapping, RowFilter, StoredFile};

use super::layout;
use crate::FileEntry;

/// What a deleted key takes beyond its bytes: its offset, and its place in the hash set.
const KEY_OVERHEAD: usize = 48;
/// A guess at how much larger a delete file's keys are in memory than stored.
const EXPANSION: usize = 8;
/// What decoding the data file's key columns takes.
const SCAN_BYTES: usize = 2 << 20;

/// A table's schemas and specs: all that its slices keep of its metadata.
pub(crate) struct SchemasAndSpecs {
    /// The current one, then the others from newest to oldest.
    schemas: Vec<SchemaRef>,
    specs: HashMap<i32, PartitionSpecRef>,
}

impl SchemasAndSpecs {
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
pub(crate) fn matches(
    env: &Arc<Env>,
    columns: &SchemasAndSpecs,
    mapping: &Mapping,
    data: &FileEntry,
    deletes: Vec<&FileEntry>,
) -> Result<RoaringTreemap> {
    let mut by_columns: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for delete in deletes {
        by_columns.entry(delete.equality_ids()).or_default().push(delete);
    }
    let (budget, mut dead) = (env.memory.most(Purpose::Merge), RoaringTreemap::new());
    for (ids, deletes) in by_columns {
        let bytes = deletes.iter().map(|delete| memory_for(delete));
        let _memory =
            env.memory.reserve(Purpose::Merge, bytes.fold(SCAN_BYTES, usize::saturating_add));
        let reader = KeyReader { env, columns, mapping, schema: columns.project(ids)? };
        let (mut small, large): (Vec<_>, Vec<_>) =
            deletes.into_iter().partition(|delete| memory_for(delete) <= budget);
        while !small.is_empty() {
            let mut room = Some(budget);
            let fitting = small.iter().take_while(|delete| {
                room = room.and_then(|room| room.checked_sub(memory_for(delete)));
                room.is_some()
            });
            let fitting = small.drain(..fitting.count()).collect();
            let keys = env.parallel_io(fitting, |delete| reader.deleted_keys(delete))?;
            dead |= reader.find(data, keys.iter().flat_map(|batches| batches.iter()))?;
        }
        for delete in large {
            let (mut keys, mut bytes) = (Vec::new(), 0);
            let mut batches = reader.scan(delete)?.peekable();
            while let Some(batch) = batches.next().transpose()? {
                bytes += batch.size() + batch.num_rows() * KEY_OVERHEAD;
                keys.push(batch);
                if bytes > budget || batches.peek().is_none() {
                    dead |= reader.find(data, keys.iter())?;
                    (keys, bytes) = (Vec::new(), 0);
                }
            }
        }
    }
    Ok(dead)
}

/// A guess at what a delete file's keys take in memory.
fn memory_for(delete: &FileEntry) -> usize {
    let bytes = (delete.size as usize).saturating_mul(EXPANSION);
    bytes.saturating_add((delete.rows as usize).saturating_mul(KEY_OVERHEAD))
}

// A delete file, and the columns that it is read under as JSON.
memo_key!(DeletedKeysKey(&'a Location, String) => Vec<Encoded>);

/// Reads the columns that some deletes compare, from their files and from data files.
struct KeyReader<'a> {
    env: &'a Arc<Env>,
    columns: &'a SchemasAndSpecs,
    mapping: &'a Mapping,
    schema: SchemaRef,
}

impl KeyReader<'_> {
    fn deleted_keys(&self, delete: &FileEntry) -> Result<Arc<Vec<Encoded>>> {
        let types = serde_json::to_string(self.schema.as_struct())?;
        self.env.memory.memo(&DeletedKeysKey(&delete.location, types), || {
            let batches = self.scan(delete)?.collect::<Result<Vec<_>>>()?;
            let weight = batches.iter().map(Encoded::size).sum();
            Ok((batches, weight))
        })
    }

    /// The positions in `data` of the rows that have one of these keys.
    fn find<'k>(
        &self,
        data: &FileEntry,
        deleted: impl Iterator<Item = &'k Encoded> + Clone,
    ) -> Result<RoaringTreemap> {
        let mut keys =
            hashbrown::HashSet::with_capacity(deleted.clone().map(Encoded::num_rows).sum());
        keys.extend(deleted.flatten().map(|key| key.data()));
        let (mut found, mut position) = (RoaringTreemap::new(), 0);
        for batch in self.scan(data)? {
            for key in &batch? {
                if keys.contains(key.data()) {
                    found.insert(position);
                }
                position += 1;
            }
        }
        Ok(found)
    }

    fn scan(&self, file: &FileEntry) -> Result<impl Iterator<Item = Result<Encoded>>> {
        let spec = self.columns.specs.get(&file.spec_id);
        let constants = spec.map(|spec| layout::constants(&self.schema, spec, &file.partition));
        let constants = constants.unwrap_or_default();
        let stored = file.file().open(self.env)?;
        if file.content == DataContentType::EqualityDeletes {
            self.check_columns(&stored, &constants).context(&file.location)?;
        }
        let batches =
            stored.batches(&self.schema, self.mapping, &constants, RowFilter::All, None)?;
        Ok(batches.map(|batch| encode(&batch?).context(&file.location)))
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
