//! What formats that keep their own log share: the version last seen, and creating the next.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result, err, if_found};
use tarnfs_base::store::Location;

use crate::{CommitOutcome, back_off};

/// How often the same file is sent while its outcome is unknown.
const MAX_SENDS: u32 = 4;

/// The newest version of a table that this process has read.
pub struct Newest<T> {
    version: Mutex<Arc<T>>,
    /// Held from asking the store until its answer is in `version`, which so never goes back.
    loading: Mutex<()>,
    is_behind: AtomicBool,
}

impl<T> Newest<T> {
    pub fn new(version: T) -> Self {
        let version = Mutex::new(Arc::new(version));
        Self { version, loading: Mutex::new(()), is_behind: AtomicBool::new(false) }
    }

    pub fn get(&self) -> Arc<T> {
        self.version.lock().clone()
    }

    /// `reload` gives the version that the store has now, if that is not the one that it is given.
    pub fn refresh(&self, reload: impl FnOnce(&T) -> Result<Option<T>>) -> Result<Arc<T>> {
        let _loading = self.loading.lock();
        if let Some(newer) = reload(&self.get())? {
            *self.version.lock() = Arc::new(newer);
        }
        self.is_behind.store(false, Ordering::Relaxed);
        Ok(self.get())
    }

    /// Reads a commit that this process has just made. The commit stands even if that fails.
    pub fn catch_up(&self, reload: impl FnOnce(&T) -> Result<Option<T>>) {
        if self.refresh(reload).is_err() {
            self.is_behind.store(true, Ordering::Relaxed);
        }
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind.load(Ordering::Relaxed)
    }
}

/// Creates a file that only one writer may, and finds out who did if a reply is lost. No other
/// writer may send the same bytes. An error means that the file was not created.
pub fn create_once(env: &Env, file: &Location, bytes: &Bytes) -> Result<CommitOutcome<()>> {
    use ErrorKind::{Denied, Limit, NoSpace, ReadOnly};
    let mut doubt = None;
    for attempt in 0..MAX_SENDS {
        let Err(error) = env.store.put_new(file, bytes.clone()) else {
            return Ok(CommitOutcome::Landed(()));
        };
        let is_refusal = matches!(error.kind(), NoSpace | Denied | ReadOnly | Limit);
        match if_found(env.store.get(file)) {
            Ok(Some(stored)) if stored != bytes => return Ok(CommitOutcome::Lost),
            // The file may have been linked, and the sync of its directory have failed.
            Ok(Some(_)) if env.store.sync(&file.parent()).is_ok() => {
                return Ok(CommitOutcome::Landed(()));
            }
            Ok(None) if is_refusal && doubt.is_none() => return Err(error),
            _ => back_off(env, attempt + 4),
        }
        doubt.get_or_insert(error.to_string());
    }
    let cause = doubt.unwrap_or_default();
    Ok(CommitOutcome::Unknown(err!(
        OutcomeUnknown,
        "the commit may or may not have landed: {cause}"
    )))
}
