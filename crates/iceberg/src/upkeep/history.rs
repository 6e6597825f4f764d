//! Tags and rollback.

use iceberg::TableUpdate;
use iceberg::spec::{NestedFieldRef, SnapshotReference, SnapshotRetention};

use tarnfs_base::error::{Result, bail};
use tarnfs_table::tags::{self, find};
use tarnfs_table::{Selection, Snapshot, Table, earlier_self};

use crate::TableHead;
use crate::read::history::iceberg_id;

pub fn tag(head: &TableHead, name: &str, snapshot: &str, force: bool) -> Result<Snapshot> {
    head.commit(|table| {
        let target = find(&**table, snapshot)?;
        if table.references().get(name).is_some_and(SnapshotReference::is_branch) {
            bail!(Invalid, "{name:?} is a branch, not a tag");
        }
        let is_set = tags::check(&**table, name, target, force)?;
        let update = set_tag(name, iceberg_id(target)?);
        Ok((Vec::from_iter((!is_set).then_some(update)), target.clone()))
    })
}

/// Deletes a tag, and gives the id of its snapshot.
pub fn untag(head: &TableHead, name: &str, dry_run: bool) -> Result<i64> {
    head.commit(|table| {
        let Some(tag) = table.references().get(name).filter(|found| !found.is_branch()) else {
            bail!(NotFound, "there is no tag {name:?}");
        };
        let removal = TableUpdate::RemoveSnapshotRef { ref_name: name.to_owned() };
        Ok((Vec::from_iter((!dry_run).then_some(removal)), tag.snapshot_id))
    })
}

/// Commits a snapshot with the rows of an earlier one, and gives that earlier one.
pub fn rollback(head: &TableHead, snapshot: &str, dry_run: bool) -> Result<Snapshot> {
    head.commit(|table| {
        let target = find(&**table, snapshot)?;
        let id = iceberg_id(target)?;
        // Fails if another engine's expiry took a manifest, before that state becomes current.
        table.files(Some(id))?;
        let (then, now) = (table.contents(&Selection::Snapshot(target.id.clone()))?, table.metadata().current_schema());
        let was_rewritten = |it: &&NestedFieldRef| earlier_self(it, &then.schema, now).is_some_and(|was| was.id != it.id);
        if let Some(column) = now.as_struct().fields().iter().find(was_rewritten) {
            bail!(Unsupported, "column {} has been retyped since, so that snapshot's files lack it; `tarnfs revert` undoes commits one by one", column.name);
        }
        if dry_run || table.metadata().current_snapshot_id() == Some(id) {
            return Ok((Vec::new(), target.clone()));
        }
        // A catalog checks only that the branch has not moved. Tagging the target for a moment
        // makes it refuse the commit if the target has expired meanwhile.
        let guard = format!("rollback-{}", table.env().clock.uuid());
        let guarded = vec![set_tag(&guard, id), TableUpdate::RemoveSnapshotRef { ref_name: guard }];
        Ok(([guarded, table.stage_rollback(id)?].concat(), target.clone()))
    })
}

fn set_tag(name: &str, snapshot_id: i64) -> TableUpdate {
    let reference =
        SnapshotReference::new(snapshot_id, SnapshotRetention::Tag { max_ref_age_ms: None });
    TableUpdate::SetSnapshotRef { ref_name: name.to_owned(), reference }
}
