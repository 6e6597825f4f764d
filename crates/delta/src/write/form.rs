//! A Delta data file: its columns under their physical names and types, less the partition columns.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema as ArrowSchema, SchemaRef as ArrowSchemaRef};
use iceberg::spec::{Schema, SchemaRef};
use parquet::file::metadata::KeyValue;

use tarnfs_base::error::Result;
use tarnfs_table::CHANGE_TYPE;
use tarnfs_table::parquet_file::{self, StoredForm, narrow, with_leaves};

use crate::schema::DeltaColumns;

pub struct DeltaForm {
    schema: SchemaRef,
    arrow: ArrowSchemaRef,
    /// Where the planner's rows have each stored column.
    places: Vec<usize>,
}

impl DeltaForm {
    /// `rows` has the table's columns, and in a file of the change feed one more.
    pub fn new(columns: &DeltaColumns, rows: &Schema) -> Result<Self> {
        let is_partition =
            |name: &str| columns.partitions.iter().any(|it| it.physical_name == name);
        let fields =
            columns.stored.as_struct().fields().iter().chain(rows.field_by_id(CHANGE_TYPE));
        let kept = fields.cloned().enumerate().filter(|(_, field)| !is_partition(&field.name));
        let (places, fields): (_, Vec<_>) = kept.unzip();
        let schema = Arc::new(Schema::builder().with_fields(fields).build()?);
        Ok(Self { arrow: stored_arrow(columns, &schema)?, schema, places })
    }
}

/// Some of a table's stored columns, with `byte` and `short` in their own types.
pub fn stored_arrow(columns: &DeltaColumns, stored: &Schema) -> Result<ArrowSchemaRef> {
    let narrowed =
        |id, field: &Field| Some(field.clone().with_data_type(columns.narrow.get(&id)?.clone()));
    let wide = parquet_file::arrow_schema(stored)?;
    let fields: Vec<_> = wide.fields().iter().map(|field| with_leaves(field, &narrowed)).collect();
    Ok(Arc::new(ArrowSchema::new(fields)))
}

impl StoredForm for DeltaForm {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn arrow(&self) -> &ArrowSchemaRef {
        &self.arrow
    }

    fn store(&mut self, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.places.iter().zip(self.arrow.fields());
        let columns = columns.map(|(place, field)| narrow(rows.column(*place), field.data_type()));
        Ok(RecordBatch::try_new(self.arrow.clone(), columns.collect::<Result<_>>()?)?)
    }

    fn footer(&mut self) -> Vec<KeyValue> {
        parquet_file::gregorian_calendar_keys()
    }
}
