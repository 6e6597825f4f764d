use std::collections::HashMap;

use iceberg::spec::{TableMetadata, TableMetadataBuilder};

use tarnfs_table::TableDefinition;

use super::alter::plan;
use super::*;

const COLUMNS: &str = "id int, ts timestamp, dt date, price decimal(9,2), ratio float, \
                       at struct<city string, zip int>, tags map<int, list<string>>";

fn definition() -> Definition {
    Definition {
        key: split_list("ID"),
        ordering: Some("TS".to_owned()),
        partition_by: split_list("dt, bucket(16, id)"),
        ..Definition::new(parse_columns(COLUMNS).unwrap())
    }
}

fn table() -> TableMetadata {
    let mut creation = definition().check("t").unwrap();
    creation.location = Some("/t".to_owned());
    TableMetadataBuilder::from_table_creation(creation).unwrap().build().unwrap().metadata
}

fn altered(metadata: TableMetadata, alteration: &Alteration) -> TableMetadata {
    let updates = plan(&TableDefinition::of_iceberg(&metadata), alteration).unwrap().into_iter();
    let builder =
        updates.fold(metadata.into_builder(None), |builder, update| update.apply(builder).unwrap());
    builder.build().unwrap().metadata
}

fn type_of(metadata: &TableMetadata, name: &str) -> Option<String> {
    Some(metadata.current_schema().field_by_name(name)?.field_type.to_string())
}

fn add(name: &str, of: &str) -> Alteration {
    Alteration::AddColumn { name: name.to_owned(), of: of.to_owned() }
}

fn rename(name: &str, to: &str) -> Alteration {
    Alteration::RenameColumn { name: name.to_owned(), to: to.to_owned() }
}

fn remove(name: &str) -> Alteration {
    Alteration::DropColumn { name: name.to_owned() }
}

fn widen(name: &str, to: &str) -> Alteration {
    Alteration::WidenColumn { name: name.to_owned(), to: to.to_owned() }
}

fn set(key: &str, value: &str) -> Alteration {
    Alteration::Set(HashMap::from([(key.to_owned(), value.to_owned())]))
}

#[test]
fn sql_spellings_give_iceberg_types() {
    for (spelling, expected) in [
        ("BIGINT", "long"),
        ("double precision", "double"),
        ("numeric(12, 2)", "decimal(12, 2)"),
        ("varchar(20)", "string"),
        ("timestamp(3) with time zone", "timestamptz"),
        ("timestamp without time zone", "timestamp"),
        ("timestamp(9) with time zone", "timestamptz_ns"),
        ("fixed[16]", "fixed(16)"),
    ] {
        let schema = parse_columns(&format!("a {spelling}")).unwrap();
        assert_eq!(schema.field_by_name("a").unwrap().field_type.to_string(), expected);
    }
}

