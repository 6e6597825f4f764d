//! `tarnfs verify`: check that every referenced file is there and whole, and that no key is live twice.

use tarnfs_base::error::{Result, bail};
use tarnfs_catalog::CatalogEntry;
use tarnfs_iceberg::IcebergTable;

use super::TableArgs;
use super::report::{self, ReportArgs, count};
use crate::verify;

#[derive(clap::Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    target: TableArgs,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(mut args: VerifyArgs) -> Result<()> {
    // A cached copy would hide damage to the stored file, so the check gets an empty cache.
    let (usual, catalog, path) = args.target.catalog()?;
    let cache = tempfile::tempdir_in(usual.cache.scratch_dir())?;
    args.target.env.cache_dir = Some(cache.path().to_owned());
    let (env, open) = args.target.open()?;
    let iceberg = match catalog.find(&path)? {
        Some(CatalogEntry::Iceberg(pointer)) => Some(IcebergTable::open(env.clone(), pointer)?),
        _ => None,
    };
    let table = iceberg
        .clone()
        .map_or_else(|| open.any_head().map(|head| head.last_seen()), |table| Ok(table as _))?;
    let bar = report::progress("verifying", "{wide_bar} {pos}/{len}");
    let progress = |total: usize| {
        bar.set_length(total as u64);
        bar.inc(1);
    };
    let facts = verify::verify(&env, &*table, iceberg.as_ref(), &progress)?;
    drop(bar);
    let summary = format!(
        "checked {}, {} and {}",
        count(facts.snapshots, "snapshot"),
        count(facts.files, "file"),
        count(facts.rows, "live row")
    );
    let lines: Vec<_> = facts.problems.iter().chain([&summary]).map(String::as_str).collect();
    args.report.print(&facts, &lines.join("\n"))?;
    if let Some(first) = facts.problems.first() {
        bail!(Corrupt, "found {}; the first: {first}", count(facts.problems.len(), "problem"));
    }
    Ok(())
}
