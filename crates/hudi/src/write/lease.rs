//! Locks that lapse unless their holder keeps renewing them, and the kind that is a file.
//!
//! One kind of file serves as tarnfs's turn, as Hudi's lock on a file system, and as a write's
//! heartbeat. It names its holder, so that the file of a process that has died here is free at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::Duration;

use bytes::Bytes;

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result, if_found};
use tarnfs_base::store::{Location, ReadRange};
use tarnfs_table::{CommitOutcome, create_once};

const RENEWAL: Duration = Duration::from_secs(5);
/// Begins every such file of ours. Alone, it says that the holder has let go.
const MARK: &str = "tarnfs";

/// Tells apart the sets of processes that can see each other's ids.
static MACHINE: LazyLock<Option<String>> = LazyLock::new(|| {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{}/{}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
});

/// Released when it is dropped.
pub trait Lock: Send + Sync + 'static {
    fn is_ours(&self) -> Result<bool>;

    /// Extends it, if it is still ours.
    fn renew(&self) -> Result<()> {
        self.is_ours().map(drop)
    }
}

/// A lock with the thread that renews it.
pub struct Held<L: Lock + ?Sized> {
    pub lock: Arc<L>,
    renewer: Option<(Sender<()>, JoinHandle<()>)>,
}

impl<L: Lock + ?Sized> Held<L> {
    pub fn new(env: &Env, lock: Arc<L>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let renewed = lock.clone();
        let renew = move || {
            while stopped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = renewed.renew() {
                    tracing::warn!("a lock was not renewed: {error}");
                }
            }
        };
        let thread = (env.threads > 1)
            .then(|| std::thread::Builder::new().name("lease".to_owned()).spawn(renew));
        Ok(Self { lock, renewer: thread.transpose()?.map(|thread| (stop, thread)) })
    }
}

impl<L: Lock + ?Sized> Drop for Held<L> {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.renewer.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

pub struct LeaseFile {
    env: Arc<Env>,
    file: Location,
    text: Bytes,
    /// Whether the file stays once it is released, to show that it was tarnfs's.
    pub stays: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Nobody,
    Tarnfs { is_live: bool },
    OtherEngine { is_live: bool },
}

impl LeaseFile {
    /// Creates the file, unless it exists.
    pub fn create(env: &Arc<Env>, file: &Location) -> Result<Option<Self>> {
        let text = holder_text(env);
        match create_once(env, file, &text)? {
            CommitOutcome::Landed(()) => Ok(Some(Self::of(env, file, text))),
            CommitOutcome::Lost => Ok(None),
            CommitOutcome::Unknown(error) => Err(error.with_kind(ErrorKind::Io).context(file)),
        }
    }

    /// Takes the file, whoever has it.
    pub fn seize(env: &Arc<Env>, file: &Location) -> Result<Self> {
        let text = holder_text(env);
        env.store.delete_checksum(file)?;
        env.store.put(file, text.clone()).map(|()| Self::of(env, file, text))
    }

    fn of(env: &Arc<Env>, file: &Location, text: Bytes) -> Self {
        Self { env: env.clone(), file: file.clone(), text, stays: AtomicBool::new(false) }
    }

    /// Who has a file. A holder that has not renewed it for `lifetime` is not live.
    pub fn holder(env: &Env, file: &Location, lifetime: Duration) -> Result<Holder> {
        let Some((bytes, stored)) = if_found(env.store.read(file, ReadRange::All))? else {
            return Ok(Holder::Nobody);
        };
        let is_live = stored.modified_ms >= env.clock.ago_ms(lifetime);
        Ok(match String::from_utf8_lossy(&bytes).split(' ').collect::<Vec<_>>()[..] {
            [MARK, _, machine, process] => {
                let has_died = MACHINE.as_deref() == Some(machine) && !is_running(process);
                Holder::Tarnfs { is_live: is_live && !has_died }
            }
            [MARK] => Holder::Tarnfs { is_live: false },
            _ => Holder::OtherEngine { is_live },
        })
    }
}

/// A process that has ended keeps its id until its parent asks after it.
fn is_running(process: &str) -> bool {
    let status = process
        .parse::<u32>()
        .ok()
        .and_then(|id| std::fs::read_to_string(format!("/proc/{id}/stat")).ok());
    status.is_some_and(|status| !status.contains(") Z "))
}

fn holder_text(env: &Env) -> Bytes {
    format!(
        "{MARK} {} {} {}",
        env.clock.uuid(),
        MACHINE.as_deref().unwrap_or("-"),
        std::process::id()
    )
    .into()
}

impl Lock for LeaseFile {
    fn is_ours(&self) -> Result<bool> {
        Ok(if_found(self.env.store.get(&self.file))?.as_ref() == Some(&self.text))
    }

    fn renew(&self) -> Result<()> {
        if self.is_ours()? { self.env.store.put(&self.file, self.text.clone()) } else { Ok(()) }
    }
}

impl Drop for LeaseFile {
    fn drop(&mut self) {
        let release = || match (self.is_ours()?, self.stays.load(Ordering::Relaxed)) {
            (true, true) => self.env.store.put(&self.file, MARK.into()),
            (true, false) => self.env.store.delete(&self.file),
            (false, _) => Ok(()),
        };
        if let Err(error) = release().or_else(|_| release()) {
            tracing::warn!("a lock was not released, and will lapse: {error}");
        }
    }
}
