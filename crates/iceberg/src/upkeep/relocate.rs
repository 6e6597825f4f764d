//! Makes a copied table name its own files.
//!
//! Iceberg records whole paths: in metadata, manifest lists, manifests, position delete files and
//! deletion vectors. Each of those files is written again, under a new name, for every snapshot.
//! Data files stay as they are. One new metadata file then makes it all current, so a relocation
//! that dies has changed nothing.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use iceberg::TableUpdate;
use iceberg::spec::{DataContentType, DataFileFormat, FormatVersion, ManifestFile, SnapshotRef};
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use serde_json::Value as Json;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use tarnfs_base::error::{Context, ErrorKind, Result, bail};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::Location;
use tarnfs_table::policy::TIER_LOCATION;
use tarnfs_table::{Relocation, compression};

use super::expire::removal;
use crate::metadata::avro::AvroValue;
use crate::metadata::manifest::{self, DELETED, ManifestRecord, PATH_FIELD};
use crate::metadata::{paths, puffin};
use crate::read::dead::{self, OWN_SUFFIX};
use crate::write::deletes::{PUFFIN_SUFFIX, encode_positions};
use crate::write::manifest_writer::{ManifestWriter, SnapshotIds};
use crate::{DATA_PATH, FileEntry, IcebergTable, TableHead};

pub fn relocate(head: &TableHead, dry_run: bool) -> Result<Relocation> {
    let table = head.refresh()?;
    if table.pointer.is_in_place(&table.version) && table.written_at.is_none() {
        return Ok(Relocation::default());
    }
    if table.version.format_version == FormatVersion::V1 || table.version.altered {
        bail!(
            Unsupported,
            "tarnfs writes only the metadata of Iceberg versions 2 and 3, and only where it keeps their rules; copy the rows with `tarnfs create --from`"
        );
    }
    if let Some(reason) = &table.other_format.lock().refusal {
        bail!(ReadOnly, "the table is read-only: {reason}");
    }
    table.pointer.check_may_replace()?;
    let mut notes = check_files(&table).context("the copy is not whole")?;
    if dry_run {
        return Ok(Relocation { changed: true, notes });
    }
    let (seed, manifests, deletes) = (table.env.clock.random(), Mutex::default(), Mutex::default());
    let rewriter = Rewriter { table: &table, seed, manifests, deletes };
    let (mut lists, mut broken) = (HashMap::new(), Vec::new());
    for snapshot in table.metadata().snapshots() {
        let id = snapshot.snapshot_id();
        let is_current = table.metadata().current_snapshot_id() == Some(id);
        match rewriter.snapshot(snapshot) {
            Err(error) if error.kind() == ErrorKind::NotFound && !is_current => broken.push(id),
            list => _ = lists.insert(id, list?),
        }
    }
    broken.sort_unstable();
    notes.extend(
        broken
            .iter()
            .map(|id| format!("snapshot {id} lacks a file here, and was left out with its refs")),
    );
    table.pointer.replace(&table.version, rewriter.metadata(&lists, &broken)?)?;
    head.refresh()?;
    Ok(Relocation { changed: true, notes })
}

/// Fails if the table lacks a current file, and tells what a copy goes on sharing with the original.
pub fn check_files(table: &IcebergTable) -> Result<Vec<String>> {
    let files = table.files(None)?;
    let entries = files.data.iter().map(|file| &file.entry).chain(&files.deletes);
    let (inside, outside): (Vec<_>, Vec<_>) =
        entries.partition(|entry| entry.location.relative_to(&table.root).is_some());
    table.env.parallel_io(inside, |entry| table.env.store.head(&entry.location))?;
    let shared = outside.iter().filter(|entry| entry.content != DataContentType::PositionDeletes);
    let note = shared.clone().next().map(|first| {
        format!(
            "files outside its directory ({}, such as {}) are shared with the original, whose expiry \
             may delete them. This table's expiry in tarnfs never will, and `tarnfs tier` gives it \
             cold files of its own",
            shared.count(),
            first.location
        )
    });
    Ok(note.into_iter().collect())
}

/// A position delete file or deletion vector that has been written again.
#[derive(Clone)]
struct NewDeletes {
    size: u64,
    vector_length: Option<u64>,
    /// The first and the last path that it names.
    paths: Option<(String, String)>,
}

