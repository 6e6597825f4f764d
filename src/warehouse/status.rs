//! `.tarnfs/status.json` and `.tarnfs/metrics`. Neither asks the store anything, so both answer
//! while it is away. Each tells a user only of the tables that the user may read or drop files in.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

use tarnfs_base::memory;
use tarnfs_base::metrics::Metrics;
use tarnfs_base::store::redact;

use super::hidden::{HiddenColumns, WITHHELD};
use super::{Audience, OpenTable, TableOverrides, User, Warehouse};

const RECENT_ERRORS: usize = 10;

/// What the state directory holds.
#[derive(Default)]
pub struct KeptDrops {
    pub inboxes: Vec<InboxSummary>,
    pub used_bytes: u64,
    /// What the quota and the disk both leave.
    pub free_bytes: u64,
}

/// How many drops the state directory holds for one table.
#[derive(Default, Serialize)]
pub struct InboxSummary {
    pub table: String,
    /// Unknown for a directory from version 0.1.0, until its table's inbox is first used.
    #[serde(skip)]
    pub path: Option<Vec<String>>,
    /// Files that are being written, or wait for a rename or a `_SUCCESS`.
    pub staged: usize,
    /// Acknowledged drops that have yet to commit.
    pub waiting: usize,
    pub rejected: usize,
    /// The oldest of the files that wait for a rename or a marker under `commit-on`.
    pub held: Vec<HeldFile>,
    #[serde(skip)]
    pub held_count: usize,
    /// The age of the oldest file that is waiting or held.
    pub longest_wait_seconds: u64,
    #[serde(skip)]
    pub has_markers: bool,
}

#[derive(Serialize)]
pub struct HeldFile {
    /// Its path beneath `inbox/`.
    pub file: String,
    pub age_seconds: u64,
}

impl Warehouse {
    pub fn show_inboxes_in_status(&self, describe: impl Fn() -> KeptDrops + Send + Sync + 'static) {
        self.inbox_status.get_or_init(|| Box::new(describe));
    }

