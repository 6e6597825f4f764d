//! Replays the commits that really happened through the model, and compares everything that any
//! process was told with it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use iceberg::spec::TableMetadata;
use parking_lot::Mutex;
use uuid::Uuid;

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_catalog::CatalogEntry;
use tarnfs_iceberg::IcebergTable;
use tarnfs_table::{Selection, Snapshot, TableFormat, WriteBase, WriteMode};

use super::connection::StoreConnection;
use super::disk::{Disk, StoredVersion};
use super::model::TableModel;
use super::world::{Observations, RecordedDrop, World, no_faults, read};
use crate::define::{Alteration, alter};
use crate::{verify, warehouse};

/// The only partition that is ever dropped.
pub const DROPPED_PART: i64 = 0;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            bail!(Corrupt, $($message)+);
        }
    };
}

/// Fails with the first promise that was broken.
pub fn audit(world: &Arc<World>) -> Result<()> {
    // A Hudi table is whole only after the last of the versions that create it, so it needs one more.
    if world.format == TableFormat::Hudi && world.versions() <= 2 {
        let set = Alteration::Set([("tarnfs.line-end".to_owned(), "lf".to_owned())].into());
        alter(&*world.start(no_faults())?.head, &set, false)?;
    }
    let record = world.record.lock();
    let history = ReplayedHistory::replay(world, &record)?;
    for (id, dropped) in &record.drops {
        history.check_drop(id, dropped)?;
    }
    for (snapshot, rows) in &record.reads {
        let expected = history.state(snapshot)?.rows();
        ensure!(*rows == expected, "a reader of {snapshot} got {rows:?}, not {expected:?}");
    }
    let table = world.start(no_faults()).context("the table does not open")?.head.last_seen();
    let last = (history.versions.len(), table.current().map(|current| current.id.clone()));
    for (known, current) in record.looks.iter().chain([&last]) {
        let mut later = history.versions[known - 1..].iter().flatten();
        let is_current =
            later.any(|table| table.current().map(|current| &current.id) == current.as_ref());
        ensure!(is_current, "the table went back to {current:?} after version {known}");
    }
    for snapshot in table.snapshots() {
        let rows = read(&*table, &Selection::Snapshot(snapshot.id.clone()));
        let (rows, expected) =
            (rows.context("a retained snapshot")?, history.state(&snapshot.id)?.rows());
        ensure!(rows == expected, "snapshot {} holds {rows:?}, not {expected:?}", snapshot.id);
        let slices = &table.contents(&Selection::Snapshot(snapshot.id.clone()))?.slices;
        ensure!(
            table.rules()?.write_mode == WriteMode::MergeOnRead
                || slices.iter().all(|slice| slice.dead.is_none()),
            "snapshot {} of a copy-on-write table has dead rows",
            snapshot.id
        );
    }
    let iceberg = match world.entry(table.env())? {
        CatalogEntry::Iceberg(pointer) => Some(IcebergTable::open(table.env().clone(), pointer)?),
        _ => None,
    };
    let problems = verify::verify(table.env(), &*table, iceberg.as_ref(), &|_| ())?.problems;
    ensure!(problems.is_empty(), "verify found {problems:?}");
    Ok(())
}

/// The snapshot whose rows a new one builds on, where its commit says. In Iceberg that is its parent.
fn restored_by(table: &dyn WriteBase, id: &str, version: &StoredVersion) -> Option<String> {
    let text = String::from_utf8_lossy(&version.bytes);
    if table.description().format == TableFormat::Iceberg {
        let metadata: TableMetadata = serde_json::from_str(&text).unwrap();
        return Some(
            metadata.snapshot_by_id(id.parse().unwrap())?.parent_snapshot_id()?.to_string(),
        );
    }
    let mut numbers = text.split_once("restores")?.1.split(|it: char| !it.is_ascii_digit());
    numbers.find(|number| !number.is_empty()).map(str::to_owned)
}

#[derive(Default)]
struct ReplayedHistory {
    /// `None` while the table was being created.
    versions: Vec<Option<Arc<dyn WriteBase>>>,
    /// The model after each version.
    by_version: Vec<TableModel>,
    by_snapshot: BTreeMap<String, TableModel>,
    /// When each snapshot that was current ceased to be.
    superseded_ms: HashMap<String, i64>,
    /// The snapshots that applied each drop.
    applied: HashMap<Uuid, Vec<String>>,
}

impl ReplayedHistory {
    fn replay(world: &World, record: &Observations) -> Result<Self> {
        let past = Arc::new(Mutex::new(Disk::new(world.clock.clone(), None)));
        let env = world.env(&StoreConnection::new(past.clone(), no_faults()));
        let versions = world.disk.lock().versions.clone();
        let (mut history, mut model) = (Self::default(), TableModel::default());
        // A Hudi table's first decision and first commit come before the file that makes it a table.
        let unborn = if world.format == TableFormat::Hudi { 2 } else { 0 };
        for (number, version) in versions.iter().enumerate() {
            past.lock().show(version);
            let open = || Ok(warehouse::open(&env, &world.entry(&env)?)?.last_seen());
            let table = (number >= unborn)
                .then(|| -> Result<_> { open() })
                .transpose()
                .context(&version.location)?;
            if let Some(table) = &table {
                let before = history.versions.last().cloned().flatten();
                for snapshot in table.snapshots() {
                    if !history.by_snapshot.contains_key(&snapshot.id) {
                        history.add(
                            record,
                            (before.as_deref(), &**table),
                            (snapshot, version),
                            &mut model,
                        )?;
                    }
                }
                before.map_or(Ok(()), |before| {
                    history.check_expiry(world, &*before, &**table, version)
                })?;
                model.is_bucketed = table.description().partitioning.len() > 1;
            }
            history.versions.push(table);
            history.by_version.push(model.clone());
        }
        Ok(history)
    }

