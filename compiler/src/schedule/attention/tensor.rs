//! A chain of halves on the tensor cores.

use super::mask::Mask;
use super::{Operand, Problem};
use crate::dtype::DType;
use crate::lower::Place;
use crate::scalar::{Approximation, Body, Expr, Func, ValueId};
use crate::schedule::matmul::tiles::{CHUNK, Stack};
use crate::schedule::{Argument, Builder, INNER, Instance, Job, ROW, Slot, Task, fills};
use crate::size::Size;

/// The rows that a group of four warps owns.
const GROUP_ROWS: u32 = 64;
/// The registers that a thread has for data.
const REGISTERS: u32 = 200;
/// The shared memory beyond the tiles: their alignment, and the barriers.
const SPARE_BYTES: u32 = 1024 + 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The groups of warps that compute.
    groups: u32,
    /// The keys in a tile.
    keys: u32,
    /// The tiles of keys that are in shared memory at once.
    stages: u32,
    /// The blocks that share a multiprocessor.
    resident: u32,
    /// Whether two groups take turns at the tensor cores.
    turns: bool,
    /// The blocks that share the keys of one row.
    splits: u32,
}

/// The length of a head, which is a constant.
fn width(head: &Size) -> u32 {
    head.as_constant().unwrap_or(0) as u32
}

/// The registers that a thread fills with scores, weights and sums.
fn registers(problem: &Problem<'_>, keys: u32) -> u32 {
    let [ends, scores] = [problem.ends.len(), problem.chain.scores.len()].map(|count| count as u32);
    (ends * (problem.width.next_multiple_of(CHUNK) + keys / 2) + scores * keys) / 2
}

pub fn candidates(job: Job<'_>, problem: &Problem<'_>) -> Vec<Variant> {
    let (target, [batch, rows, _]) = (job.costs.target, problem.extents.each_ref().map(|size| job.costs.count(size)));
    let (widths, values) = (Vec::from_iter(problem.scores().map(|(_, depth)| width(depth))), problem.width);
    let ends = problem.ends.len() as u32;
    let bytes = |widths: &[u32], rows| widths.iter().map(|&width| Stack::tile_bytes(width, rows)).sum::<u32>();
    let variant = |(groups, keys, resident, turns): (u32, u32, u32, bool)| {
        let room =
            (target.shared_bytes / resident).checked_sub(bytes(&widths, groups * GROUP_ROWS) + 2 * SPARE_BYTES)?;
        let stages =
            (room / (bytes(&widths, keys) + ends * Stack::tile_bytes(values, keys))).min(if keys > 64 { 4 } else { 6 });
        (stages >= 2 && registers(problem, keys) <= REGISTERS).then_some(Variant {
            groups,
            keys,
            stages,
            resident,
            turns,
            splits: 1,
        })
    };
    let fills_the_gpu = rows > 64.0 && batch * (rows / 128.0).ceil() >= f64::from(target.multiprocessors);
    let mut shapes = match target.arch {
        90 => vec![(2, 128, 1, true), (2, 128, 1, false), (2, 64, 1, true), (1, 128, 2, false), (1, 64, 2, false)],
        _ => vec![(1, 64, 2, false)],
    };
    // Twins have no softmax to hide behind another fusion's products, and gain more from blocks that overlap.
    shapes.sort_by_key(|&(groups, ..)| groups > 1 && (!fills_the_gpu || ends > 1));
    let whole: Vec<_> = shapes
        .into_iter()
        .chain([(1, 64, 1, false), (1, 32, 1, false), (1, 16, 1, false)])
        .filter_map(variant)
        .collect();
    let splits = problem.splits(job, GROUP_ROWS);
    splits.filter_map(|splits| Some(Variant { splits, ..*whole.first()? })).chain(whole.iter().copied()).collect()
}

