//! What tarnfs assumes of every store. It runs in a temporary directory, or beneath
//! `TARNFS_CONFORMANCE_URL`, which the S3 and HDFS tests set.

use super::*;
use crate::error::ErrorKind;

fn with_store(test: impl FnOnce(&Store, &Location)) {
    let directory = tempfile::tempdir().unwrap();
    let root = match std::env::var("TARNFS_CONFORMANCE_URL") {
        Ok(url) => Location::parse(&url),
        Err(_) => Location::from_path(directory.path()),
    };
    test(&Store::new(Arc::default()), &root.unwrap().join(&uuid::Uuid::new_v4().to_string()));
}

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

#[test]
fn reads_give_the_bytes_asked_for() {
    with_store(|store, root| {
        let file = root.join("a b/k=%2F+北京");
        store.put(&file, "old".into()).unwrap();
        store.put(&file, "0123456789".into()).unwrap();
        assert_eq!(store.get(&file).unwrap(), "0123456789");
        assert_eq!(store.get_range(&file, 2..5).unwrap(), "234");
        let (tail, object) = store.read(&file, ReadRange::Tail(4)).unwrap();
        assert_eq!((&tail[..], object.size, object.location), (&b"6789"[..], 10, file.clone()));
        assert_eq!(store.read(&file, ReadRange::Tail(40)).unwrap().0.len(), 10);
        assert_eq!(kind(store.get_range(&file, 5..11)), Some(ErrorKind::Corrupt));
    });
}

#[test]
fn a_file_that_is_replaced_within_a_second_has_a_new_id() {
    with_store(|store, root| {
        let file = root.join("checkpoint");
        let ids: std::collections::HashSet<_> = ["a", "b", "c"]
            .map(|content| {
                // A disk's clock moves in steps of up to 10 ms.
                std::thread::sleep(std::time::Duration::from_millis(20));
                store.put(&file, content.into()).unwrap();
                let found = store.head(&file).unwrap();
                assert_eq!(store.read(&file, ReadRange::Tail(9)).unwrap().1.stamp(), found.stamp());
                assert_eq!(store.list(root).unwrap().files[0].etag, found.etag);
                found.id()
            })
            .into();
        assert_eq!(ids.len(), 3);
    });
}

#[test]
fn what_is_absent_is_not_found_or_empty() {
    with_store(|store, root| {
        store.put(&root.join("directory/file"), Bytes::new()).unwrap();
        assert_eq!(kind(store.get(&root.join("absent"))), Some(ErrorKind::NotFound));
        assert!(!store.exists(&root.join("directory")).unwrap());
        assert!(store.list(&root.join("absent")).unwrap().files.is_empty());
        assert!(store.walk(&root.join("absent")).unwrap().is_empty());
        store.delete(&root.join("directory/file")).unwrap();
        store.delete(&root.join("directory/file")).unwrap();
        assert!(!store.exists(&root.join("directory/file")).unwrap());
    });
}

#[test]
fn listings_keep_to_their_directory() {
    with_store(|store, root| {
        for name in ["t/a", "t/d/b", "t/d/e/c", "t2/x"] {
            store.put_hint(&root.join(name), "x".into()).unwrap();
        }
        let names = |files: Vec<ObjectInfo>| -> Vec<String> {
            files.iter().map(|file| file.location.relative_to(root).unwrap().to_owned()).collect()
        };
        let listing = store.list(&root.join("t")).unwrap();
        assert_eq!(listing.directories, ["d"]);
        assert_eq!(names(listing.files), ["t/a"]);
        assert_eq!(names(store.walk(&root.join("t")).unwrap()), ["t/a", "t/d/b", "t/d/e/c"]);
    });
}

#[test]
fn one_of_many_racing_creators_wins() {
    with_store(|store, root| {
        for round in 0..5 {
            let file = &root.join(&format!("v{round}"));
            let results: Vec<_> = std::thread::scope(|scope| {
                let racers: Vec<_> = (0..8u8)
                    .map(|racer| scope.spawn(move || store.put_new(file, vec![racer].into())))
                    .collect();
                racers.into_iter().map(|racer| kind(racer.join().unwrap())).collect()
            });
            let mut expected = vec![Some(ErrorKind::AlreadyExists); 8];
            expected[usize::from(store.get(file).unwrap()[0])] = None;
            assert_eq!(results, expected);
        }
    });
}

#[test]
fn an_upload_is_whole_when_finished_and_absent_when_dropped() {
    with_store(|store, root| {
        let bytes: Vec<u8> = (0..251).collect::<Vec<u8>>().repeat(80_000);
        for (name, len) in [("small", 1000), ("large", bytes.len())] {
            let mut upload = store.create(&root.join(name)).unwrap();
            bytes[..len].chunks(3 << 20).for_each(|piece| upload.write_all(piece).unwrap());
            assert_eq!(upload.finish().unwrap(), len as u64);
            assert!(store.get(&root.join(name)).unwrap() == bytes[..len]);
        }
        store.create(&root.join("dropped")).unwrap().write_all(&bytes).unwrap();
        assert!(!store.exists(&root.join("dropped")).unwrap());
    });
}
