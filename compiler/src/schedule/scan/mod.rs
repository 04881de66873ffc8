//! Schedules inclusive scans, each in a single pass over memory.
//!
//! A row is cut into *tiles*, each of which a team of threads holds in registers. The team scans its tile, and combines
//! the result with the tile's *prefix*, which is the total of all the tiles before it:
//!
//! ```text
//! tiles              [1 2 3]  [4 5 6]   [7 8 9]
//! scanned by itself  [1 3 6]  [4 9 15]  [7 15 24]
//! prefix             0        6         21
//! ```
//!
//! If there are rows enough to fill the GPU, a team takes the tiles of its row in turn and carries the prefix along.
//! Otherwise each tile has a block of its own, and gets its prefix by *decoupled look-back* (Merrill and Garland):
//! blocks publish their totals in global memory, and wait only for the totals that they need.

use super::opaque::{Monoid, Rows, THREADS, TaskSequence, Vectorisation};
use super::{Builder, Instance, Job, Slot, Stored, Task, Template, Tensor, WARP, map, parameters};
use crate::dtype::DType;
use crate::ir::Kind;
use crate::lower::Place;
use crate::scalar::{Expr, Reducer, ValueId, Variable};
use crate::size::Size;

/// The registers in which a thread holds its share of a tile.
const TILE_REGISTERS: u32 = 32;
/// Taking this many tiles in turn is no slower than setting up a look-back.
const MAX_SERIAL_TILES: f64 = 4.0;
/// With this many blocks for each multiprocessor, the rows alone fill the GPU.
const FULL_BLOCKS_PER_MULTIPROCESSOR: u32 = 8;

