//! Markers: under `commit-on=marker`, the small files that say that another file is whole.

use std::fs::{self, File};
use std::sync::Arc;

use md5::{Digest, Md5};

use tarnfs_base::error::{Context, Result, bail, err};
use tarnfs_input::CommitOn;

use super::commit::{CompleteDrop, Completion};
use super::file::DropFile;
use super::item::{InboxDirectory, Item};
use super::{Inbox, Sender};

const SUFFIXES: [&str; 8] = [".done", ".ok", ".sha256", ".md5", ".DONE", ".OK", ".SHA256", ".MD5"];
const MAX_BYTES: u64 = 64 << 10;

/// The name of the file that a marker is for.
pub fn marked(name: &str) -> Option<&str> {
    SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).filter(|name| !name.is_empty())
}

impl InboxDirectory {
    pub(super) fn takes_markers(&self) -> bool {
        self.commit_on() == CommitOn::Marker && self.takes_drops()
    }

    /// Whether a marker comes just after another of its file's has been used. It must not be left
    /// to vouch for the next file of that name.
    pub(super) fn is_late_marker(&self, name: &str) -> bool {
        let was_used =
            |file: &str| SUFFIXES.iter().any(|it| self.was_just_committed(&format!("{file}{it}")));
        marked(name).is_some_and(was_used)
    }

    fn kept_file(&self, name: &str) -> Option<Arc<DropFile>> {
        match self.child(name)? {
            Item::File(file) if file.is_kept() => Some(file),
            _ => None,
        }
    }
}

impl CompleteDrop {
    /// The drop that a file or a marker at rest completes, if the other is there too. Whether the
    /// directory takes markers is for the caller to know.
    pub fn of_marked(either: &Arc<DropFile>, sender: &Sender) -> Option<Self> {
        let (parent, name) = (either.label.parent()?, either.label.name());
        let file = parent.kept_file(marked(&name).unwrap_or(&name))?;
        let others = SUFFIXES
            .iter()
            .filter_map(|suffix| parent.kept_file(&format!("{}{suffix}", file.label.name())));
        // A marker that an earlier daemon had queued is not listed.
        let own = marked(&name).map(|_| either.clone());
        let markers: Vec<_> =
            own.into_iter().chain(others.filter(|it| !Arc::ptr_eq(it, either))).collect();
        let drop = Self::of_file(&file, sender.clone());
        (!markers.is_empty()).then(|| Self { completed_by: Completion::Markers(markers), ..drop })
    }
}

impl Inbox {
    /// Checks a file against the checksums in its markers, and gives the count of rows that they state.
    pub(super) fn verify_markers(
        &self,
        file: &DropFile,
        markers: &[Arc<DropFile>],
    ) -> Result<Option<u64>> {
        let mut rows = None;
        for marker in markers {
            let stated = self.verify_marker(file, marker).context(marker.label.name())?;
            if rows.zip(stated).is_some_and(|(one, other)| one != other) {
                bail!(Invalid, "its markers count its rows differently");
            }
            rows = rows.or(stated);
        }
        Ok(rows)
    }

    fn verify_marker(&self, file: &DropFile, marker: &DropFile) -> Result<Option<u64>> {
        if let Some(flaw) = marker.flaw() {
            return Err(flaw.cause);
        }
        if marker.size() > MAX_BYTES {
            bail!(Invalid, "a marker may have {MAX_BYTES} bytes at most");
        }
        let bytes = fs::read(self.disk_path(marker))?;
        let text = encoding_rs::UTF_8.decode(&bytes).0.to_lowercase();
        let (mut rows, mut has_checksum, path) = (None, false, self.disk_path(file));
        let lines = text
            .lines()
            .map(|line| line.trim_matches(|it: char| it.is_whitespace() || it == '\x1a'));
        // A list of several files' checksums is searched for this one's.
        let (is_list, own) =
            (lines.clone().filter_map(checksum).count() > 1, file.label.name().to_lowercase());
        let names_it = |line: &str| {
            line.split([' ', '*', '/', '(', ')']).any(|word| word == own)
                || line.ends_with(&format!(" {own}"))
        };
        let has_own_line = lines.clone().any(|line| checksum(line).is_some() && names_it(line));
        for line in lines {
            rows = count(line)?.or(rows);
            let is_own = !(is_list && has_own_line) || names_it(line);
            let Some(stated) = checksum(line).filter(|_| is_own) else { continue };
            let found =
                if stated.len() == 64 { file.sha256(&path)? } else { md5(File::open(&path)?)? };
            if found != stated {
                bail!(
                    Invalid,
                    "it states the checksum {stated}, and the file's is {found}; send the file again"
                );
            }
            has_checksum = true;
        }
        let name = marker.label.name().to_lowercase();
        let promises_checksum = name.ends_with(".sha256") || name.ends_with(".md5");
        if promises_checksum && !has_checksum && rows.is_none() && !text.trim().is_empty() {
            bail!(Invalid, "it has no checksum as sha256sum or md5sum writes one");
        }
        Ok(rows)
    }
}

/// The N of `rows=N` or `rows: N`, at the start of a line or after a space.
fn count(line: &str) -> Result<Option<u64>> {
    let after = line.strip_prefix("rows").or(line.split_once(" rows").map(|(_, after)| after));
    let Some(stated) = after.and_then(|it| it.trim_start().strip_prefix(['=', ':'])) else {
        return Ok(None);
    };
    let digits = stated.split_whitespace().next().unwrap_or_default();
    digits.parse().map(Some).map_err(|_| err!(Invalid, "{line:.80?} is not a count of rows"))
}

/// The digits come first, or last in the form `MD5 (NAME) = DIGITS`.
fn checksum(line: &str) -> Option<&str> {
    let is_digest = |word: &&str| {
        matches!(word.len(), 32 | 64) && word.bytes().all(|it| it.is_ascii_hexdigit())
    };
    let first = line.trim_start_matches('\\').split_whitespace().next().filter(is_digest);
    first.or(line
        .rsplit_once('=')
        .map(|(_, digits)| digits.trim())
        .filter(is_digest)
        .filter(|_| line.starts_with("md5") || line.starts_with("sha2")))
}

fn md5(mut file: File) -> std::io::Result<String> {
    let mut hash = Md5::new();
    std::io::copy(&mut file, &mut hash)?;
    Ok(hex::encode(hash.finalize()))
}
