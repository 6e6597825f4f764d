//! Files that have no segment yet.
//!
//! Building one takes several times as long as reading the file's keys. So the first lookup in a
//! large file only reads them, and a mount then builds the segment in the background. A later lookup
//! that still finds none builds it, as does the first lookup in a small file.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, BinaryArray, RecordBatch};
use bytes::Bytes;

use tarnfs_base::background::Background;
use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result};
use tarnfs_base::memory::memo_key;
use tarnfs_base::pipeline::{self, ResultStream};

use super::{Indexed, IndexedFile, Match, Segment, SegmentWriter, filter};
use crate::keys;
use crate::sort::{gallop, size_of_rows};

// A segment's name. It is kept only while the segment is being built, so that it is built once.
memo_key!(BuildKey(&'a str) => Arc<Segment>);

/// Up to sixteen segments are built at once, each holding one run.
const RUN_BYTES: usize = 2 << 20;
/// The segment of a file with fewer rows than this is built in a few milliseconds.
const LARGE_FILE_ROWS: u64 = 64 << 10;

#[derive(Clone)]
pub struct UnindexedFile {
    pub env: Arc<Env>,
    pub indexed: Arc<Indexed>,
    pub file: IndexedFile,
    /// The file's number in its index.
    pub number: usize,
}

impl UnindexedFile {
    /// Whether this lookup should only read the keys. The cache notes that it has, so that the
    /// next one builds the segment, even in another process.
    pub fn takes_its_one_scan(&self) -> bool {
        let is_large =
            matches!(&self.file, IndexedFile::Live(file) if file.rows() >= LARGE_FILE_ROWS);
        let name = self.indexed.segment_name(&self.file);
        let (cache, note) = (&self.env.cache, format!("scanned\0{name}"));
        // Where the cache cannot keep the note, a drop would scan once for each of its windows.
        is_large
            && !cache.contains(&note)
            && cache.block(&note, || Ok(Bytes::new())).is_ok()
            && cache.contains(&note)
    }

    pub fn build(&self, threads: usize) -> Result<Arc<Segment>> {
        self.build_unless_emptied(threads, self.env.cache.times_emptied())
    }

    /// A purge empties the cache, and keys that were read before it must not return there.
    fn build_unless_emptied(&self, threads: usize, times_emptied: u64) -> Result<Arc<Segment>> {
        let (env, name) = (&*self.env, self.indexed.segment_name(&self.file));
        let built = env.memory.memo(&BuildKey(&name), || {
            if let Some(segment) = Segment::cached(env, &name) {
                return Ok((segment, 0));
            }
            let mut writer = SegmentWriter::new(env);
            pipeline::flatten(self.runs()?, threads)?.try_for_each(|run| writer.push(&run?))?;
            let segment = writer.finish(env, Some(&name)).context(self.file.stored().0)?;
            if env.cache.times_emptied() != times_emptied {
                Segment::discard(env, &name);
            }
            env.metrics.add("index_segments_built_total", &[], 1);
            Ok((segment, 0))
        });
        env.memory.forget(&BuildKey(&name));
        built.map(Arc::unwrap_or_clone)
    }

    /// For each run in turn, a job that encodes it.
    fn runs(&self) -> Result<ResultStream<ResultStream<super::EncodedRun>>> {
        let (mut rows, indexed) = (self.keys(None)?, self.indexed.clone());
        Ok(pipeline::stream(move || {
            let (mut batches, mut bytes) = (Vec::new(), 0);
            while bytes < RUN_BYTES
                && let Some(batch) = rows.next().transpose()?
            {
                bytes += size_of_rows(&batch);
                batches.push(batch);
            }
            let (indexed, is_empty) = (indexed.clone(), batches.is_empty());
            let run = std::iter::once_with(move || indexed.run(&batches));
            Ok((!is_empty).then(|| Box::new(run) as ResultStream<_>))
        }))
    }

    /// The indexed columns of every row, dead ones included, or of some row groups.
    fn keys(&self, groups: Option<Range<usize>>) -> Result<ResultStream<RecordBatch>> {
        self.file.read(&self.env, &self.indexed.schema, groups)
    }

    /// The rows of one row group, which begins at `position`, that have a sought key.
    fn scan_group(&self, group: usize, mut position: u64, sought: &Sought) -> Result<Vec<Match>> {
        let mut matches = Vec::new();
        for batch in self.keys(Some(group..group + 1))? {
            let batch = batch?;
            let stored = self.indexed.keys.of_columns(&batch, 0..)?;
            let values = keys::encode_columns(&batch, self.indexed.value.iter().copied())?;
            matches.extend((0..stored.len()).filter_map(|at| {
                Some(Match {
                    row: sought.first_row_with(stored.value(at))?,
                    file: self.number,
                    position: position + at as u64,
                    value: values.value(at).into(),
                    is_live: true,
                })
            }));
            position += stored.len() as u64;
        }
        Ok(matches)
    }
}

/// Sorted keys, behind a filter that turns nearly every other key away.
struct Sought<'a> {
    keys: &'a BinaryArray,
    filter: Vec<u8>,
}

impl Sought<'_> {
    #[inline]
    fn first_row_with(&self, key: &[u8]) -> Option<usize> {
        if !filter::may_hold(&self.filter, filter::hash(key)) {
            return None;
        }
        let row = gallop(0, self.keys.len(), |row| self.keys.value(row) < key);
        (row < self.keys.len() && self.keys.value(row) == key).then_some(row)
    }
}

