//! One value as the text of a field, under a dialect's patterns for dates and times.

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, TimeUnit};
use chrono::{DateTime, TimeDelta, TimeZone};
use chrono_tz::Tz;

use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::parquet_file::is_uuid;
use tarnfs_table::{TextDialect, TimePattern};

use super::style::TextStyle;
use super::value::TextEncoder;

pub struct FieldEncoder<'a> {
    plain: TextEncoder<'a>,
    pub is_number: bool,
    has_decimal_comma: bool,
    /// What a database needs before the digits of bytes.
    prefix: &'static str,
    times: Option<PatternedTimes<'a>>,
}

struct PatternedTimes<'a> {
    pattern: &'a TimePattern,
    /// Since 1970.
    counts: Int64Array,
    /// The length of so many units.
    length: fn(i64) -> Option<TimeDelta>,
    /// The zone that instants are shown in. Other values have none.
    zone: Option<Tz>,
}

impl<'a> FieldEncoder<'a> {
    pub fn new(field: &Field, array: &'a ArrayRef, style: &'a TextStyle) -> Result<Self> {
        let (dialect, of) = (&style.dialect, array.data_type());
        let (pattern, length): (_, fn(i64) -> _) = match of {
            DataType::Date32 => (&dialect.date_format, TimeDelta::try_days),
            DataType::Timestamp(TimeUnit::Nanosecond, _) => {
                (&dialect.timestamp_format, |it| Some(TimeDelta::nanoseconds(it)))
            }
            DataType::Timestamp(..) => {
                (&dialect.timestamp_format, |it| Some(TimeDelta::microseconds(it)))
            }
            _ => (&None, |_| None),
        };
        let zone = matches!(of, DataType::Timestamp(_, Some(_))).then_some(style.zone);
        let times = pattern.as_ref().map(|pattern| -> Result<_> {
            let counts = cast(array, &DataType::Int64)?.as_primitive().clone();
            Ok(PatternedTimes { pattern, counts, length, zone })
        });
        let is_bytes =
            matches!(of, DataType::Binary | DataType::LargeBinary | DataType::FixedSizeBinary(_));
        let prefix = match dialect.dump().filter(|_| is_bytes && !is_uuid(field)) {
            Some(TextDialect::PgText) => r"\x",
            Some(_) => "0x",
            None => "",
        };
        let plain = TextEncoder::new(field, array)?;
        Ok(Self {
            plain,
            is_number: of.is_numeric(),
            has_decimal_comma: of.is_numeric() && dialect.has_decimal_comma == Some(true),
            prefix,
            times: times.transpose()?,
        })
    }

    pub fn is_null(&self, row: usize) -> bool {
        self.plain.is_null(row)
    }

    pub fn text(&self, row: usize, out: &mut String) -> Result<()> {
        out.push_str(self.prefix);
        let start = out.len();
        match &self.times {
            Some(times) => out.push_str(&times.text(row)?),
            None => self.plain.text(row, out)?,
        }
        if let Some(at) = self.has_decimal_comma.then(|| out[start..].find('.')).flatten() {
            out.replace_range(start + at..=start + at, ",");
        }
        Ok(())
    }
}

impl PatternedTimes<'_> {
    fn text(&self, row: usize) -> Result<String> {
        let time = (self.length)(self.counts.value(row))
            .and_then(|it| DateTime::UNIX_EPOCH.checked_add_signed(it));
        let time =
            time.ok_or_else(|| err!(Invalid, "a time is too far from 1970 for a pattern"))?;
        let zone = self.zone.unwrap_or(Tz::UTC);
        let shown = time.with_timezone(&zone).fixed_offset();
        let text = self.pattern.spell(&shown)?;
        let reads_back = match self.pattern.read(&text) {
            Some((clock, Some(offset))) => {
                clock.and_utc() - TimeDelta::seconds(offset.into()) == time
            }
            Some((clock, None)) => {
                zone.from_local_datetime(&clock).single().is_some_and(|it| it == time)
            }
            None => false,
        };
        if !reads_back {
            bail!(
                Invalid,
                "the pattern spells {shown} as {text:?}, which would not be read as that time"
            );
        }
        Ok(text)
    }
}
