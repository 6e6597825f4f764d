//! Mirroring a database: one change stream, applied to all the tables that its `routes` lead to.
//!
//! A drop is split into a `part` for each table, and all are checked before any is committed. No
//! format commits to several tables at once, so the drop is first written to a `journal`. Whoever
//! next finds it unfinished there finishes it, and each table's history tells which parts it has
//! had. The snapshots that a whole drop leaves are recorded as a sync point, which `_synced` shows.

mod journal;
mod part;
mod routes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use tarnfs_base::error::{Context, Error, Result, bail};
use tarnfs_base::store::Location;
use tarnfs_input::{Input, SourceTable, StreamReach};
use tarnfs_table::{Counts, DropSource};
use tarnfs_write::{DropOutcome, DropRequest};

pub use self::journal::{COPIES, JOURNAL, SyncPoint};
pub use self::routes::{Routes, check_names};

use self::journal::{Journal, OpenTransaction, Progress, UnfinishedDrop};
use self::part::StreamPart;
use crate::warehouse::{AcknowledgedDrop, Warehouse};

/// Each try that does not end is another process's drop.
const MAX_TRIES: usize = 100;

pub struct Mirror {
    warehouse: Arc<Warehouse>,
    routes: Routes,
    journal: Journal,
    /// Held for the whole of a drop.
    turn: Mutex<()>,
    /// The name of the newest sync point, and when that was known.
    synced: Mutex<Option<(Option<String>, Instant)>>,
}

#[derive(Default)]
pub struct MirrorOutcome {
    /// What the drop did to each table, by its path.
    pub tables: BTreeMap<String, DropOutcome>,
    /// After a rehearsal, the tables that the drop would make. Their rows are not counted.
    pub missing_tables: Vec<String>,
    /// The name of the newest sync point afterwards.
    pub synced: Option<String>,
    /// It was the last drop again, and no table has changed since.
    pub is_duplicate: bool,
}

struct SplitDrop {
    parts: Vec<StreamPart>,
    reach: StreamReach,
}

impl MirrorOutcome {
    pub fn counts(&self) -> Counts {
        self.tables.values().map(|outcome| outcome.counts).sum()
    }
}

impl Mirror {
    pub fn new(warehouse: Arc<Warehouse>, routes: Routes, directory: Location) -> Arc<Self> {
        let journal = Journal { env: warehouse.env().clone(), directory };
        Arc::new(Self {
            warehouse,
            routes,
            journal,
            turn: Mutex::default(),
            synced: Mutex::default(),
        })
    }

    pub fn warehouse(&self) -> &Arc<Warehouse> {
        &self.warehouse
    }

    /// The path of the table that a source table's events go to, unless they are skipped.
    pub fn destination(&self, source: &SourceTable) -> Result<Option<Vec<String>>> {
        self.routes.find(source)?.destination(source)
    }

    /// The name of the newest sync point, as of the refresh interval ago at worst.
    pub fn synced(&self) -> Result<Option<String>> {
        let mut known = self.synced.lock();
        match &*known {
            Some((name, asked)) if asked.elapsed() < self.warehouse.refresh() => Ok(name.clone()),
            _ => Ok(known.insert((self.journal.progress()?.synced, Instant::now())).0.clone()),
        }
    }

    pub fn sync_point(&self, name: &str) -> Result<Option<SyncPoint>> {
        self.journal.sync_point(name)
    }

    /// Makes later reads of the routed tables wait, as [`crate::warehouse::OpenTable::hold`] does.
    pub fn hold(&self) -> Vec<AcknowledgedDrop> {
        let tables = self.warehouse.all_tables();
        tables.iter().filter(|it| self.routes.lead_to(it.path())).map(|it| it.hold()).collect()
    }

    /// Refuses a drop if any table would, and changes nothing.
    pub fn validate(&self, request: &DropRequest) -> Result<()> {
        self.for_all(&self.split(&request.inputs)?.parts, |part| part.check(&self.warehouse))
            .map(drop)
    }

    /// What [`Mirror::submit`] would give. It changes nothing.
    pub fn rehearse(&self, request: &DropRequest) -> Result<MirrorOutcome> {
        let split = self.split(&request.inputs)?;
        if self.would_change_nothing(&self.journal.progress()?, request, &split)? {
            return Ok(MirrorOutcome { is_duplicate: true, ..MirrorOutcome::default() });
        }
        let outcomes = self.for_all(&split.parts, |part| part.rehearse(&self.warehouse))?;
        let mut whole = MirrorOutcome::default();
        for (part, outcome) in split.parts.iter().zip(outcomes) {
            match outcome {
                Some(outcome) => drop(whole.tables.insert(part.name(), outcome)),
                None => whole.missing_tables.push(part.name()),
            }
        }
        Ok(whole)
    }

