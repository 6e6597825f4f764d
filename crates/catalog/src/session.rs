//! HTTP for a REST catalog or Glue: credentials, retries, and what a failure says of a change.
//!
//! A request is repeated only if the server cannot have acted on it. When a reply carries
//! `Retry-After`, every request of the session waits for that time, not only the one refused.
//! An OAuth token is renewed shortly before it expires, and whenever the server refuses it.
//!
//! Secrets come only from the environment, and are struck from whatever a server says back.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, ETAG, IF_NONE_MATCH, RETRY_AFTER};
use reqwest::{Request, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, bail, err};
use tarnfs_base::store::{AwsAccount, Location, Settings, block_on};

/// Ten million names at a common page size of 100.
pub const MAX_PAGES: usize = 100_000;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A request fails at once if `Retry-After` would hold it for longer than this.
const LONGEST_WAIT: Duration = Duration::from_mins(1);
/// A longer `Retry-After` counts as this, so that one mistaken reply cannot stop a mount for days.
const LONGEST_RETRY_AFTER_MS: i64 = 600_000;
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
    /// The account that signs each request with AWS's Signature Version 4, and the service's name.
    pub signer: Option<(AwsAccount, String)>,
    /// Whether to ask the catalog for credentials to its tables' files.
    pub takes_vended: bool,
}

impl Credentials {
    /// For the REST catalog at `uri`.
    pub fn from_environment(uri: &str) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let signer = |service: String| {
            if !service.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
                bail!(Invalid, "TARNFS_CATALOG_SIGV4 must be a service's name, such as glue");
            }
            Ok((AwsAccount::new(Settings::of(&Location::parse(uri)?)?)?, service))
        };
        let takes_vended = variable("TARNFS_CATALOG_VENDED_CREDENTIALS").map(|flag| flag.parse());
        Ok(Self {
            token: variable("TARNFS_CATALOG_TOKEN"),
            client: variable("TARNFS_CATALOG_CREDENTIAL"),
            oauth_uri: variable("TARNFS_CATALOG_OAUTH_URI"),
            scope: variable("TARNFS_CATALOG_SCOPE"),
            signer: variable("TARNFS_CATALOG_SIGV4").map(signer).transpose()?,
            takes_vended: takes_vended.unwrap_or(Ok(false)).map_err(|_| {
                err!(Invalid, "TARNFS_CATALOG_VENDED_CREDENTIALS must be true or false")
            })?,
        })
    }

    pub fn signed(account: AwsAccount, service: &str) -> Self {
        Self { signer: Some((account, service.to_owned())), ..Self::default() }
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
    token: Mutex<AccessToken>,
    /// The time before which the catalog has asked to get no request.
    retry_after_ms: AtomicI64,
}

struct AccessToken {
    bearer: Option<String>,
    /// When to ask for another, if the grant gave this one a lifetime.
    renew_at_ms: Option<i64>,
}

pub struct HttpReply {
    status: StatusCode,
    pub etag: Option<String>,
    body: Bytes,
}

impl HttpReply {
    pub fn is_unchanged(&self) -> bool {
        self.status == StatusCode::NOT_MODIFIED
    }

