//! Object stores, through an object_store client.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{
    GetOptions, GetRange, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion,
};

use super::cloud::DoubledSlashes;
use super::multipart::NewObject;
use super::{
    Backend, DirectoryListing, Location, ObjectInfo, Put, ReadRange, Revision, Sink, block_on,
    redact, runtime,
};
use crate::error::{Error, ErrorKind, Result, bail, err, if_found};

/// Ends a call that its client has not.
const DEADLINE: Duration = Duration::from_secs(90);
const MAX_RESETS: usize = 3;

pub struct RemoteBackend {
    client: Arc<dyn ObjectStore>,
    doubled_slashes: Arc<DoubledSlashes>,
}

impl RemoteBackend {
    pub fn new(client: Arc<dyn ObjectStore>, doubled_slashes: Arc<DoubledSlashes>) -> Self {
        Self { client, doubled_slashes }
    }

    /// Every key that a file or directory may have, the usual one first.
    fn keys(&self, location: &Location) -> Result<Vec<Path>> {
        Ok([vec![path(location)?], self.doubled_slashes.other_keys(location)].concat())
    }

    /// Asks for a file under each of its keys, until one is found.
    fn find<T>(&self, location: &Location, ask: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let mut found = ask(&path(location)?);
        for key in self.doubled_slashes.other_keys(location) {
            if found.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                found = ask(&key);
            }
        }
        found
    }

    fn read(&self, key: &Path, range: Option<GetRange>) -> Result<(ObjectMeta, Bytes)> {
        call(async {
            let reply = self.client.get_opts(key, GetOptions::new().with_range(range)).await?;
            Ok((reply.meta.clone(), reply.bytes().await?))
        })
    }

    /// Callers allow for a conditional write that is sent twice.
    fn write(&self, key: &Path, bytes: &Bytes, mode: PutMode) -> Result<()> {
        let put = || self.client.put_opts(key, bytes.clone().into(), mode.clone().into());
        call(despite_resets(put)).map(drop)
    }
}

impl Backend for RemoteBackend {
    fn get(&self, location: &Location, span: ReadRange) -> Result<(Bytes, ObjectInfo)> {
        let range = match &span {
            ReadRange::All => None,
            ReadRange::Range(range) => Some(GetRange::Bounded(range.clone())),
            // Azure has no suffix ranges.
            ReadRange::Tail(len) if location.is_in_azure() => {
                Some(GetRange::Offset(self.head(location)?.size.saturating_sub(*len)))
            }
            ReadRange::Tail(len) => Some(GetRange::Suffix(*len)),
        };
        let (meta, bytes) = self.find(location, |key| self.read(key, range.clone()))?;
        if let ReadRange::Range(range) = span
            && range.end > meta.size
        {
            bail!(Corrupt, "has {} bytes, where {} were expected", meta.size, range.end);
        }
        Ok((bytes, object(location, &meta)))
    }

    fn head(&self, location: &Location) -> Result<ObjectInfo> {
        Ok(object(location, &self.find(location, |key| call(self.client.head(key)))?))
    }

    fn list(&self, directory: &Location) -> Result<DirectoryListing> {
        let (own, mut listing) = (path(directory)?, DirectoryListing::default());
        let mut listed = Vec::new();
        // One listing can show that the directory has another key.
        while let Some(key) = self.keys(directory)?.into_iter().find(|key| !listed.contains(key)) {
            let found = call(self.client.list_with_delimiter(Some(&key)))?;
            // Some tools mark a directory with an empty object of its own name.
            let files = found.objects.iter().filter(|meta| meta.location != own);
            listing.files.extend(files.map(|meta| object(directory, meta)));
            let directories = found.common_prefixes.iter().filter(|prefix| **prefix != own);
            listing.directories.extend(directories.filter_map(Path::filename).map(str::to_owned));
            listed.push(key);
        }
        listing.directories.sort();
        listing.directories.dedup();
        Ok(DirectoryListing { files: distinct(listing.files), ..listing })
    }

    fn walk(&self, directory: &Location) -> Result<Vec<ObjectInfo>> {
        let mut files = Vec::new();
        for key in self.keys(directory)? {
            let mut found = self.client.list(Some(&key));
            while let Some(meta) = call(found.try_next())? {
                files.push(object(directory, &meta));
            }
        }
        Ok(distinct(files))
    }

    fn put(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        let mode = if how == Put::New { PutMode::Create } else { PutMode::Overwrite };
        self.write(&path(location)?, &bytes, mode)
    }

    fn create(&self, location: &Location) -> Result<Box<dyn Sink>> {
        Ok(Box::new(NewObject::new(self.client.clone(), path(location)?)))
    }

