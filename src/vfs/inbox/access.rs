//! Named inboxes that have a group of their own.
//!
//! Such a directory shows its group, and the kernel does the rest. But `inbox/` and `rejected/`
//! themselves then hold the names of several groups, which one mode cannot tell apart. They are open
//! to all as far as the kernel knows, and each use of a name in them is checked here.

use std::sync::Arc;

use nix::errno::Errno;

use super::item::{InboxDirectory, Item};
use super::names::{self, REASON_SUFFIX};
use super::rename::NameIn;
use super::{Inbox, InboxResult, Sender};
use crate::warehouse::Audience;

impl Inbox {
    /// Those who may use what is at a path. A rejected drop is for the inbox that it came by.
    pub fn audience(&self, path: &[String]) -> Audience {
        let recipient = self.recipient();
        match path {
            _ if recipient.access().inboxes.is_empty() => Audience::Senders,
            [area, name, ..] if area == names::REJECTED => {
                let origin = self.origin(name.strip_suffix(REASON_SUFFIX).unwrap_or(name));
                recipient.access().of_inbox(origin.get(1).map_or("", String::as_str))
            }
            _ => recipient.access().of_inbox(path.get(1).map_or("", String::as_str)),
        }
    }

    /// Whether a directory holds the names of several groups.
    pub fn is_shared(&self, directory: &Arc<InboxDirectory>) -> bool {
        directory.label.parent().is_none()
            && (Arc::ptr_eq(directory, &self.incoming) || Arc::ptr_eq(directory, &self.rejected))
            && !self.recipient().access().inboxes.is_empty()
    }

    /// What a name in a directory is to whoever asks. Another group's drop does not exist.
    pub fn find(
        &self,
        directory: &Arc<InboxDirectory>,
        name: &str,
        asker: &Sender,
    ) -> Option<Item> {
        directory.lookup(name, asker).filter(|item| self.shows(directory, item, asker))
    }

    /// The names in a directory that are shown to whoever asks.
    pub fn list(
        &self,
        directory: &Arc<InboxDirectory>,
        asker: &Sender,
    ) -> InboxResult<Vec<(String, Item)>> {
        if self.is_shared(directory) && self.own_inbox(asker).is_none() {
            self.check_path(&directory.label.path(), asker)?;
        }
        let mut items = directory.list();
        items.retain(|(_, item)| self.shows(directory, item, asker));
        Ok(items)
    }

    fn shows(&self, directory: &Arc<InboxDirectory>, item: &Item, asker: &Sender) -> bool {
        !self.is_shared(directory)
            || item.is_entrance()
            || self.check_path(&item.path(), asker).is_ok()
    }

    /// Refuses a path that the kernel may not have checked.
    pub(super) fn check_path(&self, path: &[String], sender: &Sender) -> InboxResult<()> {
        let recipient = self.recipient();
        let access = recipient.access();
        let is_allowed =
            access.inboxes.is_empty() || access.admits(&sender.user(), self.audience(path));
        if is_allowed { Ok(()) } else { Err(Errno::EACCES.into()) }
    }

    /// Checks a name that is about to be made or replaced. A free name in `rejected/` becomes its
    /// maker's inbox's, since an editor mends a drop by making a new file. `names` is locked.
    pub(super) fn check_new_name(
        &self,
        (directory, name): NameIn,
        maker: &Sender,
    ) -> InboxResult<()> {
        if !self.is_shared(directory) {
            return Ok(());
        }
        let path = [directory.label.path(), vec![name.to_owned()]].concat();
        let Err(refusal) = self.check_path(&path, maker) else { return Ok(()) };
        let may_take = Arc::ptr_eq(directory, &self.rejected) && self.is_free_in_rejected(name);
        match self.own_inbox(maker).filter(|_| may_take) {
            Some(inbox) => self.write_origin(name, &[names::INBOX.to_owned(), inbox]),
            None => Err(refusal),
        }
    }

    /// The first inbox whose own group a sender is in.
    fn own_inbox(&self, sender: &Sender) -> Option<String> {
        let (recipient, user) = (self.recipient(), sender.user());
        let own = recipient.access().inboxes.iter().find(|(_, group)| user.groups.contains(group));
        own.map(|(name, _)| name.clone())
    }
}
