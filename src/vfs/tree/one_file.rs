//! A data directory as one file, rendered into the cache at first use.

use std::hash::Hash;
use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use bytesize::ByteSize;
use iceberg::spec::SchemaRef;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::cache::CachedFile;
use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, err};
use tarnfs_base::memory::{Purpose, memo_key};
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{Slice, scan};
use tarnfs_view::render::{self, Form, TextStyle};

use super::Attributes;
use super::file::{FileContent, TreeFile};

memo_key!(RefusalKey(&'a str) => Error);

#[derive(Clone)]
pub struct OneFile {
    env: Arc<Env>,
    form: Form,
    style: TextStyle,
    schema: SchemaRef,
    slices: Arc<[Arc<Slice>]>,
    /// Gives the rows, if they are only some of the slices'.
    chosen: Option<Arc<dyn Fn() -> Result<Batches> + Send + Sync>>,
    modified_ms: i64,
    key: String,
}

impl OneFile {
    pub fn new(
        env: Arc<Env>,
        form: Form,
        style: TextStyle,
        schema: SchemaRef,
        slices: Vec<Arc<Slice>>,
        modified_ms: i64,
    ) -> Result<Self> {
        let mut hasher = Xxh3::new();
        (&style, serde_json::to_string(schema.as_struct())?).hash(&mut hasher);
        for slice in &slices {
            (slice.id(), &slice.constants, slice.mapping.id()).hash(&mut hasher);
        }
        let key =
            format!("one file {} {form:?} {:x}", env!("CARGO_PKG_VERSION"), hasher.digest128());
        Ok(Self { env, form, style, schema, slices: slices.into(), chosen: None, modified_ms, key })
    }

    /// The file of only some of the rows. `id` tells this choice of them from any other.
    pub fn choosing(
        self,
        id: &str,
        rows: impl Fn() -> Result<Batches> + Send + Sync + 'static,
    ) -> Self {
        Self { key: format!("{} {id}", self.key), chosen: Some(Arc::new(rows)), ..self }
    }

    /// Fixes the bytes.
    pub fn key(&self) -> &str {
        &self.key
    }

    fn rendered(&self) -> Result<Arc<CachedFile>> {
        // The kernel asks several times for one `cp`, and each would render as much again.
        if let Some(refusal) = self.env.memory.peek(&RefusalKey(&self.key)) {
            return Err((*refusal).clone());
        }
        let rendered = self.env.cache.file(&self.key, |file| {
            if self.form == Form::Xlsx && self.chosen.is_none() {
                let rows = self.slices.iter().filter_map(|slice| slice.live_count());
                render::check_fits(rows.fold(0, u64::saturating_add), &self.schema)?;
            }
            let bytes = Slice::memory_to_stream(self.slices.iter());
            let _memory = self.env.memory.reserve(Purpose::Render, bytes);
            let rows = match &self.chosen {
                Some(chosen) => chosen()?,
                None => scan::all_rows(&self.env, self.slices.to_vec(), &self.schema),
            };
            self.form.write(
                &self.env,
                &self.style,
                &self.schema,
                rows,
                &mut LimitedWriter { file, written: 0, limit: self.env.cache.capacity() },
            )
        });
        rendered.map_err(|error| match error.kind() {
            ErrorKind::Limit => {
                let refusal = err!(Limit, "{error}; stream the rows with `tarnfs cat` instead");
                self.env.memory.insert(&RefusalKey(&self.key), Arc::new(refusal.clone()), 0);
                refusal
            }
            ErrorKind::NoSpace => error.context("rendering into the cache directory"),
            _ => error,
        })
    }
}

impl TreeFile for OneFile {
    fn cheap_attributes(&self) -> Result<Option<Attributes>> {
        self.env.cache.contains(&self.key).then(|| self.attributes()).transpose()
    }

    fn attributes(&self) -> Result<Attributes> {
        Ok(Attributes { size: self.rendered()?.len(), modified_ms: self.modified_ms })
    }

    fn open(&self) -> Result<Box<dyn FileContent>> {
        Ok(Box::new(OpenRendering { file: self.clone(), rendered: Mutex::new(self.rendered()?) }))
    }
}

struct OpenRendering {
    file: OneFile,
    rendered: Mutex<Arc<CachedFile>>,
}

impl FileContent for OpenRendering {
    fn read(&self, offset: u64, len: usize) -> Result<Bytes> {
        let rendered = self.rendered.lock().clone();
        rendered.read(offset, len).or_else(|_| {
            // The damaged entry has left the cache, and rendering again gives the same bytes.
            let fresh = self.file.rendered()?;
            *self.rendered.lock() = fresh.clone();
            fresh.read(offset, len)
        })
    }
}

/// Stops a rendering as soon as it cannot fit.
struct LimitedWriter<'a> {
    file: &'a mut std::fs::File,
    written: u64,
    limit: u64,
}

impl Write for LimitedWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.written += bytes.len() as u64;
        if self.written > self.limit {
            return Err(err!(
                Limit,
                "as one file, this is larger than the cache of {}",
                ByteSize(self.limit)
            )
            .into());
        }
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
