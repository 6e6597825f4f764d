//! The recent errors that `.tarnfs/errors.log` and `status` show. An errno cannot carry a cause.

use std::collections::VecDeque;

use chrono::{SecondsFormat, Utc};
use parking_lot::Mutex;
use serde::Serialize;

use super::{AccessRules, Audience, User};

const KEPT: usize = 1000;

#[derive(Default)]
pub struct ErrorLog(Mutex<VecDeque<Logged>>);

#[derive(Clone, Serialize)]
pub struct Logged {
    time: String,
    subject: String,
    message: String,
    /// The table that it is about, if that is known, and which of its users may see it.
    #[serde(skip)]
    about: Option<(String, Audience)>,
}

impl ErrorLog {
    pub fn add(&self, subject: &str, message: &str, about: Option<(String, Audience)>) {
        // A line break in a file's name or value must not forge a line of the log.
        let [subject, message] = [subject, message].map(|text| text.replace(char::is_control, " "));
        let mut log = self.0.lock();
        // The kernel retries a failed read, and so do readers.
        if log.pop_back_if(|last| last.subject == subject && last.message == message).is_none() {
            tracing::warn!("{subject}: {message}");
        }
        if log.len() == KEPT {
            log.pop_front();
        }
        log.push_back(Logged {
            time: Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true),
            subject,
            message,
            about,
        });
    }

    /// The last few that a user may see, oldest first.
    pub fn recent(&self, count: usize, rules: &AccessRules, user: &User) -> Vec<Logged> {
        let is_shown = |line: &Logged| match &line.about {
            _ if !rules.has_groups() => true,
            Some((table, audience)) => rules.of(table).admits(user, *audience),
            None => rules.mount.admits(user, Audience::User(rules.mount.owner)),
        };
        let log = self.0.lock();
        let mut shown: Vec<_> =
            log.iter().rev().filter(|it| is_shown(it)).take(count).cloned().collect();
        shown.reverse();
        shown
    }

    pub fn text(&self, rules: &AccessRules, user: &User) -> String {
        self.recent(KEPT, rules, user)
            .iter()
            .map(|line| format!("{} {}: {}\n", line.time, line.subject, line.message))
            .collect()
    }
}
