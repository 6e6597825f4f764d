//! Debezium's dates, times and durations, as the text or number that the table's column reads.
//!
//! PostgreSQL's `infinity` and `24:00:00` have no place in Iceberg's types. A string column gets
//! them as written, and any other gets the nearest value that its type has.

use chrono::{DateTime, Datelike, NaiveDate};
use iceberg::spec::PrimitiveType as P;
use serde_json::value::{RawValue, to_raw_value};

use tarnfs_base::error::{Result, bail};

use crate::database_text;

const SECOND: i128 = 1_000_000_000;
const DAY: i128 = 86_400 * SECOND;
/// The counts that PostgreSQL's driver gives `infinity` and `-infinity`.
const INFINITIES: [i64; 2] = [9_223_372_036_825_200_000, -9_223_372_036_832_400_000];
/// The same as days, after Debezium has cut them to 32 bits: from the log, and from a snapshot.
const INFINITE_DAYS: [[i64; 2]; 2] =
    [[-2_147_472_692, -2_147_472_691], [-622_191_234, -625_821_272]];
/// No source database has a finite date or time this far from the year 0.
const INFINITE_YEARS: i64 = 290_000;

/// What a logical type in `io.debezium.time`, or Kafka Connect's own, stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Temporal {
    Date,
    Time,
    /// A reading of the source's own clock, whose zone is not recorded.
    Timestamp,
    ZonedTimestamp,
    Duration,
}

impl Temporal {
    /// The meaning of a logical type, and the nanoseconds in the unit that it counts.
    pub fn named(name: &str) -> Option<(Self, i128)> {
        let prefixes = [("Micro", 1_000), ("Nano", 1), ("Iso", 1), ("", 1_000_000)];
        let split = |(prefix, unit)| Some((name.strip_prefix(prefix)?, unit));
        let (name, unit) = prefixes.into_iter().find_map(split)?;
        let meaning = match name {
            "Date" => Self::Date,
            "Time" | "ZonedTime" => Self::Time,
            "Timestamp" => Self::Timestamp,
            "ZonedTimestamp" => Self::ZonedTimestamp,
            "Duration" => Self::Duration,
            _ => return None,
        };
        Some((meaning, unit))
    }

    /// Decodes a count of `unit` or ISO text. `None` leaves the value as it is.
    pub fn decode(
        self,
        value: &RawValue,
        unit: i128,
        wanted: Option<&P>,
    ) -> Result<Option<Box<RawValue>>> {
        if let Some(is_positive) = self.infinity(value, unit) {
            return Ok(Some(to_raw_value(self.bound(is_positive, wanted))?));
        }
        let text = match (self, value.get().parse::<i64>(), unquoted(value)) {
            (Self::Duration, Ok(count), _) => return microseconds(i128::from(count) * unit),
            (Self::Duration | Self::ZonedTimestamp, ..) => return Ok(None),
            (Self::Time, Ok(count), _) => return time(i128::from(count) * unit, wanted),
            (Self::Time, _, Some("24:00:00Z")) => return time(DAY, wanted),
            (Self::Time, _, Some(_)) => return Ok(None),
            // `isostring` puts a Z after values that have no zone.
            (_, _, Some(text)) => text.strip_suffix('Z').map(str::to_owned),
            (Self::Date, Ok(days), _) => date(days).map(|date| date.to_string()),
            (Self::Timestamp, Ok(count), _) => timestamp(i128::from(count) * unit),
            _ => None,
        };
        match text {
            None if unquoted(value).is_none() => {
                bail!(Invalid, "{value} is not a valid date or time")
            }
            text => Ok(text.map(|text| to_raw_value(&text)).transpose()?),
        }
    }

    /// Decodes what is beyond doubt without a schema: a date, and the two infinities.
    pub fn decode_by_type(value: &RawValue, wanted: &P) -> Result<Option<Box<RawValue>>> {
        let meaning = if *wanted == P::Date { Self::Date } else { Self::Timestamp };
        // A count past the year 9999 is not of days, but a timestamp or `20250115`.
        let days = value.get().parse().ok().and_then(date).filter(|date| date.year() <= 9999);
        let is_iso = unquoted(value).is_some_and(|text| text.len() == "2025-01-15Z".len());
        let is_date = meaning == Self::Date && (days.is_some() || is_iso);
        match is_date || meaning.infinity(value, 1_000).is_some() {
            true => meaning.decode(value, 1_000, Some(wanted)),
            false => Ok(None),
        }
    }

