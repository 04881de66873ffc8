//! What kind of kernel a fusion is, and the problem that the kernel solves.
//!
//! The kind is decided when a root gets its fusion, and kept up to date as fusions merge. Scheduling picks a skeleton by
//! it, and never looks at the members to find out again.

use std::sync::Arc;

use super::{Prologue, Roots};
use crate::cost::{Library, MatmulExtents};
use crate::dtype::DType;
use crate::ir::{Core, Kind, MaskedRow, NodeId};
use crate::patterns::{
    Convolution, DecodedOperand, DirectConvolution, FlashAttention, MAX_GATES, ScaledOperands, tensor_core_dtype,
};
use crate::size::Size;

/// The longest head at which a thread has registers for the accumulators of both dK and dV.
const MAX_FUSED_HEAD_DIM: u32 = 64;
/// A thread of a GEMV has two columns, and decodes each by one formula.
const MAX_DECODED_GATES: usize = 2;

/// The family of skeletons that can compute a fusion.
#[derive(Clone, Debug, PartialEq)]
pub enum FusionKind {
    /// Independent elements, one to a row.
    Elementwise,
    /// Maps of one shape that read each other at small shifts.
    Stencil,
    /// Reductions over the columns, with what comes before and after them.
    Reduction,
    /// Matmuls and their epilogue. Each element of the result is a row.
    Matmul(Arc<MatmulProblem>),
    /// Flash attention or one of its gradients, and the epilogue. Each element of the result is a row.
    Attention(Arc<AttentionProblem>),
    /// A direct convolution and its epilogue. Each element of the result is a row.
    Convolution(Arc<DirectConvolution>),
    /// One node with an algorithm of its own, and its tuple elements. What is inlined into its arguments is its prologue.
    Opaque,
}

/// One matmul, or in a gated GEMM several of one type that share their left operand.
#[derive(Clone, Debug, PartialEq)]
pub struct MatmulProblem {
    /// The matmuls, in order.
    pub nodes: Vec<NodeId>,
    /// The sizes of each.
    pub extents: MatmulExtents<Size>,
    /// The type in which the tensor cores take the operands, if they can: a half, `F32` for TF32 and BF16x6, or
    /// that of the left codes.
    pub tensor_core_dtype: Option<DType>,
    /// How the kernel computes the left operand for itself, if it does.
    pub prologue: Option<Arc<Prologue>>,
    /// How it decodes the left operand as it loads, if it does.
    pub decoded: Option<Arc<DecodedOperand>>,
    /// Whether it computes a right operand as it loads, by a decoder.
    pub has_decoder: bool,
    /// The codes that it multiplies in place of its operands, if it does.
    pub scaled: Option<Arc<ScaledOperands>>,
    /// What makes it a convolution or the gradient of one's filters, if anything does and cuDNN may be called.
    pub convolution: Option<(Arc<Convolution>, WindowsRole)>,
}

/// What a matmul does with the windows of an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WindowsRole {
    /// They are the rows of its left operand, and it multiplies them by filters.
    Forward,
    /// It sums over them, and the other operand is a cotangent. That gives the gradient of the filters.
    FilterGradient {
        /// The position of the operand that has them.
        side: usize,
    },
}

impl WindowsRole {
    /// The position of the operand that has the windows.
    pub fn windows_side(self) -> usize {
        if let WindowsRole::FilterGradient { side } = self { side } else { 0 }
    }
}

/// `probabilities @ values`, for probabilities of `[batch, queries, keys]` that are never stored.
///
/// In the gradients for the keys and the values, the queries and the keys have changed places.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionProblem {
    /// The attention or the matmul that it ends in. For a fused dK and dV there are two, in order.
    pub ends: Vec<NodeId>,
    /// The end whose scores include those of the other.
    pub lead: NodeId,
    /// How the lead gets its probabilities.
    pub flash: Arc<FlashAttention>,
    /// The number of heads, in all samples together.
    pub batch: Size,
    /// The rows of each head's probabilities.
    pub queries: Size,
    /// Their columns.
    pub keys: Size,
    /// The length of a row of the values, and of the result.
    pub head_dim: u32,
    /// Whether its keys or its values are computed as they are loaded, by a decoder.
    pub has_decoder: bool,
    /// If the kernel takes a softmax, what it gives for a fully masked row.
    pub softmax: Option<MaskedRow>,
}

impl FusionKind {
    /// The kind of the fusion that computes the root `id` alone.
    pub(super) fn of(roots: &Roots<'_>, id: NodeId) -> FusionKind {
        let node = &roots.core[id];
        match node.kind {
            _ if let Some(problem) = AttentionProblem::of(roots, id) => FusionKind::Attention(problem.into()),
            Kind::Matmul(_) => FusionKind::Matmul(MatmulProblem::of(roots, id).into()),
            _ if let Some(convolution) = roots.convolutions.get(&id) => FusionKind::Convolution(convolution.clone()),
            Kind::Reduce(..) => FusionKind::Reduction,
            Kind::Concat(_) if roots.is_written_by_pieces(id) => FusionKind::Opaque,
            Kind::Fill(..) | Kind::Iota(..) | Kind::View(_) | Kind::Map(_) => FusionKind::Elementwise,
            Kind::Gather(_) | Kind::Concat(_) | Kind::Assert(_) => FusionKind::Elementwise,
            _ => FusionKind::Opaque,
        }
    }

