//! Applies each key's rows one after another, to what the table holds for that key.
//!
//! No value is touched while the rules run. They only note where each column of a key's row is
//! to come from, and [`ValueSources`] then copies whole columns. A key whose rows span two windows is
//! carried from one to the next as the row it has so far.

mod value_sources;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, BinaryArray, BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use roaring::RoaringTreemap;

use tarnfs_base::error::{Result, bail};
use tarnfs_input::DropMode;
use tarnfs_table::{Counts, TableFile, WriteBase};

use self::value_sources::{OutputColumns, StartingRow, ValueSources};
use crate::drops::{DropReader, RowId, RowMarks};
use crate::index::{Index, Indexed, IndexedFile, Match};
use crate::keys::{self, Keys};
use crate::remembered::{DeleteMark, DeleteMemory};
use crate::window::Window;

pub struct Fold<'a> {
    keys: &'a Keys,
    columns: OutputColumns<'a>,
    index: Index,
    /// By the drops' numbers.
    drops: Vec<Option<DropReader>>,
    carried: Option<CarriedKey>,
    pub counts: Vec<Counts>,
    /// The stored rows that were replaced or deleted, by file.
    pub dead: BTreeMap<usize, RoaringTreemap>,
}

pub struct Folded {
    /// A row for each key that has a new one, in order of key.
    pub rows: RecordBatch,
    /// The other keys.
    pub unwritten: BinaryArray,
    stored: Vec<Match>,
    /// For each of `rows`, the part of `stored` that has its key.
    stored_by_row: Vec<Range<usize>>,
}

impl Folded {
    /// The stored rows, live or dead, that have the key of one of the new rows.
    pub fn stored_rows(&self, row: usize) -> &[Match] {
        &self.stored[self.stored_by_row[row].clone()]
    }

    /// Keeps only some of the new rows.
    pub fn retain(&mut self, kept: &BooleanArray) -> Result<()> {
        self.rows = filter_record_batch(&self.rows, kept)?;
        self.stored_by_row =
            kept.values().set_indices().map(|row| self.stored_by_row[row].clone()).collect();
        Ok(())
    }
}

/// What is known of one key, after some of its rows.
#[derive(Default)]
struct KeyState<'a> {
    /// The ordering value of the key's row, if it has a row.
    live: Option<&'a [u8]>,
    /// Whether the stored rows have been replaced or deleted.
    changed: bool,
    /// The strongest delete, whether from this commit or an earlier one.
    deleted_at: DeleteMark<'a>,
    /// The delete of this commit that is to be remembered.
    to_remember: Option<usize>,
    /// The partial row that the key's row began as, while its missing values are still unknown.
    partial: Option<RowId>,
}

/// A [`KeyState`] that outlives its window.
struct CarriedKey {
    live: Option<Vec<u8>>,
    changed: bool,
    deleted_at: (Vec<u8>, bool),
    partial: Option<RowId>,
    row: Option<RecordBatch>,
}

/// One window as the rules see it.
struct WindowRows<'a> {
    marks: RowMarks<'a>,
    orderings: &'a BinaryArray,
    /// The ordering column, which is null where a row has no ordering value.
    ordering: Option<&'a dyn Array>,
}

impl<'a> Fold<'a> {
    pub fn new(
        table: &'a dyn WriteBase,
        keys: &'a Keys,
        files: &'a [Arc<dyn TableFile>],
        readers: impl Iterator<Item = DropReader>,
    ) -> Result<Self> {
        let mut drops = Vec::new();
        for reader in readers {
            let number = reader.number();
            drops.resize(drops.len().max(number + 1), None);
            drops[number] = Some(reader);
        }
        let indexed = files.iter().cloned().map(IndexedFile::Live).collect();
        Ok(Self {
            keys,
            columns: OutputColumns::new(table.env(), keys, files)?,
            index: Index::new(table.env(), Indexed::rows(table, keys)?, indexed),
            counts: vec![Counts::default(); drops.len()],
            drops,
            carried: None,
            dead: BTreeMap::new(),
        })
    }

