//! Stage 4: which nodes share a kernel.
//!
//! Two decisions are made. `inline` picks the nodes that are recomputed wherever they are read; the others are *roots*,
//! each computed once. `merge` then gathers the roots into [`Fusion`]s, one to a kernel. A root reaches memory only if
//! something outside its fusion reads it.
//!
//! In `x / sqrt(sum(x * x))` the square and the broadcast are inlined. The sum, the square root and the quotient are roots,
//! which merge into one reduction that stores only the quotient.

mod acyclic;
mod boundary;
mod by_products;
mod fusion;
mod inline;
mod join;
mod kind;
mod loops;
mod merge;
mod price;
mod prologue;
mod slices;
mod stencil;
mod unroll;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use boundary::Boundary;
pub use by_products::{ByProduct, ByProducts};
pub use fusion::{Domain, Fusion, Level, Member};
pub use inline::MAX_PIECES;
pub use kind::{AttentionProblem, FusionKind, MatmulProblem, WindowsRole};
pub use loops::InKernelLoop;
pub use prologue::Prologue;
pub use slices::Slices;
pub use stencil::{Pipeline, STENCIL_VECTOR_WIDTH, Stage};

use crate::cost::{Costs, KernelWork};
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId};
use crate::lower::{Lowering, Precision};
use crate::patterns::{DecodedOperand, Decoder, DirectConvolution, FlashAttentions, ScaledOperands, ThreadLoop};

/// A graph divided into kernels.
#[derive(Debug)]
pub struct FusedGraph {
    /// The graph, which has no dead nodes.
    pub core: Core,
    /// The fusions, each after those that it reads from.
    pub fusions: Vec<Fusion>,
    /// For each root that another fusion reads, why the two are apart, and the root that reads it.
    pub boundaries: BTreeMap<NodeId, (Boundary, NodeId)>,
    /// The body of each loop, divided likewise. A scheduler moves them out, to give each a scheduler of its own.
    pub bodies: BTreeMap<NodeId, FusedGraph>,
    /// The loops that have no such body, since one kernel runs each.
    pub thread_loops: BTreeMap<NodeId, InKernelLoop>,
    /// The values that lie in a concat.
    pub slices: Slices,
    by_products: ByProducts,
    inlined: Vec<bool>,
    stored: Vec<bool>,
    precision: Precision,
}

impl FusedGraph {
    /// Whether the root `node` is written to memory.
    pub fn is_stored(&self, node: NodeId) -> bool {
        self.stored[node.index()]
    }

    /// The sums that the matmul of `fusion` may make on its way. It is not offered any if one lies in a concat.
    pub fn by_products(&self, fusion: &Fusion) -> impl Iterator<Item = (NodeId, ByProduct)> {
        let offered = fusion.members.iter().filter_map(|member| self.by_products.get(&member.node));
        offered.filter(|sums| sums.iter().all(|(sum, _)| !self.slices.of.contains_key(sum))).flatten().copied()
    }

    /// What `fusion` asks of the GPU.
    pub fn work(&self, fusion: &Fusion, costs: Costs<'_>) -> KernelWork {
        let stored = fusion.members.iter().map(|member| member.node).filter(|&node| self.is_stored(node));
        fusion.work(&Vec::from_iter(fusion.inputs().into_iter().chain(stored)), &self.core, costs)
    }

    /// Starts on the arithmetic of a kernel for `fusion`.
    pub fn lowering<'a>(&'a self, fusion: &'a Fusion) -> Lowering<'a> {
        Lowering::new(&self.core, &self.inlined, &self.precision, &self.slices.of, Some(fusion))
    }
}

/// A graph whose roots have been chosen, but not yet merged.
struct Roots<'a> {
    core: &'a Core,
    costs: Costs<'a>,
    flash_attentions: FlashAttentions,
    /// By the left operand that each computes.
    prologues: BTreeMap<NodeId, Arc<Prologue>>,
    /// By their matmuls.
    decoded_operands: BTreeMap<NodeId, Arc<DecodedOperand>>,
    scaled_operands: BTreeMap<NodeId, Arc<ScaledOperands>>,
    /// By the matmul or the attention whose right operand each computes.
    decoders: BTreeMap<NodeId, Decoder>,
    /// By their sums.
    convolutions: BTreeMap<NodeId, Arc<DirectConvolution>>,
    /// By node. The others are sources, constants and roots.
    inlined: Vec<bool>,
}

