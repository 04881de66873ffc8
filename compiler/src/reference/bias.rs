//! The bias of a `Linear` or a `Conv` of halves, which joins the product's `F32` accumulator before that is rounded.
//!
//! Such an operation expands into a product and a sum in halves, since that is what tensor cores and libraries take, and
//! a fused kernel adds the bias in its epilogue. Rounding between the two could overflow, or lose all that the bias leaves.

use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId};
use crate::scalar::Func;

use super::strided::Strided;

/// For each node, whether it is a product of halves, or a view of one, that only a sum in the same operation reads.
pub fn accumulators(core: &Core, live: &[bool], wanted: &[NodeId]) -> Vec<bool> {
    let mut unrounded = live.to_vec();
    wanted.iter().for_each(|id| unrounded[id.index()] = false);
    for id in core.ids().rev().filter(|id| live[id.index()]) {
        let node = &core[id];
        let adds = node.kind == Kind::Map(Func::Add) || (matches!(node.kind, Kind::View(_)) && unrounded[id.index()]);
        node.args.iter().for_each(|&arg| unrounded[arg.index()] &= adds && core[arg].origin == node.origin);
    }
    for id in core.ids() {
        unrounded[id.index()] &= match core[id].kind {
            Kind::Matmul(_) => core[id].ty.dtype.is_half() && !core[id].origin.is_gradient(),
            Kind::View(_) => unrounded[core[id].args[0].index()],
            _ => false,
        };
    }
    unrounded
}

/// The same elements as `dtype`.
pub fn cast(x: Strided, dtype: DType) -> Result<Strided> {
    Ok(Strided { data: x.data.cast(dtype)?, ..x })
}
