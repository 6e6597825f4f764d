//! One pass over a commit's rows against one version of the table.
//!
//! The pass writes the new rows, and finds the stored rows that they replace. Under merge-on-read
//! those are marked dead. Under copy-on-write their files are written again without them. In a
//! table with file groups it only routes the new rows, and the format stores both.
//!
//! After a lost race the plan still holds if the winner changed no row with one of its keys.
//! Checking that costs what the winner wrote, so a large drop is not starved by small ones.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, BinaryArray};
use arrow::compute::sort;
use roaring::RoaringTreemap;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_input::DropMode;
use tarnfs_table::{
    Change, CompactionPace, Counts, DropSource, RememberedDeletes, RewriteInput, TableFile,
    UncommittedFiles, WriteBase, WriteMode, WrittenFile,
};

use crate::change_feed::{self, ChangeFeed};
use crate::data::{DataWriter, FileLayout};
use crate::drops::{DropSchema, ReadDrop};
use crate::fold::Fold;
use crate::index::{EncodedRun, Index, Indexed, IndexedFile, Probes, Segment, SegmentWriter};
use crate::key_changes::KeyChanges;
use crate::keys::{self, Keys};
use crate::overwrite::ReplacedPartitions;
use crate::remembered::DeleteMemory;
use crate::replace::Replacement;
use crate::rewrite::rewrite;
use crate::route::{Router, Routes};
use crate::window::Windows;
use crate::{guards, sort_budget, stored_rows};

/// A guess at how much larger a stored row is in memory.
const EXPANSION: u64 = 8;
/// Under copy-on-write, small files are written again together, up to this size.
const REWRITE_BYTES: u64 = 32 << 20;

/// A file, and some of its rows by position.
type FileRows = (Arc<dyn TableFile>, RoaringTreemap);

pub struct CommitPlan {
    base: Arc<dyn WriteBase>,
    schema: Arc<DropSchema>,
    removes_others: bool,
    is_overwrite: bool,
    /// The files of the drops' rows.
    written: Vec<Arc<WrittenFile>>,
    /// In a table with file groups, the drops' rows, for which no file is written yet.
    routes: Option<Routes>,
    change_files: Vec<Arc<WrittenFile>>,
    /// The keys of the drops that are in none of the written files.
    unwritten: Arc<Segment>,
    /// The newly dead rows of the files that are not written again.
    dead: HashMap<Location, RoaringTreemap>,
    /// Under copy-on-write, the files that lose rows, and the files that hold their other rows.
    replaced: Vec<Arc<dyn TableFile>>,
    replacements: Vec<Arc<WrittenFile>>,
    remembered_deletes: RememberedDeletes,
    /// By the drops' numbers.
    pub counts: Vec<Counts>,
    uncommitted: Vec<Arc<UncommittedFiles>>,
}

