//! Converts a file's values to a column's type, exactly or not at all.

pub mod calendar;
mod fault;
pub mod nested;
pub mod number;
mod rules;
pub mod text;
mod time;
mod typed;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use iceberg::spec::Type;

pub use self::calendar::DateOrder;
pub use self::fault::{Fault, Refusal};
pub use self::number::Mark;
pub use self::rules::{Evidence, Rules, Survey};
use super::block::Values;

/// A column's type, and the Arrow type that holds it.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub table: &'a Type,
    pub arrow: &'a DataType,
}

pub fn convert(values: &Values, wanted: Wanted, rules: &Rules) -> Result<ArrayRef, Refusal> {
    if values.first_value().is_none() {
        return Ok(arrow::array::new_null_array(wanted.arrow, values.len()));
    }
    match (wanted.table, values) {
        (Type::Primitive(_), Values::Text(cells)) => text::convert(cells, wanted, rules),
        (Type::Primitive(_), Values::Typed(array)) => typed::convert(array, wanted, rules),
        (Type::Primitive(_), Values::Uuids(array)) => typed::convert_uuids(array, wanted, rules),
        _ => nested::convert(values, wanted, rules),
    }
}
