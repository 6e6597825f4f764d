//! A dropped `.zip`, as the files in it.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use tempfile::NamedTempFile;
use zip::ZipArchive;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Error, Result, bail, err};

use crate::{Input, limits};

/// The files of an archive in the order of their names, or any other input as it is. They are
/// unpacked under names of our own, and together may have `most_bytes`.
pub fn unpacked(env: &Env, input: Input, most_bytes: u64) -> Result<Vec<Input>> {
    if !input.name.to_lowercase().ends_with(".zip") {
        return Ok(vec![input]);
    }
    unpack(env, &input, most_bytes).context(&input.name)
}

fn unpack(env: &Env, archive: &Input, most_bytes: u64) -> Result<Vec<Input>> {
    let file = File::open(&archive.path)?;
    let stored = file.metadata()?.len();
    let mut zip = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    if zip.len() > limits::ZIP_MEMBERS {
        bail!(Limit, "the archive has more than the limit of {} files", limits::ZIP_MEMBERS);
    }
    let (mut members, mut total) = (Vec::new(), 0u64);
    for index in 0..zip.len() {
        let mut member = zip.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(member.name_raw()).replace(char::is_control, " ");
        if member.is_dir() || is_litter(&name) {
            continue;
        }
        let size = member.size();
        total = total.saturating_add(size);
        limits::check_expansion(stored, total)?;
        if total > most_bytes {
            bail!(
                Limit,
                "unpacked, it is over the limit of {most_bytes} bytes: split it, or raise --max-drop-size"
            );
        }
        let mut copy = NamedTempFile::new_in(env.cache.scratch_dir())?;
        // Reading to the end checks the member's checksum, and one byte more finds a false size.
        let copied = io::copy(&mut member.by_ref().take(size.saturating_add(1)), &mut copy);
        let copied = copied.map_err(|error| {
            if error.raw_os_error().is_some() { error.into() } else { damaged(error) }
        })?;
        if copied != size {
            return Err(damaged(format_args!("{name} is not of the size that it states")));
        }
        let copy = Arc::new(copy.into_temp_path());
        let input = Input::new(copy.to_path_buf(), format!("{}/{name}", archive.name));
        let own = name.rsplit(['/', '\\']).skip(1).filter_map(tarnfs_table::parse_level);
        let (levels, inbox) =
            (archive.levels.iter().cloned().chain(own).collect(), archive.inbox.clone());
        members.push(Input { levels, inbox, temporary: Some(copy), ..input });
    }
    members.sort_by(|a, b| a.name.cmp(&b.name));
    if members.is_empty() {
        bail!(Invalid, "the archive has no file in it");
    }
    Ok(members)
}

/// What macOS and Windows add to an archive of a folder.
fn is_litter(path: &str) -> bool {
    let name = path.rsplit(['/', '\\']).next().unwrap_or_default().to_lowercase();
    path.starts_with("__MACOSX/")
        || name.starts_with("._")
        || [".ds_store", "thumbs.db", "desktop.ini"].contains(&name.as_str())
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    err!(
        Invalid,
        "the archive cannot be read ({cause}); it may be cut short, encrypted, or not deflated"
    )
}
