//! Settles what one value leaves open: `03/04/2025`, and `1,234`.
//!
//! A file's other values usually tell. Most files never raise the question, so the file is
//! surveyed only when a value first asks, and only as far as the first block with an answer. A
//! later value that contradicts the answer is refused.

use std::sync::OnceLock;

use chrono_tz::Tz;

use super::{DateOrder, DecimalMark, ValueProblem};
use crate::settings::InputSettings;

/// What a file's unmistakable values say.
#[derive(Clone, Copy, PartialEq)]
pub enum ConventionEvidence<T> {
    None,
    All(T),
    Mixed,
}

impl<T: PartialEq> ConventionEvidence<T> {
    pub fn and(self, found: T) -> Self {
        match self {
            Self::None => Self::All(found),
            Self::All(known) if known == found => Self::All(known),
            _ => Self::Mixed,
        }
    }
}

/// Looks through the file.
pub trait ConventionFinder: Send + Sync {
    fn marks(&self) -> ConventionEvidence<DecimalMark>;
    fn orders(&self) -> ConventionEvidence<DateOrder>;
}

/// What a file's format says about its decimal mark.
#[derive(Clone, Copy, PartialEq)]
pub enum MarkHint {
    None,
    /// Semicolons separate fields where commas are decimal marks, so `1.234` is in doubt.
    Semicolons,
    /// Commas separate its fields, as in the CSV that tarnfs writes.
    Commas,
    /// A database wrote it, always with a point.
    Dump,
}

impl MarkHint {
    pub fn of_separator(separator: u8) -> Self {
        match separator {
            b';' => Self::Semicolons,
            b',' => Self::Commas,
            _ => Self::None,
        }
    }
}

pub struct ParsingRules {
    pub settings: InputSettings,
    pub zone: Tz,
    hint: MarkHint,
    survey: Box<dyn ConventionFinder>,
    marks: OnceLock<ConventionEvidence<DecimalMark>>,
    orders: OnceLock<ConventionEvidence<DateOrder>>,
}

impl ParsingRules {
    pub fn new(
        settings: InputSettings,
        zone: Tz,
        hint: MarkHint,
        survey: Box<dyn ConventionFinder>,
    ) -> Self {
        Self { settings, zone, hint, survey, marks: OnceLock::new(), orders: OnceLock::new() }
    }

    fn marks(&self) -> ConventionEvidence<DecimalMark> {
        *self.marks.get_or_init(|| self.survey.marks())
    }

    /// The mark of `1.234` or `1,234`. The file comes before the table's property, so that a
    /// table fed by hand still takes files that programs wrote. So does the separator, in a
    /// column whose own values are written with three places.
    pub(super) fn decimal_mark(
        &self,
        has_point: bool,
        has_three_places: bool,
    ) -> Result<DecimalMark, ValueProblem> {
        if has_point && self.hint == MarkHint::Dump {
            return Ok(DecimalMark::Point);
        }
        let may_be_ours = has_point && has_three_places && self.hint == MarkHint::Commas;
        match (self.marks(), self.settings.decimal_mark) {
            (ConventionEvidence::None, _) if may_be_ours => Ok(DecimalMark::Point),
            (ConventionEvidence::All(mark), _) | (_, Some(mark)) => Ok(mark),
            (ConventionEvidence::None, None) if has_point && self.hint != MarkHint::Semicolons => {
                Ok(DecimalMark::Point)
            }
            _ => Err(ValueProblem::OpenMark),
        }
    }

    pub(super) fn allow_decimal_comma(&self) -> Result<DecimalMark, ValueProblem> {
        match self.marks() {
            ConventionEvidence::All(DecimalMark::Point) => Err(ValueProblem::MixedMarks),
            _ => Ok(DecimalMark::Comma),
        }
    }

    /// Chooses between the readings of a date. The table's property comes first: a file that
    /// breaks it is a warning that the next one could be misread.
    pub(super) fn order(&self, day: Option<i32>, month: Option<i32>) -> Result<i32, ValueProblem> {
        let stated = self.settings.date_order.map(ConventionEvidence::All);
        match stated.unwrap_or_else(|| *self.orders.get_or_init(|| self.survey.orders())) {
            ConventionEvidence::All(DateOrder::DayFirst) => day.ok_or(ValueProblem::OtherOrder),
            ConventionEvidence::All(DateOrder::MonthFirst) => month.ok_or(ValueProblem::OtherOrder),
            ConventionEvidence::None | ConventionEvidence::Mixed => {
                day.xor(month).ok_or(ValueProblem::OpenOrder)
            }
        }
    }
}
