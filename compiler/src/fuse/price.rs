//! What a fusion asks of the GPU under the schedule that it would get, which the cost model turns into its price.
//!
//! Bytes and launches are what merging saves. What it can lose is coalescing, since every member is walked in one order,
//! and parallelism, since a row that is walked twice must stay with one block. `softmax(x.t())` as one kernel reads each
//! element from a sector of its own, and is dearer than a transpose and a softmax.

use super::{Fusion, FusionKind, Level};
use crate::cost::{Costs, KernelWork};
use crate::ir::{Core, NodeId};
use crate::patterns::{COLUMN, ROW, SECTOR_BYTES, distance};
use crate::size::{Size, Var};

/// Roughly the threads that can share a row which must stay in one block.
const THREADS_PER_ROW: f64 = 512.0;
/// The same where neighbouring rows are adjacent in memory, and so share the block.
const THREADS_PER_COLUMN: f64 = 8.0;
/// The neighbours that show how far apart a warp's accesses are. They fit a row of nearly any tensor.
const SAMPLED_STEPS: [i32; 2] = [1, 7];
/// Roughly the totals that each multiprocessor keeps for a column reduction.
const TOTALS: f64 = 8192.0;

impl Fusion {
    /// The bytes of `node` that it touches.
    pub(super) fn bytes_of(&self, node: NodeId, core: &Core, costs: Costs<'_>) -> f64 {
        let ty = &core[node].ty;
        let whole = costs.bytes(ty.dtype, &ty.shape.elements());
        if self.kind.is_contraction() || self.members.iter().any(|member| member.is_unrolled) {
            return whole;
        }
        whole.min(costs.bytes(ty.dtype, &self.domain.rows) * costs.count(&self.domain.columns))
    }

    /// Its work, if it reads and writes `tensors`. That of a contraction leaves out the sums, which no merge changes.
    pub(super) fn work(&self, tensors: &[NodeId], core: &Core, costs: Costs<'_>) -> KernelWork {
        let points = self.points(costs);
        let bytes: f64 = tensors.iter().map(|&node| self.bytes_of(node, core, costs)).sum();
        // Each partial total of a column reduction is written, and read by a second kernel.
        let column_reductions = self.column_reductions(core).count() as f64;
        let totals = column_reductions * points.min(TOTALS * f64::from(costs.target.multiprocessors));
        let evaluations = |level: Level| if level == Level::Row { costs.count(&self.domain.rows) } else { points };

        let wasted = |var: Var| self.wasted_bytes(var, tensors, core, costs);
        let (along, wasted_bytes) = match self.kind {
            FusionKind::Reduction => {
                std::cmp::min_by((COLUMN, wasted(COLUMN)), (ROW, wasted(ROW)), |a, b| a.1.total_cmp(&b.1))
            }
            _ => (ROW, wasted(ROW)),
        };
        // A stencil's warps each take a strip of 128 elements, however short the rows are.
        let width = core[self.members[0].node].ty.shape.last().filter(|_| self.kind == FusionKind::Stencil);
        let idling = width.map_or(1.0, |width| (64.0 / costs.count(width).max(1.0)).max(1.0));
        KernelWork {
            launches: 1.0 + column_reductions.min(1.0),
            bytes: idling * (bytes + 8.0 * totals),
            wasted_bytes,
            expressions: idling * self.members.iter().map(|it| it.values as f64 * evaluations(it.level)).sum::<f64>(),
            threads: self.most_threads(along, core, costs),
        }
    }

    fn points(&self, costs: Costs<'_>) -> f64 {
        costs.count(&self.domain.rows) * costs.count(&self.domain.columns)
    }

    /// What comes unwanted with the sectors of the large `tensors`, if adjacent threads are adjacent along `var`.
    fn wasted_bytes(&self, var: Var, tensors: &[NodeId], core: &Core, costs: Costs<'_>) -> f64 {
        let points = self.points(costs);
        let is_large =
            |node: &NodeId| tensors.contains(node) && 4.0 * costs.count(&core[*node].ty.shape.elements()) >= points;
        let loads = self.accesses.iter().filter(|access| is_large(&access.node) && self.member(access.node).is_none());
        // A map transposes what it loads through shared memory.
        let loads = loads.filter(|_| self.kind == FusionKind::Reduction || self.kind.is_contraction());
        let loads = loads.filter_map(|access| Some((access.node, access.offset.clone()?)));
        let stores = self.members.iter().filter(|member| is_large(&member.node) && !member.reduces(core));
        let stores = stores.map(|member| (member.node, member.own_offset(core, &self.domain)));
        let waste = |(node, offset): (NodeId, Size)| {
            let bytes = core[node].ty.dtype.bytes() as f64;
            let apart = |steps: i32| {
                distance(&offset, var, steps, costs.sizes).map_or(0.0, |span| span.abs() as f64 / f64::from(steps))
            };
            (bytes * SAMPLED_STEPS.map(apart).into_iter().fold(1.0, f64::max)).min(SECTOR_BYTES) - bytes
        };
        points * loads.chain(stores).map(waste).sum::<f64>()
    }

    /// How many threads it can occupy. A long row that is walked twice cannot be split among independent blocks.
    fn most_threads(&self, along: Var, core: &Core, costs: Costs<'_>) -> f64 {
        let per_row = if along == COLUMN { THREADS_PER_ROW } else { THREADS_PER_COLUMN };
        if costs.count(&self.domain.columns) <= 16.0 * per_row || !self.is_multi_pass(core) {
            return f64::INFINITY;
        }
        costs.count(&self.domain.rows) * per_row * if along == COLUMN { self.blocks_per_row(core, costs) } else { 1.0 }
    }

    /// The blocks that can share a long row: a cluster, if all that is loaded for the row fits its shared memory.
    fn blocks_per_row(&self, core: &Core, costs: Costs<'_>) -> f64 {
        let loads = self.accesses.iter().filter(|it| it.offset.as_ref().is_some_and(|at| self.domain.is_walked_by(at)));
        let loads = loads.filter(|load| self.member(load.node).is_none());
        let row_bytes: f64 = loads.map(|load| costs.bytes(core[load.node].ty.dtype, &self.domain.columns)).sum();
        let cluster = f64::from(costs.target.architecture().largest_cluster);
        if row_bytes <= cluster * f64::from(costs.target.shared_bytes) { cluster } else { 1.0 }
    }
}
