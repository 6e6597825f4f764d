//! `tarnfs retry`: moves a mounted table's rejected drops back to its inbox, oldest first.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use serde_json::json;

use tarnfs_base::error::{Context, Error, Result, bail, err};
use tarnfs_input::BAD_ROWS_SUFFIX;

use super::report::{ReportArgs, count};
use crate::vfs::inbox::{REASON_SUFFIX, Reason};

#[derive(clap::Args)]
pub struct RetryArgs {
    /// A table's directory in a mount, the root of a mount with routes, or the rejected/ of either
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    #[command(flatten)]
    report: ReportArgs,
}

/// A table's two directories for drops, or the mirror's.
struct DropAreas {
    inbox: PathBuf,
    rejected: PathBuf,
}

struct RejectedDrop {
    name: String,
    arrived: DateTime<Utc>,
    may_be_incomplete: bool,
}

pub fn run(args: RetryArgs) -> Result<()> {
    let given = args.directory.canonicalize().context(args.directory.display())?;
    let is_mounted = given.ancestors().any(|level| level.join(".tarnfs").is_dir());
    let Some(areas) = DropAreas::at(&given).filter(|_| is_mounted) else {
        bail!(Invalid, "{} is not a table's directory in a tarnfs mount", given.display());
    };
    let drops = rejected_drops(&areas.rejected)?;
    let earlier_bad_rows = files_of_bad_rows(&areas.rejected)?;
    let (mut committed, mut failure) = (Vec::new(), None);
    for drop in &drops {
        if let Err(error) = retry(&areas, drop) {
            failure = Some(error.context(format_args!("stopped at rejected/{}", drop.name)));
            break;
        }
        committed.push(drop.name.as_str());
    }
    let mut left: Vec<_> = drops.iter().skip(committed.len()).map(|drop| &drop.name).collect();
    // A drop within `max-bad-rows` is taken even if no row of it is good, as an unmended `.bad` is.
    let bad_rows = files_of_bad_rows(&areas.rejected)?;
    let is_new =
        |name: &&String| !earlier_bad_rows.contains(*name) || committed.contains(&name.as_str());
    let kept_back: Vec<_> = bad_rows.iter().filter(is_new).collect();
    let failure = failure.or(kept_back.first().map(|name| {
        err!(
            Invalid,
            "bad rows were kept back as rejected/{}; mend them, and retry",
            printable(name)
        )
    }));
    left.extend(kept_back);
    let lines = committed.iter().map(|name| format!("{}: committed\n", printable(name)));
    let totals = format!("{} committed, {} left", count(committed.len(), "drop"), left.len());
    let text = lines.chain([totals]).collect::<String>();
    args.report.print(&json!({"committed": committed, "left": left}), &text)?;
    failure.map_or(Ok(()), Err)
}

impl DropAreas {
    fn at(given: &Path) -> Option<Self> {
        [("inbox", "rejected"), ("_inbox", "_rejected")].into_iter().find_map(
            |(inbox, rejected)| {
                let above = given.parent().filter(|_| given.ends_with(rejected));
                let within =
                    |it: &Path| Self { inbox: it.join(inbox), rejected: it.join(rejected) };
                let mut candidates = above.into_iter().chain([given]).map(within);
                candidates.find(|areas| areas.inbox.is_dir() && areas.rejected.is_dir())
            },
        )
    }
}

/// Those that the caller may see, in their order of arrival.
fn rejected_drops(directory: &Path) -> Result<Vec<RejectedDrop>> {
    let mut drops = Vec::new();
    for entry in fs::read_dir(directory).context(directory.display())? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(REASON_SUFFIX) {
            continue;
        }
        // An editor's backup is no drop, and nothing says where one without its reason belongs.
        let explanation = directory.join(format!("{name}{REASON_SUFFIX}"));
        if !explanation.try_exists()? {
            eprintln!("tarnfs: {} has no {REASON_SUFFIX}, so it is left alone", printable(&name));
            continue;
        }
        let text = fs::read_to_string(&explanation).context(explanation.display())?;
        let Reason { arrived, may_be_incomplete } = Reason::parse(&text);
        let arrived = arrived.unwrap_or(explanation.metadata()?.modified()?.into());
        drops.push(RejectedDrop { name, arrived, may_be_incomplete });
    }
    drops.sort_by_key(|drop| drop.arrived);
    Ok(drops)
}

fn files_of_bad_rows(directory: &Path) -> Result<BTreeSet<String>> {
    let entries = fs::read_dir(directory).context(directory.display())?.flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    Ok(names.filter(|name| name.ends_with(BAD_ROWS_SUFFIX)).collect())
}

fn retry(DropAreas { inbox, rejected }: &DropAreas, drop: &RejectedDrop) -> Result<()> {
    let RejectedDrop { name, may_be_incomplete, .. } = drop;
    if *may_be_incomplete {
        bail!(Invalid, "it may be incomplete; move it to inbox/ if it is whole, or else remove it");
    }
    // The move would take the place of a file that waits there.
    if holds(inbox, name) {
        bail!(AlreadyExists, "the inbox already has a file of that name");
    }
    if let Err(error) = fs::rename(rejected.join(name), inbox.join(name)) {
        let error = Error::from(error);
        let reason = fs::read_to_string(rejected.join(format!("{name}{REASON_SUFFIX}")));
        let first = reason.ok().and_then(|text| text.lines().next().map(printable));
        return Err(first.map_or(error.clone(), |first| err!(Invalid, "{first}").caused_by(error)));
    }
    if holds(inbox, name) {
        bail!(Invalid, "it is back in the inbox, and waits for its marker; send that, and retry");
    }
    Ok(())
}

/// Whether a name is listed in a directory or beneath it. A name that has committed is not.
fn holds(directory: &Path, name: &str) -> bool {
    fs::read_dir(directory).into_iter().flatten().flatten().any(|entry| {
        let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
        entry.file_name() == name || is_directory && holds(&entry.path(), name)
    })
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
