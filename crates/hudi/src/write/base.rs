//! A version of a Hudi table, as the planner sees it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use iceberg::spec::{PartitionSpec, Schema, SchemaRef, Struct};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{NewFile, narrowing_checks};
use tarnfs_table::policy::{MIN_SNAPSHOTS, MaintenancePolicy, TARGET_FILE_BYTES};
use tarnfs_table::{
    DropSource, Grouping, RememberedDeletes, RowCheck, Snapshot, TableDefinition, TableFile,
    WRITE_MODE, WriteBase, WriteMode, WriteRules, compression,
};

use super::keys::{BUCKET_DIGITS, KeyGenerator};
use crate::{HudiTable, archive};

/// Where Hudi tables differ from others unless their properties say. Hudi's own readers list the
/// whole timeline for each query, and the older ones read Zstandard only with a native library.
const DEFAULTS: [(&str, &str); 4] = [
    (TARGET_FILE_BYTES, "125829120"),
    (MIN_SNAPSHOTS, "10"),
    ("tarnfs.max-snapshots", "1000"),
    ("write.parquet.compression-codec", "snappy"),
];

struct HudiGrouping {
    keys: Arc<KeyGenerator>,
    is_key_per_partition: bool,
    /// The id of each live bucket's group, by its partition and its number.
    buckets: HashMap<Arc<str>, HashMap<u32, Arc<str>>>,
}

impl HudiTable {
    fn settings(&self) -> HashMap<String, String> {
        let mode = if self.config.is_merge_on_read() {
            WriteMode::MergeOnRead
        } else {
            WriteMode::CopyOnWrite
        };
        let defaults = DEFAULTS.into_iter().chain([(WRITE_MODE, mode.name())]);
        defaults
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .chain(self.description.properties.clone())
            .collect()
    }
}

impl WriteBase for HudiTable {
    fn env(&self) -> &Arc<Env> {
        &self.env
    }

    fn version_id(&self) -> String {
        format!("{:x} {}", self.fingerprint, self.last_decision.number)
    }

    fn rules(&self) -> Result<Arc<WriteRules>> {
        let (settings, policy) = (self.settings(), self.policy()?);
        let TableDefinition { schema, key, last_column_id, partition_spec, sort_order, .. } =
            self.definition()?;
        Ok(Arc::new(WriteRules {
            table_id: format!("{} {:?}", self.config.has_key_per_partition(), self.writer()?.keys),
            schema,
            key,
            last_column_id,
            partition_spec,
            sort_order,
            has_row_lineage: false,
            has_change_feed: false,
            write_mode: WriteMode::read(&Properties::new(&settings))?,
            target_file_bytes: policy.target_bytes,
            compression: compression(&Properties::new(&settings))?,
            retention: policy.max_age,
            // No file is written before the turn in which it is committed.
            epoch: String::new(),
        }))
    }

    /// The grouping places rows, so there is no partition spec.
    fn definition(&self) -> Result<TableDefinition> {
        let schema = self.writer()?.columns.declared.clone();
        let key =
            self.description.key.iter().filter_map(|name| schema.field_id_by_name(name)).collect();
        TableDefinition::of_properties(
            schema,
            key,
            Arc::new(PartitionSpec::unpartition_spec()),
            &self.description.properties,
        )
    }

    fn policy(&self) -> Result<MaintenancePolicy> {
        MaintenancePolicy::read(&self.settings())
    }

    fn checks(&self, schema: &SchemaRef) -> Result<Vec<RowCheck>> {
        let writer = self.writer()?;
        let columns = writer.columns.rewritten_as(schema)?;
        let mut checks = narrowing_checks(
            columns
                .arrow
                .fields()
                .iter()
                .map(|field| (field.name().clone(), field.data_type().clone())),
        );
        checks.extend(writer.keys.checks().into_iter().filter(|check| !check.columns.is_empty()));
        Ok(checks)
    }

    fn grouping(&self) -> Result<Option<Arc<dyn Grouping>>> {
        let (keys, mut buckets) = (self.writer()?.keys.clone(), HashMap::<_, HashMap<_, _>>::new());
        if keys.has_buckets() {
            for id in self.live_groups()?.groups.iter().map(|group| &group.id) {
                let number = id.id.get(..BUCKET_DIGITS).and_then(|digits| digits.parse().ok());
                let number = number
                    .ok_or_else(|| err!(ReadOnly, "the file group {} is not a bucket", id.id))?;
                buckets.entry(id.partition.clone()).or_default().insert(number, id.id.clone());
            }
        }
        Ok(Some(Arc::new(HudiGrouping {
            keys,
            is_key_per_partition: self.config.has_key_per_partition(),
            buckets,
        })))
    }

