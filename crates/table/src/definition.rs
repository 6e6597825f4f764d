//! A table's columns, layout and properties, as `alter` sees them in every format.
//!
//! An alteration is a list of Iceberg's updates. Hudi and Delta have no place of their own for a
//! key, an ordering column or a sort order, and keep those that they lack as properties.

use std::collections::BTreeMap;
use std::sync::Arc;

use iceberg::TableUpdate;
use iceberg::spec::{
    FormatVersion, NestedField, NestedFieldRef, NullOrder, PartitionSpecRef, Schema, SchemaRef,
    SortDirection, SortField, SortOrder, SortOrderRef, TableMetadata, Transform,
};
use serde::{Deserialize, Serialize};

use tarnfs_base::error::{Context, Result, bail};

pub const ORDERING: &str = "tarnfs.ordering";
/// A Delta table's key: its columns' names, with commas between.
pub const KEY: &str = "tarnfs.key";
/// `true` in a Hudi or Delta table that tarnfs created, or that `adopt` has checked.
pub const ADOPTED: &str = "tarnfs.adopted";
/// What `adopt --lock` was given.
pub const LOCK: &str = "tarnfs.lock";
const SORT_ORDER: &str = "tarnfs.sort-order";

#[derive(Clone, Debug)]
pub struct TableDefinition {
    pub schema: SchemaRef,
    /// The field ids of the key.
    pub key: Vec<i32>,
    /// The highest field id that the table has ever used.
    pub last_column_id: i32,
    /// Every partitioning that the table has had, oldest first.
    pub partition_specs: Vec<PartitionSpecRef>,
    pub partition_spec: PartitionSpecRef,
    pub sort_order: SortOrderRef,
    pub properties: BTreeMap<String, String>,
    /// The version of Iceberg that a column's type may need. Other formats check types themselves.
    pub format_version: FormatVersion,
}

/// What some updates make of a Hudi or Delta table.
pub struct Redefinition {
    /// `None` where the columns stay as they are.
    pub schema: Option<SchemaRef>,
    pub properties: BTreeMap<String, String>,
}

/// One field of the property that holds a sort order.
#[derive(Serialize, Deserialize)]
struct SortTerm {
    column: String,
    transform: Transform,
    direction: SortDirection,
    nulls: NullOrder,
}

impl TableDefinition {
    pub fn of_iceberg(metadata: &TableMetadata) -> Self {
        let mut partition_specs: Vec<_> = metadata.partition_specs_iter().cloned().collect();
        partition_specs.sort_by_key(|spec| spec.spec_id());
        Self {
            schema: metadata.current_schema().clone(),
            key: key_ids(metadata.current_schema()),
            last_column_id: metadata.last_column_id(),
            partition_specs,
            partition_spec: metadata.default_partition_spec().clone(),
            sort_order: metadata.default_sort_order().clone(),
            properties: metadata.properties().clone().into_iter().collect(),
            format_version: metadata.format_version(),
        }
    }

    /// The definition of a table that has one partitioning for good, and a sort order among its
    /// properties. The order ends at a column that another engine has dropped or renamed.
    pub fn of_properties(
        schema: SchemaRef,
        key: Vec<i32>,
        partition_spec: PartitionSpecRef,
        properties: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let terms =
            properties.get(SORT_ORDER).map(|json| serde_json::from_str::<Vec<SortTerm>>(json));
        let field = |SortTerm { column, transform, direction, nulls }| {
            let source_id = schema.field_id_by_name(&column)?;
            Some(SortField { source_id, transform, direction, null_order: nulls })
        };
        let terms = terms.transpose().context(SORT_ORDER)?.unwrap_or_default();
        let fields: Vec<_> = terms.into_iter().map_while(field).collect();
        Ok(Self {
            last_column_id: schema.highest_field_id(),
            partition_specs: vec![partition_spec.clone()],
            sort_order: Arc::new(SortOrder { order_id: i64::from(!fields.is_empty()), fields }),
            properties: properties.clone(),
            format_version: FormatVersion::V3,
            schema,
            key,
            partition_spec,
        })
    }

    /// Applies updates to a definition that [`TableDefinition::of_properties`] made.
    pub fn redefined(&self, updates: Vec<TableUpdate>) -> Result<Redefinition> {
        let (mut schema, mut properties) = (None, self.properties.clone());
        let mut order = SortOrder::clone(&self.sort_order);
        for update in updates {
            match update {
                TableUpdate::AddSchema { schema: added } => schema = Some(Arc::new(added)),
                TableUpdate::AddSortOrder { sort_order } => order = sort_order,
                TableUpdate::SetProperties { updates } => properties.extend(updates),
                TableUpdate::RemoveProperties { removals } => {
                    properties.retain(|key, _| !removals.contains(key));
                }
                TableUpdate::SetCurrentSchema { .. } | TableUpdate::SetDefaultSortOrder { .. } => {}
                TableUpdate::AddSpec { .. } => bail!(
                    Unsupported,
                    "only an Iceberg table can change its partitioning; `tarnfs create --from` \
                     with --partition-by makes a copy that has another"
                ),
                _ => bail!(Unsupported, "only an Iceberg table can change its format version here"),
            }
        }
        properties.remove(SORT_ORDER);
        properties.extend(stored_sort_order(schema.as_ref().unwrap_or(&self.schema), &order)?);
        Ok(Redefinition { schema, properties })
    }
}

/// A schema's identifier fields in order of id. The library keeps them in no order.
pub fn key_ids(schema: &Schema) -> Vec<i32> {
    let mut ids: Vec<_> = schema.identifier_field_ids().collect();
    ids.sort_unstable();
    ids
}

/// A schema of some columns in which none is required, to read rows that may be older than one.
pub fn all_optional(columns: &[NestedFieldRef]) -> Result<SchemaRef> {
    let optional =
        columns.iter().map(|it| Arc::new(NestedField { required: false, ..(**it).clone() }));
    Ok(Arc::new(Schema::builder().with_fields(optional).build()?))
}

/// The property that holds a sort order, unless it is empty.
pub fn stored_sort_order(schema: &Schema, order: &SortOrder) -> Result<Option<(String, String)>> {
    let term = |field: &SortField| {
        let column = schema.name_by_field_id(field.source_id)?.to_owned();
        let SortField { transform, direction, null_order: nulls, .. } = *field;
        Some(SortTerm { column, transform, direction, nulls })
    };
    let terms: Vec<_> = order.fields.iter().map_while(term).collect();
    let json = serde_json::to_string(&terms)?;
    Ok((!terms.is_empty()).then(|| (SORT_ORDER.to_owned(), json)))
}
