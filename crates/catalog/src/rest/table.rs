//! One table of a REST catalog.
//!
//! The protocol cannot ask that the metadata file be unchanged, only that parts of it are. So a
//! commit requires every part that a plan can rest on.

use std::collections::BTreeSet;
use std::sync::Arc;

use iceberg::spec::{MAIN_BRANCH, PartitionSpec, TableMetadataBuilder};
use iceberg::{TableRequirement, TableUpdate};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use url::Url;

use tarnfs_base::error::{ErrorKind, Result, bail};
use tarnfs_base::store::Location;

use super::vended::StorageAccess;
use crate::connect::AllowedRoots;
use crate::session::{HttpReply, Session};
use crate::{MetadataPointer, MetadataVersion};

pub struct RestTable {
    session: Arc<Session>,
    roots: AllowedRoots,
    url: Url,
    identifier: serde_json::Value,
    /// The metadata file last loaded, and the server's tag for that reply.
    tagged: Mutex<Option<(Location, String)>>,
    /// The directories that the store reaches with this table's credentials.
    vended: Mutex<BTreeSet<Location>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LoadTableResult {
    metadata_location: String,
    metadata: Box<RawValue>,
}

impl RestTable {
    pub fn new(
        session: Arc<Session>,
        roots: AllowedRoots,
        url: Url,
        identifier: serde_json::Value,
    ) -> Self {
        Self { session, roots, url, identifier, tagged: Mutex::default(), vended: Mutex::default() }
    }

    /// Java's server wants a new partitioning, and its fields, to come with their ids.
    fn number_new_spec(&self, base: &MetadataVersion, updates: &mut [TableUpdate]) -> Result<()> {
        let added = updates.iter().position(|it| matches!(it, TableUpdate::AddSpec { .. }));
        if let Some(index) = added {
            let chosen = TableUpdate::SetDefaultSpec { spec_id: TableMetadataBuilder::LAST_ADDED };
            let trial = [&updates[..=index], &[chosen]].concat();
            let next = base.apply(&self.roots.env, trial, base.location.clone())?;
            let spec = PartitionSpec::clone(next.metadata.default_partition_spec()).into_unbound();
            updates[index] = TableUpdate::AddSpec { spec };
        }
        Ok(())
    }

    fn is_stale(&self, base: &MetadataVersion) -> Result<bool> {
        Ok(self.load(Some(base))?.location != base.location)
    }
}

impl MetadataPointer for RestTable {
    fn root(&self, version: &MetadataVersion) -> Result<Location> {
        self.roots.admit(version.metadata.location())
    }

    fn load(&self, known: Option<&MetadataVersion>) -> Result<MetadataVersion> {
        let tagged = self.tagged.lock().clone();
        let tagged =
            tagged.filter(|(location, _)| known.is_some_and(|known| known.location == *location));
        let reply = self.session.get(&self.url, tagged.as_ref().map(|(_, etag)| etag.as_str()))?;
        if let Some(known) = known.filter(|_| reply.is_unchanged()) {
            return Ok(known.clone());
        }
        let version = version_in(&reply, known)?;
        let is_new = known.is_none_or(|known| known.location != version.location);
        if is_new && self.session.takes_vended_credentials() {
            let access: StorageAccess = reply.json()?;
            let (env, directories) = (&self.roots.env, &mut self.vended.lock());
            access.install(env, &self.session, &self.url, &version, directories)?;
        }
        *self.tagged.lock() = reply.etag.map(|etag| (version.location.clone(), etag));
        Ok(version)
    }

    fn swap(
        &self,
        base: &MetadataVersion,
        mut updates: Vec<TableUpdate>,
    ) -> Result<MetadataVersion> {
        // No requirement can say that nobody has tagged a snapshot since, so look just before.
        let expires =
            updates.iter().any(|update| matches!(update, TableUpdate::RemoveSnapshots { .. }));
        if expires && self.is_stale(base)? {
            bail!(Conflict, "another writer committed first");
        }
        self.number_new_spec(base, &mut updates)?;
        let requirements = requirements(base, &updates);
        let updates: Vec<_> = updates.into_iter().flat_map(one_snapshot_each).collect();
        let request = json!({"identifier": self.identifier, "requirements": requirements, "updates": updates});
        match self.session.post(&self.url, &request) {
            Ok(reply) => {
                version_in(&reply, None).map_err(|error| error.with_kind(ErrorKind::OutcomeUnknown))
            }
            // Java's server calls it a bad request when a commit elsewhere took our sequence number.
            Err(error) if error.kind() == ErrorKind::Invalid => {
                let kind = if self.is_stale(base)? { ErrorKind::Conflict } else { ErrorKind::Io };
                Err(error.with_kind(kind))
            }
            Err(error) => Err(error),
        }
    }

    /// A commit that only sets properties moves the metadata file, but breaks no requirement.
    fn may_yet_apply(
        &self,
        base: &MetadataVersion,
        now: &MetadataVersion,
        updates: &[TableUpdate],
    ) -> bool {
        requirements(base, updates).iter().all(|it| it.check(Some(&now.metadata)).is_ok())
    }

    fn read_only(&self, _: &MetadataVersion) -> Option<String> {
        None
    }
}

/// Servers built on Iceberg 1.8 or earlier refuse an update that removes several snapshots. The
/// updates of one request are still applied all together or not at all.
fn one_snapshot_each(update: TableUpdate) -> Vec<TableUpdate> {
    let removal = |id| TableUpdate::RemoveSnapshots { snapshot_ids: vec![id] };
    match update {
        TableUpdate::RemoveSnapshots { snapshot_ids } => {
            snapshot_ids.into_iter().map(removal).collect()
        }
        other => vec![other],
    }
}

fn version_in(reply: &HttpReply, known: Option<&MetadataVersion>) -> Result<MetadataVersion> {
    let loaded: LoadTableResult = reply.json()?;
    let location = Location::parse(&loaded.metadata_location)?;
    match known.filter(|known| known.location == location) {
        Some(known) => Ok(known.clone()),
        None => MetadataVersion::parse(location, loaded.metadata.get().as_bytes()),
    }
}

fn requirements(base: &MetadataVersion, updates: &[TableUpdate]) -> Vec<TableRequirement> {
    let metadata = &base.metadata;
    let mut refs = BTreeSet::from([MAIN_BRANCH]);
    for update in updates {
        match update {
            TableUpdate::SetSnapshotRef { ref_name, .. }
            | TableUpdate::RemoveSnapshotRef { ref_name } => {
                refs.insert(ref_name);
            }
            TableUpdate::RemoveSnapshots { .. } => {
                refs.extend(base.refs.keys().map(String::as_str))
            }
            _ => {}
        }
    }
    let unmoved = |name: &str| TableRequirement::RefSnapshotIdMatch {
        r#ref: name.to_owned(),
        snapshot_id: base.refs.get(name).map(|reference| reference.snapshot_id),
    };
    let mut requirements = vec![
        TableRequirement::UuidMatch { uuid: metadata.uuid() },
        TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() },
        TableRequirement::LastAssignedFieldIdMatch {
            last_assigned_field_id: metadata.last_column_id(),
        },
        TableRequirement::DefaultSpecIdMatch {
            default_spec_id: metadata.default_partition_spec_id(),
        },
        TableRequirement::LastAssignedPartitionIdMatch {
            last_assigned_partition_id: metadata.last_partition_id(),
        },
        TableRequirement::DefaultSortOrderIdMatch {
            default_sort_order_id: metadata.default_sort_order_id(),
        },
    ];
    requirements.extend(refs.into_iter().map(unmoved));
    requirements
}
