//! Hudi tables.
//!
//! Each completed write in the active timeline is a snapshot. Rows live in file groups: at a
//! snapshot, a group is its newest committed base file and the committed log blocks written since.
//! A group with logs gives two slices: the base file less the rows that the logs replace or delete,
//! and a file of the log records that win, built on first use (`read`, which decodes with `wire`).
//!
//! A commit gives each group that it touches a new log or a new base file, and then completes its
//! instant (`write`, which encodes with `encode`). Writers take turns, and `decisions` keeps those of
//! tarnfs in order even if one stalls past its turn. `upkeep` has Hudi's table services.

mod actions;
mod archive;
mod config;
mod decisions;
mod encode;
mod partitioning;
mod read;
mod schema;
mod timeline;
mod upkeep;
mod wire;
mod write;
mod zone;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, err};
use tarnfs_base::store::Location;
use tarnfs_table::{
    Contents, Description, FormerContents, Selection, Snapshot, Table, ViewOrigin, Writable,
    WriteFiles, WriterZone, tags,
};

pub use self::config::KEY_SCOPE;
pub use self::upkeep::create;

use self::actions::{CommitMetadata, ReplacePlan};
use self::config::Config;
use self::decisions::LastDecision;
use self::read::groups::{HudiFileGroup, TimelinePoint};
use self::read::listing::ListedPartitions;
use self::read::strays::StrayFiles;
use self::schema::Evolution;
use self::timeline::{CompletedWrite, Timeline};
use self::write::{HudiHead, LiveGroups, WriterSetup};

/// An unfinished write that is older has failed.
const LONGEST_WRITE: Duration = Duration::from_hours(48);

pub fn open(env: Arc<Env>, root: Location, write_files: WriteFiles) -> Result<Arc<dyn Writable>> {
    Ok(Arc::new(HudiHead::new(HudiTable::open(env, root)?, write_files)))
}

/// The properties that were given to tarnfs, for less than it costs to open the table.
pub fn properties(env: &Arc<Env>, root: &Location) -> Result<BTreeMap<String, String>> {
    Ok(LastDecision::read(env, root)?.decision.state.properties.clone())
}

struct HudiTable {
    env: Arc<Env>,
    config: Config,
    description: Description,
    timeline: Timeline,
    /// One for each of the timeline's writes.
    commits: Vec<Arc<CommitMetadata>>,
    zones: Vec<WriterZone>,
    /// By instant.
    replace_plans: BTreeMap<String, Arc<ReplacePlan>>,
    partitions: ListedPartitions,
    strays: StrayFiles,
    groups: Vec<HudiFileGroup>,
    evolution: Evolution,
    snapshots: Vec<Snapshot>,
    /// For each snapshot, the time from which it is not known to have been current.
    ends_ms: Vec<i64>,
    /// Tells this version of the table from every other.
    fingerprint: u64,
    last_decision: LastDecision,
    /// What a writer needs, or why the table cannot be written.
    writer: Result<Arc<WriterSetup>>,
    live_groups: OnceLock<Arc<LiveGroups>>,
}

impl HudiTable {
    fn root(&self) -> &Location {
        &self.description.location
    }

    /// The zone of the write with this instant, or else of the newest.
    fn zone_of(&self, instant: &str) -> WriterZone {
        let own = self.timeline.rank(instant).and_then(|rank| self.zones.get(rank));
        own.or(self.zones.last()).copied().unwrap_or(WriterZone::UTC)
    }

    fn newest(&self) -> TimelinePoint {
        TimelinePoint::at(self.timeline.writes.len().saturating_sub(1))
    }

    /// The writes that a savepoint or a tag keeps.
    fn saved_instants(&self) -> BTreeSet<String> {
        let tagged = tags::of(&self.config.properties).map(|(_, id)| id);
        tagged.chain(self.timeline.savepoints.iter().cloned()).collect()
    }

    /// The rank of a snapshot that has not expired.
    fn rank_of(&self, id: &str) -> Result<usize> {
        let offered = self.snapshots.iter().rfind(|snapshot| snapshot.id == id);
        offered
            .and(self.timeline.rank(id))
            .ok_or_else(|| err!(NotFound, "snapshot {id} was cleaned or archived"))
    }
}

impl Table for HudiTable {
    fn description(&self) -> &Description {
        &self.description
    }

    fn snapshots(&self) -> &[Snapshot] {
        &self.snapshots
    }

