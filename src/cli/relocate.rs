//! `tarnfs relocate`: make a moved or restored copy of a table writable where it now is.

use std::path::Path;

use tarnfs_base::error::{Context, Result, bail};

use super::report::{Planned, ReportArgs};
use super::{TableArgs, spinner};

#[derive(clap::Args)]
pub struct RelocateArgs {
    /// Check the copy and report, but change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    target: TableArgs,
}

pub fn run(args: RelocateArgs) -> Result<()> {
    let RelocateArgs { dry_run, report, target } = args;
    target.check_writable()?;
    let head = target.open()?.1.any_head()?;
    let location = head.last_seen().description().location.clone();
    if let Some(root) = location.local() {
        check_no_links(root, &root.canonicalize()?)?;
    }
    let bar = spinner("relocating");
    let mut facts = head.claim_copy(dry_run)?;
    drop(bar);
    let first = match (facts.changed, dry_run) {
        (false, _) => format!("{location} needs no relocating"),
        (true, true) => format!("would relocate the table to {location}"),
        (true, false) => format!("relocated the table to {location}"),
    };
    if let Some(reason) =
        head.latest()?.description().read_only.as_ref().filter(|_| !(dry_run && facts.changed))
    {
        facts.notes.push(format!("it is read-only: {reason}"));
    }
    let lines =
        std::iter::once(first).chain(facts.notes.iter().map(|note| format!("note: {note}")));
    let text = lines.collect::<Vec<_>>().join("\n");
    report.print(&Planned { dry_run, facts }, &text)
}

/// Through a link to a directory of the original, the copy's commits and expiry would change that.
fn check_no_links(directory: &Path, root: &Path) -> Result<()> {
    for entry in directory.read_dir().context(directory.display())? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        if kind.is_dir() {
            check_no_links(&path, root)?;
        } else if kind.is_symlink() && path.is_dir() && !path.canonicalize()?.starts_with(root) {
            bail!(
                Invalid,
                "{} is a link out of the table, so this is not a copy of its own; copy it with `cp -rL`",
                path.display()
            );
        }
    }
    Ok(())
}
