//! The inodes that the kernel knows, each kept until it forgets every lookup of it.
//!
//! A number is a hash of what the inode stands for. So a view keeps its number, and its cached
//! pages, in every snapshot that has it, and a listing can give numbers without making inodes.
//! An open names only its inode, so under an audit log each path has a number of its own.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use fuser::INodeNo;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::error::contain_bug;

use super::workers::{QueueId, RequestClass};
use crate::vfs::inbox::{Inbox, InboxResult, Item};
use crate::vfs::tree::{Attributes, CONTROL, Node, NodeKind};
use crate::warehouse::OpenTable;

#[derive(Clone)]
pub enum InodeTarget {
    Tree(Node),
    Drop(Arc<Inbox>, Item),
}

pub struct Inode {
    pub number: u64,
    pub parent: u64,
    pub target: InodeTarget,
    /// From the mount's root, as it was first reached.
    pub path: String,
    /// A file's attributes, once they have been worked out.
    pub known: OnceLock<Attributes>,
    /// The id of the snapshot that a file was last found in.
    pub snapshot: Mutex<Option<Arc<str>>>,
    is_numbered_by_path: bool,
}

impl Inode {
    /// The number that a name in this directory has.
    pub fn number_of(&self, name: &str, target: &InodeTarget) -> u64 {
        match target {
            InodeTarget::Drop(_, item) => item.number(),
            // The kernel allows a directory one name only.
            InodeTarget::Tree(node)
                if node.kind() == NodeKind::Directory || self.is_numbered_by_path =>
            {
                hash((self.number, name, node.key()))
            }
            InodeTarget::Tree(node) => hash(node.key()),
        }
    }

    pub fn child(&self, name: &str, target: InodeTarget) -> Self {
        let path =
            if self.path.is_empty() { name.to_owned() } else { format!("{}/{name}", self.path) };
        let snapshot = match &target {
            InodeTarget::Tree(node) => node.snapshot().cloned(),
            InodeTarget::Drop(..) => None,
        };
        Self {
            number: self.number_of(name, &target),
            parent: self.number,
            target,
            path,
            known: OnceLock::new(),
            snapshot: Mutex::new(snapshot),
            is_numbered_by_path: self.is_numbered_by_path,
        }
    }

    pub fn table(&self) -> Option<Arc<OpenTable>> {
        match &self.target {
            InodeTarget::Tree(node) => node.table().cloned(),
            InodeTarget::Drop(inbox, _) => inbox.recipient().table().cloned(),
        }
    }

    pub fn lane(&self, class: RequestClass) -> QueueId {
        self.lane_of(class, "")
    }

    /// The lane for work on a name in this directory. In a namespace, each name may be a table.
    pub fn lane_of(&self, class: RequestClass, name: &str) -> QueueId {
        let table = match &self.target {
            InodeTarget::Tree(node) => node.table().map(|table| hash(table.path())),
            InodeTarget::Drop(inbox, _) => Some(hash(&inbox.recipient().path()[..])),
        };
        (class, table.unwrap_or_else(|| hash((self.number, name))))
    }

    /// Runs a request's work as a job of the table that the inode belongs to, if any. A panic in
    /// it fails that request.
    pub fn run<T>(&self, work: impl FnOnce() -> InboxResult<T>) -> InboxResult<T> {
        let answer = contain_bug(|| match self.table() {
            Some(table) => Ok(table.enter(work)),
            None => Ok(work()),
        });
        answer.unwrap_or_else(|panic| Err(panic.into()))
    }

    /// Whether it is `.tarnfs/` or a file there.
    pub fn is_control(&self) -> bool {
        self.path.split('/').next() == Some(CONTROL)
    }

    /// What `errors.log` calls it.
    pub fn subject(&self) -> String {
        match &self.target {
            InodeTarget::Drop(inbox, item) => inbox.subject(&item.path()),
            InodeTarget::Tree(_) if self.path.is_empty() => ".".to_owned(),
            InodeTarget::Tree(_) => self.path.clone(),
        }
    }

