//! Stores a planner's change: a log or a new base file for each file group that it touches.
//!
//! A log is the cheaper, but readers merge it by the table's rules and not by the planner's. So a
//! group gets one only where the two agree, and is otherwise written again.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use iceberg::spec::Schema;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use tarnfs_base::error::{Result, err};
use tarnfs_table::parquet_file::{Batches, RowFilter, StoredForm};
use tarnfs_table::{
    Change, CommitNote, CommitOutcome, CompactionPace, GroupId, RewriteInput, TableFile, WriteBase,
    WriteMode,
};

use super::columns::StoredColumns;
use super::form::HudiForm;
use super::instants::Action;
use super::pending::{BaseFiles, FileStatistics, LogStatistics, PendingWrite};
use super::{LiveGroup, LiveGroups, NewCommit, Turn};
use crate::HudiTable;
use crate::encode::log::{AvroRecords, delete_block};
use crate::encode::rows;
use crate::read::merge::LogSurvey;
use crate::schema::{META_COLUMNS, meta_field};

/// A reader holds a log's keys in memory. More rows than this are logged only in a larger group.
const SMALL_LOG_ROWS: u64 = 100_000;
const BLOCK_BYTES: usize = 8 << 20;
/// The rows of small groups are held together, so that their files are written at the same time.
const WAVE_ROWS: u64 = 32 << 10;

/// What a change does to one group, or to the new groups of a partition.
#[derive(Default)]
struct GroupChange {
    id: GroupId,
    live: Option<Arc<LiveGroup>>,
    /// The newly dead rows of each of the group's files.
    dead: Vec<RoaringTreemap>,
    /// Those of them whose key gets no new row here.
    deleted: Vec<RoaringTreemap>,
    rows: u64,
    needs_rewrite: bool,
    /// The instant that a log of it is named for, if it gets one.
    log_instant: Option<String>,
}

pub fn commit(turn: &mut Turn, mut change: Change) -> Result<CommitOutcome<String>> {
    let table = turn.base.clone();
    let (live, writer) = (table.live_groups()?, table.writer()?);
    let replaces_all =
        change.removed.len() == live.groups.iter().map(|it| it.files.len()).sum::<usize>();
    let columns = match &change.schema {
        Some(schema) if replaces_all => writer.columns.rewritten_as(schema)?,
        Some(schema) => writer.columns.widened(schema)?,
        None => writer.columns.clone(),
    };
    let note = CommitNote::of(&change, &writer.columns.declared, table.remembered_deletes()?);
    let replaces = !change.removed.is_empty()
        || change.routed.as_ref().is_some_and(|routed| routed.is_overwrite);
    let (mut groups, mut replaced) = (group_changes(&live, &change)?, Vec::new());
    if turn.stop_clustering(groups.iter().map(|group| &group.id))? {
        return Ok(CommitOutcome::Lost);
    }
    choose_logs(&table, &mut groups, replaces)?;
    for group in groups.iter().filter(|group| replaces && group.rows == 0) {
        if group.kept(&table)?.is_empty() {
            replaced.push(group.id.clone());
        }
    }
    replaced.sort();
    groups.retain(|group| replaced.binary_search(&group.id).is_err());
    let (action, operation) =
        match (replaces, change.routed.is_some(), groups.iter().any(|group| group.rows > 0)) {
            (true, false, _) => (Action::Replace, "DELETE_PARTITION"),
            (true, true, _) => (Action::Replace, "INSERT_OVERWRITE"),
            _ if table.description.key.is_empty() => (table.plain_write(), "INSERT"),
            (.., false) if change.counts.deleted > 0 => (table.plain_write(), "DELETE"),
            _ => (table.plain_write(), "UPSERT"),
        };
    let CommitOutcome::Landed(write) = PendingWrite::begin(turn, action, None)? else {
        return Ok(CommitOutcome::Lost);
    };
    write.open_partitions(
        groups
            .iter()
            .filter(|group| group.live.is_none())
            .map(|group| &*group.id.partition)
            .collect(),
    )?;
    let rows =
        change.routed.take().map_or(Box::new(std::iter::empty()) as Batches, |routed| routed.rows);
    write_groups(&write, &columns, &groups, rows)?;
    let outcome = turn.complete(
        &write,
        NewCommit { operation, schema: Some(columns.text.clone()), note: Some(note), replaced },
    )?;
    if let CommitOutcome::Landed(_) = outcome {
        // This only saves the next reader some work.
        let _ = remember_merges(&turn.base, &write, &groups);
    }
    Ok(outcome)
}

