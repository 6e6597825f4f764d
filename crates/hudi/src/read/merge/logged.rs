//! A group's log records as a writer needs them: with their meta columns, and one log at a time.
//!
//! A reader's file of winning records changes with every commit to the group. A log does not, so a
//! writer takes each as a file of its own, whose losing records are dead rows. The key index then
//! reads a log once. A writer also knows what its own log does to the merge, and saves redoing it.

use std::fs::File;
use std::sync::Arc;

use arrow::array::RecordBatch;
use iceberg::spec::{Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use roaring::RoaringTreemap;

use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::memory::memo_key;
use tarnfs_table::parquet_file;
use tarnfs_table::{DeadRows, DerivedFile};

use super::plan::{FIRST_LOG_ROW, MergePlan};
use super::records::{UpdatedColumns, Visitor};
use super::{Merge, PlanKey};
use crate::read::logs::Log;
use crate::wire::deletes::{Delete, Scalar};

memo_key!(SurveyKey(&'a str, &'a [String]) => LogSurvey);

/// What one log holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogSurvey {
    pub rows: u64,
    pub deletes: u64,
    /// Whether its records make sense only with others: they are partial, or a retry lies elsewhere.
    pub is_irregular: bool,
    /// Whether a delete has an ordering value, which a later record of its key would have to beat.
    pub has_ordered_deletes: bool,
}

/// Every record of one log, or the winning records of all, with the columns of `schema`.
struct LoggedRows {
    merge: Arc<Merge>,
    log: Option<usize>,
    schema: SchemaRef,
}

/// The records of one log that do not stand.
struct LosingRecords {
    merge: Arc<Merge>,
    /// How many records the logs before it have.
    first: u64,
    rows: u64,
}

impl Visitor for LogSurvey {
    fn rows(&mut self, batch: RecordBatch, partial: &UpdatedColumns) -> Result<()> {
        self.rows += batch.num_rows() as u64;
        self.is_irregular |= partial.is_some();
        Ok(())
    }

    fn delete(&mut self, Delete { ordering, .. }: Delete) {
        self.deletes += 1;
        self.has_ordered_deletes |= !matches!(ordering[..], [] | [Scalar::Null | Scalar::Int(0)]);
    }
}

impl Visitor for ArrowWriter<&mut File> {
    fn rows(&mut self, batch: RecordBatch, _: &UpdatedColumns) -> Result<()> {
        Ok(self.write(&batch)?)
    }
}

impl Merge {
    pub fn surveys(&self) -> Result<Vec<LogSurvey>> {
        let survey = |log: &Log| {
            let mut survey = LogSurvey::default();
            match self.visit_logs(
                std::slice::from_ref(log),
                &Arc::new(Schema::builder().build()?),
                &mut survey,
            ) {
                // The whole merge tells a torn block that was retried from damage.
                Err(error) if error.kind() == ErrorKind::Corrupt => survey.is_irregular = true,
                visited => visited?,
            }
            Ok((survey, size_of::<LogSurvey>()))
        };
        let remembered = |log: &Log| {
            Ok(*self.env.memory.memo(&SurveyKey(&log.id(), &log.commits), || survey(log))?)
        };
        self.logs.iter().map(remembered).collect()
    }

    /// Every record of the log at a place.
    pub fn log_rows(self: &Arc<Self>, log: usize, schema: &SchemaRef) -> Arc<dyn DerivedFile> {
        Arc::new(LoggedRows { merge: self.clone(), log: Some(log), schema: schema.clone() })
    }

    /// The dead rows of a log that has `rows` records, after logs that have `first`.
    pub fn losing_records(self: &Arc<Self>, first: u64, rows: u64) -> Arc<dyn DeadRows> {
        Arc::new(LosingRecords { merge: self.clone(), first, rows })
    }

