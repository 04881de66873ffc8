//! Schedules maps that gather from a table too large for the cache, in one pass for each slab of it that does fit.

use crate::scalar::{ValueId, Variable};
use crate::schedule::{Builder, Instance, Job, ROW, Skeleton, Slot, Task, Template, parameters};
use crate::size::Size;

const THREADS: u32 = 256;
const ITEMS: u32 = 4;
const MAX_SLABS: f64 = 12.0;
/// The bytes that a read from memory fetches, however few it wants.
const FETCHED_BYTES: f64 = 64.0;

parameters! {
    struct BlockedGather for Template::new("elementwise/blocked_gather") => {
        /// The elements of the result.
        count: Size,
        /// The blocks of one pass.
        blocks: Size,
        /// The elements that a thread has.
        items: u32,
        slabs: u32,
        /// The elements of the table in one slab.
        slab: Size,
        /// Sets `offset` to where element `row` reads the table.
        probe: Slot,
        /// Computes and stores element `row`.
        work: Slot,
    }
}

/// Whether every element reads at an offset of its own that comes from the data.
pub fn is_scattered(offset: &Size) -> bool {
    !offset.uses(ROW) && offset.vars().into_iter().any(|var| ValueId::from_var(var).is_some())
}

/// The numbers of slabs that are worth trying. Each pass reads all the other tensors again.
pub fn candidates(job: Job<'_>) -> Vec<u32> {
    let (gathered, streamed): (Vec<_>, Vec<_>) =
        job.analysis.loads.iter().partition(|(offset, ..)| is_scattered(offset));
    let table = gathered.iter().map(|(.., bytes)| *bytes).fold(0.0, f64::max);
    // Each half of the GPU keeps its own copy of what it reads, and the streams need room too.
    let slabs = (3.0 * table / job.costs.target.cache_bytes as f64).ceil();
    let again = streamed.iter().map(|(_, dtype, _)| dtype.bytes() as f64).sum::<f64>() + 8.0;
    let missed = gathered.len() as f64 * FETCHED_BYTES / 2.0;
    let is_reused = job.costs.count(&job.fusion.domain.rows) * missed > 8.0 * table;
    let pays = (2.0..=MAX_SLABS).contains(&slabs) && is_reused && 2.0 * slabs * again < missed;
    [0, -1, 1].into_iter().filter(|_| pays).map(|more| (slabs as i32 + more) as u32).collect()
}

pub fn build(mut builder: Builder<'_>, slabs: u32) -> Task {
    let count = builder.domain().rows;
    let stores = builder.stores_at(&Size::index(ROW, &count));
    let (hints, lowering) = (builder.core().interface.hints(), &builder.lowering);
    let gathers = lowering.body.loads().map(|(load, _)| load).filter(|load| is_scattered(&load.offset));
    let tables = gathers.map(|load| (load.offset.clone(), lowering.reads[load.slot].shape.elements()));
    let (offset, elements) =
        tables.max_by_key(|(_, elements)| elements.eval(&hints)).unwrap_or((Size::ZERO, Size::ONE));
    let blocks = count.ceil_div(&(THREADS * ITEMS).into());
    let parameters = BlockedGather {
        count: count.clone(),
        blocks: blocks.clone(),
        items: ITEMS,
        slabs,
        slab: elements.ceil_div(&slabs.into()),
        probe: Slot::new(1).locate(Variable::new("offset"), offset),
        work: Slot::new(1).store(stores),
    };
    builder.finish(Skeleton::Instance(Instance::of(parameters)), blocks * slabs, THREADS, &count)
}
