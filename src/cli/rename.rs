//! `tarnfs rename`: give a table another name. A catalog moves no file, and by path the table's
//! directory moves.

use std::sync::Arc;

use serde_json::json;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail};
use tarnfs_base::store::Location;
use tarnfs_catalog::{Catalog, PathCatalog};
use tarnfs_table::{Description, TableFormat, Writable};

use super::TableArgs;
use super::leaving::{Destination, in_namespace_of};
use super::report::ReportArgs;

#[derive(clap::Args)]
pub struct RenameArgs {
    #[command(flatten)]
    target: TableArgs,
    /// Its new location, directory or name, in the same form as TABLE
    new: String,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: RenameArgs) -> Result<()> {
    let RenameArgs { target, new, .. } = &args;
    let destination = target.destination(new)?;
    let (env, catalog, from) = target.leaving(Some(&destination))?;
    match destination {
        Destination::Name(to) if target.catalog.is_some() => {
            catalog.rename(&from, &in_namespace_of(&from, &to))?
        }
        Destination::Name(to) => catalog.rename(&from, &to)?,
        Destination::Directory(to) => {
            let head = target.open_in(&env, catalog, &from)?.head_for_maintenance()?;
            move_directory(target, &env, &*head, &to)?
        }
    }
    let text = format!("renamed {} to {new}", target.table);
    args.report.print(&json!({"from": target.table, "to": new}), &text)
}

fn move_directory(
    target: &TableArgs,
    env: &Arc<Env>,
    head: &dyn Writable,
    to: &Location,
) -> Result<()> {
    let Description { location: from, format, .. } = head.last_seen().description().clone();
    let above = from.parent().ancestors().find(|above| to.relative_to(above).is_some());
    let Some(above) = above else { bail!(Unsupported, "{to} is in another store") };
    let path = |location: &Location| -> Vec<String> {
        let beneath = location.relative_to(&above).unwrap_or_default();
        beneath.split('/').map(str::to_owned).collect()
    };
    let catalog = Arc::new(PathCatalog::new(env.clone(), above.clone()));
    let rename = || head.move_to(to, &|| catalog.rename(&path(&from), &path(to))).context(&from);
    if format != TableFormat::Iceberg {
        return rename();
    }

    // Iceberg records whole paths, so each file that holds one is written again in the new place.
    let mut before = Vec::new();
    for file in head.own_files()?.rest {
        let Some(within) = file.relative_to(&from) else {
            bail!(
                Unsupported,
                "{file} is outside the table, and is known as its own only while the table stays \
                 where it is; only a catalog can rename it"
            );
        };
        before.push(to.join(within));
    }
    rename()?;
    let claim = || -> Result<_> {
        let moved = target.open_in(env, catalog.clone(), &path(to))?.any_head()?;
        moved.claim_copy(false).map(|_| moved)
    };
    let moved = claim().context(format_args!(
        "the table has moved, but is read-only until `tarnfs relocate {to}` succeeds"
    ))?;
    let mut tidy = || {
        let needed = moved.own_files()?.rest;
        before.retain(|file| !needed.contains(file));
        env.delete_all(&before, &|_| Ok(()))
    };
    if let Err(error) = tidy() {
        tracing::warn!("the files that were written again are left for orphan cleanup: {error}");
    }
    Ok(())
}
