//! A table as Glue records it. An update replaces the whole record, so whatever tarnfs does not set
//! goes back unchanged.

use serde_json::{Map, Value, json};

use tarnfs_base::error::Result;
use tarnfs_table::TableFormat;
use tarnfs_table::parquet_file::arrow_schema;

use crate::MetadataVersion;
use crate::metastore::HiveColumn;

const METADATA_LOCATION: &str = "metadata_location";
const PREVIOUS_LOCATION: &str = "previous_metadata_location";
const MAX_COMMENT_CHARS: usize = 255;
/// The members of a `Table` that a `TableInput` has too. Glue sets the others itself.
const INPUT: [&str; 9] = [
    "Name",
    "Description",
    "Owner",
    "LastAccessTime",
    "LastAnalyzedTime",
    "Retention",
    "PartitionKeys",
    "TableType",
    "TargetTable",
];
/// Likewise, and these are always objects here, so that their members can be set.
const OBJECTS: [&str; 2] = ["Parameters", "StorageDescriptor"];

#[derive(Clone)]
pub struct GlueRecord {
    /// A `TableInput`.
    pub input: Value,
    /// The version that was read, which an update requires to be the newest still.
    pub version: Option<String>,
}

impl GlueRecord {
    pub fn read(table: Value) -> Self {
        let member = |name: &str| Some((name.to_owned(), table.get(name)?.clone()));
        let mut input: Map<_, _> = INPUT.into_iter().filter_map(member).collect();
        for name in OBJECTS {
            input.insert(name.into(), table[name].as_object().cloned().unwrap_or_default().into());
        }
        Self { input: input.into(), version: table["VersionId"].as_str().map(str::to_owned) }
    }

    pub fn new_iceberg(name: &str) -> Self {
        let parameters = json!({"table_type": "ICEBERG"});
        Self::read(json!({"Name": name, "TableType": "EXTERNAL_TABLE", "Parameters": parameters}))
    }

    pub fn name(&self) -> &str {
        self.text("/Name")
    }

    pub fn format(&self) -> Option<TableFormat> {
        let says = |format: &str| {
            let keys = ["/Parameters/table_type", "/Parameters/spark.sql.sources.provider"];
            keys.iter().any(|key| self.text(key).eq_ignore_ascii_case(format))
        };
        if says("iceberg") {
            Some(TableFormat::Iceberg)
        } else if says("hudi")
            || self.text("/StorageDescriptor/InputFormat").starts_with("org.apache.hudi.")
        {
            Some(TableFormat::Hudi)
        } else {
            says("delta").then_some(TableFormat::Delta)
        }
    }

    /// Spark keeps a table's real place in a `path` option, and may put a dummy in its location.
    pub fn location(&self) -> &str {
        match self.text("/StorageDescriptor/SerdeInfo/Parameters/path") {
            "" => self.text("/StorageDescriptor/Location"),
            path => path,
        }
    }

    /// An Iceberg table's current metadata file.
    pub fn metadata_file(&self) -> Option<&str> {
        self.input["Parameters"][METADATA_LOCATION].as_str()
    }

    /// Whether Glue keeps a list of its partitions.
    pub fn is_partitioned(&self) -> bool {
        self.input["PartitionKeys"].as_array().is_some_and(|keys| !keys.is_empty())
    }

    pub fn with_name(mut self, name: &str) -> Self {
        self.input["Name"] = json!(name);
        self
    }

    pub fn of_any_version(self) -> Self {
        Self { version: None, ..self }
    }

    /// The record with no current metadata file, so that no engine can commit to it.
    pub fn closed(mut self) -> Self {
        if let Some(parameters) = self.input["Parameters"].as_object_mut()
            && let Some(current) = parameters.remove(METADATA_LOCATION)
        {
            parameters.insert(PREVIOUS_LOCATION.to_owned(), current);
        }
        self
    }

    /// Names a version, which is stored as `file`, and shows its columns to those who browse Glue.
    pub fn naming(self, version: &MetadataVersion, file: &str) -> Result<Self> {
        let schema = version.metadata.current_schema();
        let before = self.input["StorageDescriptor"]["Columns"].as_array();
        let mut columns = Vec::new();
        for (field, arrow) in schema.as_struct().fields().iter().zip(arrow_schema(schema)?.fields())
        {
            let HiveColumn { name, hive_type, .. } = HiveColumn::new(arrow);
            let old = before.into_iter().flatten().find(|column| column["Name"] == *name);
            // A comment that Glue does not take would fail the commit.
            let fits = |doc: &&str| {
                doc.chars().count() <= MAX_COMMENT_CHARS && !doc.contains(char::is_control)
            };
            let comment = old.and_then(|old| old["Comment"].as_str()).or(field.doc.as_deref());
            let mut column = json!({"Name": name, "Type": hive_type, "Parameters": {
                "iceberg.field.id": field.id.to_string(),
                "iceberg.field.optional": (!field.required).to_string(),
                "iceberg.field.current": "true",
            }});
            if let Some(comment) = comment.filter(fits) {
                column["Comment"] = json!(comment);
            }
            columns.push(column);
        }
        let mut record = self.closed();
        record.input["Parameters"][METADATA_LOCATION] = json!(file);
        record.input["StorageDescriptor"]["Location"] = json!(version.metadata.location());
        record.input["StorageDescriptor"]["Columns"] = json!(columns);
        Ok(record)
    }

    /// Empty if there is none.
    fn text(&self, pointer: &str) -> &str {
        self.input.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }
}
