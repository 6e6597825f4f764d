//! A record as Hudi stores it: five meta columns, and then the table's own in their stored types.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray, StringBuilder, new_null_array,
};
use arrow::compute::{is_null, kernels::zip::zip};
use arrow::datatypes::{FieldRef, SchemaRef as ArrowSchemaRef};
use iceberg::spec::{Schema, SchemaRef};
use parquet::file::metadata::KeyValue;

use tarnfs_base::error::{Result, err};
use tarnfs_table::parquet_file::{self, Batches, StoredForm, narrow};

use super::columns::StoredColumns;
use super::keys::KeyGenerator;
use crate::encode::bloom::KeySummary;
use crate::schema::{IS_DELETED, META_COLUMNS};

pub struct HudiForm {
    columns: Arc<StoredColumns>,
    keys: Arc<KeyGenerator>,
    instant: String,
    /// With a row's number, this makes its sequence number.
    prefix: String,
    partition: String,
    file_name: String,
    /// Whether a row that has a commit time gets this write's instead.
    renews_times: bool,
    rows: u64,
    summary: Option<KeySummary>,
}

impl HudiForm {
    /// For a log, whose records name the file group in place of the file. `task` is the write's
    /// instant, and a number that none of its other files has.
    pub fn new(
        columns: &Arc<StoredColumns>,
        keys: &Arc<KeyGenerator>,
        task: (&str, usize),
        partition: &str,
        file_name: &str,
    ) -> Self {
        Self {
            columns: columns.clone(),
            keys: keys.clone(),
            instant: task.0.to_owned(),
            prefix: format!("{}_{}_", task.0, task.1),
            partition: partition.to_owned(),
            file_name: file_name.to_owned(),
            renews_times: false,
            rows: 0,
            summary: None,
        }
    }

    pub fn for_base_file(self, renews_times: bool) -> Self {
        Self { renews_times, summary: Some(KeySummary::new()), ..self }
    }

    fn sequence_numbers(&self, count: usize) -> Result<StringArray> {
        let mut numbers = StringBuilder::with_capacity(count, count * (self.prefix.len() + 8));
        for row in self.rows..self.rows + count as u64 {
            write!(numbers, "{}{row}", self.prefix)
                .map_err(|_| err!(Internal, "text could not be built"))?;
            numbers.append_value("");
        }
        Ok(numbers.finish())
    }
}

/// The values that rows have carried from an earlier file, with new ones for the rows that have none.
fn carried_or(
    carried: Option<&ArrayRef>,
    new: impl FnOnce() -> Result<StringArray>,
) -> Result<ArrayRef> {
    Ok(match carried {
        Some(carried) if carried.null_count() == 0 => carried.clone(),
        Some(carried) if carried.null_count() < carried.len() => {
            zip(&is_null(carried)?, &new()?, carried)?
        }
        _ => Arc::new(new()?),
    })
}

impl StoredForm for HudiForm {
    fn schema(&self) -> &SchemaRef {
        &self.columns.stored
    }

    fn arrow(&self) -> &ArrowSchemaRef {
        &self.columns.arrow
    }

    fn store(&mut self, rows: &RecordBatch) -> Result<RecordBatch> {
        let count = rows.num_rows();
        let repeated = |text: &str| StringArray::new_repeated(text, count);
        let [time, number, key, ..] = META_COLUMNS.map(|(_, name)| rows.column_by_name(name));
        let [time, number] = [time, number].map(|carried| carried.filter(|_| !self.renews_times));
        let mut columns = vec![
            carried_or(time, || Ok(repeated(&self.instant)))?,
            carried_or(number, || self.sequence_numbers(count))?,
            // A table with no key gives each row one that no other has, as Hudi does.
            carried_or(key, || {
                self.keys.record_keys(rows)?.map_or_else(|| self.sequence_numbers(count), Ok)
            })?,
            Arc::new(repeated(&self.partition)),
            Arc::new(repeated(&self.file_name)),
        ];
        if let Some(summary) = &mut self.summary {
            columns[2].as_string::<i32>().iter().flatten().for_each(|key| summary.add(key));
        }
        for field in &self.columns.arrow.fields()[META_COLUMNS.len()..] {
            columns.push(match rows.column_by_name(field.name()) {
                Some(column) => narrow(column, field.data_type())?,
                None if field.name() == IS_DELETED => {
                    Arc::new(BooleanArray::from(vec![false; count]))
                }
                None => return Err(err!(Internal, "rows lack the column {}", field.name())),
            });
        }
        self.rows += count as u64;
        Ok(RecordBatch::try_new(self.columns.arrow.clone(), columns)?)
    }

    fn footer(&mut self) -> Vec<KeyValue> {
        let entries = self.summary.take().map(KeySummary::footer).unwrap_or_default();
        let entries =
            entries.into_iter().chain([("parquet.avro.schema", self.columns.record_text.clone())]);
        entries
            .map(|(key, value)| KeyValue::new(key.to_owned(), value))
            .chain(parquet_file::gregorian_calendar_keys())
            .collect()
    }
}

/// Rows with a null in each further column that a schema has.
pub fn with_absent_columns(rows: Batches, schema: &Schema) -> Result<Batches> {
    let arrow = parquet_file::arrow_schema(schema)?;
    Ok(Box::new(rows.map(move |batch| {
        let batch = batch?;
        let absent = |field: &FieldRef| new_null_array(field.data_type(), batch.num_rows());
        let columns = batch
            .columns()
            .iter()
            .cloned()
            .chain(arrow.fields().iter().skip(batch.num_columns()).map(absent));
        Ok(RecordBatch::try_new(arrow.clone(), columns.collect())?)
    })))
}
