//! Credentials that expire, and are renewed before they do.
//!
//! Renewal is done by the first request that finds it due. While the old credentials still hold,
//! other requests go on with them, and a failure to renew fails no request.

use std::fmt;
use std::sync::Arc;

use chrono::Utc;
use object_store::CredentialProvider;
use parking_lot::Mutex;

use super::Settings;
use crate::error::{Error, ErrorKind, Result, err};

/// Credentials are renewed this long before they expire, or half-way through a shorter life.
const MARGIN_MS: i64 = 5 * 60_000;
/// Those that state no expiry are asked for again this often. AWS issues none for under 15 minutes.
const UNDATED_MS: i64 = 5 * 60_000;
/// The least time between two requests to the issuer.
const PAUSE_MS: i64 = 1000;

/// Credentials as they come from their issuer, under the names of the variables that would hold them.
pub struct Issued {
    pub variables: Settings,
    pub expires_ms: Option<i64>,
}

pub struct Credentials {
    issue: Box<dyn Fn() -> Result<Issued> + Send + Sync>,
    held: Mutex<Option<Held>>,
    /// Locked while the issuer is asked. It keeps the last failure, with its time.
    asking: Mutex<Option<(Error, i64)>>,
}

struct Held {
    variables: Arc<Settings>,
    renew_ms: i64,
    expires_ms: i64,
}

impl Credentials {
    /// `issue` may block. It is first called at the first use, unless there are `first` credentials.
    pub fn new(
        first: Option<Issued>,
        issue: impl Fn() -> Result<Issued> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let held = Mutex::new(first.map(Held::new));
        Arc::new(Self { issue: Box::new(issue), held, asking: Mutex::default() })
    }

    /// The credentials to use now, which may take a request to their issuer.
    pub(super) fn current(&self) -> Result<Arc<Settings>> {
        if let Some(fresh) = self.held_until(|held| held.renew_ms) {
            return Ok(fresh);
        }
        let valid = || self.held_until(|held| held.expires_ms);
        let mut failure = match (self.asking.try_lock(), valid()) {
            (Some(failure), _) => failure,
            (None, Some(valid)) => return Ok(valid),
            (None, None) => self.asking.lock(),
        };
        if let Some(fresh) = self.held_until(|held| held.renew_ms) {
            return Ok(fresh);
        }
        if let Some((error, _)) = failure.as_ref().filter(|(_, ms)| now_ms() < ms + PAUSE_MS) {
            return valid().ok_or_else(|| error.clone());
        }
        match (self.issue)() {
            Ok(issued) => Ok(self.held.lock().insert(Held::new(issued)).variables.clone()),
            Err(error) => {
                // Callers would take an issuer's `NotFound` or `Invalid` to be about their file.
                let is_io = error.kind() == ErrorKind::Io;
                let error = if is_io { error } else { error.with_kind(ErrorKind::Denied) };
                *failure = Some((error.clone(), now_ms()));
                let warn = |_: &_| tracing::warn!("credentials were not renewed: {error}");
                valid().inspect(warn).ok_or(error)
            }
        }
    }

    /// These credentials for a client of object_store, in the form that `convert` gives them.
    pub(super) fn provider<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        convert: fn(&Settings) -> Result<T>,
    ) -> Arc<dyn CredentialProvider<Credential = T>> {
        Arc::new(Provider { credentials: self.clone(), convert })
    }

    fn held_until(&self, limit_ms: impl Fn(&Held) -> i64) -> Option<Arc<Settings>> {
        let held = self.held.lock();
        held.as_ref().filter(|held| now_ms() < limit_ms(held)).map(|held| held.variables.clone())
    }
}

impl Held {
    fn new(Issued { variables, expires_ms }: Issued) -> Self {
        let now_ms = now_ms();
        let life_ms = expires_ms.map(|expires_ms| expires_ms.saturating_sub(now_ms).max(0));
        let use_ms = life_ms.map_or(UNDATED_MS, |life_ms| life_ms - MARGIN_MS.min(life_ms / 2));
        Self {
            variables: Arc::new(variables),
            renew_ms: now_ms.saturating_add(use_ms.max(PAUSE_MS)),
            expires_ms: expires_ms.unwrap_or(i64::MAX),
        }
    }
}

struct Provider<T> {
    credentials: Arc<Credentials>,
    convert: fn(&Settings) -> Result<T>,
}

impl<T> fmt::Debug for Provider<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Credentials")
    }
}

#[async_trait::async_trait]
impl<T: Send + Sync> CredentialProvider for Provider<T> {
    type Credential = T;

    async fn get_credential(&self) -> object_store::Result<Arc<T>> {
        let variables = match self.credentials.held_until(|held| held.renew_ms) {
            Some(fresh) => Ok(fresh),
            None => {
                let credentials = self.credentials.clone();
                let renewed = tokio::task::spawn_blocking(move || credentials.current()).await;
                renewed.unwrap_or_else(|cause| Err(err!(Internal, "a bug in tarnfs: {cause}")))
            }
        };
        let converted = variables.and_then(|variables| (self.convert)(&variables));
        converted.map(Arc::new).map_err(|error| object_store::Error::Generic {
            store: "credentials",
            source: Box::new(error),
        })
    }
}

/// Issuers tell the real time, whatever a simulation's clock says.
fn now_ms() -> i64 {
    Utc::now().timestamp_millis()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_renewal_matters_only_once_the_old_credentials_have_expired() {
        let variables = [("KEY", "old")].into_iter().collect();
        let first = Issued { variables, expires_ms: Some(i64::MAX) };
        let credentials = Credentials::new(Some(first), || Err(err!(NotFound, "no such table")));
        credentials.held.lock().as_mut().unwrap().renew_ms = 0;
        assert_eq!(credentials.current().unwrap().get("KEY"), Some("old"));
        credentials.held.lock().as_mut().unwrap().expires_ms = 0;
        assert_eq!(credentials.current().err().unwrap().kind(), ErrorKind::Denied);
    }
}
