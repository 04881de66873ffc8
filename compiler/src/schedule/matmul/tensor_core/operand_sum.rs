//! Sums an operand of a tensor-core GEMM along its inner axis, as the gradient of a bias does that of its weight.
//!
//! The consumers add up a stage while the tensor cores multiply the one before. The tiles that share a part of the operand take
//! its stages in turn, and a second kernel adds up what they leave.

use super::loads::OperandLoad;
use crate::dtype::DType;
use crate::fuse::{ByProduct, MatmulProblem};
use crate::ir::{NodeId, Type};
use crate::lower::Place;
use crate::schedule::map;
use crate::schedule::matmul::split_k::sum_of_parts;
use crate::schedule::{Builder, Job, Task, Tensor, parameters};
use crate::size::Size;

/// The most tiles that share the stages.
const MAX_SHARERS: u32 = 8;

parameters! {
    /// The variables of `matmul/operand_sum`.
    pub struct OperandSumWork => {
        is_right: bool,
        sharers: u32,
        /// The runs of 16 results that each warp has.
        runs: u32,
        partials: Tensor,
    }
}

/// A by-product that a kernel can make.
#[derive(Clone, Copy)]
pub struct OperandSum {
    node: NodeId,
    side: usize,
}

impl OperandSum {
    /// That of a matmul whose operands the tensor cores read as they lie, if the summed one runs across the inner axis.
    pub fn of(job: Job<'_>, problem: &MatmulProblem, loads: &[OperandLoad<'_>]) -> Option<OperandSum> {
        let (node, side) = job.fused.by_products(job.fusion).find_map(|(node, kind)| match kind {
            ByProduct::OperandSum { side } => Some((node, side)),
            ByProduct::WarpSum => None,
        })?;
        let is_plain = problem.nodes.len() == 1 && problem.decoded.is_none() && problem.scaled.is_none();
        let operand = &loads[side].operand;
        (is_plain && operand.is_transposed && operand.dtype.is_half()).then_some(OperandSum { node, side })
    }

    /// Its part of the kernel of `builder`, whose `warps` share a `tile` of so many rows and columns, and the second kernel.
    pub fn build(
        self,
        builder: &mut Builder<'_>,
        problem: &MatmulProblem,
        tile: [u32; 2],
        warps: u32,
        split_k: u32,
    ) -> (OperandSumWork, Task) {
        let across = [&problem.extents.n, &problem.extents.m][self.side].ceil_div(&tile[1 - self.side].into());
        let sharers = across.as_constant().map_or(1, |tiles| tiles.clamp(1, MAX_SHARERS.into()) as u32);
        let count = builder.core()[self.node].ty.shape.elements();
        let parts = split_k * sharers;
        let (place, ty) =
            (Place::Scratch(self.node, 0), Type { dtype: DType::F32, shape: [parts.into(), count.clone()].into() });
        let total = map::spans(builder.restarted(), &count, &count, |builder, position: &Size| {
            let sum = sum_of_parts(builder, place, &ty, parts, position);
            Vec::from_iter(builder.define(self.node, sum, position.clone()))
        });
        let runs = (tile[self.side] / 16).div_ceil(warps);
        (OperandSumWork { is_right: self.side == 1, sharers, runs, partials: builder.writes(place, &ty) }, total)
    }
}
