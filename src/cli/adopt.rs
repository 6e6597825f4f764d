//! `tarnfs adopt`: let tarnfs write a Hudi or Delta table that another engine made.

use tarnfs_base::error::Result;
use tarnfs_table::{Adoption, LockKind};

use super::TableArgs;
use super::report::{Planned, ReportArgs};
use crate::define::{checked_adoption, parse_property, split_list};

#[derive(clap::Args)]
pub struct AdoptArgs {
    /// How tarnfs keeps out of other writers' way; Hudi always needs it, and Delta on S3
    #[arg(long, value_name = "KIND")]
    lock: Option<LockKind>,
    /// Hudi only: remove the indexes that tarnfs does not keep up to date
    #[arg(long)]
    drop_indexes: bool,
    /// Delta only: the columns that identify a row; without a key, drops append
    #[arg(long, value_name = "A,B")]
    key: Option<String>,
    /// Delta only: the column whose larger value wins between rows of one key
    #[arg(long, value_name = "COLUMN")]
    ordering: Option<String>,
    /// A table property, or a lock or index setting of Hudi's other writers; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_property)]
    set: Vec<(String, String)>,
    /// Check the table and report, but change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    target: TableArgs,
}

pub fn run(args: AdoptArgs) -> Result<()> {
    let AdoptArgs { lock, drop_indexes, key, ordering, set, dry_run, report, target } = args;
    target.check_writable()?;
    let head = target.open()?.1.any_head()?;
    let (table, key) = (head.last_seen(), key.as_deref().map(split_list));
    let request =
        Adoption { lock, drop_indexes, key, ordering, properties: set.into_iter().collect() };
    let facts = head.adopt(&checked_adoption(table.description(), request)?, dry_run)?;

    let (adopted, sets) = if dry_run { ("would adopt", "would set") } else { ("adopted", "set") };
    let mut lines = vec![format!("{adopted} {}", table.description().location)];
    lines.extend(facts.properties.iter().map(|(key, value)| format!("{sets} {key}={value}")));
    lines.extend(facts.notes.iter().map(|note| format!("note: {note}")));
    lines.extend((!facts.other_writers.is_empty()).then(|| "other writers need:".to_owned()));
    lines.extend(facts.other_writers.iter().map(|(key, value)| format!("  {key}={value}")));
    report.print(&Planned { dry_run, facts }, &lines.join("\n"))
}
