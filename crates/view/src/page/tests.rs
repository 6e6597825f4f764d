use std::ops::Range;

use fastrand::Rng;
use parquet::encodings::rle::RleDecoder;

use super::bits::BitWriter;
use super::rle::{RleStream, put_repeated};
use super::*;

/// Runs of both kinds in any order and of any length, as no one writer would choose them.
fn random_stream(rng: &mut Rng, width: u8, bound: u64) -> (Vec<u32>, Vec<u8>) {
    let (mut values, mut data) = (Vec::new(), Vec::new());
    let runs = rng.usize(1..8);
    for run in 1..=runs {
        let longest = [3, 12, 70, 600][rng.usize(..4)];
        let mut count = rng.usize(1..longest);
        if rng.bool() {
            let value = rng.u64(..bound) as u32;
            put_repeated(&mut data, value, width.into(), count);
            values.extend(vec![value; count]);
            continue;
        }
        let groups = count.div_ceil(8);
        tarnfs_base::varint::put(&mut data, (groups as u64) << 1 | 1);
        let end = data.len() + groups * usize::from(width);
        if run < runs {
            count = groups * 8;
        }
        let mut writer = BitWriter::new(&mut data);
        for _ in 0..count {
            values.push(rng.u64(..bound) as u32);
            writer.push(values[values.len() - 1].into(), width.into());
        }
        writer.finish();
        if rng.bool() {
            data.resize(end, 0);
        }
    }
    (values, data)
}

fn random_keep(rng: &mut Rng, len: usize) -> Vec<Range<usize>> {
    let (longest_kept, longest_gap) = (1 << rng.usize(0..10), 1 << rng.usize(0..6));
    let (mut keep, mut at) = (Vec::new(), rng.usize(..2));
    while at < len {
        let end = len.min(at + rng.usize(1..=longest_kept));
        keep.push(at..end);
        at = end + rng.usize(..=longest_gap);
    }
    keep
}

fn decode(data: Vec<u8>, width: u8, len: usize) -> Vec<u32> {
    let mut decoder = RleDecoder::new(width);
    decoder.set_data(data.into()).unwrap();
    (0..len).map(|_| decoder.get::<u64>().unwrap().unwrap() as u32).collect()
}

#[test]
fn a_filtered_stream_holds_the_kept_values_and_never_grows() {
    for seed in 0..6000 {
        let rng = &mut Rng::with_seed(seed);
        let width = rng.u8(0..=32);
        let numbers = (rng.bool() && width <= 10)
            .then(|| (0..1 << width).map(|old| old / 3).collect::<Vec<_>>());
        let (values, data) = random_stream(rng, width, 1 << width);
        let keep = random_keep(rng, values.len());
        let mut out = Vec::new();
        RleStream::new(&data, width).unwrap().filter(&keep, numbers.as_deref(), &mut out).unwrap();

        assert!(out.len() <= data.len(), "seed {seed}");
        let mut visited = Vec::new();
        RleStream::new(&data, width).unwrap().for_each(&keep, |it| visited.push(it)).unwrap();
        let mut all: Vec<_> =
            keep.iter().flat_map(|range| values[range.clone()].to_vec()).collect();
        [&mut visited, &mut all].into_iter().for_each(Vec::dedup);
        assert_eq!(visited, all, "seed {seed}");
        let kept = keep.iter().flat_map(|range| &values[range.clone()]);
        let expected: Vec<_> =
            kept.map(|&value| if numbers.is_some() { value / 3 } else { value }).collect();
        assert_eq!(decode(out, width, expected.len()), expected, "seed {seed}");
    }
}

