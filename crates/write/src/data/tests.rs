//! Our column encoder against the parquet crate's reader and writer.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Decimal128Array, Float32Array, Float64Array, Int32Array, Int64Array,
    LargeBinaryArray, RecordBatch, StringArray,
};
use arrow::compute::{cast, concat_batches};
use bytes::Bytes;
use fastrand::Rng;
use iceberg::spec::{Datum, NestedField, PrimitiveType, Schema, Type};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::metadata::ParquetMetaData;

use tarnfs_table::{Writable, WrittenFile, parquet_file};

use super::{DataWriter, FileLayout};
use crate::keys::Keys;
use crate::tests::{WriteFixture, creation};

fn schema(types: &[PrimitiveType]) -> Schema {
    let field = |(id, of): (i32, &PrimitiveType)| {
        Arc::new(NestedField::optional(id, format!("c{id}"), Type::Primitive(of.clone())))
    };
    Schema::builder().with_fields((1..).zip(types).map(field)).build().unwrap()
}

/// Writes one file, a few rows at a time, and reads it back.
fn round_trip(
    schema: Schema,
    columns: Vec<ArrayRef>,
) -> (RecordBatch, Arc<ParquetMetaData>, Arc<WrittenFile>) {
    let batch =
        RecordBatch::try_new(parquet_file::arrow_schema(&schema).unwrap(), columns).unwrap();
    let fixture = WriteFixture::new(creation(schema, &[]));
    let table = fixture.head.last_seen();
    let layout =
        FileLayout::new(&table, &Keys::new(&*table, &table.rules().unwrap().schema).unwrap())
            .unwrap();
    let mut writer = DataWriter::in_order(&layout);
    for start in (0..batch.num_rows()).step_by(997) {
        writer.write(&batch.slice(start, 997.min(batch.num_rows() - start))).unwrap();
    }
    let (mut files, _uncommitted) = writer.finish().unwrap();
    let file = files.remove(0);
    let bytes = table.env().store.get(&file.location).unwrap();
    let reader = ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap();
    let metadata = reader.metadata().clone();
    let read: Vec<_> = reader.build().unwrap().map(Result::unwrap).collect();
    let read = concat_batches(&read[0].schema(), &read).unwrap();
    for (read, written) in read.columns().iter().zip(batch.columns()) {
        assert_eq!(&cast(read, written.data_type()).unwrap(), written);
    }
    (batch, metadata, file)
}

#[test]
fn values_read_back_and_statistics_equal_the_parquet_crates() {
    let decimal = |precision| PrimitiveType::Decimal { precision, scale: 2 };
    let types = {
        use PrimitiveType::*;
        [Int, Long, Float, Double, String, Binary, decimal(9), decimal(18), decimal(30)]
    };
    let random = &mut Rng::with_seed(3);
    // Rows, distinct values, the distance between them, and nulls in a hundred.
    for (rows, distinct, step, nulls) in [
        (1, 1, 1, 0),
        (9, 1, 1, 100),
        (70, 2, 1, 50),
        (3_000, 300, 1, 0),
        (17_001, 1, 1, 1),
        (17_001, 1_500, 9_001, 10),
        (17_001, 900_000, 1, 0),
    ] {
        let value = |_| {
            (random.u8(..100) >= nulls).then(|| (random.i32(0..distinct) - distinct / 2) * step)
        };
        let values: Vec<_> = (0..rows).map(value).collect();
        let each = || values.iter().copied();
        let text = || each().map(|value| value.map(|value| format!("é{value}")));
        let decimals = |precision| {
            let array = Decimal128Array::from_iter(each().map(|value| value.map(i128::from)));
            Arc::new(array.with_precision_and_scale(precision, 2).unwrap())
        };
        let columns: Vec<ArrayRef> = vec![
            Arc::new(Int32Array::from_iter(each())),
            Arc::new(Int64Array::from_iter(each().map(|value| Some(i64::from(value?) << 39)))),
            Arc::new(Float32Array::from_iter(each().map(|value| Some((value? as f32).sqrt())))),
            Arc::new(Float64Array::from_iter(each().map(|value| Some(f64::from(value?) / 3.0)))),
            Arc::new(StringArray::from_iter(text())),
            Arc::new(LargeBinaryArray::from_iter(text())),
            decimals(9),
            decimals(18),
            decimals(30),
        ];
        let (batch, ours, _) = round_trip(schema(&types), columns);
        let mut writer = parquet_file::writer(
            Vec::new(),
            batch.schema(),
            parquet_file::writer_properties().build(),
        )
        .unwrap();
        writer.write(&batch).unwrap();
        let theirs =
            ParquetRecordBatchReaderBuilder::try_new(Bytes::from(writer.into_inner().unwrap()))
                .unwrap();
        for (ours, theirs) in
            ours.row_group(0).columns().iter().zip(theirs.metadata().row_group(0).columns())
        {
            let [ours, theirs] = [ours, theirs].map(|chunk| chunk.statistics().unwrap());
            assert_eq!(ours.null_count_opt(), theirs.null_count_opt());
            assert_eq!(ours.min_bytes_opt(), theirs.min_bytes_opt());
            assert_eq!(ours.max_bytes_opt(), theirs.max_bytes_opt());
        }
    }
}

