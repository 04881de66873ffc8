//! Recognising a softmax, however it is spelled, for the rules that stabilise it, turn it into attention or differentiate it.
//!
//! A softmax is found rather than marked, so that one written by hand, as `e / e.sum_keepdims(1)`, is as good as the operation.

use super::{Casts, Core, Element, Kind, NodeId};
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size, Var};

/// How many nodes may stand between a shift and the maximum that it comes from.
const SHIFT_DEPTH: usize = 6;

/// An element of `exp(logits) / sum(exp(logits))`.
pub struct Softmax {
    /// What the exponential is taken of.
    pub exponent: Element,
    /// The `x` of an exponent `x - shift`, if the shift is the same all along the axes.
    pub unshifted: Option<Element>,
    /// The axes of the frame that the sum runs along.
    pub axes: Vec<usize>,
    /// Whether the maximum is subtracted first.
    pub is_stable: bool,
}

impl Softmax {
    /// The logit: the exponent, without the maximum if that is subtracted.
    pub fn logits(&self) -> &Element {
        self.unshifted.as_ref().filter(|_| self.is_stable).unwrap_or(&self.exponent)
    }

    /// The softmax that `at` is an element of, whose index is in terms of `frame`.
    pub fn of(core: &Core, at: &Element, frame: &Shape) -> Option<Softmax> {
        let [exponential, total] = core.quotient(at)?;
        Softmax::from_parts(core, &exponential, &total, frame, Casts::All)
    }

    /// The softmax that is `exponential / total`. The proof is that the sum's terms, at the frame's own indices, are
    /// the very element that is divided.
    pub fn from_parts(
        core: &Core,
        exponential: &Element,
        total: &Element,
        frame: &Shape,
        casts: Casts,
    ) -> Option<Softmax> {
        let Kind::Reduce(Reducer::Sum, reduced) = &core.bottom(total.node, casts).kind else { return None };
        let [exponent] = core.operands(exponential, Func::Exp, casts)?;
        let total = core.peel(total.clone(), casts);
        let is_summed = |&axis: &usize| core.varies(exponential, axis) && !core.varies(&total, axis);
        let mut axes: Vec<_> = (0..frame.len()).filter(is_summed).collect();
        let exponential = core.peel(exponential.clone(), casts);
        axes.sort_by_key(|&axis| exponential.index.iter().position(|at| at.uses(Var::new(axis))));

        let mut term = total.of(core[total.node].args[0]);
        let mut along = axes.iter();
        let index = frame.indices();
        for &axis in reduced {
            let extent = &core[term.node].ty.shape[axis];
            let at =
                if *extent == 1 { &Size::ZERO } else { &index[*along.next().filter(|it| frame[**it] == *extent)?] };
            term.index.insert(axis, at.clone());
        }
        let is_same = core.peel(term, casts) == exponential;
        if !is_same || axes.is_empty() || along.next().is_some() {
            return None;
        }
        axes.sort_unstable();
        let is_stable = core.is_shifted(exponent.node, total.node);
        let unshifted = core.operands(&exponent, Func::Sub, Casts::Widening);
        let unshifted = unshifted.filter(|[_, shift]| axes.iter().all(|&axis| !core.varies(shift, axis)));
        Some(Softmax { exponent, unshifted: unshifted.map(|[x, _]| x), axes, is_stable })
    }
}

impl Core {
    /// The two sides of `a / b`, or of `a * (1 / b)`.
    pub(crate) fn quotient(&self, at: &Element) -> Option<[Element; 2]> {
        self.operands(at, Func::Div, Casts::All).or_else(|| {
            let [a, b] = self.operands(at, Func::Mul, Casts::All)?;
            [(&a, &b), (&b, &a)].into_iter().find_map(|(dividend, reciprocal)| {
                let [one, divisor] = self.operands(reciprocal, Func::Div, Casts::All)?;
                self.is_filled(one.node, 1.0).then(|| [dividend.clone(), divisor])
            })
        })
    }

    /// Whether `exponent` has a maximum subtracted from it, one for each element of `total`.
    pub(crate) fn is_shifted(&self, exponent: NodeId, total: NodeId) -> bool {
        let difference = self.bottom(exponent, Casts::All);
        if difference.kind != Kind::Map(Func::Sub) {
            return false;
        }
        let elements = |node: NodeId| self[node].ty.shape.elements();
        let is_maximum = |&node: &NodeId| {
            matches!(self[node].kind, Kind::Reduce(Reducer::Max, _)) && elements(total).at_most(&elements(node))
        };
        let below = |nodes: &Vec<NodeId>| {
            let open = nodes.iter().filter(|&&node| !matches!(self[node].kind, Kind::Reduce(..) | Kind::Matmul(_)));
            Some(open.flat_map(|&node| self[node].args.iter().take(3).copied()).collect())
        };
        let mut levels = std::iter::successors(Some(vec![difference.args[1]]), below).take(SHIFT_DEPTH);
        levels.any(|nodes| nodes.iter().any(is_maximum))
    }
}
