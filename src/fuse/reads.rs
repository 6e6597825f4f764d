//! Looking up, describing, opening and reading.
//!
//! A lookup holds its directory's lock in the kernel, so it never merges or renders. A file that
//! must be made before its size is known is made by the `getattr` that follows.
//!
//! Many readers skip a file whose `stat` fails, and give too few rows. So a file that cannot be
//! measured is described all the same, and its failure comes from `open`.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, UNIX_EPOCH};

use fuser::{
    FileHandle, FileType, FopenFlags, Generation, ReplyAttr, ReplyData, ReplyEntry, ReplyOpen,
};
use nix::errno::Errno;

use tarnfs_base::error::{Error, Result, contain_panic};

use super::attributes::{BRIEF, FOREVER, name_life};
use super::inodes::{Inode, InodeTarget};
use super::requests::FuseCall;
use super::workers::RequestClass;
use super::{Handle, Server};
use crate::vfs::inbox::{InboxError, InboxResult, Item};
use crate::vfs::tree::{Node, NodeKind};
use crate::warehouse::AuditEvent;

/// How long a directory's `stat` waits for its table to be refreshed. Every path into the table
/// passes through that `stat`, and must not hang with a store that has stalled.
const REFRESH_WAIT: Duration = Duration::from_millis(500);

impl Server {
    pub(super) fn lookup(self: &Arc<Self>, call: FuseCall<ReplyEntry>, name: String) {
        let directory = match &call.inode.target {
            InodeTarget::Tree(directory) => directory.clone(),
            InodeTarget::Drop(_, Item::File(_)) => return call.reply.error(fuser::Errno::ENOTDIR),
            InodeTarget::Drop(inbox, Item::Directory(directory)) => {
                inbox.follow_settings();
                let found = inbox.find(directory, &name, &call.caller.asker());
                let found = found
                    .map(|item| call.inode.child(&name, InodeTarget::Drop(inbox.clone(), item)));
                return self.reply_entry(call, found);
            }
        };
        let (lane, asker) = (call.inode.lane_of(RequestClass::Names, &name), call.caller.asker());
        let find = move |server: &Self, parent: &Arc<Inode>| {
            let cause = |error: Error| InboxError::Cause(error.context(&name));
            let found = server.tree.lookup(&directory, &name, &asker).map_err(cause)?;
            let Some(node) = found else { return Ok(None) };
            server.options.access.check_passage(&directory, &node, &asker)?;
            let inode = parent.child(&name, server.target(node).map_err(cause)?);
            server.measure_cheaply(&inode);
            Ok(Some(inode))
        };
        self.offload(call, lane, find, Self::reply_entry);
    }

    /// Hands `inbox/` and `rejected/` over to the inbox.
    pub(super) fn target(&self, node: Node) -> Result<InodeTarget> {
        let Some((table, area)) = node.area() else { return Ok(InodeTarget::Tree(node)) };
        let (inbox, item) = self.inboxes.area(table, area)?;
        Ok(InodeTarget::Drop(inbox, item))
    }

