//! The disk cache: blocks of remote files, merged views and index segments, under one budget.
//!
//! Everything here can be rebuilt, so nothing is synced. Instead each entry carries a checksum,
//! which a process checks before it first serves an entry that it did not write.

mod entry;
mod index;
#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use bytesize::ByteSize;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

pub use entry::CachedFile;
use index::{Index, Record};

use crate::error::{Context, Result, bail};
use crate::memory::{Flights, Leader, Turn};
use crate::metrics::Metrics;

pub struct Cache {
    index: Mutex<Index>,
    capacity: u64,
    scratch: PathBuf,
    blocks: Flights<Bytes>,
    files: Flights<Arc<CachedFile>>,
    metrics: Arc<Metrics>,
    /// Held for its lock.
    _lock: File,
}

/// The right to fill a block that nobody else is filling. Those who want it wait until it is
/// filled or dropped.
pub struct Claim<'a> {
    cache: &'a Cache,
    key: u128,
    leader: Leader<'a, Bytes>,
}

impl Cache {
    /// Fails with `AlreadyExists` while another process uses the directory.
    pub fn open(directory: &Path, capacity: u64, metrics: Arc<Metrics>) -> Result<Self> {
        let subject = format!("cache directory {}", directory.display());
        let (entries, scratch) = (directory.join("entries"), directory.join("tarnfs-scratch"));
        let make =
            |path| DirBuilder::new().recursive(true).mode(0o700).create(path).context(&subject);
        make(&entries)?;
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
        make(&scratch)?;
        let index = Mutex::new(Index::load(&entries, capacity).context(&subject)?);
        let (blocks, files) = Default::default();
        Ok(Self { index, capacity, scratch, blocks, files, metrics, _lock: lock })
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn used(&self) -> u64 {
        self.index.lock().used()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.index.lock().get(hash(key)).is_some()
    }

    /// A nameless file for spills, gone when closed.
    pub fn scratch(&self) -> Result<File> {
        tempfile::tempfile_in(&self.scratch).context("cache directory")
    }

    /// Where named temporary files go. It is emptied at each start.
    pub fn scratch_dir(&self) -> &Path {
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
        if let Some(file) = self.lookup(key) {
            return file.read(range.start as u64, range.len());
        }
        let block = self.blocks.run(key, || match self.lookup(key) {
            Some(file) => file.read(0, usize::MAX),
            None => fill().inspect(|block| self.keep_block(key, block)),
        })?;
        Ok(block.slice(range.start.min(block.len())..range.end.min(block.len())))
    }

    /// Claims a block that is neither cached nor being filled, so that one request can fill many.
    pub fn claim(&self, key: &str) -> Option<Claim<'_>> {
        let Turn::Lead(leader) = self.blocks.join(hash(key)) else { return None };
        (!self.contains(key)).then(|| Claim { cache: self, key: hash(key), leader })
    }

    /// A value that is written and read as a file, filled once however many threads ask.
    pub fn file(
        &self,
        key: &str,
        fill: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<Arc<CachedFile>> {
        let key = hash(key);
        self.files.run(key, || {
            if let Some(file) = self.lookup(key) {
                return Ok(Arc::new(file));
            }
            self.metrics.add("cache_misses_total", &[], 1);
            let mut temporary = NamedTempFile::new_in(&self.scratch).context("cache directory")?;
            fill(temporary.as_file_mut())?;
            let file = CachedFile::new(temporary.as_file().try_clone()?)?;
            if file.len() > self.capacity {
                let (size, capacity) = (ByteSize(file.len()), ByteSize(self.capacity));
                bail!(Limit, "{size} does not fit in the cache of {capacity}; raise --cache-size");
            }
            self.keep(key, temporary, file.checksum()?, file.len())?;
            Ok(Arc::new(file))
        })
    }

    /// Opens an entry. One that is missing, cut or changed is forgotten, to be rebuilt.
    fn lookup(&self, key: u128) -> Option<CachedFile> {
        let (record, path) = {
            let mut index = self.index.lock();
            let record = *index.get(key)?;
            (record, index.path(key, &record))
        };
        let checked = || {
            let file = File::open(&path).ok()?;
            if !record.trusted {
                // Records the use, for the order of eviction after the next restart.
                file.set_modified(SystemTime::now()).ok()?;
            }
            let file = CachedFile::new(file).ok().filter(|file| file.len() == record.len)?;
            (record.trusted || file.checksum().ok()? == record.checksum).then_some(file)
        };
        let file = checked();
        if file.is_none() {
            self.index.lock().remove(key);
            return None;
        }
        if !record.trusted
            && let Some(record) = self.index.lock().get(key)
        {
            record.trusted = true;
        }
        self.metrics.add("cache_hits_total", &[], 1);
        file
    }

    /// The caller has the bytes either way, so a full cache disk costs time and fails no read.
    fn keep_block(&self, key: u128, block: &[u8]) {
        self.metrics.add("cache_misses_total", &[], 1);
        let write = || {
            let mut temporary = NamedTempFile::new_in(&self.scratch)?;
            temporary.write_all(block)?;
            self.keep(key, temporary, xxh3_64(block), block.len() as u64)
        };
        if block.len() as u64 <= self.capacity && write().is_err() {
            self.metrics.add("cache_write_errors_total", &[], 1);
        }
    }

    fn keep(&self, key: u128, temporary: NamedTempFile, checksum: u64, len: u64) -> Result<()> {
        let record = Record { checksum, len, trusted: true };
        let mut index = self.index.lock();
        index.remove(key);
        temporary.persist(index.path(key, &record)).map_err(|failure| failure.error)?;
        index.insert(key, record);
        Ok(())
    }
}

impl Claim<'_> {
    pub fn fill(self, block: Result<Bytes>) {
        if let Ok(block) = &block {
            self.cache.keep_block(self.key, block);
        }
        self.leader.finish(block);
    }
}

fn hash(key: &str) -> u128 {
    xxh3_128(key.as_bytes())
}
