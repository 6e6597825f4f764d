//! The command line: a file for each command.

mod cat;
mod ddl;
mod demo;
mod history;
mod manual;
mod output;
mod target;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use output::{print, print_json, spinner};
use target::{EnvArgs, TableArgs};

use crate::error::{ErrorKind, contain_panic};

/// Shows Iceberg, Hudi and Delta tables as plain files, and turns dropped files into upserts.
#[derive(Parser)]
#[command(name = "tarnfs", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a table's merged rows, or its changes
    Cat(cat::Args),
    /// List a table's snapshots
    History(history::Args),
    /// Print SQL that declares a mounted data directory as an external table
    Ddl(ddl::Args),
    /// Build a small warehouse, mount it and show it at work
    Demo(demo::Args),
    /// Write man pages and shell completions
    #[command(hide = true)]
    Manual(manual::Args),
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let result = contain_panic(|| match command {
        Command::Cat(args) => cat::run(args),
        Command::History(args) => history::run(args),
        Command::Ddl(args) => ddl::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Manual(args) => manual::run(args),
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tarnfs: {error}");
            // EX_TEMPFAIL tells a script that the commit may have landed.
            ExitCode::from(if error.kind() == ErrorKind::OutcomeUnknown { 75 } else { 1 })
        }
    }
}
