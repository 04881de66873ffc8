//! Schedules an L2-blocked gather: a map that reads at random from a table too large for the L2 cache.
//!
//! The table is cut into *partitions* that do fit, and the grid makes one pass over the elements for each. A pass does
//! only the elements whose index lies in its partition. With 3 partitions the indices are read 3 times, but the table is
//! read from memory once, and not once for each element.

use crate::scalar::Variable;
use crate::schedule::analysis::is_random_access;
use crate::schedule::{Builder, Instance, Job, ROW, Slot, Task, Template, parameters};
use crate::size::Size;

const THREADS: u32 = 256;
const ELEMENTS_PER_THREAD: u32 = 4;
const MAX_PASSES: f64 = 12.0;
/// The bytes that a read from memory fetches, however few it wants.
const FETCHED_BYTES: f64 = 64.0;

parameters! {
    struct BlockedGather for Template::new("elementwise/blocked_gather") => {
        /// The elements of the result.
        count: Size,
        elements_per_thread: u32,
        passes: u32,
        blocks_per_pass: Size,
        /// The elements of the table in one partition.
        partition_length: Size,
        /// Sets `offset` to where element `row` reads the table.
        probe: Slot,
        /// Computes and stores element `row`.
        work: Slot,
    }
}

/// The numbers of passes that are worth trying.
pub fn candidates(job: Job<'_>) -> Vec<u32> {
    let (gathered, streamed): (Vec<_>, Vec<_>) =
        job.analysis.loads.iter().partition(|load| is_random_access(&load.offset));
    let table_bytes = gathered.iter().map(|load| load.bytes).fold(0.0, f64::max);
    // Each half of the GPU keeps its own copy of what it reads, and the streamed tensors need room too.
    let passes = (3.0 * table_bytes / job.costs.target.cache_bytes as f64).ceil();
    // For each element, the bytes that a pass streams, and those that cache misses would fetch without passes.
    let pass_bytes = streamed.iter().map(|load| load.dtype.bytes() as f64).sum::<f64>() + 8.0;
    let miss_bytes = gathered.len() as f64 * FETCHED_BYTES / 2.0;
    let is_reused = job.costs.count(&job.fusion.domain.rows) * miss_bytes > 8.0 * table_bytes;
    if !((2.0..=MAX_PASSES).contains(&passes) && is_reused && 2.0 * passes * pass_bytes < miss_bytes) {
        return Vec::new();
    }
    let passes = passes as u32;
    vec![passes, passes - 1, passes + 1]
}

pub fn build(mut builder: Builder<'_>, passes: u32) -> Task {
    let count = builder.domain().rows;
    let stores = builder.stores_at(&Size::index(ROW, &count));

    let hints = builder.core().interface.hints();
    let table_length = |slot: usize| builder.lowering.reads[slot].shape.elements();
    let gathers = builder.lowering.body.loads().map(|(load, _)| load).filter(|load| is_random_access(&load.offset));
    let largest = gathers.max_by_key(|load| table_length(load.slot).eval(&hints));

    let blocks_per_pass = count.ceil_div(&(THREADS * ELEMENTS_PER_THREAD).into());
    let blocks = &blocks_per_pass * passes;
    let parameters = BlockedGather {
        count: count.clone(),
        elements_per_thread: ELEMENTS_PER_THREAD,
        passes,
        blocks_per_pass,
        partition_length: largest.map_or(Size::ONE, |load| table_length(load.slot).ceil_div(&passes.into())),
        probe: Slot::new(1).locate(Variable::new("offset"), largest.map_or(Size::ZERO, |load| load.offset.clone())),
        work: Slot::new(1).store(stores),
    };
    builder.finish(Instance::of(parameters), blocks, THREADS, &count)
}
