//! A GEMM of [codes of one byte](crate::patterns::ScaledOperands). A stage has one block of terms, so its sums share their factors.

use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::patterns::{SCALE_BLOCK, ScaledOperand, ScaledOperands};
use crate::scalar::{Expr, Scalar, Variable};
use crate::schedule::matmul::operand::MatmulOperand;
use crate::schedule::{Builder, INNER, Slot, parameters};
use crate::size::Size;

parameters! {
    pub struct Scaled => {
        /// The types of the codes, and that of a stage's sums.
        left: DType,
        right: DType,
        sum: DType,
        /// Whether the totals are integers too, in the bits of the accumulators.
        is_exact: bool,
        /// Those of an instruction, if it is a `wgmma`.
        wgmma_columns: Option<u32>,
        rows: Factor,
        columns: Factor,
    }

    struct Factor => {
        /// Sets `factor` for line `row` and block `inner`.
        work: Slot,
        varies_by_block: bool,
        /// Whether a tile has only one.
        is_shared: bool,
    }
}

impl Scaled {
    /// For tiles of `tile_n` columns.
    pub fn new(
        builder: &mut Builder<'_>,
        problem: &MatmulProblem,
        scaled: &ScaledOperands,
        tile_n: u32,
        is_wgmma: bool,
    ) -> Scaled {
        let core = builder.core();
        let operands = MatmulOperand::all(problem, core);
        let block = Size::index(INNER, &problem.extents.k.ceil_div(&SCALE_BLOCK.into()));
        let mut factor = |operand: MatmulOperand<'_>, side: &ScaledOperand| {
            let dtype = core[side.cast].ty.dtype;
            let one = builder.lowering.body.add(Expr::Const(Scalar::new(dtype, 1)), dtype);
            builder.lowering.forget_members();
            builder.lowering.define(side.cast, one);
            let factor = builder.lowering.read(operand.node, &operand.index(core, &block * SCALE_BLOCK));
            Factor {
                work: Slot::new(1).assign(Variable::new("factor"), builder.lowering.body.before_rounding(factor)),
                varies_by_block: side.varies_by_block,
                is_shared: side.is_shared_by_lines && SCALE_BLOCK.is_multiple_of(tile_n),
            }
        };
        let [rows, columns] = [0, 1].map(|side| factor(operands[side], &scaled.sides[side]));
        let [left, right] = scaled.sides.each_ref().map(|side| core[side.source.node].ty.dtype);
        Scaled {
            left,
            right,
            sum: if left.is_fp8() { DType::F32 } else { DType::I32 },
            is_exact: total_dtype(builder, problem) == DType::I32,
            wgmma_columns: is_wgmma.then_some(tile_n),
            rows,
            columns,
        }
    }
}

/// The type of the sums that the accumulators of any GEMM hold.
pub fn total_dtype(builder: &Builder<'_>, problem: &MatmulProblem) -> DType {
    builder.core()[problem.nodes[0]].ty.dtype.computed_as()
}
