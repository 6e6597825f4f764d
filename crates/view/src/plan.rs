//! Decides, from the base file's footer, where each of a view's columns comes from.
//!
//! Every view of a snapshot has the same Parquet schema, down to physical types, because some
//! readers take a directory's schema from its first file. A stored column is reused only where its
//! pages are valid under that schema, as they are or after a change that [`super::transcode`] can
//! make to one page at a time. Names and annotations cost just a footer.

use std::ops::Range;

use arrow::datatypes::{DataType, TimeUnit as ArrowUnit};
use iceberg::spec::{Literal, NestedField, Schema, Type};
use parquet::arrow::{ARROW_SCHEMA_META_KEY, parquet_to_arrow_schema};
use parquet::basic::{
    ConvertedType, Encoding, LogicalType, Repetition, TimeUnit, Type as Physical,
};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type as Node, TypePtr};

use tarnfs_base::error::{Result, bail, contain_panic};
use tarnfs_table::Slice;
use tarnfs_table::parquet_file::{self, JulianColumns, Mapping};

use crate::chunk::{LiveRowGroup, PageChanges, ViewChunk, has_dictionary};
use crate::constant::Constant;
use crate::transcode::Conversion;
use crate::{ViewForm, ViewKind, hive_form};

/// A page counts its rows in 32 bits, and a constant chunk is one page.
const MAX_GROUP_ROWS: i64 = i32::MAX as i64;
/// Far above any real chunk, and low enough that no sum of slots overflows.
const MAX_CHUNK_BYTES: i64 = 64 << 30;

pub struct ViewPlan {
    pub form: ViewForm,
    pub schema: SchemaDescPtr,
    /// One for each leaf column of `schema`.
    pub sources: Vec<ColumnSource>,
    /// Whether anything is rewritten, so that the size is known only after a merge.
    pub is_compact: bool,
}

#[derive(Clone)]
pub enum ColumnSource {
    /// The base file's leaf column with this index. A chunk that has lost no row is copied.
    Stored(usize),
    /// The same, but every chunk has a slot, because its pages need more than to lose dead rows.
    Slotted(usize, PageChanges),
    Constant(Constant),
    /// Stored in another form than the schema's, such as a narrower type.
    Converted,
}

impl ColumnSource {
    /// The base file's chunk, for a column that has one.
    pub fn chunk(&self, group: &LiveRowGroup) -> Option<ViewChunk> {
        let (column, changes) = match *self {
            Self::Stored(column) => (column, PageChanges::default()),
            Self::Slotted(column, changes) => (column, changes),
            Self::Constant(_) | Self::Converted => return None,
        };
        Some(ViewChunk { group: *group, column, changes })
    }
}

/// The Parquet schema of every view of a table's schema in one form.
pub fn parquet_schema(form: ViewForm, schema: &Schema) -> Result<SchemaDescriptor> {
    let plain = parquet_file::parquet_schema(&*parquet_file::arrow_schema(schema)?)?;
    if form == ViewForm::Hive { hive_form::schema(&plain) } else { Ok(plain) }
}

impl ViewPlan {
    pub fn new(
        kind: ViewKind,
        form: ViewForm,
        schema: &Schema,
        slice: &Slice,
        base: &ParquetMetaData,
    ) -> Result<Self> {
        check_limits(base)?;
        let planner = Planner {
            kind,
            form,
            slice,
            base,
            plain: parquet_schema(ViewForm::Plain, schema)?,
            target: parquet_schema(form, schema)?,
            stored: Siblings::new(base.file_metadata().schema().get_fields(), 0),
            julian: JulianColumns::of(base),
            categorical: categorical_columns(base),
        };
        let mut sources = Vec::with_capacity(planner.target.num_columns());
        for (root, field) in schema.as_struct().fields().iter().enumerate() {
            let found = planner.sources_of(field, root, sources.len())?;
            let node = &planner.target.root_schema().get_fields()[root];
            sources.extend(found.unwrap_or_else(|| vec![ColumnSource::Converted; leaves(node)]));
        }
        let is_rewritten = |source: &ColumnSource| match *source {
            ColumnSource::Converted => true,
            ColumnSource::Stored(column) if slice.dead.is_some() => {
                kind == ViewKind::Compact || !planner.chunks(column).all(can_be_filtered)
            }
            _ => false,
        };
        let is_compact = sources.iter().any(is_rewritten);
        Ok(Self { form, schema: planner.target.into(), sources, is_compact })
    }

