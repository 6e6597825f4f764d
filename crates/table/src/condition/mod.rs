//! A condition on rows in Spark's SQL: comparisons of columns and literals, joined by AND and OR.
//!
//! Types are settled as it is parsed, so whatever cannot be evaluated exactly is refused then.

mod bounds;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Datum, RecordBatch, Scalar, StringArray,
};
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::compute::kernels::cmp;
use arrow::compute::{CastOptions, and_kleene, cast_with_options, is_null, not, or_kleene};
use arrow::datatypes::{DataType, Float64Type, TimeUnit};
use chrono::DateTime;
use chrono_tz::Tz;
use iceberg::spec::Schema;
use sqlparser::ast::{BinaryOperator, Expr, InTarget, UnaryOperator, Value};
use sqlparser::dialect::DatabricksDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use tarnfs_base::error::{Error, Result, bail, err};

pub use self::bounds::{ColumnBounds, ColumnTest};
use crate::parquet_file::arrow_type;

/// A chain of ANDs is a tree as deep as it is long, so this also bounds the recursion.
const MAX_BYTES: usize = 4 << 10;
/// Holds every integer and decimal of a table exactly.
const EXACT: DataType = DataType::Decimal256(76, 38);
/// How many columns [`Condition::equal_to`] takes.
const MAX_EQUALITIES: usize = 64;

pub struct Condition {
    test: Test,
    /// The names of the columns that it reads, as the schema spells them.
    pub columns: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Eq,
    NotEq,
    Lt,
    LtEq,
    Gt,
    GtEq,
}

enum Test {
    /// Both operands are compared in the last type.
    Compare(Operand, Comparison, Operand, DataType),
    IsNull(String),
    Not(Box<Test>),
    And(Box<Test>, Box<Test>),
    Or(Box<Test>, Box<Test>),
}

enum Operand {
    Column(String),
    Literal {
        value: ArrayRef,
        /// The same value in the type of the column that it is compared with, if that holds it.
        as_column: Option<ArrayRef>,
    },
}

/// An operand before the other side of its comparison has given it a type.
enum Term {
    Column(String, DataType),
    Number(String),
    Text(String),
    Flag(bool),
}

impl Condition {
    pub fn parse(text: &str, schema: &Schema) -> Result<Self> {
        if text.len() > MAX_BYTES {
            bail!(Limit, "a condition may have at most {MAX_BYTES} bytes");
        }
        if text.contains('\\') {
            bail!(Invalid, "engines disagree about what a backslash in a condition means");
        }
        let invalid = |cause| err!(Invalid, "{cause}");
        let mut parser = Parser::new(&DatabricksDialect).try_with_sql(text).map_err(invalid)?;
        let expression = parser.parse_expr().map_err(invalid)?;
        parser.expect_token(&Token::EOF).map_err(invalid)?;
        let mut binder = ConditionBinder { schema, columns: Vec::new() };
        Ok(Self { test: binder.test(&expression)?, columns: binder.columns })
    }

    /// That each named column has a value, which is spelled as in a partition's name once that is
    /// unescaped. A time with no offset is in `zone`.
    pub fn equal_to(
        values: &[(String, Option<String>)],
        schema: &Schema,
        zone: Tz,
    ) -> Result<Self> {
        if values.len() > MAX_EQUALITIES {
            bail!(Limit, "at most {MAX_EQUALITIES} values can be looked up together");
        }
        let mut binder = ConditionBinder { schema, columns: Vec::new() };
        let each = values.iter().map(|(name, value)| {
            let (name, of) = binder.column(name)?;
            match value {
                None => Ok(Test::IsNull(name)),
                Some(text) => equality(name.clone(), of, text, zone)
                    .map_err(|error| error.context(format_args!("column {name}"))),
            }
        });
        let each = each.collect::<Result<Vec<_>>>()?.into_iter();
        let all = each.reduce(|a, b| Test::And(a.into(), b.into()));
        let test = all.ok_or_else(|| err!(Invalid, "no column is named"))?;
        Ok(Self { test, columns: binder.columns })
    }

    /// Null where the condition is unknown, as SQL has it.
    pub fn evaluate(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        self.test.evaluate(rows)
    }
}

impl Test {
    /// A balanced tree, since a list of `IN` may have more items than the stack has room for frames.
    fn any(mut tests: Vec<Self>) -> Option<Self> {
        if tests.len() <= 1 {
            return tests.pop();
        }
        let later = tests.split_off(tests.len() / 2);
        Some(Self::Or(Self::any(tests)?.into(), Self::any(later)?.into()))
    }

