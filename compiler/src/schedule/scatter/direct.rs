//! The scatter that sends each row straight to its bin, in a copy of the base.
//!
//! An assignment is a plain store. Any other scatter uses atomics, so the order of its arithmetic may vary between runs.

use super::problem::ScatterProblem;
use super::tiling::{RowLoop, RowTiling};
use crate::dtype::DType;
use crate::lower::Place;
use crate::scalar::Reducer;
use crate::schedule::opaque::{Monoid, THREADS, TaskSequence};
use crate::schedule::{Atomic, Instance, Template, Tensor, parameters};

/// The rows that a thread has in flight.
const ITEMS: u32 = 4;
/// Each block of the atomic scatter fills and flushes a cache, so there are only enough of them to fill the GPU.
const ATOMIC_BLOCKS_PER_MULTIPROCESSOR: u32 = 6;

parameters! {
    struct AssignScatter for Template::new("scatter/assign").with_independent_threads() => {
        row_loop: RowLoop,
        result: Tensor,
    }

    struct AtomicScatter for Template::new("scatter/atomic") => {
        row_loop: RowLoop,
        result: Tensor,
        monoid: Monoid,
        /// Where the hardware has none for the reducer, the template loops on a compare-and-swap.
        atomic: Option<Atomic>,
        /// The dtype that the atomic or the compare-and-swap takes.
        atomic_dtype: DType,
    }
}

pub fn build(sequence: &mut TaskSequence<'_>, problem: &ScatterProblem<'_>, tiling: &RowTiling) {
    let result = sequence.copy(problem.base, Place::Node(problem.node));

    // If one block has a team for each row, a thread's further items would only repeat the last row.
    let has_few_rows = problem.rows().as_constant().is_some_and(|rows| rows <= (THREADS / tiling.team).into());
    let items = if has_few_rows { 1 } else { ITEMS };
    let mut parts = tiling.parts(problem, THREADS, items);
    if problem.reducer.is_some() {
        let blocks = sequence.job().per_multiprocessor(ATOMIC_BLOCKS_PER_MULTIPROCESSOR);
        parts = parts.minimum(&tiling.max_parts(problem, blocks));
    }

    let mut builder = tiling.vectors.assumed_by(sequence.builder());
    let row_loop = tiling.row_loop(&mut builder, problem, &parts, items);
    let result = result.written_by(&mut builder);
    let instance = match problem.reducer {
        None => Instance::of(AssignScatter { row_loop, result }),
        Some(reducer) => {
            let monoid = Monoid::new(&mut builder, reducer, problem.ty.dtype);
            let (atomic, atomic_dtype) = atomic_for(reducer, problem.ty.dtype);
            Instance::of(AtomicScatter { row_loop, result, monoid, atomic, atomic_dtype })
        }
    };
    sequence.launch(builder, instance, parts * tiling.strips(problem), THREADS);
}

/// The hardware's atomic for `reducer` on `dtype` if it has one, and the dtype in which to pass the operands.
fn atomic_for(reducer: Reducer, dtype: DType) -> (Option<Atomic>, DType) {
    let unsigned = if dtype.bytes() == 8 { DType::U64 } else { DType::U32 };
    match reducer {
        Reducer::Sum if dtype.is_float() => (Some(Atomic::Add), dtype),
        // CUDA has no signed 64-bit atomicAdd, and an unsigned sum has the same bits.
        Reducer::Sum => (Some(Atomic::Add), unsigned),
        Reducer::Min if !dtype.is_float() => (Some(Atomic::Min), dtype),
        Reducer::Max if !dtype.is_float() => (Some(Atomic::Max), dtype),
        _ => (None, unsigned),
    }
}
