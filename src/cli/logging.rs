//! `--log-level` and `RUST_LOG`: which log lines go to standard error.

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use tarnfs_base::error::{Result, err};

/// A target is matched by its start, so this covers every crate named `tarnfs_*` too.
const OURS: &str = "tarnfs";
/// Warnings, and the line that says that a mount is ready.
const DEFAULT: &str = "warn,tarnfs::cli::mount=info";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(clap::Args)]
pub struct LogArgs {
    /// How much to log to standard error [default: $RUST_LOG, or warn]
    #[arg(long, global = true, value_name = "LEVEL", ignore_case = true)]
    log_level: Option<LogLevel>,
}

impl LogArgs {
    pub fn start(&self) -> Result<()> {
        let flag = self.log_level.and_then(|level| level.to_possible_value());
        let variable = || std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty());
        let wanted = flag.map(|level| level.get_name().to_owned()).or_else(variable);
        // The variable may be meant for another program, so a bad one must not stop a command.
        let filter = filter(wanted.as_deref().unwrap_or(DEFAULT)).or_else(|error| {
            eprintln!("tarnfs: {error}");
            filter(DEFAULT)
        })?;
        let log = tracing_subscriber::fmt().with_max_level(LevelFilter::TRACE);
        let log = log.with_writer(std::io::stderr).with_ansi(false).with_target(false);
        log.log_internal_errors(false).finish().with(filter).init();
        Ok(())
    }
}

/// A bare level applies to tarnfs alone: libraries log their requests, which may carry credentials.
fn filter(directives: &str) -> Result<Targets> {
    let given: Targets =
        directives.parse().map_err(|why| err!(Invalid, "RUST_LOG is ignored: {why}"))?;
    let ours = Targets::new().with_target(OURS, given.default_level().unwrap_or(LevelFilter::WARN));
    Ok(ours.with_targets(given))
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn a_bare_level_covers_every_crate_of_ours_and_only_named_libraries() {
        let filter = filter("debug,fuser=info").unwrap();
        let targets = ["tarnfs::inbox", "tarnfs_write::plan", "fuser::session", "hyper::client"];
        let shown = targets.map(|target| filter.would_enable(target, &Level::INFO));
        assert_eq!(shown, [true, true, true, false]);
    }
}
