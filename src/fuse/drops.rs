//! The requests that write. Only `inbox/` and `rejected/` take them, but for removing an outbox's file.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    FileHandle, FopenFlags, Generation, RenameFlags, ReplyAttr, ReplyCreate, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyWrite,
};
use nix::errno::Errno;

use super::inodes::{Inode, InodeTarget};
use super::open_drop::OpenDrop;
use super::requests::FuseCall;
use super::workers::RequestClass;
use super::{Handle, Server};
use crate::outbox::Outbox;
use crate::vfs::inbox::{IfExists, Inbox, InboxDirectory, InboxResult, Item};
use crate::warehouse::AuditEvent;

/// Writes go past the page cache: each arrives as it is made, with its writer's identity, and a
/// failure is reported to that call.
const WRITER_FLAGS: FopenFlags = FopenFlags::FOPEN_DIRECT_IO;
/// Up to this size, a write takes less time than handing it to a worker would.
const INLINE_WRITE_BYTES: usize = 64 << 10;

impl Inode {
    fn drop_item(&self) -> InboxResult<(&Arc<Inbox>, &Item)> {
        match &self.target {
            InodeTarget::Drop(inbox, item) => Ok((inbox, item)),
            InodeTarget::Tree(_) => Err(Errno::EROFS.into()),
        }
    }

    fn outbox(&self) -> Option<&Outbox> {
        let InodeTarget::Tree(node) = &self.target else { return None };
        node.outbox()
    }

    fn drop_directory(&self) -> InboxResult<(&Arc<Inbox>, &Arc<InboxDirectory>)> {
        match self.drop_item()? {
            (inbox, Item::Directory(directory)) => Ok((inbox, directory)),
            (_, Item::File(_)) => Err(Errno::ENOTDIR.into()),
        }
    }

    /// The errno for a link or a special file, which nothing in the mount can be.
    pub(super) fn refusal(&self) -> fuser::Errno {
        if self.drop_item().is_ok() { fuser::Errno::EPERM } else { fuser::Errno::EROFS }
    }
}

/// May read the table, and so is kept apart from the opening itself, which no signal may cut short.
fn admit(server: &Server, inode: &Arc<Inode>) -> InboxResult<()> {
    let (inbox, item) = inode.drop_item()?;
    server.open_drops.check_room()?;
    Ok(inbox.admit(item)?)
}

fn if_exists(flags: i32) -> IfExists {
    match (flags & libc::O_EXCL, flags & libc::O_TRUNC) {
        (0, 0) => IfExists::Keep,
        (0, _) => IfExists::Truncate,
        _ => IfExists::Fail,
    }
}

impl Server {
    pub(super) fn create(self: &Arc<Self>, call: FuseCall<ReplyCreate>, name: String, flags: i32) {
        let lane = call.inode.lane(RequestClass::Admission);
        self.offload(call, lane, admit, move |server, call, ()| {
            let parent = call.inode.clone();
            let create = |(inbox, directory): (&Arc<Inbox>, _)| {
                let upload =
                    inbox.create(directory, &name, if_exists(flags), call.caller.sender())?;
                Ok((inbox.clone(), server.open_drops.add(upload, flags, call.caller)))
            };
            let created = parent.drop_directory().and_then(create);
            server.answer(call, created, |reply, (inbox, writer)| {
                let (attributes, target) = (
                    server.options.access.of_drop(&inbox, &writer.item()),
                    InodeTarget::Drop(inbox, writer.item()),
                );
                server
                    .inodes
                    .repoint(&server.inodes.remember(parent.child(&name, target.clone())), target);
                let handle = server.keep(Handle::Writer(writer));
                reply.created(&Duration::ZERO, &attributes, Generation(0), handle, WRITER_FLAGS);
            });
        });
    }

    pub(super) fn open_to_write(self: &Arc<Self>, call: FuseCall<ReplyOpen>, flags: i32) {
        let (lane, caller) = (call.inode.lane(RequestClass::Admission), call.caller);
        let admit = move |server: &Self, inode: &Arc<Inode>| {
            admit(server, inode)?;
            // A kept file can be read through this descriptor too.
            if flags & libc::O_ACCMODE == libc::O_RDWR {
                server.audit(AuditEvent::Open, caller, (inode, None), None)?;
            }
            Ok(())
        };
        self.offload(call, lane, admit, move |server, call, ()| {
            let inode = call.inode.clone();
            let opened = inode.drop_item().and_then(|(inbox, item)| match item {
                Item::File(file) => {
                    let upload = inbox.open(file, if_exists(flags), call.caller.sender())?;
                    Ok((inbox.clone(), server.open_drops.add(upload, flags, call.caller)))
                }
                Item::Directory(_) => Err(Errno::EISDIR.into()),
            });
            server.answer(call, opened, |reply, (inbox, writer)| {
                server.inodes.repoint(&inode, InodeTarget::Drop(inbox, writer.item()));
                reply.opened(server.keep(Handle::Writer(writer)), WRITER_FLAGS);
            });
        });
    }

    fn writer(&self, handle: FileHandle) -> Option<Arc<OpenDrop>> {
        match self.handle(handle) {
            Ok(Handle::Writer(writer)) => Some(writer),
            _ => None,
        }
    }

    /// `table` identifies the caller's descriptor table.
    pub(super) fn write(
        self: &Arc<Self>,
        call: FuseCall<ReplyWrite>,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        table: Option<u64>,
    ) {
        let Some(writer) = self.writer(handle) else {
            return call.reply.error(fuser::Errno::EBADF);
        };
        let (caller, length) = (call.caller, data.len() as u32);
        if data.len() <= INLINE_WRITE_BYTES && writer.upload.is_ready() {
            return self.answer(call, writer.write(offset, data, caller, table), |reply, ()| {
                reply.written(length)
            });
        }
        let (lane, data) = (call.inode.lane(RequestClass::State), data.to_vec());
        self.offload(
            call,
            lane,
            move |_, _| writer.write(offset, &data, caller, table),
            move |_, call, ()| call.reply.written(length),
        );
    }

