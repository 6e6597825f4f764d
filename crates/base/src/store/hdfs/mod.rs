//! HDFS, through a client that needs no JVM.
//!
//! A file is written under a hidden name and then renamed. So no reader sees a part of it, and of
//! several writers who want one name, the NameNode lets only the first have it.

mod client;

use std::io::{self, Write};
use std::time::Duration;

use bytes::Bytes;
use futures::future::try_join;
use hdfs_native::client::FileStatus;
use hdfs_native::file::FileWriter;
use hdfs_native::{Client, HdfsError, WriteOptions};

use super::{Backend, DirectoryListing, Location, ObjectInfo, Put, ReadRange, Sink, block_on};
use crate::error::{Error, ErrorKind, Result, bail, contain_panic, err, if_found};
use crate::kerberos::{Identity, explain_handshake};

/// Ends a call that the client's own retries have not.
const DEADLINE: Duration = Duration::from_secs(90);
/// The most that is sent within one deadline.
const WRITE_STEP: usize = 8 << 20;
/// How often a file is opened before a length that keeps changing is taken for a writer at work.
const MAX_OPENS: usize = 3;

impl Location {
    pub fn is_on_hdfs(&self) -> bool {
        matches!(self.scheme(), "hdfs" | "viewfs")
    }
}

pub struct HdfsBackend(Client);

impl HdfsBackend {
    /// Reads Hadoop's configuration, and logs in if that asks for Kerberos.
    pub fn connect(location: &Location) -> Result<Self> {
        client::build(location.split().0).map(Self)
    }

    /// Everything in a directory, or beneath it. What is deleted meanwhile is left out.
    fn entries(&self, directory: &Location, is_recursive: bool) -> Result<Vec<FileStatus>> {
        let own_path = path(directory);
        let (listing, mut entries) = (self.0.list_status_iter(&own_path, is_recursive), Vec::new());
        loop {
            match if_found(call(async { listing.next().await.transpose() }))? {
                Some(None) => return Ok(entries),
                // Listing a file gives that file.
                Some(Some(entry)) if entry.path != own_path => entries.push(entry),
                _ => {}
            }
        }
    }

    /// With those above it. The umask applies to each.
    fn make_directory(&self, directory: &Location) -> Result<()> {
        call(self.0.mkdirs(&path(directory), 0o777, true))
    }

    fn start(&self, location: &Location, may_replace: bool) -> Result<NewFile> {
        let directory = location.parent();
        let hidden = path(&directory.join(&format!(".{}.tmp", uuid::Uuid::new_v4())));
        // Directories that the NameNode makes by itself ignore the umask, and copy their parent's
        // mode. Beneath a warehouse that is open to all, anyone could then change the table.
        let create = || call(self.0.create(&hidden, WriteOptions::default().create_parent(false)));
        let writer = match if_found(create())? {
            Some(writer) => writer,
            None => self.make_directory(&directory).and_then(|()| create())?,
        };
        let (client, path) = (self.0.clone(), path(location));
        Ok(NewFile { client, writer, hidden, path, may_replace, is_in_place: false })
    }
}

impl Backend for HdfsBackend {
    fn get(&self, location: &Location, span: ReadRange) -> Result<(Bytes, ObjectInfo)> {
        let path = path(location);
        for _ in 0..MAX_OPENS {
            let (status, reader) = call(try_join(self.0.get_file_info(&path), self.0.read(&path)))?;
            let file = object(location, &status);
            let range = match &span {
                ReadRange::All => 0..file.size,
                ReadRange::Tail(len) => file.size.saturating_sub(*len)..file.size,
                ReadRange::Range(range) if range.end <= file.size => range.clone(),
                ReadRange::Range(range) => {
                    bail!(Corrupt, "has {} bytes, where {} were expected", file.size, range.end)
                }
            };
            // The lengths differ if the file was replaced between the two calls, or if a writer has
            // its last block open, which the reader leaves out.
            let is_within =
                matches!(span, ReadRange::Range(_)) && range.end <= reader.file_length() as u64;
            if is_within || reader.file_length() == status.length {
                let len = range.end.saturating_sub(range.start);
                return Ok((call(reader.read_range(range.start as usize, len as usize))?, file));
            }
        }
        bail!(Io, "is still being written")
    }

    fn head(&self, location: &Location) -> Result<ObjectInfo> {
        let status = call(self.0.get_file_info(&path(location)))?;
        if status.isdir {
            bail!(NotFound, "is not a file");
        }
        Ok(object(location, &status))
    }

    fn list(&self, directory: &Location) -> Result<DirectoryListing> {
        let mut listing = DirectoryListing::default();
        for entry in self.entries(directory, false)? {
            let found = object(directory, &entry);
            if entry.isdir {
                listing.directories.push(found.location.name().to_owned());
            } else {
                listing.files.push(found);
            }
        }
        Ok(listing)
    }

