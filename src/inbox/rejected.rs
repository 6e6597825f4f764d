//! Keeping a refused drop in `rejected/`, with its reason and the directory it was dropped in.
//!
//! The directory matters to a retry: a file of keys from `inbox/delete/` must not become an
//! upsert, nor one from `dt=2025-01-15/` lose that column. It is kept in `origins/NAME`.

use std::fs;
use std::io::Write;
use std::sync::Arc;

use super::commit::Parcel;
use super::directory::unlist;
use super::item::{Directory, Item, Label};
use super::names::{self, DiskName, NAME_MAX, REASON_SUFFIX};
use super::rename::Place;
use super::spool::{Spool, Stage};
use super::state::{self, FILE_OVERHEAD};
use super::{Answer, Inbox};
use crate::error::{Error, ErrorKind};

const ORIGINS: &str = "origins";
/// Leaves room in a name on disk for an id, a mark that makes it unique, and the reason's suffix.
const NAME_LIMIT: usize = NAME_MAX - 50;

impl Inbox {
    /// Moves a parcel's files to `rejected/`, or leaves them there after a retry.
    pub(super) fn reject(&self, parcel: &Parcel, error: &Error) -> Answer<()> {
        if let [area, name, ..] = parcel.item.path().as_slice()
            && area == names::REJECTED
        {
            for spool in &parcel.files {
                let mut life = spool.life.lock();
                (life.stage, life.tried) = (Stage::Kept, true);
                spool.progress.notify_all();
            }
            return self.write_reason(name, parcel, error);
        }
        let (origin, inner) = split_origin(parcel);
        let name = self.free_name(parcel);
        self.write_origin(&name, origin)?;
        // On a full disk the reason may not fit; the bytes are kept all the same.
        let explained = self.write_reason(&name, parcel, error);
        for spool in &parcel.files {
            self.keep(
                spool,
                &[std::slice::from_ref(&name), inner, &parcel.beneath(spool)].concat(),
            )?;
        }
        explained
    }

    /// Moves a spool's bytes to a path in `rejected/`. They get a new inode there, so that a
    /// writer who found the old one starts a new drop and does not overwrite them.
    fn keep(&self, spool: &Arc<Spool>, path: &[String]) -> Answer<()> {
        let Some((name, directories)) = path.split_last() else { return Ok(()) };
        let mut parent = self.rejected.clone();
        for name in directories {
            parent = match parent.child(name) {
                Some(Item::Directory(directory)) => directory,
                _ => {
                    let directory =
                        Directory::new(Label::new(Some(&parent), name, spool.label.uid));
                    parent.insert(Item::Directory(directory.clone()));
                    directory
                }
            };
        }
        let is_cut = spool.life.lock().lacks_bytes();
        let kept = DiskName { awaits_job: false, is_cut, name: name.clone(), ..spool.disk_name() };
        fs::rename(self.disk_path(spool), kept.within(self.prepare(&parent)?))?;
        unlist(&Item::File(spool.clone()));
        self.drop_checksum_of(spool);
        if let Some(source) = spool.label.parent() {
            source.forget(&spool.label.name());
        }
        let kept =
            Spool::new(Label::new(Some(&parent), name, spool.label.uid), kept.id, spool.size());
        let mut life = kept.life.lock();
        (life.tried, life.is_cut) = (true, is_cut);
        drop(life);
        parent.insert(Item::File(kept));
        Ok(())
    }

    /// The parcel's own name if that is free, else one that differs just before its extensions.
    fn free_name(&self, parcel: &Parcel) -> String {
        let name = match (&parcel.item, parcel.path.last()) {
            (Item::File(_), Some(name)) => names::shorten(name, NAME_LIMIT),
            (_, Some(name)) if !names::is_entrance(&parcel.path) => {
                names::shorten(name, NAME_LIMIT).replace('=', "-")
            }
            _ => "job".to_owned(),
        };
        let is_free = |name: &str| {
            !name.ends_with(REASON_SUFFIX)
                && self.rejected.child(name).is_none()
                && self.rejected.child(&format!("{name}{REASON_SUFFIX}")).is_none()
        };
        if is_free(&name) {
            return name;
        }
        let stem = name.find('.').filter(|_| !name.ends_with(REASON_SUFFIX)).unwrap_or(name.len());
        let (stem, extensions) = name.split_at(stem);
        let marked =
            std::iter::repeat_with(|| format!("{stem}-{:08x}{extensions}", fastrand::u32(..)));
        marked.into_iter().find(|name| is_free(name)).unwrap_or_default()
    }

