//! The pipeline: the stages that run once for a graph, then those that run for each set of sizes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;

use crate::array::Array;
use crate::cost::{Costs, KernelWork};
use crate::differentiate::{differentiate, recomputing_long_loops};
use crate::dtype::DType;
use crate::emit::{KernelSource, emit};
use crate::error::{Error, Result};
use crate::fuse::{FusedGraph, Fusion, FusionKind, fuse};
use crate::ir::{Core, Kind, NodeId};
use crate::lower::Place;
use crate::options::Options;
use crate::passes::{self, Prepacked};
use crate::plan::{Action, KernelId, ParametricPlan, Plan, PlansByTrips, Provenance, Scope, parametric_plan};
use crate::rewrite::{Rewrites, hoist_matmuls, rewrite};
use crate::schedule::{Choices, Cover, Kernel, Scheduler};
use crate::size::Sizes;
use crate::target::Target;

/// The sets of sizes whose variants are found side by side.
const SIZES_AT_ONCE: usize = 1024;

/// A graph that has been rewritten and fused, ready to be planned at any sizes from any thread.
pub struct Compiled {
    pub(crate) options: Options,
    pub(crate) target: Target,
    pub(crate) rewrites: Rewrites,
    /// The graph before any rewriting, for reports. The graph that folds the weights has none.
    pub(crate) written: Option<Core>,
    folding: Option<Box<Compiled>>,
    scheduler: Scheduler,
    plans: PlansByTrips,
    constants: Vec<Array>,
    emitted: Mutex<HashMap<Arc<Kernel>, Arc<KernelSource>>>,
}

/// All that a device needs to run a graph at one set of sizes.
#[derive(Clone, Debug)]
pub struct Executable {
    /// The steps.
    pub plan: Plan,
    /// The kernels, by their [`KernelId`].
    pub kernels: Vec<Arc<KernelSource>>,
}

/// The plans for a list of sizes.
#[derive(Default)]
pub struct PlanTable {
    /// Each with its kernels.
    pub plans: Vec<(ParametricPlan, Vec<Arc<KernelSource>>)>,
    /// For each set of sizes, the position of its plan.
    pub plan_of: Vec<usize>,
}

/// Rewrites and fuses `core` for `target`. Its sources, outputs and updates keep their positions.
pub fn compile(core: &Core, options: &Options, target: &Target) -> Result<Compiled> {
    let rewritten = Rewritten::new(core, options, target)?;
    rewritten.compile(rewritten.core.clone())
}

/// A graph after stage 2, which is where one with measured sizes is cut.
pub(crate) struct Rewritten<'a> {
    pub core: Core,
    written: Core,
    rewrites: Rewrites,
    options: &'a Options,
    target: Target,
    hints: Sizes,
}

impl<'a> Rewritten<'a> {
    pub fn new(core: &Core, options: &'a Options, target: &Target) -> Result<Rewritten<'a>> {
        let _span = tracing::info_span!("optimising the graph", nodes = core.nodes().len()).entered();
        let target = target.limited_to(options.architecture.unwrap_or(u32::MAX));
        let mut hints = core.interface.hints();
        if let Some(unknown) = options.pinned.keys().find(|name| !hints.contains_key(*name)) {
            let help = format!("its sizes are {:?}", hints.keys().collect::<Vec<_>>());
            return Err(Error::new(format!("the graph has no size {unknown:?} to pin")).help(help));
        }
        hints.extend(options.pinned.clone());
        let costs = Costs { target: &target, sizes: &hints, options };

        let written =
            core.map_sizes(&|size| if options.pinned.is_empty() { size.clone() } else { size.bind(&options.pinned) })?;
        let mut rewrites = Rewrites::new();
        let core = recomputing_long_loops(&written, &hints, target.memory_bytes)?;
        // Before gradients, which then get one tall matmul too.
        let core = if options.rewrite { hoist_matmuls(&core, costs, &mut rewrites)? } else { core };
        let mut simplify = |core: &Core| {
            let _span = tracing::debug_span!("rewriting", nodes = core.nodes().len()).entered();
            if options.rewrite { rewrite(core, costs, &mut rewrites) } else { core.pruned() }
        };
        // A gradient is taken of the good form of the forward pass, and is then rewritten with it.
        let core = if core.asks_for_derivatives() { simplify(&core)? } else { core };
        let core = simplify(&if core.has_derivatives() { differentiate(&core)? } else { core })?;
        Ok(Rewritten { core, written, rewrites, options, target, hints })
    }

    /// Takes `core`, which is this graph or one of its stages, through the passes and fusion.
    pub fn compile(&self, core: Core) -> Result<Compiled> {
        let _span = tracing::info_span!("optimising the graph", nodes = core.nodes().len()).entered();
        let costs = Costs { target: &self.target, sizes: &self.hints, options: self.options };
        let Prepacked { run, once } = passes::run(core, costs)?;
        let folding = once.map(|once| Compiled::new(once, costs).map(Box::new)).transpose()?;
        Ok(Compiled {
            rewrites: self.rewrites.clone(),
            written: Some(self.written.clone()),
            folding,
            ..Compiled::new(run, costs)?
        })
    }
}

impl Compiled {
    /// Fuses `core` as it stands.
    fn new(core: Core, costs: Costs<'_>) -> Result<Compiled> {
        let _span = tracing::debug_span!("fusing", nodes = core.nodes().len()).entered();
        let constant = |kind: &Kind| if let Kind::Constant(array) = kind { Some(array.clone()) } else { None };
        let fused = fuse(core, costs)?;
        Ok(Compiled {
            options: costs.options.clone(),
            target: costs.target.clone(),
            rewrites: Rewrites::new(),
            written: None,
            folding: None,
            constants: fused.core.nodes().iter().filter_map(|node| constant(&node.kind)).collect(),
            plans: PlansByTrips::new(&fused.core),
            scheduler: Scheduler::new(fused, costs, costs.options),
            emitted: Mutex::default(),
        })
    }

