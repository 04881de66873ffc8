//! A plan at one set of sizes, with its kernels loaded and its library calls chosen.

use std::sync::Arc;

use symfuse_compiler::Executable;
use symfuse_compiler::plan::{self, Action, Arg, Buffer, Range};

use super::routines::Routines;
use crate::device::driver::{ALIGNMENT, Address, Arguments, Command, Launch, Operands, Operation};
use crate::device::{Context, Function};
use crate::threads::joined;
use crate::toolchain::Source;
use crate::{Result, Sizes};

pub(super) struct Prepared {
    pub sizes: Sizes,
    pub output_shapes: Vec<Arc<[usize]>>,
    /// The plan's arena, then the workspaces.
    pub arena_bytes: u64,
    /// Whether a kernel takes the status word.
    pub can_fault: bool,
    /// Whether a run calls a library, which may want a workspace.
    pub calls_libraries: bool,
    executable: Executable,
    kernels: Vec<Arc<Function>>,
    routines: Routines,
    /// For each stream, where in the arena its library calls have their workspace.
    workspaces: Vec<u64>,
}

/// Where everything that a run touches is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Addresses {
    pub arena: Address,
    pub status: Address,
    pub sources: Vec<Address>,
    pub outputs: Vec<Address>,
}

impl Prepared {
    pub fn new(context: &'static Context, executable: Executable, sizes: &Sizes) -> Result<Prepared> {
        let Executable { plan, kernels } = &executable;
        let sources: Vec<_> = kernels.iter().map(Source::from).collect();
        let calls_libraries = plan.steps.iter().any(|step| matches!(step.action, Action::Library(_)));
        let (kernels, routines) = std::thread::scope(|scope| {
            // Loading a library takes about as long as building the kernels.
            let routines = calls_libraries.then(|| scope.spawn(|| Routines::prepare(context, plan)));
            // SAFETY: the sources are the compiler's own.
            let kernels = unsafe { context.kernels(&sources) };
            (kernels, routines.map(joined).transpose())
        });
        let kernels = kernels?;
        let routines = routines?.unwrap_or_default();

        let mut arena_bytes = plan.arena_bytes;
        let reserve = |bytes: usize| {
            let offset = arena_bytes.next_multiple_of(ALIGNMENT as u64);
            arena_bytes = if bytes == 0 { arena_bytes } else { offset + bytes as u64 };
            offset
        };
        let workspaces = routines.workspace_bytes(plan).into_iter().map(reserve).collect();
        let faults = |action: &Action| matches!(action, Action::Launch(launch) if launch.args.contains(&Arg::Status));
        Ok(Prepared {
            sizes: sizes.clone(),
            output_shapes: plan.output_shapes.iter().map(|shape| shape[..].into()).collect(),
            arena_bytes,
            can_fault: plan.steps.iter().any(|step| faults(&step.action)),
            calls_libraries,
            executable,
            kernels,
            routines,
            workspaces,
        })
    }

    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// Keeps its kernels from ever being unloaded.
    pub fn keep_kernels_loaded(&self) {
        self.kernels.iter().cloned().for_each(std::mem::forget);
    }

    /// Whether a run has nothing to do.
    pub fn is_empty(&self) -> bool {
        self.executable.plan.steps.is_empty()
    }

    /// The plan's steps, on the memory at `addresses` and `constants`.
    pub fn commands(
        &self,
        context: &'static Context,
        addresses: &Addresses,
        constants: &[Address],
    ) -> Result<Vec<Command>> {
        let place = |range: &Range| {
            range.offset
                + match range.buffer {
                    Buffer::Arena => addresses.arena,
                    Buffer::Source(source) => addresses.sources[source.index()],
                    Buffer::Output(position) => addresses.outputs[position],
                    Buffer::Constant(position) => constants[position],
                }
        };
        let word = |arg: &Arg| match arg {
            Arg::Read(range) | Arg::Write(range) => place(range),
            Arg::Int(value) => value.cast_unsigned(),
            Arg::Status => addresses.status,
        };
        let arguments = |launch: &plan::Launch| -> Result<Arguments> {
            let mut arguments: Arguments = launch.args.iter().map(word).collect();
            for map in &launch.tensor_maps {
                arguments.push(&context.driver.tensor_map(word(&launch.args[map.slot]), map)?);
            }
            Ok(arguments)
        };
        let launch = |it: &plan::Launch, stream: usize| {
            let plan::LaunchDims { grid, block } = it.dims();
            let kernel = self.kernels[it.kernel.index()].raw;
            let shared_bytes = it.shared_bytes;
            let launch = Launch { kernel, grid, block, shared_bytes, args: arguments(it)?, awaits: true };
            match &it.texture {
                Some(shape) => context.sampling(launch, word(&it.args[0]), shape, (addresses.arena, stream)),
                None => Ok(Operation::Launch(launch)),
            }
        };
        let mut dead_ranges =
            context.driver.poison().map_or(Vec::new(), |_| super::dead_ranges::find(&self.executable.plan)).into_iter();
        let commands = self.executable.plan.steps.iter().map(|step| {
            Ok(Command {
                operation: match &step.action {
                    Action::Launch(it) => launch(it, step.stream.index())?,
                    Action::Library(call) => Operation::Library {
                        routine: self.routines.of(call).clone(),
                        operands: Operands::of(call, place),
                        workspace: addresses.arena + self.workspaces[step.stream.index()],
                    },
                    Action::Copy { from, to } => {
                        let bytes = if place(from) == place(to) { 0 } else { to.bytes as usize };
                        Operation::Copy { from: place(from), to: place(to), bytes }
                    }
                },
                branch: step.stream.index(),
                waits: step.waits.iter().map(|wait| wait.index()).collect(),
                dead_ranges: dead_ranges
                    .next()
                    .iter()
                    .flatten()
                    .map(|range| (place(range), range.bytes as usize))
                    .collect(),
            })
        });
        commands.collect()
    }
}
