//! Moving work on a product's results into its weights, where it is done once.

use crate::dtype::DType;
use crate::ir::{At, Casts, Kind, Node, NodeId};
use crate::rewrite::draft::Draft;
use crate::rewrite::nature::{Known, Supply};
use crate::rewrite::regrouping::Regrouping;
use crate::rewrite::rule::{Rule, proposal};
use crate::scalar::Func::{self, Add, Div, Mul, Sub};
use crate::size::{Atom, Shape};

/// The longest run of scalings and shifts that is followed.
const MAX_STEPS: usize = 8;

/// A function of the value so far and an operand that is known before a run.
struct Step {
    func: Func,
    operand: At,
}

/// A matmul and the steps that follow it, the last first.
struct Epilogue {
    product: At,
    steps: Vec<Step>,
}

/// `x * scale + shift`, where each is a vector along the channels.
struct Affine {
    scale: NodeId,
    shift: Option<NodeId>,
}

pub fn rules() -> Vec<Rule> {
    vec![proposal("scale-weights", scale_weights).inexact()]
}

/// Whether the elements of `node` are known before a run.
pub fn is_early(d: &Draft<'_>, node: NodeId) -> bool {
    let bottom = d.layers(node, Casts::All).last().unwrap_or(node);
    matches!(d[bottom].kind, Kind::Fill(..)) || d.nature(bottom).known != Known::Late
}

/// `(x @ w - mean) * scale + bias` is `x @ (w * scale) + (bias - mean * scale)`, and so is any run of such steps whose
/// operands depend only on the channel. A convolution and its batch norm are one.
///
/// The scaled weights are rounded, and may overflow. So by default the steps stay as they are, in the product's epilogue.
fn scale_weights(d: &mut Draft<'_>, node: NodeId) -> Option<()> {
    (d.regrouping == Regrouping::Free).then_some(())?;
    let frame = d[node].ty.shape.clone();
    let dtype = d[node].ty.dtype;
    let Epilogue { product, steps } = affine_steps(d, node)?;
    let varying = |at: &At| (0..frame.len()).filter(|&axis| d.varies(at, axis)).collect::<Vec<_>>();
    let channel = steps.iter().filter(|it| matches!(it.func, Mul | Div)).find_map(|it| varying(&it.operand).pop())?;
    steps.iter().all(|it| varying(&it.operand).iter().all(|&axis| axis == channel)).then_some(())?;

    // The channel is a row or a column of the product, or in a grouped convolution that and the group.
    let mut operands = d[product.node].args.clone();
    let side = operands.iter().rposition(|&arg| d.nature(arg).known == Known::Ahead)?;
    let weights = d[operands[side]].ty.clone();
    let own = product.index.len() - 2 + side;
    let is_channel = |axes: &Vec<usize>| {
        let position = weights.shape.select(axes).flatten(&pick(&product.index, axes));
        let count = weights.shape.select(axes).elements();
        matches!(position.as_atom(), Some(Atom::Index(var, extent)) if var.index() == channel && *extent == count)
    };
    let axes = [vec![own], (0..product.index.len() - 2).chain([own]).collect()].into_iter().find(is_channel)?;

    let wide = dtype.computed_as();
    let Affine { scale, shift } = composed(d, &steps, &frame, channel, wide)?;
    let position = weights.shape.select(&axes).flatten(&pick(&weights.shape.indices(), &axes));
    let factors =
        [d.cast(operands[side], wide)?, d.tensor(&At { node: scale, index: vec![position] }, &weights.shape)?];
    let scaled = d.map(Mul, &factors)?;
    operands[side] = d.cast(scaled, weights.dtype)?;
    let origin = d[product.node].origin;
    let scaled = d.build(|core, _| core.add(Kind::Matmul, &operands, origin))?;
    let scaled = d.tensor(&product.of(scaled), &frame)?;
    let mut new = d.cast(scaled, dtype)?;
    if let Some(shift) = shift {
        let shift = d.cast(shift, dtype)?;
        let shift = d.tensor(&At { node: shift, index: pick(&frame.indices(), &[channel]) }, &frame)?;
        new = d.map(Add, &[new, shift])?;
    }
    d.propose(node, new)
}

fn pick<T: Clone>(items: &[T], positions: &[usize]) -> Vec<T> {
    positions.iter().map(|&at| items[at].clone()).collect()
}

/// The scalings and shifts that lead from a product to `node`.
fn affine_steps(d: &Draft<'_>, node: NodeId) -> Option<Epilogue> {
    let is_affine = matches!(d[node].kind, Kind::Map(Add | Sub | Mul | Div)) && d[node].ty.dtype.is_float();
    (is_affine && d.nature(node).supply == Supply::Produced).then_some(())?;
    let mut at = d.element(node);
    let mut steps = Vec::new();
    while let Node { kind: Kind::Map(func @ (Add | Sub | Mul | Div)), args, .. } = &d[at.node] {
        let (x, operand) = match args[..] {
            [x, operand] if is_early(d, operand) => (x, operand),
            [operand, x] if is_early(d, operand) && matches!(func, Add | Mul) => (x, operand),
            _ => return None,
        };
        steps.push(Step { func: *func, operand: at.of(operand) });
        (steps.len() <= MAX_STEPS && d.layers(x, Casts::Widening).all(|layer| !d.is_shared(layer))).then_some(())?;
        at = d.peel(at.of(x), Casts::Widening);
    }
    (d[at.node].kind == Kind::Matmul).then_some(Epilogue { product: at, steps })
}

/// The one scale and the shift, if any, that `steps` come to for each channel.
fn composed(d: &mut Draft<'_>, steps: &[Step], frame: &Shape, channel: usize, dtype: DType) -> Option<Affine> {
    let mut scale = None;
    let mut shift = None;
    for Step { func, operand } in steps.iter().rev() {
        let operand = d.vector(&d.peel(operand.clone(), Casts::Widening), frame, channel)?;
        let operand = d.cast(operand, dtype)?;
        let mut apply = |so_far: Option<NodeId>, identity: f64| match so_far {
            None if matches!(func, Add | Mul) => Some(operand),
            _ => so_far.or_else(|| d.fill(identity, operand)).and_then(|so_far| d.map(*func, &[so_far, operand])),
        };
        let scales = matches!(func, Mul | Div);
        if scales {
            scale = Some(apply(scale, 1.0)?);
        }
        if !scales || shift.is_some() {
            shift = Some(apply(shift, 0.0)?);
        }
    }
    Some(Affine { scale: scale?, shift })
}
