//! A file that is open for writing, and what its closes mean.
//!
//! A close that is known to be the last commits, and reports the result. One that is known not to
//! be does nothing. Where it cannot be told, the close reports that the file is valid and safely
//! kept, and the commit comes when the kernel releases the file; reads of the table wait for it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;
use parking_lot::Mutex;

use super::commit::Parcel;
use super::holders::{Census, Holders, Search};
use super::item::{Directory, Item, Label, Sender};
use super::names::{self, DiskName};
use super::process::{Caller, Process};
use super::spool::{Life, Spool, Stage};
use super::state::{self, FILE_OVERHEAD};
use super::{Answer, Inbox};
use crate::error::err;

/// A shell that echoes line after line closes after each. Past this many closes in doubt, the
/// file is checked only when it has doubled, so that the checks cost no more than it does.
const EAGER_CHECKS: u32 = 16;

pub struct Writer {
    inbox: Arc<Inbox>,
    spool: Arc<Spool>,
    file: File,
    appends: bool,
    sender: Sender,
    census: Arc<Census>,
    /// The thread that wrote last, whose process is known already.
    last_thread: AtomicU32,
    checks: Mutex<Checks>,
}

/// How many times a close in doubt has had the file checked, and its size the last time.
#[derive(Default)]
struct Checks {
    count: u32,
    size: u64,
}

/// A close that may be a drop's last.
pub struct Close {
    closer: Option<Process>,
    thread: u32,
}

impl Inbox {
    pub fn create(
        self: &Arc<Self>,
        parent: &Arc<Directory>,
        name: &str,
        flags: i32,
        caller: Caller,
    ) -> Answer<Writer> {
        let _names = self.names.lock();
        match parent.child(name) {
            Some(Item::File(spool)) if spool.is_a_drop(&spool.life.lock()) => {}
            Some(Item::File(spool)) if flags & libc::O_EXCL == 0 => {
                return self.reopen(&spool, flags, caller);
            }
            Some(_) => return Err(Errno::EEXIST.into()),
            None => {}
        }
        self.start(Label::new(Some(parent), name, caller.uid), flags, caller)
    }

    /// Opens a name for writing. The writer's spool may be a new one under the same inode number.
    pub fn open(
        self: &Arc<Self>,
        spool: &Arc<Spool>,
        flags: i32,
        caller: Caller,
    ) -> Answer<Writer> {
        let _names = self.names.lock();
        self.reopen(spool, flags, caller)
    }

    pub fn truncate(&self, spool: &Spool, size: u64) -> Answer<()> {
        if size == spool.size() {
            return Ok(());
        }
        let _names = self.names.lock();
        self.resize(spool, size)
    }

    fn reopen(self: &Arc<Self>, spool: &Arc<Spool>, flags: i32, caller: Caller) -> Answer<Writer> {
        let truncates = flags & libc::O_TRUNC != 0;
        let mut life = spool.life.lock();
        // One drop must not cut into the bytes of another that is being written under its name.
        if !life.is_kept() || truncates && spool.is_a_drop(&life) {
            drop(life);
            let label = Label::new(spool.label.parent().as_ref(), &spool.label.name(), caller.uid);
            return self.start(label.numbered(spool.label.number), flags, caller);
        }
        if life.handles == 0 {
            // Whoever takes up a broken staged file answers for it from here on.
            (life.flaw, life.lost_a_write) = (None, false);
        }
        life.handles += 1;
        drop(life);
        let open = || -> Answer<File> {
            if truncates && spool.size() > 0 {
                self.resize(spool, 0)?;
            }
            Ok(File::options().read(true).write(true).open(self.disk_path(spool))?)
        };
        let file = open().inspect_err(|_| spool.life.lock().handles -= 1)?;
        Ok(Writer::new(self.clone(), spool.clone(), file, flags, caller))
    }

    fn start(self: &Arc<Self>, label: Label, flags: i32, caller: Caller) -> Answer<Writer> {
        let (parent, state) = (label.parent().ok_or(Errno::ENOENT)?, &self.shared.state);
        // A name that is not a drop holds one file, so what took it meanwhile is opened instead.
        match parent.child(&label.name()) {
            Some(Item::File(other)) if other.is_a_drop(&other.life.lock()) => {}
            Some(_) => return Err(Errno::ESTALE.into()),
            None => {}
        }
        state.reserve(FILE_OVERHEAD)?;
        let (spool, file) =
            self.make_spool(&parent, label).inspect_err(|_| state.refund(FILE_OVERHEAD))?;
        spool.life.lock().handles = 1;
        Ok(Writer::new(self.clone(), spool, file, flags, caller))
    }

