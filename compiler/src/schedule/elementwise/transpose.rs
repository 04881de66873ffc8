//! Schedules maps that read along one axis and write along another: what they read passes through shared memory.

use crate::cost::Costs;
use crate::fuse::{FusedGraph, Fusion};
use crate::ir::NodeId;
use crate::schedule::analysis::stride;
use crate::schedule::{Argument, Builder, COLUMN, ELEMENT, Instance, Job, PART, ROW, Skeleton, Slot, Task, fills};
use crate::size::{Shape, Size, Var};

const THREADS: u32 = 256;
/// The words of shared memory that the tiles have between them.
const TILE_WORDS: u32 = 4096;
const MAX_TILES: usize = 4;
/// A tensor of up to this many bytes stays in a multiprocessor's cache in whatever order it is read.
pub const CACHED_BYTES: f64 = 64.0 * 1024.0;

/// A fusion's elements as a batch of matrices, whose columns are adjacent in what is read.
#[derive(Debug)]
pub struct Crossing {
    /// The matrices, their rows and their columns.
    extents: Shape,
    /// The words that go through shared memory for each element.
    words: u32,
}

/// The rows and the columns of a tile, and the lanes along each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    tile: [u32; 2],
    vector_width: [u32; 2],
}

/// The unguarded reads of large tensors that `fusion` makes at `position`, with their offsets.
fn reads(fused: &FusedGraph, fusion: &Fusion, position: &Size, costs: Costs<'_>) -> Vec<(NodeId, Vec<Size>, Size)> {
    let (core, mut lowering) = (&fused.core, fused.lowering(fusion));
    for member in &fusion.members {
        let index = member.index(&core[member.node].ty.shape, position, &Size::ZERO, &fusion.domain);
        let value = lowering.compute(member.node, &index);
        lowering.define(member.node, value);
    }
    let sites = lowering.sites.into_iter().filter_map(|(node, index, guarded)| {
        let (ty, offset) = (&core[node].ty, core[node].ty.shape.flatten(&index));
        let is_direct = !guarded && offset.vars().is_subset(&position.vars());
        (is_direct && costs.bytes(ty.dtype, &ty.shape.elements()) > CACHED_BYTES).then_some((node, index, offset))
    });
    sites.collect()
}

impl Crossing {
    pub fn find(fused: &FusedGraph, fusion: &Fusion, costs: Costs<'_>) -> Option<Crossing> {
        let lead = fusion.members.last()?;
        let shape = fused.core[lead.node].ty.shape.select(&lead.order);
        let last = shape.iter().rposition(|size| *size != 1).filter(|&last| last > 0)?;
        if costs.count(&fusion.domain.rows) * 8.0 <= CACHED_BYTES {
            return None;
        }
        let strides = |(.., offset): &(NodeId, Vec<Size>, Size)| -> Vec<_> {
            (0..shape.len()).map(|axis| stride(offset, Var::new(axis), costs.sizes)).collect()
        };
        let all = reads(fused, fusion, &shape.flatten(&shape.indices()), costs);
        let crossed = all.iter().map(strides).filter(|strides| strides[last].is_some_and(|stride| stride.abs() > 1));
        let (axis, strides) =
            crossed.into_iter().find_map(|all| Some((all.iter().position(|it| *it == Some(1))?, all)))?;
        // Earlier axes that carry on where this one ends are part of it.
        let run = |first: usize| shape[first..=axis].iter().product::<Size>();
        let first =
            (0..axis).rev().take_while(|&at| strides[at] == run(at + 1).eval(costs.sizes)).last().unwrap_or(axis);
        let extents = [shape[..first].iter().product(), run(first), shape[axis + 1..].iter().product()].into();
        let crossing = Crossing { extents, words: 0 };
        let words = crossing
            .tiled(fused, fusion, costs)
            .into_iter()
            .map(|(node, _)| fused.core[node].ty.dtype.bytes().div_ceil(4));
        Some(Crossing { words: words.sum::<usize>() as u32, ..crossing }).filter(|crossing| crossing.words > 0)
    }

