//! Views are read back by the `parquet` crate, and compared with the base file's rows as Arrow's
//! own filter leaves them.

mod cost;
mod damage;
mod generated;
mod public_files;
mod rows;
mod schemas;

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use bytes::Bytes;
use iceberg::spec::{NestedField, PrimitiveType, Schema, SchemaRef, Type};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::properties::WriterPropertiesBuilder;
use roaring::RoaringTreemap;
use tempfile::TempDir;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::{self, Mapping, RowFilter, StoredFile};
use tarnfs_table::{DeadRows, Slice, SliceFile};

use super::{View, ViewForm, ViewKind};

const KINDS: [ViewKind; 2] = [ViewKind::Lazy, ViewKind::Compact];

struct FixedDeadRows {
    rows: RoaringTreemap,
    count: Option<u64>,
}

impl DeadRows for FixedDeadRows {
    fn id(&self) -> String {
        let mut bytes = Vec::new();
        self.rows.serialize_into(&mut bytes).unwrap();
        xxhash_rust::xxh3::xxh3_64(&bytes).to_string()
    }

    fn count(&self) -> Option<u64> {
        self.count
    }

    fn read(&self) -> Result<RoaringTreemap> {
        Ok(self.rows.clone())
    }
}

struct ViewFixture {
    directory: TempDir,
    env: Arc<Env>,
}

impl ViewFixture {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { env: Env::for_test(directory.path()), directory }
    }

    fn store(&self, bytes: &[u8]) -> SliceFile {
        let path = self.directory.path().join(uuid::Uuid::new_v4().to_string());
        std::fs::write(&path, bytes).unwrap();
        SliceFile::Stored {
            location: Location::from_path(&path).unwrap(),
            size: bytes.len() as u64,
            table_id: 0,
        }
    }

    fn view(&self, kind: ViewKind, schema: &SchemaRef, slice: Slice) -> View {
        View::new(self.env.clone(), kind, schema.clone(), Arc::new(slice))
    }
}

fn slice(base: &SliceFile, dead: impl IntoIterator<Item = u64>) -> Slice {
    let rows: RoaringTreemap = dead.into_iter().collect();
    Slice {
        base: base.clone(),
        rows: None,
        dead: (!rows.is_empty()).then(|| Arc::new(FixedDeadRows { rows, count: None }) as _),
        partition: Vec::new(),
        constants: Vec::new(),
        mapping: Mapping::FieldId(None),
        changed_by: 0,
    }
}

fn schema_of(fields: impl IntoIterator<Item = NestedField>) -> SchemaRef {
    Arc::new(Schema::builder().with_fields(fields.into_iter().map(Arc::new)).build().unwrap())
}

fn optional(id: i32, name: &str, of: PrimitiveType) -> NestedField {
    NestedField::optional(id, name, Type::Primitive(of))
}

fn encode(schema: &Schema, columns: Vec<ArrayRef>, properties: WriterPropertiesBuilder) -> Vec<u8> {
    let batch = RecordBatch::try_new(parquet_file::arrow_schema(schema).unwrap(), columns).unwrap();
    let mut writer = parquet_file::writer(Vec::new(), batch.schema(), properties.build()).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

/// All of a view, in reads of one size.
fn read_by(view: &View, step: usize) -> Result<Bytes> {
    let (size, reader) = (view.size()?, view.open()?);
    let mut bytes = Vec::new();
    for offset in (0..size + step as u64).step_by(step) {
        bytes.extend_from_slice(&reader.read(offset, step)?);
    }
    assert_eq!(bytes.len() as u64, size);
    Ok(bytes.into())
}

fn read(view: &View) -> Bytes {
    read_by(view, 128 << 10).unwrap()
}

fn footer(bytes: &Bytes) -> ParquetMetaData {
    ParquetMetaDataReader::new().parse_and_finish(bytes).unwrap()
}

fn is_lazy(view: &View) -> bool {
    !view.open_base(view.slice.as_ref().unwrap(), view.name()).unwrap().plan.is_compact
}

/// Checks a view's schema, rows and level counts, and gives its bytes.
#[track_caller]
fn check(view: &View, case: &str) -> Bytes {
    let (slice, target) =
        (view.slice.as_ref().unwrap(), parquet_file::arrow_schema(&view.schema).unwrap());
    let base = slice.open(&view.env).unwrap();
    let all =
        base.batches(&view.schema, &slice.mapping, &slice.constants, RowFilter::All, None).unwrap();
    let all = concat_batches(&target, &all.map(Result::unwrap).collect::<Vec<_>>()).unwrap();
    let dead = slice.dead_rows(&view.env).unwrap();
    let live: BooleanArray =
        (0..all.num_rows() as u64).map(|row| Some(!dead.contains(row))).collect();

    let bytes = read_by(view, 100_003).unwrap_or_else(|error| panic!("{case}: {error}"));
    let expected = super::plan::parquet_schema(view.form, &view.schema).unwrap();
    assert_eq!(footer(&bytes).file_metadata().schema_descr(), &expected, "{case}");
    let copy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&copy, &bytes).unwrap();
    let read_back = StoredFile::open(&view.env, &Location::from_path(copy.path()).unwrap(), 0);
    let read_back = read_back.unwrap();
    let batches =
        read_back.batches(&view.schema, &Mapping::FieldId(None), &[], RowFilter::All, None);
    let batches =
        batches.unwrap().map(|batch| batch.unwrap_or_else(|error| panic!("{case}: {error}")));
    let rows = concat_batches(&target, &batches.collect::<Vec<_>>()).unwrap();
    assert!(rows == filter_record_batch(&all, &live).unwrap(), "{case}: the rows differ");
    check_pages(&bytes, view.form, case);
    bytes
}

/// Arrow's reader ignores a chunk's count of levels and passes over empty pages. Others do not.
fn check_pages(bytes: &Bytes, form: ViewForm, case: &str) {
    use parquet::basic::Compression::{GZIP, SNAPPY, UNCOMPRESSED};
    use parquet::basic::{Encoding, PageType};
    use parquet::file::reader::{FileReader, SerializedFileReader};
    let file = SerializedFileReader::new(bytes.clone()).unwrap();
    for index in 0..file.num_row_groups() {
        let group = file.get_row_group(index).unwrap();
        for (column, chunk) in group.metadata().columns().iter().enumerate() {
            let pages = group.get_column_page_reader(column).unwrap().map(|page| page.unwrap());
            let pages = pages.inspect(|page| {
                let is_old = page.page_type() != PageType::DATA_PAGE_V2
                    && matches!(page.encoding(), Encoding::PLAIN | Encoding::PLAIN_DICTIONARY)
                    && matches!(chunk.compression(), UNCOMPRESSED | SNAPPY | GZIP(_));
                assert!(is_old || form == ViewForm::Plain, "{case}: a page that Hive cannot read");
            });
            let levels: Vec<_> =
                pages.filter(|page| page.is_data_page()).map(|page| page.num_values()).collect();
            assert!(!levels.contains(&0), "{case}: an empty page");
            assert_eq!(i64::from(levels.iter().sum::<u32>()), chunk.num_values(), "{case}");
        }
    }
}
