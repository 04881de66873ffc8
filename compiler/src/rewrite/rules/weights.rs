//! Moving work on a matmul's results into its weights, where it is done once.

use crate::dtype::DType;
use crate::ir::{Casts, Element, Kind, Node, NodeId};
use crate::rewrite::cost_analysis::{Known, Supply};
use crate::rewrite::regrouping::Regrouping;
use crate::rewrite::rewriter::Rewriter;
use crate::rewrite::rule::{Rule, proposal};
use crate::scalar::Func::{self, Add, Div, Mul, Sub};
use crate::size::{Atom, Shape};

/// The longest run of scalings and shifts that is followed.
const MAX_STEPS: usize = 8;

/// A function of the value so far and an operand that is known before a run.
struct Step {
    func: Func,
    operand: Element,
}

/// A matmul and the steps that follow it, the last first.
struct Epilogue {
    matmul: Element,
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
pub fn is_early(rw: &Rewriter<'_>, node: NodeId) -> bool {
    let bottom = rw.layers(node, Casts::All).last().unwrap_or(node);
    matches!(rw[bottom].kind, Kind::Fill(..)) || rw.cost_info(bottom).known != Known::Late
}

/// `(x @ w - mean) * scale + bias` is `x @ (w * scale) + (bias - mean * scale)`, and so is any run of such steps whose
/// operands depend only on the channel. A convolution and its batch norm are one.
///
/// The scaled weights are rounded, and may overflow. So by default the steps stay as they are, in the matmul's epilogue.
fn scale_weights(rw: &mut Rewriter<'_>, node: NodeId) -> Option<()> {
    (rw.regrouping == Regrouping::Free).then_some(())?;
    let frame = rw[node].ty.shape.clone();
    let dtype = rw[node].ty.dtype;
    let Epilogue { matmul, steps } = affine_steps(rw, node)?;
    let varying = |at: &Element| (0..frame.len()).filter(|&axis| rw.varies(at, axis)).collect::<Vec<_>>();
    let channel = steps.iter().filter(|it| matches!(it.func, Mul | Div)).find_map(|it| varying(&it.operand).pop())?;
    steps.iter().all(|it| varying(&it.operand).iter().all(|&axis| axis == channel)).then_some(())?;

    // The channel is a row or a column of the matmul, or in a grouped convolution that and the group.
    let mut operands = rw[matmul.node].args.clone();
    let side = operands.iter().rposition(|&arg| rw.cost_info(arg).known == Known::Ahead)?;
    let weights = rw[operands[side]].ty.clone();
    let own = matmul.index.len() - 2 + side;
    let is_channel = |axes: &Vec<usize>| {
        let position = weights.shape.select(axes).flatten(&pick(&matmul.index, axes));
        let count = weights.shape.select(axes).elements();
        matches!(position.as_atom(), Some(Atom::Index(var, extent)) if var.index() == channel && *extent == count)
    };
    let axes = [vec![own], (0..matmul.index.len() - 2).chain([own]).collect()].into_iter().find(is_channel)?;

    let wide = dtype.computed_as();
    let Affine { scale, shift } = composed(rw, &steps, &frame, channel, wide)?;
    let position = weights.shape.select(&axes).flatten(&pick(&weights.shape.indices(), &axes));
    let factors =
        [rw.cast(operands[side], wide)?, rw.tensor(&Element { node: scale, index: vec![position] }, &weights.shape)?];
    let scaled = rw.map(Mul, &factors)?;
    operands[side] = rw.cast(scaled, weights.dtype)?;
    let origin = rw[matmul.node].origin;
    let scaled = rw.build(|core, _| core.builder(origin).matmul(operands[0], operands[1]))?;
    let scaled = rw.tensor(&matmul.of(scaled), &frame)?;
    let mut new = rw.cast(scaled, dtype)?;
    if let Some(shift) = shift {
        let shift = rw.cast(shift, dtype)?;
        let shift = rw.tensor(&Element { node: shift, index: pick(&frame.indices(), &[channel]) }, &frame)?;
        new = rw.map(Add, &[new, shift])?;
    }
    rw.propose(node, new)
}

fn pick<T: Clone>(items: &[T], positions: &[usize]) -> Vec<T> {
    positions.iter().map(|&at| items[at].clone()).collect()
}

/// The scalings and shifts that lead from a matmul to `node`.
fn affine_steps(rw: &Rewriter<'_>, node: NodeId) -> Option<Epilogue> {
    let is_affine = matches!(rw[node].kind, Kind::Map(Add | Sub | Mul | Div)) && rw[node].ty.dtype.is_float();
    (is_affine && rw.cost_info(node).supply == Supply::Produced).then_some(())?;
    let mut at = rw.element(node);
    let mut steps = Vec::new();
    while let Node { kind: Kind::Map(func @ (Add | Sub | Mul | Div)), args, .. } = &rw[at.node] {
        let (x, operand) = match args[..] {
            [x, operand] if is_early(rw, operand) => (x, operand),
            [operand, x] if is_early(rw, operand) && matches!(func, Add | Mul) => (x, operand),
            _ => return None,
        };
        steps.push(Step { func: *func, operand: at.of(operand) });
        (steps.len() <= MAX_STEPS && rw.layers(x, Casts::Widening).all(|layer| !rw.is_shared(layer))).then_some(())?;
        at = rw.peel(at.of(x), Casts::Widening);
    }
    (rw[at.node].kind.is_matmul()).then_some(Epilogue { matmul: at, steps })
}

/// The one scale and the shift, if any, that `steps` come to for each channel.
fn composed(rw: &mut Rewriter<'_>, steps: &[Step], frame: &Shape, channel: usize, dtype: DType) -> Option<Affine> {
    let mut scale = None;
    let mut shift = None;
    for Step { func, operand } in steps.iter().rev() {
        let operand = rw.vector(&rw.peel(operand.clone(), Casts::Widening), frame, channel)?;
        let operand = rw.cast(operand, dtype)?;
        let mut apply = |so_far: Option<NodeId>, identity: f64| match so_far {
            None if matches!(func, Add | Mul) => Some(operand),
            _ => so_far.or_else(|| rw.fill(identity, operand)).and_then(|so_far| rw.map(*func, &[so_far, operand])),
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