/// Those with new rows come first, in the order of the rows.
fn group_changes(live: &LiveGroups, change: &Change) -> Result<Vec<GroupChange>> {
    let blank = |id: &GroupId| {
        let live = live.find(id).cloned();
        let none = vec![RoaringTreemap::new(); live.as_ref().map_or(0, |group| group.files.len())];
        GroupChange {
            id: id.clone(),
            live,
            dead: none.clone(),
            deleted: none,
            ..GroupChange::default()
        }
    };
    let destinations = change.routed.iter().flat_map(|routed| &routed.destinations);
    let mut groups: Vec<_> = destinations
        .map(|it| GroupChange {
            rows: it.rows,
            needs_rewrite: it.needs_rewrite,
            ..blank(&it.group)
        })
        .collect();
    let mut places: BTreeMap<_, _> =
        groups.iter().enumerate().map(|(place, group)| (group.id.clone(), place)).collect();
    let files = live.groups.iter().flat_map(|group| {
        group.files.iter().enumerate().map(move |(at, file)| (file.location(), (group, at)))
    });
    let files: HashMap<_, _> = files.collect();
    let dead = change.dead.iter().map(|(file, rows)| (file, Some(rows)));
    for (location, rows) in dead.chain(change.removed.iter().map(|file| (file, None))) {
        let (group, at) =
            *files.get(location).ok_or_else(|| err!(Internal, "{location} is not in the table"))?;
        let place = *places.entry(group.id.clone()).or_insert_with(|| {
            groups.push(blank(&group.id));
            groups.len() - 1
        });
        let GroupChange { dead, deleted, .. } = &mut groups[place];
        match rows {
            Some(rows) => dead[at] |= rows,
            None => _ = dead[at].insert_range(0..group.files[at].rows()),
        }
        let superseded = change.routed.as_ref().and_then(|routed| routed.superseded.get(location));
        deleted[at] =
            superseded.map_or_else(|| dead[at].clone(), |superseded| &dead[at] - superseded);
    }
    Ok(groups)
}

fn choose_logs(table: &HudiTable, groups: &mut [GroupChange], replaces: bool) -> Result<()> {
    let writer = table.writer()?;
    let may_log =
        writer.may_log && !replaces && table.rules()?.write_mode == WriteMode::MergeOnRead;
    let planned = table.planned_groups()?;
    let touched: Vec<_> = groups.iter().filter_map(|group| group.live.as_ref()).collect();
    table.env.parallel(touched, |live| table.check_spelling(&writer.keys, live))?;
    for group in groups {
        let Some(live) = &group.live else { continue };
        let is_small =
            group.rows + count(&group.deleted) <= SMALL_LOG_ROWS.max(live.unit.rows() / 2);
        if may_log && live.takes_logs && is_small && !group.needs_rewrite {
            // A log that follows a planned compaction belongs to the base file that it will make.
            let compaction = planned.get(&group.id).copied().unwrap_or_default();
            group.log_instant = Some(compaction.max(&live.slice_instant).to_owned());
        }
    }
    Ok(())
}

fn count(files: &[RoaringTreemap]) -> u64 {
    files.iter().map(RoaringTreemap::len).sum()
}