    pub fn apply(&mut self, window: &Window, remembered: &mut DeleteMemory) -> Result<Folded> {
        let batch = &window.rows;
        let orderings = keys::encode_columns(batch, self.keys.ordering)?;
        let ordering = self.keys.ordering.map(|place| &**batch.column(place));
        let rows = WindowRows { marks: RowMarks::of(batch)?, orderings: &orderings, ordering };
        let keys = rows.marks.keys;
        let (all_stored, deleted) = (self.index.find_all(keys)?, remembered.find(keys)?);
        if all_stored.is_empty()
            && deleted.is_empty()
            && let Some(folded) = self.insert_all(window, &rows.marks)?
        {
            return Ok(folded);
        }
        let (mut stored, mut deleted) = (&all_stored[..], &deleted[..]);
        let mut stored_by_row = Vec::new();
        let earlier = self.carried.take();
        let mut sources =
            ValueSources::new(&self.columns, &rows.marks, !stored.is_empty() || earlier.is_some());
        let (mut to_remember, mut unwritten, mut dead) = (Vec::new(), Vec::new(), Vec::new());
        let has_key = !self.keys.key.is_empty();
        let mut first = 0;
        while first < keys.len() {
            let other_key = |row: &usize| !has_key || keys.value(*row) != keys.value(first);
            let end = (first + 1..keys.len()).find(other_key).unwrap_or(keys.len());
            let passed = all_stored.len() - stored.len();
            let (stored, deleted) =
                (take_matches(&mut stored, first), take_matches(&mut deleted, first));
            let mut state = KeyState::new(
                stored,
                deleted,
                earlier.as_ref().filter(|_| first == 0),
                &mut sources,
            );
            for row in first..end {
                self.step(&mut state, &rows, row, &mut sources)?;
            }
            dead.extend(
                stored
                    .iter()
                    .filter(|found| state.changed && found.is_live)
                    .map(|found| (found.file, found.position)),
            );
            to_remember.extend(state.to_remember.map(|row| row as u64));
            if state.changed && state.live.is_some() {
                sources.end_key();
                stored_by_row.push(passed..passed + stored.len());
            } else {
                unwritten.push(keys.value(first));
            }
            if end == keys.len() && window.continues && has_key {
                self.carried = Some(state.carried());
            } else if let Some(row) = state.partial {
                return self.refuse_partial(row);
            }
            first = end;
        }
        self.bury(dead);
        if !to_remember.is_empty() {
            remembered.add(&take_record_batch(batch, &UInt64Array::from(to_remember))?)?;
        }
        let carried_row = earlier.as_ref().and_then(|earlier| earlier.row.as_ref());
        let mut rows = sources.gather(&self.columns, batch, carried_row)?;
        if let Some(carried) = self.carried.as_mut().filter(|key| key.changed && key.live.is_some())
        {
            carried.row = Some(rows.slice(rows.num_rows() - 1, 1));
            rows = rows.slice(0, rows.num_rows() - 1);
        }
        let unwritten = BinaryArray::from_iter_values(unwritten);
        Ok(Folded { rows, unwritten, stored: all_stored, stored_by_row })
    }

    /// For a window whose keys have no stored row and no remembered delete: its rows as they are, if
    /// the rules would only insert each of them. That is so for nearly every window of a load.
    fn insert_all(&mut self, window: &Window, marks: &RowMarks) -> Result<Option<Folded>> {
        let (keys, Some(&drop)) = (marks.keys, marks.drop.first()) else { return Ok(None) };
        let reader = self.drops.get(drop as usize).and_then(Option::as_ref);
        let are_whole_rows = marks.absent.value_data().is_empty()
            && marks.deletes.count_set_bits() == 0
            && marks.change_ids.null_count() == keys.len();
        let stand_alone = || {
            let differs = |row: usize| keys.value(row - 1) != keys.value(row);
            self.keys.key.is_empty()
                || self.carried.is_none() && !window.continues && (1..keys.len()).all(differs)
        };
        if !(reader.is_some_and(|reader| reader.request.mode != DropMode::Update)
            && marks.drop.iter().all(|other| *other == drop)
            && are_whole_rows
            && stand_alone())
        {
            return Ok(None);
        }
        self.counts[drop as usize].inserted += keys.len() as u64;
        Ok(Some(Folded {
            rows: self.columns.of_new_rows(&window.rows)?,
            unwritten: BinaryArray::new_null(0),
            stored: Vec::new(),
            stored_by_row: vec![0..0; keys.len()],
        }))
    }

