//! What the compiler made of a graph, and why.
//!
//! An [`Explanation`] is put together here from a plan. `fusions` leads from a step back to the nodes that it computes,
//! `boundaries` says why values pass between steps, `roofline` bounds its time, `communication` estimates those of its collectives, `text` prints the report, and `diagram`
//! collects what the HTML page draws.

mod boundaries;
mod communication;
mod diagram;
mod fusions;
mod roofline;
mod text;

use std::collections::HashMap;
use std::sync::Arc;

pub use communication::{CollectiveReport, Communication};
pub use diagram::{Diagram, Vertex, VertexClass};
use indexmap::IndexSet;
pub use roofline::Bound;
use serde::Serialize;
pub use text::source_lines;

use self::roofline::RooflineModel;
use crate::compile::{Compiled, Executable};
use crate::emit::KernelSource;
use crate::error::{Result, quoted};
use crate::ir::{Core, Loop, Origin};
use crate::plan::{Action, Buffer, Range, Step, Visit};
use crate::size::Sizes;

/// A report on a graph's plan at one set of sizes. It prints as text and serialises as one object.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The architecture planned for, as 90 for `sm_90`.
    pub arch: u32,
    /// The sizes planned for.
    pub sizes: Sizes,
    /// The kernels, library calls and copies in one run, where a `while` loop counts as one trip.
    pub launches: usize,
    /// The distinct kernels.
    pub kernels: usize,
    /// The streams.
    pub streams: usize,
    /// The memory needed besides inputs, outputs, variables and weights.
    pub arena_bytes: u64,
    /// The most bytes of the arena that are in use at once.
    pub live_bytes: u64,
    /// The memory of what is computed from the weights once, when they are bound.
    pub folded_bytes: u64,
    /// The arithmetic of one run, counted likewise. A multiply-add counts 2.
    pub flops: u64,
    /// The rules that shaped the graph.
    pub rewrites: Vec<RuleUse>,
    /// The steps, in order. A loop is followed by those of its body.
    pub steps: Vec<StepReport>,
    /// The values that pass through memory between kernels.
    pub boundaries: Vec<BoundaryReport>,
    /// What is exchanged with other ranks, if anything is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub communication: Option<Communication>,
    /// The kernels' CUDA source.
    #[serde(skip)]
    pub sources: Vec<Arc<KernelSource>>,
    #[doc(hidden)]
    #[serde(skip)]
    pub diagram: Arc<Diagram>,
}

/// A rule that shaped the graph.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RuleUse {
    /// Its name.
    pub rule: &'static str,
    /// In how many places.
    pub count: usize,
    /// What it takes off a run, by the cost model. It is 0 for a rule that is used for its accuracy.
    pub saved_microseconds: f64,
}

/// One step of a plan.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The kernel, the library, `copy` or `loop`.
    pub name: String,
    /// The grid, the matmul's extents, the bytes copied or the trips.
    pub extent: String,
    /// The position of the loop whose body it is in.
    pub within: Option<usize>,
    /// How often it runs, where a `while` loop counts as one trip. The figures below are for one time.
    pub runs: u64,
    /// Its stream.
    pub stream: usize,
    /// The steps on other streams that it waits for.
    pub waits: Vec<usize>,
    /// Its arithmetic.
    pub flops: u64,
    /// The least traffic to and from device memory that it needs.
    pub bytes: u64,
    /// The time of those bytes or those flops at the GPU's peak, whichever is longer.
    pub roofline_microseconds: f64,
    /// Which of the two is longer.
    pub bound: Bound,
    /// The user's operations that it computes, with those first that do the most.
    pub operations: Vec<Origin>,
}

/// A value that fusion could not keep in registers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BoundaryReport {
    /// The operation that computes it.
    pub operation: Origin,
    /// Its dtype and shape.
    pub tensor: String,
    /// Why it is written to memory.
    pub reason: String,
    /// The operation that reads it back.
    pub reader: Origin,
    /// What to write instead, if anything is likely to help.
    pub advice: Option<String>,
}

impl Compiled {
    /// Plans the graph at `sizes` and reports on that.
    pub fn explain(&self, sizes: &Sizes) -> Result<Explanation> {
        Ok(self.report(&self.plan(sizes)?, sizes))
    }

