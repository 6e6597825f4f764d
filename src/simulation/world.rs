//! One table on the simulated disk, the processes that use it, and a record of what they were told.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, AsArray};
use arrow::datatypes::Int64Type;
use parking_lot::Mutex;
use tempfile::TempDir;
use uuid::Uuid;

use tarnfs_base::cache::Cache;
use tarnfs_base::clock::Clock;
use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::Memory;
use tarnfs_base::metrics::Metrics;
use tarnfs_base::store::{Location, Store};
use tarnfs_catalog::{Catalog, CatalogEntry, PathCatalog};
use tarnfs_input::{DropMode, Input};
use tarnfs_table::{
    Compacted, CompactionPace, DropSource, Expired, RetentionOverrides, Selection, TableFormat,
    WRITE_MODE, Writable, WriteBase, WriteMode, parquet_file, scan,
};
use tarnfs_write::compaction::{self, Effort};

use super::connection::{Gate, StoreConnection, StoreFault};
use super::disk::{Defect, Disk};
use super::model::{self, Edit, ModelRow};
use crate::define::{Alteration, Definition, alter, parse_columns};
use crate::warehouse;

/// The first moment of 2100. Libraries that read the system's clock stay behind it.
const START_MS: i64 = 4_102_444_800_000;

const KEPT_COMMITS: &str = "hoodie.keep.min.commits";

pub struct Setup {
    pub seed: u64,
    pub format: TableFormat,
    pub format_version: Option<u32>,
    pub write_mode: WriteMode,
    /// Whether files are read through the cache, as from an object store.
    pub remote: bool,
    pub grace: Duration,
    pub defect: Option<Defect>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            seed: 0,
            format: TableFormat::Iceberg,
            format_version: None,
            write_mode: WriteMode::MergeOnRead,
            remote: false,
            grace: Duration::ZERO,
            defect: None,
        }
    }
}

pub struct World {
    pub disk: Arc<Mutex<Disk>>,
    pub clock: Clock,
    pub warehouse: Location,
    pub format: TableFormat,
    pub grace: Duration,
    pub record: Mutex<Observations>,
    /// Holds drops, caches and state directories.
    pub scratch: TempDir,
}

#[derive(Default)]
pub struct Observations {
    pub drops: HashMap<Uuid, RecordedDrop>,
    /// Each snapshot that a reader read whole, with its rows.
    pub reads: Vec<(String, Vec<ModelRow>)>,
    /// How many versions there were when a reader asked for the table, and the snapshot that it found current.
    pub looks: Vec<(usize, Option<String>)>,
    /// The snapshots that someone asked to roll back to.
    pub rollbacks: Vec<String>,
}

pub struct RecordedDrop {
    pub mode: DropMode,
    pub edits: Vec<Edit>,
    /// How many versions the table had when each attempt began.
    pub attempts: Vec<usize>,
    pub acknowledged: Option<Acknowledged>,
    /// The drops that its inbox had acknowledged before it, which it must not overtake.
    pub follows: Vec<Uuid>,
}

pub struct Acknowledged {
    pub snapshot: Option<String>,
    pub versions: usize,
}

/// A mount or a command, with memory and a cache of its own.
pub struct SimulatedProcess {
    pub world: Arc<World>,
    pub connection: StoreConnection,
    pub head: Arc<dyn Writable>,
}

pub fn no_faults() -> Gate {
    Arc::new(|_, _| StoreFault::None)
}

