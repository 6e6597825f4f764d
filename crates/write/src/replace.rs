//! What a replace leaves alone: the stored rows that its file has again, value for value.
//!
//! Each stored row is reduced to a hash of 64 bits in one pass, so the cost does not depend on the
//! order that the files are in. A row is compared only with the stored one of its own key, under a
//! seed that is new each time, so a change is missed once in 2^64 changed rows.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::datatypes::DataType;
use bytes::Bytes;
use iceberg::spec::SchemaRef;
use roaring::RoaringTreemap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use tarnfs_base::cache::CachedFile;
use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_table::{Counts, TableFile};

use crate::fold::Folded;
use crate::stored_rows;

const HASH_BYTES: u64 = 8;

pub struct Replacement {
    seed: u64,
    columns: usize,
    /// The hash of every stored row, file after file, in a mapped scratch file.
    hashes: Bytes,
    /// The number of each file's first row among those.
    starts: Vec<u64>,
    /// A bit for each of those rows that the drop has again.
    kept: Vec<u64>,
}

impl Replacement {
    /// `files` are those in which the drop's keys are looked up.
    pub fn new(env: &Arc<Env>, schema: &SchemaRef, files: &[Arc<dyn TableFile>]) -> Result<Self> {
        let (seed, scratch, mut rows) = (env.clock.random(), env.cache.scratch()?, 0u64);
        let mut starts = Vec::new();
        for file in files {
            starts.push(rows);
            rows += stored_rows::open(env, &**file)?.rows();
        }
        env.parallel(files.iter().zip(&starts).collect(), |(file, start)| {
            let (mut all, mut at) = (RoaringTreemap::new(), start * HASH_BYTES);
            all.insert_range(0..file.rows());
            for batch in stored_rows::read(env, &**file, schema, all)? {
                let batch = batch?;
                let hashes = hash_rows(batch.columns(), batch.num_rows(), seed)?;
                let bytes: Vec<u8> = hashes.into_iter().flat_map(u64::to_le_bytes).collect();
                scratch.write_all_at(&bytes, at)?;
                at += bytes.len() as u64;
            }
            Ok(())
        })?;
        let hashes =
            if rows > 0 { CachedFile::from_scratch(scratch)?.map()? } else { Bytes::new() };
        let (columns, kept) =
            (schema.as_struct().fields().len(), vec![0; rows.div_ceil(64) as usize]);
        Ok(Self { seed, columns, hashes, starts, kept })
    }

    /// Takes out the rows that are stored already.
    pub fn leave_unchanged(&mut self, folded: &mut Folded) -> Result<()> {
        let hashes =
            hash_rows(&folded.rows.columns()[..self.columns], folded.rows.num_rows(), self.seed)?;
        let differs = hashes.into_iter().enumerate().map(|(row, hash)| {
            let mut live = folded.stored_rows(row).iter().filter(|stored| stored.is_live);
            // A key that another engine left twice is written again, once.
            let (Some(stored), None) = (live.next(), live.next()) else { return true };
            let number = (self.starts[stored.file] + stored.position) as usize;
            let stored =
                self.hashes.get(number * HASH_BYTES as usize..).and_then(|it| it.first_chunk());
            let is_same = stored == Some(&hash.to_le_bytes());
            self.kept[number / 64] |= u64::from(is_same) << (number % 64);
            !is_same
        });
        let differs = BooleanArray::new(differs.collect(), None);
        folded.retain(&differs)
    }

    /// Makes every other stored row dead, and mends the counts.
    pub fn finish(
        self,
        env: &Arc<Env>,
        files: &[Arc<dyn TableFile>],
        dead: &mut BTreeMap<usize, RoaringTreemap>,
        counts: &mut Counts,
    ) -> Result<()> {
        for (index, file) in files.iter().enumerate() {
            let live = stored_rows::live_positions(env, &**file)?;
            let is_kept = |position: &u64| {
                let number = self.starts.get(index).map(|start| (start + position) as usize);
                number.is_some_and(|number| self.kept[number / 64] >> (number % 64) & 1 == 1)
            };
            let lost: RoaringTreemap = live.iter().filter(|position| !is_kept(position)).collect();
            counts.updated = counts.updated.saturating_sub(live.len() - lost.len());
            counts.deleted += lost.difference_len(&dead.remove(&index).unwrap_or_default());
            dead.extend((!lost.is_empty()).then_some((index, lost)));
        }
        Ok(())
    }
}

pub fn hash_rows(columns: &[ArrayRef], rows: usize, seed: u64) -> Result<Vec<u64>> {
    let mut hashes = vec![seed; rows];
    columns.iter().try_for_each(|column| mix(column, &mut hashes, seed))?;
    Ok(hashes)
}

/// Mixes each row's value into its hash. What lies under a null is no part of the value.
fn mix(column: &ArrayRef, hashes: &mut [u64], seed: u64) -> Result<()> {
    fn each<B: AsRef<[u8]>>(column: &ArrayRef, hashes: &mut [u64], bytes: impl Fn(usize) -> B) {
        let nulls = column.nulls();
        for (row, hash) in hashes.iter_mut().enumerate() {
            *hash = match nulls.is_some_and(|nulls| nulls.is_null(row)) {
                true => xxh3_64_with_seed(b"null", !*hash),
                false => xxh3_64_with_seed(bytes(row).as_ref(), *hash),
            };
        }
    }
    let entries = |hashes: &mut [u64], offsets: &[i32], parts: &[ArrayRef], count| -> Result<()> {
        let inner = hash_rows(parts, count, seed)?;
        let bytes: Vec<u8> = inner.into_iter().flat_map(u64::to_le_bytes).collect();
        let at = |row: usize| offsets[row] as usize * HASH_BYTES as usize;
        each(column, hashes, |row| &bytes[at(row)..at(row + 1)]);
        Ok(())
    };
    match column.data_type() {
        DataType::Utf8 => {
            let values = column.as_string::<i32>();
            each(column, hashes, |row| values.value(row))
        }
        DataType::Binary => each(column, hashes, |row| column.as_binary::<i32>().value(row)),
        DataType::LargeBinary => each(column, hashes, |row| column.as_binary::<i64>().value(row)),
        DataType::FixedSizeBinary(_) => {
            each(column, hashes, |row| column.as_fixed_size_binary().value(row))
        }
        DataType::Boolean => each(column, hashes, |row| [u8::from(column.as_boolean().value(row))]),
        DataType::Struct(_) => {
            let inner = hash_rows(column.as_struct().columns(), column.len(), seed)?;
            each(column, hashes, |row| inner[row].to_le_bytes())
        }
        DataType::List(_) => {
            let list = column.as_list::<i32>();
            entries(hashes, list.value_offsets(), &[list.values().clone()], list.values().len())?
        }
        DataType::Map(..) => {
            let map = column.as_map();
            entries(hashes, map.value_offsets(), map.entries().columns(), map.entries().len())?
        }
        other => {
            let Some(width) = other.primitive_width() else {
                bail!(Internal, "a {other} cannot be compared")
            };
            let data = column.to_data();
            let bytes = &data.buffers()[0][data.offset() * width..];
            each(column, hashes, |row| &bytes[row * width..][..width])
        }
    }
    Ok(())
}
