//! Running a plan in another library's memory and on its stream, as the PyTorch back end does.
//!
//! The caller allocates the outputs and the scratch memory, phase by phase, and keeps the variables and the weights. The
//! steps are queued one by one, so addresses may change with each run, and the caller may be capturing a CUDA graph.

use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr, slice};

use symfuse_compiler::ir::{Core, Interface, SourceId};
use symfuse_compiler::plan::{Action, Buffer, Phase, Plan, Step};
use symfuse_compiler::reference::evaluate;

use super::commands::{Steps, commands};
use super::prepared::{Addresses, Prepared};
use super::runner::upload_constants;
use super::{Engine, Program, reference};
use crate::buffer::bytes_of;
use crate::device::driver::{Address, Launch, Operation, RawStream};
use crate::device::{Context, Function, Memory, StatusWord};
use crate::toolchain::Source;
use crate::{Array, DType, Error, Result, Sizes};

const STOP_AT_FAULT: Source<'_> = Source { name: "stop_at_fault", text: include_str!("stop_at_fault.cu"), users: None };

/// A program at one set of sizes, which owns no tensor. Its *buffers* are its outputs and then its scratch memory.
pub struct Launcher {
    /// The dtype and shape of each output.
    pub outputs: Vec<(DType, Vec<usize>)>,
    /// The size of each buffer of scratch memory.
    pub scratch_bytes: Vec<usize>,
    /// A run launches each in turn.
    pub phases: Vec<LaunchPhase>,
    /// How many addresses of sources a run takes.
    sources: usize,
    /// The buffer of each of the plan's outputs. Those that are not the caller's are scratch memory.
    buffer_of_output: Vec<usize>,
    code: Code,
}

/// What the caller does around a phase of a run.
#[derive(Clone, Default)]
pub struct LaunchPhase {
    /// The buffers that it must allocate first.
    pub allocated: Vec<usize>,
    /// The buffers of scratch memory that it may free afterwards, in the stream's order.
    pub released: Vec<usize>,
    /// Likewise, the transient sources.
    pub released_sources: Vec<usize>,
}

enum Code {
    Interpreted { core: Arc<Core>, sizes: Sizes },
    Planned(Planned),
}

struct Planned {
    context: &'static Context,
    prepared: Arc<Prepared>,
    phases: Vec<PlannedPhase>,
    constants: Vec<Arc<Memory>>,
    interface: Arc<Interface>,
    /// On a GPU, if the plan can fault.
    stop: Option<Arc<Stop>>,
}

struct PlannedPhase {
    plan: Plan,
    first_step: usize,
    /// The buffer that is its arena, unless it needs none.
    arena: Option<usize>,
    workspaces: Vec<u64>,
}

/// The status word of a GPU's runs, and the kernel that looks at it. Since a fault is the end, all runs may share one.
pub(super) struct Stop {
    status: Arc<StatusWord>,
    kernel: Arc<Function>,
}

impl Program {
    /// What runs the program at `sizes`, which are all of them. Its sources are the program's [tensors](Self::tensors),
    /// and then the outputs of any [`Program::folding_launcher`]. The caller frees those that are `transient` as soon as
    /// it may.
    #[doc(hidden)]
    pub fn launcher(&self, sizes: &Sizes, transient: &[usize]) -> Result<Launcher> {
        self.require_alone("run on another library's stream")?;
        if self.stages.is_some() {
            let message = "a size that depends on data cannot be waited for on another library's stream";
            return Err(Error::refused(message, "give its operation a `bound`"));
        }
        let sizes = self.bind(sizes, &[])?;
        let mut sources = self.state.len();
        let (shapes, code) = match &self.engine {
            Engine::Reference(core) => {
                (reference::output_shapes(core, &sizes)?, Code::Interpreted { core: core.clone(), sizes })
            }
            Engine::Planned { runner, .. } => {
                sources += runner.planner.folding().map_or(0, |folding| folding.output_dtypes().len());
                let prepared = runner.prepared(&sizes)?;
                (prepared.shapes(), self.planned(prepared, runner.constants.clone())?)
            }
        };
        let outputs = self.outputs.iter().zip(shapes);
        let outputs = outputs.map(|((output, dtype), shape)| (output.name().is_some(), *dtype, shape));
        Launcher::new(sources, transient, outputs.collect(), code)
    }

    /// What computes all that depends on the weights alone, if anything does. Its sources are the program's tensors.
    #[doc(hidden)]
    pub fn folding_launcher(&self) -> Result<Option<Launcher>> {
        let Engine::Planned { runner, .. } = &self.engine else { return Ok(None) };
        let Some(folding) = runner.planner.folding() else { return Ok(None) };
        let prepared = runner.folded.prepared(folding)?;
        let outputs = folding.output_dtypes().into_iter().zip(prepared.shapes());
        let code = self.planned(prepared, upload_constants(runner.context, folding)?)?;
        Launcher::new(self.state.len(), &[], outputs.map(|(dtype, shape)| (true, dtype, shape)).collect(), code)
            .map(Some)
    }

