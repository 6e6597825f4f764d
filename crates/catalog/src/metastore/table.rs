//! An Iceberg table in a metastore, whose `metadata_location` parameter names the current file.
//!
//! A commit writes the next metadata file, takes the table's lock, checks that the parameter has
//! not moved, and changes it.

use std::sync::Arc;
use std::time::Duration;

use iceberg::{TableCreation, TableUpdate};

use tarnfs_base::error::{ErrorKind, Result, bail, err};
use tarnfs_base::memory::waiting_on_store;
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::arrow_schema;

use super::lock::TableLock;
use super::{HiveColumn, MetastoreClient, StorageClasses, TableRecord, is_latin1};
use crate::connect::AllowedRoots;
use crate::metadata_name::catalog_number;
use crate::{MetadataPointer, MetadataVersion};

const METADATA_LOCATION: &str = "metadata_location";
/// The parameter of a table whose metastore fails when asked to check the expected location.
const UNCHECKED: &str = "tarnfs.metastore-cannot-compare";
/// The width of `COLUMNS_V2.COMMENT` in Hive's schema.
const MAX_COMMENT_CHARS: usize = 256;
/// How long a change that got no reply is waited for.
const LATE_CHANGE_SECONDS: u32 = 30;

/// The classes that Iceberg's own catalog registers. They are abstract, so a Hive without Iceberg's
/// storage handler fails on the table, and does not read its files as plain ones.
const UNREADABLE: StorageClasses = StorageClasses {
    input: "org.apache.hadoop.mapred.FileInputFormat",
    output: "org.apache.hadoop.mapred.FileOutputFormat",
    serde: "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe",
};

pub struct MetastoreTable {
    pub client: Arc<MetastoreClient>,
    pub roots: AllowedRoots,
    pub database: String,
    pub name: String,
}

impl MetastoreTable {
    pub fn create(&self, creation: TableCreation) -> Result<()> {
        if self.client.table(&self.database, &self.name)?.is_some() {
            bail!(AlreadyExists, "{}.{} already exists", self.database, self.name);
        }
        let folder = format!("{}/metadata", creation.location.as_deref().unwrap_or_default());
        let file = self.metadata_file(&folder, 0);
        let version = MetadataVersion::create(&self.roots.env, creation, self.roots.admit(&file)?)?;
        let record =
            TableRecord::external(&self.database, &self.name, self.client.user(), &UNREADABLE)
                .with_parameter("table_type", Some("ICEBERG"));
        version.publish(&self.roots.env, || {
            self.client.create_table(&describe(record, &version, &file)?)
        })
    }

    /// The table's record, and the metadata file that it names, as it spells it.
    fn current(&self) -> Result<(TableRecord, String)> {
        let record = self.client.table(&self.database, &self.name)?;
        let current = record
            .and_then(|record| record.parameter(METADATA_LOCATION).map(|file| (record, file)));
        current.ok_or_else(|| {
            err!(NotFound, "the metastore has no Iceberg table {}.{}", self.database, self.name)
        })
    }

    fn metadata_file(&self, folder: &str, number: u64) -> String {
        format!(
            "{}/{number:05}-{}.metadata.json",
            folder.trim_end_matches('/'),
            self.roots.env.clock.uuid()
        )
    }

    fn repoint(&self, base: &MetadataVersion, next: &MetadataVersion, file: &str) -> Result<()> {
        let take = || {
            TableLock::take(self.client.clone(), &self.roots.env.clock, &self.database, &self.name)
        };
        let lock = waiting_on_store(take)?;
        let altered = match self.alter(&lock, base, next, file, false) {
            // Hive 4.0 compares in SQL, which fails where its schema makes the column a CLOB. The
            // change was rolled back. Since the failure takes it 20 s, the record remembers it.
            Err(error) if error.to_string().contains(r#"update "TABLE_PARAMS" set"#) => {
                self.alter(&lock, base, next, file, true)
            }
            altered => altered,
        };
        if altered.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutcomeUnknown) {
            // The change may still be running, and only the lock keeps it from undoing a later one.
            for _ in 0..LATE_CHANGE_SECONDS {
                if self.current().is_ok_and(|(_, now)| now == file) {
                    return Ok(());
                }
                if lock.renew().is_err() {
                    break;
                }
                self.roots.env.clock.sleep(Duration::from_secs(1));
            }
        }
        altered
    }

    /// Has the record name `file`, if it still names `base`.
    fn alter(
        &self,
        lock: &TableLock,
        base: &MetadataVersion,
        next: &MetadataVersion,
        file: &str,
        cannot_compare: bool,
    ) -> Result<()> {
        let (record, previous) = self.current()?;
        if Location::parse(&previous)? != base.location {
            bail!(Conflict, "another writer committed first");
        }
        let mut record = describe(record, next, file)?
            .with_parameter("previous_metadata_location", Some(&previous));
        if cannot_compare {
            record = record.with_parameter(UNCHECKED, Some("true"));
        }
        // Newer metastores check these themselves, which also guards against writers that
        // have turned locks off.
        let expected = [
            ("expected_parameter_key", METADATA_LOCATION),
            ("expected_parameter_value", &previous),
        ];
        let options = if record.parameter(UNCHECKED).is_some() { &[][..] } else { &expected };
        lock.renew()?;
        self.client.alter_table(&record, options).map_err(|error| match error.kind() {
            _ if error.to_string().contains("The table has been modified") => {
                error.with_kind(ErrorKind::Conflict)
            }
            // The drop is not at fault.
            ErrorKind::Invalid => error.with_kind(ErrorKind::Io),
            _ => error,
        })
    }
}

