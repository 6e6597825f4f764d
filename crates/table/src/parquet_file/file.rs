//! A stored Parquet file's bytes.
//!
//! A remote file is cached in blocks that follow its column chunks, so reading one column never
//! fetches another's bytes. A local file is left to the kernel's page cache.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet::file::metadata::ParquetMetaData;

use tarnfs_base::cache::{CachedFile, FillClaim};
use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail};
use tarnfs_base::memory::{Purpose, Reservation, memo_key};
use tarnfs_base::store::{Location, ReadRange};

use super::footer::{self, Footer, TAIL};

// The footer's key in the disk cache, or that of the cached file which holds it.
memo_key!(FooterKey(&'a str) => Footer);

/// A longer chunk is cut into blocks of this size, which is also the most that one request
/// gathers. At an object store's 20 ms and 100 MB/s, it keeps a connection two-thirds busy.
const BLOCK: u64 = 4 << 20;

#[derive(Clone)]
pub struct StoredFile {
    pub(super) env: Arc<Env>,
    source: FileOrigin,
    id: Arc<str>,
    table_id: u128,
    footer: Arc<Footer>,
}

/// A span to fetch, and the blocks in it.
type RangeFetch<'a> = (Range<u64>, Vec<(Range<u64>, FillClaim<'a>)>);

#[derive(Clone)]
enum FileOrigin {
    Local(Location),
    Remote(Location),
    Cached(Arc<CachedFile>),
}

impl StoredFile {
    /// Opens a file whose name no other has had. `size` is what the table's metadata records. It
    /// only tells versions of a name apart, since it can be wrong.
    pub fn open(env: &Arc<Env>, location: &Location, size: u64) -> Result<Self> {
        Self::open_in_table(env, location, size, 0)
    }

    /// Opens a data file. See [`crate::SliceFile::Stored`] for why it takes the table's id.
    pub(crate) fn open_in_table(
        env: &Arc<Env>,
        location: &Location,
        size: u64,
        table_id: u128,
    ) -> Result<Self> {
        let key = footer_key(location, size, table_id);
        let fetch = || {
            let (tail, object) = env.store.read(location, ReadRange::Tail(TAIL))?;
            footer::fetch(&tail, object.size, object.modified_ms, |range| {
                env.store.get_range(location, range)
            })
            .context(location)
        };
        let remote = location.local().is_none();
        let footer = remember(env, &key, || {
            let record = if remote { env.cache.block(&key, fetch) } else { fetch() };
            Footer::decode(record?).context(location)
        })?;
        let source = if remote { FileOrigin::Remote } else { FileOrigin::Local }(location.clone());
        Ok(Self { env: env.clone(), source, id: location.as_str().into(), table_id, footer })
    }

    /// Drops from memory the footer of a file that its table no longer has.
    pub fn forget(env: &Env, location: &Location, size: u64, table_id: u128) {
        env.memory.forget(&FooterKey(&footer_key(location, size, table_id)));
    }

    /// A file that tarnfs built in its cache under the key `id`.
    pub fn cached(
        env: &Arc<Env>,
        id: &str,
        file: Arc<CachedFile>,
        modified_ms: i64,
    ) -> Result<Self> {
        let footer = remember(env, id, || {
            let tail = file.read(file.len().saturating_sub(TAIL), TAIL as usize)?;
            let read =
                |range: Range<u64>| file.read(range.start, (range.end - range.start) as usize);
            Footer::decode(footer::fetch(&tail, file.len(), modified_ms, read)?)
        })?;
        Ok(Self {
            env: env.clone(),
            source: FileOrigin::Cached(file),
            id: id.replace('\0', " ").into(),
            table_id: 0,
            footer,
        })
    }

