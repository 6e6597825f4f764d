use iceberg::spec::{
    DataContentType, DataFileFormat, FormatVersion, Literal, PrimitiveType, Struct, Transform,
};

use tarnfs_base::error::ErrorKind;
use tarnfs_table::{Contents, Selection, Table};

use super::fixture::{IcebergFixture, column, first_schema, schema, spec};
use crate::SnapshotUpdate;
use crate::metadata::avro;

fn delete_equal(table: &IcebergFixture, spec_id: i32, part: &str, ids: &[i32], columns: &[i32]) {
    let mut file = table.file(part, ids);
    file.content(DataContentType::EqualityDeletes).equality_ids(Some(columns.to_vec()));
    if spec_id != 0 {
        file.partition(Struct::empty());
    }
    table.add(spec_id, &file).unwrap();
}

fn levels(contents: &Contents) -> Vec<&str> {
    contents.levels.iter().map(|level| level.name.as_str()).collect()
}

#[test]
fn equality_deletes_reach_older_rows_of_their_partition_or_with_no_spec_of_all() {
    let table = IcebergFixture::new(FormatVersion::V2);
    table.append("a", &[1, 2, 3]);
    table.append("b", &[1, 2, 3]);
    delete_equal(&table, 0, "a", &[1], &[1]);
    assert_eq!(table.rows(), "1b 2a 2b 3a 3b");
    table.append("a", &[1]);
    table.set_spec(spec(&[]));
    delete_equal(&table, 1, "", &[2], &[1]);
    delete_equal(&table, 1, "b", &[3], &[1, 2]);
    assert_eq!(table.rows(), "1a 1b 3a");
}

#[test]
fn equality_deletes_outlive_the_widening_and_the_dropping_of_their_columns() {
    let table = IcebergFixture::new(FormatVersion::V2);
    table.append("a", &[1, 2]);
    table.append("b", &[1, 2]);
    table.set_spec(spec(&[]));
    delete_equal(&table, 1, "a", &[1], &[1, 2]);
    table.set_schema(schema([column(1, "id", PrimitiveType::Long)]));
    assert_eq!(table.rows(), "1 2 2");
}

#[test]
fn an_equality_delete_file_that_lacks_its_column_is_an_error() {
    let table = IcebergFixture::new(FormatVersion::V2);
    table.append("a", &[1]);
    let mut columns: Vec<_> =
        first_schema().as_struct().fields().iter().map(|it| (**it).clone()).collect();
    columns.push(column(3, "added", PrimitiveType::Int));
    table.set_schema(schema(columns));
    delete_equal(&table, 0, "a", &[1], &[3]);
    let error = table.current().slices[0].dead_rows(&table.env).unwrap_err();
    assert!(error.to_string().contains("lacks added"), "{error}");
}

#[test]
fn a_slice_outside_an_equality_deletes_key_range_is_untouched() {
    let table = IcebergFixture::new(FormatVersion::V2);
    table.append("a", &[1, 2]);
    table.append("a", &[8, 9]);
    delete_equal(&table, 0, "a", &[9], &[1]);
    let touched: Vec<_> = table.current().slices.iter().map(|slice| slice.dead.is_some()).collect();
    assert_eq!(touched, [false, true]);
}

#[test]
fn an_equality_delete_stays_while_a_rewritten_file_is_older_than_it() {
    let table = IcebergFixture::new(FormatVersion::V2);
    table.append("a", &[1, 2]);
    let mut rewritten = super::fixture::new_file(0, &table.file("a", &[1, 2]));
    rewritten.sequence_number = Some(1);
    delete_equal(&table, 0, "a", &[1], &[1]);
    let removed = vec![table.table().files(None).unwrap().data[0].entry.clone()];
    let change = SnapshotUpdate {
        added: vec![rewritten],
        removed,
        rewrite: true,
        ..SnapshotUpdate::default()
    };
    table.commit(|_| change.clone()).unwrap();
    assert_eq!(table.rows(), "2a");
    table.replace(0, "a", &[2]);
    assert!(table.table().files(None).unwrap().deletes.is_empty());
}

#[test]
fn levels_are_the_fields_that_every_spec_so_far_has_shared() {
    let table = IcebergFixture::new(FormatVersion::V2);
    let first = table.append("a", &[1]);
    let bucket = (1, "id_bucket", Transform::Bucket(4));
    table.set_spec(spec(&[bucket, (2, "part", Transform::Identity)]));
    let mut file = table.file("b", &[2]);
    file.partition(Struct::from_iter([Some(Literal::int(0)), Some(Literal::string("b"))]));
    let second = table.add(1, &file).unwrap();
    assert_eq!(levels(&table.current()), ["part"]);
    assert_eq!(table.current().slices[1].partition, [Some("b".to_owned())]);
    table.set_spec(spec(&[bucket]));
    assert!(table.current().levels.is_empty());
    let third = table.replace(1, "", &[]);
    assert_eq!([first, second, third].map(|id| table.at(id).levels.len()), [1, 1, 0]);
    assert_eq!(table.rows(), "1a");
}