    fn walk(&self, directory: &Location) -> Result<Vec<ObjectInfo>> {
        let files = self.entries(directory, true)?.into_iter().filter(|entry| !entry.isdir);
        Ok(files.map(|file| object(directory, &file)).collect())
    }

    fn put(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        // Only the rename decides, but this spares a writer who has clearly lost from writing.
        if how == Put::New && if_found(self.head(location))?.is_some() {
            bail!(AlreadyExists, "already exists");
        }
        let mut file = self.start(location, how != Put::New)?;
        file.write_all(&bytes)?;
        Box::new(file).finish()
    }

    fn create(&self, location: &Location) -> Result<Box<dyn Sink>> {
        Ok(Box::new(self.start(location, true)?))
    }

    fn delete(&self, location: &Location) -> Result<()> {
        if_found(call(self.0.delete(&path(location), false))).map(drop)
    }

    fn move_directory(&self, from: &Location, to: &Location) -> Result<()> {
        self.make_directory(&to.parent())?;
        // This replaces nothing but an empty directory.
        call(self.0.rename(&path(from), &path(to), true))
    }

    fn delete_directory(&self, directory: &Location) -> Result<()> {
        self.delete(directory)
    }
}

struct NewFile {
    client: Client,
    writer: FileWriter,
    hidden: String,
    path: String,
    may_replace: bool,
    is_in_place: bool,
}

impl Write for NewFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let step = Bytes::copy_from_slice(&bytes[..bytes.len().min(WRITE_STEP)]);
        Ok(call(self.writer.write_bytes(step))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sink for NewFile {
    fn finish(mut self: Box<Self>) -> Result<()> {
        call(self.writer.close())?;
        call(self.client.rename(&self.hidden, &self.path, self.may_replace))?;
        self.is_in_place = true;
        Ok(())
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        if !self.is_in_place {
            // Orphan cleanup takes what cannot be removed now.
            _ = call(self.client.delete(&self.hidden, false));
        }
    }
}

/// Waits for the client, which panics at some replies that it does not expect.
fn call<T>(request: impl Future<Output = hdfs_native::Result<T>>) -> Result<T> {
    let wait = || Ok(block_on(async { tokio::time::timeout(DEADLINE, request).await }));
    contain_panic(wait)
        .map_err(|error| error.context("HDFS's reply").with_kind(ErrorKind::Io))?
        .map_err(|_| err!(Io, "HDFS did not answer in {} s", DEADLINE.as_secs()))?
        .map_err(|cause| explain(&cause).caused_by(cause))
}

fn explain(error: &HdfsError) -> Error {
    use HdfsError::{FatalRPCError, GSSAPIError, NoSASLMechanism, RPCError, SASLError};
    let full = match error {
        RPCError(_, words) | FatalRPCError(_, words) | GSSAPIError(_, _, words) => words.clone(),
        HdfsError::PermissionDenied(words) | SASLError(words) => words.clone(),
        other => other.to_string(),
    };
    // A Java stack trace follows the first line.
    let words = full.lines().next().unwrap_or_default();
    match error {
        HdfsError::FileNotFound(_) => err!(NotFound, "no such file"),
        _ if words.contains("is not a directory") => err!(NotFound, "no such file"),
        HdfsError::AlreadyExists(_) => err!(AlreadyExists, "already exists"),
        HdfsError::PermissionDenied(_) => err!(Denied, "{words}"),
        RPCError(class, _) if class.ends_with("QuotaExceededException") => err!(NoSpace, "{words}"),
        _ if words.contains("SIMPLE authentication is not enabled") => err!(
            Denied,
            "HDFS needs Kerberos; set HADOOP_CONF_DIR to the directory of the cluster's core-site.xml"
        ),
        SASLError(_) if words.contains("SIMPLE authentication is disabled") => err!(
            Denied,
            "core-site.xml asks for Kerberos, which this HDFS does not use; ipc.client.fallback-to-simple-auth-allowed permits that"
        ),
        SASLError(_) if words.contains("security layer") => {
            err!(Denied, "the NameNode offers no protection that hadoop.rpc.protection lists")
        }
        // The client does not say why it could not use Kerberos.
        NoSASLMechanism => Identity::current().log_in().err().unwrap_or(err!(Denied, "{words}")),
        GSSAPIError(..) => explain_handshake(words, client::PRINCIPAL),
        _ if words.contains("GSS initiate failed") => explain_handshake(words, client::PRINCIPAL),
        _ => err!(Io, "{words}"),
    }
}

fn path(location: &Location) -> String {
    format!("/{}", location.split().1)
}

fn object(near: &Location, status: &FileStatus) -> ObjectInfo {
    ObjectInfo {
        location: near.root().join(&status.path),
        size: status.length as u64,
        modified_ms: status.modification_time as i64,
        etag: None,
    }
}
