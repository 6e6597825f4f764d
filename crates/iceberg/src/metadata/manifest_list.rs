//! A snapshot's list of manifests. The numbers are the specification's field ids.

use std::sync::Arc;

use bytes::Bytes;
use iceberg::spec::{FieldSummary, FormatVersion, ManifestContentType, ManifestFile, Snapshot};
use serde_json::Value as Json;

use tarnfs_base::error::{Context, ErrorKind, Result, bail, err};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::Location;
use tarnfs_catalog::is_tarnfs_snapshot;

use super::avro::{self, AvroValue, optional, required};
use super::paths;
use crate::IcebergTable;
use crate::write::summary;

memo_key!(pub(crate) ManifestListKey(&'a Location) => Vec<ManifestFile>);

/// A generous guess at a [`ManifestFile`] with its path and partition bounds.
const ENTRY_BYTES: usize = 512;

impl IcebergTable {
    /// The manifests of a snapshot. Their list stays in memory.
    pub fn manifests(&self, snapshot_id: i64) -> Result<Arc<Vec<ManifestFile>>> {
        let snapshot = self.snapshot(snapshot_id)?;
        let Some(location) = self.list_location(snapshot)? else {
            return self.read_list(snapshot).map(Arc::new);
        };
        self.env.memory.memo(&ManifestListKey(&location), || {
            let manifests = self.read_list(snapshot)?;
            let weight = manifests.len() * ENTRY_BYTES;
            Ok((manifests, weight))
        })
    }

    /// The manifests of a snapshot, for a walk through a table's history. Like
    /// [`IcebergTable::entries`], it keeps nothing in memory.
    pub fn read_list(&self, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
        let Some(location) = self.list_location(snapshot)? else {
            let paths: Vec<String> = serde_json::from_str(snapshot.manifest_list())?;
            return paths.iter().map(|path| self.unlisted(path)).collect();
        };
        paths::decode(&self.env, &location, |bytes| {
            let manifests = decode_list(&bytes).context(&location)?;
            self.check_whole(snapshot, &manifests).context(&location).map(|()| manifests)
        })
    }

    /// Early writers had no list, and named manifests in the metadata file. Its repair leaves them
    /// in the list's place, as a JSON array.
    fn list_location(&self, snapshot: &Snapshot) -> Result<Option<Location>> {
        let list = snapshot.manifest_list();
        (!list.starts_with('[')).then(|| self.resolve(list)).transpose()
    }

    /// A list that is cut between two Avro blocks is still valid Avro, so its count of files is
    /// compared with the snapshot's summary. Other writers' totals can be too high, so their list
    /// passes if it has what the parent's had, with this commit's own additions and removals.
    fn check_whole(&self, snapshot: &Snapshot, manifests: &[ManifestFile]) -> Result<()> {
        use ManifestContentType::{Data, Deletes};
        let stated = |key: String| summary::number::<u64>(snapshot, &key);
        for (content, kind, removed) in [(Data, "data", "deleted"), (Deletes, "delete", "removed")]
        {
            let added = stated(format!("added-{kind}-files")).unwrap_or(0);
            let total = stated(format!("total-{kind}-files")).unwrap_or(added);
            let Some(live) = live_files(manifests, content).filter(|live| *live < total) else {
                continue;
            };
            if !manifests.is_empty() && !is_tarnfs_snapshot(snapshot) {
                let own = manifests.iter().filter(|manifest| {
                    manifest.content == content
                        && manifest.added_snapshot_id == snapshot.snapshot_id()
                });
                let marked = own.filter_map(|manifest| manifest.deleted_files_count).map(u64::from);
                let removed =
                    stated(format!("{removed}-{kind}-files")).unwrap_or(0).max(marked.sum());
                let inherited = live_files(&self.parent_list(snapshot)?, content).unwrap_or(0);
                if live.saturating_add(removed) >= inherited.saturating_add(added) {
                    continue;
                }
            }
            bail!(Corrupt, "is cut short: it lists {live} of its snapshot's {total} {kind} files");
        }
        Ok(())
    }

    /// The manifests of a snapshot's parent, unchecked; none if it has expired or is damaged.
    fn parent_list(&self, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
        let parent = snapshot.parent_snapshot_id().and_then(|id| self.snapshot(id).ok());
        let Some(parent) = parent else { return Ok(Vec::new()) };
        let location = self.resolve(parent.manifest_list())?;
        match paths::decode(&self.env, &location, |bytes| decode_list(&bytes)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {
                Ok(Vec::new())
            }
            read => read,
        }
    }

    fn unlisted(&self, path: &str) -> Result<ManifestFile> {
        let spec_id = self.metadata().default_partition_spec_id();
        decode(&AvroValue::Record(vec![
            (500, AvroValue::borrowed(path)),
            (502, AvroValue::Long(spec_id.into())),
        ]))
    }

    pub(crate) fn keep_list(&self, location: &Location, manifests: Vec<ManifestFile>) {
        let weight = manifests.len() * ENTRY_BYTES;
        self.env.memory.insert(&ManifestListKey(location), Arc::new(manifests), weight);
    }

    pub(crate) fn encode_list(&self, of: &Snapshot, manifests: &[ManifestFile]) -> Result<Bytes> {
        let version = self.metadata().format_version();
        let parent = of.parent_snapshot_id().map_or("null".to_owned(), |id| id.to_string());
        let mut header = vec![
            ("snapshot-id", of.snapshot_id().to_string()),
            ("parent-snapshot-id", parent),
            ("sequence-number", of.sequence_number().to_string()),
            ("format-version", (version as u8).to_string()),
        ];
        header.extend(of.first_row_id().map(|id| ("first-row-id", id.to_string())));
        let marker = self.env.clock.uuid().into_bytes();
        let mut writer = avro::AvroFileWriter::new(&schema(version), &header, marker)?;
        manifests.iter().try_for_each(|manifest| writer.append(&encode(manifest)))?;
        writer.finish()
    }
}

/// How many files a manifest lists that it does not mark as deleted. A version 1 list may not say.
pub(crate) fn live_entries(listed: &ManifestFile) -> Option<u64> {
    Some(u64::from(listed.added_files_count?) + u64::from(listed.existing_files_count?))
}

/// The sum of [`live_entries`] over the manifests of one kind.
pub(crate) fn live_files(manifests: &[ManifestFile], content: ManifestContentType) -> Option<u64> {
    manifests.iter().filter(|manifest| manifest.content == content).map(live_entries).sum()
}

fn decode_list(bytes: &[u8]) -> Result<Vec<ManifestFile>> {
    let mut manifests = Vec::new();
    avro::read(bytes, None, |record| decode(&record).map(|manifest| manifests.push(manifest)))?;
    Ok(manifests)
}

fn decode(record: &AvroValue) -> Result<ManifestFile> {
    if record.get(519).bytes().is_some_and(|key| !key.is_empty()) {
        bail!(Unsupported, "names encrypted manifests, which tarnfs cannot read");
    }
    let summary = |field: &AvroValue| FieldSummary {
        contains_null: *field.get(509) != AvroValue::Boolean(false),
        contains_nan: if let AvroValue::Boolean(flag) = field.get(518) {
            Some(*flag)
        } else {
            None
        },
        lower_bound: field.get(510).bytes().map(|bytes| bytes.to_vec().into()),
        upper_bound: field.get(511).bytes().map(|bytes| bytes.to_vec().into()),
    };
    let partitions = record.get(507);
    let lacks = |field| err!(Corrupt, "has an entry with no {field}");
    Ok(ManifestFile {
        manifest_path: record.get(500).text().ok_or_else(|| lacks("manifest_path"))?.to_owned(),
        manifest_length: record.get(501).long().unwrap_or(0),
        partition_spec_id: record.get(502).long().ok_or_else(|| lacks("partition_spec_id"))?,
        content: ManifestContentType::try_from(record.get(517).long::<i32>().unwrap_or(0))?,
        sequence_number: record.get(515).long().unwrap_or(0),
        min_sequence_number: record.get(516).long().unwrap_or(0),
        added_snapshot_id: record.get(503).long().unwrap_or(-1),
        added_files_count: record.get(504).long(),
        existing_files_count: record.get(505).long(),
        deleted_files_count: record.get(506).long(),
        added_rows_count: record.get(512).long(),
        existing_rows_count: record.get(513).long(),
        deleted_rows_count: record.get(514).long(),
        partitions: (*partitions != AvroValue::Null)
            .then(|| partitions.items().iter().map(summary).collect()),
        key_metadata: None,
        first_row_id: record.get(520).long(),
    })
}

fn encode(manifest: &ManifestFile) -> AvroValue<'_> {
    fn summary(field: &FieldSummary) -> AvroValue<'_> {
        AvroValue::Record(vec![
            (509, AvroValue::Boolean(field.contains_null)),
            (518, field.contains_nan.map_or(AvroValue::Null, AvroValue::Boolean)),
            (510, field.lower_bound.as_ref().map_or(AvroValue::Null, AvroValue::borrowed)),
            (511, field.upper_bound.as_ref().map_or(AvroValue::Null, AvroValue::borrowed)),
        ])
    }
    let partitions = manifest.partitions.as_ref();
    AvroValue::Record(vec![
        (500, AvroValue::borrowed(&manifest.manifest_path)),
        (501, AvroValue::Long(manifest.manifest_length)),
        (502, AvroValue::Long(manifest.partition_spec_id.into())),
        (517, AvroValue::Long(manifest.content as i64)),
        (515, AvroValue::Long(manifest.sequence_number)),
        (516, AvroValue::Long(manifest.min_sequence_number)),
        (503, AvroValue::Long(manifest.added_snapshot_id)),
        (504, AvroValue::number(manifest.added_files_count)),
        (505, AvroValue::number(manifest.existing_files_count)),
        (506, AvroValue::number(manifest.deleted_files_count)),
        (512, AvroValue::number(manifest.added_rows_count)),
        (513, AvroValue::number(manifest.existing_rows_count)),
        (514, AvroValue::number(manifest.deleted_rows_count)),
        (
            507,
            partitions
                .map_or(AvroValue::Null, |all| AvroValue::List(all.iter().map(summary).collect())),
        ),
        (520, AvroValue::number(manifest.first_row_id)),
    ])
}

fn schema(version: FormatVersion) -> Json {
    let summary = vec![
        required(509, "contains_null", "boolean"),
        optional(518, "contains_nan", "boolean"),
        optional(510, "lower_bound", "bytes"),
        optional(511, "upper_bound", "bytes"),
    ];
    let mut fields = vec![
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        optional(507, "partitions", avro::list(508, avro::record("r508", summary))),
        optional(519, "key_metadata", "bytes"),
    ];
    if version >= FormatVersion::V3 {
        fields.push(optional(520, "first_row_id", "long"));
    }
    avro::record("manifest_file", fields)
}
