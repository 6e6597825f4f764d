//! Delta tables.
//!
//! A Delta table is a log of numbered commits, each of which adds and removes Parquet files. The
//! `delta_kernel` library replays that log (`kernel`), and each data file that it lists becomes a
//! slice, whose dead rows are those of the file's deletion vector (`read`). A snapshot's id is its
//! version. Commits that come later are applied to the files already known.
//!
//! A commit is the next file of the log, created only if it is absent (`write`). `upkeep` alters the
//! table, restores it, and deletes what has expired, each by a commit of its own.

mod actions;
mod definition;
mod kernel;
mod read;
mod schema;
mod upkeep;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

use iceberg::spec::SchemaRef;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, err, if_found};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::Location;
use tarnfs_table::{
    Contents, Description, FormerContents, KEY, ORDERING, Selection, Snapshot, Table, TableFormat,
    ViewOrigin, Writable, WriterZone, tags,
};

pub use self::upkeep::create;

use self::actions::{Commit, DeltaNote};
use self::definition::DeltaDefinition;
use self::kernel::LogEngine;
use self::read::history::{self, DeltaVersion};
use self::read::vacuum;
use self::write::DeltaHead;

pub fn open(env: Arc<Env>, root: Location) -> Result<Arc<dyn Writable>> {
    Ok(Arc::new(DeltaHead::new(DeltaTable::load(env, root, &[])?)))
}

/// A table's properties, for less than it costs to open it.
pub fn properties(env: &Arc<Env>, root: &Location) -> Result<BTreeMap<String, String>> {
    let newest = LogEngine::new(env, root).replay(None)?;
    Ok(newest.metadata_configuration().clone().into_iter().collect())
}

struct DeltaTable {
    env: Arc<Env>,
    description: Description,
    definition: Arc<DeltaDefinition>,
    /// Never empty, and with no gaps.
    versions: Vec<Arc<DeltaVersion>>,
    /// When each of `versions` became current.
    times_ms: Vec<i64>,
    /// Those of `versions` that have not expired.
    snapshots: Vec<Snapshot>,
    /// That of tarnfs's last commit.
    note: DeltaNote,
}

impl DeltaTable {
    /// Another writer may clean the log while it is being read, so a failure is tried again for as
    /// long as the log's first file keeps changing.
    fn load(env: Arc<Env>, root: Location, known: &[Arc<DeltaVersion>]) -> Result<Self> {
        let mut first_at_last_failure = None;
        loop {
            let error = match Self::load_once(env.clone(), root.clone(), known) {
                Err(error) if !error.may_pass() => error,
                loaded => return loaded,
            };
            let log = env.store.list(&root.join("_delta_log"))?.files;
            let first = log.iter().find_map(|file| history::number_of(&file.location));
            if first <= std::mem::replace(&mut first_at_last_failure, first) {
                return Err(error);
            }
        }
    }

    fn load_once(env: Arc<Env>, root: Location, known: &[Arc<DeltaVersion>]) -> Result<Self> {
        let versions = history::read(&env, &root, known)?;
        let newest = LogEngine::new(&env, &root).replay(versions.last().map(|last| last.number))?;
        let definition = DeltaDefinition::of(newest.table_configuration())?;
        Ok(Self::new(env, root, Arc::new(definition), versions))
    }

    fn new(
        env: Arc<Env>,
        root: Location,
        definition: Arc<DeltaDefinition>,
        versions: Vec<Arc<DeltaVersion>>,
    ) -> Self {
        let mut properties = definition.metadata.configuration.clone();
        properties.extend(env.table_settings.clone());
        let key = properties.get(KEY).into_iter().flat_map(|names| names.split(','));
        let description = Description {
            format: TableFormat::Delta,
            format_version: definition.protocol.min_reader_version,
            location: root,
            schema: definition.columns.schema.clone(),
            key: key.filter(|name| !name.is_empty()).map(str::to_owned).collect(),
            ordering: properties.get(ORDERING).cloned(),
            partitioning: definition
                .columns
                .partitions
                .iter()
                .map(|it| it.field.name.clone())
                .collect(),
            read_only: write::refusal(&definition),
            properties,
        };
        let note =
            versions.iter().rev().find_map(|version| version.note.clone()).unwrap_or_default();
        let tagged: Vec<_> = tags::of(&description.properties).map(|(_, id)| id).collect();
        let is_kept =
            |number: u64| number >= note.expired_before || tagged.contains(&number.to_string());
        let times_ms = history::rising_times(&versions);
        let kept = versions.iter().zip(&times_ms).filter(|(version, _)| is_kept(version.number));
        let snapshots = kept.map(|(version, time_ms)| version.snapshot(*time_ms)).collect();
        Self { env, description, definition, versions, times_ms, snapshots, note }
    }

