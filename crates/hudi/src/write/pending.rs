//! A write that has an instant and has not completed: its heartbeat, its markers and its files.
//!
//! Each file follows a marker, so whoever rolls the write back finds it, be that Hudi or tarnfs.
//! The heartbeat keeps Hudi's cleaner from doing so too soon, and says that the write is tarnfs's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use tarnfs_base::error::{Result, bail, if_found};
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{Batches, NewFile};
use tarnfs_table::{
    CommitOutcome, CompactionPace, FileJob, GroupId, RewriteInput, WriteBase, WriteFiles,
};

use super::columns::StoredColumns;
use super::form::HudiForm;
use super::instants::{Action, ActionFiles};
use super::lease::{Held, Holder, LeaseFile, Lock};
use super::{LiveGroup, Turn};
use crate::HudiTable;
use crate::decisions::LastDecision;
use crate::encode::file_lists::FileLists;
use crate::read::listing::{DataFileName, PARTITION_MARKER, own_token};
use crate::schema::{CARRIED_COLUMNS, with_meta_columns};

pub const HEARTBEATS: &str = ".hoodie/.heartbeat";
pub const MARKERS: &str = ".hoodie/.temp";
/// By Hudi's defaults, a writer that has been silent this long is dead.
const HEARTBEAT_LIFETIME: Duration = Duration::from_mins(2);
/// Each write that was rolled back keeps its instant for a while.
const MAX_TAKEN_INSTANTS: usize = 1000;
const MARKER_ENDING: &str = ".marker.CREATE";

/// Dropping it removes its files and rolls it back, unless it is kept.
pub struct PendingWrite {
    pub table: Arc<HudiTable>,
    pub files: ActionFiles,
    pub token: String,
    write_files: WriteFiles,
    heartbeat: Held<LeaseFile>,
    /// Each file that has been begun.
    created: Mutex<Vec<Location>>,
    statistics: Mutex<Vec<FileStatistics>>,
    is_kept: AtomicBool,
}

/// What a commit records of one file.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FileStatistics {
    pub file_id: String,
    pub partition_path: String,
    pub path: String,
    /// The instant of the base file that it follows.
    pub prev_commit: String,
    pub num_writes: u64,
    pub num_inserts: u64,
    pub num_update_writes: u64,
    pub num_deletes: u64,
    pub total_write_bytes: u64,
    pub file_size_in_bytes: u64,
    pub total_write_errors: u64,
    #[serde(flatten)]
    pub log: Option<LogStatistics>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LogStatistics {
    pub log_version: u64,
    pub log_offset: u64,
    pub base_file: String,
    pub log_files: Vec<String>,
}

/// Rows for a new version of a group's base file, or for new groups.
pub struct BaseFiles<'a> {
    /// The id of a new group is only how it must begin. If that is empty, there may be several.
    pub group: &'a GroupId,
    pub previous: Option<&'a LiveGroup>,
    pub kept: &'a [RewriteInput],
    pub new_rows: Option<Batches>,
    /// Whether the kept rows count as changed by this write.
    pub changes_kept_rows: bool,
    /// How many rows are updated, and how many are deleted.
    pub counts: (u64, u64),
}

impl FileStatistics {
    pub fn new(partition: &str, file: &Location, bytes: u64) -> Self {
        Self {
            file_id: DataFileName::parse(file.name()).map_or("", |name| name.group).to_owned(),
            partition_path: partition.to_owned(),
            path: [partition, file.name()].join("/").trim_start_matches('/').to_owned(),
            prev_commit: "null".to_owned(),
            total_write_bytes: bytes,
            file_size_in_bytes: bytes,
            ..Self::default()
        }
    }
}

impl PendingWrite {
    /// Requests and begins a write under a new instant. A table service has a plan, which later
    /// writers must see, and so is a decision.
    pub fn begin(
        turn: &mut Turn,
        action: Action,
        plan: Option<&[u8]>,
    ) -> Result<CommitOutcome<Self>> {
        let table = turn.base.clone();
        let (env, root) = (&table.env, table.root());
        let (instant, heartbeat) = claim_instant(&table)?;
        // An instant is free again once its write has completed, but that took a decision.
        if LastDecision::look(env, root)?.0 != table.last_decision.number {
            return Ok(CommitOutcome::Lost);
        }
        let write = Self::new(turn, table.action(action, &instant), heartbeat)?;
        let Some(plan) = plan else {
            env.store.put_hint(&write.files.requested(), Bytes::new())?;
            env.store.put(&write.files.inflight(), Bytes::new())?;
            return Ok(CommitOutcome::Landed(write));
        };
        let mut decision = table.decision()?;
        (decision.latest, decision.steps) = (instant, write.files.begin(root, plan).into());
        write.set_kept(true);
        Ok(turn.decide(decision)?.map(|()| {
            write.set_kept(false);
            write
        }))
    }

