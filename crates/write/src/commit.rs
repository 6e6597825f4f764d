//! Commits drops together, gives each its own result, and plans again after a lost race.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use tarnfs_base::error::{Error, ErrorKind, Result, bail, contain_bug, contain_panic, err};
use tarnfs_base::memory::Purpose;
use tarnfs_input::{DropMode, FileTally, Input};
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{Change, DropSource, Snapshot, Writable, WriteBase};

use crate::drops::{DropReader, DropSchema, ReadDrop, RowMarks};
use crate::keys::Keys;
use crate::plan::CommitPlan;
use crate::retype::{self, NewTypes, retype};
use crate::{DropOutcome, DropRequest, sort_budget};

/// Memory to reserve for each byte of a drop's files, which may be compressed.
const MEMORY_PER_BYTE: u64 = 16;

/// The effect is that of the drops applied in order. They share one snapshot, but for an
/// overwrite or a replace, which has its own, and for those beside a drop that fails half way through the plan.
pub fn commit(table: &dyn Writable, requests: &[DropRequest]) -> Vec<Result<DropOutcome>> {
    // A drop that comes twice must find its first commit in history.
    let seen = table.last_seen();
    let repeats = |at: usize| {
        let mut earlier = requests[..at].iter().map(|earlier| &earlier.sources);
        earlier.any(|it| holds(it, &requests[at]) || requests[at].may_duplicate(&*seen, it))
    };
    let mut drops = (0..requests.len())
        .map(|at| PendingDrop::new(&requests[at], repeats(at)))
        .collect::<Vec<_>>();
    let shares = |a: &PendingDrop, b: &PendingDrop| {
        !a.request.mode.removes_others() && !b.request.mode.removes_others() && !b.is_repeat
    };
    drops.chunk_by_mut(shares).for_each(|drops| commit_together(table, drops));
    let unsettled = || Err(err!(Internal, "the drop was not committed"));
    drops.into_iter().map(|pending| pending.result.unwrap_or_else(unsettled)).collect()
}

/// What committing a drop now would give. The files that its plan writes are removed again.
pub fn rehearse(table: &dyn Writable, request: &DropRequest) -> Result<DropOutcome> {
    table.on_latest(|base| {
        let _memory = base.env().memory.reserve(Purpose::Write, memory_for(&request.inputs));
        let mut drops = [PendingDrop::new(request, false)];
        let mut commit = SharedCommit::new(&mut drops);
        let mut counts = commit.change(base)?.map(|change| change.counts).unwrap_or_default();
        // A commit would widen these columns first. Their stored values can be read as wider ones.
        if !commit.new_types.is_empty() {
            commit.new_types.iter().try_for_each(|(id, to)| retype::check(&**base, *id, to))?;
            let schema = commit.read(&**base)?;
            counts = commit.build(base, &schema)?.counts.into_iter().sum();
        }
        let [PendingDrop { result, .. }] = drops;
        result.unwrap_or(Ok(DropOutcome { counts, ..DropOutcome::default() }))
    })
}

/// Reads a drop through, to refuse what can be known to be wrong without looking up its keys.
pub fn validate(base: &dyn WriteBase, request: &DropRequest) -> Result<()> {
    read_through(base, request).map(drop)
}

/// As [`validate`], and also refuses a row that lacks a value which no stored row can give it.
pub fn validate_with_keys(base: &Arc<dyn WriteBase>, request: &DropRequest) -> Result<()> {
    let (reader, needs_stored_values) = read_through(&**base, request)?;
    if !needs_stored_values {
        return Ok(());
    }
    let (env, schema) = (base.env(), reader.schema.clone());
    let _memory = env.memory.reserve(Purpose::Write, memory_for(&request.inputs));
    let mut rows = ReadDrop::read(reader.clone(), reader.batches(), sort_budget(env), false)?;
    match CommitPlan::build(base, &schema, &mut [&mut rows]) {
        Err(error) if error.kind() == ErrorKind::Invalid => Err(error),
        // Any other failure is not the drop's, and the commit meets it again if it lasts.
        _ => Ok(()),
    }
}

