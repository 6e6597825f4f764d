//! A version's data files as slices, with deletion vectors as their dead rows.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use chrono::DateTime;
use delta_kernel::Engine;
use delta_kernel::scan::state::Stats;
use iceberg::spec::Literal;
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, contain_panic, if_found};
use tarnfs_base::memory::memo_key;
use tarnfs_base::properties::Properties;
use tarnfs_base::store::Location;
use tarnfs_table::{ADOPTED, Contents, DeadRows, Level, Slice, SliceFile, WriterZone, level_value};

use super::scan;
use crate::DeltaTable;
use crate::actions::{Commit, FileAction, VectorDescriptor};
use crate::definition::DeltaDefinition;
use crate::kernel::{self, LogEngine, kernel_error};
use crate::schema::PartitionColumn;
use crate::write::WriterFacts;

// The version's id, the zone that the newest version's properties name, and whether the table is
// written, which is when statistics are kept.
memo_key!(FilesKey(&'a str, Option<WriterZone>, bool) => VersionFiles);

/// Applying more commits than this to an earlier version's files costs more than a replay.
const MAX_APPLIED: usize = 64;

/// A slice's partition directories and constants.
type DeltaPartitionValues = (Vec<Option<String>>, Vec<(i32, Option<Literal>)>);

pub struct VersionFiles {
    pub definition: Arc<DeltaDefinition>,
    /// In order of location, since the order of replay depends on which checkpoints exist.
    pub files: Vec<Arc<DeltaFile>>,
    pub contents: Arc<Contents>,
    /// The zone in which most timestamp partition values are read.
    pub zone: WriterZone,
}

pub struct DeltaFile {
    pub add: FileAction,
    pub location: Location,
    pub slice: Arc<Slice>,
    pub for_writer: OnceLock<WriterFacts>,
}

const MAX_REPLAYS: usize = 4;

impl DeltaTable {
    pub(crate) fn current_files(&self) -> Result<Arc<VersionFiles>> {
        self.files_at(self.versions.len() - 1)
    }

    /// The files of the version at a place in `versions`.
    pub(crate) fn files_at(&self, place: usize) -> Result<Arc<VersionFiles>> {
        let named =
            Properties::new(&self.description.properties).time_zone()?.map(WriterZone::Named);
        let keeps_stats = self.description.properties.contains_key(ADOPTED);
        let (memory, id) = (&self.env.memory, |at: usize| self.versions[at].id());
        memory.memo(&FilesKey(&id(place), named, keeps_stats), || {
            let mut earlier = (place.saturating_sub(MAX_APPLIED)..place).rev();
            let known = earlier
                .find_map(|at| Some((at, memory.peek(&FilesKey(&id(at), named, keeps_stats))?)));
            let lister =
                |definition, zone| FileLister::new(self, definition, named, zone, keeps_stats);
            let files = match known
                .map(|(at, known)| self.commits(at + 1..=place).map(|it| (known, it)))
            {
                Some(Ok((known, commits))) if commits.iter().all(|commit| !commit.redefines) => {
                    lister(known.definition.clone(), known.zone).apply(&known, &commits)?
                }
                _ => self.replay(place, named, keeps_stats)?,
            };
            // A file is mostly its path, its partition values and its statistics.
            let fixed = 512 + self.root().as_str().len() + 256 * files.contents.levels.len();
            let stats = files.files.iter().filter_map(|file| file.add.stats.as_ref());
            let weight = files.files.len() * fixed + stats.map(String::len).sum::<usize>();
            Ok((files, weight))
        })
    }

    /// Lists a version's files from the log. Another writer may clean the log between its listing
    /// and its reading, and a new listing then finds the checkpoint that took those commits' place.
    fn replay(
        &self,
        place: usize,
        named: Option<WriterZone>,
        keeps_stats: bool,
    ) -> Result<VersionFiles> {
        let once = || {
            let engine = LogEngine::new(&self.env, self.root());
            let snapshot = engine.replay(Some(self.versions[place].number))?;
            let definition = Arc::new(DeltaDefinition::of(snapshot.table_configuration())?);
            let zone = named.unwrap_or(WriterZone::UTC);
            FileLister::new(self, definition, named, zone, keeps_stats).replay(&engine, snapshot)
        };
        let mut tries = std::iter::repeat_with(|| if_found(once()).transpose()).take(MAX_REPLAYS);
        tries.find_map(|found| found).unwrap_or_else(once)
    }

    /// The commits at some places in `versions`.
    pub(crate) fn commits(&self, places: impl Iterator<Item = usize>) -> Result<Vec<Arc<Commit>>> {
        let read = |at: usize| Commit::read(&self.env, self.root(), &self.versions[at]);
        self.env.parallel_io(places.collect(), read)
    }
}

struct FileLister<'a> {
    table: &'a DeltaTable,
    definition: Arc<DeltaDefinition>,
    zone: WriterZone,
    /// Whether each file's own zone is taken from its statistics.
    infers_zone: bool,
    keeps_stats: bool,
    /// By partition values as the log spells them, which many files share.
    places: HashMap<(Vec<String>, WriterZone), DeltaPartitionValues>,
}

impl<'a> FileLister<'a> {
    fn new(
        table: &'a DeltaTable,
        definition: Arc<DeltaDefinition>,
        named: Option<WriterZone>,
        zone: WriterZone,
        keeps_stats: bool,
    ) -> Self {
        let needs_zone = definition.columns.partitions.iter().any(PartitionColumn::has_zone);
        let infers_zone = needs_zone && named.is_none() && definition.columns.timestamps.len() > 1;
        Self { table, definition, zone, infers_zone, keeps_stats, places: HashMap::new() }
    }

    fn replay(
        mut self,
        engine: &LogEngine,
        snapshot: delta_kernel::SnapshotRef,
    ) -> Result<VersionFiles> {
        if self.infers_zone {
            let mut counts = HashMap::new();
            scan::each_file(engine, snapshot.clone(), |add| {
                self.own_zone(&add)
                    .into_iter()
                    .for_each(|zone| *counts.entry(zone).or_insert(0) += 1);
                Ok(())
            })?;
            let commonest =
                counts.into_iter().max_by_key(|(zone, count)| (*count, zone.to_string()));
            self.zone = commonest.map_or(self.zone, |(zone, _)| zone);
        }
        let mut files = Vec::new();
        scan::each_file(engine, snapshot, |add| self.file(add).map(|file| files.push(file)))?;
        Ok(self.finish(files))
    }

    /// A file is known by its path and its deletion vector together.
    fn apply(mut self, earlier: &VersionFiles, commits: &[Arc<Commit>]) -> Result<VersionFiles> {
        let mut files = earlier.files.clone();
        for commit in commits {
            let named = commit.removed.iter().chain(&commit.added);
            let named: HashSet<_> = named.map(|file| (&file.path, &file.deletion_vector)).collect();
            files.retain(|file| !named.contains(&(&file.add.path, &file.add.deletion_vector)));
            for add in &commit.added {
                files.push(self.file(add.clone())?);
            }
        }
        Ok(self.finish(files))
    }

    fn finish(self, mut files: Vec<Arc<DeltaFile>>) -> VersionFiles {
        files.sort_by(|a, b| a.location.cmp(&b.location));
        let columns = &self.definition.columns;
        let level = |column: &PartitionColumn| Level {
            name: column.field.name.clone(),
            column: Some(column.field.id),
        };
        let contents = Arc::new(Contents {
            levels: columns.partitions.iter().map(level).collect(),
            schema: columns.schema.clone(),
            slices: files.iter().map(|file| file.slice.clone()).collect(),
        });
        VersionFiles { definition: self.definition, files, contents, zone: self.zone }
    }

    fn file(&mut self, mut add: FileAction) -> Result<Arc<DeltaFile>> {
        let (env, root) = (&self.table.env, self.table.root());
        let location = kernel::resolve(root, &add.path)?;
        env.check_named(&location, root)?;
        let vector =
            add.deletion_vector.as_ref().map(|vector| DeletionVector::open(env, root, vector));
        let (partition, constants) = self.place(&add).context(&location)?;
        let stats = add.stats.as_ref().and_then(|json| serde_json::from_str::<Stats>(json).ok());
        let slice = Arc::new(Slice {
            base: SliceFile::Stored {
                location: location.clone(),
                size: add.size.unwrap_or(0),
                table_id: xxhash_rust::xxh3::xxh3_128(self.definition.metadata.id.as_bytes()),
            },
            rows: stats.map(|stats| stats.num_records),
            dead: vector.transpose().context(&location)?,
            partition,
            constants,
            mapping: self.definition.columns.mapping.clone(),
            changed_by: 0,
        });
        if !self.keeps_stats {
            add = FileAction {
                path: add.path,
                deletion_vector: add.deletion_vector,
                ..FileAction::default()
            };
        }
        Ok(Arc::new(DeltaFile { add, location, slice, for_writer: OnceLock::new() }))
    }

    /// The offset of the session that wrote a file, which Spark prints in its statistics.
    fn own_zone(&self, add: &FileAction) -> Option<WriterZone> {
        let stats = add.stats.as_ref().filter(|_| self.infers_zone)?;
        let stats: serde_json::Value = serde_json::from_str(stats).ok()?;
        let columns = self.definition.columns.timestamps.iter();
        let time = columns.filter_map(|name| stats["maxValues"][name].as_str()).next()?;
        Some(WriterZone::Inferred(*DateTime::parse_from_rfc3339(time).ok()?.offset()))
    }

    fn place(&mut self, add: &FileAction) -> Result<DeltaPartitionValues> {
        let columns = &self.definition.columns.partitions;
        // The protocol reads an empty value as null, whatever the type.
        let text = |column: &PartitionColumn| {
            let mut values = add.partition_values.iter().flatten();
            let found = values.find(|(name, _)| name.eq_ignore_ascii_case(&column.physical_name));
            found.and_then(|(_, text)| text.clone()).unwrap_or_default()
        };
        let key = (columns.iter().map(text).collect(), self.own_zone(add).unwrap_or(self.zone));
        if let Some(place) = self.places.get(&key) {
            return Ok(place.clone());
        }
        let mut place = DeltaPartitionValues::default();
        for (column, text) in columns.iter().zip(&key.0) {
            let value = column.value(text, key.1)?;
            place.0.push(level_value(&column.field.field_type, value.as_ref())?);
            place.1.push((column.field.id, value));
        }
        self.places.insert(key, place.clone());
        Ok(place)
    }
}

struct DeletionVector {
    env: Arc<Env>,
    root: Location,
    id: String,
    descriptor: VectorDescriptor,
}

impl DeletionVector {
    fn open(
        env: &Arc<Env>,
        root: &Location,
        logged: &VectorDescriptor,
    ) -> Result<Arc<dyn DeadRows>> {
        logged.file(root)?.map(|file| env.check_named(&file, root)).transpose()?;
        let id = logged.for_kernel()?.unique_id();
        Ok(Arc::new(Self { env: env.clone(), root: root.clone(), id, descriptor: logged.clone() }))
    }
}

impl DeadRows for DeletionVector {
    fn id(&self) -> String {
        self.id.clone()
    }

    fn count(&self) -> Option<u64> {
        self.descriptor.cardinality.try_into().ok()
    }

    fn read(&self) -> Result<RoaringTreemap> {
        let file = self.descriptor.file(&self.root)?.unwrap_or_else(|| self.root.clone());
        let (storage, root) = (
            LogEngine::new(&self.env, &self.root).storage_handler(),
            kernel::directory_url(&self.root)?,
        );
        let read = || self.descriptor.for_kernel()?.read(storage, &root).map_err(kernel_error);
        let positions = contain_panic(read).context(&file)?;
        if Some(positions.len()) != self.count() {
            bail!(Corrupt, "{file}: a deletion vector does not hold the rows that the log says");
        }
        Ok(positions)
    }
}
