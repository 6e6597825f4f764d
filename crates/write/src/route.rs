//! Sends each new row of a table with file groups to the group where it belongs.
//!
//! Other writers look for a key in base files, dead or not, and update every group that has it. So
//! a row goes to the group of its partition that has ever stored its key. Only a key that is new
//! there may start a group.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray};
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::{Destination, GroupId, Grouping, RoutedRows, TableFile};

use crate::fold::Folded;
use crate::index::Match;
use crate::keys::{self, Keys};
use crate::sort::{self, RowSorter, Sorted};
use crate::sort_budget;

pub struct Router<'a> {
    grouping: Arc<dyn Grouping>,
    keys: &'a Keys,
    files: &'a [Arc<dyn TableFile>],
    sorter: RowSorter,
    destinations: Vec<Destination>,
    /// The place of each destination, by its partition and its group's id.
    numbers: HashMap<String, u32>,
    superseded: HashMap<Location, RoaringTreemap>,
}

pub struct Routes {
    destinations: Vec<Destination>,
    rows: Sorted,
    superseded: HashMap<Location, RoaringTreemap>,
}

impl<'a> Router<'a> {
    pub fn new(
        env: &Arc<Env>,
        grouping: Arc<dyn Grouping>,
        keys: &'a Keys,
        files: &'a [Arc<dyn TableFile>],
    ) -> Self {
        let sorter = RowSorter::new(env, sort_budget(env));
        let (destinations, numbers, superseded) = Default::default();
        Self { grouping, keys, files, sorter, destinations, numbers, superseded }
    }

    pub fn push(&mut self, folded: &Folded) -> Result<()> {
        let (rows, files) = (&folded.rows, self.files);
        let partitions = self.grouping.partitions(rows)?;
        let fixed = self.grouping.fixed_groups(rows, &partitions)?;
        let orderings = keys::encode_columns(rows, self.keys.ordering)?;
        let group_of = |stored: &Match| files[stored.file].group();
        let (mut numbers, mut name) = (Vec::with_capacity(rows.num_rows()), String::new());
        for (row, partition) in partitions.iter().flatten().enumerate() {
            let is_here = |stored: &&Match| {
                self.keys.scope.is_some()
                    || group_of(stored).is_some_and(|group| *group.partition == *partition)
            };
            let stored = folded.stored_rows(row);
            let home = stored.iter().filter(is_here).max_by_key(|it| it.is_live).and_then(group_of);
            let (partition, id) = match (home, &fixed) {
                (Some(home), _) => (&*home.partition, &*home.id),
                (None, fixed) => (partition, fixed.as_ref().map_or("", |ids| &ids[row])),
            };
            name.clear();
            name.extend([partition, "\0", id]);
            let number = self.numbers.get(&name).copied().unwrap_or_else(|| {
                let group = GroupId { partition: partition.into(), id: id.into() };
                self.destinations.push(Destination { group, rows: 0, needs_rewrite: false });
                self.numbers.insert(name.clone(), self.numbers.len() as u32);
                self.numbers.len() as u32 - 1
            });
            let destination = &mut self.destinations[number as usize];
            destination.rows += 1;
            let mut earlier_file = None;
            for stored in stored.iter().filter(|stored| home.is_some() && group_of(stored) == home)
            {
                let is_repeat = earlier_file.replace(stored.file) == Some(stored.file);
                destination.needs_rewrite |= is_repeat || *stored.value > *orderings.value(row);
                let location = files[stored.file].location().clone();
                self.superseded.entry(location).or_default().insert(stored.position);
            }
            numbers.push(number.to_be_bytes());
        }
        let numbers: ArrayRef = Arc::new(BinaryArray::from_iter_values(numbers));
        self.sorter.push(sort::extended(rows, [numbers])?)
    }

    pub fn finish(self) -> Result<Routes> {
        let Self { destinations, superseded, sorter, .. } = self;
        Ok(Routes { destinations, rows: sorter.finish()?, superseded })
    }
}

impl Routes {
    pub fn rows(&self, is_overwrite: bool) -> Result<RoutedRows> {
        let rows = self.rows.stream()?.map(|batch| {
            let mut batch = batch?;
            batch.remove_column(batch.num_columns() - 1);
            Ok(batch)
        });
        Ok(RoutedRows {
            destinations: self.destinations.clone(),
            rows: Box::new(rows),
            superseded: self.superseded.clone(),
            is_overwrite,
        })
    }
}
