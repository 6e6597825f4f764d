//! Archival: moving the actions of expired snapshots out of the active timeline.
//!
//! Every reader takes a file that is older than the timeline to be committed and live. So archival
//! stops short of a pending action, of a savepoint, of a replace commit whose retired groups still
//! have files, and of what the metadata table has only in logs. Orphans are deleted first.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, LargeBinaryArray, RecordBatch, StringArray};
use parquet::file::metadata::KeyValue;
use serde_json::{Value, json};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result};
use tarnfs_base::properties::{Properties, PropertyMap};
use tarnfs_base::store::Location;
use tarnfs_table::{Proceed, parquet_file};

use super::orphans;
use crate::archive::{
    ARCHIVE_LOG, HISTORY_VERSION, HistoryFile, HistoryManifest, MANIFEST, history_schema,
};
use crate::config::Config;
use crate::encode::log::AvroRecords;
use crate::encode::models;
use crate::read::listing::{DataFileName, ListedPartitions};
use crate::timeline::{ActionState, InstantName, Timeline};
use crate::write::HudiHead;
use crate::write::metadata_table::MetadataTable;
use crate::{HudiTable, actions};

pub const KEPT_COMMITS: &str = "hoodie.keep.min.commits";
/// How many actions one file of the archive holds at most.
const ACTIONS_PER_FILE: usize = 500;
const KEPT_MANIFESTS: u64 = 3;

/// One action's files, in the order of its states, each with its bytes.
type StoredAction<'a> = Vec<(InstantName<'a>, bytes::Bytes)>;

/// How many commits stay in the active timeline, whether or not they have expired. The default is Hudi's.
pub fn kept_commits(properties: &dyn PropertyMap) -> Result<usize> {
    Ok(Properties::new(properties).at_least(2, KEPT_COMMITS)?.unwrap_or(20))
}

/// Archives what is due, and gives the data files that it had to delete first.
pub fn archive(head: &HudiHead, proceed: Proceed) -> Result<Vec<Location>> {
    let seen = head.refresh()?;
    if seen.archival_limit()?.is_none() {
        return Ok(Vec::new());
    }
    let listed = ListedPartitions::list(&seen.env, seen.root(), &BTreeSet::new())?;
    let turn = head.turn()?;
    let (table, env) = (&turn.base, &seen.env);
    // A write that began after the listing may have left orphans that the listing lacks.
    let Some(limit) = table.archival_limit()?.min(seen.archival_limit()?) else {
        return Ok(Vec::new());
    };
    let mut files = table.orphans(&listed);
    files.extend(table.retired_files(&listed, &limit));
    table.delete_for_good(&files, proceed)?;
    move_to_archive(env, (&table.config, table.root()), &table.timeline, &limit)?;
    if let Some(listed) = MetadataTable::open(table)? {
        let limit = listed.timeline.pending.keys().fold(&limit, Ord::min);
        move_to_archive(env, (&listed.config, &listed.root), &listed.timeline, limit)?;
    }
    drop(turn);
    orphans::remove_leftovers(head).map(|()| files)
}

impl HudiTable {
    /// The instant before which actions may be archived, if enough are for it to be worth a file.
    fn archival_limit(&self) -> Result<Option<String>> {
        let (writes, kept) = (&self.timeline.writes, kept_commits(&self.config.properties)?);
        let staying =
            writes.iter().skip(self.first_unexpired().min(writes.len().saturating_sub(kept)));
        let mut limits: Vec<String> = staying.map(|write| write.instant.clone()).collect();
        // A plan is run on the last write before it, so that stays too.
        for pending in self.timeline.pending.keys() {
            limits.push(
                writes
                    .iter()
                    .rfind(|write| write.completed < *pending)
                    .map_or(pending, |write| &write.instant)
                    .clone(),
            );
        }
        limits.extend(self.saved_instants());
        let unclean = self.groups.iter().filter(|group| group.stored_names().next().is_some());
        limits.extend(unclean.filter_map(|group| Some(group.replaced.as_ref()?.0.clone())));
        if let Some(listed) = MetadataTable::open(self)? {
            let later =
                writes.iter().filter(|write| write.completed.as_str() >= listed.compacted_at());
            limits.extend(
                later
                    .map(|write| write.instant.as_str())
                    .chain([listed.compacted_at()])
                    .map(str::to_owned),
            );
        }
        let limit = limits.into_iter().min().unwrap_or_default();
        let count = writes.iter().filter(|write| write.instant < limit).count();
        Ok((count >= (kept / 2).max(writes.len() / 5)).then_some(limit))
    }

