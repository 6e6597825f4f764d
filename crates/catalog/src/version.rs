//! One of an Iceberg table's metadata files: reading it, and making the next.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::sync::Arc;

use iceberg::spec::{
    FormatVersion, MAIN_BRANCH, Operation, Snapshot, SnapshotReference, SnapshotRetention, Summary,
    TableMetadata, TableMetadataBuilder,
};
use iceberg::{TableCreation, TableUpdate};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Error, ErrorKind, Result, bail, contain_panic, err};
use tarnfs_base::store::{FileStamp, Location, ReadRange, single_slashes};

use crate::encode::EncodedSnapshots;
use crate::repair;

/// Ten thousand snapshots take about 10 MiB, and parsing needs several times a file's size.
pub(crate) const MAX_BYTES: u64 = 128 << 20;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

const DELETE_OLD: &str = "write.metadata.delete-after-commit.enabled";
pub(crate) const KEEP_OLD: &str = "write.metadata.previous-versions-max";
/// The number of the last version that tarnfs committed by path. It changes with every commit.
pub(crate) const COMMITTED_VERSION: &str = "tarnfs.committed-version";

#[derive(Clone)]
pub struct MetadataVersion {
    pub location: Location,
    pub metadata: Arc<TableMetadata>,
    /// Branches and tags, which [`TableMetadata`] cannot list.
    pub refs: Arc<BTreeMap<String, SnapshotReference>>,
    /// As the file states it.
    pub format_version: FormatVersion,
    /// The file could be read only by changing what it says, so it must not be written back.
    pub altered: bool,
    /// Tells its file from a later one of the same name.
    pub(crate) stamp: Option<FileStamp>,
    /// Shared with the versions that follow from this one.
    pub(crate) encoded: Arc<EncodedSnapshots>,
}

impl MetadataVersion {
    pub fn read(env: &Env, location: &Location) -> Result<Self> {
        let (bytes, object) = env.store.read(location, ReadRange::Tail(MAX_BYTES))?;
        Ok(Self { stamp: Some(object.stamp()), ..Self::parse(location.clone(), &bytes)? })
    }

    /// Takes JSON, gzipped or not.
    pub fn parse(location: Location, bytes: &[u8]) -> Result<Self> {
        Self::decode(location.clone(), bytes).context(location)
    }

    fn decode(location: Location, bytes: &[u8]) -> Result<Self> {
        contain_panic(|| {
            let mut inflated = Vec::new();
            if bytes.starts_with(GZIP_MAGIC) {
                let read = flate2::bufread::MultiGzDecoder::new(bytes)
                    .take(MAX_BYTES)
                    .read_to_end(&mut inflated);
                read.map_err(|cause| Error::new(ErrorKind::Corrupt, cause))?;
            }
            let json = if inflated.is_empty() { bytes } else { &inflated };
            if json.len() as u64 >= MAX_BYTES {
                bail!(Limit, "is over {} MiB; expire some snapshots", MAX_BYTES >> 20);
            }
            Self::parse_json(location, json)
        })
    }

    fn parse_json(location: Location, json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Hidden {
            refs: Option<BTreeMap<String, SnapshotReference>>,
        }
        let strict =
            serde_json::from_slice::<TableMetadata>(json).ok().filter(logs_current_snapshot);
        let (metadata, format_version, altered) = match strict {
            Some(metadata) => {
                let format_version = metadata.format_version();
                (metadata, format_version, false)
            }
            None => repair::parse(json)?,
        };
        // New files get single slashes, so they must be recorded with single slashes.
        if let Some((scheme, rest)) = metadata.location().split_once("://")
            && rest.contains("//")
        {
            let mut members: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(json)?;
            let single = to_raw_value(&format!("{scheme}://{}", single_slashes(rest)))?;
            members.insert("location".to_owned(), single);
            return Self::parse_json(location, &serde_json::to_vec(&members)?);
        }
        let mut refs = serde_json::from_slice::<Hidden>(json)?.refs.unwrap_or_default();
        tidy_refs(&mut refs, &metadata);
        let (metadata, refs) = (Arc::new(metadata), Arc::new(refs));
        Ok(Self {
            location,
            metadata,
            refs,
            format_version,
            altered,
            stamp: None,
            encoded: Arc::default(),
        })
    }

    /// A new table's first version, to be stored at `location`.
    pub fn create(env: &Env, mut table: TableCreation, location: Location) -> Result<Self> {
        // Each version repeats every snapshot, so keeping them all grows with the square of history.
        for (key, value) in [(DELETE_OLD, "true"), (KEEP_OLD, "20")] {
            table.properties.entry(key.to_owned()).or_insert_with(|| value.to_owned());
        }
        let format_version = table.format_version;
        let built = TableMetadataBuilder::from_table_creation(table).and_then(|builder| {
            let builder = builder.assign_uuid(env.clock.uuid());
            set_time(builder, env.clock.now_ms(), 0, 0)?.build()
        });
        let metadata = Arc::new(built.map_err(invalid)?.metadata);
        let first = Self {
            location,
            metadata,
            refs: Arc::default(),
            format_version,
            altered: false,
            encoded: Arc::default(),
            stamp: None,
        };
        first.check_readable().map(|()| first)
    }