    /// The file of the tree that an inode stands for, if its attributes are not yet known.
    pub(super) fn unmeasured<'a>(&self, inode: &'a Inode) -> Option<&'a Node> {
        let InodeTarget::Tree(node) = &inode.target else { return None };
        let is_known =
            || self.inodes.get(inode.number).is_some_and(|kept| kept.known.get().is_some());
        (node.kind() == NodeKind::File && !is_known()).then_some(node)
    }

    /// A failure is left for the `getattr` that follows to meet again and report.
    pub(super) fn measure_cheaply(&self, inode: &Inode) {
        if let Some(Ok(Some(attributes))) = self.unmeasured(inode).map(Node::cheap_attributes) {
            inode.known.get_or_init(|| attributes);
        }
    }

    pub(super) fn reply_entry(&self, call: FuseCall<ReplyEntry>, found: Option<Inode>) {
        let access = &self.options.access;
        match (found, &call.inode.target) {
            (Some(inode), _) => {
                let name_life = name_life(&call.inode, &inode.target);
                let (life, attributes) = access.describe(&self.inodes.remember(inode));
                call.reply.entry_with_ttls(&life, &name_life, &attributes, Generation(0));
            }
            // Inode 0 is a failure that the kernel keeps.
            (None, InodeTarget::Tree(directory)) if directory.names_are_fixed() => {
                call.reply.entry(
                    &FOREVER,
                    &access.plain(0, FileType::RegularFile, 0, UNIX_EPOCH),
                    Generation(0),
                );
            }
            (None, _) => call.reply.error(fuser::Errno::ENOENT),
        }
    }

    pub(super) fn getattr(self: &Arc<Self>, call: FuseCall<ReplyAttr>) {
        if let InodeTarget::Tree(directory) = &call.inode.target
            && directory.needs_refresh()
        {
            let directory = directory.clone();
            return self.refresh_and_describe(call, directory);
        }
        let reply = |server: &Self, call: FuseCall<ReplyAttr>, ()| {
            let (life, attributes) = server.options.access.describe(&call.inode);
            call.reply.attr(&life, &attributes);
        };
        let Some(node) = self.unmeasured(&call.inode).cloned() else {
            return reply(self, call, ());
        };
        let lane = call.inode.lane(RequestClass::Data);
        let measure = move |server: &Self, inode: &Arc<Inode>| {
            match contain_panic(|| node.attributes()) {
                Ok(attributes) => _ = inode.known.set(attributes),
                Err(error) => server.warehouse.report(&inode.subject(), &error),
            }
            Ok(())
        };
        self.offload(call, lane, measure, reply);
    }

    fn refresh_and_describe(self: &Arc<Self>, call: FuseCall<ReplyAttr>, directory: Node) {
        let (done, finished) = mpsc::channel();
        self.workers.run(call.inode.lane(RequestClass::Names), move || {
            directory.refresh();
            done.send(()).ok();
        });
        // The wait takes a lane of its own, because a stalled table's lane may be full.
        let (lane, deadline) =
            ((RequestClass::Names, call.inode.number), Instant::now() + REFRESH_WAIT);
        let wait = move |_: &Self, _: &Arc<Inode>| {
            Ok(finished.recv_timeout(deadline.saturating_duration_since(Instant::now())))
        };
        self.offload(call, lane, wait, |server, call, _| {
            call.reply.attr(&BRIEF, &server.options.access.describe(&call.inode).1);
        });
    }

    pub(super) fn open_to_read(self: &Arc<Self>, call: FuseCall<ReplyOpen>) {
        let is_fixed = matches!(&call.inode.target, InodeTarget::Tree(node) if node.is_fixed());
        let lane = call.inode.lane(if is_fixed { RequestClass::Data } else { RequestClass::State });
        let open = |inode: &Arc<Inode>| -> InboxResult<Handle> {
            match &inode.target {
                InodeTarget::Tree(node) => {
                    let content = node.open()?;
                    // An open file must have its true size, even if every `stat` so far has failed.
                    if inode.known.get().is_none() {
                        inode.known.set(node.attributes()?).ok();
                    }
                    Ok(Handle::Content(content))
                }
                InodeTarget::Drop(inbox, Item::File(file)) => {
                    Ok(Handle::Reader(Arc::new(inbox.open_reader(file)?)))
                }
                InodeTarget::Drop(_, Item::Directory(_)) => Err(Errno::EISDIR.into()),
            }
        };
        // Every open comes here, even of a file whose bytes the kernel has cached.
        let caller = call.caller;
        let open = move |server: &Self, inode: &Arc<Inode>| {
            let (opened, snapshot) = (open(inode), inode.snapshot.lock().clone());
            let event = if opened.is_ok() { AuditEvent::Open } else { AuditEvent::Refusal };
            // `.tarnfs/` must be able to say that the log cannot be written.
            if !inode.is_control() {
                server.audit(event, caller, (inode, None), snapshot.as_deref())?;
            }
            opened
        };
        let mut flags = FopenFlags::FOPEN_NOFLUSH;
        flags.set(FopenFlags::FOPEN_KEEP_CACHE, is_fixed);
        self.offload(call, lane, open, move |server, call, handle| {
            call.reply.opened(server.keep(handle), flags)
        });
    }

    pub(super) fn read(
        self: &Arc<Self>,
        call: FuseCall<ReplyData>,
        handle: FileHandle,
        offset: u64,
        length: usize,
    ) {
        let handle = self.handle(handle);
        let lane = call.inode.lane(if matches!(handle, Ok(Handle::Content(_))) {
            RequestClass::Data
        } else {
            RequestClass::State
        });
        let read = move |_: &Self, _: &Arc<Inode>| -> InboxResult<bytes::Bytes> {
            match handle? {
                Handle::Content(content) => Ok(content.read(offset, length)?),
                Handle::Reader(reader) => Ok(reader.read(offset, length)?.into()),
                Handle::Writer(writer) => Ok(writer.upload.read(offset, length)?.into()),
                Handle::Listing(_) => Err(Errno::EISDIR.into()),
            }
        };
        self.offload(call, lane, read, |_, call, data| call.reply.data(&data));
    }
}
