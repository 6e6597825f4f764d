//! Delta's side of the write seam.
//!
//! A [`Change`] becomes one commit: `add` and `remove` actions, with a new deletion vector for each
//! file that has newly dead rows. Whoever creates the next version's file has committed. A loser
//! plans again on what the winner left, so commits are serializable with those of any engine whose
//! own log store is safe.
//!
//! [`Change`]: tarnfs_table::Change

mod base;
mod change;
mod checkpoint;
mod form;
mod requirements;
mod statistics;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::store::ConditionalWrites;
use tarnfs_table::{
    Change, CommitNote, CommitOutcome, Newest, Transaction, Writable, WriteBase, create_once,
    retry_lost_races,
};

pub use base::WriterFacts;
pub use change::{added, removed, spelled_path};
pub use checkpoint::write_first_checkpoint;
pub use requirements::{HONOURED, check_honoured, refusal};

use crate::DeltaTable;
use crate::actions::DeltaNote;
use crate::definition::DeltaDefinition;
use crate::read::history::commit_file;

pub struct DeltaHead {
    pub newest: Newest<DeltaTable>,
    committing: Mutex<()>,
    conditional_writes: ConditionalWrites,
}

/// A commit that has not been sent.
pub struct NewCommit {
    pub operation: &'static str,
    pub note: DeltaNote,
    /// A new protocol or new metadata.
    pub definition: Option<DeltaDefinition>,
    pub file_actions: Vec<Value>,
    /// Whether it adds rows without having read any, so that it conflicts with no other writer's.
    pub is_blind_append: bool,
}

struct DeltaTransaction<'a> {
    head: &'a DeltaHead,
    base: Arc<DeltaTable>,
    _turn: MutexGuard<'a, ()>,
}

impl DeltaHead {
    pub fn new(table: DeltaTable) -> Self {
        let (committing, conditional_writes) = Default::default();
        Self { newest: Newest::new(table), committing, conditional_writes }
    }

    pub fn refresh(&self) -> Result<Arc<DeltaTable>> {
        self.newest.refresh(DeltaTable::reload)
    }

    /// Sends the commit that `plan` gives for the newest version, planning again after a lost race.
    pub fn commit<T>(
        &self,
        mut plan: impl FnMut(&Arc<DeltaTable>) -> Result<(Option<NewCommit>, T)>,
    ) -> Result<T> {
        retry_lost_races(self, || {
            let _turn = self.committing.lock();
            let base = self.refresh()?;
            Ok(match plan(&base)? {
                (Some(commit), planned) => self.send(&base, commit)?.map(|_| planned),
                (None, planned) => CommitOutcome::Landed(planned),
            })
        })
    }

    fn send(&self, base: &DeltaTable, commit: NewCommit) -> Result<CommitOutcome<u64>> {
        let (env, root, last) = (&base.env, base.root(), base.newest());
        self.conditional_writes.require(env, &root.join("_delta_log"))?;
        let (number, id) = (last.number + 1, env.clock.uuid().to_string());
        let time_ms = env.clock.now_ms().max(last.time_ms.saturating_add(1));
        let bytes = commit.encode(Some(base), &id, time_ms)?;
        if !last.still_stands(env, root)? {
            return Ok(CommitOutcome::Lost);
        }
        let outcome = match create_once(env, &commit_file(root, number), &bytes.into())? {
            unknown @ CommitOutcome::Unknown(_) => unknown,
            outcome if matches!(last.still_stands(env, root), Ok(true)) => outcome,
            // The log was cleaned meanwhile, so the name may have been free a second time.
            _ => self.find_outcome(number, &id),
        };
        if let CommitOutcome::Landed(()) = outcome {
            self.newest.catch_up(DeltaTable::reload);
            if let Err(error) = checkpoint::write_if_due(&self.newest.get(), number) {
                tracing::warn!("{root}: no checkpoint was written: {error}");
            }
        }
        Ok(outcome.map(|()| number))
    }

