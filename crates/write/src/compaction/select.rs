//! Chooses which files to compact, from metadata alone.
//!
//! Each rule bounds how often a byte is rewritten. A small file is merged only with others that
//! make it half as large again, so a row moves a logarithmic number of times. A file with dead
//! rows is rewritten once they are a fixed share of it, or once enough commits have passed to
//! pay for it.

use std::sync::Arc;

use tarnfs_base::error::Result;
use tarnfs_table::policy::MaintenancePolicy;
use tarnfs_table::{TableFile, WriteBase, WriteRules};

use crate::partitions::{self, Filter};

/// Merging reads all of a task's files at once.
const MAX_TASK_FILES: usize = 256;
/// While drops keep coming, fewer dead bytes than this are not worth a commit.
const MIN_DEAD_BYTES: u64 = 1 << 20;
/// The rewriting that one commit pays for, in a quiet table and in a busy one. At the default
/// `tarnfs.max-snapshots`, history then holds at most 2.5 GiB of files replaced this way.
const QUIET_BYTES_PER_COMMIT: u64 = 256 << 10;
const BUSY_BYTES_PER_COMMIT: u64 = 32 << 10;
/// However small the table, a few dead rows wait this many commits, so that names stay put.
const MIN_COMMITS: u64 = 32;

/// How much rewriting is worth doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// In the background, while drops keep coming.
    Busy,
    /// In the background, once they have paused.
    Quiet {
        /// Commits since the last pause, which pay for a file however recently it was rewritten.
        burst: u64,
    },
    /// Every dead row, small file and former partitioning.
    Thorough,
    /// Small files alone, however few.
    Pieces,
    /// Each partition whole, so that its files do not overlap in the sort order.
    Cluster {
        /// The order is new, so no file is in it yet.
        reordered: bool,
    },
}

/// Files of one partition to rewrite together.
pub struct CompactionTask {
    pub partition: String,
    pub files: Vec<Arc<dyn TableFile>>,
    /// Whether having fewer files is all that it could gain.
    pub only_merges: bool,
}

impl CompactionTask {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes()).sum()
    }
}

/// What the rules know of a file.
#[derive(Clone, Copy, Debug, Default)]
struct FileFacts {
    bytes: u64,
    /// The share of its rows that are dead, from 0 to 1.
    dead: f64,
    /// Commits since it was written.
    age: u64,
    /// A file group's logs, each of which its readers must open.
    logs: usize,
    former_partitioning: bool,
    in_sort_order: bool,
}

impl FileFacts {
    fn of(table: &dyn WriteBase, rules: &WriteRules, file: &dyn TableFile) -> Self {
        let age = table.sequence_number().saturating_sub(file.sequence_number());
        Self {
            bytes: file.bytes(),
            dead: (file.most_dead_rows() as f64 / file.rows().max(1) as f64).min(1.0),
            age: age.try_into().unwrap_or(0),
            logs: file.logs(),
            former_partitioning: file.partition().0 != rules.partition_spec.spec_id(),
            in_sort_order: file.sort_order_id() == Some(rules.sort_order.order_id),
        }
    }

    fn live_bytes(&self) -> u64 {
        (self.bytes as f64 * (1.0 - self.dead)) as u64
    }
}

/// The work that is due, the partitions with the most files first.
pub fn tasks(
    table: &dyn WriteBase,
    effort: Effort,
    only: &[Filter],
) -> Result<Vec<CompactionTask>> {
    let policy = table.policy()?;
    // A table that is plainly tidy is left without listing its files.
    let is_tidy = table.clean_file_count().is_some_and(|count| count < policy.min_files / 2);
    if is_tidy && matches!(effort, Effort::Busy | Effort::Quiet { .. }) {
        return Ok(Vec::new());
    }
    let (files, write_rules) = (table.compaction_units()?, table.rules()?);
    let touched = files.iter().filter(|file| file.slice().dead.is_some());
    let touched_bytes = touched.fold(0, |sum, file| file.bytes().saturating_add(sum));
    let selector = Selector { policy: &policy, effort, touched_bytes };
    let mut tasks = Vec::new();
    for group in partitions::group(&files) {
        let facts: Vec<_> =
            group.iter().map(|file| FileFacts::of(table, &write_rules, &**file)).collect();
        for chosen in selector.choose(&facts) {
            let levels = table.partition_levels(&*group[0])?;
            // A former partitioning may lack the level asked for, and so hold some of its rows.
            if only.is_empty() || only.iter().any(|filter| filter.covers(&levels) != Some(false)) {
                let files = chosen.iter().map(|&index| group[index].clone()).collect();
                let only_merges = !matches!(effort, Effort::Cluster { .. })
                    && !(chosen.iter().map(|&index| &facts[index]))
                        .any(|file| selector.is_due(file) || file.former_partitioning);
                tasks.push(CompactionTask {
                    partition: partitions::path(&levels),
                    files,
                    only_merges,
                });
            }
        }
    }
    tasks.sort_by_key(|task| std::cmp::Reverse(task.files.len()));
    Ok(tasks)
}

