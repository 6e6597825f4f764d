//! `tarnfs tag`: name a snapshot, and keep it from expiry.

use serde_json::json;

use tarnfs_base::error::Result;
use tarnfs_table::{TableFormat, named_snapshot};

use super::TableArgs;
use super::report::{Planned, ReportArgs};

#[derive(clap::Args)]
pub struct TagArgs {
    #[command(flatten)]
    target: TableArgs,
    /// The tag, which appears under refs/
    name: String,
    /// Its directory's name, its id, a ref or a time [default: the current snapshot]
    snapshot: Option<String>,
    /// Move a tag that exists
    #[arg(long)]
    force: bool,
    /// Remove the tag, so that its snapshot can expire
    #[arg(long, conflicts_with_all = ["snapshot", "force"])]
    delete: bool,
    /// With --delete, report the tag but leave it
    #[arg(long, requires = "delete")]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: TagArgs) -> Result<()> {
    let TagArgs { name, dry_run, .. } = &args;
    let head = args.target.open()?.1.head_for_maintenance()?;
    let (id, text) = if args.delete {
        let id = head.untag(name, *dry_run)?;
        let verb = if *dry_run { "would delete" } else { "deleted" };
        (id.clone(), format!("{verb} the tag {name} of snapshot {id}"))
    } else {
        let (table, named) = (head.last_seen(), args.snapshot.as_deref().unwrap_or("main"));
        let id = &named_snapshot(&*table, named, table.env().clock.now_ms())?.id;
        let snapshot = head.tag(name, id, args.force)?;
        let mut text = format!("tagged {} as {name}", snapshot.name());
        if head.last_seen().description().format == TableFormat::Delta {
            text += "\nwarning: Delta has no tags, so another engine's VACUUM will not know of this one";
        }
        (snapshot.id, text)
    };
    let facts = json!({ "tag": name, "id": id, "deleted": args.delete });
    args.report.print(&Planned { dry_run: *dry_run, facts }, &text)
}
