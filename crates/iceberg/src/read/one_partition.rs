//! The files of one partition of a large snapshot, found without reading all its manifests.
//!
//! The manifest list gives the range of partition values in each manifest. Only the manifests whose
//! range has the value are read, and only that partition's entries are kept. Once such reading has
//! cost as much as reading every manifest would, the snapshot is read whole.

use std::sync::Arc;

use iceberg::spec::{Datum, ManifestContentType, ManifestFile, PartitionField, PrimitiveType};
use parking_lot::Mutex;
use uuid::Uuid;

use tarnfs_base::error::Result;
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::Location;
use tarnfs_table::{Contents, parse_level};

use super::files::FILE_BYTES;
use super::layout::{SnapshotLayout, position};
use crate::IcebergTable;
use crate::metadata::manifest::OnePartition;
use crate::metadata::manifest_list::{live_entries, live_files};
use crate::metadata::partition::unspell;

// The table's root and id, its current schema, a snapshot, a layout and the partition's value.
memo_key!(PartitionKey(&'a Location, Uuid, i32, i64, u128, &'a Datum) => Option<Arc<Contents>>);

/// A snapshot with fewer data files than this is read whole in a few milliseconds.
const MANY_FILES: u64 = 2000;

/// A manifest to read, with the partition to keep of it unless all of it is kept.
type ChosenManifest = (ManifestFile, Option<OnePartition>);

/// How many manifest entries have been gone through for single partitions.
#[derive(Default)]
pub(crate) struct SkimmedEntries(Mutex<u64>);

impl SkimmedEntries {
    /// Counts some more, unless that would pass a limit.
    fn allow(&self, more: u64, limit: u64) -> bool {
        let mut so_far = self.0.lock();
        let is_allowed = so_far.saturating_add(more) < limit;
        *so_far += if is_allowed { more } else { 0 };
        is_allowed
    }
}

impl IcebergTable {
    /// The slices beneath a top-level partition directory; `None` if the snapshot is best read whole.
    pub(crate) fn one_partition(
        &self,
        snapshot_id: i64,
        layout: &SnapshotLayout,
        directory: &str,
    ) -> Result<Option<Arc<Contents>>> {
        let Some((field, value)) = self.value_of(layout, directory) else { return Ok(None) };
        let (table, schema) = (self.metadata().uuid(), self.metadata().current_schema_id());
        let key = PartitionKey(&self.root, table, schema, snapshot_id, layout.id, &value);
        let contents = self.env.memory.memo(&key, || {
            let Some(chosen) = self.choose_manifests(snapshot_id, field, &value)? else {
                return Ok((None, 0));
            };
            let manifests = self.env.parallel_io(chosen, |(listed, partition)| {
                let manifest = match &partition {
                    Some(partition) => self.read_manifest(&listed, Some(partition))?.into(),
                    None => self.manifest(&listed)?,
                };
                Ok((listed, manifest))
            })?;
            let files = self.pair_all(Some(snapshot_id), layout, manifests, None)?;
            Ok((Some(files.contents.clone()), (files.data.len() + 1) * FILE_BYTES))
        })?;
        Ok(Arc::unwrap_or_clone(contents))
    }

    /// The manifests of delete files are read whole, since a delete that names its data file applies
    /// whatever partition it is listed under.
    fn choose_manifests(
        &self,
        snapshot_id: i64,
        field: &PartitionField,
        value: &Datum,
    ) -> Result<Option<Vec<ChosenManifest>>> {
        let listed = self.manifests(snapshot_id)?;
        let of_data = |listed: &ManifestFile| listed.content == ManifestContentType::Data;
        // Without counts, nothing says that the snapshot is large.
        let total = live_files(&listed, ManifestContentType::Data).unwrap_or(0);
        let (mut chosen, mut entries) = (Vec::new(), 0);
        for listed in listed.iter() {
            let place = position(self.spec(listed.partition_spec_id)?, field);
            match place.filter(|_| of_data(listed)) {
                Some(place) if may_hold(listed, place, value) => {
                    entries += live_entries(listed).unwrap_or(0);
                    let partition = OnePartition { place, value: value.clone().into() };
                    chosen.push((listed.clone(), Some(partition)));
                }
                Some(_) => {}
                None => chosen.push((listed.clone(), None)),
            }
        }
        Ok((total >= MANY_FILES && self.skimmed.allow(entries, total)).then_some(chosen))
    }

    /// The field that a top-level directory belongs to, and the one value that it stands for.
    fn value_of<'l>(
        &self,
        layout: &'l SnapshotLayout,
        directory: &str,
    ) -> Option<(&'l PartitionField, Datum)> {
        let mut levels = layout.levels.iter().zip(&layout.fields);
        let (level, field) = levels.find(|(level, _)| level.is_directory())?;
        let (name, text) = parse_level(directory)?;
        let (of, text) = self.result_type(field).zip(text).filter(|_| name == level.name)?;
        // No number or date has a dot, so `dt=2025-01-15.csv` is no directory. It is a form of the
        // one before the dot, which is asked for next.
        let text = if of == PrimitiveType::String { &text } else { text.split('.').next()? };
        Some((field, unspell(field.transform, &of, text)?))
    }
}

/// False only if the manifest list has both bounds of a partition field, and the value is outside them.
fn may_hold(listed: &ManifestFile, place: usize, value: &Datum) -> bool {
    let is_outside = || {
        let summary = listed.partitions.as_ref()?.get(place)?;
        let [lower, upper] = [&summary.lower_bound, &summary.upper_bound]
            .map(|bound| Datum::try_from_bytes(bound.as_ref()?, value.data_type().clone()).ok());
        let (lower, upper) = lower.zip(upper).filter(|(lower, upper)| lower <= upper)?;
        Some(*value < lower || *value > upper)
    };
    is_outside() != Some(true)
}
