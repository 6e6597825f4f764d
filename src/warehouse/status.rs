//! `.tarnfs/status.json` and `.tarnfs/metrics`. Neither asks the store anything, so both answer
//! while it is away.

use serde_json::{Value, json};

use tarnfs_base::memory;
use tarnfs_base::store::redact;

use super::{OpenTable, Warehouse};

const RECENT_ERRORS: usize = 10;

impl Warehouse {
    pub fn show_inboxes_in_status(&self, describe: impl Fn() -> Value + Send + Sync + 'static) {
        self.inbox_status.get_or_init(|| Box::new(describe));
    }

    pub fn status(&self) -> Value {
        let (cache, metrics) = (&self.env.cache, &self.env.metrics);
        let count = |name| metrics.get(name) as u64;
        let commits = metrics.observations("commit_seconds");
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "pid": std::process::id(),
            "warehouse": self.settings.warehouse,
            "catalog": self.settings.catalog.as_deref().map(redact),
            "read_only": self.settings.read_only,
            "table_settings": self.settings.overrides,
            "outbox_directory": self.settings.outbox_directory,
            "tables": self.tables().iter().map(|table| table_status(table)).collect::<Vec<_>>(),
            "cache": {
                "used_bytes": cache.used(),
                "capacity_bytes": cache.capacity(),
                "hits": count("cache_hits_total"),
                "misses": count("cache_misses_total"),
            },
            "store": {
                "requests": count("store_requests_total"),
                "read_bytes": count("store_read_bytes_total"),
                "written_bytes": count("store_written_bytes_total"),
            },
            "drops": {
                "committed": commits,
                "mean_commit_seconds": metrics.get("commit_seconds") / commits.max(1) as f64,
                "refused": count("drops_refused_total"),
            },
            "inboxes": self.inbox_status.get().map(|describe| describe()),
            "errors": self.errors.recent(RECENT_ERRORS),
        })
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        let (cache, metrics) = (&self.env.cache, &self.env.metrics);
        metrics.set("cache_used_bytes", &[], cache.used() as f64);
        metrics.set("cache_capacity_bytes", &[], cache.capacity() as f64);
        metrics.set("memory_resident_bytes", &[], memory::resident() as f64);
        let open = self.all_tables().iter().filter(|table| table.is_open()).count();
        metrics.set("tables_open", &[], open as f64);
        metrics.set("tables", &[], self.tables().len() as f64);
        for table in self.all_tables() {
            for (outbox, lag) in table.outbox_lags() {
                let labels = [("table", &*table.name()), ("outbox", &outbox)];
                metrics.set("outbox_lag_commits", &labels, lag.commits_behind as f64);
                metrics.set(
                    "outbox_lag_seconds",
                    &labels,
                    lag.seconds_behind(self.env.clock.now_ms()) as f64,
                );
            }
        }
        // A counter that first appears at 1 hides its first increase from a monitor.
        for counter in [
            "cache_hits_total",
            "cache_misses_total",
            "store_read_bytes_total",
            "store_written_bytes_total",
            "drops_refused_total",
            "bad_rows_total",
            "errors_total",
        ] {
            metrics.add(counter, &[], 0);
        }
        metrics.render()
    }
}

fn table_status(open: &OpenTable) -> Value {
    let seen = open.last_seen();
    json!({
        "name": open.name(),
        "format": open.format(),
        "writable": seen.as_ref().map(|seen| seen.is_writable),
        "snapshots": seen.as_ref().map(|seen| seen.snapshots),
        "last_commit": seen.and_then(|seen| Some(seen.last_commit?.history_line())),
        "outboxes": open.outbox_lags().iter().map(|(name, lag)| lag.to_json(name, open.env().clock.now_ms())).collect::<Value>(),
        "maintenance": *open.backlog.lock(),
        "error": open.problem().map(|error| error.to_string()),
    })
}
