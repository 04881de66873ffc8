//! Schedules products of halves with few rows, whose time is that of reading the matrices on the right.

use crate::cost::SKINNY_ROWS;
use crate::dtype::DType;
use crate::fuse::Prologue;
use crate::ir::NodeId;
use crate::lower::Place;
use crate::scalar::Expr;
use crate::schedule::matmul::dots::Dots;
use crate::schedule::matmul::tiles::Stack;
use crate::schedule::{
    Argument, Arguments, Builder, COLUMN, ELEMENT, Instance, PART, ROW, Skeleton, Slot, Task, fills,
};
use crate::size::Size;

const WARPS: u32 = 8;
/// The lines of the right operands that one instruction multiplies. The products share them.
const LINES: u32 = 16;
/// The steps of the inner axis in a stage.
const DEPTH: u32 = 64 * WARPS;
const STAGE_BYTES: u32 = LINES * DEPTH * 2;
/// The shared memory in which the warps add up eight rows, and the rest that a block needs.
const PARTIAL_BYTES: u32 = WARPS * 8 * 20 * 4;
const SPARE_BYTES: u32 = 3 << 10;
/// The eights of rows, over all stages, for which a thread holds its part of the left operand.
const HELD_EIGHTS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The rows, in eights.
    eights: u32,
    /// The most stages for which the left operand is loaded at once.
    unroll: u32,
    /// The stages that are in shared memory or on their way.
    stages: u32,
    /// The blocks that share a multiprocessor.
    resident: u32,
}

/// The prologue of the products' left operand, if it has one.
pub fn prologue<'a>(builder: &Builder<'a>, dots: &Dots) -> Option<&'a Prologue> {
    builder.job.fused.prologues.get(&builder.core()[dots.nodes[0]].args[0])
}

fn suits(builder: &Builder<'_>, dots: &Dots) -> bool {
    let is_stack = |operand| dots.stack(builder, operand, false).is_some();
    let is_even = dots.dtype.is_half() && dots.extents[3].exact_div(&8.into()).is_some();
    prologue(builder, dots).is_some() || (is_even && dots.operands(builder).into_iter().all(is_stack))
}

/// The columns that each product has in a tile.
fn columns(dots: &Dots) -> u32 {
    LINES / (dots.nodes.len() as u32).next_power_of_two()
}

/// The first leaves room for the blocks of the next kernel, which fetch their weights while they wait.
pub fn candidates(builder: &Builder<'_>, dots: &Dots) -> Vec<Variant> {
    let ([batch, m, n, k], target) = (dots.typical(builder.job.costs), builder.job.costs.target);
    if m > SKINNY_ROWS || !suits(builder, dots) {
        return Vec::new();
    }
    let (eights, steps) = ((m as u32).div_ceil(8).next_power_of_two(), (k / f64::from(DEPTH)).ceil().max(1.0));
    let unroll = HELD_EIGHTS.min(steps as u32);
    let rounds = (batch * (n / f64::from(columns(dots))).ceil() / f64::from(target.multiprocessors)).ceil().max(1.0);
    let kept = prologue(builder, dots).map_or(0, |_| (m * (2.0 * k + 64.0)) as u32);
    let fixed = kept + eights * PARTIAL_BYTES + SPARE_BYTES;
    let variant = |(stages, resident): (u32, u32)| {
        let room = (target.shared_bytes / resident).saturating_sub(fixed) / STAGE_BYTES;
        let needed = (steps * (rounds / f64::from(resident)).ceil()) as u32;
        Variant { eights, unroll, stages: stages.min(needed).min(room).max(1), resident }
    };
    let resident = if rounds >= 2.0 || eights > 1 { 2 } else { 1 };
    [(4, resident), (4, 3 - resident), (6, 1), (2, 2)].map(variant).into()
}

