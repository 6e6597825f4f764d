//! A request's way to a worker and back: failures as errno, and interrupts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{Errno, Request, RequestId};
use parking_lot::Mutex;

use tarnfs_base::error::{ErrorKind, Result};

use super::Server;
use super::inodes::Inode;
use super::process::Caller;
use super::workers::{QueueId, RequestClass};
use crate::vfs::inbox::{InboxError, InboxResult};
use crate::warehouse::AuditEvent;

/// A request younger than this is left to finish: a program that stops gracefully on SIGTERM
/// should see its ordinary calls succeed.
const INTERRUPT_GRACE: Duration = Duration::from_millis(500);

/// Any of fuser's replies.
pub trait FuseReply: Send + 'static {
    fn fail(self, errno: Errno);
}

macro_rules! replies {
    ($($reply:ident),+) => {$(
        impl FuseReply for fuser::$reply {
            fn fail(self, errno: Errno) {
                self.error(errno);
            }
        }
    )+};
}

replies!(
    ReplyAttr,
    ReplyCreate,
    ReplyData,
    ReplyDirectory,
    ReplyDirectoryPlus,
    ReplyEmpty,
    ReplyEntry,
    ReplyIoctl,
    ReplyOpen,
    ReplyStatfs,
    ReplyWrite
);

/// A request that is being answered.
pub struct FuseCall<R> {
    pub id: RequestId,
    pub caller: Caller,
    /// The file or directory that it is about.
    pub inode: Arc<Inode>,
    /// The name in that directory that it is about, if any.
    pub name: Option<String>,
    pub reply: R,
}

pub fn caller(request: &Request) -> Caller {
    let [uid, gid] = [request.uid(), request.gid()].map(|id| id.unwrap_or(u32::MAX));
    Caller { uid, gid, thread: request.pid() }
}

struct WaitingRequest {
    caller: Caller,
    since: Instant,
    class: RequestClass,
    abort: Box<dyn FnOnce(Errno) + Send>,
}

/// The requests that a signal may cut short.
#[derive(Default)]
pub struct PendingRequests(Mutex<HashMap<RequestId, WaitingRequest>>);

impl PendingRequests {
    /// Puts a reply where whichever comes first, its worker or an interrupt, can take it.
    pub fn add<R: FuseReply>(
        &self,
        id: RequestId,
        caller: Caller,
        class: RequestClass,
        reply: R,
    ) -> Arc<Mutex<Option<R>>> {
        let slot = Arc::new(Mutex::new(Some(reply)));
        let taken = slot.clone();
        let abort = Box::new(move |errno| {
            taken.lock().take().into_iter().for_each(|reply| reply.fail(errno))
        });
        self.0.lock().insert(id, WaitingRequest { caller, since: Instant::now(), class, abort });
        slot
    }

    /// The kernel reports every signal, once, but few programs expect a timer or a child's exit
    /// to fail a call on a file. `EAGAIN` has fuser ask again until one comes that means stop.
    pub fn interrupt(&self, id: RequestId) -> Result<(), Errno> {
        let found =
            self.0.lock().get(&id).map(|waiting| (waiting.caller, waiting.since, waiting.class));
        let Some((caller, since, class)) = found else { return Ok(()) };
        let commits = class == RequestClass::Commit;
        if since.elapsed() < INTERRUPT_GRACE || !caller.is_told_to_stop().unwrap_or(!commits) {
            return Err(Errno::EAGAIN);
        }
        let waiting = self.0.lock().remove(&id);
        // A commit goes on, and EINTR from `close` is widely taken for success.
        waiting
            .into_iter()
            .for_each(|waiting| (waiting.abort)(if commits { Errno::EIO } else { Errno::EINTR }));
        Ok(())
    }
}

