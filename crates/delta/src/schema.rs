//! A Delta schema with field ids, and how its columns are found in files.
//!
//! A column's physical name never changes, even when column mapping is turned on or the column is
//! renamed, so its id is a hash of its physical path. In `id` mode the table's own ids are used.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::NaiveDateTime;
use delta_kernel::expressions::Scalar;
use delta_kernel::schema as delta;
use delta_kernel::schema::DataType;
use delta_kernel::table_configuration::TableConfiguration;
use delta_kernel::table_features::ColumnMappingMode;
use iceberg::spec::{
    ListType, Literal, MapType, NestedField, NestedFieldRef, PrimitiveType, SchemaRef, StructType,
    Type,
};

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_table::WriterZone;

use crate::kernel::kernel_error;
use tarnfs_table::field_ids::{FieldIds, identified_schema};
use tarnfs_table::parquet_file::{Mapping, StoredNames};

const MICROS_A_DAY: i64 = 86_400_000_000;

pub struct DeltaColumns {
    /// As readers see it, with every column optional.
    pub schema: SchemaRef,
    /// The same columns as the table declares them: required or not, and with their comments.
    pub declared: SchemaRef,
    /// The same again under the names and ids that they have in files. All are optional there, as
    /// in Spark's files, so that a view can copy them.
    pub stored: SchemaRef,
    /// The stored type of each `byte` and `short`, by its id in `stored`.
    pub narrow: HashMap<i32, arrow::datatypes::DataType>,
    pub is_mapped: bool,
    pub mapping: Mapping,
    pub partitions: Vec<PartitionColumn>,
    /// The physical names of the top-level columns that hold a time with a zone.
    pub timestamps: Vec<String>,
}

pub struct PartitionColumn {
    pub field: NestedFieldRef,
    /// Its key in a file's partition values.
    pub physical_name: String,
    of: delta::PrimitiveType,
}

impl DeltaColumns {
    pub fn new(table: &TableConfiguration) -> Result<Self> {
        let (mode, delta) = (table.column_mapping_mode(), table.logical_schema());
        let convert = |spelling| -> Result<_> {
            let (ids, names, narrow) = Default::default();
            let mut converter = DeltaSchemaConverter { mode, spelling, ids, names, narrow };
            Ok((converter.fields("", &delta)?, converter))
        };
        let (fields, converter) = convert(Spelling::Shown)?;
        let (stored, DeltaSchemaConverter { narrow, .. }) = convert(Spelling::Stored)?;
        let partition = |name: &String| {
            let mut columns = fields.iter().zip(delta.fields());
            let found = columns.find(|(field, _)| field.name.eq_ignore_ascii_case(name));
            match found.map(|(field, delta)| (field, delta.physical_name(mode), delta.data_type()))
            {
                Some((field, physical, DataType::Primitive(of))) => Ok(PartitionColumn {
                    field: field.clone(),
                    physical_name: physical.to_owned(),
                    of: of.clone(),
                }),
                _ => Err(err!(Corrupt, "the partition column {name} is missing or nested")),
            }
        };
        let partitions =
            table.metadata().partition_columns().iter().map(partition).collect::<Result<_>>()?;
        let names = Some(Arc::new(converter.names));
        let mapping = if mode == ColumnMappingMode::Id {
            Mapping::FieldId(names)
        } else {
            Mapping::Name(names)
        };
        let timestamps = delta.fields().filter(|field| *field.data_type() == DataType::TIMESTAMP);
        let timestamps = timestamps.map(|field| field.physical_name(mode).to_owned()).collect();
        Ok(Self {
            schema: identified_schema(fields)?,
            declared: identified_schema(convert(Spelling::Declared)?.0)?,
            stored: identified_schema(stored)?,
            narrow,
            is_mapped: mode != ColumnMappingMode::None,
            mapping,
            partitions,
            timestamps,
        })
    }
}

impl PartitionColumn {
    pub fn has_zone(&self) -> bool {
        self.of == delta::PrimitiveType::Timestamp
    }

    /// Reads a partition value from the log. Before Delta 3.3, Spark wrote a time as its session's
    /// clock showed it, with no offset.
    pub fn value(&self, text: &str, zone: WriterZone) -> Result<Option<Literal>> {
        if self.has_zone()
            && let Ok(local) = NaiveDateTime::parse_from_str(text, "%Y-%m-%d %H:%M:%S%.f")
        {
            let offset = zone.offset_at(local).num_microseconds().unwrap_or(0);
            return Ok(Some(Literal::long(local.and_utc().timestamp_micros() - offset)));
        }
        let scalar = self.of.parse_scalar(text);
        if let Some(value) = scalar.is_err().then(|| self.narrower_value(text)).flatten() {
            return Ok(Some(value));
        }
        Ok(Some(
            match scalar
                .map_err(kernel_error)
                .context(format_args!("partition column {}", self.field.name))?
            {
                Scalar::Null(_) => return Ok(None),
                Scalar::Byte(value) => Literal::int(value),
                Scalar::Short(value) => Literal::int(value),
                Scalar::Integer(value) | Scalar::Date(value) => Literal::int(value),
                Scalar::Long(value) | Scalar::Timestamp(value) | Scalar::TimestampNtz(value) => {
                    Literal::long(value)
                }
                Scalar::Float(value) => Literal::float(value),
                Scalar::Double(value) => Literal::double(value),
                Scalar::Boolean(value) => Literal::bool(value),
                Scalar::String(value) => Literal::string(value),
                Scalar::Binary(value) => Literal::binary(value),
                Scalar::Decimal(value) => Literal::decimal(value.bits()),
                _ => bail!(
                    Unsupported,
                    "a partition column of the type {} is not supported",
                    self.of
                ),
            },
        ))
    }

