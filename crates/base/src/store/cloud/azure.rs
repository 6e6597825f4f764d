//! Azure Storage, through its blob interface whichever of Hadoop's schemes a URL has.

use object_store::azure::{
    AzureConfigKey, AzureCredential, MicrosoftAzure, MicrosoftAzureBuilder, authority_hosts,
};

use super::settings::parse_endpoint;
use super::{Bucket, RETRY, Settings};
use crate::error::{Result, bail, err};
use crate::store::remote::store_error;

const ACCOUNT: &str = "AZURE_STORAGE_ACCOUNT_NAME";
const ENDPOINT: &str = "AZURE_STORAGE_ENDPOINT";
const SAS: &str = "AZURE_STORAGE_SAS_KEY";
/// The client's other name for it.
const SAS_TOKEN: &str = "AZURE_STORAGE_SAS_TOKEN";
const EMULATOR: &str = "AZURE_STORAGE_USE_EMULATOR";
const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";

/// Each cloud's domain for storage, and where its tokens come from. A table's metadata can name any
/// host, and a token must not be sent to one that is not Microsoft's.
const CLOUDS: [(&str, &str); 4] = [
    ("core.windows.net", authority_hosts::AZURE_PUBLIC_CLOUD),
    ("fabric.microsoft.com", authority_hosts::AZURE_PUBLIC_CLOUD),
    ("core.chinacloudapi.cn", authority_hosts::AZURE_CHINA),
    ("core.usgovcloudapi.net", authority_hosts::AZURE_GOVERNMENT),
];

impl Bucket {
    pub fn azure(&self) -> Result<MicrosoftAzure> {
        let mut builder = configure(self.authority(), &self.settings()?, self.vended.is_some())?;
        if let Some(vended) = &self.vended {
            builder = builder.with_credentials(vended.provider(signature));
        }
        builder.with_http_connector(self.transport()).with_retry(RETRY).build().map_err(store_error)
    }
}

/// `authority` is `CONTAINER`, or `CONTAINER@ACCOUNT.SERVICE.DOMAIN`.
fn configure(authority: &str, given: &Settings, is_vended: bool) -> Result<MicrosoftAzureBuilder> {
    let mut settings = expand(given.get(CONNECTION_STRING).unwrap_or_default())?;
    settings.extend(given);
    settings.word("AZURE_STORAGE_TOKEN")?;
    let options = settings.client_options("AZURE_").into_iter();
    let mut builder =
        options.fold(MicrosoftAzureBuilder::new(), |all, (key, value)| all.with_config(key, value));
    if let Some(endpoint) = settings.get("IDENTITY_ENDPOINT") {
        builder = builder.with_msi_endpoint(endpoint);
    }
    let mut endpoint = settings.endpoint(&[ENDPOINT, "AZURE_ENDPOINT"])?;

    let (container, host) = authority.split_once('@').unwrap_or((authority, ""));
    if let [account, _, domain] = host.splitn(3, '.').collect::<Vec<_>>()[..] {
        // The other account may have a container of the same name, with other files in it. And a
        // shared access signature is sent as it is, so it must go only to its own account.
        let has_signature = [SAS, SAS_TOKEN].iter().any(|name| settings.get(name).is_some());
        if let Some(other) = settings.word(ACCOUNT)?.filter(|other| *other != account)
            && (endpoint.is_some() || has_signature && !is_vended)
        {
            bail!(
                Invalid,
                "the settings are for the Azure account {other}; give {account} a section of its \
                 own in the file that TARNFS_STORES names"
            );
        }
        if endpoint.is_none() && !CLOUDS.iter().any(|(known, _)| *known == domain) {
            bail!(Unsupported, "{host} is in no Azure cloud that tarnfs knows; set {ENDPOINT}");
        }
        let own = || parse_endpoint(host, &format!("https://{account}.blob.{domain}"));
        endpoint = Some(endpoint.map_or_else(own, Ok)?);
        builder = builder.with_account(account);
    } else if !host.is_empty() {
        bail!(Invalid, "{host} is not a host such as ACCOUNT.dfs.core.windows.net");
    } else if settings.word(ACCOUNT)?.is_none() && settings.get(EMULATOR).is_none() {
        bail!(Invalid, "the URL names no account; set {ACCOUNT} or {CONNECTION_STRING}");
    }

    if let Some(endpoint) = endpoint {
        let host = endpoint.host_str().unwrap_or_default();
        if let Some((_, login)) = CLOUDS.iter().find(|(domain, _)| host.ends_with(domain))
            && builder.get_config_value(&AzureConfigKey::AuthorityHost).is_none()
        {
            builder = builder.with_authority_host(*login);
        }
        if endpoint.scheme() == "http" {
            builder = builder.with_allow_http(true);
        }
        builder = builder.with_endpoint(endpoint.as_str().trim_end_matches('/').to_owned());
    }
    Ok(builder.with_container_name(container))
}