/// Gives a drop's reader, and whether any row lacks a value that a new row would need.
fn read_through(base: &dyn WriteBase, request: &DropRequest) -> Result<(DropReader, bool)> {
    let _memory = base.env().memory.reserve(Purpose::Decode, memory_for(&request.inputs));
    let schema = Arc::new(DropSchema::current(base)?.widened(base, request)?);
    let (reader, mut needs_stored_values) =
        (DropReader::new(base.env(), &schema, request, 0), false);
    let fields = schema.keys.schema.as_struct().fields();
    let required: Vec<_> = (0..fields.len()).filter(|column| fields[*column].required).collect();
    for batch in reader.batches() {
        let batch = batch?;
        let marks = RowMarks::of(&batch)?;
        let lacks =
            |row| !marks.deletes.value(row) && required.iter().any(|it| marks.lacks(row, *it));
        needs_stored_values |= (0..batch.num_rows()).any(|row| marks.is_partial(row) || lacks(row));
    }
    Ok((reader, needs_stored_values))
}

/// The inputs of a committed drop that had rows kept back, with those rows. A drop that was found in
/// history was not read, so it is read now.
pub fn bad_rows<'a>(
    base: &dyn WriteBase,
    request: &'a DropRequest,
) -> Result<Vec<(&'a Input, FileTally)>> {
    let is_unread = request.inputs.iter().any(|input| input.tally.lock().is_none());
    if is_unread && request.settings(base)?.max_bad_rows.among(u64::MAX) > 0 {
        validate(base, request)?;
    }
    let tallies =
        request.inputs.iter().filter_map(|input| Some((input, input.tally.lock().clone()?)));
    Ok(tallies.filter(|(_, tally)| tally.bad_rows > 0).collect())
}

/// Commits whole rows that have the table's schema, as an upsert. With `as_they_are` they take the
/// place of all the table's rows instead, and a key that is among them twice stays so.
pub fn commit_rows(table: &dyn Writable, rows: Batches, as_they_are: bool) -> Result<DropOutcome> {
    let base = table.last_seen();
    let (env, current) = (base.env(), DropSchema::current(&*base)?);
    let keys = if as_they_are { Keys::none(&current.keys.schema) } else { current.keys.clone() };
    let schema = Arc::new(DropSchema { keys, ..current.clone() });
    let reader =
        DropReader::new(env, &schema, &DropRequest::new(DropMode::Upsert, vec![], vec![]), 0);
    let mut rows = ReadDrop::read(reader.clone(), reader.copied(rows), sort_budget(env), false)?;
    let mut outcome = DropOutcome::default();
    if rows.is_empty {
        return Ok(outcome);
    }
    outcome.snapshot = table.commit(|base| {
        if DropSchema::current(&**base)? != current {
            bail!(Conflict, "the table was altered while its rows were being copied");
        }
        let plan = CommitPlan::build(base, &schema, &mut [&mut rows])?;
        let mut change = plan.change(&**base, Vec::new())?;
        if as_they_are {
            change.removed.extend(base.live_files()?.iter().map(|file| file.location().clone()));
        }
        outcome.counts = change.counts;
        Ok(Some(change))
    })?;
    Ok(outcome)
}

/// A drop on its way through a commit.
struct PendingDrop<'a> {
    request: &'a DropRequest,
    is_repeat: bool,
    read: Option<ReadDrop>,
    result: Option<Result<DropOutcome>>,
}

/// What the tries of one commit share.
struct SharedCommit<'a, 'r> {
    drops: &'a mut [PendingDrop<'r>],
    /// The last plan, with the numbers of the drops that it was built for.
    plan: Option<(CommitPlan, Vec<usize>)>,
    /// Whether the last failure came while the drops' rows were being applied.
    failed_in_plan: bool,
    /// The columns to widen first, if the drops turned out to need that.
    new_types: NewTypes,
}

