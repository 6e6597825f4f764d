//! Spells a row's record key and partition path as the table's key generator does, and finds its bucket.
//!
//! Other writers know a row only by these texts. If ours differed by a character, they would take
//! the row for another, and its key would be in the table twice.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, StringBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use iceberg::spec::PrimitiveType;

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::properties::Properties;
use tarnfs_table::{NULL_LEVEL, RowCheck, WriterZone, escape_level};

use super::columns::StoredColumns;
use super::time_paths::TimePath;
use crate::config::{Config, HIVE_STYLE, URL_ENCODED};

/// Whether the complex key generator leaves the column's name out of a key of one column.
pub const BARE_KEY: &str = "hoodie.write.complex.keygen.new.encoding";
pub const INDEX: &str = "hoodie.index.type";
pub const BUCKETS: &str = "hoodie.bucket.index.num.buckets";
pub const BUCKET_KEY: &str = "hoodie.bucket.index.hash.field";
/// A bucket's group has an id that begins with its number, in this many digits.
pub const BUCKET_DIGITS: usize = 8;
const NULL_PART: &str = "__null__";
const EMPTY_PART: &str = "__empty__";
/// The longest name that a directory can have.
const MAX_LEVEL_BYTES: usize = 255;

#[derive(Debug)]
pub struct KeyGenerator {
    key: Vec<KeyColumn>,
    /// Whether each part of a key follows its column's name.
    names_parts: bool,
    levels: Vec<(KeyColumn, Option<TimePath>)>,
    is_hive_style: bool,
    is_escaped: bool,
    /// How many buckets a partition has, and the columns whose hash chooses among them.
    buckets: Option<(u32, Vec<KeyColumn>)>,
}

#[derive(Clone, Debug)]
struct KeyColumn {
    name: String,
    is_in_milliseconds: bool,
}

impl KeyColumn {
    fn new(name: &str, columns: &StoredColumns) -> Result<Self> {
        use PrimitiveType::*;
        let Some(field) = columns.declared.as_struct().field_by_name(name) else {
            bail!(
                Unsupported,
                "its key or partitioning has {name}, which is not a top-level column"
            );
        };
        match field.field_type.as_primitive_type() {
            // Java gives a small decimal with more places an exponent.
            Some(
                String
                | Int
                | Long
                | Boolean
                | Date
                | Timestamp
                | Timestamptz
                | Decimal { scale: 0..=6, .. },
            ) => {}
            _ => bail!(
                Unsupported,
                "tarnfs cannot spell {name}, a {}, in a Hudi key or path",
                field.field_type
            ),
        }
        Ok(Self { name: name.to_owned(), is_in_milliseconds: columns.is_in_milliseconds(name) })
    }

    /// A timestamp is the number that it is stored as.
    fn values(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        let column = rows
            .column_by_name(&self.name)
            .ok_or_else(|| err!(Internal, "rows lack the column {}", self.name))?;
        if !matches!(column.data_type(), DataType::Timestamp(..)) {
            return Ok(column.clone());
        }
        let divisor = if self.is_in_milliseconds { 1000 } else { 1 };
        Ok(Arc::new(
            cast(column, &DataType::Int64)?
                .as_primitive::<Int64Type>()
                .unary::<_, Int64Type>(|it| it.div_euclid(divisor)),
        ))
    }

    fn texts(&self, rows: &RecordBatch) -> Result<StringArray> {
        Ok(cast(&self.values(rows)?, &DataType::Utf8)?.as_string::<i32>().clone())
    }
}