    /// Refuses updates after which the table would not open. Those that only add or remove
    /// snapshots, refs and properties cannot have that effect, and are not tried.
    pub fn check_updates(&self, env: &Env, updates: &[TableUpdate]) -> Result<()> {
        let redefines = |update: &TableUpdate| {
            matches!(
                update,
                TableUpdate::AddSchema { .. }
                    | TableUpdate::SetCurrentSchema { .. }
                    | TableUpdate::AddSpec { .. }
                    | TableUpdate::AddSortOrder { .. }
                    | TableUpdate::UpgradeFormatVersion { .. }
            )
        };
        if !updates.iter().any(redefines) {
            return Ok(());
        }
        self.apply(env, updates.to_vec(), self.location.clone())?.check_readable()
    }

    fn check_readable(&self) -> Result<()> {
        let bytes = self.encode()?;
        let read = Self::decode(self.location.clone(), &bytes);
        read.map(drop).map_err(|cause| {
            err!(Invalid, "the table could not be opened after this change: its metadata {cause}")
        })
    }

    /// The table's properties, less the one in which tarnfs counts its commits.
    pub fn settings(&self) -> BTreeMap<String, String> {
        let all = self.metadata.properties().clone().into_iter();
        all.filter(|(key, _)| key != COMMITTED_VERSION).collect()
    }

    /// The version after this one, to be stored at `location`.
    pub fn apply(&self, env: &Env, updates: Vec<TableUpdate>, location: Location) -> Result<Self> {
        let mut refs = BTreeMap::clone(&self.refs);
        let mut builder =
            TableMetadata::clone(&self.metadata).into_builder(Some(self.recorded_location()));
        if added_snapshot(&updates).is_none() {
            let (sequence, row_id) =
                (self.metadata.last_sequence_number(), self.metadata.next_row_id());
            builder = set_time(builder, self.next_time_ms(env), sequence, row_id)?;
        }
        for update in updates {
            match &update {
                TableUpdate::SetSnapshotRef { ref_name, reference } => {
                    refs.insert(ref_name.clone(), reference.clone());
                }
                TableUpdate::RemoveSnapshotRef { ref_name } => _ = refs.remove(ref_name),
                _ => {}
            }
            builder = update.apply(builder).map_err(invalid)?;
        }
        let metadata = builder.build().map_err(invalid)?.metadata;
        tidy_refs(&mut refs, &metadata);
        let format_version = metadata.format_version();
        let (metadata, refs) = (Arc::new(metadata), Arc::new(refs));
        Ok(Self {
            location,
            metadata,
            refs,
            format_version,
            altered: self.altered,
            stamp: None,
            encoded: self.encoded.clone(),
        })
    }

    /// The time for the next commit: now, unless that would not be later than the last one.
    pub fn next_time_ms(&self, env: &Env) -> i64 {
        let current = self.metadata.current_snapshot().map(|snapshot| snapshot.timestamp_ms());
        let last = self.metadata.last_updated_ms().max(current.unwrap_or(0));
        env.clock.now_ms().max(last.saturating_add(1))
    }

    /// This file's location, spelled as the table spells its own.
    fn recorded_location(&self) -> String {
        let root = Location::parse(self.metadata.location()).ok();
        match root.as_ref().and_then(|root| self.location.relative_to(root)) {
            Some(rest) => format!("{}/{rest}", self.metadata.location()),
            None => self.location.to_string(),
        }
    }

    /// Whether the table asks for metadata files to be deleted as they leave its log.
    pub(crate) fn deletes_old(&self) -> bool {
        let flag = self.metadata.properties().get(DELETE_OLD);
        flag.is_some_and(|flag| flag.eq_ignore_ascii_case("true"))
    }
}

/// Whether tarnfs made a snapshot. It adds a key of its own to every summary.
pub fn is_tarnfs_snapshot(snapshot: &Snapshot) -> bool {
    snapshot.summary().additional_properties.keys().any(|key| key.starts_with("tarnfs."))
}

pub(crate) fn added_snapshot(updates: &[TableUpdate]) -> Option<&Snapshot> {
    updates.iter().find_map(|update| match update {
        TableUpdate::AddSnapshot { snapshot } => Some(snapshot),
        _ => None,
    })
}

fn logs_current_snapshot(metadata: &TableMetadata) -> bool {
    let logged = metadata.history().last().map(|logged| logged.snapshot_id);
    metadata.current_snapshot_id().is_none_or(|current| logged == Some(current))
}

fn tidy_refs(refs: &mut BTreeMap<String, SnapshotReference>, metadata: &TableMetadata) {
    refs.retain(|_, target| metadata.snapshot_by_id(target.snapshot_id).is_some());
    if let Some(current) = metadata.current_snapshot_id() {
        let main = SnapshotReference::new(current, SnapshotRetention::branch(None, None, None));
        refs.entry(MAIN_BRANCH.to_owned()).or_insert(main).snapshot_id = current;
    }
}

/// The builder reads the system's clock unless it has a new snapshot's time, and then refuses a
/// table whose last writer's clock ran ahead. So it gets a snapshot, which is taken away again.
fn set_time(
    builder: TableMetadataBuilder,
    time_ms: i64,
    last_sequence_number: i64,
    next_row_id: u64,
) -> iceberg::Result<TableMetadataBuilder> {
    let snapshot = Snapshot::builder()
        .with_snapshot_id(i64::MIN)
        .with_sequence_number(last_sequence_number)
        .with_timestamp_ms(time_ms)
        .with_manifest_list("")
        .with_summary(Summary {
            operation: Operation::Append,
            additional_properties: HashMap::new(),
        })
        .with_row_range(next_row_id, 0);
    Ok(builder.add_snapshot(snapshot.build())?.remove_snapshots(&[i64::MIN]))
}

fn invalid(error: iceberg::Error) -> Error {
    Error::new(ErrorKind::Invalid, error.message())
}
