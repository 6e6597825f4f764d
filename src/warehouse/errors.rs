//! The recent errors that `.tarnfs/errors.log` and `status` show. An errno cannot carry a cause.

use std::collections::VecDeque;

use chrono::{SecondsFormat, Utc};
use parking_lot::Mutex;
use serde::Serialize;

const KEPT: usize = 1000;

#[derive(Default)]
pub struct ErrorLog(Mutex<VecDeque<Logged>>);

#[derive(Clone, Serialize)]
pub struct Logged {
    time: String,
    subject: String,
    message: String,
}

impl ErrorLog {
    pub fn add(&self, subject: &str, message: &str) {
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
        });
    }

    /// The last few, oldest first.
    pub fn recent(&self, count: usize) -> Vec<Logged> {
        let log = self.0.lock();
        log.iter().skip(log.len().saturating_sub(count)).cloned().collect()
    }

    pub fn text(&self) -> String {
        self.0
            .lock()
            .iter()
            .map(|line| format!("{} {}: {}\n", line.time, line.subject, line.message))
            .collect()
    }
}
