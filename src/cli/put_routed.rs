//! `tarnfs put --config`: a mount's `_inbox/` without the mount.

use serde_json::{Map, json};

use tarnfs_base::error::Result;
use tarnfs_write::DropRequest;

use super::report::count;
use super::{print, print_json, spinner};
use crate::mirror::Mirror;

pub fn run(mirror: &Mirror, request: &DropRequest, as_json: bool) -> Result<()> {
    let progress = spinner("committing to the routed tables");
    let outcome = mirror.submit(request)?;
    drop(progress);
    if as_json {
        let table = |(name, outcome): (&String, &tarnfs_write::DropOutcome)| {
            let mut facts = json!(outcome.counts);
            facts["snapshot"] = json!(outcome.snapshot);
            (name.clone(), facts)
        };
        let mut facts = json!(outcome.counts());
        facts["tables"] = outcome.tables.iter().map(table).collect::<Map<_, _>>().into();
        facts["duplicate"] = outcome.is_duplicate.into();
        return print_json(&facts);
    }
    if outcome.is_duplicate {
        return print("skipped: the same bytes were the last drop, and no table has changed since");
    }
    outcome
        .tables
        .iter()
        .try_for_each(|(name, it)| print(format_args!("{name}: {}", it.counts)))?;
    print(format_args!("{}: {}", count(outcome.tables.len(), "table"), outcome.counts()))
}
