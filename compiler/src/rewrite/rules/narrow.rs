//! Computing only the elements that a slice or a gather keeps.
//!
//! Fusion does that for maps by itself. These rules are for what lies behind them: matmuls and reductions. For example,
//! `tanh(a @ b)[:8]` becomes `tanh((a @ b)[:8])`, and then `tanh(a[:8] @ b)`.

use crate::ir::{Casts, Element, Kind, Node, NodeId, View};
use crate::rewrite::contraction::{Contraction, Reach};
use crate::rewrite::rewriter::Rewriter;
use crate::rewrite::rule::{Rule, proposal};
use crate::size::{Shape, Size, Var};

/// Narrowing starts where all the users of a tensor together need no more than this share of it.
const NEEDED: f64 = 0.75;

pub fn rules() -> Vec<Rule> {
    vec![proposal("narrow", narrow)]
}

/// Moves a selection towards the sources, proposing every step so that it can stop wherever is best.
fn narrow(rw: &mut Rewriter<'_>, node: NodeId) -> Option<()> {
    selects(rw, node).then_some(())?;
    let from = rw[node].args[0];
    let needed: f64 = rw.users(from).iter().map(|&user| rw.cost_info(user).elements).sum();
    (needed <= NEEDED * rw.cost_info(from).elements).then_some(())?;
    let mut pending = vec![node];
    while let Some(node) = pending.pop().filter(|_| rw.has_room()) {
        let known = rw.core.nodes().len();
        if let Some(new) = step(rw, node) {
            rw.propose(node, new);
            pending.extend((known..rw.core.nodes().len()).map(NodeId::new).filter(|&new| selects(rw, new)));
        }
    }
    None
}

/// Whether `node` picks some of the elements of something costly.
fn selects(rw: &Rewriter<'_>, node: NodeId) -> bool {
    let picked = match &rw[node].kind {
        Kind::View(view) if view.mask.is_empty() => rw.costs.count(&view.shape.select(&varying(view)).elements()),
        Kind::Gather(_) => rw.cost_info(node).elements,
        _ => return false,
    };
    let from = rw.cost_info(rw[node].args[0]);
    from.is_heavy && picked <= NEEDED * from.elements
}

/// The axes along which a view does not merely repeat.
fn varying(view: &View) -> Vec<usize> {
    let varies = |&axis: &usize| view.shape[axis] == 1 || view.index.iter().any(|at| at.uses(Var::new(axis)));
    (0..view.shape.len()).filter(varies).collect()
}

/// `node` with its selection moved past one node.
fn step(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let Node { kind, args, ty, .. } = rw[node].clone();
    let from = rw.peel(rw.element(args[0]), Casts::None);
    let Node { kind: inner, args: operands, .. } = rw[from.node].clone();
    match (&kind, &inner) {
        (_, Kind::Matmul(_)) => {
            let mut contraction = Contraction::of(rw, node).open(rw, Reach::OneMatmul)?;
            let order = contraction.order(rw)?;
            (!contraction.regroups() || rw.regrouping.is_free(ty.dtype)).then_some(())?;
            contraction.build(rw, &order)
        }
        (Kind::Gather(_), Kind::Map(_)) => {
            let table = rw[args[0]].ty.shape.clone();
            let gather = |&operand: &NodeId| match rw[operand].kind {
                Kind::Fill(value, _) => rw.add(Kind::Fill(value, ty.shape.clone()), &[]),
                _ => rw
                    .tensor(&from.of(operand), &table)
                    .and_then(|it| rw.add(kind.clone(), &[&[it], &args[1..]].concat())),
            };
            let operands = operands.iter().map(gather).collect::<Option<Vec<_>>>()?;
            rw.add(inner, &operands)
        }
        (Kind::View(view), Kind::Map(_) | Kind::Reduce(..)) => {
            let axes = varying(view);
            let frame = ty.shape.select(&axes);
            let mut values = vec![Size::ZERO; ty.shape.len()];
            axes.iter().zip(frame.indices()).for_each(|(&axis, at)| values[axis] = at);
            let kept = compute(rw, rw.peel(rw.element(node), Casts::None).at(&values), &frame, &ty.shape)?;
            let index = ty.shape.indices();
            rw.tensor(&Element { node: kept, index: axes.iter().map(|&axis| index[axis].clone()).collect() }, &ty.shape)
        }
        _ => None,
    }
}

/// The elements `at` of a map or a reduction, from just the operands that they need. `frame` is `whole` without the axes
/// along which they repeat.
fn compute(rw: &mut Rewriter<'_>, mut at: Element, frame: &Shape, whole: &Shape) -> Option<NodeId> {
    let Node { kind, args: operands, .. } = rw[at.node].clone();
    let Kind::Reduce(reducer, axes) = kind else {
        let operands =
            operands.iter().map(|&operand| rw.excerpt(&at.of(operand), frame, whole)).collect::<Option<Vec<_>>>()?;
        return rw.add(kind, &operands);
    };
    let longer: Shape = frame.iter().chain(rw[operands[0]].ty.shape.select(&axes).iter()).collect();
    axes.iter().zip(&longer.indices()[frame.len()..]).for_each(|(&axis, index)| at.index.insert(axis, index.clone()));
    let terms = rw.excerpt(&at.of(operands[0]), &longer, whole)?;
    rw.add(Kind::Reduce(reducer, (frame.len()..longer.len()).collect()), &[terms])
}