impl CommitPlan {
    /// Writes the data files. An overwrite or a replace must be the only drop.
    pub fn build(
        base: &Arc<dyn WriteBase>,
        schema: &Arc<DropSchema>,
        drops: &mut [&mut ReadDrop],
    ) -> Result<Self> {
        let (env, rules, files) = (base.env(), base.rules()?, base.live_files()?);
        let searched = if schema.keys.key.is_empty() { &[][..] } else { &files };
        let remover = drops.iter().find(|drop| drop.reader.request.mode.removes_others());
        let remover = remover.map(|drop| (drop.reader.clone(), drop.is_empty));
        let mode = remover.as_ref().map(|(reader, _)| reader.request.mode);
        let keys = match searched {
            [] => schema.keys.clone(),
            _ => Keys::new(&**base, &stored_rows::with_lineage(&rules, &schema.keys.schema)?)?,
        };
        let layout = FileLayout::new(base, &keys)?;
        let mut writer = DataWriter::by_key(&layout, sort_budget(env));
        let mut router =
            base.grouping()?.map(|grouping| Router::new(env, grouping, &keys, searched));
        let repair = drops.iter().find_map(|drop| drop.reader.repair.clone());
        let may_replace = !searched.is_empty() || mode.is_some() || repair.is_some();
        let feed_layout = (rules.has_change_feed && may_replace)
            .then(|| change_feed::layout(base, &keys.schema))
            .transpose()?;
        let mut feed = feed_layout.as_ref().map(|layout| ChangeFeed::new(&**base, layout));
        let mut memory = DeleteMemory::open(&**base, &keys)?;
        let readers = drops.iter().map(|drop| drop.reader.clone());
        let mut fold = Fold::new(&**base, &keys, searched, readers)?;
        let mut unwritten = SegmentWriter::new(env);
        let replacement = (mode == Some(DropMode::Replace))
            .then(|| Replacement::new(env, &schema.keys.schema, searched));
        let mut replacement = replacement.transpose()?;
        let replaced =
            (mode == Some(DropMode::Overwrite)).then(|| ReplacedPartitions::new(&**base, &keys));
        let mut replaced = replaced.transpose()?;
        let key_changes = KeyChanges::find(&**base, &keys, searched, drops)?;
        let mut windows = windows(&**base, searched, drops)?;
        while let Some(mut window) = windows.next()? {
            if let Some(key_changes) = &key_changes {
                window.rows = key_changes.fill(&window.rows)?;
            }
            let mut folded = fold.apply(&window, &mut memory)?;
            replacement.iter_mut().try_for_each(|it| it.leave_unchanged(&mut folded))?;
            schema.target.checks.iter().try_for_each(|rule| (rule.check)(&folded.rows))?;
            match &mut router {
                Some(router) => router.push(&folded)?,
                None => writer.write(&folded.rows)?,
            }
            feed.iter_mut().try_for_each(|feed| feed.push(&folded))?;
            let nothing = keys::encode(Vec::new(), folded.unwritten.iter().len())?;
            unwritten.push(&EncodedRun::new(&folded.unwritten, &nothing))?;
            if let Some(replaced) = &mut replaced {
                replaced.note(&window.rows, &folded.rows)?;
            }
        }
        let (written, data_files) = writer.finish()?;
        let (remembered_deletes, remembered_file) = memory.finish()?;
        let Fold { mut counts, mut dead, .. } = fold;
        // A repair is its commit's only drop.
        for (file, rows) in repair.iter().flat_map(|deleted| deleted.iter()) {
            counts[0].deleted += rows.len();
            *dead.entry(*file).or_default() |= rows;
        }
        if let Some((reader, is_empty)) = remover {
            let (counts, request) = (&mut counts[reader.number()], reader.request);
            counts.deleted += replaced.map_or(Ok(0), |it| it.remove(&files, &mut dead))?;
            replacement.map_or(Ok(()), |it| it.finish(env, &files, &mut dead, counts))?;
            let limit = (request.mode, request.settings(&**base)?.max_deletes);
            guards::check_deletes(&**base, &files, limit, is_empty, *counts)?;
        }
        let feed = feed.map(|feed| feed.finish(&keys.schema, &files, &dead)).transpose()?;
        let (change_files, feed_files) = feed.flatten().unzip();
        let uncommitted = [data_files, remembered_file].into_iter().chain(feed_files);
        let mut plan = Self {
            base: base.clone(),
            schema: schema.clone(),
            removes_others: mode.is_some(),
            // A replace of a table with a key changes rows as an upsert and a delete would.
            is_overwrite: mode == Some(DropMode::Overwrite)
                || mode.is_some() && keys.key.is_empty(),
            written,
            routes: router.map(Router::finish).transpose()?,
            change_files: change_files.unwrap_or_default(),
            unwritten: unwritten.finish(env, None)?,
            dead: HashMap::new(),
            replaced: Vec::new(),
            replacements: Vec::new(),
            remembered_deletes,
            counts,
            uncommitted: uncommitted.map(Arc::new).collect(),
        };
        let dead = dead.into_iter().map(|(file, rows)| (files[file].clone(), rows));
        if rules.write_mode == WriteMode::CopyOnWrite && plan.routes.is_none() {
            plan.rewrite_without(dead)?;
        } else {
            plan.dead.extend(dead.map(|(file, rows)| (file.location().clone(), rows)));
        }
        Ok(plan)
    }

    fn rewrite_without(&mut self, dead: impl Iterator<Item = FileRows>) -> Result<()> {
        let mut batches: Vec<Vec<RewriteInput>> = Vec::new();
        let mut bytes = 0;
        for (file, rows) in dead {
            self.replaced.push(file.clone());
            let left_out = Arc::new(rows | &*file.slice().dead_rows(self.base.env())?);
            if left_out.len() == file.rows() {
                continue;
            }
            if batches.is_empty() || bytes + file.bytes() > REWRITE_BYTES {
                batches.push(Vec::new());
                bytes = 0;
            }
            bytes += file.bytes();
            if let Some(batch) = batches.last_mut() {
                batch.push(RewriteInput { file, left_out });
            }
        }
        for inputs in batches {
            let rewritten =
                rewrite(&self.base, &self.schema.keys.schema, &inputs, &CompactionPace::FULL)?;
            self.replacements.extend(rewritten.files);
            self.uncommitted.push(rewritten.uncommitted);
        }
        Ok(())
    }

