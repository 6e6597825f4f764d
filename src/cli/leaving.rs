//! What `rename` and `drop` share: a table may leave its name only if no mount has drops for it.
//!
//! A mount keeps drops under their table's name. They would be stranded there, or commit to the next
//! table of that name.

use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::store::Location;
use tarnfs_catalog::CatalogEntry;

use super::TableArgs;
use super::report::count;
use super::target::{MountStatus, TableAddress, mounted};

/// Where a table is to go.
pub enum Destination {
    /// A path in its catalog.
    Name(Vec<String>),
    Directory(Location),
}

impl TableArgs {
    /// Whether no catalog service has the table.
    pub fn is_by_path(&self) -> bool {
        self.catalog_uri().is_none()
    }

    /// The address of a table that exists, and that may be renamed or dropped.
    pub fn leaving(&self, to: Option<&Destination>) -> Result<TableAddress> {
        self.check_writable()?;
        let (env, catalog, path) = self.catalog()?;
        let location = match catalog.find(&path)? {
            None | Some(CatalogEntry::Namespace) => return Err(self.no_table()),
            Some(CatalogEntry::Hudi(root) | CatalogEntry::Delta(root)) => Some(root),
            // A catalog can be rid of a table whose metadata is lost.
            Some(CatalogEntry::Iceberg(pointer)) => {
                pointer.load(None).and_then(|version| pointer.root(&version)).ok()
            }
        };
        let warehouse = self.mount().map(|mount| mount.warehouse).or(self.warehouse.clone());
        let is_above = |source: &str| {
            let source = Location::parse(source).ok();
            source.zip(location.as_ref()).is_some_and(|(top, it)| it.relative_to(&top).is_some())
        };
        for (point, source) in mounts()? {
            if Some(&source) == warehouse.as_ref() || is_above(&source) {
                // A mount that is dead, or that this user may not read, is passed over.
                let Some(mount) = MountStatus::read(&point) else { continue };
                let Some(name) = self.name_in(&mount, &path, location.as_ref()) else { continue };
                self.check_no_drops(&point, &mount, &name)?;
                let new_name = to.and_then(|to| match to {
                    Destination::Name(new) => {
                        self.name_in(&mount, &in_namespace_of(&path, new), None)
                    }
                    Destination::Directory(new) => self.name_in(&mount, &[], Some(new)),
                });
                new_name
                    .map_or(Ok(()), |new| check_stays_restricted(&point, &mount, [&name, &new]))?;
            }
        }
        Ok((env, catalog, path))
    }

    /// Reads a table's new name, which is given in the same form as its old one.
    pub fn destination(&self, new: &str) -> Result<Destination> {
        if self.catalog.is_some() {
            return Ok(Destination::Name(Self::names_in_catalog(new)));
        }
        let location = Location::given(new)?;
        match (self.mount(), mounted(&location)) {
            (None, None) => Ok(Destination::Directory(location)),
            (Some(old), Some((new, path)))
                if (&old.warehouse, &old.catalog) == (&new.warehouse, &new.catalog) =>
            {
                Ok(match new.catalog {
                    Some(_) => Destination::Name(path.split('/').map(str::to_owned).collect()),
                    None => Destination::Directory(Location::parse(&new.warehouse)?.join(path)),
                })
            }
            _ => Err(err!(Invalid, "name both tables in the same mount, or both outside any")),
        }
    }

    fn catalog_uri(&self) -> Option<String> {
        self.catalog.clone().or_else(|| self.mount()?.catalog)
    }

    /// A table's path in a mount, if that shows it.
    fn name_in(
        &self,
        mount: &MountStatus,
        path: &[String],
        table: Option<&Location>,
    ) -> Option<String> {
        match &mount.catalog {
            Some(_) => self.catalog_uri().map(|_| path.join("/")),
            None => (Location::parse(&mount.warehouse).ok().zip(table))
                .and_then(|(top, table)| Some(table.relative_to(&top)?.to_owned()))
                .map(|name| if name.is_empty() { ".".to_owned() } else { name }),
        }
    }

    fn check_no_drops(&self, point: &Path, mount: &MountStatus, name: &str) -> Result<()> {
        let inbox = mount.inboxes.iter().flatten().find(|inbox| inbox.table == name);
        match inbox.map_or(0, |inbox| inbox.staged.saturating_add(inbox.waiting)) {
            0 => Ok(()),
            drops => bail!(
                Conflict,
                "the mount at {} holds {} for {} that may yet commit; finish or remove what is in \
                 its inbox first",
                point.display(),
                count(drops, "file"),
                self.table
            ),
        }
    }
}

/// A new name with no namespace stays in the table's.
pub fn in_namespace_of(old: &[String], new: &[String]) -> Vec<String> {
    let above = old.split_last().filter(|_| new.len() == 1).map_or(&[][..], |(_, above)| above);
    [above, new].concat()
}

/// Groups and hidden columns are given to paths, so a table could leave them behind.
fn check_stays_restricted(point: &Path, mount: &MountStatus, [old, new]: [&str; 2]) -> Result<()> {
    let of =
        |name| mount.table_access.iter().filter(move |(it, _)| WildMatch::new(it).matches(name));
    match of(old).find(|(_, digest)| of(new).all(|(_, other)| other != *digest)) {
        Some((pattern, _)) => bail!(
            Denied,
            "the mount at {} restricts {old} by [table.{pattern:?}], and would not restrict {new} so; \
             give the new name the same section, and restart the mount",
            point.display()
        ),
        None => Ok(()),
    }
}

/// Each tarnfs mount on this machine, with its warehouse.
fn mounts() -> Result<Vec<(PathBuf, String)>> {
    let unescape = |field: &str| {
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        escapes.iter().fold(field.to_owned(), |text, (code, plain)| text.replace(code, plain))
    };
    let mount = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [source, point, "fuse.tarnfs", ..] => Some((unescape(point).into(), unescape(source))),
        _ => None,
    };
    let table = std::fs::read("/proc/self/mounts")?;
    Ok(String::from_utf8_lossy(&table).lines().filter_map(mount).collect())
}
