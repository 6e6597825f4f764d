use iceberg::spec::{FormatVersion, Manifest, ManifestList, ManifestStatus, PrimitiveType};

use tarnfs_table::{Counts, DropSource, Table};

use super::fixture::{IcebergFixture, column, new_file, schema};
use crate::SnapshotUpdate;

const VERSIONS: [FormatVersion; 2] = [FormatVersion::V2, FormatVersion::V3];

#[test]
fn a_data_file_keeps_one_delete_file_and_earlier_snapshots_keep_their_rows() {
    for version in VERSIONS {
        let table = IcebergFixture::new(version);
        table.append("a", &[1, 2, 3]);
        let first = table.delete(0, &[0]);
        table.delete(0, &[2]);
        assert_eq!(table.rows(), "2a");
        assert_eq!(table.table().files(None).unwrap().deletes.len(), 1);
        assert_eq!(table.current().slices[0].dead.as_ref().unwrap().count(), Some(2));
        assert_eq!(table.rows_of(&table.reopen().at(first)), "2a 3a");
    }
}

#[test]
fn a_small_delete_leaves_a_large_position_file_alone() {
    for version in VERSIONS {
        let table = IcebergFixture::new(version);
        table.append("a", &Vec::from_iter(0..200_000));
        let mut dead = 0;
        for (more, sizes) in [
            (100_000, &[100_000][..]),
            (1, &[1, 100_000]),
            (19_999, &[20_000, 100_000]),
            (2, &[2, 20_000, 100_000]),
            (4_998, &[5_000, 20_000, 100_000]),
            (1, &[125_001]),
        ] {
            // Stepping by a number prime to the file's length scatters them, with no repeat.
            let scattered = |range: std::ops::Range<u64>| range.map(|at| at * 7919 % 200_000);
            table.delete(0, &Vec::from_iter(scattered(dead..dead + more)));
            dead += more;
            let files = table.reopen().table().files(None).unwrap();
            let mut found: Vec<_> = files.deletes.iter().map(|delete| delete.rows).collect();
            found.sort();
            assert_eq!(
                found,
                if version == FormatVersion::V2 { sizes.to_vec() } else { vec![dead] }
            );
            let rows = files.data[0].slice.dead.as_ref().unwrap();
            assert_eq!(rows.count(), Some(dead));
            assert_eq!(rows.read().unwrap(), scattered(0..dead).collect());
        }
    }
}

#[test]
fn a_commit_can_delete_rows_of_a_file_that_it_adds() {
    for version in VERSIONS {
        let table = IcebergFixture::new(version);
        let new = new_file(0, &table.file("a", &[1, 2]));
        let mut change = SnapshotUpdate { added: vec![new.clone()], ..SnapshotUpdate::default() };
        table
            .table()
            .write_deletes(
                vec![(table.table().resolve(new.file.file_path()).unwrap(), [0].into())],
                &mut change,
            )
            .unwrap();
        table.commit(|_| change.clone()).unwrap();
        assert_eq!(table.rows(), "2a");
    }
}

#[test]
fn snapshots_are_labelled_and_totalled_as_the_specification_says() {
    let table = IcebergFixture::new(FormatVersion::V2);
    table.append("a", &[1, 2, 3]);
    table.delete(0, &[0]);
    assert_eq!(table.summary("total-position-deletes").unwrap(), "1");
    table.replace(0, "a", &[2, 3]);
    for (key, value) in [
        ("total-records", "2"),
        ("deleted-records", "3"),
        ("total-data-files", "1"),
        ("removed-delete-files", "1"),
        ("total-delete-files", "0"),
    ] {
        assert_eq!(table.summary(key).as_deref(), Some(value), "{key}");
    }
    let added = vec![new_file(0, &table.file("a", &[4]))];
    let removed = vec![table.table().files(None).unwrap().data[0].entry.clone()];
    table
        .commit(|_| SnapshotUpdate {
            added: added.clone(),
            removed: removed.clone(),
            ..SnapshotUpdate::default()
        })
        .unwrap();
    let labels: Vec<_> = table.table().snapshots().iter().map(|at| at.operation.clone()).collect();
    assert_eq!(labels, ["append", "delete", "replace", "overwrite"]);
}

