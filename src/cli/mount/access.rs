//! Reads who may use what from `mount`'s flags and from the sections of its configuration file.

use std::collections::BTreeMap;

use nix::unistd::Group;

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::properties::{is_group_name, nearest};

use crate::warehouse::TableAccess;

const KEYS: [&str; 5] =
    ["read-group", "inbox-group", "hide-columns", "inbox.NAME.group", "outbox.NAME.group"];

/// A group by its name or its number.
pub fn group(name: &str) -> Result<u32> {
    let named = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    named.or(name.parse().ok()).ok_or_else(|| err!(Invalid, "there is no group {name:?}"))
}

/// Takes a section's access keys out of its settings, which leaves the table properties.
pub fn take_from(settings: &mut BTreeMap<String, String>) -> Result<TableAccess> {
    let mut access = TableAccess::default();
    for (key, value) in settings.extract_if(.., |key, _| !key.starts_with("tarnfs.")) {
        let group = || group(&value).context(&key);
        match key.split('.').collect::<Vec<_>>()[..] {
            ["read-group"] => access.read_group = Some(group()?),
            ["inbox-group"] => access.inbox_group = Some(group()?),
            ["inbox", name, "group"] if is_group_name(name) => {
                access.inboxes.insert(name.to_owned(), group()?);
            }
            ["outbox", name, "group"] if is_group_name(name) => {
                access.outboxes.insert(name.to_owned(), group()?);
            }
            ["hide-columns"] => {
                let names = value.split(',').map(str::trim).filter(|name| !name.is_empty());
                access.hidden_columns = names.map(str::to_owned).collect();
            }
            _ => bail!(
                Invalid,
                "{key} cannot be set for one mount; a setting here begins tarnfs., or is about access, where the nearest is {}",
                nearest(&key, &KEYS).unwrap_or_default()
            ),
        }
    }
    Ok(access)
}
