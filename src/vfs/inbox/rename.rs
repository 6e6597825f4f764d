//! Renaming, which commits whatever it brings to a plain name.

use std::fs;
use std::sync::Arc;

use nix::errno::Errno;

use tarnfs_input::CommitOn;

use super::commit::{CompleteDrop, Completion, plain_files};
use super::directory::unlist;
use super::disk_name::{Awaited, DiskName};
use super::file::DropFile;
use super::item::{InboxDirectory, Item};
use super::{Inbox, InboxResult, Sender, names};

/// A directory, and a name in it.
pub type NameIn<'a> = (&'a Arc<InboxDirectory>, &'a str);

impl Inbox {
    pub fn rename(
        &self,
        from: NameIn,
        to: NameIn,
        replace: bool,
        sender: Sender,
    ) -> InboxResult<()> {
        let item = self.find(from.0, from.1, &sender).ok_or(Errno::ENOENT)?;
        let destination = [to.0.label.path(), vec![to.1.to_owned()]].concat();
        let is_staged = match item {
            Item::File(_) => names::is_staged_file(to.1),
            Item::Directory(_) => names::is_staged_directory(to.1),
        };
        let is_plain = !is_staged && to.0.takes_drops();
        if item.is_entrance() || is_plain && self.is_reason(&item) {
            return Err(Errno::EPERM.into());
        }
        if from.0.child(from.1).is_none() {
            return self.rename_committed(item, from, to, &sender);
        }
        item.files().iter().for_each(|file| file.await_finish());

        let names = self.names.lock();
        if from.0.child(from.1).is_none_or(|listed| listed.number() != item.number()) {
            return Err(Errno::ENOENT.into());
        }
        if matches!(item, Item::Directory(_)) && self.is_busy(&item.path()) {
            return Err(Errno::EBUSY.into());
        }
        let awaits_job = is_plain && self.leaves_temporary(&item.path(), &destination);
        let path = self.retried_as(&item, destination.clone());
        // A retry is a drop where it first came in, and uses the name that it is moved to only in passing.
        let is_retry = is_plain && path != destination;
        if is_retry {
            self.check_path(&path, &sender)?;
        }
        if !is_retry || to.0.child(to.1).is_some() {
            self.check_new_name(to, &sender)?;
        }
        if is_plain && !awaits_job && self.commit_on(&path) == CommitOn::Marker {
            let complete = self.hold_for_markers(&item, &path, replace, &sender)?;
            drop(names);
            return complete.iter().map(|complete| self.commit(complete)).fold(Ok(()), Result::and);
        }
        self.make_way(to, replace)?;
        let awaits = match () {
            _ if awaits_job => Awaited::Job,
            _ if is_plain => Awaited::Nothing,
            _ => to.0.awaited(),
        };
        let files = match &item {
            _ if !is_plain || awaits_job => Vec::new(),
            // One that is still open commits when its upload finishes.
            Item::File(file) if file.is_active() => Vec::new(),
            Item::File(file) => vec![file.clone()],
            Item::Directory(directory) => plain_files(directory),
        };
        if files.is_empty() {
            self.check_new_name(to, &sender)?;
            self.carry_origin(&item, to)?;
            self.relocate(&item, to, awaits)?;
            // The file may have become a `_SUCCESS` or a marker.
            let complete = match &item {
                Item::File(file) if file.is_kept() => self.complete_or_stage(file, &sender)?,
                _ => None,
            };
            drop(names);
            return complete.map_or(Ok(()), |complete| self.commit(&complete));
        }
        // Nothing moves on disk until the outcome is known, so a crash leaves the drop where it was.
        item.files()
            .iter()
            .filter(|file| file.is_held())
            .for_each(|file| self.withdraw_receipt(file));
        let completed_by = Completion::Rename(to.0.clone(), to.1.to_owned());
        let complete = CompleteDrop { item, files, path, completed_by, sender };
        self.claim(&complete)?;
        drop(names);
        self.commit(&complete)
    }

