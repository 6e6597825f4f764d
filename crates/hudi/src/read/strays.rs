//! Data files that lie under a committed instant, but are no part of its commit.
//!
//! Spark runs a slow or failed task again, and the attempt that lost may still leave its file. An
//! active commit names its own files. Once it is archived, only the metadata table remembers them.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use tarnfs_base::avro::Decoded;
use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, ErrorKind, Result};
use tarnfs_base::store::Location;

use super::listing::{DataFileName, ListedPartitions};
use crate::actions::{CommitMetadata, file_name};
use crate::archive;
use crate::config::Config;
use crate::timeline::Timeline;
use crate::wire::avro_schema::AvroSchemaNode;
use crate::wire::frames::{self, LogBlockKind};
use crate::wire::{avro, hfile};

/// The field of a metadata table's record that maps file names to their sizes.
const FILE_LIST: &str = "filesystemMetadata";

/// The names of stray files. A name holds a file group's id, so it needs no partition.
#[derive(Clone, Default)]
pub struct StrayFiles(BTreeSet<Box<str>>);

impl StrayFiles {
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    /// Adds the files of active commits that those commits do not name.
    pub fn add_active(
        &mut self,
        config: &Config,
        timeline: &Timeline,
        commits: &[Arc<CommitMetadata>],
        partitions: &ListedPartitions,
    ) {
        let named: HashSet<_> = commits.iter().flat_map(|commit| commit.file_names()).collect();
        let groups = named.iter().filter_map(|name| DataFileName::parse(name));
        let groups: HashSet<_> = groups.map(|name| (name.group, name.instant)).collect();
        for (text, name) in partitions.names() {
            let rank = timeline.write(name.instant).and(timeline.rank(name.instant));
            let is_stray = match name.log {
                None => !named.contains(text),
                // Flink may name only some of a group's logs.
                Some(_) => {
                    config.names_logs_by_commit() && !groups.contains(&(name.group, name.instant))
                }
            };
            if is_stray
                && rank.and_then(|rank| commits.get(rank)).is_some_and(|it| it.lists_files())
            {
                self.0.insert(text.into());
            }
        }
    }

    /// Adds the files of our own failed writes that a savepoint makes look archived. An upload that
    /// failed may still land after its write has been rolled back.
    pub fn add_behind_savepoints(
        &mut self,
        env: &Arc<Env>,
        table: (&Config, &Location),
        timeline: &Timeline,
        partitions: &ListedPartitions,
    ) -> Result<()> {
        if timeline.unbroken_from == 0 {
            return Ok(());
        }
        let own = partitions.names().filter_map(|(text, name)| Some((text, name.own_instant()?)));
        let doubted: Vec<_> = own
            .filter(|(text, instant)| {
                timeline.is_behind_savepoints(instant) && !self.contains(text)
            })
            .collect();
        let instants: BTreeSet<_> = doubted.iter().map(|(_, instant)| instant.as_str()).collect();
        if !instants.is_empty() {
            let failed = archive::unknown(env, table, instants.into_iter().collect())?;
            let strays = doubted.iter().filter(|(_, instant)| failed.contains(&instant.as_str()));
            self.0.extend(strays.map(|(text, _)| (*text).into()));
        }
        Ok(())
    }

    /// Adds the base files of archived commits that the metadata table does not know.
    pub fn add_archived(
        &mut self,
        env: &Env,
        (config, root): (&Config, &Location),
        timeline: &Timeline,
        commits: &[Arc<CommitMetadata>],
        partitions: &ListedPartitions,
    ) -> Result<()> {
        let bases = || partitions.names().filter(|(_, name)| name.log.is_none());
        let mut archived =
            bases().filter(|(_, name)| timeline.is_archived(name.instant)).peekable();
        if archived.peek().is_none() || !config.has_metadata_table() {
            return Ok(());
        }
        let (known, compacted_at) = match recorded_files(env, &root.join(".hoodie/metadata")) {
            Err(error) if error.may_pass() => return Err(error),
            // Hudi too can do without it, and then goes by the listing.
            Err(error) => {
                tracing::warn!("{root}: the metadata table is not used: {error}");
                return Ok(());
            }
            Ok(known) => known,
        };
        let is_known = |name: &str| known.contains(&xxh3_64(name.as_bytes()));
        // One that has missed a commit, as when a job ran with it turned off, proves nothing.
        let newest = commits.iter().rfind(|commit| commit.file_names().next().is_some());
        let mut active = bases().filter(|(_, name)| timeline.write(name.instant).is_some());
        if newest.is_some_and(|commit| commit.file_names().any(is_known))
            && active.all(|(name, _)| is_known(name) || self.contains(name))
        {
            // A commit's record may be in a log that is damaged or missing. It is known to have
            // been read if the base file covers it, or if one of the commit's files is known.
            let recorded = bases().filter(|(name, _)| is_known(name));
            let recorded: HashSet<_> = recorded.map(|(_, name)| name.instant).collect();
            let was_read = |instant: &str| recorded.contains(instant) || instant < &*compacted_at;
            let strays = archived.filter(|(text, name)| !is_known(text) && was_read(name.instant));
            self.0.extend(strays.map(|(name, _)| name.into()));
        }
        Ok(())
    }
}

/// The hash of each name in the metadata table's lists of files. Those that it has since marked as
/// deleted are included, since they were no strays either. With them comes the instant of its base
/// file, which is empty if it has none.
fn recorded_files(env: &Env, table: &Location) -> Result<(HashSet<u64>, String)> {
    let timeline = Timeline::new(env.store.list(&Config::read(env, table)?.timeline(table))?.files);
    let files = env.store.list(&table.join("files"))?.files;
    let named =
        files.iter().filter_map(|file| Some((DataFileName::parse(file.location.name())?, file)));
    let (bases, logs): (Vec<_>, Vec<_>) = named.partition(|(name, _)| name.log.is_none());
    let committed = bases.iter().filter(|(name, _)| timeline.rank(name.instant).is_some());
    let base = committed.max_by_key(|(name, file)| (name.instant, file.size));

    let mut known = HashSet::new();
    let mut add = |content: &[u8], schema: &[u8]| -> Decoded<()> {
        let schema = AvroSchemaNode::parse(schema)?;
        hfile::values(content, |value| {
            // A record with no bytes marks a deleted key.
            if !value.is_empty() {
                let record = avro::decode_as_json(&schema, value, &[FILE_LIST])?;
                let names = record[FILE_LIST].as_object().into_iter().flat_map(|it| it.keys());
                known.extend(names.map(|name| xxh3_64(file_name(name).as_bytes())));
            }
            Ok(())
        })
    };
    if let Some((_, file)) = base {
        let bytes = env.store.get(&file.location)?;
        hfile::schema(&bytes).and_then(|schema| add(&bytes, &schema)).context(&file.location)?;
    }
    for (_, file) in logs {
        let bytes = match env.store.get(&file.location) {
            // The cleaner removes only logs whose records are in a base file.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            bytes => bytes?,
        };
        for block in frames::blocks(&bytes).filter(|block| block.kind == LogBlockKind::HFile) {
            add(block.content, block.schema.unwrap_or_default().as_bytes())
                .context(&file.location)?;
        }
    }
    Ok((known, base.map(|(name, _)| name.instant.to_owned()).unwrap_or_default()))
}
