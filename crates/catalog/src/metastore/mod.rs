//! A Hive Metastore as a catalog: its databases, and the Iceberg, Hudi and Delta tables in them.

mod client;
mod connection;
mod lock;
mod names;
mod record;
mod spark_tables;
mod table;
mod transport;
mod value;

use std::sync::Arc;

use iceberg::TableCreation;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::{TableFormat, WriteBase};

pub use self::client::MetastoreClient;
pub use self::record::{
    HiveColumn, PARQUET, StorageClasses, TableRecord, hive_type, is_latin1, members,
};

pub use self::lock::TableLock;

use self::spark_tables::SparkTables;
use self::table::MetastoreTable;
use crate::connect::{AllowedRoots, is_directory_name};
use crate::{Catalog, CatalogEntry, MetadataPointer};

pub struct MetastoreCatalog {
    client: Arc<MetastoreClient>,
    roots: AllowedRoots,
    /// Where new databases go.
    warehouse: Option<String>,
    spark_tables: SparkTables,
}

impl MetastoreCatalog {
    pub(crate) fn connect(
        roots: AllowedRoots,
        uris: &str,
        warehouse: Option<&str>,
    ) -> Result<Self> {
        let client = MetastoreClient::new(uris)?;
        // A wrong address should fail the command, not each later listing.
        client.database_location("default")?;
        // Hadoop knows `s3a://` and not `s3://`, so a URL goes as it was typed.
        let spelled = |typed: &str| -> Result<String> {
            let location = Location::given(typed)?;
            Ok(if location.local().is_some() { hadoop_path(&location) } else { typed.to_owned() })
        };
        let warehouse = warehouse.map(spelled).transpose()?;
        Ok(Self {
            client: Arc::new(client),
            roots,
            warehouse,
            spark_tables: SparkTables::default(),
        })
    }

    fn table(&self, database: &str, name: &str) -> MetastoreTable {
        MetastoreTable {
            client: self.client.clone(),
            roots: self.roots.clone(),
            database: database.to_owned(),
            name: name.to_owned(),
        }
    }

    fn entry(&self, record: &TableRecord) -> Result<Option<CatalogEntry>> {
        let location = || self.roots.admit(&record.location().unwrap_or_default());
        Ok(match format_of(record) {
            Some(TableFormat::Iceberg) => {
                Some(CatalogEntry::Iceberg(Arc::new(self.table(record.database(), record.name()))))
            }
            Some(TableFormat::Hudi) => Some(CatalogEntry::Hudi(location()?)),
            Some(TableFormat::Delta) => Some(CatalogEntry::Delta(location()?)),
            None => None,
        })
    }

    /// The location of a database, which is created if need be.
    fn home_of(&self, database: &str) -> Result<String> {
        let suggested = self
            .warehouse
            .as_ref()
            .map(|warehouse| format!("{}/{database}.db", warehouse.trim_end_matches('/')));
        self.client.ensure_database(database, suggested.as_deref())?;
        match self.client.database_location(database)?.filter(|home| !home.is_empty()).or(suggested)
        {
            Some(home) => Ok(home.trim_end_matches('/').to_owned()),
            None => bail!(Invalid, "the database {database} has no location to put a table in"),
        }
    }
}

impl Catalog for MetastoreCatalog {
    fn list(&self, namespace: &[String]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        match namespace {
            [] => names = self.client.databases()?,
            [database] => self.client.visit_tables(database, |record| {
                names.extend(format_of(&record).map(|_| record.name().to_owned()));
            })?,
            _ => {}
        }
        names.retain(|name| is_stored_name(name));
        names.sort();
        Ok(names)
    }

    fn find(&self, path: &[String]) -> Result<Option<CatalogEntry>> {
        if !path.iter().all(|name| is_stored_name(name)) {
            return Ok(None);
        }
        match path {
            [] => Ok(Some(CatalogEntry::Namespace)),
            [database] => {
                Ok(self.client.database_location(database)?.map(|_| CatalogEntry::Namespace))
            }
            [database, name] => {
                self.client.table(database, name)?.map_or(Ok(None), |record| self.entry(&record))
            }
            _ => Ok(None),
        }
    }

    fn create(
        &self,
        path: &[String],
        mut creation: TableCreation,
    ) -> Result<Arc<dyn MetadataPointer>> {
        let (database, name) = new_name(path)?;
        let home = self.home_of(database)?;
        if creation.location.is_none() {
            creation.location = Some(self.roots.free_directory(&home, name)?);
        }
        let table = self.table(database, name);
        table.create(creation)?;
        Ok(Arc::new(table))
    }

    fn place(&self, path: &[String]) -> Result<Location> {
        let (database, name) = new_name(path)?;
        if self.client.table(database, name)?.is_some() {
            bail!(AlreadyExists, "{database}.{name} already exists");
        }
        let directory = self.roots.admit(&format!("{}/{name}", self.home_of(database)?))?;
        if !self.roots.is_empty(&directory)? {
            bail!(AlreadyExists, "{directory} is not empty");
        }
        Ok(directory)
    }

    fn register(&self, path: &[String], table: &dyn WriteBase, is_new: bool) -> Result<()> {
        let [database, name] = path else { return Ok(()) };
        // Hadoop knows `s3a://` and not `s3://`, so a new table's place is spelled as its database's.
        let location = is_new.then(|| self.home_of(database).map(|home| format!("{home}/{name}")));
        self.spark_tables.register(&self.client, database, name, table, location.transpose()?)
    }

    fn rename(&self, from: &[String], to: &[String]) -> Result<()> {
        self.rename_records(from, to)
    }

    fn forget(&self, path: &[String]) -> Result<()> {
        self.forget_records(path)
    }
}

fn new_name(path: &[String]) -> Result<(&String, &String)> {
    match path {
        [database, name] if is_plain_name(database) && is_plain_name(name) => Ok((database, name)),
        _ => bail!(
            Invalid,
            "name a metastore's table as DATABASE.TABLE, in lower-case letters, digits and _"
        ),
    }
}

/// Whether Hive's configuration asks for Kerberos.
pub fn uses_kerberos() -> Result<bool> {
    Ok(transport::Transport::configured()?.uses_kerberos())
}

/// Whether every metastore takes this name.
pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}

/// A location as Hadoop spells it. With no scheme, Hadoop would look in its default file system.
pub fn hadoop_path(location: &Location) -> String {
    if location.local().is_some() { format!("file:{location}") } else { location.to_string() }
}

/// The metastore folds case and reads `@catalog#database`, either of which would give one table
/// a second name.
fn is_stored_name(name: &str) -> bool {
    is_directory_name(name) && name == name.trim().to_lowercase() && !name.starts_with('@')
}

fn format_of(record: &TableRecord) -> Option<TableFormat> {
    let says = |key, value: &str| {
        record.parameter(key).is_some_and(|found| found.eq_ignore_ascii_case(value))
    };
    let provider = |name| says("spark.sql.sources.provider", name);
    if says("table_type", "iceberg") {
        Some(TableFormat::Iceberg)
    } else if provider("hudi") || record.input_format().starts_with("org.apache.hudi.") {
        Some(TableFormat::Hudi)
    } else if provider("delta") || says("storage_handler", "io.delta.hive.DeltaStorageHandler") {
        Some(TableFormat::Delta)
    } else {
        None
    }
}
