//! Wall-clock times: those that `as-of/` and `--as-of` take, and those that other engines store.

use std::fmt;

use chrono::{
    DateTime, FixedOffset, MappedLocalTime, NaiveDate, NaiveDateTime, Offset, TimeDelta, TimeZone,
};
use chrono_tz::Tz;

use tarnfs_base::error::{Result, bail, err};

use crate::{Snapshot, Table, tags};

/// ISO 8601's extended and basic forms, and Hudi's instants.
const FORMATS: [&str; 8] = [
    "%Y-%m-%dT%H:%M:%S%.f",
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y-%m-%dT%H:%M",
    "%Y-%m-%d %H:%M",
    "%Y%m%dT%H%M%S%.f",
    "%Y%m%dT%H%M",
    "%Y%m%d%H%M%S",
    "%Y%m%d%H%M%S%3f",
];

/// The zone of a writer that stores times as its clock shows them, with no offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WriterZone {
    /// A zone that the table's properties name.
    Named(Tz),
    /// An offset from UTC that was worked out from the table's files.
    Inferred(FixedOffset),
}

impl WriterZone {
    pub const UTC: Self = Self::Named(Tz::UTC);

    /// The offset at a moment that is given in UTC.
    pub fn offset_from_utc(self, utc: NaiveDateTime) -> TimeDelta {
        let offset = match self {
            Self::Inferred(offset) => offset,
            Self::Named(zone) => zone.offset_from_utc_datetime(&utc).fix(),
        };
        TimeDelta::seconds(offset.local_minus_utc().into())
    }

    /// As in Java, a time that the clocks repeated or skipped has the offset from before the change.
    pub fn offset_at(self, local: NaiveDateTime) -> TimeDelta {
        let offset = match self {
            Self::Inferred(offset) => offset,
            Self::Named(zone) => {
                let day_before = local.checked_sub_signed(TimeDelta::days(1)).unwrap_or(local);
                let offset = zone.offset_from_local_datetime(&local).earliest();
                offset.unwrap_or_else(|| zone.offset_from_utc_datetime(&day_before)).fix()
            }
        };
        TimeDelta::seconds(offset.local_minus_utc().into())
    }
}

impl fmt::Display for WriterZone {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(zone) => zone.fmt(out),
            Self::Inferred(offset) if offset.local_minus_utc() == 0 => Tz::UTC.fmt(out),
            Self::Inferred(offset) => offset.fmt(out),
        }
    }
}

/// The snapshot that was current at a time. `NotFound` says why there is none.
pub fn snapshot_at<'a>(table: &'a dyn Table, text: &str, now_ms: i64) -> Result<&'a Snapshot> {
    let zone = table.description().time_zone()?;
    let time_ms = table.instant_ms(text).map_or_else(|| parse(text, zone), Ok)?;
    if time_ms > now_ms {
        bail!(NotFound, "{text} is in the future");
    }
    table
        .as_of(time_ms)
        .ok_or_else(|| err!(NotFound, "{text} is before the table's retained history"))
}

/// The snapshot that a command's argument stands for: by its name, its id or a ref, or else as the
/// one that was current at a time.
pub fn named_snapshot<'a>(table: &'a dyn Table, text: &str, now_ms: i64) -> Result<&'a Snapshot> {
    match tags::find(table, text) {
        Err(_) if is_time(text) => snapshot_at(table, text, now_ms),
        found => found,
    }
}

/// Whether a name is read as a time where no snapshot has it. Digits alone are an id, which may be
/// that of a snapshot which has expired, and must not then stand for an earlier one.
pub fn is_time(name: &str) -> bool {
    let is_digits = name.bytes().all(|it| it.is_ascii_digit());
    name.starts_with(|it: char| it.is_ascii_digit())
        && !name.contains("Z-")
        && (!is_digits || [8, 14].contains(&name.len()))
}

fn parse(text: &str, zone: Tz) -> Result<i64> {
    let with_offset = |format: &&str| DateTime::parse_from_str(text, &format!("{format}%#z")).ok();
    if let Some(time) = FORMATS.iter().find_map(with_offset) {
        return Ok(time.timestamp_millis());
    }
    if let Some(local) =
        FORMATS.iter().find_map(|format| NaiveDateTime::parse_from_str(text, format).ok())
    {
        return match zone.from_local_datetime(&local) {
            MappedLocalTime::Single(time) => Ok(time.timestamp_millis()),
            _ => bail!(Invalid, "the clocks in {zone} skipped or repeated {text}; add an offset"),
        };
    }
    // Where the clocks skip midnight, the day starts an hour later.
    let start = |day: NaiveDate| {
        (0..2).find_map(|hour| {
            zone.from_local_datetime(&(NaiveDateTime::from(day) + TimeDelta::hours(hour)))
                .earliest()
        })
    };
    let day = ["%Y-%m-%d", "%Y%m%d"]
        .iter()
        .find_map(|format| NaiveDate::parse_from_str(text, format).ok());
    let time = day.and_then(start).map(|time| time.timestamp_millis());
    time.ok_or_else(|| {
        err!(
            NotFound,
            "{text:?} is not a time like 2025-01-15, 2025-01-15T10:30:00Z or 20250115103000"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_without_an_offset_is_in_the_tables_zone() {
        let utc = |text| DateTime::parse_from_rfc3339(text).unwrap().timestamp_millis();
        for (text, expected) in [
            ("2025-01-15", "2025-01-14T23:00:00Z"),
            ("20250115", "2025-01-14T23:00:00Z"),
            ("20250115103000", "2025-01-15T09:30:00Z"),
            ("20250115103000250", "2025-01-15T09:30:00.250Z"),
            ("2025-01-15T10:30", "2025-01-15T09:30:00Z"),
            ("2025-01-15T10:30:00.5Z", "2025-01-15T10:30:00.500Z"),
            ("2025-01-15 10:30:00-05:00", "2025-01-15T15:30:00Z"),
            ("20250115T103000.123Z", "2025-01-15T10:30:00.123Z"),
        ] {
            assert_eq!(parse(text, chrono_tz::Europe::Oslo).unwrap(), utc(expected), "{text}");
        }
    }

    #[test]
    fn a_writers_repeated_or_skipped_hour_has_the_earlier_offset() {
        let oslo = WriterZone::Named(chrono_tz::Europe::Oslo);
        let hours = |text: &str| oslo.offset_at(text.parse().unwrap()).num_hours();
        assert_eq!(["2025-03-30T02:30:00", "2025-10-26T02:30:00"].map(hours), [1, 2]);
    }

    #[test]
    fn a_repeated_hour_is_refused() {
        let error = parse("2025-10-26T02:30", chrono_tz::Europe::Oslo).unwrap_err();
        assert!(error.to_string().contains("add an offset"), "{error}");
    }
}
