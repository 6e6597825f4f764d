//! Reading a manifest's entries. The numbers are the specification's field ids.

use std::collections::HashSet;
use std::sync::Arc;

use iceberg::spec::{
    DataContentType, DataFileFormat, Datum, Literal, ManifestFile, PrimitiveType, Struct,
};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::memory::memo_key;

use super::avro::{self, AvroValue};
use super::entry::DeleteScope;
use super::manifest_list::live_entries;
use super::partition::{self, TupleType};
use super::paths;
use crate::{FileEntry, IcebergTable};

memo_key!(pub(crate) ManifestKey(&'a str) => Manifest);

pub(crate) const EXISTING: i64 = 0;
pub(crate) const ADDED: i64 = 1;
pub(crate) const DELETED: i64 = 2;

/// The field id of `file_path` in a position delete file.
pub(crate) const PATH_FIELD: i32 = 2_147_483_546;

pub(crate) struct Manifest {
    /// Names everything that decided the entries.
    pub key: String,
    pub live: Vec<Arc<FileEntry>>,
    /// The partitions of the files that it marks as deleted.
    pub thinned: HashSet<Struct>,
}

impl Manifest {
    /// With the memory that it takes.
    fn weighed(self) -> (Self, usize) {
        let weight = self.live.iter().map(|entry| weight(entry)).sum();
        (self, weight)
    }
}

/// The entries that have a value at a place in their partition tuple.
pub(crate) struct OnePartition {
    pub place: usize,
    pub value: Literal,
}

impl OnePartition {
    fn has(&self, tuple: &Struct) -> bool {
        tuple.fields().get(self.place).is_some_and(|value| value.as_ref() == Some(&self.value))
    }
}

/// An entry, with everything that it inherits from the manifest list filled in.
pub(crate) struct ManifestRecord<'a> {
    pub snapshot_id: i64,
    pub sequence_number: i64,
    pub file_sequence_number: i64,
    pub partition: Struct,
    /// The `data_file` record.
    pub file: AvroValue<'a>,
}

impl IcebergTable {
    /// The live files of one manifest, whatever their format. It is for a walk through a table's
    /// history, which would fill memory with manifests that nobody asks for again, so it keeps none.
    pub fn entries(&self, listed: &ManifestFile) -> Result<Vec<Arc<FileEntry>>> {
        match self.env.memory.peek(&ManifestKey(&self.manifest_key(listed)?)) {
            Some(known) => Ok(known.live.clone()),
            None => Ok(self.read_manifest(listed, None)?.live),
        }
    }

    /// Every file that a manifest names, including those that it marks as deleted. None is kept in memory.
    pub(crate) fn entries_with_removed(
        &self,
        listed: &ManifestFile,
    ) -> Result<Vec<Arc<FileEntry>>> {
        let (spec_id, key_types) = (listed.partition_spec_id, self.key_types());
        let tuple = self.tuple_type(self.spec(spec_id)?);
        paths::decode(&self.env, &self.resolve(&listed.manifest_path)?, |bytes| {
            let mut entries = Vec::new();
            let keep = |_, record: ManifestRecord| {
                entries.push(Arc::new(self.entry(spec_id, record, &key_types)?));
                Ok(())
            };
            read_entries(listed, &bytes, &tuple, None, keep).context(&listed.manifest_path)?;
            Ok(entries)
        })
    }

    /// A manifest, which stays in memory for the next snapshot that lists it.
    pub(crate) fn manifest(&self, listed: &ManifestFile) -> Result<Arc<Manifest>> {
        let read = || self.read_manifest(listed, None).map(Manifest::weighed);
        self.env.memory.memo(&ManifestKey(&self.manifest_key(listed)?), read)
    }

    /// Spares the next reader a manifest that was just written.
    pub(crate) fn keep_manifest(&self, listed: &ManifestFile, bytes: &[u8]) -> Result<()> {
        let (manifest, weight) = self.parse(listed, bytes, None)?.weighed();
        let key = manifest.key.clone();
        self.env.memory.insert(&ManifestKey(&key), Arc::new(manifest), weight);
        Ok(())
    }

    /// A manifest, or `only` a part of it, that is not kept in memory.
    pub(crate) fn read_manifest(
        &self,
        listed: &ManifestFile,
        only: Option<&OnePartition>,
    ) -> Result<Manifest> {
        let location = self.resolve(&listed.manifest_path)?;
        paths::decode(&self.env, &location, |bytes| self.parse(listed, &bytes, only))
    }

    pub(crate) fn manifest_key(&self, listed: &ManifestFile) -> Result<String> {
        let tuple = self.tuple_type(self.spec(listed.partition_spec_id)?);
        let inherited = (listed.manifest_length, listed.sequence_number, listed.first_row_id);
        let (root, path, key) = (&self.root, &listed.manifest_path, self.key_types());
        let facts = format!("{root}\0{path}\0{inherited:?}{tuple:?}{key:?}");
        Ok(format!("manifest\0{:x}", xxh3_128(facts.as_bytes())))
    }

    /// The key columns whose bounds can be trusted. Engines disagree on the order of UUIDs.
    fn key_types(&self) -> Vec<(i32, &PrimitiveType)> {
        let schema = self.metadata().current_schema();
        let typed = |id| Some((id, schema.field_by_id(id)?.field_type.as_primitive_type()?));
        let mut key: Vec<_> = schema.identifier_field_ids().filter_map(typed).collect();
        key.retain(|(_, of)| **of != PrimitiveType::Uuid);
        key.sort_unstable_by_key(|(id, _)| *id);
        key
    }

    fn parse(
        &self,
        listed: &ManifestFile,
        bytes: &[u8],
        only: Option<&OnePartition>,
    ) -> Result<Manifest> {
        let tuple = self.tuple_type(self.spec(listed.partition_spec_id)?);
        let key_types = self.key_types();
        let (mut live, mut thinned) = (Vec::new(), HashSet::new());
        let keep = |status, record: ManifestRecord| {
            match status {
                DELETED => _ = thinned.insert(record.partition),
                _ => {
                    live.push(Arc::new(self.entry(listed.partition_spec_id, record, &key_types)?))
                }
            }
            Ok(())
        };
        read_entries(listed, bytes, &tuple, only, keep).context(&listed.manifest_path)?;
        Ok(Manifest { key: self.manifest_key(listed)?, live, thinned })
    }

    fn entry(
        &self,
        spec_id: i32,
        record: ManifestRecord,
        key: &[(i32, &PrimitiveType)],
    ) -> Result<FileEntry> {
        let file = &record.file;
        let lacks = |field| err!(Corrupt, "has an entry with no valid {field}");
        let path = file.get(100).text().ok_or_else(|| lacks("file_path"))?;
        if file.get(131).bytes().is_some_and(|key| !key.is_empty()) {
            bail!(Unsupported, "{path} is encrypted, which tarnfs cannot read");
        }
        let format = file.get(101).text().ok_or_else(|| lacks("file_format"))?;
        let Ok(format) = format.parse() else {
            bail!(
                Unsupported,
                "{path} is in the format {format}, and tarnfs reads only Parquet, ORC and Avro"
            );
        };
        let mut entry = FileEntry {
            path: path.to_owned(),
            location: self.resolve(path)?,
            table_id: self.metadata().uuid().as_u128(),
            content: DataContentType::try_from(file.get(134).long::<i32>().unwrap_or(0))?,
            format,
            spec_id,
            sequence_number: record.sequence_number,
            file_sequence_number: record.file_sequence_number,
            rows: file.get(103).long().ok_or_else(|| lacks("record_count"))?,
            size: file.get(104).long().ok_or_else(|| lacks("file_size_in_bytes"))?,
            first_row_id: file.get(142).long(),
            sort_order_id: file.get(140).long(),
            key_bounds: key.iter().filter_map(|(id, of)| key_bounds(file, *id, of)).collect(),
            partition: record.partition,
            reach: None,
        };
        if entry.content != DataContentType::Data {
            entry.reach = Some(Box::new(reach(file, &entry)?));
        }
        Ok(entry)
    }
}

/// Calls `each` with every entry, or `only` those of one partition, and its status.
pub(crate) fn read_entries(
    listed: &ManifestFile,
    bytes: &[u8],
    tuple: &TupleType,
    only: Option<&OnePartition>,
    mut each: impl FnMut(i64, ManifestRecord) -> Result<()>,
) -> Result<()> {
    let mut next_row_id = listed.first_row_id;
    let mut live = 0u64;
    let is_wanted = |partition: &Struct| only.is_none_or(|only| only.has(partition));
    // A partition that cannot be decoded fails below.
    let test = |stored: &AvroValue| partition::decode(stored, tuple).is_ok_and(|it| is_wanted(&it));
    avro::read(bytes, only.map(|_| (102, &test as _)), |mut entry| {
        let mut file = entry.take(2);
        let partition = partition::decode(file.get(102), tuple)?;
        let status = entry
            .get(0)
            .long::<i64>()
            .ok_or_else(|| err!(Corrupt, "has an entry with no status"))?;
        if !(EXISTING..=DELETED).contains(&status) {
            bail!(Corrupt, "has an entry with the status {status}");
        }
        if let Some(next) = &mut next_row_id
            && status != DELETED
            && *file.get(142) == AvroValue::Null
        {
            file.set(142, AvroValue::number(Some(*next)));
            *next = next.saturating_add(file.get(103).long().unwrap_or(0));
        }
        live += u64::from(status != DELETED);
        if !is_wanted(&partition) {
            return Ok(());
        }
        let sequence_number = entry.get(3).long().unwrap_or(listed.sequence_number);
        let own = if status == ADDED { listed.sequence_number } else { sequence_number };
        each(
            status,
            ManifestRecord {
                snapshot_id: entry.get(1).long().unwrap_or(listed.added_snapshot_id),
                sequence_number,
                file_sequence_number: entry.get(4).long().unwrap_or(own),
                partition,
                file,
            },
        )
    })?;
    // A file cut between two blocks is still valid Avro. Recorded lengths and counts can each be
    // wrong, so it takes both to show a cut, unless the file is empty or has no counts.
    let promised = live_entries(listed);
    let is_short = (bytes.len() as i64) < listed.manifest_length;
    if promised.map_or(is_short, |promised| live < promised && (is_short || live == 0)) {
        let (found, recorded) = (bytes.len(), listed.manifest_length);
        bail!(Corrupt, "is cut short: it has {live} live entries, in {found} of {recorded} bytes");
    }
    Ok(())
}

/// One column's value in a statistic, which is a list of pairs of field id and value.
fn statistic<'a>(file: &'a AvroValue, statistic: i32, field_id: i32) -> Option<&'a AvroValue<'a>> {
    file.get(statistic).items().iter().find_map(|pair| match pair.fields() {
        [(_, key), (_, value)] if key.long() == Some(field_id) => Some(value),
        _ => None,
    })
}

