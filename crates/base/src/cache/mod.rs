//! The disk cache: blocks of remote files, merged views and index segments, under one budget.
//!
//! Everything here can be rebuilt, so nothing is synced. Instead every read of an entry checks the
//! pages that it touches. An entry that this process did not write, or whose file has changed
//! since, is also checked whole when it is opened, so that it is rebuilt before any read fails.

mod entry;
mod index;
#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use bytes::Bytes;
use bytesize::ByteSize;
use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempPath};
use xxhash_rust::xxh3::xxh3_128;

pub use entry::CachedFile;

use self::index::{EntryIndex, EntryRecord};
use crate::error::{Context, ErrorKind, Result, bail};
use crate::memory::{InFlightLoads, Leader, LoadRole};
use crate::metrics::Metrics;

const SUBJECT: &str = "cache directory";

pub struct Cache {
    index: Mutex<EntryIndex>,
    capacity: u64,
    entries: PathBuf,
    scratch: PathBuf,
    blocks: InFlightLoads<Bytes>,
    files: InFlightLoads<Arc<CachedFile>>,
    times_emptied: AtomicU64,
    metrics: Arc<Metrics>,
}

/// The right to fill a block that nobody else is filling. Those who want it wait until it is
/// filled or dropped.
pub struct FillClaim<'a> {
    cache: &'a Cache,
    key: u128,
    leader: Leader<'a, Bytes>,
}

