//! Views under a schema other than the one their base was written with.

use arrow::array::{Int32Array, StringArray, StructArray};
use arrow::datatypes::DataType;
use iceberg::spec::{ListType, Literal, StructType};

use super::*;

fn numbers(first: i32) -> ArrayRef {
    Arc::new(Int32Array::from_iter_values(first..first + 100))
}

fn two_numbers(fixture: &ViewFixture) -> SliceFile {
    let schema =
        schema_of([optional(1, "a", PrimitiveType::Int), optional(2, "b", PrimitiveType::Int)]);
    let properties = parquet_file::writer_properties().set_max_row_group_row_count(Some(40));
    fixture.store(&encode(&schema, vec![numbers(0), numbers(500)], properties))
}

#[test]
fn renamed_reordered_and_added_columns_stay_lazy() {
    let fixture = ViewFixture::new();
    let tags = ListType::new(Arc::new(optional(5, "element", PrimitiveType::String)));
    let schema = schema_of([
        optional(2, "a", PrimitiveType::Int),
        optional(3, "b", PrimitiveType::Int),
        NestedField::optional(4, "tags", Type::List(tags)),
        optional(6, "defaulted", PrimitiveType::Long).with_initial_default(Literal::long(9)),
        optional(1, "c", PrimitiveType::Int),
    ]);
    let view = fixture.view(ViewKind::Lazy, &schema, slice(&two_numbers(&fixture), [50]));
    assert!(is_lazy(&view));
    check(&view, "");
}

#[test]
fn a_widened_column_is_rewritten_and_its_untouched_neighbours_copied() {
    let fixture = ViewFixture::new();
    let schema =
        schema_of([optional(1, "a", PrimitiveType::Int), optional(2, "b", PrimitiveType::Long)]);
    let view = fixture.view(ViewKind::Lazy, &schema, slice(&two_numbers(&fixture), [50]));
    assert_eq!(view.known_size().unwrap(), None);
    let bytes = check(&view, "");
    let stored = view.slice.as_ref().unwrap().open(&fixture.env).unwrap().chunk(0, 0).unwrap();
    assert!(bytes[4..].starts_with(&stored));
}

#[test]
fn a_partition_value_of_any_type_is_a_small_constant_chunk() {
    use PrimitiveType::*;
    let fixture = ViewFixture::new();
    let decimal = |precision| (Decimal { precision, scale: 2 }, Literal::decimal(-12345));
    let values = [
        (Boolean, Literal::bool(true)),
        (Boolean, Literal::bool(false)),
        (Int, Literal::int(-3)),
        (Long, Literal::int(-3)),
        (Float, Literal::float(1.5_f32)),
        (Double, Literal::double(f64::NAN)),
        decimal(9),
        decimal(18),
        decimal(30),
        (Date, Literal::date(20_000)),
        (Timestamptz, Literal::timestamptz(1 << 50)),
        (String, Literal::string("北京")),
        (String, Literal::string("")),
        (Binary, Literal::binary([0, 255])),
        (Fixed(2), Literal::fixed([7, 8])),
        (Uuid, Literal::uuid(uuid::Uuid::from_u128(77))),
    ];
    let base = two_numbers(&fixture);
    for (of, value) in values {
        for (value, required) in [(Some(value.clone()), true), (Some(value), false), (None, false)]
        {
            let case = format!("{of} {value:?}");
            let column = NestedField::new(9, "p", Type::Primitive(of.clone()), required);
            let schema = schema_of([column, optional(1, "a", Int)]);
            let slice = Slice { constants: vec![(9, value)], ..slice(&base, [3, 99]) };
            let view = fixture.view(ViewKind::Lazy, &schema, slice);
            assert!(is_lazy(&view), "{case}");
            for view in [view.clone(), view.in_form(ViewForm::Hive)] {
                assert!(footer(&check(&view, &case)).row_group(0).column(0).compressed_size() < 80);
            }
        }
    }
}

