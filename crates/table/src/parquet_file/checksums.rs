//! Writes the Parquet files that tarnfs stores in a table, with checksums.
//!
//! Every page gets the CRC-32 that the format provides for, which the `parquet` crate checks but
//! cannot write. So each row group is encoded into memory first, and the checksums are added as
//! its pages are copied to the file. The format has no checksum for the footer, where one flipped
//! bit can hide a column. Ours goes in the bytes before the footer, which other readers skip.

use std::io::Write;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue, RowGroupMetaData};
use parquet::file::properties::WriterPropertiesBuilder;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter, TrackedWrite};
use parquet::schema::types::SchemaDescPtr;

use tarnfs_base::compact_thrift::{I32, STRUCT, ThriftReader};
use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::varint;

use super::footer::{TAIL, chunk_range};
use super::{ROW_GROUP_BYTES, ROW_GROUP_ROWS, parquet_schema};

/// Follows the footer's checksum, and is the last thing before the footer.
const FOOTER_MARK: &[u8; 8] = b"tarnfs\0c";
/// The length of the footer's checksum and its mark.
pub(super) const FOOTER_CHECKSUM: u64 = 4 + FOOTER_MARK.len() as u64;
/// In Thrift's compact protocol, the header of a 32-bit field whose id is the last one's plus one.
const NEXT_I32: u8 = 1 << 4 | I32;

pub struct ChecksumWriter<W: Write + Send> {
    out: W,
    /// Writes into a buffer, which is emptied into `out` after each row group.
    file: SerializedFileWriter<Vec<u8>>,
    encoders: ArrowRowGroupWriterFactory,
    arrow: SchemaRef,
    parquet: SchemaDescPtr,
    /// The encoders of the row group that [`ChecksumWriter::write`] is filling, and its rows.
    open: (Vec<ArrowColumnWriter>, usize),
}

impl<W: Write + Send> ChecksumWriter<W> {
    pub fn new(out: W, arrow: SchemaRef, properties: WriterPropertiesBuilder) -> Result<Self> {
        let parquet = Arc::new(parquet_schema(&arrow)?);
        let properties = Arc::new(properties.set_offset_index_disabled(true).build());
        let file = SerializedFileWriter::new(Vec::new(), parquet.root_schema_ptr(), properties)?;
        let encoders = ArrowRowGroupWriterFactory::new(&file, arrow.clone());
        Ok(Self { out, file, encoders, arrow, parquet, open: Default::default() })
    }

    pub fn schema(&self) -> &SchemaDescPtr {
        &self.parquet
    }

    pub fn row_groups(&self) -> &[RowGroupMetaData] {
        self.file.flushed_row_groups()
    }

    pub fn bytes_written(&self) -> u64 {
        self.file.bytes_written() as u64
    }

    /// The `parquet` crate's encoder for each leaf column of the next row group.
    pub fn encoders(&self) -> Result<Vec<ArrowColumnWriter>> {
        Ok(self.encoders.create_column_writers(self.row_groups().len())?)
    }

    /// Adds rows to the open row group, and ends that once it is full.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if self.open.0.is_empty() {
            self.open.0 = self.encoders()?;
        }
        let mut encoders = self.open.0.iter_mut();
        for (field, column) in self.arrow.fields().iter().zip(batch.columns()) {
            for (leaf, encoder) in compute_leaves(field, column)?.iter().zip(&mut encoders) {
                encoder.write(leaf)?;
            }
        }
        self.open.1 += batch.num_rows();
        let bytes: usize = self.open.0.iter().map(ArrowColumnWriter::memory_size).sum();
        if self.open.1 >= ROW_GROUP_ROWS || bytes >= ROW_GROUP_BYTES {
            self.end_row_group()?;
        }
        Ok(())
    }

    fn end_row_group(&mut self) -> Result<()> {
        let (encoders, rows) = std::mem::take(&mut self.open);
        if rows == 0 {
            return Ok(());
        }
        self.write_chunks(|group| {
            let append = |encoder: ArrowColumnWriter| encoder.close()?.append_to_row_group(group);
            Ok(encoders.into_iter().try_for_each(append)?)
        })
    }

    /// Writes the row group to which `append` adds an encoded chunk for each column.
    pub fn write_chunks(
        &mut self,
        append: impl FnOnce(&mut SerializedRowGroupWriter<Vec<u8>>) -> Result<()>,
    ) -> Result<()> {
        // The format takes an offset of zero for no offset, so the chunks begin after one byte.
        let mut encoded = TrackedWrite::new(Vec::new());
        encoded.write_all(&[0])?;
        let (schema, properties) = (self.parquet.clone(), self.file.properties().clone());
        let mut group = SerializedRowGroupWriter::new(schema, properties, &mut encoded, 0, None);
        append(&mut group)?;
        let metadata = group.close()?;
        let encoded = encoded.into_inner()?;
        let rows = metadata.num_rows() as u64;
        let mut group = self.file.next_row_group()?;
        for column in metadata.columns() {
            let range = chunk_range(column);
            let chunk = &encoded[range.start as usize..range.end as usize];
            let (chunk, metadata) = with_checksums(chunk, column)?;
            let close = ColumnCloseResult {
                bytes_written: chunk.len() as u64,
                rows_written: rows,
                metadata,
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            group.append_column(&chunk, close)?;
        }
        group.close()?;
        self.file.flush()?;
        Ok(self.out.write_all(&std::mem::take(self.file.inner_mut()))?)
    }

    pub fn add_to_footer(&mut self, entry: KeyValue) {
        self.file.append_key_value_metadata(entry);
    }

    /// Writes the footer, and gives back what the file was written to.
    pub fn finish(mut self) -> Result<W> {
        self.end_row_group()?;
        let rest = self.file.into_inner()?;
        let footer = rest.split_last_chunk::<{ TAIL as usize }>().and_then(|(before, tail)| {
            let len = u32::from_le_bytes(*tail.first_chunk()?) as usize;
            before.len().checked_sub(len).map(|start| start..before.len())
        });
        let footer = footer.ok_or_else(|| err!(Internal, "a new Parquet file has no footer"))?;
        let checksum = crc32fast::hash(&rest[footer.clone()]).to_le_bytes();
        let (data, footer) = rest.split_at(footer.start);
        self.out.write_all(&[data, &checksum, FOOTER_MARK, footer].concat())?;
        Ok(self.out)
    }
}

