//! Matches a file's names to a table's columns or a struct's fields.

use std::collections::HashMap;

use iceberg::spec::NestedFieldRef;

/// The column that says what a row of a change stream does.
pub const OPERATION: &str = "_op";

/// The ordering column that holds each row's place in its source's log.
pub const SOURCE_POSITION: &str = "_source_position";

/// The column in which events pass on [`InputRows::change_ids`](crate::InputRows::change_ids).
pub const CHANGE_ID: &str = "_tarnfs_change_id";

/// Hudi's way to mark a delete.
pub const DELETED: &str = "_hoodie_is_deleted";

#[derive(Clone, Default)]
pub struct Names {
    pub fields: Vec<NestedFieldRef>,
    exact: HashMap<String, usize>,
    /// `None` where two fields differ only in case, so that only the exact name tells them apart.
    folded: HashMap<String, Option<usize>>,
}

impl Names {
    pub fn new(fields: &[NestedFieldRef]) -> Self {
        let mut names = Self { fields: fields.to_vec(), ..Self::default() };
        for (index, field) in fields.iter().enumerate() {
            names.exact.insert(field.name.clone(), index);
            let folded = names.folded.entry(fold(&field.name));
            folded.and_modify(|shared| *shared = None).or_insert(Some(index));
        }
        names
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        let exact = self.exact.get(name).or_else(|| self.exact.get(name.trim())).copied();
        exact.or_else(|| *self.folded.get(&fold(name))?)
    }

    pub fn field(&self, name: &str) -> Option<&NestedFieldRef> {
        self.fields.get(self.find(name)?)
    }

    /// The same text for every spelling of one column, known or not.
    pub fn canonical(&self, name: &str) -> String {
        self.field(name).map_or_else(|| fold(name), |field| field.name.clone())
    }

    /// The first names, for a message.
    pub fn listed(&self) -> String {
        const SHOWN: usize = 30;
        let names = self.fields.iter().take(SHOWN).map(|field| field.name.as_str());
        let more = (self.fields.len() > SHOWN).then_some("...");
        names.chain(more).collect::<Vec<_>>().join(", ")
    }
}

pub fn fold(name: &str) -> String {
    name.trim().to_lowercase()
}

/// Whether the name is one that pandas gives a DataFrame's unnamed index.
pub fn is_index(name: &str) -> bool {
    name == INDEX || name.starts_with("__index_level_")
}

/// What pandas calls a first column with no name, and so what we call it.
pub const INDEX: &str = "Unnamed: 0";

/// Whether the name marks changes rather than holding data.
pub fn is_marker(name: &str) -> bool {
    [OPERATION, CHANGE_ID, DELETED].contains(&fold(name).as_str())
}
