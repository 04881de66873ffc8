//! The time of a product on the tensor cores, by how its operands lie, and that of a copy which would change it.

use super::operand::{Lie, Operand};
use crate::cost::{Costs, SKINNY_ROWS, Work};
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId, Type};
use crate::patterns::half_of;
use crate::patterns::unrolled_length;

/// The additions that take as long as moving an element by itself, and as moving it in a vector that has no stride.
pub const ELEMENT_FLOPS: f64 = 96.0;
const VECTOR_FLOPS: f64 = 16.0;
/// Those that a copy spends on each element.
const COPY_FLOPS: f64 = 32.0;
/// The rows and the columns of a large tile. Each tile fetches its part of both operands.
const TILE: [f64; 2] = [128.0, 256.0];
/// The shares of the tensor cores' peak that aligned rows reach, and that cuBLASLt reaches without them.
const ALIGNED_SHARE: f64 = 0.7;
const UNALIGNED_SHARE: f64 = 0.08;
/// The share of its time that a copy of weights is charged for. It is made once, but it holds memory for good.
const KEPT_SHARE: f64 = 0.05;

#[derive(Clone)]
pub struct Product {
    /// The left one and the right one.
    pub operands: [Operand; 2],
}

impl Product {
    /// The node `id`, if it is a product for the tensor cores whose rows have known lengths.
    pub fn of(core: &Core, id: NodeId, costs: Costs<'_>) -> Option<Product> {
        let (Kind::Matmul, &[left, right]) = (&core[id].kind, &core[id].args[..]) else { return None };
        let half = half_of(core, left).filter(|&half| half_of(core, right) == Some(half));
        let dtype = half.or(Some(core[id].ty.dtype).filter(|&it| it == DType::F32 && costs.allows_tf32()))?;
        let operands = [Operand::of(core, left, dtype, false)?, Operand::of(core, right, dtype, true)?];
        // A symbolic length may well be aligned when it is known, and cuBLASLt is then quick as it is.
        let is_known = |it: &Operand| it.adjacent().is_none_or(|axis| it.view.shape[axis].as_constant().is_some());
        let is_empty = |it: &Operand| it.view.shape.iter().chain(it.from.shape.iter()).any(|size| *size == 0);
        // The reductions that want a thin product of matrices compute it themselves.
        let is_thin = unrolled_length(core, id).is_some() && operands.iter().all(Operand::is_strided);
        (operands.iter().all(|it| is_known(it) && !is_empty(it)) && !is_thin).then_some(Product { operands })
    }

    /// The length of the inner axis, unless it is symbolic.
    pub fn depth(&self) -> Option<i64> {
        self.operands[0].view.shape.last()?.as_constant()
    }

    /// How each operand lies.
    pub fn lies(&self, costs: Costs<'_>) -> [Lie; 2] {
        let left = &self.operands[0];
        let fills = costs.target.arch == 90 && costs.count(&left.view.shape[left.outer()]) > SKINNY_ROWS;
        self.operands.each_ref().map(|operand| operand.lie(fills))
    }

    /// The seconds that it takes if its operands have these `lies`, leaving out the traffic that it has in any case.
    pub fn seconds(&self, lies: [Lie; 2], costs: Costs<'_>) -> f64 {
        let sides = self.operands.each_ref().map(|it| costs.count(&it.view.shape[it.outer()]));
        let elements = self.operands.each_ref().map(|it| costs.count(&it.view.shape.elements()));
        let bytes = self.operands[0].from.dtype.bytes() as f64;
        let at_peak = bytes * elements[0] * sides[1] / costs.target.tensor_core_flops();
        let is_direct = |it: &Operand| it.view.mask.is_empty() && it.adjacent().is_some();
        if lies.contains(&Lie::Elements)
            && costs.may_call(crate::cost::Library::CublasLt)
            && self.operands.iter().all(is_direct)
        {
            let traffic = Work { bytes: bytes * (elements[0] + elements[1]), ..Work::default() };
            return at_peak / UNALIGNED_SHARE + costs.seconds(traffic);
        }
        let fetching = |side: usize| {
            let each = match lies[side] {
                Lie::Rows => 0.0,
                Lie::Vectors => VECTOR_FLOPS,
                Lie::Elements => ELEMENT_FLOPS,
            };
            each * elements[side] * (sides[1 - side] / TILE[1 - side]).ceil()
        };
        at_peak / ALIGNED_SHARE + costs.seconds(Work { flops: fetching(0) + fetching(1), ..Work::default() })
    }
}

/// The seconds that a copy of type `ty` adds to a run. One that `is_kept` is of weights.
pub fn copy_seconds(ty: &Type, is_kept: bool, costs: Costs<'_>) -> f64 {
    let elements = ty.shape.elements();
    let (bytes, flops) = (2.0 * costs.bytes(ty.dtype, &elements), COPY_FLOPS * costs.count(&elements));
    // It is a launch, and the product has to wait for it to drain.
    costs.seconds(Work { bytes, flops, launches: 2.0 }) * if is_kept { KEPT_SHARE } else { 1.0 }
}
