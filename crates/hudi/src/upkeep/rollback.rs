//! Rollback to a snapshot, as one more commit.
//!
//! Hudi's own restore deletes every later commit. Here each file group that has changed since is
//! retired instead, and its earlier rows are written as a new group. History stays whole, and an
//! incremental reader sees the rows that came back.

use std::sync::Arc;

use tarnfs_base::error::Result;
use tarnfs_base::memory::Purpose;
use tarnfs_table::{
    CommitNote, CommitOutcome, CompactionPace, GroupId, Snapshot, retry_lost_races, tags,
};

use crate::HudiTable;
use crate::read::groups::TimelinePoint;
use crate::write::instants::Action;
use crate::write::keys::BUCKET_DIGITS;
use crate::write::pending::{BaseFiles, PendingWrite};
use crate::write::{HudiHead, LiveGroup, LiveGroups, NewCommit, Turn};

/// The working memory of a rewrite, whatever its size.
const MEMORY: usize = 64 << 20;

pub fn roll_back(head: &HudiHead, snapshot: &str, dry_run: bool) -> Result<Snapshot> {
    if dry_run {
        return head.decide(true, |table| Ok((None, tags::find(&**table, snapshot)?.clone())));
    }
    let env = head.newest.get().env.clone();
    let _memory = env.memory.reserve(Purpose::Write, MEMORY);
    retry_lost_races(head, || {
        let mut turn = head.turn()?;
        turn.check_alone()?;
        let target = tags::find(&*turn.base, snapshot)?.clone();
        Ok(restore(&mut turn, &target.id)?.map(|()| target))
    })
}

fn restore(turn: &mut Turn, id: &str) -> Result<CommitOutcome<()>> {
    let table = turn.base.clone();
    let rank = table.rank_of(id)?;
    if rank == table.newest().last {
        return Ok(CommitOutcome::Landed(()));
    }
    let (then, now, writer) = (
        table.groups_at(&TimelinePoint::at(rank), &|_| true)?,
        table.live_groups()?,
        table.writer()?,
    );
    let (returning, replaced) = (
        only_in(&then, &now),
        only_in(&now, &then).iter().map(|group| group.id.clone()).collect::<Vec<_>>(),
    );
    if turn.stop_clustering(replaced.iter())? {
        return Ok(CommitOutcome::Lost);
    }
    let CommitOutcome::Landed(write) = PendingWrite::begin(turn, Action::Replace, None)? else {
        return Ok(CommitOutcome::Lost);
    };
    write.open_partitions(returning.iter().map(|group| &*group.id.partition).collect())?;
    for group in returning {
        let bucket = group.id.id.get(..BUCKET_DIGITS).filter(|_| writer.keys.has_buckets());
        let id = GroupId {
            partition: group.id.partition.clone(),
            id: bucket.unwrap_or_default().into(),
        };
        let job = BaseFiles {
            group: &id,
            previous: None,
            kept: &group.all_rows(&table)?,
            new_rows: None,
            changes_kept_rows: true,
            counts: (0, 0),
        };
        write.write_base(&writer.columns, job, &CompactionPace::FULL)?;
    }
    let note = CommitNote {
        restores: Some(id.to_owned()),
        ..CommitNote::keeping(table.remembered_at(rank))
    };
    Ok(turn
        .complete(
            &write,
            NewCommit { operation: "INSERT_OVERWRITE", schema: None, note: Some(note), replaced },
        )?
        .map(drop))
}

/// The groups that one version has, with the same rows, and another has not.
fn only_in<'a>(version: &'a LiveGroups, other: &LiveGroups) -> Vec<&'a Arc<LiveGroup>> {
    version
        .groups
        .iter()
        .filter(|group| other.find(&group.id).is_none_or(|same| same.version() != group.version()))
        .collect()
}

impl HudiTable {
    /// The deletes that were remembered once the write of a rank had completed.
    pub(crate) fn remembered_at(&self, rank: usize) -> tarnfs_table::RememberedDeletes {
        let note = self.commits.iter().take(rank + 1).rev().find_map(|commit| commit.note());
        note.map(|note| note.remembered_deletes.clone()).unwrap_or_default()
    }
}