    fn write_reason(&self, name: &str, parcel: &Parcel, error: &Error) -> Answer<()> {
        const RETRY: &str = "To retry it there, move it to inbox/.";
        let (outcome, advice) = match error.kind() {
            _ if parcel.files.iter().any(|spool| spool.life.lock().lacks_bytes()) => {
                ("Nothing was committed.", "Only part of it arrived: send the whole of it again.")
            }
            ErrorKind::Invalid | ErrorKind::Limit | ErrorKind::ReadOnly => {
                ("Nothing was committed.", RETRY)
            }
            _ => (
                "If it was committed, history.jsonl names it, and a retry will not apply it again.",
                RETRY,
            ),
        };
        let dropped_as = parcel.path.join("/");
        let text = format!("{error}\n\nIt was dropped as {dropped_as}. {outcome}\n{advice}\n");
        let name = format!("{name}{REASON_SUFFIX}");
        if let Some(Item::File(former)) = self.rejected.child(&name) {
            self.discard(&former)?;
        }
        let label = Label::new(Some(&self.rejected), &name, nix::unistd::geteuid().as_raw());
        let reason = Spool::new(label, self.shared.env.clock.uuid(), text.len() as u64);
        let path = reason.disk_name().within(self.prepare(&self.rejected)?);
        let written =
            state::create_file(&path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.inspect_err(|_| drop(fs::remove_file(&path)))?;
        self.shared.state.charge(FILE_OVERHEAD + reason.size());
        self.rejected.insert(Item::File(reason));
        Ok(())
    }

    pub(super) fn is_reason(&self, item: &Item) -> bool {
        matches!(item.path().as_slice(), [area, name] if area == names::REJECTED && name.ends_with(REASON_SUFFIX))
    }

    /// Removes what explained a kept drop that has now committed.
    pub(super) fn forget_reason(&self, item: &Item) {
        if let [area, name] = item.path().as_slice()
            && area == names::REJECTED
        {
            if let Some(Item::File(reason)) = self.rejected.child(&format!("{name}{REASON_SUFFIX}"))
            {
                self.discard(&reason).ok();
            }
            fs::remove_file(self.root.join(ORIGINS).join(name)).ok();
        }
    }

    /// The path that an item is dropped as when it is renamed to `destination`. Moving a kept drop
    /// to `inbox/` itself retries it where it was first dropped.
    pub(super) fn retried_as(&self, item: &Item, destination: Vec<String>) -> Vec<String> {
        match (item.path().as_slice(), destination.as_slice()) {
            ([area, kept @ .., _], [_, name]) if area == names::REJECTED => {
                let origin = self.origin(kept.first().unwrap_or(&item.label().name()));
                [&origin, kept, std::slice::from_ref(name)].concat()
            }
            _ => destination,
        }
    }

    fn origin(&self, name: &str) -> Vec<String> {
        let origin = fs::read_to_string(self.root.join(ORIGINS).join(name));
        origin.as_deref().unwrap_or(names::INBOX).split('/').map(str::to_owned).collect()
    }

    fn write_origin(&self, name: &str, origin: &[String]) -> Answer<()> {
        let path = self.root.join(ORIGINS).join(name);
        if origin == [names::INBOX] {
            fs::remove_file(path).ok();
            return Ok(());
        }
        state::create_private(&self.root.join(ORIGINS))?;
        let mut file = fs::File::create(&path)?;
        file.write_all(origin.join("/").as_bytes())?;
        file.sync_data()?;
        Ok(state::sync_names(&path, &self.root)?)
    }

    /// Lets a kept drop's origin follow it to a new name. The old name keeps it too, because an
    /// editor renames a file away and writes another in its place.
    pub(super) fn carry_origin(&self, item: &Item, to: Place) -> Answer<()> {
        match item.path().as_slice() {
            [area, name] if area == names::REJECTED && Arc::ptr_eq(to.0, &self.rejected) => {
                let origin = self.origin(name);
                if origin == [names::INBOX] { Ok(()) } else { self.write_origin(to.1, &origin) }
            }
            _ => Ok(()),
        }
    }

    /// Forgets an origin once both the drop and its reason have been removed.
    pub(super) fn tidy_origin(&self, parent: &Directory, removed: &str) {
        let name = removed.strip_suffix(REASON_SUFFIX).unwrap_or(removed);
        if std::ptr::eq(parent, &*self.rejected)
            && parent.child(name).is_none()
            && parent.child(&format!("{name}{REASON_SUFFIX}")).is_none()
        {
            fs::remove_file(self.root.join(ORIGINS).join(name)).ok();
        }
    }
}

/// The directory that a parcel was dropped in, and the level to keep inside it: a directory
/// named `column=value` cannot take another name without changing its rows.
fn split_origin(parcel: &Parcel) -> (&[String], &[String]) {
    if names::is_entrance(&parcel.path) {
        return (&parcel.path, &[]);
    }
    let (origin, name) = parcel.path.split_at(parcel.path.len().saturating_sub(1));
    let is_level =
        matches!(parcel.item, Item::Directory(_)) && name.iter().any(|name| name.contains('='));
    (origin, if is_level { name } else { &[] })
}
