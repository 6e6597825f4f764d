//! Turns the arguments of `create` into a checked table.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use iceberg::TableCreation;
use iceberg::spec::{FormatVersion, NestedField, PrimitiveType, Schema, Type};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, err};
use tarnfs_catalog::Catalog;
use tarnfs_iceberg::{IcebergTable, TableHead};
use tarnfs_input::SOURCE_POSITION;
use tarnfs_table::policy::{self, DAY};
use tarnfs_table::{Description, ORDERING, TableFormat, Writable};

use super::{columns, layout, properties};

/// What `--ordering` takes in place of a column, to order rows by their place in the source's log.
pub const BY_SOURCE_POSITION: &str = "source-position";

/// A new table, with its columns named as users typed them.
pub struct Definition {
    pub columns: Schema,
    pub key: Vec<String>,
    pub ordering: Option<String>,
    pub partition_by: Vec<String>,
    pub sort_by: Vec<String>,
    pub retain: Option<Duration>,
    pub format: TableFormat,
    /// Iceberg's format version, or Hudi's table version.
    pub format_version: Option<u32>,
    pub properties: HashMap<String, String>,
}

impl Definition {
    /// A table of these columns with no key, no partitions and every default.
    pub fn new(columns: Schema) -> Self {
        Self {
            columns,
            key: Vec::new(),
            ordering: None,
            partition_by: Vec::new(),
            sort_by: Vec::new(),
            retain: None,
            format: TableFormat::Iceberg,
            format_version: None,
            properties: HashMap::new(),
        }
    }

    /// The columns, key, ordering, partitioning and settings of another table, as far as `format` has them.
    pub fn like(table: &Description, format: TableFormat) -> Result<Self> {
        let is_iceberg = format == TableFormat::Iceberg;

        // Hudi may name a key that is not a column, several ordering columns, or one with no key.
        let is_column = |name: &String| columns::find_plain(&table.schema, name).is_ok();
        let key = if table.key.iter().all(is_column) { table.key.clone() } else { Vec::new() };
        Ok(Self {
            ordering: table.ordering.clone().filter(|name| !key.is_empty() && is_column(name)),
            key,
            partition_by: table
                .partitioning
                .iter()
                .filter(|field| is_iceberg || is_column(field))
                .cloned()
                .collect(),
            properties: properties::inherited(table),
            format,
            ..Self::new(in_format(&table.schema, format)?)
        })
    }

    /// Creates the table at a path of a catalog.
    pub fn create(
        &self,
        env: Arc<Env>,
        catalog: &dyn Catalog,
        path: &[String],
    ) -> Result<Arc<dyn Writable>> {
        let table = self.check(path.last().map_or("", String::as_str))?;
        let head = match self.format {
            TableFormat::Iceberg => {
                return Ok(TableHead::new(IcebergTable::open(env, catalog.create(path, table)?)?));
            }
            TableFormat::Hudi => tarnfs_hudi::create(
                env,
                catalog.place(path)?,
                table,
                self.format_version,
                tarnfs_write::write_files,
            )?,
            TableFormat::Delta => tarnfs_delta::create(env, catalog.place(path)?, table)?,
        };
        catalog.register(path, &*head.last_seen(), true)?;
        Ok(head)
    }

    /// Refuses whatever could not work, before anything is stored.
    pub fn check(&self, name: &str) -> Result<TableCreation> {
        let schema = self.schema()?;
        let needed = schema.calc_min_compatible_format().max(FormatVersion::V2);
        let format_version = match (self.format, self.format_version) {
            (TableFormat::Iceberg, Some(2)) => FormatVersion::V2,
            (TableFormat::Iceberg, Some(3)) => FormatVersion::V3,
            (_, None) | (TableFormat::Hudi, Some(5 | 6 | 8 | 9)) => needed,
            _ => bail!(
                Invalid,
                "--format-version is 2 or 3 for Iceberg, and 5, 6, 8 or 9 for Hudi; Delta's follows from its features"
            ),
        };
        if format_version < needed {
            bail!(Invalid, "nanosecond timestamps need --format-version 3");
        }
        Ok(TableCreation {
            name: name.to_owned(),
            location: None,
            partition_spec: Some(layout::partition_spec(&schema, &self.partition_by, &[])?),
            sort_order: Some(layout::sort_order(&schema, &self.sort_by)?),
            properties: properties::checked(
                &schema,
                !self.key.is_empty(),
                Default::default(),
                self.all_properties()?,
            )?,
            schema,
            format_version,
        })
    }

    fn schema(&self) -> Result<Schema> {
        let key = columns::key_ids(&self.columns, &self.key)?;
        // Iceberg wants key columns required. A copied column's defaults are already in its rows.
        let mut fields = columns::edit(self.columns.as_struct().fields(), &|field| {
            let required = field.required || key.contains(&field.id);
            Some(NestedField { required, initial_default: None, write_default: None, ..field })
        })?;
        let lacks = |name| self.columns.field_by_name(name).is_none();
        let ordering = self.ordering.as_ref().or(self.properties.get(ORDERING));
        if ordering.is_some_and(|it| it == BY_SOURCE_POSITION)
            && lacks(BY_SOURCE_POSITION)
            && lacks(SOURCE_POSITION)
        {
            let id = self.columns.highest_field_id().saturating_add(1);
            fields.push(
                NestedField::optional(id, SOURCE_POSITION, PrimitiveType::String.into()).into(),
            );
        }
        columns::assemble(fields, key)
    }

    fn all_properties(&self) -> Result<HashMap<String, String>> {
        let age = |age: Duration| (policy::MAX_AGE.to_owned(), age.as_millis().to_string());
        let mut all = HashMap::from([
            (policy::ENABLED.to_owned(), "true".to_owned()),
            (policy::MIN_SNAPSHOTS.to_owned(), "10".to_owned()),
            age(31 * DAY),
        ]);
        let for_iceberg = [
            // A metadata file lists every snapshot, so keeping them all grows quadratically.
            ("write.metadata.delete-after-commit.enabled".to_owned(), "true".to_owned()),
            // By default Spark gives up a commit after 1.5 s of lost races. On an object store a
            // stream of drops takes longer than that to notice it and leave room.
            ("commit.retry.num-retries".to_owned(), "60".to_owned()),
            ("commit.retry.max-wait-ms".to_owned(), "2000".to_owned()),
        ];
        all.extend(for_iceberg.into_iter().filter(|_| self.format == TableFormat::Iceberg));
        all.extend(self.properties.clone());
        if let Some(retain) = self.retain {
            i64::try_from(retain.as_millis()).map_err(|_| err!(Invalid, "--retain is too long"))?;
            all.extend([age(retain)]);
        }
        all.extend(self.ordering.clone().map(|name| (ORDERING.to_owned(), name)));
        Ok(all)
    }
}

/// Columns in the types that a format has.
pub fn in_format(columns: &Schema, format: TableFormat) -> Result<Schema> {
    let convert =
        |field| Some(if format == TableFormat::Iceberg { field } else { portable(field) });
    Ok(Schema::builder()
        .with_fields(columns::edit(columns.as_struct().fields(), &convert)?)
        .build()?)
}

/// A field whose type only Iceberg has gets the nearest that loses nothing.
fn portable(field: NestedField) -> NestedField {
    let of = match field.field_type.as_primitive_type() {
        Some(PrimitiveType::Uuid | PrimitiveType::Time) => PrimitiveType::String,
        Some(PrimitiveType::Fixed(_)) => PrimitiveType::Binary,
        _ => return field,
    };
    NestedField { field_type: Box::new(Type::Primitive(of)), ..field }
}
