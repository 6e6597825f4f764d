//! Gives a row whose key has changed the values that it had under its old key.
//!
//! Debezium sends a key change as a delete and a create, and PostgreSQL's log has no large value
//! that the change left alone. The two events share a change id, but sorting by key parts them.
//! So before the fold, the rows of the keys involved are collected, and each missing value is
//! traced back: through the old key's earlier rows in this commit, which may be key changes too,
//! and then to its stored row. The values are filled in a window at a time.
//!
//! Events may come twice. A new key that already has a row has been through the change, and keeps
//! that row's values. The old key's stored row may then be a later one, which the ordering column
//! tells. A row whose values cannot be traced beyond doubt is left for the fold to refuse.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, BinaryArray, BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::{concat_batches, filter_record_batch, interleave};

use tarnfs_base::error::{Result, bail};
use tarnfs_table::{TableFile, WriteBase};

use crate::drops::{ReadDrop, RowId, RowMarks};
use crate::index::{Index, Indexed, IndexedFile, Match};
use crate::keys::{self, Keys};
use crate::sort::{self, size_of_rows};
use crate::{sort_budget, stored_rows};

/// Where a column's value is to be found.
#[derive(Clone, Copy, PartialEq)]
enum ValueOrigin {
    /// In one of the collected rows.
    Collected(usize),
    /// In the table, by file and position.
    Stored(usize, u64),
    /// The row never had the column, so it takes its default.
    Absent,
    /// The row had a value, which neither the commit nor the table holds.
    Unknown,
}

pub struct KeyChanges<'a> {
    base: &'a dyn WriteBase,
    keys: &'a Keys,
    files: &'a [Arc<dyn TableFile>],
    /// The table's columns that some row with a new key lacks.
    columns: Vec<usize>,
    /// The rows of every old and new key, in order of key, with only those columns, the ordering
    /// column and their marks.
    collected: RecordBatch,
    /// For each row to be filled in, the origin of each of those columns.
    origins: HashMap<RowId, Vec<ValueOrigin>>,
}

impl<'a> KeyChanges<'a> {
    /// Traces the key changes of a commit, if it has any that lack values.
    pub fn find(
        base: &'a dyn WriteBase,
        keys: &'a Keys,
        files: &'a [Arc<dyn TableFile>],
        drops: &mut [&mut ReadDrop],
    ) -> Result<Option<Self>> {
        if keys.key.is_empty() || !drops.iter().any(|drop| drop.has_key_changes) {
            return Ok(None);
        }
        let (columns, collected) = collect(drops, keys.ordering, sort_budget(base.env()))?;
        let orderings = keys::encode_columns(&collected, keys.ordering.map(|_| columns.len()))?;
        let marks = RowMarks::of(&collected)?;
        let indexed = files.iter().cloned().map(IndexedFile::Live).collect();
        let mut found =
            Index::new(base.env(), Indexed::rows(base, keys)?, indexed).find(marks.keys)?;
        // Where another engine left a key twice, the row that would win comes last, and stays.
        found.sort_by(|a, b| a.value.cmp(&b.value));
        let stored = found.iter().map(|it| (marks.keys.value(it.row), it)).collect();
        let origins = Tracer::new(&marks, &orderings, stored).origins(&columns);
        Ok(Some(Self { base, keys, files, columns, collected, origins }))
    }

    /// Fills in the rows of a window that have a new key, and marks them as whole.
    pub fn fill(&self, window: &RecordBatch) -> Result<RecordBatch> {
        let marks = RowMarks::of(window)?;
        let origins: Vec<_> =
            (0..window.num_rows()).map(|row| self.origins.get(&marks.id(row))).collect();
        let stored =
            origins.iter().flatten().copied().flatten().filter_map(|origin| match *origin {
                ValueOrigin::Stored(file, position) => Some((file, position)),
                _ => None,
            });
        let wanted: Vec<_> = stored.collect::<BTreeSet<_>>().into_iter().collect();
        let schema =
            keys::schema_of(self.columns.iter().map(|column| self.keys.field(*column).clone()))?;
        let (fetched, places) = stored_rows::fetch(self.base.env(), self.files, &schema, &wanted)?;
        let places: HashMap<_, _> = wanted.into_iter().zip(places).collect();

        let mut arrays = window.columns().to_vec();
        let mut absent: Vec<_> = marks.absent.iter().flatten().map(<[u8]>::to_vec).collect();
        for (index, &column) in self.columns.iter().enumerate() {
            let mut sources: Vec<&dyn Array> =
                fetched.iter().map(|rows| &**rows.column(index)).collect();
            let (own, collected) = (sources.len(), sources.len() + 1);
            sources.extend([&**window.column(column), &**self.collected.column(index)]);
            let picks = origins.iter().enumerate().map(|(row, origins)| {
                let pick = match origins.filter(|_| marks.lacks(row, column)).map(|all| all[index])
                {
                    Some(ValueOrigin::Collected(row)) => (collected, row),
                    Some(ValueOrigin::Stored(file, position)) => places[&(file, position)],
                    _ => return (own, row),
                };
                absent[row][column / 8] &= !(1 << (column % 8));
                pick
            });
            arrays[column] = interleave(&sources, &picks.collect::<Vec<_>>())?;
        }
        let change_ids = marks.change_ids.iter().zip(&origins);
        let change_ids: UInt64Array =
            change_ids.map(|(id, filled)| id.filter(|_| filled.is_none())).collect();
        RowMarks::replace(&mut arrays, BinaryArray::from_iter_values(absent), change_ids)?;
        Ok(RecordBatch::try_new(window.schema(), arrays)?)
    }
}

