//! Shortens rows of which few elements are wanted: each part of a row passes on only as many as that.

use super::{Problem, Sorter};
use crate::schedule::lines::THREADS;
use crate::schedule::{Instance, Job, WARP, fills};
use crate::size::Size;

/// Rows up to this length are sorted as quickly as they are selected from.
const SORTED_OUTRIGHT: f64 = 256.0;
/// The same for rows of which there are too few to fill the GPU, where a launch costs more than the work.
const SORTED_IF_FEW: f64 = 1024.0;
/// A full part is at least this many times as long as what it passes on.
const SHRINK: u32 = 4;
/// The registers in which a thread holds keys.
const HELD_WORDS: u32 = 32;
/// A part of more tiles than this takes too long unless the GPU is full of them.
const MAX_LONE_TILES: u32 = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    threads: u32,
    /// The most tiles in a part. With one, the keys stay in registers.
    tiles: u32,
}

fn items(problem: &Problem) -> u32 {
    HELD_WORDS / problem.dtype.bytes().div_ceil(4) as u32
}

impl Variant {
    pub fn parts(&self, problem: &Problem, columns: &Size) -> Size {
        columns.ceil_div(&(Size::from(self.threads * items(problem)) * self.tiles))
    }
}

/// The next round of selection from rows of `columns`, if one is worth its time.
pub fn choose(job: Job<'_>, problem: &Problem, columns: &Size) -> Option<Variant> {
    let [rows, length, keep] = [&problem.lines.rows(), columns, &problem.keep].map(|size| job.costs.count(size));
    let is_few = |blocks: f64| blocks < f64::from(job.per_multiprocessor(1));
    let short = if is_few(rows) { SORTED_IF_FEW } else { SORTED_OUTRIGHT };
    if length <= short || length < f64::from(SHRINK) * keep || keep > f64::from(1 << 26) {
        return None;
    }
    let threads = (job.capacity(columns) / items(problem)).clamp(WARP, THREADS);
    let tiles = (SHRINK * (keep as u32).next_power_of_two()).div_ceil(threads * items(problem)).max(1);
    let variant = Variant { threads, tiles };
    (tiles <= MAX_LONE_TILES || !is_few(rows * job.costs.count(&variant.parts(problem, columns)))).then_some(variant)
}

impl Sorter<'_, '_> {
    pub(super) fn select(&mut self, variant: &Variant) {
        let (problem, (mut builder, mut fills)) = (self.problem, self.kernel(true));
        let parts = variant.parts(problem, &self.columns());
        fills.extend(self.pass_on(&mut builder, &parts * &problem.keep));
        fills.extend(fills! {
            parts: builder.parameter("parts", &parts),
            keep: &problem.keep,
            items: items(problem),
            held: variant.tiles == 1,
            // Each thread looks after eight counts.
            digit_bits: variant.threads.ilog2() + 3,
        });
        self.steps.launch(builder, Instance::new("sort/select", fills), problem.lines.rows() * parts, variant.threads);
    }
}
