//! Reading an inbox back from disk. Staged, queued and rejected drops are as they were. Any other
//! was being written or committed when the last daemon stopped, and moves to `rejected/`.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fs, io};

use parking_lot::Mutex;
use uuid::Uuid;

use tarnfs_base::error::{Context, Result, err};

use super::commit::{CompleteDrop, Completion, SPENT};
use super::directory::{JOB_MARKER, unlist};
use super::disk_name::{Awaited, DiskName, Wholeness};
use super::file::{DiskRecord, DropFile, Flaw};
use super::item::{InboxDirectory, Item, ItemEntry};
use super::state::{self, FILE_OVERHEAD, entries};
use super::{Inbox, MountContext, Recipient, Sender, marker, names};

impl Inbox {
    pub(super) fn recover(shared: Arc<MountContext>, recipient: Recipient) -> Result<Arc<Self>> {
        let uid = nix::unistd::geteuid().as_raw();
        let area = |name| InboxDirectory::new(ItemEntry::new(None, name, uid));
        let inbox = Self {
            root: shared.state.table_directory(&recipient.path()),
            shared,
            recipient: Mutex::new(recipient),
            incoming: area(names::INBOX),
            rejected: area(names::REJECTED),
            names: Mutex::new(()),
            active: Mutex::default(),
            queue: Default::default(),
            followed: Mutex::default(),
            receipts_swept: Mutex::default(),
        };
        let unlisted = inbox.load().context("the state directory")?;
        let properties =
            inbox.recipient().known_version().map(|it| it.description().properties.clone());
        inbox.set_entrances(&properties.unwrap_or_default());

        for file in unlisted {
            inbox.resume(&file);
        }
        inbox.reject_unfinished(&inbox.incoming);
        // A directory from version 0.1.0 does not yet name its table.
        state::record_table(&inbox.root, &inbox.recipient().path()).ok();
        Ok(Arc::new(inbox))
    }

    /// Builds the tree, and gives the files that have no place in it.
    fn load(&self) -> io::Result<Vec<Arc<DropFile>>> {
        let lists = entries(&self.root.join(SPENT))?;
        let mut spent = HashSet::new();
        for list in &lists {
            spent.extend(
                fs::read_to_string(list.path())?.lines().filter_map(|id| id.parse::<Uuid>().ok()),
            );
        }
        let mut unlisted = Vec::new();
        self.load_directory(&self.rejected, &spent, &mut unlisted)?;
        self.load_directory(&self.incoming, &spent, &mut unlisted)?;
        lists.iter().try_for_each(|list| fs::remove_file(list.path()))?;
        Ok(unlisted)
    }

    fn load_directory(
        &self,
        directory: &Arc<InboxDirectory>,
        spent: &HashSet<Uuid>,
        unlisted: &mut Vec<Arc<DropFile>>,
    ) -> io::Result<()> {
        for entry in entries(&self.disk_directory(&directory.label.path()))? {
            let (Ok(name), metadata) = (entry.file_name().into_string(), entry.metadata()?) else {
                continue;
            };
            let label = |name: &str| ItemEntry::new(Some(directory), name, directory.label.uid);
            let item = match DiskName::parse(&name) {
                _ if metadata.is_dir() => {
                    let inner = InboxDirectory::new(label(&name));
                    self.load_directory(&inner, spent, unlisted)?;
                    Item::Directory(inner)
                }
                Some(found) if spent.contains(&found.id) => {
                    fs::remove_file(entry.path())?;
                    self.shared.state.refund(FILE_OVERHEAD + metadata.len());
                    continue;
                }
                Some(name) => {
                    let is_queued = matches!(name.condition, Wholeness::Queued { .. });
                    let (label, on_disk) =
                        (label(&name.name), DiskRecord { name, was_tried: true });
                    let file = DropFile::kept(label, on_disk, metadata.len());
                    if is_queued {
                        unlisted.push(file);
                        continue;
                    }
                    Item::File(file)
                }
                None => {
                    directory.is_job.fetch_or(name == JOB_MARKER, Ordering::Relaxed);
                    continue;
                }
            };
            item.set_modified(metadata.modified()?);
            // Only drops that were being written at once share a name.
            if let Some(Item::File(twin)) = directory.insert(item) {
                unlisted.push(twin);
            }
        }
        Ok(())
    }

    /// Queues a drop again if it had been acknowledged, and otherwise rejects it.
    fn resume(&self, file: &Arc<DropFile>) {
        let Some(parent) = file.label.parent() else { return };
        let queued = match file.disk_name().condition {
            Wholeness::Queued { position, uid } => Some((position, uid)),
            _ => None,
        };
        let sender = Sender::anonymous(queued.map_or(file.label.uid, |(_, uid)| uid));
        let is_signal =
            file.awaits() == Awaited::Signal || marker::marked(&file.label.name()).is_some();
        let marked =
            CompleteDrop::of_marked(file, &sender).filter(|_| is_signal && queued.is_some());
        let drop = marked.unwrap_or_else(|| self.completed_by(file, &parent, sender));
        if self.claim(&drop).is_err() {
            return;
        }
        if let Some((position, _)) = queued {
            if let Completion::Markers(_) = drop.completed_by {
                drop.all_files().for_each(|file| unlist(&Item::File(file.clone())));
            }
            return self.requeue(position, drop);
        }
        if drop.files.is_empty() {
            self.conclude(&drop, Ok(Default::default())).ok();
            return;
        }
        let error = err!(
            OutcomeUnknown,
            "the daemon stopped while this drop was being written or committed, so it may be incomplete"
        );
        drop.files.iter().for_each(|file| file.add_flaw(Flaw::unfinished(error.clone())));
        self.conclude(&drop, Err(error)).ok();
    }

    /// Queues the files that lie beside their markers, as a crash during their commit leaves them.
    pub(super) fn resume_marked(&self) {
        let _names = self.names.lock();
        for file in self
            .incoming
            .files(&|_| true)
            .iter()
            .filter(|file| file.is_a_marker() && file.is_kept())
        {
            if let Some(drop) = CompleteDrop::of_marked(file, &Sender::anonymous(file.label.uid))
                && self.claim(&drop).is_ok()
            {
                drop.all_files().for_each(|file| unlist(&Item::File(file.clone())));
                self.requeue(self.queue.next_position(), drop);
            }
        }
    }

    fn reject_unfinished(&self, directory: &Arc<InboxDirectory>) {
        for (_, item) in directory.list() {
            match item {
                Item::Directory(inner) => self.reject_unfinished(&inner),
                Item::File(file) if file.is_kept() && file.completes_a_drop() => self.resume(&file),
                Item::File(_) => {}
            }
        }
    }
}
