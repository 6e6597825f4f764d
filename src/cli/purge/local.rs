//! What is held of a table outside it: this machine's caches, and the drops that are kept.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Serialize;

use tarnfs_base::cache::Cache;
use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, ErrorKind, Result, if_found};
use tarnfs_base::store::{Location, redact};
use tarnfs_input::Input;
use tarnfs_table::purge::LAST_PURGE;
use tarnfs_table::{WriteBase, parse_level};
use tarnfs_write::repair::KeySearch;

use crate::cli::{EnvArgs, TableArgs};
use crate::mirror::{COPIES, JOURNAL};
use crate::vfs::inbox::REASON_SUFFIX;
use crate::vfs::tree::{CONTROL, MIRROR_INBOX, MIRROR_REJECTED};

/// A file that is not the table's rows is searched as text, up to this size.
const MAX_TEXT_BYTES: u64 = 64 << 20;

#[derive(Serialize)]
pub struct KeptDrop {
    pub path: String,
    /// False for a file that cannot be read as the table's rows, and may only seem to hold a key.
    #[serde(rename = "certain")]
    pub is_certain: bool,
}

/// The table's directory in each of this machine's mounts that this user can see it in.
pub fn mounted_directories(target: &TableArgs, table: &Location) -> Result<Vec<PathBuf>> {
    let mounts = fs::read("/proc/self/mounts").context("/proc/self/mounts")?;
    let (mounts, given) = (String::from_utf8_lossy(&mounts), Location::given(&target.table).ok());
    let given = given.as_ref().and_then(Location::local).filter(|_| target.catalog.is_none());
    let directory = |line: &str| {
        let mut fields = line.split(' ').map(unescaped);
        let (source, point) = (fields.next()?, PathBuf::from(fields.next()?));
        fields.next().filter(|kind| kind == "fuse.tarnfs")?;
        let directory = match (&target.catalog, given) {
            (_, Some(given)) if given.starts_with(&point) => given.to_owned(),
            (Some(catalog), _) => {
                let status = fs::read(point.join(CONTROL).join("status.json")).ok()?;
                let status: serde_json::Value = serde_json::from_slice(&status).ok()?;
                let separator = if target.table.contains('/') { "/" } else { "." };
                (status["catalog"] == *redact(catalog))
                    .then(|| point.join(target.table.replace(separator, "/")))?
            }
            _ => point.join(table.relative_to(&Location::parse(&source).ok()?)?),
        };
        directory.join("README").exists().then_some(directory)
    };
    Ok(mounts.lines().filter_map(directory).collect())
}

/// A field of the mount table, in which four characters are written in octal.
fn unescaped(field: &str) -> String {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(field.to_owned(), |text, (octal, plain)| text.replace(octal, plain))
}

/// The staged, waiting and rejected files, and the reasons beside them, that may hold a key.
pub fn kept_drops(tables: &[PathBuf], keys: &KeySearch) -> Vec<KeptDrop> {
    let (mut found, named) = (Vec::new(), keys.inboxes());
    // Nothing in `rejected/` says which inbox a drop came by.
    let any_inbox = named.iter().cloned().map(Some).chain([None]).collect();
    let rejected = DropPlace { inboxes: any_inbox, levels: Vec::new() };
    for table in tables {
        for entry in table.join("inbox").read_dir().into_iter().flatten().flatten() {
            let inbox = entry.file_name().into_string().ok().filter(|name| named.contains(name));
            let place = DropPlace { inboxes: vec![inbox], levels: Vec::new() };
            search(&entry.path(), &place, keys, &mut found);
        }
        search(&table.join("rejected"), &rejected, keys, &mut found);
        if let Some(root) = table.ancestors().skip(1).find(|it| it.join(CONTROL).is_dir()) {
            for area in [MIRROR_INBOX, MIRROR_REJECTED] {
                search(&root.join(area), &DropPlace::default(), keys, &mut found);
            }
        }
    }
    found.sort_by(|a, b| a.path.cmp(&b.path));
    found
}

