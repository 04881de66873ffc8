//! The bitonic sort, for rows that fit in shared memory. A block takes several rows if they are short.
//!
//! A bitonic sort doubles the length of its sorted runs in each *stage*. Alternate runs ascend and descend, so two
//! neighbours make one bitonic sequence, which compare-exchanges at halving distances then sort:
//!
//! ```text
//! runs of 2     2 7 6 1
//! distance 2    2 1 6 7
//! distance 1    1 2 6 7
//! ```
//!
//! The first runs are made by each thread in its registers, with Batcher's odd-even merge sort, which needs fewer
//! comparisons. An *entry* is a key together with the column that it came from, which makes the sort stable.

use std::ops::RangeInclusive;

use super::SortProblem;
use super::sorter::{SortInput, SortOutput, Sorter};
use crate::schedule::{Instance, Job, Template, parameters};
use crate::size::Size;

/// The entries that a thread holds.
const ITEMS: u32 = 16;
/// The entries that a block may have.
const TILE_SIZES: RangeInclusive<u32> = 2048..=8192;
/// Interleaved rows are read in whole sectors if a block has this many.
const INTERLEAVED_ROWS: u32 = 16;
/// The bytes of an entry's column.
const COLUMN_BYTES: u32 = 2;

parameters! {
    struct BitonicSort for Template::new("sort/bitonic") => {
        input: SortInput,
        output: SortOutput,
        keep: Size,
        is_output_interleaved: bool,
        /// The logarithms of the entries in a thread, in a padded row and in a block.
        item_bits: u32,
        row_bits: u32,
        tile_bits: u32,
        entry_bytes: u32,
        /// The sorting network that makes the first runs.
        comparators: Vec<Comparator>,
    }

    /// A compare-exchange of two of a thread's entries, which leaves the lesser in `low`.
    struct Comparator => {
        low: u32,
        high: u32,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bitonic {
    /// The power of two that rows are padded to.
    padded_length: u32,
    /// The entries in a block.
    tile: u32,
}

impl Bitonic {
    /// `None` if a row of `length` does not fit in a block.
    pub fn choose(job: Job<'_>, problem: &SortProblem, length: &Size, is_interleaved: bool) -> Option<Bitonic> {
        let fits =
            |tile: &u32| TILE_SIZES.contains(tile) && shared_bytes(problem, *tile) <= job.costs.target.shared_bytes;
        let largest_tile = (0..u32::BITS).map(|bits| 1 << bits).rfind(fits)?;
        let padded_length = job.capacity(length);
        if padded_length > largest_tile {
            return None;
        }
        let elements = job.costs.count(&problem.rows.shape.elements());
        let fills_gpu = elements > f64::from(job.per_multiprocessor(largest_tile));
        let rows = if is_interleaved && fills_gpu { INTERLEAVED_ROWS } else { 1 };
        Some(Bitonic { padded_length, tile: (padded_length * rows).clamp(*TILE_SIZES.start(), largest_tile) })
    }

    pub fn build(&self, sorter: &mut Sorter<'_, '_>) {
        let problem = sorter.problem;
        let mut builder = sorter.sequence.builder();
        let parameters = BitonicSort {
            input: sorter.read_pairs(&mut builder),
            output: sorter.write_results(&mut builder),
            keep: problem.keep.clone(),
            is_output_interleaved: sorter.strategy.is_interleaved,
            item_bits: ITEMS.ilog2(),
            row_bits: self.padded_length.ilog2(),
            tile_bits: self.tile.ilog2(),
            entry_bytes: entry_bytes(problem),
            comparators: odd_even_merge_sort(self.padded_length.min(ITEMS)),
        };
        let instance = Instance { shared_bytes: shared_bytes(problem, self.tile), ..Instance::of(parameters) };
        let blocks = problem.rows.count().ceil_div(&(self.tile / self.padded_length).into());
        sorter.sequence.launch(builder, instance, blocks, self.tile / ITEMS);
    }
}

/// An entry takes whole words.
fn entry_bytes(problem: &SortProblem) -> u32 {
    (problem.dtype.bytes() as u32 + COLUMN_BYTES).next_multiple_of(4)
}

/// Shared memory is one array of entries. One is left unused after each thread's, which avoids bank conflicts.
fn shared_bytes(problem: &SortProblem, tile: u32) -> u32 {
    (tile + tile / ITEMS) * entry_bytes(problem)
}

/// The network that sorts each run of `length` of a thread's entries.
fn odd_even_merge_sort(length: u32) -> Vec<Comparator> {
    let mut comparators = Vec::new();
    // Sorted runs of `run` entries are merged in pairs.
    for run in (0..length.ilog2()).map(|bits| 1u32 << bits) {
        for distance in (0..=run.ilog2()).rev().map(|bits| 1 << bits) {
            // The first step compares the two runs with each other. Later ones skip the first `distance` entries.
            let is_low = |low: &u32| (low & distance == 0) == (distance == run);
            let stays_in_merge = |low: &u32| low / (2 * run) == (low + distance) / (2 * run);
            let lows = (0..ITEMS).filter(is_low).filter(stays_in_merge);
            comparators.extend(lows.map(|low| Comparator { low, high: low + distance }));
        }
    }
    comparators
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A network that sorts every row of zeros and ones sorts every row.
    #[test]
    fn the_network_sorts() {
        let comparators = odd_even_merge_sort(ITEMS);
        for mut bits in 0..1u32 << ITEMS {
            for Comparator { low, high } in &comparators {
                if bits >> low & 1 < bits >> high & 1 {
                    bits ^= 1 << low | 1 << high;
                }
            }
            assert_eq!(bits, (1 << bits.count_ones()) - 1);
        }
    }
}
