use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use apache_avro::types::Value;
use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use arrow::util::display::array_value_to_string;
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use tarnfs_base::env::Env;
use tarnfs_base::error::ErrorKind;
use tarnfs_base::store::{FileStamp, Location};

use super::rules::FilledValues;
use super::{Merge, MergeRules};
use crate::config::Config;
use crate::read::logs::Log;
use crate::schema::HudiColumns;
use crate::wire::tests::block;

/// A group whose one log has these records, keyed by `id` and ordered by `ts`.
fn merge(
    directory: &Path,
    more_fields: &str,
    records: Vec<Vec<(&str, Value)>>,
    fill: FilledValues,
) -> Merge {
    let keys = r#"{"name":"id","type":"long"},{"name":"ts","type":"long"}"#;
    let json = format!(r#"{{"type":"record","name":"r","fields":[{keys},{more_fields}]}}"#);
    let schema = apache_avro::Schema::parse_str(&json).unwrap();
    let mut content = [3, records.len() as u32].map(u32::to_be_bytes).concat();
    for record in records {
        let record =
            Value::Record(record.into_iter().map(|(name, value)| (name.into(), value)).collect());
        let bytes = apache_avro::to_avro_datum(&schema, record).unwrap();
        content.extend((bytes.len() as u32).to_be_bytes().into_iter().chain(bytes));
    }
    let file = block(3, &["1", "", &json], &content);
    std::fs::write(directory.join("log"), &file).unwrap();
    let location = Location::from_path(&directory.join("log")).unwrap();
    let (virtual_key, ordering) = (Some(vec!["id".into()]), vec!["ts".into()]);
    Merge {
        env: Env::for_test(directory),
        rules: Arc::new(MergeRules {
            virtual_key,
            ordering,
            orders_logs: true,
            fill,
            ..MergeRules::default()
        }),
        columns: Arc::new(HudiColumns::new(Some(&json), None, &Config::default()).unwrap()),
        constants: Vec::new(),
        base: None,
        logs: vec![Log {
            location,
            stamp: FileStamp { size: file.len() as u64, ..FileStamp::default() },
            commits: vec!["1".into()],
            all_committed: true,
        }],
        mappings: BTreeMap::new(),
        modified_ms: 0,
    }
}

fn winners(merge: &Merge, budget: usize) -> Bytes {
    let mut file = Vec::new();
    merge
        .write_winners(&merge.plan_within(budget).unwrap(), &merge.columns.schema, &mut file)
        .unwrap();
    file.into()
}

fn only_batch(file: Bytes) -> RecordBatch {
    ParquetRecordBatchReader::try_new(file, 1 << 20).unwrap().next().unwrap().unwrap()
}

#[test]
fn a_small_budget_takes_more_passes_to_the_same_bytes() {
    let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(7));
    let (mut records, mut model) = (Vec::new(), BTreeMap::<i64, (i64, Option<i64>)>::new());
    for number in 0..5000 {
        let (id, ts, value) =
            (random.i64(0..2000), random.i64(0..5), random.bool().then_some(number));
        let held = model.entry(id).or_insert((ts, value));
        *held = if ts >= held.0 { (ts, value.or(held.1)) } else { (held.0, held.1.or(value)) };
        records.push(vec![("id", id.into()), ("ts", ts.into()), ("v", value.into())]);
    }
    let merge = merge(
        directory.path(),
        r#"{"name":"v","type":["null","long"]}"#,
        records,
        FilledValues::Nulls,
    );
    let file = winners(&merge, usize::MAX);
    assert_eq!(winners(&merge, 200_000), file);
    let batch = only_batch(file);
    let column = |index| batch.column(index).as_primitive::<Int64Type>();
    let values = column(1).values().iter().copied().zip(column(2));
    assert_eq!(column(0).values().iter().copied().zip(values).collect::<BTreeMap<_, _>>(), model);
    assert_eq!(batch.num_rows(), model.len());
    assert_eq!(merge.plan_within(0).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn each_avro_type_keeps_its_value() {
    let logical = |of, name| format!(r#"{{"type":"{of}","logicalType":"{name}"}}"#);
    let decimal = r#"{"type":"bytes","logicalType":"decimal","precision":5,"scale":2}"#;
    let map = r#"{"type":"map","values":{"type":"array","items":"boolean"}}"#;
    let flags = Value::Map([("k".into(), Value::Array(vec![true.into()]))].into());
    for (of, value, text) in [
        (&*logical("int", "date"), Value::Date(-1), "1969-12-31"),
        (&logical("int", "time-millis"), Value::TimeMillis(1500), "00:00:01.500"),
        (
            &logical("long", "timestamp-millis"),
            Value::TimestampMillis(-1),
            "1969-12-31T23:59:59.999Z",
        ),
        (
            &logical("long", "local-timestamp-micros"),
            Value::LocalTimestampMicros(1),
            "1970-01-01T00:00:00.000001",
        ),
        (decimal, Value::Decimal([0xfb, 0x2e].into()), "-12.34"),
        (r#""float""#, Value::Float(0.1), "0.1"),
        (r#"{"type":"fixed","name":"f","size":2}"#, Value::Fixed(2, vec![1, 255]), "01ff"),
        (r#"{"type":"enum","name":"e","symbols":["A","B"]}"#, Value::Enum(1, "B".into()), "B"),
        (map, flags, "{k: [true]}"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let record = vec![("id", 0_i64.into()), ("ts", 0_i64.into()), ("v", value)];
        let field = format!(r#"{{"name":"v","type":{of}}}"#);
        let merge = merge(directory.path(), &field, vec![record], FilledValues::Nothing);
        let batch = only_batch(winners(&merge, usize::MAX));
        assert_eq!(array_value_to_string(batch.column(2), 0).unwrap(), text);
    }
}