    fn resize(&self, spool: &Spool, size: u64) -> Answer<()> {
        if !spool.life.lock().is_kept() {
            return Err(Errno::ESTALE.into());
        }
        self.renew_id(spool)?;
        spool.truncate(
            &self.shared.state,
            &File::options().write(true).open(self.disk_path(spool))?,
            size,
        )
    }

    /// Gives a kept drop a new id before its bytes change: the old id may be in history, and a
    /// retry under it would be skipped.
    fn renew_id(&self, spool: &Spool) -> Answer<()> {
        if !spool.life.lock().tried {
            return Ok(());
        }
        let before = self.disk_path(spool);
        let renewed =
            DiskName { id: self.shared.env.clock.uuid(), is_cut: false, ..spool.disk_name() };
        let after = renewed.within(before.parent().unwrap_or(&self.root).to_owned());
        let mut life = spool.life.lock();
        if !life.is_kept() {
            return Err(Errno::ESTALE.into());
        }
        fs::rename(before, &after)?;
        (life.id, life.tried, life.is_cut) = (renewed.id, false, false);
        drop(life);
        Ok(state::sync_names(&after, &self.root)?)
    }

    /// The processes that write other drops under a spool's inode number.
    fn rivals(&self, spool: &Arc<Spool>) -> Vec<u32> {
        let active = self.active.lock();
        let others = active.iter().filter_map(std::sync::Weak::upgrade);
        let rivals = others
            .filter(|other| other.label.number == spool.label.number && !Arc::ptr_eq(other, spool));
        rivals.flat_map(|rival| rival.life.lock().writers.clone()).collect()
    }
}

impl Writer {
    fn new(inbox: Arc<Inbox>, spool: Arc<Spool>, file: File, flags: i32, caller: Caller) -> Self {
        let sender = Sender::of(caller);
        let mut life = spool.life.lock();
        life.writers.extend(sender.process.as_ref().map(|process| process.id));
        life.opener.clone_from(&sender.process);
        drop(life);
        inbox.pin(std::slice::from_ref(&spool));
        let (appends, last_thread) = (flags & libc::O_APPEND != 0, AtomicU32::new(caller.thread));
        let (census, checks) = (Census::take(), Mutex::default());
        Self { inbox, spool, file, appends, sender, census, last_thread, checks }
    }

    pub fn item(&self) -> Item {
        Item::File(self.spool.clone())
    }

    /// Whether a write now would wait for nothing but the local disk.
    pub fn is_ready(&self) -> bool {
        !self.spool.is_being_changed() && !self.spool.life.lock().tried
    }

    /// `table` identifies the descriptor table that the write came through.
    pub fn write(
        &self,
        offset: u64,
        data: &[u8],
        caller: Caller,
        table: Option<u64>,
    ) -> Answer<()> {
        if self.last_thread.swap(caller.thread, Ordering::Relaxed) != caller.thread {
            let process = Process::of(caller.thread);
            self.spool.life.lock().writers.extend(process.map(|process| process.id));
        }
        if self.spool.life.lock().tried {
            let _names = self.inbox.names.lock();
            self.inbox.renew_id(&self.spool)?;
        }
        // The kernel's idea of the end may be that of the last drop under this name.
        let offset = (!self.appends).then_some(offset);
        self.spool.write(&self.inbox.shared.state, &self.file, offset, data, table)
    }

    pub fn read(&self, offset: u64, length: usize) -> Answer<Vec<u8>> {
        let mut data =
            vec![0; self.spool.size().saturating_sub(offset).min(length as u64) as usize];
        self.file.read_exact_at(&mut data, offset)?;
        Ok(data)
    }

    pub fn sync(&self) -> Answer<()> {
        self.file.sync_data()?;
        let names = self.inbox.names.lock();
        let path = self.spool.is_active().then(|| self.inbox.disk_path(&self.spool));
        drop(names);
        Ok(path.map_or(Ok(()), |path| state::sync_names(&path, &self.inbox.root))?)
    }