impl KeyGenerator {
    /// `zone` is that of the table's other writers.
    pub fn new(config: &Config, columns: &StoredColumns, zone: WriterZone) -> Result<Self> {
        const KINDS: [&str; 5] = ["simple", "complex", "nonpartition", "timestamp", "custom"];
        let generator = config.key_generator();
        let Some(kind) = KINDS.into_iter().find(|kind| generator.starts_with(kind)) else {
            bail!(
                Unsupported,
                "tarnfs does not know how the key generator {generator} spells keys"
            );
        };
        let find = |names: Vec<String>| {
            names.iter().map(|name| KeyColumn::new(name, columns)).collect::<Result<Vec<_>>>()
        };
        let level = |(name, is_verbatim): (String, bool)| {
            let time = (!is_verbatim).then(|| TimePath::new(config, zone)).transpose();
            Ok((
                KeyColumn::new(&name, columns)?,
                time.context(format_args!("the partition column {name}"))?,
            ))
        };
        let levels =
            config.partition_fields().into_iter().filter(|_| kind != "nonpartition").map(level);
        let key = find(config.key())?;
        let is_bucketed = config
            .get(INDEX)
            .or(config.get("index.type"))
            .is_some_and(|it| it.eq_ignore_ascii_case("bucket"));
        let buckets = match Properties::new(&config.properties)
            .at_least(1, BUCKETS)?
            .filter(|_| is_bucketed)
        {
            None if is_bucketed => bail!(
                Invalid,
                "the bucket index needs --set {BUCKETS}=N, as the other writers have it"
            ),
            Some(_)
                if key.is_empty()
                    || !config.list(BUCKET_KEY).iter().all(|name| config.key().contains(name)) =>
            {
                bail!(Invalid, "the bucket index hashes columns of the table's key")
            }
            // Since version 6, Hudi hashes the values in the key's order and not in the setting's.
            Some(count) => {
                let listed = config.list(BUCKET_KEY);
                let mut hashed = key.clone();
                hashed.retain(|it| listed.is_empty() || listed.contains(&it.name));
                if config.version < 6 {
                    hashed.sort_by_key(|it| listed.iter().position(|name| *name == it.name));
                }
                Some((count, hashed))
            }
            None => None,
        };
        Ok(Self {
            names_parts: key.len() > 1 || kind == "complex" && config.flag(BARE_KEY) != Some(true),
            levels: levels.collect::<Result<_>>()?,
            is_hive_style: config.flag(HIVE_STYLE) == Some(true),
            is_escaped: config.flag(URL_ENCODED) == Some(true),
            key,
            buckets,
        })
    }

    pub fn key_columns(&self) -> Vec<String> {
        self.key.iter().map(|column| column.name.clone()).collect()
    }

    pub fn partition_columns(&self) -> Vec<String> {
        self.levels.iter().map(|(column, _)| column.name.clone()).collect()
    }

    pub fn has_buckets(&self) -> bool {
        self.buckets.is_some()
    }

    /// `None` for a table with no key.
    pub fn record_keys(&self, rows: &RecordBatch) -> Result<Option<StringArray>> {
        let mut parts =
            self.key.iter().map(|column| column.texts(rows)).collect::<Result<Vec<_>>>()?;
        if !self.names_parts || parts.is_empty() {
            return Ok(parts.pop());
        }
        Ok(Some(joined(rows.num_rows(), parts.len(), ',', |place, row, out| {
            let value = if parts[place].is_null(row) { NULL_PART } else { parts[place].value(row) };
            out.extend([
                self.key[place].name.as_str(),
                ":",
                if value.is_empty() { EMPTY_PART } else { value },
            ]);
        })))
    }

    pub fn partitions(&self, rows: &RecordBatch) -> Result<StringArray> {
        let texts = |(column, time): &(KeyColumn, Option<TimePath>)| match time {
            Some(time) => {
                time.format(&column.values(rows)?).context(format_args!("column {}", column.name))
            }
            None => column.texts(rows),
        };
        let values = self.levels.iter().map(texts).collect::<Result<Vec<_>>>()?;
        Ok(joined(rows.num_rows(), values.len(), '/', |place, row, out| {
            if self.is_hive_style {
                out.extend([&self.levels[place].0.name, "="]);
            }
            match values[place].value(row) {
                text if text.is_empty() || values[place].is_null(row) => out.push_str(NULL_LEVEL),
                text if self.is_escaped => out.push_str(&escape_level(text)),
                text => out.push_str(text),
            }
        }))
    }

    /// Each row's bucket: Java's hash of the list of its hashed values, as text.
    pub fn buckets(&self, rows: &RecordBatch) -> Result<Option<Vec<u32>>> {
        let Some((count, columns)) = &self.buckets else { return Ok(None) };
        let parts = columns.iter().map(|column| column.texts(rows)).collect::<Result<Vec<_>>>()?;
        let mix = |hash: u32, next: u32| hash.wrapping_mul(31).wrapping_add(next);
        let of_text = |text: &str| text.encode_utf16().map(u32::from).fold(0, mix);
        let of_row = |row| {
            parts
                .iter()
                .map(|part| if part.is_null(row) { 0 } else { of_text(part.value(row)) })
                .fold(1, mix)
        };
        Ok(Some(
            (0..rows.num_rows())
                .map(|row| (of_row(row) & i32::MAX.cast_unsigned()) % count)
                .collect(),
        ))
    }