    /// The files of groups that were retired before an instant. A clean has taken them, unless they
    /// were stored too late for it.
    fn retired_files(&self, listed: &ListedPartitions, before: &str) -> Vec<Location> {
        let retired = self.groups.iter().filter(|group| {
            group.replaced.as_ref().is_some_and(|(instant, _)| instant.as_str() < before)
        });
        let retired: BTreeSet<_> =
            retired.map(|group| (&*group.id.partition, &*group.id.id)).collect();
        let is_retired = |path: &str, name: &str| {
            DataFileName::parse(name).is_some_and(|name| retired.contains(&(path, name.group)))
        };
        listed.select(self.root(), is_retired)
    }
}

fn move_to_archive(
    env: &Arc<Env>,
    (config, root): (&Config, &Location),
    timeline: &Timeline,
    before: &str,
) -> Result<()> {
    let mut by_instant = BTreeMap::<_, Vec<_>>::new();
    for file in timeline.files.iter().map(|file| &file.location) {
        if let Some(name) = InstantName::parse(file.name())
            .filter(|name| name.instant < before && name.action != "savepoint")
        {
            by_instant.entry(name.instant).or_default().push((name, file));
        }
    }
    let mut actions: Vec<_> = by_instant.into_values().collect();
    actions.iter_mut().for_each(|files| files.sort_by_key(|(name, _)| name.state));
    for actions in actions.chunks(ACTIONS_PER_FILE) {
        let stored = env.parallel_io(actions.iter().collect(), |files| {
            files
                .iter()
                .map(|(name, file)| Ok((*name, env.store.get(file)?)))
                .collect::<Result<StoredAction>>()
        })?;
        let directory = config.archive(root);
        if config.has_completion_times() {
            add_to_history(env, &directory, &stored)
        } else {
            add_archive_log(env, &directory, &stored)
        }
        .context(&directory)?;
        // One at a time and oldest first, so that the timeline never has a gap.
        actions.iter().flatten().try_for_each(|(_, file)| env.store.delete_with_checksum(file))?;
    }
    Ok(())
}

/// The highest number that follows a prefix in the names of a directory's files.
fn last_number(env: &Env, directory: &Location, prefix: &str) -> Result<u64> {
    let number = |name: &String| name.strip_prefix(prefix)?.split('_').next()?.parse::<u64>().ok();
    Ok(env.store.names(directory)?.iter().filter_map(number).max().unwrap_or(0))
}

