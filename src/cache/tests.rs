use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::error::{ErrorKind, err};

fn open(directory: &Path, capacity: u64) -> Cache {
    Cache::open(directory, capacity, Arc::default()).unwrap()
}

fn page(byte: u8) -> Result<Bytes> {
    Ok(vec![byte; 4096].into())
}

#[test]
fn the_least_recently_used_block_is_evicted() {
    let directory = tempfile::tempdir().unwrap();
    let cache = open(directory.path(), 2 * 4096);
    for key in ["a", "b", "a", "c"] {
        cache.block(key, || page(1)).unwrap();
    }
    assert_eq!(["a", "b", "c"].map(|key| cache.contains(key)), [true, false, true]);
    assert_eq!(fs::read_dir(directory.path().join("entries")).unwrap().count(), 2);
}

#[test]
fn a_block_survives_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    open(directory.path(), 1 << 20).block("a", || page(1)).unwrap();
    let block = open(directory.path(), 1 << 20).block("a", || Err(err!(Io, "fetched again")));
    assert_eq!(block.unwrap(), page(1).unwrap());
}

#[test]
fn m9_a_cut_or_changed_entry_is_rebuilt() {
    for damaged in [vec![1; 100], [vec![1; 4095], vec![0]].concat()] {
        let directory = tempfile::tempdir().unwrap();
        open(directory.path(), 1 << 20).block("a", || page(1)).unwrap();
        let entry = fs::read_dir(directory.path().join("entries")).unwrap().next().unwrap();
        fs::write(entry.unwrap().path(), damaged).unwrap();
        let block = open(directory.path(), 1 << 20).block("a", || page(2));
        assert_eq!(block.unwrap(), page(2).unwrap());
    }
}

#[test]
fn many_readers_fetch_a_block_once() {
    let directory = tempfile::tempdir().unwrap();
    let cache = open(directory.path(), 1 << 20);
    let (fetches, start) = (AtomicUsize::new(0), Barrier::new(16));
    let fetch = || {
        fetches.fetch_add(1, Ordering::SeqCst);
        std::thread::sleep(std::time::Duration::from_millis(20));
        page(1)
    };
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                start.wait();
                assert_eq!(cache.block("a", fetch).unwrap(), page(1).unwrap());
            });
        }
    });
    assert_eq!(fetches.into_inner(), 1);
}

#[test]
fn a_file_larger_than_the_cache_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let result = open(directory.path(), 4096).file("a", |out| Ok(out.write_all(&[0; 5000])?));
    assert_eq!(result.err().map(|error| error.kind()), Some(ErrorKind::Limit));
}

#[test]
fn m8_a_directory_in_use_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let _first = open(directory.path(), 4096);
    let second = Cache::open(directory.path(), 4096, Arc::default());
    assert_eq!(second.err().map(|error| error.kind()), Some(ErrorKind::AlreadyExists));
}
