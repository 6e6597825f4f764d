//! Where new files go: beneath the table, at `write.data.path`, or in cold storage.
//!
//! A directory outside the table may be shared with other tables, and with copies of this one. So
//! whatever tarnfs stores there has the table's **mark** in its path: the table's UUID, and then a
//! hash of its location. A table may read a file with a mark of its UUID in any kind of object
//! store. It deletes one only if the hash is its own too, which it is not in a relocated copy.

use std::sync::Arc;

use chrono::{DateTime, Months, NaiveDate};
use iceberg::spec::{
    Literal, PartitionField, PartitionSpec, PrimitiveLiteral, PrimitiveType, Struct, Transform,
};
use xxhash_rust::xxh3::xxh3_64;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::{Location, ObjectInfo};
use tarnfs_table::policy::{self, TIER_AFTER, TIER_LOCATION, TierPolicy};

use crate::{IcebergTable, LiveFile};

pub const DATA_PATH: &str = "write.data.path";
/// How dates are spelled in the text columns that tables from Hive are partitioned by.
const TEXT_DATES: [&str; 3] = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d"];
/// The hexadecimal digits of a UUID, and of a 32-bit hash.
const MARK_LENGTH: usize = 40;
const HOUR_MS: i64 = 3_600_000;
const DAY_MS: i64 = 24 * HOUR_MS;

impl IcebergTable {
    fn mark(&self) -> String {
        let place = xxh3_64(self.metadata().location().as_bytes()) as u32;
        format!("{}{place:08x}", self.metadata().uuid().simple())
    }

    /// Whether tarnfs stored a file for this table, at the location that the table has now.
    pub(crate) fn is_marked(&self, file: &Location) -> bool {
        file.as_str().contains(&self.mark())
    }

    /// Whether a path within the table's directory has the mark of a table with another UUID, which
    /// keeps its new or its cold files there.
    pub(crate) fn is_marked_by_another(&self, path: &str) -> bool {
        let uuid = self.metadata().uuid().simple().to_string();
        let is_anothers = |word: &str| {
            word.len() == MARK_LENGTH
                && word.bytes().all(|it| it.is_ascii_hexdigit())
                && !word.starts_with(&uuid)
        };
        // A partition's value may look like a mark, as a SHA-1 does.
        let levels = path.split('/').filter(|level| !level.contains('='));
        levels.flat_map(|level| level.split('-')).any(is_anothers)
    }

    pub(crate) fn check_named(&self, file: &Location) -> Result<()> {
        self.env.check_named(file, &self.root).or_else(|refusal| {
            let uuid = self.metadata().uuid().simple().to_string();
            let hash = file.as_str().split_once(&uuid).and_then(|(_, rest)| rest.get(..8));
            let has_a_mark = hash.is_some_and(|hash| hash.bytes().all(|it| it.is_ascii_hexdigit()));
            // An HDFS URL can name any host, and that host would be sent the user's Kerberos ticket.
            if has_a_mark && !file.has_directories() { Ok(()) } else { Err(refusal) }
        })
    }

    /// The directory that a property names. In a copied table it may lead into the copy.
    fn directory_in(&self, key: &str) -> Result<Option<Location>> {
        let properties = &self.description.properties;
        policy::directory(&Properties::new(properties), key)?;
        properties.get(key).map(|text| self.locate(text.trim())).transpose()
    }

    /// Spells an outside file as its directory's property does. To other engines, `s3a://` and
    /// `s3://` stand for different clients.
    pub(super) fn recorded_outside(&self, file: &Location) -> String {
        let spelled = |key: &str| {
            let text = self.description.properties.get(key)?.trim();
            let rest = file.relative_to(&Location::parse(text).ok()?)?;
            Some(format!("{}/{rest}", text.trim_end_matches('/')))
        };
        spelled(TIER_LOCATION).or_else(|| spelled(DATA_PATH)).unwrap_or_else(|| file.to_string())
    }

    pub(crate) fn new_file_name(&self) -> String {
        format!("{}.parquet", self.env.clock.uuid().simple())
    }

    /// Where a new data or delete file goes, beneath some directory levels.
    pub(crate) fn hot_location(&self, levels: &str, name: &str) -> Result<Location> {
        let Some(directory) = self.directory_in(DATA_PATH)? else {
            return Ok(self.root.join("data").join(levels).join(name));
        };
        self.admitted(directory.join(levels).join(&format!("{}-{name}", self.mark())), DATA_PATH)
    }

    /// Refuses to write a file that could not be read back. Links on its way are followed now.
    fn admitted(&self, file: Location, key: &str) -> Result<Location> {
        self.check_named(&Location::given(file.as_str())?).context(key).map(|()| file)
    }

    /// The table's own directory in cold storage.
    fn cold_directory(&self) -> Result<Option<Location>> {
        let own = format!("{}-{}", self.root.name(), self.mark());
        Ok(self.directory_in(TIER_LOCATION)?.map(|shared| shared.join(&own)))
    }

    /// That directory, and the time by which a partition must have ended to belong there.
    fn cold_tier(&self) -> Result<Option<(Location, i64)>> {
        let policy = TierPolicy::read(&self.description.properties)?;
        Ok(self.cold_directory()?.zip(policy.map(|policy| self.env.clock.ago_ms(policy.after))))
    }

