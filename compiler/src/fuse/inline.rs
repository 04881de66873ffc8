//! Chooses the nodes that are recomputed wherever they are read, because that is cheaper than a trip to memory.
//!
//! A backward sweep finds how often each node's elements are read. A forward sweep then adds up what one element costs,
//! with all that has been inlined into it, and compares recomputing it for every read with storing it. `x * 2` is inlined
//! into a broadcast's thousand readers, and `erf(a) + erf(b)` is not. What can be a matmul's epilogue is nearly free
//! as a root, since it is then stored in place of the matmul.

use std::collections::BTreeSet;

use super::Roots;
use crate::cost::{Costs, Work};
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId, Users};
use crate::patterns::{adds_bias, unrolled_length};
use crate::scalar::Func;

/// The most nodes in the expression of one root. It also bounds the depth to which lowering recurses.
const MAX_NODES: usize = 96;
/// The most loads in it, which keeps a kernel's parameters and registers in check.
const MAX_LOADS: usize = 16;
/// The heaviest index arithmetic along one path through it.
const MAX_INDEX_WEIGHT: usize = 96;
/// The most maps by which a value may reach a reader a second time, and still count as that reader's own.
const MAX_DETOUR: usize = 16;
/// About this much arithmetic for each element hides behind its reader's own traffic.
const HIDDEN_FLOPS: f64 = 8.0;
/// The additions that take as long as one more load from the cache, with its address.
const LOAD_FLOPS: f64 = 8.0;
/// An inlined concat evaluates every piece for each element, so one with more pieces is written piece by piece.
pub const MAX_PIECES: usize = 4;

/// What it takes to get one element of a node, with all that is inlined into it.
#[derive(Clone, Default)]
struct Expression {
    nodes: usize,
    loads: usize,
    /// What those loads read.
    tensors: BTreeSet<NodeId>,
    index_weight: usize,
    bytes: f64,
    flops: f64,
    /// The bytes that a contraction would no longer store, if this were a root in its epilogue.
    epilogue_bytes: f64,
}

impl Expression {
    fn load(tensor: NodeId, dtype: DType) -> Expression {
        Expression {
            nodes: 1,
            loads: 1,
            tensors: [tensor].into(),
            bytes: dtype.bytes() as f64,
            ..Expression::default()
        }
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
    /// Whether it is an operand of a matmul.
    by_matmul: bool,
    /// Whether it is a piece of a concat that goes to memory.
    by_stored_concat: bool,
    /// Whether anything computed from it element by element is needed other than by a reduction.
    unreduced: bool,
}

struct Inliner<'a> {
    core: &'a Core,
    costs: Costs<'a>,
    /// By node.
    elements: Vec<f64>,
    users: &'a Users,
    /// The nodes of the matmuls' prologues and decoders and of the direct convolutions' terms, which read whole tensors.
    in_prologue: BTreeSet<NodeId>,
    /// Those, and the interior of each flash attention: all that only the kernel of a contraction can compute.
    forced: BTreeSet<NodeId>,
    /// The matmuls of flash attentions whose operands are split by a copy, which can compute them too.
    splitting: BTreeSet<NodeId>,
}

