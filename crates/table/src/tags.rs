//! Tags: the rules for their names, and how a format that has none keeps them as properties.

use std::collections::BTreeMap;

use tarnfs_base::error::{Result, bail, err};

use crate::{Snapshot, Table};

/// A tag is the property of this prefix and its name, whose value is its snapshot's id.
const PREFIX: &str = "tarnfs.tag.";
/// The longest name that a directory entry can have.
const MAX_NAME_BYTES: usize = 255;

pub fn property(name: &str) -> String {
    format!("{PREFIX}{name}")
}

/// Each tag among a table's properties, with its snapshot's id.
pub fn of(properties: &BTreeMap<String, String>) -> impl Iterator<Item = (String, String)> {
    let tags = properties.iter().filter_map(|(key, id)| Some((key.strip_prefix(PREFIX)?, id)));
    tags.filter(|(name, _)| is_fit(name)).map(|(name, id)| (name.to_owned(), id.clone()))
}

/// The id of the snapshot that a tag among a table's properties names.
pub fn require(table: &dyn Table, name: &str) -> Result<String> {
    let id = table.description().properties.get(&property(name)).cloned();
    id.ok_or_else(|| err!(NotFound, "there is no tag {name:?}"))
}

/// The name becomes a link in `refs/` and an end of a range in `changes/`.
fn is_fit(name: &str) -> bool {
    let awkward = |character: char| character.is_control() || "/:".contains(character);
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.contains(awkward)
        && !name.contains("..")
        && name.trim_matches('.') == name
}

/// Checks that `name` may tag a snapshot, and tells whether it does so already.
pub fn check(table: &dyn Table, name: &str, target: &Snapshot, force: bool) -> Result<bool> {
    if !is_fit(name) {
        bail!(
            Invalid,
            "{name:?} cannot name a tag: use up to {MAX_NAME_BYTES} bytes with no slash, colon or `..`, and no dot at either end"
        );
    }
    match table.refs().into_iter().find(|(taken, _)| taken == name) {
        _ if name == "main" => bail!(Invalid, "{name:?} is a branch, not a tag"),
        Some((_, id)) if id == target.id => Ok(true),
        Some((_, id)) if !force => {
            bail!(AlreadyExists, "{name:?} already tags snapshot {id}; --force moves it")
        }
        None if table.find(name).is_some() => bail!(Invalid, "{name:?} is a snapshot's own name"),
        _ => Ok(false),
    }
}

/// The snapshot that a command's argument names.
pub fn find<'a>(table: &'a dyn Table, name: &str) -> Result<&'a Snapshot> {
    if table.snapshots().is_empty() {
        bail!(NotFound, "the table has no snapshot yet");
    }
    // A path such as `readlink -f refs/main` gives is as good as its last part.
    let last = || table.find(name.trim_end_matches('/').rsplit('/').next()?);
    let found = table.find(name).or_else(last);
    found
        .ok_or_else(|| err!(NotFound, "there is no snapshot {name:?}; `tarnfs history` lists them"))
}
