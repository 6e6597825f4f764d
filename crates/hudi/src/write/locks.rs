//! The locks that tarnfs shares with Hudi's own writers, under the settings that those use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use zookeeper_client::{Acls, Client, CreateMode, LockOptions, LockPrefix, OwnedLockClient};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_base::properties::Properties;
use tarnfs_base::store::{self, Location};
use tarnfs_catalog::metastore::{MetastoreClient, TableLock};
use tarnfs_table::{LOCK, LockKind, back_off};

use super::lease::{Holder, LeaseFile, Lock};
use crate::config::Config;

pub const PREFIX: &str = "hoodie.write.lock.";
/// How long a writer waits for the lock.
const PATIENCE: Duration = Duration::from_mins(3);
/// How long a lock outlives a tarnfs that died holding it.
const LIFETIME: Duration = Duration::from_mins(1);
/// Hudi takes a lease in an object store to last this much longer than it says.
const CLOCK_DRIFT_MS: i64 = 500;

#[derive(Clone, Debug, PartialEq)]
pub enum SharedLock {
    /// No other engine writes at the same time.
    None,
    /// With the time after which another engine's lock has lapsed.
    File(Location, Duration),
    Storage(Location),
    Metastore {
        uris: String,
        database: String,
        table: String,
    },
    ZooKeeper {
        servers: String,
        path: String,
    },
}

impl SharedLock {
    pub fn of(config: &Config, root: &Location) -> Result<Self> {
        let Some(kind) = config.get(LOCK).and_then(LockKind::parse) else {
            bail!(
                Invalid,
                "give --lock sole if no other engine writes while tarnfs does, or else the lock that they take: filesystem, storage, metastore or zookeeper"
            );
        };
        let setting = |name: &str| config.get(&format!("{PREFIX}{name}")).map(str::to_owned);
        let required = |name: &str| {
            setting(name).ok_or_else(|| {
                err!(
                    Invalid,
                    "--lock {} needs --set {PREFIX}{name}=VALUE, as the other writers have it",
                    kind.name()
                )
            })
        };
        let is_file_system = ["file", "hdfs"].contains(&root.scheme());
        Ok(match kind {
            LockKind::Sole => Self::None,
            LockKind::Filesystem if !is_file_system => bail!(
                Invalid,
                "Hudi's lock file needs a disk or HDFS; in an object store use --lock storage"
            ),
            LockKind::Storage if is_file_system => bail!(
                Invalid,
                "Hudi's storage lock needs an object store; here use --lock filesystem"
            ),
            LockKind::Filesystem => {
                let directory = setting("filesystem.path")
                    .map_or(Ok(root.join(".hoodie")), |path| Location::parse(&path))?;
                let minutes = Properties::new(&config.properties)
                    .at_least::<u32>(0, &format!("{PREFIX}filesystem.expire"))?;
                let lifetime = minutes
                    .filter(|minutes| *minutes > 0)
                    .map(|minutes| Duration::from_mins(minutes.into()));
                Self::File(directory.join("lock"), lifetime.unwrap_or(Duration::MAX))
            }
            LockKind::Storage => Self::Storage(root.join(".hoodie/.locks/table_lock.json")),
            LockKind::Metastore => Self::Metastore {
                uris: required("hivemetastore.uris")?,
                database: required("hivemetastore.database")?,
                table: required("hivemetastore.table")?,
            },
            LockKind::Zookeeper => {
                // Hudi's lock has a setting `zookeeper.port`, and does not read it.
                let with_port = |host: &str| {
                    if host.contains(':') { host.to_owned() } else { format!("{host}:2181") }
                };
                let servers = required("zookeeper.url")?
                    .split(',')
                    .map(with_port)
                    .collect::<Vec<_>>()
                    .join(",");
                Self::ZooKeeper {
                    servers,
                    path: format!(
                        "{}/{}",
                        required("zookeeper.base_path")?,
                        required("zookeeper.lock_key")?
                    ),
                }
            }
        })
    }

    /// What the jobs of other engines must be given, to take the same lock and to leave our writes alone.
    pub fn settings_for_others(&self, config: &Config) -> BTreeMap<String, String> {
        let provider = match self {
            Self::None => return BTreeMap::new(),
            Self::File(..) => "client.transaction.lock.FileSystemBasedLockProvider",
            Self::Storage(_) => "client.transaction.lock.StorageBasedLockProvider",
            Self::Metastore { .. } => "hive.transaction.lock.HiveMetastoreBasedLockProvider",
            Self::ZooKeeper { .. } => "client.transaction.lock.ZookeeperBasedLockProvider",
        };
        let mut settings = config.properties.clone();
        settings.retain(|key, _| key.starts_with(PREFIX));
        settings.insert(format!("{PREFIX}provider"), format!("org.apache.hudi.{provider}"));
        settings.insert(
            "hoodie.write.concurrency.mode".into(),
            "optimistic_concurrency_control".into(),
        );
        settings.insert("hoodie.cleaner.policy.failed.writes".into(), "LAZY".into());
        settings
    }

    pub fn take(&self, env: &Arc<Env>, root: &Location) -> Result<Option<Arc<dyn Lock>>> {
        Ok(Some(match self {
            Self::None => return Ok(None),
            Self::File(file, lifetime) => {
                env.check_named(&file.parent(), root)?;
                Arc::new(wait_for(env, PATIENCE, file, || take_file(env, file, *lifetime))?)
            }
            Self::Storage(file) => {
                Arc::new(wait_for(env, PATIENCE, file, || StorageLease::take(env, file))?)
            }
            Self::Metastore { uris, database, table } => Arc::new(TableLock::take(
                Arc::new(MetastoreClient::new(uris)?),
                &env.clock,
                database,
                table,
            )?),
            Self::ZooKeeper { servers, path } => {
                Arc::new(take_node(servers, path).context(format_args!("ZooKeeper at {servers}"))?)
            }
        }))
    }
}