    /// A column's chunk in a row group, if it is given a slot there.
    pub fn slotted_chunk(&self, source: &ColumnSource, group: &LiveRowGroup) -> Option<ViewChunk> {
        let is_filtered = group.is_touched() && !self.is_compact;
        source.chunk(group).filter(|_| is_filtered || matches!(source, ColumnSource::Slotted(..)))
    }

    /// Whether some chunks have slots even with no dead rows.
    pub fn always_has_slots(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, ColumnSource::Slotted(..)))
    }

    pub fn memory_size(&self) -> usize {
        // A leaf's type, descriptor and path.
        self.sources.len() * (size_of::<ColumnSource>() + 400)
    }
}

fn check_limits(base: &ParquetMetaData) -> Result<()> {
    for group in base.row_groups() {
        if group.num_rows() > MAX_GROUP_ROWS {
            bail!(Limit, "has a row group of {} rows, over the limit of 2^31", group.num_rows());
        }
        if let Some(chunk) =
            group.columns().iter().find(|it| it.uncompressed_size() > MAX_CHUNK_BYTES)
        {
            bail!(Limit, "has a chunk of column {} over the limit of 64 GiB", chunk.column_path());
        }
    }
    Ok(())
}

/// Whether dropping rows is sure to leave each of a chunk's pages no longer. It is not so for the
/// DELTA encodings, where one value gone can widen a whole block.
#[expect(deprecated, reason = "old files still list BIT_PACKED")]
fn can_be_filtered(chunk: &ColumnChunkMetaData) -> bool {
    use Encoding::*;
    let has_levels = chunk.column_descr().max_def_level() > 0;
    chunk.encodings().all(|encoding| match encoding {
        PLAIN | PLAIN_DICTIONARY | RLE | RLE_DICTIONARY | BYTE_STREAM_SPLIT => true,
        // Writers list it for levels that a column does not have.
        BIT_PACKED => !has_levels || chunk.encodings_mask().is_set(RLE),
        _ => false,
    })
}

/// The leaf columns whose dictionaries may hold values that none of the chunk's rows has.
///
/// A data frame's categorical is written with all its categories in every chunk of every file.
/// A deleted value would live on there, so such a chunk is never copied.
fn categorical_columns(base: &ParquetMetaData) -> Vec<usize> {
    let file = base.file_metadata();
    let (leaves, keys) = (file.schema_descr(), file.key_value_metadata());
    let writer = file.created_by().unwrap_or_default();
    let mut found = Vec::new();
    if keys.is_some_and(|keys| keys.iter().any(|it| it.key == ARROW_SCHEMA_META_KEY))
        && let Ok(schema) = contain_panic(|| Ok(parquet_to_arrow_schema(leaves, keys)?))
    {
        schema.fields().filter_leaves(|leaf, field| {
            found.extend(matches!(field.data_type(), DataType::Dictionary(..)).then_some(leaf));
            false
        });
    } else if writer.starts_with("fastparquet") {
        // It has dictionaries for nothing else.
        found.extend(0..leaves.num_columns());
    } else if writer.starts_with("parquet-cpp") {
        // It builds its own dictionaries for all but text and binary.
        let is_text = |leaf: &usize| leaves.column(*leaf).physical_type() == Physical::BYTE_ARRAY;
        found.extend((0..leaves.num_columns()).filter(is_text));
    }
    found
}

struct Planner<'a> {
    kind: ViewKind,
    form: ViewForm,
    slice: &'a Slice,
    base: &'a ParquetMetaData,
    /// The plain form's schema, whose annotations say what each column means.
    plain: SchemaDescriptor,
    target: SchemaDescriptor,
    stored: Siblings<'a>,
    julian: JulianColumns,
    categorical: Vec<usize>,
}

