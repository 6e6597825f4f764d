//! Expiry, which Hudi calls cleaning: deleting the files that only old snapshots need.
//!
//! One decision records which snapshots have expired, and plans the clean. From then on no tag or
//! rollback can name them, so their files can go. A second decision completes the clean.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::{Value, json};

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::{Expired, ExpiryBacklog, Proceed, RetentionOverrides, WriteBase};

use crate::actions::CleanPlan;
use crate::decisions::Decision;
use crate::encode::file_lists::FileLists;
use crate::encode::models;
use crate::read::groups::{HudiFileGroup, TimelinePoint};
use crate::write::HudiHead;
use crate::write::instants::Action;
use crate::{HudiTable, actions};

const POLICY: &str = "KEEP_LATEST_COMMITS";

/// File names by partition.
pub type FileNames = BTreeMap<String, Vec<String>>;

pub fn backlog(table: &HudiTable) -> Result<ExpiryBacklog> {
    if !table.policy()?.may_delete {
        return Ok(ExpiryBacklog::default());
    }
    let (state, snapshots) = (
        &table.last_decision.decision.state,
        table.plan_expiry(RetentionOverrides::default())?.1.snapshots.len(),
    );
    let is_due = snapshots > 0 || state.has_lost_tag || table.pending_clean().is_some();
    Ok(ExpiryBacklog { snapshots, is_due, warning: (table as &dyn WriteBase).retention_warning()? })
}

pub fn expire(
    head: &HudiHead,
    overrides: RetentionOverrides,
    dry_run: bool,
    proceed: Proceed,
) -> Result<Expired> {
    let env = head.newest.get().env.clone();
    let mut earlier = if dry_run { Vec::new() } else { finish_clean(head, proceed)? };
    let (mut expired, remembered) = head.decide(dry_run, |table| {
        table.policy()?.check_may_delete()?;
        let (first_kept, mut expired) = table.plan_expiry(overrides)?;
        // Another writer's expiry has just begun, and has one clean pending as this would.
        if table.pending_clean().is_some() {
            return Ok((None, (Expired { snapshots: Vec::new(), ..expired }, Vec::new())));
        }
        let (files, remembered) =
            (table.unneeded_files(first_kept)?, table.unneeded_remembered_files(first_kept)?);
        expired.files = table.locations(&files);
        let has_work = !(expired.snapshots.is_empty() && files.is_empty() && remembered.is_empty())
            || table.last_decision.decision.state.has_lost_tag;
        Ok((
            has_work.then(|| table.cleaning(first_kept, &files)).transpose()?,
            (expired, remembered),
        ))
    })?;
    if !dry_run {
        finish_clean(head, proceed)?;
        env.delete_all(&remembered, proceed)?;
    }
    expired.files.append(&mut earlier);
    expired.files.extend(remembered);
    Ok(expired)
}

/// Deletes the files of the clean that tarnfs has planned, if it has, and completes it.
pub fn finish_clean(head: &HudiHead, proceed: Proceed) -> Result<Vec<Location>> {
    let table = head.refresh()?;
    let Some((instant, request)) = table.pending_clean() else { return Ok(Vec::new()) };
    let (env, bytes) = (&table.env, table.env.store.get(request)?);
    let (mut names, plan) = (FileNames::new(), actions::parse::<Value>(&bytes, &[])?);
    for (partition, name) in actions::parse::<CleanPlan>(&bytes, &[])?.files() {
        names.entry(partition.to_owned()).or_default().push(name.to_owned());
    }
    let files = table.locations(&names);
    table.delete_for_good(&files, proceed)?;
    let lists: FileLists = names
        .iter()
        .map(|(path, names)| {
            (path.clone(), names.iter().map(|name| (name.clone(), None)).collect())
        })
        .collect();
    let partitions = names.iter().map(|(path, names)| {
        (path, json!({"partitionPath": path, "policy": POLICY, "deletePathPatterns": names, "successDeleteFiles": names, "isPartitionDeleted": false}))
    });
    let metadata = json!({
        "startCleanTime": instant,
        "timeTakenInMillis": env.clock.now_ms().saturating_sub(table.instant_ms_of(instant)).max(0),
        "totalFilesDeleted": files.len(),
        "earliestCommitToRetain": plan["earliestInstantToRetain"]["timestamp"],
        "lastCompletedCommitTimestamp": plan["lastCompletedCommitTimestamp"],
        "partitionMetadata": partitions.collect::<Value>(),
        "bootstrapPartitionMetadata": {},
        "version": 2,
    });
    head.decide(false, |table| {
        let action = table
            .pending_clean()
            .filter(|(now, _)| *now == instant)
            .map(|_| table.action(Action::Clean, instant));
        Ok((
            action
                .map(|action| table.completion(&action, &lists, metadata.clone()))
                .transpose()?
                .map(|(decision, _)| decision),
            (),
        ))
    })?;
    Ok(files)
}

