//! Finding attention: a product with a softmax along its inner axis. The logits stay as they are written.

use crate::dtype::DType;
use crate::ir::{At, Casts, Kind, MaskedRow, Node, NodeId, Softmax};
use crate::rewrite::draft::Draft;
use crate::rewrite::rule::{Rule, proposal};
use crate::scalar::Func;
use crate::size::Shape;

pub fn rules() -> Vec<Rule> {
    [proposal("attention", normalised_before), proposal("attention", normalised_after)].map(Rule::inexact).into()
}

/// `softmax(logits) @ v`, or its transpose, if nothing else needs the weights.
fn normalised_before(d: &mut Draft<'_>, node: NodeId) -> Option<()> {
    (d[node].kind == Kind::Matmul).then_some(())?;
    (0..2).find_map(|side| {
        let operand = d[node].args[side];
        let is_likely = matches!(d.bottom(operand, Casts::All).kind, Kind::Map(Func::Div | Func::Mul | Func::Select));
        (is_likely && d.layers(operand, Casts::All).all(|layer| !d.is_shared(layer))).then_some(())?;
        let weights = d.element(operand);
        let frame = d[operand].ty.shape.clone();
        let (weights, masked_row) =
            with_nans(d, &weights).map_or((weights, MaskedRow::Nan), |it| (it, MaskedRow::Zero));
        let softmax = Softmax::of(d, &weights, &frame).filter(|it| it.axes == [frame.len() - 1 - side])?;
        let new = attend(d, node, side, softmax.logits(), masked_row)?;
        d.propose(node, new)
    })
}

/// The `p` of `where(isnan(p), 0, p)`, if nothing else needs it. PyTorch's exporters give zeros to a fully masked row that way.
fn with_nans(d: &Draft<'_>, weights: &At) -> Option<At> {
    let [is_nan, zero, p] = d.operands(weights, Func::Select, Casts::All)?;
    let compared = d.operands(&is_nan, Func::Ne, Casts::None)?;
    let is_private = !d.is_shared(is_nan.node)
        && d.users(p.node).len() + usize::from(d.is_result(p.node)) == 3
        && d.layers(p.node, Casts::All).skip(1).all(|layer| !d.is_shared(layer));
    (is_private && compared == [p.clone(), p.clone()] && d.is_filled(zero.node, 0.0)).then_some(p)
}

/// `(e @ v) / sum(e)`, or its transpose, where `e` is an exponential.
fn normalised_after(d: &mut Draft<'_>, node: NodeId) -> Option<()> {
    let Node { kind: Kind::Map(Func::Div | Func::Mul), args, ty, .. } = d[node].clone() else { return None };
    args.iter().find(|&&arg| d.bottom(arg, Casts::All).kind == Kind::Matmul)?;
    let [mixed, total] = d.quotient(&d.element(node))?;
    let mixed = Some(d.peel(mixed, Casts::All)).filter(|mixed| d[mixed.node].kind == Kind::Matmul)?;
    // Attention rounds the quotient to the values' dtype, and in `f16` that may be subnormal where the dividend is not.
    let narrows_range = d[mixed.node].ty.dtype == DType::F16 && ty.dtype != DType::F16;
    (!narrows_range || d.regrouping.is_free(ty.dtype)).then_some(())?;
    (0..2).find_map(|side| {
        let weights = d[mixed.node].args[side];
        let inner = mixed.index.len() - 1 - side;
        let frame: Shape = ty.shape.iter().chain([&d[weights].ty.shape[inner]]).collect();
        let mut weight = mixed.of(weights);
        weight.index[inner] = frame.indices().pop()?;
        let found =
            Softmax::from_parts(d, &weight, &total, &frame, Casts::All).filter(|it| it.axes == [ty.shape.len()])?;

        let [exponent] = d.operands(&d.element(weights), Func::Exp, Casts::All)?;
        let unshifted = d.operands(&exponent, Func::Sub, Casts::Widening);
        let unshifted = unshifted.filter(|[_, shift]| found.is_stable && !d.varies(shift, inner));
        let new = attend(d, mixed.node, side, &unshifted.map_or(exponent, |[logits, _]| logits), MaskedRow::Nan)?;
        let new = d.cast(new, ty.dtype)?;
        let new = d.tensor(&mixed.of(new), &ty.shape)?;
        d.propose(node, new)
    })
}

/// What `product` would be with the softmax of `logits` for its operand on `side`, in whose frame they are.
fn attend(d: &mut Draft<'_>, product: NodeId, side: usize, logits: &At, masked_row: MaskedRow) -> Option<NodeId> {
    let [weights, values] = [side, 1 - side].map(|side| d[product].args[side]);
    let frame = d[weights].ty.shape.clone();
    let dtype = d[values].ty.dtype.computed_as();
    // The gradient of attention rounds that of its scores to the values' dtype, where it may underflow.
    let narrows_gradient = d.awaits_derivatives && d[values].ty.dtype == DType::F16 && has_f32_scores(d, logits.node);
    (!narrows_gradient || d.regrouping.is_free(dtype)).then_some(())?;
    let wide = d.cast(logits.node, dtype).filter(|_| d[logits.node].ty.dtype.bytes() <= dtype.bytes())?;
    let mut args = [d.tensor(&logits.of(wide), &frame)?, values];
    if side == 1 {
        args = [d.transposed(args[0])?, d.transposed(args[1])?];
    }
    let mixed = d.build(|core, origin| core.builder(origin).attention(masked_row, args[0], args[1]))?;
    if side == 1 { d.transposed(mixed) } else { Some(mixed) }
}

/// Whether `logits` come from a matmul in `f32`.
fn has_f32_scores(d: &Draft<'_>, logits: NodeId) -> bool {
    let towards_matmul = |&node: &NodeId| d[node].args.iter().copied().find(|&arg| d.nature(arg).is_heavy);
    let scores = std::iter::successors(Some(logits), towards_matmul).find(|&node| d[node].kind == Kind::Matmul);
    scores.is_some_and(|scores| d[scores].ty.dtype == DType::F32)
}