fn key_bounds(file: &AvroValue, id: i32, of: &PrimitiveType) -> Option<(i32, Datum, Datum)> {
    // Bounds leave nulls out, and an equality delete of null matches null.
    if statistic(file, 110, id).is_some_and(|nulls| *nulls != AvroValue::Long(0)) {
        return None;
    }
    let bound =
        |which| Datum::try_from_bytes(statistic(file, which, id)?.bytes()?, of.clone()).ok();
    Some((id, bound(125)?, bound(128)?))
}

fn reach(file: &AvroValue, entry: &FileEntry) -> Result<DeleteScope> {
    let path_bound = |which| Some(statistic(file, which, PATH_FIELD)?.text()?.to_owned());
    let mut path_bounds = path_bound(125).zip(path_bound(128));
    let only = path_bounds.take_if(|(lower, upper)| lower == upper).map(|(path, _)| path);
    let by_position = entry.content == DataContentType::PositionDeletes;
    let data_file = file.get(143).text().map(str::to_owned).or(only).filter(|_| by_position);
    let is_vector = entry.format == DataFileFormat::Puffin;
    let blob = file.get(144).long().zip(file.get(145).long()).filter(|_| is_vector);
    if is_vector && (blob.is_none() || data_file.is_none()) {
        bail!(Corrupt, "the deletion vector in {} has no offset or no data file", entry.path);
    }
    let mut equality_ids: Vec<_> =
        file.get(135).items().iter().filter_map(AvroValue::long).collect();
    equality_ids.sort_unstable();
    if !by_position && equality_ids.is_empty() {
        bail!(Corrupt, "the equality delete file {} names no columns", entry.path);
    }
    let offset = blob.map_or(0, |(offset, _)| offset);
    let digest = xxh3_128_with_seed(entry.location.as_str().as_bytes(), offset);
    Ok(DeleteScope { data_file, path_bounds, equality_ids, blob, digest })
}

fn weight(entry: &FileEntry) -> usize {
    let paths = if entry.reach.is_some() { 4 } else { 2 };
    size_of::<FileEntry>()
        + paths * entry.path.len()
        + size_of_val(entry.partition.fields())
        + size_of_val(&entry.key_bounds[..])
}
