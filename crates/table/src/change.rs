//! What one commit does to a table, in terms that every format can record.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use iceberg::spec::{Datum, Literal, PrimitiveLiteral, SchemaRef, Struct};
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::store::Location;

use crate::{Counts, DropSource, RememberedDeletes, RoutedRows};

/// The field id of the column that follows the table's own in a file of its change feed.
pub const CHANGE_TYPE: i32 = i32::MAX - 1001;

#[derive(Default)]
pub struct Change {
    pub added: Vec<Arc<WrittenFile>>,
    /// The files that leave the table.
    pub removed: Vec<Location>,
    /// The newly dead rows of files that stay, or of added files. Each is given once.
    pub dead: Vec<(Location, RoaringTreemap)>,
    /// In a table with file groups, the new rows. Only the format can name the files for them.
    pub routed: Option<RoutedRows>,
    /// Where the table keeps a change feed, the files of this commit's part of it.
    pub change_files: Vec<Arc<WrittenFile>>,
    /// For a compaction, which changes no row, the sequence number of the version that it read.
    pub compacts: Option<i64>,
    /// A schema to make current in the same commit.
    pub schema: Option<SchemaRef>,
    pub counts: Counts,
    pub sources: Vec<DropSource>,
    /// `None` keeps those that the table has.
    pub remembered_deletes: Option<RememberedDeletes>,
    /// The stored files that only this change names.
    pub uncommitted: Vec<Arc<UncommittedFiles>>,
}

/// A durable Parquet file that is ready to be added to a table.
#[derive(Debug)]
pub struct WrittenFile {
    pub location: Location,
    pub bytes: u64,
    pub rows: u64,
    pub spec_id: i32,
    pub partition: Struct,
    pub sort_order_id: i64,
    /// Where each row group begins.
    pub split_offsets: Vec<i64>,
    pub columns: Vec<ColumnStatistics>,
}

/// What is known of one leaf column of a file. Inside a list or a map, that is only its size.
#[derive(Debug, Default)]
pub struct ColumnStatistics {
    pub field_id: i32,
    pub bytes: u64,
    /// Nulls and NaNs are included.
    pub values: Option<u64>,
    pub nulls: Option<u64>,
    pub nans: Option<u64>,
    /// The bounds of the other values. Those of long text are cut, and are not values themselves.
    pub bounds: Option<(Datum, Datum)>,
}

/// A bit for each negative float of a partition. The library takes -0.0 for 0.0, but rows are read
/// with their file's partition values, so the two must be told apart.
pub fn float_signs(partition: &Struct) -> u64 {
    let is_negative = |value: Option<&Literal>| match value {
        Some(Literal::Primitive(PrimitiveLiteral::Float(value))) => value.0.is_sign_negative(),
        Some(Literal::Primitive(PrimitiveLiteral::Double(value))) => value.0.is_sign_negative(),
        _ => false,
    };
    partition.iter().fold(0, |signs, value| signs.rotate_left(1) ^ u64::from(is_negative(value)))
}

/// Stored files that no snapshot names yet. Dropping this removes them, unless they were in a
/// change that landed, or may have.
pub struct UncommittedFiles {
    env: Arc<Env>,
    locations: Vec<Location>,
    is_kept: AtomicBool,
}

impl UncommittedFiles {
    pub fn new(env: &Arc<Env>) -> Self {
        Self { env: env.clone(), locations: Vec::new(), is_kept: AtomicBool::new(false) }
    }

    /// Takes charge of a file that is about to be created.
    pub fn add(&mut self, location: Location) -> Location {
        self.locations.push(location.clone());
        location
    }

    pub fn set_kept(&self, is_kept: bool) {
        self.is_kept.store(is_kept, Ordering::Relaxed);
    }
}

impl Drop for UncommittedFiles {
    fn drop(&mut self) {
        if !*self.is_kept.get_mut() {
            let files = std::mem::take(&mut self.locations);
            // After one failure the store is likely down, and orphan cleanup takes the rest.
            let _ = self.env.parallel_io(files, |file| self.env.store.delete(&file));
        }
    }
}
