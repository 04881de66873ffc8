//! Stage 3: which nodes share a kernel.
//!
//! Two decisions are made. `inline` picks the nodes that are recomputed wherever they are read; the others are
//! *roots*, each computed once. `merge` then gathers the roots into fusions, one to a kernel. A root reaches memory
//! only if something outside its fusion reads it.
//!
//! Before that, [`prepare()`] and [`with_aligned_operands`] put the graph in the form that the skeletons want.

mod acyclic;
mod align;
mod chain;
mod gates;
mod group;
mod inline;
mod join;
mod layout;
mod merge;
mod prepare;
mod prologue;
mod slight;
mod stencil;
mod unroll;

use std::collections::BTreeMap;

use crate::lower::{Lowering, Precision};
pub use align::with_aligned_operands;
pub use chain::{Chain, matrix_index};
pub use group::{Boundary, COLUMN, Domain, Fusion, FusionKind, INNER, Level, Member, PART, ROW};
pub use inline::MAX_PIECES;
pub use prepare::prepare;
pub use prologue::Prologue;
pub use stencil::{Pipeline, STENCIL_LANES, Stage};

use crate::cost::Costs;
use crate::ir::{Core, Kind, Loop, NodeId, Role};
use crate::options::Options;

/// A graph divided into kernels.
#[derive(Debug)]
pub struct FusedGraph {
    /// The graph, which has no dead nodes.
    pub core: Core,
    /// The attentions and products that compute their own left operands.
    pub chains: BTreeMap<NodeId, Chain>,
    /// The left operands that their products compute, sums included.
    pub prologues: BTreeMap<NodeId, Prologue>,
    /// The fusions, each after those that it reads from.
    pub fusions: Vec<Fusion>,
    /// For each root that another fusion reads, why the two are apart.
    pub boundaries: BTreeMap<NodeId, Boundary>,
    /// The body of each loop, divided likewise. A scheduler moves them out, to give each a scheduler of its own.
    pub bodies: BTreeMap<NodeId, FusedGraph>,
    inlined: Vec<bool>,
    stored: Vec<bool>,
    precision: Precision,
}

impl FusedGraph {
    /// Whether the root `node` is written to memory.
    pub fn is_stored(&self, node: NodeId) -> bool {
        self.stored[node.index()]
    }

    /// Starts on the arithmetic of a kernel for `fusion`.
    pub fn lowering<'a>(&'a self, fusion: &'a Fusion) -> Lowering<'a> {
        Lowering::new(&self.core, &self.inlined, &self.precision, Some(fusion))
    }
}

/// The body of `it`, in which those of its `args` that are weights of `core` are weights too.
fn with_weights(core: &Core, it: &Loop, args: &[NodeId]) -> Core {
    let mut body = it.body.clone();
    for (source, &arg) in body.interface.sources.iter_mut().zip(args).skip(it.carried + it.sliced) {
        if core.is_weight(arg) {
            source.role = Role::Weight;
        }
    }
    body
}

/// Divides `core` into kernels. Without fusion, only views and constants join the node that reads them.
pub fn fuse(core: Core, costs: Costs<'_>, options: &Options) -> FusedGraph {
    let chains = chain::chains(&core, costs);
    let taken = chains.iter().flat_map(|(id, chain)| chain.between.iter().chain([id])).copied().collect();
    let prologues = if options.fuse { prologue::prologues(&core, costs.target, &taken) } else { BTreeMap::new() };
    let inlined = inline::choose(&core, &chains, &prologues, costs, options.fuse);
    let (fusions, boundaries) = merge::fusions(&core, &inlined, &chains, costs, options.fuse);
    let mut stored = vec![false; inlined.len()];
    core.results().chain(boundaries.keys().copied()).for_each(|node| stored[node.index()] = true);
    let precision = Precision::new(&core, &inlined, &stored, options.strict);
    let body = |id: NodeId| match &core[id].kind {
        Kind::Loop(it) => Some((id, fuse(with_weights(&core, it, &core[id].args), costs, options))),
        _ => None,
    };
    let bodies = core.ids().filter_map(body).collect();
    FusedGraph { core, chains, prologues, fusions, boundaries, bodies, inlined, stored, precision }
}
