//! Forms that keep their accuracy where the textbook's overflow or cancel. They replace those whatever they cost.

use crate::dtype::DType;
use crate::ir::{Casts, Element, Kind, Mark, Node, NodeId, Softmax};
use crate::rewrite::rewriter::Rewriter;
use crate::rewrite::rule::{Rule, replacement};
use crate::scalar::Func::{self, *};
use crate::scalar::Reducer;
use crate::size::Shape;

/// If the greatest exponent is no larger than this, a sum of exponentials in `f32` loses nothing to its range.
const MODERATE_EXPONENT: f64 = 32.0;

pub fn rules() -> Vec<Rule> {
    let rules = [
        replacement("softmax", softmax),
        replacement("log-softmax", log_softmax),
        replacement("log-sum-exp", log_sum_exp),
        replacement("log-product", log_product),
        replacement("log1p", log1p),
        replacement("softplus", softplus),
        replacement("expm1", expm1),
    ];
    rules.map(Rule::inexact).into()
}

/// The operands of `node`, if it is a `func` of floats.
fn operands<const N: usize>(rw: &Rewriter<'_>, node: NodeId, func: Func) -> Option<[Element; N]> {
    let is_it = rw[node].kind == Kind::Map(func) && rw[node].ty.dtype.is_float();
    is_it.then(|| rw.operands(&rw.element(node), func, Casts::None))?
}

/// The elements `at` in the type of `node`.
fn like(rw: &mut Rewriter<'_>, at: &Element, node: NodeId) -> Option<NodeId> {
    let ty = rw[node].ty.clone();
    let cast = rw.cast(at.node, ty.dtype)?;
    rw.tensor(&at.of(cast), &ty.shape)
}

/// `log(1 + x)`, unless the 1 may be taken off again. Kahan's `log(u) * x / (u - 1)` needs the same rounded `u` twice.
fn log1p(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let [sum] = operands(rw, node, Log)?;
    (!rw.feeds(sum.node, Sub) && !rw.feeds(sum.node, Add)).then_some(())?;
    let [a, b] = rw.operands(&sum, Add, Casts::Widening)?;
    let (x, _) = [(&a, &b), (&b, &a)].into_iter().find(|(_, one)| rw.is_filled(one.node, 1.0))?;
    let x = like(rw, x, node)?;
    rw.map(Log1p, &[x])
}

/// `exp(x) - 1` and `1 - exp(x)`, but not in Kahan's `(u - 1) * x / log(u)`, where the error of `u` cancels.
fn expm1(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let (exponential, is_negated) = match (&rw[node].kind, &rw[node].args[..]) {
        (Kind::Map(Sub), &[e, one]) if rw.is_filled(one, 1.0) => (e, false),
        (Kind::Map(Sub), &[one, e]) if rw.is_filled(one, 1.0) => (e, true),
        (Kind::Map(Add), &[a, b]) if rw.is_filled(a, -1.0) || rw.is_filled(b, -1.0) => {
            (if rw.is_filled(a, -1.0) { b } else { a }, false)
        }
        _ => return None,
    };
    let [x] = rw.operands(&rw.element(exponential), Exp, Casts::Widening).filter(|_| !rw.feeds(exponential, Log))?;
    let x = like(rw, &x, node)?;
    let zero = rw.fill(0.0, node)?;
    let result = rw.map(Expm1, &[x])?;
    if is_negated { rw.map(Sub, &[zero, result]) } else { Some(result) }
}

