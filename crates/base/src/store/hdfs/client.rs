//! Builds the HDFS client from Hadoop's configuration. The library's own reading of those files
//! knows no includes, variables or default port, so it is given finished values instead.

use std::collections::BTreeMap;

use hdfs_native::{Client, ClientBuilder};
use url::Url;

use crate::error::{Context, Result, bail, err};
use crate::hadoop_config::HadoopConfig;
use crate::kerberos::{Identity, PRIVATE_CACHE};
use crate::store::runtime;

const DEFAULT_PORT: u16 = 8020;
const DEFAULT_FS: &str = "fs.defaultFS";
const NAME_NODES: &str = "dfs.ha.namenodes.";
const ADDRESS: &str = "dfs.namenode.rpc-address";
const MOUNT_TABLE: &str = "fs.viewfs.mounttable.";
const KEY_PROVIDER: &str = "hadoop.security.key.provider.path";
const ATTEMPTS: &str = "dfs.client.failover.max.attempts";
pub const PRINCIPAL: &str = "dfs.namenode.kerberos.principal";

/// How the names of the settings that the library reads begin.
const USED: [&str; 16] = [
    ADDRESS,
    DEFAULT_FS,
    KEY_PROVIDER,
    MOUNT_TABLE,
    NAME_NODES,
    PRINCIPAL,
    "dfs.block.size",
    "dfs.blocksize",
    "dfs.client.",
    "dfs.data.transfer.protection",
    "dfs.replication",
    "dfs.umaskmode",
    "fs.permissions.umask-mode",
    "hadoop.rpc.protection",
    "hadoop.security.token.service.use_ip",
    "ipc.client.",
];
/// Older names, which Hadoop still reads.
const RENAMED: [(&str, &str); 2] =
    [("fs.default.name", DEFAULT_FS), ("dfs.encryption.key.provider.uri", KEY_PROVIDER)];

type Settings = BTreeMap<String, String>;

/// `store` is a URL with no path. With no host either, it means `fs.defaultFS`.
pub fn build(store: &str) -> Result<Client> {
    let config = HadoopConfig::for_hdfs()?;
    let mut settings = settings(&config)?;
    let url = match (store.strip_suffix("://"), settings.get(DEFAULT_FS)) {
        (None, _) => store,
        (Some(_), Some(default)) if !default.starts_with("file:") => default,
        (Some(_), _) => bail!(
            Invalid,
            "{DEFAULT_FS} names no HDFS; put a host in the URL, or set HADOOP_CONF_DIR"
        ),
    };
    let url = locate(url, &settings)?;
    // The library's default tries for three minutes. These give a name service half a minute to
    // fail over, and a lone NameNode a few seconds.
    let attempts = if url.port().is_none() { "10" } else { "2" };
    settings.entry(ATTEMPTS.into()).or_insert(attempts.into());

    let mut builder = ClientBuilder::new();
    if config.uses_kerberos()? {
        settings.insert("hadoop.security.authentication".into(), "kerberos".into());
        builder = with_identity(builder)?;
    } else {
        // Hadoop ignores this without Kerberos, where the library would refuse to connect.
        settings.remove("hadoop.rpc.protection");
    }
    // The client of the key server uses the process's default, and the first to set it wins.
    #[expect(deprecated, reason = "the provider that rustls prefers is built with cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let no_files = "/dev/null";
    let builder = builder.with_url(url).with_config_dir(no_files).with_config(settings);
    let built = builder.with_io_runtime(runtime()?.handle().clone()).build();
    built.map_err(|why| err!(Invalid, "Hadoop's configuration cannot be used: {why}"))
}

fn with_identity(builder: ClientBuilder) -> Result<ClientBuilder> {
    let identity = Identity::current();
    let ticket = match identity.log_in() {
        // A job that YARN started has a delegation token in place of a ticket.
        Err(_) if std::env::var_os("HADOOP_TOKEN_FILE_LOCATION").is_some() => return Ok(builder),
        ticket => ticket?,
    };
    let builder = builder.with_kerberos_principal(ticket.principal);
    Ok(match &identity.keytab {
        Some(keytab) => builder.with_kerberos_keytab(keytab).with_kerberos_cache(PRIVATE_CACHE),
        None => builder,
    })
}

fn settings(config: &HadoopConfig) -> Result<Settings> {
    let used = config.names().filter(|name| USED.iter().any(|start| name.starts_with(start)));
    let mut settings = Settings::new();
    for (written, name) in RENAMED.into_iter().chain(used.map(|name| (name, name))) {
        let Some(mut value) = config.get(written)? else { continue };
        if name.starts_with(NAME_NODES) {
            value.retain(|character| !character.is_whitespace());
        } else if name.starts_with(ADDRESS) {
            value = with_port(value.trim_start_matches("hdfs://").trim_end_matches('/'));
        }
        settings.insert(name.to_owned(), value);
    }
    // Any other kind of provider would fail the client, and not just the files that need it.
    settings.retain(|name, value| name != KEY_PROVIDER || value.starts_with("kms://"));
    for (name, link) in settings.clone() {
        if name.starts_with(MOUNT_TABLE) && link.starts_with("hdfs://") {
            let link = locate(&link, &settings).context(&name)?;
            settings.insert(name, link.into());
        }
    }
    Ok(settings)
}

fn with_port(address: &str) -> String {
    let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    if has_port { address.to_owned() } else { format!("{address}:{DEFAULT_PORT}") }
}

/// Spells a URL for the library, which takes a host with no port for a name service of several
/// NameNodes, and any other for one NameNode.
fn locate(text: &str, settings: &Settings) -> Result<Url> {
    let invalid = || err!(Invalid, "{text} is not an HDFS address");
    let mut url = Url::parse(text).map_err(|_| invalid())?;
    let host = url.host_str().ok_or_else(invalid)?.to_owned();
    if url.scheme() != "hdfs" || url.port().is_some_and(|port| port != DEFAULT_PORT) {
        return Ok(url);
    }
    if let Some(name_nodes) = settings.get(&format!("{NAME_NODES}{host}")) {
        let ids = name_nodes.split(',').filter(|id| !id.is_empty());
        let mut addresses = ids.map(|id| format!("{ADDRESS}.{host}.{id}"));
        if let Some(missing) = addresses.find(|name| !settings.contains_key(name)) {
            bail!(Invalid, "{NAME_NODES}{host} lists a NameNode, but {missing} is not set");
        }
        url.set_port(None).map_err(|()| invalid())?;
        return Ok(url);
    }
    // A federation's name service may have a single NameNode.
    let address = settings.get(&format!("{ADDRESS}.{host}")).cloned().unwrap_or(with_port(&host));
    Url::parse(&format!("hdfs://{address}{}", url.path())).map_err(|_| invalid())
}