    fn file_key(&self) -> Option<u128> {
        match &self.target {
            InodeTarget::Tree(node) if node.kind() != NodeKind::Directory => Some(node.key()),
            _ => None,
        }
    }
}

/// Never 0, which means no inode, or the root's 1.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.finish().max(2)
}

struct CountedInode {
    inode: Arc<Inode>,
    lookups: u64,
    last_lookup: Instant,
}

pub struct Inodes(Mutex<HashMap<u64, CountedInode>>);

impl Inodes {
    pub fn new(root: Node, is_numbered_by_path: bool) -> Self {
        let (number, target) = (INodeNo::ROOT.0, InodeTarget::Tree(root));
        let inode = Arc::new(Inode {
            number,
            parent: number,
            target,
            path: String::new(),
            known: OnceLock::new(),
            snapshot: Mutex::default(),
            is_numbered_by_path,
        });
        let counted = CountedInode { inode, lookups: u64::MAX / 2, last_lookup: Instant::now() };
        Self(Mutex::new(HashMap::from([(number, counted)])))
    }

    pub fn get(&self, number: u64) -> Option<Arc<Inode>> {
        Some(self.0.lock().get(&number)?.inode.clone())
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// The files beyond a limit, which are those looked up longest ago.
    pub fn surplus(&self, limit: usize) -> Vec<Arc<Inode>> {
        let inodes = self.0.lock();
        let files = inodes.values().filter(|counted| counted.inode.file_key().is_some());
        let mut files: Vec<_> =
            files.map(|counted| (counted.last_lookup, counted.inode.clone())).collect();
        drop(inodes);
        files.sort_unstable_by_key(|(last_lookup, _)| Reverse(*last_lookup));
        files.into_iter().skip(limit).map(|(_, inode)| inode).collect()
    }

    /// Counts a lookup that the kernel is about to learn of.
    pub fn remember(&self, mut inode: Inode) -> Arc<Inode> {
        let mut inodes = self.0.lock();
        // Two files whose keys hash alike must not share bytes.
        while inodes
            .get(&inode.number)
            .is_some_and(|other| other.inode.file_key() != inode.file_key())
        {
            inode.number = hash(inode.number);
        }
        let (inode, last_lookup) = (Arc::new(inode), Instant::now());
        let counted = inodes.entry(inode.number).or_insert_with(|| CountedInode {
            inode: inode.clone(),
            lookups: 0,
            last_lookup,
        });
        counted.last_lookup = last_lookup;
        counted.lookups += 1;
        let found_in = inode.snapshot.lock().clone();
        if found_in.is_some() {
            *counted.inode.snapshot.lock() = found_in;
        }
        match (&inode.target, inode.known.get()) {
            // A directory may since have been found to be a table.
            (InodeTarget::Tree(node), _) if node.kind() == NodeKind::Directory => {
                counted.inode = inode
            }
            (_, Some(known)) => drop(counted.inode.known.set(*known)),
            (_, None) => {}
        }
        counted.inode.clone()
    }

    /// Makes a number stand for the new drop that has been opened under it.
    pub fn repoint(&self, former: &Inode, target: InodeTarget) {
        if let Some(counted) = self.0.lock().get_mut(&former.number) {
            let (path, known, snapshot) = (former.path.clone(), OnceLock::new(), Mutex::default());
            counted.inode = Arc::new(Inode { target, path, known, snapshot, ..*former });
        }
    }

    pub fn forget(&self, number: u64, lookups: u64) {
        let mut inodes = self.0.lock();
        let Some(counted) = inodes.get_mut(&number) else { return };
        counted.lookups = counted.lookups.saturating_sub(lookups);
        if counted.lookups == 0 {
            inodes.remove(&number);
        }
    }
}
