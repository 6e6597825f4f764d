//! `.tarnfs/status.json` and `.tarnfs/metrics`. Neither asks the store anything, so both answer
//! while it is away.

use serde_json::{Value, json};

use super::{OpenTable, Warehouse};
use crate::store::redact;
use crate::table::Snapshot;

const RECENT_ERRORS: usize = 10;

impl Warehouse {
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
            "tables": self.tables().iter().map(|table| table_status(self, table)).collect::<Vec<_>>(),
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
            "errors": self.errors.recent(RECENT_ERRORS),
        })
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        let (cache, metrics) = (&self.env.cache, &self.env.metrics);
        metrics.set("cache_used_bytes", &[], cache.used() as f64);
        metrics.set("cache_capacity_bytes", &[], cache.capacity() as f64);
        metrics.set("tables", &[], self.tables().len() as f64);
        // A counter that first appears at 1 hides its first increase from a monitor.
        for counter in [
            "cache_hits_total",
            "cache_misses_total",
            "store_read_bytes_total",
            "store_written_bytes_total",
            "drops_refused_total",
            "errors_total",
        ] {
            metrics.add(counter, &[], 0);
        }
        metrics.render()
    }
}

fn table_status(warehouse: &Warehouse, open: &OpenTable) -> Value {
    let table = open.last_seen();
    json!({
        "name": open.name(),
        "format": open.format(),
        "writable": table.as_ref().map(|table| open.read_only(&**table).is_none()),
        "snapshots": table.as_ref().map(|table| table.snapshots().len()),
        "last_commit": table.as_ref().and_then(|table| table.current().map(Snapshot::history_line)),
        "maintenance": warehouse.schedule.backlog(open),
        "error": open.problem().map(|error| error.to_string()),
    })
}
