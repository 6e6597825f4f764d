//! The keys of a purge, and finding them in any stored file.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::SortOptions;
use arrow::util::display::array_value_to_string;
use iceberg::spec::{Datum, Literal, SchemaRef};
use roaring::RoaringTreemap;

use tarnfs_base::error::{Result, bail, contain_panic, if_found};
use tarnfs_base::store::Location;
use tarnfs_input::{DropMode, InboxSettings, Input};
use tarnfs_table::parquet_file::{self, RowFilter};
use tarnfs_table::purge::PurgedKeys;
use tarnfs_table::{RememberedDeletes, RememberedFile, TableFile, WriteBase, all_optional};

use super::forget;
use crate::DropRequest;
use crate::drops::{DropReader, DropSchema, RowMarks};
use crate::keys::{self, Keys};

/// What a key takes in memory, beyond three times its bytes.
const KEY_OVERHEAD: usize = 256;

pub struct KeySearch {
    table: Arc<dyn WriteBase>,
    schema: Arc<DropSchema>,
    /// The key's columns, all optional, since a file may be older than one of them.
    columns: SchemaRef,
    encoded: HashSet<Box<[u8]>>,
    /// The values of the key's first column, encoded as keys are, to compare with files' bounds.
    firsts: BTreeSet<Box<[u8]>>,
    /// The longest word in each of those values as text.
    words: HashSet<Box<[u8]>>,
    /// The rows that have one of the keys, in each file that has been searched.
    found: Mutex<HashMap<Location, Arc<RoaringTreemap>>>,
}

impl KeySearch {
    /// Reads the keys of some files, as `inbox/delete/` would.
    pub fn read(table: &Arc<dyn WriteBase>, inputs: Vec<Input>) -> Result<Self> {
        let schema = Arc::new(DropSchema::current(&**table)?);
        let Some(&first) = schema.keys.key.first() else {
            bail!(Invalid, "the table has no key, so no row can be named for a purge");
        };
        let columns = all_optional(&schema.keys.key_fields())?;
        let (encoded, firsts, words, found) = Default::default();
        let mut search =
            Self { table: table.clone(), schema, columns, encoded, firsts, words, found };
        let (most, mut bytes) = (table.env().memory.limit() / 4, 0);
        for rows in search.read_drop(inputs.clone()) {
            let rows = rows?;
            let (keys, firsts) = (RowMarks::of(&rows)?.keys, keys::encode_columns(&rows, [first])?);
            bytes += 3 * keys.value_data().len() + rows.num_rows() * KEY_OVERHEAD;
            if bytes > most {
                bail!(
                    Limit,
                    "the keys take over {} MiB; split the file, or raise --memory-limit",
                    most >> 20
                );
            }
            search.encoded.extend(keys.iter().flatten().map(Box::from));
            search.firsts.extend(firsts.iter().flatten().map(Box::from));
            for row in 0..rows.num_rows() {
                let text = array_value_to_string(rows.column(first), row)?;
                let word = words_of(&text).max_by_key(|it| it.len()).unwrap_or_default();
                search.words.insert(word.as_bytes().into());
            }
        }
        if let Some(input) = inputs.iter().find(|input| has_bad_rows(input)) {
            bail!(Invalid, "{}: some rows are bad, and a purge leaves out none", input.name);
        }
        if search.encoded.is_empty() {
            bail!(Invalid, "the file names no key");
        }
        Ok(search)
    }

    pub fn len(&self) -> usize {
        self.encoded.len()
    }

    fn keys(&self) -> &Keys {
        &self.schema.keys
    }

    fn read_drop(&self, inputs: Vec<Input>) -> parquet_file::Batches {
        let request = DropRequest::new(DropMode::Delete, Vec::new(), inputs);
        DropReader::new(self.table.env(), &self.schema, &request, 0).batches()
    }

