//! Receipts: the newest outcome of each name that was dropped, for senders who never see `close` fail.
//!
//! They are plain files in the state directory, at the paths that their drops had in the inbox.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};

use tarnfs_base::error::{Error, if_found};
use tarnfs_write::DropOutcome;

use super::Inbox;
use super::commit::CompleteDrop;
use super::file::DropFile;
use super::names::{NAME_MAX, shorten};
use super::state::{self, entries};

pub const DIRECTORY: &str = "receipts";
const SUFFIX: &str = ".json";
const LIFETIME: Duration = Duration::from_hours(7 * 24);
const SWEEP_INTERVAL: Duration = Duration::from_hours(1);

/// A directory of receipts.
#[derive(Clone, Hash)]
pub struct Receipts(pub(super) PathBuf);

pub enum ReceiptEntry {
    Directory,
    File { bytes: Vec<u8>, modified_ms: i64 },
}

impl Receipts {
    pub fn within(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        Ok(entries(&self.0)?
            .iter()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect())
    }

    pub fn entry(&self, name: &str) -> Result<Option<ReceiptEntry>, Error> {
        let path = self.0.join(name);
        let read = || -> Result<_, Error> {
            let metadata = fs::metadata(&path)?;
            if metadata.is_dir() || has_expired(&metadata) || !name.ends_with(SUFFIX) {
                return Ok(metadata.is_dir().then_some(ReceiptEntry::Directory));
            }
            let modified_ms = DateTime::<Utc>::from(metadata.modified()?).timestamp_millis();
            Ok(Some(ReceiptEntry::File { bytes: fs::read(&path)?, modified_ms }))
        };
        Ok(if_found(read())?.flatten())
    }

    /// `dropped_as` is a path from `inbox` down.
    fn path(&self, dropped_as: &[String]) -> PathBuf {
        let [_, directories @ .., name] = dropped_as else {
            return self.0.join(format!("job{SUFFIX}"));
        };
        self.0.join(directories.join("/")).join(shorten(name, NAME_MAX - SUFFIX.len()) + SUFFIX)
    }

    fn write(&self, dropped_as: &[String], receipt: &Value) -> io::Result<()> {
        let path = self.path(dropped_as);
        let directory = path.parent().unwrap_or(&self.0);
        state::create_private(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(format!("{receipt:#}\n").as_bytes())?;
        Ok(file.persist(path).map(drop)?)
    }

    /// Deletes those that have expired, and the directories that are left empty.
    fn sweep(&self) -> io::Result<()> {
        for entry in entries(&self.0)? {
            let (path, metadata) = (entry.path(), entry.metadata()?);
            if metadata.is_dir() {
                Self(path.clone()).sweep()?;
                if has_expired(&metadata) {
                    fs::remove_dir(path).ok();
                }
            } else if has_expired(&metadata) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn has_expired(metadata: &fs::Metadata) -> bool {
    metadata
        .modified()
        .is_ok_and(|time| SystemTime::now().duration_since(time).is_ok_and(|age| age > LIFETIME))
}

impl Inbox {
    fn receipts(&self) -> Receipts {
        Receipts(self.root.join(DIRECTORY))
    }

    pub(super) fn receipt_for_commit(
        &self,
        drop: &CompleteDrop,
        outcome: &DropOutcome,
        bad_rows: u64,
    ) {
        let mut facts = json!(outcome.counts);
        facts["snapshot"] =
            json!(outcome.snapshot.as_ref().map(|id| self.recipient().snapshot_name(id)));
        facts["bad_rows"] = bad_rows.into();
        let state = if outcome.is_duplicate { "duplicate" } else { "committed" };
        self.issue(&drop.path, drop.only_file(), state, facts);
    }

    pub(super) fn receipt_for_refusal(&self, drop: &CompleteDrop, error: &Error) {
        self.issue(&drop.path, drop.only_file(), "rejected", json!({"reason": error.to_string()}));
    }

    pub(super) fn receipt_for_wait(
        &self,
        dropped_as: &[String],
        file: Option<&DropFile>,
        reason: &str,
    ) {
        self.issue(dropped_as, file, "waiting", json!({"reason": reason}));
    }

    /// For a file that waited, and has been removed or renamed.
    pub(super) fn withdraw_receipt(&self, file: &DropFile) {
        let path = self.receipts().path(&file.label.path());
        let receipt =
            fs::read(&path).ok().and_then(|json| serde_json::from_slice::<Value>(&json).ok());
        if receipt.is_some_and(|receipt| receipt["state"] == "waiting") {
            fs::remove_file(path).ok();
        }
    }

    /// A receipt that cannot be written changes nothing about its drop, but an earlier one must not
    /// answer for it.
    fn issue(&self, dropped_as: &[String], file: Option<&DropFile>, state: &str, mut facts: Value) {
        let (receipts, now) = (self.receipts(), Instant::now());
        if let Some(Value::String(reason)) = facts.get_mut("reason") {
            *reason = self.recipient().hidden().redact(reason);
        }
        facts["state"] = state.into();
        facts["time"] = Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true).into();
        facts["sha256"] = json!(file.and_then(|file| file.sha256(&self.disk_path(file)).ok()));
        let is_due = {
            let mut swept = self.receipts_swept.lock();
            swept.take_if(|swept| now > *swept + SWEEP_INTERVAL);
            *swept.get_or_insert(now) == now
        };
        if is_due {
            receipts.sweep().ok();
        }
        if let Err(error) = receipts.write(dropped_as, &facts) {
            fs::remove_file(receipts.path(dropped_as)).ok();
            let error = Error::from(error).context("its receipt was not written");
            self.shared.warehouse.report(&self.subject(dropped_as), &error);
        }
    }
}
