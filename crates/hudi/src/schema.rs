//! A table's columns from its Avro schema, with field ids that stay with them.
//!
//! Hudi finds a column by name, so its id is a hash of its path. With schema-on-read, columns can
//! be renamed, and Hudi keeps a history of schemas in which each has a number: the id is then the
//! hash of the path that the column first had.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, SchemaRef, StructType,
    Type,
};
use serde_json::Value;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::store::Location;
use tarnfs_table::field_ids::{FieldIds, identified_schema};
use tarnfs_table::parquet_file::{Mapping, StoredNames};

use crate::config::Config;
use crate::read::retype::HudiTypeRules;
use crate::timeline::Timeline;
use crate::wire::avro_schema::{AvroSchemaNode, AvroType};

pub const HIDDEN: &str = "_hoodie_";
pub const RECORD_KEY: &str = "_hoodie_record_key";
pub const OPERATION: &str = "_hoodie_operation";
pub const IS_DELETED: &str = "_hoodie_is_deleted";
/// The hidden columns that merging reads. Their ids are their places here, from 1.
const MERGE_COLUMNS: [(&str, PrimitiveType); 3] = [
    (RECORD_KEY, PrimitiveType::String),
    (OPERATION, PrimitiveType::String),
    (IS_DELETED, PrimitiveType::Boolean),
];

/// The columns that begin every stored record, with field ids that no column of a table has.
pub const META_COLUMNS: [(i32, &str); 5] = [
    (i32::MAX - 1011, "_hoodie_commit_time"),
    (i32::MAX - 1012, "_hoodie_commit_seqno"),
    (i32::MAX - 1013, RECORD_KEY),
    (i32::MAX - 1014, "_hoodie_partition_path"),
    (i32::MAX - 1015, "_hoodie_file_name"),
];
/// How many of those stay with a row when it is written again.
pub const CARRIED_COLUMNS: usize = 3;

pub fn meta_field((id, name): (i32, &str)) -> NestedFieldRef {
    NestedField::optional(id, name, PrimitiveType::String.into()).into()
}

/// A schema with the first of the meta columns after its own.
pub fn with_meta_columns(schema: &Schema, count: usize) -> Result<SchemaRef> {
    let meta = META_COLUMNS.into_iter().take(count).map(meta_field);
    Ok(Arc::new(schema.clone().into_builder().with_fields(meta).build()?))
}

pub struct HudiColumns {
    /// Every column is optional, since Hudi lets a later commit make it so.
    pub schema: SchemaRef,
    /// The field ids of the columns that are stored in milliseconds.
    pub in_millis: BTreeSet<i32>,
    pub hidden: Vec<NestedFieldRef>,
}

impl HudiColumns {
    pub fn new(
        avro: Option<&str>,
        version: Option<&InternalSchema>,
        config: &Config,
    ) -> Result<Self> {
        let parse =
            |json: &str| AvroSchemaNode::parse(json.as_bytes()).context("the table's schema");
        let created = || config.get("hoodie.table.create.schema").map(parse).transpose();
        let record = avro.map_or_else(created, |json| parse(json).map(Some))?;
        let mut stored = record.map(|record| record.fields().to_vec()).unwrap_or_default();
        if config.drops_partition_columns() {
            let created = created()?.map(|record| record.fields().to_vec()).unwrap_or_default();
            for (name, _) in config.partition_fields() {
                if stored.iter().all(|field| field.0 != name) {
                    let declared = created.iter().find(|field| field.0 == name).cloned();
                    stored.push(declared.unwrap_or((name, parse("\"string\"")?)));
                }
            }
        }
        // Hudi ignores a `_hoodie_is_deleted` of any other type.
        let marks_deletes = stored.iter().any(|(name, node)| {
            name == IS_DELETED
                && node.plain().is_some_and(|node| matches!(node.kind, AvroType::Boolean))
        });
        let hidden =
            (1..).zip(MERGE_COLUMNS).filter(|(_, (name, _))| *name != IS_DELETED || marks_deletes);
        let hidden =
            hidden.map(|(id, (name, of))| NestedField::optional(id, name, of.into()).into());
        stored.retain(|(name, _)| !name.starts_with(HIDDEN));
        let mut converter =
            AvroSchemaConverter { version, ids: FieldIds::default(), in_millis: BTreeSet::new() };
        let mut comments = comments(avro.or(config.get("hoodie.table.create.schema")));
        let commented = converter.fields("", &stored)?.into_iter().map(|field| {
            NestedField { doc: comments.remove(&field.name), ..Arc::unwrap_or_clone(field) }.into()
        });
        let schema = identified_schema(commented.collect())?;
        Ok(Self { schema, in_millis: converter.in_millis, hidden: hidden.collect() })
    }

