//! The variables that configure a store: those of the environment, or of the store's own section in
//! the file that `TARNFS_STORES` names.
//!
//! A section takes the environment's place, and is not merged with it. Otherwise one store's session
//! token or encryption key could be sent to another store's endpoint.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::LazyLock;

use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::AzureConfigKey;
use object_store::gcp::GoogleConfigKey;
use url::Url;

use crate::error::{Context, Result, bail, err};
use crate::store::Location;

const FILE: &str = "TARNFS_STORES";
/// These describe the machine, not a store, so a section inherits them.
const INHERITED: [&str; 3] =
    ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_EC2_METADATA_DISABLED"];
/// The other variables that tarnfs reads itself, and object_store does not know.
const OWN: [&str; 9] = [
    "AWS_PROFILE",
    "AWS_ENDPOINT_URL_GLUE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AZURE_STORAGE_CONNECTION_STRING",
    "IDENTITY_ENDPOINT",
    "OSS_ACCESS_KEY_SECRET",
    "TENCENTCLOUD_SECRET_ID",
    "TENCENTCLOUD_SECRET_KEY",
    "TENCENTCLOUD_SESSION_TOKEN",
];

/// By [`Location::store_name`], or by a scheme alone, as in `oss://`.
static SECTIONS: LazyLock<Result<BTreeMap<String, Settings>>> = LazyLock::new(|| {
    let Some(path) = std::env::var_os(FILE).filter(|path| !path.is_empty()) else {
        return Ok(BTreeMap::new());
    };
    let read = || parse_sections(&std::fs::read_to_string(&path)?);
    // Callers would take `NotFound` for a table that is gone.
    read().map_err(|error| err!(Invalid, "{FILE}: {}: {error}", path.display()))
});

/// Variables by name. An empty one is not set. Not `Debug`, so that it cannot be logged.
#[derive(Clone, Default)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    /// The settings of the store, or the catalog, that has this address.
    pub fn of(address: &Location) -> Result<Self> {
        let sections = SECTIONS.as_ref().map_err(Clone::clone)?;
        let name = address.store_name();
        let scheme = name.split_inclusive("://").next().unwrap_or_default();
        let Some(section) = sections.get(&name).or(sections.get(scheme)) else {
            return Ok(environment().collect());
        };
        let inherited = environment().filter(|(name, _)| INHERITED.contains(&name.as_str()));
        Ok(inherited.chain(section.0.clone()).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Puts other settings over these.
    pub(super) fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// A value that goes into a header or a URL. The clients panic on one that cannot.
    pub(super) fn word(&self, name: &str) -> Result<Option<&str>> {
        match self.get(name) {
            Some(value) if !value.bytes().all(|byte| byte.is_ascii_graphic()) => {
                bail!(Invalid, "{name} holds a space or a line break")
            }
            value => Ok(value),
        }
    }

    /// [`Settings::word`] for a variable that must be set.
    pub(super) fn required(&self, name: &str) -> Result<&str> {
        self.word(name)?.ok_or_else(|| err!(Invalid, "{name} is not set"))
    }

    /// The first of these variables that is set, as a server's address.
    pub(super) fn endpoint(&self, names: &[&str]) -> Result<Option<Url>> {
        let Some(name) = names.iter().find(|name| self.get(name).is_some()) else {
            return Ok(None);
        };
        parse_endpoint(name, self.required(name)?).map(Some)
    }

    /// Those that start with a cloud's prefix and that its client knows, under the client's own keys.
    pub(super) fn client_options<Key: FromStr>(&self, prefix: &str) -> Vec<(Key, &str)> {
        let own = self.iter().filter(|(name, _)| name.starts_with(prefix));
        own.filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)))
            .collect()
    }
}

impl<Name: Into<String>, Value: Into<String>> FromIterator<(Name, Value)> for Settings {
    fn from_iter<Pairs: IntoIterator<Item = (Name, Value)>>(pairs: Pairs) -> Self {
        let pairs = pairs.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self(pairs.filter(|(_, value): &(String, String)| !value.is_empty()).collect())
    }
}

/// `name` is the setting that gave the text.
pub(super) fn parse_endpoint(name: &str, text: &str) -> Result<Url> {
    let is_server = |url: &Url| {
        ["http", "https"].contains(&url.scheme()) && url.as_str().parse::<http::Uri>().is_ok()
    };
    let url = Url::parse(text).ok().filter(is_server);
    // The clients repeat the address in every error.
    if url.as_ref().is_some_and(|url| url.password().is_some()) {
        bail!(Invalid, "{name} must not hold a password");
    }
    url.ok_or_else(|| err!(Invalid, "{name} must be an http:// or https:// URL, with no quotes"))
}

/// The values, in the environment and in every section, that no message may show.
pub fn secrets() -> impl Iterator<Item = String> {
    const WORDS: [&str; 6] =
        ["KEY", "SECRET", "TOKEN", "PASSWORD", "CREDENTIAL", "CONNECTION_STRING"];
    let sections = SECTIONS.iter().flat_map(BTreeMap::values);
    let variables = environment().chain(sections.flat_map(|section| section.0.clone()));
    let is_secret = |name: &str| WORDS.iter().any(|word| name.contains(word));
    // A shorter value would blank out ordinary words.
    variables
        .filter_map(move |(name, value)| (is_secret(&name) && value.len() >= 6).then_some(value))
}

fn environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

fn parse_sections(text: &str) -> Result<BTreeMap<String, Settings>> {
    // The library's own message quotes the line, which may hold a secret.
    let file: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        err!(Invalid, "line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    let mut sections = BTreeMap::new();
    for (heading, variables) in &file {
        let store = Location::parse(heading)?;
        let is_store = store.local().is_none() && store == store.root();
        let Some(variables) = variables.as_table().filter(|_| is_store) else {
            bail!(Invalid, r#"{heading} is not a heading such as ["s3://bucket"], with no path"#);
        };
        let variables = variables.iter().map(|(name, value)| parse_variable(name, value));
        let section = variables.collect::<Result<_>>().context(heading)?;
        if sections.insert(store.store_name(), section).is_some() {
            bail!(Invalid, "{heading} has two sections");
        }
    }
    Ok(sections)
}

/// A misspelt name is refused, since it might be the one that asks for encryption.
fn parse_variable(name: &str, value: &toml::Value) -> Result<(String, String)> {
    let lower = name.to_ascii_lowercase();
    let is_known = match name.split_once('_').map(|(cloud, _)| cloud) {
        Some("AWS" | "OSS" | "COS") => {
            format!("aws{}", &lower[3..]).parse::<AmazonS3ConfigKey>().is_ok()
        }
        Some("AZURE") => lower.parse::<AzureConfigKey>().is_ok(),
        Some("GOOGLE") => lower.parse::<GoogleConfigKey>().is_ok(),
        _ => false,
    };
    let is_upper = name == name.to_ascii_uppercase();
    if !(is_known && is_upper || OWN.contains(&name) || INHERITED.contains(&name)) {
        bail!(Invalid, "{name} is not a variable that configures a store");
    }
    match value {
        toml::Value::String(text) => Ok((name.to_owned(), text.clone())),
        toml::Value::Boolean(flag) => Ok((name.to_owned(), flag.to_string())),
        _ => bail!(Invalid, "{name} must be a string"),
    }
}
