//! Turns the file groups that a cut sees into slices.

use std::sync::Arc;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::{FileStamp, Location};
use tarnfs_table::parquet_file::Mapping;
use tarnfs_table::{Contents, GroupId, Level, Slice, SliceFile};

use super::groups::{BaseFile, HudiFileGroup, TimelinePoint};
use super::levels::{HudiPartitionValues, levels};
use super::logs::{Log, LogInspector};
use super::merge::{Merge, MergeRules, MergedBaseFile};
use crate::actions::CommitMetadata;
use crate::schema::HudiColumns;
use crate::{HudiTable, timeline};

// The table's root, its timeline's fingerprint with the cut, and whether logs are merged.
memo_key!(ContentsKey(&'a Location, String, bool) => Contents);

/// A group's files at one cut.
struct FileSlice<'a> {
    group: &'a HudiFileGroup,
    base: Option<(&'a str, MergedBaseFile)>,
    logs: Vec<Log>,
}

/// The rows that a cut sees of one group.
pub struct GroupSlices<'a> {
    pub group: &'a HudiFileGroup,
    /// That of the base file if there is one, and then that of the winning log records if there are logs.
    pub slices: Vec<Arc<Slice>>,
    pub merge: Option<Arc<Merge>>,
}

impl HudiTable {
    pub(crate) fn contents_at(
        &self,
        cut: &TimelinePoint,
        with_logs: bool,
    ) -> Result<Arc<Contents>> {
        let key = ContentsKey(self.root(), format!("{} {cut:?}", self.fingerprint), with_logs);
        self.env.memory.memo(&key, || {
            let contents = self.list_slices(cut, with_logs)?;
            // A slice is mostly its paths and ids.
            let weight = contents.slices.len() * (512 + 2 * self.root().as_str().len());
            Ok((contents, weight))
        })
    }

    fn list_slices(&self, cut: &TimelinePoint, with_logs: bool) -> Result<Contents> {
        let columns = Arc::new(self.columns(cut)?);
        let (levels, groups) = self.group_slices(cut, &columns, with_logs, &|_| true)?;
        let slices = groups.into_iter().flat_map(|group| group.slices).collect();
        Ok(Contents { schema: columns.schema.clone(), levels, slices })
    }

    pub(crate) fn group_slices(
        &self,
        cut: &TimelinePoint,
        columns: &Arc<HudiColumns>,
        with_logs: bool,
        is_wanted: &dyn Fn(&GroupId) -> bool,
    ) -> Result<(Vec<Level>, Vec<GroupSlices<'_>>)> {
        let live: Vec<_> =
            self.groups.iter().filter(|group| group.is_live(cut) && is_wanted(&group.id)).collect();
        let mut groups =
            self.env.parallel_io(live, |group| self.files(group, columns, cut, with_logs))?;
        groups.retain(|files| files.base.is_some() || !files.logs.is_empty());
        let mut paths: Vec<_> = groups.iter().map(|files| &*files.group.id.partition).collect();
        paths.dedup();
        let (levels, places) = levels(&self.config, &columns.schema, &paths)?;
        // Only a table that has logs to merge is refused for how it merges them.
        let rules = MergeRules::new(&self.config).map(Arc::new);
        let slices = groups.into_iter().map(|files| {
            let place = places.get(&*files.group.id.partition).cloned().unwrap_or_default();
            self.slices_of(files, place, columns, &rules)
        });
        Ok((levels, slices.collect::<Result<_>>()?))
    }

    fn files<'a>(
        &self,
        group: &'a HudiFileGroup,
        columns: &HudiColumns,
        cut: &TimelinePoint,
        with_logs: bool,
    ) -> Result<FileSlice<'a>> {
        let directory = self.root().join(&group.id.partition);
        let (base, logs) = group.files(cut);
        let named_by_commit = self.config.names_logs_by_commit();
        let survey =
            LogInspector { env: &self.env, timeline: &self.timeline, cut, named_by_commit };
        let logs = survey.logs(&directory, logs.filter(|_| with_logs))?;
        let base = base
            .map(|base| self.base(&directory, columns, base).map(|file| (&*base.instant, file)));
        let base = base.transpose()?;
        for file in
            logs.iter().map(|log| &log.location).chain(base.iter().map(|base| &base.1.location))
        {
            self.env.check_named(file, self.root())?;
        }
        Ok(FileSlice { group, base, logs })
    }

    fn base(
        &self,
        directory: &Location,
        columns: &HudiColumns,
        base: &BaseFile,
    ) -> Result<MergedBaseFile> {
        let location = directory.join(&base.name);
        let Some(FileStamp { size, .. }) = base.stamp else {
            bail!(NotFound, "{location} is missing the file that commit {} wrote", base.instant);
        };
        if !base.name.ends_with(".parquet") {
            bail!(Unsupported, "{location} is not a Parquet file, and only those are supported");
        }
        Ok(MergedBaseFile { location, size, mapping: self.mapping(columns, &base.instant) })
    }

    fn mapping(&self, columns: &HudiColumns, instant: &str) -> Mapping {
        let commit = self.timeline.write(instant).and(self.timeline.rank(instant));
        let recorded = commit.and_then(|rank| self.commits.get(rank)?.schema_version());
        columns.mapping(self.evolution.version(instant, recorded))
    }

    fn slices_of<'a>(
        &self,
        FileSlice { group, base, logs }: FileSlice<'a>,
        HudiPartitionValues { values, constants }: HudiPartitionValues,
        columns: &Arc<HudiColumns>,
        rules: &Result<Arc<MergeRules>>,
    ) -> Result<GroupSlices<'a>> {
        let commits = logs.iter().flat_map(|log| &log.commits).map(String::as_str);
        let last =
            commits.clone().chain(base.as_ref().map(|base| base.0)).max().unwrap_or_default();
        let changed_by = last.parse().unwrap_or(0);
        let base = base.map(|(_, source)| source);
        let merge = if logs.is_empty() {
            None
        } else {
            Some(Arc::new(Merge {
                env: self.env.clone(),
                rules: rules.clone()?,
                columns: columns.clone(),
                constants: constants.clone(),
                modified_ms: timeline::time_ms(last, self.zone_of(last)).unwrap_or(0),
                mappings: commits
                    .map(|commit| (commit.to_owned(), self.mapping(columns, commit)))
                    .collect(),
                base: base.clone(),
                logs,
            }))
        };
        let mut slices = Vec::new();
        let mut add = |base, dead, mapping| {
            let (partition, constants) = (values.clone(), constants.clone());
            slices.push(Arc::new(Slice {
                base,
                rows: None,
                dead,
                partition,
                constants,
                mapping,
                changed_by,
            }));
        };
        if let Some(MergedBaseFile { location, size, mapping }) = base {
            add(
                // A Hudi file's name has its commit's time, so no later table repeats it.
                SliceFile::Stored { location, size, table_id: 0 },
                merge.clone().map(|merge| merge as _),
                mapping,
            );
        }
        if let Some(merge) = merge.clone() {
            add(SliceFile::Derived(merge), None, Mapping::FieldId(None));
        }
        Ok(GroupSlices { group, slices, merge })
    }

    /// The last commit that set a schema, with its instant.
    pub(crate) fn schema_commit(&self, cut: &TimelinePoint) -> Option<(&str, &CommitMetadata)> {
        let writes = self.timeline.writes.iter().zip(&self.commits).enumerate();
        let with_schema = writes.filter(|(_, (_, commit))| commit.schema().is_some());
        let mut seen =
            with_schema.clone().filter(|(rank, (write, _))| cut.sees(&write.instant, *rank));
        let set = seen.clone().rfind(|(_, (_, commit))| !commit.is_maintenance());
        let (_, (write, commit)) = set.or(seen.next_back()).or(with_schema.clone().next())?;
        Some((&write.instant, commit))
    }

    pub(crate) fn columns(&self, cut: &TimelinePoint) -> Result<HudiColumns> {
        let Some((instant, commit)) = self.schema_commit(cut) else {
            if !self.groups.is_empty()
                && self.config.get("hoodie.table.create.schema").is_none()
                && !self.commits.is_empty()
            {
                bail!(
                    Unsupported,
                    "neither hoodie.properties nor any active commit records its schema"
                );
            }
            return HudiColumns::new(None, None, &self.config);
        };
        let version = self.evolution.version(instant, commit.schema_version());
        HudiColumns::new(commit.schema(), version, &self.config)
    }
}
