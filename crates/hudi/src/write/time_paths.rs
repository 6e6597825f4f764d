//! Formats a time into a partition's path, as Hudi's timestamp-based key generator does.

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use chrono::format::{Parsed, StrftimeItems};
use chrono::{DateTime, FixedOffset, NaiveDateTime};

use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::WriterZone;

use crate::config::Config;

/// The letters of a Java date pattern that are known, longest first, and the same in `strftime`.
const LETTERS: [(&str, &str); 12] = [
    ("yyyy", "%Y"),
    ("YYYY", "%Y"),
    ("yy", "%y"),
    ("MM", "%m"),
    ("dd", "%d"),
    ("HH", "%H"),
    ("hh", "%I"),
    ("mm", "%M"),
    ("ss", "%S"),
    ("SSS", "%3f"),
    ("ZZ", "%#z"),
    ("Z", "%#z"),
];

#[derive(Debug)]
pub struct TimePath {
    /// How many microseconds a number counts.
    unit: Option<i64>,
    /// The ways in which text may spell a time.
    inputs: Vec<String>,
    /// `None` keeps the offset that text has. Without one it is in the zone of the writer's machine.
    input_zone: Option<WriterZone>,
    output: String,
    /// `None` keeps the zone that text was in. A number is then in the zone of the writer's machine.
    output_zone: Option<WriterZone>,
    writer_zone: WriterZone,
}

impl TimePath {
    pub fn new(config: &Config, writer_zone: WriterZone) -> Result<Self> {
        let setting = |key: &str| config.time_path_setting(key);
        let required = |key: &str| {
            setting(key).ok_or_else(|| err!(Invalid, "its path needs --set hoodie.keygen.timebased.{key}=VALUE, as the other writers have it"))
        };
        // A table may record how its text is read, and not that it is text.
        let is_text = setting("timestamp.type").is_none() && setting("input.dateformat").is_some();
        let unit = match if is_text { "DATE_STRING" } else { required("timestamp.type")? } {
            "DATE_STRING" | "MIXED" => "milliseconds",
            "UNIX_TIMESTAMP" => "seconds",
            "EPOCHMILLISECONDS" => "milliseconds",
            "EPOCHMICROSECONDS" => "microseconds",
            _ => setting("timestamp.scalar.time.unit").unwrap_or("seconds"),
        };
        let units = [
            ("microseconds", 1),
            ("milliseconds", 1000),
            ("seconds", 1_000_000),
            ("minutes", 60_000_000),
            ("hours", 3_600_000_000),
            ("days", 86_400_000_000),
        ];
        let delimiter = setting("input.dateformat.list.delimiter.regex").unwrap_or(",");
        let inputs = setting("input.dateformat").into_iter().flat_map(|all| all.split(delimiter));
        let zone = |key: &str| setting("timezone").or(setting(key)).map(parse_zone).transpose();
        let output = pattern(required("output.dateformat")?)?;
        if output.contains("%#z") {
            bail!(Unsupported, "tarnfs does not write a zone into a partition's path");
        }
        Ok(Self {
            unit: units
                .into_iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(unit))
                .map(|(_, micros)| micros),
            inputs: inputs.map(|text| pattern(text.trim())).collect::<Result<_>>()?,
            input_zone: zone("input.timezone")?,
            output_zone: zone("output.timezone")?,
            output,
            writer_zone,
        })
    }

    /// A null counts as the number 1, as it does in Hudi.
    pub fn format(&self, values: &ArrayRef) -> Result<StringArray> {
        let first_moment = DateTime::UNIX_EPOCH.naive_utc();
        let times: Vec<_> = match values.data_type() {
            DataType::Utf8 | DataType::Date32 if !self.inputs.is_empty() => {
                let texts = cast(values, &DataType::Utf8)?;
                let time = |text: Option<&str>| {
                    text.map_or(
                        Ok(self.shown(first_moment, self.input_zone.unwrap_or(WriterZone::UTC))),
                        |text| self.parse(text),
                    )
                };
                texts.as_string::<i32>().iter().map(time).collect::<Result<_>>()?
            }
            _ => {
                let numbers = cast(values, &DataType::Int64)?;
                let time = |number: Option<i64>| {
                    let micros = self.unit.and_then(|unit| number.unwrap_or(1).checked_mul(unit));
                    let time = micros
                        .and_then(DateTime::from_timestamp_micros)
                        .filter(|time| time.timestamp().abs() < 1 << 38);
                    time.map(|time| self.shown(time.naive_utc(), self.writer_zone))
                        .ok_or_else(|| err!(Invalid, "{} is not a time", number.unwrap_or(1)))
                };
                numbers.as_primitive::<Int64Type>().iter().map(time).collect::<Result<_>>()?
            }
        };
        Ok(StringArray::from_iter_values(
            times.iter().map(|time| time.format(&self.output).to_string()),
        ))
    }

    /// What the clocks of the output zone, or else of `zone`, showed at a time in UTC.
    fn shown(&self, utc: NaiveDateTime, zone: WriterZone) -> NaiveDateTime {
        utc + self.output_zone.unwrap_or(zone).offset_from_utc(utc)
    }

    fn parse(&self, text: &str) -> Result<NaiveDateTime> {
        let read = |format: &String| {
            let mut parsed = Parsed::new();
            chrono::format::parse(&mut parsed, text, StrftimeItems::new(format)).ok()?;
            let hour = parsed.hour_div_12().unwrap_or(0) * 12 + parsed.hour_mod_12().unwrap_or(0);
            // Setting a part that the text gave fails, and leaves it as it was.
            let _ = (parsed.set_month(1), parsed.set_day(1));
            let local = parsed.to_naive_date().ok()?.and_hms_opt(
                hour,
                parsed.minute().unwrap_or(0),
                parsed.second().unwrap_or(0),
            )?;
            let own = parsed.offset().and_then(FixedOffset::east_opt).map(WriterZone::Inferred);
            let utc = local.checked_sub_signed(
                own.or(self.input_zone).unwrap_or(self.writer_zone).offset_at(local),
            )?;
            let zone = self.input_zone.or(own).unwrap_or(self.writer_zone);
            (utc.and_utc().timestamp().abs() < 1 << 38).then(|| self.shown(utc, zone))
        };
        self.inputs.iter().find_map(read).ok_or_else(|| {
            err!(Invalid, "{text:?} is not a time in the form that the table's partitioning reads")
        })
    }
}

