//! Object stores and HDFS, through an object_store client.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{
    GetOptions, GetRange, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion,
    WriteMultipart,
};

use super::{
    Backend, DirectoryListing, Location, ObjectInfo, Put, ReadRange, Revision, Sink, block_on,
    redact, runtime,
};
use crate::error::{Error, ErrorKind, Result, bail, err, if_found};

/// Ends a call that its client has not: the HDFS client has no timeout of its own.
const DEADLINE: Duration = Duration::from_secs(90);
/// Above S3's least part of 5 MiB, and its 10,000 parts allow a file of 78 GiB.
const PART: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 3;
const MAX_RESETS: usize = 3;

pub struct RemoteBackend(Arc<dyn ObjectStore>);

impl RemoteBackend {
    pub fn new(client: Arc<dyn ObjectStore>) -> Self {
        Self(client)
    }
}

impl Backend for RemoteBackend {
    fn get(&self, location: &Location, span: ReadRange) -> Result<(Bytes, ObjectInfo)> {
        let range = match &span {
            ReadRange::All => None,
            ReadRange::Range(range) => Some(GetRange::Bounded(range.clone())),
            // Azure has no suffix ranges.
            ReadRange::Tail(len) if matches!(location.scheme(), "az" | "abfs" | "abfss") => {
                Some(GetRange::Offset(self.head(location)?.size.saturating_sub(*len)))
            }
            ReadRange::Tail(len) => Some(GetRange::Suffix(*len)),
        };
        let path = path(location)?;
        let (meta, bytes) = call(async {
            let reply = self.0.get_opts(&path, GetOptions::new().with_range(range)).await?;
            Ok((reply.meta.clone(), reply.bytes().await?))
        })?;
        if let ReadRange::Range(range) = span
            && range.end > meta.size
        {
            bail!(Corrupt, "has {} bytes, where {} were expected", meta.size, range.end);
        }
        Ok((bytes, object(location, &meta)))
    }

    fn head(&self, location: &Location) -> Result<ObjectInfo> {
        Ok(object(location, &call(self.0.head(&path(location)?))?))
    }

    fn list(&self, directory: &Location) -> Result<DirectoryListing> {
        let prefix = path(directory)?;
        let found = call(self.0.list_with_delimiter(Some(&prefix)))?;
        // Some tools mark a directory with an empty object of its own name.
        let files = found.objects.iter().filter(|meta| meta.location != prefix);
        Ok(DirectoryListing {
            directories: found
                .common_prefixes
                .iter()
                .filter_map(Path::filename)
                .map(str::to_owned)
                .collect(),
            files: files.map(|meta| object(directory, meta)).collect(),
        })
    }

    fn walk(&self, directory: &Location) -> Result<Vec<ObjectInfo>> {
        let mut found = self.0.list(Some(&path(directory)?));
        let mut files = Vec::new();
        while let Some(meta) = call(found.try_next())? {
            files.push(object(directory, &meta));
        }
        Ok(files)
    }

    fn put(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        let mode = if how == Put::New { PutMode::Create } else { PutMode::Overwrite };
        let path = path(location)?;
        let put = || self.0.put_opts(&path, bytes.clone().into(), mode.clone().into());
        // MinIO resets a connection after refusing a write on it, and the client does not repeat a
        // conditional write. Callers already allow for one that is sent twice.
        let reply = async {
            for _ in 0..MAX_RESETS {
                match put().await {
                    Err(error) if was_reset(&error) => {}
                    reply => return reply,
                }
            }
            put().await
        };
        call(reply).map(drop)
    }

    fn create(&self, location: &Location) -> Result<Box<dyn Sink>> {
        Ok(Box::new(NewObject {
            client: self.0.clone(),
            path: path(location)?,
            start: Vec::new(),
            parts: None,
        }))
    }

    fn delete(&self, location: &Location) -> Result<()> {
        match call(self.0.delete(&path(location)?)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    fn delete_directory(&self, directory: &Location) -> Result<()> {
        if directory.scheme() == "hdfs" { self.delete(directory) } else { Ok(()) }
    }

    fn swap(&self, location: &Location, revise: Revision) -> Result<bool> {
        let path = path(location)?;
        let found = if_found(call(async {
            let reply = self.0.get(&path).await?;
            Ok((reply.meta.clone(), reply.bytes().await?))
        }))?;
        let Some(bytes) = revise(found.as_ref().map(|(_, bytes)| &bytes[..]))? else {
            return Ok(false);
        };
        let mode = found.map_or(PutMode::Create, |(ObjectMeta { e_tag, version, .. }, _)| {
            PutMode::Update(UpdateVersion { e_tag, version })
        });
        match call(self.0.put_opts(&path, bytes.into(), mode.into())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            put => put.map(|_| true),
        }
    }
}

/// One request for a small file, and an upload in parts once it outgrows the first.
struct NewObject {
    client: Arc<dyn ObjectStore>,
    path: Path,
    start: Vec<u8>,
    parts: Option<WriteMultipart>,
}

impl Write for NewObject {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(PART)];
        if self.parts.is_none() && self.start.len() + bytes.len() <= PART {
            self.start.extend_from_slice(bytes);
            return Ok(bytes.len());
        }
        call(async {
            let parts = match &mut self.parts {
                Some(parts) => parts,
                none => none.insert(WriteMultipart::new_with_chunk_size(
                    self.client.put_multipart(&self.path).await?,
                    PART,
                )),
            };
            parts.wait_for_capacity(PARTS_IN_FLIGHT).await?;
            parts.put(std::mem::take(&mut self.start).into());
            parts.write(bytes);
            Ok(())
        })?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sink for NewObject {
    fn finish(mut self: Box<Self>) -> Result<()> {
        match self.parts.take() {
            Some(parts) => call(parts.finish()).map(drop),
            None => {
                call(self.client.put(&self.path, std::mem::take(&mut self.start).into())).map(drop)
            }
        }
    }
}

impl Drop for NewObject {
    fn drop(&mut self) {
        // Stores charge for the parts of an upload that is never ended.
        if let (Some(parts), Ok(runtime)) = (self.parts.take(), runtime()) {
            runtime.spawn(parts.abort());
        }
    }
}

fn call<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
    runtime()?;
    let reply = block_on(async { tokio::time::timeout(DEADLINE, request).await });
    reply
        .map_err(|_| err!(Io, "the store did not answer in {} s", DEADLINE.as_secs()))?
        .map_err(store_error)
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
    let kind = match &error {
        Reply::NotFound { source, .. } if source.to_string().contains("NoSuchBucket") => {
            return err!(NotFound, "no such bucket");
        }
        // From a listing. Callers would take `NotFound` for a table that is gone.
        Reply::Generic { source, .. } if source.to_string().contains("<Code>NoSuchBucket<") => {
            return err!(Io, "no such bucket");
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

fn object(near: &Location, meta: &ObjectMeta) -> ObjectInfo {
    let location = near.root().join(meta.location.as_ref());
    ObjectInfo { location, size: meta.size, modified_ms: meta.last_modified.timestamp_millis() }
}
