//! Chooses types for columns that no table has yet, from every row of a file.
//!
//! Each block's values are reduced to a `InferredType` for each column, the shapes of all blocks are
//! merged, and each becomes the narrowest type that leaves room for later rows. A type that the
//! file does not declare is a guess. `guess` marks its column.

mod numbers;
mod shape;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use chrono_tz::Tz;
use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType, Type,
};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail, contain_panic};

use self::shape::{InferredMembers, InferredType};
use crate::block::{RawBlock, RawValues, shown};
use crate::names::{self, Names};

use crate::source::ExpectedColumns;
use crate::source::events::EventOrigin;
use crate::source_type::{SourceType, holding_both};
use crate::value::ParsingRules;
use crate::{Input, TargetTable, differences, guess, limits, refusal};

/// The schema of a table that the file, and others like it, can be dropped into. Every column is
/// optional. Nanosecond types are chosen only if the property `format-version` is 3.
pub fn infer(
    env: &Arc<Env>,
    input: &Input,
    properties: &BTreeMap<String, String>,
) -> Result<Schema> {
    let nothing = TargetTable::new(Arc::new(Schema::builder().build()?), properties.clone());
    let expected = nothing.expected(env, input)?;
    let has_nanos = properties.get("format-version").is_some_and(|version| version == "3");
    let columns = contain_panic(|| new_columns(env, input, &expected, has_nanos, 0));
    let columns = columns.map_err(|error| refusal(error, &input.name))?;
    if columns.is_empty() {
        bail!(Invalid, "{}: the file has no columns to make a table of", input.name);
    }
    let fields = Numbering { last_id: 0, has_nanos }.columns(columns);
    Ok(Schema::builder().with_fields(fields).build()?)
}

/// The table's schema with the file's new columns, if the table takes them and there are any.
/// A column with no value yet is left until a file shows its type.
pub fn widened(
    env: &Arc<Env>,
    input: &Input,
    target: &TargetTable,
    last_column_id: i32,
) -> Result<Option<Schema>> {
    let expected = target.expected(env, input)?;
    if !expected.settings.auto_add {
        return Ok(None);
    }
    let mut input = input.clone();
    input.levels.retain(|(name, _)| !target.is_transform_level(name));
    let known = target.schema.field_id_to_fields().values();
    let known = known.filter(|field| field.field_type.is_primitive()).count();
    let columns = contain_panic(|| new_columns(env, &input, &expected, false, known));
    let mut columns = columns.map_err(|error| refusal(error, &input.name))?;
    columns.retain(|column| !matches!(column.shape, InferredType::Unknown));
    if columns.is_empty() {
        return Ok(None);
    }
    let fields = Numbering { last_id: last_column_id, has_nanos: false }.columns(columns);
    Ok(Some(target.schema.as_ref().clone().into_builder().with_fields(fields).build()?))
}

struct NewColumn {
    name: String,
    shape: InferredType,
    is_declared: bool,
}

/// The columns, in the file or its path, that the table lacks. `known` counts those that it has.
fn new_columns(
    env: &Env,
    input: &Input,
    expected: &Arc<ExpectedColumns>,
    has_nanos: bool,
    known: usize,
) -> Result<Vec<NewColumn>> {
    let is_typed = |origin: &Arc<EventOrigin>| {
        origin.declares_its_columns()
            && origin
                .columns
                .iter()
                .all(|(name, of)| of.is_some() || !is_new(name, &expected.names))
    };
    // Splitting a stream has found all that its events declare.
    let mut columns = match input.is_routed && input.origins.all().iter().all(is_typed) {
        true => Vec::new(),
        false => columns_by_value(env, input, expected, has_nanos, known)?,
    };
    let declared = declared_columns(input, &expected.names);
    let taken: HashSet<_> =
        declared.iter().filter(|it| it.1.is_some()).map(|it| names::fold(&it.0)).collect();
    let places: HashMap<_, _> =
        declared.iter().enumerate().map(|(place, it)| (names::fold(&it.0), place)).collect();
    columns.retain(|column| !taken.contains(&names::fold(&column.name)));
    for (name, of) in declared {
        let Some(SourceType { element, dimensions, .. }) = of else { continue };
        let element = InferredType::Exactly(differences::portable(&element));
        let shape = (0..dimensions).fold(element, |inner, _| InferredType::List(Box::new(inner)));
        columns.push(NewColumn { name, shape, is_declared: true });
    }
    columns.sort_by_key(|column| {
        places.get(&names::fold(&column.name)).copied().unwrap_or(usize::MAX)
    });
    limits::check_columns(known + columns.len())?;
    columns.into_iter().map(NewColumn::within_limits).collect()
}

