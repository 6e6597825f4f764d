//! Decides, key by key, which rows of a base file and its logs stand.
//!
//! As in Hudi, a key's log records are folded into one, and that one then meets the base row. Only
//! keys, ordering values and row numbers are held. If those outgrow the budget, keys are split by
//! hash and each share gets a pass of its own, with the same result.

use std::collections::VecDeque;

use arrow::array::RecordBatch;
use hashbrown::HashMap;
use roaring::RoaringTreemap;
use xxhash_rust::xxh3::xxh3_64;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_base::pipeline;
use tarnfs_table::parquet_file::RowFilter;

use super::probe::{Ordering, OrderingPart, RecordProbe};
use super::records::{UpdatedColumns, Visitor};
use super::rules::FilledValues;
use super::{Merge, MergeRules};
use crate::wire::deletes::Delete;

/// Rows are numbered by their position in the base file, and log records from here on.
pub const FIRST_LOG_ROW: u64 = 1 << 48;
/// A key's entry in a map that may be half empty, and its small allocations.
const KEY_OVERHEAD: usize = 240;
/// With the default memory limit, this many passes hold about 100 million keys.
const MAX_PASSES: u64 = 256;
/// The base file's keys are decoded on another thread, up to this many batches ahead.
const BATCHES_AHEAD: usize = 2;

#[derive(Debug, Default, PartialEq)]
pub struct MergePlan {
    /// Positions in the base file.
    pub dead: RoaringTreemap,
    /// Log records that stand as they are.
    pub winners: RoaringTreemap,
    /// Rows that take each column from the first of several rows that has it.
    pub blends: Vec<Box<[u64]>>,
}

/// What a key's records add up to.
#[derive(Clone)]
struct MergedRecord {
    ordering: Ordering,
    /// Strongest first; none for a delete.
    rows: VecDeque<u64>,
    /// Whether a weaker row could supply no further column.
    complete: bool,
}

impl MergedRecord {
    fn row(number: u64, ordering: Ordering, complete: bool) -> Self {
        Self { ordering, rows: VecDeque::from([number]), complete }
    }

    fn delete(ordering: Ordering) -> Self {
        Self { ordering, rows: VecDeque::new(), complete: true }
    }

    fn is_delete(&self) -> bool {
        self.rows.is_empty()
    }

    fn outranks(&self, later: &Ordering) -> bool {
        matches!((&self.ordering, later), (Some(ours), Some(theirs)) if ours > theirs)
    }

    fn then(self, later: Self, by_ordering: bool) -> Self {
        // A delete that applies whatever the ordering is not weakened by one that does not.
        let deleted_twice = self.is_delete() && later.is_delete() && self.ordering.is_none();
        let stays = deleted_twice || by_ordering && self.outranks(&later.ordering);
        let (mut winner, mut loser) = if stays { (self, later) } else { (later, self) };
        if winner.complete || loser.is_delete() {
            return winner;
        }
        // Moving the shorter list keeps a key with many partial updates linear.
        if winner.rows.len() < loser.rows.len() {
            winner.rows.iter().rev().for_each(|row| loser.rows.push_front(*row));
            winner.rows = loser.rows;
        } else {
            winner.rows.extend(loser.rows);
        }
        Self {
            ordering: winner.ordering.or(loser.ordering),
            rows: winner.rows,
            complete: loser.complete,
        }
    }
}

/// Folds the log records of one share of the keys.
struct MergePass<'a> {
    probe: &'a RecordProbe<'a>,
    rules: &'a MergeRules,
    share: u64,
    shares: u64,
    /// Each key's version, and whether a base row has met it.
    versions: HashMap<Box<[u8]>, (MergedRecord, bool)>,
    next_row: u64,
    /// Bytes left; `None` once the share has proved too large.
    budget: Option<usize>,
    /// Records read in all, and how many had been when the budget ran out.
    read: u64,
    fitted: u64,
}

impl Visitor for MergePass<'_> {
    fn rows(&mut self, batch: RecordBatch, partial: &UpdatedColumns) -> Result<()> {
        let (keys, deletes) = (self.probe.keys(&batch)?, self.probe.deletes(&batch)?);
        let ordering = self.probe.orderings(&batch)?;
        let complete = partial.is_none() && self.rules.fill == FilledValues::Nothing;
        for (row, key) in keys.iter().flatten().enumerate() {
            let number = self.next_row + row as u64;
            self.add(key.as_bytes(), |_| match deletes.value(row) {
                true => Some(MergedRecord::delete(ordering(row))),
                false => Some(MergedRecord::row(number, ordering(row), complete)),
            });
        }
        self.next_row += batch.num_rows() as u64;
        Ok(())
    }

    fn delete(&mut self, Delete { key, ordering }: Delete) {
        let (ordering, forgets) =
            (self.probe.delete_ordering(ordering), self.rules.forgets_delete_ordering);
        self.add(&key, |earlier| match earlier {
            Some(earlier) if forgets && earlier.outranks(&ordering) => None,
            _ => Some(MergedRecord::delete(ordering.filter(|_| !forgets))),
        });
    }
}

