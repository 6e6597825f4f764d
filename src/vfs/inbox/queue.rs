//! Drops that were acknowledged before their commit, in the order in which they must land.
//!
//! Their writers have gone, so a failure that may pass does not reject them. They stay in the
//! queue, which their names on disk carry across restarts, and no later drop overtakes them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use tarnfs_base::error::{Error, ErrorKind, Result, contain_bug, err};

use super::commit::CompleteDrop;
use super::disk_name::Wholeness;
use super::upload::FollowUp;
use super::{Inbox, InboxError, Inboxes};
use crate::vfs::tree::MIRROR_INBOX;
use crate::warehouse::MAX_SHARING;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct AcknowledgedQueue {
    by_position: Mutex<BTreeMap<u64, Arc<CompleteDrop>>>,
    /// Held by whoever is committing from the front of the queue.
    turn: Mutex<()>,
}

impl AcknowledgedQueue {
    pub fn next_position(&self) -> u64 {
        self.by_position.lock().keys().next_back().map_or(0, |last| last + 1)
    }
}

impl Inbox {
    /// Takes a claimed drop whose writer will not hear its outcome.
    pub(super) fn commit_later(self: &Arc<Self>, drop: CompleteDrop) -> FollowUp {
        let (inbox, drop) = (self.clone(), Arc::new(drop));
        let hold = drop.files.iter().any(|file| file.size() > 0).then(|| self.recipient().hold());
        let is_queued = drop.needs_the_table();
        if is_queued {
            self.enqueue(&drop);
        }
        Box::new(move || {
            let _hold = hold;
            if !is_queued {
                return inbox.commit(&drop);
            }
            // Once one try has failed with this drop in the queue, the next is the retry loop's.
            if !drop.files.iter().any(|file| file.is_awaiting_retry()) {
                inbox.commit_queued().ok();
            }
            drop.files.first().and_then(|file| file.outcome()).unwrap_or(Ok(()))
        })
    }

    fn enqueue(&self, drop: &Arc<CompleteDrop>) {
        let (_span, _names) = (self.span_of_drop(drop).entered(), self.names.lock());
        let position = self.queue.next_position();
        let queued = Wholeness::Queued { position, uid: drop.sender.uid };
        let first = drop.all_files().next();
        // Without the mark it is still retried, but a restart would move it to `rejected/`.
        if let Some(Err(InboxError::Cause(error))) =
            first.map(|file| self.rename_on_disk(file, |name| name.condition = queued))
        {
            self.report(drop, &error);
        }
        self.queue.by_position.lock().insert(position, drop.clone());
        tracing::debug!(position, "acknowledged, and queued for its commit");
    }

    /// Puts back a claimed drop that an earlier daemon had queued.
    pub(super) fn requeue(&self, mut position: u64, drop: CompleteDrop) {
        drop.all_files().for_each(|file| file.await_retry());
        let mut queue = self.queue.by_position.lock();
        // A drop that committed but could not be deleted may share its position with a later one.
        while queue.contains_key(&position) {
            position += 1;
        }
        queue.insert(position, Arc::new(drop));
    }

    /// Commits or rejects, in order, the drops that are in the queue now. It stops at a failure
    /// that may pass.
    pub fn commit_queued(&self) -> Result<()> {
        let last = self.queue.by_position.lock().keys().next_back().copied();
        let Some(last) = last else { return Ok(()) };
        let _turn = self.queue.turn.lock();
        loop {
            let queue = self.queue.by_position.lock();
            let front = queue.range(..=last).take(MAX_SHARING);
            let front: Vec<_> = front.map(|(position, drop)| (*position, drop.clone())).collect();
            std::mem::drop(queue);
            if front.is_empty() {
                return Ok(());
            }
            let outcomes = self.submit(&front.iter().map(|(_, drop)| &**drop).collect::<Vec<_>>());
            for ((position, drop), outcome) in front.iter().zip(outcomes) {
                match outcome {
                    // A table that is missing may be on a volume that is being mounted again.
                    Err(error) if error.may_pass() || error.kind() == ErrorKind::NotFound => {
                        return Err(self.postpone(drop, error));
                    }
                    outcome => self.conclude(drop, outcome).ok(),
                };
                self.queue.by_position.lock().remove(position);
            }
        }
    }

    /// Leaves the whole queue for a retry, after the drop at its front has failed.
    fn postpone(&self, failed: &CompleteDrop, error: Error) -> Error {
        let _span = self.span_of_drop(failed).entered();
        self.receipt_for_wait(
            &failed.path,
            failed.only_file(),
            &format!("it will be tried again: {error}"),
        );
        self.report(failed, &error.clone().context("not committed yet, and will be tried again"));
        let queue: Vec<_> = self.queue.by_position.lock().values().cloned().collect();
        for file in queue.iter().flat_map(|drop| drop.all_files()) {
            if !file.is_awaiting_retry() {
                file.await_retry();
                // If its mark is lost with the power, the drop is found in `rejected/`.
                self.sync_name(file).ok();
            }
        }
        error
    }

    pub fn has_postponed_drops(&self) -> bool {
        let queue = self.queue.by_position.lock();
        queue.values().next().is_some_and(|drop| drop.all_files().any(|it| it.is_awaiting_retry()))
    }
}

impl Inboxes {
    /// Retries postponed drops, those of an earlier daemon included, until the mount stops. Each
    /// table that has some gets a thread, so that one whose store has stalled delays no other.
    pub fn keep_retrying(self: &Arc<Self>) {
        let summaries = self.shared.state.summarize().into_iter();
        let mut inherited: Vec<_> = summaries
            .filter(|table| table.waiting > 0 || table.has_markers)
            .filter_map(|table| table.path)
            .collect();
        let mut running: HashMap<Vec<String>, JoinHandle<()>> = HashMap::new();
        while !self.is_stopping() {
            running.retain(|_, thread| !thread.is_finished());
            let open: Vec<_> = self.open.lock().values().cloned().collect();
            let postponed = open.iter().filter(|inbox| inbox.has_postponed_drops());
            let postponed = postponed.map(|inbox| inbox.recipient().path());
            for path in postponed.chain(inherited.clone()) {
                let (inboxes, table) = (self.clone(), path.clone());
                let thread = std::thread::Builder::new().name("retry".into());
                if !running.contains_key(&path)
                    && let Ok(thread) = thread.spawn(move || inboxes.retry_until_empty(&table))
                {
                    inherited.retain(|other| *other != path);
                    running.insert(path, thread);
                }
            }
            std::thread::sleep(FIRST_PAUSE);
        }
    }

    fn retry_until_empty(&self, path: &[String]) {
        let mut pause = FIRST_PAUSE;
        while !self.is_stopping() && contain_bug(|| self.retry(path)).is_err() {
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn retry(&self, path: &[String]) -> Result<()> {
        let warehouse = &self.shared.warehouse;
        if self.mirror().is_some() && path == [MIRROR_INBOX] {
            return self.inbox(None)?.commit_queued();
        }
        let table = warehouse.table(path).and_then(|table| {
            table.ok_or_else(|| err!(NotFound, "drops are waiting for this table, which is gone"))
        });
        let inbox = table.and_then(|table| table.any_head().and_then(|_| self.inbox(Some(table))));
        let inbox = inbox.inspect(|inbox| inbox.follow_settings());
        inbox.inspect_err(|error| warehouse.report(&path.join("/"), error))?.commit_queued()
    }
}
