//! `tarnfs expire`: remove old snapshots and the files that only they need, now.

use std::num::NonZeroUsize;
use std::time::Duration;

use serde::Serialize;

use tarnfs_base::error::Result;
use tarnfs_base::store::Location;
use tarnfs_table::{Expired, RetentionOverrides};

use super::report::{Planned, ReportArgs, count};
use super::{TableArgs, spinner};

#[derive(clap::Args)]
pub struct ExpireArgs {
    /// Expire snapshots older than this, such as 7d [default: the table's retention]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
    /// Keep this many of the latest, however old [default: the table's minimum]
    #[arg(long, value_name = "N")]
    retain_last: Option<NonZeroUsize>,
    /// Also delete files that no snapshot names, once as old as tarnfs.orphan-age (3d), or as
    /// --older-than says if that is at least a day
    #[arg(long)]
    orphans: bool,
    /// List what would go, but delete nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    target: TableArgs,
}

#[derive(Serialize)]
struct ExpireReport {
    #[serde(flatten)]
    expired: Expired,
    orphans: Vec<Location>,
}

pub fn run(args: ExpireArgs) -> Result<()> {
    let ExpireArgs { older_than, dry_run, .. } = args;
    let head = args.target.open()?.1.head_for_maintenance()?;
    let bar = spinner("expiring");
    let proceed = |left: usize| {
        bar.set_message(format!("deleting {}", count(left, "file")));
        Ok(())
    };
    let overrides =
        RetentionOverrides { older_than, retain_last: args.retain_last.map(NonZeroUsize::get) };
    let expired = head.expire(overrides, dry_run, &proceed)?;
    tracing::info!(
        dry_run,
        snapshots = expired.snapshots.len(),
        files = expired.files.len(),
        "expired"
    );
    let orphans = args.orphans.then(|| head.remove_orphans(older_than, dry_run, &proceed));
    let facts = ExpireReport { expired, orphans: orphans.transpose()?.unwrap_or_default() };
    drop(bar);
    let text = describe(&facts, &args).join("\n");
    args.report.print(&Planned { dry_run, facts }, &text)
}

fn describe(ExpireReport { expired, orphans }: &ExpireReport, args: &ExpireArgs) -> Vec<String> {
    let (expire, delete) =
        if args.dry_run { ("would expire", "delete") } else { ("expired", "deleted") };
    let mut lines =
        Vec::from_iter(expired.refs.iter().map(|name| format!("{expire} the ref {name}")));
    if args.dry_run {
        lines.extend(expired.snapshots.iter().map(|id| format!("would expire snapshot {id}")));
        lines
            .extend(expired.files.iter().chain(orphans).map(|file| format!("would delete {file}")));
    }
    let (snapshots, files) =
        (count(expired.snapshots.len(), "snapshot"), count(expired.files.len(), "file"));
    let orphans = if args.orphans {
        format!(" and {}", count(orphans.len(), "orphan"))
    } else {
        String::new()
    };
    lines.push(format!("{expire} {snapshots}, and {delete} {files}{orphans}"));
    if expired.kept_for_grace > 0 {
        lines.push(format!(
            "kept {} that readers may still be using (tarnfs.grace)",
            count(expired.kept_for_grace, "snapshot")
        ));
    }
    lines
}
