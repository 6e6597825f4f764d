//! Remembered deletes, which keep a late, older row from bringing a deleted key back.
//!
//! They are Parquet files under `_tarnfs/deletes/`: the key, the delete's ordering value, and
//! when it was committed. Each snapshot's summary lists its set, so a rollback restores it, and a
//! table property repeats the newest for when only other engines' snapshots remain. A new file
//! absorbs those of about its own size, less what has expired, so the set stays short.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, RecordBatch};
use arrow::compute::kernels::cmp::gt_eq;
use arrow::compute::{SortOptions, filter_record_batch};
use iceberg::TableUpdate;
use iceberg::spec::{NestedField, PrimitiveType, Snapshot, Type};
use parquet::arrow::ArrowWriter;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::index::{Index, Indexed, IndexedFile, Match};
use super::keys::{self, Keys};
use super::{Uncommitted, number_property};
use crate::error::{Context, Result};
use crate::store::{Location, Upload};
use crate::stored;
use crate::table::iceberg::IcebergTable;

/// The name of both the summary's entry and the table property.
pub const PROPERTY: &str = "tarnfs.remembered-deletes";
/// With Iceberg's default of five days.
const RETENTION_MS: (&str, u64) = ("history.expire.max-snapshot-age-ms", 5 * 24 * 3_600_000);
/// Above every table's field ids, and below those that Iceberg reserves.
const TIME_FIELD: i32 = i32::MAX - 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Set {
    /// The field ids of the key and the ordering column. Under others, the files mean nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    columns: Vec<i32>,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    files: Vec<File>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct File {
    id: Uuid,
    rows: u64,
    bytes: u64,
    newest_ms: i64,
}

/// The set that a commit consults and adds to.
pub struct Remembered<'a> {
    table: &'a IcebergTable,
    set: Set,
    /// Where a drop's rows have the key and the ordering column.
    places: Vec<usize>,
    index: Index,
    now_ms: i64,
    oldest_ms: i64,
    new: Option<(File, ArrowWriter<Upload>)>,
    uncommitted: Uncommitted,
}

impl Set {
    /// The set of a snapshot, or for `None` of the current one.
    pub fn at(table: &IcebergTable, snapshot_id: Option<i64>) -> Result<Self> {
        let metadata = table.metadata();
        let Some(newest) = metadata.properties().get(PROPERTY) else { return Ok(Self::default()) };
        let mut next = snapshot_id.or(metadata.current_snapshot_id());
        // Bounded, since damaged metadata could have a cycle.
        for _ in metadata.snapshots() {
            let Some(snapshot) = next.and_then(|id| metadata.snapshot_by_id(id)) else { break };
            if let Some(text) = recorded(snapshot) {
                return Self::parse(text);
            }
            next = snapshot.parent_snapshot_id();
            if next.is_none() && snapshot.sequence_number() <= 1 {
                return Ok(Self::default());
            }
        }
        // Only other engines' snapshots remain. A delete made after this one was not in its set.
        let mut set = Self::parse(newest)?;
        if let Some(snapshot) = snapshot_id.and_then(|id| metadata.snapshot_by_id(id)) {
            set.files.retain(|file| file.newest_ms < snapshot.timestamp_ms());
        }
        Ok(set)
    }

    fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).context(PROPERTY)
    }

    /// Names the set in a snapshot's summary, and gives the updates that go with that snapshot.
    pub fn record(
        &self,
        table: &IcebergTable,
        summary: &mut HashMap<String, String>,
    ) -> Result<Vec<TableUpdate>> {
        let text = serde_json::to_string(self)?;
        let known = table.metadata().properties().get(PROPERTY);
        summary.insert(PROPERTY.to_owned(), text.clone());
        if known.map_or(self.files.is_empty(), |known| *known == text) {
            return Ok(Vec::new());
        }
        Ok(vec![TableUpdate::SetProperties { updates: [(PROPERTY.to_owned(), text)].into() }])
    }
}

impl File {
    fn location(&self, table: &IcebergTable) -> Location {
        table.root().join(&format!("_tarnfs/deletes/{}.parquet", self.id))
    }

    fn indexed(&self, table: &IcebergTable) -> IndexedFile {
        IndexedFile::Own(self.location(table), self.bytes)
    }
}

