//! Finding tables and their newest metadata in a directory.

use std::fs;
use std::path::PathBuf;

use iceberg::spec::FormatVersion;
use serde_json::{Value, json};

use tarnfs_base::error::ErrorKind;
use tarnfs_catalog::{Catalog, CatalogEntry, PathCatalog};
use tarnfs_table::Table;

use super::fixture::{IcebergFixture, creation};

type MetadataEdit = fn(&mut Value);

fn two_commits() -> (IcebergFixture, PathBuf) {
    let table = IcebergFixture::new(FormatVersion::V2);
    table.append("a", &[1, 2]);
    table.delete(0, &[0]);
    let metadata = table.root.local().unwrap().join("metadata");
    (table, metadata)
}

fn edited(edit: impl FnOnce(&mut Value)) -> tarnfs_base::error::Result<IcebergFixture> {
    let (table, metadata) = two_commits();
    let file = metadata.join("v3.metadata.json");
    let mut json = serde_json::from_slice(&fs::read(&file)?)?;
    edit(&mut json);
    fs::write(file, json.to_string())?;
    table.open(table.root.clone())
}

fn read_only(table: &IcebergFixture) -> String {
    table.table().description().read_only.clone().unwrap_or_default()
}

#[test]
fn directories_are_told_apart_and_no_name_leads_out_of_the_root() {
    let (table, _) = two_commits();
    for file in [
        "ns/h/.hoodie/hoodie.properties",
        "ns/d/_delta_log/0.json",
        "ns/metadata/notes.txt",
        "file",
    ] {
        table.env.store.put(&table.root.parent().join(file), "".into()).unwrap();
    }
    let catalog = PathCatalog::new(table.env.clone(), table.root.parent());
    let names = |path: &str| path.split(' ').map(str::to_owned).collect::<Vec<_>>();
    let kind = |path| match catalog.find(&names(path)).unwrap() {
        Some(CatalogEntry::Namespace) => "namespace",
        Some(CatalogEntry::Iceberg(_)) => "iceberg",
        Some(CatalogEntry::Hudi(_)) => "hudi",
        Some(CatalogEntry::Delta(_)) => "delta",
        None => "none",
    };
    assert_eq!(["t", "ns", "ns h", "ns d"].map(kind), ["iceberg", "namespace", "hudi", "delta"]);
    assert_eq!(["absent", "file", "ns ..", "ns/h"].map(kind), ["none"; 4]);
    assert_eq!(table.requests(|| assert_eq!(catalog.list(&[]).unwrap(), ["ns", "t"])), 1.0);
    for taken in ["t", "ns", "ns d"] {
        let error = catalog.create(&names(taken), creation(FormatVersion::V2)).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{taken}");
    }
}

#[test]
fn a_wrong_hint_misleads_nobody_and_the_next_commit_repairs_it() {
    for hint in [None, Some(""), Some("1"), Some("99"), Some("soon")] {
        let (table, metadata) = two_commits();
        let file = metadata.join("version-hint.text");
        hint.map_or_else(|| fs::remove_file(&file), |text| fs::write(&file, text)).unwrap();
        let table = table.reopen();
        table.append("b", &[3]);
        assert_eq!((table.rows(), fs::read_to_string(file).unwrap()), ("2a 3b".into(), "4".into()));
    }
}

#[test]
fn a_moved_table_reads_its_own_files_and_is_read_only() {
    let (table, _) = two_commits();
    let moved = table.root.parent().join("moved");
    fs::rename(table.root.as_str(), moved.as_str()).unwrap();
    let table = table.open(moved).unwrap();
    assert_eq!(table.rows(), "2a");
    assert!(read_only(&table).contains("moved or copied"));
    assert_eq!(table.add(0, &table.file("a", &[5])).unwrap_err().kind(), ErrorKind::ReadOnly);
}

#[test]
fn a_move_that_changed_only_the_recorded_location_still_reads() {
    let table = edited(|table| table["location"] = json!("s3://elsewhere/t")).unwrap();
    let moved = table.root.parent().join("moved");
    fs::rename(table.root.as_str(), moved.as_str()).unwrap();
    assert_eq!(table.open(moved).unwrap().rows(), "2a");
}

