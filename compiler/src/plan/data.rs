//! A plan as plain data: all that a device needs to run a graph at one set of sizes.

use serde::{Deserialize, Serialize};

use super::LoopCall;
use crate::id::id;
use crate::ir::{NodeId, OriginId, SourceId};
use crate::lower::Place;
pub use crate::schedule::{
    Axis, Convolution, Decomposing, Exchange, Factorisation, Matmul, Routine, Strided, TensorMap, Transforms, Trsm,
};

id! {
    /// A step of a [`Plan`].
    StepId
}

id! {
    /// A stream of a [`Plan`]. Stream 0 is the one that the run is started on.
    StreamId
}

id! {
    /// One of the distinct kernels that a [`Plan`] launches.
    KernelId
}

id! {
    /// A tensor that the steps of a [`Plan`] compute.
    ValueId
}

/// The steps of one run. Issued in order, each on its stream and after its waits, they compute the graph.
///
/// Every stream starts after the run does, and the run ends after every stream. No step has an empty grid or range.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The steps.
    pub steps: Vec<Step>,
    /// The number of streams, at least 1.
    pub streams: usize,
    /// The size of the arena, whose contents need not outlast a run.
    pub arena_bytes: u64,
    /// The most bytes of it that are in use at once, counting steps that are expected to overlap.
    pub live_bytes: u64,
    /// The shape of each of the graph's outputs.
    pub output_shapes: Vec<Vec<usize>>,
}

/// One launch, library call, copy or loop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// What to do.
    pub action: Action,
    /// Where. Steps of one stream run in order.
    pub stream: StreamId,
    /// Earlier steps on other streams that must finish first.
    pub waits: Vec<StepId>,
    /// The user's operations that it computes.
    pub origins: Vec<OriginId>,
    /// The arithmetic that it does. A multiply-add counts 2.
    pub flops: u64,
    /// The size of the tensors that it reads and writes.
    pub bytes: u64,
    /// Its tensors in the graph.
    pub provenance: Provenance,
}

/// What leads a report from a [`Step`] back to the fused graph. A copy that the planner added has no places.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// The loops that it is in, outermost first. The places are in the body of the last.
    pub loops: Vec<NodeId>,
    /// What it reads.
    pub reads: Vec<Place>,
    /// What it writes, in the order of its ranges.
    pub writes: Vec<Place>,
}

/// What a step does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Launches a generated kernel.
    Launch(Launch),
    /// Calls one of NVIDIA's libraries.
    Library(LibraryCall),
    /// Copies between two ranges of the same length. If they start at the same address there is nothing to do.
    Copy {
        /// What is read.
        from: Range,
        /// What is written.
        to: Range,
    },
    /// Runs a plan of its own, several times or none.
    Loop(Box<LoopCall>),
}

impl Action {
    /// What it reads and writes, as the arguments of a kernel that did the same. Reads come before writes.
    pub fn args(&self) -> Vec<Arg> {
        match self {
            Action::Launch(launch) => launch.args.clone(),
            Action::Library(LibraryCall { reads, writes, .. }) => {
                reads.iter().copied().map(Arg::Read).chain(writes.iter().copied().map(Arg::Write)).collect()
            }
            Action::Copy { from, to } => vec![Arg::Read(*from), Arg::Write(*to)],
            Action::Loop(call) => {
                let writes = call.results.iter().chain([&call.workspace]).copied().map(Arg::Write);
                call.arguments.iter().copied().map(Arg::Read).chain(writes).collect()
            }
        }
    }

    /// The ranges of [`Action::args`], in their order.
    pub(super) fn ranges_mut(&mut self) -> Vec<&mut Range> {
        match self {
            Action::Launch(launch) => Vec::from_iter(launch.args.iter_mut().filter_map(|arg| match arg {
                Arg::Read(range) | Arg::Write(range) => Some(range),
                Arg::Int(_) | Arg::Status => None,
            })),
            Action::Library(LibraryCall { reads, writes, .. }) => reads.iter_mut().chain(writes).collect(),
            Action::Copy { from, to } => vec![from, to],
            Action::Loop(call) => {
                call.arguments.iter_mut().chain(&mut call.results).chain([&mut call.workspace]).collect()
            }
        }
    }

    /// Whether it is a copy of a range onto itself, which moves nothing.
    pub fn is_in_place_copy(&self) -> bool {
        matches!(self, Action::Copy { from, to } if from.buffer == to.buffer && from.offset == to.offset)
    }
}

/// A launch of a kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The kernel.
    pub kernel: KernelId,
    /// The number of blocks.
    pub blocks: u32,
    /// The number of threads in a block.
    pub threads: u32,
    /// How the blocks and the threads are arranged, if they are not all along x.
    pub dims: Option<LaunchDims>,
    /// The shape of the first argument's `f32`s, if they are copied into a texture that is passed after the arguments.
    pub texture: Option<Vec<usize>>,
    /// The dynamic shared memory of a block, in bytes.
    pub shared_bytes: u32,
    /// One argument for each of the kernel's parameters. Every one is 8 bytes wide.
    pub args: Vec<Arg>,
    /// The TMA descriptors that follow those parameters. A `slot` is the position of a tensor among the arguments.
    pub tensor_maps: Vec<TensorMap<u64>>,
    /// The pairs of arguments that may be the same range.
    pub in_place: Vec<Alias>,
}

impl Launch {
    /// The blocks and the threads along x, y and z.
    pub fn dims(&self) -> LaunchDims {
        self.dims.unwrap_or(LaunchDims { grid: [self.blocks, 1, 1], block: [self.threads, 1, 1] })
    }
}

/// The extents of a launch along x, y and z.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LaunchDims {
    /// CUDA's `gridDim`.
    pub grid: [u32; 3],
    /// CUDA's `blockDim`.
    pub block: [u32; 3],
}

/// Two arguments of a kernel that may be the same range, because each thread has read its own elements of the one, and
/// no others, before it writes the same elements of the other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alias {
    /// The position of the argument that is read.
    pub read: usize,
    /// The position of the argument that is written.
    pub write: usize,
}

/// An argument of a kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Arg {
    /// The address of a range that is only read.
    Read(Range),
    /// The address of a range that is written, and perhaps read.
    Write(Range),
    /// An integer.
    Int(i64),
    /// The address of the run's [`Status`](crate::fault::Status).
    Status,
}

impl Arg {
    /// The range that it reads or writes.
    pub fn range(&self) -> Option<Range> {
        match self {
            Arg::Read(range) | Arg::Write(range) => Some(*range),
            Arg::Int(_) | Arg::Status => None,
        }
    }
}

/// A call to a library. The routine documents which tensors it takes, and in what order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LibraryCall {
    /// What is called.
    pub routine: Routine<u64>,
    /// The tensors that it only reads.
    pub reads: Vec<Range>,
    /// The tensors that it writes, and perhaps reads.
    pub writes: Vec<Range>,
}

/// Some bytes of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Range {
    /// The buffer.
    pub buffer: Buffer,
    /// Where the range starts, in bytes.
    pub offset: u64,
    /// Its length in bytes, which may be 0 in an argument that the kernel never touches.
    pub bytes: u64,
    /// What it holds, for the checker: `None` for what was there before the run.
    pub value: Option<ValueId>,
}

/// An allocation that the device provides. Each starts on a multiple of 16 bytes, and no two overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Buffer {
    /// The arena of this run. It starts on a multiple of 256 bytes.
    Arena,
    /// An input, variable or weight. Only variables are written.
    Source(SourceId),
    /// The output at this position.
    Output(usize),
    /// The constant at this position among those of the compiled graph.
    Constant(usize),
}