    /// The graph that is run once on the weights, if there is one. It has the same sources and needs no sizes. Its
    /// outputs are further sources of this graph, after those of the user's.
    pub fn folding(&self) -> Option<&Compiled> {
        self.folding.as_deref()
    }

    /// The dtype of each output.
    pub fn output_dtypes(&self) -> impl Iterator<Item = DType> {
        self.fused().core.output_types().map(|ty| ty.dtype)
    }

    /// Some of `sizes`, the first included, whose plans have between them every kernel that the plans of all do.
    pub fn cover(&self, sizes: impl IntoIterator<Item = Sizes>) -> Result<Vec<Sizes>> {
        let mut sizes = sizes.into_iter().peekable();
        let Some(first) = sizes.peek() else { return Ok(Vec::new()) };
        let mut cover = Cover::new(&self.scheduler, self.costs(first))?;
        let mut chosen = Vec::new();
        for sizes in sizes {
            if cover.extend(self.costs(&sizes))? || chosen.is_empty() {
                chosen.push(sizes);
            }
        }
        Ok(chosen)
    }

    /// The work that fusion has priced each kernel by, unless some have an algorithm whose time it leaves out.
    #[doc(hidden)]
    pub fn priced_work(&self, sizes: &Sizes) -> Option<Vec<KernelWork>> {
        let is_priced = |fusion: &&Fusion| !fusion.kind.is_contraction() && fusion.kind != FusionKind::Opaque;
        let work = |fusion| Some(self.fused().work(Some(fusion).filter(is_priced)?, self.costs(sizes)));
        self.fused().fusions.iter().map(work).collect()
    }

    /// The arrays that a plan's [`Buffer::Constant`](crate::plan::Buffer::Constant)s hold.
    pub fn constants(&self) -> &[Array] {
        &self.constants
    }

    /// Schedules, plans and emits the graph at `sizes`, which the caller has checked against its constraints.
    pub fn plan(&self, sizes: &Sizes) -> Result<Executable> {
        self.plan_with(sizes, &Choices::new())
    }

    /// For the fusions with each signature, a description of each candidate at `sizes`.
    pub fn candidates(&self, sizes: &Sizes) -> Result<BTreeMap<u64, Vec<String>>> {
        self.scheduler.candidates(self.costs(sizes))
    }

    /// The signature of the fusion that a step is from, by which its [candidates](Compiled::candidates) are chosen.
    pub fn signature(&self, step: &Provenance) -> Option<u64> {
        let (Place::Node(node) | Place::Scratch(node, _)) = *step.writes.first()?;
        step.loops.iter().fold(&self.scheduler, |outer, node| &outer.bodies[node]).signature(node)
    }

    /// As [`Compiled::plan`], with other [candidates](Compiled::candidates) than the first.
    pub fn plan_with(&self, sizes: &Sizes, choices: &Choices) -> Result<Executable> {
        self.plan_under(sizes, choices, &self.options)
    }

