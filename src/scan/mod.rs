//! Slices to live rows, and the difference between two snapshots.

mod changes;
mod net;

use std::sync::Arc;

use iceberg::spec::SchemaRef;

pub use changes::Changes;

use crate::env::Env;
use crate::error::Result;
use crate::stored::{Batches, Rows};
use crate::table::Slice;

/// A slice's live rows in file order, with the columns of `schema`.
pub fn live_rows(env: &Arc<Env>, slice: &Slice, schema: &SchemaRef) -> Result<Batches> {
    let dead = slice.dead_rows(env)?;
    slice.open(env)?.batches(schema, &slice.mapping, &slice.constants, Rows::Except(&dead), None)
}

/// The live rows of one slice after another, each opened when its turn comes.
pub fn all_rows(env: &Arc<Env>, slices: Vec<Arc<Slice>>, schema: &SchemaRef) -> Batches {
    let (env, schema) = (env.clone(), schema.clone());
    chain(slices.into_iter().map(move |slice| live_rows(&env, &slice, &schema)))
}

fn chain(parts: impl Iterator<Item = Result<Batches>> + Send + 'static) -> Batches {
    Box::new(
        parts.flat_map(|part| part.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))),
    )
}
