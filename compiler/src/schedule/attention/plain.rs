//! A chain without the tensor cores, in any float, with heads of any length and any views of its operands.

use super::mask::Mask;
use super::{Operand, Problem};
use crate::dtype::DType;
use crate::schedule::analysis::runs_along;
use crate::schedule::{Argument, Builder, COLUMN, Instance, Job, Slot, Task, fills};
use crate::size::Size;

/// The side of the square of threads in a block, and the steps of a product that are in shared memory at once.
const SIDE: u32 = 16;
/// The keys in a tile.
const KEYS: u32 = 64;
/// The registers that a thread may fill with its rows, if two blocks are to share a multiprocessor.
const REGISTERS: u32 = 88;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The rows that a thread owns.
    own: u32,
    /// The blocks that share the keys of one row.
    splits: u32,
}

impl Problem<'_> {
    /// How many adjacent results of a row a thread owns, and how many such runs.
    fn runs(&self) -> (u32, u32) {
        let run = self.width.div_ceil(SIDE).next_power_of_two().clamp(self.vector_width(), 4);
        (run, self.width.div_ceil(SIDE * run))
    }
}

/// A thread with more rows reuses more of what it loads, but they must fit its registers and leave work for the whole GPU.
pub fn candidates(job: Job<'_>, problem: &Problem<'_>) -> Vec<Variant> {
    let ([batch, m, _], (run, runs)) = (problem.extents.each_ref().map(|size| job.costs.count(size)), problem.runs());
    let per_row =
        (problem.chain.scores.len() as u32 * KEYS / SIDE + run * runs + 3) * problem.element().bytes() as u32 / 4;
    let mut owns: Vec<u32> = [8, 4, 2, 1].into_iter().filter(|own| own * per_row <= REGISTERS).collect();
    let fills_the_gpu = |own: u32| {
        let blocks = (m / f64::from(SIDE * own)).ceil();
        blocks * f64::from(SIDE * own) < 1.5 * m && batch * blocks >= f64::from(job.costs.target.multiprocessors)
    };
    let first = owns.iter().position(|&own| fills_the_gpu(own)).unwrap_or(owns.len() - 1);
    owns[..=first].rotate_right(1);
    let can_join = problem.element() == DType::F32 && problem.vector_width() == 2;
    let split = problem.splits(job, SIDE * owns[0]).filter(|_| can_join).map(|splits| Variant { own: owns[0], splits });
    split.chain(owns.iter().map(|&own| Variant { own, splits: 1 })).collect()
}

pub fn build(mut builder: Builder<'_>, problem: &Problem<'_>, &Variant { own, splits }: &Variant) -> Vec<Task> {
    // The mask is read off the body while that holds nothing but the weight.
    let weight = problem.weights(&mut builder)[0];
    let survey = Mask::of(&builder.lowering.body).fills(&[weight], problem.blind.is_some());
    let hints = problem.core.interface.hints();
    let mut fetch = |(node, index): Operand| {
        let value = builder.lowering.read(node, &index);
        let is_along_head = runs_along(&builder.lowering.body[value].expr, COLUMN, &hints);
        fills! { is_along_head, work: Slot::new(1).assign("element", value) }
    };
    let score = |([kept, streamed], depth): ([Operand; 2], &Size)| fills! { depth, kept: fetch(kept), streamed: fetch(streamed) };
    let (products, values): (Argument, _) = (problem.scores().map(score).collect(), fetch(problem.values(problem.end)));

    let ((run, runs), rows) = (problem.runs(), SIDE * own);
    let (ending, joining) = problem.ending(&mut builder, splits, problem.vector_width(), 1.0);
    let fills = fills! {
        own, rows, run, runs, products, values,
        keys: KEYS,
        vector_width: problem.vector_width(),
        element: problem.element(),
        weight: Slot::new(1).assign("scores0[at]", weight),
    };
    let blocks = &problem.extents[0] * problem.extents[1].ceil_div(&Size::from(rows)) * splits;
    let filled = Instance::new("attention/simt", [fills, survey, ending].concat());
    [problem.task(builder, filled, blocks, SIDE * SIDE)].into_iter().chain(joining).collect()
}
