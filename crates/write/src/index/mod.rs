//! The key index: which rows of which files hold a key, and their ordering values.
//!
//! Each file has one immutable [`Segment`] in the cache, written along with the file, or built
//! from its key columns later ([`unindexed`]). A file never changes, so a segment is never stale.
//! A lookup skips a file by its key bounds, a run by its first and last
//! key, and a block by the run's filter. What is left is settled by comparing whole keys.

mod filter;
mod run;
mod segment;
mod unindexed;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, BinaryArray, RecordBatch};
use arrow::compute::{SortOptions, concat_batches};
use iceberg::spec::{Datum, Literal, NestedFieldRef, PrimitiveType, SchemaRef, Type};
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{self, Batches, Mapping, RowFilter, StoredFile};
use tarnfs_table::{Slice, TableFile, WriteBase};

pub use run::EncodedRun;
pub use segment::{Probes, Segment, SegmentWriter};

use self::unindexed::UnindexedFile;
use crate::keys::{self, Keys};
use crate::sort::gallop;

/// Part of every segment's name. Arrow's row format may change between its releases, too.
const FORMAT: (u32, &str) = (1, arrow::ARROW_VERSION);
/// Segments open at once, which bounds descriptors and memory on a table of very many files.
const OPEN_SEGMENTS: usize = 128;
/// Fewer probes than this do not repay starting a thread.
const PROBES_PER_THREAD: usize = 1024;

/// The columns that segments are built from: the key, then those kept as the value.
#[derive(Clone)]
pub struct Indexed {
    schema: SchemaRef,
    keys: Keys,
    /// Where the value's columns are in `schema`. The ordering column may be part of the key.
    value: Vec<usize>,
    prefix: String,
}

/// A file to look in.
#[derive(Clone)]
pub enum IndexedFile {
    Live(Arc<dyn TableFile>),
    /// One that tarnfs wrote and is not among the table's, with its size.
    Own(Location, u64),
}

/// A stored row that has a probed key.
pub struct Match {
    /// The first of the probes with that key.
    pub row: usize,
    pub file: usize,
    pub position: u64,
    pub value: Box<[u8]>,
    pub is_live: bool,
}

/// Some segments, each with its file's number.
type Segments = Vec<(usize, Arc<Segment>)>;

pub struct Index {
    env: Arc<Env>,
    indexed: Arc<Indexed>,
    files: Vec<IndexedFile>,
    /// Large segments stay open between lookups, so that a small cache cannot make a large drop
    /// build them again and again.
    held: Vec<Option<Arc<Segment>>>,
}

impl Indexed {
    /// The key and the ordering column of a table's data files.
    pub fn rows(table: &dyn WriteBase, keys: &Keys) -> Result<Self> {
        Self::new(table, keys, keys.ordering_field())
    }

    pub fn new(
        table: &dyn WriteBase,
        keys: &Keys,
        value: impl IntoIterator<Item = NestedFieldRef>,
    ) -> Result<Self> {
        let mut fields = keys.key_fields();
        let key_columns = fields.len();
        let place = |field: NestedFieldRef| {
            fields.iter().position(|known| known.id == field.id).unwrap_or_else(|| {
                fields.push(field);
                fields.len() - 1
            })
        };
        let value: Vec<_> = value.into_iter().map(place).collect();
        let columns: Vec<_> = fields.iter().map(|field| (field.id, &field.field_type)).collect();
        let decisive = (FORMAT, &table.rules()?.table_id, columns, key_columns, &value);
        let prefix =
            format!("index\0{:x}", xxhash_rust::xxh3::xxh3_128(format!("{decisive:?}").as_bytes()));
        Ok(Self { schema: keys::schema_of(fields)?, keys: keys.clone(), value, prefix })
    }

    pub fn name(&self, file: &Location, size: u64) -> String {
        format!("{}\0{file}\0{size}", self.prefix)
    }

    fn segment_name(&self, file: &IndexedFile) -> String {
        let (location, size) = file.stored();
        self.name(location, size)
    }

    /// Encodes consecutive batches of [`Indexed::schema`].
    pub fn run(&self, batches: &[RecordBatch]) -> Result<EncodedRun> {
        let rows = concat_batches(&parquet_file::arrow_schema(&self.schema)?, batches)?;
        let keys = self.keys.of_columns(&rows, 0..)?;
        Ok(EncodedRun::new(&keys, &keys::encode_columns(&rows, self.value.iter().copied())?))
    }

