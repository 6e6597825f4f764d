//! `tarnfs rename`: give a table another name. A catalog moves no file, and by path the table's
//! directory moves.

use serde_json::json;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_base::store::Location;
use tarnfs_catalog::{Catalog, PathCatalog};

use super::TableArgs;
use super::leaving::Destination;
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
    let (env, catalog, from) = target.leaving()?;
    match target.destination(new)? {
        Destination::Name(mut to) => {
            // A name with no namespace stays in the table's.
            if to.len() == 1 && target.catalog.is_some() {
                to.splice(0..0, from.split_last().map_or(&[][..], |(_, above)| above).to_vec());
            }
            catalog.rename(&from, &to)?
        }
        Destination::Directory(to) => {
            let head = target.open_in(&env, catalog, &from)?.head_for_maintenance()?;
            let from = head.last_seen().description().location.clone();
            let above = from.parent().ancestors().find(|above| to.relative_to(above).is_some());
            let Some(above) = above else { bail!(Unsupported, "{to} is in another store") };
            let path = |location: &Location| -> Vec<String> {
                let beneath = location.relative_to(&above).unwrap_or_default();
                beneath.split('/').map(str::to_owned).collect()
            };
            let catalog = PathCatalog::new(env, above.clone());
            head.relocate(&to, &|| catalog.rename(&path(&from), &path(&to))).context(&from)?
        }
    }
    let text = format!("renamed {} to {new}", target.table);
    args.report.print(&json!({"from": target.table, "to": new}), &text)
}
