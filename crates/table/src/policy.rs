//! The table properties that steer maintenance, parsed.
//!
//! A value that does not parse is an error, never a default: a misspelt retention must not
//! expire history.

use std::time::Duration;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::properties::{Properties, PropertyMap};
use tarnfs_base::store::Location;

pub const ENABLED: &str = "tarnfs.maintenance";
pub const MAX_AGE: &str = "history.expire.max-snapshot-age-ms";
pub const MIN_SNAPSHOTS: &str = "history.expire.min-snapshots-to-keep";
pub const TIER_AFTER: &str = "tarnfs.tier.after";
pub const TIER_LOCATION: &str = "tarnfs.tier.location";
pub const TARGET_FILE_BYTES: &str = "write.target-file-size-bytes";
pub const DAY: Duration = Duration::from_hours(24);

#[derive(Clone, Debug)]
pub struct MaintenancePolicy {
    /// False where the table's files may be shared, so that none may be deleted.
    pub may_delete: bool,
    pub max_age: Duration,
    pub min_snapshots: usize,
    pub max_snapshots: usize,
    pub max_ref_age: Duration,
    pub orphan_age: Duration,
    pub target_bytes: u64,
    /// How many small files a partition collects before they are merged.
    pub min_files: usize,
    /// The share of dead rows at which a file is rewritten.
    pub dead_ratio: f64,
}

/// Where a table's older date partitions are kept, and from what age.
#[derive(Clone, Debug)]
pub struct TierPolicy {
    pub location: Location,
    pub after: Duration,
}

impl TierPolicy {
    /// `None` unless both of its properties are set.
    pub fn read(properties: &dyn PropertyMap) -> Result<Option<Self>> {
        let read = Properties::new(properties);
        // Months are as likely to be meant as minutes.
        let is_clear = |text: &str| {
            text.trim_end().strip_suffix('m').is_none_or(|it| it.trim().parse::<f64>().is_err())
        };
        read.get(TIER_AFTER, "a time like 90d or 3months", |text| is_clear(text).then_some(()))?;
        let (location, after) = (directory(&read, TIER_LOCATION)?, read.duration(TIER_AFTER)?);
        Ok(location.zip(after).map(|(location, after)| Self { location, after }))
    }
}

/// The directory that a property names. A relative path would differ from one process to the next.
pub fn directory(properties: &Properties, key: &str) -> Result<Option<Location>> {
    let is_absolute = |text: &str| text.starts_with('/') || text.contains(":/");
    // This comes first, since its message leaves out a password and the other would show it.
    let location = properties.get(key, "", |text| Some(Location::parse(text)))?.transpose()?;
    properties.get(key, "a URL or an absolute path", |text| is_absolute(text).then_some(()))?;
    Ok(location)
}

impl MaintenancePolicy {
    /// The defaults of Iceberg's own properties are Iceberg's.
    pub fn read(properties: &dyn PropertyMap) -> Result<Self> {
        let read = Properties::new(properties);
        let ratio = |text: &str| text.parse().ok().filter(|ratio| *ratio > 0.0 && *ratio <= 1.0);
        Ok(Self {
            may_delete: read.flag("gc.enabled")?.unwrap_or(true),
            max_age: read.milliseconds(MAX_AGE)?.unwrap_or(5 * DAY),
            min_snapshots: read.at_least(1, MIN_SNAPSHOTS)?.unwrap_or(1),
            max_snapshots: read.at_least(1, "tarnfs.max-snapshots")?.unwrap_or(10_000),
            max_ref_age: read
                .milliseconds("history.expire.max-ref-age-ms")?
                .unwrap_or(Duration::MAX),
            orphan_age: read.duration("tarnfs.orphan-age")?.unwrap_or(3 * DAY),
            target_bytes: read.at_least(1, TARGET_FILE_BYTES)?.unwrap_or(512 << 20),
            min_files: read.at_least(2, "tarnfs.compaction.min-files")?.unwrap_or(16),
            dead_ratio: read
                .get("tarnfs.compaction.dead-ratio", "a number above 0 and up to 1", ratio)?
                .unwrap_or(0.2),
        })
    }

    /// Whether mounts tend the table. Nothing else in an untended table's properties matters.
    pub fn is_enabled(properties: &dyn PropertyMap) -> bool {
        matches!(Properties::new(properties).flag(ENABLED), Ok(Some(true)))
    }

    pub fn check_may_delete(&self) -> Result<()> {
        if !self.may_delete {
            bail!(
                Denied,
                "gc.enabled is false, which says that another table may share these files"
            );
        }
        Ok(())
    }
}
