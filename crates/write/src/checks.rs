//! Applies a table's own rules for rows, and finds the row that breaks one.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;

use tarnfs_base::error::{Error, ErrorKind, Result};
use tarnfs_input::InputRows;
use tarnfs_table::RowCheck;

/// Checks the dropped rows that have every column that a check reads, so that a refusal can name its
/// line. The others are checked once the fold has filled them in.
pub fn check_dropped(checks: &[RowCheck], rows: &InputRows) -> Result<()> {
    for RowCheck { columns, check } in checks {
        let places = columns.iter().map(|name| rows.batch.schema_ref().index_of(name));
        let places = places.collect::<Result<Vec<_>, _>>()?;
        let batch = rows.batch.project(&places)?;
        if check(&batch).is_ok() {
            continue;
        }
        let is_whole = |&row: &u32| {
            !rows.deletes.as_ref().is_some_and(|deletes| deletes.value(row as usize))
                && places.iter().all(|place| rows.present[*place].has(row as usize))
        };
        let whole: Vec<_> = (0..batch.num_rows() as u32).filter(is_whole).collect();
        if let Some((row, error)) = first_fault(&batch, &whole, &**check)? {
            return Err(error.context(rows.lines.name(row as usize)));
        }
    }
    Ok(())
}

/// The first of some rows that fails a check, found by halving.
fn first_fault(
    batch: &RecordBatch,
    rows: &[u32],
    check: &dyn Fn(&RecordBatch) -> Result<()>,
) -> Result<Option<(u32, Error)>> {
    match (check(&take_record_batch(batch, &UInt32Array::from(rows.to_vec()))?), rows) {
        (Ok(()), _) => Ok(None),
        (Err(error), [row]) if error.kind() == ErrorKind::Invalid => Ok(Some((*row, error))),
        (Err(error), [] | [_]) => Err(error),
        (Err(_), _) => {
            let (first, second) = rows.split_at(rows.len() / 2);
            let found = first_fault(batch, first, check)?;
            if found.is_some() { Ok(found) } else { first_fault(batch, second, check) }
        }
    }
}
