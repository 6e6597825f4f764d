//! The numbered decisions that put tarnfs's own writers of a table in order.
//!
//! Hudi has no atomic commit of its own: it trusts a lock, and a writer that stalls past its lock
//! can undo another's work. So each change by tarnfs is first a decision, the next numbered file of
//! `.hoodie/_tarnfs/`, which only one writer can create. A decision lists the timeline files to
//! write, and whoever finds the last one unapplied applies it before deciding anything else.
//!
//! The last decision also holds what tarnfs knows of the table that Hudi has no place for.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, err, if_found};
use tarnfs_base::store::Location;
use tarnfs_table::{CommitOutcome, RememberedDeletes, create_once};

pub const DIRECTORY: &str = ".hoodie/_tarnfs";
/// A listing that runs while files come and go still finds one of these.
const KEPT_DECISIONS: u64 = 4;
/// A writer that stalls through this many decisions cannot tell whether its own was one.
const REMEMBERED_IDS: usize = 32;
const MAX_READS: usize = 8;

/// What each decision carries forward.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct OwnState {
    /// The settings and tags that were given to tarnfs. They stand over `hoodie.properties`.
    pub properties: BTreeMap<String, String>,
    /// Another engine's unfinished write up to this instant was known at adoption, and is dead.
    pub adopted_after: String,
    /// Snapshots that completed before this have expired, unless a savepoint keeps them.
    pub expired_before: String,
    /// The instant of the clean that an expiry began, until it completes.
    pub cleaning: Option<String>,
    /// Whether a tag has gone since the last expiry, which may have kept files for it.
    pub has_lost_tag: bool,
    /// Our own unfinished writes that are being rolled back, and so may never complete.
    pub abandoned: Vec<String>,
    pub remembered_deletes: RememberedDeletes,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Decision {
    pub id: u64,
    /// The ids of the decisions before it, latest first.
    pub earlier: Vec<u64>,
    /// The latest time in the timeline once it is applied.
    pub latest: String,
    /// The other actions that were pending when it was made.
    pub pending: Vec<String>,
    pub state: OwnState,
    pub completes: Option<CompletedAction>,
    pub steps: Vec<Step>,
}

/// The write that a decision completes.
#[derive(Clone, Serialize, Deserialize)]
pub struct CompletedAction {
    pub instant: String,
    /// Those in force once it has completed.
    pub remembered_deletes: RememberedDeletes,
}

/// A file to write or to delete. Doing so twice does no harm.
#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    /// Beneath the table.
    path: String,
    /// In Base64. `None` deletes the file.
    bytes: Option<String>,
}

/// In a table that tarnfs has never written, its number is zero.
#[derive(Clone, Default)]
pub struct LastDecision {
    pub number: u64,
    pub is_applied: bool,
    pub decision: Arc<Decision>,
}

impl Step {
    pub fn put(root: &Location, file: &Location, bytes: &[u8]) -> Self {
        Self { bytes: Some(BASE64_STANDARD.encode(bytes)), ..Self::delete(root, file) }
    }

    pub fn delete(root: &Location, file: &Location) -> Self {
        Self { path: file.relative_to(root).unwrap_or_default().to_owned(), bytes: None }
    }

    pub fn file(&self, env: &Env, root: &Location) -> Result<Location> {
        let file = root.join(&self.path);
        if file.relative_to(&root.join(".hoodie")).is_none() {
            bail!(Corrupt, "a decision names {file}, which is not among the table's metadata");
        }
        env.check_named(&file.parent(), root).map(|()| file)
    }

    pub fn apply(&self, env: &Env, root: &Location) -> Result<()> {
        let file = self.file(env, root)?;
        let Some(text) = &self.bytes else { return env.store.delete_with_checksum(&file) };
        let bytes = BASE64_STANDARD
            .decode(text)
            .map_err(|cause| err!(Corrupt, "a decision is damaged: {cause}"))?;
        env.store.put(&file, bytes.into())
    }
}

impl LastDecision {
    pub fn read(env: &Env, root: &Location) -> Result<Self> {
        for _ in 0..MAX_READS {
            let (number, is_applied) = Self::look(env, root)?;
            if number == 0 {
                return Ok(Self { is_applied, ..Self::default() });
            }
            let file = file_of(root, number, "json");
            if let Some(bytes) = if_found(env.store.get(&file))? {
                let decision = Arc::new(serde_json::from_slice(&bytes).context(file)?);
                return Ok(Self { number, is_applied, decision });
            }
        }
        bail!(Conflict, "other writers kept changing the table while it was being read")
    }

    /// The last decision's number, and whether it is marked as applied.
    pub fn look(env: &Env, root: &Location) -> Result<(u64, bool)> {
        let names = env.store.names(&root.join(DIRECTORY))?;
        let last = |ending| {
            names.iter().filter_map(|name| name.strip_suffix(ending)?.parse::<u64>().ok()).max()
        };
        let number = last(".json").unwrap_or(0);
        Ok((number, last(".applied").unwrap_or(0) >= number))
    }

    /// Tries to make the next decision. An error means that it was not made.
    pub fn follow(
        &self,
        env: &Env,
        root: &Location,
        mut decision: Decision,
    ) -> Result<CommitOutcome<Self>> {
        let number = self.number.saturating_add(1);
        let earlier = [self.decision.id].into_iter().chain(self.decision.earlier.iter().copied());
        (decision.id, decision.earlier) =
            (env.clock.random(), earlier.take(REMEMBERED_IDS).collect());
        let bytes = Bytes::from(serde_json::to_vec(&decision)?);
        let sent = create_once(env, &file_of(root, number, "json"), &bytes)?;
        let id = decision.id;
        let ours = |is_applied| Self { number, is_applied, decision: Arc::new(decision) };
        // Old decisions are deleted, so a stalled writer may have been given a number a second time.
        let later = || match Self::look(env, root)? {
            (last, _) if last > number => Self::read(env, root).map(Some),
            _ => Ok(None),
        };
        Ok(match later().or_else(|_| later()) {
            Ok(None) => sent.map(|()| ours(false)),
            Ok(Some(last)) => {
                match last.decision.earlier.get(last.number.saturating_sub(number + 1) as usize) {
                    Some(found) if *found == id => CommitOutcome::Landed(ours(true)),
                    Some(_) => CommitOutcome::Lost,
                    None => CommitOutcome::Unknown(err!(
                        OutcomeUnknown,
                        "the commit may or may not have landed: too many have followed it"
                    )),
                }
            }
            Err(error) => {
                CommitOutcome::Unknown(error.context("the commit may or may not have landed"))
            }
        })
    }

    pub fn apply(&self, env: &Env, root: &Location) -> Result<()> {
        self.decision.steps.iter().try_for_each(|step| step.apply(env, root))
    }

    /// Spares later writers from applying it again, and deletes old decisions where it can.
    pub fn mark_applied(&self, env: &Env, root: &Location) -> Result<()> {
        env.store.put_hint(&file_of(root, self.number, "applied"), Bytes::new())?;
        let directory = root.join(DIRECTORY);
        for name in env.store.names(&directory).unwrap_or_default() {
            let number = name.split_once('.').and_then(|(number, _)| number.parse::<u64>().ok());
            if number.is_some_and(|number| number.saturating_add(KEPT_DECISIONS) <= self.number) {
                let _ = env.store.delete(&directory.join(&name));
            }
        }
        Ok(())
    }
}

fn file_of(root: &Location, number: u64, ending: &str) -> Location {
    root.join(&format!("{DIRECTORY}/{number}.{ending}"))
}
