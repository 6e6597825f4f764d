//! Filters and converts the pages of one piece, and pads their headers until they fill it exactly.
//!
//! Padding is a field that no reader knows, inside a page header. The other places for it, which
//! are inside a page's body, after a chunk's last page and in an index page, each break a reader.

use std::ops::Range;
use std::sync::Arc;

use roaring::RoaringTreemap;

use tarnfs_base::error::{Error, Result, err};
use tarnfs_base::memory::Purpose;

use crate::OpenedView;
use crate::chunk::{Page, PageReader, ViewChunk, live_ranges};
use crate::page::{self, ColumnShape, DataPage, KeptRows, PageHeader, PageKind, PlainPage};
use crate::rope::Rope;
use crate::slot::MAX_PADDING;
use crate::survey::{ChunkSurvey, PIECE_BYTES, Piece};

/// A piece's bytes.
pub fn merge(
    view: &OpenedView,
    chunk: &ViewChunk,
    survey: &ChunkSurvey,
    piece: &Piece,
) -> Result<Rope> {
    let len = piece.range.end - piece.range.start;
    let merger = Merger::new(view, chunk, survey, piece)?;
    let mut filtered = merger.filter(1)?;
    if len.saturating_sub(filtered.len) > filtered.pages.len() as u64 * MAX_PADDING {
        filtered = merger.filter(len.div_ceil(MAX_PADDING) as usize)?;
    }
    let mut padding = len.checked_sub(filtered.len).ok_or_else(overflow)?;
    let mut rope = Rope::default();
    let mut pages_left = filtered.pages.len() as u64;
    for (header, body) in filtered.pages {
        // As late as it can go: a reader that wants only the dictionary then meets none.
        pages_left -= 1;
        let share = padding.saturating_sub(pages_left * MAX_PADDING);
        padding -= share;
        rope.push_page(&header, share as usize, body);
    }
    view.env.metrics.add("view_merged_bytes_total", &[], len);
    Ok(rope)
}

/// How long a piece is with no padding.
pub fn measure(
    view: &OpenedView,
    chunk: &ViewChunk,
    survey: &ChunkSurvey,
    piece: &Piece,
) -> Result<u64> {
    Ok(Merger::new(view, chunk, survey, piece)?.filter(1)?.len)
}

pub fn overflow() -> Error {
    err!(Corrupt, "its pages are larger than the footer says; --views compact can read it")
}

#[derive(Default)]
struct Filtered {
    pages: Vec<PlainPage>,
    len: u64,
}

impl Filtered {
    fn new(pages: Vec<PlainPage>) -> Self {
        let len = |(header, body): &PlainPage| {
            let (head, zeros) = header.encode(0);
            (head.len() + zeros + body.len()) as u64
        };
        Self { len: pages.iter().map(len).sum(), pages }
    }
}

/// A body is given room for the whole page. Memory is counted by what is used.
fn trimmed((header, mut body): PlainPage) -> PlainPage {
    if body.len() < body.capacity() / 8 * 7 {
        body.shrink_to_fit();
    }
    (header, body)
}

struct Merger<'a> {
    view: &'a OpenedView,
    chunk: &'a ViewChunk,
    survey: &'a ChunkSurvey,
    pages: &'a [Page],
    dead: Arc<RoaringTreemap>,
}

impl<'a> Merger<'a> {
    fn new(
        view: &'a OpenedView,
        chunk: &'a ViewChunk,
        survey: &'a ChunkSurvey,
        piece: &Piece,
    ) -> Result<Self> {
        let dead = view.slice.dead_rows(&view.env)?;
        Ok(Self { view, chunk, survey, pages: &survey.pages[piece.pages.clone()], dead })
    }

