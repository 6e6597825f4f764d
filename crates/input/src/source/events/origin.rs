//! Where events come from: their producer, their table, and what they say of its columns.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use wildmatch::WildMatch;
use xxhash_rust::xxh3::Xxh3Default;

use tarnfs_base::error::{Result, bail};

use super::LogPosition;
use super::debezium::ConnectSchema;
use crate::block::shown;
use crate::limits;
use crate::settings::SOURCE_TABLES;
use crate::source_type::SourceType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Producer {
    Debezium(Connector),
    Wal2json,
    Canal,
    Maxwell,
}

/// The database that Debezium reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Connector {
    Mysql,
    Postgresql,
    SqlServer,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceTable {
    pub database: Option<String>,
    pub schema: Option<String>,
    pub table: String,
}

impl SourceTable {
    pub(super) fn of([database, schema, table]: [Option<&str>; 3]) -> Option<Self> {
        let (database, schema) = (database.map(str::to_owned), schema.map(str::to_owned));
        Some(Self { database, schema, table: table?.to_owned() })
    }

    /// `schema.table`, or in MySQL `database.table`.
    pub fn name(&self) -> String {
        let within = self.schema.as_ref().or(self.database.as_ref());
        within.map_or(self.table.clone(), |within| format!("{within}.{}", self.table))
    }

    /// A pattern may give the table alone, or after its schema, its database or both.
    pub fn matches(&self, pattern: &str) -> bool {
        let (pattern, table) = (WildMatch::new(pattern), &self.table);
        let both =
            self.database.as_ref().zip(self.schema.as_ref()).map(|(a, b)| format!("{a}.{b}"));
        let mut prefixes = [&self.database, &self.schema, &both].into_iter().flatten();
        pattern.matches(table) || prefixes.any(|it| pattern.matches(&format!("{it}.{table}")))
    }
}

pub struct EventOrigin {
    /// A hash of all the rest.
    pub id: u128,
    pub producer: Producer,
    pub table: Option<SourceTable>,
    /// The source's columns in order, if the events declare them, with each type that has a home.
    pub columns: Vec<(String, Option<SourceType>)>,
    /// The source's primary key, if the events name it.
    pub key: Vec<String>,
    pub(super) connect: Option<ConnectSchema>,
}

impl EventOrigin {
    pub(super) fn new(producer: Producer, table: Option<SourceTable>) -> Self {
        Self { id: 0, producer, table, columns: Vec::new(), key: Vec::new(), connect: None }
    }

    /// Whether its rows have no column beyond [`EventOrigin::columns`]. A delete from wal2json has no row.
    pub fn declares_its_columns(&self) -> bool {
        !self.columns.is_empty() || self.producer == Producer::Wal2json
    }
}

/// An origin, and the first line that has it.
type FirstSeen = (u64, Arc<EventOrigin>);

/// The origins that reading a file has met so far.
#[derive(Clone, Default)]
pub struct Origins {
    known: Arc<Mutex<HashMap<u128, FirstSeen>>>,
    furthest: Arc<Mutex<Option<LogPosition>>>,
}

impl std::fmt::Debug for Origins {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_set().entries(self.table_names()).finish()
    }
}

impl Origins {
    /// The origin that `facts` decide. Only its first event pays for `describe`.
    pub(super) fn find_or_add(
        &self,
        line: u64,
        facts: impl Hash,
        describe: impl FnOnce() -> Result<EventOrigin>,
    ) -> Result<Arc<EventOrigin>> {
        let mut hasher = Xxh3Default::new();
        facts.hash(&mut hasher);
        let (id, mut known) = (hasher.digest128(), self.known.lock());
        if let Some((first_line, origin)) = known.get_mut(&id) {
            *first_line = line.min(*first_line);
            return Ok(origin.clone());
        }
        if known.len() >= limits::EVENT_SCHEMAS {
            let limit = limits::EVENT_SCHEMAS;
            bail!(
                Limit,
                "the events have more than the limit of {limit} tables and schemas; split the file"
            );
        }
        let origin = Arc::new(EventOrigin { id, ..describe()? });
        known.insert(id, (line, origin.clone()));
        Ok(origin)
    }

    pub(super) fn reach(&self, position: LogPosition) {
        let mut furthest = self.furthest.lock();
        *furthest = Some(position).max(*furthest);
    }

    /// The furthest position that has been given to a table that is ordered by them.
    pub fn furthest(&self) -> Option<String> {
        self.furthest.lock().map(|position| position.to_string())
    }

    pub(super) fn add(&self, line: u64, origin: &Arc<EventOrigin>) {
        self.known.lock().entry(origin.id).or_insert_with(|| (line, origin.clone()));
    }

    pub(super) fn get(&self, id: u128) -> Option<Arc<EventOrigin>> {
        Some(self.known.lock().get(&id)?.1.clone())
    }

    /// In the order of the file.
    pub fn all(&self) -> Vec<Arc<EventOrigin>> {
        let mut all: Vec<_> = self.known.lock().values().cloned().collect();
        all.sort_by_key(|(line, origin)| (*line, origin.id));
        all.into_iter().map(|(_, origin)| origin).collect()
    }

    pub fn table_names(&self) -> BTreeSet<String> {
        self.known.lock().values().filter_map(|(_, it)| Some(it.table.as_ref()?.name())).collect()
    }
}

/// Keeps one source table's events out of another's table.
#[derive(Clone, Default)]
pub struct SourceTableGuard {
    /// The source tables of the events in the table's history.
    pub fed_from: BTreeSet<String>,
    pub patterns: Vec<String>,
}

impl SourceTableGuard {
    /// A table that has had no events yet takes those of any one source table.
    pub fn check_first_feed(&self, names: &BTreeSet<String>) -> Result<()> {
        let mut names = names.iter();
        match (names.next(), names.next()) {
            (Some(one), Some(other)) if self.fed_from.is_empty() && self.patterns.is_empty() => {
                bail!(
                    Invalid,
                    "the events are of {} and of {}; a stream of many tables goes in a mount's _inbox/, \
                 and the table property {SOURCE_TABLES} merges shards",
                    shown(one),
                    shown(other)
                )
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check(&self, table: &SourceTable) -> Result<()> {
        let known = self.patterns.iter().chain(&self.fed_from).next();
        match known {
            _ if self.fed_from.contains(&table.name()) => Ok(()),
            _ if self.patterns.iter().any(|pattern| table.matches(pattern)) => Ok(()),
            None => Ok(()),
            Some(known) => bail!(
                Invalid,
                "the event is of {}, and this table is fed from {}; if both belong here, set the \
                 table property {SOURCE_TABLES} to a pattern that admits them",
                shown(&table.name()),
                shown(known)
            ),
        }
    }
}