impl Cache {
    /// Fails with `AlreadyExists` while another process uses the directory.
    pub fn open(directory: &Path, capacity: u64, metrics: Arc<Metrics>) -> Result<Self> {
        let subject = format!("{SUBJECT} {}", directory.display());
        let (entries, scratch) = (directory.join("entries"), directory.join("tarnfs-scratch"));
        make_private(&entries).context(&subject)?;
        let lock = File::open(&entries).context(&subject)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!(
                    AlreadyExists,
                    "{subject} is in use by another tarnfs; give each its own --cache-dir"
                )
            }
            Err(TryLockError::Error(error)) => return Err(error).context(&subject),
        }
        if scratch.exists() {
            fs::remove_dir_all(&scratch).context(&subject)?;
        }
        make_private(&scratch).context(&subject)?;
        let index = Mutex::new(EntryIndex::load(&entries, lock, capacity).context(&subject)?);
        let (blocks, files, times_emptied) = Default::default();
        Ok(Self { index, capacity, entries, scratch, blocks, files, times_emptied, metrics })
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn used(&self) -> u64 {
        self.index.lock().used()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.locate(hash(key)).is_some_and(|(_, path)| path.exists())
    }

    /// A nameless file for spills, gone when closed.
    pub fn scratch(&self) -> Result<File> {
        self.prepare_to_write()?;
        tempfile::tempfile_in(&self.scratch).context(SUBJECT)
    }

    /// Where named temporary files go. It is emptied at each start.
    pub fn scratch_dir(&self) -> &Path {
        // Making a file there will meet the same failure, and report it.
        let _ = self.prepare_to_write();
        &self.scratch
    }

    /// A value small enough to hold in memory, filled once however many threads ask.
    pub fn block(&self, key: &str, fill: impl FnOnce() -> Result<Bytes>) -> Result<Bytes> {
        self.block_part(key, 0..usize::MAX, fill)
    }

    /// The part of a block that lies in `range`.
    pub fn block_part(
        &self,
        key: &str,
        range: Range<usize>,
        fill: impl FnOnce() -> Result<Bytes>,
    ) -> Result<Bytes> {
        let key = hash(key);
        let cached = |start: usize, len| self.lookup(key)?.read(start as u64, len).ok();
        if let Some(part) = cached(range.start, range.len()) {
            return Ok(part);
        }
        let block = self.blocks.run(key, || match cached(0, usize::MAX) {
            Some(block) => Ok(block),
            None => fill().inspect(|block| self.keep_block(key, block)),
        })?;
        Ok(block.slice(range.start.min(block.len())..range.end.min(block.len())))
    }

    /// Claims a block that is neither cached nor being filled, so that one request can fill many.
    pub fn claim(&self, key: &str) -> Option<FillClaim<'_>> {
        let LoadRole::Lead(leader) = self.blocks.join(hash(key)) else { return None };
        (!self.contains(key)).then(|| FillClaim { cache: self, key: hash(key), leader })
    }

    /// A value that is written and read as a file, filled once however many threads ask. If the
    /// disk fills up, every entry is evicted and `fill` runs once more.
    pub fn file(
        &self,
        key: &str,
        fill: impl Fn(&mut File) -> Result<()>,
    ) -> Result<Arc<CachedFile>> {
        let key = hash(key);
        self.files.run(key, || {
            if let Some(file) = self.lookup(key) {
                return Ok(Arc::new(file));
            }
            self.metrics.add("cache_misses_total", &[], 1);
            let fill = |mut out: File| {
                fill(&mut out)?;
                CachedFile::with_checksums(out, key).context(SUBJECT)
            };
            let written = match self.write(key, fill) {
                Err(error) if error.kind() == ErrorKind::NoSpace => {
                    self.index.lock().evict_to(0);
                    self.write(key, fill)
                }
                other => other,
            };
            written.map(Arc::new)
        })
    }

    /// What [`Cache::file`] has kept under a key, if it is still there.
    pub fn existing_file(&self, key: &str) -> Option<Arc<CachedFile>> {
        self.lookup(hash(key)).map(Arc::new)
    }

    pub fn remove(&self, key: &str) {
        self.index.lock().remove(hash(key));
    }

    /// Removes every entry, unless this directory has been emptied for the same event before.
    pub fn empty_once(&self, event: &str) -> Result<()> {
        let record = self.entries.join(format!("emptied.{:032x}", hash(event)));
        if !record.exists() {
            self.prepare_to_write()?;
            self.times_emptied.fetch_add(1, Ordering::SeqCst);
            self.index.lock().evict_to(0);
            File::create(record).context(SUBJECT)?;
        }
        Ok(())
    }

    /// How often [`Cache::empty_once`] has emptied it since it was opened.
    pub fn times_emptied(&self) -> u64 {
        self.times_emptied.load(Ordering::SeqCst)
    }

    fn locate(&self, key: u128) -> Option<(EntryRecord, PathBuf)> {
        let mut index = self.index.lock();
        let record = *index.get(key)?;
        Some((record, index.path(key, &record)))
    }

    /// Opens an entry. One that is missing, cut or changed is forgotten, to be rebuilt.
    fn lookup(&self, key: u128) -> Option<CachedFile> {
        let (record, path) = self.locate(key)?;
        let open = || -> Result<CachedFile> {
            let entry = CachedFile::open(path, key, record.value_bytes)?;
            if record.checked.is_none() {
                // Records the use, for the order of eviction after the next restart.
                entry.file().set_modified(SystemTime::now())?;
            }
            let changed = Some(entry.change_time()?);
            if changed != record.checked {
                entry.check()?;
                self.index.lock().get(key).into_iter().for_each(|record| record.checked = changed);
            }
            Ok(entry)
        };
        let entry = open().inspect_err(|_| self.index.lock().remove(key)).ok()?;
        self.metrics.add("cache_hits_total", &[], 1);
        Some(entry)
    }

    /// The caller has the bytes either way, so a full cache disk costs time and fails no read.
    fn keep_block(&self, key: u128, block: &[u8]) {
        self.metrics.add("cache_misses_total", &[], 1);
        let fits = block.len() as u64 <= self.capacity;
        if fits && self.write(key, |out| CachedFile::of_bytes(out, key, block)).is_err() {
            self.metrics.add("cache_write_errors_total", &[], 1);
        }
    }

    fn write(&self, key: u128, fill: impl Fn(File) -> Result<CachedFile>) -> Result<CachedFile> {
        self.prepare_to_write()?;
        let (file, name) = NamedTempFile::new_in(&self.scratch).context(SUBJECT)?.into_parts();
        let entry = fill(file)?;
        if entry.len() > self.capacity {
            let (size, capacity) = (ByteSize(entry.len()), ByteSize(self.capacity));
            bail!(Limit, "{size} does not fit in the cache of {capacity}; raise --cache-size");
        }
        // The file is open, so it can be read even if its directory was deleted meanwhile.
        let path = self.keep(key, name, &entry);
        let path = path.inspect_err(|_| self.metrics.add("cache_write_errors_total", &[], 1));
        Ok(entry.kept_at(path.ok()))
    }

    fn keep(&self, key: u128, name: TempPath, entry: &CachedFile) -> Result<PathBuf> {
        let file_bytes = entry.file().metadata()?.len();
        let record = EntryRecord { value_bytes: entry.len(), file_bytes, checked: None };
        let mut index = self.index.lock();
        index.remove(key);
        let path = index.path(key, &record);
        name.persist(&path).map_err(|failure| failure.error)?;
        index.insert(key, EntryRecord { checked: entry.change_time().ok(), ..record });
        Ok(path)
    }

    /// Makes the directories again if they have been deleted, and leaves room on their disk.
    fn prepare_to_write(&self) -> Result<()> {
        let mut index = self.index.lock();
        if !index.is_in_place() {
            make_private(&self.entries).context(SUBJECT)?;
            let lock = File::open(&self.entries).context(SUBJECT)?;
            // Another process may have taken the directory while it was free. Sharing it is safe,
            // since entries appear by rename and are checked as they are read.
            let _ = lock.try_lock();
            *index = EntryIndex::load(&self.entries, lock, self.capacity).context(SUBJECT)?;
        }
        index.leave_disk_room();
        make_private(&self.scratch).context(SUBJECT)
    }
}

impl FillClaim<'_> {
    pub fn fill(self, block: Result<Bytes>) {
        if let Ok(block) = &block {
            self.cache.keep_block(self.key, block);
        }
        self.leader.finish(block);
    }
}

fn make_private(directory: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

fn hash(key: &str) -> u128 {
    xxh3_128(key.as_bytes())
}
