//! The AWS Glue Data Catalog: its databases, and the Iceberg, Hudi and Delta tables in them.

mod client;
mod record;
mod table;

use std::sync::Arc;

use iceberg::TableCreation;

use tarnfs_base::error::{Context, ErrorKind, Result, bail, err};
use tarnfs_base::store::Location;
use tarnfs_table::TableFormat;

use self::client::GlueClient;
use self::table::GlueTable;
use crate::connect::{AllowedRoots, is_directory_name};
use crate::metastore::is_plain_name;
use crate::{Catalog, CatalogEntry, MetadataPointer};

pub struct GlueCatalog {
    client: Arc<GlueClient>,
    roots: AllowedRoots,
    /// Where the tables of a database with no location go.
    warehouse: Option<String>,
}

impl GlueCatalog {
    /// `uri` is `glue://`, or `glue://ACCOUNT` for another account's catalog.
    pub(crate) fn connect(roots: AllowedRoots, uri: &str, warehouse: Option<&str>) -> Result<Self> {
        let client = GlueClient::new(roots.env.clone(), uri)?;
        // Wrong credentials should fail the command, not each later listing.
        client.check().context(uri)?;
        // To a mount the warehouse may be a mere name.
        let warehouse = warehouse.filter(|text| text.starts_with('/') || text.contains("://"));
        let warehouse = warehouse.map(|text| text.trim_end_matches('/').to_owned());
        Ok(Self { client: Arc::new(client), roots, warehouse })
    }

    fn table(&self, database: &str, name: &str) -> GlueTable {
        GlueTable {
            client: self.client.clone(),
            roots: self.roots.clone(),
            database: database.to_owned(),
            name: name.to_owned(),
        }
    }

    /// Fails unless the name is free, and gives the location of its database, if that has one. A
    /// database that is missing is created.
    fn prepare(&self, database: &str, name: &str) -> Result<Option<String>> {
        if self.client.table(database, name)?.is_some() {
            bail!(AlreadyExists, "{database}.{name} already exists");
        }
        let suggested = self.warehouse.as_ref().map(|home| format!("{home}/{database}.db"));
        match self.client.database_location(database)? {
            Some(home) if !home.is_empty() => return Ok(Some(home)),
            Some(_) => {}
            None => self.client.create_database(database, suggested.as_deref())?,
        }
        Ok(suggested)
    }
}

impl Catalog for GlueCatalog {
    fn list(&self, namespace: &[String]) -> Result<Vec<String>> {
        let mut names = match namespace {
            [] => self.client.databases()?,
            [database] => self.client.tables(database)?,
            _ => Vec::new(),
        };
        names.retain(|name| is_stored_name(name));
        names.sort();
        Ok(names)
    }

    fn find(&self, path: &[String]) -> Result<Option<CatalogEntry>> {
        let (database, name) = match path {
            _ if !path.iter().all(|name| is_stored_name(name)) => return Ok(None),
            [] => return Ok(Some(CatalogEntry::Namespace)),
            [database] => {
                return Ok(self
                    .client
                    .database_location(database)?
                    .map(|_| CatalogEntry::Namespace));
            }
            [database, name] => (database, name),
            _ => return Ok(None),
        };
        let Some(record) = self.client.table(database, name)? else { return Ok(None) };
        let location = || -> Result<Location> { self.roots.admit(record.location()) };
        Ok(match record.format() {
            Some(TableFormat::Iceberg) => {
                Some(CatalogEntry::Iceberg(Arc::new(self.table(database, name))))
            }
            Some(TableFormat::Hudi) => Some(CatalogEntry::Hudi(location()?)),
            Some(TableFormat::Delta) => Some(CatalogEntry::Delta(location()?)),
            None => None,
        })
    }

    fn create(
        &self,
        path: &[String],
        mut creation: TableCreation,
    ) -> Result<Arc<dyn MetadataPointer>> {
        let (database, name) = new_name(path)?;
        let home = self.prepare(database, name)?.ok_or_else(|| {
            err!(Invalid, "the database {database} has no location; give one with --warehouse")
        })?;
        if creation.location.is_none() {
            creation.location = Some(self.roots.free_directory(&home, name)?);
        }
        let table = self.table(database, name);
        table.create(creation)?;
        Ok(Arc::new(table))
    }

    fn place(&self, _: &[String]) -> Result<Location> {
        bail!(Unsupported, "tarnfs creates only Iceberg tables in Glue")
    }

    /// Glue cannot rename, so the record is made again under the new name. The old one first stops
    /// naming a metadata file, since a commit to it after it was copied would be lost.
    fn rename(&self, from: &[String], to: &[String]) -> Result<()> {
        let ((database, name), (new_database, new_name)) = (old_name(from)?, new_name(to)?);
        self.prepare(new_database, new_name)?;
        let record = self.client.table(database, name)?;
        let record = record.ok_or_else(|| err!(NotFound, "Glue has no table {database}.{name}"))?;
        if record.is_partitioned() {
            bail!(Unsupported, "Glue cannot rename a table, and a copy would lack its partitions");
        }
        let stranded = format!(
            "the rename did not finish; if Glue has no {new_database}.{new_name}, set the \
             metadata_location of {database}.{name} to its previous_metadata_location"
        );
        self.client.update_table(database, &record.clone().closed()).map_err(|error| {
            if error.kind() == ErrorKind::OutcomeUnknown { error.context(&stranded) } else { error }
        })?;
        match self.client.create_table(new_database, &record.clone().with_name(new_name)) {
            Ok(()) => self.client.delete_table(database, name).context(format_args!(
                "the table is now {new_database}.{new_name}, but its old record remains"
            )),
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Err(error.context(stranded)),
            Err(error) => {
                self.client.update_table(database, &record.of_any_version()).context(stranded)?;
                Err(error)
            }
        }
    }

    fn forget(&self, path: &[String]) -> Result<()> {
        let (database, name) = old_name(path)?;
        self.client.delete_table(database, name)
    }
}

fn old_name(path: &[String]) -> Result<(&String, &String)> {
    match path {
        [database, name] => Ok((database, name)),
        _ => bail!(Invalid, "name a table in Glue as DATABASE.TABLE"),
    }
}

fn new_name(path: &[String]) -> Result<(&String, &String)> {
    if !path.iter().all(|name| is_plain_name(name)) {
        bail!(Invalid, "a name in Glue has only lower-case letters, digits and _");
    }
    old_name(path)
}

/// Glue folds case, which would give one table a second name.
fn is_stored_name(name: &str) -> bool {
    is_directory_name(name) && name == name.to_lowercase() && name.len() <= 255
}
