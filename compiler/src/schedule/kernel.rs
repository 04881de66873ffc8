//! What a scheduled group is: kernels, and the tasks that launch them or call a library.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Epilogue, Filled, Geometry, TensorMap, Unit};
use crate::dtype::DType;
use crate::fuse::Place;
use crate::graph::ir::{Factor, Loop, NodeId, OriginId, Triangle, Type};
use crate::scalar::{Body, Reducer, Store};
use crate::size::{Size, Var};

pub use crate::fuse::{COLUMN, INNER, PART, ROW};

/// The variable that runs over the adjacent elements which one thread handles together.
pub const LANE: Var = Var::new(2);

/// A kernel's parameters must fit in 4 KiB.
pub(super) const MAX_PARAMETERS: usize = 480;

/// A kernel, before it is spelled in CUDA. It names no node, so the layers of a model share their kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// A few words for what it computes, fit for an identifier.
    pub label: String,
    /// Its structure.
    pub skeleton: Skeleton,
    /// Its arithmetic.
    pub body: Body,
    /// The threads in a block.
    pub threads: u32,
    /// Whether indices need 64 bits.
    pub wide: bool,
    /// The first parameters: the tensors that it reads.
    pub reads: Vec<DType>,
    /// The next parameters: the tensors that it writes.
    pub writes: Vec<DType>,
    /// The next parameters: the symbols in its polynomials.
    pub symbols: Vec<Arc<str>>,
    /// Whether it may report a fault, through a last parameter.
    pub faults: bool,
}

/// The structure of a kernel: which thread handles which elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Skeleton {
    /// Independent elements. Each span takes the threads after those of the one before.
    Map(Vec<Span>),
    /// Rows, each reduced by a team of threads.
    Reduce(Reduction),
    /// Whole kernels. Each takes the blocks, the written tensors and the symbols after those of the one before.
    Abreast(Vec<Guest>),
    /// Any other structure, which its template describes.
    Filled(Filled),
}

/// Threads that do the same work, each for its own [`ROW`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// How many.
    pub count: Size,
    /// The extent of [`LANE`].
    pub lanes: u32,
    /// What they write.
    pub stores: Vec<Store>,
}

/// A kernel that runs inside another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Guest {
    /// The kernel.
    pub kernel: Arc<Kernel>,
    /// Its number of blocks.
    pub blocks: u32,
    /// For each tensor that it reads, the slot among its host's.
    pub reads: Vec<usize>,
}

/// Which way the elements that are adjacent in memory run, and with them the lanes and the threads of a warp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Along a row: a row reduction.
    Row,
    /// Across the rows: a column reduction.
    Column,
}

/// How a block of a reduction is laid over rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The way that the lanes run.
    pub direction: Direction,
    /// The extent of [`LANE`].
    pub lanes: u32,
    /// The values of [`ROW`] in a block, a power of two.
    pub rows: u32,
    /// The threads that share a row, a power of two.
    pub team: u32,
    /// The blocks of a cluster that those threads are divided among.
    pub cluster: u32,
    /// How many values of [`COLUMN`] a thread has at most, if that is fixed.
    pub items: Option<u32>,
    /// Where a row waits between passes.
    pub hold: Hold,
    /// Whether the lanes do not divide the axis that they run along. The body is then written for single elements. Along
    /// a row, those before the first aligned vector and after the last get a thread each. Across the rows, spare lanes
    /// repeat the last row.
    pub ragged: bool,
    /// How many columns a thread loads before it uses the first. 0 leaves that to the size of the body.
    pub unroll: u32,
    /// How many threads should fit on a multiprocessor at once, which limits their registers. 0 sets no limit.
    pub resident: u32,
}

impl Tiling {
    /// The threads in a block.
    pub fn threads(&self) -> u32 {
        self.rows * self.team / self.cluster
    }
}

/// Where a row waits between the passes of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hold {
    /// Nowhere: it is read again.
    Nowhere,
    /// In registers.
    Registers,
    /// In this many bytes of shared memory for each block.
    Shared(u32),
}

/// Passes over the columns of each row. A reduction's result can be used from the next pass on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// The layout of a block.
    pub tiling: Tiling,
    /// The extent of [`ROW`].
    pub rows: Size,
    /// The extent of [`COLUMN`].
    pub columns: Size,
    /// The elements along the axis that the lanes run along.
    pub length: Size,
    /// The extent of [`PART`]: how many blocks share a row, each reducing its own columns. With reductions across the
    /// rows it is the number of teams instead, and they take the rows in turn.
    pub parts: Size,
    /// What is written for each row and column, in the last pass.
    pub element_stores: Vec<Store>,
    /// What is written for each row, at the end.
    pub row_stores: Vec<Store>,
    /// The reductions across the rows. Each store's value is combined over a team's rows, and then written.
    pub across: Vec<(Reducer, Store)>,
}

impl Reduction {
    /// The stores whose values the last pass computes for each row and column.
    pub fn walked_stores(&self) -> impl Iterator<Item = &Store> {
        self.element_stores.iter().chain(self.across.iter().map(|(_, store)| store))
    }
}

impl Skeleton {
    /// Every store of the kernel's own body.
    pub fn stores(&self) -> Vec<&Store> {
        match self {
            Skeleton::Map(spans) => spans.iter().flat_map(|span| &span.stores).collect(),
            Skeleton::Reduce(it) => {
                it.element_stores.iter().chain(&it.row_stores).chain(it.across.iter().map(|(_, store)| store)).collect()
            }
            Skeleton::Abreast(_) => Vec::new(),
            Skeleton::Filled(it) => it.stores(),
        }
    }

