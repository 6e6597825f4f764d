//! Hadoop jobs, whose files commit together at `_SUCCESS`, and the bookkeeping they leave behind.
//!
//! A directory in which `_temporary` is made is a job's, and holds back every file in it. An
//! entrance is shared with other drops, so there only the files moved out of `_temporary` wait.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::commit::{CompleteDrop, Completion, plain_files};
use super::disk_name::Awaited;
use super::file::DropFile;
use super::item::{InboxDirectory, Item};
use super::{Inbox, InboxResult, Sender, names};

impl Inbox {
    /// Removes what is left of a directory whose drop has committed or been rejected.
    pub(super) fn tidy_directory(
        &self,
        drop: &CompleteDrop,
        has_committed: bool,
    ) -> InboxResult<()> {
        let Item::Directory(directory) = &drop.item else { return Ok(()) };
        match &drop.completed_by {
            Completion::Success(success) => {
                // `_SUCCESS` stayed on disk until now, to tell the next daemon that the job was whole.
                self.delete(success)?;
                self.drop_checksum_of(success);
                let is_left_in_place = drop.files.iter().any(|file| file.is_kept());
                if directory.is_job.load(Ordering::Relaxed) && !is_left_in_place {
                    self.end_job(directory)?;
                    if self.remove_if_spent(directory)?
                        && let Some(parent) = directory.label.parent()
                    {
                        parent.linger(drop.item.clone(), &drop.sender);
                    }
                }
            }
            Completion::Rename(parent, name) => match self.remove_if_spent(directory)? {
                _ if !has_committed => {}
                true => {
                    directory.label.move_to(parent, name);
                    parent.linger(drop.item.clone(), &drop.sender);
                }
                false => {
                    self.end_job(directory)?;
                    self.relocate(&drop.item, (parent, name), Awaited::Nothing)?;
                }
            },
            Completion::Upload | Completion::Markers(_) => {}
        }
        Ok(())
    }

    /// Removes a directory unless staged files remain in it, and tells whether it did.
    fn remove_if_spent(&self, directory: &Arc<InboxDirectory>) -> InboxResult<bool> {
        self.prune(directory)?;
        let is_spent = directory.is_empty() && !self.is_busy(&directory.label.path());
        if is_spent {
            self.discard_directory(directory)?;
        }
        Ok(is_spent)
    }

    /// Removes a job's bookkeeping and the directories that are left empty.
    fn prune(&self, directory: &InboxDirectory) -> InboxResult<()> {
        for (name, item) in directory.list() {
            match item {
                Item::File(file) if names::is_bookkeeping(&name) && !file.is_active() => {
                    self.discard(&file)?
                }
                Item::File(_) => {}
                Item::Directory(inner) => {
                    self.remove_if_spent(&inner)?;
                }
            }
        }
        Ok(())
    }

    /// Removes the `.NAME.crc` that Hadoop's local filesystem writes beside each file.
    pub(super) fn drop_checksum_of(&self, file: &DropFile) {
        let name = format!(".{}.crc", file.label.name());
        if let Some(Item::File(checksum)) =
            file.label.parent().and_then(|parent| parent.child(&name))
            && !checksum.is_active()
        {
            self.discard(&checksum).ok();
        }
    }

    /// Removes a checksum file that arrives after its file has committed.
    pub(super) fn drop_late_checksum(&self, checksum: &Arc<DropFile>, sender: &Sender) {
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
pub fn job_files(directory: &InboxDirectory) -> Vec<Arc<DropFile>> {
    if directory.is_job.load(Ordering::Relaxed) {
        return plain_files(directory);
    }
    if !directory.is_entrance() {
        return Vec::new();
    }
    let mut files = directory.files(&|inner| inner.takes_drops() && !inner.is_entrance());
    files.retain(|file| file.awaits() == Awaited::Job);
    files
}
