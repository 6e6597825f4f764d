//! Undoes one commit by a new one, and keeps those between them.
//!
//! Each key that the commit changed has three states: before it, after it, and now. A key that is
//! still as the commit left it goes back. One that is already as it was needs nothing, so reverting
//! twice does no harm. Any other has changed since. Rows are compared by seeded hashes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::util::display::array_value_to_string;
use iceberg::spec::SchemaRef;
use serde::Serialize;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::Purpose;
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{
    Counts, DropSource, RememberedDeletes, Snapshot, TableFile, Writable, WriteBase,
};

use super::{RowsByFile, forced_change, forget};
use crate::index::{Index, Indexed, IndexedFile};
use crate::keys::Keys;
use crate::remembered::{DeleteMemory, TIME_COLUMN};
use crate::replace::hash_rows;
use crate::sort::{self, RowSorter, Sorted, gallop, sort_bytes};
use crate::window::{Window, Windows};
use crate::{sort_budget, stored_rows};

/// How many of the keys that have changed since are named in a report, and in a refusal.
const MAX_REPORTED: usize = 10_000;
const MAX_IN_REFUSAL: usize = 100;
const WINDOW_ROWS: usize = 32 << 10;
/// What a row of a table with no key takes in memory while it is sought.
const SOUGHT_ROW_BYTES: usize = 64;

pub struct RevertRequest<'a> {
    pub snapshot: &'a Snapshot,
    /// What history records of the revert. Its name is the same for each revert of one snapshot.
    pub source: DropSource,
    pub skip_changed: bool,
    pub dry_run: bool,
}

/// The rows that a commit replaced or deleted, and those that it wrote.
pub struct CommitRows {
    /// The table's present columns, all optional.
    pub schema: SchemaRef,
    pub before: Batches,
    pub after: Batches,
}

#[derive(Debug, Default, Serialize)]
pub struct Reverted {
    /// The id of the new snapshot, if there was anything to undo.
    #[serde(skip)]
    pub snapshot: Option<String>,
    #[serde(flatten)]
    pub counts: Counts,
    /// How many keys, or in a table with no key how many rows, have changed since.
    pub skipped: u64,
    /// The first of those keys, each as `id=42`.
    pub skipped_keys: Vec<String>,
}

/// `base` is the version whose columns `rows` has.
pub fn revert(
    head: &dyn Writable,
    base: &dyn WriteBase,
    rows: CommitRows,
    request: &RevertRequest,
) -> Result<Reverted> {
    let (env, rules) = (base.env(), base.rules()?);
    let _memory = env.memory.reserve(Purpose::Write, 3 * sort_budget(env));
    let keys = Keys::new(base, &rows.schema)?;
    let (sorted, deleted_ms) =
        (sort_by_key(base, &keys, rows)?, deleted_at(base, request.snapshot)?);
    let mut reverted = Reverted::default();
    let snapshot = head.commit(|table| {
        let now = table.rules()?;
        if (&now.schema, &now.key) != (&rules.schema, &rules.key) {
            bail!(Conflict, "the table was altered meanwhile; try again");
        }
        let mut undoing = Undoing::new(&**table, &keys)?;
        match keys.key.is_empty() {
            true => undoing.match_whole_rows(&sorted, request)?,
            false => undoing.match_keys(&sorted, deleted_ms.unwrap_or(request.snapshot.time_ms))?,
        }
        let Undoing { deleted, restored, found, .. } = undoing;
        reverted = found;
        if reverted.skipped > 0 && !request.skip_changed {
            bail!(Invalid, "{}", reverted.refusal(&keys));
        }
        if request.dry_run {
            return Ok(None);
        }
        let forgotten =
            deleted_ms.map(|ms| forget::forget(&**table, &|rows| were_made_at(rows, ms)));
        let forgotten = forgotten.transpose()?.flatten();
        if reverted.counts == Counts::default() && forgotten.is_none() {
            return Ok(None);
        }
        let width = keys.schema.as_struct().fields().len();
        let own_columns =
            move |rows: Result<RecordBatch>| Ok(rows?.project(&Vec::from_iter(0..width))?);
        let restored = Box::new(restored.finish()?.stream()?.map(own_columns));
        let mut change = forced_change(table, deleted, restored, &request.source)?;
        if let Some((list, files)) = forgotten {
            change.remembered_deletes = Some(list);
            change.uncommitted.push(files);
        }
        Ok(Some(change))
    })?;
    Ok(Reverted { snapshot, ..reverted })
}

/// All the rows, each followed by whether it is from before the commit, and by its key.
fn sort_by_key(base: &dyn WriteBase, keys: &Keys, rows: CommitRows) -> Result<Sorted> {
    let mut sorter = RowSorter::new(base.env(), sort_budget(base.env()));
    for (batches, is_before) in [(rows.before, true), (rows.after, false)] {
        for batch in batches {
            let batch = batch?;
            let side: ArrayRef = Arc::new(BooleanArray::from(vec![is_before; batch.num_rows()]));
            sorter.push(sort::extended(&batch, [side, Arc::new(keys.of(&batch)?)])?)?;
        }
    }
    sorter.finish()
}

