//! One file of the inbox or of `rejected/`: its bytes on disk, and its state.
//!
//! The state changes only through the methods here. Those that move a file from one variant of
//! [`DropState`] to another are called with `Inbox::names` locked.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use nix::errno::Errno;
use parking_lot::{Condvar, Mutex};
use uuid::Uuid;

use tarnfs_base::error::{Error, Result, bail, err};

use super::digest::Digest;
use super::disk_name::{Awaited, DiskName, Wholeness};
use super::gaps::Gaps;
use super::item::ItemEntry;
use super::sender::{Sender, WriterRelation};
use super::state::StateDirectory;
use super::{InboxResult, marker, names};

enum DropState {
    /// Open for writing, `uploads` times over.
    Uploading { uploads: usize, opener: Sender, phase: UploadPhase, flaw: Option<Flaw> },
    /// At rest, under a staged name or in `rejected/`.
    Kept { flaw: Option<Flaw> },
    /// Complete, and on its way to the table or, with a flaw, to `rejected/`.
    Committing { flaw: Option<Flaw> },
    /// Acknowledged, and in the queue since a commit failed for a passing cause.
    AwaitingRetry,
    /// Committed, removed or moved to `rejected/`. A late call gets this answer.
    Ended(InboxResult<()>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum UploadPhase {
    /// A kept file has been opened, and its bytes are still as they were.
    Unchanged,
    Writing,
    /// Nothing has been written since the last checkpoint.
    Checkpointed,
}

/// Why a file may not be the whole of what its writer meant to send.
#[derive(Clone)]
pub struct Flaw {
    pub cause: Error,
    /// Bytes are certainly missing, so not even a retry from `rejected/` may commit it.
    pub lacks_bytes: bool,
}

impl Flaw {
    pub fn unfinished(cause: Error) -> Self {
        Self { cause, lacks_bytes: false }
    }

    pub fn lacking_bytes(cause: Error) -> Self {
        Self { cause, lacks_bytes: true }
    }

    fn recorded_as(condition: Wholeness) -> Option<Self> {
        match condition {
            Wholeness::Whole | Wholeness::Queued { .. } => None,
            Wholeness::Unfinished => Some(Self::unfinished(err!(
                Io,
                "its writer failed, or the daemon stopped, with the file open, so it may be incomplete"
            ))),
            Wholeness::LacksBytes => {
                Some(Self::lacking_bytes(err!(Invalid, "some of its bytes never arrived")))
            }
        }
    }
}

impl DropState {
    fn flaw(&mut self) -> Option<&mut Option<Flaw>> {
        match self {
            Self::Uploading { flaw, .. } | Self::Kept { flaw } | Self::Committing { flaw } => {
                Some(flaw)
            }
            Self::AwaitingRetry | Self::Ended(_) => None,
        }
    }

    fn take_flaw(&mut self) -> Option<Flaw> {
        self.flaw()?.take()
    }

    /// Fails with the answer for a writer, unless the bytes may still change.
    fn check_changeable(&self) -> InboxResult<()> {
        match self {
            Self::Uploading { .. } | Self::Kept { .. } => Ok(()),
            Self::Ended(Err(error)) => Err(error.clone()),
            _ => Err(Errno::ESTALE.into()),
        }
    }
}

/// What is known of the file under its name on disk.
#[derive(Clone)]
pub struct DiskRecord {
    pub name: DiskName,
    /// A commit of these bytes under this id may have landed.
    pub was_tried: bool,
}

pub struct DropFile {
    pub(super) label: ItemEntry,
    size: AtomicU64,
    /// Locked while the bytes change.
    gaps: Mutex<Gaps>,
    digest: Arc<Digest>,
    state: Mutex<DropState>,
    state_changed: Condvar,
    pub(super) on_disk: Mutex<DiskRecord>,
}

impl DropFile {
    /// A file that lies in the state directory already.
    pub(super) fn kept(label: ItemEntry, on_disk: DiskRecord, size: u64) -> Arc<Self> {
        Arc::new(Self {
            label,
            size: AtomicU64::new(size),
            gaps: Mutex::default(),
            digest: Arc::default(),
            state: Mutex::new(DropState::Kept { flaw: Flaw::recorded_as(on_disk.name.condition) }),
            state_changed: Condvar::new(),
            on_disk: Mutex::new(on_disk),
        })
    }

    pub fn size(&self) -> u64 {
        self.size.load(Ordering::Relaxed)
    }

    /// The id that the drop's commit records.
    pub fn id(&self) -> Uuid {
        self.on_disk.lock().name.id
    }

    pub(super) fn disk_name(&self) -> DiskName {
        self.on_disk.lock().name.clone()
    }

    pub(super) fn awaits(&self) -> Awaited {
        self.on_disk.lock().name.awaits
    }

    pub(super) fn is_a_marker(&self) -> bool {
        marker::marked(&self.label.name()).is_some()
            && self.label.parent().is_some_and(|it| it.takes_markers())
    }

    /// Whether it holds rows, and lacks only the rename or the marker that its entrance waits for.
    pub(super) fn is_held(&self) -> bool {
        self.awaits() == Awaited::Signal
            && !self.is_a_marker()
            && !names::is_staged_file(&self.label.name())
    }

    /// Whether its name and place make it a drop of its own, complete when its upload finishes.
    pub(super) fn is_a_drop(&self) -> bool {
        self.awaits() == Awaited::Nothing
            && !names::is_staged_file(&self.label.name())
            && self.label.parent().is_some_and(|parent| parent.takes_drops())
    }

    /// Whether it is the `_SUCCESS` of a directory that is not itself part of a larger drop.
    pub(super) fn ends_a_job(&self) -> bool {
        self.label.name() == names::SUCCESS
            && self.label.parent().is_some_and(|parent| parent.is_outside_staging())
    }

    /// Whether finishing its upload sets off a commit.
    pub fn completes_a_drop(&self) -> bool {
        self.is_a_drop() || self.ends_a_job()
    }

    /// Whether it is a drop under way, which another drop of the same name must leave alone.
    pub(super) fn is_being_dropped(&self) -> bool {
        self.is_active() && self.is_a_drop()
    }

    /// Two `cp`s to one name at once are two drops, so the second is not shown the first's.
    pub(super) fn is_hidden_from(&self, asker: &Sender) -> bool {
        let is_rival = matches!(&*self.state.lock(), DropState::Uploading { opener, .. }
            if asker.relation_to(opener) == WriterRelation::SecondRun);
        is_rival && self.is_a_drop()
    }

    /// Whether an upload or a commit is using its path.
    pub(super) fn is_active(&self) -> bool {
        !matches!(*self.state.lock(), DropState::Kept { .. } | DropState::Ended(_))
    }

    pub(super) fn is_kept(&self) -> bool {
        matches!(*self.state.lock(), DropState::Kept { .. })
    }

    /// Whether it is being uploaded or is kept, as opposed to complete or gone.
    pub fn is_changeable(&self) -> bool {
        self.state.lock().check_changeable().is_ok()
    }

    pub(super) fn is_writing(&self) -> bool {
        matches!(*self.state.lock(), DropState::Uploading { phase: UploadPhase::Writing, .. })
    }

    /// Whether it is being uploaded, and is no longer the kept file that was opened.
    pub(super) fn has_changed(&self) -> bool {
        matches!(*self.state.lock(), DropState::Uploading { phase, .. } if phase != UploadPhase::Unchanged)
    }

    pub(super) fn is_awaiting_retry(&self) -> bool {
        matches!(*self.state.lock(), DropState::AwaitingRetry)
    }

    pub(super) fn flaw(&self) -> Option<Flaw> {
        self.state.lock().flaw()?.clone()
    }

    /// The condition that a restart should find it in.
    pub(super) fn condition(&self) -> Wholeness {
        match self.flaw() {
            Some(Flaw { lacks_bytes: true, .. }) => Wholeness::LacksBytes,
            None if !self.is_writing() => Wholeness::Whole,
            _ => Wholeness::Unfinished,
        }
    }

    /// Records a flaw. The first cause is kept, as it is the likeliest to explain the others.
    pub(super) fn add_flaw(&self, new: Flaw) {
        if let Some(flaw) = self.state.lock().flaw() {
            let lacks_bytes = new.lacks_bytes;
            flaw.get_or_insert(new).lacks_bytes |= lacks_bytes;
        }
    }

    pub(super) fn begin_upload(&self, sender: &Sender) -> InboxResult<()> {
        let mut state = self.state.lock();
        state.check_changeable()?;
        if let DropState::Uploading { uploads, .. } = &mut *state {
            *uploads += 1;
            return Ok(());
        }
        let (opener, phase) = (sender.clone(), UploadPhase::Unchanged);
        *state = DropState::Uploading { uploads: 1, opener, phase, flaw: state.take_flaw() };
        Ok(())
    }

    /// Whoever changes a kept file that has a flaw is mending it, and answers for it from then on.
    pub(super) fn begin_change(&self) -> InboxResult<()> {
        let mut state = self.state.lock();
        match &mut *state {
            DropState::Uploading { phase, flaw, .. } => {
                flaw.take_if(|_| *phase == UploadPhase::Unchanged);
                *phase = UploadPhase::Writing;
            }
            DropState::Kept { flaw } => *flaw = None,
            _ => {}
        }
        state.check_changeable()
    }

    pub(super) fn note_checkpoint(&self) {
        if let DropState::Uploading { phase: phase @ UploadPhase::Writing, .. } =
            &mut *self.state.lock()
        {
            *phase = UploadPhase::Checkpointed;
        }
    }

    /// Tells whether this was the file's last upload, which leaves it kept.
    pub(super) fn end_upload(&self) -> bool {
        let mut state = self.state.lock();
        let DropState::Uploading { uploads, .. } = &mut *state else { return false };
        *uploads -= 1;
        let was_last = *uploads == 0;
        if was_last {
            *state = DropState::Kept { flaw: state.take_flaw() };
            self.state_changed.notify_all();
        }
        was_last
    }

    pub(super) fn begin_commit(&self) {
        self.change_state(|flaw| DropState::Committing { flaw });
    }

    pub(super) fn await_retry(&self) {
        self.change_state(|_| DropState::AwaitingRetry);
    }

    /// Leaves a refused file where it lies.
    pub(super) fn keep(&self, keeps_flaw: impl FnOnce(&Flaw) -> bool) {
        self.change_state(|flaw| DropState::Kept { flaw: flaw.filter(keeps_flaw) });
    }

    pub(super) fn end(&self, answer: InboxResult<()>) {
        self.change_state(|_| DropState::Ended(answer));
    }

    fn change_state(&self, next: impl FnOnce(Option<Flaw>) -> DropState) {
        let mut state = self.state.lock();
        *state = next(state.take_flaw());
        self.state_changed.notify_all();
    }

    /// Waits for a commit under way, and gives the answer for the writer once there is one.
    pub(super) fn outcome(&self) -> Option<InboxResult<()>> {
        let mut state = self.state.lock();
        let is_committing = |state: &mut DropState| matches!(state, DropState::Committing { .. });
        self.state_changed.wait_while(&mut state, is_committing);
        match &*state {
            DropState::Ended(answer) => Some(answer.clone()),
            DropState::AwaitingRetry => Some(Ok(())),
            _ => None,
        }
    }

    /// Waits a moment for an upload that has reached a checkpoint to finish. Its writer may have
    /// closed it, while a child that was forked meanwhile still holds the descriptor.
    pub(super) fn await_finish(&self) {
        const PATIENCE: Duration = Duration::from_secs(1);
        let is_closing = |state: &mut DropState| matches!(state, DropState::Uploading { phase, .. } if *phase != UploadPhase::Writing);
        self.state_changed.wait_while_for(&mut self.state.lock(), is_closing, PATIENCE);
    }

    pub(super) fn is_being_changed(&self) -> bool {
        self.gaps.is_locked()
    }

    /// Writes at an offset, or at the end.
    pub(super) fn write(
        &self,
        quota: &StateDirectory,
        bytes: &File,
        offset: Option<u64>,
        data: &[u8],
    ) -> InboxResult<()> {
        let (mut gaps, before) = (self.gaps.lock(), self.size());
        let offset = offset.unwrap_or(before);
        let end = offset.saturating_add(data.len() as u64);
        let written = self.resize(quota, end.max(before), || bytes.write_all_at(data, offset));
        if offset < before {
            self.digest.forget_from(offset);
        } else if written.is_ok() {
            self.digest.follow(bytes, before..end);
        }
        written.map(|()| gaps.write(before, offset..end))
    }

    pub(super) fn truncate(
        &self,
        quota: &StateDirectory,
        bytes: &File,
        size: u64,
    ) -> InboxResult<()> {
        let (mut gaps, before) = (self.gaps.lock(), self.size());
        let resized = self.resize(quota, size, || bytes.set_len(size));
        self.digest.forget_from(size);
        resized.map(|()| gaps.resize(before, size))
    }

    /// Makes a change that leaves the file `size` long. One that fails is a flaw.
    fn resize(
        &self,
        quota: &StateDirectory,
        size: u64,
        change: impl FnOnce() -> io::Result<()>,
    ) -> InboxResult<()> {
        self.state.lock().check_changeable()?;
        *self.label.modified.lock() = SystemTime::now();
        let before = self.size();
        let growth = size.saturating_sub(before);
        let attempt = || -> Result<()> {
            if growth > 0 {
                if size > quota.limits.file {
                    let limit = ByteSize(quota.limits.file);
                    bail!(Limit, "the file is over {limit}: split it, or raise --max-drop-size");
                }
                quota.reserve(growth)?;
            }
            change().inspect_err(|_| quota.refund(growth))?;
            Ok(())
        };
        attempt().inspect_err(|error| self.add_flaw(Flaw::lacking_bytes(error.clone())))?;
        quota.refund(before.saturating_sub(size));
        self.size.store(size, Ordering::Relaxed);
        Ok(())
    }

    /// Fails if a stretch of the file is still waiting for its bytes.
    pub(super) fn check_gaps(&self, bytes: &File) -> Result<()> {
        let mut magic = [0; 4];
        let is_parquet = || bytes.read_exact_at(&mut magic, 0).is_ok() && magic == *b"PAR1";
        match self.gaps.lock().first_missing(is_parquet) {
            Some(gap) => bail!(
                Invalid,
                "its upload was cut short: the bytes from {} to {} of {} were never written",
                gap.start,
                gap.end,
                self.size()
            ),
            None => Ok(()),
        }
    }

    pub(super) fn sha256(&self, path: &Path) -> io::Result<String> {
        let _unchanging = self.gaps.lock();
        self.digest.finish(&File::open(path)?, self.size())
    }
}
