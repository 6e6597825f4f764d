//! What each step reads, merges and plans to read ahead.

use std::ops::Range;

use arrow::array::Int64Array;
use parquet::basic::Compression;

use tarnfs_base::memory::Memory;

use super::*;
use crate::layout::ViewLayout;
use crate::read_ahead::{ReadAhead, ReadAheadWork};
use crate::slot::KERNEL_REACH;

const GROUPS: u64 = 6;
/// Makes a chunk just large enough to be guarded.
const GROUP_ROWS: u64 = 66_000;
const READ: u64 = 128 << 10;

fn three_columns(fixture: &ViewFixture, dead: impl IntoIterator<Item = u64>) -> View {
    let long =
        |id: i32| NestedField::required(id, format!("c{id}"), Type::Primitive(PrimitiveType::Long));
    let schema = schema_of((1..=3).map(long));
    let column: ArrayRef = Arc::new(Int64Array::from_iter_values(0..(GROUPS * GROUP_ROWS) as i64));
    let properties = parquet_file::writer_properties()
        .set_compression(Compression::UNCOMPRESSED)
        .set_dictionary_enabled(false)
        .set_max_row_group_row_count(Some(GROUP_ROWS as usize));
    let base = fixture.store(&encode(&schema, vec![column; 3], properties));
    fixture.view(ViewKind::Lazy, &schema, slice(&base, dead))
}

fn every_group() -> impl Iterator<Item = u64> {
    (0..GROUPS).map(|group| group * GROUP_ROWS)
}

fn layout(view: &View) -> Arc<ViewLayout> {
    ViewLayout::of(&view.open_base(view.slice.as_ref().unwrap(), view.name()).unwrap()).unwrap()
}

/// The reads that the kernel makes for a column: whole pages, and past each chunk's end.
fn kernel_reads(layout: &ViewLayout, column: usize) -> impl Iterator<Item = Range<u64>> {
    let is_wanted = move |part: &&crate::layout::ViewRegion| {
        part.content.base_chunk().is_some_and(|chunk| chunk.column == column)
    };
    layout.parts.iter().filter(is_wanted).flat_map(|part| {
        let end = part.range.end + KERNEL_REACH;
        (part.range.start & !4095..end).step_by(READ as usize).map(move |at| at..end.min(at + READ))
    })
}

fn plan_all(layout: &ViewLayout, reads: impl Iterator<Item = Range<u64>>) -> ReadAheadWork {
    let (mut read_ahead, mut all) = (ReadAhead::new(1 << 30), ReadAheadWork::default());
    for plan in reads.map(|read| read_ahead.plan(layout, &read)) {
        all.fetch.extend(plan.fetch);
        all.merge.extend(plan.merge);
    }
    all
}

#[test]
fn a_size_needs_only_the_footer() {
    struct Unreadable;
    impl DeadRows for Unreadable {
        fn id(&self) -> String {
            String::new()
        }
        fn count(&self) -> Option<u64> {
            None
        }
        fn read(&self) -> Result<RoaringTreemap> {
            panic!("the dead rows were read")
        }
    }
    let fixture = ViewFixture::new();
    let whole = three_columns(&fixture, []);
    let slice = Slice { dead: Some(Arc::new(Unreadable)), ..slice(&whole.slice.unwrap().base, []) };
    assert!(fixture.view(ViewKind::Lazy, &whole.schema, slice).known_size().unwrap().is_some());
    assert_eq!(fixture.env.metrics.get("store_requests_total"), 2.0);
}

#[test]
fn reading_the_footer_and_one_column_merges_only_that_column() {
    let fixture = ViewFixture::new();
    let view = three_columns(&fixture, every_group());
    let (layout, reader) = (layout(&view), view.open().unwrap());
    let merged = || fixture.env.metrics.get("view_merged_bytes_total") as u64;
    reader.read(layout.size - KERNEL_REACH, KERNEL_REACH as usize).unwrap();
    reader.read(0, READ as usize).unwrap();
    assert_eq!(merged(), 0);
    for read in kernel_reads(&layout, 1) {
        reader.read(read.start, (read.end - read.start) as usize).unwrap();
    }
    let slots = layout
        .parts
        .iter()
        .filter(|part| part.content.base_chunk().is_some_and(|it| it.column == 1));
    assert_eq!(merged(), slots.map(|part| part.range.end - part.range.start).sum::<u64>());
}

#[test]
fn a_query_fetches_ahead_only_its_own_column_and_each_chunk_once() {
    let fixture = ViewFixture::new();
    let layout = layout(&three_columns(&fixture, every_group()));
    for column in 0..3 {
        let ends = [layout.size - READ..layout.size, 0..4096];
        let plan = plan_all(&layout, ends.into_iter().chain(kernel_reads(&layout, column)));
        assert_eq!(
            plan.fetch,
            (1..GROUPS as usize).map(|group| (group, column)).collect::<Vec<_>>()
        );
        let mut merged = plan.merge.iter().flat_map(|range| layout.parts_in(range));
        assert!(merged.all(|part| part.content.base_chunk().unwrap().column == column));
    }
}

#[test]
fn a_stored_neighbour_that_the_kernel_keeps_spilling_into_is_fetched_ahead_too() {
    let fixture = ViewFixture::new();
    let layout = layout(&three_columns(&fixture, []));
    let plan = plan_all(&layout, kernel_reads(&layout, 1));
    assert!((2..GROUPS as usize).all(|group| plan.fetch.contains(&(group, 0))));
}

#[test]
fn a_copy_fetches_and_merges_ahead_everything_after_its_first_chunks() {
    let fixture = ViewFixture::new();
    let layout = layout(&three_columns(&fixture, every_group()));
    let plan = plan_all(&layout, (0..layout.size).step_by(READ as usize).map(|at| at..at + READ));
    let chunks = layout.parts.iter().filter_map(|part| Some((part, part.content.base_chunk()?)));
    for (part, chunk) in chunks.skip(2) {
        assert!(plan.fetch.contains(&(chunk.group.index, chunk.column)));
        assert!(plan.merge.iter().any(|job| job.contains(&part.range.start)));
    }
}

#[test]
fn a_page_larger_than_memory_is_merged_once() {
    let mut fixture = ViewFixture::new();
    Arc::get_mut(&mut fixture.env).unwrap().memory = Memory::new(1 << 20).into();
    let view = three_columns(&fixture, [0]);
    let reader = view.open().unwrap();
    let chunk = layout(&view).parts[1].range.clone();
    for offset in chunk.clone().step_by(4096) {
        reader.read(offset, 4096).unwrap();
    }
    assert_eq!(fixture.env.metrics.get("view_merged_bytes_total") as u64, chunk.end - chunk.start);
}

#[test]
fn a_compact_view_rewrites_only_touched_row_groups() {
    let fixture = ViewFixture::new();
    let view = View {
        kind: ViewKind::Compact,
        ..three_columns(&fixture, (0..GROUP_ROWS).chain([GROUP_ROWS * 3]))
    };
    assert_eq!(footer(&read(&view)).num_row_groups() as u64, GROUPS - 1);
    assert_eq!(fixture.env.metrics.get("view_rewritten_row_groups_total"), 1.0);
}