/// Checks a footer against the bytes before it, if tarnfs left a checksum there.
pub(super) fn check_footer(before: &[u8], footer: &[u8]) -> Result<()> {
    match before.strip_suffix(FOOTER_MARK).and_then(<[u8]>::last_chunk) {
        Some(checksum) if u32::from_le_bytes(*checksum) != crc32fast::hash(footer) => {
            bail!(Corrupt, "its footer fails its checksum")
        }
        _ => Ok(()),
    }
}

/// A column chunk with a checksum in each page's header, and its metadata counted from its start.
fn with_checksums(
    mut pages: &[u8],
    column: &ColumnChunkMetaData,
) -> Result<(Bytes, ColumnChunkMetaData)> {
    let mut out = Vec::with_capacity(pages.len() + 64);
    let mut first_page_len = None;
    while !pages.is_empty() {
        copy_page(&mut pages, &mut out)
            .ok_or_else(|| err!(Internal, "a new Parquet page has an unexpected header"))?;
        first_page_len.get_or_insert(out.len() as i64);
    }
    let growth = out.len() as i64 - column.compressed_size();
    let dictionary_len = column.dictionary_page_offset().and(first_page_len);
    let metadata = (column.clone().into_builder())
        .set_dictionary_page_offset(dictionary_len.map(|_| 0))
        .set_data_page_offset(dictionary_len.unwrap_or(0))
        .set_total_compressed_size(out.len() as i64)
        .set_total_uncompressed_size(column.uncompressed_size() + growth);
    Ok((out.into(), metadata.build()?))
}

/// Moves the first page to `out`. Its header begins with three 32-bit fields, the last of which is
/// the length of its body, and the checksum is field four.
fn copy_page(pages: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut reader = ThriftReader::new(pages);
    reader.skip(STRUCT).ok()?;
    let header = pages.split_off(..pages.len() - reader.rest.len())?;
    let (mut rest, mut body_len) = (header, 0);
    for _ in 0..3 {
        rest = rest.strip_prefix(&[NEXT_I32])?;
        body_len = varint::unzigzag(varint::take(&mut rest)?);
    }
    let body = pages.split_off(..body_len as usize)?;
    out.extend(&header[..header.len() - rest.len()]);
    out.push(NEXT_I32);
    varint::put(out, varint::zigzag(crc32fast::hash(body).cast_signed().into()));
    // A field's header holds the step from the last id in its high bits, which is now one less.
    out.push(rest.split_off_first()?.checked_sub(0x10)?);
    out.extend_from_slice(rest);
    out.extend_from_slice(body);
    Some(())
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Int64Array, StringArray};
    use arrow::compute::concat_batches;
    use iceberg::spec::{NestedField, PrimitiveType, Schema, Type};

    use tarnfs_base::env::Env;
    use tarnfs_base::store::Location;

    use super::*;
    use crate::parquet_file::{self, Mapping, RowFilter, StoredFile};

    #[test]
    fn no_flipped_bit_changes_the_rows_that_are_read() {
        let fields = [(1, "id", PrimitiveType::Long), (2, "name", PrimitiveType::String)];
        let fields = fields
            .map(|(id, name, of)| NestedField::optional(id, name, Type::Primitive(of)).into());
        let schema = Arc::new(Schema::builder().with_fields(fields).build().unwrap());
        let arrow = parquet_file::arrow_schema(&schema).unwrap();
        let names = (0..40).map(|row| ["a", "b", "c"].get(row % 4).copied());
        let columns: Vec<ArrayRef> = vec![
            Arc::new(Int64Array::from_iter_values(0..40)),
            Arc::new(StringArray::from_iter(names)),
        ];
        let batch = RecordBatch::try_new(arrow.clone(), columns).unwrap();
        let properties =
            parquet_file::writer_properties().set_column_dictionary_enabled("id".into(), false);
        let mut writer = ChecksumWriter::new(Vec::new(), arrow.clone(), properties).unwrap();
        writer.write(&batch).unwrap();
        let whole = writer.finish().unwrap();

        let directory = tempfile::tempdir().unwrap();
        let env = Env::for_test(directory.path());
        let read = |name: usize, bytes: &[u8]| -> Result<RecordBatch> {
            let path = directory.path().join(name.to_string());
            std::fs::write(&path, bytes)?;
            let file = StoredFile::open(&env, &Location::from_path(&path)?, bytes.len() as u64)?;
            let batches =
                file.batches(&schema, &Mapping::FieldId(None), &[], RowFilter::All, None)?;
            Ok(concat_batches(&arrow, &batches.collect::<Result<Vec<_>>>()?)?)
        };
        assert_eq!(read(usize::MAX, &whole).unwrap(), batch);
        for bit in 0..whole.len() * 8 {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(read(bit, &damaged).ok().is_none_or(|rows| rows == batch), "bit {bit}");
        }
    }
}