parameters! {
    struct SinglePassScan for Template::new("scan/single_pass") => {
        /// The dtype of the running totals.
        dtype: DType,
        rows: Size,
        /// The vectors in a row.
        columns: Size,
        vector_width: u32,
        team: u32,
        team_stride: u32,
        items: u32,
        /// Sets `values[item]` to the vector at `row` and `column`.
        read: Slot,
        /// Combines `prefix` with `values[item]`, and stores that at `row` and `column`.
        write: Slot,
        monoid: Monoid,
        /// The memory of the look-back, if there is one: a counter of tiles, and then each row's tree of descriptors.
        descriptors: Option<Tensor>,
    }

    struct ClearDescriptors for Template::new("scan/clear_descriptors") => {
        words: Size,
        descriptors: Tensor,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ScanStrategy {
    /// Each row has one element, which is its own scan.
    Copy,
    SinglePass(ScanTiling),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScanTiling {
    vectors: Vectorisation,
    /// The threads that share a tile.
    team: u32,
    /// How far apart those threads are. Where rows are interleaved, adjacent threads take adjacent rows.
    team_stride: u32,
    /// The vectors that a thread holds.
    items: u32,
    /// Whether each tile has its own block.
    looks_back: bool,
}

impl ScanTiling {
    pub fn new(job: Job<'_>, rows: &Rows, dtype: DType) -> ScanTiling {
        let team_stride = (job.costs.count(&rows.stride()).min(WARP.into()) as u32).next_power_of_two();
        let max_vector_width = if team_stride == 1 { Vectorisation::max_width(dtype) } else { 1 };
        let vectors = Vectorisation::dividing(job, rows.length(), max_vector_width);
        let columns = job.capacity(rows.length()).div_ceil(vectors.width);

        // A tile grows with the row in the cheapest way first: over the lanes of a warp, which coalesces their loads,
        // then by more items for each thread, and only then over several warps, which takes barriers.
        let max_items = TILE_REGISTERS / vectors.width / registers(dtype);
        let items = columns.div_ceil(WARP / team_stride).min(max_items);
        let team = (columns / items).min(THREADS / team_stride);

        let serial = ScanTiling { vectors, team, team_stride, items, looks_back: false };
        let is_long = job.costs.count(&serial.tiles(rows)) > MAX_SERIAL_TILES;
        let full_grid = job.per_multiprocessor(FULL_BLOCKS_PER_MULTIPROCESSOR);
        let fills_gpu = job.costs.count(&serial.row_blocks(rows)) >= f64::from(full_grid);
        ScanTiling { looks_back: is_long && !fills_gpu, ..serial }
    }

    /// The tiles in a row.
    fn tiles(&self, rows: &Rows) -> Size {
        rows.length().ceil_div(&(self.team * self.items * self.vectors.width).into())
    }

    /// The blocks that it takes to give each row one team.
    fn row_blocks(&self, rows: &Rows) -> Size {
        rows.count().ceil_div(&(THREADS / self.team).into())
    }

    /// Adds the tasks that scan along `axis` into `result`. `read` lowers the element at an index.
    pub fn build<'a>(
        &self,
        sequence: &mut TaskSequence<'a>,
        reducer: Reducer,
        axis: usize,
        read: impl FnOnce(&mut Builder<'a>, &[Size]) -> ValueId,
        result: &Stored,
    ) {
        let vectors = &self.vectors;
        let dtype = result.ty.dtype.computed_as();
        let mut builder = vectors.assumed_by(sequence.builder());
        let rows = Rows { shape: result.ty.shape.iter().map(|size| builder.lowering.size(size)).collect(), axis };
        let index = rows.index(vectors.position(rows.length()));

        let value = vectors.element_of(Variable::new("values").at("item"));
        let read = Slot::new(vectors.width).assign(value.clone(), read(&mut builder, &index));
        let operands = [Variable::new("prefix"), value].map(|variable| builder.variable(variable, dtype));
        let scanned = builder.lowering.body.add(Expr::Apply(reducer.func(), operands.into()), dtype);
        let store = builder.store(result.place, &result.ty, rows.shape.flatten(&index), scanned);

        let descriptors = self.looks_back.then(|| self.cleared_descriptors(sequence, &rows, dtype));
        let parameters = SinglePassScan {
            dtype,
            rows: rows.count(),
            columns: vectors.columns(rows.length()),
            vector_width: vectors.width,
            team: self.team,
            team_stride: self.team_stride,
            items: self.items,
            read,
            write: Slot::new(vectors.width).store([store]),
            monoid: Monoid::new(&mut builder, reducer, dtype),
            descriptors: descriptors.map(|descriptors| descriptors.written_by(&mut builder)),
        };
        // Empty rows get no block either way.
        let blocks_per_row = if self.looks_back { self.tiles(&rows) } else { rows.length().minimum(&Size::ONE) };
        sequence.launch(builder, Instance::of(parameters), self.row_blocks(&rows) * blocks_per_row, THREADS);
    }

    /// Adds the kernel that zeroes the memory of a look-back, and returns that memory.
    fn cleared_descriptors(&self, sequence: &mut TaskSequence<'_>, rows: &Rows, dtype: DType) -> Stored {
        // A row's tree has fewer than twice as many nodes as leaves, and a descriptor has a word for each register of
        // the total. The counter of tiles takes one more word.
        let words = rows.count() * self.tiles(rows) * 2 * registers(dtype) + 1;
        let descriptors = sequence.scratch(DType::U64, [words.clone()]);
        let mut builder = sequence.builder();
        let parameters = ClearDescriptors { words: words.clone(), descriptors: descriptors.written_by(&mut builder) };
        sequence.launch_for_each(builder, parameters, &words);
        descriptors
    }
}

/// The 32-bit registers that hold one element.
fn registers(dtype: DType) -> u32 {
    dtype.bytes().div_ceil(4) as u32
}

fn reducer_and_axis(job: Job<'_>) -> (Reducer, usize) {
    let Kind::Scan(reducer, axis) = job.head().1.kind else { unreachable!("the fusion is a scan's") };
    (reducer, axis)
}

pub fn choose(job: Job<'_>) -> ScanStrategy {
    let (_, node) = job.head();
    let (_, axis) = reducer_and_axis(job);
    let rows = Rows { shape: node.ty.shape.clone(), axis };
    if job.costs.count(rows.length()) == 1.0 {
        ScanStrategy::Copy
    } else {
        ScanStrategy::SinglePass(ScanTiling::new(job, &rows, node.ty.dtype))
    }
}

pub fn build(builder: Builder<'_>, strategy: &ScanStrategy) -> Vec<Task> {
    let (id, node) = builder.job.head();
    let (reducer, axis) = reducer_and_axis(builder.job);
    let result = Stored { place: Place::Node(id), ty: node.ty.clone() };
    let mut sequence = TaskSequence::new(builder);
    match strategy {
        ScanStrategy::Copy => sequence.tasks.push(map::build_copy(sequence.builder(), node.args[0], result.place)),
        ScanStrategy::SinglePass(tiling) => {
            let read = |builder: &mut Builder<'_>, index: &[Size]| builder.lowering.read(node.args[0], index);
            tiling.build(&mut sequence, reducer, axis, read, &result);
        }
    }
    sequence.tasks
}