    /// How to read these columns from a file that was written under a version of the schema.
    pub fn mapping(&self, version: Option<&InternalSchema>) -> Mapping {
        let rules = HudiTypeRules { in_millis: self.in_millis.clone() };
        Mapping::Retyped(version.map(|version| version.names.clone()), Arc::new(rules))
    }
}

/// The comment of each top-level column that has one.
fn comments(avro: Option<&str>) -> HashMap<String, String> {
    let record: serde_json::Value =
        serde_json::from_str(avro.unwrap_or_default()).unwrap_or_default();
    let comment = |field: &serde_json::Value| {
        let text = field["doc"].as_str().filter(|text| !text.is_empty())?;
        Some((field["name"].as_str()?.to_owned(), text.to_owned()))
    };
    record["fields"].as_array().into_iter().flatten().filter_map(comment).collect()
}

struct AvroSchemaConverter<'a> {
    version: Option<&'a InternalSchema>,
    ids: FieldIds,
    in_millis: BTreeSet<i32>,
}

impl AvroSchemaConverter<'_> {
    fn fields(
        &mut self,
        parent: &str,
        of: &[(String, Arc<AvroSchemaNode>)],
    ) -> Result<Vec<NestedFieldRef>> {
        of.iter().map(|(name, node)| self.field(parent, name, node)).collect()
    }

    fn id(&mut self, path: &str) -> i32 {
        let known = self.version.and_then(|version| version.ids.get(path));
        known.copied().unwrap_or_else(|| self.ids.assign(&path.to_lowercase()))
    }

    fn field(&mut self, parent: &str, name: &str, node: &AvroSchemaNode) -> Result<NestedFieldRef> {
        let path = child(parent, name);
        let Some(node) = node.plain() else {
            bail!(Unsupported, "column {path} is a union of several types, which is not supported");
        };
        let id = self.id(&path);
        if node.logical.ends_with("-millis") {
            self.in_millis.insert(id);
        }
        let of = match &node.kind {
            AvroType::Record(fields) => Type::Struct(StructType::new(self.fields(&path, fields)?)),
            AvroType::Array(item) => Type::List(ListType::new(self.field(&path, "element", item)?)),
            AvroType::Map(value) => {
                let key = self.id(&child(&path, "key"));
                let key = NestedField::map_key_element(key, PrimitiveType::String.into());
                Type::Map(MapType::new(key.into(), self.field(&path, "value", value)?))
            }
            _ => primitive(node).context(format_args!("column {path}"))?.into(),
        };
        Ok(NestedField::optional(id, name, of).into())
    }
}

/// The type that shows an Avro type which is not nested.
pub fn primitive(node: &AvroSchemaNode) -> Result<PrimitiveType> {
    if let (AvroType::Bytes | AvroType::Fixed(_), Some((precision, scale))) =
        (&node.kind, node.decimal)
    {
        if !(1..=38).contains(&precision) || scale > precision {
            bail!(
                Unsupported,
                "a decimal of {precision} digits and scale {scale} is not supported"
            );
        }
        return Ok(PrimitiveType::Decimal { precision: precision.into(), scale: scale.into() });
    }
    Ok(match (&node.kind, node.logical.as_str()) {
        (AvroType::Boolean, _) => PrimitiveType::Boolean,
        (AvroType::Int, "date") => PrimitiveType::Date,
        (AvroType::Int, "time-millis") | (AvroType::Long, "time-micros") => PrimitiveType::Time,
        (AvroType::Int, _) => PrimitiveType::Int,
        (AvroType::Long, "timestamp-millis" | "timestamp-micros") => PrimitiveType::Timestamptz,
        (AvroType::Long, "local-timestamp-millis" | "local-timestamp-micros") => {
            PrimitiveType::Timestamp
        }
        (AvroType::Long, "timestamp-nanos") => PrimitiveType::TimestamptzNs,
        (AvroType::Long, "local-timestamp-nanos") => PrimitiveType::TimestampNs,
        (AvroType::Long, _) => PrimitiveType::Long,
        (AvroType::Float, _) => PrimitiveType::Float,
        (AvroType::Double, _) => PrimitiveType::Double,
        (AvroType::Bytes, _) => PrimitiveType::Binary,
        (AvroType::Fixed(size), _) => PrimitiveType::Fixed(*size as u64),
        _ => PrimitiveType::String,
    })
}