#[test]
fn counts_sources_and_a_new_schema_are_recorded_with_the_snapshot() {
    let table = IcebergFixture::new(FormatVersion::V2);
    let counts = Some(Counts { stale: 3, ..Counts::default() });
    let source = DropSource::new(table.env.clock.uuid(), "a\"b.csv".into(), "00".into(), 7);
    let wider =
        schema([column(1, "id", PrimitiveType::Long), column(2, "part", PrimitiveType::String)]);
    let change = SnapshotUpdate {
        counts,
        sources: vec![source.clone()],
        schema: Some(wider),
        ..SnapshotUpdate::default()
    };
    let id = table.commit(|_| change.clone()).unwrap();
    let read = table.reopen().table();
    assert_eq!(read.current().unwrap().counts, counts);
    assert_eq!(read.current().unwrap().sources, [source]);
    assert_eq!(table.at(id).schema.schema_id(), 1);
}

#[test]
fn times_rise_strictly_while_the_clock_stands_still() {
    let table = IcebergFixture::new(FormatVersion::V2);
    for _ in 0..3 {
        table.head.commit(|at| Ok((at.stage(SnapshotUpdate::default())?, ()))).unwrap();
    }
    let times: Vec<_> =
        table.table().metadata().history().iter().map(|at| at.timestamp_ms).collect();
    assert!(times.len() == 3 && times.is_sorted_by(|a, b| a < b), "{times:?}");
}

#[test]
fn merged_manifests_stay_few_and_keep_slice_ids_row_ids_and_statistics() {
    let table = IcebergFixture::new(FormatVersion::V3);
    table.append("a", &[0, 1]);
    table.delete(0, &[1]);
    let slice = table.current().slices[0].clone();
    for id in 2..60 {
        table.append("b", &[id]);
        assert!(table.table().manifests(table.snapshot_id()).unwrap().len() <= 10);
    }
    let files = table.reopen().table().files(None).unwrap();
    assert_eq!(files.data.len(), 59);
    assert_eq!((files.data[0].slice.id(), files.data[0].slice.changed_by), (slice.id(), 2));
    assert_eq!(files.data[0].entry.first_row_id, Some(0));
    assert_eq!(files.data[0].entry.bounds(1).unwrap().1.to_string(), "1");
    let ends = |index: usize| {
        files.data[index].entry.first_row_id.unwrap() + files.data[index].entry.rows as i64
    };
    assert!((1..59).all(|index| files.data[index].entry.first_row_id.unwrap() >= ends(index - 1)));
    assert!(ends(58) <= table.table().metadata().next_row_id() as i64);
}

#[test]
fn the_iceberg_library_reads_our_manifests() {
    for version in VERSIONS {
        let table = IcebergFixture::new(version);
        table.append("a", &[1, 2]);
        table.delete(0, &[0]);
        table.delete(0, &[1]);
        let at = table.table();
        let get = |path: &str| table.env.store.get(&at.resolve(path).unwrap()).unwrap();
        let list = get(at.metadata().current_snapshot().unwrap().manifest_list());
        let list = ManifestList::parse_with_version(&list, version).unwrap();
        assert_eq!(list.entries(), &at.manifests(table.snapshot_id()).unwrap()[..]);
        let deletes = Manifest::parse_avro(&get(&list.entries()[0].manifest_path)).unwrap();
        let seen: Vec<_> =
            deletes.entries().iter().map(|it| (it.status(), it.record_count())).collect();
        assert_eq!(seen, [(ManifestStatus::Added, 2), (ManifestStatus::Deleted, 1)]);
        let data_file = at.files(None).unwrap().data[0].entry.path.clone();
        assert_eq!(deletes.entries()[0].data_file().referenced_data_file(), Some(data_file));
    }
}

#[test]
fn a_rollback_restores_slices_and_descends_from_its_target() {
    for version in VERSIONS {
        let table = IcebergFixture::new(version);
        table.append("a", &[1, 2, 3]);
        let target = table.delete(0, &[0]);
        let undone = table.replace(0, "a", &[9]);
        table.roll_back(target);
        assert_eq!(table.rows(), "2a 3a");
        assert_eq!(table.current().slices[0].id(), table.at(target).slices[0].id());
        let at = table.table();
        assert_eq!(at.metadata().current_snapshot().unwrap().parent_snapshot_id(), Some(target));
        assert_eq!(at.current().unwrap().parent, Some(undone.to_string()));
        table.delete(0, &[1]);
        assert_eq!(table.rows(), "3a");
    }
}

#[test]
fn removing_a_file_that_is_gone_is_refused() {
    let table = IcebergFixture::new(FormatVersion::V2);
    table.append("a", &[1]);
    let removed = vec![table.table().files(None).unwrap().data[0].entry.clone()];
    table.replace(0, "a", &[1]);
    let error = table
        .commit(|_| SnapshotUpdate { removed: removed.clone(), ..SnapshotUpdate::default() })
        .unwrap_err();
    assert!(error.to_string().contains("no longer in the table"), "{error}");
}