    fn planned(&self, prepared: Arc<Prepared>, constants: Vec<Arc<Memory>>) -> Result<Code> {
        let context = self.device.gpu()?;
        let samples = |action: &Action| matches!(action, Action::Launch(launch) if launch.texture.is_some());
        if prepared.executable().plan.walk().iter().any(|visit| samples(&visit.step.action)) {
            return Err(Error::refused(
                "a texture cannot be used on another library's stream",
                "interpolate without one",
            ));
        }
        let mut stop = None;
        if !context.driver.is_host() {
            stop = prepared.can_fault.then(|| self.stop(context)).transpose()?;
            // Nothing tells when the caller's streams and graphs have done with these.
            prepared.keep_kernels_loaded();
            constants.iter().cloned().for_each(mem::forget);
        }
        Ok(Code::Planned(Planned {
            context,
            prepared,
            phases: Vec::new(),
            constants,
            interface: self.interface.clone(),
            stop,
        }))
    }

    fn stop(&self, context: &'static Context) -> Result<Arc<Stop>> {
        if let Some(stop) = self.stop.get() {
            return Ok(stop.clone());
        }
        // SAFETY: the source is our own.
        let kernel = unsafe { context.kernels(&[STOP_AT_FAULT])? }.remove(0);
        let stop = Arc::new(Stop { status: StatusWord::new(context, Arc::default())?, kernel });
        mem::forget(stop.clone());
        Ok(self.stop.get_or_init(|| stop).clone())
    }
}

impl Launcher {
    /// `all` says of each of the plan's outputs whether it is the caller's, and its dtype and shape.
    fn new(sources: usize, transient: &[usize], all: Vec<(bool, DType, Vec<usize>)>, code: Code) -> Result<Launcher> {
        let visible = all.iter().filter(|(is_visible, ..)| *is_visible).count();
        let (mut outputs, mut scratch_bytes, mut buffer_of_output) = (Vec::new(), Vec::new(), Vec::new());
        for (is_visible, dtype, shape) in all {
            buffer_of_output.push(if is_visible { outputs.len() } else { visible + scratch_bytes.len() });
            match is_visible {
                true => outputs.push((dtype, shape)),
                false => scratch_bytes.push(bytes_of(dtype, &shape)?),
            }
        }
        let mut launcher = Launcher { outputs, scratch_bytes, phases: Vec::new(), sources, buffer_of_output, code };
        launcher.cut_into_phases(transient);
        Ok(launcher)
    }

    fn cut_into_phases(&mut self, transient: &[usize]) {
        let Code::Planned(planned) = &mut self.code else {
            self.phases.push(LaunchPhase { allocated: self.buffer_of_output.clone(), ..LaunchPhase::default() });
            return;
        };
        let cut = planned.prepared.executable().plan.phases(&transient.iter().copied().map(SourceId::new).collect());
        let mut add_scratch = |bytes: u64| {
            self.scratch_bytes.push(bytes as usize);
            self.outputs.len() + self.scratch_bytes.len() - 1
        };
        self.buffer_of_output.extend(cut.crossing_bytes.into_iter().map(&mut add_scratch));
        let mut first_step = 0;
        for Phase { plan, allocated, released } in cut.phases {
            let (arena_bytes, workspaces) = planned.prepared.routines.arena_with_workspaces(&plan, first_step);
            let arena = (arena_bytes > 0).then(|| add_scratch(arena_bytes));
            let allocated = allocated.into_iter().map(|output| self.buffer_of_output[output]).chain(arena).collect();
            let mut phase = LaunchPhase { allocated, released: Vec::from_iter(arena), released_sources: Vec::new() };
            for buffer in released {
                match buffer {
                    Buffer::Output(output) => phase.released.push(self.buffer_of_output[output]),
                    Buffer::Source(source) => phase.released_sources.push(source.index()),
                    Buffer::Arena | Buffer::Constant(_) => {}
                }
            }
            self.phases.push(phase);
            let walked = plan.steps.iter().map(Step::walked_steps).sum::<usize>();
            planned.phases.push(PlannedPhase { plan, first_step, arena, workspaces });
            first_step += walked;
        }
    }

    /// Whether a run happens on the host, and is over when [`Launcher::launch`] returns.
    pub fn is_on_host(&self) -> bool {
        !matches!(&self.code, Code::Planned(planned) if !planned.context.driver.is_host())
    }

