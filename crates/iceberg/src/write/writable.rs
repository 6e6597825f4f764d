//! Iceberg's side of the write seam.
//!
//! A table file is a data file with its delete files. A [`Change`] becomes manifest entries, with
//! position deletes or deletion vectors for its dead rows, in one new snapshot.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use iceberg::TableUpdate;
use iceberg::spec::{Datum, FormatVersion, Schema, SchemaRef, Struct, Transform};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, contain_bug, err};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::NewFile;
use tarnfs_table::{
    Change, CommitOutcome, RememberedDeletes, Slice, Snapshot, TableDefinition, TableFile,
    Transaction, Writable, WriteBase, WriteMode, WriteRules, compression, key_ids,
};

use super::summary;
use crate::head::IcebergTransaction;
use crate::read::history::iceberg_id;
use crate::read::layout::transform_level;
use crate::{IcebergTable, LiveFile, SnapshotUpdate, TableHead};

/// Orphan cleanup sets this property anew before it deletes anything.
pub const LAST_ORPHAN_SWEEP: &str = "tarnfs.last-orphan-sweep";

impl Writable for TableHead {
    fn last_seen(&self) -> Arc<dyn WriteBase> {
        self.table()
    }

    fn latest(&self) -> Result<Arc<dyn WriteBase>> {
        Ok(self.refresh()?)
    }

    fn begin(&self) -> Result<Box<dyn Transaction + '_>> {
        Ok(Box::new(self.take_turn()?))
    }
}

impl Transaction for IcebergTransaction<'_> {
    fn base(&self) -> Arc<dyn WriteBase> {
        self.base.clone()
    }

    fn commit(self: Box<Self>, change: Change) -> Result<CommitOutcome<String>> {
        let updates = contain_bug(|| self.base.stage_change(change))?;
        let Some(id) = crate::head::added_snapshots(&updates).next() else {
            bail!(Internal, "a commit has no snapshot");
        };
        Ok(self.send(&updates)?.map(|()| id.to_string()))
    }
}

impl IcebergTable {
    fn stage_change(&self, change: Change) -> Result<Vec<TableUpdate>> {
        let files = self.files(None)?;
        let leaving: HashSet<_> = change.removed.iter().collect();
        let removed = files.data.iter().map(|file| &file.entry);
        let removed = removed.filter(|entry| leaving.contains(&entry.location));
        let schema = change.schema.as_ref().unwrap_or(self.metadata().current_schema());
        let mut update = SnapshotUpdate {
            // Compacted rows keep the number of the version that was read, so that another
            // engine's later equality deletes still apply to them.
            added: self.new_entries(
                change.added.iter().map(Arc::as_ref),
                schema,
                change.compacts,
            )?,
            removed: removed.cloned().collect(),
            rewrite: change.compacts.is_some(),
            schema: change.schema.as_deref().cloned(),
            counts: Some(change.counts),
            sources: change.sources,
            remembered_deletes: change.remembered_deletes,
            ..SnapshotUpdate::default()
        };
        if update.removed.len() < leaving.len() {
            bail!(Internal, "a file that this commit removes is not in the table");
        }
        self.write_deletes(change.dead, &mut update)?;
        self.stage(update)
    }
}

impl WriteBase for IcebergTable {
    fn env(&self) -> &Arc<Env> {
        &self.env
    }

    fn version_id(&self) -> String {
        self.version.location.to_string()
    }

    fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    fn definition(&self) -> Result<TableDefinition> {
        Ok(TableDefinition::of_iceberg(self.metadata()))
    }

    /// The defaults of Iceberg's own properties are Iceberg's.
    fn rules(&self) -> Result<Arc<WriteRules>> {
        let metadata = self.metadata();
        let (text, read) =
            (|key| metadata.properties().get(key), Properties::new(&self.description.properties));
        let target_file_bytes = read.at_least(1, "write.target-file-size-bytes")?;
        let retention_ms = read.at_least(0, "history.expire.max-snapshot-age-ms")?;
        Ok(Arc::new(WriteRules {
            table_id: format!("{} {:?}", metadata.uuid(), text("schema.name-mapping.default")),
            schema: metadata.current_schema().clone(),
            key: key_ids(metadata.current_schema()),
            last_column_id: metadata.last_column_id(),
            partition_spec: metadata.default_partition_spec().clone(),
            sort_order: metadata.default_sort_order().clone(),
            has_row_lineage: metadata.format_version() >= FormatVersion::V3,
            has_change_feed: false,
            write_mode: WriteMode::read(&read)?,
            target_file_bytes: target_file_bytes.unwrap_or(512 << 20),
            compression: compression(&read)?,
            retention: retention_ms.map_or(Duration::from_hours(5 * 24), Duration::from_millis),
            epoch: format!("{} {:?}", metadata.format_version(), text(LAST_ORPHAN_SWEEP)),
        }))
    }

