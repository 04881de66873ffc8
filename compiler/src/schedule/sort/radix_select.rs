//! The radix select, which shortens rows of which only the first `keep` in order are wanted.
//!
//! A row is cut into *parts*, and a block passes on the `keep` least keys of its part without sorting them. It finds
//! the greatest of those one digit at a time, from the top, by making a histogram of the keys that are still in doubt.
//! To keep 3 of these keys, with decimal digits:
//!
//! ```text
//! keys            52 17 38 31 90 35
//! first digit     one key below 3x is chosen, and two more are wanted of 38, 31 and 35
//! second digit    31 and 35 are chosen
//! ```

use super::SortProblem;
use super::sorter::{SortInput, SortOutput, Sorter};
use crate::schedule::opaque::THREADS;
use crate::schedule::{Instance, Job, Template, WARP, parameters};
use crate::size::Size;

/// Rows up to this length are sorted as quickly as they are selected from.
const SHORT_ROW: f64 = 256.0;
/// The same for rows of which there are too few to fill the GPU, where a launch costs more than the work.
const SHORT_ROW_IF_FEW: f64 = 1024.0;
/// A full part is at least this many times as long as what it passes on.
const MIN_SHRINKAGE: u32 = 4;
/// The most keys that a part passes on, which keeps the counts of a part within 32 bits.
const MAX_KEEP: f64 = (1 << 26) as f64;
/// The registers in which a thread holds keys.
const KEY_REGISTERS: u32 = 32;
/// A part of more tiles than this takes too long, unless the GPU is full of such parts.
const MAX_TILES_IF_FEW: u32 = 16;
/// The counters of the histogram that each thread looks after.
const COUNTERS_PER_THREAD: u32 = 8;

parameters! {
    struct SelectLeast for Template::new("sort/radix_select") => {
        input: SortInput,
        output: SortOutput,
        parts: Size,
        keep: Size,
        items: u32,
        /// Whether a part is one tile, so that its keys stay in registers and are read only once.
        is_one_tile: bool,
        digit_bits: u32,
    }
}

/// One round of selection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RadixSelect {
    threads: u32,
    /// The most tiles in a part. A tile is as many keys as the block holds in registers.
    tiles: u32,
}

/// The keys that a thread holds.
fn items(problem: &SortProblem) -> u32 {
    KEY_REGISTERS / problem.dtype.bytes().div_ceil(4) as u32
}

impl RadixSelect {
    /// The next round for rows of `length`, if one is worth its time.
    pub fn choose(job: Job<'_>, problem: &SortProblem, length: &Size) -> Option<RadixSelect> {
        let rows = job.costs.count(&problem.rows.count());
        let keys = job.costs.count(length);
        let keep = job.costs.count(&problem.keep);
        let fills_gpu = |blocks: f64| blocks >= f64::from(job.per_multiprocessor(1));
        let is_short = keys <= if fills_gpu(rows) { SHORT_ROW } else { SHORT_ROW_IF_FEW };
        if is_short || keys < f64::from(MIN_SHRINKAGE) * keep || keep > MAX_KEEP {
            return None;
        }
        let threads = (job.capacity(length) / items(problem)).clamp(WARP, THREADS);
        let min_part_length = MIN_SHRINKAGE * (keep as u32).next_power_of_two();
        let round = RadixSelect { threads, tiles: min_part_length.div_ceil(threads * items(problem)).max(1) };
        let blocks = rows * job.costs.count(&round.parts(problem, length));
        (round.tiles <= MAX_TILES_IF_FEW || fills_gpu(blocks)).then_some(round)
    }

    /// The number of parts in a row of `length`.
    pub fn parts(&self, problem: &SortProblem, length: &Size) -> Size {
        length.ceil_div(&(Size::from(self.threads * items(problem)) * self.tiles))
    }

    pub fn build(&self, sorter: &mut Sorter<'_, '_>) {
        let problem = sorter.problem;
        let parts = self.parts(problem, &sorter.length());
        let mut builder = sorter.sequence.builder();
        let parameters = SelectLeast {
            input: sorter.read_pairs(&mut builder),
            output: sorter.write_pairs(&mut builder, &parts * &problem.keep),
            parts: builder.parameter("parts", &parts),
            keep: problem.keep.clone(),
            items: items(problem),
            is_one_tile: self.tiles == 1,
            digit_bits: (self.threads * COUNTERS_PER_THREAD).ilog2(),
        };
        sorter.sequence.launch(builder, Instance::of(parameters), problem.rows.count() * parts, self.threads);
    }
}
