//! The first look at a chunk that has a slot: its page headers, and the dictionary entries still in use.
//!
//! That is enough to cut the chunk's slot into pieces, each a run of pages with a fixed share of
//! the slot. Pieces are then filtered independently: in parallel, in any order, and in memory that
//! does not grow with the chunk.

use std::ops::Range;
use std::sync::Arc;

use roaring::RoaringTreemap;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::{Purpose, memo_key};

use crate::chunk::{
    LiveRowGroup, Page, PageChanges, PageReader, ViewChunk, count_live, live_ranges,
};
use crate::page::{DataPage, PageKind, Renumbering, Usage};
use crate::slot::Slot;
use crate::{OpenedView, piece};

// A view's name, a row group and a column.
memo_key!(SurveyKey(&'a str, (usize, usize), PageChanges) => ChunkSurvey);

/// Large enough to hide the cost of scheduling a piece, and small enough for a core's cache.
pub const PIECE_BYTES: u64 = 512 << 10;
/// Headers of small pages share a read; little is read in vain after that of a large one.
const WINDOW: u64 = 16 << 10;

pub struct ChunkSurvey {
    pub pages: Vec<Page>,
    pub renumbering: Renumbering,
    pub pieces: Vec<Piece>,
    /// How many levels the live rows have, which for a column outside any list is one each.
    pub live_levels: u64,
}

pub struct Piece {
    pub pages: Range<usize>,
    /// Its bytes, counted from the start of the slot.
    pub range: Range<u64>,
}

impl ChunkSurvey {
    pub fn of(view: &OpenedView, chunk: &ViewChunk) -> Result<Arc<Self>> {
        let key = SurveyKey(&view.name, chunk.place(), chunk.changes);
        view.env.memory.memo(&key, || {
            let survey = Self::new(view, chunk).map_err(|error| chunk.blame(&view.base, error))?;
            let bytes = size_of_val(survey.pages.as_slice())
                + size_of_val(survey.pieces.as_slice())
                + survey.renumbering.memory_size();
            Ok((survey, bytes))
        })
    }

    /// Whether the footer cannot be written without a survey: it must count the levels that a
    /// repeated column has left, and give the true length of a chunk that cannot fill its slot.
    pub fn is_needed_early(view: &OpenedView, chunk: &ViewChunk) -> bool {
        let is_repeated = chunk.metadata(&view.base).column_descr().max_rep_level() > 0;
        (is_repeated && chunk.group.is_touched())
            || chunk.slot(&view.base).is_too_roomy_for(chunk.group.live_rows)
    }

    /// Makes the surveys that the footer needs, all at once.
    pub fn prepare(view: &OpenedView, groups: &[LiveRowGroup]) -> Result<()> {
        let chunks = groups.iter().flat_map(|group| {
            view.plan.sources.iter().filter_map(|source| view.plan.slotted_chunk(source, group))
        });
        let chunks: Vec<_> = chunks.filter(|chunk| Self::is_needed_early(view, chunk)).collect();
        view.base.prefetch(&chunks.iter().map(ViewChunk::place).collect::<Vec<_>>());
        view.env.parallel(chunks, |chunk| Self::of(view, &chunk).map(drop)).map(drop)
    }

    /// The filtered chunk's length, padding included.
    pub fn len(&self) -> u64 {
        self.pieces.last().map_or(0, |piece| piece.range.end)
    }

    /// The pieces that overlap a range of the slot.
    pub fn pieces_in(&self, range: &Range<u64>) -> impl Iterator<Item = &Piece> {
        let first = self.pieces.partition_point(|piece| piece.range.end <= range.start);
        self.pieces[first..].iter().take_while(|piece| piece.range.start < range.end)
    }

    fn new(view: &OpenedView, chunk: &ViewChunk) -> Result<Self> {
        let dead = view.slice.dead_rows(&view.env)?;
        view.base.prefetch(&[chunk.place()]);
        let stored = view.base.chunk_range(chunk.group.index, chunk.column);
        let mut reader = PageReader::new(&view.base, chunk, stored.end, WINDOW)?;
        let mut pages = read_headers(&mut reader, stored)?;
        for page in &mut pages {
            let levels = page.header.levels() as u64;
            page.bound = chunk.changes.bound(chunk.metadata(&view.base), page.bound, levels, 1);
        }
        let slot = chunk.slot(&view.base);
        if pages.iter().any(|page| page.bound > slot.len) {
            return Err(piece::overflow());
        }
        let memory = view
            .env
            .memory
            .reserve(Purpose::Page, pages.iter().map(Page::working_memory).max().unwrap_or(0));
        let live_levels = assign_rows(&mut reader, &mut pages, &chunk.group, &dead)?;
        let renumbering = match chunk.group.is_touched() || chunk.changes.has_unused_entries {
            true => find_used_entries(&mut reader, &pages, &dead)?,
            false => Renumbering::default(),
        };
        drop((reader, memory));

        let is_padded = !slot.is_too_roomy_for(chunk.group.live_rows);
        let pieces = cut(&pages, slot, is_padded, &dead);
        let mut survey = Self { pages, renumbering, pieces, live_levels };
        if !is_padded {
            survey.shrink_to_fit(view, chunk, slot)?;
        }
        Ok(survey)
    }

    /// Gives each piece just the bytes it needs, and leaves the rest of the slot as a gap.
    fn shrink_to_fit(&mut self, view: &OpenedView, chunk: &ViewChunk, slot: Slot) -> Result<()> {
        let mut end = 0;
        for index in 0..self.pieces.len() {
            let start = end;
            end += piece::measure(view, chunk, self, &self.pieces[index])?;
            self.pieces[index].range = start..end;
        }
        if end > slot.len {
            return Err(piece::overflow());
        }
        Ok(())
    }
}

fn read_headers(reader: &mut PageReader, chunk: Range<u64>) -> Result<Vec<Page>> {
    let mut pages = Vec::new();
    let mut start = chunk.start;
    while start < chunk.end {
        let (header, stored) = reader.header(start)?;
        if header.kind == PageKind::Dictionary && start > chunk.start {
            bail!(Corrupt, "a dictionary is not the first page of its chunk");
        }
        start = stored.end;
        let bound = stored.end - stored.start - header.stored_size as u64 + header.size as u64;
        pages.push(Page { header, stored, rows: 0..0, bound });
    }
    Ok(pages)
}

/// Finds each page's rows, and counts the live levels. Only a repeated column is decompressed.
fn assign_rows(
    reader: &mut PageReader,
    pages: &mut [Page],
    group: &LiveRowGroup,
    dead: &RoaringTreemap,
) -> Result<u64> {
    let shape = reader.shape;
    let (mut end, mut live_levels) = (group.first_row, 0);
    for page in pages {
        page.rows = end..end;
        if page.header.levels() == 0 {
            continue;
        }
        if shape.max_repetition == 0 {
            page.rows.end += page.header.values as u64;
        } else {
            let data = DataPage::new(&page.header, reader.body(page)?, shape)?;
            let continues = data.continues_a_row()?;
            if continues && end == group.first_row {
                bail!(Corrupt, "its first page starts in the middle of a row");
            }
            let rows = end - u64::from(continues)..end + data.rows_started()? as u64;
            live_levels += data.levels_in(&live_ranges(dead, rows.clone(), rows.start))? as u64;
            page.rows = rows;
        }
        end = page.rows.end;
    }
    if end - group.first_row != group.rows {
        bail!(
            Corrupt,
            "its pages hold {} rows, and the footer says {}",
            end - group.first_row,
            group.rows
        );
    }
    Ok(if shape.max_repetition == 0 { group.live_rows } else { live_levels })
}

/// Stops as soon as every entry has been seen, which for most dictionaries is in the first page.
fn find_used_entries(
    reader: &mut PageReader,
    pages: &[Page],
    dead: &RoaringTreemap,
) -> Result<Renumbering> {
    let shape = reader.shape;
    let mut indexed = pages.iter().filter(|page| page.header.uses_dictionary());
    let Some(dictionary) = pages.first().filter(|page| page.header.kind == PageKind::Dictionary)
    else {
        if indexed.next().is_some() {
            bail!(Corrupt, "a page refers to a dictionary that is not there");
        }
        return Ok(Renumbering::default());
    };
    let mut usage = Usage::of(&dictionary.header)?;
    for page in indexed {
        if usage.is_complete() {
            break;
        }
        let keep = live_ranges(dead, page.rows.clone(), page.rows.start);
        if !keep.is_empty() {
            DataPage::new(&page.header, reader.body(page)?, shape)?.mark_used(&keep, &mut usage)?;
        }
    }
    Ok(usage.renumbering())
}

/// Shares a slot among runs of pages, in proportion to their bounds. A page that empties
/// must be dropped, so every piece gets enough live rows to carry all its padding.
fn cut(pages: &[Page], slot: Slot, is_padded: bool, dead: &RoaringTreemap) -> Vec<Piece> {
    let mut offsets = vec![0];
    offsets.extend(pages.iter().scan(0, |end, page| {
        *end += page.bound;
        Some(*end)
    }));
    let total = u128::from(offsets[pages.len()]);
    let place = |page: usize| (u128::from(offsets[page]) * u128::from(slot.len) / total) as u64;
    let can_stand = |run: Range<usize>| {
        let live_rows = count_live(dead, pages[run.start].rows.start..pages[run.end - 1].rows.end);
        let share = Slot { len: place(run.end) - place(run.start) };
        live_rows > 0 && !(is_padded && share.is_too_roomy_for(live_rows))
    };
    let mut starts = vec![0];
    let mut start = 0;
    for next in 1..pages.len() {
        let is_full = offsets[next] - offsets[start] >= PIECE_BYTES;
        if is_full && can_stand(start..next) && can_stand(next..pages.len()) {
            starts.push(next);
            start = next;
        }
    }
    starts.push(pages.len());
    let runs = starts.windows(2).map(|pair| pair[0]..pair[1]);
    runs.map(|run| Piece { range: place(run.start)..place(run.end), pages: run }).collect()
}
