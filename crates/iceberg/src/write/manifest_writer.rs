//! Writing one manifest. The numbers are the specification's field ids.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use iceberg::spec::{
    Datum, FieldSummary, FormatVersion, Literal, ManifestContentType, ManifestFile, PartitionSpec,
    PrimitiveLiteral, Struct,
};
use serde_json::{Value as Json, json};

use tarnfs_base::error::{Context, Result};

use crate::metadata::avro::{self, AvroValue, optional, required};
use crate::metadata::manifest::{self, ADDED, DELETED, EXISTING, ManifestRecord};
use crate::metadata::partition::{self, TupleType, bound_bytes};
use crate::metadata::paths;
use crate::{AddedFile, IcebergTable};

/// The paths, and for deletion vectors the offsets, of the files that a commit removes.
pub(crate) type Removed<'a> = HashSet<(&'a str, Option<u64>)>;

/// The snapshot that a manifest is written for.
#[derive(Clone, Copy)]
pub(crate) struct SnapshotIds {
    pub snapshot_id: i64,
    pub sequence_number: i64,
}

pub(crate) struct ManifestWriter<'a> {
    table: &'a IcebergTable,
    commit: SnapshotIds,
    spec_id: i32,
    content: ManifestContentType,
    tuple: TupleType,
    out: avro::AvroFileWriter,
    /// Files and rows, by status.
    counts: [(u32, u64); 3],
    min_sequence_number: i64,
    ranges: Vec<ValueRange>,
}

impl<'a> ManifestWriter<'a> {
    pub fn new(
        table: &'a IcebergTable,
        commit: SnapshotIds,
        spec_id: i32,
        content: ManifestContentType,
    ) -> Result<Self> {
        let spec = table.spec(spec_id)?;
        let tuple = table.tuple_type(spec);
        // Readers bind the spec to this schema, so it must have the spec's columns.
        let sources: Vec<_> = spec.fields().iter().map(|field| field.source_id).collect();
        let columns =
            table.columns.schema_with(&sources).unwrap_or(table.metadata().current_schema());
        let version = table.metadata().format_version();
        let header = [
            ("schema", serde_json::to_string(columns)?),
            ("schema-id", columns.schema_id().to_string()),
            ("partition-spec", serde_json::to_string(spec.fields())?),
            ("partition-spec-id", spec_id.to_string()),
            ("format-version", (version as u8).to_string()),
            ("content", content.to_string()),
        ];
        let marker = table.env.clock.uuid().into_bytes();
        Ok(Self {
            out: avro::AvroFileWriter::new(&schema(version, spec, &tuple)?, &header, marker)?,
            ranges: vec![ValueRange::default(); tuple.len()],
            counts: [(0, 0); 3],
            min_sequence_number: commit.sequence_number,
            table,
            commit,
            spec_id,
            content,
            tuple,
        })
    }

    pub fn add(&mut self, new: &AddedFile) -> Result<()> {
        let file = &new.file;
        let owned = |text: String| AvroValue::Bytes(text.into_bytes().into());
        let numbers =
            |all: Vec<i64>| AvroValue::List(all.into_iter().map(AvroValue::Long).collect());
        let equality_ids = file.equality_ids().map(|ids| ids.into_iter().map(i64::from).collect());
        let record = AvroValue::Record(vec![
            (134, AvroValue::Long(file.content_type() as i64)),
            (100, owned(self.table.path_of(new)?)),
            (101, owned(file.file_format().to_string().to_uppercase())),
            (103, AvroValue::number(Some(file.record_count()))),
            (104, AvroValue::number(Some(file.file_size_in_bytes()))),
            (108, counts(117, file.column_sizes())),
            (109, counts(119, file.value_counts())),
            (110, counts(121, file.null_value_counts())),
            (137, counts(138, file.nan_value_counts())),
            (125, bounds(126, file.lower_bounds())),
            (128, bounds(129, file.upper_bounds())),
            (
                132,
                file.split_offsets().map_or(AvroValue::Null, |offsets| numbers(offsets.to_vec())),
            ),
            (135, equality_ids.map_or(AvroValue::Null, numbers)),
            (140, AvroValue::number(file.sort_order_id())),
            (142, AvroValue::number(file.first_row_id())),
            (143, file.referenced_data_file().map_or(AvroValue::Null, owned)),
            (144, AvroValue::number(file.content_offset())),
            (145, AvroValue::number(file.content_size_in_bytes())),
        ]);
        let record = ManifestRecord {
            snapshot_id: self.commit.snapshot_id,
            sequence_number: new.sequence_number.unwrap_or(self.commit.sequence_number),
            file_sequence_number: self.commit.sequence_number,
            partition: file.partition().clone(),
            file: record,
        };
        self.append(ADDED, record)
    }

