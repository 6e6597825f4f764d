use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int32Array, RecordBatch, StringArray};
use arrow::util::display::array_value_to_string;
use iceberg::spec::{
    DataContentType, DataFileBuilder, DataFileFormat, Datum, FormatVersion, Literal, NestedField,
    PrimitiveType, Schema, Struct, Transform, Type, UnboundPartitionSpec,
};
use iceberg::{TableCreation, TableUpdate};
use tempfile::TempDir;

use tarnfs_base::clock::Clock;
use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::store::{Backend, Location, Store};
use tarnfs_catalog::{Catalog, CatalogEntry, PathCatalog};
use tarnfs_table::{Contents, Selection, Table, parquet_file, scan};

use crate::{AddedFile, IcebergTable, SnapshotUpdate, TableHead};

/// A table of `id int` (the key) and `part string`, partitioned by `part`.
pub struct IcebergFixture {
    pub env: Arc<Env>,
    pub root: Location,
    pub head: Arc<TableHead>,
    pub directory: Arc<TempDir>,
    pub backend: Option<Arc<dyn Backend>>,
}

pub fn column(id: i32, name: &str, of: PrimitiveType) -> NestedField {
    NestedField::new(id, name, Type::Primitive(of), id == 1)
}

pub fn schema(columns: impl IntoIterator<Item = NestedField>) -> Schema {
    let builder = Schema::builder().with_fields(columns.into_iter().map(Arc::new));
    builder.with_identifier_field_ids([1]).build().unwrap()
}

pub fn first_schema() -> Schema {
    schema([column(1, "id", PrimitiveType::Int), column(2, "part", PrimitiveType::String)])
}

pub fn spec(fields: &[(i32, &str, Transform)]) -> UnboundPartitionSpec {
    let add = |builder: iceberg::spec::UnboundPartitionSpecBuilder, field: &(i32, &str, _)| {
        builder.add_partition_field(field.0, field.1, field.2).unwrap()
    };
    fields.iter().fold(UnboundPartitionSpec::builder(), add).build()
}

pub fn creation(version: FormatVersion) -> TableCreation {
    let table = TableCreation::builder().name("t".into()).schema(first_schema());
    table.partition_spec(spec(&[(2, "part", Transform::Identity)])).format_version(version).build()
}

fn env(
    directory: &TempDir,
    clock: Clock,
    backend: Option<(&Location, Arc<dyn Backend>)>,
) -> Arc<Env> {
    let env = Arc::into_inner(Env::for_test(directory.path())).unwrap();
    let metrics = env.metrics.clone();
    let store =
        backend.map_or(env.store, |(root, it)| Store::with_backend(metrics, root, it).into());
    Arc::new(Env { store, clock, ..env })
}

impl IcebergFixture {
    pub fn new(version: FormatVersion) -> Self {
        Self::create(version, None).unwrap()
    }

    pub fn create(version: FormatVersion, backend: Option<Arc<dyn Backend>>) -> Result<Self> {
        let directory = Arc::new(TempDir::new()?);
        let root = match backend {
            Some(_) => Location::parse("s3://bucket/t")?,
            None => Location::from_path(&directory.path().join("t"))?,
        };
        let clock = Clock::seeded(1, 1_700_000_000_000);
        let env = env(&directory, clock, backend.clone().map(|backend| (&root, backend)));
        let pointer = PathCatalog::new(env.clone(), root.clone()).create(&[], creation(version))?;
        let head = TableHead::new(IcebergTable::open(env.clone(), pointer)?);
        Ok(Self { env, root, head, directory, backend })
    }

    /// The same table as another process sees it, with nothing remembered.
    pub fn reopen(&self) -> Self {
        self.open(self.root.clone()).unwrap()
    }

    pub fn open(&self, root: Location) -> Result<Self> {
        let backend = self.backend.clone();
        let env =
            env(&self.directory, self.env.clock.clone(), backend.clone().map(|it| (&root, it)));
        let Some(CatalogEntry::Iceberg(pointer)) =
            PathCatalog::new(env.clone(), root.clone()).find(&[])?
        else {
            panic!("{root} is not an Iceberg table");
        };
        let head = TableHead::new(IcebergTable::open(env.clone(), pointer)?);
        Ok(Self { env, root, head, directory: self.directory.clone(), backend })
    }

    pub fn table(&self) -> Arc<IcebergTable> {
        self.head.table()
    }

    pub fn snapshot_id(&self) -> i64 {
        self.table().metadata().current_snapshot_id().unwrap()
    }

