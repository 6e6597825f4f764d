//! One file of the inbox or of `rejected/`: its bytes on disk, and how far along it is.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use nix::errno::Errno;
use parking_lot::{Condvar, Mutex};
use uuid::Uuid;

use super::digest::Digest;
use super::item::Label;
use super::names::{self, DiskName};
use super::process::{Caller, Process};
use super::state::State;
use super::{Answer, Fault};
use crate::error::{Error, Result, bail};

pub enum Stage {
    /// Being written, staged, or lying in `rejected/`.
    Kept,
    Committing,
    /// Committed, removed or moved to `rejected/`; a late close gets this answer.
    Over(Answer<()>),
}

pub struct Life {
    pub id: Uuid,
    pub stage: Stage,
    pub awaits_job: bool,
    /// A commit of these bytes under this id may have landed.
    pub tried: bool,
    /// How many times it is open for writing.
    pub handles: usize,
    /// The process that last opened it for writing.
    pub opener: Option<Process>,
    /// The processes that have opened or written it since it was last closed.
    pub writers: HashSet<u32>,
    /// The descriptor tables that have written it and have not closed it since.
    pub unflushed: HashSet<u64>,
    /// Why it is not the whole of what its writer meant to send.
    pub flaw: Option<Error>,
    /// A write failed, so bytes are certainly missing.
    pub lost_a_write: bool,
    /// It was rejected after losing a write, and has not been changed since.
    pub is_cut: bool,
}

impl Life {
    pub fn is_kept(&self) -> bool {
        matches!(self.stage, Stage::Kept)
    }

    pub fn lacks_bytes(&self) -> bool {
        self.lost_a_write || self.is_cut
    }
}

pub struct Spool {
    pub(super) label: Label,
    size: AtomicU64,
    /// Held while the bytes change.
    bytes: Mutex<()>,
    digest: Arc<Digest>,
    pub(super) life: Mutex<Life>,
    /// Signalled when a handle is released and when a commit ends.
    pub(super) progress: Condvar,
    /// Held while a close is judged and acted on.
    pub(super) closing: Mutex<()>,
}

impl Spool {
    pub(super) fn new(label: Label, id: Uuid, size: u64) -> Arc<Self> {
        let life = Life {
            id,
            stage: Stage::Kept,
            awaits_job: false,
            tried: false,
            handles: 0,
            opener: None,
            writers: HashSet::new(),
            unflushed: HashSet::new(),
            flaw: None,
            lost_a_write: false,
            is_cut: false,
        };
        Arc::new(Self {
            label,
            size: AtomicU64::new(size),
            bytes: Mutex::default(),
            digest: Arc::default(),
            life: Mutex::new(life),
            progress: Condvar::new(),
            closing: Mutex::new(()),
        })
    }

    pub fn size(&self) -> u64 {
        self.size.load(Ordering::Relaxed)
    }

    pub(super) fn disk_name(&self) -> DiskName {
        let life = self.life.lock();
        DiskName {
            id: life.id,
            awaits_job: life.awaits_job,
            is_cut: life.is_cut,
            name: self.label.name(),
        }
    }

    /// Whether its name and place make it a drop of its own, complete at its last close.
    pub(super) fn is_a_drop(&self, life: &Life) -> bool {
        !life.awaits_job
            && !names::is_staged(&self.label.name())
            && self.label.parent().is_some_and(|parent| parent.takes_drops())
    }

    /// Two `cp`s to one name at once are two drops, so the second is not shown the first's.
    pub(super) fn is_hidden_from(&self, caller: Caller) -> bool {
        let life = self.life.lock();
        let opener = life.opener.clone().filter(|_| self.is_a_drop(&life));
        drop(life);
        opener.is_some_and(|opener| {
            Process::leader_of(caller.thread).is_some_and(|asker| asker.is_another_run_of(&opener))
        })
    }

    /// Whether it is the `_SUCCESS` of a directory that is not itself part of a larger drop.
    pub(super) fn ends_a_job(&self) -> bool {
        self.label.name() == names::SUCCESS
            && self.label.parent().is_some_and(|parent| parent.is_in_plain_sight())
    }

    /// Whether its last close sets off a commit.
    pub(super) fn completes_something(&self, life: &Life) -> bool {
        self.is_a_drop(life) || self.ends_a_job()
    }

    pub(super) fn is_active(&self) -> bool {
        let life = self.life.lock();
        matches!(life.stage, Stage::Committing) || life.is_kept() && life.handles > 0
    }

