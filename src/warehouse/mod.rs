//! The tables of a catalog, each opened at first use and shared by all who use it.
//!
//! An [`OpenTable`] holds a table's latest version and its queue of drops (`committer`). In a
//! mount, background threads (`schedule`) close idle tables and run each table's `upkeep`.
//! `docs/internals/architecture.md` gives the order in which all locks are taken.

mod access;
mod audit;
mod backlog;
mod committer;
mod errors;
mod health;
mod hidden;
mod lease;
mod open_table;
mod outboxes;
mod overrides;
mod schedule;
mod status;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, Result};
use tarnfs_base::store::{Location, redact};
use tarnfs_catalog::{Catalog, CatalogEntry};
use tarnfs_table::Table;

pub use access::{AccessRules, Audience, TableAccess, User};
pub use audit::{AuditEvent, AuditLog};
pub use committer::MAX_SHARING;
pub use health::MAX_IDLE;
pub use hidden::HiddenColumns;

#[cfg(test)]
pub use open_table::open;
pub use open_table::{AcknowledgedDrop, OpenTable};
pub use overrides::TableOverrides;
pub use status::{HeldFile, InboxSummary, KeptDrops};

use self::errors::ErrorLog;
use self::health::Surveys;
use self::schedule::Schedule;

pub const READ_ONLY_MOUNT: &str = "the mount is --read-only; mount without it to write";

#[derive(Clone, Debug, Default)]
pub struct WarehouseSettings {
    /// The warehouse's location, or its name in the catalog.
    pub warehouse: String,
    /// The catalog's URI.
    pub catalog: Option<String>,
    /// How stale another writer's commit may be.
    pub refresh: Duration,
    pub read_only: bool,
    pub maintenance: bool,
    pub overrides: Arc<TableOverrides>,
    pub access: Arc<AccessRules>,
    pub audit_log: Option<Arc<AuditLog>>,
    /// Where the outboxes of read-only tables keep their positions.
    pub outbox_directory: Option<Location>,
}

pub struct Warehouse {
    env: Arc<Env>,
    catalog: Arc<dyn Catalog>,
    settings: WarehouseSettings,
    /// What the catalog last said of each path that exists, and when.
    known: Mutex<BTreeMap<Vec<String>, (WarehouseEntry, Instant)>>,
    errors: ErrorLog,
    schedule: Schedule,
    surveys: Surveys,
    /// Tells the status and the metrics what the inboxes hold.
    inbox_status: OnceLock<Box<dyn Fn() -> KeptDrops + Send + Sync>>,
}

/// What a path in a warehouse is.
#[derive(Clone)]
pub enum WarehouseEntry {
    Namespace,
    Table(Arc<OpenTable>),
}

impl Warehouse {
    pub fn new(env: Arc<Env>, catalog: Arc<dyn Catalog>, settings: WarehouseSettings) -> Arc<Self> {
        Arc::new(Self {
            env,
            catalog,
            settings,
            known: Mutex::default(),
            errors: ErrorLog::default(),
            schedule: Schedule::default(),
            surveys: Surveys::default(),
            inbox_status: OnceLock::new(),
        })
    }

    pub fn env(&self) -> &Arc<Env> {
        &self.env
    }

    pub fn catalog(&self) -> &dyn Catalog {
        &*self.catalog
    }

    pub fn refresh(&self) -> Duration {
        self.settings.refresh
    }

    pub fn overrides(&self) -> &TableOverrides {
        &self.settings.overrides
    }

    pub fn access(&self) -> &AccessRules {
        &self.settings.access
    }

    pub fn audit_log(&self) -> Option<&AuditLog> {
        self.settings.audit_log.as_deref()
    }

    /// The names of the namespaces and tables in a namespace.
    pub fn list(&self, namespace: &[String]) -> Result<Vec<String>> {
        self.catalog.list(namespace)
    }

    pub fn find(&self, path: &[String]) -> Result<Option<WarehouseEntry>> {
        let found = self.look_up(path)?;
        if let Some(WarehouseEntry::Table(table)) = &found {
            table.touch();
        }
        Ok(found)
    }

    /// Has the next look-up ask the catalog, once a plain directory may have become a table.
    pub fn forget_namespace(&self, path: &[String]) {
        let mut known = self.known.lock();
        if matches!(known.get(path), Some((WarehouseEntry::Namespace, _))) {
            known.remove(path);
        }
    }

