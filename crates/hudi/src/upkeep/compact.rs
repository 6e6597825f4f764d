//! Compaction, which merges a group's logs into a new base file, and clustering, which makes new
//! groups of several.
//!
//! Each begins with a plan in the timeline, and then lets the turn go unless it is small. Drops log
//! on top of a planned compaction, so it never conflicts with them. A clustering is given up if one
//! of its groups changes, and their logs are then compacted instead.

use std::sync::Arc;

use serde_json::{Value, json};

use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::Purpose;
use tarnfs_table::{
    CommitOutcome, Compacted, CompactionPace, GroupCompactor, GroupId, TableFile, retry_lost_races,
};

use crate::HudiTable;
use crate::decisions::Step;
use crate::encode::models;
use crate::read::groups::TimelinePoint;
use crate::write::instants::Action;
use crate::write::lease::Holder;
use crate::write::locks::SharedLock;
use crate::write::pending::{BaseFiles, PendingWrite, heartbeat_holder};
use crate::write::{HudiHead, LiveGroup, NewCommit, Turn};

/// Work of this size keeps the turn, so that a stream of drops cannot starve it.
const SMALL_BYTES: u64 = 8 << 20;
/// Larger tasks share a plan up to this size: all that an interruption can lose.
const BATCH_BYTES: u64 = 512 << 20;
/// Memory to reserve for each stored byte that is rewritten.
const MEMORY_PER_BYTE: u64 = 16;
/// What Hudi would run a clustering plan of ours with.
const STRATEGY: &str =
    "org.apache.hudi.client.clustering.run.strategy.SparkSortAndSizeExecutionStrategy";

/// Groups of one partition that are rewritten together.
type GroupTask = Vec<Arc<LiveGroup>>;

fn bytes_of(task: &GroupTask) -> u64 {
    task.iter().map(|group| group.unit.bytes()).sum()
}

/// A compaction's task for each of the groups that has logs.
fn one_for_each_logged<'a>(groups: impl IntoIterator<Item = &'a Arc<LiveGroup>>) -> Vec<GroupTask> {
    let logged = groups.into_iter().filter(|group| group.merge.is_some());
    logged.map(|group| vec![group.clone()]).collect()
}

impl GroupCompactor for HudiHead {
    fn compact(
        &self,
        tasks: &[Vec<GroupId>],
        pace: &CompactionPace,
        done: &mut Compacted,
    ) -> Result<()> {
        let commits = done.commits;
        while self.resume(pace, done)? {}
        if tasks.is_empty() {
            return Ok(());
        }
        let table = self.refresh()?;
        let (live, has_buckets) = (table.live_groups()?, table.writer()?.keys.has_buckets());
        let (mut compactions, mut clusterings) = (Vec::new(), Vec::new());
        for ids in tasks {
            let task: GroupTask = ids.iter().filter_map(|id| live.find(id).cloned()).collect();
            let logged = one_for_each_logged(&task);
            // Drops would overtake a large clustering in the background, and the logs would stay.
            let may_finish = bytes_of(&task) <= SMALL_BYTES || !pace.yields || logged.is_empty();
            let is_reordering = ids.len() == 1 && logged.is_empty() && done.commits == commits;
            match !has_buckets && (task.len() > 1 && may_finish || task.len() == 1 && is_reordering)
            {
                true => clusterings.push(task),
                false => compactions.extend(logged),
            }
        }
        self.run_in_batches(Action::Compaction, compactions, pace, done)?;
        let overtaken = self.run_in_batches(Action::Clustering, clusterings, pace, done)?;
        if !overtaken.is_empty() {
            let live = self.refresh()?.live_groups()?;
            let groups = overtaken.iter().flatten().filter_map(|group| live.find(&group.id));
            self.run_in_batches(Action::Compaction, one_for_each_logged(groups), pace, done)?;
        }
        Ok(())
    }

    fn schedule(&self, groups: &[GroupId]) -> Result<Option<(String, usize)>> {
        retry_lost_races(self, || {
            let mut turn = self.turn()?;
            if !turn.may_plan()? {
                bail!(
                    Conflict,
                    "another engine's write is under way, and a compaction cannot be planned before it ends"
                );
            }
            let (table, live) = (turn.base.clone(), turn.base.live_groups()?);
            let wanted: Vec<_> = groups
                .iter()
                .filter_map(|id| live.find(id))
                .map(|group| vec![group.clone()])
                .collect();
            let tasks = table.plannable(Action::Compaction, &wanted)?;
            if tasks.is_empty() {
                return Ok(CommitOutcome::Landed(None));
            }
            let (mut decision, instant) = (table.decision()?, table.next_time(""));
            let request = table.action(Action::Compaction, &instant).requested();
            decision.steps.push(Step::put(
                table.root(),
                &request,
                &table.plan(Action::Compaction, &tasks)?,
            ));
            decision.latest.clone_from(&instant);
            Ok(turn.decide(decision)?.map(|()| Some((instant, tasks.len()))))
        })
    }
}

