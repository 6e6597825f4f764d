//! The names that a mount with routes has at its root: `_inbox/`, `_synced` and their companions.

use std::collections::BTreeSet;
use std::sync::Arc;

use tarnfs_base::error::Result;

use super::NodeList;
use super::exchange::ReceiptDirectory;
use super::node::{Body, InboxArea, Node};
use crate::mirror::{Mirror, SyncPoint};
use crate::vfs::inbox::{Sender, StateDirectory};
use crate::warehouse::{AccessRules, Audience};

pub const MIRROR_INBOX: &str = "_inbox";
pub const MIRROR_REJECTED: &str = "_rejected";
const RECEIPTS: &str = "_receipts";
const SYNCED: &str = "_synced";
/// Stands for the sync point before the first drop, which has no table.
const NO_SYNC_POINT: &str = "none";

/// The directory, unlisted, that shows a sync point.
pub fn sync_directory(name: &str) -> String {
    format!("{SYNCED}.{name}")
}

pub struct MirrorNames<'a> {
    pub mirror: &'a Mirror,
    pub state: &'a StateDirectory,
}

impl MirrorNames<'_> {
    /// `_rejected/` is listed only while it holds something.
    pub fn list(&self) -> Result<NodeList> {
        let has_rejected = self.state.has_rejected(&[MIRROR_INBOX.to_owned()]);
        let names =
            [MIRROR_INBOX, SYNCED].into_iter().chain(has_rejected.then_some(MIRROR_REJECTED));
        names
            .filter_map(|name| {
                self.lookup(name).transpose().map(|node| Ok((name.to_owned(), node?)))
            })
            .collect()
    }

    pub fn lookup(&self, name: &str) -> Result<Option<Node>> {
        Ok(Some(match name {
            MIRROR_INBOX => Node::new(None, name, Body::Area(InboxArea::Inbox)),
            MIRROR_REJECTED => Node::new(None, name, Body::Area(InboxArea::Rejected)),
            RECEIPTS => {
                let receipts = self.state.receipts(&[MIRROR_INBOX.to_owned()]);
                let audience = Audience::Senders;
                let directory = ReceiptDirectory { receipts, is_top: true, audience };
                Node::new(None, name, Body::Receipts(directory)).only_for(audience)
            }
            SYNCED => {
                let target =
                    sync_directory(self.mirror.synced()?.as_deref().unwrap_or(NO_SYNC_POINT));
                Node::new(None, (name, target.clone()), Body::Link(target)).passing()
            }
            _ => {
                let point = match name.strip_prefix(&sync_directory("")) {
                    Some(NO_SYNC_POINT) => Some(SyncPoint::new()),
                    Some(own) if own.chars().all(|it| it.is_ascii_alphanumeric() || it == '-') => {
                        self.mirror.sync_point(own)?
                    }
                    _ => None,
                };
                return Ok(point.map(|point| {
                    SyncDirectory {
                        name: name.to_owned(),
                        point: Arc::new(point),
                        prefix: String::new(),
                    }
                    .node()
                }));
            }
        }))
    }
}

/// A sync point's directory, or a namespace in it.
#[derive(Clone)]
pub struct SyncDirectory {
    name: String,
    point: Arc<SyncPoint>,
    /// What the paths of the tables beneath it begin with.
    prefix: String,
}

impl SyncDirectory {
    pub fn list(&self) -> NodeList {
        let names: BTreeSet<_> =
            self.paths_beneath(&self.prefix).filter_map(|rest| rest.split('/').next()).collect();
        names.into_iter().filter_map(|name| Some((name.to_owned(), self.lookup(name)?))).collect()
    }

    /// The path of the namespace or the table that it stands for.
    pub fn place(&self) -> &str {
        self.prefix.trim_end_matches('/')
    }

    /// A link tells of its table's last commit, so it exists only for that table's readers.
    pub fn lookup_for(&self, name: &str, asker: &Sender, rules: &AccessRules) -> Option<Node> {
        let path = format!("{}{name}", self.prefix);
        let is_withheld = rules.has_groups()
            && self.point.contains_key(&path)
            && !rules.of(&path).admits(&asker.user(), Audience::Readers);
        self.lookup(name).filter(|_| !is_withheld)
    }

    /// A table that had no snapshot is an empty directory.
    fn lookup(&self, name: &str) -> Option<Node> {
        let path = format!("{}{name}", self.prefix);
        let inner = Self { prefix: format!("{path}/"), ..self.clone() };
        match self.point.get(&path) {
            Some(Some(snapshot)) => {
                let target = format!(
                    "{}{path}/snapshots/{snapshot}",
                    "../".repeat(inner.prefix.matches('/').count())
                );
                Some(Node::new(None, (&self.name, path), Body::Link(target)).passing())
            }
            known => (known.is_some() || self.paths_beneath(&inner.prefix).next().is_some())
                .then(|| inner.node()),
        }
    }

    fn paths_beneath<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.point.range(prefix.to_owned()..).map_while(move |(path, _)| path.strip_prefix(prefix))
    }

    fn node(&self) -> Node {
        Node::new(None, (&self.name, &self.prefix), Body::Synced(self.clone()))
    }
}