    /// As [`Compiled::plan_with`], on one stream, which needs the least memory.
    pub fn plan_in_line(&self, sizes: &Sizes, choices: &Choices) -> Result<Executable> {
        self.plan_under(sizes, choices, &Options { streams: false, ..self.options.clone() })
    }

    fn plan_under(&self, sizes: &Sizes, choices: &Choices, options: &Options) -> Result<Executable> {
        if let Some((name, value)) =
            self.options.pinned.iter().find(|(name, value)| sizes.get(*name).is_some_and(|given| given != *value))
        {
            return Err(Error::new(format!("the size {name:?} is {} but was pinned to {value}", sizes[name])));
        }
        let _span = tracing::debug_span!("planning", ?sizes).entered();
        let costs = self.costs(sizes);
        let (plan, kernels) = self.plans.plan(&self.scheduler, costs, options, choices)?;
        Ok(Executable::new(plan, &self.sources(kernels)?))
    }

    /// A few plans that between them serve all of `sizes`, with the choices that were `tuned` for some. The largest should come first.
    pub fn plan_all(&self, sizes: &[Sizes], tuned: &HashMap<Sizes, Choices>) -> Result<PlanTable> {
        let mut table = PlanTable::default();
        let Some(first) = sizes.first() else { return Ok(table) };
        let (cover, usual) = (Cover::new(&self.scheduler, self.costs(first))?, Choices::new());
        let mut scopes = HashMap::<_, Vec<(Scope, usize)>>::new();
        for some in sizes.chunks(SIZES_AT_ONCE) {
            let choices = |sizes| tuned.get(sizes).unwrap_or(&usual);
            let variants = some.par_iter().map(|sizes| cover.variants(self.costs(sizes), choices(sizes)));
            for (sizes, variants) in some.iter().zip(variants.collect::<Result<Vec<_>>>()?) {
                let alike = scopes.entry(variants).or_default();
                let known = alike.iter().find(|(scope, _)| scope.contains(sizes)).map(|&(_, at)| at);
                table.plan_of.push(known.unwrap_or(table.plans.len()));
                if known.is_none() {
                    let (plan, scope, kernels) =
                        parametric_plan(&self.scheduler, self.costs(sizes), &self.options, choices(sizes))?;
                    alike.push((scope, table.plans.len()));
                    table.plans.push((plan.stripped(), self.sources(kernels)?));
                }
            }
        }
        Ok(table)
    }

    fn sources(&self, kernels: Vec<Arc<Kernel>>) -> Result<Vec<Arc<KernelSource>>> {
        let mut emitted = self.emitted.lock().unwrap_or_else(PoisonError::into_inner);
        let source = |kernel: Arc<Kernel>| match emitted.get(&kernel) {
            Some(source) => Ok(source.clone()),
            None => {
                let source = Arc::new(emit(&kernel)?);
                emitted.insert(kernel, source.clone());
                Ok(source)
            }
        };
        kernels.into_iter().map(source).collect()
    }

    pub(crate) fn costs<'a>(&'a self, sizes: &'a Sizes) -> Costs<'a> {
        Costs { target: &self.target, sizes, options: &self.options }
    }

    #[cfg(test)]
    pub(crate) fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub(crate) fn fused(&self) -> &FusedGraph {
        &self.scheduler.fused
    }

    /// The body of the last of `loops`, each of which is in the one before, or without any the graph itself.
    pub(crate) fn body(&self, loops: &[NodeId]) -> &FusedGraph {
        &loops.iter().fold(&self.scheduler, |outer, node| &outer.bodies[node]).fused
    }
}

impl Executable {
    /// Lets kernels that turn out to be spelled alike share one id.
    fn new(mut plan: Plan, sources: &[Arc<KernelSource>]) -> Executable {
        let mut distinct = indexmap::IndexMap::new();
        let mut pending = Vec::from_iter(plan.steps.iter_mut().rev());
        while let Some(step) = pending.pop() {
            match &mut step.action {
                Action::Launch(launch) => {
                    let source = &sources[launch.kernel.index()];
                    launch.kernel = KernelId::new(distinct.insert_full(&source.name, source.clone()).0);
                }
                Action::Loop(call) => pending.extend(call.body.steps.iter_mut().rev()),
                _ => {}
            }
        }
        Executable { plan, kernels: distinct.into_values().collect() }
    }
}