    /// Commits a drop to each of its tables, and returns once all have it.
    pub fn submit(&self, request: &DropRequest) -> Result<MirrorOutcome> {
        let _turn = self.turn.lock();
        let split = self.split(&request.inputs)?;
        for _ in 0..MAX_TRIES {
            let progress = self.journal.progress()?;
            match progress.unfinished.clone() {
                Some(kept) if digests(&kept.sources) == digests(&request.sources) => {
                    return self.finish(progress, &kept, &split, true);
                }
                Some(kept) => self.finish_earlier(progress, &kept)?,
                None if self.would_change_nothing(&progress, request, &split)? => {
                    return Ok(MirrorOutcome {
                        synced: progress.synced,
                        is_duplicate: true,
                        ..MirrorOutcome::default()
                    });
                }
                None => {
                    let kept = self.prepare(request, &split)?;
                    match self
                        .journal
                        .advance(Progress { unfinished: Some(kept.clone()), ..progress })?
                    {
                        Some(progress) => {
                            return self.finish(progress, &kept, &split, request.retry);
                        }
                        None => self.journal.discard(&kept),
                    }
                }
            }
        }
        bail!(Conflict, "other drops came first {MAX_TRIES} times in a row; try again later")
    }

    fn split(&self, inputs: &[Input]) -> Result<SplitDrop> {
        let (mut parts, mut reach) = (BTreeMap::new(), StreamReach::default());
        let routes = Mutex::new(BTreeMap::new());
        let destination = |source: &SourceTable| {
            let route = self.routes.find(source)?;
            let path = route.destination(source)?;
            path.iter().for_each(|path| _ = routes.lock().entry(path.clone()).or_insert(route));
            Ok(path)
        };
        for input in inputs {
            let stream = tarnfs_input::split(self.warehouse.env(), input, &destination)?;
            reach = reach.then(stream.reach);
            for (path, input) in stream.parts {
                let Some(route) = routes.lock().get(&path).map(|route| (*route).clone()) else {
                    continue;
                };
                let has_positions = stream.with_positions.contains(&path);
                let input = Input { merges_tables: self.routes.merge_into(&path), ..input };
                let new =
                    || StreamPart { path: path.clone(), route, inputs: Vec::new(), has_positions };
                parts.entry(path.clone()).or_insert_with(new).inputs.push(input);
            }
        }
        Ok(SplitDrop { parts: parts.into_values().collect(), reach })
    }

    /// Checks every part, makes the tables that are missing, and stores the drop's files.
    fn prepare(&self, request: &DropRequest, split: &SplitDrop) -> Result<UnfinishedDrop> {
        let missing = self.for_all(&split.parts, |part| part.check(&self.warehouse))?;
        for (part, definition) in split.parts.iter().zip(missing) {
            definition.map_or(Ok(()), |definition| part.create(&self.warehouse, &definition))?;
        }
        self.journal.keep(&request.sources, &request.inputs)
    }

    /// Runs a job for every part, whatever becomes of the others. A failure tells of all that failed.
    fn for_all<T: Send>(
        &self,
        parts: &[StreamPart],
        job: impl Fn(&StreamPart) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let results =
            self.warehouse.env().parallel_io(parts.iter().collect(), |part| Ok(job(part)))?;
        let errors: Vec<_> = results.iter().filter_map(|it| it.as_ref().err()).collect();
        match errors.iter().max_by_key(|error| error.may_pass()) {
            Some(worst) => Err(Error::new(
                worst.kind(),
                errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"),
            )),
            None => results.into_iter().collect(),
        }
    }

