//! What a name in the inbox means.

use chrono::NaiveDate;

use tarnfs_base::error::{Result, bail};
use tarnfs_input::DropMode;
use tarnfs_table::parse_level;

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

/// The extensions that a file of rows may end with. Those of formats that tarnfs does not read
/// are here too, so that such a file is refused with a reason and does not wait unnoticed.
const DATA_EXTENSIONS: &str = "csv tsv tab psv txt dat json jsonl ndjson parquet parq pq xlsx xlsm \
    xls xlsb ods orc avro arrow feather xml pdf gz gzip zst zstd snappy lz4 br zip tar tgz bz2 xz 7z bad";
/// The extensions that say "unfinished" after any name.
const TEMPORARY_EXTENSIONS: &str =
    "tmp temp gstmp part partial filepart download crdownload inprogress _copying_";

/// Whether a file's name says that it is not a finished drop.
pub fn is_staged_file(name: &str) -> bool {
    let lower_case = name.to_lowercase();
    let extensions: Vec<_> = lower_case.trim_start_matches('.').split('.').skip(1).collect();
    let last = extensions.last().copied().unwrap_or_default();
    if is_litter(name) {
        return true;
    }
    if is_one_of(DATA_EXTENSIONS, last) {
        return has_hiding_prefix(name);
    }
    // A downloader appends something of its own to the final name, as in `orders.csv.1f3A9c0e`.
    let format = extensions.iter().rposition(|it| is_one_of(DATA_EXTENSIONS, it));
    let appended = format.map_or(&[][..], |format| &extensions[format + 1..]);
    name.starts_with(['.', '_'])
        || name.ends_with('~')
        || is_one_of(TEMPORARY_EXTENSIONS, last)
        || is_random_hex(last) && !is_date_or_number(last)
        || !appended.iter().copied().all(is_date_or_number)
}

/// Whether a directory's name says that its files are not to commit yet.
pub fn is_staged_directory(name: &str) -> bool {
    let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_lowercase());
    // No downloader makes a level, whose value may well end as in `site=b.download`.
    let temporary =
        parse_level(name).map_or(TEMPORARY_EXTENSIONS, |_| "tmp part filepart _copying_");
    has_hiding_prefix(name) || extension.is_some_and(|it| is_one_of(temporary, &it))
}

/// A first `.` or `_` hides a name, except in the level `_year=2024` and the range `..B`.
fn has_hiding_prefix(name: &str) -> bool {
    match name.as_bytes() {
        [b'.', b'.', third, ..] => *third == b'.',
        [b'_', ..] => parse_level(name).is_none(),
        other => other.starts_with(b"."),
    }
}

fn is_one_of(words: &str, word: &str) -> bool {
    words.split_ascii_whitespace().any(|listed| listed == word)
}

/// Whether an extension has the form of the one that boto3 gives a download.
fn is_random_hex(extension: &str) -> bool {
    extension.len() == 8 && extension.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether an extension numbers or dates a file, as in `.1`, `.v2` or `.20250115t1030z`.
fn is_date_or_number(extension: &str) -> bool {
    // One of boto3's names in 500 has no letter in it.
    if is_random_hex(extension) {
        let (first, second) = extension.split_at(4);
        let is_date = |year: &str, rest: &str, format| {
            ["19", "20"].iter().any(|century| year.starts_with(century))
                && NaiveDate::parse_from_str(&format!("{year}{rest}"), format).is_ok()
        };
        return extension.parse::<u32>().is_ok_and(|counter| counter < 100_000)
            || is_date(first, second, "%Y%m%d")
            || is_date(second, first, "%Y%m%d")
            || is_date(second, first, "%Y%d%m");
    }
    let number = extension.strip_prefix('v').unwrap_or(extension);
    number.starts_with(|first: char| first.is_ascii_digit())
        && number.chars().all(|it| it.is_ascii_digit() || "-_:+ tz".contains(it))
}

/// Whether a file is one that a desktop leaves in any directory that it shows.
fn is_litter(name: &str) -> bool {
    name.starts_with("~$")
        || is_one_of("thumbs.db ehthumbs.db desktop.ini .ds_store", &name.to_lowercase())
}

/// The file that a Hadoop checksum file describes.
pub fn checksummed(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(".crc")
}

/// Whether a file is a Hadoop job's or a desktop's bookkeeping, which holds no rows.
pub fn is_bookkeeping(name: &str) -> bool {
    checksummed(name).is_some()
        || is_litter(name)
        || [SUCCESS, "_metadata", "_common_metadata"].contains(&name)
        || ["_started_", "_committed_"].iter().any(|start| name.starts_with(start))
}

/// Refuses a file beneath a directory that is called `update` or `delete` but does not choose the
/// mode. A file of keys to delete would otherwise be upserted.
pub fn check_directories(mode: DropMode, file: &[String]) -> Result<()> {
    for directory in file.split_last().map_or(file, |(_, directories)| directories) {
        for (name, meant) in [(UPDATE, DropMode::Update), (DELETE, DropMode::Delete)] {
            if directory.eq_ignore_ascii_case(name) && mode != meant {
                bail!(
                    Invalid,
                    "{}: a directory called {directory} does not {name} rows here; move the file to \
                     inbox/{name}/, or to a directory with another name",
                    file.join("/")
                );
            }
        }
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> Vec<String> {
        text.split('/').map(str::to_owned).collect()
    }

    #[test]
    fn a_files_own_name_is_no_level() {
        let found = levels(&path("inbox/job/dt=a%2Fb/x=1.csv"));
        assert_eq!(found, [("dt".to_owned(), Some("a/b".to_owned()))]);
    }

    #[test]
    fn temporary_names_and_litter_are_staged() {
        let names = "a.TMP a.csv.partial a.crdownload a.csv.1f3A9c0e a.csv.48151623 part-0.1f3A9c0e \
            a.csv.20250115.1f3A9c0e a.csv.!qB a.csv.gz.Xy12Zq a.csv.tmp.123x a.csv~ \
            a.csv._COPYING_ .a.csv _a.csv _SUCCESS ..B.parquet.Xy12Zq ...B.parquet.crc ..a.crc \
            ~$book.xlsx Thumbs.db desktop.ini a.csv_.gstmp a.csv.tmp.123";
        names.split_whitespace().for_each(|name| assert!(is_staged_file(name), "{name}"));
    }

    #[test]
    fn dated_numbered_and_ordinary_names_are_not_staged() {
        let names = "a a.csv A.CSV a.csv.20250115 a.csv.15012025 a.csv.00000012 a.csv.1 a.csv.v2 \
            a.csv.2025-01-15 a.csv.20250115T103000Z a.csv.txt a.csv.bz2 a.parquet.gzip a.tmp.csv \
            part-0.1 sales.orders part-0-c000.snappy.parquet ..B.parquet _year=2024.csv csv.export";
        names.split_whitespace().for_each(|name| assert!(!is_staged_file(name), "{name}"));
    }

    #[test]
    fn a_level_or_a_range_is_no_staged_directory() {
        let names = ["_year=2024", "..B", "site=b.download", "_temporary", ".dt=a", "dt=a.TMP"];
        assert_eq!(names.map(is_staged_directory), [false, false, false, true, true, true]);
    }
}