/// Before Hudi 1.0, each of the timeline's files becomes a record of a log.
fn add_archive_log(env: &Env, directory: &Location, actions: &[StoredAction]) -> Result<()> {
    use ActionState::{Completed, Inflight, Requested};
    let (mut records, mut last) = (AvroRecords::default(), "");
    for (name, bytes) in actions.iter().flatten() {
        let field = match (name.action, name.state) {
            ("commit" | "deltacommit", Completed) => Some("hoodieCommitMetadata"),
            ("replacecommit", Completed) => Some("hoodieReplaceCommitMetadata"),
            ("replacecommit", Requested) => Some("hoodieRequestedReplaceMetadata"),
            ("compaction" | "logcompaction", Requested) => Some("hoodieCompactionPlan"),
            ("clean", Requested | Inflight) => Some("hoodieCleanerPlan"),
            ("clean", Completed) => Some("hoodieCleanMetadata"),
            ("rollback", Completed) => Some("hoodieRollbackMetadata"),
            _ => None,
        };
        let mut entry = json!({"commitTime": name.instant, "actionType": name.action, "actionState": format!("{:?}", name.state).to_uppercase()});
        if let Some(field) = field {
            entry[field] = actions::parse::<Value>(bytes, &[]).context(name.instant)?;
        }
        let record = models::ARCHIVED_ACTION.record(entry).context(name.instant)?;
        records.push(|out| {
            out.extend(record);
            Ok(())
        })?;
        last = name.instant;
    }
    let name = format!(
        "{ARCHIVE_LOG}{}_1-0-1",
        last_number(env, directory, ARCHIVE_LOG)?.saturating_add(1)
    );
    env.store.put_new(
        &directory.join(&name),
        records.into_block(last, &models::ARCHIVED_ACTION.text)?.into(),
    )
}

/// Since Hudi 1.0, each action becomes a row of a Parquet file, which a new manifest then names.
fn add_to_history(env: &Env, directory: &Location, actions: &[StoredAction]) -> Result<()> {
    let rows: Vec<_> =
        actions.iter().filter_map(|files| Some((files.last()?, &files.first()?.1))).collect();
    let Some((((first, _), _), ((last, _), _))) = rows.first().zip(rows.last()) else {
        return Ok(());
    };
    let texts = |of: for<'a> fn(&InstantName<'a>) -> &'a str| {
        Arc::new(StringArray::from_iter_values(rows.iter().map(|((name, _), _)| of(name))))
            as ArrayRef
    };
    let blobs = |all: Vec<&[u8]>| {
        Arc::new(
            all.into_iter()
                .map(|bytes| Some(bytes).filter(|it| !it.is_empty()))
                .collect::<LargeBinaryArray>(),
        ) as ArrayRef
    };
    let columns = vec![
        texts(|name| name.instant),
        texts(|name| name.completed),
        texts(|name| name.action),
        blobs(rows.iter().map(|((_, metadata), _)| &metadata[..]).collect()),
        blobs(rows.iter().map(|(_, plan)| &plan[..]).collect()),
        Arc::new(Int32Array::from_value(1, rows.len())),
    ];
    let schema = parquet_file::arrow_schema(&*history_schema(columns.len())?)?;
    let avro = KeyValue::new("parquet.avro.schema".to_owned(), models::HISTORY_ROW.text.clone());
    let properties = parquet_file::writer_properties().set_key_value_metadata(Some(vec![avro]));
    let mut writer = parquet_file::writer(Vec::new(), schema.clone(), properties.build())?;
    writer.write(&RecordBatch::try_new(schema, columns)?)?;
    let (bytes, file_name) =
        (writer.into_inner()?, format!("{}_{}_0.parquet", first.instant, last.instant));

    let version = last_number(env, directory, MANIFEST)?;
    let mut manifest = if version == 0 {
        HistoryManifest::default()
    } else {
        HistoryManifest::read(env, directory, version)?
    };
    // An archival that died may have got this far with the same actions.
    if manifest.files.iter().all(|file| file.file_name != file_name) {
        let file_len = bytes.len() as u64;
        env.store.delete_checksum(&directory.join(&file_name))?;
        env.store.put(&directory.join(&file_name), bytes.into())?;
        manifest.files.push(HistoryFile { file_name, file_len });
    }
    let (version, pointer) = (version.saturating_add(1), directory.join(HISTORY_VERSION));
    env.store.put_new(
        &directory.join(&format!("{MANIFEST}{version}")),
        serde_json::to_vec(&manifest)?.into(),
    )?;
    env.store.delete_checksum(&pointer)?;
    env.store.put(&pointer, version.to_string().into())?;
    env.store.delete_with_checksum(
        &directory.join(&format!("{MANIFEST}{}", version.saturating_sub(KEPT_MANIFESTS))),
    )
}