    /// Stores a file of these ids, and describes it as a data file.
    pub fn file(&self, part: &str, ids: &[i32]) -> DataFileBuilder {
        let schema = parquet_file::arrow_schema(&first_schema()).unwrap();
        let parts = StringArray::from(vec![part; ids.len()]);
        let columns: Vec<ArrayRef> =
            vec![Arc::new(Int32Array::from(ids.to_vec())), Arc::new(parts)];
        let mut bytes = Vec::new();
        let mut writer =
            parquet_file::writer(&mut bytes, schema.clone(), Default::default()).unwrap();
        writer.write(&RecordBatch::try_new(schema, columns).unwrap()).unwrap();
        writer.close().unwrap();
        let location = self.root.join(&format!("data/{}.parquet", self.env.clock.uuid()));
        let bound = |id: Option<&i32>| HashMap::from([(1, Datum::int(*id.unwrap()))]);
        let mut file = DataFileBuilder::default();
        file.content(DataContentType::Data).file_format(DataFileFormat::Parquet);
        file.file_path(location.to_string())
            .partition(Struct::from_iter([Some(Literal::string(part))]));
        file.record_count(ids.len() as u64).file_size_in_bytes(bytes.len() as u64);
        file.lower_bounds(bound(ids.iter().min())).upper_bounds(bound(ids.iter().max()));
        self.env.store.put(&location, bytes.into()).unwrap();
        file
    }

    pub fn commit(&self, change: impl Fn(&Arc<IcebergTable>) -> SnapshotUpdate) -> Result<i64> {
        self.env.clock.sleep(Duration::from_secs(1));
        self.head.commit(|table| Ok((table.stage(change(table))?, ())))?;
        Ok(self.snapshot_id())
    }

    pub fn add(&self, spec_id: i32, file: &DataFileBuilder) -> Result<i64> {
        self.commit(|_| SnapshotUpdate {
            added: vec![new_file(spec_id, file)],
            ..SnapshotUpdate::default()
        })
    }

    pub fn append(&self, part: &str, ids: &[i32]) -> i64 {
        self.add(0, &self.file(part, ids)).unwrap()
    }

    /// Deletes positions of the nth oldest data file.
    pub fn delete(&self, nth: usize, positions: &[u64]) -> i64 {
        let change = |table: &Arc<IcebergTable>| {
            let file = table.files(None).unwrap().data[nth].entry.location.clone();
            let mut change = SnapshotUpdate::default();
            table.write_deletes(vec![(file, positions.iter().collect())], &mut change).unwrap();
            change
        };
        self.commit(change).unwrap()
    }

    /// Replaces the nth oldest data file, or with no ids only removes it.
    pub fn replace(&self, nth: usize, part: &str, ids: &[i32]) -> i64 {
        let added: Vec<_> =
            ids.first().map(|_| new_file(0, &self.file(part, ids))).into_iter().collect();
        let change = |table: &Arc<IcebergTable>| SnapshotUpdate {
            removed: vec![table.files(None).unwrap().data[nth].entry.clone()],
            added: added.clone(),
            rewrite: !added.is_empty(),
            ..SnapshotUpdate::default()
        };
        self.commit(change).unwrap()
    }

    pub fn roll_back(&self, to: i64) -> i64 {
        self.env.clock.sleep(Duration::from_secs(1));
        self.head.commit(|table| Ok((table.stage_rollback(to)?, ()))).unwrap();
        self.snapshot_id()
    }

    pub fn update(&self, updates: Vec<TableUpdate>) {
        self.head.commit(|_| Ok((updates.clone(), ()))).unwrap();
    }

    pub fn set(&self, key: &str, value: &str) {
        self.update(vec![TableUpdate::SetProperties {
            updates: [(key.into(), value.into())].into(),
        }]);
    }

    pub fn set_schema(&self, schema: Schema) {
        self.update(vec![
            TableUpdate::AddSchema { schema },
            TableUpdate::SetCurrentSchema { schema_id: -1 },
        ]);
    }

    pub fn set_spec(&self, spec: UnboundPartitionSpec) {
        self.update(vec![
            TableUpdate::AddSpec { spec },
            TableUpdate::SetDefaultSpec { spec_id: -1 },
        ]);
    }

    pub fn current(&self) -> Arc<Contents> {
        self.table().contents(&Selection::Current).unwrap()
    }

    pub fn at(&self, snapshot_id: i64) -> Arc<Contents> {
        self.table().contents(&Selection::Snapshot(snapshot_id.to_string())).unwrap()
    }

    /// Each row as its values run together, sorted and joined by spaces.
    pub fn rows_of(&self, contents: &Contents) -> String {
        let mut rows = Vec::new();
        for batch in scan::all_rows(&self.env, contents.slices.clone(), &contents.schema) {
            let batch = batch.unwrap();
            for row in 0..batch.num_rows() {
                let values =
                    batch.columns().iter().map(|column| array_value_to_string(column, row));
                rows.push(values.collect::<Result<String, _>>().unwrap());
            }
        }
        rows.sort();
        rows.join(" ")
    }

    /// The current rows, which must be the same from memory and from the store alone.
    pub fn rows(&self) -> String {
        let (fresh, rows) = (self.reopen(), self.rows_of(&self.current()));
        assert_eq!(fresh.rows_of(&fresh.current()), rows);
        rows
    }

    pub fn summary(&self, key: &str) -> Option<String> {
        let table = self.table();
        table.metadata().current_snapshot()?.summary().additional_properties.get(key).cloned()
    }

    pub fn requests(&self, during: impl FnOnce()) -> f64 {
        let before = self.env.metrics.get("store_requests_total");
        during();
        self.env.metrics.get("store_requests_total") - before
    }
}

pub fn new_file(spec_id: i32, file: &DataFileBuilder) -> AddedFile {
    AddedFile { spec_id, file: file.build().unwrap(), sequence_number: None }
}
