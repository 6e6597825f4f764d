//! Turns a table's rows into the bytes of the files that readers see.
//!
//! [`render`] writes rows as one CSV, JSON Lines, xlsx or Parquet file, and [`Changes`] finds the rows
//! that differ between two snapshots. The rest of the crate makes *views*. A view is one slice (a
//! stored Parquet file less its dead rows) as a plain Parquet file.
//!
//! A filesystem must state a file's size before anyone reads it, and a merged file's size is known
//! only after merging. A lazy view escapes that in three steps, each taken when someone asks:
//!
//! 1. `stat` reads the base file's footer. [`plan`] matches its columns to the schema, and
//!    [`slot`] bounds what filtering could make of each chunk.
//! 2. `open` reads the dead rows. [`layout`] gives every chunk its place, and writes the footer.
//! 3. `read` copies an untouched chunk from the base file. For a touched one, [`survey`] cuts the
//!    slot into pieces, and [`piece`] filters just the pages of the piece that was asked for.
//!
//! A compact view has the same layout without slots: [`rewrite`] encodes its touched row groups
//! afresh, into the cache, at step 1.
//!
//! A view of the `.hive` form has the same rows in older Parquet, which [`hive_form`] describes.
//! Most of its chunks need a slot even with no dead rows, and [`transcode`] converts their pages
//! at step 3.

mod changes;
mod chunk;
mod constant;
mod footer;
mod hive_form;
mod layout;
mod name;
mod page;
mod piece;
mod plan;
mod read_ahead;
mod reader;
pub mod render;
mod rewrite;
mod rope;
mod slot;
mod survey;
#[cfg(test)]
mod tests;
mod transcode;

use std::sync::Arc;

use iceberg::spec::SchemaRef;
use serde::{Deserialize, Serialize};

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::memory::memo_key;
use tarnfs_table::parquet_file::StoredFile;
use tarnfs_table::{Slice, SliceFile};

pub use changes::{Changes, OP, TablePart, with_operation};
pub use hive_form::hive_column_name;
pub use name::origin;
pub use reader::ViewReader;

use self::layout::ViewLayout;
use self::plan::ViewPlan;

memo_key!(SizeKey(&'a str) => u64);
memo_key!(PlanKey(&'a str) => ViewPlan);

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, clap::ValueEnum, Deserialize, Serialize,
)]
#[serde(rename_all = "lowercase")]
pub enum ViewKind {
    /// Sizes come from metadata, and a column is merged when it is read
    #[default]
    Lazy,
    /// A file is merged and compressed when it is first listed or read
    Compact,
}

/// Which Parquet a view is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum ViewForm {
    /// The stored files' own types and codecs, as in current/
    Plain,
    /// The older Parquet that Hive 2 and 3 and Impala read, as in current.hive/
    Hive,
}

#[derive(Clone)]
pub struct View {
    env: Arc<Env>,
    kind: ViewKind,
    form: ViewForm,
    /// The columns inside the file.
    schema: SchemaRef,
    /// `None` for the file that shows the schema of a table with no rows.
    slice: Option<Arc<Slice>>,
}

/// A view of a slice, with its base file's footer read.
struct OpenedView {
    env: Arc<Env>,
    /// The view's name, which fixes its bytes and so serves as its cache key.
    name: String,
    schema: SchemaRef,
    slice: Arc<Slice>,
    base: StoredFile,
    plan: Arc<ViewPlan>,
}

impl View {
    pub fn new(env: Arc<Env>, kind: ViewKind, schema: SchemaRef, slice: Arc<Slice>) -> Self {
        Self { env, kind, form: ViewForm::Plain, schema, slice: Some(slice) }
    }

    /// A file with every column and no rows.
    pub fn empty(env: Arc<Env>, schema: SchemaRef) -> Self {
        Self { env, kind: ViewKind::Compact, form: ViewForm::Plain, schema, slice: None }
    }

    pub fn in_form(self, form: ViewForm) -> Self {
        Self { form, ..self }
    }

    /// Equal names mean equal bytes, on every mount.
    pub fn name(&self) -> String {
        name::of(self.kind, self.form, &self.schema, self.slice.as_deref())
    }

    pub fn size(&self) -> Result<u64> {
        let Some(slice) = &self.slice else {
            return Ok(layout::without_rows(self.form, &self.schema)?.len() as u64);
        };
        // A size outlives the far larger footer and layout that it came from.
        let name = self.name();
        let size = self.env.memory.memo(&SizeKey(&name), || {
            let view = self.open_base(slice, name.clone())?;
            let size = match view.plan.is_compact {
                true => ViewLayout::of(&view)?.size,
                false => ViewLayout::promised_size(&view)?,
            };
            Ok((size, size_of::<u64>()))
        });
        size.map(|size| *size)
    }

    /// The size, unless finding it would take a merge.
    pub fn known_size(&self) -> Result<Option<u64>> {
        let Some(slice) = &self.slice else { return self.size().map(Some) };
        let name = self.name();
        if let Some(size) = self.env.memory.peek(&SizeKey(&name)) {
            return Ok(Some(*size));
        }
        if !matches!(slice.base, SliceFile::Stored { .. })
            || self.open_base(slice, name)?.plan.is_compact
        {
            return Ok(None);
        }
        self.size().map(Some)
    }

    pub fn modified_ms(&self) -> Result<i64> {
        let Some(slice) = &self.slice else { return Ok(0) };
        match &slice.base {
            SliceFile::Derived(derived) => Ok(derived.modified_ms()),
            SliceFile::Converted(foreign) => foreign.modified_ms(&self.env),
            SliceFile::Stored { .. } => Ok(slice.open(&self.env)?.modified_ms()),
        }
    }

    pub fn open(&self) -> Result<ViewReader> {
        let Some(slice) = &self.slice else {
            return Ok(ViewReader::of_literal(layout::without_rows(self.form, &self.schema)?));
        };
        let opened = self.open_base(slice, self.name())?;
        let layout = ViewLayout::of(&opened)?;
        Ok(ViewReader::new(opened, layout))
    }

    fn open_base(&self, slice: &Arc<Slice>, name: String) -> Result<OpenedView> {
        let base = slice.open(&self.env)?;
        let plan = self.env.memory.memo(&PlanKey(&name), || {
            let plan = ViewPlan::new(self.kind, self.form, &self.schema, slice, base.metadata());
            let plan = plan.map_err(|error| error.context(base.id()))?;
            let bytes = plan.memory_size();
            Ok((plan, bytes))
        })?;
        let (env, schema, slice) = (self.env.clone(), self.schema.clone(), slice.clone());
        Ok(OpenedView { env, name, schema, slice, base, plan })
    }
}
