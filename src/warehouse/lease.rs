//! Tells other mounts that this one is tending a table, so that they do not repeat its work.
//!
//! A lease is only advice. Two holders at once waste effort and do no harm.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use bytes::Bytes;

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::store::Location;

/// A killed mount's tables wait this long.
const LIFETIME: Duration = Duration::from_secs(20);
const RENEWAL: Duration = Duration::from_secs(5);

/// Runs `job` unless another mount holds the table's lease.
pub fn with_lease<T>(
    env: &Env,
    private_root: &Location,
    job: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    let lease = private_root.join("_tarnfs/maintenance.lease");
    if !take(env, &lease)? {
        return Ok(None);
    }
    let (working, ended) = mpsc::channel::<()>();
    let result = std::thread::scope(|scope| {
        let lease = &lease;
        std::thread::Builder::new().name("lease".to_owned()).spawn_scoped(scope, move || {
            while ended.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                // A store that fails here fails the job too, which reports it.
                let _ = env.store.put_hint(lease, stamp(env));
            }
        })?;
        let _working = working;
        job()
    });
    // One that cannot be deleted runs out.
    let _ = env.store.delete(&lease);
    result.map(Some)
}

fn take(env: &Env, lease: &Location) -> Result<bool> {
    match env.store.put_new(lease, stamp(env)) {
        // A catalog's table may be in a store that cannot write conditionally.
        Err(error) if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::Unsupported) => {
        }
        taken => return taken.map(|()| true),
    }
    let renewed_ms = match env.store.get(lease) {
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        held => String::from_utf8_lossy(&held?).parse::<i64>().unwrap_or(0),
    };
    // A time in the future comes from a wrong clock, and must not hold the table until then.
    if u128::from(env.clock.now_ms().abs_diff(renewed_ms)) < LIFETIME.as_millis() {
        return Ok(false);
    }
    env.store.put_hint(lease, stamp(env)).map(|()| true)
}

fn stamp(env: &Env) -> Bytes {
    env.clock.now_ms().to_string().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_excludes_others_until_it_is_released_or_runs_out() {
        let directory = tempfile::tempdir().unwrap();
        let (env, table) =
            (Env::for_test(directory.path()), Location::from_path(directory.path()).unwrap());
        let attempt = || with_lease(&env, &table, || Ok(()));
        assert_eq!(with_lease(&env, &table, attempt).unwrap(), Some(None));
        assert_eq!(attempt().unwrap(), Some(()));

        let left_behind = env.clock.ago_ms(LIFETIME).to_string();
        env.store.put(&table.join("_tarnfs/maintenance.lease"), left_behind.into()).unwrap();
        assert_eq!(attempt().unwrap(), Some(()));
    }
}
