//! Settles what one value leaves open: `03/04/2025`, and `1,234`.
//!
//! A file's other values usually tell. Most files never raise the question, so the file is
//! surveyed only when a value first asks, and only as far as the first block with an answer. A
//! later value that contradicts the answer is refused.

use std::sync::OnceLock;

use chrono_tz::Tz;

use super::{DateOrder, Fault, Mark};
use crate::input::settings::Settings;

/// What a file's unmistakable values say.
#[derive(Clone, Copy, PartialEq)]
pub enum Evidence<T> {
    None,
    All(T),
    Mixed,
}

impl<T: PartialEq> Evidence<T> {
    pub fn and(self, found: T) -> Self {
        match self {
            Self::None => Self::All(found),
            Self::All(known) if known == found => Self::All(known),
            _ => Self::Mixed,
        }
    }
}

/// Looks through the file.
pub trait Survey: Send + Sync {
    fn marks(&self) -> Evidence<Mark>;
    fn orders(&self) -> Evidence<DateOrder>;
}

pub struct Rules {
    pub settings: Settings,
    pub zone: Tz,
    /// Semicolons separate fields where commas are decimal marks, so `1.234` is in doubt.
    semicolons: bool,
    survey: Box<dyn Survey>,
    marks: OnceLock<Evidence<Mark>>,
    orders: OnceLock<Evidence<DateOrder>>,
}

impl Rules {
    pub fn new(settings: Settings, zone: Tz, semicolons: bool, survey: Box<dyn Survey>) -> Self {
        Self { settings, zone, semicolons, survey, marks: OnceLock::new(), orders: OnceLock::new() }
    }

    fn marks(&self) -> Evidence<Mark> {
        *self.marks.get_or_init(|| self.survey.marks())
    }

    /// The mark of `1.234` or `1,234`. The file comes before the table's property, so that a
    /// table fed by hand still takes files that programs wrote.
    pub(super) fn decimal_mark(&self, has_point: bool) -> Result<Mark, Fault> {
        match (self.marks(), self.settings.decimal_mark) {
            (Evidence::All(mark), _) | (_, Some(mark)) => Ok(mark),
            (Evidence::None, None) if has_point && !self.semicolons => Ok(Mark::Point),
            _ => Err(Fault::OpenMark),
        }
    }

    pub(super) fn allow_decimal_comma(&self) -> Result<Mark, Fault> {
        match self.marks() {
            Evidence::All(Mark::Point) => Err(Fault::MixedMarks),
            _ => Ok(Mark::Comma),
        }
    }

    /// Chooses between the readings of a date. The table's property comes first: a file that
    /// breaks it is a warning that the next one could be misread.
    pub(super) fn order(&self, day: Option<i32>, month: Option<i32>) -> Result<i32, Fault> {
        let stated = self.settings.date_order.map(Evidence::All);
        match stated.unwrap_or_else(|| *self.orders.get_or_init(|| self.survey.orders())) {
            Evidence::All(DateOrder::DayFirst) => day.ok_or(Fault::OtherOrder),
            Evidence::All(DateOrder::MonthFirst) => month.ok_or(Fault::OtherOrder),
            Evidence::None | Evidence::Mixed => day.xor(month).ok_or(Fault::OpenOrder),
        }
    }
}
