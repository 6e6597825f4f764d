//! A drop's life: written, perhaps staged, then committed or rejected.
//!
//! Each table has an [`Inbox`], and so has a mount's mirror (`recipient`). It is a small tree in memory (`item`) that mirrors a directory in the
//! state directory (`state`), with `inbox/` and `rejected/` at its top. Each file in it is a
//! [`DropFile`], written through a [`DropUpload`]. A drop is complete when its upload finishes, when
//! it is renamed to a plain name (`rename`), when its `marker` is there, or when its Hadoop job
//! succeeds (`job`); the `entrance` that it came by decides which. `commit` hands its `request` to
//! the table, writes its receipt (`receipts`), and then deletes it or keeps it (`rejected`). One whose
//! writer cannot wait for that goes through `queue`. `recover` reads back what an earlier daemon left.
//!
//! Nothing here knows how calls arrive. The front end tells an upload when it has ended, and gives
//! each call a [`Sender`].
//!
//! A file's id is part of its name on disk (`disk_name`) from the moment it exists, and its commit
//! records that id. Whatever a crash leaves therefore carries the id that tells whether it was
//! applied, and a drop needs no sync of its own before its commit.

mod access;
mod commit;
mod digest;
mod directory;
mod disk_name;
mod entrance;
mod file;
mod gaps;
mod item;
mod job;
mod marker;
mod names;
mod queue;
mod reason;
mod receipts;
mod recipient;
mod recover;
mod rejected;
mod rename;
mod request;
mod sender;
mod state;
mod upload;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use nix::errno::Errno;
use parking_lot::Mutex;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, bail};
use tarnfs_table::Table;

pub use digest::Digest;
pub use file::DropFile;
pub use item::{InboxDirectory, Item};
pub use names::{NAME_MAX, REASON_SUFFIX};
pub use reason::Reason;
pub use receipts::{ReceiptEntry, Receipts};
pub use recipient::Recipient;
pub use sender::{Sender, WriterRelation, WriterToken};
pub use state::{DropLimits, StateDirectory};
pub use upload::{DropFileReader, DropUpload, FollowUp, IfExists};

use self::queue::AcknowledgedQueue;
use crate::mirror::Mirror;
use crate::vfs::tree::InboxArea;
use crate::warehouse::{KeptDrops, OpenTable, Warehouse};

/// Why a filesystem call failed.
#[derive(Clone, Debug)]
pub enum InboxError {
    /// An answer that any filesystem gives, and that needs no explanation.
    Plain(Errno),
    /// A failure whose cause belongs in `errors.log`.
    Cause(Error),
    /// A failure whose cause is in `errors.log` already.
    Reported(ErrorKind),
}

pub type InboxResult<T> = std::result::Result<T, InboxError>;

impl From<Errno> for InboxError {
    fn from(errno: Errno) -> Self {
        Self::Plain(errno)
    }
}

impl From<Error> for InboxError {
    fn from(error: Error) -> Self {
        Self::Cause(error)
    }
}

impl From<io::Error> for InboxError {
    fn from(error: io::Error) -> Self {
        Self::Cause(Error::from(error).context("the state directory"))
    }
}

/// What the inboxes of one mount share.
struct MountContext {
    env: Arc<Env>,
    warehouse: Arc<Warehouse>,
    mirror: Option<Arc<Mirror>>,
    state: StateDirectory,
    /// Whether other users can read the mount.
    is_shared: bool,
    stopping: AtomicBool,
}

/// The inboxes of one mount, each read from the state directory at first use.
pub struct Inboxes {
    shared: Arc<MountContext>,
    open: Mutex<HashMap<Vec<String>, Arc<Inbox>>>,
}

impl Inboxes {
    pub fn new(
        warehouse: Arc<Warehouse>,
        mirror: Option<Arc<Mirror>>,
        state: StateDirectory,
        is_shared: bool,
    ) -> Arc<Self> {
        let (env, stopping) = (warehouse.env().clone(), AtomicBool::new(false));
        let shared = Arc::new(MountContext { env, warehouse, mirror, state, is_shared, stopping });
        let reporter = Arc::downgrade(&shared);
        shared.warehouse.show_inboxes_in_status(move || {
            let Some(shared) = reporter.upgrade() else { return KeptDrops::default() };
            let (used_bytes, (_, free_bytes)) = (shared.state.used(), shared.state.space());
            KeptDrops { inboxes: shared.state.summarize(), used_bytes, free_bytes }
        });
        Arc::new(Self { shared, open: Mutex::default() })
    }

