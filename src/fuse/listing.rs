//! Listings. Each is taken whole when its directory is opened or rewound, so an offset means the
//! same entry however the reader seeks and whatever is committed meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fuser::{
    FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyDirectory, ReplyDirectoryPlus,
    ReplyOpen,
};
use nix::errno::Errno;

use super::attributes::name_life;
use super::inodes::{Inode, InodeTarget};
use super::process::Caller;
use super::requests::{FuseCall, FuseReply};
use super::workers::{QueueId, RequestClass};
use super::{Handle, Server};
use crate::vfs::inbox::{InboxResult, Item};

/// The size of `fuse_direntplus` in the kernel's ABI, before its name.
const PLUS_ENTRY_BYTES: usize = 152;
const DOTS: [&str; 2] = [".", ".."];

pub struct OpenDirectory {
    /// They start with [`DOTS`].
    entries: Vec<(String, InodeTarget)>,
    /// Set where the entries are only stand-ins. It follows the last of them, so a reader that
    /// checks for errors gets it, and one that does not gets a file that fails to open.
    failure: Option<fuser::Errno>,
    is_started: AtomicBool,
}

impl OpenDirectory {
    /// The entries from an offset on, each with the offset of the next.
    fn from(&self, offset: u64) -> impl Iterator<Item = (u64, &(String, InodeTarget))> {
        (offset.saturating_add(1)..).zip(self.entries.get(offset as usize..).unwrap_or_default())
    }
}

impl Server {
    pub(super) fn opendir(self: &Arc<Self>, call: FuseCall<ReplyOpen>) {
        let (lane, caller) = (lane(&call.inode), call.caller);
        self.offload(
            call,
            lane,
            move |server, inode| server.list(inode, caller),
            |server, call, listing| {
                call.reply
                    .opened(server.keep(Handle::Listing(Arc::new(listing))), FopenFlags::empty());
            },
        );
    }

    fn list(&self, inode: &Inode, caller: Caller) -> InboxResult<OpenDirectory> {
        let mut entries = DOTS.map(|name| (name.to_owned(), inode.target.clone())).to_vec();
        let mut failure = None;
        match &inode.target {
            InodeTarget::Tree(directory) => {
                let nodes = self.tree.list(directory, &caller.asker()).or_else(|error| {
                    let Some(stand_ins) = self.tree.stand_in_entries(directory, &error) else {
                        return Err(error);
                    };
                    failure = Some(self.explain(inode, error.into()));
                    Ok(stand_ins)
                });
                for (name, node) in nodes? {
                    entries.push((name, self.target(node)?));
                }
            }
            InodeTarget::Drop(inbox, Item::Directory(directory)) => {
                inbox.follow_settings();
                let items = inbox.list(directory, &caller.asker())?.into_iter();
                entries.extend(
                    items.map(|(name, item)| (name, InodeTarget::Drop(inbox.clone(), item))),
                );
            }
            InodeTarget::Drop(_, Item::File(_)) => return Err(Errno::ENOTDIR.into()),
        }
        Ok(OpenDirectory { entries, failure, is_started: AtomicBool::new(false) })
    }

    /// Finds the listing that a read continues. A second read from the start is a `rewinddir`,
    /// which lists the directory again.
    fn with_listing<R: FuseReply>(
        self: &Arc<Self>,
        call: FuseCall<R>,
        handle: FileHandle,
        offset: u64,
        reply: impl FnOnce(&Arc<Self>, FuseCall<R>, &OpenDirectory, u64) + Send + 'static,
    ) {
        let Ok(Handle::Listing(listing)) = self.handle(handle) else {
            return call.reply.fail(fuser::Errno::EBADF);
        };
        if listing.is_started.swap(true, Ordering::Relaxed) && offset == 0 {
            let (server, lane, caller) = (self.clone(), lane(&call.inode), call.caller);
            return self.offload(
                call,
                lane,
                move |server, inode| server.list(inode, caller),
                move |_, call, fresh| {
                    server.handles.lock().insert(handle.0, Handle::Listing(Arc::new(fresh)));
                    server.with_listing(call, handle, 0, reply);
                },
            );
        }
        match listing.failure {
            Some(errno) if listing.from(offset).next().is_none() => call.reply.fail(errno),
            _ => reply(self, call, &listing, offset),
        }
    }

