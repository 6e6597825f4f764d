//! A segment: the key index of one file. It is the bodies of its runs, then their heads, then the
//! heads' length and a digest of the whole.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::BinaryArray;
use bytes::{Buf, Bytes};
use tempfile::{SpooledData, SpooledTempFile};
use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::cache::CachedFile;
use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result};
use tarnfs_base::memory::memo_key;

use super::filter;
use super::run::{EncodedRun, IndexRun, damaged, search_block};

memo_key!(SegmentKey(&'a str) => Segment);
// A segment's digest, and for a run's blocks or its filter their offset there.
memo_key!(RunsKey(&'a u64) => Vec<IndexRun>);
memo_key!(PartKey(&'a u64, u64) => Bytes);

/// A segment up to this size is kept whole in memory, so that many small files cost no reads.
const SMALL_BYTES: usize = 256 << 10;
const TRAILER_BYTES: u64 = 16;
/// Reading one block on its own costs about what this many bytes of a long read do.
const BLOCK_COST_BYTES: u64 = 8 << 10;

pub struct SegmentWriter {
    out: SpooledTempFile,
    heads: Vec<u8>,
    digest: Xxh3,
}

pub struct Segment {
    source: SegmentBytes,
    digest: u64,
    runs: Arc<Vec<IndexRun>>,
}

enum SegmentBytes {
    Memory(Bytes),
    Disk(Arc<CachedFile>),
}

/// Sorted keys to look for, with the hash of each.
pub struct Probes<'a> {
    pub keys: &'a BinaryArray,
    hashes: Vec<u64>,
}

impl<'a> Probes<'a> {
    pub fn new(keys: &'a BinaryArray) -> Self {
        Self { keys, hashes: keys.iter().flatten().map(filter::hash).collect() }
    }
}

impl SegmentWriter {
    pub fn new(env: &Env) -> Self {
        let out = tempfile::spooled_tempfile_in(SMALL_BYTES, env.cache.scratch_dir());
        Self { out, heads: Vec::new(), digest: Xxh3::new() }
    }

    /// Adds the keys of the rows that come next in the file.
    pub fn push(&mut self, run: &EncodedRun) -> Result<()> {
        if run.rows > 0 {
            self.heads.extend(&run.head);
            self.digest.update(&run.body);
            self.out.write_all(&run.body).context("cache directory")?;
        }
        Ok(())
    }

    /// With a name, the segment is also kept for later commits, if the cache can take it.
    pub fn finish(mut self, env: &Env, name: Option<&str>) -> Result<Arc<Segment>> {
        self.digest.update(&self.heads);
        let trailer = [self.heads.len() as u64, self.digest.digest()].map(u64::to_le_bytes);
        self.heads.extend(trailer.as_flattened());
        self.out.write_all(&self.heads).context("cache directory")?;
        let keep = |fill: &dyn Fn(&mut File) -> io::Result<()>| {
            env.cache.file(name?, |out| Ok(fill(out)?)).ok()
        };
        let source = match self.out.into_inner() {
            SpooledData::InMemory(bytes) => {
                keep(&|out| out.write_all(bytes.get_ref()));
                SegmentBytes::Memory(bytes.get_ref().clone().into())
            }
            SpooledData::OnDisk(file) => {
                let kept = keep(&|out| (&file).rewind().and(io::copy(&mut &file, out)).map(drop));
                SegmentBytes::Disk(
                    kept.map_or_else(|| CachedFile::from_scratch(file).map(Arc::new), Ok)?,
                )
            }
        };
        Segment::open(env, source, name)
    }
}

impl Segment {
    /// The segment of this name, if it is in memory.
    pub fn at_hand(env: &Env, name: &str) -> Option<Arc<Self>> {
        env.memory.peek(&SegmentKey(name))
    }

    /// The segment of this name, if the cache has a sound copy.
    pub fn cached(env: &Env, name: &str) -> Option<Arc<Self>> {
        let file = env.cache.existing_file(name)?;
        let source = if file.len() <= SMALL_BYTES as u64 {
            SegmentBytes::Memory(file.read(0, SMALL_BYTES).ok()?)
        } else {
            SegmentBytes::Disk(file)
        };
        Self::open(env, source, Some(name)).ok()
    }

    /// Takes the segment of this name out of memory and the cache.
    pub fn discard(env: &Env, name: &str) {
        env.memory.forget(&SegmentKey(name));
        env.cache.remove(name);
    }

    fn open(env: &Env, source: SegmentBytes, name: Option<&str>) -> Result<Arc<Self>> {
        let len = source.len();
        let heads_end = len.checked_sub(TRAILER_BYTES).ok_or_else(damaged)?;
        let mut trailer = source.read(heads_end..len)?;
        let heads_start = heads_end.checked_sub(trailer.get_u64_le()).ok_or_else(damaged)?;
        let digest = trailer.get_u64_le();
        let parse = || {
            let runs = IndexRun::parse_all(&source.read(heads_start..heads_end)?)?;
            let size = runs.iter().map(IndexRun::size).sum();
            Ok((runs, size))
        };
        if !matches!(source, SegmentBytes::Memory(_)) {
            let runs = env.memory.memo(&RunsKey(&digest), parse)?;
            return Ok(Arc::new(Self { source, digest, runs }));
        }
        let (runs, size) = parse()?;
        let segment = Arc::new(Self { source, digest, runs: Arc::new(runs) });
        if let Some(name) = name {
            env.memory.insert(&SegmentKey(name), segment.clone(), len as usize + size);
        }
        Ok(segment)
    }

    /// Whether it holds a file open.
    pub fn is_on_disk(&self) -> bool {
        !matches!(self.source, SegmentBytes::Memory(_))
    }

    /// Calls `found` with a probe's row, and the position and value of each entry with its key.
    pub fn search(
        &self,
        env: &Env,
        probes: &Probes,
        among: Range<usize>,
        mut found: impl FnMut(usize, u64, &[u8]),
    ) -> Result<()> {
        let mut key = Vec::new();
        for run in self.runs.iter() {
            let mut left = run.covered(probes.keys, among.clone());
            // An empty filter lets every key through.
            let filter = self.held(env, run.filter(), left.len())?.unwrap_or_default();
            let (all_blocks, mut blocks) = (run.all_blocks(), None);
            let mut last_block = 0;
            while !left.is_empty() {
                if !filter::may_hold(&filter, probes.hashes[left.start]) {
                    left.start += 1;
                    continue;
                }
                if blocks.is_none() {
                    let passes = |row: &usize| filter::may_hold(&filter, probes.hashes[*row]);
                    let reads = left.clone().filter(passes).count();
                    blocks = Some(self.held(env, all_blocks.clone(), reads)?);
                }
                let (block, inside) = run.block_of(probes.keys, left.clone(), last_block);
                (left.start, last_block) = (inside.end, block);
                let block = match blocks.as_ref().and_then(Option::as_ref) {
                    Some(held) => part_of(held, all_blocks.start, run.block(block))?,
                    None => self.source.read(run.block(block))?,
                };
                search_block(&block, probes.keys, inside, &mut key, |row, position, value| {
                    found(row, run.first_row + position, value);
                })?;
            }
        }
        Ok(())
    }

    /// A part of a run, if it is in memory or so many reads of single blocks repay putting it there.
    fn held(&self, env: &Env, range: Range<u64>, reads: usize) -> Result<Option<Bytes>> {
        if reads == 0 {
            return Ok(None);
        } else if !self.is_on_disk() {
            return self.source.read(range).map(Some);
        }
        let key = PartKey(&self.digest, range.start);
        let size = range.end.saturating_sub(range.start);
        let part = if reads as u64 * BLOCK_COST_BYTES >= size {
            Some(env.memory.memo(&key, || Ok((self.source.read(range)?, size as usize)))?)
        } else {
            env.memory.peek(&key)
        };
        Ok(part.as_deref().cloned())
    }
}

/// A range of the segment, out of bytes that begin at `origin` in it.
fn part_of(held: &Bytes, origin: u64, range: Range<u64>) -> Result<Bytes> {
    let place = |offset: u64| offset.wrapping_sub(origin) as usize;
    Ok(held.slice_ref(held.get(place(range.start)..place(range.end)).ok_or_else(damaged)?))
}

impl SegmentBytes {
    fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::Disk(file) => file.len(),
        }
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let len = range.end.checked_sub(range.start).ok_or_else(damaged)? as usize;
        let bytes = match self {
            Self::Memory(bytes) => part_of(bytes, 0, range)?,
            Self::Disk(file) => file.read(range.start, len)?,
        };
        if bytes.len() == len { Ok(bytes) } else { Err(damaged()) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_search_finds_exactly_the_entries_with_a_probed_key() {
        let directory = tempfile::tempdir().unwrap();
        let env = Env::for_test(directory.path());
        let mut random = fastrand::Rng::with_seed(2);
        for (rows, distinct) in [(1, 3), (900, 4), (3_000, 5_000), (30_000, 60_000)] {
            let mut key = || random.u32(..distinct).to_string().into_bytes();
            let stored: Vec<_> = (0..rows).map(|_| key()).collect();
            let mut writer = SegmentWriter::new(&env);
            for run in stored.chunks(7_000).map(BinaryArray::from_iter_values) {
                writer.push(&EncodedRun::new(&run, &run)).unwrap();
            }
            let name = format!("segment of {rows}");
            writer.finish(&env, Some(&name)).unwrap();
            let segment = Segment::cached(&env, &name).unwrap();
            assert_eq!(segment.is_on_disk(), rows == 30_000);
            for count in [2, 2_000] {
                let mut sought: Vec<_> = (0..count).map(|_| key()).collect();
                sought.sort();
                let keys = BinaryArray::from_iter_values(&sought);
                let mut found = BTreeSet::new();
                let note = |row: usize, position, value: &[u8]| {
                    assert_eq!(value, sought[row]);
                    assert!(found.insert((row, position)));
                };
                segment.search(&env, &Probes::new(&keys), 0..count, note).unwrap();
                let expected = stored.iter().zip(0..).filter_map(|(key, position)| {
                    let row = sought.partition_point(|other| other < key);
                    (sought.get(row) == Some(key)).then_some((row, position))
                });
                assert_eq!(found, expected.collect());
            }
        }
    }
}