/// The new columns that a file's events declare, each with a type that holds all that it has had.
fn declared_columns(input: &Input, table: &Names) -> Vec<(String, Option<SourceType>)> {
    let (mut columns, mut places) = (Vec::<(String, Option<SourceType>)>::new(), HashMap::new());
    for origin in input.origins.all() {
        for (name, later) in origin.columns.iter().filter(|(name, _)| is_new(name, table)) {
            let place = *places.entry(names::fold(name)).or_insert(columns.len());
            match (columns.get_mut(place), later) {
                (None, _) => columns.push((name.clone(), later.clone())),
                (Some((_, Some(known))), Some(later)) => {
                    known.element = holding_both(&known.element, &later.element)
                        .unwrap_or(PrimitiveType::String);
                }
                (Some((_, known)), _) => *known = None,
            }
        }
    }
    columns
}

impl NewColumn {
    fn within_limits(self) -> Result<Self> {
        let Self { name, shape, .. } = &self;
        if shape.depth() > limits::TYPE_NESTING {
            bail!(
                Limit,
                "column {name}: its type would be nested deeper than the limit of {}; add it as a \
                 string column, which keeps JSON as text",
                limits::TYPE_NESTING
            );
        }
        if name.len() + shape.longest_path() > limits::NAME_BYTES {
            let (name, limit) = (shown(name), limits::NAME_BYTES);
            bail!(Limit, "column {name}: a name is longer than the limit of {limit} bytes");
        }
        Ok(self)
    }
}

/// The new columns, with the types that their values show or that Parquet declares.
fn columns_by_value(
    env: &Env,
    input: &Input,
    expected: &Arc<ExpectedColumns>,
    has_nanos: bool,
    known: usize,
) -> Result<Vec<NewColumn>> {
    let expected =
        &Arc::new(ExpectedColumns { is_surveyed: true, ..ExpectedColumns::clone(expected) });
    let (source, rules) = super::open(input, expected, Tz::UTC)?;
    let (ragged, rules) = (source.ragged, Arc::new(rules));
    let (shared_rules, shared) = (rules.clone(), expected.clone());
    // A drop's bad rows are dealt with when it is read, and a sample for a new table must have none.
    let work = move |block: &RawBlock| match block.malformed.first().filter(|_| known == 0) {
        Some(row) => Err(row.error.clone()),
        None => shapes(block, &shared.names, &shared_rules, has_nanos).map(Some),
    };
    let (mut columns, mut declared_count) = (InferredMembers::default(), 0);
    for found in super::decode(env, source, work)? {
        let (found, declared) = found?;
        columns.merge(found);
        declared_count = if declared { columns.shapes.len() } else { 0 };
        if columns.leaves > 0 {
            limits::check_columns(known + columns.leaves)?;
        }
        if declared || (!ragged && columns.shapes.is_empty()) {
            break;
        }
    }
    for (name, text) in input.levels.iter().filter(|(name, _)| is_new(name, &expected.names)) {
        let shape =
            InferredType::of_column(&RawValues::of_level(text.as_deref()), &rules, has_nanos);
        columns.add(name, shape.map_err(|refusal| refusal.at("the path", name))?);
    }
    let column = |(position, (name, shape))| NewColumn {
        name,
        shape,
        is_declared: position < declared_count,
    };
    Ok(columns.shapes.into_iter().enumerate().map(column).collect())
}