/// `log1p(exp(x))` is `x + log1p(exp(-x))` for a positive `x`. Each side is smooth, so every derivative is right at 0, where
/// the usual spelling with `max` and `abs` has no curvature.
fn softplus(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let [exponential] = operands(rw, node, Log1p)?;
    let [x] = rw.operands(&exponential, Exp, Casts::Widening)?;
    let is_less_abs =
        rw.operands(&x, Neg, Casts::All).is_some_and(|[x]| rw.bottom(x.node, Casts::All).kind == Kind::Map(Abs));
    let is_folded = rw.operands(&x, Select, Casts::All).is_some_and(|[is_positive, negated, x]| {
        let compares = |[zero, it]: [Element; 2]| rw.is_filled(zero.node, 0.0) && it == x;
        rw.operands(&is_positive, Lt, Casts::None).is_some_and(compares)
            && rw.operands(&negated, Neg, Casts::None) == Some([x])
    });
    if is_less_abs || is_folded {
        return None;
    }
    let x = like(rw, &x, node)?;
    let zero = rw.fill(0.0, node)?;
    let is_positive = rw.map(Lt, &[zero, x])?;
    let negated = rw.map(Neg, &[x])?;
    let folded = rw.map(Select, &[is_positive, negated, x])?;
    let tail = [Exp, Log1p].into_iter().try_fold(folded, |x, func| rw.map(func, &[x]))?;
    let ramp = rw.map(Select, &[is_positive, x, zero])?;
    rw.map(Add, &[ramp, tail])
}

/// Reductions along some axes of one shape, in the dtype that halves are computed in.
struct Rows {
    frame: Shape,
    axes: Vec<usize>,
}

impl Rows {
    fn widened(&self, rw: &mut Rewriter<'_>, at: &Element) -> Option<NodeId> {
        let wide = rw.cast(at.node, rw[at.node].ty.dtype.computed_as())?;
        rw.tensor(&at.of(wide), &self.frame)
    }

    fn reduce(&self, rw: &mut Rewriter<'_>, reducer: Reducer, x: NodeId) -> Option<NodeId> {
        rw.add(Kind::Reduce(reducer, self.axes.clone()), &[x])
    }

    /// `func` of each element of `x` and the one for its row.
    fn apply(&self, rw: &mut Rewriter<'_>, func: Func, x: NodeId, each_row: NodeId) -> Option<NodeId> {
        let index = self.frame.indices().into_iter().enumerate().filter(|(axis, _)| !self.axes.contains(axis));
        let spread = rw.tensor(&Element { node: each_row, index: index.map(|(_, at)| at).collect() }, &self.frame)?;
        rw.map(func, &[x, spread])
    }

    /// The logits less their maximum.
    fn shifted(&self, rw: &mut Rewriter<'_>, logits: &Element) -> Option<NodeId> {
        let x = self.widened(rw, logits)?;
        let top = self.reduce(rw, Reducer::Max, x)?;
        let top = inert(rw, top)?;
        self.apply(rw, Sub, x, top)
    }

    /// `partition`, the logarithm of the sum of the exponentials of `shifted`, with the gradient of that.
    fn with_gradient(&self, rw: &mut Rewriter<'_>, partition: NodeId, shifted: NodeId) -> Option<NodeId> {
        let ty = rw[partition].ty.clone();
        let [dy, y] =
            rw.build(|core, origin| Ok([core.parameter(ty.clone(), origin)?, core.parameter(ty, origin)?]))?;
        let logarithms = self.apply(rw, Sub, shifted, y)?;
        let probabilities = rw.map(Exp, &[logarithms])?;
        let gradient = self.apply(rw, Mul, probabilities, dy)?;
        let (pullback, captures) = rw.core.outline_pullback([dy, y], &[gradient]).ok()?;
        rw.add(Kind::Mark(Mark::Given(pullback.into())), &[&[partition, shifted], &captures[..]].concat())
    }
}

/// A shift that cancels, and so needs no gradient.
fn inert(rw: &mut Rewriter<'_>, shift: NodeId) -> Option<NodeId> {
    if rw.awaits_derivatives { rw.add(Kind::Mark(Mark::Stop), &[shift]) } else { Some(shift) }
}