    /// Whether a file's key bounds allow that it holds one of some sorted keys.
    fn may_hold(&self, file: &IndexedFile, keys: &BinaryArray) -> Result<bool> {
        let IndexedFile::Live(file) = file else { return Ok(true) };
        // Engines disagree about the order of UUIDs.
        let first = self.schema.as_struct().fields().first();
        let first = first.filter(|field| *field.field_type != Type::Primitive(PrimitiveType::Uuid));
        let Some((field, (lower, upper))) =
            first.and_then(|field| Some((field, file.key_bounds(field.id)?)))
        else {
            return Ok(true);
        };
        let encode = |bound: &Datum| {
            let array = parquet_file::constant_array(
                &field.field_type,
                Some(&Literal::from(bound.clone())),
                1,
            )?;
            keys::encode(vec![(array, SortOptions::default())], 1)
        };
        let (lower, upper) = (encode(lower)?, encode(upper)?);
        let (lower, upper) = (lower.value(0), upper.value(0));
        let first = gallop(0, keys.len(), |row| keys.value(row) < lower);
        let key = (first < keys.len()).then(|| keys.value(first));
        Ok(key.is_some_and(|key| key <= upper || key.starts_with(upper)))
    }
}

impl IndexedFile {
    fn stored(&self) -> (&Location, u64) {
        match self {
            Self::Live(file) => (file.location(), file.bytes()),
            Self::Own(location, size) => (location, *size),
        }
    }

    fn open(&self, env: &Arc<Env>) -> Result<StoredFile> {
        match self {
            Self::Live(file) => file.slice().open(env),
            Self::Own(location, size) => StoredFile::open(env, location, *size),
        }
    }

    /// Every row of the file or of some row groups, dead ones included.
    pub fn read(
        &self,
        env: &Arc<Env>,
        schema: &SchemaRef,
        groups: Option<Range<usize>>,
    ) -> Result<Batches> {
        let (mapping, constants) = match self {
            Self::Live(file) => (&file.slice().mapping, &file.slice().constants[..]),
            Self::Own(..) => (&Mapping::FieldId(None), &[][..]),
        };
        self.open(env)?.batches(schema, mapping, constants, RowFilter::All, groups)
    }
}

impl Index {
    pub fn new(env: &Arc<Env>, indexed: Indexed, files: Vec<IndexedFile>) -> Self {
        Self { env: env.clone(), indexed: Arc::new(indexed), held: vec![None; files.len()], files }
    }

    /// The columns that it reads of its files.
    pub fn schema(&self) -> &SchemaRef {
        &self.indexed.schema
    }

    /// The live rows that have one of some sorted keys, by probe and then oldest first.
    pub fn find(&mut self, keys: &BinaryArray) -> Result<Vec<Match>> {
        Ok(self.find_all(keys)?.into_iter().filter(|found| found.is_live).collect())
    }

    /// As [`Index::find`], with the dead rows too.
    pub fn find_all(&mut self, keys: &BinaryArray) -> Result<Vec<Match>> {
        if self.files.is_empty() {
            return Ok(Vec::new());
        }
        let probes = Probes::new(keys);
        let mut matches = Vec::new();
        for first in (0..self.files.len()).step_by(OPEN_SEGMENTS) {
            let files = first..self.files.len().min(first + OPEN_SEGMENTS);
            let (mut segments, mut to_scan) = self.open(files.clone(), keys)?;
            let mut found = search(&self.env, &segments, &probes).or_else(|_| {
                // A segment that fails a read leaves the cache, so opening it again rebuilds it.
                self.held.fill(None);
                (segments, to_scan) = self.open(files, keys)?;
                search(&self.env, &segments, &probes)
            })?;
            found.extend(unindexed::scan(&self.env, to_scan, keys)?);
            matches.extend(self.mark_dead(found)?);
        }
        matches.sort_unstable_by_key(|found| (found.row, found.file, found.position));
        Ok(matches)
    }

    /// The positions of one file's rows, live or dead, that have one of some sorted keys. It gives
    /// `None` if the file has no sound segment, and `may_build` does not allow reading it for one.
    pub fn positions(
        &self,
        number: usize,
        keys: &BinaryArray,
        may_build: bool,
    ) -> Result<Option<RoaringTreemap>> {
        let Some(file) = self.files.get(number) else { return Ok(None) };
        let (env, name) = (&*self.env, self.indexed.segment_name(file));
        let segment = match Segment::at_hand(env, &name).or_else(|| Segment::cached(env, &name)) {
            Some(segment) => segment,
            None if may_build => self.unindexed(number).build(env.threads)?,
            None => return Ok(None),
        };
        let mut found = RoaringTreemap::new();
        let note = |_, position, _: &[u8]| _ = found.insert(position);
        let searched = segment.search(env, &Probes::new(keys), 0..keys.len(), note);
        Ok(searched.ok().map(|()| found))
    }