    /// Takes over the live entries of an older manifest, with all their statistics.
    pub fn absorb(
        &mut self,
        older: &ManifestFile,
        removed: &Removed,
        records_removal: bool,
    ) -> Result<()> {
        let location = self.table.resolve(&older.manifest_path)?;
        let bytes = paths::fetch(&self.table.env, &location)?;
        manifest::read_entries(older, &bytes, &self.tuple.clone(), None, |status, mut record| {
            if status == DELETED {
                return Ok(());
            }
            let path = record.file.get(100).text().unwrap_or_default();
            if !removed.contains(&(path, record.file.get(144).long())) {
                return self.append(EXISTING, record);
            }
            record.snapshot_id = self.commit.snapshot_id;
            if records_removal { self.append(DELETED, record) } else { Ok(()) }
        })
        .context(&location)?;
        Ok(())
    }

    pub fn append(&mut self, status: i64, record: ManifestRecord) -> Result<()> {
        let ManifestRecord { mut file, partition, sequence_number, .. } = record;
        let (files, rows) = &mut self.counts[status as usize];
        *files += 1;
        *rows = rows.saturating_add(file.get(103).long().unwrap_or(0));
        if status != DELETED {
            self.min_sequence_number = self.min_sequence_number.min(sequence_number);
        }
        self.widen_ranges(&partition);
        file.set(102, partition::encode(&partition, &self.tuple)?);
        // Entries from version 1 have no content field.
        file.set(134, AvroValue::Long(file.get(134).long().unwrap_or(0)));
        self.out.append(&AvroValue::Record(vec![
            (0, AvroValue::Long(status)),
            (1, AvroValue::Long(record.snapshot_id)),
            (3, AvroValue::Long(sequence_number)),
            (4, AvroValue::Long(record.file_sequence_number)),
            (2, file),
        ]))
    }

    fn widen_ranges(&mut self, partition: &Struct) {
        for (range, value) in self.ranges.iter_mut().zip(partition.iter()) {
            match value {
                Some(Literal::Primitive(value)) if value.is_nan() => range.nan = true,
                Some(Literal::Primitive(value)) => {
                    if range.lower.as_ref().is_none_or(|lower| value < lower) {
                        range.lower = Some(value.clone());
                    }
                    if range.upper.as_ref().is_none_or(|upper| value > upper) {
                        range.upper = Some(value.clone());
                    }
                }
                _ => range.null = true,
            }
        }
    }

    /// The manifest's entry in the list, and its bytes.
    pub fn finish(self) -> Result<(ManifestFile, Bytes)> {
        let name = format!("{}-m0.avro", self.table.env.clock.uuid());
        let bytes = self.out.finish()?;
        let [existing, added, deleted] = self.counts;
        let listed = ManifestFile {
            manifest_path: self.table.recorded(&self.table.metadata_location(&name)),
            manifest_length: bytes.len() as i64,
            partition_spec_id: self.spec_id,
            content: self.content,
            sequence_number: self.commit.sequence_number,
            min_sequence_number: self.min_sequence_number,
            added_snapshot_id: self.commit.snapshot_id,
            added_files_count: Some(added.0),
            existing_files_count: Some(existing.0),
            deleted_files_count: Some(deleted.0),
            added_rows_count: Some(added.1),
            existing_rows_count: Some(existing.1),
            deleted_rows_count: Some(deleted.1),
            partitions: self.ranges.iter().map(ValueRange::summary).collect(),
            key_metadata: None,
            first_row_id: None,
        };
        Ok((listed, bytes))
    }
}

