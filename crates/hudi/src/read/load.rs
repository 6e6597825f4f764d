//! Reads one version of a table: its properties, its timeline, its files and its snapshots.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result, bail, err};
use tarnfs_base::store::{Location, ObjectInfo};
use tarnfs_table::field_ids::identified_schema;
use tarnfs_table::{Description, Snapshot, TableFormat};

use super::groups::{self, HudiFileGroup};
use super::listing::ListedPartitions;
use super::merge::MergeRules;
use crate::actions::{CleanPlan, CommitMetadata, ReplacePlan};
use crate::config::Config;
use crate::decisions::LastDecision;
use crate::schema::Evolution;
use crate::timeline::{self, CompletedWrite, Timeline};
use crate::{HudiTable, archive, partitioning, zone};

/// On a local disk, older versions of Hudi create a commit's file and then fill it.
const FILLING_TIME: Duration = Duration::from_secs(10);
/// A table is read again only if a clean or an archival overtook the reading.
const MAX_LOADS: usize = 5;

/// The little that tells whether a table has changed.
struct TableOutline {
    last_decision: LastDecision,
    config: Config,
    timeline: Timeline,
}

impl TableOutline {
    /// The decision is read first, so that the timeline has all that earlier ones did.
    fn read(env: &Env, root: &Location) -> Result<Self> {
        let last_decision = LastDecision::read(env, root)?;
        let config = Config::read(env, root)?
            .with(&last_decision.decision.state.properties)
            .with(&env.table_settings);
        config.check_supported()?;
        env.check_named(&config.timeline(root), root)?;
        env.check_named(&config.archive(root), root)?;
        let timeline = Timeline::new(env.store.list(&config.timeline(root))?.files);
        Ok(Self { last_decision, config, timeline })
    }

    fn fingerprint(&self) -> u64 {
        let mut hasher = Xxh3::new();
        (self.timeline.fingerprint(), &self.config).hash(&mut hasher);
        hasher.finish()
    }
}

impl HudiTable {
    pub(crate) fn open(env: Arc<Env>, root: Location) -> Result<Self> {
        Self::load(&env, &root, TableOutline::read(&env, &root)?, None)
    }

    /// The table as it is now, if that differs. Only a writer cares which actions are pending.
    pub(crate) fn reload(&self) -> Result<Option<Self>> {
        let now = TableOutline::read(&self.env, self.root())?;
        let lately_ms = self.env.clock.ago_ms(FILLING_TIME);
        let is_filling =
            |write: &CompletedWrite| write.file.size == 0 && write.file.modified_ms > lately_ms;
        let decided = |last: &LastDecision| (last.decision.id, last.is_applied);
        let pending = |timeline: &Timeline| {
            let each = timeline.pending.iter().map(|(instant, it)| {
                (instant.clone(), it.requested.is_some(), it.inflight.is_some())
            });
            each.collect::<Vec<_>>()
        };
        let is_same = now.fingerprint() == self.fingerprint
            && decided(&now.last_decision) == decided(&self.last_decision)
            && (now.last_decision.number == 0 || pending(&now.timeline) == pending(&self.timeline));
        if is_same || now.timeline.writes.iter().any(is_filling) {
            return Ok(None);
        }
        Self::load(&self.env, self.root(), now, Some(self)).map(Some)
    }

    /// The timeline is listed before the files, so that every file of its commits is there to be
    /// listed. If files have left since, the listing may lack one that nothing active names.
    fn load(
        env: &Arc<Env>,
        root: &Location,
        mut outline: TableOutline,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        for _ in 0..MAX_LOADS {
            let (directory, first) =
                (outline.config.timeline(root), outline.timeline.start.clone());
            let table = Self::assemble(env.clone(), root.clone(), outline, earlier);
            let now = Timeline::of_names(env, &directory)?;
            match table {
                Ok(table) if now.has_kept_files_of(&table.timeline) => return Ok(table),
                Err(error) if error.kind() != ErrorKind::NotFound || now.start == first => {
                    return Err(error);
                }
                _ => outline = TableOutline::read(env, root)?,
            }
        }
        bail!(Conflict, "another writer kept cleaning the table while it was being read")
    }

