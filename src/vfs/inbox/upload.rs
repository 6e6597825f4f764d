//! Writing a file: any number of writes and checkpoints, then a finish.
//!
//! The front end decides which of these a writer's call amounts to. `finish` commits the drop and
//! reports the result. Where the front end learns of the end too late to tell the writer, it first
//! answers with a `checkpoint`, and then calls `finish_later`, which puts the drop in the queue.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use parking_lot::Mutex;

use tarnfs_base::error::Error;

use super::commit::CompleteDrop;
use super::disk_name::Wholeness;
use super::file::{DropFile, Flaw};
use super::item::{InboxDirectory, Item, ItemEntry};
use super::job::job_files;
use super::state::{self, FILE_OVERHEAD};
use super::{Inbox, InboxResult, Sender};

/// A shell that echoes line after line closes after each. Past this many checkpoints, the file is
/// validated only when it has doubled, so that validation costs no more than the file does.
const EAGER_VALIDATIONS: u32 = 16;

/// What an opening does to a file that exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfExists {
    Keep,
    Truncate,
    Fail,
}

/// The part of ending an upload that may wait on the table. The caller must run it.
pub type FollowUp = Box<dyn FnOnce() -> InboxResult<()> + Send>;

pub struct DropUpload {
    inbox: Arc<Inbox>,
    file: Arc<DropFile>,
    bytes: File,
    sender: Sender,
    /// False once it has finished. It changes with `Inbox::names` locked.
    is_open: AtomicBool,
    /// How many checkpoints have validated the file, and its size at the last of them.
    validations: Mutex<(u32, u64)>,
}

impl Inbox {
    pub fn create(
        self: &Arc<Self>,
        parent: &Arc<InboxDirectory>,
        name: &str,
        if_exists: IfExists,
        sender: Sender,
    ) -> InboxResult<DropUpload> {
        let _names = self.names.lock();
        self.check_new_name((parent, name), &sender)?;
        match parent.child(name) {
            Some(Item::File(file)) if !file.is_being_dropped() && if_exists != IfExists::Fail => {
                self.reopen(&file, if_exists, sender)
            }
            Some(Item::File(file)) if !file.is_being_dropped() => Err(Errno::EEXIST.into()),
            Some(Item::Directory(_)) => Err(Errno::EEXIST.into()),
            _ => self.start(ItemEntry::new(Some(parent), name, sender.uid), sender),
        }
    }

    /// Opens a file for writing. The upload may be of a new file, under the same name and number.
    pub fn open(
        self: &Arc<Self>,
        file: &Arc<DropFile>,
        if_exists: IfExists,
        sender: Sender,
    ) -> InboxResult<DropUpload> {
        let _names = self.names.lock();
        self.reopen(file, if_exists, sender)
    }

    pub fn truncate(&self, file: &DropFile, size: u64) -> InboxResult<()> {
        let _names = self.names.lock();
        self.resize(file, size)
    }

    fn reopen(
        self: &Arc<Self>,
        file: &Arc<DropFile>,
        if_exists: IfExists,
        sender: Sender,
    ) -> InboxResult<DropUpload> {
        // One drop must not cut into the bytes of another that is being written under its name.
        if !file.is_changeable() || if_exists == IfExists::Truncate && file.is_being_dropped() {
            let label =
                ItemEntry::new(file.label.parent().as_ref(), &file.label.name(), sender.uid);
            return self.start(label.numbered(file.label.number), sender);
        }
        let bytes = File::options().read(true).write(true).open(self.disk_path(file))?;
        let upload = DropUpload::begin(self, file.clone(), bytes, sender)?;
        if if_exists == IfExists::Truncate {
            self.resize(file, 0).inspect_err(|_| _ = file.end_upload())?;
        }
        Ok(upload)
    }

    fn start(self: &Arc<Self>, label: ItemEntry, sender: Sender) -> InboxResult<DropUpload> {
        let (parent, state) = (label.parent().ok_or(Errno::ENOENT)?, &self.shared.state);
        // Only drops under way share a name. On ESTALE the caller looks up what has taken it.
        match parent.child(&label.name()) {
            Some(Item::File(other)) if other.is_being_dropped() => {}
            Some(_) => return Err(Errno::ESTALE.into()),
            None => {}
        }
        state.reserve(FILE_OVERHEAD)?;
        let (file, bytes) = self
            .make_file(&parent, label, Wholeness::Unfinished, b"")
            .inspect_err(|_| state.refund(FILE_OVERHEAD))?;
        let upload = DropUpload::begin(self, file, bytes, sender)?;
        upload.file.begin_change()?;
        Ok(upload)
    }

