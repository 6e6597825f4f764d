//! The write seam: what a format offers so that its tables can be written.
//!
//! The planner in `write` decides what changes, and names no format. It reads one version of a
//! table through [`WriteBase`], writes Parquet files, and describes the result as a [`Change`].
//! The format's [`Transaction`] decides how that is recorded, and tries to make it the next
//! version. When another writer gets in first, [`retry_lost_races`] has the planner try again.

use std::sync::Arc;
use std::time::Duration;

use iceberg::spec::{Datum, Schema, SchemaRef, Struct};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, bail};
use tarnfs_base::store::Location;

use crate::parquet_file::NewFile;
use crate::policy::MaintenancePolicy;
use crate::{
    Change, DropSource, GroupCompactor, GroupId, Grouping, RememberedDeletes, RowCheck, Slice,
    Snapshot, Table, TableDefinition, Upkeep, WriteRules,
};

/// Every lost race is another writer's commit, so this many means a table too busy to share.
const MAX_RACES: u32 = 100;
/// A job is run again only if another writer's expiry landed while it ran, which is rare.
const MAX_RERUNS: u32 = 5;
const MAX_PAUSE_MS: u64 = 256;

/// A table over time. It takes commits unless [`WriteBase::refusal`] says why not.
pub trait Writable: Upkeep + Send + Sync {
    /// The version last read, without asking the store.
    fn last_seen(&self) -> Arc<dyn WriteBase>;

    /// Asks the store for the newest version.
    fn latest(&self) -> Result<Arc<dyn WriteBase>>;

    /// Whether the version last read may lack a commit of this process, since reading it failed.
    fn is_behind(&self) -> bool {
        false
    }

    /// Waits until no other thread of this process is committing, and reads the newest version.
    fn begin(&self) -> Result<Box<dyn Transaction + '_>>;

    /// A table with file groups compacts them by a protocol of its own.
    fn group_compactor(&self) -> Option<&dyn GroupCompactor> {
        None
    }
}

/// One try at making the version that follows a base. Dropping it changes nothing.
pub trait Transaction {
    fn base(&self) -> Arc<dyn WriteBase>;

    /// Records a change, and gives the new snapshot's id. An error means that nothing changed.
    fn commit(self: Box<Self>, change: Change) -> Result<CommitOutcome<String>>;
}

pub enum CommitOutcome<T> {
    Landed(T),
    /// Another writer made the next version first.
    Lost,
    /// The request may have landed, or may yet. The error says why that cannot be told.
    Unknown(Error),
}

/// One version of a table, as a writer plans against it.
pub trait WriteBase: Table {
    fn env(&self) -> &Arc<Env>;

    /// Differs between any two versions of the table, even if their rows are the same.
    fn version_id(&self) -> String;

    /// Why the table takes no commit at all. Its description also tells if it refuses only drops.
    fn refusal(&self) -> Option<&str> {
        self.description().read_only.as_deref()
    }

    fn rules(&self) -> Result<Arc<WriteRules>>;

    /// What `alter` changes. Unlike the rules, it can be read while a property has a bad value.
    fn definition(&self) -> Result<TableDefinition>;

    fn policy(&self) -> Result<MaintenancePolicy> {
        MaintenancePolicy::read(&self.description().properties)
    }

    /// What rows must meet, under the table's schema or that with more columns.
    fn checks(&self, _schema: &SchemaRef) -> Result<Vec<RowCheck>> {
        Ok(Vec::new())
    }

    /// Whether a column's type can be promoted while its files keep the narrower one. A field id
    /// then stands for one type and its promotions for good.
    fn has_type_promotion(&self) -> bool {
        false
    }

    /// How rows are placed, if the table has file groups.
    fn grouping(&self) -> Result<Option<Arc<dyn Grouping>>> {
        Ok(None)
    }

    /// The newest commit that holds a drop, among those that are no longer snapshots.
    fn find_expired_drop(&self, _drop: &DropSource) -> Result<Option<Snapshot>> {
        Ok(None)
    }

    /// Rises by one with each commit that makes a snapshot.
    fn sequence_number(&self) -> i64;

    /// The current snapshot's files, oldest first.
    fn live_files(&self) -> Result<Vec<Arc<dyn TableFile>>>;

    /// What compaction chooses among: the files, or in a table with file groups one for each.
    fn compaction_units(&self) -> Result<Vec<Arc<dyn TableFile>>> {
        self.live_files()
    }

    /// How many files there are, if it is known without listing them that none has dead rows.
    fn clean_file_count(&self) -> Option<usize> {
        None
    }

    /// The name and unescaped value of each directory level of a file's own partitioning.
    fn partition_levels(&self, file: &dyn TableFile) -> Result<Vec<(String, Option<String>)>>;

    /// The directory levels whose values are derived from a column, such as `ts_day`.
    fn transform_levels(&self, _schema: &Schema) -> Vec<String> {
        Vec::new()
    }

    fn remembered_deletes(&self) -> Result<RememberedDeletes>;

    /// The deletes that were remembered once a snapshot had been committed.
    fn remembered_deletes_at(&self, snapshot: &Snapshot) -> Result<RememberedDeletes>;

    /// The directory that holds `_tarnfs/`, where the format's readers will not take it for data.
    fn private_root(&self) -> Location {
        self.description().location.clone()
    }

