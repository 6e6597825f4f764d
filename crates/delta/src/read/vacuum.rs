//! Which versions have lost a file to `VACUUM`, which need leave no trace in the log.

use std::collections::HashSet;
use std::sync::Arc;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_base::store::Location;

use super::history::DeltaVersion;
use crate::actions::Commit;

/// Tells for each version whether all its files are still stored. Only a file that a later commit
/// removed can have been vacuumed, so this goes back through the commits from the newest.
pub fn whole_versions(
    env: &Env,
    root: &Location,
    versions: &[Arc<DeltaVersion>],
) -> Result<Vec<bool>> {
    let mut whole = vec![true; versions.len()];
    let later = versions.get(1..).unwrap_or_default();
    let only_adds = env.parallel_io(later.iter().collect(), |version| version.only_adds(env))?;
    if only_adds.iter().all(|only_adds| *only_adds) {
        return Ok(whole);
    }
    let stored: HashSet<_> = env.store.walk(root)?.into_iter().map(|file| file.location).collect();
    // A walk follows no symbolic link, so a local file that it misses may still be there.
    let is_gone = |file: &Location| {
        file.relative_to(root).is_some()
            && !stored.contains(file)
            && !file.local().is_some_and(std::path::Path::exists)
    };
    let mut lost = HashSet::new();
    for (before, version) in later.iter().enumerate().rev() {
        if !only_adds[before] || !lost.is_empty() {
            let commit = Commit::read(env, root, version)?;
            for add in &commit.added {
                lost.remove(&add.stored_files(root)?);
            }
            for remove in &commit.removed {
                lost.extend(Some(remove.stored_files(root)?).filter(|it| it.iter().any(is_gone)));
            }
        }
        whole[before] = lost.is_empty();
    }
    Ok(whole)
}
