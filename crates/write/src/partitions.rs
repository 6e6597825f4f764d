//! Naming partitions as their directories do, and dropping them.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use serde::Serialize;

use tarnfs_base::error::{Error, Result, bail, err};
use tarnfs_table::{Change, Level, TableFile, Writable, WriteBase, parse_level};

type Levels = [(String, Option<String>)];

/// Some of a partition's levels, as in `dt=2025-01-15/region=eu`.
#[derive(Clone, Debug)]
pub struct Filter(Vec<(String, Option<String>)>);

impl FromStr for Filter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let levels = text.trim_end_matches('/').split('/').map(parse_level).collect::<Option<_>>();
        levels
            .map(Self)
            .ok_or_else(|| err!(Invalid, "name a partition as its directory does: dt=2025-01-15"))
    }
}

impl Filter {
    /// Whether the rows of a partition match; `None` if it lacks a level, so that some may.
    pub fn covers(&self, partition: &Levels) -> Option<bool> {
        let mut covers = Some(true);
        for (name, wanted) in &self.0 {
            match partition.iter().find(|(level, _)| level.eq_ignore_ascii_case(name)) {
                Some((_, value)) if value != wanted => return Some(false),
                Some(_) => {}
                None => covers = None,
            }
        }
        covers
    }

    /// Refuses a filter that no file's partition matches, since that is usually a typing mistake.
    pub fn check(&self, table: &dyn WriteBase) -> Result<()> {
        let mut example = None;
        for files in group(&table.live_files()?) {
            let levels = table.partition_levels(&*files[0])?;
            if self.covers(&levels) == Some(true) {
                return Ok(());
            }
            example = example.or((!levels.is_empty()).then(|| path(&levels)));
        }
        let hint = example
            .map_or("it has none".to_owned(), |example| format!("it has {example}, for one"));
        bail!(NotFound, "the table has no partition {}; {hint}", path(&self.0))
    }
}

/// A partition's directories.
pub fn path(levels: &Levels) -> String {
    let directory = |(name, value): &(String, Option<String>)| {
        Level { name: name.clone(), column: None }.directory(value.as_deref())
    };
    levels.iter().map(directory).collect::<Vec<_>>().join("/")
}

/// The files of each partition, in the order met. No group is empty.
pub fn group(files: &[Arc<dyn TableFile>]) -> Vec<Vec<Arc<dyn TableFile>>> {
    let (mut groups, mut places) = (Vec::<Vec<_>>::new(), HashMap::new());
    for file in files {
        let place = *places.entry(file.partition()).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(file.clone());
    }
    groups
}

#[derive(Debug, Default, Serialize)]
pub struct Dropped {
    pub partitions: Vec<String>,
    pub files: usize,
    pub rows: u64,
}

/// Deletes every row of the partitions that a filter covers, in one commit.
pub fn drop_partitions(head: &dyn Writable, filters: &[Filter], dry_run: bool) -> Result<Dropped> {
    let mut dropped = Dropped::default();
    head.commit(|table| {
        let mut change = Change::default();
        dropped = Dropped::default();
        for files in group(&table.live_files()?) {
            let levels = table.partition_levels(&*files[0])?;
            let verdicts: Vec<_> = filters.iter().map(|filter| filter.covers(&levels)).collect();
            if verdicts.contains(&Some(true)) {
                dropped.partitions.push(path(&levels));
                for file in files {
                    dropped.files += 1;
                    dropped.rows +=
                        file.rows().saturating_sub(file.slice().dead_rows(table.env())?.len());
                    change.removed.push(file.location().clone());
                }
            } else if verdicts.contains(&None) {
                bail!(
                    Invalid,
                    "some files are not partitioned by that level. If the table's partitioning \
                     has it ({}), `tarnfs compact` rewrites them; then try again",
                    table.description().partitioning.join(", ")
                );
            }
        }
        filters.iter().try_for_each(|filter| filter.check(&**table))?;
        dropped.partitions.sort();
        change.counts.deleted = dropped.rows;
        Ok((!dry_run).then_some(change))
    })?;
    Ok(dropped)
}
