//! Reordering, factoring and expanding sums of products.

use std::collections::BTreeMap;

use crate::ir::{Casts, Element, Kind, NodeId};
use crate::rewrite::contraction::{Contraction, Factored, Reach, vars};
use crate::rewrite::cost_analysis::Supply;
use crate::rewrite::rewriter::Rewriter;
use crate::rewrite::rule::{Rule, proposal};
use crate::scalar::{Func, Reducer};

/// Another form is offered only if it needs less than this share of the arithmetic. So the shapes that users write and
/// fusion expects are never disturbed for a trifle.
const WORTHWHILE: f64 = 0.85;
/// The most terms of one sum that are searched for a common factor.
const MAX_TERMS: usize = 16;

/// One term of a sum.
#[derive(Clone, Copy)]
struct Summand {
    /// `Add` or `Sub`.
    sign: Func,
    node: NodeId,
}

pub fn rules() -> Vec<Rule> {
    [proposal("reorder-products", reorder), proposal("expand-product", expand), proposal("factor-product", factor)]
        .map(Rule::inexact)
        .into()
}

/// Whether `node` sums something for which `wanted` holds, beneath its views.
fn sums(rw: &Rewriter<'_>, node: NodeId, wanted: impl Fn(&Kind) -> bool) -> bool {
    matches!(rw[node].kind, Kind::Matmul(_) | Kind::Reduce(Reducer::Sum, _))
        && rw[node].args.iter().any(|&arg| wanted(&rw.bottom(arg, Casts::Widening).kind))
}

fn is_multilinear(kind: &Kind) -> bool {
    use Func::*;
    matches!(
        kind,
        Kind::Matmul(_)
            | Kind::Reduce(Reducer::Sum, _)
            | Kind::Gather(_)
            | Kind::Map(Mul | Div | Neg | Select | Cast(_))
    )
}

fn is_sum(kind: &Kind) -> bool {
    matches!(kind, Kind::Map(Func::Add | Func::Sub))
}

/// Gives a contraction its cheapest order, as `(a @ b) @ x` becomes `a @ (b @ x)`. That covers chains, traces, sums of
/// matmuls, matmuls with diagonal and one-hot matrices, and matmuls spelled by broadcasting.
fn reorder(rw: &mut Rewriter<'_>, node: NodeId) -> Option<()> {
    sums(rw, node, is_multilinear).then_some(())?;
    let dtype = rw[node].ty.dtype;
    let propose = |rw: &mut Rewriter<'_>, mut contraction: Contraction| {
        let order = contraction.order(rw).filter(|order| order.cost < WORTHWHILE * contraction.written)?;
        if contraction.regroups() {
            contraction.hold_in(rw.regrouping.dtype(dtype)?);
        }
        let new = contraction.build(rw, &order)?;
        let new = rw.cast(new, dtype)?;
        rw.propose(node, new)
    };
    // What one sum gains by itself needs no wider dtype.
    if !rw.regrouping.is_free(dtype) {
        let contraction = Contraction::of(rw, node).open(rw, Reach::OneSum)?;
        propose(rw, contraction);
    }
    rw.regrouping.dtype(dtype)?;
    for reach in [Reach::Private, Reach::Shared] {
        let contraction = Contraction::of(rw, node).open(rw, reach)?;
        let was_held_back = contraction.was_held_back;
        propose(rw, contraction);
        was_held_back.then_some(())?;
    }
    None
}