/// The columns that the key changes lack, and those columns of every row of the keys involved.
fn collect(
    drops: &mut [&mut ReadDrop],
    ordering: Option<usize>,
    budget: usize,
) -> Result<(Vec<usize>, RecordBatch)> {
    let mut batches =
        || sort::merge(drops.iter_mut().map(|drop| drop.stream()).collect::<Result<_>>()?);
    let (mut ids, mut columns, mut width) = (HashSet::new(), BTreeSet::new(), 0);
    for batch in batches()? {
        let batch = batch?;
        let marks = RowMarks::of(&batch)?;
        width = batch.num_columns() - RowMarks::COLUMNS;
        for row in (0..batch.num_rows()).filter(|row| marks.has_new_key(*row)) {
            ids.extend(marks.change_id(row));
            columns.extend((0..width).filter(|column| marks.lacks(row, *column)));
        }
    }
    let mut involved = HashSet::new();
    for batch in batches()? {
        let batch = batch?;
        let marks = RowMarks::of(&batch)?;
        let is_half = |row: &usize| marks.change_id(*row).is_some_and(|id| ids.contains(&id));
        involved.extend(
            (0..batch.num_rows()).filter(is_half).map(|row| marks.keys.value(row).to_vec()),
        );
    }
    let kept: Vec<_> =
        columns.iter().copied().chain(ordering).chain(width..width + RowMarks::COLUMNS).collect();
    let (mut parts, mut bytes) = (Vec::new(), 0);
    for batch in batches()? {
        let batch = batch?.project(&kept)?;
        let keys = RowMarks::of(&batch)?.keys.iter().flatten();
        let is_involved: BooleanArray = keys.map(|key| Some(involved.contains(key))).collect();
        let part = filter_record_batch(&batch, &is_involved)?;
        bytes += size_of_rows(&part);
        if bytes > budget {
            bail!(
                Limit,
                "the rows whose keys change take over {} MiB; split the file, keeping each create \
                 with the delete before it, or raise --memory-limit",
                budget >> 20
            );
        }
        parts.push(part);
    }
    let Some(first) = parts.first() else { bail!(Internal, "a drop with key changes has no rows") };
    Ok((columns.into_iter().collect(), concat_batches(first.schema_ref(), &parts)?))
}

/// Follows the collected rows back to where their values are.
struct Tracer<'a> {
    marks: &'a RowMarks<'a>,
    /// Each collected row's ordering value. With no ordering column, all are equal.
    orderings: &'a BinaryArray,
    stored: HashMap<&'a [u8], &'a Match>,
    /// The keys whose stored row has the ordering value of one of their collected rows, and so may
    /// be that row.
    may_be_collected: HashSet<&'a [u8]>,
    /// The collected deletes, by change id and then in the commit's order.
    deletes: BTreeMap<(u64, RowId), usize>,
    /// The rows with a new key that an earlier commit has applied already.
    repeated: HashSet<usize>,
}

impl<'a> Tracer<'a> {
    fn new(
        marks: &'a RowMarks<'a>,
        orderings: &'a BinaryArray,
        stored: HashMap<&'a [u8], &'a Match>,
    ) -> Self {
        let (mut deletes, mut first) = (BTreeMap::new(), 0);
        for row in marks.deletes.set_indices() {
            // A connector that stopped between the two events sends the delete again.
            let is_repeat = row > 0
                && marks.deletes.value(row - 1)
                && marks.keys.value(row - 1) == marks.keys.value(row);
            first = if is_repeat { first } else { row };
            deletes.extend(marks.change_id(row).map(|id| ((id, marks.id(row)), first)));
        }
        let ties = |row: &usize| {
            let stored = stored.get(marks.keys.value(*row));
            !marks.deletes.value(*row)
                && stored.is_some_and(|it| *it.value == *orderings.value(*row))
        };
        // Only a row that follows a delete can have taken its key from another.
        let mut may_be_collected = HashSet::new();
        let mut deleted = None;
        for row in 0..marks.keys.len() {
            let key = marks.keys.value(row);
            deleted = marks.deletes.value(row).then_some(key).or(deleted);
            may_be_collected.extend(deleted.filter(|deleted| *deleted == key && ties(&row)));
        }
        let mut tracer =
            Self { marks, orderings, stored, may_be_collected, deletes, repeated: HashSet::new() };
        tracer.repeated = tracer.find_repeated();
        tracer
    }

