//! What `stat` shows, how long the kernel may keep it, and the modes that decide who may do what.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, INodeNo};
use nix::errno::Errno;

use super::inodes::{Inode, InodeTarget};
use crate::vfs::inbox::{Inbox, InboxResult, Item, Sender};
use crate::vfs::tree::{Attributes, Node, NodeKind};
use crate::warehouse::{AccessRules, Audience, TableAccess};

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
#[derive(Clone)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    /// `--allow-other`. Without it the kernel admits the mounting user only.
    pub is_shared: bool,
    pub rules: Arc<AccessRules>,
}

impl Access {
    /// An inode's attributes, and how long they hold. A file whose size is not yet known gets
    /// attributes that hold for no time, so the kernel asks again before anyone sees them. So does
    /// a directory whose table is due to be refreshed.
    pub(super) fn describe(&self, inode: &Inode) -> (Duration, FileAttr) {
        match &inode.target {
            InodeTarget::Drop(inbox, item) => (Duration::ZERO, self.of_drop(inbox, item)),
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
                let attributes =
                    self.restricted(self.plain(inode.number, &inode.target, size, time), node);
                (if known.is_some() { life } else { Duration::ZERO }, attributes)
            }
        }
    }

    /// `chmod` and `chown` on a drop succeed and change nothing: a copied mode must not open a
    /// staged file to others. Its writer owns it, so that the kernel allows those calls.
    pub(super) fn of_drop(&self, inbox: &Inbox, item: &Item) -> FileAttr {
        let (kind, size) = match item {
            Item::Directory(_) => (FileType::Directory, 0),
            Item::File(file) => (FileType::RegularFile, file.size()),
        };
        let plain = self.plain(item.number(), kind, size, item.modified());
        let shown = self.only_for(plain, inbox.recipient().access(), inbox.audience(&item.path()));
        let is_shared = matches!(item, Item::Directory(directory) if inbox.is_shared(directory));
        FileAttr { uid: item.owner(), perm: if is_shared { 0o777 } else { shown.perm }, ..shown }
    }

    /// Gives a node of the tree the mode and group of its audience.
    fn restricted(&self, plain: FileAttr, node: &Node) -> FileAttr {
        let (mount, has_groups) = (&self.rules.mount, self.rules.has_groups());
        let (mut shown, is_passage) = match (node.table(), node.place()) {
            (Some(table), _) => {
                (self.only_for(plain, table.access(), node.audience()), node.is_passage())
            }
            (None, Some(path)) => (
                self.only_for(plain, &self.rules.of_directory(&path), Audience::Readers),
                has_groups || mount.needs_passage(),
            ),
            // Its files are made for each user where groups differ.
            (None, None) if has_groups && node.is_control() => {
                (self.only_for(plain, &TableAccess::default(), node.audience()), false)
            }
            (None, None) => (self.only_for(plain, mount, node.audience()), false),
        };
        // Those who may use something beneath it pass through, and list nothing.
        if is_passage {
            shown.perm |= 0o011;
        }
        shown
    }

    fn only_for(&self, plain: FileAttr, access: &TableAccess, audience: Audience) -> FileAttr {
        let (perm, uid, gid) = match (audience, access.read_group, access.inbox_group) {
            _ if !self.is_shared => (0o755, self.uid, self.gid),
            (Audience::Readers, None, _) => (0o755, self.uid, self.gid),
            (Audience::Readers, Some(group), _) => (0o750, self.uid, group),
            (Audience::Senders | Audience::Consumers, _, None) => (0o700, self.uid, self.gid),
            (Audience::Senders | Audience::Consumers, _, Some(group))
            | (Audience::Group(group), ..) => (0o770, self.uid, group),
            (Audience::User(uid), ..) => (0o700, uid, self.gid),
        };
        let perm = match plain.kind {
            FileType::Symlink => 0o777,
            FileType::Directory => perm,
            _ => perm & 0o666,
        };
        FileAttr { perm, uid, gid, ..plain }
    }

    /// Whoever passes through a directory could `stat` its names, and a size tells of the rows. The
    /// kernel asks about each such name every time, so it is refused here to those that it is not for.
    pub(super) fn check_passage(
        &self,
        directory: &Node,
        found: &Node,
        asker: &Sender,
    ) -> InboxResult<()> {
        let is_passage = directory.is_passage() || directory.table().is_none();
        let is_checked = self.rules.has_groups() && is_passage && !found.outlives_commits();
        let Some(table) = found.table().filter(|_| is_checked) else { return Ok(()) };
        match found.audience() {
            audience if table.access().admits(&asker.user(), audience) => Ok(()),
            // That a receipt exists would tell of a drop.
            Audience::Senders => Err(Errno::ENOENT.into()),
            _ => Err(Errno::EACCES.into()),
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
