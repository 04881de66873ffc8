//! Moves matmuls out of loops. Where one operand comes from the slices alone and the other never changes, as in
//! `x[t] @ w`, one tall matmul before the loop does the work of a flat one in every iteration.

use super::{Rewrites, note};
use crate::cost::{Costs, Work};
use crate::error::{Error, Result};
use crate::ir::{Core, Kind, Loop, LoopKind, Node, NodeId, OriginId, View};

/// The most memory that one matmul's operand and result may take for all the iterations. A loop over large slices is
/// often there to save memory.
const MAX_BYTES: f64 = (256 << 20) as f64;

/// What a node of a body depends on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Variance {
    /// Captures alone.
    Fixed,
    /// Also slices, in a way that can be computed for all the iterations at once.
    Sliced,
    /// Anything else.
    Sequential,
}

/// `core` with the matmuls moved out of its loops, wherever that saves time.
pub fn hoist_matmuls(core: &Core, costs: Costs<'_>, rewrites: &mut Rewrites) -> Result<Core> {
    let hoisted = core.transform(|new, node, args| {
        // A loop that is to be recomputed must not keep anything for each of its iterations, and a derivative in
        // the body would take a hoisted matmul for a constant.
        if let Kind::Loop(it) = &node.kind
            && it.kind == LoopKind::For
            && !it.recompute
            && !it.body.asks_for_derivatives()
        {
            let variance = classify(it, costs);
            let is_matmul = |id: &NodeId| it.body[*id].kind.is_matmul() && variance[id.index()] == Variance::Sliced;
            let matmuls: Vec<_> = it.body.ids().filter(is_matmul).collect();
            if !matmuls.is_empty() {
                for &matmul in &matmuls {
                    note(rewrites, "hoist-product", saving(it, &it.body[matmul], &variance, costs));
                }
                return hoist(new, it, args, node.origin, &variance, &matmuls);
            }
        }
        new.add(node.kind.clone(), args, node.origin)
    })?;
    // Inner loops come second, so that a matmul leaves one loop only.
    hoisted.map_bodies(|body| hoist_matmuls(body, costs, rewrites))
}

fn classify(it: &Loop, costs: Costs<'_>) -> Vec<Variance> {
    let mut variance: Vec<Variance> = Vec::new();
    for node in it.body.nodes() {
        let most = node.args.iter().map(|arg| variance[arg.index()]).max().unwrap_or(Variance::Fixed);
        variance.push(match node.kind {
            Kind::Source(source, _) if source.index() < it.carried => Variance::Sequential,
            Kind::Source(source, _) if source.index() < it.carried + it.sliced => Variance::Sliced,
            Kind::Source(..) | Kind::Fill(..) | Kind::Iota(..) | Kind::View(_) | Kind::Map(_) => most,
            Kind::Gather(_) | Kind::Concat(_) => most,
            Kind::Matmul(_) if saving(it, node, &variance, costs) > 0.0 => most,
            _ => Variance::Sequential,
        });
    }
    variance
}

/// The seconds that hoisting `matmul` saves, or 0 if it must stay.
fn saving(it: &Loop, matmul: &Node, variance: &[Variance], costs: Costs<'_>) -> f64 {
    let Some(fixed) = matmul.args.iter().position(|arg| variance[arg.index()] == Variance::Fixed) else { return 0.0 };
    let bytes = |node: &Node| costs.bytes(node.ty.dtype, &node.ty.shape.elements());
    let matrix = bytes(&it.body[matmul.args[fixed]]);
    let slice = bytes(&it.body[matmul.args[1 - fixed]]);
    let trips = costs.count(&it.trips);
    let result = bytes(matmul);
    let inside = Work { bytes: trips * (matrix + slice + result), flops: 0.0, launches: trips };
    let outside = Work { bytes: matrix + trips * (slice + 2.0 * result), flops: 0.0, launches: 1.0 };
    if trips * (slice + result) <= MAX_BYTES { costs.seconds(inside) - costs.seconds(outside) } else { 0.0 }
}

