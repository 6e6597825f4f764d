//! Finds another table format that uses this table's files.
//!
//! XTable, Delta's UniForm and Paimon keep Iceberg metadata beside their own, over one set of data
//! files. A commit here would not reach the other format, and expiry would delete files that it
//! still needs, so such a table is read-only.

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, ErrorKind, Result, bail};
use tarnfs_base::store::Location;
use tarnfs_catalog::MetadataVersion;

use crate::IcebergTable;

/// Each format with the path that gives it away. A directory's ends in a slash.
const MARKERS: [(&str, &str); 3] =
    [("Delta", "_delta_log/"), ("Hudi", ".hoodie/"), ("Paimon", "schema/schema-0")];
/// The properties that converters set in the Iceberg metadata that they write.
const CONVERTERS: [(&str, &str); 2] = [("XTable", "XTABLE_METADATA"), ("UniForm", "delta-version")];
/// How often a refresh asks a remote store. Expiry and orphan cleanup always ask.
const RECHECK_MS: i64 = 60_000;

/// The result of looking for other formats' markers.
#[derive(Clone, Default)]
pub(crate) struct OtherFormat {
    /// Why the table is read-only, if a marker was found.
    pub refusal: Option<String>,
    checked_ms: Option<i64>,
}

impl OtherFormat {
    /// Looks again if that is due. A failure must not stop reads, so it leaves the look due.
    pub fn rechecked(self, env: &Env, version: &MetadataVersion, root: &Location) -> Self {
        let now_ms = env.clock.now_ms();
        if root.local().is_none() && self.checked_ms.is_some_and(|ms| now_ms - ms < RECHECK_MS) {
            return self;
        }
        match find(env, version, root) {
            Ok(refusal) => Self { refusal, checked_ms: Some(now_ms) },
            Err(error) if error.kind() == ErrorKind::Denied => {
                Self { checked_ms: Some(now_ms), ..self }
            }
            Err(_) => self,
        }
    }
}

impl IcebergTable {
    /// Asks the store now whether another format or a catalog's table uses this table's files.
    /// Whoever deletes files calls it first.
    pub fn check_sole_owner(&self) -> Result<()> {
        let doubt = "cannot tell whether another table uses these files";
        self.pointer.look_for_forks(&self.version).context(doubt)?;
        let other = find(&self.env, &self.version, &self.root).context(doubt)?;
        match other.or_else(|| self.pointer.read_only(&self.version)) {
            Some(reason) => bail!(ReadOnly, "the table is read-only: {reason}"),
            None => Ok(()),
        }
    }
}

fn find(env: &Env, version: &MetadataVersion, root: &Location) -> Result<Option<String>> {
    let properties = version.metadata.properties();
    let remedy =
        "write it with the engine that owns it, or copy its rows with `tarnfs create --from`";
    if let Some((converter, key)) = CONVERTERS.iter().find(|(_, key)| properties.contains_key(*key))
    {
        return Ok(Some(format!(
            "{converter} made it from a table of another format ({key} is set), which owns its \
             files; {remedy}"
        )));
    }
    // XTable puts what it converts from Iceberg beside the data files, not at the root.
    let elsewhere = properties.get("write.data.path").and_then(|path| Location::parse(path).ok());
    let elsewhere =
        elsewhere.filter(|path| path.relative_to(root).is_some_and(|it| !it.is_empty()));
    let directories = [root.clone(), root.join("data")].into_iter().chain(elsewhere);
    let places =
        directories.flat_map(|directory| MARKERS.map(|marker| (directory.clone(), marker)));
    let look = |(directory, (format, marker)): (Location, (&str, &str))| {
        let location = directory.join(marker);
        let is_there = match location.local() {
            Some(path) => path.symlink_metadata().is_ok(),
            None if marker.ends_with('/') => !env.store.list(&location)?.is_empty(),
            None => env.store.exists(&location)?,
        };
        Ok(is_there.then(|| format!("a {format} table ({location}) uses the same files; {remedy}")))
    };
    let found = match root.local() {
        Some(_) => places.map(look).collect(),
        None => env.parallel_io(places.collect(), look),
    };
    Ok(found?.into_iter().flatten().next())
}
