//! The tree in memory: directories, and the names that linger in them after a commit.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use parking_lot::Mutex;

use tarnfs_input::CommitOn;

use super::disk_name::Awaited;
use super::file::DropFile;
use super::sender::{Sender, WriterRelation};
use super::{InboxResult, names};

/// How long a committed name answers its writer. Copying tools need moments.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Item {
    Directory(Arc<InboxDirectory>),
    File(Arc<DropFile>),
}

impl Item {
    pub(super) fn label(&self) -> &ItemEntry {
        match self {
            Self::Directory(directory) => &directory.label,
            Self::File(file) => &file.label,
        }
    }

    /// A number that no other name in the mount has.
    pub fn number(&self) -> u64 {
        self.label().number
    }

    pub fn path(&self) -> Vec<String> {
        self.label().path()
    }

    /// The files at or beneath it whose uploads complete no drop.
    pub fn staged_files(&self) -> Vec<Arc<DropFile>> {
        let mut files = self.files();
        files.retain(|file| !file.completes_a_drop());
        files
    }

    pub(super) fn files(&self) -> Vec<Arc<DropFile>> {
        match self {
            Self::File(file) => vec![file.clone()],
            Self::Directory(directory) => directory.files(&|_| true),
        }
    }

    pub(super) fn is_entrance(&self) -> bool {
        matches!(self, Self::Directory(directory) if directory.is_entrance())
    }

    pub fn owner(&self) -> u32 {
        self.label().uid
    }

    pub fn modified(&self) -> SystemTime {
        *self.label().modified.lock()
    }

    pub fn set_modified(&self, time: SystemTime) {
        *self.label().modified.lock() = time;
    }
}

/// The number, owner, time and place that files and directories both have.
pub struct ItemEntry {
    pub number: u64,
    pub uid: u32,
    pub modified: Mutex<SystemTime>,
    place: Mutex<(Weak<InboxDirectory>, String)>,
}

impl ItemEntry {
    pub fn new(parent: Option<&Arc<InboxDirectory>>, name: &str, uid: u32) -> Self {
        let place = Mutex::new((parent.map(Arc::downgrade).unwrap_or_default(), name.to_owned()));
        Self { number: fastrand::u64(2..), uid, modified: Mutex::new(SystemTime::now()), place }
    }

    pub fn numbered(self, number: u64) -> Self {
        Self { number, ..self }
    }

    pub fn parent(&self) -> Option<Arc<InboxDirectory>> {
        self.place.lock().0.upgrade()
    }

    pub fn name(&self) -> String {
        self.place.lock().1.clone()
    }

    pub fn move_to(&self, parent: &Arc<InboxDirectory>, name: &str) {
        *self.place.lock() = (Arc::downgrade(parent), name.to_owned());
    }

    /// The names from `inbox` or `rejected` down to this one.
    pub fn path(&self) -> Vec<String> {
        let mut path = self.parent().map(|parent| parent.label.path()).unwrap_or_default();
        path.push(self.name());
        path
    }
}

/// A name that has been committed, and still answers its sender for a while.
#[derive(Clone)]
struct CommittedName {
    item: Item,
    sender: Sender,
    until: Instant,
}

impl CommittedName {
    /// A file answers its sender's other programs, since a script may `chmod` what it has copied,
    /// but not a second `rsync`, which would skip it. A directory answers only the sender itself,
    /// since another `mv` would descend into it.
    fn answers(&self, asker: &Sender) -> bool {
        let is_current = Instant::now() < self.until && asker.uid == self.sender.uid;
        is_current
            && match asker.relation_to(&self.sender) {
                WriterRelation::Same => true,
                WriterRelation::Other => matches!(self.item, Item::File(_)),
                WriterRelation::SecondRun => false,
            }
    }
}

#[derive(Default)]
struct DirectoryEntries {
    listed: BTreeMap<String, Item>,
    lingering: HashMap<String, CommittedName>,
}

pub struct InboxDirectory {
    pub(super) label: ItemEntry,
    /// It has held `_temporary`, so its files wait for `_SUCCESS`.
    pub(super) is_job: AtomicBool,
    /// Set for an entrance.
    commit_on: Mutex<Option<CommitOn>>,
    entries: Mutex<DirectoryEntries>,
}

impl InboxDirectory {
    pub(super) fn new(label: ItemEntry) -> Arc<Self> {
        Arc::new(Self {
            label,
            is_job: AtomicBool::new(false),
            commit_on: Mutex::default(),
            entries: Mutex::default(),
        })
    }

    pub(super) fn is_entrance(&self) -> bool {
        self.commit_on.lock().is_some()
    }

    pub(super) fn set_entrance(&self, commit_on: Option<CommitOn>) {
        *self.commit_on.lock() = commit_on;
    }

    /// That of the entrance that it is, or is beneath.
    pub(super) fn commit_on(&self) -> CommitOn {
        let own = *self.commit_on.lock();
        own.or_else(|| Some(self.label.parent()?.commit_on())).unwrap_or_default()
    }