    fn resize(&self, file: &DropFile, size: u64) -> InboxResult<()> {
        if size == file.size() {
            return Ok(());
        }
        self.begin_change(file)?;
        let bytes = File::options().write(true).open(self.disk_path(file))?;
        file.truncate(&self.shared.state, &bytes, size)
    }

    /// Records on disk that a file's bytes are about to change. One that has been tried gets a new
    /// id, since the old one may be in history, and a retry under it would be skipped.
    fn begin_change(&self, file: &DropFile) -> InboxResult<()> {
        file.begin_change()?;
        let record = || -> InboxResult<()> {
            let was_tried = file.on_disk.lock().was_tried;
            self.rename_on_disk(file, |name| {
                name.condition = file.condition();
                name.id = if was_tried { self.shared.env.clock.uuid() } else { name.id };
            })?;
            if was_tried {
                state::sync_names(&self.disk_path(file), &self.root)?;
                file.on_disk.lock().was_tried = false;
            }
            Ok(())
        };
        let lost = || tarnfs_base::error::err!(Io, "a write to it failed in the state directory");
        record().inspect_err(|_| file.add_flaw(Flaw::lacking_bytes(lost())))
    }
}

impl DropUpload {
    fn begin(
        inbox: &Arc<Inbox>,
        file: Arc<DropFile>,
        bytes: File,
        sender: Sender,
    ) -> InboxResult<Self> {
        let (is_open, validations) = (AtomicBool::new(false), Mutex::default());
        let upload = Self { inbox: inbox.clone(), file, bytes, sender, is_open, validations };
        upload.ensure_open()?;
        Ok(upload)
    }

    fn ensure_open(&self) -> InboxResult<()> {
        if !self.is_open() {
            self.file.begin_upload(&self.sender)?;
            self.is_open.store(true, Ordering::Relaxed);
            self.inbox.pin(&self.file);
            let uid = self.sender.uid;
            self.inbox.span(&self.file).in_scope(|| tracing::debug!(uid, "an upload begins"));
        }
        Ok(())
    }

    fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Relaxed)
    }

    pub fn file(&self) -> &Arc<DropFile> {
        &self.file
    }

    /// Whether nothing has been written that a checkpoint could vouch for or refuse.
    pub fn is_blank(&self) -> bool {
        self.file.size() == 0
            && self.file.flaw().is_none()
            && !self.file.ends_a_job()
            && !self.file.is_a_marker()
    }

    /// Whether a write now would wait for nothing but its own bytes to reach the local disk.
    pub fn is_ready(&self) -> bool {
        self.is_recorded_as_writing() && !self.file.is_being_changed()
    }

    fn is_recorded_as_writing(&self) -> bool {
        self.is_open() && self.file.is_writing() && !self.file.on_disk.lock().was_tried
    }

    /// Writes at an offset, or at the end. A write after `finish` takes a staged file up again.
    pub fn write(&self, offset: Option<u64>, data: &[u8]) -> InboxResult<()> {
        if !self.is_recorded_as_writing() {
            let _names = self.inbox.names.lock();
            self.ensure_open()?;
            self.inbox.begin_change(&self.file)?;
        }
        self.file.write(&self.inbox.shared.state, &self.bytes, offset, data)
    }

    pub fn read(&self, offset: u64, length: usize) -> InboxResult<Vec<u8>> {
        let mut data = vec![0; self.file.size().saturating_sub(offset).min(length as u64) as usize];
        self.bytes.read_exact_at(&mut data, offset)?;
        Ok(data)
    }

    /// Makes the file's bytes and its name survive a loss of power.
    pub fn sync(&self) -> InboxResult<()> {
        self.sync_bytes()?;
        self.inbox.sync_name(&self.file)
    }

    fn sync_bytes(&self) -> InboxResult<()> {
        let synced = self.bytes.sync_data().map_err(Error::from);
        Ok(synced.inspect_err(|error| self.file.add_flaw(Flaw::lacking_bytes(error.clone())))?)
    }

    /// Answers a close that may or may not be the last: the bytes so far are safely kept, and a
    /// drop is valid as it stands.
    pub fn checkpoint(&self) -> InboxResult<()> {
        if let Some(answer) = self.file.outcome() {
            return answer;
        }
        let _span = self.inbox.span(&self.file).entered();
        tracing::debug!(bytes = self.file.size(), "the upload reaches a checkpoint");
        if let Some(flaw) = self.file.flaw() {
            return Err(flaw.cause.into());
        }
        self.sync_bytes()?;
        let gaps = self.file.check_gaps(&self.bytes);
        if !self.file.completes_a_drop() {
            let _names = self.inbox.names.lock();
            // A staged file with gaps stays marked as unfinished, for another upload to fill.
            gaps.iter().for_each(|()| self.file.note_checkpoint());
            return self.inbox.record_condition(&self.file);
        }
        gaps?;
        self.inbox.sync_name(&self.file)?;
        if let Some(job) = self.file.label.parent().filter(|_| self.file.ends_a_job()) {
            let drop = CompleteDrop::of_job(&job, &self.file, self.sender.clone());
            for file in &drop.files {
                file.await_finish();
                if !file.is_kept() {
                    return Err(Errno::EBUSY.into());
                }
                self.inbox.sync_name(file)?;
            }
            return self.inbox.validate(&drop);
        }
        let (mut validations, size) = (self.validations.lock(), self.file.size());
        let (count, last_size) = *validations;
        if count >= EAGER_VALIDATIONS && size / 2 < last_size {
            return Ok(());
        }
        *validations = (count + 1, size);
        self.inbox.validate(&CompleteDrop::of_file(&self.file, self.sender.clone()))
    }

    /// Ends the upload, commits the drop that it completes, and reports the result.
    pub fn finish(&self) -> InboxResult<()> {
        let staged = (!self.file.completes_a_drop()).then(|| self.checkpoint());
        if let Some(job) = self.file.label.parent().filter(|_| self.file.ends_a_job()) {
            job_files(&job).iter().for_each(|file| file.await_finish());
        }
        match self.end()? {
            Some(drop) => self.inbox.commit(&drop),
            // Unless the file is staged, another upload of it is still open, or has ended it.
            None => staged.unwrap_or_else(|| self.checkpoint()),
        }
    }

    /// Ends an upload whose writer believes that it succeeded, and waits only for the local disk.
    /// Reads of the table wait until the follow-up has tried the commit.
    pub fn finish_later(&self) -> Option<FollowUp> {
        match self.end() {
            Ok(drop) => Some(self.inbox.commit_later(drop?)),
            Err(error) => Some(Box::new(|| Err(error))),
        }
    }

    /// Aborts the upload: when it ends, a drop moves to `rejected/`. A staged file stays where it
    /// is, and is refused at its rename unless it is changed first.
    pub fn mark_cut_short(&self, cause: Error) {
        if self.is_open() && self.file.has_changed() {
            let _span = self.inbox.span(&self.file).entered();
            tracing::info!("the upload is aborted: {cause}");
            self.file.add_flaw(Flaw::unfinished(cause));
        }
    }

    /// Gives the drop that the end of this upload completes, if any.
    fn end(&self) -> InboxResult<Option<CompleteDrop>> {
        let (inbox, file) = (&self.inbox, &self.file);
        let _names = inbox.names.lock();
        if !self.is_open.swap(false, Ordering::Relaxed) || !file.end_upload() {
            return Ok(None);
        }
        inbox.span(file).in_scope(|| tracing::debug!(bytes = file.size(), "the upload ends"));
        if let Err(error) = file.check_gaps(&self.bytes) {
            file.add_flaw(Flaw::lacking_bytes(error));
        }
        inbox.complete_or_stage(file, &self.sender)
    }
}

/// A file that is open for reading.
pub struct DropFileReader {
    /// A name that only lingers has no bytes.
    pub(super) bytes: Option<File>,
}

impl DropFileReader {
    pub fn read(&self, offset: u64, length: usize) -> InboxResult<Vec<u8>> {
        let mut data = vec![0; length];
        let count = self.bytes.as_ref().ok_or(Errno::ENOENT)?.read_at(&mut data, offset)?;
        data.truncate(count);
        Ok(data)
    }

    pub fn sync(&self) -> InboxResult<()> {
        Ok(self.bytes.as_ref().map_or(Ok(()), File::sync_all)?)
    }
}
