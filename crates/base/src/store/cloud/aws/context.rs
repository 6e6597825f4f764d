//! What reqsign leaves to its user: files, commands, HTTP and hashes.

use std::process::{Command, Stdio};
use std::time::Duration;

use bytes::Bytes;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, Result, StaticEnv,
};
use ring::{digest, hmac};

use crate::store::cloud::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REPLY_TIMEOUT: Duration = Duration::from_secs(20);

/// A context in which a store's settings are the environment. Its calls block their thread.
pub fn context(settings: &Settings) -> Context {
    let envs = settings.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    Context::new()
        .with_env(StaticEnv { home_dir: std::env::home_dir(), envs })
        .with_file_read(System)
        .with_command_execute(System)
        .with_http_send(System)
        .with_crypto(System)
}

#[derive(Debug)]
struct System;

impl FileRead for System {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        std::fs::read(path).map_err(|cause| Error::config_invalid(format!("{path}: {cause}")))
    }
}

impl CommandExecute for System {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput> {
        // Our standard input may be a drop.
        let done = Command::new(program).args(args).stdin(Stdio::null()).output();
        let done = done.map_err(|cause| Error::config_invalid(format!("{program}: {cause}")))?;
        let status = done.status.code().unwrap_or(-1);
        Ok(CommandOutput { status, stdout: done.stdout, stderr: done.stderr })
    }
}

impl HttpSend for System {
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let exchange = async {
            // Credentials are seldom asked for, so there is no connection worth keeping.
            let client = reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .timeout(REPLY_TIMEOUT)
                .build()?;
            let reply = client.execute(request.try_into()?).await?;
            let (status, headers) = (reply.status(), reply.headers().clone());
            let mut response = http::Response::new(reply.bytes().await?);
            (*response.status_mut(), *response.headers_mut()) = (status, headers);
            Ok(response)
        };
        exchange.await.map_err(|cause: reqwest::Error| {
            Error::unexpected(cause.without_url().to_string()).set_retryable(true)
        })
    }
}

impl CryptoProvider for System {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

fn sized<const N: usize>(hash: impl AsRef<[u8]>) -> Result<[u8; N]> {
    hash.as_ref().try_into().map_err(|_| Error::unexpected("a hash has the wrong length"))
}
