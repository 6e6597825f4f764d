//! Why a value was refused, and what to do about it.

use std::fmt::Display;

use chrono_tz::Tz;
use iceberg::spec::{PrimitiveType, Type};

use tarnfs_base::error::{Error, ErrorKind};

use crate::block::{Lines, shown};

/// What is wrong with one value. Small and without text, as it is on the path of every value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueProblem {
    NotNumber,
    NotTime,
    /// Not the column's kind of value at all.
    Mismatch,
    Rounds,
    Range,
    Lost,
    Coarse,
    OpenMark,
    MixedMarks,
    OpenOrder,
    OtherOrder,
    ShortYear,
    OtherPattern,
    Counted,
    TimeOfDay,
    Offset,
    ZoneName,
    WrongGuess,
    Skipped(Tz),
    Repeated(Tz),
}

impl ValueProblem {
    /// The rest of a sentence that begins with the value.
    pub fn explain(self, column: &Type) -> String {
        match self {
            Self::NotNumber => {
                format!("is not a number that {column} holds; write digits, with no unit or word")
            }
            Self::NotTime | Self::Mismatch => {
                format!("is not a valid {}{}", type_name(column), example(column))
            }
            Self::Rounds => format!("has more digits than {column} keeps; round it first"),
            Self::Range => {
                format!("is outside the range of {column}; correct it or widen the column")
            }
            Self::Lost => "is longer than the 15 digits a spreadsheet keeps, so it may have \
                been changed; enter it as text"
                .into(),
            Self::Coarse => {
                format!("is a float too large to be exact, and may have been rounded; use {column}")
            }
            Self::OpenMark => {
                "may have a decimal mark or a thousands separator, and the file does \
                not settle which; set the table property tarnfs.decimal-mark to point or comma"
                    .into()
            }
            Self::MixedMarks => {
                "has a decimal comma, but other numbers in the file have a decimal \
                point; use one mark throughout"
                    .into()
            }
            Self::OpenOrder => "may have the day or the month first, and the file does not settle \
                which; write 2025-01-31, or set the table property tarnfs.date-order to dmy or mdy"
                .into(),
            Self::OtherOrder => "has its day and month in the other order than tarnfs.date-order \
                or the file's other dates; write 2025-01-31"
                .into(),
            Self::OtherPattern => "is not in the inbox's date-format or timestamp-format".into(),
            Self::ShortYear => "has a year of two digits; write all four".into(),
            Self::Counted => format!(
                "is a number, not a {column}{}. If it counts from 1970, set the table property \
                 tarnfs.epoch-unit to s, ms, us or ns; if it is a spreadsheet's serial number, \
                 format the cells as dates",
                example(column)
            ),
            Self::TimeOfDay => "has a time of day, which a date would lose; remove it".into(),
            Self::Offset => "has an offset, which a time would lose; remove it".into(),
            Self::ZoneName => "names a zone, and such names are ambiguous; write an offset such \
                as +01:00"
                .into(),
            Self::WrongGuess => format!(
                "would change as a {column}, a type that was guessed from an earlier file. If the \
                 guess was wrong, create the table with --columns; if not, confirm it with \
                 tarnfs alter TABLE widen-column NAME {}",
                type_name(column).replace(' ', "")
            ),
            Self::Skipped(zone) => {
                format!("never happened in {zone}, whose clocks skipped it; add its offset")
            }
            Self::Repeated(zone) => {
                format!("happened twice in {zone}, whose clocks went back; add its offset")
            }
        }
    }
}

pub fn type_name(column: &Type) -> String {
    match column {
        Type::Struct(_) => "struct".into(),
        other => other.to_string(),
    }
}

fn example(column: &Type) -> &'static str {
    use PrimitiveType as P;
    match column {
        Type::Primitive(P::Boolean) => "; write true or false",
        Type::Primitive(P::Date) => "; write it as 2025-01-31",
        Type::Primitive(P::Time) => "; write it as 14:30:00",
        Type::Primitive(P::Timestamp | P::TimestampNs) => "; write it as 2025-01-31 14:30:00",
        Type::Primitive(P::Timestamptz | P::TimestamptzNs) => "; write it as 2025-01-31T14:30:00Z",
        Type::Primitive(P::Uuid) => "; write it as 123e4567-e89b-12d3-a456-426614174000",
        Type::Primitive(P::Binary | P::Fixed(_)) => "; write two hexadecimal digits for each byte",
        Type::List(_) => "; write a JSON array",
        Type::Map(_) | Type::Struct(_) => "; write a JSON object",
        _ => "",
    }
}

/// A refused value of a column, on its way up from however deep it was nested.
#[derive(Debug)]
pub struct Refusal {
    kind: ErrorKind,
    row: usize,
    /// From the column down to the value: `.address.zip`.
    path: String,
    why: String,
}

impl Refusal {
    pub fn new(row: usize, why: impl Display) -> Self {
        Self { kind: ErrorKind::Invalid, row, path: String::new(), why: why.to_string() }
    }

    /// Keeps the error's kind, so that a limit is still reported as one.
    pub fn of_error(row: usize, error: Error) -> Self {
        Self { kind: error.kind(), ..Self::new(row, error) }
    }

    pub fn of_value(row: usize, text: &str, fault: ValueProblem, column: &Type) -> Self {
        Self::new(row, format_args!("{} {}", shown(text), fault.explain(column)))
    }

    pub fn in_field(self, name: &str) -> Self {
        Self { path: format!(".{name}{}", self.path), ..self }
    }

    /// Moves from an element to the list or map that holds it.
    pub fn in_entries(self, offsets: &[i32]) -> Self {
        let after = offsets.partition_point(|offset| *offset as usize <= self.row);
        Self { row: after.saturating_sub(1), ..self }
    }

    /// For a value that is in no file.
    pub fn into_error(self) -> Error {
        Error::new(self.kind, self.why)
    }

    pub fn in_file(self, lines: &Lines, column: &str) -> Error {
        let line = lines.name(self.row);
        self.at(line, column)
    }

    pub fn at(self, place: impl Display, column: &str) -> Error {
        Error::new(self.kind, format_args!("{place}, column {column}{}: {}", self.path, self.why))
    }
}

/// For a limit on a whole block, which is refused only once it has been halved to one row.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::of_error(0, error)
    }
}

impl From<arrow::error::ArrowError> for Refusal {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::new(0, error)
    }
}
