//! Renaming, which commits whatever it brings to a plain name.

use std::fs;
use std::sync::Arc;

use nix::errno::Errno;

use super::commit::{Parcel, plain_files};
use super::directory::unlist;
use super::item::{Directory, Item, Sender};
use super::names::{self, DiskName};
use super::spool::Spool;
use super::{Answer, Caller, Inbox};

/// A name in a directory.
pub type Place<'a> = (&'a Arc<Directory>, &'a str);

impl Inbox {
    pub fn rename(&self, from: Place, to: Place, replace: bool, caller: Caller) -> Answer<()> {
        let item = from.0.lookup(from.1, caller).ok_or(Errno::ENOENT)?;
        let sender = Sender::of(caller);
        let destination = [to.0.label.path(), vec![to.1.to_owned()]].concat();
        let is_plain = !names::is_staged(to.1) && to.0.takes_drops();
        if names::is_entrance(&item.path()) || is_plain && self.is_reason(&item) {
            return Err(Errno::EPERM.into());
        }
        if from.0.child(from.1).is_none() {
            return self.rename_committed(item, from, to, &sender);
        }
        let all_files = match &item {
            Item::File(spool) => vec![spool.clone()],
            Item::Directory(directory) => directory.files(&|_| true),
        };
        all_files.iter().for_each(|spool| spool.await_release());

        let names = self.names.lock();
        if from.0.child(from.1).is_none_or(|listed| listed.number() != item.number()) {
            return Err(Errno::ENOENT.into());
        }
        if matches!(item, Item::Directory(_)) && self.is_busy(&item.path()) {
            return Err(Errno::EBUSY.into());
        }
        self.make_way(to, replace)?;
        let awaits_job = is_plain && leaves_temporary(&item.path(), &destination);
        let files = match &item {
            _ if !is_plain || awaits_job => Vec::new(),
            // One that is still open commits at its last close.
            Item::File(spool) if spool.is_active() => Vec::new(),
            Item::File(spool) => vec![spool.clone()],
            Item::Directory(directory) => plain_files(directory),
        };
        if files.is_empty() {
            self.carry_origin(&item, to)?;
            self.relocate(&item, to, awaits_job)?;
            let Item::File(spool) = &item else { return Ok(()) };
            self.drop_late_checksum(spool, &sender);
            // It may be a `_SUCCESS`, or have been released just before it took the new name.
            let completes = spool.completes_something(&spool.life.lock());
            if !completes || self.claim(std::slice::from_ref(spool)).is_err() {
                return Ok(());
            }
            to.0.linger(item.clone(), &sender);
            drop(names);
            return self.complete(spool, &sender);
        }
        self.claim(&files)?;
        let (path, place) =
            (self.retried_as(&item, destination), Some((to.0.clone(), to.1.to_owned())));
        drop(names);
        self.commit_by_rename(&Parcel { item, files, path, place, sender }, to)
    }

    /// Nothing moves on disk until the outcome is known, so a crash leaves the drop where it was.
    fn commit_by_rename(&self, parcel: &Parcel, to: Place) -> Answer<()> {
        let answer = self.commit(parcel);
        if let Item::Directory(directory) = &parcel.item {
            let _names = self.names.lock();
            let place = parcel.place.clone().filter(|_| answer.is_ok());
            let tidy = || -> Answer<()> {
                if !self.retire(directory, place, &parcel.sender)? && answer.is_ok() {
                    self.end_job(directory)?;
                    self.relocate(&parcel.item, to, false)?;
                }
                Ok(())
            };
            // The commit's outcome is the answer; staged files that could not follow stay put.
            tidy().ok();
        }
        answer
    }

    /// Renames a name that only lingers: DuckDB writes under a plain name, then renames that.
    fn rename_committed(&self, item: Item, from: Place, to: Place, sender: &Sender) -> Answer<()> {
        if let Item::File(spool) = &item {
            spool.outcome().unwrap_or(Ok(()))?;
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
    fn make_way(&self, to: Place, replace: bool) -> Answer<()> {
        match to.0.child(to.1) {
            None => Ok(()),
            // A drop that is being written needs no name, and still commits at its close.
            Some(Item::File(spool)) if spool.is_a_drop(&spool.life.lock()) => Ok(()),
            Some(_) if !replace => Err(Errno::EEXIST.into()),
            Some(Item::Directory(directory)) => self.discard_directory(&directory),
            Some(Item::File(spool)) => self.discard(&spool),
        }
    }

    /// Moves an item, and commits nothing.
    fn relocate(&self, item: &Item, to: Place, awaits_job: bool) -> Answer<()> {
        match item {
            Item::File(spool) => self.move_spool(spool, to, awaits_job)?,
            Item::Directory(directory) => {
                if awaits_job {
                    for spool in plain_files(directory) {
                        let parent = spool.label.parent().ok_or(Errno::ENOENT)?;
                        self.move_spool(&spool, (&parent, &spool.label.name()), true)?;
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

    fn move_spool(&self, spool: &Arc<Spool>, to: Place, awaits_job: bool) -> Answer<()> {
        let (before, directory) = (self.disk_path(spool), self.prepare(to.0)?);
        // Under this lock, a release sees the old name or the new and its file to match.
        let mut life = spool.life.lock();
        if !life.is_kept() {
            return Err(Errno::EBUSY.into());
        }
        fs::rename(
            before,
            DiskName { id: life.id, awaits_job, is_cut: life.is_cut, name: to.1.to_owned() }
                .within(directory),
        )?;
        life.awaits_job = awaits_job;
        let item = Item::File(spool.clone());
        unlist(&item);
        spool.label.move_to(to.0, to.1);
        to.0.insert(item);
        Ok(())
    }
}

/// Whether a Hadoop job whose output directory is an entrance is moving a finished file there.
/// Other drops share that directory, so it is the file that waits for `_SUCCESS`.
fn leaves_temporary(from: &[String], to: &[String]) -> bool {
    let (Some((_, source)), Some((_, target))) = (names::route(from), names::route(to)) else {
        return false;
    };
    matches!(source, [first, _, ..] if first == names::TEMPORARY)
        && from[..from.len() - source.len()] == to[..to.len() - target.len()]
}
