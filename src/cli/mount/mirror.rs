//! The mirror that a configuration file's routes describe, for a mount or for `put --config`.

use std::path::Path;
use std::sync::Arc;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::Location;

use super::{MountArgs, config};
use crate::cli::TableArgs;
use crate::mirror::{JOURNAL, Mirror};
use crate::warehouse::Warehouse;

impl MountArgs {
    /// The mirror of the warehouse that the command line calls `given`, if there are routes.
    pub(super) fn mirror(
        &self,
        warehouse: &Arc<Warehouse>,
        given: &str,
    ) -> Result<Option<Arc<Mirror>>> {
        let directory = match &self.mirror_dir {
            _ if self.routes.is_empty() => return Ok(None),
            Some(directory) => Location::given(directory)?,
            None if self.names_a_location(given) => Location::given(given)?.join(JOURNAL),
            None => bail!(
                Invalid,
                "the warehouse {given:?} is not a location, so routes need mirror-dir, a directory to keep their journal in"
            ),
        };
        Ok(Some(Mirror::new(warehouse.clone(), self.routes.clone(), directory)))
    }
}

/// Opens a warehouse's mirror with no mount. The command's own `--catalog` wins over the file's.
pub fn open_mirror(file: &Path, target: &TableArgs) -> Result<(Arc<Env>, Arc<Mirror>)> {
    let mut args = config::read(file)?;
    args.catalog = target.catalog.clone().or(args.catalog);
    let (given, location) = (&target.table, Location::given(&target.table)?);
    if target.mount().is_some() {
        bail!(
            Invalid,
            "{given} is in a mount; copy the file into its _inbox/, or name its warehouse"
        );
    }
    if args.catalog.is_none() && location.local().is_some_and(|directory| !directory.is_dir()) {
        bail!(NotFound, "the warehouse {location} is not a directory");
    }
    let (env, is_local) =
        (target.env.env(&location)?, args.names_a_location(given) && location.local().is_some());
    let warehouse =
        args.open(env.clone(), &location, if is_local { location.as_str() } else { given }, None)?;
    match args.mirror(&warehouse, given)? {
        Some(mirror) => Ok((env, mirror)),
        None => bail!(Invalid, "{} has no [[route]]", file.display()),
    }
}
