//! A new file in a remote store: one request if it is small, and an upload in parts once it outgrows
//! the first.
//!
//! Stores charge for the parts of an upload that is never ended, so every failure aborts it.
//! object_store's own `WriteMultipart` does not when the last part fails.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use tokio::task::JoinSet;

use super::remote::call;
use super::{Sink, block_on, runtime};
use crate::error::Result;

/// Above S3's least part of 5 MiB, and its 10,000 parts allow a file of 78 GiB.
const PART: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 3;
/// A command may exit right after a failure, so an abort is waited for. It goes on after this long.
const ABORT_WAIT: Duration = Duration::from_secs(3);

pub struct NewObject {
    client: Arc<dyn ObjectStore>,
    path: Path,
    /// What has not been sent, which is one part at most.
    unsent: Vec<u8>,
    /// The upload, from its first part until it is complete.
    upload: Option<Box<dyn MultipartUpload>>,
    in_flight: JoinSet<object_store::Result<()>>,
}

impl NewObject {
    pub fn new(client: Arc<dyn ObjectStore>, path: Path) -> Self {
        Self { client, path, unsent: Vec::new(), upload: None, in_flight: JoinSet::new() }
    }

    async fn send_part(&mut self) -> object_store::Result<()> {
        self.wait_until_in_flight(PARTS_IN_FLIGHT - 1).await?;
        let upload = match &mut self.upload {
            Some(upload) => upload,
            none => none.insert(self.client.put_multipart(&self.path).await?),
        };
        self.in_flight.spawn(upload.put_part(std::mem::take(&mut self.unsent).into()));
        Ok(())
    }

    async fn wait_until_in_flight(&mut self, most: usize) -> object_store::Result<()> {
        while self.in_flight.len() > most
            && let Some(sent) = self.in_flight.join_next().await
        {
            sent??;
        }
        Ok(())
    }
}

impl Write for NewObject {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsent.len() == PART && !bytes.is_empty() {
            call(self.send_part())?;
            self.unsent.reserve_exact(PART);
        }
        let taken = bytes.len().min(PART - self.unsent.len());
        self.unsent.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sink for NewObject {
    fn finish(mut self: Box<Self>) -> Result<()> {
        if self.upload.is_none() {
            let whole = std::mem::take(&mut self.unsent);
            return call(self.client.put(&self.path, whole.into())).map(drop);
        }
        call(self.send_part())?;
        call(self.wait_until_in_flight(0))?;
        if let Some(upload) = &mut self.upload {
            call(upload.complete())?;
        }
        self.upload = None;
        Ok(())
    }
}

impl Drop for NewObject {
    fn drop(&mut self) {
        let (Some(mut upload), Ok(runtime)) = (self.upload.take(), runtime()) else { return };
        let mut in_flight = std::mem::take(&mut self.in_flight);
        let abort = runtime.spawn(async move {
            in_flight.shutdown().await;
            upload.abort().await
        });
        // Nothing more can be done about an abort that fails.
        let _ = block_on(async { tokio::time::timeout(ABORT_WAIT, abort).await });
    }
}