fn is_new(name: &str, table: &Names) -> bool {
    table.find(name).is_none() && !names::is_index(name) && !names::is_marker(name)
}

/// The block's new columns, and whether the file declares their types, so that it has no more
/// to tell.
fn shapes(
    block: &RawBlock,
    table: &Names,
    rules: &ParsingRules,
    has_nanos: bool,
) -> Result<(InferredMembers, bool)> {
    let mut members = InferredMembers::default();
    for column in block.columns.iter().filter(|column| is_new(&column.name, table)) {
        let shape = InferredType::of_column(&column.values, rules, has_nanos);
        let before = members.shapes.len();
        members.add(&column.name, shape.map_err(|r| r.in_file(&block.lines, &column.name))?);
        if members.shapes.len() == before {
            bail!(Invalid, "column {} is given twice; rename or remove one", shown(&column.name));
        }
        limits::check_columns(members.leaves)?;
    }
    let declared = block.columns.iter().any(|column| !matches!(column.values, RawValues::Text(_)));
    Ok((members, declared))
}

/// Makes fields of shapes, with ids in Iceberg's order: a struct's own before those inside them.
struct Numbering {
    last_id: i32,
    has_nanos: bool,
}

impl Numbering {
    fn take_ids(&mut self, count: usize) -> i32 {
        self.last_id += count as i32;
        self.last_id + 1 - count as i32
    }

    /// Any value fits a string, so no guess needs to be recorded for one.
    fn columns(&mut self, columns: Vec<NewColumn>) -> Vec<NestedFieldRef> {
        let ids = self.take_ids(columns.len())..;
        let column = |(id, NewColumn { name, shape, is_declared })| {
            let column = NestedField::optional(id, name, self.choose(shape));
            let is_text = *column.field_type == Type::Primitive(PrimitiveType::String);
            if is_declared || is_text { column } else { guess::mark(column) }.into()
        };
        ids.zip(columns).map(column).collect()
    }

    fn fields(&mut self, shapes: Vec<(String, InferredType)>) -> Vec<NestedFieldRef> {
        let ids = self.take_ids(shapes.len())..;
        let field =
            |(id, (name, shape))| NestedField::optional(id, name, self.choose(shape)).into();
        ids.zip(shapes).map(field).collect()
    }

    fn choose(&mut self, shape: InferredType) -> Type {
        use PrimitiveType as P;
        Type::Primitive(match shape {
            InferredType::Exactly(exact) => exact,
            InferredType::Number(numbers) => numbers.choose(),
            InferredType::Moment { has_time: false, .. } => P::Date,
            InferredType::Moment { has_offset: false, has_nanos: false, .. } => P::Timestamp,
            InferredType::Moment { has_nanos: false, .. } => P::Timestamptz,
            InferredType::Moment { has_offset: false, .. } if self.has_nanos => P::TimestampNs,
            InferredType::Moment { .. } if self.has_nanos => P::TimestamptzNs,
            InferredType::List(element) => {
                let id = self.take_ids(1);
                let element = NestedField::list_element(id, self.choose(*element), false);
                return Type::List(ListType::new(element.into()));
            }
            InferredType::Map(key, value) => {
                let id = self.take_ids(2);
                let key = NestedField::map_key_element(id, self.choose(*key));
                let value = NestedField::map_value_element(id + 1, self.choose(*value), false);
                return Type::Map(MapType::new(key.into(), value.into()));
            }
            InferredType::Struct(members) if !members.shapes.is_empty() => {
                return Type::Struct(StructType::new(self.fields(members.shapes)));
            }
            InferredType::Unknown
            | InferredType::Blank
            | InferredType::Moment { .. }
            | InferredType::Struct(_) => P::String,
        })
    }
}
