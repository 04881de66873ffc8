//! Schedules a tiled transpose: a map whose large reads are adjacent along one axis, and its writes along another.
//!
//! The fusion's elements are seen as a batch of matrices. In `y = x.t() + b`, `x` is adjacent down a column of `y`. So a
//! block loads a tile of `x` into shared memory with its threads running down the columns, and then computes and stores
//! `y` with its threads running along the rows. Both accesses coalesce.

use crate::cost::Costs;
use crate::dtype::DType;
use crate::fuse::{FusedGraph, Fusion};
use crate::ir::NodeId;
use crate::lower::LoadSite;
use crate::patterns::stride;
use crate::scalar::Variable;
use crate::schedule::analysis::L1_RESIDENT_BYTES;
use crate::schedule::{Builder, COLUMN, Instance, Job, PART, ROW, Slot, Task, Template, parameters, vector_element};
use crate::size::{Shape, Size, Var};

const THREADS: u32 = 256;
/// The 4-byte words of shared memory that the tiles have between them.
const TILE_WORDS: u32 = 4096;
const MAX_TILES: usize = 4;
/// The rows of a tile, unless a side of the matrices is short.
const TILE_ROWS: u32 = 64;

parameters! {
    struct Transpose for Template::new("elementwise/transpose") => {
        rows: Size,
        columns: Size,
        tile: TransposeTile,
        /// The dtype of each tensor's tile in shared memory.
        dtypes: Vec<DType>,
        /// The vectors that a thread loads, and those that it stores.
        loads: u32,
        stores: u32,
        /// Loads vector `row` of `column` into each `tile[x]`, from `y` on.
        load: Slot,
        /// Computes and stores vector `column` of `row`, whose operands are at `y` of each `tile`, from `x` on.
        work: Slot,
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct TransposeTile => {
        rows: u32,
        columns: u32,
        /// The width of the vectors that are loaded, which run down a column.
        load_width: u32,
        /// The width of the vectors that are stored, which run along a row.
        store_width: u32,
    }
}

/// A fusion's elements as a batch of matrices, whose columns are adjacent in what is read.
#[derive(Debug)]
pub struct Transposition {
    batch: Size,
    rows: Size,
    columns: Size,
    /// The words that go through shared memory for each element.
    words: u32,
}

/// A read of one element of a node.
struct Read {
    node: NodeId,
    index: Vec<Size>,
    offset: Size,
}

/// The unguarded reads of large tensors that `fusion` makes at `position`.
fn large_reads(fused: &FusedGraph, fusion: &Fusion, position: &Size, costs: Costs<'_>) -> Vec<Read> {
    let mut lowering = fused.lowering(fusion);
    for member in &fusion.members {
        let index = member.index(&fused.core[member.node].ty.shape, position, &Size::ZERO, &fusion.domain);
        let value = lowering.compute(member.node, &index);
        lowering.define(member.node, value);
    }
    let reads = lowering.sites.into_iter().filter_map(|LoadSite { node, index, is_guarded }| {
        let ty = &fused.core[node].ty;
        let offset = ty.shape.flatten(&index);
        let is_direct = !is_guarded && offset.vars().is_subset(&position.vars());
        let is_large = costs.bytes(ty.dtype, &ty.shape.elements()) > L1_RESIDENT_BYTES;
        (is_direct && is_large).then_some(Read { node, index, offset })
    });
    reads.collect()
}

impl Transposition {
    pub fn find(fused: &FusedGraph, fusion: &Fusion, costs: Costs<'_>) -> Option<Transposition> {
        let lead = fusion.members.last()?;
        let shape = fused.core[lead.node].ty.shape.select(&lead.order);
        let written_axis = shape.iter().rposition(|size| *size != 1).filter(|&axis| axis > 0)?;
        if costs.bytes(DType::F64, &fusion.domain.rows) <= L1_RESIDENT_BYTES {
            return None;
        }
        let reads = large_reads(fused, fusion, &shape.flatten(&shape.indices()), costs);
        let stride = |read: &Read, axis: usize| stride(&read.offset, Var::new(axis), costs.sizes);
        let (read, read_axis) = reads
            .iter()
            .filter(|read| stride(read, written_axis).is_some_and(|stride| stride.abs() > 1))
            .find_map(|read| Some((read, (0..shape.len()).find(|&axis| stride(read, axis) == Some(1))?)))?;
        // Earlier axes that carry on in memory where this one ends are part of the rows.
        let rows_from = |first: usize| shape[first..=read_axis].iter().product::<Size>();
        let carries_on = |&axis: &usize| stride(read, axis) == rows_from(axis + 1).eval(costs.sizes);
        let first = (0..read_axis).rev().take_while(carries_on).last().unwrap_or(read_axis);

        let mut transposition = Transposition {
            batch: shape[..first].iter().product(),
            rows: rows_from(first),
            columns: shape[read_axis + 1..].iter().product(),
            words: 0,
        };
        for read in transposition.tiled_reads(fused, fusion, costs) {
            transposition.words += fused.core[read.node].ty.dtype.bytes().div_ceil(4) as u32;
        }
        (transposition.words > 0).then_some(transposition)
    }

    /// The position in the fusion's domain of `row` and `column` of matrix [`PART`].
    fn position(&self, row: &Size, column: &Size) -> Size {
        let shape = Shape::from_iter([&self.batch, &self.rows, &self.columns]);
        shape.flatten(&[Size::index(PART, &self.batch), row.clone(), column.clone()])
    }

    /// The reads that go through a tile, at an arbitrary [`ROW`] and [`COLUMN`] of single elements.
    fn tiled_reads(&self, fused: &FusedGraph, fusion: &Fusion, costs: Costs<'_>) -> Vec<Read> {
        let position = self.position(&Size::index(ROW, &self.rows), &Size::index(COLUMN, &self.columns));
        let is_transposed = |read: &Read| stride(&read.offset, ROW, costs.sizes) == Some(1) && read.offset.uses(COLUMN);
        large_reads(fused, fusion, &position, costs).into_iter().filter(is_transposed).take(MAX_TILES).collect()
    }
}

/// The tile for a fusion that transposes.
pub fn candidate(job: Job<'_>) -> Option<TransposeTile> {
    let matrices = job.analysis.transposition.as_ref()?;
    let area = TILE_WORDS / matrices.words.next_power_of_two();
    // A side is short only if it is so at any sizes.
    let longest_useful = |extent: &Size| match extent.as_constant() {
        Some(extent) => (extent.clamp(1, area.into()) as u32).next_power_of_two(),
        None => area,
    };
    let vector_width = |extent: &Size, side: u32| {
        let widest = job.analysis.vector_width.min(side).min(area / THREADS);
        [8, 4, 2].into_iter().find(|&width| width <= widest && extent.exact_div(&width.into()).is_some()).unwrap_or(1)
    };
    let rows = longest_useful(&matrices.rows).min(TILE_ROWS.max(area / longest_useful(&matrices.columns)));
    let columns = area / rows;
    Some(TransposeTile {
        rows,
        columns,
        load_width: vector_width(&matrices.rows, rows),
        store_width: vector_width(&matrices.columns, columns),
    })
}

pub fn build(mut builder: Builder<'_>, tile: TransposeTile) -> Task {
    let job = builder.job;
    let matrices = job.analysis.transposition.as_ref().expect("only a fusion that transposes has this candidate");
    let Transposition { batch, rows, columns, .. } = matrices;
    let hints = job.fused.core.interface.hints();
    let reads = matrices.tiled_reads(job.fused, job.fusion, Costs { sizes: &hints, ..job.costs });

    let vector_in = |var, extent: &Size, width: u32| vector_element(var, &extent.floor_div(&width.into()), width);
    let index_at = |read: &Read, point: &[Size; 2]| Vec::from_iter(read.index.iter().map(|index| index.at(point)));
    let subscripted = |array: Variable, start: &'static str, width: u32| {
        if width > 1 { array.at_element_from(start) } else { array.at(start) }
    };

    let loaded = [vector_in(ROW, rows, tile.load_width), Size::index(COLUMN, columns)];
    let mut load = Slot::new(tile.load_width);
    for (number, read) in reads.iter().enumerate() {
        let value = builder.lowering.read(read.node, &index_at(read, &loaded));
        load = load.assign(subscripted(Variable::new("tile").numbered(number).at("x"), "y", tile.load_width), value);
    }

    let stored = [Size::index(ROW, rows), vector_in(COLUMN, columns, tile.store_width)];
    for (number, read) in reads.iter().enumerate() {
        let operand = subscripted(Variable::new("tile").numbered(number), "x", tile.store_width).at("y");
        builder.lowering.provide(read.node, index_at(read, &stored), operand);
    }
    let position = matrices.position(&stored[0], &stored[1]);
    let stores = job.fusion.members.iter().filter_map(|member| builder.member(member, &position, &Size::ZERO));

    let elements_per_thread = tile.rows * tile.columns / THREADS;
    let parameters = Transpose {
        rows: rows.clone(),
        columns: columns.clone(),
        tile,
        dtypes: reads.iter().map(|read| job.fused.core[read.node].ty.dtype.computed_as()).collect(),
        loads: elements_per_thread / tile.load_width,
        stores: elements_per_thread / tile.store_width,
        load,
        work: Slot::new(tile.store_width).store(stores),
    };
    let blocks = batch * rows.ceil_div(&tile.rows.into()) * columns.ceil_div(&tile.columns.into());
    builder.finish(Instance::of(parameters), blocks, THREADS, &job.fusion.domain.rows)
}