impl<'a> Roots<'a> {
    fn choose(core: &'a Core, costs: Costs<'a>) -> Roots<'a> {
        let flash_attentions = FlashAttentions::find(core, costs);
        let users = core.users();
        let convolution = |id: NodeId| Some((id, Arc::new(DirectConvolution::of(core, &users, id)?)));
        let convolutions = core.ids().filter_map(convolution).collect();

        let in_attention = flash_attentions.matched();
        let mut decoded_operands = BTreeMap::new();
        let mut scaled_operands = BTreeMap::new();
        let mut decoders = BTreeMap::new();
        for id in core.ids().filter(|id| core[*id].kind.is_matmul() && !in_attention.contains(id)) {
            if let Some(scaled) = ScaledOperands::of(core, &users, id, costs) {
                scaled_operands.insert(id, Arc::new(scaled));
                continue;
            }
            decoded_operands.extend(DecodedOperand::of(core, &users, id, costs).map(|it| (id, Arc::new(it))));
            decoders.extend(Decoder::of_matmul(core, &users, id, costs).map(|it| (id, it)));
        }
        for (&end, flash) in flash_attentions.0.iter().filter(|(end, _)| !core[**end].kind.is_matmul()) {
            let of_cache = |id: NodeId| Some((id, Decoder::of_cache(core, &users, core[id].args[1], costs)?));
            decoders.extend([flash.scores[0].node, end].into_iter().filter_map(of_cache));
        }

        let mut roots = Roots {
            prologues: prologue::find(core, &flash_attentions, &decoders, costs),
            core,
            costs,
            flash_attentions,
            decoded_operands,
            scaled_operands,
            decoders,
            convolutions,
            inlined: Vec::new(),
        };
        roots.inlined = inline::choose(&roots, &users);
        roots
    }

    /// Whether the root `concat` is made piece by piece: it has many, or kernels that could write theirs in place.
    fn is_written_by_pieces(&self, concat: NodeId) -> bool {
        let pieces = &self.core[concat].args;
        let is_computed = |&&piece: &&NodeId| {
            let field = slices::field_of(self.core, concat, piece);
            !self.inlined[field.index()] && !self.core[field].args.is_empty()
        };
        pieces.len() > MAX_PIECES
            || (self.costs.options.fuse && pieces.iter().filter(is_computed).count() + 1 >= pieces.len().max(2))
    }
}

/// Divides `core` into kernels. With fusion turned off, only views and constants join the node that reads them.
pub fn fuse(core: Core, costs: Costs<'_>) -> Result<FusedGraph> {
    let core = if costs.options.fuse { unroll::unroll_loops(core, costs)? } else { core };
    Ok(fuse_as_it_stands(core, costs))
}

fn fuse_as_it_stands(core: Core, costs: Costs<'_>) -> FusedGraph {
    let roots = Roots::choose(&core, costs);
    let merge::Merged { fusions, boundaries, by_products } = merge::merge(&roots);
    let inlined = roots.inlined;
    let mut stored = vec![false; inlined.len()];
    core.results().chain(boundaries.keys().copied()).for_each(|node| stored[node.index()] = true);
    let precision = Precision::new(&core, &inlined, &stored, costs.options.strict);
    let users = core.users();
    let in_kernel = |id: NodeId| {
        Some((id, InKernelLoop::new(ThreadLoop::of(&core, &users, id, &|arg| inlined[arg.index()], costs)?, costs)))
    };
    let thread_loops: BTreeMap<_, _> = core.ids().filter_map(in_kernel).collect();
    let body = |id: NodeId| match &core[id].kind {
        Kind::Loop(looped) if !thread_loops.contains_key(&id) => {
            Some((id, fuse_as_it_stands(loops::body_with_weights(&core, looped, &core[id].args), costs)))
        }
        _ => None,
    };
    let bodies = core.ids().filter_map(body).collect();
    let slices = if costs.options.fuse { Slices::find(&core, &fusions) } else { Slices::default() };
    FusedGraph { core, fusions, boundaries, bodies, thread_loops, slices, by_products, inlined, stored, precision }
}