    /// What a file that is written here waits for.
    pub(super) fn awaited(&self) -> Awaited {
        let is_held = self.commit_on() != CommitOn::Close && self.takes_drops();
        if is_held { Awaited::Signal } else { Awaited::Nothing }
    }

    /// What has an item's name, which is that item if the name was free.
    pub(super) fn child_or(&self, item: Item) -> Item {
        self.entries.lock().listed.entry(item.label().name()).or_insert(item).clone()
    }

    /// The directory at a path beneath this one. Those that are missing are made, in memory only.
    pub(super) fn descend(self: &Arc<Self>, path: &[String], uid: u32) -> InboxResult<Arc<Self>> {
        path.iter().try_fold(self.clone(), |parent, name| {
            match parent.child_or(Item::Directory(Self::new(ItemEntry::new(
                Some(&parent),
                name,
                uid,
            )))) {
                Item::Directory(directory) => Ok(directory),
                Item::File(_) => Err(Errno::ENOTDIR.into()),
            }
        })
    }

    pub fn lookup(&self, name: &str, asker: &Sender) -> Option<Item> {
        if let Some(item) = self.child(name) {
            let is_hidden = matches!(&item, Item::File(file) if file.is_hidden_from(asker));
            return (!is_hidden).then_some(item);
        }
        let lingering = self.entries.lock().lingering.get(name)?.clone();
        lingering.answers(asker).then_some(lingering.item)
    }

    pub fn list(&self) -> Vec<(String, Item)> {
        self.entries.lock().listed.iter().map(|(name, item)| (name.clone(), item.clone())).collect()
    }

    pub(super) fn child(&self, name: &str) -> Option<Item> {
        self.entries.lock().listed.get(name).cloned()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.lock().listed.is_empty()
    }

    /// Lists an item under its name, and returns whatever had that name.
    pub(super) fn insert(&self, item: Item) -> Option<Item> {
        let name = item.label().name();
        *self.label.modified.lock() = SystemTime::now();
        let mut entries = self.entries.lock();
        entries.lingering.remove(&name);
        entries.listed.insert(name, item)
    }

    /// Unlists an item, unless another has taken its name.
    pub(super) fn remove(&self, item: &Item) {
        let name = item.label().name();
        *self.label.modified.lock() = SystemTime::now();
        let mut entries = self.entries.lock();
        if entries
            .listed
            .get(&name)
            .is_some_and(|listed| std::ptr::eq(listed.label(), item.label()))
        {
            entries.listed.remove(&name);
        }
    }

    /// Unlists an item, and lets its name answer its sender for a while.
    pub(super) fn linger(&self, item: Item, sender: &Sender) {
        self.remove(&item);
        // A tool that compares times must not take the next file of this name as already there.
        item.set_modified(SystemTime::UNIX_EPOCH);
        let (name, now) = (item.label().name(), Instant::now());
        let lingering = &mut self.entries.lock().lingering;
        // Sweeping only when the map would grow keeps the cost constant for each name.
        if lingering.len() == lingering.capacity() {
            lingering.retain(|_, entry| entry.until > now);
        }
        lingering.insert(name, CommittedName { item, sender: sender.clone(), until: now + LINGER });
    }

    /// Starts an item's lingering over, unless its name has been removed or taken meanwhile.
    pub(super) fn prolong(&self, item: &Item) {
        let mut entries = self.entries.lock();
        let entry = entries.lingering.get_mut(&item.label().name());
        if let Some(entry) = entry.filter(|entry| std::ptr::eq(entry.item.label(), item.label())) {
            entry.until = Instant::now() + LINGER;
        }
    }

    pub(super) fn was_just_committed(&self, name: &str) -> bool {
        self.entries.lock().lingering.get(name).is_some_and(|entry| entry.until > Instant::now())
    }

    /// Ends a name's lingering, and returns what it stood for.
    pub(super) fn forget(&self, name: &str) -> Option<Item> {
        Some(self.entries.lock().lingering.remove(name)?.item)
    }

    /// Whether a plain name here is a drop at once, and no part of a directory's or a job's.
    pub(super) fn takes_drops(&self) -> bool {
        !self.is_job.load(Ordering::Relaxed) && self.is_outside_staging()
    }

    /// Whether this directory is in the inbox, and neither it nor one above it is staged.
    pub(super) fn is_outside_staging(&self) -> bool {
        let name = self.label.name();
        match self.label.parent() {
            Some(parent) => !names::is_staged_directory(&name) && parent.takes_drops(),
            None => name == names::INBOX,
        }
    }

    /// The files beneath it, in the order of their paths, in the directories that `descend` accepts.
    pub(super) fn files(&self, descend: &impl Fn(&InboxDirectory) -> bool) -> Vec<Arc<DropFile>> {
        let beneath = |(_, item)| match item {
            Item::File(file) => vec![file],
            Item::Directory(directory) if descend(&directory) => directory.files(descend),
            Item::Directory(_) => Vec::new(),
        };
        self.list().into_iter().flat_map(beneath).collect()
    }
}
