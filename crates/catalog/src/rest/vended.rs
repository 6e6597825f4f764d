//! The credentials that a REST catalog gives for a table's files.
//!
//! They come with the table, so they are renewed by loading it again. Every catalog that gives them
//! can do that, while the protocol's own route for renewal is optional.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde::Deserialize;
use url::Url;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Result, err};
use tarnfs_base::store::{Credentials, Issued, Location};

use crate::MetadataVersion;
use crate::session::Session;

/// Iceberg's properties for a cloud, and the variables that mean the same. The first is the secret.
const S3: &[(&str, &str)] = &[
    ("s3.secret-access-key", "AWS_SECRET_ACCESS_KEY"),
    ("s3.access-key-id", "AWS_ACCESS_KEY_ID"),
    ("s3.session-token", "AWS_SESSION_TOKEN"),
    ("s3.endpoint", "AWS_ENDPOINT_URL_S3"),
    ("s3.region", "AWS_REGION"),
    ("client.region", "AWS_REGION"),
];
const GOOGLE: &[(&str, &str)] =
    &[("gcs.oauth2.token", "GOOGLE_OAUTH_TOKEN"), ("gcs.service.host", "GOOGLE_BASE_URL")];

type Config = HashMap<String, serde_json::Value>;

/// The part of a loaded table that says how to reach its files. Not `Debug`, so that it cannot be logged.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct StorageAccess {
    config: Option<Config>,
    storage_credentials: Option<Vec<StorageCredential>>,
}

#[derive(Deserialize)]
struct StorageCredential {
    prefix: String,
    config: Config,
}

impl StorageAccess {
    /// Has the store use these credentials for a table's directories, except those that are `known`.
    pub fn install(
        &self,
        env: &Env,
        session: &Arc<Session>,
        table: &Url,
        version: &MetadataVersion,
        known: &mut BTreeSet<Location>,
    ) -> Result<()> {
        for directory in self.directories(version) {
            let Some(first) = self.issued(&directory).filter(|_| !known.contains(&directory))
            else {
                continue;
            };
            let (session, mut table, wanted) = (session.clone(), table.clone(), directory.clone());
            // This leaves the table's history out of the reply.
            table.set_query(Some("snapshots=refs"));
            let renew = move || {
                let access: Self = session.get(&table, None)?.json()?;
                let issued = access.issued(&wanted);
                issued.ok_or_else(|| err!(Denied, "the catalog no longer gives credentials for it"))
            };
            env.store.use_credentials(&directory, Credentials::new(Some(first), renew))?;
            known.insert(directory);
        }
        Ok(())
    }

    /// A prefix above the table may be a whole bucket, while the credentials reach only this table.
    /// So they are kept to the table's own directories, and to prefixes that are somewhere else.
    fn directories(&self, version: &MetadataVersion) -> Vec<Location> {
        let properties = version.metadata.properties();
        let chosen = ["write.data.path", "write.metadata.path"].map(|key| properties.get(key));
        let chosen = chosen.into_iter().flatten().map(String::as_str);
        let own = chosen.chain([version.metadata.location()]);
        let own: Vec<_> = own.filter_map(|text| Location::parse(text).ok()).collect();
        let prefixes = self.storage_credentials.iter().flatten();
        let prefixes = prefixes.filter_map(|credential| Location::parse(&credential.prefix).ok());
        let is_apart = |prefix: &Location| own.iter().all(|it| it.relative_to(prefix).is_none());
        prefixes.filter(is_apart).chain(own.clone()).collect()
    }

    /// The credentials with the longest prefix that fits, or else those in the table's `config`.
    fn issued(&self, directory: &Location) -> Option<Issued> {
        // A prefix is text, and may be as short as `s3`.
        let fits = |credential: &&StorageCredential| {
            directory.as_str().starts_with(&credential.prefix)
                || Location::parse(&credential.prefix)
                    .is_ok_and(|prefix| directory.relative_to(&prefix).is_some())
        };
        let fitting = self.storage_credentials.iter().flatten().filter(fits);
        let best = fitting.max_by_key(|credential| credential.prefix.len());
        let configs = || best.map(|credential| &credential.config).into_iter().chain(&self.config);
        let text = |key: &str| {
            let value = configs().find_map(|config| config.get(key))?;
            value.as_str().map(str::to_owned).or(value.as_i64().map(|number| number.to_string()))
        };
        let named = |names: &[(&str, &'static str)]| {
            text(names.first()?.0)?;
            Some(names.iter().filter_map(|(key, name)| Some((*name, text(key)?))).collect())
        };
        let (variables, expiry) = match directory.scheme() {
            "s3" => (named(S3)?, text("s3.session-token-expires-at-ms")),
            "gs" => (named(GOOGLE)?, text("gcs.oauth2.token-expires-at")),
            _ if directory.is_in_azure() => {
                // Catalogs give the account by its host, or by its name alone.
                let (_, host) = directory.split().0.split_once('@')?;
                [host, host.split('.').next()?].into_iter().find_map(|account| {
                    let token = format!("adls.sas-token.{account}");
                    let expiry = text(&format!("adls.sas-token-expires-at-ms.{account}"));
                    Some((named(&[(&token, "AZURE_STORAGE_SAS_KEY")])?, expiry))
                })?
            }
            _ => return None,
        };
        Some(Issued { variables, expires_ms: expiry.and_then(|text| text.parse().ok()) })
    }
}