    /// Refuses the rows whose key or partition Hudi could not tell from another's.
    pub fn checks(self: &Arc<Self>) -> [RowCheck; 2] {
        let (of_keys, of_paths) = (self.clone(), self.clone());
        [
            RowCheck {
                columns: self.key_columns(),
                check: Arc::new(move |rows| of_keys.check_keys(rows)),
            },
            RowCheck {
                columns: self.partition_columns(),
                check: Arc::new(move |rows| of_paths.check_paths(rows)),
            },
        ]
    }

    fn check_keys(&self, rows: &RecordBatch) -> Result<()> {
        let text = |column: &KeyColumn| {
            rows.column_by_name(&column.name).and_then(|it| it.as_string_opt::<i32>())
        };
        let parts: Vec<_> = self.key.iter().filter_map(text).collect();
        let is_empty =
            |row| parts.iter().all(|part| part.is_valid(row) && part.value(row).is_empty());
        if !parts.is_empty() && parts.len() == self.key.len() && (0..rows.num_rows()).any(is_empty)
        {
            bail!(Invalid, "the key is empty, which Hudi does not allow");
        }
        let joints: Vec<_> =
            self.key.iter().skip(1).map(|column| format!(",{}:", column.name)).collect();
        // The bucket index splits a key at these signs, and each release does so in its own way.
        let is_ambiguous = |text: &&str| {
            [NULL_PART, EMPTY_PART].contains(text)
                || joints.iter().any(|joint| text.contains(joint))
                || self.has_buckets()
                    && (text.contains(':') || self.names_parts && text.contains(','))
        };
        match parts
            .iter()
            .filter(|_| self.names_parts || self.has_buckets())
            .flat_map(|part| part.iter().flatten())
            .find(is_ambiguous)
        {
            Some(text) => bail!(
                Invalid,
                "Hudi joins a key's parts with `,` and `:`, and could not tell {text:?} from other values"
            ),
            None => Ok(()),
        }
    }

    fn check_paths(&self, rows: &RecordBatch) -> Result<()> {
        for (column, _) in self.levels.iter().filter(|(_, time)| time.is_none()) {
            let is_split =
                |text: &str| self.levels.len() > 1 && !self.is_escaped && text.contains('/');
            let texts = rows.column_by_name(&column.name).and_then(|it| it.as_string_opt::<i32>());
            if let Some(text) = texts
                .into_iter()
                .flatten()
                .flatten()
                .find(|it| ["", NULL_LEVEL].contains(it) || is_split(it))
            {
                bail!(
                    Invalid,
                    "the partition column {} is {text:?}, which its path could not tell from another value",
                    column.name
                );
            }
        }
        // Hadoop refuses a colon in a path, and Hudi takes a name that begins with a dot for its own.
        let is_unfit = |level: &str| {
            level.is_empty()
                || level.starts_with('.')
                || level.len() > MAX_LEVEL_BYTES
                || level.contains(|it: char| it == ':' || it.is_control())
        };
        let mut last = "";
        for path in self.partitions(rows)?.iter().flatten() {
            if std::mem::replace(&mut last, path) != path && path.split('/').any(is_unfit) {
                bail!(Invalid, "{path:?} cannot be the path of a Hudi partition");
            }
        }
        Ok(())
    }
}

/// For each row, its parts with a separator between them.
fn joined(
    rows: usize,
    parts: usize,
    separator: char,
    put: impl Fn(usize, usize, &mut String),
) -> StringArray {
    let (mut all, mut text) =
        (StringBuilder::with_capacity(rows, rows * parts * 16), String::new());
    for row in 0..rows {
        text.clear();
        for place in 0..parts {
            text.extend((place > 0).then_some(separator));
            put(place, row, &mut text);
        }
        all.append_value(&text);
    }
    all.finish()
}
