//! Finds out whether a store refuses to create a file that exists. Every commit without a catalog
//! depends on that, and some stores that speak S3 ignore the condition.

use std::sync::OnceLock;

use bytes::Bytes;

use super::Location;
use crate::env::Env;
use crate::error::{ErrorKind, Result, bail};

const DELETE_TRIES: usize = 3;

#[derive(Default)]
pub struct ConditionalWrites(OnceLock<bool>);

impl ConditionalWrites {
    /// Why the store cannot take commits, if it has been tried and failed.
    pub fn refusal(&self) -> Option<String> {
        let reason = "its store does not honour conditional writes (nor do OSS and COS in a bucket \
                      with versioning), so two commits could overwrite each other; an Iceberg table \
                      can be written there with --catalog";
        (self.0.get() == Some(&false)).then(|| reason.to_owned())
    }

    /// Tries the store with a file in `directory`, the first time that it is called.
    pub fn require(&self, env: &Env, directory: &Location) -> Result<()> {
        if self.0.get().is_none() && directory.local().is_none() {
            let probe = directory.join(&format!(".probe-{}.tmp", env.clock.uuid()));
            env.store.put(&probe, Bytes::from_static(b"first"))?;
            // One success proves nothing: orphan cleanup may take the probe of a stalled writer.
            let again = |_| env.store.put_new(&probe, Bytes::from_static(b"again"));
            let repeated = (0..3).try_for_each(again);
            // MinIO drops the connection on which it refused a write, which can fail the next call.
            let deleted = (1..DELETE_TRIES).fold(env.store.delete(&probe), |last, _| {
                last.or_else(|_| env.store.delete(&probe))
            });
            if let Err(error) = deleted {
                tracing::warn!("a probe file is left behind, and may be deleted: {error}");
            }
            let honoured = match repeated {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => true,
                Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
                _ => false,
            };
            self.0.get_or_init(|| honoured);
        }
        self.refusal().map_or(Ok(()), |reason| bail!(ReadOnly, "the table is read-only: {reason}"))
    }
}