/// For each node, whether it is inlined.
pub fn choose(roots: &Roots<'_>, users: &Users) -> Vec<bool> {
    let Roots { core, costs, .. } = *roots;
    let prologues = roots.prologues.values().flat_map(|prologue| &prologue.nodes);
    let terms = roots.convolutions.values().flat_map(|convolution| &convolution.interior);
    let decoders = (roots.decoded_operands.values().flat_map(|operand| &operand.nodes))
        .chain(roots.scaled_operands.values().flat_map(|operands| &operands.nodes))
        .chain(roots.decoders.values().flat_map(|decoder| &decoder.nodes));
    let in_prologue: BTreeSet<_> = prologues.chain(decoders).chain(terms).copied().collect();
    let split = roots.flash_attentions.0.iter().filter(|(_, flash)| flash.suits_bf16x6);
    let inliner = Inliner {
        splitting: split.flat_map(|(&end, flash)| flash.scores.iter().map(|score| score.node).chain([end])).collect(),
        core,
        costs,
        elements: core.nodes().iter().map(|node| costs.count(&node.ty.shape.elements())).collect(),
        users,
        forced: &roots.flash_attentions.interior() | &in_prologue,
        in_prologue,
    };
    let demands = inliner.demands();
    let mut inlined = Vec::with_capacity(demands.len());
    let mut expressions = Vec::with_capacity(demands.len());
    for id in core.ids() {
        let expression = inliner.expression(id, &expressions);
        let is_forced = inliner.forced.contains(&id);
        let is_chosen = !is_forced && inliner.is_worth_inlining(id, &expression, demands[id.index()]);
        inlined.push(is_forced || is_chosen);
        let is_in_epilogue = expression.epilogue_bytes > 0.0
            || core[id].kind.is_matmul()
            || is_matmul_result(core, id)
            || roots.convolutions.contains_key(&id);
        let loaded = Expression::load(id, core[id].ty.dtype);
        let epilogue_bytes = if is_in_epilogue && !is_forced { loaded.bytes } else { 0.0 };
        expressions.push(if is_chosen { expression } else { Expression { epilogue_bytes, ..loaded } });
    }
    inlined
}

