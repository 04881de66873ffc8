//! The scatter as a sort and a segmented reduction. It needs no atomics, so it repeats bit for bit.
//!
//! Sorting the rows by bin makes those of each bin one *segment*. A thread then reduces one column of one segment, and
//! writes it once.
//!
//! ```text
//! bin of each row    2 0 2 2 0
//! sorted rows        1 4 | | 0 2 3
//! segment offsets    0    2 2      5
//! ```
//!
//! A bin with very many rows must not be left to one thread, so a tree of totals is built first. A *chunk* of level 1
//! is an aligned run of [`FAN_IN`] sorted rows, and one of level 2 is as many chunks of level 1. Only the chunks that
//! lie within one segment get a total. With a fan-in of 4, the segment `3..21` would be reduced as row 3, the chunks
//! `4..8` to `16..20`, and row 20.

use super::problem::{OutOfRange, ScatterProblem};
use crate::cost::Work;
use crate::dtype::DType;
use crate::scalar::{Reducer, Variable};
use crate::schedule::opaque::{Monoid, Rows, THREADS, TaskSequence, Vectorisation};
use crate::schedule::sort::{Pairs, SortProblem, SortStrategy};
use crate::schedule::{Builder, Instance, Job, PART, Slot, Stored, Template, Tensor, parameters};
use crate::size::{Shape, Size};

/// The rows in a chunk of level 1, and the chunks in one of the next level.
const FAN_IN: u32 = 256;
/// The rows that a thread has in flight.
const ITEMS: u32 = 8;
/// The least that memory moves at once.
const SECTOR_BYTES: f64 = 32.0;

