//! Handing a complete drop to its table, and clearing up after it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use nix::errno::Errno;
use tracing::Span;

use tarnfs_base::error::{Context, Error, ErrorKind, Result, contain_bug, err};
use tarnfs_input::CommitOn;
use tarnfs_write::{DropOutcome, DropRequest};

use super::file::DropFile;
use super::item::{InboxDirectory, Item};
use super::job::job_files;
use super::{Inbox, InboxError, InboxResult, Sender, names, state};
use crate::warehouse::AuditEvent;

/// The directory that lists the files of committed drops while they are being deleted.
pub const SPENT: &str = "spent";

/// One file, or all the files of a directory, ready to commit.
pub struct CompleteDrop {
    /// The file or directory as it lies now, perhaps under a staged name or in `rejected/`.
    pub item: Item,
    pub files: Vec<Arc<DropFile>>,
    /// The path, from `inbox` down, that it is dropped as.
    pub path: Vec<String>,
    pub completed_by: Completion,
    pub sender: Sender,
}

pub enum Completion {
    /// The file's upload finished.
    Upload,
    /// It was renamed to this name in this directory.
    Rename(Arc<InboxDirectory>, String),
    /// Its Hadoop job wrote this `_SUCCESS`.
    Success(Arc<DropFile>),
    /// These markers are beside it.
    Markers(Vec<Arc<DropFile>>),
}

impl CompleteDrop {
    pub fn of_file(file: &Arc<DropFile>, sender: Sender) -> Self {
        let (item, files) = (Item::File(file.clone()), vec![file.clone()]);
        Self { path: item.path(), item, files, completed_by: Completion::Upload, sender }
    }

    pub fn of_job(job: &Arc<InboxDirectory>, success: &Arc<DropFile>, sender: Sender) -> Self {
        let (item, completed_by) =
            (Item::Directory(job.clone()), Completion::Success(success.clone()));
        Self { path: item.path(), item, files: job_files(job), completed_by, sender }
    }

    /// The names that lead from the drop down to one of its files.
    pub fn beneath(&self, file: &DropFile) -> Vec<String> {
        file.label.path().into_iter().skip(self.item.path().len()).collect()
    }

    /// The `_SUCCESS` or the markers that completed it, if any, and then its own files.
    pub fn all_files(&self) -> impl Iterator<Item = &Arc<DropFile>> {
        let signals = match &self.completed_by {
            Completion::Success(success) => std::slice::from_ref(success),
            Completion::Markers(markers) => markers,
            _ => &[],
        };
        signals.iter().chain(&self.files)
    }

    pub fn only_file(&self) -> Option<&DropFile> {
        let Item::File(file) = &self.item else { return None };
        Some(file)
    }

    /// Whether its outcome depends on the table: it has bytes, and nothing shows that it was cut.
    pub fn needs_the_table(&self) -> bool {
        self.files.iter().any(|file| file.size() > 0)
            && self.files.iter().all(|file| file.flaw().is_none())
    }
}

impl Inbox {
    /// The span in which the log tells of a file. Its id is the one in `history.jsonl`.
    pub(super) fn span(&self, file: &DropFile) -> Span {
        let path = || self.subject(&file.label.path());
        tracing::info_span!("drop", id = %file.id(), path = ?path())
    }

    pub(super) fn span_of_drop(&self, drop: &CompleteDrop) -> Span {
        drop.files.first().map_or_else(Span::none, |file| self.span(file))
    }

    /// Takes a file that has come to rest, and gives the drop that it completes, claimed. If it
    /// completes none, its condition is recorded on disk. `names` is locked.
    pub(super) fn complete_or_stage(
        &self,
        file: &Arc<DropFile>,
        sender: &Sender,
    ) -> InboxResult<Option<CompleteDrop>> {
        let Some(parent) = file.label.parent().filter(|_| file.completes_a_drop()) else {
            self.record_condition(file)?;
            self.drop_late_checksum(file, sender);
            return self.complete_or_hold(file, sender);
        };
        let drop = self.completed_by(file, &parent, sender.clone());
        // A `_SUCCESS` that came too early must not tell the next daemon that its job was whole.
        self.claim(&drop).inspect_err(|_| _ = self.discard(file))?;
        parent.linger(Item::File(file.clone()), sender);
        Ok(Some(drop))
    }