impl Planner<'_> {
    /// The sources of a top-level column's leaves, or `None` where it must be converted.
    fn sources_of(
        &self,
        field: &NestedField,
        root: usize,
        first_leaf: usize,
    ) -> Result<Option<Vec<ColumnSource>>> {
        let node = &self.target.root_schema().get_fields()[root];
        let constant = |value: Option<&Literal>| {
            let constant = Constant::new(field, node, value)?;
            Ok(constant.map(|constant| vec![ColumnSource::Constant(constant); leaves(node)]))
        };
        if let Some((_, value)) = self.slice.constants.iter().find(|(id, _)| *id == field.id) {
            return constant(value.as_ref());
        }
        let Some(place) = self.slice.mapping.find(field, &self.stored.names)? else {
            return constant(tarnfs_table::parquet_file::initial_default(field).as_ref());
        };
        let is_flat = field.field_type.is_primitive();
        let mut matcher = Matcher { mapping: &self.slice.mapping, is_flat, columns: Vec::new() };
        let is_nested_alike = matcher.fits(field, node, &self.stored, place)?;
        Ok(is_nested_alike.then(|| self.reuse(first_leaf, &matcher.columns)).flatten())
    }

    /// Reuses the stored leaves of one top-level column. They are treated alike, because a
    /// compact view rewrites a whole column or none of it.
    fn reuse(&self, first_leaf: usize, columns: &[usize]) -> Option<Vec<ColumnSource>> {
        let changes = (first_leaf..).zip(columns).map(|(leaf, &it)| self.page_changes(leaf, it));
        let columns = columns.iter().copied().zip(changes.collect::<Option<Vec<_>>>()?);
        let can_be_copied = |(column, changes): (usize, PageChanges)| {
            !changes.has_unused_entries
                && !changes.adds_levels
                && changes.conversion.is_none_or(|conversion| {
                    conversion == Conversion::Unchanged
                        && hive_form::has_old_pages(self.base, column)
                })
        };
        let can_have_slots = |(column, changes): (usize, PageChanges)| match changes.conversion {
            Some(_) => self.chunks(column).all(Conversion::can_be_bounded),
            None => self.chunks(column).all(can_be_filtered),
        };
        if columns.clone().all(can_be_copied) {
            return Some(columns.map(|(column, _)| ColumnSource::Stored(column)).collect());
        }
        (self.kind == ViewKind::Lazy && columns.clone().all(can_have_slots)).then(|| {
            columns.map(|(column, changes)| ColumnSource::Slotted(column, changes)).collect()
        })
    }

    /// What turns a stored leaf's pages into those of the view's leaf, unless it takes decoding.
    fn page_changes(&self, leaf: usize, column: usize) -> Option<PageChanges> {
        let stored = self.base.file_metadata().schema_descr().column(column).self_type_ptr();
        let plain = self.plain.column(leaf).self_type_ptr();
        let target = self.target.column(leaf).self_type_ptr();
        let is_julian = self.julian.contains(column);
        let types = [stored.get_physical_type(), target.get_physical_type()];
        let adds_levels = repetition(&stored) != repetition(&target);
        let conversion = match self.form {
            // INT96 has no statistics that could rule out early times, so this case is common.
            ViewForm::Hive if is_julian && types == [Physical::INT96; 2] => {
                Some(Conversion::JulianInt96(self.julian.zone()))
            }
            _ if is_julian => return None,
            ViewForm::Plain if values_fit(&plain, &stored) => {
                adds_levels.then_some(Conversion::Unchanged)
            }
            ViewForm::Plain => Some(decimal_to_integer(&plain, &stored)?),
            ViewForm::Hive => Some(conversion(&plain, &target, &stored)?),
        };
        let has_unused_entries =
            self.categorical.contains(&column) && self.chunks(column).any(has_dictionary);
        Some(PageChanges { conversion, adds_levels, has_unused_entries })
    }

    fn chunks(&self, column: usize) -> impl Iterator<Item = &ColumnChunkMetaData> {
        self.base.row_groups().iter().map(move |group| group.column(column))
    }
}

/// The fields of one stored group.
struct Siblings<'a> {
    nodes: &'a [TypePtr],
    names: Vec<(&'a str, Option<i32>)>,
    /// The leaf columns beneath each.
    columns: Vec<Range<usize>>,
}

impl<'a> Siblings<'a> {
    fn new(nodes: &'a [TypePtr], mut column: usize) -> Self {
        let infos = nodes.iter().map(|node| node.get_basic_info());
        let names = infos.map(|info| (info.name(), info.has_id().then(|| info.id()))).collect();
        let columns = nodes.iter().map(|node| {
            let first = column;
            column += leaves(node);
            first..column
        });
        Self { nodes, names, columns: columns.collect() }
    }
}