impl HudiHead {
    /// Runs tasks, the smallest first, and gives those whose plan did not land.
    fn run_in_batches(
        &self,
        action: Action,
        mut tasks: Vec<GroupTask>,
        pace: &CompactionPace,
        done: &mut Compacted,
    ) -> Result<Vec<GroupTask>> {
        let mut given_up = Vec::new();
        tasks.sort_by_key(bytes_of);
        while let Some(first) = tasks.first() {
            let (limit, mut bytes) =
                (if bytes_of(first) <= SMALL_BYTES { SMALL_BYTES } else { BATCH_BYTES }, 0);
            let fits = |task: &&GroupTask| {
                bytes += bytes_of(task);
                bytes <= limit
            };
            let count = tasks.iter().take_while(fits).count().max(1);
            let batch: Vec<_> = tasks.drain(..count).collect();
            if !self.run(action, &batch, pace, done)? {
                given_up.extend(batch);
            }
        }
        Ok(given_up)
    }

    /// Plans some tasks together and runs them, and tells whether that landed.
    fn run(
        &self,
        action: Action,
        wanted: &[GroupTask],
        pace: &CompactionPace,
        done: &mut Compacted,
    ) -> Result<bool> {
        (pace.proceed)()?;
        let env = self.newest.get().env.clone();
        let largest = wanted.iter().map(bytes_of).max().unwrap_or(0);
        let _memory =
            env.memory.reserve(Purpose::Compact, largest.saturating_mul(MEMORY_PER_BYTE) as usize);
        let begun = retry_lost_races(self, || {
            let mut turn = self.turn()?;
            let tasks =
                if turn.may_plan()? { turn.base.plannable(action, wanted)? } else { Vec::new() };
            if tasks.is_empty() {
                return Ok(CommitOutcome::Landed(None));
            }
            let plan = turn.base.plan(action, &tasks)?;
            Ok(PendingWrite::begin(&mut turn, action, Some(&plan))?
                .map(|write| Some((turn, write, tasks))))
        })?;
        done.abandoned += wanted.len() - begun.as_ref().map_or(0, |(.., tasks)| tasks.len());
        begun
            .map_or(Ok(false), |(turn, write, tasks)| self.execute(turn, write, &tasks, pace, done))
    }

    /// Runs a compaction that is planned and that nobody is running, and tells whether it did. One
    /// that was left for another engine is run only on command, and only if none writes meanwhile.
    fn resume(&self, pace: &CompactionPace, done: &mut Compacted) -> Result<bool> {
        let idle = |table: &HudiTable| -> Result<Option<String>> {
            for (instant, pending) in
                table.timeline.pending.iter().filter(|(_, it)| it.action == "compaction")
            {
                let may_take = !pace.yields
                    && pending.inflight.is_none()
                    && table.writer()?.lock == SharedLock::None;
                match heartbeat_holder(table, instant)? {
                    Holder::Tarnfs { is_live: false } => return Ok(Some(instant.clone())),
                    Holder::Nobody if may_take => return Ok(Some(instant.clone())),
                    _ => {}
                }
            }
            Ok(None)
        };
        let seen = self.refresh()?;
        if idle(&seen)?.is_none() {
            return Ok(false);
        }
        let _memory = seen.env.memory.reserve(Purpose::Compact, BATCH_BYTES as usize);
        let mut turn = self.turn()?;
        let table = turn.base.clone();
        let Some(instant) = idle(&table)? else { return Ok(false) };
        let (planned, before) = (
            table.planned_groups()?,
            table.timeline.writes.partition_point(|write| write.completed < instant),
        );
        let groups = table
            .groups_at(&TimelinePoint::at(before.saturating_sub(1)), &|id| {
                planned.get(id) == Some(&&*instant)
            })?
            .groups;
        let (write, tasks) = (
            PendingWrite::resume(&mut turn, &instant)?,
            groups.into_iter().map(|group| vec![group]),
        );
        self.execute(turn, write, &tasks.collect::<Vec<_>>(), pace, done)
    }