#[test]
fn a_dropped_nested_field_leaves_no_bytes_and_an_added_one_is_null() {
    let fixture = ViewFixture::new();
    let with = |fields: &[&NestedField]| {
        let fields = StructType::new(fields.iter().map(|&field| Arc::new(field.clone())).collect());
        schema_of([NestedField::optional(1, "s", Type::Struct(fields))])
    };
    let (secret, kept) =
        (optional(2, "secret", PrimitiveType::String), optional(3, "n", PrimitiveType::Int));
    let written = with(&[&secret, &kept]);
    let arrow = parquet_file::arrow_schema(&written).unwrap();
    let DataType::Struct(fields) = arrow.field(0).data_type() else { panic!() };
    let columns = vec![Arc::new(StringArray::from(vec!["hush-hush"; 100])), numbers(0)];
    let nulls = (0..100).map(|row| row % 7 > 0).collect();
    let column = Arc::new(StructArray::new(fields.clone(), columns, Some(nulls)));
    let base = fixture.store(&encode(&written, vec![column], parquet_file::writer_properties()));

    let added = optional(4, "secret", PrimitiveType::String);
    for (schema, stays_lazy) in [(with(&[&kept]), true), (with(&[&added, &kept]), false)] {
        let view = fixture.view(ViewKind::Lazy, &schema, slice(&base, []));
        assert_eq!(is_lazy(&view), stays_lazy);
        assert!(memchr::memmem::find(&check(&view, ""), b"hush").is_none());
    }
}

#[test]
fn a_column_that_became_optional_or_changed_meaning_is_converted() {
    let fixture = ViewFixture::new();
    let written = schema_of([
        NestedField::required(1, "a", Type::Primitive(PrimitiveType::Int)),
        optional(2, "b", PrimitiveType::Int),
    ]);
    let base = fixture.store(&encode(
        &written,
        vec![numbers(0), numbers(5)],
        parquet_file::writer_properties(),
    ));
    let decimal = PrimitiveType::Decimal { precision: 9, scale: 2 };
    for (column, stays_lazy) in
        [(optional(1, "a", PrimitiveType::Int), true), (optional(2, "b", decimal), false)]
    {
        let view = fixture.view(ViewKind::Lazy, &schema_of([column]), slice(&base, []));
        assert_eq!(is_lazy(&view), stays_lazy);
        check(&view, "");
    }
}

#[test]
fn a_required_column_gains_levels_in_pages_of_any_kind_and_size() {
    use parquet::file::properties::WriterVersion::{PARQUET_1_0, PARQUET_2_0};
    let fixture = ViewFixture::new();
    let written = schema_of([NestedField::required(1, "a", Type::Primitive(PrimitiveType::Int))]);
    let shown = schema_of([optional(1, "a", PrimitiveType::Int)]);
    for (version, has_dictionary, page_rows) in [
        (PARQUET_1_0, true, 1),
        (PARQUET_1_0, false, 1),
        (PARQUET_2_0, true, 7),
        (PARQUET_2_0, false, 100),
    ] {
        let properties = parquet_file::writer_properties()
            .set_writer_version(version)
            .set_dictionary_enabled(has_dictionary)
            .set_write_batch_size(1)
            .set_data_page_row_count_limit(page_rows);
        let base = fixture.store(&encode(&written, vec![numbers(0)], properties));
        for dead in [vec![], vec![0, 50], (1..100).collect()] {
            let view = fixture.view(ViewKind::Lazy, &shown, slice(&base, dead));
            for view in [view.clone(), view.in_form(ViewForm::Hive)] {
                assert!(is_lazy(&view));
                check(&view, &format!("{version:?} {has_dictionary} {page_rows}"));
            }
        }
    }
}

#[test]
fn a_required_column_that_the_file_lacks_is_an_error() {
    let fixture = ViewFixture::new();
    let schema =
        schema_of([NestedField::required(7, "needed", Type::Primitive(PrimitiveType::Int))]);
    let error = fixture
        .view(ViewKind::Lazy, &schema, slice(&two_numbers(&fixture), []))
        .size()
        .unwrap_err();
    assert!(error.to_string().contains("needed"), "{error}");
}

#[test]
fn an_empty_view_has_the_schema_and_no_rows() {
    let schema = schema_of([optional(1, "id", PrimitiveType::Uuid)]);
    let footer = footer(&read(&View::empty(ViewFixture::new().env, schema.clone())));
    let expected =
        parquet_file::parquet_schema(&parquet_file::arrow_schema(&schema).unwrap()).unwrap();
    assert_eq!((footer.file_metadata().schema_descr(), footer.num_row_groups()), (&expected, 0));
}