    fn evaluate(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        let column =
            |name: &str| rows.column_by_name(name).ok_or(err!(Internal, "no column {name}"));
        Ok(match self {
            Self::IsNull(name) => is_null(column(name)?)?,
            Self::Not(test) => not(&test.evaluate(rows)?)?,
            Self::And(a, b) => and_kleene(&a.evaluate(rows)?, &b.evaluate(rows)?)?,
            Self::Or(a, b) => or_kleene(&a.evaluate(rows)?, &b.evaluate(rows)?)?,
            Self::Compare(left, comparison, right, of) => {
                let values = |operand: &Operand| -> Result<Box<dyn Datum>> {
                    Ok(match operand {
                        Operand::Column(name) => Box::new(comparable(column(name)?, of)?),
                        Operand::Literal { value, .. } => Box::new(Scalar::new(value.clone())),
                    })
                };
                comparison.apply(&*values(left)?, &*values(right)?)?
            }
        })
    }
}

impl Comparison {
    fn of(operator: &BinaryOperator) -> Option<Self> {
        Some(match operator {
            BinaryOperator::Eq => Self::Eq,
            BinaryOperator::NotEq => Self::NotEq,
            BinaryOperator::Lt => Self::Lt,
            BinaryOperator::LtEq => Self::LtEq,
            BinaryOperator::Gt => Self::Gt,
            BinaryOperator::GtEq => Self::GtEq,
            _ => return None,
        })
    }

    fn apply(self, left: &dyn Datum, right: &dyn Datum) -> Result<BooleanArray> {
        let compare = match self {
            Self::Eq => cmp::eq,
            Self::NotEq => cmp::neq,
            Self::Lt => cmp::lt,
            Self::LtEq => cmp::lt_eq,
            Self::Gt => cmp::gt,
            Self::GtEq => cmp::gt_eq,
        };
        Ok(compare(left, right)?)
    }
}

/// As in Spark, the two zeros are equal, and every NaN is the same value, above all others.
fn comparable(array: &ArrayRef, of: &DataType) -> Result<ArrayRef> {
    let array = cast_with_options(array, of, &CastOptions { safe: false, ..Default::default() })?;
    let Some(floats) = array.as_primitive_opt::<Float64Type>() else { return Ok(array) };
    let normal = |value: f64| if value.is_nan() { f64::NAN } else { value + 0.0 };
    Ok(Arc::new(floats.unary::<_, Float64Type>(normal)))
}

struct ConditionBinder<'a> {
    schema: &'a Schema,
    columns: Vec<String>,
}

impl ConditionBinder<'_> {
    fn test(&mut self, expression: &Expr) -> Result<Test> {
        use BinaryOperator::{And, Or};
        use Comparison::{Eq, GtEq, LtEq};
        let negated = |is_negated, test| if is_negated { Test::Not(Box::new(test)) } else { test };
        Ok(match expression {
            Expr::Nested(inner) => self.test(inner)?,
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => negated(true, self.test(expr)?),
            Expr::IsNull(operand) | Expr::IsNotNull(operand) => {
                let Term::Column(name, _) = self.term(operand)? else {
                    return Err(unknown(operand));
                };
                negated(matches!(expression, Expr::IsNotNull(_)), Test::IsNull(name))
            }
            Expr::BinaryOp { left, op: And, right } => {
                Test::And(self.test(left)?.into(), self.test(right)?.into())
            }
            Expr::BinaryOp { left, op: Or, right } => {
                Test::Or(self.test(left)?.into(), self.test(right)?.into())
            }
            Expr::BinaryOp { left, op, right } if let Some(comparison) = Comparison::of(op) => {
                self.compare(left, comparison, right)?
            }
            Expr::Between { expr, negated: is_negated, low, high } => {
                let (low, high) = (self.compare(expr, GtEq, low)?, self.compare(expr, LtEq, high)?);
                negated(*is_negated, Test::And(low.into(), high.into()))
            }
            Expr::In { expr, target: InTarget::List(list), negated: is_negated, .. } => {
                let each = list.iter().map(|item| self.compare(expr, Eq, item));
                let any = Test::any(each.collect::<Result<_>>()?);
                negated(*is_negated, any.ok_or_else(|| unknown(expression))?)
            }
            other => return Err(unknown(other)),
        })
    }

    /// A column's name as the schema spells it, and its type.
    fn column(&mut self, name: &str) -> Result<(String, DataType)> {
        let mut fields = self.schema.as_struct().fields().iter();
        let exact = fields.clone().find(|field| field.name == name);
        let found = exact.or_else(|| fields.find(|field| field.name.eq_ignore_ascii_case(name)));
        let field = found.ok_or_else(|| err!(Invalid, "there is no column {name}"))?;
        if !self.columns.contains(&field.name) {
            self.columns.push(field.name.clone());
        }
        Ok((field.name.clone(), arrow_type(&field.field_type)?))
    }

    fn term(&mut self, expression: &Expr) -> Result<Term> {
        Ok(match expression {
            Expr::Nested(inner) => self.term(inner)?,
            Expr::Identifier(name) => {
                let (name, of) = self.column(&name.value)?;
                Term::Column(name, of)
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match self.term(expr)? {
                Term::Number(digits) => Term::Number(format!("-{digits}")),
                _ => return Err(unknown(expression)),
            },
            Expr::TypedString(typed) => {
                Term::Text(typed.value.clone().into_string().ok_or_else(|| unknown(expression))?)
            }
            Expr::Value(value) => match &value.value {
                Value::Number(digits, _) => Term::Number(digits.clone()),
                Value::SingleQuotedString(text) | Value::DoubleQuotedString(text) => {
                    Term::Text(text.clone())
                }
                Value::Boolean(flag) => Term::Flag(*flag),
                _ => return Err(unknown(expression)),
            },
            other => return Err(unknown(other)),
        })
    }

    fn compare(&mut self, left: &Expr, comparison: Comparison, right: &Expr) -> Result<Test> {
        let terms = [self.term(left)?, self.term(right)?];
        let of = common_type(&terms[0], &terms[1]).or_else(|| common_type(&terms[1], &terms[0]));
        let of = of.ok_or_else(|| err!(Invalid, "{left} cannot be compared with {right}"))?;
        compared(terms, comparison, of)
    }
}

