//! The model that every table format is reduced to, for reading and for writing.
//!
//! A [`Table`] is one version of a table's metadata, and has [`Snapshot`]s. A snapshot's rows are a
//! set of [`Slice`]s: each is one Parquet file, the positions of its dead rows, and the values that
//! its partition supplies. A format's crate only produces slices. Everything that reads rows does
//! so from slices, through [`scan`] and [`parquet_file`], and so works for every format.
//!
//! A table over time is a [`Writable`], whether or not it takes commits. The planner reads a
//! [`WriteBase`], writes data files, and describes the result as a [`Change`]. The format's
//! [`Transaction`] records that change. Its [`Upkeep`] does what changes no row but by a rollback.
//!
//! Iceberg's schema type, with its field ids, describes the columns of all three formats.

mod change;
mod column_change;
mod condition;
mod definition;
mod dialect;
pub mod field_ids;
mod groups;
mod newest;
mod note;
mod outbox_position;
pub mod parquet_file;
mod partition;
pub mod policy;
pub mod purge;
mod remembered;
mod rules;
pub mod scan;
pub mod series;
mod slice;
mod snapshot;
pub mod spark_schema;
pub mod tags;
mod time;
mod upkeep;
mod writable;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use iceberg::spec::SchemaRef;
use serde::Serialize;

use tarnfs_base::error::{Result, err};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::Location;

pub use change::{
    CHANGE_TYPE, Change, ColumnStatistics, UncommittedFiles, WrittenFile, float_signs,
};
pub use column_change::{ColumnChange, earlier_self, is_promotion, shell_word, type_text};
pub use condition::{ColumnBounds, ColumnTest, Comparison, Condition};
pub use definition::{
    ADOPTED, KEY, LOCK, ORDERING, Redefinition, TableDefinition, all_optional, key_ids,
    stored_sort_order,
};
pub use dialect::{DIALECT_KEYS, Dialect, FileFormat, TextDialect, TimePattern, Trailer};
pub use groups::{
    Compacted, CompactionPace, Destination, FileJob, GroupCompactor, GroupId, Grouping,
    RewriteInput, RoutedRows, WriteFiles,
};
pub use newest::{Newest, create_once};
pub use note::CommitNote;
pub use outbox_position::{ListedFile, OutboxPosition, SnapshotMark};
pub use partition::{Level, NULL_LEVEL, escape_level, level_value, parse_level};
pub use remembered::{REMEMBERED_DELETES, RememberedDeletes, RememberedFile};
pub use rules::{RowCheck, WRITE_MODE, WriteMode, WriteRules, compression};
pub use slice::{Contents, DeadRows, DerivedFile, ForeignFile, Slice, SliceFile};
pub use snapshot::{Counts, DropSource, Snapshot};
pub use time::{WriterZone, is_time, named_snapshot, snapshot_at};
pub use upkeep::{
    Adoption, AdoptionReport, Expired, ExpiryBacklog, LockKind, OwnFiles, Proceed, Relocation,
    RetentionOverrides, Upkeep,
};
pub use writable::{
    CommitOutcome, TableFile, Transaction, Writable, WriteBase, back_off, rerun_if_expired,
    retry_lost_races,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum TableFormat {
    Iceberg,
    Hudi,
    Delta,
}

/// The facts that `table.json` shows.
#[derive(Clone, Debug)]
pub struct Description {
    pub format: TableFormat,
    /// Iceberg's format version, Hudi's table version, or Delta's reader version.
    pub format_version: u32,
    pub location: Location,
    /// The newest schema.
    pub schema: SchemaRef,
    /// The key's column names; empty for a table that only appends.
    pub key: Vec<String>,
    pub ordering: Option<String>,
    /// Each field as `--partition-by` spells it: `dt`, `day(ts)`, `bucket(16,id)`.
    pub partitioning: Vec<String>,
    pub properties: BTreeMap<String, String>,
    /// Why the table cannot be written, and what to do about it.
    pub read_only: Option<String>,
}

impl Description {
    /// How long a superseded path keeps opening.
    pub fn grace(&self) -> Result<Duration> {
        let grace = Properties::new(&self.properties).duration("tarnfs.grace")?;
        Ok(grace.unwrap_or(Duration::from_hours(1)))
    }

    /// The zone of every time that is given without an offset.
    pub fn time_zone(&self) -> Result<chrono_tz::Tz> {
        Ok(Properties::new(&self.properties).time_zone()?.unwrap_or(chrono_tz::UTC))
    }
}

/// Which rows of a table to read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selection {
    /// The current snapshot, if there is one, under the newest schema.
    Current,
    /// The snapshot with this id, under its own schema.
    Snapshot(String),
    /// Hudi only: the newest base files without their logs.
    ReadOptimized,
}

