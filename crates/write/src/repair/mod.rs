//! Putting things right: undoing one commit ([`revert`]), and removing keys for good ([`purge`]).
//!
//! Both find the stored rows that must go by themselves, and then commit through an ordinary plan
//! in which the ordering column has no say. Both also [`forget`] some remembered deletes.

mod forget;
mod purge;
mod revert;
mod search;

use std::collections::BTreeMap;
use std::sync::Arc;

use roaring::RoaringTreemap;

use tarnfs_base::error::Result;
use tarnfs_input::DropMode;
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{Change, DropSource, WriteBase};

pub use purge::{PurgePlan, plan_purge, purge};
pub use revert::{CommitRows, RevertRequest, Reverted, revert};
pub use search::KeySearch;

use crate::drops::{DropReader, DropSchema, ReadDrop};
use crate::plan::CommitPlan;
use crate::{DropRequest, sort_budget};

/// Positions of rows, by their file's place among a version's live files.
pub type RowsByFile = BTreeMap<usize, RoaringTreemap>;

/// The change that deletes some stored rows, and upserts whole rows whatever their ordering values.
fn forced_change(
    base: &Arc<dyn WriteBase>,
    deleted: RowsByFile,
    rows: Batches,
    source: &DropSource,
) -> Result<Change> {
    let (env, schema) = (base.env(), Arc::new(DropSchema::current(&**base)?));
    let request = DropRequest::new(DropMode::Upsert, Vec::new(), Vec::new());
    let mut reader = DropReader::new(env, &schema, &request, 0);
    reader.repair = Some(Arc::new(deleted));
    let mut rows = ReadDrop::read(reader.clone(), reader.copied(rows), sort_budget(env), false)?;
    CommitPlan::build(base, &schema, &mut [&mut rows])?.change(&**base, vec![source.clone()])
}
