//! The arguments that commands share: which table, and what tarnfs may use to work on it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytesize::ByteSize;
use nix::sys::statfs::{FUSE_SUPER_MAGIC, statfs};

use tarnfs_base::cache::Cache;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, bail, err};
use tarnfs_base::kerberos::Identity;
use tarnfs_base::memory::Memory;
use tarnfs_base::metrics::Metrics;
use tarnfs_base::store::{Location, Store};
use tarnfs_catalog::{Catalog, PathCatalog};

use crate::vfs::tree::CONTROL;
use crate::warehouse::{OpenTable, READ_ONLY_MOUNT, TableOverrides, Warehouse, WarehouseSettings};

/// Below this, the program's own size would break the limit.
const LEAST_MEMORY: ByteSize = ByteSize::mib(64);
/// How many processes of one user can each have a default cache at once.
const DEFAULT_CACHES: usize = 256;

/// The directory in a mount by which the command named its table.
static MOUNTED_TABLE: OnceLock<PathBuf> = OnceLock::new();

/// A catalog, and a table's path in it.
pub type TableAddress = (Arc<Env>, Arc<dyn Catalog>, Vec<String>);

#[derive(clap::Args, Clone)]
pub struct EnvArgs {
    /// Where to keep what can be rebuilt [default: a free directory in ~/.cache/tarnfs]
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// The most disk that the cache may use
    #[arg(long, value_name = "SIZE", default_value = "10GiB")]
    pub cache_size: ByteSize,
    /// The most memory that tarnfs may use
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    pub memory_limit: ByteSize,
    /// A directory whose files tables may name: outside the warehouse, or in another kind of store
    #[arg(long, value_name = "DIR")]
    pub allow_path: Vec<PathBuf>,
    /// A Kerberos keytab to get tickets from, in place of kinit's ticket cache
    #[arg(long, value_name = "FILE", env = "KRB5_CLIENT_KTNAME")]
    pub keytab: Option<String>,
    /// The Kerberos principal to act as [default: the keytab's first, or the ticket cache's]
    #[arg(long, value_name = "NAME")]
    pub principal: Option<String>,
}

#[derive(clap::Args)]
pub struct TableArgs {
    /// The table's location, its directory in a mount, or with --catalog its name
    pub table: String,
    /// An Iceberg REST catalog (http:// or https://), a Hive Metastore (thrift://) or Glue (glue://)
    #[arg(long, value_name = "URI")]
    pub catalog: Option<String>,
    /// The warehouse to ask the catalog for
    #[arg(long, requires = "catalog")]
    pub warehouse: Option<String>,
    #[command(flatten)]
    pub env: EnvArgs,
}

impl EnvArgs {
    /// The directory that holds the cache.
    pub fn cache_root(&self) -> PathBuf {
        let home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
        let base = || {
            std::env::var_os("XDG_CACHE_HOME")
                .filter(|path| !path.is_empty())
                .map_or_else(home, PathBuf::from)
        };
        self.cache_dir.clone().unwrap_or_else(|| base().join("tarnfs"))
    }

    pub fn env(&self, warehouse: &Location) -> Result<Arc<Env>> {
        self.env_reading(warehouse.local())
    }

    fn env_reading(&self, warehouse: Option<&Path>) -> Result<Arc<Env>> {
        if self.memory_limit < LEAST_MEMORY {
            bail!(Invalid, "--memory-limit must be at least {LEAST_MEMORY}");
        }
        Identity { keytab: self.keytab.clone(), principal: self.principal.clone() }.assume();
        let metrics = Arc::<Metrics>::default();
        Ok(Arc::new(Env {
            store: Store::new(metrics.clone()).into(),
            cache: self.cache(&metrics)?.into(),
            memory: Memory::new(self.memory_limit.as_u64() as usize).into(),
            clock: Default::default(),
            table_settings: Default::default(),
            metrics,
            allowed_paths: self
                .allow_path
                .iter()
                .map(PathBuf::as_path)
                .chain(warehouse)
                .map(|path| match path.to_str().is_some_and(|text| text.contains("://")) {
                    true => Ok(path.to_owned()),
                    false => std::path::absolute(path),
                })
                .collect::<Result<_, _>>()?,
            threads: Env::threads_within(self.memory_limit.as_u64() as usize),
            is_daemon: false,
        }))
    }

    fn cache(&self, metrics: &Arc<Metrics>) -> Result<Cache> {
        let open =
            |directory: &Path| Cache::open(directory, self.cache_size.as_u64(), metrics.clone());
        let root = std::path::absolute(self.cache_root())?;
        if self.cache_dir.is_some() {
            return open(&root);
        }
        let mut tries = (0..DEFAULT_CACHES).map(|slot| open(&root.join(slot.to_string())));
        let free = tries.find(|cache| {
            !cache.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
        });
        free.unwrap_or_else(|| {
            Err(err!(
                Limit,
                "all {DEFAULT_CACHES} caches in {} are in use; pass --cache-dir",
                root.display()
            ))
        })
    }
}