fn commit_together(table: &dyn Writable, drops: &mut [PendingDrop]) {
    let inputs = drops.iter().flat_map(|pending| &pending.request.inputs);
    let env = table.last_seen().env().clone();
    let bytes = memory_for(inputs);
    let mut commit = SharedCommit::new(drops);
    let snapshot = loop {
        let memory = env.memory.reserve(Purpose::Write, bytes);
        let snapshot = table.commit(|base| contain_bug(|| commit.change(base)));
        drop(memory);
        match std::mem::take(&mut commit.new_types) {
            types if types.is_empty() => break snapshot,
            types if let Err(error) = retype(table, &types, false) => break Err(error),
            _ => {}
        }
    };
    let SharedCommit { drops, plan, failed_in_plan, .. } = commit;
    let counts = plan.map(|(plan, _)| plan.counts).unwrap_or_default();
    let open: Vec<_> = (0..drops.len()).filter(|number| drops[*number].result.is_none()).collect();
    // Only trying each alone tells whose rows were at fault. A failing store fails them all.
    let is_of_rows =
        |error: &Error| error.kind() == ErrorKind::Invalid || failed_in_plan && !error.may_pass();
    let may_be_one = open.len() > 1 && snapshot.as_ref().is_err_and(is_of_rows);
    for number in open {
        hold_back_after_passing_failure(drops);
        let pending = &mut drops[number];
        pending.read = None;
        if may_be_one && pending.result.is_none() {
            commit_together(table, std::slice::from_mut(pending));
        } else if !may_be_one {
            let counts = counts.get(number).copied().unwrap_or_default();
            pending.result = Some(snapshot.clone().map(|snapshot| DropOutcome {
                snapshot,
                counts,
                is_duplicate: false,
            }));
        }
    }
}

/// A drop that failed for a cause that may pass will be tried again, and no later one may overtake it.
fn hold_back_after_passing_failure(drops: &mut [PendingDrop]) {
    let mut failure = None;
    for pending in drops {
        match &pending.result {
            Some(Err(error)) if error.may_pass() => failure = Some(error.clone()),
            Some(_) => {}
            None => pending.result = failure.clone().map(Err),
        }
    }
}

/// A guess at the working memory that some files take to read and to commit.
fn memory_for<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> usize {
    let files = inputs.into_iter().filter_map(|input| input.path.metadata().ok());
    files.map(|file| file.len()).sum::<u64>().saturating_mul(MEMORY_PER_BYTE) as usize
}

/// Whether every file of a drop is among `sources`. A directory may be retried file by file, and
/// is a new drop once any file of it is.
fn holds(sources: &[DropSource], request: &DropRequest) -> bool {
    let Some(first) = request.sources.first() else { return false };
    sources.iter().any(|source| source.id == first.id) && {
        let ids: HashSet<_> = sources.iter().map(|source| source.id).collect();
        request.sources.iter().all(|source| ids.contains(&source.id))
    }
}

impl<'a> PendingDrop<'a> {
    fn new(request: &'a DropRequest, is_repeat: bool) -> Self {
        Self { request, is_repeat, read: None, result: None }
    }

    /// The commit that already holds this drop. Its counts are known if it held no other.
    fn find_in(&self, base: &dyn WriteBase) -> Result<Option<DropOutcome>> {
        let is_ours = |snapshot: &Snapshot| holds(&snapshot.sources, self.request);
        let mut found = base.snapshots().iter().rfind(|snapshot| is_ours(snapshot)).cloned();
        if let (None, true, Some(first)) =
            (&found, self.request.retry, self.request.sources.first())
        {
            found = base.find_expired_drop(first)?.filter(is_ours);
        }
        let Some(Snapshot { id, counts, sources, .. }) = found else { return Ok(None) };
        base.sync()?;
        let counts = counts.filter(|_| sources.len() == self.request.sources.len());
        Ok(Some(DropOutcome {
            snapshot: Some(id),
            counts: counts.unwrap_or_default(),
            is_duplicate: false,
        }))
    }
}

