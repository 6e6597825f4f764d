//! `tarnfs drop`: take a table out of its warehouse, and with `--purge` delete its files.
//!
//! A purge makes the table vanish before it deletes any data. So one that is cut short leaves files
//! that nothing uses, and never a table with some of its rows.

use std::sync::Arc;

use serde::Serialize;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail};
use tarnfs_base::store::Location;
use tarnfs_catalog::{Catalog, PathCatalog};
use tarnfs_table::OwnFiles;

use super::report::{Planned, ReportArgs, count};
use super::{TableArgs, spinner};

#[derive(clap::Args)]
pub struct DropArgs {
    #[command(flatten)]
    target: TableArgs,
    /// Also delete the table's files, for good
    #[arg(long)]
    purge: bool,
    /// Confirm --purge
    #[arg(long, requires = "purge")]
    yes: bool,
    /// With --purge, list the files that would go, but change nothing
    #[arg(long, requires = "purge")]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
}

#[derive(Default, Serialize)]
struct DropReport {
    /// Where the table's files are, or were. A catalog's table that cannot be opened has none.
    location: Option<Location>,
    deleted: Vec<Location>,
    /// The files in the table's directory that a purge could not show to be its own.
    left: Vec<Location>,
}

pub fn run(args: DropArgs) -> Result<()> {
    let (env, catalog, path) = args.target.leaving(None)?;
    let (facts, text) = match args.purge {
        true => purge(&args, &env, catalog, &path)?,
        false => keep_files(&args.target, &env, catalog, &path)?,
    };
    args.report.print(&Planned { dry_run: args.dry_run, facts }, &text)
}

fn keep_files(
    target: &TableArgs,
    env: &Arc<Env>,
    catalog: Arc<dyn Catalog>,
    path: &[String],
) -> Result<(DropReport, String)> {
    let table = target.open_in(env, catalog.clone(), path)?;
    let location = if target.is_by_path() {
        let root = table.head_for_maintenance()?.last_seen().description().location.clone();
        Some(PathCatalog::set_aside(env, &root)?)
    } else {
        let location = table.table().ok().map(|table| table.description().location.clone());
        catalog.forget(path)?;
        location
    };
    let kept = location.as_ref().map_or("where they were".to_owned(), |at| format!("in {at}"));
    let text = format!("dropped {}; its files are kept {kept}", target.table);
    Ok((DropReport { location, ..DropReport::default() }, text))
}

fn purge(
    args: &DropArgs,
    env: &Arc<Env>,
    catalog: Arc<dyn Catalog>,
    path: &[String],
) -> Result<(DropReport, String)> {
    let name = &args.target.table;
    let head = args.target.open_in(env, catalog.clone(), path)?.head_for_maintenance()?;
    let root = head.last_seen().description().location.clone();
    let bar = spinner("listing files");
    let OwnFiles { metadata, rest } = head.own_files()?;
    if metadata.is_empty() && args.target.is_by_path() {
        bail!(Unsupported, "the metadata of {root} is behind a link, and a purge follows none");
    }
    let deleted: Vec<_> = metadata.iter().chain(&rest).cloned().collect();
    let files = count(deleted.len(), "file");
    if args.dry_run {
        let mut lines: Vec<_> = deleted.iter().map(|file| format!("would delete {file}")).collect();
        lines.push(format!("would drop {name}, and delete {files}"));
        return Ok((DropReport { location: Some(root), deleted, left: vec![] }, lines.join("\n")));
    }
    if !args.yes {
        bail!(Invalid, "this would delete {files} of {root} for good; add --yes, or --dry-run");
    }

    if !args.target.is_by_path() {
        catalog.forget(path)?;
    }
    let delete = || -> Result<Vec<Location>> {
        metadata.iter().try_for_each(|file| env.store.delete_with_checksum(file))?;
        env.delete_all(&deleted[metadata.len()..], &|left| {
            bar.set_message(format!("deleting {}", count(left, "file")));
            Ok(())
        })?;
        env.store.delete_empty_directories(&root)?;
        Ok(env.store.walk(&root)?.into_iter().map(|file| file.location).collect())
    };
    let left =
        delete().context(format_args!("the purge stopped part-way, and files remain in {root}"))?;
    let mut text = format!("dropped {name}, and deleted {files}");
    if let Some(first) = left.first() {
        let left = count(left.len(), "file");
        text += &format!("\nleft {left} that the table does not name, such as {first}");
    }
    Ok((DropReport { location: Some(root), deleted, left }, text))
}
