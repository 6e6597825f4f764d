//! Reads chosen rows of data files, with their row lineage where the table has it.
//!
//! With row lineage, a row's id and the commit that last changed it are either stored in two
//! reserved columns, or follow from its position and what the table records of its file.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::Int64Type;
use iceberg::metadata_columns::{
    RESERVED_FIELD_ID_LAST_UPDATED_SEQUENCE_NUMBER as LAST_UPDATED,
    RESERVED_FIELD_ID_ROW_ID as ROW_ID, last_updated_sequence_number_field, row_id_field,
};
use iceberg::spec::{NestedField, SchemaRef};
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_table::parquet_file::{self, Batches, RowFilter, StoredFile};
use tarnfs_table::{TableFile, WriteRules};

/// A schema with the lineage columns after its own, if the table's rows have lineage.
pub fn with_lineage(rules: &WriteRules, schema: &SchemaRef) -> Result<SchemaRef> {
    if !rules.has_row_lineage {
        return Ok(schema.clone());
    }
    let fields = [row_id_field(), last_updated_sequence_number_field()];
    let fields =
        fields.map(|field| Arc::new(NestedField { required: false, ..field.as_ref().clone() }));
    Ok(Arc::new(schema.as_ref().clone().into_builder().with_fields(fields).build()?))
}

/// The positions of a file's live rows.
pub fn live_positions(env: &Arc<Env>, file: &dyn TableFile) -> Result<RoaringTreemap> {
    let mut live = RoaringTreemap::new();
    live.insert_range(0..open(env, file)?.rows());
    Ok(live - &*file.slice().dead_rows(env)?)
}

pub fn open(env: &Arc<Env>, file: &dyn TableFile) -> Result<StoredFile> {
    let (stored, location, rows) = (file.slice().open(env)?, file.location(), file.rows());
    if stored.rows() != rows {
        bail!(
            Corrupt,
            "{location} has {} rows, and the table's metadata says {rows}",
            stored.rows()
        );
    }
    Ok(stored)
}

/// The rows at some positions of a file, in order.
pub fn read(
    env: &Arc<Env>,
    file: &dyn TableFile,
    schema: &SchemaRef,
    positions: RoaringTreemap,
) -> Result<Batches> {
    let (slice, stored) = (file.slice(), open(env, file)?);
    // The reader visits every position that it is given, so it gets the fewer.
    let mut others = RoaringTreemap::new();
    others.insert_range(0..stored.rows());
    let others = (positions.len() > stored.rows() / 2).then(|| others - &positions);
    let rows = others.as_ref().map_or(RowFilter::Only(&positions), RowFilter::Except);
    let batches = stored.batches(schema, &slice.mapping, &slice.constants, rows, None)?;
    let place = |id| schema.as_struct().fields().iter().position(|field| field.id == id);
    let (row_id, last_updated) = (place(ROW_ID), place(LAST_UPDATED));
    let Some(first_row_id) = file.first_row_id().filter(|_| row_id.or(last_updated).is_some())
    else {
        return Ok(batches);
    };
    let (sequence_number, mut positions) = (file.sequence_number(), positions.into_iter());
    Ok(Box::new(batches.map(move |batch| {
        let (schema, mut columns, _) = batch?.into_parts();
        let mut inherit = |place: usize, inherited: &mut dyn Iterator<Item = i64>| {
            let own = columns[place].as_primitive::<Int64Type>().iter();
            let values = own.zip(inherited).map(|(own, inherited)| own.unwrap_or(inherited));
            columns[place] = Arc::new(Int64Array::from(values.collect::<Vec<_>>()));
        };
        if let Some(place) = row_id {
            inherit(
                place,
                &mut positions.by_ref().map(|position| first_row_id.wrapping_add(position as i64)),
            );
        }
        if let Some(place) = last_updated {
            inherit(place, &mut std::iter::repeat(sequence_number));
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    })))
}

/// A batch for each file, and the batch and row of each row that was asked for.
type FetchedRows = (Vec<RecordBatch>, Vec<(usize, usize)>);

/// Some columns of rows that are given by file and position.
pub fn fetch(
    env: &Arc<Env>,
    files: &[Arc<dyn TableFile>],
    schema: &SchemaRef,
    wanted: &[(usize, u64)],
) -> Result<FetchedRows> {
    let mut by_file: BTreeMap<usize, Vec<(u64, usize)>> = BTreeMap::new();
    for (index, (file, position)) in wanted.iter().enumerate() {
        by_file.entry(*file).or_default().push((*position, index));
    }
    let mut places = vec![(0, 0); wanted.len()];
    for (batch, rows) in by_file.values_mut().enumerate() {
        rows.sort_unstable();
        rows.iter().enumerate().for_each(|(row, (_, index))| places[*index] = (batch, row));
    }
    let arrow = parquet_file::arrow_schema(schema)?;
    let read_file = |(file, rows): (usize, Vec<(u64, usize)>)| {
        let positions = rows.iter().map(|(position, _)| *position).collect();
        let batches = read(env, &*files[file], schema, positions)?.collect::<Result<Vec<_>>>()?;
        Ok(concat_batches(&arrow, &batches)?)
    };
    // Each reader may hold a row group's chunks, so they are as few as the cores.
    Ok((env.parallel(by_file.into_iter().collect(), read_file)?, places))
}