    /// For those files that may hold one of the keys, their segments, or else the files to scan.
    fn open(
        &mut self,
        files: Range<usize>,
        keys: &BinaryArray,
    ) -> Result<(Segments, Vec<UnindexedFile>)> {
        let (mut segments, mut missing) = (Vec::new(), Vec::new());
        for file in files {
            let name = self.indexed.segment_name(&self.files[file]);
            if let Some(segment) =
                self.held[file].clone().or_else(|| Segment::at_hand(&self.env, &name))
            {
                segments.push((file, segment));
            } else if self.indexed.may_hold(&self.files[file], keys)? {
                match Segment::cached(&self.env, &name) {
                    Some(segment) => segments.push((file, segment)),
                    None => missing.push(self.unindexed(file)),
                }
            }
        }
        let (to_scan, missing): (Vec<_>, Vec<_>) =
            missing.into_iter().partition(UnindexedFile::takes_its_one_scan);
        // Cores that no other file needs share the runs of one.
        let threads = self.env.threads / missing.len().max(1);
        let build = |file: UnindexedFile| Ok((file.number, file.build(threads)?));
        segments.extend(self.env.parallel_io(missing, build)?);
        let mut large = segments.iter().filter(|(_, segment)| segment.is_on_disk()).peekable();
        if large.peek().is_some() {
            let room = OPEN_SEGMENTS.saturating_sub(self.held.iter().flatten().count());
            large.take(room).for_each(|(file, segment)| self.held[*file] = Some(segment.clone()));
        }
        Ok((segments, to_scan))
    }

    fn unindexed(&self, number: usize) -> UnindexedFile {
        let (env, indexed) = (self.env.clone(), self.indexed.clone());
        UnindexedFile { env, indexed, file: self.files[number].clone(), number }
    }

    /// Marks the matches that a delete covers.
    fn mark_dead(&self, mut matches: Vec<Match>) -> Result<Vec<Match>> {
        matches.sort_by_key(|found| found.file);
        let with_dead = matches.chunk_by(|a, b| a.file == b.file).filter_map(|group| {
            let IndexedFile::Live(file) = &self.files[group[0].file] else { return None };
            file.slice().dead.as_ref().map(|_| (group[0].file, file.slice()))
        });
        let read = |(file, slice): (usize, &Arc<Slice>)| Ok((file, slice.dead_rows(&self.env)?));
        let dead = self.env.parallel_io(with_dead.collect(), read)?;
        for found in &mut matches {
            let place = dead.binary_search_by_key(&found.file, |(file, _)| *file);
            found.is_live = !place.is_ok_and(|place| dead[place].1.contains(found.position));
        }
        Ok(matches)
    }
}

/// Frees the segments of files that have left a table, which would otherwise stay until room ran short.
pub fn discard_segments(table: &dyn WriteBase, files: &[Arc<dyn TableFile>]) -> Result<()> {
    let indexed = Indexed::rows(table, &Keys::new(table, &table.rules()?.schema)?)?;
    for file in files {
        Segment::discard(table.env(), &indexed.name(file.location(), file.bytes()));
    }
    Ok(())
}

/// The entries with a probed key, live or dead, in the segments of some numbered files.
fn search(env: &Env, segments: &Segments, probes: &Probes) -> Result<Vec<Match>> {
    let found = env.parallel(shares(probes.keys, env.threads), |among| {
        let mut matches = Vec::new();
        for (file, segment) in segments {
            segment.search(env, probes, among.clone(), |row, position, value| {
                matches.push(Match {
                    row,
                    file: *file,
                    position,
                    value: value.into(),
                    is_live: true,
                });
            })?;
        }
        Ok(matches)
    })?;
    Ok(found.into_iter().flatten().collect())
}

/// Divides sorted keys among threads. Equal keys stay together, so that a match is reported once.
fn shares(keys: &BinaryArray, threads: usize) -> Vec<Range<usize>> {
    let share = keys.len().div_ceil(threads).max(PROBES_PER_THREAD);
    let (mut shares, mut start) = (Vec::new(), 0);
    while start < keys.len() {
        let last = keys.len().min(start + share) - 1;
        let end = gallop(last, keys.len(), |row| keys.value(row) == keys.value(last));
        shares.push(start..end);
        start = end;
    }
    shares
}
