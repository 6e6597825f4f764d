//! A directory, file or link of the tree.

use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::error::{Result, bail};

use super::data::DataDirectory;
use super::exchange::ReceiptDirectory;
use super::file::{FileContent, TreeFile};
use super::lookup::LookupDirectory;
use super::mirror::SyncDirectory;
use super::stand_in::StandIn;
use crate::outbox::Outbox;
use crate::warehouse::{Audience, OpenTable};

#[derive(Clone)]
pub struct Node {
    key: u128,
    pub(super) table: Option<Arc<OpenTable>>,
    pub(super) body: Body,
    /// See [`Node::outlives_commits`].
    lasting: bool,
    audience: Audience,
    /// The id of the snapshot that a file was found in.
    snapshot: Option<Arc<str>>,
}

#[derive(Clone)]
pub(super) enum Body {
    /// A namespace or a table, by its path. Listing a namespace need not find out which.
    Place(Arc<[String]>),
    /// `.tarnfs`.
    Control,
    Snapshots,
    Refs,
    AsOf,
    /// `changes/`, or `diff/`.
    Changes {
        is_diff: bool,
    },
    Synced(SyncDirectory),
    Lookup(LookupDirectory),
    Area(InboxArea),
    Outboxes,
    Outbox(Outbox),
    Receipts(ReceiptDirectory),
    Data(Arc<DataDirectory>),
    StandIn(Arc<StandIn>),
    File(Arc<dyn TreeFile>),
    Link(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    Directory,
    File,
    Link,
}

/// The directories of a table whose entries are drops, which the tree knows nothing of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InboxArea {
    Inbox,
    Rejected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub size: u64,
    pub modified_ms: i64,
}

impl Node {
    /// `identity` tells it from every other node of its table.
    pub(super) fn new(table: Option<&Arc<OpenTable>>, identity: impl Hash, body: Body) -> Self {
        let mut hasher = Xxh3::new();
        // A place is one directory before and after it is found to be a table.
        let owner = table.filter(|_| !matches!(body, Body::Place(_))).map(|table| table.serial());
        (owner, identity).hash(&mut hasher);
        Self {
            key: hasher.digest128(),
            table: table.cloned(),
            body,
            lasting: true,
            audience: Audience::Readers,
            snapshot: None,
        }
    }

    pub(super) fn only_for(self, audience: Audience) -> Self {
        Self { audience, ..self }
    }

    pub fn audience(&self) -> Audience {
        self.audience
    }

    pub(super) fn in_snapshot(self, id: Option<&str>) -> Self {
        Self { snapshot: id.map(Into::into), ..self }
    }

    pub fn snapshot(&self) -> Option<&Arc<str>> {
        self.snapshot.as_ref()
    }

    /// The path of a namespace's or a table's own directory, or of what stands for it in `_synced`.
    pub fn place(&self) -> Option<String> {
        match &self.body {
            Body::Place(path) => Some(path.join("/")),
            Body::Synced(directory) => Some(directory.place().to_owned()),
            _ => None,
        }
    }

    /// Whether it is the directory `.tarnfs/`.
    pub fn is_control(&self) -> bool {
        matches!(self.body, Body::Control)
    }

    /// Whether some who may not use this directory of a table must reach what is beneath it.
    pub fn is_passage(&self) -> bool {
        self.table.as_ref().is_some_and(|table| match &self.body {
            Body::Place(_) => table.access().needs_passage(),
            Body::Outboxes => !table.access().outboxes.is_empty(),
            Body::Receipts(directory) => directory.is_top && !table.access().inboxes.is_empty(),
            _ => false,
        })
    }

    pub fn outbox(&self) -> Option<&Outbox> {
        let Body::Outbox(outbox) = &self.body else { return None };
        Some(outbox)
    }

    /// Marks a node whose name may come to mean another, so the kernel must not remember it.
    pub(super) fn passing(self) -> Self {
        Self { lasting: false, ..self }
    }

    /// Nodes with equal keys are one inode. A file whose bytes change gets a new key.
    pub fn key(&self) -> u128 {
        self.key
    }

    pub fn kind(&self) -> NodeKind {
        match self.body {
            Body::File(_) => NodeKind::File,
            Body::Link(_) => NodeKind::Link,
            _ => NodeKind::Directory,
        }
    }

    /// The table that it is in, or is the directory of.
    pub fn table(&self) -> Option<&Arc<OpenTable>> {
        self.table.as_ref()
    }

    /// One with no table is the mirror's.
    pub fn area(&self) -> Option<(Option<Arc<OpenTable>>, InboxArea)> {
        let Body::Area(area) = self.body else { return None };
        Some((self.table.clone(), area))
    }

    /// Whether its bytes, target or listing never change.
    pub fn is_fixed(&self) -> bool {
        matches!(self.body, Body::File(_) | Body::Link(_)) || self.names_are_fixed()
    }

    /// Whether what a name in this directory means, or that it means nothing, never changes.
    pub fn names_are_fixed(&self) -> bool {
        matches!(&self.body, Body::Data(directory) if directory.is_fixed())
    }

    /// Whether its name still means this node after a commit.
    pub fn outlives_commits(&self) -> bool {
        self.lasting
    }

    /// Whether a directory's time may have missed a commit, which [`Node::refresh`] would find.
    /// A table's own directory does not open its table, so that listing a namespace opens none.
    pub fn needs_refresh(&self) -> bool {
        let Some(table) = self.table.as_ref().filter(|_| !self.is_fixed()) else { return false };
        !table.is_fresh() && (!matches!(self.body, Body::Place(_)) || table.last_seen().is_some())
    }

    /// Asks the store for newer commits. A failure is left for a listing or a read to report.
    pub fn refresh(&self) {
        self.table.iter().for_each(|table| drop(table.table()));
    }

    /// [`Node::attributes`], or `None` where they would take merging or rendering.
    pub fn cheap_attributes(&self) -> Result<Option<Attributes>> {
        match &self.body {
            Body::File(file) => self.noting(file.cheap_attributes()),
            _ => self.attributes().map(Some),
        }
    }

    pub fn attributes(&self) -> Result<Attributes> {
        let last_commit = || self.table.as_ref()?.last_seen()?.changed_ms;
        let (size, modified_ms) = match &self.body {
            Body::File(file) => return self.noting(file.attributes()),
            Body::Link(target) => (target.len() as u64, last_commit()),
            Body::Data(directory) => (0, directory.time_ms().or_else(last_commit)),
            _ => (0, last_commit()),
        };
        Ok(Attributes { size, modified_ms: modified_ms.unwrap_or_else(|| *super::STARTED_MS) })
    }

    pub fn open(&self) -> Result<Arc<dyn FileContent>> {
        let Body::File(file) = &self.body else { bail!(Invalid, "not a file") };
        Ok(Arc::new(OpenedNode { node: self.clone(), content: self.noting(file.open())? }))
    }

    pub fn target(&self) -> Option<String> {
        let Body::Link(target) = &self.body else { return None };
        Some(target.clone())
    }

    /// Lets the table's `table.json` show a failure.
    pub(super) fn noting<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.table.iter().for_each(|table| table.note(error)))
    }
}

struct OpenedNode {
    node: Node,
    content: Box<dyn FileContent>,
}

impl FileContent for OpenedNode {
    fn read(&self, offset: u64, len: usize) -> Result<Bytes> {
        self.node.noting(self.content.read(offset, len))
    }
}