/// `exp(x) / sum(exp(x))`.
fn softmax(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let Node { kind: Kind::Map(Div | Mul), ty, args, .. } = &rw[node] else { return None };
    args.iter().find(|&&arg| rw.bottom(arg, Casts::All).kind == Kind::Map(Exp))?;
    let dtype = ty.dtype;
    let frame = ty.shape.clone();
    let softmax = Softmax::of(rw, &rw.element(node), &frame).filter(|it| !it.is_stable)?;
    let rows = Rows { frame, axes: softmax.axes.clone() };
    let shifted = rows.shifted(rw, softmax.logits())?;
    let exponentials = rw.map(Exp, &[shifted])?;
    let total = rows.reduce(rw, Reducer::Sum, exponentials)?;
    let probabilities = rows.apply(rw, Div, exponentials, total)?;
    rw.cast(probabilities, dtype)
}

/// `log(softmax(x))`, also where some of the probabilities are picked out in between.
fn log_softmax(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let [probability] = operands(rw, node, Log)?;
    let picked = rw.peel(probability, Casts::All);
    let Node { kind, mut args, .. } = rw[picked.node].clone();
    let logarithms = if let Kind::Gather(_) = kind {
        let table = rw.peel(rw.element(args[0]), Casts::All);
        let frame = rw[args[0]].ty.shape.clone();
        let logarithms = logarithm_of_softmax(rw, table.node)?;
        args[0] = rw.tensor(&table.of(logarithms), &frame)?;
        rw.add(kind, &args)?
    } else {
        logarithm_of_softmax(rw, picked.node)?
    };
    like(rw, &picked.of(logarithms), node)
}

/// As the operation does, this keeps the greatest term, which is 1, out of the sum.
fn logarithm_of_softmax(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let frame = rw[node].ty.shape.clone();
    let softmax = Softmax::of(rw, &rw.element(node), &frame)?;
    let rows = Rows { frame, axes: softmax.axes.clone() };
    let shifted = rows.shifted(rw, softmax.logits())?;
    let zero = rw.fill(0.0, shifted)?;
    let exponentials = rw.map(Exp, &[shifted])?;
    let is_greatest = rw.map(Eq, &[shifted, zero])?;
    let ones = rw.cast(is_greatest, rw[shifted].ty.dtype)?;
    let others = rw.map(Select, &[is_greatest, zero, exponentials])?;
    let ones = rows.reduce(rw, Reducer::Sum, ones)?;
    let others = rows.reduce(rw, Reducer::Sum, others)?;
    let one = rw.fill(1.0, ones)?;
    let ties = rw.map(Sub, &[ones, one])?;
    let rest = rw.map(Add, &[others, ties])?;
    let partition = rw.map(Log1p, &[rest])?;
    let partition = if rw.awaits_derivatives { rows.with_gradient(rw, partition, shifted)? } else { partition };
    rows.apply(rw, Sub, shifted, partition)
}

/// `log(sum(exp(x)))`. A moderate maximum is not taken out, since adding it back could cancel, as for log-probabilities.
fn log_sum_exp(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let [total] = operands(rw, node, Log)?;
    let total = rw.peel(total, Casts::Widening);
    let Node { kind: Kind::Reduce(Reducer::Sum, axes), args, .. } = &rw[total.node] else { return None };
    let [x] =
        rw.operands(&rw.element(args[0]), Exp, Casts::Widening).filter(|[x]| !rw.is_shifted(x.node, total.node))?;
    let rows = Rows { frame: rw[args[0]].ty.shape.clone(), axes: axes.clone() };

    let x = rows.widened(rw, &x)?;
    let top = rows.reduce(rw, Reducer::Max, x)?;
    let magnitude = rw.map(Abs, &[top])?;
    let infinity = rw.fill(f64::INFINITY, top)?;
    let zero = rw.fill(0.0, top)?;
    let is_finite = rw.map(Lt, &[magnitude, infinity])?;
    let moderate = rw.fill(MODERATE_EXPONENT, top)?;
    let is_extreme = rw.map(Lt, &[moderate, magnitude])?;
    let needs_shift = rw.map(And, &[is_extreme, is_finite])?;
    let shift = rw.map(Select, &[needs_shift, top, zero])?;
    let shift = inert(rw, shift)?;
    let shifted = rows.apply(rw, Sub, x, shift)?;
    let exponentials = rw.map(Exp, &[shifted])?;
    let sum = rows.reduce(rw, Reducer::Sum, exponentials)?;
    let logarithm = rw.map(Log, &[sum])?;
    let result = rw.map(Add, &[logarithm, shift])?;
    like(rw, &total.of(result), node)
}

