//! Dates, times and timestamps for a column, in the table's time zone and never the daemon's.

use arrow::datatypes::TimeUnit;
use chrono::{DateTime, LocalResult, Offset, TimeZone, Timelike};
use chrono_tz::Tz;

use tarnfs_table::TimePattern;

use super::calendar::{self, Date, Time};
use super::number::{self, Digits};
use super::{ParsingRules, ValueProblem};
use crate::block::{Cell, CellKind};

pub const DAY_SECONDS: i64 = 86_400;
const SECOND_NANOS: i64 = 1_000_000_000;
/// The years 1 to 9999. A count outside them is of a finer unit than the table was told.
const COUNTED_SECONDS: std::ops::Range<i64> = -62_135_596_800..253_402_300_800;

/// A reading of a clock, and that clock's offset from UTC where it is known.
#[derive(Clone, Copy)]
pub struct Moment {
    seconds: i64,
    nanos: u32,
    offset: Option<i32>,
}

impl Moment {
    /// `count` units after 1970 began, in UTC if `utc` and else on an unnamed clock.
    pub fn counted(count: i64, unit: TimeUnit, utc: bool) -> Self {
        let per_second = per_second(unit);
        let nanos = count.rem_euclid(per_second) * (SECOND_NANOS / per_second);
        let seconds = count.div_euclid(per_second);
        Self { seconds, nanos: nanos as u32, offset: utc.then_some(0) }
    }

    pub fn parse(cell: Cell, rules: &ParsingRules) -> Result<Self, ValueProblem> {
        match rules.settings.dialect.timestamp_format.as_ref() {
            Some(pattern) if cell.kind == CellKind::Field => {
                Self::patterned(cell.text, pattern, rules)
            }
            _ => Self::counted_or_written(cell, rules),
        }
    }

    /// Under a pattern, the only other form that is read is ISO's, which a directory's name has.
    fn patterned(
        text: &str,
        pattern: &TimePattern,
        rules: &ParsingRules,
    ) -> Result<Self, ValueProblem> {
        match pattern.read(text.trim()) {
            Some((time, offset)) if time.nanosecond() < SECOND_NANOS as u32 => {
                Ok(Self { seconds: time.and_utc().timestamp(), nanos: time.nanosecond(), offset })
            }
            _ if text.as_bytes().get(..10).and_then(calendar::iso_date).is_some() => {
                Self::written(text, rules)
            }
            _ => Err(ValueProblem::OtherPattern),
        }
    }

    fn counted_or_written(cell: Cell, rules: &ParsingRules) -> Result<Self, ValueProblem> {
        let unit = rules.settings.epoch_unit.filter(|_| cell.kind != CellKind::SheetNumber);
        if let Some((unit, count)) = unit.zip(Digits::parse(cell.text.trim())) {
            let nanos = count.scaled((SECOND_NANOS / per_second(unit)).ilog10())?;
            let seconds = i64::try_from(nanos.div_euclid(SECOND_NANOS.into())).ok();
            let seconds = seconds.filter(|seconds| COUNTED_SECONDS.contains(seconds));
            let nanos = nanos.rem_euclid(SECOND_NANOS.into()) as u32;
            return Ok(Self {
                seconds: seconds.ok_or(ValueProblem::Range)?,
                nanos,
                offset: Some(0),
            });
        }
        Self::written(cell.text, rules)
    }

    fn written(text: &str, rules: &ParsingRules) -> Result<Self, ValueProblem> {
        let is_number = || Digits::parse(text.trim()).is_some();
        let written = calendar::parse(text)
            .map_err(|fault| if is_number() { ValueProblem::Counted } else { fault })?;
        let days = match written.date {
            Date::Days(days) => days,
            Date::Unordered { day_first, month_first } => rules.order(day_first, month_first)?,
        };
        let Time { seconds, nanos, offset } = written.time.unwrap_or_default();
        Ok(Self { seconds: i64::from(days) * DAY_SECONDS + i64::from(seconds), nanos, offset })
    }

