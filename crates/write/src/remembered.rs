//! Remembered deletes, which keep a late, older row from bringing a deleted key back.
//!
//! They are Parquet files under `_tarnfs/deletes/`: the key, the delete's ordering value, when
//! it was committed, and whether it wins ties. Each commit lists the files in force. A new file absorbs those of about
//! its own size, less what has expired, so the list stays short.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, BooleanArray, Int64Array, RecordBatch};
use arrow::compute::kernels::cmp::gt_eq;
use arrow::compute::{SortOptions, filter_record_batch};
use iceberg::spec::{NestedField, PrimitiveType, Type};

use tarnfs_base::error::Result;
use tarnfs_base::store::Upload;
use tarnfs_table::parquet_file::{self, ChecksumWriter};
use tarnfs_table::{RememberedDeletes, RememberedFile, UncommittedFiles, WriteBase};

use crate::drops::RowMarks;
use crate::index::{Index, Indexed, IndexedFile, Match};
use crate::keys::{self, Keys};

/// This is above every table's field ids, and below those that Iceberg reserves.
const TIME_FIELD: i32 = i32::MAX - 1000;
const WINS_TIES_FIELD: i32 = i32::MAX - 999;

/// What a delete leaves for later rows of its key to beat. The default is no delete at all.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeleteMark<'a> {
    pub ordering: &'a [u8],
    /// See [`tarnfs_input::InputRows::wins_ties`].
    pub wins_ties: bool,
}

impl<'a> DeleteMark<'a> {
    /// Reads a match that [`DeleteMemory::find`] gave.
    pub fn of(found: &'a Match) -> Self {
        let parts = found.value.split_last();
        parts.map(|(flag, ordering)| Self { ordering, wins_ties: *flag != 0 }).unwrap_or_default()
    }
}

pub const TIME_COLUMN: &str = "_tarnfs_deleted_ms";

/// The remembered deletes that one commit consults and adds to.
pub struct DeleteMemory<'a> {
    base: &'a dyn WriteBase,
    list: RememberedDeletes,
    /// Where a drop's rows have the key and the ordering column.
    places: Vec<usize>,
    index: Index,
    now_ms: i64,
    oldest_ms: i64,
    new: Option<(RememberedFile, ChecksumWriter<Upload>)>,
    uncommitted: UncommittedFiles,
}

impl<'a> DeleteMemory<'a> {
    pub fn open(base: &'a dyn WriteBase, keys: &Keys) -> Result<Self> {
        let env = base.env();
        let oldest_ms = env.clock.ago_ms(base.rules()?.retention);
        let fields = keys.key_fields().into_iter().chain(keys.ordering_field());
        let columns: Vec<_> = fields.map(|field| field.id).collect();
        let mut list = base.remembered_deletes()?;
        list.files.retain(|file| list.columns == columns && file.newest_ms >= oldest_ms);
        list.columns = columns;
        let long = Type::Primitive(PrimitiveType::Long);
        let time = NestedField::required(TIME_FIELD, TIME_COLUMN, long);
        let wins_ties = NestedField::optional(
            WINS_TIES_FIELD,
            "_tarnfs_wins_ties",
            PrimitiveType::Boolean.into(),
        );
        let value = keys.ordering_field().into_iter().chain([time.into(), wins_ties.into()]);
        let files = list.files.iter().map(|file| indexed(base, file)).collect();
        Ok(Self {
            base,
            list,
            places: keys.key_and_ordering(),
            index: Index::new(env, Indexed::new(base, keys, value)?, files),
            now_ms: env.clock.now_ms(),
            oldest_ms,
            new: None,
            uncommitted: UncommittedFiles::new(env),
        })
    }

    /// Finds only the deletes that were committed after a time.
    pub fn after(self, time_ms: i64) -> Self {
        Self { oldest_ms: time_ms.saturating_add(1), ..self }
    }

    /// The deletes of some sorted keys that have not expired, each of which is a [`DeleteMark`].
    pub fn find(&mut self, keys: &BinaryArray) -> Result<Vec<Match>> {
        let mut found = self.index.find(keys)?;
        let oldest: ArrayRef = Arc::new(Int64Array::from(vec![self.oldest_ms]));
        let oldest = keys::encode(vec![(oldest, SortOptions::default())], 1)?;
        let oldest = oldest.value(0);
        let winning = keys::encode(
            vec![(Arc::new(BooleanArray::from(vec![true])), SortOptions::default())],
            1,
        )?;
        let winning = winning.value(0);
        found.retain_mut(|found| {
            let (rest, flag) =
                found.value.split_at(found.value.len().saturating_sub(winning.len()));
            let (ordering, time) = rest.split_at(rest.len().saturating_sub(oldest.len()));
            let is_current = time >= oldest;
            found.value = [ordering, &[u8::from(flag == winning)]].concat().into();
            is_current
        });
        Ok(found)
    }

    /// Remembers rows of a drop that are deletes.
    pub fn add(&mut self, deletes: &RecordBatch) -> Result<()> {
        let schema = parquet_file::arrow_schema(self.index.schema())?;
        let mut columns = deletes.project(&self.places)?.columns().to_vec();
        columns.push(Arc::new(Int64Array::from_value(self.now_ms, deletes.num_rows())));
        columns.push(Arc::new(BooleanArray::from(RowMarks::of(deletes)?.wins_ties.clone())));
        let (file, writer) = match &mut self.new {
            Some(new) => new,
            None => {
                let (env, root) = (self.base.env(), &self.base.private_root());
                let (id, newest_ms) = (env.clock.uuid(), self.now_ms);
                let file = RememberedFile { id, rows: 0, bytes: 0, newest_ms };
                let upload = env.store.create(&self.uncommitted.add(file.location(root)))?;
                let properties = parquet_file::writer_properties();
                self.new.insert((file, ChecksumWriter::new(upload, schema.clone(), properties)?))
            }
        };
        file.rows += deletes.num_rows() as u64;
        writer.write(&RecordBatch::try_new(schema, columns)?)
    }

    /// The list after the commit, with its new file durable.
    pub(crate) fn finish(mut self) -> Result<(RememberedDeletes, UncommittedFiles)> {
        let Some((mut new, mut writer)) = self.new.take() else {
            let list = if self.list.files.is_empty() { Default::default() } else { self.list };
            return Ok((list, self.uncommitted));
        };
        // Sizes then at least double from each file to the one before.
        while let Some(old) = self.list.files.pop_if(|old| old.rows < 2 * new.rows) {
            for batch in
                indexed(self.base, &old).read(self.base.env(), self.index.schema(), None)?
            {
                let batch = batch?;
                let times = batch.column(self.places.len());
                let current = gt_eq(times, &Int64Array::new_scalar(self.oldest_ms))?;
                writer.write(&filter_record_batch(&batch, &current)?)?;
                new.rows += current.true_count() as u64;
            }
            new.newest_ms = new.newest_ms.max(old.newest_ms);
        }
        new.bytes = writer.finish()?.finish()?;
        self.list.files.push(new);
        Ok((self.list, self.uncommitted))
    }
}

fn indexed(base: &dyn WriteBase, file: &RememberedFile) -> IndexedFile {
    IndexedFile::Own(file.location(&base.private_root()), file.bytes)
}
