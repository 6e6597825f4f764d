//! How `--memory-limit` is shared out.
//!
//! A quarter holds decoded values that are worth keeping, such as footers and dead rows. Three
//! eighths are working memory, which jobs reserve before they allocate. The rest is left for the
//! program itself, table metadata and the allocator's slack.

mod flights;

use std::any::{Any, type_name};
use std::sync::Arc;

use lru::LruCache;
use parking_lot::{Condvar, Mutex};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

pub use flights::{Flights, Leader, Turn};

use crate::error::{Result, err};

/// What the LRU list and an `Arc` cost for each kept value.
const ENTRY_OVERHEAD: usize = 192;

type Value = Arc<dyn Any + Send + Sync>;

pub struct Memory {
    limit: usize,
    kept: Mutex<Kept>,
    flights: Flights<Value>,
    pool: Arc<Pool>,
}

struct Kept {
    values: LruCache<u128, (Value, usize)>,
    bytes: usize,
}

struct Pool {
    free: Mutex<usize>,
    returned: Condvar,
}

/// A share of working memory, given back when dropped.
#[must_use]
pub struct Reservation {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Memory {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            kept: Mutex::new(Kept { values: LruCache::unbounded(), bytes: 0 }),
            flights: Flights::default(),
            pool: Arc::new(Pool { free: Mutex::new(limit / 8 * 3), returned: Condvar::new() }),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Waits for working memory. One job gets two thirds of it at most, so that small reads
    /// pass a large write. Asking while holding a reservation can deadlock.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        let bytes = bytes.min(self.limit / 4);
        let mut free = self.pool.free.lock();
        self.pool.returned.wait_while(&mut free, |free| *free < bytes);
        *free -= bytes;
        Reservation { pool: self.pool.clone(), bytes }
    }

    /// The value kept under a key, or else what `compute` gives with its size in bytes.
    /// It is computed once however many threads ask.
    pub fn memo<T: Any + Send + Sync>(
        &self,
        key: &str,
        compute: impl FnOnce() -> Result<(T, usize)>,
    ) -> Result<Arc<T>> {
        if let Some(value) = self.peek(key) {
            return Ok(value);
        }
        let value = self.flights.run(hash::<T>(key), || {
            if let Some(value) = self.peek::<T>(key) {
                return Ok(value);
            }
            let (value, bytes) = compute()?;
            let value = Arc::new(value);
            self.insert(key, value.clone(), bytes);
            Ok(value)
        })?;
        value.downcast().map_err(|_| err!(Io, "two kinds of value share the key {key:?}"))
    }

    pub fn peek<T: Any + Send + Sync>(&self, key: &str) -> Option<Arc<T>> {
        let key = hash::<T>(key);
        self.kept.lock().values.get(&key)?.0.clone().downcast().ok()
    }

    /// Drops a value that will not be wanted again, sparing those that will.
    pub fn forget<T>(&self, key: &str) {
        let mut kept = self.kept.lock();
        let forgotten = kept.values.pop(&hash::<T>(key));
        kept.bytes -= forgotten.as_ref().map_or(0, |(_, bytes)| *bytes);
    }

    pub fn insert<T: Any + Send + Sync>(&self, key: &str, value: Arc<T>, bytes: usize) {
        let (key, bytes) = (hash::<T>(key), bytes + ENTRY_OVERHEAD);
        // Declared first, so that large values are freed after the lock is released.
        let mut evicted = Vec::new();
        let mut kept = self.kept.lock();
        evicted.extend(kept.values.put(key, (value, bytes)));
        kept.bytes = kept.bytes + bytes - evicted.first().map_or(0, |(_, bytes)| *bytes);
        while kept.bytes > self.limit / 4 && kept.values.len() > 1 {
            let Some((_, oldest)) = kept.values.pop_lru() else { break };
            kept.bytes -= oldest.1;
            evicted.push(oldest);
        }
    }
}

fn hash<T>(key: &str) -> u128 {
    xxh3_128_with_seed(key.as_bytes(), xxh3_64(type_name::<T>().as_bytes()))
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *self.pool.free.lock() += self.bytes;
        self.pool.returned.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_value_goes_first() {
        let memory = Memory::new(4 * 2500);
        memory.insert("a", Arc::new(1), 1000);
        memory.insert("b", Arc::new(2), 1000);
        memory.peek::<i32>("a");
        memory.insert("c", Arc::new(3), 1000);
        let kept = ["a", "b", "c"].map(|key| memory.peek::<i32>(key).is_some());
        assert_eq!(kept, [true, false, true]);
    }

    #[test]
    fn a_failure_is_not_remembered() {
        let memory = Memory::new(1 << 20);
        assert!(memory.memo::<u8>("a", || Err(err!(Io, "away"))).is_err());
        assert_eq!(*memory.memo("a", || Ok((7u8, 1))).unwrap(), 7);
    }
}