/// The values of one partition field in a manifest, by which engines skip it.
#[derive(Clone, Default)]
struct ValueRange {
    null: bool,
    nan: bool,
    lower: Option<PrimitiveLiteral>,
    upper: Option<PrimitiveLiteral>,
}

impl ValueRange {
    /// `None` for a range of UUIDs: engines order them differently, and would skip the wrong ones.
    fn summary(&self) -> Option<FieldSummary> {
        let is_uuid = matches!(self.lower, Some(PrimitiveLiteral::UInt128(_)));
        (!is_uuid || self.lower == self.upper).then(|| FieldSummary {
            contains_null: self.null,
            contains_nan: Some(self.nan),
            lower_bound: self.lower.as_ref().map(|value| bound_bytes(value).into()),
            upper_bound: self.upper.as_ref().map(|value| bound_bytes(value).into()),
        })
    }
}

fn counts(key_id: i32, counts: &HashMap<i32, u64>) -> AvroValue<'static> {
    pairs(key_id, counts, |count| AvroValue::number(Some(*count)))
}

fn bounds(key_id: i32, bounds: &HashMap<i32, Datum>) -> AvroValue<'static> {
    pairs(key_id, bounds, |bound| AvroValue::Bytes(bound_bytes(bound.literal()).into()))
}

/// Avro maps have only text keys, so Iceberg writes a list of pairs.
fn pairs<T>(
    key_id: i32,
    map: &HashMap<i32, T>,
    value: impl Fn(&T) -> AvroValue<'static>,
) -> AvroValue<'static> {
    let mut columns: Vec<_> = map.iter().collect();
    columns.sort_unstable_by_key(|(column, _)| **column);
    let pair = |(column, of): (&i32, &T)| {
        AvroValue::Record(vec![
            (key_id, AvroValue::Long((*column).into())),
            (key_id + 1, value(of)),
        ])
    };
    AvroValue::List(columns.into_iter().map(pair).collect())
}

fn schema(version: FormatVersion, spec: &PartitionSpec, tuple: &TupleType) -> Result<Json> {
    let pairs = |key_id: i32, of: &str| {
        let fields = vec![required(key_id, "key", "int"), required(key_id + 1, "value", of)];
        let pair = avro::record(&format!("k{key_id}_v{}", key_id + 1), fields);
        json!({"type": "array", "logicalType": "map", "items": pair})
    };
    let mut file = vec![
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", partition::avro_schema(spec, tuple)?),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
        optional(108, "column_sizes", pairs(117, "long")),
        optional(109, "value_counts", pairs(119, "long")),
        optional(110, "null_value_counts", pairs(121, "long")),
        optional(137, "nan_value_counts", pairs(138, "long")),
        optional(125, "lower_bounds", pairs(126, "bytes")),
        optional(128, "upper_bounds", pairs(129, "bytes")),
        optional(131, "key_metadata", "bytes"),
        optional(132, "split_offsets", avro::list(133, "long")),
        optional(135, "equality_ids", avro::list(136, "int")),
        optional(140, "sort_order_id", "int"),
        optional(143, "referenced_data_file", "string"),
    ];
    if version >= FormatVersion::V3 {
        file.push(optional(142, "first_row_id", "long"));
        file.push(optional(144, "content_offset", "long"));
        file.push(optional(145, "content_size_in_bytes", "long"));
    }
    let entry = vec![
        required(0, "status", "int"),
        optional(1, "snapshot_id", "long"),
        optional(3, "sequence_number", "long"),
        optional(4, "file_sequence_number", "long"),
        required(2, "data_file", avro::record("r2", file)),
    ];
    Ok(avro::record("manifest_entry", entry))
}
