//! Parquet's hybrid of repeated and bit-packed runs, which holds levels and dictionary indexes.
//!
//! An ordinary encoder can make a stream several times longer when one value goes, because the
//! runs fall differently. [`filter`] instead turns each run into at most one run of the same kind
//! and no more values, so its output is never longer than its input.

use std::ops::Range;

use tarnfs_base::varint;

use super::bits::{self, BitWriter, CUT_SHORT, WORD};
use super::{Damage, KeptRows, PageResult};

/// A packed run holds a whole number of groups of this many values.
const GROUP: usize = 8;

/// A stream of values, read run by run.
#[derive(Clone, Copy)]
pub struct RleStream<'a> {
    pub data: &'a [u8],
    /// Bits a value, at most 32.
    width: usize,
}

#[derive(Clone, Copy)]
enum RleRun<'a> {
    Repeated(u32),
    /// Runs on to the stream's end, which keeps word loads on their fast path.
    Packed(&'a [u8]),
}

impl<'a> RleStream<'a> {
    pub fn new(data: &'a [u8], width: u8) -> PageResult<Self> {
        if width > 32 {
            return Err(Damage("dictionary indexes are wider than 32 bits"));
        }
        Ok(Self { data, width: width.into() })
    }

    pub fn of_levels(data: &'a [u8], max_level: u16) -> Self {
        Self { data, width: (u16::BITS - max_level.leading_zeros()) as usize }
    }

    /// The next run, and how many values it holds.
    #[inline]
    fn next_run(&mut self) -> PageResult<(RleRun<'a>, usize)> {
        let header = u32::try_from(bits::take_varint(&mut self.data)?);
        let header = header.map_err(|_| Damage("a run is too long"))? as usize;
        let count = header >> 1;
        if header & 1 == 0 {
            let value = bits::load(self.data, 0, self.width) as u32;
            bits::take(&mut self.data, self.width.div_ceil(8))?;
            return Ok((RleRun::Repeated(value), count));
        }
        let run = RleRun::Packed(self.data);
        // Some writers leave out the bytes of a last group that hold no value.
        let stored = (count * self.width).min(self.data.len());
        self.data = &self.data[stored..];
        let is_whole = stored == count * self.width;
        Ok((run, if is_whole { count * GROUP } else { stored * 8 / self.width }))
    }

    /// Calls `visit` with each run that has a kept value, and the kept ranges within it.
    #[inline]
    fn walk(
        mut self,
        mut keep: &KeptRows,
        mut visit: impl FnMut(RleRun<'a>, KeptRanges<'_>) -> PageResult<()>,
    ) -> PageResult<()> {
        let mut start = 0;
        while let Some(first) = keep.first() {
            let (run, len) = self.next_run()?;
            let end = start + len;
            if first.start < end && len > 0 {
                let touching = keep.iter().take_while(|range| range.start < end).count();
                visit(run, KeptRanges { keep: &keep[..touching], run: start..end })?;
                keep = &keep[touching - usize::from(keep[touching - 1].end > end)..];
            }
            start = end;
        }
        Ok(())
    }

    /// Calls `visit` with every kept value; with a repeated one, once a run.
    pub fn for_each(self, keep: &KeptRows, mut visit: impl FnMut(u32)) -> PageResult<()> {
        self.walk(keep, |run, within| {
            match run {
                RleRun::Repeated(value) => visit(value),
                RleRun::Packed(_) if self.width == 0 => visit(0),
                RleRun::Packed(data) => {
                    let (per_word, mask) = (WORD / self.width, bits::mask(self.width));
                    for mut range in within.ranges() {
                        while !range.is_empty() {
                            let count = range.len().min(per_word);
                            let mut word = bits::load(data, range.start * self.width, WORD);
                            for _ in 0..count {
                                visit((word & mask) as u32);
                                word >>= self.width;
                            }
                            range.start += count;
                        }
                    }
                }
            }
            Ok(())
        })
    }

    /// Appends the kept values, each changed by `numbers` where that is given.
    pub fn filter(
        self,
        keep: &KeptRows,
        numbers: Option<&[u32]>,
        out: &mut Vec<u8>,
    ) -> PageResult<()> {
        filter_in_turn(&[(self, keep)], numbers, out)
    }

    /// Reads the first `len` values in order.
    pub fn cursor(self, len: usize) -> LevelCursor<'a> {
        LevelCursor { stream: self, run: RleRun::Repeated(0), unread: 0..0, left: len }
    }
}

/// [`RleStream::filter`] for several streams of one width, whose kept values become one stream.
pub fn filter_in_turn(
    streams: &[(RleStream, &KeptRows)],
    numbers: Option<&[u32]>,
    out: &mut Vec<u8>,
) -> PageResult<()> {
    let width = streams.first().map_or(0, |(stream, _)| stream.width);
    let limit = out.len() + streams.iter().map(|(stream, _)| stream.data.len()).sum::<usize>();
    let mut writer = RunWriter { bits: BitWriter::new(out), width, owed: 0, numbers };
    for (stream, keep) in streams {
        stream.walk(keep, |run, within| {
            match run {
                RleRun::Repeated(value) => writer.repeated(value, within.len()),
                RleRun::Packed(data) => writer.packed(data, &within),
            }
            Ok(())
        })?;
    }
    let filling = writer.fill_group(0, GROUP) * width / 8;
    // The last group's filling is left out where the input too had left its own out.
    out.truncate(limit.max(out.len() - filling));
    Ok(())
}

/// Appends a run that repeats a value of `width` bits.
pub fn put_repeated(out: &mut Vec<u8>, value: u32, width: usize, count: usize) {
    varint::put(out, (count as u64) << 1);
    out.extend(value.to_le_bytes().into_iter().take(width.div_ceil(8)));
}

