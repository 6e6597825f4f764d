//! Telling whether a close is a file's last.
//!
//! The kernel reports every close of every duplicate of a descriptor alike, and tells of the last
//! only once no error can reach the writer. But at the last close, and only then, no process has
//! the file in `/proc/PID/fd`. Those that can have it are the ones that opened or wrote it, and
//! the ones started since, which may have inherited it.

use std::collections::HashSet;
use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::process::{self, Process};

/// A search may meet a process that waits on us (see `process`), so it is given up after this.
const DEADLINE: Duration = Duration::from_secs(2);
/// After this long, an id may have passed to a new process.
const CENSUS_LIFE: Duration = Duration::from_secs(5);
/// A bound on the walk from a process up to its ancestors.
const MAX_GENERATIONS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holders {
    None,
    /// A process that opened or wrote the file still has it, and will close it in its turn.
    Some,
    Unknown,
}

/// The processes that were running before a file was opened, and so did not inherit it.
pub struct Census {
    taken: Instant,
    running: HashSet<u32>,
}

impl Census {
    pub fn take() -> Arc<Self> {
        let running = process::all().unwrap_or_default().into_iter().collect();
        Arc::new(Self { taken: Instant::now(), running })
    }

    fn rules_out(&self, id: u32) -> bool {
        self.running.contains(&id) && self.taken.elapsed() < CENSUS_LIFE
    }
}

pub struct Search {
    /// The file's inode number: 64 random bits, so its device need not be compared.
    pub inode: u64,
    pub closer: Process,
    pub closing_thread: u32,
    /// The processes that opened or wrote the file.
    pub writers: Vec<u32>,
    /// The processes that write another drop under the same name, and so the same inode.
    pub rivals: Vec<u32>,
    pub census: Arc<Census>,
}

impl Search {
    pub fn run(self) -> Holders {
        let (sender, receiver) = mpsc::channel();
        let searching = thread::Builder::new().name("holders".into()).spawn(move || {
            // A descriptor can move, by `dup2` or `fork`, to where one pass has already looked.
            // The mover then waits in its own close, so a second pass finds it.
            let found = match self.pass() {
                Holders::None => self.pass(),
                found => found,
            };
            sender.send(found).ok();
        });
        searching
            .ok()
            .and_then(|_| receiver.recv_timeout(DEADLINE).ok())
            .unwrap_or(Holders::Unknown)
    }

    fn pass(&self) -> Holders {
        let Some(mut heirs) = process::all() else { return Holders::Unknown };
        heirs.retain(|id| {
            !self.census.rules_out(*id) && !self.writers.contains(id) && !self.rivals.contains(id)
        });
        let mut found = Holders::None;
        for id in self.writers.iter().copied().chain(heirs).filter(|id| *id != std::process::id()) {
            match self.holds(id) {
                Holders::None => {}
                Holders::Some if self.rivals.is_empty() && self.writers.contains(&id) => {
                    return Holders::Some;
                }
                // A child that was forked in passing may never write, and a writer with rivals
                // may hold their descriptor and not this one.
                Holders::Some | Holders::Unknown => found = Holders::Unknown,
            }
        }
        found
    }

    fn holds(&self, id: u32) -> Holders {
        let is_closer = id == self.closer.id;
        let Some(process) = (if is_closer { Some(self.closer.clone()) } else { Process::of(id) })
        else {
            let is_gone = fs::exists(format!("/proc/{id}")).is_ok_and(|exists| !exists);
            return if is_gone { Holders::None } else { Holders::Unknown };
        };
        // A main thread that has ended shows no descriptors, though other threads may use them.
        if process.is_ending && (is_closer || process.threads == 1) {
            return Holders::None;
        }
        match self.is_open_in(if is_closer { self.closing_thread } else { id }) {
            Ok(true) => Holders::Some,
            Ok(false) if !process.is_ending => Holders::None,
            Err(error) if error.kind() == ErrorKind::NotFound => Holders::None,
            _ if self.is_relative(&process) => Holders::Unknown,
            _ => Holders::None,
        }
    }

    fn is_open_in(&self, thread: u32) -> io::Result<bool> {
        for entry in fs::read_dir(format!("/proc/{thread}/fd"))? {
            let entry = entry?;
            let is_denied = |error: &io::Error| error.kind() == ErrorKind::PermissionDenied;
            // The link's own mode tells how the file was opened.
            let is_for_writing =
                || entry.metadata().is_ok_and(|link| !link.permissions().readonly());
            match inode_behind(entry.path()) {
                Ok(inode) if inode == self.inode && is_for_writing() => return Ok(true),
                // The process is private, and not only the file behind this link.
                Err(error)
                    if is_denied(&error)
                        && fs::read_link(entry.path()).as_ref().is_err_and(is_denied) =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(false)
    }

    fn is_relative(&self, process: &Process) -> bool {
        let line = std::iter::successors(Some(process.clone()), |child| Process::of(child.parent));
        process.group == self.closer.group
            || line.take(MAX_GENERATIONS).any(|ancestor| self.writers.contains(&ancestor.id))
    }
}

/// The inode number behind a descriptor's link, without a request to any filesystem.
fn inode_behind(link: PathBuf) -> io::Result<u64> {
    let link = CString::new(link.into_os_string().into_vec())?;
    // SAFETY: `statx` is plain data, valid as zeros; both pointers outlive the call.
    let (status, found) = unsafe {
        let mut found: libc::statx = std::mem::zeroed();
        let flags = libc::AT_STATX_DONT_SYNC;
        (libc::statx(libc::AT_FDCWD, link.as_ptr(), flags, libc::STATX_INO, &raw mut found), found)
    };
    if status == 0 { Ok(found.stx_ino) } else { Err(io::Error::last_os_error()) }
}
