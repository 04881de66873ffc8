//! A plan with the formulas of its numbers, which becomes the plan at other sizes without the planner.
//!
//! The steps, their streams and the offsets in the arena stay as they are. So it serves wherever no tensor is larger than it
//! was planned with, and the same ones are empty.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::dataflow::{Dataflow, TensorValue, evaluate};
use super::streams::Timeline;
use super::{Action, Arg, Plan, Provenance, Range};
use crate::error::{Error, Result};
use crate::schedule::{Call, Task, Unit};
use crate::size::{Size, Sizes};

/// A [`Plan`] for any sizes in its [`Scope`].
#[derive(Serialize, Deserialize)]
pub struct ParametricPlan {
    plan: Plan,
    formulas: Vec<Size>,
    /// For each step, the positions among those of its numbers' formulas. There are none if the plan serves one set of sizes.
    steps: Vec<StepFormulas>,
    output_shapes: Vec<Vec<usize>>,
}

#[derive(Default, Serialize, Deserialize)]
struct StepFormulas {
    blocks: Option<usize>,
    /// The length of each range that it reads and writes, and then its integer arguments.
    args: Vec<usize>,
    /// The extent and the stride of each axis of its tensor maps.
    axes: Vec<[usize; 2]>,
}

/// The sizes that a [`ParametricPlan`] serves: those at which each of some formulas is in its range.
pub struct Scope(Vec<(Size, std::ops::RangeInclusive<u64>)>);

/// Whether the step of `task` has no numbers but those of [`StepFormulas`].
pub(super) fn suits(task: &Task) -> bool {
    match &task.call {
        Call::Copy => true,
        Call::Kernel { kernel, .. } => *kernel.skeleton.unit() == Unit::Shared,
        Call::Loop { .. } | Call::Library(_) => false,
    }
}

fn bytes(value: &TensorValue) -> Size {
    value.ty.as_ref().map_or(Size::ZERO, |ty| ty.shape.elements() * ty.dtype.bytes())
}

impl From<Plan> for ParametricPlan {
    fn from(plan: Plan) -> ParametricPlan {
        ParametricPlan { plan, formulas: Vec::new(), steps: Vec::new(), output_shapes: Vec::new() }
    }
}

impl ParametricPlan {
    /// Of the `plan` that was written from `flow` and `timeline`.
    pub(super) fn new(mut plan: Plan, flow: &Dataflow<'_>, timeline: &Timeline) -> ParametricPlan {
        let mut formulas = IndexSet::new();
        let mut number = |formula: &Size| formulas.insert_full(formula.clone()).0;
        let mut steps = Vec::new();
        for job in timeline.slots.iter().map(|slot| &flow.jobs[slot.job]) {
            let args = job.operands().map(|value| number(&bytes(&flow[value]))).collect();
            let mut step = StepFormulas { args, ..StepFormulas::default() };
            if let Some(Call::Kernel { kernel, blocks, symbols }) = job.task.map(|task| &task.call) {
                step.blocks = Some(number(blocks));
                step.args.extend(symbols.iter().map(&mut number));
                let axes = kernel.skeleton.tensor_maps().iter().flat_map(|map| &map.axes);
                step.axes = axes.map(|axis| [number(&axis.extent), number(&axis.stride)]).collect();
            }
            steps.push(step);
        }
        let output_shapes = flow.core.output_types().map(|ty| ty.shape.iter().map(&mut number).collect()).collect();
        plan.steps.iter_mut().for_each(|step| step.provenance = Provenance::default());
        ParametricPlan { plan, formulas: formulas.into_iter().collect(), steps, output_shapes }
    }

    /// The plan at `sizes`, which are in its scope.
    pub fn at(&self, sizes: &Sizes) -> Result<Plan> {
        let numbers = self.formulas.iter().map(|formula| evaluate(formula, sizes)).collect::<Result<Vec<_>>>()?;
        let mut plan = self.plan.clone();
        for (step, formulas) in plan.steps.iter_mut().zip(&self.steps) {
            let mut args = formulas.args.iter().map(|&at| numbers[at]);
            let resize = |range: &mut Range, bytes: u64| range.bytes = bytes;
            match &mut step.action {
                Action::Copy { from, to } => {
                    [from, to].into_iter().zip(args).for_each(|(range, bytes)| resize(range, bytes))
                }
                Action::Launch(launch) => {
                    let blocks = i32::try_from(formulas.blocks.map_or(0, |at| numbers[at]));
                    launch.blocks =
                        blocks.map_err(|_| Error::new("a kernel needs more blocks than a GPU can launch"))? as u32;
                    for (arg, number) in launch.args.iter_mut().zip(&mut args) {
                        match arg {
                            Arg::Read(range) | Arg::Write(range) => resize(range, number),
                            Arg::Int(int) => *int = number as i64,
                            Arg::Status => {}
                        }
                    }
                    for (axis, at) in launch.tensor_maps.iter_mut().flat_map(|map| &mut map.axes).zip(&formulas.axes) {
                        [axis.extent, axis.stride] = at.map(|at| numbers[at]);
                    }
                }
                Action::Library(_) | Action::Loop(_) => {}
            }
        }
        for (shape, formulas) in plan.output_shapes.iter_mut().zip(&self.output_shapes) {
            *shape = formulas.iter().map(|&at| numbers[at] as usize).collect();
        }
        Ok(plan)
    }
}

impl Scope {
    pub(super) fn only(sizes: &Sizes) -> Scope {
        Scope(sizes.iter().map(|(name, &value)| (Size::symbol(name), value..=value)).collect())
    }

    /// That of a plan of `flow`, which has a job for each of `tasks` that is not empty.
    pub(super) fn of(flow: &Dataflow<'_>, tasks: &[Task]) -> Result<Scope> {
        let mut ranges = Vec::new();
        for formula in BTreeSet::from_iter(flow.values.iter().map(bytes)) {
            let planned = evaluate(&formula, flow.sizes)?;
            ranges.push((formula, planned.min(1)..=planned));
        }
        let grid = |task: &Task| if let Call::Kernel { blocks, .. } = &task.call { Some(blocks.clone()) } else { None };
        for formula in BTreeSet::from_iter(tasks.iter().filter_map(grid)) {
            let is_empty = evaluate(&formula, flow.sizes)? == 0;
            ranges.push((formula, if is_empty { 0..=0 } else { 1..=u64::MAX }));
        }
        ranges.retain(|(formula, _)| formula.as_constant().is_none());
        Ok(Scope(ranges))
    }

    /// Whether `sizes` are among them.
    pub fn contains(&self, sizes: &Sizes) -> bool {
        self.0.iter().all(|(formula, range)| evaluate(formula, sizes).is_ok_and(|value| range.contains(&value)))
    }
}