/// The tasks that write all of some units again, however tidy they are.
pub fn tasks_for(
    table: &dyn WriteBase,
    units: &[Arc<dyn TableFile>],
) -> Result<Vec<CompactionTask>> {
    let (policy, rules) = (table.policy()?, table.rules()?);
    let selector = Selector { policy: &policy, effort: Effort::Thorough, touched_bytes: 0 };
    let mut tasks = Vec::new();
    for group in partitions::group(units) {
        let facts: Vec<_> = group.iter().map(|it| FileFacts::of(table, &rules, &**it)).collect();
        let partition = partitions::path(&table.partition_levels(&*group[0])?);
        tasks.extend(selector.pack(&facts, 0..group.len()).into_iter().map(|chosen| {
            let files = chosen.iter().map(|&index| group[index].clone()).collect();
            CompactionTask { partition: partition.clone(), files, only_merges: false }
        }));
    }
    tasks.sort_by(|a, b| a.partition.cmp(&b.partition));
    Ok(tasks)
}

struct Selector<'a> {
    policy: &'a MaintenancePolicy,
    effort: Effort,
    /// The size of all of the table's files that have dead rows.
    touched_bytes: u64,
}

impl Selector<'_> {
    /// The indexes of the files of each task for one partition.
    fn choose(&self, files: &[FileFacts]) -> Vec<Vec<usize>> {
        let mut order: Vec<usize> = (0..files.len()).collect();
        if let Effort::Cluster { reordered } = self.effort {
            let done = matches!(files, [only] if only.in_sort_order && !self.is_due(only));
            return if done && !reordered { Vec::new() } else { vec![order] };
        }
        order.sort_by_key(|&index| files[index].live_bytes());
        let (due, rest): (Vec<_>, Vec<_>) =
            order.iter().partition(|&&index| self.is_due(&files[index]));
        let mut merged =
            due.iter().fold(0, |sum, &index: &usize| files[index].live_bytes().saturating_add(sum));
        let mut small = 0;
        for (count, &index) in rest.iter().enumerate() {
            let bytes = files[index].live_bytes();
            if bytes >= self.policy.target_bytes / 4 * 3 {
                break;
            }
            if bytes / 2 <= merged || matches!(self.effort, Effort::Thorough | Effort::Pieces) {
                small = count + 1;
            }
            merged = merged.saturating_add(bytes);
        }
        if due.is_empty() && small < self.min_files() {
            return Vec::new();
        }
        let mut tasks = self.pack(files, rest[..small].iter().chain(&due).copied());
        tasks.retain(|task| task.len() > 1 || task.iter().any(|&index| self.is_due(&files[index])));
        tasks
    }

    fn is_due(&self, file: &FileFacts) -> bool {
        let worn = file.dead >= self.policy.dead_ratio;
        let paid = |commits: u64, rate: u64| {
            file.dead > 0.0
                && commits >= MIN_COMMITS
                && commits.saturating_mul(rate) >= self.touched_bytes
        };
        let dead_bytes = file.bytes.saturating_sub(file.live_bytes());
        match self.effort {
            Effort::Busy | Effort::Quiet { .. } if file.logs >= 2 * self.min_files() => true,
            Effort::Busy => {
                (worn && dead_bytes >= MIN_DEAD_BYTES) || paid(file.age, BUSY_BYTES_PER_COMMIT)
            }
            Effort::Quiet { burst } => worn || paid(file.age.max(burst), QUIET_BYTES_PER_COMMIT),
            Effort::Pieces => false,
            Effort::Thorough | Effort::Cluster { .. } => {
                file.dead > 0.0 || file.logs > 0 || file.former_partitioning
            }
        }
    }

    fn min_files(&self) -> usize {
        match self.effort {
            Effort::Busy => self.policy.min_files,
            Effort::Quiet { .. } => self.policy.min_files.div_ceil(2).max(2),
            Effort::Thorough | Effort::Pieces | Effort::Cluster { .. } => 2,
        }
    }

    /// Fills tasks up to the target size, so that each gives about one file.
    fn pack(&self, files: &[FileFacts], chosen: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
        let mut tasks: Vec<Vec<usize>> = Vec::new();
        let mut bytes = 0_u64;
        for index in chosen {
            bytes = bytes.saturating_add(files[index].live_bytes());
            match tasks.last_mut() {
                Some(task) if bytes <= self.policy.target_bytes && task.len() < MAX_TASK_FILES => {
                    task.push(index)
                }
                _ => {
                    tasks.push(vec![index]);
                    bytes = files[index].live_bytes();
                }
            }
        }
        tasks
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    const KIB: u64 = 1 << 10;
    const MIB: u64 = 1 << 20;
    const QUIET: Effort = Effort::Quiet { burst: 0 };

    fn clean(bytes: u64) -> FileFacts {
        FileFacts { bytes, ..FileFacts::default() }
    }

    fn choose(effort: Effort, files: &[FileFacts]) -> Vec<Vec<usize>> {
        let policy = MaintenancePolicy::read(&HashMap::new()).unwrap();
        let touched_bytes =
            files.iter().filter(|file| file.dead > 0.0).map(|file| file.bytes).sum();
        Selector { policy: &policy, effort, touched_bytes }.choose(files)
    }

    #[test]
    fn a_hundred_small_files_merge_and_leave_the_large_one_alone() {
        let mut files = vec![clean(2 * KIB); 100];
        files.push(clean(10 * MIB));
        assert_eq!(choose(Effort::Busy, &files), [Vec::from_iter(0..100)]);
    }

    #[test]
    fn a_trickle_of_small_files_rewrites_each_byte_a_few_times_and_leaves_few_files() {
        for effort in [Effort::Busy, QUIET] {
            let (mut files, mut rewritten) = (vec![clean(300 * MIB)], 0);
            for _ in 0..10_000 {
                files.push(clean(4 * KIB));
                if let [task] = choose(effort, &files).as_slice() {
                    let bytes: u64 = task.iter().map(|&index| files[index].bytes).sum();
                    let others = (0..files.len()).filter(|index| !task.contains(index));
                    files = others.map(|index| files[index]).chain([clean(bytes)]).collect();
                    rewritten += bytes;
                }
                assert!(files.len() <= 24, "{effort:?} left {} files", files.len());
            }
            assert!(rewritten <= 15 * 10_000 * 4 * KIB, "{effort:?} rewrote {rewritten} bytes");
        }
    }

    #[test]
    fn a_few_dead_rows_wait_until_commits_have_paid_for_the_rewrite() {
        let touched =
            |age| [FileFacts { bytes: 100 * MIB, dead: 0.001, age, ..FileFacts::default() }];
        assert!(choose(QUIET, &touched(399)).is_empty());
        assert_eq!(choose(QUIET, &touched(400)), [[0]]);
        assert_eq!(choose(Effort::Quiet { burst: 400 }, &touched(1)), [[0]]);
        assert!(choose(Effort::Busy, &touched(400)).is_empty());
        assert_eq!(choose(Effort::Thorough, &touched(1)), [[0]]);
    }

    #[test]
    fn a_worn_file_is_rewritten_at_once_unless_it_is_tiny_and_the_table_busy() {
        let worn = |bytes| [FileFacts { bytes, dead: 0.25, ..FileFacts::default() }];
        assert_eq!(choose(Effort::Busy, &worn(600 * MIB)), [[0]]);
        assert!(choose(Effort::Busy, &worn(KIB)).is_empty());
        assert_eq!(choose(QUIET, &worn(KIB)), [[0]]);
    }

    #[test]
    fn files_that_cannot_share_a_target_file_are_left() {
        assert!(choose(Effort::Thorough, &[clean(300 * MIB); 20]).is_empty());
        assert_eq!(choose(Effort::Thorough, &[clean(200 * MIB); 5]), [[0, 1], [2, 3]]);
    }
}
