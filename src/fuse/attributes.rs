//! What `stat` shows, how long the kernel may keep it, and the modes that decide who may do what.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, INodeNo};

use super::inodes::{Inode, InodeTarget};
use crate::vfs::inbox::Item;
use crate::vfs::tree::{Attributes, CONTROL, Node, NodeKind};

/// For what never changes.
pub const FOREVER: Duration = Duration::from_hours(24);
/// For what only another process's work can change.
pub const BRIEF: Duration = Duration::from_secs(1);
/// Tools size their buffers by it, and a request costs much the same at any size.
const BLOCK_BYTES: u32 = 1 << 20;

/// The size of a file that could not be measured. Readers skip a file that is empty, and one that
/// plans its splits by too small a size would miss rows if the file then opened.
const UNKNOWN_SIZE: u64 = 256 << 30;

/// Who may use a mount.
#[derive(Clone, Copy)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    /// `--allow-other`. Without it the kernel admits the mounting user only.
    pub is_shared: bool,
    pub read_group: Option<u32>,
    pub inbox_group: Option<u32>,
}

impl Access {
    /// An inode's attributes, and how long they hold. A file whose size is not yet known gets
    /// attributes that hold for no time, so the kernel asks again before anyone sees them. So does
    /// a directory whose table is due to be refreshed.
    pub(super) fn describe(&self, inode: &Inode) -> (Duration, FileAttr) {
        match &inode.target {
            InodeTarget::Drop(_, item) => (Duration::ZERO, self.of_drop(item)),
            InodeTarget::Tree(node) => {
                let (life, known) = match node.kind() {
                    NodeKind::File => (FOREVER, inode.known.get().copied()),
                    _ if node.needs_refresh() => (Duration::ZERO, node.attributes().ok()),
                    NodeKind::Directory | NodeKind::Link => (BRIEF, node.attributes().ok()),
                };
                let (size, time) = match known {
                    Some(Attributes { size, modified_ms }) => (
                        size,
                        UNIX_EPOCH + Duration::from_millis(modified_ms.max(0).unsigned_abs()),
                    ),
                    None => (UNKNOWN_SIZE, SystemTime::now()),
                };
                let (perm, gid) = match node.is_private() {
                    true => self.for_senders(node.kind() == NodeKind::Directory),
                    false => (self.mode(inode, node), self.read_group.unwrap_or(self.gid)),
                };
                let attributes =
                    FileAttr { perm, gid, ..self.plain(inode.number, &inode.target, size, time) };
                (if known.is_some() { life } else { Duration::ZERO }, attributes)
            }
        }
    }

    /// `chmod` and `chown` on a drop succeed and change nothing: a copied mode must not open a
    /// staged file to others. Its writer owns it, so that the kernel allows those calls.
    pub(super) fn of_drop(&self, item: &Item) -> FileAttr {
        let (kind, size) = match item {
            Item::Directory(_) => (FileType::Directory, 0),
            Item::File(file) => (FileType::RegularFile, file.size()),
        };
        let (perm, gid) = self.for_senders(kind == FileType::Directory);
        FileAttr {
            perm,
            uid: item.owner(),
            gid,
            ..self.plain(item.number(), kind, size, item.modified())
        }
    }

    /// The mode and group of what only those who may use the inbox can reach.
    fn for_senders(&self, is_directory: bool) -> (u16, u32) {
        let allowed = match (self.is_shared, self.inbox_group) {
            (false, _) => 0o755,
            (true, None) => 0o700,
            (true, Some(_)) => 0o770,
        };
        (allowed & if is_directory { 0o777 } else { 0o666 }, self.inbox_group.unwrap_or(self.gid))
    }

    fn mode(&self, inode: &Inode, node: &Node) -> u16 {
        let leads_to_an_inbox = || match node.table() {
            Some(table) => table.path().join("/") == inode.path,
            None => inode.path != CONTROL,
        };
        match (node.kind(), self.read_group) {
            (NodeKind::Link, _) => 0o777,
            (NodeKind::File, None) => 0o644,
            (NodeKind::File, Some(_)) => 0o640,
            (NodeKind::Directory, None) => 0o755,
            // Those who may drop but not read pass through, and list nothing.
            (NodeKind::Directory, Some(readers))
                if self.inbox_group.is_some_and(|group| group != readers)
                    && leads_to_an_inbox() =>
            {
                0o751
            }
            (NodeKind::Directory, Some(_)) => 0o750,
        }
    }

    pub(super) fn plain(
        &self,
        number: u64,
        kind: impl Into<FileType>,
        size: u64,
        time: SystemTime,
    ) -> FileAttr {
        FileAttr {
            ino: INodeNo(number),
            size,
            // Fewer would make `cp` and `tar` look for holes.
            blocks: size.div_ceil(512),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind: kind.into(),
            perm: 0,
            // For a directory, 1 tells `find` that its subdirectories have not been counted.
            nlink: 1,
            uid: self.uid,
            gid: self.gid,
            rdev: 0,
            blksize: BLOCK_BYTES,
            flags: 0,
        }
    }
}

impl From<&InodeTarget> for FileType {
    fn from(target: &InodeTarget) -> Self {
        match target {
            InodeTarget::Drop(_, Item::Directory(_)) => Self::Directory,
            InodeTarget::Drop(_, Item::File(_)) => Self::RegularFile,
            InodeTarget::Tree(node) => match node.kind() {
                NodeKind::Directory => Self::Directory,
                NodeKind::File => Self::RegularFile,
                NodeKind::Link => Self::Symlink,
            },
        }
    }
}

/// How long the kernel may take a name in a directory to mean its target. A name that a commit can
/// change is never kept: invalidating it would need a lock that a waiting request may hold.
pub fn name_life(parent: &Inode, target: &InodeTarget) -> Duration {
    match (&parent.target, target) {
        (InodeTarget::Drop(..), _) => Duration::ZERO,
        (InodeTarget::Tree(_), InodeTarget::Tree(node)) if !node.outlives_commits() => {
            Duration::ZERO
        }
        (InodeTarget::Tree(directory), _) if directory.names_are_fixed() => FOREVER,
        (InodeTarget::Tree(_), _) => BRIEF,
    }
}
