//! Checks a table that another engine made, and records how tarnfs may write it.

use std::collections::BTreeMap;

use bytes::Bytes;

use tarnfs_base::error::{Result, bail};
use tarnfs_table::policy::{ENABLED, MaintenancePolicy};
use tarnfs_table::{
    ADOPTED, Adoption, AdoptionReport, CommitOutcome, LOCK, Table, retry_lost_races,
};

use super::archival::{KEPT_COMMITS, kept_commits};
use crate::HudiTable;
use crate::config::{
    Config, HIVE_STYLE, KEY_SCOPE, METADATA_PARTITIONS, PROPERTIES_FILE, URL_ENCODED, property_line,
};
use crate::write::keys::{BARE_KEY, BUCKET_KEY, BUCKETS, INDEX};
use crate::write::locks::{self, SharedLock};
use crate::write::requirements::{check_indexes, other_indexes};
use crate::write::{HudiHead, WriterSetup, metadata_table};

/// How many file groups are compared with what tarnfs would have written.
const SAMPLED_GROUPS: usize = 32;
const INDEX_DEFINITIONS: &str = "hoodie.table.index.defs.path";
/// The beginnings of the settings of Hudi's writers that tarnfs follows.
const SETTINGS: [&str; 9] = [
    locks::PREFIX,
    "hoodie.keygen.timebased.",
    INDEX,
    BUCKETS,
    BUCKET_KEY,
    BARE_KEY,
    HIVE_STYLE,
    URL_ENCODED,
    KEPT_COMMITS,
];
/// With these, Hudi builds no index in the metadata table.
const INDEX_SWITCHES: [&str; 4] = [
    "index.column.stats.enable",
    "index.partition.stats.enable",
    "index.bloom.filter.enable",
    "record.index.enable",
];

pub fn adopt(head: &HudiHead, request: &Adoption, dry_run: bool) -> Result<AdoptionReport> {
    retry_lost_races(head, || {
        let (report, writer) = head.refresh()?.adoption(request)?;
        if dry_run {
            return Ok(CommitOutcome::Landed(report));
        }
        let mut turn = head.turn_under(&writer.lock)?;
        let table = turn.base.clone();
        let (is_sole, drops_indexes) =
            (writer.lock == SharedLock::None, !other_indexes(&table.config).is_empty());
        let live = turn.others.iter().find(|(_, is_live)| **is_live);
        if let Some((instant, _)) = live.filter(|_| is_sole || drops_indexes) {
            bail!(
                Conflict,
                "another engine is writing {instant} now; stop it, or adopt the table with a lock that it shares"
            );
        }
        if request.drop_indexes && drops_indexes {
            table.drop_indexes()?;
        }
        // Once later commits exist, Hudi rolls a dead write back only if it has a heartbeat's file.
        for instant in turn.others.keys().filter(|it| is_sole && !table.is_table_service(it)) {
            table
                .env
                .store
                .put(&table.root().join(".hoodie/.heartbeat").join(instant), Bytes::new())?;
        }
        let mut decision = table.decision()?;
        decision.state.properties.extend(report.properties.clone());
        decision.state.adopted_after = decision.latest.clone();
        Ok(turn.decide(decision)?.map(|()| report))
    })
}

/// Refuses a setting of Hudi's that tarnfs would not follow.
pub fn check_settings(properties: &BTreeMap<String, String>) -> Result<()> {
    match properties.keys().find(|key| {
        key.starts_with("hoodie.") && !SETTINGS.iter().any(|known| key.starts_with(known))
    }) {
        Some(key) => bail!(
            Invalid,
            "tarnfs does not follow {key}; of Hudi's settings it takes those that begin {}",
            SETTINGS.join(", ")
        ),
        None => kept_commits(properties).map(drop),
    }
}

impl HudiTable {
    fn adoption(&self, request: &Adoption) -> Result<(AdoptionReport, WriterSetup)> {
        if request.key.is_some() || request.ordering.is_some() {
            bail!(
                Invalid,
                "a Hudi table has its own key and ordering column; leave out --key and --ordering"
            );
        }
        check_settings(&request.properties)?;
        self.check_sole_format()?;
        if !self.env.store.walk(&self.root().join(".hoodie/.bucket_index"))?.is_empty() {
            bail!(
                ReadOnly,
                "its buckets are resized by consistent hashing, or differ by partition; copy its rows with `tarnfs create --from`"
            );
        }
        let mut report =
            AdoptionReport { properties: request.properties.clone(), ..AdoptionReport::default() };
        report.properties.insert(ADOPTED.to_owned(), "true".to_owned());
        report.properties.extend(request.lock.map(|kind| (LOCK.to_owned(), kind.name())));
        let (writer, inferred) =
            self.matching_setup(&self.config.clone().with(&report.properties))?;
        report.properties.extend(inferred);
        let config = self.config.clone().with(&report.properties);
        if !request.drop_indexes {
            check_indexes(&config)?;
        }
        report.notes = self.adoption_notes(&config, &writer);
        report.other_writers = writer.lock.settings_for_others(&config);
        report.other_writers.extend(
            INDEX_SWITCHES.map(|name| (format!("hoodie.metadata.{name}"), "false".to_owned())),
        );
        let shared = [INDEX, BUCKETS, BUCKET_KEY, BARE_KEY]
            .into_iter()
            .filter_map(|key| Some((key.to_owned(), config.get(key)?.to_owned())));
        report.other_writers.extend(shared);
        if !config.has_key_per_partition()
            && !writer.keys.partition_columns().is_empty()
            && !writer.keys.has_buckets()
        {
            report.other_writers.insert(INDEX.to_owned(), "GLOBAL_SIMPLE".to_owned());
            report
                .other_writers
                .insert("hoodie.simple.index.update.partition.path".to_owned(), "true".to_owned());
        }
        Ok((report, writer))
    }

