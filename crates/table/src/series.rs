//! A record that several processes keep, as numbered files of which the newest counts.
//!
//! Each change creates the next file only if it is absent, so all who share the record agree.

use serde::Serialize;
use serde::de::DeserializeOwned;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, ErrorKind, Result, bail, if_found};
use tarnfs_base::store::Location;

const MAX_TRIES: usize = 20;

/// The record, or its default before the first file.
pub fn newest<T: DeserializeOwned + Default>(env: &Env, directory: &Location) -> Result<T> {
    for _ in 0..MAX_TRIES {
        let names = env.store.names(directory)?.into_iter();
        let newest = names.filter(|it| it.ends_with(".json") && revision_of(it).is_some()).max();
        let Some(file) = newest.map(|name| directory.join(&name)) else { return Ok(T::default()) };
        if let Some(bytes) = if_found(env.store.get(&file))? {
            return serde_json::from_slice(&bytes).context(file);
        }
    }
    bail!(Conflict, "the record in {directory} keeps changing")
}

/// Stores a revision unless another process has first, and gives the record as it then is.
pub fn append<T: Serialize + DeserializeOwned + Default>(
    env: &Env,
    directory: &Location,
    revision: u64,
    record: &T,
) -> Result<T> {
    let file = directory.join(&format!("{revision:020}.json"));
    match env.store.put_new(&file, serde_json::to_vec(record)?.into()) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => newest(env, directory),
    }
}

/// Deletes the spent files, each of which is judged by its name and the revision that this begins
/// with. A failure is left for the next change to try again.
pub fn delete_where(env: &Env, directory: &Location, is_spent: impl Fn(&str, u64) -> bool) {
    for name in env.store.names(directory).unwrap_or_default() {
        if revision_of(&name).is_some_and(|revision| is_spent(&name, revision)) {
            env.store.delete(&directory.join(&name)).ok();
        }
    }
}

fn revision_of(name: &str) -> Option<u64> {
    name.get(..20)?.parse::<u32>().ok().map(u64::from)
}
