//! A table's Avro schema as a writer needs it, and the Avro schema of new columns.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{
    DataType, Field, Schema as ArrowSchema, SchemaRef as ArrowSchemaRef, TimeUnit,
};
use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, SchemaRef, StructType,
    Type,
};
use serde_json::{Value, json};

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_table::parquet_file::{self, fixed_decimal, with_leaves};

use crate::schema::{HIDDEN, IS_DELETED, META_COLUMNS, meta_field};
use crate::wire::avro_schema::{AvroSchemaNode, AvroType};

/// The field id of `_hoodie_is_deleted`, which no schema that users see has.
const IS_DELETED_ID: i32 = i32::MAX - 1016;

pub struct StoredColumns {
    /// The Avro schema that a commit records, which has no meta columns.
    pub text: String,
    /// That of a stored record, which begins with them.
    pub record_text: String,
    pub record: Arc<AvroSchemaNode>,
    /// The columns that users see, with those marked that cannot be null.
    pub declared: SchemaRef,
    /// The columns of a stored record.
    pub stored: SchemaRef,
    /// The same, in the types that they are stored in.
    pub arrow: ArrowSchemaRef,
}

/// The leaves, by field id, that are not stored in the type that they are shown in.
type StoredTypes = HashMap<i32, StoredType>;

enum StoredType {
    /// A decimal in this many bytes.
    Fixed(i32),
    Milliseconds,
}

impl StoredColumns {
    /// `shown` has the same columns as the Avro schema, and gives them their field ids.
    pub fn new(avro: &str, shown: &Schema) -> Result<Self> {
        let [text, record_text] = without_and_with_meta_fields(avro)?;
        let (record, mut types) =
            (AvroSchemaNode::parse(record_text.as_bytes())?, StoredTypes::new());
        let mut own = Vec::new();
        for (name, node) in record.fields().iter().skip(META_COLUMNS.len()) {
            let marker =
                NestedField::optional(IS_DELETED_ID, IS_DELETED, PrimitiveType::Boolean.into());
            let is_marker = name == IS_DELETED
                && node.plain().is_some_and(|node| matches!(node.kind, AvroType::Boolean));
            let field = shown
                .as_struct()
                .field_by_name(name)
                .map(|field| &**field)
                .or(is_marker.then_some(&marker));
            let field = field.ok_or_else(|| {
                err!(Unsupported, "it has the column {name}, which tarnfs cannot fill")
            })?;
            own.push(declare(field, node, &mut types).context(format_args!("column {name}"))?);
        }
        let visible = own.iter().filter(|field| field.id != IS_DELETED_ID).cloned();
        let declared =
            Schema::builder().with_schema_id(shown.schema_id()).with_fields(visible).build()?;
        let stored = Schema::builder()
            .with_fields(META_COLUMNS.into_iter().map(meta_field).chain(own))
            .build()?;
        let retyped = |id, field: &Field| {
            Some(match (types.get(&id)?, field.data_type()) {
                (StoredType::Fixed(bytes), _) => fixed_decimal(field, *bytes),
                (_, DataType::Timestamp(_, zone)) => field
                    .clone()
                    .with_data_type(DataType::Timestamp(TimeUnit::Millisecond, zone.clone())),
                _ => field.clone().with_data_type(DataType::Time32(TimeUnit::Millisecond)),
            })
        };
        let fields: Vec<_> = parquet_file::arrow_schema(&stored)?
            .fields()
            .iter()
            .map(|field| with_leaves(field, &retyped))
            .collect();
        Ok(Self {
            text,
            record_text,
            record,
            declared: declared.into(),
            stored: stored.into(),
            arrow: ArrowSchema::new(fields).into(),
        })
    }

    /// For a new table of this name.
    pub fn create(table: &str, schema: &Schema) -> Result<Self> {
        let name: String =
            table.chars().map(|it| if it.is_ascii_alphanumeric() { it } else { '_' }).collect();
        let name = if is_avro_name(&name) { name } else { format!("_{name}") };
        let empty = json!({"type": "record", "name": format!("{name}_record"), "namespace": format!("hoodie.{name}"), "fields": []});
        Self::with_fields(empty, schema.as_struct().fields(), schema)
    }