impl World {
    pub fn new(setup: &Setup) -> Arc<Self> {
        let clock = Clock::seeded(setup.seed, START_MS);
        let scratch = tempfile::tempdir().unwrap();
        // Delta's kernel looks for a local table's directory on the real disk.
        let warehouse = if setup.remote || setup.format == TableFormat::Delta {
            "s3://simulated/warehouse"
        } else {
            "/simulated/warehouse"
        };
        let world = Arc::new(Self {
            disk: Arc::new(Mutex::new(Disk::new(clock.clone(), None))),
            clock,
            warehouse: Location::parse(warehouse).unwrap(),
            format: setup.format,
            grace: setup.grace,
            record: Mutex::default(),
            scratch,
        });
        let properties = [
            (WRITE_MODE, setup.write_mode.name().to_owned()),
            ("tarnfs.grace", format!("{}ms", setup.grace.as_millis())),
            // Harsher than any real table: whatever is not needed this instant may go.
            ("tarnfs.orphan-age", "0s".to_owned()),
            ("tarnfs.compaction.min-files", "3".to_owned()),
            match setup.format {
                TableFormat::Iceberg => ("write.metadata.previous-versions-max", "2".to_owned()),
                TableFormat::Delta => ("delta.checkpointInterval", "4".to_owned()),
                // Hudi's archival counts on no writer stalling past the grace, which is zero here.
                TableFormat::Hudi => (KEPT_COMMITS, "1000".to_owned()),
            },
        ];
        let definition = Definition {
            key: vec!["id".to_owned()],
            ordering: Some("ts".to_owned()),
            partition_by: vec!["part".to_owned()],
            format: setup.format,
            format_version: setup.format_version,
            properties: properties.map(|(key, value)| (key.to_owned(), value)).into(),
            ..Definition::new(parse_columns("id long, part long, ts long, value long").unwrap())
        };
        let env = world.env(&StoreConnection::new(world.disk.clone(), no_faults()));
        let catalog = PathCatalog::new(env.clone(), world.warehouse.clone());
        definition.create(env, &catalog, &["t".to_owned()]).unwrap();
        world.disk.lock().defect = setup.defect;
        world
    }

    pub fn env(&self, connection: &StoreConnection) -> Arc<Env> {
        let metrics = Arc::<Metrics>::default();
        let cache = self.scratch_path();
        Arc::new(Env {
            store: Store::with_backend(
                metrics.clone(),
                &self.warehouse,
                Arc::new(connection.clone()),
            )
            .into(),
            cache: Cache::open(&cache, 1 << 30, metrics.clone()).unwrap().into(),
            memory: Memory::new(1 << 30).into(),
            table_settings: Default::default(),
            clock: self.clock.clone(),
            metrics,
            allowed_paths: Vec::new(),
            threads: 1,
            is_daemon: false,
        })
    }

    pub fn start(self: &Arc<Self>, gate: Gate) -> Result<SimulatedProcess> {
        let connection = StoreConnection::new(self.disk.clone(), gate);
        let env = self.env(&connection);
        Ok(SimulatedProcess {
            world: self.clone(),
            connection,
            head: warehouse::open(&env, &self.entry(&env)?)?,
        })
    }

    pub fn entry(&self, env: &Arc<Env>) -> Result<CatalogEntry> {
        let found =
            PathCatalog::new(env.clone(), self.warehouse.clone()).find(&["t".to_owned()])?;
        let Some(entry) = found else { bail!(Corrupt, "the table is gone") };
        Ok(entry)
    }

    /// A process that meets no faults.
    pub fn healthy(self: &Arc<Self>) -> SimulatedProcess {
        self.start(no_faults()).unwrap()
    }

    /// Writes a drop's file, ready for [`SimulatedProcess::commit`].
    pub fn prepare(&self, mode: DropMode, edits: &[Edit]) -> Uuid {
        let id = self.clock.uuid();
        std::fs::write(self.scratch.path().join(id.to_string()), model::json_lines(mode, edits))
            .unwrap();
        self.record_drop(id, mode, edits);
        id
    }

    pub fn record_drop(&self, id: Uuid, mode: DropMode, edits: &[Edit]) {
        let (edits, attempts, follows) = (edits.to_vec(), Vec::new(), Vec::new());
        let dropped = RecordedDrop { mode, edits, attempts, acknowledged: None, follows };
        self.record.lock().drops.insert(id, dropped);
    }

    /// Records that a drop's writer heard of its commit, unless the process died first.
    pub fn acknowledge(
        &self,
        connection: &StoreConnection,
        id: Uuid,
        snapshot: Option<String>,
    ) -> Result<()> {
        if connection.is_dead() {
            bail!(Io, "the process died");
        }
        let acknowledged = Acknowledged { snapshot, versions: self.versions() };
        self.record.lock().drops.get_mut(&id).unwrap().acknowledged = Some(acknowledged);
        Ok(())
    }

    /// A new path on the real disk.
    pub fn scratch_path(&self) -> PathBuf {
        self.scratch.path().join(self.clock.uuid().to_string())
    }

