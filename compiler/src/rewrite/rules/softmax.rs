//! Recognising a softmax, however it is spelled, for the rules that stabilise it or turn it into attention.

use crate::ir::{Kind, NodeId};
use crate::rewrite::draft::{At, Casts, Draft};
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size, Var};

/// How many nodes may stand between a shift and the maximum that it comes from.
const SHIFT_DEPTH: usize = 6;

/// An element of `exp(logits) / sum(exp(logits))`.
pub struct Softmax {
    /// The logit, without any shift that is the same all along the axes.
    pub logits: At,
    /// The axes of the frame that the sum runs along.
    pub axes: Vec<usize>,
    /// Whether the maximum is subtracted first.
    pub is_stable: bool,
}

impl Softmax {
    /// The softmax that `at` is an element of, whose index is in terms of `frame`.
    pub fn of(d: &Draft<'_>, at: &At, frame: &Shape) -> Option<Softmax> {
        let [exponential, total] = quotient(d, at)?;
        Softmax::from_parts(d, &exponential, &total, frame)
    }

    /// The softmax that is `exponential / total`. The proof is that the sum's terms, at the frame's own indices, are
    /// the very element that is divided.
    pub fn from_parts(d: &Draft<'_>, exponential: &At, total: &At, frame: &Shape) -> Option<Softmax> {
        let Kind::Reduce(Reducer::Sum, reduced) = &d.bottom(total.node, Casts::All).kind else { return None };
        let [exponent] = d.operands(exponential, Func::Exp, Casts::All)?;
        let total = d.peel(total.clone(), Casts::All);
        let is_summed = |&axis: &usize| d.varies(exponential, axis) && !d.varies(&total, axis);
        let mut axes: Vec<_> = (0..frame.len()).filter(is_summed).collect();
        let exponential = d.peel(exponential.clone(), Casts::All);
        axes.sort_by_key(|&axis| exponential.index.iter().position(|at| at.uses(Var::new(axis))));

        let (mut term, mut along, index) = (total.of(d[total.node].args[0]), axes.iter(), frame.indices());
        for &axis in reduced {
            let extent = &d[term.node].ty.shape[axis];
            let at =
                if *extent == 1 { &Size::ZERO } else { &index[*along.next().filter(|it| frame[**it] == *extent)?] };
            term.index.insert(axis, at.clone());
        }
        let is_same = d.peel(term, Casts::All) == exponential;
        if !is_same || axes.is_empty() || along.next().is_some() {
            return None;
        }
        axes.sort_unstable();
        let is_stable = is_shifted(d, exponent.node, total.node);
        let unshifted = d.operands(&exponent, Func::Sub, Casts::Widening);
        let unshifted = unshifted.filter(|[_, shift]| is_stable && axes.iter().all(|&axis| !d.varies(shift, axis)));
        Some(Softmax { logits: unshifted.map_or(exponent, |[logits, _]| logits), axes, is_stable })
    }
}

/// The two sides of `a / b`, or of `a * (1 / b)`.
pub fn quotient(d: &Draft<'_>, at: &At) -> Option<[At; 2]> {
    d.operands(at, Func::Div, Casts::All).or_else(|| {
        let [a, b] = d.operands(at, Func::Mul, Casts::All)?;
        [(&a, &b), (&b, &a)].into_iter().find_map(|(dividend, reciprocal)| {
            let [one, divisor] = d.operands(reciprocal, Func::Div, Casts::All)?;
            d.is_filled(one.node, 1.0).then(|| [dividend.clone(), divisor])
        })
    })
}

/// Whether `exponent` has a maximum subtracted from it, one for each element of `total`.
pub fn is_shifted(d: &Draft<'_>, exponent: NodeId, total: NodeId) -> bool {
    let difference = d.bottom(exponent, Casts::All);
    if difference.kind != Kind::Map(Func::Sub) {
        return false;
    }
    let is_maximum = |&node: &NodeId| {
        matches!(d[node].kind, Kind::Reduce(Reducer::Max, _)) && d.nature(node).elements >= d.nature(total).elements
    };
    let below = |nodes: &Vec<NodeId>| {
        let open = nodes.iter().filter(|&&node| !matches!(d[node].kind, Kind::Reduce(..) | Kind::Matmul));
        Some(open.flat_map(|&node| d[node].args.iter().take(3).copied()).collect())
    };
    let mut levels = std::iter::successors(Some(vec![difference.args[1]]), below).take(SHIFT_DEPTH);
    levels.any(|nodes| nodes.iter().any(is_maximum))
}