impl HudiTable {
    /// The instant and the plan of the clean that an expiry has begun and not completed.
    pub(super) fn pending_clean(&self) -> Option<(&str, &Location)> {
        let instant = self.last_decision.decision.state.cleaning.as_deref()?;
        let pending =
            self.timeline.pending.get(instant).filter(|pending| pending.inflight.is_some())?;
        Some((instant, &pending.requested.as_ref()?.location))
    }

    fn instant_ms_of(&self, instant: &str) -> i64 {
        crate::timeline::time_ms(instant, self.instant_zone()).unwrap_or(0)
    }

    /// The rank of the first write that has not expired.
    pub(super) fn first_unexpired(&self) -> usize {
        let expired_before = &self.last_decision.decision.state.expired_before;
        self.timeline
            .writes
            .partition_point(|write| write.completed < *expired_before)
            .min(self.newest().last)
    }

    /// The rank of the first write that stays, savepoints aside, and the snapshots that go.
    fn plan_expiry(&self, overrides: RetentionOverrides) -> Result<(usize, Expired)> {
        let (count, kept_for_grace) = (self as &dyn WriteBase).past_retention(overrides)?;
        let by_age = self.snapshots.get(count).map_or(Ok(0), |first| self.rank_of(&first.id))?;
        // Before Hudi 1.0 a write has its place by when it began, and may have completed only now.
        let since_ms = self.env.clock.ago_ms(self.description.grace()?);
        let lately = self.timeline.writes.iter().position(|write| {
            write.file.modified_ms > since_ms && write.completed == write.instant
        });
        let first_kept = by_age
            .min(lately.map_or(usize::MAX, |rank| rank.saturating_sub(1)))
            .max(self.first_unexpired());
        let saved = self.saved_instants();
        let going = self
            .snapshots
            .iter()
            .filter(|it| self.timeline.rank(&it.id) < Some(first_kept) && !saved.contains(&it.id));
        Ok((
            first_kept,
            Expired {
                snapshots: going.map(|it| it.id.clone()).collect(),
                kept_for_grace,
                ..Expired::default()
            },
        ))
    }

    /// The stored files that no snapshot from a rank on needs, and no savepoint or plan.
    pub(super) fn unneeded_files(&self, first_kept: usize) -> Result<FileNames> {
        let (planned, mut unneeded) = (self.planned_groups()?, FileNames::new());
        let saved: Vec<_> = self
            .saved_instants()
            .iter()
            .filter_map(|instant| self.timeline.rank(instant))
            .map(TimelinePoint::at)
            .collect();
        for group in self.groups.iter().filter(|group| !planned.contains_key(&group.id)) {
            let needed = self.needed_files(group, first_kept, &saved);
            for name in group.stored_names().filter(|name| !needed.contains(name.as_str())) {
                unneeded.entry(group.id.partition.to_string()).or_default().push(name.clone());
            }
        }
        Ok(unneeded)
    }

