//! Listings. Each is taken whole when its directory is opened, so an offset means the same entry
//! however the reader seeks and whatever is committed meanwhile.

use std::sync::Arc;

use fuser::{
    FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyDirectory, ReplyDirectoryPlus,
    ReplyOpen,
};
use nix::errno::Errno;

use super::attributes::name_life;
use super::inodes::{Inode, Target};
use super::requests::Call;
use super::workers::Class;
use super::{Handle, Server};
use crate::error::Result;
use crate::inbox::{Answer, Item};

/// The size of `fuse_direntplus` in the kernel's ABI, before its name.
const PLUS_ENTRY_BYTES: usize = 152;
const DOTS: [&str; 2] = [".", ".."];

/// A directory's entries, which start with [`DOTS`].
pub struct Listing(Vec<(String, Target)>);

impl Listing {
    /// The entries from an offset on, each with the offset of the next.
    fn from(&self, offset: u64) -> impl Iterator<Item = (u64, &(String, Target))> {
        (offset.saturating_add(1)..).zip(self.0.get(offset as usize..).unwrap_or_default())
    }
}

impl Server {
    pub(super) fn opendir(self: &Arc<Self>, call: Call<ReplyOpen>) {
        let is_tree = matches!(call.inode.target, Target::Tree(_));
        let lane = call.inode.lane(if is_tree { Class::Names } else { Class::Spool });
        self.offload(
            call,
            lane,
            |server, inode| server.list(inode),
            |server, call, listing| {
                call.reply
                    .opened(server.keep(Handle::Listing(Arc::new(listing))), FopenFlags::empty());
            },
        );
    }

    fn list(&self, inode: &Inode) -> Answer<Listing> {
        let mut entries = DOTS.map(|name| (name.to_owned(), inode.target.clone())).to_vec();
        match &inode.target {
            Target::Tree(directory) => {
                for (name, node) in self.tree.list(directory)? {
                    entries.push((name, self.target(node)?));
                }
            }
            Target::Drop(inbox, Item::Directory(directory)) => {
                let items = directory.list().into_iter();
                entries.extend(items.map(|(name, item)| (name, Target::Drop(inbox.clone(), item))));
            }
            Target::Drop(_, Item::File(_)) => return Err(Errno::ENOTDIR.into()),
        }
        Ok(Listing(entries))
    }

    fn listing(&self, handle: FileHandle) -> Answer<Arc<Listing>> {
        match self.handle(handle)? {
            Handle::Listing(listing) => Ok(listing),
            _ => Err(Errno::ENOTDIR.into()),
        }
    }

    pub(super) fn readdir(&self, call: Call<ReplyDirectory>, handle: FileHandle, offset: u64) {
        let directory = call.inode.clone();
        self.answer(call, self.listing(handle), |mut reply, listing| {
            for (next, (name, target)) in listing.from(offset) {
                let number = dot_number(&directory, name)
                    .unwrap_or_else(|| directory.number_of(name, target));
                if reply.add(INodeNo(number), next, FileType::from(target), name) {
                    break;
                }
            }
            reply.ok();
        });
    }

    /// Entries with their attributes, which are fetched side by side.
    pub(super) fn readdirplus(
        self: &Arc<Self>,
        call: Call<ReplyDirectoryPlus>,
        handle: FileHandle,
        offset: u64,
    ) {
        let listing = match self.listing(handle) {
            Ok(listing) => listing,
            Err(fault) => return call.reply.error(self.explain(&call.inode, fault)),
        };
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
        let lane = call.inode.lane(Class::Names);
        let measure = move |server: &Self, _: &Arc<Inode>| {
            let files = batch
                .iter()
                .map(|(_, _, inode)| inode)
                .filter(|inode| server.unmeasured(inode).is_some());
            // A file that cannot be measured is still listed; its `stat` gives the error.
            let measured: Result<_> = server
                .warehouse
                .env()
                .parallel_io(files.collect(), |inode| server.measure_cheaply(inode));
            drop(measured);
            Ok(batch)
        };
        self.offload(call, lane, measure, Self::reply_entries);
    }

    fn reply_entries(&self, mut call: Call<ReplyDirectoryPlus>, batch: Vec<(u64, String, Inode)>) {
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

fn dot_number(directory: &Inode, name: &str) -> Option<u64> {
    DOTS.iter()
        .zip([directory.number, directory.parent])
        .find_map(|(dot, number)| (*dot == name).then_some(number))
}
