//! Making and removing names, in memory and on disk together.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::errno::Errno;

use super::item::{Directory, Item, Label};
use super::spool::{Reader, Spool};
use super::state::{self, FILE_OVERHEAD};
use super::{Answer, Caller, Fault, Inbox, names};
use crate::error::err;

/// The file whose presence on disk makes a directory a Hadoop job's.
pub const JOB_MARKER: &str = ".tarnfs-job";
/// Far more levels than any partitioning has beneath a Hadoop task's directory.
const MAX_DEPTH: usize = 64;

impl Inbox {
    pub(super) fn disk_directory(&self, path: &[String]) -> PathBuf {
        self.root.join(path.join("/"))
    }

    /// Where a spool's bytes are. The answer holds while `names` is locked or the spool is active.
    pub(super) fn disk_path(&self, spool: &Spool) -> PathBuf {
        let mut directory = spool.label.path();
        directory.pop();
        spool.disk_name().within(self.disk_directory(&directory))
    }

    pub fn make_directory(
        &self,
        parent: &Arc<Directory>,
        name: &str,
        caller: Caller,
    ) -> Answer<Item> {
        let _names = self.names.lock();
        if parent.child(name).is_some() {
            return Err(Errno::EEXIST.into());
        }
        if parent.label.path().len() >= MAX_DEPTH {
            return Err(err!(Limit, "directories nest at most {MAX_DEPTH} deep").into());
        }
        let on_disk = self.prepare(parent)?;
        state::create_private(&on_disk.join(name))?;
        if name == names::TEMPORARY && !names::is_entrance(&parent.label.path()) {
            File::create(on_disk.join(JOB_MARKER))?;
            parent.is_job.store(true, Ordering::Relaxed);
        }
        let directory = Item::Directory(Directory::new(Label::new(Some(parent), name, caller.uid)));
        parent.insert(directory.clone());
        Ok(directory)
    }

    /// Makes sure that a directory can take a new name: that it is on disk, and listed again if
    /// it was only lingering.
    pub(super) fn prepare(&self, directory: &Arc<Directory>) -> Answer<PathBuf> {
        let mut current = directory.clone();
        while let Some(parent) = current.label.parent() {
            match parent.child(&current.label.name()) {
                None => drop(parent.insert(Item::Directory(current))),
                Some(listed) if listed.number() == current.label.number => {}
                Some(_) => return Err(Errno::ENOENT.into()),
            }
            current = parent;
        }
        if !Arc::ptr_eq(&current, &self.incoming) && !Arc::ptr_eq(&current, &self.rejected) {
            return Err(Errno::ENOENT.into());
        }
        let on_disk = self.disk_directory(&directory.label.path());
        state::create_private(&on_disk)?;
        Ok(on_disk)
    }

    /// Makes an empty spool, and lists it. The caller has charged the quota for it.
    pub(super) fn make_spool(
        &self,
        parent: &Arc<Directory>,
        label: Label,
    ) -> Answer<(Arc<Spool>, File)> {
        let spool = Spool::new(label, self.shared.env.clock.uuid(), 0);
        let path = spool.disk_name().within(self.prepare(parent)?);
        let file = state::create_file(&path)?;
        parent.insert(Item::File(spool.clone()));
        Ok((spool, file))
    }

    pub fn open_reader(&self, spool: &Spool) -> Answer<Reader> {
        let _names = self.names.lock();
        let is_kept = spool.life.lock().is_kept();
        Ok(Reader::open(is_kept.then(|| self.disk_path(spool)).as_deref())?)
    }

    /// Removes a file or an empty directory. The kernel has checked that it is the kind asked for.
    pub fn remove(&self, parent: &Directory, name: &str) -> Answer<()> {
        let _names = self.names.lock();
        match parent.child(name) {
            Some(Item::File(spool)) => self.discard(&spool)?,
            Some(Item::Directory(directory)) => self.discard_directory(&directory)?,
            None => drop(parent.forget(name).ok_or(Errno::ENOENT)?),
        }
        self.tidy_origin(parent, name);
        Ok(())
    }

    /// Removes a file that the user no longer wants. A writer that expects a commit is told.
    pub(super) fn discard(&self, spool: &Arc<Spool>) -> Answer<()> {
        let mut life = spool.life.lock();
        if !life.is_kept() {
            return Err(Errno::EBUSY.into());
        }
        let answer = if spool.is_a_drop(&life) {
            Err(Fault::Cause(err!(Io, "the file was removed before it was closed")))
        } else {
            Ok(())
        };
        life.stage = super::spool::Stage::Over(answer);
        drop(life);
        Ok(self.delete(spool)?)
    }

    /// Unlists a spool and deletes its bytes.
    pub(super) fn delete(&self, spool: &Arc<Spool>) -> io::Result<()> {
        unlist(&Item::File(spool.clone()));
        fs::remove_file(self.disk_path(spool))?;
        self.shared.state.refund(FILE_OVERHEAD + spool.size());
        Ok(())
    }

    pub(super) fn discard_directory(&self, directory: &Arc<Directory>) -> Answer<()> {
        let path = directory.label.path();
        if names::is_entrance(&path) {
            return Err(Errno::EPERM.into());
        }
        if !directory.is_empty() || self.is_busy(&path) {
            return Err(Errno::ENOTEMPTY.into());
        }
        self.end_job(directory)?;
        fs::remove_dir(self.disk_directory(&path))?;
        unlist(&Item::Directory(directory.clone()));
        Ok(())
    }

    pub(super) fn end_job(&self, directory: &Directory) -> io::Result<()> {
        directory.is_job.store(false, Ordering::Relaxed);
        match fs::remove_file(self.disk_directory(&directory.label.path()).join(JOB_MARKER)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Keeps the directories above these spools where they are until the spools are at rest.
    pub(super) fn pin(&self, spools: &[Arc<Spool>]) {
        let mut active = self.active.lock();
        active.retain(|spool| spool.upgrade().is_some_and(|spool| spool.is_active()));
        active.extend(spools.iter().map(Arc::downgrade));
    }

    /// Whether a file beneath a directory is open for writing or committing.
    pub(super) fn is_busy(&self, directory: &[String]) -> bool {
        let active = self.active.lock();
        let mut spools = active.iter().filter_map(std::sync::Weak::upgrade);
        spools.any(|spool| spool.is_active() && spool.label.path().starts_with(directory))
    }
}

pub fn unlist(item: &Item) {
    if let Some(parent) = item.label().parent() {
        parent.remove(item);
    }
}
