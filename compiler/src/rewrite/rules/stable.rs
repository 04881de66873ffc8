//! Forms that keep their accuracy where the textbook's overflow or cancel. They replace those whatever they cost.

use crate::dtype::DType;
use crate::ir::{At, Casts, Kind, Mark, Node, NodeId, Softmax};
use crate::rewrite::draft::Draft;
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
fn operands<const N: usize>(d: &Draft<'_>, node: NodeId, func: Func) -> Option<[At; N]> {
    let is_it = d[node].kind == Kind::Map(func) && d[node].ty.dtype.is_float();
    is_it.then(|| d.operands(&d.element(node), func, Casts::None))?
}

/// The elements `at` in the type of `node`.
fn like(d: &mut Draft<'_>, at: &At, node: NodeId) -> Option<NodeId> {
    let ty = d[node].ty.clone();
    let cast = d.cast(at.node, ty.dtype)?;
    d.tensor(&at.of(cast), &ty.shape)
}

/// `log(1 + x)`, unless the 1 may be taken off again. Kahan's `log(u) * x / (u - 1)` needs the same rounded `u` twice.
fn log1p(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let [sum] = operands(d, node, Log)?;
    (!d.feeds(sum.node, Sub) && !d.feeds(sum.node, Add)).then_some(())?;
    let [a, b] = d.operands(&sum, Add, Casts::Widening)?;
    let (x, _) = [(&a, &b), (&b, &a)].into_iter().find(|(_, one)| d.is_filled(one.node, 1.0))?;
    let x = like(d, x, node)?;
    d.map(Log1p, &[x])
}

/// `exp(x) - 1` and `1 - exp(x)`, but not in Kahan's `(u - 1) * x / log(u)`, where the error of `u` cancels.
fn expm1(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let (exponential, is_negated) = match (&d[node].kind, &d[node].args[..]) {
        (Kind::Map(Sub), &[e, one]) if d.is_filled(one, 1.0) => (e, false),
        (Kind::Map(Sub), &[one, e]) if d.is_filled(one, 1.0) => (e, true),
        (Kind::Map(Add), &[a, b]) if d.is_filled(a, -1.0) || d.is_filled(b, -1.0) => {
            (if d.is_filled(a, -1.0) { b } else { a }, false)
        }
        _ => return None,
    };
    let [x] = d.operands(&d.element(exponential), Exp, Casts::Widening).filter(|_| !d.feeds(exponential, Log))?;
    let x = like(d, &x, node)?;
    let zero = d.fill(0.0, node)?;
    let result = d.map(Expm1, &[x])?;
    if is_negated { d.map(Sub, &[zero, result]) } else { Some(result) }
}

/// `log1p(exp(x))` is `x + log1p(exp(-x))` for a positive `x`. Each side is smooth, so every derivative is right at 0, where
/// the usual spelling with `max` and `abs` has no curvature.
fn softplus(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let [exponential] = operands(d, node, Log1p)?;
    let [x] = d.operands(&exponential, Exp, Casts::Widening)?;
    let is_less_abs =
        d.operands(&x, Neg, Casts::All).is_some_and(|[x]| d.bottom(x.node, Casts::All).kind == Kind::Map(Abs));
    let is_folded = d.operands(&x, Select, Casts::All).is_some_and(|[is_positive, negated, x]| {
        let compares = |[zero, it]: [At; 2]| d.is_filled(zero.node, 0.0) && it == x;
        d.operands(&is_positive, Lt, Casts::None).is_some_and(compares)
            && d.operands(&negated, Neg, Casts::None) == Some([x])
    });
    if is_less_abs || is_folded {
        return None;
    }
    let x = like(d, &x, node)?;
    let zero = d.fill(0.0, node)?;
    let is_positive = d.map(Lt, &[zero, x])?;
    let negated = d.map(Neg, &[x])?;
    let folded = d.map(Select, &[is_positive, negated, x])?;
    let tail = [Exp, Log1p].into_iter().try_fold(folded, |x, func| d.map(func, &[x]))?;
    let ramp = d.map(Select, &[is_positive, x, zero])?;
    d.map(Add, &[ramp, tail])
}

/// Reductions along some axes of one shape, in the dtype that halves are computed in.
struct Rows {
    frame: Shape,
    axes: Vec<usize>,
}

impl Rows {
    fn widened(&self, d: &mut Draft<'_>, at: &At) -> Option<NodeId> {
        let wide = d.cast(at.node, d[at.node].ty.dtype.computed_as())?;
        d.tensor(&at.of(wide), &self.frame)
    }

    fn reduce(&self, d: &mut Draft<'_>, reducer: Reducer, x: NodeId) -> Option<NodeId> {
        d.add(Kind::Reduce(reducer, self.axes.clone()), &[x])
    }