impl TableArgs {
    pub fn open(&self) -> Result<(Arc<Env>, Arc<OpenTable>)> {
        let (env, catalog, path) = self.catalog()?;
        let table = self.open_in(&env, catalog, &path)?;
        Ok((env, table))
    }

    /// Opens the table at the address that [`TableArgs::catalog`] gave.
    pub fn open_in(
        &self,
        env: &Arc<Env>,
        catalog: Arc<dyn Catalog>,
        path: &[String],
    ) -> Result<Arc<OpenTable>> {
        // A table that is named by its directory in a mount has the settings that it has there.
        let mount = self.mount().unwrap_or_default();
        let settings = WarehouseSettings {
            read_only: mount.read_only,
            overrides: Arc::new(mount.table_settings),
            outbox_directory: mount.outbox_directory.as_deref().map(Location::parse).transpose()?,
            ..WarehouseSettings::default()
        };
        Warehouse::new(env.clone(), catalog, settings).table(path)?.ok_or_else(|| self.no_table())
    }

    pub(super) fn no_table(&self) -> Error {
        err!(NotFound, "there is no Iceberg, Hudi or Delta table at {}", self.table)
    }

    /// For a command that writes without opening the table; an opened table refuses by itself.
    pub fn check_writable(&self) -> Result<()> {
        if self.mount().is_some_and(|mount| mount.read_only) {
            bail!(ReadOnly, "{}: {READ_ONLY_MOUNT}", self.table);
        }
        Ok(())
    }

    pub(super) fn mount(&self) -> Option<MountStatus> {
        let location = Location::given(&self.table).ok().filter(|_| self.catalog.is_none());
        location.as_ref().and_then(mounted).map(|(mount, _)| mount)
    }

    /// The catalog that has the table, or would have it, and the table's path in it.
    pub fn catalog(&self) -> Result<TableAddress> {
        if let Some(uri) = &self.catalog {
            let path = Self::names_in_catalog(&self.table);
            return self.in_catalog(uri, self.warehouse.as_deref(), path);
        }
        let location = Location::given(&self.table)?;
        let Some((mount, path)) = mounted(&location) else {
            let env = self.env.env(&location)?;
            env.store.note_spelling(&self.table);
            let catalog = Arc::new(PathCatalog::new(env.clone(), location.parent()));
            return Ok((env, catalog, names(location.name(), '/')));
        };
        MOUNTED_TABLE.get_or_init(|| location.local().map(Path::to_owned).unwrap_or_default());
        if let Some(uri) = &mount.catalog {
            return self.in_catalog(uri, Some(&mount.warehouse), names(path, '/'));
        }
        let warehouse = Location::parse(&mount.warehouse)?;
        let env = self.env.env(&warehouse)?;
        Ok((env.clone(), Arc::new(PathCatalog::new(env, warehouse)), names(path, '/')))
    }

    /// The levels of `namespace.table`, or of `namespace/table`.
    pub(super) fn names_in_catalog(name: &str) -> Vec<String> {
        names(name, if name.contains('/') { '/' } else { '.' })
    }

    fn in_catalog(
        &self,
        uri: &str,
        warehouse: Option<&str>,
        path: Vec<String>,
    ) -> Result<TableAddress> {
        let env = self.env.env_reading(None)?;
        Ok((env.clone(), tarnfs_catalog::connect(env, uri, warehouse)?, path))
    }
}

fn names(path: &str, separator: char) -> Vec<String> {
    path.split(separator).filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

/// Has the mount through which a table was named show what the command did to it. A mount asks
/// the store before it says that a snapshot does not exist.
pub fn refresh_mount() {
    if let Some(table) = MOUNTED_TABLE.get() {
        table.join("snapshots/0-newest").metadata().ok();
    }
}

/// What a mount's `status.json` says that it shows.
#[derive(Default, serde::Deserialize)]
pub(super) struct MountStatus {
    pub warehouse: String,
    pub catalog: Option<String>,
    pub inboxes: Option<Vec<InboxStatus>>,
    read_only: bool,
    #[serde(default)]
    table_settings: TableOverrides,
    /// A digest of each section that restricts some tables, by its pattern.
    #[serde(default)]
    pub table_access: std::collections::BTreeMap<String, String>,
    outbox_directory: Option<String>,
}

/// The drops that a mount holds for one table.
#[derive(serde::Deserialize)]
pub(super) struct InboxStatus {
    pub table: String,
    pub staged: u64,
    pub waiting: u64,
}

impl MountStatus {
    pub fn read(root: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(root.join(CONTROL).join("status.json")).ok()?).ok()
    }
}

/// The tarnfs mount that a location is in, and the location's path within it.
pub(super) fn mounted(location: &Location) -> Option<(MountStatus, &str)> {
    let is_fuse = |level: &&Path| {
        statfs(*level).is_ok_and(|found| found.filesystem_type() == FUSE_SUPER_MAGIC)
    };
    location.local()?.ancestors().filter(is_fuse).find_map(|root| {
        Some((MountStatus::read(root)?, location.relative_to(&Location::from_path(root).ok()?)?))
    })
}
