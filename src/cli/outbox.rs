//! `tarnfs outbox`: how far behind each outbox is, and starting one again.

use serde_json::json;

use tarnfs_base::error::{Result, bail};

use super::TableArgs;
use super::report::ReportArgs;
use crate::outbox::{Outbox, OutboxLag};

#[derive(clap::Args)]
pub struct OutboxArgs {
    #[command(flatten)]
    target: TableArgs,
    /// One outbox [default: all]
    name: Option<String>,
    /// Withdraw the listed file, and start again from the whole table
    #[arg(long, requires = "name")]
    reset: bool,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: OutboxArgs) -> Result<()> {
    let (env, table) = args.target.open()?;
    let mut lags = Outbox::survey(&table)?;
    if let Some(name) = &args.name {
        if !lags.contains_key(name) {
            bail!(NotFound, "the table has no outbox {name:?}");
        }
        if args.reset {
            args.target.check_writable()?;
            Outbox::new(&table, name).reset()?;
            lags = Outbox::survey(&table)?;
        }
        lags.retain(|other, _| other == name);
    }
    let now_ms = env.clock.now_ms();
    let facts: Vec<_> = lags.iter().map(|(name, lag)| lag.to_json(name, now_ms)).collect();
    let lines: Vec<_> =
        lags.iter().map(|(name, lag)| format!("{name}: {}", describe(lag, now_ms))).collect();
    let text =
        if lines.is_empty() { "the table has no outbox".to_owned() } else { lines.join("\n") };
    args.report.print(&json!({"outboxes": facts}), &text)
}

fn describe(lag: &OutboxLag, now_ms: i64) -> String {
    let mut text = match (lag.commits_behind, &lag.acknowledged) {
        (0, _) => "up to date".to_owned(),
        (_, None) => "its next file is the whole table".to_owned(),
        (commits, _) => {
            let age = std::time::Duration::from_secs(lag.seconds_behind(now_ms).unsigned_abs());
            format!(
                "{} behind, for {}",
                super::report::count(commits, "commit"),
                humantime::format_duration(age)
            )
        }
    };
    text.extend(lag.listed.as_ref().map(|file| format!("; {file} waits to be removed")));
    text.extend(lag.needs_reset.then_some("; its snapshot has been removed, so it needs --reset"));
    text
}
