//! The catalog of a plain directory: its subdirectories are namespaces, or tables of any format.

use std::path::Path;
use std::sync::Arc;

use iceberg::TableCreation;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::{ConditionalWrites, DirectoryListing, Location};

use crate::hadoop::{self, PathPointer};
use crate::{Catalog, CatalogEntry, MetadataPointer, metadata_name};

/// Where a dropped table is kept, beside the others. Listings hide the name.
const DROPPED: &str = ".dropped";

pub struct PathCatalog {
    env: Arc<Env>,
    root: Location,
    conditional_writes: Arc<ConditionalWrites>,
}

impl PathCatalog {
    pub fn new(env: Arc<Env>, root: Location) -> Self {
        Self { env, root, conditional_writes: Arc::default() }
    }

    /// Drops a table and keeps its files, and tells where. By path a directory is the table's only
    /// entry, so it moves to where no listing shows it.
    pub fn set_aside(env: &Env, table: &Location) -> Result<Location> {
        if !table.has_directories() {
            bail!(
                Unsupported,
                "with no catalog a table is its files, and an object store cannot move them aside; \
                 delete them with --purge --yes, or leave the table as it is"
            );
        }
        let time = chrono::DateTime::from_timestamp_millis(env.clock.now_ms()).unwrap_or_default();
        let name = format!("{}-{}", table.name(), time.format("%Y%m%dT%H%M%S%3fZ"));
        let kept = table.parent().join(DROPPED).join(&name);
        env.store.move_directory(table, &kept).map(|()| kept)
    }

    /// `None` for a name that could lead out of the root, or that listings hide.
    fn locate(&self, path: &[String]) -> Option<Location> {
        path.iter().all(|name| is_shown(name)).then(|| self.root.join(&path.join("/")))
    }

    fn pointer(&self, root: Location) -> Arc<PathPointer> {
        Arc::new(PathPointer::new(self.env.clone(), root, self.conditional_writes.clone()))
    }

    /// A table's own directory may hold any number of files, so it is listed only when no file
    /// of a known name gives the table away.
    fn recognise(&self, directory: Location) -> Result<Option<CatalogEntry>> {
        let store = &self.env.store;
        if store.exists(&directory.join("metadata").join(hadoop::HINT))? {
            return Ok(Some(CatalogEntry::Iceberg(self.pointer(directory))));
        }
        if store.exists(&directory.join(".hoodie/hoodie.properties"))? {
            return Ok(Some(CatalogEntry::Hudi(directory)));
        }
        let (exists, children) = self.probe(&directory)?;
        let has = |name: &str| children.iter().any(|child| child == name);
        // A Delta table may carry Iceberg metadata that lags behind its own log.
        if has("_delta_log") {
            return Ok(Some(CatalogEntry::Delta(directory)));
        }
        if has("metadata") {
            let files = store.list(&directory.join("metadata"))?.files;
            if files.iter().any(|file| metadata_name::is_metadata(file.location.name())) {
                return Ok(Some(CatalogEntry::Iceberg(self.pointer(directory))));
            }
        }
        Ok((exists || directory == self.root).then_some(CatalogEntry::Namespace))
    }

    /// Whether a directory exists, and at least those of its subdirectories that mark a table.
    fn probe(&self, directory: &Location) -> Result<(bool, Vec<String>)> {
        if let Some(path) = directory.local().filter(|path| path.is_dir()) {
            let marks =
                ["_delta_log", "metadata"].into_iter().filter(|name| path.join(name).is_dir());
            return Ok((true, marks.map(str::to_owned).collect()));
        }
        let listing = self.env.store.list(directory)?;
        if !listing.is_empty() {
            return Ok((true, listing.directories));
        }
        // Hadoop leaves an object to stand for an empty directory, which only its parent lists.
        let may_be_marked = directory.local().is_none() && *directory != self.root;
        let siblings =
            may_be_marked.then(|| self.env.store.list(&directory.parent())).transpose()?;
        let is_marked = |siblings: DirectoryListing| {
            siblings.directories.iter().any(|name| name == directory.name())
        };
        Ok((siblings.is_some_and(is_marked), Vec::new()))
    }
}

impl Catalog for PathCatalog {
    fn list(&self, namespace: &[String]) -> Result<Vec<String>> {
        let Some(directory) = self.locate(namespace) else { return Ok(Vec::new()) };
        let mut names = self.env.store.list(&directory)?.directories;
        names.retain(|name| is_shown(name));
        Ok(names)
    }

    fn find(&self, path: &[String]) -> Result<Option<CatalogEntry>> {
        self.locate(path).map_or(Ok(None), |directory| self.recognise(directory))
    }

    fn create(
        &self,
        path: &[String],
        mut table: TableCreation,
    ) -> Result<Arc<dyn MetadataPointer>> {
        let directory = self.place(path)?;
        table.location = Some(directory.to_string());
        let pointer = self.pointer(directory);
        pointer.create(table)?;
        Ok(pointer)
    }

    fn place(&self, path: &[String]) -> Result<Location> {
        let Some(directory) = self.locate(path) else {
            bail!(Invalid, "a table's name cannot be empty, hold a slash or start with a dot");
        };
        if !matches!(self.recognise(directory.clone())?, None | Some(CatalogEntry::Namespace)) {
            bail!(AlreadyExists, "{directory} is already a table");
        }
        if directory.local().is_some_and(Path::is_file) {
            bail!(AlreadyExists, "{directory} is a file");
        }
        // No mount would show it. The right to write here need not include looking above.
        for above in (0..path.len()).map(|depth| &path[..depth]) {
            if !matches!(self.find(above), Err(_) | Ok(None | Some(CatalogEntry::Namespace))) {
                bail!(
                    Invalid,
                    "{directory} is inside the table {}",
                    self.root.join(&above.join("/"))
                );
            }
        }
        // Orphan cleanup would later take whatever else is there for the table's own leavings.
        let listing = self.env.store.list(&directory)?;
        if listing.directories.iter().any(|name| is_shown(name) && name != "metadata") {
            bail!(AlreadyExists, "{directory} already holds other directories");
        }
        Ok(directory)
    }

    /// Moves the directory. Whether the table's format can stand that is for the caller to know.
    fn rename(&self, from: &[String], to: &[String]) -> Result<()> {
        let Some(directory) = self.locate(from) else {
            bail!(Invalid, "a table cannot be renamed out of a directory that starts with a dot");
        };
        if !directory.has_directories() {
            bail!(
                Unsupported,
                "an object store cannot move a directory, so only a catalog can rename the table; \
                 copy its rows with `tarnfs create NEW --from TABLE`, and then drop it"
            );
        }
        self.env.store.move_directory(&directory, &self.place(to)?)
    }
}

fn is_shown(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains('/')
}