/// The time that a commit gave to the deletes that it had the table remember, if it had any.
fn deleted_at(table: &dyn WriteBase, snapshot: &Snapshot) -> Result<Option<i64>> {
    let newest = |list: RememberedDeletes| list.files.iter().map(|file| file.newest_ms).max();
    let parent = snapshot.parent.as_ref().and_then(|id| table.find(id));
    let earlier = parent.map(|it| table.remembered_deletes_at(it)).transpose()?.and_then(newest);
    let own = newest(table.remembered_deletes_at(snapshot)?);
    Ok(own.filter(|_| snapshot.counts.is_some() && own > earlier))
}

/// Whether the table's present rows are known to have come about without a commit.
fn is_passed_over(table: &dyn WriteBase, commit: &Snapshot) -> bool {
    let line = std::iter::successors(table.current(), |it| {
        table.find(it.restores.as_ref().or(it.parent.as_ref())?)
    });
    // The bound ends a history whose parents lead round in a circle.
    let line: Vec<_> = line.take(table.snapshots().len()).collect();
    // Expiry may have cut the line before it reaches the commit.
    let is_cut_short = line.last().is_some_and(|oldest| {
        oldest.time_ms > commit.time_ms && oldest.parent.is_some() && oldest.restores.is_none()
    });
    !is_cut_short && line.iter().all(|it| it.id != commit.id)
}

fn were_made_at(deletes: &RecordBatch, time_ms: i64) -> Result<BooleanArray> {
    let Some(times) = deletes.column_by_name(TIME_COLUMN) else {
        bail!(Corrupt, "a file of remembered deletes has no times");
    };
    Ok(eq(times, &Int64Array::new_scalar(time_ms))?)
}

/// What undoing the commit takes, in one version of the table.
struct Undoing<'a> {
    table: &'a dyn WriteBase,
    keys: &'a Keys,
    files: Vec<Arc<dyn TableFile>>,
    /// How many columns the table has.
    width: usize,
    seed: u64,
    deleted: RowsByFile,
    restored: RowSorter,
    found: Reverted,
}

impl<'a> Undoing<'a> {
    fn new(table: &'a dyn WriteBase, keys: &'a Keys) -> Result<Self> {
        let env = table.env();
        Ok(Self {
            table,
            keys,
            files: table.live_files()?,
            width: keys.schema.as_struct().fields().len(),
            seed: env.clock.random(),
            deleted: RowsByFile::new(),
            restored: RowSorter::new(env, sort_budget(env)),
            found: Reverted::default(),
        })
    }

    fn hashes(&self, rows: &RecordBatch, seed: u64) -> Result<Vec<u64>> {
        hash_rows(&rows.columns()[..self.width], rows.num_rows(), seed)
    }

    /// `committed_ms` parts the commit's own remembered deletes from later ones.
    fn match_keys(&mut self, sorted: &Sorted, committed_ms: i64) -> Result<()> {
        let (env, files) = (self.table.env(), self.files.iter().cloned().map(IndexedFile::Live));
        let mut index = Index::new(env, Indexed::rows(self.table, self.keys)?, files.collect());
        let mut later = DeleteMemory::open(self.table, self.keys)?.after(committed_ms);
        let mut windows = Windows::new(sorted.stream()?, env.memory.limit() / 64, WINDOW_ROWS)?;
        let mut carried: Option<RecordBatch> = None;
        while let Some(Window { mut rows, continues }) = windows.next()? {
            if let Some(carried) = carried.take() {
                rows = concat_batches(rows.schema_ref(), [&carried, &rows])?;
            }
            if continues {
                let (keys, count) = (sort_bytes(&rows)?, rows.num_rows());
                let whole = gallop(0, count, |row| keys.value(row) < keys.value(count - 1));
                (carried, rows) = (Some(rows.slice(whole, count - whole)), rows.slice(0, whole));
            }
            if rows.num_rows() > 0 {
                self.match_window(&rows, &mut index, &mut later)?;
            }
        }
        Ok(())
    }

