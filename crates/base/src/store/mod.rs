//! Files by location, on local disk, object stores and HDFS.
//!
//! Every call blocks, and a write that returns is durable. The rest of tarnfs runs on plain
//! threads; the clients that need an async runtime get one here.

mod cloud;
mod conditional;
#[cfg(test)]
mod conformance;
mod connect;
mod hdfs;
mod local;
mod location;
mod multipart;
mod owner;
mod remote;

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

pub use cloud::{AwsAccount, Credentials, Issued, Settings, single_slashes};
pub use conditional::ConditionalWrites;
pub use connect::redact;
pub use location::Location;

use self::cloud::{Bucket, DoubledSlashes};
use crate::error::{Context, Result, bail, err, if_found};
use crate::memory::waiting_on_store;
use crate::metrics::Metrics;

#[derive(Clone, Debug)]
pub struct ObjectInfo {
    pub location: Location,
    pub size: u64,
    pub modified_ms: i64,
    /// A hash of an object store's ETag. Its times are whole seconds, so they cannot tell a file
    /// from another of the same size that has just replaced it.
    pub etag: Option<u64>,
}

/// Tells a file from any other that has had its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileStamp {
    pub size: u64,
    pub modified_ms: i64,
    pub etag: Option<u64>,
}

impl ObjectInfo {
    pub fn stamp(&self) -> FileStamp {
        FileStamp { size: self.size, modified_ms: self.modified_ms, etag: self.etag }
    }

    /// Names these bytes, for use in the key of what is cached of them.
    pub fn id(&self) -> String {
        format!("{}\0{:?}", self.location, self.stamp())
    }
}

/// One directory's entries, each kind sorted by name.
#[derive(Debug, Default)]
pub struct DirectoryListing {
    pub directories: Vec<String>,
    pub files: Vec<ObjectInfo>,
}

impl DirectoryListing {
    pub fn is_empty(&self) -> bool {
        self.directories.is_empty() && self.files.is_empty()
    }
}

/// The part of a file to read.
#[derive(Clone, Debug)]
pub enum ReadRange {
    All,
    /// Fails with `Corrupt` if the file is shorter.
    Range(Range<u64>),
    /// This many last bytes, or all of a shorter file.
    Tail(u64),
}

/// How a whole file is written. Readers never see a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Put {
    Replace,
    /// Fails with `AlreadyExists` if the name is taken.
    New,
    /// Replaces, and may be lost in a crash.
    Hint,
}

/// Given a file's bytes, or `None` if it is absent, gives those to put in their place, if any.
pub type Revision<'a> = &'a dyn Fn(Option<&[u8]>) -> Result<Option<Bytes>>;

/// One kind of store.
pub trait Backend: Send + Sync {
    fn get(&self, location: &Location, span: ReadRange) -> Result<(Bytes, ObjectInfo)>;
    fn head(&self, location: &Location) -> Result<ObjectInfo>;
    /// A directory that does not exist is empty.
    fn list(&self, directory: &Location) -> Result<DirectoryListing>;
    /// At least the names of a directory's files. On a disk this saves a `stat` of each.
    fn names(&self, directory: &Location) -> Result<Vec<String>> {
        Ok(self.list(directory)?.files.iter().map(|file| file.location.name().to_owned()).collect())
    }
    /// Every file beneath a directory. Links are not followed.
    fn walk(&self, directory: &Location) -> Result<Vec<ObjectInfo>>;
    fn put(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()>;
    fn create(&self, location: &Location) -> Result<Box<dyn Sink>>;
    /// Deleting a file that is already gone succeeds.
    fn delete(&self, location: &Location) -> Result<()>;
    /// Makes the names in a directory durable. Only a disk shows a file before it is.
    fn sync(&self, _directory: &Location) -> Result<()> {
        Ok(())
    }
    /// Removes a directory if it is empty. Only a disk and HDFS have directories of their own.
    fn delete_directory(&self, _directory: &Location) -> Result<()> {
        Ok(())
    }
    /// Moves a directory in one step, unless there are files where it would go.
    fn move_directory(&self, _from: &Location, _to: &Location) -> Result<()> {
        Err(err!(Unsupported, "this store cannot move a directory"))
    }
    /// Revises a file unless someone changes it meanwhile, and tells whether it did.
    fn swap(&self, _location: &Location, _revise: Revision) -> Result<bool> {
        Err(err!(Unsupported, "only an object store can replace a file conditionally"))
    }
}

/// A file being written. Dropping it unfinished abandons it.
pub trait Sink: Write + Send {
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Routes each call to its location's backend, counts it, and names the location in a failure.
pub struct Store {
    /// By [`Location::split`]'s first half.
    backends: Mutex<HashMap<String, Arc<dyn Backend>>>,
    /// For the directories whose credentials come from a catalog.
    vended: Mutex<HashMap<Location, Arc<dyn Backend>>>,
    doubled_slashes: Arc<DoubledSlashes>,
    metrics: Arc<Metrics>,
}

impl Store {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        let (backends, vended, doubled_slashes) = Default::default();
        Self { backends, vended, doubled_slashes, metrics }
    }