/// Walks a field of the schema beside a stored one. If they are nested alike, it gathers the
/// stored leaf for each leaf.
struct Matcher<'a> {
    mapping: &'a Mapping,
    /// Whether the field is a top-level leaf, which may be optional where the stored one is required.
    is_flat: bool,
    columns: Vec<usize>,
}

impl Matcher<'_> {
    fn fits(
        &mut self,
        field: &NestedField,
        node: &Node,
        among: &Siblings,
        place: usize,
    ) -> Result<bool> {
        let (stored, first_column) = (&*among.nodes[place], among.columns[place].start);
        let can_add_levels = self.is_flat && repetition(stored) == Some(Repetition::REQUIRED);
        if repetition(stored) != repetition(node) && !can_add_levels
            || stored.is_group() != node.is_group()
        {
            return Ok(false);
        }
        if stored.get_basic_info().converted_type() == ConvertedType::TIMESTAMP_MICROS
            && self.mapping.type_rules().is_some_and(|rules| rules.may_be_millis(field))
        {
            return Ok(false);
        }
        match &*field.field_type {
            Type::Struct(wanted) if !is_collection(stored) => {
                let inner = Siblings::new(stored.get_fields(), first_column);
                for (field, node) in wanted.fields().iter().zip(node.get_fields()) {
                    // A field added to a struct needs its siblings' levels, so is no constant.
                    match self.mapping.find(field, &inner.names)? {
                        Some(place) if self.fits(field, node, &inner, place)? => {}
                        _ => return Ok(false),
                    }
                }
                Ok(true)
            }
            Type::List(list) => {
                self.entries_fit(&[&list.element_field], node, stored, first_column)
            }
            Type::Map(map) => {
                self.entries_fit(&[&map.key_field, &map.value_field], node, stored, first_column)
            }
            Type::Primitive(_) => {
                self.columns.push(first_column);
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    fn entries_fit(
        &mut self,
        fields: &[&NestedField],
        node: &Node,
        stored: &Node,
        first_column: usize,
    ) -> Result<bool> {
        let (Some(nodes), Some(stored)) = (entry_fields(node), entry_fields(stored)) else {
            return Ok(false);
        };
        let inner = Siblings::new(stored, first_column);
        let mut fits = stored.len() == fields.len();
        for (place, (field, node)) in fields.iter().zip(nodes).enumerate() {
            fits = fits && self.fits(field, node, &inner, place)?;
        }
        Ok(fits)
    }
}

/// The element of a list, or the key and value of a map, in the standard three-level form.
fn entry_fields(collection: &Node) -> Option<&[TypePtr]> {
    let [entry] = collection.get_fields() else { return None };
    // By the format's rules for old files, an entry with such a name is itself the element.
    let is_legacy = entry.name() == "array" || entry.name().ends_with("_tuple");
    let is_standard = entry.is_group() && repetition(entry) == Some(Repetition::REPEATED);
    (is_collection(collection) && is_standard && !is_legacy).then(|| entry.get_fields())
}

fn is_collection(node: &Node) -> bool {
    use ConvertedType::{LIST, MAP, MAP_KEY_VALUE};
    let info = node.get_basic_info();
    matches!(info.converted_type(), LIST | MAP | MAP_KEY_VALUE)
        || matches!(info.logical_type_ref(), Some(LogicalType::List | LogicalType::Map))
}

fn repetition(node: &Node) -> Option<Repetition> {
    let info = node.get_basic_info();
    info.has_repetition().then(|| info.repetition())
}

fn leaves(node: &Node) -> usize {
    if node.is_group() { node.get_fields().iter().map(|field| leaves(field)).sum() } else { 1 }
}

/// Whether a stored leaf's bytes mean the same values under the view's annotation.
fn values_fit(node: &Node, stored: &Node) -> bool {
    let form = |leaf: &Node| match *leaf {
        Node::PrimitiveType { physical_type, type_length, .. } => {
            let is_fixed = physical_type == Physical::FIXED_LEN_BYTE_ARRAY;
            Some((physical_type, is_fixed.then_some(type_length), meaning(leaf)?))
        }
        Node::GroupType { .. } => None,
    };
    form(node).is_some_and(|wanted| form(stored) == Some(wanted))
        && (meaning(node) == Some(LogicalMeaning::Itself)
            || stored.get_precision() <= node.get_precision())
}

/// Hudi and pyarrow store as bytes a decimal that the plain form has as an integer.
fn decimal_to_integer(plain: &Node, stored: &Node) -> Option<Conversion> {
    let len = match (stored.get_physical_type(), plain.get_physical_type()) {
        (Physical::FIXED_LEN_BYTE_ARRAY, Physical::INT32) => size_of::<i32>(),
        (Physical::FIXED_LEN_BYTE_ARRAY, Physical::INT64) => size_of::<i64>(),
        _ => return None,
    };
    let is_decimal = matches!(meaning(stored)?, LogicalMeaning::Decimal { .. });
    (is_decimal
        && meaning(stored) == meaning(plain)
        && stored.get_precision() <= plain.get_precision())
    .then_some(Conversion::DecimalToInteger(len))
}

/// How a stored leaf's values become those of the `.hive` form's leaf, which is `plain` retyped.
fn conversion(plain: &Node, hive: &Node, stored: &Node) -> Option<Conversion> {
    use Physical::*;
    let types = (stored.get_physical_type(), hive.get_physical_type());
    Some(match (meaning(stored)?, meaning(plain)?, types) {
        (LogicalMeaning::Itself, LogicalMeaning::Timestamp(_), (INT96, _)) => Conversion::Unchanged,
        (LogicalMeaning::Timestamp(unit), LogicalMeaning::Timestamp(wanted), (INT64, _)) => {
            Conversion::Timestamp(match unit {
                TimeUnit::MILLIS => ArrowUnit::Millisecond,
                TimeUnit::MICROS => ArrowUnit::Microsecond,
                TimeUnit::NANOS if wanted == unit => ArrowUnit::Nanosecond,
                TimeUnit::NANOS => return None,
            })
        }
        (LogicalMeaning::Decimal { .. }, ..) if values_fit(hive, stored) => Conversion::Unchanged,
        (from @ LogicalMeaning::Decimal { .. }, to, (INT32 | INT64 | FIXED_LEN_BYTE_ARRAY, _))
            if from == to && stored.get_precision() <= plain.get_precision() =>
        {
            let &Node::PrimitiveType { type_length, .. } = hive else { return None };
            Conversion::Decimal(type_length as usize)
        }
        (LogicalMeaning::Itself, LogicalMeaning::Itself, (INT32, INT64)) => Conversion::IntToLong,
        (LogicalMeaning::Itself, LogicalMeaning::Itself, (FLOAT, DOUBLE)) => {
            Conversion::FloatToDouble
        }
        _ if !values_fit(plain, stored) => return None,
        (.., (FIXED_LEN_BYTE_ARRAY, _)) => Conversion::AddLength,
        _ => Conversion::Unchanged,
    })
}

#[derive(PartialEq)]
enum LogicalMeaning {
    /// A number, or bytes that may be text.
    Itself,
    Decimal {
        scale: i32,
    },
    Date,
    Time(TimeUnit),
    /// Whether it is adjusted to UTC is the table's to say.
    Timestamp(TimeUnit),
}

fn meaning(leaf: &Node) -> Option<LogicalMeaning> {
    use ConvertedType::*;
    let info = leaf.get_basic_info();
    Some(match (info.logical_type_ref(), info.converted_type()) {
        (Some(LogicalType::Time { unit, .. }), _) => LogicalMeaning::Time(*unit),
        (Some(LogicalType::Timestamp { unit, .. }), _) => LogicalMeaning::Timestamp(*unit),
        (_, TIME_MICROS) => LogicalMeaning::Time(TimeUnit::MICROS),
        (_, TIMESTAMP_MICROS) => LogicalMeaning::Timestamp(TimeUnit::MICROS),
        (_, DECIMAL) => LogicalMeaning::Decimal { scale: leaf.get_scale() },
        (_, DATE) => LogicalMeaning::Date,
        (_, UTF8 | ENUM | JSON | INT_8 | INT_16 | INT_32 | INT_64)
        | (None | Some(LogicalType::Uuid), NONE) => LogicalMeaning::Itself,
        _ => return None,
    })
}