impl<'d, 'r> SharedCommit<'d, 'r> {
    fn new(drops: &'d mut [PendingDrop<'r>]) -> Self {
        Self { drops, plan: None, failed_in_plan: false, new_types: NewTypes::new() }
    }

    fn open(&mut self) -> impl Iterator<Item = (usize, &mut PendingDrop<'r>)> {
        self.drops.iter_mut().enumerate().filter(|(_, pending)| pending.result.is_none())
    }

    /// The change that the open drops make to one version, if any is left open.
    fn change(&mut self, base: &Arc<dyn WriteBase>) -> Result<Option<Change>> {
        // The winner of a race may have been an earlier try of the same drop, still on its way.
        for (_, pending) in self.open().filter(|(_, pending)| {
            // Any process may finish a routed drop that another has begun.
            let is_routed = pending.request.inputs.iter().any(|input| input.is_routed);
            pending.request.retry || pending.is_repeat || pending.read.is_some() || is_routed
        }) {
            pending.result = pending.find_in(&**base).transpose();
        }
        for (_, pending) in self.open() {
            pending.result = pending.request.as_duplicate(&**base).transpose();
        }
        let schema = self.read(&**base)?;
        hold_back_after_passing_failure(self.drops);
        let numbers: Vec<_> = self.open().map(|(number, _)| number).collect();
        // The check reads files of the older version, which may have expired since.
        let is_reusable = |(plan, planned): &(CommitPlan, Vec<usize>)| {
            *planned == numbers && plan.holds_for(&**base, &schema).unwrap_or(false)
        };
        let reused = self.plan.take().filter(is_reusable);
        if numbers.is_empty() || !self.new_types.is_empty() {
            return Ok(None);
        }
        base.env().metrics.add(
            "write_plans_total",
            &[("reused", if reused.is_some() { "true" } else { "false" })],
            1,
        );
        self.failed_in_plan = true;
        let plan = match reused {
            Some((plan, _)) => plan,
            None => self.build(base, &schema)?,
        };
        self.failed_in_plan = false;
        let sources = self.sources(&schema)?;
        self.plan.insert((plan, numbers)).0.change(&**base, sources).map(Some)
    }

    /// What history records of the open drops, now that all their events have been read.
    fn sources(&mut self, schema: &DropSchema) -> Result<Vec<DropSource>> {
        let (mut sources, mut unrouted) = (Vec::new(), BTreeSet::new());
        for (_, PendingDrop { request, .. }) in self.open() {
            let mut own = request.sources.clone();
            for input in &request.inputs {
                let names = input.origins.table_names();
                unrouted.extend(names.iter().filter(|_| !input.merges_tables).cloned());
                let Some(first) = own.first_mut() else { continue };
                first.tables.extend(names);
                first.position = first.position.take().max(input.origins.furthest());
                if request.mode == DropMode::Replace {
                    first.replaced_up_to.clone_from(&schema.target.feed.furthest);
                }
            }
            sources.extend(own);
        }
        schema.target.guard().check_first_feed(&unrouted).map(|()| sources)
    }

    /// Reads every open drop under one schema, settling those that are bad or empty.
    fn read(&mut self, base: &dyn WriteBase) -> Result<Arc<DropSchema>> {
        let env = base.env();
        let current = DropSchema::current(base)?;
        loop {
            let mut schema = current.clone();
            for (_, pending) in self.open() {
                match schema.clone().widened(base, pending.request) {
                    Ok(widened) => schema = widened,
                    Err(error) => pending.result = Some(Err(error)),
                }
            }
            let (schema, open) = (Arc::new(schema), self.open().count());
            let is_unread = |pending: &PendingDrop| {
                pending.read.as_ref().is_none_or(|read| read.reader.schema != schema)
            };
            let unread = self.open().filter(|(_, pending)| is_unread(pending)).collect();
            env.parallel(unread, |(number, pending): (usize, &mut PendingDrop)| {
                pending.read = None;
                let reader = DropReader::new(env, &schema, pending.request, number);
                // A streamed drop's errors come late, so one that shares its commit is read now.
                match contain_panic(|| {
                    ReadDrop::read(
                        reader.clone(),
                        reader.batches(),
                        sort_budget(env) / open,
                        open == 1,
                    )
                }) {
                    Ok(read) if read.is_empty && pending.request.mode != DropMode::Replace => {
                        pending.result = Some(Ok(DropOutcome::default()))
                    }
                    Ok(read) => pending.read = Some(read),
                    Err(error) => pending.result = Some(Err(error)),
                }
                Ok(())
            })?;
            // A drop that is not committed must not leave its columns behind.
            if *schema == current || self.open().count() == open {
                self.new_types = schema.new_types(&current);
                return Ok(schema);
            }
        }
    }

    fn build(&mut self, base: &Arc<dyn WriteBase>, schema: &Arc<DropSchema>) -> Result<CommitPlan> {
        let mut drops: Vec<_> =
            self.open().filter_map(|(_, pending)| pending.read.as_mut()).collect();
        let plan = CommitPlan::build(base, schema, &mut drops);
        let Some(unsorted) = drops.iter_mut().find(|drop| drop.needs_sorting()) else {
            return plan;
        };
        let reader = unsorted.reader.clone();
        **unsorted =
            ReadDrop::read(reader.clone(), reader.batches(), sort_budget(base.env()), false)?;
        CommitPlan::build(base, schema, &mut drops)
    }
}