fn child(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") }
}

/// One schema in the history that schema-on-read keeps.
pub struct InternalSchema {
    /// Field ids by path.
    ids: HashMap<String, i32>,
    names: Arc<StoredNames>,
}

/// Schemas by the instant, as a number, from which each applies. Empty without schema-on-read.
#[derive(Default)]
pub struct Evolution(BTreeMap<i64, InternalSchema>);

impl Evolution {
    pub fn read(env: &Env, root: &Location, timeline: &Timeline) -> Result<Self> {
        let directory = root.join(".hoodie/.schema");
        let files = env.store.list(&directory)?.files;
        let newest = files.iter().map(|file| &file.location).rfind(|file| {
            let times = file.name().strip_suffix(".schemacommit");
            times.and_then(|times| timeline.rank(times.split('_').next()?)).is_some()
        });
        let newest = newest.ok_or_else(|| err!(Corrupt, "{directory} has no committed schema"))?;
        Self::parse(&env.store.get(newest)?).context(newest)
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let history: Value = serde_json::from_slice(json)?;
        let schemas = history["schemas"].as_array().into_iter().flatten();
        let schemas: BTreeMap<_, _> = schemas.map(|schema| (version_id(schema), schema)).collect();
        let (mut evolution, mut ids, mut by_number) =
            (Self::default(), FieldIds::default(), HashMap::new());
        for (since, schema) in schemas {
            let mut columns = Vec::new();
            numbered(schema, "", &mut columns);
            let hidden =
                (1..).zip(MERGE_COLUMNS).map(|(id, (name, _))| (id, vec![name.to_owned()]));
            let (mut by_path, mut names) = (HashMap::new(), hidden.collect::<StoredNames>());
            for (number, path, name) in columns {
                // A column added later may take the name of one that was renamed or dropped.
                let suffix =
                    if evolution.0.is_empty() { String::new() } else { format!("#{number}") };
                let id = *by_number
                    .entry(number)
                    .or_insert_with(|| ids.assign(&(path.to_lowercase() + &suffix)));
                names.insert(id, vec![name.to_owned()]);
                by_path.insert(path, id);
            }
            evolution.0.insert(since, InternalSchema { ids: by_path, names: Arc::new(names) });
        }
        Ok(evolution)
    }

    /// The schema under which an instant wrote: the one that its commit records, if known.
    pub fn version(&self, instant: &str, recorded: Option<i64>) -> Option<&InternalSchema> {
        let first = self.0.values().next()?;
        let at = recorded.filter(|id| self.0.contains_key(id));
        let at = at.unwrap_or(instant.parse().unwrap_or(i64::MAX));
        Some(self.0.range(..=at).next_back().map_or(first, |(_, version)| version))
    }
}

pub fn version_id(schema: &Value) -> i64 {
    schema["version_id"].as_i64().unwrap_or(0)
}

/// Collects the number, path and name of everything inside a type of Hudi's internal schema.
fn numbered<'a>(of: &'a Value, parent: &str, found: &mut Vec<(i64, String, &'a str)>) {
    let fields = of["fields"].as_array().into_iter().flatten();
    let fields =
        fields.filter_map(|field| Some((&field["id"], field["name"].as_str()?, &field["type"])));
    let parts = [("element_id", "element"), ("key_id", "key"), ("value_id", "value")];
    for (number, name, inner) in fields.chain(parts.map(|(id, name)| (&of[id], name, &of[name]))) {
        if let Some(number) = number.as_i64() {
            let path = child(parent, name);
            found.push((number, path.clone(), name));
            numbered(inner, &path, found);
        }
    }
}