    /// Whether the value is `infinity` or `-infinity`, if it is either.
    fn infinity(self, value: &RawValue, unit: i128) -> Option<bool> {
        if let Some(text) = unquoted(value) {
            let digits = text.strip_prefix(['+', '-']).and_then(|rest| rest.split_once('-'));
            let year = digits.and_then(|(year, _)| year.parse::<i64>().ok());
            return match text {
                // `IsoDate` spells those days, and drops the era of a snapshot's `-infinity`.
                "infinity" | "-5877611-06-21Z" => Some(true),
                "-infinity" | "-5877611-06-22Z" => Some(false),
                _ if year == Some(292_269_055) => Some(false),
                _ => (year? > INFINITE_YEARS).then(|| text.starts_with('+')),
            };
        }
        let count = value.get().parse::<i64>().ok()?;
        let among = |pair: [i64; 2]| pair.contains(&count).then_some(count == pair[0]);
        match self {
            Self::Date => INFINITE_DAYS.into_iter().find_map(among),
            // Debezium reads the driver's counts as microseconds, and then converts them. In some
            // versions the conversion to nanoseconds overflows.
            Self::Timestamp => among(INFINITIES).or(among(match unit {
                1 if count.unsigned_abs() >= i64::MAX.unsigned_abs() => [i64::MAX, i64::MIN],
                1 => INFINITIES.map(|count| count.wrapping_mul(1_000)),
                _ => INFINITIES.map(|count| count / 1_000),
            })),
            _ => None,
        }
    }

    /// What a column holds for `infinity` or `-infinity`.
    fn bound(self, is_positive: bool, wanted: Option<&P>) -> &'static str {
        database_text::infinity(is_positive, wanted.unwrap_or(&self.home()))
    }

    /// The type of a new column of these.
    pub fn home(self) -> P {
        match self {
            Self::Date => P::Date,
            Self::Time => P::Time,
            Self::Timestamp => P::Timestamp,
            Self::ZonedTimestamp => P::Timestamptz,
            Self::Duration => P::Long,
        }
    }
}

fn unquoted(value: &RawValue) -> Option<&str> {
    value.get().strip_prefix('"')?.strip_suffix('"')
}

fn date(days: i64) -> Option<NaiveDate> {
    NaiveDate::from_epoch_days(days.try_into().ok()?)
}

fn timestamp(nanos: i128) -> Option<String> {
    let seconds = nanos.div_euclid(SECOND).try_into().ok()?;
    let moment = DateTime::from_timestamp(seconds, nanos.rem_euclid(SECOND) as u32)?;
    Some(moment.naive_utc().to_string())
}

/// A length of time is a number of microseconds, whatever unit the connector was set to count.
fn microseconds(nanos: i128) -> Result<Option<Box<RawValue>>> {
    let number =
        if nanos % 1_000 == 0 { (nanos / 1_000).to_string() } else { format!("{nanos}e-3") };
    Ok(Some(RawValue::from_string(number)?))
}

/// MySQL's `TIME` is also a length of time, of up to 838 hours either way.
fn time(nanos: i128, wanted: Option<&P>) -> Result<Option<Box<RawValue>>> {
    let (seconds, fraction) = (nanos.abs() / SECOND, format!(".{:09}", nanos.abs() % SECOND));
    let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    let (sign, fraction) = (if nanos < 0 { "-" } else { "" }, fraction.trim_end_matches("000"));
    let text = format!("{sign}{hour:02}:{minute:02}:{second:02}{}", fraction.trim_end_matches('.'));
    let text = match wanted {
        Some(P::Long | P::Decimal { .. } | P::Double) => return microseconds(nanos),
        Some(P::Time) if nanos == DAY => database_text::END_OF_DAY,
        Some(P::Time) if !(0..DAY).contains(&nanos) => bail!(
            Invalid,
            "{text} is outside a day, so a time column cannot hold it; use a string column, or a \
             long one for its microseconds"
        ),
        _ => &text,
    };
    Ok(Some(to_raw_value(text)?))
}