/// `log(prod(x))`, which is how a determinant overflows, with or without its sign or an absolute value.
fn log_product(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let [signed] = operands(rw, node, Log)?;
    let magnitude = rw.operands(&signed, Abs, Casts::None);
    let is_signed = magnitude.is_none();
    let whole = magnitude.map_or(signed, |[at]| at);
    let is_sign = |at: &Element| {
        matches!(rw.bottom(at.node, Casts::None), Node { kind: Kind::TupleElement(2, _), args, .. }
        if matches!(rw[args[0]].kind, Kind::Factor(_)))
    };
    let (sign, product) = match rw.operands(&whole, Mul, Casts::None) {
        Some([sign, product]) if is_sign(&sign) => (Some(sign), rw.peel(product, Casts::None)),
        _ => (None, rw.peel(whole, Casts::None)),
    };
    let Node { kind: Kind::Reduce(Reducer::Prod, axes), args, .. } = rw[product.node].clone() else { return None };
    let total = log_magnitude_of_product(rw, args[0], &axes)?;
    let total = like(rw, &product.of(total), node)?;
    if !is_signed {
        return Some(total);
    }
    let signs = rw.map(Sign, &args)?;
    let signs = rw.add(Kind::Reduce(Reducer::Prod, axes), &[signs])?;
    let mut signs = like(rw, &product.of(signs), node)?;
    if let Some(sign) = sign {
        let sign = like(rw, &sign, node)?;
        signs = rw.map(Mul, &[sign, signs])?;
    }
    let zero = rw.fill(0.0, node)?;
    let nan = rw.fill(f64::NAN, node)?;
    let is_negative = rw.map(Lt, &[signs, zero])?;
    rw.map(Select, &[is_negative, nan, total])
}

/// `log(abs(prod(x)))` along `axes`. The sum of the logarithms cannot overflow, but it can cancel, as for `1e30 * 1e-30`.
/// So it gives way to the written form wherever the two agree to half their digits.
fn log_magnitude_of_product(rw: &mut Rewriter<'_>, x: NodeId, axes: &[usize]) -> Option<NodeId> {
    let dtype = rw[x].ty.dtype.computed_as();
    let wide = rw.cast(x, dtype)?;
    let magnitudes = rw.map(Abs, &[wide])?;
    let logarithms = rw.map(Log, &[magnitudes])?;
    let total = rw.add(Kind::Reduce(Reducer::Sum, axes.to_vec()), &[logarithms])?;

    let zero = rw.fill(0.0, total)?;
    let product = rw.add(Kind::Reduce(Reducer::Prod, axes.to_vec()), &[magnitudes])?;
    // This changes no value. It keeps the rule from matching its own result.
    let product = rw.map(Max, &[product, zero])?;
    let written = rw.map(Log, &[product])?;

    let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let tolerance = rw.fill(epsilon.sqrt(), total)?;
    let difference = rw.map(Sub, &[written, total])?;
    let distance = rw.map(Abs, &[difference])?;
    let agrees = rw.map(Lt, &[distance, tolerance])?;
    let correction = rw.map(Select, &[agrees, difference, zero])?;
    let correction = inert(rw, correction)?;
    rw.map(Add, &[total, correction])
}
