//! What an overwrite removes: every row of the partitions that its files have rows for.
//!
//! A partition of timestamps with a zone is a year, month, day or hour of UTC, but an overwrite
//! replaces those of the table's own zone. Such a local period overlaps up to three stored
//! partitions, whose rows are then looked at one by one.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use chrono_tz::Tz;
use iceberg::spec::{PartitionSpecRef, Struct};
use roaring::RoaringTreemap;

use tarnfs_base::error::Result;
use tarnfs_table::{TableFile, WriteBase};

use crate::data::Partitioner;
use crate::drops::RowMarks;
use crate::keys::{self, Keys};
use crate::stored_rows;

pub struct ReplacedPartitions<'a> {
    base: &'a dyn WriteBase,
    keys: &'a Keys,
    spec: PartitionSpecRef,
    zone: Tz,
    /// Both of these count time in the table's zone.
    partitioner: Partitioner,
    partitions: HashSet<Struct>,
}

impl<'a> ReplacedPartitions<'a> {
    pub fn new(base: &'a dyn WriteBase, keys: &'a Keys) -> Result<Self> {
        let (spec, zone) = (base.rules()?.partition_spec.clone(), base.description().time_zone()?);
        let partitioner = match base.grouping()? {
            Some(grouping) => Partitioner::by_paths(grouping, &keys.schema),
            None => Partitioner::new(&spec, &keys.schema, zone)?,
        };
        Ok(Self { base, keys, spec, zone, partitioner, partitions: HashSet::new() })
    }

    /// Notes the partitions of the rows that are written, and of the dropped rows that they came
    /// from, since a dropped row may lose to a later one in another partition.
    pub fn note(&mut self, dropped: &RecordBatch, written: &RecordBatch) -> Result<()> {
        let (marks, partitioner) = (RowMarks::of(dropped)?, &self.partitioner);
        // A row that lacks a partition column goes where its default or an earlier row puts it.
        let is_placed = |row| {
            !marks.deletes.value(row)
                && !partitioner.sources().any(|column| marks.lacks(row, column))
        };
        let runs = partitioner.runs(dropped)?.into_iter();
        let runs = runs.filter(|(_, rows)| rows.clone().any(is_placed));
        let runs = runs.chain(partitioner.runs(written)?);
        self.partitions.extend(runs.map(|(partition, _)| partition));
        Ok(())
    }

    /// Adds the partitions' rows to the dead, and tells how many were not dead already.
    pub fn remove(
        self,
        files: &[Arc<dyn TableFile>],
        dead: &mut BTreeMap<usize, RoaringTreemap>,
    ) -> Result<u64> {
        let overlapped =
            self.partitions.iter().flat_map(|local| self.partitioner.overlapped(local));
        let overlapped: HashSet<_> = overlapped.collect();
        let inside = |(index, file): (usize, &Arc<dyn TableFile>)| {
            let (spec_id, partition) = file.partition();
            let is_current = spec_id == self.spec.spec_id();
            if is_current && !overlapped.contains(partition) {
                return Ok(None);
            }
            let live = stored_rows::live_positions(self.base.env(), &**file)?;
            let is_whole = is_current && !self.partitioner.is_local();
            let rows = if is_whole { live } else { self.among(&**file, live)? };
            Ok((!rows.is_empty()).then_some((index, rows)))
        };
        let inside = self.base.env().parallel(files.iter().enumerate().collect(), inside)?;
        let mut removed = 0;
        for (file, rows) in inside.into_iter().flatten() {
            let dead = dead.entry(file).or_default();
            removed += rows.difference_len(dead);
            *dead |= rows;
        }
        Ok(removed)
    }

    /// Which of a file's live rows are replaced, where its partition does not settle that.
    fn among(&self, file: &dyn TableFile, live: RoaringTreemap) -> Result<RoaringTreemap> {
        let places: BTreeSet<_> = self.partitioner.sources().collect();
        if places.is_empty() {
            return Ok(if self.partitions.is_empty() { RoaringTreemap::new() } else { live });
        }
        let schema = keys::schema_of(places.into_iter().map(|at| self.keys.field(at).clone()))?;
        let partitioner = Partitioner::new(&self.spec, &schema, self.zone)?;
        let (mut inside, mut positions) = (RoaringTreemap::new(), live.iter());
        for batch in stored_rows::read(self.base.env(), file, &schema, live.clone())? {
            for (partition, rows) in partitioner.runs(&batch?)? {
                let is_replaced = self.partitions.contains(&partition);
                inside.extend(positions.by_ref().take(rows.len()).filter(|_| is_replaced));
            }
        }
        Ok(inside)
    }
}
