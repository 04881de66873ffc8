//! A plan with the formulas of its numbers, which becomes the plan at other sizes without the planner.
//!
//! The steps, their streams and the offsets in the arena stay as they are. So it serves wherever no tensor is larger than it
//! was planned with, and the same ones are empty. A loop may make any number of trips, but the sizes in its body are fixed, and so
//! are those of a library's call.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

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
    /// For each step, the positions among those of its numbers' formulas.
    steps: Vec<StepFormulas>,
    output_shapes: Vec<Vec<usize>>,
}

#[derive(Default, Serialize, Deserialize)]
struct StepFormulas {
    /// The blocks of a launch, or the trips of a loop.
    count: Option<usize>,
    flops: Option<Size>,
    /// The length of each range that it reads and writes, and then its integer arguments.
    args: Vec<usize>,
    /// The extent and the stride of each axis of its tensor maps.
    axes: Vec<[usize; 2]>,
}

/// The sizes that a [`ParametricPlan`] serves: those at which each of some formulas is in its range.
pub struct Scope(Vec<(Size, std::ops::RangeInclusive<u64>)>);

/// The symbols in those numbers of the step of `task` that are not among its [`StepFormulas`].
fn fixed_symbols(task: &Task) -> Result<BTreeSet<Arc<str>>> {
    let symbols = RefCell::new(BTreeSet::new());
    let note = |size: &Size| {
        symbols.borrow_mut().extend(size.symbols());
        size.clone()
    };
    let note_tensors = || task.reads.iter().chain(&task.writes).for_each(|(_, ty)| drop(ty.map_sizes(&note)));
    match &task.call {
        Call::Copy => {}
        Call::Kernel { kernel, .. } => match kernel.skeleton.unit() {
            Unit::Shared => {}
            Unit::Users(grid) => grid.blocks.iter().chain([&grid.shared_bytes]).for_each(|size| drop(note(size))),
            Unit::Sampling(_) => note_tensors(),
        },
        Call::Library(routine) => {
            note_tensors();
            routine.evaluated(&|size| Ok(note(size).as_constant().map_or(1, i64::unsigned_abs)))?;
        }
        Call::Loop { of, .. } => drop(of.body.map_sizes(&note)?),
    }
    Ok(symbols.into_inner())
}

fn bytes(value: &TensorValue) -> Size {
    value.ty.as_ref().map_or(Size::ZERO, |ty| ty.shape.elements() * ty.dtype.bytes())
}

impl ParametricPlan {
    /// Of the `plan` that was written from `flow` and `timeline`.
    pub(super) fn new(plan: Plan, flow: &Dataflow<'_>, timeline: &Timeline) -> ParametricPlan {
        let mut formulas = IndexSet::new();
        let mut number = |formula: &Size| formulas.insert_full(formula.clone()).0;
        let mut steps = Vec::new();
        for job in timeline.slots.iter().map(|slot| &flow.jobs[slot.job]) {
            let args = job.operands().map(|value| number(&bytes(&flow[value]))).collect();
            let mut step =
                StepFormulas { args, flops: job.task.map(|task| task.flops.clone()), ..StepFormulas::default() };
            if let Some(Call::Loop { of, .. }) = job.task.map(|task| &task.call) {
                step.count = Some(number(&of.trips));
            }
            if let Some(Call::Kernel { kernel, blocks, symbols }) = job.task.map(|task| &task.call) {
                step.count = Some(number(blocks));
                step.args.extend(symbols.iter().map(&mut number));
                let axes = kernel.skeleton.tensor_maps().iter().flat_map(|map| &map.axes);
                step.axes = axes.map(|axis| [number(&axis.extent), number(&axis.stride)]).collect();
            }
            steps.push(step);
        }
        let output_shapes = flow.core.output_types().map(|ty| ty.shape.iter().map(&mut number).collect()).collect();
        ParametricPlan { plan, formulas: formulas.into_iter().collect(), steps, output_shapes }
    }

    /// The same without what only reports need.
    pub fn stripped(mut self) -> ParametricPlan {
        self.plan.steps.iter_mut().for_each(|step| step.provenance = Provenance::default());
        self.steps.iter_mut().for_each(|step| step.flops = None);
        self
    }

    /// The plan at `sizes`, which are in its scope.
    pub fn at(&self, sizes: &Sizes) -> Result<Plan> {
        let numbers = self.formulas.iter().map(|formula| evaluate(formula, sizes)).collect::<Result<Vec<_>>>()?;
        let mut plan = self.plan.clone();
        for (step, formulas) in plan.steps.iter_mut().zip(&self.steps) {
            let mut args = formulas.args.iter().map(|&at| numbers[at]);
            let resize = |range: &mut Range, bytes: u64| range.bytes = bytes;
            let count = formulas.count.map_or(0, |at| numbers[at]);
            step.flops = formulas.flops.as_ref().map_or(0, |flops| evaluate(flops, sizes).unwrap_or(u64::MAX));
            match &mut step.action {
                Action::Copy { from, to } => {
                    [from, to].into_iter().zip(args).for_each(|(range, bytes)| resize(range, bytes))
                }
                Action::Launch(launch) => {
                    let blocks = i32::try_from(count);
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
                Action::Loop(call) => {
                    let ranges = call.arguments.iter_mut().chain(&mut call.results);
                    ranges.zip(args).for_each(|(range, bytes)| resize(range, bytes));
                    call.set_trips(count);
                }
                Action::Library(_) => {}
            }
        }
        for (shape, formulas) in plan.output_shapes.iter_mut().zip(&self.output_shapes) {
            *shape = formulas.iter().map(|&at| numbers[at] as usize).collect();
        }
        Ok(plan)
    }
}

impl Scope {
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
        for task in tasks {
            for symbol in fixed_symbols(task)?.iter().map(|name| Size::symbol(name)) {
                let planned = evaluate(&symbol, flow.sizes)?;
                ranges.push((symbol, planned..=planned));
            }
        }
        ranges.retain(|(formula, _)| formula.as_constant().is_none());
        Ok(Scope(ranges))
    }

    /// Whether `sizes` are among them.
    pub fn contains(&self, sizes: &Sizes) -> bool {
        self.0.iter().all(|(formula, range)| evaluate(formula, sizes).is_ok_and(|value| range.contains(&value)))
    }
}
