//! `tarnfs alter`: change a table's columns, partitioning or properties.

use tarnfs_base::error::Result;
use tarnfs_table::Writable;
use tarnfs_write::partitions::{Filter, drop_partitions};

use super::TableArgs;
use super::report::{Planned, ReportArgs, count};
use crate::define::{Alteration, alter, parse_property, retype, split_list};

// Flags such as --catalog may follow the action as well as precede it.
#[derive(clap::Args)]
#[command(mut_args = |arg| if arg.is_positional() { arg } else { arg.global(true) })]
pub struct AlterArgs {
    #[command(flatten)]
    target: TableArgs,
    #[command(subcommand)]
    action: AlterCommand,
    /// Check the change and report it, but do not make it
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
}

#[derive(clap::Subcommand)]
enum AlterCommand {
    /// Add a column, null in stored rows; a.b adds b to the struct a
    AddColumn(NameAndType),
    /// Rename a column; its values follow it
    RenameColumn { name: String, new_name: String },
    /// Drop a column from the table now; earlier snapshots keep it
    DropColumn { name: String },
    /// Widen int to bigint, float to double, or a decimal to more digits
    WidenColumn(NameAndType),
    /// Rewrite a column in another type, in its place, if every value converts exactly
    RetypeColumn(NameAndType),
    /// Partition new files by these fields, or with '' by none
    PartitionBy {
        #[arg(required = true)]
        fields: Vec<String>,
    },
    /// Delete every row of partitions, named as their directories are
    DropPartition {
        #[arg(required = true, value_name = "COLUMN=VALUE")]
        partitions: Vec<Filter>,
    },
    /// Set table properties; format-version=3 upgrades the table
    Set {
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_property)]
        properties: Vec<(String, String)>,
    },
    /// Remove table properties
    Unset {
        #[arg(required = true)]
        keys: Vec<String>,
    },
}

#[derive(clap::Args)]
struct NameAndType {
    name: String,
    #[arg(value_name = "TYPE")]
    of: Vec<String>,
}

impl NameAndType {
    /// `note string` may come as one argument, as it does in `--columns`.
    fn parts(self) -> (String, String) {
        match self.name.trim().split_once(' ') {
            Some((name, of)) if self.of.is_empty() => (name.to_owned(), of.to_owned()),
            _ => (self.name, self.of.join(" ")),
        }
    }
}

pub fn run(args: AlterArgs) -> Result<()> {
    let AlterArgs { target, action, dry_run, report } = args;
    let table = target.open()?.1;
    let head = table.head_for_maintenance()?;
    let apply = |alteration| alter(&*head, &alteration, dry_run);
    match action {
        AlterCommand::AddColumn(typed) => {
            let (name, of) = typed.parts();
            apply(Alteration::AddColumn { name, of })
        }
        AlterCommand::WidenColumn(typed) => {
            let (name, to) = typed.parts();
            apply(Alteration::WidenColumn { name, to })
        }
        AlterCommand::RetypeColumn(typed) => {
            let (name, to) = typed.parts();
            retype(&*head, &name, &to, dry_run)
        }
        AlterCommand::RenameColumn { name, new_name } => {
            apply(Alteration::RenameColumn { name, to: new_name })
        }
        AlterCommand::DropColumn { name } => apply(Alteration::DropColumn { name }),
        AlterCommand::PartitionBy { fields } => {
            apply(Alteration::PartitionBy(split_list(&fields.join(","))))
        }
        AlterCommand::Set { properties } => {
            apply(Alteration::Set(properties.into_iter().collect()))
        }
        AlterCommand::Unset { keys } => apply(Alteration::Unset(keys)),
        AlterCommand::DropPartition { partitions } => {
            return drop_rows(&*head, &partitions, dry_run, &report);
        }
    }?;
    table.update_catalog()?;
    let location = head.last_seen().description().location.clone();
    let text = format!("{} {location}", if dry_run { "would alter" } else { "altered" });
    report.print(&Planned { dry_run, facts: serde_json::json!({ "location": location }) }, &text)
}

fn drop_rows(
    head: &dyn Writable,
    partitions: &[Filter],
    dry_run: bool,
    report: &ReportArgs,
) -> Result<()> {
    let facts = drop_partitions(head, partitions, dry_run)?;
    let text = format!(
        "{} {} in {}: {}",
        if dry_run { "would drop" } else { "dropped" },
        count(facts.rows, "row"),
        count(facts.partitions.len(), "partition"),
        facts.partitions.join(" ")
    );
    report.print(&Planned { dry_run, facts }, &text)
}