/// `x @ (a + u @ v)` is `x @ a + x @ u @ v`.
fn expand(rw: &mut Rewriter<'_>, node: NodeId) -> Option<()> {
    sums(rw, node, |kind| is_sum(kind) || is_multilinear(kind)).then_some(())?;
    let dtype = rw[node].ty.dtype;
    let held = rw.regrouping.dtype(dtype)?;
    let mut whole = Contraction::of(rw, node).open(rw, Reach::Private)?;
    whole.hold_in(held);
    for (position, factor) in whole.factors.iter().enumerate() {
        let sum = rw[factor.at.node].clone();
        let hides_matmul = sum.args.iter().any(|&arg| rw.cost_info(arg).supply == Supply::Produced);
        if !is_sum(&sum.kind) || !hides_matmul || factor.is_shared || factor.is_inverted {
            continue;
        }
        let mut branch = |term: NodeId| {
            let mut contraction = whole.clone();
            contraction.factors[position].at.node = term;
            let mut contraction = contraction.open(rw, Reach::Private)?;
            Some((contraction.order(rw)?, contraction))
        };
        let (first, a) = branch(sum.args[0])?;
        let (second, b) = branch(sum.args[1])?;
        let written = a.written + b.written - whole.written + rw.cost_info(factor.at.node).elements;
        if first.cost + second.cost + rw.cost_info(node).elements < WORTHWHILE * written {
            let terms = [a.build(rw, &first)?, b.build(rw, &second)?];
            let new = rw.add(sum.kind, &terms)?;
            let new = rw.cast(new, dtype)?;
            rw.propose(node, new);
        }
    }
    None
}

/// `a @ x * s + a @ y` is `a @ (x * s + y)`, wherever in a longer sum the two stand.
///
/// No dtype is wide enough to make that safe. `x` may be a base that `a` cancels exactly, and `y` a ripple on it that is
/// smaller by any factor.
fn factor(rw: &mut Rewriter<'_>, node: NodeId) -> Option<()> {
    (is_sum(&rw[node].kind) && rw.regrouping.is_free(rw[node].ty.dtype)).then_some(())?;
    let terms = terms(rw, node);
    let matmuls: Vec<_> =
        (0..terms.len()).filter(|&at| rw.cost_info(terms[at].node).supply == Supply::Produced).collect();
    (matmuls.len() > 1).then_some(())?;

    let mut cofactors: BTreeMap<Element, BTreeMap<usize, Contraction>> = BTreeMap::new();
    for at in matmuls.into_iter().filter(|&at| !rw.is_shared(terms[at].node)).collect::<Vec<_>>() {
        let contraction = Contraction::of(rw, terms[at].node).open(rw, Reach::Private)?;
        for Factored { factor, cofactor } in
            (0..contraction.factors.len()).filter_map(|position| contraction.without(position))
        {
            cofactors.entry(factor).or_default().entry(at).or_insert(cofactor);
        }
    }
    for (common, mut rests) in cofactors.into_iter().filter(|(_, rests)| rests.len() > 1) {
        let (leader, mut frame) = rests.pop_first()?;
        let order = frame.order_as_it_is(rw)?;
        let mut inner = frame.element(rw, &order)?;
        for (&at, rest) in &mut rests {
            let order = rest.order_as_it_is(rw)?;
            let term = rest.element(rw, &order)?;
            let func = if terms[at].sign == terms[leader].sign { Func::Add } else { Func::Sub };
            inner = frame.combine(rw, func, [&inner, &term], vars(&inner) | vars(&term))?;
        }
        let mut outer = frame.rejoined(common, inner);
        let order = outer.order(rw)?;
        let factored = outer.build(rw, &order)?;

        // The first term of a sum is never subtracted, and it either stays or is the leader.
        let kept = terms.iter().enumerate().filter(|(at, _)| !rests.contains_key(at));
        let mut kept = kept.map(|(at, &term)| if at == leader { Summand { node: factored, ..term } } else { term });
        let start = kept.next()?.node;
        let new = kept.try_fold(start, |sum, term| rw.map(term.sign, &[sum, term.node]))?;
        rw.propose(node, new);
    }
    None
}

/// The terms of a sum in order.
fn terms(rw: &Rewriter<'_>, sum: NodeId) -> Vec<Summand> {
    let mut terms = Vec::new();
    let mut pending = vec![Summand { sign: Func::Add, node: sum }];
    while let Some(Summand { sign, node }) = pending.pop() {
        let is_open = (node == sum || !rw.is_shared(node)) && terms.len() + pending.len() < MAX_TERMS;
        match rw[node].kind {
            Kind::Map(func @ (Func::Add | Func::Sub)) if is_open => {
                let second = if func == sign { Func::Add } else { Func::Sub };
                pending.push(Summand { sign: second, node: rw[node].args[1] });
                pending.push(Summand { sign, node: rw[node].args[0] });
            }
            _ => terms.push(Summand { sign, node }),
        }
    }
    terms
}