    /// Takes over a compaction that nobody is running.
    pub fn resume(turn: &mut Turn, instant: &str) -> Result<Self> {
        let (env, files) = (&turn.base.env, turn.base.action(Action::Compaction, instant));
        let write =
            Self::new(turn, files, LeaseFile::seize(env, &heartbeat_file(&turn.base, instant))?)?;
        env.store.put(&write.files.inflight(), Bytes::new())?;
        turn.base = turn.head.refresh()?;
        Ok(write)
    }

    fn new(turn: &Turn, files: ActionFiles, heartbeat: LeaseFile) -> Result<Self> {
        let env = &turn.base.env;
        heartbeat.stays.store(true, Ordering::Relaxed);
        Ok(Self {
            table: turn.base.clone(),
            token: own_token(env.clock.random() as u32 % 1_000_000_000, &files.instant),
            files,
            write_files: turn.head.write_files,
            heartbeat: Held::new(env, Arc::new(heartbeat))?,
            created: Mutex::default(),
            statistics: Mutex::default(),
            is_kept: AtomicBool::new(false),
        })
    }

    pub fn set_kept(&self, is_kept: bool) {
        self.is_kept.store(is_kept, Ordering::Relaxed);
    }

    /// Makes directories into partitions, by the file that Hudi knows them by.
    pub fn open_partitions(&self, paths: BTreeSet<&str>) -> Result<()> {
        let open = |path: &str| {
            let depth = path.split_terminator('/').count();
            let text = format!(
                "#partition metadata\ncommitTime={}\npartitionDepth={depth}\n",
                self.files.instant
            );
            let file = self.table.root().join(path).join(PARTITION_MARKER);
            self.table.env.check_named(&file.parent(), self.table.root())?;
            if self.table.env.store.exists(&file)? {
                Ok(())
            } else {
                self.table.env.store.put(&file, text.into())
            }
        };
        self.table.env.parallel_io(paths.into_iter().collect(), open).map(drop)
    }

    /// Takes charge of a file that is about to be created, and gives a number that no other has.
    pub fn mark(&self, partition: &str, name: &str) -> Result<(Location, usize)> {
        let file = self.table.root().join(partition).join(name);
        let mut created = self.created.lock();
        created.push(file.clone());
        let number = created.len();
        drop(created);
        self.table.env.store.put(&self.marker(&file), Bytes::new()).map(|()| (file, number))
    }

    fn marker(&self, file: &Location) -> Location {
        let path = file.relative_to(self.table.root()).unwrap_or_default();
        self.table.root().join(&format!("{MARKERS}/{}/{path}{MARKER_ENDING}", self.files.instant))
    }

    pub fn record(&self, file: FileStatistics) {
        self.statistics.lock().push(file);
    }

    /// Writes base files, and gives the size of each.
    pub fn write_base(
        &self,
        columns: &Arc<StoredColumns>,
        job: BaseFiles,
        pace: &CompactionPace,
    ) -> Result<Vec<u64>> {
        let BaseFiles {
            group,
            previous,
            kept,
            new_rows,
            changes_kept_rows,
            counts: (updated, deleted),
        } = job;
        let (table, keys): (Arc<dyn WriteBase>, _) =
            (self.table.clone(), &self.table.writer()?.keys);
        let new_file = || {
            let fresh = self.table.env.clock.uuid().to_string();
            let id = match previous {
                Some(_) => group.id.to_string(),
                None => {
                    format!("{}{}-0", group.id, fresh.get(group.id.len()..).unwrap_or_default())
                }
            };
            let name = format!("{id}_{}_{}.parquet", self.token, self.files.instant);
            let (location, number) = self.mark(&group.partition, &name)?;
            let form = HudiForm::new(
                columns,
                keys,
                (&self.files.instant, number),
                &group.partition,
                &name,
            );
            Ok(NewFile { location, form: Some(Box::new(form.for_base_file(changes_kept_rows))) })
        };
        let (schema, new_rows) = match kept {
            [] => (columns.declared.clone(), new_rows),
            _ => {
                let schema = with_meta_columns(&columns.declared, CARRIED_COLUMNS)?;
                let new_rows = new_rows
                    .map(|rows| super::form::with_absent_columns(rows, &schema))
                    .transpose()?;
                (schema, new_rows)
            }
        };
        let is_one_file = !group.id.is_empty();
        let job = FileJob {
            table: &table,
            schema: &schema,
            kept,
            new_rows,
            is_one_file,
            new_file: &new_file,
            pace,
        };
        let files = (self.write_files)(job)?;
        let carried: u64 =
            kept.iter().map(|input| input.file.rows().saturating_sub(input.left_out.len())).sum();
        for file in &files {
            let blank = FileStatistics::new(&group.partition, &file.location, file.bytes);
            self.record(FileStatistics {
                prev_commit: previous
                    .map_or(blank.prev_commit.clone(), |group| group.slice_instant.clone()),
                num_writes: file.rows,
                num_inserts: file.rows.saturating_sub(previous.map_or(0, |_| carried + updated)),
                num_update_writes: updated,
                num_deletes: deleted,
                ..blank
            });
        }
        Ok(files.iter().map(|file| file.bytes).collect())
    }