    /// Applies a new snapshot to the model.
    fn add(
        &mut self,
        record: &Observations,
        (before, table): (Option<&dyn WriteBase>, &dyn WriteBase),
        (snapshot, version): (&Snapshot, &StoredVersion),
        model: &mut TableModel,
    ) -> Result<()> {
        let (id, was_current) =
            (&snapshot.id, before.and_then(|before| before.current()).map(|current| &current.id));
        if table.current().is_some_and(|current| current.id != *id) && before.is_some() {
            // Before Hudi 1.0, a compaction has its place in history by when it began.
            ensure!(snapshot.keeps_rows(), "{id} changed rows in the middle of history");
            let earlier = self.by_snapshot.range(..id.clone()).next_back().unwrap().1.clone();
            self.by_snapshot.insert(id.clone(), earlier);
            return Ok(());
        }
        self.superseded_ms.extend(was_current.map(|was| (was.clone(), snapshot.time_ms)));
        if let Some(target) =
            &restored_by(table, id, version).filter(|target| Some(target) != was_current)
        {
            let asked =
                record.rollbacks.iter().any(|id| id == target) && snapshot.sources.is_empty();
            ensure!(asked, "{id} does not follow the snapshot before it");
            *model = self.state(target)?.clone();
        } else if snapshot.sources.is_empty() && snapshot.counts.is_some() && !snapshot.keeps_rows()
        {
            model.drop_partition(DROPPED_PART);
        }
        for source in &snapshot.sources {
            let Some(RecordedDrop { mode, edits, .. }) = record.drops.get(&source.id) else {
                bail!(Corrupt, "drop {} was cut short, and yet was applied", source.id);
            };
            let overtook = |id| record.drops[id].follows.contains(&source.id);
            ensure!(
                self.applied.contains_key(&source.id) || !self.applied.keys().any(overtook),
                "acknowledged drop {} was overtaken",
                source.id
            );
            model.apply(*mode, edits);
            self.applied.entry(source.id).or_default().push(snapshot.id.clone());
        }
        self.by_snapshot.insert(id.clone(), model.clone());
        Ok(())
    }

    /// A snapshot may go only if no ref held it and its grace had run out.
    fn check_expiry(
        &self,
        world: &World,
        before: &dyn WriteBase,
        after: &dyn WriteBase,
        version: &StoredVersion,
    ) -> Result<()> {
        let is_gone = |id: &String| after.snapshots().iter().all(|snapshot| snapshot.id != *id);
        for (name, id) in before.refs().into_iter().filter(|held| after.refs().contains(held)) {
            ensure!(!is_gone(&id), "the snapshot of {name} expired");
        }
        let gone = before.snapshots().iter().filter(|snapshot| is_gone(&snapshot.id));
        for superseded_ms in gone.filter_map(|snapshot| self.superseded_ms.get(&snapshot.id)) {
            let waited_ms = version.time_ms - superseded_ms;
            ensure!(
                world.grace.is_zero() || waited_ms >= world.grace.as_millis() as i64,
                "a snapshot expired {waited_ms} ms into its grace"
            );
        }
        Ok(())
    }

    fn state(&self, snapshot: &str) -> Result<&TableModel> {
        self.by_snapshot
            .get(snapshot)
            .ok_or_else(|| err!(Corrupt, "snapshot {snapshot} was never committed"))
    }

    fn check_drop(&self, id: &Uuid, dropped: &RecordedDrop) -> Result<()> {
        let applied = self.applied.get(id).map_or(&[][..], Vec::as_slice);
        for pair in applied.windows(2) {
            // A retry can be recognised only while the first commit is still in the history.
            let second = self
                .versions
                .iter()
                .flatten()
                .find(|table| table.find(&pair[1]).is_some())
                .unwrap();
            let excused =
                applied.len() <= dropped.attempts.len() && second.find(&pair[0]).is_none();
            ensure!(excused, "drop {id} was applied twice, in {pair:?}");
        }
        let Some(acknowledged) = &dropped.acknowledged else { return Ok(()) };
        let named = acknowledged.snapshot.as_ref();
        if named.map_or(!applied.is_empty(), |snapshot| applied.contains(snapshot)) {
            return Ok(());
        }
        // Otherwise it must have had nothing to change, at some moment while it was under way.
        let during = &self.by_version[dropped.attempts.last().unwrap() - 1..acknowledged.versions];
        let changes = |model: &TableModel| {
            let mut after = model.clone();
            after.apply(dropped.mode, &dropped.edits);
            after != *model
        };
        let committed = named.is_none_or(|snapshot| self.by_snapshot.contains_key(snapshot));
        ensure!(
            committed && !during.iter().all(changes),
            "acknowledged drop {id} was lost: {:?}",
            dropped.edits
        );
        Ok(())
    }
}
