//! A real table in a temporary directory, for the tests of commits.

mod model;
mod races;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use iceberg::TableCreation;
use iceberg::spec::{NestedField, PrimitiveType, Schema, Type};
use serde_json::Value;
use tempfile::TempDir;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::memory::Memory;
use tarnfs_base::store::Location;
use tarnfs_catalog::{Catalog, CatalogEntry, MetadataPointer, PathCatalog};
use tarnfs_iceberg::{IcebergTable, TableHead};
use tarnfs_input::{DropMode, Input};
use tarnfs_table::{DropSource, WriteBase};

use super::{DropOutcome, DropRequest, commit, stored_rows};

pub struct WriteFixture {
    directory: TempDir,
    pub head: Arc<TableHead>,
}

/// The key is `a` and `b`.
pub fn schema() -> Schema {
    let (long, text) =
        (Type::Primitive(PrimitiveType::Long), Type::Primitive(PrimitiveType::String));
    let fields = [
        NestedField::required(1, "a", long.clone()),
        NestedField::required(2, "b", text.clone()),
        NestedField::optional(3, "ts", long.clone()),
        NestedField::optional(4, "p", long.clone()),
        NestedField::optional(5, "x", text),
        NestedField::required(6, "y", long),
    ];
    let schema = Schema::builder().with_fields(fields.map(Arc::new));
    schema.with_identifier_field_ids([1, 2]).build().unwrap()
}

pub fn creation(schema: Schema, properties: &[(&str, &str)]) -> TableCreation {
    let properties = properties.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    let properties: HashMap<_, _> = properties.collect();
    TableCreation::builder().name("t".into()).schema(schema).properties(properties).build()
}

fn catalog(directory: &Path, memory: usize, threads: usize) -> (Arc<Env>, PathCatalog) {
    let env = Arc::into_inner(Env::for_test(directory)).unwrap();
    let env = Arc::new(Env { memory: Memory::new(memory).into(), threads, ..env });
    (env.clone(), PathCatalog::new(env, Location::from_path(directory).unwrap()))
}

impl WriteFixture {
    pub fn new(creation: TableCreation) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (env, catalog) = catalog(directory.path(), 1 << 30, 2);
        let pointer = catalog.create(&["t".into()], creation).unwrap();
        Self { directory, head: TableHead::new(IcebergTable::open(env, pointer).unwrap()) }
    }

    /// What another process, with an empty cache, would open.
    fn pointer(&self, memory: usize, threads: usize) -> (Arc<Env>, Arc<dyn MetadataPointer>) {
        let (env, catalog) = catalog(self.directory.path(), memory, threads);
        let Ok(Some(CatalogEntry::Iceberg(pointer))) = catalog.find(&["t".into()]) else {
            panic!("no table")
        };
        (env, pointer)
    }

    fn reopen(&mut self, memory: usize, threads: usize) {
        let (env, pointer) = self.pointer(memory, threads);
        self.head = TableHead::new(IcebergTable::open(env, pointer).unwrap());
    }

    /// A drop of JSON Lines files.
    fn request<'a>(
        &self,
        mode: DropMode,
        files: impl IntoIterator<Item = &'a [Value]>,
    ) -> DropRequest {
        let input = |rows: &[Value]| {
            let path = self.directory.path().join(uuid::Uuid::new_v4().to_string());
            std::fs::write(&path, rows.iter().map(|row| format!("{row}\n")).collect::<String>())
                .unwrap();
            Input::new(path, "rows.jsonl".into())
        };
        let source = DropSource::new(uuid::Uuid::new_v4(), "rows".into(), String::new(), 0);
        DropRequest {
            stated_rows: None,
            sources: vec![source],
            mode,
            inputs: files.into_iter().map(input).collect(),
            retry: false,
        }
    }

    pub fn upsert(&self, rows: &[Value]) -> Result<DropOutcome> {
        commit(&*self.head, &[self.request(DropMode::Upsert, [rows])]).remove(0)
    }

    /// The live rows in order of key, with their lineage where they have it.
    fn rows(&self) -> Vec<Value> {
        let table = self.head.refresh().unwrap();
        let schema =
            stored_rows::with_lineage(&table.rules().unwrap(), table.metadata().current_schema())
                .unwrap();
        let mut rows = Vec::new();
        for file in &table.files(None).unwrap().data {
            let live = stored_rows::live_positions(table.env(), &**file).unwrap();
            for batch in stored_rows::read(table.env(), &**file, &schema, live).unwrap() {
                let batch = batch.unwrap();
                rows.extend((0..batch.num_rows()).map(|row| json_row(&batch, row)));
            }
        }
        rows.sort_by_key(|row| (row["a"].as_i64(), row["b"].as_str().map(str::to_owned)));
        rows
    }

    /// How many files outside `metadata/` no snapshot names.
    fn unnamed_files(&self) -> usize {
        let table = self.head.refresh().unwrap();
        let mut named = HashSet::<Location>::from_iter(table.remembered_files(|_| true).unwrap());
        for snapshot in table.metadata().snapshots() {
            let files = table.files(Some(snapshot.snapshot_id())).unwrap();
            let entries = files.data.iter().map(|file| &file.entry).chain(&files.deletes);
            named.extend(entries.map(|entry| entry.location.clone()));
        }
        let stored = table.env().store.walk(table.root()).unwrap();
        stored.iter().filter(|file| !file.location.as_str().contains("/metadata/")).count()
            - named.len()
    }
}

fn json_row(batch: &RecordBatch, row: usize) -> Value {
    let pairs = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, column)| {
        let value = match column.as_string_opt::<i32>() {
            _ if column.is_null(row) => Value::Null,
            Some(text) => text.value(row).into(),
            None => column.as_primitive::<Int64Type>().value(row).into(),
        };
        (field.name().clone(), value)
    });
    Value::Object(pairs.collect())
}
