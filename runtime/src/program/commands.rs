//! Turns the steps of a plan into a driver's commands, at the addresses of one run.

use symfuse_compiler::plan::{self, Action, Arg, Buffer, LoopCall, LoopCommand, Plan, Range, Step};

use super::dead_ranges;
use super::prepared::{Addresses, Prepared};
use crate::Result;
use crate::device::Context;
use crate::device::driver::{Address, Arguments, Command, Launch, Operands, Operation, Repeat};

/// The steps of a prepared plan, or those of one of its phases.
#[derive(Clone, Copy)]
pub(super) struct Steps<'a> {
    pub plan: &'a Plan,
    /// The position of the first in the [walk](Plan::walk) of the whole plan.
    pub first: usize,
    /// For each stream, where in the arena its library calls have their workspace.
    pub workspaces: &'a [u64],
}

/// These `steps` of `prepared`, on the memory at `addresses` and `constants`.
pub(super) fn commands(
    prepared: &Prepared,
    Steps { plan, first, workspaces }: Steps<'_>,
    context: &'static Context,
    addresses: &Addresses,
    constants: &[Address],
) -> Result<Vec<Command>> {
    let frame = Frame { addresses, constants, first_step: first };
    let mut commands = Vec::new();
    // The last command of each step so far, which is what a wait for that step names.
    let mut last_commands: Vec<usize> = Vec::new();
    for (step, position, dead) in frame.steps(plan, context) {
        let first = commands.len();
        let branch = step.stream.index();
        let workspace = addresses.arena + workspaces[branch];
        Writer { prepared, context, run: addresses, branch, workspace }.step(
            step,
            position,
            &dead,
            frame,
            &mut commands,
        )?;
        commands[first..].iter_mut().for_each(|command| command.branch = branch);
        commands[first].waits = step.waits.iter().map(|wait| last_commands[wait.index()]).collect();
        last_commands.push(commands.len() - 1);
    }
    Ok(commands)
}

/// Where the buffers of a plan are, or those of a body in one iteration.
#[derive(Clone, Copy)]
struct Frame<'a> {
    addresses: &'a Addresses,
    constants: &'a [Address],
    /// The position of its first step in the [walk](Plan::walk) of the whole plan.
    first_step: usize,
}

impl Frame<'_> {
    fn place(&self, range: &Range) -> Address {
        range.offset
            + match range.buffer {
                Buffer::Arena => self.addresses.arena,
                Buffer::Source(source) => self.addresses.sources[source.index()],
                Buffer::Output(position) => self.addresses.outputs[position],
                Buffer::Constant(position) => self.constants[position],
            }
    }

    fn word(&self, arg: &Arg) -> u64 {
        match arg {
            Arg::Read(range) | Arg::Write(range) => self.place(range),
            Arg::Int(value) => value.cast_unsigned(),
            Arg::Status => self.addresses.status,
        }
    }

    fn copy(&self, from: &Range, to: &Range) -> Operation {
        let bytes = if self.place(from) == self.place(to) { 0 } else { to.bytes as usize };
        Operation::Copy { from: self.place(from), to: self.place(to), bytes }
    }

    /// The steps of `plan`, each with its position and, if the device poisons them, the ranges that die in it.
    fn steps<'p>(
        &self,
        plan: &'p Plan,
        context: &Context,
    ) -> impl Iterator<Item = (&'p Step, usize, Vec<Range>)> + use<'p> {
        let mut dead = context.driver.poison().map_or(Vec::new(), |_| dead_ranges::find(plan)).into_iter();
        let mut next = self.first_step;
        plan.steps.iter().map(move |step| {
            let position = next;
            next += step.walked_steps();
            (step, position, dead.next().unwrap_or_default())
        })
    }
}

/// What the commands of one of the plan's own steps have in common.
struct Writer<'a> {
    prepared: &'a Prepared,
    context: &'static Context,
    run: &'a Addresses,
    branch: usize,
    workspace: Address,
}