    pub fn status(&self, user: &User) -> Value {
        let (cache, metrics, kept) = (&self.env.cache, &self.env.metrics, self.kept_drops(user));
        let count = |name| metrics.get(name) as u64;
        let commits = metrics.observations("commit_seconds");
        let (mut tables, mut present) = (self.tables(), self.present_tables());
        // A last commit names its drops, as `history.jsonl` does, so it is for readers.
        tables.retain(|it| {
            !self.access().has_groups() || it.access().admits(user, Audience::Readers)
        });
        present.retain(|table| self.access().informs(user, &table.name()));
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "pid": std::process::id(),
            "warehouse": self.settings.warehouse,
            "catalog": self.settings.catalog.as_deref().map(redact),
            "read_only": self.settings.read_only,
            "table_settings": self.table_settings(user),
            "table_access": self.access().digests(user),
            "outbox_directory": self.settings.outbox_directory,
            "tables": tables.iter().map(|table| table_status(table)).collect::<Value>(),
            "health": present.iter().map(|table| table_health(table)).collect::<Value>(),
            "survey_error": self.survey_problem(),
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
            "state": {"used_bytes": kept.used_bytes, "free_bytes": kept.free_bytes},
            "inboxes": kept.inboxes,
            "errors": self.errors.recent(RECENT_ERRORS, self.access(), user),
        })
    }

    /// In Prometheus's text format.
    pub fn metrics(&self, user: &User) -> String {
        let (cache, metrics, kept) = (&self.env.cache, &self.env.metrics, self.kept_drops(user));
        metrics.set("cache_used_bytes", &[], cache.used() as f64);
        metrics.set("cache_capacity_bytes", &[], cache.capacity() as f64);
        metrics.set("memory_resident_bytes", &[], memory::resident() as f64);
        metrics.set("state_bytes", &[], kept.used_bytes as f64);
        metrics.set("state_free_bytes", &[], kept.free_bytes as f64);
        metrics.set("survey_failing", &[], self.survey_problem().is_some().into());
        let open = self.all_tables().iter().filter(|table| table.is_open()).count();
        metrics.set("tables_open", &[], open as f64);
        metrics.set("tables", &[], self.tables().len() as f64);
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
        // These are made afresh each time, so that a table's series end when it goes.
        let of_tables = Metrics::default();
        for table in self.present_tables() {
            measure_inbox(&of_tables, &InboxSummary { table: table.name(), ..Default::default() });
            measure_table(&of_tables, &table);
        }
        kept.inboxes.iter().for_each(|inbox| measure_inbox(&of_tables, inbox));
        let shows = |table: &str| self.access().informs(user, table);
        metrics.render_tables(&shows) + &of_tables.render_tables(&shows)
    }

    fn present_tables(&self) -> Vec<Arc<OpenTable>> {
        self.all_tables().into_iter().filter(|table| !table.is_gone()).collect()
    }

    fn kept_drops(&self, user: &User) -> KeptDrops {
        let mut kept = self.inbox_status.get().map(|describe| describe()).unwrap_or_default();
        if self.access().has_groups() {
            kept.inboxes.retain_mut(|inbox| {
                let access = self.access().of(&inbox.table);
                let entrance = |held: &HeldFile| {
                    access.of_inbox(held.file.split('/').next().unwrap_or_default())
                };
                inbox.held.retain(|held| access.admits(user, entrance(held)));
                // A directory that does not say whose it is could be any table's.
                access.informs(user) && (inbox.path.is_some() || user.uid == access.owner)
            });
        }
        kept
    }

    /// What commands read to give a table the settings that it has in this mount.
    fn table_settings(&self, user: &User) -> TableOverrides {
        let sections = self.access().sections.values();
        let hidden = HiddenColumns::named(sections.flat_map(|it| &it.hidden_columns));
        // Only a dialect or a condition can name a column.
        let shown = |(key, value): (&String, &String)| {
            let may_name = [".columns", ".rename", ".where"].iter().any(|end| key.ends_with(end));
            (
                key.clone(),
                if may_name && hidden.are_named_in(value) { WITHHELD } else { value }.to_owned(),
            )
        };
        let overrides = self.settings.overrides.0.iter();
        let overrides = overrides.filter(|(it, _)| self.access().informs_of_some(user, it));
        let section = |settings: &BTreeMap<_, _>| settings.iter().map(shown).collect();
        TableOverrides(overrides.map(|(pattern, it)| (pattern.clone(), section(it))).collect())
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
        "outboxes": outbox_status(open),
        "maintenance": *open.backlog.lock(),
        "error": open.problem().map(|error| error.to_string()),
    })
}

fn table_health(open: &OpenTable) -> Value {
    let mut health = json!(open.health());
    health["name"] = open.name().into();
    health["outboxes"] = outbox_status(open);
    health
}

fn outbox_status(open: &OpenTable) -> Value {
    let now_ms = open.env().clock.now_ms();
    open.outbox_lags().iter().map(|(name, lag)| lag.to_json(name, now_ms)).collect()
}

fn measure_inbox(metrics: &Metrics, inbox: &InboxSummary) {
    let labels = [("table", &*inbox.table)];
    metrics.set("table_rejected_drops", &labels, inbox.rejected as f64);
    metrics.set("table_waiting_drops", &labels, (inbox.waiting + inbox.held_count) as f64);
    metrics.set("table_longest_wait_seconds", &labels, inbox.longest_wait_seconds as f64);
}

fn measure_table(metrics: &Metrics, table: &OpenTable) {
    let (name, health) = (table.name(), table.health());
    for (metric, value) in [
        ("table_last_commit_timestamp_seconds", health.last_change_ms.map(|it| it as f64 / 1000.0)),
        ("table_max_idle_seconds", health.max_idle_seconds),
        ("table_dead_row_share", health.dead_row_share),
        ("table_maintenance_failing", Some(health.maintenance_error.is_some().into())),
        ("table_unreadable", Some(health.error.is_some().into())),
    ] {
        value.into_iter().for_each(|value| metrics.set(metric, &[("table", &name)], value));
    }
    for (outbox, lag) in table.outbox_lags() {
        let labels = [("table", &*name), ("outbox", &outbox)];
        let seconds = lag.seconds_behind(table.env().clock.now_ms());
        metrics.set("outbox_lag_commits", &labels, lag.commits_behind as f64);
        metrics.set("outbox_lag_seconds", &labels, seconds as f64);
    }
}
