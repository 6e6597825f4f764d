//! Converts a file's values to a column's type, exactly or not at all.
//!
//! `text` parses cells with the help of `number`, `calendar` and `time`. `typed` converts
//! Parquet's arrays, through text wherever a cast could lose something. `nested` takes lists, maps
//! and structs apart into flat columns for those two. `rules` settles ambiguous spellings.

pub mod calendar;
mod fault;
pub mod nested;
pub mod number;
pub mod retype;
mod rules;
pub mod text;
mod time;
mod typed;

use std::cell::Cell;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use iceberg::spec::Type;

use tarnfs_base::error::{Result, err};

pub use self::calendar::DateOrder;
pub use self::fault::{Refusal, ValueProblem};
pub use self::number::DecimalMark;
pub use self::rules::{ConventionEvidence, ConventionFinder, MarkHint, ParsingRules};

use crate::block::RawValues;
use crate::limits;

/// A column's type, and the Arrow type that holds it.
#[derive(Clone, Copy)]
pub struct TargetType<'a> {
    pub table: &'a Type,
    pub arrow: &'a DataType,
    /// The type was guessed from an earlier file, so a value may show the guess to be wrong.
    pub is_guessed: bool,
}

/// The memory left for one block's arrays. A few bytes of a file can stand for many: `{}` in a
/// list of wide structs takes a slot in each of their fields.
pub struct SizeAllowance(Cell<usize>);

impl SizeAllowance {
    pub fn for_rows(rows: usize) -> Self {
        Self(Cell::new(if rows > 1 { limits::BLOCK_BYTES } else { limits::RECORD_BYTES }))
    }

    pub fn take(&self, bytes: usize) -> Result<()> {
        self.0.get().checked_sub(bytes).map(|left| self.0.set(left)).ok_or_else(|| {
            let limit = limits::RECORD_BYTES >> 20;
            err!(Limit, "decoded, the record is over the limit of {limit} MiB")
        })
    }
}

/// What each value of a type takes in an array, null or not, beside its text or its elements.
pub fn slot_bytes(of: &DataType) -> usize {
    match of {
        DataType::Struct(fields) => fields.iter().map(|field| slot_bytes(field.data_type())).sum(),
        DataType::FixedSizeBinary(size) => *size as usize,
        other => other.primitive_width().unwrap_or(0).max(8),
    }
}

pub fn convert(
    values: &RawValues,
    wanted: TargetType,
    rules: &ParsingRules,
    allowance: &SizeAllowance,
) -> Result<ArrayRef, Refusal> {
    if values.first_value().is_none() {
        return Ok(arrow::array::new_null_array(wanted.arrow, values.len()));
    }
    match (wanted.table, values) {
        (Type::Primitive(_), RawValues::Text(cells)) => text::convert(cells, wanted, rules),
        (Type::Primitive(_), RawValues::Typed(array)) => typed::convert(array, wanted, rules),
        (Type::Primitive(_), RawValues::Uuids(array)) => typed::convert_uuids(array, wanted, rules),
        _ => nested::convert(values, wanted, rules, allowance),
    }
}