impl Writer<'_> {
    /// Adds at least one command.
    fn step(
        &self,
        step: &Step,
        position: usize,
        dead: &[Range],
        frame: Frame<'_>,
        commands: &mut Vec<Command>,
    ) -> Result<()> {
        let operation = match &step.action {
            Action::Launch(launch) => self.launch(launch, frame)?,
            Action::Library(call) => Operation::Library {
                routine: self.prepared.routines.at(position).clone(),
                operands: Operands::of(call, |range| frame.place(range)),
                workspace: self.workspace,
            },
            Action::Copy { from, to } => frame.copy(from, to),
            Action::Loop(call) => {
                let looped = Looped { call, frame, position, origin: step.origins[0].index() as u64 };
                self.looped(&looped, &call.commands(), commands)?;
                frame.copy(&call.workspace, &call.workspace)
            }
        };
        let dead_ranges = dead.iter().map(|range| (frame.place(range), range.bytes as usize)).collect();
        commands.push(Command { step: position, dead_ranges, ..operation.into() });
        Ok(())
    }

    fn launch(&self, launch: &plan::Launch, frame: Frame<'_>) -> Result<Operation> {
        let mut args: Arguments = launch.args.iter().map(|arg| frame.word(arg)).collect();
        for map in &launch.tensor_maps {
            args.push(&self.context.driver.tensor_map(frame.word(&launch.args[map.slot]), map)?);
        }
        let plan::LaunchDims { grid, block } = launch.dims();
        let kernel = self.prepared.kernels[launch.kernel.index()].raw;
        let ready = Launch { kernel, grid, block, shared_bytes: launch.shared_bytes, args, awaits: true };
        match &launch.texture {
            Some(shape) => {
                self.context.sampling(ready, frame.word(&launch.args[0]), shape, (self.run.arena, self.branch))
            }
            None => Ok(Operation::Launch(ready)),
        }
    }

    fn looped(&self, looped: &Looped<'_>, all: &[LoopCommand], commands: &mut Vec<Command>) -> Result<()> {
        let Looped { call, frame, position, origin } = *looped;
        let kernels = || self.prepared.loop_kernels.as_ref().expect("a plan that repeats has loaded them");
        for command in all {
            let operation = match command {
                LoopCommand::Iterate { inputs, outputs } => {
                    let [sources, outputs] =
                        [inputs, outputs].map(|ranges| ranges.iter().map(|it| frame.place(it)).collect());
                    let addresses =
                        Addresses { arena: frame.place(&call.workspace), status: self.run.status, sources, outputs };
                    let inner = Frame { addresses: &addresses, constants: &[], first_step: position + 1 };
                    for (step, position, dead) in inner.steps(&call.body, self.context) {
                        self.step(step, position, &dead, inner, commands)?;
                    }
                    continue;
                }
                LoopCommand::Copy { from, to } => frame.copy(from, to),
                LoopCommand::Clear(to) => Operation::Fill { to: frame.place(to), byte: 0, bytes: to.bytes as usize },
                LoopCommand::CopyBlock { from, to, strides } => kernels().copy_block(
                    [from, to].map(|it| frame.place(it)),
                    *strides,
                    to.bytes,
                    frame.place(&call.control()),
                ),
                LoopCommand::Repeat { times, flag, commands: block } => {
                    let mut repeated = Vec::new();
                    self.looped(looped, block, &mut repeated)?;
                    Operation::Repeat(Box::new(Repeat {
                        commands: repeated,
                        decide: kernels().decide.raw,
                        decide_in_graph: kernels().decide_in_graph.as_ref().map(|kernel| kernel.raw),
                        control: frame.place(&call.control()),
                        times: *times,
                        flag: flag.map_or(0, |flag| frame.place(&flag)),
                        status: self.run.status,
                        origin,
                    }))
                }
            };
            commands.push(Command { step: position, ..operation.into() });
        }
        Ok(())
    }
}

/// A loop whose commands are being written.
struct Looped<'a> {
    call: &'a LoopCall,
    /// That of the plan which it is a step of.
    frame: Frame<'a>,
    position: usize,
    origin: u64,
}