    /// Writes the files of a plan and completes it, and tells whether that landed.
    fn execute(
        &self,
        turn: Turn,
        write: PendingWrite,
        tasks: &[GroupTask],
        pace: &CompactionPace,
        done: &mut Compacted,
    ) -> Result<bool> {
        let (table, is_compaction) = (&write.table, write.files.action == Action::Compaction);
        let bytes_removed: u64 = tasks.iter().map(bytes_of).sum();
        let mut held = (bytes_removed <= SMALL_BYTES).then_some(turn);
        let own_pace = CompactionPace { yields: pace.yields && held.is_none(), ..*pace };
        let mut added = Vec::new();
        for task in tasks {
            let Some(first) = task.first() else { continue };
            let kept = task
                .iter()
                .map(|group| group.all_rows(table))
                .collect::<Result<Vec<_>>>()?
                .concat();
            let previous = is_compaction.then_some(&**first);
            let group = GroupId {
                id: previous.map(|group| group.id.id.clone()).unwrap_or_default(),
                ..first.id.clone()
            };
            let job = BaseFiles {
                group: &group,
                previous,
                kept: &kept,
                new_rows: None,
                changes_kept_rows: false,
                counts: (0, 0),
            };
            added.extend(write.write_base(&table.writer()?.columns, job, &own_pace)?);
            (pace.progress)(bytes_of(task));
        }
        let (groups, operation) =
            (|| tasks.iter().flatten(), if is_compaction { "COMPACT" } else { "CLUSTER" });
        let files_removed =
            groups().map(|group| usize::from(group.base.is_some()) + group.unit.logs()).sum();
        // With a tiny target size, merging can give as many files as it took, for ever.
        let is_useless = !is_compaction && pace.yields && added.len() >= files_removed;
        let snapshot = retry_lost_races(self, || {
            let mut turn = held.take().map_or_else(|| self.turn(), Ok)?;
            let live = (!is_compaction).then(|| turn.base.live_groups()).transpose()?;
            let has_changed = |group: &Arc<LiveGroup>| {
                live.as_ref().is_some_and(|live| {
                    live.find(&group.id).is_none_or(|now| now.version() != group.version())
                })
            };
            if self.newest.is_behind() {
                return Ok(CommitOutcome::Lost);
            }
            if is_useless || groups().any(has_changed) || !write.still_stands(&turn.base)? {
                return Ok(CommitOutcome::Landed(None));
            }
            let replaced =
                groups().filter(|_| !is_compaction).map(|group| group.id.clone()).collect();
            Ok(turn
                .complete(&write, NewCommit { operation, schema: None, note: None, replaced })?
                .map(Some))
        })?;
        if snapshot.is_none() {
            done.abandoned += tasks.len();
            return Ok(false);
        }
        tracing::info!(snapshot, removed = files_removed, added = added.len(), "compacted files");
        done.commits += 1;
        (done.files_removed, done.bytes_removed) =
            (done.files_removed + files_removed, done.bytes_removed + bytes_removed);
        (done.files_added, done.bytes_added) =
            (done.files_added + added.len(), done.bytes_added + added.iter().sum::<u64>());
        Ok(true)
    }
}

impl Turn<'_> {
    /// A write that began before a plan and completes after it would be missing from the new files.
    fn may_plan(&self) -> Result<bool> {
        self.check_alone()?;
        Ok(!self
            .others
            .iter()
            .any(|(instant, is_live)| *is_live && !self.base.is_table_service(instant)))
    }
}

impl HudiTable {
    /// Some tasks as their groups are now, less those that have gone or that another plan has.
    fn plannable(&self, action: Action, wanted: &[GroupTask]) -> Result<Vec<GroupTask>> {
        let (live, planned) = (self.live_groups()?, self.planned_groups()?);
        let now = |group: &Arc<LiveGroup>| {
            let now = live.find(&group.id).filter(|now| !planned.contains_key(&now.id));
            now.filter(|now| action == Action::Clustering || now.merge.is_some()).cloned()
        };
        let tasks = wanted
            .iter()
            .map(|task| (task.len(), task.iter().filter_map(now).collect::<GroupTask>()));
        Ok(tasks
            .filter(|(before, task)| task.len() >= (*before).min(2))
            .map(|(_, task)| task)
            .collect())
    }

    /// A compaction names its files within their partition, and a clustering by their whole paths.
    fn plan(&self, action: Action, tasks: &[GroupTask]) -> Result<Vec<u8>> {
        let slice = |group: &Arc<LiveGroup>| {
            let directory = self.root().join(&group.id.partition);
            let path = |name: &str| {
                if action == Action::Compaction {
                    name.to_owned()
                } else {
                    directory.join(name).to_string()
                }
            };
            let log_bytes = group.unit.bytes() - group.base.as_ref().map_or(0, |base| base.bytes());
            json!({
                "baseInstantTime": group.slice_instant,
                "dataFilePath": group.base.as_ref().map(|base| path(base.location().name())).or((action == Action::Clustering).then(String::new)),
                "deltaFilePaths": group.log_names().into_iter().map(path).collect::<Value>(),
                "fileId": group.id.id,
                "partitionPath": group.id.partition,
                "bootstrapFilePath": "",
                "metrics": {models::LOG_BYTES_METRIC: log_bytes as f64},
            })
        };
        if action == Action::Compaction {
            return models::COMPACTION_PLAN.file(json!({"version": 2, "operations": tasks.iter().flatten().map(slice).collect::<Value>()}));
        }
        let inputs = tasks.iter().map(
            |task| json!({"slices": task.iter().map(slice).collect::<Value>(), "metrics": {}}),
        );
        models::REPLACE_PLAN.file(
            json!({"operationType": "CLUSTER", "extraMetadata": {}, "clusteringPlan": {
                "inputGroups": inputs.collect::<Value>(),
                "strategy": {"strategyClassName": STRATEGY, "strategyParams": {}},
                "extraMetadata": {},
                "preserveHoodieMetadata": true,
            }}),
        )
    }
}
