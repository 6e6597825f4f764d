//! The columns of a change stream that say what each row does.

use arrow::array::{ArrayRef, AsArray, UInt64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::DataType;
use iceberg::spec::{PrimitiveType, Type};

use crate::block::{RawBlock, RawValues, shown};
use crate::names::CHANGE_ID;
use crate::value::{self, ParsingRules, Refusal, SizeAllowance, TargetType};

/// What the rows of a block do.
#[derive(Default)]
pub struct RowActions {
    pub deletes: Option<BooleanBuffer>,
    /// The rows that are not skipped: Flink's `-U` only announces the `+U` after it.
    pub kept: Option<BooleanBuffer>,
    /// See [`InputRows::wins_ties`](crate::InputRows::wins_ties).
    pub wins_ties: Option<BooleanBuffer>,
}

pub fn operations(values: &RawValues, rules: &ParsingRules) -> Result<RowActions, Refusal> {
    const CREATES: [&str; 4] = ["c", "insert", "i", "+I"];
    const WRITES: [&str; 5] = ["u", "update", "upsert", "r", "+U"];
    const DELETES: [&str; 3] = ["delete", "d", "-D"];
    let words = convert(values, PrimitiveType::String, &DataType::Utf8, rules)?;
    let (mut deletes, mut kept, mut wins_ties) = (Vec::new(), Vec::new(), Vec::new());
    for (row, word) in words.as_string::<i32>().iter().enumerate() {
        let word = word.unwrap_or_default().trim();
        let is_in = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(word));
        let (is_delete, is_skipped) = (is_in(&DELETES), is_in(&["-U"]));
        wins_ties.push(is_delete || is_in(&CREATES));
        if !(is_delete || is_in(&CREATES) || is_skipped || word.is_empty() || is_in(&WRITES)) {
            let why =
                format_args!("{} is not an operation; write insert, update or delete", shown(word));
            return Err(Refusal::new(row, why));
        }
        deletes.push(is_delete);
        kept.push(!is_skipped);
    }
    let [deletes, kept, wins_ties] = [deletes, kept, wins_ties].map(|rows| Some(rows.into()));
    Ok(RowActions { deletes, kept, wins_ties })
}

/// The ids that the reader of change events gave a block's rows, if it gave any.
pub fn change_ids(block: &RawBlock) -> Option<UInt64Array> {
    match &block.columns.iter().find(|column| column.name == CHANGE_ID)?.values {
        RawValues::Text(cells) => Some(cells.iter().map(|cell| cell.text.parse().ok()).collect()),
        _ => None,
    }
}

/// The rows whose flag is true.
pub fn flagged(values: &RawValues, rules: &ParsingRules) -> Result<BooleanBuffer, Refusal> {
    let flags = convert(values, PrimitiveType::Boolean, &DataType::Boolean, rules)?;
    Ok(flags.as_boolean().iter().map(|flag| flag == Some(true)).collect())
}

fn convert(
    values: &RawValues,
    to: PrimitiveType,
    arrow: &DataType,
    rules: &ParsingRules,
) -> Result<ArrayRef, Refusal> {
    let wanted = TargetType { table: &Type::Primitive(to), arrow, is_guessed: false };
    value::convert(values, wanted, rules, &SizeAllowance::for_rows(values.len()))
}
