//! An Avro file as Parquet. Iceberg keeps each column's id in the schema of the file's header.

use std::fs::File;
use std::io::Read;

use arrow::array::RecordBatch;
use arrow_avro::reader::ReaderBuilder;
use bytes::Bytes;
use serde_json::Value;

use tarnfs_base::avro::AvroCursor;
use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::ForeignFile;

use super::Annotation;

pub fn convert(file: &ForeignFile, bytes: Bytes, out: &mut File) -> Result<()> {
    let mut cursor = AvroCursor(&bytes);
    let parsed = cursor.container_header()?;
    let header = &bytes[..bytes.len() - cursor.0.len()];
    // The parser of JSON limits how deep this recurses.
    let row = annotation(&serde_json::from_slice(parsed.schema())?, &Value::Null);
    let decoded = ReaderBuilder::new().build(header)?.schema();
    // The library never returns from a block that has bytes after its last row, unless a batch ends
    // there. So it is given one block at a time, and asked for exactly that block's rows.
    let mut next_block = || -> Result<Option<RecordBatch>> {
        while !cursor.0.is_empty() {
            let (rest, rows) = (cursor.0, cursor.long()?);
            cursor.bytes()?;
            if cursor.array()? != parsed.sync_marker || rows < 0 || rows as u64 > file.rows {
                bail!(Corrupt, "has a damaged block, or more rows than the table records");
            }
            if rows > 0 {
                let block = header.chain(&rest[..rest.len() - cursor.0.len()]);
                let mut reader =
                    ReaderBuilder::new().with_batch_size(rows as usize).build(block)?;
                return Ok(Some(
                    reader.next().ok_or_else(|| err!(Corrupt, "has an empty block"))??,
                ));
            }
        }
        Ok(None)
    };
    row.write(file, decoded.fields(), std::iter::from_fn(|| next_block().transpose()), out)
}

/// The annotation of a type, whose id is given beside it. A map whose keys are not text is stored
/// as a list of pairs, which is read as one.
fn annotation(of: &Value, id: &Value) -> Annotation {
    // An optional column is a union with null.
    let of = of.as_array().and_then(|union| union.iter().find(|it| *it != "null")).unwrap_or(of);
    let children = match of["type"].as_str() {
        Some("record") => {
            let fields = of["fields"].as_array().into_iter().flatten();
            fields.map(|field| annotation(&field["type"], &field["field-id"])).collect()
        }
        Some("array") => vec![annotation(&of["items"], &of["element-id"])],
        Some("map") => {
            vec![
                annotation(&Value::Null, &of["key-id"]),
                annotation(&of["values"], &of["value-id"]),
            ]
        }
        _ => Vec::new(),
    };
    Annotation { id: id.as_i64(), meaning: None, children }
}
