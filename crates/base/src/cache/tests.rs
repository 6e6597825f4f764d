use std::io::Write;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::error::{ErrorKind, err};

fn open(directory: &Path, capacity: u64) -> Cache {
    Cache::open(directory, capacity, Arc::default()).unwrap()
}

fn page(byte: u8) -> Result<Bytes> {
    Ok(vec![byte; 4000].into())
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
fn a_cut_or_changed_entry_is_rebuilt() {
    for damaged in [vec![1; 100], vec![0; 4004]] {
        let directory = tempfile::tempdir().unwrap();
        open(directory.path(), 1 << 20).block("a", || page(1)).unwrap();
        let entry = fs::read_dir(directory.path().join("entries")).unwrap().next().unwrap();
        fs::write(entry.unwrap().path(), damaged).unwrap();
        let block = open(directory.path(), 1 << 20).block("a", || page(2));
        assert_eq!(block.unwrap(), page(2).unwrap());
    }
}

#[test]
fn a_read_gives_the_written_bytes_or_fails_whichever_byte_is_damaged() {
    let directory = tempfile::tempdir().unwrap();
    let cache = open(directory.path(), 1 << 20);
    let mut random = fastrand::Rng::with_seed(1);
    let value: Vec<_> = (0..30_000).map(|_| random.u8(..)).collect();
    for _ in 0..50 {
        let entry = cache.file("a", |out| Ok(out.write_all(&value)?)).unwrap();
        let path = fs::read_dir(directory.path().join("entries")).unwrap().next().unwrap();
        let path = path.unwrap().path();
        let mut stored = fs::read(&path).unwrap();
        let (start, len) = (random.usize(..value.len()), random.usize(..9_000));
        let expected = &value[start..value.len().min(start + len)];
        assert_eq!(entry.read(start as u64, len).unwrap(), expected);

        // Half of the faults fall among the checksums.
        let first = if random.bool() { 0 } else { value.len() };
        let place = random.usize(first..stored.len());
        stored[place] ^= 1 << random.u8(..8);
        fs::write(&path, stored).unwrap();
        assert!(entry.read(start as u64, len).ok().is_none_or(|bytes| bytes == expected));
        assert!(entry.read(0, usize::MAX).is_err() && entry.map().is_err());
        assert!(!cache.contains("a"));
    }
}

#[test]
fn a_deleted_directory_is_made_and_locked_again() {
    let directory = tempfile::tempdir().unwrap();
    let cache = open(directory.path(), 1 << 20);
    cache.block("a", || page(1)).unwrap();
    let fill = |out: &mut File| Ok(fs::remove_dir_all(&directory).and(out.write_all(b"kept"))?);
    assert_eq!(cache.file("b", fill).unwrap().read(0, 9).unwrap(), "kept");
    assert_eq!(cache.block("c", || page(2)).unwrap(), page(2).unwrap());
    assert_eq!(["a", "c"].map(|key| cache.contains(key)), [false, true]);
    assert_eq!(cache.used(), 4096);
    assert!(Cache::open(directory.path(), 4096, Arc::default()).is_err());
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
fn a_directory_in_use_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let _first = open(directory.path(), 4096);
    let second = Cache::open(directory.path(), 4096, Arc::default());
    assert_eq!(second.err().map(|error| error.kind()), Some(ErrorKind::AlreadyExists));
}
