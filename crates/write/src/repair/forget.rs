//! Takes some deletes out of those that a table remembers.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, not};
use iceberg::arrow::arrow_schema_to_schema;
use iceberg::spec::{NestedFieldRef, SchemaRef};

use tarnfs_base::error::Result;
use tarnfs_table::parquet_file::{self, Batches, ChecksumWriter, Mapping, RowFilter, StoredFile};
use tarnfs_table::{RememberedDeletes, RememberedFile, UncommittedFiles, WriteBase};

use crate::keys;

/// Tells which rows of a file of remembered deletes to forget. Its key's columns come first.
pub type IsForgotten<'a> = &'a dyn Fn(&RecordBatch) -> Result<BooleanArray>;

/// A file's own columns, in the types that the table has for them now, and its rows.
pub fn read(table: &dyn WriteBase, file: &RememberedFile) -> Result<(SchemaRef, Batches)> {
    let stored = StoredFile::open(table.env(), &file.location(&table.private_root()), file.bytes)?;
    let (own, now) = (arrow_schema_to_schema(stored.arrow_metadata()?.schema())?, table.rules()?);
    let widest = |field: &NestedFieldRef| now.schema.field_by_id(field.id).unwrap_or(field).clone();
    let schema = keys::schema_of(own.as_struct().fields().iter().map(widest))?;
    let rows = stored.batches(&schema, &Mapping::FieldId(None), &[], RowFilter::All, None)?;
    Ok((schema, rows))
}

/// The table's list without some deletes, and the new files in it. `None` if it has none of them.
pub fn forget(
    table: &dyn WriteBase,
    is_forgotten: IsForgotten,
) -> Result<Option<(RememberedDeletes, Arc<UncommittedFiles>)>> {
    let (env, before) = (table.env(), table.remembered_deletes()?);
    let (mut files, mut uncommitted) = (Vec::new(), UncommittedFiles::new(env));
    for file in &before.files {
        let counts = read(table, file)?.1.map(|rows| Ok(is_forgotten(&rows?)?.true_count() as u64));
        let forgotten = counts.sum::<Result<u64>>()?;
        if forgotten == 0 {
            files.push(file.clone());
        } else if forgotten < file.rows {
            let (id, rows) = (env.clock.uuid(), file.rows - forgotten);
            let new = RememberedFile { id, rows, ..file.clone() };
            let upload = env.store.create(&uncommitted.add(new.location(&table.private_root())))?;
            let (schema, batches) = read(table, file)?;
            let schema = parquet_file::arrow_schema(&schema)?;
            let mut writer =
                ChecksumWriter::new(upload, schema, parquet_file::writer_properties())?;
            for rows in batches {
                let rows = rows?;
                writer.write(&filter_record_batch(&rows, &not(&is_forgotten(&rows)?)?)?)?;
            }
            files.push(RememberedFile { bytes: writer.finish()?.finish()?, ..new });
        }
    }
    let has_changed = files != before.files;
    Ok(has_changed.then(|| (RememberedDeletes { files, ..before }, Arc::new(uncommitted))))
}
