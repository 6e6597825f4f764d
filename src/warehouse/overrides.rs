//! The settings that a mount's configuration file gives its tables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// Properties, by patterns of tables' paths in the mount.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableOverrides(pub BTreeMap<String, BTreeMap<String, String>>);

impl TableOverrides {
    /// Where several patterns match a table and set one property, the longest wins.
    pub fn of(&self, table: &str) -> BTreeMap<String, String> {
        let mut matching: Vec<_> =
            self.0.iter().filter(|(it, _)| WildMatch::new(it).matches(table)).collect();
        matching.sort_by_key(|(pattern, _)| pattern.replace('*', "").len());
        matching.into_iter().flat_map(|(_, properties)| properties.clone()).collect()
    }
}
