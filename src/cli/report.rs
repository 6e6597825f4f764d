//! How commands that change or check a table say what they did.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use tarnfs_base::error::Result;

use super::{print, print_json, spinner};

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Report as one JSON object
    #[arg(long)]
    json: bool,
}

impl ReportArgs {
    pub fn is_json(&self) -> bool {
        self.json
    }

    pub fn print(&self, facts: &impl Serialize, text: &str) -> Result<()> {
        if self.json { print_json(facts) } else { print(text) }
    }
}

/// Facts about something that was done, or only planned.
#[derive(Serialize)]
pub struct Planned<T> {
    pub dry_run: bool,
    #[serde(flatten)]
    pub facts: T,
}

/// A [`spinner`] with figures, given as an indicatif template.
pub fn progress(doing: &str, figures: &str) -> ProgressBar {
    let bar = spinner(doing);
    if let Ok(style) = ProgressStyle::with_template(&format!("{{spinner}} {{msg}} {figures}")) {
        bar.set_style(style);
    }
    bar
}

/// `1 file`, `2 files`.
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}
