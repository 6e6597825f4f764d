//! Feeds arbitrary column chunks to the page filter. It must never panic or hang, no page may
//! grow, and whatever it emits must parse back.

#![no_main]

// The filter finds the two modules that it needs of that crate here.
extern crate self as tarnfs_base;

#[allow(dead_code)]
#[path = "../../../crates/base/src/compact_thrift.rs"]
mod compact_thrift;
#[allow(dead_code)]
#[path = "../../../crates/view/src/page/mod.rs"]
mod page;
#[allow(dead_code)]
#[path = "../../../crates/base/src/varint.rs"]
mod varint;

use std::ops::Range;

use page::{ColumnShape, DataPage, PageHeader, PageKind, Renumbering, Usage, Width};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[width, levels, padding, a, b, c, d], chunk)) = input.split_first_chunk() else {
        return;
    };
    let width = match width % 18 {
        0 => Width::Bit,
        17 => Width::Prefixed,
        bytes => Width::Bytes(bytes.into()),
    };
    let shape = ColumnShape {
        width,
        max_repetition: (levels & 3).into(),
        max_definition: (levels >> 5).into(),
    };
    let _ = filter_chunk(chunk, shape, u32::from_le_bytes([a, b, c, d]), padding.into());
});

/// Keeps the stretches of rows whose bit is set in `mask`.
fn kept_rows(rows: usize, mask: u32) -> Vec<Range<usize>> {
    let stretches = (0..32).filter(|bit| mask >> bit & 1 == 1);
    let ranges = stretches.map(|bit| rows * bit / 32..rows * (bit + 1) / 32);
    ranges.filter(|range| !range.is_empty()).collect()
}

fn filter_chunk(
    mut chunk: &[u8],
    shape: ColumnShape,
    mask: u32,
    padding: usize,
) -> page::PageResult<()> {
    let mut dictionary = None;
    while let Some((header, len)) = PageHeader::parse(chunk)? {
        let Some((body, rest)) = chunk[len..].split_at_checked(header.size) else { break };
        chunk = rest;
        if header.kind == PageKind::Dictionary {
            dictionary = Some((header, body, Usage::of(&header)?));
            continue;
        }
        let page = DataPage::new(&header, body, shape)?;
        let keep = kept_rows(page.rows_started()? + usize::from(page.continues_a_row()?), mask);
        let mut renumbering = Renumbering::default();
        if let Some((header_of_entries, entries, usage)) = &mut dictionary
            && header.uses_dictionary()
        {
            page.mark_used(&keep, usage)?;
            renumbering = usage.renumbering();
            let (_, filtered) = renumbering.filter(header_of_entries, entries, shape.width)?;
            assert!(filtered.len() <= entries.len().max(Renumbering::MAX_GROWTH));
        }
        let (filtered, out) = page.filter(&keep, &renumbering)?;
        assert!(out.len() <= body.len());
        assert_eq!(Ok(filtered.values), page.levels_in(&keep));
        check_parses_back(&filtered, &out, shape, padding);
        for (header, body) in page::join(vec![(filtered, out); 2], shape)? {
            check_parses_back(&header, &body, shape, padding);
        }
    }
    Ok(())
}

fn check_parses_back(header: &PageHeader, body: &[u8], shape: ColumnShape, padding: usize) {
    let (mut encoded, zeros) = header.encode(padding);
    encoded.resize(encoded.len() + zeros, 0);
    assert_eq!(PageHeader::parse(&encoded), Ok(Some((*header, encoded.len()))));
    // Filtering again needs every level and value that the header promises.
    let page = DataPage::new(header, body, shape).unwrap();
    let rows = page.rows_started().unwrap() + usize::from(page.continues_a_row().unwrap());
    let (again, _) = page.filter(&kept_rows(rows, u32::MAX), &Renumbering::default()).unwrap();
    assert_eq!(again.values, header.values);
}
