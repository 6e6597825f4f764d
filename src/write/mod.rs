//! From typed rows to a staged snapshot.
//!
//! A commit sorts each drop's rows by key ([`drops`], [`sort`]) and merges them. It then takes
//! them a window at a time: looks the keys up ([`index`]), applies each key's rows one after
//! another ([`fold`]), and writes the winners ([`data`]). The rows they replace become position
//! deletes. [`plan`] is one such pass, and [`commit`] repeats it when a race is lost.

mod commit;
mod data;
mod drops;
mod duplicates;
mod fold;
mod index;
mod keys;
mod overwrite;
mod plan;
mod remembered;
mod rewrite;
mod sort;
mod stored_rows;
#[cfg(test)]
mod tests;
mod window;

use std::sync::Arc;

pub use commit::{commit, commit_rows, validate};
pub use duplicates::{Duplicates, duplicate_keys};
pub use remembered::{carry_remembered, remembered};
pub use rewrite::{Rewritten, rewrite};

use crate::env::Env;
use crate::error::{Result, err};
use crate::input::{Input, Mode};
use crate::store::Location;
use crate::table::iceberg::IcebergTable;
use crate::table::{Counts, Source};

/// One drop: files that are applied in order, all or none.
#[derive(Clone, Debug)]
pub struct Request {
    /// What history records of it. The first one's id is the drop's.
    pub sources: Vec<Source>,
    pub mode: Mode,
    pub inputs: Vec<Input>,
    /// An earlier try may have been committed, so look for the id in history first.
    pub retry: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// `None` when the drop had no rows.
    pub snapshot: Option<String>,
    pub counts: Counts,
}

/// Stored files that no snapshot names yet. They are removed unless [`Uncommitted::keep`] is called.
struct Uncommitted {
    env: Arc<Env>,
    locations: Vec<Location>,
}

impl Uncommitted {
    fn new(env: &Arc<Env>) -> Self {
        Self { env: env.clone(), locations: Vec::new() }
    }

    fn add(&mut self, location: Location) -> Location {
        self.locations.push(location.clone());
        location
    }

    fn keep(&mut self) -> Vec<Location> {
        std::mem::take(&mut self.locations)
    }
}

impl Drop for Uncommitted {
    fn drop(&mut self) {
        // After one failure the store is likely down, and orphan cleanup takes the rest.
        let _ = self
            .env
            .parallel_io(std::mem::take(&mut self.locations), |file| self.env.store.delete(&file));
    }
}

/// A table property that is a number, given with its default.
fn number_property(table: &IcebergTable, (name, default): (&str, u64)) -> Result<u64> {
    table.metadata().properties().get(name).map_or(Ok(default), |text| {
        text.trim()
            .parse()
            .map_err(|_| err!(Invalid, "the table's {name} is {text:?}, not a number"))
    })
}

/// What one sort may hold. A commit has two at most, beside a window and a row group.
fn sort_budget(env: &Env) -> usize {
    env.memory.limit() / 12
}
