//! A matmul whose operands might gain by being aligned.

use super::operand::ViewedOperand;
use crate::cost::{Alignment, Costs, GEMV_ROWS, Library, MatmulExtents};
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId, Users};
use crate::patterns::{Decoder, tensor_core_dtype, unrolled_length};
use crate::target::InstructionFamily;

#[derive(Clone)]
pub struct AlignableMatmul {
    /// The left one and the right one.
    pub operands: [ViewedOperand; 2],
}

impl AlignableMatmul {
    /// The node `id`, if it is a matmul for the tensor cores whose rows have known lengths.
    pub fn of(core: &Core, id: NodeId, costs: Costs<'_>) -> Option<AlignableMatmul> {
        let (Kind::Matmul(_), &[left, right]) = (&core[id].kind, &core[id].args[..]) else { return None };
        let is_bf16x6 = tensor_core_dtype(core, id, costs)? == DType::F32 && costs.allows_bf16x6();
        (!is_bf16x6 || costs.suits_bf16x6(&MatmulExtents::of(core, id).map(|size| costs.count(size)))).then_some(())?;
        let operands = [ViewedOperand::of(core, left, false)?, ViewedOperand::of(core, right, true)?];
        // What is decoded as it is loaded is in no memory that could be aligned.
        let is_computed = matches!(core[operands[1].base].kind, Kind::Map(_) | Kind::Gather(_) | Kind::Concat(_));
        if is_computed && Decoder::of_matmul(core, &Users::default(), id, costs).is_some() {
            return None;
        }
        let is_alignable = |operand: &ViewedOperand| {
            // A symbolic length may well be aligned when it is known, and cuBLASLt is then quick as it is.
            let is_known =
                operand.contiguous_axis().is_none_or(|axis| operand.view.shape[axis].as_constant().is_some());
            is_known && operand.view.shape.iter().chain(operand.stored.shape.iter()).all(|size| *size != 0)
        };
        // The reductions that need a thin matmul of plain matrices compute it themselves.
        let is_thin = unrolled_length(core, id).is_some() && operands.iter().all(|operand| operand.layout().is_some());
        (operands.iter().all(is_alignable) && !is_thin).then_some(AlignableMatmul { operands })
    }

    fn extents(&self, costs: Costs<'_>) -> MatmulExtents<f64> {
        let [left, right] = &self.operands;
        let shape = &left.view.shape;
        MatmulExtents {
            batch: costs.count(&shape[..left.outer()].iter().product()),
            m: costs.count(&shape[left.outer()]),
            n: costs.count(&right.view.shape[right.outer()]),
            k: costs.count(&shape[left.inner()]),
        }
    }

    /// How each operand lies.
    pub fn alignments(&self, costs: Costs<'_>) -> [Alignment; 2] {
        // TMA gives zeros past the end of a row, but a GEMV does not use it.
        let family = costs.instruction_family(self.operands[0].stored.dtype);
        let zero_fills = family.is_some_and(InstructionFamily::has_tma) && self.extents(costs).m > GEMV_ROWS;
        // BF16x6 copies the right operand in any case, to split it.
        let is_copied =
            |operand: &ViewedOperand| operand.is_right && operand.stored.dtype == DType::F32 && costs.allows_bf16x6();
        self.operands.each_ref().map(|it| if is_copied(it) { Alignment::Rows } else { it.alignment(zero_fills) })
    }

    /// The seconds that it takes if its operands have these `alignments`, less the traffic that it has in any case.
    pub fn seconds(&self, alignments: [Alignment; 2], costs: Costs<'_>) -> f64 {
        let is_plain = |operand: &ViewedOperand| operand.view.mask.is_empty() && operand.contiguous_axis().is_some();
        let suit_library = costs.may_call(Library::CublasLt) && self.operands.iter().all(is_plain);
        costs.matmul_seconds(&self.extents(costs), self.operands[0].stored.dtype, alignments, suit_library)
    }
}