    fn find_outcome(&self, number: u64, id: &str) -> CommitOutcome<()> {
        let now = self.refresh().ok();
        let listed =
            now.iter().flat_map(|now| now.versions.iter().filter(|it| it.number == number));
        let is_current = now.as_ref().is_some_and(|now| number >= now.note.expired_before);
        match listed.last().filter(|_| is_current) {
            Some(version) if version.is_transaction(id) => CommitOutcome::Landed(()),
            Some(_) => CommitOutcome::Lost,
            None => CommitOutcome::Unknown(err!(
                OutcomeUnknown,
                "the commit may or may not have landed: version {number} cannot be read back"
            )),
        }
    }
}

impl NewCommit {
    /// A commit that so far changes nothing.
    pub fn new(base: &DeltaTable, operation: &'static str) -> Self {
        let commit = CommitNote::keeping(base.note.commit.remembered_deletes.clone());
        let note = DeltaNote { commit, ..base.note.clone() };
        Self { operation, note, definition: None, file_actions: Vec::new(), is_blind_append: false }
    }

    /// Its lines. The first commit of a table has no base.
    pub fn encode(mut self, base: Option<&DeltaTable>, id: &str, time_ms: i64) -> Result<String> {
        const TIMESTAMPS: (&str, &str) = ("inCommitTimestamp", "delta.enableInCommitTimestamps");
        let before = base.map(|base| &*base.definition);
        let mut info = json!({
            "timestamp": time_ms,
            "operation": self.operation,
            "operationParameters": {},
            "isolationLevel": "Serializable",
            "isBlindAppend": self.is_blind_append,
            "engineInfo": concat!("tarnfs/", env!("CARGO_PKG_VERSION")),
            "txnId": id,
            "tarnfs": self.note,
        });
        if let Some(base) = base {
            info["readVersion"] = base.newest().number.into();
        }
        let has_timestamps = |table: Option<&DeltaDefinition>| {
            table.map_or(Ok(false), |table| table.enables(TIMESTAMPS.0, TIMESTAMPS.1))
        };
        if has_timestamps(self.definition.as_ref().or(before))? {
            info[TIMESTAMPS.0] = time_ms.into();
            // Readers need to know from which commit on the times in the log count.
            if let (Some(base), Some(after), false) =
                (base, &mut self.definition, has_timestamps(before)?)
            {
                let since = [
                    ("Version", (base.newest().number + 1).to_string()),
                    ("Timestamp", time_ms.to_string()),
                ];
                let since = since
                    .map(|(what, at)| (format!("delta.inCommitTimestampEnablement{what}"), at));
                after.metadata.configuration.extend(since);
            }
        }
        let mut lines = vec![json!({ "commitInfo": info })];
        if let Some(DeltaDefinition { protocol, metadata, .. }) = &self.definition {
            let is_new = before.is_none_or(|before| before.protocol != *protocol);
            lines.extend(is_new.then(|| json!({ "protocol": protocol })));
            lines.push(json!({ "metaData": metadata }));
        }
        Ok(lines.iter().chain(&self.file_actions).map(|line| format!("{line}\n")).collect())
    }
}

impl Writable for DeltaHead {
    fn last_seen(&self) -> Arc<dyn WriteBase> {
        self.newest.get()
    }

    fn latest(&self) -> Result<Arc<dyn WriteBase>> {
        Ok(self.refresh()?)
    }

    fn is_behind(&self) -> bool {
        self.newest.is_behind()
    }

    fn begin(&self) -> Result<Box<dyn Transaction + '_>> {
        let turn = self.committing.lock();
        let base = self.refresh()?;
        base.check_writable()?;
        Ok(Box::new(DeltaTransaction { head: self, base, _turn: turn }))
    }
}

impl Transaction for DeltaTransaction<'_> {
    fn base(&self) -> Arc<dyn WriteBase> {
        self.base.clone()
    }

    fn commit(self: Box<Self>, change: Change) -> Result<CommitOutcome<String>> {
        let (commit, vectors) = self.base.commit_of(change)?;
        vectors.set_kept(true);
        let outcome = self.head.send(&self.base, commit);
        vectors.set_kept(!matches!(outcome, Ok(CommitOutcome::Lost) | Err(_)));
        Ok(outcome?.map(|number| number.to_string()))
    }
}

impl DeltaTable {
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.refusal().map_or(Ok(()), |reason| bail!(ReadOnly, "the table is read-only: {reason}"))
    }
}
