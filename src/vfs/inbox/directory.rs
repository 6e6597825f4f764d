//! Making and removing names, in memory and on disk together.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::errno::Errno;

use tarnfs_base::error::err;

use super::disk_name::{DiskName, Wholeness};
use super::file::{DiskRecord, DropFile};
use super::item::{InboxDirectory, Item, ItemEntry};
use super::state::{self, FILE_OVERHEAD};
use super::{DropFileReader, Inbox, InboxError, InboxResult, Sender, names};

/// The file whose presence on disk makes a directory a Hadoop job's.
pub const JOB_MARKER: &str = ".tarnfs-job";
/// Far more levels than any partitioning has beneath a Hadoop task's directory.
const MAX_DEPTH: usize = 64;

impl Inbox {
    pub(super) fn disk_directory(&self, path: &[String]) -> PathBuf {
        self.root.join(path.join("/"))
    }

    /// Where a file's bytes are. The answer holds while `names` is locked or the file is active.
    pub(super) fn disk_path(&self, file: &DropFile) -> PathBuf {
        let mut directory = file.label.path();
        directory.pop();
        file.disk_name().within(&self.disk_directory(&directory))
    }

    /// Changes what a file's name on disk records. `names` is locked.
    pub(super) fn rename_on_disk(
        &self,
        file: &DropFile,
        change: impl FnOnce(&mut DiskName),
    ) -> InboxResult<()> {
        let (before, mut name) = (self.disk_path(file), file.disk_name());
        change(&mut name);
        let after = name.within(before.parent().unwrap_or(&self.root));
        if after != before {
            fs::rename(before, after)?;
        }
        file.on_disk.lock().name = name;
        Ok(())
    }

    /// Makes a staged file's name on disk say whether it is whole. `names` is locked.
    pub(super) fn record_condition(&self, file: &DropFile) -> InboxResult<()> {
        if !file.is_changeable() {
            return Ok(());
        }
        self.rename_on_disk(file, |name| name.condition = file.condition())
    }

    pub(super) fn sync_name(&self, file: &DropFile) -> InboxResult<()> {
        let names = self.names.lock();
        let path = (file.is_active() || file.is_kept()).then(|| self.disk_path(file));
        drop(names);
        Ok(path.map_or(Ok(()), |path| state::sync_names(&path, &self.root))?)
    }

    pub fn make_directory(
        &self,
        parent: &Arc<InboxDirectory>,
        name: &str,
        maker: &Sender,
    ) -> InboxResult<Item> {
        let _names = self.names.lock();
        self.check_new_name((parent, name), maker)?;
        if parent.child(name).is_some() {
            return Err(Errno::EEXIST.into());
        }
        if parent.label.path().len() >= MAX_DEPTH {
            return Err(err!(Limit, "directories nest at most {MAX_DEPTH} deep").into());
        }
        let on_disk = self.prepare(parent)?;
        state::create_private(&on_disk.join(name))?;
        if name == names::TEMPORARY && !parent.is_entrance() {
            File::create(on_disk.join(JOB_MARKER))?;
            parent.is_job.store(true, Ordering::Relaxed);
        }
        let directory =
            Item::Directory(InboxDirectory::new(ItemEntry::new(Some(parent), name, maker.uid)));
        parent.insert(directory.clone());
        Ok(directory)
    }

    /// Makes sure that a directory can take a new name: that it is on disk, and listed again if
    /// it was only lingering.
    pub(super) fn prepare(&self, directory: &Arc<InboxDirectory>) -> InboxResult<PathBuf> {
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
        state::record_table(&self.root, &self.recipient().path())?;
        Ok(on_disk)
    }

    /// Makes a file, and lists it. The caller accounts for it in the quota.
    pub(super) fn make_file(
        &self,
        parent: &Arc<InboxDirectory>,
        label: ItemEntry,
        condition: Wholeness,
        content: &[u8],
    ) -> InboxResult<(Arc<DropFile>, File)> {
        let name = DiskName::new(self.shared.env.clock.uuid(), condition, &label.name());
        let name = DiskName { awaits: parent.awaited(), ..name };
        let path = name.within(&self.prepare(parent)?);
        let mut bytes = state::create_file(&path)?;
        bytes.write_all(content).inspect_err(|_| drop(fs::remove_file(&path)))?;
        let file =
            DropFile::kept(label, DiskRecord { name, was_tried: false }, content.len() as u64);
        parent.insert(Item::File(file.clone()));
        Ok((file, bytes))
    }

    pub fn open_reader(&self, file: &DropFile) -> InboxResult<DropFileReader> {
        let _names = self.names.lock();
        let bytes = file.is_changeable().then(|| File::open(self.disk_path(file)));
        Ok(DropFileReader { bytes: bytes.transpose()? })
    }

    /// Removes a file or an empty directory. The caller has checked that it is the kind asked for.
    pub fn remove(
        &self,
        parent: &Arc<InboxDirectory>,
        name: &str,
        remover: &Sender,
    ) -> InboxResult<()> {
        let _names = self.names.lock();
        if self.is_shared(parent) {
            self.check_path(&[parent.label.name(), name.to_owned()], remover)?;
        }
        match parent.child(name) {
            Some(Item::File(file)) => self.discard(&file)?,
            Some(Item::Directory(directory)) => self.discard_directory(&directory)?,
            None => drop(parent.forget(name).ok_or(Errno::ENOENT)?),
        }
        self.tidy_origin(parent, name);
        Ok(())
    }

    /// Removes a file that the user no longer wants. A writer that expects a commit is told.
    pub(super) fn discard(&self, file: &Arc<DropFile>) -> InboxResult<()> {
        if !file.is_changeable() {
            return Err(Errno::EBUSY.into());
        }
        let removed = InboxError::Cause(err!(Io, "the file was removed before it was closed"));
        if file.is_held() {
            self.withdraw_receipt(file);
        }
        file.end(if file.is_a_drop() { Err(removed) } else { Ok(()) });
        Ok(self.delete(file)?)
    }

    /// Unlists a file and deletes its bytes.
    pub(super) fn delete(&self, file: &Arc<DropFile>) -> io::Result<()> {
        unlist(&Item::File(file.clone()));
        fs::remove_file(self.disk_path(file))?;
        self.shared.state.refund(FILE_OVERHEAD + file.size());
        Ok(())
    }

    pub(super) fn discard_directory(&self, directory: &Arc<InboxDirectory>) -> InboxResult<()> {
        let path = directory.label.path();
        if directory.is_entrance() {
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

    pub(super) fn end_job(&self, directory: &InboxDirectory) -> io::Result<()> {
        directory.is_job.store(false, Ordering::Relaxed);
        match fs::remove_file(self.disk_directory(&directory.label.path()).join(JOB_MARKER)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Keeps the directories above a file where they are for as long as it is active.
    pub(super) fn pin(&self, file: &Arc<DropFile>) {
        let mut active = self.active.lock();
        // Sweeping only when the list would grow keeps the cost constant for each file.
        if active.len() == active.capacity() {
            active.retain(|file| file.upgrade().is_some_and(|file| file.is_active()));
            let room = active.len();
            active.reserve(room);
        }
        active.push(Arc::downgrade(file));
    }

    /// Whether a file beneath a directory is open for writing or committing.
    pub(super) fn is_busy(&self, directory: &[String]) -> bool {
        let active = self.active.lock();
        let mut files = active.iter().filter_map(std::sync::Weak::upgrade);
        files.any(|file| file.is_active() && file.label.path().starts_with(directory))
    }
}

pub fn unlist(item: &Item) {
    if let Some(parent) = item.label().parent() {
        parent.remove(item);
    }
}