#[test]
fn joined_pages_hold_the_same_levels_and_indexes_and_never_grow() {
    let kind = PageKind::Data { rle_levels: [true; 2] };
    let shape = ColumnShape { width: Width::Bytes(4), max_repetition: 0, max_definition: 1 };
    let rows = |pages: &[PlainPage]| -> Vec<Option<u32>> {
        let of_page = |(header, body): &PlainPage| {
            let mut rest = &body[..];
            let levels = decode(bits::take_prefixed(&mut rest).unwrap().to_vec(), 1, header.values);
            let count = levels.iter().filter(|level| **level == 1).count();
            let mut indexes = decode(rest[1..].to_vec(), rest[0], count).into_iter();
            levels.into_iter().map(move |level| (level == 1).then(|| indexes.next().unwrap()))
        };
        pages.iter().flat_map(of_page).collect()
    };
    let bytes = |pages: &[PlainPage]| pages.iter().map(|(_, body)| body.len()).sum::<usize>();
    let mut saved = 0;
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let mut width = rng.u8(1..=32);
        let page = |_| {
            width = if rng.u8(..5) == 0 { rng.u8(1..=32) } else { width };
            let (indexes, data) = match rng.u8(..8) {
                0 => Default::default(),
                _ => random_stream(rng, width, 1 << width),
            };
            let (mut body, nulls) = (Vec::new(), rng.usize(..3).max(usize::from(data.is_empty())));
            let levels = |out: &mut Vec<u8>| {
                (0..nulls).for_each(|_| put_repeated(out, 0, 1, 1));
                if !indexes.is_empty() {
                    put_repeated(out, 1, 1, indexes.len());
                }
                Ok(())
            };
            bits::put_prefixed(&mut body, levels).unwrap();
            body.push(width);
            body.extend(data);
            let rows = nulls + indexes.len();
            (PageHeader::plain(kind, Encoding::RleDictionary, rows, body.len()), body)
        };
        let pages: Vec<_> = (0..4).map(page).collect();
        let joined = join(pages.clone(), shape).unwrap();
        assert_eq!(rows(&joined), rows(&pages), "seed {seed}");
        assert!(bytes(&joined) <= bytes(&pages), "seed {seed}");
        saved += pages.len() - joined.len();
    }
    assert!(saved > 2500, "only {saved} pages were joined to another");
}

#[test]
fn a_cursor_counts_levels_and_rows_as_a_plain_loop_does() {
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let max_level = rng.u16(1..4);
        let (levels, data) =
            random_stream(rng, max_level.ilog2() as u8 + 1, u64::from(max_level) + 1);
        let cursor = || RleStream::of_levels(&data, max_level).cursor(levels.len());

        let mut counting = cursor();
        for step in levels.chunks(rng.usize(1..200)) {
            let expected = step.iter().filter(|&&level| level == u32::from(max_level)).count();
            assert_eq!(counting.count(step.len(), max_level), Ok(expected), "seed {seed}");
        }
        assert!(counting.count(1, 0).is_err());

        let mut passing = cursor();
        let rows: Vec<_> = levels.chunk_by(|_, next| *next != 0).map(<[u32]>::len).collect();
        for step in rows.chunks(rng.usize(1..40)) {
            assert_eq!(passing.pass_rows(step.len()), Ok(step.iter().sum()), "seed {seed}");
        }
    }
}

#[test]
fn a_header_takes_exactly_the_padding_asked_for_and_parses_back() {
    let v2 = PageKind::DataV2 { level_sizes: [3, 4], rows: 5, nulls: 6, is_compressed: true };
    let varint_steps = [14, 21].into_iter().flat_map(|bits| (1 << bits) - 2..(1 << bits) + 8);
    for padding in (0..300).chain(varint_steps) {
        for kind in [PageKind::Dictionary, PageKind::Data { rle_levels: [false, true] }, v2] {
            let header = PageHeader::plain(kind, Encoding::Plain, 70, 900);
            let encode = |padding| {
                let (head, zeros) = header.encode(padding);
                [head, vec![0; zeros]].concat()
            };
            let bytes = encode(padding);
            assert_eq!(bytes.len(), encode(0).len() + padding);
            assert_eq!(PageHeader::parse(&bytes), Ok(Some((header, bytes.len()))));
            assert_eq!(PageHeader::parse(&bytes[..bytes.len() - 1]), Ok(None));
            for cut in 0..bytes.len().min(64) {
                assert_eq!(PageHeader::parse(&bytes[..cut]), Ok(None), "cut at {cut}");
            }
        }
    }
}

#[test]
fn a_header_nested_without_end_is_refused() {
    assert!(PageHeader::parse(&[0x1c; 100_000]).is_err());
}

#[test]
fn an_index_outside_the_dictionary_is_refused_only_in_a_kept_row() {
    let shape = ColumnShape { width: Width::Bytes(4), max_repetition: 0, max_definition: 0 };
    let mut body = vec![8];
    put_repeated(&mut body, 1, 8, 10);
    put_repeated(&mut body, 2, 8, 10);
    let header =
        PageHeader::plain(PageKind::Data { rle_levels: [true; 2] }, Encoding::RleDictionary, 20, 5);
    let mark = |rows| {
        let mut usage = Usage::of(&PageHeader::plain(PageKind::Dictionary, Encoding::Plain, 2, 8))?;
        DataPage::new(&header, &body, shape)?.mark_used(std::slice::from_ref(&rows), &mut usage)
    };
    assert_eq!(mark(0..10), Ok(()));
    assert_eq!(mark(0..11), Err(Damage("an index lies outside its dictionary")));
}