    pub fn state(&self) -> &StateDirectory {
        &self.shared.state
    }

    pub fn mirror(&self) -> Option<&Arc<Mirror>> {
        self.shared.mirror.as_ref()
    }

    /// The directory that stands for a table's `inbox/` or `rejected/`, or with no table the mirror's.
    pub fn area(
        &self,
        table: Option<Arc<OpenTable>>,
        area: InboxArea,
    ) -> Result<(Arc<Inbox>, Item)> {
        // The table's settings name its entrances. One that cannot be opened has the usual ones.
        if let Some(table) =
            table.as_ref().filter(|it| area == InboxArea::Inbox && it.known_version().is_none())
        {
            table.any_head().ok();
        }
        let inbox = self.inbox(table)?;
        inbox.follow_settings();
        let directory = match area {
            InboxArea::Inbox => inbox.incoming.clone(),
            InboxArea::Rejected => inbox.rejected.clone(),
        };
        Ok((inbox, Item::Directory(directory)))
    }

    fn inbox(&self, table: Option<Arc<OpenTable>>) -> Result<Arc<Inbox>> {
        let mirror = || self.mirror().cloned().map(Recipient::Mirror);
        let Some(recipient) = table.map(Recipient::Table).or_else(mirror) else {
            bail!(NotFound, "the mount has no routes");
        };
        let mut open = self.open.lock();
        let inbox = match open.get(&recipient.path()) {
            Some(inbox) => inbox.clone(),
            None => {
                let inbox = Inbox::recover(self.shared.clone(), recipient.clone())?;
                open.insert(recipient.path(), inbox.clone());
                inbox
            }
        };
        *inbox.recipient.lock() = recipient;
        Ok(inbox)
    }

    fn is_stopping(&self) -> bool {
        self.shared.stopping.load(Ordering::Relaxed)
    }

    /// Refuses new drops from now on. Those that are complete still commit.
    pub fn stop(&self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
    }
}

/// One table's `inbox/` and `rejected/`.
pub struct Inbox {
    shared: Arc<MountContext>,
    /// Replaced when another table takes the same name.
    recipient: Mutex<Recipient>,
    /// The directory on disk that the tree mirrors.
    root: PathBuf,
    incoming: Arc<InboxDirectory>,
    rejected: Arc<InboxDirectory>,
    /// Held while a name or a file's state changes, here and on disk together.
    names: Mutex<()>,
    /// Files that were lately open or committing, listed or not.
    active: Mutex<Vec<Weak<DropFile>>>,
    queue: AcknowledgedQueue,
    /// The version of the table whose settings the entrances have.
    followed: Mutex<Option<Weak<dyn Table>>>,
    receipts_swept: Mutex<Option<Instant>>,
}

impl Inbox {
    pub fn recipient(&self) -> Recipient {
        self.recipient.lock().clone()
    }

    /// Refuses a drop that could never commit, before its writer sends any bytes.
    pub fn admit(&self, item: &Item) -> Result<()> {
        if self.shared.stopping.load(Ordering::Relaxed) {
            bail!(ReadOnly, "the mount is stopping, and takes no new drop");
        }
        if item.path().first().is_some_and(|area| area == names::REJECTED) {
            return Ok(());
        }
        let Recipient::Table(table) = self.recipient() else { return Ok(()) };
        let mut head = table.head();
        // The kernel remembers this directory for a while after another table has taken its name.
        if head.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
            && let Ok(Some(table)) = self.shared.warehouse.table(table.path())
        {
            head = table.head();
            *self.recipient.lock() = Recipient::Table(table);
        }
        self.follow_settings();
        match head {
            Err(error) if error.kind() == ErrorKind::ReadOnly => Err(error),
            // A store that is away may be back by the close; if not, the drop is kept.
            _ => Ok(()),
        }
    }

    /// What `errors.log` calls a path of this tree.
    pub fn subject(&self, path: &[String]) -> String {
        match self.recipient() {
            Recipient::Table(table) => [table.path(), path].concat().join("/"),
            Recipient::Mirror(_) => format!("_{}", path.join("/")),
        }
    }
}