    /// Reads what `earlier`, a former version of the same table, does not already know.
    fn assemble(
        env: Arc<Env>,
        root: Location,
        outline: TableOutline,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let fingerprint = outline.fingerprint();
        let TableOutline { last_decision, config, timeline } = outline;
        let commits = read_commits(&env, &timeline, earlier)?;
        let earlier = earlier.filter(|earlier| timeline.only_adds_to(&earlier.timeline));
        let mut partitions = list_files(&env, &root, &timeline, &commits, earlier)?;
        partitions.forget_uncommitted(&timeline, config.names_logs_by_commit());
        let mut strays = earlier.map(|earlier| earlier.strays.clone()).unwrap_or_default();
        strays.add_active(&config, &timeline, &commits, &partitions);
        strays.add_behind_savepoints(&env, (&config, &root), &timeline, &partitions)?;
        if earlier.is_none() {
            strays.add_archived(&env, (&config, &root), &timeline, &commits, &partitions)?;
        }
        let replace_plans = read_replace_plans(&env, &timeline, earlier)?;
        let mut resizes = HashMap::new();
        for (instant, plan) in &replace_plans {
            resizes.extend(plan.future_groups()?.into_iter().map(|id| (id, instant.as_str())));
        }
        let evolves = commits.iter().any(|commit| commit.schema_version().is_some());
        let evolution = evolves.then(|| Evolution::read(&env, &root, &timeline)).transpose()?;
        let mut table = Self {
            description: describe(&config, root)?,
            groups: groups::gather(&timeline, &commits, &partitions, &strays, &resizes),
            zones: zone::of_writes(&config, &timeline)?,
            evolution: evolution.unwrap_or_default(),
            snapshots: Vec::new(),
            ends_ms: Vec::new(),
            writer: Err(err!(Internal, "the table is still being read")),
            live_groups: OnceLock::new(),
            fingerprint,
            last_decision,
            env,
            config,
            timeline,
            commits,
            replace_plans,
            partitions,
            strays,
        };
        table.find_archived_completions()?;
        let schema = table.columns(&table.newest())?.schema;
        // Writers record their default ordering column, `ts`, even for a table that lacks it.
        let exists = |path: &str| schema.field_by_name(path).is_some();
        table.description.ordering.take_if(|paths| !paths.split(',').all(exists));
        table.description.partitioning = partitioning::terms(&table.config, &schema);
        table.description.schema = schema;
        (table.snapshots, table.ends_ms) = table.whole_snapshots()?;
        table.writer = table.writer_setup();
        table.description.read_only = table.writer.as_ref().err().map(ToString::to_string);
        Ok(table)
    }

    /// A log that began before a compaction and completed after it is not in the compaction's
    /// file. Once its commit is archived, only the timeline's history can tell.
    fn find_archived_completions(&mut self) -> Result<()> {
        let mut doubtful = Vec::new();
        for group in &mut self.groups {
            let newest = group.bases.last().map_or("", |base| &base.instant);
            let older = group.logs.iter_mut().filter(|log| log.instant.as_str() < newest);
            doubtful.extend(older.filter(|log| self.timeline.is_archived(&log.instant)));
        }
        if doubtful.is_empty() || !self.config.has_completion_times() {
            return Ok(());
        }
        let instants: BTreeSet<_> = doubtful.iter().map(|log| log.instant.as_str()).collect();
        let history = self.config.archive(&self.description.location);
        let found = archive::completions(&self.env, &history, &Vec::from_iter(instants))?;
        for log in doubtful {
            log.completed = found.get(&log.instant).unwrap_or(&log.instant).clone();
        }
        Ok(())
    }

    /// The newest is listed even if it has lost a file, so that reading it says which.
    fn whole_snapshots(&self) -> Result<(Vec<Snapshot>, Vec<i64>)> {
        let writes = &self.timeline.writes;
        let mut gap_ends = vec![0; writes.len()];
        for gap in self.groups.iter().flat_map(|group| group.gaps(&self.timeline)) {
            if let Some(end) = gap_ends.get_mut(gap.start) {
                *end = gap.end.max(*end);
            }
        }
        // A snapshot that follows archived commits is not a change from the one listed before it.
        let mut archived = HashMap::<_, &str>::new();
        let instants = self.groups.iter().flat_map(HudiFileGroup::instants);
        for instant in instants.filter(|instant| self.timeline.is_archived(instant)) {
            let last = archived.entry(self.timeline.rank(instant)).or_default();
            *last = instant.max(last);
        }
        let (mut snapshots, mut whole_from, mut time_ms) = (Vec::new(), 0, i64::MIN);
        let (mut ends_ms, saved) = (Vec::new(), self.saved_instants());
        for (rank, (write, commit)) in writes.iter().zip(&self.commits).enumerate() {
            let zone = self.zone_of(&write.instant);
            let (completed, earliest_ms) = (timeline::time_ms(&write.completed, zone), time_ms + 1);
            time_ms = completed.unwrap_or(write.file.modified_ms).max(earliest_ms);
            // Archived commits could have come at any time since the write before this one.
            let end_ms = if archived.contains_key(&Some(rank)) { earliest_ms } else { time_ms };
            ends_ms.resize(snapshots.len(), end_ms);
            whole_from = gap_ends[rank].max(whole_from);
            let has_expired = write.completed < self.last_decision.decision.state.expired_before
                && !saved.contains(&write.instant);
            if rank >= whole_from && !has_expired || rank + 1 == writes.len() {
                let before = writes[..rank].last().map(|write| write.instant.as_str());
                snapshots.push(Snapshot {
                    parent: archived.get(&Some(rank)).copied().or(before).map(str::to_owned),
                    ..commit.snapshot(write, time_ms)
                });
            }
        }
        ends_ms.resize(snapshots.len(), i64::MAX);
        Ok((snapshots, ends_ms))
    }
}