/// Tries for the lock in a file until it is free.
pub fn wait_for<T>(
    env: &Env,
    patience: Duration,
    file: &Location,
    mut take: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let (began_ms, mut tries) = (env.clock.now_ms(), 0);
    while env.clock.ago_ms(patience) < began_ms {
        if let Some(lock) = take()? {
            return Ok(lock);
        }
        back_off(env, (tries / 4).min(5));
        tries += 1;
    }
    bail!(
        Conflict,
        "another writer has held the lock {file} for over {} minutes",
        patience.as_secs() / 60
    )
}

fn take_file(env: &Arc<Env>, file: &Location, lifetime: Duration) -> Result<Option<LeaseFile>> {
    match LeaseFile::holder(env, file, LIFETIME)? {
        Holder::Nobody => return LeaseFile::create(env, file),
        Holder::Tarnfs { is_live: false } => env.store.delete(file)?,
        Holder::OtherEngine { .. }
            if LeaseFile::holder(env, file, lifetime)?
                == (Holder::OtherEngine { is_live: false }) =>
        {
            env.store.delete_with_checksum(file)?
        }
        _ => {}
    }
    Ok(None)
}

/// A file in an object store, which is only ever replaced on condition that it has not changed.
struct StorageLease {
    env: Arc<Env>,
    file: Location,
    owner: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StorageLeaseRecord {
    expired: bool,
    valid_until: i64,
    owner: String,
}

impl StorageLease {
    fn take(env: &Arc<Env>, file: &Location) -> Result<Option<Self>> {
        let (owner, now_ms) = (env.clock.uuid().to_string(), env.clock.now_ms());
        let is_free = |found: &StorageLeaseRecord| {
            found.expired || found.valid_until.saturating_add(CLOCK_DRIFT_MS) < now_ms
        };
        let is_taken = Self::write(env, file, &owner, false, &|found| found.is_none_or(is_free))?;
        Ok(is_taken.then(|| Self { env: env.clone(), file: file.clone(), owner }))
    }

    fn write(
        env: &Env,
        file: &Location,
        owner: &str,
        expired: bool,
        may: &dyn Fn(Option<&StorageLeaseRecord>) -> bool,
    ) -> Result<bool> {
        env.store.swap(file, &|bytes| {
            let found: Option<StorageLeaseRecord> =
                bytes.map(serde_json::from_slice).transpose()?;
            let valid_until = env.clock.now_ms().saturating_add(LIFETIME.as_millis() as i64);
            let record = serde_json::to_vec(&StorageLeaseRecord {
                expired,
                valid_until,
                owner: owner.to_owned(),
            })?;
            Ok(may(found.as_ref()).then(|| record.into()))
        })
    }

    fn rewrite(&self, expired: bool) -> Result<bool> {
        Self::write(&self.env, &self.file, &self.owner, expired, &|found| {
            found.is_some_and(|it| it.owner == self.owner)
        })
    }
}

impl Lock for StorageLease {
    /// Only renewing it proves that. A renewal fails if the thread that also renews it got in between.
    fn is_ours(&self) -> Result<bool> {
        Ok(self.rewrite(false)? || self.rewrite(false)?)
    }
}

impl Drop for StorageLease {
    fn drop(&mut self) {
        if let Err(error) = self.rewrite(true) {
            tracing::warn!("a lock was not released, and will lapse: {error}");
        }
    }
}

impl Lock for TableLock {
    fn is_ours(&self) -> Result<bool> {
        Ok(TableLock::renew(self).is_ok())
    }
}

/// A node that lasts as long as its session, named as Curator's `InterProcessMutex` names them.
struct ZooKeeperNode(Option<OwnedLockClient>);

fn take_node(servers: &str, path: &str) -> Result<ZooKeeperNode> {
    let failed = |cause: zookeeper_client::Error| err!(Io, "{cause}").caused_by(cause);
    let take = async {
        let client = Client::connector()
            .with_session_timeout(LIFETIME)
            .with_fail_eagerly()
            .connect(servers)
            .await?;
        let options = LockOptions::new(Acls::anyone_all())
            .with_ancestor_options(CreateMode::Persistent.with_acls(Acls::anyone_all()))?;
        Ok(client
            .lock(LockPrefix::new_curator(path, "lock-")?, b"tarnfs", options)
            .await?
            .into_owned())
    };
    match store::block_on(async { tokio::time::timeout(PATIENCE, take).await }) {
        Ok(taken) => taken.map(|lock| ZooKeeperNode(Some(lock))).map_err(failed),
        Err(_) => bail!(
            Conflict,
            "another writer has held the lock {path} for over {} minutes",
            PATIENCE.as_secs() / 60
        ),
    }
}

impl Lock for ZooKeeperNode {
    fn is_ours(&self) -> Result<bool> {
        let Some(lock) = &self.0 else { return Ok(false) };
        Ok(matches!(store::block_on(lock.client().check_stat(lock.lock_path())), Ok(Some(_))))
    }
}

impl Drop for ZooKeeperNode {
    /// The library would delete the node in the background, and a command may end before that.
    fn drop(&mut self) {
        store::block_on(async {
            if let Some(lock) = self.0.take() {
                let _ = lock.client().delete(lock.lock_path(), None).await;
            }
        });
    }
}
