//! The exclusive table lock that Iceberg's Hive catalog and Hudi's writers take around a commit.
//!
//! Only a metastore that runs its housekeeping threads expires a dead client's lock. So that a
//! killed tarnfs does not block a table for good, a waiter clears locks that other tarnfs
//! processes stopped renewing. It never touches another engine's.

use std::sync::Arc;
use std::time::Duration;

use tarnfs_base::clock::Clock;
use tarnfs_base::error::{Context, ErrorKind, Result, bail, err};

use super::client::{MetastoreClient, argument};
use super::connection::RESULT;
use super::value::ThriftStruct;

const AGENT_PREFIX: &str = "tarnfs-";
/// Iceberg's default for `iceberg.hive.lock-timeout-ms`.
const WAIT: Duration = Duration::from_mins(3);
/// Twice the time limit of the one call that a holder makes after renewing.
const ABANDONED_AFTER_MS: i64 = 120_000;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

// `LockType`, `LockLevel`, `DataOperationType` and `LockState`.
const EXCLUSIVE: i32 = 3;
const TABLE_LEVEL: i32 = 2;
const NO_TRANSACTION: i32 = 6;
const ACQUIRED: i64 = 1;
const WAITING: i64 = 2;

/// Held until dropped.
pub struct TableLock {
    client: Arc<MetastoreClient>,
    database: String,
    table: String,
    /// Finds the lock again if the reply that gave its id was lost.
    agent: String,
    id: Option<i64>,
}

/// A lock on the table, held or awaited.
struct ListedLock {
    id: i64,
    agent: String,
    /// By the metastore's clock.
    renewed_ms: i64,
}

impl TableLock {
    pub fn take(
        client: Arc<MetastoreClient>,
        clock: &Clock,
        database: &str,
        table: &str,
    ) -> Result<Self> {
        let agent = format!("{AGENT_PREFIX}{}", clock.uuid());
        let mut lock =
            Self { client, database: database.into(), table: table.into(), agent, id: None };
        let mut state = lock.request()?;
        let (mut waited, mut pause) = (Duration::ZERO, FIRST_PAUSE);
        while state == Some(WAITING) && waited < WAIT {
            clock.sleep(pause);
            waited += pause;
            pause = (pause * 2).min(LONGEST_PAUSE);
            state = lock.call("check_lock")?.child(RESULT).and_then(|response| response.number(2));
            if state == Some(WAITING) && pause == LONGEST_PAUSE {
                lock.clear_abandoned()?;
            }
        }
        if state != Some(ACQUIRED) {
            bail!(
                Io,
                "another writer holds the metastore's lock on {database}.{table}; Hive's SHOW LOCKS names it"
            );
        }
        Ok(lock)
    }

    /// Proves that the lock is still ours, just before the change that it protects.
    pub fn renew(&self) -> Result<()> {
        self.call("heartbeat").map(drop).context("the lock was lost")
    }

    fn request(&mut self) -> Result<Option<i64>> {
        let component =
            argument(EXCLUSIVE).with(2, TABLE_LEVEL).with(3, &*self.database).with(4, &*self.table);
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let request = argument(vec![component.with(6, NO_TRANSACTION)])
            .with(3, self.client.user())
            .with(4, host.trim())
            .with(5, self.agent.as_str());
        let reply = self.client.connections.change("lock", &argument(request), &[]);
        // Whatever became of the lock, the commit has not begun.
        let reply = reply.map_err(|error| error.with_kind(ErrorKind::Io))?;
        self.id = reply.child(RESULT).and_then(|response| response.number(1));
        Ok(reply.child(RESULT).and_then(|response| response.number(2)))
    }

    fn call(&self, method: &str) -> Result<ThriftStruct> {
        let id = self.id.ok_or_else(|| err!(Io, "the Hive Metastore gave a lock no id"))?;
        self.client.connections.ask(method, &argument(argument(id)), &[])
    }

    fn listed(&self) -> Result<Vec<ListedLock>> {
        let request = argument(argument(&*self.database).with(2, &*self.table));
        let reply = self.client.connections.ask("show_locks", &request, &[])?;
        let listed = |lock: &ThriftStruct| {
            let agent = lock.text(13)?.to_owned();
            Some(ListedLock { id: lock.number(1)?, agent, renewed_ms: lock.number(8)? })
        };
        Ok(reply
            .child(RESULT)
            .into_iter()
            .flat_map(|all| all.children(1))
            .filter_map(listed)
            .collect())
    }

    fn clear_abandoned(&self) -> Result<()> {
        let locks = self.listed()?;
        // Checking our own lock has just renewed it, so it tells the metastore's time.
        let Some(ours) = locks.iter().find(|lock| lock.agent == self.agent) else { return Ok(()) };
        let limit = ours.renewed_ms.saturating_sub(ABANDONED_AFTER_MS);
        for lock in &locks {
            if lock.agent.starts_with(AGENT_PREFIX) && lock.renewed_ms < limit {
                self.release(lock.id);
            }
        }
        Ok(())
    }

    fn release(&self, id: i64) {
        if let Err(error) = self.client.connections.ask("unlock", &argument(argument(id)), &[]) {
            tracing::warn!(
                "lock {id} on {}.{} was not released: {error}",
                self.database,
                self.table
            );
        }
    }
}

impl Drop for TableLock {
    fn drop(&mut self) {
        let sought = || Some(self.listed().ok()?.iter().find(|lock| lock.agent == self.agent)?.id);
        if let Some(id) = self.id.or_else(sought) {
            self.release(id);
        }
    }
}