    /// The instant if `utc`, and else what the clocks of `zone` showed.
    pub fn timestamp(self, unit: TimeUnit, utc: bool, zone: Tz) -> Result<i64, ValueProblem> {
        let seconds = if utc { self.instant(zone)? } else { self.local(zone)? };
        let per_second = per_second(unit);
        let unit_nanos = SECOND_NANOS / per_second;
        if i64::from(self.nanos) % unit_nanos != 0 {
            return Err(ValueProblem::Rounds);
        }
        let count = i128::from(seconds) * i128::from(per_second);
        (count + i128::from(i64::from(self.nanos) / unit_nanos))
            .try_into()
            .or(Err(ValueProblem::Range))
    }

    /// A midnight, as written or in `zone`, is that day. Any other time would be cut off.
    pub fn date(self, zone: Tz) -> Result<i32, ValueProblem> {
        let seconds =
            if self.seconds % DAY_SECONDS == 0 { self.seconds } else { self.local(zone)? };
        if seconds % DAY_SECONDS != 0 || self.nanos != 0 {
            return Err(ValueProblem::TimeOfDay);
        }
        (seconds / DAY_SECONDS).try_into().or(Err(ValueProblem::Range))
    }

    fn instant(self, zone: Tz) -> Result<i64, ValueProblem> {
        let offset = match self.offset {
            Some(offset) => offset,
            None if zone == Tz::UTC => 0,
            None => match zone.offset_from_local_datetime(&naive(self.seconds)?) {
                LocalResult::Single(offset) => offset.fix().local_minus_utc(),
                LocalResult::Ambiguous(..) => return Err(ValueProblem::Repeated(zone)),
                LocalResult::None => return Err(ValueProblem::Skipped(zone)),
            },
        };
        self.seconds.checked_sub(offset.into()).ok_or(ValueProblem::Range)
    }

    fn local(self, zone: Tz) -> Result<i64, ValueProblem> {
        if self.offset.is_none() {
            return Ok(self.seconds);
        }
        let instant = self.instant(zone)?;
        if zone == Tz::UTC {
            return Ok(instant);
        }
        let offset = zone.offset_from_utc_datetime(&naive(instant)?);
        Ok(instant + i64::from(offset.fix().local_minus_utc()))
    }
}

fn naive(seconds: i64) -> Result<chrono::NaiveDateTime, ValueProblem> {
    DateTime::from_timestamp(seconds, 0).map(|time| time.naive_utc()).ok_or(ValueProblem::Range)
}

pub fn per_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => SECOND_NANOS,
    }
}

/// Days since 1970.
#[inline]
pub fn date(cell: Cell, rules: &ParsingRules) -> Result<i32, ValueProblem> {
    if let Some(days) = calendar::iso_date(cell.text.as_bytes()) {
        return Ok(days);
    }
    let moment = match &rules.settings.dialect.date_format {
        Some(pattern) if cell.kind == CellKind::Field => {
            Moment::patterned(cell.text, pattern, rules)
        }
        // Eight digits are `20250115` even where other numbers count from 1970.
        _ if cell.text.len() == 8 && number::all_digits(cell.text) => {
            Moment::written(cell.text, rules)
        }
        _ => Moment::counted_or_written(cell, rules),
    };
    moment?.date(rules.zone)
}

/// Microseconds since midnight.
pub fn time_of_day(cell: Cell) -> Result<i64, ValueProblem> {
    match calendar::parse_time(cell.text)? {
        Time { offset: Some(offset), .. } if offset != 0 => Err(ValueProblem::Offset),
        Time { nanos, .. } if nanos % 1_000 != 0 => Err(ValueProblem::Rounds),
        Time { seconds, nanos, .. } => {
            Ok(i64::from(seconds) * 1_000_000 + i64::from(nanos / 1_000))
        }
    }
}
