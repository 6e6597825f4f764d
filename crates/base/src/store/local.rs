//! The local disk. A write syncs the file and the directories that name it, which object_store's
//! local store does not.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use bytes::Bytes;

use super::{Backend, DirectoryListing, Location, ObjectInfo, Put, ReadRange, Sink, owner};
use crate::error::{Result, bail};

/// A long file is synced behind its writer in steps of this size, so that the last sync is short.
const SYNC_STEP: usize = 8 << 20;

pub struct LocalBackend;

impl Backend for LocalBackend {
    fn get(&self, location: &Location, span: ReadRange) -> Result<(Bytes, ObjectInfo)> {
        // Asked first, because opening a FIFO would wait for a writer.
        let object = self.head(location)?;
        let range = match span {
            ReadRange::All => 0..u64::MAX,
            ReadRange::Tail(len) => object.size.saturating_sub(len)..object.size,
            ReadRange::Range(range) if range.end <= object.size => range,
            ReadRange::Range(range) => {
                bail!(Corrupt, "has {} bytes, where {} were expected", object.size, range.end)
            }
        };
        let mut file = File::open(path(location))?;
        file.seek(SeekFrom::Start(range.start))?;
        let mut bytes = Vec::with_capacity((range.end.min(object.size) - range.start) as usize);
        file.take(range.end - range.start).read_to_end(&mut bytes)?;
        if range.end != u64::MAX && (bytes.len() as u64) < range.end - range.start {
            bail!(Corrupt, "was cut short while it was read");
        }
        Ok((bytes.into(), object))
    }

    fn head(&self, location: &Location) -> Result<ObjectInfo> {
        let metadata = fs::metadata(path(location))?;
        if !metadata.is_file() {
            bail!(NotFound, "is not a file");
        }
        Ok(object(location.clone(), &metadata))
    }

    fn list(&self, directory: &Location) -> Result<DirectoryListing> {
        list(directory, |path| fs::metadata(path))
    }

    fn names(&self, directory: &Location) -> Result<Vec<String>> {
        let entries = if_present(fs::read_dir(path(directory)))?.into_iter().flatten();
        Ok(entries
            .filter_map(|entry| entry.map(|it| it.file_name().into_string().ok()).transpose())
            .collect::<io::Result<_>>()?)
    }

    fn walk(&self, directory: &Location) -> Result<Vec<ObjectInfo>> {
        let (mut files, mut pending) = (Vec::new(), vec![directory.clone()]);
        while let Some(directory) = pending.pop() {
            let listing = list(&directory, |path| fs::symlink_metadata(path))?;
            pending.extend(listing.directories.iter().map(|name| directory.join(name)));
            files.extend(listing.files);
        }
        Ok(files)
    }

    fn put(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        let directory = location.parent();
        let temporary = directory.join(&format!(".{}.tmp", uuid::Uuid::new_v4()));
        let mut staged = TemporaryFile::create(path(&temporary))?;
        staged.file.write_all(&bytes)?;
        staged.file.flush()?;
        if how != Put::Hint {
            staged.file.get_ref().sync_data()?;
        }
        match how {
            // Unlike a rename, a link refuses to replace on every filesystem, NFS included.
            Put::New => fs::hard_link(&staged.path, path(location))?,
            Put::Replace | Put::Hint => fs::rename(&staged.path, path(location))?,
        }
        drop(staged);
        if how != Put::Hint {
            sync_directory(path(&directory))?;
        }
        Ok(())
    }

    fn create(&self, location: &Location) -> Result<Box<dyn Sink>> {
        Ok(Box::new(TemporaryFile::create(path(location))?))
    }

    fn delete(&self, location: &Location) -> Result<()> {
        if_present(fs::remove_file(path(location))).map(drop)
    }

    fn sync(&self, directory: &Location) -> Result<()> {
        Ok(sync_directory(path(directory))?)
    }