/// What a view's name tells of where it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ViewOrigin {
    /// The slice's [`Slice::changed_by`].
    pub changed_by: u64,
    pub schema_id: i32,
}

pub type FormerContents<'a> = Box<dyn Iterator<Item = Result<Arc<Contents>>> + 'a>;

/// One version of a table's metadata. It never changes; [`Writable::latest`] gives the next.
pub trait Table: Send + Sync {
    fn description(&self) -> &Description;

    /// Every snapshot that can be read whole, oldest first, with strictly rising times.
    fn snapshots(&self) -> &[Snapshot];

    fn current(&self) -> Option<&Snapshot> {
        self.snapshots().last()
    }

    /// Each branch and tag, with its snapshot's id.
    fn refs(&self) -> Vec<(String, String)> {
        let main = self.current().map(|snapshot| ("main".to_owned(), snapshot.id.clone()));
        main.into_iter().chain(tags::of(&self.description().properties)).collect()
    }

    /// The snapshot that was current at a time, unless that is before retained history.
    fn as_of(&self, time_ms: i64) -> Option<&Snapshot> {
        self.snapshots().iter().rfind(|snapshot| snapshot.time_ms <= time_ms)
    }

    /// The zone in which the newest wall-clock times in the table's metadata are read, if it has
    /// any: Hudi's instants, or Delta's timestamp partition values.
    fn writer_zone(&self) -> Result<Option<WriterZone>> {
        Ok(None)
    }

    /// The time that a text stands for, if it is spelled as this format spells its commits' times.
    fn instant_ms(&self, _text: &str) -> Option<i64> {
        None
    }

    /// When the table last changed in any way, if it has.
    fn changed_ms(&self) -> Option<i64> {
        self.current().map(|snapshot| snapshot.time_ms)
    }

    /// The columns that tell one row from another: the key, and any within which it is unique.
    fn row_identity(&self) -> Vec<String> {
        self.description().key.clone()
    }

    /// The schemas under which columns may have had other names, as far as metadata still tells.
    fn former_schemas(&self) -> Result<Vec<SchemaRef>> {
        Ok(Vec::new())
    }

    /// The names of the columns that are left out of this table, if it is a part of a stored one.
    fn hidden_columns(&self) -> &[String] {
        &[]
    }

    /// The snapshots whose files are all still stored, which may take a listing to find out.
    fn readable_snapshots(&self) -> Result<Vec<&Snapshot>> {
        Ok(self.snapshots().iter().collect())
    }

    /// Whether a snapshot is known to have the same rows as its parent.
    fn keeps_rows(&self, snapshot: &Snapshot) -> bool {
        snapshot.keeps_rows()
    }

    /// Whether a write that completes late can still join a snapshot that is already listed.
    fn has_open_snapshots(&self) -> bool {
        false
    }

    /// A write under way that will change this snapshot's rows if it completes.
    fn awaits(&self, _: &Snapshot) -> Option<&str> {
        None
    }

    /// Lists slices from metadata alone. Repeated calls are cheap.
    fn contents(&self, selection: &Selection) -> Result<Arc<Contents>>;

    /// At least those slices of [`Table::contents`] that lie beneath a top-level partition
    /// directory, such as `dt=2025-01-15`. A format may find them without listing the others.
    fn contents_beneath(&self, selection: &Selection, _directory: &str) -> Result<Arc<Contents>> {
        self.contents(selection)
    }

    /// What `current/` has shown since a time, likeliest first, to find a superseded path in.
    /// With an origin a view is sought, and without one a partition directory.
    fn former(&self, since_ms: i64, _origin: Option<ViewOrigin>) -> FormerContents<'_> {
        let pairs = self.snapshots().windows(2).rev();
        let recent = pairs.take_while(move |pair| pair[1].time_ms >= since_ms);
        Box::new(recent.map(|pair| self.contents(&Selection::Snapshot(pair[0].id.clone()))))
    }

    /// Finds a snapshot by its directory's name, its id, or a ref's name.
    fn find(&self, name: &str) -> Option<&Snapshot> {
        let by_id = |id: &str| self.snapshots().iter().rfind(|snapshot| snapshot.id == id);
        let by_directory = || by_id(name.split_once("Z-")?.1).filter(|found| found.name() == name);
        let by_ref = || by_id(&self.refs().into_iter().find(|(named, _)| named == name)?.1);
        by_id(name).or_else(by_directory).or_else(by_ref)
    }

    /// [`Table::find`], failing with `NotFound`.
    fn require(&self, name: &str) -> Result<&Snapshot> {
        self.find(name)
            .ok_or_else(|| err!(NotFound, "there is no snapshot {name:?}; it may have expired"))
    }
}