impl MergePass<'_> {
    fn add(
        &mut self,
        key: &[u8],
        later: impl FnOnce(Option<&MergedRecord>) -> Option<MergedRecord>,
    ) {
        self.read += 1;
        let Some(budget) = self.budget else { return };
        self.fitted = self.read;
        if self.shares > 1 && xxh3_64(key) % self.shares != self.share {
            return;
        }
        let earlier = self.versions.get_mut(key).map(|(version, _)| version);
        let Some(later) = later(earlier.as_deref()) else { return };
        let bytes = match earlier {
            Some(earlier) => {
                let bytes = if later.complete { 0 } else { size_of::<u64>() };
                *earlier = std::mem::replace(earlier, MergedRecord::delete(None))
                    .then(later, self.rules.orders_logs);
                bytes
            }
            None => {
                let texts = later.ordering.iter().flatten().map(|part| match part {
                    OrderingPart::Bytes(bytes) => bytes.len(),
                    OrderingPart::Number(_) => 0,
                });
                let bytes = KEY_OVERHEAD + key.len() + texts.sum::<usize>();
                self.versions.insert(key.into(), (later, false));
                bytes
            }
        };
        self.budget = budget.checked_sub(bytes);
    }

    /// Where the base file holds a key twice, the logs apply to both rows, as compaction does.
    fn meet_base(&mut self, batch: &RecordBatch, first: u64, plan: &mut MergePlan) -> Result<()> {
        let (keys, ordering) = (self.probe.keys(batch)?, self.probe.orderings(batch)?);
        for (row, key) in keys.iter().flatten().enumerate() {
            let Some((logged, met)) = self.versions.get_mut(key.as_bytes()) else { continue };
            *met = true;
            let position = first + row as u64;
            let stored = MergedRecord::row(
                position,
                ordering(row),
                self.rules.fill == FilledValues::Nothing,
            );
            let merged = stored.then(logged.clone(), self.rules.orders_base);
            if merged.rows != [position] {
                plan.dead.insert(position);
                plan.add(merged);
            }
        }
        Ok(())
    }
}

impl MergePlan {
    fn add(&mut self, version: MergedRecord) {
        let rows = Vec::from(version.rows);
        match rows.as_slice() {
            [] => {}
            [only] if self.winners.insert(*only) => {}
            _ => self.blends.push(rows.into()),
        }
    }

    pub fn weight(&self) -> usize {
        let blends = self.blends.iter().map(|rows| size_of_val(&**rows) + 32);
        self.dead.serialized_size() + self.winners.serialized_size() + blends.sum::<usize>()
    }
}

impl Merge {
    /// Plans with at most about `budget` bytes of keys in memory.
    pub(super) fn plan_within(&self, budget: usize) -> Result<MergePlan> {
        let probe = RecordProbe::new(&self.columns, &self.rules)?;
        let (mut plan, mut share, mut shares) = (MergePlan::default(), 0, 1);
        while share < shares {
            let mut pass = MergePass {
                probe: &probe,
                rules: &self.rules,
                share,
                shares,
                versions: HashMap::new(),
                next_row: FIRST_LOG_ROW,
                budget: Some(budget),
                read: 0,
                fitted: 0,
            };
            self.visit(&probe.schema, &mut pass)?;
            if pass.budget.is_some() {
                self.finish(pass, &mut plan)?;
                share += 1;
            } else if shares < MAX_PASSES {
                (plan, share) = (MergePlan::default(), 0);
                shares = (shares * (pass.read / pass.fitted + 1)).min(MAX_PASSES);
            } else {
                bail!(
                    Limit,
                    "its logs hold too many keys to merge; compact the table, or raise --memory-limit"
                );
            }
        }
        plan.blends.sort_unstable();
        Ok(plan)
    }

    fn finish(&self, mut pass: MergePass, plan: &mut MergePlan) -> Result<()> {
        if let Some(base) = &self.base {
            let mut first = 0;
            let keys = self.base_rows(base, &pass.probe.schema, RowFilter::All)?;
            for batch in pipeline::ahead(keys, self.env.threads, BATCHES_AHEAD)? {
                let batch = batch?;
                pass.meet_base(&batch, first, plan).context(&base.location)?;
                first += batch.num_rows() as u64;
            }
        }
        let new = pass.versions.into_values().filter(|(_, met)| !met);
        new.for_each(|(version, _)| plan.add(version));
        Ok(())
    }
}
