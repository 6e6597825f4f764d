//! The committed records of a group's logs, in the order in which they merge.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema as ArrowSchema;
use iceberg::spec::SchemaRef;

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_table::parquet_file::{Mapping, RowFilter, StoredFile, conform};

use super::{Merge, arrays};
use crate::read::logs::Log;
use crate::wire::avro;
use crate::wire::avro_schema::AvroSchemaNode;
use crate::wire::deletes::{self, Delete};
use crate::wire::frames::{self, LogBlock, LogBlockKind};

/// A decoded Avro value takes up to a few dozen times its encoded size.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_ROWS: usize = 4096;

/// For a partial update, whether it sets each column of the schema that was asked for.
pub type UpdatedColumns = Option<Arc<[bool]>>;

pub trait Visitor {
    fn rows(&mut self, batch: RecordBatch, partial: &UpdatedColumns) -> Result<()>;
    fn delete(&mut self, _delete: Delete) {}
}

impl Merge {
    /// Passes on every committed record, with the columns of `schema`.
    pub(super) fn visit(&self, schema: &SchemaRef, visitor: &mut dyn Visitor) -> Result<()> {
        self.visit_logs(&self.logs, schema, visitor)
    }

    pub(super) fn visit_logs(
        &self,
        logs: &[Log],
        schema: &SchemaRef,
        visitor: &mut dyn Visitor,
    ) -> Result<()> {
        // A commit is owed a whole block: its only one, or the retry of a torn one.
        let mut owed = BTreeMap::new();
        let mut met = HashSet::new();
        for log in logs {
            let file = log.bytes(&self.env)?;
            // An attempt that tore a block in a file of its own need not sort before its retry.
            let new: HashSet<_> =
                log.commits.iter().filter(|commit| !met.contains(commit)).collect();
            owed.extend(new.iter().map(|commit| (*commit, &log.location)));
            for block in standing(&file) {
                let found = log.commits.binary_search_by_key(&block.instant, |commit| Some(commit));
                let place = format_args!("{}, block at byte {}", log.location, block.offset);
                match (found.ok().and_then(|at| log.commits.get(at)), block.kind) {
                    (_, LogBlockKind::Torn) if log.all_committed => {
                        bail!(Corrupt, "{place}: is damaged")
                    }
                    (Some(commit), LogBlockKind::Torn) => {
                        owed.extend(new.get(commit).map(|_| (commit, &log.location)))
                    }
                    (Some(commit), _) => {
                        owed.remove(commit);
                        met.insert(commit);
                        let mapping = self.mappings.get(commit).unwrap_or(&Mapping::Name(None));
                        self.visit_block(log, &block, schema, mapping, visitor).context(place)?;
                    }
                    (None, _) => {}
                }
            }
        }
        match owed.first_key_value() {
            Some((commit, log)) => {
                bail!(Corrupt, "{log}: a block of commit {commit} is damaged or missing")
            }
            None => Ok(()),
        }
    }

    fn visit_block(
        &self,
        log: &Log,
        block: &LogBlock,
        schema: &SchemaRef,
        mapping: &Mapping,
        visitor: &mut dyn Visitor,
    ) -> Result<()> {
        let written = || {
            Ok(AvroSchemaNode::parse(
                block.schema.ok_or_else(|| err!(Corrupt, "has no schema"))?.as_bytes(),
            )?)
        };
        let places = |written: &AvroSchemaNode| -> Result<Vec<_>> {
            let names: Vec<_> =
                written.fields().iter().map(|(name, _)| (name.as_str(), None)).collect();
            schema.as_struct().fields().iter().map(|field| mapping.find(field, &names)).collect()
        };
        let partial = || -> Result<UpdatedColumns> {
            let places = block
                .partial
                .then(|| written().and_then(|written: Arc<AvroSchemaNode>| places(&written)));
            Ok(places.transpose()?.map(|places| places.iter().map(Option::is_some).collect()))
        };
        match block.kind {
            _ if block.repeats => Ok(()),
            LogBlockKind::Delete => {
                Ok(deletes::read(block.content, &mut |delete| visitor.delete(delete))?)
            }
            LogBlockKind::Avro => {
                let (written, partial) = (written()?, partial()?);
                let places: BTreeSet<_> = places(&written)?.into_iter().flatten().collect();
                avro_batches(block.content, &written, &places, |batch| {
                    visitor.rows(conform(&batch, schema, mapping, &self.constants)?, &partial)
                })
            }
            LogBlockKind::Parquet => {
                let key = format!("{} from byte {}", log.id(), block.offset);
                let file = self.env.cache.file(&key, |out| Ok(out.write_all(block.content)?))?;
                let (file, partial) = (StoredFile::cached(&self.env, &key, file, 0)?, partial()?);
                let mut batches =
                    file.batches(schema, mapping, &self.constants, RowFilter::All, None)?;
                batches.try_for_each(|batch| visitor.rows(batch?, &partial))
            }
            LogBlockKind::HFile => bail!(Unsupported, "an HFile block is not supported"),
            LogBlockKind::Unknown(kind) => {
                bail!(Unsupported, "a block of type {kind} is not supported")
            }
            LogBlockKind::Rollback | LogBlockKind::Changes | LogBlockKind::Torn => Ok(()),
        }
    }
}

/// The blocks that no later block of the same file rolls back.
fn standing(file: &[u8]) -> impl Iterator<Item = LogBlock<'_>> {
    let rollbacks = frames::blocks(file).filter(|block| block.kind == LogBlockKind::Rollback);
    let undone: HashMap<_, _> =
        rollbacks.filter_map(|block| Some((block.target?, block.offset))).collect();
    frames::blocks(file).filter(move |block| {
        let rollback = block.instant.and_then(|instant| undone.get(instant));
        rollback.is_none_or(|offset| *offset < block.offset)
    })
}

fn avro_batches(
    content: &[u8],
    written: &AvroSchemaNode,
    places: &BTreeSet<usize>,
    mut each: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let mut records = frames::records(content)?.peekable();
    while records.peek().is_some() {
        let (mut values, mut bytes) = (Vec::new(), 0);
        while values.len() < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some(record) = records.next()
        {
            let record = record?;
            bytes += record.len();
            values.push(avro::decode(written, record)?);
        }
        let columns = arrays::structs(written, places.iter().copied(), &Vec::from_iter(&values))?;
        let (fields, columns, _) = columns.into_parts();
        let options = RecordBatchOptions::new().with_row_count(Some(values.len()));
        each(RecordBatch::try_new_with_options(
            ArrowSchema::new(fields).into(),
            columns,
            &options,
        )?)?;
    }
    Ok(())
}
