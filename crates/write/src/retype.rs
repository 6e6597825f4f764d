//! Gives columns other types, in their places.
//!
//! Where the format lets a stored file keep the narrower type, only the schema changes. Otherwise
//! one commit changes the schema and replaces every file, so no version has files of both types.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use iceberg::TableUpdate;
use iceberg::spec::{
    NestedField, NestedFieldRef, PrimitiveType, Schema, SchemaRef, TableMetadataBuilder,
};

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::memory::Purpose;
use tarnfs_input::DropMode;
use tarnfs_table::parquet_file::{self, Batches};
use tarnfs_table::{Change, Counts, Selection, Writable, WriteBase, is_promotion, scan};

use crate::drops::{DropReader, DropSchema, ReadDrop};
use crate::keys::Keys;
use crate::plan::CommitPlan;
use crate::{DropRequest, sort_budget};

/// The new type of each column, by its field id.
pub type NewTypes = BTreeMap<i32, PrimitiveType>;

/// With `dry_run` it converts every value, and stores nothing.
pub fn retype(table: &dyn Writable, types: &NewTypes, dry_run: bool) -> Result<()> {
    let base = table.latest()?;
    let before = base.rules()?.schema.clone();
    types.iter().try_for_each(|(id, to)| check(&*base, *id, to))?;
    let is_as_it_was =
        |schema: &Schema| types.keys().all(|id| schema.field_by_id(*id) == before.field_by_id(*id));
    let altered = || err!(Conflict, "the table was altered meanwhile; try again");
    if types
        .iter()
        .all(|(id, to)| before.field_by_id(*id).is_some_and(|it| keeps_files(&*base, it, to)))
    {
        let plan = |now: &tarnfs_table::TableDefinition| {
            let schema = with_types(&now.schema, types, |field| field.id)?;
            let current =
                TableUpdate::SetCurrentSchema { schema_id: TableMetadataBuilder::LAST_ADDED };
            is_as_it_was(&now.schema)
                .then(|| vec![TableUpdate::AddSchema { schema }, current])
                .ok_or_else(altered)
        };
        return table.alter(&plan, dry_run);
    }
    let _memory = base.env().memory.reserve(Purpose::Write, usize::MAX);
    let plan = |base: &Arc<dyn WriteBase>| match is_as_it_was(&base.rules()?.schema) {
        true => rewrite(base, types, dry_run),
        false => Err(altered()),
    };
    table.commit(plan).map(drop)
}

fn keeps_files(base: &dyn WriteBase, column: &NestedField, to: &PrimitiveType) -> bool {
    let from = column.field_type.as_primitive_type();
    from.is_some_and(|from| from == to || base.has_type_promotion() && is_promotion(from, to))
}

/// Refuses a change that would alter which row a key names, or where a row is stored.
pub(crate) fn check(base: &dyn WriteBase, id: i32, to: &PrimitiveType) -> Result<()> {
    let table = base.definition()?;
    let column = table.schema.as_struct().field_by_id(id);
    let Some((column, from)) = column.and_then(|it| Some((it, it.field_type.as_primitive_type()?)))
    else {
        bail!(Invalid, "only a top-level column of a plain type can be retyped");
    };
    let mut partition_fields = table.partition_specs.iter().flat_map(|spec| spec.fields());
    let is_in_a_path =
        base.grouping()?.is_some_and(|it| it.partition_columns().contains(&column.name));
    let role = if keeps_files(base, column, to) {
        return Ok(());
    } else if is_in_a_path || partition_fields.any(|field| field.source_id == id) {
        "the table is or was partitioned by it"
    } else if is_promotion(from, to) {
        return Ok(());
    } else if table.key.contains(&id) {
        "it is part of the key, which can only be widened"
    } else if base
        .description()
        .ordering
        .as_ref()
        .is_some_and(|it| it.eq_ignore_ascii_case(&column.name))
    {
        "it is the ordering column, which can only be widened"
    } else if table.sort_order.fields.iter().any(|field| field.source_id == id) {
        "the table is sorted by it; choose another order with `compact --sort-by` first"
    } else {
        return Ok(());
    };
    bail!(Invalid, "cannot retype {:?}: {role}", column.name)
}