/// The kept ranges that touch one run.
struct KeptRanges<'a> {
    keep: &'a KeptRows,
    run: Range<usize>,
}

impl KeptRanges<'_> {
    /// The ranges, counted from the run's start.
    #[inline]
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let Range { start, end } = self.run;
        self.keep
            .iter()
            .map(move |range| range.start.max(start) - start..range.end.min(end) - start)
    }

    fn len(&self) -> usize {
        self.ranges().map(|range| range.len()).sum()
    }
}

struct RunWriter<'a> {
    bits: BitWriter<'a>,
    width: usize,
    /// Values that the last packed run still needs to fill its last group, and which it takes
    /// from the runs after it.
    owed: usize,
    numbers: Option<&'a [u32]>,
}

impl RunWriter<'_> {
    fn repeated(&mut self, value: u32, count: usize) {
        let value = self.numbers.map_or(value, |numbers| renumber(numbers, value.into()));
        let left = count - self.fill_group(value, count);
        if left > 0 {
            put_repeated(self.bits.out, value, self.width, left);
        }
    }

    /// Pays what is owed with up to `count` copies of a value, and says how many that took.
    fn fill_group(&mut self, value: u32, count: usize) -> usize {
        let paid = self.owed.min(count);
        for _ in 0..paid {
            self.bits.push(value.into(), self.width);
        }
        self.owed -= paid;
        paid
    }

    fn packed(&mut self, data: &[u8], within: &KeptRanges) {
        let mut left = within.len();
        for mut range in within.ranges() {
            while !range.is_empty() {
                if self.owed == 0 {
                    let groups = left.div_ceil(GROUP);
                    varint::put(self.bits.out, (groups as u64) << 1 | 1);
                    self.owed = groups * GROUP;
                }
                let count = range.len().min(self.owed);
                self.copy(data, range.start, count);
                range.start += count;
                self.owed -= count;
                left -= count;
            }
        }
    }

    #[inline]
    fn copy(&mut self, data: &[u8], first: usize, count: usize) {
        let width = self.width;
        let Some(numbers) = self.numbers.filter(|_| width > 0) else {
            return self.bits.copy(data, first * width, count * width);
        };
        let (mut at, end) = (first * width, (first + count) * width);
        let (step, mask) = (WORD / width * width, bits::mask(width));
        while at < end {
            let len = step.min(end - at);
            let (old, mut new, mut shift) = (bits::load(data, at, len), 0, 0);
            while shift < len {
                new |= u64::from(renumber(numbers, old >> shift & mask)) << shift;
                shift += width;
            }
            self.bits.push(new, len);
            at += len;
        }
    }
}

/// Every kept index was checked against the dictionary when `numbers` was made.
#[inline]
fn renumber(numbers: &[u32], index: u64) -> u32 {
    numbers.get(index as usize).copied().unwrap_or_default()
}

/// A position in a stream of levels. A repeated run is passed in one step, however long.
pub struct LevelCursor<'a> {
    stream: RleStream<'a>,
    run: RleRun<'a>,
    unread: Range<usize>,
    /// Levels between here and the page's end.
    left: usize,
}

impl LevelCursor<'_> {
    /// How many of the next `most` levels lie in the current run: at least one.
    fn available(&mut self, most: usize) -> PageResult<usize> {
        while self.unread.is_empty() {
            let (run, len) = self.stream.next_run()?;
            (self.run, self.unread) = (run, 0..len);
        }
        Ok(self.unread.len().min(most))
    }

    fn advance(&mut self, count: usize) {
        self.unread.start += count;
        self.left -= count;
    }

    fn unpack(&self, data: &[u8], ahead: usize) -> u64 {
        bits::load(data, (self.unread.start + ahead) * self.stream.width, self.stream.width)
    }

    /// Passes `len` levels, and counts those equal to `level`.
    pub fn count(&mut self, mut len: usize, level: u16) -> PageResult<usize> {
        if len > self.left {
            return Err(CUT_SHORT);
        }
        let mut found = 0;
        while len > 0 {
            let mut step = self.available(len)?;
            found += match self.run {
                RleRun::Repeated(value) => step * usize::from(value == u32::from(level)),
                RleRun::Packed(data) if self.stream.width == 1 && level == 1 => {
                    step = step.min(WORD);
                    bits::load(data, self.unread.start, step).count_ones() as usize
                }
                RleRun::Packed(data) => {
                    (0..step).filter(|&ahead| self.unpack(data, ahead) == u64::from(level)).count()
                }
            };
            self.advance(step);
            len -= step;
        }
        Ok(found)
    }

    /// Passes the repetition levels of `rows` rows, and says how many there were. Level zero
    /// starts a row, and so does the cursor's position, as a page may begin in mid-row.
    pub fn pass_rows(&mut self, rows: usize) -> PageResult<usize> {
        let Some(mut starts) = rows.checked_sub(1) else { return Ok(0) };
        let before = self.left;
        self.count(1, 0)?;
        while self.left > 0 {
            let available = self.available(self.left)?;
            let step = match self.run {
                RleRun::Repeated(0) => {
                    let step = available.min(starts);
                    starts -= step;
                    step
                }
                RleRun::Repeated(_) => available,
                RleRun::Packed(data) => {
                    let is_one_too_many = |&ahead: &usize| {
                        let is_start = self.unpack(data, ahead) == 0;
                        let stop = is_start && starts == 0;
                        starts -= usize::from(is_start && !stop);
                        stop
                    };
                    (0..available).find(is_one_too_many).unwrap_or(available)
                }
            };
            self.advance(step);
            if step < available {
                break;
            }
        }
        Ok(before - self.left)
    }
}
