//! The table properties that say how an inbox takes its drops, and how to read what a file leaves open.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::TimeUnit;
use encoding_rs::Encoding;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::properties::{SettingGroup, group_names};
use tarnfs_table::Dialect;

use crate::DropMode;
use crate::value::{DateOrder, DecimalMark};

pub const INBOX_PREFIX: &str = "tarnfs.inbox.";
/// An inbox has these beside a dialect's.
pub const INBOX_KEYS: [&str; 6] =
    ["commit-on", "mode", "duplicates", "max-bad-rows", "max-deletes", "binary"];
pub const AUTO_ADD: &str = "tarnfs.schema.auto-add";
/// Patterns of the source tables whose events a table's own inbox takes.
pub const SOURCE_TABLES: &str = "tarnfs.source-tables";

/// What tells that a file is whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CommitOn {
    #[default]
    Close,
    Rename,
    Marker,
}

/// What becomes of a file that retained history already has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnDuplicate {
    #[default]
    Apply,
    Skip,
    Refuse,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowLimit {
    Count(u64),
    Percent(f64),
}

impl RowLimit {
    fn parse(text: &str) -> Option<Self> {
        let Some(share) = text.strip_suffix('%') else { return text.parse().ok().map(Self::Count) };
        share.trim().parse().ok().filter(|it| (0.0..=100.0).contains(it)).map(Self::Percent)
    }

    /// How many of so many rows it allows.
    pub fn among(self, rows: u64) -> u64 {
        match self {
            Self::Count(count) => count,
            // The small addition keeps 0.3% of 1,000 from rounding down to 2.
            Self::Percent(share) => (rows as f64 * share / 100.0 + 1e-6) as u64,
        }
    }
}

impl std::fmt::Display for RowLimit {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Count(count) => write!(out, "{count}"),
            Self::Percent(share) => write!(out, "{share}%"),
        }
    }
}

/// The settings of a table's whole inbox, or of a named one, which inherits those.
#[derive(Clone, Debug)]
pub struct InboxSettings {
    pub commit_on: CommitOn,
    pub mode: DropMode,
    pub duplicates: OnDuplicate,
    pub max_bad_rows: RowLimit,
    pub max_deletes: Option<RowLimit>,
    /// Whether a MySQL dump's binary values are raw bytes even where they look like digits.
    pub has_raw_bytes: bool,
    pub dialect: Arc<Dialect>,
}

impl InboxSettings {
    pub fn names(properties: &BTreeMap<String, String>) -> BTreeSet<String> {
        group_names(properties, INBOX_PREFIX)
    }

    pub fn read(properties: &BTreeMap<String, String>, name: Option<&str>) -> Result<Self> {
        use {DropMode as M, OnDuplicate as D};
        let own = name.map(|name| format!("{INBOX_PREFIX}{name}."));
        let read = SettingGroup::new(
            properties,
            own.into_iter().chain([INBOX_PREFIX.to_owned()]).collect(),
        );
        let signals = [
            ("close", CommitOn::Close),
            ("rename", CommitOn::Rename),
            ("marker", CommitOn::Marker),
        ];
        let modes = [
            ("upsert", M::Upsert),
            ("update", M::Update),
            ("delete", M::Delete),
            ("overwrite", M::Overwrite),
            ("replace", M::Replace),
        ];
        let duplicates = [("apply", D::Apply), ("skip", D::Skip), ("refuse", D::Refuse)];
        let limit = |key| read.get(key, "a count, or a percentage such as 0.5%", RowLimit::parse);
        let settings = Self {
            commit_on: read.choice("commit-on", &signals)?.unwrap_or_default(),
            mode: read.choice("mode", &modes)?.unwrap_or(M::Upsert),
            duplicates: read.choice("duplicates", &duplicates)?.unwrap_or_default(),
            max_bad_rows: limit("max-bad-rows")?.unwrap_or(RowLimit::Count(0)),
            max_deletes: limit("max-deletes")?,
            has_raw_bytes: read.choice("binary", &[("either", false), ("raw", true)])?
                == Some(true),
            dialect: Arc::new(Dialect::read(&read)?),
        };
        if settings.mode.removes_others()
            && read.is_own("max-bad-rows")
            && settings.max_bad_rows.among(u64::MAX) > 0
        {
            let (limit, mode) = (read.key("max-bad-rows"), read.key("mode"));
            bail!(
                Invalid,
                "{limit} cannot go with {mode}, which would delete the stored row for each bad one"
            );
        }
        let names_mode = read.is_own("mode") && !settings.mode.removes_others() && name.is_some();
        if read.is_own("max-deletes") && (names_mode || matches!(name, Some("update" | "delete"))) {
            bail!(Invalid, "{} limits only a replace or an overwrite", read.key("max-deletes"));
        }
        Ok(settings)
    }
}

/// All that decides how one file is read.
#[derive(Clone)]
pub struct InputSettings {
    pub dialect: Arc<Dialect>,
    pub max_bad_rows: RowLimit,
    pub date_order: Option<DateOrder>,
    pub decimal_mark: Option<DecimalMark>,
    /// What a bare number in a timestamp column counts since 1970.
    pub epoch_unit: Option<TimeUnit>,
    /// For text with no byte-order mark, unless the dialect has one. `None` is UTF-8.
    pub encoding: Option<&'static Encoding>,
    pub auto_add: bool,
    pub has_raw_bytes: bool,
}

impl InputSettings {
    pub fn parse(properties: &BTreeMap<String, String>, inbox: Option<&str>) -> Result<Self> {
        use TimeUnit::{Microsecond, Millisecond, Nanosecond, Second};
        let InboxSettings { dialect, max_bad_rows, has_raw_bytes, .. } =
            InboxSettings::read(properties, inbox)?;
        let read = SettingGroup::new(properties, vec!["tarnfs.".to_owned()]);
        let orders = [("dmy", DateOrder::DayFirst), ("mdy", DateOrder::MonthFirst)];
        let has_comma = dialect.has_decimal_comma.or(Dialect::decimal_comma(&read)?);
        let units = [("s", Second), ("ms", Millisecond), ("us", Microsecond), ("ns", Nanosecond)];
        let encoding = read.get("encoding", "a name such as windows-1252", |label| {
            Encoding::for_label_no_replacement(label.as_bytes())
        })?;
        Ok(Self {
            encoding: dialect.encoding.or(encoding).filter(|it| *it != encoding_rs::UTF_8),
            dialect,
            max_bad_rows,
            has_raw_bytes,
            date_order: read.choice("date-order", &orders)?,
            decimal_mark: has_comma
                .map(|it| if it { DecimalMark::Comma } else { DecimalMark::Point }),
            epoch_unit: read.choice("epoch-unit", &units)?,
            auto_add: read
                .choice("schema.auto-add", &[("true", true), ("false", false)])?
                .unwrap_or(false),
        })
    }
}
