//! The kernel's protocol, and nothing else: inodes, handles, replies and errno.
//!
//! One thread reads requests (`dispatch`). It answers what is already in memory and hands the rest
//! to `workers`, which reply themselves, so it never waits on the store. Being one thread, it also
//! sees requests in the order they were made: when a file is released and the table is then read,
//! the read finds that a commit is due.
//!
//! The tree answers for tables (`reads`, `listing`) and the inbox for drops (`drops`). The kernel
//! does not say which close of a drop is the last, or whether its writer finished, so `open_drop`
//! finds both out from `/proc` (`holders`, `cut_short`).

mod attributes;
mod cut_short;
mod dispatch;
mod drops;
mod holders;
mod inodes;
mod listing;
pub mod mountpoint;
mod open_drop;
mod process;
mod reads;
mod requests;
mod trial;
mod workers;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fuser::{
    Config, FileHandle, INodeNo, MountOption, Notifier, Session, SessionACL, SessionUnmounter,
};
use nix::errno::Errno;
use parking_lot::Mutex;

use tarnfs_base::error::{Context, Result};

pub use attributes::Access;
pub use trial::try_mounting;

use self::inodes::Inodes;
use self::listing::OpenDirectory;
use self::open_drop::{OpenDrop, OpenDrops};
use self::requests::PendingRequests;
use self::workers::{RequestClass, RequestWorkers};
use crate::vfs::inbox::{DropFileReader, InboxResult, Inboxes};
use crate::vfs::tree::{FileContent, Tree};
use crate::warehouse::Warehouse;

/// An inode and its slice take about a sixteenth of this, which is then their share of the limit.
const MEMORY_PER_INODE: usize = 16 << 10;
const TRIM_INTERVAL: Duration = Duration::from_secs(2);

pub struct Options {
    /// What the table of mounts shows as the source.
    pub source: String,
    pub read_only: bool,
    pub access: Access,
    /// Called when `tarnfs unmount` asks the daemon to stop, or something else unmounts it.
    pub on_stop: Box<dyn Fn() + Send + Sync>,
}

#[derive(Clone)]
enum Handle {
    Content(Arc<dyn FileContent>),
    Listing(Arc<OpenDirectory>),
    Reader(Arc<DropFileReader>),
    Writer(Arc<OpenDrop>),
}

struct Server {
    warehouse: Arc<Warehouse>,
    tree: Tree,
    inboxes: Arc<Inboxes>,
    open_drops: OpenDrops,
    options: Options,
    inodes: Inodes,
    handles: Mutex<HashMap<u64, Handle>>,
    next_handle: AtomicU64,
    pending: PendingRequests,
    workers: Arc<RequestWorkers>,
}

impl Server {
    fn keep(&self, handle: Handle) -> FileHandle {
        let number = self.next_handle.fetch_add(1, Ordering::Relaxed);
        self.handles.lock().insert(number, handle);
        FileHandle(number)
    }

    /// The kernel keeps a name until its own memory runs short, and each holds some of ours, so it
    /// is told to drop the oldest. That waits for the directory's lock, hence a thread of its own.
    fn trim_inodes(&self, notifier: &Notifier) {
        let env = self.warehouse.env();
        let limit = env.memory.limit() / MEMORY_PER_INODE;
        loop {
            std::thread::sleep(TRIM_INTERVAL);
            let count = self.inodes.count();
            env.metrics.set("inodes", &[], count as f64);
            for inode in if count > limit { self.inodes.surplus(limit) } else { Vec::new() } {
                let name = inode.path.rsplit('/').next().unwrap_or_default();
                notifier.inval_entry(INodeNo(inode.parent), name.as_ref()).ok();
            }
        }
    }

    fn handle(&self, number: FileHandle) -> InboxResult<Handle> {
        Ok(self.handles.lock().get(&number.0).cloned().ok_or(Errno::EBADF)?)
    }
}

/// A mount that is being served.
pub struct Mounted {
    server: Arc<Server>,
    path: PathBuf,
    device: Option<Vec<u8>>,
    unmounter: SessionUnmounter,
}

pub fn mount(
    path: &Path,
    warehouse: Arc<Warehouse>,
    tree: Tree,
    inboxes: Arc<Inboxes>,
    options: Options,
) -> Result<Mounted> {
    let mut config = Config::default();
    config.acl = if options.access.is_shared { SessionACL::All } else { SessionACL::Owner };
    config.mount_options = vec![
        MountOption::FSName(options.source.clone()),
        // fuser passes its own `Subtype` to fusermount3 only, and root mounts without that.
        MountOption::CUSTOM(format!("subtype={}", mountpoint::SUBTYPE)),
        // The kernel checks modes itself, so its caches are as private as the files.
        MountOption::DefaultPermissions,
        MountOption::NoAtime,
        if options.read_only { MountOption::RO } else { MountOption::RW },
    ];
    let server = Arc::new(Server {
        inodes: Inodes::new(tree.root()?, warehouse.audit_log().is_some()),
        warehouse,
        tree,
        inboxes,
        open_drops: OpenDrops::default(),
        options,
        handles: Mutex::default(),
        next_handle: AtomicU64::new(1),
        pending: PendingRequests::default(),
        workers: Arc::default(),
    });
    let session = Session::new(dispatch::Dispatcher(server.clone()), path, &config);
    let mut session = session.map_err(|error| mountpoint::explain(path, &error))?;
    let mounted = Mounted {
        server: server.clone(),
        path: path.to_owned(),
        device: mountpoint::device(path)?,
        unmounter: session.unmount_callable(),
    };
    let (trimmed, notifier) = (server.clone(), session.notifier());
    std::thread::Builder::new()
        .name("trim".into())
        .spawn(move || trimmed.trim_inodes(&notifier))?;
    let serve = move || {
        if let Err(error) = session.run() {
            tracing::error!("the connection to the kernel failed: {error}");
        }
        (server.options.on_stop)();
    };
    std::thread::Builder::new().name("session".into()).spawn(serve)?;
    Ok(mounted)
}

impl Mounted {
    /// Finishes the commits under way and answers their writers, then unmounts.
    pub fn stop(mut self) -> Result<()> {
        self.server.inboxes.stop();
        self.server.workers.drain(RequestClass::Commit);
        self.server.warehouse.shut_down();
        self.server.workers.drain(RequestClass::Commit);
        // It may have been detached while in use, and another mount made in its place.
        if mountpoint::device(&self.path)? != self.device {
            return Ok(());
        }
        // Whoever still has a file or a directory open is told when they next use it.
        self.unmounter.unmount().context(format_args!("unmounting {}", self.path.display()))
    }
}
