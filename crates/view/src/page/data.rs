//! A decompressed data page, of either version, split into its streams.

use std::borrow::Cow;
use std::ops::Range;

use super::rle::{self, RleStream};
use super::{
    ColumnShape, Damage, KeptRows, PageHeader, PageKind, PageResult, Renumbering, Usage, bits,
    kept, values,
};

pub struct DataPage<'a> {
    header: &'a PageHeader,
    shape: ColumnShape,
    repetitions: Option<RleStream<'a>>,
    pub(super) definitions: Option<RleStream<'a>>,
    pub(super) values: &'a [u8],
}

impl<'a> DataPage<'a> {
    pub fn new(header: &'a PageHeader, mut body: &'a [u8], shape: ColumnShape) -> PageResult<Self> {
        let mut levels = |index: usize, max_level: u16| {
            let data = match header.kind {
                PageKind::DataV2 { level_sizes, .. } => bits::take(&mut body, level_sizes[index])?,
                _ if max_level == 0 => &[],
                PageKind::Data { rle_levels } if rle_levels[index] => {
                    bits::take_prefixed(&mut body)?
                }
                _ => return Err(Damage("a page's levels are not in the RLE encoding")),
            };
            Ok((max_level > 0).then(|| RleStream::of_levels(data, max_level)))
        };
        let repetitions = levels(0, shape.max_repetition)?;
        let definitions = levels(1, shape.max_definition)?;
        Ok(Self { header, shape, repetitions, definitions, values: body })
    }

    /// How many rows start in the page.
    pub fn rows_started(&self) -> PageResult<usize> {
        let len = self.header.values;
        self.repetitions.map_or(Ok(len), |levels| levels.cursor(len).count(len, 0))
    }

    /// Whether the page begins in the middle of a row. That row then counts as its first.
    pub fn continues_a_row(&self) -> PageResult<bool> {
        let first = self.header.values.min(1);
        self.repetitions
            .map_or(Ok(false), |levels| Ok(levels.cursor(first).count(first, 0)? < first))
    }

    /// How many levels the kept rows have.
    pub fn levels_in(&self, rows: &KeptRows) -> PageResult<usize> {
        Ok(kept(&self.levels_of(rows)?))
    }

    /// Notes the dictionary entries that the kept rows use.
    pub fn mark_used(&self, rows: &KeptRows, usage: &mut Usage) -> PageResult<()> {
        let levels = self.levels_of(rows)?;
        usage.mark(values::indexes(self.values)?, &self.values_of(&levels)?)
    }

    /// The page with only the kept rows, uncompressed and no longer than it was.
    pub fn filter(
        &self,
        rows: &KeptRows,
        renumbering: &Renumbering,
    ) -> PageResult<(PageHeader, Vec<u8>)> {
        let levels = self.levels_of(rows)?;
        let values = self.values_of(&levels)?;
        // The bit writer stores a whole word at a time, and may overshoot by a group.
        let mut out = Vec::with_capacity(self.header.size + 64);
        let level_sizes = [
            self.filter_levels(self.repetitions, &levels, &mut out)?,
            self.filter_levels(self.definitions, &levels, &mut out)?,
        ];
        let PageHeader { kind, encoding, .. } = *self.header;
        values::filter(self.values, (encoding, self.shape.width), &values, renumbering, &mut out)?;
        let kind = match kind {
            PageKind::DataV2 { .. } => {
                let nulls = kept(&levels) - kept(&values);
                PageKind::DataV2 { level_sizes, rows: kept(rows), nulls, is_compressed: true }
            }
            _ => kind,
        };
        Ok((PageHeader::plain(kind, encoding, kept(&levels), out.len()), out))
    }

    /// Appends all the levels as a version 1 page holds them. Gives the encoded values that
    /// follow, and their number.
    pub fn copy_levels_as_version_1(&self, out: &mut Vec<u8>) -> PageResult<(&'a [u8], usize)> {
        for levels in [self.repetitions, self.definitions].into_iter().flatten() {
            out.extend((levels.data.len() as u32).to_le_bytes());
            out.extend_from_slice(levels.data);
        }
        Ok((self.values, self.value_count()?))
    }

    /// A level has a value only where it is the highest: the rest are nulls and empty lists.
    pub(super) fn value_count(&self) -> PageResult<usize> {
        let (len, highest) = (self.header.values, self.shape.max_definition);
        self.definitions.map_or(Ok(len), |levels| levels.cursor(len).count(len, highest))
    }

    fn filter_levels(
        &self,
        levels: Option<RleStream>,
        keep: &KeptRows,
        out: &mut Vec<u8>,
    ) -> PageResult<usize> {
        let start = out.len();
        match (levels, self.header.kind) {
            (None, _) => {}
            (Some(levels), PageKind::DataV2 { .. }) => levels.filter(keep, None, out)?,
            (Some(levels), _) => bits::put_prefixed(out, |out| levels.filter(keep, None, out))?,
        }
        Ok(out.len() - start)
    }

    fn levels_of<'k>(&self, rows: &'k KeptRows) -> PageResult<Cow<'k, KeptRows>> {
        let Some(levels) = self.repetitions else { return Ok(rows.into()) };
        let mut cursor = levels.cursor(self.header.values);
        translate(rows, |count| cursor.pass_rows(count))
    }

    fn values_of<'k>(&self, levels: &'k KeptRows) -> PageResult<Cow<'k, KeptRows>> {
        let has_nulls = self.value_count()? < self.header.values;
        let Some(definitions) = self.definitions.filter(|_| has_nulls) else {
            return Ok(levels.into());
        };
        let mut cursor = definitions.cursor(self.header.values);
        translate(levels, |count| cursor.count(count, self.shape.max_definition))
    }

    /// Starts a page in which each of `rows` rows is null, or else holds a value. The caller
    /// appends the values.
    pub fn constant_levels(shape: ColumnShape, rows: usize, is_null: bool) -> PageResult<Vec<u8>> {
        let mut out = Vec::new();
        let definition = if is_null { 0 } else { shape.max_definition };
        for (level, max_level) in [(0, shape.max_repetition), (definition, shape.max_definition)] {
            if max_level > 0 {
                bits::put_prefixed(&mut out, |out| {
                    rle::put_repeated(out, level.into(), max_level.ilog2() as usize + 1, rows);
                    Ok(())
                })?;
            }
        }
        Ok(out)
    }

    /// Appends the values of a page whose every row holds a dictionary's first entry.
    pub fn constant_indexes(rows: usize, out: &mut Vec<u8>) {
        const WIDTH: u8 = 1;
        out.push(WIDTH);
        rle::put_repeated(out, 0, WIDTH.into(), rows);
    }
}

/// Restates ranges in another unit. `pass(n)` moves on by `n` of the old and returns how many of
/// the new that was.
fn translate(
    keep: &KeptRows,
    mut pass: impl FnMut(usize) -> PageResult<usize>,
) -> PageResult<Cow<'static, KeptRows>> {
    let mut translated: Vec<Range<usize>> = Vec::with_capacity(keep.len());
    let (mut old, mut new) = (0, 0);
    for range in keep {
        let start = new + pass(range.start - old)?;
        (old, new) = (range.end, start + pass(range.len())?);
        if start < new {
            translated.push(start..new);
        }
    }
    Ok(translated.into())
}