/// The copies that a crash left in a mirror's journal, and that may hold a key. They have other
/// tables' events too. Unless it is named, a journal is sought in each directory above the table.
pub fn journaled_drops(
    env: &Env,
    table: &Location,
    named: Option<&str>,
    keys: &KeySearch,
) -> Result<Vec<KeptDrop>> {
    let journals = match named {
        Some(directory) => vec![Location::given(directory)?],
        None => table.ancestors().skip(1).map(|above| above.join(JOURNAL)).collect(),
    };
    let mut found = Vec::new();
    for journal in journals {
        let copies = match env.store.list(&journal.join(COPIES)) {
            // The user's rights may end at the warehouse, or at the table.
            Err(error) if named.is_none() && error.kind() == ErrorKind::Denied => continue,
            listed => listed?.files,
        };
        for copy in copies {
            let packed = (copy.size <= MAX_TEXT_BYTES).then(|| env.store.get(&copy.location));
            let Some(packed) = if_found(packed.transpose())? else { continue };
            let text = packed.and_then(|it| text_in(zstd::Decoder::new(&*it).ok()?));
            if text.is_none_or(|text| keys.may_be_in_text(&text)) {
                found.push(KeptDrop { path: copy.location.to_string(), is_certain: false });
            }
        }
    }
    Ok(found)
}

/// What the place of a kept drop says about how to read it.
#[derive(Clone, Default)]
struct DropPlace {
    /// Those that it may have come by, where `None` is the table's own. A drop for many tables has
    /// none, and is searched only as text.
    inboxes: Vec<Option<String>>,
    /// The `column=value` directories above it.
    levels: Vec<(String, Option<String>)>,
}

/// What this user may not read is named too.
fn search(path: &Path, place: &DropPlace, keys: &KeySearch, found: &mut Vec<KeptDrop>) {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let is_certain = match path.read_dir() {
        Ok(entries) => {
            let mut within = place.clone();
            within.levels.extend(parse_level(&name));
            return entries.flatten().for_each(|it| search(&it.path(), &within, keys, found));
        }
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return,
        Err(_) => {
            let read_by = |inbox: &Option<String>| {
                let (levels, inbox) = (place.levels.clone(), inbox.clone());
                let file = Input::new(path.to_owned(), name.clone());
                keys.are_in_drop(&Input { levels, inbox, ..file })
            };
            let inboxes = place.inboxes.iter().filter(|_| !name.ends_with(REASON_SUFFIX));
            let verdicts: Vec<_> = inboxes.map(read_by).collect();
            let is_unread = verdicts.is_empty() || verdicts.contains(&None);
            if verdicts.contains(&Some(true)) {
                !verdicts.contains(&Some(false))
            } else if is_unread && text_of(path).is_none_or(|text| keys.may_be_in_text(&text)) {
                false
            } else {
                return;
            }
        }
    };
    found.push(KeptDrop { path: path.display().to_string(), is_certain });
}

fn text_of(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|file| file.len() <= MAX_TEXT_BYTES)?;
    text_in(fs::File::open(path).ok()?)
}

fn text_in(bytes: impl Read) -> Option<String> {
    let text = std::io::read_to_string(bytes.take(MAX_TEXT_BYTES + 1)).ok()?;
    (text.len() as u64 <= MAX_TEXT_BYTES && !text.contains('\0')).then_some(text)
}

/// Has every cache that this command can reach emptied. Any other is when it next meets the table.
pub fn empty_caches(args: &EnvArgs, table: &dyn WriteBase, mounted: &[PathBuf]) -> Result<()> {
    let Some(purge) = table.description().properties.get(LAST_PURGE) else { return Ok(()) };
    table.env().cache.empty_once(purge)?;
    // A mount asks the store before it says that a snapshot does not exist.
    mounted.iter().for_each(|table| _ = table.join("snapshots/0-newest").metadata());
    let defaults = EnvArgs { cache_dir: None, ..args.clone() }.cache_root();
    let slots = defaults.read_dir().into_iter().flatten().flatten().map(|slot| slot.path());
    for slot in slots.filter(|slot| slot.join("entries").is_dir()) {
        match Cache::open(&slot, args.cache_size.as_u64(), Default::default()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            cache => cache?.empty_once(purge)?,
        }
    }
    Ok(())
}
