//! Launching one of the user's kernels.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use super::grid::Threads;
use super::signature::{Form, Parameter};
use super::{Arg, Grid, Module};
use crate::Result;
use crate::device::driver::{Arguments, Launch, Limits, Operation, RawKernel};
use crate::device::view::invalid;
use crate::device::{Access, ErrorKind};
use crate::error::located;
use crate::sync::lock;

/// The most blocks in a grid, and the most threads in a block, along x, y and z.
const MOST_BLOCKS: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];
const MOST_THREADS: [usize; 3] = [1024, 1024, 64];

/// A kernel that is ready to launch, from [`Device::kernel`](crate::Device::kernel) or [`Module::kernel`].
pub struct Kernel {
    module: Module,
    name: String,
    raw: RawKernel,
    parameters: Vec<Parameter>,
    limits: Limits,
    /// The dynamic shared memory for which a block's size was last chosen, and that size.
    fullest: Mutex<Option<(usize, usize)>>,
}

impl Kernel {
    pub(super) fn new(module: Module, name: &str, parameters: Vec<Parameter>) -> Result<Kernel> {
        let raw = module.0.raw.kernel(name)?;
        // SAFETY: the kernel is this module's.
        let limits = unsafe { module.0.raw.limits(raw)? };
        Ok(Kernel { module, name: name.into(), raw, parameters, limits, fullest: Mutex::default() })
    }

    /// The module that it is in, which has its variables.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The most threads that a block of it may have on this device.
    pub fn max_threads(&self) -> usize {
        self.limits.threads
    }

    /// Queues it on the calling thread's stream, behind other streams' uses of the arguments.
    ///
    /// The arguments' number, sizes and kinds are checked against the parameters'. A crash on a GPU is reported by the
    /// next call that waits.
    ///
    /// # Safety
    /// On this grid the kernel must keep within the memory that it is given, write only what is lent mutably, and have
    /// no data race. On `emulated` it is code that runs in this process.
    #[track_caller]
    pub unsafe fn launch<const N: usize>(&self, grid: Grid, args: [Arg<'_>; N]) -> Result<()> {
        // SAFETY: the caller vouches for the kernel.
        unsafe { self.launch_slice(grid, &args) }
    }

    /// [`Kernel::launch`], with a list of arguments whose length is found at run time.
    ///
    /// # Safety
    /// As for [`Kernel::launch`].
    #[track_caller]
    pub unsafe fn launch_slice(&self, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        // SAFETY: the caller vouches for the kernel.
        located(|| unsafe { self.queue(grid, args, false) }.map(drop))
    }

    /// Launches it as [`Kernel::launch`] does, waits, and returns the time that the device took.
    ///
    /// # Safety
    /// As for [`Kernel::launch`].
    #[track_caller]
    pub unsafe fn time<const N: usize>(&self, grid: Grid, args: [Arg<'_>; N]) -> Result<Duration> {
        // SAFETY: the caller vouches for the kernel.
        located(|| unsafe { self.queue(grid, &args, true) })
    }

    /// The time is zero unless the launch is `timed`.
    unsafe fn queue(&self, grid: Grid, args: &[Arg<'_>], timed: bool) -> Result<Duration> {
        let arguments = self.arguments(args)?;
        let [blocks, block] = self.extents(grid)?;
        if blocks.contains(&0) {
            return Ok(Duration::ZERO);
        }
        let variables = &self.module.0.variables;
        let driver = &variables.context().driver;
        let queue = variables.context().stream()?;
        let mut access = Access::on(&queue);
        access.read(variables)?;
        for (arg, parameter) in args.iter().zip(&self.parameters) {
            match arg.memory() {
                Some((memory, mutable)) if mutable || (parameter.form() != Form::Value && parameter.writes()) => {
                    access.write(memory)?
                }
                Some((memory, _)) => access.read(memory)?,
                None => continue,
            };
        }
        let shared_bytes = grid.shared_bytes as u32;
        let launch = Launch { kernel: self.raw, grid: blocks, block, shared_bytes, args: arguments, awaits: false };
        let start = timed.then(|| queue.mark(true)).transpose()?;
        // SAFETY: the caller vouches for the kernel, the stream is behind the other users of its memory, and freeing
        // that or the module waits for the stream.
        unsafe { driver.issue(queue.raw(), &Operation::Launch(launch))? };
        let end = timed.then(|| queue.mark(true)).transpose()?;
        access.finish()?;
        start.zip(end).map_or(Ok(Duration::ZERO), |(start, end)| end.since(&start))
    }

    fn arguments(&self, args: &[Arg<'_>]) -> Result<Arguments> {
        let Kernel { name, parameters, .. } = self;
        if args.len() != parameters.len() {
            return Err(invalid(
                "launch",
                format!("`{name}` takes {} arguments, not {}", parameters.len(), args.len()),
            ));
        }
        let mut arguments = Arguments::with_capacity(args.len());
        for (position, (arg, parameter)) in (1..).zip(args.iter().zip(parameters)) {
            arg.write(parameter, self.module.0.variables.context(), &mut arguments).map_err(|problem| {
                invalid(
                    "launch",
                    format!("argument {position} of `{name}` must be {parameter}, but is {arg:?}{problem}"),
                )
            })?;
        }
        Ok(arguments)
    }

    /// The blocks in the grid and the threads in a block.
    fn extents(&self, Grid { threads, shared_bytes }: Grid) -> Result<[[u32; 3]; 2]> {
        let exceeds = |what: &str, asked: usize, most: usize| {
            let detail = format!("a block of `{}` may have {most} {what}, not {asked}", self.name);
            Err(ErrorKind::OutOfResources.because("launch", detail))
        };
        if shared_bytes > self.limits.shared_bytes {
            return exceeds("bytes of dynamic shared memory", shared_bytes, self.limits.shared_bytes);
        }
        let [blocks, block] = match threads {
            Threads::Exactly { blocks, block } => [blocks.0, block.0],
            Threads::AtLeast(count) => {
                let block = self.fullest_block(shared_bytes)?.min(count.clamp(1, 1024).next_multiple_of(32));
                [[count.div_ceil(block), 1, 1], [block, 1, 1]]
            }
        };
        let count = block.iter().fold(1usize, |count, &extent| count.saturating_mul(extent));
        if count > self.limits.threads {
            return exceeds("threads", count, self.limits.threads);
        }
        if count == 0 || (0..3).any(|axis| blocks[axis] > MOST_BLOCKS[axis] || block[axis] > MOST_THREADS[axis]) {
            let limits = format!("at most {MOST_BLOCKS:?} blocks, each of 1 to {MOST_THREADS:?} threads");
            return Err(invalid("launch", format!("a grid has {limits}, and not {blocks:?} of {block:?}")));
        }
        Ok([blocks, block].map(|extents| extents.map(|extent| extent as u32)))
    }

    fn fullest_block(&self, shared_bytes: usize) -> Result<usize> {
        match &mut *lock(&self.fullest) {
            Some((known, threads)) if *known == shared_bytes => Ok(*threads),
            stale => {
                // SAFETY: the kernel is this module's.
                let threads = unsafe { self.module.0.raw.fullest_block(self.raw, shared_bytes)? };
                Ok(stale.insert((shared_bytes, threads.max(1))).1)
            }
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters: Vec<_> = self.parameters.iter().map(ToString::to_string).collect();
        write!(f, "Kernel({}: {})", self.name, parameters.join(", "))
    }
}
