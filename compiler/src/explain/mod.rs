//! What the compiler made of a graph, and why.

mod anatomy;
mod library;
mod text;
mod work;

use std::collections::HashMap;
use std::sync::Arc;

pub use anatomy::{Anatomy, Vertex};
use serde::Serialize;
pub use text::source_lines;
pub use work::Bound;

use self::work::Groups;
use crate::compile::{Compiled, Executable};
use crate::emit::KernelSource;
use crate::error::Result;
use crate::ir::{Factor, Origin};
use crate::plan::Action;
use crate::schedule::Routine;
use crate::size::{Size, Sizes};

/// A report on a graph's plan at one set of sizes. It prints as text and serialises as one object.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The architecture planned for, as 90 for `sm_90`.
    pub arch: u32,
    /// The sizes planned for.
    pub sizes: Sizes,
    /// The kernels and library calls in one run.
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
    /// The arithmetic of one run. A multiply-add counts 2.
    pub flops: u64,
    /// The rules that shaped the graph.
    pub rewrites: Vec<RuleUse>,
    /// The steps, in order.
    pub steps: Vec<StepReport>,
    /// The values that pass through memory between kernels.
    pub boundaries: Vec<BoundaryReport>,
    /// The kernels' CUDA source.
    #[serde(skip)]
    pub sources: Vec<Arc<KernelSource>>,
    #[doc(hidden)]
    #[serde(skip)]
    pub anatomy: Arc<Anatomy>,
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
    /// The kernel, the library or `copy`.
    pub name: String,
    /// The grid, the product's extents or the bytes copied.
    pub extent: String,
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
    /// Which that is.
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
}

impl Compiled {
    /// Plans the graph at `sizes` and reports on that.
    pub fn explain(&self, sizes: &Sizes) -> Result<Explanation> {
        Ok(self.report(&self.plan(sizes)?, sizes))
    }

    /// Reports on one of the graph's plans at `sizes`.
    pub fn report(&self, executable: &Executable, sizes: &Sizes) -> Explanation {
        let (plan, fused, costs) = (&executable.plan, self.fused(), self.costs(sizes));
        let core = &fused.core;
        // The iterations of a loop share the provenance of their steps.
        let (mut bodies, mut studied) = (HashMap::new(), HashMap::new());
        let steps = plan.steps.iter().map(|step| {
            let (name, extent) = match &step.action {
                Action::Launch(it) => (
                    executable.kernels[it.kernel.index()].name.clone(),
                    format!("{} x {} threads", it.blocks, it.threads),
                ),
                Action::Gemm(it) => ("cublasLtMatmul".into(), library::product(it)),
                Action::Convolution(it) => ("cudnnConvolutionForward".into(), library::convolution(&it.geometry)),
                Action::Solver(it) => {
                    let name = match it.routine {
                        Routine::Factor(Factor::Cholesky) => "cuSOLVER potrf",
                        Routine::Factor(Factor::Lu) => "cuSOLVER getrf",
                        Routine::Solve(_) if it.k == 1 => "cuBLAS trsv",
                        Routine::Solve(_) => "cuBLAS trsm",
                    };
                    (name.into(), format!("{} x [{}, {}]", it.batch, it.n, it.k))
                }
                Action::Copy { from, to } if (from.buffer, from.offset) == (to.buffer, to.offset) => {
                    ("copy".into(), "in place, so nothing moves".into())
                }
                Action::Copy { from, .. } => ("copy".into(), format!("{} bytes", from.bytes)),
            };
            let waits = step.waits.iter().map(|wait| wait.index()).collect();
            let (roofline, origins) = studied.entry(Arc::as_ptr(&step.provenance)).or_insert_with(|| {
                let loops = &step.provenance.loops;
                let groups = bodies.entry(loops).or_insert_with(|| Groups::new(self.body(loops)));
                (groups.roofline(step, costs), groups.operations(step))
            });
            StepReport {
                name,
                extent,
                stream: step.stream.index(),
                waits,
                flops: step.flops,
                bytes: roofline.bytes,
                roofline_microseconds: roofline.seconds * 1e6,
                bound: roofline.bound,
                operations: origins.iter().map(|&origin| core.interface.operation(origin)).collect(),
            }
        });
        let boundaries = fused.boundaries.iter().map(|(&node, reason)| BoundaryReport {
            operation: core.interface.operation(core[node].origin),
            tensor: core[node].ty.to_string(),
            reason: reason.to_string(),
        });
        let folding = self.folding().map(|folding| &folding.fused().core);
        let folded = folding.iter().flat_map(|core| core.results().map(|node| &core[node].ty));
        let rewrites = self.rewrites.iter().map(|(&rule, benefit)| RuleUse {
            rule,
            count: benefit.count,
            saved_microseconds: (benefit.seconds * 1e8).round() / 100.0,
        });
        Explanation {
            arch: self.target.arch,
            sizes: sizes.clone(),
            launches: plan.steps.iter().filter(|step| !matches!(step.action, Action::Copy { .. })).count(),
            kernels: executable.kernels.len(),
            streams: plan.streams,
            arena_bytes: plan.arena_bytes,
            live_bytes: plan.live_bytes,
            folded_bytes: folded.map(|ty| ty.shape.elements() * ty.dtype.bytes()).sum::<Size>().eval(sizes).unwrap_or(0)
                as u64,
            flops: plan.steps.iter().fold(0, |sum, step| step.flops.saturating_add(sum)),
            rewrites: rewrites.collect(),
            steps: steps.collect(),
            boundaries: boundaries.collect(),
            sources: executable.kernels.clone(),
            anatomy: Arc::new(Anatomy::new(self, plan)),
        }
    }
}