    /// Queues a `phase` of a run on `stream`. A run updates the variables in place. On the host a fault is an error. On a
    /// GPU it is a failed assertion, after which the process can use that GPU no more.
    ///
    /// # Safety
    /// `stream` must be a `CUstream` of the GPU's primary context, or null. The phases before must have been launched on it,
    /// and what they and this one allocate and have not released must lie at its address in `buffers`. Each address must be a
    /// multiple of 16, and that of scratch memory on a GPU of 256. The tensors must be of their declared types, row-major,
    /// and the run's alone in the stream's order. None that is written may overlap another.
    pub unsafe fn launch(
        &self,
        phase: usize,
        stream: *mut c_void,
        sources: Vec<Address>,
        buffers: &[Address],
    ) -> Result<()> {
        let buffer_count = self.outputs.len() + self.scratch_bytes.len();
        if (sources.len(), buffers.len()) != (self.sources, buffer_count) || phase >= self.phases.len() {
            let phases = self.phases.len();
            let wanted = format!("give {} sources and {buffer_count} buffers to each of {phases} phases", self.sources);
            return Err(Error::refused("a launch has the wrong number of addresses", wanted));
        }
        let outputs = self.buffer_of_output.iter().map(|&buffer| buffers[buffer]).collect();
        let addresses = Addresses { arena: 0, status: 0, sources, outputs };
        // SAFETY: the caller vouches for the stream and the addresses.
        unsafe {
            match &self.code {
                Code::Interpreted { core, sizes } => interpret(core, sizes, &addresses),
                Code::Planned(planned) => {
                    let arena = planned.phases[phase].arena.map_or(0, |buffer| buffers[buffer]);
                    planned.issue(phase, RawStream(stream.expose_provenance()), Addresses { arena, ..addresses })
                }
            }
        }
    }
}

impl Planned {
    /// # Safety
    /// As for [`Launcher::launch`].
    unsafe fn issue(&self, phase: usize, stream: RawStream, addresses: Addresses) -> Result<()> {
        let Planned { context, prepared, .. } = self;
        let PlannedPhase { plan, first_step, workspaces, .. } = &self.phases[phase];
        let status = match &self.stop {
            Some(stop) => Some(stop.status.clone()),
            None => prepared.can_fault.then(|| StatusWord::new(context, self.interface.clone())).transpose()?,
        };
        let addresses = Addresses { status: status.as_ref().map_or(0, |status| status.address()), ..addresses };
        let constants: Vec<_> = self.constants.iter().map(|constant| constant.address()).collect();
        let commands =
            commands(prepared, Steps { plan, first: *first_step, workspaces }, context, &addresses, &constants)?;
        // SAFETY: the plan has passed its checker, and the caller vouches for the rest.
        unsafe { context.driver.issue_all(stream, commands)? };
        match (&self.stop, status) {
            (Some(_), _) if phase + 1 < self.phases.len() => Ok(()),
            (Some(stop), _) => {
                let args = [addresses.status].into_iter().collect();
                let launch = Launch {
                    kernel: stop.kernel.raw,
                    grid: [1; 3],
                    block: [1; 3],
                    shared_bytes: 0,
                    args,
                    awaits: false,
                };
                // SAFETY: the kernel only reads the word, and both last for good.
                unsafe { context.driver.issue(stream, &Operation::Launch(launch)) }
            }
            (None, Some(status)) => status.take(&*context.stream()?)?.map_or(Ok(()), |fault| Err(fault.into())),
            (None, None) => Ok(()),
        }
    }
}

/// # Safety
/// As for [`Launcher::launch`], with addresses on the host.
unsafe fn interpret(core: &Core, sizes: &Sizes, addresses: &Addresses) -> Result<()> {
    let pointer = |address: Address| ptr::with_exposed_provenance_mut::<u8>(address as usize);
    let mut sources = Vec::new();
    for (source, &address) in core.interface.sources.iter().zip(&addresses.sources) {
        let too_large = || Error::refused(format!("{:?} is too large", source.name), "use smaller sizes");
        let shape = source.ty.shape.eval(sizes).ok_or_else(too_large)?;
        let bytes = match bytes_of(source.ty.dtype, &shape)? {
            0 => Vec::new(),
            // SAFETY: the caller vouches that the tensor lies there.
            bytes => unsafe { slice::from_raw_parts(pointer(address), bytes) }.to_vec(),
        };
        sources.push(Array::from_bytes(source.ty.dtype, shape, bytes)?);
    }
    let evaluated = evaluate(core, sizes, &sources)?;
    let variables = core.updates.iter().map(|(variable, _)| &addresses.sources[variable.index()]);
    for (&address, array) in variables.zip(&evaluated.updates).chain(addresses.outputs.iter().zip(&evaluated.outputs)) {
        // SAFETY: the caller vouches for room for the result, which is in memory of our own.
        unsafe { pointer(address).copy_from_nonoverlapping(array.as_bytes().as_ptr(), array.as_bytes().len()) };
    }
    Ok(())
}
