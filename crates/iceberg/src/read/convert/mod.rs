//! ORC and Avro data and delete files, which are read as Parquet copies in the cache.
//!
//! A copy has the file's own columns under their field ids, and every row at its own position. So
//! deletes, schema evolution and views treat it as they treat a stored Parquet file. Libraries
//! decode the rows. They drop the ids, which `orc` and `avro` read from the file's schema.

mod avro;
mod orc;

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use iceberg::spec::DataFileFormat;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_table::{ForeignFile, SliceFile, parquet_file};

use crate::FileEntry;

/// Decoders recurse once for each level of a schema.
const MAX_DEPTH: usize = 100;

impl FileEntry {
    /// The file as Parquet.
    pub fn file(&self) -> SliceFile {
        let (location, &Self { size, rows, table_id, .. }) = (self.location.clone(), self);
        let convert = match self.format {
            DataFileFormat::Orc => orc::convert,
            DataFileFormat::Avro => avro::convert,
            _ => return SliceFile::Stored { location, size, table_id },
        };
        SliceFile::Converted(Arc::new(ForeignFile { location, size, table_id, rows, convert }))
    }
}

/// What Iceberg records of a column in a file's own schema.
#[derive(Default)]
struct Annotation {
    id: Option<i64>,
    /// The column's type, where the file's format has none like it.
    meaning: Option<DataType>,
    children: Vec<Annotation>,
}

impl Annotation {
    fn fields(&self, fields: &Fields) -> Fields {
        fields.iter().enumerate().map(|(at, field)| self.child(at, field)).collect()
    }

    fn child(&self, at: usize, field: &Field) -> FieldRef {
        let plain = Self::default();
        let own = self.children.get(at).unwrap_or(&plain);
        let of = match (&own.meaning, field.data_type()) {
            (_, DataType::Struct(fields)) => DataType::Struct(own.fields(fields)),
            (_, DataType::List(element)) => DataType::List(own.child(0, element)),
            (_, DataType::Map(entry, sorted)) if let DataType::Struct(pair) = entry.data_type() => {
                let entry = Field::new(entry.name(), DataType::Struct(own.fields(pair)), false);
                DataType::Map(Arc::new(entry), *sorted)
            }
            (meaning, stored) => meaning.as_ref().unwrap_or(stored).clone(),
        };
        let id = own.id.map(|id| (PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string()));
        let field = Field::new(field.name(), of, field.is_nullable());
        Arc::new(field.with_metadata(HashMap::from_iter(id)))
    }

    /// Writes a file's decoded rows as Parquet. This is the annotation of the row as a whole.
    fn write(
        &self,
        file: &ForeignFile,
        decoded: &Fields,
        batches: impl Iterator<Item = Result<RecordBatch>>,
        out: &mut File,
    ) -> Result<()> {
        let schema = Arc::new(Schema::new(self.fields(decoded)));
        let calendar = Some(parquet_file::gregorian_calendar_keys());
        let properties = parquet_file::writer_properties().set_key_value_metadata(calendar);
        let mut writer = parquet_file::writer(out, schema.clone(), properties.build())?;
        let (exact, mut rows) = (CastOptions { safe: false, ..CastOptions::default() }, 0);
        for batch in batches {
            let batch = batch?;
            rows += batch.num_rows() as u64;
            if rows > file.rows {
                break;
            }
            let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| {
                cast_with_options(column, field.data_type(), &exact).context(field.name())
            });
            writer
                .write(&RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)?;
        }
        // Neither format has a checksum, and an Avro file that is cut between blocks is still valid.
        if rows != file.rows {
            bail!(Corrupt, "does not have the {} rows that the table records", file.rows);
        }
        writer.close()?;
        Ok(())
    }
}
