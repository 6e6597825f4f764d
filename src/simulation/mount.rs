//! A mount's inbox and committer in a simulated process. Its state directory is a real one, and
//! outlives the process, so a restart recovers whatever a kill left there.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use uuid::Uuid;

use tarnfs_base::error::{Error, Result, bail, err};
use tarnfs_catalog::PathCatalog;
use tarnfs_input::DropMode;

use super::connection::StoreConnection;
use super::model::{self, Edit};
use super::world::{SimulatedProcess, World};
use crate::vfs::inbox::{
    DropLimits, IfExists, Inbox, InboxDirectory, InboxError, Inboxes, Item, Sender, StateDirectory,
};
use crate::vfs::tree::InboxArea;
use crate::warehouse::{Warehouse, WarehouseSettings};

/// How a writer ends its upload.
#[derive(Clone, Copy)]
pub enum UploadEnd {
    /// It waits for the commit.
    Finish,
    /// It is told that the file is safely kept, and the commit follows.
    Acknowledge,
    /// It is killed, so that nothing may commit.
    CutShort,
}

pub struct SimulatedMount {
    world: Arc<World>,
    state_directory: PathBuf,
    daemon: Option<Daemon>,
    /// The drops that may be in the inbox's queue, and whether each was acknowledged.
    queued: Vec<(Uuid, bool)>,
}

#[derive(Clone)]
struct Daemon {
    connection: StoreConnection,
    inbox: Arc<Inbox>,
    incoming: Arc<InboxDirectory>,
    rejected: Arc<InboxDirectory>,
}

impl SimulatedMount {
    pub fn new(world: &Arc<World>) -> Self {
        let state_directory = world.scratch_path();
        Self { world: world.clone(), state_directory, daemon: None, queued: Vec::new() }
    }

    pub fn upload(
        &mut self,
        process: &SimulatedProcess,
        mode: DropMode,
        edits: &[Edit],
        end: UploadEnd,
    ) -> Result<()> {
        let daemon = self.daemon(process)?;
        let entrance = match mode {
            DropMode::Update => directory(daemon.incoming.lookup("update", &sender())),
            DropMode::Delete => directory(daemon.incoming.lookup("delete", &sender())),
            _ => daemon.incoming.clone(),
        };
        let name = format!("{}.jsonl", self.world.clock.uuid());
        let upload = daemon.inbox.create(&entrance, &name, IfExists::Fail, sender()).unwrap();
        upload.write(None, model::json_lines(mode, edits).as_bytes()).unwrap();
        let id = upload.file().id();
        if let UploadEnd::CutShort = end {
            // The drop is left out of the record, so the audit fails if it is ever applied.
            upload.mark_cut_short(err!(Io, "its writer was killed"));
            assert!(upload.finish().is_err());
            return Ok(());
        }
        self.world.record_drop(id, mode, edits);
        self.begin_attempt(id);
        if let UploadEnd::Finish = end {
            upload.finish().map_err(cause)?;
            return self.world.acknowledge(&daemon.connection, id, None);
        }
        let checkpoint = upload.checkpoint();
        self.queued.push((id, checkpoint.is_ok() && !daemon.connection.is_dead()));
        let commit = upload.finish_later().unwrap()();
        checkpoint.and(commit).map_err(cause)
    }

    /// Moves a whole drop from `rejected/` back to `inbox/`, if there is one.
    pub fn retry_rejected(&mut self, process: &SimulatedProcess) -> Result<()> {
        let daemon = self.daemon(process)?;
        let is_whole = |(_, id): &(String, Uuid)| self.world.record.lock().drops.contains_key(id);
        let Some((name, id)) = daemon.rejected_files().into_iter().find(is_whole) else {
            return Ok(());
        };
        self.begin_attempt(id);
        let (from, to) = ((&daemon.rejected, &*name), (&daemon.incoming, &*name));
        daemon.inbox.rename(from, to, false, sender()).map_err(cause)?;
        self.world.acknowledge(&daemon.connection, id, None)
    }