    pub(super) fn readdir(
        self: &Arc<Self>,
        call: FuseCall<ReplyDirectory>,
        handle: FileHandle,
        offset: u64,
    ) {
        self.with_listing(call, handle, offset, |_, mut call, listing, offset| {
            for (next, (name, target)) in listing.from(offset) {
                let number = dot_number(&call.inode, name)
                    .unwrap_or_else(|| call.inode.number_of(name, target));
                if call.reply.add(INodeNo(number), next, FileType::from(target), name) {
                    break;
                }
            }
            call.reply.ok();
        });
    }

    pub(super) fn readdirplus(
        self: &Arc<Self>,
        call: FuseCall<ReplyDirectoryPlus>,
        handle: FileHandle,
        offset: u64,
    ) {
        self.with_listing(call, handle, offset, Self::measure_entries);
    }

    /// Replies with entries and their attributes, which are fetched side by side.
    fn measure_entries(
        self: &Arc<Self>,
        call: FuseCall<ReplyDirectoryPlus>,
        listing: &OpenDirectory,
        offset: u64,
    ) {
        let (mut room, mut batch) = (call.reply.remaining_capacity(), Vec::new());
        for (next, (name, target)) in listing.from(offset) {
            let Some(left) = room.checked_sub(PLUS_ENTRY_BYTES + name.len().next_multiple_of(8))
            else {
                break;
            };
            room = left;
            batch.push((next, name.clone(), call.inode.child(name, target.clone())));
        }
        if batch.iter().all(|(_, _, inode)| self.unmeasured(inode).is_none()) {
            return self.reply_entries(call, batch);
        }
        let lane = call.inode.lane(RequestClass::Names);
        let measure = move |server: &Self, _: &Arc<Inode>| {
            let files = batch
                .iter()
                .map(|(_, _, inode)| inode)
                .filter(|inode| server.unmeasured(inode).is_some());
            // A file that cannot be measured is still listed.
            let measured = server.warehouse.env().parallel_io(files.collect(), |inode| {
                server.measure_cheaply(inode);
                Ok(())
            });
            drop(measured);
            Ok(batch)
        };
        self.offload(call, lane, measure, Self::reply_entries);
    }

    fn reply_entries(
        &self,
        mut call: FuseCall<ReplyDirectoryPlus>,
        batch: Vec<(u64, String, Inode)>,
    ) {
        for (next, name, inode) in batch {
            let name_life = name_life(&call.inode, &inode.target);
            // The kernel counts no lookup for the dots.
            let dot = dot_number(&call.inode, &name);
            let inode =
                if dot.is_some() { call.inode.clone() } else { self.inodes.remember(inode) };
            let (life, attributes) = self.options.access.describe(&inode);
            let number = INodeNo(dot.unwrap_or(inode.number));
            let attributes = fuser::FileAttr { ino: number, ..attributes };
            if call.reply.add_with_ttls(
                number,
                next,
                name,
                &life,
                &name_life,
                &attributes,
                Generation(0),
            ) {
                self.inodes.forget(inode.number, u64::from(dot.is_none()));
                break;
            }
        }
        call.reply.ok();
    }
}

fn lane(directory: &Inode) -> QueueId {
    let is_tree = matches!(directory.target, InodeTarget::Tree(_));
    directory.lane(if is_tree { RequestClass::Names } else { RequestClass::State })
}

fn dot_number(directory: &Inode, name: &str) -> Option<u64> {
    DOTS.iter()
        .zip([directory.number, directory.parent])
        .find_map(|(dot, number)| (*dot == name).then_some(number))
}