    /// Whether a dropped file has one of the keys; `None` if it cannot be read as the table's rows.
    pub fn are_in_drop(&self, input: &Input) -> Option<bool> {
        let search = || {
            for rows in self.read_drop(vec![input.clone()]) {
                let rows = rows?;
                if RowMarks::of(&rows)?.keys.iter().flatten().any(|key| self.encoded.contains(key))
                {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        contain_panic(search).ok().filter(|found| *found || !has_bad_rows(input))
    }

    /// The table's named inboxes, each of which may read a file in its own way.
    pub fn inboxes(&self) -> BTreeSet<String> {
        InboxSettings::names(&self.table.description().properties)
    }

    /// Whether some text has a word of one of the keys, even within a longer word: a sender may pad
    /// a number with zeros, and fields of fixed width have nothing between them.
    pub fn may_be_in_text(&self, text: &str) -> bool {
        let lengths: BTreeSet<_> = self.words.iter().map(|word| word.len()).collect();
        let has_key = |word: &str| {
            let mut parts = lengths.iter().flat_map(|length| word.as_bytes().windows(*length));
            parts.any(|part| self.words.contains(part))
        };
        lengths.contains(&0) || words_of(text).any(has_key)
    }

    /// The positions of a file's rows, dead or not, that have one of the keys.
    pub(super) fn positions(&self, file: &dyn TableFile) -> Result<Arc<RoaringTreemap>> {
        let found = || self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = found().get(file.location()) {
            return Ok(known.clone());
        }
        let (slice, mut positions, mut start) = (file.slice(), RoaringTreemap::new(), 0);
        if self.is_within_bounds(file)? {
            let stored = slice.open(self.table.env())?;
            for rows in stored.batches(
                &self.columns,
                &slice.mapping,
                &slice.constants,
                RowFilter::All,
                None,
            )? {
                let has_key = self.among(&rows?)?;
                positions.extend(has_key.values().set_indices().map(|row| start + row as u64));
                start += has_key.len() as u64;
            }
        }
        Ok(found().entry(file.location().clone()).or_insert(Arc::new(positions)).clone())
    }

    fn is_within_bounds(&self, file: &dyn TableFile) -> Result<bool> {
        let first = self.columns.as_struct().fields().first();
        let Some((field, (lower, upper))) =
            first.and_then(|it| Some((it, file.key_bounds(it.id)?)))
        else {
            return Ok(true);
        };
        let encode = |bound: &Datum| {
            let value = Literal::from(bound.clone());
            let array: ArrayRef = parquet_file::constant_array(&field.field_type, Some(&value), 1)?;
            keys::encode(vec![(array, SortOptions::default())], 1).map(|it| Box::from(it.value(0)))
        };
        let (lower, upper): (Box<[u8]>, Box<[u8]>) = (encode(lower)?, encode(upper)?);
        Ok(self.firsts.range(lower..).next().is_some_and(|value| *value <= upper))
    }

    /// Which rows have one of the keys, in a batch that begins with the key's columns.
    fn among(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        let keys = self.keys().of_columns(rows, 0..)?;
        Ok(keys.iter().flatten().map(|key| Some(self.encoded.contains(key))).collect())
    }

    /// Which remembered deletes are of one of the keys. Those under a former key mean nothing now,
    /// and may have the same values, so they all count.
    pub(super) fn among_deletes(&self, deletes: &RecordBatch) -> Result<BooleanArray> {
        let names = deletes.schema_ref().fields().iter().map(|field| field.name());
        let wanted = self.columns.as_struct().fields().iter().map(|field| &field.name);
        match names.take(wanted.len()).eq(wanted) {
            true => self.among(deletes),
            false => Ok(vec![true; deletes.num_rows()].into()),
        }
    }

    fn are_in_deletes(&self, file: &RememberedFile) -> Result<bool> {
        let location = file.location(&self.table.private_root());
        let found = || self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = found().get(&location) {
            return Ok(!known.is_empty());
        }
        let (mut positions, mut start) = (RoaringTreemap::new(), 0);
        for rows in if_found(forget::read(&*self.table, file))?.into_iter().flat_map(|it| it.1) {
            let has_key = self.among_deletes(&rows?)?;
            positions.extend(has_key.values().set_indices().map(|row| start + row as u64));
            start += has_key.len() as u64;
        }
        Ok(!found().entry(location).or_insert(Arc::new(positions)).is_empty())
    }
}

impl PurgedKeys for KeySearch {
    fn are_in(&self, file: &dyn TableFile) -> Result<bool> {
        Ok(!self.positions(file)?.is_empty())
    }

    fn are_remembered_in(&self, deletes: &RememberedDeletes) -> Result<bool> {
        let found = deletes.files.iter().map(|file| self.are_in_deletes(file));
        Ok(found.collect::<Result<Vec<_>>>()?.contains(&true))
    }

    fn check_absent(&self, table: &dyn WriteBase) -> Result<()> {
        let found = table.env().parallel(table.live_files()?, |file| self.are_in(&*file))?;
        if found.contains(&true) || self.are_remembered_in(&table.remembered_deletes()?)? {
            bail!(
                Conflict,
                "other writers keep bringing the keys back; stop those, and run it again"
            );
        }
        Ok(())
    }
}

fn has_bad_rows(input: &Input) -> bool {
    input.tally.lock().as_ref().is_some_and(|tally| tally.bad_rows > 0)
}

fn words_of(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric())
}