impl MetadataPointer for MetastoreTable {
    fn root(&self, version: &MetadataVersion) -> Result<Location> {
        self.roots.admit(version.metadata.location())
    }

    fn load(&self, known: Option<&MetadataVersion>) -> Result<MetadataVersion> {
        let location = self.roots.admit(&self.current()?.1)?;
        match known.filter(|known| known.location == location) {
            Some(known) => Ok(known.clone()),
            None => MetadataVersion::read(&self.roots.env, &location),
        }
    }

    fn swap(&self, base: &MetadataVersion, updates: Vec<TableUpdate>) -> Result<MetadataVersion> {
        let number =
            catalog_number(base.location.name()).map_or(0, |number| number.saturating_add(1));
        let file = self.metadata_file(&base.metadata.metadata_location()?, number);
        let next = base.apply(&self.roots.env, updates, self.roots.admit(&file)?)?;
        next.publish(&self.roots.env, || self.repoint(base, &next, &file))?;
        self.root(&next).iter().for_each(|root| next.delete_unlogged(&self.roots.env, base, root));
        Ok(next)
    }

    fn read_only(&self, _: &MetadataVersion) -> Option<String> {
        None
    }
}

/// Makes a record name a version, and show its columns and current snapshot to those who browse
/// the metastore.
fn describe(record: TableRecord, version: &MetadataVersion, file: &str) -> Result<TableRecord> {
    let metadata = &version.metadata;
    let schema = arrow_schema(metadata.current_schema())?;
    let docs = metadata.current_schema().as_struct().fields().iter().map(|field| field.doc.clone());
    // A comment that the metastore's database cannot hold would fail the commit.
    let fits = |doc: &String| is_latin1(doc) && doc.chars().count() <= MAX_COMMENT_CHARS;
    let columns = schema.fields().iter().zip(docs);
    let columns = columns
        .map(|(field, doc)| HiveColumn { comment: doc.filter(fits), ..HiveColumn::new(field) });
    let mut columns: Vec<_> = columns.collect();
    HiveColumn::keep_comments(&mut columns, &record.columns());
    // By default a metastore compares columns by position, and refuses a change that is not a
    // widening, as dropping one is. Engines read the metadata file, so the old columns then stay.
    let only_grows =
        columns.iter().zip(record.columns()).all(|(new, old)| new.hive_type == old.hive_type);
    let columns = if only_grows { columns } else { record.columns() };
    let snapshot = metadata.current_snapshot();
    let total = |key| snapshot.and_then(|it| it.summary().additional_properties.get(key).cloned());
    let parameters = [
        (METADATA_LOCATION, Some(file.to_owned())),
        ("uuid", Some(metadata.uuid().to_string())),
        ("snapshot-count", Some(metadata.snapshots().len().to_string())),
        ("current-snapshot-id", snapshot.map(|it| it.snapshot_id().to_string())),
        ("current-snapshot-timestamp-ms", snapshot.map(|it| it.timestamp_ms().to_string())),
        ("numFiles", total("total-data-files")),
        ("numRows", total("total-records")),
        ("totalSize", total("total-files-size")),
        // Iceberg's Java catalog copies these here, and they would now be stale.
        ("current-snapshot-summary", None),
        ("current-schema", None),
    ];
    let record =
        record.without_statistics().unwrap_or(record).with_files(metadata.location(), &columns);
    Ok(parameters
        .into_iter()
        .fold(record, |record, (key, value)| record.with_parameter(key, value.as_deref())))
}