#[test]
fn a_snapshot_keeps_its_schema_and_current_takes_the_newest() {
    let table = IcebergFixture::new(FormatVersion::V3);
    let id = table.append("a", &[1]);
    let added =
        column(3, "added", PrimitiveType::String).with_initial_default(Literal::string("x"));
    let columns =
        [column(1, "id", PrimitiveType::Long), column(2, "region", PrimitiveType::String), added];
    table.set_schema(schema(columns));
    assert_eq!((levels(&table.current()), table.rows()), (vec!["region"], "1ax".to_owned()));
    assert_eq!(
        (levels(&table.at(id)), table.rows_of(&table.at(id))),
        (vec!["part"], "1a".to_owned())
    );
}

#[test]
fn as_of_follows_the_snapshot_log_through_another_engines_rollback() {
    let table = IcebergFixture::new(FormatVersion::V2);
    let (first, second) = (table.append("a", &[1]), table.append("a", &[2]));
    let mut reference = table.table().references()["main"].clone();
    reference.snapshot_id = first;
    table.env.clock.sleep(std::time::Duration::from_secs(1));
    table.update(vec![iceberg::TableUpdate::SetSnapshotRef { ref_name: "main".into(), reference }]);
    let (at, now) = (table.table(), table.env.clock.now_ms());
    let found = [2001, 2000, 1, 0].map(|ago| at.as_of(now - ago).map(|at| at.id.parse().unwrap()));
    assert_eq!(found, [None, Some(first), Some(second), Some(first)]);
    assert_eq!(at.current().unwrap().id, first.to_string());
}

#[test]
fn a_file_that_is_not_the_orc_it_claims_to_be_fails_alone() {
    let table = IcebergFixture::new(FormatVersion::V2);
    let before = table.append("a", &[1]);
    table.add(0, table.file("a", &[2]).file_format(DataFileFormat::Orc)).unwrap();
    let contents = table.table().contents(&Selection::Current).unwrap();
    let error = contents.slices[1].open(table.table().env()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert!(error.to_string().contains("ORC"), "{error}");
    assert_eq!(table.rows_of(&table.at(before)), "1a");
}

#[test]
fn metadata_cannot_lead_out_of_the_warehouse() {
    let table = IcebergFixture::new(FormatVersion::V2);
    for path in
        [format!("{}/../../secret", table.root), "file:///secret".into(), "../secret".into()]
    {
        let error = table.table().resolve(&path).unwrap_err();
        assert!(error.to_string().contains("--allow-path"), "{path}: {error}");
    }
}

#[test]
fn a_damaged_manifest_is_an_error_and_never_fewer_files() {
    let table = IcebergFixture::new(FormatVersion::V2);
    let id = table.append("a", &[1]);
    let location =
        table.table().resolve(&table.table().manifests(id).unwrap()[0].manifest_path).unwrap();
    let whole = table.env.store.get(&location).unwrap();
    let marker = &whole[whole.len() - 16..];
    let header_end = whole.windows(16).position(|bytes| bytes == marker).unwrap() + 16;
    for length in [0, 3, header_end - 1, header_end, header_end + 5, whole.len() - 1] {
        table.env.store.put(&location, whole.slice(..length)).unwrap();
        let error = table.reopen().table().files(None).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Corrupt, "{length}: {error}");
    }
    let mut random = fastrand::Rng::with_seed(1);
    let refused = (0..500).filter(|_| {
        let mut bytes = whole.to_vec();
        bytes[random.usize(..whole.len())] = random.u8(..);
        avro::read(&bytes, None, |_| Ok(())).is_err()
    });
    assert!(refused.count() > 100);
}

#[test]
fn a_small_manifest_cannot_ask_for_any_number_of_values() {
    let read = |items| {
        let schema = avro::record("entry", vec![avro::required(1, "at", avro::list(2, "long"))]);
        let mut writer = avro::AvroFileWriter::new(&schema, &[], [0; 16]).unwrap();
        let list = avro::AvroValue::List(vec![avro::AvroValue::Long(0); items]);
        writer.append(&avro::AvroValue::Record(vec![(1, list)])).unwrap();
        avro::read(&writer.finish().unwrap(), None, |_| Ok(()))
    };
    read(1_000_000).unwrap();
    assert!(read(1 << 20).unwrap_err().to_string().contains("over 1048576 values"));
}

#[test]
fn avro_from_another_library_is_read_under_every_codec() {
    use apache_avro::Codec;
    use apache_avro::types::Value;
    let schema = avro::record("entry", vec![avro::optional(7, "path", "string")]);
    let schema = apache_avro::Schema::parse(&schema).unwrap();
    let (deflate, zstandard) =
        (Codec::Deflate(Default::default()), Codec::Zstandard(Default::default()));
    for codec in [Codec::Null, Codec::Snappy, deflate, zstandard] {
        let mut writer = apache_avro::Writer::with_codec(&schema, Vec::new(), codec);
        let paths: Vec<_> = (0..300).map(|number| format!("{number:0200}")).collect();
        for path in &paths {
            writer.append(Value::Record(vec![("path".into(), Some(path.clone()).into())])).unwrap();
        }
        let mut read = Vec::new();
        let each = |record: avro::AvroValue| {
            read.extend(record.get(7).text().map(str::to_owned));
            Ok(())
        };
        avro::read(&writer.into_inner().unwrap(), None, each).unwrap();
        assert_eq!(read, paths, "{codec:?}");
    }
}