    /// The same, for a file whose own upload completes no drop.
    fn complete_or_hold(
        &self,
        file: &Arc<DropFile>,
        sender: &Sender,
    ) -> InboxResult<Option<CompleteDrop>> {
        let Some(parent) = file.label.parent() else { return Ok(None) };
        if let Some(drop) =
            parent.takes_markers().then(|| CompleteDrop::of_marked(file, sender)).flatten()
        {
            self.claim(&drop)?;
            drop.all_files().for_each(|file| parent.linger(Item::File(file.clone()), sender));
            return Ok(Some(drop));
        }
        if file.is_a_marker() && parent.is_late_marker(&file.label.name()) {
            self.discard(file)?;
            parent.linger(Item::File(file.clone()), sender);
        } else if file.is_held() {
            let awaited =
                if parent.commit_on() == CommitOn::Marker { "a marker" } else { "a rename" };
            self.receipt_for_wait(
                &file.label.path(),
                Some(file),
                &format!("it waits for {awaited}"),
            );
        }
        Ok(None)
    }

    /// The drop that a file completes: itself, or the job whose `_SUCCESS` it is.
    pub(super) fn completed_by(
        &self,
        file: &Arc<DropFile>,
        parent: &Arc<InboxDirectory>,
        sender: Sender,
    ) -> CompleteDrop {
        if file.ends_a_job() {
            CompleteDrop::of_job(parent, file, sender)
        } else {
            CompleteDrop::of_file(file, sender)
        }
    }

    /// Marks a drop's files as committing, unless one is open or committing already.
    pub(super) fn claim(&self, drop: &CompleteDrop) -> InboxResult<()> {
        if !drop.all_files().all(|file| file.is_kept()) {
            return Err(Errno::EBUSY.into());
        }
        for file in drop.all_files() {
            file.begin_commit();
            self.pin(file);
        }
        Ok(())
    }

    /// Commits a claimed drop whose writer waits for the answer, or keeps it in `rejected/`.
    pub(super) fn commit(&self, drop: &CompleteDrop) -> InboxResult<()> {
        let earlier = if drop.needs_the_table() { self.commit_queued() } else { Ok(()) };
        let outcome = earlier
            .context("an earlier drop must commit first, and cannot yet")
            .and_then(|()| self.submit(&[drop]).remove(0));
        self.conclude(drop, outcome)
    }

    /// Sends drops to the table together. It gives an outcome for the first, and for as many of
    /// the others as could share its commit.
    pub(super) fn submit(&self, drops: &[&CompleteDrop]) -> Vec<Result<DropOutcome>> {
        let _span =
            if let [only] = drops { self.span_of_drop(only) } else { Span::none() }.entered();
        let mut requests = Vec::new();
        for drop in drops {
            let request = contain_bug(|| self.request(drop));
            match request.and_then(|it| self.audit(AuditEvent::Submission, drop, None).map(|()| it))
            {
                Ok(request) if !request.inputs.is_empty() => requests.push(request),
                _ if !requests.is_empty() => break,
                Ok(empty) => return vec![self.account(drop, &empty, DropOutcome::default())],
                Err(refused) => return vec![Err(refused)],
            }
            drop.files.iter().for_each(|file| file.on_disk.lock().was_tried = true);
        }
        let outcomes = self.recipient().submit_all(requests.clone());
        let each = drops.iter().zip(&requests).zip(outcomes);
        each.map(|((drop, request), outcome)| self.account(drop, request, outcome?)).collect()
    }

    /// Keeps a committed drop's bad rows and writes its receipt, while its files are still there. If
    /// that fails the drop is kept whole, and its retry finds the commit in history.
    fn account(
        &self,
        drop: &CompleteDrop,
        request: &DropRequest,
        outcome: DropOutcome,
    ) -> Result<DropOutcome> {
        let keep = || -> InboxResult<u64> {
            let mut count = 0;
            let version = self.recipient().known_version().filter(|_| !outcome.is_duplicate);
            let kept_back = version.map(|it| tarnfs_write::bad_rows(&*it, request)).transpose()?;
            for (number, (input, tally)) in kept_back.iter().flatten().enumerate() {
                self.keep_bad_rows(drop, number, input, tally)?;
                count += tally.bad_rows;
            }
            Ok(count)
        };
        let bad_rows = keep().map_err(|fault| match fault {
            InboxError::Cause(error) => {
                err!(Io, "its good rows were committed, but its bad ones were not kept: {error}")
            }
            other => {
                err!(Io, "its good rows were committed, but its bad ones were not kept: {other:?}")
            }
        })?;
        self.audit(AuditEvent::Drop, drop, outcome.snapshot.as_deref())?;
        self.receipt_for_commit(drop, &outcome, bad_rows);
        Ok(outcome)
    }

    fn audit(&self, event: AuditEvent, drop: &CompleteDrop, snapshot: Option<&str>) -> Result<()> {
        let Some(log) = self.shared.warehouse.audit_log() else { return Ok(()) };
        let snapshot = snapshot.map(|id| self.recipient().snapshot_name(id));
        log.record(event, &drop.sender.user(), &self.subject(&drop.path), snapshot.as_deref())
    }