    /// A change to a key that the table holds has come twice. The old key's row has then gone, so
    /// if the table holds that key too, the change that next took it has come twice as well.
    fn find_repeated(&self) -> HashSet<usize> {
        let keys = self.marks.keys;
        let is_taken = |row: &usize| {
            self.marks.has_new_key(*row) && self.stored.contains_key(keys.value(*row))
        };
        let is_first = |row: &usize| *row == 0 || keys.value(row - 1) != keys.value(*row);
        let next_to_take = |row: &usize| {
            let delete = self.delete_of(*row)?;
            let mut later =
                (delete..keys.len()).take_while(|it| keys.value(*it) == keys.value(delete));
            later.find(|row| !self.marks.deletes.value(*row)).filter(is_taken)
        };
        let mut repeated = HashSet::new();
        for first in (0..keys.len()).filter(is_first).filter(is_taken) {
            let mut chain = std::iter::successors(Some(first), next_to_take);
            while chain.next().is_some_and(|row| repeated.insert(row)) {}
        }
        repeated
    }

    /// The origins of `columns` for each row with a new key whose values can all be found.
    fn origins(&self, columns: &[usize]) -> HashMap<RowId, Vec<ValueOrigin>> {
        let by_column: Vec<_> = columns.iter().map(|column| self.trace(*column)).collect();
        let by_place: HashMap<_, _> =
            self.stored.iter().map(|(key, it)| ((it.file, it.position), (*key, *it))).collect();
        let key_of = |row| self.marks.keys.value(row);
        let last_deletes: HashMap<_, _> =
            self.marks.deletes.set_indices().map(|row| (key_of(row), row)).collect();
        let origins_of = |row: usize| {
            // An earlier commit of the same events may have moved the row here.
            let moved_already = self.stored_under(row);
            // The values of a row that this commit deletes again are never stored.
            let unused = last_deletes.get(key_of(row)).filter(|delete| **delete > row);
            let unused = unused.map(|_| ValueOrigin::Collected(row));
            let origins = by_column.iter().map(|origins| match origins[row]? {
                ValueOrigin::Unknown => moved_already.or(unused),
                origin @ ValueOrigin::Stored(file, position)
                    if moved_already.is_some_and(|it| it != origin) =>
                {
                    match by_place[&(file, position)] {
                        // The old key's stored row is newer than the change, so it took that key later.
                        (_, stored) if *stored.value > *self.orderings.value(row) => moved_already,
                        (key, _) if self.may_be_collected.contains(key) => unused,
                        _ => Some(origin),
                    }
                }
                origin => Some(origin),
            });
            Some((self.marks.id(row), origins.collect::<Option<_>>()?))
        };
        let is_moved =
            |row: &usize| self.previous(*row).is_none() && self.delete_of(*row).is_some();
        (0..self.marks.keys.len()).filter(is_moved).filter_map(origins_of).collect()
    }

    /// The origin of one column in each collected row. No row is visited twice.
    fn trace(&self, column: usize) -> Vec<Option<ValueOrigin>> {
        let mut origins = vec![None; self.marks.keys.len()];
        for first in (0..origins.len()).filter(|row| !self.marks.deletes.value(*row)) {
            let (mut path, mut origin) = (Vec::new(), ValueOrigin::Collected(first));
            while let ValueOrigin::Collected(row) = origin
                && self.marks.lacks(row, column)
            {
                if let Some(known) = origins[row] {
                    origin = known;
                    break;
                }
                // A path that comes back to this row ends here.
                origins[row] = Some(ValueOrigin::Unknown);
                path.push(row);
                let moved = || self.previous(self.delete_of(row)?);
                let kept = self.stored_under(row).filter(|_| self.repeated.contains(&row));
                origin = kept.or(self.previous(row)).or_else(moved).unwrap_or(ValueOrigin::Unknown);
            }
            for row in path.into_iter().rev() {
                if origin == ValueOrigin::Unknown && !self.marks.is_partial(row) {
                    origin = ValueOrigin::Absent;
                }
                origins[row] = Some(origin);
            }
            origins[first] = Some(origin);
        }
        origins
    }

    /// The stored row that has the key of a collected row.
    fn stored_under(&self, row: usize) -> Option<ValueOrigin> {
        let stored = self.stored.get(self.marks.keys.value(row))?;
        Some(ValueOrigin::Stored(stored.file, stored.position))
    }

    /// The row that a key has just before one of its collected rows, if it has one.
    fn previous(&self, row: usize) -> Option<ValueOrigin> {
        let key = self.marks.keys.value(row);
        match row.checked_sub(1).filter(|before| self.marks.keys.value(*before) == key) {
            Some(before) => {
                (!self.marks.deletes.value(before)).then_some(ValueOrigin::Collected(before))
            }
            None => self.stored_under(row),
        }
    }

    /// The other half of a key change. It comes first, unless a topic's partitions reordered them.
    fn delete_of(&self, row: usize) -> Option<usize> {
        let id = self.marks.change_id(row).filter(|_| self.marks.has_new_key(row))?;
        let here = (id, self.marks.id(row));
        let nearest = [self.deletes.range(..here).next_back(), self.deletes.range(here..).next()];
        nearest.into_iter().flatten().find(|(other, _)| other.0 == id).map(|(_, row)| *row)
    }
}
