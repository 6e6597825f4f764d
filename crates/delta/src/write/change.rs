//! Spells a planner's change as Delta's actions, and writes its deletion vectors.

use std::collections::HashMap;
use std::sync::Arc;

use iceberg::spec::Literal;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use roaring::RoaringTreemap;
use serde_json::{Value, json};
use uuid::Uuid;

use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::{Change, CommitNote, UncommittedFiles, WrittenFile, level_value};

use super::{NewCommit, statistics};
use crate::DeltaTable;
use crate::actions::{FileAction, VectorDescriptor};
use crate::definition::DeltaDefinition;
use crate::schema::PartitionColumn;

/// What a path must escape to be a URI.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'=').remove(b'-').remove(b'_').remove(b'.');
/// The number that begins a deletion vector in the portable form of roaring bitmaps.
const VECTOR_MAGIC: u32 = 1_681_511_377;
/// A reader of one vector fetches its whole file, so files of vectors are kept small.
const VECTOR_FILE_BYTES: usize = 256 << 10;

impl DeltaTable {
    /// The commit for a change, with the files of deletion vectors that were written for it.
    pub(super) fn commit_of(&self, change: Change) -> Result<(NewCommit, UncommittedFiles)> {
        let (now_ms, is_data) = (self.env.clock.now_ms(), change.compacts.is_none());
        let loses_rows = is_data && !(change.removed.is_empty() && change.dead.is_empty());
        if loses_rows {
            self.check_may_lose_rows()?;
        }
        let operation = match (is_data, loses_rows, change.added.is_empty()) {
            (false, ..) => "OPTIMIZE",
            (_, false, _) => "WRITE",
            (_, true, true) => "DELETE",
            (_, true, false) => "MERGE",
        };
        let mut commit = NewCommit::new(self, operation);
        commit.note.commit = CommitNote::of(
            &change,
            &self.definition.columns.declared,
            self.note.commit.remembered_deletes.clone(),
        );
        commit.is_blind_append = operation == "WRITE" && self.description.key.is_empty();
        let properties = || self.definition.metadata.configuration.clone();
        commit.definition =
            change.schema.as_ref().map(|it| self.redefined(Some(it), properties())).transpose()?;
        let table = commit.definition.as_ref().unwrap_or(&self.definition);

        let current = self.current_files()?;
        if let Some(schema) =
            change.schema.as_ref().filter(|_| change.removed.len() < current.files.len())
        {
            self.check_keeps_types(schema)?;
        }
        let live = |location| {
            let found = current.files.binary_search_by(|file| file.location.cmp(location));
            found
                .map(|at| &current.files[at])
                .map_err(|_| err!(Internal, "{location} is not in the table"))
        };
        let mut vectors = VectorWriter::default();
        let mut dead: HashMap<_, _> = change.dead.iter().map(|(file, rows)| (file, rows)).collect();
        let mut actions = Vec::new();
        for file in &change.added {
            let mut add = self.action(table, file)?;
            (add.modification_time, add.stats) =
                (Some(now_ms), Some(statistics::of_new_file(table, file)?));
            if let Some(rows) = dead.remove(&file.location) {
                add = vectors.attach(self, add, file.rows, rows)?;
            }
            actions.push(added(&add, is_data));
        }
        for (location, rows) in change.dead.iter().filter(|(file, _)| dead.contains_key(file)) {
            let file = live(location)?;
            let all = rows | &*file.slice.dead_rows(&self.env)?;
            let count = file
                .slice
                .rows
                .map_or_else(|| file.slice.open(&self.env).map(|it| it.rows()), Ok)?;
            let add = vectors.attach(self, file.add.clone(), count, &all)?;
            actions.extend([removed(&file.add, is_data, now_ms), added(&add, is_data)]);
        }
        for location in &change.removed {
            actions.push(removed(&live(location)?.add, is_data, now_ms));
        }
        for file in &change.change_files {
            actions.push(json!({ "cdc": with_flag(&self.action(table, file)?, false) }));
        }
        commit.file_actions = actions;
        Ok((commit, vectors.store(self)?))
    }

    pub(crate) fn check_may_lose_rows(&self) -> Result<()> {
        if self.definition.enables("appendOnly", "delta.appendOnly")? {
            bail!(
                Invalid,
                "the table is append-only (delta.appendOnly), so its rows cannot be updated or deleted"
            );
        }
        Ok(())
    }