    /// Where a rewritten file of a partition goes, if that is in cold storage.
    pub(crate) fn cold_location(&self, partition: &Struct) -> Result<Option<Location>> {
        let spec = self.metadata().default_partition_spec();
        let tier = self.cold_tier()?.filter(|(_, by_ms)| self.has_ended(spec, partition, *by_ms));
        let place = |(directory, _): (Location, i64)| {
            let levels = self.partition_path(spec, partition);
            self.admitted(directory.join(&levels).join(&self.new_file_name()), TIER_LOCATION)
        };
        tier.map(place).transpose()
    }

    /// The live files of old partitions that are not in the table's cold directory.
    pub(crate) fn misplaced_files(&self) -> Result<Vec<Arc<LiveFile>>> {
        let Some((directory, by_ms)) = self.cold_tier()? else {
            bail!(
                Invalid,
                "the table has no cold storage; give it some with `tarnfs alter TABLE set \
                 {TIER_LOCATION}=s3://BUCKET/DIRECTORY {TIER_AFTER}=90d`"
            );
        };
        if !self.metadata().default_partition_spec().fields().iter().any(|it| self.may_be_date(it))
        {
            bail!(
                Invalid,
                "only date partitions are tiered, and the table has none; `tarnfs alter TABLE \
                 partition-by 'day(COLUMN)'` and `tarnfs compact` make them"
            );
        }
        self.admitted(directory.clone(), TIER_LOCATION)?;
        let mut misplaced = Vec::new();
        for file in &self.files(None)?.data {
            let entry = &file.entry;
            let is_old = self.has_ended(self.spec(entry.spec_id)?, &entry.partition, by_ms);
            let is_cold = entry.location.relative_to(&directory).is_some();
            misplaced.extend((is_old && !is_cold).then(|| file.clone()));
        }
        Ok(misplaced)
    }

    /// The table's files in the directories outside it that its properties now name.
    pub(crate) fn marked_files_outside(&self) -> Result<Vec<ObjectInfo>> {
        let mut files = Vec::new();
        for directory in [self.cold_directory()?, self.directory_in(DATA_PATH)?].iter().flatten() {
            // Only a directory that tarnfs could have written to is listed.
            let is_admitted = self.admitted(directory.join(&self.mark()), "").is_ok();
            if is_admitted && directory.relative_to(&self.root).is_none() {
                files.extend(self.env.store.walk(directory)?);
            }
        }
        files.retain(|it| {
            self.is_marked(&it.location) && it.location.relative_to(&self.root).is_none()
        });
        Ok(files)
    }

    fn source_type(&self, field: &PartitionField) -> Option<&PrimitiveType> {
        self.field(field.source_id)?.field_type.as_primitive_type()
    }

    fn may_be_date(&self, field: &PartitionField) -> bool {
        let samples = [Literal::int(0), Literal::long(0), Literal::string("1970-01-01")];
        let of = self.source_type(field);
        of.is_some_and(|of| samples.iter().any(|it| end_ms(field.transform, of, it).is_some()))
    }

    /// Whether a partition has a date, and each date that it has was over by a time.
    fn has_ended(&self, spec: &PartitionSpec, partition: &Struct, by_ms: i64) -> bool {
        let values = spec.fields().iter().zip(partition.iter());
        let ends = values
            .filter_map(|(field, value)| end_ms(field.transform, self.source_type(field)?, value?));
        ends.max().is_some_and(|end_ms| end_ms <= by_ms)
    }
}

/// When the period that a partition value stands for ends, in UTC. `None` if it is not a date.
fn end_ms(transform: Transform, source: &PrimitiveType, value: &Literal) -> Option<i64> {
    use PrimitiveLiteral::{Int, Long, String};
    use PrimitiveType as Of;
    let months_after_1970 = |months: i64| {
        let moved = Months::new(months.unsigned_abs().try_into().ok()?);
        let time = match months < 0 {
            true => DateTime::UNIX_EPOCH.checked_sub_months(moved),
            false => DateTime::UNIX_EPOCH.checked_add_months(moved),
        };
        Some(time?.timestamp_millis())
    };
    match (transform, source, value.as_primitive_literal()?) {
        (Transform::Year, _, Int(year)) => months_after_1970(12 * (i64::from(year) + 1)),
        (Transform::Month, _, Int(month)) => months_after_1970(i64::from(month) + 1),
        (Transform::Day, _, Int(day)) | (Transform::Identity, Of::Date, Int(day)) => {
            Some((i64::from(day) + 1) * DAY_MS)
        }
        (Transform::Hour, _, Int(hour)) => Some((i64::from(hour) + 1) * HOUR_MS),
        (Transform::Identity, Of::Timestamp | Of::Timestamptz, Long(us)) => Some(us / 1000),
        (Transform::Identity, Of::TimestampNs | Of::TimestamptzNs, Long(ns)) => {
            Some(ns / 1_000_000)
        }
        (Transform::Identity | Transform::Truncate(_), Of::String, String(text)) => {
            // A date that does not spell itself back, such as `123456`, is some other number.
            let parse = |form: &&str| {
                let day = NaiveDate::parse_from_str(&text, form).ok();
                day.filter(|day| day.format(form).to_string() == text)
            };
            let midnight = TEXT_DATES.iter().find_map(parse)?.and_hms_opt(0, 0, 0)?;
            Some(midnight.and_utc().timestamp_millis() + DAY_MS)
        }
        _ => None,
    }
}
