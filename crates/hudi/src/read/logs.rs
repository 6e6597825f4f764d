//! Which commits have blocks in a file group's logs.
//!
//! A slice is named by its logs and those commits, so an unfinished write does not change its
//! name, and neither does archival. The timeline usually accounts for every byte of a log. Only
//! a log that it does not account for is read, for its blocks' headers.

use std::collections::HashSet;

use bytes::Bytes;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::{FileStamp, Location, ObjectInfo};

use super::groups::{LogFile, TimelinePoint};
use crate::timeline::Timeline;
use crate::wire::frames::{self, LogBlockKind};

memo_key!(MarksKey(&'a str) => Vec<LogEvent>);

/// A log file that holds some of a snapshot's rows.
#[derive(Clone, Debug)]
pub struct Log {
    pub location: Location,
    pub stamp: FileStamp,
    /// The instants whose blocks count, in order.
    pub commits: Vec<String>,
    /// Commits wrote all of it, so a torn block is damage and not a failed write.
    pub all_committed: bool,
}

impl Log {
    pub fn id(&self) -> String {
        format!("{} ({} bytes at {})", self.location, self.stamp.size, self.stamp.modified_ms)
    }

    pub fn bytes(&self, env: &Env) -> Result<Bytes> {
        let FileStamp { size, modified_ms, etag } = self.stamp;
        env.whole_file(&ObjectInfo { location: self.location.clone(), size, modified_ms, etag })
    }
}

enum LogEvent {
    Wrote(String),
    RolledBack(String),
}

pub struct LogInspector<'a> {
    pub env: &'a Env,
    pub timeline: &'a Timeline,
    pub cut: &'a TimelinePoint,
    pub named_by_commit: bool,
}

impl LogInspector<'_> {
    /// Keeps the logs that have blocks which the cut sees.
    pub fn logs<'a>(
        &self,
        directory: &Location,
        files: impl Iterator<Item = &'a LogFile>,
    ) -> Result<Vec<Log>> {
        let files: Vec<_> = files.collect();
        let named: HashSet<_> = files.iter().flat_map(|file| &file.commits).collect();
        let mut logs: Vec<Log> = Vec::new();
        for file in files {
            let location = directory.join(&file.name);
            let Some(stamp) = file.stamp else {
                if file.commits.iter().any(|commit| self.sees(commit)) {
                    bail!(NotFound, "{location} is missing");
                }
                continue;
            };
            let all_committed = file.committed_bytes >= stamp.size;
            let mut log = Log { location, stamp, commits: file.commits.clone(), all_committed };
            if self.named_by_commit {
                // If its commit names other logs and not this one, a failed task left it.
                if stamp.size > 0 && log.commits.is_empty() && !named.contains(&file.instant) {
                    log.commits.push(file.instant.clone());
                }
            } else if !all_committed {
                self.add_marks(&mut log, &mut logs)?;
            }
            log.commits.retain(|commit| self.sees(commit));
            log.commits.sort();
            log.commits.dedup();
            logs.push(log);
        }
        logs.retain(|log| !log.commits.is_empty());
        Ok(logs)
    }

    fn sees(&self, instant: &str) -> bool {
        self.timeline.rank(instant).is_some_and(|rank| self.cut.sees(instant, rank))
    }

    fn add_marks(&self, log: &mut Log, earlier: &mut [Log]) -> Result<()> {
        let marks = self.env.memory.memo(&MarksKey(&log.id()), || {
            let marks = marks(&log.bytes(self.env)?);
            let weight = marks.len() * 64;
            Ok((marks, weight))
        })?;
        for mark in marks.iter() {
            match mark {
                LogEvent::Wrote(instant) => log.commits.push(instant.clone()),
                LogEvent::RolledBack(target) => {
                    for log in earlier.iter_mut().chain([&mut *log]) {
                        log.commits.retain(|commit| commit != target);
                    }
                }
            }
        }
        Ok(())
    }
}

/// A torn block counts too: if its commit completed, merging must find that commit's retry.
fn marks(file: &[u8]) -> Vec<LogEvent> {
    let mark = |block: frames::LogBlock| match (block.kind, block.target) {
        (LogBlockKind::Rollback, Some(target)) => Some(LogEvent::RolledBack(target.to_owned())),
        (LogBlockKind::Torn, Some(_)) | (LogBlockKind::Changes, _) => None,
        _ => block.instant.map(|instant| LogEvent::Wrote(instant.to_owned())),
    };
    frames::blocks(file).filter_map(mark).collect()
}