    fn look_up(&self, path: &[String]) -> Result<Option<WarehouseEntry>> {
        let known = self.known.lock().get(path).cloned();
        match known.clone() {
            Some((WarehouseEntry::Table(table), _)) if table.follows_its_entry() => {
                return Ok(Some(WarehouseEntry::Table(table)));
            }
            Some((found, asked)) if asked.elapsed() < self.settings.refresh => {
                return Ok(Some(found));
            }
            _ => {}
        }
        if known.is_none() && self.is_alias(path)? {
            return Ok(None);
        }
        let asked = Instant::now();
        let entry = match (self.catalog.find(path), known) {
            // Readers take a path that fails for one that is not there, so it stays as it was.
            (Err(error), Some((found, _))) if error.may_pass() => return Ok(Some(found)),
            (entry, _) => entry?,
        };
        let Some(entry) = entry else {
            self.known.lock().remove(path);
            return Ok(None);
        };
        Ok(Some(self.remember(path, entry, asked)))
    }

    /// A catalog that ignores case would also give a table under a name that no pattern of the access
    /// rules matches. So where there are any, only the names that it lists exist.
    fn is_alias(&self, path: &[String]) -> Result<bool> {
        match path.split_last() {
            Some((name, parent)) if !self.access().sections.is_empty() => {
                Ok(!self.catalog.list(parent)?.contains(name))
            }
            _ => Ok(false),
        }
    }

    /// Records what the catalog said of a path, keeping the table that is known there if it is
    /// still the same one.
    fn remember(&self, path: &[String], entry: CatalogEntry, asked: Instant) -> WarehouseEntry {
        let mut known = self.known.lock();
        let found = match (entry, known.remove(path)) {
            (CatalogEntry::Namespace, _) => WarehouseEntry::Namespace,
            (entry, Some((WarehouseEntry::Table(table), _))) if table.is(&entry) => {
                WarehouseEntry::Table(table)
            }
            (entry, _) => {
                let table = OpenTable::new(
                    self.env.clone(),
                    self.settings.clone(),
                    self.catalog.clone(),
                    path.to_vec(),
                    entry,
                );
                WarehouseEntry::Table(Arc::new(table))
            }
        };
        known.insert(path.to_vec(), (found.clone(), asked));
        found
    }

    pub fn table(&self, path: &[String]) -> Result<Option<Arc<OpenTable>>> {
        Ok(self.find(path)?.and_then(WarehouseEntry::table))
    }

    /// The table at a path if it has been found already, without asking the catalog.
    pub fn known_table(&self, path: &[String]) -> Option<Arc<OpenTable>> {
        self.known.lock().get(path)?.0.clone().table()
    }

    /// The tables that have been used or are tended, in order of their paths.
    fn tables(&self) -> Vec<Arc<OpenTable>> {
        let is_shown =
            |it: &Arc<OpenTable>| it.last_used().is_some() || it.backlog.lock().is_some();
        self.all_tables().into_iter().filter(is_shown).collect()
    }

    pub fn all_tables(&self) -> Vec<Arc<OpenTable>> {
        self.known.lock().values().filter_map(|(found, _)| found.clone().table()).collect()
    }

    /// Records a failure in `errors.log`. A subject that is a path in a table says who may see it.
    pub fn report(&self, subject: &str, error: &Error) {
        self.env.metrics.add("errors_total", &[], 1);
        let path: Vec<_> = subject.trim_start_matches("maintaining ").split('/').collect();
        let table = (0..=path.len()).find_map(|depth| {
            let (table, within) = path.split_at_checked(depth)?;
            let table = self.known_table(&Vec::from_iter(table.iter().map(ToString::to_string)))?;
            Some((table.access().of_path(within), table))
        });
        let mirror = self.access().mirror_inbox.filter(|inbox| {
            path.first().is_some_and(|area| [inbox, "_rejected", "_receipts"].contains(area))
        });
        let hidden = table.as_ref().map_or_else(|| self.hidden_anywhere(), |(_, it)| it.hidden());
        let about = table.map(|(audience, table)| (table.name(), audience));
        let about = about.or(mirror.map(|inbox| (inbox.to_owned(), Audience::Senders)));
        self.errors.add(&hidden.redact(subject), &hidden.redact(&error.to_string()), about);
        tracing::debug!(%error, causes = redact(&error.causes()), kind = ?error.kind(), "the error in full");
    }

    /// What to keep out of a message that may be about any table.
    pub fn hidden_anywhere(&self) -> HiddenColumns {
        let named = self.access().sections.values().flat_map(|it| &it.hidden_columns);
        let followed: Vec<_> = self.all_tables().iter().filter_map(|it| it.partial()).collect();
        HiddenColumns::named(named.chain(followed.iter().flat_map(|it| it.hidden_columns())))
    }

    pub fn error_log(&self, user: &User) -> String {
        self.errors.text(self.access(), user)
    }

    /// Finishes the commits under way, and refuses further ones.
    pub fn shut_down(&self) {
        self.all_tables().iter().for_each(|table| table.stop_committing());
        self.schedule.stop();
    }
}

impl WarehouseEntry {
    fn table(self) -> Option<Arc<OpenTable>> {
        match self {
            Self::Namespace => None,
            Self::Table(table) => Some(table),
        }
    }
}
