//! `tarnfs put`: the inbox without a mount.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::NamedTempFile;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail};
use tarnfs_input::{DropMode, Input};
use tarnfs_table::{Counts, DropSource};
use tarnfs_write::DropRequest;

use super::{TableArgs, print, print_json, spinner};
use crate::vfs::inbox::Digest;

#[derive(clap::Args)]
pub struct PutArgs {
    #[command(flatten)]
    target: TableArgs,
    /// Parquet, CSV, TSV, JSON Lines, JSON or xlsx files, applied in order; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Set the files' columns on keys that exist, whatever their ordering value
    #[arg(long, group = "mode")]
    update: bool,
    /// Delete the keys in the files
    #[arg(long, group = "mode")]
    delete: bool,
    /// Replace the partitions that the files have rows for
    #[arg(long, group = "mode")]
    overwrite: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: PutArgs) -> Result<()> {
    let (env, table) = args.target.open()?;
    let head = table.head()?;
    let progress = spinner(format_args!("committing to {}", args.target.table));
    let flags = [
        (args.update, DropMode::Update),
        (args.delete, DropMode::Delete),
        (args.overwrite, DropMode::Overwrite),
    ];
    let mode =
        flags.into_iter().find_map(|(set, mode)| set.then_some(mode)).unwrap_or(DropMode::Upsert);
    let mut request = DropRequest { sources: Vec::new(), mode, inputs: Vec::new(), retry: false };
    let mut spools = Vec::new();
    for file in &args.files {
        let spool = spool(&env, file).context(file.display())?;
        let path = std::path::absolute(spool.as_ref().map_or(file.as_path(), NamedTempFile::path))?;
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let sha256 = sha256(&path).context(file.display())?;
        request.sources.push(DropSource {
            id: env.clock.uuid(),
            name: name.clone(),
            sha256,
            uid: nix::unistd::getuid().as_raw(),
        });
        request.inputs.push(Input { path, name, levels: Vec::new() });
        spools.push(spool);
    }
    let outcome = table.submit(request)?;
    drop(progress);
    let committed = head.last_seen();
    let snapshot =
        outcome.snapshot.and_then(|id| committed.find(&id).map(|found| found.name()).or(Some(id)));
    let Counts { inserted, updated, deleted, stale, unmatched } = outcome.counts;
    if args.json {
        return print_json(
            &json!({"snapshot": snapshot, "inserted": inserted, "updated": updated, "deleted": deleted, "stale": stale, "unmatched": unmatched}),
        );
    }
    print(format_args!(
        "{}: {}",
        snapshot.as_deref().unwrap_or("nothing to commit"),
        outcome.counts
    ))
}

/// Copies standard input or a pipe to disk, since a drop is read more than once.
pub(super) fn spool(env: &Env, file: &Path) -> Result<Option<NamedTempFile>> {
    let mut stream: Box<dyn io::Read> = match file.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ if file.is_dir() => {
            bail!(Invalid, "is a directory; name its files, or copy it into the inbox of a mount")
        }
        _ if file.metadata()?.is_file() => return Ok(None),
        _ => Box::new(File::open(file)?),
    };
    let mut spool = NamedTempFile::new_in(env.cache.scratch_dir())?;
    io::copy(&mut stream, &mut spool)?;
    Ok(Some(spool))
}

fn sha256(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    Digest::default().finish(&file, file.metadata()?.len())
}
