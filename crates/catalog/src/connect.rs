//! Choosing a catalog service by its address, and what the services share.

use std::path::PathBuf;
use std::sync::Arc;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;

use crate::Catalog;
use crate::glue::GlueCatalog;
use crate::metastore::MetastoreCatalog;
use crate::rest::RestCatalog;
use crate::session::Credentials;

/// `warehouse` is a name or a location, and only a REST catalog knows which.
pub fn connect(env: Arc<Env>, uri: &str, warehouse: Option<&str>) -> Result<Arc<dyn Catalog>> {
    let roots = AllowedRoots::new(env, warehouse);
    Ok(match uri.split_once("://") {
        Some(("http" | "https", _)) => Arc::new(RestCatalog::connect(
            roots,
            uri,
            warehouse,
            Credentials::from_environment(uri)?,
        )?),
        Some(("glue", _)) => Arc::new(GlueCatalog::connect(roots, uri, warehouse)?),
        Some(("thrift", _)) => Arc::new(MetastoreCatalog::connect(roots, uri, warehouse)?),
        _ => bail!(
            Invalid,
            "a catalog's address starts with http:// or https:// (Iceberg REST), thrift:// (Hive Metastore) or glue://"
        ),
    })
}

/// Decides which of the locations that a catalog gives may be used.
#[derive(Clone)]
pub(crate) struct AllowedRoots {
    pub env: Arc<Env>,
    /// A mount names a warehouse, and shows others no local file outside it. A command that
    /// names none acts only for its own user, wherever the catalog points.
    allowed: Option<Vec<PathBuf>>,
}

impl AllowedRoots {
    pub fn new(env: Arc<Env>, warehouse: Option<&str>) -> Self {
        let allowed = warehouse.map(|warehouse| {
            let local = Location::given(warehouse).ok().and_then(|it| Some(it.local()?.to_owned()));
            env.allowed_paths
                .iter()
                .filter_map(|root| root.canonicalize().ok())
                .chain(local)
                .collect()
        });
        Self { env, allowed }
    }

    pub fn admit(&self, recorded: &str) -> Result<Location> {
        if !recorded.starts_with('/') && !recorded.contains(":/") {
            bail!(Corrupt, "the catalog gives the location {recorded:?}, which is not absolute");
        }
        let location = Location::parse(recorded)?;
        self.env.store.note_spelling(recorded);
        if let Some(allowed) = &self.allowed
            && let Some(real) = Location::given(location.as_str())?.local()
            && !allowed.iter().any(|root| real.starts_with(root))
        {
            bail!(
                Unsupported,
                "the catalog names {location}, which is outside the warehouse; pass --allow-path with its directory to use it"
            );
        }
        Ok(location)
    }

    /// Chooses a new table's directory in its database's. A table that was renamed or dropped keeps
    /// its directory, and two tables in one would take each other's files for orphans.
    pub fn free_directory(&self, home: &str, name: &str) -> Result<String> {
        let directory = format!("{}/{name}", home.trim_end_matches('/'));
        if self.is_empty(&self.admit(&directory)?)? {
            return Ok(directory);
        }
        Ok(format!("{directory}-{}", self.env.clock.uuid().simple()))
    }

    pub fn is_empty(&self, directory: &Location) -> Result<bool> {
        let listing = self.env.store.list(directory)?;
        Ok(listing.is_empty())
    }
}

/// Whether a catalog's name for something can also be a directory's.
pub(crate) fn is_directory_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(|it: char| it == '/' || it.is_control())
}