struct Rewriter<'a> {
    table: &'a IcebergTable,
    /// Makes this run's names differ from those of any other.
    seed: u64,
    /// By the old manifest's path, and the row id that its entries count from.
    manifests: Mutex<HashMap<(String, Option<u64>), ManifestFile>>,
    /// By their new paths.
    deletes: Mutex<HashMap<String, NewDeletes>>,
}

impl Rewriter<'_> {
    /// A recorded path as it will be: beneath the copy if it was beneath the original.
    fn moved(&self, recorded: &str) -> Result<String> {
        let location = self.table.locate(recorded)?;
        let is_inside = location.relative_to(&self.table.root).is_some();
        Ok(if is_inside { location.to_string() } else { recorded.to_owned() })
    }

    fn store(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.table.env.store.put(&Location::parse(path)?, bytes)
    }

    /// Gives the path of the snapshot's new manifest list.
    fn snapshot(&self, snapshot: &SnapshotRef) -> Result<String> {
        let (table, id) = (self.table, snapshot.snapshot_id());
        let listed = table.read_list(snapshot)?;
        let listed = table.env.parallel_io(listed.iter().collect(), |it| self.manifest(it))?;
        let name = format!("snap-{id}-1-{}.avro", table.env.clock.uuid());
        let path = table.metadata_location(&name).to_string();
        self.store(&path, table.encode_list(snapshot, &listed)?).map(|()| path)
    }

    fn manifest(&self, old: &ManifestFile) -> Result<ManifestFile> {
        let (table, key) = (self.table, (old.manifest_path.clone(), old.first_row_id));
        if let Some(known) = self.manifests.lock().get(&key) {
            return Ok(known.clone());
        }
        for entry in
            table.entries(old)?.iter().filter(|it| it.content == DataContentType::PositionDeletes)
        {
            self.position_deletes(entry).context(&entry.location)?;
        }
        let commit = SnapshotIds {
            snapshot_id: old.added_snapshot_id,
            sequence_number: old.sequence_number,
        };
        let mut writer = ManifestWriter::new(table, commit, old.partition_spec_id, old.content)?;
        let bytes = paths::fetch(&table.env, &table.resolve(&old.manifest_path)?)?;
        let tuple = table.tuple_type(table.spec(old.partition_spec_id)?);
        manifest::read_entries(old, &bytes, &tuple, None, |status, mut record| {
            self.entry(status, &mut record)?;
            writer.append(status, record)
        })
        .context(&old.manifest_path)?;
        let (written, bytes) = writer.finish()?;
        let manifest_path = self.moved(&written.manifest_path)?;
        self.store(&manifest_path, bytes)?;
        let new = ManifestFile { manifest_path, first_row_id: old.first_row_id, ..written };
        self.manifests.lock().insert(key, new.clone());
        Ok(new)
    }

    fn entry(&self, status: i64, record: &mut ManifestRecord) -> Result<()> {
        let text = |text: String| AvroValue::Bytes(text.into_bytes().into());
        let file = &mut record.file;
        let path = file.get(100).text().unwrap_or_default().to_owned();
        if file.get(134).long() != Some(DataContentType::PositionDeletes as i64) {
            file.set(100, text(self.moved(&path)?));
            return Ok(());
        }
        let offset = file.get(144).long();
        let path = self.deletes_path(&path, offset);
        let written = self.deletes.lock().get(&path).cloned().filter(|_| status != DELETED);
        if let Some(data_file) = file.get(143).text().map(|it| self.moved(it)).transpose()? {
            file.set(143, text(data_file));
        }
        file.set(100, text(path));
        // Column sizes, bounds and split offsets were those of the old file.
        [108, 125, 128, 132].into_iter().for_each(|id| file.set(id, AvroValue::Null));
        file.set(144, AvroValue::number(offset.map(|_| puffin::VECTOR_OFFSET)));
        let Some(NewDeletes { size, vector_length, paths }) = written else { return Ok(()) };
        file.set(104, AvroValue::number(Some(size)));
        file.set(145, AvroValue::number(vector_length));
        if let Some((first, last)) = paths {
            let bound = |key_id: i32, path| {
                let pair =
                    vec![(key_id, AvroValue::Long(PATH_FIELD.into())), (key_id + 1, text(path))];
                AvroValue::List(vec![AvroValue::Record(pair)])
            };
            file.set(125, bound(126, first));
            file.set(128, bound(129, last));
        }
        if vector_length.is_none() {
            file.set(101, text(DataFileFormat::Parquet.to_string().to_uppercase()));
            [109, 110, 137].into_iter().for_each(|id| file.set(id, AvroValue::Null));
        }
        Ok(())
    }

    /// The new path of a position delete file or vector. Readers know tarnfs's own by their endings.
    fn deletes_path(&self, old: &str, offset: Option<u64>) -> String {
        let ending = match offset {
            Some(_) => PUFFIN_SUFFIX,
            None if old.ends_with(OWN_SUFFIX) => OWN_SUFFIX,
            None => "-deletes.parquet",
        };
        let hash = xxh3_128_with_seed(format!("{old}\0{offset:?}").as_bytes(), self.seed);
        self.table.root.join(&format!("data/{hash:032x}{ending}")).to_string()
    }

    fn position_deletes(&self, entry: &FileEntry) -> Result<()> {
        let (env, path) = (&self.table.env, self.deletes_path(&entry.path, entry.identity().1));
        if self.deletes.lock().contains_key(&path) {
            return Ok(());
        }
        let (bytes, vector_length, paths) = match entry.read_vector(env)?.zip(entry.data_file()) {
            Some((positions, data_file)) => {
                let (bytes, length) = puffin::encode_vector(&self.moved(data_file)?, &positions)?;
                (bytes, Some(length), None)
            }
            None => {
                let mut by_path = BTreeMap::<String, RoaringTreemap>::new();
                for (data_file, positions) in dead::read_positions(env, entry)? {
                    *by_path.entry(self.moved(&data_file)?).or_default() |= positions;
                }
                let codec = compression(&Properties::new(self.table.metadata().properties()))?;
                let paths = by_path.keys().next().cloned().zip(by_path.keys().next_back().cloned());
                (encode_positions(&by_path, codec)?, None, paths)
            }
        };
        let size = bytes.len() as u64;
        self.store(&path, bytes)?;
        self.deletes.lock().insert(path, NewDeletes { size, vector_length, paths });
        Ok(())
    }

    /// The next version's JSON, given each snapshot's new manifest list.
    fn metadata(&self, lists: &HashMap<i64, String>, broken: &[i64]) -> Result<Json> {
        let (table, lost) = (self.table, broken.iter().collect::<HashSet<_>>());
        let refs = table.references().iter().filter(|(_, it)| lost.contains(&it.snapshot_id));
        let refs: Vec<_> = refs.map(|(name, _)| name.clone()).collect();
        let mut updates = removal(table.metadata(), &refs, broken);
        for key in [DATA_PATH, TIER_LOCATION] {
            if let Some(directory) = table.metadata().properties().get(key) {
                let moved = [(key.to_owned(), self.moved(directory)?)].into();
                updates.push(TableUpdate::SetProperties { updates: moved });
            }
        }
        // Other engines would go on writing manifests into the original's directory for them.
        updates
            .push(TableUpdate::RemoveProperties { removals: vec!["write.metadata.path".into()] });
        let plain_name = table.metadata_location("relocated.metadata.json");
        let next = table.version.apply(&table.env, updates, plain_name)?;
        let mut json: Json = serde_json::from_slice(&next.encode()?)?;
        json["location"] = table.root.as_str().into();
        for snapshot in json["snapshots"].as_array_mut().into_iter().flatten() {
            let list = snapshot["snapshot-id"].as_i64().and_then(|id| lists.get(&id));
            snapshot["manifest-list"] = list.cloned().into();
        }
        // Engines delete the files that these name, so none may be the original's.
        let named = [
            ("statistics", "statistics-path"),
            ("partition-statistics", "statistics-path"),
            ("metadata-log", "metadata-file"),
        ];
        for (list, field) in named {
            let Some(entries) = json[list].as_array_mut() else { continue };
            entries.retain_mut(|entry| {
                let location = entry[field].as_str().and_then(|path| table.locate(path).ok());
                let inside = location.filter(|it| it.relative_to(&table.root).is_some());
                inside.map(|location| entry[field] = location.as_str().into()).is_some()
            });
        }
        Ok(json)
    }
}
