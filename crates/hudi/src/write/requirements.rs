//! Whether tarnfs can write a table correctly, and what it needs to do so.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use iceberg::spec::Schema;
use roaring::RoaringTreemap;

use tarnfs_base::error::{ErrorKind, Result, bail, err};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::RowFilter;
use tarnfs_table::{ADOPTED, TableFile};

use super::LiveGroup;
use super::columns::StoredColumns;
use super::keys::{BUCKET_DIGITS, BUCKETS, INDEX, KeyGenerator};
use super::locks::SharedLock;
use crate::HudiTable;
use crate::config::{Config, KEY_SCOPE, METADATA_PARTITIONS};
use crate::read::merge::MergeRules;
use crate::schema::{CARRIED_COLUMNS, RECORD_KEY, with_meta_columns};

memo_key!(SpellingKey(&'a Location, String) => ());

/// How many of a file's rows show how its writer spelled keys.
const SAMPLE_ROWS: u64 = 64;

/// Each property that, with this value, asks of a writer what tarnfs does not do.
const REFUSED: [(&str, &str, &str); 8] = [
    ("hoodie.table.cdc.enabled", "true", "it keeps change data"),
    ("hoodie.populate.meta.fields", "false", "its rows have no meta columns"),
    ("hoodie.allow.operation.metadata.field", "true", "it is in Flink's changelog mode"),
    (
        "hoodie.datasource.write.drop.partition.columns",
        "true",
        "its files leave out the partition columns",
    ),
    (
        "hoodie.datasource.write.slash.separated.date.partitioning",
        "true",
        "its paths split dates at their dashes",
    ),
    (
        "hoodie.table.multiple.base.file.formats.enable",
        "true",
        "it has base files of several formats",
    ),
    (
        "hoodie.index.bucket.engine",
        "CONSISTENT_HASHING",
        "its buckets are resized by consistent hashing",
    ),
    (
        "hoodie.write.concurrency.mode",
        "NON_BLOCKING_CONCURRENCY_CONTROL",
        "its writers do not check for conflicts",
    ),
];

pub struct WriterSetup {
    pub columns: Arc<StoredColumns>,
    pub keys: Arc<KeyGenerator>,
    pub lock: SharedLock,
    /// Whether a row can be updated by a log. Otherwise its base file is written again.
    pub may_log: bool,
}

impl HudiTable {
    /// `ReadOnly` says why the table cannot be written.
    pub(crate) fn writer(&self) -> Result<&Arc<WriterSetup>> {
        self.writer.as_ref().map_err(|reason| err!(ReadOnly, "the table is read-only: {reason}"))
    }

    pub(crate) fn writer_setup(&self) -> Result<Arc<WriterSetup>> {
        if self.last_decision.number == 0 || self.config.flag(ADOPTED) != Some(true) {
            bail!(
                ReadOnly,
                "another engine made it; `tarnfs adopt TABLE --lock KIND` lets tarnfs write it"
            );
        }
        check_indexes(&self.config)?;
        self.setup_under(&self.config).map(Arc::new)
    }

    /// What a writer would need if the table had these properties.
    pub(crate) fn setup_under(&self, config: &Config) -> Result<WriterSetup> {
        let with_remedy = |error: tarnfs_base::error::Error| match error.kind() {
            ErrorKind::Unsupported => {
                err!(ReadOnly, "{error}; `tarnfs create --from` makes a copy that tarnfs can write")
            }
            _ => error,
        };
        self.checked_setup(config).map_err(with_remedy)
    }

    fn checked_setup(&self, config: &Config) -> Result<WriterSetup> {
        if let Some((name, _, reason)) = REFUSED.iter().find(|(name, value, _)| {
            config.get(name).is_some_and(|it| it.eq_ignore_ascii_case(value))
        }) {
            bail!(Unsupported, "{reason} ({name})");
        }
        if self.commits.last().is_some_and(|commit| commit.schema_version().is_some()) {
            bail!(Unsupported, "it keeps a history of schemas (hoodie.schema.on.read.enable)");
        }
        if self.description.ordering.as_ref().is_some_and(|names| names.contains([',', '.'])) {
            bail!(
                Unsupported,
                "its rows are ordered by several columns, or by one inside a struct"
            );
        }
        if config.get(KEY_SCOPE).is_some_and(|scope| !["table", "partition"].contains(&scope)) {
            bail!(Invalid, "{KEY_SCOPE} is table or partition");
        }
        let avro = self.schema_commit(&self.newest()).and_then(|(_, commit)| commit.schema());
        let avro = avro
            .or(config.get("hoodie.table.create.schema"))
            .ok_or_else(|| err!(ReadOnly, "it has no columns until its first commit"))?;
        let columns = StoredColumns::new(avro, &self.description.schema)?;
        let (keys, lock) = (
            KeyGenerator::new(config, &columns, self.instant_zone())?,
            SharedLock::of(config, self.root())?,
        );
        let is_bucket = |id: &str| {
            id.starts_with("00000")
                && id.bytes().take(BUCKET_DIGITS).all(|byte| byte.is_ascii_digit())
        };
        if !keys.has_buckets()
            && !self.groups.is_empty()
            && self.groups.iter().all(|group| is_bucket(&group.id.id))
        {
            bail!(
                Invalid,
                "its files are in buckets, so adopt it with --set {INDEX}=BUCKET --set {BUCKETS}=N, as the other writers have it"
            );
        }
        // On HDFS, Hudi before 1.0 adds its blocks to the last log, even one that is then rolled back.
        let may_be_appended_to = self.root().scheme() == "hdfs"
            && lock != SharedLock::None
            && !config.has_completion_times();
        let may_log = MergeRules::new(config)?.keeps_records_whole()
            && config.is_merge_on_read()
            && !may_be_appended_to;
        Ok(WriterSetup { columns: Arc::new(columns), keys: Arc::new(keys), lock, may_log })
    }

    /// Checks that a group's first rows have the key, the partition and the bucket that tarnfs would
    /// give them. The table records its key generator only in part, and may have had several.
    pub(crate) fn check_spelling(&self, keys: &KeyGenerator, group: &LiveGroup) -> Result<()> {
        let Some(file) = group.files.iter().find(|file| file.rows() > 0) else { return Ok(()) };

        let check = || {
            let names = [keys.key_columns(), keys.partition_columns()].concat();
            let fields = self
                .description
                .schema
                .as_struct()
                .fields()
                .iter()
                .filter(|field| names.contains(&field.name));
            let schema = with_meta_columns(
                &Schema::builder().with_fields(fields.cloned()).build()?,
                CARRIED_COLUMNS,
            )?;
            let (slice, sample): (_, RoaringTreemap) = (file.slice(), (0..SAMPLE_ROWS).collect());
            let mut rows = slice.open(&self.env)?.batches(
                &schema,
                &slice.mapping,
                &[],
                RowFilter::Only(&sample),
                None,
            )?;
            rows.try_for_each(|rows| compare_spelling(keys, group, &rows?)).map(|()| ((), 0))
        };
        self.env.memory.memo(&SpellingKey(file.location(), format!("{keys:?}")), check).map(drop)
    }
}

fn compare_spelling(keys: &KeyGenerator, group: &LiveGroup, rows: &RecordBatch) -> Result<()> {
    let differs = |what: &str, stored: &str, ours: &str| {
        bail!(
            ReadOnly,
            "a row of {}/{} has the {what} {stored:?}, where tarnfs would give it {ours:?}; \
             adopt the table with the key generator's and the index's settings that its other writers have",
            group.id.partition,
            group.id.id
        )
    };
    let stored = rows.column_by_name(RECORD_KEY).map(|column| column.as_string::<i32>());
    if let Some((stored, ours)) = stored
        .zip(keys.record_keys(rows)?.as_ref())
        .and_then(|(stored, ours)| stored.iter().zip(ours).find(|(a, b)| a != b))
    {
        return differs("key", stored.unwrap_or_default(), ours.unwrap_or_default());
    }
    if let Some(ours) =
        keys.partitions(rows)?.iter().flatten().find(|path| **path != *group.id.partition)
    {
        return differs("partition", &group.id.partition, ours);
    }
    let buckets =
        keys.buckets(rows)?.into_iter().flatten().map(|bucket| format!("{bucket:0BUCKET_DIGITS$}"));
    match buckets.into_iter().find(|bucket| !group.id.id.starts_with(bucket)) {
        Some(ours) => {
            differs("bucket", group.id.id.get(..BUCKET_DIGITS).unwrap_or_default(), &ours)
        }
        None => Ok(()),
    }
}

/// The metadata table's indexes, whole or being built. tarnfs keeps only its list of files up to date.
pub fn other_indexes(config: &Config) -> Vec<String> {
    let mut names = config.list(METADATA_PARTITIONS);
    names.retain(|name| name != "files");
    names.extend(config.list(&format!("{METADATA_PARTITIONS}.inflight")));
    names
}

pub fn check_indexes(config: &Config) -> Result<()> {
    match other_indexes(config).join(", ").as_str() {
        "" => Ok(()),
        names => bail!(
            ReadOnly,
            "its metadata table has indexes that tarnfs would leave stale ({names}); `tarnfs adopt TABLE --drop-indexes` removes them"
        ),
    }
}
