//! Edits a schema in Delta's JSON, keeping all that tarnfs does not know of each column.

use iceberg::spec::{NestedFieldRef, Type};
use serde_json::{Value, json};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_128;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_table::spark_schema;

const ID: &str = "delta.columnMapping.id";
const PHYSICAL_NAME: &str = "delta.columnMapping.physicalName";
/// Without column mapping, Spark refuses a table that has one of these in a column's name.
const UNMAPPABLE: &str = " ,;{}()\n\t=";
const TURN_MAPPING_ON: &str = "needs column mapping; `alter TABLE set delta.columnMapping.mode=name` raises the protocol to have it";

/// The JSON of `new`, given that of `old`. Fields are matched by their ids.
pub fn edited(json: &Value, old: &Type, new: &Type, is_mapped: bool) -> Result<Value> {
    let mut edited = json.clone();
    let mut part = |key: &str, old: &NestedFieldRef, new: &NestedFieldRef| -> Result<()> {
        edited[key] = self::edited(&json[key], &old.field_type, &new.field_type, is_mapped)?;
        Ok(())
    };
    match (old, new) {
        _ if old == new => {}
        (Type::List(old), Type::List(new)) => {
            part("elementType", &old.element_field, &new.element_field)?
        }
        (Type::Map(old), Type::Map(new)) => part("valueType", &old.value_field, &new.value_field)?,
        (Type::Struct(old), Type::Struct(new)) => {
            if !is_mapped && old.fields().iter().any(|field| new.field_by_id(field.id).is_none()) {
                bail!(Invalid, "dropping a Delta table's column {TURN_MAPPING_ON}");
            }
            let field =
                |new: &NestedFieldRef| match old.fields().iter().position(|old| old.id == new.id) {
                    Some(at) => {
                        edited_field(&json["fields"][at], &old.fields()[at], new, is_mapped)
                    }
                    None => spark_schema::field(new),
                };
            edited["fields"] = new.fields().iter().map(field).collect::<Result<_>>()?;
        }
        _ => edited = spark_schema::of(new)?,
    }
    Ok(edited)
}

fn edited_field(
    json: &Value,
    old: &NestedFieldRef,
    new: &NestedFieldRef,
    is_mapped: bool,
) -> Result<Value> {
    if old.name != new.name && !is_mapped {
        bail!(Invalid, "renaming a Delta table's column {TURN_MAPPING_ON}");
    }
    let of = edited(&json["type"], &old.field_type, &new.field_type, is_mapped);
    let mut field = json.clone();
    (field["name"], field["type"]) =
        (new.name.clone().into(), of.context(format_args!("column {}", old.name))?);
    if let (None, Some(metadata)) = (&new.doc, field["metadata"].as_object_mut()) {
        metadata.remove("comment");
    }
    Ok(field)
}

/// Visits every field, at any depth.
fn each_field(of: &mut Value, visit: &mut dyn FnMut(&mut Value)) {
    for field in of.get_mut("fields").and_then(Value::as_array_mut).into_iter().flatten() {
        visit(field);
        each_field(&mut field["type"], visit);
    }
    for part in ["elementType", "keyType", "valueType"] {
        of.get_mut(part).into_iter().for_each(|part| each_field(part, visit));
    }
}

/// A column's name that a table can have only with column mapping, if there is one.
pub fn unmappable_name(schema: &Value) -> Option<String> {
    let mut found = None;
    each_field(&mut schema.clone(), &mut |field| {
        let name =
            field["name"].as_str().filter(|name| name.contains(|it| UNMAPPABLE.contains(it)));
        found = found.take().or(name.map(str::to_owned));
    });
    found
}

pub fn check_names(schema: &Value) -> Result<()> {
    unmappable_name(schema)
        .map_or(Ok(()), |name| bail!(Invalid, "the name {name:?} {TURN_MAPPING_ON}"))
}

/// Gives an id and a physical name to each field that lacks them, and returns the highest id.
///
/// With `table_id` the names are made from it, the same each time, so that data files can be written
/// before their commit. Without it, fields keep the names that their files already have.
pub fn map_new_fields(schema: &mut Value, mut last_id: u64, table_id: Option<&str>) -> u64 {
    each_field(schema, &mut |field| {
        if field["metadata"].get(ID).is_some() {
            return;
        }
        last_id += 1;
        let made = |table| Uuid::from_u128(xxh3_128(format!("{table} {last_id}").as_bytes()));
        let name = table_id
            .map_or_else(|| field["name"].clone(), |table| json!(format!("col-{}", made(table))));
        (field["metadata"][ID], field["metadata"][PHYSICAL_NAME]) = (last_id.into(), name);
    });
    last_id
}
