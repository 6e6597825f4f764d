//! `tarnfs put --config`: a mount's `_inbox/` without the mount.

use serde_json::{Map, json};

use tarnfs_base::error::Result;
use tarnfs_write::DropRequest;

use super::report::count;
use super::{print, print_json, spinner};
use crate::mirror::Mirror;

pub fn run(mirror: &Mirror, request: &DropRequest, is_dry_run: bool, as_json: bool) -> Result<()> {
    let progress = spinner("committing to the routed tables");
    let outcome = if is_dry_run { mirror.rehearse(request)? } else { mirror.submit(request)? };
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
        if is_dry_run {
            facts["dry_run"] = true.into();
            facts["new_tables"] = outcome.missing_tables.into();
        }
        return print_json(&facts);
    }
    let (skipped, committed) =
        if is_dry_run { ("would be skipped", "would commit to ") } else { ("skipped", "") };
    if outcome.is_duplicate {
        return print(format_args!(
            "{skipped}: the same bytes were the last drop, and no table has changed since"
        ));
    }
    outcome.missing_tables.iter().try_for_each(|it| print(format_args!("{it}: would be made")))?;
    outcome
        .tables
        .iter()
        .try_for_each(|(name, it)| print(format_args!("{name}: {}", it.counts)))?;
    print(format_args!("{committed}{}: {}", count(outcome.tables.len(), "table"), outcome.counts()))
}
