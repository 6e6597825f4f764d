//! Keeping a refused drop in `rejected/`, with its reason and the directory it was dropped in.
//!
//! The directory matters to a retry: a file of keys from `inbox/delete/` must not become an
//! upsert, nor one from `dt=2025-01-15/` lose that column. It is kept in `origins/NAME`.

use std::fs;
use std::io::Write;
use std::sync::Arc;

use chrono::Utc;
use uuid::Uuid;

use tarnfs_base::error::{Error, ErrorKind, err};
use tarnfs_input::{BAD_ROWS_SUFFIX, FileTally, Input};
use tarnfs_table::{NULL_LEVEL, escape_level};

use super::commit::CompleteDrop;
use super::directory::unlist;
use super::disk_name::{DiskName, Wholeness};
use super::file::{DiskRecord, DropFile, Flaw};
use super::item::{InboxDirectory, Item, ItemEntry};
use super::names::{self, NAME_MAX, REASON_SUFFIX};
use super::reason::{MAY_BE_INCOMPLETE, Reason};
use super::rename::NameIn;
use super::state::{self, FILE_OVERHEAD};
use super::{Inbox, InboxResult};

const ORIGINS: &str = "origins";
/// Leaves room in a name on disk for an id, a mark that makes it unique, and two suffixes.
const NAME_LIMIT: usize = NAME_MAX - 54;

impl Inbox {
    /// Moves a drop's files to `rejected/`, or leaves them there after a retry.
    pub(super) fn reject(&self, drop: &CompleteDrop, error: &Error) -> InboxResult<()> {
        if let [area, name, ..] = drop.item.path().as_slice()
            && area == names::REJECTED
        {
            let explained = self.write_reason(name, drop, error);
            for file in &drop.files {
                file.keep(|flaw| flaw.lacks_bytes);
                self.record_condition(file).ok();
            }
            return explained;
        }
        let name = self.free_name(kept_name(drop));
        let mut moved = 0;
        self.move_to_rejected(drop, &name, &mut moved)
            .inspect_err(|_| self.leave_in_place(drop, moved))?;
        tracing::info!("kept as {:?}", format!("{}/{name}", names::REJECTED));
        // On a full disk the reason may not fit. It is in `errors.log` too.
        self.write_reason(&name, drop, error)
    }

    /// Keeps the bad rows of a committed drop's input as a rejected drop of their own, durably.
    pub(super) fn keep_bad_rows(
        &self,
        drop: &CompleteDrop,
        number: usize,
        input: &Input,
        tally: &FileTally,
    ) -> InboxResult<()> {
        let (_names, Some(first)) = (self.names.lock(), drop.files.first()) else { return Ok(()) };
        // The id follows from the drop's, so that its retry after a crash does not keep them twice.
        let id = Uuid::from_u128(!first.id().as_u128() ^ number as u128);
        if self.rejected.files(&|_| false).iter().any(|file| file.id() == id) {
            return Ok(());
        }
        let name = kept_name(drop);
        let name =
            self.free_name(format!("{}{BAD_ROWS_SUFFIX}", name.trim_end_matches(BAD_ROWS_SUFFIX)));
        let level = |(column, value): &(String, Option<String>)| {
            format!(
                "{}={}",
                escape_level(column),
                value.as_deref().map_or(NULL_LEVEL.into(), escape_level)
            )
        };
        let entrance = [names::INBOX].into_iter().chain(input.inbox.as_deref()).map(str::to_owned);
        self.write_origin(
            &name,
            &entrance.chain(input.levels.iter().map(level)).collect::<Vec<_>>(),
        )?;
        let label = ItemEntry::new(Some(&self.rejected), &name, first.label.uid);
        let (file, bytes) =
            self.make_file(&self.rejected, label, Wholeness::LacksBytes, &tally.bad_file)?;
        self.shared.state.charge(FILE_OVERHEAD + file.size());
        bytes.sync_data()?;
        self.rename_on_disk(&file, |name| (name.id, name.condition) = (id, Wholeness::Whole))?;
        file.keep(|_| false);
        state::sync_names(&self.disk_path(&file), &self.root)?;
        let FileTally { rows, bad_rows, faults, .. } = tally;
        self.shared.env.metrics.add("bad_rows_total", &[], *bad_rows);
        let advice = "The others were committed. Mend these, and move the file to inbox/.";
        self.write_explanation(
            &name,
            &format!(
                "{faults}\n\n{bad_rows} of the {rows} rows of {} were bad. {advice}\n",
                input.name
            ),
        )
    }

