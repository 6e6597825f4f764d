//! The state directory: where staged and rejected drops live, and the quota on them.
//!
//! ```text
//! layout                      the version of what follows
//! WAREHOUSE-HASH/N/mountpoint locked by the daemon that uses slot N, and names its mount point
//! WAREHOUSE-HASH/N/TABLE-HASH/{table,inbox/,rejected/,origins/,spent/,receipts/,named/}
//! WAREHOUSE-HASH/outboxes/    the positions of read-only tables' outboxes
//! ```
//!
//! Mounts of one warehouse take a slot each, so they can share a state directory.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytesize::ByteSize;
use xxhash_rust::xxh3::xxh3_64;

use tarnfs_base::error::{Context, Result, bail, err};

use super::disk_name::{Awaited, DiskName, Wholeness};
use super::receipts::{self, Receipts};
use super::{marker, names};
use crate::warehouse::{HeldFile, InboxSummary};

/// The file in a table's directory that holds the table's path, as JSON.
const TABLE: &str = "table";
const LAYOUT: &str = "1\n";
/// What a file costs beyond its bytes, so that the quota bounds their number too.
pub const FILE_OVERHEAD: u64 = 4096;
/// A daemon that has just left a mount point may still be finishing its commits.
const PREDECESSOR_WAIT: Duration = Duration::from_secs(10);
const LOCK_POLL: Duration = Duration::from_millis(20);
const MAX_SLOTS: usize = 1024;
const SHOWN_HELD_FILES: usize = 100;

#[derive(Clone, Copy)]
pub struct DropLimits {
    /// All that one mount keeps.
    pub quota: u64,
    /// One file.
    pub file: u64,
}

/// A drop's file in the state directory.
struct KeptFile {
    directory: PathBuf,
    name: DiskName,
    bytes: u64,
    age: Duration,
}

/// This mount's part of the state directory.
pub struct StateDirectory {
    slot: PathBuf,
    _lock: File,
    pub(super) limits: DropLimits,
    used: AtomicU64,
}

impl StateDirectory {
    pub fn open(
        root: &Path,
        warehouse: &str,
        mountpoint: &Path,
        limits: DropLimits,
    ) -> Result<Self> {
        let open = || -> Result<Self> {
            create_private(root)?;
            check_layout(root)?;
            let slots = root.join(readable_hash(warehouse));
            create_private(&slots)?;
            if fs::metadata(&slots)?.uid() != nix::unistd::geteuid().as_raw() {
                bail!(Denied, "it belongs to another user; choose another with --state-dir");
            }
            fs::set_permissions(&slots, fs::Permissions::from_mode(0o700))?;
            let (slot, lock) = take_slot(&slots, mountpoint.as_os_str().as_bytes())?;
            let used = files_beneath(&slot)?.iter().map(|file| FILE_OVERHEAD + file.bytes).sum();
            let used = AtomicU64::new(used);
            Ok(Self { slot, _lock: lock, limits, used })
        };
        open().context(format_args!("the state directory {}", root.display()))
    }

    pub(super) fn table_directory(&self, table: &[String]) -> PathBuf {
        self.slot.join(readable_hash(&table.join("/")))
    }

    pub fn receipts(&self, table: &[String]) -> Receipts {
        Receipts(self.table_directory(table).join(receipts::DIRECTORY))
    }

    pub fn has_rejected(&self, table: &[String]) -> bool {
        fs::read_dir(self.table_directory(table).join(names::REJECTED))
            .is_ok_and(|mut all| all.next().is_some())
    }

    /// Every mount of the warehouse that uses this state directory shares it.
    pub fn outboxes(&self) -> PathBuf {
        self.slot.with_file_name("outboxes")
    }

    /// The tables that have drops here, whether or not this daemon has opened them.
    pub fn summarize(&self) -> Vec<InboxSummary> {
        let roots = entries(&self.slot).unwrap_or_default().into_iter().map(|entry| entry.path());
        let mut tables: Vec<_> = roots.filter_map(|root| summarize_table(&root).ok()).collect();
        tables.retain(|table| table.staged + table.waiting + table.rejected > 0);
        tables.sort_by(|a, b| a.table.cmp(&b.table));
        tables
    }

    /// The quota, and how much more can be dropped.
    pub fn space(&self) -> (u64, u64) {
        let disk = nix::sys::statvfs::statvfs(&self.slot);
        let on_disk =
            disk.map_or(0, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
        (self.limits.quota, self.limits.quota.saturating_sub(self.used()).min(on_disk))
    }

    pub fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    /// Takes room under the quota, or refuses.
    pub(super) fn reserve(&self, bytes: u64) -> Result<()> {
        let within = |used: u64| used.checked_add(bytes).filter(|sum| *sum <= self.limits.quota);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, within).map(drop).map_err(|_| {
            err!(
                NoSpace,
                "staged and rejected drops fill their quota of {}: remove some, or raise --state-size",
                ByteSize(self.limits.quota)
            )
        })
    }

    /// Counts bytes that must be kept whatever the quota says.
    pub(super) fn charge(&self, bytes: u64) {
        self.used.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(super) fn refund(&self, bytes: u64) {
        let less = |used: u64| Some(used.saturating_sub(bytes));
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less).ok();
    }
}