    /// Takes note of one close of one duplicate of the descriptor, without waiting. It returns
    /// the close if that may be a drop's last.
    pub fn note_close(&self, caller: Caller, table: u64) -> Answer<Option<Close>> {
        let closer = Process::of(caller.thread);
        let failure = closer.as_ref().and_then(Process::failure);
        let mut life = self.spool.life.lock();
        // A child that merely inherited the descriptor may be holding up `/proc` until answered.
        if !life.unflushed.remove(&table)
            && closer.as_ref().is_some_and(|closer| !life.writers.contains(&closer.id))
        {
            return Ok(None);
        }
        if let Some(failure) = failure.filter(|_| life.is_kept()) {
            let flaw = err!(Io, "its writer {failure} with the file open, so it may be incomplete");
            life.flaw.get_or_insert(flaw);
        }
        // A shell closes a duplicate before anything is written, and an empty file commits nothing.
        let is_empty = self.spool.size() == 0 && life.flaw.is_none() && self.spool.is_a_drop(&life);
        if life.is_kept() && (is_empty || !self.spool.completes_something(&life)) {
            return life.flaw.clone().map_or(Ok(None), |flaw| Err(flaw.into()));
        }
        Ok(Some(Close { closer, thread: caller.thread }))
    }

    /// Finds out whether a close is the last, and commits the drop if so.
    pub fn judge(&self, Close { closer, thread }: Close) -> Answer<()> {
        let _closing = self.spool.closing.lock();
        if let Some(answer) = self.spool.outcome() {
            return answer;
        }
        let writers = self.spool.life.lock().writers.iter().copied().collect();
        let holders = closer.map_or(Holders::Unknown, |closer| {
            let (inode, rivals) = (self.spool.label.number, self.inbox.rivals(&self.spool));
            let census = self.census.clone();
            Search { inode, closer, closing_thread: thread, writers, rivals, census }.run()
        });
        if holders == Holders::Some {
            return Ok(());
        }
        let life = self.spool.life.lock();
        // A write that no close has followed proves a holder, wherever it hides.
        let is_last = holders == Holders::None && life.handles == 1 && life.unflushed.is_empty();
        if !is_last {
            drop(life);
            return self.vouch();
        }
        if self.seal(life) {
            self.inbox.complete(&self.spool, &self.sender)
        } else {
            self.spool.outcome().unwrap_or(Ok(()))
        }
    }

    /// The kernel has let go of the descriptor. This does not wait, but returns the work that is
    /// left; until that has run, reads of the table wait.
    pub fn release(self: Arc<Self>) -> Option<impl FnOnce() -> Answer<()> + Send> {
        let mut life = self.spool.life.lock();
        life.handles -= 1;
        self.spool.progress.notify_all();
        if life.handles > 0 {
            return None;
        }
        life.writers.clear();
        life.unflushed.clear();
        let is_complete = self.seal(life);
        let may_commit = is_complete && (self.spool.size() > 0 || self.spool.ends_a_job());
        let hold = may_commit.then(|| self.inbox.table().hold());
        let is_checksum = names::checksummed(&self.spool.label.name()).is_some();
        (is_complete || is_checksum).then_some(move || {
            let _hold = hold;
            if is_complete {
                return self.inbox.complete(&self.spool, &self.sender);
            }
            let _names = self.inbox.names.lock();
            self.inbox.drop_late_checksum(&self.spool, &self.sender);
            Ok(())
        })
    }

    /// Ends the writing of a file whose last close sets off a commit.
    fn seal(&self, mut life: parking_lot::MutexGuard<Life>) -> bool {
        if !life.is_kept() || !self.spool.completes_something(&life) {
            return false;
        }
        life.stage = Stage::Committing;
        drop(life);
        if let Some(parent) = self.spool.label.parent() {
            parent.linger(self.item(), &self.sender);
        }
        true
    }

    /// Answers a close that may be the last: the drop is safely kept, and valid as it stands.
    fn vouch(&self) -> Answer<()> {
        if let Some(flaw) = self.spool.life.lock().flaw.clone() {
            return Err(flaw.into());
        }
        self.sync()?;
        let validate = |parcel| {
            self.inbox.validate(&parcel).map_err(|error| self.inbox.report(&parcel, &error))
        };
        if let Some(job) = self.spool.label.parent().filter(|_| self.spool.ends_a_job()) {
            let parcel = Parcel::of_job(&job, self.sender.clone());
            for spool in &parcel.files {
                let path = self.inbox.disk_path(spool);
                File::open(&path)?.sync_data()?;
                state::sync_names(&path, &self.inbox.root)?;
            }
            return if parcel.files.is_empty() { Ok(()) } else { validate(parcel) };
        }
        let (mut checks, size) = (self.checks.lock(), self.spool.size());
        if checks.count >= EAGER_CHECKS && size / 2 < checks.size {
            return Ok(());
        }
        *checks = Checks { count: checks.count + 1, size };
        validate(Parcel::of_file(&self.spool, self.sender.clone()))
    }
}