    /// Whether it is a matmul, an attention or a direct convolution.
    pub fn is_contraction(&self) -> bool {
        matches!(self, FusionKind::Matmul(_) | FusionKind::Attention(_) | FusionKind::Convolution(_))
    }

    /// When two fusions merge, the one of the higher rank keeps its kind and its domain.
    pub(super) fn rank(&self) -> u8 {
        match self {
            FusionKind::Elementwise => 0,
            FusionKind::Stencil => 1,
            FusionKind::Reduction => 2,
            FusionKind::Matmul(_) | FusionKind::Attention(_) | FusionKind::Convolution(_) => 3,
            FusionKind::Opaque => 4,
        }
    }
}

impl MatmulProblem {
    fn of(roots: &Roots<'_>, id: NodeId) -> MatmulProblem {
        let Roots { core, costs, .. } = *roots;
        let left = core[id].args[0];
        let prologue = roots.prologues.get(&left).cloned();
        // The sums of a prologue are computed by no kernel but its own, and cuDNN is given a single dtype.
        let may_call_cudnn =
            costs.may_call(Library::Cudnn) && prologue.is_none() && core[left].ty.dtype == core[id].ty.dtype;
        let extents = MatmulExtents::of(core, id);
        let scaled = roots.scaled_operands.get(&id).cloned();
        let codes = scaled.as_ref().map(|scaled| core[scaled.sides[0].source.node].ty.dtype);
        // With the taps for its windows, a gradient is a forward convolution too, but one that the library is slow at.
        let gradient = |side: usize| (side, side == 0, WindowsRole::FilterGradient { side });
        let mut readings = [(0, false, WindowsRole::Forward), gradient(0), gradient(1)];
        readings.rotate_left((costs.count(&extents.k) > costs.count(&extents.m)).into());
        let convolution = |(side, is_transposed, role): (usize, bool, WindowsRole)| {
            let is_inlined = |node: NodeId| roots.inlined[node.index()];
            Some((Arc::new(Convolution::of_lines(core, core[id].args[side], is_transposed, is_inlined, costs)?), role))
        };
        MatmulProblem {
            nodes: vec![id],
            extents,
            tensor_core_dtype: codes.or_else(|| tensor_core_dtype(core, id, costs)),
            has_decoder: roots.decoders.contains_key(&id),
            scaled,
            prologue,
            decoded: roots.decoded_operands.get(&id).cloned(),
            convolution: readings.into_iter().filter(|_| may_call_cudnn).find_map(convolution),
        }
    }

    /// The gated GEMM of both, if they multiply the same halves by others and one kernel can do so.
    pub(super) fn gated_with(&self, other: &MatmulProblem, core: &Core) -> Option<MatmulProblem> {
        let ours = &core[self.nodes[0]];
        let theirs = &core[other.nodes[0]];
        let mut nodes = [&self.nodes[..], &other.nodes].concat();
        nodes.sort();
        let has_decoder = self.has_decoder || other.has_decoder;
        let is_legal = [self, other].iter().all(|problem| problem.tensor_core_dtype.is_some_and(DType::is_half))
            && ours.ty == theirs.ty
            && ours.args[0] == theirs.args[0]
            && nodes.len() <= if has_decoder { MAX_DECODED_GATES } else { MAX_GATES };
        is_legal.then(|| MatmulProblem { nodes, has_decoder, convolution: None, ..self.clone() })
    }

    /// The arithmetic of all its matmuls.
    pub fn flops(&self) -> Size {
        self.extents.all().into_iter().product::<Size>() * (2 * self.nodes.len())
    }
}

impl AttentionProblem {
    fn of(roots: &Roots<'_>, id: NodeId) -> Option<AttentionProblem> {
        let flash = roots.flash_attentions.0.get(&id)?.clone();
        let node = &roots.core[id];
        let (batch, [queries, keys]) = roots.core[node.args[0]].ty.shape.split_last_chunk()?;
        Some(AttentionProblem {
            ends: vec![id],
            lead: id,
            has_decoder: [id, flash.scores[0].node].iter().any(|node| roots.decoders.contains_key(node)),
            flash,
            batch: batch.iter().product(),
            queries: queries.clone(),
            keys: keys.clone(),
            head_dim: roots.core[node.args[1]].ty.shape.last()?.as_constant()? as u32,
            softmax: if let Kind::Attention(masked_row) = node.kind { Some(masked_row) } else { None },
        })
    }

    /// The problem of both, if one kernel can compute them from the scores that one has anyway, as it can dK and dV.
    pub(super) fn fused_with(&self, other: &AttentionProblem, core: &Core) -> Option<AttentionProblem> {
        let order = |problem: &&AttentionProblem| (problem.flash.scores.len(), problem.lead);
        let lead = std::cmp::max_by_key(self, other, order);
        let follower = std::cmp::min_by_key(self, other, order);
        let shapes = |end: NodeId| [&core[end].ty.shape, &core[core[end].args[0]].ty.shape];
        let is_legal = [self, other].iter().all(|problem| problem.ends.len() == 1 && problem.softmax.is_none())
            && lead.flash.scores.len() == 2
            && follower.flash.scores.iter().all(|score| lead.flash.scores.contains(score))
            && lead.flash.half.is_some()
            && lead.flash.half == follower.flash.half
            && shapes(lead.lead) == shapes(follower.lead)
            && lead.head_dim <= MAX_FUSED_HEAD_DIM;
        let ends = vec![self.lead.min(other.lead), self.lead.max(other.lead)];
        is_legal.then(|| AttentionProblem { ends, ..lead.clone() })
    }
}
