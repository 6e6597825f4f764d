//! Turns a dropped file into typed rows of a table, exactly or not at all.
//!
//! `source` cuts the file into parts that decode without each other, and each part into blocks
//! of named columns. `bind` matches those to the table's columns and has `value` convert them.
//! `pipeline` runs the parts on several threads and keeps their order, a few blocks at a time, so
//! a file of any size takes little memory. `bad_rows` keeps back the rows that fail, as far as an
//! inbox's `settings` allow. `infer` reads the same blocks to choose types, and `differences` to
//! explain a refusal.

mod bad_rows;
mod bind;
mod block;
mod changes;
mod database_text;
mod differences;
mod guess;
mod infer;
mod limits;
mod names;
mod object;
mod settings;
mod source;
mod source_type;
mod survey;
#[cfg(test)]
mod tests;
mod value;
mod zip_archive;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::buffer::BooleanBuffer;
use chrono_tz::Tz;
use iceberg::spec::SchemaRef;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, contain_panic};
use tarnfs_base::pipeline::{self, ResultStream};
use tarnfs_table::RowCheck;

pub use crate::bad_rows::FileTally;
pub use crate::bind::has_nan;
pub use crate::block::Lines;
pub use crate::differences::wider_types;
pub use crate::guess::{confirmed, is_guessed};
pub use crate::infer::{infer, widened};
pub use crate::names::SOURCE_POSITION;
pub use crate::settings::{
    AUTO_ADD, CommitOn, INBOX_KEYS, INBOX_PREFIX, InboxSettings, OnDuplicate, RowLimit,
    SOURCE_TABLES,
};
pub use crate::source::events::split::{SplitStream, split};
pub use crate::source::events::{
    FeedHistory, LogPosition, Origins, SourceTable, SourceTableGuard, StreamReach,
};
pub use crate::source_type::{Database, SourceType, record_source_type};
pub use crate::value::retype::retyped;
pub use crate::zip_archive::unpacked;

use crate::bad_rows::{BadRowFilter, SharedTally};
use crate::bind::Binder;
use crate::block::RawBlock;
use crate::names::Names;
use crate::settings::InputSettings;
use crate::source::{ExpectedColumns, InputSource};
use crate::survey::FileSurvey;
use crate::value::ParsingRules;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropMode {
    Upsert,
    /// Sets the file's columns on keys that exist.
    Update,
    Delete,
    /// Replaces the partitions that the file has rows for.
    Overwrite,
    /// The file is the whole table. Only the rows that differ are written.
    Replace,
}

impl DropMode {
    /// Whether it removes rows that the file does not name.
    pub fn removes_others(self) -> bool {
        matches!(self, Self::Overwrite | Self::Replace)
    }
}

/// Ends the name of a file of the bad rows that were kept back from another.
pub const BAD_ROWS_SUFFIX: &str = ".bad";

#[derive(Clone, Debug)]
pub struct Input {
    /// Where the bytes are. They are opened more than once, so this is a regular file.
    pub path: PathBuf,
    /// What the user called it. Its extension decides the format.
    pub name: String,
    /// The `column=value` directories above it, unescaped.
    pub levels: Vec<(String, Option<String>)>,
    /// The named inbox whose settings it is read under.
    pub inbox: Option<String>,
    pub tally: SharedTally,
    /// Where its change events come from, as far as it has been read.
    pub origins: Origins,
    /// Whether it is a part that [`split`] made. No setting of an inbox applies to one.
    pub is_routed: bool,
    /// Whether its route sends several source tables to one table on purpose.
    pub merges_tables: bool,
    /// Keeps the bytes on disk, if they are a copy that was made for this input.
    pub temporary: Option<Arc<tempfile::TempPath>>,
}

impl Input {
    pub fn new(path: PathBuf, name: String) -> Self {
        let (levels, inbox, tally, origins, temporary) = Default::default();
        Self {
            path,
            name,
            levels,
            inbox,
            tally,
            origins,
            is_routed: false,
            merges_tables: false,
            temporary,
        }
    }
}

