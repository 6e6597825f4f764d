//! Finding tables, and swapping an Iceberg table's metadata atomically.
//!
//! A [`Catalog`] is a tree of namespaces and tables. There are four: a plain directory
//! ([`PathCatalog`]), an Iceberg REST server, a Hive Metastore, and AWS Glue. [`connect`] chooses among
//! the last three by the address. Each tells which format a table has, and where it is.
//!
//! Hudi and Delta keep their own logs, so a location is all that they need. Which metadata file of
//! an Iceberg table is current is for the catalog to say, through a [`MetadataPointer`]. Moving that pointer
//! from one [`MetadataVersion`] to the next, if nobody else has, is what makes a commit atomic.

mod commit_status;
mod connect;
mod deep_json;
mod encode;
mod glue;
mod hadoop;
mod metadata_name;
pub mod metastore;
mod path;
mod publish;
mod repair;
mod rest;
mod session;
mod version;

use std::sync::Arc;

use iceberg::{TableCreation, TableUpdate};

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::WriteBase;

pub use commit_status::CommitStatus;
pub use connect::connect;
pub use hadoop::WRITERS_TAKE_TURNS;
pub use path::PathCatalog;
pub use version::{MetadataVersion, is_tarnfs_snapshot};

/// What a name in a catalog stands for.
#[derive(Clone)]
pub enum CatalogEntry {
    Namespace,
    Iceberg(Arc<dyn MetadataPointer>),
    Hudi(Location),
    Delta(Location),
}

/// A tree of namespaces and tables. A path is a list of names from its root.
pub trait Catalog: Send + Sync {
    /// The names of the namespaces and tables in a namespace. It opens none of them.
    fn list(&self, namespace: &[String]) -> Result<Vec<String>>;

    /// Tells what a path is, without reading a table's metadata where that can be avoided.
    fn find(&self, path: &[String]) -> Result<Option<CatalogEntry>>;

    /// Creates an Iceberg table, or fails with `AlreadyExists`.
    fn create(&self, path: &[String], table: TableCreation) -> Result<Arc<dyn MetadataPointer>>;

    /// The free directory in which to create a Hudi or Delta table, or `AlreadyExists`.
    fn place(&self, _path: &[String]) -> Result<Location> {
        bail!(Unsupported, "an Iceberg REST catalog holds only Iceberg tables")
    }

    /// Brings the catalog's own record of a Hudi or Delta table up to date, or makes it if the table
    /// `is_new`. It asks nothing of the catalog while there is nothing to tell.
    fn register(&self, _path: &[String], _table: &dyn WriteBase, _is_new: bool) -> Result<()> {
        Ok(())
    }

    /// Gives a table another name, creating its namespace if need be, or fails with `AlreadyExists`.
    /// A catalog service moves no file.
    fn rename(&self, _from: &[String], _to: &[String]) -> Result<()> {
        bail!(Unsupported, "this catalog cannot rename a table")
    }

    /// Removes the catalog's entry for a table, and never its files.
    fn forget(&self, _path: &[String]) -> Result<()> {
        bail!(Unsupported, "this catalog cannot drop a table")
    }
}

/// The place that says which metadata file of an Iceberg table is current.
pub trait MetadataPointer: Send + Sync {
    /// Where the table's files really are: for a copied table, not where its metadata says.
    fn root(&self, version: &MetadataVersion) -> Result<Location>;

    /// The current version: a clone of `known`, unread, if that is still it.
    fn load(&self, known: Option<&MetadataVersion>) -> Result<MetadataVersion>;

    /// Applies `updates` if `base` is still current. `Conflict` means that nothing changed, and
    /// `OutcomeUnknown` that only a later [`MetadataPointer::load`] can tell.
    fn swap(&self, base: &MetadataVersion, updates: Vec<TableUpdate>) -> Result<MetadataVersion>;

    /// Whether updates that were sent against `base`, and may be on their way, could still be
    /// applied to `now`.
    fn may_yet_apply(
        &self,
        base: &MetadataVersion,
        now: &MetadataVersion,
        _: &[TableUpdate],
    ) -> bool {
        now.location == base.location
    }

    /// Makes durable what [`MetadataPointer::load`] has shown. A commit that is known only by having been
    /// seen is acknowledged after this. A catalog server shows nothing that is not durable.
    fn sync(&self) -> Result<()> {
        Ok(())
    }

    /// Why a swap would not be safe here, and what to do about it.
    fn read_only(&self, version: &MetadataVersion) -> Option<String>;

    /// Whether the table is where its metadata says. A catalog knows it by no other place.
    fn is_in_place(&self, _: &MetadataVersion) -> bool {
        true
    }

    /// Fails where [`MetadataPointer::replace`] would.
    fn check_may_replace(&self) -> Result<()> {
        bail!(
            Unsupported,
            "a catalog takes only updates, and none moves a table's snapshots; relocate the copy \
             by its path, and then register its newest metadata file"
        )
    }

    /// Makes a whole metadata document the version after `base`, as relocation must.
    fn replace(&self, _base: &MetadataVersion, _json: serde_json::Value) -> Result<()> {
        self.check_may_replace()
    }

    /// Why another engine could undo a swap, and what to do about it. Drops are then refused.
    fn refuses_drops(&self, _: &MetadataVersion) -> Option<String> {
        None
    }

    /// Looks for a second table that has branched off this one and shares its files.
    /// [`MetadataPointer::read_only`] then reports it.
    fn look_for_forks(&self, _: &MetadataVersion) -> Result<()> {
        Ok(())
    }
}
