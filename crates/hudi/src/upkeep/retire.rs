//! Moving a table's directory, and listing the files that go when it is dropped with its data.

use std::collections::BTreeSet;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_table::{OwnFiles, WriteBase};

use crate::HudiTable;
use crate::config::PROPERTIES_FILE;
use crate::decisions;
use crate::read::listing::{DataFileName, PARTITION_MARKER};
use crate::write::HudiHead;
use crate::write::locks::SharedLock;

/// What another format keeps in a directory whose files it uses too.
const OTHER_FORMATS: [&str; 2] = ["_delta_log/", "metadata/version-hint.text"];

/// Moves the directory in a writer's turn, so that no commit is under way in the old place.
pub fn move_to(head: &HudiHead, to: &Location, rename: &dyn Fn() -> Result<()>) -> Result<()> {
    let turn = head.turn()?;
    let table = &turn.base;
    // The plans of cleans and rollbacks hold absolute paths.
    if let Some(instant) = table.timeline.pending.keys().next() {
        bail!(Conflict, "the action {instant} is pending; let it finish first");
    }
    let mut locks = vec![to.join(decisions::DIRECTORY).join("turn")];
    if let SharedLock::File(lock, _) = &table.writer()?.lock {
        locks.extend(lock.relative_to(table.root()).map(|path| to.join(path)));
    }
    rename()?;
    // Our locks have moved with the table, where ending the turn would not find them.
    locks.iter().try_for_each(|lock| table.env.store.delete(lock))
}

impl HudiTable {
    /// Hudi has no list of its files: they are those with its kind of name, in marked partitions.
    pub(super) fn own_files(&self) -> Result<OwnFiles> {
        self.policy()?.check_may_delete()?;
        let root = self.root();
        let stored = self.env.store.walk(root)?;
        let paths = || stored.iter().filter_map(|file| file.location.relative_to(root));
        if let Some(path) = paths().find(|path| OTHER_FORMATS.iter().any(|it| path.starts_with(it)))
        {
            bail!(ReadOnly, "a table of another format ({path}) uses the same files");
        }
        let inner_tables: BTreeSet<_> = (paths().filter(|path| !path.starts_with(".hoodie/")))
            .filter_map(|path| Some(root.join(path.split_once("/.hoodie/")?.0)))
            .collect();
        let markers = stored.iter().filter(|it| it.location.name().starts_with(PARTITION_MARKER));
        let partitions: BTreeSet<_> = markers.map(|marker| marker.location.parent()).collect();
        let is_own = |file: &Location| {
            let name = file.name().trim_end_matches(".cdc");
            let is_hudis =
                DataFileName::parse(name).is_some() || name.starts_with(PARTITION_MARKER);
            let is_inner = inner_tables.iter().any(|inner| file.relative_to(inner).is_some());
            file.relative_to(&root.join(".hoodie")).is_some()
                || is_hudis && partitions.contains(&file.parent()) && !is_inner
        };
        // Without these two the directory is no table.
        let marks = [".backup", ""].map(|end| root.join(&format!("{PROPERTIES_FILE}{end}")));
        let mut rest: BTreeSet<_> =
            stored.iter().map(|file| file.location.clone()).filter(is_own).collect();
        let metadata = marks.iter().filter_map(|mark| rest.take(mark)).collect();
        Ok(OwnFiles { metadata, rest })
    }
}