/// The table that a file is read for.
#[derive(Clone)]
pub struct TargetTable {
    pub schema: SchemaRef,
    pub key: Vec<i32>,
    /// The columns of `key` that only give the partition within which the rest is unique. A row
    /// must have them, but they may be null.
    pub key_scope: Vec<i32>,
    pub ordering: Option<i32>,
    /// Levels such as `ts_day`, which a copied directory has and which are not columns.
    pub transform_levels: Vec<String>,
    pub properties: BTreeMap<String, String>,
    pub zone: Tz,
    pub checks: Vec<RowCheck>,
    pub feed: FeedHistory,
}

impl TargetTable {
    /// A table with no key, and no rule but its columns' types.
    pub fn new(schema: SchemaRef, properties: BTreeMap<String, String>) -> Self {
        let (key, key_scope, ordering, transform_levels, zone, checks, feed) = Default::default();
        Self { schema, key, key_scope, ordering, transform_levels, properties, zone, checks, feed }
    }

    pub fn guard(&self) -> SourceTableGuard {
        let patterns =
            self.properties.get(SOURCE_TABLES).into_iter().flat_map(|list| list.split(','));
        SourceTableGuard {
            fed_from: self.feed.tables.clone(),
            patterns: patterns.map(|it| it.trim().to_owned()).collect(),
        }
    }

    fn is_transform_level(&self, name: &str) -> bool {
        self.transform_levels.iter().any(|level| names::fold(level) == names::fold(name))
    }

    fn expected(&self, env: &Env, input: &Input) -> Result<Arc<ExpectedColumns>> {
        let names = Names::new(self.schema.as_struct().fields());
        let key = (0..names.fields.len()).filter(|at| self.key.contains(&names.fields[*at].id));
        let mut properties = self.properties.clone();
        properties.retain(|key, _| !input.is_routed || !key.starts_with(INBOX_PREFIX));
        let positions = names.field(SOURCE_POSITION).map(|field| field.id);
        Ok(Arc::new(ExpectedColumns {
            key: key.collect(),
            names,
            settings: InputSettings::parse(&properties, input.inbox.as_deref())?,
            held_bytes: limits::held_bytes(env.memory.limit()),
            has_positions: positions.is_some() && positions == self.ordering,
            origins: input.origins.clone(),
            replaced_up_to: self.feed.replaced_up_to.clone(),
            guard: (!input.merges_tables && !self.schema.as_struct().fields().is_empty())
                .then(|| self.guard()),
            is_routed: input.is_routed,
            is_surveyed: false,
        }))
    }
}

/// Which rows of a file have a column. One that has not keeps its stored value.
#[derive(Clone, Debug, PartialEq)]
pub enum Presence {
    All,
    None,
    Some(BooleanBuffer),
}

impl Presence {
    pub fn has(&self, row: usize) -> bool {
        match self {
            Self::All => true,
            Self::None => false,
            Self::Some(present) => present.value(row),
        }
    }
}

/// One or more consecutive rows of a file.
#[derive(Clone, Debug)]
pub struct InputRows {
    /// Every column of the table, in order and nullable. An absent value is null.
    pub batch: RecordBatch,
    pub present: Vec<Presence>,
    /// The rows that delete their key, if any do.
    pub deletes: Option<BooleanBuffer>,
    /// In a change stream, the deletes and the creates. Such a delete beats a later row that has the
    /// same ordering value, unless that row is a create.
    pub wins_ties: Option<BooleanBuffer>,
    /// Set for the deletes of a change stream, and for its partial rows: those that leave out a
    /// value which did not change. A partial row takes that value from the key whose delete has the
    /// same id, or from its own key if the id is [`SAME_KEY`].
    pub change_ids: Option<UInt64Array>,
    pub lines: Lines,
}

pub const SAME_KEY: u64 = 0;