    fn move_directory(&self, from: &Location, to: &Location) -> Result<()> {
        create_directories(path(&to.parent()))?;
        // This replaces nothing but an empty directory.
        fs::rename(path(from), path(to))?;
        [to, from].iter().try_for_each(|moved| self.sync(&moved.parent()))
    }

    fn delete_directory(&self, directory: &Location) -> Result<()> {
        match fs::remove_dir(path(directory)) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            removed => if_present(removed).map(drop),
        }
    }
}

/// Removed when dropped, unless finished.
struct TemporaryFile {
    file: BufWriter<File>,
    path: PathBuf,
    unsynced: usize,
    syncing: Option<JoinHandle<io::Result<()>>>,
    finished: bool,
}

impl TemporaryFile {
    fn create(path: &Path) -> Result<Self> {
        create_directories(path.parent().unwrap_or(path))?;
        let file = BufWriter::with_capacity(128 << 10, File::create_new(path)?);
        let new = Self { file, path: path.to_owned(), unsynced: 0, syncing: None, finished: false };
        owner::inherit(path, || new.file.get_ref().try_clone())?;
        Ok(new)
    }

    /// The kernel reports a failed write to only one sync, so the result of each must be taken.
    fn wait_for_sync(&mut self) -> io::Result<()> {
        let Some(syncing) = self.syncing.take() else { return Ok(()) };
        syncing.join().unwrap_or_else(|_| Err(io::Error::other("a bug in tarnfs ended a sync")))
    }
}

impl Write for TemporaryFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= SYNC_STEP && self.syncing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.wait_for_sync()?;
            let (file, thread) = (self.file.get_ref().try_clone()?, std::thread::Builder::new());
            // If no thread can be had, the last sync does all the work.
            self.syncing = thread.name("sync".into()).spawn(move || file.sync_data()).ok();
            self.unsynced = 0;
        }
        let written = self.file.write(bytes)?;
        self.unsynced += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Sink for TemporaryFile {
    fn finish(mut self: Box<Self>) -> Result<()> {
        self.file.flush()?;
        self.file.get_ref().sync_data()?;
        self.wait_for_sync()?;
        sync_directory(self.path.parent().unwrap_or(&self.path))?;
        self.finished = true;
        Ok(())
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        if !self.finished {
            // Orphan cleanup takes what cannot be removed now.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Makes a directory's entries durable.
fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

fn create_directories(directory: &Path) -> io::Result<()> {
    let missing: Vec<_> = directory.ancestors().take_while(|level| !level.exists()).collect();
    for level in missing.iter().rev() {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let open = || File::options().read(true).custom_flags(flags).open(level);
        match fs::create_dir(level) {
            Err(_) if level.is_dir() => {}
            created => created.and_then(|()| owner::inherit(level, open))?,
        }
    }
    missing.iter().filter_map(|level| level.parent()).try_for_each(sync_directory)
}

fn list(
    directory: &Location,
    inspect: fn(&Path) -> io::Result<Metadata>,
) -> Result<DirectoryListing> {
    let mut listing = DirectoryListing::default();
    for entry in if_present(fs::read_dir(path(directory)))?.into_iter().flatten() {
        let entry = entry?;
        // No table format names a file in anything but UTF-8.
        let Ok(name) = entry.file_name().into_string() else { continue };
        match if_present(inspect(&entry.path()))? {
            Some(metadata) if metadata.is_dir() => listing.directories.push(name),
            Some(metadata) if metadata.is_file() => {
                listing.files.push(object(directory.join(&name), &metadata))
            }
            _ => {}
        }
    }
    Ok(listing)
}

fn if_present<T>(result: io::Result<T>) -> Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        other => Ok(Some(other?)),
    }
}

fn object(location: Location, metadata: &Metadata) -> ObjectInfo {
    let modified_ms =
        metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000);
    ObjectInfo { location, size: metadata.len(), modified_ms, etag: None }
}

fn path(location: &Location) -> &Path {
    Path::new(location.as_str())
}