/// A Java date pattern in the form of `strftime`.
fn pattern(java: &str) -> Result<String> {
    let mut format = String::new();
    for (place, mut rest) in java.split('\'').enumerate() {
        while let Some(next) = rest.chars().next() {
            let run = rest.len() - rest.trim_start_matches(next).len();
            if place % 2 == 1 || !next.is_ascii_alphabetic() {
                format.push_str(&rest[..run].replace('%', "%%"));
            } else if let Some((_, known)) =
                LETTERS.iter().find(|(letters, _)| *letters == &rest[..run])
            {
                format.push_str(known);
            } else {
                bail!(
                    Unsupported,
                    "tarnfs does not know {:?} in the date pattern {java:?}",
                    &rest[..run]
                );
            }
            rest = &rest[run..];
        }
    }
    Ok(format)
}

/// A zone's name, or an offset as Java spells one: `GMT+8` or `GMT+08:00`.
fn parse_zone(name: &str) -> Result<WriterZone> {
    let offset = || {
        let rest = name.strip_prefix("GMT")?;
        let (hours, minutes) = rest.split_once(':').unwrap_or((rest, "0"));
        let seconds = hours.parse::<i8>().ok()?.unsigned_abs() as i32 * 3600
            + i32::from(minutes.parse::<u8>().ok()?) * 60;
        FixedOffset::east_opt(if hours.starts_with('-') { -seconds } else { seconds })
            .map(WriterZone::Inferred)
    };
    offset()
        .or(name.parse().ok().map(WriterZone::Named))
        .ok_or_else(|| err!(Unsupported, "tarnfs does not know the time zone {name:?}"))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::Int64Array;

    use super::*;

    fn path(settings: &str, value: ArrayRef) -> String {
        let lines = settings.split(';').map(|line| format!("\nhoodie.keygen.timebased.{line}"));
        let config =
            Config::parse(&format!("hoodie.table.version=6{}", lines.collect::<String>())).unwrap();
        TimePath::new(&config, WriterZone::UTC).unwrap().format(&value).unwrap().value(0).to_owned()
    }

    #[test]
    fn numbers_and_text_are_shown_in_the_output_zone() {
        let epoch =
            "timestamp.type=EPOCHMILLISECONDS;output.dateformat=yyyy-MM-dd hh;timezone=GMT+8:00";
        assert_eq!(
            path(epoch, Arc::new(Int64Array::from(vec![1_578_283_932_000]))),
            "2020-01-06 12"
        );
        assert_eq!(path(epoch, Arc::new(Int64Array::from(vec![None]))), "1970-01-01 08");
        let text = "timestamp.type=DATE_STRING;input.dateformat=yyyyMMdd,yyyy-MM-dd'T'HH:mm:ssZ;output.dateformat=yyyy/MM/dd/HH;output.timezone=UTC";
        assert_eq!(
            path(text, Arc::new(StringArray::from(vec!["2020-04-01T13:01:33-05:00"]))),
            "2020/04/01/18"
        );
        assert_eq!(path(text, Arc::new(StringArray::from(vec!["20200401"]))), "2020/04/01/00");
    }
}
