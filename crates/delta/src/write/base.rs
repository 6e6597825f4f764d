//! A version of a Delta table, as the planner sees it.

use std::sync::Arc;
use std::time::Duration;

use iceberg::spec::{Datum, PartitionSpec, SchemaRef, Struct, Transform, UnboundPartitionField};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, err};
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::NewFile;
use tarnfs_table::policy::{DAY, MaintenancePolicy};
use tarnfs_table::{
    CHANGE_TYPE, DropSource, Level, RememberedDeletes, RowCheck, Slice, Snapshot, TableDefinition,
    TableFile, WriteBase, WriteMode, WriteRules, compression, level_value,
};

use super::form::DeltaForm;
use super::{requirements, statistics};
use crate::DeltaTable;
use crate::definition::DeltaDefinition;
use crate::read::files::DeltaFile;
use crate::upkeep::{FILE_RETENTION, interval};

/// A partition whose directory would be longer has its files in the table's own.
const MAX_DIRECTORY_BYTES: usize = 200;

/// What only a writer needs to know of a file.
pub struct WriterFacts {
    rows: u64,
    partition: Struct,
    sequence_number: i64,
    /// Those of the key's columns, by field id.
    bounds: Vec<(i32, (Datum, Datum))>,
}

/// A file whose [`WriterFacts`] are known.
struct LiveDeltaFile(Arc<DeltaFile>);

impl DeltaTable {
    /// The table as it would be with the columns of `schema`, which may have more than it has.
    pub(super) fn definition_for(&self, schema: &SchemaRef) -> Result<Arc<DeltaDefinition>> {
        let own = schema.as_struct().fields().iter().filter(|field| field.id != CHANGE_TYPE);
        if own.clone().eq(self.definition.columns.declared.as_struct().fields()) {
            return Ok(self.definition.clone());
        }
        let schema = iceberg::spec::Schema::builder().with_fields(own.cloned()).build()?;
        Ok(Arc::new(self.redefined(Some(&schema), self.definition.metadata.configuration.clone())?))
    }

    fn facts(&self, file: &DeltaFile, key: &[i32]) -> Result<WriterFacts> {
        let columns = &self.definition.columns;
        let stats = file.add.stats.as_ref().and_then(|json| serde_json::from_str(json).ok());
        let fields =
            columns.schema.as_struct().fields().iter().zip(columns.stored.as_struct().fields());
        let bounds =
            fields.filter(|(field, _)| key.contains(&field.id)).filter_map(|(field, stored)| {
                Some((
                    field.id,
                    statistics::bounds(stats.as_ref()?, &stored.name, &field.field_type)?,
                ))
            });
        // The log does not say which commit wrote a file, so its time stands in for that.
        let written_ms = file.add.modification_time.unwrap_or(0);
        let earlier = self.times_ms.partition_point(|time_ms| *time_ms < written_ms);
        Ok(WriterFacts {
            rows: file
                .slice
                .rows
                .map_or_else(|| file.slice.open(&self.env).map(|it| it.rows()), Ok)?,
            partition: file.slice.constants.iter().map(|(_, value)| value.clone()).collect(),
            sequence_number: (self.versions[0].number + earlier as u64) as i64,
            bounds: bounds.collect(),
        })
    }

    /// The directory that a partition's files go in, which means nothing to a reader.
    fn directory(&self, partition: &Struct) -> Result<String> {
        let mut levels = Vec::new();
        for (column, value) in self.definition.columns.partitions.iter().zip(partition.iter()) {
            let level = Level { name: column.field.name.clone(), column: None };
            let directory =
                level.directory(level_value(&column.field.field_type, value)?.as_deref());
            let fits = level.is_directory() && directory.len() <= MAX_DIRECTORY_BYTES;
            levels.extend((fits && !self.definition.columns.is_mapped).then_some(directory));
        }
        Ok(levels.join("/"))
    }
}

impl WriteBase for DeltaTable {
    fn env(&self) -> &Arc<Env> {
        &self.env
    }

    fn version_id(&self) -> String {
        self.newest().id()
    }

    fn rules(&self) -> Result<Arc<WriteRules>> {
        let (table, policy) = (&self.definition, self.policy()?);
        let TableDefinition { schema, key, last_column_id, partition_spec, sort_order, .. } =
            WriteBase::definition(self)?;
        let has_vectors = table.enables("deletionVectors", "delta.enableDeletionVectors")?;
        let write_mode = WriteMode::read(&table.properties())?;
        Ok(Arc::new(WriteRules {
            table_id: format!("{} {:?}", table.metadata.id, self.description.time_zone()?),
            schema,
            key,
            last_column_id,
            partition_spec,
            sort_order,
            has_row_lineage: false,
            has_change_feed: table.enables("changeDataFeed", "delta.enableChangeDataFeed")?,
            write_mode: if has_vectors { write_mode } else { WriteMode::CopyOnWrite },
            target_file_bytes: policy.target_bytes,
            compression: compression(&table.properties())?,
            retention: policy.max_age,
            epoch: format!(
                "{} {:?} {}",
                self.note.last_sweep,
                table.metadata.partition_columns,
                table.metadata.schema_string
            ),
        }))
    }

