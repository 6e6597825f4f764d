//! A slice: one Parquet file, less its dead rows, under a snapshot's schema.

use std::fs::File;
use std::sync::Arc;

use bytes::Bytes;
use iceberg::spec::{Literal, Schema, SchemaRef};
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, contain_panic};
use tarnfs_base::memory::{Purpose, memo_key};
use tarnfs_base::store::{Location, ObjectInfo};

use crate::Level;
use crate::parquet_file::{Mapping, StoredFile};

memo_key!(StoredKey(&'a Location, u64, u128) => ObjectInfo);
memo_key!(DeadRowsKey(&'a str) => RoaringTreemap);

/// The rows of one snapshot.
pub struct Contents {
    /// Every column, those that levels give included.
    pub schema: SchemaRef,
    pub levels: Vec<Level>,
    pub slices: Vec<Arc<Slice>>,
}

impl Contents {
    /// The levels that data directories show. The columns of the others stay in the files.
    pub fn directory_levels(&self) -> impl Iterator<Item = &Level> {
        self.levels.iter().filter(|level| level.is_directory())
    }

    /// The names of the partition directories that lead to a slice's view.
    pub fn directories(&self, slice: &Slice) -> impl Iterator<Item = String> {
        let shown = self.levels.iter().zip(&slice.partition).filter(|(it, _)| it.is_directory());
        shown.map(|(level, value)| level.directory(value.as_deref()))
    }

    /// The columns inside a view under partition directories: all but those its path gives.
    pub fn view_schema(&self) -> Result<SchemaRef> {
        let in_path = |id| self.directory_levels().any(|level| level.column == Some(id));
        let fields = self.schema.as_struct().fields().iter().filter(|field| !in_path(field.id));
        let builder = Schema::builder().with_schema_id(self.schema.schema_id());
        Ok(Arc::new(builder.with_fields(fields.cloned()).build()?))
    }
}

#[derive(Clone)]
pub struct Slice {
    pub base: SliceFile,
    /// Rows in the base file, dead ones included, where metadata says.
    pub rows: Option<u64>,
    /// `None` promises that no row is dead.
    pub dead: Option<Arc<dyn DeadRows>>,
    /// The unescaped value of each of [`Contents::levels`].
    pub partition: Vec<Option<String>>,
    /// Top-level columns, by field id, that have one value whatever the file holds.
    pub constants: Vec<(i32, Option<Literal>)>,
    pub mapping: Mapping,
    /// The commit that last changed its rows, in the format's own order; 0 where unknown.
    pub changed_by: u64,
}

/// The Parquet file that holds a slice's rows.
#[derive(Clone)]
pub enum SliceFile {
    /// `size` is what metadata records, which may be wrong. A table never changes a file, but one
    /// that takes its place may reuse a name such as `part-0.parquet`, so `table_id` tells them apart.
    Stored { location: Location, size: u64, table_id: u128 },
    /// A stored file of another kind, such as ORC, which becomes Parquet on first use.
    Converted(Arc<ForeignFile>),
    /// Built on first use, such as the winning rows of a Hudi log.
    Derived(Arc<dyn DerivedFile>),
}

/// A stored file that is not Parquet, with what metadata records of it.
pub struct ForeignFile {
    pub location: Location,
    pub size: u64,
    pub table_id: u128,
    pub rows: u64,
    /// Writes the stored bytes as Parquet, with every row at its own position.
    pub convert: fn(&Self, Bytes, &mut File) -> Result<()>,
}

impl ForeignFile {
    fn stored(&self, env: &Env) -> Result<Arc<ObjectInfo>> {
        let head = || Ok((env.store.head(&self.location)?, 2 * self.location.as_str().len()));
        env.memory.memo(&StoredKey(&self.location, self.size, self.table_id), head)
    }

    pub fn modified_ms(&self, env: &Env) -> Result<i64> {
        Ok(self.stored(env)?.modified_ms)
    }

    fn open(&self, env: &Arc<Env>) -> Result<StoredFile> {
        /// A stripe or a block as it is decoded, and a row group as it is encoded.
        const BYTES_PER_STORED_BYTE: u64 = 32;
        let stored = self.stored(env)?;
        let ObjectInfo { location, size, modified_ms, .. } = &*stored;
        let (version, etag) = (env!("CARGO_PKG_VERSION"), stored.etag.unwrap_or_default());
        // The key also names the file in messages.
        let key =
            format!("{location}\0({size} bytes at {modified_ms}/{etag:x}, converted by {version})");
        let file = env.cache.file(&key, |out| {
            let bytes = size.saturating_mul(BYTES_PER_STORED_BYTE) as usize;
            let _memory = env.memory.reserve(Purpose::Page, bytes);
            let bytes = env.whole_file(&stored)?;
            contain_panic(|| (self.convert)(self, bytes, out)).context(location)
        })?;
        StoredFile::cached(env, &key, file, *modified_ms)
    }
}

pub trait DerivedFile: Send + Sync {
    /// Differs whenever the bytes do, and is the same on every mount.
    fn id(&self) -> String;
    fn modified_ms(&self) -> i64;
    /// Writes the Parquet file, the same bytes each time.
    fn write(&self, out: &mut File) -> Result<()>;
}

/// A slice's dead rows, read only when someone needs them.
pub trait DeadRows: Send + Sync {
    /// With the base's id, fixes the positions. The same on every mount, and unchanged by a
    /// commit that does not touch the slice.
    fn id(&self) -> String;
    /// How many, where metadata gives it exactly.
    fn count(&self) -> Option<u64>;
    /// Reads the positions. [`Slice::dead_rows`] remembers them.
    fn read(&self) -> Result<RoaringTreemap>;
}

impl SliceFile {
    /// Names the file's bytes.
    pub fn id(&self) -> String {
        match self {
            Self::Stored { location, table_id, .. } => format!("{location}\0{table_id:x}"),
            Self::Converted(foreign) => format!("{}\0{:x}", foreign.location, foreign.table_id),
            Self::Derived(derived) => derived.id(),
        }
    }

    /// Reads its footer.
    pub fn open(&self, env: &Arc<Env>) -> Result<StoredFile> {
        match self {
            Self::Stored { location, size, table_id } => {
                StoredFile::open_in_table(env, location, *size, *table_id)
            }
            Self::Converted(foreign) => foreign.open(env),
            Self::Derived(derived) => {
                let key = format!("derived\0{}\0{}", env!("CARGO_PKG_VERSION"), derived.id());
                let file = env.cache.file(&key, |out| derived.write(out))?;
                StoredFile::cached(env, &key, file, derived.modified_ms())
            }
        }
    }
}

impl Slice {
    /// Equal for two slices exactly when they keep the same rows of the same file.
    pub fn id(&self) -> String {
        let dead = self.dead.as_ref().map(|dead| dead.id()).unwrap_or_default();
        format!("{}\0{dead}", self.base.id())
    }

    /// How many rows are live, where metadata gives it exactly.
    pub fn live_count(&self) -> Option<u64> {
        self.rows?.checked_sub(self.dead.as_ref().map_or(Some(0), |dead| dead.count())?)
    }

    /// A guess at the working memory that it takes to decode some slices and write their rows out.
    pub fn memory_to_stream<'a>(slices: impl IntoIterator<Item = &'a Arc<Self>>) -> usize {
        /// Rows are streamed, so beyond some size more of them take no more memory.
        const MOST: u64 = 48 << 20;
        const LEAST: u64 = 1 << 20;
        const BYTES_PER_STORED_BYTE: u64 = 32;
        let bytes = slices.into_iter().map(|slice| match slice.base {
            SliceFile::Stored { size, .. } => size.saturating_mul(BYTES_PER_STORED_BYTE),
            SliceFile::Converted(_) | SliceFile::Derived(_) => MOST,
        });
        bytes.fold(LEAST, u64::saturating_add).min(MOST) as usize
    }

    /// Reads the base file's footer.
    pub fn open(&self, env: &Arc<Env>) -> Result<StoredFile> {
        self.base.open(env)
    }

    /// Drops the dead rows from memory, once a commit has made another slice of the file.
    pub fn forget_dead_rows(&self, env: &Env) {
        env.memory.forget(&DeadRowsKey(&self.id()));
    }

    pub fn dead_rows(&self, env: &Env) -> Result<Arc<RoaringTreemap>> {
        let Some(dead) = &self.dead else { return Ok(Arc::default()) };
        env.memory.memo(&DeadRowsKey(&self.id()), || {
            let positions = dead.read()?;
            let weight = positions.serialized_size();
            Ok((positions, weight))
        })
    }
}
