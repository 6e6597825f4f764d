//! What `/proc` tells of the process behind a request.
//!
//! A process that closes a file as it calls `exec` holds a lock that most of `/proc/PID` waits
//! for, and keeps it until we answer. `status` needs no such lock, so it is always read first.

use std::fs;
use std::io::ErrorKind;
use std::sync::LazyLock;

use nix::sys::signal::Signal;

/// The `flags` bit of `/proc/PID/stat` for a thread that a signal is ending.
const PF_SIGNALED: u64 = 0x400;

/// Whether `/proc` numbers processes as the kernel's requests to us do.
static PROC_IS_OURS: LazyLock<bool> = LazyLock::new(|| {
    fs::read_link("/proc/self")
        .is_ok_and(|id| id.as_os_str() == std::process::id().to_string().as_str())
});

/// Who sent a request.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    /// Zero for a thread outside the daemon's pid namespace.
    pub thread: u32,
}

impl Caller {
    /// Whether a signal that asks it to stop is waiting for its call to return, if that can be seen.
    pub fn is_told_to_stop(self) -> Option<bool> {
        use Signal::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
        // A signal that has no handler and is fatal shows as SIGKILL.
        Process::of(self.thread).map(|process| {
            [SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM]
                .iter()
                .any(|signal| includes(process.pending, *signal))
        })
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
    thread: u32,
    pending: u64,
    ignored: u64,
}

impl Process {
    /// The process that a thread belongs to, if it can be seen.
    pub fn of(thread: u32) -> Option<Self> {
        if thread == 0 || !*PROC_IS_OURS {
            return None;
        }
        let status = fs::read(format!("/proc/{thread}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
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
            thread,
            pending: signals("SigPnd")? | signals("ShdPnd")?,
            ignored: signals("SigIgn")?,
        })
    }

    /// The same, as its main thread shows it: other threads may have names of their own.
    pub fn leader_of(thread: u32) -> Option<Self> {
        let process = Self::of(thread)?;
        if process.id == thread { Some(process) } else { Self::of(process.id) }
    }

    /// How it failed, if it is exiting and did.
    pub fn failure(&self) -> Option<String> {
        if !self.is_ending {
            return self.is_rsync_giving_up().then(|| "was interrupted".to_owned());
        }
        let stat = fs::read(format!("/proc/{}/stat", self.thread)).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // Fields are numbered as in proc(5). The second is the name, which may hold anything.
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split_ascii_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let (flags, status) = (field(9)?, field(52)?);
        match (status & 0x7f, status >> 8) {
            // A clean exit ends the other threads by a signal too, so the flag counts only where
            // the status is hidden from us.
            (0, 0) => {
                (flags & PF_SIGNALED != 0 && self.is_private()).then(|| "was killed".to_owned())
            }
            (0, code) => Some(format!("exited with status {code}")),
            (signal, _) => Some(format!("was killed by signal {signal}")),
        }
    }

    /// With `--partial` or `--inplace`, an rsync that is interrupted or loses its peer closes the
    /// half that it has and gives it the final name. Its exit routine first ignores these two
    /// signals, which it otherwise handles.
    fn is_rsync_giving_up(&self) -> bool {
        self.program == "rsync"
            && [Signal::SIGUSR1, Signal::SIGUSR2]
                .iter()
                .all(|signal| includes(self.ignored, *signal))
    }

    fn is_private(&self) -> bool {
        let link = fs::read_link(format!("/proc/{}/cwd", self.thread));
        link.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    }

    /// Whether this is a second run of the program that `first` ran, and no part of that run.
    pub fn is_another_run_of(&self, first: &Self) -> bool {
        self.program == first.program
            && ![self.id, self.parent].contains(&first.id)
            && self.id != first.parent
    }
}

fn includes(signals: u64, signal: Signal) -> bool {
    signals & (1 << (signal as u32 - 1)) != 0
}

/// The ids of all processes.
pub fn all() -> Option<Vec<u32>> {
    let entries = fs::read_dir("/proc").ok().filter(|_| *PROC_IS_OURS)?;
    Some(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}
