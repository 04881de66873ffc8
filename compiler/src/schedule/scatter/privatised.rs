//! The privatised scatter, for few bins.
//!
//! Each thread has a private copy of its column of every bin in shared memory, so it needs no atomics and collisions
//! cost nothing. A histogram with 10 bins has 1280 counters in a block of 128 threads. At its end a block combines its
//! threads' copies into one *partial* result, and a second kernel merges the partials with the base in a fixed order.

use super::problem::ScatterProblem;
use super::tiling::{RowLoop, RowTiling};
use crate::dtype::DType;
use crate::scalar::{Reducer, Variable};
use crate::schedule::opaque::{Monoid, THREADS, TaskSequence, Vectorisation};
use crate::schedule::{Instance, Job, ROW, Slot, Stored, Template, Tensor, parameters};
use crate::size::Size;

/// The threads of a block that has private bins.
const PRIVATE_THREADS: u32 = 128;
/// The rows that such a thread has in flight.
const ITEMS: u32 = 16;
/// The most shared memory of a block, which leaves room for a few of them on a multiprocessor.
const MAX_SHARED_BYTES: u32 = 64 * 1024;
/// The shared memory that CUDA keeps for itself in each block.
const RESERVED_SHARED_BYTES: u32 = 1024;
/// More blocks would only make more partials to merge.
const MAX_BLOCKS_PER_MULTIPROCESSOR: u32 = 4;
/// The threads that share the partials of one element of the result.
const MERGE_TEAM: u32 = 32;

parameters! {
    struct PrivatisedScatter for Template::new("scatter/privatised") => {
        row_loop: RowLoop,
        monoid: Monoid,
        bins: Size,
        /// `[parts, bins, width]`.
        partials: Tensor,
    }

    struct MergePartials for Template::new("scatter/merge_partials") => {
        dtype: DType,
        /// The elements of the result.
        rows: Size,
        parts: Size,
        team: u32,
        /// `[parts, rows]`.
        partials: Tensor,
        /// Combines `total` with the base, and stores it as element `row` of the result.
        write: Slot,
        monoid: Monoid,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Privatised {
    reducer: Reducer,
    tiling: RowTiling,
    /// Shared memory holds one array of vectors, `[bins, PRIVATE_THREADS]`.
    shared_bytes: u32,
}

impl Privatised {
    /// `None` if the bins do not fit in shared memory, or have too few rows to repay clearing and merging them.
    pub fn choose(job: Job<'_>, problem: &ScatterProblem<'_>, reducer: Reducer) -> Option<Privatised> {
        let dtype = problem.ty.dtype;
        // This is what the private bins would take with vectors of one element.
        let scalar_bytes = job.capacity(&problem.bins()).checked_mul(PRIVATE_THREADS * dtype.bytes() as u32)?;
        let max_vector_width = MAX_SHARED_BYTES.min(job.costs.target.shared_bytes) / scalar_bytes;
        if max_vector_width == 0 || job.costs.count(&problem.rows()) < job.costs.count(&problem.bins()) {
            return None;
        }
        let tiling = RowTiling::new(job, problem, max_vector_width.min(Vectorisation::max_width(dtype)));
        Some(Privatised { reducer, shared_bytes: scalar_bytes * tiling.vectors.width, tiling })
    }

    pub fn build(&self, sequence: &mut TaskSequence<'_>, problem: &ScatterProblem<'_>) {
        let parts = self.parts(sequence.job(), problem);
        let partials = sequence.scratch(problem.ty.dtype, [&parts * problem.ty.shape.elements()]);

        let mut builder = self.tiling.vectors.assumed_by(sequence.builder());
        let parameters = PrivatisedScatter {
            row_loop: self.tiling.row_loop(&mut builder, problem, &parts, ITEMS),
            monoid: Monoid::new(&mut builder, self.reducer, problem.ty.dtype),
            bins: problem.bins(),
            partials: partials.written_by(&mut builder),
        };
        let instance = Instance { shared_bytes: self.shared_bytes, ..Instance::of(parameters) };
        sequence.launch(builder, instance, &parts * self.tiling.strips(problem), PRIVATE_THREADS);

        self.merge(sequence, problem, &partials, parts);
    }

    /// The number of partial results. There are enough to fill the GPU, but together they are no larger than the updates.
    fn parts(&self, job: Job<'_>, problem: &ScatterProblem<'_>) -> Size {
        let resident_blocks = job.costs.target.shared_bytes / (self.shared_bytes + RESERVED_SHARED_BYTES);
        let blocks = job.per_multiprocessor(resident_blocks.clamp(1, MAX_BLOCKS_PER_MULTIPROCESSOR));
        let rows_per_bin = problem.rows().ceil_div(&problem.bins().maximum(&Size::ONE));
        let wanted = self.tiling.parts(problem, PRIVATE_THREADS, ITEMS);
        wanted.minimum(&self.tiling.max_parts(problem, blocks)).minimum(&rows_per_bin)
    }

    fn merge(&self, sequence: &mut TaskSequence<'_>, problem: &ScatterProblem<'_>, partials: &Stored, parts: Size) {
        let mut builder = sequence.builder();
        let elements = problem.ty.shape.elements();
        let index = builder.lowering.shape(problem.node).unflatten(&Size::index(ROW, &elements));
        let blocks = elements.ceil_div(&(THREADS / MERGE_TEAM).into());
        let parameters = MergePartials {
            dtype: problem.ty.dtype,
            rows: elements,
            parts,
            team: MERGE_TEAM,
            partials: partials.read_by(&mut builder),
            write: problem.write_result(&mut builder, self.reducer, &index, Variable::new("total"), 1),
            monoid: Monoid::new(&mut builder, self.reducer, problem.ty.dtype),
        };
        sequence.launch(builder, Instance::of(parameters), blocks, THREADS);
    }
}