    pub fn versions(&self) -> usize {
        self.disk.lock().versions.len()
    }

    fn request(&self, id: Uuid) -> tarnfs_write::DropRequest {
        let mut record = self.record.lock();
        let RecordedDrop { mode, attempts, .. } = record.drops.get_mut(&id).unwrap();
        attempts.push(self.versions());
        let (path, name) = (self.scratch.path().join(id.to_string()), "drop.jsonl".to_owned());
        tarnfs_write::DropRequest {
            sources: vec![DropSource::new(id, name.clone(), String::new(), 0)],
            mode: *mode,
            inputs: vec![Input::new(path, name)],
            stated_rows: None,
            retry: attempts.len() > 1,
        }
    }
}

impl SimulatedProcess {
    /// Commits prepared drops together, and records which of them were acknowledged.
    pub fn commit(&self, drops: &[Uuid]) -> Vec<Result<()>> {
        let requests: Vec<_> = drops.iter().map(|&id| self.world.request(id)).collect();
        let outcomes = tarnfs_write::commit(&*self.head, &requests);
        let acknowledge = |(id, outcome): (&Uuid, Result<tarnfs_write::DropOutcome>)| {
            self.world.acknowledge(&self.connection, *id, outcome?.snapshot)
        };
        drops.iter().zip(outcomes).map(acknowledge).collect()
    }

    pub fn put(&self, edits: &[Edit]) -> Result<()> {
        self.commit(&[self.world.prepare(DropMode::Upsert, edits)]).remove(0)
    }

    pub fn compact(&self, effort: Effort) -> Result<Compacted> {
        let tasks = self.head.on_latest(|table| compaction::tasks(&**table, effort, &[]))?;
        let mut done = Compacted::default();
        compaction::compact(&*self.head, tasks, &CompactionPace::FULL, &mut done).map(|()| done)
    }

    pub fn expire(&self, retain_last: usize) -> Result<Expired> {
        let overrides =
            RetentionOverrides { older_than: Some(Duration::ZERO), retain_last: Some(retain_last) };
        self.head.expire(overrides, false, &|_| Ok(()))
    }

    /// Lets expiries archive nearly all of a Hudi table's timeline. No other writer may be stalled.
    pub fn allow_archival(&self) -> Result<()> {
        let few = [(KEPT_COMMITS.to_owned(), "2".to_owned())];
        if self.world.format == TableFormat::Hudi {
            alter(&*self.head, &Alteration::Set(few.into()), false)
        } else {
            Ok(())
        }
    }

    pub fn remove_orphans(&self) -> Result<Vec<Location>> {
        self.world.clock.sleep(Duration::from_millis(1));
        self.head.remove_orphans(None, false, &|_| Ok(()))
    }

    pub fn roll_back(&self, snapshot: &str) -> Result<()> {
        self.world.record.lock().rollbacks.push(snapshot.to_owned());
        self.head.rollback(snapshot, false).map(drop)
    }

    /// The current snapshot's id.
    pub fn current(&self) -> String {
        self.head.latest().unwrap().current().unwrap().id.clone()
    }

    pub fn rows(&self) -> Vec<ModelRow> {
        read(&*self.head.latest().unwrap(), &Selection::Current).unwrap()
    }
}

/// The rows of a snapshot, sorted, with any key that is there twice left twice.
pub fn read(table: &dyn WriteBase, selection: &Selection) -> Result<Vec<ModelRow>> {
    let contents = table.contents(selection)?;
    let ids: Vec<_> =
        contents.schema.as_struct().fields().iter().take(4).map(|field| field.id).collect();
    let schema = parquet_file::project(&contents.schema, &ids)?;
    let mut rows = Vec::new();
    for batch in scan::all_rows(table.env(), contents.slices.clone(), &schema) {
        let batch = batch?;
        rows.extend((0..batch.num_rows()).map(|row| {
            let [id, part, ts, value] =
                [0, 1, 2, 3].map(|at| match batch.column(at).as_primitive::<Int64Type>() {
                    column if column.is_null(row) => model::NULL,
                    column => column.value(row),
                });
            ModelRow { id, part, ts, value }
        }));
    }
    rows.sort();
    Ok(rows)
}
