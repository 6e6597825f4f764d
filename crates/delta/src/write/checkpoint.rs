//! Writes a checkpoint: one Parquet file of a version's whole state, so that no reader need replay
//! the commits before it. The kernel works out the rows, in the V2 form where the table has that.

use std::sync::Arc;

use arrow::compute::{filter_record_batch, is_null};
use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::json;

use tarnfs_base::error::{Result, contain_panic};

use crate::DeltaTable;
use crate::actions::Protocol;
use crate::definition::{DeltaDefinition, configuration};
use crate::kernel::{LogEngine, kernel_error};

const DEFAULT_INTERVAL: u64 = 10;

pub fn write_if_due(table: &DeltaTable, version: u64) -> Result<()> {
    let interval = table.definition.properties().at_least(1, "delta.checkpointInterval")?;
    if !version.is_multiple_of(interval.unwrap_or(DEFAULT_INTERVAL)) {
        return Ok(());
    }
    write(table, version, true)
}

/// Writes the checkpoint from which a log is to begin, once the files that earlier versions removed
/// have been deleted. It has none of their tombstones, which may keep their statistics.
pub fn write_first_checkpoint(table: &DeltaTable, version: u64) -> Result<()> {
    write(table, version, false)
}

fn write(table: &DeltaTable, version: u64, has_tombstones: bool) -> Result<()> {
    let (store, log) = (&table.env.store, table.root().join("_delta_log"));
    let (bytes, actions) = contain_panic(|| encode(table, version, has_tombstones))?;
    store.put(&log.join(&format!("{version:020}.checkpoint.parquet")), bytes.into())?;
    let (hint, json) = (log.join("_last_checkpoint"), json!({"version": version, "size": actions}));
    store.delete_checksum(&hint)?;
    store.put(&hint, format!("{json}\n").into())
}

/// The checkpoint's bytes, and how many actions it has.
fn encode(table: &DeltaTable, version: u64, has_tombstones: bool) -> Result<(Vec<u8>, usize)> {
    let engine = LogEngine::new(&table.env, table.root());
    let snapshot = engine.replay(Some(version))?;
    // The kernel refuses a table whose constraints it could not enforce, though a checkpoint adds no
    // row. It copies the real protocol from the log, so it is shown one without the writers' features.
    let DeltaDefinition { protocol, metadata, .. } =
        DeltaDefinition::of(snapshot.table_configuration())?;
    let mapping = (protocol.min_reader_version == 2).then(|| vec!["columnMapping".to_owned()]);
    let features = Some(protocol.reader_features.or(mapping).unwrap_or_default());
    let shown = Protocol {
        min_reader_version: 3,
        min_writer_version: 7,
        reader_features: features.clone(),
        writer_features: features,
    };
    let shown = configuration(table.root(), &shown, &metadata, version)?;
    let snapshot = delta_kernel::Snapshot::new(snapshot.log_segment().clone(), shown);
    let checkpoint = Arc::new(snapshot.map_err(kernel_error)?).create_checkpoint_writer(&engine);
    let (mut writer, mut actions) = (None, 0);
    for rows in checkpoint.and_then(|it| it.checkpoint_data(&engine)).map_err(kernel_error)? {
        let rows = rows.and_then(|rows| rows.apply_selection_vector().try_into_record_batch());
        let mut rows = rows.map_err(kernel_error)?;
        if let Some(removals) = rows.column_by_name("remove").filter(|_| !has_tombstones) {
            rows = filter_record_batch(&rows, &is_null(removals)?)?;
        }
        let writer = match &mut writer {
            Some(writer) => writer,
            none => {
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
                let options = ArrowWriterOptions::new().with_properties(properties.build());
                let options = options.with_skip_arrow_metadata(true);
                none.insert(ArrowWriter::try_new_with_options(Vec::new(), rows.schema(), options)?)
            }
        };
        writer.write(&rows)?;
        actions += rows.num_rows();
    }
    Ok((writer.map(ArrowWriter::into_inner).transpose()?.unwrap_or_default(), actions))
}