pub fn build(mut builder: Builder<'_>, &Variant { eights, unroll, stages, resident }: &Variant) -> Vec<Task> {
    let (job, dots) = (builder.job, Dots::of(&builder).expect("only halves are scheduled as skinny"));
    let ([batch, m, n, k], columns) = (&dots.extents, columns(&dots));
    let (operands, mut tasks, mut is_frozen) = (dots.operands(&builder), Vec::new(), true);
    let prologue = prologue(&builder, &dots).map(|it| computed_left(&mut builder, &dots, it));
    let sources = operands.iter().enumerate().skip(prologue.is_some().into()).map(|(at, &operand)| {
        let (extents, scratch) = (dots.lines(operand, false), Place::Scratch(dots.nodes[0], at));
        let index = dots.index(&builder, operand, false, Size::index(COLUMN, k));
        let stack = Stack::of(builder.restarted(), (operand.node, &index), (dots.dtype, extents), scratch, &mut tasks);
        is_frozen &= !operand.is_right || stack.is_frozen(&job.fused.core);
        stack.source(&mut builder, 0, None)
    });
    let mut sources: Vec<_> = sources.collect();
    let left = prologue.unwrap_or_else(|| [sources.remove(0), fills! { is_computed: false }].concat());
    let earlier = builder.lowering.body.iter().count();
    builder.share_reads();

    builder.products = (0..dots.nodes.len()).map(|at| builder.variable(format!("product[{at}]"), DType::F32)).collect();
    let position = (Size::index(PART, batch) * m + Size::index(ROW, m)) * n + Size::index(COLUMN, n);
    let mut epilogue = Slot::new(1).store(builder.stores_at(&position));

    // What the epilogue reads is on its way while the product is computed.
    let (body, mut loads, mut held) = (&builder.lowering.body, Slot::new(1), Vec::new());
    let is_late =
        body.fold(|value, operands| operands.fold(matches!(value.expr, Expr::Variable(_)), |any, late| any || late));
    for (id, value) in
        body.iter().skip(earlier).filter(|(id, value)| matches!(value.expr, Expr::Load(_)) && !is_late[id.index()])
    {
        let name = format!("held{}[pass]", held.len());
        held.push(value.dtype.computed_as());
        loads = loads.assign(&name, id);
        epilogue.known.push((id, crate::schedule::Known::Variable(name.into())));
    }

    // If the rows are symbolic, the kernel branches on how many there are: fewer can be loaded further ahead.
    let fewest = if m.as_constant().is_some() { eights } else { 1 };
    let ways = (fewest..=eights).filter(|it| it.is_power_of_two());
    let ways: Argument = ways.map(|eights| fills! { eights, unroll: unroll.min(HELD_EIGHTS / eights) }).collect();
    let fills = fills! {
        batch, m, n, k, eights, ways, stages, columns, loads, epilogue, left, is_frozen,
        half: dots.dtype,
        warps: WARPS,
        passes: (8 * eights * columns).div_ceil(32 * WARPS),
        held: held.into_iter().collect::<Argument>(),
        rights: sources.into_iter().collect::<Argument>(),
    };
    let filled =
        Instance { pointwise: true, shared_bytes: stages * STAGE_BYTES, ..Instance::new("matmul/gemv", fills) };
    let blocks = (batch * n.ceil_div(&columns.into())).minimum(&(job.costs.target.multiprocessors * resident).into());
    builder.flops = dots.flops();
    let task = builder.finish(Skeleton::Instance(filled), blocks, 32 * WARPS, &job.fusion.domain.rows);
    tasks.into_iter().chain([task]).collect()
}

/// The work on vector `COLUMN` of a row of the left operand: for each of its sums, and then for the operand itself.
fn computed_left(builder: &mut Builder<'_>, dots: &Dots, prologue: &Prologue) -> Arguments {
    let (core, [_, m, _, k]) = (builder.core(), &dots.extents);
    let position =
        Size::index(ROW, m) * k + Size::index(COLUMN, &k.floor_div(&8.into())) * 8 + Size::index(ELEMENT, &8.into());
    let elements = |builder: &mut Builder<'_>, node: NodeId| {
        let value = builder.lowering.read(node, &core[node].ty.shape.unflatten(&position));
        Slot::new(8).assign("elements[element]", value)
    };
    let sums = prologue.sums.iter().enumerate().map(|(at, &sum)| {
        let (terms, total) =
            (elements(builder, core[sum].args[0]), builder.variable(format!("totals[{at}]"), DType::F32));
        builder.lowering.define(sum, total);
        terms
    });
    let sums: Argument = sums.collect();
    let (rows, length) = (m.as_constant().unwrap_or(0), k.as_constant().unwrap_or(0));
    fills! {
        sums, rows,
        is_computed: true,
        team: if rows <= 2 { 32 * WARPS } else { 32 },
        vectors: length / 8,
        row_stride: length + 32,
        work: elements(builder, core[dots.nodes[0]].args[0]),
    }
}
