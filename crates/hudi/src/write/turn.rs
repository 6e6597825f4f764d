//! A writer's turn at a table: its locks, tidying after writers that died, and making decisions.
//!
//! Among tarnfs's writers the turn only saves work, since decisions keep them in order. Against
//! another engine, the shared lock is all that there is. It is held for the whole turn, so a commit
//! is planned on the table as it will be when it lands.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::MutexGuard;
use serde_json::json;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, bail, err, if_found};
use tarnfs_base::store::Location;
use tarnfs_table::{CommitNote, CommitOutcome, GroupId, WriteBase, back_off, retry_lost_races};

use super::HudiHead;
use super::instants::{Action, ActionFiles};
use super::lease::{Held, Holder, LeaseFile, Lock};
use super::locks::{SharedLock, wait_for};
use super::metadata_table::MetadataTable;
use super::pending::{self, PendingWrite};
use crate::HudiTable;
use crate::decisions::{self, CompletedAction, Decision, LastDecision};
use crate::encode::file_lists::FileLists;
use crate::timeline::{ActionState, InstantName};

/// How long the turn outlives a writer that died on another machine.
const TURN_LIFETIME: Duration = Duration::from_secs(30);
/// Another tarnfs keeps the turn for as long as its drop takes.
const PATIENCE: Duration = Duration::from_mins(30);
/// A writer that has had the turn stands back this long for one that is waiting.
const COURTESY: Duration = Duration::from_millis(150);
const MAX_TRIES: u32 = 8;

pub struct Turn<'a> {
    pub head: &'a HudiHead,
    pub base: Arc<HudiTable>,
    /// Other engines' pending actions that will add files, and whether each has a live heartbeat.
    pub others: BTreeMap<String, bool>,
    shared: Option<Held<dyn Lock>>,
    _file: Held<LeaseFile>,
    _threads: MutexGuard<'a, ()>,
}

/// What a write's completion records, besides its files.
pub struct NewCommit {
    /// As Hudi's `WriteOperationType` spells it.
    pub operation: &'static str,
    /// `None` keeps the table's.
    pub schema: Option<String>,
    /// `None` for a write that changes no row.
    pub note: Option<CommitNote>,
    pub replaced: Vec<GroupId>,
}

impl HudiHead {
    /// Waits for the turn at a table that can be written.
    pub fn turn(&self) -> Result<Turn<'_>> {
        for _ in 0..MAX_TRIES {
            let seen = self.newest.get();
            let lock =
                if seen.writer.is_ok() { seen } else { self.refresh()? }.writer()?.lock.clone();
            let turn = self.turn_under(&lock)?;
            if turn.base.writer()?.lock == lock {
                return Ok(turn);
            }
        }
        bail!(Conflict, "the table's lock keeps changing")
    }

    pub fn turn_under(&self, lock: &SharedLock) -> Result<Turn<'_>> {
        let (_threads, seen) = (self.committing.lock(), self.newest.get());
        let (env, directory) = (&seen.env, seen.root().join(decisions::DIRECTORY));
        self.conditional_writes.require(env, &directory)?;
        let _file = Held::new(env, Arc::new(wait_for_turn(env, &directory)?))?;
        let shared = lock.take(env, seen.root())?.map(|lock| Held::new(env, lock)).transpose()?;
        let mut turn =
            Turn { head: self, base: seen, others: BTreeMap::new(), shared, _file, _threads };
        for _ in 0..MAX_TRIES {
            turn.base = self.refresh()?;
            if !turn.base.last_decision.is_applied {
                turn.base.settle_last_decision()?;
            } else if !turn.roll_back_dead_writes()? {
                return Ok(turn);
            }
        }
        bail!(
            Conflict,
            "other writers keep changing the table out of their turn; are their clocks right?"
        )
    }

    /// Makes the decision that `plan` gives for the newest version. A dry run takes no lock.
    pub fn decide<T>(
        &self,
        dry_run: bool,
        mut plan: impl FnMut(&Arc<HudiTable>) -> Result<(Option<Decision>, T)>,
    ) -> Result<T> {
        retry_lost_races(self, || {
            if dry_run {
                let table = self.refresh()?;
                return table
                    .writer()
                    .and_then(|_| plan(&table))
                    .map(|(_, planned)| CommitOutcome::Landed(planned));
            }
            let mut turn = self.turn()?;
            Ok(match plan(&turn.base)? {
                (Some(decision), planned) => turn.decide(decision)?.map(|()| planned),
                (None, planned) => CommitOutcome::Landed(planned),
            })
        })
    }
}