    /// `func` of each element of `x` and the one for its row.
    fn apply(&self, d: &mut Draft<'_>, func: Func, x: NodeId, each_row: NodeId) -> Option<NodeId> {
        let index = self.frame.indices().into_iter().enumerate().filter(|(axis, _)| !self.axes.contains(axis));
        let spread = d.tensor(&At { node: each_row, index: index.map(|(_, at)| at).collect() }, &self.frame)?;
        d.map(func, &[x, spread])
    }

    /// The logits less their maximum.
    fn shifted(&self, d: &mut Draft<'_>, logits: &At) -> Option<NodeId> {
        let x = self.widened(d, logits)?;
        let top = self.reduce(d, Reducer::Max, x)?;
        let top = inert(d, top)?;
        self.apply(d, Sub, x, top)
    }

    /// `partition`, the logarithm of the sum of the exponentials of `shifted`, with the gradient of that.
    fn with_gradient(&self, d: &mut Draft<'_>, partition: NodeId, shifted: NodeId) -> Option<NodeId> {
        let ty = d[partition].ty.clone();
        let [dy, y] = d.build(|core, origin| Ok([core.parameter(ty.clone(), origin)?, core.parameter(ty, origin)?]))?;
        let logarithms = self.apply(d, Sub, shifted, y)?;
        let weights = d.map(Exp, &[logarithms])?;
        let gradient = self.apply(d, Mul, weights, dy)?;
        let (pullback, captures) = d.core.outline_pullback([dy, y], &[gradient]).ok()?;
        d.add(Kind::Mark(Mark::Given(pullback.into())), &[&[partition, shifted], &captures[..]].concat())
    }
}

/// A shift that cancels, and so needs no gradient.
fn inert(d: &mut Draft<'_>, shift: NodeId) -> Option<NodeId> {
    if d.awaits_derivatives { d.add(Kind::Mark(Mark::Stop), &[shift]) } else { Some(shift) }
}

/// `exp(x) / sum(exp(x))`.
fn softmax(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let Node { kind: Kind::Map(Div | Mul), ty, args, .. } = &d[node] else { return None };
    args.iter().find(|&&arg| d.bottom(arg, Casts::All).kind == Kind::Map(Exp))?;
    let dtype = ty.dtype;
    let frame = ty.shape.clone();
    let softmax = Softmax::of(d, &d.element(node), &frame).filter(|it| !it.is_stable)?;
    let rows = Rows { frame, axes: softmax.axes.clone() };
    let shifted = rows.shifted(d, softmax.logits())?;
    let exponentials = d.map(Exp, &[shifted])?;
    let total = rows.reduce(d, Reducer::Sum, exponentials)?;
    let weights = rows.apply(d, Div, exponentials, total)?;
    d.cast(weights, dtype)
}

/// `log(softmax(x))`, also where some of the probabilities are picked out in between.
fn log_softmax(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let [probability] = operands(d, node, Log)?;
    let picked = d.peel(probability, Casts::All);
    let Node { kind, mut args, .. } = d[picked.node].clone();
    let logarithms = if let Kind::Gather(_) = kind {
        let table = d.peel(d.element(args[0]), Casts::All);
        let frame = d[args[0]].ty.shape.clone();
        let logarithms = logarithm_of_softmax(d, table.node)?;
        args[0] = d.tensor(&table.of(logarithms), &frame)?;
        d.add(kind, &args)?
    } else {
        logarithm_of_softmax(d, picked.node)?
    };
    like(d, &picked.of(logarithms), node)
}

/// As the operation does, this keeps the greatest term, which is 1, out of the sum.
fn logarithm_of_softmax(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let frame = d[node].ty.shape.clone();
    let softmax = Softmax::of(d, &d.element(node), &frame)?;
    let rows = Rows { frame, axes: softmax.axes.clone() };
    let shifted = rows.shifted(d, softmax.logits())?;
    let zero = d.fill(0.0, shifted)?;
    let exponentials = d.map(Exp, &[shifted])?;
    let is_greatest = d.map(Eq, &[shifted, zero])?;
    let ones = d.cast(is_greatest, d[shifted].ty.dtype)?;
    let others = d.map(Select, &[is_greatest, zero, exponentials])?;
    let ones = rows.reduce(d, Reducer::Sum, ones)?;
    let others = rows.reduce(d, Reducer::Sum, others)?;
    let one = d.fill(1.0, ones)?;
    let ties = d.map(Sub, &[ones, one])?;
    let rest = d.map(Add, &[others, ties])?;
    let partition = d.map(Log1p, &[rest])?;
    let partition = if d.awaits_derivatives { rows.with_gradient(d, partition, shifted)? } else { partition };
    rows.apply(d, Sub, shifted, partition)
}