    /// Serves the store that holds `location` from `backend`.
    pub fn with_backend(
        metrics: Arc<Metrics>,
        location: &Location,
        backend: Arc<dyn Backend>,
    ) -> Self {
        let backends = Mutex::new([(location.split().0.to_owned(), backend)].into());
        Self { backends, ..Self::new(metrics) }
    }

    /// Reaches all that is beneath a directory with a catalog's credentials, in place of the user's.
    pub fn use_credentials(&self, directory: &Location, vended: Arc<Credentials>) -> Result<()> {
        let backend = self.connect(directory, Some(vended)).context(directory)?;
        self.vended.lock().insert(directory.clone(), backend);
        Ok(())
    }

    /// Takes note of how metadata spells a file. If that has a doubled slash, which a [`Location`]
    /// never has, then so may the file's key.
    pub fn note_spelling(&self, recorded: &str) {
        let key = recorded.split_once("://").and_then(|(_, rest)| rest.split_once('/'));
        if let Some((_, key)) = key.filter(|(_, key)| key.contains("//"))
            && let Some(location) =
                Location::parse(recorded).ok().filter(|it| !it.has_directories())
        {
            self.doubled_slashes.note(&location.root(), key);
        }
    }

    pub fn get(&self, location: &Location) -> Result<Bytes> {
        Ok(self.read(location, ReadRange::All)?.0)
    }

    pub fn get_range(&self, location: &Location, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            Ok(Bytes::new())
        } else {
            Ok(self.read(location, ReadRange::Range(range))?.0)
        }
    }

    /// Part of a file, with the whole file's size and time.
    pub fn read(&self, location: &Location, span: ReadRange) -> Result<(Bytes, ObjectInfo)> {
        let read = self.request("get", location, |backend| backend.get(location, span))?;
        self.metrics.add("store_read_bytes_total", &[], read.0.len() as u64);
        Ok(read)
    }

    pub fn head(&self, location: &Location) -> Result<ObjectInfo> {
        self.request("head", location, |backend| backend.head(location))
    }

    /// Whether a file, not a directory, has this name.
    pub fn exists(&self, location: &Location) -> Result<bool> {
        Ok(if_found(self.head(location))?.is_some())
    }

    /// A directory that does not exist is empty, as on an object store.
    pub fn list(&self, directory: &Location) -> Result<DirectoryListing> {
        let mut listing = self.request("list", directory, |backend| backend.list(directory))?;
        listing.directories.sort();
        listing.files.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(listing)
    }

    /// The names in a directory, in no order.
    pub fn names(&self, directory: &Location) -> Result<Vec<String>> {
        self.request("list", directory, |backend| backend.names(directory))
    }

    /// Every file beneath a directory, sorted.
    pub fn walk(&self, directory: &Location) -> Result<Vec<ObjectInfo>> {
        let mut files = self.request("list", directory, |backend| backend.walk(directory))?;
        files.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(files)
    }

    pub fn put(&self, location: &Location, bytes: Bytes) -> Result<()> {
        self.write(location, bytes, Put::Replace)
    }

    /// Writes only if the name is free. `AlreadyExists` can also mean that a reply was lost and
    /// the retry met our own file, so a caller that must know reads it back.
    pub fn put_new(&self, location: &Location, bytes: Bytes) -> Result<()> {
        self.write(location, bytes, Put::New)
    }

    /// Makes durable the files in a directory whose writes failed after they had appeared.
    pub fn sync(&self, directory: &Location) -> Result<()> {
        self.backend(directory).and_then(|backend| backend.sync(directory)).context(directory)
    }

    /// Replaces a file atomically, without waiting for the disk.
    pub fn put_hint(&self, location: &Location, bytes: Bytes) -> Result<()> {
        self.write(location, bytes, Put::Hint)
    }

    /// Starts a file under a name that nobody else uses.
    pub fn create(&self, location: &Location) -> Result<Upload> {
        let sink = self.request("put", location, |backend| backend.create(location))?;
        Ok(Upload { sink, location: location.clone(), written: 0, metrics: self.metrics.clone() })
    }

    pub fn delete(&self, location: &Location) -> Result<()> {
        self.request("delete", location, |backend| backend.delete(location))
    }

    /// Deletes the checksum that Hadoop keeps beside each file that it writes to a local disk. It
    /// would find ours wrong, once we have replaced the file.
    pub fn delete_checksum(&self, location: &Location) -> Result<()> {
        let checksum = location.parent().join(&format!(".{}.crc", location.name()));
        if checksum.local().is_some_and(Path::exists) { self.delete(&checksum) } else { Ok(()) }
    }