    /// The rules, for one row.
    fn step<'w>(
        &mut self,
        key: &mut KeyState<'w>,
        rows: &WindowRows<'w>,
        row: usize,
        sources: &mut ValueSources,
    ) -> Result<()> {
        let drop = rows.marks.drop[row] as usize;
        let (Some(Some(reader)), Some(counts)) = (self.drops.get(drop), self.counts.get_mut(drop))
        else {
            bail!(Internal, "a row belongs to none of the commit's drops");
        };
        let ordering = rows.orderings.value(row);
        let has_ordering = || rows.ordering.is_some_and(|column| column.is_valid(row));
        let mode = reader.request.mode;
        // These lose to nothing in the table, and an overwrite takes nothing from it either.
        let afresh = (mode.removes_others() || reader.repair.is_some()) && !key.changed;
        // An empty slice points nowhere, which makes a vectorised memcmp a hundred times slower.
        let is_stale = |than: &[u8]| !afresh && !than.is_empty() && ordering < than;
        let mark_of = |row| DeleteMark {
            ordering: rows.orderings.value(row),
            wins_ties: rows.marks.wins_ties.value(row),
        };
        let was_deleted =
            || !afresh && !key.deleted_at.ordering.is_empty() && mark_of(row) < key.deleted_at;
        match (rows.marks.deletes.value(row), key.live) {
            (true, Some(live)) if has_ordering() && is_stale(live) => counts.stale += 1,
            (true, live) => {
                *(if live.is_some() { &mut counts.deleted } else { &mut counts.unmatched }) += 1;
                (key.live, key.changed, key.partial) = (None, true, None);
                if has_ordering() {
                    key.deleted_at = key.deleted_at.max(mark_of(row));
                    let later = key.to_remember.filter(|other| mark_of(*other) > mark_of(row));
                    key.to_remember = later.or(Some(row));
                }
            }
            (false, None) if mode == DropMode::Update => counts.unmatched += 1,
            (false, Some(live)) if mode == DropMode::Update => {
                counts.updated += 1;
                let keeps = self.keys.ordering.is_some_and(|place| rows.marks.lacks(row, place));
                (key.live, key.changed) = (Some(if keeps { live } else { ordering }), true);
                sources.set(&rows.marks, row);
            }
            (false, live) if live.map_or_else(was_deleted, is_stale) => counts.stale += 1,
            (false, live) => {
                *(if live.is_some() { &mut counts.updated } else { &mut counts.inserted }) += 1;
                (key.live, key.changed) = (Some(ordering), true);
                let is_partial = rows.marks.is_partial(row);
                // A whole row of the same stream has every value that a partial one left out.
                key.partial.take_if(|partial| !is_partial && partial.0 == rows.marks.drop[row]);
                if live.is_none() || afresh && mode == DropMode::Overwrite {
                    sources.start(StartingRow::New);
                    if is_partial {
                        key.partial = Some(rows.marks.id(row));
                    } else if let Some(column) = sources.missing(&rows.marks, row) {
                        let (at, name) = (
                            reader.locate(rows.marks.ordinal[row])?,
                            &self.keys.field(column).name,
                        );
                        bail!(
                            Invalid,
                            "{at}: the row is new, and lacks the required column {name}"
                        );
                    }
                }
                sources.set(&rows.marks, row);
            }
        }
        Ok(())
    }

    /// Only a key's last state is refused. Events that come twice may update a row that is gone,
    /// and then delete it again.
    fn refuse_partial(&self, (drop, ordinal): RowId) -> Result<Folded> {
        let Some(Some(reader)) = self.drops.get(drop as usize) else {
            bail!(Internal, "a row belongs to none of the commit's drops");
        };
        bail!(
            Invalid,
            "{}: the event leaves out an unchanged value, or has Debezium's placeholder for it, and the table has no \
             row to take it from. If the key changed, its delete must be in the same file, and \
             only an ordering column tells rows apart that exchange keys. Put the whole row first; \
             REPLICA IDENTITY FULL on the source table prevents this",
            reader.locate(ordinal)?
        )
    }

    fn bury(&mut self, mut dead: Vec<(usize, u64)>) {
        dead.sort_unstable();
        for rows in dead.chunk_by(|a, b| a.0 == b.0) {
            self.dead.entry(rows[0].0).or_default().extend(rows.iter().map(|row| row.1));
        }
    }
}

impl<'a> KeyState<'a> {
    fn new(
        stored: &'a [Match],
        deleted: &'a [Match],
        carried: Option<&'a CarriedKey>,
        sources: &mut ValueSources,
    ) -> Self {
        let earlier = carried.map(|CarriedKey { deleted_at: (ordering, wins_ties), .. }| {
            DeleteMark { ordering, wins_ties: *wins_ties }
        });
        let deleted_at =
            deleted.iter().map(DeleteMark::of).chain(earlier).max().unwrap_or_default();
        if let Some(carried) = carried.filter(|carried| carried.changed) {
            sources.start(StartingRow::Carried);
            return Self {
                live: carried.live.as_deref(),
                changed: true,
                deleted_at,
                to_remember: None,
                partial: carried.partial,
            };
        }
        // Where another engine left the key twice, the row that would have won stands for both.
        let winner = stored.iter().filter(|found| found.is_live).max_by_key(|found| &found.value);
        winner.inspect(|winner| sources.start(StartingRow::Stored(winner.file, winner.position)));
        Self { live: winner.map(|winner| &*winner.value), deleted_at, ..Self::default() }
    }

    fn carried(&self) -> CarriedKey {
        let (live, deleted_at) = (
            self.live.map(<[u8]>::to_vec),
            (self.deleted_at.ordering.to_vec(), self.deleted_at.wins_ties),
        );
        CarriedKey { live, changed: self.changed, deleted_at, partial: self.partial, row: None }
    }
}

/// Splits off the matches of the key that starts at `row`.
fn take_matches<'a>(matches: &mut &'a [Match], row: usize) -> &'a [Match] {
    let count = matches.iter().take_while(|found| found.row == row).count();
    matches.split_off(..count).unwrap_or_default()
}