    fn definition(&self) -> Result<TableDefinition> {
        let columns = &self.definition.columns;
        let fields = columns.partitions.iter().map(|column| UnboundPartitionField {
            source_id: column.field.id,
            field_id: None,
            name: column.field.name.clone(),
            transform: Transform::Identity,
        });
        let spec =
            PartitionSpec::builder(columns.declared.clone()).add_unbound_fields(fields)?.build()?;
        let (key, properties) =
            (requirements::key_of(&self.definition)?, &self.definition.metadata.configuration);
        TableDefinition::of_properties(columns.declared.clone(), key, Arc::new(spec), properties)
    }

    /// Delta's own default keeps a removed file for a week.
    fn policy(&self) -> Result<MaintenancePolicy> {
        let max_age: Option<Duration> = interval(&self.definition.properties(), FILE_RETENTION)?;
        let policy = MaintenancePolicy::read(&self.description.properties)?;
        Ok(MaintenancePolicy { max_age: max_age.unwrap_or(7 * DAY), ..policy })
    }

    fn checks(&self, schema: &SchemaRef) -> Result<Vec<RowCheck>> {
        requirements::checks(&*self.definition_for(schema)?, schema)
    }

    fn find_expired_drop(&self, drop: &DropSource) -> Result<Option<Snapshot>> {
        let holds =
            |at: &usize| self.versions[*at].note.as_ref().is_some_and(|it| it.commit.holds(drop));
        Ok((0..self.versions.len())
            .rfind(holds)
            .map(|at| self.versions[at].snapshot(self.times_ms[at])))
    }

    fn sequence_number(&self) -> i64 {
        self.newest().number as i64
    }

    fn live_files(&self) -> Result<Vec<Arc<dyn TableFile>>> {
        let (mut files, key) =
            (self.current_files()?.files.clone(), requirements::key_of(&self.definition)?);
        let learn = |file: &Arc<DeltaFile>| {
            self.facts(file, &key).map(|facts| _ = file.for_writer.set(facts))
        };
        let unknown = files.iter().filter(|file| file.for_writer.get().is_none());
        let (counted, uncounted): (Vec<_>, _) = unknown.partition(|file| file.slice.rows.is_some());
        counted.into_iter().try_for_each(learn)?;
        self.env.parallel_io(uncounted, learn)?;
        files.sort_by_key(|file| file.add.modification_time);
        Ok(files.into_iter().map(|file| Arc::new(LiveDeltaFile(file)) as _).collect())
    }

    fn partition_levels(&self, file: &dyn TableFile) -> Result<Vec<(String, Option<String>)>> {
        let names = self.description.partitioning.iter().cloned();
        Ok(names.zip(file.slice().partition.iter().cloned()).collect())
    }

    fn remembered_deletes(&self) -> Result<RememberedDeletes> {
        Ok(self.note.commit.remembered_deletes.clone())
    }

    fn remembered_deletes_at(&self, snapshot: &Snapshot) -> Result<RememberedDeletes> {
        let so_far = &self.versions[..=self.place_of(&snapshot.id)?];
        let note = so_far.iter().rev().find_map(|version| version.note.as_ref());
        Ok(note.map(|it| it.commit.remembered_deletes.clone()).unwrap_or_default())
    }

    fn new_file(&self, partition: &Struct, schema: &SchemaRef) -> Result<NewFile> {
        let form = DeltaForm::new(&self.definition_for(schema)?.columns, schema)?;
        let is_feed = schema.field_by_id(CHANGE_TYPE).is_some();
        let (top, kind) = if is_feed { ("_change_data", "cdc") } else { ("", "part") };
        let path = format!(
            "{top}/{}/{kind}-{}.parquet",
            self.directory(partition)?,
            self.env.clock.uuid()
        );
        Ok(NewFile { location: self.root().join(&path), form: Some(Box::new(form)) })
    }

    fn sync(&self) -> Result<()> {
        self.env.store.sync(&self.root().join("_delta_log")).map_err(|error| {
            err!(OutcomeUnknown, "the commit has landed, but may not be durable: {error}")
        })
    }
}

impl LiveDeltaFile {
    fn facts(&self) -> &WriterFacts {
        self.0.for_writer.wait()
    }
}

impl TableFile for LiveDeltaFile {
    fn slice(&self) -> &Arc<Slice> {
        &self.0.slice
    }

    fn location(&self) -> &Location {
        &self.0.location
    }

    fn bytes(&self) -> u64 {
        self.0.add.size.unwrap_or(0)
    }

    fn rows(&self) -> u64 {
        self.facts().rows
    }

    fn most_dead_rows(&self) -> u64 {
        self.0.slice.dead.as_ref().and_then(|dead| dead.count()).unwrap_or(0)
    }

    fn partition(&self) -> (i32, &Struct) {
        (0, &self.facts().partition)
    }

    fn sequence_number(&self) -> i64 {
        self.facts().sequence_number
    }

    fn key_bounds(&self, field_id: i32) -> Option<(&Datum, &Datum)> {
        let (_, (lower, upper)) = self.facts().bounds.iter().find(|(id, _)| *id == field_id)?;
        Some((lower, upper))
    }
}