    fn delete(&self, location: &Location) -> Result<()> {
        let delete = |key| if_found(call(despite_resets(|| self.client.delete(key)))).map(drop);
        self.keys(location)?.iter().try_for_each(delete)
    }

    fn swap(&self, location: &Location, revise: Revision) -> Result<bool> {
        let path = path(location)?;
        let found = if_found(self.read(&path, None))?;
        let Some(bytes) = revise(found.as_ref().map(|(_, bytes)| &bytes[..]))? else {
            return Ok(false);
        };
        let mode = found.map_or(PutMode::Create, |(ObjectMeta { e_tag, version, .. }, _)| {
            PutMode::Update(UpdateVersion { e_tag, version })
        });
        match self.write(&path, &bytes, mode) {
            // The change that got in first may be this one, sent twice.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Ok(if_found(self.read(&path, None))?.is_some_and(|(_, stored)| stored == bytes))
            }
            written => written.map(|()| true),
        }
    }
}

pub fn call<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
    runtime()?;
    let reply = block_on(async { tokio::time::timeout(DEADLINE, request).await });
    reply
        .map_err(|_| err!(Io, "the store did not answer in {} s", DEADLINE.as_secs()))?
        .map_err(store_error)
}

/// MinIO resets a connection after refusing a write on it, which fails the next request. The client
/// repeats neither a conditional write nor a deletion.
async fn despite_resets<T, Request: Future<Output = object_store::Result<T>>>(
    send: impl Fn() -> Request,
) -> object_store::Result<T> {
    for _ in 0..MAX_RESETS {
        match send().await {
            Err(error) if was_reset(&error) => {}
            reply => return reply,
        }
    }
    send().await
}

fn was_reset(error: &(dyn std::error::Error + 'static)) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| matches!(cause.kind(), ConnectionReset | BrokenPipe))
}

pub fn store_error(error: object_store::Error) -> Error {
    use object_store::Error as Reply;
    const NO_BUCKET: [&str; 2] = ["<Code>NoSuchBucket<", "<Code>ContainerNotFound<"];
    // Credentials that could not be had.
    if let Reply::Generic { source, .. } = &error
        && let Some(ours) = source.downcast_ref::<Error>()
    {
        return ours.clone();
    }
    let says = |source: &dyn ToString, codes: &[&str]| {
        let reply = source.to_string();
        codes.iter().any(|code| reply.contains(code))
    };
    let kind = match &error {
        Reply::NotFound { source, .. } if says(source, &NO_BUCKET) => {
            return err!(NotFound, "no such bucket");
        }
        // From a listing. Callers would take `NotFound` for a table that is gone.
        Reply::Generic { source, .. } if says(source, &NO_BUCKET) => {
            return err!(Io, "no such bucket");
        }
        // OSS answers a condition that it lacks with this code, and other stores with this status.
        Reply::Generic { source, .. }
            if says(source, &["<Code>NotImplemented<", "status code: 501"]) =>
        {
            ErrorKind::Unsupported
        }
        Reply::NotFound { .. } => return err!(NotFound, "no such file"),
        Reply::AlreadyExists { .. } | Reply::Precondition { .. } => ErrorKind::AlreadyExists,
        Reply::PermissionDenied { .. } | Reply::Unauthenticated { .. } => ErrorKind::Denied,
        Reply::NotSupported { .. } | Reply::NotImplemented { .. } => ErrorKind::Unsupported,
        _ => ErrorKind::Io,
    };
    Error::new(kind, redact(&error.to_string())).caused_by(error)
}

fn path(location: &Location) -> Result<Path> {
    Path::parse(location.split().1).map_err(|cause| err!(Invalid, "{cause}").caused_by(cause))
}

/// Keeps one of the files that differ only in their slashes.
fn distinct(mut files: Vec<ObjectInfo>) -> Vec<ObjectInfo> {
    files.sort_by(|a, b| a.location.cmp(&b.location));
    files.dedup_by(|a, b| a.location == b.location);
    files
}

fn object(near: &Location, meta: &ObjectMeta) -> ObjectInfo {
    let location = near.root().join(meta.location.as_ref());
    let modified_ms = meta.last_modified.timestamp_millis();
    // Azure quotes an ETag in a header and not in a listing, and a proxy may mark it as weak.
    let etag = meta.e_tag.as_deref().map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
    let etag = etag.map(|tag| xxhash_rust::xxh3::xxh3_64(tag.as_bytes()));
    ObjectInfo { location, size: meta.size, modified_ms, etag }
}