    fn action(&self, table: &DeltaDefinition, file: &Arc<WrittenFile>) -> Result<FileAction> {
        let path = file.location.relative_to(self.root()).unwrap_or_default();
        let values = table.columns.partitions.iter().zip(file.partition.iter());
        let values = values
            .map(|(column, value)| Ok((column.physical_name.clone(), spelled(column, value)?)));
        Ok(FileAction {
            path: spelled_path(path),
            partition_values: Some(values.collect::<Result<_>>()?),
            size: Some(file.bytes),
            ..FileAction::default()
        })
    }
}

/// A path beneath the table, as the log spells it.
pub fn spelled_path(path: &str) -> String {
    utf8_percent_encode(path, ESCAPED).to_string()
}

/// A partition's value in the log. A time with no offset would be read in each session's own zone.
fn spelled(column: &PartitionColumn, value: Option<&Literal>) -> Result<Option<String>> {
    let text = level_value(&column.field.field_type, value)?;
    Ok(text.map(|text| match &*text {
        _ if column.has_zone() => format!("{}Z", text.replace(' ', "T")),
        "inf" | "-inf" if column.field.field_type.is_floating_type() => {
            text.replace("inf", "Infinity")
        }
        _ => text,
    }))
}

/// `is_data` is false where rows only move, so that a streaming reader skips the action.
pub fn added(file: &FileAction, is_data: bool) -> Value {
    json!({ "add": with_flag(file, is_data) })
}

pub fn removed(file: &FileAction, is_data: bool, now_ms: i64) -> Value {
    let file = FileAction { modification_time: None, stats: None, ..file.clone() };
    let mut action = with_flag(&file, is_data);
    (action["deletionTimestamp"], action["extendedFileMetadata"]) = (now_ms.into(), true.into());
    json!({ "remove": action })
}

fn with_flag(file: &FileAction, is_data: bool) -> Value {
    let mut action = json!(file);
    action["dataChange"] = is_data.into();
    if file.partition_values.is_none() {
        action["partitionValues"] = json!({});
    }
    action
}

/// Packs a commit's vectors into files, each of which is named by a UUID.
#[derive(Default)]
struct VectorWriter(Vec<(Uuid, Vec<u8>)>);

impl VectorWriter {
    /// The action of a file of `rows` rows, once exactly those at `dead` are dead.
    fn attach(
        &mut self,
        table: &DeltaTable,
        add: FileAction,
        rows: u64,
        dead: &RoaringTreemap,
    ) -> Result<FileAction> {
        let (mut vector, mut dead) = (VECTOR_MAGIC.to_le_bytes().to_vec(), dead.clone());
        dead.optimize();
        dead.serialize_into(&mut vector)?;
        let size = i32::try_from(vector.len())
            .map_err(|_| err!(Limit, "a deletion vector is over 2 GiB"))?;
        let open = self.0.pop_if(|(_, bytes)| bytes.len() + vector.len() <= VECTOR_FILE_BYTES);
        // A file begins with its format's version.
        let (id, mut bytes) = open.unwrap_or_else(|| (table.env.clock.uuid(), vec![1]));
        let descriptor = VectorDescriptor {
            storage_type: "u".to_owned(),
            path_or_inline_dv: z85::encode(id.as_bytes()),
            offset: Some(bytes.len() as i32),
            size_in_bytes: size,
            cardinality: dead.len() as i64,
        };
        bytes.extend(
            [&size.to_be_bytes()[..], &vector, &crc32fast::hash(&vector).to_be_bytes()].concat(),
        );
        self.0.push((id, bytes));
        let stats = statistics::with_dead_rows(add.stats.as_deref(), rows)?;
        Ok(FileAction { stats: Some(stats), deletion_vector: Some(descriptor), ..add })
    }

    fn store(self, table: &DeltaTable) -> Result<UncommittedFiles> {
        let mut files = UncommittedFiles::new(&table.env);
        let named = |(id, bytes)| {
            (files.add(table.root().join(&format!("deletion_vector_{id}.bin"))), bytes)
        };
        let named: Vec<(_, Vec<u8>)> = self.0.into_iter().map(named).collect();
        table.env.parallel_io(named, |(file, bytes)| table.env.store.put(&file, bytes.into()))?;
        Ok(files)
    }
}