/// The comparison of two terms in a type that both have.
fn compared(terms: [Term; 2], comparison: Comparison, of: DataType) -> Result<Test> {
    let column_type = terms.iter().find_map(|term| match term {
        Term::Column(_, of) => Some(of.clone()),
        _ => None,
    });
    let [left, right] = terms.map(|term| -> Result<Operand> {
        let value = match term {
            Term::Column(name, _) => return Ok(Operand::Column(name)),
            Term::Number(text) | Term::Text(text) => literal(&text, &of)?,
            Term::Flag(flag) => literal(&flag.to_string(), &of)?,
        };
        let as_column = column_type.as_ref().and_then(|to| bounds::exactly_as(&value, to));
        Ok(Operand::Literal { value, as_column })
    });
    Ok(Test::Compare(left?, comparison, right?, of))
}

/// An array of one value. Bytes are spelled in hexadecimal, with or without a UUID's hyphens.
fn literal(text: &str, of: &DataType) -> Result<ArrayRef> {
    let mismatch = || err!(Invalid, "{text:?} is not of its column's type");
    if matches!(of, DataType::Timestamp(_, Some(_))) && DateTime::parse_from_rfc3339(text).is_err()
    {
        bail!(Invalid, "{text:?} needs an offset, as in '2025-01-15 10:30:00Z'");
    }
    // A cast would cut what is finer than a microsecond.
    let is_too_fine = |time: DateTime<Tz>| !time.timestamp_subsec_nanos().is_multiple_of(1000);
    let spelled: ArrayRef = match of {
        DataType::Timestamp(TimeUnit::Microsecond, _)
            if string_to_datetime(&Tz::UTC, text).is_ok_and(is_too_fine) =>
        {
            return Err(mismatch());
        }
        DataType::FixedSizeBinary(_) | DataType::LargeBinary => {
            let bytes = hex::decode(text.replace('-', "")).map_err(|_| mismatch())?;
            Arc::new(BinaryArray::from_iter_values([bytes]))
        }
        _ => Arc::new(StringArray::from(vec![text])),
    };
    comparable(&spelled, of).ok().filter(|value| value.null_count() == 0).ok_or_else(mismatch)
}