impl<'a> Remembered<'a> {
    pub fn open(table: &'a IcebergTable, keys: &Keys) -> Result<Self> {
        let now_ms = table.env().clock.now_ms();
        let oldest_ms = now_ms.saturating_sub_unsigned(number_property(table, RETENTION_MS)?);
        let fields = keys.key_fields().into_iter().chain(keys.ordering_field());
        let columns: Vec<_> = fields.map(|field| field.id).collect();
        let mut set = Set::at(table, None)?;
        set.files.retain(|file| set.columns == columns && file.newest_ms >= oldest_ms);
        set.columns = columns;
        let time = NestedField::required(
            TIME_FIELD,
            "_tarnfs_deleted_ms",
            Type::Primitive(PrimitiveType::Long),
        );
        let indexed = Indexed::new(
            table,
            keys.key_fields(),
            keys.ordering_field().into_iter().chain([time.into()]),
        )?;
        let files = set.files.iter().map(|file| file.indexed(table)).collect();
        Ok(Self {
            table,
            set,
            places: keys.key_and_ordering(),
            index: Index::new(table.env(), indexed, files),
            now_ms,
            oldest_ms,
            new: None,
            uncommitted: Uncommitted::new(table.env()),
        })
    }

    /// The deletes of some sorted keys that have not expired, each with its ordering value.
    pub fn find(&mut self, keys: &BinaryArray) -> Result<Vec<Match>> {
        let mut found = self.index.find(keys)?;
        let oldest: ArrayRef = Arc::new(Int64Array::from(vec![self.oldest_ms]));
        let oldest = keys::encode(vec![(oldest, SortOptions::default())], 1)?;
        let oldest = oldest.value(0);
        found.retain_mut(|found| {
            let (ordering, time) =
                found.value.split_at(found.value.len().saturating_sub(oldest.len()));
            let is_current = time >= oldest;
            found.value = ordering.into();
            is_current
        });
        Ok(found)
    }

    /// Remembers rows of a drop that are deletes.
    pub fn add(&mut self, deletes: &RecordBatch) -> Result<()> {
        let schema = stored::arrow_schema(self.index.schema())?;
        let mut columns = deletes.project(&self.places)?.columns().to_vec();
        columns.push(Arc::new(Int64Array::from_value(self.now_ms, deletes.num_rows())));
        let (file, writer) = match &mut self.new {
            Some(new) => new,
            None => {
                let env = self.table.env();
                let file = File { id: env.clock.uuid(), rows: 0, bytes: 0, newest_ms: self.now_ms };
                let upload = env.store.create(&self.uncommitted.add(file.location(self.table)))?;
                self.new.insert((
                    file,
                    stored::writer(upload, schema.clone(), stored::writer_properties().build())?,
                ))
            }
        };
        file.rows += deletes.num_rows() as u64;
        Ok(writer.write(&RecordBatch::try_new(schema, columns)?)?)
    }

    /// The set after the commit, with its new file durable.
    pub(super) fn finish(mut self) -> Result<(Set, Uncommitted)> {
        let Some((mut new, mut writer)) = self.new.take() else {
            let set = if self.set.files.is_empty() { Set::default() } else { self.set };
            return Ok((set, self.uncommitted));
        };
        // Sizes then at least double from each file to the one before.
        while let Some(old) = self.set.files.pop_if(|old| old.rows < 2 * new.rows) {
            for batch in old.indexed(self.table).read(self.table.env(), self.index.schema())? {
                let batch = batch?;
                let current = gt_eq(
                    batch.column(self.places.len()),
                    &Int64Array::new_scalar(self.oldest_ms),
                )?;
                writer.write(&filter_record_batch(&batch, &current)?)?;
                new.rows += current.true_count() as u64;
            }
            new.newest_ms = new.newest_ms.max(old.newest_ms);
        }
        new.bytes = writer.into_inner()?.finish()?;
        self.set.files.push(new);
        Ok((self.set, self.uncommitted))
    }
}

/// Gives a snapshot that is not a drop's the remembered deletes of another, by default the
/// current one. The updates belong in the same commit.
pub fn carry_remembered(
    table: &IcebergTable,
    from_snapshot: Option<i64>,
    summary: &mut HashMap<String, String>,
) -> Result<Vec<TableUpdate>> {
    Set::at(table, from_snapshot)?.record(table, summary)
}

/// The files that some of a table's snapshots, or its property, name.
pub fn remembered(table: &IcebergTable, counts: impl Fn(i64) -> bool) -> Result<Vec<Location>> {
    let metadata = table.metadata();
    let snapshots = metadata.snapshots().filter(|snapshot| counts(snapshot.snapshot_id()));
    let texts = snapshots
        .filter_map(|snapshot| recorded(snapshot))
        .chain(metadata.properties().get(PROPERTY));
    let mut files = BTreeSet::new();
    for text in texts.collect::<BTreeSet<_>>() {
        files.extend(Set::parse(text)?.files.iter().map(|file| file.location(table)));
    }
    Ok(files.into_iter().collect())
}

fn recorded(snapshot: &Snapshot) -> Option<&String> {
    snapshot.summary().additional_properties.get(PROPERTY)
}
