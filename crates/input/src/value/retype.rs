//! Converts a stored column to another type, if no value changes.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef};
use arrow::compute::cast;
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use chrono_tz::Tz;
use iceberg::spec::Type;

use tarnfs_base::error::{Result, bail};

use super::{
    ConventionEvidence, ConventionFinder, DateOrder, DecimalMark, MarkHint, ParsingRules,
    TargetType, typed,
};
use crate::block::shown;
use crate::settings::InputSettings;

/// A table has no file whose other values could settle how one is spelled.
struct NoEvidence;

impl ConventionFinder for NoEvidence {
    fn marks(&self) -> ConventionEvidence<DecimalMark> {
        ConventionEvidence::None
    }

    fn orders(&self) -> ConventionEvidence<DateOrder> {
        ConventionEvidence::None
    }
}

/// Text is read as a drop's is, but `007` and `NA` are refused. Any other value must convert back to itself.
pub fn retyped(values: &ArrayRef, to: &Type, arrow: &DataType, zone: Tz) -> Result<ArrayRef> {
    let from = values.data_type();
    let (converted, changed) = if *from == DataType::Utf8 {
        let settings = InputSettings::parse(&BTreeMap::new(), None)?;
        let rules = ParsingRules::new(settings, zone, MarkHint::None, Box::new(NoEvidence));
        let wanted = TargetType { table: to, arrow, is_guessed: false };
        let converted =
            typed::convert(values, wanted, &rules).map_err(|refusal| refusal.into_error())?;
        let is_code = |row| {
            arrow.is_numeric()
                && array_value_to_string(values, row).is_ok_and(|it| super::number::is_code(&it))
        };
        let changed = (0..values.len())
            .find(|row| values.is_valid(*row) && (converted.is_null(*row) || is_code(*row)));
        (converted, changed)
    } else {
        // A value that does not fit becomes null, and so differs.
        let converted = cast(values, arrow)?;
        let changed = distinct(values, &cast(&converted, from)?)?.values().set_indices().next();
        (converted, changed)
    };
    match changed {
        Some(row) => {
            bail!(Invalid, "{} would change as a {to}", shown(&array_value_to_string(values, row)?))
        }
        None => Ok(converted),
    }
}
