//! `tarnfs list`: a line for each table in a warehouse or a namespace. It opens none of them.

use std::path::Path;
use std::sync::Arc;

use serde_json::json;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;
use tarnfs_catalog::{Catalog, CatalogEntry, PathCatalog};

use super::report::count;
use super::{TableArgs, print, print_json};

/// Far above any real warehouse; it stops a cycle of links.
const MAX_DEPTH: usize = 32;

#[derive(clap::Args)]
#[command(mut_arg("table", |table| {
    let help = "A warehouse, a directory in a mount, or with --catalog a namespace";
    table.value_name("PLACE").help(help).required(false).default_value(".")
}))]
pub struct ListArgs {
    #[command(flatten)]
    target: TableArgs,
    /// Print a JSON object for each table
    #[arg(long)]
    json: bool,
}

pub fn run(args: ListArgs) -> Result<()> {
    let (env, mut catalog, mut top) = args.target.catalog()?;
    // A catalog hides a name that starts with a dot, so such a directory must be the catalog's root.
    if args.target.is_by_path() && args.target.mount().is_none() {
        let place = Location::given(&args.target.table)?;
        if place.name().starts_with('.') && place.local().is_none_or(Path::is_dir) {
            (catalog, top) = (Arc::new(PathCatalog::new(env, place)), Vec::new());
        }
    }
    if catalog.find(&top)?.is_none() {
        bail!(NotFound, "there is no warehouse or namespace {}", args.target.table);
    }
    // Each name is one that the other commands take, from the same place.
    let name = |path: &[String]| match &args.target.catalog {
        Some(_) if path.iter().any(|level| level.contains('.')) => path.join("/"),
        Some(_) => path.join("."),
        None if args.target.table == "." && path.len() > top.len() => path[top.len()..].join("/"),
        None => [&[args.target.table.trim_end_matches('/').to_owned()], &path[top.len()..]]
            .concat()
            .join("/"),
    };
    let (mut pending, mut failures) = (vec![top.clone()], 0);
    while let Some(path) = pending.pop() {
        match look(&*catalog, &path, &mut pending) {
            Ok(None) => {}
            Ok(Some(format)) if args.json => {
                print_json(&json!({"name": name(&path), "format": format}))?
            }
            Ok(Some(format)) => {
                print(format_args!("{format:7}  {}", name(&path).replace(char::is_control, " ")))?
            }
            // One namespace that is forbidden should not hide the others.
            Err(error) => {
                eprintln!("tarnfs: {}: {error}", name(&path));
                failures += 1;
            }
        }
    }
    if failures > 0 {
        bail!(Io, "the list is incomplete: {} could not be read", count(failures, "name"));
    }
    Ok(())
}

/// Gives a table's format. For a namespace it adds the paths inside to `pending`, the first last.
fn look(
    catalog: &dyn Catalog,
    path: &[String],
    pending: &mut Vec<Vec<String>>,
) -> Result<Option<&'static str>> {
    Ok(match catalog.find(path)? {
        Some(CatalogEntry::Iceberg(_)) => Some("iceberg"),
        Some(CatalogEntry::Hudi(_)) => Some("hudi"),
        Some(CatalogEntry::Delta(_)) => Some("delta"),
        Some(CatalogEntry::Namespace) if path.len() >= MAX_DEPTH => {
            pending.clear();
            bail!(Limit, "namespaces are nested over {MAX_DEPTH} deep; is there a cycle of links?")
        }
        Some(CatalogEntry::Namespace) => {
            let names = catalog.list(path)?.into_iter().rev();
            pending.extend(names.map(|name| [path, &[name]].concat()));
            None
        }
        None => None,
    })
}
