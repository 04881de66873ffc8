//! Compiled graphs, and running them.

mod arguments;
mod bounds;
mod built;
mod call;
mod checkpoint;
mod commands;
mod dead_ranges;
mod fallback;
mod folded;
mod fuzzing;
mod launcher;
mod loop_kernels;
mod lru;
mod out_of_memory;
mod outputs;
mod prepared;
mod ranks;
mod reference;
mod routines;
mod runner;
mod soundness;
mod stages;
mod state;
mod stream_context;
mod timing;
mod trial;
mod tune;
mod watched;

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

pub use built::{Build, Built};
pub use call::Call;
pub use launcher::{LaunchPhase, Launcher};
pub use outputs::Outputs;
pub(crate) use ranks::Ranks;
use runner::Runner;
use stages::Stages;
use symfuse_compiler::Compiled;
use symfuse_compiler::ir::{Core, Interface, NonFinite, Output, Role, SourceId};
use symfuse_compiler::program::{Code, CompiledProgram, compile_program};
pub use tune::Trial;

use crate::error::located;
use crate::files::Checkpoint;
use crate::{Array, Buffer, DType, Device, Error, Explanation, Options, Result, Sizes, Value};

/// The inputs of a program that takes none.
pub const NO_INPUTS: [(&str, Value<'static>); 0] = [];

/// A graph compiled for a device, with the values of its variables and weights.
///
/// Any number of threads may run it at once. They share its kernels and weights, each has its own arena, and runs that
/// update variables take effect one after another.
pub struct Program {
    device: Device,
    interface: Arc<Interface>,
    pinned: Sizes,
    /// The sources by name.
    sources: HashMap<String, SourceId>,
    /// What each output is for, and its dtype.
    outputs: Vec<(Output, DType)>,
    /// The name and dtype of each that is the caller's.
    visible: Arc<[(String, DType)]>,
    /// For each source, whether a run updates it.
    updated: Vec<bool>,
    /// For each source, its value if it is a variable or a weight.
    state: Vec<state::Slot>,
    /// For each source, the non-finite values that a run may give it.
    may_hold: Vec<NonFinite>,
    /// Whether a run in which a `check_finite` fails leaves the variables as they are.
    is_guarded: bool,
    /// For each source, whether its value came from a checkpoint.
    restored: Vec<bool>,
    /// What the last checkpoint that was restored holds besides, which later ones keep.
    inherited: Checkpoint,
    /// Whether a run has used the weights.
    frozen: AtomicBool,
    /// What ends a run of its launchers on a GPU.
    stop: OnceLock<Arc<launcher::Stop>>,
    engine: Engine,
    /// What runs first, if some sizes depend on data.
    stages: Option<Box<Stages>>,
    /// The others, if there are any. It comes last, since their world must outlive the CUDA graphs.
    ranks: Option<Arc<Ranks>>,
}

enum Engine {
    Reference(Arc<Core>),
    /// The runner only asks `compiled` for plans. The rest of it serves reports, and a built file has none.
    Planned {
        runner: Box<Runner>,
        compiled: Option<Arc<Compiled>>,
    },
}

impl Engine {
    /// Says that a variable or a weight may have another shape now.
    fn forget_state(&self) {
        if let Engine::Planned { runner, .. } = self {
            runner.forget_state();
        }
    }
}

/// What a program needs at one set of sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The device memory that each thread's runs use beyond the inputs, outputs, variables and weights: the plan's
    /// arena and the libraries' workspaces. It is 0 on `cpu`, which has no plan.
    pub arena_bytes: u64,
    /// The name, dtype and shape of each output.
    pub outputs: Vec<(String, DType, Vec<usize>)>,
}

impl Program {
    pub(crate) fn new(device: &Device, core: Core, options: &Options) -> Result<Program> {
        Program::on_ranks(device, core, options, None)
    }

    pub(crate) fn on_ranks(
        device: &Device,
        core: Core,
        options: &Options,
        ranks: Option<Arc<Ranks>>,
    ) -> Result<Program> {
        Program::compiled(device, core, options, ranks, false)
    }

    /// The last of the stages of `core`, or if it is to stay `whole` the only one.
    fn compiled(
        device: &Device,
        core: Core,
        options: &Options,
        ranks: Option<Arc<Ranks>>,
        whole: bool,
    ) -> Result<Program> {
        let context = device.context();
        let newer = context.zip(options.architecture).and_then(|(context, arch)| context.driver.stand_in(arch));
        let target = newer.as_ref().or(context.map(|context| &context.target));
        let uncut = core.measures().next().filter(|_| !whole).map(|_| core.clone());
        Program::of_stages(device, compile_program(core, options, target, whole)?, uncut, options, ranks)
    }

    /// The last of `stages`, which owns the others. They may come with the graph that was cut into them.
    fn of_stages(
        device: &Device,
        stages: Vec<CompiledProgram>,
        core: Option<Core>,
        options: &Options,
        ranks: Option<Arc<Ranks>>,
    ) -> Result<Program> {
        let mut earlier = stages
            .into_iter()
            .map(|stage| Program::stage(device, stage, options, ranks.clone()))
            .collect::<Result<Vec<_>>>()?;
        let mut program = earlier.pop().expect("a graph has a stage");
        if core.is_some() || !earlier.is_empty() {
            program.sources.retain(|name, _| earlier[0].sources.contains_key(name));
            program.stages = Some(Box::new(Stages { earlier, core, options: options.clone() }));
            program.state_changed();
        }
        Ok(program)
    }

    fn stage(device: &Device, stage: CompiledProgram, options: &Options, ranks: Option<Arc<Ranks>>) -> Result<Program> {
        let CompiledProgram { interface, outputs, updated, may_hold, code } = stage;
        let engine = match code {
            Code::Interpreted(core) => Engine::Reference(core.into()),
            Code::Planned(compiled) => {
                let compiled = Arc::<Compiled>::from(compiled);
                Engine::Planned {
                    runner: Box::new(Runner::new(device.gpu()?, compiled.clone(), ranks.clone())?),
                    compiled: Some(compiled),
                }
            }
            Code::Stored(planner) => {
                Engine::Planned { runner: Box::new(Runner::new(device.gpu()?, planner.into(), None)?), compiled: None }
            }
        };
        let ids = (0..interface.sources.len()).map(SourceId::new);
        Ok(Program {
            device: device.clone(),
            pinned: options.pinned.clone(),
            sources: ids.clone().map(|id| (interface[id].name.clone(), id)).collect(),
            visible: watched::visible(&outputs),
            outputs,
            may_hold,
            is_guarded: options.guard_updates,
            restored: vec![false; updated.len()],
            inherited: Checkpoint::default(),
            updated,
            state: ids.map(|_| state::Slot::default()).collect(),
            frozen: AtomicBool::new(false),
            interface: Arc::new(interface),
            stop: OnceLock::new(),
            engine,
            stages: None,
            ranks,
        })
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The name and role of each input, variable and weight, in the order of their declarations.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, Role)> {
        self.interface.sources[..self.declared()].iter().map(|source| (source.name.as_str(), source.role))
    }

    /// Runs once on named arrays or buffers, whose shapes bind the sizes. Waits, and copies the outputs to the host.
    #[track_caller]
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>,
    ) -> Result<Outputs<Array>> {
        self.with_sizes(&Sizes::new()).run(inputs)
    }

    /// Starts a run and leaves its outputs on the device.
    ///
    /// If the inputs are all buffers, and no size depends on data, it does not wait. A fault is then reported by the next wait:
    /// [`Buffer::download`], [`Device::synchronize`] or [`Program::run`].
    #[track_caller]
    pub fn launch<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>,
    ) -> Result<Outputs<Buffer>> {
        self.with_sizes(&Sizes::new()).launch(inputs)
    }

    /// As [`Program::launch`], but writes to the caller's buffers. Outputs that are not named are discarded.
    ///
    /// Doing so again with the same buffers allocates nothing, on the host or the device.
    #[track_caller]
    pub fn launch_into<'a, 'b>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>,
        outputs: impl IntoIterator<Item = (impl AsRef<str>, &'b mut Buffer)>,
    ) -> Result<()> {
        self.with_sizes(&Sizes::new()).launch_into(inputs, outputs)
    }

    /// Gives a run the sizes that no tensor's shape tells.
    pub fn with_sizes<'p>(&'p self, sizes: &'p Sizes) -> Call<'p> {
        Call { program: self, sizes, holds_variables: false }
    }

    /// Plans for `sizes` and builds the kernels, so that a run at those sizes need not. Sizes that are pinned, or that
    /// a variable or weight already tells, may be left out. One that depends on data takes its hint if it is.
    #[track_caller]
    pub fn prepare(&self, sizes: &Sizes) -> Result<Footprint> {
        located(|| {
            let sizes = self.bind(&self.interface.with_measures_hinted(sizes), &[])?;
            let earlier = self.earlier().iter().map(|stage| Ok(stage.prepare(&stage.known_of(&sizes))?.arena_bytes));
            let earlier_bytes = earlier.sum::<Result<u64>>()?;
            let (own_bytes, shapes) = match &self.engine {
                Engine::Reference(core) => (0, reference::output_shapes(core, &sizes)?),
                Engine::Planned { runner, .. } => {
                    let prepared = runner.prepared(&sizes)?;
                    (prepared.arena_bytes, prepared.shapes())
                }
            };
            let outputs = self.outputs.iter().zip(shapes);
            let named = outputs.filter_map(|((output, dtype), shape)| Some((output.name()?.into(), *dtype, shape)));
            Ok(Footprint { arena_bytes: earlier_bytes + own_bytes, outputs: named.collect() })
        })
    }

    /// The plan at `sizes`, which are given as to [`Program::prepare`], and why it is so. It builds no kernel.
    /// Once those sizes are prepared it is the plan that runs, without any call that a library declined.
    pub fn explain(&self, sizes: &Sizes) -> Result<Explanation> {
        if let Some(uncut) = self.uncut()? {
            return uncut.explain(&self.interface.with_measures_hinted(sizes));
        }
        match &self.engine {
            Engine::Reference(_) => Err(Error::refused("the cpu device has no plan", "compile for emulated or cuda")),
            Engine::Planned { compiled: None, .. } => Err(built::has_no_report()),
            Engine::Planned { runner, compiled: Some(compiled) } => {
                let sizes = self.bind(sizes, &[])?;
                match runner.known(&sizes) {
                    Some(prepared) => Ok(compiled.report(prepared.executable(), &sizes)),
                    None => Ok(compiled.explain(&sizes)?),
                }
            }
        }
    }

    /// Every size, from those `given`, those pinned, and the shapes of the state and of `inputs`, which are by source.
    fn bind(&self, given: &Sizes, inputs: &[Option<Value<'_>>]) -> Result<Sizes> {
        let mut known = self.pinned.clone();
        for (name, &size) in given {
            if let Some(pinned) = known.insert(name.clone(), size).filter(|&pinned| pinned != size) {
                let message = format!("the size {name:?} is given as {size}, but was pinned to {pinned}");
                return Err(Error::refused(message, "compile without pinning it"));
            }
        }
        let shape = |id: SourceId| Some((id, self.value(id, inputs)?.shape()));
        Ok(self.interface.bind(&known, &self.ids().filter_map(shape).collect::<Vec<_>>())?)
    }

    /// The value that a source has, if any, in a run on `inputs`.
    fn value<'a>(&'a self, id: SourceId, inputs: &[Option<Value<'a>>]) -> Option<Value<'a>> {
        inputs.get(id.index()).copied().flatten().or_else(|| self.state[id.index()].get().map(Value::Buffer))
    }

    fn ids(&self) -> impl Iterator<Item = SourceId> + use<> {
        (0..self.state.len()).map(SourceId::new)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("device", &self.device).field("outputs", &self.visible).finish_non_exhaustive()
    }
}
