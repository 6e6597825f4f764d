//! Creating, adopting and altering a Delta table, its tags and rollback, and deleting its old files.
//!
//! Each of these is a commit. So a tag or a rollback, which need old files, and an expiry, which
//! deletes them, see each other in the order of the log.

mod columns;
mod expire;
mod orphans;
mod purge;
mod redefine;
mod relocate;
mod retire;
mod rollback;

use std::collections::BTreeMap;
use std::time::Duration;

use iceberg::TableUpdate;

use tarnfs_base::error::{ErrorKind, Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::purge::{Erased, PurgedKeys};
use tarnfs_table::{
    ADOPTED, Adoption, AdoptionReport, Expired, ExpiryBacklog, KEY, LOCK, LockKind, ORDERING,
    OwnFiles, Proceed, Redefinition, Relocation, RetentionOverrides, Snapshot, TableDefinition,
    Upkeep, WriteBase, tags,
};

pub use redefine::{FILE_RETENTION, create, interval};

use crate::DeltaTable;
use crate::write::{DeltaHead, NewCommit, check_honoured};

/// The stores on which Spark's default log store creates a commit only if it is absent.
const SAFE_STORES: [&str; 6] = ["file", "hdfs", "gs", "az", "abfs", "abfss"];

impl Upkeep for DeltaHead {
    fn adopt(&self, request: &Adoption, dry_run: bool) -> Result<AdoptionReport> {
        self.commit(|table| {
            let report = table.adoption(request)?;
            let mut properties = table.definition.metadata.configuration.clone();
            // A new key takes no ordering column from the one before it.
            properties.retain(|key, _| request.key.is_none() || key != ORDERING);
            properties.extend(report.properties.clone());
            Ok((table.setting(properties)?.filter(|_| !dry_run), report))
        })
    }

    fn alter(
        &self,
        plan: &dyn Fn(&TableDefinition) -> Result<Vec<TableUpdate>>,
        dry_run: bool,
    ) -> Result<()> {
        self.commit(|table| {
            table.check_writable()?;
            let before = WriteBase::definition(&**table)?;
            let Redefinition { schema, properties } = before.redefined(plan(&before)?)?;
            let commit = match schema {
                None => table.setting(properties)?,
                Some(schema) => {
                    table.check_keeps_types(&schema)?;
                    let mut commit = NewCommit::new(table, "CHANGE COLUMN");
                    commit.definition = Some(table.redefined(Some(&schema), properties)?);
                    commit.note.commit.column_changes =
                        tarnfs_table::ColumnChange::between(&before.schema, &schema);
                    Some(commit)
                }
            };
            Ok((commit.filter(|_| !dry_run), ()))
        })
    }

    fn tag(&self, name: &str, snapshot: &str, force: bool) -> Result<Snapshot> {
        self.commit(|table| {
            table.check_writable()?;
            let target = tags::find(&**table, snapshot)?;
            tags::check(&**table, name, target, force)?;
            table.check_whole(table.place_of(&target.id)?)?;
            Ok((table.tagging(name, Some(&target.id))?, target.clone()))
        })
    }

    fn untag(&self, name: &str, dry_run: bool) -> Result<String> {
        self.commit(|table| {
            table.check_writable()?;
            let id = tags::require(&**table, name)?;
            Ok((table.tagging(name, None)?.filter(|_| !dry_run), id))
        })
    }

    fn rollback(&self, snapshot: &str, dry_run: bool) -> Result<Snapshot> {
        self.commit(|table| {
            table.check_writable()?;
            let target = tags::find(&**table, snapshot)?;
            Ok((table.restoring(target)?.filter(|_| !dry_run), target.clone()))
        })
    }

    fn move_to(&self, to: &Location, rename: &dyn Fn() -> Result<()>) -> Result<()> {
        self.refresh()?.check_movable(to).and_then(|()| rename())
    }

    fn own_files(&self) -> Result<OwnFiles> {
        self.refresh()?.own_files()
    }

    fn expiry_backlog(&self) -> Result<ExpiryBacklog> {
        expire::backlog(&self.newest.get())
    }

    fn expire(
        &self,
        overrides: RetentionOverrides,
        dry_run: bool,
        proceed: Proceed,
    ) -> Result<Expired> {
        expire::expire(self, overrides, dry_run, proceed)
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

impl DeltaTable {
    /// The commit that leaves the table with these properties, unless it has them.
    fn setting(&self, properties: BTreeMap<String, String>) -> Result<Option<NewCommit>> {
        let after = self.redefined(None, properties)?;
        let before = &self.definition;
        let differs = (&after.protocol, &after.metadata) != (&before.protocol, &before.metadata);
        Ok(differs.then(|| NewCommit {
            definition: Some(after),
            ..NewCommit::new(self, "SET TBLPROPERTIES")
        }))
    }

    fn tagging(&self, name: &str, id: Option<&str>) -> Result<Option<NewCommit>> {
        let mut properties = self.definition.metadata.configuration.clone();
        let former = properties.remove(&tags::property(name)).and_then(|id| id.parse().ok());
        properties.extend(id.map(|id| (tags::property(name), id.to_owned())));
        let mut commit = self.setting(properties)?;
        // The next expiry looks again at the files that the tag was keeping.
        if let Some((commit, former)) = commit.as_mut().zip(former) {
            commit.note.vacuumed_to = commit.note.vacuumed_to.min(former);
        }
        Ok(commit)
    }

    /// A file that is written again states its partition's instant, which would make a guess final.
    fn check_zone_is_named(&self, request: &Adoption) -> Result<()> {
        const ZONE: &str = "tarnfs.time-zone";
        if request.properties.contains_key(ZONE) || self.description.properties.contains_key(ZONE) {
            return Ok(());
        }
        for column in self.definition.columns.partitions.iter().filter(|it| it.has_zone()) {
            let files = self.current_files()?;
            let mut values = files.files.iter().filter_map(|file| {
                file.add.partition_values.as_ref()?.get(&column.physical_name)?.as_ref()
            });
            if values.any(|value| !value.is_empty() && !value.ends_with('Z')) {
                bail!(
                    Invalid,
                    "the partitions of {} are in their writer's time zone, which the log does not record; name it with --set {ZONE}=ZONE",
                    column.field.name
                );
            }
        }
        Ok(())
    }

    fn adoption(&self, request: &Adoption) -> Result<AdoptionReport> {
        check_honoured(&self.definition).map_err(|error| error.with_kind(ErrorKind::ReadOnly))?;
        self.check_sole_format()?;
        let mut report =
            AdoptionReport { properties: request.properties.clone(), ..Default::default() };
        let scheme = self.root().scheme();
        let stored_lock =
            self.description.properties.get(LOCK).and_then(|name| LockKind::parse(name));
        match request.lock.or(stored_lock) {
            Some(LockKind::Sole) => {
                _ = report.properties.insert(LOCK.to_owned(), LockKind::Sole.name())
            }
            Some(_) => {
                bail!(Invalid, "Delta's writers share no lock; give --lock sole, or no --lock")
            }
            None if SAFE_STORES.contains(&scheme) => {}
            None => bail!(
                Invalid,
                "on {scheme}://, Spark's default log store does not create commits conditionally, so it \
                 could overwrite one of ours. If no such engine writes this table while tarnfs does, \
                 say so with --lock sole"
            ),
        }
        if scheme == "file" {
            report.notes.push(
                "on a local disk Spark checks for a commit's file and then renames its own over that \
                 name, so a commit in that instant can be lost; let Spark and tarnfs take turns here"
                    .to_owned(),
            );
        }
        report.properties.insert(ADOPTED.to_owned(), "true".to_owned());
        report.properties.extend(
            request
                .key
                .as_deref()
                .map(redefine::key_text)
                .transpose()?
                .map(|it| (KEY.to_owned(), it)),
        );
        report.properties.extend(request.ordering.clone().map(|name| (ORDERING.to_owned(), name)));
        if request.key.as_ref().unwrap_or(&self.description.key).is_empty() {
            report.notes.push("with no --key, every drop appends".to_owned());
        } else {
            report.notes.push(
                "stored keys are not checked; `tarnfs verify` finds any that repeat".to_owned(),
            );
        }
        self.check_zone_is_named(request)?;
        if !self.definition.enables("deletionVectors", "delta.enableDeletionVectors")? {
            report.notes.push(
                "it has no deletion vectors, so a commit rewrites the files that it touches; \
                 `alter TABLE set delta.enableDeletionVectors=true` raises its protocol to have them"
                    .to_owned(),
            );
        }
        Ok(report)
    }

    /// A converter such as XTable leaves another format's metadata over the same data files.
    fn check_sole_format(&self) -> Result<()> {
        let directories = self.env.store.list(self.root())?.directories;
        match directories.iter().find(|name| [".hoodie", "metadata"].contains(&name.as_str())) {
            Some(name) => bail!(
                ReadOnly,
                "a table of another format ({name}) uses the same files; copy its rows with `tarnfs create --from`"
            ),
            None => Ok(()),
        }
    }
}
