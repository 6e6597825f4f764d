//! Changes to a table's columns, partitioning and properties. Only a retype may rewrite rows.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use iceberg::TableUpdate;
use iceberg::spec::{
    FormatVersion, NestedField, NestedFieldRef, PrimitiveType, StructType, TableMetadataBuilder,
    Type,
};

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_table::{ORDERING, TableDefinition, Writable, is_promotion};

use super::properties;
use super::types::{parse_column, unquote};
use super::{columns, layout};

const LAST_ADDED: i32 = TableMetadataBuilder::LAST_ADDED;

/// A nested column is named by its dotted path.
pub enum Alteration {
    AddColumn { name: String, of: String },
    RenameColumn { name: String, to: String },
    DropColumn { name: String },
    WidenColumn { name: String, to: String },
    PartitionBy(Vec<String>),
    Set(HashMap<String, String>),
    Unset(Vec<String>),
}

/// Commits an alteration; or with `dry_run`, only checks it.
pub fn alter(head: &dyn Writable, alteration: &Alteration, dry_run: bool) -> Result<()> {
    head.alter(&|table| plan(table, alteration), dry_run)
}

/// Gives a column another type, if every value converts exactly.
pub fn retype(head: &dyn Writable, name: &str, to: &str, dry_run: bool) -> Result<()> {
    let schema = head.last_seen().definition()?.schema;
    let (column, wanted) = (columns::find_plain(&schema, name)?, parse_column(name, to, 0)?);
    let Some(to) =
        wanted.field_type.as_primitive_type().filter(|_| column.required || !wanted.required)
    else {
        bail!(Invalid, "a column is retyped to a plain type, and cannot be made `not null`");
    };
    if matches!(to, PrimitiveType::TimestampNs | PrimitiveType::TimestamptzNs)
        && head.last_seen().definition()?.format_version < FormatVersion::V3
    {
        bail!(Invalid, "that type needs Iceberg v3; run `alter TABLE set format-version=3` first");
    }
    tarnfs_write::retype(head, &[(column.id, to.clone())].into(), dry_run)
}

/// Makes an order the table's own, so that later drops and compactions keep to it. Gives
/// whether that is a change.
pub fn sort_by(head: &dyn Writable, terms: &[String], dry_run: bool) -> Result<bool> {
    let differs = Cell::new(false);
    let plan = |table: &TableDefinition| {
        let sort_order = layout::sort_order(&table.schema, terms)?;
        differs.set(sort_order.fields != table.sort_order.fields);
        let chosen = TableUpdate::SetDefaultSortOrder { sort_order_id: LAST_ADDED.into() };
        Ok(if differs.get() {
            vec![TableUpdate::AddSortOrder { sort_order }, chosen]
        } else {
            Vec::new()
        })
    };
    head.alter(&plan, dry_run).map(|()| differs.get())
}

pub(super) fn plan(table: &TableDefinition, alteration: &Alteration) -> Result<Vec<TableUpdate>> {
    Ok(match alteration {
        Alteration::AddColumn { name, of } => add_column(table, name, of)?,
        Alteration::RenameColumn { name, to } => rename_column(table, name, &unquote(to))?,
        Alteration::DropColumn { name } => drop_column(table, name)?,
        Alteration::WidenColumn { name, to } => widen_column(table, name, to)?,
        Alteration::PartitionBy(terms) => partition_by(table, terms)?,
        Alteration::Set(values) => set(table, values.clone())?,
        Alteration::Unset(keys) => unset(table, keys)?,
    })
}

fn partition_by(table: &TableDefinition, terms: &[String]) -> Result<Vec<TableUpdate>> {
    let earlier: Vec<_> = table.partition_specs.iter().flat_map(|spec| spec.fields()).collect();
    let spec = layout::partition_spec(&table.schema, terms, &earlier)?;
    Ok(vec![TableUpdate::AddSpec { spec }, TableUpdate::SetDefaultSpec { spec_id: LAST_ADDED }])
}

fn add_column(table: &TableDefinition, path: &str, of: &str) -> Result<Vec<TableUpdate>> {
    let schema = &table.schema;
    let within = path.rsplit_once('.').and_then(|(parent, name)| {
        let parent = columns::find(schema, parent).ok()?;
        Some((parent, name))
    });
    let name = unquote(within.map_or(path, |(_, name)| name));
    let added = Arc::new(parse_column(&name, of, table.last_column_id)?);
    if added.required {
        bail!(Invalid, "a new column cannot be `not null`: the stored rows have no value for it");
    }
    let extended = |fields: &[NestedFieldRef]| [fields, std::slice::from_ref(&added)].concat();
    let Some((parent, _)) = within else {
        return new_schema(table, extended(schema.as_struct().fields()));
    };
    let Type::Struct(inner) = &*parent.field_type else {
        bail!(Invalid, "{:?} is not a struct, so no column can be added inside it", parent.name);
    };
    let field_type = Box::new(Type::Struct(StructType::new(extended(inner.fields()))));
    replace(table, parent.id, Some(NestedField { field_type, ..NestedField::clone(parent) }))
}

fn rename_column(table: &TableDefinition, name: &str, to: &str) -> Result<Vec<TableUpdate>> {
    let column = columns::find(&table.schema, name)?;
    let renamed = NestedField { name: to.to_owned(), ..NestedField::clone(column) };
    let mut updates = replace(table, column.id, Some(renamed))?;
    if ordering_id(table) == Some(column.id) {
        let ordering = HashMap::from([(ORDERING.to_owned(), to.to_owned())]);
        updates.push(TableUpdate::SetProperties { updates: ordering });
    }
    Ok(updates)
}