    /// The change to the version that the plan was built on, or to one that it holds for.
    pub fn change(&self, base: &dyn WriteBase, sources: Vec<DropSource>) -> Result<Change> {
        let schema = &self.schema.keys.schema;
        let mut change = Change {
            added: [&self.replacements[..], &self.written].concat(),
            removed: self.replaced.iter().map(|file| file.location().clone()).collect(),
            schema: (*schema != base.rules()?.schema).then(|| schema.clone()),
            routed: self.routes.as_ref().map(|it| it.rows(self.is_overwrite)).transpose()?,
            change_files: self.change_files.clone(),
            counts: self.total(),
            sources,
            remembered_deletes: Some(self.remembered_deletes.clone()),
            uncommitted: self.uncommitted.clone(),
            ..Change::default()
        };
        for file in base.live_files()?.iter().filter(|_| !self.dead.is_empty()) {
            let Some(rows) = self.dead.get(file.location()) else { continue };
            let dead = rows.len() + file.slice().dead_rows(base.env())?.len();
            if dead == file.rows() && self.routes.is_none() {
                change.removed.push(file.location().clone());
            } else {
                change.dead.push((file.location().clone(), rows.clone()));
            }
        }
        Ok(change)
    }

    fn total(&self) -> Counts {
        self.counts.iter().copied().sum()
    }

    /// Whether building it again on a later version would give the same.
    pub fn holds_for(&self, later: &dyn WriteBase, schema: &DropSchema) -> Result<bool> {
        if self.removes_others
            || self.routes.is_some()
            || *self.schema != *schema
            || self.base.rules()? != later.rules()?
            || self.base.remembered_deletes()? != later.remembered_deletes()?
        {
            return Ok(false);
        }
        Ok(schema.keys.key.is_empty() || !self.conflicts_with(later)?)
    }

    /// Whether the commits since the base changed a file that this plan replaces, or a row with
    /// one of its keys. It is also true where they changed so much that planning again is cheaper.
    fn conflicts_with(&self, later: &dyn WriteBase) -> Result<bool> {
        let (env, keys) = (later.env(), &self.schema.keys);
        let changed = changed_rows(&*self.base, later)?;
        let is_replaced = |file: &dyn TableFile| {
            self.replaced.iter().any(|replaced| replaced.location() == file.location())
        };
        let Counts { inserted, updated, deleted, stale, unmatched } = self.total();
        let rows: u64 = changed.iter().map(|(_, rows)| rows.len()).sum();
        if rows > inserted + updated + deleted + stale + unmatched
            || changed.iter().any(|(file, _)| is_replaced(&**file))
        {
            return Ok(true);
        }
        let own = self.written.iter().map(|new| IndexedFile::Own(new.location.clone(), new.bytes));
        let mut written = Index::new(env, Indexed::rows(later, keys)?, own.collect());
        let schema = keys::schema_of(keys.key_fields())?;
        for (file, rows) in changed {
            for batch in stored_rows::read(env, &*file, &schema, rows)? {
                let theirs = sort(&keys.of_columns(&batch?, 0..)?, None)?;
                let theirs: &BinaryArray = theirs.as_binary();
                let mut shared = !written.find(theirs)?.is_empty();
                let (probes, all) = (Probes::new(theirs), 0..theirs.iter().len());
                self.unwritten.search(env, &probes, all, |_, _, _| shared = true)?;
                if shared {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

fn windows(
    base: &dyn WriteBase,
    searched: &[Arc<dyn TableFile>],
    drops: &mut [&mut ReadDrop],
) -> Result<Windows> {
    let rows =
        super::sort::merge(drops.iter_mut().map(|drop| drop.stream()).collect::<Result<_>>()?)?;
    if searched.is_empty() {
        return Windows::new(rows, 0, usize::MAX);
    }
    // Each window visits every file, so they are made large. But narrow rows may fetch wide ones.
    let bytes = base.env().memory.limit() / 64;
    let sum = |of: fn(&dyn TableFile) -> u64| {
        searched.iter().fold(0, |sum: u64, file| sum.saturating_add(of(&**file)))
    };
    let row_bytes =
        (sum(|file| file.bytes()) / sum(|file| file.rows()).max(1)).saturating_mul(EXPANSION);
    Windows::new(rows, bytes, 2 * bytes / row_bytes.max(1) as usize)
}

/// Each file that differs between two versions, with the rows that are live in only one of them.
fn changed_rows(before: &dyn WriteBase, after: &dyn WriteBase) -> Result<Vec<FileRows>> {
    let (env, before) = (after.env(), before.live_files()?);
    let mut earlier: HashMap<_, _> = before.iter().map(|file| (file.location(), file)).collect();
    let mut changed = Vec::new();
    for file in after.live_files()? {
        let rows = match earlier.remove(file.location()) {
            Some(was) if was.slice().id() == file.slice().id() => continue,
            Some(was) => &*was.slice().dead_rows(env)? ^ &*file.slice().dead_rows(env)?,
            None => stored_rows::live_positions(env, &*file)?,
        };
        changed.push((file, rows));
    }
    for file in before.iter().filter(|file| earlier.contains_key(file.location())) {
        changed.push((file.clone(), stored_rows::live_positions(env, &**file)?));
    }
    Ok(changed)
}
