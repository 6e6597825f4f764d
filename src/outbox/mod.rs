//! Outboxes: a table's changes as a series of files, for a consumer that only fetches and removes them.
//!
//! When an outbox is listed and has no file, the next is worked out and stored whole beside its
//! position. Its bytes therefore stay the same through any commit, setting, restart or upgrade.
//! Removing the file moves the position on. Every step is one conditional write of that position.

mod lag;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::memory::Purpose;
use tarnfs_base::store::Location;
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{
    ListedFile, OutboxPosition, Selection, Slice, Snapshot, SnapshotMark, Table, WriteBase,
    rerun_if_expired,
};
use tarnfs_view::Changes;

pub use self::lag::OutboxLag;
pub use self::settings::{OUTBOX_KEYS, OUTBOX_PREFIX, OutboxSettings};
use crate::warehouse::OpenTable;

/// Each try that does not end is another mount's step.
const MAX_TRIES: usize = 50;

#[derive(Clone)]
pub struct Outbox {
    table: Arc<OpenTable>,
    name: String,
}

impl Outbox {
    pub fn new(table: &Arc<OpenTable>, name: &str) -> Self {
        Self { table: table.clone(), name: name.to_owned() }
    }

    /// The lag of each outbox that has settings or a position, as the store has it now.
    pub fn survey(table: &OpenTable) -> Result<BTreeMap<String, OutboxLag>> {
        let base = table.any_head()?.last_seen();
        let mut names = OutboxSettings::names(&base.description().properties);
        names.extend(OutboxPosition::all(table.env(), &OutboxPosition::root(&*base))?.into_keys());
        for name in &names {
            table.note_outbox(name, locate(table, name)?.1);
        }
        Ok(table.outbox_lags())
    }

    /// The file that waits for the consumer, and where it is stored. It is made now if there is news.
    pub fn listed(&self) -> Result<Option<(ListedFile, Location)>> {
        // A drop that was acknowledged before this call is in the answer.
        self.table.table()?;
        for _ in 0..MAX_TRIES {
            let _turn = self.table.outbox_turn(&self.name);
            let _turn = _turn.lock();
            let (directory, position) = locate(&self.table, &self.name)?;
            self.table.note_outbox(&self.name, position.clone());
            if let Some(file) = position.listed {
                let hidden = self.table.hidden();
                if position.field_ids.iter().any(|(name, id)| hidden.includes(name, *id)) {
                    bail!(
                        Unsupported,
                        "its file was made with a column that this mount hides; take it through \
                         another mount, or start again with `tarnfs outbox TABLE {} --reset`",
                        self.name
                    );
                }
                return Ok(Some((file.clone(), directory.join(&file.stored_as))));
            }
            let head = self.table.any_head()?;
            let next =
                match rerun_if_expired(&*head, || self.next(head.latest()?, &directory, &position))
                {
                    // Another mount has moved on, and has deleted what this one was using.
                    Err(_) if OutboxPosition::read(self.table.env(), &directory)? != position => {
                        continue;
                    }
                    next => next?,
                };
            let Some(next) = next else { return Ok(None) };
            position.advance(self.table.env(), &directory, next)?;
        }
        bail!(Conflict, "the table or the outbox keeps changing; list it again")
    }

    /// Takes the listed file as delivered, durably. It tells whether a file of that name was listed.
    /// `record` is told of the file first, and can refuse.
    pub fn acknowledge(
        &self,
        file_name: &str,
        record: impl FnOnce(&ListedFile) -> Result<()>,
    ) -> Result<bool> {
        let (directory, position) = locate(&self.table, &self.name)?;
        let Some(file) = position.listed.clone().filter(|file| file.name == file_name) else {
            return Ok(false);
        };
        record(&file)?;
        let next =
            OutboxPosition { acknowledged: Some(file.up_to), listed: None, ..position.clone() };
        // If another mount's step came first, it too took the file away.
        self.table.note_outbox(&self.name, position.advance(self.table.env(), &directory, next)?);
        tracing::info!(outbox = self.name, file = file_name, "acknowledged");
        Ok(true)
    }

    /// Makes the next file the whole table, and lets expiry go on until that is asked for.
    pub fn reset(&self) -> Result<()> {
        for _ in 0..MAX_TRIES {
            let (directory, position) = locate(&self.table, &self.name)?;
            let fresh = OutboxPosition { files: position.files, ..OutboxPosition::default() };
            let now = position.advance(self.table.env(), &directory, fresh)?;
            if now.acknowledged.is_none() && now.files == position.files && now.listed.is_none() {
                return Ok(());
            }
        }
        bail!(Conflict, "the outbox keeps changing; stop its consumer, and try again")
    }

