//! A plan at one set of sizes, with its kernels loaded and its library calls chosen.

use std::sync::Arc;

use symfuse_compiler::Executable;
use symfuse_compiler::plan::{Action, Arg};

use super::commands::{Steps, commands};
use super::loop_kernels::LoopKernels;
use super::ranks::{self, Ranks};
use super::routines::Routines;
use crate::device::driver::{Address, Command};
use crate::device::{Context, Function};
use crate::threads::joined;
use crate::toolchain::Source;
use crate::{Result, Sizes};

pub(super) struct Prepared {
    pub sizes: Sizes,
    pub output_shapes: Vec<Arc<[usize]>>,
    /// The plan's arena, then the workspaces.
    pub arena_bytes: u64,
    /// Whether a kernel takes the status word, as those that decide to repeat a loop do.
    pub can_fault: bool,
    /// Whether a run calls a library, which may want a workspace.
    pub calls_libraries: bool,
    /// A digest of its collectives.
    pub collectives: u64,
    executable: Executable,
    pub kernels: Vec<Arc<Function>>,
    pub loop_kernels: Option<LoopKernels>,
    pub routines: Routines,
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
    pub fn new(
        context: &'static Context,
        ranks: Option<&Ranks>,
        executable: Executable,
        sizes: &Sizes,
    ) -> Result<Prepared> {
        let Executable { plan, kernels } = &executable;
        let sources: Vec<_> = kernels.iter().map(Source::from).collect();
        let actions = Vec::from_iter(plan.walk().into_iter().map(|visit| &visit.step.action));
        let calls_libraries = actions.iter().any(|action| matches!(action, Action::Library(_)));
        let repeats = actions.iter().any(|action| matches!(action, Action::Loop(call) if call.layout.repeats()));
        let (kernels, routines) = std::thread::scope(|scope| {
            // Loading a library takes about as long as building the kernels.
            let routines = calls_libraries.then(|| scope.spawn(|| Routines::prepare(context, ranks, plan)));
            // SAFETY: the sources are the compiler's own.
            let kernels = unsafe { context.kernels(&sources) };
            (kernels, routines.map(joined).transpose())
        });
        let kernels = kernels?;
        let routines = routines?.unwrap_or_default();

        let (arena_bytes, workspaces) = routines.arena_with_workspaces(plan, 0);
        let faults = |action: &Action| matches!(action, Action::Launch(launch) if launch.args.contains(&Arg::Status));
        Ok(Prepared {
            sizes: sizes.clone(),
            output_shapes: plan.output_shapes.iter().map(|shape| shape[..].into()).collect(),
            arena_bytes,
            can_fault: repeats || actions.into_iter().any(faults),
            loop_kernels: repeats.then(|| LoopKernels::load(context)).transpose()?,
            calls_libraries,
            collectives: ranks.map_or(0, |_| ranks::digest_of(plan)),
            executable,
            kernels,
            routines,
            workspaces,
        })
    }

    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// Those of its outputs.
    pub fn shapes(&self) -> Vec<Vec<usize>> {
        self.output_shapes.iter().map(|shape| shape.to_vec()).collect()
    }

    /// Keeps its kernels from ever being unloaded.
    pub fn keep_kernels_loaded(&self) {
        self.kernels.iter().cloned().for_each(std::mem::forget);
        std::mem::forget(self.routines.clone());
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
        let steps = Steps { plan: &self.executable.plan, first: 0, workspaces: &self.workspaces };
        commands(self, steps, context, addresses, constants)
    }
}
