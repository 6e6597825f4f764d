//! Choosing the manifests that a commit rewrites, and writing them.
//!
//! A commit writes one manifest for each kind of file and spec that it touches. That manifest also
//! takes over any older one that loses a file, and the small ones once they pile up. Merging only
//! what is not much larger than the result keeps sizes geometric, so a table has a logarithmic
//! number of manifests and each entry is copied a logarithmic number of times.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use iceberg::spec::{DataContentType, ManifestContentType, ManifestFile};

use tarnfs_base::error::Result;

use super::manifest_writer::{ManifestWriter, Removed, SnapshotIds};
use crate::metadata::manifest::Manifest;
use crate::{AddedFile, IcebergTable, SnapshotUpdate};

/// Removing one file rewrites its whole manifest, and finding one partition goes through the whole
/// of each manifest that has it. So this bounds what those cost.
const MAX_ENTRIES: usize = 1024;
/// Reading a snapshot from a cold cache costs a request a manifest.
const PILE: usize = 8;

/// What goes into one new manifest.
#[derive(Default)]
struct PlannedManifest<'a> {
    added: &'a [&'a AddedFile],
    absorbed: Vec<&'a ManifestFile>,
    entries: usize,
}

#[derive(Default)]
struct ManifestGroup<'a> {
    added: Vec<&'a AddedFile>,
    /// Manifests that must be rewritten, and those that may stay, with their live entries.
    stale: Vec<(&'a ManifestFile, usize)>,
    intact: Vec<(&'a ManifestFile, usize)>,
}

/// The manifests of a new snapshot.
pub(crate) struct Manifests {
    pub written: Vec<(ManifestFile, Bytes)>,
    pub kept: Vec<ManifestFile>,
}

impl IcebergTable {
    pub(crate) fn write_manifests(
        &self,
        commit: SnapshotIds,
        older: &[(ManifestFile, Arc<Manifest>)],
        update: &SnapshotUpdate,
        removed: &Removed,
    ) -> Result<Manifests> {
        let mut groups = group(older, update, removed);
        let setting = self.metadata().properties().get("commit.manifest-merge.enabled");
        if setting.is_none_or(|setting| !setting.eq_ignore_ascii_case("false")) {
            groups.values_mut().for_each(ManifestGroup::merge_pile);
        }
        let batches = groups
            .iter()
            .flat_map(|(kind, group)| group.batches().into_iter().map(move |batch| (*kind, batch)));
        let write = |((deletes, spec_id), batch): ((bool, i32), PlannedManifest)| {
            let content =
                if deletes { ManifestContentType::Deletes } else { ManifestContentType::Data };
            let mut writer = ManifestWriter::new(self, commit, spec_id, content)?;
            batch.added.iter().try_for_each(|file| writer.add(file))?;
            batch.absorbed.iter().try_for_each(|manifest| {
                writer.absorb(manifest, removed, !update.records_no_removal)
            })?;
            writer.finish()
        };
        let written = self.env.parallel(batches.collect(), write)?;
        let kept = groups.values().flat_map(|group| &group.intact);
        Ok(Manifests { written, kept: kept.map(|(listed, _)| (*listed).clone()).collect() })
    }
}

/// Groups by whether the files are deletes, and by spec: a manifest holds one of each.
fn group<'a>(
    older: &'a [(ManifestFile, Arc<Manifest>)],
    update: &'a SnapshotUpdate,
    removed: &Removed,
) -> BTreeMap<(bool, i32), ManifestGroup<'a>> {
    let mut groups: BTreeMap<_, ManifestGroup> = BTreeMap::new();
    for new in &update.added {
        let deletes = new.file.content_type() != DataContentType::Data;
        groups.entry((deletes, new.spec_id)).or_default().added.push(new);
    }
    for (listed, manifest) in older.iter().filter(|(_, manifest)| !manifest.live.is_empty()) {
        let deletes = listed.content == ManifestContentType::Deletes;
        let group = groups.entry((deletes, listed.partition_spec_id)).or_default();
        let loses = !removed.is_empty()
            && manifest.live.iter().any(|entry| removed.contains(&entry.identity()));
        let has_traces = update.records_no_removal && !manifest.thinned.is_empty();
        let list = if loses || has_traces || !is_counted(listed) {
            &mut group.stale
        } else {
            &mut group.intact
        };
        list.push((listed, manifest.live.len()));
    }
    groups
}

/// Version 1 lists may leave out the counts that later versions require.
fn is_counted(listed: &ManifestFile) -> bool {
    let files = [listed.added_files_count, listed.existing_files_count, listed.deleted_files_count];
    let rows = [listed.added_rows_count, listed.existing_rows_count, listed.deleted_rows_count];
    !files.contains(&None) && !rows.contains(&None)
}

impl<'a> ManifestGroup<'a> {
    fn merge_pile(&mut self) {
        self.intact.sort_by_key(|(_, entries)| std::cmp::Reverse(*entries));
        let small = |entries: usize| entries < MAX_ENTRIES / 2;
        if self.intact.iter().filter(|(_, entries)| small(*entries)).count() < PILE {
            return;
        }
        let mut merged = self.added.len();
        let mut taken = 0;
        while let Some(next) =
            self.intact.pop_if(|(_, entries)| small(*entries) && (taken < 2 || *entries <= merged))
        {
            merged += next.1;
            taken += 1;
            self.stale.push(next);
        }
    }

    fn batches(&'a self) -> Vec<PlannedManifest<'a>> {
        let of_added =
            |added: &'a [_]| PlannedManifest { added, absorbed: Vec::new(), entries: added.len() };
        let mut batches: Vec<_> = self.added.chunks(MAX_ENTRIES).map(of_added).collect();
        for (listed, entries) in &self.stale {
            if batches.last().is_none_or(|last| last.entries + entries > MAX_ENTRIES) {
                batches.push(PlannedManifest::default());
            }
            if let Some(last) = batches.last_mut() {
                last.absorbed.push(listed);
                last.entries += entries;
            }
        }
        batches
    }
}