    /// Whether its products are computed on the tensor cores.
    pub fn uses_tensor_cores(&self) -> bool {
        matches!(self, Skeleton::Filled(Filled { template: "tensor" | "skinny" | "chain/tensor", .. }))
    }

    /// The dynamic shared memory of a block, in bytes.
    pub fn shared_bytes(&self) -> u32 {
        match self {
            Skeleton::Reduce(Reduction { tiling: Tiling { hold: Hold::Shared(bytes), .. }, .. }) => *bytes,
            Skeleton::Filled(it) => it.shared_bytes,
            _ => 0,
        }
    }

    /// The tensor maps among the parameters.
    pub fn tensor_maps(&self) -> &[TensorMap<Size>] {
        if let Skeleton::Filled(it) = self { &it.tensor_maps } else { &[] }
    }

    /// What it is compiled with.
    pub fn unit(&self) -> &Unit {
        if let Skeleton::Filled(it) = self { &it.unit } else { &Unit::Shared }
    }

    /// Every extent.
    pub fn extents(&self) -> Vec<&Size> {
        match self {
            Skeleton::Map(spans) => spans.iter().map(|span| &span.count).collect(),
            Skeleton::Reduce(it) => vec![&it.rows, &it.columns, &it.length, &it.parts],
            Skeleton::Abreast(_) => Vec::new(),
            Skeleton::Filled(it) => it.sizes(),
        }
    }
}

/// One launch or library call, at any sizes that suit its variant.
#[derive(Clone, Debug)]
pub struct Task {
    /// What is called.
    pub call: Call,
    /// The tensors read.
    pub reads: Vec<(Place, Type)>,
    /// The tensors written, perhaps only in part.
    pub writes: Vec<(Place, Type)>,
    /// Pairs of positions in `reads` and `writes` that may share memory.
    pub in_place: Vec<(usize, usize)>,
    /// Its arithmetic. A multiply-add counts 2.
    pub flops: Size,
    /// The user's operations that it computes.
    pub origins: Vec<OriginId>,
}

impl Task {
    /// One task that makes `call` for all of `tasks`, which are independent. Its tensors are `reads` and `writes`.
    pub(super) fn for_all(tasks: &[Task], call: Call, [reads, writes]: [Vec<(Place, Type)>; 2]) -> Task {
        let slot = |tensors: &[(Place, Type)], place| tensors.iter().position(|(other, _)| *other == place);
        let has_one_reader = |place| tasks.iter().filter(|task| slot(&task.reads, place).is_some()).count() == 1;
        let pairs =
            tasks.iter().flat_map(|it| it.in_place.iter().map(|&(read, write)| (it.reads[read].0, it.writes[write].0)));
        let pairs = pairs.filter(|&(read, _)| has_one_reader(read));
        let in_place = pairs.filter_map(|(read, write)| slot(&reads, read).zip(slot(&writes, write))).collect();
        let origins: BTreeSet<_> = tasks.iter().flat_map(|task| &task.origins).copied().collect();
        let flops = tasks.iter().map(|task| &task.flops).sum();
        Task { call, reads, writes, in_place, flops, origins: origins.into_iter().collect() }
    }
}

/// What a [`Task`] calls.
#[derive(Clone, Debug)]
pub enum Call {
    /// A generated kernel.
    Kernel {
        /// The kernel.
        kernel: Arc<Kernel>,
        /// The number of blocks.
        blocks: Size,
        /// The value of each of its symbols.
        symbols: Vec<Size>,
    },
    /// cuBLASLt, on the first two read tensors and the one written.
    Gemm {
        /// `[batch, m, n, k]`.
        extents: [Size; 4],
        /// Where the operands lie in their tensors. The result fills its own.
        operands: [Strided; 2],
        /// What follows the product. It names tensors by their positions among those read.
        epilogue: Epilogue<usize>,
        /// Whether `f32` may be cut to TF32.
        tf32: bool,
    },
    /// cuDNN, on an image and filters that are read and a result that is written.
    Convolution(Geometry<Size>),
    /// cuSOLVER or cuBLAS, in place on the first written tensor.
    Solver {
        /// What it does.
        routine: Routine,
        /// `[batch, n, k]`, the shape of that tensor.
        extents: [Size; 3],
        /// Where a system's triangles lie in the one read tensor.
        triangles: Option<Strided>,
    },
    /// A copy of the one read tensor to the one written, which is free if they share memory.
    Copy,
    /// A loop, which reads its arguments and writes its parts.
    Loop {
        /// Its node, under which the scheduler keeps its body.
        node: NodeId,
        /// The loop.
        of: Arc<Loop>,
    },
}

/// What a library does to each matrix of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Routine {
    /// Factors it. It also writes LAPACK's `info` and, for LU, its `ipiv`, both in `I32`.
    Factor(Factor),
    /// Solves a triangular system for it.
    Solve(Triangle),
}

/// Matrices as a library wants them. All is counted in elements.
#[derive(Clone, Debug)]
pub struct Strided {
    /// The position of the first element.
    pub start: Size,
    /// Whether the elements of a column are adjacent, rather than those of a row.
    pub transposed: bool,
    /// The stride between rows, or between columns if transposed.
    pub leading: Size,
    /// The stride between matrices.
    pub batch_stride: Size,
}

impl Strided {
    /// Matrices that fill their tensor, in row-major order.
    pub fn dense(rows: &Size, columns: &Size) -> Strided {
        Strided { start: Size::ZERO, transposed: false, leading: columns.clone(), batch_stride: rows * columns }
    }
}
