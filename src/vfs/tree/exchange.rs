//! `outbox/` and `receipts/`, which are for those who may use the inbox, or for a group of their own.

use std::sync::Arc;

use bytes::Bytes;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_input::InboxSettings;
use tarnfs_table::ListedFile;

use super::file::{FileContent, StaticText, TreeFile};
use super::node::{Body, Node};
use super::{Attributes, NodeList};
use crate::outbox::{Outbox, OutboxSettings};
use crate::vfs::inbox::{ReceiptEntry, Receipts};
use crate::warehouse::{Audience, OpenTable};

/// A file in a remote store is fetched in blocks of this size, and not in the kernel's small reads.
const BLOCK_BYTES: u64 = 4 << 20;

pub fn outboxes(table: &Arc<OpenTable>) -> Result<NodeList> {
    let node = |name: String| {
        let body = Body::Outbox(Outbox::new(table, &name));
        let audience = table.access().of_outbox(&name);
        (name.clone(), Node::new(Some(table), ("outbox", name), body).only_for(audience).passing())
    };
    Ok(OutboxSettings::names(&table.table()?.description().properties)
        .into_iter()
        .map(node)
        .collect())
}

pub fn outbox_files(
    table: &Arc<OpenTable>,
    outbox: &Outbox,
    audience: Audience,
) -> Result<NodeList> {
    let node = |(listed, location): (ListedFile, Location)| {
        let (name, env, up_to) =
            (listed.name.clone(), table.env().clone(), listed.up_to.id.clone());
        let body = Body::File(Arc::new(OutboxFile { env, listed, location: location.clone() }));
        let node = Node::new(Some(table), location, body).in_snapshot(Some(&up_to));
        (name, node.only_for(audience).passing())
    };
    Ok(outbox.listed()?.into_iter().map(node).collect())
}

#[derive(Clone)]
struct OutboxFile {
    env: Arc<Env>,
    listed: ListedFile,
    location: Location,
}

impl TreeFile for OutboxFile {
    fn cheap_attributes(&self) -> Result<Option<Attributes>> {
        self.attributes().map(Some)
    }

    fn attributes(&self) -> Result<Attributes> {
        Ok(Attributes { size: self.listed.bytes, modified_ms: self.listed.up_to.time_ms })
    }

    fn open(&self) -> Result<Box<dyn FileContent>> {
        Ok(Box::new(self.clone()))
    }
}

impl FileContent for OutboxFile {
    fn read(&self, offset: u64, len: usize) -> Result<Bytes> {
        let (size, Env { store, cache, .. }) = (self.listed.bytes, &*self.env);
        let (mut at, end, mut read) =
            (offset, size.min(offset.saturating_add(len as u64)), Vec::new());
        while at < end {
            let start = at - at % BLOCK_BYTES;
            let (block, until) =
                (start..size.min(start + BLOCK_BYTES), end.min(start + BLOCK_BYTES));
            read.extend(match self.location.local() {
                Some(_) => store.get_range(&self.location, at..until)?,
                None => {
                    let (key, part) = (
                        format!("{} {start}", self.location),
                        (at - start) as usize..(until - start) as usize,
                    );
                    cache.block_part(&key, part, || store.get_range(&self.location, block))?
                }
            });
            at = until;
        }
        Ok(read.into())
    }
}

/// A directory of receipts. The one at the top has one for each named inbox from the start.
#[derive(Clone)]
pub struct ReceiptDirectory {
    pub receipts: Receipts,
    pub is_top: bool,
    pub audience: Audience,
}

impl ReceiptDirectory {
    /// The mirror's receipts are of no table.
    pub fn list(&self, table: Option<&Arc<OpenTable>>) -> Result<NodeList> {
        let mut names = self.inboxes(table);
        names.extend(self.receipts.names()?);
        let entry =
            |name: String| self.lookup(table, &name).transpose().map(|node| Ok((name, node?)));
        names.into_iter().filter_map(entry).collect()
    }

    pub fn lookup(&self, table: Option<&Arc<OpenTable>>, name: &str) -> Result<Option<Node>> {
        let standing = || self.inboxes(table).contains(name).then_some(ReceiptEntry::Directory);
        let audience =
            table.filter(|_| self.is_top).map_or(self.audience, |it| it.access().of_inbox(name));
        let node = |entry| match entry {
            ReceiptEntry::Directory => {
                let receipts = self.receipts.within(name);
                Node::new(
                    table,
                    receipts.clone(),
                    Body::Receipts(Self { receipts, is_top: false, audience }),
                )
            }
            ReceiptEntry::File { bytes, modified_ms } => {
                let text = StaticText { bytes: bytes.into(), modified_ms };
                Node::new(table, ("receipt", text.bytes.clone()), Body::File(Arc::new(text)))
            }
        };
        Ok(self
            .receipts
            .entry(name)?
            .or_else(standing)
            .map(|entry| node(entry).only_for(audience).passing()))
    }

    fn inboxes(&self, table: Option<&Arc<OpenTable>>) -> std::collections::BTreeSet<String> {
        let Some(table) = table.filter(|_| self.is_top) else { return Default::default() };
        let version = table.known_version();
        let named =
            version.iter().flat_map(|it| InboxSettings::names(&it.description().properties));
        named.chain(table.access().inboxes.keys().cloned()).collect()
    }
}
