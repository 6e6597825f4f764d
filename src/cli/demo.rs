//! `tarnfs demo`: types a short tour into a shell, in a warehouse of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tarnfs_base::error::{Context, Result, bail};

use super::print;

const FILES: [(&str, &str); 4] = [
    (
        "orders.csv",
        "id,customer,amount,ts,dt\n1,Acme,120.00,2025-01-15 09:30:00,2025-01-15\n\
         2,Globex,75.50,2025-01-15 11:05:00,2025-01-15\n3,Initech,310.25,2025-01-16 08:45:00,2025-01-16\n",
    ),
    (
        "changes.jsonl",
        "{\"id\": 2, \"amount\": 80.00, \"ts\": \"2025-01-16 10:00:00\"}\n\
         {\"id\": 4, \"customer\": \"Hooli\", \"amount\": 42.00, \"ts\": \"2025-01-16 12:00:00\", \"dt\": \"2025-01-16\"}\n",
    ),
    ("cancelled.csv", "id\n1\n"),
    ("bad.csv", "id,amount,ts\n3,lots,2025-01-17 09:00:00\n"),
];

const SET_UP: [&str; 2] = [
    "tarnfs create wh/sales/orders --like orders.csv --key id --ordering ts --partition-by dt",
    "tarnfs mount wh mnt",
];

const TOUR: [(&str, &[&str]); 6] = [
    ("A table is a directory.", &["ls mnt/sales/orders"]),
    (
        "Each file dropped in its inbox is one commit.",
        &[
            "cp orders.csv changes.jsonl mnt/sales/orders/inbox/",
            "cp cancelled.csv mnt/sales/orders/inbox/delete/",
            "tarnfs history mnt/sales/orders",
        ],
    ),
    (
        "It reads as plain Parquet, or as one file.",
        &["find mnt/sales/orders/current -type f", "cat mnt/sales/orders/current.csv"],
    ),
    (
        "Earlier snapshots stay, and so does what changed since.",
        &[
            "cd mnt/sales/orders && cat \"snapshots/$(ls snapshots | head -1).csv\"",
            "cd mnt/sales/orders && cat \"changes/$(ls snapshots | head -1)..main.csv\"",
        ],
    ),
    (
        "A bad file fails cp and changes nothing.",
        &["cp bad.csv mnt/sales/orders/inbox/ || cat mnt/sales/orders/rejected/*.error"],
    ),
    (
        "That table is Iceberg. Hudi and Delta tables take drops in the same way.",
        &[
            "tarnfs create wh/sales/hudi --format hudi --like orders.csv --key id --ordering ts",
            "tarnfs create wh/sales/delta --format delta --like orders.csv --key id --ordering ts",
            "cp orders.csv changes.jsonl mnt/sales/hudi/inbox/ && cat mnt/sales/hudi/current.csv",
            "cp orders.csv changes.jsonl mnt/sales/delta/inbox/ && cat mnt/sales/delta/current.csv",
        ],
    ),
];

#[derive(clap::Args)]
pub struct DemoArgs {
    /// A new or empty directory to work in [default: a temporary one]
    dir: Option<PathBuf>,
    /// Stay mounted afterwards
    #[arg(long)]
    keep: bool,
}

pub fn run(args: DemoArgs) -> Result<()> {
    let mut temporary = None;
    let dir = match args.dir {
        Some(dir) => std::path::absolute(dir)?,
        None => temporary
            .insert(tempfile::Builder::new().prefix("tarnfs-demo-").tempdir()?)
            .path()
            .to_owned(),
    };
    if fs::read_dir(&dir).is_ok_and(|mut entries| entries.next().is_some()) {
        bail!(Invalid, "{} is not empty; name a new directory", dir.display());
    }
    fs::create_dir_all(dir.join("mnt")).context(dir.display())?;
    FILES.iter().try_for_each(|(name, text)| fs::write(dir.join(name), text))?;
    SET_UP.iter().try_for_each(|line| type_in(&dir, line))?;
    // Nothing beneath a live mount may be removed.
    temporary.iter_mut().for_each(|temporary| temporary.disable_cleanup(true));
    let toured = TOUR.iter().try_for_each(|(heading, lines)| {
        print(format_args!("\n# {heading}"))?;
        lines.iter().try_for_each(|line| type_in(&dir, line))
    });
    if args.keep && toured.is_ok() {
        return print(format_args!(
            "\nStill mounted. When you are done: tarnfs unmount {}",
            dir.join("mnt").display()
        ));
    }
    shell(&dir, "tarnfs unmount mnt")?;
    temporary.iter_mut().for_each(|temporary| temporary.disable_cleanup(false));
    toured
}

fn type_in(dir: &Path, line: &str) -> Result<()> {
    print(format_args!("$ {line}"))?;
    shell(dir, line)
}

fn shell(dir: &Path, line: &str) -> Result<()> {
    let status = Command::new("sh")
        .args(["-c", &format!("tarnfs() {{ \"$TARNFS\" \"$@\"; }}; {line}")])
        .current_dir(dir)
        .env("TARNFS", std::env::current_exe()?)
        .env("XDG_CACHE_HOME", dir.join(".cache"))
        .env("XDG_STATE_HOME", dir.join(".state"))
        .status()
        .context("sh")?;
    if !status.success() {
        bail!(Io, "the demo stopped at `{line}`");
    }
    Ok(())
}