fn wait_for_turn(env: &Arc<Env>, directory: &Location) -> Result<LeaseFile> {
    let (file, wanted) = (directory.join("turn"), directory.join("wanted"));
    if if_found(env.store.head(&wanted))?.is_some() {
        env.store.delete(&wanted)?;
        env.clock.sleep(COURTESY);
    }
    let mut has_waited = false;
    let turn = wait_for(env, PATIENCE, &file, || {
        match LeaseFile::holder(env, &file, TURN_LIFETIME)? {
            Holder::Nobody => return LeaseFile::create(env, &file),
            Holder::Tarnfs { is_live: true } if env.store.exists(&wanted)? => has_waited = true,
            Holder::Tarnfs { is_live: true } => {
                has_waited = true;
                env.store.put_hint(&wanted, Bytes::new())?
            }
            _ => env.store.delete(&file)?,
        }
        Ok(None)
    })?;
    if has_waited {
        env.store.delete(&wanted)?;
    }
    Ok(turn)
}

impl HudiTable {
    /// A decision that so far changes nothing.
    pub(crate) fn decision(&self) -> Result<Decision> {
        let mut state = self.last_decision.decision.state.clone();
        state.remembered_deletes = self.remembered_deletes()?;
        state.abandoned.retain(|instant| self.timeline.pending.contains_key(instant));
        let (latest, pending) =
            (self.latest_time().to_owned(), self.timeline.pending.keys().cloned().collect());
        Ok(Decision { latest, pending, state, ..Decision::default() })
    }

    /// The decision that completes a pending action, once the metadata table has its files.
    pub(crate) fn completion(
        &self,
        action: &ActionFiles,
        files: &FileLists,
        metadata: serde_json::Value,
    ) -> Result<(Decision, Option<MetadataTable>)> {
        let (mut decision, listed) = (self.decision()?, MetadataTable::open(self)?);
        let after =
            listed.as_ref().map_or("", |listed| &listed.timeline.latest).max(&action.instant);
        // Before Hudi 1.0 no time of completion is stored, and none need be used up.
        decision.latest = match self.config.has_completion_times() {
            true => self.next_time(after),
            false => decision.latest.max(action.instant.clone()),
        };
        if let Some(listed) = &listed {
            decision.steps = listed.update(self, &action.instant, &decision.latest, files)?;
        }
        decision.steps.push(action.complete(self.root(), &decision.latest, metadata)?);
        let remembered_deletes = decision.state.remembered_deletes.clone();
        decision.completes =
            Some(CompletedAction { instant: action.instant.clone(), remembered_deletes });
        Ok((decision, listed))
    }

    /// Applies the last decision for a writer that died or stalled. If another engine has acted
    /// since, that engine did not know of it, and it is void. Nobody was told that it had landed.
    fn settle_last_decision(&self) -> Result<()> {
        let (env, root, last) = (&self.env, self.root(), &self.last_decision);
        match last.decision.completes.as_ref().map(|it| self.timeline.pending.get(&it.instant)) {
            Some(None) => env.store.sync(&self.config.timeline(root))?,
            Some(Some(pending))
                if pending.inflight.is_none() || self.has_overtaken(&last.decision) =>
            {
                for step in last.decision.steps.iter().rev() {
                    env.store.delete(&step.file(env, root)?)?;
                }
            }
            None if self.has_overtaken(&last.decision) => {}
            _ => last.apply(env, root)?,
        }
        last.mark_applied(env, root)
    }

    fn has_overtaken(&self, decision: &Decision) -> bool {
        self.timeline.files.iter().any(|file| {
            InstantName::parse(file.location.name()).is_some_and(|name| match name.state {
                ActionState::Completed if name.action.ends_with("commit") => {
                    name.instant > decision.latest.as_str()
                        || decision.pending.iter().any(|it| it == name.instant)
                }
                // A request with content is a plan: of a compaction, a clustering or a rollback.
                ActionState::Requested => {
                    name.instant > decision.latest.as_str()
                        && file.size > 0
                        && name.action != "clean"
                }
                _ => false,
            })
        })
    }
}

