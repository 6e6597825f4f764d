//! An event's place in its database's log.

use serde::{Deserialize, Serialize};

/// A place in the log, and a place within what begins there. Later changes to a row compare higher.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition(pub u64, pub u64);

impl LogPosition {
    /// An offset in one of MySQL's numbered files, such as `binlog.000042`.
    pub fn in_binlog(file: &str, offset: u64, row: u64) -> Option<Self> {
        const OFFSET_BITS: u32 = 36;
        let number: u64 = file.rsplit_once('.')?.1.parse().ok()?;
        let start = number.checked_mul(1 << OFFSET_BITS).filter(|_| offset < 1 << OFFSET_BITS)?;
        Some(Self(start + offset, row))
    }

    /// PostgreSQL's log sequence number, as in `16/B374D848`.
    pub fn parse_lsn(text: &str) -> Option<u64> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let (high, low) = text.split_once('/')?;
        Some(half(high)? << 32 | half(low)?)
    }

    /// The number of transactions in a set of executed GTIDs, which rises across a failover too.
    /// MySQL writes `UUID:1-5:7,UUID:1-9`, and MariaDB the last of each domain, as `0-1-100`.
    pub fn of_gtid_set(set: &str) -> Option<Self> {
        let interval = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            last.parse::<u64>().ok()?.checked_sub(first.parse().ok()?)?.checked_add(1)
        };
        let count = |part: &str| match part.trim().split_once(':') {
            Some((_, all)) => {
                all.split(':').try_fold(0u64, |sum, it| sum.checked_add(interval(it)?))
            }
            None => part.trim().rsplit_once('-')?.1.parse().ok(),
        };
        let total = set.split(',').try_fold(0u64, |sum, part| sum.checked_add(count(part)?))?;
        Some(Self(total, 0))
    }
}

/// How far some records of a stream go.
#[derive(Clone, Copy, Default)]
pub struct StreamReach {
    /// Whether they end inside a transaction, if any of them tells.
    pub is_in_transaction: Option<bool>,
    /// The furthest of their events, and of the commits that they announce.
    pub highest: Option<LogPosition>,
}

impl StreamReach {
    pub fn then(self, later: Self) -> Self {
        Self {
            is_in_transaction: later.is_in_transaction.or(self.is_in_transaction),

            highest: later.highest.max(self.highest),
        }
    }
}

/// As a table stores it, in text that sorts as positions do.
impl std::fmt::Display for LogPosition {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:016X}/{:016X}", self.0, self.1)
    }
}