impl Server {
    /// Runs `work` on a worker and gives its result to `finish`, unless the caller has gone by
    /// then. So whatever the kernel must later release is made in `finish`.
    pub(super) fn offload<R: FuseReply, T>(
        self: &Arc<Self>,
        call: FuseCall<R>,
        lane: QueueId,
        work: impl FnOnce(&Self, &Arc<Inode>) -> InboxResult<T> + Send + 'static,
        finish: impl FnOnce(&Self, FuseCall<R>, T) + Send + 'static,
    ) {
        let (server, FuseCall { id, caller, inode, name, reply }) = (self.clone(), call);
        let slot = self.pending.add(id, caller, lane.0, reply);
        // A change to the state directory is brief, and its caller must learn that it was made.
        if lane.0 == RequestClass::State {
            self.pending.0.lock().remove(&id);
        }
        self.workers.run(lane, move || {
            if slot.lock().is_none() {
                return;
            }
            let answer = inode.run(|| work(&server, &inode));
            server.pending.0.lock().remove(&id);
            let answer = answer.map_err(|fault| server.refuse(caller, &inode, &name, fault));
            let reply = slot.lock().take();
            match (reply, answer) {
                (Some(reply), Ok(value)) => {
                    finish(&server, FuseCall { id, caller, inode, name, reply }, value)
                }
                (Some(reply), Err(errno)) => reply.fail(errno),
                (None, _) => {}
            }
        });
    }

    /// Replies with an answer that is already at hand.
    pub(super) fn answer<R: FuseReply, T>(
        &self,
        call: FuseCall<R>,
        answer: InboxResult<T>,
        finish: impl FnOnce(R, T),
    ) {
        match answer {
            Ok(value) => finish(call.reply, value),
            Err(fault) => call.reply.fail(self.refuse(call.caller, &call.inode, &call.name, fault)),
        }
    }

    /// Writes a line of the audit log, if there is one. `snapshot` is an id in the inode's table.
    pub(super) fn audit(
        &self,
        event: AuditEvent,
        caller: Caller,
        (inode, name): (&Inode, Option<&str>),
        snapshot: Option<&str>,
    ) -> Result<()> {
        let Some(log) = self.warehouse.audit_log() else { return Ok(()) };
        let path = [&*inode.subject()].into_iter().chain(name).collect::<Vec<_>>().join("/");
        let path = path.strip_prefix("./").unwrap_or(&path);
        let snapshot = snapshot.zip(inode.table()).map(|(id, table)| table.snapshot_name(id));
        log.record(event, &caller.asker().user(), path, snapshot.as_deref())
    }

    /// [`Server::explain`], with a line in the audit log if the caller asked for what is not allowed.
    fn refuse(
        &self,
        caller: Caller,
        inode: &Inode,
        name: &Option<String>,
        fault: InboxError,
    ) -> Errno {
        // The inbox has recorded the drops that it refused.
        let is_new = !matches!(fault, InboxError::Reported(_));
        let errno = self.explain(inode, fault);
        if is_new && [Errno::EACCES, Errno::EROFS].contains(&errno) {
            // It is refused whether or not that can be recorded.
            self.audit(AuditEvent::Refusal, caller, (inode, name.as_deref()), None).ok();
        }
        errno
    }

    /// Sends a failure's cause to `errors.log`, and gives its errno.
    pub(super) fn explain(&self, inode: &Inode, fault: InboxError) -> Errno {
        let kind = match fault {
            InboxError::Plain(errno) => return Errno::from_i32(errno as i32),
            InboxError::Reported(kind) => kind,
            InboxError::Cause(error) => {
                self.warehouse.report(&inode.subject(), &error);
                error.kind()
            }
        };
        match kind {
            ErrorKind::Invalid => Errno::EINVAL,
            ErrorKind::Limit => Errno::EFBIG,
            ErrorKind::NoSpace => Errno::ENOSPC,
            ErrorKind::ReadOnly => Errno::EROFS,
            // Never ENOENT for a stored file that is missing: readers would skip it in silence.
            _ => Errno::EIO,
        }
    }
}
