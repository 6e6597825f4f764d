//! `tarnfs status --check`: what in a mount's status needs a person.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::Value;

use super::report::count;
use super::status::{items, text};

/// The share of the room for drops at which it counts as nearly full.
const NEARLY_FULL: f64 = 0.9;

#[derive(clap::Args)]
pub struct CheckArgs {
    /// Print a line for each thing that needs attention, and exit with 1 if there is any
    #[arg(long)]
    pub check: bool,
    /// How long a drop may wait, or an outbox lag
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = super::interval, requires = "check")]
    max_wait: Duration,
    /// How long a table with no tarnfs.max-idle may go without a change to its rows [default: for ever]
    #[arg(long, value_name = "TIME", value_parser = super::interval, requires = "check")]
    max_idle: Option<Duration>,
}

impl CheckArgs {
    pub fn problems(&self, status: &Value) -> Vec<String> {
        let now_ms = chrono::Utc::now().timestamp_millis();
        let named = |name: &Value, problems: Vec<String>| {
            problems.into_iter().map(|it| format!("{}: {it}", text(name))).collect::<Vec<_>>()
        };
        let inboxes =
            items(&status["inboxes"]).flat_map(|it| named(&it["table"], self.of_inbox(it)));
        let tables = items(&status["health"]);
        let tables = tables.flat_map(|it| named(&it["name"], self.of_table(it, now_ms)));
        let survey = status["survey_error"].as_str().map(str::to_owned);
        inboxes.chain(tables).chain(quota(&status["state"])).chain(survey).collect()
    }

    fn of_inbox(&self, inbox: &Value) -> Vec<String> {
        let rejected = inbox["rejected"].as_u64().filter(|count| *count > 0);
        let rejected = rejected.map(|it| format!("{} in rejected/", count(it, "drop")));
        let waited = self.overdue(&inbox["longest_wait_seconds"]);
        rejected.into_iter().chain(waited.map(|it| format!("a drop has waited {it}"))).collect()
    }

    fn of_table(&self, table: &Value, now_ms: i64) -> Vec<String> {
        let mut problems = Vec::new();
        let limit = table["max_idle_seconds"].as_f64().or(self.max_idle.map(|it| it.as_secs_f64()));
        match (table["last_change_ms"].as_i64(), limit) {
            (Some(0), Some(_)) => problems.push("no retained commit has changed a row".to_owned()),
            (Some(at_ms), Some(limit)) => {
                let idle = now_ms.saturating_sub(at_ms) as f64 / 1000.0;
                let line = || format!("no commit has changed a row for {}", spelled(idle as u64));
                problems.extend((idle > limit).then(line));
            }
            _ => {}
        }
        for outbox in items(&table["outboxes"]) {
            let name = text(&outbox["name"]);
            if outbox["needs_reset"] == true {
                problems.push(format!("the outbox {name} needs `tarnfs outbox --reset`"));
            } else if let Some(lag) = self.overdue(&outbox["seconds_behind"]) {
                problems.push(format!("the outbox {name} is {lag} behind"));
            }
        }
        for (field, what) in [("maintenance_error", "maintenance failed"), ("error", "unreadable")]
        {
            let cause = &table[field];
            problems.extend(cause.is_string().then(|| format!("{what}: {}", text(cause))));
        }
        problems
    }

    /// A number of seconds in words, if it is past `--max-wait`.
    fn overdue(&self, seconds: &Value) -> Option<String> {
        seconds.as_u64().filter(|it| Duration::from_secs(*it) > self.max_wait).map(spelled)
    }
}

fn quota(state: &Value) -> Option<String> {
    let (used, free) = (state["used_bytes"].as_u64()?, state["free_bytes"].as_u64()?);
    (used as f64 >= NEARLY_FULL * (used as f64 + free as f64)).then(|| {
        let (used, free) = (ByteSize(used), ByteSize(free));
        format!("the quota for kept drops, or its disk, is nearly full: {used} used, {free} left")
    })
}

fn spelled(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
