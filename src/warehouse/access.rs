//! Who may use what in a mount: the groups of its flags, and those that its configuration file gives
//! to some tables, inboxes and outboxes.
//!
//! The kernel enforces most of this, from the one group and the mode that each file shows. The daemon
//! checks a [`User`] itself only where one directory or file serves several groups.

use std::collections::BTreeMap;

use wildmatch::WildMatch;
use xxhash_rust::xxh3::xxh3_64;

use tarnfs_base::error::{Result, bail};

use super::overrides::by_specificity;
use super::{Warehouse, WarehouseEntry};

/// Whoever makes a request.
#[derive(Clone, Debug, Default)]
pub struct User {
    pub uid: u32,
    /// The primary group and, if the process can be inspected, its others.
    pub groups: Vec<u32>,
    /// The process's id and name, if it can be inspected.
    pub process: Option<(u32, String)>,
}

/// Those for whom a file or a message is meant. The mounting user and root are always among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Readers,
    /// Those who may use the inbox.
    Senders,
    /// Those who may both read and use the inbox, as an outbox with no group of its own needs.
    Consumers,
    Group(u32),
    User(u32),
}

/// The access to one table or, as a section of the configuration file, a part of that.
#[derive(Clone, Debug, Default)]
pub struct TableAccess {
    /// The mounting user.
    pub owner: u32,
    pub read_group: Option<u32>,
    pub inbox_group: Option<u32>,
    /// The named inboxes and outboxes that have a group of their own.
    pub inboxes: BTreeMap<String, u32>,
    pub outboxes: BTreeMap<String, u32>,
    pub hidden_columns: Vec<String>,
    /// Those of the hidden columns that were named for this table alone, which must have them.
    pub expected_columns: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct AccessRules {
    /// What the flags give.
    pub mount: TableAccess,
    /// By patterns of tables' paths in the mount.
    pub sections: BTreeMap<String, TableAccess>,
    /// In a mount with routes, what reports call the inbox at the root. No section applies to it.
    pub mirror_inbox: Option<&'static str>,
}

impl TableAccess {
    pub fn admits(&self, user: &User, audience: Audience) -> bool {
        let is_in = |group: u32| user.groups.contains(&group);
        let (reads, sends) =
            (self.read_group.is_none_or(is_in), self.inbox_group.is_some_and(is_in));
        [0, self.owner].contains(&user.uid)
            || match audience {
                Audience::Readers => reads,
                Audience::Senders => sends,
                Audience::Consumers => reads && sends,
                Audience::Group(group) => is_in(group),
                Audience::User(uid) => user.uid == uid,
            }
    }

    /// Whether a user may read the table or use its inbox, and so may know how it is doing.
    pub fn informs(&self, user: &User) -> bool {
        self.admits(user, Audience::Readers) || self.admits(user, Audience::Senders)
    }

    /// Those who may use a name at the top of `inbox/` or of `receipts/`.
    pub fn of_inbox(&self, name: &str) -> Audience {
        self.inboxes.get(name).map_or(Audience::Senders, |group| Audience::Group(*group))
    }

    pub fn of_outbox(&self, name: &str) -> Audience {
        self.outboxes.get(name).map_or(Audience::Consumers, |group| Audience::Group(*group))
    }

    /// Those who may hear of a failure at a path within the table's directory.
    pub fn of_path(&self, path: &[&str]) -> Audience {
        match path {
            ["inbox" | "receipts", name, ..] => self.of_inbox(name),
            // The path does not tell which inbox the drop came by.
            ["rejected", ..] if !self.inboxes.is_empty() => Audience::User(self.owner),
            ["inbox" | "receipts" | "rejected", ..] => Audience::Senders,
            ["outbox", name, ..] => self.of_outbox(name),
            _ => Audience::Readers,
        }
    }

    /// Whether some who may not read the table must pass through its directory.
    pub fn needs_passage(&self) -> bool {
        let named = self.inboxes.values().chain(self.outboxes.values());
        self.inbox_group.iter().chain(named).any(|group| Some(*group) != self.read_group)
    }

    pub fn groups(&self) -> impl Iterator<Item = u32> {
        let named = self.inboxes.values().chain(self.outboxes.values());
        self.read_group.iter().chain(&self.inbox_group).chain(named).copied()
    }
}

impl AccessRules {
    /// Where several patterns match, the longest gives each group, and all of them hide columns.
    pub fn of(&self, table: &str) -> TableAccess {
        if self.mirror_inbox == Some(table) { self.mount.clone() } else { self.of_any(&[table]) }
    }

