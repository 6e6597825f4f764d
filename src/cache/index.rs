//! Which entries the cache directory holds, in order of use, under one budget.
//!
//! The directory is its own index: an entry's file is named for its key's hash and its checksum,
//! and its modification time orders it after a restart.

use std::fs;
use std::path::{Path, PathBuf};

use lru::LruCache;

use crate::error::Result;

/// Files take whole filesystem blocks.
const DISK_BLOCK: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Record {
    pub checksum: u64,
    pub len: u64,
    /// Whether this process has written or checked its bytes.
    pub trusted: bool,
}

pub struct Index {
    directory: PathBuf,
    capacity: u64,
    used: u64,
    records: LruCache<u128, Record>,
}

impl Index {
    pub fn load(directory: &Path, capacity: u64) -> Result<Self> {
        let mut found = Vec::new();
        for file in fs::read_dir(directory)? {
            let file = file?;
            if let Some((key, checksum)) = file.file_name().to_str().and_then(parse_name) {
                let metadata = file.metadata()?;
                found.push((
                    metadata.modified()?,
                    key,
                    Record { checksum, len: metadata.len(), trusted: false },
                ));
            }
        }
        found.sort_by_key(|(used_at, ..)| *used_at);
        let mut index = Self {
            directory: directory.to_owned(),
            capacity,
            used: 0,
            records: LruCache::unbounded(),
        };
        for (_, key, record) in found {
            index.remove(key);
            index.insert(key, record);
        }
        Ok(index)
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn path(&self, key: u128, record: &Record) -> PathBuf {
        self.directory.join(format!("{key:032x}-{:016x}", record.checksum))
    }

    /// Counts as a use.
    pub fn get(&mut self, key: u128) -> Option<&mut Record> {
        self.records.get_mut(&key)
    }

    /// Adds an entry whose key is absent, and evicts until the budget holds.
    pub fn insert(&mut self, key: u128, record: Record) {
        self.used += record.len.next_multiple_of(DISK_BLOCK);
        self.records.put(key, record);
        while self.used > self.capacity {
            let Some((&oldest, _)) = self.records.peek_lru() else { break };
            self.remove(oldest);
        }
    }

    pub fn remove(&mut self, key: u128) {
        if let Some(record) = self.records.pop(&key) {
            self.used -= record.len.next_multiple_of(DISK_BLOCK);
            // A file that is already gone is what we wanted.
            let _ = fs::remove_file(self.path(key, &record));
        }
    }
}

fn parse_name(name: &str) -> Option<(u128, u64)> {
    let (key, checksum) = name.split_once('-')?;
    Some((u128::from_str_radix(key, 16).ok()?, u64::from_str_radix(checksum, 16).ok()?))
}