    /// The parser's own message is left out, as it may quote a reply that holds credentials.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|cause| {
            let (line, column) = (cause.line(), cause.column());
            err!(Corrupt, "the reply is not a catalog's, at line {line}, column {column}")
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
        let token =
            Mutex::new(AccessToken { bearer: credentials.token.clone(), renew_at_ms: None });
        Ok(Self { env, http, token, credentials, oauth_url, retry_after_ms: AtomicI64::new(0) })
    }

    /// Follows the catalog to another address, unless the user has named the OAuth server.
    pub fn set_default_oauth_url(&mut self, url: Url) {
        if self.credentials.oauth_uri.is_none() {
            self.oauth_url = url;
        }
    }

    /// With the tag of an earlier reply, the catalog may answer that nothing changed.
    pub fn get(&self, url: &Url, etag: Option<&str>) -> Result<HttpReply> {
        self.send(ErrorKind::Io, || {
            let mut request = self.http.get(url.clone());
            if self.takes_vended_credentials() {
                request = request.header("X-Iceberg-Access-Delegation", "vended-credentials");
            }
            etag.into_iter().fold(request, |request, etag| request.header(IF_NONE_MATCH, etag))
        })
    }

    pub fn takes_vended_credentials(&self) -> bool {
        self.credentials.takes_vended
    }

    pub fn delete(&self, url: &Url) -> Result<()> {
        self.send(ErrorKind::OutcomeUnknown, || self.http.delete(url.clone())).map(drop)
    }

    /// Makes a call in AWS's JSON protocol, where reads are POSTs too. See [`Session::send`].
    pub fn call_aws(
        &self,
        url: &Url,
        target: &str,
        body: &serde_json::Value,
        in_doubt: ErrorKind,
    ) -> Result<HttpReply> {
        let body = Bytes::from(body.to_string());
        self.send(in_doubt, || {
            let request = self.http.post(url.clone()).header("X-Amz-Target", target);
            request.header(CONTENT_TYPE, "application/x-amz-json-1.1").body(body.clone())
        })
    }

    /// Sends a change. It is repeated only when it certainly was not applied.
    pub fn post(&self, url: &Url, body: &serde_json::Value) -> Result<HttpReply> {
        let body = Bytes::from(body.to_string());
        self.send(ErrorKind::OutcomeUnknown, || {
            self.http.post(url.clone()).header(CONTENT_TYPE, "application/json").body(body.clone())
        })
    }

    /// `in_doubt` is the kind of any failure after which the server may have acted. `Io` is retried.
    fn send(&self, in_doubt: ErrorKind, request: impl Fn() -> RequestBuilder) -> Result<HttpReply> {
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

    fn attempt(
        &self,
        in_doubt: ErrorKind,
        request: &impl Fn() -> RequestBuilder,
    ) -> Result<HttpReply> {
        let signed =
            |token: &Option<String>| self.exchange(self.authorize(request(), token)?, in_doubt);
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

    fn authorize(&self, request: RequestBuilder, token: &Option<String>) -> Result<Request> {
        let mut request = build(token.iter().fold(request, RequestBuilder::bearer_auth))?;
        if let Some((account, service)) = &self.credentials.signer {
            // The signature takes the token's header. Iceberg's own client moves the token here.
            if let Some(bearer) = request.headers_mut().remove(AUTHORIZATION) {
                request.headers_mut().insert("Original-Authorization", bearer);
            }
            account.sign(service, &mut request)?;
        }
        Ok(request)
    }

    /// The token to send, which is a new one if the last is `refused` or is about to expire. The
    /// lock is held while asking, so that many requests fetch one new token between them.
    fn token_other_than(&self, refused: Option<&str>) -> Result<Option<String>> {
        let mut token = self.token.lock();
        let is_unusable = token.bearer.as_deref() == refused;
        let is_due = token.renew_at_ms.is_some_and(|at| at <= self.env.clock.now_ms());
        if let Some((id, secret)) = self.credentials.id_and_secret()
            && (is_unusable || is_due)
        {
            match self.request_token(id, secret, token.bearer.as_deref()) {
                Ok(granted) => *token = granted,
                Err(error) if is_unusable => return Err(error),
                // The old token may outlast the OAuth server's trouble.
                Err(error) => tracing::warn!("the catalog's token was not renewed: {error}"),
            }
        }
        Ok(token.bearer.clone())
    }

    /// Makes OAuth's client-credentials grant.
    fn request_token(
        &self,
        id: Option<&str>,
        secret: &str,
        old: Option<&str>,
    ) -> Result<AccessToken> {
        #[derive(Deserialize)]
        struct Grant {
            access_token: String,
            /// Seconds, which some servers write as a string.
            #[serde(default)]
            expires_in: serde_json::Value,
        }

        let scope = self.credentials.scope.as_deref().unwrap_or("catalog");
        let mut form =
            vec![("grant_type", "client_credentials"), ("client_secret", secret), ("scope", scope)];
        form.extend(id.map(|id| ("client_id", id)));
        let asked_ms = self.env.clock.now_ms();
        let request = build(self.http.post(self.oauth_url.clone()).form(&form))?;
        let reply = self.exchange(request, ErrorKind::Io)?;
        if !reply.status.is_success() {
            let error = self.refusal(&reply, ErrorKind::Io, old);
            let kind =
                if error.kind() == ErrorKind::Io { ErrorKind::Io } else { ErrorKind::Denied };
            return Err(error.with_kind(kind).context("asking for an OAuth token"));
        }
        let Grant { access_token, expires_in } = reply.json()?;
        let seconds = expires_in.as_f64().or_else(|| expires_in.as_str()?.parse().ok());
        // Renewing after nine tenths of its life leaves time for the requests under way.
        let renew_at_ms = seconds.map(|seconds| asked_ms.saturating_add((seconds * 900.0) as i64));
        Ok(AccessToken { bearer: Some(access_token), renew_at_ms })
    }

    /// Takes note of a `Retry-After` header, which holds a number of seconds or an HTTP date.
    fn note_retry_after(&self, header: &str) {
        let now_ms = self.env.clock.now_ms();
        let by_seconds = header.parse::<i64>().ok().map(|seconds| seconds.saturating_mul(1000));
        let by_date = || chrono::DateTime::parse_from_rfc2822(header).ok();
        if let Some(wait_ms) = by_seconds.or_else(|| Some(by_date()?.timestamp_millis() - now_ms)) {
            let until_ms = now_ms + wait_ms.clamp(0, LONGEST_RETRY_AFTER_MS);
            self.retry_after_ms.fetch_max(until_ms, Ordering::Relaxed);
        }
    }

    fn wait_for_retry_after(&self) -> Result<()> {
        let wait_ms = self.retry_after_ms.load(Ordering::Relaxed) - self.env.clock.now_ms();
        let wait = Duration::from_millis(wait_ms.try_into().unwrap_or(0));
        if wait > LONGEST_WAIT {
            bail!(
                Io,
                "the catalog's Retry-After asks for {} s more without requests",
                wait.as_secs()
            );
        }
        self.env.clock.sleep(wait);
        Ok(())
    }

    fn exchange(&self, request: Request, in_doubt: ErrorKind) -> Result<HttpReply> {
        self.wait_for_retry_after()?;
        self.env.metrics.add("catalog_requests_total", &[], 1);
        let failed = |cause| transport_error(cause, in_doubt);
        block_on(async {
            let mut response = self.http.execute(request).await.map_err(failed)?;
            let header = |name| response.headers().get(name)?.to_str().ok();
            let etag = header(ETAG).map(str::to_owned);
            if let Some(time) = header(RETRY_AFTER).filter(|_| !response.status().is_success()) {
                self.note_retry_after(time.trim());
            }
            let mut body = BytesMut::new();
            while let Some(chunk) = response.chunk().await.map_err(failed)? {
                if body.len() + chunk.len() > MAX_REPLY_BYTES {
                    let message =
                        format!("the catalog's reply is over {} MiB", MAX_REPLY_BYTES >> 20);
                    return Err(Error::new(in_doubt, message));
                }
                body.extend_from_slice(&chunk);
            }
            Ok(HttpReply { status: response.status(), etag, body: body.freeze() })
        })
    }

    fn refusal(&self, reply: &HttpReply, in_doubt: ErrorKind, token: Option<&str>) -> Error {
        let body: serde_json::Value = reply.json().unwrap_or_default();
        let exception = body["__type"].as_str().and_then(|name| name.rsplit('#').next());
        let kind = match reply.status.as_u16() {
            401 | 403 | AUTHENTICATION_TIMEOUT => ErrorKind::Denied,
            404 => ErrorKind::NotFound,
            409 => ErrorKind::Conflict,
            429 => ErrorKind::Io,
            408 | 500.. => in_doubt,
            400 => exception.map_or(ErrorKind::Invalid, |name| aws_error_kind(name, in_doubt)),
            _ => ErrorKind::Unsupported,
        };
        let places = ["/error/message", "/error_description", "/error", "/message", "/Message"];
        let said = places.iter().find_map(|place| body.pointer(place)?.as_str());
        // AWS repeats a request whose signature is wrong, session token and all.
        let said = said.and_then(|said| said.split("The Canonical String").next());
        let said = exception.into_iter().chain([said.unwrap_or("no reason given").trim()]);
        let mut reason = said.collect::<Vec<_>>().join(": ");
        let secrets = [token, self.credentials.id_and_secret().map(|(_, secret)| secret)];
        for secret in secrets.into_iter().flatten().filter(|secret| !secret.is_empty()) {
            reason = reason.replace(secret, "[secret]");
        }
        let mut reason: String = reason.chars().take(MAX_REASON_CHARS).collect();
        let has_identity = self.credentials.client.is_some() || self.credentials.signer.is_some();
        if reply.is_unauthenticated() && token.is_none() && !has_identity {
            reason += "; set TARNFS_CATALOG_TOKEN or TARNFS_CATALOG_CREDENTIAL";
        }
        Error::new(kind, format_args!("the catalog answered {}: {reason}", reply.status))
    }
}

/// AWS answers 400 to nearly everything, and names what happened in the body.
fn aws_error_kind(exception: &str, in_doubt: ErrorKind) -> ErrorKind {
    match exception.trim_end_matches("Exception") {
        "EntityNotFound" => ErrorKind::NotFound,
        "AlreadyExists" => ErrorKind::AlreadyExists,
        "ConcurrentModification" => ErrorKind::Conflict,
        "AccessDenied" | "ExpiredToken" | "InvalidSignature" | "UnrecognizedClient" => {
            ErrorKind::Denied
        }
        "Throttling" => ErrorKind::Io,
        "InternalService" | "OperationTimeout" => in_doubt,
        _ => ErrorKind::Invalid,
    }
}

fn build(request: RequestBuilder) -> Result<Request> {
    request.build().map_err(|cause| transport_error(cause, ErrorKind::Io))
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