    /// A file written before its column was widened keeps the value that it had.
    fn narrower_value(&self, text: &str) -> Option<Literal> {
        match &self.of {
            delta::PrimitiveType::TimestampNtz => {
                match delta::PrimitiveType::Date.parse_scalar(text) {
                    Ok(Scalar::Date(days)) => {
                        i64::from(days).checked_mul(MICROS_A_DAY).map(Literal::long)
                    }
                    _ => None,
                }
            }
            delta::PrimitiveType::Decimal(of) => (1..=of.scale()).find_map(|fewer| {
                let precision = (of.precision() - fewer).max(1);
                let narrower = delta::PrimitiveType::decimal(precision, of.scale() - fewer).ok()?;
                let Scalar::Decimal(value) = narrower.parse_scalar(text).ok()? else { return None };
                let digits = value.bits().checked_mul(10_i128.pow(fewer.into()))?;
                (digits.abs() < 10_i128.pow(of.precision().into()))
                    .then(|| Literal::decimal(digits))
            }),
            _ => None,
        }
    }
}

/// Which of the schemas of [`DeltaColumns`] to make.
#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    Shown,
    Declared,
    Stored,
}

struct DeltaSchemaConverter {
    mode: ColumnMappingMode,
    spelling: Spelling,
    narrow: HashMap<i32, arrow::datatypes::DataType>,
    ids: FieldIds,
    names: StoredNames,
}

impl DeltaSchemaConverter {
    fn fields(&mut self, parent: &str, of: &delta::StructType) -> Result<Vec<NestedFieldRef>> {
        let field = |field: &delta::StructField| {
            let physical = field.physical_name(self.mode);
            let path = format!("{parent}\0{}", physical.to_lowercase());
            let is_stored = self.spelling == Spelling::Stored;
            let own = field.column_mapping_id().filter(|_| match self.mode {
                ColumnMappingMode::Id => true,
                ColumnMappingMode::Name => is_stored,
                ColumnMappingMode::None => false,
            });
            let id =
                own.and_then(|id| id.try_into().ok()).unwrap_or_else(|| self.ids.assign(&path));
            self.names.insert(id, vec![physical.to_owned()]);
            let of = self
                .convert(id, &path, field.data_type())
                .context(format_args!("column {}", field.name()))?;
            let name = if is_stored { physical } else { field.name() };
            let comment =
                field.metadata().get("comment").filter(|_| self.spelling == Spelling::Declared);
            let field = NestedField::new(id, name, of, self.is_required(field.is_nullable()));
            Ok(NestedField { doc: comment.map(ToString::to_string), ..field }.into())
        };
        of.fields().map(field).collect()
    }

    fn is_required(&self, is_nullable: bool) -> bool {
        !is_nullable && self.spelling == Spelling::Declared
    }

    fn part(
        &mut self,
        parent: &str,
        name: &str,
        of: &DataType,
        is_nullable: bool,
    ) -> Result<NestedFieldRef> {
        let path = format!("{parent}\0{name}");
        let (id, is_required) =
            (self.ids.assign(&path), name == "key" || self.is_required(is_nullable));
        Ok(NestedField::new(id, name, self.convert(id, &path, of)?, is_required).into())
    }

    fn convert(&mut self, id: i32, path: &str, of: &DataType) -> Result<Type> {
        use arrow::datatypes::DataType::{Int8, Int16};
        let narrow = [(DataType::BYTE, Int8), (DataType::SHORT, Int16)].into_iter();
        self.narrow.extend(narrow.filter(|(named, _)| named == of).map(|(_, stored)| (id, stored)));
        Ok(match of {
            DataType::Primitive(of) => primitive(of)?.into(),
            DataType::Struct(fields) => Type::Struct(StructType::new(self.fields(path, fields)?)),
            DataType::Array(array) => Type::List(ListType::new(self.part(
                path,
                "element",
                array.element_type(),
                array.contains_null(),
            )?)),
            DataType::Map(map) => {
                let key = self.part(path, "key", map.key_type(), false)?;
                Type::Map(MapType::new(
                    key,
                    self.part(path, "value", map.value_type(), map.value_contains_null())?,
                ))
            }
            DataType::Variant(_) => bail!(Unsupported, "the variant type is not supported"),
        })
    }
}

fn primitive(of: &delta::PrimitiveType) -> Result<PrimitiveType> {
    use delta::PrimitiveType as Delta;
    Ok(match of {
        // A void column is never stored, so it reads as nulls.
        Delta::String | Delta::Void => PrimitiveType::String,
        Delta::Byte | Delta::Short | Delta::Integer => PrimitiveType::Int,
        Delta::Long => PrimitiveType::Long,
        Delta::Float => PrimitiveType::Float,
        Delta::Double => PrimitiveType::Double,
        Delta::Boolean => PrimitiveType::Boolean,
        Delta::Binary => PrimitiveType::Binary,
        Delta::Date => PrimitiveType::Date,
        Delta::Timestamp => PrimitiveType::Timestamptz,
        Delta::TimestampNtz => PrimitiveType::Timestamp,
        Delta::Decimal(decimal) => PrimitiveType::Decimal {
            precision: decimal.precision().into(),
            scale: decimal.scale().into(),
        },
        other => bail!(Unsupported, "the type {other} is not supported"),
    })
}
