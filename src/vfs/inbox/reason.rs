//! What a program can read back from `rejected/NAME.error`, which is otherwise for people.

use chrono::{DateTime, SecondsFormat, Utc};

/// Begins the last line. It comes after all that quotes the drop, so no drop can forge it.
const ARRIVED: &str = "It arrived at ";
/// The reason for a drop whose writer may not have finished always has these words.
pub(super) const MAY_BE_INCOMPLETE: &str = "may be incomplete";

pub struct Reason {
    /// When the drop was first refused. Mending it and failed retries leave this as it is.
    pub arrived: Option<DateTime<Utc>>,
    pub may_be_incomplete: bool,
}

impl Reason {
    pub fn parse(text: &str) -> Self {
        let time = text.lines().next_back().and_then(|line| line.strip_prefix(ARRIVED));
        Self {
            arrived: time.and_then(|time| time.trim_end_matches('.').parse().ok()),
            may_be_incomplete: text.contains(MAY_BE_INCOMPLETE),
        }
    }

    pub(super) fn last_line(arrived: DateTime<Utc>) -> String {
        format!("{ARRIVED}{}.\n", arrived.to_rfc3339_opts(SecondsFormat::Micros, true))
    }
}
