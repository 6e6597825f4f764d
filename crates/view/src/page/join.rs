//! Joins neighbouring pages of dictionary indexes into one.
//!
//! Writers give a page a round number of rows, and a page that has lost some no longer has that.
//! A reader's batches then begin in the middle of a byte in every page but the first, where DuckDB
//! unpacks indexes one at a time. In a single page, every batch begins on a byte again.

use std::ops::Range;

use super::rle::{self, RleStream};
use super::{ColumnShape, DataPage, PageHeader, PageKind, PageResult, bits, values};

/// Pages are joined up to this many rows, and this many bytes.
const MAX_ROWS_AND_BYTES: usize = 1 << 20;

/// An uncompressed page's header and body.
pub type PlainPage = (PageHeader, Vec<u8>);

/// The same rows in as few pages as can hold them, and in no more bytes.
pub fn join(pages: Vec<PlainPage>, shape: ColumnShape) -> PageResult<Vec<PlainPage>> {
    let mut runs: Vec<(Option<_>, Vec<PlainPage>)> = Vec::new();
    let mut size = 0;
    for (header, body) in pages {
        let form = joinable_form(&header, &body, shape)?;
        let own_size = header.values.max(body.len());
        size += own_size;
        match runs.last_mut() {
            Some((last, run)) if form.is_some() && *last == form && size <= MAX_ROWS_AND_BYTES => {
                run.push((header, body));
            }
            _ => {
                runs.push((form, vec![(header, body)]));
                size = own_size;
            }
        }
    }
    let mut joined = Vec::new();
    for (_, run) in runs {
        match as_one(&run, shape)? {
            Some(page) => joined.push(page),
            None => joined.extend(run),
        }
    }
    Ok(joined)
}

/// What pages must share to be joined: their kind, their encoding and the width of their indexes.
/// Only version 1 pages of a column outside any list have it.
fn joinable_form(
    header: &PageHeader,
    body: &[u8],
    shape: ColumnShape,
) -> PageResult<Option<impl PartialEq + use<>>> {
    let is_version_1 = matches!(header.kind, PageKind::Data { .. });
    if !is_version_1 || !header.uses_dictionary() || shape.max_repetition > 0 {
        return Ok(None);
    }
    let width = DataPage::new(header, body, shape)?.values.first().copied();
    Ok(width.map(|width| (header.kind, header.encoding, width)))
}

/// `None` for a single page, and in the rare case that the joined body would be the longer.
fn as_one(run: &[PlainPage], shape: ColumnShape) -> PageResult<Option<PlainPage>> {
    let [(first, _), _, ..] = run else { return Ok(None) };
    let (mut levels, mut indexes, mut width) = (Vec::new(), Vec::new(), None);
    for (header, body) in run {
        let page = DataPage::new(header, body, shape)?;
        levels.extend(page.definitions.map(|stream| (stream, 0..header.values)));
        indexes.push((values::indexes(page.values)?, 0..page.value_count()?));
        width = page.values.first().copied();
    }
    let apart: usize = run.iter().map(|(_, body)| body.len()).sum();
    let mut out = Vec::with_capacity(apart + 64);
    let append = |streams: &[(RleStream, Range<usize>)], out: &mut Vec<u8>| {
        // A page of nulls alone has no run of indexes to read.
        let filled = streams.iter().filter(|(_, all)| !all.is_empty());
        let whole = filled.map(|(stream, all)| (*stream, std::slice::from_ref(all)));
        rle::filter_in_turn(&whole.collect::<Vec<_>>(), None, out)
    };
    if !levels.is_empty() {
        bits::put_prefixed(&mut out, |out| append(&levels, out))?;
    }
    out.extend(width);
    append(&indexes, &mut out)?;
    let rows = run.iter().map(|(header, _)| header.values).sum();
    let header = PageHeader::plain(first.kind, first.encoding, rows, out.len());
    Ok((out.len() <= apart).then_some((header, out)))
}
