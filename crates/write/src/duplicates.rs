//! Finds keys that are live more than once, from the data files themselves and not the index.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::util::display::array_value_to_string;

use tarnfs_base::error::Result;
use tarnfs_table::{Selection, WriteBase, scan};

use crate::keys::{self, Keys};
use crate::sort::{self, RowSorter};
use crate::sort_budget;

const EXAMPLES: usize = 5;

#[derive(Debug, Default)]
pub struct Duplicates {
    /// How many keys have more than one row.
    pub count: u64,
    /// The first few, as `column=value` pairs.
    pub examples: Vec<String>,
}

pub fn duplicate_keys(table: &dyn WriteBase) -> Result<Duplicates> {
    let key = Keys::new(table, &table.rules()?.schema)?;
    let fields = key.key_fields();
    let (env, columns, mut found) = (table.env(), fields.len(), Duplicates::default());
    if columns == 0 {
        return Ok(found);
    }
    let mut sorter = RowSorter::new(env, sort_budget(env));
    let slices = table.contents(&Selection::Current)?.slices.clone();
    for batch in scan::all_rows(env, slices, &keys::schema_of(fields)?) {
        let batch = batch?;
        let bytes: ArrayRef = Arc::new(key.of_columns(&batch, 0..columns)?);
        sorter.push(sort::extended(&batch, [bytes])?)?;
    }
    let (mut last, mut repeats) = (Vec::new(), 0u64);
    for batch in sorter.finish()?.stream()? {
        let batch = batch?;
        for (row, key) in sort::sort_bytes(&batch)?.iter().flatten().enumerate() {
            repeats = if key == last { repeats + 1 } else { 0 };
            key.clone_into(&mut last);
            found.count += u64::from(repeats == 1);
            if repeats == 1 && found.examples.len() < EXAMPLES {
                found.examples.push(spell(&batch, row, columns)?);
            }
        }
    }
    Ok(found)
}

fn spell(batch: &RecordBatch, row: usize, columns: usize) -> Result<String> {
    let pair = |column| {
        let value = array_value_to_string(batch.column(column), row)?;
        Ok(format!("{}={value}", batch.schema_ref().field(column).name()))
    };
    Ok((0..columns).map(pair).collect::<Result<Vec<_>>>()?.join(", "))
}