    /// Judges rows in order of key, among which are all those of each key.
    fn match_window(
        &mut self,
        rows: &RecordBatch,
        index: &mut Index,
        later: &mut DeleteMemory,
    ) -> Result<()> {
        let (keys, is_before) = (sort_bytes(rows)?, rows.column(self.width).as_boolean());
        let (stored, deleted_again) = (index.find(keys)?, later.find(keys)?);
        let wanted: Vec<_> = stored.iter().map(|found| (found.file, found.position)).collect();
        let (fetched, places) =
            stored_rows::fetch(self.table.env(), &self.files, &self.keys.schema, &wanted)?;
        let fetched = fetched.iter().map(|rows| self.hashes(rows, self.seed));
        let (fetched, hashes) =
            (fetched.collect::<Result<Vec<_>>>()?, self.hashes(rows, self.seed)?);
        let in_order = |mut hashes: Vec<u64>| {
            hashes.sort_unstable();
            hashes
        };
        let (mut is_restored, mut first, mut next_stored) = (vec![false; keys.len()], 0, 0);
        while first < keys.len() {
            let own = first..gallop(first, keys.len(), |row| keys.value(row) == keys.value(first));
            let own_stored: Range<usize> =
                next_stored..gallop(next_stored, stored.len(), |at| stored[at].row == first);
            let side = |before| own.clone().filter(move |row| is_before.value(*row) == before);
            let [before, after] =
                [true, false].map(|it| in_order(side(it).map(|row| hashes[row]).collect()));
            let now = places[own_stored.clone()].iter().map(|(batch, row)| fetched[*batch][*row]);
            let now = in_order(now.collect());
            // A later commit that deleted the key again left no other trace.
            let is_deleted_again =
                now.is_empty() && deleted_again.binary_search_by_key(&first, |it| it.row).is_ok();
            if now != before && (now != after || is_deleted_again) {
                self.skip(rows, first)?;
            } else if now != before && before.is_empty() {
                self.found.counts.deleted += now.len() as u64;
                for found in &stored[own_stored.clone()] {
                    self.deleted.entry(found.file).or_default().insert(found.position);
                }
            } else if now != before {
                let Counts { inserted, updated, .. } = &mut self.found.counts;
                *(if now.is_empty() { inserted } else { updated }) += 1;
                side(true).for_each(|row| is_restored[row] = true);
            }
            (first, next_stored) = (own.end, own_stored.end);
        }
        self.restored.push(filter_record_batch(rows, &is_restored.into())?)
    }

    fn skip(&mut self, rows: &RecordBatch, row: usize) -> Result<()> {
        self.found.skipped += 1;
        if self.found.skipped_keys.len() < MAX_REPORTED {
            let part = |place: &usize| {
                let value = array_value_to_string(rows.column(*place), row)?;
                Ok(format!("{}={}", self.keys.field(*place).name, value.escape_debug()))
            };
            let parts = self.keys.key.iter().map(part).collect::<Result<Vec<_>>>()?;
            self.found.skipped_keys.push(parts.join(", "));
        }
        Ok(())
    }

    /// With no key, a row is known only by its values. Equal rows are taken from the newest files.
    fn match_whole_rows(&mut self, sorted: &Sorted, request: &RevertRequest) -> Result<()> {
        let mut sources = self.table.snapshots().iter().flat_map(|snapshot| &snapshot.sources);
        if sources
            .any(|it| (&it.name, &it.sha256) == (&request.source.name, &request.source.sha256))
        {
            bail!(Invalid, "that commit has been reverted already");
        }
        // Its rows are gone, so any equal ones are another commit's.
        if is_passed_over(self.table, request.snapshot) {
            bail!(Invalid, "that commit has been rolled back, or is on another branch");
        }
        let (env, mut sought) = (self.table.env(), HashMap::<(u64, u64), u64>::new());
        for rows in sorted.stream()? {
            let rows = rows?;
            let is_before = rows.column(self.width).as_boolean();
            for (hash, is_before) in self.wide_hashes(&rows)?.zip(is_before.values()) {
                if !is_before {
                    *sought.entry(hash).or_default() += 1;
                }
            }
            let most = env.memory.limit() / 4 / SOUGHT_ROW_BYTES;
            if sought.len() > most {
                bail!(
                    Limit,
                    "with no key, a commit of over {most} rows needs a higher --memory-limit"
                );
            }
            self.found.counts.inserted += is_before.true_count() as u64;
            self.restored.push(filter_record_batch(&rows, is_before)?)?;
        }
        self.found.skipped = sought.values().sum();
        for (place, file) in self.files.clone().iter().enumerate().rev() {
            if self.found.skipped == 0 {
                break;
            }
            let live = stored_rows::live_positions(env, &**file)?;
            let mut positions = live.iter();
            for rows in stored_rows::read(env, &**file, &self.keys.schema, live.clone())? {
                for (hash, position) in self.wide_hashes(&rows?)?.zip(&mut positions) {
                    let Some(left) = sought.get_mut(&hash).filter(|left| **left > 0) else {
                        continue;
                    };
                    *left -= 1;
                    self.found.skipped -= 1;
                    self.found.counts.deleted += 1;
                    self.deleted.entry(place).or_default().insert(position);
                }
            }
        }
        Ok(())
    }

    /// Every stored row is compared with every sought one, for which 64 bits are too few.
    fn wide_hashes(&self, rows: &RecordBatch) -> Result<impl Iterator<Item = (u64, u64)> + use<>> {
        Ok(self.hashes(rows, self.seed)?.into_iter().zip(self.hashes(rows, !self.seed)?))
    }
}

impl Reverted {
    fn refusal(&self, keys: &Keys) -> String {
        let what = if keys.key.is_empty() { "rows" } else { "keys" };
        let mut text = format!(
            "later commits have changed {} of its {what}; --skip-changed leaves those as they are, \
             and reverts the rest",
            self.skipped
        );
        text.extend(self.skipped_keys.iter().take(MAX_IN_REFUSAL).map(|key| format!("\n  {key}")));
        if self.skipped_keys.len() > MAX_IN_REFUSAL {
            text += "\n  and more, which --skip-changed --dry-run lists";
        }
        text
    }
}
