//! One pass over a commit's rows against one version of the table.
//!
//! After a lost race the plan still holds if the winner changed no row with one of its keys.
//! Checking that costs what the winner wrote, so a large drop is not starved by small ones.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{AsArray, BinaryArray};
use arrow::compute::sort;
use iceberg::TableUpdate;
use roaring::RoaringTreemap;

use super::data::{DataWriter, Layout};
use super::drops::{ReadDrop, Shape};
use super::fold::Fold;
use super::index::{EncodedRun, Index, Indexed, IndexedFile, Probes, Segment, SegmentWriter};
use super::keys::{self, Keys};
use super::overwrite::Replaced;
use super::remembered::{Remembered, Set};
use super::window::Windows;
use super::{Uncommitted, sort_budget, stored_rows};
use crate::error::Result;
use crate::input::Mode;
use crate::table::iceberg::{Change, Doomed, IcebergTable, LiveFile, NewFile};
use crate::table::{Counts, Source};

/// A guess at how much larger a stored row is in memory.
const EXPANSION: u64 = 8;

pub struct Plan {
    base: Arc<IcebergTable>,
    shape: Arc<Shape>,
    is_overwrite: bool,
    written: Vec<NewFile>,
    /// The keys of the drops that are in none of the written files.
    unwritten: Arc<Segment>,
    /// Newly dead rows, by the path of their file.
    dead: BTreeMap<String, RoaringTreemap>,
    remembered: Set,
    /// By the drops' numbers.
    pub counts: Vec<Counts>,
    uncommitted: [Uncommitted; 2],
}

impl Plan {
    /// Writes the data files. An overwrite must be the only drop.
    pub fn build(
        table: &Arc<IcebergTable>,
        shape: &Arc<Shape>,
        drops: &mut [&mut ReadDrop],
    ) -> Result<Self> {
        let (env, files) = (table.env(), table.files(None)?);
        let searched = if shape.keys.key.is_empty() { &[][..] } else { &files.data };
        let overwrite = drops
            .iter()
            .find(|drop| drop.reader.mode == Mode::Overwrite)
            .map(|drop| drop.reader.number());
        let keys = match searched {
            [] => shape.keys.clone(),
            _ => Keys::new(table, &stored_rows::with_lineage(table, &shape.keys.schema)?)?,
        };
        let layout = Layout::new(table, &keys)?;
        let mut writer = DataWriter::by_key(&layout, sort_budget(env));
        let mut remembered = Remembered::open(table, &keys)?;
        let mut fold =
            Fold::new(table, &keys, searched, drops.iter().map(|drop| drop.reader.clone()))?;
        let (mut unwritten, mut replaced) = (SegmentWriter::new(env), Replaced::default());
        let mut windows = windows(table, searched, drops)?;
        while let Some(window) = windows.next()? {
            let folded = fold.apply(&window, &mut remembered)?;
            writer.write(&folded.rows)?;
            let nothing = keys::encode(Vec::new(), folded.unwritten.iter().len())?;
            unwritten.push(&EncodedRun::new(&folded.unwritten, &nothing))?;
            if overwrite.is_some() {
                replaced.note(&layout.partitioner, &window.rows)?;
            }
        }
        let (written, data_files) = writer.finish()?;
        let (remembered, remembered_file) = remembered.finish()?;
        let Fold { mut counts, mut dead, .. } = fold;
        if let Some(number) = overwrite {
            counts[number].deleted += replaced.remove(table, &keys, &written, &mut dead)?;
        }
        Ok(Self {
            base: table.clone(),
            shape: shape.clone(),
            is_overwrite: overwrite.is_some(),
            written,
            unwritten: unwritten.finish(env, None)?,
            dead: dead
                .into_iter()
                .map(|(file, rows)| (files.data[file].entry.path.clone(), rows))
                .collect(),
            remembered,
            counts,
            uncommitted: [data_files, remembered_file],
        })
    }

    /// Stores the snapshot, on the version that the plan was built on or one that it holds for.
    pub fn stage(&self, table: &IcebergTable, sources: Vec<Source>) -> Result<Vec<TableUpdate>> {
        let schema = &self.shape.keys.schema;
        let mut change = Change {
            added: self.written.clone(),
            schema: (schema != table.metadata().current_schema()).then(|| schema.as_ref().clone()),
            counts: Some(self.total()),
            sources,
            ..Change::default()
        };
        let files = table.files(None)?;
        let mut deletes = Vec::new();
        for file in files.data.iter().filter(|_| !self.dead.is_empty()) {
            let Some(rows) = self.dead.get(&file.entry.path) else { continue };
            if rows.len() + file.slice.dead_rows(table.env())?.len() == file.entry.rows {
                change.removed.push(file.entry.clone());
            } else {
                deletes.push((Doomed::Live(file.clone()), rows.clone()));
            }
        }
        table.write_deletes(deletes, &mut change)?;
        let properties = self.remembered.record(table, &mut change.summary)?;
        Ok(table.stage(change)?.into_iter().chain(properties).collect())
    }

