//! Checks that a table's files are there and whole, and that no key is live twice.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use iceberg::spec::{DataContentType, DataFileFormat, SchemaRef};
use serde::Serialize;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, ErrorKind, Result, bail, contain_panic};
use tarnfs_base::store::Location;
use tarnfs_iceberg::{FileEntry, IcebergTable, TableHead};
use tarnfs_table::parquet_file::StoredFile;
use tarnfs_table::{Selection, Slice, WriteBase, scan};

/// A later look is short, so only a very busy table has an expiry during each of these.
const MAX_LOOKS: u32 = 5;

#[derive(Debug, Default, Serialize)]
pub struct Verified {
    pub snapshots: usize,
    /// Data and delete files that were checked.
    pub files: usize,
    /// Live rows that were decoded.
    pub rows: u64,
    pub problems: BTreeSet<String>,
}

/// A file, and the offset of a deletion vector in it.
type FileId = (Location, Option<u64>);

/// Told that one more of so many files has been checked.
type Progress<'a> = &'a (dyn Fn(usize) + Sync);

/// Decodes every live row, and checks the key of a table that tarnfs may write. For Iceberg it also
/// decodes every snapshot's files.
pub fn verify(
    env: &Arc<Env>,
    table: &dyn WriteBase,
    iceberg: Option<&Arc<IcebergTable>>,
    progress: Progress,
) -> Result<Verified> {
    let mut verified =
        Verified { snapshots: table.snapshots().len().min(1), ..Verified::default() };
    let contents = verified.note(table.contents(&Selection::Current))?;
    let slices = contents.as_ref().map_or(&[][..], |contents| &contents.slices);
    if let Some(table) = iceberg {
        let history = check_history(table, &|files| progress(files + slices.len()))?;
        verified.problems.extend(history.problems);
        (verified.snapshots, verified.files) = (history.snapshots, history.files);
    }
    let total = verified.files + slices.len();
    let step = || progress(total);
    verified.files = verified.files.max(slices.len());
    let schema = &table.description().schema;
    let read =
        |slice: &Arc<Slice>| Ok(contain_panic(|| decode(env, slice, schema)).inspect(|_| step()));
    for result in env.parallel(slices.iter().collect(), read)? {
        verified.rows += verified.note(result)?.unwrap_or(0);
    }
    if verified.problems.is_empty() && (iceberg.is_some() || table.refusal().is_none()) {
        verified.note(check_keys(table))?;
    }
    Ok(verified)
}

impl Verified {
    /// Records damage. A store that does not answer says nothing of the table, and ends the check.
    fn note<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::NotFound) => {
                self.problems.insert(error.to_string());
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// The data and delete files of every snapshot, noting the metadata that cannot be read.
    fn stored_files(&mut self, table: &IcebergTable) -> Result<BTreeMap<FileId, Arc<FileEntry>>> {
        let (mut files, mut seen) = (BTreeMap::new(), HashSet::new());
        self.snapshots = table.metadata().snapshots().len();
        for snapshot in table.metadata().snapshots() {
            let manifests = self.note(table.read_list(snapshot))?.unwrap_or_default();
            for manifest in manifests.iter().filter(|each| seen.insert(each.manifest_path.clone()))
            {
                let entries = self.note(table.entries(manifest))?.unwrap_or_default();
                let id = |entry: &FileEntry| (entry.location.clone(), entry.identity().1);
                files.extend(entries.into_iter().map(|entry| (id(&entry), entry)));
            }
        }
        for location in self.note(table.remembered_files(|_| true))?.unwrap_or_default() {
            let file = StoredFile::open(table.env(), &location, 0);
            self.note(file.and_then(|file| file.decode_all()))?;
        }
        let current = self.note(table.files(None))?;
        self.problems
            .extend(current.iter().flat_map(|files| files.shared_vectors()).map(|vector| {
            format!(
                "{}: holds several deletion vectors, so Java's snapshot expiry may delete it while \
                 it is in use; the next drop or `tarnfs compact` mends this",
                vector.location
            )
        }));
        Ok(files)
    }
}

/// Checks the files of every snapshot. Those that an expiry takes meanwhile are no damage, so after
/// one it looks again, at what has not been found whole.
fn check_history(table: &Arc<IcebergTable>, progress: Progress) -> Result<Verified> {
    let (head, env) = (TableHead::new(table.clone()), table.env());
    let (mut whole, mut earlier_problems, mut looks) = (HashSet::new(), BTreeSet::new(), 1);
    loop {
        let (table, mut found) = (head.table(), Verified::default());
        let mut files = found.stored_files(&table)?;
        found.files = files.len();
        files.retain(|id, _| !whole.contains(id));
        let check = |file: &Arc<FileEntry>| {
            Ok(check_stored(env, file).inspect(|()| progress(files.len() + whole.len())))
        };
        let results = env.parallel(files.values().collect(), check)?;
        for (id, result) in files.into_keys().zip(results) {
            whole.extend(found.note(result)?.map(|()| id));
        }
        let has_expired = |now: Arc<IcebergTable>| {
            let mut ids = table.metadata().snapshots().map(|each| each.snapshot_id());
            ids.any(|id| now.metadata().snapshot_by_id(id).is_none())
        };
        if found.problems.is_empty() || !has_expired(head.refresh()?) {
            return Ok(found);
        }
        if looks == MAX_LOOKS {
            // Expiry deletes a file only once the table has let go of it, so no two looks miss the same one.
            found.problems.retain(|problem| earlier_problems.contains(problem));
            return Ok(found);
        }
        (earlier_problems, looks) = (found.problems, looks + 1);
    }
}

fn check_stored(env: &Arc<Env>, file: &FileEntry) -> Result<()> {
    let (location, size) = (&file.location, env.store.head(&file.location)?.size);
    if file.format == DataFileFormat::Puffin {
        if size != file.size {
            bail!(Corrupt, "{location}: has {size} bytes, where the table records {}", file.size);
        }
        return file.read_vector(env).map(drop).context(location);
    }
    // A Parquet file ends in its footer, so reading that shows it whole whatever size is recorded.
    let stored = file.file().open(env)?;
    let rows = stored.rows();
    // Readers do not use a delete file's count, and some engines record a wrong one.
    if rows != file.rows && file.content == DataContentType::Data {
        bail!(Corrupt, "{location}: has {rows} rows, where the table records {}", file.rows);
    }
    stored.decode_all()
}

fn decode(env: &Arc<Env>, slice: &Slice, schema: &SchemaRef) -> Result<u64> {
    scan::live_rows(env, slice, schema)?.map(|batch| Ok(batch?.num_rows() as u64)).sum()
}

fn check_keys(table: &dyn WriteBase) -> Result<()> {
    let tarnfs_write::Duplicates { count, examples } =
        tarnfs_write::duplicate_keys(table).context("the key")?;
    if count > 0 {
        bail!(
            Corrupt,
            "keys that are live more than once: {count}, such as {}; an upsert of a key repairs it",
            examples.join("; ")
        );
    }
    Ok(())
}