    /// The records that stand, and how many they are.
    pub fn winning_rows(
        self: &Arc<Self>,
        schema: &SchemaRef,
    ) -> Result<(Arc<dyn DerivedFile>, u64)> {
        let (plan, rows) =
            (self.plan()?, LoggedRows { merge: self.clone(), log: None, schema: schema.clone() });
        Ok((Arc::new(rows), plan.winners.len() + plan.blends.len() as u64))
    }

    /// Remembers the result of this merge, whose last log was just added to those of `before`. Every
    /// record of that log stands. `dead` has the rows that it ends: the base file's, if the group has
    /// one, and then those of each earlier log.
    pub fn remember_appended(
        &self,
        before: Option<&Self>,
        dead: &[RoaringTreemap],
        added: LogSurvey,
    ) -> Result<()> {
        let earlier = before.map_or(&[][..], |before| &before.logs);
        let is_same = |(a, b): (&Log, &Log)| (&a.location, &a.commits) == (&b.location, &b.commits);
        let Some((last, others)) = self.logs.split_last() else { return Ok(()) };
        let known = match before {
            Some(before) => self.env.memory.peek(&PlanKey(&DerivedFile::id(before))),
            None => Some(Arc::default()),
        };
        let follows = others.len() == earlier.len() && others.iter().zip(earlier).all(is_same);
        let Some(known) = known.filter(|known| follows && known.blends.is_empty()) else {
            return Ok(());
        };
        let mut plan = MergePlan {
            dead: known.dead.clone(),
            winners: known.winners.clone(),
            blends: Vec::new(),
        };
        let (of_base, of_logs) = dead.split_at(usize::from(self.base.is_some()).min(dead.len()));
        of_base.iter().for_each(|rows| plan.dead |= rows);
        let mut first = FIRST_LOG_ROW;
        for (survey, rows) in before.map(Self::surveys).transpose()?.iter().flatten().zip(of_logs) {
            rows.iter().for_each(|row| _ = plan.winners.remove(first + row));
            first += survey.rows;
        }
        plan.winners.insert_range(first..first + added.rows);
        let (memory, weight) = (&self.env.memory, plan.weight());
        memory.insert(
            &SurveyKey(&last.id(), &last.commits),
            Arc::new(added),
            size_of::<LogSurvey>(),
        );
        memory.insert(&PlanKey(&DerivedFile::id(self)), Arc::new(plan), weight);
        Ok(())
    }
}

impl DerivedFile for LoggedRows {
    fn id(&self) -> String {
        let columns = (self.schema.schema_id(), self.schema.as_struct().fields().len());
        match self.log.and_then(|at| self.merge.logs.get(at)) {
            Some(log) => format!("{} {:?} {columns:?}", log.id(), log.commits),
            None => format!("{} {columns:?}", DerivedFile::id(&*self.merge)),
        }
    }

    fn modified_ms(&self) -> i64 {
        self.merge.modified_ms
    }

    fn write(&self, out: &mut File) -> Result<()> {
        let Some(at) = self.log else {
            let plan = self.merge.plan()?;
            let _memory = self.merge.reserve_memory();
            return self.merge.write_winners(&plan, &self.schema, out);
        };
        let properties = parquet_file::writer_properties().build();
        let mut writer =
            parquet_file::writer(out, parquet_file::arrow_schema(&self.schema)?, properties)?;
        self.merge.visit_logs(&self.merge.logs[at..=at], &self.schema, &mut writer)?;
        Ok(writer.close().map(drop)?)
    }
}

impl DeadRows for LosingRecords {
    fn id(&self) -> String {
        DeadRows::id(&*self.merge)
    }

    fn count(&self) -> Option<u64> {
        None
    }

    fn read(&self) -> Result<RoaringTreemap> {
        let (plan, first) = (self.merge.plan()?, FIRST_LOG_ROW + self.first);
        Ok((0..self.rows).filter(|row| !plan.winners.contains(first + row)).collect())
    }
}