    fn move_to_rejected(
        &self,
        drop: &CompleteDrop,
        name: &str,
        moved: &mut usize,
    ) -> InboxResult<()> {
        let (origin, inner) = split_origin(drop);
        self.write_origin(name, origin)?;
        for file in &drop.files {
            self.move_file_to_rejected(
                file,
                &[&[name.to_owned()], inner, &drop.beneath(file)].concat(),
            )?;
            *moved += 1;
        }
        Ok(())
    }

    /// Lists the files that could not be moved, as on a full disk, under their own names again, so
    /// that the user can read, remove or retry them.
    fn leave_in_place(&self, drop: &CompleteDrop, moved: usize) {
        // Neither part of a drop that has been split may commit as if it were the whole.
        let split = Flaw::lacking_bytes(err!(Invalid, "its drop lies partly in rejected/"));
        for file in drop.files.iter().skip(moved) {
            if moved > 0 {
                file.add_flaw(split.clone());
            }
            file.keep(|_| true);
            self.record_condition(file).ok();
            if let Some(parent) =
                file.label.parent().filter(|it| it.child(&file.label.name()).is_none())
            {
                parent.insert(Item::File(file.clone()));
            }
        }
    }

    /// The file gets a new number in `rejected/`, so that a writer who found it under the old one
    /// starts a new drop and does not overwrite it.
    fn move_file_to_rejected(&self, file: &Arc<DropFile>, path: &[String]) -> InboxResult<()> {
        let Some((name, directories)) = path.split_last() else { return Ok(()) };
        let parent = self.rejected.descend(directories, file.label.uid)?;
        // Moving it out of `rejected/` is the user's word that a file of a failed writer is whole.
        let condition = if lacks_bytes(file) { Wholeness::LacksBytes } else { Wholeness::Whole };
        let kept = DiskName::new(file.id(), condition, name);
        fs::rename(self.disk_path(file), kept.within(&self.prepare(&parent)?))?;
        unlist(&Item::File(file.clone()));
        self.drop_checksum_of(file);
        if let Some(source) = file.label.parent() {
            source.forget(&file.label.name());
        }
        let label = ItemEntry::new(Some(&parent), name, file.label.uid);
        let on_disk = DiskRecord { name: kept, was_tried: true };
        parent.insert(Item::File(DropFile::kept(label, on_disk, file.size())));
        Ok(())
    }

    pub(super) fn is_free_in_rejected(&self, name: &str) -> bool {
        !name.ends_with(REASON_SUFFIX)
            && self.rejected.child(name).is_none()
            && self.rejected.child(&format!("{name}{REASON_SUFFIX}")).is_none()
    }

    /// A name if it is free, else one that differs just before its extensions.
    fn free_name(&self, name: String) -> String {
        let is_free = |name: &str| self.is_free_in_rejected(name);
        if is_free(&name) {
            return name;
        }
        let stem = name.find('.').filter(|_| !name.ends_with(REASON_SUFFIX)).unwrap_or(name.len());
        let (stem, extensions) = name.split_at(stem);
        let marked = std::iter::repeat_with(|| {
            format!("{stem}-{:08x}{extensions}", self.shared.env.clock.random() as u32)
        });
        marked.into_iter().find(|name| is_free(name)).unwrap_or_default()
    }

