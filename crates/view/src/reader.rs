//! Answers reads of an open view, part by part.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use tarnfs_base::background::Background;
use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::memo_key;
use tarnfs_table::parquet_file::StoredFile;

use crate::chunk::{PageReader, ViewChunk};
use crate::layout::{RegionContent, ViewLayout, ViewRegion};
use crate::read_ahead::{ReadAhead, ReadAheadWork};
use crate::rope::{ReadBuffer, Rope};
use crate::survey::{ChunkSurvey, Piece};
use crate::{OpenedView, piece, rewrite};

// A view's name, and the offset at which the piece starts.
memo_key!(PieceKey(&'a str, u64) => Rope);

/// A piece is large above this fraction of the memory limit, a quarter of which keeps pieces.
const LARGE_PIECE_SHARE: usize = 32;

/// A chunk of this size is fetched whole, however little of it is read.
const SMALL_CHUNK: u64 = 4 << 20;

/// One open file. Work that it started ahead of its reads stops when it is dropped.
pub struct ViewReader(ReaderSource);

enum ReaderSource {
    Literal(Bytes),
    Slice(Arc<SliceReader>),
}

impl ViewReader {
    pub(crate) fn of_literal(bytes: Bytes) -> Self {
        Self(ReaderSource::Literal(bytes))
    }

    pub(crate) fn new(view: OpenedView, layout: Arc<ViewLayout>) -> Self {
        let read_ahead = Mutex::new(ReadAhead::new(view.env.memory.limit()));
        let (checked_to, served, large_piece, last_rewritten) = Default::default();
        Self(ReaderSource::Slice(Arc::new(SliceReader {
            view,
            layout,
            read_ahead,
            checked_to,
            served,
            large_piece,
            last_rewritten,
        })))
    }

    /// Gives fewer than `len` bytes only at the end of the file.
    pub fn read(&self, offset: u64, len: usize) -> Result<Bytes> {
        let clip = |size: u64| offset.min(size)..offset.saturating_add(len as u64).min(size);
        match &self.0 {
            ReaderSource::Literal(bytes) => {
                let range = clip(bytes.len() as u64);
                Ok(bytes.slice(range.start as usize..range.end as usize))
            }
            ReaderSource::Slice(reader) => reader.read(clip(reader.layout.size)),
        }
    }
}

struct SliceReader {
    view: OpenedView,
    layout: Arc<ViewLayout>,
    read_ahead: Mutex<ReadAhead>,
    /// For each copied chunk, the offset in the stored file up to which its pages have been checked.
    checked_to: Mutex<HashMap<(usize, usize), u64>>,
    /// How much has been read of each piece, by its offset in the view.
    served: Mutex<HashMap<u64, u64>>,
    /// A piece so large that memory might evict it between two reads, each of which would then
    /// merge it again.
    large_piece: Mutex<Option<(u64, Arc<Rope>)>>,
    /// Stays readable if the cache evicts it, so that a full cache costs one rewrite, not one a read.
    last_rewritten: Mutex<Option<(usize, StoredFile)>>,
}

impl SliceReader {
    fn read(self: &Arc<Self>, range: Range<u64>) -> Result<Bytes> {
        if self.view.env.threads > 1 && !range.is_empty() {
            let plan = self.read_ahead.lock().plan(&self.layout, &range);
            self.start(plan);
        }
        let mut reply = ReadBuffer::new((range.end - range.start) as usize);
        let mut at = range.start;
        let parts = self.layout.parts_in(&range);
        self.fetch_together(parts);
        for part in parts {
            reply.push_repeated(0, part.range.start.saturating_sub(at) as usize);
            self.read_part(part, within(&range, &part.range), &mut reply)?;
            at = range.end.min(part.range.end);
        }
        reply.push_repeated(0, (range.end - at) as usize);
        let bytes = reply.finish();
        // The kernel would take a short answer for the end of the file.
        if bytes.len() as u64 != range.end - range.start {
            bail!(Corrupt, "{}: is shorter than its footer says", self.view.base.id());
        }
        Ok(bytes)
    }

    /// One read may cover many small chunks, which would otherwise cost a round trip each.
    fn fetch_together(&self, parts: &[ViewRegion]) {
        if self.view.base.is_remote() && parts.len() > 1 {
            let small =
                parts.iter().filter(|part| part.range.end - part.range.start <= SMALL_CHUNK);
            let chunks = small.filter_map(|part| part.content.base_chunk());
            self.view.base.prefetch(&chunks.map(ViewChunk::place).collect::<Vec<_>>());
        }
    }

    fn read_part(
        &self,
        part: &ViewRegion,
        range: Range<u64>,
        reply: &mut ReadBuffer,
    ) -> Result<()> {
        match &part.content {
            RegionContent::Literal(rope) => rope.read(range, reply),
            RegionContent::Stored(chunk) => {
                self.check(chunk, range.end)
                    .map_err(|error| chunk.blame(&self.view.base, error))?;
                reply.push(self.view.base.chunk_part(chunk.group.index, chunk.column, range)?);
            }
            RegionContent::Rewritten(chunk) => {
                reply.push(self.rewritten(chunk)?.chunk_part(0, chunk.column, range)?);
            }
            RegionContent::Filtered(chunk) => {
                let survey = ChunkSurvey::of(&self.view, chunk)?;
                for piece in survey.pieces_in(&range) {
                    let (start, wanted) =
                        (part.range.start + piece.range.start, within(&range, &piece.range));
                    let rope = self.merged(chunk, &survey, piece, start)?;
                    rope.read(wanted.clone(), reply);
                    self.note_served(start, rope, wanted.end - wanted.start);
                }
            }
        }
        Ok(())
    }

    /// Checks the pages in a copied chunk's first `len` bytes, since few readers check them.
    fn check(&self, chunk: &ViewChunk, len: u64) -> Result<()> {
        let stored = self.view.base.chunk_range(chunk.group.index, chunk.column);
        let start = self.checked_to.lock().get(&chunk.place()).copied().unwrap_or(stored.start);
        let end = stored.end.min(stored.start + len);
        if start < end {
            let mut pages = PageReader::new(&self.view.base, chunk, stored.end, 0)?;
            let next = pages.check_copied(start..end)?;
            self.checked_to
                .lock()
                .entry(chunk.place())
                .and_modify(|it| *it = next.max(*it))
                .or_insert(next);
        }
        Ok(())
    }

    fn rewritten(&self, chunk: &ViewChunk) -> Result<StoredFile> {
        let last = self.last_rewritten.lock().clone();
        if let Some((_, file)) = last.filter(|(group, _)| *group == chunk.group.index) {
            return Ok(file);
        }
        let file = rewrite::open(&self.view, &chunk.group)?;
        *self.last_rewritten.lock() = Some((chunk.group.index, file.clone()));
        Ok(file)
    }

    fn merged(
        &self,
        chunk: &ViewChunk,
        survey: &ChunkSurvey,
        piece: &Piece,
        start: u64,
    ) -> Result<Arc<Rope>> {
        if let Some((_, rope)) = self.large_piece.lock().as_ref().filter(|(at, _)| *at == start) {
            return Ok(rope.clone());
        }
        self.view.env.memory.memo(&PieceKey(&self.view.name, start), || {
            let rope = piece::merge(&self.view, chunk, survey, piece);
            let rope = rope.map_err(|error| chunk.blame(&self.view.base, error))?;
            let bytes = rope.memory_size();
            Ok((rope, bytes))
        })
    }

    /// Once the kernel has all of a piece, keeping it would only push footers out of memory.
    fn note_served(&self, start: u64, rope: Arc<Rope>, bytes: u64) {
        let memory = &self.view.env.memory;
        let mut served = self.served.lock();
        let total = served.entry(start).or_default();
        *total += bytes;
        if *total >= rope.len() {
            *total = 0;
            memory.forget(&PieceKey(&self.view.name, start));
            self.large_piece.lock().take_if(|(at, _)| *at == start);
        } else if rope.memory_size() > memory.limit() / LARGE_PIECE_SHARE {
            *self.large_piece.lock() = Some((start, rope));
        }
    }

    /// Failures are left for the read that needs the bytes to meet again and report.
    fn start(self: &Arc<Self>, plan: ReadAheadWork) {
        let weak = || Arc::downgrade(self);
        if self.view.base.is_remote() && !plan.fetch.is_empty() {
            let reader = weak();
            Background::fetching().offer(move || {
                if let Some(reader) = reader.upgrade() {
                    reader.view.base.prefetch(&plan.fetch);
                }
            });
        }
        for range in plan.merge {
            let reader = weak();
            Background::merging()
                .offer(move || drop(reader.upgrade().map(|it| it.merge_ahead(&range))));
        }
    }

    /// Merges the pieces that start in a range, but for those that reads have already reached.
    fn merge_ahead(&self, range: &Range<u64>) -> Result<()> {
        for part in self.layout.parts_in(range) {
            let RegionContent::Filtered(chunk) = &part.content else { continue };
            let survey = ChunkSurvey::of(&self.view, chunk)?;
            for piece in survey.pieces_in(&within(range, &part.range)) {
                let start = part.range.start + piece.range.start;
                if start >= range.start && !self.served.lock().contains_key(&start) {
                    self.merged(chunk, &survey, piece, start)?;
                }
            }
        }
        Ok(())
    }
}

/// What `range` covers of `outer`, counted from the start of `outer`.
fn within(range: &Range<u64>, outer: &Range<u64>) -> Range<u64> {
    range.start.saturating_sub(outer.start)..range.end.min(outer.end) - outer.start
}
