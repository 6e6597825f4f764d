//! Writes a commit's part of a change feed: each row that it inserts or deletes, and the rows before
//! and after each update, with a column that says which it is.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use iceberg::spec::{NestedField, PrimitiveType, SchemaRef};
use roaring::RoaringTreemap;

use tarnfs_base::error::Result;
use tarnfs_table::{CHANGE_TYPE, TableFile, UncommittedFiles, WriteBase, WrittenFile};

use crate::data::{DataWriter, FileLayout};
use crate::fold::Folded;
use crate::keys::Keys;
use crate::{sort, sort_budget, stored_rows};

pub struct ChangeFeed<'a> {
    base: &'a dyn WriteBase,
    writer: DataWriter<'a>,
    /// The stored rows that have a new row, by file. The other dead rows were deleted.
    updated: HashMap<usize, RoaringTreemap>,
}

/// The layout of the feed's files, for a table of `schema`.
pub fn layout(base: &Arc<dyn WriteBase>, schema: &SchemaRef) -> Result<FileLayout> {
    let kind = NestedField::optional(CHANGE_TYPE, "_change_type", PrimitiveType::String.into());
    let schema = schema.as_ref().clone().into_builder().with_fields([kind.into()]).build()?;
    FileLayout::new(base, &Keys::none(&Arc::new(schema)))
}

impl<'a> ChangeFeed<'a> {
    pub fn new(base: &'a dyn WriteBase, layout: &'a FileLayout) -> Self {
        let writer = DataWriter::by_key(layout, sort_budget(base.env()) / 2);
        Self { base, writer, updated: HashMap::new() }
    }

    pub fn push(&mut self, folded: &Folded) -> Result<()> {
        let kind = |row| match folded.stored_rows(row).iter().find(|stored| stored.is_live) {
            Some(stored) => {
                self.updated.entry(stored.file).or_default().insert(stored.position);
                "update_postimage"
            }
            None => "insert",
        };
        let kinds = StringArray::from_iter_values((0..folded.rows.num_rows()).map(kind));
        self.write(&folded.rows, kinds)
    }

    /// Gives nothing for a commit that only inserts, since its data files are its changes.
    pub fn finish(
        mut self,
        schema: &SchemaRef,
        files: &[Arc<dyn TableFile>],
        dead: &BTreeMap<usize, RoaringTreemap>,
    ) -> Result<Option<(Vec<Arc<WrittenFile>>, UncommittedFiles)>> {
        for (&file, dead) in dead {
            let (updated, mut positions) =
                (self.updated.remove(&file).unwrap_or_default(), dead.iter());
            let kind = |at| if updated.contains(at) { "update_preimage" } else { "delete" };
            for rows in stored_rows::read(self.base.env(), &*files[file], schema, dead.clone())? {
                let rows = rows?;
                let kinds: Vec<_> = positions.by_ref().take(rows.num_rows()).map(kind).collect();
                self.write(&rows, kinds.into())?;
            }
        }
        (!dead.is_empty()).then(|| self.writer.finish()).transpose()
    }

    fn write(&mut self, rows: &RecordBatch, kinds: StringArray) -> Result<()> {
        self.writer.write(&sort::extended(rows, [Arc::new(kinds) as ArrayRef])?)
    }
}
