//! Loads another table's rows into a new one.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use iceberg::spec::{NestedFieldRef, PrimitiveType, Schema};
use uuid::Uuid;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_table::parquet_file::{self, Mapping};
use tarnfs_table::{Contents, Counts, Writable, scan};

pub struct CopySource {
    pub env: Arc<Env>,
    pub contents: Arc<Contents>,
    /// Told the rows of each batch that is read.
    pub progress: Arc<dyn Fn(u64) + Send + Sync>,
}

impl CopySource {
    /// Upserts every row in one commit, so that rows of one key become one. With `as_they_are` they
    /// replace the table's rows instead, repeated keys included.
    pub fn commit(&self, head: &dyn Writable, as_they_are: bool) -> Result<Counts> {
        let schema = head.last_seen().rules()?.schema.clone();
        let (progress, source) = (self.progress.clone(), self.contents.schema.clone());
        let batches =
            scan::all_rows(&self.env, self.contents.slices.clone(), &self.contents.schema);
        let batches = batches.map(move |batch| {
            let batch = batch?;
            progress(batch.num_rows() as u64);
            let batch = as_text_where_needed(batch, &source, &schema)?;
            for field in schema.as_struct().fields().iter().filter(|field| field.required) {
                if batch.column_by_name(&field.name).is_some_and(|it| it.null_count() > 0) {
                    bail!(
                        Invalid,
                        "the key column {} is null in a row; give another --key, or --key ''",
                        field.name
                    );
                }
            }
            // A new table numbers its fields afresh, so only their names carry over.
            parquet_file::conform(&batch, &schema, &Mapping::Name(None), &[])
        });
        Ok(tarnfs_write::commit_rows(head, Box::new(batches), as_they_are)?.counts)
    }
}

/// Spells out the UUIDs and times of day that the new table holds as text.
fn as_text_where_needed(
    batch: RecordBatch,
    source: &Schema,
    target: &Schema,
) -> Result<RecordBatch> {
    let pairs = source.as_struct().fields().iter().zip(target.as_struct().fields());
    let column = |((from, to), values): ((&NestedFieldRef, &NestedFieldRef), &ArrayRef)| {
        let spell = |bytes: Option<&[u8]>| Some(Uuid::from_slice(bytes?).ok()?.to_string());
        let values = match from
            .field_type
            .as_primitive_type()
            .filter(|_| from.field_type != to.field_type)
        {
            Some(PrimitiveType::Uuid) => {
                Arc::new(values.as_fixed_size_binary().iter().map(spell).collect::<StringArray>())
            }
            Some(PrimitiveType::Time) => cast(values, &DataType::Utf8)?,
            _ => values.clone(),
        };
        Ok((from.name.clone(), values))
    };
    Ok(RecordBatch::try_from_iter(
        pairs.zip(batch.columns()).map(column).collect::<Result<Vec<_>>>()?,
    )?)
}
