//! Types in Spark's JSON, which is how a Delta log and a metastore's Hudi table spell a schema.

use iceberg::spec::{NestedField, PrimitiveType, Type};
use serde_json::{Value, json};

use tarnfs_base::error::{Context, Result, bail};

pub fn field(field: &NestedField) -> Result<Value> {
    let of = of(&field.field_type).context(format_args!("column {}", field.name))?;
    let metadata = field.doc.as_ref().map_or(json!({}), |comment| json!({ "comment": comment }));
    Ok(json!({"name": field.name, "type": of, "nullable": !field.required, "metadata": metadata}))
}

pub fn of(of_type: &Type) -> Result<Value> {
    use PrimitiveType::*;
    Ok(match of_type {
        Type::Struct(inner) => {
            let fields = inner.fields().iter().map(|inner| field(inner));
            json!({"type": "struct", "fields": fields.collect::<Result<Vec<_>>>()?})
        }
        Type::List(list) => {
            let element = &list.element_field;
            json!({"type": "array", "elementType": of(&element.field_type)?, "containsNull": !element.required})
        }
        Type::Map(map) => {
            let (key, value) = (of(&map.key_field.field_type)?, of(&map.value_field.field_type)?);
            json!({"type": "map", "keyType": key, "valueType": value, "valueContainsNull": !map.value_field.required})
        }
        Type::Primitive(Int) => "integer".into(),
        Type::Primitive(Timestamp) => "timestamp_ntz".into(),
        Type::Primitive(Timestamptz) => "timestamp".into(),
        Type::Primitive(Decimal { precision, scale }) => {
            format!("decimal({precision},{scale})").into()
        }
        Type::Primitive(same @ (Boolean | Long | Float | Double | Date | String | Binary)) => {
            same.to_string().into()
        }
        other => bail!(Invalid, "only an Iceberg table can hold the type {other}"),
    })
}