/// `log(sum(exp(x)))`. A moderate maximum is not taken out, since adding it back could cancel, as for log-probabilities.
fn log_sum_exp(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let [total] = operands(d, node, Log)?;
    let total = d.peel(total, Casts::Widening);
    let Node { kind: Kind::Reduce(Reducer::Sum, axes), args, .. } = &d[total.node] else { return None };
    let [x] = d.operands(&d.element(args[0]), Exp, Casts::Widening).filter(|[x]| !d.is_shifted(x.node, total.node))?;
    let rows = Rows { frame: d[args[0]].ty.shape.clone(), axes: axes.clone() };

    let x = rows.widened(d, &x)?;
    let top = rows.reduce(d, Reducer::Max, x)?;
    let magnitude = d.map(Abs, &[top])?;
    let infinity = d.fill(f64::INFINITY, top)?;
    let zero = d.fill(0.0, top)?;
    let is_finite = d.map(Lt, &[magnitude, infinity])?;
    let moderate = d.fill(MODERATE_EXPONENT, top)?;
    let is_extreme = d.map(Lt, &[moderate, magnitude])?;
    let needs_shift = d.map(And, &[is_extreme, is_finite])?;
    let shift = d.map(Select, &[needs_shift, top, zero])?;
    let shift = inert(d, shift)?;
    let shifted = rows.apply(d, Sub, x, shift)?;
    let exponentials = d.map(Exp, &[shifted])?;
    let sum = rows.reduce(d, Reducer::Sum, exponentials)?;
    let logarithm = d.map(Log, &[sum])?;
    let result = d.map(Add, &[logarithm, shift])?;
    like(d, &total.of(result), node)
}

/// `log(prod(x))`, which is how a determinant overflows, with or without its sign or an absolute value.
fn log_product(d: &mut Draft<'_>, node: NodeId) -> Option<NodeId> {
    let [signed] = operands(d, node, Log)?;
    let magnitude = d.operands(&signed, Abs, Casts::None);
    let is_signed = magnitude.is_none();
    let whole = magnitude.map_or(signed, |[at]| at);
    let is_sign = |at: &At| {
        matches!(d.bottom(at.node, Casts::None), Node { kind: Kind::TupleElement(2, _), args, .. }
        if matches!(d[args[0]].kind, Kind::Factor(_)))
    };
    let (sign, product) = match d.operands(&whole, Mul, Casts::None) {
        Some([sign, product]) if is_sign(&sign) => (Some(sign), d.peel(product, Casts::None)),
        _ => (None, d.peel(whole, Casts::None)),
    };
    let Node { kind: Kind::Reduce(Reducer::Prod, axes), args, .. } = d[product.node].clone() else { return None };
    let total = log_magnitude_of_product(d, args[0], &axes)?;
    let total = like(d, &product.of(total), node)?;
    if !is_signed {
        return Some(total);
    }
    let signs = d.map(Sign, &args)?;
    let signs = d.add(Kind::Reduce(Reducer::Prod, axes), &[signs])?;
    let mut signs = like(d, &product.of(signs), node)?;
    if let Some(sign) = sign {
        let sign = like(d, &sign, node)?;
        signs = d.map(Mul, &[sign, signs])?;
    }
    let zero = d.fill(0.0, node)?;
    let nan = d.fill(f64::NAN, node)?;
    let is_negative = d.map(Lt, &[signs, zero])?;
    d.map(Select, &[is_negative, nan, total])
}

/// `log(abs(prod(x)))` along `axes`. The sum of the logarithms cannot overflow, but it can cancel, as for `1e30 * 1e-30`.
/// So it gives way to the written form wherever the two agree to half their digits.
fn log_magnitude_of_product(d: &mut Draft<'_>, x: NodeId, axes: &[usize]) -> Option<NodeId> {
    let dtype = d[x].ty.dtype.computed_as();
    let wide = d.cast(x, dtype)?;
    let magnitudes = d.map(Abs, &[wide])?;
    let logarithms = d.map(Log, &[magnitudes])?;
    let total = d.add(Kind::Reduce(Reducer::Sum, axes.to_vec()), &[logarithms])?;

    let zero = d.fill(0.0, total)?;
    let product = d.add(Kind::Reduce(Reducer::Prod, axes.to_vec()), &[magnitudes])?;
    // This changes no value. It keeps the rule from matching its own result.
    let product = d.map(Max, &[product, zero])?;
    let written = d.map(Log, &[product])?;

    let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let tolerance = d.fill(epsilon.sqrt(), total)?;
    let difference = d.map(Sub, &[written, total])?;
    let distance = d.map(Abs, &[difference])?;
    let agrees = d.map(Lt, &[distance, tolerance])?;
    let correction = d.map(Select, &[agrees, difference, zero])?;
    let correction = inert(d, correction)?;
    d.map(Add, &[total, correction])
}