    pub(super) fn is_being_changed(&self) -> bool {
        self.bytes.is_locked()
    }

    pub(super) fn end(&self, answer: Answer<()>) {
        self.life.lock().stage = Stage::Over(answer);
        self.progress.notify_all();
    }

    /// Waits for a commit under way, and tells how the spool ended, if it has.
    pub(super) fn outcome(&self) -> Option<Answer<()>> {
        let mut life = self.life.lock();
        self.progress.wait_while(&mut life, |life| matches!(life.stage, Stage::Committing));
        match &life.stage {
            Stage::Over(answer) => Some(answer.clone()),
            _ => None,
        }
    }

    /// Waits for handles that all their writers have closed. A child forked meanwhile may hold
    /// one a moment longer.
    pub(super) fn await_release(&self) {
        const PATIENCE: Duration = Duration::from_secs(1);
        let is_closing = |life: &mut Life| life.handles > 0 && life.unflushed.is_empty();
        self.progress.wait_while_for(&mut self.life.lock(), is_closing, PATIENCE);
    }

    /// Writes at an offset, or at the end. `table` is the writer's descriptor table.
    pub(super) fn write(
        &self,
        state: &State,
        file: &File,
        offset: Option<u64>,
        data: &[u8],
        table: Option<u64>,
    ) -> Answer<()> {
        let _bytes = self.bytes.lock();
        self.begin_change(table)?;
        let before = self.size();
        let offset = offset.unwrap_or(before);
        let end = offset.saturating_add(data.len() as u64);
        let written = self.resize(state, end.max(before), || file.write_all_at(data, offset));
        if offset < before {
            self.digest.forget_from(offset);
        } else if written.is_ok() {
            self.digest.follow(file, before..end);
        }
        written
    }

    pub(super) fn truncate(&self, state: &State, file: &File, size: u64) -> Answer<()> {
        let _bytes = self.bytes.lock();
        self.begin_change(None)?;
        let resized = self.resize(state, size, || file.set_len(size));
        self.digest.forget_from(size);
        resized
    }

    fn begin_change(&self, table: Option<u64>) -> Answer<()> {
        let mut life = self.life.lock();
        match &life.stage {
            Stage::Kept => life.unflushed.extend(table),
            Stage::Over(Err(fault)) => return Err(fault.clone()),
            Stage::Committing | Stage::Over(Ok(())) => return Err(Errno::ESTALE.into()),
        }
        *self.label.modified.lock() = SystemTime::now();
        Ok(())
    }

    /// Makes a change that leaves the file `size` long. One that fails spoils the drop.
    fn resize(
        &self,
        state: &State,
        size: u64,
        change: impl FnOnce() -> io::Result<()>,
    ) -> Answer<()> {
        let before = self.size();
        let growth = size.saturating_sub(before);
        let attempt = || -> Result<()> {
            if growth > 0 {
                if size > state.limits.file {
                    let limit = ByteSize(state.limits.file);
                    bail!(Limit, "the file is over {limit}: split it, or raise --max-drop-size");
                }
                state.reserve(growth)?;
            }
            change().inspect_err(|_| state.refund(growth))?;
            Ok(())
        };
        attempt().map_err(|error| {
            let mut life = self.life.lock();
            life.flaw.get_or_insert(error.clone());
            life.lost_a_write = true;
            Fault::Cause(error)
        })?;
        state.refund(before.saturating_sub(size));
        self.size.store(size, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn sha256(&self, path: &Path) -> io::Result<String> {
        let _bytes = self.bytes.lock();
        self.digest.finish(&File::open(path)?, self.size())
    }
}

/// A spool that is open for reading.
pub struct Reader {
    /// A name that only lingers has no bytes.
    file: Option<Mutex<File>>,
}

impl Reader {
    pub(super) fn open(path: Option<&Path>) -> io::Result<Self> {
        Ok(Self { file: path.map(fs::File::open).transpose()?.map(Mutex::new) })
    }

    pub fn read(&self, offset: u64, length: usize) -> Answer<Vec<u8>> {
        let mut file = self.file.as_ref().ok_or(Errno::ENOENT)?.lock();
        io::Seek::seek(&mut *file, io::SeekFrom::Start(offset))?;
        let mut data = Vec::with_capacity(length);
        (&*file).take(length as u64).read_to_end(&mut data)?;
        Ok(data)
    }

    pub fn sync(&self) -> Answer<()> {
        Ok(self.file.as_ref().map_or(Ok(()), |file| file.lock().sync_all())?)
    }
}