    pub(super) fn flush(
        self: &Arc<Self>,
        call: FuseCall<ReplyEmpty>,
        handle: FileHandle,
        table: u64,
    ) {
        let Some(writer) = self.writer(handle) else { return call.reply.ok() };
        let Some(close) = writer.note_close(call.caller, table) else { return call.reply.ok() };
        let server = self.clone();
        self.change(call, RequestClass::Commit, move |_| server.open_drops.close(&writer, close));
    }

    pub(super) fn release(self: &Arc<Self>, inode: Arc<Inode>, writer: &Arc<OpenDrop>) {
        let (server, Some(rest)) = (self.clone(), self.open_drops.release(writer)) else { return };
        self.workers.run(inode.lane(RequestClass::Commit), move || {
            if let Err(fault) = inode.run(rest) {
                server.explain(&inode, fault);
            }
        });
    }

    pub(super) fn fsync(self: &Arc<Self>, call: FuseCall<ReplyEmpty>, handle: FileHandle) {
        self.open_drops.note_sync(call.inode.number);
        match self.handle(handle) {
            Ok(Handle::Writer(writer)) => {
                self.change(call, RequestClass::State, move |_| writer.upload.sync())
            }
            Ok(Handle::Reader(reader)) => {
                self.change(call, RequestClass::State, move |_| reader.sync())
            }
            _ => call.reply.ok(),
        }
    }

    pub(super) fn setattr(
        self: &Arc<Self>,
        call: FuseCall<ReplyAttr>,
        handle: Option<FileHandle>,
        size: Option<u64>,
        modified: Option<SystemTime>,
    ) {
        // The inode may by now stand for a later drop than the handle's.
        let written = handle.and_then(|handle| self.writer(handle)).map(|writer| writer.item());
        let lane = call.inode.lane(RequestClass::State);
        let set = move |server: &Self, inode: &Arc<Inode>| {
            let (inbox, named) = inode.drop_item()?;
            let item = written.as_ref().unwrap_or(named);
            if let (Item::File(file), Some(size)) = (item, size) {
                inbox.truncate(file, size)?;
            }
            modified.into_iter().for_each(|time| item.set_modified(time));
            Ok(server.options.access.of_drop(inbox, item))
        };
        self.offload(call, lane, set, |_, call, attributes| {
            call.reply.attr(&Duration::ZERO, &attributes)
        });
    }

    pub(super) fn mkdir(self: &Arc<Self>, call: FuseCall<ReplyEntry>, name: String) {
        let (lane, caller) = (call.inode.lane(RequestClass::State), call.caller);
        let make = move |_: &Self, inode: &Arc<Inode>| {
            let (inbox, parent) = inode.drop_directory()?;
            Ok(Some(inode.child(
                &name,
                InodeTarget::Drop(
                    inbox.clone(),
                    inbox.make_directory(parent, &name, &caller.asker())?,
                ),
            )))
        };
        self.offload(call, lane, make, Self::reply_entry);
    }

    pub(super) fn remove(self: &Arc<Self>, call: FuseCall<ReplyEmpty>, name: String) {
        let class =
            if call.inode.outbox().is_some() { RequestClass::Commit } else { RequestClass::State };
        let (server, caller) = (self.clone(), call.caller);
        self.change(call, class, move |inode| {
            if let Some(outbox) = inode.outbox() {
                let was_listed = outbox.acknowledge(&name, |file| {
                    let event = AuditEvent::Acknowledgement;
                    server.audit(event, caller, (inode, Some(&name)), Some(&file.up_to.id))
                })?;
                return if was_listed { Ok(()) } else { Err(Errno::ENOENT.into()) };
            }
            let (inbox, parent) = inode.drop_directory()?;
            inbox.remove(parent, &name, &caller.asker())
        });
    }

    pub(super) fn rename(
        self: &Arc<Self>,
        call: FuseCall<ReplyEmpty>,
        name: String,
        to: (Arc<Inode>, String),
        flags: RenameFlags,
    ) {
        let (server, caller) = (self.clone(), call.caller);
        self.change(call, RequestClass::Commit, move |inode| {
            // `mv` then copies the file, and removes it once that has succeeded.
            if inode.outbox().is_some() {
                return Err(Errno::EXDEV.into());
            }
            let ((inbox, source), (other, target)) =
                (inode.drop_directory()?, to.0.drop_directory()?);
            if !flags.difference(RenameFlags::RENAME_NOREPLACE).is_empty() {
                return Err(Errno::EINVAL.into());
            }
            // `mv` then copies, which is a drop like any other.
            if !Arc::ptr_eq(inbox, other) {
                return Err(Errno::EXDEV.into());
            }
            let sender = caller.sender();
            if let Some(item) = source.lookup(&name, &sender) {
                server.open_drops.finish_for_rename(&item)?;
            }
            inbox.rename((source, &name), (target, &to.1), flags.is_empty(), sender)
        });
    }

    fn change(
        self: &Arc<Self>,
        call: FuseCall<ReplyEmpty>,
        class: RequestClass,
        work: impl FnOnce(&Inode) -> InboxResult<()> + Send + 'static,
    ) {
        let lane = call.inode.lane(class);
        self.offload(call, lane, |_, inode| work(inode), |_, call, ()| call.reply.ok());
    }
}