    /// Does what the daemon's retry loop does. Once it succeeds, every acknowledged drop has landed.
    pub fn commit_queued(&mut self, process: &SimulatedProcess) -> Result<()> {
        let daemon = self.daemon(process)?;
        self.note_attempts_at_the_queue();
        daemon.inbox.commit_queued()?;
        for &(id, _) in self.queued.iter().filter(|(_, was_acknowledged)| *was_acknowledged) {
            if daemon.rejected_files().iter().any(|(_, rejected)| *rejected == id) {
                bail!(Corrupt, "acknowledged drop {id} was rejected");
            }
            self.world.acknowledge(&daemon.connection, id, None)?;
        }
        self.queued.clear();
        Ok(())
    }

    pub fn stop(&mut self) {
        self.daemon = None;
    }

    /// Every commit first tries the drops that are queued, and may not overtake them.
    fn begin_attempt(&self, id: Uuid) {
        self.note_attempts_at_the_queue();
        let mut record = self.world.record.lock();
        let dropped = record.drops.get_mut(&id).unwrap();
        if dropped.attempts.is_empty() {
            let acknowledged = self.queued.iter().filter(|(_, was_acknowledged)| *was_acknowledged);
            dropped.follows = acknowledged.map(|(id, _)| *id).collect();
        }
        dropped.attempts.push(self.world.versions());
    }

    /// Nobody sees which attempt commits a queued drop, so each counts from the first one's start.
    fn note_attempts_at_the_queue(&self) {
        for (id, _) in &self.queued {
            let mut record = self.world.record.lock();
            let attempts = &mut record.drops.get_mut(id).unwrap().attempts;
            attempts.push(attempts[0]);
        }
    }

    /// The running daemon, or a new one in `process` if that has died.
    fn daemon(&mut self, process: &SimulatedProcess) -> Result<Daemon> {
        self.daemon.take_if(|daemon| daemon.connection.is_dead());
        if let Some(daemon) = &self.daemon {
            return Ok(daemon.clone());
        }
        let env = process.head.last_seen().env().clone();
        let catalog = Arc::new(PathCatalog::new(env.clone(), self.world.warehouse.clone()));
        let warehouse = Warehouse::new(env, catalog, WarehouseSettings::default());
        let table = warehouse.table(&["t".to_owned()])?.unwrap();
        let limits = DropLimits { quota: 1 << 30, file: 1 << 30 };
        let state =
            StateDirectory::open(&self.state_directory, "simulated", Path::new("/mnt"), limits)?;
        let inboxes = Inboxes::new(warehouse, None, state, false);
        let (inbox, incoming) = inboxes.area(Some(table.clone()), InboxArea::Inbox)?;
        let (incoming, rejected) = (
            directory(Some(incoming)),
            directory(Some(inboxes.area(Some(table), InboxArea::Rejected)?.1)),
        );
        Ok(self
            .daemon
            .insert(Daemon { connection: process.connection.clone(), inbox, incoming, rejected })
            .clone())
    }
}

impl Daemon {
    fn rejected_files(&self) -> Vec<(String, Uuid)> {
        let file = |(name, item)| match item {
            Item::File(file) => Some((name, file.id())),
            Item::Directory(_) => None,
        };
        self.rejected.list().into_iter().filter_map(file).collect()
    }
}

fn sender() -> Sender {
    Sender::anonymous(0)
}

fn directory(item: Option<Item>) -> Arc<InboxDirectory> {
    let Some(Item::Directory(directory)) = item else { panic!("not a directory") };
    directory
}

fn cause(fault: InboxError) -> Error {
    match fault {
        InboxError::Cause(error) => error,
        InboxError::Reported(kind) => Error::new(kind, "the drop failed"),
        InboxError::Plain(errno) => err!(Internal, "the inbox answered {errno}"),
    }
}
