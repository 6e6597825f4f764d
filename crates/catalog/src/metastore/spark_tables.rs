//! A metastore's records of Hudi and Delta tables, as Spark and Hudi's Hive sync make them.
//!
//! Spark reads a Delta table's columns from its log, so that record never changes. A Hudi table's
//! records list its columns and partitions, and must follow its commits.

use std::collections::{BTreeMap, HashMap};

use iceberg::arrow::type_to_arrow_type;
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType, SchemaRef, StructType, Type};
use parking_lot::Mutex;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::{NULL_LEVEL, TableFormat, WriteBase, WriteMode, spark_schema};

use super::{HiveColumn, MetastoreClient, PARQUET, StorageClasses, TableRecord, hive_type};

const SPARK: &str = "spark.sql.sources";
/// A metastore's parameter holds 4,000 characters.
const SCHEMA_PART: usize = 4000;
const BASE_FILES: &str = "org.apache.hudi.hadoop.HoodieParquetInputFormat";
const MERGED: &str = "org.apache.hudi.hadoop.realtime.HoodieParquetRealtimeInputFormat";
const META_COLUMNS: [&str; 5] =
    ["commit_time", "commit_seqno", "record_key", "partition_path", "file_name"];

/// What follows a table's name in its records: itself, its merged rows, and its base files alone.
pub const SUFFIXES: [&str; 3] = ["", "_rt", "_ro"];

/// The values of each partition, by its path beneath the table.
type Partitions = BTreeMap<String, Vec<String>>;

#[derive(Default)]
pub struct SparkTables {
    /// What this process last told the metastore of each Hudi table.
    told: Mutex<HashMap<Location, (SchemaRef, Partitions)>>,
}

impl SparkTables {
    /// `new_at` is the location of a table that has no record yet.
    pub fn register(
        &self,
        client: &MetastoreClient,
        database: &str,
        name: &str,
        table: &dyn WriteBase,
        new_at: Option<String>,
    ) -> Result<()> {
        let description = table.description();
        let record = |name: &str, input, provider, at: &str| {
            TableRecord::external(
                database,
                name,
                client.user(),
                &StorageClasses { input, ..PARQUET },
            )
            .with_parameter(&format!("{SPARK}.provider"), Some(provider))
            .with_files(at, &[])
            .with_option("path", at)
        };
        match (description.format, new_at) {
            (TableFormat::Delta, Some(at)) => {
                let placeholder = HiveColumn {
                    name: "col".into(),
                    hive_type: "array<string>".into(),
                    comment: None,
                };
                let record =
                    record(name, PARQUET.input, "delta", &at).with_files(&at, &[placeholder]);
                let no_columns = r#"{"type":"struct","fields":[]}"#;
                return client.create_table(
                    &record.with_parameter(&format!("{SPARK}.schema"), Some(no_columns)),
                );
            }
            (TableFormat::Hudi, Some(at)) => {
                let forms = match table.rules()?.write_mode {
                    WriteMode::MergeOnRead => {
                        &[("", MERGED), ("_rt", MERGED), ("_ro", BASE_FILES)][..]
                    }
                    WriteMode::CopyOnWrite => &[("", BASE_FILES)],
                };
                for (suffix, input) in forms {
                    let record = record(&format!("{name}{suffix}"), input, "hudi", &at)
                        .with_option("hoodie.query.as.ro.table", &(*suffix == "_ro").to_string());
                    client.create_table(&with_columns(
                        record,
                        table,
                        &description.partitioning,
                    )?)?;
                }
            }
            (TableFormat::Hudi, None) => {}
            _ => return Ok(()),
        }
        let now = (description.schema.clone(), partitions(table)?);
        if self.told.lock().get(&description.location) == Some(&now) {
            return Ok(());
        }
        let (stem, _) = split_suffix(name);
        for suffix in SUFFIXES {
            if let Some(record) = client.table(database, &format!("{stem}{suffix}"))? {
                follow(client, record, table, &now.1)?;
            }
        }
        self.told.lock().insert(description.location.clone(), now);
        Ok(())
    }
}