    /// The position that follows one with no file, unless the consumer has everything.
    fn next(
        &self,
        base: Arc<dyn WriteBase>,
        directory: &Location,
        position: &OutboxPosition,
    ) -> Result<Option<OutboxPosition>> {
        let (base, hidden) = (self.table.shown(base)?, self.table.hidden());
        let (env, description) = (self.table.env(), base.description());
        let settings =
            OutboxSettings::read(&description.properties, &self.name, &description.schema)?;
        let from = self.start(&*base, &settings, position)?;
        let mut newest_first =
            base.snapshots().iter().rev().take_while(|it| from.is_none_or(|from| from.id != it.id));
        let Some(to) = newest_first.find(|it| base.awaits(it).is_none()) else { return Ok(None) };
        let (mark, selection) = (SnapshotMark::of(to), settings.selection.clone());
        let next = OutboxPosition { needed: Some(mark.clone()), ..position.clone() };
        // Expiry must know of the outbox before its first file is worked out.
        if position.needed.is_none() {
            return Ok(Some(next));
        }
        let earlier = next.field_ids.clone().into_iter();
        let earlier = earlier.filter(|(name, id)| from.is_some() && !hidden.includes(name, *id));
        let next =
            OutboxPosition { field_ids: earlier.chain(settings.field_ids()).collect(), ..next };
        let contents = base.contents(&Selection::Snapshot(to.id.clone()))?;
        let _memory =
            env.memory.reserve(Purpose::Changes, Slice::memory_to_stream(contents.slices.iter()));
        let range = format!("{}..{}", from.map_or("", |from| &from.id), to.id);
        let changes = Changes::parse(env, &base, &range)?
            .as_diff(settings.is_diff)
            .rows_of(&settings.part)?;
        let mut changes =
            changes.filter(|rows| !rows.as_ref().is_ok_and(|it| it.num_rows() == 0)).peekable();
        let is_whole_again = settings.is_full && from.is_none() && position.acknowledged.is_some();
        if changes.peek().is_none() && !is_whole_again {
            return Ok(Some(OutboxPosition { acknowledged: Some(mark), selection, ..next }));
        }
        let rows: Batches =
            if settings.is_full { settings.part.rows(env, &contents) } else { Box::new(changes) };
        let (files, stored_as) = (
            position.files + 1,
            format!("{:020}-{}.file", position.revision + 1, env.clock.uuid()),
        );
        let (name, mut upload) =
            (settings.file_name(files), env.store.create(&directory.join(&stored_as))?);
        settings.write(env, rows, &mut upload).context(&name)?;
        let listed = Some(ListedFile { name, stored_as, bytes: upload.finish()?, up_to: mark });
        Ok(Some(OutboxPosition { files, listed, selection, ..next }))
    }

    /// The snapshot whose rows the consumer has. A full file can do without it.
    fn start<'a>(
        &self,
        table: &'a dyn Table,
        settings: &OutboxSettings,
        position: &OutboxPosition,
    ) -> Result<Option<&'a Snapshot>> {
        let Some(mark) = &position.acknowledged else { return Ok(None) };
        // A column that was dropped and added again has lost the values that the consumer has.
        let is_same =
            |(name, id): (&String, &i32)| position.field_ids.get(name).is_none_or(|was| was == id);
        let is_same =
            position.selection == settings.selection && settings.field_ids().iter().all(is_same);
        let cause = match mark.find(table) {
            Some(found) if is_same => return Ok(Some(found)),
            _ if settings.is_full => return Ok(None),
            Some(_) => "its `where` or its columns have changed since its last file".to_owned(),
            None => format!("the snapshot {} of its last file has been removed", mark.id),
        };
        bail!(
            Unsupported,
            "{cause}; `tarnfs outbox TABLE {} --reset` starts again from the whole table",
            self.name
        )
    }
}

/// An outbox's directory and position: with the table or, if that is read-only, in the state directory.
fn locate(table: &OpenTable, name: &str) -> Result<(Location, OutboxPosition)> {
    let (env, base) = (table.env(), table.any_head()?.last_seen());
    let read = |root: Location| {
        OutboxPosition::read(env, &root.join(name)).map(|it| (root.join(name), it))
    };
    let local = table.local_outboxes().map(read);
    if table.read_only(&*base).is_some() {
        // A table that has ceased to be writable may have a position of its own already.
        let own = read(OutboxPosition::root(&*base))?;
        let missing = || {
            err!(
                Invalid,
                "a read-only table's positions are a mount's; name the table by its directory there"
            )
        };
        return if own.1.revision > 0 { Ok(own) } else { local.ok_or_else(missing)? };
    }
    let (directory, position) = read(OutboxPosition::root(&*base))?;
    match local.filter(|_| position.revision == 0).transpose()?.filter(|(_, it)| it.revision > 0) {
        // The table has been adopted. Its position moves there once no file is listed.
        Some(local) if local.1.listed.is_some() => Ok(local),
        Some((_, earlier)) => {
            position.advance(env, &directory, earlier).map(|moved| (directory, moved))
        }
        None => Ok((directory, position)),
    }
}
