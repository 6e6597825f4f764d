//! Where each rewritten row came from, so that deletes committed meanwhile can be carried over.
//!
//! The origins go to a scratch file in the order of the new rows. A compaction's commit asks where
//! the newly dead rows landed, and asks again after each lost race. Reading the whole file would
//! take so long that a busy table won every race. So only rows that died since the last answer are
//! looked for, and only in the blocks of the file that may have them. For that, each input is cut
//! into stretches of consecutive rows, and memory holds the stretches that each block draws on.
//! Sorting tens of millions of shuffled rows makes too many to hold, and most blocks are then read.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use arrow::datatypes::ToByteSlice;
use hashbrown::HashSet;
use roaring::RoaringTreemap;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result};

/// An origin is an input's number above this many bits of position.
const POSITION_BITS: u32 = 40;
/// The length of a block of new rows, and of a stretch of an input's rows.
const BLOCK_ROWS: usize = 1024;
/// The blocks' stretches take at most this fraction of the memory limit.
const MEMORY_SHARE: usize = 32;

pub fn origin(input: usize, position: u64) -> u64 {
    (input as u64) << POSITION_BITS | position
}

fn stretch(origin: u64) -> u64 {
    origin / BLOCK_ROWS as u64
}

pub struct Origins {
    file: File,
    blocks: Vec<Block>,
    /// How many more stretches the blocks may hold.
    room: usize,
    /// The positions in each input that were last asked for.
    asked: Vec<RoaringTreemap>,
    /// The numbers of the new rows that those became.
    answer: RoaringTreemap,
}

struct Block {
    rows: usize,
    /// `None` where there was no room for them.
    stretches: Option<Box<[u64]>>,
}

impl Origins {
    pub fn new(env: &Env) -> Result<Self> {
        let (blocks, asked, answer) = Default::default();
        let room = env.memory.limit() / MEMORY_SHARE / size_of::<u64>();
        Ok(Self { file: env.cache.scratch()?, blocks, room, asked, answer })
    }

    /// Notes the origins of the next new rows.
    pub fn push(&mut self, origins: &[u64]) -> Result<()> {
        for block in origins.chunks(BLOCK_ROWS) {
            let runs = block.chunk_by(|a, b| stretch(*a) == stretch(*b));
            let mut stretches: Vec<_> = runs.map(|run| stretch(run[0])).collect();
            stretches.sort_unstable();
            stretches.dedup();
            let stretches = self.room.checked_sub(stretches.len()).map(|left| {
                self.room = left;
                stretches[..].into()
            });
            self.blocks.push(Block { rows: block.len(), stretches });
        }
        self.file.write_all(origins.to_byte_slice()).context("cache directory")
    }

    /// Given positions in each input, the numbers of those rows among the new ones.
    pub fn trace(&mut self, positions: Vec<RoaringTreemap>) -> Result<&RoaringTreemap> {
        // After a rollback there may be fewer than before.
        let has_grown = self.asked.len() == positions.len()
            && self.asked.iter().zip(&positions).all(|(before, now)| before.is_subset(now));
        if !has_grown {
            self.asked = vec![RoaringTreemap::new(); positions.len()];
            self.answer.clear();
        }
        let further = positions.iter().zip(&self.asked).map(|(now, before)| now - before);
        let found = self.find(&further.collect::<Vec<_>>())?;
        self.answer |= found;
        self.asked = positions;
        Ok(&self.answer)
    }

    fn find(&self, positions: &[RoaringTreemap]) -> Result<RoaringTreemap> {
        if positions.iter().all(RoaringTreemap::is_empty) {
            return Ok(RoaringTreemap::new());
        }
        let mut wanted = HashSet::new();
        // This small table turns most rows away before the bitmaps are asked.
        let mut suspect = vec![false; 1 << 20];
        let slot = |position: u64| position as usize % (1 << 20);
        for (input, positions) in positions.iter().enumerate() {
            for position in positions {
                wanted.insert(stretch(origin(input, position)));
                suspect[slot(position)] = true;
            }
        }
        let is_sought = |origin: u64| {
            let (input, position) = (origin >> POSITION_BITS, origin % (1 << POSITION_BITS));
            suspect[slot(position)]
                && positions.get(input as usize).is_some_and(|it| it.contains(position))
        };
        let (mut found, mut buffer, mut first) = (RoaringTreemap::new(), [[0; 8]; BLOCK_ROWS], 0);
        for Block { rows, stretches } in &self.blocks {
            let may_have = |stretches: &[u64]| stretches.iter().any(|it| wanted.contains(it));
            if stretches.as_deref().is_none_or(may_have) {
                let origins = &mut buffer[..*rows];
                self.file.read_exact_at(origins.as_flattened_mut(), first * 8)?;
                let numbered = origins.iter().map(|it| u64::from_ne_bytes(*it)).zip(first..);
                found.extend(numbered.filter(|(origin, _)| is_sought(*origin)).map(|(_, row)| row));
            }
            first += *rows as u64;
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INPUTS: usize = 3;
    const ROWS: u64 = 20_000;

    fn noted(order: &[(usize, u64)], room: usize) -> Origins {
        let directory = tempfile::tempdir().unwrap();
        let mut origins = Origins::new(&Env::for_test(directory.path())).unwrap();
        origins.room = room;
        let all: Vec<_> = order.iter().map(|(input, position)| origin(*input, *position)).collect();
        all.chunks(2_500).for_each(|batch| origins.push(batch).unwrap());
        origins
    }

    fn merged() -> Vec<(usize, u64)> {
        (0..ROWS).flat_map(|position| (0..INPUTS).map(move |input| (input, position))).collect()
    }

    #[test]
    fn rows_are_traced_in_any_order_as_the_dead_grow_and_shrink() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut shuffled = merged();
        random.shuffle(&mut shuffled);
        for (order, room) in [(merged(), 1_000), (merged(), 50), (shuffled, 1_000)] {
            let (mut origins, mut dead) =
                (noted(&order, room), vec![RoaringTreemap::new(); INPUTS]);
            for (round, count) in [0, 1, 5, 3_000, 2, 0].into_iter().enumerate() {
                if round == 4 {
                    dead[1].clear();
                }
                (0..count)
                    .for_each(|_| _ = dead[random.usize(..INPUTS)].insert(random.u64(..ROWS)));
                let rows =
                    order.iter().zip(0..).filter(|((input, at), _)| dead[*input].contains(*at));
                let expected: RoaringTreemap = rows.map(|(_, row)| row).collect();
                assert_eq!(origins.trace(dead.clone()).unwrap(), &expected, "round {round}");
            }
        }
    }

    #[test]
    fn only_the_blocks_of_newly_dead_rows_are_read() {
        let (mut origins, mut dead) =
            (noted(&merged(), 1_000), vec![RoaringTreemap::new(); INPUTS]);
        dead[0].insert(ROWS - 1);
        origins.trace(dead.clone()).unwrap();
        // Any read past the first tenth of the file now fails.
        origins.file.set_len(ROWS * INPUTS as u64 * 8 / 10).unwrap();
        dead[2].insert(1);
        assert!(origins.trace(dead).unwrap().iter().eq([5, (ROWS - 1) * INPUTS as u64]));
    }
}
