//! What an inbox hands its drops to: its table, or for `_inbox/` the mirror of a database.

use std::sync::Arc;

use tarnfs_base::error::Result;
use tarnfs_table::WriteBase;
use tarnfs_write::{DropOutcome, DropRequest};

use crate::mirror::Mirror;
use crate::vfs::tree::{MIRROR_INBOX, sync_directory};
use crate::warehouse::{AcknowledgedDrop, HiddenColumns, OpenTable, TableAccess};

#[derive(Clone)]
pub enum Recipient {
    Table(Arc<OpenTable>),
    Mirror(Arc<Mirror>),
}

impl Recipient {
    pub fn table(&self) -> Option<&Arc<OpenTable>> {
        if let Self::Table(table) = self { Some(table) } else { None }
    }

    /// Names it in the state directory, and in `status`.
    pub fn path(&self) -> Vec<String> {
        self.table().map_or_else(|| vec![MIRROR_INBOX.to_owned()], |table| table.path().to_vec())
    }

    /// The version of its table that is in memory.
    pub fn known_version(&self) -> Option<Arc<dyn WriteBase>> {
        self.table()?.known_version()
    }

    /// The mirror's inbox has the groups of the mount's flags.
    pub fn access(&self) -> &TableAccess {
        match self {
            Self::Table(table) => table.access(),
            Self::Mirror(mirror) => &mirror.warehouse().access().mount,
        }
    }

    /// The columns that its refusals must not name.
    pub fn hidden(&self) -> HiddenColumns {
        match self {
            Self::Table(table) => table.hidden(),
            Self::Mirror(mirror) => mirror.warehouse().hidden_anywhere(),
        }
    }

    /// The directory that shows what a drop committed. The mirror's outcomes name theirs already.
    pub fn snapshot_name(&self, id: &str) -> String {
        self.table().map_or_else(|| id.to_owned(), |table| table.snapshot_name(id))
    }

    pub fn hold(&self) -> Vec<AcknowledgedDrop> {
        match self {
            Self::Table(table) => vec![table.hold()],
            Self::Mirror(mirror) => mirror.hold(),
        }
    }

    pub fn validate(&self, request: &DropRequest) -> Result<()> {
        match self {
            Self::Table(table) => tarnfs_write::validate(&*table.head()?.last_seen(), request),
            Self::Mirror(mirror) => mirror.validate(request),
        }
    }

    /// Gives an outcome for the first drop, and for as many of the others as could share its commit.
    pub fn submit_all(&self, requests: Vec<DropRequest>) -> Vec<Result<DropOutcome>> {
        let mirror = match self {
            Self::Table(table) => return table.submit_all(requests),
            Self::Mirror(mirror) => mirror,
        };
        let outcomes = requests.iter().take(1).map(|request| {
            let outcome = mirror.submit(request)?;
            let snapshot = outcome.synced.as_deref().map(sync_directory);
            Ok(DropOutcome {
                snapshot,
                counts: outcome.counts(),
                is_duplicate: outcome.is_duplicate,
            })
        });
        outcomes.collect()
    }
}
