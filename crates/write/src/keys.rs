//! Keys and ordering values as bytes that compare as the values do.
//!
//! Arrow's row format gives each column a self-delimiting encoding, so (`a,b`, `c`) and
//! (`a`, `b,c`) differ, and null is below every value.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, RecordBatch};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::compute::SortOptions;
use arrow::row::{RowConverter, SortField};
use iceberg::spec::{NestedFieldRef, Schema, SchemaRef};

use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::{Grouping, WriteBase};

/// Where a schema has its key and its ordering column.
#[derive(Clone, PartialEq)]
pub struct Keys {
    pub schema: SchemaRef,
    /// In order of field id, as the identifier fields are a set, and then the columns of the scope.
    /// Empty where the table appends.
    pub key: Vec<usize>,
    pub scope: Option<KeyScope>,
    pub ordering: Option<usize>,
}

/// Where a key is unique only within a partition, that partition's path is its last part.
#[derive(Clone)]
pub struct KeyScope {
    /// How many of the key's last columns serve only to give the path.
    columns: usize,
    grouping: Arc<dyn Grouping>,
}

/// The rest of it follows from a table's properties, which are compared with its keys.
impl PartialEq for KeyScope {
    fn eq(&self, other: &Self) -> bool {
        self.columns == other.columns
    }
}

impl Keys {
    /// `schema` is the table's own, or that with more columns after them.
    pub fn new(table: &dyn WriteBase, schema: &SchemaRef) -> Result<Self> {
        let fields = schema.as_struct().fields();
        let mut ids = table.rules()?.key.clone();
        ids.sort_unstable();
        let place = |id: i32| {
            fields.iter().position(|field| field.id == id).ok_or_else(|| {
                let name = schema.name_by_field_id(id).unwrap_or_default();
                err!(
                    Unsupported,
                    "the key column {name} is inside a struct; tarnfs needs top-level ones"
                )
            })
        };
        let mut key = ids.into_iter().map(place).collect::<Result<Vec<_>>>()?;
        let grouping = table.grouping()?.filter(|it| it.is_key_per_partition() && !key.is_empty());
        let scope = grouping.map(|grouping| {
            let (names, own) = (grouping.partition_columns(), key.clone());
            let is_scope = |at: &usize| names.contains(&fields[*at].name) && !own.contains(at);
            key.extend((0..fields.len()).filter(is_scope));
            KeyScope { columns: key.len() - own.len(), grouping }
        });
        let named = table.description().ordering.as_ref().filter(|_| !key.is_empty());
        let ordering = named.map(|name| ordering_place(fields, name)).transpose()?;
        Ok(Self { schema: schema.clone(), key, scope, ordering })
    }

    /// For rows that are appended as they are.
    pub fn none(schema: &SchemaRef) -> Self {
        Self { schema: schema.clone(), key: Vec::new(), scope: None, ordering: None }
    }

    /// The key without the columns of its scope, and those columns.
    pub fn split(&self) -> (&[usize], &[usize]) {
        self.key.split_at(self.key.len() - self.scope.as_ref().map_or(0, |scope| scope.columns))
    }

    pub fn field(&self, place: usize) -> &NestedFieldRef {
        &self.schema.as_struct().fields()[place]
    }

    pub fn key_fields(&self) -> Vec<NestedFieldRef> {
        self.key.iter().map(|place| self.field(*place).clone()).collect()
    }

    pub fn ordering_field(&self) -> Option<NestedFieldRef> {
        self.ordering.map(|place| self.field(place).clone())
    }

    /// Each place once, though the ordering column may be part of the key.
    pub fn key_and_ordering(&self) -> Vec<usize> {
        let outside_key = self.ordering.filter(|ordering| !self.key.contains(ordering));
        self.key.iter().copied().chain(outside_key).collect()
    }

    pub fn of(&self, batch: &RecordBatch) -> Result<BinaryArray> {
        self.of_columns(batch, self.key.iter().copied())
    }

    /// The keys of a batch that has the key's columns at other places.
    pub fn of_columns(
        &self,
        batch: &RecordBatch,
        places: impl IntoIterator<Item = usize>,
    ) -> Result<BinaryArray> {
        let own = places.into_iter().take(self.split().0.len());
        let mut parts: Vec<_> = own.map(|place| batch.column(place).clone()).collect();
        if let Some(scope) = &self.scope {
            parts.push(Arc::new(scope.grouping.partitions(batch)?));
        }
        encode(
            parts.into_iter().map(|part| (part, SortOptions::default())).collect(),
            batch.num_rows(),
        )
    }
}

fn ordering_place(fields: &[NestedFieldRef], name: &str) -> Result<usize> {
    let exact = fields.iter().position(|field| field.name == name);
    match exact.or_else(|| fields.iter().position(|field| field.name.eq_ignore_ascii_case(name))) {
        Some(place) if fields[place].field_type.is_primitive() => Ok(place),
        _ => bail!(
            Unsupported,
            "tarnfs.ordering is {name:?}, which is not a plain column of the table; set it with `tarnfs alter`"
        ),
    }
}

/// A schema of just these columns.
pub fn schema_of(fields: impl IntoIterator<Item = NestedFieldRef>) -> Result<SchemaRef> {
    Ok(Arc::new(Schema::builder().with_fields(fields).build()?))
}

pub fn encode_columns(
    batch: &RecordBatch,
    places: impl IntoIterator<Item = usize>,
) -> Result<BinaryArray> {
    let ascending = |place| (batch.column(place).clone(), SortOptions::default());
    encode(places.into_iter().map(ascending).collect(), batch.num_rows())
}

/// The bytes of each row. With no columns, all rows are equal.
pub fn encode(columns: Vec<(ArrayRef, SortOptions)>, rows: usize) -> Result<BinaryArray> {
    if columns.is_empty() {
        return Ok(BinaryArray::try_new(OffsetBuffer::new_zeroed(rows), Buffer::default(), None)?);
    }
    let (fields, columns): (_, Vec<_>) = columns
        .into_iter()
        .map(|(column, options)| {
            (SortField::new_with_options(column.data_type().clone(), options), column)
        })
        .unzip();
    Ok(RowConverter::new(fields)?.convert_columns(&columns)?.try_into_binary()?)
}