parameters! {
    struct SegmentOffsets for Template::new("scatter/segment_offsets") => {
        rows: Size,
        bins: Size,
        sorted_bins: Tensor,
        sorted_rows: Tensor,
        /// Where each segment starts, and then where the last one ends.
        offsets: Tensor,
        /// Reports the index of `row` that is out of range.
        report_fault: Slot,
    }

    struct ChunkTotals for Template::new("scatter/chunk_totals") => {
        reduction: RunReduction,
        monoid: Monoid,
        sorted_bins: Tensor,
        /// The rows in a chunk of this level.
        chunk_rows: Size,
        /// Where this level starts among the totals, and where the one below does unless that is the rows.
        level_start: Size,
        level_below_start: Option<Size>,
        /// `[chunks of all levels, width]`.
        totals: Tensor,
    }

    struct SegmentedReduction for Template::new("scatter/segmented") => {
        reduction: RunReduction,
        monoid: Monoid,
        rows: Size,
        offsets: Tensor,
        /// The levels of the tree of totals.
        levels: u32,
        /// Combines `total` with the base, and stores it at `column` of the bin `part`.
        write: Slot,
    }

    /// The variables of `scatter/run_reduction`, which the last two extend: how a thread reduces runs of rows or chunks.
    struct RunReduction => {
        dtype: DType,
        /// The chunks or the bins, each of which has a thread for each column.
        parts: Size,
        /// The vectors in a row.
        columns: Size,
        vector_width: u32,
        fan_in: u32,
        items: u32,
        /// Absent in a kernel that reduces only chunks.
        rows: Option<SortedRows>,
        /// Absent in a kernel that reduces only rows.
        totals: Option<Tensor>,
    }

    struct SortedRows => {
        /// The numbers of the rows, in the order of their bins.
        order: Tensor,
        /// Sets `updates[item]` to the vector at `row` and `column`.
        read: Slot,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Segmented {
    reducer: Reducer,
    vectors: Vectorisation,
    key_bytes: u32,
    sort: SortStrategy,
    /// The levels of the tree of totals, which is 0 if no segment can be long.
    levels: u32,
}

/// The bytes of a sort key that tells the bins apart, and all of them from the -1 of a row that has none.
fn key_bytes(job: Job<'_>, problem: &ScatterProblem<'_>) -> u32 {
    (job.costs.count(&problem.bins()) as u64).max(1).ilog2() / 8 + 1
}

/// The sort of the rows by bin. The keys are unsigned, so rows whose index is out of range come last.
fn sort_by_bin(problem: &ScatterProblem<'_>, key_bytes: u32) -> SortProblem {
    SortProblem {
        rows: Rows { shape: Shape::from_iter([problem.rows()]), axis: 0 },
        dtype: SortProblem::key_dtype(key_bytes as usize),
        descending: false,
        keep: problem.rows(),
        key_bytes,
    }
}

/// Whether this is quicker than atomics, which move each row about three times but leave the other bins alone.
pub fn beats_atomics(job: Job<'_>, problem: &ScatterProblem<'_>) -> bool {
    let costs = job.costs;
    let rows = costs.count(&problem.rows());
    let row_bytes = costs.bytes(problem.ty.dtype, &problem.width());
    let update_bytes = rows * row_bytes.max(SECTOR_BYTES);
    let atomics = Work { bytes: 3.0 * update_bytes, flops: 0.0, launches: 2.0 };

    let sort_passes = f64::from(key_bytes(job, problem));
    let sort_bytes = rows * sort_passes * 2.0 * SECTOR_BYTES;
    let result_bytes = costs.count(&problem.bins()) * (row_bytes + SECTOR_BYTES);
    // These kernels are too small to fill the GPU, and each takes about three times as long as an empty one.
    let launches = 3.0 * (3.0 * sort_passes + 4.0);
    let segmented = Work { bytes: update_bytes + sort_bytes + result_bytes, flops: 0.0, launches };
    costs.seconds(segmented) < costs.seconds(atomics)
}

impl Segmented {
    pub fn new(job: Job<'_>, problem: &ScatterProblem<'_>, reducer: Reducer) -> Segmented {
        let key_bytes = key_bytes(job, problem);
        let rows = job.costs.count(&problem.rows()) as u64;
        Segmented {
            reducer,
            vectors: Vectorisation::dividing(job, &problem.width(), Vectorisation::max_width(problem.ty.dtype)),
            key_bytes,
            sort: sort_by_bin(problem, key_bytes).choose(job),
            levels: (rows / 2).max(1).ilog(FAN_IN.into()),
        }
    }

    pub fn build(&self, sequence: &mut TaskSequence<'_>, problem: &ScatterProblem<'_>) {
        let bin = |builder: &mut Builder<'_>, index: &[Size]| problem.bin(builder, &index[0], OutOfRange::Ignore);
        let sorted = sort_by_bin(problem, self.key_bytes).sort_pairs(sequence, &self.sort, &bin);
        let kernels = Kernels { strategy: self, problem, sorted };
        let offsets = kernels.find_offsets(sequence);
        let chunks = kernels.level_start(self.levels + 1);
        let totals = sequence.scratch(problem.ty.dtype.computed_as(), [chunks * problem.width()]);
        for level in 1..=self.levels {
            kernels.reduce_chunks(sequence, &totals, level);
        }
        kernels.reduce_segments(sequence, &offsets, &totals);
    }
}

/// Builds the kernels that come after the sort.
struct Kernels<'k> {
    strategy: &'k Segmented,
    problem: &'k ScatterProblem<'k>,
    /// The keys are bins, and the positions are rows.
    sorted: Pairs,
}

impl Kernels<'_> {
    fn find_offsets(&self, sequence: &mut TaskSequence<'_>) -> Stored {
        let count = self.problem.bins() + 1;
        let offsets = sequence.scratch(self.sorted.positions.ty.dtype, [count.clone()]);
        let mut builder = sequence.builder();
        let parameters = SegmentOffsets {
            rows: self.problem.rows(),
            bins: self.problem.bins(),
            sorted_bins: self.sorted.keys.read_by(&mut builder),
            sorted_rows: self.sorted.positions.read_by(&mut builder),
            offsets: offsets.written_by(&mut builder),
            report_fault: self.problem.find_bin(&mut builder, Variable::new("bad_bin"), OutOfRange::Report),
        };
        sequence.launch_for_each(builder, parameters, &count);
        offsets
    }

    fn reduce_chunks(&self, sequence: &mut TaskSequence<'_>, totals: &Stored, level: u32) {
        let mut builder = self.strategy.vectors.assumed_by(sequence.builder());
        let totals = totals.written_by(&mut builder);
        let is_lowest = level == 1;
        let rows = is_lowest.then(|| self.sorted_rows(&mut builder));
        let reduction = self.run_reduction(&builder, self.chunks(level), rows, (!is_lowest).then_some(totals));
        let threads = &reduction.parts * &reduction.columns;
        let parameters = ChunkTotals {
            monoid: Monoid::new(&mut builder, self.strategy.reducer, reduction.dtype),
            reduction,
            sorted_bins: self.sorted.keys.read_by(&mut builder),
            chunk_rows: builder.parameter("span", chunk_rows(level)),
            level_start: builder.parameter("start", self.level_start(level)),
            level_below_start: (!is_lowest).then(|| builder.parameter("below", self.level_start(level - 1))),
            totals,
        };
        sequence.launch_for_each(builder, parameters, &threads);
    }

    fn reduce_segments(&self, sequence: &mut TaskSequence<'_>, offsets: &Stored, totals: &Stored) {
        let Segmented { reducer, ref vectors, levels, .. } = *self.strategy;
        let mut builder = vectors.assumed_by(sequence.builder());
        let rows = self.sorted_rows(&mut builder);
        let offsets = offsets.read_by(&mut builder);
        let index = self.problem.result_index(&builder, vectors, &Size::index(PART, &self.problem.bins()));
        let total = vectors.element_of(Variable::new("total"));
        let write = self.problem.write_result(&mut builder, reducer, &index, total, vectors.width);
        let totals = (levels > 0).then(|| totals.read_by(&mut builder));

        let reduction = self.run_reduction(&builder, self.problem.bins(), Some(rows), totals);
        let blocks = (&reduction.parts * &reduction.columns).ceil_div(&THREADS.into());
        let monoid = Monoid::new(&mut builder, reducer, reduction.dtype);
        let parameters = SegmentedReduction { reduction, monoid, rows: self.problem.rows(), offsets, levels, write };
        // A thread reads the base only where it then writes, so the result may overwrite the base.
        sequence.launch(builder, Instance { pointwise: true, ..Instance::of(parameters) }, blocks, THREADS);
    }

    fn sorted_rows(&self, builder: &mut Builder<'_>) -> SortedRows {
        SortedRows {
            order: self.sorted.positions.read_by(builder),
            read: self.problem.read_updates(builder, &self.strategy.vectors),
        }
    }

    fn run_reduction(
        &self,
        builder: &Builder<'_>,
        parts: Size,
        rows: Option<SortedRows>,
        totals: Option<Tensor>,
    ) -> RunReduction {
        RunReduction {
            dtype: self.problem.ty.dtype.computed_as(),
            parts,
            columns: self.problem.columns(builder, &self.strategy.vectors),
            vector_width: self.strategy.vectors.width,
            fan_in: FAN_IN,
            items: ITEMS,
            rows,
            totals,
        }
    }

    /// The number of whole chunks at `level`.
    fn chunks(&self, level: u32) -> Size {
        self.problem.rows().floor_div(&chunk_rows(level))
    }

    /// Where `level` starts among the totals, in which each level follows the one below.
    fn level_start(&self, level: u32) -> Size {
        (1..level).map(|lower| self.chunks(lower)).sum()
    }
}

fn chunk_rows(level: u32) -> Size {
    u64::from(FAN_IN).pow(level).into()
}