/// The file's rows, in order. Every row has its key; every row but a delete has no null in a
/// required column that is present and, except in an update, has its ordering value.
pub fn read(
    env: &Arc<Env>,
    input: &Input,
    target: &TargetTable,
    mode: DropMode,
) -> Result<ResultStream<InputRows>> {
    let expected = target.expected(env, input).map_err(|error| refusal(error, &input.name))?;
    let explain = {
        let (input, target, expected) = (input.clone(), target.clone(), expected.clone());
        move |error| {
            differences::with_differences(
                refusal(error, &input.name),
                &input,
                &target,
                mode,
                &expected,
            )
        }
    };
    let rows = contain_panic(|| {
        if mode == DropMode::Replace {
            expected.check_dump_is_current()?;
        }
        let (source, rules) = open(input, &expected, target.zone)?;
        let filter = BadRowFilter {
            // Leaving a row out would delete the stored one.
            limit: if mode.removes_others() {
                RowLimit::Count(0)
            } else {
                expected.settings.max_bad_rows
            },
            dialect: expected.settings.dialect.clone(),
            head: source.head.clone(),
            tally: input.tally.clone(),
        };
        let (binder, enough) =
            (Binder::new(input, target, mode, expected, rules)?, filter.enough());
        let sift = move |block: &RawBlock| bad_rows::sift(&binder, block, enough).map(Some);
        Ok(filter.apply(decode(env, source, sift)?))
    });
    Ok(Box::new(rows.map_err(&explain)?.map(move |rows| rows.map_err(&explain))))
}

/// Checks the table properties that say how drops are read.
pub fn check_properties(properties: &BTreeMap<String, String>) -> Result<()> {
    let names = InboxSettings::names(properties);
    let mut inboxes = [None].into_iter().chain(names.iter().map(|name| Some(name.as_str())));
    inboxes.try_for_each(|inbox| InputSettings::parse(properties, inbox).map(drop))
}

fn open(
    input: &Input,
    expected: &Arc<ExpectedColumns>,
    zone: Tz,
) -> Result<(InputSource, ParsingRules)> {
    let source = source::open(input, expected)?;
    let survey = Box::new(FileSurvey { input: input.clone(), expected: expected.clone() });
    let rules = ParsingRules::new(expected.settings.clone(), zone, source.mark_hint, survey);
    Ok((source, rules))
}

/// What `work` makes of each block, in order. A block for which it passes a limit is tried again
/// in halves, so only a single row is ever refused for its size.
fn decode<T: Send + 'static>(
    env: &Env,
    source: InputSource,
    work: impl Fn(&RawBlock) -> Result<Option<T>> + Send + Sync + 'static,
) -> Result<ResultStream<T>> {
    // Starting threads costs more than decoding a small file.
    let threads = if source.stored_bytes < limits::PART_BYTES as u64 { 1 } else { env.threads };
    let fitting = env.memory.limit() as u64 / 8 / source.part_bytes.max(1);
    let work = Arc::new(work);
    let parts = source.parts.map(move |part| {
        let (work, mut blocks, mut halves) = (work.clone(), part?, Vec::new());
        Ok(pipeline::stream(move || {
            while let Some(block) = halves.pop().map(Ok).or_else(|| blocks.next()).transpose()? {
                match work(&block) {
                    Ok(None) => {}
                    Err(error) if error.kind() == ErrorKind::Limit && block.rows > 1 => {
                        let rows = Vec::from_iter(0..block.rows);
                        let (first, second) = rows.split_at(block.rows / 2);
                        let (first, second) = (block.select(first)?, block.select(second)?);
                        halves.extend([second, RawBlock { malformed: block.malformed, ..first }]);
                    }
                    result => return result,
                }
            }
            Ok(None)
        }))
    });
    let results = pipeline::flatten(Box::new(parts), threads.min(fitting as usize))?;
    let verdict = std::iter::once_with(source.finish).filter_map(|verdict| verdict.err().map(Err));
    Ok(pipeline::guarded(results.chain(verdict)))
}

/// Whatever a library finds wrong with a drop is the drop's fault, not a table's.
fn refusal(error: Error, name: &str) -> Error {
    match error.kind() {
        ErrorKind::Corrupt | ErrorKind::Unsupported => error.with_kind(ErrorKind::Invalid),
        _ => error,
    }
    .context(name)
}
