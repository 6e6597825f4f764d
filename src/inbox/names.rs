//! What a name in the inbox means, and how it is spelled on disk.

use std::path::PathBuf;

use uuid::Uuid;

use crate::input::Mode;
use crate::table::parse_level;

pub const INBOX: &str = "inbox";
pub const REJECTED: &str = "rejected";
pub const UPDATE: &str = "update";
pub const DELETE: &str = "delete";
/// Where a Hadoop job writes until it commits.
pub const TEMPORARY: &str = "_temporary";
/// The last file that a Hadoop job writes.
pub const SUCCESS: &str = "_SUCCESS";
pub const REASON_SUFFIX: &str = ".error";

/// Linux's limit on one name, in bytes.
pub const NAME_MAX: usize = 255;

/// Whether a name says that its file or directory is not finished.
pub fn is_staged(name: &str) -> bool {
    name.starts_with(['.', '_'])
        || [".tmp", ".part", ".filepart", "._COPYING_"].iter().any(|end| name.ends_with(end))
}

/// The file that a Hadoop checksum file describes.
pub fn checksummed(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(".crc")
}

/// Whether a file is a Hadoop job's bookkeeping, which holds no rows.
pub fn is_bookkeeping(name: &str) -> bool {
    checksummed(name).is_some()
        || [SUCCESS, "_metadata", "_common_metadata"].contains(&name)
        || ["_started_", "_committed_"].iter().any(|start| name.starts_with(start))
}

/// What a path beneath `inbox/` does, and the names below the directory that says so.
pub fn route(path: &[String]) -> Option<(Mode, &[String])> {
    match path {
        [area, mode, rest @ ..] if area == INBOX && mode == UPDATE => Some((Mode::Update, rest)),
        [area, mode, rest @ ..] if area == INBOX && mode == DELETE => Some((Mode::Delete, rest)),
        [area, rest @ ..] if area == INBOX => Some((Mode::Upsert, rest)),
        _ => None,
    }
}

/// Whether a path is `inbox/`, `inbox/update/` or `inbox/delete/`.
pub fn is_entrance(path: &[String]) -> bool {
    route(path).is_some_and(|(_, rest)| rest.is_empty())
}

/// The columns that the `column=value` directories above a file supply.
pub fn levels(file: &[String]) -> Vec<(String, Option<String>)> {
    let directories = file.split_last().map_or(file, |(_, directories)| directories);
    directories.iter().filter_map(|name| parse_level(name)).collect()
}

/// Cuts the middle out of a long name. Its two ends say whether it is staged, and its format.
pub fn shorten(name: &str, limit: usize) -> String {
    if name.len() <= limit {
        return name.to_owned();
    }
    let head = name.floor_char_boundary(limit / 2);
    let tail = name.ceil_char_boundary(name.len() - limit / 2);
    [&name[..head], &name[tail..]].concat()
}

/// What a spool's name on disk records.
#[derive(Debug, PartialEq, Eq)]
pub struct DiskName {
    pub id: Uuid,
    /// A Hadoop job that writes straight into an entrance moved it here, and has yet to succeed.
    pub awaits_job: bool,
    /// Some of its bytes never arrived.
    pub is_cut: bool,
    pub name: String,
}

impl DiskName {
    const ID_LENGTH: usize = uuid::fmt::Simple::LENGTH;

    pub fn parse(text: &str) -> Option<Self> {
        let (id, rest) = text.split_at_checked(Self::ID_LENGTH)?;
        let name = rest.strip_prefix(['-', '+', '!']).filter(|name| !name.is_empty())?.to_owned();
        let (awaits_job, is_cut) = (rest.starts_with('+'), rest.starts_with('!'));
        Some(Self { id: id.parse().ok()?, awaits_job, is_cut, name })
    }

    pub fn within(&self, directory: PathBuf) -> PathBuf {
        let mark = match (self.is_cut, self.awaits_job) {
            (true, _) => '!',
            (false, true) => '+',
            (false, false) => '-',
        };
        let name = shorten(&self.name, NAME_MAX - Self::ID_LENGTH - 1);
        directory.join(format!("{}{mark}{name}", self.id.simple()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> Vec<String> {
        text.split('/').map(str::to_owned).collect()
    }

    #[test]
    fn only_the_first_directory_chooses_the_mode() {
        let nested = path("inbox/day/delete/a.csv");
        assert!(matches!(route(&nested), Some((Mode::Upsert, [_, _, _]))));
        assert!(matches!(route(&path("inbox/delete/a.csv")), Some((Mode::Delete, [_]))));
        assert!(route(&path("rejected/a.csv")).is_none());
    }

    #[test]
    fn a_files_own_name_is_no_level() {
        let found = levels(&path("inbox/job/dt=a%2Fb/x=1.csv"));
        assert_eq!(found, [("dt".to_owned(), Some("a/b".to_owned()))]);
    }

    #[test]
    fn the_longest_name_fits_on_disk_and_keeps_its_ends() {
        let name = format!(".{}.csv.gz", "é".repeat(123));
        let before = DiskName { id: Uuid::from_u128(7), awaits_job: true, is_cut: false, name };
        let on_disk = before.within(PathBuf::new()).into_os_string().into_string().unwrap();
        assert!(on_disk.len() <= NAME_MAX);
        let after = DiskName::parse(&on_disk).unwrap();
        assert_eq!((after.id, after.awaits_job), (before.id, true));
        assert!(is_staged(&after.name) && after.name.ends_with(".csv.gz"));
    }
}
