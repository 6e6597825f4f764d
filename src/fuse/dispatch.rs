//! fuser's callbacks, each of which unpacks a request and passes it on without waiting.

use std::ffi::OsStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, INodeNo, InitFlags, IoctlFlags, KernelConfig,
    LockOwner, OpenAccMode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs,
    ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::inodes::InodeTarget;
use super::mountpoint::STOP;
use super::requests::{FuseCall, FuseReply, caller};
use super::workers::RequestClass;
use super::{Handle, Server};
use crate::vfs::inbox::NAME_MAX;
use crate::vfs::tree::LEVEL_MAX;

/// New kernels read ahead by twice this, and views leave gaps of 256 KiB between columns.
const MAX_REQUEST_BYTES: u32 = 128 << 10;
/// Read-ahead and releases count against this, so a stalled table must not be able to reach it.
const MAX_BACKGROUND: u16 = 8192;
const STATFS_BLOCK_BYTES: u32 = 4096;

pub struct Dispatcher(pub(super) Arc<Server>);

impl Dispatcher {
    fn with<R: FuseReply>(
        &self,
        request: &Request,
        number: INodeNo,
        reply: R,
        serve: impl FnOnce(&Arc<Server>, FuseCall<R>),
    ) {
        let Some(inode) = self.0.inodes.get(number.0) else { return reply.fail(Errno::ESTALE) };
        let call = FuseCall {
            id: request.request_id(),
            caller: caller(request),
            inode,
            name: None,
            reply,
        };
        // A reply that a panic drops goes out as EIO.
        drop(catch_unwind(AssertUnwindSafe(|| serve(&self.0, call))));
    }

    /// The same, for a request about a name in a directory. No table has a name that is not UTF-8.
    fn with_name<R: FuseReply>(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        reply: R,
        serve: impl FnOnce(&Arc<Server>, FuseCall<R>, String),
    ) {
        let is_level = || {
            name.len() <= LEVEL_MAX
                && name.as_encoded_bytes().contains(&b'=')
                && self
                    .0
                    .inodes
                    .get(parent.0)
                    .is_some_and(|it| matches!(it.target, InodeTarget::Tree(_)))
        };
        match name.to_str() {
            _ if name.len() > NAME_MAX && !is_level() => reply.fail(Errno::ENAMETOOLONG),
            None => reply.fail(Errno::EILSEQ),
            Some(name) => self.with(request, parent, reply, |server, call| {
                serve(server, FuseCall { name: Some(name.to_owned()), ..call }, name.to_owned())
            }),
        }
    }

    fn refuse(&self, request: &Request, parent: INodeNo, reply: ReplyEntry) {
        self.with(request, parent, reply, |_, call| call.reply.error(call.inode.refusal()));
    }
}