/// Adds the loop with `matmuls` as sliced arguments.
fn hoist(
    new: &mut Core,
    it: &Loop,
    args: &[NodeId],
    origin: OriginId,
    variance: &[Variance],
    matmuls: &[NodeId],
) -> Result<NodeId> {
    let body = &it.body;
    let needed = it.body.reachable(matmuls.iter().copied());
    // Each parameter of the new body, with its argument.
    let mut parameters = Vec::new();
    for (source, &arg) in body.interface.sources.iter().zip(args).take(it.carried + it.sliced) {
        parameters.push((new.parameter(source.ty.clone(), source.origin)?, arg));
    }
    // Each node in one iteration, and in all of them at once.
    let mut one: Vec<NodeId> = Vec::new();
    let mut all: Vec<NodeId> = Vec::new();
    for id in body.ids() {
        let node = &body[id];
        let [own, stacked] = [&one, &all].map(|moved| Vec::from_iter(node.args.iter().map(|arg| moved[arg.index()])));
        let (mut single, mut whole) = match node.kind {
            Kind::Source(source, _) => parameters[..it.carried + it.sliced]
                .get(source.index())
                .map_or((args[source.index()], args[source.index()]), |pair| *pair),
            _ => new.add(node.kind.clone(), &own, node.origin).map(|single| (single, single))?,
        };
        match variance[id.index()] {
            _ if !needed[id.index()] => {}
            Variance::Fixed => {
                whole = view(new, single, View::broadcast(&node.ty.shape, node.ty.shape.stacked(&it.trips)))?
            }
            _ if node.kind.is_matmul() => {
                whole = match variance[node.args[1].index()] {
                    Variance::Fixed => tall_matmul(new, stacked[0], own[1], node.origin)?,
                    _ => {
                        let rows = transpose(new, stacked[1])?;
                        let matrix = transpose(new, own[0])?;
                        tall_matmul(new, rows, matrix, node.origin).and_then(|matmul| transpose(new, matmul))?
                    }
                };
                single = new.parameter(node.ty.clone(), origin)?;
                parameters.push((single, whole));
            }
            _ if node.args.is_empty() => {}
            _ => {
                let kind = node
                    .kind
                    .clone()
                    .stacked(&it.trips)
                    .ok_or_else(|| Error::internal("a hoisted node has no stack"))?;
                whole = new.add(kind, &stacked, node.origin)?;
            }
        }
        one.push(single);
        all.push(whole);
    }

    let results: Vec<_> = body.outputs.iter().map(|(_, node)| one[node.index()]).collect();
    let live = new.reachable(results.iter().copied());
    let kept = parameters.iter().enumerate().filter(|(at, (leaf, _))| *at < it.carried || live[leaf.index()]);
    let (leaves, mut args): (Vec<_>, Vec<_>) = kept.map(|(_, pair)| *pair).unzip();
    let (body, captures) = new.outline(&leaves, &results)?;
    args.extend(captures);
    new.add(Kind::Loop(Loop { body, sliced: leaves.len() - it.carried, ..it.clone() }.into()), &args, origin)
}

/// The matmul of `[trips, batch.., m, k]` and `[batch.., k, n]`, with the trips as more rows.
fn tall_matmul(new: &mut Core, rows: NodeId, matrix: NodeId, origin: OriginId) -> Result<NodeId> {
    let shape = new[rows].ty.shape.clone();
    let last = shape.len() - 1;
    let trips = &shape[0];
    let batch = &shape[1..last - 1];
    let m = &shape[last - 1];
    let tall = View::new([batch, &[trips * m, shape[last].clone()]].concat().into(), |index| {
        let (trip, row) = index[batch.len()].div_mod(m);
        [&[trip], &index[..batch.len()], &[row], &index[batch.len() + 1..]].concat()
    });
    let tall = view(new, rows, tall)?;
    let matmul = new.builder(origin).matmul(tall, matrix)?;
    let columns = new[matmul].ty.shape[last - 1].clone();
    let stacked = View::new(shape.with(last, columns), |index| {
        [&index[1..last - 1], &[&index[0] * m + &index[last - 1]], &index[last..]].concat()
    });
    view(new, matmul, stacked)
}

fn transpose(new: &mut Core, x: NodeId) -> Result<NodeId> {
    new.builder(new[x].origin).transpose(x)
}

fn view(new: &mut Core, x: NodeId, view: View) -> Result<NodeId> {
    new.add(Kind::View(view), &[x], new[x].origin)
}
