//! Chooses the nodes that are recomputed wherever they are read, because that is cheaper than a trip to memory.

use std::collections::{BTreeMap, BTreeSet};

use super::{Chain, Prologue};
use crate::cost::{Costs, Work};
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::patterns::unrolled_length;
use crate::scalar::Func;

/// The most nodes in the expression of one root. It also bounds the depth to which lowering recurses.
const MAX_NODES: usize = 96;
/// The most loads in it, which keeps a kernel's parameters and registers in check.
const MAX_LOADS: usize = 16;
/// The heaviest index arithmetic along one path through it.
const MAX_INDEX_WEIGHT: usize = 96;
/// About this much arithmetic for each element hides behind its reader's own traffic.
const HIDDEN_FLOPS: f64 = 8.0;
/// An inlined concat evaluates every piece for each element, so one with more pieces is written piece by piece.
pub const MAX_PIECES: usize = 4;

/// What it takes to get one element of a node, with all that is inlined into it.
#[derive(Clone, Copy, Default)]
struct Expression {
    nodes: usize,
    loads: usize,
    index_weight: usize,
    bytes: f64,
    flops: f64,
}

impl Expression {
    fn load(core: &Core, node: NodeId) -> Expression {
        Expression { nodes: 1, loads: 1, bytes: core[node].ty.dtype.bytes() as f64, ..Expression::default() }
    }

    fn is_too_large(&self) -> bool {
        self.nodes > MAX_NODES || self.loads > MAX_LOADS || self.index_weight > MAX_INDEX_WEIGHT
    }
}

/// How a node is read, looking through views.
#[derive(Clone, Copy, Default)]
struct Demand {
    /// The elements read in all.
    reads: f64,
    /// The elements that would come from memory: a broadcast's repeats are served by the cache.
    distinct: f64,
    by_product: bool,
    /// Whether anything computed from it element by element is wanted other than by a reduction.
    unreduced: bool,
}

impl Demand {
    /// Whether `id` is a product so thin that the reductions which want it had better compute it themselves.
    fn absorbs(&self, core: &Core, id: NodeId, elements: f64) -> bool {
        let is_thin = core[id].kind == Kind::Matmul && unrolled_length(core, id).is_some();
        is_thin && !self.unreduced && self.reads <= 2.0 * elements
    }
}

/// For each node, whether it is inlined. The others are sources, constants and roots.
pub fn choose(
    core: &Core,
    chains: &BTreeMap<NodeId, Chain>,
    prologues: &BTreeMap<NodeId, Prologue>,
    costs: Costs<'_>,
    fuse: bool,
) -> Vec<bool> {
    let elements: Vec<f64> = core.nodes().iter().map(|node| costs.count(&node.ty.shape.elements())).collect();
    let mut is_result = vec![false; elements.len()];
    core.results().for_each(|node| is_result[node.index()] = true);
    let before: BTreeSet<_> = prologues.values().flat_map(|prologue| &prologue.nodes).copied().collect();
    let between: BTreeSet<_> = chains.values().flat_map(|chain| &chain.between).chain(&before).copied().collect();
    let demands = demands(core, &elements, &is_result, [&before, &between], fuse);

    let mut inlined = Vec::with_capacity(elements.len());
    let mut expressions: Vec<Expression> = Vec::with_capacity(elements.len());
    for id in core.ids() {
        let (node, demand) = (&core[id], demands[id.index()]);
        let expression = expression(core, id, &expressions, &elements);
        let inline = match &node.kind {
            _ if between.contains(&id) => true,
            _ if is_result[id.index()] || expression.is_too_large() => false,
            Kind::Fill(..) | Kind::Iota(..) | Kind::View(_) => true,
            Kind::Concat(_) if node.args.len() > MAX_PIECES => false,
            Kind::Matmul => demand.absorbs(core, id, elements[id.index()]),
            Kind::Map(_) if demand.by_product && widens_a_half(core, id) => true,
            // Its product's kernel can store the narrower type.
            Kind::Map(Func::Cast(to))
                if to.bytes() <= core[node.args[0]].ty.dtype.bytes() && is_product(core, node.args[0]) =>
            {
                false
            }
            // A product reads each operand many times, and a library needs it in memory.
            Kind::Map(_) | Kind::Gather(_) | Kind::Concat(_) | Kind::Assert(_) if fuse && !demand.by_product => {
                is_cheaper_inlined(expression, Expression::load(core, id), elements[id.index()], demand, costs)
            }
            _ => false,
        };
        inlined.push(inline);
        expressions.push(if inline && !between.contains(&id) { expression } else { Expression::load(core, id) });
    }
    inlined
}

/// Tensor cores take the half as it is.
fn widens_a_half(core: &Core, id: NodeId) -> bool {
    core[id].kind == Kind::Map(Func::Cast(DType::F32)) && core[core[id].args[0]].ty.dtype.is_half()
}

