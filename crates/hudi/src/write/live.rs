//! The live file groups of a table, as files that the planner can search and rewrite.

use std::collections::HashMap;
use std::sync::Arc;

use iceberg::spec::{Datum, Literal, PrimitiveType, Struct};
use parquet::file::statistics::Statistics;

use tarnfs_base::error::Result;
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{Mapping, StoredFile};
use tarnfs_table::{GroupId, Level, RewriteInput, Slice, SliceFile, TableFile};

use crate::HudiTable;
use crate::actions::CompactionPlan;
use crate::read::groups::TimelinePoint;
use crate::read::listing::DataFileName;
use crate::read::merge::Merge;
use crate::read::slices::GroupSlices;
use crate::schema::{CARRIED_COLUMNS, with_meta_columns};

// A base file, and the field id and type of the column whose bounds are wanted.
memo_key!(FactsKey(&'a Location, Option<(i32, String)>) => (u64, KeyBounds));
memo_key!(PlannedKey(&'a Location, i64) => Vec<GroupId>);

/// The field id of the key's first column, with its least and greatest values.
type KeyBounds = Option<Arc<(i32, Datum, Datum)>>;

pub struct LiveGroups {
    pub levels: Vec<Level>,
    /// In order of id.
    pub groups: Vec<Arc<LiveGroup>>,
}

pub struct LiveGroup {
    pub id: GroupId,
    pub base: Option<Arc<GroupFile>>,
    pub merge: Option<Arc<Merge>>,
    /// The base file, and then each log. If a log is irregular, one file of winners stands for them all.
    pub files: Vec<Arc<GroupFile>>,
    /// The whole group, for compaction to choose by.
    pub unit: Arc<GroupFile>,
    /// Whether a new log would be merged just as it is written.
    pub takes_logs: bool,
    /// The instant of the base file, or of the first log where there is none.
    pub slice_instant: String,
    /// The instant in the name of each of its logs that is stored, with the highest version under it.
    pub log_versions: HashMap<String, u64>,
}

#[derive(Clone)]
pub struct GroupFile {
    slice: Arc<Slice>,
    location: Location,
    bytes: u64,
    rows: u64,
    most_dead_rows: u64,
    group: GroupId,
    partition: Struct,
    sequence_number: i64,
    key_bounds: KeyBounds,
    logs: usize,
}

impl LiveGroups {
    pub fn find(&self, id: &GroupId) -> Option<&Arc<LiveGroup>> {
        self.groups.get(self.groups.binary_search_by(|group| group.id.cmp(id)).ok()?)
    }
}

impl LiveGroup {
    /// Equal for two versions of a group exactly when they have the same rows in the same files.
    pub fn version(&self) -> Vec<String> {
        self.files.iter().map(|file| file.slice.id()).collect()
    }

    /// The names of its logs.
    pub fn log_names(&self) -> Vec<&str> {
        self.merge.iter().flat_map(|merge| &merge.logs).map(|log| log.location.name()).collect()
    }

    /// Every row that a reader sees in it, for a rewrite that changes none.
    pub fn all_rows(&self, table: &HudiTable) -> Result<Vec<RewriteInput>> {
        let winners = self.merge.as_ref().map(|merge| self.unit.winners(merge)).transpose()?;
        let input = |file: Arc<GroupFile>| {
            Ok(RewriteInput { left_out: file.slice.dead_rows(&table.env)?, file })
        };
        self.base.iter().cloned().chain(winners).map(input).collect()
    }
}

impl GroupFile {
    /// A file of the same group that is made from its logs. Its location only identifies it.
    fn derived(&self, slice: Slice, bytes: u64, rows: u64) -> Arc<Self> {
        let location = self
            .location
            .parent()
            .join(&format!(".{:032x}", xxhash_rust::xxh3::xxh3_128(slice.base.id().as_bytes())));
        let slice = Arc::new(Slice { mapping: Mapping::FieldId(None), ..slice });
        Arc::new(Self {
            slice,
            location,
            bytes,
            rows,
            most_dead_rows: rows,
            key_bounds: None,
            logs: 0,
            ..self.clone()
        })
    }

    fn winners(&self, merge: &Arc<Merge>) -> Result<Arc<Self>> {
        let (file, rows) =
            merge.winning_rows(&with_meta_columns(&merge.columns.schema, CARRIED_COLUMNS)?)?;
        let bytes = merge.logs.iter().map(|log| log.stamp.size).sum();
        Ok(self.derived(
            Slice { base: SliceFile::Derived(file), dead: None, ..Slice::clone(&self.slice) },
            bytes,
            rows,
        ))
    }
}

impl HudiTable {
    pub(crate) fn live_groups(&self) -> Result<Arc<LiveGroups>> {
        if let Some(live) = self.live_groups.get() {
            return Ok(live.clone());
        }
        let live = Arc::new(self.groups_at(&self.newest(), &|_| true)?);
        Ok(self.live_groups.get_or_init(|| live).clone())
    }

    /// Some of the groups that a cut sees, under the newest schema.
    pub(crate) fn groups_at(
        &self,
        cut: &TimelinePoint,
        is_wanted: &dyn Fn(&GroupId) -> bool,
    ) -> Result<LiveGroups> {
        let (levels, groups) =
            self.group_slices(cut, &Arc::new(self.columns(&self.newest())?), true, is_wanted)?;
        let groups = self.env.parallel_io(groups, |group| self.live_group(cut, group))?;
        Ok(LiveGroups { levels, groups: groups.into_iter().flatten().map(Arc::new).collect() })
    }

    fn live_group(
        &self,
        cut: &TimelinePoint,
        GroupSlices { group, slices, merge }: GroupSlices,
    ) -> Result<Option<LiveGroup>> {
        let Some(slice) = slices.first() else { return Ok(None) };
        let (stored, logs) =
            (group.files(cut).0, merge.as_ref().map_or(&[][..], |merge| &merge.logs));
        let surveys = merge.as_ref().map(|merge| merge.surveys()).transpose()?.unwrap_or_default();
        let mut unit = GroupFile {
            slice: slice.clone(),
            location: self
                .root()
                .join(&group.id.partition)
                .join(stored.map_or(&group.id.id, |base| &base.name)),
            bytes: 0,
            rows: 0,
            most_dead_rows: surveys.iter().map(|log| log.rows + log.deletes).sum(),
            group: group.id.clone(),
            partition: Struct::from_iter([Some(Literal::string(&group.id.partition))]),
            sequence_number: stored.map_or(0, |base| base.rank as i64),
            key_bounds: None,
            logs: 0,
        };
        let mut base = None;
        if let SliceFile::Stored { size, .. } = slice.base {
            (unit.bytes, (unit.rows, unit.key_bounds)) =
                (size, self.base_facts(&unit.location, size)?);
            base = Some(Arc::new(unit.clone()));
        }
        let mut files = Vec::from_iter(base.clone());
        let is_regular = surveys.iter().all(|log| !log.is_irregular)
            && merge.as_ref().is_none_or(|it| it.rules.keeps_records_whole());
        match &merge {
            Some(merge) if is_regular => {
                let (schema, mut first) =
                    (with_meta_columns(&merge.columns.schema, CARRIED_COLUMNS)?, 0);
                for (place, (log, survey)) in logs.iter().zip(&surveys).enumerate() {
                    let (base, dead) = (
                        SliceFile::Derived(merge.log_rows(place, &schema)),
                        Some(merge.losing_records(first, survey.rows)),
                    );
                    files.push(unit.derived(
                        Slice { base, dead, ..Slice::clone(slice) },
                        log.stamp.size,
                        survey.rows,
                    ));
                    first += survey.rows;
                }
            }
            Some(merge) => files.push(unit.winners(merge)?),
            None => {}
        }
        (unit.bytes, unit.rows, unit.logs) = (
            files.iter().map(|file| file.bytes).sum(),
            files.iter().map(|file| file.rows).sum(),
            logs.len(),
        );
        // A bucket is never merged with another, so each is a partition to compaction.
        if self.writer.as_ref().is_ok_and(|writer| writer.keys.has_buckets()) {
            unit.partition = [&group.id.partition, &group.id.id]
                .into_iter()
                .map(|part| Some(Literal::string(part)))
                .collect();
        }
        let mut log_versions = HashMap::new();
        for name in group.logs.iter().filter_map(|log| DataFileName::parse(&log.name)) {
            log_versions.insert(name.instant.to_owned(), name.log.unwrap_or(0));
        }
        let first_log = logs
            .first()
            .and_then(|log| DataFileName::parse(log.location.name()))
            .map(|name| name.instant);
        let remembers_deletes = merge.as_ref().is_some_and(|it| !it.rules.forgets_delete_ordering)
            && surveys.iter().any(|log| log.has_ordered_deletes);
        Ok(Some(LiveGroup {
            id: group.id.clone(),
            slice_instant: stored
                .map(|base| base.instant.as_str())
                .or(first_log)
                .unwrap_or_default()
                .to_owned(),
            takes_logs: is_regular && !remembers_deletes,
            unit: Arc::new(unit),
            base,
            merge,
            files,
            log_versions,
        }))
    }

    /// A base file's rows and key bounds. Only its footer has them.
    fn base_facts(&self, location: &Location, size: u64) -> Result<(u64, KeyBounds)> {
        let key = self
            .description
            .key
            .iter()
            .filter_map(|name| self.description.schema.field_by_name(name));
        let first = key.min_by_key(|field| field.id);
        let read = || {
            let file = StoredFile::open(&self.env, location, size)?;
            let bounds = first.and_then(|field| {
                Some((field.id, bounds(&file, &field.name, field.field_type.as_primitive_type()?)?))
            });
            Ok((
                (file.rows(), bounds.map(|(id, (lower, upper))| Arc::new((id, lower, upper)))),
                256,
            ))
        };
        let key = FactsKey(location, first.map(|field| (field.id, field.field_type.to_string())));
        self.env.memory.memo(&key, read).map(|facts| (*facts).clone())
    }

    /// Whether a pending action only moves rows.
    pub(crate) fn is_table_service(&self, instant: &str) -> bool {
        self.timeline
            .pending
            .get(instant)
            .is_some_and(|pending| pending.action.ends_with("compaction"))
            || self.replace_plans.get(instant).is_some_and(|plan| plan.is_clustering())
    }

    /// The instant of the pending compaction or clustering that covers a group, for each that one does.
    pub(crate) fn planned_groups(&self) -> Result<HashMap<GroupId, &str>> {
        let mut planned = HashMap::new();
        for (instant, pending) in &self.timeline.pending {
            let groups = match pending
                .requested
                .as_ref()
                .filter(|_| pending.action.ends_with("compaction"))
            {
                Some(plan) => Vec::clone(&*self.env.memory.memo(
                    &PlannedKey(&plan.location, plan.modified_ms),
                    || {
                        Ok((
                            CompactionPlan::read(&self.env, &plan.location)?.groups(),
                            plan.size as usize,
                        ))
                    },
                )?),
                None => {
                    self.replace_plans.get(instant).map(|plan| plan.groups()).unwrap_or_default()
                }
            };
            planned.extend(groups.into_iter().map(|group| (group, instant.as_str())));
        }
        Ok(planned)
    }
}

/// The least and greatest values of a top-level column, if every row group says.
fn bounds(file: &StoredFile, name: &str, of: &PrimitiveType) -> Option<(Datum, Datum)> {
    let mut all = Vec::new();
    for group in file.metadata().row_groups() {
        let statistics = group
            .columns()
            .iter()
            .find(|chunk| chunk.column_path().parts() == [name])?
            .statistics()?;
        all.extend(match (statistics, of) {
            (Statistics::Int32(it), PrimitiveType::Int) => {
                [*it.min_opt()?, *it.max_opt()?].map(Datum::int)
            }
            (Statistics::Int64(it), PrimitiveType::Long) => {
                [*it.min_opt()?, *it.max_opt()?].map(Datum::long)
            }
            // Old writers ordered text by signed bytes.
            (Statistics::ByteArray(it), PrimitiveType::String)
                if !statistics.is_min_max_deprecated() =>
            {
                [it.min_opt()?.as_utf8().ok()?, it.max_opt()?.as_utf8().ok()?].map(Datum::string)
            }
            _ => return None,
        });
    }
    all.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    Some((all.first()?.clone(), all.pop()?))
}

impl TableFile for GroupFile {
    fn slice(&self) -> &Arc<Slice> {
        &self.slice
    }

    fn location(&self) -> &Location {
        &self.location
    }

    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn rows(&self) -> u64 {
        self.rows
    }

    fn most_dead_rows(&self) -> u64 {
        self.most_dead_rows
    }

    fn partition(&self) -> (i32, &Struct) {
        (0, &self.partition)
    }

    fn sequence_number(&self) -> i64 {
        self.sequence_number
    }

    fn key_bounds(&self, field_id: i32) -> Option<(&Datum, &Datum)> {
        self.key_bounds
            .as_deref()
            .filter(|(id, ..)| *id == field_id)
            .map(|(_, lower, upper)| (lower, upper))
    }

    fn group(&self) -> Option<&GroupId> {
        Some(&self.group)
    }

    fn logs(&self) -> usize {
        self.logs
    }
}
