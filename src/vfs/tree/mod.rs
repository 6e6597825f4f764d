//! Paths to nodes: the tree that a mount shows, with no FUSE types.
//!
//! A directory's node says where it is, and reads the table afresh at each listing or lookup. A
//! file's node stands for fixed bytes: when a name's content changes, the name gets a new node.

mod control;
mod data;
mod exchange;
mod file;
mod layout;
mod lookup;
mod mirror;
mod node;
mod one_file;
mod reports;
mod stand_in;
mod table;

use std::sync::{Arc, LazyLock};

use bytes::Bytes;

use tarnfs_base::error::{Error, Result, bail};
use tarnfs_view::ViewKind;

pub use control::SURVEY;
pub use file::FileContent;
pub use mirror::{MIRROR_INBOX, MIRROR_REJECTED, sync_directory};
pub use node::{Attributes, InboxArea, Node, NodeKind};
pub use table::{LIST_FORMS, listed_forms};

use self::file::StaticText;
use self::mirror::MirrorNames;
use self::node::Body;
use self::stand_in::StandIn;
use self::table::TableTree;
use crate::vfs::inbox::{Inboxes, Sender};
use crate::warehouse::{OpenTable, Warehouse, WarehouseEntry};

pub const CONTROL: &str = ".tarnfs";
/// The longest `column=value` directory name: the longest name that every kernel's FUSE carries.
/// A longer one would fail a listing, or end it early in silence.
pub const LEVEL_MAX: usize = 1024;

/// The time shown for what has none of its own.
static STARTED_MS: LazyLock<i64> = LazyLock::new(|| chrono::Utc::now().timestamp_millis());

type NodeList = Vec<(String, Node)>;

pub struct Tree {
    warehouse: Arc<Warehouse>,
    inboxes: Arc<Inboxes>,
    kind: ViewKind,
}

impl Tree {
    pub fn new(warehouse: Arc<Warehouse>, inboxes: Arc<Inboxes>, kind: ViewKind) -> Self {
        Self { warehouse, inboxes, kind }
    }

    pub fn root(&self) -> Result<Node> {
        self.find(&[])?;
        Ok(self.place(Vec::new()))
    }

    /// Reads metadata at most, and never merges or renders, except to make an outbox's next file.
    pub fn lookup(&self, parent: &Node, name: &str, asker: &Sender) -> Result<Option<Node>> {
        match &parent.body {
            Body::Control => return Ok(control::lookup(&self.warehouse, name, &asker.user())),
            Body::Synced(it) => return Ok(it.lookup_for(name, asker, self.warehouse.access())),
            _ => {}
        }
        parent.noting(self.resolve(parent, name)).or_else(|error| {
            let stand_in = StandIn::for_name(parent, name, &error).ok_or_else(|| error.clone())?;
            let table = parent.table().map(|table| table.name()).unwrap_or_default();
            self.warehouse.report(&table, &error.context(name));
            Ok(Some(stand_in))
        })
    }

    fn resolve(&self, parent: &Node, name: &str) -> Result<Option<Node>> {
        if matches!(parent.body, Body::Data(_) | Body::Snapshots) {
            StandIn::refuse_own_name(name)?;
        }
        match (&parent.body, &parent.table) {
            (Body::StandIn(stand_in), _) => Ok(stand_in.lookup(name)),
            (Body::Place(path), _) if path.is_empty() && name == CONTROL => {
                Ok(Some(control::directory()))
            }
            (Body::Place(path), _)
                if let Some(names) = self.mirror_names(path)
                    && let Some(node) = names.lookup(name)? =>
            {
                Ok(Some(node))
            }

            (Body::Place(path), _) => match self.warehouse.find(path)? {
                Some(WarehouseEntry::Table(open)) => self.table(&open).lookup(&parent.body, name),
                // The kernel remembers a directory for a while after its table has gone.
                None if !path.is_empty() => Ok(None),
                None | Some(WarehouseEntry::Namespace) => {
                    let path = [path, &[name.to_owned()][..]].concat();
                    Ok(self.warehouse.find(&path)?.map(|_| self.place(path)))
                }
            },
            (Body::Data(directory), _) if directory.is_fixed() => directory.lookup(name),
            (Body::Data(directory), Some(open)) => {
                catching_up(open, data::is_listable(name), || directory.lookup(name))
            }
            (Body::Snapshots, Some(open)) => {
                let is_listable = name.starts_with(|it: char| it.is_ascii_digit());
                catching_up(open, is_listable, || self.table(open).lookup(&parent.body, name))
            }
            (Body::Refs | Body::AsOf | Body::Changes { .. }, Some(open)) => {
                self.table(open).lookup(&parent.body, name)
            }
            (Body::Lookup(directory), Some(open)) => directory.lookup(&self.warehouse, open, name),
            (Body::Receipts(directory), open) => directory.lookup(open.as_ref(), name),
            // Shells and readers also ask for names that no outbox gives.
            (Body::Outbox(_), _) if !name.starts_with('0') => Ok(None),
            (Body::Outboxes | Body::Outbox(_), _) => Ok(self
                .entries(parent)?
                .into_iter()
                .find(|(listed, _)| listed == name)
                .map(|it| it.1)),
            _ => Ok(None),
        }
    }

