//! Keeps the list of files in a table's metadata table up to date.
//!
//! Where a table has one, Hudi's readers and writers list files from it alone, and never catch up on
//! a commit that it missed. It is a merge-on-read Hudi table of HFiles, with one record for each
//! partition and one that lists the partitions. Each action on the table has a delta commit there
//! under the same instant, which completes first.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use tarnfs_base::error::{Result, bail, if_found};
use tarnfs_base::store::Location;
use tarnfs_table::CommitOutcome;

use super::Turn;
use super::columns::without_and_with_meta_fields;
use super::instants::{Action, ActionFiles};
use super::pending::{FileStatistics, LogStatistics};
use crate::HudiTable;
use crate::actions::CommitMetadata;
use crate::config::Config;
use crate::decisions::Step;
use crate::encode::file_lists::{self, FileLists};
use crate::encode::{log, models};
use crate::read::listing::{DataFileName, own_token};
use crate::timeline::Timeline;

pub const DIRECTORY: &str = ".hoodie/metadata";
const FILES: &str = "files";
/// Every query opens each log, and the table's timeline cannot be archived past the first.
const MAX_LOGS: usize = 10;

pub struct MetadataTable {
    pub root: Location,
    pub config: Config,
    pub timeline: Timeline,
    /// The id of the one file group that holds the lists.
    group: String,
    /// The names of that group's files.
    names: Vec<String>,
}

impl MetadataTable {
    /// `None` if the table has none, or one that Hudi will build afresh.
    pub fn open(table: &HudiTable) -> Result<Option<Self>> {
        let (env, root) = (&table.env, table.root().join(DIRECTORY));
        let config = table
            .config
            .has_metadata_table()
            .then(|| if_found(Config::read(env, &root)))
            .transpose()?;
        let Some(config) = config.flatten() else { return Ok(None) };
        env.check_named(&config.timeline(&root), table.root())?;
        let (timeline, mut names) = (
            Timeline::of_names(env, &config.timeline(&root))?,
            env.store.names(&root.join(FILES))?,
        );
        names.retain(|name| DataFileName::parse(name).is_some());
        names.sort();
        let mut groups: Vec<_> = names
            .iter()
            .filter_map(|name| Some(DataFileName::parse(name)?.group.to_owned()))
            .collect();
        groups.dedup();
        match &groups[..] {
            _ if timeline.writes.is_empty() => Ok(None),
            [group] => Ok(Some(Self { group: group.clone(), root, config, timeline, names })),
            _ => bail!(
                ReadOnly,
                "the table is read-only: its metadata table lists files in {} groups, and tarnfs knows only one",
                groups.len()
            ),
        }
    }

    fn files(&self) -> impl Iterator<Item = (&str, DataFileName<'_>)> {
        self.names.iter().filter_map(|name| Some((name.as_str(), DataFileName::parse(name)?)))
    }

    /// The newest base file that was committed, and its instant.
    fn base(&self) -> Option<(&str, &str)> {
        let bases = self
            .files()
            .filter(|(_, name)| name.log.is_none() && self.timeline.rank(name.instant).is_some());
        bases.map(|(text, name)| (text, name.instant)).max_by_key(|(_, instant)| *instant)
    }

    /// The instant up to which the base file has every action of the table.
    pub fn compacted_at(&self) -> &str {
        self.base().map_or("", |(_, instant)| instant)
    }

    /// The logs that the base file does not hold.
    fn logs(&self) -> Vec<(&str, DataFileName<'_>)> {
        let since = self.compacted_at();
        let is_later = |instant: &str| {
            self.timeline
                .write(instant)
                .filter(|_| self.config.has_completion_times())
                .map_or(instant, |it| &it.completed)
                >= since
        };
        self.files().filter(|(_, name)| name.log.is_some() && is_later(name.instant)).collect()
    }

    pub fn is_due(&self) -> bool {
        self.logs().len() >= MAX_LOGS
    }

