//! The names of Iceberg metadata files, and choosing the newest from a listing.

use tarnfs_base::store::ObjectInfo;

/// How a name may end. Early writers put `.gz` last.
const PLAIN: &str = ".metadata.json";
const GZIP: &str = ".gz.metadata.json";
const ENDINGS: [&str; 3] = [GZIP, PLAIN, ".metadata.json.gz"];

pub fn is_metadata(name: &str) -> bool {
    stem(name).is_some()
}

fn stem(name: &str) -> Option<&str> {
    ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).filter(|_| !name.starts_with('.'))
}

/// The `N` of `vN.metadata.json`, the layout in which a name is claimed by creating it.
pub fn hadoop_number(name: &str) -> Option<u64> {
    stem(name)?.strip_prefix('v')?.parse::<u32>().ok().map(u64::from)
}

/// The `N` of `NNNNN-uuid.metadata.json`, which only a catalog can say is current.
pub fn catalog_number(name: &str) -> Option<u64> {
    stem(name).filter(|_| !is_temporary(name))?.split_once('-')?.0.parse().ok()
}

/// Java writes a Hadoop version as `UUID.metadata.json`, and commits it by renaming it.
fn is_temporary(name: &str) -> bool {
    stem(name).is_some_and(|stem| uuid::Uuid::try_parse(stem).is_ok())
}

pub fn hadoop_name(number: u64, gzip: bool) -> String {
    format!("v{number}{}", if gzip { GZIP } else { PLAIN })
}

pub fn catalog_name(number: u64, id: uuid::Uuid) -> String {
    format!("{number:05}-{id}{PLAIN}")
}

pub fn is_gzip(name: &str) -> bool {
    !name.ends_with(PLAIN) || name.ends_with(GZIP)
}

/// The files that may be a table's newest. If there are several, their contents must decide.
pub fn candidates(files: &[ObjectInfo]) -> Vec<&ObjectInfo> {
    let name = |file: &'_ ObjectInfo| file.location.name().to_owned();
    // Of two spellings of one number, the earlier won the race.
    let numbered = files.iter().filter_map(|file| Some((hadoop_number(&name(file))?, file)));
    let hadoop =
        numbered.max_by_key(|(number, file)| (*number, -file.modified_ms)).map(|(_, file)| file);

    let is_other = |name: &str| {
        is_metadata(name)
            && hadoop_number(name).is_none()
            && !(hadoop.is_some() && is_temporary(name))
    };
    let others = files.iter().filter(|file| is_other(&name(file)));
    let others: Vec<_> = others.map(|file| (catalog_number(&name(file)), file)).collect();
    let highest = others.iter().map(|(number, _)| *number).max().flatten();
    // Numbers start again when a table is dropped and made again in the same place.
    let latest = others.iter().map(|(number, file)| (file.modified_ms, *number)).max();
    let likely = others.into_iter().filter(|(number, file)| {
        (number.is_some() && [highest, latest.and_then(|latest| latest.1)].contains(number))
            || Some((file.modified_ms, *number)) == latest
    });
    likely.map(|(_, file)| file).chain(hadoop).collect()
}
