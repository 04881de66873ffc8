//! Reordering, factoring and expanding sums of products.

use std::collections::BTreeMap;

use crate::ir::{At, Casts, Kind, NodeId};
use crate::rewrite::draft::Draft;
use crate::rewrite::nature::Supply;
use crate::rewrite::network::{Factored, Network, Reach, vars};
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
fn sums(d: &Draft<'_>, node: NodeId, wanted: impl Fn(&Kind) -> bool) -> bool {
    matches!(d[node].kind, Kind::Matmul | Kind::Reduce(Reducer::Sum, _))
        && d[node].args.iter().any(|&arg| wanted(&d.bottom(arg, Casts::Widening).kind))
}

fn is_multilinear(kind: &Kind) -> bool {
    use Func::*;
    matches!(
        kind,
        Kind::Matmul | Kind::Reduce(Reducer::Sum, _) | Kind::Gather(_) | Kind::Map(Mul | Div | Neg | Select | Cast(_))
    )
}

fn is_sum(kind: &Kind) -> bool {
    matches!(kind, Kind::Map(Func::Add | Func::Sub))
}

/// Gives a contraction its cheapest order, as `(a @ b) @ x` becomes `a @ (b @ x)`. That covers chains, traces, sums of
/// matmuls, matmuls with diagonal and one-hot matrices, and matmuls spelled by broadcasting.
fn reorder(d: &mut Draft<'_>, node: NodeId) -> Option<()> {
    sums(d, node, is_multilinear).then_some(())?;
    let dtype = d[node].ty.dtype;
    let propose = |d: &mut Draft<'_>, mut network: Network| {
        let order = network.order(d).filter(|order| order.cost < WORTHWHILE * network.written)?;
        if network.regroups() {
            network.hold_in(d.regrouping.dtype(dtype)?);
        }
        let new = network.build(d, &order)?;
        let new = d.cast(new, dtype)?;
        d.propose(node, new)
    };
    // What one sum gains by itself needs no wider dtype.
    if !d.regrouping.is_free(dtype) {
        let network = Network::of(d, node).open(d, Reach::OneSum)?;
        propose(d, network);
    }
    d.regrouping.dtype(dtype)?;
    for reach in [Reach::Private, Reach::Shared] {
        let network = Network::of(d, node).open(d, reach)?;
        let was_held_back = network.was_held_back;
        propose(d, network);
        was_held_back.then_some(())?;
    }
    None
}

/// `x @ (a + u @ v)` is `x @ a + x @ u @ v`.
fn expand(d: &mut Draft<'_>, node: NodeId) -> Option<()> {
    sums(d, node, |kind| is_sum(kind) || is_multilinear(kind)).then_some(())?;
    let dtype = d[node].ty.dtype;
    let held = d.regrouping.dtype(dtype)?;
    let mut whole = Network::of(d, node).open(d, Reach::Private)?;
    whole.hold_in(held);
    for (position, factor) in whole.factors.iter().enumerate() {
        let sum = d[factor.at.node].clone();
        let hides_product = sum.args.iter().any(|&arg| d.nature(arg).supply == Supply::Produced);
        if !is_sum(&sum.kind) || !hides_product || factor.is_shared || factor.is_inverted {
            continue;
        }
        let mut branch = |term: NodeId| {
            let mut network = whole.clone();
            network.factors[position].at.node = term;
            let mut network = network.open(d, Reach::Private)?;
            Some((network.order(d)?, network))
        };
        let (first, a) = branch(sum.args[0])?;
        let (second, b) = branch(sum.args[1])?;
        let written = a.written + b.written - whole.written + d.nature(factor.at.node).elements;
        if first.cost + second.cost + d.nature(node).elements < WORTHWHILE * written {
            let terms = [a.build(d, &first)?, b.build(d, &second)?];
            let new = d.add(sum.kind, &terms)?;
            let new = d.cast(new, dtype)?;
            d.propose(node, new);
        }
    }
    None
}

/// `a @ x * s + a @ y` is `a @ (x * s + y)`, wherever in a longer sum the two stand.
///
/// No dtype is wide enough to make that safe. `x` may be a base that `a` cancels exactly, and `y` a ripple on it that is
/// smaller by any factor.
fn factor(d: &mut Draft<'_>, node: NodeId) -> Option<()> {
    (is_sum(&d[node].kind) && d.regrouping.is_free(d[node].ty.dtype)).then_some(())?;
    let terms = terms(d, node);
    let matmuls: Vec<_> = (0..terms.len()).filter(|&at| d.nature(terms[at].node).supply == Supply::Produced).collect();
    (matmuls.len() > 1).then_some(())?;

    let mut cofactors: BTreeMap<At, BTreeMap<usize, Network>> = BTreeMap::new();
    for at in matmuls.into_iter().filter(|&at| !d.is_shared(terms[at].node)).collect::<Vec<_>>() {
        let network = Network::of(d, terms[at].node).open(d, Reach::Private)?;
        for Factored { factor, cofactor } in (0..network.factors.len()).filter_map(|position| network.without(position))
        {
            cofactors.entry(factor).or_default().entry(at).or_insert(cofactor);
        }
    }
    for (common, mut rests) in cofactors.into_iter().filter(|(_, rests)| rests.len() > 1) {
        let (leader, mut frame) = rests.pop_first()?;
        let order = frame.order_as_it_is(d)?;
        let mut inner = frame.element(d, &order)?;
        for (&at, rest) in &mut rests {
            let order = rest.order_as_it_is(d)?;
            let term = rest.element(d, &order)?;
            let func = if terms[at].sign == terms[leader].sign { Func::Add } else { Func::Sub };
            inner = frame.combine(d, func, [&inner, &term], vars(&inner) | vars(&term))?;
        }
        let mut outer = frame.rejoined(common, inner);
        let order = outer.order(d)?;
        let factored = outer.build(d, &order)?;

        // The first term of a sum is never subtracted, and it either stays or is the leader.
        let kept = terms.iter().enumerate().filter(|(at, _)| !rests.contains_key(at));
        let mut kept = kept.map(|(at, &term)| if at == leader { Summand { node: factored, ..term } } else { term });
        let start = kept.next()?.node;
        let new = kept.try_fold(start, |sum, term| d.map(term.sign, &[sum, term.node]))?;
        d.propose(node, new);
    }
    None
}

/// The terms of a sum in order.
fn terms(d: &Draft<'_>, sum: NodeId) -> Vec<Summand> {
    let mut terms = Vec::new();
    let mut pending = vec![Summand { sign: Func::Add, node: sum }];
    while let Some(Summand { sign, node }) = pending.pop() {
        let is_open = (node == sum || !d.is_shared(node)) && terms.len() + pending.len() < MAX_TERMS;
        match d[node].kind {
            Kind::Map(func @ (Func::Add | Func::Sub)) if is_open => {
                let second = if func == sign { Func::Add } else { Func::Sub };
                pending.push(Summand { sign: second, node: d[node].args[1] });
                pending.push(Summand { sign, node: d[node].args[0] });
            }
            _ => terms.push(Summand { sign, node }),
        }
    }
    terms
}