fn write_groups(
    write: &PendingWrite,
    columns: &Arc<StoredColumns>,
    groups: &[GroupChange],
    rows: Batches,
) -> Result<()> {
    let (env, rows) = (&write.table.env, Arc::new(Mutex::new((rows, None))));
    let store = |(group, rows): (&GroupChange, Batches)| match (&group.live, &group.log_instant) {
        (Some(live), Some(instant)) => group.append(write, columns, (live, instant), rows),
        _ => group.rewrite(write, columns, rows),
    };
    let store_wave = |wave: Vec<(&GroupChange, Batches)>| {
        let (heavy, light) = wave.into_iter().partition(|(group, _)| {
            group.live.is_some() && (group.log_instant.is_none() || count(&group.deleted) > 0)
        });
        env.parallel_io(light, store).and_then(|_| env.parallel(heavy, store)).map(drop)
    };
    let (mut wave, mut held) = (Vec::new(), 0);
    for group in groups {
        let own = take_rows(&rows, group.rows);
        if group.rows > WAVE_ROWS {
            store((group, own))?;
            continue;
        }
        let own: Vec<_> = own.collect();
        held += own
            .iter()
            .flatten()
            .map(|batch| {
                batch
                    .columns()
                    .iter()
                    .filter_map(|it| it.to_data().get_slice_memory_size().ok())
                    .sum::<usize>()
            })
            .sum::<usize>();
        wave.push((group, Box::new(own.into_iter()) as Batches));
        if held >= env.memory.limit() / 32 {
            held = 0;
            store_wave(std::mem::take(&mut wave))?;
        }
    }
    store_wave(wave)
}

/// The next rows of a stream, which is kept with what is left of its last batch.
fn take_rows(stream: &Arc<Mutex<(Batches, Option<RecordBatch>)>>, mut count: u64) -> Batches {
    let stream = stream.clone();
    Box::new(std::iter::from_fn(move || {
        let (batches, rest) = &mut *stream.lock();
        let next = (count > 0).then(|| rest.take().map(Ok).or_else(|| batches.next()))?;
        let next =
            next.unwrap_or_else(|| Err(err!(Internal, "a commit has fewer rows than it routed")));
        let taken = next.as_ref().map_or(count, |batch| count.min(batch.num_rows() as u64));
        count -= taken;
        Some(next.map(|batch| {
            *rest = Some(batch.slice(taken as usize, batch.num_rows() - taken as usize))
                .filter(|rest| rest.num_rows() > 0);
            batch.slice(0, taken as usize)
        }))
    }))
}

impl GroupChange {
    /// How many rows are updated, and how many are deleted.
    fn counts(&self) -> (u64, u64) {
        (count(&self.dead) - count(&self.deleted), count(&self.deleted))
    }

    /// The files that still have rows.
    fn kept(&self, table: &HudiTable) -> Result<Vec<RewriteInput>> {
        let mut kept = Vec::new();
        for (file, dead) in self.live.iter().flat_map(|live| &live.files).zip(&self.dead) {
            let left_out = Arc::new(dead | &*file.slice().dead_rows(&table.env)?);
            kept.extend(
                (left_out.len() < file.rows())
                    .then(|| RewriteInput { file: file.clone(), left_out }),
            );
        }
        Ok(kept)
    }

    fn rewrite(
        &self,
        write: &PendingWrite,
        columns: &Arc<StoredColumns>,
        rows: Batches,
    ) -> Result<()> {
        let (kept, previous) = (&self.kept(&write.table)?, self.live.as_deref());
        let job = BaseFiles {
            group: &self.id,
            previous,
            kept,
            new_rows: Some(rows),
            changes_kept_rows: false,
            counts: self.counts(),
        };
        write.write_base(columns, job, &CompactionPace::FULL).map(drop)
    }

