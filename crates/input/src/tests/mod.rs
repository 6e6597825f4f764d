//! Files in, rows or refusals out.
//!
//! A case's outcome is one string: rows as `a|b; c|d`, with `~` for null, `_` for absent and `-`
//! before a delete, or `!` and the message. An expected refusal need only be part of the message.

mod changes;
mod dumps;
mod infer;
mod parquet;
mod text;
mod values;
mod xlsx;

use arrow::array::Array;
use arrow::util::display::array_value_to_string;
use iceberg::spec::{NestedField, Schema};
use serde_json::json;

use super::*;

/// A table to read files for.
#[derive(Clone)]
struct TestTable {
    target: TargetTable,
    mode: DropMode,
    levels: Vec<(String, Option<String>)>,
}

/// Columns are `name type`, between semicolons. A name may end in `*` for the key, `^` for the
/// ordering column or `!` for required. `list`, `map` and `struct` are one fixed type each.
fn table(columns: &str) -> TestTable {
    let (mut fields, mut key, mut ordering) = (Vec::new(), Vec::new(), None);
    for (id, column) in (1..).zip(columns.split("; ")) {
        let (name, of) = column.rsplit_once(' ').unwrap();
        let of = match of {
            "list" => json!({"type": "list", "element-id": 101, "element": "int",
                "element-required": false}),
            "map" => json!({"type": "map", "key-id": 102, "key": "int", "value-id": 103,
                "value": "date", "value-required": false}),
            "struct" => json!({"type": "struct", "fields": [
                {"id": 104, "name": "a", "type": "int", "required": true},
                {"id": 105, "name": "b", "type": "decimal(5,2)", "required": false}]}),
            primitive => json!(primitive),
        };
        key.extend(name.ends_with('*').then_some(id));
        ordering = ordering.or(name.ends_with('^').then_some(id));
        let (bare, of) =
            (name.trim_end_matches(['*', '^', '!']), serde_json::from_value(of).unwrap());
        fields.push(NestedField::new(id, bare, of, name.ends_with(['*', '!'])).into());
    }
    let target = TargetTable {
        key_scope: Vec::new(),
        schema: Schema::builder().with_fields(fields).build().unwrap().into(),
        key,
        ordering,
        transform_levels: vec!["ts_day".into()],
        properties: BTreeMap::new(),
        zone: Tz::UTC,
        checks: Vec::new(),
        feed: Default::default(),
    };
    TestTable { target, mode: DropMode::Upsert, levels: Vec::new() }
}

impl TestTable {
    fn set(mut self, name: &str, value: &str) -> Self {
        self.target.properties.insert(format!("tarnfs.{name}"), value.into());
        self
    }

    fn zone(mut self, zone: Tz) -> Self {
        self.target.zone = zone;
        self
    }

    fn mode(self, mode: DropMode) -> Self {
        Self { mode, ..self }
    }

    fn level(mut self, name: &str, value: Option<&str>) -> Self {
        self.levels.push((name.into(), value.map(Into::into)));
        self
    }

    fn with_file<T>(
        &self,
        name: &str,
        bytes: &[u8],
        job: impl FnOnce(&Arc<Env>, &Input) -> T,
    ) -> T {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("spooled");
        std::fs::write(&path, bytes).unwrap();
        let input = Input { levels: self.levels.clone(), ..Input::new(path, name.into()) };
        job(&Env::for_test(directory.path()), &input)
    }

    fn rows(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<InputRows>> {
        self.with_file(name, bytes.as_ref(), |env, input| {
            read(env, input, &self.target, self.mode)?.collect()
        })
    }

    fn outcome(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        match self.rows(name, bytes) {
            Ok(all) => all.iter().flat_map(printed).collect::<Vec<_>>().join("; "),
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Limit), "{error:?}");
                format!("!{error}")
            }
        }
    }

    #[track_caller]
    fn expect(&self, name: &str, bytes: impl AsRef<[u8]>, expected: &str) {
        self.expect_all(name, &[(bytes, expected)]);
    }

    #[track_caller]
    fn expect_all(&self, name: &str, cases: &[(impl AsRef<[u8]>, &str)]) {
        let wrong = cases.iter().filter_map(|(bytes, expected)| {
            let file = block::shown(&String::from_utf8_lossy(bytes.as_ref()));
            difference(&file, &self.outcome(name, bytes), expected)
        });
        assert_none(wrong);
    }
}

fn difference(case: &str, found: &str, expected: &str) -> Option<String> {
    let agrees = match expected.strip_prefix('!') {
        Some(part) => found.starts_with('!') && found.contains(part),
        None => found == expected,
    };
    (!agrees).then(|| format!("{case}\n  expected {expected}\n     found {found}"))
}

#[track_caller]
fn assert_none(differences: impl Iterator<Item = String>) {
    let differences: Vec<_> = differences.collect();
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
}

fn printed(rows: &InputRows) -> impl Iterator<Item = String> {
    (0..rows.batch.num_rows()).map(|row| {
        let values =
            rows.batch.columns().iter().zip(&rows.present).map(|(array, present)| {
                match (present.has(row), array.is_null(row)) {
                    (false, true) => "_".into(),
                    (true, true) => "~".into(),
                    _ => array_value_to_string(array, row).unwrap(),
                }
            });
        let is_delete = rows.deletes.as_ref().is_some_and(|deletes| deletes.value(row));
        format!("{}{}", if is_delete { "-" } else { "" }, values.collect::<Vec<_>>().join("|"))
    })
}
