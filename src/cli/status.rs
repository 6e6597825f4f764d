//! `tarnfs status`: a mount's `.tarnfs/status.json`, for people.

use std::path::PathBuf;

use bytesize::ByteSize;
use serde_json::Value;

use tarnfs_base::error::{Context, Result, bail};

use super::check::CheckArgs;
use super::report::count;
use super::{print, print_json};
use crate::fuse::mountpoint::{self, ExistingMount};
use crate::vfs::tree::{CONTROL, SURVEY};

#[derive(clap::Args)]
pub struct StatusArgs {
    mountpoint: PathBuf,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    check: CheckArgs,
}

pub fn run(args: StatusArgs) -> Result<()> {
    let path = mountpoint::resolve(&args.mountpoint)?;
    match mountpoint::occupant(&path)? {
        ExistingMount::None => bail!(NotFound, "{} is not a tarnfs mount point", path.display()),
        ExistingMount::Dead => bail!(
            Io,
            "the daemon of {} has died; mount it again, or run `tarnfs unmount` on it",
            path.display()
        ),
        ExistingMount::Live => {}
    }
    if args.check.check {
        path.join(CONTROL).join(SURVEY).try_exists()?;
    }
    let file = path.join(CONTROL).join("status.json");
    let status: Value = serde_json::from_slice(&std::fs::read(&file).context(file.display())?)?;
    if args.check.check {
        return report_problems(&args.check.problems(&status), args.json);
    }
    if args.json {
        return print_json(&status);
    }
    let tables = items(&status["tables"]).flat_map(table);
    let errors = items(&status["errors"]).map(|error| {
        format!(
            "  {} {}: {}",
            text(&error["time"]),
            text(&error["subject"]),
            text(&error["message"])
        )
    });
    let inboxes = items(&status["inboxes"]).flat_map(|inbox| {
        let held = items(&inbox["held"]).map(|held| {
            let age =
                std::time::Duration::from_secs(held["age_seconds"].as_u64().unwrap_or_default());
            format!("    {} has waited {}", text(&held["file"]), humantime::format_duration(age))
        });
        let counts = format!(
            "  {}: {} rejected, {} waiting to commit, {} staged or being written",
            text(&inbox["table"]),
            inbox["rejected"],
            inbox["waiting"],
            inbox["staged"]
        );
        std::iter::once(counts).chain(held)
    });
    let sections = [
        section("Tables in use", tables),
        section("Drops kept", inboxes),
        section("Recent errors", errors),
    ];
    summary(&status).into_iter().chain(sections.into_iter().flatten()).try_for_each(print)
}

fn report_problems(problems: &[String], as_json: bool) -> Result<()> {
    match as_json {
        true => print_json(&serde_json::json!({"problems": problems}))?,
        false => problems.iter().try_for_each(print)?,
    }
    if !problems.is_empty() {
        bail!(Invalid, "the check found {}", count(problems.len(), "problem"));
    }
    Ok(())
}

fn summary(status: &Value) -> Vec<String> {
    let (cache, store, drops) = (&status["cache"], &status["store"], &status["drops"]);
    let catalog =
        status["catalog"].as_str().map(|uri| format!(", through {uri}")).unwrap_or_default();
    let read_only = if status["read_only"] == true { ", read-only" } else { "" };
    let commit_ms = drops["mean_commit_seconds"].as_f64().unwrap_or_default() * 1000.0;
    vec![
        format!("Warehouse  {}{catalog}{read_only}", text(&status["warehouse"])),
        format!("Daemon     tarnfs {}, process {}", text(&status["version"]), status["pid"]),
        format!(
            "Cache      {} of {}, {} hits, {} misses",
            bytes(&cache["used_bytes"]),
            bytes(&cache["capacity_bytes"]),
            cache["hits"],
            cache["misses"]
        ),
        format!(
            "Store      {} requests, {} read, {} written",
            store["requests"],
            bytes(&store["read_bytes"]),
            bytes(&store["written_bytes"])
        ),
        format!(
            "Drops      {} committed, in {commit_ms:.0} ms on average; {} refused",
            drops["committed"], drops["refused"]
        ),
    ]
}

fn table(table: &Value) -> Vec<String> {
    let name = table["name"].as_str().filter(|name| !name.is_empty()).unwrap_or(".");
    let read_only = if table["writable"] == false { ", read-only" } else { "" };
    let snapshots =
        table["snapshots"].as_u64().map(|count| format!(", {count} snapshots")).unwrap_or_default();
    let mut lines = vec![format!(
        "  {} ({}{read_only}{snapshots})",
        text(&name.into()),
        text(&table["format"])
    )];
    let last = &table["last_commit"];
    if last.is_object() {
        lines.push(format!(
            "    last commit: {} {}",
            text(&last["time"]),
            text(&last["operation"])
        ));
    }
    let backlog = &table["maintenance"];
    if backlog.is_object() {
        let (files, size) = (&backlog["files_to_compact"], bytes(&backlog["bytes_to_compact"]));
        let snapshots = &backlog["snapshots_to_expire"];
        lines.push(format!(
            "    backlog: {files} files ({size}) to compact, {snapshots} snapshots to expire"
        ));
    }
    lines.extend(
        items(&backlog["warnings"]).map(|warning| format!("    warning: {}", text(warning))),
    );
    lines.extend(items(&table["outboxes"]).map(|outbox| {
        let (commits, seconds) = (&outbox["commits_behind"], &outbox["seconds_behind"]);
        format!("    outbox {}: behind by {commits} commits and {seconds} s", text(&outbox["name"]))
    }));
    lines.extend(
        table["error"].is_string().then(|| format!("    error: {}", text(&table["error"]))),
    );
    lines
}

fn section(title: &str, lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines = lines.peekable();
    let heading =
        if lines.peek().is_some() { format!("\n{title}:") } else { format!("\n{title}: none") };
    std::iter::once(heading).chain(lines).collect()
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn bytes(count: &Value) -> ByteSize {
    ByteSize(count.as_u64().unwrap_or_default())
}

/// Text with nothing in it that a terminal would act on.
pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace(char::is_control, " ")
}