#[test]
fn a_files_statistics_bound_every_value() {
    let price = PrimitiveType::Decimal { precision: 12, scale: 2 };
    let types =
        [PrimitiveType::Double, price.clone(), PrimitiveType::String, PrimitiveType::String];
    // Long enough that a page holds one value.
    let (low, high) = ("a".repeat(63) + "北京", "z".repeat(1 << 20));
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Float64Array::from(vec![Some(f64::NAN), Some(2.5), None])),
        Arc::new(
            Decimal128Array::from(vec![-129, 70_000, 0]).with_precision_and_scale(12, 2).unwrap(),
        ),
        Arc::new(StringArray::from(vec![low.as_str(), &high, &high])),
        Arc::new(StringArray::from(vec!["北".repeat(2_000); 3])),
    ];
    let (_, _, file) = round_trip(schema(&types), columns);
    let bounds = |id: usize| file.columns[id - 1].bounds.clone();
    let cents = |value: i32| Datum::try_from_bytes(&value.to_be_bytes(), price.clone()).unwrap();
    assert_eq!(bounds(1), Some((Datum::double(2.5), Datum::double(2.5))));
    assert_eq!(bounds(2), Some((cents(-129), cents(70_000))));
    assert_eq!(
        bounds(3),
        Some((Datum::string("a".repeat(63)), Datum::string("z".repeat(63) + "{")))
    );
    assert_eq!(bounds(4), None);
    assert_eq!(
        (file.columns[0].values, file.columns[0].nulls, file.columns[0].nans),
        (Some(3), Some(1), Some(1))
    );
}

#[test]
fn the_widest_decimals_keep_their_signs_and_get_a_dictionary() {
    let most = 10_i128.pow(38) - 1;
    let values = [most, -most, -1, 0].into_iter().cycle().take(100);
    let column = Decimal128Array::from_iter_values(values).with_precision_and_scale(38, 0).unwrap();
    let of = PrimitiveType::Decimal { precision: 38, scale: 0 };
    let datum = |value: i128| Datum::try_from_bytes(&value.to_be_bytes(), of.clone()).unwrap();
    let (_, footer, file) = round_trip(schema(std::slice::from_ref(&of)), vec![Arc::new(column)]);
    assert!(footer.row_group(0).column(0).dictionary_page_offset().is_some());
    assert_eq!(file.columns[0].bounds, Some((datum(-most), datum(most))));
}

#[test]
fn words_that_differ_in_any_one_byte_or_in_length_stay_apart() {
    let words = (0..24).flat_map(|len| {
        (0..=len).map(move |odd| (0..len).map(|at| if at == odd { 'x' } else { '\0' }).collect())
    });
    let words: Vec<String> = words.collect();
    let column = StringArray::from_iter_values(words.iter().cycle().take(words.len() * 10));
    let (_, file, _) = round_trip(schema(&[PrimitiveType::String]), vec![Arc::new(column)]);
    assert!(file.row_group(0).column(0).dictionary_page_offset().is_some());
}