#[test]
fn a_catalogs_table_is_read_only_and_its_latest_file_wins_over_a_higher_number() {
    let (table, metadata) = two_commits();
    for (from, to) in [("v1", "00007-dropped"), ("v2", "00000-a"), ("v3", "00001-b")] {
        let [from, to] = [from, to].map(|name| metadata.join(format!("{name}.metadata.json")));
        fs::rename(from, to).unwrap();
    }
    let table = table.reopen();
    assert_eq!(table.rows(), "2a");
    assert!(read_only(&table).contains("--catalog"));
    assert_eq!(table.requests(|| assert!(table.table().reload().unwrap().is_none())), 1.0);
}

#[test]
fn a_table_made_again_in_the_same_place_replaces_the_old_one() {
    let (table, _) = two_commits();
    fs::remove_dir_all(table.root.as_str()).unwrap();
    assert_eq!(table.head.refresh().err().unwrap().kind(), ErrorKind::NotFound);
    PathCatalog::new(table.env.clone(), table.root.clone())
        .create(&[], creation(FormatVersion::V2))
        .unwrap();
    let again = table.reopen();
    again.append("x", &[7]);
    again.append("x", &[8]);
    table.head.refresh().unwrap();
    assert_eq!(table.rows(), "7x 8x");
}

#[test]
fn what_older_writers_leave_out_is_supplied_and_the_table_stays_writable() {
    let edits: [MetadataEdit; 5] = [
        |table| table["statistics"] = Value::Null,
        |table| table["snapshot-log"] = json!([]),
        |table| table["snapshot-log"][1]["timestamp-ms"] = json!(5),
        |table| table["snapshots"][0]["summary"] = Value::Null,
        |table| table["refs"]["gone"] = json!({"snapshot-id": 5, "type": "tag"}),
    ];
    for edit in edits {
        let table = edited(edit).unwrap();
        table.set("a", "b");
        table.append("b", &[3]);
        assert_eq!(table.rows(), "2a 3b");
    }
}

#[test]
fn a_default_value_in_version_2_is_read_but_never_written_back() {
    let field =
        json!({"id": 3, "name": "n", "type": "int", "required": false, "initial-default": 7});
    let table =
        edited(|table| table["schemas"][0]["fields"].as_array_mut().unwrap().push(field)).unwrap();
    assert_eq!((table.rows(), table.table().description().format_version), ("2a7".into(), 2));
    assert!(read_only(&table).contains("breaks the rules"));
}

#[test]
fn a_snapshot_that_names_its_manifests_itself_is_read() {
    let table = IcebergFixture::new(FormatVersion::V2);
    let id = table.append("a", &[1]);
    let file = table.root.join("metadata/v2.metadata.json");
    let mut json: Value = serde_json::from_slice(&table.env.store.get(&file).unwrap()).unwrap();
    json["format-version"] = json!(1);
    json["snapshots"][0]["manifests"] =
        json!([table.table().manifests(id).unwrap()[0].manifest_path]);
    json["snapshots"][0].as_object_mut().unwrap().remove("manifest-list");
    table.env.store.put(&file, json.to_string().into()).unwrap();
    assert_eq!(table.reopen().rows(), "1a");
}

#[test]
fn an_unknown_format_version_or_type_is_refused_by_name() {
    let edits: [(MetadataEdit, &str); 2] = [
        (|table| table["format-version"] = json!(4), "format version 4"),
        (|table| table["schemas"][0]["fields"][1]["type"] = json!("geometry"), "geometry"),
    ];
    for (edit, cause) in edits {
        let error = edited(edit).err().unwrap();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn a_written_version_reads_back_the_same() {
    for version in [FormatVersion::V2, FormatVersion::V3] {
        let table = IcebergFixture::new(version);
        table.set("a", "b");
        table.append("a", &[1]);
        assert_eq!(table.reopen().table().metadata(), table.table().metadata());
    }
}
