//! Finds out whether this user can mount, by mounting nothing for a moment.

use fuser::{Config, Filesystem, Session, SessionACL};

use tarnfs_base::error::{Context, Result};

use super::mountpoint;

struct Nothing;

impl Filesystem for Nothing {}

/// A mount that `is_shared` lets other users in, which takes more rights.
pub fn try_mounting(is_shared: bool) -> Result<()> {
    let directory = tempfile::tempdir().context("a temporary directory")?;
    let mut config = Config::default();
    config.acl = if is_shared { SessionACL::All } else { SessionACL::Owner };
    // Dropping the session unmounts it.
    let session = Session::new(Nothing, directory.path(), &config);
    session.map(drop).map_err(|error| mountpoint::explain(directory.path(), &error))
}
