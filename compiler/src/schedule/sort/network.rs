//! Sorts rows that fit in shared memory, several to a block if they are short.

use super::{Problem, Sorter};
use crate::schedule::{Argument, Instance, Job, fills};
use crate::size::Size;

/// The entries that a thread holds.
const HELD: u32 = 16;
/// The entries in a block.
const TILES: std::ops::RangeInclusive<u32> = 2048..=8192;
/// Interleaved rows are read in whole sectors if a block has this many.
const INTERLEAVED_ROWS: u32 = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The length that rows are padded to.
    capacity: u32,
    /// The entries in a block.
    tile: u32,
}

/// An entry is a key and a column of 16 bits, in whole words.
fn shared_bytes(problem: &Problem, tile: u32) -> u32 {
    (tile + tile / HELD) * (problem.dtype.bytes() as u32 + 2).next_multiple_of(4)
}

pub fn choose(job: Job<'_>, problem: &Problem, columns: &Size, strided: bool) -> Option<Variant> {
    let fits = |tile: &u32| TILES.contains(tile) && shared_bytes(problem, *tile) <= job.costs.target.shared_bytes;
    let largest = (0..16).map(|bits| 1 << bits).rfind(fits)?;
    let capacity = Some(job.capacity(columns)).filter(|&capacity| capacity <= largest)?;
    let fills_gpu = job.costs.count(&problem.lines.shape.elements()) > f64::from(job.per_multiprocessor(largest));
    let rows = if strided && fills_gpu { INTERLEAVED_ROWS } else { 1 };
    Some(Variant { capacity, tile: (capacity * rows).clamp(*TILES.start(), largest) })
}

/// The comparisons of Batcher's odd-even merge sort, for each run of `length` of a thread's entries.
fn comparisons(length: u32) -> Vec<[u32; 2]> {
    let mut pairs = Vec::new();
    for run in (0..length.ilog2()).map(|bits| 1 << bits) {
        for gap in (0..=u32::ilog2(run)).rev().map(|bits| 1 << bits) {
            let leads = |low: &u32| (low & gap == 0) == (gap == run) && low / (2 * run) == (low + gap) / (2 * run);
            pairs.extend((0..HELD).filter(leads).map(|low| [low, low + gap]));
        }
    }
    pairs
}

impl Sorter<'_, '_> {
    pub(super) fn network(&mut self, &Variant { capacity, tile }: &Variant) {
        let (problem, (mut builder, mut fills)) = (self.problem, self.kernel(true));
        fills.extend(self.conclude(&mut builder));
        fills.extend(fills! {
            capacity,
            bits: capacity.ilog2(),
            tile_bits: tile.ilog2(),
            pairs: comparisons(capacity.min(HELD)).into_iter().map(Argument::from_iter).collect::<Argument>(),
            keep: &problem.keep,
            strided_result: self.variant.strided,
        });
        let filled = Instance { shared_bytes: shared_bytes(problem, tile), ..Instance::new("sort/network", fills) };
        let blocks = problem.lines.rows().ceil_div(&(tile / capacity).into());
        self.steps.launch(builder, filled, blocks, tile / HELD);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A network that sorts every row of zeros and ones sorts every row.
    #[test]
    fn the_comparisons_sort() {
        let pairs = comparisons(HELD);
        for mut bits in 0..1u32 << HELD {
            for [low, high] in &pairs {
                if bits >> low & 1 < bits >> high & 1 {
                    bits ^= 1 << low | 1 << high;
                }
            }
            assert_eq!(bits, (1 << bits.count_ones()) - 1);
        }
    }
}
