//! Nets the rows that left a table against the rows that came, leaving one change for each key.
//!
//! Rows are compared in Arrow's row encoding. Too many for memory are dealt into files by their
//! key's hash, and each file is netted alone.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, RecordBatch, StringArray, make_array};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use arrow::row::{RowConverter, SortField};
use bytes::Bytes;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_table::parquet_file::Batches;

pub const INSERT: &str = "insert";

/// Constant, not a share of the memory limit, because it decides the order of the output.
pub const HELD_BYTES: usize = 8 << 20;
/// What a held row costs beyond its bytes, the maps that net it included.
const ROW_OVERHEAD: usize = 160;
const FAN_OUT: usize = 64;
/// Rows that four rounds of hashing leave together share a key.
const MAX_DEPTH: u64 = 4;
const BATCH_ROWS: usize = 8192;

pub struct ChangeNetter {
    env: Arc<Env>,
    /// `_op`, then the rows' columns.
    schema: SchemaRef,
    key: Vec<usize>,
    keys: RowConverter,
    rows: RowConverter,
    pile: SpillableRecords,
    /// Whether an update is two rows, with the old values and then the new.
    is_diff: bool,
}

struct SignedRow {
    /// 1 for a row that came, -1 for one that left.
    sign: i8,
    /// The whole row where the table has no key.
    key: Bytes,
    row: Bytes,
}

struct SpillableRecords {
    depth: u64,
    limit: usize,
    held: Vec<SignedRow>,
    bytes: usize,
    files: Vec<BufWriter<File>>,
}

impl ChangeNetter {
    pub fn new(env: &Arc<Env>, schema: SchemaRef, key: Vec<usize>, is_diff: bool) -> Result<Self> {
        let fields: Vec<_> = schema
            .fields()
            .iter()
            .skip(1)
            .map(|field| SortField::new(without_maps(field.data_type())))
            .collect();
        let keys = RowConverter::new(key.iter().map(|column| fields[*column].clone()).collect())?;
        Ok(Self {
            env: env.clone(),
            schema,
            key,
            keys,
            rows: RowConverter::new(fields)?,
            pile: SpillableRecords::new(0, HELD_BYTES),
            is_diff,
        })
    }

    pub fn add(&mut self, batch: &RecordBatch, sign: i8) -> Result<()> {
        let columns =
            batch.columns().iter().map(|column| retype(column, &without_maps(column.data_type())));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let key_columns: Vec<_> = self.key.iter().map(|column| columns[*column].clone()).collect();
        let keys = self.keys.convert_columns(&key_columns)?;
        let mut keys = keys.iter();
        for row in &self.rows.convert_columns(&columns)? {
            let row = Bytes::copy_from_slice(row.data());
            let key =
                keys.next().map_or_else(|| row.clone(), |key| Bytes::copy_from_slice(key.data()));
            self.pile.push(&self.env, SignedRow { sign, key, row })?;
        }
        Ok(())
    }

    /// Without a key an update is a delete and an insert. All deletes then come first, as they do
    /// with `deletes_first`, so that the changes also replicate the table into one that has a key.
    pub fn finish(mut self, deletes_first: bool) -> Batches {
        let mut first = Some(std::mem::replace(&mut self.pile, SpillableRecords::new(0, 0)));
        let mut inserts =
            (deletes_first || self.key.is_empty()).then(|| SpillableRecords::new(0, HELD_BYTES));
        let mut files = Vec::new();
        tarnfs_table::scan::chain(std::iter::from_fn(move || {
            let spilled =
                || files.pop().map(|(pile, file)| SpillableRecords::load(&self.env, pile, file));
            let pile = first.take().map(Ok).or_else(spilled).or_else(|| inserts.take().map(Ok))?;
            Some(pile.and_then(|pile| {
                for file in pile.files {
                    files.push((SpillableRecords::new(pile.depth + 1, pile.limit), file));
                }
                let mut changes = settle(&pile.held, self.is_diff);
                if let Some(inserts) = &mut inserts {
                    for (_, row) in changes.extract_if(.., |(op, _)| *op == INSERT) {
                        let row = Bytes::copy_from_slice(row);
                        inserts.push(&self.env, SignedRow { sign: 1, key: row.clone(), row })?;
                    }
                }
                let batches: Vec<_> =
                    changes.chunks(BATCH_ROWS).map(|changes| self.batch(changes)).collect();
                Ok(Box::new(batches.into_iter()) as Batches)
            }))
        }))
    }