    /// Names the file in messages and cache keys.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn metadata(&self) -> &Arc<ParquetMetaData> {
        &self.footer.metadata
    }

    /// The sum over the row groups; some writers leave the footer's own total wrong.
    pub fn rows(&self) -> u64 {
        self.footer.rows
    }

    pub fn modified_ms(&self) -> i64 {
        self.footer.modified_ms
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.source, FileOrigin::Remote(_))
    }

    /// Where a column chunk is. It lies inside the file.
    pub fn chunk_range(&self, group: usize, column: usize) -> Range<u64> {
        let chunk =
            self.metadata().row_groups().get(group).and_then(|group| group.columns().get(column));
        chunk.map_or(0..0, footer::chunk_range)
    }

    pub fn chunk(&self, group: usize, column: usize) -> Result<Bytes> {
        self.read(self.chunk_range(group, column))
    }

    /// The bytes of a chunk that `part`, counted from the chunk's start, covers.
    pub fn chunk_part(&self, group: usize, column: usize, part: Range<u64>) -> Result<Bytes> {
        let chunk = self.chunk_range(group, column);
        let place = |offset: u64| chunk.start.saturating_add(offset).min(chunk.end);
        self.read(place(part.start)..place(part.end))
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        match &self.source {
            _ if range.is_empty() => Ok(Bytes::new()),
            FileOrigin::Local(location) => self.env.store.get_range(location, range),
            FileOrigin::Cached(file) => file.read(range.start, (range.end - range.start) as usize),
            FileOrigin::Remote(location) => self.read_blocks(location, range),
        }
    }

    /// [`StoredFile::fetch`], with a failure left for the read that needs the bytes to report.
    pub fn prefetch(&self, chunks: &[(usize, usize)]) {
        let _ = self.fetch(chunks);
    }

    /// Brings `(group, column)` chunks into the cache with as few requests as their places
    /// allow, all at once.
    pub(super) fn fetch(&self, chunks: &[(usize, usize)]) -> Result<()> {
        let FileOrigin::Remote(location) = &self.source else { return Ok(()) };
        let mut wanted: Vec<_> = chunks
            .iter()
            .flat_map(|&(group, column)| blocks(self.chunk_range(group, column)))
            .collect();
        wanted.sort_by_key(|block| block.start);
        let mut requests: Vec<RangeFetch> = Vec::new();
        // Fetching more would evict blocks before they are read.
        let mut room = self.env.cache.capacity() / 4;
        for block in wanted {
            let Some(left) = room.checked_sub(block.end - block.start) else { break };
            room = left;
            let Some(claim) = self.env.cache.claim(&self.block_key(&block)) else { continue };
            match requests.last_mut() {
                Some((span, claims))
                    if span.end == block.start && block.end - span.start <= BLOCK =>
                {
                    span.end = block.end;
                    claims.push((block, claim));
                }
                _ => requests.push((block.clone(), vec![(block, claim)])),
            }
        }
        self.env.parallel_io(requests, |(span, claims)| {
            let _memory = self.reserve_to_fetch(&span);
            let fetched = self.env.store.get_range(location, span.clone());
            for (block, claim) in claims {
                claim.fill(fetched.clone().map(|bytes| bytes.slice(within(&block, span.start))));
            }
            fetched.map(drop)
        })?;
        Ok(())
    }

    /// The end of the chunk that holds a byte.
    pub(super) fn chunk_end(&self, offset: u64) -> Option<u64> {
        self.chunk_at(offset).map(|chunk| chunk.end)
    }

    fn chunk_at(&self, offset: u64) -> Option<&Range<u64>> {
        let chunks = &self.footer.chunks;
        chunks[..chunks.partition_point(|chunk| chunk.start <= offset)]
            .last()
            .filter(|chunk| chunk.end > offset)
    }

    fn read_blocks(&self, location: &Location, range: Range<u64>) -> Result<Bytes> {
        let mut pieces = Vec::new();
        let mut at = range.start;
        while at < range.end {
            // Bytes outside every chunk, such as a page index, are a block of their own.
            let block = self
                .chunk_at(at)
                .and_then(|chunk| blocks(chunk.clone()).find(|block| block.end > at));
            let block = block.unwrap_or(at..range.end);
            let part = at..range.end.min(block.end);
            at = part.end;
            pieces.push((block, part));
        }
        let mut pieces = self.env.parallel_io(pieces, |(block, part)| {
            let fetch = || {
                let _memory = self.reserve_to_fetch(&block);
                self.env.store.get_range(location, block.clone())
            };
            let bytes = self.env.cache.block_part(
                &self.block_key(&block),
                within(&part, block.start),
                fetch,
            )?;
            if bytes.len() as u64 != part.end - part.start {
                bail!(Corrupt, "{location} is shorter than its footer says");
            }
            Ok(bytes)
        })?;
        Ok(if pieces.len() == 1 { pieces.swap_remove(0) } else { pieces.concat().into() })
    }

    fn reserve_to_fetch(&self, span: &Range<u64>) -> Reservation<'_> {
        self.env.memory.reserve(Purpose::Fetch, (span.end - span.start) as usize)
    }

    fn block_key(&self, block: &Range<u64>) -> String {
        let Self { id, table_id, footer, .. } = self;
        format!("block\0{id}\0{table_id:x}\0{}\0{block:?}", footer.modified_ms)
    }
}

fn footer_key(location: &Location, size: u64, table_id: u128) -> String {
    format!("footer\0{location}\0{size}\0{table_id:x}")
}

fn remember(env: &Env, key: &str, read: impl FnOnce() -> Result<Footer>) -> Result<Arc<Footer>> {
    env.memory.memo(&FooterKey(key), || {
        let footer = read()?;
        let bytes = footer.metadata.memory_size();
        Ok((footer, bytes))
    })
}

fn blocks(chunk: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = chunk.end;
    chunk.step_by(BLOCK as usize).map(move |start| start..end.min(start + BLOCK))
}

fn within(range: &Range<u64>, origin: u64) -> Range<usize> {
    (range.start - origin) as usize..(range.end - origin) as usize
}