    /// Writes a log of its own. `slice_instant` is that of the base file which the log follows.
    fn append(
        &self,
        write: &PendingWrite,
        columns: &Arc<StoredColumns>,
        (live, slice_instant): (&LiveGroup, &str),
        rows: Batches,
    ) -> Result<()> {
        let (table, instant, GroupId { partition, id }) =
            (&write.table, write.files.instant.as_str(), &self.id);
        let named_for = if table.config.has_completion_times() { instant } else { slice_instant };
        let log_version = live.log_versions.get(named_for).map_or(1, |last| last.saturating_add(1));
        let (location, number) = write
            .mark(partition, &format!(".{id}_{named_for}.log.{log_version}_{}", write.token))?;
        let mut log = table.env.store.create(&location)?;
        let record_key =
            Arc::new(Schema::builder().with_fields([meta_field(META_COLUMNS[2])]).build()?);
        for (file, rows) in
            live.files.iter().zip(&self.deleted).filter(|(_, rows)| !rows.is_empty())
        {
            let slice = file.slice();
            for batch in slice.open(&table.env)?.batches(
                &record_key,
                &slice.mapping,
                &[],
                RowFilter::Only(rows),
                None,
            )? {
                let batch = batch?;
                let keys: Option<Vec<_>> = batch.column(0).as_string::<i32>().iter().collect();
                let keys = keys.ok_or_else(|| {
                    err!(Corrupt, "a row of {} has no record key", file.location())
                })?;
                log.write_all(&delete_block(table.config.version, instant, partition, &keys)?)?;
            }
        }
        let mut form =
            HudiForm::new(columns, &table.writer()?.keys, (instant, number), partition, id);
        let mut records = AvroRecords::default();
        for batch in rows {
            let stored = form.store(&batch?)?;
            let encode = rows::record(&columns.record, stored.columns())?;
            (0..stored.num_rows()).try_for_each(|row| records.push(|out| encode(row, out)))?;
            if records.bytes() >= BLOCK_BYTES {
                log.write_all(
                    &std::mem::take(&mut records).into_block(instant, &columns.record_text)?,
                )?;
            }
        }
        if records.bytes() > 0 {
            log.write_all(&records.into_block(instant, &columns.record_text)?)?;
        }
        let (blank, (updated, deleted)) =
            (FileStatistics::new(partition, &location, log.finish()?), self.counts());
        // Hudi's streaming readers take a slice's files from here, and before 1.0 expect them all.
        let is_of_slice = |name: &&str| name.contains(&format!("_{named_for}.log."));
        let log_files = live
            .log_names()
            .into_iter()
            .filter(is_of_slice)
            .chain([location.name()])
            .map(str::to_owned)
            .collect();
        let base = live.base.as_ref().filter(|_| named_for == live.slice_instant);
        let base_file = base.map_or("", |base| base.location().name()).to_owned();
        write.record(FileStatistics {
            prev_commit: named_for.to_owned(),
            num_writes: self.rows,
            num_inserts: self.rows.saturating_sub(updated),
            num_update_writes: updated,
            num_deletes: deleted,
            log: Some(LogStatistics { log_version, log_offset: 0, base_file, log_files }),
            ..blank
        });
        Ok(())
    }
}

/// Tells the merge of each group that got a log what that log did.
fn remember_merges(after: &HudiTable, write: &PendingWrite, groups: &[GroupChange]) -> Result<()> {
    let logged: HashMap<_, _> = groups
        .iter()
        .filter(|group| group.log_instant.is_some())
        .map(|group| (&group.id, group))
        .collect();
    let (cut, columns) = (after.newest(), Arc::new(after.columns(&after.newest())?));
    for now in after.group_slices(&cut, &columns, true, &|id| logged.contains_key(id))?.1 {
        let Some((change, merge)) = logged.get(&now.group.id).zip(now.merge) else { continue };
        let Some(before) = &change.live else { continue };
        let bases = (
            merge.base.as_ref().map(|base| &base.location),
            before.base.as_ref().map(|base| base.location()),
        );
        if bases.0 == bases.1
            && merge.logs.last().is_some_and(|log| log.location.name().ends_with(&write.token))
        {
            let added = LogSurvey {
                rows: change.rows,
                deletes: count(&change.deleted),
                ..LogSurvey::default()
            };
            merge.remember_appended(before.merge.as_deref(), &change.dead, added)?;
        }
    }
    Ok(())
}