    /// Moves an item to a path where each file needs a marker, a retry from `rejected/` too, and
    /// gives the drops whose markers are there.
    fn hold_for_markers(
        &self,
        item: &Item,
        path: &[String],
        replace: bool,
        sender: &Sender,
    ) -> InboxResult<Vec<CompleteDrop>> {
        let [_, directories @ .., name] = path else { return Err(Errno::EINVAL.into()) };
        let (parent, was_at) = (self.incoming.descend(directories, sender.uid)?, item.path());
        // A retry may lead to another directory than the one that the caller looked in.
        self.make_way(
            (&parent, name),
            replace && !was_at.starts_with(&[names::REJECTED.to_owned()]),
        )?;
        self.relocate(item, (&parent, name), Awaited::Signal)?;
        self.forget_reason(&was_at);
        let mut complete = Vec::new();
        for file in item.files().iter().filter(|file| file.is_kept()) {
            complete.extend(self.complete_or_stage(file, sender)?);
        }
        Ok(complete)
    }

    /// Whether a Hadoop job whose output directory is an entrance is moving a finished file there.
    /// Other drops share that directory, so it is the file that waits for `_SUCCESS`.
    fn leaves_temporary(&self, from: &[String], to: &[String]) -> bool {
        self.route(from).zip(self.route(to)).is_some_and(|(source, target)| {
            matches!(source.rest, [first, _, ..] if first == names::TEMPORARY)
                && source.inbox == target.inbox
        })
    }

    /// Renames a name that only lingers: DuckDB writes under a plain name, then renames that.
    fn rename_committed(
        &self,
        item: Item,
        from: NameIn,
        to: NameIn,
        sender: &Sender,
    ) -> InboxResult<()> {
        if let Item::File(file) = &item {
            file.outcome().unwrap_or(Ok(()))?;
        }
        let _names = self.names.lock();
        from.0.forget(from.1);
        item.label().move_to(to.0, to.1);
        let modified = item.modified();
        to.0.linger(item.clone(), sender);
        item.set_modified(modified);
        Ok(())
    }

    /// Frees the name that a rename is about to take.
    fn make_way(&self, to: NameIn, replace: bool) -> InboxResult<()> {
        match to.0.child(to.1) {
            None => Ok(()),
            // A drop that is being written needs no name, and still commits at its close.
            Some(Item::File(file)) if file.is_being_dropped() => Ok(()),
            Some(_) if !replace => Err(Errno::EEXIST.into()),
            Some(Item::Directory(directory)) => self.discard_directory(&directory),
            Some(Item::File(file)) => self.discard(&file),
        }
    }

    /// Moves an item, and commits nothing.
    pub(super) fn relocate(&self, item: &Item, to: NameIn, awaits: Awaited) -> InboxResult<()> {
        match item {
            Item::File(file) => self.move_file(file, to, awaits)?,
            Item::Directory(directory) => {
                if awaits != Awaited::Nothing {
                    for file in plain_files(directory) {
                        let parent = file.label.parent().ok_or(Errno::ENOENT)?;
                        self.move_file(&file, (&parent, &file.label.name()), awaits)?;
                    }
                }
                fs::rename(self.disk_directory(&item.path()), self.prepare(to.0)?.join(to.1))?;
                unlist(item);
                directory.label.move_to(to.0, to.1);
                to.0.insert(item.clone());
            }
        }
        Ok(())
    }

    fn move_file(&self, file: &Arc<DropFile>, to: NameIn, awaits: Awaited) -> InboxResult<()> {
        if !file.is_changeable() {
            return Err(Errno::EBUSY.into());
        }
        if file.is_held() {
            self.withdraw_receipt(file);
        }
        let name = DiskName { awaits, name: to.1.to_owned(), ..file.disk_name() };
        fs::rename(self.disk_path(file), name.within(&self.prepare(to.0)?))?;
        file.on_disk.lock().name = name;
        let item = Item::File(file.clone());
        unlist(&item);
        file.label.move_to(to.0, to.1);
        to.0.insert(item);
        Ok(())
    }
}
