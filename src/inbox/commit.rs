//! Handing a complete drop to its table, and clearing up after it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use uuid::Uuid;

use super::item::{Directory, Item, Sender};
use super::spool::{Spool, Stage};
use super::{Answer, Fault, Inbox, names, state};
use crate::error::{Error, ErrorKind, Result, contain_panic, err};
use crate::input::Input;
use crate::table::Source;
use crate::write::{self, Request};

/// The directory that lists the files of committed drops while they are being deleted.
pub const SPENT: &str = "spent";

/// A complete drop: one file, or all the files of a directory.
pub struct Parcel {
    /// The file or directory as it lies now, perhaps under a staged name or in `rejected/`.
    pub item: Item,
    pub files: Vec<Arc<Spool>>,
    /// The path beneath `inbox/` that it is dropped as.
    pub path: Vec<String>,
    /// The name that lingers once it has committed.
    pub place: Option<(Arc<Directory>, String)>,
    pub sender: Sender,
}

impl Parcel {
    /// A file that is dropped as what it is called.
    pub fn of_file(spool: &Arc<Spool>, sender: Sender) -> Self {
        Self::in_place(Item::File(spool.clone()), vec![spool.clone()], sender)
    }

    pub fn in_place(item: Item, files: Vec<Arc<Spool>>, sender: Sender) -> Self {
        let place = item.label().parent().map(|parent| (parent, item.label().name()));
        Self { path: item.path(), item, files, place, sender }
    }

    /// The names that lead from the parcel down to one of its files.
    pub fn beneath(&self, spool: &Spool) -> Vec<String> {
        spool.label.path().into_iter().skip(self.item.path().len()).collect()
    }
}

impl Inbox {
    /// Commits a parcel whose files are marked as committing, or keeps it in `rejected/`.
    pub(super) fn commit(&self, parcel: &Parcel) -> Answer<()> {
        let outcome = contain_panic(|| {
            let request = self.request(parcel)?;
            if request.inputs.is_empty() {
                return Ok(());
            }
            self.table().submit(request).map(drop)
        });
        let _names = self.names.lock();
        let (answer, cleared) = match &outcome {
            Ok(()) => (Ok(()), self.clear(parcel)),
            Err(error) => {
                self.shared.env.metrics.add("drops_refused_total", &[], 1);
                (Err(self.report(parcel, error)), self.reject(parcel, error))
            }
        };
        // What could not be cleared stays on disk, and the next daemon finds it there.
        if let Err(Fault::Cause(error)) = &cleared {
            self.report(parcel, error);
        }
        for spool in &parcel.files {
            if matches!(spool.life.lock().stage, Stage::Committing) {
                spool.end(answer.clone());
            }
        }
        self.shared.env.metrics.set("state_bytes", &[], self.shared.state.used() as f64);
        answer
    }

    /// Sends a drop's failure to `errors.log`. A reason quotes the file, so where others may read
    /// that log it is left to `rejected/`, which they may not.
    pub(super) fn report(&self, parcel: &Parcel, error: &Error) -> Fault {
        let hidden = err!(Invalid, "refused; the reason is in rejected/");
        let shown = if self.shared.is_shared && error.kind() == ErrorKind::Invalid {
            &hidden
        } else {
            error
        };
        self.shared.warehouse.report(&self.subject(&parcel.path), shown);
        Fault::Reported(error.kind())
    }

    pub(super) fn validate(&self, parcel: &Parcel) -> Result<()> {
        write::validate(&self.table().head()?.table(), &self.request(parcel)?)
    }

    fn request(&self, parcel: &Parcel) -> Result<Request> {
        let (mode, name) =
            names::route(&parcel.path).ok_or_else(|| err!(Invalid, "not in the inbox"))?;
        let (mut inputs, mut sources, mut retry) = (Vec::new(), Vec::new(), false);
        for spool in &parcel.files {
            let life = spool.life.lock();
            if let Some(flaw) = &life.flaw {
                return Err(flaw.clone());
            }
            let id = life.id;
            retry |= life.tried;
            drop(life);
            let (path, called) = (self.disk_path(spool), [name, &parcel.beneath(spool)].concat());
            let (name, sha256) = (called.join("/"), spool.sha256(&path)?);
            sources.push(Source { id, name: name.clone(), sha256, uid: parcel.sender.uid });
            if spool.size() > 0 {
                inputs.push(Input { path, name, levels: names::levels(&called) });
            }
        }
        // The first id stands for the whole drop, so it must change when any file of it does.
        let joint = sources.iter().fold(0, |joint, source| joint ^ source.id.as_u128());
        if let Some(first) = sources.first_mut() {
            first.id = Uuid::from_u128(joint);
        }
        Ok(Request { sources, mode, inputs, retry })
    }

    /// Commits what waited for a `_SUCCESS`, which is marked as committing.
    pub(super) fn finish_job(&self, success: &Arc<Spool>, sender: &Sender) -> Answer<()> {
        let finish = || -> Answer<()> {
            let job = success.label.parent().ok_or(Errno::ENOENT)?;
            let files = job_files(&job);
            files.iter().for_each(|spool| spool.await_release());
            let names = self.names.lock();
            self.claim(&files)?;
            drop(names);
            if files.is_empty() && !job.is_job.load(Ordering::Relaxed) {
                return Ok(());
            }
            self.commit(&Parcel::in_place(Item::Directory(job), files, sender.clone()))
        };
        // `_SUCCESS` stays on disk until the end, to tell the next daemon that the job was whole.
        let answer = finish();
        let _names = self.names.lock();
        success.end(answer.clone());
        self.delete(success)?;
        self.drop_checksum_of(success);
        if let Some(job) = success.label.parent().filter(|job| job.is_job.load(Ordering::Relaxed)) {
            if !matches!(answer, Err(Fault::Plain(_))) {
                self.end_job(&job)?;
                self.retire(
                    &job,
                    job.label.parent().map(|parent| (parent, job.label.name())),
                    sender,
                )?;
            }
        }
        answer
    }

