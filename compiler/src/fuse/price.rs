//! The time of a fusion's traffic. Its arithmetic is left out, since merging neither adds nor removes any.

use super::{Fusion, FusionKind, Level};
use crate::cost::{Costs, Work};
use crate::ir::{Core, NodeId};
use crate::patterns::{COLUMN, distance};

/// Roughly the threads that can share a row which must stay in one block.
const THREADS_PER_ROW: f64 = 512.0;
/// The same where neighbouring rows are adjacent in memory, and so share the block.
const THREADS_PER_COLUMN: f64 = 8.0;
/// A warp's accesses are coalesced if this many columns lie within [`COALESCED_SPAN`] times as many elements.
const COALESCED_COLUMNS: i32 = 64;
const COALESCED_SPAN: i32 = 4;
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
        let seconds = costs.seconds_on(self.work(tensors, core, costs), self.most_threads(tensors, core, costs));
        // A stencil's warps each take a strip of 128 elements, however short the rows are.
        let width = core[self.members[0].node].ty.shape.last().filter(|_| self.kind == FusionKind::Stencil);
        let idle = width.map_or(0.0, |width| (64.0 / costs.count(width).max(1.0) - 1.0).max(0.0));
        seconds + idle * (seconds - costs.launch())
    }

    /// How many threads it can occupy. A long row that is walked twice cannot be split among independent blocks.
    fn most_threads(&self, tensors: &[NodeId], core: &Core, costs: Costs<'_>) -> f64 {
        let is_long_for = |threads: f64| costs.count(&self.domain.columns) > 16.0 * threads;
        if !is_long_for(THREADS_PER_COLUMN) || !self.is_multi_pass(core) {
            return f64::INFINITY;
        }
        let rows = costs.count(&self.domain.rows);
        let is_strided =
            !self.is_row_major() && self.members.iter().any(|member| member.reduces(core) && !member.order.is_sorted());
        if !is_strided && !is_long_for(THREADS_PER_ROW) {
            f64::INFINITY
        } else if !is_strided && self.is_coalesced_along_rows(tensors, core, costs) {
            rows * THREADS_PER_ROW * self.blocks_per_row(core, costs)
        } else {
            rows * THREADS_PER_COLUMN
        }
    }

    /// The blocks that can share a long row: a cluster, if all that is loaded for the row fits its shared memory.
    fn blocks_per_row(&self, core: &Core, costs: Costs<'_>) -> f64 {
        let loads =
            self.accesses.iter().filter(|it| it.offset.as_ref().is_some_and(|offset| self.domain.is_walked_by(offset)));
        let loads = loads.filter(|load| self.member(load.node).is_none());
        let row_bytes: f64 = loads.map(|load| costs.bytes(core[load.node].ty.dtype, &self.domain.columns)).sum();
        let cluster = f64::from(costs.target.architecture().largest_cluster);
        if row_bytes <= cluster * f64::from(costs.target.shared_bytes) { cluster } else { 1.0 }
    }

    /// Whether a row's neighbouring elements lie close together in each of `tensors` that is about as large as the domain.
    fn is_coalesced_along_rows(&self, tensors: &[NodeId], core: &Core, costs: Costs<'_>) -> bool {
        let points = costs.count(&self.domain.rows) * costs.count(&self.domain.columns);
        let is_large =
            |node: NodeId| tensors.contains(&node) && 4.0 * costs.count(&core[node].ty.shape.elements()) >= points;
        let loads = self.accesses.iter().filter(|access| is_large(access.node));
        let stores = self.members.iter().filter(|member| member.level == Level::Element && is_large(member.node));
        let stores = stores.map(|member| member.own_offset(core, &self.domain));
        loads.filter_map(|access| access.offset.clone()).chain(stores).all(|offset| {
            let span = distance(&offset, COLUMN, COALESCED_COLUMNS - 1, costs.sizes);
            span.is_none_or(|span| span.abs() <= (COALESCED_SPAN * COALESCED_COLUMNS).into())
        })
    }
}