/// That a column has the value which a text spells. The column's type says how to read the text.
fn equality(name: String, of: DataType, text: &str, zone: Tz) -> Result<Test> {
    let value = match &of {
        DataType::Boolean => text.to_ascii_lowercase().parse().ok().map(Term::Flag),
        // The float that is nearest to 0.1 is not the double that is.
        DataType::Float32 => {
            text.parse::<f32>().ok().map(|it| Term::Number(f64::from(it).to_string()))
        }
        DataType::Timestamp(_, Some(_)) => {
            string_to_datetime(&zone, text).ok().map(|time| Term::Text(time.to_utc().to_rfc3339()))
        }
        _ if of.is_numeric() => text.parse::<f64>().ok().map(|_| Term::Number(text.to_owned())),
        _ => Some(Term::Text(text.to_owned())),
    };
    let column = Term::Column(name, of.clone());
    let common = value.as_ref().and_then(|value| common_type(&column, value));
    match (value, common.or((of == DataType::LargeBinary).then_some(of))) {
        (Some(value), Some(common)) => compared([column, value], Comparison::Eq, common),
        _ => bail!(Invalid, "{text:?} is not of its column's type"),
    }
}

/// The type in which a column is compared with another term, if it can be.
fn common_type(column: &Term, other: &Term) -> Option<DataType> {
    let Term::Column(_, of) = column else { return None };
    let is_text = matches!(of, DataType::Utf8 | DataType::FixedSizeBinary(_)) || of.is_temporal();
    Some(match other {
        Term::Column(_, other) if of.is_numeric() && other.is_numeric() => {
            if of.is_floating() || other.is_floating() { DataType::Float64 } else { EXACT }
        }
        Term::Column(_, other) if of == other && !of.is_nested() => of.clone(),
        Term::Number(digits) if of.is_integer() && digits.parse::<i64>().is_ok() => DataType::Int64,
        Term::Number(digits) if of.is_numeric() => {
            if of.is_floating() || digits.contains(['e', 'E']) { DataType::Float64 } else { EXACT }
        }
        // A cast would cut the time from a literal that a date is compared with.
        Term::Text(text) if is_text && (*of != DataType::Date32 || text.len() <= 10) => of.clone(),
        Term::Flag(_) if *of == DataType::Boolean => DataType::Boolean,
        _ => return None,
    })
}

fn unknown(expression: &Expr) -> Error {
    err!(Invalid, "{expression} is not a comparison of columns and literals")
}

#[cfg(test)]
mod tests {
    use arrow::array::{Decimal128Array, Float64Array, Int64Array};
    use iceberg::spec::{NestedField, PrimitiveType};

    use super::*;

    fn evaluate(text: &str) -> Result<Vec<Option<bool>>> {
        let money = PrimitiveType::Decimal { precision: 38, scale: 2 };
        let types = [PrimitiveType::Long, money, PrimitiveType::Double, PrimitiveType::String];
        let fields = (1..).zip(["n", "Amount", "x", "a b"]).zip(types);
        let fields =
            fields.map(|((id, name), of)| NestedField::optional(id, name, of.into()).into());
        let schema = Schema::builder().with_fields(fields).build()?;
        let amounts = Decimal128Array::from(vec![1, -250, 10_i128.pow(37)]);
        let columns: Vec<ArrayRef> = vec![
            Arc::new(Int64Array::from(vec![Some(1), Some(i64::MAX), None])),
            Arc::new(amounts.with_precision_and_scale(38, 2)?),
            Arc::new(Float64Array::from(vec![-0.0, -f64::NAN, -1.5])),
            Arc::new(StringArray::from(vec!["it's", "b", ""])),
        ];
        let rows = RecordBatch::try_new(crate::parquet_file::arrow_schema(&schema)?, columns)?;
        Ok(Condition::parse(text, &schema)?.evaluate(&rows)?.iter().collect())
    }

    #[test]
    fn comparisons_are_exact_and_null_is_unknown() {
        let (yes, no) = (Some(true), Some(false));
        for (text, expected) in [
            ("n > 9223372036854775806.5", [no, yes, None]),
            ("amount > - 2.5 AND amount <= n", [yes, no, None]),
            ("0.005 < amount and ( n < 2 or n is null )", [yes, no, yes]),
            ("x >= 0", [yes, yes, no]),
            ("`a b` in ('it''s', '')", [yes, no, yes]),
            ("n not between 0 and 1", [no, yes, None]),
        ] {
            assert_eq!(evaluate(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn what_is_not_a_comparison_is_refused_by_name() {
        for (text, named) in [
            ("length(`a b`) > 1", "length"),
            ("n + 1 > 2", "n + 1"),
            ("n = 'one'", "cannot be compared"),
            ("m = 1", "no column m"),
            ("n = 1; drop table t", "EOF"),
        ] {
            let error = evaluate(text).unwrap_err().to_string();
            assert!(error.contains(named), "{text}: {error}");
        }
    }
}