    /// A table need not record how its keys and paths are spelled. Each setting that it lacks is tried
    /// both ways, and those that must be on for stored rows to match are given too.
    fn matching_setup(&self, config: &Config) -> Result<(WriterSetup, BTreeMap<String, String>)> {
        let first = self.setup_under(config)?;
        let (live, cut) =
            (self.groups.iter().filter(|group| group.is_live(&self.newest())), self.newest());
        let ids: Vec<_> = live.map(|group| &group.id).collect();
        let sample: Vec<_> =
            ids.iter().copied().step_by(ids.len().div_ceil(SAMPLED_GROUPS).max(1)).collect();
        let groups = self.groups_at(&cut, &|id| sample.contains(&id))?.groups;
        let check = |writer: &WriterSetup| {
            groups.iter().try_for_each(|group| self.check_spelling(&writer.keys, group))
        };
        let Err(mismatch) = check(&first) else { return Ok((first, BTreeMap::new())) };
        let unknown: Vec<_> = [BARE_KEY, HIVE_STYLE, URL_ENCODED]
            .into_iter()
            .filter(|key| config.get(key).is_none())
            .collect();
        for choice in 1..1 << unknown.len() {
            let chosen = unknown.iter().enumerate().filter(|(bit, _)| choice >> bit & 1 == 1);
            let inferred = chosen.map(|(_, key)| ((*key).to_owned(), "true".to_owned())).collect();
            let writer = self.setup_under(&config.clone().with(&inferred))?;
            if check(&writer).is_ok() {
                return Ok((writer, inferred));
            }
        }
        Err(mismatch)
    }

    fn adoption_notes(&self, config: &Config, writer: &WriterSetup) -> Vec<String> {
        let (indexes, mut notes) = (other_indexes(config).join(", "), Vec::new());
        if !indexes.is_empty() {
            notes.push(format!("--drop-indexes removes {indexes}; a Hudi job that has them turned on builds them again, and the table is then read-only"));
        }
        if self.description.key.is_empty() {
            notes.push("it has no key, so every drop appends".to_owned());
        } else if config.has_key_per_partition() && self.row_identity() != self.description.key {
            notes.push(format!("a key names one row in each partition; if its writers use a global index, add --set {KEY_SCOPE}=table"));
        }
        notes.push(format!("new instants are spelled in {}, as its last ones are; if that zone has summer time, name it with --set tarnfs.time-zone=ZONE", self.instant_zone()));
        let unfinished = self
            .timeline
            .pending
            .iter()
            .filter(|(instant, it)| it.writes_files() && !self.is_table_service(instant));
        notes.extend(
            unfinished
                .filter(|_| writer.lock == SharedLock::None)
                .map(|(instant, _)| format!("the unfinished write {instant} is taken to be dead")),
        );
        if !MaintenancePolicy::is_enabled(&config.properties) {
            notes.push(format!(
                "mounts will not compact or clean it unless you add --set {ENABLED}=true"
            ));
        }
        notes
    }

    /// A converter such as XTable leaves another format's metadata over the same data files.
    fn check_sole_format(&self) -> Result<()> {
        let directories = self.env.store.list(self.root())?.directories;
        let is_other = |name: &&String| {
            ["_delta_log", "metadata"].contains(&name.as_str())
                && !self.partitions.0.contains_key(*name)
        };
        match directories.iter().find(is_other) {
            Some(name) => bail!(
                ReadOnly,
                "a table of another format ({name}) uses the same files; copy its rows with `tarnfs create --from`"
            ),
            None => Ok(()),
        }
    }

    /// As Hudi does when an index is turned off: the properties stop naming it, and then its files go.
    fn drop_indexes(&self) -> Result<()> {
        let (store, file) = (&self.env.store, self.root().join(PROPERTIES_FILE));
        let (text, changed) = (store.get(&file)?, [METADATA_PARTITIONS, INDEX_DEFINITIONS]);
        let kept = text
            .split_inclusive(|byte| *byte == b'\n')
            .filter(|line| !changed.iter().any(|name| line.starts_with(name.as_bytes())));
        let files = if self.config.has_metadata_table() { "files" } else { "" };
        let mut text = kept.collect::<Vec<_>>().concat();
        text.extend((!text.ends_with(b"\n")).then_some(b'\n'));
        text.extend(property_line(METADATA_PARTITIONS, files).bytes());
        store.delete_checksum(&file)?;
        store.put(&file, text.into())?;
        let directory = self.root().join(metadata_table::DIRECTORY);
        let indexes = other_indexes(&self.config);
        for name in store.list(&directory)?.directories.iter().filter(|name| indexes.contains(name))
        {
            store.delete_tree(&directory.join(name))?;
        }
        store.delete_tree(&self.root().join(".hoodie/.index_defs"))
    }
}
