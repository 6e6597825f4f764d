//! `tarnfs mount`: checks what it is given, then serves the mount until told to stop.

mod access;
mod config;
mod daemon;
pub mod doctor;
mod mirror;
mod scrape;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use bytesize::ByteSize;
use nix::unistd::{getegid, geteuid};
use sd_notify::NotifyState;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, ErrorKind, Result, bail, err};
use tarnfs_base::store::Location;
use tarnfs_catalog::{Catalog, PathCatalog};
use tarnfs_view::{ViewForm, ViewKind};

pub use self::mirror::open_mirror;

use super::{EnvArgs, LogArgs};
use crate::fuse::mountpoint::{self, ExistingMount};
use crate::fuse::{self, Access};
use crate::hive;
use crate::mirror::Routes;
use crate::vfs::inbox::{DropLimits, Inboxes, StateDirectory};
use crate::vfs::tree::{MIRROR_INBOX, Tree};
use crate::warehouse::{
    AccessRules, AuditLog, TableAccess, TableOverrides, Warehouse, WarehouseSettings,
};

#[derive(clap::Args)]
pub struct MountArgs {
    /// A directory, or a URL such as s3://, gs://, abfss://, oss:// or hdfs://; with --catalog, the warehouse to ask it for
    #[arg(required_unless_present = "config")]
    warehouse: Option<String>,
    /// The directory to show it in
    #[arg(required_unless_present = "config")]
    mountpoint: Option<PathBuf>,
    /// A TOML file of these options, by the same names; the command line overrides it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Stay in the foreground, and log to standard error
    #[arg(long)]
    foreground: bool,
    /// Take no drops, and change no table
    #[arg(long)]
    read_only: bool,
    /// Let other users read the mount
    #[arg(long)]
    allow_other: bool,
    /// With --allow-other, the only group that may read
    #[arg(long, value_name = "GROUP")]
    read_group: Option<String>,
    /// With --allow-other, a group that may write to inboxes and read rejected/
    #[arg(long, value_name = "GROUP")]
    inbox_group: Option<String>,
    /// Append a line of JSON to this file for each table file opened, drop, acknowledgement and refusal
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// Serve the metrics at http://ADDRESS/metrics, such as 127.0.0.1:9464, to whoever connects
    #[arg(long, value_name = "ADDRESS")]
    metrics_listen: Option<String>,
    #[command(flatten)]
    env: EnvArgs,
    /// Where to keep staged and rejected drops [default: ~/.local/state/tarnfs]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The most disk that staged and rejected drops may use
    #[arg(long, value_name = "SIZE", default_value = "64GiB")]
    state_size: ByteSize,
    /// The largest file that an inbox takes
    #[arg(long, value_name = "SIZE", default_value = "32GiB")]
    max_drop_size: ByteSize,
    /// How files with deleted rows are merged
    #[arg(long, value_enum, default_value = "lazy")]
    views: ViewKind,
    /// How soon new tables and other writers' commits appear
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = super::interval)]
    refresh: std::time::Duration,
    /// Never compact or expire in the background
    #[arg(long)]
    no_maintenance: bool,
    /// An Iceberg REST catalog (http:// or https://), a Hive Metastore (thrift://) or Glue (glue://)
    #[arg(long, value_name = "URI")]
    catalog: Option<String>,
    /// A Hive Metastore (thrift://) in which to keep each table registered
    #[arg(long, value_name = "URI")]
    hive_sync: Option<String>,
    /// The directory at which --hive-sync registers a table
    #[arg(long, value_enum, value_name = "FORM", default_value = "hive")]
    hive_sync_form: ViewForm,
    /// Where the configuration's routes keep their journal [default: .tarnfs-mirror in the warehouse]
    #[arg(long, value_name = "LOCATION")]
    mirror_dir: Option<String>,
    #[command(flatten)]
    log: LogArgs,
    #[arg(skip)]
    routes: Routes,
    #[arg(skip)]
    overrides: Arc<TableOverrides>,
    #[arg(skip)]
    table_access: BTreeMap<String, TableAccess>,
}

