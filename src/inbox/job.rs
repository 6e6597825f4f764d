//! Hadoop jobs, whose files commit together at `_SUCCESS`, and the bookkeeping they leave behind.
//!
//! A directory in which `_temporary` is made is a job's, and holds back every file in it. An
//! entrance is shared with other drops, so there only the files moved out of `_temporary` wait.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::errno::Errno;

use super::commit::{Parcel, plain_files};
use super::item::{Directory, Item, Sender};
use super::spool::Spool;
use super::{Answer, Fault, Inbox, names};

impl Inbox {
    /// Commits what waited for a `_SUCCESS`, which is marked as committing.
    pub(super) fn finish_job(&self, success: &Arc<Spool>, sender: &Sender) -> Answer<()> {
        let Some(job) = success.label.parent() else {
            success.end(Err(Errno::ENOENT.into()));
            return Err(Errno::ENOENT.into());
        };
        let finish = || -> Answer<()> {
            let parcel = Parcel::of_job(&job, sender.clone());
            parcel.files.iter().for_each(|spool| spool.await_release());
            let names = self.names.lock();
            self.claim(&parcel.files)?;
            drop(names);
            self.commit(&parcel)
        };
        // `_SUCCESS` stays on disk until the end, to tell the next daemon that the job was whole.
        let answer = finish();
        let _names = self.names.lock();
        success.end(answer.clone());
        let tidy = || -> Answer<()> {
            self.delete(success)?;
            self.drop_checksum_of(success);
            if job.is_job.load(Ordering::Relaxed) && !matches!(answer, Err(Fault::Plain(_))) {
                self.end_job(&job)?;
                self.retire(
                    &job,
                    job.label.parent().map(|parent| (parent, job.label.name())),
                    sender,
                )?;
            }
            Ok(())
        };
        // The commit's outcome is the answer, whatever is left lying.
        tidy().ok();
        answer
    }

    /// Removes a directory whose drop is over, unless staged files remain in it. Tells whether it
    /// went; if so, it lingers at `place`.
    pub(super) fn retire(
        &self,
        directory: &Arc<Directory>,
        place: Option<(Arc<Directory>, String)>,
        sender: &Sender,
    ) -> Answer<bool> {
        self.prune(directory)?;
        if !directory.is_empty() || self.is_busy(&directory.label.path()) {
            return Ok(false);
        }
        self.discard_directory(directory)?;
        if let Some((parent, name)) = place {
            directory.label.move_to(&parent, &name);
            parent.linger(Item::Directory(directory.clone()), sender);
        }
        Ok(true)
    }

    /// Removes a job's bookkeeping and the directories that are left empty.
    fn prune(&self, directory: &Directory) -> Answer<()> {
        for (name, item) in directory.list() {
            match item {
                Item::File(spool) if names::is_bookkeeping(&name) && !spool.is_active() => {
                    self.discard(&spool)?
                }
                Item::File(_) => {}
                Item::Directory(inner) => {
                    self.prune(&inner)?;
                    if inner.is_empty() && !self.is_busy(&inner.label.path()) {
                        self.discard_directory(&inner)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Hadoop's local filesystem writes `.NAME.crc` beside each file. It would stay for ever.
    pub(super) fn drop_checksum_of(&self, spool: &Spool) {
        let name = format!(".{}.crc", spool.label.name());
        if let Some(Item::File(checksum)) =
            spool.label.parent().and_then(|parent| parent.child(&name))
            && !checksum.is_active()
        {
            self.discard(&checksum).ok();
        }
    }

    /// The same, for a checksum file that arrives after its file has committed.
    pub(super) fn drop_late_checksum(&self, checksum: &Arc<Spool>, sender: &Sender) {
        let (name, Some(parent)) = (checksum.label.name(), checksum.label.parent()) else { return };
        if names::checksummed(&name).is_some_and(|file| parent.was_just_committed(file))
            && !checksum.is_active()
            && self.discard(checksum).is_ok()
        {
            parent.linger(Item::File(checksum.clone()), sender);
        }
    }
}

/// The files that wait for a directory's `_SUCCESS`.
pub fn job_files(directory: &Directory) -> Vec<Arc<Spool>> {
    if directory.is_job.load(Ordering::Relaxed) {
        return plain_files(directory);
    }
    if !names::is_entrance(&directory.label.path()) {
        return Vec::new();
    }
    let mut files =
        directory.files(&|inner| inner.takes_drops() && !names::is_entrance(&inner.label.path()));
    files.retain(|spool| spool.life.lock().awaits_job);
    files
}
