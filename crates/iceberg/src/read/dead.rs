//! Reading the positions of a data file's dead rows from its delete files.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use iceberg::spec::{DataContentType, NestedField, PrimitiveType, Schema, SchemaRef, Type};
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::memory::memo_key;
use tarnfs_base::store::Location;
use tarnfs_table::DeadRows;
use tarnfs_table::parquet_file::{Mapping, RowFilter};

use super::equality::{self, SchemasAndSpecs};
use crate::metadata::manifest::PATH_FIELD;
use crate::metadata::paths::{self, RecordedPath};
use crate::metadata::puffin;
use crate::{FileEntry, IcebergTable};

memo_key!(pub(super) PositionsKey(&'a Location) => Positions);

pub(crate) const POSITION_FIELD: i32 = 2_147_483_545;
/// Ends the names of tarnfs's position delete files.
pub(crate) const OWN_SUFFIX: &str = "-dead.parquet";

/// The positions in one delete file, by the path of their data file.
pub(crate) type Positions = HashMap<String, RoaringTreemap>;

pub(crate) struct DeletedRows {
    env: Arc<Env>,
    data: Arc<FileEntry>,
    deletes: Vec<Arc<FileEntry>>,
    columns: Arc<SchemasAndSpecs>,
    mapping: Mapping,
}

impl DeletedRows {
    pub fn of(
        table: &IcebergTable,
        data: &Arc<FileEntry>,
        deletes: &[Arc<FileEntry>],
        mapping: &Mapping,
    ) -> Option<Arc<dyn DeadRows>> {
        (!deletes.is_empty()).then(|| {
            Arc::new(Self {
                env: table.env.clone(),
                data: data.clone(),
                deletes: deletes.to_vec(),
                columns: table.columns.clone(),
                mapping: mapping.clone(),
            }) as _
        })
    }
}

impl FileEntry {
    /// The positions in a deletion vector; `None` for any other kind of file.
    pub fn read_vector(&self, env: &Env) -> Result<Option<RoaringTreemap>> {
        let Some((offset, length)) = self.blob() else { return Ok(None) };
        let read = || env.store.get_range(&self.location, offset..offset.saturating_add(length));
        let blob = paths::cached(env, &self.location, &offset.to_string(), read)?;
        puffin::decode_vector(&blob).map(Some)
    }
}

/// The rows of one data file that a position delete file or a deletion vector names.
pub(crate) fn positions(
    env: &Arc<Env>,
    data: &FileEntry,
    delete: &FileEntry,
) -> Result<RoaringTreemap> {
    let location = &delete.location;
    if let Some(vector) = delete.read_vector(env)? {
        return Ok(vector);
    }
    let by_path =
        env.memory.memo(&PositionsKey(location), || read_positions(env, delete).map(weighed))?;
    let data = RecordedPath::new(&data.path);
    let named = by_path.iter().filter(|(path, _)| data.is(RecordedPath::new(path)));
    Ok(named.fold(RoaringTreemap::new(), |all, (_, positions)| all | positions))
}

/// Whether tarnfs wrote a position delete file. A data file's own never share a position.
pub(crate) fn is_own(delete: &FileEntry) -> bool {
    delete.path.ends_with(OWN_SUFFIX) && delete.data_file().is_some()
}

impl DeadRows for DeletedRows {
    fn id(&self) -> String {
        let reaches = self.deletes.iter().filter_map(|delete| delete.reach.as_ref());
        format!("{:032x}", reaches.fold(0u128, |sum, reach| sum.wrapping_add(reach.digest)))
    }

    fn count(&self) -> Option<u64> {
        match &self.deletes[..] {
            [only] if only.blob().is_some() => only.data_file().map(|_| only.rows),
            all => all
                .iter()
                .try_fold(0, |sum, delete| delete.rows.checked_add(sum).filter(|_| is_own(delete))),
        }
    }

    fn read(&self) -> Result<RoaringTreemap> {
        let (by_value, by_position): (Vec<_>, Vec<_>) = (self.deletes.iter().map(Arc::as_ref))
            .partition(|delete| delete.content == DataContentType::EqualityDeletes);
        let mut dead =
            equality::matches(&self.env, &self.columns, &self.mapping, &self.data, by_value)?;
        let read =
            |delete: &FileEntry| positions(&self.env, &self.data, delete).context(&delete.location);
        for positions in self.env.parallel_io(by_position, read)? {
            dead |= positions;
        }
        Ok(dead)
    }
}

pub(crate) fn position_schema() -> Result<SchemaRef> {
    let path =
        NestedField::required(PATH_FIELD, "file_path", Type::Primitive(PrimitiveType::String));
    let position =
        NestedField::required(POSITION_FIELD, "pos", Type::Primitive(PrimitiveType::Long));
    Ok(Arc::new(Schema::builder().with_fields([path.into(), position.into()]).build()?))
}

/// Spares the next reader a delete file that was just written.
pub(crate) fn remember(env: &Env, location: &Location, positions: Positions) {
    let (positions, weight) = weighed(positions);
    env.memory.insert(&PositionsKey(location), Arc::new(positions), weight);
}

fn weighed(positions: Positions) -> (Positions, usize) {
    let weight = positions.iter().map(|(path, rows)| path.len() + rows.serialized_size()).sum();
    (positions, weight)
}

pub(crate) fn read_positions(env: &Arc<Env>, delete: &FileEntry) -> Result<Positions> {
    let file = delete.file().open(env)?;
    let mut found = Positions::new();
    for batch in
        file.batches(&position_schema()?, &Mapping::Name(None), &[], RowFilter::All, None)?
    {
        let batch = batch?;
        let paths = batch.column(0).as_string_opt::<i32>();
        let columns = paths.zip(batch.column(1).as_primitive_opt::<Int64Type>());
        let (paths, positions) =
            columns.ok_or_else(|| err!(Corrupt, "is not a position delete file"))?;
        for run in arrow::compute::partition(&batch.columns()[..1])?.ranges() {
            let rows = found.entry(paths.value(run.start).to_owned()).or_default();
            let positions = &positions.values()[run];
            if let Some(position) = positions.iter().find(|position| **position < 0) {
                bail!(Corrupt, "deletes the position {position}");
            }
            // The specification has them sorted, and appending is far quicker than inserting.
            let unsigned = || positions.iter().map(|position| position.cast_unsigned());
            if rows.append(unsigned()).is_err() {
                rows.extend(unsigned());
            }
        }
    }
    Ok(found)
}