    fn batch(&self, changes: &[(&str, &[u8])]) -> Result<RecordBatch> {
        let parser = self.rows.parser();
        let decoded = self.rows.convert_rows(changes.iter().map(|(_, row)| parser.parse(row)))?;
        let mut columns: Vec<ArrayRef> =
            vec![Arc::new(StringArray::from_iter_values(changes.iter().map(|(op, _)| op)))];
        for (column, field) in decoded.iter().zip(self.schema.fields().iter().skip(1)) {
            columns.push(retype(column, field.data_type())?);
        }
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }
}

/// The changes that records amount to, in the order in which their rows first appear.
fn settle(records: &[SignedRow], is_diff: bool) -> Vec<(&'static str, &[u8])> {
    let mut balance = HashMap::<&[u8], i64>::new();
    for record in records {
        *balance.entry(&record.row).or_default() += i64::from(record.sign);
    }
    // For each key, whether a row of it left and whether one came.
    let mut sides = HashMap::<&[u8], (bool, bool)>::new();
    let mut rest = Vec::new();
    for record in records {
        let Some(count) = balance.remove(&*record.row).filter(|count| *count != 0) else {
            continue;
        };
        let (left, came) = sides.entry(&record.key).or_default();
        *(if count < 0 { left } else { came }) = true;
        rest.push((record, count));
    }
    if is_diff {
        // A key's old values come just before its new ones.
        let mut places = HashMap::new();
        rest.iter()
            .enumerate()
            .for_each(|(place, (record, _))| _ = places.entry(&*record.key).or_insert(place));
        rest.sort_by_key(|(record, count)| (places.get(&*record.key).copied(), *count > 0));
    }
    let changes = rest.into_iter().flat_map(|(record, count)| {
        let (op, times) = match (sides.get(&*record.key), count > 0) {
            (Some((true, true)), true) if is_diff => ("+U", count),
            (Some((true, true)), false) if is_diff => ("-U", -count),
            (Some((true, true)), true) => ("update", count),
            (Some((true, true)), false) => ("update", 0),
            (_, true) => (INSERT, count),
            (_, false) => ("delete", -count),
        };
        (0..times).map(move |_| (op, &*record.row))
    });
    changes.collect()
}

impl SpillableRecords {
    fn new(depth: u64, limit: usize) -> Self {
        Self { depth, limit, held: Vec::new(), bytes: 0, files: Vec::new() }
    }

    fn push(&mut self, env: &Env, record: SignedRow) -> Result<()> {
        self.bytes += record.key.len() + record.row.len() + ROW_OVERHEAD;
        self.held.push(record);
        if self.bytes <= self.limit || self.depth >= MAX_DEPTH {
            return Ok(());
        }
        while self.files.len() < FAN_OUT {
            self.files.push(BufWriter::new(env.cache.scratch()?));
        }
        for record in self.held.drain(..) {
            let hash = xxhash_rust::xxh3::xxh3_64_with_seed(&record.key, self.depth);
            let file = &mut self.files[hash as usize % FAN_OUT];
            file.write_all(&record.sign.to_le_bytes())?;
            for part in [record.key, record.row] {
                file.write_all(&part.len().to_le_bytes())?;
                file.write_all(&part)?;
            }
        }
        Ok(())
    }

    fn load(env: &Env, mut pile: Self, file: BufWriter<File>) -> Result<Self> {
        let mut file = file.into_inner().map_err(std::io::IntoInnerError::into_error)?;
        file.rewind()?;
        let mut file = BufReader::new(file);
        while let Some(&sign) = file.fill_buf()?.first() {
            file.consume(1);
            let mut part = || -> Result<Bytes> {
                let mut len = [0; size_of::<usize>()];
                file.read_exact(&mut len)?;
                let mut bytes = vec![0; usize::from_le_bytes(len)];
                file.read_exact(&mut bytes)?;
                Ok(bytes.into())
            };
            pile.push(env, SignedRow { sign: sign.cast_signed(), key: part()?, row: part()? })?;
        }
        Ok(pile)
    }
}