    /// The steps that record the files which an action of the table adds and deletes.
    pub fn update(
        &self,
        table: &HudiTable,
        instant: &str,
        completed: &str,
        files: &FileLists,
    ) -> Result<Vec<Step>> {
        let (root, action) = (
            table.root(),
            ActionFiles::new(&self.config, &self.root, Action::DeltaCommit, instant),
        );
        let (mut steps, mut written) = (Vec::from(action.begin(root, &[])), Vec::new());
        let [schema, record_schema] = self.schemas(table)?;
        if !files.is_empty() {
            let logs = self.logs();
            let compactions = self
                .timeline
                .pending
                .iter()
                .filter(|(_, it)| it.action == "compaction")
                .map(|(instant, _)| instant.as_str());
            let slice = compactions
                .chain(logs.iter().map(|(_, name)| name.instant))
                .fold(self.compacted_at(), Ord::max);
            let named_for = if self.config.has_completion_times() { instant } else { slice };
            let earlier = logs.iter().filter(|(_, name)| name.instant == named_for);
            let log_version =
                earlier.filter_map(|(_, name)| name.log).max().unwrap_or(0).saturating_add(1);
            let name =
                format!(".{}_{named_for}.log.{log_version}_{}", self.group, own_token(0, instant));
            let location = self.root.join(FILES).join(&name);
            let block = log::hfile_block(
                instant,
                &record_schema,
                &file_lists::write(files, &record_schema)?,
            )?;
            steps.push(Step::put(root, &location, &block));
            let base_file = self
                .base()
                .filter(|(_, instant)| *instant == named_for)
                .map_or("", |(name, _)| name)
                .to_owned();
            written.push(FileStatistics {
                prev_commit: named_for.to_owned(),
                num_writes: files.len() as u64 + 1,
                log: Some(LogStatistics {
                    log_version,
                    log_offset: 0,
                    base_file,
                    log_files: vec![name],
                }),
                ..FileStatistics::new(FILES, &location, block.len() as u64)
            });
        }
        steps.push(action.complete(
            root,
            completed,
            commit_metadata("UPSERT_PREPPED", &schema, &written),
        )?);
        Ok(steps)
    }

    /// The schema of its last commit that has one, without and with the meta fields. Each release of
    /// Hudi has its own.
    fn schemas(&self, table: &HudiTable) -> Result<[String; 2]> {
        for write in self.timeline.writes.iter().rev() {
            if let Some(schema) = CommitMetadata::read(&table.env, &write.file.location)?.schema() {
                return without_and_with_meta_fields(schema);
            }
        }
        bail!(Corrupt, "no commit of {} records its schema", self.root)
    }
}

fn commit_metadata(operation: &str, schema: &str, written: &[FileStatistics]) -> Value {
    let statistics = if written.is_empty() { json!({}) } else { json!({ FILES: written }) };
    json!({
        "partitionToWriteStats": statistics,
        "compacted": operation == "COMPACT",
        "extraMetadata": {"schema": schema},
        "operationType": operation,
    })
}

