//! A generated kernel, before it is spelled in CUDA: its parameters, its arithmetic and its structure.

use std::sync::Arc;

use super::{Instance, TensorMap, Unit};
use crate::dtype::DType;
use crate::scalar::{Body, Reducer, Store};
use crate::size::{Size, Var};

pub use crate::fuse::{COLUMN, INNER, PART, ROW};

/// The variable that runs over the adjacent elements which one thread handles together.
pub const ELEMENT: Var = Var::new(2);

/// The threads of a warp.
pub const WARP: u32 = 32;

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
    /// Whether it may report a fault, through the next parameter. Only tensor maps or a texture come after that.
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
    Horizontal(Vec<Guest>),
    /// Any other structure, which its template describes.
    Instance(Instance),
}

/// Threads that do the same work, each for its own [`ROW`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// How many.
    pub count: Size,
    /// The extent of [`ELEMENT`].
    pub vector_width: u32,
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
    /// The extent of [`ELEMENT`].
    pub vector_width: u32,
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
    /// Nowhere, but what all the rows read passes through shared memory, this many columns at a time.
    Tiles(u32),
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
            Skeleton::Horizontal(_) => Vec::new(),
            Skeleton::Instance(it) => it.stores(),
        }
    }

    /// Every position in a tensor that the kernel's own body does not hold.
    pub(super) fn positions_mut(&mut self) -> Vec<&mut Size> {
        let stores: Vec<_> = match self {
            Skeleton::Map(spans) => spans.iter_mut().flat_map(|span| &mut span.stores).collect(),
            Skeleton::Reduce(reduction) => {
                reduction.element_stores.iter_mut().chain(&mut reduction.row_stores).collect()
            }
            Skeleton::Horizontal(_) => Vec::new(),
            Skeleton::Instance(instance) => return instance.positions_mut(),
        };
        stores.into_iter().map(|store| &mut store.offset).collect()
    }

    /// Whether its products are computed on the tensor cores.
    pub fn uses_tensor_cores(&self) -> bool {
        matches!(self, Skeleton::Instance(it) if it.template.uses_tensor_cores)
    }

    /// The dynamic shared memory of a block, in bytes.
    pub fn shared_bytes(&self) -> u32 {
        match self {
            Skeleton::Reduce(Reduction { tiling: Tiling { hold: Hold::Shared(bytes), .. }, .. }) => *bytes,
            Skeleton::Instance(it) => it.shared_bytes,
            _ => 0,
        }
    }

    /// The tensor maps among the parameters.
    pub fn tensor_maps(&self) -> &[TensorMap<Size>] {
        if let Skeleton::Instance(it) = self { &it.tensor_maps } else { &[] }
    }

    /// What it is compiled with.
    pub fn unit(&self) -> &Unit {
        if let Skeleton::Instance(it) = self { &it.unit } else { &Unit::Shared }
    }

    /// Every extent.
    pub fn extents(&self) -> Vec<&Size> {
        match self {
            Skeleton::Map(spans) => spans.iter().map(|span| &span.count).collect(),
            Skeleton::Reduce(it) => vec![&it.rows, &it.columns, &it.length, &it.parts],
            Skeleton::Horizontal(_) => Vec::new(),
            Skeleton::Instance(it) => it.sizes(),
        }
    }
}
