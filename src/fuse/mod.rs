//! The kernel's protocol, and nothing else: inodes, handles, replies and errno.
//!
//! One thread reads requests (`dispatch`). It answers what is already in memory and hands the rest
//! to `workers`, which reply themselves, so it never waits on the store. Being one thread, it also
//! sees requests in the order they were made: when a file is released and the table is then read,
//! the read finds that a commit is due.
//!
//! The tree answers for tables (`reads`, `listing`) and the inbox for drops (`drops`).

mod attributes;
mod dispatch;
mod drops;
mod inodes;
mod listing;
pub mod mountpoint;
mod reads;
mod requests;
mod workers;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fuser::{Config, FileHandle, MountOption, Session, SessionACL, SessionUnmounter};
use nix::errno::Errno;
use parking_lot::Mutex;

pub use attributes::Access;
use inodes::Inodes;
use listing::Listing;
use requests::Pending;
use workers::{Class, Workers};

use crate::error::{Context, Result};
use crate::inbox::{Answer, Inboxes, Reader, Writer};
use crate::tree::{Content, Tree};
use crate::warehouse::Warehouse;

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
    Content(Arc<dyn Content>),
    Listing(Arc<Listing>),
    Reader(Arc<Reader>),
    Writer(Arc<Writer>),
}

struct Server {
    warehouse: Arc<Warehouse>,
    tree: Tree,
    inboxes: Inboxes,
    options: Options,
    inodes: Inodes,
    handles: Mutex<HashMap<u64, Handle>>,
    next_handle: AtomicU64,
    pending: Pending,
    workers: Arc<Workers>,
}

impl Server {
    fn keep(&self, handle: Handle) -> FileHandle {
        let number = self.next_handle.fetch_add(1, Ordering::Relaxed);
        self.handles.lock().insert(number, handle);
        FileHandle(number)
    }

    fn handle(&self, number: FileHandle) -> Answer<Handle> {
        Ok(self.handles.lock().get(&number.0).cloned().ok_or(Errno::EBADF)?)
    }
}

/// A mount that is being served.
pub struct Mounted {
    server: Arc<Server>,
    path: PathBuf,
    unmounter: SessionUnmounter,
}

pub fn mount(
    path: &Path,
    warehouse: Arc<Warehouse>,
    tree: Tree,
    inboxes: Inboxes,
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
        inodes: Inodes::new(tree.root()?),
        warehouse,
        tree,
        inboxes,
        options,
        handles: Mutex::default(),
        next_handle: AtomicU64::new(1),
        pending: Pending::default(),
        workers: Arc::default(),
    });
    let session = Session::new(dispatch::Dispatcher(server.clone()), path, &config);
    let mut session = session.map_err(|error| mountpoint::explain(path, &error))?;
    let mounted = Mounted {
        server: server.clone(),
        path: path.to_owned(),
        unmounter: session.unmount_callable(),
    };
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
        self.server.workers.drain(Class::Commit);
        self.server.warehouse.shut_down();
        self.server.workers.drain(Class::Commit);
        // Whoever still has a file or a directory open is told when they next use it.
        self.unmounter.unmount().context(format_args!("unmounting {}", self.path.display()))
    }
}