    /// The reads that go through a tile, by their index at `PART`, `ROW` and `COLUMN` of single elements.
    fn tiled(&self, fused: &FusedGraph, fusion: &Fusion, costs: Costs<'_>) -> Vec<(NodeId, Vec<Size>)> {
        let point: Vec<_> = [PART, ROW, COLUMN]
            .into_iter()
            .zip(self.extents.iter())
            .map(|(var, extent)| Size::index(var, extent))
            .collect();
        let all = reads(fused, fusion, &self.extents.flatten(&point), costs).into_iter();
        let crossed = all.filter(|(.., offset)| stride(offset, ROW, costs.sizes) == Some(1) && offset.uses(COLUMN));
        crossed.map(|(node, index, _)| (node, index)).take(MAX_TILES).collect()
    }
}

pub fn choose(job: Job<'_>, crossing: &Crossing) -> Variant {
    let area = TILE_WORDS / crossing.words.next_power_of_two();
    let [rows, columns] = [1, 2].map(|axis| &crossing.extents[axis]);
    // A side is short only if it always is.
    let most =
        |size: &Size| size.as_constant().map_or(area, |size| (size.clamp(1, area.into()) as u32).next_power_of_two());
    let down = most(rows).min(64.max(area / most(columns)));
    let tile = [down, area / down];
    let vector_width = [(rows, tile[0]), (columns, tile[1])].map(|(extent, side)| {
        let fits = |vector_width: &u32| {
            *vector_width <= job.analysis.vector_width.min(side).min(area / THREADS)
                && extent.exact_div(&(*vector_width).into()).is_some()
        };
        [8, 4, 2].into_iter().find(fits).unwrap_or(1)
    });
    Variant { tile, vector_width }
}

pub fn build(mut builder: Builder<'_>, crossing: &Crossing, &Variant { tile, vector_width }: &Variant) -> Task {
    let (job, extents) = (builder.job, &crossing.extents);
    let hints = job.fused.core.interface.hints();
    let tiled = crossing.tiled(job.fused, job.fusion, Costs { sizes: &hints, ..job.costs });
    // The point of a thread whose lanes run along the rows (0) or along the columns (1).
    let point = |side: usize| {
        let mut point = [(PART, 0), (ROW, 1), (COLUMN, 2)].map(|(var, axis)| Size::index(var, &extents[axis]));
        let vectors = extents[side + 1].floor_div(&vector_width[side].into());
        point[side + 1] = Size::index([ROW, COLUMN][side], &vectors) * vector_width[side]
            + Size::index(ELEMENT, &vector_width[side].into());
        point
    };
    let index_at = |index: &[Size], [part, row, column]: &[Size; 3]| -> Vec<Size> {
        index.iter().map(|at| at.at(&[row.clone(), column.clone(), Size::ZERO, part.clone()])).collect()
    };
    let element = |side: usize| if vector_width[side] > 1 { " + element" } else { "" };

    let mut load = Slot::new(vector_width[0]);
    for (at, (node, index)) in tiled.iter().enumerate() {
        let value = builder.lowering.read(*node, &index_at(index, &point(0)));
        load = load.assign(format!("tile{at}[x][y{}]", element(0)), value);
    }
    for (at, (node, index)) in tiled.iter().enumerate() {
        builder.lowering.provide(*node, index_at(index, &point(1)), format!("tile{at}[x{}][y]", element(1)));
    }
    let position = extents.flatten(&point(1));
    let stores = job.fusion.members.iter().filter_map(|member| builder.member(member, &position, &Size::ZERO));
    let work = Slot::new(vector_width[1]).store(stores.map(|(_, store)| store));

    let fills = fills! {
        load, work,
        tiles: tiled.iter().map(|(node, _)| job.fused.core[*node].ty.dtype.computed_as()).collect::<Argument>(),
        rows: &extents[1], columns: &extents[2],
        height: tile[0], width: tile[1],
        row_lanes: vector_width[0], column_lanes: vector_width[1],
        row_vectors: tile[0] / vector_width[0], column_vectors: tile[1] / vector_width[1],
        loads: tile[0] * tile[1] / vector_width[0] / THREADS, stores: tile[0] * tile[1] / vector_width[1] / THREADS,
    };
    let blocks = &extents[0] * extents[1].ceil_div(&tile[0].into()) * extents[2].ceil_div(&tile[1].into());
    builder.finish(
        Skeleton::Instance(Instance::new("elementwise/transpose", fills)),
        blocks,
        THREADS,
        &job.fusion.domain.rows,
    )
}
