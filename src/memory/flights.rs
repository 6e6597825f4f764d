//! Lets one thread compute a value while every other that wants it waits for the result.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::error::Result;

/// `None` says that the leader gave up without a result, so a follower should ask again.
type Landing<V> = OnceLock<Option<Result<V>>>;

pub struct Flights<V>(Mutex<HashMap<u128, Arc<Landing<V>>>>);

pub enum Turn<'a, V> {
    Lead(Leader<'a, V>),
    Follow(Follower<V>),
}

pub struct Leader<'a, V> {
    flights: &'a Flights<V>,
    key: u128,
    result: Option<Result<V>>,
}

pub struct Follower<V>(Arc<Landing<V>>);

impl<V> Default for Flights<V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V: Clone> Flights<V> {
    /// Never blocks.
    pub fn join(&self, key: u128) -> Turn<'_, V> {
        match self.0.lock().entry(key) {
            Entry::Occupied(flight) => Turn::Follow(Follower(flight.get().clone())),
            Entry::Vacant(vacant) => {
                vacant.insert(Arc::default());
                Turn::Lead(Leader { flights: self, key, result: None })
            }
        }
    }

    /// Runs `job`, or waits for the thread that is already running it for this key. A failure
    /// is shared too, or each waiter would sit out a stalled store's timeout in turn.
    pub fn run(&self, key: u128, job: impl FnOnce() -> Result<V>) -> Result<V> {
        loop {
            match self.join(key) {
                Turn::Lead(leader) => {
                    let result = job();
                    leader.finish(result.clone());
                    return result;
                }
                Turn::Follow(follower) => {
                    if let Some(result) = follower.0.wait() {
                        return result.clone();
                    }
                }
            }
        }
    }
}

impl<V> Leader<'_, V> {
    pub fn finish(mut self, result: Result<V>) {
        self.result = Some(result);
    }
}

impl<V> Drop for Leader<'_, V> {
    fn drop(&mut self) {
        if let Some(landing) = self.flights.0.lock().remove(&self.key) {
            let _ = landing.set(self.result.take());
        }
    }
}
