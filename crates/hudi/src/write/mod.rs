//! Hudi's side of the write seam.
//!
//! A writer takes the table's turn (`turn`), and holds it while the planner reads the table (`base`,
//! `live`). The resulting [`Change`] becomes logs and base files (`change`) of one pending instant
//! (`pending`). A decision then completes that instant, in the metadata table first.

mod base;
mod change;
pub mod columns;
mod form;
pub mod instants;
pub mod keys;
pub mod lease;
mod live;
pub mod locks;
pub mod metadata_table;
pub mod pending;
pub mod requirements;
mod time_paths;
mod turn;

use std::sync::Arc;

use parking_lot::Mutex;

use tarnfs_base::error::Result;
use tarnfs_base::store::ConditionalWrites;
use tarnfs_table::{
    Change, CommitOutcome, GroupCompactor, Newest, Transaction, Writable, WriteBase, WriteFiles,
};

pub use self::live::{LiveGroup, LiveGroups};
pub use self::requirements::WriterSetup;
pub use self::turn::{NewCommit, Turn};

use crate::HudiTable;

pub struct HudiHead {
    pub newest: Newest<HudiTable>,
    pub write_files: WriteFiles,
    /// Taken before the turn in the store, and before the lock that other engines share.
    committing: Mutex<()>,
    conditional_writes: ConditionalWrites,
}

impl HudiHead {
    pub fn new(table: HudiTable, write_files: WriteFiles) -> Self {
        let (committing, conditional_writes) = Default::default();
        Self { newest: Newest::new(table), write_files, committing, conditional_writes }
    }

    pub fn refresh(&self) -> Result<Arc<HudiTable>> {
        self.newest.refresh(HudiTable::reload)
    }
}

impl Writable for HudiHead {
    fn last_seen(&self) -> Arc<dyn WriteBase> {
        self.newest.get()
    }

    fn latest(&self) -> Result<Arc<dyn WriteBase>> {
        Ok(self.refresh()?)
    }

    fn is_behind(&self) -> bool {
        self.newest.is_behind()
    }

    fn begin(&self) -> Result<Box<dyn Transaction + '_>> {
        let turn = self.turn()?;
        turn.check_alone()?;
        Ok(Box::new(turn))
    }

    fn group_compactor(&self) -> Option<&dyn GroupCompactor> {
        Some(self)
    }
}

impl Transaction for Turn<'_> {
    fn base(&self) -> Arc<dyn WriteBase> {
        self.base.clone()
    }

    fn commit(mut self: Box<Self>, change: Change) -> Result<CommitOutcome<String>> {
        change::commit(&mut self, change)
    }
}