    pub fn delete_with_checksum(&self, location: &Location) -> Result<()> {
        self.delete(location).and_then(|()| self.delete_checksum(location))
    }

    /// Deletes a directory with all that is beneath it.
    pub fn delete_tree(&self, directory: &Location) -> Result<()> {
        let DirectoryListing { directories, files } = self.list(directory)?;
        files.iter().try_for_each(|file| self.delete(&file.location))?;
        directories.iter().try_for_each(|name| self.delete_tree(&directory.join(name)))?;
        self.request("delete", directory, |backend| backend.delete_directory(directory))
    }

    /// Deletes the directories beneath this one that hold no file, and then this one if it is empty.
    /// Links are not followed. Tells whether the directory is gone.
    pub fn delete_empty_directories(&self, directory: &Location) -> Result<bool> {
        if !directory.has_directories() || directory.local().is_some_and(Path::is_symlink) {
            return Ok(false);
        }
        let DirectoryListing { directories, files } = self.list(directory)?;
        let mut is_empty = files.is_empty();
        for name in directories {
            is_empty &= self.delete_empty_directories(&directory.join(&name))?;
        }
        if is_empty {
            self.request("delete", directory, |backend| backend.delete_directory(directory))?;
        }
        Ok(is_empty)
    }

    /// Moves a directory in one step, unless there are files where it would go.
    pub fn move_directory(&self, from: &Location, to: &Location) -> Result<()> {
        if !from.has_directories() || from.root() != to.root() {
            bail!(Unsupported, "{from} cannot be moved to {to} in one step");
        }
        self.request("put", from, |backend| backend.move_directory(from, to))
    }

    /// Revises a file unless someone changes it meanwhile, and tells whether it did.
    pub fn swap(&self, location: &Location, revise: Revision) -> Result<bool> {
        self.request("put", location, |backend| backend.swap(location, revise))
    }

    fn write(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        self.metrics.add("store_written_bytes_total", &[], bytes.len() as u64);
        self.request("put", location, |backend| backend.put(location, bytes, how))
    }

    fn request<T>(
        &self,
        op: &str,
        location: &Location,
        call: impl FnOnce(&dyn Backend) -> Result<T>,
    ) -> Result<T> {
        self.metrics.add("store_requests_total", &[("op", op)], 1);
        waiting_on_store(|| call(&*self.backend(location)?)).context(location)
    }

    fn backend(&self, location: &Location) -> Result<Arc<dyn Backend>> {
        if let Some(backend) = self.vended_backend(location) {
            return Ok(backend);
        }
        let (store, _) = location.split();
        let mut backends = self.backends.lock();
        if let Some(backend) = backends.get(store) {
            return Ok(backend.clone());
        }
        let backend: Arc<dyn Backend> = match location.local() {
            Some(_) => Arc::new(local::LocalBackend),
            None if location.is_on_hdfs() => Arc::new(hdfs::HdfsBackend::connect(location)?),
            None => self.connect(location, None)?,
        };
        backends.insert(store.to_owned(), backend.clone());
        Ok(backend)
    }

    /// That of the nearest directory above a location that has a catalog's credentials.
    fn vended_backend(&self, location: &Location) -> Option<Arc<dyn Backend>> {
        let vended = Some(self.vended.lock()).filter(|vended| !vended.is_empty())?;
        location.ancestors().find_map(|directory| vended.get(&directory).cloned())
    }

    fn connect(
        &self,
        location: &Location,
        vended: Option<Arc<Credentials>>,
    ) -> Result<Arc<dyn Backend>> {
        let doubled_slashes = self.doubled_slashes.clone();
        let bucket = Bucket { root: location.root(), doubled_slashes, vended };
        Ok(Arc::new(remote::RemoteBackend::new(connect::connect(&bucket)?, bucket.doubled_slashes)))
    }
}

/// A new file on its way to the store. Dropping it unfinished abandons it.
pub struct Upload {
    sink: Box<dyn Sink>,
    location: Location,
    written: u64,
    metrics: Arc<Metrics>,
}

impl Upload {
    /// Makes the file durable, and gives its size.
    pub fn finish(self) -> Result<u64> {
        waiting_on_store(|| self.sink.finish()).context(&self.location)?;
        self.metrics.add("store_written_bytes_total", &[], self.written);
        Ok(self.written)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        waiting_on_store(|| self.sink.write_all(bytes)).context(&self.location)?;
        self.written += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The runtime that network clients run on, started at first use.
pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
        Ok(Builder::new_multi_thread().thread_name("store").enable_all().build()?)
    });
    RUNTIME.as_ref().map_err(Clone::clone)
}

/// Waits on this thread for a library's async call.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let _inside = runtime().map(Runtime::enter);
    waiting_on_store(|| futures::executor::block_on(future))
}