    /// Deletes a drop that has committed, or keeps one that has not in `rejected/`.
    pub(super) fn conclude(
        &self,
        drop: &CompleteDrop,
        outcome: Result<DropOutcome>,
    ) -> InboxResult<()> {
        if let Err(error) = &outcome {
            self.receipt_for_refusal(drop, error);
            // The drop is refused whether or not that can be recorded.
            self.audit(AuditEvent::Refusal, drop, None).ok();
        }
        let (_span, _names) = (self.span_of_drop(drop).entered(), self.names.lock());
        // A marker that a crash left without its file would vouch for the next file of that name.
        if let Completion::Markers(markers) = &drop.completed_by {
            markers.iter().for_each(|marker| _ = self.delete(marker));
        }
        let (answer, cleared) = match &outcome {
            Ok(DropOutcome { snapshot, .. }) => {
                tracing::info!(snapshot, "committed as {:?}", drop.path.join("/"));
                (Ok(()), self.clear(drop))
            }
            Err(error) => {
                self.shared.env.metrics.add("drops_refused_total", &[], 1);
                (Err(self.report(drop, error)), self.reject(drop, error))
            }
        };
        // What could not be cleared stays on disk, and the next daemon finds it there.
        if let Err(InboxError::Cause(error)) = &cleared {
            self.report(drop, error);
        }
        drop.all_files().filter(|file| file.is_active()).for_each(|file| file.end(answer.clone()));
        // The commit's outcome is the answer, whatever is left lying.
        self.tidy_directory(drop, answer.is_ok()).ok();
        answer
    }

    /// Sends a drop's failure to `errors.log`. A reason quotes the file, so where others may read
    /// that log it is left to `rejected/`, which they may not.
    pub(super) fn report(&self, drop: &CompleteDrop, error: &Error) -> InboxError {
        let hidden = err!(Invalid, "refused; the reason is in rejected/");
        let is_hidden = self.shared.is_shared && error.kind() == ErrorKind::Invalid;
        let first = Error::new(error.kind(), error.to_string().lines().next().unwrap_or_default());
        let shown = if is_hidden {
            &hidden
        } else if error.kind() == ErrorKind::Invalid {
            &first
        } else {
            error
        };
        self.shared.warehouse.report(&self.subject(&drop.path), shown);
        InboxError::Reported(error.kind())
    }

    pub(super) fn validate(&self, drop: &CompleteDrop) -> InboxResult<()> {
        let validate = || match self.request(drop)? {
            request if request.inputs.is_empty() => Ok(()),
            request => self.recipient().validate(&request),
        };
        validate().map_err(|error| self.report(drop, &error))
    }

    /// Deletes a committed drop, and lets its name linger.
    fn clear(&self, drop: &CompleteDrop) -> InboxResult<()> {
        let list = (drop.files.len() > 1).then(|| self.list_as_spent(&drop.files)).transpose()?;
        for file in &drop.files {
            self.delete(file)?;
        }
        list.map(fs::remove_file).transpose()?;
        self.forget_reason(&drop.item.path());
        match (&drop.item, &drop.completed_by, drop.item.label().parent()) {
            (Item::File(file), Completion::Rename(parent, name), _) => {
                file.label.move_to(parent, name);
                parent.linger(drop.item.clone(), &drop.sender);
            }
            (Item::File(_), _, Some(parent)) => parent.prolong(&drop.item),
            _ => {}
        }
        drop.files.iter().for_each(|file| self.drop_checksum_of(file));
        Ok(())
    }

    /// Lists files that are about to be deleted. Otherwise a crash could leave some of a committed
    /// drop's files, which would pass for a drop of their own.
    fn list_as_spent(&self, files: &[Arc<DropFile>]) -> io::Result<PathBuf> {
        let ids: Vec<String> = files.iter().map(|file| file.id().to_string()).collect();
        state::create_private(&self.root.join(SPENT))?;
        let path = self.root.join(SPENT).join(self.shared.env.clock.uuid().to_string());
        let mut list = File::create(&path)?;
        list.write_all(ids.join("\n").as_bytes())?;
        list.sync_data()?;
        state::sync_names(&path, &self.root)?;
        Ok(path)
    }
}

/// The files of a directory that is dropped whole: those with no staged name on the way.
pub fn plain_files(directory: &InboxDirectory) -> Vec<Arc<DropFile>> {
    let mut files = directory.files(&|inner| !names::is_staged_directory(&inner.label.name()));
    files.retain(|file| !names::is_staged_file(&file.label.name()));
    files
}
