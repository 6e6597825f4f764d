//! The threads that run whatever may wait.
//!
//! Each table has a lane for each class of work, and a lane runs only so many jobs at once. A table
//! whose store has stalled fills its own lanes and leaves threads for the others. Queues need no
//! bound of their own: each job has a blocked caller, counts against `max_background`, or ends the
//! use of one open file.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

const MAX_THREADS: usize = 1024;
const IDLE_LIFE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RequestClass {
    /// Lookups and listings, which read metadata.
    Names,
    /// Whatever may read, merge or render data.
    Data,
    /// Opening a drop, which may read its table's metadata but never waits for a commit.
    Admission,
    /// Work in the state directory.
    State,
    /// Whatever may commit. Reads may be waiting for it, so it must not wait behind them.
    Commit,
}

impl RequestClass {
    fn width(self) -> usize {
        match self {
            Self::Names | Self::Admission | Self::State => 16,
            Self::Data => 32,
            // Drops that wait together share a commit.
            Self::Commit => 64,
        }
    }
}

/// A class of work, and a number that stands for a table.
pub type QueueId = (RequestClass, u64);
type RequestJob = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct RequestQueue {
    admitted: usize,
    waiting: VecDeque<RequestJob>,
}

#[derive(Default)]
struct PoolState {
    lanes: HashMap<QueueId, RequestQueue>,
    ready: VecDeque<(QueueId, RequestJob)>,
    /// The threads that wait for a job. The last is woken first: its caches are warm, and the
    /// others can grow old and end.
    idle: Vec<Arc<Condvar>>,
    threads: usize,
}

#[derive(Default)]
pub struct RequestWorkers {
    state: Mutex<PoolState>,
    lane_emptied: Condvar,
}

impl RequestWorkers {
    pub fn run(self: &Arc<Self>, lane: QueueId, job: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        let traffic = state.lanes.entry(lane).or_default();
        if traffic.admitted == lane.0.width() {
            return traffic.waiting.push_back(Box::new(job));
        }
        traffic.admitted += 1;
        state.ready.push_back((lane, Box::new(job)));
        if let Some(idle) = state.idle.pop() {
            drop(state);
            idle.notify_one();
        } else if state.threads < MAX_THREADS {
            let workers = self.clone();
            // If no thread can be had, the job waits for one that is busy.
            let spawned =
                std::thread::Builder::new().name("worker".into()).spawn(move || workers.work());
            state.threads += usize::from(spawned.is_ok());
        }
    }

    /// Waits until no job of a class is running or queued.
    pub fn drain(&self, class: RequestClass) {
        let is_busy = |state: &mut PoolState| state.lanes.keys().any(|lane| lane.0 == class);
        self.lane_emptied.wait_while(&mut self.state.lock(), is_busy);
    }

    fn work(&self) {
        let wake = Arc::new(Condvar::new());
        let mut state = self.state.lock();
        loop {
            while let Some((lane, job)) = state.ready.pop_front() {
                // A reply that a panic drops goes out as EIO.
                MutexGuard::unlocked(&mut state, || drop(catch_unwind(AssertUnwindSafe(job))));
                self.leave(&mut state, lane);
            }
            state.idle.push(wake.clone());
            let timed_out = wake.wait_for(&mut state, IDLE_LIFE).timed_out();
            state.idle.retain(|idle| !Arc::ptr_eq(idle, &wake));
            if timed_out && state.ready.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }

    fn leave(&self, state: &mut PoolState, lane: QueueId) {
        let Some(traffic) = state.lanes.get_mut(&lane) else { return };
        match traffic.waiting.pop_front() {
            Some(next) => state.ready.push_back((lane, next)),
            None if traffic.admitted > 1 => traffic.admitted -= 1,
            None => {
                state.lanes.remove(&lane);
                self.lane_emptied.notify_all();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stalled_lane_takes_its_width_and_holds_up_no_other() {
        let (workers, gate, done) = (
            Arc::<RequestWorkers>::default(),
            Arc::new(Mutex::new(())),
            Arc::new(AtomicUsize::new(0)),
        );
        let stall = gate.lock();
        for _ in 0..2 * MAX_THREADS {
            let (gate, done) = (gate.clone(), done.clone());
            workers.run((RequestClass::Data, 1), move || {
                drop(gate.lock());
                done.fetch_add(1, Ordering::Relaxed);
            });
        }
        let (sender, answer) = mpsc::channel();
        workers.run((RequestClass::Data, 2), move || sender.send(()).unwrap());
        answer.recv().unwrap();
        assert_eq!(workers.state.lock().threads, RequestClass::Data.width() + 1);
        drop(stall);
        workers.drain(RequestClass::Data);
        assert_eq!(done.load(Ordering::Relaxed), 2 * MAX_THREADS);
    }

    #[test]
    fn a_panic_ends_one_job_and_frees_its_place() {
        let workers = Arc::<RequestWorkers>::default();
        (0..=RequestClass::Names.width())
            .for_each(|_| workers.run((RequestClass::Names, 1), || panic!("a bad job")));
        let (sender, answer) = mpsc::channel();
        workers.run((RequestClass::Names, 1), move || sender.send(7).unwrap());
        assert_eq!(answer.recv(), Ok(7));
    }
}
