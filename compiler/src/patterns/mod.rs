//! Read-only analyses of the core graph, which the passes, fusion and scheduling share.

mod convolution;
mod decoded_operand;
mod decoder;
mod digits;
mod direct_convolution;
mod flash_attention;
mod guarded_product;
mod layout;
mod scaled_operands;
mod score_blocks;
mod shift;
mod thread_loop;
mod unrolled;

pub use convolution::{Convolution, ImageAxis};
pub use decoded_operand::DecodedOperand;
pub use decoder::{Decoder, RUN};
pub use digits::{digits_of, in_runs, is_constant_in_runs, spare_var};
pub use direct_convolution::{Channels, DirectConvolution, FEW_WINDOWS_VECTOR, MIN_STRIP, Slide};
pub use flash_attention::{
    FlashAttention, FlashAttentions, Score, is_large_enough_to_split, logits_with_saved_statistic,
    recomputed_probabilities,
};
pub use guarded_product::GuardedProduct;
pub use layout::{MatrixLayout, SECTOR_BYTES, VECTOR_BYTES, distance, stride, vector_start, vector_width};
pub use scaled_operands::{SCALE_BLOCK, ScaledOperand, ScaledOperands};
pub use score_blocks::{FRAGMENT_SIDE, HIDING_BIAS, MASK_BLOCK, is_constant_in_blocks};
pub use shift::{MAX_SHIFT, Shift};
pub use thread_loop::{
    Dependence, FlatLoop, Flattened, ParallelAxis, Product, RecurrentTiling, State, Sums, ThreadLoop, WarpTiling,
};
pub use unrolled::{is_over_windows, reduced_length, slides_windows, unrolled_length};

use crate::cost::{Costs, MatmulExtents};
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::scalar::Func;
use crate::size::{Shape, Size, Var};

/// The variable that runs over the rows of a kernel's domain, or of a matmul's result.
pub const ROW: Var = Var::new(0);
/// The variable that runs over their columns.
pub const COLUMN: Var = Var::new(1);
/// The variable that runs over a batch of matmuls, or over the parts of a split row.
pub const PART: Var = Var::new(3);
/// The variable that a matmul sums over.
pub const INNER: Var = Var::new(4);

/// The adjacent rows of a tensor-core GEMM's result that one warp has, and so can add up in its epilogue.
pub const WARP_ROWS: u32 = 16;

/// The most matmuls in one gated GEMM.
pub const MAX_GATES: usize = 4;

/// The index into a batch of matrices of `shape`, at matrix [`PART`] and the variables `row` and `column`.
pub fn matrix_index(shape: &Shape, row: Var, column: Var) -> Vec<Size> {
    let (batch, matrix) = shape.split_at(shape.len() - 2);
    let batch = Shape::from(batch);
    let mut index = batch.unflatten(&Size::index(PART, &batch.elements()));
    index.extend([Size::index(row, &matrix[0]), Size::index(column, &matrix[1])]);
    index
}

impl MatmulExtents<Size> {
    /// Those of `matmul`, or of the matmul that an attention ends in.
    pub fn of(core: &Core, matmul: NodeId) -> MatmulExtents<Size> {
        let [left, right] = [0, 1].map(|side| &core[core[matmul].args[side]].ty.shape);
        let rank = left.len();
        MatmulExtents {
            batch: left[..rank - 2].iter().product(),
            m: left[rank - 2].clone(),
            n: right[rank - 1].clone(),
            k: left[rank - 1].clone(),
        }
    }
}

/// The half that holds every element of `node` exactly, if there is one: `node` is a half, or views or widens one.
pub fn half_of(core: &Core, mut node: NodeId) -> Option<DType> {
    while !core[node].ty.dtype.is_half() {
        let (Kind::View(_) | Kind::Map(Func::Cast(DType::F32))) = core[node].kind else { return None };
        node = core[node].args[0];
    }
    Some(core[node].ty.dtype)
}

/// The type in which generated kernels give the operands of `matmul` to the tensor cores, if they can.
pub fn tensor_core_dtype(core: &Core, matmul: NodeId, costs: Costs<'_>) -> Option<DType> {
    Some(core[core[matmul].args[0]].ty.dtype).filter(|&dtype| costs.instruction_family(dtype).is_some())
}

/// Whether `id` gives the dtype of their matmul back to scores that have taken over the scale of their queries. The user
/// wrote no such cast, so it need not round.
pub fn is_scaled_score(core: &Core, id: NodeId) -> bool {
    let scaled = &core[core[id].args[0]];
    let is_own_matmul = |&arg: &NodeId| core[arg].kind.is_matmul() && core[arg].origin == core[id].origin;
    core[id].kind == Kind::Map(Func::Cast(DType::F16))
        && scaled.kind == Kind::Map(Func::Mul)
        && scaled.args.iter().any(is_own_matmul)
}

/// Whether `id` is the addition in a `Linear` or a `Conv` of halves. It belongs in the matmul's epilogue, since to round the
/// sums before it could overflow, or lose all that the bias leaves of them.
pub fn adds_bias(core: &Core, id: NodeId) -> bool {
    let (Kind::Map(Func::Add), &[sums, _]) = (&core[id].kind, &core[id].args[..]) else { return false };
    let matmul = &core[if let Kind::View(_) = core[sums].kind { core[sums].args[0] } else { sums }];
    matmul.kind.is_matmul() && matmul.ty.dtype.is_half() && matmul.origin == core[id].origin
}