/// The rows of some files, live or dead, that have one of some sorted keys.
pub fn scan(env: &Arc<Env>, files: Vec<UnindexedFile>, keys: &BinaryArray) -> Result<Vec<Match>> {
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let times_emptied = env.cache.times_emptied();
    let opened = env.parallel_io(files.iter().collect(), |it| it.file.open(env))?;
    let mut groups = Vec::new();
    for (file, stored) in files.iter().zip(&opened) {
        let mut first_row = 0;
        for (number, group) in stored.metadata().row_groups().iter().enumerate() {
            groups.push((file, number, first_row));
            first_row += group.num_rows() as u64;
        }
    }
    let filter = filter::build((0..keys.len()).map(|row| keys.value(row)));
    let sought = Sought { keys, filter };
    let scan = |(file, group, first_row): (&UnindexedFile, _, _)| {
        file.scan_group(group, first_row, &sought)
    };
    let found = match opened.iter().any(|file| file.is_remote()) {
        true => env.parallel_io(groups, scan)?,
        false => env.parallel(groups, scan)?,
    };
    if env.is_daemon {
        // A failure is left for the next lookup to meet again and report.
        Background::indexing().offer(move || {
            files.iter().for_each(|file| drop(file.build_unless_emptied(1, times_emptied)));
        });
    }
    Ok(found.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use tarnfs_table::Writable;

    use super::*;
    use crate::keys::Keys;
    use crate::tests::{WriteFixture, creation, schema};

    #[test]
    fn a_segment_whose_keys_were_read_before_a_purge_is_not_kept() {
        let fixture = WriteFixture::new(creation(schema(), &[]));
        fixture.upsert(&[json!({ "a": 1, "b": "secret", "y": 1 })]).unwrap();
        let table = fixture.head.last_seen();
        let keys = Keys::new(&*table, &table.rules().unwrap().schema).unwrap();
        let (env, indexed) = (table.env().clone(), Indexed::rows(&*table, &keys).unwrap());
        let file = IndexedFile::Live(table.live_files().unwrap().remove(0));
        let (name, before) = (indexed.segment_name(&file), env.cache.times_emptied());
        let file = UnindexedFile { env: env.clone(), indexed: indexed.into(), file, number: 0 };

        env.cache.empty_once("a purge").unwrap();
        file.build_unless_emptied(1, before).unwrap();
        assert!(!env.cache.contains(&name) && Segment::at_hand(&env, &name).is_none());
        file.build(1).unwrap();
        assert!(env.cache.contains(&name));
    }
}
