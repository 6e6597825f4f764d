//! A table as the metastore records it: accessors over the Thrift `Table` that it sent, so that
//! every field which we do not set goes back unchanged.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::{DataType, Field, FieldRef};

use super::value::ThriftStruct;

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
// Fields of `Partition`.
const PARTITION_PARAMETERS: i16 = 7;

/// The parameter of a table that Hive 4 was asked to manage, and made external instead.
const TRANSLATED: &str = "TRANSLATED_TO_EXTERNAL";

/// The Java classes that Hive reads and writes a table's files with.
pub struct StorageClasses {
    pub input: &'static str,
    pub output: &'static str,
    pub serde: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HiveColumn {
    pub name: String,
    pub hive_type: String,
    pub comment: Option<String>,
}

#[derive(Clone, Debug)]
pub struct TableRecord(pub(super) ThriftStruct);

impl TableRecord {
    /// An external table: one whose files the metastore never moves or deletes.
    pub fn external(database: &str, name: &str, owner: &str, classes: &StorageClasses) -> Self {
        let serde = ThriftStruct::new()
            .with(SERDE_CLASS, classes.serde)
            .with(SERDE_PARAMETERS, &BTreeMap::new());
        let storage = ThriftStruct::new()
            .with(INPUT_FORMAT, classes.input)
            .with(OUTPUT_FORMAT, classes.output);
        let table = ThriftStruct::new()
            .with(NAME, name)
            .with(DATABASE, database)
            .with(OWNER, owner)
            .with(STORAGE, storage.with(SERDE, serde));
        Self(table).with_partition_keys(&[]).pinned()
    }

    /// Whether the metastore would move the table's directory to follow a new name. An Iceberg
    /// table names its files by their whole paths, and writers by path know nothing of the move.
    pub fn is_moved_by_rename(&self) -> bool {
        let is_set = |key| self.parameter(key).is_some_and(|it| it.eq_ignore_ascii_case("true"));
        !is_set("EXTERNAL") || is_set(TRANSLATED)
    }

    /// The table as an external one, whose directory stays where it is.
    pub fn pinned(self) -> Self {
        let external = Self(self.0.with(TABLE_TYPE, "EXTERNAL_TABLE"));
        external.with_parameter("EXTERNAL", Some("TRUE")).with_parameter(TRANSLATED, None)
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

    pub fn columns(&self) -> Vec<HiveColumn> {
        self.storage().children(COLUMNS).map(HiveColumn::read).collect()
    }

    pub fn partition_keys(&self) -> Vec<HiveColumn> {
        self.0.children(PARTITION_KEYS).map(HiveColumn::read).collect()
    }

    pub(super) fn with_name(self, database: &str, name: &str) -> Self {
        Self(self.0.with(DATABASE, database).with(NAME, name))
    }

    pub fn with_parameter(self, key: &str, value: Option<&str>) -> Self {
        let mut parameters = self.0.properties(PARAMETERS);
        match value {
            Some(value) => parameters.insert(key.to_owned(), value.to_owned()),
            None => parameters.remove(key),
        };
        Self(self.0.with(PARAMETERS, &parameters))
    }

    /// The table without the statistics that `ANALYZE` left on it, or `None` if it has none.
    pub fn without_statistics(&self) -> Option<Self> {
        remove_statistics(&self.0, PARAMETERS).map(Self)
    }

    pub fn with_files(self, location: &str, columns: &[HiveColumn]) -> Self {
        let storage =
            self.storage().with(LOCATION, location).with(COLUMNS, HiveColumn::list(columns));
        Self(self.0.with(STORAGE, storage))
    }

    /// Sets an option of the table's reader.
    pub fn with_option(self, key: &str, value: &str) -> Self {
        let serde = self.storage().child(SERDE).cloned().unwrap_or_default();
        let mut options = serde.properties(SERDE_PARAMETERS);
        options.insert(key.to_owned(), value.to_owned());
        let storage = self.storage().with(SERDE, serde.with(SERDE_PARAMETERS, &options));
        Self(self.0.with(STORAGE, storage))
    }

    pub fn with_partition_keys(self, keys: &[HiveColumn]) -> Self {
        Self(self.0.with(PARTITION_KEYS, HiveColumn::list(keys)))
    }

    /// A `Partition` of this table, with the table's columns and format.
    pub(super) fn partition(&self, values: &[String], location: &str) -> ThriftStruct {
        ThriftStruct::new()
            .with(1, values)
            .with(2, self.database())
            .with(3, self.name())
            .with(6, self.storage().with(LOCATION, location))
            .with(PARTITION_PARAMETERS, &BTreeMap::new())
    }

    fn storage(&self) -> ThriftStruct {
        self.0.child(STORAGE).cloned().unwrap_or_default()
    }
}

/// A `Partition` without the statistics that `ANALYZE` left on it, or `None` if it has none.
pub(super) fn partition_without_statistics(partition: &ThriftStruct) -> Option<ThriftStruct> {
    remove_statistics(partition, PARTITION_PARAMETERS)
}

/// While `COLUMN_STATS_ACCURATE` is set, Hive answers `count`, `min` and `max` from statistics
/// and reads no file. The others only mislead planners.
fn remove_statistics(owner: &ThriftStruct, field: i16) -> Option<ThriftStruct> {
    let mut parameters = owner.properties(field);
    let count = parameters.len();
    parameters.retain(|key, _| {
        !matches!(key.as_str(), "COLUMN_STATS_ACCURATE" | "numRows" | "rawDataSize")
            && !key.starts_with("spark.sql.statistics.")
    });
    (parameters.len() < count).then(|| owner.clone().with(field, &parameters))
}

pub const PARQUET: StorageClasses = StorageClasses {
    input: "org.apache.hadoop.hive.ql.io.parquet.MapredParquetInputFormat",
    output: "org.apache.hadoop.hive.ql.io.parquet.MapredParquetOutputFormat",
    serde: "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe",
};

/// Whether a metastore on MySQL can store this text. Hive's schema there is in Latin-1.
pub fn is_latin1(text: &str) -> bool {
    text.chars().all(|character| character <= '\u{ff}')
}

impl HiveColumn {
    /// The metastore keeps names in lower case.
    pub fn new(field: &Field) -> Self {
        let hive_type = hive_type(field.data_type());
        Self { name: field.name().to_lowercase(), hive_type, comment: None }
    }

    /// Gives each column the comment that it had in `before`. A new name in the place of one that
    /// has gone is taken for a rename.
    pub fn keep_comments(columns: &mut [Self], before: &[Self]) {
        let names: BTreeSet<_> = columns.iter().map(|column| column.name.clone()).collect();
        let by_name: BTreeMap<_, _> = before.iter().map(|old| (&old.name, old)).collect();
        for (position, column) in columns.iter_mut().enumerate() {
            let is_renamed =
                |old: &&Self| old.hive_type == column.hive_type && !names.contains(&old.name);
            let old =
                by_name.get(&column.name).copied().or(before.get(position).filter(is_renamed));
            column.comment = old.and_then(|old| old.comment.clone()).or(column.comment.take());
        }
    }

    fn read(schema: &ThriftStruct) -> Self {
        let text = |id| schema.text(id).unwrap_or_default().to_owned();
        Self { name: text(1), hive_type: text(2), comment: schema.text(3).map(str::to_owned) }
    }

    fn list(columns: &[Self]) -> Vec<ThriftStruct> {
        let schema = |column: &Self| {
            let schema = ThriftStruct::new().with(1, &*column.name).with(2, &*column.hive_type);
            column.comment.iter().fold(schema, |schema, comment| schema.with(3, comment.as_str()))
        };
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
