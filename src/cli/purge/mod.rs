//! `tarnfs purge`: delete keys, and remove their values from every stored file, snapshot and cache.

mod local;

use std::path::PathBuf;

use serde::Serialize;
use tempfile::NamedTempFile;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_input::Input;
use tarnfs_table::WriteBase;
use tarnfs_write::repair::{self, KeySearch, PurgePlan};

use self::local::KeptDrop;
use super::put::{MAX_UNPACKED_BYTES, source_of_command, spool};
use super::report::{Planned, ReportArgs, count};
use super::{TableArgs, print, spinner};

#[derive(clap::Args)]
pub struct PurgeArgs {
    #[command(flatten)]
    target: TableArgs,
    /// The keys, in any file that inbox/delete/ takes; - is standard input
    file: PathBuf,
    /// A mirror's journal to search for kept drops, if it is not in the warehouse
    #[arg(long, value_name = "LOCATION")]
    mirror_dir: Option<String>,
    /// Do it. Without this, it only says what it would cost
    #[arg(long)]
    yes: bool,
    /// Say what it would cost, and succeed
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
}

#[derive(Serialize)]
struct PurgeReport {
    keys: usize,
    #[serde(flatten)]
    plan: PurgePlan,
    deleted_files: usize,
    /// The table's directories in this machine's mounts, whose kept drops were searched.
    mounts: Vec<PathBuf>,
    kept_drops: Vec<KeptDrop>,
}

impl PurgeReport {
    /// That is right for rows that went long ago, and is otherwise a sign of a wrong file of keys.
    fn absence(&self) -> Option<String> {
        let is_absent = self.plan.rows == 0 && self.plan.rewritten_files == 0;
        is_absent.then(|| {
            "warning: no current file has any of the keys; check that they are the right ones"
                .to_owned()
        })
    }
}

pub fn run(args: PurgeArgs) -> Result<()> {
    let (env, open) = args.target.open()?;
    let head = open.head()?;
    let table = head.last_seen();
    let spool = spool(&env, &args.file).context(args.file.display())?;
    let path = std::path::absolute(spool.as_ref().map_or(&*args.file, NamedTempFile::path))?;
    let name = args.file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let input = Input { inbox: Some("delete".to_owned()), ..Input::new(path, name) };
    let keys = KeySearch::read(&table, tarnfs_input::unpacked(&env, input, MAX_UNPACKED_BYTES)?)?;
    drop(spool);

    let bar = spinner("searching");
    let plan = repair::plan_purge(&*head, &keys)?;
    let location = &table.description().location;
    let mounts = local::mounted_directories(&args.target, location)?;
    let mut kept_drops = local::kept_drops(&mounts, &keys);
    kept_drops.extend(local::journaled_drops(&env, location, args.mirror_dir.as_deref(), &keys)?);
    drop(bar);
    let mut facts = PurgeReport { keys: keys.len(), plan, deleted_files: 0, mounts, kept_drops };
    let cost = describe_cost(&facts, &*table).join("\n");
    if !args.yes {
        args.report.print(&Planned { dry_run: true, facts }, &cost)?;
        if !args.dry_run {
            bail!(Invalid, "nothing was changed; a purge cannot be undone, so it needs --yes");
        }
        return Ok(());
    }
    if !args.report.is_json() {
        print(cost)?;
    }

    let bar = spinner("purging");
    let proceed = |left: usize| {
        bar.set_message(format!("deleting {}", count(left, "file")));
        Ok(())
    };
    // History must not keep the file's name or its digest, from which the keys could be guessed.
    let source = source_of_command(&env, "purge".to_owned());
    facts.plan.erased = repair::purge(&*head, &keys, &source, open.local_outboxes(), &proceed)?;
    facts.deleted_files = facts.plan.erased.files.len();
    open.announce_commit();
    local::empty_caches(&args.target.env, &*head.latest()?, &facts.mounts)?;
    drop(bar);

    let erased = &facts.plan.erased;
    let mut lines = vec![format!(
        "purged {}: removed {} and deleted {}",
        count(facts.keys, "key"),
        count(erased.snapshots.len(), "snapshot"),
        count(facts.deleted_files, "file")
    )];
    lines.extend(facts.absence());
    lines.extend(erased.left.iter().map(|file| format!("not deleted: {file}")));
    let left = erased.left.len();
    args.report.print(&Planned { dry_run: false, facts }, &lines.join("\n"))?;
    if left > 0 {
        bail!(
            Denied,
            "{} may still hold the values: each is outside the table, or may be another engine's \
             unfinished write. Delete them once nothing needs them",
            count(left, "file")
        );
    }
    Ok(())
}

fn describe_cost(facts: &PurgeReport, table: &dyn WriteBase) -> Vec<String> {
    let PurgePlan { rows, rewritten_files, erased, outboxes_to_reset } = &facts.plan;
    let mut lines = vec![format!(
        "purging {} deletes {}, rewrites {}, and costs {} of the table's {}",
        count(facts.keys, "key"),
        count(rows, "live row"),
        count(rewritten_files, "file"),
        erased.snapshots.len(),
        count(table.snapshots().len(), "snapshot"),
    )];
    let name = |id: &String| table.find(id).map_or(id.clone(), |snapshot| snapshot.name());
    lines.extend(erased.snapshots.iter().map(|id| format!("  the snapshot {}", name(id))));
    lines.extend(erased.refs.iter().map(|name| format!("  the tag or branch {name}")));
    lines.extend(outboxes_to_reset.iter().map(|name| {
        format!("  the position of the outbox {name}, which will need `tarnfs outbox TABLE {name} --reset`")
    }));
    lines.extend(facts.kept_drops.iter().map(|KeptDrop { path, is_certain }| {
        let holds = if *is_certain { "holds" } else { "may hold" };
        format!("the kept drop {path} {holds} them, and is yours to remove")
    }));
    lines.extend(facts.absence());
    if facts.mounts.is_empty() {
        lines.push("no mount on this machine shows the table, so no inbox was searched".into());
    }
    lines
}