pub fn build(mut builder: Builder<'_>, problem: &Problem<'_>, variant: &Variant) -> Vec<Task> {
    let (target, [batch, m, n]) = (builder.job.costs.target, &problem.extents);
    let Variant { groups, keys, stages, resident, turns, splits } = *variant;
    let (hopper, rows, half) = (target.arch == 90, groups * GROUP_ROWS, problem.chain.half.unwrap_or(DType::F16));

    let (mut tasks, mut kept, mut streamed) = (Vec::new(), Vec::new(), Vec::new());
    let mut scratch = (2..).map(|at| Place::Scratch(problem.end, at));
    let mut locate = |stacks: &mut Vec<Stack>, (node, index): Operand, height: &Size, width: u32| {
        let (extents, scratch) =
            ([batch.clone(), height.clone(), width.into()], scratch.next().unwrap_or(Place::Node(problem.end)));
        let stack = Stack::of(builder.restarted(), (node, &index), (half, extents), scratch, &mut tasks);
        stacks.iter().position(|known| *known == stack).unwrap_or_else(|| {
            stacks.push(stack);
            stacks.len() - 1
        })
    };
    let scores = problem.scores().map(|([left, right], depth)| {
        (locate(&mut kept, left, m, width(depth)), locate(&mut streamed, right, n, width(depth)), width(depth))
    });
    let scores: Vec<_> = scores.collect();
    let values = problem.ends.iter().map(|&end| locate(&mut streamed, problem.values(end), n, problem.width));
    let values: Vec<_> = values.collect();

    let mut maps = Vec::new();
    let mut lay_out = |stacks: &[Stack], rows: u32| {
        let (mut offsets, mut sources) = (vec![0], Vec::new());
        for stack in stacks {
            let (offset, width) = (offsets[offsets.len() - 1], width(&stack.extents[2]));
            let source = stack.source(&mut builder, rows, Some(&mut maps).filter(|_| hopper));
            sources.push([source, fills! { offset, chunks: width.div_ceil(CHUNK) }].concat());
            offsets.push(offset + Stack::tile_bytes(width, rows));
        }
        (offsets.pop().unwrap_or(0), offsets, sources.into_iter().collect::<Argument>())
    };
    let (kept_bytes, kept_offsets, kept) = lay_out(&kept, GROUP_ROWS);
    let (stage_bytes, streamed_offsets, streamed) = lay_out(&streamed, keys);
    let products = scores.iter().map(|&(left, right, depth)| {
        fills! { left: kept_offsets[left], right: streamed_offsets[right], steps: depth.div_ceil(16) }
    });

    let (mut weights, blind) = (problem.weights(&mut builder), problem.blind);
    let (body, mut factor) = (&mut builder.lowering.body, 1.0);
    for weight in &mut weights {
        if blind.is_some() {
            (*weight, factor) = unscaled(body, *weight).unwrap_or((*weight, 1.0));
        }
        // Packing the weights rounds them anyway.
        while let (Expr::Apply(Func::Cast(_), from), None) = (&body[*weight].expr, blind)
            && body[from[0]].dtype.computed_as() == DType::F32
        {
            *weight = from[0];
        }
    }
    let (mask, weighed) = (Mask::of(body), weights.iter().enumerate());
    let mut masked = weighed.fold(Slot::new(1), |hole, (at, &weight)| hole.assign(format!("weighed[{at}]"), weight));
    let mut spare = REGISTERS - registers(problem, keys);
    let by_row = held(body, ("by_row", "at / 2 % 2", 2), |at| !at.uses(INNER), &mut spare, &mut masked);
    let is_by_key = |at: &Size| at.uses(INNER) && !at.uses(ROW);
    let by_key = held(body, ("by_key", "at / 4 * 2 + at % 2", keys / 4), is_by_key, &mut spare, &mut masked);
    let (ending, joining) = problem.ending(&mut builder, splits, 8, factor);

    let padded = problem.width.next_multiple_of(CHUNK);
    let wgmmas = [(keys, false), (padded, true)].map(|(n, from_registers)| fills! { n, from_registers, element: half });
    let fills = fills! {
        hopper, half, groups, rows, keys, stages, resident, turns, kept, streamed, kept_bytes, stage_bytes, padded,
        products: products.collect::<Argument>(),
        wgmmas: wgmmas.into_iter().collect::<Argument>(),
        values: values.iter().map(|&at| streamed_offsets[at]).collect::<Argument>(),
        is_ragged: n.exact_div(&keys.into()).is_none(),
        unmasked: Slot { known: [mask.known(), masked.known.clone()].concat(), ..masked.clone() },
        masked, by_row, by_key,
    };
    let fills = [fills, mask.fills(&weights, blind.is_some()), ending].concat();
    let shared_bytes = groups * kept_bytes + stages * stage_bytes + SPARE_BYTES;
    let filled = Instance { shared_bytes, tensor_maps: maps, ..Instance::new("attention/tensor_core", fills) };
    let blocks = (batch * m.ceil_div(&rows.into()) * splits).minimum(&(target.multiprocessors * resident).into());
    let task = problem.task(builder, filled, blocks, groups * 128 + if hopper { 128 } else { 32 });
    tasks.into_iter().chain([task]).chain(joining).collect()
}

/// The loads whose offsets are `wanted`, as far as `spare` registers go. A thread makes `count` of each before it waits
/// for its scores, into an array with a `name` and a number, and `weighing` finds them at `position` there.
fn held(
    body: &Body,
    (name, position, count): (&str, &str, u32),
    wanted: impl Fn(&Size) -> bool,
    spare: &mut u32,
    weighing: &mut Slot,
) -> Argument {
    let is_wanted =
        |expr: &Expr| matches!(expr, Expr::Load(load) if wanted(&load.offset) && expr.operands().is_empty());
    let loads = body.iter().filter(|(_, value)| is_wanted(&value.expr)).enumerate();
    let held = loads.map_while(|(at, (id, value))| {
        let (name, element) = (format!("{name}{at}"), value.dtype.computed_as());
        *spare = spare.checked_sub(count * element.bytes().div_ceil(4) as u32)?;
        weighing.known.push((id, crate::schedule::Known::Variable(format!("{name}[{position}]").into())));
        Some(fills! { element, work: Slot::new(1).assign(format!("{name}[at]"), id), name })
    });
    held.collect()
}

/// `logit` without the positive constant that it ends in a product with, and that constant.
fn unscaled(body: &mut Body, logit: ValueId) -> Option<(ValueId, f64)> {
    let constant =
        |body: &Body, id: ValueId| if let Expr::Const(it) = body[id].expr { Some(it.number().to_f64()) } else { None };
    let (x, factor) = match body[logit].expr.clone() {
        Expr::Apply(Func::Select, mut args) => {
            let shown = (1..3).find(|&at| constant(body, args[3 - at]) == Some(f64::NEG_INFINITY))?;
            let (x, factor) = unscaled(body, args[shown])?;
            args[shown] = x;
            (body.add(Expr::Apply(Func::Select, args), DType::F32), factor)
        }
        Expr::Apply(Func::Mul, args) => (0..2).find_map(|at| Some((args[1 - at], constant(body, args[at])?)))?,
        Expr::Apply(Func::Div, args) | Expr::Approximate(Approximation::Div, args) => {
            (args[0], 1.0 / constant(body, args[1])?)
        }
        _ => return None,
    };
    (1e-18..1e18).contains(&factor).then_some((x, factor))
}