/// Splits the name of a Hudi table's record into the table's name and one of [`SUFFIXES`].
pub fn split_suffix(name: &str) -> (&str, &'static str) {
    let split = |suffix| Some((name.strip_suffix(suffix)?, suffix));
    SUFFIXES.into_iter().rev().find_map(split).unwrap_or((name, ""))
}

/// Adds a table's new columns and partitions to a record, if it is one of that table.
fn follow(
    client: &MetastoreClient,
    record: TableRecord,
    table: &dyn WriteBase,
    partitions: &Partitions,
) -> Result<()> {
    let at = record.location().unwrap_or_default();
    if Location::parse(&at).ok().as_ref() != Some(&table.description().location) {
        return Ok(());
    }
    let keys = record.partition_keys();
    let names: Vec<_> = keys.iter().map(|key| key.name.clone()).collect();
    let wanted = with_columns(record.clone(), table, &names)?.with_partition_keys(&keys);
    if wanted.columns().len() > record.columns().len() {
        client.alter_table(&wanted, &[("CASCADE", "true")])?;
    }
    let fitting =
        partitions.iter().filter(|(_, values)| !keys.is_empty() && values.len() == keys.len());
    let placed: Vec<_> =
        fitting.map(|(path, values)| (values.clone(), format!("{at}/{path}"))).collect();
    client.add_partitions(&wanted, &placed)
}

fn partitions(table: &dyn WriteBase) -> Result<Partitions> {
    let mut partitions = Partitions::new();
    for unit in table.compaction_units()? {
        if let Some(group) =
            unit.group().filter(|group| !partitions.contains_key(&*group.partition))
        {
            let levels = table.partition_levels(&*unit)?.into_iter();
            let values = levels.map(|(_, value)| value.unwrap_or(NULL_LEVEL.to_owned())).collect();
            partitions.insert(group.partition.to_string(), values);
        }
    }
    Ok(partitions)
}

/// Gives a Hudi table's record its columns, for Hive and for Spark. Those that it has keep their types.
fn with_columns(
    record: TableRecord,
    table: &dyn WriteBase,
    partition_columns: &[String],
) -> Result<TableRecord> {
    let meta = |name| {
        NestedField::optional(0, format!("_hoodie_{name}"), Type::Primitive(PrimitiveType::String))
            .into()
    };
    let own = table.description().schema.as_struct().fields().iter().cloned();
    let mut fields: Vec<NestedFieldRef> = META_COLUMNS.into_iter().map(meta).chain(own).collect();
    let level = |field: &NestedFieldRef| {
        partition_columns.iter().position(|name| name.eq_ignore_ascii_case(&field.name))
    };
    fields.sort_by_key(level);
    let before = record.columns();
    let column = |field: &NestedFieldRef| {
        let (name, hive_type) =
            (field.name.to_lowercase(), hive_type(&type_to_arrow_type(&field.field_type)?));
        let known = before.iter().find(|column| column.name == name).cloned();
        Ok(known.unwrap_or(HiveColumn { name, hive_type, comment: None }))
    };
    let columns = fields.iter().map(column).collect::<Result<Vec<_>>>()?;
    let stored = fields.partition_point(|field| level(field).is_none());

    let levels: Vec<_> = fields[stored..].iter().map(|field| field.name.clone()).collect();
    let json: Vec<_> =
        spark_schema::of(&Type::Struct(StructType::new(fields)))?.to_string().chars().collect();
    let parts = json.chunks(SCHEMA_PART).map(String::from_iter).collect();
    let at = record.location().unwrap_or_default();
    let mut record =
        record.with_files(&at, &columns[..stored]).with_partition_keys(&columns[stored..]);
    for (count, item, values) in [("numParts", "part", parts), ("numPartCols", "partCol", levels)] {
        record = record
            .with_parameter(&format!("{SPARK}.schema.{count}"), Some(&values.len().to_string()));
        for (index, value) in values.iter().enumerate() {
            record = record.with_parameter(&format!("{SPARK}.schema.{item}.{index}"), Some(value));
        }
    }
    // Spark prefers the schema in one piece, which would now be out of date.
    Ok(record.with_parameter(&format!("{SPARK}.schema"), None))
}