pub fn run(args: MountArgs) -> Result<()> {
    let args = config::complete(args)?;
    let (Some(warehouse), Some(mountpoint)) = (&args.warehouse, &args.mountpoint) else {
        bail!(
            Invalid,
            "name a warehouse and a mount point, on the command line or in the configuration file"
        );
    };
    if args.foreground || daemon::is_detached() {
        serve(&args, warehouse, &mountpoint::resolve(mountpoint)?)
    } else {
        daemon::start()
    }
}

fn serve(args: &MountArgs, given: &str, path: &Path) -> Result<()> {
    let (stop, stopped) = mpsc::channel();
    args.log.start()?;
    daemon::prepare(stop.clone())?;
    let (access, location, state_dir) =
        (args.access()?, Location::given(given)?, args.state_dir()?);
    let is_location = args.names_a_location(given);
    let name = if is_location { location.to_string() } else { given.to_owned() };
    check_apart(args, path, location.local().filter(|_| is_location), &state_dir)?;
    claim(path)?;

    if args.catalog.is_none() && location.local().is_some_and(|directory| !directory.is_dir()) {
        bail!(NotFound, "the warehouse {location} is not a directory");
    }
    let scraped = args.metrics_listen.as_deref().map(scrape::listen).transpose()?;
    let env = Arc::new(Env { is_daemon: true, ..Arc::unwrap_or_clone(args.env.env(&location)?) });
    // With a catalog, nothing else would find a wrong setting or ticket before a table is read. A
    // cluster that is down may come back.
    if location.is_on_hdfs()
        && let Err(error) = env.store.exists(&location.root())
        && error.kind() != ErrorKind::Io
    {
        return Err(error);
    }
    let limits = DropLimits { quota: args.state_size.as_u64(), file: args.max_drop_size.as_u64() };
    let identity = args.catalog.iter().chain([&name]).cloned().collect::<Vec<_>>().join("/");
    let state = StateDirectory::open(&state_dir, &identity, path, limits)?;
    // A catalog may tell `s3a://` from `s3://`.
    let warehouse = args.open(
        env,
        &location,
        if location.local().is_some() { &name } else { given },
        Some(&state),
    )?;
    warehouse.check_sections(&access.rules)?;
    let inboxes =
        Inboxes::new(warehouse.clone(), args.mirror(&warehouse, given)?, state, access.is_shared);
    let on_stop = Box::new(move || stop.send(()).unwrap_or_default());
    let options =
        fuse::Options { source: name.clone(), read_only: args.read_only, access, on_stop };
    let mounted = fuse::mount(
        path,
        warehouse.clone(),
        Tree::new(warehouse.clone(), inboxes.clone(), args.views),
        inboxes.clone(),
        options,
    )?;

    let run = || -> Result<()> {
        warehouse.start_background()?;
        scraped.map(|server| scrape::serve(server, warehouse.clone())).transpose()?;
        if !args.read_only {
            let (thread, inboxes) = (std::thread::Builder::new(), inboxes.clone());
            thread.name("retries".into()).spawn(move || inboxes.keep_retrying())?;
        }
        // The metastore looks at the paths that it is given, so it is told only while they answer.
        let _sync = args
            .hive_sync
            .as_ref()
            .map(|uri| hive::HiveSync::start(uri, args.hive_sync_form, warehouse.clone(), path))
            .transpose()?;
        daemon::announce()?;
        tracing::info!("{name} is mounted at {}", path.display());
        stopped.recv().ok();
        sd_notify::notify(&[NotifyState::Stopping]).ok();
        Ok(())
    };
    let ran = run();
    ran.and(mounted.stop())
}

impl MountArgs {
    /// To a catalog, the warehouse may be a mere name.
    fn names_a_location(&self, given: &str) -> bool {
        self.catalog.is_none() || given.contains("://") || Path::new(given).is_dir()
    }