impl Turn<'_> {
    /// Makes a decision and applies it. An error means that nothing changed.
    pub fn decide(&mut self, decision: Decision) -> Result<CommitOutcome<()>> {
        let (env, root) = (&self.base.env, self.base.root());
        if !self.shared.as_ref().map_or(Ok(true), |shared| shared.lock.is_ours())? {
            return Ok(CommitOutcome::Lost);
        }
        let made = match self.base.last_decision.follow(env, root, decision)? {
            CommitOutcome::Landed(made) => made,
            other => return Ok(other.map(drop)),
        };
        if !made.is_applied {
            let again = |tries: u32| {
                back_off(env, tries + 3);
                made.apply(env, root)
            };
            if let Err(error) = made.apply(env, root).or_else(|_| again(0)).or_else(|_| again(1)) {
                return Ok(CommitOutcome::Unknown(error.context(
                    "the commit is decided, and the table's next writer will finish it",
                )));
            }
            // Without the mark, the next writer only checks the decision again.
            let _ = made.mark_applied(env, root);
        }
        self.head.newest.catch_up(HudiTable::reload);
        self.base = self.head.newest.get();
        Ok(CommitOutcome::Landed(()))
    }

    /// Completes a write whose files are all stored. An error means that nothing changed.
    pub fn complete(
        &mut self,
        write: &PendingWrite,
        commit: NewCommit,
    ) -> Result<CommitOutcome<String>> {
        if self.was_disturbed(write)? {
            return Ok(CommitOutcome::Lost);
        }
        let (base, (statistics, files)) = (self.base.clone(), write.written());
        let mut extra = BTreeMap::new();
        // A streaming job looks for its checkpoint among the active commits, which ours push out.
        if self.others.is_empty() {
            extra.extend(
                base.commits
                    .iter()
                    .rev()
                    .find_map(|commit| commit.checkpoints())
                    .cloned()
                    .unwrap_or_default(),
            );
        }
        extra.insert(
            "schema".to_owned(),
            commit.schema.map_or_else(|| base.writer().map(|it| it.columns.text.clone()), Ok)?,
        );
        if let Some(note) = &commit.note {
            extra.insert("tarnfs".to_owned(), serde_json::to_string(note)?);
        }
        let action = write.files.action;
        let mut metadata = json!({"partitionToWriteStats": statistics, "compacted": action == Action::Compaction, "extraMetadata": extra, "operationType": commit.operation});
        if matches!(action, Action::Replace | Action::Clustering) {
            let mut replaced = BTreeMap::<_, Vec<_>>::new();
            commit
                .replaced
                .iter()
                .for_each(|group| replaced.entry(&group.partition).or_default().push(&group.id));
            metadata["partitionToReplaceFileIds"] = json!(replaced);
        }
        let (mut decision, listed) = base.completion(&write.files, &files, metadata)?;
        if let Some((completion, note)) = decision.completes.as_mut().zip(commit.note) {
            completion.remembered_deletes = note.remembered_deletes;
        }
        write.set_kept(true);
        let outcome = self.decide(decision);
        write.set_kept(!matches!(outcome, Ok(CommitOutcome::Lost) | Err(_)));
        if let Ok(CommitOutcome::Landed(())) = outcome {
            write.finish();
            if let Some(Err(error)) =
                listed.filter(MetadataTable::is_due).map(|_| self.compact_metadata_table())
            {
                tracing::warn!("{}: the metadata table was not compacted: {error}", base.root());
            }
        }
        Ok(outcome?.map(|()| write.files.instant.clone()))
    }

    /// Fails if another engine is writing a table that was declared to have no other writer.
    pub fn check_alone(&self) -> Result<()> {
        let (base, adopted_after) =
            (&self.base, &self.base.last_decision.decision.state.adopted_after);
        let mut pending =
            base.timeline.pending.iter().filter(|(instant, _)| *instant > adopted_after);
        let is_intruder = |instant: &String| {
            self.shared.is_none()
                && self.others.contains_key(instant)
                && !base.is_table_service(instant)
        };
        match pending.find(|(instant, pending)| pending.action == "restore" || is_intruder(instant))
        {
            Some((instant, _)) => {
                Err(self.broken_rule(&format!("has begun {instant} and not finished it")))
            }
            None => Ok(()),
        }
    }

    fn broken_rule(&self, deed: &str) -> Error {
        let rule = match self.shared {
            Some(_) => "without taking the lock. Give it the settings that `tarnfs adopt` prints",
            None => {
                "though the table's lock is `sole`. Stop that job or share a lock with it; if it has died, run `tarnfs adopt` again"
            }
        };
        err!(Conflict, "another engine {deed}, {rule}")
    }

    /// Whether the timeline has changed during the turn, in a way that a new try must see.
    fn was_disturbed(&self, write: &PendingWrite) -> Result<bool> {
        let (base, inflight) = (&self.base, write.files.inflight());
        let names = base.env.store.names(&inflight.parent())?;
        let known: HashSet<_> =
            base.timeline.files.iter().map(|file| file.location.name()).collect();
        let new = names
            .iter()
            .filter(|name| !known.contains(name.as_str()))
            .filter_map(|name| InstantName::parse(name));
        // Under a shared lock, other writers begin their writes whenever they like.
        let may_begin = |name: &InstantName| {
            self.shared.is_some()
                && name.state != ActionState::Completed
                && ["commit", "deltacommit"].contains(&name.action)
        };
        let new: Vec<_> = new
            .filter(|name| {
                name.instant != write.files.instant && name.action != "clean" && !may_begin(name)
            })
            .collect();
        let is_pending = names.iter().any(|name| name == inflight.name());
        let completed = new
            .iter()
            .find(|name| name.state == ActionState::Completed && name.action.ends_with("commit"));
        let deed = match completed {
            _ if !is_pending => format!("rolled back our write {}", write.files.instant),
            Some(name) => format!("completed {} during our commit", name.instant),
            None => return Ok(!new.is_empty()),
        };
        let is_explained = LastDecision::look(&base.env, base.root())?.0
            != base.last_decision.number
            || !self.shared.as_ref().map_or(Ok(true), |shared| shared.lock.is_ours())?;
        if is_explained { Ok(true) } else { Err(self.broken_rule(&deed)) }
    }

    /// Rolls back the writes of tarnfs that can no longer complete, and tells whether there were any.
    /// A drop's writer holds the turn throughout, so its write is dead once another has the turn.
    fn roll_back_dead_writes(&mut self) -> Result<bool> {
        let (base, mut dead) = (self.base.clone(), Vec::new());
        self.others.clear();
        for (instant, action) in
            base.timeline.pending.iter().filter(|(_, action)| action.writes_files())
        {
            let was_abandoned = base.last_decision.decision.state.abandoned.contains(instant);
            match pending::heartbeat_holder(&base, instant)? {
                _ if was_abandoned => dead.push(instant.clone()),
                // Later logs may be named for a compaction, so it is finished and never undone.
                Holder::Tarnfs { .. } if action.action == "compaction" => {}
                Holder::Tarnfs { is_live: true } if base.is_table_service(instant) => {}
                Holder::Tarnfs { .. } => dead.push(instant.clone()),
                other => {
                    let was_found_dead = base.last_decision.decision.state.adopted_after
                        >= *instant
                        && self.shared.is_none();
                    let is_live = other == Holder::OtherEngine { is_live: true } && !was_found_dead;
                    self.others.insert(instant.clone(), is_live);
                }
            }
        }
        self.abandon(dead)
    }

    /// Makes sure that no clustering will replace some groups with their rows as they were. Ours
    /// are rolled back, since Spark runs any plan that it finds, and this tells whether any was.
    pub fn stop_clustering<'g>(
        &mut self,
        groups: impl Iterator<Item = &'g GroupId>,
    ) -> Result<bool> {
        let planned = self.base.planned_groups()?;
        let plans = groups.filter_map(|group| Some((*planned.get(group)?).to_owned()));
        let plans: BTreeSet<_> =
            plans.filter(|it| self.base.replace_plans.contains_key(it)).collect();
        if let Some(instant) = plans.iter().find(|it| self.others.contains_key(*it)) {
            bail!(
                Conflict,
                "another engine's clustering {instant} is about to rewrite rows that this changes; it must finish or be rolled back first"
            );
        }
        self.abandon(plans.into_iter().collect())
    }

    /// Rolls back pending actions of tarnfs, and tells whether there were any.
    fn abandon(&mut self, instants: Vec<String>) -> Result<bool> {
        if instants.is_empty() {
            return Ok(false);
        }
        let base = self.base.clone();
        let mut decision = base.decision()?;
        decision.state.abandoned = instants.clone();
        match self.decide(decision)? {
            CommitOutcome::Landed(()) => {}
            CommitOutcome::Lost => return Ok(true),
            CommitOutcome::Unknown(error) => return Err(error.with_kind(ErrorKind::Io)),
        }
        for (instant, action) in
            base.timeline.pending.iter().filter(|(it, _)| instants.contains(it))
        {
            tracing::info!(instant, "rolling back an unfinished write");
            pending::remove_marked_files(&base, instant, &[])?;
            for file in action.inflight.iter().chain(&action.requested) {
                base.env.store.delete_with_checksum(&file.location)?;
            }
        }
        Ok(true)
    }
}