/// The variables that a connection string stands for.
fn expand(connection_string: &str) -> Result<Settings> {
    let parts = connection_string.split(';').map(str::trim).filter(|part| !part.is_empty());
    let pairs = parts.map(|part| part.split_once('=').map(|(name, it)| (name.to_lowercase(), it)));
    let fields: Settings = (pairs.collect::<Option<_>>())
        .ok_or_else(|| err!(Invalid, "{CONNECTION_STRING} must be NAME=VALUE;NAME=VALUE"))?;
    let field = |name| fields.get(name).unwrap_or_default();
    let endpoint = fields.get("accountname").map(|account| {
        let protocol = fields.get("defaultendpointsprotocol").unwrap_or("https");
        let domain = fields.get("endpointsuffix").unwrap_or(CLOUDS[0].0);
        format!("{protocol}://{account}.blob.{domain}")
    });
    let endpoint = fields.get("blobendpoint").or(endpoint.as_deref()).unwrap_or_default();
    // One that holds a shared access signature may name the account only in its endpoint.
    let in_host = endpoint.split_once("://").and_then(|(_, host)| host.split_once(".blob."));
    let account = fields.get("accountname").or(in_host.map(|(account, _)| account));
    let variables = [
        (ACCOUNT, account.unwrap_or_default()),
        (ENDPOINT, endpoint),
        ("AZURE_STORAGE_ACCOUNT_KEY", field("accountkey")),
        (SAS, field("sharedaccesssignature")),
        (EMULATOR, field("usedevelopmentstorage")),
    ];
    Ok(variables.into_iter().collect())
}

/// The shared access signature that a catalog gave.
fn signature(variables: &Settings) -> Result<AzureCredential> {
    let query = variables.required(SAS)?.trim_start_matches('?').replace('+', "%2B");
    let pairs = url::form_urlencoded::parse(query.as_bytes()).into_owned();
    Ok(AzureCredential::SASToken(pairs.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cloud_has_its_own_hosts() {
        let china = "AccountName=a;AccountKey=a2V5;EndpointSuffix=core.chinacloudapi.cn";
        for (authority, connection_string, host, login) in [
            ("c@a.dfs.core.windows.net", "", "a.blob.core.windows.net", "microsoftonline.com"),
            ("c@a.dfs.core.chinacloudapi.cn", "", "a.blob.core.chinacloudapi.cn", "cloudapi.cn"),
            ("c@a.blob.core.usgovcloudapi.net", "", "a.blob.core.usgovcloudapi.net", "online.us"),
            ("c", china, "a.blob.core.chinacloudapi.cn", "cloudapi.cn"),
        ] {
            let settings = [(CONNECTION_STRING, connection_string)].into_iter().collect();
            let builder = configure(authority, &settings, false).unwrap();
            let value = |key| builder.get_config_value(&key).unwrap();
            assert_eq!(value(AzureConfigKey::Endpoint), format!("https://{host}"));
            assert!(value(AzureConfigKey::AuthorityHost).ends_with(login));
            assert_eq!(value(AzureConfigKey::AccountName), "a");
            assert_eq!(value(AzureConfigKey::ContainerName), "c");
        }
    }
}