    /// Its files, as a commit's metadata lists them and as the metadata table does.
    pub fn written(&self) -> (Value, FileLists) {
        let (mut statistics, mut lists) = (BTreeMap::<_, Vec<_>>::new(), FileLists::new());
        for file in self.statistics.lock().iter() {
            let name = crate::actions::file_name(&file.path).to_owned();
            lists
                .entry(file.partition_path.clone())
                .or_default()
                .insert(name, Some(file.file_size_in_bytes));
            statistics.entry(file.partition_path.clone()).or_default().push(json!(file));
        }
        (json!(statistics), lists)
    }

    /// Whether a write that has let the turn go is still pending, still ours, and still has its files.
    pub fn still_stands(&self, table: &HudiTable) -> Result<bool> {
        let pending = table.timeline.pending.get(&self.files.instant);
        let is_undoing = |action: &crate::timeline::PendingAction| action.action == "rollback";
        let files = self.created.lock().clone();
        Ok(pending.is_some_and(|action| action.requested.is_some() && action.inflight.is_some())
            && !table.last_decision.decision.state.abandoned.contains(&self.files.instant)
            && !table
                .timeline
                .pending
                .range(self.files.instant.clone()..)
                .any(|(_, action)| is_undoing(action))
            && self.heartbeat.lock.is_ours()?
            && table
                .env
                .parallel_io(files, |file| table.env.store.exists(&file))?
                .iter()
                .all(|exists| *exists))
    }

    /// Tidies after its completion. A later sweep takes whatever this leaves.
    pub fn finish(&self) {
        self.heartbeat.lock.stays.store(false, Ordering::Relaxed);
        let _ = remove_marked_files(&self.table, &self.files.instant, &self.created.lock());
    }

    fn roll_back(&self) -> Result<()> {
        let (env, files) = (&self.table.env, self.created.lock().clone());
        env.delete_all(&files, &|_| Ok(()))?;
        // A compaction stays planned, and another engine may have taken a clustering over.
        if self.files.action == Action::Compaction || !self.heartbeat.lock.is_ours()? {
            return env
                .delete_all(&Vec::from_iter(files.iter().map(|file| self.marker(file))), &|_| {
                    Ok(())
                });
        }
        remove_marked_files(&self.table, &self.files.instant, &[])?;
        [self.files.inflight(), self.files.requested()]
            .iter()
            .try_for_each(|file| env.store.delete(file))
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        if !self.is_kept.load(Ordering::Relaxed)
            && let Err(error) = self.roll_back()
        {
            tracing::warn!(
                "write {} is left for the next writer to roll back: {error}",
                self.files.instant
            );
        }
    }
}

fn claim_instant(table: &HudiTable) -> Result<(String, LeaseFile)> {
    let mut instant = String::new();
    for _ in 0..MAX_TAKEN_INSTANTS {
        instant = table.next_time(&instant);
        if let Some(heartbeat) = LeaseFile::create(&table.env, &heartbeat_file(table, &instant))? {
            return Ok((instant, heartbeat));
        }
    }
    bail!(Conflict, "other writers have taken every instant up to {instant}")
}

fn heartbeat_file(table: &HudiTable, instant: &str) -> Location {
    table.root().join(HEARTBEATS).join(instant)
}

pub fn heartbeat_holder(table: &HudiTable, instant: &str) -> Result<Holder> {
    LeaseFile::holder(&table.env, &heartbeat_file(table, instant), HEARTBEAT_LIFETIME)
}

/// Deletes the files that tarnfs has marked for an instant, but for some, and then the markers.
pub fn remove_marked_files(table: &HudiTable, instant: &str, kept: &[Location]) -> Result<()> {
    let (env, directory) = (&table.env, table.root().join(MARKERS).join(instant));
    let markers: Vec<_> =
        env.store.walk(&directory)?.into_iter().map(|marker| marker.location).collect();
    let kept: BTreeSet<_> = kept.iter().collect();
    let marked = markers
        .iter()
        .filter_map(|marker| marker.relative_to(&directory)?.strip_suffix(MARKER_ENDING));
    let is_ours = |file: &Location| {
        DataFileName::parse(file.name()).and_then(|name| name.own_instant()).as_deref()
            == Some(instant)
    };
    let files = marked
        .map(|path| table.root().join(path))
        .filter(|file| is_ours(file) && !kept.contains(file));
    let files: Vec<_> = files.collect();
    env.delete_all(&files, &|_| Ok(()))?;
    // A file that came back after a loss of power would pass for committed, once its instant was
    // older than the active timeline.
    for partition in files.iter().map(Location::parent).collect::<BTreeSet<_>>() {
        if_found(env.store.sync(&partition))?;
    }
    env.delete_all(&markers, &|_| Ok(()))?;
    env.store.delete_tree(&directory)
}
