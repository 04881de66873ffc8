//! The scatter that sorts its rows by bin. It needs no atomics, so it repeats bit for bit.
//!
//! So that a bin with many rows is not left to one thread, aligned blocks of sorted rows that lie within one bin are
//! summed first, then blocks of those blocks, and so on.

use super::Problem;
use crate::cost::Work;
use crate::dtype::DType;
use crate::scalar::Reducer;
use crate::schedule::lines::{Lanes, Lines, Steps, Stored, THREADS, combining};
use crate::schedule::{Arguments, Builder, Instance, Job, PART, fills, sort};
use crate::size::{Shape, Size};

/// The rows in a block, and the blocks in a block of the next level.
const FAN: u32 = 256;
/// The rows that a thread has in flight.
const ITEMS: u32 = 8;
/// The least that memory moves at once, in bytes.
const SECTOR: f64 = 32.0;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    vector_width: Lanes,
    /// The bytes that tell the bins apart, and all of them from a row that has none.
    key_bytes: u32,
    sort: sort::Variant,
    levels: u32,
}

fn key_bytes(job: Job<'_>, problem: &Problem<'_>) -> u32 {
    (job.costs.count(&problem.bins.elements()) as u64).max(1).ilog2() / 8 + 1
}

/// The sort of the rows by bin. One whose index is out of range comes last.
fn sorting(problem: &Problem<'_>, bytes: u32) -> sort::Problem {
    let dtype = [DType::U8, DType::U16, DType::U32].into_iter().find(|dtype| dtype.bytes() >= bytes as usize);
    let (dtype, keep) = (dtype.unwrap_or(DType::U64), problem.rows.elements());
    sort::Problem { lines: Lines { shape: Shape::from_iter([&keep]), axis: 0 }, dtype, descending: false, keep, bytes }
}

/// Whether grouping beats atomics, which move a row about three times but leave the other bins alone.
pub fn is_quicker(job: Job<'_>, problem: &Problem<'_>) -> bool {
    let (costs, dtype, passes) = (job.costs, problem.ty.dtype, f64::from(key_bytes(job, problem)));
    let [rows, bins] = [&problem.rows, &problem.bins].map(|shape| costs.count(&shape.elements()));
    let row_bytes = costs.bytes(dtype, &problem.width.elements());
    let moved = rows * row_bytes.max(SECTOR);
    let atomics = Work { bytes: 3.0 * moved, flops: 0.0, launches: 2.0 };
    let bytes = moved + rows * passes * 2.0 * SECTOR + bins * (row_bytes + SECTOR);
    // These launches are too small to fill the GPU, and take a few times as long as an empty one.
    costs.seconds(Work { bytes, flops: 0.0, launches: 3.0 * (3.0 * passes + 4.0) }) < costs.seconds(atomics)
}

pub fn choose(job: Job<'_>, problem: &Problem<'_>) -> Variant {
    let (key_bytes, rows) = (key_bytes(job, problem), job.costs.count(&problem.rows.elements()) as u64);
    Variant {
        vector_width: Lanes::dividing(job, &problem.width.elements(), problem.most_lanes()),
        key_bytes,
        sort: sorting(problem, key_bytes).choose(job),
        levels: (rows / 2).max(1).ilog(FAN.into()),
    }
}

impl Variant {
    pub fn build(&self, steps: &mut Steps<'_>, problem: &Problem<'_>, reducer: Reducer) {
        let (rows, bins, dtype) = (problem.rows.elements(), problem.bins.elements(), problem.ty.dtype.computed_as());
        let bin = |builder: &mut Builder<'_>, index: &[Size]| problem.bin(builder, &index[0], false);
        let sorted = sorting(problem, self.key_bytes).build(steps, &self.sort, &bin, [None, None]);
        let sort::Pairs { keys, positions, .. } = sorted.expect("a sort without results ends in pairs");
        let reads = |builder: &mut Builder<'_>, (place, ty): &Stored| builder.reads(*place, ty);
        let read_rows = |builder: &mut Builder<'_>| {
            fills! { positions: reads(builder, &positions), read: problem.read(builder, &self.vector_width) }
        };

        let (starts, mut builder) = (steps.scratch(self.sort.position, &bins + 1), steps.builder());
        let fills = fills! {
            rows: &rows,
            bins: &bins,
            keys: reads(&mut builder, &keys),
            positions: reads(&mut builder, &positions),
            starts: builder.writes(starts.0, &starts.1),
            blame: problem.blame(&mut builder),
        };
        steps.launch(builder, Instance::new("scatter/starts", fills), (&bins + 1).ceil_div(&THREADS.into()), THREADS);

        let span = |level: u32| Size::from(u64::from(FAN).pow(level));
        let blocks_below = |level: u32| (1..level).map(|level| rows.floor_div(&span(level))).sum::<Size>();
        let totals = steps.scratch(dtype, blocks_below(self.levels + 1) * problem.width.elements());
        for level in 1..=self.levels {
            let mut builder = self.vector_width.assumed(steps.builder());
            let name = builder.writes(totals.0, &totals.1);
            let mut fills = match level {
                1 => read_rows(&mut builder),
                _ => fills! { blocks: name, below: builder.parameter("below", blocks_below(level - 1)) },
            };
            fills.extend(fills! {
                totals: name,
                keys: reads(&mut builder, &keys),
                span: builder.parameter("span", span(level)),
                level_start: builder.parameter("start", blocks_below(level)),
            });
            self.launch(steps, builder, (problem, reducer), fills, rows.floor_div(&span(level)));
        }

        let mut builder = self.vector_width.assumed(steps.builder());
        let index =
            [problem.bins.unflatten(&Size::index(PART, &bins)), problem.columns(&builder, &self.vector_width).1]
                .concat();
        let total = builder.given(if self.vector_width.count > 1 { "total[element]" } else { "total[0]" }, dtype);
        let mut fills = read_rows(&mut builder);
        fills.extend(fills! {
            starts: reads(&mut builder, &starts),
            write: problem.write(&mut builder, reducer, &index, total, self.vector_width.count),
        });
        if self.levels > 0 {
            fills.extend(fills! { blocks: reads(&mut builder, &totals), levels: self.levels });
        }
        self.launch(steps, builder, (problem, reducer), fills, bins);
    }

    /// Adds a kernel with a thread for each vector of each of `parts`.
    fn launch(
        &self,
        steps: &mut Steps<'_>,
        mut builder: Builder<'_>,
        (problem, reducer): (&Problem<'_>, Reducer),
        mut fills: Arguments,
        parts: Size,
    ) {
        let (dtype, (columns, _)) = (problem.ty.dtype.computed_as(), problem.columns(&builder, &self.vector_width));
        let blocks = (&parts * &columns).ceil_div(&THREADS.into());
        let (rows, vector_width) = (problem.rows.elements(), self.vector_width.count);
        fills.extend(fills! { rows, columns, parts, vector_width, value: dtype, fan: FAN, items: ITEMS });
        fills.extend(combining(&mut builder, reducer, dtype));
        steps.launch(builder, Instance { pointwise: true, ..Instance::new("scatter/grouped", fills) }, blocks, THREADS);
    }
}
