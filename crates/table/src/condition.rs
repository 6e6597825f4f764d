//! A condition on rows in Spark's SQL: comparisons of columns and literals, joined by AND and OR.
//!
//! Types are settled as it is parsed, so whatever cannot be evaluated exactly is refused then.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, Scalar, StringArray};
use arrow::compute::kernels::cmp;
use arrow::compute::{CastOptions, and_kleene, cast_with_options, is_null, not, or_kleene};
use arrow::datatypes::{DataType, Float64Type};
use chrono::DateTime;
use iceberg::spec::Schema;
use sqlparser::ast::{BinaryOperator, Expr, InTarget, UnaryOperator, Value};
use sqlparser::dialect::DatabricksDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use tarnfs_base::error::{Error, Result, bail, err};

use crate::parquet_file::arrow_type;

/// A chain of ANDs is a tree as deep as it is long, so this also bounds the recursion.
const MAX_BYTES: usize = 4 << 10;
/// Holds every integer and decimal of a table exactly.
const EXACT: DataType = DataType::Decimal256(76, 38);

pub struct Condition {
    test: Test,
    /// The names of the columns that it reads, as the schema spells them.
    pub columns: Vec<String>,
}

enum Test {
    Compare(Operand, BinaryOperator, Operand, DataType),
    IsNull(String),
    Not(Box<Test>),
    And(Box<Test>, Box<Test>),
    Or(Box<Test>, Box<Test>),
}

enum Operand {
    Column(String),
    Literal(Scalar<ArrayRef>),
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

    /// Null where the condition is unknown, as SQL has it.
    pub fn evaluate(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        self.test.evaluate(rows)
    }
}

impl Test {
    fn evaluate(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        let column =
            |name: &str| rows.column_by_name(name).ok_or(err!(Internal, "no column {name}"));
        Ok(match self {
            Self::IsNull(name) => is_null(column(name)?)?,
            Self::Not(test) => not(&test.evaluate(rows)?)?,
            Self::And(a, b) => and_kleene(&a.evaluate(rows)?, &b.evaluate(rows)?)?,
            Self::Or(a, b) => or_kleene(&a.evaluate(rows)?, &b.evaluate(rows)?)?,
            Self::Compare(left, operator, right, of) => {
                let values = |operand: &Operand| -> Result<Box<dyn arrow::array::Datum>> {
                    Ok(match operand {
                        Operand::Column(name) => Box::new(comparable(column(name)?, of)?),
                        Operand::Literal(value) => Box::new(value.clone()),
                    })
                };
                let compare = match operator {
                    BinaryOperator::Eq => cmp::eq,
                    BinaryOperator::NotEq => cmp::neq,
                    BinaryOperator::Lt => cmp::lt,
                    BinaryOperator::LtEq => cmp::lt_eq,
                    BinaryOperator::Gt => cmp::gt,
                    _ => cmp::gt_eq,
                };
                compare(&*values(left)?, &*values(right)?)?
            }
        })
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
        use BinaryOperator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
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
            Expr::BinaryOp { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right } => {
                self.compare(left, op.clone(), right)?
            }
            Expr::Between { expr, negated: is_negated, low, high } => {
                let (low, high) = (self.compare(expr, GtEq, low)?, self.compare(expr, LtEq, high)?);
                negated(*is_negated, Test::And(low.into(), high.into()))
            }
            Expr::In { expr, target: InTarget::List(list), negated: is_negated, .. } => {
                let each = list.iter().map(|item| self.compare(expr, Eq, item));
                let each = each.collect::<Result<Vec<_>>>()?.into_iter();
                let any = each.reduce(|a, b| Test::Or(a.into(), b.into()));
                negated(*is_negated, any.ok_or_else(|| unknown(expression))?)
            }
            other => return Err(unknown(other)),
        })
    }

    fn term(&mut self, expression: &Expr) -> Result<Term> {
        Ok(match expression {
            Expr::Nested(inner) => self.term(inner)?,
            Expr::Identifier(name) => {
                let fields = self.schema.as_struct().fields().iter();
                let exact = fields.clone().find(|field| field.name == name.value);
                let found = exact
                    .or(fields.into_iter().find(|it| it.name.eq_ignore_ascii_case(&name.value)));
                let field = found.ok_or_else(|| err!(Invalid, "there is no column {name}"))?;
                if !self.columns.contains(&field.name) {
                    self.columns.push(field.name.clone());
                }
                Term::Column(field.name.clone(), arrow_type(&field.field_type)?)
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

    fn compare(&mut self, left: &Expr, operator: BinaryOperator, right: &Expr) -> Result<Test> {
        let terms = [self.term(left)?, self.term(right)?];
        let of = common_type(&terms[0], &terms[1]).or_else(|| common_type(&terms[1], &terms[0]));
        let of = of.ok_or_else(|| err!(Invalid, "{left} cannot be compared with {right}"))?;
        let [left, right] = terms.map(|term| {
            let text = match term {
                Term::Column(name, _) => return Ok(Operand::Column(name)),
                Term::Number(text) | Term::Text(text) => text,
                Term::Flag(flag) => flag.to_string(),
            };
            let is_instant = matches!(of, DataType::Timestamp(_, Some(_)));
            if is_instant && DateTime::parse_from_rfc3339(&text).is_err() {
                bail!(Invalid, "{text:?} needs an offset, as in '2025-01-15 10:30:00Z'");
            }
            let value = comparable(&(Arc::new(StringArray::from(vec![&*text])) as _), &of);
            let value = value.ok().filter(|value| value.null_count() == 0);
            let value =
                value.ok_or_else(|| err!(Invalid, "{text:?} is not of its column's type"))?;
            Ok(Operand::Literal(Scalar::new(value)))
        });
        Ok(Test::Compare(left?, operator, right?, of))
    }
}

/// The type in which a column is compared with another term, if it can be.
fn common_type(column: &Term, other: &Term) -> Option<DataType> {
    let Term::Column(_, of) = column else { return None };
    let is_text = matches!(of, DataType::Utf8) || of.is_temporal();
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
