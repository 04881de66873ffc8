//! Computing only the elements that a slice or a gather keeps.
//!
//! Fusion does that for maps by itself. These rules are for what lies behind them: products and reductions. For example,
//! `tanh(a @ b)[:8]` becomes `tanh((a @ b)[:8])`, and then `tanh(a[:8] @ b)`.

use crate::ir::{At, Casts, Kind, Node, NodeId, View};
use crate::rewrite::draft::Draft;
use crate::rewrite::network::{Network, Reach};
use crate::rewrite::rule::{Rule, proposal};
use crate::size::{Shape, Size, Var};

/// Narrowing starts where all the users of a tensor together need no more than this share of it.
const NEEDED: f64 = 0.75;

pub fn rules() -> Vec<Rule> {
    vec![proposal("narrow", narrow)]
}

/// Moves a selection towards the sources, proposing every step so that it can stop wherever is best.
fn narrow(d: &mut Draft<'_>, node: NodeId) -> Option<()> {
    selects(d, node).then_some(())?;
    let from = d[node].args[0];
    let needed: f64 = d.users(from).iter().map(|&user| d.nature(user).elements).sum();
    (needed <= NEEDED * d.nature(from).elements).then_some(())?;
    let mut pending = vec![node];
    while let Some(node) = pending.pop().filter(|_| d.has_room()) {
        let known = d.core.nodes().len();
        if let Some(new) = step(d, node) {
            d.propose(node, new);
            pending.extend((known..d.core.nodes().len()).map(NodeId::new).filter(|&new| selects(d, new)));
        }
    }
    None
}

/// Whether `node` picks some of the elements of something costly.
fn selects(d: &Draft<'_>, node: NodeId) -> bool {
    let picked = match &d[node].kind {
        Kind::View(view) if view.mask.is_empty() => d.costs.count(&view.shape.select(&varying(view)).elements()),
        Kind::Gather(_) => d.nature(node).elements,
        _ => return false,
    };
    let from = d.nature(d[node].args[0]);
    from.is_heavy && picked <= NEEDED * from.elements
}

/// The axes along which a view does not merely repeat.
fn varying(view: &View) -> Vec<usize> {
    let varies = |&axis: &usize| view.shape[axis] == 1 || view.index.iter().any(|at| at.uses(Var::new(axis)));
    (0..view.shape.len()).filter(varies).collect()
}

/// `node` with its selection moved past one node.
fn step(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let Node { kind, args, ty, .. } = d[node].clone();
    let from = d.peel(d.element(args[0]), Casts::None);
    let Node { kind: inner, args: operands, .. } = d[from.node].clone();
    match (&kind, &inner) {
        (_, Kind::Matmul) => {
            let mut network = Network::of(d, node).open(d, Reach::OneProduct)?;
            let order = network.order(d)?;
            (!network.regroups() || d.regrouping.is_free(ty.dtype)).then_some(())?;
            network.build(d, &order)
        }
        (Kind::Gather(_), Kind::Map(_)) => {
            let table = d[args[0]].ty.shape.clone();
            let gather = |&operand: &NodeId| match d[operand].kind {
                Kind::Fill(value, _) => d.add(Kind::Fill(value, ty.shape.clone()), &[]),
                _ => d
                    .tensor(&from.of(operand), &table)
                    .and_then(|it| d.add(kind.clone(), &[&[it], &args[1..]].concat())),
            };
            let operands = operands.iter().map(gather).collect::<Option<Vec<_>>>()?;
            d.add(inner, &operands)
        }
        (Kind::View(view), Kind::Map(_) | Kind::Reduce(..)) => {
            let axes = varying(view);
            let frame = ty.shape.select(&axes);
            let mut values = vec![Size::ZERO; ty.shape.len()];
            axes.iter().zip(frame.indices()).for_each(|(&axis, at)| values[axis] = at);
            let kept = compute(d, d.peel(d.element(node), Casts::None).at(&values), &frame, &ty.shape)?;
            let index = ty.shape.indices();
            d.tensor(&At { node: kept, index: axes.iter().map(|&axis| index[axis].clone()).collect() }, &ty.shape)
        }
        _ => None,
    }
}

/// The elements `at` of a map or a reduction, from just the operands that they need. `frame` is `whole` without the axes
/// along which they repeat.
fn compute(d: &mut Draft<'_>, mut at: At, frame: &Shape, whole: &Shape) -> Option<NodeId> {
    let Node { kind, args: operands, .. } = d[at.node].clone();
    let Kind::Reduce(reducer, axes) = kind else {
        let operands =
            operands.iter().map(|&operand| d.excerpt(&at.of(operand), frame, whole)).collect::<Option<Vec<_>>>()?;
        return d.add(kind, &operands);
    };
    let longer: Shape = frame.iter().chain(d[operands[0]].ty.shape.select(&axes).iter()).collect();
    axes.iter().zip(&longer.indices()[frame.len()..]).for_each(|(&axis, index)| at.index.insert(axis, index.clone()));
    let terms = d.excerpt(&at.of(operands[0]), &longer, whole)?;
    d.add(Kind::Reduce(reducer, (frame.len()..longer.len()).collect()), &[terms])
}
