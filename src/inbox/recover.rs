//! Reading an inbox back from disk. Staged and rejected drops are as they were; one that was being
//! written or committed when the last daemon stopped moves to `rejected/`.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use uuid::Uuid;

use super::commit::{Parcel, SPENT};
use super::directory::JOB_MARKER;
use super::item::{Directory, Item, Label, Sender};
use super::names::{self, DiskName};
use super::spool::Spool;
use super::state::FILE_OVERHEAD;
use super::{Answer, Fault, Inbox, Shared};
use crate::error::{Context, Result, err};
use crate::warehouse::OpenTable;

impl Inbox {
    pub(super) fn recover(shared: Arc<Shared>, table: Arc<OpenTable>) -> Result<Arc<Self>> {
        let uid = nix::unistd::geteuid().as_raw();
        let area = |name| Directory::new(Label::new(None, name, uid));
        let inbox = Self {
            root: shared.state.table_directory(table.path()),
            shared,
            table: Mutex::new(table),
            incoming: area(names::INBOX),
            rejected: area(names::REJECTED),
            names: Mutex::new(()),
            active: Mutex::default(),
        };
        inbox.load().context("the state directory")?;
        for name in [names::UPDATE, names::DELETE] {
            if inbox.incoming.child(name).is_none() {
                let entrance = Directory::new(Label::new(Some(&inbox.incoming), name, uid));
                inbox.incoming.insert(Item::Directory(entrance));
            }
        }
        if let Err(Fault::Cause(error)) = inbox.reject_unfinished(&inbox.incoming) {
            inbox.shared.warehouse.report(&inbox.subject(&[]), &error);
        }
        Ok(Arc::new(inbox))
    }

    fn load(&self) -> io::Result<()> {
        let lists = entries(&self.root.join(SPENT))?;
        let mut spent = HashSet::new();
        for list in &lists {
            spent.extend(
                fs::read_to_string(list.path())?.lines().filter_map(|id| id.parse::<Uuid>().ok()),
            );
        }
        self.load_directory(&self.rejected, &spent)?;
        self.load_directory(&self.incoming, &spent)?;
        lists.iter().try_for_each(|list| fs::remove_file(list.path()))
    }

    fn load_directory(&self, directory: &Arc<Directory>, spent: &HashSet<Uuid>) -> io::Result<()> {
        for entry in entries(&self.disk_directory(&directory.label.path()))? {
            let (Ok(name), metadata) = (entry.file_name().into_string(), entry.metadata()?) else {
                continue;
            };
            let label = |name| Label::new(Some(directory), name, directory.label.uid);
            let item = match DiskName::parse(&name) {
                _ if metadata.is_dir() => {
                    let inner = Directory::new(label(&name));
                    self.load_directory(&inner, spent)?;
                    Item::Directory(inner)
                }
                Some(found) if spent.contains(&found.id) => {
                    fs::remove_file(entry.path())?;
                    self.shared.state.refund(FILE_OVERHEAD + metadata.len());
                    continue;
                }
                Some(found) => {
                    let spool = Spool::new(label(&found.name), found.id, metadata.len());
                    let mut life = spool.life.lock();
                    (life.awaits_job, life.is_cut) = (found.awaits_job, found.is_cut);
                    life.tried = true;
                    drop(life);
                    Item::File(spool)
                }
                None => {
                    directory.is_job.fetch_or(name == JOB_MARKER, Ordering::Relaxed);
                    continue;
                }
            };
            item.set_modified(metadata.modified()?);
            // Only drops that were being written at once share a name.
            if let Some(Item::File(twin)) = directory.insert(item) {
                self.reject_interrupted(&Parcel::of_file(&twin, self.nobody())).ok();
            }
        }
        Ok(())
    }

    fn reject_unfinished(&self, directory: &Arc<Directory>) -> Answer<()> {
        if let Some(Item::File(success)) =
            directory.child(names::SUCCESS).filter(|_| directory.is_in_plain_sight())
        {
            let job = Parcel::of_job(directory, self.nobody());
            if !job.files.is_empty() {
                self.reject_interrupted(&job)?;
            }
            self.discard(&success)?;
            if directory.is_job.load(Ordering::Relaxed) {
                self.end_job(directory)?;
                self.retire(directory, None, &self.nobody())?;
            }
        }
        for (_, item) in directory.list() {
            match item {
                Item::Directory(inner) => self.reject_unfinished(&inner)?,
                Item::File(spool) if spool.is_a_drop(&spool.life.lock()) => {
                    self.reject_interrupted(&Parcel::of_file(&spool, self.nobody()))?;
                }
                Item::File(_) => {}
            }
        }
        Ok(())
    }

    fn reject_interrupted(&self, parcel: &Parcel) -> Answer<()> {
        let error = err!(
            OutcomeUnknown,
            "the daemon stopped while this drop was being written or committed, so it may be incomplete"
        );
        self.report(parcel, &error);
        self.reject(parcel, &error)
    }

    fn nobody(&self) -> Sender {
        Sender { uid: self.incoming.label.uid, process: None }
    }
}

/// A directory's entries. Directories are made at first use, so one that is absent is empty.
fn entries(directory: &Path) -> io::Result<Vec<fs::DirEntry>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.collect(),
    }
}