    /// Spark archives all but a few dozen commits, so the archive is searched too.
    fn find_expired_drop(&self, drop: &DropSource) -> Result<Option<Snapshot>> {
        let mut writes = self.timeline.writes.iter().zip(&self.commits);
        if let Some((write, commit)) =
            writes.rfind(|(_, commit)| commit.note().is_some_and(|note| note.holds(drop)))
        {
            return Ok(Some(commit.snapshot(write, write.file.modified_ms)));
        }
        let since_ms = self.env.clock.ago_ms(self.policy()?.max_age);
        Ok(archive::find_drop(&self.env, (&self.config, self.root()), drop, since_ms)?
            .map(|(id, note)| note.describe(Snapshot { id, ..Snapshot::default() })))
    }

    fn sequence_number(&self) -> i64 {
        self.newest().last as i64
    }

    fn live_files(&self) -> Result<Vec<Arc<dyn TableFile>>> {
        Ok(self
            .live_groups()?
            .groups
            .iter()
            .flat_map(|group| &group.files)
            .map(|file| file.clone() as _)
            .collect())
    }

    fn compaction_units(&self) -> Result<Vec<Arc<dyn TableFile>>> {
        Ok(self.live_groups()?.groups.iter().map(|group| group.unit.clone() as _).collect())
    }

    fn partition_levels(&self, file: &dyn TableFile) -> Result<Vec<(String, Option<String>)>> {
        let live = self.live_groups()?;
        Ok(live
            .levels
            .iter()
            .map(|level| level.name.clone())
            .zip(file.slice().partition.iter().cloned())
            .collect())
    }

    fn transform_levels(&self, _: &Schema) -> Vec<String> {
        let levels = self.live_groups().map(|live| live.levels.clone()).unwrap_or_default();
        levels.into_iter().filter(|level| level.column.is_none()).map(|level| level.name).collect()
    }

    fn remembered_deletes(&self) -> Result<RememberedDeletes> {
        let decision = &self.last_decision.decision;
        let completed =
            decision.completes.as_ref().filter(|it| self.timeline.rank(&it.instant).is_some());
        Ok(completed
            .map_or(&decision.state.remembered_deletes, |it| &it.remembered_deletes)
            .clone())
    }

    fn remembered_deletes_at(&self, snapshot: &Snapshot) -> Result<RememberedDeletes> {
        Ok(self.remembered_at(self.rank_of(&snapshot.id)?))
    }

    fn private_root(&self) -> Location {
        self.root().join(".hoodie")
    }

    fn new_file(&self, _: &Struct, _: &SchemaRef) -> Result<NewFile> {
        bail!(Internal, "a Hudi table's files are named by the write that they belong to")
    }

    fn sync(&self) -> Result<()> {
        let synced = self.env.store.sync(&self.config.timeline(self.root()));
        synced.map_err(|error| {
            err!(OutcomeUnknown, "the commit has landed, but may not be durable: {error}")
        })
    }
}

impl Grouping for HudiGrouping {
    fn partition_columns(&self) -> Vec<String> {
        self.keys.partition_columns()
    }

    fn is_key_per_partition(&self) -> bool {
        self.is_key_per_partition && !self.partition_columns().is_empty()
    }

    fn partitions(&self, rows: &RecordBatch) -> Result<StringArray> {
        self.keys.partitions(rows)
    }

    fn fixed_groups(
        &self,
        rows: &RecordBatch,
        partitions: &StringArray,
    ) -> Result<Option<Vec<Arc<str>>>> {
        let group = |(bucket, partition): (u32, &str)| {
            let live = self.buckets.get(partition).and_then(|buckets| buckets.get(&bucket));
            live.cloned().unwrap_or_else(|| format!("{bucket:0BUCKET_DIGITS$}").into())
        };
        Ok(self.keys.buckets(rows)?.map(|buckets| {
            buckets.into_iter().zip(partitions.iter().flatten()).map(group).collect()
        }))
    }
}
