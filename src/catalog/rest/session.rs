//! HTTP for a REST catalog: credentials, retries, and what a failure says of a change.
//!
//! Secrets come only from the environment, and are struck from whatever a server says back.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, ETAG, IF_NONE_MATCH};
use reqwest::{RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use crate::env::Env;
use crate::error::{Error, ErrorKind, Result, err};
use crate::store::block_on;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A table's metadata takes about a kilobyte a snapshot.
const MAX_REPLY_BYTES: usize = 256 << 20;
const MAX_REASON_CHARS: usize = 500;
/// The specification's own status for an expired token.
const AUTHENTICATION_TIMEOUT: u16 = 419;

/// How to prove who we are. Not `Debug`, so that it cannot be logged.
#[derive(Default)]
pub struct Credentials {
    pub token: Option<String>,
    /// `id:secret`, or a secret alone, for OAuth's client-credentials grant.
    pub client: Option<String>,
    pub oauth_uri: Option<String>,
    pub scope: Option<String>,
}

impl Credentials {
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        Self {
            token: variable("TARNFS_CATALOG_TOKEN"),
            client: variable("TARNFS_CATALOG_CREDENTIAL"),
            oauth_uri: variable("TARNFS_CATALOG_OAUTH_URI"),
            scope: variable("TARNFS_CATALOG_SCOPE"),
        }
    }

    fn id_and_secret(&self) -> Option<(Option<&str>, &str)> {
        let client = self.client.as_deref()?;
        Some(client.split_once(':').map_or((None, client), |(id, secret)| (Some(id), secret)))
    }
}

pub struct Session {
    env: Arc<Env>,
    http: reqwest::Client,
    credentials: Credentials,
    oauth_url: Url,
    /// The token in use. It is replaced when the catalog refuses it, so no clock is involved.
    token: Mutex<Option<String>>,
}

pub struct Reply {
    status: StatusCode,
    pub etag: Option<String>,
    body: Bytes,
}

impl Reply {
    pub fn is_unchanged(&self) -> bool {
        self.status == StatusCode::NOT_MODIFIED
    }

    /// The parser's own message is left out, as it may quote a reply that holds credentials.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|cause| {
            let (line, column) = (cause.line(), cause.column());
            err!(
                Corrupt,
                "the reply is not an Iceberg REST catalog's, at line {line}, column {column}"
            )
        })
    }

    fn is_unauthenticated(&self) -> bool {
        self.status == StatusCode::UNAUTHORIZED || self.status == AUTHENTICATION_TIMEOUT
    }
}

