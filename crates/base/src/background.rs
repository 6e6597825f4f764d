//! Threads for work that nobody waits for. No request depends on them: it does itself whatever
//! they have not begun, so a stalled store can cost other tables only a head start.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use crate::error::contain_bug;
use crate::memory::JobContext;

/// Few are needed, as each job is a batch with many requests in flight.
pub const FETCH_WORKERS: usize = 4;

type BackgroundJob = Box<dyn FnOnce() + Send>;

pub struct Background(SyncSender<BackgroundJob>);

impl Background {
    pub fn merging() -> &'static Self {
        static WORKERS: LazyLock<Background> = LazyLock::new(|| {
            Background::start(
                "merge-ahead",
                std::thread::available_parallelism().map_or(1, usize::from),
            )
        });
        &WORKERS
    }

    pub fn fetching() -> &'static Self {
        static WORKERS: LazyLock<Background> =
            LazyLock::new(|| Background::start("fetch-ahead", FETCH_WORKERS));
        &WORKERS
    }

    pub fn indexing() -> &'static Self {
        static WORKERS: LazyLock<Background> = LazyLock::new(|| Background::start("index", 1));
        &WORKERS
    }

    fn start(name: &str, threads: usize) -> Self {
        let (sender, receiver) = sync_channel(16 * threads);
        let receiver: Arc<Mutex<Receiver<BackgroundJob>>> = Arc::new(Mutex::new(receiver));
        for _ in 0..threads {
            let receiver = receiver.clone();
            let work = move || {
                for job in std::iter::from_fn(|| receiver.lock().recv().ok()) {
                    let _ = contain_bug(|| {
                        job();
                        Ok(())
                    });
                }
            };
            let _ = std::thread::Builder::new().name(name.to_owned()).spawn(work);
        }
        Self(sender)
    }

    /// Drops the job if too many are waiting.
    pub fn offer(&self, job: impl FnOnce() + Send + 'static) {
        let context = JobContext::current();
        let _ = self.0.try_send(Box::new(move || context.run(job)));
    }
}