#[test]
fn nested_types_quoted_names_and_not_null_parse() {
    let schema = parse_columns(
        r#""a, ""b""" array(row(x: int not null)) NOT NULL, `北 京` map<string,date>"#,
    )
    .unwrap();
    let required = |name| schema.field_by_name(name).unwrap().required;
    assert!(required(r#"a, "b""#) && required(r#"a, "b".element.x"#) && required("北 京.key"));
    assert!(!required(r#"a, "b".element"#) && !required("北 京"));
}

#[test]
fn a_bad_column_list_says_what_is_wrong() {
    let deep = format!("a {}int", "list<".repeat(100_000));
    for (text, message) in [
        ("", "expected a column's name"),
        ("a", "column \"a\": expected a type"),
        ("a int b int", "expected a comma or the end at \"b int\""),
        ("a money", "\"money\" is not a type"),
        ("a decimal", "decimal(12,2)"),
        ("a decimal(39,0)", "1 to 38 digits"),
        ("a decimal(2,3)", "1 to 38 digits"),
        ("a int, A int", "already a column named \"A\""),
        ("a struct<x int, x int>", "already a column named \"x\""),
        ("_op string", "reserved"),
        ("\"a int", "unclosed"),
        (&deep, "nest more than"),
    ] {
        let error = parse_columns(text).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_definition_takes_the_schemas_own_spelling_and_the_promised_defaults() {
    let table = table();
    assert!(table.current_schema().field_by_name("id").unwrap().required);
    let levels: Vec<_> =
        table.default_partition_spec().fields().iter().map(|field| &field.name).collect();
    assert_eq!(levels, ["dt", "id_bucket"]);
    assert_eq!(table.properties()["tarnfs.ordering"], "ts");
    assert_eq!(table.properties()["history.expire.max-snapshot-age-ms"], "2678400000");
}

#[test]
fn a_definition_that_cannot_work_is_refused() {
    let key = |text| Definition { key: split_list(text), ..definition() };
    let partition = |text| Definition { partition_by: split_list(text), ..definition() };
    let nanoseconds = Definition::new(parse_columns("a timestamp_ns").unwrap());
    for (definition, message) in [
        (key("ratio"), "float or double"),
        (key("nope"), "there is no column \"nope\""),
        (key("id,id"), "twice"),
        (key("at.zip"), "nested"),
        (key(""), "has no key"),
        (partition("hour(dt)"), "does not apply to a column of type date"),
        (partition("bucket(0,id)"), "from 1 to"),
        (partition("week(ts)"), "use a column, year(c)"),
        (partition("day(ts),month(ts)"), "redundant"),
        (Definition { sort_by: split_list("tags desc"), ..definition() }, "nested"),
        (Definition { format_version: Some(2), ..nanoseconds }, "--format-version 3"),
    ] {
        let error = definition.check("t").err().unwrap().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_sort_term_takes_a_direction_and_a_place_for_nulls() {
    let sort_by = split_list("price DESC, day(ts) nulls last, id desc nulls first");
    let order = Definition { sort_by, ..definition() }.check("t").unwrap().sort_order.unwrap();
    let spell = |field: &iceberg::spec::SortField| {
        format!("{} {} {}", field.transform, field.direction, field.null_order)
    };
    let spelled: Vec<_> = order.fields.iter().map(spell).collect();
    assert_eq!(
        spelled,
        ["identity descending last", "day ascending last", "identity descending first"]
    );
}

#[test]
fn renaming_the_ordering_column_moves_the_property() {
    assert_eq!(altered(table(), &rename("ts", "seen")).properties()["tarnfs.ordering"], "seen");
}

#[test]
fn nested_columns_can_be_added_renamed_widened_and_dropped() {
    let steps = [
        add("at.country", "string"),
        rename("at.zip", "code"),
        widen("at.code", "bigint"),
        remove("at.city"),
    ];
    let table = steps.iter().fold(table(), altered);
    let types = ["at.country", "at.code", "at.city"].map(|name| type_of(&table, name));
    assert_eq!(types, [Some("string".to_owned()), Some("long".to_owned()), None]);
}

#[test]
fn a_column_added_under_a_dropped_name_gets_a_new_id() {
    let id = |table: &TableMetadata| table.current_schema().field_id_by_name("ratio").unwrap();
    let again = [remove("ratio"), add("ratio", "float")].iter().fold(table(), altered);
    assert!(id(&again) > table().last_column_id());
}

#[test]
fn an_unsafe_alteration_is_refused() {
    for (alteration, message) in [
        (widen("price", "decimal(8,2)"), "cannot change"),
        (widen("price", "decimal(12,3)"), "cannot change"),
        (widen("id", "string"), "cannot change"),
        (widen("price", "decimal(12,2) not null"), "may hold nulls"),
        (widen("tags.key", "bigint"), "a map's key"),
        (remove("id"), "part of the key"),
        (remove("ts"), "ordering column"),
        (remove("dt"), "partitioned by it"),
        (remove("tags.value"), "cannot do without"),
        (add("Price", "int"), "already a column"),
        (add("x", "int not null"), "no value for it"),
        (add("x", "timestamp_ns"), "format-version=3"),
        (rename("price", "ratio"), "already a column"),
        (set("tarnfs.grace", "soon"), "not a time like 1h"),
        (set("tarnfs.max-snapshots", "0"), "from 1 up"),
        (set("tarnfs.time-zone", "Mars"), "not a zone"),
        (set("tarnfs.maintenace", "true"), "not a property of tarnfs"),
        (set("tarnfs.ordering", "nope"), "there is no column"),
        (set("format-version", "1"), "not 2 or 3"),
    ] {
        let error = plan(&tarnfs_table::TableDefinition::of_iceberg(&table()), &alteration)
            .unwrap_err()
            .to_string();
        assert!(error.contains(message), "{error}");
    }
}