    /// Names a new data file of a partition, for rows of `schema`.
    fn new_file(&self, partition: &Struct, schema: &SchemaRef) -> Result<NewFile>;

    /// Names a new data file in cold storage, if the table has that and the partition belongs there.
    fn new_cold_file(&self, _partition: &Struct) -> Result<Option<NewFile>> {
        Ok(None)
    }

    /// The live files that belong in cold storage, and are not there yet.
    fn files_to_tier(&self) -> Result<Vec<Arc<dyn TableFile>>> {
        bail!(
            Unsupported,
            "only an Iceberg table has cold storage, since Hudi and Delta look after files only \
             beneath the table's own directory; `tarnfs create --from` makes an Iceberg copy"
        )
    }

    /// Makes this version durable, before a commit that was found in it is acknowledged.
    fn sync(&self) -> Result<()>;
}

/// A data file with whatever marks its dead rows. Its location identifies it in every version.
pub trait TableFile: Send + Sync {
    fn slice(&self) -> &Arc<Slice>;

    fn location(&self) -> &Location;

    fn bytes(&self) -> u64;

    /// The data file's rows, dead ones included.
    fn rows(&self) -> u64;

    /// An upper bound on its dead rows, from metadata alone.
    fn most_dead_rows(&self) -> u64;

    /// The id of the partition spec that it was written under, and its partition in that spec.
    fn partition(&self) -> (i32, &Struct);

    /// The [`WriteBase::sequence_number`] as of which its rows were written.
    fn sequence_number(&self) -> i64;

    /// The lower and upper bound of a key column. Those of text may be truncated.
    fn key_bounds(&self, field_id: i32) -> Option<(&Datum, &Datum)>;

    /// The id of the sort order that its rows are in.
    fn sort_order_id(&self) -> Option<i64> {
        None
    }

    /// With row lineage, the id of the first row that does not store its own.
    fn first_row_id(&self) -> Option<i64> {
        None
    }

    /// The file group that it is part of, if the table has them.
    fn group(&self) -> Option<&GroupId> {
        None
    }

    /// For a file group that is a unit of compaction, how many logs it has.
    fn logs(&self) -> usize {
        0
    }
}

impl dyn Writable + '_ {
    /// Commits the change that `plan` gives for the newest version, if it gives one, and returns
    /// the snapshot's id. Any error but `OutcomeUnknown` means that nothing changed.
    pub fn commit(
        &self,
        mut plan: impl FnMut(&Arc<dyn WriteBase>) -> Result<Option<Change>>,
    ) -> Result<Option<String>> {
        retry_lost_races(self, || {
            let transaction = self.begin()?;
            let Some(change) = plan(&transaction.base())? else {
                return Ok(CommitOutcome::Landed(None));
            };
            // The files count as the table's from before the commit is sent, so that not even a
            // panic can remove those of a commit that landed.
            let files = change.uncommitted.clone();
            files.iter().for_each(|files| files.set_kept(true));
            let outcome = transaction.commit(change);
            if matches!(outcome, Ok(CommitOutcome::Lost) | Err(_)) {
                files.iter().for_each(|files| files.set_kept(false));
            }
            Ok(outcome?.map(Some))
        })
    }

    /// Runs a job on the newest version, as [`rerun_if_expired`] does.
    pub fn on_latest<T>(&self, mut job: impl FnMut(&Arc<dyn WriteBase>) -> Result<T>) -> Result<T> {
        rerun_if_expired(self, || job(&self.latest()?))
    }
}

impl<T> CommitOutcome<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> CommitOutcome<U> {
        match self {
            Self::Landed(value) => CommitOutcome::Landed(convert(value)),
            Self::Lost => CommitOutcome::Lost,
            Self::Unknown(error) => CommitOutcome::Unknown(error),
        }
    }
}

/// The one loop in which commits are tried again. Each try must begin from the newest version.
pub fn retry_lost_races<T>(
    table: &dyn Writable,
    mut attempt: impl FnMut() -> Result<CommitOutcome<T>>,
) -> Result<T> {
    let env = table.last_seen().env().clone();
    for races in 0..MAX_RACES {
        match rerun_if_expired(table, &mut attempt)? {
            CommitOutcome::Landed(value) => return Ok(value),
            CommitOutcome::Unknown(error) => return Err(error.with_kind(ErrorKind::OutcomeUnknown)),
            CommitOutcome::Lost => {
                tracing::debug!("another writer committed first");
                env.metrics.add("commit_conflicts_total", &[], 1);
                back_off(&env, races);
            }
        }
    }
    bail!(Conflict, "other writers committed first {MAX_RACES} times in a row; try again later")
}

/// Another writer's expiry can delete the files that a slow job is reading. If a file is missing
/// and the table has moved on, the job is run again, and should then read the newest version.
pub fn rerun_if_expired<T>(table: &dyn Writable, mut job: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..MAX_RERUNS {
        let before = table.last_seen();
        match job() {
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && !Arc::ptr_eq(&table.latest()?, &before) => {}
            result => return result,
        }
    }
    job()
}

/// Waits a random time that grows with the tries, so that writers who collided part ways.
pub fn back_off(env: &Env, tries: u32) {
    let longest_ms = MAX_PAUSE_MS.min(4 << tries.min(8));
    env.clock.sleep(Duration::from_millis(env.clock.random() % longest_ms));
}
