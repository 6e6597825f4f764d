//! An Iceberg table in Glue, whose `metadata_location` parameter names the current file.
//!
//! A commit writes the next metadata file and updates the record, on the condition that the record
//! is still the version that named the commit's base. Iceberg's own Glue catalog does the same.

use std::sync::Arc;

use iceberg::{TableCreation, TableUpdate};

use tarnfs_base::error::{ErrorKind, Result, bail, err};
use tarnfs_base::store::Location;

use super::client::GlueClient;
use super::record::GlueRecord;
use crate::connect::AllowedRoots;
use crate::metadata_name::{catalog_name, catalog_number};
use crate::{MetadataPointer, MetadataVersion};

pub struct GlueTable {
    pub client: Arc<GlueClient>,
    pub roots: AllowedRoots,
    pub database: String,
    pub name: String,
}

impl GlueTable {
    pub fn create(&self, creation: TableCreation) -> Result<()> {
        let (env, home) = (&self.roots.env, creation.location.as_deref().unwrap_or_default());
        let file = format!("{home}/metadata/{}", catalog_name(0, env.clock.uuid()));
        let version = MetadataVersion::create(env, creation, self.roots.admit(&file)?)?;
        let record = GlueRecord::new_iceberg(&self.name).naming(&version, &file)?;
        version.publish(env, || self.client.create_table(&self.database, &record))
    }

    /// The table's record, and the metadata file that it names.
    fn current(&self) -> Result<(GlueRecord, Location)> {
        let missing =
            || err!(NotFound, "Glue has no Iceberg table {}.{}", self.database, self.name);
        let record = self.client.table(&self.database, &self.name)?.ok_or_else(missing)?;
        let file = self.roots.admit(record.metadata_file().ok_or_else(missing)?)?;
        Ok((record, file))
    }

    fn repoint(&self, base: &MetadataVersion, next: &MetadataVersion, file: &str) -> Result<()> {
        let (record, current) = self.current()?;
        if current != base.location {
            bail!(Conflict, "another writer committed first");
        }
        if record.version.is_none() {
            bail!(Unsupported, "Glue gives the table no VersionId, so a commit could undo another");
        }
        let updated = self.client.update_table(&self.database, &record.naming(next, file)?);
        // The drop is not at fault.
        updated.map_err(|error| match error.kind() {
            ErrorKind::Invalid => error.with_kind(ErrorKind::Io),
            _ => error,
        })
    }
}

impl MetadataPointer for GlueTable {
    fn root(&self, version: &MetadataVersion) -> Result<Location> {
        self.roots.admit(version.metadata.location())
    }

    fn load(&self, known: Option<&MetadataVersion>) -> Result<MetadataVersion> {
        let (_, location) = self.current()?;
        match known.filter(|known| known.location == location) {
            Some(known) => Ok(known.clone()),
            None => MetadataVersion::read(&self.roots.env, &location),
        }
    }

    fn swap(&self, base: &MetadataVersion, updates: Vec<TableUpdate>) -> Result<MetadataVersion> {
        let env = &self.roots.env;
        let number = catalog_number(base.location.name()).map_or(0, |it| it.saturating_add(1));
        let folder = base.metadata.metadata_location()?;
        let file =
            format!("{}/{}", folder.trim_end_matches('/'), catalog_name(number, env.clock.uuid()));
        let next = base.apply(env, updates, self.roots.admit(&file)?)?;
        next.publish(env, || self.repoint(base, &next, &file))?;
        if let Ok(root) = self.root(&next) {
            next.delete_unlogged(env, base, &root);
        }
        Ok(next)
    }

    fn read_only(&self, _: &MetadataVersion) -> Option<String> {
        None
    }
}
