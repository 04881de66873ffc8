//! A plan at one set of sizes, with its kernels loaded and its library calls chosen.

use std::collections::HashMap;
use std::sync::Arc;

use symfuse_compiler::Executable;
use symfuse_compiler::plan::{self, Action, Arg, Buffer, Gemm, Matrix, Range};

use crate::device::driver::{ALIGNMENT, Address, Arguments, Command, Launch, Operation, Product};
use crate::device::{Context, Function};
use crate::threads::joined;
use crate::toolchain::Source;
use crate::{Result, Sizes};

/// What a plan may assume of the start of a buffer other than the arena.
const BUFFER_ALIGNMENT: u64 = 16;

pub(super) struct Prepared {
    pub sizes: Sizes,
    pub output_shapes: Vec<Arc<[usize]>>,
    /// The plan's arena, then the workspaces.
    pub arena_bytes: u64,
    /// Whether a kernel takes the status word.
    pub can_fault: bool,
    executable: Executable,
    kernels: Vec<Arc<Function>>,
    /// By [`essence`].
    products: HashMap<(Gemm, [u32; 4]), Product>,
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
        let gemms = plan.steps.iter().filter_map(|step| match &step.action {
            Action::Gemm(gemm) => Some((step.stream, essence(gemm))),
            _ => None,
        });
        let gemms: Vec<_> = gemms.collect();
        let choose = || -> Result<_> {
            let mut products = HashMap::new();
            for (_, key) in &gemms {
                if !products.contains_key(key) {
                    products.insert(key.clone(), context.driver.product(&key.0, key.1)?);
                }
            }
            Ok(products)
        };
        let others = plan.steps.iter().filter(|step| matches!(step.action, Action::Convolution(_) | Action::Solver(_)));
        let others: Vec<_> = others.collect();
        let measure = || {
            others.iter().try_fold(vec![0; plan.streams], |mut needs, step| -> Result<_> {
                let stream = step.stream.index();
                needs[stream] = context.driver.workspace(&step.action)?.max(needs[stream]);
                Ok(needs)
            })
        };
        // Loading a library takes about as long as building the kernels.
        let (kernels, products, needs) = std::thread::scope(|scope| {
            let chooser = (!gemms.is_empty()).then(|| scope.spawn(choose));
            let measurer = (!others.is_empty()).then(|| scope.spawn(measure));
            // SAFETY: the sources are the compiler's own.
            let kernels = unsafe { context.kernels(&sources) };
            (kernels, chooser.map(joined).transpose(), measurer.map(joined).transpose())
        });
        let (kernels, products) = (kernels?, products?.unwrap_or_default());

        let mut needs = needs?.unwrap_or_else(|| vec![0; plan.streams]);
        for (stream, key) in &gemms {
            needs[stream.index()] = products[key].workspace_bytes.max(needs[stream.index()]);
        }
        let mut arena_bytes = plan.arena_bytes;
        let reserve = |bytes: usize| {
            let offset = arena_bytes.next_multiple_of(ALIGNMENT as u64);
            arena_bytes = if bytes == 0 { arena_bytes } else { offset + bytes as u64 };
            offset
        };
        let workspaces = needs.into_iter().map(reserve).collect();
        let faults = |action: &Action| matches!(action, Action::Launch(launch) if launch.args.contains(&Arg::Status));
        Ok(Prepared {
            sizes: sizes.clone(),
            output_shapes: plan.output_shapes.iter().map(|shape| shape[..].into()).collect(),
            arena_bytes,
            can_fault: plan.steps.iter().any(|step| faults(&step.action)),
            executable,
            kernels,
            products,
            workspaces,
        })
    }

    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// Whether a run calls a library, which may want a workspace.
    pub fn calls_libraries(&self) -> bool {
        self.executable.plan.steps.iter().any(|step| !matches!(step.action, Action::Launch(_) | Action::Copy { .. }))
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
            let (kernel, shared_bytes) = (self.kernels[it.kernel.index()].raw, it.shared_bytes);
            let launch = Launch { kernel, grid, block, shared_bytes, args: arguments(it)?, awaits: true };
            match &it.texture {
                Some(shape) => context.sampling(launch, word(&it.args[0]), shape, (addresses.arena, stream)),
                None => Ok(Operation::Launch(launch)),
            }
        };
        let mut spent =
            context.driver.poison().map_or(Vec::new(), |_| super::spent::ranges(&self.executable.plan)).into_iter();
        let commands = self.executable.plan.steps.iter().map(|step| {
            Ok(Command {
                operation: match &step.action {
                    Action::Launch(it) => launch(it, step.stream.index())?,
                    Action::Gemm(gemm) => Operation::Multiply {
                        product: Box::new(self.products[&essence(gemm)].clone()),
                        matrices: [&gemm.a, &gemm.b, &gemm.c].map(|matrix| place(&matrix.range)),
                        epilogue: gemm.epilogue.map(place),
                        workspace: addresses.arena + self.workspaces[step.stream.index()],
                    },
                    Action::Convolution(it) => Operation::Convolve {
                        convolution: Box::new(it.clone()),
                        tensors: [&it.image, &it.filters, &it.result].map(place),
                        workspace: addresses.arena + self.workspaces[step.stream.index()],
                    },
                    Action::Solver(solver) => Operation::Solve {
                        solver: Box::new(solver.clone()),
                        tensors: solver.args().map(|arg| word(&arg)).collect(),
                        workspace: addresses.arena + self.workspaces[step.stream.index()],
                    },
                    Action::Copy { from, to } => {
                        let bytes = if place(from) == place(to) { 0 } else { to.bytes as usize };
                        Operation::Copy { from: place(from), to: place(to), bytes }
                    }
                },
                branch: step.stream.index(),
                waits: step.waits.iter().map(|wait| wait.index()).collect(),
                spent: spent.next().iter().flatten().map(|range| (place(range), range.bytes as usize)).collect(),
            })
        });
        commands.collect()
    }
}

/// All that a library's choice depends on: the product without its ranges, and the alignment of `a`, `b`, what is added
/// to their product, and `c`.
pub(super) fn essence(gemm: &Gemm) -> (Gemm, [u32; 4]) {
    let added = Matrix { range: gemm.epilogue.residual.unwrap_or(gemm.c.range), ..gemm.c };
    let alignments = [&gemm.a, &gemm.b, &added, &gemm.c].map(|matrix| {
        let base = if matrix.range.buffer == Buffer::Arena { ALIGNMENT as u64 } else { BUFFER_ALIGNMENT };
        let stride = if gemm.batch > 1 { matrix.batch_stride * gemm.dtype.bytes() as u64 } else { 0 };
        1 << (base | matrix.range.offset | stride).trailing_zeros()
    });
    let range = Range { buffer: Buffer::Arena, offset: 0, bytes: 0, value: None };
    let [a, b, c] = [&gemm.a, &gemm.b, &gemm.c].map(|matrix| Matrix { range, ..*matrix });
    (Gemm { a, b, c, epilogue: gemm.epilogue.map(|_| range), ..*gemm }, alignments)
}
