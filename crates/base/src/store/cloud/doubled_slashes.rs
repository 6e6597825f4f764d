//! Keys such as `table//data/file`, which Iceberg 0.13 wrote beneath a location that ended in a slash.
//!
//! To an object store that is another key than `table/data/file`. To Hadoop, and in a [`Location`], it
//! is the same file. So each doubled slash that metadata or a listing shows is remembered here, and a
//! file beneath it is sought under both keys. New files get single slashes.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;
use object_store::path::{Path, PathPart};
use parking_lot::RwLock;

use crate::store::Location;

/// A table has one or two. More than this are passed over, which bounds the memory that they take.
const MAX_DIRECTORIES: usize = 100_000;
/// Each costs a request for every file that is not found beneath its directory.
const MAX_SPELLINGS: usize = 4;

/// For a directory, the starts of keys that spell it with a doubled slash at the end.
#[derive(Debug, Default)]
pub struct DoubledSlashes(RwLock<HashMap<Location, BTreeSet<String>>>);

impl DoubledSlashes {
    /// Takes note of each doubled slash in a key.
    pub fn note(&self, bucket: &Location, key: &str) {
        for start in key.rmatch_indices("//").take(MAX_SPELLINGS).map(|(at, _)| &key[..at + 2]) {
            let mut known = self.0.write();
            if known.len() >= MAX_DIRECTORIES {
                return;
            }
            let spellings = known.entry(bucket.join(start)).or_default();
            spellings.extend((spellings.len() < MAX_SPELLINGS).then(|| start.to_owned()));
        }
    }

    /// The keys besides the usual one that a file or directory may have.
    pub fn other_keys(&self, location: &Location) -> Vec<Path> {
        let known = self.0.read();
        let mut keys = Vec::new();
        for directory in location.ancestors().take_while(|_| !known.is_empty()) {
            let rest = location.relative_to(&directory).unwrap_or_default();
            let starts = known.get(&directory).into_iter().flatten();
            keys.extend(starts.filter_map(|start| literal_path(&format!("{start}{rest}"))));
        }
        keys
    }

    /// Takes note of the doubled slashes in a page of a listing, and makes them single, since the
    /// client fails a whole page for one of them.
    pub fn tidy_listing(&self, bucket: &Location, page: Bytes) -> Bytes {
        let Ok(xml) = std::str::from_utf8(&page) else { return page };
        let mut tidy = String::with_capacity(xml.len());
        for piece in xml.split_inclusive('<') {
            match piece.split_once('>') {
                Some((tag @ ("Key" | "Prefix" | "Name"), text)) if text.contains("//") => {
                    if let Ok(element) = roxmltree::Document::parse(&format!("<{piece}/{tag}>")) {
                        self.note(bucket, element.root_element().text().unwrap_or_default());
                    }
                    tidy.push_str(&single_slashes(piece));
                }
                _ => tidy.push_str(piece),
            }
        }
        tidy.into()
    }
}

/// Makes each run of slashes one slash.
pub fn single_slashes(path: &str) -> String {
    let mut characters: Vec<char> = path.chars().collect();
    characters.dedup_by(|next, last| *next == '/' && *last == '/');
    characters.into_iter().collect()
}

/// The client does not parse a key with an empty level, but lets one be joined on. It puts back a
/// directory's last slash itself.
fn literal_path(key: &str) -> Option<Path> {
    let mut levels = key.strip_suffix('/').unwrap_or(key).split('/');
    levels.try_fold(Path::ROOT, |path, level| Some(path.join(PathPart::parse(level).ok()?)))
}
