//! The time of a fusion's traffic. Its arithmetic is left out, since merging neither adds nor removes any.

use super::{Fusion, FusionKind};
use crate::cost::{Costs, Work};
use crate::ir::{Core, NodeId};

/// Roughly the threads that can share a row which must stay in one block.
const THREADS_PER_ROW: f64 = 512.0;
/// The same where neighbouring rows are adjacent in memory, and so share the block.
const THREADS_PER_COLUMN: f64 = 8.0;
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

    /// Its traffic and its launches, if it reads and writes `tensors`.
    pub(super) fn work(&self, tensors: &[NodeId], core: &Core, costs: Costs<'_>) -> Work {
        let bytes: f64 = tensors.iter().map(|&node| self.bytes_of(node, core, costs)).sum();
        let elements = costs.count(&self.domain.rows) * costs.count(&self.domain.columns);
        let totals = elements.min(TOTALS * f64::from(costs.target.multiprocessors));
        // Each partial total of a column reduction is written, and read by a second kernel.
        let column_reductions = self.column_reductions(core).count() as f64;
        Work { bytes: bytes + column_reductions * totals * 8.0, flops: 0.0, launches: 1.0 + column_reductions.min(1.0) }
    }

    /// The seconds that it takes if it reads and writes `tensors`.
    pub(super) fn seconds(&self, tensors: &[NodeId], core: &Core, costs: Costs<'_>) -> f64 {
        let seconds = costs.seconds_on(self.work(tensors, core, costs), self.most_threads(core, costs));
        // A stencil's warps each take a strip of 128 elements, however short the rows are.
        let width = core[self.members[0].node].ty.shape.last().filter(|_| self.kind == FusionKind::Stencil);
        let idle = width.map_or(0.0, |width| (64.0 / costs.count(width).max(1.0) - 1.0).max(0.0));
        seconds + idle * (seconds - costs.launch())
    }

    /// How many threads it can occupy. A long row that is walked twice cannot be split among independent blocks.
    fn most_threads(&self, core: &Core, costs: Costs<'_>) -> f64 {
        let is_strided =
            !self.is_row_major() && self.members.iter().any(|member| member.reduces(core) && !member.order.is_sorted());
        let per_block = if is_strided { THREADS_PER_COLUMN } else { THREADS_PER_ROW };
        if !self.is_multi_pass(core) || costs.count(&self.domain.columns) <= 16.0 * per_block {
            return f64::INFINITY;
        }
        let blocks = if is_strided { 1 } else { costs.target.architecture().largest_cluster };
        costs.count(&self.domain.rows) * per_block * f64::from(blocks)
    }
}
