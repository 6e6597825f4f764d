//! Looking up, describing, opening and reading.
//!
//! A lookup holds its directory's lock in the kernel, so it never merges or renders. A file that
//! must be made before its size is known is made by the `getattr` that follows.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use fuser::{
    FileHandle, FileType, FopenFlags, Generation, ReplyAttr, ReplyData, ReplyEntry, ReplyOpen,
};
use nix::errno::Errno;

use super::attributes::{FOREVER, name_life};
use super::inodes::{Inode, Target};
use super::requests::Call;
use super::workers::Class;
use super::{Handle, Server};
use crate::error::Result;
use crate::inbox::{Answer, Fault, Item};
use crate::tree::{Kind, Node};

impl Server {
    pub(super) fn lookup(self: &Arc<Self>, call: Call<ReplyEntry>, name: String) {
        let directory = match &call.inode.target {
            Target::Tree(directory) => directory.clone(),
            Target::Drop(_, Item::File(_)) => return call.reply.error(fuser::Errno::ENOTDIR),
            Target::Drop(inbox, Item::Directory(directory)) => {
                let found = directory.lookup(&name, call.caller);
                let found =
                    found.map(|item| call.inode.child(&name, Target::Drop(inbox.clone(), item)));
                return self.reply_entry(call, found);
            }
        };
        let lane = call.inode.lane_of(Class::Names, &name);
        let find = move |server: &Self, parent: &Arc<Inode>| {
            let find = || -> Result<Option<Inode>> {
                let Some(node) = server.tree.lookup(&directory, &name)? else { return Ok(None) };
                let inode = parent.child(&name, server.target(node)?);
                server.measure_cheaply(&inode)?;
                Ok(Some(inode))
            };
            find().map_err(|error| Fault::Cause(error.context(&name)))
        };
        self.offload(call, lane, find, Self::reply_entry);
    }

    /// Hands `inbox/` and `rejected/` over to the inbox.
    pub(super) fn target(&self, node: Node) -> Result<Target> {
        let Some((table, area)) = node.area() else { return Ok(Target::Tree(node)) };
        let (inbox, item) = self.inboxes.area(table, area)?;
        Ok(Target::Drop(inbox, item))
    }

    /// The file of the tree that an inode stands for, if its attributes are not yet known.
    pub(super) fn unmeasured<'a>(&self, inode: &'a Inode) -> Option<&'a Node> {
        let Target::Tree(node) = &inode.target else { return None };
        let is_known =
            || self.inodes.get(inode.number).is_some_and(|kept| kept.known.get().is_some());
        (node.kind() == Kind::File && !is_known()).then_some(node)
    }

    pub(super) fn measure_cheaply(&self, inode: &Inode) -> Result<()> {
        if let Some(attributes) =
            self.unmeasured(inode).map(Node::cheap_attributes).transpose()?.flatten()
        {
            inode.known.get_or_init(|| attributes);
        }
        Ok(())
    }

    pub(super) fn reply_entry(&self, call: Call<ReplyEntry>, found: Option<Inode>) {
        let access = &self.options.access;
        match (found, &call.inode.target) {
            (Some(inode), _) => {
                let name_life = name_life(&call.inode, &inode.target);
                let (life, attributes) = access.describe(&self.inodes.remember(inode));
                call.reply.entry_with_ttls(&life, &name_life, &attributes, Generation(0));
            }
            // Inode 0 is a failure that the kernel keeps.
            (None, Target::Tree(directory)) if directory.names_are_fixed() => {
                call.reply.entry(
                    &FOREVER,
                    &access.plain(0, FileType::RegularFile, 0, UNIX_EPOCH),
                    Generation(0),
                );
            }
            (None, _) => call.reply.error(fuser::Errno::ENOENT),
        }
    }

    pub(super) fn getattr(self: &Arc<Self>, call: Call<ReplyAttr>) {
        let reply = |server: &Self, call: Call<ReplyAttr>, ()| {
            let (life, attributes) = server.options.access.describe(&call.inode);
            call.reply.attr(&life, &attributes);
        };
        let Some(node) = self.unmeasured(&call.inode).cloned() else {
            return reply(self, call, ());
        };
        let lane = call.inode.lane(Class::Data);
        let measure = move |_: &Self, inode: &Arc<Inode>| {
            let attributes = node.attributes()?;
            inode.known.get_or_init(|| attributes);
            Ok(())
        };
        self.offload(call, lane, measure, reply);
    }

    pub(super) fn open_to_read(self: &Arc<Self>, call: Call<ReplyOpen>) {
        let is_fixed = matches!(&call.inode.target, Target::Tree(node) if node.is_fixed());
        let lane = call.inode.lane(if is_fixed { Class::Data } else { Class::Spool });
        let open = |_: &Self, inode: &Arc<Inode>| -> Answer<Handle> {
            match &inode.target {
                Target::Tree(node) => Ok(Handle::Content(node.open()?)),
                Target::Drop(inbox, Item::File(spool)) => {
                    Ok(Handle::Reader(Arc::new(inbox.open_reader(spool)?)))
                }
                Target::Drop(_, Item::Directory(_)) => Err(Errno::EISDIR.into()),
            }
        };
        let mut flags = FopenFlags::FOPEN_NOFLUSH;
        flags.set(FopenFlags::FOPEN_KEEP_CACHE, is_fixed);
        self.offload(call, lane, open, move |server, call, handle| {
            call.reply.opened(server.keep(handle), flags)
        });
    }

    pub(super) fn read(
        self: &Arc<Self>,
        call: Call<ReplyData>,
        handle: FileHandle,
        offset: u64,
        length: usize,
    ) {
        let handle = self.handle(handle);
        let lane = call.inode.lane(if matches!(handle, Ok(Handle::Content(_))) {
            Class::Data
        } else {
            Class::Spool
        });
        let read = move |_: &Self, _: &Arc<Inode>| -> Answer<bytes::Bytes> {
            match handle? {
                Handle::Content(content) => Ok(content.read(offset, length)?),
                Handle::Reader(reader) => Ok(reader.read(offset, length)?.into()),
                Handle::Writer(writer) => Ok(writer.read(offset, length)?.into()),
                Handle::Listing(_) => Err(Errno::EISDIR.into()),
            }
        };
        self.offload(call, lane, read, |_, call, data| call.reply.data(&data));
    }
}
