//! The metadata table's records of files, under whichever schema that table has.

use std::collections::BTreeMap;

use tarnfs_base::error::{Result, bail};

use super::{hfile, put_bytes, put_long};
use crate::wire::avro_schema::{AvroSchemaNode, AvroType};

/// The key of the record that lists the partitions, and the kinds of record.
const PARTITIONS: &str = "__all_partitions__";
const PARTITION_LIST: i64 = 1;
const FILE_LIST: i64 = 2;

/// Files by partition and name. Each has its size, or `None` once it is deleted.
pub type FileLists = BTreeMap<String, BTreeMap<String, Option<u64>>>;

/// An HFile with a record for each partition, and one that lists them.
pub fn write(files: &FileLists, schema: &str) -> Result<Vec<u8>> {
    let (node, mut records, mut partitions) =
        (AvroSchemaNode::parse(schema.as_bytes())?, BTreeMap::new(), BTreeMap::new());
    for (path, files) in files {
        let key = if path.is_empty() { "." } else { path };
        partitions.insert(key.to_owned(), Some(0));
        records.insert(key.to_owned(), record(&node, FILE_LIST, files)?);
    }
    records.insert(PARTITIONS.to_owned(), record(&node, PARTITION_LIST, &partitions)?);
    hfile::write(&records, schema)
}

/// The fields of other indexes are null.
fn record(
    schema: &AvroSchemaNode,
    kind: i64,
    entries: &BTreeMap<String, Option<u64>>,
) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    for (name, field) in schema.fields() {
        let may_be_null = matches!(&field.kind, AvroType::Union(branches) if branches.first().is_some_and(|it| matches!(it.kind, AvroType::Null)));
        match name.as_str() {
            // The key is in the HFile's cell, and is not repeated in its value.
            "key" => put_bytes(&mut out, &[]),
            "type" => put_long(&mut out, kind),
            _ if !may_be_null => bail!(
                Unsupported,
                "the metadata table has the field {name}, which tarnfs cannot fill"
            ),
            "filesystemMetadata" => {
                put_long(&mut out, 1);
                put_long(&mut out, entries.len() as i64);
                for (name, size) in entries {
                    put_bytes(&mut out, name.as_bytes());
                    put_long(&mut out, size.unwrap_or(0).cast_signed());
                    out.push(size.is_none().into());
                }
                out.extend((!entries.is_empty()).then_some(0));
            }
            _ => put_long(&mut out, 0),
        }
    }
    Ok(out)
}