    fn open(
        &self,
        env: Arc<Env>,
        location: &Location,
        name: &str,
        state: Option<&StateDirectory>,
    ) -> Result<Arc<Warehouse>> {
        let catalog: Arc<dyn Catalog> = match &self.catalog {
            Some(uri) => tarnfs_catalog::connect(env.clone(), uri, Some(name))?,
            None => Arc::new(PathCatalog::new(env.clone(), location.clone())),
        };
        let open_log = |path: &PathBuf| AuditLog::open(&std::path::absolute(path)?);
        // With no state there is no mount, and so nobody to restrict or to audit.
        let audit_log = state.and(self.audit_log.as_ref()).map(open_log).transpose();
        let access = state.map(|_| self.access()).transpose()?;
        let settings = WarehouseSettings {
            warehouse: name.to_owned(),
            catalog: self.catalog.clone(),
            refresh: self.refresh,
            read_only: self.read_only,
            maintenance: !self.no_maintenance && !self.read_only,
            overrides: self.overrides.clone(),
            outbox_directory: state
                .map(|state| Location::from_path(&state.outboxes()))
                .transpose()?,
            access: access.map(|access| access.rules).unwrap_or_default(),
            audit_log: audit_log.context("--audit-log")?.map(Arc::new),
        };
        Ok(Warehouse::new(env, catalog, settings))
    }

    fn state_dir(&self) -> Result<PathBuf> {
        let xdg =
            std::env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let base = xdg.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let chosen = self.state_dir.clone().or(base.map(|base| base.join("tarnfs")));
        mountpoint::resolve(
            &chosen.ok_or_else(|| {
                err!(Invalid, "this user has no home directory; pass --state-dir")
            })?,
        )
    }

    fn access(&self) -> Result<Access> {
        let group = |flag: &str, name: &Option<String>| -> Result<Option<u32>> {
            let Some(name) = name else { return Ok(None) };
            if !self.allow_other {
                bail!(Invalid, "{flag} needs --allow-other");
            }
            access::group(name).map(Some).context(flag)
        };
        let uid = geteuid().as_raw();
        let mount = TableAccess {
            owner: uid,
            read_group: group("--read-group", &self.read_group)?,
            inbox_group: group("--inbox-group", &self.inbox_group)?,
            ..TableAccess::default()
        };
        let (sections, has_routes) = (self.table_access.clone(), !self.routes.is_empty());
        let mirror_inbox = has_routes.then_some(MIRROR_INBOX);
        let rules = Arc::new(AccessRules { mount, sections, mirror_inbox });
        if rules.has_groups() && !self.allow_other {
            bail!(Invalid, "a group for some tables needs --allow-other");
        }
        Ok(Access { uid, gid: getegid().as_raw(), is_shared: self.allow_other, rules })
    }
}

/// A daemon that reached its own files through its own mount would wait on itself for ever.
fn check_apart(
    args: &MountArgs,
    path: &Path,
    warehouse: Option<&Path>,
    state_dir: &Path,
) -> Result<()> {
    let cache = args.env.cache_root();
    let own = [
        ("the cache", Some(cache.as_path())),
        ("the state directory", Some(state_dir)),
        ("the warehouse", warehouse),
        ("the audit log", args.audit_log.as_deref()),
    ];
    for (what, directory) in own {
        let Some(directory) = directory.map(mountpoint::resolve).transpose()? else { continue };
        let (inner, outer) = (directory.display(), path.display());
        if directory.starts_with(path) {
            bail!(
                Invalid,
                "{what} {inner} is beneath the mount point {outer}, which would hide it; choose another place for one of them"
            );
        }
        if path.starts_with(&directory) {
            bail!(
                Invalid,
                "the mount point {outer} is inside {what} {inner}, so tarnfs would read its own mount; choose another place for one of them"
            );
        }
    }
    Ok(())
}

/// Makes sure of a directory to mount on, clearing any dead mount from it.
fn claim(path: &Path) -> Result<()> {
    loop {
        match mountpoint::occupant(path)? {
            ExistingMount::None => break,
            ExistingMount::Dead => mountpoint::detach(path)?,
            ExistingMount::Live => bail!(
                AlreadyExists,
                "{} is already a tarnfs mount; run `tarnfs unmount` on it first",
                path.display()
            ),
        }
    }
    std::fs::create_dir_all(path).context(format_args!("the mount point {}", path.display()))
}