impl Turn<'_> {
    /// Gives the metadata table a new base file, and deletes the files before the one that it had.
    /// While nothing is pending, its records add up to the table's own listing, so that is written.
    pub fn compact_metadata_table(&mut self) -> Result<()> {
        let table = self.base.clone();
        let Some(listed) = MetadataTable::open(&table)? else { return Ok(()) };
        let is_quiet = table.timeline.pending.is_empty()
            && listed.timeline.pending.is_empty()
            && table.last_decision.is_applied;
        let Some(last) = listed.timeline.writes.last().filter(|last| {
            is_quiet && last.action == "deltacommit" && !self.head.newest.is_behind()
        }) else {
            return Ok(());
        };
        let (env, root, mut decision) = (&table.env, table.root(), table.decision()?);
        // Before Hudi 1.0 it sorts between the last action and the next, since both timelines share instants.
        let instant = match listed.config.has_completion_times() {
            true => table.next_time(&listed.timeline.latest),
            false => format!("{}001", last.instant),
        };
        if listed.config.has_completion_times() {
            decision.latest = table.next_time(&instant);
        }
        let is_listed = |name: &str, size: u64| size > 0 && !table.strays.contains(name);
        let lists = table.partitions.0.iter().map(|(path, files)| {
            let files = files.iter().filter(|(name, stamp)| is_listed(name, stamp.size));
            (
                path.clone(),
                files
                    .map(|(name, stamp)| (name.to_string(), Some(stamp.size)))
                    .collect::<BTreeMap<_, _>>(),
            )
        });
        let lists: FileLists = lists.filter(|(_, files)| !files.is_empty()).collect();
        let [schema, record_schema] = listed.schemas(&table)?;
        let (records, count) = (file_lists::write(&lists, &record_schema)?, lists.len() as u64 + 1);
        let token = own_token(env.clock.random() as u32 % 1_000_000_000, &instant);
        let location =
            listed.root.join(FILES).join(&format!("{}_{token}_{instant}.hfile", listed.group));
        let blank = FileStatistics::new(FILES, &location, records.len() as u64);
        let written = [FileStatistics {
            prev_commit: listed.compacted_at().to_owned(),
            num_writes: count,
            ..blank
        }];
        let logs = listed.logs();
        let plan = models::COMPACTION_PLAN.file(json!({"version": 2, "operations": [{
            "baseInstantTime": listed.base().map(|(_, instant)| instant).or(logs.first().map(|(_, name)| name.instant)),
            "dataFilePath": listed.base().map(|(name, _)| name),
            "deltaFilePaths": logs.iter().map(|(name, _)| *name).collect::<Vec<_>>(),
            "fileId": listed.group,
            "partitionPath": FILES,
            "metrics": {models::LOG_BYTES_METRIC: 0.0},
        }]}))?;
        let action = ActionFiles::new(&listed.config, &listed.root, Action::Compaction, &instant);
        decision.steps.extend(action.begin(root, &plan));
        decision.steps.push(action.complete(
            root,
            &decision.latest,
            commit_metadata("COMPACT", &schema, &written),
        )?);
        env.store.put(&location, records.into())?;
        match self.decide(decision) {
            Ok(CommitOutcome::Landed(())) => {}
            Ok(CommitOutcome::Unknown(error)) => return Err(error),
            lost => return env.store.delete(&location).and(lost.map(drop)),
        }
        listed.clean(&table)
    }
}

impl MetadataTable {
    /// Deletes the files that were superseded more than the table's grace ago.
    fn clean(&self, table: &HudiTable) -> Result<()> {
        let (env, directory) = (&table.env, self.root.join(FILES));
        let (files, since_ms) =
            (env.store.list(&directory)?.files, env.clock.ago_ms(table.description.grace()?));
        let named = || {
            files.iter().filter_map(|file| Some((file, DataFileName::parse(file.location.name())?)))
        };
        let is_settled = |name: &DataFileName| {
            name.log.is_none()
                && name.instant <= self.compacted_at()
                && self.timeline.rank(name.instant).is_some()
        };
        let bases = named().filter(|(file, name)| is_settled(name) && file.modified_ms <= since_ms);
        let Some(kept) = bases.map(|(_, name)| name.instant).max() else { return Ok(()) };
        let completed = |instant| {
            self.timeline
                .write(instant)
                .filter(|_| self.config.has_completion_times())
                .map_or(instant, |it| &it.completed)
        };
        let old = named().filter(|(_, name)| {
            if name.log.is_some() { completed(name.instant) < kept } else { name.instant < kept }
        });
        env.delete_all(&old.map(|(file, _)| file.location.clone()).collect::<Vec<_>>(), &|_| Ok(()))
    }
}
