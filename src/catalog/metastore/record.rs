//! A table as the metastore records it.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Field, FieldRef};

use super::value::Struct;

// Fields of `Table`.
const NAME: i16 = 1;
const DATABASE: i16 = 2;
const OWNER: i16 = 3;
const STORAGE: i16 = 7;
const PARTITION_KEYS: i16 = 8;
const PARAMETERS: i16 = 9;
const TABLE_TYPE: i16 = 12;
// Fields of `StorageDescriptor`.
const COLUMNS: i16 = 1;
const LOCATION: i16 = 2;
const INPUT_FORMAT: i16 = 3;
const OUTPUT_FORMAT: i16 = 4;
const SERDE: i16 = 7;
// Fields of `SerDeInfo`.
const SERDE_CLASS: i16 = 2;
const SERDE_PARAMETERS: i16 = 3;

/// The Java classes that Hive reads and writes a table's files with.
pub struct Classes {
    pub input: &'static str,
    pub output: &'static str,
    pub serde: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub hive_type: String,
}

#[derive(Clone, Debug)]
pub struct Record(pub(super) Struct);

impl Record {
    /// An external table: one whose files the metastore never moves or deletes.
    pub fn external(database: &str, name: &str, owner: &str, classes: &Classes) -> Self {
        let serde =
            Struct::new().with(SERDE_CLASS, classes.serde).with(SERDE_PARAMETERS, &BTreeMap::new());
        let storage =
            Struct::new().with(INPUT_FORMAT, classes.input).with(OUTPUT_FORMAT, classes.output);
        let table = Struct::new()
            .with(NAME, name)
            .with(DATABASE, database)
            .with(OWNER, owner)
            .with(STORAGE, storage.with(SERDE, serde))
            .with(TABLE_TYPE, "EXTERNAL_TABLE");
        Self(table).with_partition_keys(&[]).with_parameter("EXTERNAL", Some("TRUE"))
    }

    pub fn name(&self) -> &str {
        self.0.text(NAME).unwrap_or_default()
    }

    pub fn database(&self) -> &str {
        self.0.text(DATABASE).unwrap_or_default()
    }

    pub fn parameter(&self, key: &str) -> Option<String> {
        self.0.properties(PARAMETERS).remove(key)
    }

    /// Spark keeps a table's real place in a `path` option, and may put a dummy in its location.
    pub fn location(&self) -> Option<String> {
        let storage = self.0.child(STORAGE)?;
        let path = storage
            .child(SERDE)
            .and_then(|serde| serde.properties(SERDE_PARAMETERS).remove("path"));
        path.or_else(|| storage.text(LOCATION).map(str::to_owned))
    }

    pub fn input_format(&self) -> &str {
        self.0.child(STORAGE).and_then(|storage| storage.text(INPUT_FORMAT)).unwrap_or_default()
    }

    pub fn columns(&self) -> Vec<Column> {
        self.storage().children(COLUMNS).map(Column::read).collect()
    }

    pub fn partition_keys(&self) -> Vec<Column> {
        self.0.children(PARTITION_KEYS).map(Column::read).collect()
    }

    pub fn with_name(self, name: &str) -> Self {
        Self(self.0.with(NAME, name))
    }

    pub fn with_parameter(self, key: &str, value: Option<&str>) -> Self {
        let mut parameters = self.0.properties(PARAMETERS);
        match value {
            Some(value) => parameters.insert(key.to_owned(), value.to_owned()),
            None => parameters.remove(key),
        };
        Self(self.0.with(PARAMETERS, &parameters))
    }

    pub fn with_files(self, location: &str, columns: &[Column]) -> Self {
        let storage = self.storage().with(LOCATION, location).with(COLUMNS, Column::list(columns));
        Self(self.0.with(STORAGE, storage))
    }

    pub fn with_partition_keys(self, keys: &[Column]) -> Self {
        Self(self.0.with(PARTITION_KEYS, Column::list(keys)))
    }

    /// A `Partition` of this table, with the table's columns and format.
    pub(super) fn partition(&self, values: &[String], location: &str) -> Struct {
        Struct::new()
            .with(1, values)
            .with(2, self.database())
            .with(3, self.name())
            .with(6, self.storage().with(LOCATION, location))
            .with(7, &BTreeMap::new())
    }

    fn storage(&self) -> Struct {
        self.0.child(STORAGE).cloned().unwrap_or_default()
    }
}

impl Column {
    /// The metastore keeps names in lower case.
    pub fn new(field: &Field) -> Self {
        Self { name: field.name().to_lowercase(), hive_type: hive_type(field.data_type()) }
    }

    fn read(schema: &Struct) -> Self {
        let text = |id| schema.text(id).unwrap_or_default().to_owned();
        Self { name: text(1), hive_type: text(2) }
    }

    fn list(columns: &[Self]) -> Vec<Struct> {
        let schema =
            |column: &Self| Struct::new().with(1, &*column.name).with(2, &*column.hive_type);
        columns.iter().map(schema).collect()
    }
}

/// Hive's name for a type.
pub fn hive_type(of: &DataType) -> String {
    let inner = |field: &Field| hive_type(field.data_type());
    match of {
        DataType::Boolean => "boolean".to_owned(),
        DataType::Int32 => "int".to_owned(),
        // Hive has no time of day: this is the stored count of microseconds.
        DataType::Int64 | DataType::Time64(_) => "bigint".to_owned(),
        DataType::Float32 => "float".to_owned(),
        DataType::Float64 => "double".to_owned(),
        DataType::Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
        DataType::Date32 => "date".to_owned(),
        DataType::Timestamp(..) => "timestamp".to_owned(),
        DataType::Utf8 | DataType::LargeUtf8 => "string".to_owned(),
        DataType::List(element) => format!("array<{}>", inner(element)),
        DataType::Map(entries, _) => {
            let parts = members(entries.data_type()).iter().map(|field| inner(field));
            format!("map<{}>", parts.collect::<Vec<_>>().join(","))
        }
        DataType::Struct(fields) => {
            let parts = fields
                .iter()
                .map(|field| format!("{}:{}", field.name().to_lowercase(), inner(field)));
            format!("struct<{}>", parts.collect::<Vec<_>>().join(","))
        }
        _ => "binary".to_owned(),
    }
}

/// The fields directly inside a nested type.
pub fn members(of: &DataType) -> &[FieldRef] {
    match of {
        DataType::Struct(fields) => fields,
        DataType::List(element) => std::slice::from_ref(element),
        DataType::Map(entries, _) => members(entries.data_type()),
        _ => &[],
    }
}