    fn write_reason(&self, name: &str, drop: &CompleteDrop, error: &Error) -> InboxResult<()> {
        const RETRY: &str = "To retry it there, move it to inbox/.";
        let (outcome, advice) = match error.kind() {
            _ if drop.files.iter().any(|file| lacks_bytes(file)) => {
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
        let dropped_as = drop.path.join("/");
        let mut text = format!("{error}\n\nIt was dropped as {dropped_as}. {outcome}\n{advice}\n");
        if drop.files.iter().any(|file| file.flaw().is_some()) {
            text += &format!("Since it {MAY_BE_INCOMPLETE}, `tarnfs retry` stops at it.\n");
        }
        self.write_explanation(name, &text)
    }

    fn write_explanation(&self, name: &str, text: &str) -> InboxResult<()> {
        let name = format!("{name}{REASON_SUFFIX}");
        let mut arrived = None;
        if let Some(Item::File(former)) = self.rejected.child(&name) {
            let said = fs::read_to_string(self.disk_path(&former)).unwrap_or_default();
            arrived = Reason::parse(&said).arrived;
            self.discard(&former)?;
        }
        let text = self.recipient().hidden().redact(text)
            + &Reason::last_line(arrived.unwrap_or_else(Utc::now));
        let label = ItemEntry::new(Some(&self.rejected), &name, nix::unistd::geteuid().as_raw());
        self.make_file(&self.rejected, label, Wholeness::Whole, text.as_bytes())?;
        self.shared.state.charge(FILE_OVERHEAD + text.len() as u64);
        Ok(())
    }

    pub(super) fn is_reason(&self, item: &Item) -> bool {
        matches!(item.path().as_slice(), [area, name] if area == names::REJECTED && name.ends_with(REASON_SUFFIX))
    }

    /// Removes what explained a kept drop that has now committed.
    pub(super) fn forget_reason(&self, kept_at: &[String]) {
        if let [area, name] = kept_at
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

    pub(super) fn origin(&self, name: &str) -> Vec<String> {
        let origin = fs::read_to_string(self.root.join(ORIGINS).join(name));
        origin.as_deref().unwrap_or(names::INBOX).split('/').map(str::to_owned).collect()
    }

    pub(super) fn write_origin(&self, name: &str, origin: &[String]) -> InboxResult<()> {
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
    pub(super) fn carry_origin(&self, item: &Item, to: NameIn) -> InboxResult<()> {
        match item.path().as_slice() {
            [area, name] if area == names::REJECTED && Arc::ptr_eq(to.0, &self.rejected) => {
                let origin = self.origin(name);
                let says_no_more = self.origin(to.1).starts_with(&origin);
                if says_no_more { Ok(()) } else { self.write_origin(to.1, &origin) }
            }
            _ => Ok(()),
        }
    }

    /// Forgets an origin once both the drop and its reason have been removed.
    pub(super) fn tidy_origin(&self, parent: &InboxDirectory, removed: &str) {
        let name = removed.strip_suffix(REASON_SUFFIX).unwrap_or(removed);
        if std::ptr::eq(parent, &*self.rejected)
            && parent.child(name).is_none()
            && parent.child(&format!("{name}{REASON_SUFFIX}")).is_none()
        {
            fs::remove_file(self.root.join(ORIGINS).join(name)).ok();
        }
    }
}

fn kept_name(drop: &CompleteDrop) -> String {
    match (&drop.item, drop.path.last()) {
        (Item::File(_), Some(name)) => names::shorten(name, NAME_LIMIT),
        (_, Some(name)) if !drop.item.is_entrance() => {
            names::shorten(name, NAME_LIMIT).replace('=', "-")
        }
        _ => "job".to_owned(),
    }
}

fn lacks_bytes(file: &DropFile) -> bool {
    file.flaw().is_some_and(|flaw| flaw.lacks_bytes)
}

/// The directory that a drop was dropped in, and the level to keep inside it: a directory
/// named `column=value` cannot take another name without changing its rows.
fn split_origin(drop: &CompleteDrop) -> (&[String], &[String]) {
    if drop.item.is_entrance() {
        return (&drop.path, &[]);
    }
    let (origin, name) = drop.path.split_at(drop.path.len().saturating_sub(1));
    let is_level =
        matches!(drop.item, Item::Directory(_)) && name.iter().any(|name| name.contains('='));
    (origin, if is_level { name } else { &[] })
}