fn describe(config: &Config, location: Location) -> Result<Description> {
    let ordering =
        MergeRules::new(config).map_or_else(|_| config.ordering(), |rules| rules.ordering);
    let mut properties = config.properties.clone();
    properties.remove("hoodie.table.create.schema");
    Ok(Description {
        format: TableFormat::Hudi,
        format_version: config.version,
        location,
        schema: identified_schema(Vec::new())?,
        key: config.key(),
        ordering: (!ordering.is_empty()).then(|| ordering.join(",")),
        partitioning: Vec::new(),
        properties,
        read_only: None,
    })
}

fn read_commits(
    env: &Env,
    timeline: &Timeline,
    earlier: Option<&HudiTable>,
) -> Result<Vec<Arc<CommitMetadata>>> {
    let known = |write: &CompletedWrite| {
        let earlier = earlier?;
        earlier.timeline.write(&write.instant).filter(|same| same.file.size == write.file.size)?;
        earlier.commits.get(earlier.timeline.rank(&write.instant)?).cloned()
    };
    let mut commits = Vec::<Arc<CommitMetadata>>::new();
    // A few at a time, so that only a few copies of the schema are held at once.
    for writes in timeline.writes.chunks(256) {
        let read = |write| match known(write) {
            Some(commit) => Ok(commit),
            None => CommitMetadata::read(env, &write.file.location).map(Arc::new),
        };
        for mut commit in env.parallel_io(writes.iter().collect(), read)? {
            if let (Some(commit), Some(before)) = (Arc::get_mut(&mut commit), commits.last()) {
                commit.share_schema(before);
            }
            commits.push(commit);
        }
    }
    Ok(commits)
}

fn read_replace_plans(
    env: &Env,
    timeline: &Timeline,
    earlier: Option<&HudiTable>,
) -> Result<BTreeMap<String, Arc<ReplacePlan>>> {
    let read = |(instant, file): (&String, &ObjectInfo)| {
        let known = earlier.and_then(|earlier| earlier.replace_plans.get(instant));
        let plan = match known.filter(|plan| plan.is_clustering() || file.size == 0) {
            Some(plan) => plan.clone(),
            None => match ReplacePlan::read(env, &file.location) {
                // It has been archived or rolled back since the listing.
                Err(error) if error.kind() == ErrorKind::NotFound => Arc::default(),
                plan => Arc::new(plan?),
            },
        };
        Ok((instant.clone(), plan))
    };
    Ok(env.parallel_io(timeline.replace_plans.iter().collect(), read)?.into_iter().collect())
}

fn list_files(
    env: &Env,
    root: &Location,
    timeline: &Timeline,
    commits: &[Arc<CommitMetadata>],
    earlier: Option<&HudiTable>,
) -> Result<ListedPartitions> {
    let writes = timeline.writes.iter().zip(commits);
    let new = writes.filter(|(write, _)| {
        let known = earlier.and_then(|earlier| earlier.timeline.write(&write.instant));
        known.is_none_or(|known| known.file.size != write.file.size)
    });
    let named =
        new.flat_map(|(_, commit)| commit.written()).map(|(partition, _)| partition).collect();
    let mut partitions = match earlier {
        Some(earlier) => earlier.partitions.relist(env, root, &named)?,
        None => ListedPartitions::list(env, root, &named)?,
    };
    for (instant, clean) in &timeline.cleans {
        let done_before_listing = match earlier {
            Some(earlier) => earlier.timeline.cleans.get(instant).is_some_and(|clean| clean.done),
            None => clean.done,
        };
        if let Some(plan) = clean.plan.as_ref().filter(|_| !done_before_listing) {
            partitions.clean(&CleanPlan::read(env, &plan.location)?);
        }
    }
    Ok(partitions)
}
