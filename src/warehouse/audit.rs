//! `--audit-log`: a line of JSON for each access, written before the access is granted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use chrono::{SecondsFormat, Utc};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use tarnfs_base::error::{Result, err};

use super::User;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditEvent {
    /// A file of a table was opened for reading.
    Open,
    /// A complete drop is about to be committed. Its outcome follows as `Drop` or `Refusal`.
    Submission,
    Drop,
    /// An outbox's file was removed.
    Acknowledgement,
    Refusal,
}

#[derive(Debug)]
pub struct AuditLog {
    path: PathBuf,
    open: Mutex<OpenLog>,
}

#[derive(Debug)]
struct OpenLog {
    file: File,
    /// The file's device and inode, which tell whether its path still leads to it.
    identity: (u64, u64),
    /// Whether the last write failed, and may have left a part of its line.
    is_torn: bool,
}

impl AuditLog {
    pub fn open(path: &Path) -> Result<Self> {
        let open = OpenLog::at(path).map_err(|error| err!(Io, "{}: {error}", path.display()))?;
        Ok(Self { path: path.to_owned(), open: Mutex::new(open) })
    }

    /// `path` is from the mount's root.
    pub fn record(
        &self,
        event: AuditEvent,
        user: &User,
        path: &str,
        snapshot: Option<&str>,
    ) -> Result<()> {
        let mut open = self.open.lock();
        let line = json!({
            "time": Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true),
            "event": event,
            "uid": user.uid,
            "pid": user.process.as_ref().map(|(pid, _)| pid),
            "program": user.process.as_ref().map(|(_, program)| program),
            "path": path,
            "snapshot": snapshot,
        });
        // Whatever the cause, the user's own file and quota are not at fault.
        open.append(&self.path, &format!("{line}\n"))
            .map_err(|error| err!(Io, "the audit log cannot be written: {error}"))
    }
}

impl OpenLog {
    fn at(path: &Path) -> io::Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(path)?;
        let metadata = file.metadata()?;
        Ok(Self { file, identity: (metadata.dev(), metadata.ino()), is_torn: false })
    }

    fn append(&mut self, path: &Path, line: &str) -> io::Result<()> {
        if !fs::metadata(path).is_ok_and(|now| (now.dev(), now.ino()) == self.identity) {
            *self = Self::at(path)?;
        }
        if self.is_torn {
            self.file.write_all(b"\n")?;
        }
        let before = self.file.metadata()?.len();
        let written = self.file.write_all(line.as_bytes());
        self.is_torn = written.is_err() && self.file.metadata().is_ok_and(|it| it.len() > before);
        written
    }
}