impl Session {
    pub fn new(env: Arc<Env>, credentials: Credentials, default_oauth_url: Url) -> Result<Self> {
        let oauth_url = credentials.oauth_uri.as_deref().map_or(Ok(default_oauth_url), Url::parse);
        let oauth_url =
            oauth_url.map_err(|cause| err!(Invalid, "TARNFS_CATALOG_OAUTH_URI: {cause}"))?;
        let http = reqwest::Client::builder()
            .user_agent(concat!("tarnfs/", env!("CARGO_PKG_VERSION")))
            // A redirect would turn a commit into a GET that succeeds, or take a secret elsewhere.
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REPLY_TIMEOUT)
            .build()
            .map_err(|cause| transport_error(cause, ErrorKind::Io))?;
        Ok(Self { env, http, token: Mutex::new(credentials.token.clone()), credentials, oauth_url })
    }

    /// With the tag of an earlier reply, the catalog may answer that nothing changed.
    pub fn get(&self, url: &Url, etag: Option<&str>) -> Result<Reply> {
        self.send(ErrorKind::Io, || match etag {
            Some(etag) => self.http.get(url.clone()).header(IF_NONE_MATCH, etag),
            None => self.http.get(url.clone()),
        })
    }

    /// Sends a change. It is repeated only when it certainly was not applied.
    pub fn post(&self, url: &Url, body: &serde_json::Value) -> Result<Reply> {
        let body = Bytes::from(body.to_string());
        self.send(ErrorKind::OutcomeUnknown, || {
            self.http.post(url.clone()).header(CONTENT_TYPE, "application/json").body(body.clone())
        })
    }

    /// `in_doubt` is the kind of any failure after which the server may have acted. `Io` is retried.
    fn send(&self, in_doubt: ErrorKind, request: impl Fn() -> RequestBuilder) -> Result<Reply> {
        let mut pause = FIRST_PAUSE;
        for _ in 1..ATTEMPTS {
            match self.attempt(in_doubt, &request) {
                Err(error) if error.kind() == ErrorKind::Io => self.env.clock.sleep(pause),
                settled => return settled,
            }
            pause *= 3;
        }
        self.attempt(in_doubt, &request)
    }

    fn attempt(&self, in_doubt: ErrorKind, request: &impl Fn() -> RequestBuilder) -> Result<Reply> {
        let signed = |token: &Option<String>| match token {
            Some(token) => self.exchange(request().bearer_auth(token), in_doubt),
            None => self.exchange(request(), in_doubt),
        };
        let mut token = self.token_other_than(None)?;
        let mut reply = signed(&token)?;
        if reply.is_unauthenticated() && self.credentials.client.is_some() {
            token = self.token_other_than(token.as_deref())?;
            reply = signed(&token)?;
        }
        if reply.status.is_success() || reply.is_unchanged() {
            return Ok(reply);
        }
        Err(self.refusal(&reply, in_doubt, token.as_deref()))
    }

    /// The lock is held while asking, so that many refused requests fetch one new token.
    fn token_other_than(&self, refused: Option<&str>) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Grant {
            access_token: String,
        }

        let mut token = self.token.lock();
        if let Some((id, secret)) = self.credentials.id_and_secret()
            && token.as_deref() == refused
        {
            let scope = self.credentials.scope.as_deref().unwrap_or("catalog");
            let mut form = vec![
                ("grant_type", "client_credentials"),
                ("client_secret", secret),
                ("scope", scope),
            ];
            form.extend(id.map(|id| ("client_id", id)));
            let reply =
                self.exchange(self.http.post(self.oauth_url.clone()).form(&form), ErrorKind::Io)?;
            if !reply.status.is_success() {
                let error = self
                    .refusal(&reply, ErrorKind::Io, refused)
                    .context("asking for an OAuth token");
                return Err(if error.kind() == ErrorKind::Io {
                    error
                } else {
                    error.with_kind(ErrorKind::Denied)
                });
            }
            *token = Some(reply.json::<Grant>()?.access_token);
        }
        Ok(token.clone())
    }

    fn exchange(&self, request: RequestBuilder, in_doubt: ErrorKind) -> Result<Reply> {
        self.env.metrics.add("catalog_requests_total", &[], 1);
        let failed = |cause| transport_error(cause, in_doubt);
        block_on(async {
            let mut response = request.send().await.map_err(failed)?;
            let etag =
                response.headers().get(ETAG).and_then(|tag| tag.to_str().ok()).map(str::to_owned);
            let mut body = BytesMut::new();
            while let Some(chunk) = response.chunk().await.map_err(failed)? {
                if body.len() + chunk.len() > MAX_REPLY_BYTES {
                    let message =
                        format!("the catalog's reply is over {} MiB", MAX_REPLY_BYTES >> 20);
                    return Err(Error::new(in_doubt, message));
                }
                body.extend_from_slice(&chunk);
            }
            Ok(Reply { status: response.status(), etag, body: body.freeze() })
        })
    }

    fn refusal(&self, reply: &Reply, in_doubt: ErrorKind, token: Option<&str>) -> Error {
        let kind = match reply.status.as_u16() {
            401 | 403 | AUTHENTICATION_TIMEOUT => ErrorKind::Denied,
            404 => ErrorKind::NotFound,
            409 => ErrorKind::Conflict,
            429 => ErrorKind::Io,
            408 | 500.. => in_doubt,
            400 => ErrorKind::Invalid,
            _ => ErrorKind::Unsupported,
        };
        let body: serde_json::Value = reply.json().unwrap_or_default();
        let places = ["/error/message", "/error_description", "/error"];
        let said = places.iter().find_map(|place| body.pointer(place)?.as_str());
        let mut reason = said.unwrap_or("no reason given").to_owned();
        let secrets = [token, self.credentials.id_and_secret().map(|(_, secret)| secret)];
        for secret in secrets.into_iter().flatten().filter(|secret| !secret.is_empty()) {
            reason = reason.replace(secret, "[secret]");
        }
        let mut reason: String = reason.chars().take(MAX_REASON_CHARS).collect();
        if reply.is_unauthenticated() && token.is_none() && self.credentials.client.is_none() {
            reason += "; set TARNFS_CATALOG_TOKEN or TARNFS_CATALOG_CREDENTIAL";
        }
        Error::new(kind, format_args!("the catalog answered {}: {reason}", reply.status))
    }
}

fn transport_error(cause: reqwest::Error, in_doubt: ErrorKind) -> Error {
    let kind = if cause.is_connect() || cause.is_builder() { ErrorKind::Io } else { in_doubt };
    let server = cause.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
    let cause = cause.without_url();
    let chain =
        std::iter::successors(Some(&cause as &dyn std::error::Error), |error| error.source());
    let root = chain.last().map(ToString::to_string).unwrap_or_default();
    Error::new(kind, format_args!("no answer from the catalog {server}: {root}"))
}