impl Inliner<'_> {
    fn is_worth_inlining(&self, id: NodeId, expression: &Expression, demand: Demand) -> bool {
        let core = self.core;
        let node = &core[id];
        let is_narrowed_matmul = || {
            let narrowed = node.args[0];
            node.ty.dtype.bytes() <= core[narrowed].ty.dtype.bytes() && is_matmul_result(core, narrowed)
        };
        match &node.kind {
            _ if self.users.is_result(id) || expression.is_too_large() => false,
            // It is written straight into its slice.
            _ if demand.by_stored_concat && expression.epilogue_bytes > 0.0 => false,
            Kind::Fill(..) | Kind::Iota(..) | Kind::View(_) => true,
            Kind::Map(Func::Copy) => false,
            Kind::Concat(_) if node.args.len() > MAX_PIECES => false,
            Kind::Matmul(_) => self.is_absorbed(id, demand),
            Kind::Map(_) if demand.by_matmul && widens(core, id) => true,
            Kind::Map(_) if adds_bias(core, id) && expression.epilogue_bytes > 0.0 => false,
            // The matmul's epilogue can store the narrower type.
            Kind::Map(Func::Cast(_)) if is_narrowed_matmul() => false,
            Kind::Map(_) if expression.epilogue_bytes > node.ty.dtype.bytes() as f64 => false,
            // A matmul reads each operand many times, and a library needs it in memory.
            _ if demand.by_matmul || !self.costs.options.fuse => false,
            Kind::Map(_) | Kind::Gather(_) | Kind::Concat(_) | Kind::Assert(_) => {
                self.is_cheaper_inlined(id, expression, demand)
            }
            _ => false,
        }
    }

    fn is_cheaper_inlined(&self, id: NodeId, compute: &Expression, demand: Demand) -> bool {
        let elements = self.elements[id.index()];
        let element_bytes = self.core[id].ty.dtype.bytes() as f64;
        let is_broadcast = demand.reads > 1.5 * demand.distinct;
        let further_loads = if is_broadcast { compute.tensors.len().saturating_sub(1) as f64 } else { 0.0 };
        let exposed_flops = (compute.flops + LOAD_FLOPS * further_loads - HIDDEN_FLOPS).max(0.0);
        let inlined =
            Work { bytes: demand.distinct * compute.bytes, flops: demand.reads * exposed_flops, launches: 0.0 };
        let written = Work {
            bytes: elements * (compute.bytes + element_bytes - 2.0 * compute.epilogue_bytes),
            flops: elements * compute.flops,
            // A root can join the kernel of a reader of its own size for nothing, but not of one that broadcasts it.
            launches: f64::from(is_broadcast && compute.epilogue_bytes == 0.0),
        };
        let read = Work { bytes: demand.distinct * element_bytes, ..Work::default() };
        demand.reads <= elements || self.costs.seconds(inlined) < self.costs.seconds(written + read)
    }

    /// Whether the matmul `id` is so thin that the reductions which need it had better compute it themselves.
    fn is_absorbed(&self, id: NodeId, demand: Demand) -> bool {
        unrolled_length(self.core, id).is_some() && !demand.unreduced && demand.reads <= 2.0 * self.elements[id.index()]
    }

    /// The expression of `id`, given those of the earlier nodes.
    fn expression(&self, id: NodeId, earlier: &[Expression]) -> Expression {
        let node = &self.core[id];
        let mut total = Expression { nodes: 1, ..Expression::default() };
        for arg in distinct_args(self.core, id).into_iter().map(|arg| &earlier[arg.index()]) {
            total.nodes += arg.nodes;
            total.loads += arg.loads;
            total.tensors.extend(&arg.tensors);
            total.index_weight = total.index_weight.max(arg.index_weight);
            total.bytes += arg.bytes;
            total.flops += arg.flops;
        }
        total.epilogue_bytes = self.epilogue_bytes(id, earlier);
        match &node.kind {
            Kind::Map(func) => total.flops += f64::from(func.cost()),
            Kind::Matmul(_) => {
                // Its operands are read many times over, so they are in the cache.
                total.bytes = 0.0;
                total.flops = unrolled_length(self.core, id).unwrap_or(0) as f64;
            }
            // Its load waits for that of its index.
            Kind::Gather(_) if earlier[node.args[0].index()].loads > 0 => total.flops += 2.0 * LOAD_FLOPS,
            Kind::Concat(_) => total.bytes /= node.args.len() as f64,
            Kind::View(view) => {
                // Substituting one index map into another multiplies their weights, at worst.
                total.index_weight = total.index_weight.max(1) * (view.weight() / view.index.len().max(1)).max(1);
                // A broadcast's repeats are served by the cache.
                total.bytes *= (self.elements[node.args[0].index()] / self.elements[id.index()].max(1.0)).min(1.0);
                if view.index.iter().all(|at| at.vars().is_empty()) {
                    total.bytes = 0.0;
                    total.flops = 0.0;
                }
            }
            _ => {}
        }
        total
    }

    /// The most that any argument of `id` would spare, of those that it alone reads, in the order in which they lie.
    fn epilogue_bytes(&self, id: NodeId, earlier: &[Expression]) -> f64 {
        let node = &self.core[id];
        let is_in_step = match &node.kind {
            Kind::Map(_) => true,
            Kind::View(view) => view.is_reshape_of(&self.core[node.args[0]].ty.shape),
            _ => false,
        };
        let args = node.args.iter().filter(|_| is_in_step && self.costs.options.fuse);
        let own = args.filter(|arg| earlier[arg.index()].epilogue_bytes > 0.0 && self.only_feeds(**arg, id));
        own.map(|arg| earlier[arg.index()].epilogue_bytes).fold(0.0, f64::max)
    }

    /// Whether all that reads `value` is `reader`, or a few maps on the way to it, as in `value * sigmoid(value)`.
    fn only_feeds(&self, value: NodeId, reader: NodeId) -> bool {
        let mut pending = BTreeSet::from([value]);
        for _ in 0..MAX_DETOUR {
            let Some(node) = pending.pop_first().filter(|&node| node != reader) else { return pending.is_empty() };
            if self.users.is_result(node) || (node != value && !matches!(self.core[node].kind, Kind::Map(_))) {
                return false;
            }
            pending.extend(self.users.of(node));
            if pending.last() > Some(&reader) {
                return false;
            }
        }
        false
    }

    /// By node.
    fn demands(&self) -> Vec<Demand> {
        let core = self.core;
        let mut demands = vec![Demand::default(); self.elements.len()];
        for id in core.ids().rev() {
            // However thin it is, only a flash attention's own kernel has its probabilities.
            let ends_attention = core[id].kind.is_matmul() && self.forced.contains(&core[id].args[0]);
            demands[id.index()].unreduced |= self.users.is_result(id) || !self.costs.options.fuse || ends_attention;
            for arg in distinct_args(core, id) {
                let added = self.demand_on(arg, id, demands[id.index()]);
                let demand = &mut demands[arg.index()];
                demand.reads += added.reads;
                demand.distinct += added.distinct;
                demand.by_matmul |= added.by_matmul;
                demand.by_stored_concat |= added.by_stored_concat;
                demand.unreduced |= added.unreduced;
            }
        }
        demands
    }

    /// How `reader`, on which there is the demand `outer`, reads `arg`.
    fn demand_on(&self, arg: NodeId, reader: NodeId, outer: Demand) -> Demand {
        let node = &self.core[reader];
        let own = self.elements[reader.index()];
        let available = self.elements[arg.index()];
        let reading =
            |reads: f64| Demand { reads, distinct: reads.min(available), unreduced: true, ..Demand::default() };
        let whole = reading(available);
        match node.kind {
            _ if self.in_prologue.contains(&reader) => Demand { by_matmul: true, ..whole },
            Kind::Attention(_) if node.args[2..] == [arg] => whole,
            Kind::Matmul(_) | Kind::Attention(_)
                if self.forced.contains(&reader) || self.forced.contains(&node.args[0]) =>
            {
                Demand { by_matmul: !self.forced.contains(&arg) && !self.splitting.contains(&reader), ..whole }
            }
            Kind::Map(_) if outer.by_matmul && widens(self.core, reader) => Demand { by_matmul: true, ..whole },
            Kind::View(_) if !self.users.is_result(reader) => {
                Demand { distinct: outer.distinct * (available / own).min(1.0), by_stored_concat: false, ..outer }
            }
            Kind::View(_) | Kind::Gather(_) => reading(own),
            Kind::Map(_) => Demand { unreduced: outer.unreduced, ..whole },
            Kind::Concat(_) => {
                let is_stored = outer.by_matmul || node.args.len() > MAX_PIECES || self.users.is_result(reader);
                Demand { by_stored_concat: is_stored, ..whole }
            }
            Kind::Reduce(..) => Demand { unreduced: false, ..whole },
            Kind::Matmul(_) if self.is_absorbed(reader, outer) => {
                reading(own * unrolled_length(self.core, reader).unwrap_or(0) as f64)
            }
            Kind::Matmul(_) => Demand { by_matmul: true, ..whole },
            _ => whole,
        }
    }
}

/// Whether `id` casts a float to a wider one. A matmul's kernel does that as it loads, and reads fewer bytes for it.
fn widens(core: &Core, id: NodeId) -> bool {
    let Kind::Map(Func::Cast(to)) = core[id].kind else { return false };
    let from = core[core[id].args[0]].ty.dtype;
    from.is_float() && to.is_float() && from.bytes() < to.bytes()
}

/// Whether `id` is the result of a matmul's or an attention's kernel, or all of it in another shape.
fn is_matmul_result(core: &Core, id: NodeId) -> bool {
    match (&core[id].kind, &core[id].args[..]) {
        (Kind::View(_), &[viewed]) => {
            !matches!(core[viewed].kind, Kind::View(_))
                && core[viewed].ty.shape.elements() == core[id].ty.shape.elements()
                && is_matmul_result(core, viewed)
        }
        (Kind::TupleElement(0, _), &[tuple]) => matches!(core[tuple].kind, Kind::Attention(_)),
        (Kind::Matmul(_), _) => unrolled_length(core, id).is_none(),
        _ => false,
    }
}

fn distinct_args(core: &Core, id: NodeId) -> BTreeSet<NodeId> {
    core[id].args.iter().copied().collect()
}
