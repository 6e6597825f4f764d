//! What an outbox writes under a dialect, an inbox with the same settings reads back exactly.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{cast, concat_batches};
use fastrand::Rng;

use tarnfs_base::env::Env;
use tarnfs_base::error::ErrorKind;
use tarnfs_input::{DropMode, Input, TargetTable};
use tarnfs_table::parquet_file;

use super::OutboxSettings;
use crate::define::parse_columns;

const COLUMNS: &str = "id int, a string, n decimal(9,3), d date, t timestamptz, b binary, z string";
/// Each has settings between spaces. One that begins with `+` can hold every text.
const DIALECTS: [&str; 18] = [
    "+format=csv",
    "+dialect=pg-text",
    "+dialect=mysql-tab header=false columns=id,a,n,d,t,b,z",
    "dialect=mysql-batch",
    "dialect=tsv",
    r"+dialect=pg-text delimiter=| line-end=crlf trailer=T|{rows}",
    r"+dialect=mysql-tab quote=' delimiter=,",
    r"+delimiter=|@| quote=' null=NULL skip-lines=2",
    r"delimiter=|@| quote=none null=\N",
    r"+delimiter=\x01 quote=none escape=\ null=\N trailer={rows:06}END",
    r"+delimiter=| escape=\ line-end=crlf rename=A:z,Z:a",
    r"encoding=gbk delimiter=\x01 date-format=%d/%m/%Y timestamp-format=%Y%m%d%H%M%S",
    "encoding=windows-1252 null=- timestamp-format=%d.%m.%Y_%H:%M:%S%.f%z",
    "format=fixed widths=3,9,10,10,27,6,9 encoding=gbk trailer=T{rows}",
    r"format=fixed widths=3,9,10,8,27,6,9 null=\N date-format=%Y%m%d line-end=crlf",
    "+delimiter=; decimal-mark=comma",
    "+delimiter=; decimal-mark=point",
    "+format=jsonl rename=key:id",
];
const PIECES: [&str; 22] = [
    "a", "N", "NULL", "\\N", "7", " ", ",", "|", "@", "|@", "\"", "'", "\\", "\n", "\r", "\t",
    "\x01", "\0", "-", "é", "张", "\u{feff}",
];

fn random_rows(random: &mut Rng, schema: arrow::datatypes::SchemaRef) -> RecordBatch {
    let rows = random.usize(1..4);
    let mut numbers = |most: i64| -> Int64Array {
        (0..rows).map(|_| (random.u8(..5) > 0).then(|| random.i64(-most..most))).collect()
    };
    let (cents, days, seconds) = (numbers(99_999), numbers(20_000), numbers(1_000_000_000));
    let mut texts = || -> StringArray {
        let mut text = || {
            let pieces: Vec<_> =
                (0..random.usize(..3)).map(|_| PIECES[random.usize(..PIECES.len())]).collect();
            (random.u8(..5) > 0).then(|| pieces.concat())
        };
        (0..rows).map(|_| text()).collect()
    };
    let columns: [ArrayRef; 7] = [
        Arc::new(Int32Array::from_iter_values(0..rows as i32)),
        Arc::new(texts()),
        Arc::new(
            cents
                .iter()
                .map(|it| it.map(i128::from))
                .collect::<Decimal128Array>()
                .with_precision_and_scale(9, 3)
                .unwrap(),
        ),
        Arc::new(days.iter().map(|it| it.map(|it| it as i32)).collect::<Date32Array>()),
        Arc::new(seconds.iter().map(|it| it.map(|it| it * 1_000_000)).collect::<Int64Array>()),
        Arc::new(
            days.iter().map(|it| it.map(|it| (it as i16).to_le_bytes())).collect::<BinaryArray>(),
        ),
        Arc::new(texts()),
    ];
    let columns =
        columns.iter().zip(schema.fields()).map(|(it, field)| cast(it, field.data_type()).unwrap());
    RecordBatch::try_new(schema.clone(), columns.collect()).unwrap()
}

#[test]
fn each_dialect_reads_back_what_it_wrote_or_refuses_to_write_it() {
    let directory = tempfile::tempdir().unwrap();
    let (env, schema) =
        (Env::for_test(directory.path()), Arc::new(parse_columns(COLUMNS).unwrap()));
    let (arrow, path) =
        (parquet_file::arrow_schema(&schema).unwrap(), directory.path().join("file"));
    for dialect in DIALECTS {
        let mut properties = BTreeMap::from([
            ("tarnfs.outbox.o.content".to_owned(), "full".to_owned()),
            ("tarnfs.time-zone".to_owned(), "America/New_York".to_owned()),
        ]);
        for (key, value) in
            dialect.trim_start_matches('+').split(' ').filter_map(|it| it.split_once('='))
        {
            properties.extend(
                ["outbox.o", "inbox"].map(|it| (format!("tarnfs.{it}.{key}"), value.to_owned())),
            );
        }
        let settings = OutboxSettings::read(&properties, "o", &schema).unwrap();
        let target = TargetTable {
            schema: schema.clone(),
            key: Vec::new(),
            key_scope: Vec::new(),
            ordering: None,
            transform_levels: Vec::new(),
            properties,
            zone: "America/New_York".parse().unwrap(),
            checks: Vec::new(),
            feed: Default::default(),
        };
        let mut written = 0;
        for seed in 0..300 {
            let (rows, mut bytes) =
                (random_rows(&mut Rng::with_seed(seed), arrow.clone()), Vec::new());
            if let Err(error) =
                settings.write(&env, Box::new([Ok(rows.clone())].into_iter()), &mut bytes)
            {
                assert!(
                    error.kind() == ErrorKind::Invalid && !dialect.starts_with('+'),
                    "{dialect}: {error}"
                );
                continue;
            }
            let case = format!("{dialect}, seed {seed}: {:?}", String::from_utf8_lossy(&bytes));
            std::fs::write(&path, bytes).unwrap();
            let input = Input::new(path.clone(), settings.file_name(1));
            let read = tarnfs_input::read(&env, &input, &target, DropMode::Upsert).expect(&case);
            let read: Vec<_> = read.map(|rows| rows.expect(&case).batch).collect();
            assert_eq!(concat_batches(&arrow, &read).unwrap().columns(), rows.columns(), "{case}");
            written += 1;
        }
        assert!(written >= 15, "{dialect} held only {written} of the cases");
    }
}