    /// The table as it is now, if anything was committed since this version was read.
    fn reload(&self) -> Result<Option<Self>> {
        let (env, root) = (&self.env, self.root());
        let added = match history::read_later(env, root, &self.versions)? {
            Some(added) if added.is_empty() => return Ok(None),
            added => added,
        };
        let commits = added.iter().flatten().map(|version| Commit::read(env, root, version));
        // Another writer may have cleaned the log since they were found.
        let commits = if_found(commits.collect::<Result<Vec<_>>>())?;
        let only_adds = commits.is_some_and(|all| all.iter().all(|commit| !commit.redefines));
        Ok(Some(match added.filter(|_| only_adds) {
            Some(added) => {
                let versions = [&self.versions[..], &added].concat();
                Self::new(env.clone(), root.clone(), self.definition.clone(), versions)
            }
            None => Self::load(env.clone(), root.clone(), &self.versions)?,
        }))
    }

    fn root(&self) -> &Location {
        &self.description.location
    }

    fn newest(&self) -> &DeltaVersion {
        &self.versions[self.versions.len() - 1]
    }

    /// The place in `versions` of a snapshot that has not expired.
    fn place_of(&self, id: &str) -> Result<usize> {
        let number = self.snapshots.iter().rfind(|it| it.id == id).and(id.parse::<u64>().ok());
        let place = number.and_then(|number| number.checked_sub(self.versions[0].number));
        place
            .map(|at| at as usize)
            .ok_or_else(|| err!(NotFound, "the log no longer has that version"))
    }
}

impl Table for DeltaTable {
    fn description(&self) -> &Description {
        &self.description
    }

    fn snapshots(&self) -> &[Snapshot] {
        &self.snapshots
    }

    /// A tagged version outlives those after it, and must not answer for them.
    fn as_of(&self, time_ms: i64) -> Option<&Snapshot> {
        let current =
            self.times_ms.partition_point(|began_ms| *began_ms <= time_ms).checked_sub(1)?;
        self.snapshots.iter().rfind(|snapshot| snapshot.time_ms == self.times_ms[current])
    }

    /// Those that a change of a column replaced, while the log has them.
    fn former_schemas(&self) -> Result<Vec<SchemaRef>> {
        memo_key!(SchemaKey(&'a Location, u64, i64) => SchemaRef);
        let (env, root) = (&self.env, self.root());
        let renames =
            |it: &DeltaVersion| matches!(&*it.operation, "CHANGE COLUMN" | "RENAME COLUMN");
        let schema_at = |version: &DeltaVersion| {
            let schema = env.memory.memo(&SchemaKey(root, version.number, version.time_ms), || {
                let then = LogEngine::new(env, root).replay(Some(version.number))?;
                let schema =
                    DeltaDefinition::of(then.table_configuration())?.columns.schema.clone();
                let weight = schema.field_id_to_fields().len() * 256;
                Ok((schema, weight))
            });
            schema.map(|schema| (*schema).clone())
        };
        let pairs = self.versions.windows(2).filter(|pair| renames(&pair[1]));
        pairs.map(|pair| schema_at(&pair[0])).collect()
    }

    fn readable_snapshots(&self) -> Result<Vec<&Snapshot>> {
        let first = self.snapshots.first().map_or(Ok(0), |first| self.place_of(&first.id))?;
        let whole = vacuum::whole_versions(&self.env, self.root(), &self.versions[first..])?;
        let is_whole = |snapshot: &&Snapshot| {
            self.times_ms[first..].binary_search(&snapshot.time_ms).is_ok_and(|at| whole[at])
        };
        Ok(self.snapshots.iter().filter(is_whole).collect())
    }

    fn writer_zone(&self) -> Result<Option<WriterZone>> {
        if !self.definition.columns.partitions.iter().any(|column| column.has_zone()) {
            return Ok(None);
        }
        Ok(Some(self.current_files()?.zone))
    }

    fn contents(&self, selection: &Selection) -> Result<Arc<Contents>> {
        let files = match selection {
            Selection::Current => self.current_files()?,
            Selection::Snapshot(id) => self.files_at(self.place_of(id)?)?,
            Selection::ReadOptimized => {
                bail!(NotFound, "only Hudi tables have a read-optimized form")
            }
        };
        Ok(files.contents.clone())
    }

    fn former(&self, since_ms: i64, _origin: Option<ViewOrigin>) -> FormerContents<'_> {
        let recent =
            (1..self.versions.len()).rev().take_while(move |at| self.times_ms[*at] >= since_ms);
        Box::new(recent.filter_map(|at| {
            let before = || Ok(self.files_at(at - 1)?.contents.clone());
            let only_adds = self.versions[at].only_adds(&self.env);
            only_adds.and_then(|adds| (!adds).then(before).transpose()).transpose()
        }))
    }
}
