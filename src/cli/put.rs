//! `tarnfs put`: the inbox without a mount.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::NamedTempFile;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail};
use tarnfs_input::{BAD_ROWS_SUFFIX, DropMode, FileTally, InboxSettings, Input};
use tarnfs_table::DropSource;
use tarnfs_write::{DropOutcome, DropRequest};

use super::report::count;
use super::{TableArgs, print, print_json, spinner};
use crate::vfs::inbox::Digest;

/// With no mount there is no `--max-drop-size`, so this is the limit on any one file.
pub(super) const MAX_UNPACKED_BYTES: u64 = 1 << 40;

#[derive(clap::Args)]
pub struct PutArgs {
    #[command(flatten)]
    target: TableArgs,
    /// Parquet, CSV, TSV, JSON Lines, JSON, xlsx or zip files, applied in order; - is standard input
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
    /// Make the files the whole table, writing only the rows that differ
    #[arg(long, group = "mode")]
    replace: bool,
    /// Read the files by the settings of this named inbox
    #[arg(long, value_name = "NAME")]
    inbox: Option<String>,
    /// A mount's configuration file, by whose routes a change stream of many tables is put in a warehouse
    #[arg(long, value_name = "FILE", conflicts_with_all = ["mode", "inbox"])]
    config: Option<PathBuf>,
    /// Report the counts and faults that the files would give, and commit nothing
    #[arg(long)]
    dry_run: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: PutArgs) -> Result<()> {
    if let Some(config) = &args.config {
        let (env, mirror) = super::mount::open_mirror(config, &args.target)?;
        let (request, _spools) = request(&env, &args.files, DropMode::Upsert, None)?;
        return super::put_routed::run(&mirror, &request, args.dry_run, args.json);
    }
    let (env, table) = args.target.open()?;
    let head = table.head()?;
    let progress = spinner(format_args!("committing to {}", args.target.table));
    let flags = [
        (args.update, DropMode::Update),
        (args.delete, DropMode::Delete),
        (args.overwrite, DropMode::Overwrite),
        (args.replace, DropMode::Replace),
    ];
    let mode = flags.into_iter().find_map(|(set, mode)| set.then_some(mode));
    let properties = head.last_seen().description().properties.clone();
    let named = InboxSettings::names(&properties);
    if let Some(name) = args.inbox.as_ref().filter(|name| !named.contains(*name)) {
        bail!(
            NotFound,
            "the table has no inbox {name:?}; any setting makes one, as in `tarnfs alter TABLE set tarnfs.inbox.{name}.mode=upsert`"
        );
    }
    let (inbox, mode) = match (args.inbox.as_deref(), mode) {
        (None | Some("update"), Some(DropMode::Update)) | (Some("update"), None) => {
            (Some("update"), Some(DropMode::Update))
        }
        (None | Some("delete"), Some(DropMode::Delete)) | (Some("delete"), None) => {
            (Some("delete"), Some(DropMode::Delete))
        }
        other => other,
    };
    let mode = mode.unwrap_or(InboxSettings::read(&properties, inbox)?.mode);
    let (request, _spools) = request(&env, &args.files, mode, inbox)?;
    let outcome = match args.dry_run {
        true => tarnfs_write::rehearse(&*head, &request)?,
        false => table.submit(request.clone())?,
    };
    drop(progress);
    let (committed, DropOutcome { snapshot, counts, is_duplicate }) = (head.last_seen(), outcome);
    let snapshot =
        snapshot.and_then(|id| committed.find(&id).map(|found| found.name()).or(Some(id)));
    let bad =
        if is_duplicate { Vec::new() } else { tarnfs_write::bad_rows(&*committed, &request)? };
    for (input, tally) in &bad {
        if args.dry_run {
            let rows = count(tally.bad_rows, "bad row");
            eprintln!("{}\n{rows} of {} would be kept back", tally.faults, input.name);
            continue;
        }
        let kept = keep_bad_rows(input, tally)
            .context("the good rows were committed, but the bad ones were not kept")?;
        eprintln!(
            "{}\n{} of {} were kept as {kept}",
            tally.faults,
            count(tally.bad_rows, "bad row"),
            input.name
        );
    }
    if args.json {
        let mut facts = json!(counts);
        facts["snapshot"] = json!(snapshot);
        // These appear only under the flags and settings that give them.
        if args.dry_run {
            facts["dry_run"] = true.into();
        }
        if is_duplicate {
            facts["duplicate"] = true.into();
        }
        if !bad.is_empty() {
            facts["bad_rows"] = bad.iter().map(|(_, tally)| tally.bad_rows).sum::<u64>().into();
        }
        return print_json(&facts);
    }
    match (snapshot.as_deref().unwrap_or("nothing to commit"), is_duplicate) {
        (snapshot, true) if args.dry_run => {
            print(format_args!("would be skipped: the same bytes are in {snapshot}"))
        }
        (_, false) if args.dry_run => print(format_args!("would commit: {counts}")),
        (snapshot, true) => print(format_args!("skipped: the same bytes are in {snapshot}")),
        (snapshot, false) => print(format_args!("{snapshot}: {counts}")),
    }
}

/// The drop of some files, and the copies that must be kept until it is committed.
fn request(
    env: &Env,
    files: &[PathBuf],
    mode: DropMode,
    inbox: Option<&str>,
) -> Result<(DropRequest, Vec<NamedTempFile>)> {
    let (mut request, mut spools) = (DropRequest::new(mode, Vec::new(), Vec::new()), Vec::new());
    for file in files {
        let spool = spool(env, file).context(file.display())?;
        let path = std::path::absolute(spool.as_ref().map_or(file.as_path(), NamedTempFile::path))?;
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (sha256, uid) =
            (sha256(&path).context(file.display())?, nix::unistd::getuid().as_raw());
        request.sources.push(DropSource::new(env.clock.uuid(), name.clone(), sha256, uid));
        let input = Input { inbox: inbox.map(str::to_owned), ..Input::new(path, name) };
        request.inputs.extend(tarnfs_input::unpacked(env, input, MAX_UNPACKED_BYTES)?);
        spools.extend(spool);
    }
    Ok((request, spools))
}

/// Writes them to the working directory, under a name that is free, and gives that name.
fn keep_bad_rows(input: &Input, tally: &FileTally) -> io::Result<String> {
    // What follows a slash is the name of a member of an archive.
    let given = input.name.split('/').next().unwrap_or_default().trim_end_matches(BAD_ROWS_SUFFIX);
    let given = if given == "-" { "stdin" } else { given };
    let mut name = format!("{given}{BAD_ROWS_SUFFIX}");
    for number in 2.. {
        match File::create_new(&name) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                name = format!("{given}.{number}{BAD_ROWS_SUFFIX}")
            }
            file => return file?.write_all(&tally.bad_file).map(|()| name),
        }
    }
    Ok(name)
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

/// What history records of a commit that a command makes from no file.
pub(super) fn source_of_command(env: &Env, name: String) -> DropSource {
    let uid = nix::unistd::getuid().as_raw();
    DropSource::new(env.clock.uuid(), name, String::new(), uid)
}

fn sha256(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    Digest::default().finish(&file, file.metadata()?.len())
}