    /// Commits the parts of the journal's unfinished drop, and records that it is whole.
    fn finish(
        &self,
        progress: Progress,
        kept: &UnfinishedDrop,
        split: &SplitDrop,
        is_retry: bool,
    ) -> Result<MirrorOutcome> {
        let outcomes = self
            .for_all(&split.parts, |part| part.commit(&self.warehouse, &kept.sources, is_retry));
        if outcomes.as_ref().is_err_and(|error| !error.may_pass())
            && !self.has_begun(kept, split)?
        {
            self.close(Progress { unfinished: None, ..progress.clone() }, kept)?;
        }
        let tables = split.parts.iter().map(StreamPart::name).zip(outcomes?).collect();
        let open_transaction = OpenTransaction::after(progress.open_transaction, split.reach);
        let mut next =
            Progress { unfinished: None, open_transaction, synced_files: Vec::new(), ..progress };
        if open_transaction.is_none() {
            next.synced = Some(self.journal.add_sync_point(&self.newest_snapshots()?)?);
            next.synced_files = self.fingerprint(&kept.sources);
        }
        self.close(next, kept)?;
        Ok(MirrorOutcome { tables, synced: self.synced()?, ..MirrorOutcome::default() })
    }

    /// If another process has closed the drop first, its record stands.
    fn close(&self, next: Progress, kept: &UnfinishedDrop) -> Result<()> {
        let now = self.journal.advance(next)?;
        *self.synced.lock() = now.map(|now| (now.synced, Instant::now()));
        self.journal.discard(kept);
        Ok(())
    }

    /// Finishes a drop that a crash or a failure left, so that no later event overtakes it.
    fn finish_earlier(&self, progress: Progress, kept: &UnfinishedDrop) -> Result<()> {
        let Some(inputs) = self.journal.fetch(kept)? else {
            return self.close(Progress { unfinished: None, ..progress }, kept);
        };
        let finished =
            self.split(&inputs).and_then(|split| self.finish(progress, kept, &split, true));
        finished.map(drop).context(format_args!(
            "an earlier drop must be finished first (deleting {} gives it up)",
            self.journal.place_of(kept)
        ))
    }

    /// Whether any table has its part of a drop.
    fn has_begun(&self, kept: &UnfinishedDrop, split: &SplitDrop) -> Result<bool> {
        let is_ours = |source: &DropSource| kept.sources.iter().any(|it| it.id == source.id);
        let has_it = |part: &StreamPart| {
            let Some(table) = self.warehouse.table(&part.path)? else { return Ok(false) };
            Ok(table
                .any_head()?
                .latest()?
                .snapshots()
                .iter()
                .flat_map(|it| &it.sources)
                .any(is_ours))
        };
        Ok(self.for_all(&split.parts, has_it)?.contains(&true))
    }

    /// A sender that was not told of its drop's end sends it again. Only a table with no key could
    /// be meant to get the same events twice.
    fn would_change_nothing(
        &self,
        progress: &Progress,
        request: &DropRequest,
        split: &SplitDrop,
    ) -> Result<bool> {
        let synced = progress
            .synced
            .as_ref()
            .filter(|_| progress.synced_files == self.fingerprint(&request.sources));
        let Some(point) = synced.map(|name| self.journal.sync_point(name)).transpose()?.flatten()
        else {
            return Ok(false);
        };
        let is_as_left = |part: &StreamPart| {
            let Some(table) = self.warehouse.table(&part.path)? else { return Ok(false) };
            let table = table.any_head()?.latest()?;
            Ok(!table.description().key.is_empty()
                && point.get(&part.name()) == Some(&table.current().map(|it| it.name())))
        };
        Ok(!self.for_all(&split.parts, is_as_left)?.contains(&false))
    }

    /// The same files may do something else once the routes have changed.
    fn fingerprint(&self, sources: &[DropSource]) -> Vec<String> {
        let routes = xxhash_rust::xxh3::xxh3_64(format!("{:?}", self.routes).as_bytes());
        [digests(sources), vec![format!("{routes:x}")]].concat()
    }

    fn newest_snapshots(&self) -> Result<SyncPoint> {
        let newest = |path: &[String]| -> Result<_> {
            let Some(table) = self.warehouse.table(path)? else { return Ok(None) };
            Ok(Some((table.name(), table.any_head()?.latest()?.current().map(|it| it.name()))))
        };
        let entries =
            self.warehouse.env().parallel_io(self.routes.paths(&self.warehouse)?, |path| {
                match newest(&path) {
                    // A table that cannot be read at all must not stop the others' feed.
                    Err(error) if !error.may_pass() => Ok(None),
                    entry => entry,
                }
            });
        Ok(entries?.into_iter().flatten().collect())
    }
}

fn digests(sources: &[DropSource]) -> Vec<String> {
    sources.iter().map(|source| source.sha256.clone()).collect()
}