    /// For a schema that has these columns and then more, which is the only change that every Hudi
    /// reader can follow. Comments may change too.
    pub fn widened(self: &Arc<Self>, schema: &Schema) -> Result<Arc<Self>> {
        let same = |(old, new): (&NestedFieldRef, &NestedFieldRef)| {
            (&old.name, &old.field_type, old.required) == (&new.name, &new.field_type, new.required)
        };
        let (old, new) = (self.declared.as_struct().fields(), schema.as_struct().fields());
        let parts = new.split_at_checked(old.len());
        let Some((kept, added)) = parts.filter(|(kept, _)| old.iter().zip(*kept).all(same)) else {
            bail!(
                Unsupported,
                "a Hudi table's columns can only be added to, at the end, or rewritten by `alter retype-column`; `tarnfs create --from` makes a copy to change"
            );
        };
        let commented: Vec<_> = old.iter().zip(kept).filter(|(a, b)| a.doc != b.doc).collect();
        if added.is_empty() && commented.is_empty() {
            return Ok(self.clone());
        }
        let mut record: Value = serde_json::from_str(&self.text)?;
        for stored in fields_of(&mut record)?.iter_mut().filter_map(Value::as_object_mut) {
            let name = stored.get("name").and_then(Value::as_str);
            if let Some((_, field)) = commented.iter().find(|(it, _)| name == Some(&it.name)) {
                stored.remove("doc");
                stored.extend(field.doc.clone().map(|doc| ("doc".to_owned(), doc.into())));
            }
        }
        Self::with_fields(record, added, schema).map(Arc::new)
    }

    /// As [`StoredColumns::widened`], for a commit that replaces every file and so may change types too.
    pub fn rewritten_as(self: &Arc<Self>, schema: &Schema) -> Result<Arc<Self>> {
        let (old, new) = (self.declared.as_struct().fields(), schema.as_struct().fields());
        let is_retyped = |(old, new): &(&NestedFieldRef, &NestedFieldRef)| {
            old.name == new.name
                && old.field_type.is_primitive()
                && old.field_type != new.field_type
        };
        let retyped: Vec<_> = old.iter().zip(new).filter(is_retyped).map(|(_, new)| new).collect();
        if retyped.is_empty() {
            return self.widened(schema);
        }
        let mut record: Value = serde_json::from_str(&self.text)?;
        let space = namespace(&record);
        for stored in fields_of(&mut record)? {
            if let Some(field) = retyped.iter().find(|field| stored["name"] == *field.name) {
                *stored = avro_field(field, &space)?;
            }
        }
        Arc::new(Self::new(&record.to_string(), schema)?).widened(schema)
    }

    fn with_fields(mut record: Value, added: &[NestedFieldRef], schema: &Schema) -> Result<Self> {
        let space = namespace(&record);
        let added =
            added.iter().map(|field| avro_field(field, &space)).collect::<Result<Vec<_>>>()?;
        fields_of(&mut record)?.extend(added);
        Self::new(&record.to_string(), schema)
    }

    pub fn is_in_milliseconds(&self, column: &str) -> bool {
        self.arrow.field_with_name(column).is_ok_and(|field| {
            matches!(field.data_type(), DataType::Timestamp(TimeUnit::Millisecond, _))
        })
    }
}

/// An Avro schema as a commit records it, and as stored records have it.
pub fn without_and_with_meta_fields(avro: &str) -> Result<[String; 2]> {
    let mut json: Value = serde_json::from_str(avro)?;
    fields_of(&mut json)?
        .retain(|field| META_COLUMNS.iter().all(|(_, name)| field["name"] != *name));
    let without = json.to_string();
    let meta = META_COLUMNS.map(
        |(_, name)| json!({"name": name, "type": ["null", "string"], "doc": "", "default": null}),
    );
    fields_of(&mut json)?.splice(..0, meta);
    Ok([without, json.to_string()])
}

/// The namespace of the types that a record's fields define.
fn namespace(record: &Value) -> String {
    let parts = [&record["namespace"], &record["name"]];
    parts.iter().filter_map(|part| part.as_str()).collect::<Vec<_>>().join(".")
}

fn fields_of(record: &mut Value) -> Result<&mut Vec<Value>> {
    record
        .get_mut("fields")
        .and_then(Value::as_array_mut)
        .ok_or_else(|| err!(Corrupt, "the table's schema is not a record"))
}

