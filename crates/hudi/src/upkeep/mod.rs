//! Creating, adopting and altering a Hudi table, and its table services: compaction, clustering,
//! savepoints, cleaning and archival.
//!
//! Each takes the table's turn and makes a decision. So a tag or a rollback, which need old files,
//! and an expiry, which deletes them, see each other in order.

mod adopt;
mod archival;
mod clean;
mod compact;
mod create;
mod orphans;
mod purge;
mod relocate;
mod retire;
mod rollback;
mod savepoint;

use std::time::Duration;

use iceberg::TableUpdate;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::purge::{Erased, PurgedKeys};
use tarnfs_table::{
    Adoption, AdoptionReport, ColumnChange, CommitNote, CommitOutcome, Expired, ExpiryBacklog,
    ORDERING, OwnFiles, Proceed, Redefinition, Relocation, RetentionOverrides, Snapshot,
    TableDefinition, Upkeep, WRITE_MODE, WriteBase, WriteMode, retry_lost_races, tags,
};

pub use self::create::create;

use crate::HudiTable;
use crate::config::KEY_SCOPE;
use crate::decisions::Decision;
use crate::write::pending::PendingWrite;
use crate::write::{HudiHead, NewCommit};

impl Upkeep for HudiHead {
    fn adopt(&self, request: &Adoption, dry_run: bool) -> Result<AdoptionReport> {
        adopt::adopt(self, request, dry_run)
    }

    /// New columns are a commit, since Hudi has no other place for a schema. The rest is a decision.
    fn alter(
        &self,
        plan: &dyn Fn(&TableDefinition) -> Result<Vec<TableUpdate>>,
        dry_run: bool,
    ) -> Result<()> {
        let redefine = |table: &HudiTable| {
            let before = table.definition()?;
            let Redefinition { schema, properties } = before.redefined(plan(&before)?)?;
            let columns =
                schema.map(|schema| table.writer()?.columns.widened(&schema)).transpose()?;
            Ok((
                table.setting(properties)?,
                columns
                    .filter(|after| after.text != table.writer().map_or("", |it| &it.columns.text)),
            ))
        };
        let has_columns = self.decide(dry_run, |table| {
            redefine(table).map(|(decision, columns)| (decision, columns.is_some()))
        })?;
        if !has_columns || dry_run {
            return Ok(());
        }
        retry_lost_races(self, || {
            let mut turn = self.turn()?;
            turn.check_alone()?;
            let (Some(columns), action) = (redefine(&turn.base)?.1, turn.base.plain_write()) else {
                return Ok(CommitOutcome::Landed(()));
            };
            let CommitOutcome::Landed(write) = PendingWrite::begin(&mut turn, action, None)? else {
                return Ok(CommitOutcome::Lost);
            };
            let column_changes =
                ColumnChange::between(&turn.base.writer()?.columns.declared, &columns.declared);
            let commit = NewCommit {
                operation: "ALTER_SCHEMA",
                schema: Some(columns.text.clone()),
                note: Some(CommitNote {
                    column_changes,
                    ..CommitNote::keeping(turn.base.remembered_deletes()?)
                }),
                replaced: Vec::new(),
            };
            Ok(turn.complete(&write, commit)?.map(drop))
        })
    }

    fn tag(&self, name: &str, snapshot: &str, force: bool) -> Result<Snapshot> {
        self.decide(false, |table| {
            let target = tags::find(&**table, snapshot)?;
            let is_tagged = tags::check(&**table, name, target, force)?;
            Ok((
                (!is_tagged).then(|| table.tagging(name, Some(&target.id))).transpose()?,
                target.clone(),
            ))
        })
    }

    fn untag(&self, name: &str, dry_run: bool) -> Result<String> {
        self.decide(dry_run, |table| {
            let id = tags::require(&**table, name)?;
            Ok((Some(table.tagging(name, None)?), id))
        })
    }

    fn rollback(&self, snapshot: &str, dry_run: bool) -> Result<Snapshot> {
        rollback::roll_back(self, snapshot, dry_run)
    }

    fn move_to(&self, to: &Location, rename: &dyn Fn() -> Result<()>) -> Result<()> {
        retire::move_to(self, to, rename)
    }

    fn own_files(&self) -> Result<OwnFiles> {
        self.refresh()?.own_files()
    }

    fn expiry_backlog(&self) -> Result<ExpiryBacklog> {
        clean::backlog(&self.newest.get())
    }

    fn expire(
        &self,
        overrides: RetentionOverrides,
        dry_run: bool,
        proceed: Proceed,
    ) -> Result<Expired> {
        let mut expired = clean::expire(self, overrides, dry_run, proceed)?;
        if !dry_run {
            expired.files.extend(archival::archive(self, proceed)?);
        }
        Ok(expired)
    }

    fn remove_orphans(
        &self,
        older_than: Option<Duration>,
        dry_run: bool,
        proceed: Proceed,
    ) -> Result<Vec<Location>> {
        orphans::remove(self, older_than, dry_run, proceed)
    }

    fn erase(&self, keys: &dyn PurgedKeys, dry_run: bool, proceed: Proceed) -> Result<Erased> {
        purge::erase(self, keys, dry_run, proceed)
    }

    fn claim_copy(&self, dry_run: bool) -> Result<Relocation> {
        relocate::relocate(self, dry_run)
    }
}

impl HudiTable {
    /// The decision that leaves the table with these properties, unless it has them.
    fn setting(
        &self,
        after: std::collections::BTreeMap<String, String>,
    ) -> Result<Option<Decision>> {
        let (before, mut decision) = (&self.description.properties, self.decision()?);
        let changed: Vec<_> = before
            .keys()
            .chain(after.keys())
            .filter(|key| before.get(*key) != after.get(*key))
            .collect();
        for key in &changed {
            let own = &mut decision.state.properties;
            match (key.as_str(), after.get(*key)) {
                (ORDERING, _) => {
                    bail!(Unsupported, "a Hudi table's ordering column is fixed when it is created")
                }
                (WRITE_MODE, Some(mode))
                    if mode == WriteMode::MergeOnRead.name() && !self.config.is_merge_on_read() =>
                {
                    bail!(
                        Unsupported,
                        "a copy-on-write Hudi table stays one; `tarnfs create --from` makes a copy that merges on read"
                    )
                }
                _ if *key == KEY_SCOPE
                    || key.starts_with("hoodie.") && *key != archival::KEPT_COMMITS =>
                {
                    bail!(
                        Invalid,
                        "{key} cannot be altered; `tarnfs adopt --set` takes the settings of a lock, an index or a key generator"
                    )
                }
                (_, Some(value)) => _ = own.insert((*key).clone(), value.clone()),
                (_, None) if self.last_decision.decision.state.properties.contains_key(*key) => {
                    _ = own.remove(*key)
                }
                (_, None) => {
                    bail!(Invalid, "{key} is in hoodie.properties, which `alter` does not edit")
                }
            }
        }
        archival::kept_commits(&after)?;
        Ok((!changed.is_empty()).then_some(decision))
    }
}
