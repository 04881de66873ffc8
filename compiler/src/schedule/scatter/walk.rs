//! The scatters that take their rows as they come: straight into the result, or into bins on chip.

use super::Problem;
use crate::dtype::DType;
use crate::lower::Place;
use crate::scalar::Reducer;
use crate::schedule::lines::{Lanes, Steps, THREADS, combining};
use crate::schedule::{Arguments, Builder, Call, Instance, Job, ROW, Slot, Task, WARP, fills, map};
use crate::size::Size;

/// The rows that a thread has in flight on their way to memory, and on their way to bins on chip.
const DIRECT_ITEMS: u32 = 4;
const PRIVATE_ITEMS: u32 = 16;
/// The threads of a block whose bins are on chip, and the most shared memory that leaves room for a few such blocks.
const PRIVATE_THREADS: u32 = 128;
const PRIVATE_BYTES: u32 = 64 * 1024;
/// The threads that share the parts of one element of the result.
const MERGING_TEAM: u32 = 32;

/// How threads are laid over a row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    vector_width: Lanes,
    /// The adjacent threads that share a row.
    across: u32,
}

impl Tiling {
    pub fn new(job: Job<'_>, problem: &Problem<'_>, most_lanes: u32) -> Tiling {
        let vector_width = Lanes::dividing(job, &problem.width.elements(), most_lanes);
        let columns = job.costs.count(&problem.width.elements()) / f64::from(vector_width.count);
        Tiling { vector_width, across: (columns.min(WARP.into()) as u32).next_power_of_two() }
    }

    /// The blocks side by side in a row.
    fn strips(&self, problem: &Problem<'_>) -> Size {
        problem.width.elements().ceil_div(&(self.across * self.vector_width.count).into())
    }

    /// How many ways to split the rows so that each thread has `items` of them, up to about `blocks` in all.
    fn parts(&self, problem: &Problem<'_>, threads: u32, items: u32, blocks: Option<u32>) -> Size {
        let needed = problem.rows.elements().ceil_div(&(threads / self.across * items).into());
        let most = |blocks| Size::from(blocks).floor_div(&self.strips(problem).maximum(&Size::ONE)).maximum(&Size::ONE);
        blocks.map_or(needed.clone(), |blocks| needed.minimum(&most(blocks)))
    }

    /// Starts a kernel whose template extends `scatter/walk`.
    fn kernel<'a>(&self, steps: &Steps<'a>, problem: &Problem<'_>) -> (Builder<'a>, Arguments) {
        let (mut builder, rows) = (self.vector_width.assumed(steps.builder()), problem.rows.elements());
        let bin = problem.bin(&mut builder, &Size::index(ROW, &rows), false);
        let mut fills = fills! {
            rows,
            value: problem.ty.dtype.computed_as(),
            across: self.across,
            vector_width: self.vector_width.count,
            columns: problem.columns(&builder, &self.vector_width).0,
            locate: Slot::new(1).assign("bins[item]", bin),
            blame: problem.blame(&mut builder),
            read: problem.read(&mut builder, &self.vector_width),
        };
        fills.extend(problem.reducer.into_iter().flat_map(|it| combining(&mut builder, it, problem.ty.dtype)));
        (builder, fills)
    }
}

/// The base is put where the result belongs, which is free if nothing else needs it, and the rows follow.
pub fn build_direct(steps: &mut Steps<'_>, problem: &Problem<'_>, tiling: &Tiling) {
    let (job, result) = (steps.job(), (Place::Node(problem.id), problem.ty.clone()));
    let base = map::in_memory(steps.builder(), problem.base, result.0, &mut steps.tasks);
    if base.0 != result.0 {
        let (reads, writes, origins) = (vec![base], vec![result.clone()], vec![job.head().1.origin]);
        steps.tasks.push(Task { call: Call::Copy, reads, writes, in_place: vec![(0, 0)], flops: Size::ZERO, origins });
    }

    let (mut builder, mut fills) = tiling.kernel(steps, problem);
    // A thread's further items would only repeat the last row, if one block has a team for each.
    let is_few = problem.rows.elements().as_constant().is_some_and(|rows| rows <= (THREADS / tiling.across).into());
    let items = if is_few { 1 } else { DIRECT_ITEMS };
    let parts = tiling.parts(problem, THREADS, items, problem.reducer.map(|_| job.per_multiprocessor(6)));
    fills.extend(fills! { parts: &parts, items, result: builder.writes(result.0, &result.1) });
    fills.extend(problem.reducer.into_iter().flat_map(|reducer| atomic(reducer, problem.ty.dtype)));
    let filled = Instance::new(if problem.reducer.is_some() { "scatter/atomic" } else { "scatter/assign" }, fills);
    steps.launch(builder, filled, parts * tiling.strips(problem), THREADS);
}