    /// Its files are, or may be, the table's now.
    pub fn keep(&mut self) {
        self.uncommitted.iter_mut().for_each(|files| _ = files.keep());
    }

    fn total(&self) -> Counts {
        self.counts.iter().fold(Counts::default(), |sum, counts| Counts {
            inserted: sum.inserted + counts.inserted,
            updated: sum.updated + counts.updated,
            deleted: sum.deleted + counts.deleted,
            stale: sum.stale + counts.stale,
            unmatched: sum.unmatched + counts.unmatched,
        })
    }

    /// Whether building it again on a later version would give the same. Any changed property is a
    /// changed shape: orphan cleanup sets one before it deletes files such as this plan's.
    pub fn holds_for(&self, table: &IcebergTable, shape: &Shape) -> Result<bool> {
        let settings = |table: &IcebergTable| {
            let metadata = table.metadata();
            let layout = (metadata.default_partition_spec_id(), metadata.default_sort_order_id());
            Set::at(table, None)
                .map(|set| (metadata.uuid(), metadata.format_version(), layout, set))
        };
        if self.is_overwrite || *self.shape != *shape || settings(&self.base)? != settings(table)? {
            return Ok(false);
        }
        Ok(shape.keys.key.is_empty() || !self.shares_key_with_changes(table)?)
    }

    /// Also true where the changes are so many that planning again is the cheaper.
    fn shares_key_with_changes(&self, table: &IcebergTable) -> Result<bool> {
        let (env, keys) = (table.env(), &self.shape.keys);
        let changed = changed_rows(&self.base, table)?;
        let Counts { inserted, updated, deleted, stale, unmatched } = self.total();
        if changed.iter().map(|(_, rows)| rows.len()).sum::<u64>()
            > inserted + updated + deleted + stale + unmatched
        {
            return Ok(true);
        }
        let own = |new: &NewFile| {
            Ok(IndexedFile::Own(
                table.resolve(new.file.file_path())?,
                new.file.file_size_in_bytes(),
            ))
        };
        let own = self.written.iter().map(own).collect::<Result<_>>()?;
        let mut written = Index::new(env, Indexed::rows(table, keys)?, own);
        let schema = keys::schema_of(keys.key_fields())?;
        for (file, rows) in changed {
            for batch in stored_rows::read(env, &file, &schema, rows)? {
                let theirs = sort(&keys::encode_columns(&batch?, 0..keys.key.len())?, None)?;
                let theirs: &BinaryArray = theirs.as_binary();
                let mut shared = !written.find(theirs)?.is_empty();
                self.unwritten.search(
                    env,
                    &Probes::new(theirs),
                    0..theirs.iter().len(),
                    |_, _, _| shared = true,
                )?;
                if shared {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

fn windows(
    table: &IcebergTable,
    searched: &[Arc<LiveFile>],
    drops: &mut [&mut ReadDrop],
) -> Result<Windows> {
    let rows =
        super::sort::merge(drops.iter_mut().map(|drop| drop.stream()).collect::<Result<_>>()?)?;
    if searched.is_empty() {
        return Windows::new(rows, 0, usize::MAX);
    }
    // Each window visits every file, so they are made large. But narrow rows may fetch wide ones.
    let bytes = table.env().memory.limit() / 64;
    let sum = |of: fn(&LiveFile) -> u64| {
        searched.iter().fold(0, |sum: u64, file| sum.saturating_add(of(file)))
    };
    let row_bytes = (sum(|file| file.entry.size) / sum(|file| file.entry.rows).max(1))
        .saturating_mul(EXPANSION);
    Windows::new(rows, bytes, 2 * bytes / row_bytes.max(1) as usize)
}

/// The rows that are live in one version and not in the other.
fn changed_rows(
    before: &IcebergTable,
    after: &IcebergTable,
) -> Result<Vec<(Arc<LiveFile>, RoaringTreemap)>> {
    let (env, before, after) = (after.env(), before.files(None)?, after.files(None)?);
    let by_path = before.data.iter().map(|file| (&file.entry.path, file));
    let mut earlier: HashMap<_, _> = by_path.collect();
    let mut changed = Vec::new();
    for file in &after.data {
        let rows = match earlier.remove(&file.entry.path) {
            Some(was) if was.slice.id() == file.slice.id() => continue,
            Some(was) => &*was.slice.dead_rows(env)? ^ &*file.slice.dead_rows(env)?,
            None => stored_rows::live_positions(env, file)?,
        };
        changed.push((file.clone(), rows));
    }
    for file in before.data.iter().filter(|file| earlier.contains_key(&file.entry.path)) {
        changed.push((file.clone(), stored_rows::live_positions(env, file)?));
    }
    Ok(changed)
}