/// A schema with the new types. `id_of` gives each such column its field id.
pub(crate) fn with_types(
    schema: &Schema,
    types: &NewTypes,
    mut id_of: impl FnMut(&NestedField) -> i32,
) -> Result<Schema> {
    let retyped = |field: &NestedFieldRef| match types.get(&field.id) {
        None => field.clone(),
        Some(to) => {
            let plain = NestedField::new(field.id, &field.name, to.clone().into(), field.required);
            let id = id_of(field);
            Arc::new(tarnfs_input::confirmed(NestedField { id, doc: field.doc.clone(), ..plain }))
        }
    };
    let builder = Schema::builder()
        .with_schema_id(schema.schema_id())
        .with_identifier_field_ids(schema.identifier_field_ids());
    Ok(builder.with_fields(schema.as_struct().fields().iter().map(retyped)).build()?)
}

fn rewrite(base: &Arc<dyn WriteBase>, types: &NewTypes, dry_run: bool) -> Result<Option<Change>> {
    let (env, rules) = (base.env(), base.rules()?);
    let mut last_id = rules.last_column_id;
    let schema = Arc::new(with_types(&rules.schema, types, |field| {
        let keeps_id = !base.has_type_promotion()
            || types.get(&field.id).is_some_and(|to| keeps_files(&**base, field, to));
        last_id = last_id.saturating_add(i32::from(!keeps_id));
        if keeps_id { field.id } else { last_id }
    })?);
    let keyed = Arc::new(DropSchema::new(&**base, &schema)?);
    let mut rows = converted(base, &rules.schema, &schema)?;
    if dry_run {
        return rows.try_for_each(|batch| batch.map(drop)).map(|()| None);
    }
    // The rows are sorted by key, as files must be, but none is folded into another of its key.
    let reader =
        DropReader::new(env, &keyed, &DropRequest::new(DropMode::Upsert, vec![], vec![]), 0);
    let mut rows = ReadDrop::read(reader.clone(), reader.copied(rows), sort_budget(env), false)?;
    let unkeyed = Arc::new(DropSchema { keys: Keys::none(&schema), ..DropSchema::clone(&keyed) });
    let change =
        CommitPlan::build(base, &unkeyed, &mut [&mut rows])?.change(&**base, Vec::new())?;
    let removed = base.live_files()?.iter().map(|file| file.location().clone()).collect();
    Ok(Some(Change { removed, counts: Counts::default(), remembered_deletes: None, ..change }))
}

/// The table's rows under the new schema.
fn converted(base: &Arc<dyn WriteBase>, before: &SchemaRef, after: &SchemaRef) -> Result<Batches> {
    let (arrow, zone) = (parquet_file::arrow_schema(after)?, base.description().time_zone()?);
    let (slices, after) = (base.contents(&Selection::Current)?.slices.clone(), after.clone());
    Ok(Box::new(scan::all_rows(base.env(), slices, before).map(move |batch| {
        let (batch, fields) = (batch?, after.as_struct().fields().iter().zip(arrow.fields()));
        let columns = batch.columns().iter().zip(fields).map(|(values, (field, stored))| {
            if values.data_type() == stored.data_type() {
                return Ok(values.clone());
            }
            let converted =
                tarnfs_input::retyped(values, &field.field_type, stored.data_type(), zone);
            converted
                .map_err(|error| err!(Invalid, "{error}"))
                .context(format_args!("cannot retype {:?}", field.name))
        });
        Ok(RecordBatch::try_new(arrow.clone(), columns.collect::<Result<_>>()?)?)
    })))
}
