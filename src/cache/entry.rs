//! One value in the cache: an immutable file, open for reading.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use crate::error::Result;

/// Stays readable after the cache evicts it.
pub struct CachedFile {
    file: File,
    len: u64,
}

impl CachedFile {
    pub(super) fn new(file: File) -> Result<Self> {
        Ok(Self { len: file.metadata()?.len(), file })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Up to `len` bytes: fewer at the end of the file.
    pub fn read(&self, offset: u64, len: usize) -> Result<Bytes> {
        let mut bytes = vec![0; self.len.saturating_sub(offset).min(len as u64) as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes.into())
    }

    /// The whole file, paged in as it is touched. The mapping needs no descriptor.
    pub fn map(&self) -> Result<Bytes> {
        // SAFETY: the cache never changes a file once it is named, and its directory is private
        // and locked.
        Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&self.file) }?))
    }

    pub(super) fn checksum(&self) -> Result<u64> {
        const STEP: usize = 256 << 10;
        let mut hasher = Xxh3::new();
        for offset in (0..self.len).step_by(STEP) {
            hasher.update(&self.read(offset, STEP)?);
        }
        Ok(hasher.digest())
    }
}
