//! Finding, checking and editing the columns of a schema, nested ones included.

use std::collections::HashSet;
use std::sync::Arc;

use iceberg::spec::{ListType, MapType, NestedField, NestedFieldRef, Schema, StructType, Type};

use tarnfs_base::error::{Context, Result, bail, err};

use super::types::unquote;

/// Names that mean something else in a drop or in a data file.
const RESERVED: [&str; 4] =
    ["_op", "_hoodie_is_deleted", "_row_id", "_last_updated_sequence_number"];

/// Finds a column by its name or dotted path, in any letter case.
pub fn find<'a>(schema: &'a Schema, name: &str) -> Result<&'a NestedFieldRef> {
    let name = unquote(name);
    let found = schema.field_by_name(&name).or(schema.field_by_name_case_insensitive(&name));
    found.ok_or_else(|| {
        let names: Vec<_> = schema.as_struct().fields().iter().map(|field| &*field.name).collect();
        err!(Invalid, "there is no column {name:?}; the columns are {}", names.join(", "))
    })
}

/// Finds a column that holds one plain value a row, as a key or ordering column must.
pub fn find_plain<'a>(schema: &'a Schema, name: &str) -> Result<&'a NestedFieldRef> {
    let field = find(schema, name)?;
    if schema.as_struct().field_by_id(field.id).is_none() || !field.field_type.is_primitive() {
        bail!(Invalid, "{name:?} is nested; use a top-level column of a plain type");
    }
    Ok(field)
}

/// The field ids of the columns that are to be a key.
pub fn key_ids(schema: &Schema, names: &[String]) -> Result<Vec<i32>> {
    let mut key = Vec::new();
    for name in names {
        let column = find_plain(schema, name).context("the key")?;
        if column.field_type.is_floating_type() {
            bail!(Invalid, "the key cannot hold {name:?}: a float or double has no exact identity");
        }
        if key.contains(&column.id) {
            bail!(Invalid, "the key names {name:?} twice");
        }
        key.push(column.id);
    }
    Ok(key)
}

/// Refuses names that a drop could not tell apart, since it matches them in any letter case.
pub fn check_names(columns: &[NestedFieldRef]) -> Result<()> {
    if let Some(field) =
        columns.iter().find(|field| RESERVED.contains(&&*field.name.to_lowercase()))
    {
        bail!(Invalid, "the column name {:?} is reserved", field.name);
    }
    check_siblings(columns)
}

fn check_siblings(fields: &[NestedFieldRef]) -> Result<()> {
    let mut seen = HashSet::new();
    for field in fields {
        let name = field.name.trim().to_lowercase();
        if name.is_empty() {
            bail!(Invalid, "a column's name cannot be empty");
        }
        if !seen.insert(name) {
            bail!(Invalid, "there is already a column named {:?}", field.name);
        }
        check_siblings(&children(&field.field_type))?;
    }
    Ok(())
}

fn children(of: &Type) -> Vec<NestedFieldRef> {
    match of {
        Type::Struct(inner) => inner.fields().to_vec(),
        Type::List(list) => vec![list.element_field.clone()],
        Type::Map(map) => vec![map.key_field.clone(), map.value_field.clone()],
        Type::Primitive(_) | Type::Variant(_) => Vec::new(),
    }
}

/// The ids of a field and of everything inside it.
pub fn ids_within(field: &NestedField) -> Vec<i32> {
    let inner = children(&field.field_type);
    inner.iter().flat_map(|child| ids_within(child)).chain([field.id]).collect()
}

/// Rebuilds fields from the innermost out. `change` gives a field's replacement, or drops it.
pub fn edit(
    fields: &[NestedFieldRef],
    change: &impl Fn(NestedField) -> Option<NestedField>,
) -> Result<Vec<NestedFieldRef>> {
    let mut edited = Vec::new();
    for field in fields {
        let inner = edit(&children(&field.field_type), change)?;
        let of = match (&*field.field_type, inner.as_slice()) {
            (plain @ (Type::Primitive(_) | Type::Variant(_)), _) => plain.clone(),
            (Type::Struct(_), [_, ..]) => Type::Struct(StructType::new(inner)),
            (Type::List(_), [element]) if element.name == "element" => {
                Type::List(ListType::new(element.clone()))
            }
            (Type::Map(_), [key, value]) if key.name == "key" && value.name == "value" => {
                Type::Map(MapType::new(key.clone(), value.clone()))
            }
            _ => bail!(Invalid, "column {:?} cannot do without that part", field.name),
        };
        let rebuilt = NestedField { field_type: Box::new(of), ..NestedField::clone(field) };
        edited.extend(change(rebuilt).map(Arc::new));
    }
    Ok(edited)
}

/// Builds a checked schema.
pub fn assemble(columns: Vec<NestedFieldRef>, key: Vec<i32>) -> Result<Schema> {
    if columns.is_empty() {
        bail!(Invalid, "a table needs at least one column");
    }
    check_names(&columns)?;
    let builder = Schema::builder().with_fields(columns).with_identifier_field_ids(key);
    builder.build().map_err(|cause| err!(Invalid, "{}", cause.message()))
}