/// The row encoding has no maps, but a map is laid out exactly as a list of its entries.
fn without_maps(of: &DataType) -> DataType {
    let field = |field: &FieldRef| {
        Arc::new(field.as_ref().clone().with_data_type(without_maps(field.data_type())))
    };
    match of {
        DataType::Map(inner, _) | DataType::List(inner) => DataType::List(field(inner)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(field).collect()),
        other => other.clone(),
    }
}

fn retype(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    fn relabel(data: ArrayData, to: &DataType) -> Result<ArrayData> {
        let fields = match to {
            _ if data.data_type() == to => return Ok(data),
            DataType::Map(inner, _) | DataType::List(inner) => std::slice::from_ref(inner),
            DataType::Struct(fields) => fields,
            _ => &[],
        };
        let children = data
            .child_data()
            .iter()
            .zip(fields)
            .map(|(child, field)| relabel(child.clone(), field.data_type()));
        let children = children.collect::<Result<_>>()?;
        Ok(data.into_builder().data_type(to.clone()).child_data(children).build()?)
    }
    Ok(make_array(relabel(array.to_data(), to)?))
}

#[cfg(test)]
mod tests {
    use arrow::array::{AsArray, Int32Array};
    use arrow::datatypes::{Field, Int32Type, Schema};

    use super::*;

    fn net(
        key: Vec<usize>,
        limit: usize,
        left: &[(i32, i32)],
        came: &[(i32, i32)],
    ) -> Vec<(String, i32, i32)> {
        let directory = tempfile::tempdir().unwrap();
        let fields = [("_op", DataType::Utf8), ("k", DataType::Int32), ("v", DataType::Int32)];
        let schema = Schema::new(fields.map(|(name, of)| Field::new(name, of, true)).to_vec());
        let is_keyed = !key.is_empty();
        let mut net =
            ChangeNetter::new(&Env::for_test(directory.path()), Arc::new(schema), key, false)
                .unwrap();
        net.pile.limit = limit;
        for (rows, sign) in [(left, -1), (came, 1)] {
            let (keys, values): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
            let columns =
                [keys, values].map(|column| ("", Arc::new(Int32Array::from(column)) as ArrayRef));
            net.add(&RecordBatch::try_from_iter(columns).unwrap(), sign).unwrap();
        }
        let mut changes = Vec::new();
        for batch in net.finish(false).map(Result::unwrap) {
            let number = |column, row| batch.column(column).as_primitive::<Int32Type>().value(row);
            let ops = batch.column(0).as_string::<i32>().iter().flatten().enumerate();
            changes.extend(ops.map(|(row, op)| (op.to_owned(), number(1, row), number(2, row))));
        }
        assert!(is_keyed || changes.is_sorted_by_key(|(op, ..)| op == INSERT));
        changes.sort();
        changes
    }

    #[test]
    fn each_key_gets_one_change_in_memory_or_spilled() {
        for limit in [HELD_BYTES, 400] {
            let changes =
                net(vec![0], limit, &[(1, 1), (2, 2), (3, 3)], &[(2, 2), (3, 30), (4, 4)]);
            assert_eq!(
                changes,
                [("delete".into(), 1, 1), ("insert".into(), 4, 4), ("update".into(), 3, 30)]
            );
        }
    }

    #[test]
    fn without_a_key_deletes_come_first_even_when_spilled() {
        let rows = |value| (0..50).map(|key| (key, value)).collect::<Vec<_>>();
        assert_eq!(net(vec![], 400, &rows(1), &rows(2)).len(), 100);
    }

    #[test]
    fn without_a_key_equal_rows_cancel_one_for_one() {
        let changes = net(vec![], HELD_BYTES, &[(1, 1), (2, 2)], &[(1, 1), (1, 1), (1, 1), (2, 3)]);
        let inserts =
            [(1, 1), (1, 1), (2, 3)].map(|(key, value)| ("insert".to_owned(), key, value));
        assert_eq!(changes, [&[("delete".to_owned(), 2, 2)][..], &inserts].concat());
    }
}
