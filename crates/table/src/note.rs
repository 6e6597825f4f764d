//! What tarnfs records of its own in a Hudi or Delta commit, as one JSON object.

use iceberg::spec::Schema;
use serde::{Deserialize, Serialize};

use crate::{Change, ColumnChange, Counts, DropSource, RememberedDeletes, Snapshot};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CommitNote {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<Counts>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<DropSource>,
    /// In a rollback, the id of the snapshot whose rows it brings back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restores: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub column_changes: Vec<ColumnChange>,
    /// Those in force after the commit. Another engine's commit leaves them as they were.
    pub remembered_deletes: RememberedDeletes,
}

impl CommitNote {
    /// The note of a commit that changes no row.
    pub fn keeping(remembered_deletes: RememberedDeletes) -> Self {
        Self { remembered_deletes, ..Self::default() }
    }

    /// `columns` are the table's before the change, and `earlier` the deletes that it remembered.
    pub fn of(change: &Change, columns: &Schema, earlier: RememberedDeletes) -> Self {
        Self {
            counts: Some(change.counts),
            sources: change.sources.clone(),
            restores: None,
            column_changes: change
                .schema
                .iter()
                .flat_map(|after| ColumnChange::between(columns, after))
                .collect(),
            remembered_deletes: change.remembered_deletes.clone().unwrap_or(earlier),
        }
    }

    pub fn holds(&self, drop: &DropSource) -> bool {
        self.sources.iter().any(|source| source.id == drop.id)
    }

    /// A snapshot with what this note adds to it.
    pub fn describe(&self, snapshot: Snapshot) -> Snapshot {
        let Self { counts, sources, restores, column_changes, .. } = self.clone();
        Snapshot { counts, sources, restores, column_changes, ..snapshot }
    }
}