    /// Reports on one of the graph's plans at `sizes`.
    pub fn report(&self, executable: &Executable, sizes: &Sizes) -> Explanation {
        let plan = &executable.plan;
        let interface = &self.fused().core.interface;
        let visits = plan.walk();
        let graphs = IndexSet::<_>::from_iter(visits.iter().map(|visit| &visit.step.provenance.loops));
        let boundaries =
            graphs.into_iter().flat_map(|loops| boundaries::of(self.body(loops), interface)).map(|(_, it)| it);
        let folded_bytes = self.folding().map_or(0, |folding| {
            let core = &folding.fused().core;
            core.results().filter_map(|node| core[node].ty.bytes(sizes)).fold(0, u64::saturating_add)
        });
        let rewrites = self.rewrites.iter().map(|(&rule, benefit)| RuleUse {
            rule,
            count: benefit.count,
            saved_microseconds: (benefit.seconds * 1e8).round() / 100.0,
        });
        let total = |each: fn(&Visit<'_>) -> u64| {
            visits.iter().map(|it| it.runs.saturating_mul(each(it))).fold(0, u64::saturating_add)
        };
        let steps = self.report_steps(&visits, executable, sizes);
        Explanation {
            arch: self.target.arch,
            sizes: sizes.clone(),
            launches: total(|visit| visit.launches) as usize,
            kernels: executable.kernels.len(),
            streams: plan.streams,
            arena_bytes: plan.arena_bytes,
            live_bytes: plan.live_bytes,
            folded_bytes,
            flops: total(|visit| visit.step.flops),
            rewrites: rewrites.collect(),
            communication: Communication::estimate(&visits, &steps, self.costs(sizes)),
            steps,
            boundaries: boundaries.collect(),
            sources: executable.kernels.clone(),
            diagram: Arc::new(Diagram::new(self, &visits)),
        }
    }

    fn report_steps(&self, visits: &[Visit<'_>], executable: &Executable, sizes: &Sizes) -> Vec<StepReport> {
        let interface = &self.fused().core.interface;
        // One model for the graph, and one for the body of each loop.
        let mut models = HashMap::new();
        // Only the plan's own steps have streams and waits. To wait for a loop is to wait for the end of its body.
        let outermost = Vec::from_iter(visits.iter().filter(|visit| visit.parent.is_none()));
        let mut reports: Vec<StepReport> = Vec::new();
        for &Visit { step, parent, runs, launches, .. } in visits {
            let loops = &step.provenance.loops;
            let model = models.entry(loops).or_insert_with(|| RooflineModel::new(self.body(loops), self.costs(sizes)));
            let roofline = model.roofline(step, launches > 0);
            reports.push(StepReport {
                name: name(step, executable).into(),
                extent: extent(&step.action, launches > 0, &self.body(loops).core, parent.is_some()),
                within: parent,
                runs,
                stream: parent.map_or(step.stream.index(), |parent| reports[parent].stream),
                waits: step.waits.iter().map(|wait| outermost[wait.index()].end - 1).collect(),
                flops: step.flops,
                bytes: roofline.bytes,
                roofline_microseconds: roofline.seconds * 1e6,
                bound: roofline.bound,
                operations: model
                    .fusions
                    .operations(step, &self.rewrites)
                    .into_iter()
                    .map(|origin| interface.operation(origin))
                    .collect(),
            });
        }
        reports
    }
}

/// The kernel or the library routine that `step` runs.
fn name<'a>(step: &Step, executable: &'a Executable) -> &'a str {
    match &step.action {
        Action::Launch(launch) => &executable.kernels[launch.kernel.index()].name,
        Action::Library(call) => call.routine.name(),
        Action::Copy { .. } => "copy",
        Action::Loop(_) => "loop",
    }
}

/// The size of the grid, the problem, the copy or the loop.
fn extent(action: &Action, is_launched: bool, core: &Core, is_body: bool) -> String {
    let place = |range: &Range| match range.buffer {
        Buffer::Arena => "a temporary".into(),
        Buffer::Constant(_) => "a constant".into(),
        Buffer::Source(source) if is_body => format!("loop argument {source}"),
        Buffer::Output(position) if is_body => format!("loop result {position}"),
        Buffer::Source(source) => quoted(&core.interface[source].name),
        Buffer::Output(position) => core.outputs[position].0.to_string(),
    };
    match action {
        Action::Launch(launch) => format!("{} x {} threads", launch.blocks, launch.threads),
        Action::Library(call) => call.routine.to_string(),
        Action::Copy { .. } if !is_launched => "in place, so nothing moves".into(),
        Action::Copy { from, to } => format!("{} bytes from {} to {}", from.bytes, place(from), place(to)),
        Action::Loop(call) => match call.layout.trips {
            trips if !call.layout.is_while => format!("{trips} times"),
            1 => "once, if its condition holds".into(),
            trips if trips == Loop::UNBOUNDED as u64 => "while its condition holds".into(),
            trips => format!("while its condition holds, at most {trips} times"),
        },
    }
}
