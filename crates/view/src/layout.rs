//! Where everything in a view is. Chunks come in the usual order, and whatever is left of a lazy
//! view's promised size is one gap of zeros before the footer.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use iceberg::spec::Schema;
use parquet::file::metadata::{ColumnChunkMetaDataBuilder, ParquetMetaData, RowGroupMetaData};
use parquet::schema::types::ColumnDescPtr;
use roaring::RoaringTreemap;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::memo_key;
use tarnfs_table::parquet_file::BoundRows;

use crate::chunk::{LiveRowGroup, PageChanges, ViewChunk};
use crate::footer::{self, ENTRY_GROWTH, MAGIC};
use crate::plan::{self, ColumnSource};
use crate::rope::Rope;
use crate::survey::ChunkSurvey;
use crate::{OpenedView, ViewForm, hive_form, rewrite};

memo_key!(LayoutKey(&'a str) => ViewLayout);

/// Dead rows are few while a file has this many rows for each. They may then lie close together.
const ROWS_PER_FEW_DEAD: u64 = 1000;

pub struct ViewLayout {
    pub size: u64,
    /// In file order. The bytes between parts are zero.
    pub parts: Vec<ViewRegion>,
}

pub struct ViewRegion {
    pub range: Range<u64>,
    pub content: RegionContent,
}

pub enum RegionContent {
    Literal(Rope),
    /// A chunk of the base file, as it is.
    Stored(ViewChunk),
    /// A chunk of the base file, less its dead rows and with its other [`PageChanges`].
    Filtered(ViewChunk),
    /// A chunk of the row group's rewritten file.
    Rewritten(ViewChunk),
}

impl RegionContent {
    /// The chunk of the base file that a read of this part needs.
    pub fn base_chunk(&self) -> Option<&ViewChunk> {
        match self {
            Self::Stored(chunk) | Self::Filtered(chunk) => Some(chunk),
            Self::Literal(_) | Self::Rewritten(_) => None,
        }
    }
}

/// The whole of a view that has no rows.
pub fn without_rows(form: ViewForm, schema: &Schema) -> Result<Bytes> {
    let schema = plan::parquet_schema(form, schema)?;
    Ok([MAGIC, &footer::encode(form, &schema.into(), Vec::new())?].concat().into())
}

impl ViewLayout {
    pub fn of(view: &OpenedView) -> Result<Arc<Self>> {
        view.env.memory.memo(&LayoutKey(&view.name), || {
            let dead = view.slice.dead_rows(&view.env)?;
            let groups = LiveRowGroup::all(view.base.metadata(), &dead);
            // The slow parts come first and in parallel; placing their results is quick.
            ChunkSurvey::prepare(view, &groups)?;
            let (rewritten, size) = match view.plan.is_compact {
                true => {
                    let measure = |group| rewrite::measure(view, &group);
                    (view.env.parallel(groups.clone(), measure)?, None)
                }
                false if view.slice.dead.is_some() || view.plan.always_has_slots() => {
                    (Vec::new(), Some(Self::promised_size(view)?))
                }
                false => (Vec::new(), None),
            };
            let bound_rows = BoundRows::of(view.base.metadata());
            let builder =
                LayoutBuilder { bound_rows, dead, ..LayoutBuilder::new(view, SizeBound::Exactly) };
            let layout = builder.finish(&groups, &rewritten, size)?;
            let bytes = layout.memory_size();
            Ok((layout, bytes))
        })
    }

    /// A lazy view's size: the most that the view would take with no dead rows, and what each row
    /// group that might have some could add to that. It reads the base file's footer, and the dead
    /// rows only where they are few and there are several row groups, which most then leave untouched.
    pub fn promised_size(view: &OpenedView) -> Result<u64> {
        let whole = LiveRowGroup::all(view.base.metadata(), &RoaringTreemap::new());
        let untouched = LayoutBuilder::new(view, SizeBound::AtMost).finish(&whole, &[], None)?.size;
        let most_touched = match &view.slice.dead {
            Some(dead) => dead.count().map_or(usize::MAX, |count| count as usize),
            None if view.plan.always_has_slots() => 0,
            None => return Ok(untouched),
        };
        let are_few = most_touched as u64 <= view.base.rows() / ROWS_PER_FEW_DEAD;
        let mut touched = whole.clone();
        if are_few && most_touched > 1 && whole.len() > 1 {
            touched = LiveRowGroup::all(view.base.metadata(), &*view.slice.dead_rows(&view.env)?);
            touched.retain(LiveRowGroup::is_touched);
        }
        let mut growths: Vec<_> = touched.iter().map(|group| growth(view, group)).collect();
        growths.sort_unstable();
        let chunks: u64 = growths.iter().rev().take(most_touched).sum();
        let entries = (whole.len() * (view.plan.sources.len() + 1)) as u64;
        let last_chunks = whole.iter().filter_map(|group| {
            view.plan.sources.iter().rev().find_map(|source| source.chunk(group))
        });
        let footer_guard = last_chunks.map(|it| it.slot(&view.base).guard()).max().unwrap_or(0);
        Ok(untouched + chunks + footer_guard + entries * ENTRY_GROWTH)
    }

    /// The parts that overlap a range.
    pub fn parts_in(&self, range: &Range<u64>) -> &[ViewRegion] {
        let rest = &self.parts[self.parts.partition_point(|part| part.range.end <= range.start)..];
        &rest[..rest.partition_point(|part| part.range.start < range.end)]
    }

    fn memory_size(&self) -> usize {
        let literals = self.parts.iter().map(|part| match &part.content {
            RegionContent::Literal(rope) => rope.memory_size(),
            _ => 0,
        });
        literals.sum::<usize>() + size_of_val(self.parts.as_slice())
    }
}

/// The most that a row group grows by when it is touched, and its copied chunks get slots.
fn growth(view: &OpenedView, group: &LiveRowGroup) -> u64 {
    let copied =
        view.plan.sources.iter().filter(|source| matches!(source, ColumnSource::Stored(_)));
    let chunks = copied.filter_map(|source| source.chunk(group));
    let slots: u64 = chunks.clone().map(|chunk| chunk.slot(&view.base).footprint()).sum();
    slots.saturating_sub(chunks.map(|it| it.metadata(&view.base).compressed_size() as u64).sum())
}

#[derive(Clone, Copy, PartialEq)]
enum SizeBound {
    Exactly,
    /// Gives each slot the most room that it could need anywhere, and reads no page.
    AtMost,
}

struct LayoutBuilder<'a> {
    view: &'a OpenedView,
    placing: SizeBound,
    dead: Arc<RoaringTreemap>,
    bound_rows: BoundRows,
    parts: Vec<ViewRegion>,
    /// Where the next part may start.
    end: u64,
}

impl<'a> LayoutBuilder<'a> {
    fn new(view: &'a OpenedView, placing: SizeBound) -> Self {
        let (dead, bound_rows, parts) = Default::default();
        Self { view, placing, dead, bound_rows, parts, end: 0 }
    }

    /// Places the row groups and the footer. `rewritten` has the footer of each row group's
    /// rewritten file, if the view is compact, and `size` is the size promised, if it is lazy.
    fn finish(
        mut self,
        groups: &[LiveRowGroup],
        rewritten: &[Option<Arc<ParquetMetaData>>],
        size: Option<u64>,
    ) -> Result<ViewLayout> {
        let OpenedView { plan, base, .. } = self.view;
        self.push_literal(Bytes::from_static(MAGIC));
        let entries = groups.iter().enumerate().map(|(index, group)| {
            self.push_group(group, rewritten.get(index).and_then(Option::as_deref))
        });
        let footer = footer::encode(plan.form, &plan.schema, entries.collect::<Result<_>>()?)?;
        let needed = self.end + footer.len() as u64;
        let size = size.unwrap_or(needed);
        if needed > size {
            bail!(Corrupt, "{}: has more deleted rows than the table's metadata says", base.id());
        }
        self.end += size - needed;
        self.push_literal(footer);
        Ok(ViewLayout { size, parts: self.parts })
    }

    fn push(&mut self, len: u64, content: RegionContent) -> Range<u64> {
        let range = self.end..self.end + len;
        self.end = range.end;
        self.parts.push(ViewRegion { range: range.clone(), content });
        range
    }

    fn push_literal(&mut self, bytes: Bytes) {
        let mut rope = Rope::default();
        rope.push(bytes);
        self.push(rope.len(), RegionContent::Literal(rope));
    }

    fn push_group(
        &mut self,
        group: &LiveRowGroup,
        rewritten: Option<&ParquetMetaData>,
    ) -> Result<RowGroupMetaData> {
        let plan = &self.view.plan;
        let mut rewritten_columns = 0..;
        let mut entries = Vec::with_capacity(plan.sources.len());
        for (source, target) in plan.sources.iter().zip(plan.schema.columns().iter().cloned()) {
            let chunk =
                |column| ViewChunk { group: *group, column, changes: PageChanges::default() };
            let entry = match (source, rewritten) {
                _ if let Some(chunk) = plan.slotted_chunk(source, group) => {
                    self.push_slot(chunk, target)?
                }
                (ColumnSource::Constant(constant), _) => {
                    let (rope, entry) = constant.chunk(target, group.live_rows as usize)?;
                    footer::placed(entry, self.push(rope.len(), RegionContent::Literal(rope)))
                }
                (_, Some(file)) if rewrite::is_needed(source, group) => {
                    let column = rewritten_columns.next().unwrap_or_default();
                    let (len, entry) = footer::copied(file, (0, column), target, self.end);
                    self.push(len, RegionContent::Rewritten(chunk(column)));
                    entry
                }
                (&ColumnSource::Stored(column), _) if !group.is_touched() => {
                    let base = self.view.base.metadata();
                    let (len, entry) =
                        footer::copied(base, (group.index, column), target, self.end);
                    self.push(len, RegionContent::Stored(chunk(column)));
                    entry
                }
                _ => bail!(Internal, "column {} was not rewritten", target.path()),
            };
            entries.push(match plan.form {
                ViewForm::Plain => entry.build()?,
                ViewForm::Hive => hive_form::with_safe_statistics(entry.build()?)?,
            });
        }
        footer::row_group(&plan.schema, group.live_rows, entries)
    }

    fn push_slot(
        &mut self,
        chunk: ViewChunk,
        target: ColumnDescPtr,
    ) -> Result<ColumnChunkMetaDataBuilder> {
        let base = &self.view.base;
        let (slot, before) = (chunk.slot(base), self.end);
        let (len, levels) = match self.placing {
            SizeBound::Exactly if ChunkSurvey::is_needed_early(self.view, &chunk) => {
                ChunkSurvey::of(self.view, &chunk)
                    .map(|survey| (survey.len(), survey.live_levels))?
            }
            _ if chunk.group.is_touched() => (slot.len, chunk.group.live_rows),
            _ => (slot.len, chunk.metadata(base).num_values() as u64),
        };
        self.end = slot.start_after(before);
        let range = self.push(len, RegionContent::Filtered(chunk));
        self.end = match self.placing {
            SizeBound::Exactly => slot.align(self.end),
            SizeBound::AtMost => before + slot.footprint(),
        };
        let is_live = |row| !self.dead.contains(chunk.group.first_row + u64::from(row));
        let keeps_statistics =
            !chunk.group.is_touched() || self.bound_rows.still_hold(chunk.place(), is_live);
        let entry =
            footer::filtered(base.metadata(), &chunk, target, levels, len, keeps_statistics);
        Ok(footer::placed(entry, range))
    }
}