// `getxattr` and `setxattr` are left to answer ENOSYS. The kernel then tells callers that there
// are none, and stops asking before every write.
impl Filesystem for Dispatcher {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_READDIRPLUS_AUTO
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HAS_IOCTL_DIR;
        // Each is within what fuser and this kernel accept.
        config.add_capabilities(wanted & config.capabilities()).ok();
        config.set_max_write(MAX_REQUEST_BYTES).ok();
        config.set_max_background(MAX_BACKGROUND).ok();
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        self.0.pending.interrupt(id)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.with_name(request, (parent, name), reply, Server::lookup);
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.0.inodes.forget(inode.0, lookups);
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.with(request, inode, reply, Server::getattr);
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        self.with(request, inode, reply, |_, call| match &call.inode.target {
            InodeTarget::Tree(node) if let Some(target) = node.target() => {
                call.reply.data(target.as_bytes())
            }
            _ => call.reply.error(Errno::EINVAL),
        });
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        self.with(request, inode, reply, |server, call| {
            if flags.acc_mode() == OpenAccMode::O_RDONLY && flags.0 & libc::O_TRUNC == 0 {
                server.open_to_read(call);
            } else {
                server.open_to_write(call, flags.0);
            }
        });
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.with(request, inode, reply, |server, call| {
            server.read(call, handle, offset, size as usize)
        });
    }

    fn opendir(&self, request: &Request, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.with(request, inode, reply, Server::opendir);
    }

    fn readdir(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        self.with(request, inode, reply, |server, call| server.readdir(call, handle, offset));
    }

    fn readdirplus(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.with(request, inode, reply, |server, call| server.readdirplus(call, handle, offset));
    }

    fn releasedir(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        flags: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.release(request, inode, handle, flags, None, false, reply);
    }

    fn release(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let handle = self.0.handles.lock().remove(&handle.0);
        self.with(request, inode, reply, |server, call| {
            if let Some(Handle::Writer(writer)) = &handle {
                server.release(call.inode.clone(), writer);
            }
            call.reply.ok();
            // The last close of a removed file frees its blocks, which can take seconds. It may be a
            // committed drop, or a file that has left the cache.
            if let Some(handle) = handle.filter(|it| !matches!(it, Handle::Listing(_))) {
                server.workers.run(call.inode.lane(RequestClass::State), move || drop(handle));
            }
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.with_name(request, (parent, name), reply, |server, call, name| {
            server.create(call, name, flags)
        });
    }

    fn write(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let table = owner.map(|owner| owner.0);
        self.with(request, inode, reply, |server, call| {
            server.write(call, handle, offset, data, table)
        });
    }

    fn flush(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        self.with(request, inode, reply, |server, call| server.flush(call, handle, owner.0));
    }

    fn fsync(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.with(request, inode, reply, |server, call| server.fsync(call, handle));
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        _accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let modified = modified.map(|time| match time {
            TimeOrNow::SpecificTime(time) => time,
            TimeOrNow::Now => SystemTime::now(),
        });
        self.with(request, inode, reply, |server, call| {
            server.setattr(call, handle, size, modified)
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.with_name(request, (parent, name), reply, Server::mkdir);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.with_name(request, (parent, name), reply, Server::remove);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.with_name(request, (parent, name), reply, Server::remove);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        self.with_name(request, (new_parent, new_name), reply, |_, to, new_name| {
            self.with_name(request, (parent, name), to.reply, |server, call, name| {
                server.rename(call, name, (to.inode, new_name), flags);
            });
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.refuse(request, parent, reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        _: &OsStr,
        _: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.refuse(request, parent, reply);
    }

    fn link(&self, request: &Request, _: INodeNo, parent: INodeNo, _: &OsStr, reply: ReplyEntry) {
        self.refuse(request, parent, reply);
    }

    fn listxattr(&self, _: &Request, _: INodeNo, room: u32, reply: ReplyXattr) {
        if room == 0 { reply.size(0) } else { reply.data(&[]) }
    }

    /// The mount's size is the room for drops, which is what a copying tool wants to know.
    fn statfs(&self, request: &Request, inode: INodeNo, reply: ReplyStatfs) {
        self.with(request, inode, reply, |server, call| {
            let (total, free) = server.inboxes.state().space();
            let [total, free] = [total, free].map(|bytes| bytes / u64::from(STATFS_BLOCK_BYTES));
            call.reply.statfs(
                total,
                free,
                free,
                total,
                free,
                STATFS_BLOCK_BYTES,
                NAME_MAX as u32,
                STATFS_BLOCK_BYTES,
            );
        });
    }

    /// A request to stop is never answered, so it returns when the daemon has exited.
    fn ioctl(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        let (server, caller) = (&self.0, caller(request));
        if command != STOP || inode != INodeNo::ROOT {
            return reply.error(Errno::ENOTTY);
        }
        if ![0, server.options.access.uid].contains(&caller.uid) {
            return reply.error(Errno::EPERM);
        }
        server.pending.add(request.request_id(), caller, RequestClass::Names, reply);
        (server.options.on_stop)();
    }
}