fn drop_column(table: &TableDefinition, name: &str) -> Result<Vec<TableUpdate>> {
    let schema = &table.schema;
    let column = columns::find(schema, name)?;
    let ids = columns::ids_within(column);
    let mut partition_fields = table.partition_specs.iter().flat_map(|spec| spec.fields());
    let sort_fields = &table.sort_order.fields;
    let reason = if table.key.iter().any(|id| ids.contains(id)) {
        "it is part of the key, which cannot change"
    } else if ordering_id(table).is_some_and(|id| ids.contains(&id)) {
        "it is the ordering column"
    } else if partition_fields.any(|field| ids.contains(&field.source_id)) {
        "the table is or was partitioned by it"
    } else if sort_fields.iter().any(|field| ids.contains(&field.source_id)) {
        "the table is sorted by it; choose another order with `compact --sort-by` first"
    } else {
        return replace(table, column.id, None);
    };
    bail!(Invalid, "cannot drop {name:?}: {reason}")
}

fn widen_column(table: &TableDefinition, name: &str, to: &str) -> Result<Vec<TableUpdate>> {
    let column = columns::find(&table.schema, name)?;
    let wanted = parse_column(name, to, 0).context(format_args!("column {name:?}"))?;
    let (from, to) = (&column.field_type, &wanted.field_type);
    if !from
        .as_primitive_type()
        .zip(to.as_primitive_type())
        .is_some_and(|(from, to)| is_promotion(from, to))
    {
        bail!(
            Invalid,
            "cannot change {name:?} from {from} to {to}: only int to bigint, float to double, \
             and a decimal to more digits with the same scale keep every stored value; \
             `alter retype-column` rewrites the column"
        );
    }
    if wanted.required && !column.required {
        bail!(Invalid, "cannot make {name:?} `not null`: stored rows may hold nulls");
    }
    let widened = NestedField { field_type: wanted.field_type, ..NestedField::clone(column) };
    replace_then(table, column.id, Some(widened), |field| {
        // The user has now stated a type in this column, so it is no longer a guess.
        let is_affected = columns::ids_within(&field).contains(&column.id);
        if is_affected { tarnfs_input::confirmed(field) } else { field }
    })
}

fn set(table: &TableDefinition, mut values: HashMap<String, String>) -> Result<Vec<TableUpdate>> {
    let upgrade = values.remove("format-version").map(|version| match version.as_str() {
        "2" => Ok(TableUpdate::UpgradeFormatVersion { format_version: FormatVersion::V2 }),
        "3" => Ok(TableUpdate::UpgradeFormatVersion { format_version: FormatVersion::V3 }),
        _ => Err(err!(Invalid, "format-version is {version:?}, not 2 or 3")),
    });
    let updates = properties::checked(
        &table.schema,
        !table.key.is_empty(),
        table.properties.clone(),
        values,
    )?;
    upgrade.into_iter().chain([Ok(TableUpdate::SetProperties { updates })]).collect()
}

fn unset(table: &TableDefinition, keys: &[String]) -> Result<Vec<TableUpdate>> {
    for key in keys {
        properties::check_key(key)?;
        if !table.properties.contains_key(key) {
            bail!(Invalid, "{key} is not set");
        }
    }
    let mut left = table.properties.clone();
    left.retain(|key, _| !keys.contains(key));
    properties::check_exchange(&table.schema, &left, keys.iter())?;
    Ok(vec![TableUpdate::RemoveProperties { removals: keys.to_vec() }])
}

fn ordering_id(table: &TableDefinition) -> Option<i32> {
    let name = table.properties.get(ORDERING)?;
    columns::find(&table.schema, name).ok().map(|column| column.id)
}

/// Replaces or removes one field, at any depth.
fn replace(
    table: &TableDefinition,
    id: i32,
    with: Option<NestedField>,
) -> Result<Vec<TableUpdate>> {
    replace_then(table, id, with, |field| field)
}

/// As `replace`, and then passes every field through `adjust`.
fn replace_then(
    table: &TableDefinition,
    id: i32,
    with: Option<NestedField>,
    adjust: impl Fn(NestedField) -> NestedField,
) -> Result<Vec<TableUpdate>> {
    let schema = &table.schema;
    let in_map_key = schema.field_id_to_fields().values().any(|field| match &*field.field_type {
        Type::Map(map) => columns::ids_within(&map.key_field).contains(&id),
        _ => false,
    });
    if in_map_key {
        bail!(Invalid, "a map's key cannot change");
    }
    let change = |field: NestedField| if field.id == id { with.clone() } else { Some(field) };
    new_schema(
        table,
        columns::edit(schema.as_struct().fields(), &|field| change(field).map(&adjust))?,
    )
}

fn new_schema(table: &TableDefinition, fields: Vec<NestedFieldRef>) -> Result<Vec<TableUpdate>> {
    let key = table.schema.identifier_field_ids().collect();
    let schema = columns::assemble(fields, key)?;
    if schema.calc_min_compatible_format() > table.format_version {
        bail!(Invalid, "that type needs Iceberg v3; run `alter TABLE set format-version=3` first");
    }
    let spec = table.partition_spec.as_ref().clone().into_unbound();
    layout::check_a_column_stays(&schema, &spec)?;
    let moved = properties::follow_columns(table, &schema);
    let current = TableUpdate::SetCurrentSchema { schema_id: LAST_ADDED };
    Ok([TableUpdate::AddSchema { schema }, current].into_iter().chain(moved).collect())
}
