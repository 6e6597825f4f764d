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
        by_specificity(&self.0, &[table]).into_iter().flat_map(|(_, it)| it.clone()).collect()
    }
}

/// The sections whose patterns match any of some names, with the longest pattern last.
pub(super) fn by_specificity<'a, T>(
    sections: &'a BTreeMap<String, T>,
    names: &[&str],
) -> Vec<(&'a String, &'a T)> {
    let matches = |pattern: &str| names.iter().any(|name| WildMatch::new(pattern).matches(name));
    let mut matching: Vec<_> = sections.iter().filter(|(pattern, _)| matches(pattern)).collect();
    matching.sort_by_key(|(pattern, _)| pattern.replace('*', "").len());
    matching
}
