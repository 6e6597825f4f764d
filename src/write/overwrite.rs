//! What an overwrite removes: every row of the partitions that its files have rows for.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use iceberg::spec::Struct;
use roaring::RoaringTreemap;

use super::data::Partitioner;
use super::drops::Marks;
use super::keys::{self, Keys};
use super::stored_rows;
use crate::error::Result;
use crate::table::iceberg::{IcebergTable, LiveFile, NewFile};

#[derive(Default)]
pub struct Replaced(HashSet<Struct>);

impl Replaced {
    /// Notes the partitions of a drop's rows, those that will lose to a later row included.
    pub fn note(&mut self, partitioner: &Partitioner, rows: &RecordBatch) -> Result<()> {
        let marks = Marks::of(rows)?;
        // A row that lacks a partition column goes where its default or an earlier row puts it.
        let is_placed = |row| {
            !marks.deletes.value(row)
                && !partitioner.sources().any(|column| marks.lacks(row, column))
        };
        let runs = partitioner.runs(rows)?.into_iter();
        self.0.extend(
            runs.filter(|(_, rows)| rows.clone().any(is_placed)).map(|(partition, _)| partition),
        );
        Ok(())
    }

    /// Adds the partitions' rows to the dead, and tells how many were not dead already.
    pub fn remove(
        mut self,
        table: &IcebergTable,
        keys: &Keys,
        written: &[NewFile],
        dead: &mut BTreeMap<usize, RoaringTreemap>,
    ) -> Result<u64> {
        self.0.extend(written.iter().map(|new| new.file.partition().clone()));
        let files = table.files(None)?;
        let spec_id = table.metadata().default_partition_spec_id();
        let may_be_inside = |file: &LiveFile| {
            file.entry.spec_id != spec_id || self.0.contains(&file.entry.partition)
        };
        let candidates = files.data.iter().enumerate().filter(|(_, file)| may_be_inside(file));
        let inside = table.env().parallel(
            candidates.collect(),
            |(index, file): (usize, &Arc<LiveFile>)| {
                let live = stored_rows::live_positions(table.env(), file)?;
                Ok((
                    index,
                    if file.entry.spec_id == spec_id {
                        live
                    } else {
                        self.among(table, keys, file, live)?
                    },
                ))
            },
        )?;
        let mut removed = 0;
        for (file, rows) in inside.into_iter().filter(|(_, rows)| !rows.is_empty()) {
            let dead = dead.entry(file).or_default();
            removed += rows.difference_len(dead);
            *dead |= rows;
        }
        Ok(removed)
    }

    /// A file from before the partitioning changed may hold rows of several partitions.
    fn among(
        &self,
        table: &IcebergTable,
        keys: &Keys,
        file: &LiveFile,
        live: RoaringTreemap,
    ) -> Result<RoaringTreemap> {
        let spec = table.metadata().default_partition_spec();
        let places: BTreeSet<_> = Partitioner::new(spec, &keys.schema)?.sources().collect();
        if places.is_empty() {
            return Ok(if self.0.is_empty() { RoaringTreemap::new() } else { live });
        }
        let schema = keys::schema_of(places.into_iter().map(|place| keys.field(place).clone()))?;
        let partitioner = Partitioner::new(spec, &schema)?;
        let (mut inside, mut positions) = (RoaringTreemap::new(), live.iter());
        for batch in stored_rows::read(table.env(), file, &schema, live.clone())? {
            for (partition, rows) in partitioner.runs(&batch?)? {
                let is_replaced = self.0.contains(&partition);
                inside.extend(positions.by_ref().take(rows.len()).filter(|_| is_replaced));
            }
        }
        Ok(inside)
    }
}
