//! Looking after a table: expiry, orphan cleanup, tags, rollback, purging and relocation.
//!
//! Nothing here holds a lock while it works. Each job plans against one version of the table,
//! checks the plan again in the commit's turn, and deletes a file only after a commit has made
//! it unreachable.

mod expire;
mod history;
mod orphans;
mod own_files;
mod purge;
mod reachable;
mod relocate;
mod retention;

use std::sync::Arc;
use std::time::Duration;

use iceberg::TableUpdate;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::purge::{Erased, PurgedKeys};
use tarnfs_table::{
    Adoption, AdoptionReport, Expired, ExpiryBacklog, OwnFiles, Proceed, Relocation,
    RetentionOverrides, Snapshot, TableDefinition, Upkeep, rerun_if_expired,
};

use crate::{IcebergTable, TableHead};

impl Upkeep for TableHead {
    fn adopt(&self, _: &Adoption, _: bool) -> Result<AdoptionReport> {
        bail!(
            Invalid,
            "only Hudi and Delta tables are adopted; `tarnfs alter` sets up an Iceberg table"
        )
    }

    fn alter(
        &self,
        plan: &dyn Fn(&TableDefinition) -> Result<Vec<TableUpdate>>,
        dry_run: bool,
    ) -> Result<()> {
        self.commit(|table| {
            let updates = plan(&TableDefinition::of_iceberg(table.metadata()))?;
            // Iceberg has rules of its own, such as that no column takes a partition field's name.
            table.version().apply(
                table.env(),
                updates.clone(),
                table.version().location.clone(),
            )?;
            Ok((if dry_run { Vec::new() } else { updates }, ()))
        })
    }

    fn tag(&self, name: &str, snapshot: &str, force: bool) -> Result<Snapshot> {
        history::tag(self, name, snapshot, force)
    }

    fn untag(&self, name: &str, dry_run: bool) -> Result<String> {
        history::untag(self, name, dry_run).map(|id| id.to_string())
    }

    fn rollback(&self, snapshot: &str, dry_run: bool) -> Result<Snapshot> {
        history::rollback(self, snapshot, dry_run)
    }

    fn move_to(&self, _: &Location, rename: &dyn Fn() -> Result<()>) -> Result<()> {
        on_latest(self, |table| {
            table.check_sole_owner()?;
            // A table that lacks a file could not be relocated, and would stay read-only.
            relocate::check_files(table)
        })?;
        rename()
    }

    fn own_files(&self) -> Result<OwnFiles> {
        on_latest(self, |table| own_files::own_files(table))
    }

    fn expiry_backlog(&self) -> Result<ExpiryBacklog> {
        retention::backlog(&self.table())
    }

    fn expire(
        &self,
        overrides: RetentionOverrides,
        dry_run: bool,
        proceed: Proceed,
    ) -> Result<Expired> {
        expire::expire(self, overrides, dry_run, proceed)
    }

    fn remove_orphans(
        &self,
        older_than: Option<Duration>,
        dry_run: bool,
        proceed: Proceed,
    ) -> Result<Vec<Location>> {
        orphans::remove_orphans(self, older_than, dry_run, proceed)
    }

    fn erase(&self, keys: &dyn PurgedKeys, dry_run: bool, proceed: Proceed) -> Result<Erased> {
        purge::erase(self, keys, dry_run, proceed)
    }

    fn claim_copy(&self, dry_run: bool) -> Result<Relocation> {
        relocate::relocate(self, dry_run)
    }
}

/// Reads the newest version. If another writer's expiry takes a file from under the job, the job
/// is run again on what that expiry left.
fn on_latest<T>(
    head: &TableHead,
    mut job: impl FnMut(&Arc<IcebergTable>) -> Result<T>,
) -> Result<T> {
    rerun_if_expired(head, || job(&head.refresh()?))
}
