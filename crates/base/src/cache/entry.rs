//! One value in the cache: an immutable file that is checked whenever it is read.
//!
//! The file holds the value, and then a CRC-32 for each page of it. So a small read of a large
//! value checks only the pages that it touches.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use bytes::Bytes;

use crate::error::{Context, Result, bail};

const PAGE_BYTES: usize = 4096;
const CHECKSUM_BYTES: usize = 4;
/// How much is read at a time in a pass over a whole value.
const STEP_BYTES: usize = 64 * PAGE_BYTES;

/// Stays readable after the cache evicts it.
pub struct CachedFile {
    file: File,
    key: u128,
    len: u64,
    /// Where the cache keeps it, if it does.
    path: Option<PathBuf>,
}

/// The kernel's time of a file's last change, in seconds and nanoseconds.
pub(super) type ChangeTime = (i64, i64);

impl CachedFile {
    pub(super) fn open(path: PathBuf, key: u128, len: u64) -> Result<Self> {
        let file = File::open(&path)?;
        if file.metadata()?.len() < len {
            bail!(Io, "{} is cut short", path.display());
        }
        Ok(Self { file, key, len, path: Some(path) })
    }

    /// Takes a finished scratch file, which the cache does not keep, to check it like an entry.
    pub fn from_scratch(file: File) -> Result<Self> {
        Self::with_checksums(file, 0)
    }

    /// Appends the checksums to a file that holds a whole value.
    pub(super) fn with_checksums(file: File, key: u128) -> Result<Self> {
        let entry = Self { len: file.metadata()?.len(), file, key, path: None };
        for start in (0..entry.len).step_by(STEP_BYTES) {
            let checksums = entry.checksums(start, &entry.read_unchecked(start, STEP_BYTES)?);
            entry.file.write_all_at(&checksums, entry.checksum_offset(start))?;
        }
        Ok(entry)
    }

    /// Writes a value that is in memory to an empty file, with its checksums.
    pub(super) fn of_bytes(file: File, key: u128, value: &[u8]) -> Result<Self> {
        let entry = Self { len: value.len() as u64, file, key, path: None };
        entry.file.write_all_at(value, 0)?;
        entry.file.write_all_at(&entry.checksums(0, value), entry.checksum_offset(0))?;
        Ok(entry)
    }

    pub(super) fn kept_at(self, path: Option<PathBuf>) -> Self {
        Self { path, ..self }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Up to `len` bytes: fewer at the end of the value. An entry that fails a read is removed
    /// from the cache, so whoever next asks for its key builds it again.
    pub fn read(&self, offset: u64, len: usize) -> Result<Bytes> {
        let len = self.len.saturating_sub(offset).min(len as u64) as usize;
        if len == 0 {
            return Ok(Bytes::new());
        }
        let skipped = offset as usize % PAGE_BYTES;
        let pages = self
            .read_pages(offset - skipped as u64, (skipped + len).next_multiple_of(PAGE_BYTES))
            .inspect_err(|_| self.path.iter().for_each(|path| drop(fs::remove_file(path))))
            .context("an entry of the cache is damaged, and will be built again")?;
        Ok(Bytes::from(pages).slice(skipped..skipped + len))
    }

    /// The whole value, checked now and paged in as it is touched. The mapping needs no descriptor.
    pub fn map(&self) -> Result<Bytes> {
        self.check()?;
        // SAFETY: the cache never changes a file once it is named, and its directory is private.
        let mapping = unsafe { memmap2::MmapOptions::new().len(self.len as usize).map(&self.file) };
        Ok(Bytes::from_owner(mapping?))
    }

    /// Checks every page.
    pub(super) fn check(&self) -> Result<()> {
        (0..self.len).step_by(STEP_BYTES).try_for_each(|at| self.read(at, STEP_BYTES).map(drop))
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub(super) fn change_time(&self) -> Result<ChangeTime> {
        let metadata = self.file.metadata()?;
        Ok((metadata.ctime(), metadata.ctime_nsec()))
    }

    fn read_pages(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        let pages = self.read_unchecked(start, len)?;
        let found = self.checksums(start, &pages);
        let mut recorded = vec![0; found.len()];
        self.file.read_exact_at(&mut recorded, self.checksum_offset(start))?;
        if found != recorded {
            bail!(Io, "a page does not match its checksum");
        }
        Ok(pages)
    }

    fn read_unchecked(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (self.len - start).min(len as u64) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes)
    }

    /// Each checksum starts from the key and the page's number, so that a sound page of another
    /// entry, or from elsewhere in this one, does not pass.
    fn checksums(&self, start: u64, pages: &[u8]) -> Vec<u8> {
        let numbered = pages.chunks(PAGE_BYTES).zip(start / PAGE_BYTES as u64..);
        let checksum = |(page, number): (&[u8], u64)| {
            let mut hasher = crc32fast::Hasher::new_with_initial(self.key as u32 ^ number as u32);
            hasher.update(page);
            hasher.finalize().to_le_bytes()
        };
        numbered.flat_map(checksum).collect()
    }

    fn checksum_offset(&self, page_start: u64) -> u64 {
        self.len + page_start / PAGE_BYTES as u64 * CHECKSUM_BYTES as u64
    }
}
