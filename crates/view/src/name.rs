//! A view's name: `BASE-COMMIT-SCHEMA-HASH.parquet`.
//!
//! The commit and schema let any mount find a superseded view again. The hash covers all else
//! that decides the bytes, so the kernel may keep a view for good.

use std::cell::RefCell;
use std::sync::Arc;

use iceberg::spec::SchemaRef;
use parquet::file::properties::DEFAULT_CREATED_BY as PARQUET_LIBRARY;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use tarnfs_table::{Slice, SliceFile, ViewOrigin};

use crate::{ViewForm, ViewKind};

/// Raise this with any change to the bytes of a view.
const ENGINE: u32 = 4;

pub fn of(kind: ViewKind, form: ViewForm, schema: &SchemaRef, slice: Option<&Slice>) -> String {
    let engine =
        (ENGINE, env!("CARGO_PKG_VERSION"), PARQUET_LIBRARY, zstd::zstd_safe::version_number());
    let rows = slice.map(|slice| {
        let size = if let SliceFile::Stored { size, .. } = slice.base { size } else { 0 };
        let dead = slice.dead.as_ref().map(|dead| (dead.id(), dead.count()));
        (size, dead, slice.mapping.id(), &slice.constants)
    });
    let hash = xxh3_64(format!("{:?}", (engine, kind, form, digest(schema), rows)).as_bytes());
    let base = slice.map_or(0, |slice| xxh3_64(slice.base.id().as_bytes()));
    let changed_by = slice.map_or(0, |slice| slice.changed_by);
    let schema_id = schema.schema_id().cast_unsigned();
    format!("{base:016x}-{changed_by}-{schema_id}-{hash:016x}.parquet")
}

/// Reads back the commit and the schema, where `name` has the form of a view's.
pub fn origin(name: &str) -> Option<ViewOrigin> {
    let parts: Vec<_> = name.strip_suffix(".parquet")?.split('-').collect();
    let [base, changed_by, schema_id, hash] = parts[..] else { return None };
    let schema_id = schema_id.parse::<u32>().ok()?.cast_signed();
    let origin = ViewOrigin { changed_by: changed_by.parse().ok()?, schema_id };
    (base.len() == 16 && hash.len() == 16).then_some(origin)
}

/// A listing names every slice under one schema, so the last digest is worth keeping.
fn digest(schema: &SchemaRef) -> u128 {
    thread_local!(static LAST: RefCell<Option<(SchemaRef, u128)>> = const { RefCell::new(None) });
    LAST.with_borrow_mut(|last| {
        last.take_if(|(seen, _)| !Arc::ptr_eq(seen, schema));
        let compute = || {
            // Debug output would include lookup tables, whose order differs between processes.
            let columns = serde_json::to_vec(schema.as_struct()).unwrap_or_default();
            (schema.clone(), xxh3_128(&columns))
        };
        last.get_or_insert_with(compute).1
    })
}