    /// The access to a directory that is a namespace, or is not yet known to be a table. The pattern
    /// `sales/*` thereby decides who may list `sales/` too.
    pub fn of_directory(&self, path: &str) -> TableAccess {
        if path.is_empty() { self.mount.clone() } else { self.of_any(&[path, &format!("{path}/")]) }
    }

    fn of_any(&self, names: &[&str]) -> TableAccess {
        let mut access = self.mount.clone();
        for (pattern, section) in by_specificity(&self.sections, names) {
            access.read_group = section.read_group.or(access.read_group);
            access.inbox_group = section.inbox_group.or(access.inbox_group);
            access.inboxes.extend(section.inboxes.clone());
            access.outboxes.extend(section.outboxes.clone());
            access.hidden_columns.extend(section.hidden_columns.clone());
            if !pattern.contains(WILDCARDS) {
                access.expected_columns.extend(section.hidden_columns.clone());
            }
        }
        access
    }

    /// A digest of each section that a user may know of, by its pattern. `rename` compares them.
    pub fn digests(&self, user: &User) -> BTreeMap<&str, String> {
        let known = self.sections.iter().filter(|(pattern, _)| self.informs_of_some(user, pattern));
        let digest = |it: &TableAccess| {
            // A hash of the hidden columns' names would let them be guessed.
            let groups = (it.read_group, it.inbox_group, &it.inboxes, &it.outboxes);
            format!("{:x}", xxh3_64(format!("{groups:?}{}", it.hidden_columns.len()).as_bytes()))
        };
        let restricts =
            |it: &TableAccess| it.groups().next().is_some() || !it.hidden_columns.is_empty();
        known
            .filter(|(_, it)| restricts(it))
            .map(|(pattern, it)| (pattern.as_str(), digest(it)))
            .collect()
    }

    /// Whether users differ in what they may know of the mount.
    pub fn has_groups(&self) -> bool {
        self.sections.values().any(|section| section.groups().next().is_some())
    }

    /// Whether a user may read `.tarnfs/`, or the part of it that is theirs.
    pub fn knows(&self, user: &User) -> bool {
        let mut groups = self.sections.values().flat_map(TableAccess::groups);
        self.mount.informs(user) || groups.any(|it| user.groups.contains(&it))
    }

    /// Whether a user may know how a table is doing.
    pub fn informs(&self, user: &User, table: &str) -> bool {
        !self.has_groups() || self.of(table).informs(user)
    }

    /// Whether a pattern may match a table of which a user may know.
    pub fn informs_of_some(&self, user: &User, pattern: &str) -> bool {
        let mut overlapping = self.sections.keys().filter(|other| may_overlap(pattern, other));
        self.informs(user, pattern) || overlapping.any(|other| self.informs(user, other))
    }
}

impl Warehouse {
    /// Refuses a section that was meant for tables which it does not match, and so protects nothing.
    /// One for a table that is yet to be made is in order.
    pub fn check_sections(&self, rules: &AccessRules) -> Result<()> {
        let find = |path: &str| {
            let names: Vec<_> = path.split('/').map(str::to_owned).collect();
            self.find(&names).ok().flatten()
        };
        for pattern in rules.sections.keys() {
            let start = pattern.split(WILDCARDS).next().unwrap_or_default();
            let slashed = start.replace('.', "/");
            let meant = match find(start.trim_end_matches('/')) {
                Some(WarehouseEntry::Namespace) if start == pattern => {
                    format!("{}/*", start.trim_end_matches('/'))
                }
                None if slashed != start
                    && !slashed.starts_with('/')
                    && find(slashed.trim_end_matches('/')).is_some() =>
                {
                    pattern.replace('.', "/")
                }
                _ => continue,
            };
            bail!(
                Invalid,
                "[table.{pattern:?}] matches no table's path in the mount; write [table.{meant:?}]"
            );
        }
        Ok(())
    }
}

const WILDCARDS: [char; 2] = ['*', '?'];

/// Whether the names of one pattern may be among those of a section. A section that covers the whole
/// pattern does not count, since a longer one may stand over it there.
fn may_overlap(pattern: &str, section: &str) -> bool {
    let start = |text: &str| text.split(WILDCARDS).next().unwrap_or_default().to_owned();
    let (ours, theirs) = (start(pattern), start(section));
    let may_meet = pattern.contains(WILDCARDS)
        && section.contains(WILDCARDS)
        && (ours.starts_with(&theirs) || theirs.starts_with(&ours));
    WildMatch::new(pattern).matches(section)
        || may_meet && !WildMatch::new(section).matches(pattern)
}