    /// A savepoint outlives the snapshots after it, and must not answer for them.
    fn as_of(&self, time_ms: i64) -> Option<&Snapshot> {
        let mut reigns = self.snapshots.iter().zip(&self.ends_ms);
        let (snapshot, end_ms) = reigns.rfind(|(snapshot, _)| snapshot.time_ms <= time_ms)?;
        (time_ms < *end_ms).then_some(snapshot)
    }

    /// A compaction forgets deletes and their ordering values. So once it completes, an older
    /// record that was logged while it ran can win where it had lost.
    fn keeps_rows(&self, snapshot: &Snapshot) -> bool {
        let before = snapshot.parent.as_ref().and_then(|parent| self.timeline.write(parent));
        let overtaken = before.is_some_and(|write| write.completed > snapshot.id);
        let is_ordered = self.description.ordering.is_some();
        snapshot.keeps_rows() && !(snapshot.operation == "compact" && overtaken && is_ordered)
    }

    fn writer_zone(&self) -> Result<Option<WriterZone>> {
        Ok(Some(self.zones.last().copied().unwrap_or(WriterZone::UTC)))
    }

    fn instant_ms(&self, text: &str) -> Option<i64> {
        let is_instant = timeline::is_instant(text) && [14, 17].contains(&text.len());
        let before = self.timeline.writes.iter().rfind(|write| write.completed.as_str() <= text);
        let zone = self.zone_of(before.map_or(text, |write| &write.instant));
        timeline::time_ms(text, zone).filter(|_| is_instant)
    }

    fn row_identity(&self) -> Vec<String> {
        let partitions = self.config.partition_fields().into_iter().map(|(name, _)| name);
        let key = &self.description.key;
        let is_new = |name: &String| {
            !key.is_empty()
                && self.config.has_key_per_partition()
                && !key.contains(name)
                && self.description.schema.field_by_name(name).is_some()
        };
        key.iter().cloned().chain(partitions.filter(is_new)).collect()
    }

    /// Before Hudi 1.0, writes are in the order in which they began.
    fn has_open_snapshots(&self) -> bool {
        !self.config.has_completion_times()
    }

    fn awaits(&self, snapshot: &Snapshot) -> Option<&str> {
        let since_ms = self.env.clock.ago_ms(LONGEST_WRITE);
        let may_complete = |instant: &&String| {
            let began_ms = timeline::time_ms(instant, self.zone_of(instant));
            began_ms.is_some_and(|began_ms| began_ms > since_ms)
                && self.replace_plans.get(*instant).is_none_or(|plan| !plan.is_clustering())
        };
        let first = self.timeline.overtaken.iter().find(may_complete)?;
        (self.has_open_snapshots() && *first < snapshot.id).then_some(first)
    }

    fn contents(&self, selection: &Selection) -> Result<Arc<Contents>> {
        let cut = match selection {
            Selection::Current | Selection::ReadOptimized => self.newest(),
            Selection::Snapshot(id) => TimelinePoint::at(self.rank_of(id)?),
        };
        self.contents_at(&cut, *selection != Selection::ReadOptimized)
    }

    /// Goes by when the timeline's files were written. Instants are in a zone that the table does
    /// not record, and before Hudi 1.0 they do not tell the order in which writes completed.
    fn former(&self, since_ms: i64, origin: Option<ViewOrigin>) -> FormerContents<'_> {
        let writes = self.timeline.writes.iter().enumerate().rev();
        let mut recent: Vec<_> =
            writes.filter(|(_, write)| write.file.modified_ms >= since_ms).collect();
        recent.sort_by_key(|(_, write)| std::cmp::Reverse(write.file.modified_ms));
        let cuts = recent.into_iter().scan(self.newest(), |cut, (_, write)| {
            cut.without.push(write.instant.clone());
            while let Some(at) =
                cut.without.iter().position(|instant| self.timeline.rank(instant) == Some(cut.last))
            {
                cut.without.swap_remove(at);
                cut.last = cut.last.checked_sub(1)?;
            }
            Some((cut.clone(), write))
        });
        // Only a replace commit empties a partition, and a view is as old as its last change.
        let made = origin.map(|origin| origin.changed_by.to_string());
        let made = made.map(|instant| (self.timeline.rank(&instant).unwrap_or(0), instant));
        let may_hold = |(cut, next): &(TimelinePoint, &CompletedWrite)| match &made {
            Some((rank, instant)) => cut.sees(instant, *rank),
            None => next.action == "replacecommit",
        };
        let mut cuts: Vec<_> = cuts.filter(may_hold).collect();
        if made.is_some() {
            cuts.reverse();
        }
        Box::new(cuts.into_iter().map(|(cut, _)| self.contents_at(&cut, true)))
    }
}
