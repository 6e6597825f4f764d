//! The command line: a file for each command.

mod adopt;
mod alter;
mod cat;
mod check;
mod compact;
mod create;
mod create_from_ddl;
mod ddl;
mod demo;
mod drop;
mod expire;
mod history;
mod leaving;
mod list;
mod logging;
mod manual;
mod mount;
mod outbox;
mod output;
mod purge;
mod put;
mod put_routed;
mod relocate;
mod rename;
mod report;
mod retry;
mod revert;
mod rollback;
mod row_history;
mod status;
mod tag;
mod target;
mod tier;
mod unmount;
mod verify;

use std::process::ExitCode;
use std::time::Duration;

use clap::builder::Resettable;
use clap::{Id, Parser, Subcommand};

use tarnfs_base::error::{ErrorKind, contain_bug};
use tarnfs_base::store::redact;

use self::logging::LogArgs;
use self::output::{print, print_json, spinner};
use self::target::{EnvArgs, TableArgs};

/// Shows Iceberg, Hudi and Delta tables as plain files, and turns dropped files into upserts.
#[derive(Parser)]
#[command(name = "tarnfs", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Create an Iceberg, Hudi or Delta table
    Create(create::CreateArgs),
    /// Let tarnfs write a Hudi or Delta table that another engine made
    Adopt(adopt::AdoptArgs),
    /// List the tables of a warehouse or a catalog
    List(list::ListArgs),
    /// Give a table another name
    Rename(rename::RenameArgs),
    /// Take a table out of its warehouse; its files are kept unless --purge is given
    Drop(drop::DropArgs),
    /// Commit files to a table, as its inbox would
    Put(put::PutArgs),
    /// Retry a mounted table's rejected drops, in their order of arrival
    Retry(retry::RetryArgs),
    /// Show a warehouse's tables in a directory
    Mount(Box<mount::MountArgs>),
    /// Check what a mount with these flags would need: FUSE, credentials, store, catalog and clock
    #[command(mut_arg("mountpoint", |it| it.required_unless_present(Resettable::<Id>::Reset)))]
    Doctor(Box<mount::MountArgs>),
    /// Finish the commits under way, then unmount
    Unmount(unmount::UnmountArgs),
    /// Show a mount's tables, last commits, cache use and recent errors
    Status(status::StatusArgs),
    /// Print a table's merged rows, or its changes
    Cat(cat::CatArgs),
    /// Show how far behind a table's outboxes are, or start one again
    Outbox(outbox::OutboxArgs),
    /// List a table's snapshots, or the versions of one row
    History(history::HistoryArgs),
    /// Change a table's columns, partitioning or properties
    Alter(alter::AlterArgs),
    /// Name a snapshot, and keep it from expiry
    Tag(tag::TagArgs),
    /// Commit a new snapshot with the rows of an earlier one; history stays
    Rollback(rollback::RollbackArgs),
    /// Undo one commit, and keep the later ones
    Revert(revert::RevertArgs),
    /// Delete keys, and remove their values from every stored file, snapshot and cache
    Purge(purge::PurgeArgs),
    /// Make a moved or restored copy of a table writable where it now is
    Relocate(relocate::RelocateArgs),
    /// Move an Iceberg table's older date partitions to cold storage, now
    Tier(tier::TierArgs),
    /// Merge small files and rewrite those with deleted rows, now
    Compact(compact::CompactArgs),
    /// Remove old snapshots and the files that only they need, now
    Expire(expire::ExpireArgs),
    /// Check that every referenced file is there and whole, and that no key is live twice
    Verify(verify::VerifyArgs),
    /// Print SQL that declares a mounted data directory as an external table
    Ddl(ddl::DdlArgs),
    /// Build a small warehouse, mount it and show it at work
    Demo(demo::DemoArgs),
    /// Write man pages and shell completions
    #[command(hide = true)]
    Manual(manual::ManualArgs),
}

pub fn main() -> ExitCode {
    let Cli { command, log } = Cli::parse();
    // A mount's level may be in its configuration file.
    let has_file = matches!(command, Command::Mount(_) | Command::Doctor(_));
    let logging = if has_file { Ok(()) } else { log.start() };
    let run = || match command {
        Command::Put(args) => put::run(args),
        Command::Retry(args) => retry::run(args),
        Command::Mount(args) => mount::run(*args),
        Command::Doctor(args) => mount::doctor::run(*args),
        Command::Unmount(args) => unmount::run(args),
        Command::Status(args) => status::run(args),
        Command::Cat(args) => cat::run(args),
        Command::Outbox(args) => outbox::run(args),
        Command::History(args) => history::run(args),
        Command::Create(args) => create::run(args),
        Command::Adopt(args) => adopt::run(args),
        Command::List(args) => list::run(args),
        Command::Rename(args) => rename::run(args),
        Command::Drop(args) => drop::run(args),
        Command::Alter(args) => alter::run(args),
        Command::Tag(args) => tag::run(args),
        Command::Rollback(args) => rollback::run(args),
        Command::Revert(args) => revert::run(args),
        Command::Purge(args) => purge::run(args),
        Command::Relocate(args) => relocate::run(args),
        Command::Tier(args) => tier::run(args),
        Command::Compact(args) => compact::run(args),
        Command::Expire(args) => expire::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Ddl(args) => ddl::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Manual(args) => manual::run(args),
    };
    let outcome = logging.and_then(|()| contain_bug(run));
    target::refresh_mount();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::debug!(causes = redact(&error.causes()), kind = ?error.kind(), "the error in full");
            eprintln!("tarnfs: {error}");
            // EX_TEMPFAIL tells a script that the commit may have landed.
            ExitCode::from(if error.kind() == ErrorKind::OutcomeUnknown { 75 } else { 1 })
        }
    }
}

/// A time such as `500ms`; a bare number is seconds.
fn interval(text: &str) -> Result<Duration, humantime::DurationError> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.map_or_else(|| humantime::parse_duration(text), Ok)
}