fn summarize_table(root: &Path) -> io::Result<InboxSummary> {
    let path: Option<Vec<String>> =
        fs::read(root.join(TABLE)).ok().and_then(|json| serde_json::from_slice(&json).ok());
    let table = match &path {
        Some(path) if path.is_empty() => ".".to_owned(),
        Some(path) => path.join("/"),
        None => {
            let hashed = root.file_name().unwrap_or_default().to_string_lossy();
            hashed.split('-').next().unwrap_or_default().to_owned()
        }
    };
    let inbox = root.join(names::INBOX);
    let mut files = files_beneath(&inbox)?;
    files.sort_by_key(|file| std::cmp::Reverse(file.age));
    let signalled = files.iter().filter(|file| file.name.awaits == Awaited::Signal);
    let has_markers = signalled.clone().any(|file| marker::marked(&file.name.name).is_some());
    let held_count = signalled.clone().count();
    let held =
        signalled.take(SHOWN_HELD_FILES).map(|KeptFile { directory, name, age, .. }| HeldFile {
            file: directory
                .strip_prefix(&inbox)
                .unwrap_or(directory)
                .join(&name.name)
                .display()
                .to_string(),
            age_seconds: age.as_secs(),
        });
    let is_queued = |name: &DiskName| matches!(name.condition, Wholeness::Queued { .. });
    let waiting = files.iter().filter(|file| is_queued(&file.name)).count();
    let oldest = files.iter().find(|it| is_queued(&it.name) || it.name.awaits == Awaited::Signal);
    let is_drop = |entry: &&fs::DirEntry| {
        !entry.file_name().as_bytes().ends_with(names::REASON_SUFFIX.as_bytes())
    };
    let rejected = entries(&root.join(names::REJECTED))?.iter().filter(is_drop).count();
    Ok(InboxSummary {
        table,
        path,
        staged: files.len() - waiting,
        waiting,
        rejected,
        held: held.collect(),
        held_count,
        longest_wait_seconds: oldest.map_or(0, |file| file.age.as_secs()),
        has_markers,
    })
}

/// Notes which table a directory is for, since its name holds only a hash.
pub fn record_table(root: &Path, table: &[String]) -> io::Result<()> {
    let path = root.join(TABLE);
    if path.try_exists()? { Ok(()) } else { write_whole(&path, &serde_json::to_vec(table)?) }
}

/// Writes a file that no crash can leave in part.
fn write_whole(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

pub fn create_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

pub fn create_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

/// Makes a path's name durable, with those of the directories that lead to it.
pub fn sync_names(path: &Path, root: &Path) -> io::Result<()> {
    // The slot and the warehouse's directory are as new as the table's may be.
    let top = root.ancestors().nth(3).unwrap_or(root);
    let mut directories = path.ancestors().skip(1).take_while(|above| above.starts_with(top));
    directories.try_for_each(|directory| File::open(directory)?.sync_all())
}

/// A name that a person can recognise and that no other text shares.
fn readable_hash(text: &str) -> String {
    let last = text.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let readable: String = last.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
    format!("{readable}-{:016x}", xxh3_64(text.as_bytes()))
}

fn check_layout(root: &Path) -> Result<()> {
    let path = root.join("layout");
    if !path.try_exists()? {
        write_whole(&path, LAYOUT.as_bytes())?;
    }
    let found = fs::read_to_string(path)?;
    if found != LAYOUT {
        bail!(
            Unsupported,
            "it has layout {:?}, which this tarnfs cannot read; use the version that wrote it, or another --state-dir",
            found.trim()
        );
    }
    Ok(())
}

/// Locks the slot that this mount point had, or else the first that is free.
fn take_slot(slots: &Path, mountpoint: &[u8]) -> Result<(PathBuf, File)> {
    let numbered = || (0..MAX_SLOTS).map(|number| slots.join(number.to_string()));
    let was_ours =
        |slot: &PathBuf| fs::read(slot.join("mountpoint")).is_ok_and(|was| was == mountpoint);
    let former = numbered().take_while(|slot| slot.exists()).filter(was_ours);
    let former = former.map(|slot| (slot, PREDECESSOR_WAIT));
    for (slot, patience) in former.chain(numbered().map(|slot| (slot, Duration::ZERO))) {
        if let Some(mut lock) = lock_slot(&slot, patience)? {
            lock.set_len(0)?;
            lock.write_all(mountpoint)?;
            return Ok((slot, lock));
        }
    }
    bail!(Limit, "{MAX_SLOTS} mounts of this warehouse use it already")
}

fn lock_slot(slot: &Path, patience: Duration) -> io::Result<Option<File>> {
    create_private(slot)?;
    let lock = File::options().append(true).create(true).open(slot.join("mountpoint"))?;
    let deadline = std::time::Instant::now() + patience;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(Some(lock)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if std::time::Instant::now() >= deadline => {
                return Ok(None);
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_POLL),
        }
    }
}

/// A directory's entries. Directories are made at first use, so one that is absent is empty.
pub fn entries(directory: &Path) -> io::Result<Vec<fs::DirEntry>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.collect(),
    }
}

/// Each drop file at any depth. One that is renamed meanwhile counts as empty.
fn files_beneath(directory: &Path) -> io::Result<Vec<KeptFile>> {
    let mut files = Vec::new();
    for entry in entries(directory)? {
        if entry.file_type()?.is_dir() {
            files.extend(files_beneath(&entry.path())?);
        } else if let Some(name) = entry.file_name().to_str().and_then(DiskName::parse) {
            let metadata = entry.metadata().ok();
            let age = metadata
                .as_ref()
                .and_then(|it| it.modified().ok()?.elapsed().ok())
                .unwrap_or_default();
            let bytes = metadata.map_or(0, |it| it.len());
            files.push(KeptFile { directory: directory.to_owned(), name, bytes, age });
        }
    }
    Ok(files)
}