/// The atomic function for `reducer` and the type that it takes. Without one, the bits are compared and swapped.
fn atomic(reducer: Reducer, dtype: DType) -> Arguments {
    let bits = if dtype.bytes() == 8 { DType::U64 } else { DType::U32 };
    let (instruction, word) = match (reducer, dtype.is_float()) {
        (Reducer::Sum, true) => ("atomicAdd", dtype),
        (Reducer::Sum, false) => ("atomicAdd", bits),
        (Reducer::Min, false) => ("atomicMin", dtype),
        (Reducer::Max, false) => ("atomicMax", dtype),
        _ => ("", bits),
    };
    fills! { instruction, word }
}

/// Bins on chip.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Private {
    tiling: Tiling,
    shared_bytes: u32,
}

impl Private {
    /// `None` if the bins do not fit, or have too few rows to repay their upkeep.
    pub fn choose(job: Job<'_>, problem: &Problem<'_>) -> Option<Private> {
        let [rows, bins] = [&problem.rows, &problem.bins].map(|shape| job.costs.count(&shape.elements()));
        let capacity = job.capacity(&problem.bins.elements()).checked_mul(PRIVATE_THREADS)?;
        let lane_bytes = capacity.checked_mul(problem.ty.dtype.bytes() as u32)?;
        let vector_width = (PRIVATE_BYTES.min(job.costs.target.shared_bytes) / lane_bytes).min(problem.most_lanes());
        let tiling = Tiling::new(job, problem, vector_width);
        (vector_width > 0 && rows >= bins)
            .then(|| Private { shared_bytes: lane_bytes * tiling.vector_width.count, tiling })
    }

    pub fn build(&self, steps: &mut Steps<'_>, problem: &Problem<'_>, reducer: Reducer) {
        let (Private { tiling, shared_bytes }, job, dtype) = (self, steps.job(), problem.ty.dtype);
        let (cells, bins) = (problem.ty.shape.elements(), problem.bins.elements());
        let resident = (job.costs.target.shared_bytes / (shared_bytes + 1024)).clamp(1, 4);
        let parts = tiling.parts(problem, PRIVATE_THREADS, PRIVATE_ITEMS, Some(job.per_multiprocessor(resident)));
        // The parts together are never larger than the elements.
        let parts = parts.minimum(&problem.rows.elements().ceil_div(&bins.maximum(&Size::ONE)));
        let (partials, ty) = steps.scratch(dtype, &parts * &cells);

        let (mut builder, mut fills) = tiling.kernel(steps, problem);
        fills.extend(fills! { bins, parts: &parts, items: PRIVATE_ITEMS, partials: builder.writes(partials, &ty) });
        let filled = Instance { shared_bytes: *shared_bytes, ..Instance::new("scatter/private", fills) };
        steps.launch(builder, filled, &parts * tiling.strips(problem), PRIVATE_THREADS);

        let mut builder = steps.builder();
        let index = builder.lowering.shape(problem.id).unflatten(&Size::index(ROW, &cells));
        let total = builder.given("total", dtype);
        let mut fills = fills! {
            parts,
            value: dtype,
            rows: &cells,
            team: MERGING_TEAM,
            partials: builder.reads(partials, &ty),
            write: problem.write(&mut builder, reducer, &index, total, 1),
        };
        fills.extend(combining(&mut builder, reducer, dtype));
        let blocks = cells.ceil_div(&(THREADS / MERGING_TEAM).into());
        steps.launch(builder, Instance::new("scatter/merge", fills), blocks, THREADS);
    }
}
