//! What a process shares among all its tables: the store, the cache, memory, time and threads.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::clock::Clock;
use crate::error::{Result, bail};
use crate::memory::{JobContext, Memory};
use crate::metrics::Metrics;
use crate::store::{Location, ObjectInfo, Store};

/// Requests in flight for one job: enough to hide an object store's latency.
const IO_WIDTH: usize = 16;
/// Each request in flight has buffers of its own, so it takes this much of the limit to get one.
const LIMIT_PER_REQUEST: usize = 16 << 20;
/// Likewise for each thread that decodes.
const LIMIT_PER_THREAD: usize = 64 << 20;

#[derive(Clone)]
pub struct Env {
    pub store: Arc<Store>,
    pub cache: Arc<Cache>,
    pub memory: Arc<Memory>,
    pub clock: Clock,
    /// What a mount's configuration file sets for the table that is opened with this environment.
    /// These stand over the table's own properties, and are never stored.
    pub table_settings: BTreeMap<String, String>,
    pub metrics: Arc<Metrics>,
    /// The directories, as paths or URLs, whose files a table's metadata may name.
    pub allowed_paths: Vec<PathBuf>,
    /// With one, all work runs on the calling thread, in order.
    pub threads: usize,
    /// Whether the process goes on to serve other requests, so that it pays to prepare for them.
    pub is_daemon: bool,
}

impl Env {
    /// An environment whose cache is beneath `directory`, and which may read any file there.
    #[expect(clippy::unwrap_used, reason = "only the tests of every crate call it")]
    pub fn for_test(directory: &Path) -> Arc<Self> {
        let metrics = Arc::<Metrics>::default();
        let cache = directory.join(format!(".cache-{}", uuid::Uuid::new_v4()));
        Arc::new(Self {
            store: Store::new(metrics.clone()).into(),
            cache: Cache::open(&cache, 1 << 30, metrics.clone()).unwrap().into(),
            memory: Memory::new(1 << 30).into(),
            clock: Clock::default(),
            table_settings: BTreeMap::new(),
            metrics,
            allowed_paths: vec![directory.to_owned()],
            threads: 2,
            is_daemon: false,
        })
    }

    /// How many threads one job may use under a memory limit. It is two even on one core, since a
    /// single thread would also take store requests in turn.
    pub fn threads_within(memory_limit: usize) -> usize {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        cores.min(memory_limit / LIMIT_PER_THREAD).max(2)
    }

    /// Runs a job for each item on every core, and gives the results in order. After a failure
    /// no further job starts.
    pub fn parallel<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        job: impl Fn(T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        run_wide(self.threads, items, job)
    }

    /// [`Env::parallel`] for jobs that wait on the store.
    pub fn parallel_io<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        job: impl Fn(T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let width = (self.memory.limit() / LIMIT_PER_REQUEST).clamp(4, IO_WIDTH);
        run_wide(if self.threads == 1 { 1 } else { width }, items, job)
    }

    /// All of a file that never changes. A large one is copied to the cache in pieces and mapped,
    /// so that it takes no memory of ours.
    pub fn whole_file(&self, file: &ObjectInfo) -> Result<Bytes> {
        const HELD_BYTES: u64 = 8 << 20;
        let (ObjectInfo { location, size, .. }, key) = (file, file.id());
        let read =
            |start: u64| self.store.get_range(location, start..(start + HELD_BYTES).min(*size));
        if *size > HELD_BYTES {
            let starts = || (0..*size).step_by(HELD_BYTES as usize);
            let copy = |out: &mut File| starts().try_for_each(|at| Ok(out.write_all(&read(at)?)?));
            self.cache.file(&key, copy)?.map()
        } else if location.local().is_some() {
            read(0)
        } else {
            self.cache.block(&key, || read(0))
        }
    }

    /// Deletes files, many at once. `proceed` is told how many are left, and can stop it.
    pub fn delete_all(
        &self,
        files: &[Location],
        proceed: &dyn Fn(usize) -> Result<()>,
    ) -> Result<()> {
        const BATCH: usize = 256;
        for (done, batch) in files.chunks(BATCH).enumerate() {
            proceed(files.len() - done * BATCH)?;
            self.parallel_io(batch.iter().collect(), |file| self.store.delete_with_checksum(file))?;
        }
        Ok(())
    }

    /// Checks a file that a table's metadata names. Whoever writes a table must not be able to
    /// read, through the mount, a local file outside the warehouse.
    pub fn check_named(&self, named: &Location, table: &Location) -> Result<()> {
        let Some(path) = named.local() else {
            let mut allowed =
                self.allowed_paths.iter().filter_map(|root| Location::parse(root.to_str()?).ok());
            if named.scheme() != table.scheme()
                && !(named.is_in_azure() && table.is_in_azure())
                && !allowed.any(|root| named.relative_to(&root).is_some())
            {
                bail!(
                    Unsupported,
                    "the table names {named}, which is in another kind of store; pass --allow-path with its directory to read it"
                );
            }
            return Ok(());
        };
        // The usual case is settled without resolving every level of the path.
        if let Some(root) = table.local().filter(|root| path.starts_with(root))
            && !path.ancestors().take_while(|level| level != &root).any(Path::is_symlink)
        {
            return Ok(());
        }
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let mut roots = self.allowed_paths.iter().map(PathBuf::as_path).chain(table.local());
        // A directory for cold files may not have been made yet.
        let resolved = |root: &Path| root.canonicalize().or_else(|_| std::path::absolute(root));
        if !roots.any(|root| resolved(root).is_ok_and(|root| real.starts_with(root))) {
            bail!(
                Unsupported,
                "the table names {named}, which is outside the warehouse; pass --allow-path with its directory to read it"
            );
        }
        Ok(())
    }
}

/// Threads are started for each call. A pool's stolen work could wait on a value that its own
/// thread is computing, and one stalled table would hold the workers of all. A job's panic goes
/// on in the caller, which knows whether it means damage or a bug.
fn run_wide<T: Send, R: Send>(
    width: usize,
    items: Vec<T>,
    job: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let width = width.min(items.len());
    if width <= 1 {
        return items.into_iter().map(job).collect();
    }
    let queue = Mutex::new(items.into_iter().enumerate());
    let done = Mutex::new(Vec::new());
    let next = || queue.lock().next();
    let work = || {
        while let Some((index, item)) = next() {
            let result = catch_unwind(AssertUnwindSafe(|| job(item)));
            if !matches!(result, Ok(Ok(_))) {
                queue.lock().by_ref().for_each(drop);
            }
            done.lock().push((index, result));
        }
    };
    let context = JobContext::current();
    std::thread::scope(|scope| {
        for _ in 1..width {
            // If no thread can be had, this one does the work.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || context.run(work));
        }
        work();
    });
    let mut done = done.into_inner();
    done.sort_by_key(|(index, _)| *index);
    done.into_iter()
        .map(|(_, result)| result.unwrap_or_else(|panic| resume_unwind(panic)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_cannot_name_a_file_outside_the_warehouse() {
        let (warehouse, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let env = Env::for_test(warehouse.path());
        let table = Location::from_path(&warehouse.path().join("t")).unwrap();
        std::fs::create_dir(table.as_str()).unwrap();
        std::fs::write(outside.path().join("secret"), "").unwrap();
        std::os::unix::fs::symlink(outside.path(), table.join("link").as_str()).unwrap();
        for (name, allowed) in
            [("data/a", true), ("../other/a", true), ("../../a", false), ("link/secret", false)]
        {
            assert_eq!(env.check_named(&table.join(name), &table).is_ok(), allowed, "{name}");
        }
    }
}