    /// Marks files as committing, unless one is open or committing already.
    pub(super) fn claim(&self, files: &[Arc<Spool>]) -> Answer<()> {
        if files.iter().any(|spool| spool.is_active() || !spool.life.lock().is_kept()) {
            return Err(Errno::EBUSY.into());
        }
        files.iter().for_each(|spool| spool.life.lock().stage = Stage::Committing);
        self.pin(files);
        Ok(())
    }

    /// Deletes a committed drop, and lets its names linger.
    fn clear(&self, parcel: &Parcel) -> Answer<()> {
        let list =
            (parcel.files.len() > 1).then(|| self.list_as_spent(&parcel.files)).transpose()?;
        for spool in &parcel.files {
            self.delete(spool)?;
            self.drop_checksum_of(spool);
        }
        list.map(fs::remove_file).transpose()?;
        self.forget_reason(&parcel.item);
        if let (Item::File(spool), Some((parent, name))) = (&parcel.item, &parcel.place) {
            spool.label.move_to(parent, name);
            parent.linger(parcel.item.clone(), &parcel.sender);
        }
        Ok(())
    }

    /// A crash must not leave some of a drop's files: retried, they would have another id.
    fn list_as_spent(&self, files: &[Arc<Spool>]) -> io::Result<std::path::PathBuf> {
        let ids: Vec<String> = files.iter().map(|spool| spool.life.lock().id.to_string()).collect();
        state::create_private(&self.root.join(SPENT))?;
        let path = self.root.join(SPENT).join(self.shared.env.clock.uuid().to_string());
        let mut list = File::create(&path)?;
        list.write_all(ids.join("\n").as_bytes())?;
        list.sync_data()?;
        state::sync_names(&path, &self.root)?;
        Ok(path)
    }

    /// Removes a directory whose drop is over, unless staged files remain in it. Tells whether it
    /// went; if so, it lingers at `place`.
    pub(super) fn retire(
        &self,
        directory: &Arc<Directory>,
        place: Option<(Arc<Directory>, String)>,
        sender: &Sender,
    ) -> Answer<bool> {
        self.prune(directory)?;
        if !directory.is_empty() || self.is_busy(&directory.label.path()) {
            return Ok(false);
        }
        self.discard_directory(directory)?;
        if let Some((parent, name)) = place {
            directory.label.move_to(&parent, &name);
            parent.linger(Item::Directory(directory.clone()), sender);
        }
        Ok(true)
    }

    /// Removes a job's bookkeeping and the directories that are left empty.
    fn prune(&self, directory: &Directory) -> Answer<()> {
        for (name, item) in directory.list() {
            match item {
                Item::File(spool) if names::is_bookkeeping(&name) && !spool.is_active() => {
                    self.discard(&spool)?
                }
                Item::File(_) => {}
                Item::Directory(inner) => {
                    self.prune(&inner)?;
                    if inner.is_empty() && !self.is_busy(&inner.label.path()) {
                        self.discard_directory(&inner)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Hadoop's local filesystem writes `.NAME.crc` beside each file. It would stay for ever.
    pub(super) fn drop_checksum_of(&self, spool: &Spool) {
        let name = format!(".{}.crc", spool.label.name());
        if let Some(Item::File(checksum)) =
            spool.label.parent().and_then(|parent| parent.child(&name))
            && !checksum.is_active()
        {
            self.discard(&checksum).ok();
        }
    }

    /// The same, for a checksum file that arrives after its file has committed.
    pub(super) fn drop_late_checksum(&self, checksum: &Arc<Spool>, sender: &Sender) {
        let (name, Some(parent)) = (checksum.label.name(), checksum.label.parent()) else { return };
        if names::checksummed(&name).is_some_and(|file| parent.was_just_committed(file))
            && !checksum.is_active()
            && self.discard(checksum).is_ok()
        {
            parent.linger(Item::File(checksum.clone()), sender);
        }
    }
}

/// The files of a directory that is dropped whole: those with no staged name on the way.
pub fn plain_files(directory: &Directory) -> Vec<Arc<Spool>> {
    let mut files = directory.files(&|inner| !names::is_staged(&inner.label.name()));
    files.retain(|spool| !names::is_staged(&spool.label.name()));
    files
}

/// The files that wait for a directory's `_SUCCESS`.
pub fn job_files(directory: &Directory) -> Vec<Arc<Spool>> {
    let mut files = plain_files(directory);
    if !directory.is_job.load(Ordering::Relaxed) {
        let is_entrance = names::is_entrance(&directory.label.path());
        let depth = |spool: &Spool| names::route(&spool.label.path()).map(|(_, rest)| rest.len());
        let ours = |spool: &Spool| {
            depth(spool) == Some(spool.label.path().len() - directory.label.path().len())
        };
        files.retain(|spool| is_entrance && spool.life.lock().awaits_job && ours(spool));
    }
    files
}
