//! An inbox's guards against a file that is sent twice, or that would delete too much.

use std::collections::HashMap;
use std::sync::Arc;

use tarnfs_base::error::{Result, bail};
use tarnfs_input::{DropMode, InboxSettings, OnDuplicate, RowLimit};
use tarnfs_table::{Counts, DropSource, TableFile, WriteBase};

use crate::{DropOutcome, DropRequest};

/// That of no bytes. A job's empty parts are in every one of its drops.
const EMPTY_SHA256: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

impl DropRequest {
    pub(crate) fn settings(&self, base: &dyn WriteBase) -> Result<InboxSettings> {
        if self.inputs.iter().any(|input| input.is_routed) {
            return InboxSettings::read(&Default::default(), None);
        }
        let inbox = self.inputs.first().and_then(|input| input.inbox.as_deref());
        InboxSettings::read(&base.description().properties, inbox)
    }

    /// Whether it must not be applied if an earlier drop had one of its files.
    pub(crate) fn may_duplicate(&self, base: &dyn WriteBase, earlier: &[DropSource]) -> bool {
        self.sources.iter().any(|own| earlier.iter().any(|source| source.sha256 == own.sha256))
            && self.settings(base).is_ok_and(|it| it.duplicates != OnDuplicate::Apply)
    }

    /// The outcome of a drop that its inbox skips, since retained history has its files.
    pub(crate) fn as_duplicate(&self, base: &dyn WriteBase) -> Result<Option<DropOutcome>> {
        let policy = self.settings(base)?.duplicates;
        // A file of keys may have the bytes of the file that inserted them.
        if policy == OnDuplicate::Apply || self.mode == DropMode::Delete {
            return Ok(None);
        }
        let mut history = HashMap::new();
        for snapshot in base.snapshots() {
            history.extend(
                snapshot.sources.iter().map(|source| (content(source), (source, snapshot))),
            );
        }
        let mut files = self.sources.iter().filter(|source| source.sha256 != EMPTY_SHA256);
        let known = |file: &DropSource| history.get(&content(file));
        let Some((file, (earlier, snapshot))) = files.clone().find_map(|it| Some((it, known(it)?)))
        else {
            return Ok(None);
        };
        if policy == OnDuplicate::Skip && files.all(|file| known(file).is_some()) {
            let snapshot = Some(snapshot.id.clone());
            return Ok(Some(DropOutcome {
                snapshot,
                is_duplicate: true,
                ..DropOutcome::default()
            }));
        }
        let why = if policy == OnDuplicate::Skip {
            "other files of this drop were not"
        } else {
            "the inbox refuses duplicates"
        };
        bail!(
            Invalid,
            "{}: the same bytes were committed as {} in {}, and {why}",
            file.name,
            earlier.name,
            snapshot.name()
        )
    }
}

/// All that decides a file's rows: its bytes, and the `column=value` directories above it.
fn content(file: &DropSource) -> String {
    let levels = file.name.rsplit('/').skip(1).filter(|name| name.contains('='));
    levels.chain([&*file.sha256]).collect::<Vec<_>>().join("/")
}

/// Refuses a replace or an overwrite that deletes more than its inbox allows.
pub fn check_deletes(
    base: &dyn WriteBase,
    files: &[Arc<dyn TableFile>],
    (mode, limit): (DropMode, Option<RowLimit>),
    is_empty: bool,
    counts: Counts,
) -> Result<()> {
    // With no key every row is deleted and inserted again, so only the shortfall is a loss.
    let is_keyed = !base.rules()?.key.is_empty();
    let deleted = counts.deleted.saturating_sub(if is_keyed { 0 } else { counts.inserted });
    let Some(limit) = limit else {
        if mode == DropMode::Replace && is_empty && deleted > 0 {
            bail!(
                Invalid,
                "the file has no rows, and would empty the table; max-deletes=100% allows that"
            );
        }
        return Ok(());
    };
    let live = files
        .iter()
        .map(|file| Ok(file.rows().saturating_sub(file.slice().dead_rows(base.env())?.len())));
    let rows = live.sum::<Result<u64>>()?;
    if deleted > limit.among(rows) {
        bail!(
            Invalid,
            "it would delete {deleted} of the table's {rows} rows, and max-deletes is {limit}; check that the file is whole, or raise the limit"
        );
    }
    Ok(())
}