/// Whether `id` is the result of a product or an attention, or all of it in another shape.
fn is_product(core: &Core, id: NodeId) -> bool {
    match (&core[id].kind, &core[id].args[..]) {
        (Kind::View(_), &[of]) => {
            !matches!(core[of].kind, Kind::View(_))
                && core[of].ty.shape.elements() == core[id].ty.shape.elements()
                && is_product(core, of)
        }
        (Kind::TupleElement(0, _), &[of]) => matches!(core[of].kind, Kind::Attention(_)),
        (kind, _) => *kind == Kind::Matmul && unrolled_length(core, id).is_none(),
    }
}

fn distinct_args(core: &Core, id: NodeId) -> Vec<NodeId> {
    let mut args = core[id].args.clone();
    args.sort();
    args.dedup();
    args
}

fn expression(core: &Core, id: NodeId, known: &[Expression], elements: &[f64]) -> Expression {
    let mut total = Expression { nodes: 1, ..Expression::default() };
    for arg in distinct_args(core, id).into_iter().map(|arg| known[arg.index()]) {
        total.nodes += arg.nodes;
        total.loads += arg.loads;
        total.index_weight = total.index_weight.max(arg.index_weight);
        total.bytes += arg.bytes;
        total.flops += arg.flops;
    }
    match &core[id].kind {
        Kind::Map(func) => total.flops += f64::from(func.cost()),
        // Its operands are read many times over, so they are in the cache.
        Kind::Matmul => (total.bytes, total.flops) = (0.0, unrolled_length(core, id).unwrap_or(0) as f64),
        Kind::Concat(_) => total.bytes /= core[id].args.len() as f64,
        Kind::View(view) => {
            // Substituting one index map into another multiplies their weights, at worst.
            total.index_weight = total.index_weight.max(1) * (view.weight() / view.index.len().max(1)).max(1);
            // A broadcast's repeats are served by the cache.
            total.bytes *= (elements[core[id].args[0].index()] / elements[id.index()].max(1.0)).min(1.0);
            if view.index.iter().all(|at| at.vars().is_empty()) {
                (total.bytes, total.flops) = (0.0, 0.0);
            }
        }
        _ => {}
    }
    total
}

/// The nodes `before` products are in their prologues. Those `between` include them, and the ones in chains.
fn demands(
    core: &Core,
    elements: &[f64],
    is_result: &[bool],
    [before, between]: [&BTreeSet<NodeId>; 2],
    fuse: bool,
) -> Vec<Demand> {
    let mut demands = vec![Demand::default(); elements.len()];
    for id in core.ids().rev() {
        // However thin it is, only a chain's own kernel has its scores.
        let ends_chain = core[id].kind == Kind::Matmul && between.contains(&core[id].args[0]);
        demands[id.index()].unreduced |= is_result[id.index()] || !fuse || ends_chain;
        let (node, own, outer) = (&core[id], elements[id.index()], demands[id.index()]);
        for arg in distinct_args(core, id) {
            let available = elements[arg.index()];
            let once =
                |reads: f64| Demand { reads, distinct: reads.min(available), by_product: false, unreduced: true };
            let added = match node.kind {
                _ if before.contains(&id) => Demand { by_product: true, ..once(available) },
                Kind::Matmul | Kind::Attention(_) if between.contains(&id) || between.contains(&node.args[0]) => {
                    Demand { by_product: !between.contains(&arg), ..once(available) }
                }
                Kind::Map(_) if outer.by_product && widens_a_half(core, id) => {
                    Demand { by_product: true, ..once(available) }
                }
                Kind::View(_) if !is_result[id.index()] => {
                    Demand { distinct: outer.distinct * (available / own).min(1.0), ..outer }
                }
                Kind::View(_) | Kind::Gather(_) => once(own),
                Kind::Map(_) => Demand { unreduced: outer.unreduced, ..once(available) },
                Kind::Reduce(..) => Demand { unreduced: false, ..once(available) },
                Kind::Matmul if outer.absorbs(core, id, own) => {
                    once(own * unrolled_length(core, id).unwrap_or(0) as f64)
                }
                _ => Demand { by_product: node.kind == Kind::Matmul, ..once(available) },
            };
            let demand = &mut demands[arg.index()];
            demand.reads += added.reads;
            demand.distinct += added.distinct;
            demand.by_product |= added.by_product;
            demand.unreduced |= added.unreduced;
        }
    }
    demands
}

fn is_cheaper_inlined(compute: Expression, load: Expression, elements: f64, demand: Demand, costs: Costs<'_>) -> bool {
    let exposed = (compute.flops - HIDDEN_FLOPS).max(0.0);
    let inlined = Work { bytes: demand.distinct * compute.bytes, flops: demand.reads * exposed, launches: 0.0 };
    // A root can join the kernel of a reader of its own size for nothing, but not of one that broadcasts it.
    let launches = f64::from(demand.reads > 1.5 * demand.distinct);
    let written = Work { bytes: elements * (compute.bytes + load.bytes), flops: elements * compute.flops, launches };
    let read = Work { bytes: demand.distinct * load.bytes, ..Work::default() };
    demand.reads <= elements || costs.seconds(inlined) < costs.seconds(written + read)
}
