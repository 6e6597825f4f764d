//! Entrances: `inbox/` and the standing directories in it, each of which takes drops in its own way.
//! They are `update/`, `delete/`, and one for each inbox that the table's settings name.

use std::collections::BTreeMap;
use std::sync::Arc;

use tarnfs_input::{CommitOn, DropMode, InboxSettings};
use tarnfs_table::Table;

use super::item::{InboxDirectory, Item, ItemEntry};
use super::{Inbox, names, state};

/// The directory on disk that has an entry for each inbox that has ever been named.
const NAMED: &str = "named";

/// Where a path beneath `inbox/` leads.
pub struct Route<'a> {
    /// The standing directory that it is in.
    pub inbox: Option<&'a str>,
    /// The names beneath the entrance.
    pub rest: &'a [String],
}

impl Route<'_> {
    /// `update/` and `delete/` keep their meaning whatever the settings say.
    pub fn mode(&self, settings: &InboxSettings) -> DropMode {
        match self.inbox {
            Some(names::UPDATE) => DropMode::Update,
            Some(names::DELETE) => DropMode::Delete,
            _ => settings.mode,
        }
    }
}

impl Inbox {
    pub(super) fn route<'a>(&self, path: &'a [String]) -> Option<Route<'a>> {
        match path {
            [area, ..] if area != names::INBOX => None,
            [_, name, rest @ ..]
                if self.incoming.child(name).is_some_and(|it| it.is_entrance()) =>
            {
                Some(Route { inbox: Some(name), rest })
            }
            [_, rest @ ..] => Some(Route { inbox: None, rest }),
            [] => None,
        }
    }

    /// Whether an inbox has ever had this name. Its files must not be read by other settings.
    pub(super) fn was_named(&self, name: &str) -> bool {
        self.root.join(NAMED).join(name).exists()
    }

    pub(super) fn commit_on(&self, path: &[String]) -> CommitOn {
        match self.route(path).and_then(|route| self.incoming.child(route.inbox?)) {
            Some(Item::Directory(entrance)) => entrance.commit_on(),
            _ => self.incoming.commit_on(),
        }
    }

    /// Brings the entrances in line with the version of the table that is in memory, if any.
    pub fn follow_settings(&self) {
        let Some(version) = self.recipient().known_version() else { return };
        let version: Arc<dyn Table> = version;
        let mut followed = self.followed.lock();
        if followed.as_ref().is_none_or(|it| !std::ptr::addr_eq(it.as_ptr(), Arc::as_ptr(&version)))
        {
            self.set_entrances(&version.description().properties);
            if followed.replace(Arc::downgrade(&version)).is_none() {
                self.resume_marked();
            }
        }
    }

    pub(super) fn set_entrances(&self, properties: &BTreeMap<String, String>) {
        // Under a setting that does not parse, a drop is rejected at its close, with that reason.
        let commit_on =
            |name| InboxSettings::read(properties, name).map(|it| it.commit_on).unwrap_or_default();
        self.incoming.set_entrance(Some(commit_on(None)));
        let mut standing = InboxSettings::names(properties);
        for name in standing.iter().filter(|name| !self.was_named(name)) {
            state::create_private(&self.root.join(NAMED).join(name)).ok();
        }
        if self.recipient().table().is_some() {
            standing.extend([names::UPDATE, names::DELETE].map(str::to_owned));
        }
        // One with a group stands whatever is altered, or others could rename it and read its files.
        standing.extend(self.recipient().access().inboxes.keys().cloned());
        for name in &standing {
            let label = ItemEntry::new(Some(&self.incoming), name, self.incoming.label.uid);
            if let Item::Directory(entrance) =
                self.incoming.child_or(Item::Directory(InboxDirectory::new(label)))
            {
                entrance.set_entrance(Some(commit_on(Some(name))));
            }
        }
        for (name, item) in self.incoming.list() {
            if let Item::Directory(former) = &item
                && former.is_entrance()
                && !standing.contains(&name)
            {
                former.set_entrance(None);

                if std::fs::remove_dir(self.disk_directory(&item.path())).is_ok()
                    || former.is_empty()
                {
                    self.incoming.remove(&item);
                }
            }
        }
    }
}