    fn needed_files<'a>(
        &self,
        group: &'a HudiFileGroup,
        first_kept: usize,
        saved: &[TimelinePoint],
    ) -> HashSet<&'a str> {
        let mut needed = HashSet::new();
        if group.replaced.as_ref().is_none_or(|(_, rank)| *rank > first_kept) {
            let since = group
                .bases
                .iter()
                .rfind(|base| base.rank <= first_kept)
                .map_or("", |base| &base.instant);
            needed.extend(
                group
                    .bases
                    .iter()
                    .filter(|base| base.instant.as_str() >= since)
                    .map(|base| base.name.as_str()),
            );
            needed.extend(
                group
                    .logs
                    .iter()
                    .filter(|log| log.completed.as_str() >= since)
                    .map(|log| log.name.as_str()),
            );
        }
        for cut in saved.iter().filter(|cut| group.is_live(cut)) {
            let (base, logs) = group.files(cut);
            let is_seen = |commit: &String| {
                self.timeline.rank(commit).is_some_and(|rank| cut.sees(commit, rank))
            };
            let logs = logs.filter(|log| log.commits.is_empty() || log.commits.iter().any(is_seen));
            needed.extend(
                base.map(|base| base.name.as_str())
                    .into_iter()
                    .chain(logs.map(|log| log.name.as_str())),
            );
        }
        needed
    }

    /// The files of remembered deletes that no snapshot from a rank on needs. They may be deleted
    /// once a decision has followed, since any writer that was about to commit one has then lost.
    pub(super) fn unneeded_remembered_files(&self, first_kept: usize) -> Result<Vec<Location>> {
        let saved =
            self.saved_instants().into_iter().filter_map(|instant| self.timeline.rank(&instant));
        let earlier = saved.chain([first_kept]).map(|rank| self.remembered_at(rank));
        let later = self
            .commits
            .iter()
            .skip(first_kept)
            .filter_map(|commit| Some(commit.note()?.remembered_deletes.clone()));
        let all = earlier.chain(later).chain([self.remembered_deletes()?]);
        let needed: HashSet<_> = all
            .flat_map(|deletes| deletes.files)
            .map(|file| file.location(&self.private_root()))
            .collect();
        let stored = self.env.store.list(&self.private_root().join("_tarnfs/deletes"))?.files;
        Ok(stored
            .into_iter()
            .map(|file| file.location)
            .filter(|file| file.name().ends_with(".parquet") && !needed.contains(file))
            .collect())
    }

    /// The decision that expires the writes before a rank, and plans to delete some files.
    pub(super) fn cleaning(&self, first_kept: usize, files: &FileNames) -> Result<Decision> {
        let (mut decision, writes) = (self.decision()?, &self.timeline.writes);
        decision.state.has_lost_tag = false;
        let Some((first, last)) = writes.get(first_kept).zip(writes.last()) else {
            return Ok(decision);
        };
        decision.state.expired_before.clone_from(&first.completed);
        if files.is_empty() {
            return Ok(decision);
        }
        // Hudi archives a replace commit that a clean has passed, and would then show its retired groups.
        let going: HashSet<_> = files.values().flatten().collect();
        let stays = |group: &&HudiFileGroup| group.stored_names().any(|name| !going.contains(name));
        let first = self
            .groups
            .iter()
            .filter(stays)
            .filter_map(|group| writes.get(group.replaced.as_ref()?.1))
            .fold(first, |a, b| if b.instant < a.instant { b } else { a });
        // The first version of a plan has only names, which suit whatever scheme another engine uses.
        let plan = models::CLEAN_PLAN.file(json!({
            "earliestInstantToRetain": {"timestamp": first.instant, "action": first.action, "state": "COMPLETED"},
            "lastCompletedCommitTimestamp": last.instant,
            "policy": POLICY,
            "filesToBeDeletedPerPartition": files,
            "partitionsToBeDeleted": [],
            "version": 1,
        }))?;
        decision.latest = self.next_time("");
        decision
            .steps
            .extend(self.action(Action::Clean, &decision.latest).begin(self.root(), &plan));
        decision.state.cleaning = Some(decision.latest.clone());
        Ok(decision)
    }

    pub(super) fn locations(&self, files: &FileNames) -> Vec<Location> {
        let files = files
            .iter()
            .flat_map(|(path, names)| names.iter().map(|name| self.root().join(path).join(name)));
        files.filter(|file| file.relative_to(self.root()).is_some()).collect()
    }

    /// Deletes files so that no crash brings them back. Once their commits are archived, they would
    /// pass for the table's rows.
    pub(super) fn delete_for_good(&self, files: &[Location], proceed: Proceed) -> Result<()> {
        let directories: BTreeSet<_> = files.iter().map(Location::parent).collect();
        directories
            .iter()
            .try_for_each(|directory| self.env.check_named(directory, self.root()))?;
        self.env.delete_all(files, proceed)?;
        self.env
            .parallel_io(directories.iter().collect(), |directory| self.env.store.sync(directory))
            .map(drop)
    }
}