    /// The pages that still have rows: at least `min_pages`, by splitting them if need be.
    fn filter(&self, min_pages: usize) -> Result<Filtered> {
        let mut filtered = Vec::new();
        let (Some(first), Some(last)) = (self.pages.first(), self.pages.last()) else {
            return Ok(Filtered::default());
        };
        let largest = self.pages.iter().map(Page::working_memory).max().unwrap_or(0);
        let _memory =
            self.view.env.memory.reserve(Purpose::Page, largest + 3 * PIECE_BYTES as usize);
        let mut reader =
            PageReader::new(&self.view.base, self.chunk, last.stored.end, 2 * PIECE_BYTES)?;
        if first.header.kind == PageKind::Dictionary {
            filtered.push(trimmed(self.dictionary(&mut reader, first)?));
        }
        // After an empty page, one that continues a row starts earlier than it does.
        let start = self.pages.iter().map(|page| page.rows.start).min().unwrap_or(0);
        for rows in self.split(start..last.rows.end, min_pages) {
            for page in self.pages {
                let shared = rows.start.max(page.rows.start)..rows.end.min(page.rows.end);
                let keep = live_ranges(&self.dead, shared, page.rows.start);
                // An empty page makes pyarrow and DataFusion end the chunk there, with no error.
                if !keep.is_empty() {
                    filtered.push(trimmed(self.data_page(&mut reader, page, &keep)?));
                }
            }
        }
        if min_pages == 1 && self.chunk.group.is_touched() {
            filtered = page::join(filtered, self.shape_in_view(reader.shape))?;
        }
        Ok(Filtered::new(filtered))
    }

    fn shape_in_view(&self, stored: ColumnShape) -> ColumnShape {
        let changes = self.chunk.changes;
        let shape = changes.conversion.map_or(stored, |conversion| conversion.shape(stored));
        if changes.adds_levels { ColumnShape { max_definition: 1, ..shape } } else { shape }
    }

    fn dictionary(&self, reader: &mut PageReader, page: &Page) -> Result<PlainPage> {
        let width = reader.shape.width;
        let (header, body) =
            self.survey.renumbering.filter(&page.header, reader.body(page)?, width)?;
        match self.chunk.changes.conversion {
            Some(conversion) => {
                conversion.page(self.chunk.metadata(&self.view.base), &header, &body)
            }
            None => Ok((header, body)),
        }
    }

    fn data_page(
        &self,
        reader: &mut PageReader,
        page: &Page,
        keep: &KeptRows,
    ) -> Result<PlainPage> {
        let (shape, renumbering) = (reader.shape, &self.survey.renumbering);
        let in_view = self.shape_in_view(shape);
        let body = reader.body(page)?;
        let Some(conversion) = self.chunk.changes.conversion else {
            return Ok(DataPage::new(&page.header, body, shape)?.filter(keep, renumbering)?);
        };
        // Converting comes first, because not every encoding can be filtered.
        let (header, body) =
            conversion.page(self.chunk.metadata(&self.view.base), &page.header, body)?;
        let is_whole = keep.first() == Some(&(0..(page.rows.end - page.rows.start) as usize));
        let shape = conversion.shape(shape);
        let (header, body) = match is_whole && renumbering.keeps_every_entry() {
            true => (header, body),
            false => DataPage::new(&header, &body, shape)?.filter(keep, renumbering)?,
        };
        if !self.chunk.changes.adds_levels {
            return Ok((header, body));
        }
        let body = [DataPage::constant_levels(in_view, header.values, false)?, body].concat();
        Ok((PageHeader::plain(header.kind, header.encoding, header.values, body.len()), body))
    }

    /// Cuts rows into `count` stretches that each hold a live one.
    fn split(&self, rows: Range<u64>, count: usize) -> Vec<Range<u64>> {
        let live = rows.clone().filter(|&row| !self.dead.contains(row));
        let mut start = rows.start;
        let ends = live.take(count - 1).map(|row| row + 1).chain([rows.end]);
        ends.map(|end| std::mem::replace(&mut start, end)..end).collect()
    }
}
