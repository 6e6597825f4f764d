//! Merges a file group's logs with its base file, when someone first needs the result.
//!
//! One [`MergePlan`] answers both questions that the group's two slices ask: which base rows are dead,
//! and which log records to write out.

mod arrays;
mod logged;
mod plan;
mod probe;
mod records;
mod rules;
#[cfg(test)]
mod tests;
mod winners;

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hash;
use std::sync::Arc;

use iceberg::spec::{Literal, SchemaRef};
use roaring::RoaringTreemap;
use xxhash_rust::xxh3::Xxh3;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::memory::{Purpose, Reservation, memo_key};
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{Batches, Mapping, RowFilter, StoredFile};
use tarnfs_table::{DeadRows, DerivedFile};

pub use self::logged::LogSurvey;
pub use self::rules::{BY_COMMIT_TIME, BY_EVENT_TIME, MergeRules};

use self::plan::MergePlan;
use super::logs::Log;
use crate::schema::HudiColumns;

memo_key!(PlanKey(&'a str) => MergePlan);

/// A guess at the memory that a merge takes for each byte of its logs, and for its base file.
const MEMORY_PER_LOG_BYTE: u64 = 16;
const MEMORY_FOR_BASE: u64 = 2 << 20;

/// A base file.
#[derive(Clone)]
pub struct MergedBaseFile {
    pub location: Location,
    pub size: u64,
    pub mapping: Mapping,
}

pub struct Merge {
    pub env: Arc<Env>,
    pub rules: Arc<MergeRules>,
    pub columns: Arc<HudiColumns>,
    pub constants: Vec<(i32, Option<Literal>)>,
    pub base: Option<MergedBaseFile>,
    pub logs: Vec<Log>,
    /// How to find the table's columns in each commit's blocks.
    pub mappings: BTreeMap<String, Mapping>,
    pub modified_ms: i64,
}

impl Merge {
    fn plan(&self) -> Result<Arc<MergePlan>> {
        self.env.memory.memo(&PlanKey(&DerivedFile::id(self)), || {
            let _memory = self.reserve_memory();
            let plan = self.plan_within(self.env.memory.most(Purpose::Merge))?;
            let weight = plan.weight();
            Ok((plan, weight))
        })
    }

    fn reserve_memory(&self) -> Reservation<'_> {
        let bytes = self.logs.iter().map(|log| log.stamp.size.saturating_mul(MEMORY_PER_LOG_BYTE));
        self.env
            .memory
            .reserve(Purpose::Merge, bytes.fold(MEMORY_FOR_BASE, u64::saturating_add) as usize)
    }

    fn base_rows(
        &self,
        base: &MergedBaseFile,
        schema: &SchemaRef,
        rows: RowFilter,
    ) -> Result<Batches> {
        let file = StoredFile::open(&self.env, &base.location, base.size)?;
        file.batches(schema, &base.mapping, &self.constants, rows, None)
    }
}

impl DeadRows for Merge {
    /// A log's size is left out: an unfinished write may have added to it.
    fn id(&self) -> String {
        let mut hasher = Xxh3::new();
        (&self.rules, self.base.as_ref().map(|base| &base.location)).hash(&mut hasher);
        self.columns.in_millis.hash(&mut hasher);
        self.logs.iter().for_each(|log| (&log.location, &log.commits).hash(&mut hasher));
        format!("{:032x}", hasher.digest128())
    }

    fn count(&self) -> Option<u64> {
        None
    }

    fn read(&self) -> Result<RoaringTreemap> {
        Ok(self.plan()?.dead.clone())
    }
}

impl DerivedFile for Merge {
    fn id(&self) -> String {
        let log = self.logs.first().map_or("", |log| log.location.as_str());
        let (schema, marks) = (self.columns.schema.schema_id(), self.columns.hidden.len());
        format!("{log}#{}-{schema}-{marks}", DeadRows::id(self))
    }

    fn modified_ms(&self) -> i64 {
        self.modified_ms
    }

    fn write(&self, out: &mut File) -> Result<()> {
        let plan = self.plan()?;
        let _memory = self.reserve_memory();
        self.write_winners(&plan, &self.columns.schema, out)
    }
}