    /// A directory's entries, all from one snapshot.
    pub fn list(&self, directory: &Node, asker: &Sender) -> Result<NodeList> {
        match directory.body {
            Body::Control => Ok(control::list(&self.warehouse, &asker.user())),
            _ => self.entries(directory),
        }
    }

    fn entries(&self, directory: &Node) -> Result<NodeList> {
        directory.noting(match (&directory.body, &directory.table) {
            (Body::Place(path), _) => {
                let mut entries = match self.find(path)? {
                    WarehouseEntry::Table(open) => self.table(&open).list(&directory.body)?,
                    WarehouseEntry::Namespace => self.namespace(path)?,
                };
                entries.extend(
                    self.mirror_names(path)
                        .map(|names| names.list())
                        .transpose()?
                        .unwrap_or_default(),
                );
                entries.extend(path.is_empty().then(|| (CONTROL.to_owned(), control::directory())));
                Ok(entries)
            }
            (Body::Data(data), _) => data.list(),
            (Body::StandIn(stand_in), _) => Err(stand_in.cause().clone()),
            (Body::Snapshots | Body::Refs | Body::AsOf | Body::Changes { .. }, Some(open)) => {
                self.table(open).list(&directory.body)
            }
            (Body::Lookup(lookup), Some(open)) => Ok(lookup.list(open)),
            (Body::Outboxes, Some(open)) => exchange::outboxes(open),
            (Body::Outbox(outbox), Some(open)) => {
                return exchange::outbox_files(open, outbox, directory.audience());
            }
            (Body::Receipts(receipts), open) => receipts.list(open.as_ref()),
            (Body::Synced(directory), _) => Ok(directory.list()),
            _ => Ok(Vec::new()),
        })
    }

    /// What a directory whose listing failed shows to readers that ignore the failure.
    pub fn stand_in_entries(&self, directory: &Node, failure: &Error) -> Option<NodeList> {
        StandIn::for_directory(directory, failure).map(|stand_in| stand_in.entries())
    }

    fn find(&self, path: &[String]) -> Result<WarehouseEntry> {
        match self.warehouse.find(path)? {
            Some(found) => Ok(found),
            // On an object store, an empty warehouse has no directory.
            None if path.is_empty() => Ok(WarehouseEntry::Namespace),
            None => bail!(NotFound, "{} is no longer in the warehouse", path.join("/")),
        }
    }

    fn namespace(&self, path: &[String]) -> Result<NodeList> {
        let names = self
            .warehouse
            .list(path)?
            .into_iter()
            .filter(|name| is_file_name(name) && name != CONTROL);
        Ok(names.map(|name| (name.clone(), self.place([path, &[name]].concat()))).collect())
    }

    /// What a directory shows of the mount's mirror. Only the root shows anything.
    fn mirror_names(&self, path: &[String]) -> Option<MirrorNames<'_>> {
        let mirror = self.inboxes.mirror().filter(|_| path.is_empty())?;
        Some(MirrorNames { mirror, state: self.inboxes.state() })
    }

    fn place(&self, path: Vec<String>) -> Node {
        let table = self.warehouse.known_table(&path);
        Node::new(table.as_ref(), ("place", path.clone()), Body::Place(path.into()))
    }

    fn table<'a>(&'a self, open: &'a Arc<OpenTable>) -> TableTree<'a> {
        TableTree { warehouse: &self.warehouse, state: self.inboxes.state(), open, kind: self.kind }
    }
}

fn text_node(table: Option<&Arc<OpenTable>>, text: impl Into<Bytes>) -> Node {
    let bytes = text.into();
    Node::new(
        table,
        bytes.clone(),
        Body::File(Arc::new(StaticText { bytes, modified_ms: *STARTED_MS })),
    )
}

/// A catalog can hold names that a directory cannot.
fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0'])
}

/// Another mount may have listed a name from a commit that this one has not yet seen.
fn catching_up(
    open: &OpenTable,
    is_listable: bool,
    lookup: impl Fn() -> Result<Option<Node>>,
) -> Result<Option<Node>> {
    let Some(seen) = is_listable.then(|| open.table()).transpose()? else { return lookup() };
    match lookup()? {
        None if open.has_moved_from(&seen)? => lookup(),
        found => Ok(found),
    }
}
