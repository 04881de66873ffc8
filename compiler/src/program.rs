//! The runtime's one way into the compiler: a graph in, and all that a device needs to run it out.

use std::collections::BTreeMap;

use crate::array::Array;
use crate::compile::{Compiled, Executable, Rewritten};
use crate::differentiate::{differentiate, recomputing_long_loops};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ir::{Core, Interface, NonFinite, Output};
use crate::options::Options;
use crate::plan::Provenance;
use crate::reference::{widen, with_fused_bias};
use crate::schedule::Choices;
use crate::size::Sizes;
use crate::target::Target;

/// A graph that every pass has been run on, with what a caller must know of its inputs and results.
pub struct CompiledProgram {
    /// The sizes and tensors that come from outside.
    pub interface: Interface,
    /// What each output is for, and its dtype.
    pub outputs: Vec<(Output, DType)>,
    /// For each source, whether a run updates it.
    pub updated: Vec<bool>,
    /// For each source, the non-finite values that its update is meant to give it.
    pub may_hold: Vec<NonFinite>,
    /// What computes the results.
    pub code: Code,
}

/// What a device runs.
pub enum Code {
    /// A graph without derivatives, for the [reference evaluator](crate::reference).
    Interpreted(Box<Core>),
    /// Fused kernels, which are planned for each set of sizes.
    Planned(Box<Compiled>),
    /// The same, planned ahead of time.
    Stored(Box<dyn Planner>),
}

/// Compiles `core` for `target`, or without one for the reference evaluator, with the checks that `options` ask for. There is a
/// program for each of its [stages](Core::stages), unless they are to be kept `whole`.
pub fn compile_program(
    core: Core,
    options: &Options,
    target: Option<&Target>,
    whole: bool,
) -> Result<Vec<CompiledProgram>> {
    if let Some(name) = options.pinned.keys().find(|name| core.interface.is_measured(name)) {
        return Err(Error::new(format!("the size {name:?} depends on the data, and cannot be pinned"))
            .help("give its operation a `bound`"));
    }
    let may_hold = NonFinite::meant(&core);
    let sources = core.interface.sources.clone();
    let core = if options.guard_updates { core.with_guarded_updates()? } else { core };
    let core = if options.check_nan { differentiate(&core)?.with_nan_checks()? } else { core };
    let rewritten = target.map(|target| Rewritten::new(&core, options, target)).transpose()?;
    let core = match &rewritten {
        Some(rewritten) => rewritten.core.clone(),
        None => with_fused_bias(&differentiated_for_host(&core)?)?,
    };
    let stages = if whole || core.measures().next().is_none() { vec![core] } else { core.stages()? };
    let program = |stage: Core| {
        let mut interface = stage.interface.clone();
        // Rewriting has put the pinned sizes in their shapes, but a caller's tensors are bound by the names.
        interface.sources[..sources.len()].clone_from_slice(&sources);
        let outputs = stage.outputs.iter().zip(stage.output_types());
        let outputs = outputs.map(|((output, _), ty)| (output.purpose().clone(), ty.dtype)).collect();
        let mut updated = vec![false; interface.sources.len()];
        stage.updates.iter().for_each(|(variable, _)| updated[variable.index()] = true);
        let mut may_hold = may_hold.clone();
        may_hold.resize(updated.len(), NonFinite::NONE);
        let code = match &rewritten {
            Some(rewritten) => Code::Planned(Box::new(rewritten.compile(stage)?)),
            None => Code::Interpreted(Box::new(stage)),
        };
        Ok(CompiledProgram { interface, outputs, updated, may_hold, code })
    };
    stages.into_iter().map(program).collect()
}

/// `core` as the reference evaluator takes it.
fn differentiated_for_host(core: &Core) -> Result<Core> {
    differentiate(&recomputing_long_loops(core, &core.interface.hints(), Target::emulated().memory_bytes)?)
}

/// The two graphs whose results, from the reference evaluator, a device's are judged by.
pub struct Oracle {
    /// The graph with its derivatives spelled out.
    pub own: Core,
    /// The same one precision higher.
    pub wide: Core,
}

impl Oracle {
    /// The oracle for `core`.
    pub fn new(core: &Core) -> Result<Oracle> {
        let own = differentiated_for_host(core)?;
        Ok(Oracle { wide: widen(&own)?, own })
    }
}

/// All that running a program needs of the compiler: a plan for each set of sizes.
pub trait Planner: Send + Sync {
    /// The plan at `sizes`, in which the fusions named in `choices` take other candidates than their first.
    fn plan(&self, sizes: &Sizes, choices: &Choices, streams: Streams) -> Result<Executable>;

    /// For the fusions with each signature, a description of each candidate at `sizes`.
    fn candidates(&self, sizes: &Sizes) -> Result<BTreeMap<u64, Vec<String>>>;

    /// Some of `sizes`, the first included, whose plans have between them every kernel that the plans of all do.
    fn cover(&self, sizes: &mut dyn Iterator<Item = Sizes>) -> Result<Vec<Sizes>>;

    /// The signature of the fusion that a step works for.
    fn signature(&self, step: &Provenance) -> Option<u64>;

    /// The arrays that a plan's [`Buffer::Constant`](crate::plan::Buffer::Constant)s hold.
    fn constants(&self) -> &[Array];

    /// The dtype of each output.
    fn output_dtypes(&self) -> Vec<DType>;

    /// The planner of what is computed once from the weights, if anything is. See [`Compiled::folding`].
    fn folding(&self) -> Option<&dyn Planner>;
}

/// How many streams a plan may use.
#[derive(Clone, Copy)]
pub enum Streams {
    /// As many as the options allow.
    Any,
    /// One, which needs the least memory.
    One,
}

impl Planner for Compiled {
    fn plan(&self, sizes: &Sizes, choices: &Choices, streams: Streams) -> Result<Executable> {
        match streams {
            Streams::Any => self.plan_with(sizes, choices),
            Streams::One => self.plan_in_line(sizes, choices),
        }
    }

    fn candidates(&self, sizes: &Sizes) -> Result<BTreeMap<u64, Vec<String>>> {
        Compiled::candidates(self, sizes)
    }

    fn cover(&self, sizes: &mut dyn Iterator<Item = Sizes>) -> Result<Vec<Sizes>> {
        Compiled::cover(self, sizes)
    }

    fn signature(&self, step: &Provenance) -> Option<u64> {
        Compiled::signature(self, step)
    }

    fn constants(&self) -> &[Array] {
        Compiled::constants(self)
    }

    fn output_dtypes(&self) -> Vec<DType> {
        Compiled::output_dtypes(self).collect()
    }

    fn folding(&self) -> Option<&dyn Planner> {
        Some(Compiled::folding(self)?)
    }
}
