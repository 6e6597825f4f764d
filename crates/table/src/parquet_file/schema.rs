//! A table's schema as Arrow and Parquet spell it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{
    DataType, Field, FieldRef, Schema as ArrowSchema, SchemaRef as ArrowSchemaRef,
};
use iceberg::spec::{NestedField, PrimitiveType, Schema, SchemaRef, Type};
use parquet::arrow::{ArrowSchemaConverter, PARQUET_FIELD_ID_META_KEY};
use parquet::basic::{LogicalType, Type as Physical};
use parquet::schema::types::{SchemaDescriptor, Type as ParquetType, TypePtr};

use tarnfs_base::error::{Result, bail, err};

const EXTENSION: &str = "ARROW:extension:name";
const UUID: &str = "arrow.uuid";
/// On a field of fixed-length bytes that hold a decimal, its precision and scale.
const DECIMAL: &str = "tarnfs:decimal";

/// The schema of every batch of a table's rows. Each field carries its id.
pub fn arrow_schema(schema: &Schema) -> Result<ArrowSchemaRef> {
    let fields = schema.as_struct().fields().iter().map(|field| arrow_field(field));
    Ok(Arc::new(ArrowSchema::new(fields.collect::<Result<Vec<_>>>()?)))
}

pub fn arrow_field(field: &NestedField) -> Result<FieldRef> {
    let mut metadata =
        HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), field.id.to_string())]);
    if *field.field_type == Type::Primitive(PrimitiveType::Uuid) {
        metadata.insert(EXTENSION.to_owned(), UUID.to_owned());
    }
    let data_type = arrow_type(&field.field_type)
        .map_err(|error| error.context(format_args!("column {}", field.name)))?;
    Ok(Arc::new(Field::new(&field.name, data_type, !field.required).with_metadata(metadata)))
}

pub fn arrow_type(of: &Type) -> Result<DataType> {
    Ok(match of {
        Type::Primitive(_) => iceberg::arrow::type_to_arrow_type(of)?,
        Type::Struct(fields) => DataType::Struct(
            fields.fields().iter().map(|field| arrow_field(field)).collect::<Result<_>>()?,
        ),
        Type::List(list) => DataType::List(arrow_field(&list.element_field)?),
        Type::Map(map) => {
            let entry = [arrow_field(&map.key_field)?, arrow_field(&map.value_field)?];
            DataType::Map(
                Arc::new(Field::new("key_value", DataType::Struct(entry.into()), false)),
                false,
            )
        }
        Type::Variant(_) => bail!(Unsupported, "has the variant type, which tarnfs cannot read"),
    })
}

/// Whether a field of [`arrow_schema`] holds UUIDs, not other 16-byte values.
pub fn is_uuid(field: &Field) -> bool {
    field.metadata().get(EXTENSION).is_some_and(|name| name == UUID)
}

/// A field of decimals as one that is stored in `bytes` bytes, whatever their precision.
pub fn fixed_decimal(field: &Field, bytes: i32) -> Field {
    let DataType::Decimal128(precision, scale) = field.data_type() else { return field.clone() };
    let mut metadata = field.metadata().clone();
    metadata.insert(DECIMAL.to_owned(), format!("{precision},{scale}"));
    field.clone().with_data_type(DataType::FixedSizeBinary(bytes)).with_metadata(metadata)
}

/// The top-level columns with these ids, in this order.
pub fn project(schema: &Schema, ids: &[i32]) -> Result<SchemaRef> {
    let column = |id: &i32| {
        let field = schema.as_struct().field_by_id(*id).cloned();
        field.ok_or_else(|| err!(Unsupported, "field {id} is not a top-level column of the table"))
    };
    let fields = ids.iter().map(column).collect::<Result<Vec<_>>>()?;
    Ok(Arc::new(Schema::builder().with_schema_id(schema.schema_id()).with_fields(fields).build()?))
}

/// The Parquet schema that tarnfs writes for batches of [`arrow_schema`].
pub fn parquet_schema(schema: &ArrowSchema) -> Result<SchemaDescriptor> {
    let converted = ArrowSchemaConverter::new().schema_root("table").convert(schema)?;
    let meaning = |field: &Field| {
        if is_uuid(field) {
            return Some(LogicalType::Uuid);
        }
        let (precision, scale) = field.metadata().get(DECIMAL)?.split_once(',')?;
        Some(LogicalType::Decimal {
            precision: precision.parse().ok()?,
            scale: scale.parse().ok()?,
        })
    };
    let fields = schema.flattened_fields().into_iter();
    let meanings = fields.filter_map(|field| Some((field_id(field)?, meaning(field)?))).collect();
    Ok(SchemaDescriptor::new(annotate(&converted.root_schema_ptr(), &meanings)?))
}

pub fn field_id(field: &Field) -> Option<i32> {
    field.metadata().get(PARQUET_FIELD_ID_META_KEY)?.parse().ok()
}

/// Says what the fixed-length bytes of some fields, given by id, stand for.
fn annotate(node: &TypePtr, meanings: &HashMap<i32, LogicalType>) -> Result<TypePtr> {
    let info = node.get_basic_info();
    Ok(match &**node {
        ParquetType::GroupType { fields, .. } => {
            let fields =
                fields.iter().map(|field| annotate(field, meanings)).collect::<Result<_>>()?;
            Arc::new(ParquetType::GroupType { basic_info: info.clone(), fields })
        }
        ParquetType::PrimitiveType { type_length, .. }
            if info.has_id()
                && let Some(meaning) = meanings.get(&info.id()) =>
        {
            let mut builder =
                ParquetType::primitive_type_builder(info.name(), Physical::FIXED_LEN_BYTE_ARRAY);
            if let LogicalType::Decimal { precision, scale } = meaning {
                builder = builder.with_precision(*precision).with_scale(*scale);
            }
            let builder =
                builder.with_length(*type_length).with_logical_type(Some(meaning.clone()));
            Arc::new(builder.with_repetition(info.repetition()).with_id(Some(info.id())).build()?)
        }
        ParquetType::PrimitiveType { .. } => node.clone(),
    })
}
