//! Rules out rows without reading them, by what is known of their columns.
//!
//! The rows come in parts, such as a file's row groups, and all the parts are judged at once. An
//! answer errs only one way: a part that is not ruled out may still have no row that matches.

use arrow::array::{Array, ArrayRef, BooleanArray, Scalar};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;

use tarnfs_base::error::Result;

use super::{Comparison, Condition, Operand, Test};

/// What a condition asks of one column.
pub enum ColumnTest {
    IsNull,
    IsNotNull,
    /// The array has one value, of the column's type. It is never a float.
    Compare(Comparison, ArrayRef),
}

/// What is known of one column in each of some parts.
pub struct ColumnBounds {
    /// No value is below `lower` or above `upper`. Either is null where it is not known.
    pub lower: ArrayRef,
    pub upper: ArrayRef,
    pub may_have_null: BooleanBuffer,
    pub may_have_value: BooleanBuffer,
}

/// Tells which parts may have a row whose named column passes a test, or `None` if any may.
type Judge<'a> = &'a dyn Fn(&str, &ColumnTest) -> Result<Option<BooleanBuffer>>;

impl Condition {
    /// Which of some parts may have a row that meets the condition.
    pub fn may_match(&self, parts: usize, judge: Judge) -> Result<BooleanBuffer> {
        self.test.may_be(true, parts, judge)
    }

    /// The value that a column has in every row that meets the condition, in the column's type.
    pub fn required_value(&self, column: &str) -> Option<ArrayRef> {
        self.test.required_value(column)
    }
}

impl Test {
    /// Which parts may have a row for which the test gives `outcome`. Unknown is neither outcome.
    fn may_be(&self, outcome: bool, parts: usize, judge: Judge) -> Result<BooleanBuffer> {
        let inner = |test: &Self| test.may_be(outcome, parts, judge);
        let verdict = match (self, outcome) {
            (Self::Not(test), _) => Some(test.may_be(!outcome, parts, judge)?),
            (Self::And(a, b), true) | (Self::Or(a, b), false) => Some(&inner(a)? & &inner(b)?),
            (Self::And(a, b), false) | (Self::Or(a, b), true) => Some(&inner(a)? | &inner(b)?),
            (Self::IsNull(column), true) => judge(column, &ColumnTest::IsNull)?,
            (Self::IsNull(column), false) => judge(column, &ColumnTest::IsNotNull)?,
            (Self::Compare(..), _) => match self.against_literal() {
                Some((column, comparison, value)) => {
                    let comparison = if outcome { comparison } else { comparison.negated() };
                    judge(column, &ColumnTest::Compare(comparison, value.clone()))?
                }
                None => None,
            },
        };
        Ok(verdict.unwrap_or_else(|| BooleanBuffer::new_set(parts)))
    }

    /// A comparison with its column on the left, if the other side is a value of that column's type.
    fn against_literal(&self) -> Option<(&str, Comparison, &ArrayRef)> {
        let Self::Compare(left, comparison, right, _) = self else { return None };
        match (left, right) {
            (Operand::Column(name), Operand::Literal { as_column, .. }) => {
                Some((name, *comparison, as_column.as_ref()?))
            }
            (Operand::Literal { as_column, .. }, Operand::Column(name)) => {
                Some((name, comparison.mirrored(), as_column.as_ref()?))
            }
            _ => None,
        }
    }

    fn required_value(&self, column: &str) -> Option<ArrayRef> {
        if let Self::And(a, b) = self {
            return a.required_value(column).or_else(|| b.required_value(column));
        }
        let (name, comparison, value) = self.against_literal()?;
        (name == column && comparison == Comparison::Eq).then(|| value.clone())
    }
}

impl Comparison {
    fn negated(self) -> Self {
        match self {
            Self::Eq => Self::NotEq,
            Self::NotEq => Self::Eq,
            Self::Lt => Self::GtEq,
            Self::LtEq => Self::Gt,
            Self::Gt => Self::LtEq,
            Self::GtEq => Self::Lt,
        }
    }

    /// The same comparison with its sides exchanged.
    fn mirrored(self) -> Self {
        match self {
            Self::Eq | Self::NotEq => self,
            Self::Lt => Self::Gt,
            Self::LtEq => Self::GtEq,
            Self::Gt => Self::Lt,
            Self::GtEq => Self::LtEq,
        }
    }
}

impl ColumnBounds {
    /// For one part, all of whose rows have the one value of an array.
    pub fn of_constant(value: ArrayRef) -> Self {
        let is_null = value.is_null(0);
        Self {
            lower: value.clone(),
            upper: value,
            may_have_null: vec![is_null].into(),
            may_have_value: vec![!is_null].into(),
        }
    }

    /// Which parts may have a value that passes a test.
    pub fn allow(&self, test: &ColumnTest) -> Result<BooleanBuffer> {
        use Comparison::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        let (comparison, value) = match test {
            ColumnTest::IsNull => return Ok(self.may_have_null.clone()),
            ColumnTest::IsNotNull => return Ok(self.may_have_value.clone()),
            ColumnTest::Compare(comparison, value) => (*comparison, Scalar::new(value)),
        };
        let holds = |bound: &ArrayRef, comparison: Comparison| {
            comparison.apply(bound, &value).map(|verdicts| true_or_unknown(&verdicts))
        };
        let allowed = match comparison {
            Eq => &holds(&self.lower, LtEq)? & &holds(&self.upper, GtEq)?,
            NotEq => &holds(&self.lower, NotEq)? | &holds(&self.upper, NotEq)?,
            Lt | LtEq => holds(&self.lower, comparison)?,
            Gt | GtEq => holds(&self.upper, comparison)?,
        };
        Ok(&allowed & &self.may_have_value)
    }
}

fn true_or_unknown(verdicts: &BooleanArray) -> BooleanBuffer {
    verdicts.iter().map(|verdict| verdict.unwrap_or(true)).collect()
}

/// A value in another type, if that changes nothing about how it compares. Floats never qualify,
/// since statistics leave NaN out, and a large integer is equal to several of them.
pub(super) fn exactly_as(value: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    let converted = cast(value, to).ok().filter(|_| !value.data_type().is_floating())?;
    (*cast(&converted, value.data_type()).ok()? == **value).then_some(converted)
}
