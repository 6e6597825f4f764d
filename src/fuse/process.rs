//! What `/proc` tells of the process behind a request.
//!
//! A process that closes a file as it calls `exec` holds a lock that most of `/proc/PID` waits
//! for, and keeps it until we answer. `status` needs no such lock, so it is always read first.

use std::any::Any;
use std::fs;
use std::io::{self, ErrorKind};
use std::sync::{Arc, LazyLock, OnceLock};

use nix::sys::signal::Signal;

use crate::vfs::inbox::{Sender, WriterRelation, WriterToken};
use crate::warehouse::User;

/// Whether `/proc` numbers processes as the kernel's requests to us do.
static PROC_IS_OURS: LazyLock<bool> = LazyLock::new(|| {
    fs::read_link("/proc/self")
        .is_ok_and(|id| id.as_os_str() == std::process::id().to_string().as_str())
});

/// Who sent a request.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    /// Zero for a thread outside the daemon's pid namespace.
    pub thread: u32,
}

impl Caller {
    /// Whether a signal that asks it to stop is waiting for its call to return, if that can be seen.
    pub fn is_told_to_stop(self) -> Option<bool> {
        use Signal::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
        let pending = Process::of(self.thread).ok()??.pending;
        // A signal that has no handler and is fatal shows as SIGKILL.
        Some([SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM].iter().any(|it| pending.includes(*it)))
    }

    /// The caller as the inbox remembers it, once the process may have gone.
    pub fn sender(self) -> Sender {
        let token = ProcessToken { caller: self, process: OnceLock::new() };
        token.process();
        Sender { uid: self.uid, token: Some(Arc::new(token)) }
    }

    /// The caller for the length of this call. Its process is looked up only if that matters.
    pub fn asker(self) -> Sender {
        let token = ProcessToken { caller: self, process: OnceLock::new() };
        Sender { uid: self.uid, token: Some(Arc::new(token)) }
    }
}

struct ProcessToken {
    caller: Caller,
    process: OnceLock<Option<Process>>,
}

impl ProcessToken {
    fn process(&self) -> Option<&Process> {
        self.process.get_or_init(|| Process::behind(self.caller.thread).ok()?).as_ref()
    }
}

impl WriterToken for ProcessToken {
    fn user(&self) -> User {
        let (Caller { uid, gid, .. }, process) = (self.caller, self.process());
        let others = process.iter().flat_map(|process| process.user_groups.iter().copied());
        User {
            uid,
            groups: others.chain([gid]).collect(),
            process: process.map(|process| (process.id, process.program.clone())),
        }
    }

    fn relation_to(&self, earlier: &dyn WriterToken) -> WriterRelation {
        let earlier = (earlier as &dyn Any).downcast_ref().and_then(Self::process);
        match (self.process(), earlier) {
            (None, None) => WriterRelation::Same,
            (Some(this), Some(earlier)) if this.id == earlier.id => WriterRelation::Same,
            (Some(this), Some(earlier)) if this.is_another_run_of(earlier) => {
                WriterRelation::SecondRun
            }
            _ => WriterRelation::Other,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Process {
    pub id: u32,
    pub parent: u32,
    pub group: u32,
    pub program: String,
    pub threads: u32,
    /// The thread has no memory: it is exiting, or is the kernel's.
    pub is_ending: bool,
    pub ignored: SignalSet,
    pub handled: SignalSet,
    /// The thread's supplementary groups. A file server sets them for each of its clients.
    user_groups: Vec<u32>,
    pending: SignalSet,
    thread: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct SignalSet(u64);

impl SignalSet {
    pub fn includes(self, signal: Signal) -> bool {
        self.0 & (1 << (signal as u32 - 1)) != 0
    }
}

impl Process {
    /// The process that a thread belongs to, or `None` if it has gone or is hidden from us.
    pub fn of(thread: u32) -> io::Result<Option<Self>> {
        if thread == 0 || !*PROC_IS_OURS {
            return Ok(None);
        }
        let status = if_visible(fs::read(format!("/proc/{thread}/status")))?;
        Ok(status.and_then(|status| Self::parse(thread, &String::from_utf8_lossy(&status))))
    }

    /// The same, under the name of its main thread: other threads may have names of their own.
    pub fn behind(thread: u32) -> io::Result<Option<Self>> {
        let Some(mut process) = Self::of(thread)? else { return Ok(None) };
        if process.id != thread
            && let Some(main) = Self::of(process.id)?
        {
            process.program = main.program;
        }
        Ok(Some(process))
    }

    fn parse(thread: u32, status: &str) -> Option<Self> {
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
        let number = |name| field(name)?.split('\t').next()?.parse().ok();
        let signals = |name| u64::from_str_radix(field(name)?, 16).ok();
        Some(Self {
            id: number("Tgid")?,
            parent: number("PPid")?,
            group: number("NSpgid").unwrap_or(0),
            program: field("Name")?.to_owned(),
            threads: number("Threads")?,
            is_ending: field("VmSize").is_none(),
            ignored: SignalSet(signals("SigIgn")?),
            handled: SignalSet(signals("SigCgt")?),
            user_groups: field("Groups")
                .unwrap_or_default()
                .split_whitespace()
                .flat_map(str::parse)
                .collect(),
            pending: SignalSet(signals("SigPnd")? | signals("ShdPnd")?),
            thread,
        })
    }

    /// The path of one of the files in which `/proc` describes the thread that was looked up.
    pub fn thread_file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.thread)
    }

    /// Whether this is a second run of the program that `first` ran, and no part of that run.
    fn is_another_run_of(&self, first: &Self) -> bool {
        self.program == first.program && self.parent != first.id && self.id != first.parent
    }
}

/// Tells a process that has gone or is private, which gives `None`, from a failure of our own,
/// such as having no descriptor left.
pub fn if_visible<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if has_gone(&error) || error.kind() == ErrorKind::PermissionDenied => Ok(None),
        read => read.map(Some),
    }
}

pub fn has_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

/// The ids of all processes, unless they cannot be listed.
pub fn all() -> Option<Vec<u32>> {
    let entries = fs::read_dir("/proc").ok().filter(|_| *PROC_IS_OURS)?;
    let entries = entries.collect::<io::Result<Vec<_>>>().ok()?;
    Some(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}