    fn has_type_promotion(&self) -> bool {
        true
    }

    fn sequence_number(&self) -> i64 {
        let current = self.metadata().current_snapshot();
        current.map_or(0, |snapshot| snapshot.sequence_number())
    }

    fn live_files(&self) -> Result<Vec<Arc<dyn TableFile>>> {
        Ok(self.files(None)?.data.iter().map(|file| file.clone() as _).collect())
    }

    fn clean_file_count(&self) -> Option<usize> {
        let Some(current) = self.metadata().current_snapshot() else { return Some(0) };
        let has_no_deletes = summary::number(current, "total-delete-files") == Some(0);
        summary::number(current, "total-data-files").filter(|_| has_no_deletes)
    }

    fn partition_levels(&self, file: &dyn TableFile) -> Result<Vec<(String, Option<String>)>> {
        let (spec_id, partition) = file.partition();
        self.levels_of(spec_id, partition)
    }

    fn transform_levels(&self, schema: &Schema) -> Vec<String> {
        let fields = self.metadata().partition_specs_iter().flat_map(|spec| spec.fields());
        let transformed = fields.filter(|field| field.transform != Transform::Identity);
        transformed.map(|field| transform_level(field, schema)).collect()
    }

    fn remembered_deletes(&self) -> Result<RememberedDeletes> {
        self.remembered_at(None)
    }

    fn remembered_deletes_at(&self, snapshot: &Snapshot) -> Result<RememberedDeletes> {
        self.remembered_at(Some(iceberg_id(snapshot)?))
    }

    fn new_file(&self, partition: &Struct, _: &SchemaRef) -> Result<NewFile> {
        let levels = self.partition_path(self.metadata().default_partition_spec(), partition);
        Ok(NewFile { location: self.hot_location(&levels, &self.new_file_name())?, form: None })
    }

    fn new_cold_file(&self, partition: &Struct) -> Result<Option<NewFile>> {
        Ok(self.cold_location(partition)?.map(|location| NewFile { location, form: None }))
    }

    fn files_to_tier(&self) -> Result<Vec<Arc<dyn TableFile>>> {
        Ok(self.misplaced_files()?.into_iter().map(|file| file as _).collect())
    }

    fn sync(&self) -> Result<()> {
        self.pointer.sync().map_err(|error| {
            err!(OutcomeUnknown, "the commit has landed, but may not be durable: {error}")
        })
    }
}

impl TableFile for LiveFile {
    fn slice(&self) -> &Arc<Slice> {
        &self.slice
    }

    fn location(&self) -> &Location {
        &self.entry.location
    }

    fn bytes(&self) -> u64 {
        self.entry.size
    }

    fn rows(&self) -> u64 {
        self.entry.rows
    }

    /// Another engine's delete file may serve several data files, and counts in full for each.
    fn most_dead_rows(&self) -> u64 {
        let exact = self.slice.dead.as_ref().and_then(|dead| dead.count());
        exact.unwrap_or_else(|| self.deletes.iter().fold(0, |sum, it| it.rows.saturating_add(sum)))
    }

    fn partition(&self) -> (i32, &Struct) {
        (self.entry.spec_id, &self.entry.partition)
    }

    fn sequence_number(&self) -> i64 {
        self.entry.sequence_number
    }

    fn key_bounds(&self, field_id: i32) -> Option<(&Datum, &Datum)> {
        self.entry.bounds(field_id)
    }

    fn sort_order_id(&self) -> Option<i64> {
        self.entry.sort_order_id.map(i64::from)
    }

    fn first_row_id(&self) -> Option<i64> {
        self.entry.first_row_id
    }
}