/// A field as its Avro type declares it.
fn declare(
    field: &NestedField,
    node: &AvroSchemaNode,
    types: &mut StoredTypes,
) -> Result<NestedFieldRef> {
    let is_nullable = matches!(&node.kind, AvroType::Union(branches) if branches.iter().any(|it| matches!(it.kind, AvroType::Null)));
    let node = node.plain().unwrap_or(node);
    let of = match (&*field.field_type, &node.kind) {
        (Type::Struct(inner), AvroType::Record(nodes)) => {
            let fields = inner
                .fields()
                .iter()
                .zip(nodes)
                .map(|(field, (_, node))| declare(field, node, types));
            Type::Struct(StructType::new(fields.collect::<Result<_>>()?))
        }
        (Type::List(list), AvroType::Array(item)) => {
            Type::List(ListType::new(declare(&list.element_field, item, types)?))
        }
        (Type::Map(map), AvroType::Map(item)) => {
            Type::Map(MapType::new(map.key_field.clone(), declare(&map.value_field, item, types)?))
        }
        (_, AvroType::Enum(_) | AvroType::Null) => {
            bail!(Unsupported, "tarnfs does not write Avro's enum and null types")
        }
        (_, AvroType::Bytes) if node.decimal.is_some() => bail!(
            Unsupported,
            "tarnfs writes decimals only as Avro's fixed type, and this one is bytes"
        ),
        (of, kind) => {
            match kind {
                AvroType::Fixed(bytes) if node.decimal.is_some() => {
                    _ = types.insert(field.id, StoredType::Fixed(*bytes as i32))
                }
                _ if node.logical.ends_with("-millis") => {
                    _ = types.insert(field.id, StoredType::Milliseconds)
                }
                _ => {}
            }
            of.clone()
        }
    };
    Ok(Arc::new(NestedField { required: !is_nullable, field_type: Box::new(of), ..field.clone() }))
}

fn is_avro_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
}

fn avro_field(field: &NestedField, space: &str) -> Result<Value> {
    if !is_avro_name(&field.name) || field.name.starts_with(HIDDEN) {
        bail!(
            Invalid,
            "{:?} cannot name a Hudi column: use ASCII letters, digits and `_`, with no digit or {HIDDEN} first",
            field.name
        );
    }
    let of = avro_type(field, &field.name, space).context(format_args!("column {}", field.name))?;
    let mut json = json!({"name": field.name, "type": of});
    if !field.required {
        json["default"] = Value::Null;
    }
    if let Some(comment) = &field.doc {
        json["doc"] = comment.as_str().into();
    }
    Ok(json)
}

/// Avro matches the members of a union by their names, so records and decimals get Spark's names.
fn avro_type(field: &NestedField, name: &str, space: &str) -> Result<Value> {
    use PrimitiveType::*;
    let logical = |of: &str, meaning: &str| json!({"type": of, "logicalType": meaning});
    let of = match &*field.field_type {
        Type::Struct(inner) => {
            let fields =
                inner.fields().iter().map(|field| avro_field(field, &format!("{space}.{name}")));
            json!({"type": "record", "name": name, "namespace": space, "fields": fields.collect::<Result<Vec<_>>>()?})
        }
        Type::List(list) => {
            json!({"type": "array", "items": avro_type(&list.element_field, name, space)?})
        }
        Type::Map(map) if *map.key_field.field_type != String.into() => {
            bail!(Invalid, "the keys of a Hudi table's map are text")
        }
        Type::Map(map) => {
            json!({"type": "map", "values": avro_type(&map.value_field, name, space)?})
        }
        Type::Primitive(Decimal { precision, scale }) => {
            let size = Type::decimal_required_bytes(*precision)?;
            json!({"type": "fixed", "name": "fixed", "namespace": format!("{space}.{name}"), "size": size, "logicalType": "decimal", "precision": precision, "scale": scale})
        }
        Type::Primitive(Date) => logical("int", "date"),
        Type::Primitive(Timestamptz) => logical("long", "timestamp-micros"),
        Type::Primitive(Timestamp) => logical("long", "local-timestamp-micros"),
        Type::Primitive(Binary) => "bytes".into(),
        Type::Primitive(same @ (Boolean | Int | Long | Float | Double | String)) => {
            same.to_string().into()
        }
        other => bail!(Invalid, "only an Iceberg table can hold the type {other}"),
    };
    Ok(if field.required { of } else { json!(["null", of]) })
}
