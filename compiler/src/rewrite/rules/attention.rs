//! Finding attention: a matmul with a softmax along its inner axis. The logits stay as they are written.

use crate::dtype::DType;
use crate::ir::{Casts, Element, Kind, MaskedRow, Node, NodeId, Softmax};
use crate::rewrite::rewriter::Rewriter;
use crate::rewrite::rule::{Rule, proposal};
use crate::scalar::Func;
use crate::size::Shape;

pub fn rules() -> Vec<Rule> {
    [proposal("attention", normalised_before), proposal("attention", normalised_after)].map(Rule::inexact).into()
}

/// `softmax(logits) @ v`, or its transpose, if nothing else needs the probabilities.
fn normalised_before(rw: &mut Rewriter<'_>, node: NodeId) -> Option<()> {
    (rw[node].kind.is_matmul()).then_some(())?;
    (0..2).find_map(|side| {
        let operand = rw[node].args[side];
        let is_likely = matches!(rw.bottom(operand, Casts::All).kind, Kind::Map(Func::Div | Func::Mul | Func::Select));
        (is_likely && rw.layers(operand, Casts::All).all(|layer| !rw.is_shared(layer))).then_some(())?;
        let probabilities = rw.element(operand);
        let frame = rw[operand].ty.shape.clone();
        let (probabilities, masked_row) =
            with_nans(rw, &probabilities).map_or((probabilities, MaskedRow::Nan), |it| (it, MaskedRow::Zero));
        let softmax = Softmax::of(rw, &probabilities, &frame).filter(|it| it.axes == [frame.len() - 1 - side])?;
        let new = attend(rw, node, side, softmax.logits(), masked_row)?;
        rw.propose(node, new)
    })
}

/// The `p` of `where(isnan(p), 0, p)`, if nothing else needs it. PyTorch's exporters give zeros to a fully masked
/// row that way.
fn with_nans(rw: &Rewriter<'_>, probabilities: &Element) -> Option<Element> {
    let [is_nan, zero, p] = rw.operands(probabilities, Func::Select, Casts::All)?;
    let compared = rw.operands(&is_nan, Func::Ne, Casts::None)?;
    let is_private = !rw.is_shared(is_nan.node)
        && rw.users(p.node).len() + usize::from(rw.is_result(p.node)) == 3
        && rw.layers(p.node, Casts::All).skip(1).all(|layer| !rw.is_shared(layer));
    (is_private && compared == [p.clone(), p.clone()] && rw.is_filled(zero.node, 0.0)).then_some(p)
}

/// `(e @ v) / sum(e)`, or its transpose, where `e` is an exponential.
fn normalised_after(rw: &mut Rewriter<'_>, node: NodeId) -> Option<()> {
    let Node { kind: Kind::Map(Func::Div | Func::Mul), args, ty, .. } = rw[node].clone() else { return None };
    args.iter().find(|&&arg| rw.bottom(arg, Casts::All).kind.is_matmul())?;
    let [mixed, total] = rw.quotient(&rw.element(node))?;
    let mixed = Some(rw.peel(mixed, Casts::All)).filter(|mixed| rw[mixed.node].kind.is_matmul())?;
    // Attention rounds the quotient to the values' dtype, and in `f16` that may be subnormal where the dividend is not.
    let narrows_range = rw[mixed.node].ty.dtype == DType::F16 && ty.dtype != DType::F16;
    (!narrows_range || rw.regrouping.is_free(ty.dtype)).then_some(())?;
    (0..2).find_map(|side| {
        let probabilities = rw[mixed.node].args[side];
        let inner = mixed.index.len() - 1 - side;
        let frame: Shape = ty.shape.iter().chain([&rw[probabilities].ty.shape[inner]]).collect();
        let mut probability = mixed.of(probabilities);
        probability.index[inner] = frame.indices().pop()?;
        let found = Softmax::from_parts(rw, &probability, &total, &frame, Casts::All)
            .filter(|it| it.axes == [ty.shape.len()])?;

        let [exponent] = rw.operands(&rw.element(probabilities), Func::Exp, Casts::All)?;
        let unshifted = rw.operands(&exponent, Func::Sub, Casts::Widening);
        let unshifted = unshifted.filter(|[_, shift]| found.is_stable && !rw.varies(shift, inner));
        let new = attend(rw, mixed.node, side, &unshifted.map_or(exponent, |[logits, _]| logits), MaskedRow::Nan)?;
        let new = rw.cast(new, ty.dtype)?;
        let new = rw.tensor(&mixed.of(new), &ty.shape)?;
        rw.propose(node, new)
    })
}

/// What `matmul` would be with the softmax of `logits` for its operand on `side`, in whose frame they are.
fn attend(
    rw: &mut Rewriter<'_>,
    matmul: NodeId,
    side: usize,
    logits: &Element,
    masked_row: MaskedRow,
) -> Option<NodeId> {
    let [probabilities, values] = [side, 1 - side].map(|side| rw[matmul].args[side]);
    let frame = rw[probabilities].ty.shape.clone();
    let dtype = rw[values].ty.dtype.computed_as();
    // The gradient of attention rounds that of its scores to the values' dtype, where it may underflow.
    let narrows_gradient =
        rw.awaits_derivatives && rw[values].ty.dtype == DType::F16 && has_f32_scores(rw, logits.node);
    (!narrows_gradient || rw.regrouping.is_free(dtype)).then_some(())?;
    let wide = rw.cast(logits.node, dtype).filter(|_| rw[logits.node].ty.dtype.bytes() <= dtype.bytes())?;
    let mut args = [rw.tensor(&logits.of(wide), &frame)?, values];
    if side == 1 {
        args = [rw.transposed(args[0])?, rw.transposed(args[1])?];
    }
    let mixed = rw.build(|core, origin| core.builder(origin).attention(masked_row, args[0], args[1]))?;
    if side == 1 { rw.transposed(mixed) } else { Some(mixed) }
}

/// Whether `logits` come from a matmul in `f32`.
fn has_f32_scores(rw: &Rewriter<'_>, logits: NodeId) -> bool {
    let towards_matmul = |&node: &NodeId| rw[node].args.iter().copied().find(|&arg| rw.cost_info(arg).is_heavy);
    let scores = std::iter::successors(Some(logits), towards_matmul).find(|&node| rw[node].kind.is_matmul());
    scores.is_some_and(|scores| rw[scores].ty.dtype == DType::F32)
}
